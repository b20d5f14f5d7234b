"""The change summary: commits from the reflog, and files edited."""

import shutil

from ..helpers.players import Claude, Cursor, Gemini
from ..helpers.project import ProjectTest, needs_git, on_each_host


class Summary(ProjectTest):
    @on_each_host
    def test_the_refeed_names_the_last_iterations_files(self, chat):
        chat.start("Task")
        for name in ("a.py", "src/b.py", "a.py"):
            chat.edit(name)
        self.assertIn("iteration: a.py, src/b.py\n", chat.stop().refeed)
        self.assertNotIn("a.py", chat.stop().refeed)
        self.assertIn("2 files edited", chat.command("cancel").refusal)

    def test_a_failed_edit_changed_nothing(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.send("PostToolUseFailure.failed", tool_name="Edit", tool_input={"file_path": "a.py"})
        self.assert_loop(files=[])
        chat, error = self.chat(Gemini), {"error": {"type": "file_not_found"}}
        chat.start("Task")
        tool = {"tool_name": "replace", "tool_input": {"file_path": "a.py"}}
        chat.send("AfterTool.passed", tool_response=error, **tool)
        self.assert_loop(host="gemini", files=[])

    def test_only_reflog_entries_that_made_a_commit_count(self):
        chat = self.chat(Claude)
        chat.start("Task")
        counted = ["commit (amend): A", "cherry-pick: B", "revert: C", "merge x: Merge made by ort"]
        others = ["checkout: moving", "merge x: Fast-forward", "rebase (pick): D", "pull: E"]
        entry = f"{'a' * 40} {'b' * 40} A B <a@example.invalid> 1000000000 +0100\t%s\n"
        self.write(".git/logs/HEAD", "".join(entry % message for message in counted + others))
        chat.stop()
        subjects = ["A", "B", "C", "Merge made by ort"]
        self.assert_loop(commits=4, recent_commits=[f"bbbbbbb {text}" for text in subjects])

    def test_the_summary_and_the_state_stay_small(self):
        chat = self.chat(Claude)
        chat.start("Task --unlimited --stall-limit 0")
        for number in range(210):
            chat.edit(f"file-{number}.py")
        self.assertLess(len(chat.stop().refeed), 1000)
        sizes = [chat.stop() and self.state_file().stat().st_size for _ in range(40)]
        self.assertLess(sizes[-1], sizes[10] + 100)
        self.assertEqual(len(self.loops()[0]["files"]), 200)


@needs_git
class Commits(ProjectTest):
    def setUp(self):
        super().setUp()
        self.git("init", "-b", "main")
        self.claude = self.chat(Claude)

    def test_only_the_loops_commits_count(self):
        self.commit("Before the loop")
        self.claude.start("Task --max-iterations 2")
        self.commit("Add the parser")
        self.git("checkout", "-b", "side")
        self.git("reset", "--hard")
        refeed = self.claude.stop().refeed
        self.assertIn(self.git("log", "-1", "--format=%h %s").strip(), refeed)
        self.assertNotIn("Before", refeed)
        self.commit("Add tests")
        self.assertIn("2 commits", self.claude.stop().notice)
        self.assertIn("Add tests", self.ralph("status", self.loops()[0]["id"]).out)
        self.assertEqual(self.git("status", "--porcelain"), "")

    def test_a_commit_just_before_a_cancel_is_counted(self):
        self.claude.start("Task")
        self.commit("First")
        self.ralph("cancel")
        self.assert_loop(commits=1)

    def test_commits_count_once_as_the_agent_moves_between_worktrees(self):
        self.commit("Before the loop")
        self.claude.start("Task")
        self.claude.cwd = worktree = self.root.parent / "elsewhere"
        self.git("worktree", "add", worktree)
        self.commit("In the worktree", cwd=worktree)
        self.assertIn("In the worktree", self.claude.stop().refeed)
        shown = self.ralph("status", cwd=worktree, CLAUDE_CODE_SESSION_ID=self.claude.conversation)
        self.assertIn("iteration 2", shown.out)
        for folder in (self.root, worktree):
            self.claude.cwd = folder
            self.claude.stop()
        self.assert_loop(commits=1, iteration=4)

    def test_commits_are_counted_after_the_reflog_expires(self):
        self.commit("Before the loop")
        self.claude.start("Task")
        self.git("reflog", "expire", "--expire=now", "--all")
        self.commit("After")
        self.claude.stop()
        self.assert_loop(commits=1)

    def test_cursors_commits_come_from_the_loops_own_root(self):
        chat = self.chat(Cursor)
        chat.start("Task")
        self.commit("Step")
        chat.stop(workspace_roots=[str(self.scratch), str(self.root)])
        self.assert_loop(commits=1)

    def test_an_amended_commit_counts_once(self):
        self.claude.start("Task")
        self.commit("Draft")
        for subject in ("Second", "Third", "Final"):
            self.git("commit", "--allow-empty", "--amend", "-m", subject)
            self.claude.shell("git commit --amend")
        final = self.git("log", "-1", "--format=%h %s").strip()
        self.assert_loop(commits=1, recent_commits=[final])

    def test_there_is_no_count_where_there_is_no_reflog(self):
        self.git("config", "core.logAllRefUpdates", "false")
        for prepare in (lambda: self.write(".git/reftable/x", ""), lambda: self.commit("First")):
            prepare()
            self.claude.start("Task")
            self.assertNotIn("commit", self.ralph("cancel").out)
            shutil.rmtree(self.root / ".git/reftable", ignore_errors=True)

    def test_committing_is_not_idle(self):
        self.claude.start("Task --stall-limit 1")
        for iteration in (2, 3):
            self.commit("Step")
            self.assert_goes_on(self.claude.stop(), iteration)
        self.assert_stops(self.claude.stop(), "stalled")
