"""A process that dies at any moment loses nothing, and leaves nothing running away."""

import itertools
import os
import subprocess
import sys
from unittest import mock

from .inputs import old_state
from .players import Claude
from .support import DONE, REPO, ProjectTest, posix_only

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

    def check_look(self, action, after):
        """Die at each file call in turn, when a pass is out of date. Then the agent promises."""
        for call_number in itertools.count():
            self.new_project()
            self.track("a.py")
            chat = self.chat(Claude)
            chat.start("Task --completion-check test")
            self.write("a.py", "fixed")
            chat.check("test")
            self.write("a.py", "changed by a background job")
            if not die_during(lambda: action(chat), call_number):
                return self.assertGreater(call_number, 5)
            with self.subTest(call_number=call_number):
                after()
                self.assertIn("not accepted", chat.stop(DONE).refeed)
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
        command, pipe = [sys.executable, "-c", code, str(self.state_file().parent)], subprocess.PIPE
        with subprocess.Popen(command, cwd=REPO, stdin=pipe, stdout=pipe) as holder:
            holder.stdout.readline()
            with mock.patch("ralph.BUSY_SECONDS", 0.05):
                self.assert_stops(chat.stop(), "running", iteration=1)
            holder.kill()
        self.assert_goes_on(chat.stop(), 2)
