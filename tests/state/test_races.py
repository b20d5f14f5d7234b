"""Hooks and commands that run at the same time."""

import errno
import json
import random
from unittest import mock

import ralph

from ..helpers.players import PLAYERS, Claude
from ..helpers.project import DONE, ProjectTest, on_each_host, posix_only

ADVANCE = ralph.advance


class Races(ProjectTest):
    def meanwhile(self, action):
        """Do something in the middle of the next turn's end, after it has first read the loop."""
        actions = [action]

        def slowly(store, loop, event):
            while actions and isinstance(event, ralph.TurnEnd):
                actions.pop()()
            return ADVANCE(store, loop, event)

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

    def test_a_stream_of_other_hooks_cannot_keep_a_turn_from_being_judged(self):
        chat, looks, walk = self.chat(Claude), [], ralph.Look.walk
        chat.start("Task")
        subagent = chat.payload("PostToolUse.passed", agent_id="a")

        def slowly(*args):
            looks.append(self.spawn("hook", stdin=subagent))
            if len(looks) == 1:
                looks[0].wait()
            return walk(*args)

        with mock.patch("ralph.Look.walk", slowly):
            self.assert_goes_on(chat.stop(), 2)
        self.assertEqual([self.output(hook) for hook in looks], [{}, {}])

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

    def test_a_tool_call_reads_no_ended_loop_and_nor_does_a_live_loops_turn(self):
        for _ in range(5):
            old = self.chat(Claude)
            old.start("Task --max-iterations 1")
            old.stop()
        chat = self.chat(Claude)
        chat.start("Task")
        with mock.patch("ralph.read_loop", wraps=ralph.read_loop) as read_loop:
            self.assertEqual([old.shell("ls"), chat.shell("ls")], [{}, {}])
            self.assert_goes_on(chat.stop(), 2)
        read = {call.args[0].name for call in read_loop.call_args_list}
        self.assertEqual(read, {f"{self.loops()[0]['id']}.json"})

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
                return self.hook(payload, "--host", host)
            hooks.append(self.spawn("hook", "--host", host, stdin=payload))
            return {}

        for chat in chats.values():
            chat.deliver = in_parallel
            chat.stop()
        for prompt, hook in zip(chats, hooks):
            self.assertIn(f"\\n{prompt}\\n", json.dumps(self.output(hook)))
        counts = {loop["prompt"]: loop["iteration"] for loop in self.loops()}
        self.assertEqual(counts, {prompt: turns.count(prompt) + 2 for prompt in chats})
