"""A fake of OpenAI's chat completions API on loopback, which refuses what OpenAI refuses."""

import base64
import io
import json
import uuid
from http.server import BaseHTTPRequestHandler

from PIL import Image

from tests.support.loopback import LoopbackServer

PARTS = {
    "system": {"text"},
    "developer": {"text"},
    "user": {"text", "image_url", "input_audio", "file"},
    "assistant": {"text", "refusal"},
    "tool": {"text"},
}


def tool_call(tool, /, **args):
    """Return an assistant message that calls one tool, for a `reply` function."""
    function = {"name": tool, "arguments": json.dumps(args)}
    call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


class OpenAIServer(LoopbackServer):
    """`reply(request_body)` returns text or an assistant message as a dict.

    `requests` holds every request's body, and `refusals` the reason for each one refused.
    """

    def __init__(self, reply=None):
        super().__init__(Handler, "/v1")
        self.reply = reply or (lambda body: "OK.")
        self.requests = []
        self.refusals = []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        service = self.server.service
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        service.requests.append(body)
        known = self.path == "/v1/chat/completions"
        if reason := refusal(body["messages"]) if known else f"there is no {self.path}":
            service.refusals.append(reason)
            error = {"message": reason, "type": "invalid_request_error"}
            return self.send(400, "application/json", json.dumps({"error": error}))
        reply = service.reply(body)
        message = {"role": "assistant", **({"content": reply} if isinstance(reply, str) else reply)}
        if body.get("stream"):
            return self.send(200, "text/event-stream", events(body, message))
        choice = {"message": message, "finish_reason": finish_reason(message)}
        return self.send(200, "application/json", completion(body, "chat.completion", choice))

    def send(self, status, content_type, text):
        data = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def refusal(messages):
    """Return why OpenAI would refuse these messages, or None."""
    if not messages:
        return "messages is empty"
    waiting = []
    for number, message in enumerate(messages):
        if reason := content_refusal(message):
            return f"messages[{number}]: {reason}"
        if message["role"] == "tool":
            if message.get("tool_call_id") not in waiting:
                return f"messages[{number}]: a tool result without its call"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            break
        else:
            waiting = [call["id"] for call in message.get("tool_calls", ())]
    return f"tool calls without their results: {waiting}" if waiting else None


def content_refusal(message):
    role, content = message["role"], message.get("content")
    if role not in PARTS:
        return f"unknown role {role}"
    if message.get("tool_calls") == []:
        return "tool_calls is empty"
    if content == [] or (content is None and "tool_calls" not in message):
        return "no content"
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else "bare text"
        if kind not in PARTS[role]:
            return f"{kind} in a {role} message"
        if kind == "image_url" and not readable(part["image_url"]["url"]):
            return "an image that cannot be read"
    return None


def readable(url):
    if not url.startswith("data:"):
        return url.startswith(("http://", "https://"))
    try:
        data = io.BytesIO(base64.b64decode(url.partition(",")[2]))
        Image.open(data, formats=["PNG", "JPEG", "WEBP", "GIF"]).load()
    except (OSError, ValueError):
        return False
    return True


def finish_reason(message):
    return "tool_calls" if message.get("tool_calls") else "stop"


def completion(body, kind, choice, completion_id=None):
    identity = {"id": completion_id or f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": 0}
    return json.dumps({**identity, "model": body["model"], "choices": [{"index": 0, **choice}]})


def events(body, message):
    text = message.get("content") or ""
    calls = message.get("tool_calls", ())
    deltas = [
        {"role": "assistant", "content": ""},
        *({"content": text[at : at + 8]} for at in range(0, len(text), 8)),
        *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls)),
    ]
    choices = [{"delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"delta": {}, "finish_reason": finish_reason(message)})
    completion_id = f"chatcmpl-{uuid.uuid4().hex}"
    chunks = [completion(body, "chat.completion.chunk", each, completion_id) for each in choices]
    return "".join(f"data: {chunk}\n\n" for chunk in [*chunks, "[DONE]"])
