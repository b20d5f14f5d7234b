"""`script`: the night's shell loop, run in real shells with a stand-in for the host.

The project's path has a space and an apostrophe. PowerShell 7 is used if `pwsh` is on the PATH.
"""

import json
import os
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

SHELLS = [[shell, "-e"] for shell in ("dash", "bash") if shutil.which(shell)] or [["sh", "-e"]]
PWSH = shutil.which("pwsh")
ARGUMENTS = ["--model", 'it\'s $HOME `id` "x" \\ é\u201c', "a\\\\b; *", "{id}"]

# Notes its arguments, does what the next line of the file `steps` says, and fails.
HOST = f"""\
#!{sys.executable}
import io, json, os, pathlib, sys, time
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
        time.sleep(60)
sys.exit(3)
"""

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

    def test_the_users_own_permissions_take_the_place_of_the_default(self):
        self.setup()
        for host, flag in (("codex", "--sandbox"), ("gemini", "--approval-mode")):
            for args in ([], ["--", flag, "mine"]):
                self.assertEqual(self.ralph("script", host, *args).out.count(flag), 1)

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
        self.call.unlink(missing_ok=True)
        os.environ.update(PATH=f"{host.parent}:{os.environ['PATH']}", POWERSHELL_UPDATECHECK="Off")
        os.environ.update(POWERSHELL_TELEMETRY_OPTOUT="1")

    def start(self, shell, *steps):
        """Pipe a new loop's script to a shell, and leave that pipe open."""
        self.prepare(*steps)
        self.setup("--promise", "DONE", "--max-iterations", "2")
        with mock.patch("ralph.WINDOWS", shell[0] == PWSH):
            text = self.ralph("script", "claude", "--", *ARGUMENTS).out
        self.log = self.write("../night.txt", "")
        with self.log.open("w") as log:
            process = subprocess.Popen(
                shell, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=self.scratch,
                start_new_session=True, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL),
            )  # fmt: skip
        self.addCleanup(process.stdin.close)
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

    def fresh_id(self):
        return next(loop["id"] for loop in self.loops() if loop["fresh"])

    def assert_cancels(self, shell, send):
        process, other = self.start(shell, "hang"), self.chat(Claude)
        other.start("A chat's loop")
        while not self.call.exists() or not self.call.read_text():
            self.assertIsNone(process.poll())
            time.sleep(0.05)
        send(process)
        self.assertNotEqual(process.wait(30), 0)
        self.assertEqual([loop["status"] for loop in self.loops()[:2]], ["running", "cancelled"])
        other.command("cancel")

    def test_it_exits_0_only_if_its_own_loop_completed_and_passes_its_arguments_as_text(self):
        for shell in SHELLS:
            self.assert_runs(shell)

    def test_ctrl_c_and_sigterm_cancel_its_loop_and_no_other(self):
        for shell in SHELLS:
            self.assert_cancels(shell, lambda process: os.killpg(process.pid, signal.SIGINT))
            self.assert_cancels(shell, subprocess.Popen.terminate)

    @unittest.skipUnless(PWSH, "needs PowerShell")
    def test_the_form_for_windows_does_the_same_in_powershell(self):
        shell = [PWSH, "-NoProfile", "-Command", "-"]
        self.assert_runs(shell)
        self.assert_cancels(shell, lambda process: os.killpg(process.pid, signal.SIGINT))

    def test_a_script_that_was_copied_from_the_last_releases_readme_still_works(self):
        self.prepare("Working.", DONE)
        done = subprocess.run(
            ["sh", "-c", COPIED_SCRIPT], cwd=self.root, input=b"", capture_output=True
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assert_loop(status="completed", iteration=2)
