"""Turn a value into the `Content` of an artifact, and decide its media type.

The second half of the module recognizes and unpacks the content blocks that a tool may return.
"""

import codecs
import json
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
from langchain_hivemem.utils.text import to_stored

TypedTable = Callable[[], tuple[str | bytes, str]]
"""Returns a table in a format that preserves its column types, and that format's media type."""

MAX_BYTES = 250_000_000
BYTES_TYPES = (bytes, bytearray, memoryview)

_MEDIA_TYPE_SYNTAX = re.compile(r"[\w.+-]{1,40}/[\w.+-]{1,80}", re.ASCII)
_PIECE_SIZE = 1 << 20

_FILE_BLOCK_TYPES = ("file", "document", "audio", "video")
# A record such as {"type": "image", "name": "a.png"} resembles a block, but has other keys.
_COMMON_BLOCK_KEYS = {"type", "id", "index", "annotations", "extras", "cache_control", "citations"}
_IMAGE_BLOCK_KEYS = _COMMON_BLOCK_KEYS | {
    "url",
    "image_url",
    "file_id",
    "file_uri",
    "source",
    "source_type",
    "mime_type",
    "detail",
    "image",
    "value",
}


class TooLarge(ArgumentError):
    """The content exceeds the size limit of an artifact."""

    def __init__(self) -> None:
        super().__init__(
            f"the content is larger than {MAX_BYTES // 1_000_000} MB, the limit for an artifact, "
            "and was not kept; ask for less at a time"
        )


@dataclass(frozen=True, repr=False)
class Content:
    """The text or bytes of an artifact, and their media type."""

    media_type: str
    size: int
    text: str | None = None
    original: bytes | None = None
    """The original bytes. It is None when they are exactly the text in UTF-8."""
    encoding: str | None = None
    needs_charset: bool = False
    """Whether the content appears to be text whose encoding was guessed or is unknown."""
    typed_table: TypedTable | None = None

    @property
    def data(self) -> bytes:
        return to_stored(self.text or "") if self.original is None else self.original


def from_argument(data: object, media_type: str | None, store: Callable[[Content], str]) -> Content:
    """Return the content of the text, bytes, file, data frame or JSON value given to `put`.

    `store` is called for each data frame inside a JSON value, and returns the frame's handle.
    """

    def to_json_value(value: object) -> object:
        if isinstance(value, Iterator):  # Pydantic would turn an open file into a list of lines.
            raise TypeError("read it first")
        return store(from_frame(value)) if formats.is_frame(value) else to_jsonable_python(value)

    if isinstance(data, os.PathLike):
        return _from_file(Path(data).expanduser(), media_type)
    if isinstance(data, BYTES_TYPES):
        return from_bytes(bytes(data), media_type)
    if isinstance(data, str):
        return from_text(data, media_type)
    if formats.is_frame(data):
        return from_frame(data, media_type)
    try:
        text = json.dumps(data, ensure_ascii=False, default=to_json_value)
    except (TypeError, ValueError, RecursionError) as error:
        reason = "its recursion is too deep" if isinstance(error, RecursionError) else error
        raise ArgumentError(
            f"data must be text, bytes, a Path or a JSON value; this {type(data).__name__} "
            f"is not: {reason}"
        ) from None
    return from_text(text, media_type or formats.JSON)


def from_text(text: str, media_type: str | None = None) -> Content:
    """Return the content of a string. The media type is detected if it is not given."""
    size = len(text)
    if size <= MAX_BYTES and not text.isascii():
        starts = range(0, size, _PIECE_SIZE)  # Measuring in pieces avoids a copy of the whole text.
        size = sum(len(to_stored(text[start : start + _PIECE_SIZE])) for start in starts)
    _check_size(size)
    declared_type, _ = split_media_type(media_type)
    return Content(formats.text_type(text, declared_type), size, text)


def from_frame(frame: Any, media_type: str | None = None) -> Content:
    """Return a data frame as CSV text, with a typed table that preserves its column types."""
    content = from_text(formats.frame_as_csv(frame), media_type or formats.CSV)
    return replace(content, typed_table=lambda: (formats.frame_as_parquet(frame), formats.PARQUET))


def from_bytes(data: bytes, media_type: str | None = None) -> Content:
    """Return the content of bytes, which includes their text if they can be decoded."""
    _check_size(len(data))
    declared_type, charset = split_media_type(media_type)
    detected = formats.detect(data, declared_type, charset)
    text = detected.text
    if text is None:
        return Content(
            detected.media_type, len(data), original=data, needs_charset=detected.needs_charset
        )
    # The first check avoids encoding a large ASCII text only to compare it.
    is_ascii = len(text) == len(data) and text.isascii() and not charset
    original = None if is_ascii or to_stored(text) == data else data
    return Content(
        media_type=detected.media_type,
        size=len(data),
        text=text,
        original=original,
        encoding=None if original is None or detected.encoding == "utf_8" else detected.encoding,
        needs_charset=detected.needs_charset,
    )


def _from_file(path: Path, media_type: str | None) -> Content:
    try:
        if not path.is_file():
            raise ArgumentError(f"{path} is not a file; pass the Path of one that exists")
        _check_size(path.stat().st_size)
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error
    return from_bytes(data, media_type or formats.type_from_name(path.name))


def as_text(value: object, store: Callable[[Content], str]) -> str:
    """Return a string unchanged, and any other value as JSON.

    `store` is called for any bytes or data frame in the value, and returns the text to use for it.
    """
    if isinstance(value, str):
        return value

    def to_json_value(item: Any) -> object:
        if isinstance(item, BYTES_TYPES):
            return store(from_bytes(bytes(item)))
        if formats.is_frame(item):
            return store(from_frame(item))
        if isinstance(item, BaseModel):
            return item.model_dump(warnings=False)
        if is_dataclass(item) and not isinstance(item, type):
            return {field.name: getattr(item, field.name) for field in fields(item) if field.repr}
        if isinstance(item, set | frozenset):
            return list(item)
        return item.tolist() if hasattr(item, "tolist") else str(item)

    try:
        return json.dumps(value, ensure_ascii=False, default=to_json_value)
    except TooLarge:
        raise
    except (TypeError, ValueError, RecursionError):  # It may have a tuple as a key, or a cycle.
        return str(value)


def warn_about_encoding(content: Content, tool: str | None) -> None:
    """Warn if the content's encoding was guessed or is unknown, and show how to declare it."""
    if content.needs_charset:
        source, call = (f"{tool} returned", f"wrap({tool}") if tool else ("put got", "put(data")
        outcome = "were stored as binary" if content.text is None else "were read as Windows-1252"
        warnings.warn(
            f"{source} bytes that are not UTF-8, and they {outcome}; declare their encoding, as "
            f'in memory.{call}, media_type="text/csv; charset=cp1250")',
            stacklevel=3,
        )


def split_media_type(media_type: str | None) -> tuple[str | None, str | None]:
    """Split `text/csv; charset=latin-1` into its type and its charset.

    A generic type such as `application/octet-stream` gives None, as if no type had been declared.
    """
    if media_type is None:
        return None, None
    base_type = media_type.partition(";")[0].strip().lower() if isinstance(media_type, str) else ""
    if not _MEDIA_TYPE_SYNTAX.fullmatch(base_type):
        raise ArgumentError(f'media_type is {media_type!r}; write one such as "text/csv"')
    header = Message()
    header["content-type"] = media_type
    charset = header.get_content_charset()
    try:
        codec = charset and codecs.lookup(charset).name
    except LookupError:
        raise ArgumentError(
            f"media_type names the unknown charset {charset!r}; write one such as utf-8 or cp1252"
        ) from None
    return None if formats.GENERIC_TYPE.fullmatch(base_type) else base_type, codec


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TooLarge


def is_block_list(value: object) -> bool:
    """Return whether a value is a list of content blocks. A list of only strings is plain data."""
    if not isinstance(value, list | tuple):
        return False
    if any(map(is_media_block, value)):
        return True
    return all(_block_text(item) is not None for item in value) and dict in map(type, value)


def is_media_block(item: object) -> bool:
    """Return whether an item is bytes, an image block, or a block that contains a file."""
    if not isinstance(item, dict):
        return isinstance(item, BYTES_TYPES)
    if image_blocks.is_image(item):
        return item.keys() <= _IMAGE_BLOCK_KEYS or image_blocks.inline_payload(item) is not None
    if item.get("type") not in _FILE_BLOCK_TYPES:
        return False
    source = _block_source(item)
    return _block_media_type(source) is not None and image_blocks.inline_payload(source) is not None


def is_inline_block(value: object) -> bool:
    """Return whether a value is one block with inline data. LangChain would turn it into JSON."""
    if not isinstance(value, dict) or not is_media_block(value):
        return False
    return image_blocks.inline_payload(_block_source(value)) is not None


def block_payload(block: dict[str, Any]) -> tuple[bytes | None, str | None]:
    """Return a block's inline bytes and the media type that it declares. Either may be None."""
    source = _block_source(block)
    return image_blocks.inline_bytes(source), _block_media_type(source)


def join_text_blocks(items: Sequence[Any]) -> str | list[Any]:
    """Join blocks into one string if they are all text. Otherwise return them as a list."""
    texts = [text for item in items if (text := _block_text(item)) is not None]
    return "\n".join(texts) if len(texts) == len(items) else list(items)


def repeats_structured_result(content: object, structured: object) -> bool:
    """Return whether an MCP tool's text is only a copy of its structured result.

    The copy is either one block for the whole result, or one block for each item of a list.
    """
    items = content if isinstance(content, list) else [content]
    texts = [text for item in items if (text := _block_text(item)) is not None]
    unwrapped = structured
    # MCP wraps a result that is not an object in {"result": ...}.
    if isinstance(structured, dict) and list(structured) == ["result"]:
        unwrapped = structured["result"]
    copies = [[structured], [unwrapped], unwrapped]
    try:
        return texts in copies or list(map(json.loads, texts)) in copies
    except (ValueError, RecursionError):
        return False


def to_message_content(items: Sequence[Any]) -> str | list[Any]:
    """Return strings and blocks as the content of a message."""
    if all(isinstance(item, str) for item in items):
        return "\n".join(items)
    return [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]


def _block_text(item: object) -> str | None:
    """Return the text of a string or a text block, or None for anything else."""
    match item:
        case str():
            return item
        case {"type": "text", "text": str(text), **others} if others.keys() <= _COMMON_BLOCK_KEYS:
            return text
    return None


def _block_source(block: dict[str, Any]) -> Mapping[str, Any]:
    """Return the part of a block that contains its data, which some providers nest."""
    match block:
        case {"file": {"file_data": str(url)}}:
            return {"url": url}
        case {"source": {"type": "base64", **source}}:
            return {str(key): value for key, value in source.items()}
        case {"source": {"type": "text"}} | {"source_type": "text"}:
            return {}
    return block


def _block_media_type(source: Mapping[str, Any]) -> str | None:
    for key in ("mime_type", "mimeType", "media_type", "url"):
        value = source.get(key)
        if isinstance(value, str) and (
            match := _MEDIA_TYPE_SYNTAX.match(value.removeprefix("data:"))
        ):
            return match[0]
    return None
