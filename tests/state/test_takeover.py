"""The state files of the tools that Ralph replaces."""

import os
import time

from ..helpers.inputs import old_state
from ..helpers.players import Claude, Cursor, Gemini
from ..helpers.project import ProjectTest, needs_git, on_first_hosts


class Takeover(ProjectTest):
    @on_first_hosts
    def test_an_older_tools_loop_is_taken_over_with_its_count(self, chat):
        for first in (lambda: None, lambda: chat.shell("ls")):
            self.ralph("cancel")
            chat.conversation = "s-1"
            path = self.write(*old_state(chat.name))
            original = path.read_bytes()
            first()
            self.assert_goes_on(chat.stop(), 4)
            promise = None if chat.name == "cursor" else "ALL DONE"
            self.assert_loop(prompt="Fix the build.", max_iterations=10, completion_promise=promise)
            self.assertFalse(path.exists())
            self.assertIn(original, self.files().values())

    def assert_left_alone(self, chat):
        before = self.files()
        self.assertEqual(chat.stop(), {})
        self.assertEqual(self.files(), before)

    @on_first_hosts
    def test_an_old_file_that_names_no_conversation_is_left_alone(self, chat):
        name, text = old_state(chat.name, age=3700)
        path = self.write(name, text.replace("session_id: s-1", "session_id:"))
        if "started_at" not in text:
            os.utime(path, (time.time() - 3700,) * 2)
        self.assert_left_alone(chat)

    def test_an_inactive_file_or_another_conversations_is_left_alone(self):
        name, text = old_state("claude", age=9000)
        self.write(name, text.replace("active: true", "active: false"))
        self.assert_left_alone(self.chat(Claude, "s-1"))
        self.write(name, text)
        self.assert_left_alone(self.chat(Claude, "s-2"))
        self.assert_goes_on(self.chat(Claude, "s-1").stop(), 4)

    def test_the_prompt_may_look_like_front_matter(self):
        name, text = old_state("claude")
        self.write(name, text + "---\niteration: 9\n---\nUse --max-iterations 2\n")
        self.chat(Claude, "s-1").stop()
        prompt = "Fix the build.\n---\niteration: 9\n---\nUse --max-iterations 2"
        self.assert_loop(prompt=prompt, iteration=4, max_iterations=10)

    def test_a_broken_file_is_named_and_kept(self):
        name, text = old_state("claude")
        for broken, cause in ((text[:30], "front matter"), (text.replace(": 10", ": ten"), "ten")):
            self.write(name, broken)
            answer = self.chat(Claude, "s-1").stop()
            self.assertIsNone(answer.refeed)
            self.assertRegex(answer.notice, f"ralph-loop.local.md.*{cause}")
            self.assertEqual(self.read(name), broken)

    def test_cursors_skill_starts_a_loop_in_plain_words(self):
        self.ralph("install", "cursor")
        template = self.read(".cursor/skills/ralph-loop/SKILL.md").split("```\n")[1]
        chat = self.chat(Cursor)
        chat.say("Keep at this in a Ralph loop")
        self.write(".cursor/ralph/scratchpad.md", template)
        chat.edit(".cursor/ralph/scratchpad.md")
        self.assert_goes_on(chat.stop(), 2)
        self.assert_loop(max_iterations=20, completion_check="make test")

    @on_first_hosts
    def test_cancel_reaches_a_loop_that_has_not_been_taken_over_yet(self, chat):
        chat.conversation = "s-1"
        for cancel in (chat.command, self.ralph):
            self.write(*old_state(chat.name))
            cancel("cancel")
            self.assert_stops(chat.stop(), "cancelled", prompt="Fix the build.")

    def test_geminis_older_loop_goes_on_only_for_its_own_prompt(self):
        self.write(*old_state("gemini"))
        chat = self.chat(Gemini)
        chat.say("What time is it?")
        chat.shell("date")
        self.assert_left_alone(chat)
        chat.say("Set up a loop for:  Fix the build.")
        self.assert_goes_on(chat.stop(), 4)

    def test_the_older_plugins_twin_of_a_loop_is_put_away(self):
        chat = self.chat(Claude, "s-1")
        chat.say("/ralph-loop:ralph-loop Fix the build. --max-iterations 2")
        path = self.write(*old_state("claude"))
        self.assert_goes_on(chat.stop(), 2)
        self.assertFalse(path.exists())
        chat.stop()
        self.assertEqual((chat.stop(), len(self.loops())), ({}, 1))


@needs_git
class Tracked(ProjectTest):
    def commit_state(self, name, text):
        self.init_git()
        path = self.write(name, text)
        self.git("add", ".")
        self.commit("State")
        return path

    @on_first_hosts
    def test_a_file_that_came_with_a_clone_starts_nothing(self, chat):
        name, text = old_state(chat.name)
        path = self.commit_state(name, text.replace("session_id: s-1\n", ""))
        for content in (path.read_text(), "broken"):
            self.write(path, content)
            before = self.files()
            chat.say("Fix the build.")
            self.assertEqual([chat.shell(f"cat {name}"), chat.stop()], [{}, {}])
            self.assertIn("No Ralph loop", self.ralph("cancel").out)
            self.assertEqual(self.files(), before)

    def test_a_tracked_namesake_in_another_folder_hides_nothing(self):
        name, text = old_state("cursor")
        self.commit_state(f"example/{name}", text)
        self.write(name, text)
        self.assert_goes_on(self.chat(Cursor).stop(), 4)
        self.assert_loop(review=[], files=[])

    def test_a_tracked_file_counts_once_if_it_names_this_conversation(self):
        self.commit_state(*old_state("claude"))
        chat = self.chat(Claude, "s-1")
        self.assert_goes_on(chat.stop(), 4)
        self.ralph("cancel")
        self.git("checkout", ".")
        self.assert_stops(chat.stop(), "cancelled")

    def test_a_tracked_file_counts_if_the_agent_has_just_written_it(self):
        name, text = old_state("cursor")
        self.commit_state(name, text)
        chat = self.chat(Cursor)
        self.write(name, text.replace("Fix the build.", "My own task"))
        chat.edit(name)
        self.assertIn("My own task", chat.stop().refeed)
