"""Counting tokens from the hosts' transcripts, and the budget."""

import json
import os

from ..helpers.players import Claude, Cursor, Gemini, samples
from ..helpers.project import DONE, ProjectTest, on_each_cli

USAGE = samples("usage")


def total(name):
    input, output, cache_read, cache_write = USAGE[name]
    return {"input": input + cache_write, "output": output, "cache_read": cache_read}


class Counting(ProjectTest):
    def spent(self):
        tokens = self.loops()[0]["tokens"]
        return tokens["input"] + tokens["output"]

    def test_claudes_recorded_run_sums_to_its_own_total_wherever_the_hooks_fall(self):
        chat = self.chat(Claude)
        chat.start("Task")
        subagents = chat.transcript.with_suffix("") / "subagents"
        for name, path in (("main", None), ("subagent", subagents / "agent-a.jsonl")):
            for entry in USAGE[f"claude.{name}"]:
                chat.record(entry, path=path)
                chat.shell("ls")
        chat.record(
            *USAGE["claude.fork (its second line is the parent's)"], path=subagents / "f.jsonl"
        )
        self.assert_loop(tokens=total("claude.expected_total"))
        before = self.spent()
        chat.record(USAGE["claude.compaction"], path=subagents / "model-calls/calls.jsonl.record")
        self.assertEqual(self.spent() - before, 1005 + 3005 + 105)

    def test_the_history_that_a_forked_conversation_copies_does_not_count(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.record(*({**entry, "requestSessionId": "earlier"} for entry in USAGE["claude.main"]))
        self.assertEqual(self.spent(), 0)

    def test_geminis_recorded_run_sums_to_its_own_total(self):
        chat = self.chat(Gemini, "0e00c991-6281-4d68-a4bc-0d75094d06cb")
        chat.start("Task")
        folder = chat.transcript.parent
        for name, entries in USAGE["gemini.transcripts"].items():
            chat.transcript = folder / name if name.startswith("session") else chat.transcript
            chat.record(*entries[:-1], path=folder / name)
            chat.stop()
            chat.record(entries[-1], path=folder / name)  # after the context was cleared
        self.assert_loop(tokens=total("gemini.expected_total"))

    @on_each_cli
    def test_only_the_loops_own_turns_count(self, chat):
        chat.spend(5000)
        chat.start("Task --promise DONE")
        chat.spend(100)
        chat.say("A question")
        chat.spend(5000)
        chat.stop()
        chat.say("continue")
        chat.spend(100)
        chat.stop(DONE)
        chat.spend(100)  # The last line can be late.
        chat.say("Thanks")
        chat.spend(5000)
        chat.close()
        self.assert_loop(tokens={"input": 270, "output": 30, "cache_read": 21})

    @on_each_cli
    def test_the_count_is_shown_in_the_notice_the_summary_status_and_the_log(self, chat):
        os.environ["RALPH_LOG_FILE"] = "log"
        chat.start("Task --max-iterations 2")
        chat.spend(1500)
        self.assertIn("1.5k tokens", chat.stop().notice)
        self.assertIn("1.5k tokens", chat.stop().notice)
        chat.spend(500)
        chat.close()
        self.assertIn(
            "2k in, 20 out, and 14 read from cache", self.ralph("status", self.loops()[0]["id"]).out
        )
        logged = [json.loads(line)["tokens"]["input"] for line in self.read("log").splitlines()[1:]]
        self.assertEqual(logged, [1490, 1490])

    @on_each_cli
    def test_a_malformed_line_is_skipped_and_a_half_written_one_is_waited_for(self, chat):
        chat.start("Task")
        chat.spend(100)
        line = chat.transcript.read_bytes()
        junk = b'{"tokens": \xff\n[]\n{"type": "assistant", "message": {"usage": "tokens"}}\n'
        junk += b'{"type": "gemini", "tokens": {"input": "x", "output": -1, "cached": null}}\n'
        for data, spent in ((junk + line[:30], 0), (junk + line, 100)):
            self.write(chat.transcript, data)
            chat.stop()
            self.assertEqual(self.spent(), spent)

    def test_a_transcript_that_is_moved_is_not_counted_again(self):
        chat = self.chat(Claude)
        chat.spend(5000)
        chat.start("Task")
        folder = chat.transcript.parent
        chat.transcript = folder.rename(folder.with_name("moved")) / chat.transcript.name
        chat.spend(100)
        chat.stop()
        self.assertEqual(self.spent(), 100)

    def test_the_bookmarks_stay_small_though_each_iteration_has_a_new_transcript(self):
        chat, sizes = self.chat(Gemini), []
        chat.start("Task --unlimited --stall-limit 0")
        for number in range(100, 220):
            chat.transcript = chat.transcript.with_name(f"{number}.jsonl")
            chat.spend(100)
            chat.stop()
            sizes.append(self.state_file().stat().st_size)
        self.assertLess(sizes[-1], sizes[60] + 200)
        self.assertEqual(self.spent(), 12_000)


class Budget(ProjectTest):
    @on_each_cli
    def test_a_spent_budget_stops_the_agent_at_its_next_tool_call(self, chat):
        chat.start("Task --max-tokens 1k")
        chat.spend(999)
        self.assertEqual(chat.shell("ls"), {})
        chat.spend(11)
        self.assertTrue(chat.shell("ls").context.orders_stop)
        self.assert_loop(status="max_tokens", max_tokens=1000)

    @on_each_cli
    def test_a_spent_budget_ends_a_turn_and_must_be_raised_to_resume(self, chat):
        chat.start("Task --max-tokens 1k")
        chat.spend(1000)
        self.assertIn("--resume --max-tokens 2k", chat.stop().notice)
        self.assertIn("used up its budget", chat.start("--resume").refusal)
        chat.start("--resume --max-tokens 2k")
        self.assert_goes_on(chat.stop(), 3)

    @on_each_cli
    def test_a_budget_is_an_error_if_a_turn_ends_with_no_transcript(self, chat):
        chat.start("Task --max-tokens 1k")
        self.assert_stops(chat.stop(), "error", tokens=None)

    def test_a_host_that_cannot_count_never_runs_a_loop_with_a_budget(self):
        chat = self.chat(Cursor)
        self.assertIn("cannot count tokens", chat.start("Task --max-tokens 1k").refusal)
        self.ralph("setup", "Task", "--max-tokens", "1k")
        chat.say("Go")
        self.assertEqual(chat.stop(), {})
        self.assertIn("where Ralph can count tokens", self.ralph("status").out)
        self.ralph("cancel")
        self.assertIn("cannot count tokens", chat.start("--resume").refusal)
