"""Stand-ins for the hosts: each sends the payloads of one conversation, as its host would.

The payloads are the recorded samples in payloads/, with the fields of the moment filled in.
"""

import itertools
import json
import re
from pathlib import Path

from .briefings import Briefing

PAYLOADS = Path(__file__).resolve().parents[1] / "payloads"
NUMBERS = itertools.count(1)


def samples(name):
    """Return the samples in a file, by their names."""
    return json.loads((PAYLOADS / f"{name}.json").read_text("utf-8"))


class Answer(dict):
    """A hook's output, with the hosts' different words for the same things evened out."""

    refeed = None  # what the agent is given in place of stopping
    refusal = None  # what the user is told in place of a model request

    @property
    def notice(self):
        return self.get("systemMessage") or self.get("user_message") or ""

    @property
    def halted(self):
        return self.get("continue") is False and "stopReason" in self

    @property
    def denial(self):
        """What the agent is told in place of a tool call."""
        specific = self.get("hookSpecificOutput", {})
        message = specific.get("decision", {}).get("message")
        return message or specific.get("permissionDecisionReason") or self.get("reason")

    @property
    def context(self):
        nested = self.get("hookSpecificOutput", {}).get("additionalContext")
        return Briefing(nested or self.get("additional_context", ""))


class Player:
    """One conversation. `deliver(host, payload)` runs the hook and returns its output."""

    def __init__(self, root, deliver, conversation=None):
        self.root, self.cwd, self.deliver = root, root, deliver
        self.conversation = conversation or f"chat-{next(NUMBERS)}"
        self.transcript = root.parent / "transcripts" / f"{next(NUMBERS)}.jsonl"
        self.new_turn("")

    def record(self, *entries, path=None):
        """Add lines to the transcript."""
        path = path or self.transcript
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)

    def payload(self, sample, **fields):
        transcript = {"transcript_path": str(self.transcript)}
        return {**self.samples[sample], **transcript, **self.common(), **fields}

    def send(self, sample, **fields):
        return Answer(self.deliver(self.name, self.payload(sample, **fields)))

    def command(self, name, text=""):
        return self.say(f"/{self.commands[name]} {text}".strip())

    def start(self, text):
        return self.command("loop", text)

    def check(self, command, code=0):
        """Run a command in the form that the briefing asks for."""
        return self.shell(command, code)


class Claude(Player):
    name, samples = "claude", samples("claude")
    commands = dict(
        loop="ralph-loop", status="ralph-status", cancel="cancel-ralph", help="ralph-help"
    )

    def common(self):
        return {"session_id": self.conversation, "cwd": str(self.cwd), "prompt_id": self.turn}

    def new_turn(self, prompt):
        self.turn = f"turn-{next(NUMBERS)}"

    def say(self, prompt, queued=False):
        if not queued:
            self.new_turn(prompt)
        answer = self.send("UserPromptSubmit.queued", prompt=prompt)
        answer.refusal = answer["reason"] if answer.get("decision") == "block" else None
        return answer

    def spend(self, tokens):
        """Make a model request that costs this many tokens, 10 of them output."""
        used = {"input_tokens": tokens - 10, "output_tokens": 10, "cache_read_input_tokens": 7}
        self.record({"type": "assistant", "message": {"id": f"msg-{next(NUMBERS)}", "usage": used}})

    def ask(self):
        return self.send("PermissionRequest.AskUserQuestion")

    def dialog(self):
        return self.send("PermissionRequest.Bash")

    def wake(self):
        return self.say(self.samples["UserPromptSubmit.background-2"]["prompt"])

    def shell(self, command, code=0, **fields):
        sample = "PostToolUseFailure.failed" if code else "PostToolUse.passed"
        fields = {"duration_ms": 0, **({"error": f"Exit code {code}"} if code else {}), **fields}
        return self.send(sample, tool_input={"command": command}, **fields)

    def edit(self, name):
        tool = {"file_path": str(self.cwd / name)}
        return self.send("PostToolUse.passed", tool_name="Edit", tool_input=tool, tool_response={})

    def stop(self, message="Working.", sample="Stop.first", **fields):
        answer = self.send(sample, last_assistant_message=message, **fields)
        answer.refeed = Briefing(answer["reason"]) if answer.get("decision") == "block" else None
        return answer

    def fail(self):
        return self.stop("API Error: 500", "StopFailure.rate-limit", error="server_error")

    def close(self, **fields):
        return self.send("SessionEnd.clear", **fields)

    def escape(self):
        return self.send("Interrupt.esc")

    def begin_conversation(self, source):
        return self.send("SessionEnd.clear", hook_event_name="SessionStart", source=source)

    def send_to_background(self):
        """Return the conversation that the running turn is moved to, where it has no name."""
        fork = Claude(self.root, self.deliver)
        fork.turn = None
        self.record()
        copied = [json.loads(line) for line in self.transcript.read_text("utf-8").splitlines()]
        fork.record(*({**entry, "requestSessionId": self.conversation} for entry in copied))
        self.record({"type": "continued-in", "continuedInSessionId": fork.conversation})
        return fork


class Gemini(Player):
    name, samples = "gemini", samples("gemini")

    def common(self):
        return {"session_id": self.conversation, "cwd": str(self.cwd)}

    def new_turn(self, prompt):
        self.prompt, self.pile = prompt, []

    def command(self, name, text=""):
        toml = PAYLOADS.parents[1] / f"plugin/gemini/commands/ralph/{name}.toml"
        body = json.loads(re.search(r"(?m)^prompt = (.*)", toml.read_text("utf-8"))[1])
        return self.say(f"{body}\n\n/ralph:{name} {text}" if text else body)

    def say(self, prompt):
        answer = self.send("tools-clear-BeforeAgent-2", prompt=prompt)
        answer.refusal = answer["reason"] if answer.get("decision") == "deny" else None
        if not answer.refusal:
            self.new_turn(prompt)
        return answer

    def spend(self, tokens):
        used = {"input": tokens - 3, "cached": 7, "output": 6, "thoughts": 4}
        self.record({"type": "gemini", "id": f"m{next(NUMBERS)}", "tokens": used})

    def ask(self):
        tool = {"tool_name": "ask_user", "tool_input": {"questions": [{"question": "Which one?"}]}}
        return self.send("AfterTool.passed", hook_event_name="BeforeTool", **tool)

    def dialog(self):
        return self.send("Notification.shell")

    def begin(self, command):
        tool = {"command": command}
        return self.send("AfterTool.passed", hook_event_name="BeforeTool", tool_input=tool)

    def shell(self, command, code=0, output="", begun=False):
        if not begun:
            self.begin(command)
        lines = [f"Output: {output}", *[f"Exit Code: {code}"][:code], "Process Group PGID: 7"]
        result = {"llmContent": "\n".join(["<untrusted_context>", *lines, "</untrusted_context>"])}
        return self.send("AfterTool.passed", tool_input={"command": command}, tool_response=result)

    def edit(self, name):
        tool, result = {"file_path": name}, {"llmContent": "Successfully modified file"}
        return self.send(
            "AfterTool.passed", tool_name="replace", tool_input=tool, tool_response=result
        )

    def stop(self, message="Working.", **fields):
        self.pile += [message] if message else []
        pile = "\n".join(self.pile) or "[no response text]"
        fields = {"prompt": self.prompt, "prompt_response": pile, **fields}
        answer = self.send("tools-clear-AfterAgent-1", **fields)
        if answer.get("decision") == "deny":
            answer.refeed = Briefing(answer["reason"])
            self.send("tools-clear-BeforeAgent-2", prompt=answer.refeed)
        return answer

    def fail(self):
        self.stop("")
        return self.stop("")

    def close(self):
        return self.send("tools-clear-BeforeAgent-2", hook_event_name="SessionEnd", prompt=None)


class Cursor(Player):
    name, commands = "cursor", Claude.commands
    samples = samples("cursor-from-docs") | samples("cursor-from-sdk")

    def common(self):
        return {"conversation_id": self.conversation, "workspace_roots": [str(self.root)]}

    def new_turn(self, prompt):
        self.followups = 0

    def say(self, prompt):
        self.new_turn(prompt)
        answer = self.send("beforeSubmitPrompt", prompt=prompt)
        answer.refusal = answer["user_message"] if answer.get("continue") is False else None
        return answer

    def shell(self, command, code=0, output=""):
        tool, output = {"command": command}, json.dumps({"exitCode": code, "output": output})
        return self.send("postToolUse", tool_input=tool, tool_output=output, cwd=str(self.cwd))

    def check(self, command, code=0):
        return self.shell(
            f'{command.strip()}; echo "ralph-check=$?"', output=f"ralph-check={code}\n"
        )

    def close(self):
        return self.send("stop", hook_event_name="sessionEnd", reason="user_close")

    def escape(self):
        return self.stop(None, status="aborted")

    def edit(self, name):
        tool = {"file_path": str(self.cwd / name)}
        return self.send("postToolUse", tool_name="Write", tool_input=tool, cwd=str(self.cwd))

    def stop(self, message="Working.", **fields):
        if message is not None:
            self.send("afterAgentResponse", text=message)
        answer = self.send("stop", loop_count=self.followups, **fields)
        answer.refeed = Briefing(answer.get("followup_message", "")) or None
        self.followups += bool(answer.refeed)
        return answer

    def fail(self):
        return self.stop(None, status="error")


class Codex(Player):
    name, commands = "codex", Claude.commands
    samples, entries = samples("codex")["payloads"], samples("codex")["transcript"]

    def common(self):
        return {"session_id": self.conversation, "cwd": str(self.cwd), "turn_id": self.turn}

    def new_turn(self, prompt):
        self.turn = f"turn-{next(NUMBERS)}"

    def command(self, name, text="", queued=False):
        return self.say(f"${self.commands[name]} {text}".strip(), queued)

    def say(self, prompt, queued=False):
        if not queued:
            self.new_turn(prompt)
        answer = self.send("UserPromptSubmit", prompt=prompt)
        answer.refusal = answer["reason"] if answer.get("decision") == "block" else None
        return answer

    def record_item(self, sample, **fields):
        entry = self.entries[sample]
        item = {**entry["payload"]["item"], "id": f"call-{next(NUMBERS)}", **fields}
        self.record({**entry, "payload": {**entry["payload"], "item": item}})
        return item["id"]

    def begin(self, command):
        return self.send("PreToolUse", tool_input={"command": command})

    def shell(self, command, code=0, begun=False, folder=None, **fields):
        if not begun:
            self.begin(command)
        call = self.record_item("command-exit-3", exit_code=code, cwd=(folder or self.cwd).as_uri())
        tool = {"tool_input": {"command": command}, "tool_use_id": call}
        return self.send("PostToolUse-exit-3", **tool, **fields)

    def edit(self, name):
        call = self.record_item("change-patch", changes={str(self.cwd / name): {}})
        return self.send("PostToolUse-patch", tool_use_id=call)

    def spend(self, tokens, path=None):
        used = {"input_tokens": tokens - 3, "cached_input_tokens": 7, "output_tokens": 10}
        payload = {"response_id": f"r{next(NUMBERS)}", "usage": used}
        self.record({"type": "token_usage_record", "payload": payload}, path=path)

    def ask(self):
        tool = {"questions": [{"question": "Which one?"}]}
        return self.send("PreToolUse", tool_name="request_user_input", tool_input=tool)

    def dialog(self):
        tool = {"command": "touch a"}
        return self.send("PreToolUse", hook_event_name="PermissionRequest", tool_input=tool)

    def stop(self, message="Working.", **fields):
        answer = self.send("Stop-first", last_assistant_message=message, **fields)
        answer.refeed = Briefing(answer["reason"]) if answer.get("decision") == "block" else None
        return answer

    def fail(self):
        self.record(self.entries["task_complete-error"])
        answer = self.close()
        self.record({"type": "event_msg", "payload": {"type": "task_started"}})
        return answer

    def close(self):
        return self.send("SessionEnd")

    def escape(self):
        return self.send("Interrupt")

    def begin_conversation(self, source):
        return self.send("SessionStart", source=source, turn_id=None)


PLAYERS = (Claude, Gemini, Cursor, Codex)
