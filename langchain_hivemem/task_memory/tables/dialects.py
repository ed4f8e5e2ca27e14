"""Splitting CSV or TSV text into rows of cells, whichever separator it has."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from langchain_hivemem.task_memory.tables.grid import TableError

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells up to the last one that is filled."""

SAMPLE_CHARACTERS = 200_000
_SAMPLE_ROWS = 200
# In order of preference: a comma is the one most often found inside a value.
_SEPARATORS = "\t;|,"
_PADDING = " \t\r\n\xa0\u202f\ufeff\0\x1a"
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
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
    splits = {separator: _rows_split(separator, start) for separator in _SEPARATORS}
    separator = max(splits, key=splits.__getitem__) if any(splits.values()) else ","
    if separator == "\t" and '"' in text:
        try:
            Dialect(separator).check(text)
        except TableError:
            return Dialect(separator, quoted=False)  # Many writers of TSV never quote.
    return Dialect(separator)


def _rows_split(separator: str, text: str) -> float:
    """Count the rows that a separator splits. Those that split unevenly count for less."""
    rows = Dialect(separator, quoted=separator != "\t").sample(text)
    widths = [len(cells) for _, cells in rows if len(cells) > 1]
    return len(widths) + max(map(widths.count, widths), default=0) / (_SAMPLE_ROWS + 1)
