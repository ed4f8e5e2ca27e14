"""Exporting threads as JSON records. Each record has one of these types:

- `thread`: the thread's owner, history key, title and times.
- `summary`: a wrapped model's summary of it.
- `message`: a message of the conversation, in order.
- `item`: any other message or larger value, such as the original of an edit or a replayed copy.
- `transcript`: the items of a `TranscriptChannel`.
- `checkpoint` and `writes`: a step's state, and the results of its tasks.

The last three refer to messages and items by number, so each of those is exported once.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from pydantic_core import to_json

from langchain_hivemem.checkpoints import sidebar
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.conversations import summaries
from langchain_hivemem.conversations.threads import queries, transcripts, values
from langchain_hivemem.conversations.threads.items import LINK_ENCODING, PackedNumbers
from langchain_hivemem.conversations.threads.queries import ThreadRow
from langchain_hivemem.conversations.threads.thread import Thread, Threads
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.lifecycle import Record
from langchain_hivemem.core.scope import Selection
from langchain_hivemem.utils.batches import batched

Key = TypeVar("Key")

_RECORDS_PER_TRANSACTION = 64


def export_threads(threads: Threads, selection: Selection, messages_key: str) -> Iterator[Record]:
    """Yield everything that the selected threads hold, least recently used thread first."""
    with threads.database.read() as tx:
        rows = queries.threads(tx, selection)
    for row in reversed(rows):
        for record in _thread_records(threads, row, messages_key):
            text = to_json(
                {"type": record["type"], "thread_id": row.thread_id} | record,
                bytes_mode="base64",
                inf_nan_mode="strings",
                fallback=_json_fallback,
            )
            yield json.loads(text)


def _json_fallback(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _thread_records(threads: Threads, row: ThreadRow, messages_key: str) -> Iterator[Record]:
    def read_in_pages(
        keys: Sequence[Key], read: Callable[[Thread, list[Key]], Iterator[Record]]
    ) -> Iterator[Record]:
        for page in batched(keys, _RECORDS_PER_TRANSACTION):
            with threads.existing(row.thread_id, row.id, include_expired=True) as thread:
                records = list(read(thread, page)) if thread else []
            yield from records

    clock = threads.clock
    with threads.existing(row.thread_id, row.id, include_expired=True) as thread:
        if thread is None:
            return
        latest = thread.checkpoint("")
        conversation = latest and ThreadConversation(thread, latest, messages_key, clock)
        messages = conversation.numbers() if conversation else []
        items = {number for number, digest in enumerate(thread.items.index.digests) if digest}
        step_keys = queries.step_keys(thread.tx, row.id)
        transcript_keys = queries.transcript_keys(thread.tx, row.id)
        title = sidebar.stored_title(row, thread.codec)
        windows = summaries.read(thread.tx, row.id, thread.codec)
    yield {
        "type": "thread",
        "user_id": row.user_id,
        "tenant_id": row.tenant_id,
        "history_key": row.history_key,
        "title": title,
        "temporary": bool(row.is_temporary),
        "created_at": clock.moment(row.created_at),
        "updated_at": clock.moment(row.updated_at),
    }
    yield from ({"type": "summary", "value": window} for window in windows)
    other_items = sorted(items.difference(messages))
    yield from read_in_pages(messages, partial(_item_records, "message", clock))
    yield from read_in_pages(other_items, partial(_item_records, "item", clock))
    yield from read_in_pages(transcript_keys, _transcript_records)
    yield from read_in_pages(step_keys, _step_records)


def _item_records(
    record_type: str, clock: Clock, thread: Thread, numbers: list[int]
) -> Iterator[Record]:
    items = thread.items
    # An item may have been pruned since it was listed.
    numbers = [number for number in numbers if items.index.digests[number]]
    encodings = [encoding for encoding, _ in items.blocks.read(numbers)]
    for number, encoding, value in zip(numbers, encodings, items.load(numbers), strict=True):
        yield {
            "type": record_type,
            "item": number,
            "at": clock.moment(items.index.first_times[number]),
            "value": _describe_numbers(value) if encoding == LINK_ENCODING else value,
        }


def _transcript_records(thread: Thread, keys: list[tuple[str, str]]) -> Iterator[Record]:
    for namespace, transcript_id in keys:
        if transcript := transcripts.read(thread, namespace, transcript_id):
            yield {"type": "transcript", "id": transcript_id, "items": transcript.numbers}


def _step_records(thread: Thread, keys: list[tuple[str, str]]) -> Iterator[Record]:
    for namespace, checkpoint_id in keys:
        step = {"namespace": namespace, "checkpoint_id": checkpoint_id}
        if saved := thread.checkpoint(namespace, checkpoint_id):
            checkpoint, metadata = thread.header(saved)
            yield {
                "type": "checkpoint",
                **step,
                "parent_id": saved.parent_id,
                "at": checkpoint.get("ts"),
                "metadata": metadata,
                "values": {name: _describe(ref, thread) for name, ref in saved.channels.items()},
            }
        writes = [
            {"task_id": write.task_id, "channel": write.channel, **_describe(write.value, thread)}
            for write in thread.writes(namespace, [checkpoint_id])[checkpoint_id]
        ]
        if writes:
            yield {"type": "writes", **step, "writes": writes}


def _describe(reference: values.Reference, thread: Thread) -> Record:
    """Return a stored value with numbers in place of its items."""
    if isinstance(reference, int):
        return {"item": reference}
    tag, content = reference[0], reference[-1]
    if tag == values.MESSAGES:
        return _describe_numbers(content)
    if tag in (values.SNAPSHOT, values.OVERWRITE):
        return _describe(content, thread)
    if tag == values.SEND:
        return {"node": reference[1], **_describe(content, thread)}
    if tag == values.MAPPING:
        return {"fields": {name: _describe(field, thread) for name, field in content.items()}}
    if tag == values.LIST:
        return {"elements": [_describe(element, thread) for element in content]}
    if tag == values.TRANSCRIPT:
        return {"transcript": reference[1], "length": content}
    return {"value": thread.load(reference)}


def _describe_numbers(packed: PackedNumbers) -> Record:
    """Return a list of messages as ranges of numbers, and the link that holds its earlier ones."""
    link, starts, lengths = packed[0], packed[1::2], packed[2::2]
    ranges = [[start, start + length - 1] for start, length in zip(starts, lengths, strict=True)]
    return {"after_item": link, "ranges": ranges} if link else {"ranges": ranges}
