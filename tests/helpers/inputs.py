"""Texts that several tests use: files as people save them, old state and hostile input."""

import time

from .players import samples

SAVED_FORMS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "two BOMs": lambda text: ("\ufeff" + text).encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16 LE": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-le"),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
OLD_STATE = samples("old-state-files")
HOSTILE = [  # 1 MB of any of these takes hours if a parser is quadratic; `make bench` times them
    "<promise>", "</promise>", "<promise>a</promise>", "~", "\n```x", "\"'\u201c", "' \" ",
    "`", "` ", " ", "-", " --dry-run", "a",
]  # fmt: skip


def old_state(host, age=0):
    """Return the name and text of a host's sample, as if it were started this long ago."""
    name = next(name for name in OLD_STATE if host in name)
    started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - age))
    return name, OLD_STATE[name].replace("2026-12-25T09:00:00Z", started)


def repeated(piece, size):
    return f"x --{piece * (size // len(piece.encode()))}</promise>"
