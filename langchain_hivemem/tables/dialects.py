"""Splitting lines of CSV, TSV or Markdown into rows of cells, whichever separator they have."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from langchain_hivemem.tables.errors import TableError
from langchain_hivemem.tables.readings import PADDING

SAMPLE_CHARACTERS = 200_000
_SAMPLE_ROWS = 200
# In order of preference: a comma is the one most often found inside a value.
_SEPARATORS = "\t;|,"
_EXCEL_HINT = re.compile(r'\s*"?sep=([^\r\n"])"?[\r\n]', re.IGNORECASE)
_ONE_NUMBER = re.compile(r"-?[\d.]+(?:,\d+)?|")
# Not a column called #, a rank or a colour.
_COMMENT = re.compile(r'"?#(?![,;|\t\d]|[0-9a-fA-F]{6}\b)')
_MARKDOWN_RULE = re.compile(r"(?=.*\|)\s*+\|?(?:\s*+:?-++:?\s*+(?:\||$))++\s*+")
_BAR = re.compile(r"(?<!\\)\|")


class Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]
    """Up to the last one that is filled."""
    width: int
    """The number of cells, the empty ones at the end included."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True
    is_markdown: bool = False
    skipped: int = 0
    """The lines at the top that are not split: Excel's `sep=`, or comments."""

    def rows(self, lines: Iterable[str], line: int = 1) -> Iterator[Row]:
        """Split lines, the first of which has the number `line`."""
        before = line - 1
        try:
            for count, written in self._split(lines):
                cells = [cell.strip(PADDING) for cell in written]
                while cells and not cells[-1]:
                    cells.pop()
                yield Row(line, before + count, cells, len(written))
                line = before + count + 1
        except csv.Error as error:
            raise TableError(
                f"the row on line {line:,} has a quote that is not closed where its cell ends "
                f'({error}); write a quote inside a quoted cell as ""'
            ) from None

    def sample(self, lines: list[str]) -> list[Row]:
        """Return the first rows, as far as they can be read."""
        rows: list[Row] = []
        with suppress(TableError):
            rows.extend(islice(self.rows(lines[self.skipped :], self.skipped + 1), _SAMPLE_ROWS))
        return rows

    def check(self, lines: list[str]) -> None:
        deque(self.rows(lines[self.skipped :], self.skipped + 1), maxlen=0)

    def _split(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """Give each row's cells, after the number of lines that have been read."""
        if self.is_markdown:
            return enumerate(map(_markdown_cells, lines), 1)
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,  # Otherwise a quote that is never closed swallows the rows after it.
        )
        return ((reader.line_num, cells) for cells in reader)


def lines_of(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def dialect_of(lines: list[str]) -> Dialect:
    """Return the dialect of a text, given its first lines."""
    if hint := _EXCEL_HINT.match("".join(lines[:5])):
        return Dialect(hint[1], skipped=len(lines_of(hint[0])))
    # The last comment is kept, since it may be the header.
    above = (at for at, line in enumerate(lines) if line.strip() and not _COMMENT.match(line))
    comments = [at for at in range(next(above, 0)) if lines[at].strip()]
    skipped = comments[-1] if comments else 0
    top = [line.strip() for line in lines[skipped : skipped + _SAMPLE_ROWS] if line.strip()]
    for names, rule in pairwise(top[:30]):
        if "|" in names and _MARKDOWN_RULE.fullmatch(rule):
            return Dialect("|", is_markdown=True, skipped=skipped)
    # One column, with commas in its numbers, and perhaps with a title.
    titled = len(top) > 3 and not _ONE_NUMBER.fullmatch(top[1])
    name, *rest = top[titled:] or [""]
    if set(name).isdisjoint(_SEPARATORS) and all(map(_ONE_NUMBER.fullmatch, rest)):
        return Dialect(";" if "," in "".join(top) else ",", skipped=skipped)
    separator = _separator(lines[skipped + (len(top) > 2 and bool(comments)) :])
    # Many writers of TSV never quote.
    quoted, unquoted = (Dialect(separator, one, skipped=skipped) for one in (True, False))
    if separator == "\t" and not _samples_whole(quoted, lines):
        return unquoted
    return quoted


def _samples_whole(dialect: Dialect, lines: list[str]) -> bool:
    """Say whether no stray quote ends the sample. The lines themselves may end inside a cell."""
    rows = dialect.sample(lines)
    read = rows[-1].last_line if rows else dialect.skipped
    cut_short = sum(map(len, lines[:read])) > SAMPLE_CHARACTERS // 8
    return read == len(lines) or len(rows) == _SAMPLE_ROWS or cut_short


def _markdown_cells(line: str) -> list[str]:
    line = line.strip()
    if _MARKDOWN_RULE.fullmatch(line):
        return []
    cells = _BAR.split(line.removeprefix("|"))
    return [cell.replace("\\|", "|") for cell in (cells if cells[-1] else cells[:-1])]


def _separator(lines: list[str]) -> str:
    """Of the separators that split most rows, return the one that gives the best table."""
    rows = {
        mark: [row.cells for row in Dialect(mark, quoted=mark != "\t").sample(lines) if row.cells]
        for mark in _SEPARATORS
        if any(mark in line for line in lines)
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
