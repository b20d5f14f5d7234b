"""A loop from start to end, and whose loop it is."""

import json
import os
import time
from unittest import mock

from .players import PLAYERS, Claude, Cursor, Gemini
from .support import DONE, STATE, ProjectTest, on_each_host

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


class Ghosts(ProjectTest):
    @on_each_host
    def test_a_new_prompt_ends_the_loop_and_says_how_to_resume(self, chat):
        chat.start("Task")
        chat.stop()
        answer = chat.say("Something else")
        self.assertIsNone(answer.refusal)
        self.assertIn("--resume", answer.notice)
        self.assert_stops(chat.stop(), "interrupted", iteration=2)

    @on_each_host
    def test_a_newer_prompt_that_no_hook_saw_ends_the_loop(self, chat):
        chat.start("Task --promise DONE")
        chat.stop()
        chat.new_turn("Something else")
        self.assert_stops(chat.stop(DONE), "interrupted")

    @on_each_host
    def test_ralphs_own_commands_are_not_newer_prompts(self, chat):
        chat.start("Task")
        chat.stop()
        self.assertIn("iteration 2 of", chat.command("status").refusal)
        self.assertIn("Usage", chat.command("help").refusal)
        self.assertIn("Did you mean", chat.start("Other --max-iter 2").refusal)
        self.assert_loop(status="running", iteration=2)
        chat.command("status")
        self.assert_goes_on(chat.stop(), 3)

    def test_queued_text_and_wake_ups_do_not_interrupt(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.say("Also update the docs", queued=True)
        self.assert_goes_on(chat.stop(), 2)
        chat.wake()
        self.assert_goes_on(chat.stop(), 3)

    def test_cursors_follow_up_does_not_interrupt(self):
        chat = self.chat(Cursor)
        chat.start("Task")
        self.assertTrue(chat.send("beforeSubmitPrompt", prompt=chat.stop().refeed)["continue"])
        self.assert_goes_on(chat.stop(), 3)

    def test_cursors_stop_button_interrupts_the_loop(self):
        chat = self.chat(Cursor)
        chat.start("Task --promise DONE")
        self.assert_stops(chat.stop(DONE, status="aborted"), "interrupted")

    def test_a_hook_that_names_no_host_tells_it_from_the_payload(self):
        for player in PLAYERS:
            chat = player(self.root, lambda host, payload: self.hook(payload))
            chat.start("Task")
            self.assert_goes_on(chat.stop(), 2)
            self.assert_loop(host=chat.name)

    def test_closing_the_conversation_interrupts_the_loop(self):
        for player in PLAYERS:
            chat = self.chat(player)
            chat.start("Task")
            chat.close()
            self.assert_loop(status="interrupted", host=chat.name)


class CursorRace(ProjectTest):
    def setUp(self):
        super().setUp()
        self.cursor = self.chat(Cursor)
        self.cursor.start("Task --promise DONE")
        self.patch(mock.patch("ralph.MESSAGE_SECONDS", 0.05))

    def test_stop_waits_for_a_late_message(self):
        late = self.cursor.payload("afterAgentResponse", text=DONE)
        arrive = mock.Mock(side_effect=lambda _: self.output(self.spawn("hook", stdin=late)))
        with (
            mock.patch("ralph.time", wraps=time, sleep=arrive),
            mock.patch("ralph.MESSAGE_SECONDS", 60),
        ):
            self.assert_stops(self.cursor.stop(None), "completed", iteration=1)
        arrive.assert_called_once()

    def test_a_message_that_never_comes_does_not_end_the_loop(self):
        self.assert_goes_on(self.cursor.stop(None), 2)

    def test_only_this_turns_last_message_counts(self):
        self.cursor.send("afterAgentResponse", text=DONE, generation_id="earlier")
        self.assert_goes_on(self.cursor.stop(None), 2)
        self.cursor.send("afterAgentResponse", text=DONE)
        self.cursor.edit("a.py")
        self.assert_goes_on(self.cursor.stop(None), 3)

    def test_a_message_is_judged_for_one_turn_only(self):
        self.cursor.start("Task --completion-check test")
        self.assertIn("not accepted", self.cursor.stop(DONE).refeed)
        self.assertNotIn("not accepted", self.cursor.stop(None).refeed)

    def test_claudes_hooks_ignore_cursors_payload(self):
        self.assertEqual(self.hook(self.cursor.payload("stop"), "--host", "claude"), {})
        self.assert_loop(iteration=1)


class Conversations(ProjectTest):
    @on_each_host
    def test_other_conversations_are_left_alone(self, chat):
        chat.start("Task")
        before = self.files()
        for other in map(self.chat, PLAYERS):
            other.say("Hello")
            self.assertEqual(other.stop(), {})
        self.assertEqual(self.files(), before)

    @on_each_host
    def test_a_second_loop_ends_the_first(self, chat):
        chat.start("First")
        self.assertIn("interrupted", chat.start("Second").notice)
        found = [(loop["prompt"], loop["status"]) for loop in self.loops()]
        self.assertEqual(found, [("Second", "running"), ("First", "interrupted")])

    @on_each_host
    def test_a_terminals_loop_goes_to_the_next_prompt(self, chat):
        self.ralph("setup", "The task")
        chat.command("status")
        self.assert_loop(status="running", host=None)
        answer = chat.say("Go")
        self.assertIn("terminal", answer.notice)
        self.assertIn("The task", answer.context)
        self.assertEqual(self.chat(Claude).stop(), {})
        self.assert_goes_on(chat.stop(), 2)

    def test_a_terminals_loop_goes_to_the_next_turn_that_ends(self):
        self.ralph("setup", "The task")
        answer = self.chat(Claude).stop()
        self.assert_goes_on(answer, 2)
        self.assertIn("terminal", answer.notice)

    @on_each_host
    def test_an_unclaimed_loop_expires_after_an_hour(self, chat):
        self.ralph("setup", "The task")
        self.later(3601)
        self.assert_stops(chat.stop(), "interrupted")

    def test_an_expired_loop_is_logged_once_whatever_saves_it(self):
        os.environ["RALPH_LOG_FILE"] = "log"
        for args in ([], ["setup", "Another"], ["setup", "--resume"], ["cancel"]):
            self.new_project()
            self.ralph("setup", "The task")
            self.later(3601)
            for _ in range(2):
                self.ralph(*args) if args else self.assertEqual(self.chat(Claude).stop(), {})
            ended = [line for line in self.read("log").splitlines() if "took it up" in line]
            self.assertEqual([json.loads(line)["status"] for line in ended], ["interrupted"], args)

    @on_each_host
    def test_setup_in_the_agents_shell_belongs_to_that_agent(self, chat):
        name = {"claude": "CLAUDE_CODE_SESSION_ID", "cursor": "CURSOR_CONVERSATION_ID"}
        name["codex"] = "CODEX_SESSION_ID"
        self.ralph("setup", "Task", **{name.get(chat.name, "GEMINI_CLI"): chat.conversation})
        self.assertEqual(self.chat(Claude).stop(), {})
        chat.shell("python ralph.py setup Task")
        self.assertEqual(self.chat(type(chat)).stop(), {})
        self.assert_goes_on(chat.stop(), 2)

    def test_the_agents_cd_does_not_lose_the_loop(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.cwd = self.write("vendor/lib/.git/HEAD", "").parents[1]
        self.assert_goes_on(chat.stop(), 2)
        chat.cwd, os.environ["CLAUDE_PROJECT_DIR"] = self.scratch, str(self.root)
        self.assert_goes_on(chat.stop(), 3)

    def test_a_loop_is_found_among_cursors_workspace_roots(self):
        chat = self.chat(Cursor)
        chat.start("Task")
        for iteration, roots in enumerate(([str(self.scratch), str(self.root)], []), 2):
            chat.send("afterAgentResponse", workspace_roots=roots)
            self.assert_goes_on(chat.stop(None, workspace_roots=roots), iteration)

    def test_a_terminals_loop_is_claimed_in_any_of_cursors_workspace_roots(self):
        self.ralph("setup", "The task")
        roots = [str(self.write("../other/.git/HEAD", "").parents[1]), str(self.root)]
        self.assertIn(
            "The task",
            self.chat(Cursor)
            .send("beforeSubmitPrompt", prompt="Go", workspace_roots=roots)
            .context,
        )

    def test_ids_never_steer_a_path(self):
        for conversation in ("../../x", "a/b\\c:\0", "x" * 5000, "\ud800"):
            chat = self.chat(Claude, conversation)
            chat.start("Task")
            self.assert_goes_on(chat.stop(), 2)
        self.assertEqual(len(list(self.scratch.rglob("*.json"))), 4)
        self.assertEqual(len(list(self.root.glob(f"{STATE}/*.json"))), 4)

    def test_the_latest_twenty_ended_loops_are_kept(self):
        self.chat(Claude).start("Still running")
        for number in range(23):
            self.later(1)
            chat = self.chat(Claude)
            chat.start(f"{number} --max-iterations 1")
            chat.stop()
        expected = ["Still running", *map(str, range(22, 2, -1))]
        self.assertEqual([loop["prompt"] for loop in self.loops()], expected)
