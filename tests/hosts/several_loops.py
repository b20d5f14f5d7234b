"""Which loop a command means, when real hosts have run several."""

import re

from ..helpers import wiring
from ..helpers.project import DONE


class SeveralLoops:
    def test_resume_steers_todays_loop_and_leaves_the_cancelled_one(self):
        self.headless(f"{self.loop} Yesterday", [self.shell("python3 ralph.py cancel"), "Stopped."])
        steer = {"text": "Working.", "run": "python3 ralph.py setup --resume 'Keep the public API'"}
        run = self.headless(f"{self.loop} Today --promise DONE", [steer, DONE])
        self.assertRegex(run.turns[1], "(?s)Today.*Keep the public API")
        self.assertEqual([loop["status"] for loop in self.loops()], ["completed", "cancelled"])

    def test_the_agents_shell_cannot_change_the_check(self):
        script = [self.shell("python3 ralph.py setup --resume --completion-check true")]
        script += [self.shell("true"), DONE]
        run = self.headless(f"{self.loop} Task --completion-check false --max-iterations 1", script)
        self.assertIn("cannot change its terms", run.turns[1])
        self.assert_loop(status="max_iterations", completion_check="false")

    def test_the_main_checkout_shows_and_can_cancel_the_other_worktrees_loops(self):
        self.git("add", ".")
        self.commit("Install Ralph")
        blocked, busy = (self.root / "trees" / name for name in ("blocked", "busy"))
        for folder in (blocked, busy):
            self.git("worktree", "add", folder)
        self.headless(f"{self.loop} Billing", ["<blocked>the billing key</blocked>"], cwd=blocked)
        self.ralph("setup", "Dates", cwd=busy)
        self.assertRegex(self.ralph("status").out, "blocked: .* blocked .*the billing key")
        (command,) = re.findall("to stop it: +(.*)", self.ralph("cancel", "--all").out)
        self.assertIn(b"cancelled", wiring.run_command(command, self.root, None).stdout)
