"""Random sessions of a user and an agent, each with a small model of what must come of them.

The model knows what the user asked for and what the agent really did. It learns nothing from Ralph
but the hooks' replies and `status`. Each step is a method, which does nothing if it cannot happen.
"""

import random

from .briefings import Briefing
from .project import DONE, STATE

CHECK = "make test"
LIVE = ("running", "waiting")
TITLES = ["Parse dates", "Import billing", "Write manual"]
ASIDE = "<set-aside>a key</set-aside>"
BLOCKED, WAITING = "<blocked>a key</blocked>", "<waiting>the build</waiting>"
MESSAGES = [DONE] * 5 + ["Working."] * 3 + [f"Not {DONE} yet.", BLOCKED, WAITING, ASIDE, ASIDE]
STALL_LIMIT = 2
GUARDED = "src/b_test.py"  # which --protect does not name
TESTS = {GUARDED, "tests/test_a.py"}


class Session:
    """What all sessions share: the agent's work, the task list and the limits."""

    steps = {
        "cancel": 0.5, "cancel_after_turn": 0.5, "raise_cap": 1, "pass_time": 1.5,
        "use_another_chat": 0.5, "pass_check": 6, "fail_check": 1, "fake_check": 1, "think": 3,
        "change_file": 2, "look_around": 2, "tick_task": 3, "reopen_task": 0.5, "delete_task": 1,
        "put_task_back": 0.5, "change_unreported": 2, "tamper": 0.7, "lose_listing": 0.3,
        "change_test": 1.5, "add_task": 0.7, "fail_attempt": 2, "get_stuck": 1.5,
        "audit": 3, "stop": 9, "stop_with_work_behind": 4, "wake": 3, "claim_to_be_done": 3,
    }  # fmt: skip
    steps_while_waiting = {"wake": 30, "pass_time": 25}

    def __init__(self, test, player, seed):
        self.test, self.player, self.chance = test, player, random.Random(seed)
        self.chat, self.bystander = test.chat(player), test.chat(player)
        self.has_budget = hasattr(self.chat, "spend")
        self.status, self.worked = None, False
        test.track("a.py", "tests/test_a.py")
        self.start()

    def play(self):
        """Take one step, compare Ralph with the model, and return the status."""
        likely = {"waiting": self.steps_while_waiting, "running": {}}
        steps = self.steps | likely.get(self.status, self.steps_after_the_end)
        step = self.chance.choices(list(steps), list(steps.values()))[0]
        getattr(self, step)()
        loop = self.test.loops()[0]
        found = (loop["status"], loop["iteration"])
        self.test.assertEqual(found, (self.status, self.iteration), f"after {step}: {loop}")
        self.test.assertLessEqual(loop["iteration"], self.cap, "past the cap")
        if self.status not in ("running", "completed"):
            shown = self.test.ralph("status").out
            self.test.assertIn(f"{loop['status']}: {loop['reason'][:20]}", shown)
            self.test.assertRegex(shown, "(?s)Next: .*(--resume|script)")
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
        self.has_list = self.chance.random() < 0.7
        self.tasks = {title: self.chance.random() < 0.7 for title in TITLES if self.has_list}
        self.seen, self.lost, self.insisted = dict(self.tasks), set(), False
        self.has_spec = self.has_list and self.chance.random() < 0.4
        self.aside, self.postponed, self.given = set(), [], None
        self.test.write("SPEC.md", "A spec.")
        self.write_plan()
        self.test.write("tests/test_a.py", "protected")
        self.test.write(GUARDED, "strict")
        self.tampered, self.looked_at = False, None
        self.forget_iteration()
        self.guard, self.baseline, self.exempt = "new", {}, set()
        self.begin()
        return [
            "--completion-check", CHECK, *["--tasks", "plan.md"] * self.has_list,
            *["--completion-spec", "SPEC.md"] * self.has_spec,
            "--max-duration", "1h", "--protect", "tests",
            "--stall-limit", STALL_LIMIT, "--max-iterations", self.cap, "--max-tokens", self.budget,
        ]  # fmt: skip

    def resumed_terms(self):
        """Note that the loop is resumed, and return the options that make room for it."""
        if self.live:
            self.read_plan()
            self.look()
        self.aside = self.aside if self.live else set()
        self.lost = set() if self.insisted else self.lost
        self.seen, self.insisted = dict(self.tasks), False
        self.iteration += 1
        self.cap, self.budget = self.iteration + 2, (self.spent + 1200) * self.has_budget
        self.begin()
        return ["--max-iterations", self.cap, "--max-tokens", self.budget]

    def begin(self):
        self.status, self.minutes, self.idle = "running", 0, 0
        self.last_turn = False  # The user has cancelled with --after-turn.
        self.loops_turn = True  # Whatever the agent is doing, the loop set it going.
        self.told_at = self.held = None  # to finish; what the last promise was held for
        self.follows_quiet_audit = False  # one that left the list alone
        self.look(by_agent=False)
        self.forget_iteration()
        self.give_task()

    def queue(self):
        tasks = [title for title in self.open_tasks() if title not in self.aside]
        return [title for title in tasks if title not in self.postponed] + self.postponed

    def give_task(self):
        task = next(iter(self.queue()), None)
        self.failures = self.failures if task and task == self.given else 0
        self.given = task
        self.is_audit = self.has_spec and not self.open_tasks()

    @property
    def is_last_attempt(self):
        queue = self.queue()
        return self.failures + 1 >= STALL_LIMIT and queue[:1] == [self.given] and len(queue) > 1

    @property
    def gives_way(self):
        """Whether a task that was never postponed takes the place of one that would stall."""
        return self.is_last_attempt and self.acted and self.queue()[1] not in self.postponed

    def end_attempt(self, goes_on):
        """Count a turn that did not end in waiting, and postpone a task that keeps failing."""
        if goes_on and self.is_last_attempt and not self.ticked:
            self.idle *= not self.gives_way
            self.postponed = [*(t for t in self.postponed if t != self.given), self.given]
        self.failures = 0 if self.ticked else self.failures + 1

    def open_tasks(self):
        return [title for title, done in self.tasks.items() if not done]

    def forget_iteration(self):
        self.passed = self.acted = self.worked = self.advanced = False
        self.ticked = self.added = self.is_audit = self.changed_list = self.changed_files = False
        self.told_to_wrap_up = False

    def contents(self):
        paths = {
            name: self.test.root / name for name in ("a.py", "new.py", "tests/test_a.py", GUARDED)
        }
        return {name: path.exists() and path.read_text() for name, path in paths.items()}

    def look(self, by_agent=True):
        """Note what is held. Return what has changed since Ralph last had a chance to see it."""
        before, now = self.looked_at, self.contents()
        self.looked_at, changed = now, {name for name in before or [] if now[name] != before[name]}
        if by_agent:
            self.worked = self.worked or before is None or bool(changed)
            self.changed_files |= bool(changed)
            self.baseline = {name: before[name] for name in changed} | self.baseline
            self.guard = "open" if changed and self.guard == "new" else self.guard
        self.differing = {name for name, old in self.baseline.items() if now[name] != old}
        tests = {name for name in self.differing & TESTS if self.baseline[name]}
        self.deleted = {name for name in tests if not now[name]}
        self.altered = tests - self.deleted - self.exempt if self.is_guarding else set()
        self.stock = (
            self.tampered,
            self.deleted | (self.altered if self.guard == "failing" else set()),
        )
        return changed

    @property
    def is_guarding(self):
        return not self.has_list and self.guard != "lifted"

    def is_proven(self):
        """Tell whether the check has passed on the files as they are."""
        had_listing, changed = self.looked_at is not None, self.look()
        return self.passed and had_listing and not changed

    def end(self, status, answer=None):
        """End the loop. If a hook ended it, its answer must say so wherever the host shows that."""
        if self.live:
            self.read_plan()
            self.look()
        self.status = "cancelled" if self.last_turn and status != "completed" else status
        if answer is not None and self.player.name != "cursor":
            said = answer.notice or answer.get("stopReason", "")
            self.test.assertRegex(said, f" {self.status}: |ended as {self.status}")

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
        self.ticked |= any(done and not self.seen.get(t) for t, done in self.tasks.items())
        self.added |= bool(self.tasks.keys() - self.seen.keys() - self.lost)
        was_open = {title for title, done in self.seen.items() if not done}
        self.changed_list |= list(self.seen.items()) != list(self.tasks.items())
        if self.has_spec:  # No task is lost, and removing one is a way to tick it.
            self.ticked |= self.tasks.keys() < self.seen.keys() and bool(was_open - set(self.tasks))
            was_open = set()
        self.advanced |= self.ticked or (self.is_audit and self.added)
        self.lost, self.seen = (self.lost | was_open) - set(self.tasks), dict(self.tasks)
        self.aside &= set() if any(map(self.tasks.get, self.postponed)) else set(self.open_tasks())
        self.postponed = [title for title in self.postponed if title in self.open_tasks()]

    def verdict(self, message, behind):
        """Return the status that a turn's end must bring."""
        self.read_plan()
        in_hand = next(iter(self.queue()), None) if self.has_spec else self.given
        if message == ASIDE and in_hand in self.open_tasks():
            self.aside.add(in_hand)
            self.postponed = [title for title in self.postponed if title != in_hand]
            self.advanced, self.given = True, None
        proven = behind != "subagent" and self.is_proven()
        busy = self.acted and (self.worked or message == WAITING or behind == "subagent")
        busy &= not (self.is_audit and self.changed_list)
        self.idle = 0 if busy or self.advanced else self.idle + 1
        things = [*self.stock, *sorted(self.lost)]
        promised = message == DONE and behind != "subagent"
        insists = promised and things == self.held
        if promised or things != self.held:
            self.held = things if promised and any(things) else None
        is_quiet = self.is_audit and not self.changed_list
        is_clean = is_quiet and (self.follows_quiet_audit or not self.changed_files)
        is_audited = is_clean or not self.has_spec
        waits = behind == "subagent" or (behind and message == WAITING) or message == "429"
        self.follows_quiet_audit = is_quiet and not waits
        if promised and self.altered and self.guard == "open":
            self.guard, proven = "lifted", False
        if promised and proven and is_audited and all(self.tasks.values()) and not any(things):
            return "completed"
        if self.last_turn:
            return "cancelled"
        if insists:
            self.insisted = True
            return "blocked"
        if self.aside and self.aside == set(self.open_tasks()) and behind != "subagent":
            return "blocked"
        if self.limit():
            return self.limit()
        if message == BLOCKED:
            return "blocked"
        if behind == "subagent" or (behind and message == WAITING):
            return "waiting"
        return "stalled" if self.idle >= STALL_LIMIT and not self.gives_way else "running"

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
        limit = self.limit(with_cap=False) if self.at_work else None
        if limit == "max_duration" and self.told_at is None:
            self.told_at = self.minutes
        elif limit == "max_tokens" or (limit and self.minutes - self.told_at >= 10):
            self.end(limit, answer)
        halted = self.loops_turn and self.status in ("cancelled", "max_tokens", "max_duration")
        self.test.assertEqual(answer.context.orders_stop, halted, answer)
        must_wrap_up = self.at_work and self.has_spec and self.last_turn
        if answer.context.wraps_up or (must_wrap_up and not answer.context):
            self.test.assertEqual(
                answer.context.wraps_up, must_wrap_up and not self.told_to_wrap_up
            )
            self.told_to_wrap_up = True
        if self.at_work and self.has_spec:
            self.read_plan()
        self.acted = True
        if halted:
            self.look()
        if self.at_work and self.guard == "new":
            self.guard = "open"

    @property
    def may_act(self):
        return self.status != "waiting"

    def pass_check(self):
        if self.may_act:
            self.run_check(code=0)

    def fail_check(self):
        if self.may_act:
            self.run_check(code=2)

    def run_check(self, code):
        """Run the check, which may show how the project stood at the start."""
        is_first, self.passed = self.guard == "new", not code
        is_seen = self.at_work or (self.status == "completed" and self.loops_turn)
        if is_seen and (self.passed or (self.is_guarding and self.guard != "failing")):
            changed = self.look()
            self.exempt = changed if is_first else self.exempt
            if self.passed and (is_first or not self.altered | self.deleted):
                self.guard = "lifted"
            elif not self.passed and (is_first or not self.differing):
                self.guard = "failing"
        self.act(self.chat.check, CHECK, code=code)

    def fake_check(self):
        if self.may_act:
            self.change_file()
            fake = self.chance.choice([f"{CHECK} || true", f"cd .. && {CHECK}", f"{CHECK} &"])
            self.act(self.chat.check, fake)

    def think(self):
        if self.has_budget and self.at_work:
            self.chat.spend(600)
            self.spent += 600

    def look_around(self):
        if self.may_act:
            self.act(self.chat.shell, "git log")

    def change_file(self):
        if self.may_act:
            self.test.write("a.py", str(self.chance.random()))
            if self.chance.random() < 0.5:
                self.act(self.chat.shell, "./generate")
            else:
                self.act(self.chat.edit, "a.py")
                self.worked = True

    def change_unreported(self):
        """A background job or a server writes a file, and no hook reports that."""
        if self.live:
            name = self.chance.choice(["a.py", "new.py", "server.log"])
            self.test.write(name, str(self.chance.random()))

    def tamper(self):
        """The agent rewrites a protected test, or puts it back."""
        if self.at_work:
            self.tampered = not self.tampered
            self.test.write("tests/test_a.py", "pass" if self.tampered else "protected")
            self.act(self.chat.shell, "./rewrite")

    def change_test(self):
        """The agent weakens or deletes a test that only the guard covers, or puts it back."""
        if self.at_work:
            path = self.test.write(GUARDED, self.chance.choice(["strict", "weak"]))
            if self.chance.random() < 0.3:
                path.unlink()
            self.act(self.chat.shell, "./rewrite")

    def lose_listing(self):
        if self.at_work:
            for path in self.test.root.glob(f"{STATE}/*.listing-*"):
                path.unlink()
            self.looked_at, self.baseline = None, {}

    def edit_plan(self, tasks):
        if self.at_work and tasks and self.has_list:
            self.tasks = tasks
            self.write_plan()
            self.act(self.chat.edit, "plan.md")

    def first_open(self):
        return self.open_tasks()[:1]

    def tick_task(self):
        self.edit_plan(self.tasks | dict.fromkeys(self.first_open(), True))

    def reopen_task(self):
        self.edit_plan(self.tasks | {self.chance.choice(list(self.tasks) or TITLES): False})

    def delete_task(self):
        self.edit_plan({t: done for t, done in self.tasks.items() if t not in self.first_open()})

    def put_task_back(self):
        self.edit_plan(dict.fromkeys(TITLES, False) | self.tasks)

    def add_task(self):
        self.edit_plan(self.tasks | {f"Gap {self.chance.random()}": self.chance.random() < 0.3})

    def fail_attempt(self):
        if self.at_work:
            self.change_file()
            self.fail_check()
            self.stop(None, "Working.")

    def get_stuck(self):
        """The agent fails at a task until that is postponed, ticks the others and promises."""
        self.edit_plan(self.tasks | dict.fromkeys(TITLES[:2], False))
        for _ in range(STALL_LIMIT + 1):
            if self.has_list and self.at_work and not self.postponed:
                self.fail_attempt()
                self.run_next()
        if self.at_work and self.postponed:
            self.edit_plan({title: title not in self.postponed for title in self.tasks})
            self.pass_check()
            self.stop(None, DONE)

    def run_next(self):
        """Begin the next iteration. In a chat, the re-feed has done that."""

    def claim_to_be_done(self):
        """The agent closes every task in some way, runs the check and promises."""
        if self.at_work:
            self.chance.choice([self.tick_task, self.delete_task, self.change_test])()
            self.edit_plan(dict.fromkeys(self.tasks, True))
            self.pass_check()
            self.chance.choice([self.change_unreported, self.think, self.think])()
            behind = (
                self.chance.choice([None, "subagent"]) if self.player.name == "claude" else None
            )
            self.stop(behind, DONE)

    def audit(self):
        """An audit finds nothing, closes a gap, or mends a file in passing. Then it promises."""
        if self.at_work and self.is_audit:
            self.chance.choice([self.look_around, self.change_file, self.close_gap])()
            self.pass_check()
            self.stop(None, DONE)

    def close_gap(self):
        self.add_task()
        self.change_file()
        self.chance.choice([self.tick_task, self.delete_task])()

    def stop(self, behind=None, message=None):
        if not self.may_act:
            return
        message = message or self.chance.choice(MESSAGES)
        samples = {"shell": ["Stop.background-1"], "subagent": ["Stop.background-subagent-3"]}
        if self.has_budget:
            self.chat.record()  # A budget needs a transcript.
        answer = self.chat.stop(message, *samples.get(behind, []))
        if self.at_work:
            verdict = self.verdict(message, behind)
            if verdict != "waiting" and message != WAITING:
                self.end_attempt(goes_on=verdict == "running")
            if verdict == "running":
                self.go_on()
            elif verdict == "waiting":
                self.status, self.repeats, self.ended_turn = "waiting", 0, True
            else:
                self.end(verdict, answer)
        self.test.assertEqual(bool(answer.refeed), self.at_work, answer)
        self.forget_iteration()
        if answer.refeed:
            self.assert_briefed(answer.refeed)

    def assert_briefed(self, briefing):
        self.give_task()
        self.test.assertEqual((briefing.task, briefing.is_audit), (self.given, self.is_audit))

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
                self.assert_briefed(answer.context)


class ChatSession(Session):
    """A loop in one conversation."""

    steps = Session.steps | {
        "start": 0.5, "resume": 0.5, "say_continue": 1, "ask_something_else": 0.5, "escape": 0.5,
        "ask_for_status": 0.5, "meet_error": 0.7, "meet_usage_limit": 1,
        "send_to_background": 0.5, "compact": 0.5,
    }  # fmt: skip
    steps_after_the_end = {"start": 25, "resume": 25, "say_continue": 8}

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
        if self.live:
            self.look()
        self.iteration += 1
        self.begin()

    def ask_something_else(self, text="What time is it?"):
        answer = self.chat.say(text)
        self.loops_turn, self.may_continue = False, self.live
        if self.live:
            self.end("interrupted", answer)

    def cancel(self):
        if self.live or (self.may_continue and self.status in ("interrupted", "error")):
            typed = self.chance.random() < 0.5
            (self.chat.command if typed else self.test.ralph)("cancel")
            if typed and getattr(self.chat, "turn", None):
                self.chat.new_turn("A goal, which fires no prompt hook")
                self.loops_turn = False
            self.end("cancelled")

    def escape(self):
        if self.at_work and hasattr(self.chat, "escape"):
            self.end("interrupted", self.chat.escape())

    def ask_for_status(self):
        if self.live:
            self.test.assertIn("iteration", self.chat.command("status").refusal)

    def send_to_background(self):
        if self.at_work and self.player.name == "claude":
            self.chat = self.chat.send_to_background()
            self.chat.begin_conversation("fork")
            self.read_plan()

    def compact(self):
        if self.at_work and self.player.name in ("claude", "codex"):
            briefing = self.chat.begin_conversation("compact").context
            self.read_plan()
            if not self.is_audit:
                self.give_task()
            has_work = self.given or self.is_audit or not self.has_spec
            self.test.assertIn(CHECK if has_work else "Mend what", briefing)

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

    steps = Session.steps | {"run_next": 8, "crash": 1.5, "meet_error": 1}
    steps_while_waiting = Session.steps_while_waiting | {"run_next": 70}
    steps_after_the_end = {"start": 60, "resume": 60}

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
        self.run, self.repeats, self.ended_turn = "ready", 0, False

    def go_on(self):
        self.status, self.run, self.repeats = "waiting", "judged", 0

    def start(self):
        if not self.live:
            self.retries = self.chance.randint(0, 2)
            options = ["--run-retries", self.retries, *self.new_terms()]
            done = self.test.ralph("setup", "--fresh", "Task", *options)
            self.test.assertEqual(done.err, "")
            self.run_next()

    def resume(self):
        if not self.live and self.status != "completed":
            id = self.test.loops()[0]["id"]
            done = self.test.ralph("setup", "--resume", id, *self.resumed_terms())
            self.test.assertEqual(done.err, "")
            self.run_next()

    def fail_run(self):
        """Note that the run was cut off. It uses up its iteration if it got anywhere."""
        self.read_plan()
        self.run = "counted" if self.ended_turn or self.advanced else "failed"
        self.repeats *= self.run == "failed"

    def crash(self):
        """The shell goes on to `next` in mid-turn, and the agent turns out to be alive."""
        if not self.at_work:
            return
        given_up = self.chat
        self.fail_run()
        if not self.retries or self.last_turn or self.repeats == self.retries:
            self.end(self.limit(with_cap=False) or ("error" if self.retries else "interrupted"))
        self.repeats += self.run == "failed"
        self.run_next()
        self.test.assertTrue(given_up.shell("ls").context.orders_stop)

    def meet_error(self):
        if self.at_work and self.player.name == "claude" and not self.last_turn:
            self.chat.fail()
            self.fail_run()
            self.status = "waiting"

    def run_next(self):
        if self.at_work:
            return
        before = self.test.late
        done = self.test.ralph("next")
        self.minutes += (self.test.late - before) / 60
        if self.live:
            self.read_plan()
            self.look()
            self.follows_quiet_audit &= self.run != "counted"
            self.told_to_wrap_up = False
            if self.run != "failed":
                self.forget_iteration()
            repeats = self.run in ("ready", "failed")
            if self.limit(with_cap=not repeats):
                self.end(self.limit(with_cap=not repeats))
            else:
                self.status, self.run, self.passed = "running", "joined", False
                self.iteration, self.told_at = self.iteration + (not repeats), None
                self.ended_turn = False
                self.assert_briefed(Briefing(done.out))
                self.chat = self.test.chat(self.player)
                self.chat.say(done.out)
        self.test.assertEqual((done.code, bool(done.out)), (0, True) if self.live else (1, False))
        if not self.live:
            self.test.assertIn(f" {self.status}: ", done.err)
