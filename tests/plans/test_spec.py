"""`--completion-spec`: audits write the plan, find what it left out, and come to an end."""

import json

from ..helpers.players import Claude
from ..helpers.project import DONE, on_each_host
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
        self.assertIn("only in an audit that adds no task", self.promise().refeed)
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

    def test_deleting_the_list_with_its_open_tasks_brings_no_audit(self):
        self.plan(adds=0)
        self.claude.start(START)
        (self.root / "SPEC.tasks.md").unlink()
        for _ in range(2):
            self.assertIn("Mend it", self.promise().refeed)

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
        for words, cause in (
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
