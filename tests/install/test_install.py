"""`install`, and loops run through what it wrote."""

import json
import os
import re
import shutil
import subprocess
from unittest import mock

import ralph

from ..helpers import wiring
from ..helpers.players import Claude, Codex, samples
from ..helpers.project import DONE, SCRIPT, ProjectTest, on_each_host, posix_only

HOSTS = list(wiring.SETTINGS)
THEIRS = {"hooks": [{"type": "command", "command": "python my-ralph.py hook"}]}
SETTINGS = {"model": "é", "hooks": {"Stop": [THEIRS], "PreCompact": []}, "env": {"A": "1"}}


class Install(ProjectTest):
    def test_install_is_repeatable_and_remove_undoes_it(self):
        self.write(
            ".claude/settings.json", json.dumps(SETTINGS, indent=4, ensure_ascii=False) + "\n"
        )
        self.write(".claude/commands/mine.md", "Mine")
        self.write("ralph.py", SCRIPT.read_text("utf-8"))
        before = self.files()
        self.assertEqual(self.ralph("install", *HOSTS).code, 0)
        once, settings = self.files(), json.loads(self.read(".claude/settings.json"))
        self.assertEqual((settings["env"], settings["hooks"]["Stop"][0]), ({"A": "1"}, THEIRS))
        self.ralph("install", *HOSTS)
        self.assertEqual(self.files(), once)
        for _ in range(2):
            self.assertEqual(self.ralph("install", *HOSTS, "--remove").code, 0)
            self.assertEqual(self.files(), before)

    def test_install_says_to_commit_its_files_and_to_disable_an_older_plugin(self):
        self.assertNotIn("disable", self.ralph("install", "claude").out)
        plugins = {"ralph-wiggum@a": True, "ralph-loop@b": False, "ralph@ralph": True}
        self.write(self.scratch / ".claude/settings.json", {"enabledPlugins": plugins})
        out = self.ralph("install", "claude").out
        self.assertEqual(re.findall("plugin disable (.*)", out), ["ralph-wiggum@a"])
        self.assertRegex(out, "Commit .*\ngit add ralph.py .claude/settings.json ")

    def test_install_copies_the_script_and_writes_no_local_path(self):
        self.ralph("install", *HOSTS)
        self.assertEqual(self.read("ralph.py"), SCRIPT.read_text("utf-8"))
        for name, content in self.files().items():
            for path in (self.scratch.name, str(SCRIPT.parent / "ralph")):
                self.assertNotIn(path.encode(), content or b"", name)

    def test_install_updates_its_own_copy_but_no_other_ralph_py(self):
        self.write("ralph.py", "print('mine')")
        before = self.files()
        self.assert_refused(self.ralph("install", "claude"), "not Ralph")
        self.assertEqual(self.files(), before)
        self.write("ralph.py", SCRIPT.read_text("utf-8") + "# an earlier release\n")
        self.ralph("install", "claude")
        self.assertEqual(self.read("ralph.py"), SCRIPT.read_text("utf-8"))

    def test_settings_that_cannot_be_merged_are_untouched(self):
        for text in (
            '{\n// mine\n"a": 1}',
            '{"a": 1,}',
            "[]",
            '{"hooks": []}',
            '{"hooks": {"AfterAgent": 1}}',
        ):
            self.write(".gemini/settings.json", text)
            done = self.ralph("install", "gemini")
            self.assert_refused(done, "settings.json was left untouched")
            self.assertIn(
                "AfterAgent", json.loads(done.err.partition("Paste this in:")[2])["hooks"]
            )
            self.assertEqual(self.read(".gemini/settings.json"), text)
        self.assertIn(".gemini/commands/ralph/loop.toml", self.files())

    def test_a_command_file_of_the_users_is_kept(self):
        self.write(".claude/commands/ralph-loop.md", "Mine")
        self.assert_refused(self.ralph("install", "claude"), "ralph-loop.md")
        self.ralph("install", "claude", "--remove")
        self.assertEqual(self.read(".claude/commands/ralph-loop.md"), "Mine")

    def test_a_hook_wired_by_hand_is_replaced_not_doubled(self):
        by_hand = {"type": "command", "command": "python ralph.py stop-hook"}
        self.write(".claude/settings.json", {"hooks": {"Stop": [{"hooks": [by_hand]}]}})
        self.ralph("install", "claude")
        self.assertEqual(len(json.loads(self.read(".claude/settings.json"))["hooks"]["Stop"]), 1)

    def test_a_hook_that_does_more_than_run_ralph_is_refused_and_kept(self):
        for form in ("./backup.sh; {}", "{} && notify", "{} | tee log", "RALPH_LOG_FILE=log {}"):
            hook = {"type": "command", "command": form.format("python3 ralph.py stop-hook")}
            before = self.write(".claude/settings.json", {"hooks": {"Stop": [{"hooks": [hook]}]}})
            before = before.read_bytes()
            for args in ([], ["--remove"]):
                self.assert_refused(self.ralph("install", "claude", *args), "more than run Ralph")
                self.assertEqual(self.files()[".claude/settings.json"], before)

    def test_the_home_folder_is_refused(self):
        for host in HOSTS:
            self.assert_refused(self.ralph("install", host, cwd=self.scratch), "home", "plugin")
        self.assertEqual(list(self.scratch.glob("*.*")), [])

    def test_the_files_to_commit_are_exactly_its_own(self):
        self.write(".gemini/.env", "KEY=secret")
        before = self.files()
        named = self.ralph("install", *HOSTS).out.partition("git add ")[2].split()
        written = [name for name, data in self.files().items() if data and name not in before]
        self.assertEqual(sorted(named), sorted(written))

    def test_the_older_plugins_command_names_are_written_only_for_those_who_used_one(self):
        for settings, count in (({}, 4), ({"enabledPlugins": {"ralph-loop@a": False}}, 10)):
            self.write(".claude/settings.json", settings)
            self.ralph("install", "claude")
            self.assertEqual(len(list(self.root.glob(".claude/commands/**/*.md"))), count)

    def test_each_writer_has_its_own_draft_and_syncs_it_before_the_rename(self):
        path, steps = self.write("file", "old"), []

        def sync(descriptor):
            steps.append((os.fstat(descriptor).st_size, path.read_text()))
            if len(steps) == 1:
                ralph.write_file(path, "another writer's")

        with mock.patch("os.fsync", sync):
            ralph.write_file(path, "new")
        self.assertEqual((steps, path.read_text()), ([(3, "old"), (16, "old")], "new"))

    def test_python_picks_one_interpreter(self):
        self.ralph("install", *HOSTS)
        self.ralph("install", *HOSTS, "--python", "py -3")
        for host, name in wiring.SETTINGS.items():
            self.assertIn('"py -3 -IS ', self.read(name))
            self.assertNotRegex(self.read(name), "python3" if host == "codex" else r"\|\||python3")
        for unsafe in ("it's", '"open', "a (b)", "a; b"):  # a syntax error would loop Gemini
            self.assert_refused(self.ralph("install", "gemini", "--python", unsafe), "--python")

    @posix_only
    def test_linked_and_private_settings_stay_so(self):
        real = self.write("dotfiles/settings.json", "{}")
        real.chmod(0o600)
        (self.root / ".claude").mkdir()
        (self.root / ".claude/settings.json").symlink_to(real)
        self.ralph("install", "claude")
        self.assertIn("Stop", real.read_text())
        self.assertEqual(real.stat().st_mode & 0o777, 0o600)

    def test_codexs_windows_command_has_no_operator_that_powershell_5_lacks(self):
        for args in ([], ["--python", "py -3"]):
            self.ralph("install", "codex", *args)
            commands = re.findall('"commandWindows": (.*)', self.read(".codex/hooks.json"))
            self.assertEqual(
                {bool(re.search(r"\|\||&&", command)) for command in commands}, {False}
            )

    def test_on_windows_no_hosts_command_has_such_an_operator(self):
        for launcher, python in (("other.exe", "python -IS"), ("py.exe", "py -3 -IS")):
            os.environ["PATH"] = str(self.write(f"../bin/{launcher}", "").parent)
            with mock.patch("ralph.WINDOWS", True):
                self.ralph("install", "claude", "gemini", "cursor")
            for host in ("claude", "gemini", "cursor"):
                for command in re.findall('"command": "(.*)', self.read(wiring.SETTINGS[host])):
                    self.assertRegex(command, f"^{python} [^|&]*$")

    def test_cursors_file_follows_its_documented_rules(self):
        self.ralph("install", "cursor")
        settings = json.loads(self.read(".cursor/hooks.json"))
        self.assertEqual(settings["version"], 1)
        self.assertIsNone(settings["hooks"]["stop"][0]["loop_limit"])
        self.assertEqual(set(settings["hooks"]), {*samples("cursor-from-docs"), "sessionEnd"})
        self.assertNotRegex(self.read(".cursor/hooks.json"), r"\|\||//|;")


class NewHost(ralph.Host):
    name, settings_file = "new", ".new/hooks.json"

    def read(self, payload):
        if payload["hook_event_name"] == "asked":
            return self.read_command(payload["prompt"])
        return ralph.TurnEnd(message=payload["said"])

    def write(self, payload, reply):
        return {"again": reply.briefing} if reply.briefing else {}

    def hooks(self, script, python):
        entry = {"command": self.hook_command(script, python)}
        return {"asked": entry, "answered": entry}

    def command_files(self, script, python):
        return {".new/loop.md": ralph.front_matter("ralph-loop", "loop")}


class AnotherHost(ProjectTest):
    def test_a_new_host_is_one_class(self):
        def send(name, **fields):
            return self.hook({"hook_event_name": name, **fields}, "--host", "new")

        self.patch(mock.patch.dict(ralph.HOSTS, new=NewHost()))
        self.assertEqual(self.ralph("install", "new").code, 0)
        self.assertIn("hook --host new", self.read(".new/hooks.json"))
        self.assertEqual(send("answered", said="No."), {})
        send("asked", prompt="/ralph-loop Task --promise DONE")
        self.assertIn("Task", send("answered", said="No.")["again"])
        send("answered", said=DONE)
        self.assert_loop(host="new", status="completed", iteration=2)


class Installed(ProjectTest):
    @on_each_host
    def test_a_loop_runs_through_the_installed_hooks(self, chat):
        if os.name == "nt" and chat.name != "cursor":
            self.skipTest("its command needs sh or PowerShell, and Wine has only cmd")
        self.ralph("install", chat.name)
        self.write("json.py", "raise SystemExit('a project may have a json.py of its own')")
        chat.deliver = wiring.installed(self.root)
        chat.start("Fix `it` 日本語 --completion-check 'make test'")
        chat.edit("a.py")
        self.assertRegex(chat.stop(DONE).refeed, "(?s)Fix `it` 日本語.*a.py.*not accepted")
        chat.check("make test")
        self.assert_stops(chat.stop(DONE), "completed", iteration=2)

    @posix_only
    @on_each_host
    def test_the_projects_own_copy_is_wired_and_upgraded_where_it_lies(self, chat):
        script = self.write("my tools/ralph.py", SCRIPT.read_text("utf-8") + "# an earlier one\n")
        with mock.patch("ralph.SCRIPT", script):
            self.ralph("install", chat.name)
        self.ralph("install", chat.name)
        self.assertEqual(list(self.root.rglob("ralph.py")), [script])
        self.assertEqual(script.read_text("utf-8"), SCRIPT.read_text("utf-8"))
        chat.deliver = wiring.installed(self.root)
        chat.start("Task")
        self.assert_loop(status="running")

    def test_a_copy_in_a_nested_repository_or_an_ignored_folder_is_not_the_projects_own(self):
        for other in ("clone/.git/HEAD", ".gitignore"):
            self.new_project()
            self.write(other, "clone/")
            with mock.patch("ralph.SCRIPT", self.write("clone/ralph.py", SCRIPT.read_bytes())):
                self.ralph("install", "claude")
            self.assertTrue((self.root / "ralph.py").exists())

    def test_a_path_that_a_shell_would_read_is_refused(self):
        with mock.patch("ralph.SCRIPT", self.write("$(id)/ralph.py", SCRIPT.read_bytes())):
            self.assert_refused(self.ralph("install", "claude"), "plainer path")

    @on_each_host
    def test_installed_twice_a_turn_counts_once(self, chat):
        scripts = [SCRIPT, shutil.copy(SCRIPT, self.root)]

        def both(host, payload):
            running = [
                self.spawn("hook", "--host", host, stdin=payload, script=script)
                for script in scripts
            ]
            outputs = [self.output(process) for process in running]
            self.assertLessEqual(sum("Ralph" in str(output) for output in outputs), 1)
            return {**outputs[0], **outputs[1]}

        chat.deliver = both
        chat.start("Task --completion-check test")
        self.assert_goes_on(chat.stop(), 2)
        chat.say("continue")
        chat.check("test")
        self.assert_stops(chat.stop(DONE), "completed", iteration=3)
        self.assertEqual(len(self.loops()), 1)

    def test_a_copy_takes_over_once_the_owner_is_gone(self):
        chat, copy = self.chat(Claude), shutil.copy(SCRIPT, self.root)
        start = chat.payload("UserPromptSubmit.queued", prompt="/ralph-loop Task")
        self.output(self.spawn("hook", stdin=start, script=copy))
        self.assertEqual(chat.stop(), {})
        os.remove(copy)
        self.assert_goes_on(chat.stop(), 2)


class ForCodex(ProjectTest):
    def test_install_says_that_the_hooks_must_be_approved(self):
        self.assertRegex(self.ralph("install", "codex").out, r"(?s)\$ralph-loop.*approve")

    @posix_only
    def test_the_hook_finds_the_script_from_a_subfolder(self):
        self.ralph("install", "codex")
        chat = self.chat(Codex)
        chat.cwd = self.write("a/b/ralph.py", "raise SystemExit('another file')").parent
        payload = chat.payload("UserPromptSubmit")
        (command,) = wiring.commands(json.loads(self.read(".codex/hooks.json")), payload)
        data = json.dumps(payload).encode()
        done = subprocess.run(command, shell=True, cwd=chat.cwd, input=data, capture_output=True)
        self.assertIn(b"started", done.stdout)
        self.assert_loop(host="codex", max_iterations=3)
