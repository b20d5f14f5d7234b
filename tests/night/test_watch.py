"""`watch`: what it prints, and when it tells the script to end a host."""

import os
import re
from unittest import mock

import ralph

from ..helpers.players import Claude
from ..helpers.project import DONE, needs_git
from ..helpers.runs import FreshTest


class WatchTest(FreshTest):
    def watch(self, steps, *args):
        """Run `watch`, taking the step for each poll by its number. Return it with its polls."""
        self.polls = 0

        def poll(seconds):
            self.polls += 1
            self.later(seconds)
            steps.get(self.polls, lambda: None)()

        self.fake_sleep().side_effect = poll
        return self.ralph("watch", *args)


class Lines(WatchTest):
    @needs_git
    def test_it_prints_each_thing_once_and_ends_with_the_report(self):
        self.init_git()
        self.write("plan.md", "- [ ] One\n- [ ] Two")
        chat = self.chat(Claude)
        chat.start("--tasks plan.md --completion-check test")
        steps = [
            lambda: chat.shell("PASSWORD=hunter2 ./deploy && test", code=2),
            lambda: chat.check("test"),
            lambda: chat.check("test"),
            lambda: [self.write("plan.md", "- [x] One\n- [ ] Two"), chat.edit("plan.md")],
            lambda: [self.commit("Do one"), chat.shell("git commit")],
            chat.stop,
            lambda: [
                self.write("plan.md", "- [x] One\n- [x] Two"),
                chat.check("test"),
                chat.stop(DONE),
            ],
        ]
        done = self.watch(dict(enumerate(steps, 2)))
        lines = re.findall(r"(?m)^\d\d:\d\d:\d\d +(.*)", done.out)
        starts = ["iteration 1", "the check failed", "the check passed", "the check passed"]
        starts += [
            "ticked: One",
            "commit ",
            "Ralph: iteration 2",
            "the check passed",
            "ticked: Two",
        ]
        self.assertEqual([line[: len(start)] for line, start in zip(lines, starts)], starts)
        self.assertEqual((len(lines), done.code), (len(starts), 0))
        self.assertRegex(done.out, r"\nRalph loop \w+ \(claude\) completed")
        self.assertNotIn("hunter2", done.out)

    def test_otherwise_it_counts_the_actions_once_a_minute_and_changes_nothing(self):
        chat = self.chat(Claude)
        chat.start("Task")
        states = []
        steps = {5: lambda: [chat.shell("ls"), states.append(self.files())]}
        steps[150] = lambda: [states.append(self.files()), self.ralph("cancel")]
        with mock.patch("ralph.catch_up", wraps=ralph.catch_up) as catch_up:
            done = self.watch(steps)
        self.assertEqual(re.findall(r"(\d) actions? so far", done.out), ["0", "1", "1"])
        self.assertEqual(states[0], states[1])
        self.assertLess(catch_up.call_count, 10)

    def test_an_ended_loop_is_reported_at_once_no_loop_is_refused_and_ctrl_c_only_ends_it(self):
        self.assert_refused(self.watch({}), "no loop")
        self.chat(Claude).start("Task")
        self.assertEqual(self.watch({1: mock.Mock(side_effect=KeyboardInterrupt)}).code, 130)
        self.assert_loop(status="running")
        self.ralph("cancel")
        self.assertIn("cancelled", self.watch({}).out)
        self.assertEqual(self.polls, 0)


class BesideAHost(WatchTest):
    def polls_until_hung(self, steps, *options):
        self.new_project()
        self.setup(*options)
        self.agent = self.run_next()
        with mock.patch("ralph.is_running", lambda pid: self.polls < 8000):
            code = self.watch(steps, "--beside", os.getpid()).code
        return self.polls if code == ralph.HUNG else None

    def test_the_host_must_go_after_a_cancel_a_budget_the_time_limit_or_an_hour_of_silence(self):
        def spend():
            self.agent.spend(1000)

        def keep_busy(first):
            return {poll: lambda: self.agent.shell("ls") for poll in range(first, 9000, 1000)}

        for steps, options, polls in (
            ({5: lambda: self.ralph("cancel"), 9: lambda: self.agent.shell("ls")}, [], 24),
            ({5: spend}, ["--max-tokens", "1k"], 80),
            ({}, ["--max-duration", "60s"], 659),
            ({5: lambda: self.agent.stop(DONE)}, [], 604),
            ({}, [], 3601),
            ({1000: spend}, [], 4621),
            (keep_busy(1), [], None),
        ):
            self.assertAlmostEqual(self.polls_until_hung(steps, *options), polls, delta=2)

    def test_time_that_the_machine_slept_does_not_count(self):
        self.assertEqual(self.polls_until_hung({5: lambda: self.later(9 * 3600)}), 3601)
