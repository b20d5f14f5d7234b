"""Seeded properties of the parsers: typed text, tags, the older state files and payloads."""

import json
import random
from unittest import mock

import ralph

from ..helpers.inputs import HOSTILE, old_state, repeated
from ..helpers.players import PLAYERS, Claude, Cursor, Gemini
from ..helpers.project import DONE, ProjectTest

PROSE = [
    *"ab é日🙂'\"`\\$&|;*#=<>{}%@[]\t\n\0\x1b\u2028\u201c",
    " - ",
    "\n---\n",
    " --dry-run ",
    DONE,
]
OPTIONS = [" --max-iterations", " --promise", " --completion-regex", " --unlimited", " --resume"]
NOISE = [*PROSE, *OPTIONS, " --max-duration", " \u2014promise", " 3", " 3m", "\r", "\ud800", "```"]
VALUES = [
    None,
    True,
    -1,
    1e400,
    10**400,
    "",
    "x",
    "\0",
    "\ud800",
    "/",
    [],
    [[]],
    [{}],
    {},
    {"a": 1},
]


def text_of(chance, pieces, most=12):
    return "".join(chance.choices(pieces, k=chance.randint(1, most)))


def mutate(chance, value):
    """Replace or drop one part of a JSON object."""
    key = chance.choice(list(value))
    if isinstance(value[key], dict) and value[key] and chance.random() < 0.6:
        return {**value, key: mutate(chance, value[key])}
    if chance.random() < 0.2:
        return {name: value[name] for name in value if name != key}
    return {**value, key: chance.choice(VALUES)}


class Properties(ProjectTest):
    def assert_no_bug(self):
        """The hook logs the repr of an unforeseen exception. Only an impossible path may."""
        self.assertNotRegex(self.hook_errors, r"Ralph: (?!.*embedded null|UnicodeEncode)\w+Error\(")

    def test_a_bug_is_seen_even_where_the_host_shows_no_notice(self):
        chat = self.chat(Cursor)
        chat.start("Task")
        with mock.patch("ralph.advance", side_effect=KeyError("bug")):
            self.assertEqual(chat.shell("ls"), {})
        self.assertRaises(AssertionError, self.assert_no_bug)

    def test_any_prompt_comes_back_unchanged(self):
        chance = random.Random(1)
        for _ in range(100):
            prompt, chat = f"x{text_of(chance, PROSE, 40)}x", self.chat(chance.choice(PLAYERS))
            chat.conversation = "one"
            chat.start(
                chance.choice(["{}\n--max-iterations 7", "--max-iterations=7 {}"]).format(prompt)
            )
            self.assertIn(f"\n\n{prompt}\n\n", chat.stop().refeed)
            self.assert_loop(prompt=prompt, max_iterations=7)

    def test_typed_text_is_parsed_or_refused_and_nothing_is_invented(self):
        chance = random.Random(2)
        for _ in range(5000):
            text = text_of(chance, NOISE)
            try:
                prompt = ralph.parse_text(text).text
            except ralph.RalphError:
                continue
            characters = iter(text)
            self.assertTrue(all(character in characters for character in prompt), repr(text))

    def test_a_limit_is_never_lost_silently(self):
        chance = random.Random(3)
        for _ in range(2000):
            flag = list("--max-iterations")
            for _ in range(chance.randint(0, 2)):
                place = chance.randrange(3, len(flag))
                flag[place : place + chance.randint(0, 1)] = chance.choice(["", *"aexZ_"])
            try:
                self.assertEqual(
                    ralph.parse_text(f"a {''.join(flag)} 3").options, {"max_iterations": 3}
                )
            except ralph.RalphError as error:
                self.assertIn("--max-iterations", str(error))

    def test_a_tag_counts_on_its_own_line_and_never_in_a_quotation(self):
        chance = random.Random(4)
        pieces = [*"a .'\"\n", "not ", "<promise>", "</promise>", "<", "`x`"]
        for _ in range(2000):
            text = text_of(chance, pieces)
            self.assertIn("DONE", ralph.claims(f"{text}.\n\n{DONE}\n{text}", "promise"))
            for mention in (f"\n```\n{DONE}\n```\n", f"\n> {DONE}\n", f" `{DONE}` ", f" {DONE} is"):
                self.assertNotIn("DONE", ralph.claims(text + mention + text, "promise"))

    def test_an_older_state_file_is_taken_over_or_kept(self):
        chance = random.Random(5)
        for _ in range(150):
            self.new_project()
            chat = self.chat(chance.choice([Claude, Gemini, Cursor]), "s-1")
            name, text = old_state(chat.name)
            place = chance.randrange(len(text))
            text = text[:place] + text_of(chance, PROSE, 2) + text[place + chance.randint(0, 9) :]
            if chat.name == "gemini" and chance.random() < 0.7:
                text = json.dumps(mutate(chance, json.loads(old_state("gemini")[1])))
            self.write(name, text)
            chat.stop()
            self.assert_no_bug()
            self.assertIn(text.encode(), self.files().values())
            self.assertEqual(self.ralph("status").code, 0)

    def test_any_payload_gets_a_reply_and_leaves_readable_state(self):
        chance = random.Random(6)
        self.patch(mock.patch("ralph.MESSAGE_SECONDS", 0))
        for _ in range(40):
            self.new_project()
            chat = self.chat(chance.choice(PLAYERS))
            chat.start("Task --completion-check 'make test' --unlimited")
            for name in chance.choices(list(chat.samples), k=15):
                self.hook(mutate(chance, chat.payload(name)), "--host", chat.name)
                self.assert_no_bug()
            self.assertEqual(self.ralph("status").code, 0)

    def test_huge_hostile_text_is_read_to_the_end(self):
        for piece in HOSTILE:
            with self.subTest(piece):
                self.new_project()
                chat, text = self.chat(Claude), repeated(piece, 1_000_000)
                chat.start(f"{text}\n--promise OK")
                self.assert_goes_on(chat.stop(text), 2)
                self.assertTrue(self.loops()[0]["prompt"] == text)
