"""What an artifact holds, and what kind of thing that is.

Telling content blocks from other lists, and taking them apart.
"""

import codecs
import json
import mimetypes
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from email.message import Message
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages import image_blocks
from langchain_hivemem.tables import formats
from langchain_hivemem.tables.formats import (
    CSV,
    JSON,
    PARQUET,
    PDF,
    WORKBOOKS,
    frame_as_csv,
    frame_as_parquet,
    is_frame,
)
from langchain_hivemem.utils.text import decode, to_stored

Typed = Callable[[], tuple[str | bytes, str]]
"""Gives a table in a form that holds its types, and that form's media type."""

MAX_BYTES = 250_000_000

HTML_TYPES = {formats.HTML, formats.XHTML}
PARSEABLE_FILE_TYPES = {PDF, PARQUET, *WORKBOOKS}
"""The kinds of bytes that can be parsed."""
BYTES_TYPES = (bytes, bytearray, memoryview)
MEDIA_TYPE = re.compile(r"[\w.+-]{1,40}/[\w.+-]{1,80}", re.ASCII)

_UNKNOWN = "application/octet-stream"
_MEDIA = re.compile(r"(?:image|audio|video|font)/(?!svg)")
_ARCHIVES = {"application/zip", "application/gzip"}
_MAY_HOLD_TABLES = re.compile("zip|excel|xls|ods|spreadsheet|parquet")
_ANY_FILE = re.compile(r".*/(?:octet-stream|(?:x-|force-)?download)")
_TABLE = re.compile(r".*[/+-](?:csv|tsv|tab-separated-values|(?:nd)?json|jsonl)")
_EXCEL = "application/vnd.ms-excel"  # Windows and many servers call a CSV file that too.
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a]")
_META_CHARSET = re.compile(rb"""<meta\s[^<>]*charset\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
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
    needs_charset: bool = False
    """Whether it seems to be text whose encoding is a guess, or unknown."""
    typed_table: Typed | None = None

    @property
    def data(self) -> bytes:
        return to_stored(self.text or "") if self.original is None else self.original


def from_argument(data: object, media_type: str | None, keep: Callable[[Content], str]) -> Content:
    """Return the content of text, bytes, a file or a JSON value that a developer gives.

    `keep` stores a data frame that is inside a JSON value, and returns its handle.
    """

    def plain(value: object) -> object:
        if isinstance(value, Iterator):  # An open file would be read as a list of its lines.
            raise TypeError("read it first")
        return keep(from_frame(value)) if is_frame(value) else to_jsonable_python(value)

    if isinstance(data, os.PathLike):
        return _from_file(Path(data).expanduser(), media_type)
    if isinstance(data, BYTES_TYPES):
        return from_bytes(bytes(data), media_type)
    if isinstance(data, str):
        return from_text(data, media_type)
    if is_frame(data):
        return from_frame(data, media_type)
    try:
        text = json.dumps(data, ensure_ascii=False, default=plain)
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
    return Content(split_media_type(media_type)[0] or formats.detect_text_type(text), size, text)


def from_frame(frame: Any, media_type: str | None = None) -> Content:
    content = from_text(frame_as_csv(frame), media_type or CSV)
    return replace(content, typed_table=lambda: (frame_as_parquet(frame), PARQUET))


def from_bytes(data: bytes, media_type: str | None = None) -> Content:
    _check_size(len(data))
    declared, charset = split_media_type(media_type)
    if (not declared or _MAY_HOLD_TABLES.search(declared)) and (
        file := formats.detect_file_type(data)
    ):
        return Content(file, len(data), original=data)
    if declared == _EXCEL and not data.startswith(formats.OFFICE_FILE):
        declared = None
    kind = declared or _kind_of_bytes(data)
    if kind and (not declared or is_media(kind) or kind in PARSEABLE_FILE_TYPES | _ARCHIVES):
        return Content(kind, len(data), original=data)
    charset = charset or _charset_of_page(data)
    decoded = decode(data, charset)
    if decoded is None or (not declared and _is_full_of_nuls(decoded.text)):
        like_text = decoded is None and not _CONTROL.search(data[:8192])
        return Content(kind or _UNKNOWN, len(data), original=data, needs_charset=like_text)
    is_ascii = len(decoded.text) == len(data) and decoded.text.isascii() and not charset
    original = None if is_ascii or to_stored(decoded.text) == data else data
    encoding = None if original is None or decoded.encoding == "utf_8" else decoded.encoding
    kind = kind or formats.detect_text_type(decoded.text)
    is_guess = encoding == "cp1252" and not charset
    return Content(kind, len(data), decoded.text, original, encoding, is_guess)


def warn_about_encoding(content: Content, tool: str | None) -> None:
    """Tell the developer how to declare an encoding that had to be guessed, or could not be."""
    if content.needs_charset:
        source, call = (f"{tool} returned", f"wrap({tool}") if tool else ("put got", "put(data")
        outcome = "were stored as binary" if content.text is None else "were read as Windows-1252"
        warnings.warn(
            f"{source} bytes that are not UTF-8, and they {outcome}; declare their encoding, as "
            f'in memory.{call}, media_type="text/csv; charset=cp1250")',
            stacklevel=3,
        )


def is_table(media_type: str) -> bool:
    """Say whether text is CSV or JSON, by any of their names, such as `application/hal+json`."""
    return bool(_TABLE.fullmatch(media_type))


def is_media(media_type: str) -> bool:
    return bool(_MEDIA.match(media_type))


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


def as_text(value: object, keep: Callable[[Content], str]) -> str:
    """Return a value as text or JSON. `keep` gives the text for bytes or a data frame in it."""
    if isinstance(value, str):
        return value

    def plain(item: Any) -> object:
        if isinstance(item, BYTES_TYPES):
            return keep(from_bytes(bytes(item)))
        if is_frame(item):
            return keep(from_frame(item))
        if isinstance(item, BaseModel):
            return item.model_dump(warnings=False)
        if is_dataclass(item) and not isinstance(item, type):
            return {field.name: getattr(item, field.name) for field in fields(item) if field.repr}
        if isinstance(item, set | frozenset):
            return list(item)
        return item.tolist() if hasattr(item, "tolist") else str(item)

    try:
        return json.dumps(value, ensure_ascii=False, default=plain)
    except TooLarge:
        raise
    except (TypeError, ValueError, RecursionError):  # Such as a tuple for a key, or a cycle.
        return str(value)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TooLarge


def split_media_type(media_type: str | None) -> tuple[str | None, str | None]:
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
        return None if _ANY_FILE.fullmatch(kind) else kind, charset and codecs.lookup(charset).name
    except LookupError:
        raise ArgumentError(
            f"media_type names the unknown charset {charset!r}; write one such as utf-8 or cp1252"
        ) from None


def _charset_of_page(data: bytes) -> str | None:
    """Return the encoding that a web page declares, unless it has since been saved as UTF-8."""
    found = _META_CHARSET.search(data[:2048])
    if not found or ((guess := decode(data)) and guess.encoding != "cp1252"):
        return None
    try:
        name = codecs.lookup(found[1].decode()).name
    except LookupError:
        return None
    name = "cp1252" if name in ("iso8859-1", "ascii") else name  # As browsers read them.
    return name if decode(data, name) else None


def _kind_of_bytes(data: bytes) -> str | None:
    import filetype  # type: ignore[import-untyped]

    if re.match(rb"(?:\s|\xef\xbb\xbf){0,1000}%PDF-", data):  # Some servers print a line first.
        return PDF
    kind: str | None = filetype.guess_mime(data[:8192])
    # Some signatures are two letters, with which a table can start too: "BMI,age".
    return kind if _CONTROL.search(data[:1024]) else None


def _is_full_of_nuls(text: str) -> bool:
    """Say whether "text" is really binary data that happens to be valid in some encoding."""
    start = text[:1000]
    return start.count("\0") * 100 > len(start)


_FILE_TYPES = ("file", "document", "audio", "video")
# A record can look like a block, as {"type": "image", "name": "a.png"} does, but has other keys.
_EXTRA_KEYS = {"type", "id", "index", "annotations", "extras", "cache_control", "citations"}
_REFERENCE_KEYS = _EXTRA_KEYS | {
    *("url", "image_url", "file_id", "file_uri", "source", "source_type"),
    *("mime_type", "detail", "image", "value"),
}


def is_block_list(value: object) -> bool:
    """Say whether a value is a list of blocks. One of strings alone is data, like any JSON."""
    if not isinstance(value, list | tuple):
        return False
    if any(map(is_media_block, value)):
        return True
    return all(_text(item) is not None for item in value) and dict in map(type, value)


def is_media_block(item: object) -> bool:
    """Say whether an item is bytes, an image block or a block with a file in it."""
    if not isinstance(item, dict):
        return isinstance(item, BYTES_TYPES)
    if image_blocks.is_image(item):
        return item.keys() <= _REFERENCE_KEYS or image_blocks.inline_payload(item) is not None
    if item.get("type") not in _FILE_TYPES:
        return False
    holder = _holder(item)
    return _declared_type(holder) is not None and image_blocks.inline_payload(holder) is not None


def is_inline_block(value: object) -> bool:
    """Say whether a value is one block that holds its data, which LangChain would turn to JSON."""
    if not isinstance(value, dict) or not is_media_block(value):
        return False
    return image_blocks.inline_payload(_holder(value)) is not None


def block_payload(block: dict[str, Any]) -> tuple[bytes | None, str | None]:
    """Return the bytes in a block, if it holds any, and the media type that it gives for them."""
    holder = _holder(block)
    return image_blocks.inline_bytes(holder), _declared_type(holder)


def join_text_blocks(items: Sequence[Any]) -> str | list[Any]:
    """Return blocks as one text if they are all text, and else as one list."""
    texts = [text for item in items if (text := _text(item)) is not None]
    return "\n".join(texts) if len(texts) == len(items) else list(items)


def repeats_structured_result(content: object, structured: object) -> bool:
    """Say whether an MCP tool's text is its structured result, whole or a block to each item."""
    items = content if isinstance(content, list) else [content]
    texts = [text for item in items if (text := _text(item)) is not None]
    values = [structured]
    if isinstance(structured, dict) and list(structured) == ["result"]:  # What is not an object.
        values.append(structured["result"])
    wanted = [*([value] for value in values), values[-1]]
    try:
        return texts in wanted or list(map(json.loads, texts)) in wanted
    except (ValueError, RecursionError):
        return False


def to_message_content(items: Sequence[Any]) -> str | list[Any]:
    if all(isinstance(item, str) for item in items):
        return "\n".join(items)
    return [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]


def _text(item: object) -> str | None:
    match item:
        case str():
            return item
        case {"type": "text", "text": str(text), **others} if others.keys() <= _EXTRA_KEYS:
            return text
    return None


def _holder(block: dict[str, Any]) -> Mapping[str, Any]:
    """Return the part of a block that holds its data, which some providers nest."""
    match block:
        case {"file": {"file_data": str(url)}}:
            return {"url": url}
        case {"source": {"type": "base64", **source}}:
            return {str(key): value for key, value in source.items()}
        case {"source": {"type": "text"}} | {"source_type": "text"}:
            return {}
    return block


def _declared_type(block: Mapping[str, Any]) -> str | None:
    for key in ("mime_type", "mimeType", "media_type", "url"):
        value = block.get(key)
        if isinstance(value, str) and (found := MEDIA_TYPE.match(value.removeprefix("data:"))):
            return found[0]
    return None
