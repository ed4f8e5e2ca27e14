"""Converting a channel's value to the reference that a checkpoint holds, and back.

A value is split up until its lists of messages are reached. So a message is stored once wherever
it appears: in the state, a node's output, the input, a `Send` or a delta channel's snapshot.
"""

from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.types import Overwrite, Send

from langchain_hivemem.compat.checkpoints import DeltaSnapshot, TranscriptRef
from langchain_hivemem.conversations.threads.codec import Codec
from langchain_hivemem.conversations.threads.items import (
    Items,
    SerializedValue,
    serialize,
    serialize_in_groups,
)

Reference = Any
"""An item number, a small value as `[encoding, bytes]`, or a list that starts with a tag:

    [MESSAGES, packed item numbers]     [SEND, node, reference]
    [SNAPSHOT, reference]               [LIST, references]
    [OVERWRITE, reference]              [TRANSCRIPT, transcript id, number of entries]
    [MAPPING, references by key]
"""
MESSAGES, SNAPSHOT, OVERWRITE, MAPPING, SEND, LIST, TRANSCRIPT = range(7)

PreparedValue = Callable[[Items], Reference]
"""A function that stores a value that is serialized already, and returns its reference."""

_MAX_INLINE_BYTES = 96
_MAX_MAPPING_KEYS = 100
_OVERWRITE_KEY = "__overwrite__"


def prepare(value: object, codec: Codec, *, is_conversation: bool = False) -> PreparedValue:
    """Serialize a value, so that this work is not done inside the transaction.

    With `is_conversation`, the value is treated as messages even if it holds dicts, tuples or text.
    """
    if type(value) is list and (is_conversation or (value and isinstance(value[0], BaseMessage))):
        messages = serialize_in_groups(value, codec)
        return lambda items: [MESSAGES, items.pack_numbers(items.store_all(messages))]
    if isinstance(value, DeltaSnapshot | Overwrite):
        store_inner = prepare(value.value, codec, is_conversation=is_conversation)
        tag = OVERWRITE if isinstance(value, Overwrite) else SNAPSHOT
        return lambda items: [tag, store_inner(items)]
    if type(value) is dict and (_has_messages(value) or (is_conversation and _is_overwrite(value))):
        fields = {
            key: prepare(field, codec, is_conversation=is_conversation and type(field) is list)
            for key, field in value.items()
        }
        return lambda items: [MAPPING, {key: store(items) for key, store in fields.items()}]
    if isinstance(value, Send) and _sends_messages(value):
        node, store_argument = value.node, prepare(value.arg, codec)
        return lambda items: [SEND, node, store_argument(items)]
    if type(value) is list and value and _sends_messages(value[0]):
        elements = [prepare(element, codec) for element in value]
        return lambda items: [LIST, [store(items) for store in elements]]
    [serialized] = serialize([value], codec)
    is_message = (is_conversation and value is not None) or isinstance(value, BaseMessage)
    if isinstance(serialized, SerializedValue) and not is_message:
        payload = serialized.payload
        if len(payload[1]) <= _MAX_INLINE_BYTES:
            return lambda _: payload
    return lambda items: items.store(serialized)


def load(reference: Reference, items: Items, codec: Codec) -> Any:
    """Return the value that a reference stands for."""
    if isinstance(reference, int):
        # In place of a removed copy, an empty list is an update that adds no message.
        return items.load([reference])[0] if items.without_removed([reference]) else []
    tag, content = reference[0], reference[-1]
    if tag == MESSAGES:
        return items.load(items.unpack_numbers(content))
    if tag == SNAPSHOT:
        return DeltaSnapshot(load(content, items, codec))
    if tag == OVERWRITE:
        return Overwrite(load(content, items, codec))
    if tag == MAPPING:
        return {key: load(field, items, codec) for key, field in content.items()}
    if tag == SEND:
        return Send(reference[1], load(content, items, codec))
    if tag == TRANSCRIPT:
        return TranscriptRef(*reference[1:])
    if tag == LIST:
        return [load(element, items, codec) for element in content]
    return codec.loads(reference)


def items_used(reference: Reference, items: Items) -> Iterator[int]:
    """Yield the number of every item that a reference needs, except those in a transcript."""
    if isinstance(reference, int):
        yield reference
        return
    tag, content = reference[0], reference[-1]
    if tag == MESSAGES:
        yield from items.numbers_used(content)
    elif tag in (SNAPSHOT, OVERWRITE, SEND):
        yield from items_used(content, items)
    elif tag in (MAPPING, LIST):
        for element in content.values() if tag == MAPPING else content:
            yield from items_used(element, items)


def message_numbers(reference: Reference, items: Items, skipped: range = range(0)) -> list[int]:
    """Return the numbers of the messages in a conversation's value, or in a write to it."""
    if isinstance(reference, int):
        return [] if reference in skipped else items.without_removed([reference])
    tag, content = reference[0], reference[-1]
    if tag == MESSAGES:
        return items.unpack_numbers(content, skipped)
    if tag == MAPPING:
        inner = content.get(_OVERWRITE_KEY) or content.get("value")
        return message_numbers(inner, items, skipped) if inner else []
    return message_numbers(content, items, skipped) if tag in (SNAPSHOT, OVERWRITE) else []


def has_tag(reference: Reference, *tags: int) -> bool:
    return not isinstance(reference, int) and reference[0] in tags


def _has_messages(mapping: dict[Any, Any]) -> bool:
    return (
        len(mapping) <= _MAX_MAPPING_KEYS
        and any(map(_is_message_or_list_of_them, mapping.values()))
        and all(type(key) is str for key in mapping)
    )


def _is_message_or_list_of_them(value: object) -> bool:
    return isinstance(value[0] if type(value) is list and value else value, BaseMessage)


def _is_overwrite(mapping: dict[Any, Any]) -> bool:
    """Return whether a dict is one of LangGraph's two JSON forms of `Overwrite`."""
    return list(mapping) == [_OVERWRITE_KEY] or mapping.get("type") == _OVERWRITE_KEY


def _sends_messages(value: object) -> bool:
    if type(value) is not Send or value.timeout is not None:
        return False
    if type(value.arg) is dict:
        return _has_messages(value.arg)
    return _is_message_or_list_of_them(value.arg)
