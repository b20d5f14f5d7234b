"""Changing a loop while it runs."""

import re
import shutil

import ralph

from ..helpers import wiring
from ..helpers.players import Claude
from ..helpers.project import DONE, SCRIPT, ProjectTest, on_each_host, posix_only


class Steering(ProjectTest):
    @on_each_host
    def test_a_terminal_raises_the_cap_and_adds_an_instruction_in_place(self, chat):
        chat.start("Task --max-iterations 1")
        done = self.ralph("setup", "--resume", "Keep the API", "--max-iterations", "3")
        self.assertIn("was changed", done.out)
        self.assert_loop(status="running", iteration=1, host=chat.name)
        self.assertRegex(chat.stop().refeed, "(?s)iteration 2 of 3.*Task.*Keep the API")

    def test_an_instruction_is_not_lost_to_a_promise_that_was_made_without_it(self):
        chat = self.chat(Claude)
        chat.start("Task --promise DONE")
        self.ralph("setup", "--resume", "Also write the docs")
        self.assertRegex(chat.stop(DONE).refeed, "(?s)write the docs.*changed the task")
        self.assert_stops(chat.stop(DONE), "completed")

    def test_a_pass_of_the_old_check_is_no_pass_of_a_new_one(self):
        chat = self.chat(Claude)
        chat.start("Task --completion-check true")
        chat.check("true")
        self.ralph("setup", "--resume", "--completion-check", "make test")
        self.assert_turned_back(chat, "not run")

    def test_an_id_is_needed_unless_there_is_just_one_loop_to_mean(self):
        for prompt in "ab":
            self.chat(Claude).start(prompt)
        second, first = (loop["id"] for loop in self.loops())
        self.assert_refused(self.ralph("setup", "--resume", "More"), first, second)
        self.assert_refused(self.ralph("setup", "--resume", "0123abcd"), "no loop 0123abcd")
        self.assert_refused(self.ralph("setup", "--resume", first), "Say what to change")
        self.ralph("cancel", second)
        self.ralph("setup", "--resume", first, "--max-iterations", "7")
        self.assert_loop(id=first, prompt="a", max_iterations=7)
        self.assertIn(f"{second} resumed", self.ralph("setup", "--resume", second).out)

    def test_a_live_loop_is_meant_unless_an_unfinished_one_has_ended_since_it_began(self):
        def block(chat):
            chat.stop("<blocked>a key</blocked>")

        for before, after, meant in (
            (block, None, "Today"),
            (None, lambda chat: chat.stop(DONE), "Today"),
            (None, lambda chat: chat.command("cancel"), None),
            (None, lambda chat: chat.escape(), None),
        ):
            self.new_project()
            old = self.chat(Claude)
            for step in (
                lambda _: old.start("Yesterday"),
                before,
                lambda _: self.chat(Claude).start("Today"),
                after,
            ):
                self.later(60)
                if step:
                    step(old)
            done = self.ralph("setup", "--resume", "Keep the API")
            steered = [loop["prompt"][:5] for loop in self.loops() if "API" in loop["prompt"]]
            self.assertEqual(steered, [meant] if meant else [])
            if not meant:
                self.assert_refused(done, *(f"--resume {loop['id']}" for loop in self.loops()))

    @on_each_host
    def test_the_agents_own_shell_cannot_change_the_terms(self, chat):
        chat.start("Task --completion-check 'make test'")
        shell = {ralph.HOSTS[chat.name].shell_variable: chat.conversation}
        id, weaker = self.loops()[0]["id"], ["--completion-check", "true"]
        attempts = [["--resume"], ["--resume", id], ["resume"], ["--resume", "--fresh"]]
        for words in attempts + ([] if chat.name == "gemini" else [["Task"]]):
            self.assert_refused(self.ralph("setup", *words, *weaker, **shell), "its own agent")
        chat.check("true")
        self.assert_turned_back(chat, "not run")

    @posix_only
    def test_the_commands_in_the_notice_and_in_status_work_for_a_plugins_copy(self):
        script = self.write("../a plugin's $folder/ralph.py", "")
        shutil.copy(SCRIPT, script)
        chat = Claude(
            self.root, lambda _, data: self.output(self.spawn("hook", stdin=data, script=script))
        )

        def follow(pattern, text):
            return wiring.run_command(re.search(pattern, text)[1], self.root, None).stdout.decode()

        notice = chat.start("Task").notice
        status = follow("Watch: (.*)", notice.replace(" watch ", " status "))
        follow("to steer it: (.*)", status)
        self.assertIn("from the user: TEXT", chat.stop().refeed)
        follow("to stop it: (.*)", status)
        self.assertIn("cancelled", follow("Watch: (.*)", notice))
