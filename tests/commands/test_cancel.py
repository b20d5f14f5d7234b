"""`cancel`, and stopping an agent in mid-turn."""

from ..helpers.players import Claude, Codex, Gemini
from ..helpers.project import ProjectTest, on_each_host, on_hosts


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
        self.assertTrue(chat.shell("false", code=1).context.orders_stop)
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

    @on_each_host
    def test_an_agent_that_goes_on_is_halted_ten_minutes_after_it_was_told(self, chat):
        chat.start("Task --max-duration 1h")
        self.later(2 * 3600)
        chat.shell("ls")
        self.later(590)
        self.assertEqual(chat.shell("ls"), {})
        self.later(10)
        for _ in range(2):
            self.assertTrue(chat.shell("ls").context.orders_stop)
        self.assert_loop(status="max_duration")

    @on_hosts(Claude, Codex)
    def test_a_plain_stop_in_mid_turn_cancels_and_a_sentence_does_not(self, chat):
        for text, status in (
            ("stop", "cancelled"),
            ("Please stop!", "cancelled"),
            ("Stop using X", "running"),
        ):
            chat.start("Task")
            chat.say(text, queued=True)
            self.assertEqual(bool(chat.shell("ls").context), status == "cancelled")
            self.assert_loop(status=status)


class Cancel(ProjectTest):
    @on_each_host
    def test_a_conversation_cancels_its_own_loop_only(self, chat):
        other = self.chat(Claude)
        other.start("Other")
        chat.start("Mine")
        chat.stop()
        self.assertIn("iteration 2", chat.command("cancel").refusal)
        self.assertEqual(chat.stop(), {})
        chat.command("cancel")
        self.assertEqual(self.ralph("cancel", CLAUDE_CODE_SESSION_ID="third").code, 0)
        self.assertEqual([loop["status"] for loop in self.loops()], ["running", "cancelled"])
        self.ralph("cancel", CLAUDE_CODE_SESSION_ID=other.conversation)
        self.assertEqual(other.stop(), {})

    def test_a_terminal_must_choose_among_several(self):
        for prompt in "abc":
            self.chat(Claude).start(prompt)
        ids = [loop["id"] for loop in self.loops()]
        self.assert_refused(self.ralph("cancel"), "--all", *ids)
        self.assert_refused(self.ralph("cancel", "nope"), "nope", *ids)
        self.assertIn(ids[0], self.ralph("cancel", ids[0]).out)
        self.assertEqual([loop["id"] for loop in self.loops()], [*ids[1:], ids[0]])
        self.ralph("cancel", "--all")
        self.assertEqual({loop["status"] for loop in self.loops()}, {"cancelled"})
        self.assertEqual(self.ralph("cancel", ids[0]).code, 0)

    @on_each_host
    def test_a_loop_stays_cancelled_after_an_error_or_an_interruption(self, chat):
        for end in (chat.fail, lambda: chat.say("A question")):
            for cancel in (chat.command, self.ralph):
                chat.start("Task")
                end()
                cancel("cancel")
                chat.say("continue")
                self.assert_stops(chat.stop(), "cancelled")
        chat.start("--resume")
        self.assert_loop(status="running")
