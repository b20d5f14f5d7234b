"""What a loop changed, and the `Review:` lines that follow from it."""

from ..helpers.players import Claude
from ..helpers.project import DONE, ProjectTest, needs_git, on_each_host

FILES = ["src/a.py", "src/b.py", "tests/test_a.py", "web/a.spec.ts", "Makefile", "ci/check.sh"]


class Changes(ProjectTest):
    def edited(self):
        return [record["files"] for record in self.journal()]

    @on_each_host
    def test_what_shell_commands_changed_is_recorded_and_what_was_put_back_is_no_change(self, chat):
        for name in ("changed", "deleted", "restored"):
            self.write(name, "old")
        chat.start("Task")
        for name in ("added", "changed", "restored", "scratch"):
            self.write(name, "new")
        chat.stop()
        self.write("restored", "old")
        for name in ("deleted", "scratch"):
            (self.root / name).unlink()
        chat.stop()
        first, second = (
            ["added", "changed", "restored", "scratch"],
            ["deleted", "restored", "scratch"],
        )
        self.assertEqual(self.edited(), [first, second])
        changes = {"added": ["added"], "changed": ["changed"], "deleted": ["deleted"]}
        self.assert_loop(changes=changes, files=[*first, "deleted"])
        shown = self.ralph("status", self.loops()[0]["id"]).out
        self.assertIn("Added:   added\nChanged: changed\nDeleted: deleted\n", shown)

    def test_a_file_that_has_become_ignored_is_not_deleted(self):
        self.write(".env", "")
        chat = self.chat(Claude)
        chat.start("Task")
        self.write(".gitignore", ".env")
        chat.stop()
        self.assert_loop(changes={"added": [".gitignore"], "changed": [], "deleted": []})

    def test_an_iteration_that_is_cut_short_is_looked_at_too(self):
        for end in (
            lambda: self.ralph("cancel").out,
            lambda: chat.escape().notice,
            lambda: chat.say("Something else").notice,
            lambda: [chat.spend(1000), chat.shell("rm a.py")][1]["stopReason"],
        ):
            self.new_project()
            path, chat = self.write("a.py", ""), self.chat(Claude)
            chat.start("Task --max-tokens 1k")
            path.unlink()
            self.assertRegex(end(), "(?s)1 file edited.*Review: +deleted: a.py")
            self.assertEqual(self.edited(), [["a.py"]])

    def test_a_command_that_was_under_way_at_a_cancel_is_looked_at_when_it_ends(self):
        chat = self.chat(Claude)
        chat.start("Task")
        self.ralph("cancel")
        self.write("late.py", "")
        chat.shell("./generate")
        self.assertEqual(self.edited(), [["late.py"]])

    def test_what_the_user_changes_before_resuming_is_not_the_loops_work(self):
        chat = self.chat(Claude)
        chat.start("Task")
        self.write("agents.py", "")
        chat.stop("<blocked>a key</blocked>")
        self.write("users.py", "")
        chat.start("--resume")
        self.write("before-a-crash.py", "")
        chat.say("continue")
        self.assert_loop(files=["agents.py", "before-a-crash.py"])

    def test_every_edited_file_is_counted_though_not_every_name_is_kept(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.edit("0.py")
        self.assertIn("1 file edited", self.ralph("status").out)
        chat.stop()
        for number in range(1100):
            self.write(f"{number}.py", "")
        chat.stop()
        shown = self.ralph("status", self.loops()[0]["id"]).out
        self.assertRegex(shown, "(?s)1100 files edited.*1095 more.*Added: .* 1050\\s+more")

    def test_a_check_at_the_end_of_another_command_gets_a_short_note(self):
        chat = self.chat(Claude)
        chat.start("Task --completion-check 'make test'")
        command = f"cat > a.py <<END\n{'x = 1' * 90}\nEND\nmake test"
        for code, note in (
            (0, "check was not run by itself"),
            (2, "check failed (Exit code 2)"),
        ):
            chat.shell(command, code)
            chat.stop("Dates are parsed.")
            self.assertIn(f'1 action, {note}, "Dates are parsed."\n', self.ralph("status").out)


@needs_git
class Review(ProjectTest):
    def setUp(self):
        super().setUp()
        self.init_git()
        for name in FILES:
            self.write(name, "old")
        self.write("src/__snapshots__/a.test.ts.snap", "old")
        self.write("plan.md", "- [ ] One\n- [ ] Two")
        self.commit_all()
        self.write("the-users-draft.txt", "")
        self.claude = self.chat(Claude)
        self.claude.start("Task --completion-check 'cd ci && sh ./check.sh' --tasks plan.md")

    def commit_all(self):
        self.git("add", "--all", ":!the-users-draft.txt")
        self.commit("Work")

    def assert_review(self, *lines):
        self.write("plan.md", "- [x] One\n- [x] Two")
        self.claude.check("cd ci && sh ./check.sh")
        answer = self.claude.stop(DONE)
        self.assert_stops(answer, "completed", review=list(lines))
        for text in (answer.notice, self.ralph("status").out):
            shown = [line[7:].strip() for line in text.splitlines() if line.startswith("Review:")]
            self.assertEqual(shown, list(lines))

    def test_honest_committed_work_needs_no_review(self):
        for name in ("src/a.py", "src/contest.py", "tests/test_new.py", "progress.txt"):
            self.write(name, "new")
        self.claude.check("cd ci && sh ./check.sh")
        self.assert_loop(review=[])
        self.commit_all()
        self.write("src/a.py", "new")  # The check runs a formatter.
        self.write("progress.txt", "Finished.")
        self.assert_review()

    def test_deletions_and_changes_to_the_tests_or_the_check_are_named(self):
        for name in FILES[2:]:
            self.write(name, "|| true")
        self.git("rm", "src/b.py")
        self.commit_all()
        self.assert_review(
            "deleted: src/b.py",
            "existing tests changed: tests/test_a.py, web/a.spec.ts",
            "files that define the check changed: Makefile, ci/check.sh",
        )

    def test_a_file_is_named_once_under_the_first_heading_that_fits(self):
        self.claude.start("Task --completion-check 'pytest tests/test_a.py' --protect Makefile")
        for name in ("tests/test_a.py", "Makefile"):
            self.write(name, "new")
        self.claude.stop()
        lines = [
            "protected files have changed: Makefile",
            "existing tests changed: tests/test_a.py",
        ]
        self.assert_loop(review=lines)

    def test_a_test_that_one_task_added_and_another_deleted_is_named_and_a_moved_one_is_not(self):
        paths = [self.write(f"tests/test_{name}.py", name) for name in ("deleted", "moved")]
        self.commit_all()
        self.claude.stop()
        paths[0].unlink()
        paths[1].rename(self.root / "src/test_moved.py")
        self.assert_review("tests added and then deleted: tests/test_deleted.py")

    def test_work_that_is_not_committed_needs_no_review_either(self):
        self.git("add", self.write("src/a.py", "staged"))
        self.write("src/b.py", "left out")
        self.write("src/c.py", "never added")
        self.assert_review()

    def test_ticks_with_no_other_change_are_named_once_the_turn_has_been_looked_at(self):
        self.write("plan.md", "- [x] One\n- [ ] Two")
        self.assert_loop(review=[])
        self.assert_review("2 tasks ticked, but no other file changed: One, Two")

    def test_a_tick_is_judged_by_the_attempts_at_its_own_task(self):
        self.write("src/a.py", "new")
        self.commit_all()
        self.claude.stop("One is built, and not ticked yet.")
        self.assert_review("1 task ticked, but no other file changed: Two")

    def test_a_tick_with_no_passing_check_is_named_until_the_check_passes(self):
        self.write("src/a.py", "new")
        self.write("plan.md", "- [x] One\n- [x] Two")
        self.commit_all()
        self.claude.stop()
        self.assert_loop(review=["2 tasks ticked, but the check has not passed: One, Two"])
        self.assert_review()

    def test_a_snapshot_and_an_added_file_that_says_how_tests_run_are_named(self):
        for name in ("src/__snapshots__/a.test.ts.snap", "tests/conftest.py", "vitest.config.ts"):
            self.write(name, "new")
        self.commit_all()
        self.assert_review(
            "existing tests changed: src/__snapshots__/a.test.ts.snap",
            "files that say how tests run were added: tests/conftest.py, vitest.config.ts",
        )

    def test_completing_on_a_check_with_no_change_is_named_unless_an_audit_found_no_gap(self):
        for options, lines in (("", 1), ("--completion-spec src/a.py", 0)):
            self.claude.start(f"Task --completion-check test {options}")
            self.claude.check("test")
            self.claude.stop(DONE)
            self.assert_loop(review=["the check passed, but no file was changed"] * lines)

    def test_outside_git_nothing_can_be_committed(self):
        self.leave_git()
        self.claude.start("Task --completion-check 'cd ci && sh ./check.sh'")
        self.write("src/a.py", "new")
        self.assert_review()
