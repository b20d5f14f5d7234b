"""What an earlier release installed keeps working, and `install` replaces it."""

import json
import re
import shutil

import ralph

from ..helpers import wiring
from ..helpers.players import Claude
from ..helpers.project import (
    DONE,
    SCRIPT,
    ProjectTest,
    on_each_host,
    on_first_hosts,
    posix_only,
)
from ..helpers.releases import bundle, unpack

FIRST_SCRIPT = f"print({ralph.BRIEFING_MARK!r})"  # all by which release 1.0.0 is recognised


class InstalledFiles(ProjectTest):
    @posix_only
    @on_first_hosts
    def test_the_first_releases_hooks_run_a_loop_when_only_the_script_is_replaced(self, chat):
        unpack("1.0.0", "installed", self.root)
        shutil.copy(SCRIPT, self.root)
        chat.deliver = wiring.installed(self.root)
        chat.start("The task --completion-check 'make test'")
        self.assert_goes_on(chat.stop(DONE), 2)
        chat.check("make test")
        self.assert_accepted(chat)

    @posix_only
    def test_the_shell_lines_in_the_first_releases_command_files_still_run(self):
        unpack("1.0.0", "installed", self.root)
        shutil.copy(SCRIPT, self.root)
        self.write(".claude/.ralph-args.txt", "The task --max-iterations 7")
        for name, words in (
            ("ralph-loop", b"started"),
            ("ralph-status", b"iteration 1 of 7"),
            ("ralph-help", b"--max-iterations N"),
            ("cancel-ralph", b"cancelled"),
        ):
            line = re.search("`(python3 .*?)`", self.read(f".claude/commands/{name}.md"))[1]
            self.assertIn(words, wiring.run_command(line, self.root, None).stdout)

    def test_the_first_releases_gemini_commands_are_still_recognised(self):
        for name, words in (("status", "No Ralph loop"), ("help", "Usage"), ("loop", "no prompt")):
            text = bundle("1.0.0")[f"installed/.gemini/commands/ralph/{name}.toml"]
            payload = {"hook_event_name": "BeforeAgent", "cwd": str(self.root)}
            payload["prompt"] = json.loads(re.search("(?m)^prompt = (.*)", text)[1])
            self.assertIn(words, self.hook(payload, "--host", "gemini")["reason"])

    def test_install_says_what_it_upgraded_from_and_leaves_what_a_new_install_would(self):
        self.ralph("install", "claude", "gemini", "cursor")
        expected = self.files()
        self.new_project()
        unpack("1.0.0", "installed", self.root)
        self.write("ralph.py", FIRST_SCRIPT)
        done = self.ralph("install", "claude", "gemini", "cursor")
        self.assertIn(f"Upgraded ralph.py from 1.0.0 to {ralph.__version__}", done.out)
        for name, content in self.files().items():
            read = json.loads if name.endswith(".json") else str
            self.assertEqual(read(content), read(expected.pop(name)), name)
        self.assertEqual(expected, {})

    @posix_only
    @on_each_host
    def test_the_hooks_of_an_earlier_release_still_run_a_loop(self, chat):
        for release in ("1.5.2", "2.0.0"):
            unpack(release, "installed", self.root)
            shutil.copy(SCRIPT, self.root)
            chat.deliver = wiring.installed(self.root)
            chat.start("Task --completion-check test")
            self.assert_goes_on(chat.stop(DONE), 2)
            chat.check("test")
            self.assert_stops(chat.stop(DONE), "completed")

    @posix_only
    def test_install_replaces_earlier_hooks_with_those_of_this_release(self):
        self.ralph("install", *wiring.SETTINGS)
        expected = [json.loads(self.read(name)) for name in wiring.SETTINGS.values()]
        for release in ("1.5.2", "2.0.0"):
            unpack(release, "installed", self.root)
            self.ralph("install", *wiring.SETTINGS)
            for name, settings in zip(wiring.SETTINGS.values(), expected):
                self.assertEqual(json.loads(self.read(name)), settings)


class TwoVersions(ProjectTest):
    def through(self, *scripts):
        """Return a player's `deliver` that runs these scripts in turn, and joins their output."""

        def deliver(host, payload):
            output = {}
            for script in scripts:
                output |= self.output(
                    self.spawn("hook", "--host", host, stdin=payload, script=script)
                )
            return output

        return deliver

    def test_the_newer_copy_takes_a_loop_over_and_keeps_it(self):
        text = SCRIPT.read_text("utf-8").replace(ralph.__version__, "10.0.0")
        newer = self.write("../newer/ralph.py", text)
        chat = Claude(self.root, self.through(SCRIPT))
        chat.start("Task")
        chat.deliver = self.through(newer)
        self.assert_goes_on(chat.stop(), 2)
        chat.deliver = self.through(SCRIPT, newer)
        self.assert_goes_on(chat.stop(), 3)
