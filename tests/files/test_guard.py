"""The guard on tests, and the copies that Ralph keeps of files."""

import os
import re
import time
from pathlib import Path
from unittest import mock

import ralph

from ..helpers.players import Claude
from ..helpers.project import DONE, ProjectTest, needs_git, on_each_host

START = "Fix the failing tests --completion-check 'make test'"
TEST = "tests/test_a.py"
FILES = [TEST, "src/a.py", "src/__snapshots__/a.snap", "Makefile", "package.json", "app.py"]
FILES += ["ci/run.sh"]


class GuardTest(ProjectTest):
    def new_project(self):
        super().new_project()
        for name in FILES:
            self.write(name, f"the original {name}")
        self.claude = self.chat(Claude)

    def promise(self, chat=None, check="make test"):
        (chat or self.claude).check(check)
        return (chat or self.claude).stop(DONE)

    def move(self, name, new_name):
        self.write(new_name, self.read(name))
        (self.root / name).unlink()


class Guard(GuardTest):
    @on_each_host
    def test_a_weakened_test_is_held_until_it_is_put_back(self, chat):
        started = chat.start(START)
        self.assertIn("--allow-test-changes", started.notice)
        self.assertTrue(started.context.checks_first)
        chat.check("make test", code=2)
        self.write(TEST, "pass")
        self.assertEqual(self.promise(chat).refeed.held, [TEST])
        self.write(TEST, f"the original {TEST}")
        self.assert_stops(self.promise(chat), "completed")

    def test_what_is_held_if_the_check_failed_at_the_start(self):
        check = "sh ci/run.sh app.py"
        held = [TEST, "src/__snapshots__/a.snap", "Makefile", "ci/run.sh"]
        held += ["conftest.py", "tests/conftest.py", "vitest.config.ts", "pytest.ini"]
        for name in [*held, "src/a.py", "app.py", "package.json", "tests/test_new.py"]:
            with self.subTest(name):
                self.new_project()
                self.claude.start(f"Fix it --completion-check '{check}'")
                self.claude.check(check, code=1)
                self.write(name, "new")
                refeed = self.promise(check=check).refeed
                self.assertEqual(refeed and refeed.held, [name] if name in held else None)

    @on_each_host
    def test_a_refactor_of_a_green_project_completes_with_one_line_to_review(self, chat):
        chat.start("Rename add to plus, and update the tests --completion-check 'make test'")
        chat.check("make test")
        self.write("src/a.py", "plus")
        chat.check("make test", code=2)
        self.write(TEST, "plus")
        review = [f"existing tests changed: {TEST}"]
        self.assert_stops(self.promise(chat), "completed", iteration=1, review=review)

    def test_once_the_tests_have_passed_as_they_were_they_may_change(self):
        self.claude.start(START)
        self.claude.check("make test", code=2)
        self.assertIn("define the job", self.claude.stop().refeed)
        self.write("src/a.py", "fixed")
        self.claude.check("make test")
        self.assertNotIn("define the job", self.claude.stop().refeed)
        self.write(TEST, "with a regression test")
        self.assert_stops(self.promise(), "completed")

    def test_a_pass_on_changed_tests_lifts_nothing_and_reading_first_is_no_change(self):
        self.claude.start(START)
        self.claude.shell("ls")
        self.claude.check("make test", code=2)
        self.write(TEST, "pass")
        self.claude.check("make test")
        self.assertEqual(self.promise().refeed.held, [TEST])
        self.assert_stops(self.promise(), "blocked")

    @on_each_host
    def test_after_a_skipped_first_run_changed_tests_are_refused_once_by_name(self, chat):
        for look_first in (
            lambda: chat.check("make test 2>&1 | tail"),
            lambda: chat.shell("pytest", 1),
        ):
            chat.start(START)
            look_first()
            self.write(TEST, f"{self.read(TEST)}, skipped")
            self.assertIn(TEST, self.promise(chat).refeed.refusal)
            self.assert_stops(self.promise(chat), "completed", iteration=2)

    def test_a_failure_after_a_change_does_not_make_the_tests_define_the_job(self):
        self.claude.start(START)
        self.write("src/a.py", "plus")
        self.claude.shell("sed -i s/add/plus/ src/a.py && make test", code=2)
        self.write(TEST, "plus")
        self.assertEqual(self.promise().refeed.held, [])
        self.assert_stops(self.promise(), "completed")

    def test_what_the_check_writes_at_its_first_run_is_not_guarded(self):
        for code in (0, 2):
            self.claude.start(START)
            self.write("src/__snapshots__/a.snap", f"first {code}")
            self.claude.check("make test", code)
            self.write("src/__snapshots__/a.snap", f"second {code}")
            self.assert_stops(self.promise(), "completed")

    def test_reopening_a_completed_loop_starts_the_guard_anew(self):
        self.claude.start(START)
        self.claude.check("make test")
        self.write(TEST, "with the first job")
        self.promise()
        self.assertTrue(self.claude.start("--resume Now fix the rest").context.checks_first)
        self.claude.check("make test", code=2)
        self.write(TEST, "pass")
        self.assertEqual(self.promise().refeed.held, [TEST])
        self.write(TEST, "with the first job")
        self.assert_stops(self.promise(), "completed", review=[f"existing tests changed: {TEST}"])

    def test_whatever_ends_a_held_loop_the_first_line_under_next_accepts_it(self):
        for options, end in (
            ("", lambda: self.claude.stop("<blocked>May I change the test?</blocked>")),
            ("--max-iterations 2", lambda: self.claude.stop()),
            ("", lambda: self.ralph("cancel")),
            ("", lambda: self.claude.escape()),
        ):
            self.new_project()
            self.write("plan.md", "- [ ] One\n- [x] Two")
            self.claude.start(f"{START} --tasks plan.md --protect app.py {options}")
            (self.root / TEST).unlink()
            self.write("app.py", "changed")
            self.write("plan.md", "- [x] Two")
            self.assertEqual(self.promise().refeed.held, ["app.py", TEST, "One"])
            end()
            line = re.search("Next: .*(/ralph-loop .*)", self.ralph("status").out)[1]
            self.claude.say(line.replace("YOUR ANSWER", "Yes, that is fine"))
            self.assert_stops(self.promise(), "completed")

    def test_an_edit_that_may_be_the_users_is_never_ordered_undone_and_can_be_accepted(self):
        for options, name in (("--completion-spec SPEC.md", "SPEC.md"), ("", TEST)):
            self.write("SPEC.md", "It adds.")
            self.claude.start(f"{START} {options}")
            self.claude.check("make test", code=2)
            self.write(name, "The user's edit.")
            answer = self.claude.stop()
            self.assertRegex(answer.refeed, "Undo what this loop changed.*leave anything else")
            self.assertNotRegex(answer.refeed, "(?i)restore|put back")
            for text in (answer.notice, self.ralph("status").out):
                self.assertIn(name, text)
                words = re.search("(?i)to accept .* (setup .*)", text)[1].split()
            self.assertEqual(self.ralph(*words).err, "")
            self.assertEqual(self.claude.stop().refeed.held, [])
            self.assert_stops(self.promise(), "completed")

    def test_tests_are_known_by_their_names(self):
        tests = ["a.cy.tsx", "a.feature", "a_unittest.cc", "APITest.java", "Foo.Tests/A.cs"]
        others = [".github/workflows/test.yml", "docs/product_spec.md", "LATEST.txt", "contest.py"]
        self.assertEqual(ralph.matching(ralph.TEST_FILE, tests + others), tests)

    def test_a_feature_whose_tests_are_written_along_with_it_completes_at_once(self):
        self.claude.start(START)
        self.claude.check("make test")
        for code in (1, 0):
            for name in (TEST, "tests/conftest.py", "tests/test_new.py", "src/a.py"):
                self.write(name, str(code))
            self.claude.check("make test", code)
        self.assert_stops(self.claude.stop(DONE), "completed", iteration=1)

    def test_a_project_with_no_tests_yet_may_add_their_configuration(self):
        for name in FILES:
            (self.root / name).unlink()
        self.write("Makefile", "build:")
        self.assertFalse(self.claude.start(START).context.checks_first)
        self.claude.check("make test", code=2)
        for name in ("Makefile", "conftest.py", TEST):
            self.write(name, "new")
        self.assert_stops(self.promise(), "completed")

    def test_a_deletion_is_held_at_any_time_and_in_a_plan_nothing_else_is(self):
        for deletes in (True, False):
            self.new_project()
            self.write("plan.md", "- [x] One")
            self.claude.start(f"{START} --tasks plan.md")
            self.claude.check("make test", code=2)
            (self.root / TEST).unlink() if deletes else self.write(TEST, "changed")
            self.assertEqual(bool(self.promise().refeed), deletes)

    def test_a_test_may_be_moved_to_where_it_still_runs(self):
        for new_name, text, is_held in (
            ("tests/unit/test_a.py", None, False),
            ("tests/test_b.py", None, False),
            ("tests/unit/test_a.py", "pass", True),
            ("tests/test_a.py.bak", None, True),
            ("tests/skipped.py", None, True),
        ):
            self.new_project()
            self.claude.start(START)
            self.claude.check("make test", code=2)
            self.move(TEST, new_name)
            if text:
                self.write(new_name, text)
            self.assertEqual(bool(self.promise().refeed), is_held, new_name)

    @on_each_host
    def test_a_change_that_the_task_needs_ends_the_loop_for_the_user_to_accept(self, chat):
        chat.start(START)
        (self.root / TEST).unlink()
        self.promise(chat)
        self.assert_stops(self.promise(chat), "blocked")
        self.assertIn(TEST, self.loops()[0]["reason"])
        self.assertIn("--resume --allow-test-changes", self.ralph("status").out)
        chat.start("--resume")
        self.assertIsNotNone(self.promise(chat).refeed)
        chat.start("--resume --allow-test-changes")
        self.assert_stops(self.promise(chat), "completed", review=[f"deleted: {TEST}"])

    def test_there_is_no_guard_without_a_check_or_with_the_option(self):
        for text in ("Tidy up", f"{START} --allow-test-changes"):
            self.new_project()
            self.assertNotIn("Guard", self.claude.start(text).notice)
            (self.root / TEST).unlink()
            self.assert_stops(self.promise(), "completed")


@needs_git
class Copies(GuardTest):
    def new_project(self):
        super().new_project()
        self.init_git()
        self.git("add", ".")
        self.commit("Project")

    def copy_in(self, text):
        return Path(
            re.search(r"(?: as it was:|copy of .* is) (.*\.copy-\w+)", text)[1]
        ).read_bytes()

    def test_the_users_uncommitted_edit_survives_an_agent_that_uses_git(self):
        for text in (START, "Task --protect tests"):
            self.write(TEST, b"The user's edit.\r\n")
            self.claude.start(text)
            self.claude.check("make test", code=2)
            self.git("checkout", TEST)
            self.write(TEST, self.copy_in(self.promise().refeed))
            self.assert_stops(self.promise(), "completed")
            self.assertEqual(self.read(TEST), "The user's edit.\r\n")

    def copies(self):
        return sorted(path.read_text() for path in self.root.rglob("*.copy-*"))

    def test_the_newest_files_that_fit_are_copied_and_a_completed_loop_keeps_none(self):
        for age, text in enumerate(("newest", "x" * 101, "newer", "older")):
            os.utime(self.write(f"tests/{age}", text), (time.time() + 100 - age,) * 2)
        for options in (START, "Task --protect tests"):
            with mock.patch.multiple("ralph", MAX_COPIED_BYTES=100, MAX_COPIES=3):
                self.claude.start(options)
            self.assertEqual(self.copies(), ["newer", "newest"])
            self.assert_stops(self.promise(), "completed")
            self.assertEqual(self.copies(), [])

    def test_a_task_list_that_is_deleted_or_cut_is_given_back_as_it_last_was(self):
        for spoil in (lambda: self.git("clean", "-f"), lambda: self.write("plan.md", "- [x] A")):
            self.write("plan.md", "- [ ] A\n- [ ] B\n  with a note")
            self.claude.start("--tasks plan.md")
            last = self.write("plan.md", "- [x] A\n- [ ] B\n  with a note").read_bytes()
            self.claude.stop()
            spoil()
            self.claude.stop()
            self.assertEqual(self.copy_in(self.claude.stop().refeed), last)
