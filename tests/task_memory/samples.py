"""Sample content and helpers that the task memory tests share."""

import asyncio
import base64
import io

from langchain_core.tools import tool
from PIL import Image

from langchain_hivemem.messages.turns import HANDLE

LONG = "".join(f"Line {n} tells of the harbour and its boats.\n" for n in range(2000))
MARKER = "zq7-planted-marker"
UNKNOWN_HANDLE = "hive://TaskMemory/" + "0" * 32  # A well-formed handle that names no artifact.


def png(size=(40, 30)):
    out = io.BytesIO()
    Image.new("RGB", size, "teal").save(out, "PNG")
    return out.getvalue()


def image_block(data):
    return {"type": "image", "base64": base64.b64encode(data).decode(), "mime_type": "image/png"}


def returning(value, **options):
    """Return a tool named `fetch` that returns `value`."""

    @tool(**options)
    def fetch():
        """Fetch it."""
        return value

    return fetch


def request(tool, args):
    return {"type": "tool_call", "name": tool.name, "args": args, "id": "call-1"}


def call_tool(tool, configurable=None, /, **args):
    """Call a tool as an agent does, and return its message."""
    return tool.invoke(request(tool, args), {"configurable": configurable or {}})


def call_memory_tool(memory, name, configurable=None, /, *, off_prompt=None, **args):
    """Call one of the memory tools by name, and return its message."""
    [memory_tool] = [tool for tool in memory.tools(off_prompt=off_prompt) if tool.name == name]
    return call_tool(memory_tool, configurable, **args)


def invoke_agent(agent, mode="sync", config=None):
    """Run an agent with `invoke` or, in the mode "async", with `ainvoke`."""
    inputs = {"messages": ["Go."]}
    if mode == "sync":
        return agent.invoke(inputs, config)
    return asyncio.run(agent.ainvoke(inputs, config))


def handles_in(message):
    return [match[0] for match in HANDLE.finditer(str(getattr(message, "content", message)))]


def handle_in(message):
    return handles_in(message)[0]
