"""Run the real Claude Code or Gemini CLI against a scripted model, cut off from everything else.

Every start of a CLI gets its own network namespace (loopback only), an environment built from
nothing, a scratch home and a made-up key. Needs Linux, `ip`, `tmux` and the right to `unshare -n`.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
BIN = Path(os.environ.get("HOST_CLI_BIN") or HERE.parents[1] / ".tools/hosts/node_modules/.bin")
NODE = os.path.dirname(shutil.which("node") or "/usr/bin/node")
PATH = os.pathsep.join([os.path.dirname(sys.executable), NODE, "/usr/bin:/bin:/usr/sbin:/sbin"])
KEY = "sk-ant-made-up-key-00000000000000000000"


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value), "utf-8")


def prepare_claude(home, project):
    """Skip the first-run screens, and return the host's own environment variables."""
    write_json(home / ".claude/.claude.json", {
        "hasCompletedOnboarding": True, "theme": "dark",
        "customApiKeyResponses": {"approved": [KEY[-20:]], "rejected": []},
        "projects": {str(project): {"hasTrustDialogAccepted": True}},
    })  # fmt: skip
    return {
        "CLAUDE_CONFIG_DIR": str(home / ".claude"), "CLAUDE_CODE_TMPDIR": str(home / "tmp"),
        "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": "{url}",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }  # fmt: skip


def prepare_gemini(home, project):
    """Skip the first-run screens, and return the host's own environment variables."""
    write_json(home / ".gemini/settings.json", {
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False}, "telemetry": {"enabled": False},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "model": {"name": "gemini-2.5-flash"},
    })  # fmt: skip
    write_json(home / ".gemini/trustedFolders.json", {str(project.parent): "TRUST_FOLDER"})
    return {
        "GEMINI_API_KEY": "made-up-key", "GOOGLE_GEMINI_BASE_URL": "{url}",
        "GEMINI_CLI_NO_RELAUNCH": "1",
    }  # fmt: skip


PREPARE = {"claude": prepare_claude, "gemini": prepare_gemini}
READY = {"claude": "\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT}", "gemini": "Type your"}


class Lab:
    """One host, with a scratch home beside the given project."""

    def __init__(self, host, project):
        self.host, self.project, self.home = host, project, project.parent / "home"
        (self.home / "tmp").mkdir(parents=True)
        self.outer_env = {"PATH": PATH, "LANG": "C.UTF-8", "HOME": str(self.home)}
        self.env = dict(self.outer_env, SHELL="/bin/bash", TERM="xterm-256color")
        self.env.update(PREPARE[host](self.home, project), TMPDIR=str(self.home / "tmp"))
        self.starts = 0

    def cli(self, *args, stdin="", **options):
        """Run the CLI to its end."""
        run = Run(self, args, **options)
        with (self.home / "output").open("w+", encoding="utf-8") as output:
            done = subprocess.run(run.command, input=stdin.encode(), env=self.outer_env,
                                  stdout=output, stderr=output, check=False)  # fmt: skip
            output.seek(0)
            run.code, run.output = done.returncode, output.read()
        return run

    def terminal(self, *args, **options):
        """Start the interactive CLI. Use as a context manager."""
        return Terminal(self, args, **options)


class Run:
    """One start of a CLI, and what the model was sent during it."""

    def __init__(self, lab, args, script=("ok",), cwd=None, timeout=120):
        lab.starts += 1
        job = lab.home / f"job-{lab.starts}.json"
        self.lab, self.log, self.pid = lab, job.with_suffix(".log"), job.with_suffix(".pid")
        self.log.touch()
        write_json(job, {
            "argv": [str(BIN / lab.host), *map(str, args)], "env": lab.env, "script": script,
            "cwd": str(cwd or lab.project), "log": str(self.log), "pid": str(self.pid),
            "timeout": timeout,
        })  # fmt: skip
        self.command = ["unshare", "-n", sys.executable, str(HERE / "model.py"), str(job)]

    @property
    def requests(self):
        return [json.loads(line) for line in self.log.read_text("utf-8").split("\n")[:-1]]

    @property
    def turns(self):
        """The new text in each request."""
        return [request["newest"] for request in self.requests]


class Terminal(Run):
    """The interactive CLI, in a private tmux server."""

    def __enter__(self):
        self.tmux("new-session", "-d", "-x", "120", "-y", "90", shlex.join(self.command))
        self.wait(READY[self.lab.host])
        time.sleep(1.5)
        return self

    def __exit__(self, *_):
        self.crash()
        self.tmux("kill-server")

    def tmux(self, *args, stdin=None):
        command = ["tmux", "-u", "-S", str(self.pid.with_suffix(".tmux")), "-f", "/dev/null", *args]
        return subprocess.run(command, env=self.lab.outer_env, input=stdin, capture_output=True,
                              encoding="utf-8", check=False).stdout  # fmt: skip

    def screen(self):
        lines = self.tmux("capture-pane", "-p", "-J", "-S", "-500").split("\n")
        return "\n".join(line.rstrip() for line in lines if line.strip())

    def keys(self, *keys):
        self.tmux("send-keys", *keys)
        time.sleep(0.8)

    def paste(self, text):
        self.tmux("load-buffer", "-", stdin=text)
        self.tmux("paste-buffer", "-p", "-r")
        time.sleep(1)

    def say(self, text):
        """Type a line and send it. The space closes the menu of slash commands."""
        self.keys("-l", text + " ")
        self.keys("Enter")

    def crash(self):
        """Kill the CLI, so that it fires no hook."""
        try:
            os.kill(int(self.pid.read_text()), signal.SIGKILL)
            self.pid.unlink()
        except OSError:  # it has ended already
            pass

    def wait(self, until, timeout=60):
        """Wait for text on the screen, or for a function to return true."""
        deadline = time.time() + timeout
        while not (until() if callable(until) else until in self.screen()):
            if time.time() > deadline:
                raise AssertionError(f"never saw {until!r} on:\n{self.screen()}")
            time.sleep(0.25)
        time.sleep(0.5)
