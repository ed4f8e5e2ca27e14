"""A step of the upgrade to format 3, which corrects the media types of stored artifacts.

Earlier formats stored some artifacts under a type that does not select the right parser:

- A Parquet file, an Office file or an archive could have any type, such as `application/zip`.
- Text could have the type of a binary file, as a CSV file that Windows calls an Excel workbook has.
- An HTML fragment that contains a table could be `text/plain`, and so could an email.

A released migration never changes, so this module has its own copy of the detection rules and of
the chunk layout. It keeps one chunk in memory at a time.
"""

import base64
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
_DOC = "application/msword"
_DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
_PPT = "application/vnd.ms-powerpoint"
_PPTX = "application/vnd.openxmlformats-officedocument.presentationml.presentation"
_ZIP = "application/zip"
_GZIP = "application/gzip"
_TAR = "application/x-tar"
_EMAIL = "message/rfc822"
_TYPE_BY_OLE_STREAM = {
    "Workbook\0".encode("utf-16-le"): _XLS,
    "WordDocument\0".encode("utf-16-le"): _DOC,
    "PowerPoint Document\0".encode("utf-16-le"): _PPT,
    "__substg1.0_".encode("utf-16-le"): "application/vnd.ms-outlook",
    "EncryptedPackage\0".encode("utf-16-le"): "application/encrypted",
}
_TYPE_BY_ZIP_MEMBER = {
    "xl/workbook.xml": _XLSX,
    "xl/workbook.bin": _XLSB,
    "word/document.xml": _DOCX,
    "word/document2.xml": _DOCX,
    "ppt/presentation.xml": _PPTX,
}
_FILE_TYPES = {
    *("application/pdf", _PARQUET, _XLSM, _ODS, _ZIP, _GZIP, _TAR),
    *_TYPE_BY_OLE_STREAM.values(),
    *_TYPE_BY_ZIP_MEMBER.values(),
}
# These are the types that detection gave to an email.
_UNDETECTED_TYPES = {
    _PLAIN_TEXT,
    "text/csv",
    "text/tab-separated-values",
    "application/octet-stream",
}

_MULTIMEDIA_TYPE = re.compile(r"(?:image|audio|video|font)/(?!svg)")
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_HTML_START = re.compile(
    r"(?:\s|<\?xml[^>]*>|<!--.*?-->)*+<(?:!doctype html|(?:html|head|body|table|div|main|article"
    r"|section|header|nav|meta|title|style|script|h[1-3]|ul|ol|p|span)[\s>])",
    re.IGNORECASE | re.DOTALL,
)
_EMAIL_HEADERS = re.compile(rb"(?:From [^\n]*\n)?(?:[\w-]++:[^\n]*+\n(?:[ \t][^\n]*+\n)*+)++")
_REQUIRED_EMAIL_HEADERS = (
    rb"(?im)^(?:mime-version|content-type|content-transfer-encoding|received|message-id):",
    rb"(?im)^(?:from|subject):",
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
    if media_type in _UNDETECTED_TYPES and _is_email(tx, artifact):
        return _EMAIL
    if has_text and (has_file_type or media_type == _PLAIN_TEXT):
        return _HTML if _is_html_with_table(tx, artifact) else _PLAIN_TEXT
    return media_type


def _is_email(tx: Transaction, artifact: _Artifact) -> bool:
    start = _read_chunk(tx, artifact, "original" if artifact.characters is None else "text", 0)
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if re.fullmatch(rb"[\w+/=\r\n-]{40,}", start):  # The whole message may be base64.
        letters = b"".join(start.split())
        with suppress(ValueError):
            start = base64.urlsafe_b64decode(letters[: len(letters) // 4 * 4])
    match = _EMAIL_HEADERS.match(start)
    return bool(match and all(re.search(header, match[0]) for header in _REQUIRED_EMAIL_HEADERS))


def _is_html_with_table(tx: Transaction, artifact: _Artifact) -> bool:
    start = _read_chunk(tx, artifact, "text", 0)[:1000].decode(errors="replace")
    return bool(_HTML_START.match(start) and _search(_chunks(tx, artifact, "text"), b"<table"))


def _detect_file_type(tx: Transaction, artifact: _Artifact) -> str | None:
    """Return the media type of a Parquet file, an Office file or an archive, or None."""
    file = _OriginalFile(tx, artifact)
    start = file.read(8192)
    if start.startswith(b"PAR1"):
        file.seek(-4, io.SEEK_END)
        return _PARQUET if start[4:5] == b"\x15" or file.read() == b"PAR1" else None
    if start.startswith(b"\x1f\x8b\x08"):
        return _GZIP
    if start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[:257]:
        return _TAR
    if start.startswith(_OLE_SIGNATURE):
        # The directory lists a file's own streams before those of any file that is embedded in it.
        sector_size = 4096 if start[30:31] == b"\x0c" else 512
        file.seek((int.from_bytes(start[48:52], "little") + 1) * sector_size)
        names = b"|".join(map(re.escape, _TYPE_BY_OLE_STREAM))
        stream = _search(iter(lambda: file.read(_CHUNK_SIZE), b""), names)
        stream = stream or _search(_chunks(tx, artifact, "original"), names)
        return _TYPE_BY_OLE_STREAM.get(stream)
    if not start.startswith(b"PK\3\4"):
        return None
    if _ODS.encode() in start[:200]:
        return _ODS
    if start[30:38] == b"mimetype":  # It is an e-book, or another OpenDocument file.
        return None
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        members = set(zipfile.ZipFile(file).namelist())
        return next((kind for name, kind in _TYPE_BY_ZIP_MEMBER.items() if name in members), _ZIP)
    # The archive cannot be opened. It may be a workbook whose download was interrupted.
    return _XLSX if b"xl/" in start else None


def _search(chunks: Iterator[bytes], pattern: bytes) -> bytes:
    """Return the first match of a short pattern, which may lie across two chunks, or `b""`."""
    tail = b""
    for chunk in chunks:
        if match := re.search(pattern, tail + chunk):
            return match[0]
        tail = chunk[-100:]
    return b""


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
