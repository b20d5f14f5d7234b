"""Reading the task lists that people have."""

import json
import random
import re

from ..helpers.inputs import SAVED_FORMS
from ..helpers.players import Claude
from ..helpers.project import DONE, ProjectTest, cases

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
COUNTING_HEADINGS = [
    "Non-optional checks", "Phase 2: non-optional", "**Optional** parameters", "Future-proofing",
    "Step 3 - Future dates", "Back to the future", "Phase 2: Optional 2FA", "Future<T> wrapper",
    "Tests for Story 1 (OPTIONAL - only if tests requested)", "Optional/required fields",
    "Polish (optional, later)", "Optional / nice to have", "Future work-stealing", "Semi-optional",
    "Tests (note: optional - if asked)",
]  # fmt: skip
OPTIONAL_HEADINGS = [
    "Optional", "Optional: polish", "5. Future Enhancements", "**Future ideas**", "Optional tasks",
    "Phase 9 \u2014 Future", "Optional (nice to have)", "Optional - later", "Extras [Optional]",
]  # fmt: skip
OPEN_BOXES = [
    "- []", "- [  ]", "- [\u00a0]", "-\u00a0[ ]", "\\- \\[ \\]", "- \\[ ]", "1\\. [ ]",
    "\u2022 [ ]", "-\t[ ]", "> - [ ]", "- [*]", "- [\u200b]", "### [ ]", "- **[ ]", "1.1 [ ]",
    "-[ ]", "[ ]", "| 2 | [ ] |", "\x1b[32m- [ ]", "- *[ ]*", "- [ ](a)", "- <!-- id --> [ ]",
]  # fmt: skip
DONE_BOXES = ["- [ x]", "- [x ]", "- \\[X\\]", "- [\u2705]", "- [\u2714\ufe0f]", "- [x]*"]


INDENTS = ["", "", "  ", "    ", "\t", "> ", "> > "]
PARTS = [  # Each leaves no open box in view, and hides nothing that follows it.
    "{i}- [x] Done", "Some text", "", "---", "Title\n=====", "## Phase 2", "### [x] Step",
    "```\n- [ ] Code\n```sh\n```", "~~~~md\n~~~\n- [ ] Code\n~~~~", "<!--\n- [ ] Hidden\n-->",
    "- [x] Item\n  ```\n  - [ ] Code\n  ```", "- [x] Item\n  ```sh\n  never closed\n- [x] Next",
    "- ```\n  open\nText", "1. [x] Item\n   <!-- never closed\n2. [x] Next", "Run ```make``` now",
    "## Future work\n- [ ] Later\n### More\n- [ ] Later\n## Now", "- [ ]* Starred",
    "## Tests (OPTIONAL - only if asked)", "## Optional 2FA", "<!-- a note -->", "A `<!--` mark",
]  # fmt: skip


def random_part(chance):
    return chance.choice(PARTS).replace("{i}", chance.choice(INDENTS))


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
            ("e.json", {"a": {"b": {"too_deep": [{"done": False}]}}}, "no tasks"),
            ("f.json", {"phases": [{"tasks": [{"done": False}]}] * 2}, "phases[1].tasks"),
            ("g.md", "# Future work\n- [ ] A", '1 open task skipped: 1 under "Future work"'),
            ("h.md", "- [ ] A\n" * 1_300_000, "over 10 MB"),
        ):
            self.write(name, content)
            self.assert_refused(self.ralph("setup", "--tasks", name), name, cause)
        self.assertEqual(self.loops(), [])

    def test_lists_are_read_as_the_case_table_says_however_they_are_saved(self):
        for case in filter(lambda case: "text" in case, cases("plans")):
            for form, save in SAVED_FORMS.items():
                with self.subTest(why=case["why"], form=form):
                    self.new_project()
                    self.write(case["name"], save(case["text"]))
                    done = self.ralph("setup", "--tasks", case["name"])
                    if "error" in case:
                        self.assert_refused(done, case["error"])
                        continue
                    self.assert_loop(tasks={"done": case["done"], "total": case["total"]})
                    self.assertRegex(done.out, f"next one: .*{case['next']}")
                    for text in (done.out, self.ralph("status").out):
                        skipped = re.findall(r"(\d+) open tasks? skipped: \d+ \w", text)
                        self.assertEqual(sum(map(int, skipped)), case.get("skipped", 0))

    def test_a_heading_makes_a_section_optional_unless_the_word_is_part_of_a_name(self):
        for heading in COUNTING_HEADINGS + OPTIONAL_HEADINGS:
            with self.subTest(heading):
                total = 1 + (heading in COUNTING_HEADINGS)
                self.assert_read("plan.md", f"- [ ] A\n## {heading}\n- [ ] B", 0, total, "A")

    def test_a_box_counts_in_the_forms_that_editors_leave(self):
        for box in OPEN_BOXES + DONE_BOXES:
            with self.subTest(box):
                text = f"- [ ]**A**\n{box} B\n- [1] A source"
                self.assert_read("plan.md", text, int(box in DONE_BOXES), 2, "**A**")

    def test_a_box_after_a_label_is_a_task_and_a_link_definition_is_none(self):
        for label in ("a.", "iv)", "- T002", "- US-01:", "### Task 4:", "| S1.2 |"):
            self.write(
                "plan.md", f"- [x] A\n{label} [ ] B\n\n[x]: http://example.invalid\nbuf2[x] = 1"
            )
            self.assertRegex(self.ralph("setup", "--tasks", "plan.md").out, "next: .*B\n")
            self.assert_loop(tasks={"done": 1, "total": 2})

    def test_a_plan_whose_tasks_are_headings_with_no_box_is_refused_and_is_a_spec(self):
        headings = "### Task 1: Build the parser\n{0}Text.\n### Task 2: Build the printer\n{0}"
        for text, is_refused in (
            (headings.format(""), True),
            (headings.format("") + "## Before the release\n- [ ] Lint\n- [ ] Tag", True),
            (headings.format("#### Steps\n- [ ] Write it\n"), False),
            ("- [ ] Task 1\n- [ ] Task 2\n" + headings.format(""), False),
            (
                "- [ ] 1. Build the parser\n- [ ] 2. Build the printer\n" + headings.format(""),
                False,
            ),
        ):
            self.write("plan.md", text)
            error = self.ralph("setup", "--tasks", "plan.md").err
            self.assertEqual(("--completion-spec" in error, bool(error)), (is_refused,) * 2, text)
            self.assertEqual(self.ralph("setup", "--completion-spec", "plan.md").err, "")

    def test_open_tasks_outside_the_list_are_refused_at_any_depth_naming_both(self):
        for name, others in (
            ("phase2.tasks", {"phase2": {"tasks": [{"completed": False}]}}),
            ("later[0].a.tasks", {"later": [{"a": {"tasks": [{"status": "open"}]}}]}),
            ("backlog", {"backlog": [{"status": "pending"}]}),
            (None, {"phase0": {"tasks": [{"completed": True}]}}),
        ):
            self.write("plan.json", {"tasks": [{"title": "A", "completed": True}], **others})
            error = self.ralph("setup", "--tasks", "plan.json").err
            self.assertIn(f"tasks, {name}", error) if name else self.assertEqual(error, "")

    def test_a_fence_or_a_comment_that_is_never_closed_hides_no_task(self):
        for opening in ("```sh", "<!-- later"):
            self.assert_read("plan.md", f"- [x] A\n{opening}\n- [ ] B", 1, 2, "B")

    def test_the_done_key_is_the_usual_one_or_else_the_first_that_the_file_uses(self):
        for document, done, marker in (
            ({"tasks": [{"passes": True, "completed": False}, {}]}, 0, '"completed": true'),
            ({"userStories": [{"status": "Done"}, {"status": "todo"}]}, 1, '"status": "Done"'),
            ([{"status": "done", "done": False}, {"status": "done"}], 0, '"done": true'),
            ({"a": {"b": [{"status": "failing"}, {}]}, "c": [{"id": 1}]}, 0, '"status": "done"'),
            ({"phases": [{"steps": [{"complete": True}, {}]}]}, 1, '"complete": true'),
        ):  # fmt: skip
            self.write("tasks.txt", document)
            self.assertIn(f"{marker} in tasks.txt", self.ralph("setup", "--tasks", "tasks.txt").out)
            self.assert_loop(tasks={"done": done, "total": 2})

    def test_a_box_is_hidden_only_where_markdown_surely_hides_it(self):
        for text, following in (
            ("```\n```sh\n- [ ] Code\n```\n- [ ] B", "B"),
            ("2. [ ] Write the migration\n---\n- [ ] C", "Write the migration"),
            ("- [x] C\n  ```\n- [ ] B\n  ```\n  make\n  ```", "B"),
            ("- [x] C\n  <!-- later\n- [ ] B\n  <!-- a note -->", "B"),
            ("- [x] C\n  ```\n  make\n```\n- [ ] B\n```\nmake\n```", "B"),
            ("---\npriority: optional\n---\n- [ ] B", "B"),
            ("![](a.png)\n[x](a.html)\n- **[ ] B**", "B"),
        ):
            self.write("plan.md", f"- [x] A\n\n{text}")
            self.assertIn(f"next: {following}\n", self.ralph("setup", "--tasks", "plan.md").out)

    def test_open_tasks_beside_the_stories_are_refused_and_other_lists_are_not(self):
        stories = {"userStories": [{"title": "A", "passes": True}]}
        for name, item, is_refused in (
            ("tasks", {"status": "pending"}, True),
            ("bugs", {"passes": False}, True),
            ("risks", {"status": "open"}, False),
        ):
            self.write("prd.json", stories | {name: [item]})
            self.assertEqual(name in self.ralph("setup", "--tasks", "prd.json").err, is_refused)

    def test_task_masters_current_tag_chooses_its_list(self):
        tags = {tag: {"tasks": [{"id": 1, "title": tag, "status": "pending"}]} for tag in "ab"}
        self.write(".taskmaster/state.json", {"currentTag": "b"})
        self.assert_read(".taskmaster/tasks/tasks.json", tags, 0, 1, "1: b")

    def test_no_promise_is_accepted_while_an_open_box_stands_in_plain_view(self):
        chance, chat = random.Random(7), self.chat(Claude)
        for _ in range(150):
            parts = [random_part(chance) for _ in range(chance.randint(1, 8))]
            box = chance.choice(INDENTS) + chance.choice(OPEN_BOXES) + " The task"
            below = chance.choice(["", "", "\n---", "\n===", "\n  ```", "\n  <!--"])
            parts.insert(chance.randint(0, len(parts)), f"- [x] Parent\n{box}{below}\n\nText.")
            text = "\n".join(parts)
            self.write("plan.md", text)
            chat.start("--tasks plan.md")
            self.assertIn("1 open task", chat.stop(DONE).refeed or "", text)
