"""What an artifact holds, and what kind of thing that is."""

import codecs
import json
import mimetypes
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from email.message import Message
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from langchain_hivemem.conventions.text import decode, to_stored
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.tables.delimited import separator_if_tabular
from langchain_hivemem.tables.dialects import SAMPLE_CHARACTERS
from langchain_hivemem.tables.grid import unwrapped
from langchain_hivemem.tables.records import has_json_lines, starts_as_json

MAX_BYTES = 250_000_000

CSV, TSV = "text/csv", "text/tab-separated-values"
JSON, JSON_LINES = "application/json", "application/jsonl"
TABLES = {CSV: "CSV", TSV: "TSV", JSON: "JSON", JSON_LINES: "JSON Lines"}
BINARY = (bytes, bytearray, memoryview)
MEDIA_TYPE = re.compile(r"[\w.+-]{1,40}/[\w.+-]{1,80}", re.ASCII)

_UNKNOWN = "application/octet-stream"
_NEVER_TEXT = re.compile(r"(?:image|audio|video|font)/(?!svg)|application/(?:pdf|g?zip)")
_HTML = re.compile(r"\s*<(?:!doctype html|html)", re.IGNORECASE)
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a]")
_PIECE = 1 << 20


class TooLarge(ArgumentError):
    def __init__(self) -> None:
        super().__init__(
            f"the content is larger than {MAX_BYTES // 1_000_000} MB, the limit for an artifact, "
            "and was not kept; ask for less at a time"
        )


@dataclass(frozen=True, repr=False)
class Content:
    media_type: str
    size: int
    text: str | None = None
    original: bytes | None = None
    """The bytes, unless they are simply the text in UTF-8."""
    encoding: str | None = None

    @property
    def data(self) -> bytes:
        return to_stored(self.text or "") if self.original is None else self.original


def from_argument(data: object, media_type: str | None) -> Content:
    """Return the content of text, bytes, a file or a JSON value that a developer gives."""
    if isinstance(data, os.PathLike):
        return _from_file(Path(data).expanduser(), media_type)
    if isinstance(data, BINARY):
        return from_bytes(bytes(data), media_type)
    if isinstance(data, str):
        return from_text(data, media_type)
    if _is_frame(data):
        return from_text(_frame_as_csv(data), media_type or CSV)
    try:
        text = json.dumps(data, ensure_ascii=False, default=_jsonable)
    except (TypeError, ValueError, RecursionError) as error:
        reason = "its recursion is too deep" if isinstance(error, RecursionError) else error
        raise ArgumentError(
            f"data must be text, bytes, a Path or a JSON value; this {type(data).__name__} "
            f"is not: {reason}"
        ) from None
    return from_text(text, media_type or JSON)


def from_text(text: str, media_type: str | None = None) -> Content:
    size = len(text)
    if size <= MAX_BYTES and not text.isascii():
        size = sum(len(to_stored(text[at : at + _PIECE])) for at in range(0, size, _PIECE))
    _check_size(size)
    return Content(_parse(media_type)[0] or _kind_of_text(text), size, text)


def from_bytes(data: bytes, media_type: str | None = None) -> Content:
    _check_size(len(data))
    declared, charset = _parse(media_type)
    kind = declared or _kind_of_bytes(data)
    binary = _NEVER_TEXT.match(declared) if declared else kind
    decoded = None if binary else decode(data, charset)
    if decoded is None or (not declared and _is_full_of_nuls(decoded.text)):
        return Content(kind or _UNKNOWN, len(data), original=data)
    original = None if to_stored(decoded.text) == data else data
    encoding = None if original is None or decoded.encoding == "utf_8" else decoded.encoding
    kind = kind or _kind_of_text(decoded.text)
    return Content(kind, len(data), decoded.text, original, encoding)


def _from_file(path: Path, media_type: str | None) -> Content:
    try:
        if not path.is_file():
            raise ArgumentError(f"{path} is not a file; pass the Path of one that exists")
        _check_size(path.stat().st_size)
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error
    # A new table of types, because Windows' own calls a CSV file an Excel workbook.
    named, packed = mimetypes.MimeTypes().guess_type(path.name)
    return from_bytes(data, media_type or (None if packed or named == "text/plain" else named))


def as_text(value: object, keep_bytes: Callable[[bytes], str]) -> str:
    """Return a value as text: CSV for a data frame, else JSON with handles for any bytes in it."""
    if isinstance(value, str):
        return value
    if _is_frame(value):
        return _frame_as_csv(value)

    def plain(item: Any) -> object:
        if isinstance(item, BINARY):
            return keep_bytes(bytes(item))
        if isinstance(item, BaseModel):
            return item.model_dump(warnings=False)
        if is_dataclass(item) and not isinstance(item, type):
            return {field.name: getattr(item, field.name) for field in fields(item) if field.repr}
        if isinstance(item, set | frozenset):
            return list(item)
        return item.tolist() if hasattr(item, "tolist") else str(item)

    try:
        return json.dumps(value, ensure_ascii=False, default=plain)
    except (TypeError, ValueError, RecursionError):  # Such as a tuple for a key, or a cycle.
        return str(value)


def _jsonable(value: object) -> object:
    if isinstance(value, Iterator):  # An open file would be read as a list of its lines.
        raise TypeError("read it first")
    return to_jsonable_python(value)


def _is_frame(value: object) -> bool:
    """Say whether a value is a pandas table, whose `str` leaves out most of its rows."""
    return hasattr(value, "to_csv") and hasattr(value, "index")


def _frame_as_csv(frame: Any) -> str:
    return str(frame.to_csv(index=any(frame.index.names) or frame.index.dtype.kind != "i"))


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TooLarge


def _parse(media_type: str | None) -> tuple[str | None, str | None]:
    """Split `text/csv; charset=latin-1` into its type and its charset."""
    if media_type is None:
        return None, None
    kind = media_type.partition(";")[0].strip().lower() if isinstance(media_type, str) else ""
    if not MEDIA_TYPE.fullmatch(kind):
        raise ArgumentError(f'media_type is {media_type!r}; write one such as "text/csv"')
    header = Message()
    header["content-type"] = media_type
    charset = header.get_content_charset()
    try:
        return None if kind == _UNKNOWN else kind, charset and codecs.lookup(charset).name
    except LookupError:
        raise ArgumentError(
            f"media_type names the unknown charset {charset!r}; write one such as utf-8 or cp1252"
        ) from None


def _kind_of_bytes(data: bytes) -> str | None:
    import filetype  # type: ignore[import-untyped]

    kind: str | None = filetype.guess_mime(data[:8192])
    # Some signatures are two letters, with which a table can start too: "BMI,age".
    return kind if kind == "application/pdf" or _CONTROL.search(data[:1024]) else None


def _is_full_of_nuls(text: str) -> bool:
    """Say whether "text" is really binary data that happens to be valid in some encoding."""
    start = text[:1000]
    return start.count("\0") * 100 > len(start)


def _kind_of_text(text: str) -> str:
    start = unwrapped(text[:SAMPLE_CHARACTERS])
    if starts_as_json(start):
        return JSON_LINES if has_json_lines(start) else JSON
    if _HTML.match(start):
        return "text/html"
    if separator := separator_if_tabular(start):
        return TSV if separator == "\t" else CSV
    return "text/plain"
