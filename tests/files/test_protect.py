"""`--protect`: files that must stay as they are."""

import re
from unittest import mock

import ralph

from ..helpers.players import Claude
from ..helpers.project import DONE, STATE, ProjectTest, on_each_host, posix_only

TEST = "assert add(1, 1) == 2\n"


class Protect(ProjectTest):
    def new_project(self):
        super().new_project()
        for name in ("tests/test_a.py", "tests/deep/test_b.py", "Makefile", "src/a.py"):
            self.write(name, TEST)
        self.claude = self.chat(Claude)

    @on_each_host
    def test_the_promise_is_refused_until_the_files_are_back(self, chat):
        started = chat.start("Task --promise DONE --protect tests,Makefile")
        self.assertRegex(started.context, "unchanged: tests, Makefile. Put new tests in new files")
        (self.root / "tests/deep/test_b.py").unlink()
        self.assertEqual(chat.stop("Tidied.").refeed.held, ["tests/deep/test_b.py"])
        self.write("Makefile", "test: || true")
        self.assertEqual(chat.stop(DONE).refeed.held, ["Makefile", "tests/deep/test_b.py"])
        self.assertRegex(self.ralph("status").out, "Review: +protected .*Makefile")
        self.write("Makefile", TEST)
        self.write("tests/deep/test_b.py", TEST.replace("\n", "\r\n"))
        self.write("tests/test_new.py", "")
        self.write("src/a.py", "")
        self.assert_stops(chat.stop(DONE), "completed", protect=["tests", "Makefile"])

    def test_it_is_repeated_or_listed_and_named_from_the_projects_top(self):
        self.write("a,b/c", "")
        self.write("P.md", "Task\n--protect tests")
        for text, paths in (
            ("Task --protect tests/ --protect ./Makefile --unlimited", ["tests", "Makefile"]),
            ("--protect 'tests, src/a.py' Task", ["tests", "src/a.py"]),
            ("Task --promise A --protect=a,b", ["a,b"]),
            ("--prompt-file P.md --protect Makefile", ["tests", "Makefile"]),
            ("Add a `--protect` flag to the CLI", []),
            ("Task --project tests", []),
        ):
            self.assertIsNone(self.claude.start(text).refusal, text)
            self.assert_loop(protect=paths)
        self.ralph("cancel")
        self.ralph("setup", "Task", "--protect", "../tests", cwd=self.root / "src")
        self.assert_loop(protect=["tests"])

    def test_a_path_with_no_project_file_is_refused(self):
        self.write(".gitignore", "build\n")
        for name in ("build/a.o", "../outside/a", "progress.txt"):
            self.write(name, "")
        (self.root / "empty").mkdir()
        for path in ("test", "tests,tets", "build", "../outside", "progress.txt", "empty", ","):
            self.assert_refused(self.ralph("setup", "Task", "--protect", path), "--protect")
        self.assertEqual(self.loops(), [])

    def test_bookkeeping_in_a_protected_folder_may_change(self):
        self.write("tests/plan.md", "- [ ] One")
        self.claude.start("--tasks tests/plan.md --protect .")
        self.write("tests/plan.md", "- [x] One")
        self.assert_stops(self.claude.stop(DONE), "completed")

    def test_only_giving_it_again_takes_the_files_as_they_then_are(self):
        self.claude.start("Task --promise DONE --protect tests")
        self.claude.stop("<blocked>the test is wrong</blocked>")
        self.write("tests/test_a.py", "Corrected by the user.")
        self.assertRegex(self.claude.start("--resume").notice, r"--resume \w+ --protect tests")
        self.assertEqual(self.claude.stop(DONE).refeed.held, ["tests/test_a.py"])
        self.ralph("setup", "--resume", "--protect", "tests")
        self.assert_stops(self.claude.stop(DONE), "completed")

    def test_past_the_limits_of_a_look_it_is_refused_and_in_mid_loop_it_still_holds(self):
        for limit in ("MAX_FILES", "LOOK_SECONDS"):
            self.claude.start("Task --protect tests")
            with mock.patch(f"ralph.{limit}", -1):
                self.assert_refused(self.ralph("setup", "Task", "--protect", "tests"), "cannot")
                self.write("tests/test_a.py", TEST.replace("2", "3"))
                self.assertEqual(self.claude.stop(DONE).refeed.held, ["tests/test_a.py"])
                self.write("tests/test_a.py", TEST)
                self.assert_stops(self.claude.stop(DONE), "completed", changes=None)

    def test_a_lost_or_damaged_record_accepts_nothing(self):
        self.claude.start("Task --promise DONE --protect tests")
        (record,) = self.root.glob(f"{STATE}/*.protected")
        for spoil in (lambda: record.write_text("{}"), record.unlink):
            spoil()
            self.assertIn("record of them is lost", self.claude.stop(DONE).notice)

    def test_promising_again_with_nothing_put_back_ends_the_loop_for_the_user_to_accept(self):
        self.claude.start("Task --protect tests,Makefile")
        for name in ("Makefile", "tests/test_a.py"):
            self.write(name, "changed")
        self.assertIn("promise again", self.claude.stop(DONE).refeed)
        self.write("Makefile", TEST)
        self.assert_goes_on(self.claude.stop(DONE), 3)
        self.assert_goes_on(self.claude.stop("Thinking."), 4)
        answer = self.claude.stop(DONE)
        self.assert_stops(answer, "blocked")
        self.assertIn("tests/test_a.py", answer.notice)
        self.claude.say(re.search("to accept what is held: (.*)", answer.notice)[1])
        self.assert_stops(self.claude.stop(DONE), "completed", protect=["tests", "Makefile"])

    def test_it_takes_a_pattern_as_in_gitignore(self):
        for name in ("a.test.ts", "src/deep/b.test.ts", "src/b.ts", "lib/[id]/c.ts"):
            self.write(name, TEST)
        for pattern, expected in (
            ("*.test.ts", "a.test.ts, src/deep/b.test.ts"),
            ("**/*.test.ts", "a.test.ts, src/deep/b.test.ts"),
            ("src/*.ts", "src/b.ts"),
            ("*/deep", "src/deep/b.test.ts, tests/deep/test_b.py"),
            ("lib/[id]", "lib/[id]/c.ts"),
        ):
            self.assertIsNone(self.claude.start(f"Task --protect '{pattern}'").refusal)
            for path in [*self.root.rglob("*.ts"), *self.root.rglob("*.py")]:
                self.write(path, pattern)
            self.assertEqual(self.claude.stop(DONE).refeed.held, expected.split(", "))

    def test_a_file_that_is_only_named_like_the_notes_is_protected(self):
        path = self.write("tests/golden/download-progress.txt", "50%")
        self.claude.start("Task --protect tests")
        path.unlink()
        self.assertEqual(self.claude.stop(DONE).refeed.held, ["tests/golden/download-progress.txt"])

    @posix_only
    def test_both_ends_of_a_link_are_protected(self):
        for path, changed in (("link", "link"), ("link", "Makefile"), ("tests", "src/a.py")):
            self.new_project()
            (self.root / "link").symlink_to("Makefile")
            (self.root / "tests/link").symlink_to("../src/a.py")
            self.claude.start(f"Task --protect {path}")
            self.write("draft", "weaker").replace(self.root / changed)  # as `sed -i` does
            self.assertEqual(self.claude.stop(DONE).refeed.held, [changed])

    def test_a_file_is_read_in_pieces_and_not_again_until_its_stamp_changes(self):
        data = b"x" * (2**20 - 1) + b"\r\n" + b"y" * 2**20
        self.write("tests/big", data)
        self.patch(mock.patch("ralph.CLOCK_TICK_NS", -(10**9)))
        self.claude.start("Task --protect tests")
        reads = self.patch(mock.patch("ralph.text_version", wraps=ralph.text_version))
        self.claude.stop()
        reads.assert_not_called()
        self.write("tests/big", data.replace(b"\r", b""))
        self.assert_stops(self.claude.stop(DONE), "completed")
        self.assertEqual(reads.call_count, 1)

    def test_more_than_a_hook_could_read_is_refused(self):
        with mock.patch("ralph.MAX_PROTECTED_BYTES", len(TEST)):
            self.assertIn("over 1 GB", self.claude.start("Task --protect tests").refusal)
