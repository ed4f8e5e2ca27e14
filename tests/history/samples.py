"""Sample messages and images for the history and message tests."""

import base64
import io
import random
from functools import cache

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from PIL import Image

from langchain_hivemem.messages.counting import ModelMeter

HANDLE = "hive://TaskMemory/" + "0123456789abcdef" * 2


def count_message_tokens(messages, model=None):
    """Count a request's messages as a window with `token_counter=model` does."""
    return ModelMeter(model).total(list(messages))


def words(count):
    return " ".join(["word"] * count)


def calling(*ids, content="", **args):
    """Return an AI message that calls the tool `look` once for each id."""
    return AIMessage(content, tool_calls=[{"name": "look", "args": args, "id": id} for id in ids])


def exchange(call_id, result="found"):
    """Return a tool call and its result."""
    return [calling(call_id), ToolMessage(result, tool_call_id=call_id)]


def chat(turns):
    """Return alternating human and AI messages: q0, a0, q1, a1 and so on."""
    pairs = ((HumanMessage(f"q{n}"), AIMessage(f"a{n}")) for n in range(turns))
    return [message for pair in pairs for message in pair]


def texts(messages):
    return [message.text for message in messages]


def thinking(text="a", **fields):
    """Return a reply from Claude that has a signed thinking block."""
    blocks = [
        {"type": "thinking", "thinking": "Let me see.", "signature": "c2ln"},
        {"type": "text", "text": text},
    ]
    return AIMessage(blocks, response_metadata={"model_provider": "anthropic"}, **fields)


def server_call(call_id):
    return {"type": "server_tool_use", "id": call_id, "name": "web_search", "input": {"query": "q"}}


def server_result(call_id):
    return {"type": "web_search_tool_result", "tool_use_id": call_id, "content": []}


def tool_addition(name="added"):
    definition = {"name": name, "description": "A tool.", "input_schema": {"type": "object"}}
    tool = {"type": "tool_definition", "definition": definition}
    return SystemMessage([{"type": "tool_addition", "tool": tool}])


def replayed(messages, day):
    """Return copies of `messages`, marked as replayed from the given day of March 2026."""
    origin = {"replayed_from": {"thread_id": "old", "at": f"2026-03-{day:02}T09:00:00+01:00"}}
    return [message.model_copy(update={"response_metadata": origin}) for message in messages]


@cache
def picture(width=64, height=48, kind="PNG", noise=False):
    size = (width, height)
    pixels = random.Random(0).randbytes(width * height * 3) if noise else None
    image = Image.frombytes("RGB", size, pixels) if noise else Image.new("RGB", size, "teal")
    out = io.BytesIO()
    image.save(out, kind)
    return out.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def image(data=None):
    return spellings(picture() if data is None else data)["standard"]


def spellings(data):
    """Return an image as a content block in each format that the package recognizes."""
    text = encoded(data)
    url = f"data:image/png;base64,{text}"
    source = {"type": "base64", "media_type": "image/png", "data": text}
    png = {"mime_type": "image/png"}
    return {
        "openai": {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        "openai short": {"type": "image_url", "image_url": url},
        "responses": {"type": "input_image", "image_url": url},
        "standard": {"type": "image", "base64": text, **png},
        "standard data url": {"type": "image", "url": url},
        "standard 0.3": {"type": "image", "source_type": "base64", "data": text, **png},
        "file": {"type": "file", "base64": text, **png},
        "anthropic": {"type": "image", "source": source},
        "gemini": {"type": "media", "data": data, **png},
        "mcp": {"type": "image", "data": text, "mimeType": "image/png"},
        "bedrock": {"image": {"format": "png", "source": {"bytes": data}}},
        "wrapped": {"type": "non_standard", "value": {"type": "image", "source": source}},
    }
