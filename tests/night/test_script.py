"""`script`: the night's shell loop, run in real shells with a stand-in for the host.

The project's path has a space and an apostrophe. PowerShell 7 is used if `pwsh` is on the PATH.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import unittest
from unittest import mock

from ..helpers.players import Claude
from ..helpers.project import DONE, REPO, SCRIPT, posix_only
from ..helpers.runs import FreshTest

SHELLS = [
    [shell, *flag] for shell in ("dash", "bash") if shutil.which(shell) for flag in ([], ["-e"])
]
PWSH = shutil.which("pwsh")
ARGUMENTS = ["--model", 'it\'s $HOME `id` "x" \\ é\u201c', "a\\\\b; *", "{id}"]

# Notes its arguments, does what the next line of the file `steps` says, and fails.
HOST = f"""\
#!{sys.executable}
import io, json, os, pathlib, signal, subprocess, sys, time
sys.path.insert(0, {str(REPO)!r})
import ralph
prompt = sys.stdin.read() or sys.argv[sys.argv.index("-p") + 1]
steps = pathlib.Path(sys.argv[0]).with_name("steps")
step, *rest = steps.read_text().split("\\n")
steps.write_text("\\n".join(rest))
for event in ("UserPromptSubmit", "Stop"):
    payload = dict(hook_event_name=event, prompt=prompt, session_id=str(os.getpid()))
    data = json.dumps(dict(payload, last_assistant_message=step)).encode()
    sys.stdin = io.TextIOWrapper(io.BytesIO(data))
    ralph.main(["hook"])
    steps.with_name("call").write_text(json.dumps([os.getpid(), *sys.argv[1:]]))
    if step == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as Gemini does
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        steps.with_name("pids").write_text(f"{{os.getpid()}} {{child.pid}}")
        time.sleep(600)
    if step == "wait":
        steps.with_name("pids").write_text(str(os.getpid()))
        while not steps.with_name("go").exists():
            time.sleep(0.05)
        step = {DONE!r}
sys.exit(3)
"""

# Skips the waits of `next`, and those of `watch` beside a host that the file `hurry` names.
CLOCK = """\
import pathlib, sys, time
def sleep(seconds, sleep=time.sleep):
    hurry, fault, go = map(pathlib.Path(__file__).with_name, ("hurry", "fault", "go"))
    if "watch" in sys.argv and fault.exists():
        go.touch()
        raise MemoryError
    if "next" not in sys.argv and not (hurry.exists() and hurry.read_text() in sys.argv):
        sleep(0.1 if "watch" in sys.argv else seconds)
time.sleep = sleep
"""
SLEEP = '#!/bin/sh\n[ "$1" = 3 ] && set 0.1\nexec {} "$1"\n'
# What release 1.6.0 told its users to save.
COPIED_SCRIPT = f"""\
python3 "{SCRIPT}" setup --fresh --run-retries 3 Task --promise DONE --max-iterations 40 || exit
trap 'python3 "{SCRIPT}" cancel; exit 130' INT
while prompt=$(python3 "{SCRIPT}" next); do
  claude -p "$prompt" --allowedTools 'Edit,Write,Bash'
done
python3 "{SCRIPT}" status --exit-code
"""


class Printing(FreshTest):
    def test_what_cannot_be_run_is_refused_and_what_is_printed_exits_1(self):
        def assert_refused(host, *words):
            done = self.ralph("script", host)
            self.assert_refused(done, *words)
            self.assertEqual(done.out.strip(), "exit 1")

        assert_refused("claude", "setup --fresh")
        self.setup()
        assert_refused("cursor", "fire hooks")
        assert_refused("vim", "usage")
        self.ralph("cancel")
        assert_refused("claude", "cancelled", "setup --resume")

    def test_failed_runs_are_repeated_three_times_unless_the_user_says_otherwise(self):
        self.fake_sleep()
        for options, repeats in (([], 3), (["--run-retries", "1"], 1), (["--run-retries", "0"], 0)):
            self.setup(*options)
            self.ralph("script", "claude")
            for _ in range(repeats + 1):
                self.run_next()  # as after a reboot
            self.assertEqual(self.ralph("next").code, 1)

    def test_it_bypasses_no_approval_and_the_ending_says_how_to_give_one(self):
        for host, bypass in (("gemini", "GEMINI_CLI_TRUST"), ("codex", "bypass-hook-trust")):
            self.setup()
            self.assertNotIn(bypass, self.ralph("script", host).out)
            self.ralph("next")
            self.assertRegex(self.ralph("next").err, f"(?s)no hook saw.*start `{host}`.*{bypass}")

    def test_the_users_own_permissions_take_the_place_of_ralphs_and_a_denial_does_not(self):
        self.setup()
        default = {"claude": "Edit,Write,Bash", "codex": "workspace-write", "gemini": "=yolo"}
        for host, own, others in (
            (
                "claude",
                ["--allowedTools 'Edit,Bash(make test)'", "--allowed-tools=mcp__a,Read",
                 "--allowedTools mcp__a Read", "--permission-mode dontAsk"],
                ["--allowedTools mcp__a,mcp__b --model x", "--disallowedTools WebFetch"],
            ),
            (
                "codex",
                ["-s read-only", "--profile mine", "-p mine", "--approve-for-me",
                 "-c sandbox_mode=x"],
                ["--add-dir .git", "-c sandbox_workspace_write.network_access=true",
                 "--dangerously-bypass-hook-trust", "--skip-git-repo-check"],
            ),
            (
                "gemini",
                ["--approval-mode auto_edit", "--allowed-tools write_file"],
                ["--allowed-mcp-server-names a", "--sandbox"],
            ),
        ):  # fmt: skip
            for args in ("", *own, *others):
                text = self.ralph("script", host, "--", *shlex.split(args)).out
                self.assertEqual(default[host] in text, args not in own, args)

    def test_a_script_that_was_killed_is_known_to_be_dead_within_a_minute(self):
        self.setup()
        self.ralph("next", "--claim")
        self.run_next()
        self.assert_loop(status="running")
        self.later(59)
        self.assert_loop(status="waiting", reason="its script is not running")
        self.assertRegex(self.ralph("status").out, "Next: .* script claude")
        self.fake_sleep()
        self.run_next()  # from a shell loop of the user's own
        self.assert_loop(status="running", reason=None)

    def test_under_it_codex_is_asked_to_commit_if_git_lets_it(self):
        self.write("plan.md", "- [ ] One")
        self.setup("--tasks", "plan.md")
        self.ralph("script", "codex")
        self.assertRegex(self.ralph("next").out, "commit only .* if git lets you")

    @posix_only
    def test_a_refusal_in_a_terminal_is_two_lines(self):
        terminal, its_device = os.openpty()
        command = [sys.executable, SCRIPT, "script", "claude"]
        subprocess.run(command, cwd=self.root, stdout=its_device, stderr=its_device)
        with open(terminal) as screen, open(its_device):
            self.assertRegex(screen.readline() + screen.readline(), "^ralph: .*\nexit 1\n$")

    def test_next_with_an_id_concerns_that_loop_only(self):
        self.setup()
        first = self.loops()[0]["id"]
        self.ralph("cancel")
        self.setup()
        self.assert_refused(self.ralph("next", first), "cancelled")
        self.assert_refused(self.ralph("next", "../x"), "no such loop")
        self.run_next()


@posix_only
class Running(FreshTest):
    def prepare(self, *steps):
        self.write("../bin/steps", "\n".join(steps))
        host = self.write("../bin/claude", HOST)
        host.chmod(0o755)
        self.call = host.with_name("call")
        for name in ("call", "pids", "hurry", "fault", "go"):
            host.with_name(name).unlink(missing_ok=True)
        self.write("../bin/sitecustomize.py", CLOCK)
        self.write("../bin/sleep", SLEEP.format(shutil.which("sleep", path=os.defpath))).chmod(
            0o755
        )
        os.environ["PYTHONPATH"] = str(host.parent)
        os.environ.update(PATH=f"{host.parent}:{os.environ['PATH']}", POWERSHELL_UPDATECHECK="Off")
        os.environ.update(POWERSHELL_TELEMETRY_OPTOUT="1")

    def start(self, shell, *steps, options=()):
        """Pipe a new loop's script to a shell, and leave that pipe open."""
        self.prepare(*steps)
        self.setup("--promise", "DONE", "--max-iterations", "2", *options)
        return self.run_script(shell)

    def run_script(self, shell, output=None):
        with mock.patch("ralph.WINDOWS", shell[0] == PWSH):
            text = self.ralph("script", "claude", "--", *ARGUMENTS).out
        self.log = self.write("../night.txt", "")
        with self.log.open("w") as log:
            process = subprocess.Popen(
                shell, stdin=subprocess.PIPE, stdout=output or log, stderr=output or log,
                cwd=self.scratch,
                start_new_session=True, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL),
            )  # fmt: skip
        self.addCleanup(process.stdin.close)
        self.text = text
        process.stdin.write(text.encode())
        process.stdin.flush()
        return process

    def assert_runs(self, shell):
        for last, code, status in ((DONE, 0, "completed"), ("No.", 1, "max_iterations")):
            process = self.start(shell, "Working.", last)
            other = self.chat(Claude)
            other.start("A chat's loop")
            other.stop(DONE)
            self.assertEqual(process.wait(120), code, self.log.read_text())
            self.assertEqual(self.log.read_text().count(f"\nRalph loop {self.fresh_id()}"), 1)
            self.assertIn(f" {status}: ", self.log.read_text())
            self.assertEqual(json.loads(self.call.read_text())[3:7], ARGUMENTS)
            shown = re.search("Starting: (.*)", self.log.read_text("utf-8", "replace"))[1]
            self.assertRegex(shown, r"^claude --allowedTools .* --model .*\$HOME `id`")

    def fresh_id(self):
        return next(loop["id"] for loop in self.loops() if loop["fresh"])

    def wait_for_host(self, process):
        """Return the processes of a host that has begun to hang or to wait."""
        path = self.call.with_name("pids")
        while not path.exists() or not path.read_text():
            self.assertIsNone(process.poll(), self.log.read_text())
            time.sleep(0.05)
        pids = path.read_text().split()
        path.unlink()
        return pids

    def assert_nothing_is_left(self, process, pids):
        """Wait until these and the script's own processes are gone, or the runner gives up."""
        while True:
            text = subprocess.check_output(["ps", "-A", "-o", "pid=,pgid=,stat="], text=True)
            alive = [row.split()[:2] for row in text.splitlines() if "Z" not in row]
            if not any(pid in pids or group == str(process.pid) for pid, group in alive):
                return
            time.sleep(0.05)

    def assert_cancels(self, shell):
        process, other = self.start(shell, "hang"), self.chat(Claude)
        other.start("A chat's loop")
        pids = self.wait_for_host(process)
        os.killpg(process.pid, signal.SIGINT)
        self.assertNotEqual(process.wait(60), 0)
        self.assertEqual([loop["status"] for loop in self.loops()[:2]], ["running", "cancelled"])
        other.command("cancel")
        return process, pids

    def test_it_exits_0_only_if_its_own_loop_completed_and_passes_its_arguments_as_text(self):
        for shell in SHELLS:
            self.assert_runs(shell)

    def test_ctrl_c_cancels_its_loop_and_no_other(self):
        for shell in SHELLS:
            self.assert_nothing_is_left(*self.assert_cancels(shell))

    def test_after_sigterm_status_says_that_it_is_not_running_and_the_same_line_goes_on(self):
        for shell in SHELLS:
            process = self.start(shell, "hang", DONE)
            pids = self.wait_for_host(process)
            process.terminate()
            self.assertEqual(process.wait(60), 143)
            self.assert_nothing_is_left(process, pids)
            self.assert_loop(status="waiting", reason="its script is not running")
            self.assertEqual(self.run_script(shell).wait(120), 0, self.log.read_text())

    def test_a_hung_host_is_ended_with_what_it_started_and_no_other_process(self):
        bystander = subprocess.Popen(["sleep", "600"])
        self.addCleanup(lambda: [bystander.kill(), bystander.wait()])
        for shell, (options, act, status) in zip(
            SHELLS * 2,
            (
                ([], lambda: self.ralph("cancel"), "cancelled"),
                (
                    [],
                    lambda: (
                        self.ralph("setup", "--resume", "--max-duration", "1s") and time.sleep(1)
                    ),
                    "max_duration",
                ),
                (["--run-retries", "0"], lambda: None, "interrupted"),
                ([], lambda: None, "completed"),
            ),
        ):
            process = self.start(shell, "hang", DONE, options=options)
            pids = self.wait_for_host(process)
            act()
            self.write("../bin/hurry", pids[0])
            self.assertEqual(process.wait(120), int(status != "completed"), self.log.read_text())
            self.assert_loop(status=status)
            self.assert_nothing_is_left(process, pids)
        self.assertIsNone(bystander.poll())

    def test_a_fault_in_watch_leaves_a_healthy_run_alone(self):
        for shell in SHELLS:
            process = self.start(shell, "wait")
            self.wait_for_host(process)
            self.write("../bin/fault", "")
            self.assertEqual(process.wait(120), 0, self.log.read_text())
            self.assertIn("MemoryError", self.log.read_text())

    def test_a_second_script_is_refused_and_told_of_watch_even_if_it_was_saved(self):
        for shell in SHELLS:
            process = self.start(shell, "wait")
            self.wait_for_host(process)
            self.assert_refused(self.ralph("script", "claude"), "already", "watch")
            second = subprocess.run(shell, input=self.text, text=True, capture_output=True)
            self.assertEqual((second.returncode, "watch" in second.stderr), (1, True))
            self.assertRegex(self.ralph("status").out, "Next: +its script is running.* watch ")
            self.write("../bin/go", "")
            self.assertEqual(process.wait(120), 0, self.log.read_text())

    def test_closing_the_terminal_does_not_end_the_night(self):
        for shell in SHELLS:
            self.prepare("wait", "Working.", DONE)
            self.setup("--promise", "LATER", "--max-iterations", "3")
            terminal, its_device = os.openpty()
            process = self.run_script(shell, output=its_device)
            self.wait_for_host(process)
            for descriptor in (terminal, its_device):
                os.close(descriptor)
            os.killpg(process.pid, signal.SIGHUP)
            self.write("../bin/go", "")
            self.assertEqual(process.wait(120), 1)
            self.assert_loop(status="max_iterations", iteration=3)
            self.assert_nothing_is_left(process, [])

    @unittest.skipUnless(PWSH, "needs PowerShell")
    def test_the_form_for_windows_does_the_same_in_powershell(self):
        shell = [PWSH, "-NoProfile", "-Command", "-"]
        self.assert_runs(shell)
        _, pids = self.assert_cancels(shell)
        subprocess.run(["kill", "-9", *pids], capture_output=True)

    def test_a_script_that_was_copied_from_the_last_releases_readme_still_works(self):
        self.prepare("Working.", DONE)
        done = subprocess.run(
            ["sh", "-c", COPIED_SCRIPT], cwd=self.root, input=b"", capture_output=True
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assert_loop(status="completed", iteration=2)
