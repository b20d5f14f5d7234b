"""Ralph in the real Gemini CLI."""

import json
import shutil
import subprocess

from ..helpers.project import DONE
from .base import HostTest, call
from .every_cli import EveryCli
from .scenarios import OlderTools


class Gemini(EveryCli, OlderTools, HostTest):
    host, permissions, reopen = "gemini", ("--yolo",), ("--resume", "latest")
    loop, status, cancel, help = "/ralph:loop", "/ralph:status", "/ralph:cancel", "/ralph:help"
    stop_event, json_output, asking = "AfterAgent", ("--output-format", "json"), ()
    old_state = (
        ".gemini/ralph/state.json",
        {
            "active": True,
            "current_iteration": 3,
            "max_iterations": 4,
            "original_prompt": "Old task",
        },
    )

    def shell(self, command, background=False):
        return call("run_shell_command", command=command, is_background=background)

    def create(self, name, text):
        return call("write_file", file_path=name, content=text)

    def edit(self, name, old, new):
        return call("replace", file_path=name, old_string=old, new_string=new, instruction="Edit")

    def question(self):
        options = [{"label": name, "description": name} for name in "AB"]
        question = {"question": "Which?", "header": "Pick", "options": options, "type": "choice"}
        return call("ask_user", questions=[question])

    def subagent_steps(self):
        agent = call("invoke_agent", agent_name="generalist", prompt="Go")
        return [
            agent,
            self.shell("echo sub"),
            call("complete_task", result={"response": "Found it."}),
        ]

    def hosts_total(self, output):
        report = json.JSONDecoder().raw_decode(output[output.index("{\n") :])[0]
        models = [model["tokens"] for model in report["stats"]["models"].values()]
        return {
            "input": sum(used["input"] for used in models),
            "output": sum(used["candidates"] + used["thoughts"] for used in models),
            "cache_read": sum(used["cached"] for used in models),
        }

    def without_retries(self):
        settings = json.loads(self.read(".gemini/settings.json"))
        self.write(".gemini/settings.json", settings | {"general": {"maxAttempts": 1}})

    def test_each_edit_tool_is_an_action(self):
        self.write("old.txt", "one")
        edits = [self.create("new.txt", "1"), self.edit("old.txt", "one", "two")]
        script = [*edits, self.edit("missing.txt", "one", "two"), "Edited."]
        self.headless(f"{self.loop} Task --max-iterations 1", script)
        self.assert_loop(files=["new.txt", "old.txt"])

    def test_the_context_is_cleared_but_for_the_closing_message(self):
        script = [self.shell("echo A memorable result"), "Next, the parser."]
        run = self.headless(f"{self.loop} Task --max-iterations 2", script)
        self.assertEqual(["memorable" in request["whole"] for request in run.requests], [0, 1, 0])
        self.assertRegex(run.turns[2], "(?s)context is fresh.*> Next, the parser.")

    def test_a_check_beside_another_call_does_not_count(self):
        check = self.shell("sleep 2")
        both = {"tools": check["tools"] + self.shell("sleep 1; touch a.txt")["tools"]}
        run = self.headless(
            f"{self.loop} Task --completion-check 'sleep 2'", [both, DONE, check, DONE]
        )
        self.assertIn("in parallel", run.turns[2])
        self.assert_loop(status="completed", iteration=2)

    def test_a_script_that_prints_its_name_is_denied_and_the_advised_form_is_not(self):
        self.write("test.sh", '#!/bin/sh\necho "$0 ran"; test -f good\n').chmod(0o755)
        self.write("Makefile", "test:\n\t./test.sh\n")
        for check, status in (("./test.sh", "max_iterations"), ("make test", "completed")):
            (self.root / "good").unlink(missing_ok=True)
            script = [self.shell(check), self.shell("touch good"), self.shell(check), DONE]
            typed = f"{self.loop} Task --completion-check '{check}' --max-iterations 1"
            output = self.headless(typed, script).output
            self.assertEqual("denies a script by policy" in output, status != "completed")
            self.assert_loop(status=status)

    def test_a_check_that_uses_curl_can_pass(self):
        script = [self.shell("curl --version"), DONE]
        run = self.headless(f"{self.loop} Task --completion-check 'curl --version'", script)
        self.assertIn("shell_remote", run.turns[1])
        self.assert_loop(status="completed", iteration=1)

    def test_the_extension_works_from_make_dist_and_beside_a_copy(self):
        checkout, unpacked = self.checkout(), self.scratch / "unpacked"
        subprocess.run(["make", "dist"], cwd=checkout, check=True, capture_output=True)
        shutil.unpack_archive(checkout / "dist/ralph-gemini.tar.gz", unpacked)
        self.assertEqual(subprocess.call(["diff", "-r", unpacked, checkout / "dist/gemini"]), 0)
        args = ("extensions", "install", "dist/gemini", "--consent")
        run = self.lab.cli(*args, stdin="y\n", cwd=checkout)
        self.assertEqual(run.code, 0, run.output)
        shutil.rmtree(checkout)
        self.assert_three_turns()
        self.uninstall()
        self.assert_three_turns()
        self.assertIn("# Ralph loops", self.headless("Hello").requests[0]["whole"])
        self.assertIn("iteration 3 of 3", self.headless(self.status).output)
