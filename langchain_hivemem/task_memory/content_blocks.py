"""Telling content blocks from other lists, and taking them apart."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_hivemem.messages import image_blocks
from langchain_hivemem.task_memory.content import BINARY, MEDIA_TYPE

_FILE_TYPES = ("file", "document", "audio", "video")
# A record can look like a block, as {"type": "image", "name": "a.png"} does, but has other keys.
_EXTRA_KEYS = {"type", "id", "index", "annotations", "extras", "cache_control", "citations"}
_REFERENCE_KEYS = _EXTRA_KEYS | {
    *("url", "image_url", "file_id", "file_uri", "source", "source_type"),
    *("mime_type", "detail", "image", "value"),
}


def is_content(value: object) -> bool:
    """Say whether a value is a list of blocks. One of strings alone is data, like any JSON."""
    if not isinstance(value, list | tuple):
        return False
    if any(map(is_media, value)):
        return True
    return all(_text(item) is not None for item in value) and dict in map(type, value)


def is_media(item: object) -> bool:
    """Say whether an item is bytes, an image block or a block with a file in it."""
    if not isinstance(item, dict):
        return isinstance(item, BINARY)
    if image_blocks.is_image(item):
        return item.keys() <= _REFERENCE_KEYS or image_blocks.inline_payload(item) is not None
    if item.get("type") not in _FILE_TYPES:
        return False
    holder = _holder(item)
    return _declared_type(holder) is not None and image_blocks.inline_payload(holder) is not None


def is_lone_block(value: object) -> bool:
    """Say whether a value is one block that holds its data, which LangChain would turn to JSON."""
    if not isinstance(value, dict) or not is_media(value):
        return False
    return image_blocks.inline_payload(_holder(value)) is not None


def payload(block: dict[str, Any]) -> tuple[bytes | None, str | None]:
    """Return the bytes in a block, if it holds any, and the media type that it gives for them."""
    holder = _holder(block)
    return image_blocks.inline_bytes(holder), _declared_type(holder)


def joined(items: Sequence[Any]) -> str | list[Any]:
    """Return blocks as one text if they are all text, and else as one list."""
    texts = [text for item in items if (text := _text(item)) is not None]
    return "\n".join(texts) if len(texts) == len(items) else list(items)


def repeats(content: object, structured: object) -> bool:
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


def as_content(items: Sequence[Any]) -> str | list[Any]:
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
