"""What `status` says after a night: one screen, in the order of the user's questions."""

import re
import shlex

from .players import Claude
from .runs import FreshTest
from .support import DONE

CHECK = "python3 -m pytest -q"
NEED = "The text of ticket SCH-88, pasted into plan.md or into a file in the repository. " * 2


class Morning(FreshTest):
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
            chat.check(CHECK)
            self.write(f"feature_{number}.py", "")
            chat.check(CHECK, code=2) if number == 6 else None
            chat.stop(last_message)

    def test_it_answers_the_four_questions_in_order_and_cuts_no_need(self):
        self.night("Done.")
        screen = self.screen()
        self.assertRegex(screen, r"^Ralph loop \w+ \(claude\) blocked: the 3 tasks .* set aside\n")
        labels = list(dict.fromkeys(re.findall(r"(?m)^(\w+):", screen)))
        expected = ["Needs", "Check", "Audits", "Review", "Edited", "Prompt", "Until"]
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

    def test_a_long_reason_goes_under_the_first_line_whole(self):
        chat = self.chat(Claude)
        for end, label in (
            (lambda: chat.stop(f"<blocked>{NEED * 4}</blocked>"), "Needs"),
            (lambda: chat.stop(NEED, "StopFailure.rate-limit", error="invalid"), "Cause"),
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

    def test_after_a_reboot_the_commands_under_next_get_the_night_going_again(self):
        self.fake_sleep()
        for options, kill, commands in (
            ([], self.run_next, ["script"]),
            ([], self.run_to_end, ["script"]),
            ([], lambda: self.ralph("next"), ["cancel", "setup", "script"]),
            (["--max-duration", "1h"], self.run_next, ["cancel", "setup", "script"]),
            (["--run-retries", "0"], self.run_next, ["cancel", "setup", "script"]),
        ):
            self.new_project()
            self.setup(*options)
            self.ralph("script", "claude")
            kill()
            self.later(7200)
            self.assertIn("nothing has been heard", self.screen().splitlines()[0])
            steps = self.screen().partition("Next:")[2].partition("to steer")[0]
            lines = [shlex.split(line) for line in re.findall(r'ralph\.py"? ([a-z][^|\n]*)', steps)]
            self.assertEqual([words[0] for words in lines], commands)
            self.assertEqual([self.ralph(*words).code for words in lines], [0] * len(lines))
            self.run_next()
