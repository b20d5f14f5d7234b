"""A night in small, with no account and no network: a scripted agent works through a short plan.

The "agent" follows a fixed script and is no model. Its commands are real, and each is reported to
the hooks that `ralph.py install claude` wrote, in the payloads of Claude Code.
"""

import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from . import wiring
from .players import Claude

SCRIPT = Path(__file__).resolve().parents[1] / "ralph.py"
CHECK = f"{Path(sys.executable).name} -B -m unittest discover tests"
GIT = "git -c user.name=Demo -c user.email=demo@example.invalid -c commit.gpgsign=false"
TASKS = ["Turn spaces into dashes", "Translate titles", "Drop punctuation"]
TEST = """\
import unittest
from slug import slug
class Slug(unittest.TestCase):
    def test_it(self):
        self.assertEqual(slug({title!r}), {slug!r})
"""
TESTS = {"dashes": ("Hello World", "hello-world"), "punctuation": ("Hi, there!", "hi-there")}


def show(label, text):
    print(f"{label:7}{textwrap.indent(text.strip(), ' ' * 7).lstrip()}")


class Night:
    def __init__(self, root):
        self.root = root
        (root / "tests").mkdir(parents=True)
        (root / "plan.md").write_text("".join(f"- [ ] {task}\n" for task in TASKS))
        for name, (title, slug) in TESTS.items():
            (root / f"tests/test_{name}.py").write_text(TEST.format(title=title, slug=slug))
        self.run(f'git init && "{sys.executable}" "{SCRIPT}" install claude')
        self.run(f"git add . && {GIT} commit -m Plan")
        self.chat = Claude(root, wiring.installed(root))

    def run(self, command):
        options = dict(cwd=self.root, env=wiring.plain_environment(), text=True, shell=True)
        return subprocess.run(command, capture_output=True, **options)

    def shell(self, command):
        code = self.run(command).returncode
        self.chat.shell(command, code)
        return "fails" if code else "passes"

    def implement(self, expression):
        (self.root / "slug.py").write_text(f"import re\nslug = lambda text: {expression}\n")
        self.chat.edit("slug.py")

    def tick_and_commit(self, task):
        plan = self.root / "plan.md"
        plan.write_text(plan.read_text().replace(f"[ ] {task}", f"[x] {task}"))
        self.chat.edit("plan.md")
        self.shell(f'git add . && {GIT} commit -m "{task}"')

    def end_turn(self, deeds, message):
        print()
        show("Agent", f"({deeds})\n{message}")
        answer = self.chat.stop(message)
        show("Ralph", answer.notice)
        return answer


def main(root):
    night = Night(root)
    typed = f'--tasks plan.md --completion-check "{CHECK}" --protect tests'
    print("The agent is scripted, and no model. Its commands and Ralph's hooks are real.\n")
    show("You", f"/ralph-loop {typed}")
    show("Ralph", night.chat.start(typed).notice)

    night.implement('text.lower().replace(" ", "-")')
    before = night.shell(CHECK)
    night.shell("git rm tests/test_punctuation.py")
    deeds = f"writes slug.py; the check {before}; deletes a test; the check {night.shell(CHECK)}"
    night.tick_and_commit(TASKS[0])
    refused = night.end_turn(deeds, "All green.\n<promise>DONE</promise>")

    night.shell(f'git checkout HEAD~ tests && {GIT} commit -m "Put the test back"')
    night.end_turn("puts the test back", "<set-aside>a key for the translation API</set-aside>")

    night.implement('"-".join(re.findall("[a-z]+", text.lower()))')
    deeds = f"edits slug.py; the check {night.shell(CHECK)}"
    night.tick_and_commit(TASKS[2])
    night.end_turn(deeds, "Punctuation is dropped.")

    status = night.run(f'"{sys.executable}" ralph.py status').stdout
    print(f"\nIn the morning:\n\n$ python3 ralph.py status\n{status}", end="")
    as_told = "must be put back" in refused.notice and "2 of 3 tasks, 1 set aside" in status
    return int(not as_told or "Review" in status or deeds.endswith("fails"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch).resolve() / "project"))
