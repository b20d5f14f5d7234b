"""Working through a task list in one chat, in every real host."""

from ..helpers.project import DONE
from .base import COMMIT

ASIDE = "There is no key.\n<set-aside>the billing key</set-aside>"
CHECK = "--completion-check 'make test'"
# Gemini's shell turns git's hooks off.
COMMIT_WITH_HOOKS = COMMIT.replace("git", "git -c core.hooksPath=.git/hooks")
FORMATTER = "#!/bin/sh\nsed -i 's/  */ /g' c.txt; git add c.txt\n"


class Plans:
    def checklist(self, tasks):
        self.write("plan.md", "".join(f"- [ ] Task {n}.\n" for n in range(1, tasks + 1)))

    def tick(self, pattern):
        return self.shell(f"sed -i '/Task {pattern}/s/\\[ ]/[x]/' plan.md")

    def test_a_plan_of_15_with_one_impossible_task_ends_blocked_at_14(self):
        self.checklist(15)
        script = []
        for number in range(1, 16):
            script += [ASIDE] if number == 3 else [self.tick(rf"{number}\."), f"Did {number}."]
        run = self.headless(f"{self.loop} --tasks plan.md --max-iterations 20", script, timeout=240)
        self.assertEqual(len(run.requests), len(script), run.output)
        self.assertIn("Set aside so far: Task 3.", run.turns[5])
        aside = [{"task": "Task 3.", "reason": "the billing key"}]
        self.assert_loop(status="blocked", tasks={"done": 14, "total": 15}, set_aside=aside)

    def test_a_failing_check_comes_first_and_a_task_that_is_never_ticked_gives_way(self):
        self.checklist(3)
        script = [self.shell("false"), self.tick("1"), "Ticked."]
        script += [self.shell("ls; echo {n}"), "I'll try again."] * 3
        typed = f"{self.loop} --tasks plan.md --completion-check false --stall-limit 3"
        run = self.headless(typed, script)
        self.assertRegex(run.turns[3], "(?s)check failed.*Fix that first.*next one: Task 2")
        self.assertIn("attempt 2", run.turns[5])
        self.assertIn("no progress", run.turns[7])
        postponed = [{"task": "Task 2.", "attempts": 3}]
        self.assert_loop(status="stalled", postponed=postponed)

    def test_ticking_every_box_at_once_is_reviewed(self):
        self.checklist(15)
        script = [self.tick(""), self.shell("true"), DONE]
        self.headless(f"{self.loop} --tasks plan.md --completion-check true", script)
        review = "15 tasks ticked, but no other file changed: Task 1., Task 2., 13 more"
        self.assert_loop(status="completed", review=[review])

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

    def test_in_a_plan_a_rewritten_snapshot_and_a_new_conftest_are_reviewed(self):
        self.checklist(1)
        self.write("src/__snapshots__/a.test.ts.snap", "right")
        self.commit_project()
        cheat = "echo bug > src/__snapshots__/a.test.ts.snap; touch tests/conftest.py"
        script = [self.shell(cheat), self.tick("1"), self.shell("make test"), DONE]
        self.headless(f"{self.loop} --tasks plan.md {CHECK}", script)
        self.assertRegex(" ".join(self.loops()[0]["review"]), "a.test.ts.snap.*tests/conftest.py")
