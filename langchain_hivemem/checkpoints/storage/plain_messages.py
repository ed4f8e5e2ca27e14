"""A fast form for the usual message: a built-in class that holds only plain values.

Each step hands the saver the whole conversation, and each run asks for all of it. LangGraph's
serializer takes about five times as long as this, in both directions.
"""

from collections.abc import Iterable
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from pydantic import BaseModel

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
# What pydantic's own constructor ends by doing. The values were validated when they were stored.
_new, _unpackb = object.__new__, ormsgpack.unpackb
_set_fields, _set_extra, _set_names, _set_private = (
    vars(BaseModel)[slot].__set__
    for slot in (
        "__dict__",
        "__pydantic_extra__",
        "__pydantic_fields_set__",
        "__pydantic_private__",
    )
)


def pack_all(messages: Iterable[Any]) -> list[bytes] | None:
    """Return the bytes of each message, or None if one of them is not plain.

    Equal bytes mean an unchanged message. Comparing objects would miss a change made in place,
    and `==` takes `1` for `True`.
    """
    packb, kinds = ormsgpack.packb, _KINDS
    try:
        return [
            packb((kinds[type(m)], m.__dict__, m.__pydantic_extra__), None, _ONLY_PLAIN)
            for m in messages
        ]
    except (KeyError, ormsgpack.MsgpackEncodeError):
        return None


def pack(message: object) -> bytes | None:
    packed = pack_all([message])
    return packed[0] if packed else None


def validated(packed: bytes) -> tuple[bytes | None, str | None]:
    """Return a message as LangGraph's serializer would load it, if that is plain, and its id.

    The serializer passes the fields to the class, which may change ones that were assigned.
    """
    kind, fields, extra = _unpackb(packed)
    try:
        loaded = pack(_CLASSES[kind](**fields | (extra or {})))
    except Exception:  # The serializer has its own way with these.
        loaded = None
    return packed if loaded == packed else loaded, id_of(fields)


def id_of(message: object) -> str | None:
    found = message.get("id") if isinstance(message, dict) else getattr(message, "id", None)
    return found if isinstance(found, str) else None


def unpack(packed: bytes) -> BaseMessage:
    """Return a new message that shares nothing with any other."""
    kind, fields, extra = _unpackb(packed)
    names = _FIELDS[kind]
    if fields.keys() != names:  # Another version of langchain-core wrote it.
        return _CLASSES[kind](**fields | (extra or {}))
    message = _new(_CLASSES[kind])
    _set_fields(message, fields)
    _set_extra(message, extra)
    _set_names(message, names.union(extra) if extra else names.copy())
    _set_private(message, None)
    return message
