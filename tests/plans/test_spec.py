"""`--completion-spec`: audits write the plan, find what it left out, and come to an end."""

import json

from ..helpers.players import Claude
from ..helpers.project import DONE, on_each_cli, on_each_host
from ..helpers.runs import FreshTest

START = "--completion-spec SPEC.md --completion-check test"
AUDIT = "This iteration is an audit"


class Audits(FreshTest):
    def new_project(self):
        super().new_project()
        self.write("SPEC.md", "It adds, and it subtracts.")
        self.claude = self.chat(Claude)

    def plan(self, **tasks):
        lines = [f"- [{'x' if done else ' '}] {name}\n" for name, done in tasks.items()]
        self.write("SPEC.tasks.md", "".join(lines))

    def promise(self, chat=None):
        (chat or self.claude).check("test")
        return (chat or self.claude).stop(DONE)

    @on_each_host
    def test_the_first_audit_writes_the_plan_and_only_a_clean_one_completes(self, chat):
        self.assertTrue(chat.start(f"{START} --stall-limit 1").context.is_audit)
        for tasks, following in (
            (dict(adds=0), "next one: adds"),
            (dict(adds=1), AUDIT),
            (dict(adds=1, subtracts=0), "next one: subtracts"),
            (dict(adds=1, subtracts=1), AUDIT),
        ):
            self.plan(**tasks)
            refeed = self.promise(chat).refeed
            self.assertIn(following, refeed)
            self.assertEqual(DONE in refeed.rpartition("\n\n")[2], following == AUDIT)
        self.assert_stops(self.promise(chat), "completed", spec="SPEC.md", audits=[1, 1, 0])

    def test_an_audit_that_adds_a_ticked_task_does_not_count(self):
        self.claude.start(START)
        self.plan(adds=1)
        self.assertIn("SPEC.tasks.md", self.promise().refeed.refusal)
        self.assert_stops(self.promise(), "completed")

    def test_a_turn_that_was_given_no_audit_does_not_count(self):
        self.ralph("setup", "--completion-spec", "SPEC.md")
        self.assertTrue(self.claude.stop(DONE).refeed.is_audit)

    def test_after_two_audits_of_a_ticked_list_only_a_plain_failure_is_a_gap(self):
        briefing, tasks, lenient = self.claude.start(START).context, {}, []
        for name in "abcd":
            lenient.append("plainest use" in briefing)
            for done in (0, 1):
                tasks[name] = done
                self.plan(**tasks)
                briefing = self.claude.stop().refeed
        self.assertEqual(lenient, [False, False, False, True])

    def test_the_notices_the_journal_and_status_show_each_audit(self):
        self.assertIn("SPEC.tasks.md", self.claude.start(START).notice)
        self.plan(a=0, b=0)
        self.assertIn("the audit added 2 tasks", self.claude.stop().notice)
        self.write("a.py", "")
        self.plan(a=1, b=1)
        self.assertIn("next: an audit", self.claude.stop().notice)
        id = self.loops()[0]["id"]
        for text in (self.promise().notice, self.ralph("status", id).out):
            self.assertIn("2 audits, which added 2 and 0 tasks", text)
        records = json.loads(self.ralph("status", id, "--json").out)["loops"][0]["iterations"]
        self.assertEqual([r.get("audit") for r in records], [{"added": 2}, None, {"added": 0}])

    def test_the_spec_is_protected_until_the_user_gives_it_again(self):
        self.claude.start(START)
        self.write("SPEC.md", "It adds.")
        self.assertEqual(self.promise().refeed.held, ["SPEC.md"])
        self.assertIn("--resume --completion-spec SPEC.md", self.promise().notice)
        self.claude.start("--resume --completion-spec SPEC.md")
        self.assert_stops(self.promise(), "completed")

    def test_a_spec_that_changes_in_mid_audit_gets_another_audit(self):
        self.claude.start(START)
        self.write("SPEC.md", "It multiplies too.")
        self.ralph("setup", "--resume", "--completion-spec", "SPEC.md")
        self.assertTrue(self.promise().refeed.is_audit)

    def test_the_list_may_be_another_file_that_is_missing_or_empty(self):
        for content in (None, "", '{"tasks": []}'):
            if content is not None:
                self.write("prd.json", content)
            self.assertIn('"passes": false', self.claude.start(f"{START} --tasks prd.json").context)
            self.write("prd.json", [{"title": "Adds", "passes": False}])
            self.assertEqual(self.claude.stop().refeed.task, "Adds")

    def test_the_list_is_only_a_means_so_removing_its_tasks_or_all_of_it_loses_nothing(self):
        for remove in (self.plan, (self.root / "SPEC.tasks.md").unlink):
            self.plan(adds=0, subtracts=0)
            self.claude.start(START)
            self.write("a.py", str(remove))
            remove()
            refeed = self.promise().refeed
            self.assertEqual((refeed.is_audit, refeed.held), (True, []))
            self.assert_stops(self.promise(), "completed", review=[])

    def build(self, chat, names):
        """Add tasks, and do them as the briefing says."""
        self.plan(**dict.fromkeys(names, 0))
        chat.edit("SPEC.tasks.md")
        for number, name in enumerate(names):
            self.write(f"{name}.py", "")
            chat.check("test")
            self.plan(**{name: place <= number for place, name in enumerate(names)})
            chat.edit("SPEC.tasks.md")

    @on_each_cli
    def test_one_run_plans_and_builds_nine_tasks_a_second_audits_and_status_says_so(self, chat):
        self.setup(*START.split())
        chat = self.run_next(type(chat))
        self.assertRegex(self.briefing, "do them in order.*by itself.*A new context will audit")
        self.build(chat, "abcdefghi")
        chat.stop(DONE)
        self.assert_stops(self.promise(self.run_next(type(chat))), "completed", iteration=2)
        self.assert_loop(audits=[9, 0], tasks={"done": 9, "total": 9}, review=[])
        self.assertEqual(self.journal()[0]["ticked"], list("abcdefghi"))
        self.assertRegex(self.ralph("status").out, "1 .* audit +added 9 tasks, did 9 ")

    def test_a_run_that_is_cut_off_loses_no_finished_task_and_the_next_goes_on_from_there(self):
        self.fake_sleep()
        self.setup(*START.split())
        chat = self.run_next()
        self.build(chat, "ab")
        self.plan(a=1, b=1, c=0, d=0)
        chat.check("test", code=2)
        chat = self.run_next()
        self.assertEqual((self.briefing.task, self.briefing.is_audit), ("c", False))
        self.assert_loop(iteration=2, audits=[4], tasks={"done": 2, "total": 4}, review=[])
        self.plan(a=1, b=1, c=1, d=1)
        chat.stop()
        self.assertRegex(self.ralph("status").out, "2 .* 2 done +c, d ")

    def test_a_commit_and_a_new_context_are_spoken_of_only_where_there_can_be_one(self):
        self.assertRegex(self.claude.start(START).context, "commit only.*next iteration will")
        self.leave_git()
        self.assertNotRegex(self.claude.start(START).context, "commit|new context")

    def test_an_audit_that_changes_the_list_in_any_way_is_not_clean_and_is_told_why(self):
        for text in ("- [x] a\nb is missing", "- [x] a\n## Future work\n- [ ] b", "- [ ] a", ""):
            self.plan(a=1)
            self.claude.start(START)
            self.write("SPEC.tasks.md", text)
            refeed = self.promise().refeed
            self.assertIn("changed: SPEC.tasks.md", refeed.refusal)
            self.assertEqual("no task in it counts as open" in refeed, refeed.is_audit)

    def test_an_audit_that_changes_a_file_is_not_clean_but_a_second_in_a_row_is(self):
        self.claude.start(START)
        for name in ("progress.md", "report.txt"):
            self.write(name, "first")
        self.assertRegex(self.promise().refeed.refusal, "changed: report.txt.$")
        self.write("report.txt", "second")
        self.assert_stops(self.promise(), "completed")

    def test_an_audit_that_closes_a_gap_and_removes_its_task_is_never_that_second_one(self):
        self.claude.start(START)
        for name in "ab":
            self.build(self.claude, name)
            self.plan()
            self.assertTrue(self.promise().refeed.is_audit)

    def test_audits_that_only_write_in_the_list_come_to_an_end(self):
        self.claude.start(f"{START} --unlimited")
        for number in range(5):
            for name in ("SPEC.tasks.md", "report.txt"):
                self.write(name, f"Audit {number} found nothing.")
            answer = self.promise()
        self.assert_stops(answer, "stalled")

    def test_an_audit_is_told_which_tests_the_loop_has_changed_or_deleted(self):
        self.write("tests/test_old.py", "strict")
        self.claude.start(START)
        self.write("tests/test_kept.py", "")
        self.write("tests/test_new.py", "")
        self.build(self.claude, "a")
        self.write("tests/test_old.py", "weak")
        (self.root / "tests/test_new.py").unlink()
        refeed = self.claude.stop().refeed
        self.assertRegex(refeed, "deleted tests/test_old.py, tests/test_new.py. .* is a gap")

    def test_it_is_the_task_that_would_be_given_next_that_is_set_aside(self):
        self.claude.start(START)
        self.plan(a=1, b=0, c=0)
        self.assertEqual(self.claude.stop("<set-aside>a key</set-aside>").refeed.task, "c")
        self.assert_loop(set_aside=[{"task": "b", "reason": "a key"}])

    @on_each_cli
    def test_the_agent_is_told_once_to_wrap_up_after_many_tokens_or_a_word_from_the_user(
        self, chat
    ):
        for cause in (
            lambda: chat.spend(1010),
            lambda: self.ralph("setup", "--resume", "Keep the API"),
            lambda: self.ralph("cancel", "--after-turn"),
        ):
            for text, is_told in ((START, True), ("Task", False)):
                chat.start(text)
                chat.spend(149_000)
                self.assertEqual(chat.shell("ls"), {})
                cause()
                told = [chat.shell("ls").context.wraps_up for _ in range(2)]
                self.assertEqual(told, [is_told, False])
                if chat.stop().refeed:
                    self.assertEqual(chat.shell("ls"), {})
                self.ralph("cancel")

    def test_a_folder_is_the_spec_and_its_pictures_and_bookkeeping_do_no_harm(self):
        self.write("my specs/deep/b.md", "\ufeffIt subtracts.".encode("utf-16-le"))
        self.write("my specs/a.yaml", "adds: true")
        self.write("my specs/screen.png", b"\x89PNG\r\n\x1a\n" + bytes(2_000_000))
        self.write("my specs/flow.svg", "<svg>" * 300_000)
        for options, tasks in (
            ("", "my specs.tasks.md"),
            ("--tasks 'my specs/t.md'", "my specs/t.md"),
        ):
            self.write("my specs/t.md", "")
            context = self.claude.start(f"--completion-spec 'my specs/' {options}").context
            self.assertRegex(context, f"(?s)each file in my specs/.*add a task to {tasks}")
            self.write(tasks, "- [x] a")
            self.write("my specs/a.yaml", "adds: false")
            self.assertEqual(self.claude.stop(DONE).refeed.held, ["my specs/a.yaml"])
            self.write("my specs/a.yaml", "adds: true")
            self.claude.stop()
            self.assert_stops(self.claude.stop(DONE), "completed", spec="my specs")

    def test_a_folder_leaves_out_the_packages_inside_it_wherever_the_project_is(self):
        self.root = self.scratch / "node_modules/library"
        self.fake_git()
        self.write("specs/a.md", "It adds.")
        self.write("specs/node_modules/b.md", "It subtracts.")
        chat = self.chat(Claude)
        self.assertTrue(chat.start("--completion-spec specs").context.is_audit)
        self.write("specs/a.md", "Less.")
        self.write("specs/node_modules/b.md", "Less.")
        self.write("specs.tasks.md", "- [x] a")
        self.assertEqual(chat.stop(DONE).refeed.held, ["specs/a.md"])

    def test_a_spec_that_git_ignores_is_protected_too(self):
        self.write(".gitignore", "SPEC.md")
        self.claude.start(START)
        self.write("SPEC.md", "Less.")
        self.assertEqual(self.promise().refeed.held, ["SPEC.md"])

    def test_more_names_after_a_file_are_refused_and_for_a_spec_their_folder_is_named(self):
        for name in ("a.md", "b.md", "my c.md"):
            self.write(f"specs/{name}", "- [ ] One")
        for other in ("specs/b.md", "specs/my c.md"):
            done = self.ralph("setup", "--completion-spec", "specs/a.md", other)
            self.assert_refused(done, "their folder: specs/")
            for flag in ("--tasks", "--prompt-file"):
                self.assert_refused(self.ralph("setup", flag, "specs/a.md", other), flag)
        self.assertIn("unclear", self.claude.start("--tasks specs/a.md specs/b.md").refusal)
        self.assertIn("folder", self.claude.start("--completion-spec specs/*.md").refusal)
        self.assertEqual(self.ralph("setup", "--tasks", "specs/a.md", "Be brief").err, "")

    def test_an_audit_that_is_cut_off_after_adding_tasks_is_recorded(self):
        self.fake_sleep()
        self.setup("--completion-spec", "SPEC.md", "--run-retries", "1")
        self.run_next()
        self.plan(adds=0)
        self.run_next()
        self.assert_loop(iteration=2, audits=[1])

    def test_an_audit_that_never_ends_does_not_pass_for_a_clean_one(self):
        for cut_short in (self.claude.fail, self.claude.escape, lambda: self.ralph("cancel")):
            self.claude.start(START)
            cut_short()
            self.assert_loop(audits=[])
            self.assertNotIn("added 0", self.ralph("status").out)

    def test_a_spec_that_cannot_be_used_is_refused_with_the_cause(self):
        self.write("empty.md", " \n")
        self.write("large.md", "x" * 1_000_001)
        self.write("latin.md", b"caf\xe9")
        self.write("other.md", "It adds.")
        self.write("other.tasks.md", b"- [ ] caf\xe9")
        self.write("pictures/a.png", b"\x89PNG\0\0")
        self.write("latin/a.md", b"caf\xe9")
        for name in "ab":
            self.write(f"large/{name}.md", "x" * 600_000)
        for words, cause in (
            (["pictures"], "empty"),
            (["large"], "over 1 MB"),
            (["latin"], "a.md is not UTF-8"),
            (["."], "folder of its own"),
            (["nowhere.md"], "missing"),
            (["empty.md"], "empty"),
            (["large.md"], "over 1 MB"),
            (["latin.md"], "UTF-8"),
            (["other.md"], "other.tasks.md is not UTF-8"),
            (["SPEC.md", "--tasks", "./SPEC.md"], "both the spec and the task list"),
        ):
            self.assert_refused(self.ralph("setup", "--completion-spec", *words), cause)
        self.assert_refused(self.ralph("setup", "--tasks", "SPEC.md"), "--completion-spec")
        self.assertEqual(self.loops(), [])
