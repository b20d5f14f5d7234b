#!/usr/bin/env python3
"""Ralph gives a coding agent the same prompt until the work is done or a limit is reached.

Copy this file into a project and run `python3 ralph.py install claude` (or codex, cursor or
gemini). The host, which is the program that runs the agent, then calls this script as a hook:

    payload -> Host.read -> event -> advance(loop, event) -> reply -> save -> Host.write

A reader can follow that from `run_hook`, and the start of a loop from `start_loop`. The script
never starts a process and never opens a socket. It gives three guarantees:

    1. No false "done". A loop with a check completes only if Ralph saw the check pass, and no
       file changed afterwards.
    2. No runaway. A loop runs only where a user started it, and stops at its limits and when
       told to.
    3. No silent stop. However a loop ends or hangs, `status` says why and what to type next.

They hold against mistakes and wishful claims, not against an agent that sets out to defeat Ralph.

The first section, "The core", makes the decisions that keep them: when the agent is sent on, when
a loop ends, and when a promise counts. To trust it on one host, also read the class `Loop`, the
sections "Whose turn it is" and "Cancelling", the functions `look` and `claims`, and that host's
class. Most other sections are one feature each, which you can skip if you do not use it.

Some words that the code uses:

    turn        the agent's work from a prompt until it stops
    iteration   one turn of a loop
    action      a shell, edit or MCP call
    briefing    what the agent is told for an iteration; in place of stopping, it is a re-feed
    promise     the tag with which the agent says that it is done
    check       the command that must pass before the promise counts
    look        a comparison of the project's files with the last listing of them
    guard       the rule on whether the agent may change the tests; see "Guarded tests"
    hold        the refusal of a promise until a change is undone, or the user accepts it
    audit       an iteration that compares the project with a spec, and closes the gaps
    run         the new conversation that --fresh gives to an iteration; see `Run` for its stages
    halting     stopping the agent at its tool calls, because its loop has ended in mid-turn
    tie         whether a conversation still works for its loop, or has moved on; see `Session`

SPDX-License-Identifier: Apache-2.0
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import time
from pathlib import Path

__version__ = "3.0.0"

SCRIPT = Path(os.path.realpath(__file__))

Json = dict[str, object]
Match = re.Match[str]
Verdict = tuple[str, str]  # a loop's status, and the reason for it


class RalphError(Exception):
    """A refusal or a fault. The message is for the user: first the cause, then the remedy."""


class Record:
    """An object that only holds fields. A subclass declares them, most with a default."""

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)


# ===== The core ===================================================================================

# ----- One hook call
# Every fault becomes a notice, and no reply is sent before the loop is saved.


def run_hook(args: list[str]) -> int:
    """Read one payload and print one reply. Always return 0: other codes can make a host loop."""
    host = DEFAULT_HOST
    payload: Json = {}
    event = None
    try:
        payload = read_payload()
        host = wired_host(args)
        event = host.read(payload)
        store = find_store(host.read_callers(payload), at_tool_call=isinstance(event, ToolCall))
        reply = handle(store, event) if event else Reply()
    except Exception as error:  # Even after a bug, the host must get a reply that it can read.
        text = f"Ralph: {describe_error(error)}"
        say(text, error=True)  # A host that shows no notice may still log this.
        is_command = isinstance(event, Command)
        reply = Reply(answer=text) if is_command else Reply(notice=shorten(text, 500))
    reply.notice, reply.answer, reply.halt = map(
        printable, (reply.notice, reply.answer, reply.halt)
    )
    print(format_json(host.write(payload, reply)), flush=True)
    return 0


def handle(store: Store, event: Event) -> Reply:
    """Answer an event. If it concerns no loop, nothing is locked and nothing is written."""
    store.tidy()
    follow_into_background(store, event)
    if reply := stop_given_up_run(store, event):
        return reply
    if isinstance(event, Command):
        return answer_command(store, event)
    try:
        return apply_event(store, event)
    except Exception as error:
        if isinstance(event, TurnEnd) and store.own_loop():
            with store.lock():  # The agent is going to stop, so its loop must say why.
                loop = store.own_loop()
                if loop and loop.live:
                    loop.end(("error", f"Ralph failed: {shorten(describe_error(error))}"))
                    store.save(loop)
        raise


def apply_event(store: Store, event: Event) -> Reply:
    """Advance the loop that an event concerns, and save it.

    `advance` can be slow, so it first runs without the lock. If somebody has changed the loop
    meanwhile, that result is dropped and it runs again, this time with the lock held.
    """
    await_message(store, event)
    loop = find_loop(store, event)
    if not loop:
        return Reply()
    before, turns = loop.snapshot(), loop.totals.turns
    reply = advance(store, loop, event)
    try:
        with store.lock():
            saved = find_loop(store, event)
            if not saved or (isinstance(event, TurnEnd) and saved.totals.turns != turns):
                return Reply()  # It is gone, or a duplicate of this hook has judged the turn.
            old_file = find_old_file(store, store.host, event) if saved.live else None
            is_new = saved.live and not saved.session.owner
            if saved.snapshot() != before:
                loop, before = saved, saved.snapshot()
                reply = advance(store, loop, event)
            if is_new and store.is_own(loop):
                make_way(store, loop)
            if loop.unlogged or loop.snapshot() != before:
                store.save(loop)
            if old_file:  # The loop came from it, or an older tool runs a twin of the loop from it.
                put_away(store, old_file, loop)
    except OSError:
        if not loop.halting:
            raise  # The agent is not sent on,
        return reply  # but it is stopped, even if the disk is full.
    if not loop.live and loop.files.look_owed:  # It was cut short, and that is saved.
        old, new = summary(loop), summary(look_and_save(store, loop))
        reply.notice, reply.halt = reply.notice.replace(old, new), reply.halt.replace(old, new)
    return reply


def advance(store: Store, loop: Loop, event: Event) -> Reply:
    """Apply an event to a loop, and return the reply."""
    if loop.run.stage == "sent" and not loop.live:  # It ended before this run began.
        return Reply(answer=summary(loop))
    release_in_later_turn(loop, store.caller, event)
    count_tokens(loop, store.caller)
    if is_sent_back(loop, store.caller, event):
        loop.reopen()
    if not loop.live:
        return after_end(store, loop, event)
    if loop.run.stage == "judged" or loop.run.has_failed:
        return between_runs(store, loop, event)
    if not loop.session.owner:
        return take_up(store, loop, event)
    take_in(store, loop, event)
    return while_live(store, loop, event)


def take_in(store: Store, loop: Loop, event: Event) -> None:
    """Bring a live loop up to date with what has happened, before anything is decided."""
    follow_worktree(loop, store.caller, event)
    if loop.files.top != project_top(loop):  # It has moved, or an earlier release saved it.
        look(store, loop, by_agent=True)
    if isinstance(event, Action):
        count_action(store, loop, event)
    observe(loop, store.caller, event)
    count_commits(loop)
    loop.touch()
    if loop.settings.completion_spec or not isinstance(event, (ToolCall, Message)):
        refresh_plan(loop)  # Only a spec's tasks come and go within one turn.


def while_live(store: Store, loop: Loop, event: Event) -> Reply:
    """Apply an event to a loop whose conversation is at work."""
    caller = store.caller
    if must_repeat(loop, event):
        return fail_run(loop, event.error)
    if isinstance(event, Prompt):
        return on_prompt(store, loop, event)
    if isinstance(event, ActionStart):
        note_command_start(loop, event)
    if isinstance(event, ToolCall):
        reply = enforce_limits(loop, caller, event)
        if isinstance(event, Action) and not caller.subagent:
            reply.context = reply.context or warn_of_miss(loop, event) or ask_to_wrap_up(loop)
        return reply
    if isinstance(event, TurnEnd):
        return on_turn_end(store, loop, event)
    if isinstance(event, Question):
        return turn_back(loop, event)
    if isinstance(event, ConversationStart) and event.compacted and loop.status == "running":
        if not loop.current.audit and not caller.subagent:  # An audit stays one.
            give_task(loop)
        return Reply(context="" if caller.subagent else briefing(loop))
    if isinstance(event, Interrupt):
        return finish(loop, ("interrupted", "the user stopped the turn"))
    if isinstance(event, ConversationEnd) and loop.run.stage == "paused":
        begin_wait(loop, BETWEEN_RUNS, "judged")
    elif isinstance(event, ConversationEnd):
        verdict = ("error", event.error.reason) if event.error else CONVERSATION_ENDED
        return finish(loop, verdict)
    elif isinstance(event, Message):
        loop.current.message = end_of_message(event.text)
        loop.current.message_id = event.message_id
    elif isinstance(event, Dialog) and not (event.is_reminder and loop.session.dialog):
        loop.session.dialog = shorten(event.text, 200)
        loop.session.dialog_at, loop.session.dialog_for = event.at, caller.subagent
    return Reply(bell=isinstance(event, Dialog))


# ----- No runaway, and no silent stop
# Only a turn's end, `wake` and `next` begin an iteration unasked, and each asks `limit_reached`
# first. Every ending is a verdict, whose reason the summary and `status` show.

MAX_QUESTIONS = 3  # in one iteration, the last of which ends the loop
FINISH_SECONDS = 600  # how long an agent may go on after it is told that its time is up

# After these endings, not even a host's own /goal may send the agent on.
HARD_STOPS = ("max_iterations", "max_duration", "max_tokens", "stalled", "cancelled")

CANCELLED = ("cancelled", "by the user")
NEWER_PROMPT = ("interrupted", "a newer prompt took its place")
CONVERSATION_ENDED = ("interrupted", "its conversation ended")


def on_turn_end(store: Store, loop: Loop, event: TurnEnd) -> Reply:
    """Judge a turn by the files, the task list and the agent's last message."""
    session = loop.session
    if loop.status == "waiting" and not limit_reached(loop):
        loop.next_iteration()  # No prompt hook has reported the wake-up.
    follow_prompt_file(store, loop)
    if not event.agents_at_work:
        loop.current.check = check_at_turn_end(loop, look(store, loop, by_agent=True))
    note_turn_end(loop, event)
    if loop.current.foreign and not event.error and not session.cancel_after_turn:
        loop.current = Iteration(started_at=event.at)  # That was another loop's turn.
        session.idle = session.silent = 0
        return refeed(loop, event)
    verdict = judge_message(store, loop, event)
    is_whole = verdict[0] != "waiting" and not event.error
    if is_whole:
        end_attempt(loop, goes_on=verdict[0] == "running")
    loop.close_iteration(is_whole=is_whole)
    return carry_out(loop, verdict, event)


def judge_message(store: Store, loop: Loop, event: TurnEnd) -> Verdict:
    """Act on the tags in the agent's last message, and return the verdict on its turn."""
    set_aside(loop)
    promised = gives_promise(loop.settings, loop.current.message)
    is_final = promised and not event.agents_at_work and not loop.session.steered
    held = held_things(loop)
    loop.current.insisted = is_final and bool(held) and held == loop.held
    if is_final or held != loop.held:
        loop.held = held if is_final else []
    if loop.settings.goal and "</promise>" in loop.current.message:
        loop.current.refusal = "; ".join(unmet_conditions(loop, event, promised)) or None
    verdict = decide_turn_end(loop, store.caller, event, promised)
    if promised and loop.files.altered_tests and loop.files.guard == "open":
        loop.files.guard = "lifted"  # That is refused only once.
    return verdict


def carry_out(loop: Loop, verdict: Verdict, event: TurnEnd) -> Reply:
    """After a turn, end the loop, wait, or send the agent on."""
    status, reason = verdict
    if status not in LIVE:
        loop.files.look_owed = event.agents_at_work  # Otherwise it has just been made.
        reply = finish(loop, verdict, bell=True)
        if status in HARD_STOPS and host_named(loop.session.host).halts_at_turn_end:
            reply.halt = "The Ralph loop has ended."
        return reply
    if status == "waiting":
        loop.session.turn = None  # The wake-up will be a turn of its own.
        return begin_wait(loop, reason, "paused")
    if loop.settings.fresh:
        return begin_wait(loop, BETWEEN_RUNS, "judged")
    loop.next_iteration()
    return refeed(loop, event)


def decide_turn_end(loop: Loop, caller: Caller, event: TurnEnd, promised: bool) -> Verdict:
    """Return the loop's status after a turn. The first row that applies wins."""
    session = loop.session
    need = stated_need(loop, loop.current)
    awaited = claims(loop.current.message, "waiting")
    stuck = None if event.agents_at_work else only_set_aside(loop.plan)
    ending = stuck or limit_reached(loop)
    if answers_newer_prompt(loop, caller, event):
        return NEWER_PROMPT
    if not unmet_conditions(loop, event, promised):
        return "completed", "the check passed" if loop.current.check else "the promise was given"
    if session.cancel_after_turn:
        return CANCELLED
    if loop.current.insisted:
        return "blocked", f"its promise was held twice: {'; '.join(loop.held)}"
    if event.error and event.error.usage_limit:
        return "waiting", "the host hit a usage limit"
    if event.error:
        return "error", event.error.reason
    if session.silent >= 2:
        return "error", "two turns in a row brought no text and no action, as after an API error"
    if loop.settings.max_tokens and not session.bookmarks.found:
        return "error", "the host keeps no transcript, so the token budget cannot be kept"
    if ending:
        return ending[0], f"{ending[1]}, and {need}" if need else ending[1]
    if need:
        return "blocked", need
    if event.agents_at_work:
        return "waiting", "a background subagent or workflow is at work"
    if awaited and (event.background_work or event.scheduled):
        return "waiting", f"the agent will be woken for: {shorten(awaited[-1], 200)}"
    if session.watched and 0 < loop.settings.stall_limit <= session.idle and not gives_way(loop):
        return "stalled", describe_stall(loop)
    return "running", ""


def limit_reached(loop: Loop, *, with_cap: bool = True) -> Verdict | None:
    """Return the limit that forbids another iteration, if there is one."""
    settings = loop.settings
    if loop.budget_spent:
        return "max_tokens", f"it spent its budget of {format_count(settings.max_tokens)} tokens"
    if loop.cap_used_up and with_cap:
        cap = plural(settings.max_iterations, "iteration")
        return "max_iterations", f"it reached its cap of {cap}"
    if loop.out_of_time:
        limit = format_duration(settings.max_duration)
        return "max_duration", f"it reached its time limit of {limit}"
    return None


def refeed(loop: Loop, event: TurnEnd) -> Reply:
    """Give the agent its briefing in place of stopping. Nothing else keeps an agent going."""
    loop.session.followups = 0 if event.followups is None else event.followups + 1
    give_work(loop)
    text = briefing(loop, event, fresh=host_named(loop.session.host).clears_context)
    return Reply(notice=iteration_notice(loop), briefing=text)


def begin_wait(loop: Loop, reason: str, stage: str) -> Reply:
    """Make a loop wait, with its run at a stage if it has runs, and tell the user what for."""
    loop.wait(reason)
    loop.run.move_to(stage)
    return Reply(notice=f"Ralph: waiting after {format_position(loop)}: {reason}")


def wake(loop: Loop) -> Reply:
    """Begin the next iteration of a loop that was waiting, beside the prompt that wakes it."""
    if limit := limit_reached(loop):
        return finish(loop, limit)
    loop.next_iteration()
    give_work(loop)
    return Reply(notice=iteration_notice(loop), context=briefing(loop))


def enforce_limits(loop: Loop, caller: Caller, event: Event) -> Reply:
    """In mid-turn, halt an agent that has spent the budget, or has overrun its time to finish."""
    told_at = loop.session.told_to_finish
    is_overdue = loop.out_of_time and any(
        event.at - at >= FINISH_SECONDS for at in told_at.values()
    )
    limit = limit_reached(loop, with_cap=False)
    if limit and (loop.budget_spent or is_overdue):
        refresh_plan(loop)
        loop.end(limit)
        return halt(loop, event)
    if loop.out_of_time and isinstance(event, Action) and (caller.subagent or "") not in told_at:
        told_at[caller.subagent or ""] = event.at
        return Reply(context=TIME_IS_UP)
    return Reply()


def halt(loop: Loop, event: Event) -> Reply:
    """Stop the agent of a loop that has ended, at a tool call."""
    reply = stop_agent(event, f"The Ralph loop has ended ({loop.status}: {loop.reason}).")
    reply.halt, reply.bell = ending_notice(loop), loop.status != "cancelled"
    return reply


def stop_agent(event: Event, reason: str) -> Reply:
    """Halt the agent. Where a hook cannot, its call is denied, or else it is told to stop."""
    order = f"{reason} Make no more tool calls in this turn, and end it now."
    if isinstance(event, ActionStart):
        return Reply(halt=reason, denial=order)
    return Reply(halt=reason, context=order)


def turn_back(loop: Loop, event: Question) -> Reply:
    """Deny a question, which would hold the loop up all night, unless the agent insists."""
    loop.current.questions += 1
    if loop.current.questions < MAX_QUESTIONS:
        return Reply(denial=f"{NOBODY_IS_WATCHING} Otherwise decide for yourself, and go on.")
    reason = f"the agent keeps asking you: {shorten(event.text, 500)}"
    return finish(loop, ("blocked", reason), bell=True)


def finish(loop: Loop, verdict: Verdict, *, bell: bool = False) -> Reply:
    """End a loop, and say why. The bell is for a user who is away, and did not end it."""
    loop.end(verdict)
    if verdict == NEWER_PROMPT:
        loop.session.tie = "diverted"
    return Reply(notice=ending_notice(loop), bell=bell)


# ----- No false "done"
# A loop completes only where `unmet_conditions` is empty. Ralph never runs the check: it tells the
# agent to, and judges what the host reports. Each reason why a check does not count is worded to
# follow "the check".

PASSED = "passed"  # the result of a check that counts
IN_PARALLEL = "ran in parallel with another action"
JITTER_SECONDS = 0.1  # how much later one hook may start than another
LEADING_CD = r"(?:cd +([^;&|\n]+)(?:&&|;|\n)\s*)?"  # "cd my/project && ", or nothing


def unmet_conditions(loop: Loop, event: TurnEnd, promised: bool) -> list[str]:
    """Return the reasons why the loop is not done. With none, it is."""
    current = loop.current
    unmet = []
    if not promised:
        others = claims(current.message, "promise")
        if others:
            unmet.append(f"'{shorten(others[-1], 60)}' is not the loop's promise")
        else:
            unmet.append("the tag was quoted or part of a sentence")
    if loop.settings.completion_check and current.check != PASSED:
        unmet.append(f"the check {current.check or 'was not run in that iteration'}")
    if stated_need(loop, current):
        unmet.append("the same message gives up")
    unmet += held_things(loop)
    if loop.files.altered_tests and loop.files.guard == "open" and is_guarding(loop):
        names = format_list(loop.files.altered_tests, 10)
        unmet.append(f"the check was not run first, and tests were changed: {names}")
    if loop.plan.problem:
        unmet.append(loop.plan.problem.removesuffix("."))
    elif loop.plan.open:
        unmet.append(f"the task list has {plural(len(loop.plan.open), 'open task')}")
    if loop.settings.completion_spec and (flaw := why_not_clean(loop)):
        unmet.append(flaw)
    if operation := unfinished_operation(loop.worktree):
        unmet.append(f"a git {operation} is under way, and must be finished first")
    if event.agents_at_work:
        unmet.append("a subagent or a workflow was still at work")
    if loop.session.steered:
        unmet.append("the user has changed the task since you were given it")
    return unmet


def held_things(loop: Loop) -> list[str]:
    """Say which changes hold a promise back. Only the user can accept them."""
    lost = format_list(loop.plan.deleted, 10, width=MAX_TITLE_LENGTH)
    loss = f"open tasks were removed or retitled: {lost}" if lost else None
    return [thing for thing in (loop.files.tampering, loop.files.test_changes, loss) if thing]


def count_action(store: Store, loop: Loop, action: Action) -> None:
    """Count an action with the files that it edited, and note what it means for the check."""
    current = loop.current
    folder = action_folder(loop, store, action)
    attempt = judge_attempt(loop, action, folder)
    current.check = check_after(loop, action, attempt)
    has_passed = attempt == current.check == PASSED
    is_first = loop.files.guard == "new"
    if has_passed or (is_failure(attempt) and loop.files.guard != "failing" and is_guarding(loop)):
        seen = look(store, loop, by_agent=True)
        current.check_listing = seen.listing.id if seen else None
        if has_passed:
            current.check_ended_at = action.at
        settle_guard(loop, seen, is_first=is_first and find_check(loop, action) == ("", ""))
    if loop.files.guard == "new":
        loop.files.guard = "open"
    note_work(store, loop, action, folder or loop.work_folder)
    current.actions += 1
    current.checks += attempt is not None
    current.acted_at = action.at
    current.message_id = None  # What was said before an action is not the last message.
    loop.session.running.pop(digest(action.command or ""), None)


def is_failure(result: str | None) -> bool:
    """Tell whether a result is that of a command which ran to its end, with an error."""
    return (result or "").startswith("failed")


def judge_attempt(loop: Loop, action: Action, folder: Path | None) -> str | None:
    """Return PASSED or the reason why not, or None if the action is no run of the check."""
    around = find_check(loop, action)
    if not around:
        return None
    if is_failure(action.failure):
        return action.failure  # whatever else was on its line
    before, after = around
    cd = re.fullmatch(LEADING_CD, before)
    if after or not cd:
        return "was not run by itself"
    target, wanted = (cd[1] or "").strip("\"' ").replace("\\ ", " "), resolve(loop.work_folder)
    if not folder and not re.match(r"[/~]|[A-Za-z]:", target):
        return "may have run in another folder (the shell has moved, so it needs a `cd` first)"
    folder = resolve(folder or wanted, target)
    if folder != wanted:
        return one_line(f"ran in another folder ({folder}, and it only counts in {wanted})")
    return action.failure or PASSED


def check_after(loop: Loop, action: Action, attempt: str | None) -> str | None:
    """Return how the check stands after an action, given what `judge_attempt` made of it.

    A pass proves nothing about files that may have changed while it ran, so the clocks matter:

        [check.......|.....]    It began before the turn's end at |, in an earlier iteration.
        [check...[edit]....]    Another action ended after the check began.
        [check...[build..]..]   Another action began before the check ended, and ends after it.
    """
    current, now = loop.current, action.at
    began_at = loop.session.running.get(digest(action.command or ""), now)
    if attempt == PASSED and began_at < min(current.started_at, now):
        return "was begun in an earlier iteration"
    if action.seconds is not None:
        began_at = min(began_at, now - action.seconds + JITTER_SECONDS)
    if attempt == PASSED:
        return IN_PARALLEL if began_at < (current.acted_at or 0) else PASSED
    if current.check != PASSED or is_failure(attempt):
        return attempt or current.check
    return IN_PARALLEL if began_at < (current.check_ended_at or 0) else PASSED


def check_at_turn_end(loop: Loop, seen: Look | None) -> str | None:
    """Return how the check stands, given the look at the end of the turn if there could be one."""
    current = loop.current
    if current.check != PASSED:
        return current.check
    if not seen or not current.check_listing:
        latest = max([current.acted_at or 0, *loop.session.running.values()])
        was_last = current.check_ended_at == latest
        return PASSED if was_last else "passed, then other actions followed (Ralph cannot look)"
    if seen.earlier.id != current.check_listing:
        return "passed, but Ralph's listing of the files was lost"
    changed = f"{plural(len(seen.changed), 'file')} changed ({format_list(seen.changed, 3)})"
    return f"passed, then {changed}" if seen.changed else PASSED


# ===== The loop ===================================================================================
# Its fields are grouped by how long they last. Its status and its iteration number change only
# through the methods of `Loop`.

DEFAULT_CAP = 50
DEFAULT_STALL_LIMIT = 5
DEFAULT_RETRIES = 3
DEFAULT_PROMISE = "DONE"

LIVE = ("running", "waiting")
HALTS = ("cancelled", "max_tokens", "max_duration")  # the endings that stop an agent in mid-turn
ENDED = ("completed", "max_iterations", "blocked", "stalled", "error", "interrupted", *HALTS)


class Saved(Record):
    """A part of a state file. The attributes that a subclass annotates are its fields.

    An annotation is read as text, such as "list[str]", and says what a file may hold there. A list,
    a dict or another part starts empty. A field that a file lacks keeps its default, so adding one
    needs no migration. Paths are saved relative to `base`, so a moved project keeps its loops.
    """

    REQUIRED: tuple[str, ...] = ()  # A file that lacks one of these fields is damaged.

    def __init__(self, **fields: object) -> None:
        super().__init__(**fields)
        kinds: dict[str, type] = {part.__name__: part for part in Saved.__subclasses__()}
        kinds |= {"list": list, "dict": dict}
        for name, annotation in type(self).__annotations__.items():
            kind = kinds.get(annotation.partition("[")[0])
            if kind and not hasattr(self, name):
                setattr(self, name, kind())

    def as_json(self, base: Path) -> Json:
        """Return the fields as a state file holds them."""
        saved: Json = {}
        for name in type(self).__annotations__:
            value = getattr(self, name)
            if isinstance(value, Saved):
                value = value.as_json(base)
            elif isinstance(value, Path):
                value = relative_name(value, base)
            saved[name] = value
        return saved

    def load(self, saved: object, base: Path) -> None:
        """Set the fields from a state file. Raise ValueError if it is damaged."""
        if not isinstance(saved, dict) or not saved.keys() >= set(self.REQUIRED):
            raise ValueError(f"a field of {type(self).__name__} is missing")
        for name, annotation in type(self).__annotations__.items():
            if name not in saved:
                continue
            value = saved[name]
            part = getattr(self, name)
            if isinstance(part, Saved):
                part.load(value, base)
            elif not has_type(value, annotation):
                raise ValueError(f"{name} has the wrong type")
            elif annotation.startswith("Path") and value is not None:
                setattr(self, name, base / value)
            else:
                setattr(self, name, value)


def has_type(value: object, annotation: str) -> bool:
    """Tell whether a JSON value fits a field's annotation, such as "list[str]" or "int | None"."""
    if value is None:
        return annotation.endswith(" | None")
    kind, _, inner = annotation.removesuffix(" | None").replace("Path", "str").partition("[")
    if type(value).__name__ != kind and (type(value), kind) != (int, "float"):
        return False
    if isinstance(value, (list, dict)):
        items = value.values() if isinstance(value, dict) else value
        return all(has_type(item, inner[:-1].removeprefix("str, ")) for item in items)
    return not isinstance(value, (int, float)) or 0 <= value < 1e15


class Loop(Saved):
    """One loop, from its start to its end.

    Status    Becomes    When
    running   waiting    a turn ends, and the host or `next` is going to set the agent going again
    waiting   running    that happens, which begins the next iteration
    live      ended      there is a verdict, from one of the rules in the core or from `cancel`
    ended     running    the user types --resume, or "continue" after an error or an interruption
    completed running    another hook sends the agent back to work, which could undo the check
    """

    REQUIRED = ("id", "status", "iteration", "resumed_at", "settings")

    id: str
    status: str = "running"
    reason: str | None = None  # for the status
    iteration: int = 1
    root: Path  # the top of the project or worktree where it was started
    folder: str = "."  # where it was started, from the root
    held: list[str]  # what its promise was last held for
    prompt_options: dict[str, str] | None = None  # in the prompt file when last read, as JSON
    news: str | None = None  # of that file, until the user is told
    shell_has_moved: bool = False  # to another folder, on a host that does not say to which
    later_refusal: str | None = None  # why a later loop did not start, after this one completed
    started_at: float
    resumed_at: float  # or started; the time limit runs from here
    updated_at: float
    settings: Settings
    session: Session
    current: Iteration
    previous: Iteration
    totals: Totals
    plan: Plan
    files: Files
    run: Run

    def __init__(self, *, id: str, root: Path) -> None:
        super().__init__(id=id, root=root, session=Session(Caller(home=root, cwd=root)))
        self.started_at = self.resumed_at = self.updated_at = self.current.started_at = time.time()
        self.path: Path | None = None  # of the file that it was read from
        self.has_script: bool | None = None  # if `status` can tell
        # What has happened since the loop was read. It is written out when the loop is saved.
        self.unattached: dict[str, bytes] = {}  # the files to keep beside it, by kind
        self.unlogged: list[Json] = []
        self.unjournaled: list[Json] = []

    @property
    def live(self) -> bool:
        """Whether the loop has yet to end."""
        return self.status in LIVE

    @property
    def cap_used_up(self) -> bool:
        """Whether this iteration is the last one that the cap allows."""
        return 0 < self.settings.max_iterations <= self.iteration

    @property
    def budget_spent(self) -> bool:
        """Whether the loop has used all the tokens that it may."""
        return 0 < self.settings.max_tokens <= self.totals.tokens.spent

    @property
    def out_of_time(self) -> bool:
        """Whether the time limit had passed when the loop was last active."""
        return 0 < self.settings.max_duration <= self.updated_at - self.resumed_at

    @property
    def halting(self) -> bool:
        """Whether the loop has ended in a way that must stop its agent in mid-turn."""
        return self.status in HALTS and self.session.tie == "working"

    @property
    def released(self) -> bool:
        """Whether its conversation has moved on."""
        return self.session.tie == "released"

    @property
    def continuable(self) -> bool:
        """Whether the loop has ended in a way that a plain "continue" undoes."""
        by_accident = self.status in ("interrupted", "error")
        return by_accident and not self.released and not self.settings.fresh

    @property
    def may_reopen(self) -> bool:
        """Whether the loop has just completed on a check, which more work would undo."""
        has_check = self.settings.completion_check is not None
        return self.status == "completed" and has_check and not self.released

    @property
    def active(self) -> bool:
        """Whether tool calls concern the loop. A day after its end, its agent has stopped."""
        may_be_at_work = self.session.conversation and (self.halting or self.may_reopen)
        is_recent = time.time() - self.updated_at < DAY_SECONDS
        return self.live or (is_recent and bool(may_be_at_work or self.run.given_up))

    @property
    def needs_conversation(self) -> bool:
        """Whether a terminal started the loop for a chat, and none has taken it yet."""
        return not self.session.conversation and not self.settings.fresh

    @property
    def ended_on_hold(self) -> bool:
        """Whether the loop has ended for the user to decide on what its promise was held for."""
        return self.status == "blocked" and self.previous.insisted

    @property
    def worktree(self) -> Path:
        """The top of the worktree that its conversation is in."""
        return self.session.worktree or self.root

    @property
    def work_folder(self) -> Path:
        """The folder where the loop was started, in that worktree."""
        return self.worktree / self.folder

    def snapshot(self) -> str:
        """Return the whole state as text, with which to tell whether it has changed."""
        return json.dumps(self.as_json(self.root))

    def touch(self) -> None:
        """Note that the loop is active."""
        now = max(time.time(), self.updated_at)
        self.totals.seconds += now - self.updated_at
        self.updated_at = now

    def go_on(self) -> None:
        """Make the loop running, in the iteration that it is in."""
        self.status = "running"
        self.reason = None

    def wait(self, reason: str) -> None:
        """Make the loop wait for the host, or for `next`, to set the agent going again."""
        self.status = "waiting"
        self.reason = reason

    def next_iteration(self) -> None:
        """Count one more iteration."""
        self.go_on()
        self.iteration += 1
        self.current.started_at = time.time()
        self.run.move_to("joined")
        log(self, "iteration_continue")

    def close_iteration(self, *, is_whole: bool) -> None:
        """Record the current iteration, and wait for whatever comes next."""
        closed = self.previous = self.current
        closed.number = self.iteration
        closed.seconds = max(0.0, self.updated_at - closed.started_at)
        text, half = closed.message.strip(), KEPT_MESSAGE_LENGTH // 2
        closed.message = f"{text[:half]} [...] {text[-half:]}" if len(text) > 2 * half else text
        if closed.check:
            self.totals.count_check(closed.check, closed.number)
        closed.audit &= is_whole or closed.added > 0  # Otherwise it would pass for a clean one.
        if closed.audit:
            self.plan.audits.append(closed.added)
        self.current = Iteration(started_at=self.updated_at)
        self.status = "waiting"
        self.totals.turns += 1
        self.totals.said = closed.message or self.totals.said
        is_idle = self.session.idle and self.session.watched
        got_on = closed.advanced_plan if self.settings.tasks else not is_idle
        self.totals.fruitless = 0 if got_on else self.totals.fruitless + 1
        record_iteration(self)

    def cut_short(self) -> None:
        """Close an iteration whose turn never reached its end."""
        if (self.status == "running" and self.run.stage != "ready") or self.run.has_failed:
            self.close_iteration(is_whole=False)

    def end(self, verdict: Verdict) -> None:
        """End the loop. One that has ended already only gets the new verdict."""
        if self.session.cancel_after_turn and verdict[0] != "completed":
            verdict = CANCELLED
        if self.live:
            self.touch()
            self.cut_short()
        self.status, self.reason = verdict
        log(self, "loop_ended")

    def expire(self) -> None:
        """End a loop that has waited too long for a conversation."""
        if self.live and self.needs_conversation and time.time() - self.resumed_at > CLAIM_SECONDS:
            self.status = "interrupted"
            self.reason = "no conversation took it up within an hour"
            self.session.tie = "released"
            log(self, "loop_ended")

    def resume(self) -> None:
        """Move on to the next iteration at the user's word, whatever became of this one."""
        if self.live:
            self.cut_short()
        self.go_on()
        self.iteration += 1
        self.current = Iteration(started_at=time.time())
        self.held, self.later_refusal = [], None
        self.previous.refusal, self.previous.audit = None, False

    def reopen(self) -> None:
        """Go back to the iteration in which the loop ended, since that was not the end."""
        self.go_on()
        self.updated_at = time.time()
        self.session.tie = "working"
        log(self, "loop_started")


class Settings(Saved):
    """What the user asked for. Most fields are named after an option. A limit of 0 is no limit."""

    REQUIRED = ("task", "max_iterations", "max_duration", "stall_limit", "completion_check")

    task: str = ""
    instructions: list[str]  # added to the task later
    prompt_file: str | None = None  # from the loop's root
    max_iterations: int = DEFAULT_CAP
    max_duration: int = 0
    max_tokens: int = 0
    stall_limit: int = DEFAULT_STALL_LIMIT
    completion_promise: str | None = None
    implied_promise: str | None = None  # where no option sets one; None after --no-promise
    completion_regex: str | None = None
    promise_case_insensitive: bool = False
    completion_check: str | None = None
    tasks: str | None = None  # the task list's file, from the top of the loop's worktree
    completion_spec: str | None = None  # likewise
    protect: list[str]  # paths, from the top of the project
    allow_test_changes: bool = False
    fresh: bool = False
    run_retries: int = DEFAULT_RETRIES

    @property
    def promise(self) -> str | None:
        """The text of the promise. A check or a task list always needs one."""
        if self.completion_promise or self.completion_regex:
            return self.completion_promise
        needs_one = self.completion_check or self.tasks
        return self.implied_promise or (DEFAULT_PROMISE if needs_one else None)

    @property
    def goal(self) -> str | None:
        """The promise or the pattern that completes the loop, if there is one."""
        return self.promise or self.completion_regex

    @property
    def default_task(self) -> str:
        """What the options ask for, for a user who gave no task. It may be nothing."""
        if self.completion_spec:
            return f"The goal is a project that meets {self.completion_spec}."
        if self.tasks:
            return f"Work through the tasks in {self.tasks}."
        return f"Work until this promise is true: {self.goal}" if self.goal else ""

    @property
    def prompt(self) -> str:
        """The task, and what the user has added to it."""
        parts = [self.task or self.default_task, *self.instructions]
        return "\n\nLater instruction from the user: ".join(parts)


class Session(Saved):
    """The conversation that has the loop. It lasts until the loop is resumed or handed on.

    `tie` says what that conversation still has to do with the loop:

    working    what its agent is doing was set going by the loop, even if that has ended since
    diverted   its agent has been given another prompt, but the next one may concern the loop
    released   nothing; it has moved on from a loop that has ended
    """

    host: str | None
    conversation: str | None  # None until one takes a loop that a terminal started
    tie: str = "working"
    owner: Path | None  # the copy of this script whose hooks drive the loop
    turn: str | None  # the host's name for the prompt that the loop answers
    cwd: Path  # of the main agent
    worktree: Path | None = None  # that the conversation is in, which a `cd` does not change
    transcript: Path | None = None
    bookmarks: Bookmarks
    running: dict[str, float]  # when each shell command began that has not ended, by its digest
    scheduled: list[str]  # the start of each prompt that the host is going to send
    followups: int = 0  # the fewest re-feeds that the host can report at the next turn's end
    in_background: bool = False  # The host has moved the turn there, where it has no name.
    watched: bool = False  # Prompt or tool events arrive, so that actions can be counted.
    dialog: str | None = None  # that waits for the user
    dialog_at: float = 0.0
    dialog_for: str | None = None  # the subagent that it holds up, if it is not the main agent
    cancel_after_turn: bool = False
    steered: bool = False  # The user has changed the prompt, and the agent has not been told yet.
    told_to_finish: dict[str, float]  # when each subagent was, and the main agent as ""
    idle: int = 0  # iterations in a row that were idle
    silent: int = 0  # iterations in a row with no action, no commit and no text
    heard_length: int = 0  # of the host's joined messages, at the last turn's end
    heard_digest: str | None = None

    def __init__(self, caller: Caller) -> None:
        super().__init__(host=caller.host, conversation=caller.conversation, cwd=caller.cwd)
        self.owner = SCRIPT if caller.is_hook else None
        self.turn = caller.turn


class Iteration(Saved):
    """What happened in one iteration."""

    started_at: float = 0.0
    number: int = 0  # once it is closed
    seconds: float = 0.0  # likewise
    actions: int = 0
    acted_at: float | None = None  # when the latest action ended
    edited: list[str]  # by an edit tool, or as a look has shown
    changed: list[str]  # a few of the project's files that a look has shown changed
    strayed: bool = False  # It edited a file in another worktree.
    worked: bool = False  # It changed a file or made an MCP call, or Ralph cannot tell.
    task: str | None = None  # that it was given
    outcome: str | None = None  # "set aside" or "postponed", if that became of the task
    audit: bool = False  # It was given as one.
    ticks: list[str]  # the tasks that it ticked
    unchecked: list[str]  # those for which the check had not passed, and has not since
    added: int = 0  # tasks
    changed_list: bool = False
    told_to_wrap_up: bool = False
    commits: int = 0
    tokens: Tokens
    questions: int = 0
    check: str | None = None  # PASSED or the reason why not; None if the check was not run
    checks: int = 0  # how often it was run
    warned_of_miss: bool = False  # The agent has been told of a run of it that did not count.
    check_ended_at: float | None = None  # if it passed
    check_listing: str | None = None  # the id of the listing of the files that it passed on
    foreign: bool = False  # The turn under way was begun for another loop.
    message: str = ""  # the agent's last
    message_id: str | None = None  # of the Message event that brought it
    refusal: str | None = None  # why its promise was not accepted
    insisted: bool = False  # It repeated a promise that was held, and had undone nothing.

    @property
    def advanced_plan(self) -> bool:
        """Whether it ticked a task, or as an audit added one."""
        return bool(self.ticks or (self.audit and self.added))


class Totals(Saved):
    """What all the iterations have done. It lasts as long as the loop."""

    seconds: float = 0.0  # spent live
    turns: int = 0  # that have been judged or cut short
    commits: int = 0
    commits_known: bool = True  # False where there is no reflog to count them in
    base_commit: str | None = None  # the one before the loop's first
    branch: str | None = None
    recent_commits: list[str]
    reflog_marks: list[str]  # see `read_reflog`
    tokens: Tokens
    tokens_known: bool = False
    check: str | None = None  # its result in the last iteration that ran it
    checked_in: int = 0  # that iteration
    failures: int = 0  # how many of those in a row it has failed in
    fruitless: int = 0  # iterations in a row that were idle, or did not advance the plan
    said: str = ""  # the latest message with which one ended
    files: list[str]  # edited
    history: list[str]  # a line for each recent iteration

    def count_check(self, result: str | None, iteration: int) -> None:
        """Note how the check stood at the end of an iteration."""
        self.check, self.checked_in = result, iteration
        self.failures = self.failures + 1 if is_failure(result) else 0


# ===== Events and replies =========================================================================
# These describe what a host reported and what Ralph answers, in words that suit every host.
# An event is never changed once it has been built.


class Caller(Record):
    """Who runs this script: a host's hook, an agent's shell, or a person in a terminal."""

    home: Path  # where the host was started
    cwd: Path  # where the agent is now
    host: str | None = None
    conversation: str | None = None
    turn: str | None = None  # the host's name for the prompt that the agent is answering
    subagent: str | None = None  # its id, if the event is a subagent's
    transcript: Path | None = None
    is_hook = False


class Event(Record):
    """Something that a host reported."""

    error: HostError | None = None  # with which a turn or a conversation ended

    def __init__(self, **fields: object) -> None:
        super().__init__(**fields)
        self.at = time.time()  # which is before any slow work of the hook's


class Command(Event):
    """The user typed one of Ralph's commands."""

    name: str  # loop, status, cancel or help
    text = ""
    refusal: str | None = None  # why it cannot be carried out in the host that sent it


class Prompt(Event):
    """The agent is about to be given a prompt that is not one of Ralph's commands."""

    text: str
    automatic: bool | None = None  # whether no person sent it; None if the host cannot tell
    may_be_queued = False  # The host delivers typed text in mid-turn.
    may_be_from_hook = False  # The host reports any hook's re-feed as a prompt.


class ToolCall(Event):
    """A shell, edit or MCP call."""

    command: str | None = None  # of a shell call


class ActionStart(ToolCall):
    """The call is about to be made."""


class Action(ToolCall):
    """The call has ended."""

    edited: list[str] = []  # by an edit tool
    folder: str | None = ""  # where it began, from `cwd`; None if the host tells where it ended
    failure: str | None = None  # why it did not succeed, in words that can follow "the check"
    seconds: float | None = None


class Message(Event):
    """The agent said something, on a host that does not report that at the turn's end."""

    text: str
    message_id: str


class Question(Event):
    """The agent wants to ask the user something, and wait for the answer."""

    text: str


class Dialog(Event):
    """The host has opened a dialog, such as a request for permission, and waits for the user."""

    text: str
    is_reminder = False  # It may only repeat a dialog that was reported in full.


class HostError:
    """An error with which the host ended a turn."""

    def __init__(self, *, text: str, usage_limit: bool = False, server_fault: bool = False) -> None:
        self.reason = f"the host reported an error ({shorten(text, 200)})"
        self.usage_limit = usage_limit
        self.is_temporary = usage_limit or server_fault


class TurnEnd(Event):
    """The agent is about to stop."""

    message = ""  # the agent's last
    message_id: str | None = None  # names the Message event that has it, if there is one
    all_messages: str | None = None  # since the user's last prompt, if the host joins them
    prompt: str | None = None  # the user's last, if the host repeats it
    followups: int | None = None  # re-feeds since the user's last prompt, if the host counts
    agents_at_work = False  # A subagent or a workflow is still running.
    background_work = False  # Something else is, which may wake the agent.
    scheduled: list[str] = []  # the prompts that the host will send later


class SubagentEnd(Event):
    """A subagent has finished, so the rest of its tokens can be counted."""


class ConversationStart(Event):
    """The conversation goes on under another name, or with its history cut down to a summary."""

    compacted: bool


class Interrupt(Event):
    """The user stopped the turn."""

    may_be_signal = False  # The host says the same when `timeout` ends it.


class ConversationEnd(Event):
    """The conversation was closed."""


class Reply(Record):
    """What Ralph has to say to an event. Each host passes on as much of it as it can."""

    notice = ""  # for the user
    answer = ""  # for the user, in place of a command's model request
    halt = ""  # for the user, as the turn is ended
    bell = False  # The terminal should ring.
    briefing = ""  # for the agent, in place of stopping
    context = ""  # for the agent, beside a prompt or the result of a tool call
    denial = ""  # for the agent, in place of the tool call that it wants to make


# ===== Whose turn it is ===========================================================================
# A loop belongs to one conversation, and goes on only in the turns that it set going there.

CLAIM_SECONDS = 3600  # how long a loop waits for a conversation to take it
MESSAGE_SECONDS = 2  # how long a turn's end waits for a last message that is reported separately
SCHEDULED_LENGTH = 200  # how much of a scheduled prompt is compared, since a host may shorten it
ORDER_TO_STOP = r"(?i)(please )?(stop|cancel|halt|abort|pause)( it| now| the loop|,? please)*\W*"
CHANGES_FOLDER = r"(?i)\b(?:cd|chdir|pushd|popd|set-location|push-location)\b"  # "cd src"


# ----- Finding the loop


def find_loop(store: Store, event: Event) -> Loop | None:
    """Return the loop that an event concerns: the caller's own, or one that waits to be taken."""
    if run := find_run(store, event):
        return run
    own = store.own_loop()
    if own and own.live and own.session.tie == "working":
        return None if has_other_owner(own) else own
    waiting = store.terminal_loop()
    if waiting and may_claim(waiting, store.host, event):
        return waiting
    old = find_old_loop(store, event)
    if old and not (own and own.id == old.id):
        return old
    if own and not own.live and not own.released and not has_other_owner(own):
        return own
    faults = [fault for path, fault in store.faults.items() if path.parent.name == ACTIVE_FOLDER]
    if faults and isinstance(event, TurnEnd):  # That may have been this conversation's loop.
        raise RalphError(faults[0])
    return None


def may_claim(loop: Loop, host: Host, event: Event) -> bool:
    """Tell whether an event gives its conversation a loop that waits for one."""
    if not loop.live or loop.session.host not in (None, host.name):
        return False
    if loop.settings.max_tokens and not host.counts_tokens:
        return False
    if isinstance(event, Action):
        # An agent that ran `setup` with no name for its conversation reports that action next.
        return loop.session.host is not None
    return isinstance(event, (Prompt, Message, TurnEnd))


def has_other_owner(loop: Loop) -> bool:
    """Tell whether another copy of this script drives a loop. A newer copy takes the loop over."""
    owner = loop.session.owner
    version = script_version(owner) if owner and owner != SCRIPT else None
    return version is not None and not is_older(version)


def take_up(store: Store, loop: Loop, event: Event) -> Reply:
    """Give a live loop that no hook has seen to the caller's conversation, and apply the event."""
    last, earlier = loop.session, store.own_loop()
    news = ""
    if isinstance(event, (Message, TurnEnd)) and not last.host:
        loop.current.audit = False  # Its agent was given no briefing,
        if earlier and not earlier.live and not earlier.released:  # or only an earlier loop's.
            loop.current.foreign = is_loops_turn(earlier, store.caller) or earlier.halting
    session = loop.session = Session(store.caller)
    session.bookmarks = last.bookmarks
    if loop.settings.fresh:  # These outlast a run.
        session.idle, session.steered = last.idle, last.steered
        session.cancel_after_turn = last.cancel_after_turn
        loop.run.move_to("joined")
    else:
        origin = "a terminal" if loop.path else find_old_file(store, store.host, event)
        news = f"Ralph loop {loop.id}, from {origin}, runs here."
    take_in(store, loop, event)
    if isinstance(event, Prompt) and loop.settings.fresh:  # That prompt is usually its briefing.
        may_be_rewritten = store.host.rewrites_at_signs and "@" in event.text
        is_lost = may_be_rewritten or BRIEFING_FOLLOWS in event.text
        return Reply(context=briefing(loop, fresh=True) if is_lost else "")
    limit = limit_reached(loop, with_cap=False)
    if limit and (isinstance(event, Prompt) or loop.current.foreign):
        session.tie = "released"  # It has waited past its time, so its agent never begins.
        return finish(loop, limit)
    if isinstance(event, Prompt):
        give_work(loop)
        return announce(loop, news, fresh=loop.iteration > 1)
    reply = while_live(store, loop, event)
    reply.notice = join_lines(news, reply.notice)
    return reply


# ----- Following the conversation


def follow_into_background(store: Store, event: Event) -> None:
    """Hand a loop to the caller, if the host has moved the loop's conversation there."""
    caller = store.caller
    may_have_moved = isinstance(event, ConversationStart) or not (caller.turn or caller.subagent)
    if not may_have_moved or store.own_loop():
        return
    for seen in store.active_loops() if store.at_tool_call else store.all_loops():
        transcript = None if seen.released else seen.session.transcript
        if transcript and store.host.is_continued_in(transcript, caller.conversation or ""):
            with store.lock():
                loop = store.loop_with_id(seen.id)
                if loop and loop.session.conversation == seen.session.conversation:
                    loop.session.conversation, loop.session.turn = caller.conversation, None
                    loop.session.in_background = True
                    store.save(loop)


def observe(loop: Loop, caller: Caller, event: Event) -> None:
    """Note what any event tells about the conversation."""
    session = loop.session
    session.owner, loop.files.look_owed = SCRIPT, True
    if isinstance(event, (Prompt, Action)):
        session.watched = True
    goes_on = caller.subagent == session.dialog_for and isinstance(event, (Action, TurnEnd))
    if goes_on or isinstance(event, Prompt):  # No host says that a dialog has been answered.
        session.dialog = None
    if caller.subagent:
        return
    session.cwd = caller.cwd
    session.transcript = caller.transcript or session.transcript
    if loop.status == "running" and not isinstance(event, Prompt):
        session.turn = session.turn or caller.turn


def catch_up(loop: Loop) -> None:
    """Outside a hook, count what a loop's agent has done since the last one."""
    if loop.live:
        count_commits(loop)
        refresh_plan(loop)
    if loop.session.tie == "working":
        count_tokens(loop, loop.session)


def follow_worktree(loop: Loop, caller: Caller, event: Event) -> None:
    """Note which worktree the conversation is in. A host can move it, but a `cd` cannot."""
    session = loop.session

    def top(folder: Path) -> Path | None:
        if worktree_of(folder) == worktree_of(loop.root):
            return loop.root
        common = common_git_folder(folder)
        return worktree_of(folder) if common and common == common_git_folder(loop.root) else None

    session.worktree = session.worktree or top(session.cwd) or loop.root
    # A host that moves a conversation also files its transcript under the new folder.
    transcripts = (caller.transcript, session.transcript)
    refiled = len({path.parent for path in transcripts if path}) == 2
    by_cd = isinstance(event, Action) and re.search(CHANGES_FOLDER, event.command or "")
    here = None if caller.subagent else top(caller.cwd)
    if here and here != session.worktree and (refiled or (here != top(session.cwd) and not by_cd)):
        session.worktree = session.cwd = here
        if loop.current.check == PASSED:
            loop.current.check = "ran in another folder (which the conversation has left)"


def action_folder(loop: Loop, store: Store, action: Action) -> Path | None:
    """Return the folder in which an action began, or None if the host has not let that be known."""
    changes_folder = re.search(CHANGES_FOLDER, action.command or "")
    if action.folder is None and changes_folder:
        return loop.session.cwd  # where the action before it ended
    folder = resolve(store.caller.cwd, action.folder or "")
    if not store.host.hides_folder or not action.command:
        return folder
    is_known = action.folder or not loop.shell_has_moved
    loop.shell_has_moved |= bool(changes_folder) or folder != store.caller.cwd
    return folder if is_known else None


def await_message(store: Store, event: Event) -> None:
    """Give the turn's last message a moment to arrive, if the host reports it separately."""
    if not isinstance(event, TurnEnd) or not event.message_id or event.error:
        return
    deadline = time.monotonic() + MESSAGE_SECONDS
    while time.monotonic() < deadline:
        loop = find_loop(store, event)
        if not loop or not loop.live or loop.current.message_id == event.message_id:
            return
        time.sleep(0.02)
        store.active = None


def note_turn_end(loop: Loop, event: TurnEnd) -> None:
    """Note the turn's last message, wherever the host reported it, and whether it was idle."""
    session, current = loop.session, loop.current
    new_text = take_unheard(session, event)
    if not event.message_id or event.message_id != current.message_id:
        current.message = end_of_message(event.message or new_text)
    if not event.error:
        session.scheduled = [prompt.strip()[:SCHEDULED_LENGTH] for prompt in event.scheduled]
    silent = event.all_messages is not None and not new_text.strip()
    acted = current.actions or current.commits
    session.silent = session.silent + 1 if silent and not acted else 0
    session.idle = session.idle + 1 if is_idle(loop, event) else 0


def take_unheard(session: Session, event: TurnEnd) -> str:
    """Return what the host's joined messages have gained since the last turn's end."""
    text = event.all_messages
    if text is None:
        return ""
    start = session.heard_length
    goes_on = digest(text[:start]) == session.heard_digest
    session.heard_length, session.heard_digest = len(text), digest(text)
    return text[start:] if goes_on else text


# ----- Prompts


def on_prompt(store: Store, loop: Loop, event: Prompt) -> Reply:
    """Apply a prompt to a loop that is live, or has just ended."""
    caller, session = store.caller, loop.session
    automatic = is_automatic(loop, event)
    same_turn = is_loops_turn(loop, caller)
    if loop.live and not automatic and re.fullmatch(ORDER_TO_STOP, event.text):
        loop.end(CANCELLED)
        return Reply(notice=summary(loop), context="The Ralph loop has ended. Stop working on it.")
    if loop.live and (automatic or (event.may_be_queued and same_turn)):
        session.turn = caller.turn or session.turn
        loop.current.message_id = None
        return wake(loop) if loop.status == "waiting" else Reply()
    if loop.may_reopen:  # If another hook may have sent it, the turn's end will show that.
        session.tie = "diverted" if event.may_be_from_hook and not same_turn else "released"
        return Reply()
    if automatic:  # It lifts no halt.
        session.turn = caller.turn or session.turn
        return Reply()
    says_continue = event.text.lower().rstrip(".!") == "continue"
    may_go_on = not (loop.cap_used_up or loop.budget_spent or session.cancel_after_turn)
    if says_continue and may_go_on and (loop.live or loop.continuable):
        if loop.files.look_owed:
            look(store, loop, by_agent=True)
        loop.resume()
        news = begin_session(loop, caller)
        look(store, loop, by_agent=False)
        return announce(loop, news)
    if loop.live:
        return finish(loop, NEWER_PROMPT)
    session.tie = "released"
    return Reply()


def is_automatic(loop: Loop, event: Prompt) -> bool:
    """Tell whether the host or a hook sent a prompt. Only a person's interrupts a loop."""
    if event.automatic is not None:
        return event.automatic
    return event.text[:SCHEDULED_LENGTH] in loop.session.scheduled


def is_loops_turn(loop: Loop, caller: Caller) -> bool:
    """Tell whether the host says that the caller is in the turn that the loop last had."""
    return caller.turn == loop.session.turn and (bool(caller.turn) or loop.session.in_background)


def answers_newer_prompt(loop: Loop, caller: Caller, event: TurnEnd) -> bool:
    """Tell whether a turn answers a prompt that came after the loop's, and that no hook saw."""
    if loop.session.turn and caller.turn and loop.session.turn != caller.turn:
        return True
    return event.followups is not None and event.followups < loop.session.followups


# ----- After the end


def release_in_later_turn(loop: Loop, caller: Caller, event: Event) -> None:
    """Let go of a loop that has ended, in a turn whose prompt no hook has seen, such as /goal."""
    session = loop.session
    if loop.live or loop.continuable or session.tie != "working" or isinstance(event, Prompt):
        return
    if caller.turn and session.turn not in (None, caller.turn):
        session.tie = "released"
    session.turn = session.turn or caller.turn


def after_end(store: Store, loop: Loop, event: Event) -> Reply:
    """Apply an event to a loop that has just ended."""
    caller = store.caller
    if isinstance(event, Prompt):
        return on_prompt(store, loop, event)
    if isinstance(event, ToolCall) and loop.halting:
        if isinstance(event, Action):  # It was under way when the loop ended.
            loop.files.look_owed = True
        return halt(loop, event)
    if isinstance(event, TurnEnd) and event.error and loop.reason == CONVERSATION_ENDED[1]:
        # The hook for the conversation's end has overtaken this one, which has the real cause.
        if must_repeat(loop, event):
            loop.reopen()
            fail_run(loop, event.error)
        else:
            loop.end(("error", event.error.reason))
    if isinstance(event, ConversationEnd) and (loop.halting or loop.may_reopen):
        loop.session.tie = "released"
    if loop.may_reopen and not caller.subagent:
        if isinstance(event, TurnEnd) and caller.turn != loop.session.turn:
            loop.session.tie = "released"
        elif isinstance(event, Action):
            loop.current.actions = 1  # for `is_sent_back` to see at the turn's end
        elif isinstance(event, TurnEnd):
            take_unheard(loop.session, event)  # A promise in it must not count for later work.
    return Reply()


def is_sent_back(loop: Loop, caller: Caller, event: Event) -> bool:
    """Tell whether another hook has sent the agent back to work after the loop completed."""
    if not loop.may_reopen or caller.subagent:
        return False
    if loop.session.tie == "working":
        return isinstance(event, Action)
    # If that hook's text came as a prompt, only the turn's end tells it from a person's.
    acted = loop.current.actions > 0
    return isinstance(event, TurnEnd) and acted and caller.turn == loop.session.turn


# ===== Promises ===================================================================================
# A tag such as <promise> counts when the agent claims it, and not when the agent only mentions it.
# In doubt it does not count: a wrong refusal costs one iteration, and a wrong accept the night.

MAX_TAGS = 200  # judged in one message
JUDGED_LENGTH = 100_000  # of a message, from its end

# Text in which a tag is only being shown or thought about: "```\n...", "> ..." or "<thinking>".
QUOTED_BLOCK = r"""(?xms)
    ^[ \t]* (?P<fence> `{3,9} | ~{3,9} ) [^`\n]* \n .*? (?: ^[ \t]* (?P=fence) | \Z )
  | ^[ \t]* > [^\n]*
  | ^[ \t]* < (?P<thought> think | thinking | thought | reasoning ) > .*? (?: </(?P=thought)> | \Z )
"""

# The start of a line whose tag is code or a step in a plan: "    ", "2. ", or "- fix it\n- ".
CODE_OR_STEP = r"""(?x)
    (?: ^ | \n ) (?: [ ]{4} .* | \t .* | [ ]* \d+[.)] [ ]+ | [ ]* [-*+][ ] .* \n [ ]* [-*+][ ]+ ) \Z
"""

SAY = r"""
    \b(?: output | emit | print | say | write | reply | respond | return | send | end | finish
        | give | signal | declare | claim )(?: t?ing )? \b (?: [ ]with )?
"""
DENIAL = r"(?: n['\u2019]t\b | \b(?: not | never | cannot | unable | without )\b )"
PLAN = r"(?: ['\u2019]ll\b | \b(?: will | would | shall | must | going[ ]to | needs?[ ]to )\b )"
CONDITION = r"\b(?: when | once | until | unless | if | before )\b"

# What puts off a tag that follows, even on a later line: "I cannot say:", "Remaining steps:".
PUT_OFF = rf"""(?x)
    \b(?: yet | premature | later | withh[eo]ld\w* | holding[ ](?:back|off) | still[ ]fail\w* )\b
  | \b(?: example | e\.g | format | template )\b | \[[ ]\] | \bno \W* $
  | ^ \W* (?: {CONDITION} | (?: goal | target | plan | next | remaining | left | to.?do )\b )
  | (?: {DENIAL} | {PLAN} | {CONDITION} ) .* (?: {SAY} | \b(?: promise | tag )\b )
  | {DENIAL} (?: [ ]\w+ )? [ ] (?: done | complete | finished | ready | pass | green | true )
  | (?: ^ | , | \b(?:then|and|to|finally) ) \W* {SAY} (?: [ ]the[ ]\w+ )? \W* $
"""
# Those words are the natural ones before the other tags, so only this puts them off: "If so, say:".
SUPPOSED = rf"(?x) \b(?: for[ ]example | e\.g )\b | \b(?: if | when )\b .* {SAY} \W* $"
# Within the tag's own line, any word of doubt is enough: "It should be <promise>".
DOUBT = rf"(?x) {DENIAL} | {PLAN} | {CONDITION} | \bshould\b"

# What shows that a sentence goes on after a tag, asks a question or closes a quotation: ", but".
SENTENCE_GOES_ON = r"[^\W_]|[`\"'\u2019\u201d\xbb\u300d?\uff1f,;>~]|:$"
END_OF_SENTENCE = r"\n|(?<!e\.g)[.!?][*_)]*\s|[\u3002\uff01]"

# The text of a promise that gives up: "BLOCKED", "NEEDS_HELP" or "STUCK: no key".
GIVING_UP = r"""(?xi) (?: task[ _] | i[ _]am[ _] )?
    (?: blocked | stuck | failed | failure | aborted | impossible | incomplete | g[ia]ve[ _]up
      | needs?[ _](?: help | human | input ) ) (?: \W*$ | [ ]*[:-] )
"""
# A prompt's words before such a tag, whatever its text: "If you are stuck, output ".
IF_STUCK = r"\bif\b.*\b(?:stuck|blocked|give up|cannot|can.t|unable|impossible)\b"


def end_of_message(message: str) -> str:
    """Return the part of a message that is judged. Cutting must not open up a quotation."""
    if len(message) <= JUDGED_LENGTH:
        return message
    return re.sub(QUOTED_BLOCK, "-", message)[-JUDGED_LENGTH:]


def implied_promise(prompt: str) -> str:
    """Return the promise for a loop whose options set none: the one that its prompt asks for."""
    texts = set()
    for tag in re.finditer(r"<promise>\s*([^<>\s][^<>]{0,200})</promise>", prompt):
        lead = last_sentence(prompt[max(0, tag.start() - 200) : tag.start()].rstrip())
        if not re.match(GIVING_UP, tag[1]) and not re.search(IF_STUCK, lead):
            texts.add(squeeze(tag[1]))
    return texts.pop() if len(texts) == 1 else DEFAULT_PROMISE


def gives_promise(settings: Settings, message: str) -> bool:
    """Tell whether a message gives the loop's promise."""
    ignore_case = settings.promise_case_insensitive
    promise = settings.promise or ""
    for text in claims(message, "promise"):
        if text == promise or (ignore_case and text.casefold() == promise.casefold()):
            return True
        pattern = settings.completion_regex
        if pattern and compile_ere(pattern, ignore_case=ignore_case).search(text):
            return True
    return False


def claims(message: str, tag: str) -> list[str]:
    """Return the text of each <tag> that a message claims."""
    if f"</{tag}>" not in message:
        return []
    message = re.sub(QUOTED_BLOCK, "-", message.replace("\r\n", "\n").strip())
    matches = list(re.finditer(rf"(?s)<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", message))
    texts = []
    for match in matches[-MAX_TAGS:]:
        before = message[max(0, match.start() - 300) : match.start()]
        after = message[match.end() : match.end() + 100]
        if match[1].strip() and not is_mention(tag, before, after):
            texts.append(squeeze(match[1]))
    return texts


def stated_need(loop: Loop, iteration: Iteration) -> str | None:
    """Say what the agent needs from the user, if it gave up with <blocked> or with a promise."""
    others = set(claims(iteration.message, "promise")) - {loop.settings.completion_promise}
    needs = [text for text in sorted(others) if re.match(GIVING_UP, text)]
    needs += claims(iteration.message, "blocked")
    return f"the agent needs you: {one_line(needs[-1])}" if needs else None


def is_mention(tag: str, before: str, after: str) -> bool:
    """Tell whether a tag is only mentioned, given a little of the text on each side of it."""
    rest = re.split(r"\n|(?<=[.!])\s|(?<=[\u3002\uff01])", after, maxsplit=1)[0]
    if re.search(SENTENCE_GOES_ON, rest) or re.search(CODE_OR_STEP, before):
        return True
    lead = last_sentence(before)
    if re.search(r"[^\W_][*_ ]*$", lead) and re.search(r"[.!\u3002\uff01]", rest):
        return True  # In any language, it is the last word of a sentence.
    if re.search(r":[*_ ]*$", lead) and re.search(r"[^\W_]", after):
        return True  # It has a label, and the message goes on.
    # A line that ends in a colon, or in a word for saying, leads in to the next line.
    lead_in = last_sentence(re.sub(rf"(?xi) (: | {SAY}) [*_ ]* \n \s*", r"\1 ", before))
    is_own_line = not before.rpartition("\n")[2].strip()
    put_off = SUPPOSED if is_own_line and tag != "promise" else PUT_OFF
    return bool(re.search(DOUBT, lead) or re.search(put_off, lead_in))


def last_sentence(text: str) -> str:
    """Return the sentence that the text ends in, in lower case."""
    sentence = re.split(END_OF_SENTENCE, text.lower())[-1]
    # "I will now give it:" announces the promise, where any other "will" only plans it.
    return re.sub(r"(?:will|ll) now|now i(?: will|.ll)", "", sentence)


# ===== The work in the files ======================================================================
# Ralph judges the work by what happened to the files. A look lists them and tells what has changed
# since the last one. There is a look at the start, after a passing check and at the end of each
# iteration, but never at an ordinary tool call.

KEPT_FILES = 200  # names of edited files, for a whole loop and in a line of its journal
KEPT_CHANGES = 1_000  # names in the other lists of files that the loop's own file holds

NOTES_FILE = r"(?i)(?:^|[/._-])progress\.(?:txt|md)$"  # "progress.txt" or "claude-progress.md"


class Files(Saved):
    """What the looks have shown. The listing itself is too large to read at every tool call."""

    top: Path | None = None  # of the project at the last look; None until the first
    problem: str | None = None  # why Ralph has stopped looking
    look_owed: bool = False  # The agent has been at work, so an ending needs one more look.
    partial: bool = False  # Some work was done when there was no listing to compare it with.
    edited: int = 0  # how many files the loop has touched
    changes: dict[str, list[str]]  # the files "added", "changed" and "deleted" since the start
    counts: dict[str, int]  # how many of each there are
    findings: list[str]  # the lines of the review that follow from them
    output: list[str]  # where the user's script sends its own output, and other bookkeeping
    protected: str | None = None  # the digest of the record of the protected files
    spec: dict[str, str]  # the version that each file of the spec must have
    tampering: str | None = None  # what is wrong with those files
    guard: str = "new"  # see "Guarded tests"
    written_by_check: list[str]  # at its first run, so they are not guarded
    altered_tests: list[str]  # a few of those that have changed, until the guard is lifted
    test_changes: str | None = None  # which tests a promise is held for
    doubted_tests: list[str]  # that the loop has changed or deleted, for an audit
    copies: list[str]  # where the agent can see each held file as it was
    untracked: list[str]  # a few of the user's files that are in no commit, and must stay out
    strays: list[str]  # files in other worktrees that an edit tool has changed
    copied: int = 0  # how many bytes of the user's files Ralph has kept a copy of


def project_top(loop: Loop) -> Path:
    """Return the folder from which a loop's files are named."""
    return worktree_of(loop.worktree)


def notes_folders(loop: Loop) -> list[Path]:
    """Return the folders that may hold a notes file: the loop's, its task list's and the top."""
    tasks = loop.settings.tasks
    beside_list = [resolve(loop.worktree, tasks).parent] if tasks else []
    return [loop.work_folder, *beside_list, project_top(loop)]


def without_bookkeeping(loop: Loop, names: list[str]) -> list[str]:
    """Leave out the files that are about the work, and no part of it, such as the task list."""
    if not names:
        return []
    top, tasks = project_top(loop), loop.settings.tasks
    paths = [log_file(loop), resolve(loop.worktree, tasks) if tasks else None]
    known = [relative_name(path, top) for path in paths if path] + loop.files.output
    old_files = tuple(host.old_state_file for host in HOSTS.values() if host.old_state_file)
    folders = notes_folders(loop)
    known += [name for name in matching(NOTES_FILE, names) if (top / name).parent in folders]
    return [name for name in names if name not in known and not name.endswith(old_files)]


def note_work(store: Store, loop: Loop, action: Action, folder: Path) -> None:
    """Note what an action tells of the work, before any look: its edits, or that it is unseen."""
    top, current = project_top(loop), loop.current
    paths = [] if action.failure else [resolve(folder, name) for name in action.edited]
    own = worktree_of(store.caller.cwd) if store.caller.subagent else top  # It may have its own.
    others = set(store.worktrees) - {top, own}
    strays = [str(path) for path in paths if worktree_of(path.parent) in others]
    names = [relative_name(path, top) for path in paths if str(path) not in strays]
    note_edits(loop, current, names)
    current.strayed |= bool(strays)
    loop.files.strays = list(dict.fromkeys(loop.files.strays + strays))[:KEPT_FILES]
    is_mcp_call = action.command is None and not action.edited
    if is_mcp_call or without_bookkeeping(loop, names):
        current.worked = True
    if loop.files.problem:  # No look will show them.
        current.changed = without_bookkeeping(loop, current.edited)


def note_edits(loop: Loop, iteration: Iteration, names: list[str]) -> None:
    """Add files to those that an iteration and its loop have edited."""
    iteration.edited = list(dict.fromkeys([*iteration.edited, *names]))[:KEPT_CHANGES]
    loop.totals.files = list(dict.fromkeys([*loop.totals.files, *names]))[:KEPT_FILES]


# ----- The check's command

KEPT_COMMANDS = 50  # that began and have not ended

HERE_DOCUMENT = r"""(?ms)<<-?[ ]*['"\\]?([A-Za-z_]\w*)['"]?[^\n]*\n.*?(?:^\s*\1$|\Z)"""
QUOTED_OR_COMMENT = r"""(?s)\\.|'[^']*'|"[^"\\]*(?:\\.[^"\\]*)*"|(?<!\S)#[^\n]*"""

# A semicolon that hides no failure: "set -o pipefail;", "; then", or "{ echo no; exit 1; }".
HARMLESS_SEMICOLON = r"""(?x)
    (?<= pipefail ) ; | (?<= exit [ ] 1 ) ;
  | ; (?= \s* (?: then | do | else | elif | fi | exit [ ] 1 | \} | $ ) (?! \w ) )
"""
# The end of a check that never fails: "|| true", "|| echo failed", "|| exit 0" or a last "&".
ALWAYS_PASSES = r"""(?x)
    (?: \|\| | ; ) [\s({]* (?! .* exit [ ] 1 ) (?: \S*/ )?
    (?: true | : | exit [ ] 0 | (?: echo | printf ) \b (?: [^&|] | >& )* ) [\s)}]* $
  | (?<! & ) & $
"""
# The last command of a pipe, unless it passes only on finding something: "| tail", not "| grep -q".
END_OF_PIPE = r"""(?x)
    (?<! \| ) \| (?! \| ) (?! &? \s* grep (?! [^|&;]* [ ]-\w*v ) [^|&;]* [ ](?: -\w*q | --quiet ) )
    [^|]*? (?: && | \|\| | ; | $ )
"""


def note_command_start(loop: Loop, event: ActionStart) -> None:
    """Note when a shell command began, since its end may be reported late or never."""
    running = loop.session.running
    if loop.settings.completion_check and event.command:
        running.pop(digest(event.command), None)
        running[digest(event.command)] = event.at
        loop.session.running = dict(list(running.items())[-KEPT_COMMANDS:])


def refuse_hidden_result(check: str) -> None:
    """Refuse a check that exits 0 although a command in it has failed."""
    for script in re.findall(r"""sh -\w*c +(?:'([^']*)'|"([^"]*)")""", check):
        refuse_hidden_result("".join(script))
    code = re.sub(HARMLESS_SEMICOLON, " ", without_mentions(check).strip())
    if re.search(ALWAYS_PASSES, code):
        cause = "its last command always passes. Leave that out"
    elif re.search("[;\n]", code) and not re.search(r"\bset +-\w*e", code):
        cause = "only the last of its commands counts. Join them with && in place of ;"
    elif re.search(END_OF_PIPE, code) and "pipefail" not in code:
        cause = "only the end of its pipe counts. Leave the pipe out, begin with "
        cause += "`set -o pipefail &&`, or put the check in a script that fails when it should"
    else:
        return
    raise RalphError(f"The check could pass while the work is broken, because {cause}.")


def without_mentions(command: str) -> str:
    """Return a shell command with blanks in place of its here-documents, quotes and comments."""
    for pattern in (HERE_DOCUMENT, QUOTED_OR_COMMENT):
        command = re.sub(pattern, lambda part: part[0][0].ljust(len(part[0])), command)
    return command


def find_check(loop: Loop, action: Action) -> tuple[str, str] | None:
    """Return what stands before and after the check, if an action runs it. A mention is no run."""
    check, command = loop.settings.completion_check, (action.command or "").strip()
    if not check or check not in command:
        return None
    code = without_mentions(command)
    runs = re.finditer(rf"(?<![\w.-]){re.escape(check)}(?![\w.-])", command)
    run = next((run for run in runs if code[run.start()] != " "), None)
    return (command[: run.start()], command[run.end() :].replace(" 2>&1", "")) if run else None


# ----- Looking


def look(store: Store, loop: Loop, *, by_agent: bool) -> Look | None:
    """Compare the files with the last listing, keep a new one, and take stock of the changes.

    What has changed is the loop's work if `by_agent`, and otherwise the user's. Return None if
    the project is too large to look at.
    """
    files = loop.files
    files.top, files.look_owed = project_top(loop), files.look_owed and loop.live
    iteration = loop.current if loop.live and not loop.run.was_judged else loop.previous
    worktree = relative_name(git_folder(files.top), store.common) if store.common else "."
    kind = f"listing-{digest(worktree)}"  # which stays the same if the worktree is moved
    saved = parse_object(store.read_attachment(loop, kind)) or {}
    saved.setdefault("baseline", dict(object_at(saved, "originals")))  # Format 3 had none.
    seen = Look(files.top, Listing(**saved), store.worktrees)
    try:
        if not files.problem:
            seen.walk(loop.work_folder)
    except RalphError as error:
        files.problem, files.findings = f"{error}, so Ralph has stopped looking at the files", []
    if not files.problem:
        files.output = sorted({*files.output, *seen.output})
        follow_moved_list(loop, seen)
        seen.changed = without_bookkeeping(loop, seen.compare())
        if by_agent:
            credit_work(loop, iteration, seen)
        else:
            start_guard(store, loop, seen)
        if seen.listing is not seen.earlier or not by_agent:
            loop.unattached[kind] = json.dumps(vars(seen.listing)).encode()
    take_stock(store, loop, seen)
    copy_task_list(store, loop)
    if by_agent:
        review_ticks(loop, iteration)
    return None if files.problem else seen


def credit_work(loop: Loop, iteration: Iteration, seen: Look) -> None:
    """Take what a look has found changed as an iteration's work."""
    files, edited = loop.files, iteration.edited
    for name in seen.changed:
        for record in (seen.listing.originals, seen.listing.baseline):
            record.setdefault(name, seen.earlier.files.get(name, ""))
    if seen.changed and files.guard == "new":
        files.guard = "open"
    note_edits(loop, iteration, seen.changed)
    iteration.changed = sorted({*iteration.changed, *seen.changed})[:KEPT_FILES]
    files.edited = len(seen.listing.originals)
    files.partial |= not seen.earlier.id
    iteration.worked |= bool(seen.changed) or not seen.earlier.id
    if iteration.number and iteration.edited != edited:  # It was closed before this look.
        record_iteration(loop, again=True)


def take_stock(store: Store, loop: Loop, seen: Look) -> None:
    """Note what the loop has changed in all, what holds its promise, and what needs a review."""
    files = loop.files
    protected = find_changed_protected(store, loop, seen.listing.files)
    tests = {} if files.problem else find_held_tests(loop, seen)
    files.tampering = describe_files("protected files have changed", list(protected))
    files.test_changes = describe_files("tests were changed or deleted", list(tests))
    files.copies = []
    for name, version in list({**tests, **protected}.items())[:10]:
        if copy := store.find_attachment(loop, f"copy-{content_in(version or '')}"):
            files.copies.append(one_line(f"{name} as it was: {copy}"))
    if not files.problem:
        changes = seen.net_changes(seen.listing.originals)
        changes = {kind: without_bookkeeping(loop, names) for kind, names in changes.items()}
        files.changes = {kind: names[:KEPT_CHANGES] for kind, names in changes.items()}
        files.counts = {kind: len(names) for kind, names in changes.items()}
        files.findings = find_for_review(loop, seen, changes, named=set(protected))
        theirs = sorted(seen.listing.files.keys() - seen.tracked - seen.listing.originals.keys())
        files.untracked = without_bookkeeping(loop, theirs[:100])[:3] if seen.tracked else []


def look_and_save(store: Store, loop: Loop) -> Loop:
    """Look between two runs, or after a loop was cut short, with no lock held. Return the loop.

    If a hook changes the loop meanwhile, this look is dropped, and that hook makes its own.
    """
    before = loop.snapshot()
    try:
        if loop.live or loop.files.look_owed:
            look(store, loop, by_agent=loop.files.look_owed)
            with store.lock():
                saved = store.loop_with_id(loop.id)
                if saved and saved.snapshot() == before:
                    store.save(loop)
    except OSError:  # The loop's ending is saved, and must still be reported.
        pass
    return loop


# ----- No progress


def needs_progress(loop: Loop) -> bool:
    """Tell whether a loop's work must show in the files. A loop that polls CI has no such work."""
    return bool(loop.settings.completion_check or loop.settings.tasks) and not loop.files.problem


def is_idle(loop: Loop, event: TurnEnd) -> bool:
    """Tell whether the iteration that is ending counts towards a stall."""
    current = loop.current
    if current.audit and current.changed_list:  # Audits that only write in the list must end.
        return not current.advanced_plan
    if current.commits or current.advanced_plan:
        return False
    if not current.actions:
        return True
    works_elsewhere = event.agents_at_work or claims(current.message, "waiting")
    return needs_progress(loop) and not current.worked and not works_elsewhere


def describe_stall(loop: Loop) -> str:
    """Say why a loop has stalled."""
    lack = "no progress" if needs_progress(loop) else "no action and no commit"
    task = f", on the task: {shorten(loop.plan.next)}" if loop.plan.next else ""
    return f"{plural(loop.session.idle, 'iteration')} in a row made {lack}{task}"


# ===== Guarded tests and protected files ==========================================================
# A promise is held while these are not as they were. Ralph guards the tests of its own accord, and
# --protect adds whatever the user names. It cannot tell who has changed a file.

MAX_PROTECTED_BYTES = 10**9  # which a hook must be able to read in its 30 seconds
MAX_COPIED_BYTES = 9_000_000  # of guarded and protected files; a task list may add 1 MB
MAX_COPIES = 200  # made at one time

# A test, by its name: "test_a.py", "a_test.go", "a.spec.ts" or "ATest.java", but not "test.yml".
TEST_NAME = r"""(?x:
    (?: (?: (?: ^ | [/._-] ) (?: unit )? tests? | [._]spec | \.cy | \wTests? ) \.\w+
      | (?: ^ | / ) test_[^/]* | \.feature ) (?<! \.md ) (?<! \.yml ) (?<! \.yaml ) $
)"""

# A test, or what one expects: also "tests/data.json", "A.Tests/B.cs" and "__snapshots__/a.snap".
TEST_FILE = rf"""(?x) {TEST_NAME} | \.snap$ | \.\w*Tests?/
  | (?i: (?: ^ | / ) (?: tests? | spec | e2e | testdata | __tests__ | __snapshots__ ) / )
"""

# A file that a test runner reads if it is there: "tests/conftest.py" or "web/vitest.config.ts".
RUNNER_FILE = r"""(?xi) (?: ^ | / )
    (?: conftest\.py | \.?pytest\.(?: ini | toml ) | tox\.ini | noxfile\.py | \.rspec
      | \.mocharc\.\w+ | phpunit\.xml (?: \.dist )?
      | (?: jest | vitest | playwright | cypress | karma ) \.(?: conf | config | setup ) \.\w+ ) $
"""
MAKEFILE = r"(?i)(?:^|/)(?:(?:gnu)?makefile|justfile|rakefile|taskfile\.ya?ml)$"

# A file that may say how tests run, but has other uses too.
MANIFEST = r"""(?xi) (?: ^ | / )
    (?: package\.json | pyproject\.toml | setup\.cfg | cargo\.toml | pom\.xml
      | build\.gradle (?: \.kts )? | vite\.config\.\w+ ) $
"""
SCRIPT_NAME = r"(?:.*/)?[^./]+|.*\.(?:sh|bash|py|[cm]?[jt]s|rb|pl|php|ps1|bat|cmd|mk)"  # "ci/run"
CHECKING_SCRIPT = r"(?i)\.(?:sh|bash|ps1|bat|cmd|mk)$|check|test|verif|lint|\bci\b"  # not "app.py"


# ----- Guarded tests
# A deleted test is always held. Whether one may change goes by how the project stood at the start:
#
#   new       The agent has done nothing yet.
#   open      It skipped the first run of the check. A promise with changed tests is refused once.
#   failing   The check failed before any change, so the tests define the job, and changes are held.
#   lifted    The check has passed on the tests as they were, so they may change with the work.


def guards_tests(loop: Loop) -> bool:
    """Tell whether a loop's promise is held for what it does to the tests."""
    return bool(loop.settings.completion_check) and not loop.settings.allow_test_changes


def is_guarding(loop: Loop) -> bool:
    """Tell whether a changed test still stands in the way of a promise. In a plan, none does."""
    return guards_tests(loop) and not loop.settings.tasks and loop.files.guard != "lifted"


def start_guard(store: Store, loop: Loop, seen: Look) -> None:
    """As the user starts or resumes a loop, copy its tests, and begin a new guard from them."""
    listing = seen.listing
    if loop.files.guard == "new":
        listing.baseline = {}
        loop.files.guard = "new" if matching(TEST_FILE, list(listing.files)) else "lifted"
    names = list(listing.files.keys() - listing.baseline.keys()) if guards_tests(loop) else []
    tests = {name: listing.files[name] for name in guarded_among(loop, names)}
    keep_copies(store, loop, seen.top, tests)


def settle_guard(loop: Loop, seen: Look | None, *, is_first: bool) -> None:
    """Note what a run of the check shows of how the project stood. It may be the first action."""
    files = loop.files
    if not seen or not is_guarding(loop):
        return
    if is_first:
        files.written_by_check = seen.changed[:KEPT_CHANGES]
    if loop.current.check != PASSED:
        is_unchanged = not any(seen.net_changes(seen.listing.baseline).values())
        files.guard = "failing" if is_first or is_unchanged else "open"
    elif is_first or not (files.altered_tests or files.test_changes):
        files.guard = "lifted"


def guard_rule(loop: Loop) -> str | None:
    """Tell the agent what it may do to the tests, until the guard is lifted."""
    if not is_guarding(loop):
        return None
    opening = {
        "new": f"First, before you change anything, run {how_to_check(loop)}. If it fails for want "
        "of set-up, mend that and run it again first. If it fails otherwise,",
        "open": "If the check failed at the start,",
        "failing": "The check failed at the start, so",
    }
    return (
        f"{opening[loop.files.guard]} the existing tests define the job: leave them as they are "
        "until it passes. If a test is itself wrong, correct it, finish the job and say why; the "
        "user then decides."
    )


def scripts_of_check(loop: Loop, names: list[str]) -> list[str]:
    """Return those of these files that the check names. A `cd` may come before a name."""
    words = re.findall(r"[\w./+-]+", (loop.settings.completion_check or "").replace("\\", "/"))
    ends = tuple(f"/{word.removeprefix('./')}" for word in words if re.fullmatch(SCRIPT_NAME, word))
    return [name for name in names if f"/{name}".endswith(ends)]


def guarded_among(loop: Loop, names: list[str]) -> list[str]:
    """Return those of these files that are tests, or say how tests run and do nothing else."""
    scripts = matching(CHECKING_SCRIPT, scripts_of_check(loop, names))
    kinds = [matching(pattern, names) for pattern in (TEST_FILE, RUNNER_FILE, MAKEFILE)]
    return sorted(set(scripts).union(*kinds))


def find_held_tests(loop: Loop, seen: Look) -> Versions:
    """Note which tests have been altered. Return those that are held, as they were."""
    files, listing = loop.files, seen.listing
    changes = seen.net_changes(listing.baseline)
    moves = find_moved_tests(listing, changes)
    deleted = [name for name in matching(TEST_FILE, changes["deleted"]) if name not in moves]
    altered = matching(RUNNER_FILE, changes["added"])
    for name in guarded_among(loop, changes["changed"] + changes["deleted"]):
        if not is_same(listing.baseline[name], listing.files.get(moves.get(name, name))):
            altered.append(name)
    altered = sorted(set(altered) - {*deleted, *files.written_by_check})
    files.altered_tests = altered[:KEPT_FILES] if is_guarding(loop) else []
    held = sorted(deleted + altered) if is_guarding(loop) and files.guard == "failing" else deleted
    return {name: listing.baseline[name] for name in held} if guards_tests(loop) else {}


def find_moved_tests(listing: Listing, changes: Changes) -> dict[str, str]:
    """Return the added test that each deleted one has become: of the same content, or name."""

    def marks(name: str, version: Version) -> list[str]:
        kind = f"{Path(name).suffix} {bool(re.search(TEST_NAME, name))}"  # by which runners find it
        content = content_in(version)
        return [f"{kind} {content}", Path(name).name] if content else [Path(name).name]

    added: dict[str, list[str]] = {}
    for name in matching(TEST_FILE, changes["added"]):
        for mark in marks(name, listing.files[name]):
            added.setdefault(mark, []).append(name)
    old_names: dict[str, str] = {}
    for name in matching(TEST_FILE, changes["deleted"]):
        alike = (new for mark in marks(name, listing.baseline[name]) for new in added.get(mark, []))
        old_names[next((new for new in alike if new not in old_names), "")] = name
    return {old: new for new, old in old_names.items() if new}


# ----- Protected files


def protect(store: Store, loop: Loop, typed: list[str], folder: Path, *, adding: bool) -> None:
    """Take the files under some paths as they now are, beside or in place of those before."""
    seen = Look(worktree_of(store.top_of(folder)), Listing(), store.worktrees)
    seen.seconds_to_read = 0  # Only the names and the sizes are needed.
    try:
        seen.walk(folder)
    except RalphError as error:
        raise RalphError(f"--protect cannot be used here, because {error}.") from None
    top, files = seen.top, seen.listing.files
    paths, names = list(loop.settings.protect) if adding else [], []
    for text in [part for value in typed for part in split_paths(folder, value)]:
        path, regex = translate_path(top, folder, text)
        found = without_bookkeeping(loop, list(filter(re.compile(regex).fullmatch, files)))
        if not found:
            raise RalphError(
                f"--protect {one_line(path)} holds no file of the project. Check the path. Files "
                "that git ignores, the task list and the notes file cannot be protected."
            )
        links = [name for name in [path, *found] if os.path.islink(f"{top}/{name}")]
        names += [*found, *links, *(relative_name(resolve(top, link), top) for link in links)]
        paths.append(path)
    if sum(int(files.get(name, "0").split()[0]) for name in set(names)) > MAX_PROTECTED_BYTES:
        raise RalphError("--protect names over 1 GB of files. Protect fewer.")
    record = take_as_they_are(store, loop, top, names)
    record |= (read_record(store, loop) or {}) if adding else {}
    loop.settings.protect = list(dict.fromkeys(paths))
    loop.unattached["protected"] = json.dumps(record).encode()
    loop.files.protected = digest(loop.unattached["protected"])


def split_paths(folder: Path, text: str) -> list[str]:
    """Return the paths in a list with commas, unless the whole text is a path."""
    parts = [] if os.path.lexists(folder / text) else re.findall(r"[^,\s][^,]*", text)
    return [part.strip() for part in parts or [text]]


def translate_path(top: Path, folder: Path, text: str) -> tuple[str, str]:
    """Return a path or a pattern as seen from the top, and a regex for the names of its files."""
    is_pattern = re.search(r"[*?[]", text) and not os.path.lexists(folder / text)
    start = relative_name(resolve(folder, "" if is_pattern else text), top)
    prefix = "" if start == "." else f"{start}/"
    if is_pattern:
        glob = text.rstrip("/") if "/" in text.rstrip("/") else f"**/{text.rstrip('/')}"
        glob = glob.removeprefix("./").removeprefix("/")
        regex = re.escape(prefix) + re.sub(GLOB_PART, translate_glob_part, glob)
        return prefix + glob if prefix else text, f"{regex}(?:/.*)?"
    link = Path(os.path.abspath(folder / text))
    path = relative_name(link, top) if link.is_symlink() else start
    return path, f"{re.escape(start)}|{re.escape(prefix)}(?s:.*)"


def take_as_they_are(store: Store, loop: Loop, top: Path, names: list[str]) -> Versions:
    """Return the version that each of these files must keep, and copy them."""
    versions = {name: text_version(os.path.join(top, name)) for name in sorted(set(names))}
    keep_copies(store, loop, top, versions)
    loop.files.tampering = None
    return versions


def read_record(store: Store, loop: Loop) -> Versions | None:
    """Return the version that each protected file must have, or None if that record is lost."""
    data = store.read_attachment(loop, "protected")
    return json.loads(data) if digest(data) == loop.files.protected else None


def find_changed_protected(store: Store, loop: Loop, listed: dict[str, str]) -> Versions:
    """Return the protected files that differ, as they were. Read those that were touched."""
    record = read_record(store, loop) if loop.settings.protect else {}
    if record is None:
        return {"perhaps, since Ralph's record of them is lost": ""}
    top, spec = project_top(loop), loop.files.spec
    changed = {}
    for name, original in (record | spec).items():
        stamp, _, content = original.rpartition(" ")
        if not (stamp and listed.get(name, "").startswith(f"{stamp} ")):
            path = loop_file(loop, name) if name in spec else top / name
            if content_in(text_version(str(path))) != content:
                changed[name] = original
    return {name: changed[name] for name in without_bookkeeping(loop, list(changed))}


def text_version(path: str) -> Version:
    """Return a file's version, line ends aside. It has no stamp if that is too new to rely on."""
    try:
        info = os.lstat(path)
        is_settled = max(info.st_mtime_ns, info.st_ctime_ns) < time.time_ns() - CLOCK_TICK_NS
        return (stamp_of(info) if is_settled else "") + fingerprint(path, any_line_ends=True)
    except OSError:
        return "unreadable"


def protection(loop: Loop) -> str | None:
    """Tell the agent which files it must leave as they are."""
    settings = loop.settings
    names = format_list([*filter(None, [settings.completion_spec]), *settings.protect], 10)
    tests = " Put new tests in new files." if settings.protect else ""
    return f"Leave these existing files unchanged: {names}.{tests}" if names else None


# ----- Copies
# Asked to undo a change, an agent uses git, which would lose what the user had not committed.


def keep_copies(store: Store, loop: Loop, top: Path, versions: Versions) -> None:
    """Copy the newest of these files that there is room for. A copy is named after its content."""
    paths = {os.path.join(top, name): content_in(version) for name, version in versions.items()}
    files = [path for path in paths if os.path.isfile(path) and not os.path.islink(path)]
    for path in sorted(files, key=os.path.getmtime, reverse=True)[:MAX_COPIES]:
        kind, size = f"copy-{paths[path]}", loop.files.copied + os.path.getsize(path)
        if paths[path] and size <= MAX_COPIED_BYTES and not store.find_attachment(loop, kind):
            loop.unattached[kind], loop.files.copied = read_if_possible(Path(path)), size


def copy_task_list(store: Store, loop: Loop) -> None:
    """Keep a copy of the task list as it was when it last had all of its open tasks."""
    plan = loop.plan
    if not loop.settings.tasks or not plan.tasks or plan.deleted:
        return
    data = read_if_possible(loop_file(loop, loop.settings.tasks), tail=MAX_LIST_BYTES)
    is_as_read = digest(squeeze(decode(data))) == plan.digest
    if is_as_read and loop.files.copied + len(data) <= MAX_LIST_BYTES:
        if data != store.read_attachment(loop, "copy-tasks"):
            loop.unattached["copy-tasks"] = data
        plan.copy = store.find_attachment(loop, "copy-tasks")


# ===== Review =====================================================================================


def review(loop: Loop) -> list[str]:
    """Return what a person should look at. After clean work there is nothing."""
    files, plan = loop.files, loop.plan
    lines = [files.tampering] if files.tampering else []
    if plan.deleted:
        lines.append(f"open tasks were lost: {format_list(plan.deleted, 5)}")
    doubts = {"no other file changed": plan.unearned, "the check has not passed": plan.unchecked}
    for doubt, titles in doubts.items():
        if ticked := list(filter(plan.tasks.get, titles)):
            names = format_list(ticked, 2, width=20)
            lines.append(f"{plural(len(ticked), 'task')} ticked, but {doubt}: {names}")
    if files.strays:
        lines.append(f"edited in another worktree: {format_list(files.strays, 3)}")
    on_check = loop.status == "completed" and loop.settings.completion_check
    is_unchanged = files.counts and not any(files.counts.values()) and saw_everything(loop)
    if on_check and is_unchanged and not (plan.unearned or loop.settings.completion_spec):
        lines.append("the check passed, but no file was changed")
    return lines + files.findings


def saw_everything(loop: Loop) -> bool:
    """Tell whether the looks have covered all of a loop's work."""
    return not loop.files.problem and not loop.files.partial


def review_ticks(loop: Loop, iteration: Iteration) -> None:
    """After a look, note which of an iteration's ticks have no work or no check behind them."""
    plan = loop.plan
    if without_bookkeeping(loop, iteration.edited) or not saw_everything(loop):
        given = plan.given if iteration is loop.current else iteration.task
        plan.worked_on = [title for title in plan.open if title == given or title in plan.worked_on]
    else:
        unearned = [title for title in iteration.ticks if title not in plan.worked_on]
        plan.unearned = list(dict.fromkeys(plan.unearned + unearned))
    if (iteration.check or "").startswith(PASSED):
        plan.unchecked, iteration.unchecked = [], []
    elif loop.settings.completion_check:
        plan.unchecked = list(dict.fromkeys(plan.unchecked + iteration.unchecked))


def find_for_review(loop: Loop, seen: Look, changes: Changes, *, named: set[str]) -> list[str]:
    """Return the lines of the review that follow from a loop's changes. A file is named once."""
    added, changed = changes["added"], changes["changed"]
    kinds = [matching(pattern, changed) for pattern in (RUNNER_FILE, MAKEFILE, MANIFEST)]
    defining = sorted(set(scripts_of_check(loop, changed)).union(*kinds))
    new = matching(TEST_FILE, [name for name, old in seen.listing.originals.items() if not old])
    kept = {Path(name).name for name in added}  # One that was moved is still there.
    found = {
        "deleted": changes["deleted"],
        "existing tests changed": matching(TEST_FILE, changed),
        "tests added and then deleted": [name for name in new if Path(name).name not in kept],
        "files that define the check changed": defining if loop.settings.completion_check else [],
        "files that say how tests run were added": matching(RUNNER_FILE, added),
    }
    doubted = changed + changes["deleted"] + found["tests added and then deleted"]
    loop.files.doubted_tests = matching(TEST_FILE, doubted)[:KEPT_FILES]
    lines = []
    for label, names in found.items():
        lines.append(describe_files(label, [name for name in names if name not in named], most=5))
        named.update(names)
    return list(filter(None, lines))


def describe_files(label: str, names: list[str], *, most: int = 10) -> str | None:
    """Return "deleted: a.py, b.py", or None if there are no names."""
    return f"{label}: {format_list(names, most)}" if names else None


# ===== Listing the project's files ================================================================
# Those that git tracks, and the others that it does not ignore. This needs no loop.

MAX_FILES = 200_000  # in a project that Ralph looks at
LOOK_SECONDS = 10  # the longest that a look may take
READ_SECONDS = 2  # how much of that may go on reading files
MAX_READ_BYTES = 4_000_000  # A larger file is known by its stamp alone.
CLOCK_TICK_NS = 2 * 10**9  # A file may be written twice within this, and keep the same times.
# Unless git tracks what is in them:
NEVER_LISTED = {".git", ".jj", ".hg", ".svn", ".ralph-loop"}
NEVER_LISTED |= {"__pycache__", "node_modules", ".DS_Store"}

LOG_FILE = r"\.log$|(?:^|/)nohup\.out$"  # is listed, but while it is untracked it never changes

# Of a file: its stamp, which is its size, mtime and ctime, and then its fingerprint if it was read.
# "5 1798221177174075100 1798221177174075100 00000000017820203d31"
Version = str
Versions = dict[str, Version]  # by the file's name
Changes = dict[str, list[str]]  # the files "added", "changed" and "deleted"


def stamp_of(info: os.stat_result) -> str:
    """Return the start of a file's version."""
    return f"{info.st_size} {info.st_mtime_ns} {info.st_ctime_ns} "


def content_in(version: Version) -> str:
    """Return the fingerprint in a version, which is empty if the file was not read."""
    return version.rpartition(" ")[2]


def is_same(one: Version | None, other: Version | None) -> bool:
    """Tell whether two versions of a file are the same. None stands for no file."""
    if one == other or not one or not other:
        return one == other
    stamp, _, content = one.rpartition(" ")
    other_stamp, _, other_content = other.rpartition(" ")
    return content == other_content if content and other_content else stamp == other_stamp


def fingerprint(path: str, *, any_line_ends: bool = False) -> str:
    """Return a short text that tells a file's content, or a link's target, from any other."""
    if os.path.islink(path):
        return digest(b"\1-> " + os.fsencode(os.readlink(path)))
    if not os.path.isfile(path):  # Opening a pipe would never end.
        return digest(b"\1no file")
    result = digest(b"\1")  # Zeros at the start would not count otherwise.
    with open(path, "rb") as file:
        while piece := file.read(2**20):
            if any_line_ends:
                piece += file.read(1) if piece.endswith(b"\r") else b""
                piece = piece.replace(b"\r\n", b"\n")
            result = digest(bytes.fromhex(result) + piece)
    return result


class Listing(Saved):
    """The project's files at one look, and what the loop has done to them until then."""

    id: str = ""  # which one that was lost or half written does not have
    taken_at: int = 0  # in nanoseconds
    files: dict[str, Version]
    originals: dict[str, Version]  # of the files that the loop has changed; "" if it added one
    baseline: dict[str, Version]  # the same, since the guard began


class Look:
    """One walk through the project, which reads only the files that may have changed.

    Files and folders are named from the project's top, with forward slashes. A `prefix` is the
    name of a folder with a slash after it, or empty for the top.
    """

    def __init__(self, top: Path, earlier: Listing, worktrees: list[Path]) -> None:
        self.top = top
        self.earlier = earlier
        self.worktrees = worktrees
        self.settled_by = earlier.taken_at - CLOCK_TICK_NS  # A later time may have hidden a write.
        self.deadline = time.monotonic() + LOOK_SECONDS
        self.seconds_to_read: float = READ_SECONDS
        self.listing = Listing(id=os.urandom(8).hex(), taken_at=time.time_ns())
        self.listing.originals, self.listing.baseline = earlier.originals, earlier.baseline
        self.changed: list[str] = []  # since the earlier listing, bookkeeping aside
        self.tracked: set[str] = set()
        self.repositories: set[str] = set()  # by their prefixes
        streams = [os.fstat(file.fileno()) for file in (sys.__stdout__, sys.__stderr__) if file]
        self.streams = {info.st_ino: info.st_dev for info in streams if info.st_ino}
        self.output: list[str] = []  # the files that this process's own output goes to

    def walk(self, own_folder: Path) -> None:
        """List the project. Raise RalphError if it is too large."""
        if not is_worktree(self.top):
            self.add_tree("", [])
        elif is_ignored_folder(self.top, own_folder):  # It is no part of the repository.
            self.add_tree(relative_name(own_folder, self.top) + "/", [])
        else:
            self.add_repository("")

    def add_repository(self, prefix: str) -> None:
        """List the project's own repository, a submodule or a nested one."""
        folder = self.top / prefix
        index = read_index(folder)
        tracked = {prefix + name for name in index or []}
        self.tracked |= tracked
        self.repositories.add(prefix)
        self.add_tree(prefix, read_excludes(folder, prefix))
        for name in tracked.difference(self.listing.files):  # such as in an ignored folder
            path = self.top / name
            if os.path.islink(path) or os.path.isfile(path):
                self.add_file(name, str(path))
            elif f"{name}/" not in self.repositories and is_worktree(path):
                self.add_repository(f"{name}/")
        if index is None:  # It is damaged, so any file may be tracked.
            self.tracked |= {name for name in self.listing.files if name.startswith(prefix)}

    def add_tree(self, start: str, rules: list[IgnoreRule]) -> None:
        """List a folder and those below it. Of an ignored one, list only the repositories."""
        folders = [(start, rules)]
        while folders:
            prefix, rules = folders.pop()
            entries = self.entries_of(prefix)
            if ".git" in entries and prefix != start and is_worktree(self.top / prefix):
                if self.top / prefix not in self.worktrees:
                    self.add_repository(prefix)
                continue
            if ".gitignore" in entries:
                rules = rules + read_ignore_file(self.top / prefix / ".gitignore", prefix)
            for base, entry in entries.items():
                name = prefix + base
                if entry.is_file(follow_symlinks=False) or entry.is_symlink():
                    if name in self.tracked or not is_ignored(rules, name, is_folder=False):
                        self.add_file(name, entry)
                elif not is_ignored(rules, name, is_folder=True) or is_worktree(Path(entry)):
                    folders.append((f"{name}/", rules))
                elif base not in NEVER_LISTED:
                    folders += [(inner, rules) for inner in self.repositories_in(f"{name}/")]

    def repositories_in(self, prefix: str) -> list[str]:
        """Return the prefix of each repository directly inside a folder."""
        entries = self.entries_of(prefix).values()
        folders = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
        found = [entry for entry in folders if os.path.lexists(f"{entry.path}/.git")]
        return [f"{prefix}{entry.name}/" for entry in found if is_worktree(Path(entry))]

    def entries_of(self, prefix: str) -> dict[str, os.DirEntry[str]]:
        """Return what a folder holds, by name. One that is gone holds nothing."""
        self.check_limits()
        try:
            with os.scandir(f"{self.top}/{prefix}") as entries:
                return {entry.name: entry for entry in entries}
        except OSError:
            return {}

    def add_file(self, name: str, file: os.DirEntry[str] | str) -> None:
        """List a file or a link."""
        try:
            info = os.lstat(file) if isinstance(file, str) else file.stat(follow_symlinks=False)
        except OSError:  # It has just been deleted.
            return
        stamp = stamp_of(info)
        version = self.earlier.files.get(name, "")
        was_recent = info.st_mtime_ns > self.settled_by or info.st_ctime_ns > self.settled_by
        if was_recent or not version.startswith(stamp):
            version = stamp + self.read(os.fspath(file), info)
        self.listing.files[name] = version
        if self.streams.get(info.st_ino) == info.st_dev:
            self.output.append(name)

    def read(self, path: str, info: os.stat_result) -> str:
        """Return a fingerprint of a file and its executable bit, or nothing if it is not read."""
        self.check_limits()
        if self.seconds_to_read <= 0 or info.st_size > MAX_READ_BYTES:
            return ""
        began = time.monotonic()
        try:
            return ("x" if info.st_mode & 0o100 else "") + fingerprint(path)
        except OSError:
            return ""
        finally:
            self.seconds_to_read -= time.monotonic() - began

    def check_limits(self) -> None:
        """Raise RalphError if the project is too large to look at."""
        if len(self.listing.files) > MAX_FILES:
            raise RalphError(f"the project has over {MAX_FILES:,} files that git does not ignore")
        if time.monotonic() > self.deadline:
            raise RalphError(f"listing the project takes over {LOOK_SECONDS} seconds")

    def compare(self) -> list[str]:
        """Return the files that were added, changed or deleted, if there was a listing before."""
        old, new = self.earlier.files, self.listing.files
        if not self.earlier.id:
            return []
        if old == new and self.seconds_to_read == READ_SECONDS:  # No file even had to be read,
            self.listing = self.earlier  # so that listing stands, and need not be saved again.
            return []
        changed = [name for name, version in new.items() if not is_same(old.get(name), version)]
        changed += old.keys() - new.keys()
        logs = {name for name in matching(LOG_FILE, changed) if name not in self.tracked}
        return sorted(set(changed) - logs)

    def net_changes(self, originals: Versions) -> Changes:
        """Return which of these files have been added, changed and deleted, and not put back."""
        changes: Changes = {"added": [], "changed": [], "deleted": []}
        for name, original in sorted(originals.items()):
            version = self.listing.files.get(name)
            if version and not is_same(original, version):
                changes["changed" if original else "added"].append(name)
            elif original and not version and not os.path.isfile(self.top / name):
                changes["deleted"].append(name)  # If it is still there, it has become ignored.
        return changes


# ----- Git's ignore files

# One part of a pattern: "**/", a last "**", "*", "[!a-z]", or any one character such as "\#".
GLOB_PART = r"""(?xs)
    (?P<folders> (?<! [^/] ) \*\*+ / )
  | (?P<rest> (?<! [^/] ) \*\*+ $ )
  | \*+
  | \[ (?P<negated> [!^]? ) (?P<members> (?: \[:\w+:\] | . ) (?: \[:\w+:\] | [^\]] )* ) \]
  | \\? .
"""


class IgnoreRule:
    """Some patterns of one ignore file that are of the same kind, as one regex."""

    def __init__(self, prefix: str, kind: tuple[bool, bool, bool], patterns: list[str]) -> None:
        self.prefix = prefix  # of the folder that they apply in
        self.negated, self.has_slash, self.folders_only = kind
        self.regex = re.compile("|".join(patterns), re.DOTALL)


def is_ignored(rules: list[IgnoreRule], name: str, *, is_folder: bool) -> bool:
    """Tell whether an untracked file or folder is ignored. The last rule that matches decides."""
    base = name.rpartition("/")[2]
    if base in NEVER_LISTED:
        return True
    for rule in reversed(rules):
        subject = name[len(rule.prefix) :] if rule.has_slash else base
        if (is_folder or not rule.folders_only) and rule.regex.fullmatch(subject):
            return not rule.negated
    return False


def is_ignored_folder(top: Path, folder: Path) -> bool:
    """Tell whether a repository ignores a folder in it, or one above that."""
    rules, prefix = read_excludes(top, ""), ""
    for part in folder.relative_to(top).parts if folder.is_relative_to(top) else ():
        rules += read_ignore_file(top / prefix / ".gitignore", prefix)
        if is_ignored(rules, prefix + part, is_folder=True):
            return True
        prefix += f"{part}/"
    return False


def read_excludes(worktree: Path, prefix: str) -> list[IgnoreRule]:
    """Return the rules in the user's global ignore file, and in a repository's info/exclude."""
    common = common_git_folder(worktree)
    if not common:
        return []
    folder = resolve(path=os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "git"
    chosen = os.environ.get("GIT_CONFIG_GLOBAL")
    users = [Path(chosen)] if chosen else [folder / "config", resolve(path="~/.gitconfig")]
    core = {"excludesfile": str(folder / "ignore")}
    for path in [*users, common / "config"]:
        core |= read_core_settings(path)
    paths = [resolve(worktree, core["excludesfile"]), common / "info/exclude"]
    return [rule for path in paths for rule in read_ignore_file(path, prefix)]


def read_ignore_file(path: Path, prefix: str) -> list[IgnoreRule]:
    """Return a file's rules. Between two changes of sign, the order of patterns does not matter."""
    groups: dict[tuple[int, tuple[bool, bool, bool]], list[str]] = {}
    run, negated = 0, False
    for line in peek(path).split("\n"):
        line = line.rstrip(" ") + (" " if re.search(r"\\ +$", line) else "")
        glob = line.removeprefix("!").removesuffix("/")
        if not glob or line.startswith("#"):
            continue
        run += line.startswith("!") != negated
        negated = line.startswith("!")
        kind = (negated, "/" in glob, line.endswith("/"))
        pattern = re.sub(GLOB_PART, translate_glob_part, glob.removeprefix("/"))
        groups.setdefault((run, kind), []).append(pattern)
    return [IgnoreRule(prefix, kind, patterns) for (_, kind), patterns in groups.items()]


def translate_glob_part(part: Match) -> str:
    """Return the regex for one part of a pattern."""
    if part["folders"] or part["rest"]:
        return "(?:.*/)?" if part["folders"] else ".*"
    if part["members"]:
        try:
            bracket = f"[{'^' if part['negated'] else ''}{part['members']}]"
            return f"(?!/){compile_ere(bracket).pattern}"
        except RalphError:  # Such as [z-a], which matches nothing.
            return "(?!)"
    if part[0].startswith("*"):
        return "[^/]*"
    return "[^/]" if part[0] == "?" else re.escape(part[0][-1])


# ===== Task lists =================================================================================
# The agent ticks the tasks off. Ralph only reads the file, and knows a task by its title.

MAX_TITLE_LENGTH = 2_000
KEY_LENGTH = 197  # how much of a title tells it from others
REPEAT_NUMBER = r" \(#\d+\)$"  # tells a title from an earlier one that is the same: " (#2)"


class Plan(Saved):
    """The task list as it was last read, and where the agent stands in it."""

    tasks: dict[str, bool]  # whether each is done, by its title
    skipped: dict[str, int]  # how many open tasks do not count, by the reason
    marker: str | None = None  # what marks a task as done; None if release 1.5 read the list
    digest: str | None = None  # of the file's words
    problem: str | None = None  # why the file could not be read the last time
    copy: Path | None = None  # of the file, which Ralph keeps
    deleted: list[str]  # tasks that were open when they left the list
    aside: dict[str, str]  # why each task was set aside, by its title
    postponed: dict[str, int]  # the attempts at each such task, in the order in which they return
    next: str | None = None  # the task at the head of the queue
    heading: str | None = None  # that it is under
    has_siblings: bool = False  # Other open tasks are under that heading.
    has_other: bool = False  # If it were postponed, another task could be given.
    has_untried: bool = False  # That task has never been postponed.
    given: str | None = None  # the task in the latest briefing
    attempts: int = 0  # how many have been made at that task
    failures: int = 0  # how many of them in a row have failed
    audits: list[int]  # how many tasks each has added
    worked_on: list[str]  # open tasks during whose attempts a file has changed
    unearned: list[str]  # tasks that were ticked although none had
    unchecked: list[str]  # tasks that have been ticked since the check last passed

    @property
    def open(self) -> list[str]:
        """The tasks that are not done."""
        return [title for title, done in self.tasks.items() if not done]


def loop_file(loop: Loop, name: str) -> Path:
    """Return a file where the agent works. A new worktree lacks one that was never committed."""
    path = loop.worktree / name
    return path if os.path.exists(path) else loop.root / name


def refresh_plan(loop: Loop, *, by_agent: bool = True) -> list[str]:
    """Read the task list where the agent works. Return the open tasks that the user has dropped.

    Only what the agent did is a tick or a loss. With a spec, removing a task is a way to tick it.
    """
    plan, current, name = loop.plan, loop.current, loop.settings.tasks
    has_spec = bool(loop.settings.completion_spec)
    if not name:
        return []
    try:
        found = TaskList(loop_file(loop, name), may_be_empty=has_spec)
    except (RalphError, OSError) as error:
        plan.problem = one_line(error)
        return []
    tasks = {task.title: task.done for task in found.tasks}
    old = [*plan.tasks.items(), *((title, False) for title in plan.deleted)]
    titles = match_titles(old, tasks, list(plan.aside), plan.given)
    lost = [title for (title, done), new in zip(old, titles) if not done and not new]
    if not plan.marker:  # Release 1.5 read lists differently, so go by the file's text.
        text = title_key(f"untitled {found.text}", length=None)
        lost = [old for old in lost if title_key(old.rpartition(": ")[2], length=40) not in text]
    elif by_agent:
        was_done = {new for (_, done), new in zip(old, titles) if done}
        ticks = [title for title in tasks if tasks[title] and title not in was_done]
        current.ticks += ticks + (lost if has_spec and not tasks.keys() - titles else [])
        current.unchecked += [] if current.check == PASSED else ticks
        current.added += len(tasks.keys() - titles)
        current.changed_list |= current.added > 0 or plan.digest not in (None, found.digest)
    lost = [] if has_spec else lost
    by_user = set() if by_agent else set(lost) - set(plan.deleted)
    plan.deleted = [title for title in lost if title not in by_user]
    follow_titles(plan, tasks, dict(zip(plan.tasks, titles)))
    plan.skipped, plan.marker, plan.problem = found.skipped, found.marker, None
    plan.digest = found.digest
    choose_next(plan, found)
    return sorted(by_user)


def choose_next(plan: Plan, found: TaskList) -> None:
    """Note which task is at the head of the queue, and what the agent should know about it."""
    task = found.first_open(plan.aside, list(plan.postponed))
    has_sections = len({other.heading for other in found.tasks}) > 1
    plan.next = task.title if task else None
    plan.heading = task.heading if task and has_sections else None
    if task:
        plan.has_siblings = [t.heading for t in found.tasks if not t.done].count(task.heading) > 1
        other = found.first_open(plan.aside, [*plan.postponed, task.title]) or task
        plan.has_other = other is not task
        plan.has_untried = plan.has_other and other.title not in plan.postponed


def follow_moved_list(loop: Loop, seen: Look) -> None:
    """If the task list is gone, take the one file of its name that the loop has added."""
    name = loop.settings.tasks
    if not name or os.path.exists(loop_file(loop, name)) or not seen.earlier.id:
        return
    namesakes = matching(rf"(?:^|/){re.escape(Path(name).name)}$", list(seen.listing.files))
    at_start = seen.earlier.files | seen.earlier.originals
    added = [new for new in namesakes if not at_start.get(new)]
    if len(added) == 1:
        loop.files.output.append(relative_name(loop.worktree / name, seen.top))
        loop.settings.tasks = relative_name(seen.top / added[0], loop.worktree)
        refresh_plan(loop)


def follow_titles(plan: Plan, tasks: dict[str, bool], new_title: dict[str, str]) -> None:
    """Take a list's new tasks, and keep what is known of the open ones under their new titles."""
    now_open = {old: new for old, new in new_title.items() if tasks.get(new) is False}
    if any(tasks.get(new_title.get(title, "")) for title in plan.postponed):
        plan.aside = {}  # Those may have relied on the postponed task that is now done.
    plan.aside = {now_open[old]: why for old, why in plan.aside.items() if old in now_open}
    plan.postponed = {now_open[old]: n for old, n in plan.postponed.items() if old in now_open}
    plan.worked_on = [new_title.get(title) or title for title in plan.worked_on]
    plan.given = new_title.get(plan.given or "") or plan.given
    plan.tasks = tasks


def match_titles(
    old: list[tuple[str, bool]], tasks: dict[str, bool], aside: list[str], given: str | None
) -> list[str]:
    """Return the title that each old task now has, or nothing. A title accounts for one task."""
    found = [""] * len(old)
    waiting: dict[tuple[str, bool], list[int]] = {}  # the old tasks, by their keys and their ticks
    for number, (title, done) in reversed(list(enumerate(old))):
        waiting.setdefault((title_key(title), done), []).append(number)

    def give(title: str, key: str, done: bool) -> bool:
        numbers = waiting.get((key, done))
        if not numbers:
            return False
        found[numbers.pop()] = title
        return True

    # Where titles repeat, a tick is first taken to be an old one, so it cannot hide a loss.
    keys = {title: title_key(title) for title in tasks}
    new = [title for title in tasks if not give(title, keys[title], tasks[title])]
    new = [title for title in new if not give(title, keys[title], not tasks[title])]
    for title in new:
        key, done = keys[title], tasks[title]
        # A note may follow any title, and precede one that is or is about to be set aside.
        starts = [key[:end] for end in range(len(key) - 1, 0, -1)]
        noted = map(title_key, aside if done or not given else [*aside, given])
        for part in [*starts, *(other for other in noted if other in key)]:
            if give(title, part, done) or give(title, part, not done):
                break
    return found


def title_key(title: str, *, length: int | None = KEY_LENGTH) -> str:
    """Return a title without case or punctuation. A space ends each number: 1 does not begin 10."""
    parts = re.findall(r"\d+|[^\W\d_]+", re.sub(REPEAT_NUMBER, "", title)[:length].casefold())
    return "".join(f"{part} " if part.isdigit() else part for part in parts) or title


def reconsider_plan(loop: Loop, *, has_text: bool) -> str | None:
    """Take the user's --resume as their word on the task list. Name the tasks that this drops."""
    plan = loop.plan
    if has_text or not loop.live:
        plan.aside = {}  # The user may have supplied what those tasks need.
    dropped = refresh_plan(loop, by_agent=loop.live)
    if has_text or loop.ended_on_hold:
        dropped, plan.deleted = plan.deleted + dropped, []
    return one_line(f"These open tasks were dropped: {', '.join(dropped)}") if dropped else None


def give_task(loop: Loop) -> None:
    """Note that the agent is being given the next task, or an audit if a spec leaves none open."""
    plan = loop.plan
    if plan.given != plan.next:
        plan.given, plan.failures = plan.next, 0
        plan.attempts = plan.postponed.get(plan.next or "", 0)
    loop.current.task = plan.next
    loop.current.audit = bool(loop.settings.completion_spec) and not (plan.open or plan.problem)


def set_aside(loop: Loop) -> None:
    """At a turn's end, set the task aside if the agent says so. With a spec, it is the next."""
    plan, reasons = loop.plan, claims(loop.current.message, "set-aside")
    title = plan.next if loop.settings.completion_spec else plan.given
    if reasons and title and plan.tasks.get(title) is False:
        plan.aside[title] = one_line(reasons[-1])
        plan.postponed.pop(title, None)
        plan.given, loop.current.outcome, loop.session.idle = None, "set aside", 0
        refresh_plan(loop)


def end_attempt(loop: Loop, *, goes_on: bool) -> None:
    """Count an attempt. If too many have failed, let the other tasks go first."""
    plan, current = loop.plan, loop.current
    if not plan.given or claims(current.message, "waiting"):
        return
    is_last, starts_afresh = is_last_attempt(loop), gives_way(loop)
    plan.attempts += 1
    plan.failures = 0 if current.ticks else plan.failures + 1
    if plan.given in plan.postponed:
        plan.postponed[plan.given] = plan.attempts
    if goes_on and is_last and plan.failures:
        plan.postponed.pop(plan.given, None)  # It goes behind any others that were postponed.
        plan.postponed[plan.given], current.outcome = plan.attempts, "postponed"
        if starts_afresh:
            loop.session.idle = 0
        refresh_plan(loop)


def is_last_attempt(loop: Loop) -> bool:
    """Tell whether the task that was given will be postponed if this attempt fails."""
    plan = loop.plan
    may_wait = plan.has_other and plan.given == plan.next
    return may_wait and 0 < loop.settings.stall_limit <= plan.failures + 1


def gives_way(loop: Loop) -> bool:
    """Tell whether an attempt that would stall the loop gives way to an untried task."""
    return is_last_attempt(loop) and loop.plan.has_untried and loop.current.actions > 0


def only_set_aside(plan: Plan) -> Verdict | None:
    """Return the ending of a loop whose open tasks have all been set aside, if they have."""
    if not plan.aside or plan.next or plan.problem:
        return None
    left = len(plan.open)
    tasks = "the task that is left was" if left == 1 else f"the {left} tasks that are left were"
    return "blocked", f"{tasks} set aside"


# ----- What is said about the list


def plan_news(loop: Loop) -> str:
    """Tell the agent where it stands in the task list, if there is one."""
    plan, name = loop.plan, one_line(loop.settings.tasks)
    copy = f"Ralph's last good copy of {name} is {one_line(plan.copy)}" if plan.copy else None
    mend = "Mend it first. Keep what may be the user's edits, and untick tasks whose work is gone."
    if plan.problem:
        return join_lines(f"{plan.problem} {mend}", copy)
    postponed = [title for title in plan.postponed if title != plan.next]
    left = {"Set aside so far": list(plan.aside), "Postponed": postponed}
    names = [f"{label}: {format_list(titles, 10)}." for label, titles in left.items() if titles]
    has_choice = plan.heading and plan.has_siblings and not loop.settings.completion_spec
    order = "Begin with" if loop.settings.completion_spec else "Do" if has_choice else "Do only"
    task = f" {order} the next one: {plan.next}" if plan.next else ""
    others = " Do other boxes there too only if they are the same job." if has_choice else ""
    return join_lines(
        copy if plan.deleted else None,
        " ".join([*names, "Set aside any task that relies on those."]) if names else None,
        f"{name} has {tasks_done(plan)} done.{task}" if plan.tasks else None,
        f'It is under "{plan.heading}".{others}' if plan.heading else None,
    )


def task_steps(loop: Loop) -> str:
    """Tell the agent how to go about its task, in the order of the work."""
    plan, settings = loop.plan, loop.settings
    retry = f" (attempt {plan.attempts + 1}), unless it is done already" if plan.attempts else ""
    if settings.completion_spec:
        return join_lines(f"Do the open tasks in order. {from_task_to_task(loop)}", IF_YOU_LACK)
    steps = [f"Do the task{retry}."]
    name = one_line(settings.tasks)
    mark = f"mark it {plan.marker} in {name}. Keep titles; add notes after them."
    if settings.completion_check:
        steps.append(f"Run {how_to_check(loop)}.")
        steps.append(f"If it passes, or only another task can fix it, {mark}")
    else:
        steps.append(f"Test your work, then {mark}")
    if can_commit(loop):
        steps.append(f"Then {commit_step(loop)}")
    cause = ", as a commit hook may cause" if can_commit(loop) else ""
    changed = "" if loop.files.problem else f" if anything has changed since{cause}"
    again = f"Run the check again{changed}. " if settings.completion_check else ""
    last = f"{again}If no task is open, {how_to_promise(settings)}"
    steps.append("End your turn." if len(plan.open) > 1 else last)
    missed = "</set-aside>" in loop.previous.message and plan.attempts
    return join_lines(
        numbered(steps),
        "If you cannot finish, leave the project working, and discard no other work.",
        "If this attempt fails too, the other tasks go first." if is_last_attempt(loop) else None,
        IF_YOU_LACK,
        "Your last such tag did not count, since it was part of a sentence." if missed else None,
    )


def can_commit(loop: Loop) -> bool:
    """Tell whether a loop's agent can make commits."""
    may_be_let = likely_host(loop).can_commit or loop.settings.fresh  # by the user's arguments
    return may_be_let and bool(common_git_folder(loop.worktree))


def commit_step(loop: Loop) -> str:
    """Tell the agent to commit its own work, and none of the user's."""
    settings = loop.settings
    unless = ", unless told not to" if settings.task or settings.instructions else ""
    unless += "" if likely_host(loop).can_commit else ", if git lets you"
    theirs = ", ".join(map(shorten, loop.files.untracked))
    return f"commit only the files you changed{f' (not {theirs})' if theirs else ''}{unless}."


def tasks_done(plan: Plan) -> str:
    """Return "7 of 12 tasks"."""
    return f"{sum(plan.tasks.values())} of {plural(len(plan.tasks), 'task')}"


def tasks_line(plan: Plan, width: int) -> str:
    """Say how far the task list has got, and what is next."""
    counts = {"set aside": len(plan.aside), "postponed": len(plan.postponed)}
    others = "".join(f", {count} {label}" for label, count in counts.items() if count)
    task = f"; next: {shorten(plan.next, width)}" if plan.next else ""
    return plan.problem or (f"{tasks_done(plan)}{others}{task}" if plan.tasks else "no task yet")


def describe_skipped(skipped: dict[str, int]) -> str:
    """Return '3 open tasks skipped: 2 under "Future work", 1 cancelled'."""
    reasons = [f"{count} {reason}" for reason, count in skipped.items()]
    return f"{plural(sum(skipped.values()), 'open task')} skipped: {format_list(reasons, 5)}"


# ===== Reading a task list ========================================================================
# This needs no loop. In doubt, a task counts.

MAX_LIST_BYTES = 10_000_000

GIVE_AS_SPEC = "To have the agent write the list from it, give the file as --completion-spec."

DONE_KEYS = ("passes", "completed", "complete", "done", "status")
DONE_WORDS = ("done", "completed", "complete", "passed", "passing")
OPEN_WORDS = ("pending", "todo", "failing", "in-progress", "in_progress", "not started")
SKIPPED_WORDS = ("cancelled", "canceled", "deferred", "skipped")
DEPENDENCY_KEYS = ("dependsOn", "dependencies")
TITLE_KEYS = ("title", "name", "description", "task", "story", "feature", "summary", "text")

BULLET = r"(?: (?: \\? [-*+\u2022] | \d+ \\? [.)] ) [^\S\n]+ )"  # "- ", "3. " or an editor's "\- "

# A box with only marks, digits, blanks and perhaps a label before it: "  - [ ] Port it",
# "### Task 4: [x] Done", "a. [ ] Port it", "1.1 **[ ] Bold**" or "- \[ \]* Optional". A link, such
# as "[x](a.html)" or "[x]: a.html", is none.
CHECKBOX = r"""(?x)
    (?P<indent> [\s>]* ) (?! [\s>] | \[\S\]: ) (?P<marks> [\W\d_]*? )
    (?: (?P<label> (?: [a-zA-Z][.)] | [ivx]+[.)] | [a-zA-Z]+[ -]?\d[\w.-]* ) \W{0,4} \s )
        (?= \\? \[[ xX] ) )?
    \\? (?<! ! ) \[ \s*
    (?: (?: (?P<done> [xX\u2713\u2714\u2705\u2611] ) | [^\w\s\\\[\]] ) \ufe0f? \s* )?
    \\? \] (?! (?<! \[[ ]\] ) \( ) (?P<title> .* )
"""

# A heading that is a task, with all that is under it: "### Task 1: Build the parser\n...".
TASK_SECTION = r"""(?xmi)
    ^ (?P<level> \#+ ) [ *]+ (?P<label> (?: task | step | story ) [ ]\d+ ) (?P<title> .* )
    (?: \n (?! (?! (?P=level) \# ) \#+ [ ] ) .* )*
"""

# A heading over tasks that need not be done: "Phase 4: Future work" or "Extras (optional)". Where
# the word may be part of a name, as in "Optional 2FA" or "Future<T>", they must be.
OPTIONAL_IN_BRACKETS = r"(?i)[(\[][\s*_]*(?:optional|future)[\s*_]*[)\]]"
OPTIONAL_HEADING = r"""(?xi)
    (?: ^ [\W\d_]* | (?: [:\u2013\u2014] | \s- ) [\s*_]* ) (?: optional | future ) [*_`]*
    (?: \W* $ | \s* : | \s+ (?: [-\u2013\u2014] \s | [(\[] )
      | \s+ [*_`]* (?: work | features | enhancements | improvements | considerations | tasks
                     | ideas ) (?! [\w-] ) )
"""

# What opens a code fence or a comment, perhaps as a list item: "```sh" or "- <!--".
OPENS_BLOCK = rf"(?x) (?P<lead> [ ]* {BULLET}* ) (?P<mark> `{{3,}} (?= [^`]* $ ) | ~{{3,}} | <!-- )"
COLOUR_CODE = r"\x1b\[[0-9;]*[A-Za-z]"


class Task(Record):
    """One task in a file."""

    title: str
    done: bool
    heading: str | None = None
    depth = 0  # The tasks that follow it and are deeper are its sub-items.
    id: str | None = None
    needs: list[str] = []  # the ids of the tasks that should come before it


class TaskList:
    """The tasks in a Markdown checklist or a JSON file."""

    def __init__(self, path: Path, *, may_be_empty: bool = False) -> None:
        """Read a file. Refuse one that is missing or has no task that counts, unless it may."""
        if not path.is_file() and (path.exists() or not may_be_empty):
            raise RalphError(f"The task list {path} is missing.")
        if path.is_file() and path.stat().st_size > MAX_LIST_BYTES:
            raise RalphError(f"The task list {path} is over 10 MB. Split it.")
        self.path = path
        self.text = read_text(path)
        self.digest = digest(squeeze(self.text))
        self.tasks: list[Task] = []
        self.reasons: list[str] = []  # one for each open task that need not be done
        self.marker = "[x]"
        if path.suffix.lower() == ".json" or re.match(r'\s*(?:\[\s*)?\{\s*"', self.text):
            self.read_json()
        else:
            self.read_checklist()
        self.skipped = {why: self.reasons.count(why) for why in dict.fromkeys(self.reasons)}
        if not self.tasks and not may_be_empty:
            skipped = f" that count, with {describe_skipped(self.skipped)}" if self.skipped else ""
            raise RalphError(
                f"{path} has no tasks{skipped}. Ralph reads lines such as `- [ ] Port the parser`, "
                f"and JSON lists of objects that have one of the keys {', '.join(DONE_KEYS)}. "
                f"{GIVE_AS_SPEC}"
            )
        repeats: dict[str, int] = {}
        for task in self.tasks:
            task.title = shorten(task.title, MAX_TITLE_LENGTH) or "(untitled)"
            count = repeats[task.title] = repeats.get(task.title, 0) + 1
            task.title += f" (#{count})" if count > 1 else ""

    def refuse_unboxed_tasks(self) -> None:
        """Refuse a plan most of whose tasks are headings that no box stands under or names."""
        sections = list(re.finditer(TASK_SECTION, "\n".join(visible_lines(self.text))))
        titles = "|".join(title_key(task.title) for task in self.tasks)
        bare = [
            section["label"]
            for section in sections
            if not any(re.match(CHECKBOX, line) for line in section[0].split("\n"))
            and not any(title_key(section[part] or "?") in titles for part in ("label", "title"))
        ]
        if len(bare) > max(1, len(sections) / 2):
            names = format_list(bare, 3)
            raise RalphError(f"{self.path} has tasks with no box to tick: {names}. {GIVE_AS_SPEC}")

    def first_open(self, aside: dict[str, str], postponed: list[str]) -> Task | None:
        """Return the head of the queue. A sub-item is set aside or postponed with its parent.

        Postponed tasks come after the others, and those that wait for an open task come last.
        """
        places = {title: place for place, title in enumerate(postponed, 1)}
        open_ids = {task.id for task in self.tasks if not task.done}
        ranks: dict[Task, tuple[bool, int]] = {}
        family: list[Task] = []  # a task, and those that it is a sub-item of
        for task in self.tasks:
            family = [t for t in family if t.depth < task.depth and t.heading == task.heading]
            family.append(task)
            if not task.done and not any(member.title in aside for member in family):
                place = max(places.get(member.title, 0) for member in family)
                ranks[task] = (not open_ids.isdisjoint(task.needs), place)
        return min(ranks, key=ranks.__getitem__, default=None)

    def read_checklist(self) -> None:
        """Take each box as a task."""
        heading = optional_heading = None
        optional_level = 0
        lines = ["", *visible_lines(self.text), ""]
        for above, line, below in zip(lines, lines[1:], lines[2:]):
            box = re.match(CHECKBOX, line) or re.match(CHECKBOX, re.sub("<!--[^<>]*-->", "", line))
            level, text = read_heading(line, "" if box else below)
            if level:
                heading = shorten(text, 200)
                if not optional_heading or level <= optional_level:
                    is_sure = "#" in line or not above.strip()  # Front matter ends in "---" too.
                    optional_heading = heading if is_sure and is_optional(heading) else None
                    optional_level = level
            if box:
                depth = level - 7 if level else len(box["indent"])  # A heading is above any list.
                self.add_box(box, heading, depth, optional_heading)

    def add_box(
        self, box: Match, heading: str | None, depth: int, optional_heading: str | None
    ) -> None:
        """Take one box as a task, unless it need not be done."""
        emphasis = box["marks"][len(box["marks"].rstrip("*_")) :]
        star = None if emphasis else re.match(r"\\?\*(?!\S)", box["title"])
        title = (box["label"] or "") + box["title"][star.end() if star else 0 :].strip()
        if not box["done"] and (optional_heading or star):
            reason = f'under "{optional_heading}"' if optional_heading else "starred as optional"
            self.reasons.append(reason)
        elif not optional_heading:
            title, done = title.replace(emphasis, "", 1), bool(box["done"])
            self.tasks.append(Task(title=title, done=done, heading=heading, depth=depth))

    def read_json(self) -> None:
        """Take each item of the file's one list as a task."""
        try:
            document = json.loads(self.text if self.text.strip() else "[]")
        except (ValueError, RecursionError) as error:
            raise RalphError(f"The task list {self.path} is not valid JSON ({error}).") from None
        items, usual_key = self.find_items(document)
        used = {key for item in items if isinstance(item, dict) for key in item}
        key = next((key for key in (usual_key, *DONE_KEYS) if key in used), usual_key)
        done_value: object = "done" if key == "status" else True
        for item in items:
            word = text_at(item, key).strip().lower()
            done = value_at(item, key) is True or word in DONE_WORDS
            done_value = value_at(item, key) if done else done_value
            name = next(filter(None, (text_at(item, key) for key in TITLE_KEYS)), text_at(item))
            id = value_at(item, "id")
            title = ": ".join(filter(None, [str(id or ""), name]))
            needs = [str(other) for key in DEPENDENCY_KEYS for other in list_at(item, key)]
            if word in SKIPPED_WORDS:
                self.reasons.append(word)
            else:
                self.tasks.append(Task(title=title, done=done, id=str(id), needs=needs))
        self.marker = f'"{key}": {json.dumps(done_value)}'

    def find_items(self, document: object) -> tuple[list[object], str]:
        """Return the list of tasks in a document, and the done key that is usual in such a list."""
        if any(isinstance(item, dict) for item in list_at(document)):
            return list_at(document), "passes"
        lists = find_lists(document, levels=2)
        name = next((name for name in ("userStories", "tasks") if list_at(document, name)), None)
        # Task Master keeps a list for each tag, and names the current tag in a file of its own.
        states = (peek(above / ".taskmaster/state.json") for above in self.path.parents)
        tagged = text_at(parse_object(next(filter(None, states), "")), "currentTag") + ".tasks"
        if name:
            lists = {name: list_at(document, name)}
        elif tagged in lists:
            return lists[tagged], "passes"
        for other, items in find_lists(document, levels=9).items() if lists else ():
            if has_open_task(other, items) and other.split("[")[0] != name:
                lists[other] = items  # Any other list may be of risks, or of finished phases.
        if len(lists) > 1:
            raise RalphError(
                f"{self.path} has several lists of tasks: {format_list(list(lists), 10)}. Put the "
                "one to work through in a file of its own."
            )
        items = next(iter(lists.values()), [])
        if name == "userStories":
            return sorted(items, key=story_priority), "passes"
        return items, "completed" if name else "passes"


def read_heading(line: str, below: str) -> tuple[int, str]:
    """Return a line's level as a heading, with # or underlined, and its text. 0 is no heading."""
    if head := re.match(r" {0,3}(#{1,6})(?![#\d])(.*)", line):
        return len(head[1]), head[2]
    underline = re.fullmatch(r"(=+|--+) *", below) if line[:1].isalnum() else None
    return (0 if not underline else 1 if "=" in below else 2), line


def is_optional(heading: str) -> bool:
    """Tell whether a heading says that the tasks under it need not be done."""
    outside = re.sub(r"\([^()]*\)?|\[[^\[\]]*\]?", "()", heading)  # with its brackets emptied
    return bool(re.search(OPTIONAL_IN_BRACKETS, heading) or re.search(OPTIONAL_HEADING, outside))


def visible_lines(text: str) -> list[str]:
    """Return the lines of Markdown that are outside code fences and comments."""
    lines = re.sub(COLOUR_CODE, "", text).expandtabs(4).split("\n")
    visible: list[str] = []
    number = 0
    while number < len(lines):
        block = re.match(OPENS_BLOCK, lines[number])
        end = end_of_block(lines, number, block) if block else number + 1
        if end is None:  # In doubt, a box counts.
            return visible + lines[number:]
        after_comment = lines[end - 1].partition("-->")[2]
        visible.append(block["lead"] + after_comment if block else lines[number])
        number = end
    return visible


def end_of_block(lines: list[str], start: int, block: Match) -> int | None:
    """Return the number of the line after a fence or a comment, or None if its end is unclear.

    One that is indented lies in a list item, and ends with that item if it has not been closed.
    """
    mark, indent = block["mark"], len(block["lead"])
    for number in range(start, len(lines)):
        text = lines[number].strip()
        depth = len(lines[number]) - len(lines[number].lstrip())
        closes_fence = number > start and text.startswith(mark) and not text.strip(mark[0])
        if number > start and text and depth < indent:
            return None if closes_fence else number  # That line may close it, or open another.
        if "-->" in text if mark == "<!--" else closes_fence and depth < indent + 4:
            return number + 1
    return None


def find_lists(value: object, *, levels: int, prefix: str = "") -> dict[str, list[object]]:
    """Return the lists in a JSON object whose objects have a done key, by their paths."""
    found = {}
    for key, child in value.items() if isinstance(value, dict) and levels else ():
        if any(isinstance(item, dict) and item.keys() & DONE_KEYS for item in list_at(child)):
            found[prefix + key] = child
            continue
        found.update(find_lists(child, levels=levels - 1, prefix=f"{prefix}{key}."))
        for number, item in enumerate(list_at(child)):  # such as phases[0].tasks
            found.update(find_lists(item, levels=levels - 1, prefix=f"{prefix}{key}[{number}]."))
    return found


def has_open_task(name: str, items: list[object]) -> bool:
    """Tell whether a list plainly holds a task that is not done."""
    states = [value_at(item, key) for item in items for key in DONE_KEYS]
    words = {str(state).strip().lower() for state in states if state is not None}
    if name.lower().endswith(("tasks", "stories")):
        return bool(words - {"true", *DONE_WORDS, *SKIPPED_WORDS})
    return bool(words & {"false", *OPEN_WORDS})


def story_priority(story: object) -> float:
    """Return a story's priority, which may be written as text. One with none goes last."""
    priority = str(value_at(story, "priority"))
    return float(priority) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", priority) else float("inf")


# ===== Specs and audits ===========================================================================
# With a spec, the task list is only a means. Whenever it has no open task, an audit renews it, and
# goes on to do those tasks. So a night can be one conversation that builds and one that audits. A
# good model always finds one more fault, so the wording is what brings the audits to an end.

MAX_SPEC_BYTES = 1_000_000
STRICT_AUDITS = 3  # after which only a plain failure is a gap
WRAP_UP_TOKENS = 150_000  # in one iteration

WRAP_UP = (
    "Ralph asks you to wrap up. Finish the task or the audit in hand as your briefing says, begin "
    "no other task, and end your turn."
)


def spec_files(loop: Loop, top: Path, path: Path) -> list[str]:
    """Return the names of a spec's text files. Refuse a spec that an agent could not work from."""
    if not path.exists() or top.is_relative_to(path):
        raise RalphError(f"The spec {path} is missing. Name its file, or a folder of its own.")
    paths = [file for file in path.rglob("*") if is_text(file, path)] if path.is_dir() else [path]
    names = without_bookkeeping(loop, [relative_name(file, top) for file in paths])
    if sum((top / name).stat().st_size for name in names) > MAX_SPEC_BYTES:
        raise RalphError(f"The spec {path} has over 1 MB of text. Split it.")
    if not "".join(read_text(top / name) for name in names).strip():
        raise RalphError(f"The spec {path} is empty. Write in it what the project must do.")
    return names


def is_text(path: Path, folder: Path) -> bool:
    """Tell whether something in a spec's folder is a file to read, unlike a picture."""
    parts = set(path.relative_to(folder).parts)
    if not path.is_file() or path.suffix in (".svg", ".pdf") or parts & NEVER_LISTED:
        return False
    with path.open("rb") as file:
        head = decode(file.read(4096))[:-1]
    return path.suffix in (".md", ".txt") or not re.search("[\0\ufffd]", head)


def why_not_clean(loop: Loop) -> str | None:
    """Say why the iteration is no clean audit. A check may write a file in every one of them."""
    current, previous = loop.current, loop.previous
    if not current.audit:
        return "it counts only in an audit"
    changed = [] if previous.audit and not previous.changed_list else current.changed
    changed = [str(loop.settings.tasks)] if current.changed_list else changed
    return describe_files("it counts only in a clean audit, and this one changed", changed, most=3)


def ask_to_wrap_up(loop: Loop) -> str:
    """Once, tell an agent that goes from task to task to stop, if it has done enough."""
    current, session = loop.current, loop.session
    is_long = current.tokens.spent >= WRAP_UP_TOKENS and not loop.cap_used_up
    is_due = is_long or session.steered or session.cancel_after_turn
    if not loop.settings.completion_spec or not is_due or current.told_to_wrap_up:
        return ""
    current.told_to_wrap_up = True
    return WRAP_UP


def audit_steps(loop: Loop) -> str:
    """Tell the agent how to audit the project against its spec, and to close the gaps."""
    plan, settings, previous = loop.plan, loop.settings, loop.previous
    spec, name = one_line(settings.completion_spec), one_line(settings.tasks)
    spec = spec if settings.completion_spec in loop.files.spec else f"each file in {spec}/"
    spec += ", or that the user has added," if settings.instructions else ""
    form = "JSON like the others" if plan.tasks else '[{"title": "...", "passes": false}]'
    form = "`- [ ] ...`" if plan.marker == "[x]" else form
    trials = f"Try each thing that is stated in {spec} as a user ordinarily would."
    trials += " Leave no trial files behind."
    trials += " Do not trust the ticks." if plan.tasks else ""
    if tests := format_list(loop.files.doubted_tests, 20):
        trials += f" This loop changed or deleted {tests}. A test weakened for a pass is a gap."
    gaps = "Unusual inputs, rare combinations and improvements are no gaps."
    if len(plan.audits) >= STRICT_AUDITS:
        gaps += " A gap is now only a thing that is absent, or fails in its plainest use."
    if previous.audit and previous.changed_list and not previous.advanced_plan:
        gaps += " The last audit changed that file, but no task in it counts as open. Mend that."
    last = how_to_promise(settings)
    if settings.completion_check:
        last = f"run {how_to_check(loop)}. If it fails, that is a gap. If it passes, {last}"
    steps = [
        trials,
        f"For each one that is missing or fails, add a task to {name}, as {form}, that quotes the "
        f"spec. {gaps} Put lesser faults in your last message.",
        f"If you have added tasks, do them in order. {from_task_to_task(loop)}",
        f"If you found no gap and changed nothing but your notes, {last}",
    ]
    return join_lines("This iteration is an audit.", numbered(steps), IF_YOU_LACK)


def from_task_to_task(loop: Loop) -> str:
    """Tell the agent what follows each of a spec's tasks, and the last of them."""
    check = f"run {how_to_check(loop)}" if loop.settings.completion_check else "test your work"
    commit = f" Then {commit_step(loop)}" if can_commit(loop) else ""
    is_fresh = loop.settings.fresh or likely_host(loop).clears_context
    return (
        f"After each, {check}, and mark it {loop.plan.marker}.{commit} End your turn when they are "
        f"done. {'A new context' if is_fresh else 'The next iteration'} will audit your work."
    )


def describe_audits(plan: Plan) -> str:
    """Return "3 audits, which added 2, 1 and 0 tasks"."""
    *earlier, last = plan.audits
    counts = f"{', '.join(map(str, earlier))} and {last} tasks" if earlier else plural(last, "task")
    return f"{plural(len(plan.audits), 'audit')}, which added {counts}"


# ===== Tokens =====================================================================================
# No payload has a count, so Ralph reads the transcripts. It keeps a bookmark in each one, so that
# a hook's time does not depend on their size.

KEPT_REQUESTS = 50  # whose ids are remembered, since a transcript has several lines for a request
KEPT_TRANSCRIPTS = 50  # that are still read although the conversation no longer names them


Usage = tuple[str, int, int, int]  # a request's id, and its input, output and cache reads


class Tokens(Saved):
    """A count of tokens."""

    input: int = 0  # including cache writes
    output: int = 0
    cache_read: int = 0

    @property
    def spent(self) -> int:
        """What counts towards a budget. Cache reads are cheap and many, so they do not."""
        return self.input + self.output


class Bookmarks(Saved):
    """How far a conversation's transcripts have been read."""

    placed: bool = False  # Until they are, what a transcript holds is from before the loop.
    found: bool = False  # The last time, there was a transcript to read.
    offsets: dict[str, int]  # by path
    counted: dict[str, list[int]]  # the tokens of the latest requests, by id


def count_tokens(loop: Loop, source: Caller | Session) -> None:
    """Count the tokens that the transcripts have gained, if the loop caused them."""
    session, bookmarks = loop.session, loop.session.bookmarks
    host = host_named(source.host)
    transcript = source.transcript or session.transcript
    bookmarks.found = False
    if not host.counts_tokens or not transcript:
        return
    counting = bookmarks.placed and session.tie == "working"
    subagents = host.subagent_transcripts(transcript, source.conversation or "")
    bookmarks.offsets = transcript_offsets(session, transcript, subagents)
    for name, offset in bookmarks.offsets.items():
        try:
            size = os.path.getsize(name)
            if counting and size > offset:
                count_new_lines(loop, host, name, offset)
            else:
                bookmarks.offsets[name] = size
        except (OSError, ValueError):  # It is not there yet, or cannot be read just now.
            continue
    bookmarks.placed = True
    bookmarks.found = os.path.isfile(transcript) and os.access(transcript, os.R_OK)
    loop.totals.tokens_known |= bookmarks.found


def transcript_offsets(session: Session, transcript: Path, others: list[Path]) -> dict[str, int]:
    """Return each transcript that may have grown, and how far it has been read."""
    offsets = dict(session.bookmarks.offsets)
    former_folder = (session.transcript or transcript).parent
    named = {}
    for path in (transcript, *others):
        # A host moves the files when the conversation enters a worktree.
        former = former_folder / path.relative_to(transcript.parent)
        named[str(path)] = offsets.pop(str(path if str(path) in offsets else former), 0)
    # Those that are not named now are kept, the one that the main agent writes longest.
    unnamed = sorted(offsets, key=lambda name: name == str(session.transcript))
    return {name: offsets[name] for name in unnamed[-KEPT_TRANSCRIPTS:]} | named


def count_new_lines(loop: Loop, host: Host, path: str, offset: int) -> None:
    """Count the tokens in a transcript after an offset, and move its bookmark to the end."""
    bookmarks = loop.session.bookmarks
    with open(path, "rb") as file:
        file.seek(offset)
        for line in file:
            is_whole = line.endswith(b"\n")
            entry = parse_object(line) if b"tokens" in line or not is_whole else None
            if not is_whole and entry is None:
                break  # The host is still writing it.
            offset = bookmarks.offsets[path] = offset + len(line)
            if usage := entry and host.read_usage(entry):
                request_id = usage[0] or f"{Path(path).name} {offset}"
                before = bookmarks.counted.pop(request_id, [0, 0, 0])
                after = bookmarks.counted[request_id] = list(map(max, before, usage[1:]))
                for tokens in (loop.totals.tokens, loop.current.tokens):
                    tokens.input += after[0] - before[0]
                    tokens.output += after[1] - before[1]
                    tokens.cache_read += after[2] - before[2]
    bookmarks.counted = dict(list(bookmarks.counted.items())[-KEPT_REQUESTS:])


def tokens_spent(loop: Loop) -> str:
    """Return "120k tokens", or "120k of 500k tokens"."""
    budget = f" of {format_count(loop.settings.max_tokens)}" if loop.settings.max_tokens else ""
    return f"{format_count(loop.totals.tokens.spent)}{budget} tokens"


def tokens_json(loop: Loop, tokens: Tokens) -> Json | None:
    """Return some of a loop's tokens for a program, or None if they are unknown."""
    return tokens.as_json(loop.root) if loop.totals.tokens_known else None


def check_budget(loop: Loop, host: str | None) -> None:
    """Refuse a budget that a host could not keep."""
    if loop.settings.max_tokens and host and not host_named(host).counts_tokens:
        raise RalphError(
            f"Ralph cannot count tokens on {host}, so it could not keep to --max-tokens. "
            "Limit the loop with --max-iterations or --max-duration, and give --max-tokens 0."
        )


# ===== Fresh runs =================================================================================
# Ralph starts no process, so the user's shell starts each run, with the prompt that `next` prints.

COMMAND_LINE_ROOM = 20_000  # the longest prompt that is printed; Windows allows 32,000 in all
CRASH_WAITS = (10, 60, 600)  # the seconds before each repeat of a crashed run; the last one stays
RETRY_SECONDS = 600  # how long `next` waits after a usage limit or a server error
GIVE_UP_SECONDS = 6 * 3600  # and how long it goes on doing so
BRIEFING_FOLLOWS = "Follow the briefing that Ralph's hook adds to this prompt."
BETWEEN_RUNS = "it is between two runs"
RUN_NEVER_ENDED = "its last run never reached the end of its turn"

# The head of a briefing from `next`: "[Ralph loop iteration 3 of 50, loop 1a2b3c4d]".
RUN_BRIEFING = r"\[Ralph loop iteration (?P<number>[0-9]{1,9}) of \w+, loop (?P<id>[0-9a-f]{8})\]"


class Run(Saved):
    """How far an iteration's own conversation has got. Without --fresh, it has no stage.

    ready     `next` has yet to hand out the current iteration
    sent      `next` has printed the briefing
    joined    a conversation has received it
    paused    its turn was judged, and the host may wake the agent again
    judged    its turn was judged, so `next` goes on to another iteration
    failed    the host had a temporary error, so `next` waits and starts another run
    crashed   it failed in another way, and `next` does that as often as --run-retries allows
    """

    stage: str | None = None
    host: str | None = None  # that `script` was last asked for
    ended_turn: bool = False  # It has, even if its agent was then sent back to work.
    failure: str | None = None  # why the last run was cut off, if it was
    waits: int = 0  # after failed runs, since one that counted as an iteration
    repeats: int = 0  # of crashed runs, likewise
    given_up: list[str]  # for each run whose agent must stop, a digest of its host and its chat

    @property
    def was_judged(self) -> bool:
        """Whether its turn has reached its end."""
        return self.stage in ("paused", "judged")

    @property
    def has_failed(self) -> bool:
        """Whether it was cut off, and `next` may try again."""
        return self.stage in ("failed", "crashed")

    def move_to(self, stage: str) -> None:
        """Go on to another stage, if the loop has runs."""
        self.stage = self.stage and stage
        self.ended_turn = self.was_judged or (self.ended_turn and stage != "sent")
        if self.was_judged:
            self.failure, self.waits, self.repeats = None, 0, 0


def run_next(store: Store, id: str | None) -> int:
    """Print the next run's briefing. Once the loop has ended, print nothing and return 1."""
    id = store.fresh_loop(id).id  # If there is none, nothing is locked or written.
    ending = None
    try:
        give_up_run(store, id)
        wait_to_retry(store, id)
        look_and_save(store, store.fresh_loop(id))  # which also finds where our output goes
    except KeyboardInterrupt:
        ending = ("interrupted", "the user stopped the wait after an error")
    with store.lock():
        loop = store.fresh_loop(id)
        if loop.live:
            catch_up(loop)
            follow_prompt_file(store, loop)
            loop.touch()
            ending = ending or decide_next(loop)
            if ending:
                loop.end(ending)
            else:
                notice = send_run(loop)
            store.save(loop)
    if not loop.live:
        say(summary(look_and_save(store, loop)), error=True)
        return 1
    say(f"{time.strftime('%H:%M:%S')} {notice}", error=True)
    text = briefing(loop, fresh=True)
    if likely_host(loop).rewrites_at_signs and "@" in text:
        text = f"{briefing_head(loop)}\n\n{BRIEFING_FOLLOWS}"
    print_exactly(f"{text}\n".encode("utf-8", "replace"))
    return 0


def decide_next(loop: Loop) -> Verdict | None:
    """Return the ending that keeps `next` from starting a run, if there is one."""
    run, is_new = loop.run, counts_as_iteration(loop)
    if not loop.root.is_dir():
        return "error", "its worktree has been moved or removed"
    if run.stage == "sent":
        host = likely_host(loop)
        remedy = f"if {host.name} did start, it needs `install {host.name}`, {host.approval}"
        return "error", f"no hook saw its last run: {remedy}"
    if limit := limit_reached(loop, with_cap=is_new):
        return limit
    if run.stage == "joined":
        return "interrupted", RUN_NEVER_ENDED
    if run.stage == "crashed" and not is_new and run.repeats >= loop.settings.run_retries:
        return "error", f"after {plural(run.repeats, 'repeat')}, {run.failure}"
    if run.stage == "failed" and run.waits * RETRY_SECONDS >= GIVE_UP_SECONDS:
        hours = format_duration(GIVE_UP_SECONDS)
        return "error", f"the host has reported a usage limit or a server error for {hours}"
    return None


def counts_as_iteration(loop: Loop) -> bool:
    """Tell whether the last run uses up its iteration. One that failed does if it got anywhere."""
    got_anywhere = loop.run.ended_turn or loop.current.advanced_plan
    return loop.run.was_judged or (loop.run.has_failed and got_anywhere)


def send_run(loop: Loop) -> str:
    """Hand out an iteration, and leave the last run's conversation behind. Return a notice."""
    session = loop.session
    if counts_as_iteration(loop):
        loop.cut_short()
        loop.next_iteration()
    elif loop.run.stage == "crashed":
        loop.run.repeats += 1
    elif loop.run.stage == "failed":
        loop.run.waits += 1
    loop.go_on()
    loop.run.move_to("sent")
    loop.current.started_at = loop.updated_at
    loop.current.check, loop.current.checks = None, 0
    loop.current.told_to_wrap_up = False
    session.conversation = session.owner = session.dialog = session.transcript = None
    give_work(loop)
    return iteration_notice(loop)


def find_run(store: Store, event: Event) -> Loop | None:
    """Return the loop with --fresh whose latest briefing a prompt holds."""
    head = re.search(RUN_BRIEFING, event.text) if isinstance(event, Prompt) else None
    loop = store.loop_with_id(head["id"]) if head else None
    is_latest = head and loop and loop.run.stage == "sent" and loop.iteration == int(head["number"])
    return loop if is_latest else None


def between_runs(store: Store, loop: Loop, event: Event) -> Reply:
    """Apply an event from the conversation of a run that is over."""
    session = loop.session
    if isinstance(event, TurnEnd) and event.error and loop.run.stage == "crashed":
        return fail_run(loop, event.error)  # The conversation's end overtook the real cause.
    if isinstance(event, Prompt) and is_automatic(loop, event):  # such as a background job's end
        session.turn = store.caller.turn or session.turn
    elif isinstance(event, Prompt):
        session.tie = "diverted"  # The user has reopened the conversation for something else.
    if not isinstance(event, Action) or session.tie != "working":
        return Reply()
    if not store.caller.subagent:  # The agent is back at work, so its turn is judged again.
        loop.go_on()
        loop.run.move_to("joined")
    count_action(store, loop, event)
    return enforce_limits(loop, store.caller, event)


# ----- Runs that fail


def must_repeat(loop: Loop, event: Event) -> bool:
    """Tell whether an event ends a run in a way that `next` should try again."""
    had_hooks = loop.run.stage == "sent" and loop.session.host == likely_host(loop).name
    if not (loop.run.stage == "joined" or had_hooks) or loop.session.cancel_after_turn:
        return False
    if event.error and event.error.is_temporary:
        return True
    by_signal = isinstance(event, Interrupt) and event.may_be_signal
    has_crashed = bool(event.error) or by_signal or isinstance(event, ConversationEnd)
    return has_crashed and bool(loop.settings.run_retries)


def fail_run(loop: Loop, error: HostError | None) -> Reply:
    """Note that the run was cut off, with the host's error if it has reported one."""
    run = loop.run
    run.failure = error.reason if error else RUN_NEVER_ENDED
    stage = "failed" if error and error.is_temporary else "crashed"
    reply = begin_wait(loop, f"{run.failure}, so `next` waits and starts another", stage)
    if counts_as_iteration(loop):
        run.waits = run.repeats = 0
    return reply


def wait_to_retry(store: Store, id: str) -> None:
    """Wait after a run that failed or crashed, unless the loop ends meanwhile."""
    loop = store.fresh_loop(id)
    crash_wait = CRASH_WAITS[min(loop.run.repeats, len(CRASH_WAITS) - 1)]
    seconds = RETRY_SECONDS if loop.run.stage == "failed" else crash_wait
    pause = 2
    for number in range(seconds // pause):
        loop = store.fresh_loop(id)
        loop.touch()  # only to see whether a time limit has passed; it is not saved
        if not loop.live or not loop.run.has_failed or decide_next(loop):
            return
        if number == 0:
            wait = f"Waiting {format_duration(seconds)}; Ctrl-C ends it."
            say(f"{headline(loop)}. {wait}", error=True)
        time.sleep(pause)


def give_up_run(store: Store, id: str) -> None:
    """As `next` begins, give up a run whose end no hook has reported. Its agent may be alive."""
    with store.lock():
        loop = store.fresh_loop(id)
        session = loop.session
        if not loop.live:
            return
        catch_up(loop)
        if has_script(store, loop) is False:  # Something else starts the runs now.
            store.delete(f"{id}.pulse")
        if session.conversation and loop.run.stage in ("joined", "paused"):
            chat = digest(f"{session.host}{session.conversation}")
            loop.run.given_up = [*loop.run.given_up, chat][-KEPT_LINES:]
        error = host_named(session.host).last_error(str(session.transcript))
        if must_repeat(loop, ConversationEnd(error=error)):
            fail_run(loop, error)
        store.save(loop)


def stop_given_up_run(store: Store, event: Event) -> Reply | None:
    """Return the reply to a run that was given up, until a person types in its conversation."""
    chat = digest(f"{store.caller.host}{store.caller.conversation}")
    if not any(chat in loop.run.given_up for loop in store.active_loops()):
        return None
    if isinstance(event, Command) or (isinstance(event, Prompt) and not event.automatic):
        with store.lock():
            for loop in store.active_loops():
                if chat in loop.run.given_up:
                    loop.run.given_up = [other for other in loop.run.given_up if other != chat]
                    store.save(loop)
        return None
    reason = "Ralph has given this run up, because `next` was called before it ended."
    return stop_agent(event, reason) if isinstance(event, ToolCall) else Reply()


# ===== The script that starts the runs ============================================================
# `script` prints it, and the user's shell runs it. While the sh script runs, it keeps touching a
# file, its pulse. Beside each run it starts `watch`, which tells it when the host must be ended.

WINDOWS = os.name == "nt"
PULSE_SECONDS = 45  # after which an untouched pulse means that the script has died

SH_SCRIPT = """\
# Gives each iteration of Ralph loop {id} a new conversation. Ctrl-C cancels that loop.
ralph() {{ {ralph} "$@"; }}
start_host() {{ trap '' INT; exec {host} "$(cat "$briefing")" < /dev/null; }}
family() {{ for pid; do echo $pid; family $(pgrep -P $pid); done; }}
end() {{ pids=$(family $*); kill $pids; sleep 3; kill -9 $(family $pids); }} 2> /dev/null

set +e; host= job=
cd {folder} && pulse=$(ralph next {id} --claim) && briefing=$(mktemp) || exit 1
trap '' HUP  # Logging out does not end the night.
while kill -0 $$ && touch "$pulse"; do sleep 10; done > /dev/null 2>&1 & beat=$!
trap 'exit 143' TERM  # The loop stays live, and goes on when this is run again.
trap 'trap "" INT; ralph cancel {id}; exit 130' INT
trap '[ "$job" ] && end $host $job; kill $(family $beat) 2> /dev/null
      touch -t 200001010000 "$pulse"; rm -f "$briefing"' EXIT

# The commands run in the background, since a shell takes a signal at once only in `wait`.
while ralph next {id} > "$briefing" & job=$!; wait $job; do
  (printf 'Starting: %s\\n' {shown} >&2) || exec 2> /dev/null
  (echo) || exec > /dev/null  # Some hosts crash on a terminal that has been closed.
  start_host & host=$!
  ralph watch {id} --beside $host & job=$!; wait $job
  [ $? = {hung} ] && end $host
  wait $host; host=
done
job=; ralph status {id} --exit-code > /dev/null
exit $?
"""

POWERSHELL_SCRIPT = """\
# Gives each iteration of Ralph loop {id} a new conversation. Ctrl-C cancels that loop.
$OutputEncoding = [Console]::OutputEncoding = [Text.UTF8Encoding]::new($false)
[Console]::Error.WriteLine('Starting: ' + {shown})
$ended = $false
try {{
  Set-Location -LiteralPath {folder} -ErrorAction Stop
  while ($briefing = & {ralph} next {id}) {{ $briefing | & {host} }}
  $ended = $true
  & {ralph} status {id} --exit-code | Out-Null
  exit $LASTEXITCODE
}} finally {{
  if (-not $ended) {{ & {ralph} cancel {id} | Out-Host; exit 130 }}
}}

"""


def run_script(store: Store, host: Host, args: list[str]) -> None:
    """Print the shell loop that runs this worktree's loop with --fresh on a host."""
    has_own = re.search(f"(?m){host.permission_flags}", "\n".join(args))
    command = host.headless(args if has_own else [*host.permissions, *args], piped=WINDOWS)
    id = store.fresh_loop().id  # If there is none, nothing is locked or written.
    with store.lock():
        loop = loop_for_script(store, id)
        loop.run.host = host.name
        store.save(loop)
    template, quote = (POWERSHELL_SCRIPT, powershell_word) if WINDOWS else (SH_SCRIPT, shell_word)
    ralph, folder = f"{quote(sys.executable)} {quote(str(SCRIPT))}", quote(str(store.caller.cwd))
    run = " ".join(map(quote, command))
    shown = quote(" ".join(map(shell_word, command)))
    text = template.format(id=id, ralph=ralph, folder=folder, host=run, shown=shown, hung=HUNG)
    print_exactly(os.fsencode(text))


def loop_for_script(store: Store, id: str | None) -> Loop:
    """Return a loop that a script may run. Refuse one that has ended, or has a script already."""
    loop = store.fresh_loop(id)
    if not loop.live:
        raise RalphError(f"{headline(loop)}\nTo go on, first use: {resume_command(loop, None)}")
    if has_script(store, loop):
        watch = terminal_command(f"watch {loop.id}")
        raise RalphError(f"A script is running loop {loop.id} already. To follow it: {watch}")
    return loop


def claim_for_script(store: Store, id: str | None) -> None:
    """Make the script that is starting a loop's only one, and print the path of its pulse."""
    with store.lock():
        loop = loop_for_script(store, id)
        if loop.run.stage == "sent":  # An earlier script died as it started that run.
            loop.run.move_to("ready")
        loop.unattached["pulse"] = b"\n"
        store.save(loop)
    print_exactly(os.fsencode(store.folder / f"{loop.id}.pulse"))


def has_script(store: Store, loop: Loop) -> bool | None:
    """Tell whether a loop's script is running, or return None if it has never had an sh script."""
    pulse = store.find_attachment(loop, "pulse")
    return time.time() - pulse.stat().st_mtime < PULSE_SECONDS if pulse else None


def powershell_word(text: str) -> str:
    """Return the text as a string for PowerShell, in ASCII, which no pipe or editor can spoil."""
    data = re.sub('([`"$])', r"`\1", text).encode("utf-16", "surrogatepass")
    codes = memoryview(data).cast("H")[1:]  # after the BOM
    return '"' + "".join(chr(n) if 32 <= n < 127 else f"$([char]{n})" for n in codes) + '"'


def script_command(host: Host) -> str:
    """Return what a user types to run a loop with --fresh."""
    name = host.name if host.approval else DEFAULT_HOST.name
    return terminal_command(f"script {name} | {'powershell -Command -' if WINDOWS else 'sh'}")


# ===== Watching ===================================================================================
# `watch` only reads. It counts its own polls and not the clock, so a machine may sleep meanwhile.

HUNG = 3  # its exit code when the host must be ended, which no fault gives
HALT_SECONDS = 20  # how long a host has to exit, once its agent must stop
SILENT_SECONDS = 3600  # after which a host counts as hung


def run_watch(store: Store, id: str | None, host_pid: int | None) -> int:
    """Print what happens in a loop until it ends. Beside a host, until that has gone or must go."""
    id = id or "".join(loop.id for loop in store.loops_here()[:1])
    loop = refresh(store, store.named_loop(id))
    told = set(happenings(loop))
    saved, heard = [b""], (0.0, 0)  # the loop's files, and its signs of life, at the last poll
    since_line = 0 if host_pid else 60
    silence = overtime = 0
    while is_running(host_pid) if host_pid else loop.live:
        time.sleep(1)
        last_saved, saved = saved, [read_bytes(path) for path in store.files_of(id)]
        if saved != last_saved or since_line >= 60:
            loop = refresh(store, store.named_loop(id))
        happened = happenings(loop)
        lines = [line for key, line in happened.items() if key not in told]
        if not lines and since_line >= 60:
            lines = [", ".join(filter(None, [progress(loop), standing(loop)[1]]))]
        for line in lines:
            say(f"{time.strftime('%H:%M:%S')} {line}")
        told.update(happened)
        since_line = 1 if lines else since_line + 1
        signs = (loop.updated_at, loop.totals.tokens.spent)
        silence = silence + 1 if signs == heard else 0
        heard = signs
        grace = time_to_exit(loop)
        overtime = overtime + 1 if grace else 0
        if host_pid and (silence >= SILENT_SECONDS or 0 < grace <= overtime):
            cause = "its time is up" if overtime else "nothing has been heard from it for an hour"
            say(f"{time.strftime('%H:%M:%S')} Ralph: ending the host, because {cause}")
            return HUNG
    if not host_pid:
        say(summary(loop))
    return 0


def happenings(loop: Loop) -> dict[object, str]:
    """Return a line for each thing that has just happened, under a key that tells if it is new."""
    lines: dict[object, str] = {}
    for iteration in (loop.previous, loop.current):
        number = iteration.number or loop.iteration
        if iteration.check:
            lines[number, iteration.checks] = f"  the check {iteration.check}"
        lines |= {(number, title): f"  ticked: {shorten(title)}" for title in iteration.ticks}
    lines |= {commit: f"  commit {commit}" for commit in loop.totals.recent_commits}
    return lines | {loop.iteration: iteration_notice(loop)}


def time_to_exit(loop: Loop) -> int:
    """Return how long a run's host has to exit, or 0 if the loop still has a use for it."""
    if loop.status in HALTS or loop.budget_spent or loop.run.stage == "ready":  # It was resumed.
        return HALT_SECONDS
    is_late = 0 < loop.settings.max_duration <= time.time() - loop.resumed_at
    return FINISH_SECONDS if is_late or not loop.live else 0


def is_running(pid: int) -> bool:
    """Tell whether a process exists. Only the sh script asks: on Windows this would send Ctrl-C."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


# ===== Git and commits ============================================================================
# Ralph reads git's files directly, since it never starts a process.

# A reflog entry that made a commit: "1a2b... 3c4d... A <a@b> 1798182520 +0100\tcommit: Subject".
COMMIT_ENTRY = r"""(?x)
    (?P<old> \w{7} ) \w* [ ] (?P<hash> \w{7} ) [^\t]* [ ] (?P<time> \d{1,12} ) [ ] [-+]\d+ \t
    (?P<kind> commit [^:]* | cherry-pick | revert | am | merge[ ] [^:]* (?= :[ ]Merge[ ]made ) )
    :[ ] (?P<subject> .* )
"""

# A line of git's configuration: "[core]", or 'excludesFile = "~/my ignore"  # a comment'.
CONFIG_LINE = r"""(?xm)
    ^ [ \t]* (?: \[ (?P<section> [^\]\n]* ) \] [ \t]* )?
    (?: (?P<key> \w+ ) [ \t]* = (?P<value> (?: "[^"\n]*" | [^#;\n] )* ) )?
"""

# What git keeps while an operation stands at a conflict, when some committed work may be absent.
UNDER_WAY = {
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
}


def read_core_settings(path: Path, *, depth: int = 3) -> dict[str, str]:
    """Return the [core] settings in a git configuration file, and in the files that it includes."""
    settings: dict[str, str] = {}
    section = ""
    for line in re.finditer(CONFIG_LINE, peek(path)):
        section, key = (line["section"] or section).lower(), (line["key"] or "").lower()
        value = (line["value"] or "").strip().replace('"', "").replace("\\\\", "\\")
        if section == "core" and key:
            settings[key] = value
        elif (section, key) == ("include", "path") and depth:
            settings |= read_core_settings(resolve(path.parent, value), depth=depth - 1)
    return settings


def is_worktree(folder: Path) -> bool:
    """Tell whether a folder is the top of a worktree. A sandbox may leave an empty `.git`."""
    git = folder / ".git"
    return os.path.exists(git / "HEAD") or peek(git).startswith("gitdir")


def worktree_of(folder: Path) -> Path:
    """Return the top of the worktree that holds a folder. Outside git, return the folder."""
    return next(filter(is_worktree, (folder, *folder.parents)), folder)


def git_folder(folder: Path) -> Path:
    """Return where git keeps the HEAD of a folder's worktree: `.git`, or where that file points."""
    worktree = worktree_of(folder)
    pointer = peek(worktree / ".git").removeprefix("gitdir:").strip()
    return resolve(worktree, pointer or ".git")


def common_git_folder(folder: Path) -> Path | None:
    """Return the git folder that all worktrees of a repository share, or None outside git."""
    own = git_folder(folder)
    return resolve(own, peek(own / "commondir").strip()) if os.path.exists(own / "HEAD") else None


def all_worktrees(common: Path) -> list[Path]:
    """Return the top of each worktree of the repository whose common git folder this is."""
    main = [common.parent] if common.name == ".git" else []
    links = common.glob("worktrees/*/gitdir")
    return main + [resolve(link.parent, peek(link).strip()).parent for link in links]


def holds_bare_repository(folder: Path) -> bool:
    """Tell whether a folder's `.git` leads to a repository that has no files there."""
    paths = [git_folder(folder) / name for name in ("config", "config.worktree")]
    return any(read_core_settings(path).get("bare") == "true" for path in paths)


def unfinished_operation(worktree: Path) -> str | None:
    """Return the name of the git operation that is under way in a worktree, if any."""
    git = git_folder(worktree)
    return next((UNDER_WAY[name] for name in UNDER_WAY if os.path.exists(git / name)), None)


def is_tracked(path: Path) -> bool:
    """Tell whether git tracks a file, which may then have come with a clone."""
    path = resolve(path)
    worktree = worktree_of(path.parent)
    index = read_index(worktree)
    return index is None or relative_name(path, worktree).lower() in map(str.lower, index)


def read_index(worktree: Path) -> list[str] | None:
    """Return the names of the files that git tracks, or None if its index cannot be read."""
    git = git_folder(worktree)
    config = peek((common_git_folder(worktree) or git) / "config")
    hash_size = 32 if re.search(r"(?im)^\s*objectformat\s*=\s*sha256", config) else 20
    paths = [*git.glob("sharedindex.*"), git / "index"]  # An index may be split.
    try:
        return [name for path in paths for name in parse_index(read_bytes(path), hash_size) if name]
    except (IndexError, ValueError, OSError):
        return None


def parse_index(index: bytes, hash_size: int) -> list[str]:
    """Return the names in an index. See `man gitformat-index`."""
    version = int.from_bytes(index[4:8], "big")
    if index and version not in (2, 3, 4):
        raise ValueError("unknown version")
    names = []
    name = b""
    start = 12
    for _ in range(int.from_bytes(index[8:12], "big")):
        position = start + 40 + hash_size
        position += 4 if index[position] & 0x40 else 2  # the flags, which may be extended
        kept = b""
        if version == 4:  # A number says how much to drop from the end of the previous name.
            dropped = index[position] & 0x7F
            while index[position] & 0x80:
                position += 1
                dropped = (dropped + 1) * 128 + (index[position] & 0x7F)
            kept = name[: len(name) - dropped]
            position += 1
        end = index.index(0, position)
        name = kept + index[position:end]
        names.append(name)
        start = end + 1 if version == 4 else end + 8 - (end - start) % 8  # past the padding
    return os.fsdecode(b"\0".join(names)).split("\0")


def keeps_reflog(folder: Path) -> bool:
    """Tell whether a commit in this worktree shows in a reflog that Ralph can read."""
    common = common_git_folder(folder)
    if not common or os.path.isdir(common / "reftable"):
        return False
    has_commits = os.path.exists(common / "packed-refs") or any(common.glob("refs/heads/*"))
    return os.path.exists(git_folder(folder) / "logs/HEAD") or not has_commits


def count_commits(loop: Loop) -> None:
    """Count the commits that have been made since the last hook. An amended one counts once."""
    totals = loop.totals
    for entry in read_reflog(loop):
        if not totals.commits:
            totals.base_commit = entry["old"]
        amended = entry["old"] if "amend" in entry["kind"] else None
        kept = [line for line in totals.recent_commits if line.split()[:1] != [amended]]
        if len(kept) == len(totals.recent_commits):
            totals.commits += 1
            loop.current.commits += 1
        line = f"{entry['hash']} {shorten(entry['subject'])}"
        totals.recent_commits = [*kept, line][-KEPT_LINES:]


def read_reflog(loop: Loop) -> list[Match]:
    """Return the commits that are new in the reflog where the agent is, and mark them as read.

    A mark is the digest of an entry that was once the newest. If none is found, the time of the
    loop's last activity serves.
    """
    totals, folder = loop.totals, loop.session.cwd
    path = f"{git_folder(folder)}/logs/HEAD"
    lines = [decode(line) for line in last_lines(Path(path), 128 * 1024)]
    lines.append("")  # marks an empty reflog
    since = int(loop.updated_at)
    entries = []
    for line in lines:
        if digest(path + line) in totals.reflog_marks:
            since = 0
            break
        entries.append(re.match(COMMIT_ENTRY, line))
    newest = digest(path + lines[0])
    others = [mark for mark in totals.reflog_marks if mark != newest]
    totals.reflog_marks = [*others, newest][-KEPT_LINES:]
    totals.commits_known = keeps_reflog(folder)
    branch = re.match(r"ref: refs/heads/([^.\s]\S*)", peek(git_folder(folder) / "HEAD"))
    totals.branch = branch[1] if branch else None
    return [entry for entry in reversed(entries) if entry and int(entry["time"]) >= since]


def diff_command(totals: Totals) -> str | None:
    """Return the git command that shows what a loop has committed."""
    if not totals.base_commit or not totals.recent_commits:
        return None
    latest = totals.recent_commits[-1][:7]
    is_first_ever = not totals.base_commit.strip("0")
    return f"git log -p {latest}" if is_first_ever else f"git diff {totals.base_commit}..{latest}"


# ===== What the agent is told =====================================================================
# A briefing is read by a model that may have no other context. It gives the steps in the order in
# which to do them, and says what each tag will cause.

BRIEFING_MARK = "[Ralph loop iteration"  # starts every briefing

NOBODY_IS_WATCHING = (
    "Nobody is watching, so ask no questions. If all work needs the user, end the loop with "
    "<blocked>what you need</blocked> on its own line."
)
IF_YOU_LACK = (
    "If you lack something for a task, end with <set-aside>what it needs</set-aside> on its own "
    "line, and the loop goes on."
)
NEVER_WEAKEN = (
    "Never delete, skip or weaken a test to get a pass. If a test must change, say why in your "
    "last message."
)
STOP_YOUR_JOBS = "Stop your background jobs at the end."
MORE_TIME = "Allow the command more time."
TIME_IS_UP = (
    "The Ralph loop has reached its time limit. Start nothing new. Commit the work that you have, "
    "say what is left, and end your turn. You will be stopped in ten minutes."
)
IF_WORK_IS_ELSEWHERE = (
    "If the work lies outside the files, end with <waiting>what for</waiting> on its own line."
)
WAITING_HINT = (
    "To wait for a background task to finish, end your message with <waiting>what for</waiting> "
    "on a line of its own. Never wait for a server or anything else that does not end."
)
NOTHING_TO_WAIT_FOR = (
    "Your <waiting> tag did nothing to pause the loop, because nothing in the background will wake "
    "you. To wait for something elsewhere, run `sleep` in the shell and then look again."
)


def briefing(
    loop: Loop, ended: TurnEnd | None = None, *, fresh: bool = False, typed: bool = False
) -> str:
    """Return all that the agent needs, after a turn has `ended` or else beside a prompt.

    A `fresh` agent has no history. A prompt that the user has just `typed` is not repeated.
    """
    has_task = loop.plan.next and not loop.plan.problem
    steps = audit_steps if loop.current.audit else task_steps if has_task else rules
    parts = [
        briefing_head(loop),
        None if typed else prompt_text(loop, is_refeed=ended is not None),
        recap(loop) if fresh else check_news(loop),
        join_lines(
            advice(loop, ended),
            hold_news(loop),
            protection(loop),
            plan_news(loop),
            steps(loop),
            NEVER_WEAKEN if loop.settings.completion_check else None,
            STOP_YOUR_JOBS if loop.settings.fresh else None,  # A host waits for them to exit.
            NOBODY_IS_WATCHING,
        ),
    ]
    return "\n\n".join(part for part in parts if part)


def briefing_head(loop: Loop) -> str:
    """Return a briefing's first line. A run's conversation is recognised by the id in it."""
    name = f", loop {loop.id}" if loop.settings.fresh else ""
    return f"[Ralph loop {format_position(loop)}{name}]"


def numbered(steps: list[str]) -> str:
    """Return some steps as a numbered list."""
    return join_lines(*(f"{number}. {step}" for number, step in enumerate(steps, 1)))


def recap(loop: Loop) -> str:
    """Tell an agent that has no history where the last iteration left off."""
    paths = (path for folder in notes_folders(loop) for path in sorted(folder.glob("*.*")))
    found = next((path for path in paths if re.search(NOTES_FILE, path.name)), None)
    notes = one_line(relative_name(found, loop.work_folder)) if found else None
    message = printable(loop.previous.message)
    log = " and the git log" if can_commit(loop) else ""
    return join_lines(
        f"Your context is fresh. Read {notes or 'the files'}{log}. Leave what later ones must "
        f"know in {notes or 'progress.md'}.",
        "The last run was cut off, so its work may be half done." if loop.run.failure else None,
        check_news(loop),
        "The last message was:" if message else None,
        *(f"> {line}" for line in message.splitlines()),
    )


def check_news(loop: Loop) -> str | None:
    """Tell the agent if the check is failing, or needs more time."""
    totals = loop.totals
    if "timed out" in (loop.previous.check or ""):
        return f"The last check timed out. {MORE_TIME}"
    if not totals.failures:
        return None
    count = f", as it has in {totals.failures} iterations in a row" if totals.failures >= 3 else ""
    unless = ", unless another task is meant to" if loop.plan.next else ""
    order = "" if loop.current.audit else f" Fix that first{unless}."
    return f"The last check {totals.check}{count}.{order}"


def warn_of_miss(loop: Loop, action: Action) -> str:
    """Tell the agent at once, and once in an iteration, that its run of the check did not count."""
    current = loop.current
    has_result = current.check == PASSED or is_failure(current.check)
    if has_result or current.warned_of_miss or not find_check(loop, action):
        return ""
    current.warned_of_miss = True
    more = f" {MORE_TIME}" if "timed out" in (current.check or "") else ""
    return f"That does not count: the check {current.check}. Run {how_to_check(loop)}.{more}"


def hold_news(loop: Loop) -> str:
    """Tell the agent what holds its promise. The user may have made that change."""
    if not held_things(loop):
        return ""
    return join_lines(
        f"Your promise is held, because {'; '.join(held_things(loop))}.",
        "Undo what this loop changed in them, and leave anything else, which may be the user's. "
        "If you can't or shouldn't, say why and promise again; the user then decides.",
        "Git may lack the user's latest work, so compare with:" if loop.files.copies else None,
        *loop.files.copies,
    )


def advice(loop: Loop, event: TurnEnd | None) -> str:
    """Tell the agent what it may have forgotten, and what applies after the turn that ended."""
    previous = loop.previous
    lines = []
    if loop.totals.commits and not loop.settings.fresh:
        lines.append(f"Recent commits: {format_list(loop.totals.recent_commits[::-1][:3], 3)}")
    if previous.edited and not loop.settings.fresh:
        lines.append(f"Edited in the last iteration: {format_list(previous.edited, 5)}")
    if previous.refusal:
        lines.append(f"Your promise was not accepted: {previous.refusal}.")
    if "was not run first" in (previous.refusal or ""):
        lines.append("Undo any change that weakens a test. Say why the others were needed.")
    if previous.refusal and "changed" in (previous.check or ""):
        lines.append("If a job keeps writing a file, stop the job, or have git ignore the file.")
    if previous.strayed:
        lines.append(f"You edited in another worktree. Only {one_line(loop.worktree)} counts.")
    if event and (event.background_work or event.scheduled):
        lines.append(WAITING_HINT)
    elif event and claims(previous.message, "waiting"):
        lines.append(NOTHING_TO_WAIT_FOR)
    if loop.session.idle >= 2 and loop.session.watched and needs_progress(loop):
        way_out = "set it aside" if loop.plan.next else "end with <blocked>"
        lack = f"The last {loop.session.idle} iterations made no progress."
        lines.append(f"{lack} Try another way, or {way_out}. {IF_WORK_IS_ELSEWHERE}")
    return join_lines(*lines)


def rules(loop: Loop) -> str:
    """Tell an agent that has no task from a list how the loop ends."""
    settings = loop.settings
    if not settings.goal:
        return "This loop has no promise: it goes on until a limit or the user ends it."
    if settings.completion_spec:  # The list needs mending before there can be an audit.
        return "Mend what is named above, and end your turn."
    work = "every task" if settings.tasks else "the task"
    promise = f"{how_to_promise(settings)} Never say it falsely."
    if not settings.completion_check:
        return f"When {work} is completely done, {promise}"
    return join_lines(
        guard_rule(loop),
        f"When {work} is completely done, run {how_to_check(loop)}, as your last action.",
        f"If it passes, {promise}",
    )


def how_to_check(loop: Loop) -> str:
    """Say how to run the check so that it counts, in words that can follow "run"."""
    command = f"{loop.settings.completion_check}{host_named(loop.session.host).check_suffix}"
    if loop.shell_has_moved:
        command = f"cd {shell_word(str(loop.work_folder))} && {command}"
    in_place = loop.session.cwd == loop.work_folder and loop.folder == "."
    folder = "" if in_place else f" in {one_line(loop.work_folder)}"
    return f"exactly `{command}`{folder} by itself, in the foreground"


def how_to_promise(settings: Settings) -> str:
    """Say how to give the promise, in words that can follow a condition."""
    return f"end with {promise_tags(settings)} on its own line."


def promise_tags(settings: Settings) -> str:
    """Return the tags that complete a loop, or nothing if it has no promise."""
    tags = [f"<promise>{settings.promise}</promise>"] if settings.promise else []
    if settings.completion_regex:
        tags.append(f"<promise>text that matches /{settings.completion_regex}/</promise>")
    return " or ".join(tags)


# ----- The user's prompt


def prompt_text(loop: Loop, *, is_refeed: bool) -> str:
    """Return the prompt. If the host would cut or alter it, write it to a file and name that."""
    prompt, host = loop.settings.prompt, host_named(loop.session.host)
    room, is_escaped = host.refeed_form if is_refeed else host.context_form
    if not loop.session.owner:  # A shell prints it.
        room, is_escaped = COMMAND_LINE_ROOM, False
    fits = len(prompt.encode("utf-8", "replace") if host.limits_bytes else prompt) <= room
    if fits and not (is_escaped and re.search("[<>&]", prompt)):
        return prompt
    path = loop.root / LOCAL_FOLDER / f"{loop.id}.md"  # A sandboxed agent can read it there.
    make_ignored_folder(path.parent)
    write_file(path, prompt)
    if loop.settings.prompt_file and not loop.settings.instructions:
        path = resolve(loop.root, loop.settings.prompt_file)  # which git does not ignore
    hint = f"The exact text of your task is in {path} (if a file tool refuses it, use the shell)."
    return f"{hint}\n\n{prompt}" if fits else hint


def give_work(loop: Loop) -> None:
    """Note what the agent is about to be briefed on: the prompt's latest text, and its task."""
    request = reread_prompt_file(loop)
    loop.settings.task = (request and request.text) or loop.settings.task
    loop.session.steered = False
    give_task(loop)


def reread_prompt_file(loop: Loop) -> Request | None:
    """Return what the prompt file now holds. If something is wrong with it, that is news."""
    name = loop.settings.prompt_file
    path = resolve(loop.root, name or "")
    try:
        is_usable = name and path.is_relative_to(loop.root) and path.exists()
        return read_prompt_file(path) if is_usable else None
    except (RalphError, OSError) as error:
        loop.news = f"{name} was not read again: {error}"
        return None


def follow_prompt_file(store: Store, loop: Loop) -> None:
    """Note an edit to the prompt file, and apply added options if they make the loop stricter.

    The agent can edit that file too, so it can never relax anything.
    """
    request = reread_prompt_file(loop)
    if not request:
        return
    given, latest = (re.sub(r"\[[ xX]\]", "", text) for text in (loop.settings.task, request.text))
    loop.session.steered |= bool(latest) and given.split() != latest.split()  # A tick is no edit.
    known, options, texts = loop.prompt_options, request.options, as_texts(request.options)
    loop.prompt_options = texts
    added = [] if known is None else [name for name in texts if texts[name] != known.get(name)]
    stricter = {name: options[name] for name in added if is_stricter(loop, name, options[name])}
    flags = {name: f"--{name.replace('_', '-')}" for name in added}
    others = [flags[name] for name in added if name not in stricter]
    news = [f"use --resume to change {', '.join(others)}"] if others else []
    try:
        if stricter:
            configure(store, loop, Request(options=stricter), adding=True)
            refresh_plan(loop)
            news.insert(0, f"applied {', '.join(flags[name] for name in stricter)}")
    except (RalphError, OSError) as error:
        news.insert(0, f"not all could be applied: {error}")
    if news:
        loop.news = f"{loop.settings.prompt_file} has new options: {'; '.join(news)}"


def is_stricter(loop: Loop, name: str, value: object) -> bool:
    """Tell whether an option would add a condition to a loop, or lower one of its limits."""
    old = getattr(loop.settings, name, None)
    if name == "max_tokens" and not likely_host(loop).counts_tokens:
        return False
    if name.startswith(("max_", "stall_")) and isinstance(value, int):
        return value > 0 and (not old or value < old)
    is_condition = name in ("completion_check", "completion_spec", "tasks")
    return name == "protect" or (is_condition and not old)


# ===== Starting, resuming and steering ============================================================

CAP_VARIABLE = "RALPH_DEFAULT_MAX_ITERATIONS"
TWIN_SECONDS = 30  # how far apart two copies of this script may answer one prompt
LOOP_ID = r"[0-9a-f]{8}(?!\S)"  # "e7d01f12"


def start_loop(store: Store, request: Request) -> Reply:
    """Start or resume a loop for the caller, or steer one that is live elsewhere."""
    if other_copy_has_started(store):
        return Reply()
    if "resume" in request.options:
        loop = loop_to_resume(store, request)
        if loop.live and not store.is_own(loop):
            return steer_loop(store, loop.id, request)
        dropped = resume_loop(store, loop, request)
    else:
        loop, dropped = create_loop(store, request, id=os.urandom(4).hex()), None
    check_budget(loop, store.caller.host)
    has_no_history = loop.iteration > 1 and not store.is_own(loop)
    news = begin_session(loop, store.caller)
    look(store, loop, by_agent=False)
    with store.lock():
        if other_copy_has_started(store):
            return Reply()
        replaced = make_way(store, loop)
        store.save(loop)
    endings = [headline(look_and_save(store, other)) for other in replaced]
    is_typed = store.caller.is_hook and request.text == loop.settings.prompt
    return announce(loop, join_lines(*endings, news, dropped), typed=is_typed, fresh=has_no_history)


def create_loop(store: Store, request: Request, *, id: str) -> Loop:
    """Return a new loop, which has no session yet."""
    if holds_bare_repository(store.root):
        raise RalphError("This folder holds a bare repository. Start the loop in a worktree.")
    loop = Loop(id=id, root=store.root)
    if store.caller.home.is_relative_to(store.root):
        loop.folder = relative_name(store.caller.home, store.root)
    configure(store, loop, request)
    if "no_promise" not in request.options:
        loop.settings.implied_promise = implied_promise(loop.settings.prompt)
    refresh_plan(loop, by_agent=False)
    if loop.plan.problem and "tasks" not in request.options:  # It is the list beside the spec.
        raise RalphError(loop.plan.problem)
    if "max_iterations" not in request.terms:
        chosen = os.environ.get(CAP_VARIABLE, "").strip()
        tasks = len(loop.plan.open)
        cap = max(DEFAULT_CAP, 2 * tasks) if loop.settings.tasks else store.host.default_cap
        loop.settings.max_iterations = parse_number(CAP_VARIABLE, chosen) if chosen else cap
    return loop


def resume_loop(store: Store, loop: Loop, request: Request) -> str | None:
    """Take a loop to its next iteration, with the user's changes. Return news of dropped tasks."""
    catch_up(loop)
    if loop.files.look_owed:  # Its host died, or gave the last hook no time.
        look(store, loop, by_agent=True)
    configure(store, loop, request)
    if loop.cap_used_up or loop.budget_spent:
        limit = "cap" if loop.cap_used_up else "budget"
        command = resume_command(loop, store.caller.host)
        raise RalphError(f"That loop has used up its {limit}. Raise it: {command}")
    dropped = reconsider_plan(loop, has_text=bool(request.text))
    if loop.status == "completed":  # This is a new job.
        loop.files.guard, loop.files.written_by_check = "new", []
    loop.resume()
    if store.caller.conversation or not loop.root.is_dir():
        loop.root = store.root
    return dropped


def steer_loop(store: Store, id: str, request: Request) -> Reply:
    """Change a live loop from a terminal. Its hooks are at work, so all of this needs the lock."""
    with store.lock():
        loop = store.named_loop(id)
        session, task = loop.session, loop.settings.task
        if not loop.live:
            raise RalphError(f"Loop {id} has just ended, and was not changed. See `status`.")
        if "fresh" in request.options and not loop.settings.fresh:
            raise RalphError(f"Loop {id} is running in a chat. Cancel it before you add --fresh.")
        if not request.text and request.options.keys() == {"resume"}:
            raise RalphError(
                with_choices(store, "It is already running. Say what to change.", [loop])
            )
        catch_up(loop)
        configure(store, loop, request)
        check_budget(loop, session.host)
        has_new_task = request.text or "completion_spec" in request.options
        session.steered |= bool(has_new_task) or loop.settings.task != task
        if not loop.out_of_time:
            session.told_to_finish = {}
        dropped = reconsider_plan(loop, has_text=bool(request.text))
        store.save(loop)
    news = f"Ralph loop {id} was changed. Its agent is told at its next iteration."
    return Reply(notice=join_lines(news, dropped, *labelled(terms(loop))))


def begin_session(loop: Loop, caller: Caller) -> str:
    """Start the clock, and give the loop to the caller. Return news of that."""
    loop.resumed_at = loop.updated_at = time.time()
    loop.session = Session(caller)
    loop.settings.fresh &= not caller.host  # In a chat, it stays there.
    loop.run.stage = "ready" if loop.settings.fresh else None
    loop.run.waits = loop.run.repeats = 0
    loop.files.problem = None
    if caller.is_hook:
        follow_worktree(loop, caller, Prompt())
        observe(loop, caller, Prompt())
    # The commits and the tokens so far are not this iteration's, so they are only marked as read.
    read_reflog(loop)
    count_tokens(loop, caller)
    refresh_plan(loop, by_agent=False)
    give_work(loop)
    log(loop, "loop_started")
    begun = f"resumed at {format_position(loop)}" if loop.iteration > 1 else "started"
    return f"Ralph loop {loop.id} {begun}."


def make_way(store: Store, loop: Loop) -> list[Loop]:
    """Let a loop take the place of the caller's earlier ones. Return those that this ends."""
    others = [other for other in store.all_loops() if other.id != loop.id and not other.released]
    for other in others:
        if loop.run.stage == "ready" and other.live and other.run.stage and other.root == loop.root:
            raise RalphError(
                with_choices(store, "Another --fresh loop is already running.", [other])
            )
    earlier = list(filter(store.is_own, others))
    waiting = store.terminal_loop() if loop.needs_conversation else None
    earlier += [waiting] if waiting and waiting.id != loop.id else []
    ended = []
    for other in earlier:
        if is_twin(other, store.caller):
            store.delete(f"{other.id}.*")
            continue
        catch_up(other)
        if other.live:
            other.end(("interrupted", "a new loop took its place"))
            ended.append(other)
        other.session.tie = "released"
        store.save(other)
    for path, fault in store.faults.items():
        if DAMAGED in fault and path.parent.name == ACTIVE_FOLDER:  # It may be one of those.
            move(path, path.parent.with_name(f"{path.stem}.unread"))
    return ended


# ----- A loop's terms


def configure(store: Store, loop: Loop, request: Request, *, adding: bool = False) -> None:
    """Apply the text and the options that the user gave, or is `adding` in the prompt file."""
    settings, terms = loop.settings, request.terms
    folder = loop.work_folder if adding else store.caller.cwd
    check = settings.completion_check
    take_plan_files(store, loop, terms, folder)
    given = {name: terms[name] for name in terms.keys() - {"tasks", "completion_spec", "protect"}}
    settings.load(settings.as_json(loop.root) | given, loop.root)
    if "protect" in terms:
        protect(store, loop, list(map(str, list_at(terms, "protect"))), folder, adding=adding)
    if settings.completion_check != check:
        loop.current.check = None
        loop.totals.count_check(None, 0)
    if settings.allow_test_changes:
        loop.files.test_changes = None
    if request.file:
        settings.task = request.file.text or settings.task
        loop.prompt_options = as_texts(request.file.options)
    if request.text and (settings.task or "resume" in terms):
        settings.instructions.append(request.text)
    elif request.text:
        settings.task = request.text
    if "no_promise" in terms:
        settings.implied_promise = None
        if settings.goal:
            raise RalphError("--no-promise cannot go with a check, a task list or a promise.")
    if "run_retries" in terms and not settings.fresh:
        raise RalphError(f"--run-retries is for a loop with --fresh. {IF_PROSE}")
    if not settings.prompt:
        raise RalphError("There is no prompt. Say what the agent should do, before any options.")
    check_prompt_size(len(settings.prompt.encode("utf-8", "replace")))


def take_plan_files(store: Store, loop: Loop, terms: Json, folder: Path) -> None:
    """Take a task list and a spec that were named from a folder. Refuse a bad one now."""
    settings, top = loop.settings, store.top_of(folder)
    tasks, spec = (resolve(folder, text_at(terms, name)) for name in ("tasks", "completion_spec"))
    has_spec = bool(settings.completion_spec) or "completion_spec" in terms
    if "tasks" in terms:
        found = TaskList(tasks, may_be_empty=has_spec)
        if not has_spec:
            found.refuse_unboxed_tasks()
        if settings.tasks != relative_name(tasks, top):
            settings.tasks, loop.plan = relative_name(tasks, top), Plan()
    name = relative_name(spec, top) if "completion_spec" in terms else settings.completion_spec
    if has_spec and name == settings.tasks:
        raise RalphError(f"{name} cannot be both the spec and the task list.")
    if "completion_spec" in terms:
        loop.files.spec = take_as_they_are(store, loop, top, spec_files(loop, top, spec))
        beside = spec.with_name(f"{spec.name if spec.is_dir() else spec.stem}.tasks.md")
        settings.completion_spec = name
        settings.tasks = settings.tasks or relative_name(beside, top)


# ----- Which loop is meant


def other_copy_has_started(store: Store) -> bool:
    """Tell whether a copy of this script that is no older has answered the caller's prompt."""
    own = store.own_loop()
    return own is not None and is_twin(own, store.caller) and has_other_owner(own)


def is_twin(loop: Loop, caller: Caller) -> bool:
    """Tell whether another copy of this script has just started a loop for the caller's prompt."""
    session = loop.session
    if not caller.is_hook or session.owner in (None, SCRIPT) or session.turn != caller.turn:
        return False
    untouched = loop.updated_at == loop.resumed_at
    return loop.live and untouched and time.time() - loop.resumed_at < TWIN_SECONDS


def loop_to_resume(store: Store, request: Request) -> Loop:
    """Return the loop that `--resume` means, and take its id out of the request's text."""
    id = "".join(re.findall(f"^{LOOP_ID}", request.text))
    request.text = request.text.removeprefix(id).strip()
    caller = store.caller
    here = [store.named_loop(id)] if id else store.loops_here()
    loop = here[0] if id else only_loop_meant(store, here)
    may_steer = not caller.is_hook and (id or not caller.host)
    if loop and loop.live and (store.is_own(loop) or may_steer):
        return loop
    if loop and not loop.live and (loop.status != "completed" or request.text):
        return loop
    unfinished = [other for other in here if other.status != "completed"][:5]
    choose = "Say which loop you mean. To take over a live one, stop it first."
    cause = choose if unfinished else "There is no unfinished loop to resume here."
    raise RalphError(with_choices(store, cause, [loop, *unfinished] if loop else unfinished))


def only_loop_meant(store: Store, loops: list[Loop]) -> Loop | None:
    """Return the loop that `--resume` with no id means, unless it could mean several."""
    own = next(filter(store.is_own, loops), None)
    live, ended = [loop for loop in loops if loop.live], latest_ended(loops)
    if own or not live:
        return own or next(iter(ended), None)
    since = [loop for loop in ended if loop.updated_at > live[0].resumed_at]
    return live[0] if len(live) == 1 and all(loop.status == "completed" for loop in since) else None


def with_choices(store: Store, cause: str, loops: list[Loop]) -> str:
    """Return a message that goes on to list some loops, each with what the user can do about it."""
    lines, host = [cause], store.caller.host
    for loop in dict.fromkeys(loops):
        steps = next_steps(loop, host, by_id=True) or [resume_command(loop, host, by_id=True)]
        lines += [list_line(store, loop), *(f"  {step}" for step in steps)]
    return join_lines(*lines)


def check_not_own_terms(store: Store, request: Request) -> None:
    """Refuse to let an agent's shell change or replace the loop that it is working for."""
    caller = store.caller
    resumes = "resume" in request.options
    if not caller.host or not (resumes or (caller.conversation and "fresh" not in request.options)):
        return
    for loop in store.loops_here():
        session = loop.session
        may_be_own = store.is_own(loop) if caller.conversation else session.host == caller.host
        # Without the prompt hook, a user who starts another loop has the agent run `setup`.
        if loop.live and may_be_own and session.owner and (session.watched or resumes):
            raise RalphError(
                f"Loop {loop.id} is running, and its own agent cannot change its terms. Only the "
                "user can, in a terminal. If they are wrong, end with <blocked>why</blocked>."
            )


# ===== Cancelling =================================================================================


def cancel_loops(store: Store, target: str, *, after_turn: bool) -> str:
    """End the loops that a caller means, and say so. `target` is an id, "--all" or empty."""
    chosen = []
    if any(map(os.path.isdir, store.places)):  # Otherwise nothing is written.
        store.tidy()
        with store.lock():
            chosen = loops_to_cancel(store, target)
            if len(chosen) > 1 and not target:
                raise RalphError(with_choices(store, "Give a loop's id, or --all.", chosen))
            for loop in chosen:
                cancel_loop(store, loop, after_turn=after_turn)
    if target in ("", "--all"):
        chosen += cancel_old_loops(store)
    if chosen:
        chosen = [loop if loop.live else look_and_save(store, loop) for loop in chosen]
        return join_lines(*(headline(loop) if loop.live else summary(loop) for loop in chosen))
    live = [loop for loop in store.active_loops() if loop.live]
    if target not in ("", "--all") and not store.loop_with_id(target):
        raise RalphError(with_choices(store, f"There is no loop {shorten(target)}.", live))
    if store.faults:
        raise RalphError(join_lines(*store.faults.values()))
    return with_choices(store, "No Ralph loop to cancel here.", live)


def loops_to_cancel(store: Store, target: str) -> list[Loop]:
    """Return the loops that a caller means, of those that are live or that "continue" revives."""
    if target not in ("", "--all"):  # At Ctrl-C, a host may report an interruption first.
        loop = store.loop_with_id(target)
        return [loop] if loop and loop.status in (*LIVE, "interrupted", "error") else []
    here = [loop for loop in store.loops_here() if loop.live or loop.continuable]
    if target:
        return here
    if not store.caller.conversation:
        return [loop for loop in here if loop.live] or latest_ended(here)[:1]
    ids = [loop.id for loop in (store.own_loop(), store.terminal_loop()) if loop]
    return [loop for loop in here if loop.id in ids][:1]


def cancel_loop(store: Store, loop: Loop, *, after_turn: bool = False) -> None:
    """Cancel a loop now, or when its turn ends if one is under way."""
    if after_turn and loop.status == "running" and (loop.session.owner or loop.run.stage == "sent"):
        loop.session.cancel_after_turn = True
    else:
        catch_up(loop)
        verdict = CANCELLED if loop.live else ("cancelled", f"by the user, after {loop.reason}")
        loop.end(verdict)
        if store.is_own(loop):  # so that no later turn, such as a /goal's, is taken for the loop's
            loop.session.turn = loop.session.turn or store.caller.turn
    try:
        store.save(loop)
    except OSError as error:
        raise RalphError(f"Loop {loop.id} was not stopped ({error}). Stop its host.") from None


# ===== What the user is told ======================================================================

SCREEN_LINES = 24
SCREEN_WIDTH = 100
QUIET_SECONDS = 1800  # after which a loop that should be at work may have died with its host
DAY_SECONDS = 24 * 3600

RUNS_SCRIPT = r"(?:(?:ba)?sh |python3? |node )?(?:\./|\S+\.(?:sh|py|js)\b)"  # "sh ci/test.sh"
SCRIPT_DENIED = (
    "This host denies a script by policy once a command has printed its name, so the check may "
    "never run again. Run it from a Makefile, and use --completion-check 'make test'."
)

# ----- Notices


def announce(loop: Loop, news: str, *, typed: bool = False, fresh: bool = False) -> Reply:
    """Show a loop that begins, and how to reach it. Brief its agent, unless a run is going to."""
    settings, tasks = loop.settings, len(loop.plan.open)
    watch = f"Watch:   {terminal_command(f'watch {loop.id}')}"
    stop = f"Stop:    {terminal_command(f'cancel {loop.id}')}"
    lines = [loop.news, news, *labelled(terms(loop)), watch, stop]
    left = settings.max_iterations - loop.iteration + 1
    if settings.max_iterations and tasks > left and not settings.completion_spec:
        room = f"{tasks} open tasks, but the cap allows only {plural(left, 'iteration')}"
        lines.append(f"Note:    There are {room}. Raise it with --max-iterations.")
    lines += [f"Note:    {line}" for line in hold_notice(loop)]
    if settings.fresh and not loop.files.output:  # That would be a script's own log.
        lines.append(f"Run:     {script_command(likely_host(loop))}")
    context = "" if settings.fresh else briefing(loop, fresh=fresh, typed=typed)
    return Reply(notice=join_lines(*lines), context=context)


def terms(loop: Loop) -> dict[str, str | None]:
    """Return a loop's prompt and what ends it, as Ralph understood them, by their labels."""
    settings, plan = loop.settings, loop.plan
    tasks = [tasks_line(plan, 50), describe_skipped(plan.skipped) if plan.skipped else None]
    is_script = re.match(RUNS_SCRIPT, settings.completion_check or "")
    is_at_risk = is_script and likely_host(loop).denies_scripts
    guard = "tests may not be deleted"
    guard += ", or changed before the check has passed" if is_guarding(loop) else ""
    return {
        "Prompt": shorten(settings.task or settings.default_task, 90),
        "Steered": shorten("".join(settings.instructions[-1:]), 170),
        "Spec": settings.completion_spec and f"{settings.completion_spec} (list: {settings.tasks})",
        "Tasks": settings.tasks and join_lines(*tasks),
        "Until": describe_ending(settings),
        "Protect": format_list(settings.protect, 10),
        "Guard": f"{guard} (see --allow-test-changes)" if guards_tests(loop) else None,
        "Files": loop.files.problem,
        "Note": SCRIPT_DENIED if is_at_risk and loop.status != "completed" else None,
    }


def describe_ending(settings: Settings) -> str:
    """Return "<promise>DONE</promise>, after `make test` passes; at most 20 iterations, 2h"."""
    goal = promise_tags(settings) or "a limit, since it has no promise"
    if settings.promise_case_insensitive:
        goal += ", in any case"
    if settings.completion_check:
        goal += f", after `{settings.completion_check}` passes"
    cap = settings.max_iterations
    limits = [f"at most {plural(cap, 'iteration')}" if cap else "unlimited iterations"]
    if settings.max_tokens:
        limits.append(f"{format_count(settings.max_tokens)} tokens")
    if settings.max_duration:
        limits.append(format_duration(settings.max_duration))
    if settings.fresh and settings.run_retries != DEFAULT_RETRIES:
        limits.append(plural(settings.run_retries, "repeat"))
    if settings.stall_limit not in (0, DEFAULT_STALL_LIMIT):
        limits.append(f"{settings.stall_limit} idle in a row")
    return f"{goal}{' in a clean audit' if settings.completion_spec else ''}; {', '.join(limits)}"


def hold_notice(loop: Loop) -> list[str]:
    """Tell the user what a live loop's promise is held for, and how to accept that."""
    held = "; ".join(held_things(loop))
    if not held:
        return []
    accept = resume_command(loop, None, accepting=True)
    return [f"The promise is held, because {held}.", f"To accept that: {accept}"]


def iteration_notice(loop: Loop) -> str:
    """Tell the user that the next iteration begins."""
    line = f"Ralph: {format_position(loop)}"
    if loop.totals.tokens_known:
        line += f", {tokens_spent(loop)}"
    if loop.settings.tasks:
        line += f", {tasks_line(loop.plan, 50)}"
    if loop.current.audit:
        line += "; next: an audit"
    if loop.previous.audit:
        line += f"; the audit added {plural(loop.previous.added, 'task')}"
    if loop.previous.refusal:
        line += f"; promise refused: {loop.previous.refusal}"
    elif loop.totals.check:
        line += f"; the last check {loop.totals.check}"
    news, loop.news = loop.news, None
    return join_lines("; ".join(filter(None, [line, news, loop.files.problem])), *hold_notice(loop))


def ending_notice(loop: Loop) -> str:
    """Tell the user from a hook that a loop has ended. With --fresh, `next` says the rest."""
    return f"The Ralph loop has ended as {loop.status}." if loop.settings.fresh else summary(loop)


def summary(loop: Loop) -> str:
    """Return the head of a loop's report, for a notice."""
    return join_lines(loop.news, report(loop, loop.session.host))


def headline(loop: Loop) -> str:
    """Name a loop, and say how it stands."""
    host = f" ({loop.session.host})" if loop.session.host else ""
    status, reason = standing(loop)
    return f"Ralph loop {loop.id}{host} {status}{f': {reason}' if reason else ''}"


def standing(loop: Loop) -> tuple[str, str | None]:
    """Return a loop's status and the reason, as the user should see them."""
    session = loop.session
    if loop.has_script is False:
        return "waiting", "its script is not running"
    if loop.live and session.dialog:
        return "waiting", f"a dialog has been open for {age(session.dialog_at)}: {session.dialog}"
    if is_quiet(loop):
        quiet = f"nothing has been heard from it for {age(loop.updated_at)}"
        return loop.status, f"{quiet}: {loop.reason}" if loop.reason else quiet
    if loop.live and session.cancel_after_turn:
        return loop.status, "it will be cancelled when this turn ends"
    return loop.status, loop.reason


def is_quiet(loop: Loop) -> bool:
    """Tell whether a loop has been silent for too long. A chat may wait for hours to be woken."""
    should_work = loop.status == "running" or (loop.live and loop.settings.fresh)
    return should_work and time.time() - loop.updated_at >= QUIET_SECONDS


def progress(loop: Loop) -> str:
    """Say how far a loop has got."""
    totals = loop.totals
    parts = [format_position(loop), format_duration(totals.seconds)]
    if loop.plan.tasks:
        parts.insert(1, tasks_done(loop.plan))
    if loop.status == "running" and loop.session.watched:
        parts.insert(1, f"{plural(loop.current.actions, 'action')} so far")
    if totals.commits_known or totals.commits:
        parts.append(plural(totals.commits, "commit"))
    if totals.files:  # A shell's edits show only at the next look, so it never says "0 files".
        parts.append(f"{plural(max(loop.files.edited, len(totals.files)), 'file')} edited")
    if totals.tokens_known:
        parts.append(tokens_spent(loop))
    return ", ".join(parts)


def format_position(loop: Loop) -> str:
    """Return "iteration 3 of 20"."""
    return f"iteration {loop.iteration} of {loop.settings.max_iterations or 'unlimited'}"


# ----- What to type


def next_steps(loop: Loop, host: str | None, *, by_id: bool) -> list[str]:
    """Say what the user can do next. A busy chat takes no commands, so those are a terminal's."""
    resume = resume_command(loop, host, by_id=by_id or loop.live)
    accept = resume_command(loop, None if loop.live else host, by_id=by_id, accepting=True)
    steps = [f"to accept what is held: {accept}"] if held_things(loop) else []
    if loop.live:
        cancel = terminal_command(f"cancel {loop.id}")
        steps = [how_to_get_going(loop), *steps]
        if is_quiet(loop) and loop.session.conversation and not loop.settings.fresh:
            return [*steps, f"if it is dead: {cancel}", f"and then: {resume}"]
        steer = terminal_command(f"setup --resume {loop.id} TEXT")
        return [*steps, f"to steer it: {steer}", f"to stop it:  {cancel}"]
    if loop.status == "completed":
        return []
    is_stuck = loop.totals.fruitless >= min(3, loop.iteration) and not needs_answer(loop)
    if loop.status == "max_iterations" and is_stuck:
        steps.append(f"it was getting nowhere, so see why: {command_for(host, 'status')} {loop.id}")
        resume = resume.partition("--max-iterations")[0] + "--max-iterations N"
    if not loop.ended_on_hold:
        steps.append(f"to go on all the same: {resume}" if steps else resume)
    script = f"and then: {script_command(likely_host(loop))}"
    return [*steps, script] if loop.settings.fresh else steps


def how_to_get_going(loop: Loop) -> str:
    """Say what a live loop may be waiting for from the user."""
    session = loop.session
    if loop.has_script:
        return f"its script is running; to follow it: {terminal_command(f'watch {loop.id}')}"
    if loop.settings.fresh:
        when = "if its script is not running" if loop.has_script is None else "to go on"
        return f"{when}: {script_command(likely_host(loop))}"
    if session.dialog:
        return "answer the dialog in its chat, unless you have already"
    if not session.conversation:
        where = ", on a host where Ralph can count tokens" if loop.settings.max_tokens else ""
        return f"send your agent any message in this project{where}"
    if not session.owner:
        return "no hook has seen it yet, so check that Ralph's hooks are loaded"
    used_up = loop.cap_used_up or loop.budget_spent
    words = resume_command(loop, session.host) if used_up else "continue"
    return f'if the agent has stopped, type "{words}" in its chat'


def resume_command(
    loop: Loop, host: str | None, *, by_id: bool = False, accepting: bool = False
) -> str:
    """Return what to type to resume a loop, perhaps `accepting` what its promise is held for."""
    words = [command_for(None if loop.settings.fresh else host, "loop"), "--resume"]
    if by_id or loop.settings.fresh or not host:  # In a terminal, a live loop would come first.
        words.append(loop.id)
    if loop.status == "completed":
        words.append("WHAT IS LEFT")
    elif needs_answer(loop) and not loop.previous.insisted:
        words.append("YOUR ANSWER")
    if accepting:
        words.append(words_to_accept(loop))
    if loop.cap_used_up:
        words.append(f"--max-iterations {loop.iteration * 2}")
    if loop.budget_spent:
        words.append(f"--max-tokens {format_count(loop.totals.tokens.spent * 2)}")
    return " ".join(filter(None, words))


def needs_answer(loop: Loop) -> bool:
    """Tell whether a loop has ended with a question for the user."""
    return not loop.live and (loop.status == "blocked" or bool(stated_need(loop, loop.previous)))


def words_to_accept(loop: Loop) -> str:
    """Return the words with which --resume accepts all that a promise is held for."""
    settings = loop.settings
    paths = [("--protect", path) for path in settings.protect]
    paths += [("--completion-spec", settings.completion_spec)] if settings.completion_spec else []
    words = ["Leave the removed tasks out"] if loop.plan.deleted else []
    for flag, path in paths if loop.files.tampering else []:
        if loop.folder != ".":  # It will be typed there.
            path = os.path.relpath(loop.worktree / path, loop.work_folder)
        words += [flag, shell_word(path)]
    return " ".join([*words, "--allow-test-changes"] if loop.files.test_changes else words)


def command_for(host: str | None, command: str) -> str:
    """Return what a user types for a command, in a host or else in a terminal."""
    if host in HOSTS:
        return HOSTS[host].command_prefix + HOSTS[host].commands[command]
    return terminal_command("setup" if command == "loop" else command)


def terminal_command(arguments: str) -> str:
    """Return a command line that runs this script from the current folder, wherever it is kept."""
    python = "python" if os.name == "nt" else Path(sys.executable).stem
    script = SCRIPT.name if SCRIPT.parent == resolve() else str(SCRIPT)
    return f"{python} {shell_word(script)} {arguments}"


def shell_word(text: str) -> str:
    """Return the text in the quotes that it needs for a shell to take it as it is."""
    if re.search(r'["$`!]|\\(?![\w.])', text):
        return "'" + text.replace("'", "'\\''") + "'"
    return text if re.fullmatch(r"[\w./,=:-]+", text) else f'"{text}"'


# ===== Status =====================================================================================
# It answers four questions, in this order: how did the loop end, what does it need from the user,
# can they believe it, and what should they look at?

SHOWN_TAG = r"(?s)<(promise|blocked|set-aside)>.*?</\1>"  # whose text has a line of its own
SHOWN_SETTINGS = (  # in `status --json`, under their own names
    "prompt prompt_file max_iterations max_duration max_tokens stall_limit completion_check "
    "completion_regex promise_case_insensitive protect fresh"
)


def refresh(store: Store, loop: Loop) -> Loop:
    """Bring a loop up to this moment for a reader, and return it. Save nothing."""
    transcript = loop.session.transcript if loop.status == "running" else None
    if error := transcript and host_named(loop.session.host).last_error(str(transcript)):
        loop.wait(error.reason)
    if loop.live:
        catch_up(loop)
        loop.has_script = has_script(store, loop) if loop.settings.fresh else None
    return loop


def status_text(store: Store, id: str | None) -> str:
    """Describe one loop in full, or else as much of the recent loops as fits on a screen."""
    host = store.caller.host
    if id:
        loop = refresh(store, store.named_loop(id))
        return report(loop, host, *all_details(loop, store.journal(loop)), by_id=True)
    loops = [refresh(store, loop) for loop in store.all_loops()]
    here = list(filter(store.is_here, loops))
    shown = list(dict.fromkeys([loop for loop in here if loop.live] + deciding_loops(here)))
    footer = lines_for_other_worktrees(store, [loop for loop in loops if loop not in here])
    active = f"last active {age(shown[0].updated_at)} ago; " if shown else ""
    footer.append(f"({active}ralph.py {__version__})")
    if not shown:
        return join_lines("No Ralph loop to show here.", *footer)
    several = len(shown) > 1
    whole = [report(loop, host, *recent_details(loop, KEPT_LINES), by_id=several) for loop in shown]
    text = join_lines("\n\n".join(whole), *footer)
    others = [clip(f"{headline(loop)} ({shorten(loop.settings.prompt)})") for loop in shown[1:]]
    for rows in range(KEPT_LINES, -1, -1):
        if len(text.splitlines()) > SCREEN_LINES:
            first = report(shown[0], host, *recent_details(shown[0], rows), by_id=several)
            text = join_lines(first, *others, *footer)
    return text


def lines_for_other_worktrees(store: Store, loops: list[Loop]) -> list[str]:
    """List those of these loops that are live, and each worktree's last to end, within a day."""
    last_ended = {loop.root: loop for loop in reversed(latest_ended(loops))}
    recent = [loop for loop in last_ended.values() if time.time() - loop.updated_at < DAY_SECONDS]
    return [list_line(store, loop) for loop in loops if loop.live or loop in recent]


def report(loop: Loop, host: str | None, *details: str, by_id: bool = False) -> str:
    """Say how a loop stands, what it needs, whether to believe it, and what to do next."""
    plan, totals, diff = loop.plan, loop.totals, diff_command(loop.totals)
    needs = [f"{title}\n  {need}" for title, need in plan.aside.items()]
    attempts = {title: plural(count, "attempt") for title, count in plan.postponed.items()}
    postponed = [f"{shorten(title, 50)} (postponed; {attempts[title]})" for title in attempts]
    said = squeeze(re.sub(SHOWN_TAG, "", totals.said or loop.previous.message))
    said = said if len(said) < 170 else f"{said[:140]}... (the rest: status {loop.id})"
    facts = {
        "Needs": join_lines(*needs),
        "Later": join_lines(*postponed),
        "Check": describe_check(loop),
        "Audits": describe_audits(plan) if plan.audits else None,
    }
    work = {
        "Said": None if loop.live else said,
        "Diff": diff,
        "Edited": None if diff else format_list(totals.files, 5, total=loop.files.edited),
        "Since": loop.later_refusal and f"a new loop was refused: {loop.later_refusal}",
    }
    steps = next_steps(loop, host or loop.session.host, by_id=by_id)
    return join_lines(
        *wrap(headline(loop), ""),
        *wrap(progress(loop), f"{progress_bar(loop)} "),
        *labelled(facts),
        *(line for finding in review(loop) for line in wrap(finding, "Review:  ")),
        *labelled(work),
        *details,
        "Next:    " + "\n         ".join(steps) if steps else None,  # Commands are never wrapped.
    )


def recent_details(loop: Loop, rows: int) -> list[str]:
    """Return a loop's terms in short, and this many of its latest iterations."""
    shown = terms(loop) | {"Spec": None, "Protect": None, "Guard": None}
    if not (loop.live or loop.plan.skipped or loop.plan.problem):
        shown["Tasks"] = None
    history = loop.totals.history
    head = f"Recent iterations (for all: status {loop.id}):" if history else ""
    return [*labelled(shown), head, *map(clip, history[-rows:] if rows else [])]


def all_details(loop: Loop, journal: list[Json]) -> list[str]:
    """Return all of a loop's terms and iterations."""
    totals, tokens = loop.totals, loop.totals.tokens
    spent = f"{format_count(tokens.input)} in, {format_count(tokens.output)} out"
    spent += f", and {format_count(tokens.cache_read)} read from cache"
    details = terms(loop) | {
        "Active": f"{age(loop.updated_at)} ago",
        "Tokens": spent if totals.tokens_known else None,
        "Commits": format_list(totals.recent_commits[::-1], KEPT_LINES, total=totals.commits),
        "Folder": one_line(loop.work_folder),
        "Branch": totals.branch,
        "Chat": loop.session.conversation,
    }
    for kind, names in () if loop.files.problem else loop.files.changes.items():
        details[kind.title()] = format_list(names, 50, total=loop.files.counts.get(kind, 0))
    # The first release kept no journal, only a line for each recent iteration.
    recorded = {str(record.get("iteration")) for record in journal}
    unrecorded = [line for line in totals.history if line[:5].strip() not in recorded]
    return [*labelled(details), *unrecorded, *(f"\n{describe_iteration(r)}" for r in journal)]


def describe_check(loop: Loop) -> str:
    """Say what became of the check when it was last run, and of the protected files."""
    totals, command = loop.totals, f"`{loop.settings.completion_check}`"
    when = f" in iteration {totals.checked_in}" if totals.checked_in else ""
    if not loop.settings.completion_check:
        text = "none was given"
    elif loop.live and loop.current.check:
        text = f"in this iteration, {command} {loop.current.check}"
    elif totals.check:
        count = f", which makes {totals.failures} in a row" if totals.failures > 1 else ""
        text = f"{command} {totals.check}{when}{count}"
    else:
        text = f"{command} has not been run"
    is_intact = loop.settings.protect and not loop.files.tampering and not loop.live
    return f"{text}; the protected files are unchanged" if is_intact else text


def list_line(store: Store, loop: Loop) -> str:
    """Describe a loop on one line of a list."""
    status, reason = standing(loop)
    place = "" if store.is_here(loop) else f"In {one_line(loop.root)}: "
    line = f"{loop.id}  {status}  {format_position(loop)}  {shorten(loop.settings.prompt, 40)}"
    return place + (f"{line}  ({shorten(reason)})" if reason and status != "completed" else line)


def progress_bar(loop: Loop) -> str:
    """Return "[#####---------------]"."""
    done, total = loop.iteration, loop.settings.max_iterations
    if tasks := loop.plan.tasks:
        done, total = sum(tasks.values()), len(tasks)
    filled = min(20, 20 * done // total) if total else 0
    return f"[{'#' * (20 if loop.status == 'completed' else filled):-<20}]"


def labelled(texts: dict[str, str | None]) -> list[str]:
    """Return each text that is not empty, wrapped, with its label before the first line."""
    return [line for label in texts for line in wrap(texts[label] or "", f"{label + ':':9}")]


def wrap(text: str, head: str) -> list[str]:
    """Return the lines of a text, broken at spaces to fit a screen after a head or its width."""
    lines = []
    for line in text.split("\n"):
        indent = "  " if line.startswith(" ") else ""
        room = SCREEN_WIDTH - len(head) - len(indent)
        lines += [indent + part for part in re.findall(rf"\S.{{0,{room - 1}}}(?= |$)|\S+", line)]
    return [f"{' ' * len(head) if number else head}{line}" for number, line in enumerate(lines)]


def status_json(loop: Loop) -> Json:
    """Describe a loop to a program."""
    settings, plan, totals = loop.settings, loop.plan, loop.totals
    status, reason = standing(loop)
    tasks = {"done": sum(plan.tasks.values()), "total": len(plan.tasks)}
    return {
        "id": loop.id,
        "host": loop.session.host,
        "status": status,
        "reason": reason,
        "iteration": loop.iteration,
        **{name: getattr(settings, name) for name in SHOWN_SETTINGS.split()},
        "completion_promise": settings.promise,
        "seconds": totals.seconds,
        "tokens": tokens_json(loop, totals.tokens),
        "tasks": tasks if settings.tasks else None,
        "set_aside": [{"task": task, "reason": why} for task, why in plan.aside.items()],
        "postponed": [{"task": task, "attempts": n} for task, n in plan.postponed.items()],
        "spec": settings.completion_spec,
        "audits": plan.audits,
        "commits": totals.commits,
        "recent_commits": totals.recent_commits,
        "files": totals.files,
        "changes": None if loop.files.problem else loop.files.changes or None,
        "review": review(loop),
        "started_at": format_time(loop.started_at),
        "updated_at": format_time(loop.updated_at),
    }


# ----- The exit code


def deciding_loops(here: list[Loop]) -> list[Loop]:
    """Return the loop that ended last in a worktree, and the one started or resumed last."""
    return latest_ended(here)[:1] + sorted(here, key=lambda loop: loop.resumed_at)[-1:]


def is_success(store: Store) -> bool:
    """Tell whether both of those have completed, and no later loop has been refused."""
    deciding = deciding_loops(store.loops_here())
    return {(loop.status, loop.later_refusal) for loop in deciding} == {("completed", None)}


def record_refusal(store: Store, cause: str) -> None:
    """Make sure that an earlier loop's success does not pass for that of a refused one."""
    if is_success(store):
        with store.lock():
            for latest in deciding_loops(store.loops_here())[-1:]:
                if latest.status == "completed":
                    latest.later_refusal = shorten(cause, 200)
                    store.save(latest)


# ===== The journal and the log ====================================================================

LOG_VARIABLE = "RALPH_LOG_FILE"
KEPT_LINES = 8  # of recent iterations, and of recent commits
KEPT_MESSAGE_LENGTH = 2_000  # of an iteration's closing message


def record_iteration(loop: Loop, *, again: bool = False) -> None:
    """Add the last closed iteration to the recent ones and the journal, or replace it there."""
    closed = loop.previous
    deeds = describe_deeds(loop, closed)
    line = clip(f"{closed.number:5} {format_duration(closed.seconds):>5}  {deeds}")
    earlier = loop.totals.history[:-1] if again else loop.totals.history
    loop.totals.history = [*earlier, line][-KEPT_LINES:]
    record: Json = {
        "iteration": closed.number,
        "started_at": format_time(closed.started_at),
        "seconds": round(closed.seconds, 1),
        "actions": closed.actions,
        "commits": closed.commits,
        "files": closed.edited[:KEPT_FILES],
        "check": closed.check,
        "refusal": closed.refusal,
        "tokens": tokens_json(loop, closed.tokens),
        "message": closed.message,
        "conversation": loop.session.conversation,
        "transcript": loop.session.transcript and str(loop.session.transcript),
    }
    audit = {"added": closed.added} if closed.audit else None
    ticked = closed.ticks[:KEPT_FILES]
    optional = {"task": closed.task, "ticked": ticked, "audit": audit, "again": again}
    loop.unjournaled.append(record | {key: value for key, value in optional.items() if value})


def describe_deeds(loop: Loop, iteration: Iteration) -> str:
    """Return what happened in an iteration, on one line."""
    check = iteration.check or ("not run" if loop.settings.completion_check else None)
    result = f"check {check if is_failure(check) else check.partition(' (')[0]}" if check else ""
    if iteration.refusal:
        result = f"promise refused: {iteration.refusal}"
    ticks = iteration.ticks
    if iteration.audit:
        deeds = f"added {plural(iteration.added, 'task')}{f', did {len(ticks)}' if ticks else ''}"
        return f"{'audit':10} {deeds:37} {result}".rstrip()
    if iteration.task:
        done = f"{len(ticks)} done" if len(ticks) > 1 else "done"
        outcome = done if ticks else iteration.outcome or "not done"
        deeds = shorten(", ".join(ticks) or iteration.task, 36)
        return f"{outcome:10} {deeds:37} {result}".rstrip()
    parts = [plural(iteration.actions, "action")] if loop.session.watched else []
    if iteration.commits:
        parts.append(plural(iteration.commits, "commit"))
    if iteration.edited:
        parts.append(f"edited {format_list(iteration.edited, 2)}")
    parts = [shorten(", ".join(parts), 45), result]  # which leaves room for the result
    if iteration.message and not iteration.refusal:
        parts.append(f'"{shorten(iteration.message, 50)}"')
    return ", ".join(filter(None, parts))


def describe_iteration(record: Json) -> str:
    """Describe one line of a journal. The agent's text is set off, so it cannot pass for ours."""
    seconds, actions, commits = (count_at(record, key) for key in ("seconds", "actions", "commits"))
    spent = count_at(record, "tokens", "input") + count_at(record, "tokens", "output")
    work = f"{format_duration(seconds)}, {plural(actions, 'action')}, {plural(commits, 'commit')}"
    work += f", {format_count(spent)} tokens" if spent else ""
    lines = [f"Iteration {record.get('iteration')}, {record.get('started_at')}: {work}"]
    if "audit" in record:
        lines.append(f"  Audit: added {plural(count_at(record, 'audit', 'added'), 'task')}")
    for key in ("task", "ticked", "files", "check", "refusal", "conversation", "transcript"):
        if text := text_at(record, key) or ", ".join(map(str, list_at(record, key))):
            lines.append(f"  {key.title()}: {one_line(text)}")
    lines += [f"  | {line}".rstrip() for line in text_at(record, "message").splitlines()]
    return join_lines(*lines)


def log(loop: Loop, event: str) -> None:
    """Note an event for the user's log, which gets it once the loop is saved."""
    record: Json = {"event": event, "iteration": loop.iteration, "id": loop.id}
    if event == "loop_started":
        record.update(host=loop.session.host or "", max_iterations=loop.settings.max_iterations)
    if event == "loop_ended":
        record.update(status=loop.status, summary=summary(loop))
    if event != "loop_started":
        record["tokens"] = tokens_json(loop, loop.totals.tokens)
    loop.unlogged.append(record | {"time": format_time(time.time())})


def log_file(loop: Loop) -> Path | None:
    """Return the user's log, if there is one."""
    name = os.environ.get(LOG_VARIABLE)
    return resolve(loop.root, name) if name else None


# ===== Older tools and releases ===================================================================

# ----- The state files of the tools that Ralph replaces

OLD_KEYS = {"current_iteration": "iteration", "original_prompt": "prompt"}


def find_old_loop(store: Store, event: Event) -> Loop | None:
    """Return the older tool's loop that this conversation should take over."""
    host = store.host
    is_turn_end = isinstance(event, TurnEnd)  # Only then is a broken file worth a notice.
    path = find_old_file(store, host, event, strict=is_turn_end)
    try:
        loop = convert_old_state(store, path) if path else None
    except FileNotFoundError:
        return None
    except RalphError as error:
        if is_turn_end:
            raise RalphError(f"Cannot take over {path}: {error}") from None
        return None
    return loop if loop and host.continues_old_loop(event, loop.settings.task) else None


def find_old_file(
    store: Store, host: Host, event: Event | None, *, strict: bool = False
) -> Path | None:
    """Return an older tool's file that has a loop of the caller's. If strict, name a broken one."""
    if not host.old_state_file:
        return None
    for folder in dict.fromkeys((store.caller.home, store.root)):
        path = folder / host.old_state_file
        try:
            saved_at = path.stat().st_mtime
            wanted = is_callers_old_loop(store.caller, parse_old_state(read_text(path)), saved_at)
        except OSError:  # There is none, or another hook has just taken it over.
            continue
        except RalphError:
            wanted = strict and time.time() - saved_at < CLAIM_SECONDS
        if wanted and not may_have_come_with_clone(store, path, event):
            return path
    return None


def is_callers_old_loop(caller: Caller, fields: dict[str, str], saved_at: float) -> bool:
    """Tell whether an older tool's loop is active, and is not another conversation's or stale."""
    if (fields.get("active") or "true").lower() != "true":
        return False
    if fields.get("session_id"):
        return caller.conversation in (fields["session_id"], None)
    started = fields.get("started_at", "")
    if not re.fullmatch(r"\d{4}-[\d-]+T[\d:.]+(Z|\+00:?00)", started):
        started = format_time(saved_at)
    return started > format_time(time.time() - CLAIM_SECONDS)


def may_have_come_with_clone(store: Store, path: Path, event: Event | None) -> bool:
    """Tell whether git tracks an older tool's file, and nothing shows that it is the caller's."""
    caller = store.caller
    if isinstance(event, Action) and not event.failure:
        edited = [resolve(caller.cwd, name) for name in event.edited]
        redirected = re.search(rf">\s*\S*{re.escape(path.name)}", event.command or "")
        if resolve(path) in edited or redirected:
            return False
    # Once the conversation has had a loop, a checkout may have brought that loop's file back.
    if caller.conversation and not store.own_loop():
        names_caller = rf"session_id\W+{re.escape(caller.conversation)}\W"
        if re.search(names_caller, peek(path)):
            return False
    return is_tracked(path)


def convert_old_state(store: Store, path: Path) -> Loop:
    """Return the loop in an older tool's file. It has the same id each time the file is read."""
    number = int(digest(f"{path} {path.stat().st_mtime_ns}"), 16)
    fields = parse_old_state(read_text(path))
    request = Request(text=fields.get("prompt", "").strip())
    for flag, kind in OPTIONS.items():
        value = fields.get(field_of(flag))
        if value and kind not in ("", "FILE", "PATH"):
            request.add(flag, value)
    if fields.get("promise_case_insensitive", "").lower() == "true":
        request.add("--promise-case-insensitive")
    has_goal = any(name.startswith("completion") for name in request.options)
    if fields.get("completion_promise") == "" and not has_goal:
        request.add("--no-promise")  # That tool would have gone on until its cap.
    loop = create_loop(store, request, id=f"{number % (2**32 - 5):08x}")
    loop.iteration = max(1, parse_number("iteration", fields.get("iteration") or "1"))
    caller = store.caller
    begin_session(loop, Caller(home=caller.home, cwd=caller.cwd, host=caller.host))
    return loop


def parse_old_state(text: str) -> dict[str, str]:
    """Return the fields of a JSON object, or of Markdown with front matter, as text."""
    state = parse_object(text)
    if state is not None:
        texts = {key: "" if value is None else str(value) for key, value in state.items()}
        return {OLD_KEYS.get(key, key): text for key, text in texts.items()}
    parts = re.split(r"(?m)^---[ \t]*$", text.lstrip(), maxsplit=2)
    if len(parts) != 3 or parts[0]:
        raise RalphError("It is neither a JSON object nor front matter between two --- lines.")
    fields = {}
    for line in parts[1].split("\n"):
        key, _, value = line.partition(":")
        fields[key.strip()] = parse_front_matter_value(value.strip())
    return fields | {"prompt": parts[2]}


def parse_front_matter_value(text: str) -> str:
    """Return a value as the older tools, or an agent that imitates them, meant it."""
    quoted = re.fullmatch(r"""(["'])(.*)\1(?: +#.*)?""", text)
    if not quoted:
        return "" if text in ("null", "~") else text.partition(" #")[0].strip()
    if '\\"' in text:
        return re.sub(r'\\(["\\])', r"\1", quoted[2])
    return quoted[2].replace("''", "'")


def put_away(store: Store, path: Path, loop: Loop) -> None:
    """Move an older tool's file into the store, so that nothing starts its loop again."""
    write_file(store.folder / f"{loop.id}.old", read_bytes(path))
    discard(path)


def cancel_old_loops(store: Store) -> list[Loop]:
    """Cancel the older tools' loops that a hook would take over, and return them."""
    cancelled = []
    for host in HOSTS.values():
        path = find_old_file(store, host, None) if store.caller.host in (None, host.name) else None
        if path:
            loop = convert_old_state(store, path)
            with store.lock():
                cancel_loop(store, loop)
                put_away(store, path, loop)
            cancelled.append(loop)
    return cancelled


# ----- State that earlier releases wrote

OLD_INDEX = "(slot|chat|given-up|terminal|fresh|ended)-"  # A slot, of format 1, holds its loop.


def migrate_format_1(old: Json) -> Json:
    """Return a state file of format 1 in format 2. It was flat, so each part takes its own keys."""
    flat = {key: old[key] for key in old if old[key] != ""}  # That stood for a text not set.
    settings = flat | {"completion_check": old["completion_check"] or None}
    session = flat | {"just_ended": old["continuable"], "heard_length": old["heard"]}
    current = flat | {"started_at": old["iteration_at"], "commits": old["new_commits"]}
    current |= {"task": None, "seconds": 0, "check_ended_at": old["acted_at"]}  # A pass came last.
    parts: Json = {"settings": settings, "session": session, "current": current, "totals": flat}
    return flat | parts | {"files": {}}


def migrate_format_2(old: Json) -> Json:
    """Return a state file of format 2 in format 3. A run's fields lay among the loop's."""
    now = count_at(old, "updated_at")
    waits = max(0, now - (count_at(old, "failing_since") or now)) // RETRY_SECONDS
    failure = old.get("failure") if old.get("run") in ("failed", "crashed") else None
    return old | {"run": old | {"stage": old.get("run"), "waits": waits, "failure": failure}}


def migrate_format_3(old: Json, folder: Path) -> Json:
    """Return a state file of format 3 in format 4. An index named the runs that were given up."""
    settings, files = object_at(old, "settings"), object_at(old, "files")
    if settings.get("run_retries") is None:  # It had two defaults.
        settings["run_retries"] = DEFAULT_RETRIES
    spec = text_at(settings, "completion_spec")
    files["spec"] = {spec: text_at(files, "spec")} if spec else {}
    listing = parse_object(next(map(peek, folder.glob(f"{text_at(old, 'id')}.listing-*")), ""))
    failed_first = len(list_at(listing, "guarded")) == len(object_at(listing, "originals"))
    files["guard"] = "failing" if files.get("guarding") and failed_first else "open"
    indexes = [p for p in folder.glob("given-up-*") if text_at(old, "id") in peek(p)]
    object_at(old, "run")["given_up"] = [path.name.removeprefix("given-up-") for path in indexes]
    return old


def old_indexes(store: Store) -> list[Path]:
    """Return the files through which hooks found their loops, before there was ACTIVE_FOLDER."""
    paths = [path for place in store.places for path in place.glob("[!.]*")]
    return [path for path in paths if re.match(OLD_INDEX, path.name) and not is_from_clone(path)]


def migrate_release_1(loop: Loop, saved: object) -> None:
    """Fill in what a loop that was saved by release 1.6 or earlier held in another form."""
    settings = loop.settings
    settings.allow_test_changes = True  # It keeps the terms that it has.
    settings.run_retries = settings.run_retries or DEFAULT_RETRIES
    loop.previous.insisted = (loop.reason or "").startswith("open tasks were deleted, which")
    check = loop.previous.check or text_at(saved, "totals", "check_failure") or None
    loop.totals.count_check(check, loop.previous.number if loop.previous.check else 0)
    done = list(filter(loop.plan.tasks.get, loop.plan.tasks))[::-1]  # It only counted the ticks.
    loop.current.ticks = done[: count_at(saved, "current", "ticked")]
    if loop.files.counts and not any(loop.files.counts.values()) and saw_everything(loop):
        loop.plan.unearned = done[len(loop.current.ticks) : count_at(saved, "plan", "ticked")]
    if value_at(saved, "release"):  # Only 1.6 wrote that, so the rest is for those before it.
        return
    if not loop.live and not value_at(saved, "session", "just_ended"):
        loop.session.tie = "released"
    elif value_at(saved, "session", "other_prompt"):
        loop.session.tie = "diverted"
    if settings.task == settings.default_task:  # They stored defaults as if the user gave them.
        settings.task = ""
    promise, settings.completion_promise = settings.completion_promise, None
    if settings.promise != promise:
        settings.completion_promise = promise


def script_version(path: Path) -> str | None:
    """Return the version of a copy of this script, or None if the file is no such copy."""
    text = decode(read_bytes(path))
    if BRIEFING_MARK not in text:
        return None
    line = re.search(r'(?m)^__version__ = "(.+)"', text)
    return line[1] if line else "1.0.0"  # The first release did not state its version.


def is_older(version: str) -> bool:
    """Tell whether a version comes before this one: 1.9.0 is older than 1.10.0."""
    other, own = (list(map(int, re.findall("[0-9]+", text))) for text in (version, __version__))
    return other < own


# ===== The store ==================================================================================

STATE_FORMAT = 4
GIT_STATE_FOLDER = "ralph-loop"  # in git's common folder
LOCAL_FOLDER = ".ralph-loop"  # in the working tree
ACTIVE_FOLDER = "active"  # in either of those
KEPT_LOOPS = 20  # that have ended, in each worktree
DAMAGED = "is damaged. Repair or delete it, or start a new loop."


class Store:
    """A project's loops, as one caller sees them. Reading needs no lock, but every change does.

    State goes in git's common folder, which `git clean` cannot remove and a clone does not bring.
    Outside git, or where a sandbox protects that folder, it goes in LOCAL_FOLDER. All these
    places are read, and a loop moves to the best one when it is saved.

    A loop is in ID.json. While it is `active`, that file is in ACTIVE_FOLDER, which exists only
    as long as it holds one. So a hook at a tool call reads no other loop, and its shell command
    can tell when there is no need to start Python. A loop may have these attachments:

        ID.journal         a line for each iteration
        ID.listing-DIGEST  the files of a worktree at the last look
        ID.protected       the version that each protected file must have
        ID.pulse           touched while its script runs
        ID.copy-*          copies of the task list, and of guarded and protected files
    """

    def __init__(self, caller: Caller, root: Path, *, at_tool_call: bool = False) -> None:
        self.caller = caller
        self.at_tool_call = at_tool_call
        self.host = host_named(caller.host)
        self.root = root
        self.common = common_git_folder(root)
        self.worktrees = all_worktrees(self.common) if self.common else []
        self.places = sorted({top / LOCAL_FOLDER for top in (root, *self.worktrees)})
        if self.common:
            self.places.insert(0, self.common / GIT_STATE_FOLDER)
        else:  # Release 1.5 took an empty `.git` for a repository, and may have left loops in it.
            strays = [above / ".git" / GIT_STATE_FOLDER for above in (root, *root.parents)]
            self.places += filter(os.path.isdir, strays)
        self.folder = root / LOCAL_FOLDER  # where to write; `lock` may find a better place
        self.active: list[Loop] | None = None  # as last read, for a hook asks several times
        self.faults: dict[Path, str] = {}  # what is wrong with the files that could not be read

    def top_of(self, folder: Path) -> Path:
        """Return the top of the project, in the worktree that holds a folder."""
        return worktree_of(folder) if worktree_of(folder) in self.worktrees else self.root

    def base(self, place: Path) -> Path:
        """Return the folder that the paths saved in a place are relative to."""
        git = next((folder for folder in place.parents if folder.name == ".git"), place)
        return git.parent

    def lock(self) -> Lock:
        """Choose where to write. Return the lock to hold while a loop is read and changed."""
        self.active = None
        try:
            self.folder = self.places[0]
            make_ignored_folder(self.folder)
        except OSError:
            self.folder = self.root / LOCAL_FOLDER
            make_ignored_folder(self.folder)
        # A sandboxed shell holds only the lock of the place that it writes.
        local_lock = self.root / LOCAL_FOLDER / "lock"
        if local_lock.parent != self.folder and os.access(local_lock, os.W_OK):
            return Lock([self.folder, local_lock.parent])
        return Lock([self.folder])

    # ----- Reading

    def files_of(self, name: str) -> list[Path]:
        """Return where a loop's file may be. A kill or a sandbox can leave it in several places."""
        folders = (ACTIVE_FOLDER, "")
        return [place / folder / f"{name}.json" for folder in folders for place in self.places]

    def read(self, path: Path) -> Loop | None:
        """Return the loop in a file, unless that is missing, damaged or came with a clone."""
        place = path.parent.parent if path.parent.name == ACTIVE_FOLDER else path.parent
        try:
            loop = read_loop(path, self.base(place))
        except (RalphError, OSError) as error:
            if not is_from_clone(path):
                self.faults[path] = str(error)
            return None
        return loop if loop and (self.is_own(loop) or not is_from_clone(path)) else None

    def read_loops(self, names: list[str]) -> list[Loop]:
        """Return the loops whose files have these names, the live and the newest first."""
        paths = [path for name in dict.fromkeys(names) for path in self.files_of(name)]
        copies = list(filter(None, map(self.read, paths)))
        # Of two copies of a loop, the ended one wins, unless the other has been resumed since.
        copies.sort(key=lambda loop: (loop.resumed_at, not loop.live, loop.updated_at))
        loops = {loop.id: loop for loop in copies}.values()
        return sorted(loops, key=lambda loop: (not loop.live, -loop.resumed_at))

    def names_in(self, folder: str) -> list[str]:
        """Return the names of the loops' files in a subfolder. macOS may add a ._ID.json."""
        return [path.stem for place in self.places for path in (place / folder).glob("[!.]*.json")]

    def all_loops(self) -> list[Loop]:
        """Return the loops of all worktrees."""
        return self.read_loops(self.names_in(ACTIVE_FOLDER) + self.names_in(""))

    def active_loops(self) -> list[Loop]:
        """Return those in ACTIVE_FOLDER, or all of them until the old layout has been tidied."""
        if self.active is None:
            names = self.names_in(ACTIVE_FOLDER) + (self.names_in("") if old_indexes(self) else [])
            self.active = self.read_loops(names)
        return self.active

    def loop_with_id(self, id: str) -> Loop | None:
        """Return the loop that has an id, if it can be read."""
        loops = self.read_loops([id] if id.isalnum() else []) or self.active_loops()
        return next((loop for loop in loops if loop.id == id), None)

    def named_loop(self, id: str) -> Loop:
        """Return the loop whose id a user has given. Refuse if there is none."""
        if loop := self.loop_with_id(id):
            return loop
        missing = f"There is no loop {shorten(id) or 'here'}. `status` shows the ids."
        raise RalphError(join_lines(*self.faults.values()) or missing)

    def is_own(self, loop: Loop) -> bool:
        """Tell whether a loop belongs to the caller's conversation."""
        theirs = (loop.session.host, loop.session.conversation)
        return bool(theirs[1]) and theirs == (self.caller.host, self.caller.conversation)

    def own_loop(self) -> Loop | None:
        """Return the latest loop of the caller's conversation. At a tool call it must be active."""
        own = [loop for loop in self.active_loops() if self.is_own(loop) and not loop.released]
        if not own and not self.at_tool_call and self.caller.conversation:
            own = list(filter(self.is_own, self.all_loops()))
        return max(own, key=lambda loop: (loop.live, loop.updated_at), default=None)

    def terminal_loop(self) -> Loop | None:
        """Return the latest loop that waits for a conversation in, above or below this folder."""
        for loop in self.active_loops():
            home, folder = self.caller.home, loop.work_folder
            is_near = home.is_relative_to(folder) or folder.is_relative_to(home)
            if loop.needs_conversation and loop.root == self.root and is_near:
                return loop
        return None

    def fresh_loop(self, id: str | None = None) -> Loop:
        """Return a loop with --fresh, by default this worktree's latest. Refuse if there's none."""
        loops = [self.loop_with_id(id)] if id else self.all_loops()
        fresh = [loop for loop in loops if loop and loop.settings.fresh]
        here = [loop for loop in fresh if id or loop.root == self.root]
        moved = [loop for loop in fresh if not loop.root.is_dir()]  # perhaps to here
        if not here + moved:
            missing = "There is no such loop with --fresh here. Start one with `setup --fresh`."
            raise RalphError(join_lines(*self.faults.values()) or missing)
        return (here + moved)[0]

    def journal(self, loop: Loop) -> list[Json]:
        """Return the record of each of a loop's iterations. A damaged line is left out."""
        data = b"\n".join(read_bytes(place / f"{loop.id}.journal") for place in self.places)
        records: list[Json] = []
        for record in filter(None, map(parse_object, data.splitlines())):
            is_again = record.pop("again", False)  # It completes the record before it.
            if is_again and records and records[-1].get("iteration") == record.get("iteration"):
                records.pop()
            records.append(record)
        return sorted(records, key=lambda record: count_at(record, "iteration"))

    def find_attachment(self, loop: Loop, kind: str) -> Path | None:
        """Return a file that is kept beside a loop's own, or is about to be, if there is one."""
        paths = [place / f"{loop.id}.{kind}" for place in self.places]
        return paths[0] if loop.unattached.get(kind) else next(filter(os.path.isfile, paths), None)

    def read_attachment(self, loop: Loop, kind: str) -> bytes:
        """Return the content of such a file, or nothing if it is lost."""
        path = self.find_attachment(loop, kind)
        return loop.unattached.get(kind) or (read_bytes(path) if path else b"")

    def loops_here(self) -> list[Loop]:
        """Return the loops of the caller's worktree."""
        return list(filter(self.is_here, self.all_loops()))

    def is_here(self, loop: Loop) -> bool:
        """Tell whether a loop was started, or now works, in the caller's worktree."""
        if self.is_own(loop):
            return True
        if not self.common:
            return loop.work_folder.is_relative_to(self.root)
        if not os.path.isdir(loop.root):  # Its worktree is gone, even if that lay inside this one.
            return False
        folders = (loop.root, loop.work_folder, loop.session.cwd)
        return worktree_of(self.root) in map(worktree_of, folders)

    # ----- Writing

    def path_for(self, loop: Loop) -> Path:
        """Return where a loop's file belongs."""
        return self.folder / (ACTIVE_FOLDER if loop.active else "") / f"{loop.id}.json"

    def save(self, loop: Loop) -> None:
        """Write a loop with its attachments, and only then record what has happened to it."""
        for kind, data in loop.unattached.items():
            write_file(self.folder / f"{loop.id}.{kind}", data)
            for place in set(self.places) - {self.folder}:
                discard(place / f"{loop.id}.{kind}")
        if loop.status == "completed":
            loop.files.copied, loop.plan.copy = 0, None
        path, source = self.path_for(loop), loop.path
        path.parent.mkdir(exist_ok=True)
        saved = {"version": STATE_FORMAT} | loop.as_json(self.base(self.folder))
        write_file(path, json.dumps(saved) + "\n")
        for copy in {*self.files_of(loop.id), source or path} - {path}:
            discard(copy)
        loop.path, self.active = path, None
        for record in loop.unjournaled:
            append_record(self.folder / f"{loop.id}.journal", record)
        if log := log_file(loop):
            for record in loop.unlogged:
                append_record(log, record)
        if not loop.live:
            self.clean_up_after(loop)
        loop.unattached, loop.unjournaled, loop.unlogged = {}, [], []

    def clean_up_after(self, loop: Loop) -> None:
        """Delete what is not needed once a loop has ended. Completed loops go before others."""
        if loop.status == "completed":
            self.delete(f"{loop.id}.copy-*")
        others = latest_ended(self.all_loops()) if loop.unlogged else []
        others = [other for other in others if other.root == loop.root and other.id != loop.id]
        spare = [other for other in others if not (other.active and other.halting)]
        spare.sort(key=lambda other: (other.status != "completed", other.updated_at))
        for other in spare[: max(0, len(others) + 1 - KEPT_LOOPS)]:
            self.delete(f"{other.id}.*")
        for place in self.places:
            discard(place / ACTIVE_FOLDER)

    def delete(self, pattern: str) -> None:
        """Delete the files whose names match a pattern, in all the places."""
        for path in [path for place in self.places for path in place.rglob(pattern)]:
            discard(path)

    def tidy(self) -> None:
        """Move each loop's file that is not where it belongs, as time or an upgrade may cause."""
        indexes = old_indexes(self)
        if not indexes and all(loop.active for loop in self.active_loops()):
            return
        with self.lock():
            for loop in self.all_loops():
                if loop.path != self.path_for(loop):
                    self.save(loop)
            for path in indexes:
                if not path.suffix:  # A slot has just been moved, unless it is damaged.
                    discard(path)


def is_from_clone(path: Path) -> bool:
    """Tell whether a state file lies in the working tree, and git tracks it."""
    return LOCAL_FOLDER in path.parts[-3:] and is_tracked(path)


def read_loop(path: Path, base: Path) -> Loop | None:
    """Return the loop in a state file, or None if the file is missing. Refuse a damaged one."""
    saved = parse_object(read_bytes(path)) or {}
    if not saved and not os.path.exists(path):
        return None
    version = count_at(saved, "version")
    # A setting that this release does not know may be a limit, and a loop never runs without one.
    in_use = [name for name, value in object_at(saved, "settings").items() if value]
    if version > STATE_FORMAT or not Settings.__annotations__.keys() >= set(in_use):
        raise RalphError(f"{path} was written by a newer ralph.py. Update this copy.")
    loop = Loop(id="", root=base)
    try:
        saved = migrate_format_1(saved) if version == 1 else saved
        saved = migrate_format_2(saved) if version <= 2 else saved
        saved = migrate_format_3(saved, path.parent) if version <= 3 else saved
        loop.load(saved, base)
        if not (version and loop.id.isalnum() and loop.status in LIVE + ENDED):
            raise ValueError("a field has no such value")
    except (KeyError, ValueError):
        raise RalphError(f"{path} {DAMAGED}") from None
    if version <= 2:
        migrate_release_1(loop, saved)
    loop.path = path
    loop.expire()
    return loop


def latest_ended(loops: list[Loop]) -> list[Loop]:
    """Return the loops that have ended, the latest first."""
    return sorted((loop for loop in loops if not loop.live), key=lambda loop: -loop.updated_at)


def find_store(callers: list[Caller], *, at_tool_call: bool = False) -> Store:
    """Return the store that has a conversation's loop, wherever its agent has gone since.

    There is one caller for each folder in which the host may have been started, likeliest first.
    """
    nearest = []
    for caller in callers:
        above = (caller.home, *caller.home.parents)
        roots = [top for top in above if is_worktree(top) or os.path.exists(top / LOCAL_FOLDER)]
        stores = [Store(caller, root, at_tool_call=at_tool_call) for root in roots or [caller.home]]
        for store in stores:
            if len(callers) == len(stores) == 1 or store.own_loop():
                return store
        nearest.append(stores[0])
    return next((store for store in nearest if store.terminal_loop()), nearest[0])


# ===== Hosts ======================================================================================
# Each host is one class, and all of its quirks are in that class. plugin/HOSTS.md has the facts.

Hooks = dict[str, Json]  # Ralph's entry in a host's settings, for each event

SIGNATURE = "# Written by ralph.py. Delete this line to keep your edits."
ALLOWS_TOOLS = r"^--allowed-?[tT]ools[=\n](?:mcp_[^\s,]*[\s,]+)*(?!mcp_)\w"  # of the host's own
USER_ONLY = "disable-model-invocation: true"  # in a command file
MAX_PAYLOAD_BYTES = 50_000_000
PYTHONS = ("python3", "python", "py -3")  # On Windows, `python3` is often a stub that fails.

COMMAND_DESCRIPTIONS = {
    "loop": "Start a Ralph loop, which repeats a task until it is done",
    "status": "Show the running Ralph loops and how the latest one ended",
    "cancel": "Cancel this conversation's Ralph loop",
    "help": "Show the options of a Ralph loop",
}
LOOP_COMMAND_TEXT = (
    "The user is starting a Ralph loop: each time you stop, you are given the same task again. "
    "Work on the task now. Options such as --max-iterations are for the loop, not for you. If the "
    "loop has a promise, then once the task is completely done, and never before, end your last "
    "message with <promise>THE PROMISE</promise> on a line of its own."
)


def command_text(command: str) -> str:
    """Return what the agent is told when the user types one of Ralph's commands."""
    if command == "loop":
        return LOOP_COMMAND_TEXT
    return (
        "Ralph's prompt hook answers this command before it reaches you, so the hooks may not be "
        f"loaded. Tell the user so, and that `python ralph.py {command}` does the same from a "
        "terminal."
    )


def front_matter(name: str, command: str, *lines: str) -> str:
    """Return the head of a command file in Markdown."""
    description = f"description: {COMMAND_DESCRIPTIONS[command]}"
    return join_lines("---", SIGNATURE, f"name: {name}", description, *lines, "---")


def last_entries(transcript: str | Path, size: int = 2**21) -> filter[Json]:
    """Return a JSONL transcript's last entries for a search, the newest first and as needed."""
    tails = (last_lines(Path(transcript), most) for most in (2**15, size))  # A little usually does.
    return filter(None, (parse_object(line) for lines in tails for line in lines))


def last_agent_text(transcript: str) -> str:
    """Return the agent's last text since the user's, from the end of a JSONL transcript."""
    for entry in last_entries(transcript):
        message = value_at(entry, "message") or entry
        speaker = text_at(entry, "type") or text_at(message, "role") or text_at(entry, "role")
        blocks = [text_at(block, "text") for block in list_at(message, "content")]
        texts = [text for text in (text_at(message, "content"), *blocks) if text.strip()]
        if texts and speaker in ("user", "assistant", "gemini") and not entry.get("isSidechain"):
            return "" if speaker == "user" else texts[-1]
    return ""


def hook_entry(command: str, **fields: object) -> Json:
    """Return an entry of a host's settings that runs a command."""
    return {"hooks": [{"command": command, "type": "command", "timeout": 30, **fields}]}


def add_specific(output: Json, payload: Json, **fields: object) -> None:
    """Add fields to the part of a reply that is particular to its event."""
    named: Json = {"hookEventName": text_at(payload, "hook_event_name")}
    output["hookSpecificOutput"] = object_at(output, "hookSpecificOutput") | named | fields


def name_command(command: str) -> str:
    """Return enough of a command to recognise it, such as "git push". The rest may be secret."""
    return "".join(re.findall(r"^(?:[a-z./][a-z./_-]*[0-9]?(?: |$)){1,2}", command))


def unescape(message: str) -> str:
    """Return a message with its tags restored, if the agent copied them from an escaped text."""
    if "&lt;/" not in message:
        return message
    entities = {"&lt;": "<", "&gt;": ">", "&quot;": '"', "&apos;": "'", "&amp;": "&"}
    return re.sub("|".join(entities), lambda entity: entities[entity[0]], message)


class Host:
    """What the hosts have in common, and what each one must supply."""

    name: str
    default_cap = DEFAULT_CAP
    refeed_form = (40_000, False)  # the longest prompt that a re-feed holds; whether < is escaped
    context_form = (3_000, False)  # the same, for a briefing that goes beside a prompt
    limits_bytes = False  # Those two lengths are in bytes, and not in characters.
    counts_tokens = False
    clears_context = False  # A re-feed starts with no history.
    hides_folder = False  # Its shell keeps its folder, but a call reports one only if it names it.
    rewrites_at_signs = False  # In the prompt on its command line, "@word" may become a path.
    can_commit = True  # in the sandbox that the agent usually has
    denies_scripts = False  # It refuses to run a script whose name has been in a command's output.
    check_suffix = ""  # what must follow the check, for the host's report to prove its result
    halts_at_turn_end = False  # A hook can then overrule what would send the agent on, like /goal.
    answer_ends_turn = False  # Answering a command that is typed in mid-turn stops the agent.
    approval = ""  # what its hooks need before they run with no terminal; empty if it never can
    old_state_file = ""  # of the older tool that Ralph replaces on this host
    shell_variable = ""  # is set in the agent's shell
    conversation_variable = ""  # names the conversation there

    turn_key = ""  # under which a payload names its turn
    shell_tools: tuple[str, ...]
    edit_tools: tuple[str, ...]
    mcp_prefix: str
    question_event: str  # at which the tool for asking the user can be denied
    question_tool: str

    command_prefix = "/"
    commands = {
        "loop": "ralph-loop",
        "status": "ralph-status",
        "cancel": "cancel-ralph",
        "help": "ralph-help",
    }
    aliases: dict[str, str] = {}  # other names for them, such as the older tools'
    permissions: list[str] = []  # that `script` gives the agent,
    permission_flags = ""  # unless one of the user's arguments, a line each, matches this
    settings_file: str
    required_settings: Json = {}  # what that file needs besides hooks
    has_windows_command = False  # beside each hook's usual one
    home_variable = ""  # names the project's top, for a hook that does not run there
    plugin_script: str  # how it names the plugin's copy of this script

    # ----- Reading a payload

    def folders(self, payload: Json) -> list[str]:
        """Return the folders in which the host may have been started, likeliest first."""
        return [os.environ.get(self.home_variable, ""), text_at(payload, "cwd")]

    def read_callers(self, payload: Json) -> list[Caller]:
        """Return who sent a payload, as seen from each of those folders."""
        folders = [resolve(path=name) for name in self.folders(payload) if name]
        homes = [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]
        return [self.read_caller(payload, home) for home in homes or [resolve()]]

    def read_caller(self, payload: Json, home: Path) -> Caller:
        """Return who sent a payload, if the host was started in this folder."""
        subagent = text_at(payload, "agent_id") or None
        transcript = text_at(payload, "transcript_path")
        return Caller(
            home=home,
            cwd=resolve(home, text_at(payload, "cwd")),
            host=self.name,
            conversation=text_at(payload, "session_id") or "unknown",
            turn=None if subagent else self.read_turn(payload) or None,
            subagent=subagent,
            transcript=Path(transcript) if transcript else None,
            is_hook=True,
        )

    def read_turn(self, payload: Json) -> str | None:
        """Return the host's name for the prompt that the agent is answering."""
        return text_at(payload, self.turn_key)

    def read(self, payload: Json) -> Event | None:
        """Return the event in a payload, if it concerns Ralph. These are the same in most hosts."""
        name, tool = text_at(payload, "hook_event_name"), text_at(payload, "tool_name")
        arguments = payload.get("tool_input")
        if name == self.question_event and tool == self.question_tool:
            questions = list_at(arguments, "questions")
            return Question(text=" ".join(text_at(question, "question") for question in questions))
        if name == "PermissionRequest":
            command = name_command(text_at(arguments, "command"))
            return Dialog(text=f"{tool} {command} {text_at(arguments, 'file_path')}")
        if name == "SessionStart":
            return ConversationStart(compacted=payload.get("source") == "compact")
        if name == "SessionEnd":
            return ConversationEnd(error=self.last_error(text_at(payload, "transcript_path")))
        return None

    def read_command(self, prompt: str) -> Command | None:
        """Return the command that a prompt starts with, if it is one of Ralph's."""
        names = dict(self.aliases)
        for command, name in self.commands.items():
            names[name] = names[f"ralph:{name}"] = command  # A plugin's name may go first.
        word = "".join(prompt.split(maxsplit=1)[:1])
        if word[:1] not in ("/", self.command_prefix) or word[1:] not in names:
            return None
        return Command(name=names[word[1:]], text=prompt[len(word) :].strip())

    def is_continued_in(self, transcript: Path, conversation: str) -> bool:
        """Tell whether the host has moved the conversation of a transcript to another one."""
        return False

    def continues_old_loop(self, event: Event, task: str) -> bool:
        """Tell whether an event belongs to the loop of an older tool, which has this task."""
        return isinstance(event, (Action, Message, TurnEnd))

    def is_action(self, payload: Json) -> bool:
        """Tell whether a payload is about a shell, edit or MCP call."""
        tool = text_at(payload, "tool_name")
        return tool in self.shell_tools + self.edit_tools or tool.startswith(self.mcp_prefix)

    def shell_command(self, payload: Json) -> str | None:
        """Return the command of a shell call, or None for another action."""
        is_shell = payload["tool_name"] in self.shell_tools
        return text_at(payload, "tool_input", "command") if is_shell else None

    def edited_files(self, payload: Json) -> list[str]:
        """Return the file that a call of an edit tool names, if it is one."""
        arguments = payload.get("tool_input")
        name = text_at(arguments, "file_path") or text_at(arguments, "notebook_path")
        return [name] if name and payload["tool_name"] in self.edit_tools else []

    # ----- Reading a transcript

    def subagent_transcripts(self, transcript: Path, conversation: str) -> list[Path]:
        """Return the transcripts of a conversation's subagents."""
        return []

    def read_usage(self, entry: Json) -> Usage | None:
        """Return the id and the tokens of the model request in a transcript's entry, if any."""
        return None

    def last_error(self, transcript: str) -> HostError | None:
        """Return the error that ended the last turn, for when no hook reports it in time."""
        return None

    # ----- Writing a reply

    def write(self, payload: Json, reply: Reply) -> Json:
        """Return the reply to a payload. This is the format that most hosts share."""
        output: Json = {"systemMessage": reply.notice} if reply.notice else {}
        if reply.answer or reply.briefing:
            output.update(decision="block", reason=reply.answer or reply.briefing)
        if reply.halt:
            output.update({"continue": False, "stopReason": reply.halt})
        if reply.context:
            add_specific(output, payload, additionalContext=reply.context)
        if reply.denial:
            denial = {"permissionDecision": "deny", "permissionDecisionReason": reply.denial}
            add_specific(output, payload, **denial)
        return output

    # ----- Wiring

    def headless(self, args: list[str], *, piped: bool) -> list[str]:
        """Return the command for one run, up to its prompt unless that is piped to it."""
        raise RalphError(
            f"Ralph has no script for {self.name}, because it has never been seen to fire hooks "
            "without its window. Run the loop in a chat, without --fresh."
        )

    def install_warnings(self) -> list[str]:
        """Return what the user must know after `install`."""
        return []

    @property
    def action_matcher(self) -> str:
        """The pattern that makes the host report shell, edit and MCP calls, and no others."""
        return f"^({'|'.join(self.shell_tools + self.edit_tools)}|{self.mcp_prefix}.*)$"

    def launchers(self, script: str, python: str) -> list[str]:
        """Return the commands that may start a script, in the order to try them."""
        return [f"{name} -IS {script}" for name in ([python] if python else PYTHONS)]

    def unless_idle(self, command: str, *conditions: str) -> str:
        """Return a tool hook's command behind a test that passes only if no loop can be active."""
        paths = [f".git/{GIT_STATE_FOLDER}/{ACTIVE_FOLDER}", LOCAL_FOLDER, self.old_state_file]
        absent = [f"! -e {path}" for path in paths if path]
        return f"test {' -a '.join(['-f .git/HEAD', *conditions, *absent])} || {command}"

    def hook_command(self, script: str, python: str) -> str:
        """Return a shell command that tries each interpreter in turn."""
        launchers = self.launchers(script, python)
        return " || ".join(f"{launcher} hook --host {self.name}" for launcher in launchers)

    def hooks(self, script: str, python: str) -> Hooks:
        """Return Ralph's entry in the host's settings for each event."""
        raise NotImplementedError

    def command_files(self, script: str, python: str) -> dict[str, str]:
        """Return the text of each command file, by its path in a project."""
        raise NotImplementedError


class Claude(Host):
    """Claude Code."""

    name = "claude"
    approval = "and neither --bare nor a managed setting that turns hooks off"
    counts_tokens = True
    halts_at_turn_end = True
    old_state_file = ".claude/ralph-loop.local.md"
    shell_variable = conversation_variable = "CLAUDE_CODE_SESSION_ID"
    turn_key = "prompt_id"
    shell_tools = ("Bash", "PowerShell", "Monitor")
    edit_tools = ("Edit", "MultiEdit", "Write", "NotebookEdit")
    mcp_prefix = "mcp__"
    question_event, question_tool = "PermissionRequest", "AskUserQuestion"
    permissions = ["--allowedTools", "Edit,Write,Bash,PowerShell"]
    permission_flags = f"^--permission-mode|^--dangerously-skip-permissions|{ALLOWS_TOOLS}"
    settings_file = ".claude/settings.json"
    home_variable = "CLAUDE_PROJECT_DIR"
    plugin_script = '"${CLAUDE_PLUGIN_ROOT}/ralph.py"'

    OLDER_PLUGINS = ("ralph-loop", "ralph-wiggum")
    aliases = {
        f"{plugin}:{name}": command
        for plugin in OLDER_PLUGINS
        for name, command in (("ralph-loop", "loop"), ("cancel-ralph", "cancel"), ("help", "help"))
    }

    # How a prompt opens that no person typed: <channel source="ci">, or a usage limit's end.
    AUTOMATIC_PROMPT = r"""(?x)
        (?: Another[ ]Claude[ ]session[ ]sent[ ]a[ ]message [^\n<]* \s* )?
        < (?: task-notification | (?: agent | cross-session | teammate )-message | channel ) [\s>]
      | Your[ ]claude\.ai[ ]usage[ ] (?: limit[ ]has[ ]reset | is[ ]available[ ]again )
      | You[ ]can[ ]continue[ ]now\.[ ]Continue[ ]the[ ]task
    """
    PASTE_MARK = r'^<pasted_content id="\w+">\s*|\n?</pasted_content id="\w+">'
    DIALOGS = ("permission_prompt", "elicitation_dialog", "agent_needs_input")
    SIGNALS = ("Exit code 130", "Exit code 137", "Exit code 143")

    def read(self, payload: Json) -> Event | None:
        name = text_at(payload, "hook_event_name") or "Stop"
        if self.other_host(payload):
            return self.refuse_other_host(payload)
        if name == "UserPromptSubmit":
            return self.read_prompt(payload)
        if name in ("PostToolUse", "PostToolUseFailure") and self.is_action(payload):
            return self.read_action(payload)
        if name == "Stop":
            return self.read_stop(payload)
        if name == "StopFailure" and "agent_id" in payload:  # The main agent goes on.
            return SubagentEnd()
        if name == "StopFailure":
            message = text_at(payload, "last_assistant_message")
            return TurnEnd(error=self.read_error(text_at(payload, "error"), message))
        if name == "PreToolUse" and payload.get("tool_name") == "EnterPlanMode":
            return Question(text="to approve a plan")  # Leaving plan mode opens a dialog.
        if name == "Notification" and payload.get("notification_type") in self.DIALOGS:
            return Dialog(text=text_at(payload, "message"), is_reminder=True)
        if name == "Interrupt" and "agent_id" not in payload:
            return Interrupt()
        return super().read(payload)

    def other_host(self, payload: Json) -> str | None:
        """Return the name of another host that runs Claude's hooks, if it sent this payload."""
        if "cursor_version" in payload:
            return "Cursor"
        if "prompt_id" in payload:
            return None
        if "turn_id" in payload:
            return "Codex CLI"
        return "Copilot CLI" if "timestamp" in payload else None

    def refuse_other_host(self, payload: Json) -> Event | None:
        """Refuse to start a loop for a host that reports a failed command as a success."""
        host = self.other_host(payload)
        prompt = text_at(payload, "prompt").strip()
        starts_loop = re.match(r"[/$](\S+:)?ralph-loop\b(?!\S)", prompt)
        if host == "Cursor" or not (starts_loop or LOOP_COMMAND_TEXT[:40] in prompt):
            return None  # Cursor's own hooks answer it.
        reason = (
            f"No loop was started. These hooks are for Claude Code, and cannot tell in {host} "
            "whether a command passed. `ralph.py install --help` lists the hosts that it runs in."
        )
        return Command(name="loop", refusal=reason)

    def read_prompt(self, payload: Json) -> Event:
        """Return a prompt or a command. A pasted one arrives between marks."""
        text = text_at(payload, "prompt").strip()
        automatic = True if re.match(self.AUTOMATIC_PROMPT, text) else None
        if text_at(payload, "source"):
            automatic = payload["source"] not in ("user", "sdk")
        if text.startswith("<pasted_content"):
            text = re.sub(self.PASTE_MARK, "", text)
        return self.read_command(text) or Prompt(text=text, automatic=automatic, may_be_queued=True)

    def read_action(self, payload: Json) -> Action:
        """Return a tool call that has ended."""
        milliseconds = number_at(payload, "duration_ms")
        return Action(
            command=self.shell_command(payload),
            edited=self.edited_files(payload),
            folder="" if "agent_id" in payload else None,  # A subagent's `cd` does not last.
            failure=self.read_failure(payload),
            seconds=None if milliseconds is None else milliseconds / 1000,
        )

    def read_failure(self, payload: Json) -> str | None:
        """Say why a tool call did not succeed. Claude reports some such calls as successes."""
        result = payload.get("tool_response")
        error = ""
        if payload["hook_event_name"] == "PostToolUseFailure":
            error = text_at(payload, "error").partition("\n")[0] or "no cause given"
        if value_at(result, "timedOutAfterMs") or "timed out" in error:
            return "timed out"
        if value_at(result, "backgroundTaskId") or payload["tool_name"] == "Monitor":
            return "was sent to the background"
        if value_at(result, "interrupted") or error in self.SIGNALS:
            return "was interrupted by a signal"
        error = error or text_at(result, "returnCodeInterpretation")  # grep, test or diff gave 1
        return f"failed ({shorten(error)})" if error else None

    def read_stop(self, payload: Json) -> TurnEnd:
        """Return a turn's end. The payload has no message if the turn ended on a tool call."""
        message = text_at(payload, "last_assistant_message")
        running = {
            text_at(task, "type")
            for task in list_at(payload, "background_tasks")
            if value_at(task, "status") in (None, "running", "pending")
        }
        return TurnEnd(
            message=message or last_agent_text(text_at(payload, "transcript_path")),
            agents_at_work=bool(running & {"subagent", "workflow"}),
            background_work=bool(running - {"teammate"}),  # An idle teammate stays "running".
            scheduled=[text_at(cron, "prompt") for cron in list_at(payload, "session_crons")],
        )

    def read_error(self, kind: str, message: str) -> HostError:
        """Return an API error, given Claude's name for its kind."""
        is_limit, is_fault = kind == "rate_limit", kind in ("server_error", "overloaded")
        return HostError(text=f"{kind} {message}", usage_limit=is_limit, server_fault=is_fault)

    def last_error(self, transcript: str) -> HostError | None:
        for entry in last_entries(transcript):
            if entry.get("isSidechain"):
                continue
            if entry.get("isApiErrorMessage"):
                return self.read_error(text_at(entry, "error"), last_agent_text(transcript))
            if entry.get("type") in ("user", "assistant"):
                break
        return None

    def is_continued_in(self, transcript: Path, conversation: str) -> bool:
        entries = last_entries(transcript, 2**18)
        return any(entry.get("continuedInSessionId") == conversation for entry in entries)

    def subagent_transcripts(self, transcript: Path, conversation: str) -> list[Path]:
        return sorted((transcript.parent / transcript.stem).glob("subagents/**/*.jsonl*"))

    def read_usage(self, entry: Json) -> Usage | None:
        if entry.get("type") == "attachment":  # a request of Claude's own, such as a compaction
            request = value_at(entry, "attachment", "came")
            request_id = text_at(request, "requestId")
        elif entry.get("isSidechain") and entry.get("parentUuid", "") is None:
            return None  # A fork begins with a copy of its parent's message.
        elif entry.get("requestSessionId") not in (None, entry.get("sessionId")):
            return None  # --fork-session copies the whole of the earlier conversation.
        elif entry.get("type") == "assistant":
            request = entry.get("message")
            request_id = text_at(request, "id")
        else:
            return None
        used = value_at(request, "usage")
        new = count_at(used, "input_tokens") + count_at(used, "cache_creation_input_tokens")
        cached = count_at(used, "cache_read_input_tokens")
        return request_id, new, count_at(used, "output_tokens"), cached

    def write(self, payload: Json, reply: Reply) -> Json:
        # Claude ignores a halt after a failed call, where the context must do.
        output = super().write(payload, reply)
        if reply.answer and not self.other_host(payload):  # Codex fails on an unknown key.
            add_specific(output, payload, suppressOriginalPrompt=True)
        if reply.denial and payload.get("hook_event_name") == "PermissionRequest":
            output = {}
            add_specific(output, payload, decision={"behavior": "deny", "message": reply.denial})
        return output | ({"terminalSequence": "\a"} if reply.bell else {})

    def hooks(self, script: str, python: str) -> Hooks:
        # Python exits 2 for a missing script, which would block a prompt or continue a turn.
        guard = "; exit 0" if python else " || exit 1"  # PowerShell 5.1 has no ||.
        command = self.hook_command(script, python) + guard
        at_top = '. -ef "${CLAUDE_PROJECT_DIR}/"'  # A hook runs in the agent's current folder.
        always = hook_entry(command)
        tools = always if python else hook_entry(self.unless_idle(command, at_top))
        return {
            "UserPromptSubmit": always,
            "SessionStart": {"matcher": "compact|fork"} | always,
            "PreToolUse": {"matcher": "^EnterPlanMode$"} | tools,
            "PostToolUse": {"matcher": self.action_matcher} | tools,
            "PostToolUseFailure": {"matcher": self.action_matcher} | tools,
            "Stop": always,
            "StopFailure": always,
            "PermissionRequest": tools,
            "Notification": {"matcher": "|".join(self.DIALOGS)} | tools,
            "Interrupt": always,
            "SessionEnd": always,
        }

    def command_files(self, script: str, python: str) -> dict[str, str]:
        launchers = self.launchers(script, python)
        names = {name: command for command, name in self.commands.items()}
        # A plugin cannot offer commands in another's name.
        if script != self.plugin_script and self.older_plugins():
            names.update(self.aliases)
        texts = {name: self.command_file(name, names[name], launchers) for name in names}
        return {f".claude/commands/{name.replace(':', '/')}.md": texts[name] for name in names}

    def headless(self, args: list[str], *, piped: bool) -> list[str]:
        return ["claude", *args, "-p"]

    def older_plugins(self) -> Json:
        """Return whether each older Ralph plugin that the settings name is enabled."""
        home = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")
        plugins: Json = {}
        for name in (f"{home}/settings.json", self.settings_file, ".claude/settings.local.json"):
            plugins |= object_at(parse_object(peek(Path(name))), "enabledPlugins")
        return {name: plugins[name] for name in plugins if name.startswith(self.OLDER_PLUGINS)}

    def install_warnings(self) -> list[str]:
        return [
            f"An older Ralph plugin is still enabled. Disable it: claude plugin disable {name}"
            for name, enabled in self.older_plugins().items()
            if enabled
        ]

    def command_file(self, name: str, command: str, launchers: list[str]) -> str:
        """Return a command that runs this script itself, in case the prompt hook has not."""
        if command != "loop":
            calls = [f"{launcher} {command}" for launcher in launchers]
            tools = [f"  - Bash({call})" for call in calls]
            head = front_matter(name, command, USER_ONLY, "allowed-tools:", *tools)
            order = "Show the user this output as it is, and do nothing else."
            return f"{head}\n\n{order}\n\n!`{' || '.join(calls)}`\n"
        setup = f"{launchers[0]} setup --prompt-file {ARGUMENTS_FILE}"
        hint = 'argument-hint: "PROMPT [--max-iterations N] [--completion-promise TEXT]"'
        head = front_matter(name, "loop", USER_ONLY, hint, f"allowed-tools:\n  - Bash({setup})")
        return f"""\
{head}

{LOOP_COMMAND_TEXT}

A hook has normally announced the loop, in a note that starts "{BRIEFING_MARK}". Only if \
there is no such note for this command:

1. If the ralph.py named below does not exist, stop. Tell the user that no loop is running, and \
to start Claude Code in the folder above this one that holds ralph.py.
2. Write the command's arguments, exactly as typed, to `{ARGUMENTS_FILE}` in the current folder.
3. Run `{setup}` and follow what it prints.
4. Warn the user that Ralph's hooks may not be loaded, and that without them nothing repeats.
"""


class Gemini(Host):
    """Gemini CLI."""

    name = "gemini"
    counts_tokens = True
    clears_context = True
    context_form = (3_000, True)
    rewrites_at_signs = True
    approval = (
        "and you must start `gemini` here once and trust the folder. A CI job can set "
        "GEMINI_CLI_TRUST_WORKSPACE=true, which runs all of the project's hooks"
    )
    default_cap = 5  # as in the extensions that Ralph replaces
    old_state_file = ".gemini/ralph/state.json"
    shell_variable = "GEMINI_CLI"
    shell_tools = ("run_shell_command",)
    edit_tools = ("write_file", "replace")
    mcp_prefix = "mcp_"
    question_event, question_tool = "BeforeTool", "ask_user"
    commands = {command: f"ralph:{command}" for command in COMMAND_DESCRIPTIONS}
    permissions = ["--approval-mode=yolo"]
    permission_flags = f"^--approval-mode|^--yolo|^-y$|{ALLOWS_TOOLS}"
    denies_scripts = True
    settings_file = ".gemini/settings.json"
    plugin_script = '"${extensionPath}/ralph.py"'

    # A command file's prompt, up to the typed line that follows: "[ralph:loop] ...\n\n/ralph:loop".
    EXPANDED_COMMAND = r"(?s)^\[(ralph:\S+)\] .*?(\n\r?\n/\S+|$)"
    # A re-feed comes back as a prompt, perhaps after another hook's: "[Ralph loop iteration 2...".
    BRIEFING_HEAD = r"\[Ralph loop iteration [^\]\n]+\]\s*\n"
    FAILURE_LINE = r"\n(Exit Code|Signal): (\S+)"
    ONLY_TRAILER_FOLLOWS = r"(?=(\n(Signal|Background PIDs): .*)*$)"

    def read_turn(self, payload: Json) -> str | None:
        """Gemini names no turn, but each turn's end repeats the user's last prompt."""
        prompt = text_at(payload, "prompt").strip()
        return digest(prompt) if prompt and not self.is_refeed(payload) else None

    def is_refeed(self, payload: Json) -> bool:
        """Tell whether a new prompt holds a briefing. The turn's end shows if it was pasted."""
        is_new = payload.get("hook_event_name") == "BeforeAgent"
        return is_new and bool(re.search(self.BRIEFING_HEAD, text_at(payload, "prompt")))

    def continues_old_loop(self, event: Event, task: str) -> bool:
        """The older extensions name no conversation, and go on only while the prompt is theirs."""
        if not isinstance(event, TurnEnd):
            return False
        return not event.prompt or squeeze(task) in squeeze(event.prompt)

    def read(self, payload: Json) -> Event | None:
        name = text_at(payload, "hook_event_name")
        if name == "BeforeAgent":
            text = text_at(payload, "prompt").strip()
            typed = re.sub(self.EXPANDED_COMMAND, r"/\1 ", text, count=1)
            prompt = Prompt(text=text, automatic=self.is_refeed(payload), may_be_from_hook=True)
            return self.read_command(typed) or prompt
        if name == "Notification" and payload.get("notification_type") == "ToolPermission":
            title, command = (text_at(payload, "details", key) for key in ("title", "command"))
            return Dialog(text=f"{title or 'a tool'} {name_command(command)}")
        if name == "BeforeTool" and self.is_action(payload):
            return ActionStart(command=self.shell_command(payload))
        if name == "AfterTool" and self.is_action(payload):
            return self.read_action(payload)
        if name == "AfterAgent":
            # The payload's text repeats streamed chunks, so the transcript comes first.
            return TurnEnd(
                message=unescape(last_agent_text(text_at(payload, "transcript_path"))),
                all_messages=text_at(payload, "prompt_response").removeprefix("[no response text]"),
                prompt=text_at(payload, "prompt"),
            )
        return super().read(payload)

    def read_action(self, payload: Json) -> Action:
        """Return a tool call that has ended."""
        command = self.shell_command(payload)
        result = payload.get("tool_response")
        failure = self.read_failure(text_at(result, "llmContent")) if command else None
        return Action(
            command=command,
            edited=self.edited_files(payload),
            folder=text_at(payload, "tool_input", "dir_path"),
            failure=failure or ("failed" if value_at(result, "error") else None),
        )

    def read_failure(self, result: str) -> str | None:
        """Say why a shell call did not succeed. Only the text meant for the model tells."""
        opening = re.sub(r"^(\s*<untrusted_context[^>]*>)*\s*", "", result[:500])[:100]
        if not opening.startswith("Output:"):
            if "background" in opening:
                return "was sent to the background"
            if "timeout" in opening:
                return "timed out"
            return "did not run to its end, or model.summarizeToolOutput hid its exit code"
        # Gemini's own lines come just before the process group. Without it, any line may be one.
        body = result.rpartition("\nProcess Group PGID: ")[0]
        pattern = self.FAILURE_LINE + (self.ONLY_TRAILER_FOLLOWS if body else "")
        line = re.search(pattern, (body or result)[-1000:])
        if not line:
            return None
        return "was killed by a signal" if line[1] == "Signal" else f"failed (Exit code {line[2]})"

    def subagent_transcripts(self, transcript: Path, conversation: str) -> list[Path]:
        if not re.fullmatch(r"[\w-]{1,100}", conversation):
            return []
        return sorted((transcript.parent / conversation).glob("*.jsonl"))

    def read_usage(self, entry: Json) -> Usage | None:
        if entry.get("type") != "gemini":
            return None
        used, cached = entry.get("tokens"), count_at(entry, "tokens", "cached")
        output = count_at(used, "output") + count_at(used, "thoughts")
        return text_at(entry, "id"), count_at(used, "input") - cached, output, cached

    def write(self, payload: Json, reply: Reply) -> Json:
        # A halt does not stop a subagent, where the context must do.
        shared = Reply(notice=reply.notice, halt=reply.halt, context=reply.context)
        output = super().write(payload, shared)
        if reason := reply.answer or reply.briefing or reply.denial:
            output.update(decision="deny", reason=reason)
        return output | ({"hookSpecificOutput": {"clearContext": True}} if reply.briefing else {})

    def headless(self, args: list[str], *, piped: bool) -> list[str]:
        return ["gemini", *args, *([] if piped else ["-p"])]

    def hooks(self, script: str, python: str) -> Hooks:
        # PowerShell takes a command that opens with a quote for text, but not /my" tools/python".
        python = re.sub(r'^"([\w./]+)', r'\1"', python)
        # Any exit code but 0 and 1 continues the turn, and Gemini has no cap on that.
        command = self.hook_command(script, python) + "; exit 0"
        tools = always = hook_entry(command, name="ralph", timeout=30_000)
        if not python and script != self.plugin_script:  # The test would slow PowerShell down.
            tools = hook_entry(self.unless_idle(command), name="ralph", timeout=30_000)
        return {
            "BeforeAgent": always,
            "BeforeTool": {"matcher": "^(run_shell_command|ask_user)$"} | tools,
            "AfterTool": {"matcher": self.action_matcher} | tools,
            "Notification": always,
            "AfterAgent": always,
            "SessionEnd": always,
        }

    def command_files(self, script: str, python: str) -> dict[str, str]:
        # With no {{args}} in the file, Gemini sends the prompt and then the typed line, unchanged.
        files = {}
        for command, name in self.commands.items():
            files[f".gemini/commands/ralph/{command}.toml"] = (
                f"{SIGNATURE}\n"
                f'description = "{COMMAND_DESCRIPTIONS[command]}"\n'
                f'prompt = "[{name}] {command_text(command)}"\n'
            )
        return files


class Cursor(Host):
    """Cursor."""

    name = "cursor"
    hides_folder = True
    old_state_file = ".cursor/ralph/scratchpad.md"
    shell_variable = conversation_variable = "CURSOR_CONVERSATION_ID"
    shell_tools = ("Shell",)
    edit_tools = ("Write", "Delete")
    mcp_prefix = "MCP:"
    settings_file = ".cursor/hooks.json"
    required_settings = {"version": 1}
    aliases = {"ralph-loop-help": "help"}
    plugin_script = '"${CURSOR_PLUGIN_ROOT}/ralph.py"'

    # Cursor reports exit code 0 for a command that timed out, was put in the background or was
    # denied. So the check prints its own exit code, which in PowerShell is "True".
    check_suffix = '; echo "ralph-check=$?"'
    PRINTED_EXIT_CODE = r"ralph-check=([0-9]+|True|False)\b"  # Its stderr may come after that.

    LOOP_SKILL = """\
If the user's message starts with /ralph-loop, a hook has started the loop already. Follow its \
note, which starts "[Ralph loop iteration".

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

    def folders(self, payload: Json) -> list[str]:
        return [text_at(root) for root in list_at(payload, "workspace_roots")]

    def read_caller(self, payload: Json, home: Path) -> Caller:
        conversation = text_at(payload, "conversation_id") or "unknown"
        return Caller(home=home, cwd=home, host=self.name, conversation=conversation, is_hook=True)

    def read(self, payload: Json) -> Event | None:
        name = text_at(payload, "hook_event_name")
        message_id = text_at(payload, "generation_id") or "unknown"
        if name == "beforeSubmitPrompt":
            text = text_at(payload, "prompt").strip()
            is_refeed = text.startswith(BRIEFING_MARK)  # If it was pasted, `loop_count` shows that.
            return self.read_command(text) or Prompt(text=text, automatic=is_refeed)
        if name in ("postToolUse", "postToolUseFailure") and self.is_action(payload):
            return self.read_action(payload)
        if name == "afterAgentResponse":
            return Message(text=text_at(payload, "text"), message_id=message_id)
        if name == "stop" and payload.get("status") == "aborted":
            return Interrupt()
        if name == "stop":
            followups = number_at(payload, "loop_count")
            failed = payload.get("status") == "error"
            return TurnEnd(
                message_id=message_id,
                error=HostError(text="no cause given") if failed else None,
                followups=None if followups is None else int(followups),
            )
        if name == "sessionEnd":
            error = HostError(text=text_at(payload, "error_message") or "no cause given")
            return ConversationEnd(error=error if payload.get("reason") == "error" else None)
        return None

    def read_action(self, payload: Json) -> Action:
        """Return a tool call that has ended."""
        milliseconds = number_at(payload, "duration")
        arguments = payload.get("tool_input")
        folder = text_at(arguments, "cwd") or text_at(arguments, "working_directory")
        command = self.shell_command(payload)
        return Action(
            command=command.strip().removesuffix(self.check_suffix) if command else None,
            edited=self.edited_files(payload),
            folder=os.path.join(text_at(payload, "cwd"), folder),
            failure=self.read_failure(payload),
            seconds=None if milliseconds is None else milliseconds / 1000,
        )

    def read_failure(self, payload: Json) -> str | None:
        """Say why a tool call did not succeed."""
        if payload["hook_event_name"] == "postToolUseFailure":
            if payload.get("failure_type") == "timeout":
                return "timed out"
            return f"failed ({shorten(text_at(payload, 'error_message'))})"
        command = self.shell_command(payload)
        if not command:
            return None
        result = parse_object(text_at(payload, "tool_output"))
        if value_at(result, "exitCode"):
            return f"failed (exit {value_at(result, 'exitCode')})"
        if not command.strip().endswith(self.check_suffix):
            return f"was run without `{self.check_suffix}` after it, so it has no exit code"
        output = text_at(result, "output") or text_at(result, "stdout")
        codes = re.findall(self.PRINTED_EXIT_CODE, output)
        if not codes:
            return "printed no exit code (it timed out, was denied or was sent to the background)"
        return next((f"failed (exit {code})" for code in codes if code not in ("0", "True")), None)

    def write(self, payload: Json, reply: Reply) -> Json:
        output: Json = {}
        if payload.get("hook_event_name") == "beforeSubmitPrompt":
            output["continue"] = not reply.answer
            if reply.answer or reply.notice:
                output["user_message"] = reply.answer or reply.notice
        if reply.briefing:
            output["followup_message"] = reply.briefing
        if reply.context:
            output["additional_context"] = reply.context
        return output

    def hooks(self, script: str, python: str) -> Hooks:
        # Cursor takes one simple command, so there is no list of interpreters and no guard.
        always: Json = {"command": self.hook_command(script, python or "python3"), "timeout": 30}
        actions = {"matcher": self.action_matcher} | always
        return {
            "beforeSubmitPrompt": always,
            "postToolUse": actions,
            "postToolUseFailure": actions,
            "afterAgentResponse": always,
            "stop": {"loop_limit": None} | always,  # Cursor's own limit is 5 re-feeds.
            "sessionEnd": always,
        }

    def command_files(self, script: str, python: str) -> dict[str, str]:
        files = {}
        for command, name in self.commands.items():
            head = front_matter(name, command, "" if command == "loop" else USER_ONLY)
            more = f"\n{self.LOOP_SKILL}" if command == "loop" else ""
            files[f".cursor/skills/{name}/SKILL.md"] = f"{head}\n\n{command_text(command)}\n{more}"
        return files


class Codex(Host):
    """Codex CLI."""

    name = "codex"
    refeed_form = (5_000, True)  # Codex cuts a whole re-feed near 10,000 bytes.
    limits_bytes = True
    counts_tokens = True
    can_commit = False
    answer_ends_turn = True
    approval = (
        "and you must start `codex` here once and approve the hooks. A CI job can add `-- "
        "--dangerously-bypass-hook-trust` to `script`, which runs all of the project's hooks"
    )
    shell_variable = conversation_variable = "CODEX_SESSION_ID"
    turn_key = "turn_id"
    shell_tools = ("Bash",)
    edit_tools = ("apply_patch",)
    mcp_prefix = "mcp__"
    question_event, question_tool = "PreToolUse", "request_user_input"
    command_prefix = "$"
    aliases = {f"ralph:{command}": command for command in COMMAND_DESCRIPTIONS}
    permissions = ["--sandbox", "workspace-write"]
    permission_flags = (
        "^-[sp]|^--(sandbox|profile|approve-for-me|full-auto|yolo|dangerously-bypass-approvals)"
        "|(sandbox_mode|default_permissions) *="
    )
    settings_file = ".codex/hooks.json"
    has_windows_command = True
    plugin_script = '"${PLUGIN_ROOT}/ralph.py"'

    # The kind of an error that is worth waiting out: '{"...": {"http_status_code": 503}}'.
    TEMPORARY_ERROR = r'_limit|internal_server_error|overloaded|"http_status_code": (429|5)'
    # Hooks run in the folder where Codex was started, and no variable names the project's top.
    GO_TO_TOP = 'until [ -f {} -a -d .codex ] || [ "$PWD" = / ]; do cd .. || exit 1; done; '

    def read_caller(self, payload: Json, home: Path) -> Caller:
        transcript = payload.get("agent_transcript_path") or payload.get("transcript_path")
        return super().read_caller(payload | {"transcript_path": transcript}, home)

    def read(self, payload: Json) -> Event | None:
        name = text_at(payload, "hook_event_name")
        is_main_agent = "agent_id" not in payload
        if name == "UserPromptSubmit" and is_main_agent:
            text = text_at(payload, "prompt").strip()
            return self.read_command(text) or Prompt(text=text, may_be_queued=True)
        if name == "PreToolUse" and self.is_action(payload):
            return ActionStart(command=self.shell_command(payload))
        if name == "PostToolUse" and self.is_action(payload):
            return self.read_action(payload)
        if name == "Stop":
            return TurnEnd(message=unescape(text_at(payload, "last_assistant_message")))
        if name == "SubagentStop":
            return SubagentEnd()
        if name == "Interrupt" and is_main_agent:
            return Interrupt(may_be_signal=True)
        return super().read(payload)

    def read_action(self, payload: Json) -> Action:
        """Return a tool call that has ended. Only the transcript has its exit code and folder."""
        entries = last_entries(text_at(payload, "transcript_path"), 2**23)  # They hold the output.
        items = (value_at(entry, "payload", "item") for entry in entries)
        id = text_at(payload, "tool_use_id")
        item = next((item for item in items if id and value_at(item, "id") == id), None)
        if payload["tool_name"] in self.edit_tools:
            changes = value_at(item, "changes")
            listed = re.findall(r"(?m)^[AMD] (.+)", text_at(payload, "tool_response"))
            return Action(edited=list(changes) if isinstance(changes, dict) else listed)
        code = value_at(item, "exit_code")
        failure = None if code == 0 else f"failed (exit {code})"
        if code is None:
            failure = "has no exit code, which is only in Codex's transcript (avoid --ephemeral)"
        return Action(
            command=self.shell_command(payload),
            folder=self.path_of_url(text_at(item, "cwd")),
            failure=failure,
            seconds=number_at(item, "duration", "secs"),
        )

    def path_of_url(self, url: str) -> str:
        """Return the path in a URL such as file:///my%20project."""
        path = url.removeprefix("file://").encode("utf-8", "replace")
        path = re.sub(rb"%([0-9A-Fa-f]{2})", lambda code: bytes([int(code[1], 16)]), path)
        return os.fsdecode(path)

    def read_usage(self, entry: Json) -> Usage | None:
        if entry.get("type") != "token_usage_record":
            return None
        used = value_at(entry, "payload", "usage")
        cached = count_at(used, "cached_input_tokens")
        new, output = count_at(used, "input_tokens") - cached, count_at(used, "output_tokens")
        return text_at(entry, "payload", "response_id"), new, output, cached

    def last_error(self, transcript: str) -> HostError | None:
        for entry in last_entries(transcript):
            if text_at(entry, "payload", "type") in ("task_started", "task_complete"):
                message = text_at(entry, "payload", "error", "message")
                kind = json.dumps(value_at(entry, "payload", "error", "codex_error_info"))
                is_cut_off = message.startswith("stream disconnected")
                is_temporary = is_cut_off or bool(re.search(self.TEMPORARY_ERROR, kind))
                return HostError(text=message, server_fault=is_temporary) if message else None
        return None

    def write(self, payload: Json, reply: Reply) -> Json:
        # No hook can halt Codex, and it ignores a reply that has a key which it does not know.
        is_shown = payload.get("hook_event_name") != "SessionEnd"
        reply.notice = (reply.notice or reply.halt) if is_shown else ""
        reply.halt = ""
        return super().write(payload, reply)

    def headless(self, args: list[str], *, piped: bool) -> list[str]:
        needs_skip = not common_git_folder(resolve()) and "--skip-git-repo-check" not in args
        skip = ["--skip-git-repo-check"] if needs_skip else []
        return ["codex", "exec", *skip, *args, "-" if piped else "--"]

    def install_warnings(self) -> list[str]:
        return [
            "Codex skips hooks that you have not approved. Start `codex` here and approve them "
            'under "Hooks need review"; until then, `codex exec` skips them without a word.'
        ]

    def hooks(self, script: str, python: str) -> Hooks:
        # Python exits 2 for a missing script, which would block a prompt or continue a turn.
        command = self.hook_command(script, python) + " || exit 1"
        windows = command.replace(" || ", "; if ($?) { exit 0 }; ")  # PowerShell 5.1 has no ||.
        command = (self.GO_TO_TOP.format(script) if script != self.plugin_script else "") + command
        always = hook_entry(command, commandWindows=windows)
        briefly = hook_entry(command, commandWindows=windows, timeout=3)  # Codex allows no more.
        tools = hook_entry(self.unless_idle(f"{{ {command}; }}"), commandWindows=windows)
        return {
            "UserPromptSubmit": always,
            "SessionStart": {"matcher": "compact"} | always,
            "PreToolUse": {"matcher": f"{self.action_matcher}|^{self.question_tool}$"} | tools,
            "PostToolUse": {"matcher": self.action_matcher} | tools,
            "PermissionRequest": tools,
            "Stop": always,
            "SubagentStop": always,
            "Interrupt": briefly,
            "SessionEnd": briefly,
        }

    def command_files(self, script: str, python: str) -> dict[str, str]:
        files = {}
        for command, name in self.commands.items():
            text = command_text(command)
            if command == "loop":
                text += (
                    f'\n\nIf no note that starts "{BRIEFING_MARK}" came with this command, tell '
                    "the user that no loop is running, because Ralph's hooks are not approved."
                )
            files[f".agents/skills/{name}/SKILL.md"] = f"{front_matter(name, command)}\n\n{text}\n"
            policy = f"{SIGNATURE}\npolicy:\n  allow_implicit_invocation: false\n"
            files[f".agents/skills/{name}/agents/openai.yaml"] = policy
        return files


HOSTS: dict[str, Host] = {host.name: host for host in (Claude(), Gemini(), Cursor(), Codex())}
DEFAULT_HOST = HOSTS["claude"]


def host_named(name: str | None) -> Host:
    """Return the host of this name. A terminal, or a host of a later release, gets the default."""
    return HOSTS.get(name or "", DEFAULT_HOST)


def likely_host(loop: Loop) -> Host:
    """Return a loop's host. Until it has one, return the first that its project is wired to."""
    name = (loop.settings.fresh and loop.run.host) or loop.session.host
    if name:
        return host_named(name)
    for host in HOSTS.values():
        settings = peek(loop.root / host.settings_file)
        if host.approval and f"hook --host {host.name}" in settings:
            return host
    return DEFAULT_HOST


def read_payload() -> Json:
    """Return what the host has sent to the hook."""
    text = decode(sys.stdin.buffer.read(MAX_PAYLOAD_BYTES))
    if sys.stdin.buffer.read(1):
        raise RalphError("The hook's input is over 50 MB, and was not read.")
    if not text and "CURSOR_VERSION" in os.environ:  # Its input can miss Claude's chain of `||`.
        return {"cursor_version": os.environ["CURSOR_VERSION"]}
    payload = parse_object(text)
    if payload is None:
        raise RalphError("The hook's input is not a JSON object. Only a host should run it.")
    return payload


def wired_host(args: list[str]) -> Host:
    """Return the host that a hook's arguments name. A hook that names none is Claude Code's."""
    name = " ".join(args).removeprefix("--host").strip(" =") if args else DEFAULT_HOST.name
    if name not in HOSTS:
        raise RalphError(f"A hook takes only --host {'|'.join(HOSTS)}. Run install again.")
    return HOSTS[name]


# ===== Options ====================================================================================

MAX_PROMPT_BYTES = 1024 * 1024
MAX_VALUE_LENGTH = 2_000  # of an option's value
ARGUMENTS_FILE = ".ralph-args.txt"  # written by an agent whose prompt hook did not run

# The help shows this table, and the parser reads it. A placeholder says how a value is parsed.
OPTION_TABLE = """\
  --completion-check CMD      Done only if CMD passes on the final files
  --completion-spec FILE      Build a spec (a file or a folder) until an audit is clean
  --tasks FILE                Work through a Markdown checklist or a prd.json, one task a turn
  --protect PATH              Done only if these files are unchanged; repeat it or use commas
  --allow-test-changes        With a check: accept tests that were changed or deleted
  --max-iterations N          At most N turns (default 50; 0 is unlimited)
  --unlimited                 Drop the default cap
  --max-tokens AMOUNT         Stop the agent after this many, such as 500k or 2M
  --max-duration TIME         Finish after this long, such as 90m or 8h
  --stall-limit N             End after N idle turns in a row (default 5)
  --completion-promise TEXT   Done at <promise>TEXT</promise>
  --completion-regex ERE      Done when that tag's text matches
  --promise-case-insensitive  Ignore case in both
  --no-promise                Never done: repeat the prompt until a limit is reached
  --prompt-file FILE          Read the prompt from a file; edit it to steer
  --fresh                     In a terminal: a new conversation for each turn
  --run-retries N             With --fresh: repeat a crashed run up to N times (default 3)
  --resume                    As the first word: go on with a loop, or steer it
"""
OPTIONS = dict(re.findall(r"(?m)^  (--\S+) ?(\S*)  ", OPTION_TABLE))  # placeholders, by their flags
OPTIONS["--promise"] = "TEXT"

# The flags that count in mid-sentence. The others count only at the start or the end of a line.
ANYWHERE = r"""(?x) -- (?: completion-check | (?: completion- )? promise | completion-regex
    | max-iterations | max-duration | stall-limit | prompt-file ) $"""

IF_PROSE = "If it is part of the task, put it in `backticks`."
UNITS = {"TIME": {"s": 1, "m": 60, "h": 3600}, "AMOUNT": {"k": 1_000, "m": 1_000_000}}

# How each kind of number is written, and what a refusal calls it.
NUMBERS = {
    "N": (r"\d{1,9}", "a whole number such as 20"),
    "TIME": (r"0|(\d{1,6}(\.\d+)?[smh]){1,3}", "a time such as 90m or 8h"),  # also 1h30m
    "AMOUNT": (  # also 200000 and 200,000
        r"\d{1,12}|\d{1,3}([,_]\d{3}){1,3}|\d{1,6}(\.\d{1,3})?[km]",
        "an amount such as 500k or 2M",
    ),
}

POSIX_CLASSES = {  # as in the C locale
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:blank:]": r" \t",
    "[:cntrl:]": r"\x00-\x1f\x7f",
    "[:digit:]": "0-9",
    "[:graph:]": "!-~",
    "[:lower:]": "a-z",
    "[:print:]": " -~",
    "[:punct:]": r"!-/:-@\[-`{-~",
    "[:space:]": r" \t-\r",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9A-Fa-f",
}
WORD_EDGES = {r"\<": r"\b(?=\w)", r"\>": r"\b(?<=\w)"}

# The parts of a pattern that Python reads differently from `grep -E`, such as \< or [^[:digit:]x].
ERE_PART = r"""(?x)
    \\.
  | \[ (?P<negated> \^? )
       (?P<members> \]? (?: \[:\w+:\] | (?! \[:\w+:\] ) [^\]] )* )
    \]
"""


def translate_ere_part(part: Match) -> str:
    """Return Python's form of one escape or bracket expression."""
    if part["members"] is None:
        return WORD_EDGES.get(part[0], part[0])
    members = re.findall(r"(?s)\[:\w+:\]|.", part["members"])
    ranges = "".join(POSIX_CLASSES[name] if len(name) > 1 else re.escape(name) for name in members)
    return "[" + part["negated"] + ranges.replace(r"\-", "-") + "]"


def compile_ere(pattern: str, *, ignore_case: bool = False) -> re.Pattern[str]:
    """Compile a pattern that is written as for `grep -E`."""
    try:
        translated = re.sub(ERE_PART, translate_ere_part, pattern)
        return re.compile(translated, re.IGNORECASE if ignore_case else 0)
    except (re.error, KeyError, OverflowError, RecursionError) as error:
        raise RalphError(f"--completion-regex is not a valid pattern ({error}). Fix it.") from None


def parse_number(name: str, text: str, kind: str = "N") -> int:
    """Return a count, or a number of seconds or tokens. `name` says in a refusal what it is for."""
    pattern, example = NUMBERS[kind]
    if not re.fullmatch(pattern, text.lower(), re.ASCII):
        raise RalphError(f"{name} takes {example}, not '{shorten(text, 40)}'.")
    parts = re.findall(r"([\d.]+)([a-z]?)", re.sub("[,_]", "", text.lower()))
    total = sum(float(number) * (UNITS[kind][unit] if unit else 1) for number, unit in parts)
    return max(1, round(total)) if total else 0


def parse_value(flag: str, text: str) -> str | int:
    """Return the value of an option as the settings hold it. Refuse a bad one."""
    kind = OPTIONS[flag]
    if kind == "TEXT":
        text = squeeze(re.sub("</?promise>", "", text))
    if not 0 < len(text.strip()) <= MAX_VALUE_LENGTH:
        raise RalphError(f"{flag} needs a value, of up to {MAX_VALUE_LENGTH} characters.")
    if kind in NUMBERS:
        return parse_number(flag, text, kind)
    if kind == "ERE":
        compile_ere(text)  # A bad pattern is refused now, while the user is still there.
        return text
    return text.strip()


def check_prompt_size(size: int) -> None:
    """Refuse a prompt that has this many bytes at least, if that is too many."""
    if size > MAX_PROMPT_BYTES:
        raise RalphError("The prompt is over 1 MB. Shorten it, and let it name files to read.")


def field_of(flag: str) -> str:
    """Return the name that an option has in a request, and in a loop's settings."""
    return "completion_promise" if flag == "--promise" else flag[2:].replace("-", "_")


def as_texts(options: Json) -> dict[str, str]:
    """Return each option's value as JSON, in which form a state file can hold any of them."""
    return {name: json.dumps(value) for name, value in options.items()}


class Request:
    """What a user asked for with the loop command: some text, and options by their field names."""

    def __init__(self, *, text: str = "", options: Json | None = None) -> None:
        self.text = text
        self.options = options or {}
        self.file: Request | None = None  # what its --prompt-file holds, once that has been read

    @property
    def terms(self) -> Json:
        """The options as a loop's settings hold them."""
        return ({"max_iterations": 0} if "unlimited" in self.options else {}) | self.options

    def add(self, flag: str, text: str = "") -> None:
        """Add an option, with the text of its value if it takes one."""
        kind, field = OPTIONS[flag], field_of(flag)
        try:
            value = parse_value(flag, text) if kind else True
        except RalphError as error:
            raise RalphError(f"{error} {IF_PROSE}") from None
        if kind == "CMD":
            refuse_hidden_result(text)
        if kind == "PATH":  # It can be repeated.
            self.options[field] = [*list_at(self.options, field), value]
        elif self.options.setdefault(field, value) != value:
            raise RalphError(f"{flag} has two values. {IF_PROSE}")


# ===== Typed text =================================================================================
# The loop command is prose with options in it, and everything but the options reaches the agent
# unchanged. `match_flag` says what a flag is, and `add_options` where it counts, both in a chat's
# text and in a shell's words. People paste lines that were written for a shell into a chat, so
# around the options, quotes and backslashes mean there what they would in one.

QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
FLAG = r"[-\u2013\u2014]{1,3}[A-Za-z][A-Za-z0-9_-]*"  # Editors turn -- into a long dash.
ESCAPED_QUOTES = {'"': '\\"', "'": "'\\''"}  # how a shell writes a quote inside the same quotes
CONTINUATION = r"\\[ \t]*\n"  # a backslash at the end of a line
WORD_END = rf"(?=\s|$|{CONTINUATION})"
BARE_WORD = rf"(?:{CONTINUATION}(?=[^\s-])|(?!{CONTINUATION})\S)+"  # A continuation may split it.
GAP = rf"(?:[^\S\n]|{CONTINUATION})*"  # between two words of one line
LINE_END = r"[^\S\n]*\\?[^\S\n]*(?:\n|$)"
INDENTED_CODE = r"\n(?: {4}|\t)[ \t]*[^\s*-].*\Z"  # up to a flag: "\n    python train.py "
Typed = tuple[str, str, bool]  # a flag, its value, and whether that is one word with no quotes
OTHER_FLAGS = ("--project", "--all", "--allow", "--run")  # common, and only look like near misses

# The next flag, or the next piece of code, in which flags are prose: `solve --max-iterations 9`.
CODE_OR_FLAG = rf"""(?x)
    ``` [\s\S]*? ``` | ~~~ [\s\S]*? ~~~
  | `{{1,2}} [^`\n]+ `{{1,2}}
  | (?<!\S) {FLAG}
"""

# What follows a flag such as --check if it is meant as an option: a value in quotes, or a few words
# that end the text. Not as in "make ruff --check pass" or "fix --check, which is broken".
VALUE_FOLLOWS = r"""(?x) (?! [ ] (?: pass | succeed | flag | option | is \b ) )
    (?: [= ] ["'`\u201c\u2018]
      | (?: [= ]+ (?! -- ) [^\s=]+ ){1,3} (?<! [.,] ) [ \\]* (?: $ | \n | -- ) )
"""

# An option that Ralph does not have, with its value if it has one: --model "big one".
UNKNOWN_OPTION = r"""(?x)
    (?P<flag> --? [A-Za-z] [\w-]* )
    (?: [=\s] \s* (?: "[^"]*" | '[^']*' | (?! --?[A-Za-z] ) \S+ ) )?
"""
MONEY = r"(?i:(?<![a-z])(?:budget|cost|dollar|spend|usd)s?(?![a-z]))|Budget|Cost"  # --max-cost

# A whole prompt with which a shell would read a file: "$(cat plan/job.md)".
FILE_SUBSTITUTION = r"""(?x)
    (?P<quote> "? ) \$\( \s* (?: cat \s | < ) \s*
    (?P<path> "[^"]+" | '[^']+' | (?: \\[ ] | [^\s()|;&] )+ )
    \s* \) (?P=quote)
"""


def within_edits(word: str, other: str, edits: int) -> bool:
    """Tell whether this many added, dropped or changed letters turn one word into the other."""
    if word == other:
        return True
    if edits == 0 or abs(len(word) - len(other)) > edits:
        return False
    if word[:1] == other[:1]:
        return within_edits(word[1:], other[1:], edits)
    shorter = [(word[1:], other[1:]), (word[1:], other), (word, other[1:])]
    return any(within_edits(left, right, edits - 1) for left, right in shorter)


def is_near_miss(word: str, flag: str) -> bool:
    """Tell whether a word is probably this flag, misspelt or cut short."""
    # The shorter a name, the sooner a change makes another word of it: --profile, or --tests.
    new_letters = 2 if len(flag) >= 10 else 1
    edits = 2 if len(flag) >= 8 else 1
    if len(set(word) - set(flag)) > new_letters:
        return False
    return within_edits(word, flag, edits) or (len(word) > 4 and flag.startswith(word))


def match_flag(word: str, before: str, after: str, *, first: bool, in_group: bool) -> str | None:
    """Return the flag that a word is, or None if it is prose. Refuse one that may be a mistake."""
    spelling = re.sub("^-?[\u2013\u2014]+-?", "--", word)
    if spelling == "--resume" and not first:
        raise RalphError(f"--resume counts only as the first word. {IF_PROSE}")
    if spelling in OPTIONS:
        return spelling
    meant = [flag for flag in OPTIONS if is_near_miss(spelling.lower(), flag)]
    in_full = OPTIONS.keys() & {f"--completion{spelling[1:]}", f"--max{spelling[1:]}"}
    value = " ".join(after.split(" ")[:2]) if first else after  # The prompt may follow it.
    if in_full and not follows_article(before) and re.match(VALUE_FOLLOWS, value):
        meant = list(in_full)
    if meant and spelling not in OTHER_FLAGS:
        raise RalphError(f"{word} is not an option. Did you mean {' or '.join(meant)}? {IF_PROSE}")
    if in_group:
        raise RalphError(f"Ralph has no {word}. If it is part of a value, quote that. {IF_PROSE}")
    return None


def follows_article(before: str) -> bool:
    """Tell whether a flag is spoken of, as in "add a --tasks flag"."""
    words = before.lower().split()
    return len(words) > 1 and words[-1] in ("a", "an", "the")


def misplaced(flag: str) -> RalphError:
    """Return the refusal of a flag that stands in a sentence."""
    return RalphError(
        f"{flag} counts only among the options at the start or the end of a line. {IF_PROSE}"
    )


def add_options(request: Request, group: list[Typed], before: str, after: str) -> None:
    """Add adjacent options if they count there, given the prose around them on their line."""
    before, after = before.strip(), after.strip()
    for number, (flag, value, is_bare) in enumerate(group, 1):
        kind = OPTIONS[flag]
        may_go_on = is_bare and kind in ("TEXT", "ERE", "CMD", "PATH", "FILE")
        if may_go_on and number == len(group) and after and after[0] not in QUOTES:
            paths = {
                "--protect": " Join several paths with commas.",
                "--completion-spec": f" For several, name their folder: {Path(value).parent}/",
            }
            raise RalphError(
                f"It is unclear where the value of {flag} ends. Put it in quotes, and put the "
                f"prompt before the options.{paths.get(flag, '')} {IF_PROSE}"
            )
        in_sentence = (before and after) or (kind and follows_article(before))
        if in_sentence and not re.match(ANYWHERE, flag):
            raise misplaced(flag)
        request.add(flag, value)


def refuse_unknown_options(prompt: str, after_quotes: str) -> None:
    """Refuse an option that Ralph does not have, where it cannot be meant as part of the task.

    `after_quotes` is the text that follows a quoted prompt, if the prompt opens with quotes.
    """
    is_only_options = not re.sub(UNKNOWN_OPTION, "", prompt).strip()
    if option := re.match(UNKNOWN_OPTION, prompt if is_only_options else after_quotes.lstrip()):
        raise RalphError(f"Ralph does not understand {option['flag']} there. {IF_PROSE}")
    ending = prompt[-200:]
    for option in reversed(list(re.finditer(UNKNOWN_OPTION, ending))):
        if ending[option.end() :].strip() or ending[: option.start()][-1:].strip():
            return
        if re.search(MONEY, option["flag"]):
            raise RalphError(
                f"Ralph has no {option['flag']}, and would not keep to it. "
                f"Limit the loop with --max-tokens or --max-iterations. {IF_PROSE}"
            )
        ending = ending[: option.start()]


def unquote(quoted: str) -> str:
    """Return the text between two quotes, with any escaped quotes in it restored."""
    quote = quoted[0]
    return quoted[1:-1].replace(ESCAPED_QUOTES.get(quote, quote), quote)


def bare_quote(quote: str) -> str:
    """Return a pattern for a quote that is neither escaped nor an apostrophe within a word."""
    if quote not in "'\u2019":
        return rf"(?<!\\){quote}"
    return rf"(?!(?<=\w){quote}\w)(?<!\\)(?<!\\'){quote}(?!\\'')"


class TextParser:
    """Splits typed text into the prompt and the options."""

    def __init__(self, text: str) -> None:
        text = text.replace("\r\n", "\n").strip()
        self.text = re.sub(rf"^{CONTINUATION}\s*", "", text)
        self.request = Request()
        self.quoted_to = 0  # the end of the quotation that the prose opens with

    def match(self, pattern: str, position: int) -> Match | None:
        """Match a pattern at a position in the text."""
        return re.compile(pattern).match(self.text, position)

    def parse(self) -> Request:
        """Return the options, with all the text around them as the prompt."""
        pieces = []
        kept = position = 0  # The text before `kept` is in `pieces`, or was an option.
        quotation = None  # that the prose opens with; known once the first prose is reached
        while True:
            pattern = r"\S" if quotation is None else CODE_OR_FLAG
            found = re.compile(pattern).search(self.text, position)
            if not found:
                break
            start = found.start()
            end = self.read_options(start)
            if end > start:
                prose = self.text[kept:start].rstrip(" \t")
                pieces.append(re.sub(rf"{CONTINUATION}\Z", "", prose).rstrip(" \t"))
                kept = position = self.skip_gap(end, after=pieces[-1])
            elif quotation is None:
                position = self.quoted_to = self.end_of_quotation(start)
                quotation = self.text[start:position]
            else:
                position = found.end()
        self.read_prompt(("".join(pieces) + self.text[kept:]).strip(), quotation or "")
        return self.request

    def read_prompt(self, prompt: str, quotation: str) -> None:
        """Take the text that is left around the options as the prompt."""
        if file := re.fullmatch(FILE_SUBSTITUTION, prompt):
            self.request.add("--prompt-file", file["path"].strip("\"'").replace("\\ ", " "))
        elif quotation and prompt == quotation:
            self.request.text = unquote(prompt).strip()
        else:
            after_quotes = prompt[len(quotation) :] if quotation else ""
            refuse_unknown_options(prompt, re.sub(CONTINUATION, " ", after_quotes))
            self.request.text = prompt

    def skip_gap(self, position: int, *, after: str) -> int:
        """Return where the prose goes on after some options, which leave no blank line behind."""
        began_line = after == "" or after.endswith("\n")
        gap = self.match(rf"{GAP}\n?" if began_line else rf"{GAP}\\(?=[ \t]*(?:\n|$))", position)
        return gap.end() if gap else position

    def end_of_quotation(self, start: int) -> int:
        """Return the end of the quotation that opens at `start`, or `start` if there is none."""
        closer = QUOTES.get(self.text[start])
        if not closer:
            return start
        end = re.compile(bare_quote(closer)).search(self.text, start + 1)
        return end.end() if end and self.match(WORD_END, end.end()) else start

    def read_options(self, start: int) -> int:
        """Read the adjacent options at `start`. Return their end, or `start` if there is prose."""
        group: list[Typed] = []
        before = self.text[max(0, start - 200) : start].rpartition("\n")[2]
        end = start
        while word := self.match(rf"{GAP}({FLAG})", end):
            rest = self.text[word.end() : word.end() + 200]
            flag = match_flag(word[1], before, rest, first=end == 0, in_group=bool(group))
            if not flag:
                return start
            value, is_bare, end = self.read_value(flag, word.end())
            group.append((flag, value, is_bare))
        line = re.sub(CONTINUATION, " ", self.text[max(self.quoted_to, start - 2000) : start])
        if group and re.search(INDENTED_CODE, line):
            raise RalphError(f"{group[0][0]} is in an indented line, which may be code. {IF_PROSE}")
        after = "" if self.match(LINE_END, end) else self.text[end : end + 200]
        if start and after and len(group) == 1 and not OPTIONS[group[0][0]]:
            raise misplaced(group[0][0])  # Only a line break may have put it at a line's start.
        add_options(self.request, group, before, after)
        return end

    def read_value(self, flag: str, start: int) -> tuple[str, bool, int]:
        """Return the value after a flag, whether it is bare, and where it ends. It may be empty."""
        kind = OPTIONS[flag]
        if not kind and not self.match(WORD_END, start):
            raise misplaced(flag)
        space = r"\s" if re.match(ANYWHERE, flag) else r"[^\S\n]"
        word = self.match(rf"(?:=|(?:{space}|{CONTINUATION})+)({BARE_WORD})", start)
        if not kind or not word or re.match(r"(--|\u2014)[a-z]", word[1]):
            return "", False, start
        if word[1][0] not in (*QUOTES, "`"):
            return re.sub(CONTINUATION, "", word[1]), True, word.end()
        quoted = self.read_quoted_value(flag, word.start(1))
        return unquote(quoted), False, word.start(1) + len(quoted)

    def read_quoted_value(self, flag: str, start: int) -> str:
        """Return the value whose opening quote is at `start`, with its quotes."""
        closer = QUOTES.get(self.text[start], "`")
        # As in a shell, a backslash escapes the next character only between double quotes.
        character = r"\\.|[^\\\n]" if closer == '"' else r"'\\''|(?!'\\'')."
        quoted = self.match(rf".((?:{character})*?){closer}{WORD_END}", start)
        if not quoted:
            raise RalphError(f"The value of {flag} has an unclosed quote. Close it on that line.")
        inner_quotes = re.findall(bare_quote(closer), quoted[1])
        if len(inner_quotes) % 2 or self.match(rf"{GAP}(?:&&|\|\|?|;)\s", quoted.end()):
            raise RalphError(
                f"It is unclear where the value of {flag} ends. Put all of it in one pair of "
                "quotes, and use the other kind of quote inside."
            )
        return quoted[0]


def parse_text(text: str, host: Host = DEFAULT_HOST) -> Request:
    """Return the prompt and the options in text that was typed in a chat or saved in a file."""
    check_prompt_size(len(text) - 5 * MAX_VALUE_LENGTH)  # Some of it may be options.
    request = TextParser(text).parse()
    if request.options.keys() & {"fresh", "run_retries"}:
        raise RalphError(
            "--fresh and --run-retries need a terminal, where a shell starts each conversation:\n"
            f"{terminal_command('setup --fresh PROMPT')} && {script_command(host)}\n{IF_PROSE}"
        )
    return request


def parse_words(words: list[str]) -> Request:
    """Return the prompt and the options in words that a shell has already split."""
    request, rest = Request(), list(words)
    prose: list[str] = []
    while rest:
        before = " ".join(prose[-2:])
        group = take_options(rest, before, first=len(rest) == len(words))
        add_options(request, group, before, as_typed(rest[:1]))
        if rest:
            prose.append(rest.pop(0))
    request.text = " ".join(prose).replace("\r\n", "\n").strip()
    was_quoted = bool(prose) and len(prose[0].split()) > 1
    if len(prose) > 1 or not was_quoted:
        refuse_unknown_options(request.text, " ".join(prose[1:]) if was_quoted else "")
    return request


def take_options(words: list[str], before: str, *, first: bool) -> list[Typed]:
    """Remove the options at the head of a shell's words, and return them."""
    group: list[Typed] = []
    while word := words and re.fullmatch(rf"(?s)({FLAG})(?:[=\xa0](.*)|([,.:;]\S*))?", words[0]):
        after = words[0][len(word[1]) :] + as_typed(words[1:5])
        flag = match_flag(word[1], before, after, first=first and not group, in_group=bool(group))
        if not flag:
            break
        del words[0]
        kind, value = OPTIONS[flag], word[2]
        if word[3] or (not kind and value is not None):
            raise misplaced(flag)
        if kind and value is None and words and not re.fullmatch(r"--[a-z]\S*", words[0]):
            value = words.pop(0)
        # A shell leaves no trace of quotes. A promise or a pattern is usually one word.
        is_bare = kind in ("PATH", "FILE") or (kind == "CMD" and len((value or "").split()) == 1)
        group.append((flag, value or "", is_bare))
    return group


def as_typed(words: list[str]) -> str:
    """Return a shell's words as they were probably typed, each after a space."""
    quoted = [word for word in words if len(word.split()) > 1 and not os.path.exists(word)]
    return "".join(f' "{word}"' if word in quoted else f" {word}" for word in words)


def read_prompt_file(path: Path) -> Request:
    """Return the prompt and the options in a file."""
    if not path.is_file():
        raise RalphError(f"{path} is not a file. Check the path after --prompt-file.")
    check_prompt_size(path.stat().st_size // 3)  # which allows for UTF-16 and for options
    text = read_text(path)
    if path.name.endswith(ARGUMENTS_FILE):
        path.unlink()
    return parse_text(text)


# ===== Install ====================================================================================

# Plain words, of which the first may be a quoted path: "/my tools/python" -X utf8
PYTHON_COMMAND = r"""(?x)
    (?: " [^"$`!]* [^"$`!\\] " | [\w./:\\~+-]+ )
    (?: [ ] [\w.+-]+ )*
"""
RALPH_HOOK = r"""(?<![\w.-])ralph\.py["']? (stop-)?hook\b"""  # python3 ralph.py stop-hook
WIRED_SCRIPT = r'-IS (?:\\"(?:\$\{CLAUDE_PROJECT_DIR\}/)?)?([\w ./-]*ralph\.py)(?:\\")? hook'

# The parts of a hook's command that serve only to run Ralph: "exit 1", or "cd ..".
HOOK_PLUMBING = r"""(?x:
    (?: do [ ]+ )? cd [ ] .* | exit [ ] \d | true | done | \} |
  | (?: \{ [ ] )? until [ ] \[ [ ] -f [ ] .* | \[ [ ] "\$PWD" .* | test [ ] -f [ ] \.git/HEAD .*
)"""


def without_ralph(entries: list[object]) -> list[object]:
    """Return an event's entries without the handlers that run Ralph. Refuse one that does more."""
    kept: list[object] = []
    for entry in entries:
        handlers, command = list_at(entry, "hooks"), text_at(entry, "command")
        parts = [part.strip() for part in re.split(r"[;|\n]|&&|\s&\s", command)]
        if isinstance(entry, dict) and handlers:
            others = without_ralph(handlers)
            if others:
                kept.append(entry | {"hooks": others})
        elif not re.search(RALPH_HOOK, command):
            kept.append(entry)
        elif not all(re.match(rf"(?!\w+=).*{RALPH_HOOK}|{HOOK_PLUMBING}$", p) for p in parts):
            raise RalphError(f"The hook `{shorten(command)}` does more than run Ralph. Split it.")
    return kept


def merge_hooks(settings: Json, ours: Hooks) -> Json:
    """Return the settings with these entries in place of Ralph's earlier ones."""
    old = settings.get("hooks", {})
    if not isinstance(old, dict) or not all(isinstance(old.get(name, []), list) for name in ours):
        raise RalphError('Its "hooks" is not an object with a list for each event.')
    hooks = dict(old)
    for name in old | ours:
        before = list_at(old, name)
        entries = without_ralph(before)
        if name in ours:
            place = before.index(ours[name]) if ours[name] in before else len(entries)
            entries.insert(place, ours[name])
        if entries:
            hooks[name] = entries
        elif before:
            del hooks[name]
    if hooks:
        return settings | {"hooks": hooks}
    return {key: value for key, value in settings.items() if key != "hooks" or not old}


def put_file(path: Path, text: str) -> None:
    """Write a file of the project. If it is a link, write the file that it points to."""
    target = resolve(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_file(target, text)


def remove_file(path: Path) -> None:
    """Delete a file of the project, and the folders that this leaves empty."""
    if not path.exists():
        return
    path.unlink()
    for folder in list(path.parents)[:-1]:
        if folder.is_symlink() or any(folder.iterdir()):
            return
        folder.rmdir()


def change_hooks(host: Host, ours: Hooks) -> None:
    """Put these entries in place of Ralph's in a host's settings, and keep everything else."""
    path = Path(host.settings_file)
    text = read_text(path)
    settings = parse_object(text.strip() or "{}")
    if settings is None:
        raise RalphError("It has comments, or is not a JSON object.")
    merged = merge_hooks(host.required_settings | settings if ours else settings, ours)
    if merged == settings:
        return
    if merged in ({}, host.required_settings):
        remove_file(path)
        return
    found = re.search(r'\n([ \t]+)"', text)
    indent = found[1] if found else "  "
    put_file(path, json.dumps(merged, indent=indent, ensure_ascii=False) + "\n")


def wire(host: Host, script: str, python: str) -> list[str]:
    """Wire a host to a script in the current folder, or to none. Return what is left to do."""
    named = f"${{{host.home_variable}}}/{script}" if host.home_variable else script
    named = f'"{named}"' if re.search("[$ ]", named) else named
    if WINDOWS and not python and not host.has_windows_command:  # PowerShell 5.1 has no ||.
        has_launcher = any(os.path.exists(f"{folder}/py.exe") for folder in os.get_exec_path())
        python = "py -3" if has_launcher else "python"
    ours = host.hooks(named, python) if script else {}
    left = []
    try:
        change_hooks(host, ours)
    except RalphError as error:
        lines = json.dumps(merge_hooks(host.required_settings, ours), indent=2)
        remedy = f"Paste this in:\n{lines}" if script else "Delete the hooks that run ralph.py."
        left.append(f"{host.settings_file} was left untouched. {error} {remedy}")
    for name, text in host.command_files(named, python).items():
        is_ours = not os.path.lexists(name) or SIGNATURE in peek(Path(name))
        if is_ours and script:
            put_file(Path(name), text)
        elif is_ours:
            remove_file(Path(name))
        elif script:
            left.append(f"{name} is not Ralph's, and was kept. Rename it and install again.")
    return left


def wire_all(hosts: list[str], script: str, python: str) -> None:
    """Wire or unwire each host as far as it can be, and then report what is left to do."""
    if left := [line for host in hosts for line in wire(HOSTS[host], script, python)]:
        raise RalphError(join_lines(*left))


def place_for_script() -> str:
    """Return where the project's copy of this script is, or should be, from the current folder."""
    here = resolve()
    if SCRIPT.is_relative_to(here) and SCRIPT.name == "ralph.py":
        is_nested = worktree_of(SCRIPT.parent) != worktree_of(here) and common_git_folder(SCRIPT)
        if not is_nested and not is_ignored_folder(worktree_of(here), SCRIPT.parent):
            return relative_name(SCRIPT, here)
    settings = " ".join(peek(Path(host.settings_file)) for host in HOSTS.values())
    wired = (name for name in re.findall(WIRED_SCRIPT, settings) if script_version(Path(name)))
    return next((name for name in wired if resolve(here, name).is_relative_to(here)), "ralph.py")


def install(store: Store, hosts: list[str], python: str) -> None:
    """Copy this script into the current folder, and wire hosts to it."""
    if python and not re.fullmatch(PYTHON_COMMAND, python):  # A syntax error can loop a host.
        raise RalphError("""--python takes plain words, like 'py -3' or '"/my tools/python"'.""")
    if resolve() == resolve(path="~"):
        raise RalphError(
            "Hooks in your home folder would run any project's own ralph.py. Run install in a "
            "project, or install Ralph as a plugin."
        )
    script = place_for_script()
    if not re.fullmatch(r"[\w.][\w ./-]*", script):
        raise RalphError(f"A hook cannot name {script} safely. Move it to a plainer path.")
    earlier = script_version(Path(script))
    if os.path.lexists(script) and not earlier:
        raise RalphError("This folder has a ralph.py that is not Ralph. Rename it first.")
    if resolve(script) != SCRIPT:
        put_file(Path(script), read_text(SCRIPT))
    if earlier and earlier != __version__:
        verb = "Upgraded" if is_older(earlier) else "Downgraded"
        say(f"{verb} {script} from {earlier} to {__version__}.")
    store.tidy()  # The new hooks would not look for a live loop in the old layout.
    wire_all(hosts, script, python)
    files = [script]
    for host in map(host_named, hosts):
        files += [host.settings_file, *host.command_files(script, python)]
        start = f"Start {host.name} in this folder and type: {command_for(host.name, 'loop')}"
        say(join_lines(f"Installed. {start} YOUR TASK", *host.install_warnings()))
    say(f"If this project uses Ruff or Black, have it exclude {script}.")
    if store.common:
        names = " ".join(map(shell_word, files))
        say(f"Commit these files, or `git stash -u` will remove them:\ngit add {names}")


# ===== Commands ===================================================================================

# A task that is really one of the other commands, as in "/ralph-loop cancel --all".
COMMAND_AS_TASK = r"""(?xi)
    (?P<name> cancel | stop | clear | pause | off | status | help | resume )
    (?P<rest> (?: \s+ (?: --[a-z-]+ | [0-9a-f]{8} ) )* )
"""


def run_loop_command(store: Store, typed: str | list[str]) -> Reply | Command:
    """Carry out the loop command, unless another command stands in place of its task."""
    try:
        request = parse_text(typed, store.host) if isinstance(typed, str) else parse_words(typed)
        request = expand_prompt_file(store, request)
        if command := command_as_task(request):
            return command
        if not store.caller.is_hook:
            check_not_own_terms(store, request)
        if "fresh" in request.options:  # It belongs to no conversation, even in an agent's shell.
            store = Store(Caller(home=store.caller.home, cwd=store.caller.cwd), store.root)
        return start_loop(store, request)
    except (RalphError, OSError) as error:
        record_refusal(store, str(error))
        raise


def command_as_task(request: Request) -> Command | None:
    """Return the command that stands in place of a task. The word "resume" becomes that option."""
    word = re.fullmatch(COMMAND_AS_TASK, request.text)
    if not word or (request.file and request.file.text) or "resume" in request.options:
        return None
    name, rest = word["name"].lower(), word["rest"].strip()
    if name == "resume":
        request.text, request.options["resume"] = rest, True
        return None
    return Command(name=name if name in ("status", "help") else "cancel", text=rest)


def expand_prompt_file(store: Store, request: Request) -> Request:
    """Return a request with the text and the options of its prompt file added."""
    options = dict(request.options)
    if "prompt_file" not in options:
        return request
    path = resolve(store.caller.cwd, str(options.pop("prompt_file")))
    saved = read_prompt_file(path)
    paths = list_at(saved.options, "protect") + list_at(options, "protect")
    options = saved.options | options | ({"protect": paths} if paths else {})
    if path.name.endswith(ARGUMENTS_FILE):  # It holds just what the user typed.
        text = f"{saved.text}\n\n{request.text}".strip()
        return expand_prompt_file(store, Request(text=text, options=options))
    if not saved.text and not saved.options:
        raise RalphError(f"{path} is empty. Write the prompt in it.")
    if saved.text:
        in_project = path.is_relative_to(store.root)  # Only such a file is read again.
        options["prompt_file"] = relative_name(path, store.root) if in_project else None
    request = Request(text=request.text, options=options)
    request.file = saved
    return request


def usage(host: str | None) -> str:
    """Return the help for the loop command."""
    loop, cancel = command_for(host, "loop"), command_for(host, "cancel")
    return f"""\
Usage: {loop} PROMPT [options]

Gives the agent the same prompt each time it stops, until it is done or a limit is reached.

{OPTION_TABLE}
Example: {loop} Fix the failing tests --completion-check "make test" --max-iterations 20
--promise is short for --completion-promise. To mention a flag in PROMPT, put it in `backticks`.
See also: {command_for(host, "status")} [ID], {cancel} [ID | --all] [--after-turn]"""


# ----- In a chat


def answer_command(store: Store, command: Command) -> Reply:
    """Carry out a command, and answer in a way that does not stop a loop which is to go on."""
    try:
        reply = run_command(store, command)
    except RalphError as error:
        reply = Reply(answer=f"Ralph: {error}")
    own = store.own_loop() if reply.answer and store.host.answer_ends_turn else None
    if own and own.live and is_loops_turn(own, store.caller):
        context = "Ralph has answered that command, so ignore it and go on with your task."
        return Reply(notice=reply.answer, context=context)
    return reply


def run_command(store: Store, command: Command) -> Reply:
    """Carry out one of Ralph's commands. Only a loop that starts costs a model request."""
    name = "help" if command.text in ("-h", "--help") else command.name
    if command.refusal:
        record_refusal(store, command.refusal)
        return Reply(answer=f"Ralph: {command.refusal}")
    if name == "loop":
        result = run_loop_command(store, command.text)
        return run_command(store, result) if isinstance(result, Command) else result
    if name == "cancel":
        target = command.text.replace("--after-turn", "").strip()
        return Reply(answer=cancel_loops(store, target, after_turn=target != command.text))
    if store.own_loop():
        with store.lock():  # A host counts this as a new turn, in which the loop must still go on.
            loop = store.own_loop()
            if loop and loop.live and not is_loops_turn(loop, store.caller):
                loop.session.turn, loop.session.followups = None, 0
                store.save(loop)
    if name == "status":
        id = command.text if re.fullmatch(LOOP_ID, command.text) else None
        return Reply(answer=join_lines(status_text(store, id), *store.faults.values()))
    return Reply(answer=usage(store.caller.host))


# ----- In a shell


def main(args: list[str]) -> int:
    """Run one mode, and return the exit code."""
    if args[:1] in (["hook"], ["stop-hook"]):
        return run_hook(args[1:])
    try:
        code = run_mode(args)
    except (RalphError, OSError) as error:
        say(f"ralph: {error}", error=True)
        code = 1
    except KeyboardInterrupt:
        code = 130
    if code and args[:1] == ["script"]:
        say("exit 1")  # Given nothing, the shell that reads this would report success.
    return code


def run_mode(args: list[str]) -> int:
    """Run one of the modes that a person or an agent types, and return the exit code."""
    if args[:1] == ["setup"]:
        return run_setup(shell_store(), args[1:])
    end = args.index("--") if args[:1] == ["script"] and "--" in args else len(args)
    try:
        parsed = make_parser().parse_args(args[:end] or ["--help"])
    except SystemExit as stop:
        return 1 if stop.code else 0  # A host would take argparse's 2 to mean "keep going".
    mode, store = parsed.mode, shell_store()
    if mode == "status":
        return run_status(store, parsed)
    if mode == "watch":
        return run_watch(store, parsed.id, parsed.beside)
    if mode == "next" and not parsed.claim:
        return run_next(store, parsed.id)
    if mode == "next":
        claim_for_script(store, parsed.id)
    elif mode == "script":
        run_script(store, HOSTS[parsed.host], args[end + 1 :])
    elif mode == "cancel":
        target = parsed.id or ("--all" if parsed.all else "")
        say(cancel_loops(store, target, after_turn=parsed.after_turn))
    elif mode == "help":
        say(usage(store.caller.host))
    elif parsed.remove:
        wire_all(parsed.hosts, script="", python="")
        say(f"Removed Ralph from {', '.join(parsed.hosts)}. ralph.py and its loops were kept.")
    else:
        install(store, parsed.hosts, parsed.python)
    return 0


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command line. `setup` and the hook read their own arguments."""
    parser = argparse.ArgumentParser(
        prog="ralph.py",
        description="Gives a coding agent the same prompt until it is done or a limit is reached.",
    )
    parser.add_argument("--version", action="version", version=f"ralph.py {__version__}")
    modes = parser.add_subparsers(dest="mode", required=True)

    def add(name: str, help: str, **switches: str) -> argparse.ArgumentParser:
        mode = modes.add_parser(name, help=help)
        if name in ("next", "watch", "status", "cancel"):
            mode.add_argument("id", nargs="?", help="a loop, in place of this worktree's")
        for key, text in switches.items():
            mode.add_argument(f"--{key.replace('_', '-')}", action="store_true", help=text)
        return mode

    wiring = add("install", "wire this script into the current folder", remove="undo it")
    wiring.add_argument("hosts", nargs="+", choices=HOSTS)
    wiring.add_argument("--python", default="", help="the one interpreter for the hooks to use")
    add("setup", "start, resume or steer a loop")
    script = add("script", "print the shell loop that runs a loop with --fresh")
    script.add_argument("host", choices=HOSTS, help="any arguments for it follow --")
    add("next", "print the next prompt of such a loop, or exit 1", claim=argparse.SUPPRESS)
    watch = add("watch", "print what happens in a loop, until it ends")
    watch.add_argument("--beside", type=int, help=argparse.SUPPRESS)
    add("status", "show how the loops stand", json="as JSON", exit_code="exit 1 unless completed")
    add("cancel", "end a loop", all="all in this worktree", after_turn="let its turn end first")
    add("help", "show the options of a loop")
    add("stop-hook", "answer a host's payload on standard input (or: hook)")
    return parser


def shell_store() -> Store:
    """Return the current folder's store, as an agent's shell or else a terminal sees it."""
    caller = Caller(home=resolve(), cwd=resolve())
    for host in HOSTS.values():
        if not caller.host and os.environ.get(host.shell_variable):
            caller.host, caller.conversation = host.name, os.environ.get(host.conversation_variable)
    return find_store([caller])


def run_setup(store: Store, words: list[str]) -> int:
    """Start, resume or steer a loop from a shell."""
    is_help = words in (["-h"], ["--help"])
    result = Command(name="help") if is_help else run_loop_command(store, words)
    if isinstance(result, Command):
        return run_mode([result.name, *result.text.split()])
    say(result.notice)
    if result.context:
        say(f"\n{result.context}")
    if result.context and not store.caller.host:
        say("\nWithin an hour, send your agent any message in this project to set it going.")
    return 0


def run_status(store: Store, options: argparse.Namespace) -> int:
    """Report on one loop or on this worktree's, and change nothing."""
    named = refresh(store, store.named_loop(options.id)) if options.id else None
    if options.json:
        if named:
            more = {
                "conversation": named.session.conversation,
                "branch": named.totals.branch,
                "base_commit": named.totals.base_commit,
                "iterations": store.journal(named),
            }
            described = [status_json(named) | more]
        else:
            described = [status_json(refresh(store, loop)) for loop in store.loops_here()]
        say(format_json({"version": __version__, "loops": described}, indent=2))
    else:
        say(status_text(store, options.id))
    if store.faults and not named:
        raise RalphError(join_lines(*store.faults.values()))
    succeeded = named.status == "completed" if named else is_success(store)
    return int(options.exit_code and not succeeded)


# ===== Helpers ====================================================================================

# ----- Text and JSON

# Characters that can steer a terminal, such as the escape in "\x1b[2J" or a right-to-left mark.
CONTROL_CHARACTER = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"


def printable(text: str) -> str:
    """Return the text with a question mark for each character that could steer a terminal."""
    return re.sub(CONTROL_CHARACTER, "?", text)


def one_line(text: object) -> str:
    """Return a text whole, such as a path, in a form that cannot begin a line of its own."""
    return printable(str(text)).replace("\n", "?")


def say(text: str, *, error: bool = False) -> None:
    """Print the text safely, in whatever encoding the console has."""
    stream = sys.stderr if error else sys.stdout
    lines = printable(f"{text}\n").replace("\n", os.linesep)
    print_exactly(lines.encode(stream.encoding, "backslashreplace"), error=error)


def print_exactly(data: bytes, *, error: bool = False) -> None:
    """Print some bytes. If the reader or the terminal has gone, discard all further output."""
    stream = sys.stderr if error else sys.stdout
    try:
        stream.buffer.write(data)
        stream.flush()
    except OSError as fault:
        if not isinstance(fault, BrokenPipeError) and fault.errno != 5:  # EIO
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def squeeze(text: str) -> str:
    """Return the text with each run of whitespace reduced to one space."""
    return " ".join(text.split())


def clip(line: str, width: int = SCREEN_WIDTH) -> str:
    """Return a line as it is, or cut to fit the width."""
    return line if len(line) <= width else line[: width - 3] + "..."


def shorten(text: str, width: int = 80) -> str:
    """Return the text on one printable line, cut in that way."""
    return clip(printable(squeeze(text.lstrip()[: width * 10])), width)


def join_lines(*lines: str | None) -> str:
    """Join the lines that are not empty."""
    return "\n".join(filter(None, lines))


def plural(number: int, noun: str) -> str:
    """Return "1 commit" or "2 commits"."""
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def format_list(names: list[str], most: int, *, total: int = 0, width: int = 80) -> str:
    """Return "a.py, b.py, 3 more". `total` is how many there are, if not all names were kept."""
    shown = [shorten(name, width) for name in names[:most]]
    more = max(total, len(names)) - len(shown)
    return ", ".join([*shown, f"{more} more"] if more else shown)


def matching(pattern: str, names: list[str]) -> list[str]:
    """Return the names in which a pattern is found. With no names, save compiling it."""
    return list(filter(re.compile(pattern).search, names)) if names else []


def format_duration(seconds: float) -> str:
    """Return "45s", "12m", "2h" or "1h30m"."""
    seconds = max(0, round(seconds))
    hours, minutes = divmod(seconds // 60, 60)
    if hours:
        return f"{hours}h{minutes}m" if minutes else f"{hours}h"
    return f"{minutes}m" if minutes else f"{seconds}s"


def age(moment: float) -> str:
    """Say in that way how long ago something happened."""
    return format_duration(time.time() - moment)


def format_count(number: int) -> str:
    """Return "950", "12.3k" or "2M"."""
    for unit, size in (("M", 1_000_000), ("k", 1_000)):
        if number >= size:
            return f"{round(number / size, 1):g}{unit}"
    return str(number)


def format_time(seconds: float) -> str:
    """Return a time in ISO 8601, in UTC."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def digest(content: str | bytes) -> str:
    """Return a short fingerprint, which is no secure hash. Saved state depends on its value."""
    data = content.encode("utf-8", "surrogatepass") if isinstance(content, str) else content
    return f"{int.from_bytes(data, 'big') % (2**80 - 65):020x}"  # the remainder by a prime


def describe_error(error: Exception) -> str:
    """Return the message of an error, or for an unforeseen one its kind too."""
    return str(error) if isinstance(error, (RalphError, OSError)) else repr(error)


def format_json(value: Json, indent: int | None = None) -> str:
    """Return JSON in ASCII that any reader takes. A file's name may hold what is no character."""
    valid = json.dumps(value, ensure_ascii=False).encode("utf-8", "replace")
    return json.dumps(json.loads(valid), indent=indent)


def parse_object(text: str | bytes) -> Json | None:
    """Return the JSON object in the text, or None if the text holds anything else."""
    try:
        value = json.loads(text if isinstance(text, str) else decode(text))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def value_at(value: object, *keys: str) -> object:
    """Return the value under these keys of nested JSON objects, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text_at(value: object, *keys: str) -> str:
    """Return the string under these keys, or an empty string."""
    found = value_at(value, *keys)
    return found if isinstance(found, str) else ""


def list_at(value: object, *keys: str) -> list[object]:
    """Return the list under these keys, or an empty list."""
    found = value_at(value, *keys)
    return found if isinstance(found, list) else []


def object_at(value: object, *keys: str) -> Json:
    """Return the object under these keys, or an empty one."""
    found = value_at(value, *keys)
    return found if isinstance(found, dict) else {}


def number_at(value: object, *keys: str) -> float | None:
    """Return the number under these keys, or None if it is missing, negative or absurdly large."""
    found = value_at(value, *keys)
    return found if isinstance(found, (int, float)) and 0 <= found < 1e11 else None


def count_at(value: object, *keys: str) -> int:
    """Return the whole number under these keys, or 0."""
    return int(number_at(value, *keys) or 0)


# ----- Files

BUSY_SECONDS = 25  # how long to wait for a file that another process holds; a hook has 30
BUSY_ERRORS = (PermissionError, FileExistsError) if os.name == "nt" else (BlockingIOError,)


def resolve(folder: str | Path = "", path: str | Path = "") -> Path:
    """Return the real path of `path` as seen from `folder`, or else from the current one."""
    name = os.path.expanduser(path)
    if os.name == "nt":  # Cursor writes /c:/work, and Git Bash writes /c/work.
        name = re.sub(r"^/([A-Za-z]):?/", r"\1:/", name)
    return Path(os.path.realpath(os.path.join(folder, name)))


def relative_name(path: Path, folder: Path) -> str:
    """Return the path from the folder if it lies inside it, and otherwise the whole path."""
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else str(path)


def decode(data: bytes, errors: str = "replace") -> str:
    """Return the text in UTF-8 or UTF-16 bytes, with no BOM and with Unix line ends."""
    text = data.decode(json.detect_encoding(data), errors).lstrip("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def wait_if_busy(error: OSError, since: float) -> None:
    """Pause before another try at a file that another process holds. Raise any other error."""
    if not isinstance(error, BUSY_ERRORS):
        raise error
    waited = time.monotonic() - since
    if waited > BUSY_SECONDS:
        raise OSError(f"Another process holds on to Ralph's files ({error}). Try again.")
    time.sleep(0.01 + waited / 20)  # A crowd that tries too often keeps the holder from its work.


def read_bytes(path: Path, tail: int = 0) -> bytes:
    """Return a file's bytes, or only the last `tail` of them. A missing file has none."""
    since = time.monotonic()
    while os.path.isfile(path):
        try:
            with path.open("rb") as file:
                if tail:
                    file.seek(max(0, file.seek(0, os.SEEK_END) - tail))
                return file.read()
        except FileNotFoundError:
            break
        except OSError as error:
            wait_if_busy(error, since)
    return b""


def read_text(path: Path) -> str:
    """Return the text of a file that a person saved. Refuse one in an unknown encoding."""
    try:
        return decode(read_bytes(path), "strict")
    except UnicodeError:
        raise RalphError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_if_possible(path: Path, tail: int = 0) -> bytes:
    """Return the same, from a file that Ralph can do without. One that is unreadable has none."""
    try:
        return read_bytes(path, tail)
    except OSError:
        return b""


def peek(path: Path) -> str:
    """Return the text of such a file, in which no damage is a fault."""
    return decode(read_if_possible(path))


def last_lines(path: Path, size: int) -> list[bytes]:
    """Return the lines in the last `size` bytes of such a file, the newest first."""
    return read_if_possible(path, size).splitlines()[::-1]


def move(source: Path, target: Path) -> None:
    """Rename a file in one step. Windows refuses while another process has either file open."""
    since = time.monotonic()
    while True:
        try:
            return os.replace(source, target)
        except OSError as error:
            wait_if_busy(error, since)


def write_file(path: Path, content: str | bytes) -> None:
    """Replace a file completely or not at all, whoever else writes it, and keep its mode."""
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.ralph-tmp")
    try:
        with draft.open("wb") as file:
            if path.is_file():
                draft.chmod(path.stat().st_mode & 0o777)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        move(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def append_record(path: Path, record: Json) -> None:
    """Add a JSON line to a log. A failure is ignored, since it must never end a loop."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="ascii") as file:
            file.write(json.dumps(record) + "\n")
    except OSError:
        return


def discard(path: Path) -> None:
    """Delete a file or an empty folder, unless it is gone or may not be deleted."""
    try:
        (os.rmdir if os.path.isdir(path) else os.unlink)(path)
    except OSError:
        return


def make_ignored_folder(folder: Path) -> None:
    """Make a private folder that git ignores. Raise OSError if it cannot be written."""
    folder.mkdir(mode=0o700, exist_ok=True)
    with (folder / ".gitignore").open("ab") as file:
        if file.tell() == 0:
            file.write(b"*\n")


def try_lock(path: Path) -> int:
    """Take a lock that the system frees if its holder dies. Return its file descriptor."""
    if sys.platform == "win32":
        path.unlink(missing_ok=True)  # Windows refuses this while the holder has the file open.
        return os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY)
    descriptor = os.open(path, os.O_CREAT | os.O_WRONLY, 0o666)
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, PermissionError):  # POSIX allows this too for a lock that is taken.
            raise BlockingIOError(*error.args) from None
        raise
    return descriptor


class Lock:
    """Holds the lock of each of some folders for the length of a `with` block."""

    def __init__(self, folders: list[Path]) -> None:
        self.folders = folders
        self.descriptors: list[int] = []

    def __enter__(self) -> None:
        since = time.monotonic()
        while not self.descriptors:
            try:
                for folder in self.folders:
                    self.descriptors.append(try_lock(folder / "lock"))
            except OSError as error:
                self.__exit__()
                wait_if_busy(error, since)

    def __exit__(self, *error: object) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
