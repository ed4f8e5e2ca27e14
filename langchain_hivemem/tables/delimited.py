"""The table in CSV, TSV or Markdown text, without what people put around and between its rows.

Python finds the layout in the first and the last lines, and DuckDB reads the rows between them.
DuckDB's own sniffer is not used, because it misreads in silence: it takes `Title,,` for the
header, a header of years for data, and a ragged row for a new layout.
"""

import csv
import re
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from mmap import mmap
from pathlib import Path

import duckdb

from langchain_hivemem.tables.conversion import RawColumn, write_table
from langchain_hivemem.tables.dialects import SAMPLE_CHARACTERS, Dialect, dialect_of, lines_of
from langchain_hivemem.tables.errors import TableError
from langchain_hivemem.tables.footers import RULE, Footer, find_footer
from langchain_hivemem.tables.headers import Header, find_header
from langchain_hivemem.tables.names import literal
from langchain_hivemem.tables.outline import Table
from langchain_hivemem.tables.readings import PADDING
from langchain_hivemem.tables.survey import Survey
from langchain_hivemem.tables.workspace import PIECE, Workspace, cut, mapped, path_sql

_TAIL_BYTES = 50_000
_SAMPLE_CELLS = 20_000
_LINE_BYTES = 500_000
_PADDING = f"[{PADDING}]"


def read_delimited(workspace: Workspace, dialect: Dialect | None = None) -> Table:
    with mapped(workspace.source) as data:
        lines = _first_lines(data)
        dialect = dialect or dialect_of(lines)
        header = find_header(dialect, lines)
        start = _size(lines[: header.last_line])
        newline = b"\r" if lines[0].endswith("\r") else b"\n"
        footer, end = _footer(data, start, dialect, header, newline)
        has_quotes = dialect.quoted and data.find(b'"', start) >= 0
        # DuckDB takes a quote after more than one space for a part of the cell.
        is_regular = not (dialect.is_markdown or (has_quotes and data.find(b'  "', start) >= 0))
    cut(workspace.source, start, end)
    table = None
    if is_regular and dialect.separator.isascii():
        # The rewrite mends the fault, or names it.
        with suppress(duckdb.InvalidInputException, duckdb.NotImplementedException):
            rows = _rows(workspace.source, replace(dialect, quoted=has_quotes), header)
            table = _typed(workspace, rows, header, dialect)
    if table is None:
        longest = _rewrite(workspace, dialect, header)
        rows = _rows(workspace.rewritten, Dialect(","), header, longest)
        table = _typed(workspace, rows, header, dialect)
    doubts = [*header.doubts, *filter(None, [footer.doubt, footer.note])]
    return replace(table, row_doubts=doubts, layout=header.title)


def _first_lines(data: mmap | bytes) -> list[str]:
    size = SAMPLE_CHARACTERS
    while len(lines := _lines(data[:size])) < 10 and size < len(data):
        size *= 4
    return lines if size >= len(data) else lines[:-1]


def _lines(data: bytes) -> list[str]:
    return lines_of(data.decode(errors="surrogateescape"))


def _size(lines: list[str]) -> int:
    return len("".join(lines).encode(errors="surrogateescape"))


def _footer(
    data: mmap | bytes, start: int, dialect: Dialect, header: Header, newline: bytes
) -> tuple[Footer, int]:
    """Return the footer, and the offset at which the rows end."""
    offset = max(start, len(data) - _TAIL_BYTES)
    lines = _lines(data[offset:])
    if offset > start:
        # Start at a line that is outside quotes: one with an even number of them after it.
        quotes = sum(line.count('"') for line in lines) if dialect.quoted else 0
        while lines:
            quotes -= (dropped := lines.pop(0)).count('"') * dialect.quoted
            offset += _size([dropped])
            if quotes % 2 == 0:
                break
    pieces = (data[at : min(at + PIECE, offset)] for at in range(0, offset, PIECE))
    first = 1 + sum(piece.count(newline) for piece in pieces)
    for one in (dialect, replace(dialect, quoted=False)):
        with suppress(TableError):  # Reading the rows names the fault, if it is one.
            footer = find_footer(one.rows(lines, first), header)
            return footer, offset + _size(lines[: footer.line - first] if footer.line else lines)
    return Footer(), len(data)


def _rows(file: Path, dialect: Dialect, header: Header, longest: int | None = None) -> str:
    """Return the SQL of the rows' cells, without empty rows, rules and repeats of the header.

    `longest` is known of a rewritten file, whose lines end in LF. DuckDB finds how another's end:
    told that it is CRLF, it loses rows. It can fill out short rows only where nothing is quoted.
    """
    cells = [f"c{position}" for position in range(len(header.names))]
    quote, line_bytes = literal('"' * dialect.quoted), max(longest or 0, _LINE_BYTES)
    line_end = "" if longest is None else r", new_line = '\n'"
    scan = f"""read_csv(
        {path_sql(file)}, columns = {dict.fromkeys(cells, "VARCHAR")}, auto_detect = false,
        header = false, delim = {literal(dialect.separator)}, quote = {quote}, escape = {quote},
        null_padding = {not dialect.quoted}, compression = 'none',
        max_line_size = {line_bytes}, buffer_size = {4 * line_bytes}{line_end}
    )"""
    repeat = re.sub(_PADDING, "", "".join(header.names)) if len(cells) > 1 else ""
    squeezed = f"regexp_replace(concat({', '.join(cells)}), {literal(_PADDING)}, '', 'g')"
    is_blank = f"({squeezed} = {literal(repeat)} OR regexp_full_match({squeezed}, '|{RULE}'))"
    # The first cell shows most rows to be data at no cost.
    starts = "|".join(
        [f"{_PADDING}*$", "[ :+]*[-=_]{3}", *filter(None, [_escaped(header.names[0][:20])])]
    )
    is_suspect = f"c0 IS NULL OR regexp_matches(c0, {literal(f'^{_PADDING}*(?:{starts})')})"
    return f"(FROM {scan} WHERE CASE WHEN {is_suspect} THEN NOT {is_blank} ELSE true END)"


def _escaped(text: str) -> str:
    return re.sub(r"[!-/:-@\[-^`{-~]", r"\\\g<0>", text)


def _typed(workspace: Workspace, rows: str, header: Header, dialect: Dialect) -> Table:
    limit = max(20, _SAMPLE_CELLS // len(header.names))
    sample = workspace.connection.execute(f"FROM {rows} LIMIT {limit}").fetchall()
    columns: list[RawColumn] = []
    for name, cells in zip_longest(header.names, zip(*sample, strict=True), fillvalue=()):
        columns.append(RawColumn(str(name), f"c{len(columns)}", survey := Survey()))
        survey.see(cells)
    return write_table(workspace, rows, columns, dialect.separator, surveyed=len(sample) < limit)


def _rewrite(workspace: Workspace, dialect: Dialect, header: Header) -> int:
    """Write the rows as regular CSV. Return a bound on the bytes of the longest."""
    width, longest = len(header.names), 0
    with (
        workspace.source.open(encoding="utf-8", errors="replace", newline="") as source,
        workspace.rewritten.open("w", encoding="utf-8", newline="") as target,
    ):
        writer = csv.writer(target, quoting=csv.QUOTE_ALL, lineterminator="\n")
        try:
            for line, _, cells, _ in dialect.rows(source, header.last_line + 1):
                if len(cells) > width:
                    raise TableError(
                        f"line {line:,} has {len(cells)} cells but the header has {width}; name "
                        "every column, and put quotes around a value that holds the separator"
                    )
                longest = max(longest, writer.writerow(cells + [""] * (width - len(cells))))
        except TableError:
            if dialect.separator != "\t" or not dialect.quoted:
                raise
        else:
            return 4 * longest
    return _rewrite(workspace, replace(dialect, quoted=False), header)
