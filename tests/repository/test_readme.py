"""The README's command lines, as they stand."""

import os
import re
import shlex
import shutil
import subprocess
import unittest

from ..helpers.players import Claude
from ..helpers.project import REPO, ProjectTest, posix_only

README = (REPO / "README.md").read_text("utf-8")


class Readme(ProjectTest):
    def test_each_line_that_starts_a_loop_does_so_with_its_check(self):
        lines = re.findall(
            r"(?m)^(/ralph-loop|python3 ralph.py setup --fresh) (.*?)(?: &&)?$", README
        )
        self.assertGreater(len(lines), 4)
        for command, text in lines:
            self.new_project()
            for name in ("SPEC.md", "plan.md"):
                self.write(name, "- [ ] One")
            self.write("prd.json", [{"title": "One", "passes": False}])
            if command == "/ralph-loop":
                self.chat(Claude).start(text)
            else:
                self.ralph("setup", "--fresh", *shlex.split(text))
            self.assert_loop(status="running", completion_check="make test")

    @posix_only
    @unittest.skipUnless(shutil.which("make"), "needs make")
    def test_the_reviewers_findings_reach_the_agent(self):
        self.write("Makefile", re.search("(?s)```make\n(.*?)```", README)[1])
        env = {"PATH": f"{self.root}:{os.environ['PATH']}"}
        for verdict, code in (("APPROVED", 0), ("REJECTED", 2)):
            self.write("claude", f"#!/bin/sh\necho Line 3 is odd.; echo {verdict}").chmod(0o755)
            done = subprocess.run(["make", "-s"], cwd=self.root, env=env, capture_output=True)
            self.assertEqual(done.returncode, code)
            self.assertIn(b"Line 3 is odd.", done.stdout)
