"""Find the separator and the quoting of CSV, TSV or Markdown text, and split it into rows."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from langchain_hivemem.tables.cells import PADDING
from langchain_hivemem.tables.schema import TableError

SAMPLE_CHARACTERS = 200_000
SAMPLE_ROWS = 200

# These are in order of preference. The comma is last, because it is the most common inside values.
_SEPARATORS = "\t;|,"
_EXCEL_SEPARATOR_LINE = re.compile(r'\s*"?sep=([^\r\n"])"?[\r\n]', re.IGNORECASE)
_NUMBER_OR_EMPTY = re.compile(r"-?[\d.]+(?:,\d+)?|")
# This does not match a column named "#", a rank such as "#1", or a color such as "#ff0000".
_COMMENT = re.compile(r'"?#(?![,;|\t\d]|[0-9a-fA-F]{6}\b)')
_MARKDOWN_RULE = re.compile(r"(?=.*\|)\s*+\|?(?:\s*+:?-++:?\s*+(?:\||$))++\s*+")
_UNESCAPED_BAR = re.compile(r"(?<!\\)\|")

_MAX_SENTENCE_LINES = 20


class Row(NamedTuple):
    """One row of a text or a sheet. It is a named tuple, because there may be millions."""

    line: int
    last_line: int
    """This differs from `line` when a quoted cell contains a line break."""
    cells: list[str]
    """The stripped cells, without the empty ones at the end."""
    width: int
    """The number of cells, including the empty ones at the end."""
    is_spaced: bool = False
    """Whether a space follows a separator, as in a sentence. Only the first rows record this."""

    @staticmethod
    def of(line: int, last_line: int, raw_cells: list[str]) -> "Row":
        # A sheet's formatted cell is a subclass of `str`, which `strip` would not preserve.
        cells = [cell.strip(PADDING) if type(cell) is str else cell for cell in raw_cells]
        while cells and not cells[-1]:
            cells.pop()
        return Row(line, last_line, cells, len(raw_cells))


@dataclass(frozen=True)
class Dialect:
    """The rules for splitting a text's lines into cells."""

    separator: str
    quoted: bool = True
    is_markdown: bool = False
    skipped_lines: int = 0
    """The number of lines at the top that are comments or Excel's `sep=` line."""

    def rows(self, lines: Iterable[str], first_line: int = 1) -> Iterator[Row]:
        """Split lines into rows. `first_line` is the line number of the first one."""
        line = first_line
        try:
            for lines_read, cells in self._split(lines):
                yield Row.of(line, first_line + lines_read - 1, cells)
                line = first_line + lines_read
        except csv.Error as error:
            raise TableError(
                f"the row on line {line:,} has a quote that is not closed where its cell ends "
                f'({error}); write a quote inside a quoted cell as ""'
            ) from None

    def all_rows(self, lines: list[str]) -> Iterator[Row]:
        """Split a text from its start. A comment at the top is a row of one cell."""
        for number, line in enumerate(lines[: self.skipped_lines], 1):
            yield Row.of(number, number, [line] if _COMMENT.match(line) else [])
        rows = self.rows(islice(lines, self.skipped_lines, None), self.skipped_lines + 1)
        for row in islice(rows, _MAX_SENTENCE_LINES):
            is_spaced = f"{self.separator} " in lines[row.line - 1]
            yield Row(row.line, row.last_line, row.cells, row.width, is_spaced)
        yield from rows

    def sample_rows(self, lines: list[str]) -> list[Row]:
        """Return the first rows of a text, up to any row that cannot be split."""
        rows: list[Row] = []
        with suppress(TableError):
            rows.extend(islice(self.all_rows(lines), self.skipped_lines + SAMPLE_ROWS))
        return rows

    def _split(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """For each row, yield the number of lines read so far and the row's cells."""
        if self.is_markdown:
            return enumerate(map(_markdown_cells, lines), 1)
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,  # Otherwise an unclosed quote turns all later rows into one cell.
        )
        return ((reader.line_num, cells) for cells in reader)


def split_lines(text: str) -> list[str]:
    """Split text at LF, CR and CRLF only, and keep the line endings."""
    return io.StringIO(text, newline="").readlines()


def detect_dialect(lines: list[str]) -> Dialect:
    """Return the dialect of a text, given its first lines."""
    if match := _EXCEL_SEPARATOR_LINE.match("".join(lines[:5])):
        return Dialect(match[1], skipped_lines=len(split_lines(match[0])))
    first_uncommented = next(
        (index for index, line in enumerate(lines) if line.strip() and not _COMMENT.match(line)), 0
    )
    comments = [index for index in range(first_uncommented) if lines[index].strip()]
    # The last comment is not skipped, because it may be the header.
    skipped = comments[-1] if comments else 0
    sample = [line.strip() for line in lines[skipped : skipped + SAMPLE_ROWS] if line.strip()]
    for line, next_line in pairwise(sample[:30]):
        if "|" in line and _MARKDOWN_RULE.fullmatch(next_line):
            return Dialect("|", is_markdown=True, skipped_lines=skipped)
    # A single column of numbers may contain decimal commas, which are not separators.
    has_title = len(sample) > 3 and not _NUMBER_OR_EMPTY.fullmatch(sample[1])
    name, *values = (sample[1:] if has_title else sample) or [""]
    if set(name).isdisjoint(_SEPARATORS) and all(map(_NUMBER_OR_EMPTY.fullmatch, values)):
        return Dialect(";" if "," in "".join(sample) else ",", skipped_lines=skipped)
    start = skipped + 1 if comments and len(sample) > 2 else skipped
    dialect = Dialect(_detect_separator(lines[start:]), skipped_lines=skipped)
    # Many programs write TSV without quoting, so a quote in it may be an ordinary character.
    if dialect.separator == "\t" and not _has_valid_quotes(dialect, lines):
        return Dialect("\t", quoted=False, skipped_lines=skipped)
    return dialect


def _has_valid_quotes(dialect: Dialect, lines: list[str]) -> bool:
    """Return whether the sample can be split without running into a stray quote."""
    rows = dialect.sample_rows(lines)
    lines_read = rows[-1].last_line if rows else 0
    # `lines` may end inside a quoted cell, so a failure after much valid text does not count.
    has_read_enough = sum(map(len, lines[:lines_read])) > SAMPLE_CHARACTERS // 8
    return lines_read == len(lines) or len(rows) >= SAMPLE_ROWS or has_read_enough


def _markdown_cells(line: str) -> list[str]:
    line = line.strip()
    if _MARKDOWN_RULE.fullmatch(line):
        return []
    cells = _UNESCAPED_BAR.split(line.removeprefix("|"))
    return [cell.replace("\\|", "|") for cell in (cells if cells[-1] else cells[:-1])]


def _detect_separator(lines: list[str]) -> str:
    """Among the separators that split most rows, return the one that gives the cleanest table."""
    rows = {}
    for separator in _SEPARATORS:
        if any(separator in line for line in lines):
            sample = Dialect(separator, quoted=separator != "\t").sample_rows(lines)
            rows[separator] = [row.cells for row in sample if row.cells]
    split_rows = {separator: sum(len(cells) > 1 for cells in rows[separator]) for separator in rows}
    likely = [
        separator for separator, count in split_rows.items() if count * 2 > max(split_rows.values())
    ]
    return min(likely, key=lambda separator: _split_penalty(rows[separator]), default=",")


def _split_penalty(rows: list[list[str]]) -> tuple[bool, float]:
    """Return a sort key: whether the rows are ragged, then the share of cells with a separator."""
    cells = [cell for row in rows for cell in row]
    unsplit = [cell for cell in cells if not set(cell).isdisjoint(_SEPARATORS)]
    share = sum(not _NUMBER_OR_EMPTY.fullmatch(cell) for cell in unsplit) / len(cells)
    return not all(1 < len(row) <= len(rows[0]) for row in rows), share
