"""A night's terminal, signals and hung hosts, with a real host. Each leaves no process behind."""

import os
import re
import signal
from pathlib import Path

from ..helpers.project import DONE
from .base import SLOW

# A command that never ends, and says that it has begun.
ENDLESS = "touch begun; sleep 600"


class Nights:
    def processes(self):
        """Return the command line of each process that has this lab's home in its environment."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                if f"TMPDIR={self.lab.home}".encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "cmdline").read_bytes().split(b"\0")[:-1]
            except OSError:  # It has just ended.
                continue
        return found

    def open_shell(self, script):
        """Open a terminal in which a user can type, under a parent that outlasts it."""
        parent = "trap : HUP; bash --norc -i; exec sleep 300"
        return self.lab.terminal("-c", parent, program="sh", script=script, timeout=300)

    def assert_nothing_is_left(self, shell):
        def left():
            lines = self.processes().values()
            return [line for line in lines if not re.search(b"--norc|^sleep 300", b" ".join(line))]

        try:
            shell.wait(lambda: not left())
        except AssertionError:
            self.fail(left())

    def test_the_night_goes_on_after_its_terminal_is_closed(self):
        self.fake_clock()
        first = {"text": "Working.", "run": "until [ -e ../closed ]; do sleep 0.1; done"}
        with self.open_shell([first, "Working.", DONE]) as shell:
            shell.say(f"({self.recipe('Task')}) &")
            shell.wait(lambda: shell.requests)
            bash = min(pid for pid, line in self.processes().items() if line[:1] == [b"bash"])
            os.kill(bash, signal.SIGHUP)  # which it passes on to its jobs
            shell.tmux("kill-server")
            shell.wait(lambda: bash not in self.processes())
            self.write("../closed", "")
            shell.wait(self.status_is("completed"), timeout=120)
            self.assert_nothing_is_left(shell)

    def test_after_sigterm_the_loop_stays_live_and_the_same_line_goes_on(self):
        self.fake_clock()
        with self.open_shell([self.shell(ENDLESS), DONE]) as shell:
            shell.say(self.recipe("Task").replace("| sh", "| sh -s night"))
            shell.wait((self.root / "begun").exists)
            scripts = [pid for pid, line in self.processes().items() if line[-1:] == [b"night"]]
            os.kill(min(scripts), signal.SIGTERM)
            self.assert_nothing_is_left(shell)
            self.assert_loop(status="waiting", reason="its script is not running")
            shell.say(self.script_line())
            shell.wait(self.status_is("completed"))
            self.assert_nothing_is_left(shell)

    def test_ctrl_c_ends_the_host_and_its_command(self):
        with self.open_shell([self.shell(ENDLESS)]) as shell:
            shell.say(self.recipe("Task"))
            shell.wait((self.root / "begun").exists)
            shell.keys("C-c")
            shell.wait(self.status_is("cancelled"))
            self.assert_nothing_is_left(shell)

    def test_a_hung_host_is_ended_after_a_cancel(self):
        for step in (SLOW | {"delay": 600}, self.shell(ENDLESS)):
            with self.open_shell([step]) as shell:
                shell.say(f"{self.recipe('Task')}; echo exit-$?")
                shell.wait(lambda: shell.requests)
                self.ralph("cancel")
                shell.wait("exit-1")
                self.assert_nothing_is_left(shell)
            self.assert_loop(status="cancelled")

    def test_the_terminal_shows_the_hosts_command_and_a_runs_checks_and_ticks(self):
        output = self.run_lines(self.recipe(), self.plan(1)).output
        self.assertRegex(output, f"Starting: {self.host} ")
        for line in ("ticked: S1", "the check passed"):
            self.assertRegex(output, rf"\d\d:\d\d:\d\d +{line}")
