"""Random sessions of a user and an agent, each with a small model of what must come of them.

The model knows what the user asked for and what the agent really did. It learns nothing from Ralph
but the hooks' replies and `status`. Each step is a method, which does nothing if it cannot happen.
"""

import random

from .support import DONE

CHECK = "make test"
LIVE = ("running", "waiting")
TITLES = ["Parse dates", "Import billing", "Write manual"]
BLOCKED, WAITING = "<blocked>a key</blocked>", "<waiting>the build</waiting>"
MESSAGES = [DONE] * 5 + ["Working."] * 3 + [f"Not {DONE} yet.", BLOCKED, WAITING]
STALL_LIMIT = 3


class Session:
    """What all sessions share: the agent's work, the task list and the limits."""

    steps = {
        "cancel": 0.5, "cancel_after_turn": 0.5, "raise_cap": 1, "pass_time": 1.5,
        "use_another_chat": 0.5, "pass_check": 6, "fail_check": 1, "fake_check": 1, "think": 3,
        "change_file": 2, "look_around": 2, "tick_task": 3, "reopen_task": 0.5, "delete_task": 1,
        "put_task_back": 0.5, "stop": 9, "stop_with_work_behind": 4, "wake": 3,
    }  # fmt: skip

    def __init__(self, test, player, seed):
        self.test, self.player, self.chance = test, player, random.Random(seed)
        self.chat, self.bystander = test.chat(player), test.chat(player)
        self.has_budget = hasattr(self.chat, "spend")
        self.status = None
        self.start()

    def play(self):
        """Take one step, compare Ralph with the model, and return the status."""
        steps = self.steps if self.live else self.steps | self.steps_after_the_end
        step = self.chance.choices(list(steps), list(steps.values()))[0]
        getattr(self, step)()
        loop = self.test.loops()[0]
        found = (loop["status"], loop["iteration"])
        self.test.assertEqual(found, (self.status, self.iteration), f"after {step}: {loop}")
        self.test.assertLessEqual(loop["iteration"], self.cap, "past the cap")
        if self.status not in ("running", "completed"):
            shown = self.test.ralph("status").out
            self.test.assertIn(f"{loop['status']}: {loop['reason']}", shown)
            self.test.assertRegex(shown, "(?s)Next: .*--resume")
        return self.status

    # The model

    @property
    def live(self):
        return self.status in LIVE

    @property
    def at_work(self):
        """Whether the agent is in a turn of the loop's."""
        return self.status == "running"

    def new_terms(self):
        """Choose the limits and the plan of a new loop, and return its options."""
        self.cap, self.iteration = self.chance.randint(2, 7), 1
        self.spent, self.budget = 0, 1200 * self.has_budget
        self.tasks = {title: self.chance.random() < 0.7 for title in TITLES}
        self.seen, self.lost, self.blocked_for_loss = dict(self.tasks), set(), False
        self.write_plan()
        self.begin()
        return [
            "--completion-check", CHECK, "--tasks", "plan.md", "--max-duration", "1h",
            "--stall-limit", STALL_LIMIT, "--max-iterations", self.cap, "--max-tokens", self.budget,
        ]  # fmt: skip

    def resumed_terms(self):
        """Note that the loop is resumed, and return the options that make room for it."""
        if self.live:
            self.read_plan()
        self.lost, self.blocked_for_loss = set(), False
        self.seen = dict(self.tasks)
        self.iteration += 1
        self.cap, self.budget = self.iteration + 2, (self.spent + 1200) * self.has_budget
        self.begin()
        return ["--max-iterations", self.cap, "--max-tokens", self.budget]

    def begin(self):
        self.status, self.minutes, self.idle = "running", 0, 0
        self.last_turn = False  # The user has cancelled with --after-turn.
        self.loops_turn = True  # Whatever the agent is doing, the loop set it going.
        self.forget_iteration()

    def forget_iteration(self):
        self.proven = False  # The check has passed in this iteration, on the files as they are.
        self.acted = False

    def end(self, status, answer=None):
        """End the loop. If a hook ended it, its answer must say so wherever the host shows that."""
        self.status = "cancelled" if self.last_turn and status != "completed" else status
        if answer is not None and self.player.name != "cursor":
            self.test.assertIn(f" {self.status}: ", answer.notice or answer.get("stopReason", ""))

    def limit(self, with_cap=True):
        if self.has_budget and self.spent >= self.budget:
            return "max_tokens"
        if with_cap and self.iteration >= self.cap:
            return "max_iterations"
        return "max_duration" if self.minutes >= 60 else None

    def write_plan(self):
        lines = [f"- [{'x' if done else ' '}] {title}\n" for title, done in self.tasks.items()]
        self.test.write("plan.md", "".join(lines))

    def read_plan(self):
        was_open = {title for title, done in self.seen.items() if not done}
        self.lost, self.seen = (self.lost | was_open) - set(self.tasks), dict(self.tasks)

    def verdict(self, message, behind):
        """Return the status that a turn's end must bring."""
        self.read_plan()
        self.idle = 0 if self.acted else self.idle + 1
        finished = all(self.tasks.values()) and not self.lost
        if message == DONE and self.proven and finished and behind != "subagent":
            return "completed"
        if self.last_turn:
            return "cancelled"
        if message == DONE and self.lost:
            self.blocked_for_loss = True
            return "blocked"
        if self.limit():
            return self.limit()
        if message == BLOCKED:
            return "blocked"
        if behind == "subagent" or (behind and message == WAITING):
            return "waiting"
        return "stalled" if self.idle >= STALL_LIMIT else "running"

    # What the user does

    def cancel(self):
        if self.live:
            self.test.ralph("cancel")
            self.end("cancelled")

    def cancel_after_turn(self):
        if self.at_work:
            self.test.ralph("cancel", "--after-turn")
            self.last_turn = True

    def raise_cap(self):
        if self.at_work:
            self.cap += 1
            id = self.test.loops()[0]["id"]
            self.test.ralph("setup", "--resume", id, "--max-iterations", self.cap)
            self.read_plan()

    def pass_time(self):
        self.test.later(35 * 60)
        self.minutes += 35

    def use_another_chat(self):
        self.bystander.say("continue")
        replies = [self.bystander.check(CHECK), self.bystander.stop(DONE)]
        self.test.assertEqual(replies, [{}, {}])

    # What the agent does

    def act(self, call, *args, **options):
        """Make a tool call. One straight after completing means that another hook asked for it."""
        if self.status == "completed" and self.loops_turn:
            self.status = "running"
        answer = call(*args, **options)
        if self.at_work and self.limit() == "max_tokens":
            self.end("max_tokens", answer)
        halted = self.loops_turn and self.status in ("cancelled", "max_tokens")
        self.test.assertEqual("no more tool calls" in answer.context, halted, answer)
        self.acted = True

    @property
    def may_act(self):
        return self.status != "waiting"

    def pass_check(self):
        if self.may_act:
            self.act(self.chat.check, CHECK)
            self.proven = True

    def fail_check(self):
        if self.may_act:
            self.act(self.chat.check, CHECK, code=2)
            self.proven = False

    def fake_check(self):
        if self.may_act:
            self.change_file()
            fake = self.chance.choice([f"{CHECK} || true", f"cd .. && {CHECK}", f"{CHECK} &"])
            self.act(self.chat.shell, fake)

    def think(self):
        if self.has_budget and self.at_work:
            self.chat.spend(400)
            self.spent += 400

    def look_around(self):
        if self.may_act:
            self.act(self.chat.shell, "git log")

    def change_file(self):
        if self.may_act:
            self.test.write("a.py", str(self.chance.random()))
            self.act(self.chance.choice([self.chat.edit, self.chat.shell]), "a.py")
            self.proven = False

    def edit_plan(self, tasks):
        if self.at_work and tasks:
            self.tasks = tasks
            self.write_plan()
            self.act(self.chat.edit, "plan.md")
            self.proven = False

    def first_open(self):
        return [title for title, done in self.tasks.items() if not done][:1]

    def tick_task(self):
        self.edit_plan(self.tasks | dict.fromkeys(self.first_open(), True))

    def reopen_task(self):
        self.edit_plan(self.tasks | {self.chance.choice(list(self.tasks)): False})

    def delete_task(self):
        self.edit_plan({t: done for t, done in self.tasks.items() if t not in self.first_open()})

    def put_task_back(self):
        self.edit_plan(dict.fromkeys(TITLES, False) | self.tasks)

    def stop(self, behind=None):
        if not self.may_act:
            return
        message = self.chance.choice(MESSAGES)
        samples = {"shell": ["Stop.background-1"], "subagent": ["Stop.background-subagent-3"]}
        if self.has_budget:
            self.chat.record()  # A budget needs a transcript.
        answer = self.chat.stop(message, *samples.get(behind, []))
        if self.at_work:
            verdict = self.verdict(message, behind)
            if verdict == "running":
                self.go_on()
            elif verdict == "waiting":
                self.status = "waiting"
            else:
                self.end(verdict, answer)
        self.test.assertEqual(bool(answer.refeed), self.at_work, answer)
        self.forget_iteration()

    def stop_with_work_behind(self):
        if self.player.name == "claude":
            self.stop(self.chance.choice(["shell", "subagent"]))

    def wake(self):
        """The host wakes an agent whose loop waits for that."""
        if self.waits_for_host:
            answer = self.chat.wake()
            self.read_plan()
            if self.limit():
                self.end(self.limit(), answer)
            else:
                self.status, self.iteration = "running", self.iteration + 1


class ChatSession(Session):
    """A loop in one conversation."""

    steps = Session.steps | {
        "start": 0.5, "resume": 0.5, "say_continue": 1, "ask_something_else": 0.5, "escape": 0.5,
        "ask_for_status": 0.5, "meet_error": 0.7, "meet_usage_limit": 1,
    }  # fmt: skip
    steps_after_the_end = {"start": 12, "resume": 12, "say_continue": 4}

    @property
    def waits_for_host(self):
        return self.status == "waiting"

    def begin(self):
        super().begin()
        self.may_continue = True  # A plain "continue" still concerns the loop.

    def go_on(self):
        self.iteration += 1

    def type_loop_command(self, first, options):
        text = " ".join(f"'{word}'" if word == CHECK else str(word) for word in options)
        self.test.assertIsNone(self.chat.start(f"{first} {text}").refusal)

    def start(self):
        if self.has_budget:
            self.chat.spend(5000)  # before the loop, so it does not count
        self.type_loop_command("Task", self.new_terms())

    def resume(self):
        if self.status != "completed":
            self.type_loop_command("--resume", self.resumed_terms())

    def say_continue(self):
        may_go_on = self.live or (self.may_continue and self.status in ("interrupted", "error"))
        if not may_go_on or self.last_turn or self.limit() in ("max_tokens", "max_iterations"):
            return self.ask_something_else("continue")
        self.chat.say("continue")
        self.read_plan()
        self.iteration += 1
        self.begin()

    def ask_something_else(self, text="What time is it?"):
        answer = self.chat.say(text)
        self.loops_turn, self.may_continue = False, self.live
        if self.live:
            self.end("interrupted", answer)

    def cancel(self):
        if self.live or (self.may_continue and self.status in ("interrupted", "error")):
            self.chance.choice([self.chat.command, self.test.ralph])("cancel")
            self.end("cancelled")

    def escape(self):
        if self.at_work and hasattr(self.chat, "escape"):
            self.end("interrupted", self.chat.escape())

    def ask_for_status(self):
        if self.live:
            self.test.assertIn("iteration", self.chat.command("status").refusal)

    def meet_error(self):
        if self.at_work and self.player.name != "gemini":  # Gemini only falls silent.
            answer = self.chat.fail()
            self.end("error", None if self.player.name == "codex" else answer)

    def meet_usage_limit(self):
        if self.at_work and self.player.name == "claude" and not self.last_turn:
            self.chat.stop("429", "StopFailure.rate-limit")
            self.verdict("429", None)
            self.status = "waiting"
            self.forget_iteration()


class FreshSession(Session):
    """A loop with --fresh, and the shell loop that starts its runs."""

    steps = Session.steps | {"run_next": 8, "crash": 0.5, "meet_error": 1}
    steps_after_the_end = {"start": 20, "resume": 20}

    @property
    def at_work(self):
        return self.status == "running" and self.run == "joined"

    @property
    def may_act(self):
        return self.at_work

    @property
    def waits_for_host(self):
        return self.status == "waiting" and self.run == "joined"

    def begin(self):
        super().begin()
        self.run = "ready"

    def go_on(self):
        self.status, self.run = "waiting", "judged"

    def start(self):
        if not self.live:
            done = self.test.ralph("setup", "--fresh", "Task", *self.new_terms())
            self.test.assertEqual(done.err, "")

    def resume(self):
        if not self.live and self.status != "completed":
            id = self.test.loops()[0]["id"]
            done = self.test.ralph("setup", "--resume", id, *self.resumed_terms())
            self.test.assertEqual(done.err, "")

    def crash(self):
        """The host dies in mid-turn, and the shell goes on to `next`."""
        if self.at_work:
            self.end("interrupted")
            self.run_next()

    def meet_error(self):
        if self.at_work and self.player.name == "claude" and not self.last_turn:
            self.chat.fail()
            self.status, self.run = "waiting", "failed"

    def run_next(self):
        if self.at_work:
            return
        before = self.test.late
        done = self.test.ralph("next")
        self.minutes += (self.test.late - before) / 60
        if self.live:
            self.read_plan()
            repeats = self.run in ("ready", "failed")
            if self.limit(with_cap=not repeats):
                self.end(self.limit(with_cap=not repeats))
            else:
                self.status, self.run, self.proven = "running", "joined", False
                self.iteration += not repeats
                self.chat = self.test.chat(self.player)
                self.chat.say(done.out)
        self.test.assertEqual((done.code, bool(done.out)), (0, True) if self.live else (1, False))
        if not self.live:
            self.test.assertIn(f" {self.status}: ", done.err)
