"""What is known of an artifact once it is parsed: its tables, their columns, and its pages."""

import json
import re
from bisect import bisect_right
from dataclasses import asdict, dataclass, field

from langchain_hivemem.tables.names import sql_name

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

    def listing(self) -> list[str]:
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
