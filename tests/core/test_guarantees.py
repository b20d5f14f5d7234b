"""Seeded random sessions on each host, checked at every step against the three guarantees."""

import os
from collections import Counter

import ralph

from ..helpers.players import Claude, Codex, Cursor, Gemini
from ..helpers.project import ProjectTest
from ..helpers.sessions import ChatSession, FreshSession

SESSIONS, STEPS = int(os.environ.get("SESSIONS", "1")), 100


class Guarantees(ProjectTest):
    def play(self, kind, players, statuses):
        self.fake_sleep()
        seen = Counter()
        for number, player in enumerate(players * SESSIONS):
            with self.subTest(host=player.name, seed=number):
                self.new_project()
                session = kind(self, player, f"{kind.__name__} {number}")
                seen.update(session.play() for _ in range(STEPS))
        if SESSIONS >= 3:  # Fewer do not reach every ending.
            self.assertGreaterEqual(len(seen), statuses, f"the sessions are too tame: {seen}")

    def test_in_a_chat(self):
        players = [Claude, Claude, Claude, Gemini, Cursor, Codex]
        self.play(ChatSession, players, statuses=len(ralph.LIVE + ralph.ENDED))

    def test_with_fresh_runs(self):
        self.play(FreshSession, [Claude, Claude, Gemini, Codex], statuses=9)
