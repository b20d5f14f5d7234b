"""Questions and dialogs, when nobody is watching."""

from ..helpers.players import Claude
from ..helpers.project import DONE, ProjectTest, on_each_cli, on_each_host


class NobodyIsWatching(ProjectTest):
    @on_each_host
    def test_every_briefing_says_so_and_teaches_blocked(self, chat):
        for text in (chat.start("Task").context, chat.stop().refeed, self.ralph("setup", "a").out):
            self.assertRegex(text, "Nobody is watching.*<blocked>")

    @on_each_cli
    def test_questions_are_turned_back_until_the_third_in_an_iteration(self, chat):
        self.assertEqual(chat.ask(), {})
        chat.start("Task")
        chat.ask()
        chat.stop()
        for _ in range(2):
            self.assertIn("<blocked>", chat.ask().denial)
        self.assertIsNone(chat.ask().denial)
        self.assertRegex(self.ralph("status").out, "blocked: .*Which one?")
        self.assertEqual(chat.ask(), {})

    @on_each_cli
    def test_a_dialog_shows_in_status_and_is_never_answered(self, chat):
        self.assertEqual(chat.dialog(), {})
        chat.start("Task")
        self.assertEqual(chat.dialog(), {"terminalSequence": "\a"} if chat.name == "claude" else {})
        self.later(2 * 3600)
        self.assertRegex(self.ralph("status").out, "waiting: a dialog .* 2h: .*touch a")
        chat.shell("touch a")
        self.assert_loop(status="running", reason=None)

    def test_a_dialog_outlasts_a_reminder_and_a_subagents_work(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.dialog()
        chat.send("Notification.permission")
        chat.shell("ls", agent_id="a")
        self.assertIn("Bash touch a", self.ralph("status").out)
        chat.stop()
        chat.send("Notification.other.dialog")
        self.assertIn("needs your choice", self.ralph("status").out)

    def test_the_terminal_rings_when_a_loop_ends(self):
        chat = self.chat(Claude)
        chat.start("Task --promise DONE")
        self.assertNotIn("terminalSequence", chat.stop())
        self.assertEqual(chat.stop(DONE)["terminalSequence"], "\a")
