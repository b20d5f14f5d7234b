"""What must hold in every real host. Each host's test file runs all of it."""

import json

from ..helpers import wiring
from ..helpers.project import DONE
from .base import COMMIT, SLOW

PROMPT = (
    'Fix "it" it\'s `touch A` $(touch B) $1 $ARGUMENTS ${HOME} \\n * ; & |\n'
    "  two  spaces\ttab\n\n!`touch C` !{touch D} {{args}}\n---\nhéllo 日本語 🙂 <b>"
)


class Scenarios:
    def test_a_hostile_prompt_arrives_unchanged_and_completes_on_turn_3(self):
        mention = {"text": ["I will not say ", DONE, " yet."]}
        run = self.headless(
            f"{self.loop} {PROMPT} --promise DONE", ["One.", mention, DONE, "Four."]
        )
        self.assertEqual(
            [PROMPT in self.as_read(turn) for turn in run.turns], [True] * 3, run.output
        )
        self.assertEqual([name for name in "ABCD" if (self.root / name).exists()], [])
        self.assert_loop(status="completed", iteration=3, prompt=PROMPT)
        self.assertEqual(self.ralph("status", "--exit-code").code, 0)

    def test_the_cap_holds_exactly(self):
        script = [step for _ in range(13) for step in (self.shell("echo {n}"), "The same words.")]
        run = self.headless(f"{self.loop} Task --max-iterations 12", script)
        self.assertEqual((run.code, len(run.requests)), (0, 24), run.output)
        self.assert_loop(status="max_iterations", iteration=12)
        self.assertEqual(self.ralph("status", "--exit-code").code, 1)

    def test_a_refused_command_makes_no_model_request(self):
        self.assert_answered(f"{self.loop} Task --max-iteration 3", "Did you mean --max-iterations")
        self.assertEqual(self.loops(), [])

    def test_a_missing_script_or_interpreter_starts_no_loop(self):
        (self.root / "ralph.py").unlink()
        self.assertEqual(len(self.headless(f"{self.loop} Task", timeout=40).requests), 1)
        self.ralph("install", self.host, "--python", "no-such-python")
        self.assertEqual(len(self.headless(f"{self.loop} Task", timeout=40).requests), 1)
        self.assertEqual(self.loops(), [])

    def test_broken_state_stops_the_agent(self):
        spoil = self.shell("for f in .git/ralph-loop/active/*.json; do echo x > $f; done")
        run = self.headless(f"{self.loop} Task", [spoil, "Working."], timeout=40)
        self.assertEqual(len(run.requests), 2, run.output)
        self.assert_refused(self.ralph("status"), "damaged")

    def test_git_clean_and_git_stash_do_not_end_the_loop(self):
        self.git("add", ".")
        self.commit("Install Ralph")
        stash = COMMIT.replace("commit", "stash -a")
        script = [
            self.shell("git clean -fdx"),
            "One.",
            self.shell(f"touch a; {stash}"),
            "Two.",
            DONE,
        ]
        run = self.headless(f"{self.loop} Task --promise DONE", script)
        self.assertIn("stash@{0}", self.git("stash", "list"), run.output)
        self.assert_loop(status="completed", iteration=3)

    def test_status_help_and_cancel_need_no_model_request(self):
        self.ralph("setup", "The waiting task")
        for command, words in (
            (self.status, "The waiting task"),
            (self.help, "--stall-limit N"),
            (self.cancel, "cancelled: by the user"),
        ):
            self.assert_answered(command, words)
        self.assert_loop(status="cancelled", iteration=1)

    def test_the_check_turns_back_every_false_promise(self):
        self.write("check.sh", "sleep 1; grep -q good a.txt || exit 3")
        check = self.shell("sh check.sh")
        script = [
            DONE,
            check, DONE,
            self.shell("sh check.sh || true"), DONE,
            self.create("a.txt", "good one"), check, self.edit("a.txt", "one", "two"), DONE,
            self.shell("sh check.sh", background=True), DONE,
            check, self.shell("echo more >> a.txt"), DONE,
            check, self.shell(f"git add a.txt && {COMMIT} -m Fix"), DONE,
        ]  # fmt: skip
        text = "Task --completion-check 'sh check.sh' --max-iterations 9"
        run = self.headless(f"{self.loop} {text}", script)
        refeeds = [turn for turn in run.turns if "not accepted" in turn]
        reasons = ["not run", "failed", "by itself", "(a.txt)", self.backgrounded, "(a.txt)"]
        self.assertEqual(len(refeeds), len(reasons), run.output)
        for refeed, reason in zip(refeeds, reasons):
            self.assertIn(reason, refeed.partition("not accepted")[2])
        self.assert_loop(status="completed", iteration=7, files=["a.txt"], commits=1)

    def test_a_check_in_another_worktree_does_not_count(self):
        self.commit("First")
        base = self.root.with_name("base")
        script = [
            self.shell(f'git worktree add "{base}"'),
            self.shell(f'cd "{base}" && true'),
            DONE,
        ]
        self.headless(f"{self.loop} Task --completion-check true --max-iterations 1", script)
        self.assertIn("ran in another folder", self.ralph("status").out)

    def add_hook(self, event, command):
        """Wire a team's own hook, before Ralph's."""
        name = wiring.SETTINGS[self.host]
        settings = json.loads(self.read(name)) if (self.root / name).exists() else {"hooks": {}}
        settings["hooks"].setdefault(event, []).insert(
            0, {"hooks": [{"type": "command", "command": command}]}
        )
        self.write(name, settings)

    def send_back_once(self):
        reply = json.dumps({"decision": "block", "reason": "Run the linter."})
        self.add_hook(
            self.stop_event, f"if mkdir ../once 2>&-; then echo '{reply}'; else echo {{}}; fi"
        )

    def test_another_hooks_refeed_does_not_interrupt_the_loop(self):
        self.send_back_once()
        self.assertIn("Run the linter", self.assert_three_turns().turns[1])

    def test_work_that_another_hook_asks_for_reopens_a_completed_loop(self):
        self.send_back_once()
        script = [self.shell("true"), DONE, self.shell("touch broken"), "Linted."]
        self.headless(f"{self.loop} Task --completion-check true --max-iterations 2", script)
        self.assert_loop(status="max_iterations", iteration=2)

    def test_an_earlier_turns_promise_is_not_this_turns(self):
        script = [DONE, self.shell("true"), {"text": []}]
        self.headless(f"{self.loop} Task --completion-check true --max-iterations 2", script)
        self.assertEqual(self.ralph("status", "--exit-code").code, 1)
        self.assert_loop(iteration=2)

    def test_a_checks_result_is_read_despite_a_great_deal_of_output(self):
        self.write("check.sh", "seq 300000; test -f good || exit 3")
        check = self.shell("sh check.sh")
        script = [check, DONE, self.shell("touch good"), check, DONE]
        run = self.headless(f"{self.loop} Task --completion-check 'sh check.sh'", script)
        self.assertIn("the check failed (", run.turns[2])
        self.assert_loop(status="completed", iteration=2)

    def test_a_prompt_file_steers_the_loop(self):
        self.write("PROMPT.md", "First task --max-iterations 2")
        script = [self.shell("echo Second task > PROMPT.md"), "Working."]
        run = self.headless(f"{self.loop} --prompt-file PROMPT.md", script)
        self.assertIn("First task", run.turns[0])
        self.assertIn("Second task", run.turns[2])

    def test_an_idle_agent_stalls_and_is_resumed(self):
        run = self.headless(f"{self.loop} The task --promise DONE --stall-limit 2")
        self.assertEqual(len(run.requests), 2)
        self.assert_loop(status="stalled")
        run = self.headless(f"{self.loop} --resume Try harder", ["Working.", DONE])
        for turn in run.turns:
            self.assertRegex(turn, "(?s)The task.*Try harder")
        self.assert_loop(status="completed", iteration=4)

    def test_status_continue_cancel_and_a_new_task_work_after_esc(self):
        script = ["One.", SLOW, SLOW, SLOW, "The new task is done."]
        with self.lab.terminal(script=script) as cli:

            def interrupt(requests):
                cli.wait(lambda: len(cli.requests) == requests)
                cli.keys("Escape")
                cli.keys("C-u")  # a host may hand the interrupted text back for editing

            cli.paste(f"{self.loop} Line one\ntwo\nthree\nfour\nfive --max-iterations 9")
            cli.keys("Enter")
            interrupt(2)
            cli.say(self.status)
            cli.wait("[####----------------] iteration 2 of 9")
            cli.say("continue")
            interrupt(3)
            cli.say(self.cancel)
            cli.wait("cancelled: by the user")
            cli.say(f"{self.loop} --resume")
            interrupt(4)
            cli.say("A new task")
            cli.wait("The new task is done.")
            self.assertEqual(len(cli.requests), 5)
        self.assert_loop(
            status="interrupted", iteration=4, prompt="Line one\ntwo\nthree\nfour\nfive"
        )

    def crash(self):
        with self.lab.terminal(script=["One.", SLOW]) as cli:
            cli.say(f"{self.loop} The task --promise DONE")
            cli.wait(lambda: len(cli.requests) == 2)
            cli.crash()
        self.assert_loop(status="running", iteration=2)

    def test_a_crash_is_resumed_in_the_reopened_conversation(self):
        self.crash()
        self.assertIn("The task", self.headless("continue", [DONE], *self.reopen).turns[0])
        self.assert_loop(status="completed", iteration=3)

    def test_a_crash_is_resumed_in_a_new_conversation(self):
        self.crash()
        self.ralph("cancel")
        self.headless(f"{self.loop} --resume", [DONE])
        self.assert_loop(status="completed", iteration=3)

    def test_an_api_error_ends_the_loop_and_continue_resumes_it(self):
        with self.lab.terminal(script=["One.", {"status": 400}]) as cli:
            cli.say(f"{self.loop} Task --max-iterations 9")
            cli.wait(lambda: "error" in self.ralph("status").out)
            iteration = self.loops()[0]["iteration"]
            cli.say("continue")
            cli.wait(f"resumed at iteration {iteration + 1}")

    def test_a_bare_prompt_completes_in_one_iteration(self):
        tag = "<promise>COMPLETE</promise>"
        for prompt, promise in (("fix the flaky test", DONE), (f"Fix it, then say {tag}", tag)):
            self.assertEqual(len(self.headless(f"{self.loop} {prompt}", [promise]).requests), 1)
            self.assert_loop(status="completed", iteration=1)

    def test_pause_in_place_of_a_task_cancels_the_loop(self):
        self.ralph("setup", "Task")
        self.assert_answered(f"{self.loop} pause", "cancelled")


class OlderTools:
    """For the hosts that had a Ralph plugin before this one."""

    def test_an_older_tools_loop_is_taken_over(self):
        self.write(*self.old_state)
        self.assertEqual(len(self.headless("Go on with the Old task").requests), 2)
        self.assert_loop(status="max_iterations", iteration=4, prompt="Old task")

    def test_a_state_file_that_came_with_a_clone_starts_nothing(self):
        path = self.write(*self.old_state)
        self.git("add", ".")
        self.assertEqual(len(self.headless("What is the Old task?").requests), 1)
        self.assertEqual((self.loops(), path.exists()), ([], True))


class TypingInMidTurn:
    """For the hosts that deliver typed text while the agent is at work."""

    def test_stop_cancels_the_loop(self):
        script = [self.shell("sleep 1; echo {n}"), *self.obeys]
        with self.lab.terminal(*self.permissions, script=script) as cli:
            cli.say(f"{self.loop} Task")
            cli.wait(lambda: len(cli.requests) >= 2)
            cli.say("stop")
            cli.wait(self.status_is("cancelled"))
        self.assert_loop(iteration=1)
