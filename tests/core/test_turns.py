"""Whose turn it is: which prompts and events belong to a loop, and which end it."""

import json

from ..helpers.players import PLAYERS, Claude, Cursor, Gemini, samples
from ..helpers.project import DONE, ProjectTest, on_each_host

AUTOMATIC = [
    '<agent-message from="a">Found it</agent-message>',
    "<cross-session-message>Hello</cross-session-message>",
    'Another Claude session sent a message:\n<teammate-message id="t">Done</teammate-message>',
    '<channel source="ci">Build failed</channel>',
    "Your claude.ai usage is available again. Go on.",
    "You can continue now. Continue the task you were working on.",
    "Check the CI run",  # which the last turn's end listed as scheduled
]
PERSONAL = [
    "<div> is misplaced",
    "What is a <channel> tag?",
    "Check the CI run and the logs",
    "Why does it say [Ralph loop iteration 2 of 50] here?",
]


class Prompts(ProjectTest):
    def status_after(self, prompt, **fields):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.stop("<waiting>CI</waiting>", "Stop.cron")
        chat.new_turn(prompt)
        chat.send("UserPromptSubmit.queued", prompt=prompt, **fields)
        chat.stop()
        status = self.loops()[0]["status"]
        self.ralph("cancel")
        return status

    def test_only_a_persons_prompt_interrupts(self):
        for prompt in AUTOMATIC + PERSONAL:
            expected = "running" if prompt in AUTOMATIC else "interrupted"
            self.assertEqual(self.status_after(prompt), expected, prompt)

    def test_the_hosts_source_field_comes_first(self):
        self.assertEqual(self.status_after("Anything", source="poll_event"), "running")
        self.assertEqual(self.status_after(AUTOMATIC[0], source="sdk"), "interrupted")

    def test_another_gemini_hooks_text_before_the_refeed_does_not_interrupt(self):
        chat = self.chat(Gemini)
        chat.start("Task")
        chat.send("tools-clear-BeforeAgent-2", prompt=f"Run the linter.\n{chat.stop().refeed}")
        self.assert_goes_on(chat.stop(), 3)

    @on_each_host
    def test_a_person_who_pastes_a_briefing_interrupts(self, chat):
        for form in ("Stop! Why do you keep getting this?\n\n{}", "{}\n\nWhat is that?"):
            chat.start("Task")
            chat.say(form.format(chat.stop().refeed))
            self.assert_stops(chat.stop(), "interrupted")

    def test_esc_interrupts_at_once_and_a_later_wake_up_changes_nothing(self):
        chat = self.chat(Claude)
        for sample in ("Interrupt.esc", "Interrupt.permission-denied"):
            chat.start("Task")
            chat.send(sample)
            chat.wake()
            self.assert_stops(chat.stop(), "interrupted", iteration=1)
            chat.say("continue")
            self.assert_goes_on(chat.stop(), 3)


class Errors(ProjectTest):
    def test_an_api_error_is_the_cause_even_if_the_conversations_end_comes_first(self):
        content = [{"type": "text", "text": "API Error: 529"}]
        entry = {"type": "assistant", "isApiErrorMessage": True, "message": {"content": content}}
        path = self.write("t.jsonl", json.dumps(entry) + '\n{"type": "cost-state"}\n')
        for end, cause in (
            (lambda chat: chat.close(transcript_path=str(path)), "529"),
            (lambda chat: [chat.close(), chat.fail()], "500"),
        ):
            chat = self.chat(Claude)
            chat.start("Task")
            end(chat)
            self.assertRegex(self.ralph("status").out, f"error: .*API Error: {cause}")

    def test_a_subagents_api_error_ends_nothing_and_the_budget_still_holds(self):
        chat = self.chat(Claude)
        chat.start("Task --max-tokens 1k")
        self.assertEqual(chat.stop("API Error: 404", "StopFailure.rate-limit", agent_id="a"), {})
        self.assert_loop(status="running", iteration=1)
        chat.spend(1000)
        self.assertTrue(chat.shell("ls").halted)


class Claims(ProjectTest):
    @on_each_host
    def test_a_turn_that_belonged_to_another_loop_cannot_complete_a_new_one(self, chat):
        chat.start("Task A --promise DONE")
        self.ralph("cancel")
        self.ralph("setup", "Task B", "--promise", "DONE", "--max-iterations", "1")
        answer = chat.stop(DONE)
        self.assert_goes_on(answer, 1)
        self.assertIn("Task B", answer.refeed)
        self.assert_stops(chat.stop(DONE), "completed", prompt="Task B")

    @on_each_host
    def test_a_loop_that_is_claimed_after_its_time_limit_sets_nothing_going(self, chat):
        for claim in (chat.stop, lambda: chat.say("Hello")):
            chat.start("Task A")
            self.ralph("cancel")
            self.ralph("setup", "Task B", "--max-duration", "1m")
            self.later(1800)
            answer = claim()
            self.assertEqual(answer.context, "")
            self.assert_stops(answer, "max_duration", prompt="Task B")
            self.assertEqual(chat.shell("ls"), {})

    def test_a_terminals_loop_goes_only_to_a_conversation_in_above_or_below_its_folder(self):
        self.write("a/deep/file", "")
        self.write("b/file", "")
        for folder, claims in (("b", False), ("a", True), (".", True), ("a/deep", True)):
            self.ralph("setup", "Delete the old migrations", cwd=self.root / "a")
            chat = self.chat(Claude)
            chat.cwd = self.root / folder
            self.assertEqual("migrations" in chat.say("Hello").context, claims, folder)

    def test_loops_that_wait_in_sibling_folders_leave_each_other_alone(self):
        for name in "ab":
            self.ralph("setup", f"Task {name}", cwd=self.write(f"{name}/file", "").parent)
        for name in "ab":
            chat = self.chat(Claude)
            chat.cwd = self.root / name
            self.assertIn(f"Task {name}", chat.say("Go").context)


class OtherHosts(ProjectTest):
    def test_claudes_hooks_refuse_a_loop_for_codex_and_copilot_and_judge_nothing(self):
        copilot = samples("copilot")
        for marker, name in (({"turn_id": "t"}, "Codex"), ({"timestamp": "now"}, "Copilot")):

            def send(sample, **fields):
                payload = {**copilot[sample], "cwd": str(self.root), **fields}
                del payload["timestamp"]
                return self.hook(payload | marker, "--host", "claude")

            for prompt in ("/ralph-loop Task", "$ralph:ralph-loop Task"):
                reply = send("UserPromptSubmit", prompt=prompt)
                self.assertEqual(list(reply), ["decision", "reason"])
                self.assertIn(name, reply["reason"])
            self.ralph("setup", "Task")
            self.assertEqual([send(sample) for sample in copilot], [{}] * len(copilot))
            self.assert_loop(host=None, iteration=1)


class NewerPrompts(ProjectTest):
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

    def test_a_hook_that_names_no_host_is_claudes(self):
        for player in PLAYERS:
            self.new_project()
            player(self.root, lambda host, payload: self.hook(payload)).start("Task")
            self.assertEqual(
                [loop["host"] for loop in self.loops()], ["claude"] * (player is Claude)
            )

    def test_closing_the_conversation_interrupts_the_loop(self):
        for player in PLAYERS:
            chat = self.chat(player)
            chat.start("Task")
            chat.close()
            self.assert_loop(status="interrupted", host=chat.name)
