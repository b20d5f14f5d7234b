"""A process that dies at any moment loses nothing, and leaves nothing running away."""

import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import ralph

from ..helpers.inputs import old_state
from ..helpers.players import Claude
from ..helpers.project import DONE, REPO, STATE, ProjectTest, posix_only
from ..helpers.releases import unpack

FILE_CALLS = {"open", "write", "flush", "replace", "remove", "unlink", "close", "__exit__"}


def read_folder(root):
    """Return each file's content and mtime. Reading a lock would free it."""
    paths = [Path(top, name) for top, _, names in os.walk(root) for name in names if name != "lock"]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def states_during(action, root):
    """Run an action once. Return each distinct state in which a kill would have left a folder."""
    states = [read_folder(root)]

    def watch(frame, event, function):
        if event in ("c_call", "c_return") and function.__name__ in FILE_CALLS:
            state = read_folder(root)
            if state != states[-1]:
                states.append(state)

    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)
    return states


class Killed(ProjectTest):
    def each_kill(self, chat, action):
        """Put the project in each state that a kill during the action could leave."""
        states = states_during(lambda: action(copy.copy(chat)), self.root)
        self.assertGreater(len(states), 3)
        for number, state in enumerate(states):
            shutil.rmtree(self.root)
            for path, (content, mtime) in state.items():
                os.utime(self.write(path, content), ns=(mtime, mtime))
            self.assert_hooks_would_run()
            yield number, copy.copy(chat)

    def assert_hooks_would_run(self):
        """See that the shell's test does not skip a live loop, and that a tool hook finds it."""
        live = {loop["id"] for loop in self.loops() if loop["status"] in ralph.LIVE}
        store = ralph.Store(ralph.Caller(home=self.root, cwd=self.root), self.root)
        self.assertLessEqual(live, {loop.id for loop in store.active_loops()})
        if live and not ralph.old_indexes(store):  # The next prompt or turn moves that layout.
            command = ralph.HOSTS["codex"].unless_idle("exit 7")
            self.assertEqual(subprocess.call(command, shell=True, cwd=self.root), 7)

    def check(self, prepare, action):
        """Die at each point in turn. The loop of "Fix the build." is at iteration 3 before."""
        self.new_project()
        first = self.chat(Claude, "s-1")
        prepare(first)
        for number, chat in self.each_kill(first, action):
            with self.subTest(state=number):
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

    @posix_only
    def test_a_kill_as_a_loop_enters_or_leaves_the_active_folder_hides_no_live_loop(self):
        def start_block_and_resume(chat):
            chat.start("Fix the build. --max-iterations 5")
            chat.stop("<blocked>a key</blocked>")
            chat.start("--resume")
            chat.escape()
            chat.say("continue")

        for _, chat in self.each_kill(self.chat(Claude), start_block_and_resume):
            self.assertLessEqual(len(self.loops()), 1)
            was_live = [loop["status"] for loop in self.loops()] == ["running"]
            chat.edit("a.py")
            self.assertEqual([loop["files"] for loop in self.loops()] == [["a.py"]], was_live)

    @posix_only
    def test_a_kill_as_the_earlier_layout_is_moved_loses_nothing(self):
        unpack("2.0.0", "states/fresh-given-up/ralph-loop", self.root / STATE)
        for _, chat in self.each_kill(self.chat(Claude, "chat-1"), lambda chat: chat.shell("ls")):
            self.assertTrue(chat.shell("ls").halted)
            self.assert_loop(status="running", iteration=2)
            self.assertEqual(self.state_file().parent.name, "active")

    def check_look(self, action, after):
        """Die at each point in turn, when a pass is out of date. Then the agent promises."""
        self.new_project()
        self.track("a.py")
        first = self.chat(Claude)
        first.start("Task --completion-check test")
        self.write("a.py", "fixed")
        first.check("test")
        self.write("a.py", "changed by a background job")
        for number, chat in self.each_kill(first, action):
            with self.subTest(state=number):
                after()
                self.assertTrue(chat.stop(DONE).refeed.refusal)
                chat.check("test")
                self.assert_accepted(chat)
                self.assertEqual(self.loops()[0]["changes"]["changed"], ["a.py"])

    @posix_only
    def test_a_kill_at_any_point_of_a_look_never_gives_a_false_done(self):
        self.check_look(lambda chat: chat.stop(DONE), after=lambda: None)
        self.check_look(lambda chat: chat.check("test"), after=lambda: self.write("a.py", "broken"))

    def test_the_lock_is_freed_when_its_holder_dies(self):
        chat = self.chat(Claude)
        chat.start("Task")
        code = "from ralph import *\nwith Lock([Path(sys.argv[1])]): print(flush=True); input()"
        command, pipe = [sys.executable, "-c", code, str(self.root / STATE)], subprocess.PIPE
        with subprocess.Popen(command, cwd=REPO, stdin=pipe, stdout=pipe) as holder:
            holder.stdout.readline()
            with mock.patch("ralph.BUSY_SECONDS", 0.05):
                self.assert_stops(chat.stop(), "running", iteration=1)
            holder.kill()
        self.assert_goes_on(chat.stop(), 2)
