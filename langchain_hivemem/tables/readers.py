"""Choosing the reader for some content, inside the confined process.

The table in CSV, TSV or Markdown text, without what people put around and between its rows.

Python finds the layout in the first and the last lines, and DuckDB reads the rows between them.
DuckDB's own sniffer is not used, because it misreads in silence: it takes `Title,,` for the
header, a header of years for data, and a ragged row for a new layout.

Pointing out what would make a sum over a typed table wrong, such as a total among its rows.

Nothing is changed here, because each of these may be real data.
"""

import csv
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from mmap import mmap
from pathlib import Path
from typing import Any

import duckdb

from langchain_hivemem.documents.document import DocumentError, Sheet
from langchain_hivemem.documents.html import read_html
from langchain_hivemem.documents.pdf import read_pdf
from langchain_hivemem.documents.workbooks import read_workbook
from langchain_hivemem.tables import formats
from langchain_hivemem.tables.cells import PADDING
from langchain_hivemem.tables.inference import RawColumn, Survey, write_table
from langchain_hivemem.tables.layout import (
    MAY_BE_TOTAL,
    MAYBE_TOTAL,
    RULE,
    SAMPLE_CHARACTERS,
    TOTAL,
    Dialect,
    Footer,
    Header,
    dialect_of,
    find_footer,
    find_header,
    lines_of,
)
from langchain_hivemem.tables.records import read_records
from langchain_hivemem.tables.schema import (
    Column,
    Outline,
    Parsed,
    Table,
    TableError,
    check_width,
    distinct_names,
    excerpt,
    literal,
    quoted,
    refusal,
    sql_name,
)
from langchain_hivemem.tables.workspace import PIECE, Workspace, cut, mapped, path_sql

_MAX_TABLES = 200
_MAX_PARQUET_CELLS = 500_000_000
_MAX_PARQUET_BYTES = 2_000_000_000


def read(workspace: Workspace, media_type: str) -> Parsed:
    csv.field_size_limit(2**31 - 1)
    if media_type == "text/plain":  # Format 1 gave this type to a part of a page.
        with mapped(workspace.source) as data:
            if (
                formats.starts_as_html(data[:1000].decode(errors="replace"))
                and data.find(b"<table") >= 0
            ):
                media_type = formats.HTML
    try:
        if media_type in formats.WORKBOOKS:
            return _read_sheets(workspace, read_workbook(workspace.source.read_bytes()))
        if media_type in (formats.HTML, formats.XHTML):
            page = read_html(workspace.source.read_text("utf-8-sig", "replace"))
            parsed = _read_sheets(workspace, page.sheets)
            notes = [*page.notes, *parsed.outline.notes]
            outline = replace(parsed.outline, title=page.title, notes=notes)
            return Parsed(outline, parsed.tables, page.text)
        if media_type == formats.PDF:
            pdf = read_pdf(workspace.source.read_bytes())
            return Parsed(Outline([], pdf.title, pdf.pages, pdf.notes), [], pdf.text)
    except DocumentError as error:
        raise refusal(str(error)) from None
    if media_type == formats.PARQUET:
        return Parsed(Outline([_read_parquet(workspace)]), [workspace.source.read_bytes()])
    table = _read_text(workspace)
    workspace.source.write_bytes(b"")  # It is in memory, where the reply is about to be too.
    return Parsed(Outline([table]), [workspace.typed.read_bytes()])


def _read_text(workspace: Workspace) -> Table:
    with mapped(workspace.source) as data:
        head, end = data[:SAMPLE_CHARACTERS].decode(errors="replace"), len(data)
        text = head.removeprefix("\ufeff")
        if fence := formats.FENCE.match(text):
            text, tail = text[fence.end() :], data[-1000:]
            end -= len(tail) - len(tail.rstrip().removesuffix(b"```"))
    cut(workspace.source, len(head[: len(head) - len(text)].encode()), end)
    if not formats.starts_as_json(formats.strip_code_fence(head)):
        return with_suspects(workspace, read_delimited(workspace))
    return with_suspects(workspace, read_records(workspace))


def _read_sheets(workspace: Workspace, sheets: Iterable[Sheet]) -> Parsed:
    """Read each sheet as the CSV that it would be saved as, so that the same rules hold."""
    tables: list[Table] = []
    files, texts, notes = [], [], []
    labels = ["lines"]
    for sheet in sheets:
        written = io.StringIO()
        csv.writer(written).writerows(sheet.rows)
        text = written.getvalue()
        texts.append(f"[Sheet {sheet.name}]\n" + text.replace("\r\n", "\n"))
        if len(tables) == _MAX_TABLES:
            notes.append(f"Only the first {_MAX_TABLES} tables can be queried.")
            continue
        workspace.source.write_bytes(text.encode(errors="replace"))
        try:
            table = with_suspects(workspace, read_delimited(workspace, Dialect(",")))
        except TableError as error:
            if sheet.name:
                notes.append(f"The sheet {excerpt(sheet.name)} is left out: {error}.")
            continue
        name, label = f"data_{len(tables) + 1}" if tables else "data", None
        if sheet.name:
            labels = distinct_names([*labels, sheet.name])
            label = labels[-1]
            name = sql_name(label) if tables and label.lower() != "data" else name
        layout = " ".join(filter(None, [sheet.remark, table.layout])) or None
        doubts = [*table.row_doubts, *filter(None, [sheet.doubt])]
        tables.append(replace(table, name=name, label=label, layout=layout, row_doubts=doubts))
        files.append(workspace.typed.read_bytes())
    return Parsed(Outline(tables, notes=list(dict.fromkeys(notes))), files, "\n".join(texts))


def _read_parquet(workspace: Workspace) -> Table:
    """Check every page of a Parquet file, which is then the typed table as it is."""
    file, run = path_sql(workspace.source), workspace.connection.execute
    try:
        described = run(f"DESCRIBE FROM read_parquet({file})").fetchall()
        check_width(len(described))
        [(cells, size)] = run(
            "SELECT coalesce(sum(num_values), 0), coalesce(sum(total_uncompressed_size), 0)"
            f" FROM parquet_metadata({file})"
        ).fetchall()
        if cells > _MAX_PARQUET_CELLS or size > _MAX_PARQUET_BYTES:
            raise refusal(
                f"it expands to more than {_MAX_PARQUET_CELLS:,} cells or "
                f"{_MAX_PARQUET_BYTES // 1_000_000:,} MB, which is the limit for Parquet"
            )
        checked = run(f"SELECT count(*), max(hash(COLUMNS(*))) FROM read_parquet({file})")
        row_count = checked.fetchall()[0][0]
    except duckdb.OutOfMemoryException:
        raise
    except duckdb.Error:
        raise refusal("it is damaged, or is not a Parquet file; get the file again") from None
    names = distinct_names([name for name, *_ in described])
    types = (Column(kind) for _, kind, *_ in described)
    return Table(dict(zip(names, types, strict=True)), row_count)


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


_NUMERIC = ("BIGINT", "DECIMAL(38,4)", "DOUBLE")
_LABEL_COLUMNS = 8
_NUMBER_COLUMNS = 50
_NO_VALUE = (-999, -999.9, -999.99, -9999, -9999.9, -99999, -999999, -666666666, -999999999)
_ROUNDING = 0.0005  # Published parts are rounded, and do not quite add up to their total.


def with_suspects(workspace: Workspace, table: Table) -> Table:
    """Return the table that was made last, with the doubts that only all its rows can raise."""
    numbers = [name for name, one in table.columns.items() if one.type in _NUMERIC]
    texts = [name for name, one in table.columns.items() if one.type == "VARCHAR"]
    has_figures = numbers or any(table.columns[name].doubt for name in texts)
    if table.row_count < 2 or not has_figures:
        return table
    rows = f"read_parquet({path_sql(workspace.typed)})"
    summaries = _summaries(workspace, rows, numbers[:_NUMBER_COLUMNS])
    columns = dict(table.columns)
    for name, summary in summaries.items():
        if summary["least"] in _NO_VALUE and not columns[name].doubt:
            doubt = f"holds {summary['least']:.10g}, which may stand for a missing value"
            columns[name] = replace(columns[name], doubt=doubt)
    first = next(iter(columns))
    if first in texts and not columns[first].doubt and _heads_groups(workspace, rows, first):
        doubt = "is empty in rows that may belong to the label above them"
        columns[first] = replace(columns[first], doubt=doubt)
    doubts = list(table.row_doubts)
    if not any(MAY_BE_TOTAL in doubt for doubt in doubts):
        found = _labelled_total(workspace, rows, texts[:_LABEL_COLUMNS]) or _total_at_an_end(
            workspace, rows, table.row_count, summaries
        )
        doubts += [f"{found} {MAY_BE_TOTAL}"] if found else []
    return replace(table, columns=columns, row_doubts=doubts)


def _summaries(workspace: Workspace, rows: str, names: list[str]) -> dict[str, dict[str, Any]]:
    if not names:
        return {}
    structs = (
        f"{{least: min({one})::DOUBLE, total: sum({one})::DOUBLE, parts: count_if({one} <> 0)}}"
        for one in map(quoted, names)
    )
    [found] = workspace.connection.execute(f"SELECT {', '.join(structs)} FROM {rows}").fetchall()
    return dict(zip(names, found, strict=True))


def _heads_groups(workspace: Workspace, rows: str, name: str) -> bool:
    """Say whether a column names each group only in its first row, as a pivot table does."""
    top = workspace.connection.execute(f"SELECT {quoted(name)} FROM {rows} LIMIT 1000").fetchall()
    labels = [label for (label,) in top if label]
    return bool(top[0][0]) and 1 < len(set(labels)) == len(labels) <= len(top) * 2 / 3


def _labelled_total(workspace: Workspace, rows: str, names: list[str]) -> str | None:
    for position, name in enumerate(names):
        # Further right are descriptions, in which "Total cost" or "All day" is no total.
        pattern = literal(MAYBE_TOTAL if position < 2 else TOTAL)
        # A total in a later column is that of a group, and so recurs from the first rows on.
        cells = f"SELECT {quoted(name)} AS cell FROM {rows}" + " LIMIT 100000" * (position > 0)
        query = f"FROM ({cells}) WHERE regexp_full_match(cell, {pattern}) LIMIT 1"
        found = workspace.connection.execute(query).fetchall()
        if found:
            return f"A line whose {sql_name(name)} is {excerpt(found[0][0])}"
    return None


def _total_at_an_end(
    workspace: Workspace, rows: str, count: int, summaries: dict[str, dict[str, Any]]
) -> str | None:
    """Find a first or last row that equals the sum of the others, whatever its label is."""
    names = [name for name, summary in summaries.items() if (summary["parts"] or 0) > 3]
    values = ", ".join(f"{quoted(name)}::DOUBLE" for name in names)
    for end, offset in (("first", 0), ("last", count - 1)) if names else ():
        query = f"SELECT {values} FROM {rows} LIMIT 1 OFFSET {offset}"
        [row] = workspace.connection.execute(query).fetchall()
        adding_up = [
            name
            for name, value in zip(names, row, strict=True)
            if value and abs(value) >= 20  # Smaller numbers often add up by chance.
            if abs(summaries[name]["total"] / value - 2) <= _ROUNDING
        ]
        # Ids, years and rates do not add up.
        if len(adding_up) * 3 >= len(names):
            return f"The {end} line, whose {sql_name(adding_up[0])} is the sum of the others,"
    return None
