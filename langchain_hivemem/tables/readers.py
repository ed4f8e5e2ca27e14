"""Choosing the reader for some content, inside the confined process."""

import csv
import io
from collections.abc import Iterable
from dataclasses import replace

import duckdb

from langchain_hivemem.documents.document import DocumentError, Sheet
from langchain_hivemem.documents.html import read_html
from langchain_hivemem.documents.pdf import read_pdf
from langchain_hivemem.documents.workbooks import read_workbook
from langchain_hivemem.tables import formats
from langchain_hivemem.tables.delimited import read_delimited
from langchain_hivemem.tables.dialects import SAMPLE_CHARACTERS, Dialect
from langchain_hivemem.tables.errors import TableError, excerpt, refusal
from langchain_hivemem.tables.names import check_width, distinct_names, sql_name
from langchain_hivemem.tables.outline import Column, Outline, Parsed, Table
from langchain_hivemem.tables.records import read_records
from langchain_hivemem.tables.suspects import with_suspects
from langchain_hivemem.tables.workspace import Workspace, cut, mapped, path_sql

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
    if not formats.starts_as_json(formats.unwrapped(head)):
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
