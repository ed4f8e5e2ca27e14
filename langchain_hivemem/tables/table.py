"""Text as a typed table. A preview and a query both read it here, so they always agree."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_hivemem.tables.columns import Column
from langchain_hivemem.tables.delimited import read_delimited
from langchain_hivemem.tables.grid import (
    Grid,
    TableError,
    check_width,
    distinct_names,
    unwrapped,
)
from langchain_hivemem.tables.readings import POINT, Reading
from langchain_hivemem.tables.records import read_records, starts_as_json
from langchain_hivemem.tables.survey import Survey

_STAR = re.compile(r"(?<!\()\*\s*(?:,|from\b|exclude\b|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    columns: dict[str, Column]
    row_count: int
    _keys: list[str]
    _grid: Grid

    def doubts(self, query: str = "SELECT *") -> list[str]:
        """Return what could make the answer to `query` wrong."""
        used = self._used_by(query).items()
        of_columns = (f"{name} {column.doubt}." for name, column in used if column.doubt)
        return [*self._grid.doubts.values(), *of_columns]

    def notes(self, query: str = "SELECT *") -> list[str]:
        """Return the doubts, and then all else that helps to write `query`."""
        used = self._used_by(query).items()
        remarks = (f"{name} {column.remark}." for name, column in used if column.remark)
        return [*self.doubts(query), *filter(None, [self._grid.layout]), *remarks]

    def batches(self) -> Iterator[list[Sequence[Any]]]:
        """Give the converted cells of each column, for some rows at a time."""
        for size, batch in self._grid.batches():
            if self._grid.separator:  # In CSV, there is no other way to write NULL.
                batch = {key: [cell or None for cell in cells] for key, cells in batch.items()}
            yield [
                column.convert(batch.get(key) or [None] * size)
                for key, column in zip(self._keys, self.columns.values(), strict=True)
            ]

    def _used_by(self, query: str) -> dict[str, Column]:
        if _STAR.search(query) or "select" not in query.lower():
            return self.columns
        return {
            name: column
            for name, column in self.columns.items()
            if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", query, re.IGNORECASE)
        }


def read_table(text: str, *, frugal: bool = False) -> Table:
    """Read CSV, TSV, JSON or JSON Lines. Raise `TableError` rather than misread it.

    `frugal` refuses a large object that is one row, which takes many times its size to parse.
    """
    text = unwrapped(text)
    grid = read_records(text) if starts_as_json(text) else read_delimited(text)
    if frugal and grid.is_one_object and len(text) > 1_000_000:
        raise TableError("it is one large object")
    surveys: dict[str, Survey] = defaultdict(Survey)
    row_count = 0
    for size, batch in grid.batches():
        row_count += size
        for key, cells in batch.items():
            surveys[key].see(cells)
        check_width(len(surveys))
    if not surveys:
        raise TableError("it is empty, so it holds no table")
    surveys = {key: surveys[key] for key in grid.order or surveys if key in surveys}
    proven = {survey.decimal_mark() for survey in surveys.values()} - {None}
    columns = [
        survey.decide(key, _decimal_mark(grid, survey, proven), from_json=not grid.separator)
        for key, survey in surveys.items()
    ]
    names = distinct_names(list(surveys))
    return Table(dict(zip(names, columns, strict=True)), row_count, list(surveys), grid)


def _decimal_mark(grid: Grid, survey: Survey, proven: set[Reading | None]) -> Reading | None:
    """Return how to read a column such as `1.234`, `5.678`, which cannot tell by itself."""
    if not grid.separator:
        return POINT
    if proven:
        return next(iter(proven)) if len(proven) == 1 else None
    # Semicolons are what spreadsheets write where a point groups thousands.
    return POINT if grid.separator != ";" and "," not in (survey.disputed or "") else None
