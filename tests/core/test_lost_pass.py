"""What happens to a pass when the files change after it, by whatever route."""

import os
import subprocess
import sys
import time
from unittest import mock

from ..helpers.players import Claude
from ..helpers.project import DONE, SCRIPT, STATE, ProjectTest, on_each_host, posix_only

START = "Task --completion-check 'make test' --unlimited --stall-limit 0"


class AfterOtherActions(ProjectTest):
    def test_a_listing_of_settled_files_is_not_saved_again_and_still_shows_a_change(self):
        self.patch(mock.patch("ralph.CLOCK_TICK_NS", -(10**9)))
        self.write("a.py", "old")
        chat = self.chat(Claude)
        chat.start(START)
        (listing,) = (self.root / STATE).glob("*.listing-*")
        saved = listing.read_bytes()
        chat.check("make test")
        self.assertEqual(listing.read_bytes(), saved)
        self.write("a.py", "changed")
        self.assertIn("a.py", chat.stop(DONE).refeed)
        chat.check("make test")
        chat.stop(DONE)
        self.assert_loop(status="completed")

    @on_each_host
    def test_a_pass_is_kept_through_actions_that_change_no_file_of_the_project(self, chat):
        os.environ["RALPH_LOG_FILE"] = "ralph.log"
        self.write(".gitignore", "dev.log\n")
        os.utime(self.write("dated-tomorrow", ""), (time.time() + 86400,) * 2)
        chat.start(START)
        self.write("src/a.py", "made just before the check")
        chat.check("make test")
        for name in (".git/index", ".ralph-loop/a.md", "ralph.log", "dev.log", "node_modules/a"):
            self.write(name, "")
        self.write("src/a.py", "made just before the check")  # as a formatter would
        self.write(".bashrc", "").unlink()  # as a sandbox would
        (self.root / "src/.git").mkdir()
        chat.shell("git add -A && git commit -m x")
        chat.shell("git status", code=1)
        self.assert_accepted(chat)

    @on_each_host
    def test_bookkeeping_keeps_the_pass_even_through_an_edit_tool(self, chat):
        self.write("docs/plan.md", "- [ ] One")
        chat.start(f"{START} --tasks docs/plan.md")
        chat.check("make test")
        for name in ("docs/plan.md", "progress.txt", "docs/PROGRESS.md", "claude-progress.txt"):
            self.write(name, "- [x] One")
            chat.edit(name)
        self.assert_accepted(chat)

    @on_each_host
    def test_a_change_by_any_route_loses_the_pass_and_is_named(self, chat):
        chat.start(START)
        for change, named in (
            (lambda: self.write("src/a.py", "new"), "src/a.py"),
            (lambda: self.write("src/progress.md", ""), "src/progress.md"),
            (lambda: (self.root / "src/a.py").unlink(), "src/a.py"),
            (lambda: os.utime(self.write("src/a.py", "new"), (1, 1)), "src/a.py"),
        ):
            self.write("src/a.py", "old")
            chat.check("make test")
            change()
            chat.shell("./do-something")
            self.assertRegex(chat.stop(DONE).refeed, f"(?s)changed .{named}.*as your last action")

    def test_a_monitor_can_change_a_file(self):
        chat = self.chat(Claude)
        chat.start(START)
        chat.check("make test")
        self.write("src.txt", "broken")
        chat.send("PostToolUse.monitor", duration_ms=0)
        self.assert_turned_back(chat, "src.txt")

    def test_an_action_that_began_during_the_check_voids_it(self):
        chat = self.chat(Claude)
        chat.start(START)
        chat.check("make test")
        chat.shell("sed -i s/a/b/ a.py; sleep 9", duration_ms=9000)
        self.assert_turned_back(chat, "parallel")

    def test_a_running_subagent_defers_completion_until_the_check_passes_again(self):
        chat = self.chat(Claude)
        chat.start(START)
        chat.check("make test")
        self.assert_stops(chat.stop(DONE, "Stop.background-subagent-3"), "waiting")
        self.assertIn("still at work", chat.wake().context)
        self.assert_turned_back(chat, "not run")


class CheckLast(ProjectTest):
    def setUp(self):
        super().setUp()
        self.claude = self.chat(Claude)

    @on_each_host
    def test_a_background_job_that_changes_a_tracked_file_is_caught(self, chat):
        self.track("a.py")
        chat.start(START)
        chat.check("make test")
        self.write("a.py", "The bug is back.")
        self.assert_turned_back(chat, "changed .a.py")
        chat.check("make test")
        self.assert_accepted(chat)

    def test_an_untracked_file_counts_unless_it_is_a_log(self):
        self.claude.start(START)
        for names, counts in ((["new.py"], True), (["server.log", "web/nohup.out"], False)):
            self.claude.check("make test")
            for name in names:
                self.write(name, "A job goes on writing.")
            self.assertEqual(bool(self.claude.stop(DONE).refeed), counts)
        self.assert_loop(files=["new.py"])

    def test_a_file_that_keeps_changing_spoils_every_pass_and_the_remedy_is_given(self):
        self.track("server.log")
        self.claude.start(START)
        for number in range(3):
            self.claude.check("make test")
            self.write("server.log", str(number))
            self.assertRegex(self.claude.stop(DONE).refeed, "(?s)server.log.*have git ignore")

    def test_the_agent_is_told_of_a_spoiled_pass_even_if_it_did_not_promise(self):
        self.track("a.py")
        self.claude.start(START)
        self.claude.check("make test")
        self.write("a.py", "The bug is back.")
        self.assertIn("a.py", self.claude.stop().refeed)

    def test_with_a_damaged_index_any_file_may_be_tracked(self):
        self.write(".git/index", "damaged")
        self.claude.start(START)
        self.claude.check("make test")
        self.write("a.py", "")
        self.assert_turned_back(self.claude, "a.py")

    @posix_only
    def test_a_scripts_own_output_is_bookkeeping_even_once_it_is_committed(self):
        self.track("setup.txt", "night.txt")

        def run(stream, name, *args):
            with (self.root / name).open("ab") as log:
                streams = {"stdout": subprocess.PIPE, stream: log}
                return subprocess.run([sys.executable, SCRIPT, *args], cwd=self.root, **streams)

        run("stdout", "setup.txt", "setup", "--fresh", "Task", "--completion-check", "make test")
        self.write("a.py", "The user's.")
        self.claude.say(run("stderr", "night.txt", "next").stdout.decode())
        self.claude.check("make test")
        for name in ("setup.txt", "night.txt"):
            self.write(name, "The host goes on printing.")
        self.claude.stop(DONE)
        self.assert_loop(status="completed", files=[])


class WithoutAListing(ProjectTest):
    def test_past_the_limit_the_check_counts_only_as_the_last_action(self):
        for limit, words in (("MAX_FILES", "has over"), ("LOOK_SECONDS", "takes over")):
            chat = self.chat(Claude)
            with mock.patch(f"ralph.{limit}", -1):
                self.assertRegex(chat.start(START).notice, f"{words}.*stopped looking")
            with mock.patch("ralph.Look.walk") as walk:
                chat.check("make test")
                chat.shell("git status")
                self.assert_turned_back(chat, "other actions")
                chat.check("make test")
                self.assert_accepted(chat)
            walk.assert_not_called()
            self.assertIn("stopped looking", self.ralph("status").out)
            self.assert_loop(changes=None, review=[])

    def test_a_project_that_outgrows_the_limit_is_reported_and_a_resume_looks_again(self):
        chat = self.chat(Claude)
        chat.start(START)
        with mock.patch("ralph.MAX_FILES", -1):
            self.assertIn("stopped looking", chat.stop().notice)
        self.assertNotIn("stopped looking", chat.start("--resume").notice)

    @on_each_host
    def test_a_listing_that_is_lost_stale_or_half_written_costs_one_pass(self, chat):
        self.track("a.py")
        chat.start(START)
        (path,) = self.root.glob(f"{STATE}/*.listing-*")
        for spoil in (
            lambda stale: path.unlink(),
            path.write_bytes,
            lambda stale: path.write_bytes(path.read_bytes()[:-20]),
        ):
            self.write("a.py", "broken")
            chat.stop()
            stale = path.read_bytes()
            self.write("a.py", "fixed")
            chat.check("make test")
            self.write("a.py", "broken")
            spoil(stale)
            self.assert_turned_back(chat, "listing")
        chat.check("make test")
        self.assert_accepted(chat)
