"""How records look in Jupyter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from html import escape
from typing import SupportsIndex, TypeVar, overload

from langchain_hivemem.core.stored_records import stored_record

_MAX_ROWS = 100
_MAX_CELL_CHARACTERS = 600
_MAX_CELL_LINES = 12
# A date or a size stays on one line. Longer text wraps, even a URL with no space in it.
_MAX_UNWRAPPED_CHARACTERS = 20
_UNWRAPPED = "white-space:pre"
_WRAPPED = "white-space:pre-wrap;overflow-wrap:anywhere;min-width:12em"


class Displayed(ABC):
    """A record that Jupyter displays as a table row."""

    @abstractmethod
    def _cells(self) -> Mapping[str, object]:
        """Return the row's values by heading. A column that holds only None is left out."""

    def _repr_html_(self) -> str:
        return _table([self])


Record = TypeVar("Record", bound=Displayed)


@stored_record
class Listing(list[Record]):
    """A list of records that Jupyter displays as one table. A slice of it is a `Listing` too."""

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> Record: ...
    @overload
    def __getitem__(self, index: slice, /) -> "Listing[Record]": ...
    def __getitem__(self, index: SupportsIndex | slice, /) -> "Record | Listing[Record]":
        if isinstance(index, slice):
            return Listing(super().__getitem__(index))
        return super().__getitem__(index)

    def _repr_html_(self) -> str | None:
        return _table(self) if self else None


def _table(records: Sequence[Displayed]) -> str:
    rows = [record._cells() for record in records[:_MAX_ROWS]]
    headings = used_headings(rows)
    head = "".join(_cell("th", name) for name in headings)
    body = "".join(
        f"<tr>{''.join(_cell('td', row[name]) for name in headings)}</tr>" for row in rows
    )
    rest = f"<p>and {len(records) - len(rows):,} more</p>" if len(records) > len(rows) else ""
    # The classes keep MathJax from typesetting the text between two dollar signs.
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{rest}"
    )


def _cell(tag: str, value: object) -> str:
    text = cell_text(value)
    start = "\n".join(text[:_MAX_CELL_CHARACTERS].split("\n")[:_MAX_CELL_LINES])
    if start != text:
        text = start + "…"
    wrapping = _WRAPPED if len(text) > _MAX_UNWRAPPED_CHARACTERS else _UNWRAPPED
    return f'<{tag} style="text-align:left;vertical-align:top;{wrapping}">{escape(text)}</{tag}>'


def used_headings(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Return the headings of the columns that have a value in some row."""
    return [name for name in rows[0] if any(row[name] is not None for row in rows)]


def cell_text(value: object) -> str:
    """Format a value for a table cell."""
    match value:
        case None:
            return ""
        case datetime():
            return f"{value:%Y-%m-%d %H:%M}"
        case float():
            return f"{value:.2f}"
    return str(value).encode(errors="backslashreplace").decode()


def size_text(size: int) -> str:
    if size < 1000:
        return f"{size} bytes"
    return f"{size / 1000:.1f} kB" if size < 999_950 else f"{size / 1_000_000:.1f} MB"
