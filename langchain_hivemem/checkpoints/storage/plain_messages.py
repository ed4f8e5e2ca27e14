"""A fast form for the usual message: a built-in class that holds only plain values.

Each step hands the saver the whole conversation, and each run asks for all of it. LangGraph's
serializer takes about five times as long as this, in both directions.
"""

from collections.abc import Iterable
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_hivemem.compat import models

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
_build, _extra_of = models.fastest()
_unpackb = ormsgpack.unpackb


def pack_all(messages: Iterable[Any]) -> list[bytes] | None:
    """Return the bytes of each message, or None if one of them is not plain.

    Equal bytes mean an unchanged message. Comparing objects would miss a change made in place,
    and `==` takes `1` for `True`.
    """
    packb, kinds, extra_of = ormsgpack.packb, _KINDS, _extra_of
    try:
        return [
            packb((kinds[type(m)], m.__dict__, extra_of(m)), None, _ONLY_PLAIN) for m in messages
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
        loaded = pack(models.validating(_CLASSES[kind], fields, extra))
    except Exception:  # The serializer has its own way with these.
        loaded = None
    return packed if loaded == packed else loaded, id_of(fields)


def id_of(message: object) -> str | None:
    found = message.get("id") if isinstance(message, dict) else getattr(message, "id", None)
    return found if isinstance(found, str) else None


def unpack(packed: bytes) -> BaseMessage:
    """Return a new message that shares nothing with any other."""
    kind, fields, extra = _unpackb(packed)
    # Another version of langchain-core may have written other fields.
    build = _build if fields.keys() == _FIELDS[kind] else models.validating
    message: BaseMessage = build(_CLASSES[kind], fields, extra)
    return message
