"""Detect the media type of text and files, and convert data frames to CSV and Parquet.

pandas, Polars and PyArrow are not dependencies, so their frames are recognized by class name.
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
    HORIZONTAL_RULE,
    SAMPLE_CHARACTERS,
    detect_dialect,
    find_footer,
    find_header,
    numeric_positions,
    split_lines,
    usual_width,
)
from langchain_hivemem.tables.schema import TableError, distinct_names

CSV = "text/csv"
TSV = "text/tab-separated-values"
JSON = "application/json"
JSON_LINES = "application/jsonl"
PARQUET = "application/vnd.apache.parquet"
PDF = "application/pdf"
HTML = "text/html"
XHTML = "application/xhtml+xml"
XLS = "application/vnd.ms-excel"
_XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_XLSM = "application/vnd.ms-excel.sheet.macroenabled.12"
_XLSB = "application/vnd.ms-excel.sheet.binary.macroenabled.12"
_ODS = "application/vnd.oasis.opendocument.spreadsheet"
WORKBOOKS = {_XLSX: "xlsx", _XLSM: "xlsm", _XLSB: "xlsb", XLS: "xls", _ODS: "ods"}
"""The file extension for each media type of workbook."""

OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
"""The first bytes of .xls files, other old Office files, and encrypted Office files."""
CODE_FENCE = re.compile(r"\s*```[\w-]*[ \t]*(?=[\r\n])")

# This does not match a log's "[12:00] started" or a template's "{name}".
_JSON_START = re.compile(
    r'(?:[\s\ufeff]|//[^\r\n]*)*+(?:\{\s*(?:"[^"\n]*"\s*:|\})|\[\s*[\[{"\]]'
    r"|\[\s*(?:-?\d[\d.eE+-]*|true|false|null)\s*(?:,|\]\s*\Z))"
)
_HTML_START = re.compile(
    r"(?:\s|<\?xml[^>]*>|<!--.*?-->)*+<(?:!doctype html|(?:html|head|body|table|div|main|article"
    r"|section|header|nav|meta|title|style|script|h[1-3]|ul|ol|p|span)[\s>])",
    re.IGNORECASE | re.DOTALL,
)
# A log can look like CSV, because of the comma in its timestamps or the bars around its levels.
_LOG_START = re.compile(
    r"\s*\[?\d{4}-\d\d-\d\d[ T][\d:.,+Z-]++\]? [^,;\t\r\n]{0,40}?"
    r"\b(?:TRACE|DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|FATAL)\b"
)
_FRAME_CLASSES = {
    "pandas": {"DataFrame", "Series"},
    "polars": {"DataFrame", "Series"},
    "pyarrow": {"Table", "RecordBatch"},
}


def detect_file_type(data: bytes) -> str | None:
    """Return the media type of a Parquet file or a workbook, or None for any other bytes."""
    # Text can start with "PAR1" too, so also check a byte of the footer's length or the first page.
    if data.startswith(b"PAR1") and (data.endswith(b"\0PAR1") or data[4:5] == b"\x15"):
        return PARQUET
    if data.startswith(OLE_SIGNATURE):
        return XLS if "Workbook\0".encode("utf-16-le") in data else None
    if not data.startswith(b"PK\3\4"):
        return None
    if _ODS.encode() in data[:200]:
        return _ODS
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
        names = zipfile.ZipFile(io.BytesIO(data)).namelist()
        if "xl/workbook.xml" in names:
            return _XLSX
        return _XLSB if "xl/workbook.bin" in names else None
    # The archive cannot be opened. It may be a workbook whose download was interrupted.
    return _XLSX if b"xl/" in data[:8192] else None


def detect_text_type(text: str) -> str:
    """Return the media type of text: JSON, JSON Lines, HTML, CSV, TSV or `text/plain`."""
    sample = strip_code_fence(text[:SAMPLE_CHARACTERS])
    if starts_as_json(sample):
        return JSON_LINES if is_json_lines(sample) else JSON
    if starts_as_html(sample):
        return HTML
    if not _LOG_START.match(sample) and (separator := _table_separator(sample)):
        return TSV if separator == "\t" else CSV
    return "text/plain"


def strip_code_fence(text: str) -> str:
    """Remove a byte-order mark, and the Markdown code fence that a model may put around text."""
    text = text.removeprefix("\ufeff")
    if fence := CODE_FENCE.match(text):
        return text[fence.end() :].rstrip().removesuffix("```")
    return text


def starts_as_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def starts_as_html(text: str) -> bool:
    return bool(_HTML_START.match(text))


def is_json_lines(text: str) -> bool:
    """Return whether JSON text has a complete value on its first line, and another after it."""
    return bool(re.match(r"\s*[\[{][^\r\n]*[\]}][ \t]*[\r\n]\s*[\[{]", text))


def _table_separator(text: str) -> str | None:
    """Return the separator if the text is clearly a table, or None if it may be prose or code."""
    lines = split_lines(text)
    dialect = detect_dialect(lines)
    try:
        header = find_header(dialect, lines)
    except TableError:
        return None
    names, width = list(filter(None, header.names)), len(header.names)
    rows = [row for row in dialect.sample_rows(lines) if row.line > header.last_line]
    footer_line = find_footer(rows, header).line
    rows = [
        row for row in rows if row.cells and not re.fullmatch(HORIZONTAL_RULE, "".join(row.cells))
    ]
    if footer_line and rows and numeric_positions(rows[0].cells):
        rows = [row for row in rows if row.line < footer_line]
    body = [row.cells for row in rows]
    if not body:
        return None
    # A single cell between rows of numbers is a section heading, and does not count.
    wide_rows = [cells for cells in body if len(cells) > 1]
    if len(wide_rows) >= max(4, len(body) * 2 / 3) and _numeric_columns(wide_rows) - {0}:
        body = wide_rows
    if names:
        are_short = all(len(name) <= 80 and len(name.split()) <= 8 for name in names)
        is_sentence = names[-1].endswith((".", "!", "?"))
        # A questionnaire's names are whole questions, but a numeric column shows it is a table.
        has_table_header = (are_short and not is_sentence) or bool(_numeric_columns(body))
    else:
        # Two unnamed columns may be log lines that were split at a comma: "12:00:01,250 started".
        has_table_header = width > 2
    is_regular = sum(1 < len(cells) <= width for cells in body) >= 0.9 * len(body)
    is_filled = width > 4 or usual_width(body) * 2 > width
    return dialect.separator if has_table_header and is_regular and is_filled else None


def _numeric_columns(rows: list[list[str]]) -> set[int]:
    """Return the positions that are numeric in every row."""
    return set.intersection(*map(numeric_positions, rows))


def is_frame(value: object) -> bool:
    """Return whether a value is a pandas, Polars or Arrow table, whose `str` omits most rows."""
    return _frame_library(value) is not None


def frame_as_csv(frame: Any) -> str:
    """Return every row of a data frame as CSV."""
    library = _frame_library(frame)
    if library == "pandas":
        return str(frame.to_csv(index=_has_index_labels(frame), lineterminator="\n"))
    # The CSV writers of Polars and Arrow do not support lists or structs.
    if library == "polars":
        frame = _series_to_frame(frame)
        names, rows = frame.columns, frame.to_dicts()
    else:
        names, rows = frame.schema.names, frame.to_pylist()
    output = io.StringIO()
    writer = csv.DictWriter(output, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def frame_as_parquet(frame: Any) -> bytes:
    """Return a data frame as Parquet, or raise `ArgumentError` if Parquet cannot store its types.

    Parquet would store a duration as a number without a unit, so `took` becomes `took_seconds`.
    """
    writers = {"pandas": _write_pandas, "polars": _write_polars}
    write = writers.get(_frame_library(frame) or "", _write_arrow)
    output = io.BytesIO()
    try:
        write(_series_to_frame(frame), output)
    except Exception as error:  # Each library has its own errors, and pandas may lack PyArrow.
        raise ArgumentError(f"the table cannot be written as Parquet: {error}") from error
    return output.getvalue()


def _write_pandas(frame: Any, output: io.BytesIO) -> None:
    import pyarrow  # type: ignore[import-untyped]

    frame = frame.reset_index(drop=not _has_index_labels(frame), allow_duplicates=True)
    # The columns of a MultiIndex are named by tuples.
    names = [
        " ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns
    ]
    frame = frame.set_axis(distinct_names(names), axis=1)
    _write_arrow(pyarrow.Table.from_pandas(frame, preserve_index=False), output)


def _write_polars(frame: Any, output: io.BytesIO) -> None:
    import polars

    durations = [name for name, dtype in frame.schema.items() if dtype == polars.Duration]
    frame = frame.with_columns(polars.col(durations).dt.total_microseconds() / 1e6)
    frame.rename({name: f"{name}_seconds" for name in durations}).write_parquet(output)


def _write_arrow(frame: Any, output: io.BytesIO) -> None:
    import pyarrow
    from pyarrow import compute, parquet

    table = pyarrow.table(frame)
    for position, field in enumerate(table.schema):
        if pyarrow.types.is_duration(field.type):
            seconds = compute.divide(table[position], pyarrow.scalar(timedelta(seconds=1)))
            table = table.set_column(position, f"{field.name}_seconds", seconds)
    parquet.write_table(table, output)


def _frame_library(value: object) -> str | None:
    """Return the name of the library that a data frame belongs to, or None for other values."""
    for cls in type(value).__mro__:
        library = cls.__module__.partition(".")[0]
        if cls.__name__ in _FRAME_CLASSES.get(library, ()):
            return library
    return None


def _series_to_frame(frame: Any) -> Any:
    return frame.to_frame() if hasattr(type(frame), "to_frame") else frame


def _has_index_labels(frame: Any) -> bool:
    """Return whether a pandas index contains anything other than row numbers."""
    return any(frame.index.names) or not frame.index.equals(frame.reset_index(drop=True).index)
