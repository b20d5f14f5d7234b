"""What is particular to Cursor. The tests that run on each host cover the rest."""

import time
from unittest import mock

from ..helpers.players import Cursor
from ..helpers.project import DONE, ProjectTest


class CursorRace(ProjectTest):
    def setUp(self):
        super().setUp()
        self.cursor = self.chat(Cursor)
        self.cursor.start("Task --promise DONE")
        self.patch(mock.patch("ralph.MESSAGE_SECONDS", 0.05))

    def test_stop_waits_for_a_late_message(self):
        late = self.cursor.payload("afterAgentResponse", text=DONE)
        arrive = mock.Mock(
            side_effect=lambda _: self.output(self.spawn("hook", "--host", "cursor", stdin=late))
        )
        with (
            mock.patch("ralph.time", wraps=time, sleep=arrive),
            mock.patch("ralph.MESSAGE_SECONDS", 60),
        ):
            self.assert_stops(self.cursor.stop(None), "completed", iteration=1)
        arrive.assert_called_once()

    def test_a_message_that_never_comes_does_not_end_the_loop(self):
        self.assert_goes_on(self.cursor.stop(None), 2)

    def test_only_this_turns_last_message_counts(self):
        self.cursor.send("afterAgentResponse", text=DONE, generation_id="earlier")
        self.assert_goes_on(self.cursor.stop(None), 2)
        self.cursor.send("afterAgentResponse", text=DONE)
        self.cursor.edit("a.py")
        self.assert_goes_on(self.cursor.stop(None), 3)

    def test_a_message_is_judged_for_one_turn_only(self):
        self.cursor.start("Task --completion-check test")
        self.assertTrue(self.cursor.stop(DONE).refeed.refusal)
        self.assertFalse(self.cursor.stop(None).refeed.refusal)

    def test_claudes_hooks_ignore_cursors_payload(self):
        self.assertEqual(self.hook(self.cursor.payload("stop"), "--host", "claude"), {})
        self.assert_loop(iteration=1)
