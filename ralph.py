#!/usr/bin/env python3
"""Ralph hands a coding agent the same prompt until the work is done or a limit is reached.

Copy this file into a project and run `python ralph.py install claude` (or gemini, or cursor).
The host then calls it as a hook, and data flows one way:

    payload -> event -> (loop, event) -> outcome -> saved loop -> the host's reply

It starts no process and opens no socket. Each section uses only the sections above it.

SPDX-License-Identifier: Apache-2.0
"""

# Every tool call pays for compiling this file and for each import. So argparse waits until it is
# needed, `X | None` is quoted for Python 3.9 rather than imported from the future, and texts are
# filled in with %: before Python 3.12, each field of an f-string starts a parser of its own.
import json
import os
import re
import sys
import time

# ===== Texts and limits ===========================================================================

FORMAT = 1  # of the state files
STATE_FOLDER = ".ralph-loop"
ARGUMENTS_FILE = ".ralph-args.txt"
CAP_VARIABLE = "RALPH_DEFAULT_MAX_ITERATIONS"
SCRIPT = os.path.realpath(__file__)

DEFAULT_STALL_LIMIT = 5
MAX_PROMPT_BYTES = 1 << 20
MAX_VALUE = 2_000  # characters in an option's value
MAX_REFEED = 40_000  # Claude cuts a re-feed somewhere past 50,000 characters
MAX_CONTEXT = 3_000  # and added context at 10,000
MAX_TAGS = 200  # judged in one message
KEPT_LOOPS = 20
KEPT_FILES = 200
KEPT_LINES = 8  # of recent iterations, and of recent commits
CLAIM_SECONDS = 3600
BUSY_SECONDS = 10
REPLY_SECONDS = 2
JITTER = 0.1  # seconds by which one hook may start later than another

LIVE = ("running", "waiting")
ENDED = (
    "completed", "max_iterations", "max_duration", "blocked", "stalled", "error", "interrupted",
    "cancelled",
)  # fmt: skip

REFEED_MARK = "[Ralph loop iteration"
PROMISE_RULE = (
    "When the task is completely done, end your last message with %s on a line of its own. "
    "Never give this promise falsely: not to leave the loop, and not because you are stuck."
)
CHECK_RULE = (
    "Before you promise, run exactly `%s` with your shell tool: in the project's folder, in "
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
TASK_FILE = "The exact text of your task is in %s (if your file tool refuses it, use the shell)."
MENTION = "the tag was quoted or part of a sentence"
NOTHING_TO_RESUME = "There is no unfinished loop to resume here."
STILL_RUNNING = "One is running in another conversation. If that is gone, first use: %s %s"
NOTHING_TO_CANCEL = "No Ralph loop to cancel here."
CANCEL_CHOICES = "These loops are running. Cancel one by its id, or all with --all:"
INSTALLED = "Installed. Start %s in this folder and type: %s YOUR TASK"
REMOVED = "Removed Ralph from %s. ralph.py and .ralph-loop are yours to delete."
TOO_LONG = "The prompt is over 1 MB. Shorten it, and let it name files to read."
IF_PROSE = "If it is part of the task, put it in `backticks`."
NO_VALUE = "%s needs a value, of up to %d characters. " + IF_PROSE
TWO_VALUES = "%s has two values. " + IF_PROSE
NEAR_MISS = "%s is not an option. Did you mean %s? " + IF_PROSE
BAD_REGEX = "--completion-regex is not a valid pattern (%s). Fix it."

USAGE = """\
Usage: {loop} PROMPT [options]

Hands the agent the same prompt each time it stops, until it is done or a limit is reached.

  --max-iterations N          At most N turns (default 50, on Gemini 5; 0 is unlimited)
  --unlimited                 Drop the default cap
  --completion-promise TEXT   Done when the agent outputs <promise>TEXT</promise> (or --promise)
  --completion-regex ERE      Done when the text in that tag matches
  --promise-case-insensitive  Ignore case in both
  --completion-check CMD      Done only if the agent's last action was CMD, and it passed
  --max-duration 90m          No new iteration after this long (s, m, h)
  --stall-limit N             End after N idle iterations in a row (default 5; 0 is off)
  --prompt-file PATH          Read prompt and options from a file; edit it to steer the loop
  --resume [TEXT]             As the first word: continue an unfinished loop, and add TEXT

Example: {loop} Fix the failing tests --completion-check "make test" --max-iterations 20
See also: {status}, {cancel}"""


# ===== Helpers ====================================================================================

Json = dict[str, object]
BUSY_ERRORS = (PermissionError, FileExistsError) if os.name == "nt" else BlockingIOError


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
    return found if isinstance(found, (int, float)) and 0 <= found < 1e10 else -1


def parse_object(text: str) -> "Json | None":
    """Return the JSON object in this text, or None if it holds anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def digest(text: str) -> str:
    """Return a short fingerprint that is safe as a file name."""
    number = int.from_bytes(text.encode("utf-8", "surrogatepass"), "big")
    return "%020x" % (number % (2**80 - 65))


def printable(text: str) -> str:
    """Replace the characters that could steer a terminal. An empty text costs no regex."""
    return text and re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", "?", text)


def say(text: str, error: bool = False) -> None:
    """Print text in whatever encoding the console has."""
    stream = sys.stderr if error else sys.stdout
    data = printable(text).encode(stream.encoding, "backslashreplace")
    print(data.decode(stream.encoding), file=stream)


def squeeze(text: str) -> str:
    """Reduce each run of whitespace to one space."""
    return " ".join(text.split())


def brief(text: str, width: int = 80) -> str:
    """Fit text on one line."""
    line = squeeze(text.lstrip()[: width * 10])
    return line if len(line) <= width else line[: width - 3] + "..."


def count(number: int, noun: str) -> str:
    """Say "1 commit" or "2 commits"."""
    return "%s %s%s" % (number, noun, "" if number == 1 else "s")


def listing(names: list[str], most: int) -> str:
    """Name the first few, and count the rest."""
    return joined(", ", *map(brief, names[:most]), names[most:] and "%s more" % (len(names) - most))


def duration(seconds: float) -> str:
    """Say "45s", "12m" or "1h30m"."""
    minutes, rest = divmod(max(0, round(seconds)), 60)
    if not minutes:
        return "%ss" % rest
    return re.sub(r"^0h|(?<=h)0m", "", "%sh%sm" % (minutes // 60, minutes % 60))


def timestamp(seconds: float) -> str:
    """Write a time in ISO 8601."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def joined(separator: str, *parts: object) -> str:
    """Join the parts that apply: those that are not empty, zero or false."""
    return separator.join(map(str, filter(None, parts)))


def resolve(folder: str, path: str = "") -> str:
    """Return the real path of `path` as seen from `folder`."""
    if os.name == "nt":  # Cursor writes /c:/work, and Git Bash /c/work
        folder, path = (re.sub(r"^/([A-Za-z]):?/", r"\1:/", part) for part in (folder, path))
    return os.path.realpath(os.path.join(folder, os.path.expanduser(path)))


def upward(path: str) -> list[str]:
    """Return a path and the folders above it."""
    parent = os.path.dirname(path)
    return [path, *upward(parent)] if parent != path else [path]


def inside(root: str, path: str) -> str:
    """Return a real path relative to `root`, or an empty string if it lies outside."""
    return os.path.relpath(path, root).replace(os.sep, "/") if root in upward(path) else ""


def decode(data: bytes, errors: str = "replace") -> str:
    """Decode UTF-8, or UTF-16 with a BOM, and drop any BOMs and carriage returns."""
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    text = data.decode(encoding, errors).lstrip("\ufeff")
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def wait_if_busy(error: OSError, since: float) -> None:
    """Pause before another try at a file that another process holds. Raise any other error."""
    if not isinstance(error, BUSY_ERRORS):
        raise error
    if time.time() > since + BUSY_SECONDS:
        raise OSError("Another process holds on to Ralph's files (%s). Try again." % error)
    time.sleep(0.01)


def read_bytes(path: str, tail: int = 1 << 24) -> bytes:
    """Return a file's last bytes, which is all of a small one. A missing file has none."""
    since = time.time()
    while os.path.isfile(path):
        try:
            with open(path, "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - tail))
                return file.read()
        except FileNotFoundError:
            break
        except OSError as error:
            wait_if_busy(error, since)
    return b""


def read_text(path: str) -> str:
    """Read a text file as people save it."""
    try:
        if "\0" not in (text := decode(read_bytes(path), "strict")):
            return text
    except UnicodeError:
        pass
    raise RalphError("%s is not UTF-8 text. Save it as UTF-8." % path)


def last_lines(path: str, size: int) -> list[bytes]:
    """Return the lines in the tail of a file that Ralph can do without, newest first."""
    try:
        return read_bytes(path, size).splitlines()[::-1]
    except OSError:
        return []


def move(source: str, target: str) -> None:
    """Rename in one step. Windows refuses while another process has either file open."""
    since = time.time()
    while True:
        try:
            return os.replace(source, target)
        except OSError as error:
            wait_if_busy(error, since)


def delete(path: str) -> None:
    """Remove a file, if it is there."""
    try:
        os.remove(path)
    except FileNotFoundError:
        return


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
        delete(draft)


# ===== Options: what the user typed is prose with options in it, not shell ========================

Request = tuple[str, Json]  # a prompt, and the options that came with it

TEXT_OPTIONS = ("--completion-promise", "--promise", "--completion-regex", "--completion-check")
NUMBER_OPTIONS = ("--max-iterations", "--stall-limit")
VALUE_OPTIONS = (*NUMBER_OPTIONS, "--max-duration", *TEXT_OPTIONS, "--prompt-file")
SWITCHES = ("--unlimited", "--promise-case-insensitive")

FLAG = r"[-\u2013\u2014]{1,3}[A-Za-z][A-Za-z0-9_-]*"  # editors turn -- into a long dash
TOKEN = r"```[\s\S]*?```|`{1,2}[^`\n]+`{1,2}|(?<!\S)" + FLAG  # code protects what is in it
TIME = r"([0-9]{1,6}(?:\.[0-9]+)?)([smh])"
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}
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
        return "(?:(?%s%s).)" % ("!" if negated else "=", "|".join(choices))

    try:
        python = re.sub(r"\\.|\[(\^?)(\]?(?:\[:\w+:\]|(?!\[:\w+:\])[^\]])*)\]", translate, pattern)
        return re.compile(python, re.IGNORECASE if ignore_case else 0)
    except (re.error, KeyError, OverflowError, RecursionError) as error:
        raise RalphError(BAD_REGEX % error) from None


def parse_number(name: str, value: str) -> int:
    """Read a count."""
    if not re.fullmatch("[0-9]{1,9}", value):
        raise RalphError("%s takes a whole number such as 20, not '%s'." % (name, brief(value, 40)))
    return int(value)


def parse_duration(value: str) -> int:
    """Read a time such as 90m or 1h30m, as seconds."""
    if not re.fullmatch("0|(?:%s){1,3}" % TIME, value.lower()):
        raise RalphError("--max-duration takes a time such as 90m or 8h, not '%s'." % brief(value))
    seconds = 0.0
    for number, unit in re.findall(TIME, value.lower()):
        seconds += float(number) * UNIT_SECONDS[unit]
    return max(1, round(seconds)) if seconds else 0


def field_for(flag: str) -> str:
    """Return the name that a loop has for an option."""
    return flag[2:].replace("-", "_")


def set_option(options: Json, flag: str, value: str) -> None:
    """Check an option's value, and keep it under the name that a loop has for it."""
    name = field_for("--completion-promise" if flag == "--promise" else flag)
    if name == "completion_promise":
        value = squeeze(re.sub("</?promise>", "", value))
    if not 0 < len(value.strip()) <= MAX_VALUE:
        raise RalphError(NO_VALUE % (flag, MAX_VALUE))
    parsed: object = value.strip()
    if flag in NUMBER_OPTIONS:
        parsed = parse_number(flag, value)
    elif flag == "--max-duration":
        parsed = parse_duration(value)
    elif flag == "--completion-regex":
        compile_ere(value)  # to refuse a bad one now
        parsed = value
    if options.setdefault(name, parsed) != parsed:
        raise RalphError(TWO_VALUES % flag)


def within_edits(word: str, other: str, edits: int) -> bool:
    """Tell whether this many added, dropped or changed letters turn one word into the other."""
    if abs(len(word) - len(other)) > edits or not edits or word == other:
        return word == other
    if word[:1] == other[:1]:
        return within_edits(word[1:], other[1:], edits)
    shorter = ((word[1:], other[1:]), (word[1:], other), (word, other[1:]))
    return any(within_edits(*pair, edits - 1) for pair in shorter)


def recognise(word: str, at_edge: bool, first: bool) -> str:
    """Return the option that a word names, or nothing if it is prose. Refuse a near miss.

    In the middle of a sentence a switch is prose, and so is --resume after the first word.
    """
    known = VALUE_OPTIONS + SWITCHES * at_edge + ("--resume",) * (first and at_edge)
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
        raise RalphError(NEAR_MISS % (word, " or ".join(meant)))
    return ""


def ends_prose(rest: str) -> bool:
    """Tell whether the end of the line comes next, or the start of an option or a near miss."""
    return bool(re.match(r"[ \t]*(\n|$|(--|[\u2013\u2014])(max|unli|prom|comp|stal))", rest))


def take_value(text: str, start: int, flag: str) -> tuple[str, int]:
    """Read the value that follows an option, and return it with the place where it ends."""
    word = re.compile(r"(?:=|\s+)(\S+)").match(text, start)
    if not word or re.match(r"(--|\u2014)[a-z]", word[1]):
        return "", start
    if closer := {**QUOTES, "`": "`"}.get(word[1][0]):
        quoted = re.compile(r".(.*?)%s(?!\S)" % closer).match(text, word.start(1))
        if not quoted:
            raise RalphError("The value of %s has an unclosed quote. Close it on that line." % flag)
        return quoted[1], quoted.end()
    rest = text[word.end() : word.end() + 200]
    if flag in TEXT_OPTIONS and not ends_prose(rest) and rest.lstrip()[:1] not in QUOTES:
        raise RalphError("It is unclear where the value of %s ends. Put it in quotes." % flag)
    return word[1], word.end()


def end_of_quote(text: str, start: int) -> int:
    """Return where a quotation that opens at `start` ends, or `start` if there is none."""
    if closer := QUOTES.get(text[start : start + 1]):
        apostrophe = "" if closer in '"\u201d' else r"(?!(?<=\w)%s\w)" % closer
        end = re.compile(r"(?<!\\)%s%s" % (apostrophe, closer)).search(text, start + 1)
        if end and not text[end.end() : end.end() + 1].strip():
            return end.end()
    return start


def take_options(text: str, start: int, options: Json) -> int:
    """Read the run of options at `start`, and return where it ends: `start` if it is prose."""
    end = start
    while word := re.compile(r"[ \t]*(%s)" % FLAG).match(text, end):
        follows = text[word.end() : word.end() + 200]
        at_edge = not follows[:1].strip() and (end > start or not start or ends_prose(follows))
        flag = recognise(word[1], at_edge, first=not end)
        if not flag:
            break
        if flag in VALUE_OPTIONS:
            value, end = take_value(text, word.end(), flag)
            set_option(options, flag, value)
        else:
            options[field_for(flag)], end = True, word.end()
    return end


def check_size(text: str, slack: int = 0) -> None:
    """Refuse a prompt that is past the limit."""
    if len(text.encode("utf-8", "replace")) > MAX_PROMPT_BYTES + slack:
        raise RalphError(TOO_LONG)


def parse_text(text: str) -> Request:
    """Split typed text into the prompt, unchanged, and the options."""
    check_size(text, slack=5 * MAX_VALUE)
    text = text.replace("\r\n", "\n").strip()
    options: Json = {}
    pieces: list[str] = []
    kept, place, quoted = 0, 0, None
    while found := re.compile(r"\S" if quoted is None else TOKEN).search(text, place):
        start = found.start()
        if (end := take_options(text, start, options)) > start:
            pieces.append(text[kept:start].rstrip(" \t"))
            blank = re.compile(r"[ \t]*\n?").match(text, end)
            starts_line = pieces[-1][-1:] in "\n"
            kept = place = blank.end() if blank and starts_line else end
        elif quoted is None:  # the first prose: if it is in quotes, they protect it
            place = end_of_quote(text, start)
            quoted = text[start:place]
        else:
            place = found.end()
    prompt = ("".join(pieces) + text[kept:]).strip()
    return (prompt[1:-1].strip() if prompt == quoted else prompt), options


def parse_words(words: list[str]) -> Request:
    """Split a shell's words into the prompt and the options."""
    options: Json = {}
    prose, rest, flag = [], list(words), "start"
    while rest:
        name, equals, value = (word := rest.pop(0)).partition("=")
        at_edge = not equals and bool(flag or ends_prose("".join(rest[:1])))
        flag = recognise(name, at_edge, flag == "start") if re.fullmatch(FLAG, name) else ""
        if flag in VALUE_OPTIONS:
            has_next = rest and not equals and not re.fullmatch(r"--[a-z]\S*", rest[0])
            set_option(options, flag, rest.pop(0) if has_next else value)
        elif flag:
            options[field_for(flag)] = True
        else:
            prose.append(word)
    return " ".join(prose).replace("\r\n", "\n").strip(), options


def read_prompt_file(path: str) -> Request:
    """Read the prompt and the options in a file."""
    if not os.path.isfile(path):
        raise RalphError("%s is not a file. Check the path after --prompt-file." % path)
    if os.path.getsize(path) > 3 * MAX_PROMPT_BYTES:  # too long in any encoding
        raise RalphError(TOO_LONG)
    text = read_text(path)
    if path.endswith(ARGUMENTS_FILE):
        os.remove(path)
    return parse_text(text)


# ===== Promises: a tag counts when it is claimed, not when it is mentioned ========================

TAGGED = r"(?s)<{0}>((?:(?!<{0}>).)*?)</{0}>"
FENCE = r"(?ms)^[ \t]*(`{3,9}|~{3,9})[^`\n]*\n.*?(?:^[ \t]*\1|\Z)|^[ \t]*>[^\n]*"
SAY = r"\b(?:output|emit|print|say|write|reply|respond|return|send|end|finish|give)(?: with)?"
DOUBT = (
    r"n['\u2019]t\b|['\u2019]ll\b|\b(?:not|never|cannot|unable|without|yet|premature|will|would"
    r"|shall|should|must|going to|needs? to|when|once|until|unless|if|before|later|example)\b"
    r"|\be\.g|\[ \]|(?:^|,|\b(?:then|and|to|finally))\W*%s(?: the \w+)?\W*$" % SAY
)


def is_mention(before: str, after: str) -> bool:
    """Judge a tag by its own sentence, given a little of the text on each side."""
    rest = re.split(r"\n|(?<=[.!])\s|(?<=[\u3002\uff01])", after, maxsplit=1)[0]
    if re.search(r"[^\W_]|[`\"'\u2019\u201d\xbb\u300d?\uff1f,;>~]|:$", rest):
        return True  # the sentence goes on, asks, or closes a quotation
    if re.search(r"(?:^|\n) *\d+[.)] +$", before):
        return True  # a step in a plan
    before = re.sub(r"(:|%s)[*_ ]*\n\s*" % SAY, r"\1 ", before.lower())
    lead = re.split(r"\n|(?<!e\.g)[.!?][*_)]*\s|[\u3002\uff01]", before)[-1]
    if re.search(r"[^\W_][*_ ]*$", lead) and re.search(r"[.!\u3002\uff01]", rest):
        return True  # in any language, it is a word in a sentence
    # "I will now give it:" announces the promise, where any other "will" only plans it.
    return bool(re.search(DOUBT, re.sub(r"(?:will|ll) now|now i(?: will|.ll)", "", lead)))


def claims(message: str, tag: str) -> list[str]:
    """Return the text of each <tag> that a message asserts."""
    if "</%s>" % tag not in message:
        return []
    message = re.sub(FENCE, "-", message.replace("\r\n", "\n"))
    found = []
    for match in list(re.finditer(TAGGED.format(tag), message))[-MAX_TAGS:]:
        start, end = match.span()
        if not is_mention(message[max(0, start - 300) : start], message[end : end + 100]):
            found.append(squeeze(match[1]))
    return list(filter(None, found))


# ===== The loop and its store =====================================================================


class State(Record):
    """The fields of a state file. Lists are replaced, never changed."""

    id = ""
    host = ""
    conversation = ""  # empty until one claims a loop started from a terminal
    status = "running"
    reason = ""
    iteration = 1

    # What the user asked for. A limit of 0 is no limit.
    task = ""
    instructions: list[str] = []
    prompt_file = ""
    folder = "."  # where the loop was started, from the project's root
    max_iterations = 0
    max_duration = 0
    stall_limit = DEFAULT_STALL_LIMIT
    completion_promise = ""
    completion_regex = ""
    promise_case_insensitive = False
    completion_check = ""

    # Times, in seconds.
    started_at = 0.0
    resumed_at = 0.0  # or started: the time limit runs from here
    iteration_at = 0.0
    updated_at = 0.0
    seconds = 0.0  # spent live

    # Whose turn it is.
    owner = ""  # the copy of this script that drives the loop
    turn = ""  # the host's name for the prompt that the loop answers
    followups = 0  # the fewest that the host can report at the next turn's end
    watched = False  # whether prompt or tool events arrive at all
    continuable = False  # whether a plain "continue" resumes it
    old_file = ""  # the older tool's file that it came from, until that has been moved

    # The iteration under way.
    cwd = ""
    actions = 0
    acted_at = 0.0
    edited: list[str] = []
    new_commits = 0
    check = ""  # "passed", or why not; empty if it was not run
    check_began_at = 0.0
    message = ""  # for a host that reports it apart from the turn's end
    message_id = ""
    heard = 0  # the length and digest of a host's pile of earlier messages
    heard_digest = ""

    # The iterations so far.
    idle = 0
    silent = 0
    reflog_marks: list[str] = []  # digests of the newest entry at each recent look
    commits = 0
    recent_commits: list[str] = []
    files: list[str] = []
    history: list[str] = []


FIELDS = {name: default for name, default in vars(State).items() if not name.startswith("_")}


class Loop(State):
    """One loop, and where it is kept."""

    root = ""  # of its project
    path = ""  # of its state file

    @property
    def live(self) -> bool:
        """Whether it has yet to end."""
        return self.status in LIVE

    @property
    def prompt(self) -> str:
        """The task, and what the user has added to it."""
        return "\n\nLater instruction from the user: ".join([self.task, *self.instructions])

    def touch(self) -> None:
        """Note that it is active now."""
        self.seconds += max(0.0, time.time() - self.updated_at)
        self.updated_at = time.time()

    def pick(self, *names: str) -> Json:
        """Return these fields by name."""
        return {name: getattr(self, name) for name in names}

    def file(self, suffix: str) -> str:
        """Return the path of a file that is named after it."""
        return os.path.join(self.root, STATE_FOLDER, self.id + suffix)

    def save(self) -> None:
        """Write its state file."""
        write_text(self.path, json.dumps({"version": FORMAT} | self.pick(*FIELDS)) + "\n")

    def log(self, event: str, **details: object) -> None:
        """Add a line to the user's log, if there is one. A failure to log never ends a loop."""
        if name := os.environ.get("RALPH_LOG_FILE"):
            details.update(self.pick("iteration", "id"), time=timestamp(time.time()))
            try:
                os.makedirs(os.path.dirname(path := resolve(self.root, name)), exist_ok=True)
                with open(path, "a", encoding="ascii") as file:
                    file.write(json.dumps({"event": event} | details) + "\n")
            except OSError:
                return


def fits(value: object, default: object) -> bool:
    """Tell whether a value from a state file is of its field's kind."""
    if isinstance(value, list):
        return default == [] and set(map(type, value)) <= {str}
    if isinstance(value, (int, float)):
        return type(default) in (type(value), float) and 0 <= value < 1e10
    return type(value) is type(default)


def load_loop(root: str, path: str) -> "Loop | None":
    """Read a state file, if there is one. A missing field is damage: it may have been a limit."""
    state = parse_object(decode(read_bytes(path)))
    if not state and not os.path.exists(path):
        return None
    if (version := number_at(state, "version")) > FORMAT:
        raise RalphError("%s was written by a newer ralph.py. Update this copy." % path)
    fields = {name: dig(state, name) for name in FIELDS}
    loop = Loop(root=root, path=path, **fields)
    whole = all(map(fits, fields.values(), FIELDS.values()))
    if not (whole and version == FORMAT and loop.id.isalnum() and loop.status in LIVE + ENDED):
        raise RalphError("%s is damaged. Repair or delete it, or start a new loop." % path)
    if loop.live and not loop.conversation and time.time() - loop.resumed_at > CLAIM_SECONDS:
        loop.status, loop.reason = "interrupted", "no conversation took it up within an hour"
    return loop


def by_end(loops: list[Loop]) -> list[Loop]:
    """Return the loops that have ended, the latest first."""
    return sorted((loop for loop in loops if not loop.live), key=lambda loop: -loop.updated_at)


def try_lock(path: str) -> int:
    """Take a lock that the system frees when its holder dies, and return its descriptor."""
    if sys.platform == "win32":
        delete(path)  # refused for as long as its holder has it open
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
    many loops there are. A loop that loses its slot is kept under its id. The slot named "free" is
    a terminal's, and holds the loop that waits for a conversation.
    """

    def __init__(self, root: str, slot: str = "free") -> None:
        self.root, self.folder = root, os.path.join(root, STATE_FOLDER)
        self.slot = self.file("slot-%s.json" % slot)  # the caller's

    def __enter__(self) -> None:
        os.makedirs(self.folder, exist_ok=True)
        since, self.lock = time.time(), -1
        while self.lock < 0:
            try:
                self.lock = try_lock(self.file("lock"))
            except OSError as error:
                wait_if_busy(error, since)
        if not os.path.exists(self.file(".gitignore")):
            write_text(self.file(".gitignore"), "*\n")

    def __exit__(self, *error: object) -> None:
        os.close(self.lock)

    def file(self, name: str) -> str:
        """Return the path of a file in the store."""
        return os.path.join(self.folder, name)

    def occupant(self) -> "Loop | None":
        """Return the loop in the caller's slot, unless there is none that can be read."""
        try:
            return load_loop(self.root, self.slot)
        except RalphError:
            return None

    def loops(self) -> tuple[list[Loop], list[str]]:
        """Return every loop, live first and then newest first, and the faults of unread files."""
        loops, faults = [], []
        for name in sorted(os.listdir(self.folder)) if os.path.isdir(self.folder) else []:
            try:
                if name.endswith(".json") and (loop := load_loop(self.root, self.file(name))):
                    loops.append(loop)
            except (RalphError, OSError) as error:
                faults.append(str(error))
        return sorted(loops, key=lambda loop: (not loop.live, -loop.resumed_at)), faults

    def seat(self, loop: Loop) -> None:
        """Move a loop into the caller's slot, and keep whatever was there."""
        if loop.path == self.slot:
            return
        if earlier := self.occupant():
            move(self.slot, earlier.file(".json"))
        elif os.path.exists(self.slot):
            move(self.slot, "%s.%s.unread" % (self.slot, loop.id))
        if loop.path:
            move(loop.path, self.slot)
        loop.root, loop.path = self.root, self.slot

    def prune(self) -> None:
        """Delete all but the loops that ended last, with the files named after them."""
        for loop in by_end(self.loops()[0])[KEPT_LOOPS:]:
            for path in (loop.path, loop.file(".md"), loop.file(".old")):
                delete(path)


def nearest(folder: str, *names: str) -> str:
    """Return the nearest folder upward that holds one of these names, else the starting one."""
    for above in upward(folder):
        for name in names:
            if os.path.exists(os.path.join(above, name)):
                return above
    return folder


def git_folder(folder: str) -> str:
    """Return where git keeps the HEAD of a folder's worktree. A `.git` file points there."""
    worktree = nearest(folder, ".git")
    pointer = decode(read_bytes(worktree + "/.git")).removeprefix("gitdir:").strip()
    return resolve(worktree, pointer or ".git")


def main_worktree(folder: str) -> str:
    """Return the top of the checkout that a folder belongs to, from any of its worktrees."""
    above = os.path.dirname(git_folder(folder))
    return resolve(above, "../..") if above.endswith(os.sep + "worktrees") else above


# ===== Events, actions and commits ================================================================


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
    may_be_queued = False  # whether its host delivers text in the middle of a turn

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
    pile: "str | None" = None  # all that the agent has said since the user's last message


def find_store(event: Event) -> Store:
    """Return the store that has a conversation's loop, wherever its agent has gone since."""
    slot = digest(event.host + event.conversation) if event.conversation else "free"
    for start in (*event.folders, *map(main_worktree, event.folders)) if event.conversation else ():
        for root in upward(start):
            if os.path.exists((store := Store(root, slot)).slot):
                return store
    roots = [nearest(folder, STATE_FOLDER, ".git") for folder in event.folders]
    return Store(max(roots, key=lambda root: os.path.exists(Store(root).slot)), slot)


def locate(event: Event) -> Store:
    """Settle an event's folders, with its project's first, and return that project's store."""
    folders = dict.fromkeys(map(resolve, filter(None, event.folders)))
    event.folders = list(filter(os.path.isdir, folders)) or [resolve(".")]
    store = find_store(event)
    event.folders.sort(key=lambda folder: not inside(store.root, folder))
    event.cwd = resolve(event.folders[0], event.cwd)
    return store


LEADING_CD = r"(?:cd +([^;&|\n]+)(?:&&|;|\n)\s*)?"
SPOILERS = {  # the first that follows the command, and a phrase to go after "the check"
    "||": "had `|| true` or the like after it, which hides its result",
    "|": "ran in a pipe, which hides its result",
    "&&": "was not run exactly and by itself",
    "&": "was sent to the background",
    "": "was not run exactly and by itself",
}


def ran_in_project(loop: Loop, cwd: str, cd: str) -> bool:
    """Tell whether the check ran where the loop started, or at the top of one of its worktrees."""
    place, homes = resolve(cwd, cd), [loop.root, resolve(loop.root, loop.folder)]
    if main_worktree(place) == main_worktree(loop.root):
        homes.append(nearest(place, ".git"))
    # Claude reports the folder after the command. So a check with a `cd` of its own can only be
    # placed somewhere in the project, and a relative `cd` before a check is sure only from the top.
    if re.search(r"\bcd ", loop.completion_check):
        return any(inside(home, place) for home in homes)
    return place in homes and (cwd in homes or resolve(os.sep, cd) == place)


def judge_check(loop: Loop, event: Event) -> str:
    """Return the state of the check after an action: "passed", or why not."""
    before, check, after = event.shell.strip().rpartition(loop.completion_check)
    if not check:
        return "was followed by another action" if loop.check == "passed" else loop.check
    cd, after = re.fullmatch(LEADING_CD, before), after.replace(" 2>&1", "")
    if after or not cd:
        return next(why for sign, why in SPOILERS.items() if sign in after)
    if event.failure:
        return event.failure
    if not ran_in_project(loop, event.cwd, (cd[1] or "").strip("\"' ").replace("\\ ", " ")):
        return "ran in another folder than the project's"
    began = time.time() - event.seconds + JITTER if event.seconds >= 0 else loop.check_began_at
    return "ran in parallel with another action" if 0 < began < loop.acted_at else "passed"


def record_action(loop: Loop, event: Event) -> None:
    """Count an action, with the file that it edited and what it means for the check."""
    if loop.completion_check:
        loop.check = judge_check(loop, event)
    if event.edited and not event.failure:
        path = resolve(event.cwd, event.edited)
        name = inside(loop.root, path) or path
        loop.edited = list(dict.fromkeys([*loop.edited, name]))[:KEPT_FILES]
        loop.files = list(dict.fromkeys([*loop.files, name]))[:KEPT_FILES]
    loop.actions, loop.acted_at = loop.actions + 1, time.time()
    loop.message_id = ""  # what was said before an action is not the last message


COMMIT_ENTRY = (
    r"\w+ (\w{7})[^\t]* (\d{1,12}) [-+]\d+\t"
    r"(?:commit[^:]*|cherry-pick|revert|am|merge [^:]*(?=: Merge made)): (.*)"
)


def read_commits(loop: Loop) -> list[str]:
    """Return the commits in the worktree's reflog since the last look, and mark the place."""
    path, marks = git_folder(loop.cwd) + "/logs/HEAD", loop.reflog_marks
    lines = [*last_lines(path, 1 << 17), b""]
    loop.reflog_marks = [*marks, digest(path + decode(lines[0]))][-KEPT_LINES:]
    commits, since = [], 0
    for line in map(decode, lines):
        if digest(path + line) in marks:
            break
        if entry := re.match(COMMIT_ENTRY, line):
            commits.append((int(entry[2]), "%s %s" % (entry[1], brief(entry[3]))))
    else:  # With no mark (another worktree, an expired reflog), the entries' times must do.
        since = int(loop.iteration_at)
    return [commit for made_at, commit in reversed(commits) if made_at >= since]


def record_commits(loop: Loop) -> None:
    """Count the commits that the agent has made since the last look."""
    commits = read_commits(loop)
    loop.new_commits += len(commits)
    loop.commits += len(commits)
    loop.recent_commits = [*loop.recent_commits, *commits][-KEPT_LINES:]


def read_transcript(path: str) -> str:
    """Return the agent's last text since the user's, from the tail of a JSONL transcript."""
    for size in (1 << 15, 1 << 21):
        for line in last_lines(path, size):
            entry = parse_object(decode(line))
            message = dig(entry, "message") or entry
            speaker = dig(entry, "type") or dig(message, "role") or dig(entry, "role")
            if speaker not in ("user", "assistant", "gemini") or dig(entry, "isSidechain"):
                continue
            blocks = [text_at(block, "text") for block in list_at(message, "content")]
            if texts := list(filter(str.strip, [text_at(message, "content"), *blocks])):
                return "" if speaker == "user" else texts[-1]
    return ""


def record_turn(loop: Loop, event: Event) -> None:
    """Take stock at a turn's end: settle its last message, and count its commits or idleness."""
    silent = False
    if event.message_id and event.message_id == loop.message_id:
        event.text = loop.message
    if event.pile is not None:
        piled = digest(event.pile[: loop.heard]) == loop.heard_digest
        fresh = event.pile[loop.heard :] if piled else event.pile
        event.text, silent = event.text or fresh, not fresh.strip()
        loop.heard, loop.heard_digest = len(event.pile), digest(event.pile)
    loop.cwd = event.cwd
    record_commits(loop)
    loop.idle = 0 if loop.actions or loop.new_commits else loop.idle + 1
    loop.silent = loop.silent + 1 if loop.idle and silent else 0


# ===== The decision: pure functions of a loop and the end of its turn =============================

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


def limit_reached(loop: Loop) -> "tuple[str, str] | None":
    """Return the status and reason of the limit that forbids another iteration, if one does."""
    if cap_used_up(loop):
        return "max_iterations", "it reached its cap of " + count(loop.max_iterations, "iteration")
    if 0 < loop.max_duration <= loop.updated_at - loop.resumed_at:
        return "max_duration", "it reached its time limit of " + duration(loop.max_duration)
    return None


def decide(loop: Loop, event: Event) -> tuple[str, str]:
    """Return the loop's status after this turn, and the reason. The first row that applies wins."""
    if event.aborted:
        return "interrupted", "the user stopped the turn"
    if is_ghost(loop, event):
        return "interrupted", NEWER_PROMPT
    if is_promised(loop, event.text) and (loop.check == "passed" or not loop.completion_check):
        return "completed", "the check passed" if loop.check else "the promise was given"
    if event.usage_limit:
        return "waiting", "the host hit a usage limit"
    if event.failure:
        return "error", "the host reported an error (%s)" % brief(event.failure, 200)
    if loop.silent >= 2:
        return "error", "two turns in a row brought no text and no action, as after an API error"
    if limit := limit_reached(loop):
        return limit
    if needs := claims(event.text, "blocked"):
        return "blocked", "the agent needs you: " + brief(needs[-1], 500)
    if "subagent" in event.background:
        return "waiting", "a background subagent is at work"
    if event.background and (awaited := claims(event.text, "waiting")):
        return "waiting", "a background task is at work: " + brief(awaited[-1], 200)
    if loop.watched and 0 < loop.stall_limit <= loop.idle:
        return "stalled", count(loop.idle, "iteration") + " in a row made no action and no commit"
    return "running", ""


def objection(loop: Loop, message: str) -> str:
    """Say why the promise in a message is not accepted, if there is one and it is not."""
    if "</promise>" not in message or not (loop.completion_promise or loop.completion_regex):
        return ""
    if not is_promised(loop, message):
        texts = claims(message, "promise")
        return "'%s' is not the loop's promise" % brief(texts[-1], 60) if texts else MENTION
    if loop.completion_check and loop.check != "passed":
        return "the check " + (loop.check or "was not run in that iteration")
    return ""


# ===== Hosts: each is its command files, a reader for its quirks, and one entry in HOSTS ==========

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
UNANSWERED_TEXT = """\
Ralph's prompt hook answers this command before it reaches you, so the hooks may not be loaded. \
Tell the user so, and that `python ralph.py %s` does the same from a terminal."""
FRONT_MATTER = "---\n{signature}\nname: {name}\ndescription: {description}\n"


class Host(Record):
    """All that differs between hosts."""

    name = ""
    default_cap = 50
    old_state = ""  # the state file of the tool that Ralph replaces there
    shell_variable = ""  # set in its agent's shell
    conversation_variable = ""

    # Payloads in, and replies out: for each field of a Reply, the JSON that carries it at "@".
    marker = ""  # a key that sets its payloads apart, where an event's name does not
    events: dict[str, str] = {}  # the kind of each
    shell_tools = edit_tools = "none"  # names, joined by |
    mcp_tools = "none"  # a pattern
    prompt_replies: Json = {}
    other_replies: Json = {}

    # Its commands, and their files beside the settings.
    commands = {
        "loop": "ralph-loop", "status": "ralph-status", "cancel": "cancel-ralph",
        "help": "ralph-help",
    }  # fmt: skip
    command_path = loop_file = other_file = ""

    # Its settings.
    settings = ""
    required: Json = {}  # what that file needs besides hooks
    handler: Json = {}  # what a handler needs besides its command
    stop_entry: Json = {}
    nested = True  # whether an event's entry holds a list of handlers, or is one
    script = "ralph.py"  # a project's copy, as a hook command finds it
    guard = ""  # ends a hook command, so that a missing script is not taken for a decision

    def read(self, payload: Json, event: Event) -> None:
        """Fill in what only this host's payloads tell. Each entry brings its own."""


HOSTS: dict[str, Host] = {}


def add_host(entry: str, read: object, loop_file: str, other_file: str) -> None:
    """Add a host. Its entry is JSON, so it shows replies and settings as the host has them."""
    host = Host(read=read, loop_file=loop_file, other_file=other_file, **json.loads(entry))
    HOSTS[host.name] = host


# ----- Claude Code

CLAUDE_LOOP_FILE = """\
disable-model-invocation: true
argument-hint: "PROMPT [--max-iterations N] [--completion-promise TEXT]"
---

{text}

A hook has normally announced the loop, in a note that starts "[Ralph loop iteration". Only if \
there is no such note for this command:

1. Write the command's arguments, exactly as typed, to `.claude/.ralph-args.txt`.
2. Run `{run} setup --prompt-file .claude/.ralph-args.txt` and follow what it prints.
3. Warn the user that Ralph's hooks may not be loaded, and that without them nothing repeats.
"""
CLAUDE_OTHER_FILE = """\
disable-model-invocation: true
allowed-tools: {allowed}
---

Show the user this output as it is, and do nothing else.

!`{call}`
"""
UNFINISHED = (None, "running", "pending")
CLAUDE_WAKE_UPS = ("<task-notification>", "Your claude.ai usage limit has reset")
PASTE_MARKS = r'^<pasted_content id="\w+">\s*|\n?</pasted_content id="\w+">'


def claude_failure(result: object, error: str) -> str:
    """Say why a tool call did not succeed. Claude reports some of those as successes."""
    if dig(result, "timedOutAfterMs") or "timed out" in error:
        return "timed out"
    if dig(result, "backgroundTaskId"):
        return "was sent to the background"
    if dig(result, "interrupted") or error in ("Exit code 130", "Exit code 137", "Exit code 143"):
        return "was interrupted by a signal"
    error = error or text_at(result, "returnCodeInterpretation")
    return error and "failed (%s)" % brief(error)


def read_claude(payload: Json, event: Event) -> None:
    """Read Claude Code's quirks."""
    error, message = text_at(payload, "error"), text_at(payload, "last_assistant_message")
    failed = text_at(payload, "hook_event_name").endswith("Failure")
    event.turn = text_at(payload, "prompt_id")
    event.folders = [os.environ.get("CLAUDE_PROJECT_DIR", ""), *event.folders]
    if event.kind == "prompt":
        event.automatic, event.may_be_queued = event.text.startswith(CLAUDE_WAKE_UPS), True
        if event.text.startswith("<pasted_content"):
            event.text = re.sub(PASTE_MARKS, "", event.text)
    elif event.kind == "action":
        error = (error.partition("\n")[0] or "no cause given") if failed else ""
        event.failure = claude_failure(payload.get("tool_response"), error)
        event.seconds = number_at(payload, "duration_ms") / 1000
    elif failed:
        event.failure, event.usage_limit = "%s %s" % (error, message), error == "rate_limit"
    else:
        event.text, event.transcript = message, text_at(payload, "transcript_path")
        tasks = list_at(payload, "background_tasks")
        event.background = [text_at(t, "type") for t in tasks if dig(t, "status") in UNFINISHED]


CLAUDE = r"""{
  "name": "claude", "old_state": ".claude/ralph-loop.local.md",
  "shell_variable": "CLAUDE_CODE_SESSION_ID", "conversation_variable": "CLAUDE_CODE_SESSION_ID",
  "events": {
    "UserPromptSubmit": "prompt", "PostToolUse": "action", "PostToolUseFailure": "action",
    "Stop": "stop", "StopFailure": "stop", "SessionEnd": "close"
  },
  "shell_tools": "Bash|PowerShell", "edit_tools": "Edit|MultiEdit|Write|NotebookEdit",
  "mcp_tools": "mcp__.*",
  "prompt_replies": {
    "notice": {"systemMessage": "@"},
    "briefing": {
      "hookSpecificOutput": {"hookEventName": "UserPromptSubmit", "additionalContext": "@"}
    },
    "answer": {
      "decision": "block", "reason": "@",
      "hookSpecificOutput": {"hookEventName": "UserPromptSubmit", "suppressOriginalPrompt": true}
    }
  },
  "other_replies": {
    "notice": {"systemMessage": "@"},
    "briefing": {"decision": "block", "reason": "@"}
  },
  "settings": ".claude/settings.json", "handler": {"type": "command", "timeout": 30},
  "script": "\"${CLAUDE_PROJECT_DIR}/ralph.py\"", "guard": " || exit 1",
  "command_path": "commands/{}.md"
}"""
add_host(CLAUDE, read_claude, FRONT_MATTER + CLAUDE_LOOP_FILE, FRONT_MATTER + CLAUDE_OTHER_FILE)

# ----- Gemini CLI

# Without {{args}} in a command's file, Gemini sends its prompt and then the typed line, unchanged.
GEMINI_FILE = '{signature}\ndescription = "{description}"\nprompt = "[{name}] {text}"\n'
GEMINI_FAILURE = r"\n(Exit Code|Signal): (\S+)"
GEMINI_TRAILER = r"(?=(\n(Signal|Background PIDs): .*)*$)"


def gemini_failure(text: str) -> str:
    """Say why a shell call did not succeed. Gemini tells only in the text meant for the model."""
    opening = text[:120].removeprefix("<untrusted_context>").lstrip()
    if not opening.startswith("Output:"):
        if "background" in opening:
            return "was sent to the background"
        return "timed out" if "timeout" in opening else "did not run to its end"
    # Gemini's own lines end at the process group. Without that line, any could be one of them.
    body = text.rpartition("\nProcess Group PGID: ")[0]
    end = re.search(GEMINI_FAILURE + (body and GEMINI_TRAILER), (body or text)[-999:])
    if not end:
        return ""
    return "was killed by a signal" if "Signal" in end[0] else "failed (Exit code %s)" % end[2]


def read_gemini(payload: Json, event: Event) -> None:
    """Read Gemini CLI's quirks."""
    event.turn = "" if event.automatic or not event.text else digest(event.text)
    if event.kind == "prompt" and event.text.startswith("[ralph:"):
        event.text = re.sub(r"(?s)^\[(\S+)\] .*?(\n\r?\n/\S+|$)", r"/\1 ", event.text, count=1)
    elif event.kind == "stop":
        event.text, event.transcript = "", text_at(payload, "transcript_path")
        event.pile = text_at(payload, "prompt_response").removeprefix("[no response text]")
    elif event.kind == "action":
        result = payload.get("tool_response")
        event.cwd = text_at(payload, "tool_input", "dir_path")
        event.failure = event.shell and gemini_failure(text_at(result, "llmContent"))
        if dig(result, "error") and not event.failure:
            event.failure = "failed"


GEMINI = """{
  "name": "gemini", "old_state": ".gemini/ralph/state.json",
  "shell_variable": "GEMINI_CLI", "default_cap": 5, "marker": "timestamp",
  "events": {
    "BeforeAgent": "prompt", "BeforeTool": "begin", "AfterTool": "action",
    "AfterAgent": "stop", "SessionEnd": "close"
  },
  "shell_tools": "run_shell_command", "edit_tools": "write_file|replace", "mcp_tools": "mcp_.*",
  "prompt_replies": {
    "notice": {"systemMessage": "@"},
    "briefing": {"hookSpecificOutput": {"hookEventName": "BeforeAgent", "additionalContext": "@"}},
    "answer": {"decision": "deny", "reason": "@"}
  },
  "other_replies": {
    "notice": {"systemMessage": "@"},
    "briefing": {"decision": "deny", "reason": "@", "hookSpecificOutput": {"clearContext": true}}
  },
  "settings": ".gemini/settings.json", "guard": "; exit 0",
  "handler": {"name": "ralph", "type": "command", "timeout": 30000},
  "commands": {
    "loop": "ralph:loop", "status": "ralph:status", "cancel": "ralph:cancel", "help": "ralph:help"
  },
  "command_path": "commands/{}.toml"
}"""
add_host(GEMINI, read_gemini, GEMINI_FILE, GEMINI_FILE)

# ----- Cursor

CURSOR_LOOP_FILE = """\
---

{text}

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
```
"""
CURSOR_OTHER_FILE = "disable-model-invocation: true\n---\n\n{text}\n"


def cursor_failure(payload: Json, shell: str) -> str:
    """Say why a tool call did not succeed."""
    if payload["hook_event_name"] == "postToolUseFailure":
        if payload.get("failure_type") == "timeout":
            return "timed out"
        return "failed (%s)" % brief(text_at(payload, "error_message"))
    code = dig(parse_object(text_at(payload, "tool_output")), "exitCode")
    if not shell or code == 0:
        return ""
    return "gave no exit code, as in the background" if code is None else "failed (exit %s)" % code


def read_cursor(payload: Json, event: Event) -> None:
    """Read Cursor's quirks."""
    event.conversation = text_at(payload, "conversation_id")
    event.folders = list(map(text_at, list_at(payload, "workspace_roots")))
    event.message_id = text_at(payload, "generation_id") or "unknown"
    if event.kind == "action":
        event.failure = cursor_failure(payload, event.shell)
        event.seconds = number_at(payload, "duration") / 1000
        event.cwd = text_at(payload, "tool_input", "working_directory")
    elif event.kind == "message":
        event.text = text_at(payload, "text")
    elif event.kind == "stop":
        event.followups = int(number_at(payload, "loop_count"))
        event.aborted = payload.get("status") == "aborted"
        event.failure = "no cause given" if payload.get("status") == "error" else ""


CURSOR = """{
  "name": "cursor", "old_state": ".cursor/ralph/scratchpad.md",
  "shell_variable": "CURSOR_CONVERSATION_ID", "conversation_variable": "CURSOR_CONVERSATION_ID",
  "events": {
    "beforeSubmitPrompt": "prompt", "postToolUse": "action", "postToolUseFailure": "action",
    "afterAgentResponse": "message", "stop": "stop"
  },
  "shell_tools": "Shell", "edit_tools": "Write|Delete", "mcp_tools": "MCP:.*",
  "prompt_replies": {
    "always": {"continue": true},
    "notice": {"user_message": "@"},
    "answer": {"continue": false, "user_message": "@"}
  },
  "other_replies": {"briefing": {"followup_message": "@"}},
  "settings": ".cursor/hooks.json", "required": {"version": 1}, "nested": false,
  "handler": {"timeout": 30}, "stop_entry": {"loop_limit": null},
  "command_path": "skills/{}/SKILL.md"
}"""
add_host(CURSOR, read_cursor, FRONT_MATTER + CURSOR_LOOP_FILE, FRONT_MATTER + CURSOR_OTHER_FILE)

# ----- Every host


class Reply(Record):
    """What Ralph has to say to an event."""

    always = True  # lets a host name what all its replies hold
    notice = ""  # for the user
    briefing = ""  # for the agent: beside a prompt, or in place of stopping
    answer = ""  # for the user, in place of a command's model request


def host_of(payload: Json) -> Host:
    """Tell who sent a payload. Cursor goes first, since it also runs the hooks of Claude Code."""
    if "cursor_version" in payload:
        return HOSTS["cursor"]
    name = text_at(payload, "hook_event_name") or "Stop"
    return max(HOSTS.values(), key=lambda host: (name in host.events, host.marker in payload))


def read_event(host: Host, payload: Json) -> Event:
    """Read what the hosts' payloads have in common, then the quirks of this one."""
    cwd, prompt = text_at(payload, "cwd"), text_at(payload, "prompt").strip()
    event = Event(host=host.name, conversation=text_at(payload, "session_id"), folders=[cwd])
    event.kind = host.events.get(text_at(payload, "hook_event_name") or "Stop", "")
    event.text, event.automatic = prompt, prompt.startswith(REFEED_MARK)
    if event.kind in ("begin", "action"):
        read_tool(host, text_at(payload, "tool_name"), payload.get("tool_input"), event)
    host.read(payload, event)
    if event.kind == "prompt" and event.text.startswith("/"):
        word = event.text.split(maxsplit=1)[0]
        for command, name in host.commands.items():
            if word in ("/" + name, "/ralph:" + name):  # a plugin's name may go before it
                event.command, event.text = command, event.text[len(word) :].strip()
    event.cwd = os.path.join(cwd, event.cwd)
    event.conversation = event.conversation or "unknown"
    return event


def read_tool(host: Host, name: str, arguments: object, event: Event) -> None:
    """Read a tool call. One that is no action is no event."""
    if name in host.shell_tools.split("|"):
        event.shell = text_at(arguments, "command")
    elif name in host.edit_tools.split("|"):
        event.edited = text_at(arguments, "file_path") or text_at(arguments, "notebook_path")
    elif not re.match(host.mcp_tools, name):
        event.kind = ""


def write_reply(host: Host, event: Event, reply: Reply) -> str:
    """Write as much of a reply as a host has words for."""
    forms = host.prompt_replies if event.kind == "prompt" else host.other_replies
    output = {}
    for field, form in forms.items():
        if text := getattr(reply, field):
            output.update(json.loads(json.dumps(form).replace('"@"', json.dumps(text))))
    return json.dumps(output)


def command_for(host: str, command: str) -> str:
    """Return what a user types for a command, in a host or else in a terminal."""
    if host in HOSTS:
        return "/" + HOSTS[host].commands[command]
    return "python ralph.py " + command.replace("loop", "setup")


# ===== Wording: what the agent and the user are told ==============================================


def usage(host: str) -> str:
    """Return the help for the loop command."""
    return USAGE.format_map({command: command_for(host, command) for command in DESCRIPTIONS})


def position(loop: Loop) -> str:
    """Say "iteration 3 of 20"."""
    return "iteration %s of %s" % (loop.iteration, loop.max_iterations or "unlimited")


def wanted_tags(loop: Loop) -> str:
    """Show the promises that complete a loop."""
    literal, pattern = loop.completion_promise, loop.completion_regex
    return joined(
        " or ",
        literal and "<promise>%s</promise>" % literal,
        pattern and "<promise>text that matches /%s/</promise>" % pattern,
    )


def briefing_for(loop: Loop, task: str, advice: str = "") -> str:
    """Put together all that the agent needs for an iteration, even with no other context."""
    tags, check = wanted_tags(loop), loop.completion_check
    rule = PROMISE_RULE % tags if tags else NO_PROMISE_RULE
    rules = joined("\n", advice, rule, check and CHECK_RULE % check)
    return joined("\n\n", "[Ralph loop %s]" % position(loop), task, rules)


def advise(loop: Loop, event: Event, refusal: str) -> str:
    """Tell the agent what it may have forgotten, and what applies after this turn."""
    return joined(
        "\n",
        loop.commits and "Recent commits: " + listing(loop.recent_commits[::-1][:5], 5),
        loop.edited and "Edited in the last iteration: " + listing(loop.edited, 10),
        refusal and "Your promise was not accepted: %s." % refusal,
        (refusal or (loop.idle and loop.watched)) and BLOCKED_HINT,
        event.background and WAITING_HINT,
    )


def terms(loop: Loop, width: int) -> str:
    """Show a loop's prompt and what ends it, as Ralph understood them."""
    goal = joined(
        ", ",
        wanted_tags(loop) or "never: with no promise, it runs until a limit",
        loop.promise_case_insensitive and "in any case",
        loop.completion_check and "after `%s` passes" % loop.completion_check,
    )
    limits = joined(
        ", ",
        count(loop.max_iterations, "iteration") if loop.max_iterations else "unlimited iterations",
        loop.max_duration and duration(loop.max_duration),
        loop.stall_limit and "%s idle in a row" % loop.stall_limit,
    )
    return "Prompt:  %s\nDone:    %s\nLimits:  %s" % (brief(loop.prompt, width), goal, limits)


def history_line(loop: Loop, message: str, refusal: str) -> str:
    """Say on one line what the iteration under way has done."""
    deeds = joined(
        ", ",
        loop.watched and count(loop.actions, "action"),
        loop.new_commits and count(loop.new_commits, "commit"),
        loop.edited and "edited " + listing(loop.edited, 2),
        "promise refused: " + refusal if refusal else loop.check and "check " + loop.check,
        message and not refusal and '"%s"' % brief(message, 50),
    )
    return "%5d %5s  %s" % (loop.iteration, duration(loop.updated_at - loop.iteration_at), deeds)


def progress(loop: Loop) -> str:
    """Say how far a loop has got."""
    commits, files = count(loop.commits, "commit"), count(len(loop.files), "file")
    return joined(", ", position(loop), duration(loop.seconds), commits, files + " edited")


def resume_command(loop: Loop, host: str) -> str:
    """Say what to type to resume a loop."""
    answer = loop.status == "blocked" and "YOUR ANSWER"
    higher_cap = cap_used_up(loop) and "--max-iterations %s" % (loop.iteration * 2)
    return joined(" ", command_for(host, "loop"), "--resume", answer, higher_cap)


def next_step(loop: Loop, host: str) -> str:
    """Say what the user can type next."""
    if not loop.live:
        return resume_command(loop, host)
    nudge = 'if it has gone quiet, type "continue"' if loop.conversation else "send any message"
    return "%s in the chat; to end it, %s %s" % (nudge, command_for(host, "cancel"), loop.id)


def headline(loop: Loop) -> str:
    """Name a loop, and say how it stands."""
    name = joined(" ", "Ralph loop", loop.id, loop.host and "(%s)" % loop.host, loop.status)
    return joined(": ", name, loop.reason)


def summary(loop: Loop) -> str:
    """Say why a loop ended, how far it got, and how to go on."""
    way_on = loop.status != "completed" and "To go on: " + resume_command(loop, loop.host)
    return joined("\n", headline(loop), "Ended at %s." % progress(loop), way_on)


def describe(loop: Loop, host: str) -> str:
    """Describe a loop to a person, on part of a screen."""
    filled = 20 * loop.iteration // loop.max_iterations if loop.max_iterations else 0
    return joined(
        "\n",
        headline(loop),
        "[%s] %s" % (("#" * min(20, filled)).ljust(20, "-"), progress(loop)),
        terms(loop, 70),
        "Active:  %s ago" % duration(time.time() - loop.updated_at),
        loop.commits and "Commits: " + listing(loop.recent_commits[::-1][:3], 3),
        loop.files and "Edited:  " + listing(loop.files, 5),
        loop.history and "Recent iterations:",
        *loop.history,
        loop.status != "completed" and "Next:    " + next_step(loop, host or loop.host),
    )


# ===== A loop's life: start, resume, next iteration, end ==========================================


def expand_file(root: str, cwd: str, text: str, options: Json) -> Request:
    """Read the prompt file, if the options name one. Its text becomes the option `task`."""
    if "prompt_file" not in options:
        return text, options
    path = resolve(cwd, str(options.pop("prompt_file")))
    task, from_file = read_prompt_file(path)
    if path.endswith(ARGUMENTS_FILE):  # it holds just what the user typed
        return expand_file(root, cwd, joined("\n\n", task, text), from_file | options)
    if not (task or from_file):
        raise RalphError("%s is empty. Write the prompt in it." % path)
    source: Json = {"task": task, "prompt_file": inside(root, path)} if task else {}
    return text, from_file | options | source


def apply_request(loop: Loop, text: str, options: Json) -> Loop:
    """Give a loop the text and the options that the user gave, and keep its others."""
    if "unlimited" in options:
        loop.max_iterations = 0
    vars(loop).update(options)
    if loop.completion_check and not wanted_tags(loop):
        loop.completion_promise = "DONE"
    if loop.task and text:
        loop.instructions = [*loop.instructions, text]
    goal = loop.completion_promise or loop.completion_regex
    loop.task = loop.task or text or (goal and "Work until this promise is true: " + goal)
    if not loop.task:
        raise RalphError("There is no prompt. Say what the agent should do, before any options.")
    check_size(loop.prompt)
    return loop


def new_loop(host: str, text: str, options: Json) -> Loop:
    """Make a loop of a prompt and options."""
    loop = Loop(id=os.urandom(4).hex(), max_iterations=HOSTS.get(host, Host).default_cap)
    loop.started_at = loop.iteration_at = time.time()
    cap = os.environ.get(CAP_VARIABLE, "").strip()
    if cap and "max_iterations" not in options:
        loop.max_iterations = parse_number(CAP_VARIABLE, cap)
    return apply_request(loop, text, options)


def close_iteration(loop: Loop, message: str = "", refusal: str = "") -> None:
    """Write the iteration under way into the history, and clear it."""
    loop.history = [*loop.history, history_line(loop, message, refusal)][-KEPT_LINES:]
    loop.actions, loop.new_commits, loop.edited = 0, 0, []
    loop.check = loop.message = loop.message_id = ""


def cut_short(loop: Loop) -> None:
    """Close an iteration whose turn never reached its end."""
    if loop.status == "running":
        record_commits(loop)
        close_iteration(loop)


def open_iteration(loop: Loop) -> None:
    """Count one more iteration."""
    loop.status, loop.reason = "running", ""
    loop.iteration, loop.iteration_at = loop.iteration + 1, time.time()


def end_loop(loop: Loop, status: str, reason: str) -> Reply:
    """Save a loop as ended, and sum it up for the user."""
    cut_short(loop)
    loop.touch()
    loop.status, loop.reason, loop.continuable = status, reason, status in ("interrupted", "error")
    loop.save()
    text = summary(loop)
    loop.log("loop_ended", status=status, summary=text)
    Store(loop.root).prune()
    return Reply(notice=text)


def loop_to_resume(loops: list[Loop], event: Event) -> Loop:
    """Pick the caller's unfinished loop, else the latest one that ended unfinished."""
    unfinished = [loop for loop in loops if loop.status != "completed"]
    own = [loop for loop in unfinished if loop.conversation == event.conversation != ""]
    if choices := own or by_end(unfinished):
        return choices[0]
    hint = unfinished and STILL_RUNNING % (command_for(event.host, "cancel"), unfinished[0].id)
    raise RalphError(joined(" ", NOTHING_TO_RESUME, hint))


def resume(loop: Loop, host: str) -> Loop:
    """Ready a loop for its next iteration."""
    if cap_used_up(loop):
        raise RalphError("That loop has used up its cap. Raise it: " + resume_command(loop, host))
    cut_short(loop)
    open_iteration(loop)
    return loop


def reread_prompt(loop: Loop) -> str:
    """Take up edits to the prompt file. If it is unusable the last text serves: say why."""
    path = resolve(loop.root, loop.prompt_file)
    if loop.prompt_file and inside(loop.root, path) and os.path.exists(path):
        try:
            loop.task = read_prompt_file(path)[0] or loop.task
        except (RalphError, OSError) as error:
            return "%s was not read again: %s" % (loop.prompt_file, error)
    return ""


def bind(store: Store, loop: Loop, event: Event) -> str:
    """Give a loop to an event's conversation and turn, and say what is wrong with its prompt file.

    An event of no kind is a shell's call.
    """
    store.seat(loop)
    problem = reread_prompt(loop)
    loop.host, loop.conversation, loop.cwd = event.host, event.conversation, event.cwd
    loop.owner, loop.turn = event.kind and SCRIPT, event.turn
    loop.watched = event.kind == "prompt"
    loop.followups = loop.idle = loop.silent = loop.heard = 0
    loop.save()
    return problem


def launch(store: Store, loop: Loop, event: Event) -> str:
    """Save a new or resumed loop in the place of the caller's last, and say so."""
    earlier, ended = store.occupant(), ""
    if earlier and earlier.live and earlier.id != loop.id:
        end_loop(earlier, "interrupted", "a new loop took its place")
        ended = headline(earlier)
    loop.cwd = event.cwd
    loop.resumed_at = loop.updated_at = time.time()
    read_commits(loop)  # those made so far are not this iteration's
    problem = bind(store, loop, event)
    loop.log("loop_started", host=loop.host, max_iterations=loop.max_iterations)
    verb = "resumed at " + position(loop) if loop.iteration > 1 else "started"
    return joined("\n", ended, problem, "Ralph loop %s %s." % (loop.id, verb))


def has_other_owner(loop: Loop) -> bool:
    """Tell whether another copy of this script drives a loop, as when Ralph is installed twice."""
    return loop.owner != SCRIPT and os.path.exists(loop.owner)


def start_loop(store: Store, event: Event, text: str, options: Json) -> tuple[Loop, str]:
    """Start or resume a loop. Return it with the news, which only the first copy to run has."""
    text, options = expand_file(store.root, event.cwd, text, options)
    loop = None
    if "resume" not in options:
        loop = new_loop(event.host, text, options)
        loop.folder = inside(store.root, event.folders[0])
    elif not os.path.isdir(store.folder):
        raise RalphError(NOTHING_TO_RESUME)
    with store:
        twin = store.occupant()
        if event.kind and twin and has_other_owner(twin) and twin.turn == event.turn and twin.live:
            return twin, ""
        if not loop:
            loop = loop_to_resume(store.loops()[0], event)
            resume(apply_request(loop, text, options), event.host)
        return loop, launch(store, loop, event)


def task_text(loop: Loop, room: int, name_file: bool = False) -> str:
    """Return the prompt as the agent gets it: itself if there is room, else a file that has it."""
    has_room = len(loop.prompt.encode("utf-16-le", "replace")) <= 2 * room  # as the hosts count
    if has_room and not name_file:
        return loop.prompt
    write_text(path := loop.file(".md"), loop.prompt)
    if loop.prompt_file and not loop.instructions:  # Gemini's file tool refuses what git ignores
        path = resolve(loop.root, loop.prompt_file)
    return joined("\n\n", TASK_FILE % path, has_room and loop.prompt)


# ===== The older tools' state files ===============================================================

OLD_NAMES = {"current_iteration": "iteration", "original_prompt": "prompt"}


def front_matter_value(text: str) -> str:
    """Read a value as the older tools, or an agent imitating them, would have written it."""
    if quoted := re.fullmatch(r"""(["'])(.*)\1(?: +#.*)?""", text):
        return re.sub(r'\\(["\\])' if '\\"' in text else "'(')", r"\1", quoted[2])
    return "" if text in ("null", "~") else text.partition(" #")[0].strip()


def parse_old_state(text: str) -> dict[str, str]:
    """Read JSON, or Markdown with front matter, as text under the names that Ralph uses."""
    if (state := parse_object(text)) is not None:
        return {OLD_NAMES.get(key, key): str(state[key]) for key in state if state[key] is not None}
    parts = re.split(r"(?m)^---[ \t]*$", text.lstrip(), maxsplit=2)
    if len(parts) != 3 or parts[0]:
        raise RalphError("It is neither a JSON object nor front matter between two --- lines.")
    fields = {}
    for line in parts[1].split("\n"):
        key, _, value = line.partition(":")
        fields[key.strip()] = front_matter_value(value.strip())
    return fields | {"prompt": parts[2]}


def convert_old_state(path: str, event: Event) -> "Loop | None":
    """Make a loop of an older tool's file, unless it is over or may be another conversation's."""
    text, saved = read_text(path), timestamp(os.path.getmtime(path))
    fields = parse_old_state(text)
    started = re.fullmatch(r"\d{4}-[\d-]+T[\d:.]+(Z|\+00:?00)", fields.get("started_at", ""))
    recent = (started[0] if started else saved) > timestamp(time.time() - CLAIM_SECONDS)
    ours = fields["session_id"] == event.conversation if fields.get("session_id") else recent
    if not ours or fields.get("active", "true").lower() != "true":
        return None
    options: Json = {
        "old_file": path,
        "iteration": max(1, parse_number("iteration", fields.get("iteration", "1"))),
        "promise_case_insensitive": fields.get("promise_case_insensitive", "").lower() == "true",
    }
    for flag in (*NUMBER_OPTIONS, "--max-duration", *TEXT_OPTIONS):
        if value := fields.get(field_for(flag)):
            set_option(options, flag, value)
    return new_loop(event.host, fields.get("prompt", "").strip(), options)


def find_old_loop(store: Store, event: Event) -> "Loop | None":
    """Return the older tool's loop that this conversation should take over."""
    for folder in dict.fromkeys((*event.folders, store.root)):
        if os.path.isfile(path := os.path.join(folder, HOSTS[event.host].old_state)):
            try:
                if loop := convert_old_state(path, event):
                    return loop
            except FileNotFoundError:  # another hook has just taken it over
                continue
            except RalphError as error:
                if event.kind == "stop" and time.time() - os.path.getmtime(path) < CLAIM_SECONDS:
                    raise RalphError("Cannot take over %s: %s" % (path, error)) from None
    return None


# ===== Status and cancel ==========================================================================

STATUS_KEYS = (
    "id host status reason iteration max_iterations max_duration stall_limit completion_promise "
    "completion_regex promise_case_insensitive completion_check prompt prompt_file seconds commits "
    "recent_commits files"
)


def status_json(loop: Loop) -> Json:
    """Describe a loop to a program. Text that is not set is null."""
    fields = loop.pick(*STATUS_KEYS.split())
    fields.update(started_at=timestamp(loop.started_at), updated_at=timestamp(loop.updated_at))
    return {key: None if value == "" else value for key, value in fields.items()}


def status_text(loops: list[Loop], host: str) -> str:
    """Describe the live loops, and the one that ended last."""
    shown = [loop for loop in loops if loop.live] + by_end(loops)[:1]
    return "\n\n".join(describe(loop, host) for loop in shown) or "No Ralph loop to show here."


def cancel_loops(store: Store, caller: Event, target: str) -> str:
    """End the loops that a caller means. A conversation never means another's by default."""
    if not os.path.isdir(store.folder):
        return NOTHING_TO_CANCEL
    with store:
        loops, faults = store.loops()
        live = [loop for loop in loops if loop.live]
        chosen = [loop for loop in live if target in (loop.id, "--all", "")]
        if caller.conversation and not target:
            own = store.occupant(), Store(store.root).occupant()  # or the one from a terminal
            chosen = [loop for loop in own if loop and loop.live][:1]
        if chosen and (target or len(chosen) == 1):
            return "\n".join(end_loop(loop, "cancelled", "by the user").notice for loop in chosen)
    lines = [joined("  ", loop.id, position(loop), brief(loop.prompt, 40)) for loop in live]
    others = joined("\n", live and CANCEL_CHOICES, *lines, *faults)
    if target not in ("", "--all", *(loop.id for loop in loops)):
        raise RalphError("There is no loop %s. %s" % (brief(target), others))
    if chosen or faults:
        raise RalphError(others)
    return joined(" ", NOTHING_TO_CANCEL, others)


# ===== The hook ===================================================================================


def announce(loop: Loop, news: str, typed: bool = False) -> Reply:
    """Tell the user and the agent that a loop begins with this prompt."""
    task = "" if typed else task_text(loop, MAX_CONTEXT, name_file=True)
    return Reply(notice=joined("\n", news, terms(loop, 200)), briefing=briefing_for(loop, task))


def forget_turn(store: Store, event: Event) -> None:
    """Let a loop go on in whatever turn comes next: a host may count a command as a new one."""
    if os.path.exists(store.slot):
        with store:
            if (loop := store.occupant()) and loop.live:
                loop.turn, loop.followups = "", 0
                loop.save()


def on_command(store: Store, event: Event) -> Reply:
    """Carry out one of Ralph's commands. Only a loop that starts costs a model request."""
    if event.command == "loop" and event.text not in ("-h", "--help"):
        text, options = parse_text(event.text)
        loop, news = start_loop(store, event, text, options)
        return announce(loop, news, typed=text == loop.prompt) if news else Reply()
    if event.command == "cancel":
        return Reply(answer=cancel_loops(store, event, event.text))
    forget_turn(store, event)
    if event.command == "status":
        loops, faults = store.loops()
        return Reply(answer=joined("\n", status_text(loops, event.host), *faults))
    return Reply(answer=usage(event.host))


def next_iteration(loop: Loop) -> None:
    """Count an iteration. If that cannot be saved, the loop does not go on."""
    open_iteration(loop)
    loop.save()
    loop.log("iteration_continue")


def go_on(loop: Loop, room: int, refusal: str = "", advice: str = "") -> Reply:
    """Begin the next iteration, with the prompt as it now stands."""
    problem = reread_prompt(loop)
    task = task_text(loop, room)
    next_iteration(loop)
    notice = joined("; ", position(loop), refusal and "promise refused: " + refusal, problem)
    return Reply(notice="Ralph: " + notice, briefing=briefing_for(loop, task, advice))


def on_prompt(store: Store, loop: Loop, event: Event) -> Reply:
    """Deal with a prompt in a conversation whose loop is live, or was until the last turn."""
    queued = loop.live and event.may_be_queued and event.turn == loop.turn != ""
    if event.automatic or queued:
        loop.turn, loop.message_id = event.turn or loop.turn, ""
        if loop.status == "waiting":
            loop.touch()
            limit = limit_reached(loop)
            return end_loop(loop, *limit) if limit else go_on(loop, MAX_CONTEXT)
    elif event.text.lower().rstrip(".!") == "continue" and not cap_used_up(loop):
        return announce(loop, launch(store, resume(loop, event.host), event))
    elif loop.live:
        return end_loop(loop, "interrupted", NEWER_PROMPT)
    else:
        loop.continuable = False
    loop.save()
    return Reply()


def on_stop(loop: Loop, event: Event) -> Reply:
    """Take stock of a turn, decide, and save the outcome before acting on it."""
    if loop.status == "waiting" and not limit_reached(loop):
        next_iteration(loop)  # no prompt hook has told of the wake-up
    record_turn(loop, event)
    loop.status, loop.reason = decide(loop, event)
    refusal = objection(loop, event.text)
    advice = advise(loop, event, refusal)
    close_iteration(loop, event.text, refusal)
    if not loop.live:
        return end_loop(loop, loop.status, loop.reason)
    if loop.status == "waiting":
        loop.turn = ""  # the wake-up will be a turn of its own
        loop.save()
        return Reply(notice="Ralph: waiting after %s: %s" % (position(loop), loop.reason))
    loop.followups = event.followups + 1
    return go_on(loop, MAX_REFEED, refusal, advice)


def on_event(store: Store, loop: Loop, event: Event) -> Reply:
    """Apply an event to its conversation's loop."""
    loop.owner, loop.watched = SCRIPT, loop.watched or event.kind in ("prompt", "action")
    if loop.old_file.endswith(HOSTS[event.host].old_state) and os.path.exists(loop.old_file):
        move(loop.old_file, loop.file(".old"))
    loop.old_file = ""
    if event.kind == "prompt":
        return on_prompt(store, loop, event)
    if event.kind == "close":
        return end_loop(loop, "interrupted", "its conversation ended")
    loop.touch()
    if loop.status == "running":
        loop.turn = loop.turn or event.turn
    if event.kind == "stop":
        return on_stop(loop, event)
    if event.kind == "action":
        record_action(loop, event)
    elif event.kind == "message":
        loop.message, loop.message_id = event.text, event.message_id
    elif loop.completion_check in event.shell:
        loop.check_began_at = time.time()
    loop.save()
    return Reply()


def loop_for(store: Store, event: Event) -> "Loop | None":
    """Find the loop that an event concerns: its own, else one that waits to be taken up."""
    own = load_loop(store.root, store.slot)
    if own and own.live:
        return None if has_other_owner(own) else own
    # An agent that ran `setup` with no name for its conversation reports that very action next.
    free = Store(store.root).occupant()
    takes = free and event.kind in ("prompt", "message", "stop", free.host and "action")
    if free and takes and free.live and free.host in ("", event.host) and not event.aborted:
        return free
    if event.kind in ("message", "stop", "action"):
        return find_old_loop(store, event)
    continuable = event.kind == "prompt" and own and own.continuable and not has_other_owner(own)
    return own if continuable else None


def await_message(store: Store, event: Event) -> None:
    """Give the turn's last message a moment: Cursor may report it after the turn's end."""
    deadline = time.monotonic() + REPLY_SECONDS
    while (loop := loop_for(store, event)) and loop.message_id != event.message_id:
        if time.monotonic() > deadline:
            return
        time.sleep(0.02)


def take_up(store: Store, loop: Loop, event: Event) -> str:
    """Bind a loop that no hook has seen yet to this conversation, and say so."""
    news = "Ralph loop %s, from %s, runs here." % (loop.id, loop.old_file or "a terminal")
    if loop.old_file:
        launch(store, loop, event)
        return news
    return joined("\n", news, bind(store, loop, event))


def handle(event: Event) -> Reply:
    """Answer an event. Where it concerns no loop, nothing is locked and nothing is written."""
    store = locate(event)
    if event.command:
        return on_command(store, event)
    if not (seen := loop_for(store, event)):
        return Reply()
    if event.kind == "stop":  # The slow parts come before the lock, so that cancel never waits.
        event.text = event.text or read_transcript(event.transcript)
        if event.message_id and not (event.aborted or event.failure):
            await_message(store, event)
    with store:
        loop = loop_for(store, event)
        if not loop or (event.kind == "stop" and loop.iteration != seen.iteration):
            return Reply()  # it was cancelled meanwhile, or a twin of this hook counted the turn
        news = take_up(store, loop, event) if loop.live and not loop.owner else ""
        if news and event.kind == "prompt":
            return announce(loop, news)
        reply = on_event(store, loop, event)
    reply.notice = joined("\n", news, reply.notice)
    return reply


def hook(args: list[str]) -> int:
    """Read one payload and write one reply. Any other exit code than 0 can make a host loop."""
    host, event, reply = HOSTS["claude"], Event(), Reply()
    try:
        if (payload := parse_object(decode(sys.stdin.buffer.read()))) is None:
            raise RalphError("The hook's input is not a JSON object. Only a host should run it.")
        host = host_of(payload)
        wired_for = " ".join(args).removeprefix("--host").strip(" =") if args else host.name
        if wired_for not in HOSTS:
            raise RalphError("A hook takes only --host %s. Run install again." % "|".join(HOSTS))
        if wired_for == host.name and (event := read_event(host, payload)).kind:
            reply = handle(event)
    except Exception as error:
        text = "Ralph: %s" % (error if isinstance(error, (RalphError, OSError)) else repr(error))
        reply = Reply(answer=text) if event.command else Reply(notice=brief(text, 500))
        say(text, error=True)  # Cursor shows no notice at a turn's end, but logs this
    reply.notice, reply.answer = printable(reply.notice), printable(reply.answer)
    print(write_reply(host, event, reply), flush=True)
    return 0


# ===== Install ====================================================================================

Hooks = dict[str, list[Json]]  # the entries for each event

PYTHONS = ("python3", "python", "py -3")
PYTHON_COMMAND = r'("[^"$`!]*[^"$`!\\]"|[\w./:\\~+-]+)( [\w.+-]+)*'
OUR_HOOK = r"""(?<![\w.-])ralph\.py["']? (stop-)?hook\b"""


def launchers(host: Host, script: str, python: str = "") -> list[str]:
    """Return the ways to start a script, to be tried in turn if the host allows a shell list."""
    pythons = [python] if python else PYTHONS if host.guard else PYTHONS[:1]
    return ["%s -IS %s" % (name, script) for name in pythons]


def hook_entries(host: Host, runs: list[str]) -> Hooks:
    """Return a host's hooks as its settings hold them."""
    command = " || ".join("%s hook --host %s" % (run, host.name) for run in runs)
    guard = host.guard if runs[1:] else host.guard and "; exit 0"  # PowerShell 5.1 has no ||
    handler = {"command": command + guard, **host.handler}
    entry: Json = {"hooks": [handler]} if host.nested else handler
    extras: dict[str, Json] = {
        "action": {"matcher": "^(%s|%s|%s)$" % (host.shell_tools, host.edit_tools, host.mcp_tools)},
        "begin": {"matcher": host.shell_tools},
        "stop": host.stop_entry,
    }
    return {name: [extras.get(kind, {}) | entry] for name, kind in host.events.items()}


def command_files(host: Host, runs: list[str]) -> dict[str, str]:
    """Return the text of a host's command files, by their paths beside its settings."""
    files = {}
    for mode, name in host.commands.items():
        calls = ["%s %s" % (run, mode) for run in runs]
        template = host.loop_file if mode == "loop" else host.other_file
        text = LOOP_TEXT if mode == "loop" else UNANSWERED_TEXT % mode
        files[host.command_path.format(name.replace(":", "/"))] = template.format(
            signature=SIGNATURE, name=name, description=DESCRIPTIONS[mode], text=text,
            run=runs[0], call=" || ".join(calls),
            allowed=json.dumps(["Bash(%s)" % call for call in calls]),
        )  # fmt: skip
    return files


def without_ralph(entries: list[object]) -> list[object]:
    """Return an event's entries without the handlers that run Ralph."""
    kept: list[object] = []
    for entry in entries:
        if isinstance(entry, dict) and (handlers := list_at(entry, "hooks")):
            if others := without_ralph(handlers):
                kept.append(entry | {"hooks": others})
        elif not re.search(OUR_HOOK, text_at(entry, "command")):
            kept.append(entry)
    return kept


def merge_hooks(settings: Json, ours: Hooks) -> Json:
    """Return settings with these hooks in the place of Ralph's earlier ones."""
    old = settings.get("hooks", {})
    if not isinstance(old, dict) or not all(isinstance(old.get(name, []), list) for name in ours):
        raise RalphError('Its "hooks" is not an object with a list for each event.')
    hooks = dict(old)
    for name in old | ours:
        if entries := [*without_ralph(list_at(old, name)), *ours.get(name, [])]:
            hooks[name] = entries
        elif list_at(old, name):
            del hooks[name]
    merged = dict(settings)
    if hooks:
        merged["hooks"] = hooks
    elif old:
        del merged["hooks"]
    return merged


def put_file(path: str, text: str) -> None:
    """Write a file of the project, or with no text delete it and the folders that this empties."""
    if text:
        os.makedirs(os.path.dirname(resolve(path)), exist_ok=True)
        write_text(resolve(path), text)
    elif os.path.exists(path):
        os.remove(path)
        while (path := os.path.dirname(path)) and not (os.listdir(path) or os.path.islink(path)):
            os.rmdir(path)


def wire_settings(host: Host, ours: Hooks) -> None:
    """Put these hooks into a host's settings, and keep all else in them."""
    text = read_text(host.settings)
    if (settings := parse_object(text.strip() or "{}")) is None:
        raise RalphError("It has comments, or is not a JSON object.")
    merged = merge_hooks(host.required | settings if ours else settings, ours)
    if merged != settings:
        indent = re.search(r'\n([ \t]+)"', text)
        text = json.dumps(merged, indent=indent[1] if indent else 2, ensure_ascii=False) + "\n"
        put_file(host.settings, "" if merged in ({}, host.required) else text)


def may_write(path: str, mark: str) -> bool:
    """Tell whether a file is missing, or is one that this script wrote."""
    return not os.path.lexists(path) or mark in decode(read_bytes(path))


def install_host(host: Host, python: str, remove: bool) -> str:
    """Wire a host into the current folder, or unwire it. Return what is left for the user to do."""
    python = python or ("python" if os.name == "nt" and not host.guard else "")
    runs, left = launchers(host, host.script, python), []
    ours = {} if remove else hook_entries(host, runs)
    try:
        wire_settings(host, ours)
    except RalphError as error:
        lines = json.dumps(host.required | {"hooks": ours}, indent=2)
        remedy = "Delete the hooks that run ralph.py." if remove else "Paste this in:\n" + lines
        left.append("%s was left untouched. %s %s" % (host.settings, error, remedy))
    for name, text in command_files(host, runs).items():
        if may_write(path := "%s/%s" % (os.path.dirname(host.settings), name), SIGNATURE):
            put_file(path, "" if remove else text)
        elif not remove:
            left.append("%s is not Ralph's, and was kept. Rename it and install again." % path)
    return "\n".join(left)


def install(names: list[str], python: str, remove: bool) -> None:
    """Copy this script into the current folder and wire hosts to it, or unwire them."""
    if python and not re.fullmatch(PYTHON_COMMAND, python):  # a shell's syntax error loops Gemini
        raise RalphError("""--python takes plain words, like 'py -3' or '"/my tools/python"'.""")
    if not remove and resolve("ralph.py") != SCRIPT:
        if not may_write("ralph.py", REFEED_MARK):
            raise RalphError("This folder has a ralph.py that is not Ralph. Rename it first.")
        put_file("ralph.py", read_text(SCRIPT))
    if left := joined("\n", *(install_host(HOSTS[name], python, remove) for name in names)):
        raise RalphError(left)
    for name in names:
        say(REMOVED % name if remove else INSTALLED % (name, command_for(name, "loop")))


# ===== The command line ===========================================================================


HOOK_MODES = (["stop-hook"], ["hook"])
MODES = """\
setup          start or resume a loop
help           show the options of a loop
status         show the running loops, and how the latest one ended
  --json       describe every loop, as JSON
  --exit-code  exit 0 only if the latest loop completed
cancel         end a loop
  --all        every loop of this project
install        wire this script into the current folder
  --remove     undo it
stop-hook      answer a host's payload on standard input (also named hook)"""


def find_caller() -> Event:
    """Return who calls: an agent's shell, or else a plain terminal."""
    for host in HOSTS.values():
        if os.environ.get(host.shell_variable):
            conversation = os.environ.get(host.conversation_variable, "")
            return Event(host=host.name, conversation=conversation)
    return Event()


def setup(caller: Event, words: list[str]) -> None:
    """Start or resume a loop from a shell."""
    if words in (["-h"], ["--help"]):
        return say(usage(caller.host))
    loop, news = start_loop(locate(caller), caller, *parse_words(words))
    briefing = briefing_for(loop, task_text(loop, MAX_REFEED))
    say("%s\n%s\n\n%s" % (news, terms(loop, 70), briefing))
    if not caller.host:
        say("\nWithin an hour, send your agent any message in this project to set it going.")


def report(caller: Event, as_json: bool) -> bool:
    """Report on the project's loops, change nothing, and tell whether the latest completed."""
    loops, faults = locate(caller).loops()
    document = {"loops": list(map(status_json, loops))}
    say(json.dumps(document, indent=2) if as_json else status_text(loops, caller.host))
    if faults:
        raise RalphError("\n".join(faults))
    return bool(loops) and max(loops, key=lambda loop: loop.resumed_at).status == "completed"


def run_mode(caller: Event, args: list[str]) -> int:
    """Parse the command line of the modes that take no prose, and run one."""
    import argparse

    parser = argparse.ArgumentParser("ralph.py")
    modes = parser.add_subparsers(dest="mode", required=True)
    for name, text in re.findall(r"(\S+) +(.+)", MODES):
        if not name.startswith("--"):
            mode = modes.add_parser(name, help=text)
        else:
            mode.add_argument(name, action="store_true", help=text)
    cancelling, installing = modes.choices["cancel"], modes.choices["install"]
    cancelling.add_argument("id", nargs="?", default="", help="the loop, if there are several")
    installing.add_argument("hosts", nargs="+", choices=HOSTS)
    installing.add_argument("--python", default="", help="the one interpreter for the hooks")
    try:
        parsed = parser.parse_args(args)
    except SystemExit as stop:
        return 1 if stop.code else 0  # A host would take argparse's 2 for "keep going".
    if parsed.mode == "status":
        return int(not report(caller, parsed.json) and parsed.exit_code)
    if parsed.mode == "install":
        install(parsed.hosts, parsed.python, parsed.remove)
    elif parsed.mode == "cancel":
        say(cancel_loops(locate(caller), caller, parsed.id or ("--all" if parsed.all else "")))
    else:
        say(usage(caller.host))
    return 0


def main(args: "list[str] | None" = None) -> int:
    """Run one mode, and return the exit code."""
    args = sys.argv[1:] if args is None else args
    if args[:1] in HOOK_MODES:
        return hook(args[1:])
    try:
        if args[:1] != ["setup"]:
            return run_mode(find_caller(), args)
        setup(find_caller(), args[1:])
        return 0
    except (RalphError, OSError) as error:
        say("ralph: %s" % error, error=True)
        return 1


if __name__ == "__main__":
    exit_code = main()
    if sys.flags.no_site and sys.argv[1:2] in HOOK_MODES:
        os._exit(exit_code)  # All is written, and Python's teardown is a tenth of a hook's time.
    sys.exit(exit_code)
