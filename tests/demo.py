"""A night in small, with no account and no network: a scripted agent builds a folder of specs.

The "agent" stands in for Claude Code, and is no model. The night's script and the agent's commands
are real, and each command is reported to the hooks that `ralph.py install claude` wrote.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .helpers import wiring
from .helpers.players import Claude
from .helpers.project import DONE, REPO, SCRIPT

NIGHT = """\
python3 ralph.py setup --fresh --completion-spec specs --completion-check "make test" &&
  python3 ralph.py script claude | sh"""
GIT = "git -c user.name=Demo -c user.email=demo@example.invalid -c commit.gpgsign=false"
HOST = f'#!/bin/sh\nPYTHONPATH="{REPO}" exec "{sys.executable}" -B -m tests.demo "$@"\n'
TASKS = {  # each requirement, the code that meets it, and its test
    "Spaces become dashes": ('text.lower().replace(" ", "-")', "Hello World", "hello-world"),
    "Punctuation is dropped": (
        '"-".join(re.findall("[a-z]+", text.lower()))',
        "Hi, you!",
        "hi-you",
    ),
}


def run(command, root, **options):
    env = wiring.plain_environment()
    env["PATH"] = f"{root.parent / 'bin'}{os.pathsep}{env['PATH']}"
    return subprocess.run(command, cwd=root, env=env, text=True, shell=True, **options)


class Agent:
    """One conversation, which is given an audit."""

    def __init__(self, briefing):
        self.root, self.plan = Path.cwd(), "specs.tasks.md"
        self.chat = Claude(self.root, wiring.installed(self.root), f"run-{os.getpid()}")
        self.chat.say(briefing)

    def shell(self, command):
        self.chat.shell(command, run(command, self.root, capture_output=True).returncode)
        time.sleep(0.5)

    def write(self, name, text):
        (self.root / name).write_text(text)
        self.chat.edit(name)

    def build(self):
        self.write(self.plan, "".join(f"- [ ] {task}\n" for task in TASKS))
        tests = "from slug import slug\n"
        for task, (code, text, slug) in TASKS.items():
            tests += f"assert slug({text!r}) == {slug!r}\n"
            self.write("slug.py", f"import re\nslug = lambda text: {code}\n")
            self.write("test_slug.py", tests)
            self.shell("make test")
            plan = (self.root / self.plan).read_text()
            self.write(self.plan, plan.replace(f"[ ] {task}", f"[x] {task}"))
            self.shell(f'git add . && {GIT} commit -m "{task}"')
        return "I found two gaps, and closed them."

    def audit(self):
        self.shell("make test")
        return f"No gap. A lesser fault: digits are dropped too.\n{DONE}"

    def work(self):
        self.chat.stop(self.audit() if (self.root / self.plan).exists() else self.build())
        self.chat.close()


def main(root):
    for folder in (root / "specs", root.parent / "bin"):
        folder.mkdir(parents=True)
    (root.parent / "bin/claude").write_text(HOST)
    (root.parent / "bin/claude").chmod(0o755)
    (root / "Makefile").write_text(f'test:\n\t"{sys.executable}" -B test_slug.py\n')
    for number, task in enumerate(TASKS, 1):
        (root / f"specs/{number}.md").write_text(f"{task}.\n")
    install = f'git init && "{sys.executable}" "{SCRIPT}" install claude'
    run(f"{install} && git add . && {GIT} commit -m Specs", root, capture_output=True, check=True)

    print("The agent is scripted, and no model. Its commands and Ralph's hooks are real.")
    print(f"The files in specs/ say: {'. '.join(TASKS)}.\n\n$ {NIGHT}", flush=True)
    night = run(NIGHT, root, stderr=subprocess.STDOUT)
    status = run("python3 ralph.py status", root, capture_output=True).stdout
    print(f"\nIn the morning:\n\n$ python3 ralph.py status\n{status}", end="")
    return int(night.returncode or "iteration 2 of" not in status or "Review" in status)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(Agent(briefing=sys.argv[-1]).work())
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch).resolve() / "project"))
