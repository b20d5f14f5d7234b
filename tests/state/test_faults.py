"""Damaged state, failed writes and bad input."""

import errno
import json
import os
import random
import shutil
from unittest import mock

import ralph

from ..helpers.players import Claude
from ..helpers.project import DONE, STATE, ProjectTest, on_each_cli, on_each_host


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
        self.assert_reported_and_kept({**state, "version": ralph.STATE_FORMAT + 1}, "newer")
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

    def test_a_file_that_macos_leaves_beside_the_state_is_ignored(self):
        self.write(self.state_file().with_name(f"._{self.state_file().name}"), b"\0\5\26\7")
        self.assertEqual(self.ralph("status").code, 0)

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

    def test_cancel_on_a_full_disk_says_that_the_loop_was_not_stopped(self):
        self.chat(Claude).start("Task")
        with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "No space left")):
            self.assert_refused(self.ralph("cancel"), "was not stopped", "No space left")

    def test_an_unreadable_file_of_a_nested_repository_ends_no_loop(self):
        chat, read = self.chat(Claude), ralph.read_bytes
        chat.start("Task")
        for name in ("HEAD", "config", "index", "commondir", "info/exclude"):
            self.write(f"nested/.git/{name}", "")

        def refuse(path, tail=None):
            if "nested" in path.parts:
                raise PermissionError(errno.EACCES, "Denied")
            return read(path, tail)

        with mock.patch("ralph.read_bytes", refuse):
            self.assert_goes_on(chat.stop(), 2)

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

    @on_each_host
    def test_a_fault_at_a_turns_end_lets_the_agent_stop_and_status_gives_the_cause(self, chat):
        chat.start("Task")
        with mock.patch("ralph.Look.walk", side_effect=MemoryError):
            self.assert_stops(chat.stop(), "error", reason="Ralph failed: MemoryError()")
        chat.say("continue")
        self.assert_loop(status="running")

    def test_a_payload_past_the_limit_is_refused(self):
        with mock.patch("ralph.MAX_PAYLOAD_BYTES", 100):
            self.assertIn("over 50 MB", self.hook({"prompt": "x" * 100})["systemMessage"])

    def test_a_name_that_is_not_utf_8_leaves_valid_text_in_the_reply_and_in_status(self):
        chat = self.chat(Claude)
        chat.start("Task \udcff")
        chat.edit("caf\udce9.py")
        for value in (chat.stop(), self.loops()):
            self.assertIn(b"caf?.py", json.dumps(value, ensure_ascii=False).encode())

    def test_no_mode_exits_2_which_a_host_takes_for_go_on(self):
        for args in (["stop-hok"], ["--nope", "hook"], ["status", "-x"], ["install", "vim"]):
            self.assert_refused(self.ralph(*args), "usage")
