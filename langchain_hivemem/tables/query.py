"""Answering a query: finding the tables that it names, and handing them to the confined process."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.tables import process
from langchain_hivemem.tables.errors import TableError, refusal
from langchain_hivemem.tables.names import as_typed
from langchain_hivemem.tables.outline import Outline, Table

_MAX_QUERY_CHARACTERS = 100_000
_MAX_HANDLES = 100
_NUMBERED = re.compile(r"data(?:_(\d{1,4}))?")
_TRY_LINES = "Any text can be queried as the table lines (number, text)."


@dataclass(frozen=True)
class Limits:
    query_seconds: float = 20
    megabytes: int = 2000
    rows: int = 1_000_000
    result_megabytes: int = 200


LIMITS = Limits()


@dataclass(frozen=True)
class TableSource:
    """An artifact as a query sees it. Each part is asked for only if the query needs it."""

    outline: Callable[[], Outline]
    table: Callable[[int], process.Content]
    """Gives the Parquet of the table at a position in the outline."""
    text: Callable[[], process.Content]


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    rows: list[tuple[Any, ...]]
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class View:
    """What the confined process makes of one file: a table, or lines if there is none."""

    name: str
    table: Table | None = None


def answer_query(
    query: str, source: TableSource, open_handle: Callable[[str], TableSource]
) -> Answer:
    """Answer one SELECT over the tables of `source` and of other handles, or raise `TableError`."""
    # The confined process imports this module, and starts sooner without the formats.
    from langchain_hivemem.tables.formats import unwrapped

    if not isinstance(query, str) or not 0 < len(query.strip()) <= _MAX_QUERY_CHARACTERS:
        raise ArgumentError(
            f"query must be one SELECT of at most {_MAX_QUERY_CHARACTERS:,} characters, "
            "such as SELECT count(*) FROM data"
        )
    query = as_typed(unwrapped(query))
    limits = process.JobLimits(
        LIMITS.query_seconds,
        LIMITS.megabytes,
        "the query was stopped {}; filter or aggregate sooner, and avoid cross joins",
    )
    names: list[str] = process.run("names", (query,), [], limits)
    handles = [name for name in names if name.lower().startswith("hive://")]
    if len(handles) > _MAX_HANDLES:
        raise refusal(f"a query can name at most {_MAX_HANDLES} handles")
    others = {handle: open_handle(handle) for handle in handles}
    own = [name for name in names if name not in others]
    views, files = _own_views(own, source, is_alone=not others)
    for handle, other in others.items():
        views.append(View(handle, _tables(other, f"{handle}: ")[0]))
        files.append(other.table(0))
    answer: Answer = process.run("answer", (query, views, LIMITS), files, limits)
    return answer


def _own_views(
    names: list[str], source: TableSource, *, is_alone: bool
) -> tuple[list[View], list[process.Content]]:
    views, files = [], []
    if lines := [name for name in names if name.lower() == "lines"]:
        views.append(View("lines"))
        files.append(source.text())
    names = [name for name in names if name not in lines]
    if not names and (lines or not is_alone):
        return views, files
    tables = _tables(source)
    positions = {name: _position(name, tables) for name in names}
    if not names or None in positions.values():
        # Such as SHOW TABLES, or a name that is mistyped, for which DuckDB offers the nearest.
        positions = {
            table.label if at and table.label else table.name: at for at, table in enumerate(tables)
        } | positions
    for name, position in {name.lower(): (name, at) for name, at in positions.items()}.values():
        if position is not None:
            views.append(View(name, tables[position]))
            files.append(source.table(position))
    return views, files


def _tables(source: TableSource, prefix: str = "") -> list[Table]:
    try:
        tables = source.outline().tables
    except TableError as error:
        # Only the readers of text quote it. A damaged file has no lines either.
        hint = f". {_TRY_LINES}" if str(error) != error.discreet and not prefix else ""
        raise TableError(f"{prefix}{error}{hint}", discreet=prefix + error.discreet) from None
    if not tables:
        raise refusal(f"{prefix}it holds no table. {_TRY_LINES}")
    return tables


def _position(name: str, tables: list[Table]) -> int | None:
    for position, table in enumerate(tables):
        if table.label and table.label.lower() == name.lower() != "data":
            return position
    if numbered := _NUMBERED.fullmatch(name.lower()):
        position = int(numbered[1] or 1) - 1
        return position if 0 <= position < len(tables) else None
    return None
