"""The decision at the end of a turn, as a table: each row wins over all the rows below it."""

import unittest
from pathlib import Path

import ralph

PROMISE, BLOCKED = "<promise>DONE</promise>", "<blocked>a key</blocked>"
WAITING = "<waiting>the build</waiting>"
ROWS = [  # the verdict, what the loop holds, what the event holds
    ("interrupted: a newer prompt", {}, dict(turn="newer")),
    ("completed", dict(deleted=[]), dict(message=PROMISE, agents_at_work=False)),
    ("cancelled", dict(cancel_after_turn=True), {}),
    ("blocked: .*held twice", dict(deleted=["A"], insisted=True), dict(message=PROMISE)),
    ("waiting: .*usage limit", {}, dict(error=ralph.HostError(text="429", usage_limit=True))),
    ("error: .*500", {}, dict(error=ralph.HostError(text="500"))),
    ("error: .*no text", dict(silent=2), {}),
    ("error: .*no transcript", dict(max_tokens=10, found=False), {}),
    ("blocked: .*set aside", dict(aside={"A": "a key"}), dict(agents_at_work=False)),
    ("max_tokens", dict(max_tokens=10, tokens=ralph.Tokens(input=10)), {}),
    ("max_iterations", dict(max_iterations=3), {}),
    ("max_duration", dict(max_duration=100), {}),
    ("blocked: .*a key", {}, dict(message=BLOCKED)),
    ("waiting: .*subagent", {}, dict(agents_at_work=True)),
    ("waiting: .*the build", {}, dict(background_work=True, message=WAITING)),
    ("stalled", dict(idle=5), {}),
    ("running", {}, {}),
]
NEAR_MISSES = [
    (dict(completion_check="make"), dict(message=PROMISE)),
    (dict(deleted=["A"]), dict(message=PROMISE)),
    (dict(silent=1), {}),
    (dict(found=False), {}),
    (dict(max_tokens=10, tokens=ralph.Tokens(input=9, cache_read=9)), {}),
    (dict(max_iterations=4), {}),
    (dict(max_duration=101), {}),
    ({}, dict(message=f"I am not {BLOCKED}")),
    ({}, dict(message="<blocked> </blocked>")),
    ({}, dict(background_work=True)),
    ({}, dict(message=WAITING)),
    (dict(idle=4), {}),
    (dict(idle=9, stall_limit=0), {}),
    (dict(idle=9, watched=False), {}),
]


def decide(fields, event):
    loop, event = ralph.Loop(id="a", root=Path()), dict(event)
    usual = dict(turn="first", completion_promise="DONE", watched=True, found=True, updated_at=100)
    loop.iteration, loop.resumed_at = 3, 0
    parts = (loop, loop.settings, loop.session, loop.session.bookmarks, loop.totals, loop.plan)
    for name, value in (usual | fields).items():
        part = next(part for part in (*parts, loop.current) if name in type(part).__annotations__)
        setattr(part, name, value)
    loop.current.message = event.get("message", "")
    caller = ralph.Caller(home=Path(), cwd=Path(), turn=event.pop("turn", "first"))
    promised = PROMISE in loop.current.message
    return ": ".join(ralph.decide_turn_end(loop, caller, ralph.TurnEnd(**event), promised))


class Decision(unittest.TestCase):
    def test_each_row_of_the_decision_wins_over_the_rows_below(self):
        for number, (verdict, loop, event) in enumerate(ROWS):
            for _, lower_loop, lower_event in ROWS[number:]:
                text = f"{event.get('message', '')}\n{lower_event.get('message', '')}"
                if verdict == "completed" and BLOCKED in text:
                    continue  # Giving up wins over a promise.
                both = {**lower_loop, **loop}, {**lower_event, **event, "message": text}
                self.assertRegex(decide(*both), f"^{verdict}", both)

    def test_a_subagent_at_work_defers_completion_but_no_limit(self):
        event = dict(message=PROMISE, agents_at_work=True)
        self.assertRegex(decide({}, event), "^waiting")
        self.assertRegex(decide(dict(max_iterations=3), event), "^max_iterations")

    def test_a_turn_that_just_misses_a_row_goes_on(self):
        for row in NEAR_MISSES:
            self.assertEqual(decide(*row), "running: ", row)

    def test_giving_up_wins_over_a_promise_in_the_same_message(self):
        for other in (BLOCKED, "<promise>BLOCKED</promise>", "<promise>STUCK: no key</promise>"):
            for message in (f"{other}\n{PROMISE}", f"{PROMISE}\n{other}", other):
                self.assertRegex(decide({}, dict(message=message)), "^blocked")
        for other in ("UNBLOCKED", "FAILED TESTS FIXED", "NO FAILURE"):
            message = f"<promise>{other}</promise>\n{PROMISE}"
            self.assertRegex(decide({}, dict(message=message)), "^completed")
