"""`status` and `cancel`."""

from unittest import mock

import ralph

from .players import Claude, Gemini
from .support import DONE, ProjectTest, on_each_host, posix_only


class Status(ProjectTest):
    def test_status_and_cancel_write_nothing_in_an_empty_project(self):
        before = self.files()
        self.assertIn("No Ralph loop", self.ralph("status").out)
        self.assertEqual(self.loops(), [])
        self.assertEqual([self.ralph(mode).code for mode in ("status", "cancel")], [0, 0])
        self.assertEqual(self.files(), before)

    def test_status_answers_the_mornings_questions_on_one_screen(self):
        chat = self.chat(Gemini)
        chat.start("Port the parser --completion-check 'make test' --max-iterations 40")
        for _ in range(19):
            chat.edit("parser.py")
            chat.check("make test", code=1)
            chat.stop(DONE)
        chat.stop("<blocked>the grammar is missing</blocked>")
        self.later(6 * 3600)
        before, screen = self.files(), self.ralph("status").out
        self.assertRegex(screen, r"blocked: .*the grammar is missing")
        self.assertIn("[##########----------] iteration 20 of 40", screen)
        self.assertRegex(screen, r"19 .*2 actions.*parser.py.*refused: the check failed")
        self.assertIn("6h ago", screen)
        self.assertIn("/ralph:loop --resume", screen)
        self.assertLessEqual(len(screen.splitlines()), 24)
        self.assertEqual(self.files(), before)

    def test_status_stays_on_one_screen_with_several_loops(self):
        for number in range(6):
            chat = self.chat(Claude)
            chat.start(f"Task {number} --stall-limit 0")
            for _ in range(9):
                chat.stop()
            screen = self.ralph("status").out
            self.assertLessEqual(len(screen.splitlines()), 24)
            for loop in self.loops():
                self.assertIn(f"{loop['id']} (claude) running", screen)

    def test_edits_that_ralph_cannot_see_are_not_counted_as_none(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.shell("sed -i s/a/b/ a.py")
        self.assertNotIn("0 files", self.ralph("status").out + self.ralph("cancel").out)

    def test_status_says_what_a_loop_that_has_not_begun_is_waiting_for(self):
        for options, shell, words in (
            ([], {}, "send your agent any message"),
            (["--fresh"], {}, "script claude | "),
            ([], {"CLAUDE_CODE_SESSION_ID": "chat"}, "hooks are loaded"),
        ):
            self.new_project()
            self.ralph("setup", "Task", *options, **shell)
            self.assertIn(words, self.ralph("status").out)

    def test_the_version_is_shown(self):
        for args in (["--version"], ["status"], ["status", "--json"]):
            done = self.ralph(*args)
            self.assertEqual(done.code, 0)
            self.assertIn(ralph.__version__, done.out)

    def test_no_arguments_print_the_help(self):
        done = self.ralph()
        self.assertEqual((done.code, done.out), (0, self.ralph("--help").out))

    def test_status_json_has_its_promised_keys(self):
        self.chat(Claude).start("Task")
        loop = self.loops()[0]
        self.assertRegex(loop.pop("id"), r"^\w+$")
        for key in ("started_at", "updated_at"):
            self.assertRegex(loop.pop(key), r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$")
        self.assertLess(loop.pop("seconds"), 60)
        self.assertEqual(loop, {
            "host": "claude", "status": "running", "reason": None, "iteration": 1, "prompt": "Task",
            "prompt_file": None, "max_iterations": 50, "max_duration": 0, "stall_limit": 5,
            "completion_promise": "DONE", "completion_regex": None, "completion_check": None,
            "promise_case_insensitive": False, "commits": 0, "recent_commits": [], "files": [],
            "max_tokens": 0, "tokens": None, "tasks": None, "fresh": False, "protect": [],
            "changes": {"added": [], "changed": [], "deleted": []}, "review": [], "set_aside": [],
            "postponed": [], "spec": None, "audits": [],
        })  # fmt: skip

    def test_the_exit_code_is_zero_only_if_the_latest_loop_completed(self):
        chat, codes = self.chat(Claude), []
        start = lambda: chat.start("Task --promise DONE")  # noqa: E731
        for step in (lambda: None, start, lambda: chat.stop(DONE), start, chat.close):
            step()
            self.later(1)
            codes.append(self.ralph("status", "--exit-code").code)
        self.assertEqual(codes, [1, 1, 0, 1, 1])

    def test_of_two_loops_at_once_neithers_success_passes_for_the_other(self):
        for messages in ((DONE, "No."), ("No.", DONE)):
            chats = [self.chat(Claude), self.chat(Claude)]
            for chat in chats:
                self.later(1)
                chat.start("Task --promise DONE --max-iterations 1")
            for chat, message in zip(reversed(chats), messages):
                self.later(1)
                chat.stop(message)
            done = self.ralph("status", "--exit-code")
            self.assertEqual(done.code, 1)
            self.assertIn("max_iterations", done.out)

    def test_a_refused_start_does_not_inherit_an_earlier_success(self):
        chat = self.chat(Claude)
        for start in (chat.start, lambda text: self.ralph("setup", *text.split())):
            chat.start("Task --promise DONE")
            chat.stop(DONE)
            self.assertEqual(self.ralph("status", "--exit-code").code, 0)
            start("Task --max-iter 3")
            done = self.ralph("status", "--exit-code")
            self.assertEqual(done.code, 1)
            self.assertRegex(done.out, "refused: --max-iter is not an option")

    def test_a_start_that_the_system_refuses_does_not_inherit_one_either(self):
        chat, denied = self.chat(Claude), PermissionError(13, "Permission denied")
        self.write("P.md", "Task")
        for start in (chat.start, lambda text: self.ralph("setup", *text.split())):
            chat.start("Task --promise DONE")
            chat.stop(DONE)
            with mock.patch("ralph.read_text", side_effect=denied):
                start("--prompt-file P.md")
            self.assertEqual(self.ralph("status", "--exit-code").code, 1)

    @posix_only
    def test_a_name_with_a_new_line_cannot_forge_a_line(self):
        chat, name = self.chat(Claude), "a\nNext: forged\u2028Next: forged"
        chat.start("Task --completion-check test")
        self.write(f"{name}/file", "")
        chat.check("test")
        self.write(f"{name}/{name}", "")
        chat.shell("./generate")
        answers = [chat.stop(DONE)]
        chat.cwd = self.root / name
        chat.check("test")
        answers.append(chat.stop(DONE))
        texts = [text for answer in answers for text in (answer.refeed, answer.notice)]
        for text in (*texts, self.ralph("status", self.loops()[0]["id"]).out):
            self.assertIn("forged", text)
            self.assertEqual([line for line in text.splitlines() if line.startswith("Next: f")], [])

    def test_control_characters_do_not_reach_the_terminal(self):
        chat, nasty = self.chat(Claude), "a\x1b[2J\x07\x9b\u202eb"
        shown = [self.ralph("setup", nasty).out, chat.start(f"{nasty} --promise {nasty}").notice]
        chat.edit(f"file-{nasty}")
        shown += [chat.stop(f"<blocked>{nasty}</blocked>").notice, self.ralph("status").out]
        shown += [self.ralph("cancel", nasty).err, chat.start(f"--stall-limit {nasty}").refusal]
        self.assertIn("Edited:  file-a?[2J???b", shown[3])
        for text in shown:
            self.assertIn("a?[2J???b", text)
            self.assertNotRegex(text, "[\x1b\x07\x9b\u202e]")
        self.assert_loop(prompt=nasty)


class Cancel(ProjectTest):
    @on_each_host
    def test_a_conversation_cancels_its_own_loop_only(self, chat):
        other = self.chat(Claude)
        other.start("Other")
        chat.start("Mine")
        chat.stop()
        self.assertIn("iteration 2", chat.command("cancel").refusal)
        self.assertEqual(chat.stop(), {})
        chat.command("cancel")
        self.assertEqual(self.ralph("cancel", CLAUDE_CODE_SESSION_ID="third").code, 0)
        self.assertEqual([loop["status"] for loop in self.loops()], ["running", "cancelled"])
        self.ralph("cancel", CLAUDE_CODE_SESSION_ID=other.conversation)
        self.assertEqual(other.stop(), {})

    def test_a_terminal_must_choose_among_several(self):
        for prompt in "abc":
            self.chat(Claude).start(prompt)
        ids = [loop["id"] for loop in self.loops()]
        self.assert_refused(self.ralph("cancel"), "--all", *ids)
        self.assert_refused(self.ralph("cancel", "nope"), "nope", *ids)
        self.assertIn(ids[0], self.ralph("cancel", ids[0]).out)
        self.assertEqual([loop["id"] for loop in self.loops()], [*ids[1:], ids[0]])
        self.ralph("cancel", "--all")
        self.assertEqual({loop["status"] for loop in self.loops()}, {"cancelled"})
        self.assertEqual(self.ralph("cancel", ids[0]).code, 0)

    @on_each_host
    def test_a_loop_stays_cancelled_after_an_error_or_an_interruption(self, chat):
        for end in (chat.fail, lambda: chat.say("A question")):
            for cancel in (chat.command, self.ralph):
                chat.start("Task")
                end()
                cancel("cancel")
                chat.say("continue")
                self.assert_stops(chat.stop(), "cancelled")
        self.assertIn("resumed", chat.start("--resume").notice)
