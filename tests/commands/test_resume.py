"""`--resume`, and a plain "continue"."""

from ..helpers.players import Claude, Gemini
from ..helpers.project import DONE, ProjectTest, on_each_host


class Resume(ProjectTest):
    @on_each_host
    def test_a_loop_resumes_after_every_kind_of_ending(self, chat):
        endings = {
            "running": lambda: None,  # A crash fires no hook.
            "interrupted": lambda: chat.say("Something else"),
            "cancelled": lambda: self.ralph("cancel"),
            "blocked": lambda: chat.stop("<blocked>a key</blocked>"),
            "stalled": lambda: [chat.stop(), chat.stop()],
            "max_duration": lambda: [self.later(3600), chat.stop()],
            "error": chat.fail,
        }
        for status, end in endings.items():
            chat.start("The task --promise DONE --unlimited --stall-limit 2 --max-duration 1h")
            end()
            before = self.loops()[0]
            self.assertEqual(before["status"], status)
            self.assertIsNone(chat.start("--resume Use the test key").refusal)
            self.assert_loop(status="running", id=before["id"], iteration=before["iteration"] + 1)
            self.assertRegex(chat.stop().refeed, "(?s)The task.*Use the test key")
            self.assert_stops(chat.stop(DONE), "completed")
        self.assertIn("no unfinished loop", chat.start("--resume").refusal)

    @on_each_host
    def test_a_used_up_cap_must_be_raised(self, chat):
        chat.start("Task --max-iterations 1 --promise A")
        chat.stop()
        self.assertIn("--max-iterations 2", chat.start("--resume More").refusal)
        self.assert_loop(status="max_iterations", prompt="Task")
        chat.start("--resume --max-iterations 2 --promise B")
        self.assert_stops(chat.stop(), "max_iterations", iteration=2, completion_promise="B")
        chat.start("--resume --unlimited")
        self.assert_loop(status="running", max_iterations=0)

    def test_a_default_promise_gives_way_to_a_pattern_and_a_chosen_one_stays(self):
        for chosen, status in (("", "running"), ("--promise DONE", "completed")):
            chat = self.chat(Claude)
            chat.start(f"Task --completion-check test {chosen}")
            chat.start("--resume --completion-regex '^SHIPPED$'")
            chat.check("test")
            chat.stop(DONE)
            self.assert_loop(status=status)
            chat.command("cancel")

    def test_a_made_up_prompt_follows_the_options_and_added_text_does_not_replace_it(self):
        for name in ("a.md", "b.md"):
            self.write(name, "- [ ] One")
        chat = self.chat(Claude)
        chat.start("--tasks a.md")
        chat.start("--resume Be brief --tasks b.md")
        refeed = chat.stop().refeed
        self.assertRegex(refeed, "(?s)Work through the tasks in b.md.*Be brief")
        self.assertNotIn("a.md", refeed)

    def test_the_first_turn_is_told_which_file_has_the_prompt(self):
        chat = self.chat(Gemini)
        chat.start("Keep <b> as it is")
        context = chat.start("--resume").context
        (path,) = (self.root / ".ralph-loop").glob("*.md")
        self.assertIn(str(path), context)
        self.assertEqual(path.read_text("utf-8"), "Keep <b> as it is")

    @on_each_host
    def test_a_prompt_that_the_host_passes_on_whole_is_given_no_file(self, chat):
        chat.start("A plain task")
        self.assertIn("\n\nA plain task\n\n", chat.start("--resume").context)
        self.assertFalse((self.root / ".ralph-loop").exists())

    @on_each_host
    def test_another_conversation_takes_only_an_ended_loop(self, chat):
        chat.start("Task")
        other = self.chat(Claude)
        loop_id = self.loops()[0]["id"]
        self.assertIn(f"cancel {loop_id}", other.start("--resume").refusal)
        other.command("cancel", loop_id)
        other.start("--resume")
        self.assertEqual(chat.stop(), {})
        self.assert_goes_on(other.stop(), 3)
        self.assertEqual(len(self.loops()), 1)

    def test_the_conversations_own_loop_comes_first(self):
        mine, other = self.chat(Claude), self.chat(Claude)
        for chat, prompt in ((mine, "Mine"), (other, "Other")):
            chat.start(prompt)
            chat.close()
        mine.start("--resume")
        self.assert_loop(status="running", prompt="Mine")

    @on_each_host
    def test_text_reopens_the_completed_loop_and_never_an_older_cancelled_one(self, chat):
        for prompt, end in (
            ("Old", lambda: chat.command("cancel")),
            ("New", lambda: chat.stop(DONE)),
        ):
            self.later(60)
            chat.start(prompt)
            end()
        for resume in (chat.start, self.chat(Claude).start):
            self.assertRegex(resume("--resume").refusal, "(?s)New.*WHAT IS LEFT.*Old")
            self.assertIn("resumed", resume("--resume You missed one").notice)
            self.assertRegex(self.loops()[0]["prompt"], "(?s)^New.*You missed one")
            resume.__self__.stop(DONE)
        self.assertEqual([loop["status"] for loop in self.loops()], ["completed", "cancelled"])
        self.assertEqual(self.ralph("status", "--exit-code").code, 0)

    def test_a_loop_resumes_from_a_terminal(self):
        self.chat(Gemini).start("Task")
        self.ralph("cancel")
        self.assertIn("resumed at iteration 2", self.ralph("setup", "--resume").out)
        self.assert_goes_on(self.chat(Claude).stop(), 3)

    @on_each_host
    def test_a_plain_continue_resumes_an_interrupted_loop(self, chat):
        for end in (lambda: None, chat.fail, lambda: chat.say("A question")):
            chat.start("Task --unlimited")
            end()
            chat.command("status")
            iteration = self.loops()[0]["iteration"]
            chat.say("Continue.")
            self.assert_goes_on(chat.stop(), iteration + 2)

    @on_each_host
    def test_continue_means_nothing_after_other_work_or_other_endings(self, chat):
        for end in (lambda: [chat.say("One"), chat.say("Two")], lambda: chat.command("cancel")):
            chat.start("Task")
            end()
            chat.say("continue")
            self.assertEqual(chat.stop(), {})

    @on_each_host
    def test_continue_does_not_escape_the_cap(self, chat):
        chat.start("Task --max-iterations 1")
        self.assertIn("--max-iterations 2", chat.say("continue").notice)
        self.assert_stops(chat.stop(), "interrupted", iteration=1)
