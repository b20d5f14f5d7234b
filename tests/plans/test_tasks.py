"""`--tasks`: giving out the tasks, and holding the promise to them."""

from ..helpers.players import Claude, Codex
from ..helpers.project import DONE, ProjectTest, cases, needs_git, on_each_host

SERVICES = "".join(f"- [ ] Migrate the {name} service\n" for name in ("users", "mail", "tax"))


NO_CHANGES = {"added": [], "changed": [], "deleted": []}


def checklist(**tasks):
    return "".join(f"- [{'x' if done else ' '}] Task {name}\n" for name, done in tasks.items())


class Working(ProjectTest):
    def start(self, chat, text="", **tasks):
        self.write("my plan.md", checklist(**tasks))
        return chat.start(f"--tasks 'my plan.md' {text}")

    def stop(self, chat, message, **tasks):
        self.write("my plan.md", checklist(**tasks))
        return chat.stop(message)

    @on_each_host
    def test_each_briefing_names_the_next_task_and_the_promise_waits_for_the_last(self, chat):
        self.assertEqual(self.start(chat, a=0, b=0).context.task, "Task a")
        refeed = self.stop(chat, DONE, a=1, b=0).refeed
        self.assertEqual(
            (refeed.task, refeed.refusal), ("Task b", "the task list has 1 open task.")
        )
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
        self.assertEqual(self.stop(chat, DONE, a=1, b=0).refeed.task, "Task b")
        self.assertEqual(self.stop(chat, DONE, a=0, b=1).refeed.task, "Task a")

    def test_a_list_that_goes_missing_or_bad_never_counts_as_finished(self):
        chat = self.chat(Claude)
        self.start(chat, a=1)
        for spoil in (lambda: self.write("my plan.md", ""), (self.root / "my plan.md").unlink):
            spoil()
            self.assertRegex(
                chat.stop(DONE).refeed, "(?s)not accepted.*my plan.md.*Mend it.*untick"
            )

    def test_a_terminal_can_give_a_live_loop_another_list(self):
        chat = self.chat(Claude)
        self.start(chat, a=0, b=0)
        self.write("other.md", checklist(z=1))
        self.ralph("setup", "--resume", "--tasks", "other.md")
        self.assert_stops(chat.stop(DONE), "completed", tasks={"done": 1, "total": 1})

    def test_a_list_that_has_moved_is_followed_if_one_new_file_has_its_name(self):
        self.write("old/my plan.md", checklist(z=1))
        for folders, followed in ((["done"], True), (["a", "b"], False), ([], False)):
            chat = self.chat(Claude)
            self.start(chat, "--completion-check test", a=0)
            chat.check("test")
            (self.root / "my plan.md").unlink()
            for folder in folders:
                self.write(f"{folder}/my plan.md", checklist(a=1))
            self.assertEqual(chat.stop(DONE).refeed is None, followed)
            self.assert_loop(changes=NO_CHANGES) if followed else self.ralph("cancel")

    @needs_git
    def test_edits_in_another_worktree_are_no_progress_and_both_are_told(self):
        self.init_git()
        self.git("worktree", "add", "../other")
        chat = self.chat(Claude)
        chat.cwd = self.root.with_name("other")
        chat.start("Task --completion-check test --stall-limit 2")
        for number in range(2):
            chat.edit(self.write("a.py", str(number)))
            answer = chat.stop()
            self.assertIn("in another worktree", answer.refeed or answer.notice)
        self.assertRegex(answer.notice, "(?s)stalled.*Review: +edited in another worktree")

    @needs_git
    def test_the_list_is_read_in_the_worktree_where_the_agent_works(self):
        chat = self.chat(Claude)
        self.init_git()
        self.start(chat, a=0)
        self.git("worktree", "add", "../other")
        chat.cwd = self.root.with_name("other")
        self.assertEqual(chat.stop(DONE).refeed.task, "Task a")
        self.write(chat.cwd / "my plan.md", checklist(a=1))
        self.assert_stops(chat.stop(DONE), "completed")


class Briefings(ProjectTest):
    def setUp(self):
        super().setUp()
        self.write("plan.md", "## Dates\n- [ ] Parse dates\n## Billing\n- [ ] Import billing")
        self.claude = self.chat(Claude)

    def start(self, chat=None, text=""):
        return (chat or self.claude).start(f"{text} --tasks plan.md --completion-check 'make test'")

    def test_the_steps_come_in_the_order_of_the_work_and_the_last_task_ends_in_the_promise(self):
        steps = ["Do the task", "`make test`", r"\[x\]", "Keep titles", "commit only"]
        tags = ["project working", "<set-aside>.*goes on", "end the loop.*<blocked>"]
        first = self.start().context
        self.assertRegex(first, "(?s)" + ".*".join(['"Dates"', *steps, "End your turn", *tags]))
        self.assertNotRegex(first, "promise|other boxes")
        self.write("plan.md", "- [x] Parse dates\n- [ ] Import billing")
        last = self.claude.stop().refeed
        self.assertRegex(last, "(?s)" + ".*".join([*steps, "again.*commit hook", DONE, *tags]))

    def test_the_other_boxes_under_a_heading_are_offered_without_a_contradiction(self):
        self.write("plan.md", "## Dates\n- [ ] Parse\n- [ ] Test\n## Billing\n- [ ] Import")
        self.assertRegex(self.start().context, "Do the next one: Parse\n.*other boxes")

    def test_a_long_title_is_given_whole_and_a_lists_only_heading_is_not_named(self):
        title = "Parse " + "all of the dates, " * 17 + "today"
        self.write("plan.md", f"# The plan\n- [ ] {title}\n- [ ] Test")
        briefing = self.start().context
        self.assertEqual(briefing.task, title)
        self.assertNotIn("The plan", briefing)

    def test_commits_are_asked_for_where_they_can_be_made_and_leave_the_users_files_out(self):
        self.track("a.py")
        self.write("salaries.csv", "")
        context = self.start(text="Implement SPEC.md").context
        self.assertIn("you changed (not salaries.csv), unless told not to", context)
        self.assertNotRegex(self.start(self.chat(Codex)).context, "(?i)commit")
        self.leave_git()
        self.assertNotRegex(self.start().context, "(?i)commit")
        self.ralph("setup", "--fresh", "--tasks", "plan.md")
        self.assertNotIn("git log", self.ralph("next").out)

    def test_attempts_are_counted_for_each_task_and_the_journal_has_the_task(self):
        self.start()
        self.assertRegex(self.claude.stop().refeed, "(?s)attempt 2.*done already")
        self.write("plan.md", "- [ ] Parse dates (begun)\n- [ ] Import billing")
        self.assertIn("attempt 3", self.claude.stop().refeed)
        self.write("plan.md", "- [x] Parse dates (begun)\n- [ ] Import billing")
        self.assertNotIn("attempt", self.claude.stop().refeed)
        self.claude.stop()
        tasks = [record["task"] for record in self.journal()]
        self.assertEqual(tasks, ["Parse dates"] * 2 + ["Parse dates (begun)", "Import billing"])

    @on_each_host
    def test_a_failing_check_comes_first_until_it_passes_and_is_no_gate(self, chat):
        self.write("plan.md", "- [ ] Parse dates\n- [ ] Import billing")
        self.start(chat)
        self.write("plan.md", "- [x] Parse dates\n- [ ] Import billing")
        chat.check("make test", code=2)
        for _ in range(2):
            text = "(?s)check failed.*Fix that first, unless another task.*next one: Import billing"
            self.assertRegex(chat.stop().refeed, text)
        for count in (2, 3):
            chat.check("make test", code=2)
            self.assertEqual(f"in {count} iterations" in chat.stop().refeed, count == 3)
        chat.check("make test")
        self.assertNotIn("failed", chat.stop().refeed)

    def test_a_fresh_context_is_pointed_to_the_notes_if_there_are_any(self):
        for name, words in (("notes.md", "the files"), ("Claude-Progress.txt",) * 2):
            self.write(name, "")
            self.ralph("setup", "--fresh", "--tasks", "plan.md")
            notes = "progress.md" if words == "the files" else name
            self.assertRegex(self.ralph("next").out, f"Read {words} and.*must know in {notes}")
            self.ralph("cancel")


class LostTasks(ProjectTest):
    def setUp(self):
        super().setUp()
        self.claude = self.chat(Claude)

    def start(self, chat, options=""):
        self.write("plan.md", "- [ ] Parse dates\n- [ ] Import the billing export\n")
        chat.start(f"--tasks plan.md {options}")
        self.write("plan.md", "- [x] Parse dates\n")

    def test_a_task_is_lost_as_the_case_table_says(self):
        more = [
            ("- [ ] A\n- [ ] B", "- [x] A\n- [x] C", True),
            ("- [ ] A\n- [ ] B", "- [x] A\n- [ ]* B", True),
            ("- [ ] Step 1", "- [x] Step 10", True),
            ("- [ ] Step 1\n- [ ] Step 10", "- [x] Step 10 (done)", True),
            ("- [ ] Step 1\n- [ ] Step 10", "- [x] Step 10, ok\n- [x] Step 1 (9 pass)", False),
            (SERVICES, "- [x] Migrated the users service", True),
            ("- [ ] Add search with filters", "- [x] Add footer with links", True),
            ("- [ ] Send the e-mail", "- [x] **send the email.**", False),
            ("- [ ] Import billing", "- [x] Done: Import billing", True),
            ("- [ ] 实现登录", "- [x] 已实现登录", True),
            ("- [ ] 实现登录", "- [x] 实现登录(完成)", False),
            (f"- [ ] {'a' * 199}", f"- [x] {'a' * 199} (done)", False),
            ("- [ ] Test\n- [x] Test", "- [x] Test", True),
            ("- [x] Test\n- [ ] Test", "- [x] Test", True),
            ("- [x] Test\n- [ ] Test", "- [x] Test (done)", True),
            ("- [x] Test\n- [ ] Test", "- [ ] Test", False),
            ("- [ ] Test\n- [ ] Test", "- [x] Test (done)\n- [ ] Test", False),
            ("- [ ] Parse\n- [x] Parse dates", "- [x] Parse dates", True),
        ]
        table = [(c["before"], c["after"], c["lost"]) for c in cases("plans") if "lost" in c]
        for before, after, lost in table + more:
            with self.subTest(after):
                self.write("plan.md", before)
                self.claude.start("--tasks plan.md")
                self.write("plan.md", after)
                self.assertEqual(bool(self.claude.stop().refeed.held), lost)

    @on_each_host
    def test_deleting_open_tasks_is_not_finishing_them(self, chat):
        self.start(chat)
        for message in ("Tidied.", DONE):
            self.assertEqual(chat.stop(message).refeed.held, ["Import the billing export"])
        self.assert_stops(chat.stop(DONE), "blocked")
        self.assertRegex(self.loops()[0]["reason"], "held twice.*Import the billing export")
        self.assertIn("dropped: Import the billing export", chat.start("--resume").notice)
        self.assert_stops(chat.stop(DONE), "completed")

    def test_the_user_drops_a_task_by_deleting_it_and_steering_with_some_text(self):
        self.start(self.claude)
        self.assertNotIn("dropped", self.ralph("setup", "--resume", "--max-iterations", "9").out)
        self.assertTrue(self.claude.stop().refeed.held)
        done = self.ralph("setup", "--resume", "I removed it, do not do it")
        self.assertIn("dropped: Import the billing export", done.out)
        self.assertEqual(self.claude.stop().refeed.held, [])
        self.assert_stops(self.claude.stop(DONE), "completed")

    def test_no_other_ending_makes_resume_accept_a_loss(self):
        for options, end in (
            ("--max-iterations 1", self.claude.stop),
            ("", lambda: self.claude.stop("<blocked>a key</blocked>")),
            ("--max-tokens 1k", lambda: [self.claude.spend(1000), self.claude.shell("ls")]),
            ("", self.claude.escape),
            ("", lambda: self.ralph("cancel")),
        ):
            self.start(self.claude, options)
            end()
            self.assertRegex(self.ralph("status").out, "Review: +open tasks were lost: Import")
            self.claude.start("--resume --max-iterations 9 --max-tokens 0 --tasks plan.md")
            self.assertTrue(self.claude.stop(DONE).refeed.held)

    def test_what_the_user_deletes_from_an_ended_loop_is_no_loss(self):
        self.write("plan.md", "- [x] Parse dates\n- [ ] Import billing")
        self.claude.start("--tasks plan.md")
        self.ralph("cancel")
        self.write("plan.md", "- [x] Parse dates")
        self.assertIn("dropped: Import billing", self.claude.start("--resume").notice)
        self.assert_stops(self.claude.stop(DONE), "completed", review=[])

    def test_a_task_is_put_back_by_its_title_and_only_among_those_that_count(self):
        for line, status in (
            ("- [x] Import the billing export (see the log)", "completed"),
            ("- [x] Billing export imported", "blocked"),
            ("## Future work\n- [ ] Import the billing export", "blocked"),
        ):
            self.start(self.claude)
            self.assert_goes_on(self.claude.stop(DONE), 2)
            self.write("plan.md", f"- [x] Parse dates\n{line}")
            self.assert_stops(self.claude.stop(DONE), status)

    def test_the_briefing_gives_a_long_title_whole(self):
        title = "Import " + "all of it, " * 15 + "today"
        self.write("plan.md", f"- [ ] {title}")
        self.claude.start("--tasks plan.md")
        self.write("plan.md", "- [x] Nothing")
        self.assertIn(title, self.claude.stop().refeed)
