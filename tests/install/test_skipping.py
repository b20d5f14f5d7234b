"""With no loop, the hooks start no Python at a tool call. With one, they see every call."""

import os

from ..helpers import wiring
from ..helpers.inputs import old_state
from ..helpers.players import Claude, Codex, Gemini
from ..helpers.project import DONE, STATE, ProjectTest, needs_git, on_each_cli, posix_only
from ..helpers.releases import unpack


@posix_only
class Skipping(ProjectTest):
    def starts_python(self, chat, call=lambda chat: chat.shell("ls")):
        """Make a tool call through the installed hooks, in the folder where the agent is."""
        folder, starts = wiring.counting_python(self)
        path = f"{folder}:{os.environ['PATH']}"
        direct, chat.deliver = chat.deliver, wiring.installed(self.root, chat.cwd, PATH=path)
        call(chat)
        chat.deliver = direct
        return bool(starts.read_text())

    @on_each_cli
    def test_python_runs_only_while_a_loop_needs_tool_calls(self, chat):
        self.ralph("install", chat.name)
        for step, expected in (
            (lambda: None, False),
            (lambda: chat.start("Task"), True),
            (lambda: chat.stop(DONE), False),
            (lambda: self.ralph("setup", "Task"), True),
            (lambda: chat.say("Go"), True),
            (lambda: self.ralph("cancel"), True),
            (lambda: chat.say("Something else"), False),
            (
                lambda: [chat.start("a --completion-check b"), chat.check("b"), chat.stop(DONE)],
                True,
            ),
            (lambda: [self.ralph("cancel"), chat.close()], False),
        ):
            step()
            self.assertEqual(self.starts_python(chat), expected)

    def test_a_loop_whose_host_died_as_it_was_halted_is_put_away_after_a_day(self):
        self.ralph("install", "claude")
        self.chat(Claude).start("Task")
        self.ralph("cancel")
        other = self.chat(Claude)
        for hours, expected in ((23, True), (2, False)):
            self.later(hours * 3600)
            other.say("Hello")
            self.assertEqual(self.starts_python(other), expected)
        self.assert_loop(status="cancelled")

    def test_python_runs_wherever_the_shell_cannot_be_sure(self):
        def enter_nested_repository(chat):
            chat.cwd = self.write("vendor/.git/HEAD", "").parents[1]

        def enter_sandboxed_folder(chat):
            chat.cwd = self.write("sub/.git/placeholder", "").parents[1]

        for player, prepare in (
            (Claude, enter_nested_repository),
            (Codex, enter_sandboxed_folder),
            (Codex, lambda chat: self.write(".ralph-loop/lock", "")),
            (Claude, lambda chat: self.write(*old_state("claude"))),
            (Gemini, lambda chat: self.write(*old_state("gemini"))),
            (Claude, lambda chat: self.leave_git()),
        ):
            self.new_project()
            self.ralph("install", player.name)
            chat = self.chat(player)
            prepare(chat)
            self.assertTrue(self.starts_python(chat), (player.name, self.files().keys()))

    @needs_git
    def test_a_loop_in_a_linked_worktree_sees_its_calls(self):
        self.init_git()
        self.git("worktree", "add", "../other")
        self.root = self.root.with_name("other")
        self.ralph("install", "claude")
        chat = self.chat(Claude)
        self.starts_python(chat, lambda chat: [chat.start("Task"), chat.edit("a.py")])
        self.assert_loop(files=["a.py"])

    def test_install_moves_an_earlier_releases_live_loop_to_where_the_new_hooks_look(self):
        unpack("2.0.0", "states/no-promise/ralph-loop", self.root / STATE)
        self.ralph("install", "claude")
        self.assertTrue(self.starts_python(self.chat(Claude, "chat-1")))
        self.assertEqual(list(self.root.glob(f"{STATE}/chat-*")), [])
