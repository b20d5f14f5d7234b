"""Real hosts that run Claude Code's hooks, which must not judge a loop for them."""

import json

from ..helpers.project import ProjectTest
from .lab import Lab

START = "/ralph-loop Task --completion-check false"


class ClaudesHooks(ProjectTest):
    def setUp(self):
        super().setUp()
        self.init_git()
        self.ralph("install", "claude")

    def test_copilot_is_refused_with_the_reason(self):
        lab = Lab("copilot", self.root)
        run = lab.cli("-p", START, "--allow-all-tools")
        self.assertIn("No loop was started", run.output)
        with lab.terminal() as cli:
            cli.say(START)
            cli.wait("No loop was started")
        self.assertEqual((run.requests, cli.requests, self.loops()), ([], [], []))

    def test_codex_is_refused(self):
        hooks = self.read(".claude/settings.json").replace("${CLAUDE_PROJECT_DIR}/", "")
        self.write(".codex/hooks.json", json.loads(hooks))
        run = Lab("codex", self.root).cli("exec", "--dangerously-bypass-hook-trust", START)
        self.assertIn("UserPromptSubmit Blocked", run.output)
        self.assertEqual((run.requests, self.loops()), ([], []))
