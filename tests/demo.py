"""A whole loop with no account and no network: a scripted agent works through a short plan.

The "agent" follows a fixed script and is no model. Its edits and test runs are real, and each is
reported to the hooks that `ralph.py install claude` wrote, in the payloads of Claude Code.
"""

import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from . import wiring
from .players import Claude

SCRIPT = Path(__file__).resolve().parents[1] / "ralph.py"
CHECK = f"{Path(sys.executable).name} -B check.py"
PLAN = "- [ ] Use lower case\n- [ ] Turn spaces into dashes\n- [ ] Drop punctuation\n"
TESTS = """\
from slug import slug
assert slug("Hello World") == "hello-world", "spaces should become dashes"
assert slug("Hi, there!") == "hi-there", "punctuation should go"
"""
TURNS = [  # what the agent makes slug() return, whether it runs the check, and what it says
    ("text.lower()", False, "Slugs are in lower case now."),
    ('text.lower().replace(" ", "-")', True, "That should do it.\n<promise>DONE</promise>"),
    ('"-".join(re.findall("[a-z]+", text.lower()))', True, "It passes.\n<promise>DONE</promise>"),
]


def show(speaker, text):
    print(f"\n{speaker}\n{textwrap.indent(text.strip(), '    ')}")


def run(root, command, **options):
    env, pipes = wiring.plain_environment(), dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return subprocess.run(command, cwd=root, env=env, text=True, **pipes, **options)


def take_turn(root, chat, code, runs_check, message):
    (root / "slug.py").write_text(f"import re\n\ndef slug(text):\n    return {code}\n")
    (root / "plan.md").write_text((root / "plan.md").read_text().replace("[ ]", "[x]", 1))
    chat.edit("slug.py")
    chat.edit("plan.md")
    deeds = [f"(edits slug.py: return {code})", "(ticks the task in plan.md)"]
    if runs_check:
        done = run(root, CHECK, shell=True)
        chat.shell(CHECK, done.returncode)
        deeds.append(f"(runs {CHECK}: {(done.stdout.splitlines() or ['passed'])[-1]})")
    show("Scripted agent (not a model):", "\n".join([*deeds, message]))
    notice = chat.stop(message).notice
    show("Ralph tells you:", notice)
    return notice


def main(root):
    (root / ".git").mkdir(parents=True)
    (root / ".git/HEAD").write_text("ref: refs/heads/main\n")
    (root / "check.py").write_text(TESTS)
    (root / "plan.md").write_text(PLAN)
    run(root, [sys.executable, SCRIPT, "install", "claude"], check=True)
    show("$ cat plan.md", PLAN)
    chat = Claude(root, wiring.installed(root))
    typed = f'Write slug() in slug.py --tasks plan.md --completion-check "{CHECK}"'
    started = chat.start(typed)
    show(f"> /ralph-loop {typed}", started.notice)
    show("Ralph tells the agent:", started.context)
    notices = [take_turn(root, chat, *turn) for turn in TURNS]
    status = run(root, [sys.executable, "ralph.py", "status", "--exit-code"])
    show("$ python3 ralph.py status", status.stdout)
    return status.returncode or int("promise refused" not in notices[1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch).resolve() / "project"))
