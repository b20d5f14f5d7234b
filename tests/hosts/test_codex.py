"""Ralph in the real Codex CLI: installed in the project, and as a plugin."""

import html
import json

from ..helpers.project import DONE
from .base import COMMIT, SLOW, HostTest, call
from .every_cli import EveryCli
from .fresh import PLAN
from .scenarios import Scenarios, TypingInMidTurn

TRUST = "--dangerously-bypass-hook-trust"


def patch(*lines):
    text = "\n".join(["*** Begin Patch", *lines, "*** End Patch"])
    return call("exec_command", cmd=f"apply_patch <<'END'\n{text}\nEND")


class CodexTest(HostTest):
    host, reopen, stop_event, json_output = "codex", ("resume", "--last"), "Stop", ("--json",)
    loop, status, cancel, help = "$ralph-loop", "$ralph-status", "$cancel-ralph", "$ralph-help"
    permissions, asking = ("--sandbox", "danger-full-access"), ("--sandbox", "workspace-write")
    backgrounded = "not run"
    obeys = ({"when": "no more tool calls", "text": "Stopping."},)

    def setUp(self):
        super().setUp()
        self.lab.terminal_args = (TRUST,)

    def headless(self, prompt, script=("Working {n}.",), *args, **options):
        return self.lab.cli(
            "exec", TRUST, *self.permissions, *args, prompt, script=script, **options
        )

    def assert_answered(self, command, words):
        with self.lab.terminal() as cli:  # `codex exec` does not show a hook's answer.
            cli.say(command)
            cli.wait(words)
            self.assertEqual(cli.requests, [])

    def as_read(self, text):
        return html.unescape(text)

    def shell(self, command, background=False):
        return call("exec_command", cmd=command, yield_time_ms=250 if background else 20_000)

    def needs_permission(self, command):
        escalate = {"sandbox_permissions": "require_escalated", "justification": "To test"}
        return call("exec_command", cmd=command, **escalate)

    def create(self, name, text):
        return patch(f"*** Add File: {name}", f"+{text}")

    def edit(self, name, old, new):
        return patch(f"*** Update File: {name}", "@@", f"-good {old}", f"+good {new}")

    def question(self):
        options = [{"label": name, "description": name} for name in "AB"]
        question = {"id": "a", "question": "Which?", "header": "Pick", "options": options}
        return call("request_user_input", questions=[question])

    def subagent_steps(self):
        return []  # Codex's own total leaves subagents out, so they have a test of their own.

    def hosts_total(self, output):
        line = next(line for line in output.splitlines() if '"turn.completed"' in line)
        used = json.loads(line)["usage"]
        return {
            "input": used["input_tokens"] - used["cached_input_tokens"],
            "output": used["output_tokens"],
            "cache_read": used["cached_input_tokens"],
        }


class Installed(EveryCli, TypingInMidTurn, CodexTest):
    script_arguments, headless_words = f"-- {TRUST}", ("exec", TRUST)

    def test_the_hooks_run_once_they_are_approved_and_not_before(self):
        def run():
            return self.lab.cli("exec", f"{self.loop} Task --max-iterations 2")

        self.assertIn("hooks are not approved", run().turns[0])
        self.assertEqual(self.loops(), [])
        self.lab.terminal_args = ()
        with self.lab.terminal(ready="Hooks need review") as cli:
            cli.keys("2")
            cli.keys("Enter")
        self.assertEqual(len(run().requests), 2)

    def test_the_sandbox_placeholders_keep_the_pass(self):
        self.permissions = self.asking
        self.assert_sandbox_keeps_the_pass(read_only=".git/a")

    def test_work_that_the_scripts_sandbox_cannot_commit_completes(self):
        steps = self.plan(1)
        self.git("add", ".")
        self.commit("Plan")
        work = self.shell(f"touch a.py b.py; git add . && {COMMIT} -m Work")
        self.run_lines(self.recipe(), [work, *steps])
        self.assert_loop(status="completed", commits=0, review=[])

    def test_with_gits_folder_added_to_the_sandbox_each_task_is_committed(self):
        self.script_arguments += " --add-dir .git"
        tick, _, *last = self.plan(2)
        self.git("add", ".")
        self.commit("Plan")
        commit = self.shell(f"{COMMIT} -am Task")
        run = self.run_lines(self.recipe(), [tick, commit, "One.", last[0], commit, *last[1:]])
        self.assertIn("if git lets you", run.turns[0])
        self.assert_loop(status="completed", commits=2)

    def test_the_users_own_profile_or_reviewer_takes_the_place_of_the_sandbox(self):
        self.write(self.lab.home / ".codex/mine.config.toml", 'sandbox_mode = "read-only"\n')
        for arguments, may_write in (("--profile mine", False), ("--approve-for-me", True)):
            self.script_arguments = f"-- {TRUST} {arguments}"
            run = self.run_lines(self.recipe("Task"), [self.shell("touch made"), DONE])
            self.assertEqual((run.code, (self.root / "made").exists()), (0, may_write), run.output)

    def test_a_usage_limit_and_a_broken_stream_are_waited_out(self):
        waited, steps = self.fake_clock(), self.plan(1)
        faults = [
            {"fault": kind} for kind in ("rate_limit_exceeded", "server_error", "cut", "drop")
        ]
        run = self.run_lines(
            self.recipe(f"{PLAN} --run-retries 0"), [{"status": 429}, *faults, *steps]
        )
        self.assertEqual((run.code, waited()), (0, 5 * 600), run.output)

    def test_the_script_bypasses_no_approval_and_works_outside_git(self):
        self.leave_git()
        self.script_arguments = ""
        run = self.run_lines(self.recipe("Task"), [DONE])
        self.assertEqual((run.code, len(run.requests)), (1, 1), run.output)
        self.assertRegex(self.loops()[0]["reason"], f"no hook saw.*approve the hooks.*{TRUST}")

    def test_after_compaction_the_agent_is_briefed_again(self):
        self.ralph("setup", "The task", "--promise", "DONE")
        script = [*[self.shell("echo {n}")] * 4, DONE]
        run = self.headless("Go", script, "-c", "model_auto_compact_token_limit=2500")
        self.assertIn("context compacted", run.output)
        self.assertRegex(run.requests[-1]["whole"], f"(?s)The task.*{DONE}")
        self.assert_loop(status="completed", iteration=1)

    def test_a_goal_after_a_cancel_is_left_alone(self):
        script = [
            self.shell("python3 ralph.py cancel"),
            "Stopping.",
            self.shell("touch by-goal"),
            SLOW,
        ]
        with self.lab.terminal(*self.permissions, script=script) as cli:
            cli.say(f"{self.loop} Task")
            cli.wait("Stopping.")
            cli.say("/goal Make a file")
            cli.wait((self.root / "by-goal").exists)
        self.assert_loop(status="cancelled")

    def test_a_loop_runs_when_codex_is_started_in_a_subfolder(self):
        script = [call("exec_command", cmd="true", workdir=".."), DONE, self.shell("true"), DONE]
        typed, folder = f"{self.loop} Task --completion-check true", self.write("a/b/c", "").parent
        self.assertIn("another folder", self.headless(typed, script, cwd=folder).turns[2])
        self.assert_loop(status="completed", iteration=2)

    def test_code_mode_and_the_sandbox_change_nothing(self):
        def code(command):
            return {
                "tools": [("exec", f"await tools.exec_command({json.dumps({'cmd': command})})")]
            }

        self.permissions = self.asking
        script = [code("test -f a"), DONE, code("touch a"), code("test -f a"), DONE]
        run = self.headless(
            f"{self.loop} Task --completion-check 'test -f a'", script, "-m", "gpt-6.3-astra"
        )
        self.assertIn("failed (exit 1)", run.turns[2])
        self.assert_loop(status="completed", iteration=2)

    def test_in_the_sandbox_the_agents_own_setup_and_cancel_reach_the_hooks(self):
        self.permissions = self.asking
        setup, cancel = (
            self.shell(f"python3 ralph.py {mode}") for mode in ("setup Task", "cancel")
        )
        run = self.headless("Start a loop", [setup, "One.", cancel, "Stopping."])
        self.assertIn("iteration 2 of 50", run.turns[2])
        self.assertIn("no more tool calls", run.turns[3])
        self.assert_loop(status="cancelled", iteration=2)

    def test_with_no_transcript_the_check_does_not_pass_and_both_are_told_why(self):
        typed = f"{self.loop} Task --completion-check true --max-iterations 2"
        run = self.headless(typed, [self.shell("true"), DONE], "--ephemeral")
        for text in (self.as_read(run.turns[2]), self.ralph("status").out):
            self.assertIn("only in Codex's transcript", text)

    def test_an_escaped_promise_counts_and_a_long_prompt_is_not_cut(self):
        run = self.headless(
            f"{self.loop} {'word ' * 3000} --promise DONE", ["On.", html.escape(DONE)]
        )
        self.assertRegex(run.turns[1], "(?s)your task is in .*Nobody is watching")
        self.assert_loop(status="completed", iteration=2)

    def test_a_subagents_tokens_count(self):
        for fork in (False, True):
            spawn = call("multi_agent_v1.spawn_agent", message="SUBTASK", fork_context=fork)
            work = {"when": "SUBTASK", **self.shell("echo SUB-$((1+1))")}
            script = [self.shell("true"), spawn, self.shell("sleep 4"), DONE]
            rules = [work, {"when": "SUB-2", "text": "Found it."}]
            run = self.headless(f"{self.loop} Task --promise DONE", script + rules)
            self.assertEqual(len(run.requests), 6, run.output)
            self.assertEqual(self.loops()[0]["tokens"]["output"], 10 * sum(range(7)))

    def test_status_in_mid_turn_does_not_stop_the_loop(self):
        script = [self.shell("sleep 6"), "One.", SLOW]
        with self.lab.terminal(*self.permissions, script=script) as cli:
            cli.say(f"{self.loop} Task")
            cli.wait(lambda: cli.requests)
            cli.say(self.status)
            cli.wait("iteration 1 of 50")
            cli.wait(lambda: len(cli.requests) == 3)
            cli.keys("Escape")
            cli.wait(self.status_is("interrupted"))
        self.assert_loop(iteration=2)

    def test_after_cancel_no_further_command_runs(self):
        script = [self.shell("python3 ralph.py cancel"), self.shell("touch late"), "Stopping."]
        run = self.headless(f"{self.loop} Task", script)
        self.assertIn("no more tool calls", run.turns[2])
        self.assertFalse((self.root / "late").exists())

    def test_a_headless_api_error_is_named(self):
        self.headless(f"{self.loop} Task", [{"status": 400}])
        self.assertRegex(self.ralph("status").out, "(?s)error: .*scripted failure")

    def test_no_reply_fails_a_hook_or_brings_a_warning(self):
        script = [self.question(), self.create("a", "b"), "One.", self.shell("true"), DONE]
        run = self.headless(f"{self.loop} Task --completion-check true", script)
        self.assertNotRegex(run.output, r"hook: .*Failed|warning: .*(timeout|hooks\.json)")
        self.assert_loop(status="completed", files=["a"])


class Plugin(Scenarios, CodexTest):
    def setUp(self):
        super().setUp()
        self.uninstall()
        for args in (["marketplace", "add", self.checkout()], ["add", "ralph@ralph"]):
            run = self.lab.cli("plugin", *args)
            self.assertEqual(run.code, 0, run.output)

    def test_a_missing_script_or_interpreter_starts_no_loop(self):
        for script in self.lab.home.rglob("ralph.py"):
            script.unlink()
        self.assertEqual(len(self.headless(f"{self.loop} Task", timeout=40).requests), 1)
        self.assertEqual(self.loops(), [])

    def test_the_skill_is_found_and_a_copy_beside_the_plugin_counts_no_second_turn(self):
        run = self.assert_three_turns("$ralph:ralph-loop")
        self.assertIn("The user is starting a Ralph loop", run.turns[0])
        self.ralph("install", "codex")
        self.assert_three_turns()
