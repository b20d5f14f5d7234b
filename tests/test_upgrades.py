"""The two promises to users: what an earlier release offered or saved keeps working."""

import json
import re
import shutil
import time
from unittest import mock

import ralph

from . import wiring
from .players import Claude
from .support import (
    DONE,
    RELEASE,
    SCRIPT,
    STATE,
    TESTS,
    ProjectTest,
    needs_git,
    on_each_host,
    on_first_hosts,
    posix_only,
)

FIRST_SCRIPT = f"print({ralph.BRIEFING_MARK!r})"  # all by which release 1.0.0 is recognised
STATE_1_6 = "state-v2-release-1.6"


class UpgradeTest(ProjectTest):
    def through(self, *scripts):
        """Return a player's `deliver` that runs these scripts in turn, and joins their output."""

        def deliver(host, payload):
            output = {}
            for script in scripts:
                output |= self.output(
                    self.spawn("hook", "--host", host, stdin=payload, script=script)
                )
            return output

        return deliver

    def assert_same_loops(self, expected):
        self.assertEqual(len(self.loops()), len(expected))
        found = [{key: loop[key] for key in old} for loop, old in zip(self.loops(), expected)]
        self.assertEqual(found, expected)

    def each_fixture(self, pattern):
        """Open each project that an earlier release left. Give its name, loop and conversation."""
        folders = sorted(TESTS.glob(f"fixtures/{pattern}"))
        self.assertTrue(folders)
        for folder in folders:
            self.new_project()
            place = self.root / (".ralph-loop" if "v1" in pattern else STATE)
            shutil.copytree(folder / "ralph-loop", place)
            for path in folder.glob("plan.md"):
                shutil.copy(path, self.root)
            for path in folder.glob("project"):
                shutil.copytree(path, self.root, dirs_exist_ok=True)
            (state,) = place.glob("*.json")
            self.later(json.loads(state.read_bytes())["updated_at"] + 1 - time.time())
            chat = self.chat(Claude, "chat-1")
            chat.turn = "turn-1"
            chat.record()
            (loop,) = json.loads((folder / "status.json").read_bytes())["loops"]
            yield folder.name, loop, chat


class SavedState(UpgradeTest):
    def test_the_fixture_of_format_1_opens_whole_and_its_live_loop_goes_on(self):
        shutil.copytree(TESTS / "fixtures/state-v1", self.root / ".ralph-loop")
        expected = json.loads((TESTS / "fixtures/state-v1.status.json").read_text("utf-8"))["loops"]
        self.patch(mock.patch("ralph.QUIET_SECONDS", float("inf")))
        self.assert_same_loops(expected)
        self.assertIn("1 action, 1 commit, edited src/port.py", self.ralph("status").out)
        chat = self.chat(Claude, "chat-1")
        chat.turn = "turn-1"
        refeed = chat.stop(DONE).refeed
        self.assertRegex(refeed, r"(?s)iteration 4 of 9.*Port it.*Keep the API.*Exit code 2")
        self.assertEqual(json.loads(self.state_file().read_bytes())["id"], expected[0]["id"])
        self.assertEqual(len(self.loops()), len(expected))

    def test_the_first_releases_loops_open_and_resume_in_every_status(self):
        statuses = set()
        for name, loop, chat in self.each_fixture("state-v1-statuses/*"):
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
            for _, _, chat in self.each_fixture("state-v1-statuses/running-check-passed"):
                if changes:
                    self.write("a.py", "")
                    chat.shell("touch a.py")
                self.assertEqual(chat.stop(DONE).refeed is not None, changes)

    def test_a_loop_that_waits_for_a_conversation_is_still_claimed(self):
        for _, _, chat in self.each_fixture("state-v1-statuses/unclaimed"):
            self.assertIn("The task", chat.say("Go").context)
            self.assert_goes_on(chat.stop(), 2)
            self.assertEqual(self.chat(Claude).stop(), {})

    @needs_git
    def test_the_first_releases_loop_in_another_worktree_can_be_cancelled(self):
        self.init_git()
        self.git("worktree", "add", "../other")
        chat = Claude(self.root.with_name("other"), self.through(SCRIPT), "chat-1")
        state = TESTS / "fixtures/state-v1-statuses/running/ralph-loop"
        shutil.copytree(state, chat.root / ".ralph-loop")
        self.ralph("cancel", re.search(r"other: (\w+)", self.ralph("status").out)[1])
        self.assertEqual(chat.stop(), {})


class Format2(UpgradeTest):
    def assert_holds(self, found, expected):
        """Compare JSON with an earlier release's, which may lack some keys."""
        if isinstance(expected, dict):
            for key in expected:
                self.assert_holds(found[key], expected[key])
        else:
            self.assertEqual(found, expected)

    def test_each_fixture_opens_whole(self):
        statuses = set()
        for name, expected, _ in self.each_fixture("state-v2*/*"):
            with self.subTest(name):
                (loop,) = json.loads(self.ralph("status", expected["id"], "--json").out)["loops"]
                self.assert_holds(loop, expected)
                statuses.add(loop["status"])
        self.assertEqual(statuses, {*ralph.LIVE, *ralph.ENDED})

    def test_each_unfinished_loop_goes_on_to_its_end(self):
        self.fake_sleep()
        for name, loop, chat in self.each_fixture("state-v2*/*"):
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
        for name, refused in ((None, ""), ("dates.txt", "check"), ("tests/dates.txt", "put back")):
            for _, _, chat in self.each_fixture(f"{STATE_1_6}/running-check-passed"):
                if name:
                    self.write(name, "changed")
                answer = chat.stop(DONE)
                self.assertRegex(answer.notice, f"{refused}.*{name}" if name else "completed")
        for _, _, chat in self.each_fixture(f"{STATE_1_6}/running-tampered"):
            self.assertIn("put back: tests/dates.txt", chat.stop().refeed)
            self.write("tests/dates.txt", "2020-01-01\n")
            self.assertNotIn("put back", chat.stop().refeed)

    def test_a_run_of_release_1_6_keeps_its_repeats_and_its_set_aside_tasks(self):
        self.fake_sleep()
        for _, _, chat in self.each_fixture(f"{STATE_1_6}/fresh-crashed"):
            before, briefing = self.late, self.ralph("next").out
            self.assertAlmostEqual(self.late - before, 60)
            self.assertRegex(briefing, "(?s)Import billing.*next one: Write the manual")
            chat.say(briefing)
            self.assertIn("after 2 repeats", self.ralph("next").err)

    def test_a_loop_with_no_promise_keeps_those_terms(self):
        for _, _, chat in self.each_fixture(f"{STATE_1_6}/running-no-promise"):
            self.assert_goes_on(chat.stop(DONE), 3)

    def test_what_an_ending_left_open_is_still_open(self):
        for _, _, chat in self.each_fixture("state-v2/running-check-passed"):
            self.assert_stops(chat.stop(DONE), "completed")
        for name in ("cancelled", "max_tokens", "interrupted"):
            for _, _, chat in self.each_fixture(f"state-v2/{name}"):
                self.assertEqual(chat.shell("ls").halted, name != "interrupted")
        for _, _, chat in self.each_fixture("state-v2/error"):
            self.assertIn("resumed", chat.say("continue").notice)

    def test_a_pass_that_it_holds_counts_only_as_the_last_action(self):
        for _, _, chat in self.each_fixture("state-v2/running-check-passed"):
            chat.shell("git commit -a")
            self.assert_turned_back(chat, "other actions")
            chat.check("make test")
            chat.shell("git commit -a")
            self.assert_accepted(chat)
            self.assert_loop(review=[])

    def test_a_list_that_is_now_read_differently_has_lost_nothing_but_a_deletion_counts(self):
        for rest, lost in (("- [ ]* Import billing", False), ("", True)):
            for _, _, chat in self.each_fixture("state-v2/running"):
                self.write("plan.md", f"- [x] Parse dates\n- [ ] Write the manual\n{rest}")
                self.assertEqual("put back" in chat.stop().refeed, lost)

    def test_its_default_promise_and_prompt_are_still_only_defaults(self):
        for _, _, chat in self.each_fixture("state-v2/cancelled"):
            self.write("b.md", "- [ ] One")
            chat.start("--resume --tasks b.md --completion-regex SHIPPED")
            self.assert_loop(prompt="Work through the tasks in b.md.", completion_promise=None)

    @posix_only
    @on_each_host
    def test_the_hooks_that_it_installed_still_run_a_loop(self, chat):
        shutil.copytree(TESTS / "fixtures/release-446353f", self.root, dirs_exist_ok=True)
        shutil.copy(SCRIPT, self.root)
        chat.deliver = wiring.installed(self.root)
        chat.start("Task --completion-check test")
        self.assert_goes_on(chat.stop(DONE), 2)
        chat.check("test")
        self.assert_stops(chat.stop(DONE), "completed")

    @posix_only
    def test_install_replaces_its_hooks_with_those_of_this_release(self):
        self.ralph("install", *wiring.SETTINGS)
        expected = [json.loads(self.read(name)) for name in wiring.SETTINGS.values()]
        shutil.copytree(TESTS / "fixtures/release-446353f", self.root, dirs_exist_ok=True)
        self.ralph("install", *wiring.SETTINGS)
        for name, settings in zip(wiring.SETTINGS.values(), expected):
            self.assertEqual(json.loads(self.read(name)), settings)


class InstalledFiles(UpgradeTest):
    @posix_only
    @on_first_hosts
    def test_the_first_releases_hooks_run_a_loop_when_only_the_script_is_replaced(self, chat):
        shutil.copytree(RELEASE, self.root, dirs_exist_ok=True)
        shutil.copy(SCRIPT, self.root)
        chat.deliver = wiring.installed(self.root)
        chat.start("The task --completion-check 'make test'")
        self.assert_goes_on(chat.stop(DONE), 2)
        chat.check("make test")
        self.assert_accepted(chat)

    @posix_only
    def test_the_shell_lines_in_the_first_releases_command_files_still_run(self):
        shutil.copytree(RELEASE, self.root, dirs_exist_ok=True)
        shutil.copy(SCRIPT, self.root)
        self.write(".claude/.ralph-args.txt", "The task --max-iterations 7")
        for name, words in (
            ("ralph-loop", b"started"),
            ("ralph-status", b"iteration 1 of 7"),
            ("ralph-help", b"--max-iterations N"),
            ("cancel-ralph", b"cancelled"),
        ):
            line = re.search("`(python3 .*?)`", self.read(f".claude/commands/{name}.md"))[1]
            self.assertIn(words, wiring.run_command(line, self.root, None).stdout)

    def test_the_first_releases_gemini_commands_are_still_recognised(self):
        for name, words in (("status", "No Ralph loop"), ("help", "Usage"), ("loop", "no prompt")):
            text = (RELEASE / f".gemini/commands/ralph/{name}.toml").read_text("utf-8")
            payload = {"hook_event_name": "BeforeAgent", "cwd": str(self.root)}
            payload["prompt"] = json.loads(re.search("(?m)^prompt = (.*)", text)[1])
            self.assertIn(words, self.hook(payload, "--host", "gemini")["reason"])

    def test_install_says_what_it_upgraded_from_and_leaves_what_a_new_install_would(self):
        self.ralph("install", "claude", "gemini", "cursor")
        expected = self.files()
        self.new_project()
        shutil.copytree(RELEASE, self.root, dirs_exist_ok=True)
        self.write("ralph.py", FIRST_SCRIPT)
        done = self.ralph("install", "claude", "gemini", "cursor")
        self.assertIn(f"Upgraded ralph.py from 1.0.0 to {ralph.__version__}", done.out)
        for name, content in self.files().items():
            read = json.loads if name.endswith(".json") else str
            self.assertEqual(read(content), read(expected.pop(name)), name)
        self.assertEqual(expected, {})


class TwoVersions(UpgradeTest):
    def test_the_newer_copy_takes_a_loop_over_and_keeps_it(self):
        text = SCRIPT.read_text("utf-8").replace(ralph.__version__, "10.0.0")
        newer = self.write("../newer/ralph.py", text)
        chat = Claude(self.root, self.through(SCRIPT))
        chat.start("Task")
        chat.deliver = self.through(newer)
        self.assert_goes_on(chat.stop(), 2)
        chat.deliver = self.through(SCRIPT, newer)
        self.assert_goes_on(chat.stop(), 3)
