#!/usr/bin/env python3
"""Ralph hands a coding agent the same prompt until the work is done or a limit is reached.

Copy this file into a project and run `python ralph.py install claude` (or gemini, or cursor).
The host then calls it as a hook, and data flows one way:

    payload -> event -> (loop, event) -> outcome -> saved loop -> the host's reply

It starts no process and opens no socket. Each section uses only the sections above it.

SPDX-License-Identifier: Apache-2.0
"""

from __future__ import annotations

# Every tool call of the agent pays for these imports, so argparse waits until it is needed.
import json
import os
import re
import sys
import time

# ==================================================================================================
# Texts and limits
# ==================================================================================================

FORMAT = 1  # of the state files
STATE_FOLDER = ".ralph-loop"
ARGUMENTS_FILE = ".ralph-args.txt"
SCRIPT = os.path.realpath(__file__)

DEFAULT_STALL_LIMIT = 5
MAX_PROMPT_BYTES = 1 << 20
MAX_VALUE = 2_000  # characters in an option's value
MAX_REFEED = 40_000  # Claude cuts a re-feed somewhere past 50,000 characters
MAX_CONTEXT = 3_000  # and added context at 10,000
KEPT_LOOPS = 20
KEPT_FILES = 200
KEPT_LINES = 8  # of recent iterations, and of recent commits
CLAIM_SECONDS = 3600
LOCK_SECONDS = 10
REPLY_SECONDS = 2

LIVE = ("running", "waiting")
ENDED = (
    "completed", "max_iterations", "max_duration", "blocked", "stalled", "error", "interrupted",
    "cancelled",
)  # fmt: skip

REFEED_MARK = "[Ralph loop iteration"
PROMISE_RULE = (
    "When the task is completely done, end your last message with {tag} on a line of its own. "
    "Never give this promise falsely: not to leave the loop, and not because you are stuck."
)
CHECK_RULE = (
    "Before you promise, run exactly `{check}` with your shell tool: in the project's folder, in "
    "the foreground, by itself, and as your last action. It must pass."
)
NO_PROMISE_RULE = "This loop has no promise: it goes on until a limit or the user ends it."
BLOCKED_HINT = (
    "If you need something that only the user can give, end your message with "
    "<blocked>what you need</blocked> on a line of its own."
)
WAITING_HINT = (
    "To wait for a background task to finish, end your message with <waiting>what for</waiting> "
    "on a line of its own. Never wait for a server or anything else that does not end."
)
MENTION = "the tag was quoted or part of a sentence"
NOTHING_TO_RESUME = "There is no unfinished loop to resume."

USAGE = """\
Usage: {command} PROMPT [options]
       {command} --resume [MORE INSTRUCTIONS] [options]

Hands the agent the same prompt each time it stops, until it is done or a limit is reached.

  --max-iterations N          At most N turns (default {cap}; 0 is unlimited)
  --unlimited                 Drop the default cap
  --completion-promise TEXT   Done when the agent outputs <promise>TEXT</promise> (or --promise)
  --completion-regex ERE      Done when the text in that tag matches
  --promise-case-insensitive  Ignore case in both
  --completion-check CMD      Done only if the agent's last action was CMD, and it passed
  --max-duration 90m          No new iteration after this long (s, m, h)
  --stall-limit N             End after N idle iterations in a row (default 5; 0 is off)
  --prompt-file PATH          Read prompt and options from a file; edit it to steer the loop

Example: {command} Fix the failing tests --completion-check "make test" --max-iterations 20
See also: {status}, {cancel}"""

# The texts of the hosts' command files. {run} is filled in by `install`.
SIGNATURE = "# Written by ralph.py. Delete this line to keep your edits."
DESCRIPTIONS = {
    "loop": "Start a Ralph loop, which repeats a task until it is done",
    "status": "Show the running Ralph loops and how the latest one ended",
    "cancel": "Cancel this conversation's Ralph loop",
    "help": "Show the options of a Ralph loop",
}
LOOP_TEXT = """\
The user is starting a Ralph loop: each time you stop, you are given the same task again. Work on \
the task now. Options such as --max-iterations are for the loop, not for you. If the loop has a \
promise, then once the task is completely done, and never before, end your last message with \
<promise>THE PROMISE</promise> on a line of its own."""
CLAUDE_LOOP_TEXT = """

A hook has normally announced the loop, in a note that starts "[Ralph loop iteration". Only if \
there is no such note for this command:

1. Write the command's arguments, exactly as typed, to `.claude/.ralph-args.txt`.
2. Run `{run} setup --prompt-file .claude/.ralph-args.txt` and follow what it prints.
3. Warn the user that Ralph's hooks may not be loaded, and that without them nothing repeats."""
CURSOR_LOOP_TEXT = """

If the user's message starts with /ralph-loop, a hook has started the loop already. With \
--prompt-file the task is in that file; with --resume it is in the newest `.ralph-loop/*.md`. With \
--completion-check, run exactly that command as your last action before you promise (the promise \
is DONE unless another is given).

If the user asked for a loop in plain words, first write `.cursor/ralph/scratchpad.md` like this, \
leaving out the settings that they did not ask for. Ralph takes the file over and moves it.

```
---
iteration: 1
max_iterations: 20
completion_promise: "DONE"
completion_check: "make test"
---

The task, in the user's own words.
```"""
RELAY_TEXT = "Show the user this output as it is, and do nothing else.\n\n!`{run}`"
UNANSWERED_TEXT = """\
Ralph's prompt hook answers this command before it reaches you, so the hooks may not be loaded. \
Tell the user so, and that `python ralph.py {mode}` does the same from a terminal."""


# ==================================================================================================
# Helpers
# ==================================================================================================

Json = dict[str, object]


class RalphError(Exception):
    """A refusal or fault, worded for the user: the cause, then the remedy."""


class Record:
    """A class whose attributes are its fields and their defaults."""

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)


def dig(value: object, *keys: str) -> object:
    """Return what lies under these keys of nested JSON objects, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text_at(value: object, *keys: str) -> str:
    """Return the string under these keys, or an empty one."""
    found = dig(value, *keys)
    return found if isinstance(found, str) else ""


def list_at(value: object, *keys: str) -> list[object]:
    """Return the list under these keys, or an empty one."""
    found = dig(value, *keys)
    return found if isinstance(found, list) else []


def number_at(value: object, key: str) -> float:
    """Return the number under this key, or -1."""
    found = dig(value, key)
    return found if isinstance(found, (int, float)) and 0 <= found < 1e12 else -1


def parse_object(text: str) -> Json | None:
    """Return the JSON object in this text, or None if it holds anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def digest(text: str) -> str:
    """Return a short fingerprint that is safe as a file name."""
    return f"{int.from_bytes(text.encode('utf-8', 'surrogatepass'), 'big') % (2**80 - 65):020x}"


def printable(text: str) -> str:
    """Replace the characters that could steer a terminal."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "?", text)


def squeeze(text: str) -> str:
    """Reduce each run of whitespace to one space."""
    return " ".join(text.split())


def brief(text: str, width: int = 80) -> str:
    """Fit text on one line."""
    line = squeeze(text.lstrip()[: width * 10])
    return line if len(line) <= width else line[: width - 3] + "..."


def count(number: int, noun: str) -> str:
    """Say "1 commit" or "2 commits"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listing(names: list[str], most: int) -> str:
    """Name the first few, and count the rest."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(brief(name) for name in names[:most]) + rest


def duration(seconds: float) -> str:
    """Say "45s", "12m" or "1h30m"."""
    minutes, rest = divmod(max(0, round(seconds)), 60)
    parts = [(minutes // 60, "h"), (minutes % 60, "m"), (rest if minutes < 10 else 0, "s")]
    return "".join(f"{number}{unit}" for number, unit in parts if number) or "0s"


def timestamp(seconds: float) -> str:
    """Write a time in ISO 8601."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def resolve(folder: str, path: str = "") -> str:
    """Return the real path of `path` as seen from `folder`."""
    if os.name == "nt":  # Cursor writes /c:/work, and Git Bash /c/work
        folder, path = (re.sub(r"^/([A-Za-z]):?(/|$)", r"\1:/", part) for part in (folder, path))
    return os.path.realpath(os.path.join(folder, os.path.expanduser(path)))


def inside(root: str, path: str) -> str:
    """Return a real path relative to `root`, or an empty string if it lies outside."""
    prefix = os.path.join(root, "")
    within = os.path.normcase(os.path.join(path, "")).startswith(os.path.normcase(prefix))
    return (path[len(prefix) :].replace(os.sep, "/") or ".") if within else ""


def decode(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or UTF-16 with a BOM, and drop any BOMs and carriage returns."""
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    text = data.decode(encoding, errors).lstrip("\ufeff")
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def read_text(path: str, limit: int = 16 * MAX_PROMPT_BYTES) -> str:
    """Read a text file as people save it."""
    if not os.path.isfile(path):
        raise RalphError(f"{path} is not a file. Check the path.")
    if os.path.getsize(path) > limit:
        raise RalphError(f"{path} is too large: a prompt can be up to 1 MB.")
    with open(path, "rb") as file:
        data = file.read()
    try:
        text = decode(data)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise RalphError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def read_tail(path: str, size: int) -> list[bytes]:
    """Return the lines in a file's last bytes, newest first. A missing file has none."""
    try:
        if not os.path.isfile(path):
            return []
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.readlines()[::-1]
    except OSError:
        return []


def move(source: str, target: str) -> None:
    """Rename in one step. Windows refuses while another process has either file open."""
    deadline = time.monotonic() + (3 if os.name == "nt" else 0)
    while True:
        try:
            return os.replace(source, target)
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.02)


def write_text(path: str, text: str) -> None:
    """Replace a file whole or not at all, and keep its permissions."""
    draft = path + ".ralph-tmp"
    try:
        with open(draft, "wb") as file:
            if os.path.isfile(path):
                os.chmod(draft, os.stat(path).st_mode & 0o777)
            file.write(text.encode("utf-8", "backslashreplace"))
        move(draft, path)
    finally:
        if os.path.isfile(draft):
            os.remove(draft)


# ==================================================================================================
# Options: what the user typed is prose with options in it, not shell
# ==================================================================================================

TEXT_OPTIONS = ("--completion-promise", "--promise", "--completion-regex", "--completion-check")
NUMBER_OPTIONS = ("--max-iterations", "--stall-limit")
VALUE_OPTIONS = (*NUMBER_OPTIONS, "--max-duration", *TEXT_OPTIONS, "--prompt-file")
SWITCHES = ("--unlimited", "--promise-case-insensitive")

FLAG = r"[-\u2013\u2014]{1,3}[A-Za-z][A-Za-z0-9_-]*"  # editors turn -- into a long dash
CODE = r"```[\s\S]*?```|`{1,2}[^`\n]+`{1,2}"
QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
POSIX_CLASSES = {
    "alpha": r"[^\W\d_]", "alnum": r"[^\W_]", "digit": "[0-9]", "xdigit": "[0-9A-Fa-f]",
    "upper": "[A-Z\xc0-\xd6\xd8-\xde]", "lower": "[a-z\xdf-\xf6\xf8-\xff]", "space": r"\s",
    "blank": r"[ \t]", "punct": r"[!-/:-@\[-`{-~]", "cntrl": r"[\x00-\x1f\x7f]",
    "graph": r"[^\x00-\x20\x7f]", "print": r"[^\x00-\x1f\x7f]",
}  # fmt: skip


def compile_ere(pattern: str, ignore_case: bool = False) -> re.Pattern[str]:
    """Compile a pattern of `grep -E`, whose brackets and word edges differ from Python's."""

    def translate(match: re.Match[str]) -> str:
        negated, members = match.groups()
        if members is None:
            return {r"\<": r"\b(?=\w)", r"\>": r"\b(?<=\w)"}.get(match[0], match[0])
        choices = [POSIX_CLASSES[name] for name in re.findall(r"\[:(\w+):\]", members)]
        if plain := re.sub(r"\[:\w+:\]", "", members):
            choices.append("[" + re.escape(plain).replace(r"\-", "-") + "]")
        return f"(?:(?{'!' if negated else '='}{'|'.join(choices)}).)"

    try:
        python = re.sub(r"\\.|\[(\^?)(\]?(?:\[:\w+:\]|(?!\[:\w+:\])[^\]])*)\]", translate, pattern)
        return re.compile(python, re.IGNORECASE if ignore_case else 0)
    except (re.error, KeyError, OverflowError, RecursionError) as error:
        raise RalphError(f"--completion-regex is not a valid pattern ({error}). Fix it.") from None


def parse_number(name: str, value: str) -> int:
    """Read a count."""
    if not re.fullmatch("[0-9]{1,9}", value):
        raise RalphError(f"{name} takes a whole number such as 20, not '{brief(value, 40)}'.")
    return int(value)


def parse_duration(value: str) -> int:
    """Read a time such as 90m or 1h30m, as seconds."""
    part, units = r"([0-9]{1,6}(?:\.[0-9]+)?)([smh])", {"s": 1, "m": 60, "h": 3600}
    if not re.fullmatch(f"0|(?:{part}){{1,3}}", value.lower()):
        raise RalphError(f"--max-duration takes a time such as 90m or 8h, not '{brief(value)}'.")
    seconds = sum(float(number) * units[unit] for number, unit in re.findall(part, value.lower()))
    return max(1, round(seconds)) if seconds else 0


def set_option(options: Json, flag: str, value: str) -> None:
    """Check an option's value, and keep it under the name that a loop has for it."""
    name = flag.replace("--promise", "--completion-promise")[2:].replace("-", "_")
    if name == "completion_promise":
        value = squeeze(value.strip().removeprefix("<promise>").removesuffix("</promise>"))
    parsed: object = value
    if not value.strip():
        raise RalphError(f"{flag} needs a value. If it is part of the task, put it in `backticks`.")
    if len(value) > MAX_VALUE:
        raise RalphError(f"{flag} takes at most {MAX_VALUE} characters. Shorten its value.")
    if flag in NUMBER_OPTIONS:
        parsed = parse_number(flag, value)
    elif flag == "--max-duration":
        parsed = parse_duration(value)
    elif flag == "--completion-regex":
        compile_ere(value)
    if options.setdefault(name, parsed) != parsed:
        raise RalphError(f"{flag} has two values. Drop one, or put it in `backticks`.")


def within_edits(word: str, other: str, edits: int) -> bool:
    """Tell whether this many added, dropped or changed letters turn one word into the other."""
    if abs(len(word) - len(other)) > edits or not edits:
        return word == other
    same = len(os.path.commonprefix([word, other]))
    steps = ((same + 1, same + 1), (same + 1, same), (same, same + 1))
    return any(within_edits(word[left:], other[right:], edits - 1) for left, right in steps)


def recognise(word: str, known: tuple[str, ...]) -> str:
    """Return the option that a word names, or nothing if it is prose. Refuse a near miss."""
    flag = re.sub("^-?[\u2013\u2014]+-?", "--", word)
    if flag in known:
        return flag
    flag, meant = flag.lower(), []
    for option in known:
        # Two new letters make another word of a short name: --profile is no slip for --promise.
        related = len(set(flag) - set(option)) < (2 if len(option) < 10 else 3)
        if related and (within_edits(flag, option, 2) or (flag[4:] and option.startswith(flag))):
            meant.append(option)
    if meant:
        raise RalphError(
            f"{word} is not an option. Did you mean {' or '.join(meant)}? "
            "If it is part of the task, put it in `backticks`."
        )
    return ""


def options_here(first: bool, at_edge: bool) -> tuple[str, ...]:
    """Return the options that count at a place. In the middle of a sentence a switch is prose."""
    return VALUE_OPTIONS + (SWITCHES if at_edge else ()) + (("--resume",) if first else ())


def ends_prose(rest: str) -> bool:
    """Tell whether the end of the line, or an option, comes next."""
    ahead = re.match(r"[ \t]*(?:\n|$|[-\u2013\u2014]{1,2}([a-z-]+))", rest)
    return ahead is not None and (not ahead[1] or "--" + ahead[1] in VALUE_OPTIONS + SWITCHES)


def take_value(text: str, start: int, flag: str) -> tuple[str, int]:
    """Read the value that follows an option, and return it with the place where it ends."""
    word = re.compile(r"(?:=|\s+)(\S+)").match(text, start)
    if not word or re.match(r"(--|\u2014)[a-z]", word[1]):
        return "", start
    if closer := {**QUOTES, "`": "`"}.get(word[1][0]):
        quoted = re.compile(rf".(.*?){closer}(?!\S)").match(text, word.start(1))
        if not quoted:
            raise RalphError(f"The value of {flag} has an unclosed quote. Close it on that line.")
        return quoted[1], quoted.end()
    rest = text[word.end() : word.end() + 200]
    if flag in TEXT_OPTIONS and not ends_prose(rest) and rest.lstrip()[:1] not in QUOTES:
        recognise(rest.split()[0] if rest.strip() else "", VALUE_OPTIONS + SWITCHES)
        raise RalphError(f"It is unclear where the value of {flag} ends. Put it in quotes.")
    return word[1], word.end()


def end_of_quote(text: str, start: int) -> int:
    """Return where a quotation that opens at `start` ends, or `start` if there is none."""
    if closer := QUOTES.get(text[start : start + 1]):
        apostrophe = "" if closer in '"\u201d' else rf"(?!(?<=\w){closer}\w)"
        end = re.compile(rf"(?<!\\){apostrophe}{closer}").search(text, start + 1)
        if end and not text[end.end() : end.end() + 1].strip():
            return end.end()
    return start


def take_options(text: str, start: int, options: Json) -> int:
    """Read the run of options at `start`, and return where it ends: `start` if it is prose."""
    end = start
    while word := re.compile(rf"[ \t]*({FLAG})").match(text, end):
        follows = text[word.end() : word.end() + 200]
        at_edge = not follows[:1].strip() and (end > start or not start or ends_prose(follows))
        flag = recognise(word[1], options_here(end == 0 and at_edge, at_edge))
        if not flag:
            break
        if flag in VALUE_OPTIONS:
            value, end = take_value(text, word.end(), flag)
            set_option(options, flag, value)
        else:
            options[flag[2:].replace("-", "_")], end = True, word.end()
    return end


def check_size(text: str, slack: int = 0) -> None:
    """Refuse a prompt that is past the limit."""
    if len(text.encode("utf-8", "replace")) > MAX_PROMPT_BYTES + slack:
        raise RalphError("The prompt is over 1 MB. Shorten it, and let it name files to read.")


def skip(pattern: str, text: str, start: int) -> int:
    """Return the place after what the pattern matches at `start`."""
    match = re.compile(pattern).match(text, start)
    return match.end() if match else start


def parse_text(text: str) -> tuple[str, Json]:
    """Split typed text into the prompt, unchanged, and the options."""
    check_size(text, slack=5 * MAX_VALUE)
    text = text.replace("\r\n", "\n").strip()
    options: Json = {}
    kept = 0
    while (end := take_options(text, kept, options)) > kept:
        kept = skip(r"\s*", text, end)
    quoted = text[kept : end_of_quote(text, kept)]
    pieces, place = [], kept + len(quoted)
    while found := re.compile(rf"{CODE}|(?<!\S)({FLAG})").search(text, place):
        place = found.end()
        if found[1] and (end := take_options(text, found.start(), options)) > found.start():
            before = text[kept : found.start()].rstrip(" \t")
            starts_line = not before or before.endswith("\n")
            pieces.append(before)
            kept = place = skip(r"[ \t]*\n?", text, end) if starts_line else end
    prompt = ("".join(pieces) + text[kept:]).strip()
    return (prompt[1:-1].strip() if prompt == quoted else prompt), options


def parse_words(words: list[str]) -> tuple[str, Json]:
    """Split a shell's words into the prompt and the options. After `--`, all is prompt."""
    options: Json = {}
    prose, rest, after_prose = [], words[::-1], False
    while rest and (word := rest.pop()) != "--":
        name, equals, value = word.partition("=")
        at_edge = not equals and (not after_prose or not rest or ends_prose(rest[-1]))
        known = options_here(len(rest) == len(words) - 1, at_edge)
        flag = recognise(name, known) if re.fullmatch(FLAG, name) else ""
        if flag in VALUE_OPTIONS:
            if not equals and rest and not re.match(r"--[a-z]\S*$", rest[-1]):
                value = rest.pop()
            set_option(options, flag, value)
        elif flag:
            options[flag[2:].replace("-", "_")] = True
        else:
            prose.append(word)
        after_prose = not flag
    return " ".join(prose + rest[::-1]).replace("\r\n", "\n").strip(), options


def read_prompt_file(path: str) -> tuple[str, Json]:
    """Read the prompt and the options in a file."""
    text = read_text(path, limit=3 * MAX_PROMPT_BYTES)
    if os.path.basename(path) == ARGUMENTS_FILE:
        os.remove(path)
    return parse_text(text)


# ==================================================================================================
# Promises: a tag counts when it is claimed, not when it is mentioned
# ==================================================================================================

FENCE = r"(?ms)^[ \t]*(`{3,9}|~{3,9})[^`\n]*\n.*?(?:^[ \t]*\1|\Z)|^[ \t]*>[^\n]*"
SAY = r"\b(?:output|emit|print|say|write|reply|respond|return|send|end|finish|give)(?: with)?"
DOUBT = (
    r"n['\u2019]t\b|['\u2019]ll\b|\b(?:not|never|cannot|unable|without|yet|premature|will|would"
    r"|shall|should|must|going to|needs? to|when|once|until|unless|if|before|later|example)\b"
    rf"|\be\.g|\[ \]|(?:^|,|\b(?:then|and|to|finally))\W*{SAY}(?: the \w+)?\W*$"
)


def is_mention(before: str, after: str) -> bool:
    """Judge a tag by its own sentence, given a little of the text on each side."""
    rest = re.split(r"\n|(?<=[.!])\s|(?<=[\u3002\uff01])", after, maxsplit=1)[0]
    if re.search(r"[^\W_]|[`\"'\u2019\u201d\xbb\u300d?\uff1f,;>~]|:$", rest):
        return True  # the sentence goes on, asks, or closes a quotation
    if re.search(r"(?:^|\n) *\d+[.)] +$", before):
        return True  # a step in a plan
    before = re.sub(rf"(:|{SAY})[*_ ]*\n\s*", r"\1 ", before.lower())
    lead = re.split(r"\n|(?<!e\.g)[.!?][*_)]*\s|[\u3002\uff01]", before)[-1]
    if re.search(r"[^\W_][*_ ]*$", lead) and re.search(r"[.!\u3002\uff01]", rest):
        return True  # in any language, it is a word in a sentence
    return bool(re.search(DOUBT, re.sub(r"(?:will|ll) now|now i(?: will|.ll)", "", lead)))


def claims(message: str, tag: str) -> list[str]:
    """Return the text of each <tag> that a message asserts."""
    if f"</{tag}>" not in message:
        return []
    message = re.sub(FENCE, "-", message.replace("\r\n", "\n"))
    marks = list(re.finditer(f"<(/?){tag}>", message))
    found = []
    for opening, closing in zip(marks, marks[1:]):
        if not opening[1] and closing[1]:
            before = message[max(0, opening.start() - 300) : opening.start()]
            if not is_mention(before, message[closing.end() : closing.end() + 100]):
                found.append(squeeze(message[opening.end() : closing.start()]))
    return [text for text in found if text]


# ==================================================================================================
# The loop and its store
# ==================================================================================================


class Loop(Record):
    """One loop. The annotated fields are its state file; lists are replaced, never changed."""

    id: str = ""
    host: str = ""
    conversation: str = ""  # empty until one claims a loop started from a terminal
    status: str = "running"
    reason: str = ""
    iteration: int = 1

    # What the user asked for. A limit of 0 is no limit.
    task: str = ""
    instructions: list[str] = []
    prompt_file: str = ""
    folder: str = "."  # where the loop was started, from the project's root
    max_iterations: int = 0
    max_duration: int = 0
    stall_limit: int = DEFAULT_STALL_LIMIT
    completion_promise: str = ""
    completion_regex: str = ""
    promise_case_insensitive: bool = False
    completion_check: str = ""

    # Times, in seconds.
    started_at: float = 0.0
    resumed_at: float = 0.0  # or started: the time limit runs from here
    iteration_at: float = 0.0
    updated_at: float = 0.0
    earlier_seconds: float = 0.0  # spent before the latest resume

    # Whose turn it is.
    owner: str = ""  # the copy of this script that drives the loop
    request: str = ""  # a digest of the command that started or resumed it
    turn: str = ""  # the host's name for the prompt that the loop answers
    followups: int = 0  # the fewest that the host can report at the next turn's end
    watched: bool = False  # whether prompt or tool events arrive at all
    continuable: bool = False  # whether a plain "continue" resumes it

    # The iteration under way.
    cwd: str = ""
    actions: int = 0
    acted_at: float = 0.0
    edited: list[str] = []
    new_commits: int = 0
    check: str = ""  # "passed", or why not; empty if it was not run
    check_began_at: float = 0.0
    message: str = ""  # for a host that reports it apart from the turn's end
    message_id: str = ""
    heard: int = 0  # the length and digest of a host's pile of earlier messages
    heard_digest: str = ""

    # The iterations so far.
    idle: int = 0
    silent: int = 0
    reflogs: dict[str, str] = {}  # a digest of the newest line seen in each
    commits: int = 0
    recent_commits: list[str] = []
    files: list[str] = []
    history: list[str] = []

    path = ""  # of the file that it was read from

    @property
    def live(self) -> bool:
        """Whether it has yet to end."""
        return self.status in LIVE

    @property
    def prompt(self) -> str:
        """The task, and what the user has added to it."""
        later = [f"Later instruction from the user: {text}" for text in self.instructions]
        return "\n\n".join([self.task, *later])

    @property
    def seconds(self) -> float:
        """How long it has worked."""
        return self.earlier_seconds + self.updated_at - self.resumed_at


def fits(value: object, default: object) -> bool:
    """Tell whether a value from a state file is of its field's kind."""
    if isinstance(value, (list, dict)):
        members = value.values() if isinstance(value, dict) else value
        return type(value) is type(default) and all(isinstance(item, str) for item in members)
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        return type(default) in (type(value), float) and 0 <= value < 1e10
    return type(value) is type(default)


def load_loop(path: str) -> Loop | None:
    """Read a state file, if there is one. A missing field is damage: it may have been a limit."""
    try:
        with open(path, "rb") as file:
            state = parse_object(decode(file.read(), "replace")) or {}
    except (FileNotFoundError, NotADirectoryError):
        return None
    if number_at(state, "version") > FORMAT:
        raise RalphError(f"{path} was written by a newer ralph.py. Update this copy.")
    loop = Loop(path=path, **{name: state.get(name) for name in Loop.__annotations__})
    whole = all(fits(getattr(loop, name), getattr(Loop, name)) for name in Loop.__annotations__)
    if not (whole and loop.id.isalnum() and loop.status in LIVE + ENDED):
        raise RalphError(f"{path} is damaged. Repair or delete it, or start a new loop.")
    if loop.live and not loop.conversation and time.time() - loop.resumed_at > CLAIM_SECONDS:
        loop.status, loop.reason = "interrupted", "no conversation took it up within an hour"
    return loop


def try_lock(path: str) -> int:
    """Take a lock that the system frees when its holder dies, and return its descriptor."""
    if sys.platform == "win32":
        if os.path.exists(path):
            os.remove(path)  # refused for as long as its holder has it open
        return os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY)
    descriptor = os.open(path, os.O_CREAT | os.O_WRONLY, 0o666)
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Store:
    """A project's loops. Reading needs no lock; every change is made inside `with store:`.

    A conversation's latest loop sits in a slot named by a digest, so a hook reads one file however
    many loops there are. A loop that loses its slot is kept under its id.
    """

    def __init__(self, root: str) -> None:
        self.root, self.folder = root, os.path.join(root, STATE_FOLDER)

    def __enter__(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        deadline = time.monotonic() + LOCK_SECONDS
        while True:
            try:
                self.lock = try_lock(os.path.join(self.folder, "lock"))
                break
            except OSError as error:
                held = os.name == "nt" or isinstance(error, BlockingIOError)
                if not held or time.monotonic() > deadline:
                    raise RalphError(f"Cannot lock {self.folder} ({error}). Try again.") from None
                time.sleep(0.005)
        if not os.path.exists(ignore := os.path.join(self.folder, ".gitignore")):
            write_text(ignore, "*\n")

    def __exit__(self, *error: object) -> None:
        os.close(self.lock)

    def slot(self, host: str, conversation: str) -> str:
        """Return the path of a conversation's loop, or of the loop that waits for one."""
        name = digest(f"{host} {conversation}") if conversation else "unclaimed"
        return os.path.join(self.folder, f"slot-{name}.json")

    def occupant(self, host: str, conversation: str) -> Loop | None:
        """Return the loop in a slot, unless there is none that can be read."""
        try:
            return load_loop(self.slot(host, conversation))
        except RalphError:
            return None

    def side_file(self, loop: Loop, suffix: str) -> str:
        """Return the path of a file named after a loop."""
        return os.path.join(self.folder, loop.id + suffix)

    def loops(self) -> tuple[list[Loop], list[str]]:
        """Return every loop, live first and then newest first, and the faults of unread files."""
        loops, faults = [], []
        for name in sorted(os.listdir(self.folder)) if os.path.isdir(self.folder) else []:
            try:
                if name.endswith(".json") and (loop := load_loop(os.path.join(self.folder, name))):
                    loops.append(loop)
            except (RalphError, OSError) as error:
                faults.append(str(error))
        return sorted(loops, key=lambda loop: (not loop.live, -loop.resumed_at)), faults

    def save(self, loop: Loop, active: bool = True) -> None:
        """Write a loop's state, as a sign of its activity or only as bookkeeping."""
        loop.updated_at = time.time() if active else loop.updated_at
        state = {name: getattr(loop, name) for name in Loop.__annotations__}
        write_text(loop.path, json.dumps({"version": FORMAT, **state}) + "\n")

    def seat(self, loop: Loop) -> None:
        """Move a loop into its conversation's slot, and keep whatever was there."""
        slot = self.slot(loop.host, loop.conversation)
        if loop.path == slot:
            return
        if earlier := self.occupant(loop.host, loop.conversation):
            move(slot, self.side_file(earlier, ".json"))
        elif os.path.exists(slot):
            move(slot, f"{slot}.{loop.id}.unread")
        if loop.path:
            move(loop.path, slot)
        loop.path = slot

    def prune(self) -> None:
        """Delete all but the loops that ended last. Housekeeping never fails a hook."""
        ended = [loop for loop in self.loops()[0] if not loop.live]
        for loop in sorted(ended, key=lambda loop: -loop.updated_at)[KEPT_LOOPS:]:
            for path in (loop.path, self.side_file(loop, ".md"), self.side_file(loop, ".old")):
                try:
                    os.remove(path)
                except OSError:
                    continue

    def log(self, event: str, loop: Loop, **details: object) -> None:
        """Add a line to the user's log, if there is one. A failure to log never ends a loop."""
        if name := os.environ.get("RALPH_LOG_FILE"):
            entry = {"event": event, "iteration": loop.iteration, "id": loop.id, **details}
            line = json.dumps({"time": timestamp(time.time()), **entry}) + "\n"
            try:
                path = resolve(self.root, name)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                flags = os.O_CREAT | os.O_WRONLY | os.O_APPEND | getattr(os, "O_NONBLOCK", 0)
                with open(os.open(path, flags, 0o666), "w", encoding="ascii") as file:
                    file.write(line)
            except OSError:
                return


def upward(folder: str) -> list[str]:
    """Return a folder and those above it."""
    parent = os.path.dirname(folder)
    return [folder] + (upward(parent) if parent != folder else [])


def nearest(folder: str, *names: str) -> str:
    """Return the nearest folder upward that holds one of these names, else the starting one."""
    holders = (up for up in upward(folder) for name in names if os.path.exists(f"{up}/{name}"))
    return next(holders, folder)


def git_folder(worktree: str) -> str:
    """Return where git keeps a worktree's HEAD. In a linked worktree, `.git` points there."""
    lines = read_tail(os.path.join(worktree, ".git"), 4096)
    pointer = decode(lines[-1], "replace").removeprefix("gitdir:").strip() if lines else ".git"
    return resolve(worktree, pointer)


def main_worktree(folder: str) -> str:
    """Return the top of the checkout that a folder belongs to, from any of its worktrees."""
    worktree = nearest(folder, ".git")
    linked = os.path.dirname(git_folder(worktree))
    return resolve(linked, "../..") if os.path.basename(linked) == "worktrees" else worktree


def find_store(folders: list[str], host: str, conversation: str) -> Store:
    """Return the store that has a conversation's loop, wherever its agent has gone since."""
    starts = folders + [main_worktree(folder) for folder in folders]
    for store in (Store(up) for start in starts for up in upward(start)):
        if conversation and os.path.exists(store.slot(host, conversation)):
            return store
    stores = [Store(nearest(folder, STATE_FOLDER, ".git")) for folder in folders]
    return next((store for store in stores if os.path.exists(store.slot("", ""))), stores[0])


# ==================================================================================================
# Events, actions and commits
# ==================================================================================================


class Event(Record):
    """What a host reported, in words that are the same for every host."""

    kind = ""  # prompt, begin (of a shell call), action, message, stop or close
    host = ""
    conversation = ""
    folders: list[str] = []  # where the project may be, likeliest first
    cwd = ""
    turn = ""
    text = ""  # the prompt, a command's arguments, or the agent's last message

    # A prompt.
    command = ""  # loop, status, cancel or help
    automatic = False  # a wake-up, a re-feed or the host's own continuation
    queued = False  # whether this host delivers text in the middle of a turn

    # An action.
    shell = ""
    edited = ""
    seconds = -1.0
    failure = ""  # why it did not succeed; at a turn's end, the host's error

    # A turn's end.
    aborted = False
    usage_limit = False
    followups = -1  # since the user's last message, if the host counts them
    background: list[str] = []  # the types of the tasks that still run
    transcript = ""
    message_id = ""  # set if the message comes as an event of its own
    pile: str | None = None  # all that the agent has said since the user's last message
    silent = False


def split_cd(command: str) -> tuple[str, str]:
    """Split a shell command into the folder of a leading `cd` and the rest, less a `2>&1`."""
    command = command.strip().removesuffix(" 2>&1").rstrip()
    cd = re.match(r"""cd +(?:"([^"]+)"|'([^']+)'|((?:\\ |[^\s;&|])+)) *(?:&&|;|\n)\s*""", command)
    if not cd:
        return "", command
    return cd[1] or cd[2] or cd[3].replace("\\ ", " "), command[cd.end() :]


def ran_in_project(root: str, loop: Loop, cwd: str, cd: str) -> bool:
    """Tell whether the check ran at the top of the project, or of one of its worktrees."""
    place, started = resolve(cwd, cd), resolve(root, loop.folder)
    top = nearest(place, ".git")
    homes = [root, started]
    if main_worktree(place) == main_worktree(root):
        homes.append(resolve(top, inside(nearest(started, ".git"), started)))
    # Claude reports the folder after the command, so a relative `cd` is sure only from the top,
    # and a check with a `cd` of its own can only be placed somewhere in the project.
    if re.search(r"(?:^|[;&] *)cd ", loop.completion_check):
        return any(inside(home, place) for home in homes)
    return place in homes and (cwd in homes or resolve(os.sep, cd) == place)


def judge_check(root: str, loop: Loop, event: Event) -> str:
    """Return the state of the check after an action: "passed", or why not."""
    check = loop.completion_check.strip().removesuffix(" 2>&1")
    cd, command = split_cd(event.shell)
    if split_cd(event.shell) == split_cd(check):
        cd, command = "", check
    if command != check:
        if check not in command:
            return "was followed by another action" if loop.check == "passed" else loop.check
        extra = command.partition(check)[2].replace("2>&1", "").strip()
        if extra == "&":
            return "was sent to the background"
        if "||" in extra:
            return f"had `{brief(extra, 30)}` after it, which hides its result"
        if "|" in extra:
            return "ran in a pipe, which hides its result"
        return f"was not run exactly and by itself, but as `{brief(command, 60)}`"
    if event.failure:
        return event.failure
    if not ran_in_project(root, loop, event.cwd, cd):
        return "ran in another folder than the project's"
    began = time.time() - event.seconds if event.seconds >= 0 else loop.check_began_at
    return "ran in parallel with another action" if 0 < began < loop.acted_at else "passed"


def record_action(root: str, loop: Loop, event: Event) -> None:
    """Count an action, with the file that it edited and what it means for the check."""
    if loop.completion_check:
        loop.check = judge_check(root, loop, event)
    if event.edited and not event.failure:
        path = resolve(event.cwd, event.edited)
        name = inside(root, path) or path
        loop.edited = list(dict.fromkeys([*loop.edited, name]))[:KEPT_FILES]
        loop.files = list(dict.fromkeys([*loop.files, name]))[:KEPT_FILES]
    loop.actions, loop.acted_at = loop.actions + 1, time.time()


REFLOG_LINE = r"\w+ (\w{7})\w* [^\t]* (\d{1,12}) [-+]\d+\t(.*)"
COMMIT = r"(?:commit[^:]*|cherry-pick|revert|am): (.*)|merge [^:]*: (Merge made.*)"


def read_commits(loop: Loop) -> list[str]:
    """Return the commits in the worktree's reflog since the last look, and mark the place."""
    path = os.path.join(git_folder(nearest(loop.cwd, ".git")), "logs", "HEAD")
    lines, mark = read_tail(path, 1 << 17), loop.reflogs.get(path)
    loop.reflogs = {**loop.reflogs, path: digest(repr(lines[0])) if lines else ""}
    new = next((place for place, line in enumerate(lines) if digest(repr(line)) == mark), None)
    # With no mark to find (another worktree, an expired reflog), the entries' times must do.
    since = int(loop.iteration_at) if new is None and mark != "" else 0
    commits = []
    for line in reversed(lines[:new]):
        entry = re.match(REFLOG_LINE, decode(line, "replace"))
        if entry and int(entry[2]) >= since and (subject := re.match(COMMIT, entry[3])):
            commits.append(f"{entry[1]} {brief(subject[1] or subject[2] or '')}")
    return commits


def record_commits(loop: Loop) -> None:
    """Count the commits that the agent has made since the last look."""
    commits = read_commits(loop)
    loop.new_commits += len(commits)
    loop.commits += len(commits)
    loop.recent_commits = [*loop.recent_commits, *commits][-KEPT_LINES:]


def read_transcript(path: str) -> str:
    """Return the agent's last text since the user's, from the tail of a JSONL transcript."""
    for size in (1 << 15, 1 << 19, 1 << 22):
        for line in read_tail(path, size):
            entry = parse_object(decode(line, "replace"))
            content = dig(entry, "message", "content") or dig(entry, "content")
            blocks = content if isinstance(content, list) else [{"text": content}]
            texts = [text_at(block, "text") for block in blocks if not dig(block, "thought")]
            text = next((text for text in reversed(texts) if text.strip()), "")
            speaker = dig(entry, "type") or dig(entry, "message", "role") or dig(entry, "role")
            if (
                text
                and speaker in ("user", "assistant", "gemini")
                and not dig(entry, "isSidechain")
            ):
                return "" if speaker == "user" else text
    return ""


def record_message(loop: Loop, event: Event) -> None:
    """Settle the agent's last message of this turn, for the hosts that make it hard."""
    if event.message_id and event.message_id == loop.message_id:
        event.text = loop.message
    if event.pile is not None:
        piled = digest(event.pile[: loop.heard]) == loop.heard_digest
        fresh = event.pile[loop.heard :] if piled else event.pile
        event.text, event.silent = event.text or fresh, not fresh.strip()
        loop.heard, loop.heard_digest = len(event.pile), digest(event.pile)


# ==================================================================================================
# The decision: pure functions of a loop and the end of its turn
# ==================================================================================================

NEWER_PROMPT = "a newer prompt took its place"


def is_ghost(loop: Loop, event: Event) -> bool:
    """Tell whether this turn answers a newer prompt than the loop's."""
    other_turn = bool(loop.turn and event.turn and loop.turn != event.turn)
    return other_turn or 0 <= event.followups < loop.followups


def is_promised(loop: Loop, message: str) -> bool:
    """Tell whether a message gives the loop's promise."""
    texts, ignore_case = claims(message, "promise"), loop.promise_case_insensitive
    fold = str.casefold if ignore_case else str
    if fold(loop.completion_promise) in map(fold, texts):
        return True
    pattern = loop.completion_regex
    return bool(pattern) and any(map(compile_ere(pattern, ignore_case).search, texts))


def cap_used_up(loop: Loop) -> bool:
    """Tell whether the loop's iteration is its last."""
    return 0 < loop.max_iterations <= loop.iteration


def limit_reached(loop: Loop, now: float) -> tuple[str, str] | None:
    """Return the status and reason of the limit that forbids another iteration, if one does."""
    if cap_used_up(loop):
        return "max_iterations", f"it reached its cap of {count(loop.max_iterations, 'iteration')}"
    if 0 < loop.max_duration <= now - loop.resumed_at:
        return "max_duration", f"it reached its time limit of {duration(loop.max_duration)}"
    return None


def decide(loop: Loop, event: Event, now: float) -> tuple[str, str]:
    """Return the loop's status after this turn, and the reason. The first row that applies wins."""
    if event.aborted:
        return "interrupted", "the user stopped the turn"
    if is_ghost(loop, event):
        return "interrupted", NEWER_PROMPT
    if is_promised(loop, event.text) and (loop.check == "passed" or not loop.completion_check):
        return "completed", "the promise was given" + (
            " and the check passed" if loop.check else ""
        )
    if event.usage_limit:
        return "waiting", "the host hit a usage limit"
    if event.failure:
        return "error", f"the host reported an error ({brief(event.failure, 200)})"
    if loop.silent >= 2:
        return "error", "two turns in a row brought no text and no action, as after an API error"
    if limit := limit_reached(loop, now):
        return limit
    if needs := claims(event.text, "blocked"):
        return "blocked", f"the agent needs you: {brief(needs[-1], 500)}"
    if "subagent" in event.background:
        return "waiting", "a background subagent is at work"
    if event.background and (awaited := claims(event.text, "waiting")):
        return "waiting", f"a background task is at work: {brief(awaited[-1], 200)}"
    if loop.watched and 0 < loop.stall_limit <= loop.idle:
        return "stalled", f"{count(loop.idle, 'iteration')} in a row made no action and no commit"
    return "running", ""


def objection(loop: Loop, message: str) -> str:
    """Say why the promise in a message is not accepted, if there is one and it is not."""
    if "</promise>" not in message or not (loop.completion_promise or loop.completion_regex):
        return ""
    if not is_promised(loop, message):
        texts = claims(message, "promise")
        return f"'{brief(texts[-1], 60)}' is not the loop's promise" if texts else MENTION
    if loop.completion_check and loop.check != "passed":
        return f"the check {loop.check or 'was not run in that iteration'}"
    return ""


# ==================================================================================================
# Wording: what the agent and the user are told
# ==================================================================================================


def position(loop: Loop) -> str:
    """Say "3 of 20"."""
    return f"{loop.iteration} of {loop.max_iterations or 'unlimited'}"


def finishing_rule(loop: Loop) -> str:
    """Tell the agent how the loop ends."""
    tags = [f"<promise>{loop.completion_promise}</promise>"] if loop.completion_promise else []
    if loop.completion_regex:
        tags.append(f"<promise>text that matches /{loop.completion_regex}/</promise>")
    rules = [PROMISE_RULE.format(tag=" or ".join(tags)) if tags else NO_PROMISE_RULE]
    if loop.completion_check:
        rules.append(CHECK_RULE.format(check=loop.completion_check))
    return "\n".join(rules)


def advice(loop: Loop, event: Event) -> list[str]:
    """Tell the agent what it may have forgotten, and what applies after this turn."""
    lines = []
    if loop.recent_commits:
        lines.append("Recent commits: " + "; ".join(loop.recent_commits[-5:]))
    if loop.edited:
        lines.append("Edited in the last iteration: " + listing(loop.edited, 10))
    if refused := objection(loop, event.text):
        lines.append(f"Your promise was not accepted: {refused}.")
    if refused or (loop.idle and loop.watched):
        lines.append(BLOCKED_HINT)
    if event.background:
        lines.append(WAITING_HINT)
    return lines


def briefing(loop: Loop, task: str, notes: list[str]) -> str:
    """Put together all that the agent needs for an iteration, even with no other context."""
    parts = [f"{REFEED_MARK} {position(loop)}]", task, "\n".join([*notes, finishing_rule(loop)])]
    return "\n\n".join(part for part in parts if part)


def terms(loop: Loop) -> list[str]:
    """Say what ends a loop, as Ralph understood it."""
    goals = [f"<promise>{loop.completion_promise}</promise>"] if loop.completion_promise else []
    goals += [f"a promise matching /{loop.completion_regex}/"] if loop.completion_regex else []
    goal = " or ".join(goals) or "never: there is no promise, so it runs until a limit"
    goal += " (in any case)" if loop.promise_case_insensitive else ""
    goal += f", after `{loop.completion_check}` passes" if loop.completion_check else ""
    limits = [count(loop.max_iterations, "iteration") if loop.max_iterations else "unlimited turns"]
    limits += [duration(loop.max_duration)] if loop.max_duration else []
    limits += [f"{loop.stall_limit} idle in a row"] if loop.stall_limit else []
    return [f"Done:    {goal}", f"Limits:  {', '.join(limits)}"]


def achievements(loop: Loop) -> str:
    """Say how long a loop worked and what it changed."""
    files = count(len(loop.files), "file") + (" or more" if len(loop.files) == KEPT_FILES else "")
    return f"{duration(loop.seconds)}, {count(loop.commits, 'commit')}, {files} edited"


def history_line(loop: Loop, message: str) -> str:
    """Say on one line what the iteration under way has done."""
    deeds = [count(loop.actions, "action")] if loop.watched else []
    deeds += [count(loop.new_commits, "commit")] if loop.new_commits else []
    deeds += [f"edited {listing(loop.edited, 2)}"] if loop.edited else []
    if refused := objection(loop, message):
        deeds.append(f"promise refused: {refused}")
    else:
        deeds += [f"check {loop.check}"] if loop.check else []
        deeds += [f'"{brief(message, 50)}"'] if message.strip() else []
    return f"{loop.iteration:>4} {duration(time.time() - loop.iteration_at):>6}  {', '.join(deeds)}"


def resume_command(loop: Loop, command: str) -> str:
    """Return what to type to resume a loop, with a higher cap if its own is used up."""
    higher = f" --max-iterations {loop.iteration * 2}" if cap_used_up(loop) else ""
    return f"{command} --resume{higher}"


def summary(loop: Loop, command: str) -> str:
    """Say why a loop ended, how far it got, and how to go on."""
    lines = [
        f"Ralph loop {loop.id} ended at iteration {position(loop)} ({loop.status}): {loop.reason}.",
        f"{achievements(loop)}.",
    ]
    if loop.status != "completed":
        lines[-1] += f" To go on: {resume_command(loop, command)}"
    return "\n".join(lines)


# ==================================================================================================
# Hosts: a host is a reader, a writer, its command files and an entry in HOSTS
# ==================================================================================================


class Reply(Record):
    """What Ralph has to say to an event."""

    notice = ""  # for the user
    context = ""  # for the agent, beside a prompt
    refeed = ""  # for the agent, in place of stopping
    answer = ""  # for the user, in place of sending a prompt


def read_command(event: Event, prompt: str, names: dict[str, str], prefix: str = "") -> None:
    """Read a prompt, which is one of Ralph's commands only if it starts with one."""
    event.kind, event.text = "prompt", prompt.strip()
    event.automatic = event.text.startswith(REFEED_MARK)
    for command, name in names.items():
        if event.text[:1] == "/" and (typed := re.match(rf"/{prefix}{name}(?!\S)", event.text)):
            event.command, event.text = command, event.text[typed.end() :]


SKILL_NAMES = {
    "loop": "ralph-loop", "status": "ralph-status", "cancel": "cancel-ralph", "help": "ralph-help",
}  # fmt: skip


def markdown_command(command: str, body: str, *settings: str) -> str:
    """Write a command file with front matter."""
    head = [SIGNATURE, f"name: {SKILL_NAMES[command]}", f"description: {DESCRIPTIONS[command]}"]
    return "\n".join(["---", *head, *settings, "---", "", body, ""])


# --- Claude Code ---

CLAUDE_TOOLS = "^(Bash|PowerShell|Edit|MultiEdit|Write|NotebookEdit|mcp__.*)$"
CLAUDE_WAKE_UPS = ("<task-notification>", "Your claude.ai usage limit has reset")


def claude_failure(payload: Json) -> str:
    """Say why a tool call did not succeed. Claude reports some of those as successes."""
    result = payload.get("tool_response")
    if dig(result, "timedOutAfterMs") or "timed out" in text_at(payload, "error")[:80]:
        return "timed out"
    if dig(result, "backgroundTaskId") or dig(payload, "tool_input", "run_in_background"):
        return "was sent to the background"
    if dig(result, "interrupted") or payload.get("is_interrupt"):
        return "was interrupted"
    if payload.get("hook_event_name") == "PostToolUseFailure":
        first_line = brief(text_at(payload, "error").partition("\n")[0], 60)
        killed = re.fullmatch("Exit code (129|130|137|143)", first_line)
        return f"{'was killed by a signal' if killed else 'failed'} ({first_line})"
    meaning = text_at(result, "returnCodeInterpretation")
    return f"failed ({brief(meaning, 60)})" if meaning else ""


def read_claude(payload: Json) -> Event:
    """Read a payload of Claude Code."""
    name, tool = text_at(payload, "hook_event_name") or "Stop", payload.get("tool_input")
    event = Event(conversation=text_at(payload, "session_id"), turn=text_at(payload, "prompt_id"))
    event.folders = [os.environ.get("CLAUDE_PROJECT_DIR", ""), text_at(payload, "cwd")]
    if name == "UserPromptSubmit":
        prompt = text_at(payload, "prompt")
        if "<pasted_content" in prompt:
            prompt = re.sub(
                r'<pasted_content id="\w+">\n?|\n?</pasted_content id="\w+">', "", prompt
            )
        read_command(event, prompt, SKILL_NAMES, prefix="(?:ralph:)?")
        event.automatic, event.queued = event.text.startswith(CLAUDE_WAKE_UPS), True
    elif name.startswith("PostToolUse") and re.match(CLAUDE_TOOLS, text_at(payload, "tool_name")):
        event.kind, event.failure = "action", claude_failure(payload)
        event.seconds = number_at(payload, "duration_ms") / 1000
        if payload["tool_name"] in ("Bash", "PowerShell"):
            event.shell = text_at(tool, "command")
        elif not text_at(payload, "tool_name").startswith("mcp__"):
            event.edited = text_at(tool, "file_path") or text_at(tool, "notebook_path")
    elif name == "Stop":
        event.kind, event.text = "stop", text_at(payload, "last_assistant_message")
        event.transcript = "" if event.text else text_at(payload, "transcript_path")
        tasks = list_at(payload, "background_tasks")
        running = [task for task in tasks if dig(task, "status") in (None, "running", "pending")]
        event.background = [text_at(task, "type") for task in running]
    elif name == "StopFailure":
        event.kind, event.usage_limit = "stop", payload.get("error") == "rate_limit"
        causes = [
            text_at(payload, "error") or "unknown",
            text_at(payload, "last_assistant_message"),
        ]
        event.failure = ": ".join(filter(None, causes))
    elif name == "SessionEnd":
        event.kind = "close"
    return event


def write_claude(event: Event, reply: Reply) -> Json:
    """Write a reply for Claude Code."""
    output: Json = {"systemMessage": reply.notice} if reply.notice else {}
    if reply.refeed or reply.answer:
        output.update(decision="block", reason=reply.refeed or reply.answer)
    if reply.context or reply.answer:
        detail = (
            {"additionalContext": reply.context}
            if reply.context
            else {"suppressOriginalPrompt": True}
        )
        output["hookSpecificOutput"] = {"hookEventName": "UserPromptSubmit", **detail}
    return output


def claude_files(runs: list[str]) -> dict[str, str]:
    """Write Claude Code's commands. Inline shell runs unprompted when allowed-tools names it."""
    hidden, files = "disable-model-invocation: true", {}
    for command, name in SKILL_NAMES.items():
        if command == "loop":
            body = LOOP_TEXT + CLAUDE_LOOP_TEXT.format(run=runs[0])
            setting = 'argument-hint: "PROMPT [--max-iterations N] [--completion-promise TEXT]"'
        else:
            calls = [f"{run} {command}" for run in runs]
            body = RELAY_TEXT.format(run=" || ".join(calls))
            setting = "allowed-tools: " + json.dumps([f"Bash({call})" for call in calls])
        files[f"commands/{name}.md"] = markdown_command(command, body, hidden, setting)
    return files


# --- Gemini CLI ---

GEMINI_NAMES = {command: f"ralph:{command}" for command in DESCRIPTIONS}
GEMINI_TOOLS = "^(run_shell_command|write_file|replace|mcp_.*)$"


def gemini_failure(result: object) -> str:
    """Say why a shell call did not succeed. Gemini tells only in the text meant for the model."""
    text = text_at(result, "llmContent").strip()
    text = text.removeprefix("<untrusted_context>").removesuffix("</untrusted_context>").strip()
    for line in reversed(text[-2000:].split("\n")):
        label, _, value = line.partition(": ")
        if label == "Signal":
            return f"was killed by signal {brief(value, 20)}"
        if label == "Exit Code" and value != "0":
            return f"failed (Exit code {brief(value, 20)})"
        if label not in ("Process Group PGID", "Background PIDs"):
            break
    if text.startswith("Output:") and not dig(result, "error"):
        return ""
    if "background" in text[:100]:
        return "was sent to the background"
    return "timed out" if "timeout" in text[:100] else "did not run to its end"


def read_gemini(payload: Json) -> Event:
    """Read a payload of Gemini CLI."""
    name, prompt = payload.get("hook_event_name"), text_at(payload, "prompt").strip()
    tool, result = payload.get("tool_input"), payload.get("tool_response")
    event = Event(conversation=text_at(payload, "session_id"), folders=[text_at(payload, "cwd")])
    event.turn = digest(prompt) if prompt and not prompt.startswith(REFEED_MARK) else ""
    if payload.get("tool_name") == "run_shell_command":
        event.shell, event.cwd = text_at(tool, "command"), text_at(tool, "dir_path")
    if name == "BeforeAgent":
        # A command arrives as its file's one paragraph, then the typed line if it had arguments.
        if marker := re.match(r"\[(ralph:\w+)\] ", prompt):
            typed = re.search(r"\n\r?\n/\S+", prompt)
            prompt = f"/{marker[1]} {prompt[typed.end() :] if typed else ''}"
        read_command(event, prompt, GEMINI_NAMES)
    elif name == "BeforeTool":
        event.kind = "begin"
    elif name == "AfterTool" and re.match(GEMINI_TOOLS, text_at(payload, "tool_name")):
        event.kind = "action"
        event.failure = (
            gemini_failure(result) if event.shell else text_at(result, "error", "message")
        )
        if payload["tool_name"] in ("write_file", "replace"):
            event.edited = text_at(tool, "file_path")
    elif name == "AfterAgent":
        event.kind, event.transcript = "stop", text_at(payload, "transcript_path")
        event.pile = text_at(payload, "prompt_response").removeprefix("[no response text]")
    elif name == "SessionEnd":
        event.kind = "close"
    return event


def write_gemini(event: Event, reply: Reply) -> Json:
    """Write a reply for Gemini CLI."""
    output: Json = {"systemMessage": reply.notice} if reply.notice else {}
    if reply.refeed or reply.answer:
        output.update(decision="deny", reason=reply.refeed or reply.answer)
    if reply.refeed:
        output["hookSpecificOutput"] = {"clearContext": True}
    if reply.context:
        detail = {"hookEventName": "BeforeAgent", "additionalContext": reply.context}
        output["hookSpecificOutput"] = detail
    return output


def gemini_files(runs: list[str]) -> dict[str, str]:
    """Write Gemini CLI's commands. Without {{args}} in them, typed text arrives unchanged."""
    files = {}
    for command, name in GEMINI_NAMES.items():
        body = LOOP_TEXT if command == "loop" else UNANSWERED_TEXT.format(mode=command)
        fields = {"description": DESCRIPTIONS[command], "prompt": f"[{name}] {body}"}
        lines = [f"{key} = {json.dumps(value)}" for key, value in fields.items()]
        files[f"commands/ralph/{command}.toml"] = "\n".join([SIGNATURE, *lines, ""])
    return files


# --- Cursor ---

CURSOR_TOOLS = "^(Shell|Write|Delete|MCP:.*)$"


def cursor_failure(payload: Json) -> str:
    """Say why a tool call did not succeed."""
    if payload.get("failure_type") == "timeout":
        return "timed out"
    if payload.get("hook_event_name") == "postToolUseFailure":
        return f"failed ({brief(text_at(payload, 'error_message'), 60)})"
    output = parse_object(text_at(payload, "tool_output")) or payload.get("tool_output")
    code = dig(output, "exitCode")
    if payload.get("tool_name") != "Shell" or code == 0:
        return ""
    if code is None:
        return "gave no exit code, as in the background"
    return f"failed (Exit code {brief(str(code), 20)})"


def read_cursor(payload: Json) -> Event:
    """Read a payload of Cursor."""
    name, tool = text_at(payload, "hook_event_name"), payload.get("tool_input")
    event = Event(conversation=text_at(payload, "conversation_id"))
    event.folders = [root for root in list_at(payload, "workspace_roots") if isinstance(root, str)]
    event.message_id = text_at(payload, "generation_id") or "unknown"
    if name == "beforeSubmitPrompt":
        read_command(event, text_at(payload, "prompt"), SKILL_NAMES)
    elif name.startswith("postToolUse") and re.match(CURSOR_TOOLS, text_at(payload, "tool_name")):
        event.kind, event.failure = "action", cursor_failure(payload)
        event.seconds = number_at(payload, "duration") / 1000
        if payload["tool_name"] == "Shell":
            event.shell = text_at(tool, "command")
            event.cwd = text_at(tool, "working_directory") or text_at(tool, "cwd")
        elif payload["tool_name"] in ("Write", "Delete"):
            event.edited = text_at(tool, "file_path") or text_at(tool, "path")
    elif name == "afterAgentResponse":
        event.kind, event.text = "message", text_at(payload, "text")
    elif name == "stop":
        event.kind, event.followups = "stop", int(number_at(payload, "loop_count"))
        event.aborted = payload.get("status") == "aborted"
        event.failure = "no cause given" if payload.get("status") == "error" else ""
    return event


def write_cursor(event: Event, reply: Reply) -> Json:
    """Write a reply for Cursor, which has no way to add context or to show a turn's notice."""
    if event.kind == "prompt":
        message = reply.answer or reply.notice
        return {"continue": not reply.answer, **({"user_message": message} if message else {})}
    if reply.notice:
        print(ascii(reply.notice), file=sys.stderr)  # Cursor keeps this in its hooks log
    return {"followup_message": reply.refeed} if reply.refeed else {}


def cursor_files(runs: list[str]) -> dict[str, str]:
    """Write Cursor's skills. Only the loop can also be asked for in plain words."""
    files = {}
    for command, name in SKILL_NAMES.items():
        if command == "loop":
            text = markdown_command(command, LOOP_TEXT + CURSOR_LOOP_TEXT)
        else:
            body = UNANSWERED_TEXT.format(mode=command)
            text = markdown_command(command, body, "disable-model-invocation: true")
        files[f"skills/{name}/SKILL.md"] = text
    return files


class Host(Record):
    """All that differs between hosts. The defaults only give each field its type."""

    name = ""
    read = staticmethod(read_claude)
    write = staticmethod(write_claude)
    files = staticmethod(claude_files)
    commands = SKILL_NAMES
    relays = False  # whether its command files can run this script
    default_cap = 50
    marker = ""  # a key that sets its payloads apart where an event's name does not
    shell_variable = ""  # set in the agent's shell
    conversation_variable = ""
    old_state = ""  # the state file of the tool that Ralph replaces there

    settings = ""  # the file that holds its hooks
    required: Json = {}  # what else that file needs
    hooks: dict[str, Json] = {}  # each event, and what its entry has besides the handler
    handler: Json = {}  # what a handler has besides its command
    nested = True  # whether an entry holds a list of handlers, or is one
    script = "ralph.py"  # a project's copy, as a hook command finds it
    guard = ""  # ends a hook command, so that a missing script is not taken for a decision


# fmt: off
HOSTS = {host.name: host for host in (
    Host(
        name="claude", read=read_claude, write=write_claude, files=claude_files, relays=True,
        shell_variable="CLAUDE_CODE_SESSION_ID", conversation_variable="CLAUDE_CODE_SESSION_ID",
        old_state=".claude/ralph-loop.local.md", settings=".claude/settings.json",
        script='"${CLAUDE_PROJECT_DIR}/ralph.py"', guard=" || exit 1",
        handler={"type": "command", "timeout": 30},
        hooks={
            "UserPromptSubmit": {}, "Stop": {}, "StopFailure": {}, "SessionEnd": {},
            "PostToolUse": {"matcher": CLAUDE_TOOLS},
            "PostToolUseFailure": {"matcher": CLAUDE_TOOLS},
        },
    ),
    Host(
        name="gemini", read=read_gemini, write=write_gemini, files=gemini_files,
        commands=GEMINI_NAMES, default_cap=5, marker="timestamp", shell_variable="GEMINI_CLI",
        old_state=".gemini/ralph/state.json", settings=".gemini/settings.json", guard="; exit 0",
        handler={"name": "ralph", "type": "command", "timeout": 30_000},
        hooks={
            "BeforeAgent": {}, "AfterAgent": {}, "SessionEnd": {},
            "BeforeTool": {"matcher": "^run_shell_command$"},
            "AfterTool": {"matcher": GEMINI_TOOLS},
        },
    ),
    Host(
        name="cursor", read=read_cursor, write=write_cursor, files=cursor_files,
        shell_variable="CURSOR_CONVERSATION_ID", conversation_variable="CURSOR_CONVERSATION_ID",
        old_state=".cursor/ralph/scratchpad.md", settings=".cursor/hooks.json",
        required={"version": 1}, nested=False, handler={"timeout": 30},
        hooks={
            "beforeSubmitPrompt": {}, "afterAgentResponse": {}, "stop": {"loop_limit": None},
            "postToolUse": {"matcher": CURSOR_TOOLS},
            "postToolUseFailure": {"matcher": CURSOR_TOOLS},
        },
    ),
)}
# fmt: on


def host_of(payload: Json, wired_for: str) -> Host:
    """Tell who sent a payload: by its event's name and, where hosts share one, by its marker."""
    name = text_at(payload, "hook_event_name")
    if "cursor_version" in payload:
        return HOSTS["cursor"]
    senders = [host for host in HOSTS.values() if name in host.hooks] or [HOSTS["claude"]]
    return max(senders, key=lambda host: (host.name == wired_for, host.marker in payload))


def read_event(host: Host, payload: Json) -> Event:
    """Read a payload, and make its folders real. A reader's `cwd` is relative to the payload's."""
    event = host.read(payload)
    folders = [resolve(folder) for folder in event.folders if folder]
    event.folders = list(dict.fromkeys(filter(os.path.isdir, folders))) or [resolve(".")]
    event.cwd = resolve(text_at(payload, "cwd") or event.folders[0], event.cwd)
    event.host, event.conversation = host.name, event.conversation or "unknown"
    return event


def command_for(host: str, command: str) -> str:
    """Return what a user types for a command, in a host or else in a terminal."""
    if host in HOSTS:
        return "/" + HOSTS[host].commands[command]
    return "python ralph.py " + command.replace("loop", "setup")


def usage(host: str) -> str:
    """Return the help for the loop command."""
    loop, status, cancel = (command_for(host, name) for name in ("loop", "status", "cancel"))
    cap = HOSTS.get(host, Host()).default_cap
    return USAGE.format(command=loop, status=status, cancel=cancel, cap=cap)


# ==================================================================================================
# A loop's life: start, resume, next iteration, end
# ==================================================================================================


def default_cap(host: str) -> int:
    """Return the cap of a loop whose user gave none."""
    value = os.environ.get("RALPH_DEFAULT_MAX_ITERATIONS", "").strip()
    if value:
        return parse_number("RALPH_DEFAULT_MAX_ITERATIONS", value)
    return HOSTS.get(host, Host()).default_cap


def apply_options(loop: Loop, options: Json) -> None:
    """Give a loop the options that the user named, and keep its others."""
    if options.get("unlimited"):
        loop.max_iterations = 0
    vars(loop).update({name: options[name] for name in options if name in Loop.__annotations__})
    if loop.completion_check and not (loop.completion_promise or loop.completion_regex):
        loop.completion_promise = "DONE"


def expand_file(root: str, cwd: str, text: str, options: Json) -> tuple[str, Json]:
    """Read the prompt file, if the options name one. Its text becomes the option `task`."""
    if "prompt_file" not in options:
        return text, options
    path = resolve(cwd, str(options.pop("prompt_file")))
    task, from_file = read_prompt_file(path)
    if os.path.basename(path) == ARGUMENTS_FILE:  # it holds just what the user typed
        return expand_file(root, cwd, f"{task}\n\n{text}".strip(), {**from_file, **options})
    if options.get("unlimited"):
        from_file.pop("max_iterations", None)
    if not task and not from_file:
        raise RalphError(f"{path} is empty. Write the prompt in it.")
    source = {"task": task, "prompt_file": inside(root, path)} if task else {"prompt_file": ""}
    return text, {**from_file, **options, **source}


def new_loop(host: str, text: str, options: Json) -> Loop:
    """Make a loop of a prompt and options."""
    now = time.time()
    loop = Loop(id=os.urandom(4).hex(), started_at=now, resumed_at=now, iteration_at=now)
    if "max_iterations" not in options and not options.get("unlimited"):
        loop.max_iterations = default_cap(host)
    apply_options(loop, options)
    if loop.task and text:
        loop.instructions = [text]
    goal = loop.completion_promise or loop.completion_regex
    loop.task = loop.task or text or (goal and f"Work until this promise is true: {goal}")
    if not loop.task:
        raise RalphError(f"There is no prompt. Try: {command_for(host, 'loop')} Fix the tests")
    check_size(loop.prompt)
    return loop


def open_iteration(loop: Loop) -> None:
    """Count one more iteration."""
    loop.status, loop.reason = "running", ""
    loop.iteration, loop.iteration_at = loop.iteration + 1, time.time()


def close_iteration(loop: Loop, message: str = "") -> None:
    """Write the iteration under way into the history, and clear it."""
    if loop.cwd:
        record_commits(loop)
    loop.history = [*loop.history, history_line(loop, message).rstrip()][-KEPT_LINES:]
    loop.actions, loop.new_commits, loop.edited = 0, 0, []
    loop.check = loop.message = loop.message_id = ""


def end_loop(store: Store, loop: Loop, status: str, reason: str) -> str:
    """Save a loop as ended, and return its summary."""
    if loop.status == "running":
        close_iteration(loop)
    loop.status, loop.reason = status, reason
    loop.continuable = status in ("interrupted", "error")
    store.save(loop)
    text = summary(loop, command_for(loop.host, "loop"))
    totals = {"seconds": round(loop.seconds), "commits": loop.commits}
    store.log("loop_ended", loop, status=status, reason=reason, **totals, summary=text)
    store.prune()
    return text


def bind(store: Store, loop: Loop, event: Event) -> None:
    """Give a loop to an event's conversation and turn. With no event kind, no hook is involved."""
    loop.host, loop.conversation, loop.cwd = event.host, event.conversation, event.cwd
    loop.owner, loop.turn, loop.followups = SCRIPT if event.kind else "", event.turn, 0
    loop.watched, loop.continuable = event.kind in ("prompt", "action"), False
    store.seat(loop)


def loop_to_resume(store: Store, event: Event) -> Loop:
    """Pick the caller's unfinished loop, else the latest one that ended unfinished."""
    loops, faults = store.loops()
    unfinished = [loop for loop in loops if loop.status != "completed"]
    own = [loop for loop in unfinished if loop.conversation == event.conversation != ""]
    if choices := own or [loop for loop in unfinished if not loop.live]:
        return max(choices, key=lambda loop: (loop.live, loop.updated_at))
    hints = [
        f"Loop {loop.id} is still marked {loop.status}. If its conversation is gone, first use: "
        f"{command_for(event.host, 'cancel')} {loop.id}"
        for loop in unfinished[:1]
    ]
    raise RalphError(" ".join([NOTHING_TO_RESUME, *hints, *faults]))


def resume(loop: Loop, host: str, text: str, options: Json) -> Loop:
    """Ready a loop for its next iteration, with a new clock and idle count."""
    apply_options(loop, options)
    if cap_used_up(loop):
        command = resume_command(loop, command_for(host, "loop"))
        raise RalphError(f"Loop {loop.id} has used up its iterations. Raise its cap: {command}")
    loop.instructions = [*loop.instructions, text] if text else loop.instructions
    check_size(loop.prompt)
    if loop.status == "running":
        close_iteration(loop)
    loop.earlier_seconds, loop.resumed_at = max(0.0, loop.seconds), time.time()
    loop.idle = loop.silent = loop.heard = 0
    open_iteration(loop)
    return loop


def launch(store: Store, loop: Loop, event: Event) -> list[str]:
    """Save a new or resumed loop in the place of the caller's last, and say so."""
    lines, earlier = [], store.occupant(event.host, event.conversation)
    if earlier and earlier.live and earlier.id != loop.id:
        end_loop(store, earlier, "interrupted", "a new loop took its place")
        lines.append(f"Loop {earlier.id} is interrupted at iteration {earlier.iteration}.")
    problem = reread_prompt(store, loop)
    bind(store, loop, event)
    loop.request = digest(event.turn + event.text)
    read_commits(loop)  # those made so far are not this iteration's
    store.save(loop)
    store.log("loop_started", loop, host=loop.host, max_iterations=loop.max_iterations)
    verb = f"resumed at iteration {loop.iteration}" if loop.iteration > 1 else "started"
    return [*lines, *filter(None, [problem]), f"Ralph loop {loop.id} {verb}."]


def reread_prompt(store: Store, loop: Loop) -> str:
    """Take up edits to the prompt file. If it is unusable the last text serves: say why."""
    path = resolve(store.root, loop.prompt_file)
    if loop.prompt_file and inside(store.root, path) and os.path.exists(path):
        try:
            loop.task = read_prompt_file(path)[0] or loop.task
        except (RalphError, OSError) as error:
            return f"{loop.prompt_file} was not read again: {error}"
    return ""


def task_text(store: Store, loop: Loop, room: int, name_file: bool = False) -> str:
    """Return the prompt as the agent gets it: itself if there is room, else a file that has it."""
    has_room = len(loop.prompt.encode("utf-16-le", "replace")) <= 2 * room  # as the hosts count
    if has_room and not name_file:
        return loop.prompt
    write_text(copy := store.side_file(loop, ".md"), loop.prompt)
    # Gemini's file tool refuses what git ignores, so the user's own file is the better one.
    own = loop.prompt_file and not loop.instructions
    where = resolve(store.root, loop.prompt_file) if own else f"{copy} (use the shell if need be)"
    if has_room:
        return f"Your task follows. Its exact text is in {where}\n\n{loop.prompt}"
    return f"Your task is too long to repeat here. First read all of {where}"


def has_other_owner(loop: Loop) -> bool:
    """Tell whether another copy of this script drives a loop, as when Ralph is installed twice."""
    return loop.owner not in ("", SCRIPT) and os.path.exists(loop.owner)


def start(store: Store, event: Event, text: str, options: Json) -> tuple[Loop, list[str]]:
    """Start or resume a loop. Return it with the news, of which a second copy has none."""
    text, options = expand_file(store.root, event.cwd, text, options)
    loop = None if options.get("resume") else new_loop(event.host, text, options)
    if loop:
        loop.folder = inside(store.root, event.folders[0]) or "."
    elif not os.path.isdir(store.folder):
        raise RalphError(NOTHING_TO_RESUME)
    with store:
        twin = store.occupant(event.host, event.conversation) if event.kind else None
        if twin and has_other_owner(twin) and twin.request == digest(event.turn + event.text):
            return twin, []
        loop = loop or resume(loop_to_resume(store, event), event.host, text, options)
        return loop, launch(store, loop, event)


# ==================================================================================================
# The older tools' state files
# ==================================================================================================


def front_matter_value(text: str) -> str:
    """Read a value as the older tools, or an agent imitating them, would have written it."""
    text = text.strip()
    if quoted := re.fullmatch(r"""(["'])(.*)\1(?: +#.*)?""", text):
        escaped = r'\\(["\\])' if '\\"' in text else "'(')"
        return re.sub(escaped, r"\1", quoted[2])
    text = text.partition(" #")[0].strip()
    return "" if text.lower() in ("null", "~") else text


def parse_old_state(text: str) -> dict[str, str]:
    """Read JSON or Markdown with front matter, as text under the names that Ralph uses."""
    if (state := parse_object(text)) is not None:
        names = {"current_iteration": "iteration", "original_prompt": "prompt"}
        return {names.get(key, key): str(state[key]) for key in state if state[key] is not None}
    parts = re.split(r"(?m)^---[ \t]*$", text.lstrip(), maxsplit=2)
    if len(parts) != 3 or parts[0]:
        raise RalphError("It is neither a JSON object nor front matter between two --- lines.")
    pairs = (line.partition(":") for line in parts[1].split("\n"))
    fields = {key.strip().lower(): front_matter_value(value) for key, _, value in pairs}
    return {**fields, "prompt": parts[2]}


def parse_time(text: str) -> float | None:
    """Read an ISO 8601 time."""
    date = r"(2\d\d\d)-(\d\d)-(\d\d)[T ](\d\d):(\d\d):(\d\d)[.\d]*(?:Z|([-+])(\d\d):?(\d\d))"
    if not (match := re.match(date, text)):
        return None
    year, month, day, hour, minute, second = map(int, match.groups()[:6])
    ahead = int(match[7] + "1") * (int(match[8]) * 3600 + int(match[9]) * 60) if match[7] else 0
    return time.mktime((year, month, day, hour, minute, second, 0, 0, 0)) - time.timezone - ahead


def convert_old_state(path: str, event: Event) -> Loop | None:
    """Make a loop of an older tool's file, unless it is over or may be another conversation's."""
    fields = parse_old_state(read_text(path))
    started = parse_time(fields.get("started_at", "")) or os.path.getmtime(path)
    named = fields.get("session_id") or fields.get("conversation_id")
    ours = named == event.conversation if named else time.time() - started <= CLAIM_SECONDS
    if not ours or fields.get("active", "true").lower() not in ("true", "yes"):
        return None
    options: Json = {}
    for flag in (*NUMBER_OPTIONS, "--max-duration", *TEXT_OPTIONS):
        if value := fields.get(flag[2:].replace("-", "_")):
            set_option(options, flag, value)
    options["promise_case_insensitive"] = fields.get("promise_case_insensitive") in ("true", "True")
    loop = new_loop(event.host, fields.get("prompt", "").strip(), options)
    loop.iteration = max(1, parse_number("iteration", fields.get("iteration", "1")))
    loop.started_at = started
    return loop


def find_old_loop(store: Store, event: Event) -> tuple[Loop | None, str]:
    """Return the older tool's loop that this conversation should take over, and its file."""
    for folder in dict.fromkeys([*event.folders, store.root]):
        path = os.path.join(folder, HOSTS[event.host].old_state)
        try:
            if os.path.isfile(path) and (loop := convert_old_state(path, event)):
                return loop, path
        except RalphError as error:
            if event.kind == "stop" and time.time() - os.path.getmtime(path) <= CLAIM_SECONDS:
                raise RalphError(f"Cannot take over {path}: {error}") from None
        except FileNotFoundError:  # another hook has just taken it over
            continue
    return None, ""


# ==================================================================================================
# Status and cancel
# ==================================================================================================

STATUS_KEYS = (
    "id", "host", "status", "reason", "iteration", "max_iterations", "max_duration", "stall_limit",
    "completion_promise", "completion_regex", "promise_case_insensitive", "completion_check",
    "prompt", "prompt_file", "commits", "recent_commits", "files",
)  # fmt: skip


def status_json(loop: Loop) -> Json:
    """Describe a loop to a program. What is not set is null."""
    fields = {key: None if (value := getattr(loop, key)) == "" else value for key in STATUS_KEYS}
    times = {"started_at": timestamp(loop.started_at), "updated_at": timestamp(loop.updated_at)}
    return {**fields, **times, "seconds": max(0, round(loop.seconds))}


def next_step(loop: Loop, host: str) -> str:
    """Say what the user can type next."""
    again, cancel = resume_command(loop, command_for(host, "loop")), command_for(host, "cancel")
    if loop.live and not loop.conversation:
        return f"send your agent any message in this project, or end it: {cancel} {loop.id}"
    if loop.live:
        return f'if it has gone quiet, type "continue" in its chat, or end it: {cancel} {loop.id}'
    if loop.status == "completed":
        return "nothing to resume; review the changes"
    return again + (" YOUR ANSWER" if loop.status == "blocked" else "")


def describe(loop: Loop, host: str) -> str:
    """Describe a loop to a person, in a few lines."""
    filled = min(20, 20 * loop.iteration // loop.max_iterations) if loop.max_iterations else 0
    state = f"{loop.status}: {loop.reason}" if loop.reason else loop.status
    lines = [
        f"Ralph loop {loop.id} ({loop.host or 'no host yet'}) {state}",
        f"[{'#' * filled:-<20}] iteration {position(loop)}, {achievements(loop)}",
        f"Prompt:  {brief(loop.prompt, 68)}",
        *terms(loop),
        f"Active:  {duration(time.time() - loop.updated_at)} ago",
        *([f"Commits: {listing(loop.recent_commits[::-1][:3], 3)}"] if loop.commits else []),
        *([f"Edited:  {listing(loop.files, 5)}"] if loop.files else []),
        *(["Recent iterations:", *loop.history] if loop.history else []),
        f"Next:    {next_step(loop, host or loop.host)}",
    ]
    return "\n  ".join(lines)


def status_text(loops: list[Loop], host: str) -> str:
    """Describe the live loops, and of the others the last to start and the last to end."""
    ended = [loop for loop in loops if not loop.live]
    latest = [*ended[:1], *sorted(ended, key=lambda loop: loop.updated_at)[-1:]]
    shown = [describe(loop, host) for loop in loops if loop.live or loop in latest]
    return "\n\n".join(shown) or "No Ralph loop has run in this project."


def loops_to_cancel(loops: list[Loop], caller: Event, target: str) -> list[Loop]:
    """Pick the loops that a cancel means. A conversation never picks another's by default."""
    live = [loop for loop in loops if loop.live]
    if target == "--all":
        return live
    if target:
        if target not in [loop.id for loop in loops]:
            raise RalphError(f"There is no loop {brief(target)}.{cancel_choices(live, caller)}")
        return [loop for loop in live if loop.id == target]
    if caller.conversation:
        own = [loop for loop in live if loop.conversation == caller.conversation]
        return own or [loop for loop in live if not loop.conversation]
    if len(live) > 1:
        raise RalphError(f"Several loops are running.{cancel_choices(live, caller)}")
    return live


def cancel_choices(live: list[Loop], caller: Event) -> str:
    """List live loops, and say how to cancel one."""
    lines = [f"  {one.id}  iteration {position(one)}  {brief(one.prompt, 50)}" for one in live]
    remedy = f" Use {command_for(caller.host, 'cancel')} with --all or one of these ids:"
    return "\n".join([remedy, *lines]) if live else ""


def cancel(store: Store, caller: Event, target: str) -> str:
    """End loops, and say where each was."""
    loops, faults = store.loops()
    if loops_to_cancel(loops, caller, target):
        with store:
            chosen = loops_to_cancel(store.loops()[0], caller, target)
            ended = [end_loop(store, loop, "cancelled", "the user cancelled it") for loop in chosen]
        return "\n".join(ended) or "The loop has just ended by itself."
    if faults:
        raise RalphError("\n".join(faults))
    others = cancel_choices([loop for loop in loops if loop.live], caller)
    return f"No Ralph loop to cancel{' here' if others else ''}.{others}"


# ==================================================================================================
# The hook
# ==================================================================================================


def announce(store: Store, loop: Loop, news: list[str], typed: bool = False) -> Reply:
    """Tell the user and the agent that a loop begins with this prompt."""
    task = "" if typed else task_text(store, loop, MAX_CONTEXT, name_file=True)
    notice = "\n".join([*news, f"Prompt:  {brief(loop.prompt, 200)}", *terms(loop)])
    return Reply(notice=notice, context=briefing(loop, task, []))


def on_loop_command(store: Store, event: Event) -> Reply:
    """Start or resume a loop from what the user typed."""
    text, options = parse_text(event.text)
    typed = bool(text) and "prompt_file" not in options and "resume" not in options
    loop, news = start(store, event, text, options)
    return announce(store, loop, news, typed) if news else Reply()


def on_command(store: Store, event: Event) -> Reply:
    """Answer one of Ralph's own commands, with no model request."""
    arguments = event.text.strip()
    if event.command == "loop" and arguments not in ("-h", "--help"):
        return on_loop_command(store, event)
    own = store.occupant(event.host, event.conversation)
    if own and own.live:
        with store:  # The host may count this as a new turn, but it is no newer prompt.
            if (own := load_loop(own.path)) and own.live:
                own.turn, own.followups = "", 0
                store.save(own, active=False)
    elif HOSTS[event.host].relays and not arguments:
        return Reply()  # The command's file answers, in a turn that no loop takes for its own.
    if event.command == "status":
        loops, faults = store.loops()
        return Reply(answer="\n".join([status_text(loops, event.host), *faults]))
    if event.command == "cancel":
        return Reply(answer=cancel(store, event, arguments))
    return Reply(answer=usage(event.host))


def wake(store: Store, loop: Loop) -> None:
    """Begin the next iteration."""
    open_iteration(loop)
    store.save(loop)
    store.log("iteration_continue", loop)


def on_prompt(store: Store, loop: Loop, event: Event) -> Reply:
    """Deal with a prompt in a conversation whose loop is live, or was until the last turn."""
    same_turn = event.queued and event.turn == loop.turn != ""
    if loop.live and (event.automatic or same_turn):
        loop.turn, loop.message_id = event.turn or loop.turn, ""
        if loop.status == "running":
            store.save(loop)
        elif limit := limit_reached(loop, time.time()):
            return Reply(notice=end_loop(store, loop, *limit))
        else:
            wake(store, loop)
            context = briefing(loop, task_text(store, loop, MAX_CONTEXT), [])
            return Reply(notice=f"Ralph: iteration {position(loop)}", context=context)
    elif re.fullmatch(r"(?i)continue[.!]?", event.text) and not cap_used_up(loop):
        return announce(store, loop, launch(store, resume(loop, event.host, "", {}), event))
    elif loop.live:
        return Reply(notice=end_loop(store, loop, "interrupted", NEWER_PROMPT))
    elif not event.automatic:
        loop.continuable = False
        store.save(loop, active=False)
    return Reply()


def on_stop(store: Store, loop: Loop, event: Event) -> Reply:
    """Take stock of a turn, decide, and save the outcome before acting on it."""
    if loop.status == "waiting" and not limit_reached(loop, time.time()):
        wake(store, loop)  # no prompt hook has told of the wake-up
    record_message(loop, event)
    record_commits(loop)
    loop.idle = 0 if loop.actions or loop.new_commits else loop.idle + 1
    loop.silent = loop.silent + 1 if loop.idle and event.silent else 0
    status, reason = decide(loop, event, time.time())
    notes, refused = advice(loop, event), objection(loop, event.text)
    close_iteration(loop, event.text)
    loop.status, loop.reason, loop.followups = status, reason, event.followups + 1
    if not loop.live:
        return Reply(notice=end_loop(store, loop, status, reason))
    if status == "waiting":
        loop.turn = ""  # the wake-up will be a turn of its own
        store.save(loop)
        return Reply(notice=f"Ralph: waiting after iteration {position(loop)}: {reason}")
    problem = reread_prompt(store, loop)
    task = task_text(store, loop, MAX_REFEED)
    wake(store, loop)
    news = [
        f"Ralph: iteration {position(loop)}",
        refused and f"promise refused: {refused}",
        problem,
    ]
    return Reply(notice="; ".join(filter(None, news)), refeed=briefing(loop, task, notes))


def on_event(store: Store, loop: Loop, event: Event) -> Reply:
    """Apply an event to its conversation's loop."""
    loop.owner, loop.watched = SCRIPT, loop.watched or event.kind in ("prompt", "action")
    if event.kind == "prompt":
        return on_prompt(store, loop, event)
    if event.kind == "close":
        end_loop(store, loop, "interrupted", "its conversation ended")
        return Reply()
    if loop.status == "running":
        loop.turn = loop.turn or event.turn
    if event.kind == "stop":
        loop.cwd = event.cwd
        return on_stop(store, loop, event)
    if event.kind == "action":
        record_action(store.root, loop, event)
        loop.message_id = ""  # what was said before an action is not the last message
    elif event.kind == "message":
        loop.message, loop.message_id = event.text, event.message_id
    elif loop.completion_check and loop.completion_check in event.shell:
        loop.check_began_at = time.time()
    store.save(loop)
    return Reply()


def can_claim(loop: Loop, event: Event) -> bool:
    """Tell whether an event may take up a loop that has no conversation yet."""
    if not loop.live or loop.host not in ("", event.host) or event.aborted or event.automatic:
        return False
    return event.kind in ("prompt", "message", "stop") or (
        event.kind == "action" and loop.host != ""
    )


def loop_for(store: Store, event: Event) -> tuple[Loop | None, str]:
    """Find the loop that an event concerns, and the older tool's file if it comes from one."""
    own = load_loop(store.slot(event.host, event.conversation))
    if own and own.live:
        return (None if has_other_owner(own) else own), ""
    unclaimed = store.occupant("", "")
    if unclaimed and can_claim(unclaimed, event):
        return unclaimed, ""
    if event.kind in ("message", "stop", "action"):
        return find_old_loop(store, event)
    wanted = own and own.continuable and event.kind == "prompt" and not has_other_owner(own)
    return (own if wanted else None), ""


def await_message(store: Store, event: Event) -> None:
    """Give the turn's last message a moment: Cursor may report it after the turn's end."""
    deadline = time.monotonic() + REPLY_SECONDS
    while time.monotonic() < deadline:
        loop = loop_for(store, event)[0]
        if not loop or loop.message_id == event.message_id:
            return
        time.sleep(0.02)


def take_up(store: Store, loop: Loop, event: Event, old_file: str) -> list[str]:
    """Bind a loop that no hook has seen yet to this conversation, and say so."""
    if old_file:
        launch(store, loop, event)
        move(old_file, store.side_file(loop, ".old"))
        return [f"Ralph loop {loop.id} took over {HOSTS[event.host].old_state}."]
    from_terminal = not loop.host
    bind(store, loop, event)
    store.save(loop)
    told = from_terminal or event.kind == "prompt"
    return [f"Ralph loop {loop.id}, started from a terminal, now runs here."] if told else []


def handle(event: Event) -> Reply:
    """Answer an event. Where it concerns no loop, nothing is locked and nothing is written."""
    store = find_store(event.folders, event.host, event.conversation)
    if event.command:
        return on_command(store, event)
    seen, old_file = loop_for(store, event)
    if not seen:
        return Reply()
    if event.kind == "stop":  # The slow parts come before the lock, so that cancel never waits.
        event.text = event.text or read_transcript(event.transcript)
        if event.message_id and not (event.aborted or event.failure):
            await_message(store, event)
    with store:
        loop, old_file = loop_for(store, event)
        if not loop or (event.kind == "stop" and loop.iteration != seen.iteration):
            return Reply()  # it was cancelled meanwhile, or a twin of this hook counted the turn
        news = take_up(store, loop, event, old_file) if loop.live and not loop.owner else []
        if news and event.kind == "prompt":
            return announce(store, loop, news)
        reply = on_event(store, loop, event)
    reply.notice = "\n".join(filter(None, [*news, reply.notice]))
    return reply


def hook(args: list[str]) -> int:
    """Read one payload and write one reply. Any other exit code than 0 can make a host loop."""
    host, event = HOSTS["claude"], Event()
    try:
        payload = parse_object(decode(sys.stdin.buffer.read(), "replace"))
        if payload is None:
            raise RalphError("The hook's input is not a JSON object. Only a host should run it.")
        wired_for = " ".join(args).removeprefix("--host").strip(" =")
        host = host_of(payload, wired_for)
        event = read_event(host, payload)
        if args and wired_for not in HOSTS:
            raise RalphError(f"A hook takes only --host {'|'.join(HOSTS)}. Run install again.")
        if wired_for not in ("", host.name):
            host, event = HOSTS[wired_for], Event()  # Cursor also runs Claude's hooks
        reply = handle(event) if event.kind else Reply()
    except Exception as error:
        text = f"Ralph: {error if isinstance(error, (RalphError, OSError)) else repr(error)}"
        reply = Reply(answer=text) if event.command else Reply(notice=brief(text, 500))
    reply.notice, reply.answer = printable(reply.notice), printable(reply.answer)
    print(json.dumps(host.write(event, reply)))
    return 0


# ==================================================================================================
# Install
# ==================================================================================================

PYTHONS = ("python3", "python", "py -3")
PYTHON_COMMAND = r'("[^"$`!]*[^"$`!\\]"|[\w./:\\~+-]+)( [\w.+-]+)*'
OUR_HOOK = r"""(?<![\w.-])ralph\.py["']? (stop-)?hook\b"""


def launchers(host: Host, script: str, python: str = "") -> list[str]:
    """Return the ways to start a script, to be tried in turn if the host allows a shell list."""
    pythons = [python] if python else PYTHONS if host.guard else PYTHONS[:1]
    return [f"{name} -IS {script}" for name in pythons]


def hook_entries(host: Host, runs: list[str]) -> dict[str, list[Json]]:
    """Return a host's hooks as its settings hold them."""
    command = " || ".join(f"{run} hook --host {host.name}" for run in runs)
    guard = "; exit 0" if host.guard and len(runs) == 1 else host.guard  # PowerShell 5.1 has no ||
    handler = {"command": command + guard, **host.handler}
    entry: Json = {"hooks": [handler]} if host.nested else handler
    return {event: [{**extra, **entry}] for event, extra in host.hooks.items()}


def without_ralph(entries: list[object]) -> list[object]:
    """Return an event's entries without the handlers that run Ralph."""
    kept: list[object] = []
    for entry in entries:
        if isinstance(entry, dict) and (handlers := list_at(entry, "hooks")):
            if others := without_ralph(handlers):
                kept.append({**entry, "hooks": others})
        elif not re.search(OUR_HOOK, text_at(entry, "command")):
            kept.append(entry)
    return kept


def merge_hooks(settings: Json, ours: dict[str, list[Json]]) -> Json:
    """Return settings with these hooks in the place of Ralph's earlier ones."""
    old = settings.get("hooks", {})
    if not isinstance(old, dict) or not all(isinstance(old.get(name, []), list) for name in ours):
        raise RalphError('Its "hooks" is not an object with a list for each event.')
    hooks = dict(old)
    for name in {**old, **ours}:
        if entries := [*without_ralph(list_at(old, name)), *ours.get(name, [])]:
            hooks[name] = entries
        elif list_at(old, name):
            del hooks[name]
    if old and not hooks:
        return {key: value for key, value in settings.items() if key != "hooks"}
    return {**settings, "hooks": hooks} if hooks else settings


def put_file(path: str, text: str) -> None:
    """Write a file of the project, or with no text delete it and the folders that this empties."""
    if text:
        os.makedirs(os.path.dirname(os.path.realpath(path)), exist_ok=True)
        write_text(os.path.realpath(path), text)
    elif os.path.exists(path):
        os.remove(path)
        while (path := os.path.dirname(path)) and not (os.listdir(path) or os.path.islink(path)):
            os.rmdir(path)


def wire_settings(host: Host, ours: dict[str, list[Json]]) -> None:
    """Put these hooks into a host's settings, and keep all else in them."""
    text = read_text(host.settings) if os.path.exists(host.settings) else ""
    settings = parse_object(text) if text.strip() else {}
    if settings is None:
        raise RalphError("It has comments, or is not a JSON object.")
    merged = merge_hooks({**host.required, **settings} if ours else settings, ours)
    if merged != settings:
        indent = re.search(r'\n([ \t]+)"', text)
        text = json.dumps(merged, indent=indent[1] if indent else 2, ensure_ascii=False) + "\n"
        put_file(host.settings, "" if merged in ({}, host.required) else text)


def has_mark(path: str, mark: str) -> bool:
    """Tell whether a file holds a line that this script wrote."""
    return any(mark in decode(line, "replace") for line in read_tail(path, 1 << 20))


def install_host(host: Host, python: str, remove: bool) -> list[str]:
    """Wire a host into the current folder, or unwire it. Return what is left for the user to do."""
    python = python or ("python" if os.name == "nt" and not host.guard else "")
    runs, left = launchers(host, host.script, python), []
    ours = {} if remove else hook_entries(host, runs)
    try:
        wire_settings(host, ours)
    except RalphError as error:
        lines = json.dumps({**host.required, "hooks": ours}, indent=2)
        remedy = "Delete the hooks that run ralph.py." if remove else f"Paste this in:\n{lines}"
        left.append(f"{host.settings} was left untouched. {error} {remedy}")
    for name, text in host.files(runs).items():
        path = f"{os.path.dirname(host.settings)}/{name}"
        if not os.path.lexists(path) or has_mark(path, SIGNATURE):
            put_file(path, "" if remove else text)
        elif not remove:
            left.append(f"{path} is not Ralph's, and was kept. Rename it and install again.")
    return left


def copy_script() -> None:
    """Put this script into the current folder, over an earlier copy but over nothing else."""
    if os.path.realpath("ralph.py") != SCRIPT:
        if os.path.lexists("ralph.py") and not has_mark("ralph.py", REFEED_MARK):
            raise RalphError("This folder has a ralph.py that is not Ralph. Rename it first.")
        put_file("ralph.py", read_text(SCRIPT))


# ==================================================================================================
# The command line
# ==================================================================================================


def say(text: str, error: bool = False) -> None:
    """Print text in whatever encoding the console has."""
    stream = sys.stderr if error else sys.stdout
    data = printable(text).encode(stream.encoding, "backslashreplace")
    print(data.decode(stream.encoding), file=stream)


def find_caller() -> tuple[Store, Event]:
    """Return the project's store, and who calls: an agent's shell or else a plain terminal."""
    caller = Event(cwd=resolve("."), folders=[resolve(".")])
    for host in HOSTS.values():
        if os.environ.get(host.shell_variable) and not caller.host:
            caller.host = host.name
            caller.conversation = os.environ.get(host.conversation_variable or "-", "")
    return find_store(caller.folders, caller.host, caller.conversation), caller


def find_loops() -> tuple[Store, Event]:
    """Like `find_caller`, but from a worktree with no loops of its own, use the main one's."""
    store, caller = find_caller()
    main_store = Store(main_worktree(store.root))
    return (store if os.path.isdir(store.folder) else main_store), caller


def run_setup(words: list[str]) -> int:
    """Start or resume a loop from a shell."""
    store, caller = find_caller()
    if words in (["-h"], ["--help"]):
        say(usage(caller.host))
        return 0
    loop, news = start(store, caller, *parse_words(words))
    prompt = task_text(store, loop, MAX_REFEED)
    say("\n".join([*news, *terms(loop), "", prompt, "", finishing_rule(loop)]))
    if not caller.host:
        say("\nWithin an hour, send your agent any message in this project to set it going.")
    return 0


def run_status(as_json: bool, exit_code: bool) -> int:
    """Report on the project's loops, and change nothing."""
    store, caller = find_loops()
    loops, faults = store.loops()
    if as_json:
        print(json.dumps({"loops": [status_json(loop) for loop in loops]}, indent=2))
    elif loops or not faults:
        say(status_text(loops, caller.host))
    if faults:
        raise RalphError("\n".join(faults))
    completed = loops and max(loops, key=lambda loop: loop.resumed_at).status == "completed"
    return 1 if exit_code and not completed else 0


def run_install(names: list[str], python: str, remove: bool) -> int:
    """Wire hosts into the current folder, or unwire them."""
    if python and not re.fullmatch(PYTHON_COMMAND, python):
        raise RalphError("""--python takes plain words, like 'py -3' or '"/my tools/python"'.""")
    if not remove:
        copy_script()
    left = []
    for host in (HOSTS[name] for name in dict.fromkeys(names)):
        left += (undone := install_host(host, python, remove))
        if remove and not undone:
            say(f"Removed Ralph from {host.name}. ralph.py and {STATE_FOLDER} are yours to delete.")
        elif not undone:
            command = command_for(host.name, "loop")
            say(f"Installed. Start {host.name} in {os.getcwd()} and type: {command} YOUR TASK")
    if left:
        raise RalphError("\n".join(left))
    return 0


def run_mode(args: list[str]) -> int:
    """Parse the command line of the modes that take no prose, and run one."""
    import argparse

    parser = argparse.ArgumentParser(prog="ralph.py", description=(__doc__ or "").split("\n")[0])
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("setup", help="start or resume a loop")
    modes.add_parser("help", help="show the options of a loop")
    modes.add_parser("stop-hook", aliases=["hook"], help="answer a host's payload on stdin")
    status = modes.add_parser("status", help="show running loops, and how the latest one ended")
    status.add_argument("--json", action="store_true", help="describe every loop, as JSON")
    status.add_argument("--exit-code", action="store_true", help="exit 0 only if it completed")
    target = modes.add_parser("cancel", help="end a loop").add_mutually_exclusive_group()
    target.add_argument("id", nargs="?", help="the loop, if there are several")
    target.add_argument("--all", action="store_true", help="every loop of this project")
    install = modes.add_parser("install", help="wire this script into the current folder")
    install.add_argument("hosts", nargs="+", choices=HOSTS)
    install.add_argument("--remove", action="store_true", help="undo it")
    install.add_argument("--python", default="", metavar="CMD", help="the one interpreter to use")
    try:
        parsed = parser.parse_args(args)
    except SystemExit as stop:
        return 1 if stop.code else 0  # A host would take argparse's 2 for "keep going".
    if parsed.mode == "status":
        return run_status(parsed.json, parsed.exit_code)
    if parsed.mode == "install":
        return run_install(parsed.hosts, parsed.python, parsed.remove)
    if parsed.mode == "cancel":
        say(cancel(*find_loops(), "--all" if parsed.all else parsed.id or ""))
        return 0
    return run_setup(["--help"])


def main(args: list[str] | None = None) -> int:
    """Run one mode, and return the exit code."""
    args = sys.argv[1:] if args is None else args
    if args[:1] in (["stop-hook"], ["hook"]):
        return hook(args[1:])
    try:
        return run_setup(args[1:]) if args[:1] == ["setup"] else run_mode(args)
    except (RalphError, OSError) as error:
        say(f"ralph: {error}", error=True)
        return 1


if __name__ == "__main__":
    sys.exit(main())
