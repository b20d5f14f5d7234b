"""State that any earlier release saved opens whole, and its loops go on."""

import json
import re
from unittest import mock

import ralph

from ..helpers.players import Claude
from ..helpers.project import (
    DONE,
    STATE,
    needs_git,
    posix_only,
)
from ..helpers.releases import SavedLoopTest, bundle, unpack


class Format1(SavedLoopTest):
    def assert_same_loops(self, expected):
        self.assertEqual(len(self.loops()), len(expected))
        found = [{key: loop[key] for key in old} for loop, old in zip(self.loops(), expected)]
        self.assertEqual(found, expected)

    def test_the_fixture_of_format_1_opens_whole_and_its_live_loop_goes_on(self):
        unpack("1.0.0", "together/ralph-loop", self.root / ".ralph-loop")
        expected = json.loads(bundle("1.0.0")["together/status.json"])["loops"]
        self.patch(mock.patch("ralph.QUIET_SECONDS", float("inf")))
        self.assert_same_loops(expected)
        self.assertIn("1 action, 1 commit, edited src/port.py", self.ralph("status").out)
        chat = self.chat(Claude, "chat-1")
        chat.turn = "turn-1"
        refeed = chat.stop(DONE).refeed
        self.assertRegex(refeed, r"(?s)iteration 4 of 9.*Port it.*Keep the API.*Exit code 2")
        self.assertTrue((self.root / STATE / f"active/{expected[0]['id']}.json").exists())
        self.assertEqual(len(self.loops()), len(expected))

    def test_the_first_releases_loops_open_and_resume_in_every_status(self):
        statuses = set()
        for name, loop, chat in self.each_state("1.0.0"):
            with self.subTest(name):
                self.assert_same_loops([loop])
                statuses.add(loop["status"])
                if name not in ("completed", "unclaimed"):
                    chat.start("--resume --max-iterations 9")
                    chat.check("test")
                    self.assert_stops(chat.stop(DONE), "completed", iteration=2)
        self.assertEqual(statuses, {*ralph.LIVE, *ralph.ENDED} - {"max_tokens"})

    def test_a_check_that_passed_under_the_first_release_stands_until_a_file_changes(self):
        for changes in (False, True):
            _, chat = self.open_state("1.0.0", "running-check-passed")
            if changes:
                self.write("a.py", "")
                chat.shell("touch a.py")
            self.assertEqual(chat.stop(DONE).refeed is not None, changes)

    def test_a_loop_that_waits_for_a_conversation_is_still_claimed(self):
        _, chat = self.open_state("1.0.0", "unclaimed")
        self.assertIn("The task", chat.say("Go").context)
        self.assert_goes_on(chat.stop(), 2)
        self.assertEqual(self.chat(Claude).stop(), {})

    @needs_git
    def test_the_first_releases_loop_in_another_worktree_can_be_cancelled(self):
        self.init_git()
        self.git("worktree", "add", "../other")
        chat = self.chat(Claude, "chat-1")
        chat.cwd = self.root.with_name("other")
        unpack("1.0.0", "states/running/ralph-loop", chat.cwd / ".ralph-loop")
        self.ralph("cancel", re.search(r"other: (\w+)", self.ralph("status").out)[1])
        self.assertEqual(chat.stop(), {})


class Format2(SavedLoopTest):
    def assert_holds(self, found, expected):
        """Compare JSON with an earlier release's, which may lack some keys."""
        if isinstance(expected, dict):
            for key in expected:
                self.assert_holds(found[key], expected[key])
        else:
            self.assertEqual(found, expected)

    def test_each_fixture_opens_whole(self):
        statuses = set()
        for name, expected, _ in self.each_state("1.5.2", "1.6.0"):
            with self.subTest(name):
                (loop,) = json.loads(self.ralph("status", expected["id"], "--json").out)["loops"]
                self.assert_holds(loop, expected)
                statuses.add(loop["status"])
        self.assertEqual(statuses, {*ralph.LIVE, *ralph.ENDED})

    def test_each_unfinished_loop_goes_on_to_its_end(self):
        self.fake_sleep()
        for name, loop, chat in self.each_state("1.5.2", "1.6.0"):
            if name in ("completed", "running-no-promise", "running-tampered"):
                continue
            with self.subTest(name):
                if name == "fresh-sent":
                    chat.say(f"[Ralph loop iteration {loop['iteration']} of 50, loop {loop['id']}]")
                elif name.startswith("fresh") and name != "fresh-joined":
                    chat = self.chat(Claude)
                    chat.say(self.ralph("next").out)
                elif name == "waiting":
                    chat.wake()
                elif loop["status"] != "running":
                    chat.start("--resume --max-iterations 9 --max-tokens 1M --max-duration 1h")
                self.write("plan.md", self.read("plan.md").replace("[ ]", "[x]"))
                chat.spend(100)
                chat.check("make test")
                kept = {key: loop[key] for key in ("id", "commits")}
                self.assert_stops(chat.stop(DONE), "completed", **kept)
                self.assertEqual(self.loops()[0]["tokens"]["input"], loop["tokens"]["input"] + 90)

    def test_the_listing_and_the_protected_files_of_release_1_6_still_judge_the_work(self):
        for name, refused in ((None, ""), ("dates.txt", "check"), ("tests/dates.txt", "protected")):
            _, chat = self.open_state("1.6.0", "running-check-passed")
            if name:
                self.write(name, "changed")
            answer = chat.stop(DONE)
            self.assertRegex(answer.notice, f"{refused}.*{name}" if name else "completed")
        _, chat = self.open_state("1.6.0", "running-tampered")
        self.assertEqual(chat.stop().refeed.held, ["tests/dates.txt"])
        self.write("tests/dates.txt", "2020-01-01\n")
        self.assertEqual(chat.stop().refeed.held, [])

    def test_a_run_of_release_1_6_keeps_its_repeats_and_its_set_aside_tasks(self):
        self.fake_sleep()
        _, chat = self.open_state("1.6.0", "fresh-crashed")
        before, briefing = self.late, self.ralph("next").out
        self.assertAlmostEqual(self.late - before, 60)
        self.assertRegex(briefing, "(?s)Import billing.*next one: Write the manual")
        chat.say(briefing)
        self.assertIn("after 2 repeats", self.ralph("next").err)

    def test_a_loop_with_no_promise_keeps_those_terms(self):
        _, chat = self.open_state("1.6.0", "running-no-promise")
        self.assert_goes_on(chat.stop(DONE), 3)

    def test_what_an_ending_left_open_is_still_open(self):
        _, chat = self.open_state("1.5.2", "running-check-passed")
        self.assert_stops(chat.stop(DONE), "completed")
        for name in ("cancelled", "max_tokens", "interrupted"):
            _, chat = self.open_state("1.5.2", name)
            self.assertEqual(chat.shell("ls").halted, name != "interrupted")
        _, chat = self.open_state("1.5.2", "error")
        chat.say("continue")
        self.assert_loop(status="running")

    def test_a_pass_that_it_holds_counts_only_as_the_last_action(self):
        _, chat = self.open_state("1.5.2", "running-check-passed")
        chat.shell("git commit -a")
        self.assert_turned_back(chat, "other actions")
        chat.check("make test")
        chat.shell("git commit -a")
        self.assert_accepted(chat)
        self.assert_loop(review=[])

    def test_a_list_that_is_now_read_differently_has_lost_nothing_but_a_deletion_counts(self):
        for rest, lost in (("- [ ]* Import billing", False), ("", True)):
            _, chat = self.open_state("1.5.2", "running")
            self.write("plan.md", f"- [x] Parse dates\n- [ ] Write the manual\n{rest}")
            self.assertEqual(bool(chat.stop().refeed.held), lost)

    def test_its_default_promise_and_prompt_are_still_only_defaults(self):
        _, chat = self.open_state("1.5.2", "cancelled")
        self.write("b.md", "- [ ] One")
        chat.start("--resume --tasks b.md --completion-regex SHIPPED")
        self.assert_loop(prompt="Work through the tasks in b.md.", completion_promise=None)


@posix_only
class Format3(SavedLoopTest):
    def promise(self, chat):
        chat.check("make test")
        return chat.stop(DONE)

    def test_each_fixture_opens_whole(self):
        for name, expected, _ in self.each_state("2.0.0"):
            with self.subTest(name):
                (loop,) = json.loads(self.ralph("status", expected["id"], "--json").out)["loops"]
                if name == "fresh-given-up":  # Its last tokens were only in the transcript.
                    del expected["tokens"]
                self.assertEqual({key: loop[key] for key in expected}, expected)

    def test_each_plan_and_spec_goes_on_to_its_end(self):
        self.fake_sleep()
        for name, loop, chat in self.each_state("2.0.0"):
            if not loop["tasks"] or name in ("completed", "spec-changed", "task-lost"):
                continue
            with self.subTest(name):
                if name == "fresh-sent":
                    chat.say(f"[Ralph loop iteration {loop['iteration']} of 50, loop {loop['id']}]")
                elif loop["fresh"] and name != "fresh-joined":
                    chat = self.chat(Claude)
                    chat.say(self.ralph("next").out)
                elif name == "waiting":
                    chat.wake()
                elif loop["status"] != "running":
                    chat.start("--resume --max-tokens 1M")
                for path in self.root.glob("SPEC.tasks.md" if loop["spec"] else "plan.md"):
                    path.write_bytes(path.read_bytes().replace(b"[ ]", b"[x]"))
                if name == "spec-task":
                    self.assertTrue(chat.stop().refeed.is_audit)
                self.assert_stops(self.promise(chat), "completed", id=loop["id"])
                self.assert_loop(commits=loop["commits"])

    def test_executable_crlf_and_linked_files_are_held_only_if_they_have_changed(self):
        _, chat = self.open_state("2.0.0", "protected")
        self.assert_accepted(chat)
        for name in ("tests/run.sh", "tests/windows.txt", "tests/link", "expected.txt"):
            _, chat = self.open_state("2.0.0", "protected")
            self.write("draft", "changed").replace(self.root / name)
            self.assertEqual(self.promise(chat).refeed.held, [name])

    def test_what_was_held_is_held_until_it_is_back(self):
        for state, name, original in (
            ("spec-changed", "SPEC.md", "It parses dates.\nIt imports billing.\n"),
            ("guarded-held", "tests/windows.txt", "one\r\ntwo\r\nthe user's third\r\n"),
        ):
            _, chat = self.open_state("2.0.0", state)
            refeed = chat.stop().refeed
            self.assertEqual(refeed.held, [name])
            copy = self.root / re.search(r"\.git/ralph-loop/\w+\.copy-\w+", refeed)[0]
            self.assertEqual(copy.read_text().split(), original.split())
            self.write(name, original)
            self.assert_stops(self.promise(chat), "completed")
        _, chat = self.open_state("2.0.0", "task-lost")
        chat.edit("dates.txt")
        self.assertEqual(chat.stop().refeed.held, ["Write the manual"])

    def test_an_agent_that_had_to_stop_is_still_halted(self):
        for name in ("halting-cancelled", "halting-budget", "fresh-given-up"):
            _, chat = self.open_state("2.0.0", name)
            self.assertTrue(chat.shell("ls").halted, name)
            chat.say("Something else")
            self.assertEqual(chat.shell("ls"), {})

    def test_the_other_loops_go_on_as_they_would_have(self):
        _, chat = self.open_state("2.0.0", "no-promise")
        self.assert_goes_on(chat.stop(DONE), 3)
        _, chat = self.open_state("2.0.0", "unclaimed")
        self.assertIn("The task", chat.say("Go").context)
        _, chat = self.open_state("2.0.0", "completed")
        chat.shell("./lint")
        self.assert_loop(status="running")
        _, chat = self.open_state("2.0.0", "interrupted")
        self.assertEqual(chat.say("continue").context.task, "Import billing")

    def test_a_saved_loop_goes_on_under_the_new_guard(self):
        _, chat = self.open_state("2.0.0", "guarded-refactor")  # Its first pass was not recorded.
        self.assertIn("tests/dates.txt", self.promise(chat).refeed.refusal)
        self.assert_stops(self.promise(chat), "completed")
        _, chat = self.open_state("2.0.0", "guarded-held")
        self.promise(chat)
        self.assert_stops(self.promise(chat), "blocked")
        _, chat = self.open_state("2.0.0", "guarded-blocked")
        chat.say(re.search("Next: .*(/ralph-loop .*)", self.ralph("status").out)[1])
        self.assert_stops(self.promise(chat), "completed")
