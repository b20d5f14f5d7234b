"""A whole loop with no account and no network: a scripted agent works through real hooks.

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
TESTS = """\
from slug import slug
assert slug("Hello World") == "hello-world", "spaces should become dashes"
assert slug("Hi, there!") == "hi-there", "punctuation should go"
"""
TURNS = [  # what the agent makes slug() return, whether it runs the check, and what it says
    ("text.lower()", False, "I made a start on slug()."),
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
    chat.edit("slug.py")
    deeds = [f"(edits slug.py: return {code})"]
    if runs_check:
        done = run(root, CHECK, shell=True)
        chat.shell(CHECK, done.returncode)
        deeds.append(f"(runs {CHECK}: {(done.stdout.splitlines() or ['passed'])[-1]})")
    show("Scripted agent (not a model):", "\n".join([*deeds, message]))
    answer = chat.stop(message)
    show("Ralph re-feeds:" if answer.refeed else "Ralph:", answer.refeed or answer.notice)
    return answer.refeed


def main(root):
    (root / ".git").mkdir()
    (root / "check.py").write_text(TESTS)
    installed = run(root, [sys.executable, SCRIPT, "install", "claude"], check=True)
    show("$ python ralph.py install claude", installed.stdout)
    chat = Claude(root, wiring.installed(root))
    typed = f'Write slug() in slug.py --completion-check "{CHECK}" --max-iterations 5'
    show(f"> /ralph-loop {typed}", chat.start(typed).notice)
    refeeds = [take_turn(root, chat, *turn) for turn in TURNS]
    status = run(root, [sys.executable, "ralph.py", "status", "--exit-code"])
    show("$ python ralph.py status", status.stdout)
    return status.returncode or int("not accepted" not in refeeds[1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch).resolve()))
