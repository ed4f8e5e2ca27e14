"""A fast form for the usual message: a built-in class that holds only plain values.

Each step hands the saver the whole conversation, and each run asks for all of it. LangGraph's
serializer takes about five times as long as this, in both directions.
"""

from collections.abc import Iterable
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

_CLASSES: dict[str, type[BaseMessage]] = {
    "human": HumanMessage,
    "ai": AIMessage,
    "tool": ToolMessage,
    "system": SystemMessage,
}
_KINDS: dict[type, str] = {cls: kind for kind, cls in _CLASSES.items()}
_FIELDS = {kind: set(cls.model_fields) for kind, cls in _CLASSES.items()}
# With no `default`, these make packing fail on whatever would not come back as it is.
_ONLY_PLAIN = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_set = object.__setattr__


def pack_all(messages: Iterable[Any]) -> list[bytes] | None:
    """Return the bytes of each message, or None if one of them is not plain.

    Equal bytes mean an unchanged message. Comparing objects would miss a change made in place,
    and `==` takes `1` for `True`.
    """
    packb, kinds = ormsgpack.packb, _KINDS
    try:
        return [
            packb((kinds[type(m)], m.__dict__, m.__pydantic_extra__), option=_ONLY_PLAIN)
            for m in messages
        ]
    except (KeyError, ormsgpack.MsgpackEncodeError):
        return None


def pack(message: object) -> bytes | None:
    packed = pack_all([message])
    return packed[0] if packed else None


def unpack(packed: bytes) -> BaseMessage:
    """Return a new message that shares nothing with any other."""
    kind, fields, extra = ormsgpack.unpackb(packed)
    names = set(fields)
    if names != _FIELDS[kind]:  # Another version of langchain-core wrote it.
        return _CLASSES[kind](**fields | (extra or {}))
    if extra:
        names.update(extra)
    message = object.__new__(_CLASSES[kind])
    _set(message, "__dict__", fields)
    _set(message, "__pydantic_extra__", extra)
    _set(message, "__pydantic_fields_set__", names)
    _set(message, "__pydantic_private__", None)
    return message
