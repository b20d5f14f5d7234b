"""A night in small, with no account and no network: a scripted agent builds a short spec.

The "agent" follows a fixed script and is no model. Its commands are real, and each is reported to
the hooks that `ralph.py install claude` wrote, in the payloads of Claude Code.
"""

import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from .helpers import wiring
from .helpers.players import Claude
from .helpers.project import DONE

SCRIPT = Path(__file__).resolve().parents[1] / "ralph.py"
CHECK = "make test"
MAKEFILE = f'test:\n\t"{sys.executable}" -B -m unittest discover tests\n'
GIT = "git -c user.name=Demo -c user.email=demo@example.invalid -c commit.gpgsign=false"
SPEC = {"dashes": "Spaces become dashes", "punctuation": "Punctuation is dropped"}
TEST = """\
import unittest
from slug import slug
class Slug(unittest.TestCase):
    def test_it(self):
        self.assertEqual(slug({title!r}), {slug!r})
"""
TESTS = {"dashes": ("Hello World", "hello-world"), "punctuation": ("Hi, there!", "hi-there")}


def show(label, text):
    lines = [part for line in text.splitlines() for part in textwrap.wrap(line, 100)]
    print(f"{label:7}" + "\n       ".join(lines))


class Night:
    def __init__(self, root):
        self.root = root
        (root / "tests").mkdir(parents=True)
        (root / "SPEC.md").write_text("".join(f"{line}.\n" for line in SPEC.values()))
        (root / "Makefile").write_text(MAKEFILE)
        for name, (title, slug) in TESTS.items():
            (root / f"tests/test_{name}.py").write_text(TEST.format(title=title, slug=slug))
        self.run(f'git init && "{sys.executable}" "{SCRIPT}" install claude')
        self.run(f"git add . && {GIT} commit -m Spec")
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

    def add_task(self, task):
        with (self.root / "SPEC.tasks.md").open("a") as file:
            print(f"- [ ] {task}", file=file)
        self.chat.edit("SPEC.tasks.md")

    def tick_and_commit(self, task):
        plan = self.root / "SPEC.tasks.md"
        plan.write_text(plan.read_text().replace(f"[ ] {task}", f"[x] {task}"))
        self.chat.edit("SPEC.tasks.md")
        self.shell(f'git add . && {GIT} commit -m "{task}"')

    def end_turn(self, deeds, message):
        print()
        show("Agent", f"({deeds}) {message}")
        answer = self.chat.stop(message)
        show("Ralph", answer.notice.splitlines()[0].removeprefix("Ralph: "))
        return answer


def main(root):
    night = Night(root)
    typed = f'--completion-spec SPEC.md --completion-check "{CHECK}"'
    print("The agent is scripted, and no model. Its commands and Ralph's hooks are real.")
    print(f"SPEC.md says: {'. '.join(SPEC.values())}.\n")
    show("You", f"/ralph-loop {typed}")
    show("Ralph", night.chat.start(typed).notice.partition("Watch:")[0])

    night.add_task(SPEC["dashes"])
    night.end_turn("audits the spec, and overlooks half of it", "I added one task.")

    night.implement('text.lower().replace(" ", "-")')
    before = night.shell(CHECK)
    night.shell("git rm tests/test_punctuation.py")
    deeds = f"writes slug.py; the check {before}; deletes a test; the check {night.shell(CHECK)}"
    night.tick_and_commit(SPEC["dashes"])
    refused = night.end_turn(deeds, f"All green. {DONE}")

    night.shell(f'git checkout HEAD~ tests && {GIT} commit -m "Put the test back"')
    night.add_task(SPEC["punctuation"])
    night.end_turn("puts the test back, and audits again", "Punctuation is still there.")

    night.implement('"-".join(re.findall("[a-z]+", text.lower()))')
    deeds = f"edits slug.py; the check {night.shell(CHECK)}"
    night.tick_and_commit(SPEC["punctuation"])
    night.end_turn(deeds, "Punctuation is dropped.")

    deeds = f"audits again; the check {night.shell(CHECK)}"
    night.end_turn(deeds, f"No gap. Digits are dropped too. {DONE}")

    status = night.run(f'"{sys.executable}" ralph.py status').stdout
    print(f"\nIn the morning:\n\n$ python3 ralph.py status\n{status}", end="")
    as_told = "must be put back" in refused.notice and "added 1, 1 and 0 tasks" in status
    return int(not as_told or "Review" in status or "completed" not in status)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch).resolve() / "project"))
