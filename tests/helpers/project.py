"""A scratch project for each test, and two ways to run ralph.py's command line in it."""

import functools
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ralph

from .players import PLAYERS, Claude, Codex, Cursor, Gemini
from .wiring import plain_environment

TESTS = Path(__file__).resolve().parents[1]
REPO = TESTS.parent
SCRIPT = REPO / "ralph.py"
STATE = ".git/ralph-loop"
DONE = "<promise>DONE</promise>"
needs_git = unittest.skipUnless(shutil.which("git"), "needs git")
posix_only = unittest.skipIf(os.name == "nt", "needs POSIX")
windows_only = unittest.skipUnless(os.name == "nt", "needs Windows")


PARSER = functools.cache(ralph.make_parser)  # Building it takes longer than most commands.


def cases(*names):
    tables = [json.loads((TESTS / f"cases/{name}.json").read_text("utf-8")) for name in names]
    return [case for table in tables for case in table["cases"]]


def is_in_a_project(folder):
    above = (folder, *folder.parents)
    return any((top / name).exists() for top in above for name in (".git", ".ralph-loop"))


@functools.cache
def scratch_parent():
    """Return a temporary folder with no project above it, which Ralph would find and write to."""
    folders = [Path(name).resolve() for name in (tempfile.gettempdir(), "/var/tmp", "/dev/shm")]
    for folder in folders:
        if os.access(folder, os.W_OK) and not is_in_a_project(folder):
            return folder
    raise OSError(f"{folders[0]} is in a repository. Set TMPDIR to a folder that is not.")


def on_hosts(*players):
    """Run a test once for each of these hosts, in a new project, with a conversation."""

    def decorate(test):
        @functools.wraps(test)
        def run(self):
            for player in players:
                with self.subTest(host=player.name):
                    self.new_project()
                    test(self, self.chat(player))

        return run

    return decorate


on_each_host = on_hosts(*PLAYERS)
on_each_cli = on_hosts(Claude, Gemini, Codex)
on_first_hosts = on_hosts(Claude, Gemini, Cursor)  # of the first release and of the older tools


class ProjectTest(unittest.TestCase):
    def setUp(self):
        self.scratch = Path(tempfile.mkdtemp(prefix="ralph-", dir=scratch_parent())).resolve()
        self.addCleanup(shutil.rmtree, self.scratch, ignore_errors=True)
        self.addCleanup(os.chdir, os.getcwd())
        self.patch(mock.patch.dict(os.environ, plain_environment(), clear=True))
        os.environ.update(HOME=str(self.scratch), USERPROFILE=str(self.scratch))
        self.late, now = 0, time.time
        self.patch(mock.patch("time.time", lambda: now() + self.late))
        self.patch(mock.patch("ralph.make_parser", PARSER))
        self.patch(mock.patch("os.fsync", lambda descriptor: None))  # No test cuts the power.
        self.new_project()

    def patch(self, patcher):
        self.addCleanup(patcher.stop)
        return patcher.start()

    def new_project(self):
        self.root = Path(tempfile.mkdtemp(dir=self.scratch)) / "Ann's project"
        self.fake_git()
        self.late = 0

    def fake_git(self):
        """Make the project look like a repository with no commit, for which git is not needed."""
        self.write(".git/HEAD", "ref: refs/heads/main\n")

    def track(self, *names):
        """Write files, and an index of version 2 that lists them."""
        index = b"DIRC" + (2).to_bytes(4, "big") + len(names).to_bytes(4, "big")
        for name in sorted(names):
            self.write(name, "tracked")
            entry = bytes(60) + len(name).to_bytes(2, "big") + name.encode()
            index += entry + bytes(8 - len(entry) % 8)
        self.write(".git/index", index + bytes(20))

    def leave_git(self):
        shutil.rmtree(self.root / ".git")

    def later(self, seconds):
        """Move the clock of the calls made in this process."""
        self.late += seconds

    def fake_sleep(self):
        """Make Ralph's long waits move that clock, and take no time. Return the stand-in."""
        sleep = mock.Mock(side_effect=lambda s: self.later(s) if s >= 1 else time.sleep(s))
        self.patch(mock.patch("ralph.time", SimpleNamespace(**vars(time) | {"sleep": sleep})))
        return sleep

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, (str, bytes)):
            content = json.dumps(content, indent=2) + "\n"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def files(self):
        """Every file and folder of the project, with the files' contents."""
        paths = self.root.rglob("*")
        return {p.relative_to(self.root).as_posix(): p.is_file() and p.read_bytes() for p in paths}

    def git(self, *args, cwd=None):
        who = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        command = ["git", *who, *map(str, args)]
        done = subprocess.run(command, cwd=cwd or self.root, capture_output=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout.decode()

    def init_git(self):
        """Make the project a real repository, with one commit."""
        self.git("init", "-b", "main")
        self.commit("First")

    def commit(self, subject, cwd=None):
        self.git("commit", "--allow-empty", "-m", subject, cwd=cwd)

    def ralph(self, *args, stdin=b"", cwd=None, **env):
        """Run the command line in this process, which is quick and can be given another clock."""
        streams = [io.TextIOWrapper(io.BytesIO(data), "utf-8") for data in (stdin, b"", b"")]
        os.chdir(cwd or self.root)
        with mock.patch.multiple(sys, **dict(zip(("stdin", "stdout", "stderr"), streams))):
            os.environ.update(env)
            try:
                code = ralph.main([str(arg) for arg in args])
            finally:
                for name in env:
                    del os.environ[name]
        out, err = (stream.seek(0) or stream.read() for stream in streams[1:])
        return SimpleNamespace(code=code, out=out, err=err)

    def spawn(self, *args, stdin=None, script=SCRIPT, **env):
        """Start the command line as a process of its own."""
        with tempfile.TemporaryFile(dir=self.scratch) as source:
            source.write(stdin if isinstance(stdin, bytes) else json.dumps(stdin).encode())
            source.seek(0)
            return subprocess.Popen(
                [sys.executable, *([] if env else ["-IS"]), str(script), *args],
                cwd=self.root, env={**os.environ, **env},
                stdin=source, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
            )  # fmt: skip

    def output(self, process):
        """Wait for a spawned hook, and return its output."""
        out, err = process.communicate(timeout=60)
        self.assertEqual(process.returncode, 0, err)
        return json.loads(out.decode("ascii"))

    def hook(self, payload, *args):
        """Run the hook, which must always exit 0 with one ASCII JSON object."""
        data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        done = self.ralph("stop-hook", *args, stdin=data)
        self.assertEqual(done.code, 0)
        self.hook_errors = done.err
        output = json.loads(done.out.encode("ascii"))
        self.assertIsInstance(output, dict)
        return output

    def chat(self, player, conversation=None):
        """Open a conversation in the project."""
        return player(self.root, lambda host, data: self.hook(data, "--host", host), conversation)

    def loops(self, cwd=None):
        return json.loads(self.ralph("status", "--json", cwd=cwd).out)["loops"]

    def journal(self, host=None):
        """Return the record of each iteration of the first loop that `status` lists for a host."""
        id = next(loop["id"] for loop in self.loops() if host in (None, loop["host"]))
        return json.loads(self.ralph("status", id, "--json").out)["loops"][0]["iterations"]

    def state_file(self):
        (path,) = (self.root / STATE).rglob("*.json")
        return path

    def assert_loop(self, **expected):
        """Compare some fields of the loop that `status` lists first."""
        loop = self.loops()[0]
        self.assertEqual({key: loop[key] for key in expected}, expected)

    def assert_goes_on(self, answer, iteration):
        self.assertRegex(answer.refeed or str(answer), rf"^\[Ralph loop iteration {iteration}\b")

    def assert_stops(self, answer, status, **expected):
        self.assertIsNone(answer.refeed)
        self.assert_loop(status=status, **expected)

    def assert_turned_back(self, chat, why):
        """Promise, and see that refused for how the check stands."""
        self.assertIsNotNone(chat.stop(DONE).refeed)
        self.assertRegex(self.journal(chat.name)[-1]["check"] or "not run", why)

    def assert_accepted(self, chat):
        self.assert_stops(chat.stop(DONE), "completed")

    def assert_refused(self, done, *words):
        self.assertEqual(done.code, 1, done)
        for word in words:
            self.assertIn(word, done.err)
