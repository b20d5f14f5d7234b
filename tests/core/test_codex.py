"""What is particular to Codex CLI. The tests that run on each host cover the rest."""

import json
import re

from ..helpers.players import Codex
from ..helpers.project import DONE, ProjectTest

CHECKED = "Task --completion-check 'make test' --stall-limit 0"


class CodexTest(ProjectTest):
    def setUp(self):
        super().setUp()
        self.codex = self.chat(Codex)


class Check(CodexTest):
    def test_the_recorded_commands_get_their_exit_code_and_folder_from_the_transcript(self):
        self.codex.record(*json.loads(json.dumps(list(Codex.entries.values())).replace(
            "file:///project", self.root.as_uri()
        )))  # fmt: skip
        for name, why in (
            ("exit-3", "failed (exit 3)"),
            ("exit-0-in-subfolder", "ran in another folder"),
            ("polled", "failed (exit 4)"),
            ("code-mode", "failed (exit 3)"),
        ):
            self.codex.start(CHECKED)
            self.codex.send(f"PostToolUse-{name}", tool_input={"command": "make test"})
            self.assert_turned_back(self.codex, re.escape(why))

    def test_with_no_transcript_the_agent_and_the_user_are_told_why_it_cannot_pass(self):
        self.codex.start(CHECKED)
        self.codex.shell("make test", transcript_path=None)
        answer = self.codex.stop(DONE, transcript_path=None)
        for text in (answer.refeed, answer.notice, self.ralph("status").out):
            self.assertIn("only in Codex's transcript", text)

    def test_a_record_behind_a_great_deal_of_output_is_found(self):
        self.codex.start(CHECKED)
        fields = {"exit_code": 0, "cwd": self.root.as_uri(), "aggregated_output": "x" * 1_000_000}
        call = self.codex.record_item("command-exit-3", **fields)
        self.codex.send("PostToolUse-exit-3", tool_input={"command": "make test"}, tool_use_id=call)
        self.assert_stops(self.codex.stop(DONE), "completed")

    def test_a_check_that_is_polled_late_does_not_hide_an_edit(self):
        self.codex.start(CHECKED)
        for meanwhile, why in ((lambda: None, "parallel"), (self.codex.stop, "earlier iteration")):
            self.codex.begin("make test")
            self.later(1)
            self.codex.edit("a.py")
            meanwhile()
            self.later(60)
            self.codex.shell("make test", begun=True)
            self.assert_turned_back(self.codex, re.escape(why))

    def test_a_command_that_is_never_reported_as_ended_cannot_hide_a_change(self):
        self.codex.start(CHECKED)
        self.codex.shell("make test")
        self.later(1)
        self.codex.begin("./generate")
        self.write("a.py", "")
        self.assertIn("changed (a.py)", self.codex.stop(DONE).refeed)


class Turns(CodexTest):
    def test_an_escaped_tag_counts_and_an_escaped_mention_does_not(self):
        self.codex.start("Task --promise 'A & B'")
        tag = "&lt;promise&gt;A &amp; B&lt;/promise&gt;"
        self.assert_goes_on(self.codex.stop(f"I will not say {tag} yet."), 2)
        self.assert_stops(self.codex.stop(tag), "completed")

    def test_a_prompt_that_codex_would_escape_or_cut_is_also_given_as_a_file(self):
        for prompt in ("Keep <b> & <i>", "日本語" * 1000, "x" * 12_000):
            self.codex.start(prompt)
            refeed = self.codex.stop().refeed
            path = self.root / f".ralph-loop/{self.loops()[0]['id']}.md"
            self.assertIn(str(path), refeed)
            self.assertEqual(path.read_text("utf-8"), prompt)
            self.assertLess(len(refeed.encode()), 9000)

    def test_a_command_typed_in_mid_turn_does_not_stop_the_loop_unless_it_is_cancel(self):
        self.codex.start("Task")
        for name, text, words in (
            ("status", "", "iteration 1 of 50"),
            ("help", "", "Usage: $ralph-loop"),
            ("loop", "Other --max-iter 2", "Did you mean"),
        ):
            answer = self.codex.command(name, text, queued=True)
            self.assertIsNone(answer.refusal)
            self.assertIn(words, answer.notice)
        self.codex.say("Mind the docs", queued=True)
        self.assert_goes_on(self.codex.stop(), 2)
        self.assertIn("cancelled", self.codex.command("cancel", queued=True).refusal)

    def test_after_cancel_each_call_is_denied_since_codex_cannot_be_halted(self):
        self.codex.start("Task")
        self.assertEqual(self.codex.begin("ls"), {})
        self.ralph("cancel")
        self.assertIn("no more tool calls", self.codex.begin("ls").denial)
        self.codex.say("Something else")
        self.assertEqual(self.codex.begin("ls"), {})

    def test_a_subagent_has_its_own_turn_and_transcript_and_its_tokens_count(self):
        self.codex.start("Task")
        path = self.codex.transcript.with_name("subagent.jsonl")
        self.codex.spend(100)
        self.codex.spend(100, path)
        self.codex.send("PostToolUse-subagent", turn_id="other", transcript_path=str(path))
        self.codex.spend(100, path)
        self.codex.send("SubagentStop", turn_id="other", agent_transcript_path=str(path))
        self.assertIn("300 tokens", self.codex.stop().notice)

    def test_status_names_an_api_error_for_which_no_hook_fired(self):
        self.codex.start("Task")
        self.codex.record(Codex.entries["task_complete-error"])
        self.assertRegex(self.ralph("status").out, '(?s)waiting: .*scripted failure.*"continue"')

    def test_a_patch_names_its_files_even_with_no_transcript(self):
        self.codex.start("Task")
        self.codex.send("PostToolUse-patch-through-shell", transcript_path=None)
        self.assert_loop(files=["c.txt", "sub/d.txt"])
