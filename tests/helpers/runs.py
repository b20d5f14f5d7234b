"""What the tests of loops with --fresh share."""

from .briefings import Briefing
from .players import Claude
from .project import ProjectTest


class FreshTest(ProjectTest):
    def setup(self, *options):
        self.assertEqual(self.ralph("setup", "--fresh", "The task", *options).err, "")

    def run_next(self, player=Claude):
        """Start the next run, and return its conversation."""
        done = self.ralph("next")
        self.assertEqual(done.code, 0, done.err)
        self.briefing, chat = Briefing(done.out), self.chat(player)
        self.assertIsNone(chat.say(done.out).refusal)
        return chat

    def run_to_end(self, message="Working.", player=Claude):
        chat = self.run_next(player)
        self.assertIsNone(chat.stop(message).refeed)
        chat.close()

    def assert_shell_loop_ends(self, status, words="."):
        for _ in range(2):
            done = self.ralph("next")
            self.assertEqual((done.code, done.out), (1, ""))
            self.assertIn(f" {status}: ", done.err)
        self.assert_loop(status=status)
        self.assertRegex(self.loops()[0]["reason"], words)
