"""A fast form for the usual message: a built-in class that holds only plain values.

Each step hands the saver the whole conversation, and each run asks for all of it. LangGraph's
serializer takes about five times as long as this, in both directions.
"""

import gc
from collections.abc import Iterator, Sequence
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_hivemem.compat import serializer
from langchain_hivemem.utils.concurrency import guarded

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
_build, _extra_of = serializer.fastest()
_unpackb = ormsgpack.unpackb
_RAISED_THRESHOLD = 50_021  # Unlike any that a program would choose.


def pack(message: Any) -> bytes | None:
    """Return a message's bytes, or None if it is not plain.

    Equal bytes mean an unchanged message. Comparing objects would miss a change made in place,
    and `==` takes `1` for `True`.
    """
    kind = _KINDS.get(type(message))
    return _packed((kind, message.__dict__, _extra_of(message))) if kind else None


def pack_together(messages: Sequence[Any]) -> bytes | None:
    """As `pack`, for several messages in one call, which takes a quarter of the time."""
    kinds = list(map(_KINDS.get, map(type, messages)))
    if None in kinds:
        return None
    return _packed((kinds, [m.__dict__ for m in messages], list(map(_extra_of, messages))))


def split(together: bytes) -> list[bytes]:
    """Return what `pack` would have given for each message."""
    return list(map(ormsgpack.packb, zip(*_unpackb(together), strict=True)))


def _packed(record: object) -> bytes | None:
    try:
        return ormsgpack.packb(record, None, _ONLY_PLAIN)
    except ormsgpack.MsgpackEncodeError:
        return None


def validated(packed: bytes) -> tuple[bytes | None, str | None]:
    """Return a message as LangGraph's serializer would load it, if that is plain, and its id.

    The serializer passes the fields to the class, which may change ones that were assigned.
    """
    kind, fields, extra = _unpackb(packed)
    try:
        loaded = pack(serializer.validating(_CLASSES[kind], fields, extra))
    except Exception:  # The serializer has its own way with these.
        loaded = None
    return packed if loaded == packed else loaded, id_of(fields)


def id_of(message: object) -> str | None:
    found = message.get("id") if isinstance(message, dict) else getattr(message, "id", None)
    return found if isinstance(found, str) else None


@guarded
def fewer_collections() -> Iterator[None]:
    """Hold back Python's garbage collector while many messages are made.

    Each 150 would start a collection and age the others, and old objects bring on full collections.
    Raising the threshold leaves `gc.enable` and `gc.disable` to the program, and a threshold that
    it sets meanwhile stays. Of threads that overlap here, only one that raised it puts it back.
    """
    usual = gc.get_threshold()[0]
    raises = 0 < usual < _RAISED_THRESHOLD
    try:
        if raises:
            gc.set_threshold(_RAISED_THRESHOLD)
        yield
    finally:
        if raises and gc.get_threshold()[0] == _RAISED_THRESHOLD:
            gc.set_threshold(usual)


def unpack(packed: bytes) -> BaseMessage:
    """Return a new message that shares nothing with any other."""
    kind, fields, extra = _unpackb(packed)
    # Another version of langchain-core may have written other fields.
    build = _build if fields.keys() == _FIELDS[kind] else serializer.validating
    message: BaseMessage = build(_CLASSES[kind], fields, extra)
    return message
