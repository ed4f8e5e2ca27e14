"""Parse content into typed tables and readable text, in the worker process. Call `read`.

`documents` converts a file to text, sheets and the files inside it. `delimited` reads sheets and
CSV, and `records` reads JSON.
"""

import csv
import gc
import io
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import duckdb

from langchain_hivemem.documents.document import (
    LOCKED_MESSAGE,
    Document,
    DocumentError,
    File,
    short_list,
)
from langchain_hivemem.documents.sheets import FormattedCell, Sheet, with_unit
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.tables import formats
from langchain_hivemem.tables.delimited import (
    MAX_TABLES,
    FoundTable,
    finish_table,
    read_delimited,
    read_records,
    read_rows,
)
from langchain_hivemem.tables.dialect import SAMPLE_CHARACTERS, Row
from langchain_hivemem.tables.layout import left_out_size
from langchain_hivemem.tables.records import describe_values, read_json
from langchain_hivemem.tables.schema import (
    Column,
    Outline,
    ParseResult,
    Table,
    TableError,
    check_column_count,
    distinct_names,
    excerpt,
    safe_error,
    sql_name,
)
from langchain_hivemem.tables.workspace import MemoryFile, Workspace
from langchain_hivemem.utils.text import count_text, printable

if TYPE_CHECKING:
    from langchain_hivemem.documents.archives import Unpacker

_MAX_PARQUET_CELLS = 500_000_000
_MAX_PARQUET_BYTES = 2_000_000_000
_MAX_NESTING = 6
_MAX_LISTED = 5
_MAX_NOTES_ROWS = 30


@dataclass
class _Reading:
    """What has been read from one file."""

    tables: list[FoundTable] = field(default_factory=list)
    text: str | None = None
    title: str | None = None
    pages: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read(workspace: Workspace, media_type: str) -> ParseResult:
    """Parse the workspace's source file with the reader for its media type."""
    csv.field_size_limit(2**31 - 1)
    # A sheet is millions of objects without cycles, which the collector would scan again and again.
    gc.set_threshold(100_000)
    try:
        reading = _Reader(workspace).read_source(media_type)
    except DocumentError as error:
        raise safe_error(str(error)) from None
    # A sheet's other tables come after all the main ones, so each sheet keeps its number.
    found = [*reading.tables, *(other for main in reading.tables for other in main.others)]
    notes = reading.notes
    if len(found) > MAX_TABLES:
        notes.append(f"Only the first {MAX_TABLES} tables can be queried.")
        del found[MAX_TABLES:]
    outline = Outline(_name_tables(found), reading.title, reading.pages, list(dict.fromkeys(notes)))
    return ParseResult(outline, [table.parquet for table in found], reading.text)


class _Reader:
    """Reads one artifact, and the files inside it.

    The modules of `documents` are imported when they are needed, so that reading CSV starts sooner.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._depth = 0
        self._table_count = 0

    def read_source(self, media_type: str) -> _Reading:
        """Read the file in `workspace.source`."""
        if media_type == formats.PARQUET:
            table = _read_parquet(self._workspace)
            return _Reading([FoundTable(table, self._workspace.source.data)])
        if media_type not in formats.DOCUMENT_TYPES:
            return self._read_text()
        data = self._workspace.source.data
        if media_type == formats.GZIP:
            return self._read_file(File("", self._unpacker.gunzip(data)))
        if media_type in formats.WORKBOOKS:
            from langchain_hivemem.documents.workbooks import read_workbook

            return self._read_sheets(read_workbook(data))
        document = self._convert(data, media_type)
        sheets = self._read_sheets(document.sheets)
        notes = [*document.notes, *sheets.notes]
        reading = _Reading(sheets.tables, document.text, document.title, document.pages, notes)
        if document.files:
            self._add_files(reading, document.files)
        return reading

    @cached_property
    def _unpacker(self) -> "Unpacker":
        from langchain_hivemem.documents.archives import Unpacker

        return Unpacker()

    def _convert(self, data: bytes, media_type: str) -> Document:
        from langchain_hivemem.documents import html, mail, office, pdf

        if media_type in formats.HTML_TYPES:
            return html.read_html(data.decode("utf-8-sig", "replace"))
        if media_type in formats.OFFICE_DOCUMENTS:
            return office.read_office(data, formats.OFFICE_DOCUMENTS[media_type])
        if media_type == formats.ENCRYPTED:
            raise DocumentError(LOCKED_MESSAGE)
        readers: dict[str, Callable[[bytes], Document]] = {
            formats.PDF: pdf.read_pdf,
            formats.EMAIL: mail.read_email,
            formats.OUTLOOK: mail.read_outlook_message,
            formats.ZIP: self._unpacker.unzip,
            formats.TAR: self._unpacker.untar,
        }
        return readers[media_type](data)

    def _read_text(self) -> _Reading:
        """Read JSON, XML or delimited text."""
        workspace = self._workspace
        text = _trim_to_content(workspace.source)
        if formats.starts_as_json(text):
            return _Reading([finish_table(workspace, read_json(workspace))])
        if formats.starts_as_xml(text):
            return self._read_xml()
        return _Reading([read_delimited(workspace)])

    def _read_xml(self) -> _Reading:
        from langchain_hivemem.documents.xml_records import read_xml

        content = read_xml(self._workspace.source.data)
        if not content.lists:
            return replace(self._read_sheets(content.sheets), text=None)
        tables = []
        for records in content.lists[: MAX_TABLES + 1]:
            check_column_count(len(records.columns))
            found = read_records(self._workspace, records.columns, records.rows)
            tables.append(_describe(found, label=records.name, source=f"element {records.name}"))
        tables[0] = _describe(tables[0], beside=describe_values(content.others))
        return _Reading(tables)

    def _read_sheets(self, sheets: Iterable[Sheet]) -> _Reading:
        """Read sheets by the same rules as CSV. The text is that of a workbook's sheets."""
        reading, texts = _Reading(), []
        unnamed: list[list[Row]] = []
        visible: list[FoundTable] = []
        for sheet in sheets:
            if sheet.name is not None:
                texts.append(f"[Sheet {sheet.name}]\n{_as_csv(sheet)}")
            rows = [Row.of(line, line, cells) for line, cells in enumerate(sheet.rows, 1)]
            try:
                # Web pages and emails use a table of one row for layout.
                if sheet.name is None and sum(bool(row.cells) for row in rows) < 2:
                    unnamed.append(rows)
                elif self._table_count <= MAX_TABLES:
                    reading.tables.append(self._read_sheet(sheet, rows))
                    if sheet.name is not None and not sheet.is_hidden:
                        visible.append(reading.tables[-1])
            except TableError as error:
                if sheet.name is None:
                    unnamed.append(rows)
                elif any(row.cells for row in rows):
                    name, size = excerpt(sheet.name), left_out_size(rows)
                    reading.notes.append(f"The sheet {name} is left out ({size}): {error}.")
        if rows := [row for table in unnamed for row in table if row.cells]:
            size = left_out_size(rows)
            reading.notes.append(f"Tables of prose or of one row are only in the text ({size}).")
        if main := _table_after_notes(visible):
            reading.tables.sort(key=lambda found: found is not main)
        reading.text = "\n".join(texts)
        return reading

    def _read_sheet(self, sheet: Sheet, rows: list[Row]) -> FoundTable:
        main = read_rows(self._workspace, rows)
        self._table_count += 1
        main, *others = (
            _describe(
                found,
                source=sheet.name and f"sheet {sheet.name}",
                title=found.table.title or sheet.title,
                layout=" ".join(filter(None, [sheet.remark, found.table.layout])) or None,
                row_doubts=[*found.table.row_doubts, *sheet.doubts],
            )
            for found in (main, *main.others)
        )
        return replace(_describe(main, label=sheet.name), others=tuple(others))

    def _add_files(self, reading: _Reading, files: list[File]) -> None:
        """Add the text and the tables of the files in an archive or an email."""
        texts, tables, unread = [reading.text or ""], [], []
        names = [" ".join(printable(file.name).split()) for file in files]
        for name, label, file in zip(names, _file_labels(names), files, strict=True):
            try:
                inner = self._read_file(file)
            except (MemoryError, duckdb.OutOfMemoryException):
                raise
            except Exception as error:  # The other files can still be read.
                reason = str(error) if isinstance(error, ArgumentError) else "it is damaged"
                texts.append(f"[File {name} cannot be read: {reason}]\n")
                unread.append(f"{name} ({reason.partition(';')[0]})")
                continue
            texts.append(f"[File {name}]\n{(inner.text or '').rstrip()}\n")
            reading.notes += [f"In {name}: {note}" for note in inner.notes]
            tables += [_in_file(found, name, label, len(inner.tables)) for found in inner.tables]
        if unread:
            reading.notes.insert(0, f"Not read: {short_list(unread, _MAX_LISTED)}.")
        count = count_text(len(files), "file")
        reading.notes.append(f"It holds {count}: {short_list(names, _MAX_LISTED)}.")
        # The tables in an email's own text are often only its signature.
        reading.tables = [*tables, *reading.tables]
        reading.text = "\n".join(filter(None, texts))

    def _read_file(self, file: File) -> _Reading:
        """Detect the type of a file that is inside another, and read it."""
        if self._depth == _MAX_NESTING:
            raise DocumentError(f"it is packed more than {_MAX_NESTING} times, which is the limit")
        declared_type = formats.type_from_name(file.name) or file.media_type
        detected = formats.detect(file.data, declared_type, file.charset)
        media_type, text = detected.media_type, detected.text
        self._depth += 1
        try:
            if media_type in formats.FILE_TYPES or media_type == formats.EMAIL:
                self._workspace.source.data = file.data
                return self.read_source(media_type)
        finally:
            self._depth -= 1
        if text is None:
            raise DocumentError(
                f"it holds {media_type}; only text, tables and documents can be read"
            )
        reading = self._read_inner_text(text, media_type, has_name=bool(file.name))
        if detected.needs_charset:
            reading.notes.append("It is read as Windows-1252, which is a guess.")
        return reading

    def _read_inner_text(self, text: str, media_type: str, *, has_name: bool) -> _Reading:
        # A table of one column looks like plain text, and a gzip file has no name to say more.
        may_be_column = not has_name and len(text[:1000].partition("\n")[0].split()) <= 3
        is_parsed = formats.is_table(media_type) or media_type in formats.HTML_TYPES
        if not (is_parsed or may_be_column) or self._table_count > MAX_TABLES:
            return _Reading(text=text)
        self._table_count += media_type not in formats.HTML_TYPES
        self._workspace.source.data = text.encode(errors="replace")
        try:
            reading = self.read_source(media_type)
        except (TableError, DocumentError) as error:
            return _Reading(text=text, notes=[f"It cannot be queried: {error}."] * is_parsed)
        return replace(reading, text=text if reading.text is None else reading.text)


def _trim_to_content(source: MemoryFile) -> str:
    """Remove any byte-order mark and code fence from a text, and return the start of the rest."""
    head, end = source.data[:SAMPLE_CHARACTERS].decode(errors="replace"), len(source.data)
    text = head.removeprefix("\ufeff")
    if fence := formats.CODE_FENCE.match(text):
        text, tail = text[fence.end() :], source.data[-1000:]
        end -= len(tail) - len(tail.rstrip().removesuffix(b"```"))
    prefix = head[: len(head) - len(text)]
    source.data = source.data[len(prefix.encode()) : end]
    return text


def _table_after_notes(sheets: list[FoundTable]) -> FoundTable | None:
    """Return a workbook's first table that is not a short sheet of notes, if it is the larger."""

    def is_notes(table: Table) -> bool:
        is_text = all(column.type == "VARCHAR" for column in table.columns.values())
        return is_text and len(table.columns) <= 2 and table.row_count <= _MAX_NOTES_ROWS

    def cell_count(found: FoundTable) -> int:
        return len(found.table.columns) * found.table.row_count

    main = next((found for found in sheets if not is_notes(found.table)), None)
    return main if main and cell_count(main) > cell_count(sheets[0]) else None


def _describe(found: FoundTable, **fields: Any) -> FoundTable:
    return replace(found, table=replace(found.table, **fields))


def _as_csv(sheet: Sheet) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerows(
        map(with_unit, row) if FormattedCell in map(type, row) else row for row in sheet.rows
    )
    return buffer.getvalue()


def _file_labels(names: list[str]) -> list[str]:
    """Return each file's name without its extension, and with its folders if that is not unique."""
    paths = [PurePosixPath(name.removesuffix(".gz")) for name in names]
    counts = Counter(path.stem.lower() for path in paths)
    return [
        "_".join([*path.parent.parts, path.stem]) if counts[path.stem.lower()] > 1 else path.stem
        for path in paths
    ]


def _in_file(main: FoundTable, name: str, stem: str, table_count: int) -> FoundTable:
    """Name a table after the file that it is in, and after its sheet if the file has several."""
    label = stem if table_count == 1 or not main.table.label else f"{stem} {main.table.label}"
    main, *others = (
        _describe(found, source=", ".join(filter(None, [f"file {name}", found.table.source])))
        for found in (main, *main.others)
    )
    return replace(_describe(main, label=label), others=tuple(others))


def _name_tables(found: list[FoundTable]) -> list[Table]:
    """Give each table its name in SQL, and make each main table name the others beside it."""
    # Without a label of its own, a table has a name such as `data_2`, which a label must not take.
    numbered = [f"data_{number}" if number > 1 else "data" for number in range(1, len(found) + 1)]
    reserved = ["lines"]  # That is the table of the text's lines.
    reserved += [
        name for name, item in zip(numbered[1:], found[1:], strict=True) if not item.table.label
    ]
    given_labels = [item.table.label for item in found if item.table.label]
    labels = iter(distinct_names([*reserved, *given_labels])[len(reserved) :])
    tables = {}
    for name, item in zip(numbered, found, strict=True):
        label = next(labels) if item.table.label else None
        if label and name != "data" and label.lower() != "data":
            name = sql_name(label)
        tables[id(item)] = replace(item.table, name=name, label=label)
    for main in found:
        others = [(other.line, tables[id(other)]) for other in main.others if id(other) in tables]
        if others:
            table = tables[id(main)]
            starts = [
                f"Line {line:,} starts {other.name}"
                + (f" ({excerpt(other.title)})" if other.title else "")
                for line, other in others[:_MAX_LISTED]
            ]
            title = f" ({excerpt(table.title)})" if table.title else ""
            doubt = f"{table.name}{title} is one of {len(others) + 1} tables. {'. '.join(starts)}."
            tables[id(main)] = replace(table, row_doubts=[doubt, *table.row_doubts])
    return list(tables.values())


def _read_parquet(workspace: Workspace) -> Table:
    """Check that every page of a Parquet file can be read. The file needs no conversion."""
    path, execute = workspace.source.path_sql, workspace.connection.execute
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
