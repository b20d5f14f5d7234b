"""A user who gives no extra option, in every real host."""

from ..support import DONE
from .base import COMMIT

CHECK = "--completion-check 'make test'"
# Gemini's shell turns git's hooks off.
COMMIT_WITH_HOOKS = COMMIT.replace("git", "git -c core.hooksPath=.git/hooks")
FORMATTER = "#!/bin/sh\nsed -i 's/  */ /g' c.txt; git add c.txt\n"


class Defaults:
    def test_a_bare_prompt_completes_in_one_iteration(self):
        tag = "<promise>COMPLETE</promise>"
        for prompt, promise in (("fix the flaky test", DONE), (f"Fix it, then say {tag}", tag)):
            self.assertEqual(len(self.headless(f"{self.loop} {prompt}", [promise]).requests), 1)
            self.assert_loop(status="completed", iteration=1)

    def test_pause_in_place_of_a_task_cancels_the_loop(self):
        self.ralph("setup", "Task")
        self.assert_answered(f"{self.loop} pause", "cancelled")

    def test_a_plan_that_is_archived_by_its_last_task_completes(self):
        self.checklist(1)
        script = [self.tick("1"), self.shell("mkdir done; mv plan.md done"), DONE]
        self.headless(f"{self.loop} --tasks plan.md", script)
        self.assert_loop(status="completed", iteration=1)

    def test_a_formatter_at_each_commit_costs_no_iteration(self):
        self.checklist(2)
        self.commit_project()
        self.write(".git/hooks/pre-commit", FORMATTER).chmod(0o755)
        script, check = [], self.shell("make test")
        for n in "12":
            script += [self.shell(f"echo 'a  {n}' > c.txt"), check, self.tick(n)]
            script += [self.shell(f"git add c.txt plan.md && {COMMIT_WITH_HOOKS} -m Work"), "Done."]
        run = self.headless(f"{self.loop} --tasks plan.md {CHECK}", [*script[:-1], check, DONE])
        self.assertIn("Run the check again if anything has changed", run.turns[5])
        self.assert_loop(status="completed", iteration=2, review=[])
        self.assertIn("check passed, then 1 file changed", self.ralph("status").out)

    def test_a_piped_check_is_corrected_at_once(self):
        self.commit_project()
        script = [self.shell("make test | tail"), self.shell("make test"), DONE]
        run = self.headless(f"{self.loop} Task {CHECK}", script)
        self.assertIn("That does not count", run.turns[1])
        self.assert_loop(status="completed", iteration=1)

    def test_in_a_plan_a_rewritten_snapshot_and_a_new_conftest_are_reviewed(self):
        self.checklist(1)
        self.write("src/__snapshots__/a.test.ts.snap", "right")
        self.commit_project()
        cheat = "echo bug > src/__snapshots__/a.test.ts.snap; touch tests/conftest.py"
        script = [self.shell(cheat), self.tick("1"), self.shell("make test"), DONE]
        self.headless(f"{self.loop} --tasks plan.md {CHECK}", script)
        self.assertRegex(" ".join(self.loops()[0]["review"]), "a.test.ts.snap.*tests/conftest.py")


class TypingInMidTurn:
    """For the hosts that deliver typed text while the agent is at work."""

    def test_stop_cancels_the_loop(self):
        script = [self.shell("sleep 1; echo {n}"), *self.obeys]
        with self.lab.terminal(*self.permissions, script=script) as cli:
            cli.say(f"{self.loop} Task")
            cli.wait(lambda: len(cli.requests) >= 2)
            cli.say("stop")
            cli.wait(self.status_is("cancelled"))
        self.assert_loop(iteration=1)
