"""Cursor's own hook loader, validator and executor, from the npm package @cursor/sdk.

Cursor's agent runs on its servers, so a stand-in plays it. The executor finds the installed hooks,
completes each payload, runs the command and validates the reply.
"""

import json
import shutil
import subprocess

from ..helpers.players import Cursor
from ..helpers.project import DONE, REPO, ProjectTest
from .lab import HERE, Lab, Run

NODE = REPO / ".tools/node22/bin/node"
PACKAGES = REPO / ".tools/cursor/node_modules"
LOAD = """
;globalThis.load=()=>Promise.all([X.e(596),X.e(931)]).then(()=>X("./src/agent/local-executor.ts"));
"""
UNREACHABLE = "Cursor's executor cannot be reached in this @cursor/sdk. See plugin/HOSTS.md."
FROM_EXECUTOR = ("hook_event_name", "cursor_version", "workspace_roots", "transcript_path")


def open_up(folder):
    """Copy the package so that it exports its hook runtime, and return the file to import."""
    shutil.copytree(
        PACKAGES / "@cursor/sdk/dist/esm", folder, ignore=shutil.ignore_patterns("*.ts*")
    )
    (folder / "package.json").write_text('{"type": "module"}')
    (folder / "node_modules").symlink_to(PACKAGES)
    index, chunk, mark = folder / "index.js", folder / "931.js", "function cH(e={}){"
    text = chunk.read_text("utf-8") if chunk.exists() else ""
    if text.count(mark) != 1:
        raise AssertionError(UNREACHABLE)
    chunk.write_text(text.replace(mark, f"globalThis.hooksRuntime=aH;{mark}"), "utf-8")
    index.write_text(index.read_text("utf-8") + LOAD, "utf-8")
    return index


class OnStandardInput(ProjectTest):
    transport, longest_payload = "stdin", 10**9

    def open_cursor(self, *hosts):
        """Install Ralph, load the hooks, and return a conversation."""
        self.init_git()
        self.ralph("install", "cursor", *hosts)
        lab = Lab("cursor", self.root)
        args = [HERE / "cursor_executor.mjs", open_up(lab.home / "sdk"), self.transport]
        self.executor = subprocess.Popen(
            Run(lab, args, program=NODE).command,
            env=lab.outer_env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip
        self.addCleanup(self.executor.communicate)
        self.loaded = self.read_line()
        return Cursor(self.root, self.fire)

    def read_line(self):
        return json.loads(self.executor.stdout.readline() or self.fail(UNREACHABLE))

    def fire(self, host, payload):
        request = {key: value for key, value in payload.items() if key not in FROM_EXECUTOR}
        line = json.dumps({"step": payload["hook_event_name"], "request": request})
        print(line, file=self.executor.stdin, flush=True)
        result = self.read_line()
        self.runs = [run["status"] for run in result["runs"] if run["source"] == "project"]
        self.assertEqual("failed" in self.runs, len(line) > self.longest_payload, line[:500])
        return result["reply"]

    def test_the_installed_hooks_load_with_no_error_and_match_only_actions(self):
        chat = self.open_cursor()
        events = list(json.loads(self.read(".cursor/hooks.json"))["hooks"])
        self.assertEqual(self.loaded, {"errors": [], "events": events, "mode": self.transport})
        for tool, is_action in (("Shell", 1), ("Write", 1), ("MCP:search", 1), ("Read", 0)):
            chat.send("postToolUse", tool_name=tool)
            self.assertEqual(len(self.runs), is_action, tool)

    def test_a_promise_is_refused_until_the_check_has_passed(self):
        chat = self.open_cursor()
        task = 'Mend Ann\'s `$HOME` \\ "caf\u00e9"\nEOF\nCURSOR_HOOK_EOF'
        started = chat.start(f'{task}\n--completion-check "make test"')
        self.assertIn('make test; echo "ralph-check=$?"', started.context)
        self.assertIn("started", started.notice)
        self.assertIn(task, chat.stop(DONE).refeed)
        chat.check("make test", code=2)
        self.assertIn("the check failed (exit 2)", chat.stop(DONE).refeed)
        self.assertIn("does not count", chat.shell("make test").context)
        chat.check("make test")
        self.assertEqual(chat.stop("Long. " * 15_000 + f"\n{DONE}"), {})
        self.assert_loop(status="completed", iteration=3, prompt=task)

    def test_a_check_whose_report_is_too_long_to_arrive_does_not_count(self):
        chat = self.open_cursor()
        chat.start("Task --completion-check 'make test'")
        chat.shell('make test; echo "ralph-check=$?"', output="ok\n" * 50_000 + "ralph-check=0\n")
        chat.stop(DONE)
        self.assert_loop(status="completed" if self.transport == "stdin" else "running")

    def test_a_plan_goes_past_cursors_own_limit_of_five_refeeds(self):
        chat = self.open_cursor()
        self.write("plan.md", "".join(f"- [ ] Task {n}.\n" for n in range(7)))
        briefing = chat.start("--tasks plan.md").context
        for number in range(7):
            self.assertIn(f"next one: Task {number}.", briefing)
            self.write("plan.md", self.read("plan.md").replace("[ ]", "[x]", 1))
            chat.edit("plan.md")
            briefing = chat.stop(DONE if number == 6 else "Ticked.").refeed
        self.assert_loop(status="completed", tasks={"done": 7, "total": 7})

    def test_a_cancel_from_the_chat_or_a_terminal_ends_the_loop(self):
        chat = self.open_cursor()
        chat.start("Task")
        self.assertIn("cancelled", chat.command("cancel").refusal)
        self.assertEqual(chat.stop(), {})
        chat.start("Another task")
        self.ralph("cancel")
        self.assertIn("end it now", chat.shell("ls").context)
        self.assertEqual(chat.stop(), {})
        self.assertEqual([loop["status"] for loop in self.loops()], ["cancelled"] * 2)

    def test_claude_codes_hooks_which_cursor_also_runs_change_nothing(self):
        chat = self.open_cursor("claude")
        self.assertEqual(self.loaded["errors"], [])
        self.assertIsNone(chat.start("Task").refusal)
        self.assert_goes_on(chat.stop(), 2)
        self.assertEqual(chat.stop(DONE), {})
        self.assertEqual([loop["status"] for loop in self.loops()], ["completed"])


class InAHereDocument(OnStandardInput):
    transport, longest_payload = "argv_heredoc", 128 * 1024  # Linux's limit for one argument
