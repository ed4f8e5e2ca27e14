"""Read the tables in CSV, TSV or Markdown text, or in a sheet's rows.

Python finds the regions and their layout, and DuckDB converts the rows. A long text that holds one
table is never split into rows in Python: its layout comes from its first and last lines.

DuckDB's own sniffer is not used, because it misreads tables without an error: it takes `Title,,`
for the header, a header of years for data, and a ragged row for a new layout.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress, filterfalse, zip_longest

import duckdb

from langchain_hivemem.documents.document import short_list
from langchain_hivemem.documents.sheets import PERCENT, UNIT, FormattedCell, unit_of, with_unit
from langchain_hivemem.tables.cells import PADDING
from langchain_hivemem.tables.dialect import (
    SAMPLE_CHARACTERS,
    Dialect,
    Row,
    detect_dialect,
    split_lines,
)
from langchain_hivemem.tables.doubts import add_value_doubts
from langchain_hivemem.tables.inference import ColumnProfile, RawColumn, write_table
from langchain_hivemem.tables.layout import (
    HORIZONTAL_RULE,
    Footer,
    Header,
    describe_row,
    filled,
    find_footer,
    find_header,
    left_out_size,
)
from langchain_hivemem.tables.regions import find_regions, split_stacked
from langchain_hivemem.tables.schema import Table, TableError, sql_literal
from langchain_hivemem.tables.workspace import MemoryFile, Workspace

MAX_TABLES = 200

# A longer text is one table, because its rows would take too much memory as Python objects.
_MAX_DIVIDED_BYTES = 20_000_000
_TAIL_ROWS = 1000
_TAIL_BYTES = 50_000
_SAMPLE_CELLS = 20_000
_DEFAULT_LINE_BYTES = 500_000
_MAX_NAMED_UNITS = 5
_CURRENCY = re.compile(f"{UNIT.pattern}|^[A-Z]{{3}}$")
_PADDING_PATTERN = f"[{PADDING}]"


@dataclass(frozen=True, repr=False)
class FoundTable:
    """A parsed table that has no name yet."""

    table: Table
    parquet: bytes
    line: int = 1
    """The line of its sheet or text on which it starts."""
    others: tuple["FoundTable", ...] = ()
    """The other tables of the same sheet or text, if this is the main one."""


def finish_table(workspace: Workspace, table: Table) -> FoundTable:
    """Check the values of the table that was just written, and load it."""
    table = add_value_doubts(workspace, table)
    workspace.source.data = workspace.rewritten.data = b""  # This frees their memory.
    return FoundTable(table, workspace.output.data)


def read_delimited(workspace: Workspace) -> FoundTable:
    """Read the text in `workspace.source`."""
    lines = _first_lines(workspace.source.data)
    dialect, rows = detect_dialect(lines), None
    if _may_hold_several_tables(workspace.source.data, lines, dialect):
        with suppress(TableError):  # DuckDB accepts some quotes that Python does not.
            rows = list(dialect.all_rows(_decode_lines(workspace.source.data)))
    if rows is None:
        return _read_long_text(workspace, lines, dialect)
    return read_rows(workspace, rows, dialect.separator)


def read_rows(workspace: Workspace, rows: list[Row], separator: str | None = None) -> FoundTable:
    """Read each region as a table, and return the main one. A sheet has no separator."""
    regions = find_regions(rows, is_sheet=separator is None)
    tables: list[FoundTable] = []
    left_out = [*regions.details, *regions.tables[MAX_TABLES:]]
    candidates = regions.tables[:MAX_TABLES]
    for region in candidates:
        try:
            header = find_header(region)
        except TableError:
            if not tables and region is candidates[-1]:
                raise
            left_out.append(region)
            continue
        tables.append(_read_region(workspace, region, header, separator or ","))
    main, *others = tables
    return replace(main, table=_note_left_out(main.table, left_out), others=tuple(others))


def read_records(workspace: Workspace, names: list[str], rows: list[list[str]]) -> FoundTable:
    """Read rows whose column names are known, and which are all data."""
    records = (Row.of(line, line, cells) for line, cells in enumerate(rows, 1))
    scan = _write_rows(workspace, records, len(names))
    return finish_table(workspace, _convert_rows(workspace, scan, names, ","))


def _may_hold_several_tables(data: bytes, lines: list[str], dialect: Dialect) -> bool:
    """Return whether a text is short, or has a blank row, an empty column or a repeated header."""
    if len(data) <= SAMPLE_CHARACTERS:
        return True
    if len(data) > _MAX_DIVIDED_BYTES:
        return False
    header = find_header(dialect.sample_rows(lines))
    start = _byte_length(lines[: header.last_line])
    header_line = lines[max(header.last_line - 1, 0)].encode(errors="surrogateescape")
    # A line after a blank row may be a title or a header, unless it has a number other than a year.
    blank_row = re.compile(
        rb'\n[ \t\r"%(mark)s]*+\n(?![ \t\r"%(mark)s]*+\n|[^\n]*%(mark)s[-" ]*\d(?!\d{3}\b))'
        % {b"mark": re.escape(dialect.separator.encode())}
    )
    is_repeated = header.last_line > 0 and data.find(header_line, start) >= 0
    match = blank_row.search(data, start)
    is_ragged = any(len(cells) > len(header.names) for cells in header.body)
    # Remarks after the last row are not a table, which would have several lines with separators.
    rest = data[match.end() : match.end() + _TAIL_BYTES].split(b"\n") if match else []
    has_more = sum(dialect.separator.encode() in line.strip(b",;\t|\r") for line in rest) > 1
    has_gap = "" in header.names[1:-1] or has_more
    return is_repeated or is_ragged or has_gap


def _read_region(
    workspace: Workspace, rows: list[Row], header: Header, separator: str
) -> FoundTable:
    body = [row for row in rows if row.line > header.last_line]
    footer = find_footer(body[-_TAIL_ROWS:], header)
    body = [row for row in body if row.line < (footer.line or row.line + 1)]
    # A sheet's rows are as wide as its widest table.
    width = max(len(row.cells) for row in rows)
    names = header.names[:width]
    unit_notes = _apply_units(body)
    rows_sql = _without_filler_sql(_write_rows(workspace, body, len(names)), names)
    table = _convert_rows(workspace, rows_sql, names, separator, unit_notes)
    found = finish_table(workspace, _note_layout(table, header, footer))
    return replace(found, line=next(row.line for row in rows if row.cells))


def _apply_units(rows: list[Row]) -> dict[int, str]:
    """Return a note on each column that a sheet shows with a unit, by the column's position.

    In a column with several currencies, each cell gets its unit instead, so the column stays text.
    """
    notes = {}
    for position, column in enumerate(zip_longest(*(row.cells for row in rows), fillvalue="")):
        units = set(map(unit_of, column)) if FormattedCell in map(type, column) else set()
        if not any(units):
            continue
        named_units = sorted(filter(None, units - {PERCENT}))
        if sum(bool(_CURRENCY.search(unit)) for unit in named_units) > 1:
            for row, cell in compress(zip(rows, column, strict=True), column):
                row.cells[position] = with_unit(cell)
            if not all(map(UNIT.fullmatch, named_units)):  # Type inference reports the others.
                notes[position] = f"mixes the units {short_list(named_units)}"
            continue
        parts = [f"is in {unit}" for unit in named_units[:_MAX_NAMED_UNITS]]
        if PERCENT in units:
            example = next(cell for cell in column if unit_of(cell) == PERCENT)
            parts.append(f"is shown as a percentage, so {example} is {with_unit(example)}")
        plain = filterfalse(unit_of, column) if None in units else ()
        is_partial = len(parts) > 1 or any(cell[-1:].isdigit() for cell in plain)
        notes[position] = ("in some rows " if is_partial else "") + ", and in others ".join(parts)
    return notes


def _note_layout(table: Table, header: Header, footer: Footer) -> Table:
    doubts = [*header.doubts, *footer.doubts]
    return replace(table, row_doubts=doubts, layout=header.title_note, title=header.title)


def _note_left_out(table: Table, regions: list[list[Row]]) -> Table:
    """Add a doubt that counts the cells of the regions which are not read as tables."""
    rows = sorted(row for region in regions for row in region if row.cells)
    if not rows:
        return table
    doubt = f"{describe_row(rows[0])} starts text that is in no table ({left_out_size(rows)})."
    return replace(table, row_doubts=[doubt, *table.row_doubts])


def _read_long_text(workspace: Workspace, lines: list[str], dialect: Dialect) -> FoundTable:
    """Read a text as one table, given its first lines."""
    *above, sample = split_stacked(dialect.sample_rows(lines))
    if not any(row.cells for row in sample):
        deque(dialect.all_rows(lines), maxlen=0)  # This reports a quote that is not closed.
    header = find_header(sample)
    source, start = workspace.source, _byte_length(lines[: header.last_line])
    newline = b"\r" if lines[0].endswith("\r") else b"\n"
    footer, end = _locate_footer(source.data, start, dialect, header, newline)
    has_quotes = dialect.quoted and source.data.find(b'"', start) >= 0
    # DuckDB treats a quote that follows more than one space as part of the cell.
    has_padded_quotes = has_quotes and source.data.find(b'  "', start) >= 0
    source.data = source.data[start:end]
    table = None
    if dialect.separator.isascii() and not dialect.is_markdown and not has_padded_quotes:
        # If DuckDB cannot read the file, rewriting it either fixes the problem or reports its line.
        with suppress(duckdb.InvalidInputException, duckdb.NotImplementedException):
            scan = _scan_sql(source, replace(dialect, quoted=has_quotes), len(header.names))
            rows_sql = _without_filler_sql(scan, header.names)
            table = _convert_rows(workspace, rows_sql, header.names, dialect.separator)
    if table is None:
        rows_sql = _without_filler_sql(_rewrite(workspace, dialect, header), header.names)
        table = _convert_rows(workspace, rows_sql, header.names, dialect.separator)
    return finish_table(workspace, _note_left_out(_note_layout(table, header, footer), above))


def _first_lines(data: bytes) -> list[str]:
    """Return a sample of complete lines from the start, which is larger if the lines are long."""
    size = SAMPLE_CHARACTERS
    while len(lines := _decode_lines(data[:size])) < 10 and size < len(data):
        size *= 4
    return lines if size >= len(data) else lines[:-1]


def _decode_lines(data: bytes) -> list[str]:
    # A slice may split a character. `surrogateescape` keeps its bytes, so offsets stay exact.
    return split_lines(data.decode(errors="surrogateescape"))


def _byte_length(lines: list[str]) -> int:
    return len("".join(lines).encode(errors="surrogateescape"))


def _locate_footer(
    data: bytes, start: int, dialect: Dialect, header: Header, newline: bytes
) -> tuple[Footer, int]:
    """Return the footer, and the byte offset at which the rows of data end."""
    offset = max(start, len(data) - _TAIL_BYTES)
    lines = _decode_lines(data[offset:])
    if offset > start:
        # Drop the partial first line, and then drop lines until the next one starts outside quotes.
        # That is the case when an even number of quotes remains.
        quotes = sum(line.count('"') for line in lines)
        while lines:
            dropped = lines.pop(0)
            quotes -= dropped.count('"')
            offset += _byte_length([dropped])
            if not dialect.quoted or quotes % 2 == 0:
                break
    first_line = 1 + data.count(newline, 0, offset)
    for candidate in (dialect, replace(dialect, quoted=False)):
        with suppress(TableError):  # A real quoting error is reported when the rows are read.
            footer = find_footer(candidate.rows(lines, first_line), header)
            data_lines = lines[: footer.line - first_line] if footer.line else lines
            return footer, offset + _byte_length(data_lines)
    return Footer(), len(data)


def _scan_sql(
    file: MemoryFile, dialect: Dialect, width: int, max_row_bytes: int | None = None
) -> str:
    """Return the SQL that reads a file's cells as the text columns `c0`, `c1` and so on.

    `max_row_bytes` is given only for a rewritten file, whose lines end in LF. For other files
    DuckDB must detect the line ending, because it loses rows when it is told that it is CRLF. It
    can pad short rows only in a file without quotes.
    """
    cells = [f"c{position}" for position in range(width)]
    quote = sql_literal('"' if dialect.quoted else "")
    line_bytes = max(max_row_bytes or 0, _DEFAULT_LINE_BYTES)
    new_line = "" if max_row_bytes is None else r", new_line = '\n'"
    return f"""read_csv(
        {file.path_sql}, columns = {dict.fromkeys(cells, "VARCHAR")}, auto_detect = false,
        header = false, delim = {sql_literal(dialect.separator)}, quote = {quote}, escape = {quote},
        null_padding = {not dialect.quoted}, compression = 'none',
        max_line_size = {line_bytes}, buffer_size = {4 * line_bytes}{new_line}
    )"""


def _without_filler_sql(scan: str, names: list[str]) -> str:
    """Return the SQL for the rows of `scan` that are not blank, rules or repeated headers."""
    cells = ", ".join(f"c{position}" for position in range(len(names)))
    padding = sql_literal(_PADDING_PATTERN)
    # The row's cells are joined with \x1f, the character that is meant to separate fields.
    stripped = f"list_transform([{cells}], lambda cell: regexp_replace(cell, {padding}, '', 'g'))"
    row_text = f"array_to_string(list_filter({stripped}, lambda cell: cell <> ''), chr(31))"
    skipped = [rf"(?:{HORIZONTAL_RULE}\x1f?)*"]
    if len(names) > 1:
        header = (re.sub(_PADDING_PATTERN, "", name) for name in filled(names))
        skipped.append(r"\x1f".join(map(_escape_for_re2, header)))
    is_skipped = f"regexp_full_match(coalesce({row_text}, ''), {sql_literal('|'.join(skipped))})"
    # That check is slow, and the first cell is enough to show that most rows are data.
    prefixes = [f"{_PADDING_PATTERN}*$", "[ :+]*[-=_]{3}"]
    if names[0]:
        prefixes.append(_escape_for_re2(names[0][:20]))
    prefix = sql_literal(f"^{_PADDING_PATTERN}*(?:{'|'.join(prefixes)})")
    needs_check = f"c0 IS NULL OR regexp_matches(c0, {prefix})"
    return f"(FROM {scan} WHERE CASE WHEN {needs_check} THEN NOT {is_skipped} ELSE true END)"


def _escape_for_re2(text: str) -> str:
    return re.sub(r"[!-/:-@\[-^`{-~]", r"\\\g<0>", text)


def _convert_rows(
    workspace: Workspace,
    rows_sql: str,
    names: list[str],
    separator: str,
    unit_notes: Mapping[int, str] | None = None,
) -> Table:
    """Profile a sample of the rows, and write them all as a typed table."""
    limit = max(20, _SAMPLE_CELLS // len(names))
    sample = workspace.connection.execute(f"FROM {rows_sql} LIMIT {limit}").fetchall()
    columns = []
    for position, name in enumerate(names):
        profile = ColumnProfile()
        profile.add(row[position] for row in sample)
        columns.append(RawColumn(name, f"c{position}", profile, (unit_notes or {}).get(position)))
    return write_table(workspace, rows_sql, columns, separator, all_profiled=len(sample) < limit)


def _as_text(file: io.BytesIO) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, encoding="utf-8", errors="replace", newline="")


def _rewrite(workspace: Workspace, dialect: Dialect, header: Header) -> str:
    """Split the source's rows in Python, and write them with `_write_rows`."""
    with _as_text(workspace.source.reader()) as source:
        try:
            rows = dialect.rows(source, header.last_line + 1)
            return _write_rows(workspace, rows, len(header.names))
        except TableError:
            if dialect.separator != "\t" or not dialect.quoted:
                raise
    # Quotes in TSV may be ordinary characters, so try again without quoting.
    return _rewrite(workspace, replace(dialect, quoted=False), header)


def _write_rows(workspace: Workspace, rows: Iterable[Row], width: int) -> str:
    """Write rows as regular CSV, and return the SQL that reads them."""
    max_characters = 0
    with _as_text(workspace.rewritten.writer()) as target:
        writer = csv.writer(target, quoting=csv.QUOTE_ALL, lineterminator="\n")
        for row in rows:
            if len(row.cells) > width:
                raise TableError(
                    f"line {row.line:,} has {len(row.cells)} cells but the header has {width}; "
                    "name every column, and put quotes around a value that holds the separator"
                )
            characters = writer.writerow(row.cells + [""] * (width - len(row.cells)))
            max_characters = max(max_characters, characters)
    return _scan_sql(workspace.rewritten, Dialect(","), width, max_row_bytes=4 * max_characters)
