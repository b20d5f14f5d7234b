"""What the user types, in a host or a shell, becomes a prompt and limits."""

import os
import shlex
import subprocess
import sys

from ..helpers.players import Claude, Cursor, Gemini
from ..helpers.project import SCRIPT, ProjectTest, cases, on_each_host, posix_only

ACCEPTED = [
    ("Fix the --check option", dict(prompt="Fix the --check option")),
    ("Make ruff format --check pass", dict(completion_check=None)),
    ("Keep cargo fmt --check green while you port the parser", dict(completion_check=None)),
    ("--check is broken", dict(prompt="--check is broken")),
    ("Run\n~~~\nx --max-iterations 9\n~~~", dict(max_iterations=50)),
    ('"Do\n    this" --max-iterations 9', dict(prompt="Do\n    this", max_iterations=9)),
    ("Do\n    - this --max-iterations 9", dict(max_iterations=9)),
    ("Do it \\\n    --promise OK \\\n    --max-iterations 9", dict(max_iterations=9)),
    ("--unlimited Fix it", dict(prompt="Fix it", max_iterations=0)),
    ("Fix it --unlimited\nand test it", dict(prompt="Fix it\nand test it", max_iterations=0)),
    ("a --max-tokens\u00a05k", dict(prompt="a", max_tokens=5000)),
    ("Use git add --all, vitest --run and --project x", dict(max_iterations=50)),
    ("--max-iterations 5 Add a --verbose flag", dict(prompt="Add a --verbose flag")),
    ("Document `--tasks` and `--protcet`", dict(prompt="Document `--tasks` and `--protcet`")),
    ("a\n\n--max-iterations 4\n  b", dict(prompt="a\n\n  b", max_iterations=4)),
    ("a\n--max-iterations 4 b", dict(prompt="a\nb", max_iterations=4)),
    ("a\r\nb --max-iterations\t4\r\n", dict(prompt="a\nb", max_iterations=4)),
    ("a \u2013max-iterations=4", dict(prompt="a", max_iterations=4)),
    ("a --max-iterations '4' --max-iterations 4", dict(prompt="a", max_iterations=4)),
    ("'Fix the user's bug' --promise 'it's ok'", dict(prompt="Fix the user's bug")),
    ("\u201cSay --max-iterations 9\u201d", dict(prompt="Say --max-iterations 9")),
    ("--promise OK \"Say --max-iterations 9\"", dict(prompt="Say --max-iterations 9")),
    ("'Tis broken --max-iterations 3 --promise 'OK'", dict(prompt="'Tis broken", max_iterations=3)),
    ('"Save"/"Cancel"', dict(prompt='"Save"/"Cancel"')),
    ("Run\n```\nx --max-iterations 9\n```", dict(max_iterations=50)),
    ("A stray ` here --max-iterations 3\nand ` there", dict(max_iterations=3)),
    ("Use --profile --result --output-file --stack -p --", dict(max_iterations=50)),
    ("--help is broken", dict(prompt="--help is broken")),
    ("--promise OK", dict(prompt="Work until this promise is true: OK")),
    ("a --completion-check 'make test'", dict(completion_promise="DONE")),
    ("a --completion-check `make test` --completion-regex b", dict(completion_promise=None)),
    ("a --max-duration 1h30m --stall-limit 0", dict(max_duration=5400, stall_limit=0)),
    ("a \\\r\n --max-iterations \\\n 4 \\\n --unlimited", dict(prompt="a", max_iterations=4)),
    ("a --promise OK \\\n  --max-iterations 4 \\", dict(prompt="a", completion_promise="OK")),
    ("--unlimited \\\n  a", dict(prompt="a", max_iterations=0)),
    ("'Fix Ann'\\''s --unlimited'", dict(prompt="Fix Ann's --unlimited", max_iterations=50)),
    ("a --completion-check 'pytest -k \"not x\"'", dict(completion_check='pytest -k "not x"')),
    ('"Use --budget 5"', dict(prompt="Use --budget 5")),
    ("Make --budget 5 work in the CLI", dict(prompt="Make --budget 5 work in the CLI")),
    ("Add --costume red", dict(prompt="Add --costume red")),
    ("cancel the old subscriptions", dict(prompt="cancel the old subscriptions")),
    ("a --max-tokens 500k --unlimited\nb", dict(prompt="a\nb", max_tokens=500_000)),
    ("--max-tokens=1.5M a", dict(prompt="a", max_tokens=1_500_000)),
    ("a \\\n --max-tokens 20,000 \\\n --unlimited", dict(prompt="a", max_tokens=20_000)),
    (r"a --completion-regex 'dir\\'", dict(completion_regex=r"dir\\")),
    (r'a --completion-regex "dir\\"', dict(completion_regex=r"dir\\")),
    (r"a --completion-check 'dir C:\'", dict(completion_check="dir C:\\")),
    (r"a --promise 'the users'\'' fix'", dict(completion_promise="the users' fix")),
    ("a --max-iterations 7\\\n  --promise OK", dict(max_iterations=7, completion_promise="OK")),
    ("a --max-iterations 1\\\n2", dict(prompt="a", max_iterations=12)),
    ("'a b'\\\n --promise 'O K'\\\n --unlimited\\\n --max-tokens 5k\\\n --stall-limit 2", dict(
        prompt="a b", completion_promise="O K", max_iterations=0, max_tokens=5000, stall_limit=2)),
    ("a --max-duration 1.5H", dict(max_duration=5400, stall_limit=5)),
]  # fmt: skip
REFUSED = [
    ("Run:\n\n    python train.py --max-iterations 500\n\nand report", "indented"),
    ("Run:\n\tpython train.py \\\n\t  --max-iterations 500", "indented"),
    ("a --max-iter 5", "--max-iterations"),
    ("a --max iterations 5", "--max-iterations"),
    ("a -max-iterations 5", "--max-iterations"),
    ("a --maxIterations=5", "--max-iterations"),
    ("a --max-iteratoins 5", "--max-iterations"),
    ("a --max-iterations:100", "--max-iterations"),
    ("a --max-iterations 2.5", "--max-iterations"),
    ("a --max-iterations \u0665", "--max-iterations"),
    ("a --max-iterations 3 --max-iterations 4", "two values"),
    ("a --promies OK", "--promise"),
    ("a --unlimted", "--unlimited"),
    ("a --stall-limt 3", "--stall-limit"),
    ("a --max-duration 90", "--max-duration"),
    ("a --completion-check make test", "quote"),
    ("a --promise ''", "--promise"),
    ("a --completion-regex '[[:digt:]]'", "--completion-regex"),
    ("a --completion-check 'pytest -k 'not slow' -q'", "quote"),
    ("a --completion-check 'make a' || 'make b'", "quote"),
    ("'Repair it' --max-iterations 3 \\\n --model big", "--model"),
    ("--from=yesterday", "--from"),
    ('--plan "two words"', "--plan"),
    ("a --max-budget-usd=5", "--max-budget-usd"),
    ("a --maxCost 5 --verbose", "--maxCost"),
    ("a --max-tokens lots", "--max-tokens"),
    ("a --max-tokens -5", "--max-tokens"),
    ("a --max-token 5k", "Did you mean --max-tokens"),
    ("--resum", "--resume"),
    ("--resume", "no unfinished loop"),
    ("--prompt-file nowhere.md", "nowhere.md"),
    ("", "prompt"),
]


C = "--completion-check 'make test'"
NEVER_DROPPED = [  # Each is refused in a chat and in a terminal, with a word about backticks.
    f"Fix it {C} --protcet tests",
    f"Fix it --protcet tests {C}",
    f"Work through --tasks plan.md and commit each {C}",
    f"Build it --tasks plan.md --model opus {C}",
    f"Fix it {C} --max-time 2h",
    "--tasks plan.md --dry-run --verbose",
    "--dry-run --verbose --tasks plan.md",
    "Fix it --protect tests, Makefile",
    "Fix it --protect packages/a/test packages/b/test",
    "--protect tests Fix it",
    "Fix it --completion-check make test",
    "Fix it --completion-check pytest -q",
    "Run llm --max-tokens 50 --top-k 3",
    "Document the --max-tokens flag",
    "Document the --tasks flag",
    "Add support for --max-tokens",
    "Add support for --resume",
    "Add --unlimited to billing",
    "Make --task work",
    "Fix it --unlimited=yes",
    "Fix it --unlimited.",
    "Fix it --num-retries 3",
    "Use --allow-test-changes sparingly",
]


class TypedText(ProjectTest):
    def check(self, chat, text, error=None, why="", **expected):
        with self.subTest(text=text):
            before = self.files()
            answer = chat.start(text)
            if error:
                self.assertIn(error, answer.refusal or "")
                self.assertEqual(self.files(), before)
            else:
                self.assertIsNone(answer.refusal)
                self.assert_loop(**expected)

    @on_each_host
    def test_typed_text_parses_as_the_case_table_says(self, chat):
        os.environ["RALPH_DEFAULT_MAX_ITERATIONS"] = "50"
        for case in cases("arguments", "pasted-shell-lines", "unknown-options"):
            self.check(chat, **case)

    def test_other_forms_of_typed_text_follow_the_same_rules(self):
        chat = self.chat(Claude)
        for text, error in REFUSED:
            self.check(chat, text, error)
        for text, expected in ACCEPTED:
            self.check(chat, text, **expected)

    def test_the_default_cap_comes_from_the_host_or_the_environment(self):
        self.chat(Gemini).start("a")
        self.assert_loop(max_iterations=5)
        os.environ["RALPH_DEFAULT_MAX_ITERATIONS"] = "7"
        self.check(self.chat(Claude), "a", max_iterations=7)
        os.environ["RALPH_DEFAULT_MAX_ITERATIONS"] = "many"
        self.check(self.chat(Claude), "a", error="RALPH_DEFAULT_MAX_ITERATIONS")
        self.check(self.chat(Claude), "a --max-iterations 2", max_iterations=2)

    @on_each_host
    def test_help_starts_nothing(self, chat):
        for flag in ("-h", "--help"):
            self.assertIn("--completion-check CMD", chat.start(flag).refusal)
            for name in ("cancel", "status"):
                self.assertIn("--after-turn", chat.command(name, flag).refusal)
        self.assertEqual(self.loops(), [])

    @on_each_host
    def test_a_mention_starts_nothing(self, chat):
        for name in ("/ralph-loop", "/ralph:loop"):
            for prompt in (f"What is {name} x?", f"See:\n\n{name} x", f"{name}y x", f"`{name} x`"):
                self.assertIsNone(chat.say(prompt).refusal)
        self.assertEqual(set(self.files()), {".git", ".git/HEAD"})

    @on_each_host
    def test_a_command_in_place_of_the_task_is_carried_out(self, chat):
        chat.start("The task --unlimited")
        self.assertIn("The task", chat.start("status").refusal)
        self.assertIn("Usage", chat.start("Help").refusal)
        for word in ("cancel", "stop", "cancel --all", "clear", "pause", "off"):
            self.assertIn("cancelled", chat.start(word).refusal)
            chat.start("resume --stall-limit 9")
            self.assert_loop(status="running", prompt="The task", stall_limit=9)
        self.ralph("setup", "cancel")
        self.assertEqual([loop["status"] for loop in self.loops()], ["cancelled"])

    def test_the_older_tools_command_names_work(self):
        chat = self.chat(Claude)
        for plugin in ("ralph-loop", "ralph-wiggum"):
            self.assertIn("started", chat.say(f"/{plugin}:ralph-loop Task").notice)
            self.assertIn("Usage", chat.say(f"/{plugin}:help").refusal)
            self.assertIn("cancelled", chat.say(f"/{plugin}:cancel-ralph").refusal)
        self.assertIn("Usage", self.chat(Cursor).say("/ralph-loop-help").refusal)

    def test_no_flag_is_dropped(self):
        self.write("plan.md", "- [ ] One")
        chat = self.chat(Claude)
        for text in NEVER_DROPPED:
            self.check(chat, text, "backticks")
            with self.subTest(terminal=text):
                self.assert_refused(self.ralph("setup", *shlex.split(text)), "backticks")
        for text in ("Add\n--unlimited to billing", "--unlimited, please", "a --tasks\nplan.md"):
            self.check(chat, text, "backticks")

    def test_an_options_short_name_with_a_value_is_refused_with_the_flag_that_was_meant(self):
        for text, meant in (
            ('Fix the tests --check "make test"', "--completion-check"),
            ('Fix it --check "python -m pytest -q tests" and commit', "--completion-check"),
            ("Fix it --check npm run test --max-iterations 5", "--completion-check"),
            ("--check pytest Fix all of the failing tests", "--completion-check"),
            ("Build it --spec SPEC.md", "--completion-spec"),
            ("Go --iterations 5", "--max-iterations"),
            ("Go --duration=2h", "--max-duration"),
        ):
            self.check(self.chat(Claude), text, f"Did you mean {meant}?")
            self.assert_refused(self.ralph("setup", *shlex.split(text)), f"Did you mean {meant}?")

    def test_claudes_recorded_commands_start_loops(self):
        chat = self.chat(Claude)
        chat.send("UserPromptSubmit.plugin-command")
        typed = chat.samples["UserPromptExpansion.plugin-command"]["command_args"]
        self.assert_loop(prompt=typed.partition(" --completion")[0], completion_promise="ALL DONE")
        chat.send("UserPromptSubmit.tui-paste-whole")
        self.assertRegex(self.loops()[0]["prompt"], r"(?s)^line one it's .* line 39 \w+ `x`$")

    def test_an_unexpanded_gemini_command_starts_a_loop(self):
        self.assertIn(
            "<promise>OK</promise>", self.chat(Gemini).say("/ralph:loop a --promise OK").context
        )
        self.assert_loop(prompt="a")


class Shell(ProjectTest):
    def test_values_are_taken_as_the_shell_split_them(self):
        done = self.ralph("setup", "Fix", "it  now", "--promise", "'A B", "--max-iterations=3")
        self.assert_loop(prompt="Fix it  now", completion_promise="'A B", max_iterations=3)
        for echoed in ("Fix it  now", "<promise>'A B</promise>", "3 iterations"):
            self.assertIn(echoed, done.out)

    def test_prose_stays_prose(self):
        for words in (
            ["Say --max-iterations 9"],
            ["Add", "`--unlimited`", "and", "--verbose"],
            ["'a'"],
        ):
            self.ralph("setup", *words)
            self.assert_loop(prompt=" ".join(words), max_iterations=50)

    def test_a_quoted_prompt_may_follow_a_one_word_value(self):
        self.write("tests/a", "")
        for option in (["--completion-check", "pytest"], ["--protect\u00a0tests"]):
            self.assertEqual(self.ralph("setup", *option, "Fix the tests").err, "")
        self.assert_loop(prompt="Fix the tests", protect=["tests"])

    def test_switches_count_at_the_edges_of_the_prompt(self):
        self.ralph("setup", "--unlimited", "a", "--promise-case-insensitive", "--promise", "b")
        self.assert_loop(prompt="a", max_iterations=0, promise_case_insensitive=True)

    def test_refusals_name_the_option(self):
        self.assert_refused(self.ralph("setup", "a", "--max-iteration", "5"), "--max-iterations")
        self.assert_refused(self.ralph("setup", "a", "--promise", "--unlimited"), "--promise")
        self.assert_refused(self.ralph("setup", "a", "--promise", ""), "--promise")
        self.assert_refused(self.ralph("setup", "Repair it", "-n", "8"), "-n")
        self.assert_refused(self.ralph("setup", "Repair", "it", "--budget", "8"), "--budget")
        self.assert_refused(self.ralph("setup"), "prompt")
        self.assertEqual(self.loops(), [])

    def test_each_way_to_ask_for_help_prints_it(self):
        for args in (["help"], ["setup", "-h"], ["setup", "--help"]):
            self.assertIn("--max-iterations N", self.ralph(*args).out)
        self.assertIn("stop-hook", self.ralph("--help").out)

    @posix_only
    def test_a_reader_that_stops_early_brings_no_error(self):
        for args, code in (
            (["setup", "--fresh", "a"], 0),
            (["next"], 0),
            (["status", "--exit-code"], 1),
        ):
            reader, writer = os.pipe()
            os.close(reader)
            command = [sys.executable, SCRIPT, *args]
            done = subprocess.run(command, cwd=self.root, stdout=writer, stderr=subprocess.PIPE)
            os.close(writer)
            self.assertEqual(done.returncode, code)
            self.assertNotRegex(done.stderr.decode(), "(?i)pipe|error")
