"""What the demo's agent fetches: a report every day, and a table of orders."""

import base64
import io
import random
import re
from collections import Counter
from decimal import Decimal
from pathlib import Path
from pydoc_data.topics import topics as python_reference
from typing import Any

from langchain_core.tools import BaseTool, tool
from PIL import Image, ImageDraw

from langchain_hivemem.errors import ArgumentError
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
