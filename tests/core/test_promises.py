"""Which last messages complete a loop, and where the last message is found."""

import json
import os

from ..helpers.players import Claude, Cursor, Gemini
from ..helpers.project import DONE, ProjectTest, cases, on_each_host

CLAIMS = [
    "@.", "@!", "Result: @.", "## @", "- @", "@. `make test` passes.", "No failures remain @",
    "All pass, so I will now give the promise:\n\n@", "~~~\nlog\n~~~\n@", "> Do it\n\n@",
    "I won't say @ early.\nAll pass now.\n@", "Ran ```make``` again.\n@", "完了しました。@",
    "<promise>STEP</promise> @", "- did not touch the API\n@", "It's the users' fix. @",
    "Nothing fails when run twice, and I did not skip a test:\n\n@", "Summary:\n- a\n- b\n\n@",
    "<thinking>Is it done?</thinking>\n@", "You should not see the warning again:\n@", "  @",
]  # fmt: skip
MENTIONS = [
    'You asked for "@"', "\u201c@\u201d", "`@`", "Is it time for @?", "@, but lint fails",
    "I won\u2019t emit @", "Once lint is clean: @", "I must not output:\n\n@", "Then say\n@",
    "Fix lint, then reply with @", "1. Fix lint\n2. @", "- [ ] @", "~~~\n@\n~~~", "```\n@",
    "````\n```\n@\n```\n````", "  > > @", "<!-- @ -->", "~~@~~", "Use a tag, e.g. @",
    "Ich kann noch nicht @ ausgeben.", "Je ne peux pas dire **@**.", "まだ@を出力できません。",
    "I can't say <promise>A</promise> or @",
    "If the build passes:\n\n@", "The work is not finished:\n@", "Next:\n- @", "Target: @",
    "TODO\n* lint\n* @", "Run:\n\t@", "<think>\n@", "I'm holding back the tag:\n\n@",
    "Signal: @\nNow for the parser.", "I won't be emitting this:\n@",
]  # fmt: skip
PATTERNS = [
    ("^[[:upper:]_]+$", "ALL_OK", "all_ok"),
    ("^[[:upper:]]+$", "OK", "\u0413\u041e"),
    ("^[[:lower:]]+$", "ok", "\u03bb\u03be"),
    ("^[[:alpha:]][[:blank:]][[:punct:]]{4}$", "a [\\]^", "a [\\]b"),
    ("^[^[:space:][:digit:]]+$", "été", "a 1"),
    ("^[]a-c[:digit:]-]{3}$", "]1-", "d1-"),
    (r"\<ok\>", "all ok", "broken"),
    (r"^[\d]$", "d", "1"),
    (r"^(A|B)\.[0-9]{2}\[$", "B.12[", "Bx12["),
]


def line(speaker, *blocks, **fields):
    content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    return json.dumps({"type": speaker, "message": {"content": content}, **fields})


class Tags(ProjectTest):
    def check(self, chat, options, reply, done, why=""):
        with self.subTest(reply=reply):
            self.ralph("setup", "Task", *options)
            chat = self.chat(type(chat))
            self.assertEqual(chat.stop(reply).refeed is None, done)

    @on_each_host
    def test_promises_count_as_the_case_table_says(self, chat):
        for case in cases("promises", "promise-lead-ins"):
            self.check(chat, **case)

    def test_other_claims_and_mentions_follow_the_same_rules(self):
        chat = self.chat(Claude)
        for reply in CLAIMS + MENTIONS:
            self.check(chat, ["--promise", "DONE"], reply.replace("@", DONE), reply in CLAIMS)

    def test_patterns_match_as_in_grep(self):
        chat = self.chat(Claude)
        for pattern, good, bad in PATTERNS:
            for text in (good, bad):
                reply = f"<promise>{text}</promise>"
                self.check(chat, ["--completion-regex", pattern], reply, text == good)
        options = ["--completion-regex", "^ok$", "--promise-case-insensitive"]
        self.check(chat, options, "<promise>OK</promise>", True)

    def test_only_the_end_of_a_huge_message_is_judged_and_a_quotation_stays_one(self):
        chat, filler = self.chat(Claude), "Some output.\n" * 10_000
        for reply, done in (
            (f"{filler}{DONE}", True),
            (f"{DONE}\n{filler}", False),
            (f"```\n{filler}{DONE}\n```", False),
        ):
            chat.start("Task")
            self.assertEqual(chat.stop(reply).refeed is None, done)

    @on_each_host
    def test_the_agent_learns_why_its_promise_was_refused(self, chat):
        chat.start("Task --promise DONE")
        self.assertIn("part of a sentence", chat.stop(f"I will not say {DONE} yet.").refeed)
        self.assertIn("'NEARLY' is not", chat.stop("<promise>NEARLY</promise>").refeed)
        self.assertFalse(chat.stop().refeed.refusal)

    @on_each_host
    def test_echoing_the_refeed_claims_nothing(self, chat):
        chat.start("Task --promise DONE")
        self.assert_goes_on(chat.stop(chat.stop().refeed), 3)


class LastMessage(ProjectTest):
    def stop_with(self, chat, lines, message=None):
        chat.start("Task --promise DONE")
        return chat.stop(message, transcript_path=str(self.write("t.jsonl", "\n".join(lines))))

    def test_claude_falls_back_on_the_transcript(self):
        call, result = {"type": "tool_use"}, {"type": "tool_result", "content": "x" * 100_000}
        table = [
            (True, [line("user", "Go"), line("assistant", DONE), '{"broken', "[]", ""]),
            (True, [line("assistant", DONE), line("assistant", call), line("user", result)]),
            (True, [line("assistant", "é" * 100_000 + "\n" + DONE)]),
            (False, [line("user", DONE)]),
            (False, [line("assistant", DONE), line("user", "Again")]),
            (False, [line("assistant", DONE), line("assistant", "But wait.")]),
            (False, [line("assistant", {"type": "thinking", "thinking": DONE})]),
            (False, [line("assistant", DONE, isSidechain=True)]),
        ]  # fmt: skip
        for number, (done, lines) in enumerate(table):
            with self.subTest(number):
                self.assertEqual(self.stop_with(self.chat(Claude), lines).refeed is None, done)

    def test_claude_prefers_the_payload(self):
        self.assert_goes_on(self.stop_with(self.chat(Claude), [line("assistant", DONE)], "No."), 2)

    def test_gemini_prefers_the_transcript(self):
        for clean, streamed, done in (
            (f"Not yet {DONE}", f"Not yet\n{DONE}", False),
            (f"Done. {DONE}", f"Done. {DONE} ise>DO NE</promise>", True),
        ):
            lines = [json.dumps({"type": "gemini", "content": clean}), '{"$set": {}}']
            answer = self.stop_with(self.chat(Gemini), lines, streamed)
            self.assertEqual(answer.refeed is None, done)

    def test_gemini_reads_only_the_new_tail_of_its_pile(self):
        chat = self.chat(Gemini)
        chat.start("Task --completion-check test")
        chat.stop(DONE)
        chat.check("test")
        self.assert_goes_on(chat.stop("More to do."), 3)

    def test_cursor_never_reads_its_transcript(self):
        self.assert_goes_on(self.stop_with(self.chat(Cursor), [line("assistant", DONE)], ""), 2)


class DefaultPromise(ProjectTest):
    @on_each_host
    def test_a_sentence_completes_at_its_first_promise(self, chat):
        self.assertIn(DONE, chat.start("fix the flaky test").context)
        self.assert_stops(chat.stop(DONE), "completed", iteration=1)

    def test_the_promise_is_the_prompts_one_tag_or_else_done(self):
        chat, tag = self.chat(Claude), "<promise>ALL OK</promise>"
        for text, promise in (
            (f"Say `{tag}`. Only then say {tag} --max-iterations 3", "ALL OK"),
            (f"Say {tag} --completion-check test", "ALL OK"),
            (f"Say {tag} --promise X", "X"),
            (f"Say {tag} --completion-regex X", None),
            (f"Say {tag} or <promise>SOME</promise>", "DONE"),
            (f"Say {tag} or <promise>STUCK</promise>", "ALL OK"),
            (f"When no test fails, say {tag}", "ALL OK"),
            ("If you are stuck, output `<promise>BLOCKED</promise>`", "DONE"),
            ("If you can't do it, output:\n<promise>SORRY</promise>", "DONE"),
            ("Polish --max-tokens 1M --stall-limit 2", "DONE"),
            ("Polish --max-iterations 3", "DONE"),
            ("Polish --max-iterations 3 --no-promise", None),
            ("Polish --unlimited", "DONE"),
            ("Polish --max-duration 1h", "DONE"),
            ("Polish --max-duration 1h --completion-check test", "DONE"),
        ):
            chat.start(text)
            self.assertEqual(self.loops()[0]["completion_promise"], promise, text)

    @on_each_host
    def test_a_cap_leaves_the_way_to_finish_and_no_promise_asks_for_passes(self, chat):
        chat.start("Fix the typo in the README --max-iterations 8")
        self.assert_stops(chat.stop(DONE), "completed", iteration=1)
        chat.start("Polish --no-promise --max-iterations 2")
        self.assert_goes_on(chat.stop(DONE), 2)
        self.assert_stops(chat.stop(DONE), "max_iterations")

    def test_no_promise_is_refused_beside_a_check_a_list_or_a_promise(self):
        self.write("a.md", "- [ ] One")
        for flag in ("completion-check", "tasks", "completion-spec", "promise", "completion-regex"):
            done = self.ralph("setup", "Task", "--no-promise", f"--{flag}", "a.md")
            self.assert_refused(done, "--no-promise")
        self.assertEqual(self.loops(), [])

    @on_each_host
    def test_giving_up_is_never_completed(self, chat):
        tag = "<promise>BLOCKED</promise>"
        for text, message in (
            (f"Fix it. If you are stuck, output `{tag}`", tag),
            ("Fix it --completion-regex 'DONE|BLOCKED'", tag),
            ("Fix it", f"<blocked>a key</blocked>\n{DONE}"),
        ):
            chat.start(text)
            self.assert_stops(chat.stop(message), "blocked")
            self.assertEqual(self.ralph("status", "--exit-code").code, 1)

    def test_raising_the_cap_keeps_the_promise(self):
        chat = self.chat(Claude)
        chat.start("Task")
        chat.start("--resume --max-iterations 80")
        self.assert_stops(chat.stop(DONE), "completed")

    def test_a_plan_gets_a_cap_that_fits_it_unless_the_user_has_chosen_one(self):
        for tasks, chosen, cap in ((8, "", 50), (40, "", 80), (40, "7", 7)):
            os.environ["RALPH_DEFAULT_MAX_ITERATIONS"] = chosen
            self.write("plan.md", "- [x] Done\n" + "- [ ] Open\n" * tasks)
            self.chat(Gemini).start("--tasks plan.md")
            self.assert_loop(max_iterations=cap)
