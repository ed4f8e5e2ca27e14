"""Detect the media type of text and files, and convert data frames to CSV and Parquet.

pandas, Polars and PyArrow are not dependencies, so their frames are recognized by class name.
"""

import codecs
import csv
import io
import mimetypes
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from langchain_hivemem.documents.document import OfficeFormat
from langchain_hivemem.documents.mail import starts_as_email
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.tables.dialect import SAMPLE_CHARACTERS, detect_dialect, split_lines
from langchain_hivemem.tables.layout import (
    filled,
    find_footer,
    find_header,
    has_values,
    is_full,
    is_rule,
    numeric_positions,
    usual_width,
)
from langchain_hivemem.tables.regions import find_regions
from langchain_hivemem.tables.schema import TableError, distinct_names
from langchain_hivemem.utils.text import decode

CSV = "text/csv"
TSV = "text/tab-separated-values"
JSON = "application/json"
JSON_LINES = "application/jsonl"
XML = "application/xml"
PARQUET = "application/vnd.apache.parquet"
PDF = "application/pdf"
HTML = "text/html"
HTML_TYPES = {HTML, "application/xhtml+xml"}
EMAIL = "message/rfc822"
OUTLOOK = "application/vnd.ms-outlook"
ZIP = "application/zip"
TAR = "application/x-tar"
GZIP = "application/gzip"
ENCRYPTED = "application/encrypted"
"""An Office file with a password, which hides what kind of file it is."""

_XLS = "application/vnd.ms-excel"
_XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_XLSM = "application/vnd.ms-excel.sheet.macroenabled.12"
_XLSB = "application/vnd.ms-excel.sheet.binary.macroenabled.12"
_ODS = "application/vnd.oasis.opendocument.spreadsheet"
WORKBOOKS = {_XLSX: "xlsx", _XLSM: "xlsm", _XLSB: "xlsb", _XLS: "xls", _ODS: "ods"}
"""The file extension for each media type of workbook."""

_DOC = "application/msword"
_DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
_PPT = "application/vnd.ms-powerpoint"
_PPTX = "application/vnd.openxmlformats-officedocument.presentationml.presentation"
OFFICE_DOCUMENTS: dict[str, OfficeFormat] = {_DOCX: "docx", _DOC: "doc", _PPTX: "pptx", _PPT: "ppt"}
"""The file extension for each media type of Word and PowerPoint."""

FILE_TYPES = {PDF, PARQUET, OUTLOOK, ZIP, TAR, GZIP, ENCRYPTED, *WORKBOOKS, *OFFICE_DOCUMENTS}
"""The binary media types that can be parsed."""
DOCUMENT_TYPES = FILE_TYPES - {PARQUET} | HTML_TYPES | {EMAIL}
"""The media types whose readable text is a result of parsing."""

_UNKNOWN_TYPE = "application/octet-stream"
# Old Office files, Outlook's messages and encrypted Office files all start with these bytes.
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_TYPE_BY_OLE_STREAM = {
    name.encode("utf-16-le"): media_type
    for name, media_type in {
        "Workbook\0": _XLS,
        "WordDocument\0": _DOC,
        "PowerPoint Document\0": _PPT,
        "__substg1.0_": OUTLOOK,
        "EncryptedPackage\0": ENCRYPTED,
    }.items()
}
_TYPE_BY_ZIP_MEMBER = {
    "xl/workbook.xml": _XLSX,
    "xl/workbook.bin": _XLSB,
    "word/document.xml": _DOCX,
    "word/document2.xml": _DOCX,
    "ppt/presentation.xml": _PPTX,
}

_MULTIMEDIA_TYPE = re.compile(r"(?:image|audio|video|font)/(?!svg)")
GENERIC_TYPE = re.compile(r".*/(?:octet-stream|(?:x-|force-)?download)")
_TABLE_TEXT_TYPE = re.compile(
    r".*[/+-](?:csv|tsv|tab-separated-values|(?:nd)?json|jsonl|(?<!svg\+)(?<!xhtml\+)xml)"
)
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a]")
_DECLARED_CHARSET = re.compile(
    rb"""<(?:meta\s[^<>]*charset|\?xml\s[^<>]*encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE
)
# Some servers send whitespace before a PDF.
_PDF_START = re.compile(rb"(?:\s|\xef\xbb\xbf){0,1000}%PDF-")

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
_XML_START = re.compile(
    r"\s*+(?P<declaration><\?xml\s)|(?:\s|<!--.*?-->|<!DOCTYPE[^>]*>)*+<(?P<root>[^\W\d][\w:.-]*)[\s>]",
    re.DOTALL,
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


@dataclass(frozen=True, repr=False)
class Detected:
    """The media type of some bytes, and their text if they are text."""

    media_type: str
    text: str | None = None
    encoding: str | None = None
    needs_charset: bool = False
    """Whether the bytes appear to be text whose encoding was guessed or is unknown."""


def detect(data: bytes, declared_type: str | None, charset: str | None) -> Detected:
    """Decide what some bytes are, given what their source says that they are."""
    if declared_type and is_media(declared_type):
        return Detected(declared_type)
    # Servers give files many wrong types, so their signatures take precedence.
    if file_type := detect_file_type(data):
        return Detected(file_type)
    # Windows uses Excel's type for CSV, and programs export HTML under both of these types.
    is_mislabeled = declared_type in (_XLS, _DOC) and not data.startswith(_OLE_SIGNATURE)
    if is_mislabeled or GENERIC_TYPE.fullmatch(declared_type or ""):
        declared_type = None
    if binary_type := _binary_type(data, declared_type):
        return Detected(binary_type)
    # Each part of an email declares its own encoding.
    is_email = declared_type in (None, "text/plain", EMAIL) and starts_as_email(data)
    charset = charset or _declared_charset(data)
    decoded = decode(data, charset)
    if decoded is None or (not declared_type and _has_many_nuls(decoded.text)):
        may_be_text = decoded is None and not _CONTROL_BYTE.search(data[:8192]) and not is_email
        media_type = EMAIL if is_email else declared_type or _UNKNOWN_TYPE
        return Detected(media_type, needs_charset=may_be_text)
    if is_email:
        return Detected(EMAIL, decoded.text)
    is_guess = decoded.encoding == "cp1252" and not charset
    return Detected(
        text_type(decoded.text, declared_type), decoded.text, decoded.encoding, is_guess
    )


def type_from_name(name: str) -> str | None:
    """Return the media type that a file's extension suggests, unless the content says more."""
    # A new MimeTypes ignores the Windows registry, which maps .csv to Excel's media type.
    media_type, compression = mimetypes.MimeTypes().guess_type(name)
    return None if compression or media_type == "text/plain" else media_type


def detect_file_type(data: bytes) -> str | None:
    """Return the media type of a file in `FILE_TYPES` from its content, or None for other bytes."""
    # Text can start with "PAR1" too, so also check a byte of the footer's length or the first page.
    if data.startswith(b"PAR1") and (data.endswith(b"\0PAR1") or data[4:5] == b"\x15"):
        return PARQUET
    if data.startswith(b"\x1f\x8b\x08"):
        return GZIP
    if data[257:263] in (b"ustar\0", b"ustar ") and b"\0" in data[:257]:
        return TAR
    if data.startswith(_OLE_SIGNATURE):
        # The directory lists a file's own streams before those of any file that is embedded in it.
        sector_size = 4096 if data[30:31] == b"\x0c" else 512
        directory = (int.from_bytes(data[48:52], "little") + 1) * sector_size
        names = re.compile(b"|".join(map(re.escape, _TYPE_BY_OLE_STREAM)))
        match = names.search(data, directory) or names.search(data)
        return _TYPE_BY_OLE_STREAM[match[0]] if match else None
    if data.startswith((b"PK\3\4", b"PK\5\6")):
        return _zip_type(data)
    return PDF if _PDF_START.match(data) else None


def _zip_type(data: bytes) -> str | None:
    if _ODS.encode() in data[:200]:
        return _ODS
    if data[30:38] == b"mimetype":  # It is an e-book, or another OpenDocument file.
        return None
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
        names = set(zipfile.ZipFile(io.BytesIO(data)).namelist())
        return next(
            (_TYPE_BY_ZIP_MEMBER[name] for name in _TYPE_BY_ZIP_MEMBER if name in names), ZIP
        )
    # The archive cannot be opened. It may be a document whose download was interrupted.
    folders = {b"xl/": _XLSX, b"word/": _DOCX, b"ppt/": _PPTX}
    return next((folders[folder] for folder in folders if folder in data[:8192]), ZIP)


def _binary_type(data: bytes, declared_type: str | None) -> str | None:
    """Return the media type of bytes that are known not to be text, or None if they may be."""
    if declared_type:
        # An HTTP client may have unpacked what the server declared as gzip.
        is_unpacked = declared_type == GZIP and not _CONTROL_BYTE.search(data[:1024])
        return declared_type if declared_type in FILE_TYPES and not is_unpacked else None
    import filetype  # type: ignore[import-untyped]

    detected_type: str | None = filetype.guess_mime(data[:8192])
    # Some signatures are just two letters, so a table that starts with "BMI,age" would be a bitmap.
    return detected_type if _CONTROL_BYTE.search(data[:1024]) else None


def _declared_charset(data: bytes) -> str | None:
    """Return the encoding that HTML or XML declares, unless it was saved as Unicode."""
    match = _DECLARED_CHARSET.search(data[:2048])
    if not match or ((decoded := decode(data)) and decoded.encoding != "cp1252"):
        return None
    try:
        charset = codecs.lookup(match[1].decode()).name
    except LookupError:
        return None
    if charset in ("iso8859-1", "ascii"):  # Browsers read both as Windows-1252.
        charset = "cp1252"
    return charset if decode(data, charset) else None


def _has_many_nuls(text: str) -> bool:
    """Return whether decoded text is really binary data that happens to be valid UTF-8.

    `charset_normalizer` cannot decide this. It scores NUL like the control characters that real
    text contains, such as backspaces in a log or the \\x01 that separates Hive's columns.
    """
    sample = text[:1000]
    return sample.count("\0") * 100 > len(sample)


def text_type(text: str, declared_type: str | None) -> str:
    """Return the declared media type of text, unless that would select the wrong parser."""
    if not declared_type or declared_type in FILE_TYPES:
        return detect_text_type(text)
    if declared_type == "text/plain" and starts_as_html(text[:1000]) and "<table" in text:
        return HTML
    return declared_type


def detect_text_type(text: str) -> str:
    """Return the media type of text: JSON, HTML, XML, an email, CSV, TSV or `text/plain`."""
    sample = strip_code_fence(text[:SAMPLE_CHARACTERS])
    if starts_as_json(sample):
        return JSON_LINES if is_json_lines(sample) else JSON
    if starts_as_html(sample):
        return HTML
    # Without a declaration, text that only starts with a tag is not XML.
    if (xml := _XML_START.match(sample)) and (
        xml["declaration"] or f"</{xml['root']}>" in text[-200:]
    ):
        return XML
    if starts_as_email(sample.encode(errors="replace")):
        return EMAIL
    if not _LOG_START.match(sample) and (separator := _table_separator(sample)):
        return TSV if separator == "\t" else CSV
    return "text/plain"


def is_table(media_type: str) -> bool:
    """Return whether a media type is a kind of CSV, JSON or XML, as `application/hal+json` is."""
    return bool(_TABLE_TEXT_TYPE.fullmatch(media_type))


def is_media(media_type: str) -> bool:
    """Return whether a media type is a binary image, audio, video or font type."""
    return bool(_MULTIMEDIA_TYPE.match(media_type))


def strip_code_fence(text: str) -> str:
    """Remove a byte-order mark, and the Markdown code fence that a model may put around text."""
    text = text.removeprefix("\ufeff")
    if fence := CODE_FENCE.match(text):
        return text[fence.end() :].rstrip().removesuffix("```")
    return text


def starts_as_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def starts_as_html(text: str) -> bool:
    # The root of XML records can have the name of an HTML element, such as `table`.
    may_be_xml = re.match(r"\s*<(?:\?xml|table\b[^<>]*>\s*<(?!t[rhbf]|caption|col)\w)", text, re.I)
    is_xml = may_be_xml and not re.search(r"<(?:html|t[dh]|p)\b", text, re.I)
    return bool(_HTML_START.match(text)) and not is_xml


def starts_as_xml(text: str) -> bool:
    return bool(_XML_START.match(text)) and not starts_as_html(text)


def is_json_lines(text: str) -> bool:
    """Return whether JSON text has a complete value on its first line, and another after it."""
    return bool(re.match(r"\s*[\[{][^\r\n]*[\]}][ \t]*[\r\n]\s*[\[{]", text))


def _table_separator(text: str) -> str | None:
    """Return the separator if the text is clearly a table, or None if it may be prose or code."""
    lines = split_lines(text)
    dialect = detect_dialect(lines)
    rows = dialect.sample_rows(lines)
    # A paragraph of prose or code can look like a table, so a region needs numbers to count.
    main = find_regions(rows).tables[0]
    full_rows = [row.cells for row in main if is_full(row.cells)]
    if sum(map(has_values, full_rows)) >= max(len(full_rows) / 2, 2):
        rows = main
    try:
        header = find_header(rows)
    except TableError:
        return None
    names, width = filled(header.names), len(header.names)
    rows = [row for row in rows if row.line > header.last_line]
    footer_line = find_footer(rows, header).line
    rows = [row for row in rows if not is_rule(row.cells)]
    if footer_line and rows and (numeric_positions(rows[0].cells) or has_values(rows[0].cells)):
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
