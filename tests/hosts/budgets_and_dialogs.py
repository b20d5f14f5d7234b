"""Counting, halting, questions and dialogs, in every real host."""

import time

from ..helpers.project import DONE


class BudgetsAndDialogs:
    def test_the_token_count_is_the_hosts_own_with_a_subagent_over_several_iterations(self):
        script = [
            self.shell("echo a"),
            "One.",
            *self.subagent_steps(),
            "Two.",
            self.shell("echo b"),
            DONE,
        ]
        run = self.headless(f"{self.loop} Task --promise DONE", script, *self.json_output)
        self.assertEqual(len(run.requests), len(script), run.output)
        total = sum(range(len(script) + 1))  # The model reports tokens by the request's number.
        tokens = {"input": 900 * total, "output": 10 * total, "cache_read": 100 * total}
        self.assertEqual(self.hosts_total(run.output), tokens)
        self.assert_loop(status="completed", iteration=3, tokens=tokens)

    def test_a_budget_ends_an_endless_turn(self):
        run = self.headless(
            f"{self.loop} Task --max-tokens 9k", [self.shell("echo {n}"), *self.obeys], timeout=60
        )
        self.assertIn(len(run.requests), (4, 5), run.output)  # The fourth spends the budget.
        self.assert_loop(status="max_tokens", iteration=1)

    def test_cancel_ends_an_endless_turn_and_the_next_prompt_is_left_alone(self):
        other = {"when": "Something else", **self.shell("echo OTHER-$((1+1))")}
        script = [
            self.shell("sleep 1; echo {n}"),
            other,
            *self.obeys,
            {"when": "OTHER-2", "text": "Left alone."},
        ]
        with self.lab.terminal(*self.permissions, script=script) as cli:
            cli.say(f"{self.loop} Task")
            cli.wait(lambda: len(cli.requests) >= 2)
            self.ralph("cancel")
            requests = len(cli.requests)
            cli.wait("cancelled: by the user")
            time.sleep(3)
            self.assertLessEqual(len(cli.requests), requests + 1)
            cli.say("Something else")
            cli.wait("Left alone.")
        self.assert_loop(status="cancelled", iteration=1)

    def test_a_question_is_turned_back(self):
        with self.lab.terminal(*self.permissions, script=[self.question(), DONE]) as cli:
            cli.say(f"{self.loop} Task --promise DONE")
            cli.wait(self.status_is("completed"))
            self.assertIn("decide for yourself", cli.turns[1])

    def test_an_open_dialog_shows_in_status_and_ralph_leaves_it_to_the_user(self):
        script = [self.needs_permission("touch made"), DONE]
        with self.lab.terminal(*self.asking, script=script) as cli:
            cli.say(f"{self.loop} Task --promise DONE")
            cli.wait(self.status_is("waiting"))
            self.assertRegex(self.loops()[0]["reason"], "dialog has been open.*touch made")
            self.assertEqual((len(cli.requests), (self.root / "made").exists()), (1, False))
            self.assertEqual(cli.has_rung(), self.host == "claude")
            cli.keys("Enter")
            cli.wait(self.status_is("completed"))
        self.assertTrue((self.root / "made").exists())
