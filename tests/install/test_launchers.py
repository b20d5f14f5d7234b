"""Every installed hook command, in each shell, with the Pythons that people have.

The project's path has a space and an apostrophe. PowerShell 7 is used if `pwsh` is on the PATH.
"""

import json
import shutil
import sys

from ..helpers import wiring
from ..helpers.players import PLAYERS, Claude, Codex, Gemini
from ..helpers.project import REPO, SCRIPT, STATE, ProjectTest, posix_only

PWSH = shutil.which("pwsh")
SHELLS = [["/bin/sh", "-c"]] + ([[PWSH, "-NoProfile", "-Command"]] if PWSH else [])
PYTHON = f'#!/bin/sh\nexec "{sys.executable}" "$@"\n'
STORE_STUB = (
    "#!/bin/sh\necho 'Python was not found; run without arguments to install' >&2\nexit 49\n"
)
MACHINES = {
    "only python3": {"python3": PYTHON},
    "only python": {"python": PYTHON},
    "a failing python3": {"python3": STORE_STUB, "python": PYTHON},
    "only py": {"py": PYTHON.replace("exec", "shift; exec")},
}
HARMLESS_CODES = {"claude": (0, 1), "gemini": (0,), "codex": (0, 1)}


@posix_only
class Launchers(ProjectTest):
    def run_hook(self, chat, settings, shell, programs):
        """Start a loop with a host's command for tool calls, which holds that for the others."""
        shutil.rmtree(self.root / "bin", ignore_errors=True)
        for name, text in programs.items():
            self.write(f"bin/{name}", text).chmod(0o755)
        events = [{"hook_event_name": name} for name in settings["hooks"]]
        tools = [{"tool_name": name} for name in ("Bash", "run_shell_command", "Shell")]
        payloads, windows = [event | tool for event in events for tool in tools], shell[0] == PWSH
        commands = {c for payload in payloads for c in wiring.commands(settings, payload, windows)}
        command = max(commands, key=len)
        self.assertEqual([other for other in commands if other not in command], [])
        for variable in (
            "CLAUDE_PLUGIN_ROOT",
            "extensionPath",
            "CURSOR_PLUGIN_ROOT",
            "PLUGIN_ROOT",
        ):
            command = command.replace("${" + variable + "}", str(self.root / "a plugin"))
        runs = []
        self.write(".ralph-loop/lock", "")  # so that the test before Python does not skip it

        def deliver(host, payload):
            env = {"PATH": str(self.root / "bin"), "POWERSHELL_TELEMETRY_OPTOUT": "1"}
            env.update(POWERSHELL_UPDATECHECK="Off", HOME=str(self.scratch))
            runs.append(wiring.run_command(command, self.root, payload, shell, **env))
            return {}

        type(chat)(self.root, deliver).start("Tâche 日本語")
        return runs[0]

    def wirings(self, chat, *install_args):
        """The settings of a project's copy and of the plugin, with the script in both places."""
        self.new_project()
        self.ralph("install", chat.name, *install_args)
        self.write("a plugin/ralph.py", SCRIPT.read_bytes())
        plugin = REPO / f"plugin/{chat.name}/hooks/hooks.json"
        return [
            json.loads(path.read_bytes())
            for path in (self.root / wiring.SETTINGS[chat.name], plugin)
        ]

    def assert_starts(self, chat, settings, machine):
        for shell in SHELLS:
            with self.subTest(host=chat.name, machine=machine, shell=shell[0]):
                shutil.rmtree(self.root / STATE, ignore_errors=True)
                done = self.run_hook(chat, settings, shell, MACHINES[machine])
                self.assertEqual(done.returncode, 0, done.stderr)
                self.assertIn("started", str(json.loads(done.stdout)))
                self.assertEqual([loop["prompt"] for loop in self.loops()], ["Tâche 日本語"])

    def test_the_hook_starts_with_whichever_python_there_is(self):
        for chat in map(self.chat, PLAYERS):
            for settings in self.wirings(chat):
                for machine in ["only python3"] if chat.name == "cursor" else MACHINES:
                    self.assert_starts(chat, settings, machine)

    def test_the_hook_starts_with_one_chosen_interpreter(self):
        for chat in map(self.chat, PLAYERS):
            settings = self.wirings(chat, "--python", "python")[0]
            for machine in ("only python", "a failing python3"):
                self.assert_starts(chat, settings, machine)

    def test_geminis_hook_starts_with_an_interpreter_whose_path_has_a_space(self):
        python = self.write("../my tools/python", PYTHON)
        python.chmod(0o755)
        chat = self.chat(Gemini)
        self.assert_starts(chat, self.wirings(chat, "--python", f'"{python}"')[0], "only py")

    def test_a_missing_python_or_script_decides_nothing(self):
        for chat in map(self.chat, (Claude, Gemini, Codex)):  # Cursor allows no guard.
            for args in ([], ["--python", "python3"]):
                settings = self.wirings(chat, *args)[0]
                (self.root / "ralph.py").unlink()
                for shell in SHELLS:
                    for programs in ({}, {"python3": PYTHON, "python": PYTHON}):
                        done = self.run_hook(chat, settings, shell, programs)
                        self.assertIn(done.returncode, HARMLESS_CODES[chat.name])
                        self.assertEqual(done.stdout, b"")
