"""Run a project's installed hooks as its host would: read the settings, then use a shell."""

import json
import os
import re
import subprocess
import sys

SETTINGS = {
    "claude": ".claude/settings.json",
    "gemini": ".gemini/settings.json",
    "cursor": ".cursor/hooks.json",
    "codex": ".codex/hooks.json",
}
SHELL = [os.environ.get("COMSPEC", "cmd"), "/c"] if os.name == "nt" else ["/bin/sh", "-c"]


def plain_environment():
    """This environment, less whatever a host or a Ralph user may have set in it."""
    names = ("CLAUDE", "GEMINI", "CURSOR", "CODEX", "RALPH", "GIT_", "XDG_CONFIG")
    env = {name: value for name, value in os.environ.items() if not name.startswith(names)}
    return dict(env, PATH=os.path.dirname(sys.executable) + os.pathsep + env.get("PATH", ""))


def counting_python(test):
    """Return a folder with a `python3`, and the file that gets a line each time that starts."""
    starts = test.write("../starts", "")
    script = f'#!/bin/sh\necho >> "{starts}"\nexec "{sys.executable}" "$@"\n'
    shim = test.write("../bin/python3", script)
    shim.chmod(0o755)
    return shim.parent, starts


def commands(settings, payload, windows=os.name == "nt"):
    """The hook commands that these settings run for a payload."""
    entries = settings["hooks"].get(payload["hook_event_name"], [])
    matching = [e for e in entries if re.search(e.get("matcher", ""), payload.get("tool_name", ""))]
    handlers = [handler for entry in matching for handler in entry.get("hooks", [entry])]
    return [
        (windows and handler.get("commandWindows")) or handler["command"] for handler in handlers
    ]


def run_command(command, root, payload, shell=SHELL, cwd=None, **env):
    """Run one hook command in the project."""
    if shell[0] != "/bin/sh":  # Claude Code spells its variable out for Windows' shells
        command = command.replace("${CLAUDE_PROJECT_DIR}", str(root))
    line = [*shell, command] if os.name != "nt" else f'{shell[0]} /s /c "{command}"'
    env = {**plain_environment(), "CLAUDE_PROJECT_DIR": str(root), **env}
    data = json.dumps(payload, ensure_ascii=False).encode()
    return subprocess.run(
        line, cwd=cwd or root, env=env, input=data, capture_output=True, timeout=60
    )


def installed(root, cwd=None, **env):
    """Return a player's `deliver` that goes through the hooks installed in a project."""

    def deliver(host, payload):
        settings = json.loads((root / SETTINGS[host]).read_text("utf-8"))
        output = {}
        for command in commands(settings, payload):
            done = run_command(command, root, payload, cwd=cwd, **env)
            assert done.returncode == 0, done.stderr
            output.update(json.loads(done.stdout or "{}"))
        return output

    return deliver
