"""The format in which a chat history stores a message. Every later release must be able to read it.

A message is UTF-8 JSON in the shape of LangChain's `message_to_dict`: `{"type": ..., "data": ...}`.
A value that JSON cannot represent is *tagged*: `{"$type": NAME, "value": ...}`. A pydantic model or
a dataclass is tagged as a "record", with the name of its class. Decoding never imports a module.
"""

import base64
import json
import logging
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import reduce
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage, messages_from_dict
from pydantic import BaseModel, TypeAdapter

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.utils.text import from_stored, to_stored

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 256 * 2**20

_TAG = "$type"


@dataclass(frozen=True)
class _Codec:
    """The conversion of one Python type to and from the value of a tagged object."""

    python_type: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


# The keys are the stored tag names. The first match is used, so a subclass precedes its base class.
_CODECS = {
    "bytes": _Codec(bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "float": _Codec(float, str, float),
    "tuple": _Codec(tuple, list, tuple),
    "set": _Codec(set, list, set),
    "frozenset": _Codec(frozenset, list, frozenset),
    "dict": _Codec(dict, lambda mapping: [list(item) for item in mapping.items()], dict),
    "datetime": _Codec(datetime, datetime.isoformat, datetime.fromisoformat),
    "date": _Codec(date, date.isoformat, date.fromisoformat),
    "time": _Codec(time, time.isoformat, time.fromisoformat),
    "timedelta": _Codec(
        timedelta,
        lambda duration: duration // timedelta.resolution,
        lambda microseconds: timedelta.resolution * microseconds,
    ),
    "decimal": _Codec(Decimal, str, Decimal),
    "uuid": _Codec(UUID, str, UUID),
    "path": _Codec(PurePath, str, Path),
}


def encode(message: BaseMessage) -> bytes:
    """Return the stored form of a message. Raise `ArgumentError` if it cannot be read back."""
    try:
        document = {"type": message.type, "data": _encode_value(dict(message))}
        data = to_stored(json.dumps(document, ensure_ascii=False, separators=(",", ":")))
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"it is {len(data):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}")
        decode(data)
    except (ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(
            f"cannot store this {type(message).__name__}: {error}; no message was added"
        ) from error
    return data


def decode(data: bytes) -> BaseMessage:
    """Return the message that `encode` stored as `data`."""
    return messages_from_dict([json.loads(from_stored(data), object_hook=_decode_object)])[0]


def _encode_value(value: Any) -> Any:
    if isinstance(value, Enum):
        return _encode_value(value.value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, list):
        return [_encode_value(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) and key != _TAG for key in value):
        return {key: _encode_value(item) for key, item in value.items()}
    for name, codec in _CODECS.items():
        if isinstance(value, codec.python_type):
            return {_TAG: name, "value": _encode_value(codec.encode(value))}
    name = f"{type(value).__module__}:{type(value).__qualname__}"
    return {_TAG: "record", "class": name, "value": _encode_value(_record_fields(value))}


def _record_fields(record: object) -> dict[str, Any]:
    if isinstance(record, BaseModel):
        return dict(record)
    if is_dataclass(record) and not isinstance(record, type):
        return {field.name: getattr(record, field.name) for field in fields(record)}
    raise TypeError(
        f"it holds a {type(record).__name__}, which must first be converted to plain data "
        "such as a dict or a string"
    )


def _decode_object(document: dict[str, Any]) -> Any:
    if _TAG not in document:
        return document
    if document[_TAG] == "record":
        return _decode_record(document["class"], document["value"])
    return _CODECS[document[_TAG]].decode(document["value"])


def _decode_record(name: str, values: dict[str, Any]) -> Any:
    """Rebuild a pydantic model or a dataclass if its class is loaded, or else return the dict."""
    module, _, path = name.partition(":")
    with suppress(Exception):  # The class may be missing, and its validators may raise anything.
        record_class: Any = reduce(
            lambda owner, part: vars(owner)[part], path.split("."), sys.modules[module]
        )
        if issubclass(record_class, BaseModel) or is_dataclass(record_class):
            return TypeAdapter(record_class).validate_python(values, by_name=True)
    logger.warning(
        "a stored %s is returned as a dict, because its class is not imported or has changed; "
        "import a matching class before reading the history",
        name,
    )
    return values
