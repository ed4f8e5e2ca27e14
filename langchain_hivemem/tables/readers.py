"""Parse content into typed tables, inside the worker process. The entry point is `read`.

For CSV, TSV and Markdown, Python finds the layout in the first and last lines, and DuckDB reads the
rows between them. DuckDB's own sniffer is not used, because it misreads tables without an error: it
takes `Title,,` for the header, a header of years for data, and a ragged row for a new layout.

Sheets and HTML tables are converted to CSV first. JSON is read by `records`.
"""

import csv
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from mmap import mmap
from pathlib import Path

import duckdb

from langchain_hivemem.documents.document import DocumentError, Sheet
from langchain_hivemem.documents.html import read_html
from langchain_hivemem.documents.pdf import read_pdf
from langchain_hivemem.documents.workbooks import read_workbook
from langchain_hivemem.tables import formats
from langchain_hivemem.tables.cells import PADDING
from langchain_hivemem.tables.inference import ColumnProfile, RawColumn, write_table
from langchain_hivemem.tables.layout import (
    HORIZONTAL_RULE,
    POSSIBLE_TOTAL_LABEL,
    POSSIBLE_TOTAL_MESSAGE,
    SAMPLE_CHARACTERS,
    TOTAL_LABEL,
    Dialect,
    Footer,
    Header,
    detect_dialect,
    find_footer,
    find_header,
    split_lines,
)
from langchain_hivemem.tables.records import read_json
from langchain_hivemem.tables.schema import (
    Column,
    Outline,
    ParseResult,
    Table,
    TableError,
    check_column_count,
    distinct_names,
    excerpt,
    quote_name,
    safe_error,
    sql_literal,
    sql_name,
)
from langchain_hivemem.tables.workspace import (
    PIECE_SIZE,
    Workspace,
    memory_map,
    path_sql,
    trim_file,
)

_MAX_TABLES = 200
_MAX_PARQUET_CELLS = 500_000_000
_MAX_PARQUET_BYTES = 2_000_000_000

_TAIL_BYTES = 50_000
_SAMPLE_CELLS = 20_000
_DEFAULT_LINE_BYTES = 500_000
_PADDING_PATTERN = f"[{PADDING}]"

_NUMERIC_TYPES = ("BIGINT", "DECIMAL(38,4)", "DOUBLE")
_MAX_CHECKED_TEXT_COLUMNS = 8
_MAX_CHECKED_NUMERIC_COLUMNS = 50
_MISSING_VALUE_CODES = (
    -999,
    -999.9,
    -999.99,
    -9999,
    -9999.9,
    -99999,
    -999999,
    -666666666,
    -999999999,
)
# Published numbers are rounded, so they do not add up to their total exactly.
_TOTAL_TOLERANCE = 0.0005


def read(workspace: Workspace, media_type: str) -> ParseResult:
    """Parse the workspace's source file with the reader for its media type."""
    csv.field_size_limit(2**31 - 1)
    try:
        if media_type in formats.WORKBOOKS:
            return _read_sheets(workspace, read_workbook(workspace.source.read_bytes()))
        if media_type in (formats.HTML, formats.XHTML):
            page = read_html(workspace.source.read_text("utf-8-sig", "replace"))
            result = _read_sheets(workspace, page.sheets)
            notes = [*page.notes, *result.outline.notes]
            outline = replace(result.outline, title=page.title, notes=notes)
            return ParseResult(outline, result.tables, page.text)
        if media_type == formats.PDF:
            pdf = read_pdf(workspace.source.read_bytes())
            outline = Outline(title=pdf.title, pages=pdf.pages, notes=pdf.notes)
            return ParseResult(outline, [], pdf.text)
    except DocumentError as error:
        raise safe_error(str(error)) from None
    if media_type == formats.PARQUET:
        return ParseResult(Outline([_read_parquet(workspace)]), [workspace.source.read_bytes()])
    table = _read_text(workspace)
    workspace.source.write_bytes(b"")  # Free the file's memory before the result is loaded.
    return ParseResult(Outline([table]), [workspace.output.read_bytes()])


def _read_text(workspace: Workspace) -> Table:
    """Read JSON or delimited text, after removing any byte-order mark and code fence."""
    with memory_map(workspace.source) as data:
        head, end = data[:SAMPLE_CHARACTERS].decode(errors="replace"), len(data)
        text = head.removeprefix("\ufeff")
        if fence := formats.CODE_FENCE.match(text):
            text, tail = text[fence.end() :], data[-1000:]
            end -= len(tail) - len(tail.rstrip().removesuffix(b"```"))
    prefix = head[: len(head) - len(text)]
    trim_file(workspace.source, len(prefix.encode()), end)
    is_json = formats.starts_as_json(formats.strip_code_fence(head))
    table = read_json(workspace) if is_json else _read_delimited(workspace)
    return _add_value_doubts(workspace, table)


def _read_sheets(workspace: Workspace, sheets: Iterable[Sheet]) -> ParseResult:
    """Convert each sheet to CSV and read that, so that sheets follow the same rules as CSV."""
    tables: list[Table] = []
    parquet_files, texts, notes = [], [], []
    labels = ["lines"]  # That name is reserved for the table of the text's lines.
    for sheet in sheets:
        buffer = io.StringIO()
        csv.writer(buffer).writerows(sheet.rows)
        text = buffer.getvalue()
        texts.append(f"[Sheet {sheet.name}]\n" + text.replace("\r\n", "\n"))
        if len(tables) == _MAX_TABLES:
            notes.append(f"Only the first {_MAX_TABLES} tables can be queried.")
            continue
        workspace.source.write_bytes(text.encode(errors="replace"))
        try:
            table = _add_value_doubts(workspace, _read_delimited(workspace, Dialect(",")))
        except TableError as error:
            if sheet.name:
                notes.append(f"The sheet {excerpt(sheet.name)} is left out: {error}.")
            continue
        name = f"data_{len(tables) + 1}" if tables else "data"
        label = None
        if sheet.name:
            labels = distinct_names([*labels, sheet.name])
            label = labels[-1]
            if tables and label.lower() != "data":
                name = sql_name(label)
        layout = " ".join(filter(None, [sheet.remark, table.layout])) or None
        doubts = [*table.row_doubts, *filter(None, [sheet.doubt])]
        tables.append(replace(table, name=name, label=label, layout=layout, row_doubts=doubts))
        parquet_files.append(workspace.output.read_bytes())
    outline = Outline(tables, notes=list(dict.fromkeys(notes)))
    return ParseResult(outline, parquet_files, "\n".join(texts))


def _read_parquet(workspace: Workspace) -> Table:
    """Check that every page of a Parquet file can be read. The file needs no conversion."""
    path, execute = path_sql(workspace.source), workspace.connection.execute
    try:
        description = execute(f"DESCRIBE FROM read_parquet({path})").fetchall()
        check_column_count(len(description))
        [(cell_count, size)] = execute(
            "SELECT coalesce(sum(num_values), 0), coalesce(sum(total_uncompressed_size), 0)"
            f" FROM parquet_metadata({path})"
        ).fetchall()
        if cell_count > _MAX_PARQUET_CELLS or size > _MAX_PARQUET_BYTES:
            raise safe_error(
                f"it expands to more than {_MAX_PARQUET_CELLS:,} cells or "
                f"{_MAX_PARQUET_BYTES // 1_000_000:,} MB, which is the limit for Parquet"
            )
        # Hashing the columns makes DuckDB decode every value.
        [(row_count, *_)] = execute(
            f"SELECT count(*), max(hash(COLUMNS(*))) FROM read_parquet({path})"
        ).fetchall()
    except duckdb.OutOfMemoryException:
        raise
    except duckdb.Error:
        raise safe_error("it is damaged, or is not a Parquet file; get the file again") from None
    names = distinct_names([name for name, *_ in description])
    columns = [Column(sql_type) for _, sql_type, *_ in description]
    return Table(dict(zip(names, columns, strict=True)), row_count)


def _read_delimited(workspace: Workspace, dialect: Dialect | None = None) -> Table:
    """Read CSV, TSV or Markdown, without the titles, totals and remarks around its rows."""
    with memory_map(workspace.source) as data:
        lines = _first_lines(data)
        dialect = dialect or detect_dialect(lines)
        header = find_header(dialect, lines)
        start = _byte_length(lines[: header.last_line])
        newline = b"\r" if lines[0].endswith("\r") else b"\n"
        footer, end = _locate_footer(data, start, dialect, header, newline)
        has_quotes = dialect.quoted and data.find(b'"', start) >= 0
        # DuckDB treats a quote that follows more than one space as part of the cell.
        has_padded_quotes = has_quotes and data.find(b'  "', start) >= 0
    trim_file(workspace.source, start, end)
    table = None
    if dialect.separator.isascii() and not dialect.is_markdown and not has_padded_quotes:
        # If DuckDB cannot read the file, rewriting it either fixes the problem or reports its line.
        with suppress(duckdb.InvalidInputException, duckdb.NotImplementedException):
            rows_sql = _rows_sql(workspace.source, replace(dialect, quoted=has_quotes), header)
            table = _convert_rows(workspace, rows_sql, header, dialect)
    if table is None:
        max_row_bytes = _rewrite_as_csv(workspace, dialect, header)
        rows_sql = _rows_sql(workspace.rewritten, Dialect(","), header, max_row_bytes)
        table = _convert_rows(workspace, rows_sql, header, dialect)
    doubts = [*header.doubts, *filter(None, [footer.doubt, footer.note])]
    return replace(table, row_doubts=doubts, layout=header.title_note)


def _first_lines(data: mmap | bytes) -> list[str]:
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
    data: mmap | bytes, start: int, dialect: Dialect, header: Header, newline: bytes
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
    first_line = 1 + sum(
        data[piece_start : min(piece_start + PIECE_SIZE, offset)].count(newline)
        for piece_start in range(0, offset, PIECE_SIZE)
    )
    for candidate in (dialect, replace(dialect, quoted=False)):
        with suppress(TableError):  # A real quoting error is reported when the rows are read.
            footer = find_footer(candidate.rows(lines, first_line), header)
            data_lines = lines[: footer.line - first_line] if footer.line else lines
            return footer, offset + _byte_length(data_lines)
    return Footer(), len(data)


def _rows_sql(
    path: Path, dialect: Dialect, header: Header, max_row_bytes: int | None = None
) -> str:
    """Return the SQL that reads the cells as text, without blank rows, rules or repeated headers.

    `max_row_bytes` is given only for a rewritten file, whose lines end in LF. For other files
    DuckDB must detect the line ending, because it loses rows when it is told that it is CRLF. It
    can pad short rows only in a file without quotes.
    """
    cells = [f"c{position}" for position in range(len(header.names))]
    quote = sql_literal('"' if dialect.quoted else "")
    line_bytes = max(max_row_bytes or 0, _DEFAULT_LINE_BYTES)
    new_line = "" if max_row_bytes is None else r", new_line = '\n'"
    scan = f"""read_csv(
        {path_sql(path)}, columns = {dict.fromkeys(cells, "VARCHAR")}, auto_detect = false,
        header = false, delim = {sql_literal(dialect.separator)}, quote = {quote}, escape = {quote},
        null_padding = {not dialect.quoted}, compression = 'none',
        max_line_size = {line_bytes}, buffer_size = {4 * line_bytes}{new_line}
    )"""
    header_text = re.sub(_PADDING_PATTERN, "", "".join(header.names)) if len(cells) > 1 else ""
    padding = sql_literal(_PADDING_PATTERN)
    row_text = f"regexp_replace(concat({', '.join(cells)}), {padding}, '', 'g')"
    is_skipped = (
        f"({row_text} = {sql_literal(header_text)}"
        f" OR regexp_full_match({row_text}, '|{HORIZONTAL_RULE}'))"
    )
    # That check is slow, and the first cell is enough to show that most rows are data.
    prefixes = [f"{_PADDING_PATTERN}*$", "[ :+]*[-=_]{3}"]
    if header.names[0]:
        prefixes.append(_escape_for_re2(header.names[0][:20]))
    prefix = sql_literal(f"^{_PADDING_PATTERN}*(?:{'|'.join(prefixes)})")
    needs_check = f"c0 IS NULL OR regexp_matches(c0, {prefix})"
    return f"(FROM {scan} WHERE CASE WHEN {needs_check} THEN NOT {is_skipped} ELSE true END)"


def _escape_for_re2(text: str) -> str:
    return re.sub(r"[!-/:-@\[-^`{-~]", r"\\\g<0>", text)


def _convert_rows(workspace: Workspace, rows_sql: str, header: Header, dialect: Dialect) -> Table:
    """Profile a sample of the rows, and write them all as a typed table."""
    limit = max(20, _SAMPLE_CELLS // len(header.names))
    sample = workspace.connection.execute(f"FROM {rows_sql} LIMIT {limit}").fetchall()
    columns = []
    for position, name in enumerate(header.names):
        profile = ColumnProfile()
        profile.add(row[position] for row in sample)
        columns.append(RawColumn(name, f"c{position}", profile))
    return write_table(
        workspace, rows_sql, columns, dialect.separator, all_profiled=len(sample) < limit
    )


def _rewrite_as_csv(workspace: Workspace, dialect: Dialect, header: Header) -> int:
    """Write the rows as regular CSV. Return an upper bound on the bytes of the longest row."""
    width, max_characters = len(header.names), 0
    with (
        workspace.source.open(encoding="utf-8", errors="replace", newline="") as source,
        workspace.rewritten.open("w", encoding="utf-8", newline="") as target,
    ):
        writer = csv.writer(target, quoting=csv.QUOTE_ALL, lineterminator="\n")
        try:
            for row in dialect.rows(source, header.last_line + 1):
                if len(row.cells) > width:
                    raise TableError(
                        f"line {row.line:,} has {len(row.cells)} cells but the header has {width}; "
                        "name every column, and put quotes around a value that holds the separator"
                    )
                characters = writer.writerow(row.cells + [""] * (width - len(row.cells)))
                max_characters = max(max_characters, characters)
        except TableError:
            if dialect.separator != "\t" or not dialect.quoted:
                raise
        else:
            return 4 * max_characters
    # Quotes in TSV may be ordinary characters, so try again without quoting.
    return _rewrite_as_csv(workspace, replace(dialect, quoted=False), header)


@dataclass(frozen=True)
class _ColumnStatistics:
    minimum: float | None
    total: float
    nonzero_count: int


def _add_value_doubts(workspace: Workspace, table: Table) -> Table:
    """Add doubts about values that would make a sum wrong, such as a total among the rows.

    This scans the table in `workspace.output`. It changes no value, because each may be real data.
    """
    columns = dict(table.columns)
    numeric_names = [name for name, column in columns.items() if column.type in _NUMERIC_TYPES]
    text_names = [name for name, column in columns.items() if column.type == "VARCHAR"]
    has_numbers = numeric_names or any(columns[name].doubt for name in text_names)
    if table.row_count < 2 or not has_numbers:
        return table
    rows_sql = f"read_parquet({path_sql(workspace.output)})"
    statistics = _statistics(workspace, rows_sql, numeric_names[:_MAX_CHECKED_NUMERIC_COLUMNS])
    for name, column_statistics in statistics.items():
        if column_statistics.minimum in _MISSING_VALUE_CODES and not columns[name].doubt:
            doubt = f"holds {column_statistics.minimum:.10g}, which may stand for a missing value"
            columns[name] = replace(columns[name], doubt=doubt)
    first = next(iter(columns))
    is_plain_text = first in text_names and not columns[first].doubt
    if is_plain_text and _has_group_labels(workspace, rows_sql, first):
        doubt = "is empty in rows that may belong to the label above them"
        columns[first] = replace(columns[first], doubt=doubt)
    doubts = list(table.row_doubts)
    if not any(POSSIBLE_TOTAL_MESSAGE in doubt for doubt in doubts):
        total = _find_total_by_label(workspace, rows_sql, text_names[:_MAX_CHECKED_TEXT_COLUMNS])
        total = total or _find_total_by_sum(workspace, rows_sql, table.row_count, statistics)
        if total:
            doubts.append(f"{total} {POSSIBLE_TOTAL_MESSAGE}")
    return replace(table, columns=columns, row_doubts=doubts)


def _statistics(
    workspace: Workspace, rows_sql: str, names: list[str]
) -> dict[str, _ColumnStatistics]:
    if not names:
        return {}
    structs = (
        f"{{minimum: min({column})::DOUBLE, total: coalesce(sum({column})::DOUBLE, 0),"
        f" nonzero_count: coalesce(count_if({column} <> 0), 0)}}"
        for column in map(quote_name, names)
    )
    [row] = workspace.connection.execute(f"SELECT {', '.join(structs)} FROM {rows_sql}").fetchall()
    return {name: _ColumnStatistics(**struct) for name, struct in zip(names, row, strict=True)}


def _has_group_labels(workspace: Workspace, rows_sql: str, name: str) -> bool:
    """Return whether a column is filled only in the first row of each group, like a pivot table."""
    query = f"SELECT {quote_name(name)} FROM {rows_sql} LIMIT 1000"
    cells = [cell for (cell,) in workspace.connection.execute(query).fetchall()]
    labels = list(filter(None, cells))
    return bool(cells[0]) and 1 < len(set(labels)) == len(labels) <= len(cells) * 2 / 3


def _find_total_by_label(workspace: Workspace, rows_sql: str, names: list[str]) -> str | None:
    """Describe a row that has a label such as "Subtotal" in one of the named columns."""
    for position, name in enumerate(names):
        # Later columns contain descriptions, in which "Total cost" or "All day" is not a total.
        pattern = sql_literal(POSSIBLE_TOTAL_LABEL if position < 2 else TOTAL_LABEL)
        # A total after the first column is a group's total, so it also occurs in the first rows.
        limit = " LIMIT 100000" if position > 0 else ""
        cells = f"SELECT {quote_name(name)} AS cell FROM {rows_sql}{limit}"
        query = f"FROM ({cells}) WHERE regexp_full_match(cell, {pattern}) LIMIT 1"
        for (label,) in workspace.connection.execute(query).fetchall():
            return f"A line whose {sql_name(name)} is {excerpt(label)}"
    return None


def _find_total_by_sum(
    workspace: Workspace, rows_sql: str, row_count: int, statistics: dict[str, _ColumnStatistics]
) -> str | None:
    """Describe a first or last row that equals the sum of the other rows, whatever its label is."""
    names = [name for name in statistics if statistics[name].nonzero_count > 3]
    if not names:
        return None
    values = ", ".join(f"{quote_name(name)}::DOUBLE" for name in names)
    for end, offset in (("first", 0), ("last", row_count - 1)):
        query = f"SELECT {values} FROM {rows_sql} LIMIT 1 OFFSET {offset}"
        [row] = workspace.connection.execute(query).fetchall()
        summed_names = [
            name
            for name, value in zip(names, row, strict=True)
            if value and abs(value) >= 20  # Smaller numbers often add up by chance.
            if abs(statistics[name].total / value - 2) <= _TOTAL_TOLERANCE
        ]
        # A third of the columns is enough, because ids, years and rates have no total.
        if len(summed_names) * 3 >= len(names):
            return f"The {end} line, whose {sql_name(summed_names[0])} is the sum of the others,"
    return None
