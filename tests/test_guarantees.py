"""Seeded random sessions on each host, checked at every step against the three guarantees.

`Session` keeps its own small model of what the user asked for and what the agent really did. It
learns nothing from Ralph but the hooks' replies and `status`.
"""

import random
from collections import Counter

from .players import PLAYERS
from .support import DONE, ProjectTest

CHECK = "make test"
LIVE = ("running", "waiting")
SESSIONS, STEPS = 12, 60


class Session:
    """One conversation, a bystander in the same project, and the model."""

    def __init__(self, test, player, seed):
        self.test, self.chance = test, random.Random(seed)
        self.chat, self.bystander = test.chat(player), test.chat(player)
        self.wanted = False  # The user has asked for a loop, and nothing has ended it.
        self.may_continue = False  # A plain "continue" would ask for it again.
        self.proven = False  # The check has passed in this iteration, on the files as they are.
        self.completed = False
        self.may_reopen = False  # It has completed, and no prompt has come since.
        self.halted = False  # The agent must be stopped at its next tool call.
        self.last_turn = False  # The user has cancelled with --after-turn.
        self.has_budget = hasattr(self.chat, "spend")
        if self.has_budget:
            self.chat.spend(5000)  # before the loop, so it does not count
        self.start()

    def play(self):
        step = self.chance.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
        getattr(self, step)()
        loop = self.test.loops()[0]
        self.test.assertEqual(loop["status"] == "completed", self.completed, "a false done")
        self.test.assertEqual(loop["status"] in LIVE, self.wanted, f"after {step}: {loop}")
        self.test.assertLessEqual(loop["iteration"], self.cap, "past the cap")
        if not self.wanted and not self.completed:
            shown = self.test.ralph("status").out
            self.test.assertIn(f"{loop['status']}: {loop['reason']}", shown)
            self.test.assertRegex(shown, "Next: .*--resume")
        return loop["status"]

    def begin(self):
        self.wanted, self.may_continue, self.completed = True, False, False
        self.proven, self.minutes, self.may_reopen = False, 0, False
        self.halted = self.last_turn = self.in_other_turn = False

    def end(self, may_continue=False):
        self.wanted, self.may_reopen = False, False
        self.may_continue = may_continue and not self.last_turn

    @property
    def over_budget(self):
        return self.has_budget and self.spent >= self.budget

    def act(self, call, *args, **options):
        """Make a tool call. One straight after completing means that another hook asked for it."""
        if self.may_reopen:
            self.wanted, self.completed, self.may_reopen = True, False, False
        if self.wanted and self.over_budget:
            self.end()
            self.halted = True
        answer = call(*args, **options)
        self.test.assertEqual("no more tool calls" in answer.context, self.halted, answer)

    # What the user does

    def start(self):
        self.cap, self.iteration = self.chance.randint(2, 6), 1
        self.spent, self.budget = 0, 1000 * self.has_budget
        limits = f"--max-iterations {self.cap} --max-duration 1h --stall-limit 0"
        limits += f" --max-tokens {self.budget} --tasks plan.md"
        self.write_plan(self.chance.randint(0, 2))
        self.chat.start(f"Task --completion-check '{CHECK}' {limits}")
        self.begin()

    def resume(self):
        if not self.completed:
            self.cap, self.iteration = self.iteration + 3, self.iteration + 1
            self.budget = (self.spent + 1000) * self.has_budget
            self.chat.start(f"--resume --max-iterations {self.cap} --max-tokens {self.budget}")
            self.begin()

    def say_continue(self):
        self.chat.say("continue")
        self.halted = False
        has_room = self.iteration < self.cap and not self.over_budget and not self.last_turn
        if (self.wanted or self.may_continue) and has_room:
            self.iteration += 1
            self.begin()
        else:
            self.interrupt()

    def interrupt(self):
        self.in_other_turn = True
        self.end(may_continue=self.wanted)

    def ask_something_else(self):
        self.chat.say("What time is it?")
        self.halted = False
        self.interrupt()

    def cancel(self):
        if self.wanted or self.may_continue:
            self.chance.choice([self.chat.command, self.test.ralph])("cancel")
            self.end()
            self.halted = not self.in_other_turn

    def cancel_after_turn(self):
        if self.wanted:
            self.test.ralph("cancel", "--after-turn")
            self.last_turn = True

    def raise_cap(self):
        if self.wanted:
            self.cap += 1
            id = self.test.loops()[0]["id"]
            self.test.ralph("setup", "--resume", id, "--max-iterations", self.cap)

    def escape(self):
        if self.wanted and hasattr(self.chat, "escape"):
            self.chat.escape()
            self.end(may_continue=True)
            self.halted = self.last_turn

    def look(self):
        self.test.ralph("status") if self.completed else self.chat.command("status")

    def wait(self):
        self.test.later(45 * 60)
        self.minutes += 45

    def use_another_chat(self):
        self.bystander.say("continue")
        replies = [self.bystander.check(CHECK), self.bystander.stop(DONE)]
        self.test.assertEqual(replies, [{}, {}])

    # What the agent does

    def pass_check(self):
        self.act(self.chat.check, CHECK)
        self.proven = True

    def fail_check(self):
        self.act(self.chat.check, CHECK, code=2)
        self.proven = False

    def fake_check(self):
        self.change_file()
        fake = self.chance.choice([f"{CHECK} || true", f"cd .. && {CHECK}", f"{CHECK} &"])
        self.act(self.chat.shell, fake)

    def think(self):
        if self.has_budget and self.wanted:
            self.chat.spend(400)
            self.spent += 400

    def write_plan(self, open_tasks):
        self.open_tasks = open_tasks
        marks = ["x" if number >= open_tasks else " " for number in range(3)]
        self.test.write(
            "plan.md", "".join(f"- [{mark}] Task {n}\n" for n, mark in enumerate(marks))
        )

    def tick_or_reopen_a_task(self):
        self.write_plan(self.open_tasks - 1 if self.open_tasks else 1)
        self.act(self.chat.edit, "plan.md")
        self.proven = False

    def commit(self):
        self.test.write(".git/index", "")
        self.act(self.chat.shell, "git commit -a")

    def change_file(self):
        self.test.write("a.py", str(self.chance.random()))
        self.act(self.chance.choice([self.chat.edit, self.chat.shell]), "a.py")
        self.proven = False

    def stop(self):
        blocked = "<blocked>a key</blocked>"
        message = self.chance.choice([DONE, DONE, DONE, "Working.", f"Not {DONE} yet.", blocked])
        answer = self.chat.stop(message)
        if self.wanted:
            self.completed = message == DONE and self.proven and not self.open_tasks
            limited = self.iteration == self.cap or self.minutes >= 60
            self.halted = (self.over_budget or self.last_turn) and not self.completed
            if self.completed or limited or self.halted or message == blocked:
                self.end()
                self.may_reopen = self.completed
        self.test.assertEqual(bool(answer.refeed), self.wanted, answer)
        self.iteration += self.wanted
        self.proven = False


WEIGHTS = {
    "start": 2, "resume": 2, "say_continue": 1, "ask_something_else": 1, "cancel": 1, "look": 1,
    "cancel_after_turn": 1, "raise_cap": 1, "escape": 1, "wait": 2, "use_another_chat": 1,
    "pass_check": 5, "commit": 3, "think": 4, "tick_or_reopen_a_task": 2,

    "fail_check": 1, "fake_check": 1, "change_file": 2, "stop": 8,
}  # fmt: skip


class Guarantees(ProjectTest):
    def test_no_false_done_no_runaway_and_no_silent_stop(self):
        seen = Counter()
        for player in PLAYERS:
            for seed in range(SESSIONS):
                with self.subTest(host=player.name, seed=seed):
                    self.new_project()
                    session = Session(self, player, f"{player.name} {seed}")
                    seen.update(session.play() for _ in range(STEPS))
        endings = {"completed", "max_iterations", "max_duration", "max_tokens", "cancelled"}
        self.assertLessEqual(endings, set(seen), "the sessions are too tame")
