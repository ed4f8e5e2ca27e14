"""The demo agent's tools, which return a report and a table of orders, and its models."""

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

REPORT_TOOL = "fetch_report"
ORDERS_TOOL = "export_orders"
# Matches a user's message in the form in which recall adds it to a prompt, first under its date.
RECALLED = re.compile(
    r"^# (?P<when>\w+ [\d-]+).*\n\[(?P<id>m[\d.]+)\] (?P<text>user: .*)", re.MULTILINE
)

_ORDER_COUNT = 100_000
_MAX_REPORT_BYTES = 20_000_000


def read_report(file: Path | None) -> str:
    """Return the text of a file, or Python's language reference if there is no file."""
    if file is None:
        return "\n".join(python_reference.values())
    with file.open("rb") as stream:
        data = stream.read(_MAX_REPORT_BYTES + 1)
    if len(data) > _MAX_REPORT_BYTES:
        raise ArgumentError(f"{file} is over the demo's limit of 20 MB; give it a smaller file")
    decoded = decode(data)
    if decoded is None or not decoded.text.strip():
        raise ArgumentError(f"{file} holds no text; give the demo a text file, such as a log")
    return decoded.text


def pick_topics(report: str, count: int) -> list[str]:
    """Return words to ask about: the most frequent long words in the report."""
    words = re.findall(r"[^\W\d_]{7,14}", report.lower()) or re.findall(r"\w{1,14}", report)
    return [word for word, _ in Counter(words).most_common(count)] or ["anything"]


def report_tool(report: str, day: int) -> BaseTool:
    """Return a tool that fetches the report, with a different screenshot for each day."""

    @tool(REPORT_TOOL)
    def fetch_report() -> list[dict[str, Any]]:
        """Fetch today's report, and a screenshot of the dashboard."""
        image = {"type": "image", "mime_type": "image/png", "base64": _draw_screenshot(day)}
        return [{"type": "text", "text": report}, image]

    return fetch_report


def orders_tool() -> tuple[BaseTool, Decimal]:
    """Return a tool that exports generated orders, and the sum of their amounts."""
    rng = random.Random(1)
    amounts = [Decimal(rng.randrange(100, 20_000)).scaleb(-2) for _ in range(_ORDER_COUNT)]

    @tool(ORDERS_TOOL)
    def export_orders() -> str:
        """Export all orders as CSV."""
        return "id,amount\n" + "".join(f"{n},{amount}\n" for n, amount in enumerate(amounts, 1))

    return export_orders, sum(amounts, Decimal())


def _draw_screenshot(day: int) -> str:
    """Return a bar chart with one bar for each day so far, as a base64 PNG."""
    image = Image.new("RGB", (1280, 720), "white")
    draw = ImageDraw.Draw(image)
    draw.text((60, 40), f"Visits, up to day {day}", fill="black", font_size=44)
    for bar in range(day):
        height = 150 + bar * 173 % 380
        draw.rectangle((60 + bar * 118, 680 - height, 160 + bar * 118, 680), fill="goldenrod")
    png = io.BytesIO()
    image.save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()


def openai_model(name: str, base_url: str | None) -> BaseChatModel:
    """Return a model at OpenAI, or at a compatible server, which may need no key."""
    from langchain_openai import ChatOpenAI
    from pydantic import SecretStr

    key = settings.get("openai.api_key") or os.environ.get("OPENAI_API_KEY")
    if not key and not base_url:
        raise ArgumentError(
            "--model needs a key; set OPENAI_API_KEY, or run: "
            "hivemem config set openai.api_key --secret"
        )
    return ChatOpenAI(model=name, base_url=base_url, api_key=SecretStr(key or "none"), timeout=120)


class ScriptedModel(BaseChatModel):
    """A rule-based model that needs no key. Like a real model, it knows only its prompt."""

    tools: Sequence[str] = ()

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Self:
        return self.model_copy(update={"tools": [tool.name for tool in tools]})

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        question, *steps = split_turns(messages)[-1]
        results = {step.name: step.text for step in steps if isinstance(step, ToolMessage)}
        if REPORT_TOOL in self.tools:
            topic = question.text.split('"')[1]
            reply = self._research_topic(topic, results)
        elif ORDERS_TOOL in self.tools:
            reply = _sum_orders(results)
        elif question.text.startswith("Forget"):
            reply = _forget(question.text, results)
        elif "order number" in question.text:
            reply = _recall_order_number(question.text)
        else:
            reply = AIMessage("OK.")
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def _research_topic(self, topic: str, results: Mapping[str | None, str]) -> AIMessage:
        """Take the next step: fetch the report, search it, save a note, or answer."""
        if REPORT_TOOL not in results:
            return _tool_call(REPORT_TOOL)
        handle = HANDLE.search(results[REPORT_TOOL])
        if handle and "memory_search" in self.tools and "memory_search" not in results:
            return _tool_call("memory_search", handle=handle[0], query=topic)
        finding = _quote_topic(topic, results.get("memory_search", results[REPORT_TOOL]))
        if "remember_note" in self.tools and "remember_note" not in results:
            return _tool_call("remember_note", text=finding)
        return AIMessage(f"The report says: {finding}")


def _quote_topic(topic: str, text: str) -> str:
    """Quote from the topic to the end of its sentence or, failing that, to the end of a word."""
    word = re.escape(topic)
    phrase = rf"{word}[\w\s,()]{{20,120}}"
    for pattern in (rf"{phrase}\.", rf"{phrase}\b", word):
        if quote := re.search(pattern, text, re.IGNORECASE):
            return " ".join(quote[0].split())
    return f"{topic} is not in the report"


def _sum_orders(results: Mapping[str | None, str]) -> AIMessage:
    """Take the next step: export the orders, sum them with SQL, or answer."""
    if ORDERS_TOOL not in results:
        return _tool_call(ORDERS_TOOL)
    if "memory_sql" not in results and (handle := HANDLE.search(results[ORDERS_TOOL])):
        return _tool_call("memory_sql", handle=handle[0], query="SELECT sum(amount) FROM data")
    return AIMessage(f"The total is {results['memory_sql'].split()[1]}.")


def _forget(question: str, results: Mapping[str | None, str]) -> AIMessage:
    """Forget the recalled messages that have the request's last word."""
    if "forget_messages" in results:
        return AIMessage(results["forget_messages"].splitlines()[0])
    subject = re.findall(r"\w+", question.splitlines()[0])[-1]
    ids = [match["id"] for match in RECALLED.finditer(question) if subject in match["text"]]
    return _tool_call("forget_messages", ids=ids)


def _recall_order_number(question: str) -> AIMessage:
    """Answer from the recalled messages that were added to the question."""
    recalled = "".join(match["text"] for match in RECALLED.finditer(question))
    number = re.search(r"order number is (\S+)\.", recalled)
    return AIMessage(f"It is {number[1]}." if number else "I do not know.")


def _tool_call(name: str, **arguments: object) -> AIMessage:
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": uuid4().hex}])
