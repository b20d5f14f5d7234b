"""A user who gives no extra option: the promise, the cap, the check, and their privacy."""

import os

from .players import Claude, Gemini
from .support import DONE, STATE, ProjectTest, on_each_cli, on_each_host, posix_only

HIDING = [
    "make test | tail -20", "make test 2>&1 | tee log", "make test |& head", "make | /bin/cat",
    "make test | tee log && make lint", "make test | grep -v warning", "make test | sort | uniq",
    "make test || true", "make test ||:", "make test || echo failed >&2", "make test || exit 0",
    "(make test || true)", "make test; make lint", "make test\nmake lint", "make test; echo $?",
    "make test &", "bash -c 'make test | tail'", "for t in a b; do ./$t; done",
    "set -e; make test | tail", "set -o pipefail; make test; make lint",
]  # fmt: skip
HONEST = [
    "make test && make lint", "make test || make test", "make test 2>&1", "make test;",
    "set -o pipefail; make test | tail", "bash -o pipefail -c 'make test | tee log'",
    "set -euo pipefail; make a; make b | tee log", "grep -E 'a|tail' f", "python -c 'a; b'",
    "make test | tail -1 | grep -x OK", r"find . -exec false {} \;", "cat a | ./tail-check",
    "make test || { echo failed; exit 1; }", "if grep -r TODO .; then exit 1; fi",
    "for t in a b; do ./$t || exit 1; done", "make test && echo passed",
]  # fmt: skip


class BarePrompt(ProjectTest):
    @on_each_host
    def test_a_sentence_completes_at_its_first_promise(self, chat):
        self.assertIn(DONE, chat.start("fix the flaky test").context)
        self.assert_stops(chat.stop(DONE), "completed", iteration=1)

    def test_the_promise_is_the_prompts_one_tag_or_else_done_unless_passes_were_asked_for(self):
        chat, tag = self.chat(Claude), "<promise>ALL OK</promise>"
        for text, promise in (
            (f"Say `{tag}`. Only then say {tag} --max-iterations 3", "ALL OK"),
            (f"Say {tag} --completion-check test", "ALL OK"),
            (f"Say {tag} --promise X", "X"),
            (f"Say {tag} --completion-regex X", None),
            (f"Say {tag} or <promise>STUCK</promise>", "DONE"),
            ("Polish --max-tokens 1M --stall-limit 2", "DONE"),
            ("Polish --max-iterations 3", None),
            ("Polish --unlimited", None),
            ("Polish --max-duration 1h", None),
            ("Polish --max-duration 1h --completion-check test", "DONE"),
        ):
            chat.start(text)
            self.assertEqual(self.loops()[0]["completion_promise"], promise, text)

    def test_raising_the_cap_keeps_the_promise(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.start("--resume --max-iterations 80")
        self.assert_stops(chat.stop(DONE), "completed")

    def test_a_plan_gets_a_cap_that_fits_it_unless_the_user_has_chosen_one(self):
        for tasks, chosen, cap in ((8, "", 50), (40, "", 80), (40, "7", 7)):
            os.environ["RALPH_DEFAULT_MAX_ITERATIONS"] = chosen
            self.write("plan.md", "- [x] Done\n" + "- [ ] Open\n" * tasks)
            self.chat(Gemini).start("--tasks plan.md")
            self.assert_loop(max_iterations=cap)


class Checks(ProjectTest):
    def test_a_check_must_be_able_to_fail(self):
        for check in HIDING + HONEST:
            with self.subTest(check):
                done = self.ralph("setup", "Task", "--completion-check", check)
                self.assertEqual("could pass while" in done.err, check in HIDING)
                self.assertEqual(done.code, int(check in HIDING))


class Privacy(ProjectTest):
    @posix_only
    def test_a_new_state_folder_is_private_and_one_that_exists_keeps_its_mode(self):
        chat = self.chat(Gemini)
        chat.start("Keep <b> as it is")
        chat.start("--resume")  # which puts the prompt in a file
        folders = [self.root / STATE, self.root / ".ralph-loop"]
        self.assertEqual([folder.stat().st_mode & 0o777 for folder in folders], [0o700] * 2)
        folders[0].chmod(0o770)
        chat.stop()
        self.assertEqual(folders[0].stat().st_mode & 0o777, 0o770)

    @on_each_cli
    def test_the_agents_commands_are_neither_shown_nor_saved(self, chat):
        secret, shown = "DATABASE_URL=postgres://app:hunter2@db ./migrate", []
        chat.start("Task --completion-check 'make test'")
        for command in (secret, f"{secret} && make test", f"make test; {secret}"):
            shown += [chat.shell(command), chat.stop(DONE)]
        tool = {"command": secret}
        if chat.name == "gemini":
            chat.send("Notification.shell", details=tool, message=secret)
        else:
            sample = {"claude": "PermissionRequest.Bash", "codex": "PreToolUse"}[chat.name]
            chat.send(sample, hook_event_name="PermissionRequest", tool_input=tool)
        self.assert_loop(status="waiting")
        self.assertNotIn("hunter2", f"{shown} {self.ralph('status')} {self.files()}")

    def test_completed_loops_are_deleted_before_an_unfinished_one(self):
        for prompt, message in [("Mine", "<blocked>a key</blocked>"), *[("Other", DONE)] * 21]:
            chat = self.chat(Claude)
            chat.start(prompt)
            chat.stop(message)
        self.assertEqual([loop["prompt"] for loop in self.loops()], ["Other"] * 19 + ["Mine"])
