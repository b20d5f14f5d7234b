"""The test runner, and the Makefile."""

import os
import shutil
import subprocess
import sys
import unittest

from ..helpers.project import REPO, ProjectTest

HANGS = """\
import time, unittest
class Slow(unittest.TestCase):
    def test_that_hangs(self):
        time.sleep(600)
"""


class Runner(ProjectTest):
    def test_a_test_that_hangs_is_killed_and_named(self):
        self.write("tests/core/test_slow.py", HANGS)
        runner = shutil.copy(REPO / "tests/run.py", self.root / "tests")
        self.write("tests/__init__.py", "")
        env = dict(os.environ, TEST_SECONDS="10" if os.name == "nt" else "3")
        done = subprocess.run([sys.executable, runner], env=env, capture_output=True, text=True)
        self.assertRegex(done.stdout, r"(?s)killed .*Slow.test_that_hangs.*0 passed, 1 failed")
        self.assertEqual(done.returncode, 1)

    @unittest.skipUnless(shutil.which("make"), "needs make")
    def test_make_takes_a_clone_whose_path_has_a_space(self):
        shutil.copy(REPO / "Makefile", self.root)
        targets = ["lint", "test-hosts", "test-windows", "test-pythons"]
        env = {"PATH": os.environ["PATH"]}  # without the flags of a make that runs this test
        done = subprocess.run(["make", "-n", *targets], cwd=self.root, env=env, capture_output=True)
        self.assertEqual((done.returncode, done.stderr), (0, b""))
        self.assertNotIn(b"Ann's", done.stdout)
