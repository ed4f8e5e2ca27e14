"""Splitting CSV or TSV text into rows of cells, whichever separator it has."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from langchain_hivemem.tables.grid import TableError

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells up to the last one that is filled."""

SAMPLE_CHARACTERS = 200_000
_SAMPLE_ROWS = 200
# In order of preference: a comma is the one most often found inside a value.
_SEPARATORS = "\t;|,"
_PADDING = " \t\r\n\xa0\u202f\ufeff\0\x1a"
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")
_EXCEL_HINT = re.compile(r'\s*"?sep=([^\r\n"])"?(?=[\r\n])', re.IGNORECASE)
_ONE_NUMBER = re.compile(r"-?[\d.]+(?:,\d+)?|")


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True
    start: int = 0

    def rows(self, text: str) -> Iterator[Row]:
        reader = csv.reader(
            (line[0] for line in _LINE.finditer(text, self.start)),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,  # Otherwise a quote that is never closed swallows the rows after it.
        )
        line = 1
        try:
            for row in reader:
                cells = [cell.strip(_PADDING) for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise TableError(
                f"the row on line {line:,} has a quote that is not closed where its cell ends "
                f'({error}); write a quote inside a quoted cell as ""'
            ) from None

    def sample(self, text: str) -> list[Row]:
        """Return the first rows, as far as they can be read."""
        rows: list[Row] = []
        with suppress(TableError):
            rows.extend(islice(self.rows(text), _SAMPLE_ROWS))
        return rows

    def check(self, text: str) -> None:
        deque(self.rows(text), maxlen=0)


def dialect_of(text: str) -> Dialect:
    if hint := _EXCEL_HINT.match(text):
        return Dialect(hint[1], start=hint.end())
    start = text[:SAMPLE_CHARACTERS]
    first, *rest = start.strip().splitlines()[:_SAMPLE_ROWS] or [""]
    if set(first).isdisjoint(_SEPARATORS) and all(map(_ONE_NUMBER.fullmatch, rest)):
        return Dialect(";" if "," in start else ",")  # One column, with commas in its numbers.
    separator = _separator(start)
    if separator == "\t" and '"' in text:
        try:
            Dialect(separator).check(text)
        except TableError:
            return Dialect(separator, quoted=False)  # Many writers of TSV never quote.
    return Dialect(separator)


def _separator(text: str) -> str:
    """Of the separators that split most rows, return the one that gives the best table."""
    rows = {
        mark: [cells for _, cells in Dialect(mark, quoted=mark != "\t").sample(text) if cells]
        for mark in _SEPARATORS
        if mark in text
    }
    split = {mark: sum(len(cells) > 1 for cells in rows[mark]) for mark in rows}
    likely = [mark for mark in rows if split[mark] * 2 > max(split.values())]
    return min(likely, key=lambda mark: _flaws(rows[mark]), default=",")


def _flaws(rows: list[list[str]]) -> tuple[bool, float]:
    """Say whether rows are ragged, and what share of their cells still holds a separator."""
    cells = [cell for row in rows for cell in row]
    unsplit = [cell for cell in cells if not set(cell).isdisjoint(_SEPARATORS)]
    share = sum(not _ONE_NUMBER.fullmatch(cell) for cell in unsplit) / len(cells)
    return not all(1 < len(row) <= len(rows[0]) for row in rows), share
