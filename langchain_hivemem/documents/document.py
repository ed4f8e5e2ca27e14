"""What the readers make of a file."""

import re
from dataclasses import dataclass, field

from langchain_hivemem.errors import ArgumentError

MAX_CHARACTERS = 250_000_000
MAX_CELLS = 20_000_000


class DocumentError(ArgumentError):
    """A file is damaged, locked or past a limit. The message quotes none of its content."""


@dataclass(frozen=True)
class Sheet:
    rows: list[list[str]]
    name: str | None = None
    remark: str | None = None
    doubt: str | None = None
    """Why a query on it may not mean what it seems to."""


@dataclass(frozen=True)
class Document:
    text: str
    title: str | None = None
    pages: list[int] = field(default_factory=list)
    """The offset in the text at which each page starts."""
    sheets: list[Sheet] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_size(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise DocumentError(f"it expands to more than {limit:,} {unit}, which is the limit")


def fill_down(rows: list[list[str]], top: int, bottom: int, column: int) -> None:
    """Repeat a merged cell in each row that it spans, unless it is an amount, which counts once."""
    cell = rows[top][column]
    if column == 0 or re.search(r"[^\W\d]{2}|^\D+$|^\d{4}-\d\d-\d\d", cell):
        for row in rows[top : bottom + 1]:
            row[column] = cell


def title_of(text: str | None) -> str | None:
    return " ".join((text or "").split())[:200] or None
