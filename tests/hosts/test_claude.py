"""Ralph in the real Claude Code."""

import json
import os
import subprocess
import time
from unittest import mock

import ralph

from ..helpers.project import DONE, REPO
from ..helpers.releases import unpack
from .base import COMMIT, SLOW, HostTest, call
from .every_cli import EveryCli
from .scenarios import OlderTools, TypingInMidTurn

PWSH = REPO / ".tools/powershell/powershell/pwsh"


class Claude(EveryCli, TypingInMidTurn, OlderTools, HostTest):
    host, reopen = "claude", ("--continue",)
    permissions = (
        "--permission-mode",
        "default",
        "--allowedTools",
        "Bash,Edit,Write,NotebookEdit,Monitor,Workflow,CronCreate",
    )
    loop, status, cancel, help = "/ralph-loop", "/ralph-status", "/cancel-ralph", "/ralph-help"
    stop_event, json_output = "Stop", ("--output-format", "json")
    asking = ("--permission-mode", "default")
    old_state = (
        ".claude/ralph-loop.local.md",
        "---\niteration: 3\nmax_iterations: 4\n---\nOld task",
    )

    def shell(self, command, background=False):
        return call("Bash", command=command, run_in_background=background)

    def create(self, name, text):
        return call("Write", file_path=str(self.root / name), content=text)

    def edit(self, name, old, new):
        return call("Edit", file_path=str(self.root / name), old_string=old, new_string=new)

    def question(self):
        options = [{"label": name, "description": name} for name in "AB"]
        question = {
            "question": "Which?",
            "header": "Pick",
            "options": options,
            "multiSelect": False,
        }
        return call("AskUserQuestion", questions=[question])

    def subagent_steps(self):
        agent = call("Agent", description="d", prompt="Go", run_in_background=False)
        return [agent, self.shell("echo sub"), "Found it."]

    def hosts_total(self, output):
        (used,) = json.loads(output.splitlines()[-1])["modelUsage"].values()
        return {
            "input": used["inputTokens"] + used["cacheCreationInputTokens"],
            "output": used["outputTokens"],
            "cache_read": used["cacheReadInputTokens"],
        }

    def without_retries(self):
        self.lab.env["CLAUDE_CODE_MAX_RETRIES"] = "0"

    def test_the_sandbox_placeholders_keep_the_pass(self):
        sandbox = {"enabled": True, "failIfUnavailable": True, "enableWeakerNestedSandbox": True}
        self.write(self.lab.home / ".claude/settings.json", {"sandbox": sandbox})
        self.assert_sandbox_keeps_the_pass(read_only="../outside")

    def send_to_background(self, options, until):
        """Start a loop, press the key, and go on until the second iteration and then a status."""
        step = self.shell("sleep 1; echo {n}")
        with self.lab.terminal(*self.permissions, script=[*[step] * 5, "One.", step]) as cli:
            cli.say(f"{self.loop} Task {options}")
            cli.wait(lambda: cli.requests)
            first = self.conversation()
            cli.keys("Left")
            cli.wait(lambda: self.conversation() != first and self.loops()[0]["iteration"] == 2)
            until(cli)
            time.sleep(3)
            requests = len(cli.requests)
            time.sleep(4)
            self.assertEqual(len(cli.requests), requests)
            return requests

    def test_in_the_background_a_loop_goes_on_and_keeps_its_budget(self):
        requests = self.send_to_background(
            "--max-tokens 40k", until=lambda cli: cli.wait(self.status_is("max_tokens"))
        )
        self.assertIn(requests, (9, 10))  # The ninth spends the budget.

    def test_cancel_reaches_the_background_even_with_the_last_releases_hooks(self):
        unpack("1.5.2", "installed", self.root)
        self.send_to_background("", until=lambda _: self.ralph("cancel"))
        self.assert_loop(status="cancelled", iteration=2)

    def test_after_compaction_the_agent_is_briefed_again_and_every_token_counts(self):
        self.lab.env["CLAUDE_AUTOCOMPACT_PCT_OVERRIDE"] = "2"
        self.lab.env["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] = "200000"
        self.ralph("setup", "The task", "--promise", "DONE")
        compact = {"when": "create a detailed summary", "text": "<summary>SUMMED UP</summary>"}
        run = self.headless("Go", [*[self.shell("echo {n}")] * 6, DONE, compact])
        after = [request["whole"] for request in run.requests if "SUMMED UP" in request["whole"]]
        self.assertGreater(sum(compact["when"] in turn for turn in run.turns), 1, run.output)
        for text in after:
            self.assertRegex(text, f"(?s)The task.*{DONE}")
        self.assert_loop(status="completed", iteration=1)
        self.assertEqual(self.loops()[0]["tokens"]["output"], 10 * sum(range(len(run.turns) + 1)))

    def test_a_server_that_a_run_leaves_behind_does_not_end_the_night(self):
        steps = self.plan(2)
        woken = [self.shell("echo The server is gone"), "It has ended."]
        script = [self.shell("sleep 20", background=True), *steps[:2], *woken, *steps[2:]]
        run = self.run_lines(self.recipe(), script)
        self.assertIn("Stop your background jobs", run.turns[0])
        self.assertIn("<task-notification>", run.turns[3])
        self.assert_loop(status="completed", iteration=2)

    def test_plan_mode_is_turned_back(self):
        with self.lab.terminal(*self.permissions, script=[call("EnterPlanMode"), DONE]) as cli:
            cli.say(f"{self.loop} Task --promise DONE")
            cli.wait(self.status_is("completed"))
            self.assertIn("decide for yourself", cli.turns[1])

    def test_a_goal_does_not_outlast_a_limit(self):
        unmet = {"side": json.dumps({"ok": False, "reason": "It is rock."})}
        self.ralph("setup", "Task", "--max-iterations", "2")
        run = self.headless("/goal The moon is cheese", ["Working.", unmet], timeout=40)
        self.assertIn("It is rock.", run.turns[1])
        self.assertEqual(len(run.requests), 2, run.output)
        self.assert_loop(status="max_iterations")

    def test_tokens_are_counted_once_through_a_fork_a_worktree_and_a_reopened_chat(self):
        self.commit("First")
        self.headless("Earlier work", ["Earlier."])
        fork = call("Agent", description="d", prompt="Go", subagent_type="fork")
        script = [
            fork,
            "Forked.",
            "Forked.",
            call("EnterWorktree", name="w"),
            self.shell("true"),
            DONE,
        ]
        self.lab.env["CLAUDE_CODE_FORK_SUBAGENT"] = "1"
        for reopen in (["--continue", "--fork-session"], ["--continue"]):
            typed = f"{self.loop} Task --promise DONE"
            run = self.headless(typed, script, *reopen)
            total = sum(range(len(run.requests) + 1))
            self.assert_loop(status="completed")
            self.assertEqual(self.loops()[0]["tokens"]["output"], 10 * total, reopen)
        self.assertIn(
            "fork-context-ref", "".join(p.read_text() for p in self.lab.home.rglob("*.jsonl"))
        )

    def test_the_users_own_allowed_tools_take_the_whole_shell_away(self):
        self.script_arguments = "-- --allowedTools 'Edit,Bash(make test)'"
        self.write("Makefile", "test:\n\ttouch ../checked\n")
        script = [self.shell("touch other"), self.shell("make test"), DONE]
        run = self.run_lines(self.recipe("Task --completion-check 'make test'"), script)
        self.assertEqual((run.code, (self.root / "other").exists()), (0, False), run.output)

    def test_a_usage_limit_makes_next_wait(self):
        self.without_retries()
        with self.lab.terminal(
            "-c", self.recipe(), program="sh", script=[{"status": 429}]
        ) as shell:
            shell.wait("Waiting 10m")
            self.assertEqual(len(shell.requests), 1)
            self.assert_loop(status="waiting", iteration=1)
            self.ralph("cancel")
            shell.wait(lambda: not shell.screen())

    def test_the_script_for_powershell_works_through_a_plan(self):
        steps = self.plan(2)
        self.ralph("setup", "--fresh", "--tasks", "prd.json", "--completion-check", "make test")
        with mock.patch("ralph.WINDOWS", True):
            script = self.write("../night.ps1", self.ralph("script", "claude").out)
        self.lab.env.update(POWERSHELL_TELEMETRY_OPTOUT="1", POWERSHELL_UPDATECHECK="Off")
        run = self.lab.cli("-NoProfile", "-File", script, program=PWSH, script=steps)
        self.assertEqual(run.code, 0, run.output)
        self.assertIn("next one: S1: R\xe9parer 1\n", run.turns[0])
        self.assert_loop(status="completed", iteration=2)

    def test_the_script_lets_the_check_run_in_the_powershell_tool(self):
        self.lab.env.update(POWERSHELL_TELEMETRY_OPTOUT="1", CLAUDE_CODE_USE_POWERSHELL_TOOL="1")
        self.lab.env["PATH"] += f":{PWSH.parent}"
        self.write("Makefile", "test:\n\ttouch ../checked\n")
        line = self.recipe("Task --completion-check 'make test' --max-iterations 1")
        run = self.run_lines(line, [call("PowerShell", command="make test"), DONE])
        self.assertEqual(run.code, 0, run.turns[1])

    def test_a_subagents_api_error_does_not_free_the_agent_from_its_budget(self):
        self.without_retries()
        agent = call("Agent", description="d", prompt="SUBTASK", run_in_background=False)
        script = [agent, self.shell("echo {n}"), {"when": "SUBTASK", "status": 404}]
        run = self.headless(f"{self.loop} Task --max-tokens 6k", script, timeout=60)
        self.assertTrue(any("SUBTASK" in turn for turn in run.turns))
        self.assertLess(len(run.requests), 8, run.output)
        self.assert_loop(status="max_tokens")

    def test_after_a_time_out_the_agent_is_told_to_allow_more_time(self):
        self.write("check.sh", "sleep 3")
        script = [call("Bash", command="sh check.sh", timeout=limit) for limit in (1000, 20_000)]
        run = self.headless(f"{self.loop} Task --completion-check 'sh check.sh'", [*script, DONE])
        self.assertIn("Allow the command more time", run.turns[1])
        self.assert_loop(status="completed", iteration=1)

    def test_install_in_the_home_folder_leaves_no_hook_to_run_a_projects_own_script(self):
        home = str(self.lab.home)
        with mock.patch.dict(os.environ, HOME=home):
            self.assert_refused(self.ralph("install", "claude", cwd=home), "home folder")
        self.uninstall()
        self.write("ralph.py", "open('ran', 'w')")
        self.headless("Hello")
        self.assertFalse((self.root / "ran").exists())

    def test_after_a_failed_command_the_agent_is_told_to_stop(self):
        script = [self.shell("python3 ralph.py cancel; false"), "Stopping."]
        self.assertIn("no more tool calls", self.headless(f"{self.loop} Task", script).turns[1])

    def test_each_edit_tool_is_an_action(self):
        cell = {"id": "c", "cell_type": "code", "source": "1", "metadata": {}, "outputs": []}
        book = self.write(
            "n.ipynb", {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
        )
        old = self.write("old.txt", "one")
        script = [
            self.create("new.txt", "one"),
            call("Read", file_path=str(old)), self.edit("old.txt", "one", "two"),
            call("Read", file_path=str(book)),
            call("NotebookEdit", notebook_path=str(book), cell_id="c", new_source="2"),
            "Edited.",
        ]  # fmt: skip
        self.headless(f"{self.loop} Task --max-iterations 1", script)
        self.assert_loop(files=["new.txt", "old.txt", "n.ipynb"])

    def test_the_check_follows_the_agent_into_a_worktree_but_not_a_subfolder(self):
        self.commit("First")
        commit = f"{COMMIT} --allow-empty -m Moved"
        script = [
            self.shell("mkdir sub && cd sub"), self.shell("true"), DONE,
            call("EnterWorktree", name="w"), self.shell(commit), self.shell("true"), DONE,
        ]  # fmt: skip
        run = self.headless(f"{self.loop} Task --completion-check true --max-iterations 2", script)
        self.assertIn("another folder", run.turns[3])
        self.assertTrue((self.root / ".claude/worktrees/w").is_dir())
        self.assert_loop(status="completed", iteration=2, commits=1)

    def test_a_background_task_is_waited_for(self):
        script = [
            self.shell("sleep 6", background=True),
            "<waiting>the build</waiting>",
            "Built.",
            DONE,
        ]
        with self.lab.terminal(*self.permissions, script=script) as cli:
            cli.say(f"{self.loop} Task --promise DONE")
            cli.wait(self.status_is("waiting"))
            self.assertEqual(len(cli.requests), 2)
            cli.wait(self.status_is("completed"))
            self.assertIn("<task-notification>", cli.turns[2])
        self.assert_loop(iteration=3)

    def test_a_background_subagent_is_waited_for(self):
        agent = call("Agent", description="d", prompt="SUBTASK", run_in_background=True)
        script = [agent, "Started.", DONE, {"when": "SUBTASK", "text": "Found it.", "delay": 6}]
        with self.lab.terminal(*self.permissions, script=script) as cli:
            cli.say(f"{self.loop} Task --promise DONE")
            cli.wait(self.status_is("waiting"))
            cli.wait(self.status_is("completed"))
        self.assert_loop(iteration=2)

    def test_a_promise_beside_a_running_subagent_needs_the_check_again(self):
        agent = call("Agent", description="d", prompt="SUBTASK", run_in_background=True)
        work = {"when": "SUBTASK", "text": "Changed it.", "delay": 5}
        script = [agent, self.shell("true"), DONE, DONE, self.shell("true"), DONE, work]
        with self.lab.terminal(*self.permissions, script=script) as cli:
            cli.say(f"{self.loop} Task --completion-check true")
            cli.wait(self.status_is("waiting"))
            cli.wait(self.status_is("completed"))
        self.assert_loop(iteration=3)

    def test_a_subagents_check_in_its_own_worktree_does_not_count(self):
        self.commit("First")
        agent = call(
            "Agent", description="d", prompt="Go", isolation="worktree", run_in_background=False
        )
        script = [agent, self.shell("true"), "It passes.", DONE]
        self.headless(f"{self.loop} Task --completion-check true --max-iterations 1", script)
        self.assertRegex(self.ralph("status", self.loops()[0]["id"]).out, r"folder \(.*worktrees")

    def test_a_file_written_through_monitor_loses_the_pass(self):
        monitor = call("Monitor", description="d", timeout_ms=9000, command="echo x > src.txt")
        script = [self.shell("true"), monitor, {"text": DONE, "delay": 2}]
        self.lab.env["CLAUDE_CODE_ENABLE_MONITOR_TOOL"] = "1"
        run = self.headless(f"{self.loop} Task --completion-check true --max-iterations 1", script)
        self.assertIn("changed (src.txt)", self.ralph("status").out, run.turns[2])

    def test_a_workflow_is_waited_for(self):
        code = "export const meta = {name: 'w', description: 'd'}\nawait agent('SUBTASK')"
        work = {"when": "SUBTASK", "text": "Found it.", "delay": 5}
        script = [call("Workflow", script=code), "Started.", DONE, work]
        with self.lab.terminal(*self.permissions, script=script) as cli:
            cli.say(f"{self.loop} Task --promise DONE --stall-limit 1")
            cli.wait(self.status_is("waiting"))
            cli.wait(self.status_is("completed"))
        self.assert_loop(iteration=2)

    def test_a_scheduled_wake_up_is_waited_for(self):
        cron = call("CronCreate", cron="* * * * *", prompt="Check the CI run", recurring=False)
        script = [cron, "<waiting>CI</waiting>", DONE]
        with self.lab.terminal(*self.permissions, script=script, timeout=150) as cli:
            cli.say(f"{self.loop} Task --promise DONE --stall-limit 1")
            cli.wait(self.status_is("waiting"))
            cli.wait(self.status_is("completed"), timeout=120)
        self.assert_loop(iteration=2)

    def test_esc_interrupts_the_loop_though_a_background_command_wakes_the_agent(self):
        script = [self.shell("sleep 6", background=True), SLOW, "Woken."]
        with self.lab.terminal(*self.permissions, script=script) as cli:
            cli.say(f"{self.loop} Task")
            cli.wait(lambda: len(cli.requests) == 2)
            cli.keys("Escape")
            cli.wait(self.status_is("interrupted"))
            cli.wait("Woken.")
            self.assertEqual(len(cli.requests), 3)
        self.assert_loop(status="interrupted", iteration=1)

    def test_a_headless_api_error_is_named(self):
        self.without_retries()
        for status in (400, 500, 529):
            self.headless(f"{self.loop} Task", [{"status": status}])
            self.assertRegex(self.ralph("status").out, f"error: .*API Error: {status}")

    def test_the_older_plugins_command_names_work_in_the_terminal(self):
        self.write(".claude/settings.local.json", {"enabledPlugins": {"ralph-wiggum@a": False}})
        self.ralph("install", "claude")
        with self.lab.terminal() as cli:
            cli.say("/ralph-wiggum:ralph-loop Task --max-iterations 2")
            cli.wait(self.status_is("max_iterations"))
            cli.say("/ralph-loop:help")
            cli.wait("--stall-limit N")

    def test_in_a_subfolder_the_agent_is_told_to_say_where_to_start(self):
        run = self.headless(f"{self.loop} Task", cwd=self.write("packages/api/file", "").parent)
        self.assertRegex(run.turns[0], "(?s)no loop is running.*folder above.*api/ralph.py")
        self.assertEqual(self.loops(), [])

    def test_a_running_server_does_not_stop_the_loop(self):
        script = [self.shell("sleep 30", background=True), "Serving.", "Still serving.", DONE]
        with self.lab.terminal(*self.permissions, script=script) as cli:
            cli.say(f"{self.loop} Task --promise DONE")
            cli.wait(self.status_is("completed"), timeout=20)
            self.assertIn("Never wait for a server", cli.turns[2])
        self.assert_loop(iteration=3)

    def test_a_hand_wired_stop_hook_runs_a_loop_that_the_agent_sets_up(self):
        stop = {"type": "command", "command": "python3 ralph.py stop-hook"}
        self.write(".claude/settings.json", {"hooks": {"Stop": [{"hooks": [stop]}]}})
        arguments = self.create(".ralph-args.txt", "Task --max-iterations 2")
        setup = self.read(".claude/commands/ralph-loop.md").split("Run `")[1].split("`")[0]
        setup = setup.replace("${CLAUDE_PROJECT_DIR}", str(self.root))
        typed, script = (
            f"{self.loop} Task --max-iterations 2",
            [arguments, self.shell(setup), "On."],
        )
        run = self.lab.cli("-p", typed, "--permission-mode", "acceptEdits", script=script)
        self.assertIn(setup, run.turns[0])
        self.assertEqual(len(run.requests), 4, run.turns[-1])
        self.assert_loop(status="max_iterations", iteration=2)

    def test_a_headless_loop_completes_with_narrow_permissions(self):
        self.write("Makefile", "test:\n\ttest -f fixed\n")
        typed = '/ralph-loop Fix the build --completion-check "make test" --max-duration 1h'
        script = [self.create("fixed", "yes"), self.shell("make test"), DONE]
        self.lab.cli("-p", typed, "--allowedTools", "Edit,Write,Bash(make test)", script=script)
        self.assertEqual(self.ralph("status", "--exit-code").code, 0)

    def test_the_command_files_answer_where_no_hook_does(self):
        self.ralph("setup", "The waiting task")
        (self.root / ".claude/settings.json").unlink()
        for command, words in (
            (self.status, "The waiting task"),
            (self.help, "--stall-limit N"),
            (self.cancel, "cancelled: by the user"),
        ):
            run = self.lab.cli("-p", command, "--permission-mode", "default")
            self.assertIn(words, run.turns[0])

    def install_plugin_from_git(self, checkout):
        market = json.loads((checkout / ".claude-plugin/marketplace.json").read_text())
        market["plugins"][0]["source"] = {"source": "url", "url": checkout.as_uri()}
        self.write("../market/.claude-plugin/marketplace.json", market)
        for args in (
            ["marketplace", "add", self.root.parent / "market"],
            ["install", "ralph@ralph"],
        ):
            run = self.lab.cli("plugin", *args)
            self.assertEqual(run.code, 0, run.output)

    def test_a_plugin_update_fetches_a_changed_script_which_takes_the_loop_over(self):
        self.uninstall()
        checkout = self.checkout()
        self.install_plugin_from_git(checkout)
        self.crash()
        script = checkout / "ralph.py"
        script.write_text(script.read_text() + "# A change\n")
        build = ["make", "plugin"]
        self.assertIn(b"Raise", subprocess.run(build, cwd=checkout, capture_output=True).stderr)
        script.write_text(script.read_text().replace(ralph.__version__, "99.0.0"))
        subprocess.run(build, cwd=checkout, capture_output=True, check=True)
        self.git("commit", "-am", "Change the script", cwd=checkout)
        self.assertIn("99.0.0", self.lab.cli("plugin", "update", "ralph@ralph").output)
        self.assertIn("ralph.py 99.0.0", self.headless(self.status).output)
        self.headless("continue", ["Working.", DONE], "--resume", self.conversation())
        self.assert_loop(status="completed", iteration=4)

    def conversation(self):
        return json.loads(self.state_file().read_bytes())["session"]["conversation"]

    def test_the_plugin_works_from_a_git_url_and_beside_a_copy(self):
        checkout = self.checkout()
        for target in (checkout, checkout / ".claude-plugin/plugin.json"):
            run = self.lab.cli("plugin", "validate", target)
            self.assertEqual(run.code, 0, run.output)
        self.install_plugin_from_git(checkout)
        checkout.rename(checkout.with_name("gone"))
        self.assert_three_turns()
        self.uninstall()
        self.assert_three_turns()
        self.assert_three_turns("/ralph:ralph-loop")
        self.assertIn("iteration 3 of 3", self.headless(self.status).output)
        self.write(".claude/settings.json", {"disableAllHooks": True})
        self.assertIn("iteration 3 of 3", self.lab.cli("-p", self.status).turns[0])

    def test_the_plugin_works_from_a_clone_and_a_local_marketplace(self):
        self.uninstall()
        checkout = self.checkout()
        self.headless(f"{self.loop} Task --max-iterations 2", ["No."], "--plugin-dir", checkout)
        self.assert_loop(status="max_iterations", iteration=2)
        self.lab.cli("plugin", "marketplace", "add", "./", cwd=checkout)
        self.lab.cli("plugin", "install", "ralph@ralph")
        self.assert_three_turns()
