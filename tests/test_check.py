"""The completion check: only a clean, last, passing run of the command lets a promise through."""

from .players import Claude, Cursor, Gemini
from .support import DONE, ProjectTest, needs_git, on_each_host

START = "Task --completion-check 'make test' --unlimited --stall-limit 0"


class Check(ProjectTest):
    def assert_turned_back(self, chat, why):
        self.assertRegex(chat.stop(DONE).refeed or "", f"not accepted: the check .*{why}")

    def assert_accepted(self, chat):
        self.assert_stops(chat.stop(DONE), "completed")

    @on_each_host
    def test_each_way_to_miss_the_check_is_named(self, chat):
        chat.start(START)
        self.assertIn("exactly `make test`", chat.stop().refeed)
        self.assert_turned_back(chat, "not run")
        chat.shell("make test", code=2)
        self.assert_turned_back(chat, "failed.*2")
        for command, why in (
            ("make test || true", r"\|\| true"),
            ("make test 2>&1 | tail", "pipe"),
            ("make test &", "background"),
            ("make test; echo ok", "not run exactly"),
            ("echo make test", "not run exactly"),
            ("make test-fast", "not run exactly"),
            ("cd .. && make test", "another folder"),
            ("cd sub && make test", "another folder"),
        ):
            chat.shell(command)
            self.assert_turned_back(chat, why)
        chat.shell("make test")
        self.assert_accepted(chat)

    @on_each_host
    def test_a_pass_is_lost_by_a_later_change_or_a_new_iteration(self, chat):
        chat.start(START)
        for action in (lambda: chat.edit("a.py"), lambda: chat.shell("rm a.py", code=1)):
            chat.shell("make test")
            action()
            self.assert_turned_back(chat, "followed by another action")
        chat.shell("make test")
        self.assertIsNotNone(chat.stop("A pass alone is no promise.").refeed)
        self.assert_turned_back(chat, "not run")

    @on_each_host
    def test_harmless_forms_of_the_check_count(self, chat):
        for command in (" make test 2>&1\n", f'cd "{self.root}" && make test', "cd .; make test"):
            chat.start(START)
            chat.shell("make test", code=1)
            chat.shell(command)
            self.assert_accepted(chat)

    @on_each_host
    def test_a_check_may_have_its_own_cd_and_pipe(self, chat):
        check = "cd web && npm test | tee log"
        chat.start(f"Task --completion-check '{check}'")
        if chat.name == "claude":
            chat.cwd = self.write("web/file", "").parent
        chat.shell(check)
        self.assert_accepted(chat)

    def test_results_that_only_look_like_a_pass_are_refused(self):
        tool, background = {"command": "make test"}, {"backgroundTaskId": "b"}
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
            (Cursor, "postToolUse", {"tool_output": "{}"}, "no exit code"),
        ):  # fmt: skip
            with self.subTest(sample=sample, why=why):
                chat = self.chat(player)
                chat.start(START)
                chat.send(sample, tool_input=tool, **{"cwd": str(self.root), **fields})
                self.assert_turned_back(chat, why)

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
        chat.shell("make test")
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

    @needs_git
    def test_the_check_counts_in_the_worktree_that_the_conversation_entered(self):
        self.git("init")
        self.commit("First")
        self.git("worktree", "add", ".claude/worktrees/w")
        chat = self.chat(Claude)
        chat.start(START)
        chat.cwd = self.root / ".claude/worktrees/w"
        chat.shell("make test")
        self.assert_accepted(chat)
