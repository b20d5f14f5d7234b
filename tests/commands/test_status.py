"""`status`: one screen, in the order of the user's questions."""

import os
import re
import time
from unittest import mock

import ralph

from ..helpers.players import Claude, Gemini
from ..helpers.project import DONE, ProjectTest, posix_only
from ..helpers.runs import FreshTest

CHECK = "python3 -m pytest -q"
NEED = "The text of ticket SCH-88, pasted into plan.md or into a file in the repository. " * 2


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


class Screen(FreshTest):
    def screen(self):
        text = self.ralph("status").out
        self.assertLessEqual(len(text.splitlines()), 24, text)
        self.assertLessEqual(max(map(len, text.partition("Next:")[0].splitlines())), 100, text)
        return text

    def night(self, last_message):
        """Play an audit that plans seven tasks, of which the agent cannot do three."""
        self.write("SPEC.md", "A scheduler.")
        self.write("tests/test_a.py", "")
        chat = self.chat(Claude)
        chat.start(f"--completion-spec SPEC.md --completion-check '{CHECK}' --protect tests")
        titles = [f"Add the feature with the number {n}, and all that it needs" for n in range(7)]
        plan = self.write("SPEC.tasks.md", "".join(f"- [ ] {title}\n" for title in titles))
        chat.stop()
        for number, title in enumerate(titles):
            chat.spend(123_456)
            self.later(3000)
            if number in (1, 3, 5):
                chat.stop(f"<set-aside>{NEED}{number}</set-aside>")
                continue
            self.write(plan, plan.read_text().replace(f"[ ] {title}", f"[x] {title}"))
            chat.check(CHECK) if number != 6 else None
            self.write(f"feature_{number}.py", "")
            chat.check(CHECK, code=2) if number == 6 else None
            chat.stop(last_message)

    def test_it_answers_the_four_questions_in_order_and_cuts_no_need(self):
        self.night("Done.")
        screen = self.screen()
        self.assertRegex(screen, r"^Ralph loop \w+ \(claude\) blocked: the 3 tasks .* set aside\n")
        labels = list(dict.fromkeys(re.findall(r"(?m)^(\w+):", screen)))
        expected = ["Needs", "Check", "Audits", "Review", "Said", "Edited", "Prompt", "Until"]
        self.assertEqual(labels, [*expected, "Next"])
        for number in (1, 3, 5):
            self.assertIn(f"{NEED}{number}", " ".join(screen.split()))

    def test_each_row_says_what_became_of_its_task_and_of_the_check(self):
        self.write("plan.md", "- [ ] One\n- [ ] Two\n- [ ] Three")
        chat = self.chat(Claude)
        chat.start("--tasks plan.md --completion-check test --stall-limit 2")
        chat.check("test")
        for name in ("a.py", "b.py"):
            self.write(name, "")
        self.write("plan.md", "- [x] One\n- [ ] Two\n- [ ] Three")
        chat.stop()
        for number in range(3):
            self.write("a.py", str(number))
            chat.check("test", code=2)
            chat.stop()
        for pattern in (
            r"1 +\w+ +done +One +check passed, then 2 files changed\n",
            r"2 +\w+ +not done +Two +check failed",
            r"3 +\w+ +postponed +Two +check failed",
            r"Later: +Two \(postponed; 2 attempts\)",
            r"Check: +`test` failed \(Exit code 2\) in iteration 4, which makes 3 in a row",
        ):
            self.assertRegex(self.screen(), pattern)

    def test_a_completed_loop_shows_the_start_of_the_last_message(self):
        chat = self.chat(Claude)
        chat.start("Task --completion-check test")
        chat.check("test")
        chat.stop(f"One lesser fault is left. {'More. ' * 200}\n{DONE}")
        self.assertRegex(self.screen(), "(?s)passed in iteration 1.*Said: +One lesser fault")

    def test_a_long_reason_is_wrapped_and_not_cut(self):
        chat = self.chat(Claude)
        for end, label in (
            (lambda: chat.stop(f"<blocked>{NEED * 4}</blocked>"), "blocked"),
            (lambda: chat.stop(NEED, "StopFailure.rate-limit", error="invalid"), "error"),
        ):
            chat.start("Task")
            end()
            self.assertRegex(" ".join(self.screen().split()), f"{label}: .*{NEED.strip()}")

    def test_a_loop_that_has_gone_quiet_says_so_and_keeps_its_status(self):
        self.chat(Claude).start("Task")
        self.later(1790)
        self.assert_loop(reason=None)
        self.later(10)
        self.assert_loop(status="running", reason="nothing has been heard from it for 30m")
        self.assertRegex(self.screen(), '(?s)^[^\n]*running: nothing has been.*"continue".*cancel')

    def test_after_a_reboot_the_line_under_next_goes_on_or_says_why_the_loop_has_ended(self):
        self.fake_sleep()
        for options, kill, status in (
            ([], self.run_next, "running"),
            ([], self.run_to_end, "running"),
            ([], lambda: self.ralph("next"), "running"),
            (["--max-duration", "1h"], self.run_next, "max_duration"),
            (["--run-retries", "0"], self.run_next, "interrupted"),
        ):
            self.new_project()
            self.setup(*options)
            self.ralph("next", "--claim")
            kill()
            self.later(7200)
            self.assertRegex(
                self.screen(), "(?s)^[^\n]*script is not running.*Next: [^\n]* script "
            )
            self.assertEqual(self.ralph("script", "claude").code, 0)
            os.utime(self.ralph("next", "--claim").out, (time.time() + 60,) * 2)
            self.assertEqual(self.ralph("next").code, int(status != "running"))
            self.assert_loop(status=status)

    def test_every_ending_shows_what_was_said_and_where_to_read_the_rest(self):
        chat = self.chat(Claude)
        for end in (
            chat.stop,
            lambda text: [chat.shell("ls"), chat.stop(text), self.ralph("cancel")],
        ):
            for text in ("The server is down.", f"{NEED * 2}That is why."):
                chat.start("Task --stall-limit 1")
                end(text)
                screen, id = " ".join(self.screen().split()), self.loops()[0]["id"]
                self.assertIn(f"Said: {text[:100]}", screen)
                self.assertEqual(f"the rest: status {id}" in screen, len(text) > 100)
                self.assertIn(text, self.ralph("status", id).out)

    def test_a_running_loop_shows_its_actions_and_the_latest_instruction(self):
        chat = self.chat(Claude)
        chat.start(NEED * 2)
        self.ralph("setup", "--resume", "Keep the public API as it is")
        chat.shell("ls")
        self.assertRegex(
            self.screen(), "(?s)1 action so far.*Steered: Keep the public API as it is"
        )

    def test_each_runs_conversation_and_transcript_are_named(self):
        self.setup()
        runs = []
        for _ in range(2):
            runs.append(self.run_next())
            runs[-1].stop()
        shown = self.ralph("status", self.loops()[0]["id"]).out
        for run, record in zip(runs, self.journal()):
            self.assertIn(
                f"Conversation: {run.conversation}\n  Transcript: {run.transcript}", shown
            )
            self.assertEqual(record["transcript"], str(run.transcript))

    def test_a_higher_cap_is_advised_only_if_the_loop_was_getting_somewhere(self):
        for ticks, is_advised in (("    ", False), ("x   ", False), ("   x", True)):
            chat = self.chat(Claude)
            self.write("plan.md", "- [ ] Step\n" * 9)
            chat.start("--tasks plan.md --max-iterations 4")
            for number, tick in enumerate(ticks):
                self.write("plan.md", self.read("plan.md").replace("[ ]", f"[{tick}]", 1))
                self.write("a.py", str(number))
                chat.edit("a.py")
                chat.stop()
            self.assertEqual("--max-iterations 8" in self.screen(), is_advised)
            self.assertEqual("getting nowhere" in self.screen(), not is_advised)

    def test_on_gemini_a_check_that_is_a_script_gets_a_warning_and_a_form_that_works(self):
        for player, check, is_warned in (
            (Gemini, "./test.sh", True),
            (Gemini, "sh ci/test.sh", True),
            (Gemini, "pytest tests/test_a.py", False),
            (Claude, "./test.sh", False),
        ):
            self.new_project()
            notice = self.chat(player).start(f"Task --completion-check '{check}'").notice
            self.ralph("cancel")
            for text in (notice, self.screen()):
                self.assertEqual(bool(re.search("(?s)by policy.*make test", text)), is_warned)
