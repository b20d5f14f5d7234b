"""What ends or pauses a loop that nobody watches, and how it is resumed."""

from .players import Claude, Gemini
from .support import DONE, ProjectTest, on_each_host

WAITING = "<waiting>the build</waiting>"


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


class Waiting(ProjectTest):
    def setUp(self):
        super().setUp()
        self.claude = self.chat(Claude)

    def test_a_server_does_not_pause_the_loop(self):
        self.claude.start("Task")
        self.assertIn(
            "Never wait for a server", self.claude.stop("On.", "Stop.background-1").refeed
        )

    def test_waiting_for_nothing_is_explained(self):
        self.claude.start("Task")
        teammate = [{"type": "teammate", "status": "running"}]
        for tasks in ([], teammate):
            refeed = self.claude.stop(WAITING, background_tasks=tasks).refeed
            self.assertRegex(refeed, "did nothing.*`sleep`")

    def test_a_workflow_and_a_scheduled_wake_up_are_waited_for(self):
        self.claude.start("Task")
        self.assert_stops(self.claude.stop("Started.", "Stop.workflow"), "waiting")
        self.claude.wake()
        self.assert_stops(self.claude.stop(WAITING, "Stop.cron", background_tasks=[]), "waiting")
        self.claude.say("Check the CI run")
        self.assert_loop(status="running", iteration=3)

    def test_the_wake_up_is_the_next_iteration(self):
        for message, sample in ((WAITING, "Stop.background-1"), ("", "Stop.background-subagent-3")):
            self.claude.start("The task --max-iterations 3")
            for iteration in (1, 2):
                self.assert_stops(self.claude.stop(message, sample), "waiting", iteration=iteration)
                self.claude.edit("by-a-subagent.py")
                self.assertIn("The task", self.claude.wake().context)
                self.assert_loop(status="running", iteration=iteration + 1)
            self.assert_stops(self.claude.stop(message, sample), "max_iterations", iteration=3)

    def test_a_wake_up_after_the_time_limit_ends_the_loop(self):
        self.claude.start("Task --max-duration 1h")
        self.claude.stop(WAITING, "Stop.background-1")
        self.later(3600)
        self.claude.wake()
        self.assert_stops(self.claude.stop(), "max_duration", iteration=1)

    def test_a_users_prompt_is_no_wake_up(self):
        self.claude.start("Task")
        self.claude.stop(WAITING, "Stop.background-1")
        self.claude.say("Something else")
        self.assert_stops(self.claude.stop(), "interrupted")

    def test_a_loop_that_ends_keeps_the_prompt_that_its_agent_was_given(self):
        self.write("PROMPT.md", "First")
        self.claude.start("--prompt-file PROMPT.md --promise DONE")
        self.claude.stop("429", "StopFailure.rate-limit")
        self.write("PROMPT.md", "Never given")
        self.assert_stops(self.claude.stop(DONE), "completed", iteration=2, prompt="First")

    def test_the_loop_goes_on_after_a_usage_limit_with_or_without_a_prompt_hook(self):
        for go_on in (self.claude.say, self.claude.new_turn):
            self.claude.start("Task")
            self.assert_stops(self.claude.stop("429", "StopFailure.rate-limit"), "waiting")
            go_on("Your claude.ai usage limit has reset. Continue the task.")
            self.assert_goes_on(self.claude.stop(), 3)


class Resume(ProjectTest):
    @on_each_host
    def test_a_loop_resumes_after_every_kind_of_ending(self, chat):
        endings = {
            "running": lambda: None,  # A crash fires no hook.
            "interrupted": lambda: chat.say("Something else"),
            "cancelled": lambda: self.ralph("cancel"),
            "blocked": lambda: chat.stop("<blocked>a key</blocked>"),
            "stalled": lambda: [chat.stop(), chat.stop()],
            "max_duration": lambda: [self.later(3600), chat.stop()],
            "error": chat.fail,
        }
        for status, end in endings.items():
            chat.start("The task --promise DONE --unlimited --stall-limit 2 --max-duration 1h")
            end()
            before = self.loops()[0]
            self.assertEqual(before["status"], status)
            self.assertIsNone(chat.start("--resume Use the test key").refusal)
            self.assert_loop(status="running", id=before["id"], iteration=before["iteration"] + 1)
            self.assertRegex(chat.stop().refeed, "(?s)The task.*Use the test key")
            self.assert_stops(chat.stop(DONE), "completed")
        self.assertIn("no unfinished loop", chat.start("--resume").refusal)

    @on_each_host
    def test_a_used_up_cap_must_be_raised(self, chat):
        chat.start("Task --max-iterations 1 --promise A")
        chat.stop()
        self.assertIn("--max-iterations 2", chat.start("--resume More").refusal)
        self.assert_loop(status="max_iterations", prompt="Task")
        chat.start("--resume --max-iterations 2 --promise B")
        self.assert_stops(chat.stop(), "max_iterations", iteration=2, completion_promise="B")
        chat.start("--resume --unlimited")
        self.assert_loop(status="running", max_iterations=0)

    def test_the_first_turn_is_told_which_file_has_the_prompt(self):
        chat = self.chat(Gemini)
        chat.start("Keep <b> as it is")
        context = chat.start("--resume").context
        (path,) = (self.root / ".ralph-loop").glob("*.md")
        self.assertIn(str(path), context)
        self.assertEqual(path.read_text("utf-8"), "Keep <b> as it is")

    @on_each_host
    def test_another_conversation_takes_only_an_ended_loop(self, chat):
        chat.start("Task")
        other = self.chat(Claude)
        loop_id = self.loops()[0]["id"]
        self.assertIn(f"/cancel-ralph {loop_id}", other.start("--resume").refusal)
        other.command("cancel", loop_id)
        other.start("--resume")
        self.assertEqual(chat.stop(), {})
        self.assert_goes_on(other.stop(), 3)
        self.assertEqual(len(self.loops()), 1)

    def test_the_conversations_own_loop_comes_first(self):
        mine, other = self.chat(Claude), self.chat(Claude)
        for chat, prompt in ((mine, "Mine"), (other, "Other")):
            chat.start(prompt)
            chat.close()
        mine.start("--resume")
        self.assert_loop(status="running", prompt="Mine")

    def test_a_loop_resumes_from_a_terminal(self):
        self.chat(Gemini).start("Task")
        self.ralph("cancel")
        self.assertIn("resumed at iteration 2", self.ralph("setup", "--resume").out)
        self.assert_goes_on(self.chat(Claude).stop(), 3)

    @on_each_host
    def test_a_plain_continue_resumes_an_interrupted_loop(self, chat):
        for end in (lambda: None, chat.fail, lambda: chat.say("A question")):
            chat.start("Task --unlimited")
            end()
            chat.command("status")
            iteration = self.loops()[0]["iteration"]
            chat.say("Continue.")
            self.assert_goes_on(chat.stop(), iteration + 2)

    @on_each_host
    def test_continue_means_nothing_after_other_work_or_other_endings(self, chat):
        for end in (lambda: [chat.say("One"), chat.say("Two")], lambda: chat.command("cancel")):
            chat.start("Task")
            end()
            chat.say("continue")
            self.assertEqual(chat.stop(), {})

    @on_each_host
    def test_continue_does_not_escape_the_cap(self, chat):
        chat.start("Task --max-iterations 1")
        self.assertIn("--max-iterations 2", chat.say("continue").notice)
        self.assert_stops(chat.stop(), "interrupted", iteration=1)
