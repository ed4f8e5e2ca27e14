"""The formats that can be parsed, and how to tell them by their content.

The tables of pandas, Polars and Arrow as text and as Parquet. None is a dependency.
"""

import csv
import io
import re
import zipfile
from contextlib import suppress
from datetime import timedelta
from typing import Any

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.tables.layout import (
    RULE,
    SAMPLE_CHARACTERS,
    dialect_of,
    figures,
    find_footer,
    find_header,
    lines_of,
    usual_width,
)
from langchain_hivemem.tables.schema import TableError, distinct_names

CSV, TSV = "text/csv", "text/tab-separated-values"
JSON, JSON_LINES = "application/json", "application/jsonl"
PARQUET, PDF, HTML = "application/vnd.apache.parquet", "application/pdf", "text/html"
XHTML = "application/xhtml+xml"
_XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_XLSB = "application/vnd.ms-excel.sheet.binary.macroenabled.12"
_XLS, _ODS = "application/vnd.ms-excel", "application/vnd.oasis.opendocument.spreadsheet"
WORKBOOKS = {
    _XLSX: "xlsx",
    "application/vnd.ms-excel.sheet.macroenabled.12": "xlsm",
    _XLSB: "xlsb",
    _XLS: "xls",
    _ODS: "ods",
}
OFFICE_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"

FENCE = re.compile(r"\s*```[\w-]*[ \t]*(?=[\r\n])")
# A log's "[12:00] started" and a template's "{name}" do not pass.
_JSON = re.compile(
    r'(?:[\s\ufeff]|//[^\r\n]*)*+(?:\{\s*(?:"[^"\n]*"\s*:|\})|\[\s*[\[{"\]]'
    r"|\[\s*(?:-?\d[\d.eE+-]*|true|false|null)\s*(?:,|\]\s*\Z))"
)
_HTML = re.compile(
    r"(?:\s|<\?xml[^>]*>|<!--.*?-->)*+<(?:!doctype html|(?:html|head|body|table|div|main|article"
    r"|section|header|nav|meta|title|style|script|h[1-3]|ul|ol|p|span)[\s>])",
    re.IGNORECASE | re.DOTALL,
)
# The comma in its time, or the bars around its level, would pass for separators.
_LOG = re.compile(
    r"\s*\[?\d{4}-\d\d-\d\d[ T][\d:.,+Z-]++\]? [^,;\t\r\n]{0,40}?"
    r"\b(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|FATAL)\b"
)


def detect_file_type(data: bytes) -> str | None:
    """Return the media type of Parquet or of a workbook, and None for other bytes."""
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or data[4:5] == b"\x15"):
        return PARQUET
    if data.startswith(OFFICE_FILE):
        return _XLS if "Workbook\0".encode("utf-16-le") in data else None
    if not data.startswith(b"PK\3\4"):
        return None
    if _ODS.encode() in data[:200]:
        return _ODS
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
        names = zipfile.ZipFile(io.BytesIO(data)).namelist()
        return (
            _XLSX if "xl/workbook.xml" in names else _XLSB if "xl/workbook.bin" in names else None
        )
    return _XLSX if b"xl/" in data[:8192] else None  # A download that was cut short.


def detect_text_type(text: str) -> str:
    start = strip_code_fence(text[:SAMPLE_CHARACTERS])
    if starts_as_json(start):
        return JSON_LINES if has_json_lines(start) else JSON
    if starts_as_html(start):
        return HTML
    if not _LOG.match(start) and (separator := _separator_if_tabular(start)):
        return TSV if separator == "\t" else CSV
    return "text/plain"


def strip_code_fence(text: str) -> str:
    """Return text without a byte-order mark, or the code fence that a chat puts around it."""
    text = text.removeprefix("\ufeff")
    if fence := FENCE.match(text):
        return text[fence.end() :].rstrip().removesuffix("```")
    return text


def starts_as_json(text: str) -> bool:
    return bool(_JSON.match(text))


def starts_as_html(text: str) -> bool:
    return bool(_HTML.match(text))


def has_json_lines(text: str) -> bool:
    """Say whether text that starts as JSON has a whole value on its first line, and more below."""
    return bool(re.match(r"\s*[\[{][^\r\n]*[\]}][ \t]*[\r\n]\s*[\[{]", text))


def _separator_if_tabular(text: str) -> str | None:
    """Return the separator of text that is plainly a table, as prose and code are not."""
    lines = lines_of(text)
    dialect = dialect_of(lines)
    try:
        header = find_header(dialect, lines)
    except TableError:
        return None
    names, width = list(filter(None, header.names)), len(header.names)
    rows = [row for row in dialect.sample(lines) if row.line > header.last_line]
    end = find_footer(rows, header).line
    rows = [row for row in rows if row.cells and not re.fullmatch(RULE, "".join(row.cells))]
    if end and rows and figures(rows[0].cells):
        rows = [row for row in rows if row.line < end]
    body = [row.cells for row in rows]
    # A lone cell between rows of figures is the heading of a section.
    wide = [cells for cells in body if len(cells) > 1]
    if len(wide) >= max(4, len(body) * 2 / 3) and set.intersection(*map(figures, wide)) - {0}:
        body = wide
    named = all(len(name) <= 80 and len(name.split()) <= 8 for name in names)
    regular = sum(1 < len(cells) <= width for cells in body) >= 0.9 * len(body)
    # A log's lines split in two at the comma in their time: "12:00:01,250 started".
    named = named and (not names[-1].endswith((".", "!", "?")) if names else width > 2)
    # A survey's columns are named by whole questions, but one of figures shows it to be a table.
    named = named or bool(names and body and set.intersection(*map(figures, body)))
    filled = width > 4 or usual_width(body) * 2 > width
    return dialect.separator if body and named and regular and filled else None


_FRAMES = {
    "pandas": {"DataFrame", "Series"},
    "polars": {"DataFrame", "Series"},
    "pyarrow": {"Table", "RecordBatch"},
}


def is_frame(value: object) -> bool:
    """Say whether a value is a table whose `str` leaves out most of its rows."""
    return _library(value) is not None


def frame_as_csv(frame: Any) -> str:
    library = _library(frame)
    if library == "pandas":
        return str(frame.to_csv(index=_has_labels(frame), lineterminator="\n"))
    # Neither of the others writes lists or structs as CSV.
    rows = _table(frame).to_dicts() if library == "polars" else frame.to_pylist()
    text = io.StringIO()
    names = _table(frame).columns if library == "polars" else frame.schema.names
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def frame_as_parquet(frame: Any) -> bytes:
    """Return a frame with its own types, or raise `ArgumentError` if Parquet cannot hold them.

    Parquet would hold a duration as a number with no unit, so `took` becomes `took_seconds`.
    """
    write = {"pandas": _write_pandas, "polars": _write_polars}.get(
        _library(frame) or "", _write_arrow
    )
    try:
        write(_table(frame), file := io.BytesIO())
    except Exception as error:  # Each library has its own, and pandas needs pyarrow for this.
        raise ArgumentError(f"the table cannot be written as Parquet: {error}") from error
    return file.getvalue()


def _write_pandas(frame: Any, file: io.BytesIO) -> None:
    import pyarrow  # type: ignore[import-untyped]

    frame = frame.reset_index(drop=not _has_labels(frame), allow_duplicates=True)
    levels = (name if isinstance(name, tuple) else (name,) for name in frame.columns)
    frame = frame.set_axis(distinct_names([" ".join(map(str, one)) for one in levels]), axis=1)
    _write_arrow(pyarrow.Table.from_pandas(frame, preserve_index=False), file)


def _write_polars(frame: Any, file: io.BytesIO) -> None:
    import polars

    durations = [name for name, kind in frame.schema.items() if kind == polars.Duration]
    frame = frame.with_columns(polars.col(durations).dt.total_microseconds() / 1e6)
    frame.rename({name: f"{name}_seconds" for name in durations}).write_parquet(file)


def _write_arrow(frame: Any, file: io.BytesIO) -> None:
    import pyarrow
    from pyarrow import compute, parquet

    table = pyarrow.table(frame)
    for position, field in enumerate(table.schema):
        if pyarrow.types.is_duration(field.type):
            seconds = compute.divide(table[position], pyarrow.scalar(timedelta(seconds=1)))
            table = table.set_column(position, f"{field.name}_seconds", seconds)
    parquet.write_table(table, file)


def _library(value: object) -> str | None:
    for kind in type(value).__mro__:
        if kind.__name__ in _FRAMES.get(library := kind.__module__.partition(".")[0], ()):
            return library
    return None


def _table(frame: Any) -> Any:
    return frame.to_frame() if hasattr(type(frame), "to_frame") else frame


def _has_labels(frame: Any) -> bool:
    """Say whether a pandas index holds more than the rows' numbers."""
    return any(frame.index.names) or not frame.index.equals(frame.reset_index(drop=True).index)
