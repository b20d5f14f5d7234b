"""Which conversation has a loop, and how the loop stays with its agent."""

import json
import os

from ..helpers.players import PLAYERS, Claude, Codex, Cursor
from ..helpers.project import DONE, STATE, ProjectTest, on_each_host, on_hosts


class Background(ProjectTest):
    def setUp(self):
        super().setUp()
        self.claude = self.chat(Claude)
        self.claude.start("Task --promise DONE --max-tokens 1k")
        self.claude.spend(100)

    def test_the_loop_goes_on_there_with_or_without_the_hook_for_its_start(self):
        chat = self.claude
        for iteration, has_hook in ((2, True), (3, False)):
            before, chat = chat, chat.send_to_background()
            if has_hook:
                self.assertEqual(chat.begin_conversation("fork"), {})
            chat.spend(100)
            self.assertEqual(chat.say("Mind the docs", queued=True), {})
            self.assert_goes_on(chat.stop(), iteration)
            self.assertEqual(before.stop(), {})
        self.assertIn("300 of 1k tokens", self.ralph("status").out)
        chat.say("Something else")
        self.assert_stops(chat.stop(), "interrupted")

    def test_the_budget_and_a_cancel_reach_it(self):
        chat = self.claude.send_to_background()
        chat.spend(900)
        self.assertTrue(chat.shell("ls").halted)
        chat.start("Another")
        self.ralph("cancel")
        self.assertTrue(chat.send_to_background().shell("ls").halted)

    def test_any_other_fork_leaves_the_loop_where_it_is(self):
        other = self.chat(Claude)
        other.turn = None
        self.assertEqual([other.begin_conversation("fork"), other.stop()], [{}, {}])
        self.assert_goes_on(self.claude.stop(), 2)


class Compaction(ProjectTest):
    @on_hosts(Claude, Codex)
    def test_the_agent_is_briefed_again_in_the_same_iteration(self, chat):
        self.write("plan.md", "- [ ] Parse dates")
        self.ralph("setup", "The task", "--tasks", "plan.md", "--completion-check", "test")
        self.assertEqual(chat.begin_conversation("compact"), {})
        briefing = chat.say("Go").context
        chat.check("test")
        self.assertEqual(chat.begin_conversation("compact").context, briefing)
        self.write("plan.md", "- [x] Parse dates")
        self.assert_stops(chat.stop(DONE), "completed", iteration=1)
        self.assertEqual(chat.begin_conversation("compact"), {})


class Modes(ProjectTest):
    def test_plan_mode_is_turned_back_like_a_question(self):
        chat = self.chat(Claude)
        enter = {"hook_event_name": "PreToolUse", "tool_name": "EnterPlanMode", "tool_input": {}}
        self.assertEqual(chat.send("PostToolUse.passed", **enter), {})
        chat.start("Task")
        answer = chat.send("PostToolUse.passed", **enter)
        self.assertEqual(answer["hookSpecificOutput"]["permissionDecision"], "deny")
        self.assertIn("decide for yourself", answer.denial)

    def test_on_claude_a_limit_overrules_a_goal_and_a_promise_does_not(self):
        chat = self.chat(Claude)
        for message, halted in (("Working.", True), (DONE, False)):
            chat.start("Task --promise DONE --max-iterations 1")
            self.assertEqual(chat.stop(message).halted, halted)

    def test_on_codex_a_goal_after_a_cancel_is_left_alone(self):
        chat = self.chat(Codex)
        chat.start("Task")
        self.ralph("cancel")
        self.assertTrue(chat.begin("ls").denial)
        chat.new_turn("/goal fires no prompt hook")
        self.assertEqual([chat.begin("ls"), chat.shell("ls"), chat.stop()], [{}] * 3)


class Conversations(ProjectTest):
    @on_each_host
    def test_other_conversations_are_left_alone(self, chat):
        chat.start("Task")
        before = self.files()
        for other in map(self.chat, PLAYERS):
            other.say("Hello")
            self.assertEqual(other.stop(), {})
        self.assertEqual(self.files(), before)

    @on_each_host
    def test_a_second_loop_ends_the_first(self, chat):
        chat.start("First")
        self.assertIn("interrupted", chat.start("Second").notice)
        found = [(loop["prompt"], loop["status"]) for loop in self.loops()]
        self.assertEqual(found, [("Second", "running"), ("First", "interrupted")])

    @on_each_host
    def test_a_terminals_loop_goes_to_the_next_prompt(self, chat):
        self.ralph("setup", "The task")
        chat.command("status")
        self.assert_loop(status="running", host=None)
        answer = chat.say("Go")
        self.assertIn("terminal", answer.notice)
        self.assertIn("The task", answer.context)
        self.assertEqual(self.chat(Claude).stop(), {})
        self.assert_goes_on(chat.stop(), 2)

    def test_a_terminals_loop_goes_to_the_next_turn_that_ends(self):
        self.ralph("setup", "The task")
        answer = self.chat(Claude).stop()
        self.assert_goes_on(answer, 2)
        self.assertIn("terminal", answer.notice)

    @on_each_host
    def test_an_unclaimed_loop_expires_after_an_hour(self, chat):
        self.ralph("setup", "The task")
        self.later(3601)
        self.assert_stops(chat.stop(), "interrupted")

    def test_an_expired_loop_is_logged_once_whatever_saves_it(self):
        os.environ["RALPH_LOG_FILE"] = "log"
        for args in ([], ["setup", "Another"], ["setup", "--resume"], ["cancel"]):
            self.new_project()
            self.ralph("setup", "The task")
            self.later(3601)
            for _ in range(2):
                self.ralph(*args) if args else self.assertEqual(self.chat(Claude).stop(), {})
            ended = [line for line in self.read("log").splitlines() if "took it up" in line]
            self.assertEqual([json.loads(line)["status"] for line in ended], ["interrupted"], args)

    @on_each_host
    def test_setup_in_the_agents_shell_belongs_to_that_agent(self, chat):
        name = {"claude": "CLAUDE_CODE_SESSION_ID", "cursor": "CURSOR_CONVERSATION_ID"}
        name["codex"] = "CODEX_SESSION_ID"
        self.ralph("setup", "Task", **{name.get(chat.name, "GEMINI_CLI"): chat.conversation})
        self.assertEqual(self.chat(Claude).stop(), {})
        chat.shell("python ralph.py setup Task")
        self.assertEqual(self.chat(type(chat)).stop(), {})
        self.assert_goes_on(chat.stop(), 2)

    def test_the_agents_cd_does_not_lose_the_loop(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.cwd = self.write("vendor/lib/.git/HEAD", "").parents[1]
        self.assert_goes_on(chat.stop(), 2)
        chat.cwd, os.environ["CLAUDE_PROJECT_DIR"] = self.scratch, str(self.root)
        self.assert_goes_on(chat.stop(), 3)

    def test_a_loop_is_found_among_cursors_workspace_roots(self):
        chat = self.chat(Cursor)
        chat.start("Task")
        for iteration, roots in enumerate(([str(self.scratch), str(self.root)], []), 2):
            chat.send("afterAgentResponse", workspace_roots=roots)
            self.assert_goes_on(chat.stop(None, workspace_roots=roots), iteration)

    def test_a_terminals_loop_is_claimed_in_any_of_cursors_workspace_roots(self):
        self.ralph("setup", "The task")
        roots = [str(self.write("../other/.git/HEAD", "").parents[1]), str(self.root)]
        self.assertIn(
            "The task",
            self.chat(Cursor)
            .send("beforeSubmitPrompt", prompt="Go", workspace_roots=roots)
            .context,
        )

    def test_ids_never_steer_a_path(self):
        for conversation in ("../../x", "a/b\\c:\0", "x" * 5000, "\ud800"):
            chat = self.chat(Claude, conversation)
            chat.start("Task")
            self.assert_goes_on(chat.stop(), 2)
        self.assertEqual(len(list(self.scratch.rglob("*.json"))), 4)
        self.assertEqual(len(list(self.root.glob(f"{STATE}/active/*.json"))), 4)

    def test_the_latest_twenty_ended_loops_are_kept(self):
        self.chat(Claude).start("Still running")
        for number in range(23):
            self.later(1)
            chat = self.chat(Claude)
            chat.start(f"{number} --max-iterations 1")
            chat.stop()
        expected = ["Still running", *map(str, range(22, 2, -1))]
        self.assertEqual([loop["prompt"] for loop in self.loops()], expected)
