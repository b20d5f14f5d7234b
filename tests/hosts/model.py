"""A scripted stand-in for the Anthropic, Gemini and OpenAI APIs, and the inside half of the lab.

Run as `model.py JOB.json` in an empty network namespace, it brings loopback up, serves the job's
script, runs the job's CLI with only the job's environment, and exits with the CLI's code.

A script has one step for each request of the agent, and its last step repeats. A step is the
reply's text, or a dict with any of:

    text    the reply, or a list of chunks to stream
    tools   [(name, arguments), ...], all called in one message; text as the arguments makes
            a free-form call (`apply_patch`, `exec`), and a name may be `namespace.tool`
    delay   seconds to wait before answering
    run     a shell command to run in the project before answering, as a person or a server might
    status  an HTTP error to answer with instead
    fault   for Codex: "drop" the connection, "cut" the stream, or else an error code to stream
    side    makes the step the answer to every side request, such as the judging of a goal
    when    makes the step a rule: it answers, out of turn, any request whose newest text has this

"{n}" anywhere in a step becomes the request's number. Side requests (titles, routing) use no step.
"{id}" becomes the id of the latest command that Codex reported as still running.

Request n reports 1000n input tokens, 100n of them read from the cache, and 10n output tokens, so
that a total shows which requests it covers. Side requests report none.
"""

import contextlib
import ctypes
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SIDE_ANSWER = json.dumps({
    "reasoning": "scripted", "next_speaker": "user", "model_choice": "flash",
    "complexity_reasoning": "scripted", "complexity_score": 1,
    "unproductive_state_analysis": "scripted", "unproductive_state_confidence": 0,
})  # fmt: skip
PR_SET_CHILD_SUBREAPER = 36
REPLIES = ("assistant", "model", "function_call", "custom_tool_call")


def strings(value):
    """Every string inside a JSON value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in strings(item)]
    return [value] if isinstance(value, str) else []


def newest_text(body):
    """What a request holds after the model's latest reply."""
    messages = reversed(body.get("messages") or body.get("contents") or body.get("input") or [])
    new = itertools.takewhile(lambda m: (m.get("role") or m.get("type")) not in REPLIES, messages)
    return "\n".join(strings(list(new)[::-1]))


def tools_of(body):
    """The tools that a request offers. Codex's newer models get them as an item of the input."""
    items = [item for item in body.get("input") or [] if item.get("type") == "additional_tools"]
    return body.get("tools") or [tool for item in items for tool in item["tools"]]


def chunks(step):
    text = step.get("text", [])
    return [text] if isinstance(text, str) else text


def claude_message(step):
    n = step.get("n", 0)
    content = [{"type": "text", "text": "".join(chunks(step))}] if chunks(step) else []
    for name, arguments in step.get("tools", []):
        call = "toolu_" + uuid.uuid4().hex[:24]
        content.append({"type": "tool_use", "id": call, "name": name, "input": arguments})
    return {
        "id": "msg_" + uuid.uuid4().hex[:24], "type": "message", "role": "assistant",
        "model": "scripted", "content": content, "stop_sequence": None,
        "stop_reason": "tool_use" if step.get("tools") else "end_turn",
        "usage": {
            "input_tokens": 800 * n, "cache_creation_input_tokens": 100 * n,
            "cache_read_input_tokens": 100 * n, "output_tokens": 10 * n,
        },
    }  # fmt: skip


def claude_stream(step):
    message = claude_message(step)
    events = [{"type": "message_start", "message": dict(message, content=[], stop_reason=None)}]
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty, delta = dict(block, text=""), {"type": "text_delta", "text": block["text"]}
        else:
            empty = dict(block, input={})
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": empty},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    delta = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    events += [{"type": "message_delta", "delta": delta, "usage": message["usage"]}]
    events += [{"type": "message_stop"}]
    return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)


def gemini_chunk(part, last=True, n=0):
    candidate = {"content": {"role": "model", "parts": [part]}, "index": 0}
    if not last:
        return {"candidates": [candidate]}
    usage = {
        "promptTokenCount": 1000 * n, "cachedContentTokenCount": 100 * n,
        "candidatesTokenCount": 9 * n, "thoughtsTokenCount": n, "totalTokenCount": 1010 * n,
    }  # fmt: skip
    return {"candidates": [dict(candidate, finishReason="STOP")], "usageMetadata": usage}


def gemini_stream(step):
    parts = [{"text": text} for text in chunks(step)]
    parts += [{"functionCall": {"name": n, "args": a}} for n, a in step.get("tools", [])]
    parts = parts or [{"text": ""}]
    events = [gemini_chunk(part, part is parts[-1], step.get("n", 0)) for part in parts]
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def responses_stream(step):
    """OpenAI's Responses API, which Codex speaks."""
    n, items = step.get("n", 0), []
    if chunks(step):
        content = [{"type": "output_text", "text": "".join(chunks(step)), "annotations": []}]
        items.append({"type": "message", "role": "assistant", "id": f"msg_{n}", "content": content})
    for index, (name, arguments) in enumerate(step.get("tools", [])):
        call = {"id": f"fc_{n}_{index}", "call_id": f"call_{n}_{index}", "name": name}
        if "." in name:
            call["namespace"], call["name"] = name.split(".")
        if isinstance(arguments, str):
            items.append(dict(call, type="custom_tool_call", input=arguments))
        else:
            items.append(dict(call, type="function_call", arguments=json.dumps(arguments)))
    usage = {
        "input_tokens": 1000 * n, "input_tokens_details": {"cached_tokens": 100 * n},
        "output_tokens": 10 * n, "output_tokens_details": {"reasoning_tokens": n},
        "total_tokens": 1010 * n,
    }  # fmt: skip
    response = {"id": f"resp_{n}", "object": "response", "model": "scripted", "output": []}
    events = [{"type": "response.created", "response": response}]
    for index, item in enumerate(items):
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    done = dict(response, status="completed", output=items, usage=usage)
    if "fault" not in step:
        events.append({"type": "response.completed", "response": done})
    elif step["fault"] != "cut":
        error = {"code": step["fault"], "message": "scripted failure"}
        events.append({"type": "response.failed", "response": dict(response, error=error)})
    return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)


def chat_stream(step):
    """OpenAI's Chat Completions API, which Copilot speaks by default."""
    n = step.get("n", 0)
    deltas = [{"role": "assistant"}] + [{"content": text} for text in chunks(step)]
    for index, (name, arguments) in enumerate(step.get("tools", [])):
        call = {"index": index, "id": f"call_{n}_{index}", "type": "function"}
        function = {"name": name, "arguments": json.dumps(arguments)}
        deltas.append({"tool_calls": [dict(call, function=function)]})
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    finish = "tool_calls" if step.get("tools") else "stop"
    choices.append({"index": 0, "delta": {}, "finish_reason": finish})
    base = {"id": f"chat_{n}", "object": "chat.completion.chunk", "model": "scripted", "created": 1}
    events = [dict(base, choices=[choice]) for choice in choices]
    events[-1]["usage"] = {
        "prompt_tokens": 1000 * n, "prompt_tokens_details": {"cached_tokens": 100 * n},
        "completion_tokens": 10 * n, "completion_tokens_details": {"reasoning_tokens": n},
        "total_tokens": 1010 * n,
    }  # fmt: skip
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"


OPENAI = {"/v1/responses": responses_stream, "/v1/chat/completions": chat_stream}


class Script:
    """Hands out steps, and logs each request's newest and whole text."""

    def __init__(self, steps, log):
        steps = [{"text": step} if isinstance(step, str) else step for step in steps]
        self.rules = [step for step in steps if "when" in step]
        self.steps = [step for step in steps if not step.keys() & {"when", "side"}]
        self.side = next((step["side"] for step in steps if "side" in step), "ok")
        self.log, self.count, self.lock = log, 0, threading.Lock()

    def answer(self, body):
        newest = newest_text(body)
        whole = "\n".join(strings({key: body[key] for key in body if key != "tools"}))
        with self.lock, open(self.log, "a", encoding="utf-8") as log:
            entry = {"newest": newest, "whole": whole, "tools": tools_of(body)}
            log.write(json.dumps(entry) + "\n")
            self.count += 1
            step = next((rule for rule in self.rules if rule["when"] in newest), None)
            step = step or (self.steps.pop(0) if len(self.steps) > 1 else self.steps[0])
            text = json.dumps(dict(step, n=self.count)).replace("{n}", str(self.count))
            running = re.findall(r"running with session ID (\d+)", whole) or ["0"]
            return json.loads(text.replace('"{id}"', running[-1]))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, content):
        streamed = isinstance(content, str)
        data = (content if streamed else json.dumps(content)).encode()
        try:
            self.send_response(status)
            self.send_header(
                "Content-Type", "text/event-stream" if streamed else "application/json"
            )
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)
        except OSError:  # the client hung up, as it does on Esc
            pass

    def do_GET(self):
        self.send(404, {})

    do_HEAD = do_GET

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        path = self.path.split("?")[0]
        claude = path.endswith("/v1/messages")
        if path.endswith(("/count_tokens", ":countTokens")):
            return self.send(200, {"input_tokens": 100, "totalTokens": 100})
        openai = OPENAI.get(path)
        if not claude and not openai and not path.endswith(":streamGenerateContent"):
            return self.send(200, gemini_chunk({"text": SIDE_ANSWER}))
        side = (claude or openai) and not tools_of(body)
        step = {"text": self.server.script.side} if side else self.server.script.answer(body)
        time.sleep(step.get("delay", 0))
        if "run" in step:
            subprocess.run(step["run"], shell=True, cwd=self.server.cwd, capture_output=True)
        if "status" in step:
            error = {"type": "api_error", "code": step["status"], "message": "scripted failure"}
            return self.send(step["status"], {"type": "error", "error": error})
        if step.get("fault") == "drop":
            return None
        if openai:
            return self.send(200, openai(step))
        if not claude:
            return self.send(200, gemini_stream(step))
        return self.send(200, claude_stream(step) if body.get("stream") else claude_message(step))


def children():
    """The ids of this process's children, with the orphans that it has adopted."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it has ended already
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def sweep():
    """End what the CLI left behind: Codex and Copilot outlive their npm launchers."""
    while left := children():
        for pid in left:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def main(job_path):
    job = json.loads(Path(job_path).read_text("utf-8"))
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("refusing to start a host outside a loopback-only network namespace")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    server = ThreadingHTTPServer(("127.0.0.1", job["port"]), Handler)
    server.script, server.cwd = Script(job["script"], job["log"]), job["cwd"]
    threading.Thread(target=server.serve_forever, daemon=True).start()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(job["argv"], cwd=job["cwd"], env=job["env"])
    Path(job["pid"]).write_text(str(child.pid))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C belongs to the CLI
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # outlive the terminal, to sweep
    try:
        code = child.wait(job["timeout"]) % 256
    except subprocess.TimeoutExpired:
        code = 124
    sweep()
    os._exit(code)


if __name__ == "__main__":
    main(sys.argv[1])
