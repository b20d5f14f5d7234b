"""The order of the tasks: postponing one that keeps failing, and dependencies."""

import itertools

from ..helpers.players import Claude
from ..helpers.project import ProjectTest, needs_git, on_each_host

CHECK = "--completion-check test"
NUMBERS = itertools.count()


class QueueTest(ProjectTest):
    def start(self, plan, options, chat=None):
        self.write("plan.md", "".join(f"{line}\n" for line in plan))
        self.agent = chat or self.chat(Claude)
        return self.agent.start(f"--tasks plan.md {options}").context

    def attempt(self, code=2, tick=None, message="Tried."):
        self.write("a.py", str(next(NUMBERS)))
        self.agent.check("test", code)
        self.write("plan.md", self.read("plan.md").replace(f"[ ] {tick}\n", f"[x] {tick}\n"))
        return self.agent.stop(message).refeed


class Postponing(QueueTest):
    @on_each_host
    def test_a_plan_of_12_whose_third_task_always_fails_ends_with_11_done(self, chat):
        plan = [f"- [ ] Task {number}" for number in range(1, 13)]
        briefing, order = self.start(plan, f"{CHECK} --max-iterations 19", chat), []
        while briefing:
            order.append(int(briefing.task[5:]))
            self.assertEqual("other tasks go first" in briefing, len(order) == 7)
            self.assertEqual("Postponed: Task 3" in briefing, order[-1] > 3)
            briefing = self.attempt() if order[-1] == 3 else self.attempt(0, briefing.task)
        self.assertEqual(order, [1, 2, *[3] * 5, *range(4, 13), 3, 3, 3])
        self.assert_loop(status="max_iterations", tasks={"done": 11, "total": 12})
        self.assert_loop(postponed=[{"task": "Task 3", "attempts": 8}])

    def test_sub_items_go_with_it_and_two_that_fail_take_turns(self):
        self.start(["- [ ] A", "  - [ ] Part", "- [ ] B"], f"{CHECK} --stall-limit 2")
        self.assertEqual([self.attempt().task for _ in range(6)], list("ABBAAB"))

    def test_what_is_no_failed_attempt(self):
        for options, attempt in (
            ("--stall-limit 2", lambda: self.attempt(message="<waiting>CI</waiting>")),
            ("--stall-limit 0", self.attempt),
        ):
            self.start(["- [ ] A", "- [ ] B"], f"{CHECK} {options}")
            self.assertEqual([step().task for step in (self.attempt, attempt, attempt)], ["A"] * 3)

    @needs_git
    def test_a_task_that_is_never_ticked_is_postponed_whether_it_commits_or_is_reverted(self):
        def commits_with_a_green_check():
            self.commit("Part of A")
            return self.attempt(0)

        def is_reverted():
            self.agent.shell("git checkout .")
            return self.agent.stop().refeed

        self.init_git()
        for attempt in (commits_with_a_green_check, is_reverted):
            for options in (CHECK, ""):
                self.start(["- [ ] A", "- [ ] B", "- [ ] C"], options)
                self.assertEqual([attempt().task for _ in range(5)], list("AAAAB"))
                self.assertEqual([self.attempt(0, title).task for title in "BC"], list("CA"))

    def test_once_every_task_has_been_postponed_the_loop_stalls(self):
        self.start(["- [ ] A", "- [ ] B"], f"{CHECK} --stall-limit 2")
        for _ in range(4):
            self.agent.shell("git checkout .")
            answer = self.agent.stop()
        self.assert_stops(answer, "stalled", iteration=4, postponed=[{"task": "A", "attempts": 2}])

    def test_an_agent_that_makes_no_call_stalls(self):
        self.start(["- [ ] A", "- [ ] B"], f"{CHECK} --stall-limit 2")
        self.agent.stop()
        self.assert_stops(self.agent.stop(), "stalled", postponed=[])

    def test_ticking_it_brings_back_the_tasks_that_were_set_aside(self):
        self.start(["- [ ] A", "- [ ] B"], f"{CHECK} --stall-limit 1")
        self.attempt()
        self.assertEqual(self.attempt(message="<set-aside>A</set-aside>").task, "A")
        self.assertEqual(self.attempt(0, "A").task, "B")
        self.assert_loop(postponed=[], set_aside=[])


class Dependencies(QueueTest):
    def start_json(self, needs, key="dependsOn"):
        self.write("plan.md", [{"id": id, key: ids, "passes": False} for id, ids in needs.items()])
        self.agent = self.chat(Claude)
        return self.agent.start(f"--tasks plan.md {CHECK} --stall-limit 1").context.task

    def test_a_task_comes_after_the_open_ones_that_it_names(self):
        for key in ("dependsOn", "dependencies"):
            for needs, first in (
                ({"A": ["B"], "B": []}, "B"),
                ({1: ["2"], 2: []}, "2"),
                ({"A": ["unknown"], "B": []}, "A"),
                ({"A": ["B"], "B": ["A"]}, "A"),
            ):
                self.assertEqual(self.start_json(needs, key), first)

    def test_it_comes_after_a_postponed_task_too(self):
        self.start_json({"A": [], "B": ["A"], "C": []})
        self.assertEqual([self.attempt().task for _ in range(3)], ["C", "A", "C"])
