"""The description of parsed tables, the SQL spelling of their names, and `TableError`.

`Outline`, `Table` and `Column` are stored as JSON with each parsed artifact, so their field names
are part of the storage format. A *doubt* is a warning that a query's answer may be wrong, because
the table could be read in another way.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.utils.text import normalize, printable

MAX_COLUMNS = 2000

# Increase this when the readers' output changes, so that stored tables are parsed again.
_READER_VERSION = 3
_SELECTS_ALL_COLUMNS = re.compile(r"(?<!\()\*\s*(?:,|from\b|exclude\b|$)", re.IGNORECASE)
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*")
# DuckDB does not accept these keywords as unquoted column names. A test checks the list.
_RESERVED_WORDS = frozenset(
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


class TableError(ArgumentError):
    """Content could not be parsed, or a query on it failed. The message may quote the content."""

    def __init__(self, message: str, *, safe_message: str = "it cannot be read as a table") -> None:
        super().__init__(message)
        self.safe_message = safe_message
        """A message that quotes no content, which is shown when the table is sealed."""


def safe_error(message: str) -> TableError:
    """Return an error whose message quotes no content, and so can be shown for a sealed table."""
    return TableError(message, safe_message=message)


def excerpt(text: str) -> str:
    """Return the start of a text in quotes, for use in a message."""
    return repr(text if len(text) <= 40 else text[:40] + "…")


@dataclass(frozen=True)
class Column:
    """A column's SQL type, and the notes on how its cells were read."""

    type: str
    doubt: str | None = None
    """The reason why a query on this column may give a misleading answer."""
    remark: str | None = None
    """A note on cleanup that did not change the values, such as reading `N/A` as NULL."""
    unit_note: str | None = None
    """A note on the currency or percentage that the numbers stand for."""


@dataclass(frozen=True)
class Table:
    """A parsed table's columns, and the notes on how its rows were found."""

    columns: dict[str, Column]
    row_count: int
    row_doubts: list[str] = field(default_factory=list)
    """Warnings that the header or some rows could be read in another way."""
    layout: str | None = None
    """A note on where the rows were found, when that is certain but not obvious."""
    beside: str | None = None
    """The other values of the JSON that wraps the rows, such as the cursor of the next page."""
    is_one_object: bool = False
    """Whether the table is a single JSON object, read as one row."""
    name: str = "data"
    """The table's name as it is written in SQL."""
    label: str | None = None
    """The name of the table's sheet or file, which a query can also use."""
    source: str | None = None
    """The sheet or the file that the table is in, such as "sheet Sales"."""
    title: str | None = None

    @property
    def origin(self) -> str:
        """The table's sheet or file and its title, such as `sheet Sales, '2024'`."""
        return ", ".join(filter(None, [self.source, self.title and excerpt(self.title)]))

    def column_definitions(self) -> list[str]:
        """Return each column's SQL name and type, such as `"unit price" DECIMAL`."""
        return [
            f"{sql_name(name)} {column.type.replace('DECIMAL(38,4)', 'DECIMAL')}"
            for name, column in self.columns.items()
        ]

    def doubts(self, query: str = "SELECT *") -> list[str]:
        """Return the reasons why the answer to `query` could be wrong."""
        return [*self.row_doubts, *self._column_notes(query, lambda column: column.doubt)]

    def unit_notes(self, query: str = "SELECT *") -> list[str]:
        """Return the units of the columns that `query` uses."""
        return self._column_notes(query, lambda column: column.unit_note)

    def notes(self, query: str = "SELECT *") -> list[str]:
        """Return the doubts, and the other notes that help to write `query`."""
        remarks = self._column_notes(query, lambda column: column.remark)
        layout = filter(None, [self.layout])
        return [*layout, *self.doubts(query), *self.unit_notes(query), *remarks]

    def _column_notes(self, query: str, note_of: Callable[[Column], str | None]) -> list[str]:
        columns = self._columns_used_by(query).items()
        return [
            f"{sql_name(name)} {note}." for name, column in columns if (note := note_of(column))
        ]

    def _columns_used_by(self, query: str) -> dict[str, Column]:
        # DuckDB's `FROM data`, which has no SELECT, also returns every column.
        if _SELECTS_ALL_COLUMNS.search(query) or "select" not in query.lower():
            return self.columns
        return {
            name: column
            for name, column in self.columns.items()
            if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", query, re.IGNORECASE)
        }


@dataclass(frozen=True)
class Outline:
    """The structure of a parsed artifact: its tables, title and pages."""

    tables: list[Table] = field(default_factory=list)
    title: str | None = None
    pages: list[int] = field(default_factory=list)
    """The offset in the readable text at which each page starts."""
    notes: list[str] = field(default_factory=list)

    def page_at(self, offset: int) -> int | None:
        """Return the number of the page that contains `offset`, or None if there are no pages."""
        return bisect_right(self.pages, offset) or None

    def to_bytes(self) -> bytes:
        return json.dumps({"version": _READER_VERSION, **asdict(self)}).encode()

    @staticmethod
    def from_bytes(data: bytes) -> "Outline | None":
        """Load a stored outline. Return None if another version of the readers produced it."""
        fields = json.loads(data)
        if fields.pop("version") != _READER_VERSION:
            return None
        for table in fields["tables"]:
            table["columns"] = {name: Column(**column) for name, column in table["columns"].items()}
        return Outline(**fields | {"tables": [Table(**table) for table in fields["tables"]]})


@dataclass(frozen=True, repr=False)
class ParseResult:
    """Everything that parsing produces from one artifact."""

    outline: Outline
    tables: list[bytes]
    """Each of the outline's tables, as Parquet."""
    text: str | None = None
    """The readable text of a document. It is None when the content itself is that text."""


def quote_name(name: str) -> str:
    """Return any name as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def sql_name(name: str) -> str:
    """Return a name as an SQL identifier, which is quoted only if it has to be."""
    is_plain = _IDENTIFIER.fullmatch(name) and name.lower() not in _RESERVED_WORDS
    return name if is_plain else quote_name(name)


def sql_literal(text: str) -> str:
    """Return any text as an SQL constant. DuckDB's parser cannot take a NUL inside quotes."""
    pieces = ["'" + piece.replace("'", "''") + "'" for piece in printable(text).split("\0")]
    return f"concat_ws(chr(0), {', '.join(pieces)})" if len(pieces) > 1 else pieces[0]


def sql_let(name: str, value: str, expression: str) -> str:
    """Return SQL that computes `value` once, and evaluates `expression` with it bound to `name`."""
    return f"list_transform([{value}], lambda {name}: {expression})[1]"


def check_column_count(count: int) -> None:
    if count > MAX_COLUMNS:
        raise safe_error(f"it has more than {MAX_COLUMNS:,} columns, which is the limit")


def distinct_names(names: list[str]) -> list[str]:
    """Replace empty names and number duplicates. Like SQL, the comparison ignores case."""
    by_lower_case: dict[str, str] = {}
    for position, raw_name in enumerate(names, 1):
        base = " ".join(normalize_text(raw_name).replace("\0", " ").split()) or f"column{position}"
        name, count = base, 1
        while name.lower() in by_lower_case:
            count += 1
            name = f"{base}_{count}"
        by_lower_case[name.lower()] = name
    return list(by_lower_case.values())


def normalize_text(text: str) -> str:
    """Compose accents and replace no-break spaces, so that text that looks alike compares equal."""
    if text.isascii():
        return text
    return normalize("NFC", printable(text)).replace("\xa0", " ")
