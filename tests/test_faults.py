"""Whatever goes wrong, nothing is lost and nothing runs away."""

import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
from unittest import mock

import ralph

from .players import PLAYERS, Claude, Cursor
from .support import DONE, REPO, STATE, ProjectTest, on_each_host, posix_only
from .test_takeover import old_state

ADVANCE = ralph.advance
FILE_CALLS = {"open", "write", "replace", "remove", "unlink", "mkdir", "lockf", "close", "__exit__"}


def die_during(action, call_number):
    """Run an action in a child that dies at its nth file call. Tell whether it got that far."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in FILE_CALLS and next(calls) == call_number:
            os._exit(9)

    try:
        sys.setprofile(watch)
        action()
    finally:
        os._exit(0)


class Killed(ProjectTest):
    def check(self, prepare, action):
        """Die at each file call in turn. The loop of "Fix the build." is at iteration 3 before."""
        for call_number in itertools.count():
            self.new_project()
            chat = self.chat(Claude, "s-1")
            prepare(chat)
            if not die_during(lambda: action(chat), call_number):
                return self.assertGreater(call_number, 5)
            with self.subTest(call_number=call_number):
                self.assertEqual(self.ralph("status").code, 0)
                turns = sum(bool(chat.stop().refeed) for _ in range(4))
                self.assertLessEqual(turns, 2)
                kept = [loop for loop in self.loops() if loop["prompt"] == "Fix the build."]
                self.assertIn(max(loop["iteration"] for loop in kept), (3, 4, 5))
                self.assertIsNone(chat.start("Another").refusal)

    def running(self, chat):
        chat.start("Fix the build. --max-iterations 5 --promise DONE")
        chat.stop()
        chat.stop()

    def waiting_for_a_conversation(self, chat):
        self.running(chat)
        chat.command("cancel")
        self.ralph("setup", "--resume")

    def left_by_an_older_tool(self, chat):
        name, text = old_state("claude")
        self.write(name, text.replace(": 10", ": 5"))

    @posix_only
    def test_a_kill_at_any_point_of_a_turn_loses_nothing(self):
        self.check(self.running, lambda chat: [chat.edit("a.py"), chat.stop(), chat.stop(DONE)])

    @posix_only
    def test_a_kill_at_any_point_of_a_handover_loses_nothing(self):
        self.check(self.running, lambda chat: chat.start("Second --max-iterations 2"))
        self.check(
            self.running, lambda chat: [self.ralph("cancel"), self.ralph("setup", "--resume")]
        )
        self.check(self.waiting_for_a_conversation, lambda chat: chat.say("Go"))
        self.check(self.left_by_an_older_tool, lambda chat: chat.stop())

    def test_the_lock_is_freed_when_its_holder_dies(self):
        chat = self.chat(Claude)
        chat.start("Task")
        code = "from ralph import *\nwith Lock([Path(sys.argv[1])]): print(flush=True); input()"
        command, pipe = [sys.executable, "-c", code, str(self.state_file().parent)], subprocess.PIPE
        with subprocess.Popen(command, cwd=REPO, stdin=pipe, stdout=pipe) as holder:
            holder.stdout.readline()
            with mock.patch("ralph.BUSY_SECONDS", 0.05):
                self.assert_stops(chat.stop(), "running", iteration=1)
            holder.kill()
        self.assert_goes_on(chat.stop(), 2)


class Races(ProjectTest):
    def meanwhile(self, action):
        """Do something in the middle of the next turn's end, after it has first read the loop."""
        actions = [action]

        def slowly(store, loop, event, now):
            while actions and isinstance(event, ralph.TurnEnd):
                actions.pop()()
            return ADVANCE(store, loop, event, now)

        self.patch(mock.patch("ralph.advance", slowly))

    @on_each_host
    def test_cancel_beats_a_hook_in_flight(self, chat):
        chat.start("Task")
        self.meanwhile(lambda: self.spawn("cancel").communicate())
        self.assert_stops(chat.stop(""), "cancelled", iteration=1)

    def test_cancel_wins_a_race_with_real_hooks(self):
        chance, chat = random.Random(1), self.chat(Claude)
        for _ in range(4):
            chat.start("Task")
            jobs = [
                ("hook", "Stop.first"),
                ("hook", "PostToolUse.passed"),
                ("cancel", "Stop.first"),
            ]
            chance.shuffle(jobs)
            for process in [self.spawn(mode, stdin=chat.payload(name)) for mode, name in jobs]:
                process.communicate()
            self.assert_stops(chat.stop(), "cancelled")

    def test_a_duplicate_hook_counts_no_second_turn(self):
        chat = self.chat(Claude)
        chat.start("Task")
        self.meanwhile(lambda: self.output(self.spawn("hook", stdin=chat.payload("Stop.first"))))
        self.assert_stops(chat.stop(""), "running", iteration=2)

    def test_the_users_pattern_never_runs_under_the_lock(self):
        chat = self.chat(Claude)
        chat.start("Task --completion-regex DONE")

        def slow_search(text):
            self.assertEqual(self.spawn("cancel").communicate()[1], b"")
            return True

        with mock.patch("ralph.compile_ere", return_value=mock.Mock(search=slow_search)):
            self.assert_stops(chat.stop(DONE), "cancelled")

    @posix_only
    def test_a_lock_that_reports_busy_as_access_denied_is_retried(self):
        chat = self.chat(Claude)
        chat.start("Task")
        with mock.patch("os.lockf", side_effect=[PermissionError(errno.EACCES, "Denied"), None]):
            self.assert_goes_on(chat.stop(), 2)

    def test_ending_a_loop_reads_no_more_files_when_there_are_many(self):
        reads = []
        for crowd in (25, 75):
            self.new_project()
            chats = [self.chat(Claude) for _ in range(crowd)]
            for chat in chats:
                chat.start("Task --max-iterations 1")
            with mock.patch("ralph.read_loop", wraps=ralph.read_loop) as read_loop:
                counts = []
                for chat in chats:
                    read_loop.reset_mock()
                    chat.stop()
                    counts.append(read_loop.call_count)
            reads.append(max(counts))
        self.assertEqual(reads[0], reads[1])

    def test_parallel_tool_hooks_lose_nothing(self):
        chat, names = self.chat(Claude), [f"{letter}.py" for letter in "abcdefghijkl"]
        chat.start("Task " + "x" * 500_000)  # a large state widens the window for a lost update
        edits = [{"tool_name": "Edit", "tool_input": {"file_path": name}} for name in names]
        hooks = [self.spawn("hook", stdin=chat.payload("PostToolUse.passed", **e)) for e in edits]
        self.assertEqual([self.output(hook) for hook in hooks], [{}] * len(names))
        self.assertEqual(sorted(self.loops()[0]["files"]), names)

    def test_twenty_conversations_keep_their_own_loops(self):
        chance = random.Random(2)
        chats = {f"Task {number}": self.chat(chance.choice(PLAYERS)) for number in range(20)}
        turns = chance.choices(list(chats), k=50)
        for prompt, chat in chats.items():
            chat.start(f"{prompt} --unlimited --stall-limit 0")
        for prompt in turns:
            self.assertIn(f"\n{prompt}\n", chats[prompt].stop().refeed)
        hooks = []

        def in_parallel(host, payload):
            if payload["hook_event_name"] == "afterAgentResponse":
                return self.hook(payload)
            hooks.append(self.spawn("hook", stdin=payload))
            return {}

        for chat in chats.values():
            chat.deliver = in_parallel
            chat.stop()
        for prompt, hook in zip(chats, hooks):
            self.assertIn(f"\\n{prompt}\\n", json.dumps(self.output(hook)))
        counts = {loop["prompt"]: loop["iteration"] for loop in self.loops()}
        self.assertEqual(counts, {prompt: turns.count(prompt) + 2 for prompt in chats})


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
        self.assert_reported_and_kept({**state, "version": 3}, "newer")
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
