"""The stored form of a message. It never changes: every later release reads what this one wrote.

A message is UTF-8 JSON in the shape of LangChain's `message_to_dict`: `{"type": ..., "data": ...}`.
A value that JSON lacks is `{"$type": NAME, "value": ...}`. Reading imports no module.
"""

import base64
import json
import logging
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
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
# By name: the class, how to write a value, and how to read it. A subclass precedes its base.
_KINDS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "float": (float, str, float),
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "dict": (dict, lambda mapping: [list(item) for item in mapping.items()], dict),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (
        timedelta,
        lambda span: span // timedelta.resolution,
        timedelta.resolution.__mul__,
    ),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "path": (PurePath, str, Path),
}


def encode(message: BaseMessage) -> bytes:
    """Return the stored form of a message. Refuse one that could not be read again."""
    try:
        document = {"type": message.type, "data": _plain(dict(message))}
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
    return messages_from_dict([json.loads(from_stored(data), object_hook=_restored)])[0]


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) and key != _TAG for key in value):
        return {key: _plain(item) for key, item in value.items()}
    for name, (kind, write, _) in _KINDS.items():
        if isinstance(value, kind):
            return {_TAG: name, "value": _plain(write(value))}
    name = f"{type(value).__module__}:{type(value).__qualname__}"
    return {_TAG: "record", "class": name, "value": _plain(_fields_of(value))}


def _fields_of(record: object) -> dict[str, Any]:
    if isinstance(record, BaseModel):
        return dict(record)
    if is_dataclass(record) and not isinstance(record, type):
        return {field.name: getattr(record, field.name) for field in fields(record)}
    raise TypeError(f"it holds a {type(record).__name__}, which must be made plain data first")


def _restored(document: dict[str, Any]) -> Any:
    if _TAG not in document:
        return document
    if document[_TAG] == "record":
        return _record(document["class"], document["value"])
    return _KINDS[document[_TAG]][2](document["value"])


def _record(name: str, values: dict[str, Any]) -> Any:
    """Rebuild a pydantic model or a dataclass that this process has already defined."""
    module, _, path = name.partition(":")
    with suppress(Exception):  # The class may be gone, and its validators may raise anything.
        kind: Any = reduce(
            lambda owner, part: vars(owner)[part], path.split("."), sys.modules[module]
        )
        if issubclass(kind, BaseModel) or is_dataclass(kind):
            return TypeAdapter(kind).validate_python(values, by_name=True)
    logger.warning("a stored %s comes back as a dict: its class is not imported, or differs", name)
    return values
