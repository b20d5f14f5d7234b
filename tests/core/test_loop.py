"""A loop from start to end."""

import json
import os

from ..helpers.players import Claude, Gemini
from ..helpers.project import DONE, ProjectTest, on_each_host

PROMPT = 'Fix "it" it\'s `id` $(id) \\n {prompt} %s\n\n---\n  iteration: 5\t日本語 🙂'


class Turns(ProjectTest):
    @on_each_host
    def test_the_prompt_comes_back_until_the_promise(self, chat):
        chat.start(f"{PROMPT} --promise DONE")
        for iteration in (2, 3):
            answer = chat.stop()
            self.assert_goes_on(answer, iteration)
            for part in (f"\n{PROMPT}\n", DONE, "falsely"):
                self.assertIn(part, answer.refeed)
        self.assert_stops(chat.stop(DONE), "completed", iteration=3, host=chat.name)
        self.assertEqual(chat.stop(), {})

    @on_each_host
    def test_the_cap_is_exact_and_a_last_promise_counts(self, chat):
        for last, status in (("No.", "max_iterations"), (DONE, "completed")):
            chat.start("Task --max-iterations 2 --promise DONE")
            self.assert_goes_on(chat.stop(), 2)
            self.assert_stops(chat.stop(last), status, iteration=2)

    @on_each_host
    def test_with_no_loop_nothing_is_said_or_written(self, chat):
        before = self.files()
        chat.say("Hello")
        self.assertEqual([chat.shell("ls"), chat.edit("a"), chat.stop(DONE)], [{}, {}, {}])
        self.assertEqual(self.files(), before)

    def test_the_user_sees_each_iteration_and_a_summary(self):
        for chat in (self.chat(Claude), self.chat(Gemini)):
            self.assertIn("2 iterations", chat.start("Task --max-iterations 2").notice)
            self.assertEqual(chat.stop().notice, "Ralph: iteration 2 of 2")
            self.later(90)
            chat.shell("ls")
            summary = chat.stop().notice
            self.assertRegex(
                summary, r"(?s)cap.*2 of 2, 1m, 0 commits.*--resume --max-iterations 4"
            )

    def test_gemini_gets_a_cleared_context(self):
        chat = self.chat(Gemini)
        chat.start("Task")
        self.assertIs(chat.stop()["hookSpecificOutput"]["clearContext"], True)

    def test_stop_hook_alone_is_enough_and_never_stalls(self):
        self.ralph("setup", "Task", "--promise", "DONE")
        for _ in range(8):
            self.assertEqual(self.hook({"last_assistant_message": "No."})["decision"], "block")
        self.hook({"last_assistant_message": DONE})
        self.assert_loop(status="completed", iteration=9)

    def test_the_log_gets_a_line_for_each_start_iteration_and_end(self):
        os.environ["RALPH_LOG_FILE"] = "logs/ralph.jsonl"
        chat = self.chat(Claude)
        chat.start("Task --promise DONE")
        chat.stop()
        chat.stop(DONE)
        entries = [json.loads(line) for line in self.read("logs/ralph.jsonl").splitlines()]
        expected = [("loop_started", 1), ("iteration_continue", 2), ("loop_ended", 2)]
        self.assertEqual([(entry["event"], entry["iteration"]) for entry in entries], expected)
        self.assertIn("completed", entries[-1]["summary"])
