"""From a channel's value to the reference that a checkpoint holds, and back.

A value is taken apart as far as its lists of messages, so that those are stored once wherever
they turn up: in the state, a node's output, the input, a `Send` or a delta channel's snapshot.
"""

from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.types import Overwrite, Send

from langchain_hivemem.checkpoints.storage.codec import Codec
from langchain_hivemem.checkpoints.storage.items import (
    Items,
    Serialized,
    grouped_pieces_of,
    numbers_used,
    pack_numbers,
    pieces_of,
    unpack_numbers,
)
from langchain_hivemem.compat.checkpoints import DeltaSnapshot, TranscriptRef

Reference = Any
"""An item's number, a small value as `[encoding, bytes]`, or one of these tags and its parts."""
MESSAGES, SNAPSHOT, OVERWRITE, MAPPING, SEND, LIST, TRANSCRIPT = range(7)

Draft = Callable[[Items], Reference]
"""A value that is serialized already, which keeps that work out of the transaction."""

_MAX_INLINE_BYTES = 96
_MAX_MAPPING_KEYS = 100
_OVERWRITE_KEY = "__overwrite__"


def draft(value: object, codec: Codec, *, conversation: bool = False) -> Draft:
    """`conversation` says that the value is messages, even as dicts, tuples or text."""
    if type(value) is list and (conversation or (value and isinstance(value[0], BaseMessage))):
        pieces = grouped_pieces_of(value, codec)
        return lambda items: [MESSAGES, pack_numbers(items.numbers(pieces), items)]
    if isinstance(value, DeltaSnapshot | Overwrite):
        inner = draft(value.value, codec, conversation=conversation)
        tag = OVERWRITE if isinstance(value, Overwrite) else SNAPSHOT
        return lambda items: [tag, inner(items)]
    if type(value) is dict and (_holds_messages(value) or (conversation and _overwrites(value))):
        parts = {
            key: draft(part, codec, conversation=conversation and type(part) is list)
            for key, part in value.items()
        }
        return lambda items: [MAPPING, {key: part(items) for key, part in parts.items()}]
    if isinstance(value, Send) and _sends_messages(value):
        node, argument = value.node, draft(value.arg, codec)
        return lambda items: [SEND, node, argument(items)]
    if type(value) is list and value and _sends_messages(value[0]):
        elements = [draft(element, codec) for element in value]
        return lambda items: [LIST, [element(items) for element in elements]]
    [piece] = pieces_of([value], codec)
    is_message = (conversation and value is not None) or isinstance(value, BaseMessage)
    if isinstance(piece, Serialized) and not is_message:
        typed = piece.typed
        if len(typed[1]) <= _MAX_INLINE_BYTES:
            return lambda _: typed
    return lambda items: items.number(piece)


def load(reference: Reference, items: Items, codec: Codec) -> Any:
    if isinstance(reference, int):
        return items.load([reference])[0]
    tag, content = reference[0], reference[-1]
    if tag == MESSAGES:
        return items.load(unpack_numbers(content, items))
    if tag == SNAPSHOT:
        return DeltaSnapshot(load(content, items, codec))
    if tag == OVERWRITE:
        return Overwrite(load(content, items, codec))
    if tag == MAPPING:
        return {key: load(part, items, codec) for key, part in content.items()}
    if tag == SEND:
        return Send(reference[1], load(content, items, codec))
    if tag == TRANSCRIPT:
        return TranscriptRef(*reference[1:])
    if tag == LIST:
        return [load(element, items, codec) for element in content]
    return codec.loads(reference)


def items_used(reference: Reference, items: Items) -> Iterator[int]:
    if isinstance(reference, int):
        yield reference
        return
    tag, content = reference[0], reference[-1]
    if tag == MESSAGES:
        yield from numbers_used(content, items)
    elif tag in (SNAPSHOT, OVERWRITE, SEND):
        yield from items_used(content, items)
    elif tag in (MAPPING, LIST):
        for part in content.values() if tag == MAPPING else content:
            yield from items_used(part, items)


def listed_messages(reference: Reference, items: Items, skipped: range = range(0)) -> list[int]:
    """Return the numbers of the messages in a value of a conversation, or in a write to it."""
    if isinstance(reference, int):
        return [] if reference in skipped else [reference]
    tag, content = reference[0], reference[-1]
    if tag == MESSAGES:
        return unpack_numbers(content, items, skipped)
    if tag == MAPPING:
        inner = content.get(_OVERWRITE_KEY) or content.get("value")
        return listed_messages(inner, items, skipped) if inner else []
    return listed_messages(content, items, skipped) if tag in (SNAPSHOT, OVERWRITE) else []


def has_tag(reference: Reference, *tags: int) -> bool:
    return not isinstance(reference, int) and reference[0] in tags


def _holds_messages(value: dict[Any, Any]) -> bool:
    return (
        len(value) <= _MAX_MAPPING_KEYS
        and any(isinstance(_first(part), BaseMessage) for part in value.values())
        and all(type(key) is str for key in value)
    )


def _first(value: object) -> object:
    return value[0] if type(value) is list and value else value


def _overwrites(value: dict[Any, Any]) -> bool:
    """Recognise the two ways in which LangGraph lets JSON spell `Overwrite`."""
    return list(value) == [_OVERWRITE_KEY] or value.get("type") == _OVERWRITE_KEY


def _sends_messages(value: object) -> bool:
    if type(value) is not Send or value.timeout is not None:
        return False
    return type(value.arg) is dict and _holds_messages(value.arg)
