"""A loop stays with its agent: in the background, after compaction, and beside a host's modes."""

from .players import Claude, Codex
from .support import DONE, ProjectTest, on_hosts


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
