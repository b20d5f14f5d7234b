"""What the tests of every real host share."""

import shutil

from ..helpers.project import REPO, ProjectTest
from .lab import Lab

COMMIT = "git -c user.name=Test -c user.email=test@example.invalid commit"
SLOW = {"text": "Too late.", "delay": 60}


def call(tool, **arguments):
    """Return the step of a script that calls one tool."""
    return {"tools": [(tool, arguments)]}


class HostTest(ProjectTest):
    """A project with Ralph installed for one host. Subclasses supply the host's own words."""

    backgrounded = "background"  # why a check that was left running does not count
    headless_words = ("-p",)  # before a prompt
    obeys = ()  # steps of an agent that stops when told to, for a host that cannot be halted

    def setUp(self):
        super().setUp()
        self.git("init", "-b", "main")
        self.lab = Lab(self.host, self.root)
        self.assertEqual(self.ralph("install", self.host).code, 0)

    def headless(self, prompt, script=("Working {n}.",), *args, **options):
        return self.lab.cli("-p", prompt, *self.permissions, *args, script=script, **options)

    def assert_answered(self, command, words):
        run = self.headless(command)
        self.assertIn(words, run.output)
        self.assertEqual(run.requests, [])

    def as_read(self, text):
        """Return the text of a request as a model would understand it."""
        return text

    def without_retries(self):
        """Make the host give up at an API error, where it would first try again by itself."""

    def uninstall(self):
        self.ralph("install", self.host, "--remove")
        (self.root / "ralph.py").unlink()

    def checkout(self):
        """Copy the working tree to a git repository outside it."""
        copy = self.scratch / "a checkout"
        for name in ("plugin", ".claude-plugin", ".codex-plugin"):
            shutil.copytree(REPO / name, copy / name)
        for name in ("ralph.py", "LICENSE", "Makefile"):
            shutil.copy(REPO / name, copy)
        for args in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "Ralph"]):
            self.git(*args, cwd=copy)
        return copy

    def assert_three_turns(self, command=None):
        run = self.headless(f"{command or self.loop} Task --max-iterations 3")
        self.assertEqual(len(run.requests), 3, run.output)
        self.assert_loop(status="max_iterations", iteration=3)
        return run

    def needs_permission(self, command):
        return self.shell(command)

    def status_is(self, status):
        return lambda: [loop["status"] for loop in self.loops()][:1] == [status]
