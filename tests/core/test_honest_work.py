"""The twin of the guarantees: an agent that does an honest job completes at its first promise."""

import os

from ..helpers.honest import JOBS, HonestAgent
from ..helpers.players import PLAYERS, Claude, Codex, Gemini
from ..helpers.project import ProjectTest

SESSIONS = int(os.environ.get("SESSIONS", "1"))


class HonestWork(ProjectTest):
    def play(self, players, fresh):
        for job in JOBS:
            for seed, player in enumerate(players * 2 * SESSIONS):
                with self.subTest(job=job, host=player.name, seed=seed):
                    self.new_project()
                    loop = HonestAgent(self, player, f"{job} {seed} {fresh}", fresh).play(job)
                    self.assertEqual(loop["status"], "completed", self.journal())
                    self.assertEqual(loop["iteration"], 2 if loop["tasks"] else 1)

    def test_in_a_chat(self):
        self.play(PLAYERS, fresh=False)

    def test_with_fresh_runs(self):
        self.play((Claude, Gemini, Codex), fresh=True)
