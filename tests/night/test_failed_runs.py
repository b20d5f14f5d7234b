"""Runs that fail: what `next` waits out, what it repeats and what it gives up."""

from unittest import mock

from ..helpers.players import Claude, Codex, Gemini
from ..helpers.project import DONE, on_each_cli
from ..helpers.runs import FreshTest


class TemporaryErrors(FreshTest):
    def setUp(self):
        super().setUp()
        self.sleep = self.fake_sleep()

    def hit_limit(self):
        chat = self.run_next()
        chat.stop("429", "StopFailure.rate-limit")
        chat.close()

    def test_next_waits_ten_minutes_and_repeats_the_iteration(self):
        self.setup("--max-iterations", "1", "--stall-limit", "1")
        for fail in (
            lambda chat: [chat.fail(), chat.close()],
            lambda chat: [chat.close(), chat.fail()],
        ):
            fail(self.run_next())
        self.hit_limit()
        before, done = self.late, self.ralph("next")
        self.assertEqual(self.late - before, 600)
        self.assertRegex(done.err, "rate_limit.*Waiting 10m")
        self.assertIn("iteration 1 of 1", done.out)

    def test_next_gives_up_after_six_hours_of_its_own_waits_whatever_the_clock_says(self):
        self.patch(mock.patch("ralph.RETRY_SECONDS", 2))
        self.patch(mock.patch("ralph.GIVE_UP_SECONDS", 6))
        self.setup()
        for _ in range(4):
            self.hit_limit()
            self.later(7 * 3600)  # The laptop sleeps.
        self.assert_shell_loop_ends("error", "server error for 6s")

    def test_a_run_that_succeeds_restarts_the_six_hours(self):
        self.patch(mock.patch("ralph.GIVE_UP_SECONDS", 600))
        self.setup()
        self.hit_limit()
        self.run_to_end()
        self.hit_limit()
        self.run_next()

    def test_cancel_the_time_limit_and_ctrl_c_end_the_wait(self):
        for effect, status in (
            (lambda _: self.spawn("cancel").communicate(), "cancelled"),
            (lambda _: self.later(3600), "max_duration"),
            (KeyboardInterrupt, "interrupted"),
        ):
            self.setup("--max-duration", "1h")
            self.hit_limit()
            self.sleep.reset_mock()
            self.sleep.side_effect = effect
            self.assert_shell_loop_ends(status)
            self.sleep.assert_called_once()

    def test_any_other_error_ends_the_loop(self):
        self.setup("--run-retries", "0")
        self.run_next().stop("400", "StopFailure.rate-limit", error="invalid_request")
        self.assert_shell_loop_ends("error", "400")

    def test_codexs_limits_and_server_errors_are_waited_out_even_if_no_hook_fires(self):
        for kind, waits in (
            ("usage_limit_exceeded", True),
            ("internal_server_error", True),
            ({"response_too_many_failed_attempts": {"http_status_code": 429}}, True),
            ({"http_connection_failed": {"http_status_code": 503}}, True),
            ({"http_connection_failed": {"http_status_code": 401}}, False),
            ("rate_limit_exceeded", True),
            ("other", False),
            ("cut", True),
        ):
            for closes in (True, False):
                self.new_project()
                self.setup("--run-retries", "0")
                chat, error = self.run_next(Codex), {"message": "No.", "codex_error_info": kind}
                if kind == "cut":
                    error = {"message": "stream disconnected early", "codex_error_info": "other"}
                chat.record({"payload": {"type": "task_complete", "error": error}})
                if closes:
                    chat.close()
                code = self.ralph("next").code
                self.assertEqual((code, self.late), (0, 600) if waits else (1, 0), kind)


class Retries(FreshTest):
    def setUp(self):
        super().setUp()
        self.sleep = self.fake_sleep()

    def wait_for_next(self, player=Claude):
        before = self.late
        self.chat_of_run = self.run_next(player)
        return self.late - before

    @on_each_cli
    def test_the_waits_grow_and_the_loop_ends_when_every_repeat_has_failed(self, chat):
        self.setup("--run-retries", "4", "--max-iterations", "1", "--stall-limit", "1")
        waits = [self.wait_for_next(type(chat)) for _ in range(5)]
        self.assertEqual(waits, [0, 10, 60, 600, 600])
        self.assert_shell_loop_ends("error", "4 repeats.*never reached")
        self.assert_loop(iteration=1)
        self.assertNotIn("user", self.loops()[0]["reason"])

    def test_each_kind_of_failure_is_repeated_and_a_judged_run_starts_the_count_again(self):
        self.setup("--run-retries", "1", "--stall-limit", "0")
        bad_request = ("400", "StopFailure.rate-limit")
        for player, fail in (
            (Claude, lambda chat: None),
            (Claude, lambda chat: [chat.stop(*bad_request, error="invalid_request"), chat.close()]),
            (Gemini, lambda chat: chat.close()),
            (Codex, lambda chat: [chat.escape(), chat.close()]),  # as under `timeout`
            (Codex, lambda chat: chat.fail()),
        ):
            fail(self.run_next(player))
            self.assertEqual(self.wait_for_next(), 10)
            self.chat_of_run.stop()
        self.assert_loop(status="waiting", iteration=5)

    def test_the_loop_ends_with_the_last_cause_and_a_resume_starts_the_count_again(self):
        self.setup("--run-retries", "1")
        self.run_next().close()
        chat = self.run_next()
        chat.close()
        chat.stop("Credit is too low", "StopFailure.rate-limit", error="billing_error")
        self.assert_shell_loop_ends("error", "Credit is too low")
        self.ralph("setup", "--resume")
        self.assertEqual([self.wait_for_next(), self.wait_for_next()], [0, 10])

    @on_each_cli
    def test_a_run_that_dies_before_its_first_hook_is_a_crash_if_hooks_saw_an_earlier_one(
        self, chat
    ):
        self.setup("--run-retries", "2")
        self.ralph("script", chat.name)
        self.run_to_end(player=type(chat))
        self.assertEqual([self.ralph("next").code for _ in range(3)], [0, 0, 0])
        self.assert_shell_loop_ends("error", "after 2 repeats")
        self.assert_loop(iteration=2)

    def test_a_usage_limit_uses_up_no_repeat(self):
        self.setup("--run-retries", "1")
        for _ in range(3):
            chat = self.run_next()
            chat.close()
            chat.fail()
        self.assertEqual([self.wait_for_next(), self.wait_for_next()], [600, 10])

    def test_a_run_that_ended_a_turn_before_it_failed_counts_towards_the_cap(self):
        for fail in (lambda chat: None, lambda chat: chat.fail()):
            self.setup("--run-retries", "1", "--max-iterations", "3")
            for _ in range(3):
                chat = self.run_next()
                chat.stop()
                chat.shell("./lint")  # Another hook has sent it back to work.
                fail(chat)
            self.assert_shell_loop_ends("max_iterations")

    def test_runs_that_each_tick_a_task_before_they_are_killed_finish_the_plan(self):
        self.write("plan.md", "- [ ] Step\n" * 6)
        self.setup("--run-retries", "1", "--tasks", "plan.md")
        for number in range(6):
            self.assertEqual(self.wait_for_next(), 10 if number else 0)
            self.write("plan.md", self.read("plan.md").replace("[ ]", "[x]", 1))
            self.write(f"{number}.py", "")
        self.run_to_end(DONE)
        self.assert_loop(status="completed", iteration=7)

    def test_what_is_no_failure_of_the_host_is_not_repeated(self):
        for run, status in (
            (lambda: self.ralph("next"), "error"),
            (lambda: self.run_next().escape(), "interrupted"),
            (lambda: [self.run_next(), self.ralph("cancel", "--after-turn")], "cancelled"),
            (lambda: self.run_next().spend(1000), "max_tokens"),
        ):
            self.setup("--run-retries", "3", "--max-tokens", "1k")
            run()
            self.assert_shell_loop_ends(status)
        self.assertEqual(self.late, 0)

    def test_cancel_the_time_limit_and_ctrl_c_end_the_wait(self):
        for effect, status in (
            (lambda _: self.spawn("cancel").communicate(), "cancelled"),
            (lambda _: self.later(3600), "max_duration"),
            (KeyboardInterrupt, "interrupted"),
        ):
            self.setup("--run-retries", "3", "--max-duration", "1h")
            self.run_next()
            self.sleep.side_effect = effect
            self.assert_shell_loop_ends(status)

    def test_it_is_an_option_only_beside_fresh_or_when_such_a_loop_is_resumed(self):
        chat = self.chat(Claude)
        self.assertIn("terminal", chat.start("Add --run-retries 3").refusal)
        chat.start("Task")
        for words in (["--resume"], ["Task"]):
            self.assert_refused(self.ralph("setup", *words, "--run-retries", "3"), "--fresh")
        chat.command("cancel")
        self.setup()
        self.assertIn("2 repeats", self.ralph("setup", "--resume", "--run-retries", "2").out)


class GivenUp(FreshTest):
    @on_each_cli
    def test_a_second_next_halts_the_first_runs_agent_until_a_person_types_there(self, chat):
        self.fake_sleep()
        for retries in ("0", "1"):
            self.setup("--promise", "DONE", "--run-retries", retries)
            first = self.run_next(type(chat))
            self.ralph("next")
            status = self.loops()[0]["status"]
            answer = first.begin("ls") if chat.name == "codex" else first.shell("ls")
            self.assertTrue(answer.denial if chat.name == "codex" else answer.halted)
            self.assert_stops(first.stop(DONE), status)
            first.say("What happened?")
            self.assertEqual(first.shell("ls"), {})

    def test_a_run_that_waited_for_a_subagent_is_halted_too(self):
        self.setup()
        first = self.run_next()
        first.stop("", "Stop.background-subagent-3")
        self.run_next()
        first.wake()
        self.assertTrue(first.shell("ls").halted)
