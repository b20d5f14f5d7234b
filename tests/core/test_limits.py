"""What ends a loop besides its promise and its cap: a stall, the time, a need or an error."""

from unittest import mock

from ..helpers.players import Claude, Gemini
from ..helpers.project import ProjectTest, needs_git, on_each_host

START = "Task --completion-check 'make test' --unlimited"


class Endings(ProjectTest):
    @on_each_host
    def test_idle_iterations_in_a_row_stall(self, chat):
        chat.start("Task --stall-limit 2 --unlimited")
        chat.stop()
        chat.edit("a.py")
        chat.stop()
        self.assert_goes_on(chat.stop(), 4)
        self.assert_stops(chat.stop(), "stalled", iteration=4)

    @on_each_host
    def test_polling_with_the_same_words_is_healthy(self, chat):
        chat.start("Task --stall-limit 1 --unlimited")
        for iteration in range(2, 9):
            chat.shell("gh run view", code=1)
            self.assert_goes_on(chat.stop("Still waiting for CI."), iteration)

    def test_an_mcp_call_is_an_action(self):
        chat = self.chat(Claude)
        chat.start("Task --stall-limit 1")
        chat.send("PostToolUse.passed", tool_name="mcp__ci__poll")
        self.assert_goes_on(chat.stop(), 2)

    @on_each_host
    def test_the_time_limit_ends_the_loop_between_iterations(self, chat):
        chat.start("Task --max-duration 90m")
        self.later(89 * 60)
        self.assert_goes_on(chat.stop(), 2)
        self.later(60)
        self.assert_stops(chat.stop(), "max_duration")

    @on_each_host
    def test_blocked_keeps_the_reason(self, chat):
        chat.start("Task")
        self.assert_stops(chat.stop("<blocked>I need `API_KEY`.</blocked>"), "blocked")
        self.assertIn("I need `API_KEY`.", self.ralph("status").out)

    def test_a_need_is_shown_although_a_limit_ends_the_loop(self):
        chat = self.chat(Claude)
        chat.start("Task --max-iterations 1")
        answer = chat.stop("<blocked>a key</blocked>")
        self.assert_stops(answer, "max_iterations")
        for text in (answer.notice, self.ralph("status").out):
            self.assertRegex(
                text, r"(?s)needs\syou: a key.*--resume YOUR ANSWER --max-iterations 2"
            )

    @on_each_host
    def test_a_host_error_ends_the_loop(self, chat):
        chat.start("Task")
        self.assert_stops(chat.fail(), "error")

    def test_gemini_may_work_in_silence(self):
        chat = self.chat(Gemini)
        chat.start("Task")
        for iteration in (2, 3, 4):
            chat.edit("a.py")
            self.assert_goes_on(chat.stop(""), iteration)


class NoProgress(ProjectTest):
    def rerun(self, chat, message="I will try again."):
        chat.check("make test", code=2)
        return chat.stop(message)

    @on_each_host
    def test_rerunning_a_hopeless_check_is_said_to_the_agent_and_then_stalls(self, chat):
        chat.start(START)
        self.assertNotIn("no progress", self.rerun(chat).refeed)
        for _ in range(3):
            self.assertRegex(self.rerun(chat).refeed, "no progress.*<blocked>.*<waiting>")
        self.assert_stops(self.rerun(chat), "stalled", iteration=5)

    def test_a_stall_names_its_task_and_notes_are_no_progress(self):
        chat = self.chat(Claude)
        self.write("plan.md", "- [ ] Import billing")
        chat.start("--tasks plan.md --stall-limit 3")
        for number in range(3):
            self.write("progress.txt", str(number))
            chat.edit("progress.txt")
            answer = chat.stop()
            self.assertEqual("set it aside" in (answer.refeed or ""), number == 1)
        self.assert_stops(answer, "stalled")
        self.assertRegex(self.loops()[0]["reason"], "no progress.*Import billing")

    @needs_git
    def test_each_kind_of_progress_starts_the_count_again(self):
        self.init_git()
        self.write("plan.md", "- [ ] One\n- [ ] Two")
        chat = self.chat(Claude)
        chat.start(f"{START} --tasks plan.md --stall-limit 1")
        for work, message in (
            (lambda: self.write("a.py", ""), ""),
            (lambda: [self.write("a.py", "new"), chat.check("make test")], ""),
            (lambda: chat.edit("../elsewhere.txt"), ""),
            (lambda: self.commit("Step"), ""),
            (lambda: self.write("plan.md", "- [x] One\n- [ ] Two"), ""),
            (lambda: chat.send("PostToolUse.passed", tool_name="mcp__db__write"), ""),
            (lambda: None, "<waiting>the deployment</waiting>"),
        ):
            work()
            self.assertIsNotNone(self.rerun(chat, message).refeed)
        self.write("a.py", "new")
        self.assert_stops(self.rerun(chat), "stalled")

    def test_it_never_applies_where_ralph_cannot_look(self):
        chat = self.chat(Claude)
        with mock.patch("ralph.MAX_FILES", -1):
            chat.start(f"{START} --stall-limit 1")
        self.assert_goes_on(self.rerun(chat), 2)
