"""Files as people really save them, and the streams and paths of Windows."""

import json
import threading

from ..helpers.inputs import SAVED_FORMS, old_state
from ..helpers.players import Claude, Cursor
from ..helpers.project import SCRIPT, ProjectTest, on_first_hosts, windows_only

TEXT = "Répare 日本語 🙂"
REFUSED = {"cp1252": lambda text: text.encode("cp1252", "replace")}


class SavedFiles(ProjectTest):
    def each_form(self, name, text, forms):
        for form, save in forms.items():
            self.new_project()
            self.write(name, save(text))
            yield form

    def test_a_prompt_file_is_read_as_people_save_it(self):
        text = f"{TEXT}\n\n  two\n--max-iterations 3\n"
        for form in self.each_form("P.md", text, SAVED_FORMS):
            self.assertEqual(self.ralph("setup", "--prompt-file", "P.md").err, "", form)
            self.assert_loop(prompt=f"{TEXT}\n\n  two", max_iterations=3)
        for _ in self.each_form("P.md", text, REFUSED):
            self.assert_refused(self.ralph("setup", "--prompt-file", "P.md"), "P.md", "UTF-8")

    def test_a_settings_file_is_read_as_people_save_it(self):
        name, text = ".claude/settings.json", f'{{\n\t"model": "{TEXT}"\n}}\n'
        for form in self.each_form(name, text, SAVED_FORMS):
            self.assertEqual(self.ralph("install", "claude").err, "", form)
            self.assertEqual(json.loads(self.read(name))["model"], TEXT)
        for form in self.each_form(name, text, REFUSED):
            self.assert_refused(self.ralph("install", "claude"), "untouched", "UTF-8")
            self.assertEqual(self.files()[name], REFUSED[form](text))

    @on_first_hosts
    def test_an_older_state_file_is_read_as_people_save_it(self, chat):
        name, text = old_state(chat.name)
        for _ in self.each_form(name, text.replace("Fix the build.", TEXT), SAVED_FORMS):
            self.assert_goes_on(self.chat(type(chat), "s-1").stop(), 4)
            self.assert_loop(prompt=TEXT, max_iterations=10)

    def test_an_older_state_files_quoting_is_read_and_a_bad_encoding_is_named(self):
        name, text = old_state("claude")
        for _ in self.each_form(name, text + TEXT, REFUSED):
            self.assertIn("UTF-8", self.chat(Claude, "s-1").stop().notice)
        for written, meant in (
            ("ALL DONE", "ALL DONE"),
            ("'it''s done'  # so far", "it's done"),
            ('"say \\"hi\\""', 'say "hi"'),
            ('"a\\d "b" #1"', 'a\\d "b" #1'),
            ("null", None),
        ):
            self.new_project()
            self.write(name, text.replace('"ALL DONE"', written).replace(": 10", ':  "10" '))
            self.chat(Claude, "s-1").stop()
            self.assert_loop(completion_promise=meant, max_iterations=10)


class Streams(ProjectTest):
    def test_text_survives_boms_and_a_console_that_lacks_its_characters(self):
        chat = self.chat(Cursor)
        payload = chat.payload("beforeSubmitPrompt", prompt=f"/ralph-loop {TEXT}")
        data = ("\ufeff\ufeff" + json.dumps(payload, ensure_ascii=False) + "\r\n").encode()
        self.output(self.spawn("hook", "--host", "cursor", stdin=data, PYTHONIOENCODING="cp1252"))
        self.assert_loop(prompt=TEXT)
        for encoding, shown in (("cp1252", b"R\xe9pare \\u65e5"), ("ascii", b"R\\xe9pare")):
            self.assertIn(shown, self.spawn("status", PYTHONIOENCODING=encoding).communicate()[0])

    def test_a_crlf_checkout_installs_the_same_files(self):
        self.ralph("install", "claude", "gemini", "cursor")
        expected = self.files()
        self.new_project()
        script = self.write("../crlf.py", SCRIPT.read_text("utf-8").replace("\n", "\r\n"))
        self.spawn("install", "claude", "gemini", "cursor", script=script).communicate()
        self.assertEqual(self.files(), expected)
        self.write(
            ".claude/commands/ralph-loop.md",
            self.read(".claude/commands/ralph-loop.md").replace("\n", "\r\n"),
        )
        self.assertEqual(self.ralph("install", "claude").code, 0)


@windows_only
class Windows(ProjectTest):
    def test_status_prints_in_the_default_windows_encoding(self):
        self.spawn("setup", TEXT).communicate()
        self.assertIn(b"R\xe9pare \\u65e5", self.spawn("status").communicate()[0])

    def test_cursors_and_git_bashs_paths_are_understood(self):
        chat, (drive, _, rest) = self.chat(Cursor), self.root.as_posix().partition(":")
        chat.root = f"/{drive.lower()}:{rest}"
        chat.deliver = lambda host, data: json.loads(
            self.ralph(
                "hook", "--host", host, stdin=json.dumps(data).encode(), cwd=self.scratch
            ).out
        )
        chat.start("Task --completion-check test")
        chat.edit("src/a.py")
        chat.check(f'cd "/{drive.lower()}{rest}" && test')
        self.assert_stops(chat.stop("<promise>DONE</promise>"), "completed", files=["src/a.py"])

    def test_a_save_waits_for_a_process_that_has_the_file_open(self):
        chat = self.chat(Claude)
        chat.start("Task")
        with self.state_file().open("rb") as reader:
            with self.assertRaises(PermissionError):
                self.write("other", "").replace(reader.name)
            threading.Timer(0.3, reader.close).start()
            self.assert_goes_on(chat.stop(), 2)
