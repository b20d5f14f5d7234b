"""Measure the hook's time and memory. Exits 1 if a figure is past its limit.

Each ratio is the median over pairs of runs made back to back, so that the machine's drift cancels.
"""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
import timeit

import ralph

from .helpers import wiring
from .helpers.honest import HonestAgent
from .helpers.inputs import HOSTILE, repeated
from .helpers.players import Claude, Codex
from .helpers.project import REPO, SCRIPT, STATE, ProjectTest

PAIRS = int(os.environ.get("PAIRS", "101"))
RELEASE = "66241d4"  # 2.0.0
MAX_MEGABYTES, MAX_MEGABYTES_TO_LOOK = 35, 150
FLOOR = [sys.executable, "-IS", "-c", "import json"]
HOOK = [sys.executable, "-IS", str(SCRIPT), "hook", "--host", "claude"]
IGNORED = "build/\n" + "".join(f"*.ext{n}\ncache{n}/\n/docs/out{n}\n" for n in range(50))
# A child's peak starts at its parent's size, so a parent smaller than the hook must start it.
PEAK = (
    "import os, sys; child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ); "
    "print(os.wait4(child, 0)[2].ru_maxrss)"
)


def reply(text, id="earlier"):
    """A transcript's line for a request of 1,000 tokens."""
    message = {"id": id, "content": [{"text": text}], "usage": {"input_tokens": 1000}}
    return {"type": "assistant", "message": message}


class Case:
    """One command, with its input and the state that it must find."""

    def __init__(self, command, payload=None, state=None, expect=b"", **where):
        self.command, self.data, self.expect = command, json.dumps(payload).encode(), expect
        self.where = where
        self.state, self.saved = state, state and state.read_bytes()

    def run(self, *prefix):
        if self.state:
            self.state.write_bytes(self.saved)
        began = time.perf_counter()
        done = subprocess.run(
            [*prefix, *self.command], input=self.data, capture_output=True, **self.where
        )
        seconds = time.perf_counter() - began
        assert self.expect in done.stdout and not done.stderr, done
        return seconds, done.stdout

    def megabytes(self):
        peak = int(self.run(sys.executable, "-IS", "-c", PEAK)[1].split()[-1])
        return peak / (1e6 if sys.platform == "darwin" else 1e3)


class Cases(ProjectTest):
    def no_loop(self, player):
        """The installed hook command for a shell call, in a project that holds 20 ended loops."""
        self.new_project()
        self.ralph("install", player.name)
        for _ in range(20):
            chat = self.chat(player)
            chat.start("Task --max-iterations 1")
            chat.stop()
        settings = json.loads(self.read(wiring.SETTINGS[player.name]))
        payload = chat.payload("PostToolUse.passed" if player is Claude else "PostToolUse-exit-3")
        (command,) = wiring.commands(settings, payload)
        env = {**os.environ, "CLAUDE_PROJECT_DIR": str(self.root)}
        return Case([*wiring.SHELL, command], payload, cwd=self.root, env=env)

    def iteration_in_last_release(self):
        """The same as `iteration(5)`, with the script of release 2.0.0 from git's history."""
        script = self.write("../2.0.0/ralph.py", self.git("show", f"{RELEASE}:ralph.py", cwd=REPO))
        hook = [*HOOK[:2], str(script), *HOOK[3:]]
        return self.iteration(
            5, hook=hook, deliver=lambda _, data: json.loads(Case(hook, data).run()[1])
        )

    def iteration(self, number, transcript_megabytes=1, hook=HOOK, deliver=None):
        """A turn's end after this many real iterations, each with an edit and a reflog entry.

        The transcript has this size when the loop starts, and gains a request in each iteration.
        The hook must find the last message in it, and count the last request's tokens.
        """
        self.new_project()
        chat, reflog = self.chat(Claude), self.write(".git/logs/HEAD", "")
        chat.deliver = deliver or chat.deliver
        line = json.dumps(reply("word " * 160)).ljust(999)
        self.write(chat.transcript, (line + "\n") * 1000 * transcript_megabytes)
        chat.start("Task --unlimited --promise DONE --max-tokens 100M")
        for step in range(1, number + 1):
            hashes = f"{step - 1:07}{'0' * 33} {step:07}{'0' * 33}"
            entry = f"{hashes} A <a@example.invalid> {int(time.time())} +0000\tcommit: Step {step}"
            with reflog.open("a") as file:
                print(entry, file=file)
            chat.edit(f"src/module_{step}.py")
            chat.record(reply("Not <promise>DONE</promise> yet.", id=f"m{step}"))
            if step < number:
                chat.stop()
        expect = f"{number + 1} of unlimited, {ralph.format_count(1000 * number)} of 100M".encode()
        payload = chat.payload("Stop.first", last_assistant_message=None)
        return Case(hook, payload, self.state_file(), expect)

    def project(self, files, ignored=0):
        """A loop in a repository of committed files, 20 to a folder, with a common ignore file.

        Return an ordinary tool call, a turn's end that finds no change, and `git status`.
        """
        self.new_project()
        self.init_git()
        self.write(".gitignore", IGNORED)
        for top, count in (("src", files), ("build", ignored)):
            for number in range(count):
                self.write(
                    f"{top}/{number // 20 % 16}/{number // 20}/module_{number}.py", "x = 1\n"
                )
        self.git("add", ".")
        self.git("-c", "gc.auto=0", "commit", "-m", "Files")
        time.sleep(3)  # Neither git nor Ralph relies on the times of a file that is newer.
        self.git("status")
        chat = self.chat(Claude)
        chat.start("Task --completion-check test")
        state = self.state_file()
        assert self.loops()[0]["changes"] == {"added": [], "changed": [], "deleted": []}
        return (
            Case(HOOK, chat.payload("PostToolUse.passed"), state, b"{}"),
            Case(HOOK, chat.payload("Stop.first"), state, b'"Ralph: iteration 2 of 50"'),
            Case(["git", "-C", self.root, "status"], expect=b"clean"),
        )

    def turn_end(self, options, message="Working."):
        """The end of the first turn of another loop in the latest project."""
        chat = self.chat(Claude)
        assert not chat.start(f"Task --completion-check test {options}").refusal
        state = self.root / STATE / f"active/{self.loops()[0]['id']}.json"
        payload = chat.payload("Stop.first", last_assistant_message=message)
        return Case(HOOK, payload, state, b'"Ralph: iteration 2 of 50"')

    def large_protected_file(self):
        self.new_project()
        with self.write("data/large", "").open("wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(400))
        time.sleep(3)
        return self.turn_end("--protect data")

    def large_message(self):
        self.new_project()
        return self.turn_end("", "<promise>" + "word " * 2_000_000)


def report(name, figure, limit, unit, detail=""):
    verdict = "" if figure <= limit else "  MISSED"
    print(f"{name:36} {figure:5.2f}{unit} (at most {limit}{unit})  {detail}{verdict}")
    return figure <= limit


def compare(name, case, reference, limit, count=PAIRS):
    pairs = [(case.run()[0], reference.run()[0]) for _ in range(count)]
    ours, theirs = (statistics.median(side) * 1000 for side in zip(*pairs))
    ratio = statistics.median(a / b for a, b in pairs)
    return report(name, ratio, limit, "x", f"{ours:.0f} ms / {theirs:.0f} ms")


def parser_growth():
    """Time the parsers on 1 MB and 100 kB of each hostile text: linear is 10x, quadratic 100x."""

    def parse(text):
        return ralph.parse_text(text), ralph.claims(text, "promise")

    def seconds(text):
        return min(timeit.repeat(lambda: parse(text), number=1, repeat=5))

    times = [[seconds(repeated(piece, size)) for size in (10**6, 10**5)] for piece in HOSTILE]
    ratio, slowest = max(large / small for large, small in times), max(times)[0] * 1000
    return report("parsing 1 MB / 100 kB, worst", ratio, 20, "x", f"{slowest:.0f} ms")


def plan_growth(cases):
    """Time reading a list in which every task has been reworded, at 50,000 and 5,000 tasks."""

    def seconds(count):
        loop = ralph.Loop(id="a", root=cases.root)
        loop.settings.tasks = "plan.md"
        times = []
        for words in ("Port module", "Module ported:") * 3:
            cases.write("plan.md", "".join(f"- [ ] {words} m{n}x\n" for n in range(count)))
            times.append(timeit.timeit(lambda: ralph.refresh_plan(loop), number=1))
        return min(times[1:])

    large, small = seconds(50_000), seconds(5_000)
    return report("50,000 reworded tasks / 5,000", large / small, 20, "x", f"{large * 1000:.0f} ms")


def spec_runs(cases):
    """Count the runs in which an agent that follows its briefings builds a folder of specs."""
    cases.new_project()
    loop = HonestAgent(cases, Claude, seed=1, fresh=True).play("a_spec")
    assert loop["status"] == "completed", loop
    requests = sum(record["actions"] + 1 for record in cases.journal())  # and a last message
    return report("a folder of specs", loop["iteration"], 2, " runs", f"{requests} requests")


def watch_load(cases, seconds=60):
    """Measure the share of a core that `watch` takes, start included, at an action a second."""
    cases.new_project()
    chat = cases.chat(Claude)
    chat.start("Task")
    watch = subprocess.Popen(
        [sys.executable, SCRIPT, "watch"], cwd=cases.root, stdout=subprocess.PIPE
    )
    for _ in range(seconds):
        chat.shell("ls")
        time.sleep(1)
    cases.ralph("cancel")
    assert b"cancelled" in watch.stdout.read()
    usage = os.wait4(watch.pid, 0)[2]
    return report("watch, of one core", 100 * (usage.ru_utime + usage.ru_stime) / seconds, 1, "%")


def looks(cases):
    """Measure what the number of a project's files costs."""
    small_call, _, _ = cases.project(100)
    _, tenth, _ = cases.project(10_000)
    _, with_ignored, _ = cases.project(10_000, ignored=300_000)
    call, look, git_status = cases.project(100_000)
    protected = cases.turn_end(f"--protect {','.join(f'src/{n}' for n in range(16))}")
    return [
        compare("tool call, 100,000 files / 100", call, small_call, 1.15),
        compare("look at 100,000 / git status", look, git_status, 5, count=PAIRS // 5 + 1),
        compare("look at 100,000 / 10,000", look, tenth, 11, count=PAIRS // 5 + 1),
        compare("all in 16 protected folders / none", protected, look, 1.5, count=PAIRS // 5 + 1),
        compare("300,000 ignored files / none", with_ignored, tenth, 1.15),
        report("peak memory at 100,000 files", look.megabytes(), MAX_MEGABYTES_TO_LOOK, " MB"),
    ]


def main():
    print(f"Python {platform.python_version()}, {platform.machine()}, {PAIRS} pairs")
    if hasattr(os, "sched_setaffinity"):  # one core, so that both sides of a pair get the same one
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    cases, floor = Cases(), Case(FLOOR)
    cases.setUp()
    try:
        fifth = cases.iteration(5)
        rows = [
            ("no loop on Claude / floor", cases.no_loop(Claude), floor, 1),
            ("no loop on Codex / floor", cases.no_loop(Codex), floor, 1),
            ("iteration / release 2.0.0", fifth, cases.iteration_in_last_release(), 1),
            ("200 MB transcript / 1 MB", cases.iteration(5, 200), fifth, 1.15),
            ("iteration 5,000 / iteration 5", cases.iteration(5000), fifth, 1.15),
        ]
        results = [*(compare(*row) for row in rows), parser_growth(), plan_growth(cases)]
        results += [spec_runs(cases), watch_load(cases)]
        peak = max(case.megabytes() for _, case, _, _ in rows[2:])
        results.append(report("peak memory", peak, MAX_MEGABYTES, " MB"))
        for name, case, limit in (
            ("peak memory, 400 MB protected", cases.large_protected_file(), 60),
            ("peak memory, 10 MB message", cases.large_message(), 100),
        ):
            results.append(report(name, case.megabytes(), limit, " MB"))
        return int(not all([*results, *looks(cases)]))
    finally:
        cases.doCleanups()


if __name__ == "__main__":
    sys.exit(main())
