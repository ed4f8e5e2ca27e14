"""The error of reading or querying a table.

Names and text as SQL takes them.

What is known of an artifact once it is parsed: its tables, their columns, and its pages.
"""

import json
import re
from bisect import bisect_right
from dataclasses import asdict, dataclass, field

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.utils.text import normalize, printable


class TableError(ArgumentError):
    """Content cannot be read, or a query on it failed. The message may quote content."""

    def __init__(self, message: str, *, safe_message: str = "it cannot be read as a table") -> None:
        super().__init__(message)
        self.safe_message = safe_message
        """What can be said without quoting any content."""


def refusal(message: str) -> TableError:
    """Return an error that quotes no content, and so can be shown for a sealed table."""
    return TableError(message, safe_message=message)


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "…")


MAX_COLUMNS = 2000
_BARE = re.compile(r"[A-Za-z_]\w*")
# The keywords that DuckDB does not take for a column's name. A test compares them with its own.
_RESERVED = frozenset(
    """
    all analyse analyze and anti any array as asc asof asymmetric at authorization binary both by
    case cast check collate collation column concurrently constraint create cross default
    deferrable desc describe distinct do else end except false fetch for foreign freeze from full
    glob group having ilike in initially inner intersect into is isnull join lambda lateral
    leading left like limit natural not notnull null offset on only or order outer overlaps pivot
    pivot_longer pivot_wider placing positional primary qualify references returning right select
    semi show similar some summarize symmetric table tablesample then to trailing true union
    unique unpack unpivot using variadic verbose when where window with
    """.split()  # noqa: SIM905
)


def quoted(name: str) -> str:
    """Return a name as SQL takes it, whatever it holds."""
    return '"' + name.replace('"', '""') + '"'


def sql_name(name: str) -> str:
    """Return a name as a query must type it: in quotes only if it needs them."""
    return name if _BARE.fullmatch(name) and name.lower() not in _RESERVED else quoted(name)


def literal(text: str) -> str:
    """Return text as a constant in SQL, whatever it holds."""
    pieces = ["'" + piece.replace("'", "''") + "'" for piece in printable(text).split("\0")]
    return f"concat_ws(chr(0), {', '.join(pieces)})" if pieces[1:] else pieces[0]


def bound(value: str, name: str, expression: str) -> str:
    """Return SQL that computes `value` once, for an expression that uses it as `name`."""
    return f"list_transform([{value}], lambda {name}: {expression})[1]"


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise refusal(f"it has more than {MAX_COLUMNS:,} columns, which is the limit")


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
    return normalize("NFC", printable(text)).replace("\xa0", " ")


# Raise it when the readers change what they make of a file, so that kept tables are made again.
_VERSION = 1
_STAR = re.compile(r"(?<!\()\*\s*(?:,|from\b|exclude\b|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Column:
    type: str
    doubt: str | None = None
    """Why a query on it may not mean what it seems to."""
    remark: str | None = None
    """What was tidied away, with no effect on the values."""


@dataclass(frozen=True)
class Table:
    columns: dict[str, Column]
    row_count: int
    row_doubts: list[str] = field(default_factory=list)
    """Where the header or the rows could be read otherwise."""
    layout: str | None = None
    """Where the rows were found, if that is beyond doubt but not plain."""
    beside: str | None = None
    """The other values of the JSON that wraps the rows, such as the cursor of the next page."""
    is_one_object: bool = False
    name: str = "data"
    """As a query types it."""
    label: str | None = None
    """A sheet's name, by which a query can name it too."""

    def column_definitions(self) -> list[str]:
        """Return each column as a query types it, with its type."""
        return [
            f"{sql_name(name)} {column.type.replace('DECIMAL(38,4)', 'DECIMAL')}"
            for name, column in self.columns.items()
        ]

    def doubts(self, query: str = "SELECT *") -> list[str]:
        """Return what could make the answer to `query` wrong."""
        used = self._used_by(query).items()
        of_columns = (f"{sql_name(name)} {column.doubt}." for name, column in used if column.doubt)
        return [*self.row_doubts, *of_columns]

    def notes(self, query: str = "SELECT *") -> list[str]:
        """Return the doubts, and then all else that helps to write `query`."""
        used = self._used_by(query).items()
        remarks = (f"{sql_name(name)} {column.remark}." for name, column in used if column.remark)
        return [*self.doubts(query), *filter(None, [self.layout]), *remarks]

    def _used_by(self, query: str) -> dict[str, Column]:
        if _STAR.search(query) or "select" not in query.lower():
            return self.columns
        return {
            name: column
            for name, column in self.columns.items()
            if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", query, re.IGNORECASE)
        }


@dataclass(frozen=True)
class Outline:
    tables: list[Table] = field(default_factory=list)
    title: str | None = None
    pages: list[int] = field(default_factory=list)
    """The offset in the readable text at which each page starts."""
    notes: list[str] = field(default_factory=list)

    def page_at(self, offset: int) -> int | None:
        return bisect_right(self.pages, offset) or None

    def to_bytes(self) -> bytes:
        return json.dumps({"version": _VERSION, **asdict(self)}).encode()

    @staticmethod
    def from_bytes(data: bytes) -> "Outline | None":
        """Return a stored outline, or None if other readers than today's made it."""
        fields = json.loads(data)
        if fields.pop("version") != _VERSION:
            return None
        for table in fields["tables"]:
            table["columns"] = {name: Column(**one) for name, one in table["columns"].items()}
        return Outline(**fields | {"tables": [Table(**table) for table in fields["tables"]]})


@dataclass(frozen=True, repr=False)
class Parsed:
    outline: Outline
    tables: list[bytes]
    """Each of the outline's tables, as Parquet."""
    text: str | None = None
    """What is read and searched, if that is not the content itself."""
