"""The records, limits and helpers that the readers of all document formats share."""

import re
from dataclasses import dataclass, field

from langchain_hivemem.errors import ArgumentError

MAX_CHARACTERS = 250_000_000
MAX_CELLS = 20_000_000

_LABEL_OR_DATE = re.compile(r"[^\W\d]{2}|^\D+$|^\d{4}-\d\d-\d\d")


class DocumentError(ArgumentError):
    """A file is damaged, encrypted or too large. The message never quotes the file's content."""


@dataclass(frozen=True)
class Sheet:
    """A worksheet or an HTML table, as rows of text cells."""

    rows: list[list[str]]
    name: str | None = None
    remark: str | None = None
    """A note that does not affect the values, such as that the sheet is hidden."""
    doubt: str | None = None
    """The reason why a query on this sheet may give a misleading answer."""


@dataclass(frozen=True)
class Document:
    """The readable text of a file, and the tables in it."""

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
    """Copy a merged label into each row that it spans. An amount is not copied, so it sums once."""
    cell = rows[top][column]
    if column == 0 or _LABEL_OR_DATE.search(cell):
        for row in rows[top : bottom + 1]:
            row[column] = cell


def clean_title(title: str | None) -> str | None:
    """Return a title as one short line, or None if it is blank."""
    return " ".join((title or "").split())[:200] or None
