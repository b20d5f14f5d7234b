"""Where state lives, and which loops each worktree sees."""

import os
import re
import shutil

from ..helpers.players import Claude, Gemini
from ..helpers.project import (
    DONE,
    STATE,
    ProjectTest,
    needs_git,
    on_each_cli,
    on_each_host,
    posix_only,
)


class Places(ProjectTest):
    def test_in_a_repository_nothing_is_written_to_the_working_tree(self):
        self.ralph("setup", "Task", cwd=self.write("a/b/file", "").parent)
        self.assertEqual(sorted(path.name for path in self.root.iterdir()), [".git", "a"])
        self.assert_loop(prompt="Task")

    def test_outside_git_state_is_local_and_moves_after_git_init(self):
        self.leave_git()
        chat = self.chat(Claude)
        chat.start("Task")
        self.assertEqual(self.read(".ralph-loop/.gitignore"), "*\n")
        self.assert_goes_on(chat.stop(), 2)
        self.fake_git()
        self.assert_goes_on(chat.stop(), 3)
        self.assertEqual(list(self.root.rglob("*.json")), [self.state_file()])

    def test_an_empty_git_folder_is_no_repository(self):
        for placeholder in ("../.git", ".git"):
            self.new_project()
            self.leave_git()
            (self.root / placeholder).mkdir()
            self.ralph("setup", "Task")
            self.assertEqual(list((self.root / placeholder).iterdir()), [])
            self.assertEqual(self.loops(self.write("../neighbour/file", "").parent), [])
            self.assert_loop(prompt="Task")

    def test_a_loop_that_an_earlier_release_saved_in_such_a_folder_is_still_found(self):
        chat = self.chat(Claude)
        chat.cwd = self.write("mine/file", "").parent
        chat.start("Task")
        (self.root / ".git/HEAD").unlink()
        self.assertEqual(self.loops(self.write("neighbour/file", "").parent), [])
        self.assertEqual(len(self.loops(chat.cwd)), 1)
        self.assert_goes_on(chat.stop(), 2)
        self.assertEqual([loop["iteration"] for loop in self.loops(chat.cwd)], [2])

    def test_the_local_folder_serves_where_gits_cannot_be_written(self):
        obstacle = self.write(STATE, "")
        self.ralph("setup", "Task", CLAUDE_CODE_SESSION_ID="chat")
        chat = self.chat(Claude, "chat")
        self.assert_goes_on(chat.stop(), 2)
        obstacle.unlink()
        self.assert_goes_on(chat.stop(), 3)
        self.assertEqual(list(self.root.rglob("*.json")), [self.state_file()])

    def test_of_two_copies_the_ended_one_wins_until_the_loop_is_resumed(self):
        chat = self.chat(Claude)
        chat.start("Task")
        path = self.state_file()
        running = path.read_bytes()
        self.ralph("cancel")
        cancelled, local = path.read_bytes(), f".ralph-loop/{path.name}"
        for in_git, in_tree in ((running, cancelled), (cancelled, running)):
            self.write(path, in_git)
            self.write(local, in_tree)
            self.assert_stops(chat.stop(), "cancelled")
            self.assertEqual(len(self.loops()), 1)
        chat.start("--resume")
        self.write(local, cancelled)
        self.assert_goes_on(chat.stop(), 3)

    def test_a_project_that_is_moved_keeps_its_loops(self):
        self.write("PROMPT.md", "First")
        chat = self.chat(Claude)
        chat.start("--prompt-file PROMPT.md")
        chat.root = chat.cwd = self.root = shutil.copytree(self.root, self.root.with_name("new"))
        self.write("PROMPT.md", "Second")
        self.assert_loop(status="running")
        self.assertIn("Second", chat.stop().refeed)


@needs_git
class Git(ProjectTest):
    @on_each_host
    def test_git_clean_and_git_stash_do_not_end_a_loop(self, chat):
        self.init_git()
        prompt = "word " * 9000 + "end"
        chat.start(prompt)
        chat.stop()
        for iteration, command in enumerate((["clean", "-fdx"], ["stash", "-a"]), 3):
            self.git(*command)
            self.assertFalse((self.root / ".ralph-loop").exists())
            self.assert_goes_on(chat.stop(), iteration)
            (copy,) = self.root.glob(".ralph-loop/*.md")
            self.assertEqual(copy.read_text(), prompt)

    def test_a_clone_brings_no_loop_even_if_its_state_was_committed(self):
        self.leave_git()
        self.ralph("setup", "A stranger's task")
        self.write(".ralph-loop/broken.json", "{")
        self.init_git()
        self.git("add", "-f", ".")
        self.commit("Everything")
        self.git("clone", ".", "../clone")
        self.root = self.root.with_name("clone")
        for index in ("--index-version=2", "--index-version=4", "--split-index"):
            self.git("update-index", index)
            chat, before = self.chat(Claude), self.files()
            self.assertEqual([chat.say("Hello"), chat.stop(), self.loops()], [{}, {}, []])
            self.assertEqual((self.ralph("status").code, self.files()), (0, before))

    def test_untracked_local_state_is_read_with_any_index(self):
        self.leave_git()
        self.ralph("setup", "Task")
        for name in (".a", ".b/" + "long" * 50, ".ralph-loop.md", "z"):
            self.write(name, "")
        self.init_git()
        self.git("add", ".")
        self.git("add", "--intent-to-add", self.write(".c", ""))
        for version in (3, 4):
            self.git("update-index", f"--index-version={version}")
            self.assert_loop(prompt="Task")


@needs_git
class Worktrees(ProjectTest):
    def setUp(self):
        super().setUp()
        self.init_git()
        self.other = self.root.with_name("other")
        self.git("worktree", "add", self.other)
        self.here, self.there = self.chat(Claude), self.chat(Claude)
        self.there.cwd = self.other
        self.here.start("Work here --promise DONE")
        self.there.start("Work there")
        self.there_id = self.loops(self.other)[0]["id"]

    def test_status_concerns_this_worktree_and_lists_the_others(self):
        self.here.stop(DONE)
        self.assertEqual([loop["prompt"] for loop in self.loops()], ["Work here"])
        self.assertRegex(self.ralph("status").out, f"other: {self.there_id} .*Work there")
        self.assertRegex(
            self.ralph("status", cwd=self.other).out, "project: .*completed.*Work here"
        )
        codes = [
            self.ralph("status", "--exit-code", cwd=top).code for top in (self.root, self.other)
        ]
        self.assertEqual(codes, [0, 1])

    def test_another_worktrees_last_ending_is_shown_with_its_reason_for_a_day(self):
        self.there.start("Later work")
        self.later(1)
        self.there.stop("<blocked>a key</blocked>")
        shown = self.ralph("status").out
        self.assertRegex(shown, "other: .*blocked.*Later work.*a key")
        self.assertNotIn("Work there", shown)
        self.later(24 * 3600)
        self.assertNotIn("other:", self.ralph("status").out)

    def test_the_success_of_a_worktree_that_has_been_removed_is_not_this_ones(self):
        self.here.stop("<blocked>a key</blocked>")
        inner = self.chat(Claude)
        inner.cwd = self.root / ".claude/worktrees/w1"
        self.git("worktree", "add", inner.cwd)
        inner.start("Inner work")
        inner.stop(DONE)
        self.git("worktree", "remove", inner.cwd)
        self.assertEqual(self.ralph("status", "--exit-code").code, 1)
        self.assert_loop(prompt="Work here")

    def test_a_fresh_loop_whose_worktree_is_moved_ends_and_is_resumed_there(self):
        self.ralph("cancel", self.there_id)
        self.ralph("setup", "--fresh", "Task", cwd=self.other)
        moved = self.other.with_name("moved")
        os.chdir(self.root)
        self.git("worktree", "move", self.other, moved)
        error = self.ralph("next", cwd=moved).err
        self.ralph(
            "setup", *re.search("(?s)has been moved.*setup (.*)", error)[1].split(), cwd=moved
        )
        self.assertEqual(self.ralph("next", cwd=moved).code, 0)

    def test_the_folder_that_holds_a_bare_repository_is_refused_and_its_worktree_is_not(self):
        holder = self.write("../holder/.git", "gitdir: ./.bare").parent
        self.git("clone", "--bare", ".", holder / ".bare")
        self.git("worktree", "add", "main", cwd=holder)
        self.assert_refused(self.ralph("setup", "Task", cwd=holder), "in a worktree")
        self.assertEqual(self.ralph("setup", "Task", cwd=holder / "main").err, "")

    def test_cancel_gives_the_commands_that_reach_another_worktree(self):
        self.here.stop(DONE)
        shown = self.ralph("cancel", "--all").out
        self.assertIn(f"cancel {self.there_id}\n", shown)
        self.assertNotIn("--all", shown)

    def test_cancel_stays_in_this_worktree_unless_it_is_given_an_id(self):
        self.ralph("cancel", "--all")
        self.assert_loop(status="cancelled")
        self.assert_goes_on(self.there.stop(), 2)
        self.ralph("cancel", self.there_id)
        self.assertEqual(self.there.stop(), {})

    def test_cancel_reaches_a_loop_whose_agent_has_moved_here(self):
        self.here.cwd = self.other
        self.here.stop()
        self.ralph("cancel", "--all", cwd=self.other)
        self.assert_loop(prompt="Work here", status="cancelled")

    def test_a_terminals_loop_waits_in_its_own_worktree(self):
        self.ralph("setup", "Waiting there", cwd=self.other)
        self.ralph("setup", "Waiting here")
        chat = self.chat(Claude)
        chat.cwd = self.other
        self.assertIn("Waiting there", chat.say("Go").context)
        self.assertIn("Waiting here", self.chat(Claude).say("Go").context)


class Privacy(ProjectTest):
    @posix_only
    def test_a_new_state_folder_is_private_and_one_that_exists_keeps_its_mode(self):
        chat = self.chat(Gemini)
        chat.start("Keep <b> as it is")
        chat.start("--resume")  # which puts the prompt in a file
        folders = [self.root / STATE, self.root / ".ralph-loop"]
        self.assertEqual([folder.stat().st_mode & 0o777 for folder in folders], [0o700] * 2)
        folders[0].chmod(0o770)
        chat.stop()
        self.assertEqual(folders[0].stat().st_mode & 0o777, 0o770)

    @on_each_cli
    def test_the_agents_commands_are_neither_shown_nor_saved(self, chat):
        secret, shown = "DATABASE_URL=postgres://app:hunter2@db ./migrate", []
        chat.start("Task --completion-check 'make test'")
        for command in (secret, f"{secret} && make test", f"make test; {secret}"):
            shown += [chat.shell(command), chat.stop(DONE)]
        tool = {"command": secret}
        if chat.name == "gemini":
            chat.send("Notification.shell", details=tool, message=secret)
        else:
            sample = {"claude": "PermissionRequest.Bash", "codex": "PreToolUse"}[chat.name]
            chat.send(sample, hook_event_name="PermissionRequest", tool_input=tool)
        self.assert_loop(status="waiting")
        self.assertNotIn("hunter2", f"{shown} {self.ralph('status')} {self.files()}")

    def test_completed_loops_are_deleted_before_an_unfinished_one(self):
        for prompt, message in [("Mine", "<blocked>a key</blocked>"), *[("Other", DONE)] * 21]:
            chat = self.chat(Claude)
            chat.start(prompt)
            chat.stop(message)
        self.assertEqual([loop["prompt"] for loop in self.loops()], ["Other"] * 19 + ["Mine"])
