"""Damaged state, failed writes and bad input."""

import errno
import json
import os
import random
import shutil
from unittest import mock

from .players import Claude, Cursor
from .support import DONE, STATE, ProjectTest, on_each_cli, on_each_host


class BadState(ProjectTest):
    def setUp(self):
        super().setUp()
        self.claude = self.chat(Claude)
        self.claude.start("Task")

    def assert_reported_and_kept(self, data, cause):
        path = self.write(self.state_file(), data)
        before, answer = self.files(), self.claude.stop()
        self.assertIsNone(answer.refeed)
        self.assertRegex(answer.notice, rf"^[^\n]*{path.name}[^\n]*{cause}[^\n]*$")
        self.assertIsNone(self.claude.say("Hello").refusal)
        for mode in ("status", "cancel"):
            self.assert_refused(self.ralph(mode), cause)
        self.assertEqual(self.files(), before)

    def test_truncated_state_is_reported_and_kept(self):
        data = self.state_file().read_bytes()
        for size in [0, *random.Random(3).sample(range(len(data) - 2), 10)]:
            self.assert_reported_and_kept(data[:size], "damaged")

    def test_badly_edited_state_is_reported_and_kept(self):
        chance, state = random.Random(4), json.loads(self.state_file().read_bytes())
        edits = [
            {**state, "status": "paused"},
            {**state, "id": "../x"},
            {**state, "iteration": "3"},
        ]
        for key in state:
            edits.append({**state, key: chance.choice([-1, [1], float("nan")])})
        for key in ("version", "id", "status", "iteration", "settings"):
            edits.append({name: state[name] for name in state if name != key})
        for key in ("task", "max_iterations", "max_duration", "stall_limit", "completion_check"):
            settings = {name: value for name, value in state["settings"].items() if name != key}
            edits.append({**state, "settings": settings})
        for edit in edits:
            with self.subTest(edit=[key for key in state if edit.get(key) != state[key]]):
                self.assert_reported_and_kept(edit, "damaged")

    def test_state_with_a_newer_format_or_an_unknown_limit_is_not_run(self):
        state = json.loads(self.state_file().read_bytes())
        self.assert_reported_and_kept({**state, "version": 4}, "newer")
        state["settings"]["max_dollars"] = 5
        self.assert_reported_and_kept(state, "newer")

    def test_keys_from_a_later_or_an_earlier_release_need_no_migration(self):
        state = json.loads(self.state_file().read_bytes())
        state["settings"]["max_dollars"] = 0
        state["mood"] = state["session"]["mood"] = "fine"
        del state["previous"], state["totals"]["history"]
        self.write(self.state_file(), state)
        self.assert_goes_on(self.claude.stop(), 2)

    def test_deleted_state_means_no_loop(self):
        shutil.rmtree(self.root / STATE)
        self.assertEqual((self.claude.stop(), self.loops()), ({}, []))

    def test_damaged_state_harms_no_other_loop_and_a_new_loop_sets_it_aside(self):
        self.write(self.state_file(), "broken")
        other = self.chat(Claude)
        other.start("Other")
        self.assert_goes_on(other.stop(), 2)
        self.assertIn("Other", self.ralph("status").out)
        self.claude.start("Again")
        self.assert_goes_on(self.claude.stop(), 2)
        self.assertIn(b"broken", self.files().values())

    def test_an_edited_prompt_path_stays_in_the_project(self):
        self.write("../secret.txt", "Secret")
        state = json.loads(self.state_file().read_bytes())
        state["settings"]["prompt_file"] = "../secret.txt"
        self.write(self.state_file(), state)
        self.assertNotIn("Secret", self.claude.stop().refeed)


class Writing(ProjectTest):
    @on_each_host
    def test_a_failed_save_stops_the_agent_and_keeps_the_state(self, chat):
        chat.start("Task")
        if chat.name == "cursor":
            chat.send("afterAgentResponse")
        before = self.files()
        with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "No space left")):
            answer = chat.stop(None)
            self.assertIsNone(answer.refeed)
            self.assertEqual("No space left" in answer.notice, chat.name != "cursor")
            self.assertIn("No space left", self.chat(type(chat)).start("Other").refusal)
        self.assertEqual(self.files(), before)

    @on_each_cli
    def test_on_a_full_disk_a_spent_budget_and_a_cancel_still_stop_the_agent(self, chat):
        for end in (lambda: chat.spend(1000), lambda: self.ralph("cancel")):
            chat.start("Task --max-tokens 1k")
            end()
            chat.spend(100)
            with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "No space left")):
                answer = chat.begin("ls") if chat.name == "codex" else chat.shell("ls")
            self.assertTrue(answer.denial if chat.name == "codex" else answer.halted)

    def test_an_unwritable_log_ends_no_loop(self):
        self.write("file", "")
        for name in (".", "file/log", *(["/dev/full"] if os.path.exists("/dev/full") else [])):
            os.environ["RALPH_LOG_FILE"] = name
            chat = self.chat(Claude)
            chat.start("Task --promise DONE")
            self.assert_goes_on(chat.stop(), 2)
            self.assertIn("completed", chat.stop(DONE).notice)

    def test_an_unreadable_transcript_or_reflog_ends_no_loop(self):
        chat = self.chat(Claude)
        chat.start("Task")
        self.write(".git/logs/HEAD", random.Random(5).randbytes(5000))
        self.assert_goes_on(chat.stop(None, transcript_path=str(self.root)), 2)


class BadInput(ProjectTest):
    def test_a_hook_with_bad_input_or_arguments_lets_the_agent_stop(self):
        chat = self.chat(Claude)
        chat.start("Task")
        stop = chat.payload("Stop.first")
        bad = [(data, []) for data in (b"", b"{", b"[]", b"\xff\xfe\0", b"[" * 100_000)]
        bad += [(stop, args) for args in (["--nope"], ["--host"], ["--host", "vim"], ["-h"])]
        for payload, args in bad:
            self.assertEqual(list(self.hook(payload, *args)), ["systemMessage"])
        self.assertEqual(self.hook({**stop, "hook_event_name": "SubagentStop"}), {})
        self.assert_loop(status="running", iteration=1)

    def test_a_bug_in_the_hook_lets_the_agent_stop(self):
        chat = self.chat(Cursor)
        chat.start("Task")
        with mock.patch("ralph.advance", side_effect=KeyError("bug")):
            self.assertEqual(chat.stop(), {})

    def test_no_mode_exits_2_which_a_host_takes_for_go_on(self):
        for args in (["stop-hok"], ["--nope", "hook"], ["status", "-x"], ["install", "vim"]):
            self.assert_refused(self.ralph(*args), "usage")
