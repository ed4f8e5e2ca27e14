"""What the demo's agent fetches: a report every day, and a table of orders.

The models that can drive the demo.
"""

import base64
import io
import os
import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from pydoc_data.topics import topics as python_reference
from typing import Any, Self
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import BaseTool, tool
from PIL import Image, ImageDraw

from langchain_hivemem import settings
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import HANDLE, split_turns
from langchain_hivemem.utils.text import decode

REPORT, ORDERS = "fetch_report", "export_orders"
_ORDER_COUNT = 100_000

_MAX_BYTES = 20_000_000


def read(file: Path | None) -> str:
    if file is None:
        return "\n".join(python_reference.values())
    with file.open("rb") as opened:
        data = opened.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ArgumentError(f"{file} is over the demo's limit of 20 MB; give it a smaller file")
    decoded = decode(data)
    if decoded is None or not decoded.text.strip():
        raise ArgumentError(f"{file} holds no text; give the demo a text file, such as a log")
    return decoded.text


def topics(text: str, count: int) -> list[str]:
    """Return words to ask about: the most frequent of the report's longer ones."""
    words = re.findall(r"[^\W\d_]{7,14}", text.lower()) or re.findall(r"\w{1,14}", text)
    return [word for word, _ in Counter(words).most_common(count)] or ["anything"]


def report_tool(text: str, day: int) -> BaseTool:
    @tool(REPORT)
    def fetch_report() -> list[dict[str, Any]]:
        """Fetch today's report, and a screenshot of the dashboard."""
        image = {"type": "image", "mime_type": "image/png", "base64": _screenshot(day)}
        return [{"type": "text", "text": text}, image]

    return fetch_report


def orders_tool() -> tuple[BaseTool, Decimal]:
    """Return a tool that exports made-up orders, and the sum of their amounts."""
    chance = random.Random(1)
    amounts = [Decimal(chance.randrange(100, 20_000)).scaleb(-2) for _ in range(_ORDER_COUNT)]

    @tool(ORDERS)
    def export_orders() -> str:
        """Export all orders as CSV."""
        return "id,amount\n" + "".join(f"{n},{amount}\n" for n, amount in enumerate(amounts, 1))

    return export_orders, sum(amounts, Decimal())


def _screenshot(day: int) -> str:
    image = Image.new("RGB", (1280, 720), "white")
    draw = ImageDraw.Draw(image)
    draw.text((60, 40), f"Visits, up to day {day}", fill="black", font_size=44)
    for bar in range(day):
        height = 150 + bar * 173 % 380
        draw.rectangle((60 + bar * 118, 680 - height, 160 + bar * 118, 680), fill="goldenrod")
    png = io.BytesIO()
    image.save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()


RECALLED = re.compile(r"^\[m[\d.]+\] (?P<when>\w+ [\d-]+) [\d:]+ (?P<text>user: .*)", re.MULTILINE)
"""A person's message, as recall quotes it."""


class ScriptedModel(BaseChatModel):
    """Follows a few rules, as far as its tools allow. It knows only what its prompt holds."""

    tools: Sequence[str] = ()

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Self:
        return self.model_copy(update={"tools": [tool.name for tool in tools]})

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        question, *work = split_turns(messages)[-1]
        results = {step.name: step.text for step in work if isinstance(step, ToolMessage)}
        if REPORT in self.tools:
            reply = self._next_step(question.text.split('"')[1], results)
        elif ORDERS in self.tools:
            reply = _sum_orders(results)
        else:
            said = re.search(
                r"order number is (\S+)\.",
                "".join(m["text"] for m in RECALLED.finditer(question.text)),
            )
            reply = AIMessage(f"It is {said[1]}." if said else "I do not know.")
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _next_step(self, topic: str, results: Mapping[str | None, str]) -> AIMessage:
        if REPORT not in results:
            return _call(REPORT)
        handle = HANDLE.search(results[REPORT])
        if handle and "memory_search" in self.tools and "memory_search" not in results:
            return _call("memory_search", handle=handle[0], query=topic)
        passages = results.get("memory_search", results[REPORT])
        # Whole words from the topic on, and a whole sentence if there is one.
        phrases = (rf"{re.escape(topic)}[\w\s,()]{{20,120}}{end}" for end in (r"\.", r"\b"))
        searches = (re.search(one, passages, re.IGNORECASE) for one in (*phrases, re.escape(topic)))
        quote = next(filter(None, searches), None)
        finding = " ".join(quote[0].split()) if quote else f"{topic} is not in the report"
        if "remember_note" in self.tools and "remember_note" not in results:
            return _call("remember_note", text=finding)
        return AIMessage(f"The report says: {finding}")


def _sum_orders(results: Mapping[str | None, str]) -> AIMessage:
    if ORDERS not in results:
        return _call(ORDERS)
    if "memory_sql" not in results and (handle := HANDLE.search(results[ORDERS])):
        return _call("memory_sql", handle=handle[0], query="SELECT sum(amount) FROM data")
    return AIMessage(f"The total is {results['memory_sql'].split()[1]}.")


def openai_model(name: str, base_url: str | None) -> BaseChatModel:
    from langchain_openai import ChatOpenAI
    from pydantic import SecretStr

    key = settings.get("openai.api_key") or os.environ.get("OPENAI_API_KEY")
    if not key and not base_url:
        raise ArgumentError(
            "--model needs a key; set OPENAI_API_KEY, or run: "
            "hivemem config set openai.api_key --secret"
        )
    return ChatOpenAI(model=name, base_url=base_url, api_key=SecretStr(key or "none"), timeout=120)


def _call(name: str, **arguments: str) -> AIMessage:
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": uuid4().hex}])
