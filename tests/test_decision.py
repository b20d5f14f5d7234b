"""The decision at the end of a turn, as a table: each row wins over all the rows below it."""

import unittest

import ralph

PROMISE, BLOCKED = "<promise>DONE</promise>", "<blocked>a key</blocked>"
WAITING = "<waiting>the build</waiting>"
ROWS = [  # status, what the loop holds, what the event holds
    ("interrupted", {}, dict(aborted=True)),
    ("interrupted", {}, dict(turn="newer")),
    ("completed", {}, dict(text=PROMISE)),
    ("waiting", {}, dict(usage_limit=True)),
    ("error", {}, dict(failure="500")),
    ("error", dict(silent=2), {}),
    ("max_iterations", dict(max_iterations=3), {}),
    ("max_duration", dict(max_duration=100), {}),
    ("blocked", {}, dict(text=BLOCKED)),
    ("waiting", {}, dict(background=["subagent"])),
    ("waiting", {}, dict(background=["shell"], text=WAITING)),
    ("stalled", dict(idle=5), {}),
    ("running", {}, {}),
]
NEAR_MISSES = [
    (dict(completion_check="make"), dict(text=PROMISE)),
    (dict(silent=1), {}),
    (dict(max_iterations=4), {}),
    (dict(max_duration=101), {}),
    ({}, dict(text=f"I am not {BLOCKED}")),
    ({}, dict(text="<blocked> </blocked>")),
    ({}, dict(background=["shell"])),
    ({}, dict(text=WAITING)),
    (dict(idle=4), {}),
    (dict(idle=9, stall_limit=0), {}),
    (dict(idle=9, watched=False), {}),
]


def decide(loop, event):
    loop = dict(iteration=3, turn="first", completion_promise="DONE", watched=True) | loop
    event = {"turn": "first", **event}
    return ralph.decide(ralph.Loop(updated_at=100, **loop), ralph.Event(**event))[0]


class Decision(unittest.TestCase):
    def test_each_row_alone_and_with_each_row_below(self):
        for number, (status, loop, event) in enumerate(ROWS):
            for _, lower_loop, lower_event in ROWS[number:]:
                text = f"{event.get('text', '')}\n{lower_event.get('text', '')}"
                both = {**lower_loop, **loop}, {**lower_event, **event, "text": text}
                self.assertEqual(decide(*both), status, both)

    def test_near_misses_go_on(self):
        for row in NEAR_MISSES:
            self.assertEqual(decide(*row), "running", row)
