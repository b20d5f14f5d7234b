"""Work that follows a loop's completion."""

from ..helpers.players import Codex, Gemini
from ..helpers.project import DONE, ProjectTest, on_each_host

START = "Task --completion-check 'make test' --unlimited --stall-limit 0"


class AfterCompletion(ProjectTest):
    @on_each_host
    def test_work_after_completion_reopens_the_loop_unless_a_prompt_came_first(self, chat):
        chat.start(START)
        chat.check("make test")
        self.assert_accepted(chat)
        chat.edit("a.py")
        self.assert_loop(status="running", iteration=1)
        self.assert_turned_back(chat, "not run")
        chat.check("make test")
        self.assert_accepted(chat)
        chat.say("Thanks. Now something else.")
        chat.edit("a.py")
        self.assert_stops(chat.stop(), "completed")

    def test_on_gemini_another_hooks_prompt_does_not_hide_work_after_completion(self):
        chat = self.chat(Gemini)
        chat.start(START)
        chat.check("make test")
        self.assert_accepted(chat)
        chat.send("tools-clear-BeforeAgent-2", prompt="Fix the lint errors first.")
        chat.edit("a.py")
        self.assert_turned_back(chat, "not run")

    def test_on_gemini_a_promise_from_before_that_work_does_not_count(self):
        chat = self.chat(Gemini)
        chat.start(START)
        chat.check("make test")
        self.assert_accepted(chat)
        chat.stop(DONE)
        chat.check("make test")
        self.assertTrue(chat.stop("There is more to do.").refeed)

    def test_on_codex_a_goal_after_status_and_cancel_is_not_halted(self):
        chat = self.chat(Codex)
        chat.start(START)
        chat.command("status")
        chat.command("cancel")
        chat.new_turn("A goal, which fires no prompt hook")
        self.assertEqual(chat.shell("ls"), {})

    def test_a_later_turn_leaves_the_completed_loop_as_it_ended(self):
        for player, begin in ((Codex, Codex.new_turn), (Gemini, Gemini.say)):
            chat = self.chat(player)
            chat.start(START)
            chat.spend(100)
            chat.check("make test")
            self.assert_accepted(chat)
            before = self.loops()[0]
            begin(chat, "A goal, which on Codex fires no prompt hook")
            chat.spend(100)
            chat.edit("a.py")
            chat.stop()
            self.assertEqual(self.loops()[0], before)
