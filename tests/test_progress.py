"""Iterations whose actions change nothing."""

from unittest import mock

from .players import Claude
from .support import ProjectTest, needs_git, on_each_host

START = "Task --completion-check 'make test' --unlimited"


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
        self.assertRegex(answer.notice, "stalled: .*no progress.*Import billing")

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
