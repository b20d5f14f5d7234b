"""Halting and steering a loop, and what happens when the agent needs someone."""

import re
import shutil

from . import wiring
from .players import Claude, Gemini
from .support import DONE, SCRIPT, ProjectTest, on_each_cli, on_each_host, on_hosts, posix_only


class Halting(ProjectTest):
    @on_hosts(Claude, Gemini)
    def test_cancel_halts_each_tool_call_until_a_persons_prompt(self, chat):
        chat.start("Task")
        self.ralph("cancel")
        self.assertIn("cancelled", chat.edit("a.py")["stopReason"])
        self.assertTrue(chat.shell("ls").halted)
        self.assertEqual(self.chat(type(chat)).shell("ls"), {})
        chat.say("Something else")
        self.assertEqual(chat.shell("ls"), {})

    @on_each_host
    def test_the_agent_is_also_told_to_stop_and_a_new_loop_lifts_that(self, chat):
        chat.start("Task")
        self.ralph("cancel")
        self.assertIn("no more tool calls", chat.shell("false", code=1).context)
        self.ralph("setup", "Another")
        chat.stop()
        self.assertEqual(chat.shell("ls"), {})

    def test_a_subagent_is_halted_and_a_wake_up_lifts_nothing(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.stop("", "Stop.background-subagent-3")
        self.ralph("cancel")
        self.assertTrue(chat.shell("ls", agent_id="a").halted)
        chat.wake()
        self.assertTrue(chat.shell("ls").halted)

    def test_cancelling_an_interrupted_loop_leaves_the_newer_prompts_turn_alone(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.say("Something else")
        self.ralph("cancel")
        self.assertEqual(chat.shell("ls"), {})

    def test_every_agent_is_halted_when_many_loops_are_cancelled(self):
        chats = [self.chat(Claude) for _ in range(25)]
        for chat in chats:
            chat.start("Task")
        self.ralph("cancel", "--all")
        self.assertEqual([chat.shell("ls").halted for chat in chats], [True] * 25)

    @on_each_host
    def test_after_turn_lets_the_turn_finish_and_records_it(self, chat):
        chat.start("Task")
        self.assertIn("when this turn ends", self.ralph("cancel", "--after-turn").out)
        self.assertEqual(chat.edit("a.py"), {})
        self.assert_stops(chat.stop("My last words."), "cancelled", files=["a.py"])
        self.assertIn("My last words.", self.ralph("status").out)

    @on_each_host
    def test_the_agent_is_told_once_to_wrap_up_when_the_time_limit_passes(self, chat):
        chat.start("Task --max-duration 1h")
        self.assertEqual(chat.shell("ls"), {})
        self.later(3600)
        self.assertIn("Commit the work", chat.shell("ls").context)
        self.assertEqual(chat.shell("git commit"), {})
        self.assert_stops(chat.stop(), "max_duration")


class Steering(ProjectTest):
    @on_each_host
    def test_a_terminal_raises_the_cap_and_adds_an_instruction_in_place(self, chat):
        chat.start("Task --max-iterations 1")
        done = self.ralph("setup", "--resume", "Keep the API", "--max-iterations", "3")
        self.assertIn("was changed", done.out)
        self.assert_loop(status="running", iteration=1, host=chat.name)
        self.assertRegex(chat.stop().refeed, "(?s)iteration 2 of 3.*Task.*Keep the API")

    def test_an_instruction_is_not_lost_to_a_promise_that_was_made_without_it(self):
        chat = self.chat(Claude)
        chat.start("Task --promise DONE")
        self.ralph("setup", "--resume", "Also write the docs")
        self.assertRegex(chat.stop(DONE).refeed, "(?s)write the docs.*changed the task")
        self.assert_stops(chat.stop(DONE), "completed")

    def test_a_pass_of_the_old_check_is_no_pass_of_a_new_one(self):
        chat = self.chat(Claude)
        chat.start("Task --completion-check true")
        chat.check("true")
        self.ralph("setup", "--resume", "--completion-check", "make test")
        self.assertIn("not run", chat.stop(DONE).refeed)

    def test_an_id_is_needed_unless_there_is_just_one_loop_to_mean(self):
        for prompt in "ab":
            self.chat(Claude).start(prompt)
        second, first = (loop["id"] for loop in self.loops())
        self.assert_refused(self.ralph("setup", "--resume", "More"), first, second)
        self.assert_refused(self.ralph("setup", "--resume", "0123abcd"), "no loop 0123abcd")
        self.assert_refused(self.ralph("setup", "--resume", first), "Give an instruction")
        self.ralph("cancel", second)
        self.ralph("setup", "--resume", first, "--max-iterations", "7")
        self.assert_loop(id=first, prompt="a", max_iterations=7)
        self.assertIn(f"{second} resumed", self.ralph("setup", "--resume").out)

    @posix_only
    def test_the_commands_in_the_notice_and_in_status_work_for_a_plugins_copy(self):
        script = self.write("../a plugin's $folder/ralph.py", "")
        shutil.copy(SCRIPT, script)
        chat = Claude(
            self.root, lambda _, data: self.output(self.spawn("hook", stdin=data, script=script))
        )

        def follow(pattern, text):
            return wiring.run_command(re.search(pattern, text)[1], self.root, None).stdout.decode()

        status = follow("Watch: (.*)", chat.start("Task").notice)
        follow("to steer it: (.*)", status)
        self.assertIn("from the user: TEXT", chat.stop().refeed)
        follow("to stop it: (.*)", status)
        self.assert_loop(status="cancelled")


class NobodyIsWatching(ProjectTest):
    @on_each_host
    def test_every_briefing_says_so_and_teaches_blocked(self, chat):
        for text in (chat.start("Task").context, chat.stop().refeed, self.ralph("setup", "a").out):
            self.assertRegex(text, "Nobody is watching.*<blocked>")

    @on_each_cli
    def test_questions_are_turned_back_until_the_third_in_an_iteration(self, chat):
        self.assertEqual(chat.ask(), {})
        chat.start("Task")
        chat.ask()
        chat.stop()
        for _ in range(2):
            self.assertIn("<blocked>", chat.ask().denial)
        self.assertIsNone(chat.ask().denial)
        self.assertRegex(self.ralph("status").out, "blocked: .*Which one?")
        self.assertEqual(chat.ask(), {})

    @on_each_cli
    def test_a_dialog_shows_in_status_and_is_never_answered(self, chat):
        self.assertEqual(chat.dialog(), {})
        chat.start("Task")
        self.assertEqual(chat.dialog(), {"terminalSequence": "\a"} if chat.name == "claude" else {})
        self.later(2 * 3600)
        self.assertRegex(self.ralph("status").out, "waiting: a dialog .* 2h: .*touch a")
        chat.shell("touch a")
        self.assert_loop(status="running", reason=None)

    def test_a_dialog_outlasts_a_reminder_and_a_subagents_work(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.dialog()
        chat.send("Notification.permission")
        chat.shell("ls", agent_id="a")
        self.assertIn("Bash touch a", self.ralph("status").out)
        chat.stop()
        chat.send("Notification.other.dialog")
        self.assertIn("needs your choice", self.ralph("status").out)

    def test_the_terminal_rings_when_a_loop_ends(self):
        chat = self.chat(Claude)
        chat.start("Task --promise DONE")
        self.assertNotIn("terminalSequence", chat.stop())
        self.assertEqual(chat.stop(DONE)["terminalSequence"], "\a")
