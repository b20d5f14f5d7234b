"""Waiting for background work, and being woken."""

from ..helpers.players import Claude
from ..helpers.project import ProjectTest

WAITING = "<waiting>the build</waiting>"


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
        self.assert_stops(self.claude.stop("<blocked>a key</blocked>"), "blocked", prompt="First")

    def test_the_loop_goes_on_after_a_usage_limit_with_or_without_a_prompt_hook(self):
        for go_on in (self.claude.say, self.claude.new_turn):
            self.claude.start("Task")
            self.assert_stops(self.claude.stop("429", "StopFailure.rate-limit"), "waiting")
            go_on("Your claude.ai usage limit has reset. Continue the task.")
            self.assert_goes_on(self.claude.stop(), 3)
