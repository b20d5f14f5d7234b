"""`--prompt-file`, and steering a loop by editing that file."""

from ..helpers.players import Claude
from ..helpers.project import DONE, ProjectTest, on_each_host

C = "--completion-check 'make test'"


class PromptFile(ProjectTest):
    @on_each_host
    def test_editing_the_prompt_file_steers_the_loop_but_not_its_limits(self, chat):
        path = self.write("PROMPT.md", "First task\n--max-iterations 9")
        chat.start("--prompt-file PROMPT.md --stall-limit 0")
        self.assertIn("First task", chat.stop().refeed)
        self.write(path, "Second task --max-iterations 99")
        self.assertIn("\nSecond task\n", chat.stop().refeed)
        for spoil in (
            lambda: self.write(path, "\n"),
            lambda: self.write(path, b"\xff"),
            path.unlink,
        ):
            spoil()
            self.assertIn("Second task", chat.stop().refeed)
        self.assert_loop(max_iterations=9, prompt="Second task")

    def test_options_added_to_the_file_apply_if_they_are_stricter_and_are_otherwise_named(self):
        chat, test = self.chat(Claude), self.write("tests/test_a.py", "")
        self.write("P.md", "Task\n--max-iterations 9")
        chat.start("--prompt-file P.md --promise DONE --max-iterations 20")
        self.write("P.md", f"Task\n--max-iterations 9 {C} --protect tests --stall-limit 99")
        answer = chat.stop(DONE)
        self.assertIn("the check was not run", answer.refeed)
        self.assertRegex(answer.notice, "applied --completion-check, --protect.*--stall-limit")
        self.assert_loop(completion_check="make test", max_iterations=20, stall_limit=5)
        self.write(test, "weaker")
        self.write("P.md", "Task\n--completion-check true --protect tests,P.md --max-iterations 3")
        answer = chat.stop(DONE)
        self.assertEqual(answer.refeed.held, ["tests/test_a.py"])
        self.assertIn("change --completion-check", answer.notice)
        self.assert_loop(completion_check="make test", max_iterations=3)
        self.assertNotIn("options", chat.stop().notice)

    def test_an_added_option_that_cannot_be_applied_is_named(self):
        self.write("P.md", "Task")
        self.ralph("setup", "--fresh", "--prompt-file", "P.md")
        self.write("P.md", "Task\n--protect nowhere")
        self.assertRegex(self.ralph("next").err, "not all could be applied.*nowhere")

    def test_an_edit_reaches_an_iteration_that_begins_with_a_prompt(self):
        chat, path = self.chat(Claude), self.write("PROMPT.md", "First task")
        self.ralph("setup", "--prompt-file", "PROMPT.md")
        self.write(path, "Second task")
        with self.subTest("taken up from a terminal"):
            self.assertIn("Second task", chat.say("Go").context)
        chat.stop("", "Stop.background-subagent-3")
        self.write(path, "Third task")
        with self.subTest("woken up"):
            self.assertIn("Third task", chat.wake().context)

    def test_a_shells_way_to_read_a_file_names_the_prompt_file(self):
        self.write("plan/my job.md", "From a file")
        for text in ('"$(cat "plan/my job.md")"', "$(< plan/my\\ job.md)"):
            self.chat(Claude).start(f"{text} --max-iterations 3")
            self.assert_loop(prompt="From a file", prompt_file="plan/my job.md", max_iterations=3)

    @on_each_host
    def test_a_promise_that_was_made_without_the_files_latest_text_is_refused(self, chat):
        self.write("PROMPT.md", "- [ ] Fix it")
        chat.start("--prompt-file PROMPT.md --promise DONE")
        self.write("PROMPT.md", "- [ ] Fix it, and document it")
        self.assertRegex(chat.stop(DONE).refeed, "(?s)document it.*changed the task")
        self.write("PROMPT.md", "- [x] Fix it, and document it\r\n")  # A tick asks for nothing new.
        self.assert_stops(chat.stop(DONE), "completed")

    def test_an_empty_prompt_file_is_refused(self):
        self.write("PROMPT.md", " \n")
        self.assert_refused(self.ralph("setup", "--prompt-file", "PROMPT.md"), "PROMPT.md is empty")

    def test_an_unusable_edit_is_reported(self):
        self.write("PROMPT.md", "First task")
        chat = self.chat(Claude)
        self.assertIn("First task", chat.start("--prompt-file PROMPT.md").context)
        self.write("PROMPT.md", "Second --max-iter 3")
        self.assertIn("Did you mean", chat.stop().notice)

    def test_a_file_outside_the_project_is_read_once(self):
        path = self.write("../outside.md", "First task")
        chat = self.chat(Claude)
        chat.start("--prompt-file ../outside.md")
        self.write(path, "Second task")
        self.assertIn("First task", chat.stop().refeed)

    def test_typed_text_adds_to_the_prompt_file(self):
        self.write("P.md", "Task --max-iterations 9 --promise A")
        chat = self.chat(Claude)
        chat.start("Be brief --prompt-file P.md --max-iterations 3")
        self.assertRegex(chat.stop().refeed, "(?s)Task.*Be brief")
        self.assert_loop(max_iterations=3, completion_promise="A")

    def test_the_arguments_file_is_deleted_once_read(self):
        self.write("P.md", "From a file")
        for text, prompt in (
            ("a $(b) --promise 'C D'", "a $(b)"),
            ("--prompt-file P.md", "From a file"),
        ):
            path = self.write(".claude/.ralph-args.txt", text)
            self.ralph("setup", "--prompt-file", ".claude/.ralph-args.txt")
            self.assert_loop(prompt=prompt)
            self.assertFalse(path.exists())

    def test_a_long_prompt_is_given_by_name(self):
        prompt, chat = "word " * 9000 + "end", self.chat(Claude)
        chat.start(prompt)
        refeed = chat.stop().refeed
        (path,) = (self.root / ".ralph-loop").glob("*.md")
        self.assertIn(str(path), refeed)
        self.assertLess(len(refeed), 2000)
        self.assertEqual(path.read_text("utf-8"), prompt)

    def test_a_prompt_past_the_limit_is_refused(self):
        self.assertIn("1 MB", self.chat(Claude).start("x" * (2**20 + 1)).refusal)
        self.write("big.md", "x" * 20_000_000)
        self.assert_refused(self.ralph("setup", "--prompt-file", "big.md"), "1 MB")
        self.assertIsNone(self.chat(Claude).start("x" * 2**20 + " --promise OK").refusal)
