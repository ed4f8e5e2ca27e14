"""A step of the upgrade to format 3, which corrects the media types of stored artifacts.

Earlier formats stored some artifacts under a type that does not select the right parser:

- A Parquet file or a workbook could have any type, such as `application/zip`.
- Text could have the type of a binary file, as a CSV file that Windows calls an Excel workbook has.
- An HTML fragment that contains a table could be `text/plain`.

A released migration never changes, so this module has its own copy of the detection rules and of
the chunk layout. It keeps one chunk in memory at a time.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import zstandard

from langchain_hivemem.database.backend import Transaction

_PLAIN_TEXT = "text/plain"
_HTML = "text/html"
_PARQUET = "application/vnd.apache.parquet"
_XLS = "application/vnd.ms-excel"
_XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
_XLSM = "application/vnd.ms-excel.sheet.macroenabled.12"
_XLSB = "application/vnd.ms-excel.sheet.binary.macroenabled.12"
_ODS = "application/vnd.oasis.opendocument.spreadsheet"
_FILE_TYPES = {"application/pdf", _PARQUET, _XLS, _XLSX, _XLSM, _XLSB, _ODS}

_MULTIMEDIA_TYPE = re.compile(r"(?:image|audio|video|font)/(?!svg)")
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_HTML_START = re.compile(
    r"(?:\s|<\?xml[^>]*>|<!--.*?-->)*+<(?:!doctype html|(?:html|head|body|table|div|main|article"
    r"|section|header|nav|meta|title|style|script|h[1-3]|ul|ol|p|span)[\s>])",
    re.IGNORECASE | re.DOTALL,
)
# A chunk holds this many bytes of the original, or this many characters of the text in UTF-8.
_CHUNK_SIZE = 65_536


@dataclass(frozen=True)
class _Artifact:
    namespace: str
    media_type: str
    size: int
    characters: int | None
    has_original_bytes: int


def correct_artifact_types(tx: Transaction) -> None:
    """Update `artifacts.media_type` wherever the content shows that it is wrong."""
    rows = tx.all(
        "SELECT namespace, media_type, size, characters, has_original_bytes FROM artifacts"
    )
    for row in rows:
        artifact = _Artifact(*row)
        try:
            media_type = _correct_type(tx, artifact)
        except zstandard.ZstdError:
            continue  # A damaged artifact keeps its type. Reading it reports the damage.
        if media_type != artifact.media_type:
            tx.run(
                "UPDATE artifacts SET media_type = ? WHERE namespace = ?",
                media_type,
                artifact.namespace,
            )


def _correct_type(tx: Transaction, artifact: _Artifact) -> str:
    media_type = artifact.media_type
    has_text = artifact.characters is not None
    has_file_type = media_type in _FILE_TYPES
    may_be_file = has_file_type or not (has_text or _MULTIMEDIA_TYPE.match(media_type))
    if (
        may_be_file
        and artifact.has_original_bytes
        and (file_type := _detect_file_type(tx, artifact))
    ):
        # The content of an .xlsm file looks like .xlsx, so the declared type is the better one.
        return _XLSM if (media_type, file_type) == (_XLSM, _XLSX) else file_type
    if has_text and (has_file_type or media_type == _PLAIN_TEXT):
        return _HTML if _is_html_with_table(tx, artifact) else _PLAIN_TEXT
    return media_type


def _is_html_with_table(tx: Transaction, artifact: _Artifact) -> bool:
    start = _read_chunk(tx, artifact, "text", 0)[:1000].decode(errors="replace")
    return bool(_HTML_START.match(start)) and _contains(_chunks(tx, artifact, "text"), b"<table")


def _detect_file_type(tx: Transaction, artifact: _Artifact) -> str | None:
    """Return the media type of a Parquet file or a workbook, or None for any other bytes."""
    file = _OriginalFile(tx, artifact)
    start = file.read(8192)
    if start.startswith(b"PAR1"):
        file.seek(-4, io.SEEK_END)
        return _PARQUET if start[4:5] == b"\x15" or file.read() == b"PAR1" else None
    if start.startswith(_OLE_SIGNATURE):
        stream_name = "Workbook\0".encode("utf-16-le")
        return _XLS if _contains(_chunks(tx, artifact, "original"), stream_name) else None
    if not start.startswith(b"PK\3\4"):
        return None
    if _ODS.encode() in start[:200]:
        return _ODS
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        names = zipfile.ZipFile(file).namelist()
        if "xl/workbook.xml" in names:
            return _XLSX
        return _XLSB if "xl/workbook.bin" in names else None
    # The archive cannot be opened. It may be a workbook whose download was interrupted.
    return _XLSX if b"xl/" in start else None


def _contains(chunks: Iterator[bytes], needle: bytes) -> bool:
    """Return whether `needle` occurs in the chunks, possibly across two of them."""
    tail = b""
    for chunk in chunks:
        if needle in tail + chunk:
            return True
        tail = chunk[-len(needle) :]
    return False


def _chunks(tx: Transaction, artifact: _Artifact, form: str) -> Iterator[bytes]:
    for number in count():
        if not (chunk := _read_chunk(tx, artifact, form, number)):
            return
        yield chunk


def _read_chunk(tx: Transaction, artifact: _Artifact, form: str, number: int) -> bytes:
    """Return a decompressed chunk, or `b""` if it does not exist."""
    data = tx.value(
        "SELECT data FROM artifact_content WHERE namespace = ? AND form = ? AND number = ?",
        artifact.namespace,
        form,
        number,
    )
    if not isinstance(data, bytes):
        return b""
    # Unlike `decompress`, this does not allocate whatever size a damaged header claims.
    return zstandard.ZstdDecompressor().stream_reader(data).read(4 * _CHUNK_SIZE + 1)


class _OriginalFile(io.RawIOBase):
    """An artifact's bytes as a seekable file, so that `zipfile` loads only the directory."""

    def __init__(self, tx: Transaction, artifact: _Artifact) -> None:
        self._tx = tx
        self._artifact = artifact
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._artifact.size}
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._artifact.size if size < 0 else min(self._position + size, self._artifact.size)
        pieces = []
        while self._position < end:
            number, offset = divmod(self._position, _CHUNK_SIZE)
            chunk = _read_chunk(self._tx, self._artifact, "original", number)
            if not (piece := chunk[offset : offset + end - self._position]):
                break  # The chunk is missing or too short.
            pieces.append(piece)
            self._position += len(piece)
        return b"".join(pieces)
