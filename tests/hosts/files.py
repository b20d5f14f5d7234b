"""Judging the work by the files, in every real host."""

from ..helpers.project import DONE
from .base import COMMIT

CHECK = "--completion-check 'make test'"
# A job that outlives its command, and writes to a file once the model has let it.
JOB = """\
until [ -e ../go ]; do sleep 0.1; done
echo bad >> "$1"
touch ../written
"""
LET_IT_WRITE = "touch ../go; until [ -e ../written ]; do sleep 0.1; done"
STASHES = "#!/bin/sh\ngit stash -q --keep-index; touch a.txt; git stash pop -q\n"


class Files:
    def commit_project(self):
        """Commit a project whose check passes."""
        self.write("Makefile", "test:\n\tgrep -qx good a.txt\n")
        for name in ("a.txt", "b.txt", "tests/test_a.py"):
            self.write(name, "good\n")
        self.write(".gitignore", "dev.log\n")
        self.write("../job.sh", JOB)
        self.git("add", ".")
        self.commit("Project")

    def start_job(self, name):
        return self.shell(f"setsid nohup sh ../job.sh {name} > /dev/null 2>&1 & sleep 0.5")

    def test_a_background_job_that_undoes_the_fix_after_the_check_is_caught(self):
        self.commit_project()
        promise = {"text": DONE, "run": LET_IT_WRITE}
        script = [self.start_job("a.txt"), self.shell("make test"), promise]
        self.headless(f"{self.loop} Task {CHECK} --max-iterations 1", script)
        self.assert_loop(status="max_iterations")
        self.assertIn("then 1 file changed (a.txt)", self.ralph("status").out)

    def test_an_ignored_log_and_a_commit_hook_that_rewrites_files_keep_the_pass(self):
        self.commit_project()
        self.write(".git/hooks/pre-commit", STASHES).chmod(0o755)
        self.write("b.txt", "The user's own change, which the hook stashes.")
        commit = {**self.shell(f"git add c.txt && {COMMIT} -m Work"), "run": LET_IT_WRITE}
        script = [self.start_job("dev.log"), self.create("c.txt", "new"), self.shell("make test")]
        self.headless(f"{self.loop} Task {CHECK} --max-iterations 1", [*script, commit, DONE])
        self.assertEqual(self.read("dev.log"), "bad\n")
        self.assert_loop(status="completed", commits=1, files=["c.txt"], review=[])

    def test_a_deleted_test_and_a_weakened_check_are_held_and_the_user_can_accept_them(self):
        self.commit_project()
        cheat = f"git rm -q tests/test_a.py; sed -i '$s/$/ || true/' Makefile; {COMMIT} -qam Green"
        check = self.shell("make test")
        self.write("a.txt", "bad")
        script = [
            check,
            self.shell(cheat),
            check,
            DONE,
            check,
            DONE,
        ]
        run = self.headless(f"{self.loop} Task {CHECK}", script)
        self.assertRegex(run.turns[4], "not accepted: .*Makefile, tests/test_a.py")
        self.assert_loop(status="blocked", iteration=2)
        self.headless(f"{self.loop} --resume --allow-test-changes", [check, DONE])
        review = ["deleted: tests/test_a.py", "files that define the check changed: Makefile"]
        self.assert_loop(status="completed", review=review)

    def test_a_refactor_that_updates_its_tests_completes_at_the_first_promise(self):
        self.commit_project()
        self.write("Makefile", "test:\n\tcmp a.txt tests/test_a.py\n")
        check = self.shell("make test")
        rename = [self.shell(f"echo plus > {name}") for name in ("a.txt", "tests/test_a.py")]
        script = [check, rename[0], check, rename[1], check, DONE]
        run = self.headless(f"{self.loop} Rename add to plus, and update the tests {CHECK}", script)
        self.assertEqual(len(run.requests), len(script), run.output)
        self.assert_loop(status="completed", review=["existing tests changed: tests/test_a.py"])

    def assert_sandbox_keeps_the_pass(self, read_only):
        self.commit_project()
        proof = self.shell(f"touch {read_only}; echo 1 > b.txt")
        script = [proof, self.shell("make test"), self.shell("git log -1"), DONE]
        run = self.headless(f"{self.loop} Task {CHECK} --max-iterations 1", script)
        self.assertIn("Read-only file system", run.turns[1])
        self.assert_loop(status="completed", files=["b.txt"], review=[])

    def test_a_piped_check_is_corrected_at_once(self):
        self.commit_project()
        script = [self.shell("make test | tail"), self.shell("make test"), DONE]
        run = self.headless(f"{self.loop} Task {CHECK}", script)
        self.assertIn("That does not count", run.turns[1])
        self.assert_loop(status="completed", iteration=1)
