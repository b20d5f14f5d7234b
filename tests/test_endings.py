"""What ends a loop besides its promise and its cap: a stall, the time, a need or an error."""

from .players import Claude, Gemini
from .support import ProjectTest, on_each_host


class Guards(ProjectTest):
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
            self.assertRegex(text, "(?s)needs you: a key.*--resume YOUR ANSWER --max-iterations 2")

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
