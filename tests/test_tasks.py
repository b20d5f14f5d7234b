"""`--tasks`: reading task lists, and holding the promise to them."""

import json

from .inputs import SAVED_FORMS
from .players import Claude
from .support import DONE, ProjectTest, needs_git, on_each_host

CHECKLIST = """\
# The plan

- [x] One
* [X] Two
  + [ ] Three, which is nested
1. [ ] Four
2) [~] Five, begun
- [ ] Four
- [x](a-link.html) and - [ ] prose

```markdown
- [ ] An example
```
<!--
- [ ] A thought
-->
## Phase 2: Future work
- [ ] Not now
### More of that
- [ ] Nor this
## Make the field optional
- [ ] Seven
## Extras (optional)
- [ ] Nice to have

Release
-------
- [ ] Eight
"""
PRD = {
    "branchName": "feature",
    "userStories": [
        {"id": "US-4", "title": "No priority", "passes": False},
        {"id": "US-3", "title": "Later", "priority": 10, "passes": "true", "notes": ""},
        {"id": "US-2", "title": "Sooner", "priority": "2", "passes": False},
        {"id": "US-1", "title": "First", "priority": 1, "passes": True},
    ],
}


def checklist(**tasks):
    return "".join(f"- [{'x' if done else ' '}] Task {name}\n" for name, done in tasks.items())


class Reading(ProjectTest):
    def assert_read(self, name, content, done, total, following):
        self.write(name, content)
        self.assertIn(f"next: {following}\n", self.ralph("setup", "--tasks", name).out)
        self.assert_loop(tasks={"done": done, "total": total})

    def test_a_checklist_is_read_as_people_write_and_save_it(self):
        for save in SAVED_FORMS.values():
            self.assert_read("plan.md", save(CHECKLIST), 2, 8, "Three, which is nested")

    def test_stories_go_by_priority_and_only_true_is_done(self):
        for save in SAVED_FORMS.values():
            self.assert_read("prd.json", save(json.dumps(PRD, indent=2)), 1, 4, "US-2: Sooner")

    def test_a_json_list_of_tasks_keeps_its_order(self):
        tasks = [{"title": "A", "completed": True}, {"name": "B"}, {"id": 3, "completed": False}]
        self.assert_read("tasks.json", {"tasks": tasks}, 1, 3, "B")

    def test_a_list_that_cannot_be_used_is_refused_at_the_start(self):
        self.assert_refused(self.ralph("setup", "--tasks", "plan.md"), "plan.md is missing")
        for name, content, cause in (
            ("a.md", "- no boxes", "no tasks"),
            ("b.md", b"- [ ] caf\xe9", "UTF-8"),
            ("c.json", '{"userStories": [', "line 1 column 18"),
            ("d.json", {"stories": []}, "no tasks"),
        ):
            self.write(name, content)
            self.assert_refused(self.ralph("setup", "--tasks", name), name, cause)
        self.assertEqual(self.loops(), [])


class Working(ProjectTest):
    def start(self, chat, text="", **tasks):
        self.write("my plan.md", checklist(**tasks))
        return chat.start(f"--tasks 'my plan.md' {text}")

    def stop(self, chat, message, **tasks):
        self.write("my plan.md", checklist(**tasks))
        return chat.stop(message)

    @on_each_host
    def test_each_briefing_names_the_next_task_and_the_promise_waits_for_the_last(self, chat):
        self.assertIn("only the next one: Task a", self.start(chat, a=0, b=0).context)
        refeed = self.stop(chat, DONE, a=1, b=0).refeed
        self.assertRegex(refeed, "(?s)not accepted: .*1 open task.*only the next one: Task b")
        self.assertIn("2 of 2 tasks", self.stop(chat, "Ticked.", a=1, b=1).refeed)
        self.assert_stops(chat.stop(DONE), "completed", tasks={"done": 2, "total": 2})
        self.assertEqual(self.read("my plan.md"), checklist(a=1, b=1))

    def test_the_notices_status_and_the_bar_follow_the_tasks(self):
        chat = self.chat(Claude)
        notice = self.start(chat, "--max-iterations 3", a=0, b=0, c=0, d=0).notice
        self.assertRegex(notice, "(?s)0 of 4 tasks; next: Task a.*4 open tasks, but the cap")
        self.assertIn("1 of 4 tasks; next: Task b", self.stop(chat, "", a=1, b=0, c=0, d=0).notice)
        self.write("my plan.md", checklist(a=1, b=1, c=1, d=0))
        self.assertRegex(self.ralph("status").out, r"(?s)\[#{15}-{5}\].*3 of 4 tasks; next: Task d")

    def test_tasks_that_are_added_or_reopened_count(self):
        chat = self.chat(Claude)
        self.start(chat, a=0)
        self.assertIn("one: Task b", self.stop(chat, DONE, a=1, b=0).refeed)
        self.assertIn("one: Task a", self.stop(chat, DONE, a=0, b=1).refeed)

    @on_each_host
    def test_deleting_open_tasks_is_not_finishing_them(self, chat):
        self.start(chat, a=0, b=0, c=0)
        self.assertRegex(self.stop(chat, "Tidied.", a=1, c=0).refeed, "Put back .*Task b")
        self.assert_stops(self.stop(chat, DONE, a=1, c=1, d=1), "blocked")
        self.assertRegex(self.ralph("status").out, "deleted.*Task b")
        chat.start("--resume")
        self.assert_stops(chat.stop(DONE), "completed")

    def test_rewording_restoring_and_dropping_done_tasks_are_fine(self):
        chat = self.chat(Claude)
        self.start(chat, a=1, b=0, c=0, d=0)
        self.stop(chat, "Oops.", b=0, c=0)
        self.write("my plan.md", "- [x] Task d\n- [x] Task b (see the log)\n- [x] The third\n")
        self.assert_stops(chat.stop(DONE), "completed")

    def test_a_list_that_goes_missing_or_bad_never_counts_as_finished(self):
        chat = self.chat(Claude)
        self.start(chat, a=1)
        for spoil in (lambda: self.write("my plan.md", ""), (self.root / "my plan.md").unlink):
            spoil()
            self.assertRegex(chat.stop(DONE).refeed, "(?s)not accepted.*my plan.md.*Restore it")

    def test_a_terminal_can_give_a_live_loop_another_list(self):
        chat = self.chat(Claude)
        self.start(chat, a=0, b=0)
        self.write("other.md", checklist(z=1))
        self.ralph("setup", "--resume", "--tasks", "other.md")
        self.assert_stops(chat.stop(DONE), "completed", tasks={"done": 1, "total": 1})

    @needs_git
    def test_the_list_is_read_in_the_worktree_where_the_agent_works(self):
        chat = self.chat(Claude)
        self.init_git()
        self.start(chat, a=0)
        self.git("worktree", "add", "../other")
        chat.cwd = self.root.with_name("other")
        self.assertIn("one: Task a", chat.stop(DONE).refeed)
        self.write(chat.cwd / "my plan.md", checklist(a=1))
        self.assert_stops(chat.stop(DONE), "completed")
