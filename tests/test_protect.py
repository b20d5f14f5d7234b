"""`--protect`: files that must stay as they are."""

from unittest import mock

from .players import Claude
from .support import DONE, STATE, ProjectTest, on_each_host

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
        self.assertRegex(started.context, "files in tests, Makefile.*<blocked>")
        (self.root / "tests/deep/test_b.py").unlink()
        self.assertIn("put back: tests/deep/test_b.py", chat.stop("Tidied.").refeed)
        self.write("Makefile", "test: || true")
        self.assertRegex(chat.stop(DONE).refeed, "not accepted: .*tests/deep/test_b.py, Makefile")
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
            ("Add a --protect flag to the CLI", []),
            ("Task --project tests", []),
        ):
            self.assertIsNone(self.claude.start(text).refusal, text)
            self.assert_loop(protect=paths)
        self.ralph("cancel")
        self.ralph("setup", "Task", "--protect", "../tests", cwd=self.root / "src")
        self.assert_loop(protect=["tests"])

    def test_the_user_is_told_if_it_was_taken_as_prose(self):
        self.assertIn("Note:    --protect", self.claude.start("Task --protect tests src").notice)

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
        self.assertIn("give --protect again", self.claude.start("--resume").notice)
        self.assertIn("test_a.py", self.claude.stop(DONE).refeed)
        self.ralph("setup", "--resume", "--protect", "tests")
        self.assert_stops(self.claude.stop(DONE), "completed")

    def test_it_goes_by_content_also_past_the_limits_of_a_look(self):
        with mock.patch.multiple("ralph", MAX_FILES=0, LOOK_SECONDS=-1, MAX_READ_BYTES=0):
            self.claude.start("Task --promise DONE --protect tests")
            self.write("tests/test_a.py", TEST.replace("2", "3"))
            self.assertIn("test_a.py", self.claude.stop(DONE).refeed)
            self.write("tests/test_a.py", TEST)
            self.assert_stops(self.claude.stop(DONE), "completed", changes=None)

    def test_a_lost_or_damaged_record_accepts_nothing(self):
        self.claude.start("Task --promise DONE --protect tests")
        (record,) = self.root.glob(f"{STATE}/*.protected")
        for spoil in (lambda: record.write_text("{}"), record.unlink):
            spoil()
            self.assertIn("record of the protected files is lost", self.claude.stop(DONE).refeed)
