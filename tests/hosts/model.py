"""A scripted stand-in for the Anthropic and Gemini APIs, and the inside half of the lab.

Run as `model.py JOB.json` in an empty network namespace, it brings loopback up, serves the job's
script, runs the job's CLI with only the job's environment, and exits with the CLI's code.

A script has one step for each request of the agent, and its last step repeats. A step is the
reply's text, or a dict with any of:

    text    the reply, or a list of chunks to stream
    tools   [(name, arguments), ...], all called in one message
    delay   seconds to wait before answering
    status  an HTTP error to answer with instead
    when    makes the step a rule: it answers, out of turn, any request whose newest text has this

"{n}" anywhere in a step becomes the request's number. Side requests (titles, routing) use no step.
"""

import itertools
import json
import os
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


def strings(value):
    """Every string inside a JSON value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in strings(item)]
    return [value] if isinstance(value, str) else []


def newest_text(body):
    """What a request holds after the model's latest reply."""
    messages = reversed(body.get("messages") or body.get("contents") or [])
    new = itertools.takewhile(lambda m: m.get("role") not in ("assistant", "model"), messages)
    return "\n".join(strings(list(new)[::-1]))


def chunks(step):
    text = step.get("text", [])
    return [text] if isinstance(text, str) else text


def claude_message(step):
    content = [{"type": "text", "text": "".join(chunks(step))}] if chunks(step) else []
    for name, arguments in step.get("tools", []):
        call = "toolu_" + uuid.uuid4().hex[:24]
        content.append({"type": "tool_use", "id": call, "name": name, "input": arguments})
    return {
        "id": "msg_" + uuid.uuid4().hex[:24], "type": "message", "role": "assistant",
        "model": "scripted", "content": content, "stop_sequence": None,
        "stop_reason": "tool_use" if step.get("tools") else "end_turn",
        "usage": {"input_tokens": 100, "output_tokens": 42},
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


def gemini_chunk(part, last=True):
    candidate = {"content": {"role": "model", "parts": [part]}, "index": 0}
    if not last:
        return {"candidates": [candidate]}
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
    return {"candidates": [dict(candidate, finishReason="STOP")], "usageMetadata": usage}


def gemini_stream(step):
    parts = [{"text": text} for text in chunks(step)]
    parts += [{"functionCall": {"name": n, "args": a}} for n, a in step.get("tools", [])]
    parts = parts or [{"text": ""}]
    events = [gemini_chunk(part, part is parts[-1]) for part in parts]
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


class Script:
    """Hands out steps, and logs each request's newest and whole text."""

    def __init__(self, steps, log):
        steps = [{"text": step} if isinstance(step, str) else step for step in steps]
        self.rules = [step for step in steps if "when" in step]
        self.steps = [step for step in steps if "when" not in step]
        self.log, self.count, self.lock = log, 0, threading.Lock()

    def answer(self, body):
        newest = newest_text(body)
        whole = "\n".join(strings({key: body[key] for key in body if key != "tools"}))
        with self.lock, open(self.log, "a", encoding="utf-8") as log:
            log.write(json.dumps({"newest": newest, "whole": whole}) + "\n")
            self.count += 1
            step = next((rule for rule in self.rules if rule["when"] in newest), None)
            step = step or (self.steps.pop(0) if len(self.steps) > 1 else self.steps[0])
            return json.loads(json.dumps(step).replace("{n}", str(self.count)))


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
        if not claude and not path.endswith(":streamGenerateContent"):
            return self.send(200, gemini_chunk({"text": SIDE_ANSWER}))
        step = (
            {"text": "ok"} if claude and not body.get("tools") else self.server.script.answer(body)
        )
        time.sleep(step.get("delay", 0))
        if "status" in step:
            error = {"type": "api_error", "code": step["status"], "message": "scripted failure"}
            return self.send(step["status"], {"type": "error", "error": error})
        if not claude:
            return self.send(200, gemini_stream(step))
        return self.send(200, claude_stream(step) if body.get("stream") else claude_message(step))


def main(job_path):
    job = json.loads(Path(job_path).read_text("utf-8"))
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("refusing to start a host outside a loopback-only network namespace")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.script = Script(job["script"], job["log"])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    env = {name: value.replace("{url}", url) for name, value in job["env"].items()}
    child = subprocess.Popen(job["argv"], cwd=job["cwd"], env=env)
    Path(job["pid"]).write_text(str(child.pid))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C belongs to the CLI
    try:
        os._exit(child.wait(job["timeout"]) % 256)
    except subprocess.TimeoutExpired:
        child.kill()
        os._exit(124)


if __name__ == "__main__":
    main(sys.argv[1])
