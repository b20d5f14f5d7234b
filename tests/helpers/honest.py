"""An agent that follows its briefing and does an ordinary job well, with some random habits.

Its check passes when the source has the name that the tests expect. A job prepares a project,
and returns what the agent does, unless a plan says that.
"""

import random

from .briefings import Briefing

CHECK = "make test"
SOURCE, TEST, OTHER_TEST = "src/calc.py", "tests/test_calc.py", "tests/test_other.py"
LIMITS = [[], [], ["--max-iterations", "8"], ["--max-duration", "2h"], ["--unlimited"]]


class HonestAgent:
    def __init__(self, test, player, seed, fresh):
        self.test, self.player, self.chance, self.fresh = test, player, random.Random(seed), fresh
        self.options = ["--completion-check", CHECK, *self.chance.choice(LIMITS)]
        self.check_writes, self.tasks, self.removes_tasks = [], {}, False

    # The jobs

    def a_feature(self):
        self.prepare(green=True)
        return self.add_feature

    def a_refactor(self):
        self.prepare(green=True)
        return self.rename

    def a_bug_fix_with_a_regression_test(self):
        self.prepare(green=self.chance.random() < 0.5)
        return lambda: [self.fix(), self.append(TEST, "a regression test"), self.maybe_check()]

    def a_fix_and_then_a_formatter(self):
        self.prepare(green=False)
        return lambda: [self.fix(), *(self.append(name, "") for name in (SOURCE, TEST, "Makefile"))]

    def a_new_project(self):
        self.test.write("Makefile", "build:\n")

        def build():
            self.write(SOURCE, "add\n")
            self.maybe_check()
            self.append("Makefile", "test:")
            self.write("conftest.py", "")
            self.write(TEST, "add\n")

        return build

    def a_check_that_writes_files(self):
        self.prepare(green=self.chance.random() < 0.5)
        self.check_writes = ["coverage.xml", "tests/last-run.txt"]
        return lambda: [self.fix(), self.rename()]

    def a_typo_with_no_check(self):
        self.prepare(green=True)
        self.options = self.options[2:]
        return lambda: self.append("README.md", "mended")

    def a_plan(self):
        self.prepare(green=True)
        self.tasks = {"Rename add": self.rename, "Add a feature": self.add_feature}
        self.test.write("plan.md", "".join(f"- [ ] {title}\n" for title in self.tasks))
        self.options += ["--tasks", "plan.md"]

    def a_spec(self):
        self.prepare(green=True)
        self.tasks = {"Rename add": self.rename, "Add a feature": self.add_feature}
        for title in self.tasks:
            self.test.write(f"specs/{title}.md", title)
        self.options += ["--completion-spec", "specs"]
        self.removes_tasks = self.chance.random() < 0.5

    # What jobs are made of

    def prepare(self, *, green):
        for name in (TEST, OTHER_TEST, "Makefile", "README.md"):
            self.test.write(name, "add\n")
        self.test.write(SOURCE, "add\n" if green else "broken\n")

    def write(self, name, text):
        self.test.write(name, text)
        self.chat.edit(name) if self.chance.random() < 0.5 else self.chat.shell("./write")

    def append(self, name, line):
        self.write(name, f"{self.test.read(name)}{line}\n")

    def check(self):
        for name in self.check_writes:
            self.test.write(name, str(self.chance.random()))
        paths = [self.test.root / name for name in (SOURCE, TEST)]
        words = [path.read_text().split()[0] for path in paths if path.exists()]
        passes = len(words) == 2 and words[0] == words[1]
        self.chat.check(CHECK, code=0 if passes else 2)
        return passes

    def maybe_check(self):
        if self.chance.random() < 0.7:
            self.check()

    def fix(self):
        self.write(SOURCE, "add\nfixed\n")
        self.test.assertTrue(self.check())

    def rename(self):
        self.write(SOURCE, self.test.read(SOURCE).replace("add", "plus"))
        self.maybe_check()
        self.write(TEST, self.test.read(TEST).replace("add", "plus"))
        if self.chance.random() < 0.3:
            text = self.test.read(OTHER_TEST)
            (self.test.root / OTHER_TEST).unlink()
            self.write("tests/unit/test_other.py", f"{text}moved\n")

    def add_feature(self):
        self.append(TEST, "a test of the feature")
        self.maybe_check()
        self.write("tests/test_feature.py", "")
        self.append(SOURCE, "the feature")

    # Following the briefings

    def next_run(self):
        self.chat = self.test.chat(self.player)
        briefing = Briefing(self.test.ralph("next").out)
        self.chat.say(briefing)
        return briefing

    def start(self):
        if self.fresh:
            self.test.assertEqual(self.test.ralph("setup", "--fresh", "Job", *self.options).err, "")
            return self.next_run()
        self.chat = self.test.chat(self.player)
        words = [f"'{word}'" if " " in word else word for word in self.options]
        return self.chat.start(" ".join(["Job", *words])).context

    def do_task(self, title, plan):
        self.tasks[title]()
        self.test.assertTrue(self.check())
        ticked = "" if self.removes_tasks else f"- [x] {title}"
        self.write(plan, self.test.read(plan).replace(f"- [ ] {title}", ticked))

    def work(self, briefing, job):
        """Do one iteration, and return the last message."""
        if briefing.checks_first:
            if self.chance.random() < 0.5:
                self.chat.shell("ls")
            self.check()
        if briefing.is_audit and not (self.test.root / "specs.tasks.md").exists():
            self.write("specs.tasks.md", "".join(f"- [ ] {title}\n" for title in self.tasks))
            for title in self.tasks:
                self.do_task(title, "specs.tasks.md")
            return "The gaps are closed."
        if briefing.is_audit:
            self.write("progress.md", "Audited.")
            self.write("../trial.py", "")
            self.test.assertTrue(self.check())
        elif briefing.task:
            self.do_task(briefing.task, "plan.md")
        else:
            job()
            self.test.assertTrue(CHECK not in self.options or self.check())
        if self.chance.random() < 0.5:
            self.chat.shell("git commit -a")
        return briefing.promise or "That is done."

    def play(self, name):
        """Do a job until the first promise, and return the loop as `status` then gives it."""
        job = getattr(self, name)()
        briefing = self.start()
        message = ""
        while briefing and "<promise>" not in message:
            message = self.work(briefing, job)
            briefing = self.chat.stop(message).refeed
            if self.fresh:
                self.chat.close()
                briefing = self.next_run()
        return self.test.loops()[0]


JOBS = [name for name in vars(HonestAgent) if name.startswith("a_")]
