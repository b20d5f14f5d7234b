"""`--fresh` and `next`: a new conversation for each iteration."""

from ..helpers.players import Claude, Gemini
from ..helpers.project import DONE, STATE, on_each_cli
from ..helpers.runs import FreshTest


class Runs(FreshTest):
    @on_each_cli
    def test_each_run_is_one_iteration_until_the_promise(self, chat):
        self.setup("--promise", "DONE")
        for iteration in (1, 2):
            self.run_to_end(player=type(chat))
            self.assertTrue(self.briefing.startswith(f"[Ralph loop iteration {iteration} of 50"))
            self.later(7200)
            self.assert_loop(status="waiting", iteration=iteration, fresh=True)
        self.run_to_end(DONE, type(chat))
        self.assert_shell_loop_ends("completed")
        self.assertEqual(self.ralph("status", "--exit-code").code, 0)
        self.assertFalse((self.root / STATE / "active").exists())

    @on_each_cli
    def test_only_next_tells_the_ending_in_full(self, chat):
        self.setup()
        notice = self.run_next(type(chat)).stop(DONE).notice
        self.assertEqual(notice, "The Ralph loop has ended as completed.")
        self.assert_shell_loop_ends("completed", "the promise was given")

    def test_every_limit_spans_the_runs(self):
        for options, status in (
            (["--max-iterations", "2"], "max_iterations"),
            (["--stall-limit", "2"], "stalled"),
            (["--max-tokens", "200"], "max_tokens"),
            (["--max-duration", "2m"], "max_duration"),
        ):
            self.setup(*options)
            for _ in range(2):
                chat = self.run_next()
                chat.spend(50)
                chat.stop()
                chat.spend(50)  # The last line is late.
                self.later(60)
            self.assert_shell_loop_ends(status)
            self.assert_loop(iteration=2)

    def test_only_the_conversation_that_gets_the_briefing_joins(self):
        self.setup()
        for step in (lambda: None, self.run_to_end, lambda: self.ralph("next")):
            step()
            before, other = self.files(), self.chat(Claude)
            stale = getattr(self, "briefing", "Hello")
            self.assertEqual([other.say(stale), other.stop(), other.close()], [{}] * 3)
            self.assertEqual(self.files(), before)

    def test_a_finished_runs_conversation_can_be_reopened_for_something_else(self):
        self.setup()
        chat = self.run_next()
        chat.stop()
        chat.say("What did you do?")
        self.assertEqual([chat.shell("git log"), chat.stop(), chat.close()], [{}] * 3)
        self.run_next()
        self.assert_loop(status="running", iteration=2)

    def test_work_that_another_hook_asks_for_is_judged_in_the_same_iteration(self):
        self.setup("--promise", "DONE")
        chat = self.run_next()
        chat.stop()
        chat.edit("a.py")
        self.assert_stops(chat.stop(DONE), "completed", iteration=1, files=["a.py"])

    def test_a_run_that_ends_while_it_waits_for_a_subagent_does_not_end_the_loop(self):
        self.setup()
        chat = self.run_next()
        chat.stop("", "Stop.background-subagent-3")
        chat.close()
        self.run_next()
        self.assert_loop(status="running", iteration=2)

    def test_a_wake_up_for_a_killed_background_job_does_not_end_the_loop(self):
        self.setup()
        chat = self.run_next()
        self.assertIn("Stop your background jobs", self.briefing)
        chat.stop("Serving.", "Stop.background-1")
        chat.wake()
        chat.shell("ps")
        chat.stop("It was killed.")
        chat.close()
        self.run_next()
        self.assert_loop(status="running", iteration=2)

    def test_a_second_setup_is_refused_with_the_line_that_goes_on_also_after_a_resume(self):
        again = ("setup", "--fresh", "The task", "--max-iterations", "1")
        self.ralph(*again)
        self.assert_refused(self.ralph(*again), "already running", "script claude | ")
        self.run_to_end()
        self.ralph("setup", "--resume", "More", "--max-iterations", "3")
        for words in (again, ("setup", "--fresh", "Another task"), ("setup", "--resume")):
            self.assert_refused(self.ralph(*words), "script claude | ")
        self.run_to_end()
        self.assertRegex(self.briefing, "(?s)iteration 2 of 3.*More")

    def test_options_that_are_given_with_resume_apply_to_the_next_run(self):
        self.write("my tests/a", "")
        self.setup("--completion-check", "true", "--max-iterations", "1")
        self.run_to_end()
        self.ralph("next")
        options = ["--completion-check", "make $X", "--protect", "my tests"]
        self.ralph("setup", "--resume", "--max-iterations", "5", *options)
        self.run_next()
        self.assert_loop(max_iterations=5, completion_check="make $X", protect=["my tests"])

    def test_the_suggested_shell_loop_is_for_the_host_that_is_installed(self):
        for host in ("gemini", "codex"):
            self.new_project()
            self.ralph("install", "cursor", host)
            for text in (self.ralph("setup", "--fresh", "Task").out, self.ralph("status").out):
                self.assertIn(f"script {host} | ", text)

    def test_the_shell_loop_cannot_spin(self):
        for run, status, words in (
            (lambda: self.ralph("next"), "error", "no hook saw"),
            (self.run_next, "interrupted", "never reached"),
            (lambda: self.run_next().close(), "interrupted", "conversation ended"),
            (lambda: self.run_to_end("<blocked>a key</blocked>"), "blocked", "a key"),
        ):
            self.setup("--run-retries", "0")
            run()
            self.assert_shell_loop_ends(status, words)

    def test_cancel_halts_the_run_and_resume_goes_on_fresh(self):
        self.setup()
        chat = self.run_next()
        self.ralph("cancel")
        self.assertTrue(chat.shell("ls").halted)
        self.assert_shell_loop_ends("cancelled")
        self.assertIn("setup --resume", self.ralph("status").out)
        self.ralph("setup", "--resume", "Try harder")
        self.run_to_end()
        self.assertRegex(self.briefing, "(?s)iteration 2 of 50.*Try harder")
        self.ralph("setup", "--resume", "And again")
        self.run_to_end()
        self.assertRegex(self.briefing, "(?s)iteration 3 of 50.*And again")

    def test_a_run_that_was_cancelled_before_it_began_makes_no_request(self):
        self.setup()
        briefing = self.ralph("next").out
        self.ralph("cancel")
        self.assertIn("cancelled", self.chat(Claude).say(briefing).refusal)

    def test_a_worktree_has_one_fresh_loop_and_next_needs_one(self):
        self.ralph("setup", "Not fresh")
        self.assert_refused(self.ralph("next"), "setup --fresh")
        self.setup()
        self.assert_refused(self.ralph("setup", "Other", "--fresh"), "already running", "cancel")

    @on_each_cli
    def test_in_a_chat_fresh_is_refused_with_the_shell_lines(self, chat):
        self.assertRegex(chat.start("--fresh Task").refusal, f"setup --fresh.*script {chat.name}")
        self.assertEqual(self.loops(), [])


class Briefings(FreshTest):
    def test_a_fresh_context_is_told_so_with_the_last_message_and_the_checks_result(self):
        self.setup("--completion-check", "make test")
        chat, gemini, other = self.run_next(), self.chat(Gemini), self.chat(Claude)
        gemini.start("Task --completion-check 'make test'")
        for each in (chat, gemini):
            each.check("make test", code=2)
        chat.stop("Next, the parser.")
        self.run_next()
        texts = [self.briefing, gemini.stop("Next, the parser.").refeed]
        gemini.check("make test", code=2)
        gemini.stop("Next, the parser.\n<blocked>a key</blocked>")
        for text in [*texts, other.start(f"--resume {self.loops()[1]['id']}").context]:
            self.assertRegex(text, "(?s)context is fresh.*check failed.*> Next, the parser.")

    def test_ralphs_own_text_stays_near_a_thousand_characters(self):
        self.write("prd.md", "- [ ] A\n- [ ] B")
        self.setup("--tasks", "prd.md", "--completion-check", "make test")
        chat = self.run_next()
        chat.check("make test", code=2)
        chat.stop(DONE)
        self.run_next()
        self.assertTrue(self.briefing.refusal)
        self.assertLess(len(self.briefing), 1250)

    def test_what_the_agent_typed_comes_back_without_control_characters(self):
        self.setup("--completion-check", "make test")
        chat = self.run_next()
        chat.stop(f"\x1b[2J\x07\n{DONE}")
        self.run_next()
        self.assertIn("> ?[2J?", self.briefing)
        self.assertNotRegex(self.briefing, "[\x1b\x07]")

    def test_the_prompt_is_printed_unchanged_as_utf_8(self):
        prompt = "Répare 日本語 `it` $HOME\n\n  \\n"
        self.ralph("setup", prompt, "--fresh")
        out = self.spawn("next", PYTHONIOENCODING="ascii").communicate()[0]
        self.assertIn(f"\n\n{prompt}\n\n".encode(), out)

    def test_on_gemini_a_briefing_with_an_at_sign_goes_through_the_hook(self):
        for hosts in (["gemini"], ["claude", "gemini"]):
            self.new_project()
            self.ralph("install", *hosts)
            self.setup("--completion-check", "test --grep @smoke")
            prompt = self.ralph("next").out
            self.assertEqual("@" in prompt, "claude" in hosts)
            context = self.chat(Gemini).say(prompt.replace("@smoke", "@tests/smoke.ts")).context
            self.assertRegex(context, "(?s)The task.*`test --grep @smoke`")

    def test_the_run_after_one_that_was_cut_off_is_told_so_and_the_next_is_not(self):
        self.fake_sleep()
        self.setup("--run-retries", "1")
        self.run_next()
        for was_cut_off in (True, False):
            self.run_to_end()
            self.assertEqual("half done" in self.briefing, was_cut_off)

    def test_each_iterations_line_has_the_time_and_the_last_checks_result(self):
        self.setup("--completion-check", "test")
        chat = self.run_next()
        chat.check("test", code=2)
        chat.stop()
        self.assertRegex(
            self.ralph("next").err, r"^\d\d:\d\d:\d\d Ralph: iteration 2.*check failed"
        )
