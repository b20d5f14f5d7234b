"""A look: which files it lists, and which of them it takes as changed."""

import os
import random
import time
from unittest import mock

import ralph

from ..helpers.inputs import SAVED_FORMS
from ..helpers.players import Claude
from ..helpers.project import ProjectTest, needs_git, posix_only

TREES = int(os.environ.get("TREES", "40"))
NAMES = ["a", "b", "ab", "a.o", "b.log", "A.O", ".x", "a b", "c ", "#a", "!b", "[a]", "é", "a1"]
PARTS = [
    *NAMES, "*", "*", "**", "*.o", "a*", "*b*", "?.o", "a?", "[ab]", "[!a]*", "[a-c].*", "[^b].o",
    "a[[:digit:]]", "[]a]", "[z-a]x", r"\#a", r"\!b", r"c\ ", r"\[a]", "b  ",
]  # fmt: skip


class LookTest(ProjectTest):
    def look(self, earlier=None, folder=None):
        store = ralph.Store(ralph.Caller(home=self.root, cwd=self.root), self.root)
        seen = ralph.Look(self.root, earlier or ralph.Listing(), store.worktrees)
        seen.walk(folder or self.root)
        return seen

    def listed(self, folder=None):
        return sorted(self.look(folder=folder).listing.files)

    def write_all(self, *names):
        for name in names:
            self.write(name, name)


@needs_git
class AgainstGit(LookTest):
    def random_patterns(self, chance):
        lines = []
        for _ in range(chance.randint(1, 6)):
            pattern = "/".join(chance.choices(PARTS, k=chance.choice([1, 1, 1, 2, 2, 3])))
            before = chance.choice(["", "", "", "!", "!", "/", "!/", "# "])
            lines.append(before + pattern + chance.choice(["", "", "/"]))
        return chance.choice(["\n", "\r\n"]).join(lines) + "\n"

    def random_tree(self, chance, folder, depth):
        for name in chance.sample(NAMES, 6):
            if depth and chance.random() < 0.4:
                self.random_tree(chance, folder / name, depth - 1)
            else:
                self.write(folder / name, "")
        if chance.random() < 0.5:
            self.write(folder / ".gitignore", self.random_patterns(chance))

    def random_global_file(self, chance):
        """Write the default file, and perhaps name another in one of the places that git reads."""
        for name in (".gitconfig", ".config/git/config", "included"):
            self.write(self.scratch / name, "")
        for name in (".config/git/ignore", "my ignore"):
            self.write(self.scratch / name, self.random_patterns(chance))
        setting = '[user]\nexcludesfile = no\n[Core]\n\texcludesFile = "~/my ignore" ; mine\n'
        place = chance.choice([None, ".gitconfig", ".config/git/config", "included", "own"])
        if place == "own":
            self.git("config", "core.excludesFile", self.scratch / "my ignore")
        elif place:
            self.write(self.scratch / ".gitconfig", "[include]\n  path = included\n")
            self.write(self.scratch / place, setting)

    def ls_files(self, *options):
        return sorted(self.git("ls-files", "-z", *options).split("\0")[:-1])

    @posix_only
    def test_random_trees_and_patterns_are_listed_as_git_lists_them(self):
        ignored = 0
        for seed in range(TREES):
            chance = random.Random(seed)
            self.new_project()
            self.git("init", "-b", "main")
            self.random_tree(chance, self.root, 3)
            self.write(".git/info/exclude", self.random_patterns(chance))
            self.random_global_file(chance)
            everything = self.ls_files("-o")
            self.git("update-index", "--add", "--", *chance.sample(everything, 4))
            self.git("update-index", f"--index-version={chance.choice([2, 4])}")
            expected = self.ls_files("-co", "--exclude-standard")
            self.assertEqual(self.listed(), expected, f"seed {seed}")
            ignored += len(everything) - len(expected)
        self.assertGreater(ignored, 5 * TREES, "the patterns are too tame")

    def test_each_kind_of_index_is_read(self):
        names = sorted(["a", "b/" + "long" * 50, "b/" + "long" * 49 + "x", "c/é", "d"])
        for object_format in ("sha1", "sha256"):
            for form in ("--index-version=2", "--index-version=4", "--split-index"):
                self.new_project()
                self.leave_git()
                self.git("init", f"--object-format={object_format}")
                self.git("remote", "add", "origin", "https://example.invalid/sha256")
                self.write_all(*names)
                self.git("add", *names[1:])
                self.git("add", "--intent-to-add", names[0])
                self.git("update-index", form)
                self.write("d", "changed")
                self.git("add", "d")
                self.assertEqual(sorted(ralph.read_index(self.root)), names, form)

    def test_submodules_and_nested_repositories_count_and_other_worktrees_do_not(self):
        self.init_git()
        self.write(".gitignore", "ignored/\nvendor/\n*.o\n")
        for name in ("nested", "ignored", "vendor/module", "vendor/other", "vendor/too/deep"):
            self.write(f"{name}/.gitignore", "*.log\n")
            self.write_all(f"{name}/a.o", f"{name}/a.log")
            self.git("init", cwd=self.root / name)
            self.commit("First", cwd=self.root / name)
        self.git("add", "-f", "vendor/module")
        self.git("worktree", "add", "inner")
        self.write("inner/a.py", "")
        inside = ["ignored/.gitignore", "ignored/a.o", "nested/.gitignore", "nested/a.o"]
        inside += [
            f"vendor/{n}/{file}" for n in ("module", "other") for file in (".gitignore", "a.o")
        ]
        self.assertEqual(self.listed(), [".gitignore", *inside])

    def test_caches_count_only_if_they_are_tracked(self):
        self.init_git()
        self.write_all("a/__pycache__/a.pyc", "node_modules/a.js", "node_modules/b.js", ".DS_Store")
        self.write_all(".jj/repo/op", ".hg/dirstate", "a/.svn/wc.db")
        self.git("add", "node_modules/b.js")
        self.assertEqual(self.listed(), ["node_modules/b.js"])


class WhichFiles(LookTest):
    def test_an_ignored_folder_is_not_entered(self):
        self.write_all("build/deep/a.o", "src/a.c")
        self.write(".gitignore", "build\n")
        with mock.patch("os.scandir", wraps=os.scandir) as scandir:
            self.assertEqual(self.listed(), [".gitignore", "src/a.c"])
        self.assertNotIn("deep", str(scandir.call_args_list))

    def test_an_ignore_file_is_read_as_people_save_it(self):
        self.write_all("a.log", "b.py", "c.o")
        for form, save in SAVED_FORMS.items():
            self.write(".gitignore", save("*.log\n# é\n*.o\n"))
            self.assertEqual(self.listed(), [".gitignore", "b.py"], form)

    def test_a_folder_that_is_ignored_or_outside_git_has_only_its_own_rules(self):
        self.write_all("a.py", "scratch/try/a.o", "scratch/try/a.log")
        self.write(".gitignore", "scratch\n*.o\n")
        self.write("scratch/try/.gitignore", "*.log\n")
        folder = self.root / "scratch/try"
        self.assertEqual(self.listed(folder), ["scratch/try/.gitignore", "scratch/try/a.o"])
        self.leave_git()
        self.root = folder
        self.assertEqual(self.listed(), [".gitignore", "a.o"])

    @posix_only
    def test_a_link_counts_as_itself_and_a_pipe_is_never_opened(self):
        self.write_all("../outside/a", "file")
        (self.root / "link").symlink_to("../outside")
        (self.root / "loop").symlink_to(".")
        os.mkfifo(self.root / "pipe")
        earlier = self.look().listing
        self.assertEqual(sorted(earlier.files), ["file", "link", "loop"])
        self.write("../outside/a", "changed")
        self.assertEqual(self.look(earlier).compare(), [])
        (self.root / "link").unlink()
        (self.root / "link").symlink_to("nowhere")
        self.assertEqual(self.look(earlier).compare(), ["link"])


class WhatChanged(LookTest):
    def look_later(self, earlier=None):
        """Look when the files' times are old enough to rely on."""
        with mock.patch("time.time_ns", return_value=time.time_ns() + 3 * 10**9):
            return self.look(earlier)

    def test_other_content_is_a_change_and_other_times_are_not(self):
        self.write_all("same", "touched", "edited", "deleted", "zeros")
        earlier = self.look().listing
        self.write_all("same", "added")
        os.utime(self.root / "touched", (time.time() + 86400,) * 2)
        self.write("edited", "EDITED")
        self.write("zeros", "\0zeros")
        (self.root / "deleted").unlink()
        self.assertEqual(self.look(earlier).compare(), ["added", "deleted", "edited", "zeros"])

    @posix_only
    def test_the_executable_bit_and_a_change_whose_time_was_put_back_count(self):
        self.write_all("script", "sly")
        earlier, times = self.look_later().listing, (self.root / "sly").stat()
        time.sleep(0.02)  # The file system's clock moves in ticks.
        (self.root / "script").chmod(0o755)
        os.utime(self.write("sly", "SLY"), ns=(times.st_atime_ns, times.st_mtime_ns))
        self.assertEqual(self.look(earlier).compare(), ["script", "sly"])

    def test_a_file_is_read_again_only_if_its_stamp_differs_or_was_too_recent(self):
        self.write_all("a", "b")
        recent, settled = self.look().listing, self.look_later().listing
        self.write("b", "longer")
        for earlier, reads in ((recent, 2), (settled, 1)):
            with mock.patch("ralph.fingerprint", wraps=ralph.fingerprint) as read:
                self.assertEqual(self.look(earlier).compare(), ["b"])
            self.assertEqual(read.call_count, reads)

    def test_a_file_that_was_not_read_is_known_by_its_stamp(self):
        for limit in ("READ_SECONDS", "MAX_READ_BYTES"):
            self.write_all("a", "b")
            with mock.patch(f"ralph.{limit}", 0), mock.patch("ralph.fingerprint") as read:
                earlier = self.look().listing
            read.assert_not_called()
            os.utime(self.root / "b", (1, 1))
            self.assertEqual(self.look(earlier).compare(), ["b"])


class When(LookTest):
    def test_only_the_start_the_first_failure_a_pass_and_an_ending_look_and_with_no_lock(self):
        locks, looks, chat = [], [], self.chat(Claude)
        self.patch(mock.patch("ralph.start_guard"))  # which would find no test to guard
        self.patch(mock.patch("ralph.Lock.__enter__", lambda _: locks.append(1)))
        self.patch(mock.patch("ralph.Lock.__exit__", lambda *_: locks.clear()))
        self.patch(mock.patch("ralph.Look.walk", lambda *_: looks.append(len(locks))))
        for step, expected in (
            (lambda: chat.start("Task --completion-check test"), [0]),
            (lambda: [chat.edit("a.py"), chat.shell("ls")], []),
            (lambda: [chat.check("test", 1), chat.check("test", 1)], [0]),
            (lambda: self.ralph("status"), []),
            (lambda: chat.check("test"), [0]),
            (chat.stop, [0]),
            (chat.escape, [0]),
            (lambda: chat.say("continue"), [0]),
            (lambda: self.ralph("cancel"), [0]),
            (lambda: [chat.say("Hello"), chat.shell("ls"), chat.stop()], []),
        ):
            looks.clear()
            step()
            self.assertEqual(looks, expected)

    def test_an_ending_is_saved_before_the_look_that_follows_it(self):
        chat = self.chat(Claude)
        for end, status in (
            (chat.escape, "interrupted"),
            (lambda: self.ralph("cancel"), "cancelled"),
        ):
            chat.start("Task")
            with mock.patch("ralph.Look.walk", side_effect=SystemExit):
                self.assertRaises(SystemExit, end)
            self.assert_loop(status=status)

    def test_a_deleted_loop_takes_its_listing_with_it(self):
        self.patch(mock.patch("ralph.KEPT_LOOPS", 1))
        self.write("tests/a", "")
        for _ in range(3):
            chat = self.chat(Claude)
            chat.start("Task --max-iterations 1 --protect tests")
            chat.stop()
        id = self.loops()[0]["id"]
        self.assertEqual({path.stem for path in self.state_file().parent.glob("?*.*")}, {id})
