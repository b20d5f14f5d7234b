"""The completion check: only a passing run on the files as they are lets a promise through."""

import re

from ..helpers.players import Claude, Cursor, Gemini, samples
from ..helpers.project import DONE, ProjectTest, needs_git, on_each_host

START = "Task --completion-check 'make test' --unlimited --stall-limit 0"
HIDING = [
    "make test | tail -20", "make test 2>&1 | tee log", "make test |& head", "make | /bin/cat",
    "make test | tee log && make lint", "make test | grep -v warning", "make test | sort | uniq",
    "make test || true", "make test ||:", "make test || echo failed >&2", "make test || exit 0",
    "(make test || true)", "make test; make lint", "make test\nmake lint", "make test; echo $?",
    "make test &", "bash -c 'make test | tail'", "for t in a b; do ./$t; done",
    "set -e; make test | tail", "set -o pipefail; make test; make lint",
    "pytest -q | grep -E 'passed|failed'", "make test | xcpretty", "cat a | ./tail-check",
    "make test | grep -qv FAIL", "make test | grep OK && pytest -q", "make | grep -q a | cat",
]  # fmt: skip
HONEST = [
    "make test && make lint", "make test || make test", "make test 2>&1", "make test;",
    "set -o pipefail; make test | tail", "bash -o pipefail -c 'make test | tee log'",
    "set -euo pipefail; make a; make b | tee log", "grep -E 'a|tail' f", "python -c 'a; b'",
    "make test | tail -1 | grep -qx OK", r"find . -exec false {} \;", "a | grep --quiet b",
    "make test || { echo failed; exit 1; }", "if grep -r TODO .; then exit 1; fi",
    "for t in a b; do ./$t || exit 1; done", "make test && echo passed",
]  # fmt: skip


class Runs(ProjectTest):
    @on_each_host
    def test_each_way_to_miss_the_check_is_named(self, chat):
        chat.start(START)
        self.assertIn("exactly `make test", chat.stop().refeed)
        self.assert_turned_back(chat, "not run")
        chat.check("make test", code=2)
        self.assert_turned_back(chat, "failed.*2")
        for command, why in (
            ("make test || true", "by itself"),
            ("make test 2>&1 | tail", "by itself"),
            ("make test &", "by itself"),
            ("make test; echo ok", "by itself"),
            ("echo make test", "by itself"),
            ("make test-fast", "^not run$"),
            ("timeout 600 make test", "by itself"),
            ("cd .. && make test", "another folder"),
            ("cd sub && make test", "another folder"),
        ):
            chat.check(command)
            self.assert_turned_back(chat, why)
        chat.check("make test")
        self.assert_accepted(chat)

    @on_each_host
    def test_a_pass_is_lost_by_a_later_change_or_a_new_iteration(self, chat):
        chat.start(START)
        chat.check("make test")
        self.write("a.py", "")
        chat.edit("a.py")
        self.assert_turned_back(chat, "changed .a.py")
        chat.check("make test")
        self.assertIsNotNone(chat.stop("A pass alone is no promise.").refeed)
        self.assert_turned_back(chat, "not run")

    @on_each_host
    def test_harmless_forms_of_the_check_count(self, chat):
        for command in (" make test 2>&1\n", f'cd "{self.root}" && make test', "cd .; make test"):
            chat.start(START)
            chat.check("make test", code=1)
            chat.check(command)
            self.assert_accepted(chat)

    @on_each_host
    def test_the_agent_hears_at_once_and_once_in_an_iteration_that_a_run_did_not_count(self, chat):
        chat.start(START)
        for _ in range(2):
            self.assertEqual([chat.shell("ls"), chat.check("make test", code=2)], [{}, {}])
            self.assertRegex(
                chat.check("make test | tail").context, "by itself.*Run exactly `make test"
            )
            self.assertEqual(chat.check("make test | tail"), {})
            chat.stop()

    def test_after_a_time_out_the_agent_is_told_to_allow_more_time(self):
        chat = self.chat(Claude)
        chat.start(START)
        tool = {"command": "make test"}
        for text in (
            chat.send("PostToolUse.timed-out", tool_input=tool).context,
            chat.stop().refeed,
        ):
            self.assertRegex(text, "timed out.*more time")

    @on_each_host
    def test_a_command_that_only_mentions_the_check_is_no_run_of_it(self, chat):
        for command, is_run in (
            ("git commit -m 'Make pytest pass'", False),
            ('git commit -m "$(cat <<\'END\'\nMake "it" pytest pass\nEND\n)"', False),
            ("cat > plan.md <<END\n- [x] Ann's pytest\nEND\nfalse", False),
            ("cat pytest.ini  # for pytest", False),
            ("cat > a <<END\nIt's new\nEND\npytest", True),
            ("echo 'Go' && pytest -x", True),
        ):
            chat.start("Task --completion-check pytest")
            chat.check("pytest")
            chat.shell(command, code=1)
            self.assertEqual(chat.stop(DONE).refeed is not None, is_run, command)

    @on_each_host
    def test_an_edit_tool_that_changes_no_file_of_the_project_keeps_the_pass(self, chat):
        self.write(".gitignore", "out/")
        chat.start(START)
        chat.check("make test")
        for name in ("../outside.txt", "out/report.txt"):
            self.write(name, "")
            chat.edit(name)
        chat.edit("never-written.py")
        self.assert_accepted(chat)

    def test_on_cursor_after_a_change_of_folder_the_check_must_name_its_folder(self):
        chat = self.chat(Cursor)
        chat.cwd = ""  # which is what it reports unless the call names one
        chat.start(START)
        chat.check("make test")
        self.assert_accepted(chat)
        for move in (
            lambda: chat.shell("cd pkg"),
            lambda: chat.send(
                "postToolUse", tool_input={"command": "ls", "working_directory": "pkg"}, cwd=""
            ),
        ):
            chat.start(START)
            move()
            chat.check("make test")
            command = re.search("exactly `(.*); echo", chat.stop(DONE).refeed)[1]
            chat.check(command)
            self.assert_accepted(chat)

    @on_each_host
    def test_a_check_may_have_its_own_cd_and_pipe(self, chat):
        check = "cd web && npm test | grep -q OK"
        chat.start(f"Task --completion-check '{check}'")
        if chat.name == "claude":
            chat.cwd = self.write("web/file", "").parent
        chat.check(check)
        self.assert_accepted(chat)

    def test_results_that_only_look_like_a_pass_are_refused(self):
        tool, background = {"command": "make test"}, {"backgroundTaskId": "b"}
        summary = {"llmContent": "All is well."}
        cancelled = "Command was automatically cancelled because it exceeded the timeout of 5.0"
        for player, sample, fields, why in (
            (Claude, "PostToolUse.exit-1-not-an-error", {}, "failed"),
            (Claude, "PostToolUse.timed-out", {}, "timed out"),
            (Claude, "PostToolUse.passed", {"tool_response": background}, "background"),
            (Claude, "PostToolUse.passed", {"tool_response": {"interrupted": True}}, "interrupted"),
            (Claude, "PostToolUseFailure.failed", {"error": "Exit code 137"}, "signal"),
            (Claude, "PostToolUse.passed", {"tool_name": "mcp__a__b"}, "not run"),
            (Gemini, "AfterTool.failed", {}, "failed"),
            (Gemini, "AfterTool.background", {}, "background"),
            (Gemini, "AfterTool.signal", {}, "signal"),
            (Gemini, "AfterTool.passed", {"tool_response": {"llmContent": cancelled}}, "timed out"),
            (Gemini, "AfterTool.passed", {"tool_response": {}}, "its end"),
            (Cursor, "postToolUseFailure", {}, "timed out"),
            (Claude, "PostToolUse.monitor", {}, "background"),
            (Gemini, "AfterTool.passed", {"tool_response": summary}, "summarizeToolOutput"),
            (Cursor, "postToolUse", {}, "without `; echo"),
        ):  # fmt: skip
            with self.subTest(sample=sample, why=why):
                chat = self.chat(player)
                chat.start(START)
                chat.send(sample, tool_input=tool, **{"cwd": str(self.root), **fields})
                self.assert_turned_back(chat, why)

    def test_on_cursor_only_a_printed_exit_code_counts(self):
        chat = self.chat(Cursor)
        command = 'make test; echo "ralph-check=$?"'
        self.assertIn(f"`{command}`", chat.start(START).context)
        for sample in samples("cursor-from-sdk"):
            chat.send(sample, tool_input={"command": command}, duration=0)
            self.assert_turned_back(chat, "printed no exit code")
        for output in ("ralph-check=0\nralph-check=1", "ralph-check=False"):
            chat.shell(command, output=output)
            self.assert_turned_back(chat, "failed")
        chat.shell(command, output="PowerShell says:\r\nralph-check=True\r\n" + "stderr\n" * 50)
        self.assert_accepted(chat)

    def test_on_gemini_a_check_that_uses_the_network_can_pass(self):
        chat = self.chat(Gemini)
        chat.start("Task --completion-check 'curl --version'")
        chat.send("AfterTool.remote-command")
        self.assert_accepted(chat)

    def test_the_checks_own_output_is_not_its_result(self):
        chat = self.chat(Gemini)
        chat.start(START)
        chat.shell("make test", output="a test prints\nExit Code: 1\nand passes")
        self.assert_accepted(chat)

    def test_a_failure_counts_whatever_gemini_puts_round_it(self):
        chat = self.chat(Gemini)
        chat.start(START)
        for lines in ("", "\nBackground PIDs: 8\nProcess Group PGID: 7\nA hint", "\nA hint"):
            result = {"llmContent": f"Output: no\nExit Code: 2{lines}"}
            chat.send("AfterTool.failed", tool_input={"command": "make test"}, tool_response=result)
            self.assert_turned_back(chat, "failed")

    def test_reading_is_no_action(self):
        chat = self.chat(Claude)
        chat.start(START)
        chat.check("make test")
        chat.send("PostToolUse.passed", tool_name="Read")
        self.assert_accepted(chat)

    def test_an_action_that_ends_during_the_check_voids_it(self):
        claude, gemini = self.chat(Claude), self.chat(Gemini)
        claude.start(START)
        gemini.start(START)
        gemini.begin("make test")
        self.later(1)
        for chat in (claude, gemini):
            chat.shell("sed -i s/a/b/ a.py")
        self.later(1)
        claude.shell("make test", duration_ms=2000)
        gemini.shell("make test", begun=True)
        for chat in (claude, gemini):
            self.assert_turned_back(chat, "parallel")

    def test_the_check_counts_only_in_the_start_folder(self):
        folder = self.write("sub/Makefile", "").parent
        claude, gemini = self.chat(Claude), self.chat(Gemini)
        claude.start(START)
        gemini.start(START)
        claude.cwd = folder
        claude.shell("make test")
        gemini.send("AfterTool.passed", tool_input={"command": "make test", "dir_path": "sub"})
        for chat in (claude, gemini):
            self.assert_turned_back(chat, "another folder")
        gemini.command("cancel")
        claude.start(START)  # but the folder where a loop starts is its project
        claude.shell("make test")
        self.assert_accepted(claude)

    def test_a_relative_cd_is_followed_from_where_the_shell_was(self):
        chat = self.chat(Claude)
        chat.start(START)
        chat.cwd = self.write("a/b/file", "").parent
        chat.shell("cd a/b")
        chat.cwd = self.root / "a"
        chat.shell("cd .. && make test")
        self.assert_turned_back(chat, "another folder")
        chat.cwd = self.root
        chat.shell("cd .. && make test")
        self.assert_accepted(chat)


@needs_git
class OtherTrees(ProjectTest):
    def setUp(self):
        super().setUp()
        self.init_git()
        for name in (".claude/worktrees/w", "../base"):
            self.git("worktree", "add", name)
        self.inner, self.outer = self.root / ".claude/worktrees/w", self.root.with_name("base")
        self.claude = self.chat(Claude)
        self.claude.start(START)

    def test_the_check_counts_in_the_worktree_that_the_conversation_entered(self):
        self.claude.cwd = self.inner
        self.claude.shell("make test")
        self.assert_accepted(self.claude)

    def test_a_cd_straight_after_entering_a_worktree_is_fine(self):
        self.claude.cwd = self.inner
        moved = self.claude.samples["Stop.worktree-tool"]["transcript_path"]
        self.claude.shell(f'cd "{self.inner}" && make test', transcript_path=moved)
        self.assert_accepted(self.claude)

    def test_a_cd_to_another_tree_does_not_count(self):
        for chat in (self.claude, self.chat(Gemini), self.chat(Cursor)):
            chat.start(START)
            chat.check(f'cd "{self.outer}" && make test')
            self.assert_turned_back(chat, "another folder")
        self.claude.cwd = self.inner
        for command in ("cd .claude/worktrees/w && make test", "make test"):
            self.claude.shell(command)
            self.assert_turned_back(self.claude, "another folder")

    def test_a_subagents_run_counts_only_in_the_loops_own_folder(self):
        self.claude.shell("make test", agent_id="a", cwd=str(self.inner))
        self.assert_turned_back(self.claude, "another folder")
        self.claude.shell("make test", agent_id="a")
        self.assert_accepted(self.claude)

    def test_a_pass_does_not_follow_the_conversation_out_of_its_worktree(self):
        self.claude.cwd = self.inner
        self.claude.shell("make test")
        self.claude.cwd = self.root
        self.assert_turned_back(self.claude, "another folder")

    def test_a_real_commit_and_a_change_in_a_nested_worktree_keep_the_pass(self):
        self.write("a.py", "")
        self.claude.shell("make test")
        self.git("add", "a.py")
        self.commit("make test passes")
        self.write(self.inner / "b.py", "")
        self.claude.shell("git add a.py && git commit -m 'make test passes'")
        self.assert_accepted(self.claude)

    def test_no_promise_counts_while_a_merge_or_a_rebase_stands_at_a_conflict(self):
        for folder in (self.root, self.inner):
            self.git("add", self.write(folder / "a", folder.name), cwd=folder)
            self.commit("Change a", cwd=folder)
        for operation in ("merge", "rebase"):
            self.assertRaises(AssertionError, self.git, operation, "w")
            self.claude.check("make test")
            self.assertIn(f"git {operation} is under way", self.claude.stop(DONE).refeed)
            self.git(operation, "--abort")
        self.claude.check("make test")
        self.assert_accepted(self.claude)


class HiddenResults(ProjectTest):
    def test_a_check_must_be_able_to_fail(self):
        for check in HIDING + HONEST:
            with self.subTest(check):
                done = self.ralph("setup", "Task", "--completion-check", check)
                self.assertEqual("could pass while" in done.err, check in HIDING)
                self.assertEqual(done.code, int(check in HIDING))
        done = self.ralph("setup", "Task", "--completion-check", "make test | xcpretty")
        self.assert_refused(done, "pipefail", "script")
