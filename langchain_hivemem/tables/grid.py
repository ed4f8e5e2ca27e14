"""A table's rows before their types are known."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from langchain_hivemem.conventions.text import printable
from langchain_hivemem.errors import ArgumentError

_MAX_COLUMNS = 2000

Batch = dict[str, Any]
"""The cells of some rows, by column. A column that is left out is empty in them."""

_FENCE = re.compile(r"\s*```[\w-]*[ \t]*(?=[\r\n])")


class TableError(ArgumentError):
    """Text cannot be read as a table, or a query on it failed. The message may quote content."""

    def __init__(self, message: str, *, discreet: str = "it cannot be read as a table") -> None:
        super().__init__(message)
        self.discreet = discreet
        """What can be said without quoting any content."""


class Number(str):
    """A JSON number as it was written, so that no digit is lost before its type is known."""


@dataclass(frozen=True)
class Grid:
    batches: Callable[[], Iterator[tuple[int, Batch]]]
    """Goes through the rows from the top, giving each batch with its number of rows."""
    order: list[str] = field(default_factory=list)
    """The order of the columns, if it is not the one in which they first come."""
    separator: str | None = None
    """None for JSON."""
    is_one_object: bool = False
    layout: str | None = None
    """Where the rows were found, if that is beyond doubt but not plain."""
    doubts: dict[str, str] = field(default_factory=dict)
    """What could be read otherwise, by topic. Complete once `batches` has run to its end."""


def check_width(columns: int) -> None:
    if columns > _MAX_COLUMNS:
        raise TableError(f"it has more than {_MAX_COLUMNS:,} columns, which is the limit")


def unwrapped(text: str) -> str:
    """Return text without a byte-order mark, or the code fence that a chat puts around it."""
    text = text.removeprefix("\ufeff")
    if fence := _FENCE.match(text):
        return text[fence.end() :].rstrip().removesuffix("```")
    return text


def distinct_names(names: list[str]) -> list[str]:
    """Name the unnamed, and number the repeats. SQL does not tell names apart by case."""
    taken: dict[str, str] = {}
    for position, written in enumerate(names, 1):
        name = base = " ".join(as_typed(written).replace("\0", " ").split()) or f"column{position}"
        repeat = 1
        while name.lower() in taken:
            repeat += 1
            name = f"{base}_{repeat}"
        taken[name.lower()] = name
    return list(taken.values())


def as_typed(text: str) -> str:
    """Return text as a keyboard writes it, so that cells and queries that look alike are equal."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", printable(text)).replace("\xa0", " ")


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "…")
