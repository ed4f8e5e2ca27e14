"""The records, limits and errors that the readers of all document formats share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

from langchain_hivemem.documents.sheets import Sheet
from langchain_hivemem.errors import ArgumentError

OfficeFormat = Literal["docx", "doc", "pptx", "ppt"]

MAX_CHARACTERS = 250_000_000
MAX_CELLS = 20_000_000
LOCKED_MESSAGE = "it is locked with a password; get a copy without one"


class DocumentError(ArgumentError):
    """A file is damaged, encrypted or too large. The message never quotes the file's content."""


@dataclass(frozen=True, repr=False)
class File:
    """A file inside an archive, or an email's attachment."""

    name: str
    data: bytes
    media_type: str | None = None
    charset: str | None = None


@dataclass(frozen=True)
class Document:
    """The readable text of a file, and the tables and other files in it."""

    text: str
    title: str | None = None
    pages: list[int] = field(default_factory=list)
    """The offset in the text at which each page starts."""
    sheets: list[Sheet] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: list[File] = field(default_factory=list)


def check_size(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise DocumentError(f"it expands to more than {limit:,} {unit}, which is the limit")


def damaged(kind: str) -> DocumentError:
    """Return the error for a file that a library cannot read as `kind`, such as "a PDF"."""
    return DocumentError(f"it is damaged, or is not {kind}; get the file again")


def clean_title(title: str | None) -> str | None:
    """Return a title as one short line, or None if it is blank."""
    return " ".join((title or "").split())[:200] or None


def join_pages(texts: Sequence[str]) -> tuple[str, list[int]]:
    """Return text in which a line such as `[Page 3]` starts each page, and the pages' offsets."""
    pages = [f"[Page {number}]\n{text}\n\n" for number, text in enumerate(texts, 1)]
    return "".join(pages), list(accumulate(map(len, pages[:-1]), initial=0))


def local_name(name: str) -> str:
    """Return the name of an XML element or attribute without its namespace."""
    return name.rpartition("}")[2]


def short_list(items: Sequence[object], limit: int = 10) -> str:
    """Return the first items for a note, and say how many more there are."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + rest
