"""The two promises to users: what an earlier release offered or saved keeps working."""

import json
import re
import shutil
import time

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

OLD_SCRIPT = RELEASE / "ralph.py"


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

    def old_loops(self):
        return self.output(self.spawn("status", "--json", script=OLD_SCRIPT))["loops"]

    def assert_same_loops(self, expected):
        self.assertEqual(len(self.loops()), len(expected))
        found = [{key: loop[key] for key in old} for loop, old in zip(self.loops(), expected)]
        self.assertEqual(found, expected)


class SavedState(UpgradeTest):
    def test_the_fixture_of_format_1_opens_whole_and_its_live_loop_goes_on(self):
        shutil.copytree(TESTS / "fixtures/state-v1", self.root / ".ralph-loop")
        expected = json.loads((TESTS / "fixtures/state-v1.status.json").read_text("utf-8"))["loops"]
        self.assert_same_loops(expected)
        self.assertIn("1 action, 1 commit, edited src/port.py", self.ralph("status").out)
        chat = self.chat(Claude, "chat-1")
        chat.turn = "turn-1"
        refeed = chat.stop(DONE).refeed
        self.assertRegex(refeed, r"(?s)iteration 4 of 9.*Port it.*Keep the API.*Exit code 2")
        self.assertEqual(json.loads(self.state_file().read_bytes())["id"], expected[0]["id"])
        self.assertEqual(len(self.loops()), len(expected))

    def test_the_first_releases_loops_open_and_resume_in_every_status(self):
        endings = {
            "running": ("", lambda chat: chat.edit("a.py")),
            "waiting": ("", lambda chat: chat.stop("", "Stop.background-subagent-3")),
            "completed": ("", lambda chat: chat.stop(DONE)),
            "max_iterations": ("--max-iterations 1", lambda chat: chat.stop()),
            "max_duration": ("--max-duration 1m", lambda chat: [self.age_state(), chat.stop()]),
            "blocked": ("", lambda chat: chat.stop("<blocked>a key</blocked>")),
            "stalled": ("--stall-limit 1", lambda chat: chat.stop()),
            "error": ("", lambda chat: chat.fail()),
            "interrupted": ("", lambda chat: chat.close()),
            "cancelled": ("", lambda chat: chat.command("cancel")),
        }
        for status, (options, end) in endings.items():
            with self.subTest(status):
                self.new_project()
                chat = Claude(self.root, self.through(OLD_SCRIPT))
                chat.start(f"The task --promise DONE {options}")
                end(chat)
                self.assert_loop(status=status)
                self.assert_same_loops(self.old_loops())
                if status != "completed":
                    chat = self.chat(Claude, chat.conversation)
                    chat.start("--resume --max-iterations 9")
                    self.assert_stops(chat.stop(DONE), "completed", iteration=2)

    def test_a_check_that_passed_under_the_first_release_stands_until_a_file_changes(self):
        for changes in (False, True):
            chat = Claude(self.root, self.through(OLD_SCRIPT))
            chat.start("Task --completion-check test")
            chat.check("test")
            chat.deliver = self.through(SCRIPT)
            if changes:
                self.write("a.py", "")
                chat.shell("touch a.py")
            self.assertEqual(chat.stop(DONE).refeed is not None, changes)

    def age_state(self):
        (path,) = self.root.glob(".ralph-loop/*.json")
        state = json.loads(path.read_bytes())
        self.write(path, {**state, "resumed_at": state["resumed_at"] - 60})

    def test_a_loop_that_waits_for_a_conversation_is_still_claimed(self):
        self.spawn("setup", "The task", script=OLD_SCRIPT).communicate()
        chat = self.chat(Claude)
        self.assertIn("The task", chat.say("Go").context)
        self.assert_goes_on(chat.stop(), 2)
        self.assertEqual(self.chat(Claude).stop(), {})

    @needs_git
    def test_the_first_releases_loop_in_another_worktree_can_be_cancelled(self):
        self.init_git()
        self.git("worktree", "add", "../other")
        chat = Claude(self.root.with_name("other"), self.through(OLD_SCRIPT))
        chat.start("Task")
        self.ralph("cancel", re.search(r"other: (\w+)", self.ralph("status").out)[1])
        self.assertEqual(chat.stop(), {})


class Format2(UpgradeTest):
    def each_fixture(self, pattern="*"):
        """Open each project that release 1.5.2 left, and give its name, loop and conversation."""
        for folder in sorted(TESTS.glob(f"fixtures/state-v2/{pattern}")):
            self.new_project()
            shutil.copytree(folder / "ralph-loop", self.root / STATE)
            shutil.copy(folder / "plan.md", self.root)
            self.later(json.loads(self.state_file().read_bytes())["updated_at"] + 1 - time.time())
            chat = self.chat(Claude, "chat-1")
            chat.turn = "turn-1"
            chat.record()
            (loop,) = json.loads((folder / "status.json").read_bytes())["loops"]
            yield folder.name, loop, chat

    def assert_holds(self, found, expected):
        """Compare JSON with an earlier release's, which may lack some keys."""
        if isinstance(expected, dict):
            for key in expected:
                self.assert_holds(found[key], expected[key])
        else:
            self.assertEqual(found, expected)

    def test_each_fixture_opens_whole(self):
        statuses = set()
        for name, expected, _ in self.each_fixture():
            with self.subTest(name):
                (loop,) = json.loads(self.ralph("status", expected["id"], "--json").out)["loops"]
                self.assert_holds(loop, expected)
                statuses.add(loop["status"])
        self.assertEqual(statuses, {*ralph.LIVE, *ralph.ENDED})

    def test_each_unfinished_loop_goes_on_to_its_end(self):
        self.fake_sleep()
        for name, loop, chat in self.each_fixture():
            if name == "completed":
                continue
            with self.subTest(name):
                if name in ("fresh-ready", "fresh-paused", "fresh-judged", "fresh-failed"):
                    chat = self.chat(Claude)
                    chat.say(self.ralph("next").out)
                elif name == "fresh-sent":
                    chat.say(f"[Ralph loop iteration 2 of 50, loop {loop['id']}]")
                elif name == "waiting":
                    chat.wake()
                elif loop["status"] != "running":
                    chat.start("--resume --max-iterations 9 --max-tokens 1M --max-duration 1h")
                self.write("plan.md", self.read("plan.md").replace("[ ]", "[x]"))
                chat.spend(100)
                chat.check("make test")
                self.assert_stops(chat.stop(DONE), "completed", id=loop["id"], commits=1)
                self.assertEqual(self.loops()[0]["tokens"]["input"], loop["tokens"]["input"] + 90)

    def test_what_an_ending_left_open_is_still_open(self):
        for _, _, chat in self.each_fixture("running-check-passed"):
            self.assert_stops(chat.stop(DONE), "completed")
        for name in ("cancelled", "max_tokens", "interrupted"):
            for _, _, chat in self.each_fixture(name):
                self.assertEqual(chat.shell("ls").halted, name != "interrupted")
        for _, _, chat in self.each_fixture("error"):
            self.assertIn("resumed", chat.say("continue").notice)

    def test_a_pass_that_it_holds_counts_only_as_the_last_action(self):
        for _, _, chat in self.each_fixture("running-check-passed"):
            chat.shell("git commit -a")
            self.assert_turned_back(chat, "other actions")
            chat.check("make test")
            chat.shell("git commit -a")
            self.assert_accepted(chat)
            self.assert_loop(review=[])

    def test_a_list_that_is_now_read_differently_has_lost_nothing_but_a_deletion_counts(self):
        for rest, lost in (("- [ ]* Import billing", False), ("", True)):
            for _, _, chat in self.each_fixture("running"):
                self.write("plan.md", f"- [x] Parse dates\n- [ ] Write the manual\n{rest}")
                self.assertEqual("Put back" in chat.stop().refeed, lost)

    def test_its_default_promise_and_prompt_are_still_only_defaults(self):
        for _, _, chat in self.each_fixture("cancelled"):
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

    def test_install_adds_the_new_events_and_leaves_codexs_approved_hooks_as_they_are(self):
        shutil.copytree(TESTS / "fixtures/release-446353f", self.root, dirs_exist_ok=True)
        old = json.loads(self.read(".codex/hooks.json").replace("python3 -IS", "my-python -IS"))
        old["hooks"]["Stop"].append({"hooks": [{"type": "command", "command": "theirs"}]})
        self.write(".codex/hooks.json", old)
        self.ralph("install", "claude", "codex")
        hooks = json.loads(self.read(".codex/hooks.json"))["hooks"]
        self.assertEqual(hooks.pop("SessionStart")[0]["hooks"], old["hooks"]["Stop"][0]["hooks"])
        self.assertEqual(hooks, old["hooks"])
        hooks = json.loads(self.read(".claude/settings.json"))["hooks"]
        self.assertLessEqual({"SessionStart", "PreToolUse"}, set(hooks))


class InstalledFiles(UpgradeTest):
    @posix_only
    @on_first_hosts
    def test_a_live_loop_goes_on_when_only_the_script_is_replaced(self, chat):
        shutil.copytree(RELEASE, self.root, dirs_exist_ok=True)
        chat.deliver = wiring.installed(self.root)
        chat.start("The task --completion-check 'make test' --max-iterations 4")
        chat.stop()
        chat.edit("a.py")
        shutil.copy(SCRIPT, self.root)
        self.assertRegex(chat.stop(DONE).refeed, "(?s)iteration 3 of 4.*The task.*a.py.*accepted")
        chat.check("make test")
        self.assert_stops(chat.stop(DONE), "completed", iteration=3)
        chat.start("Another")
        self.assertIn("Another", chat.command("status").refusal)
        self.assertIn("cancelled", chat.command("cancel").refusal)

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
        done = self.ralph("install", "claude", "gemini", "cursor")
        self.assertIn(f"Upgraded ralph.py from 1.0.0 to {ralph.__version__}", done.out)
        for name, content in self.files().items():
            read = json.loads if name.endswith(".json") else str
            self.assertEqual(read(content), read(expected.pop(name)), name)
        self.assertEqual(expected, {})


class TwoVersions(UpgradeTest):
    @on_first_hosts
    def test_with_the_first_release_also_wired_the_cap_holds_and_cancel_works(self, chat):
        for scripts in ((OLD_SCRIPT, SCRIPT), (SCRIPT, OLD_SCRIPT)):
            chat.deliver = self.through(*scripts)
            chat.start("Task --max-iterations 2")
            self.assert_goes_on(chat.stop(), 2)
            self.assert_stops(chat.stop(), "max_iterations", iteration=2)
            chat.start("Task")
            self.assertEqual(self.ralph("cancel").code, 0)
            self.assert_stops(chat.stop(), "cancelled")
        self.assertEqual(len(self.loops()), 4)

    def test_the_first_release_cannot_spoil_a_loop_outside_git(self):
        self.leave_git()
        chat = Claude(self.root, self.through(SCRIPT, OLD_SCRIPT))
        chat.start("Task --max-iterations 2")
        self.assert_goes_on(chat.stop(), 2)
        self.assert_stops(chat.stop(), "max_iterations")
        self.assertEqual(len(self.loops()), 1)

    def test_the_newer_copy_takes_a_loop_over_and_keeps_it(self):
        text = SCRIPT.read_text("utf-8").replace(ralph.__version__, "10.0.0")
        newer = self.write("../newer/ralph.py", text)
        for older in (OLD_SCRIPT, SCRIPT):
            chat = Claude(self.root, self.through(older))
            chat.start("Task")
            chat.deliver = self.through(newer)
            self.assert_goes_on(chat.stop(), 2)
            chat.deliver = self.through(older, newer)
            self.assert_goes_on(chat.stop(), 3)
