"""Counting, deleting and exporting a user's threads, and deleting idle ones."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from pydantic_core import to_json

from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.storage import deletion, queries, transcripts, values
from langchain_hivemem.checkpoints.storage.items import NUMBERS, Packed
from langchain_hivemem.checkpoints.storage.queries import ThreadFilter, ThreadRow
from langchain_hivemem.checkpoints.storage.thread import Storage, Thread
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.database import Database
from langchain_hivemem.utils.batches import batched

Record = dict[str, Any]
Key = TypeVar("Key")

_RECORDS_PER_TRANSACTION = 64


def count(database: Database, user_id: str) -> int:
    return deletion.count(database, deletion.of_user(user_id))


def delete(database: Database, user_id: str) -> int:
    selection, total = deletion.of_user(user_id), 0
    # A thread can be copied between the listing and its deletion.
    while deleted := deletion.delete_selected(database, selection, Clock().now()):
        total += deleted
    return total


def count_idle(database: Database, before: int) -> int:
    return deletion.count(database, ThreadFilter(unused_since=before))


def delete_idle(database: Database, before: int) -> int:
    return deletion.delete_selected(database, ThreadFilter(unused_since=before), Clock().now())


def export(storage: Storage, user_id: str, messages_key: str = "messages") -> Iterator[Record]:
    """Yield all that a user's threads hold, oldest first, as records of these types.

    - `thread`: its key and times.
    - `message`: the conversation, in order.
    - `item`: any other message or larger value, such as an edit's original or a replayed copy.
    - `checkpoint` and `writes`: each step's state and its tasks' results. They name messages and
      items by number, so each is written out once.
    """
    with storage.database.read() as tx:
        rows = queries.threads(tx, deletion.of_user(user_id))
    for row in reversed(rows):
        for record in _thread_records(storage, row, messages_key):
            text = to_json(
                {"type": record["type"], "thread_id": row.thread_id} | record,
                bytes_mode="base64",
                inf_nan_mode="strings",
                fallback=lambda value: value.tolist() if hasattr(value, "tolist") else repr(value),
            )
            yield json.loads(text)


def _thread_records(storage: Storage, row: ThreadRow, key: str) -> Iterator[Record]:
    def paged(
        keys: Sequence[Key], read: Callable[[Thread, list[Key]], Iterator[Record]]
    ) -> Iterator[Record]:
        for page in batched(keys, _RECORDS_PER_TRANSACTION):
            with storage.existing(row.thread_id, expired=True) as thread:
                records = list(read(thread, page)) if thread and thread.row.id == row.id else []
            yield from records

    clock = storage.clock
    with storage.existing(row.thread_id, expired=True) as thread:
        if thread is None or thread.row.id != row.id:
            return
        latest = thread.checkpoint("")
        said = ThreadConversation(thread, latest, key, clock).numbers() if latest else []
        stored = {number for number, digest in enumerate(thread.items.labels.digests) if digest}
        steps = queries.step_keys(thread.tx, row.id)
        lists = queries.transcript_keys(thread.tx, row.id)
    yield {
        "type": "thread",
        "user_id": row.user_id,
        "history_key": row.history_key,
        "temporary": bool(row.is_temporary),
        "created_at": clock.moment(row.created_at),
        "updated_at": clock.moment(row.updated_at),
    }
    yield from paged(said, partial(_items, "message", clock))
    yield from paged(sorted(stored.difference(said)), partial(_items, "item", clock))
    yield from paged(lists, _transcripts)
    yield from paged(steps, _steps)


def _items(kind: str, clock: Clock, thread: Thread, numbers: list[int]) -> Iterator[Record]:
    labels = thread.items.labels
    numbers = [number for number in numbers if labels.digests[number]]  # Not pruned meanwhile.
    payloads = thread.items.blocks.read(numbers)
    for number, payload, value in zip(numbers, payloads, thread.items.load(numbers), strict=True):
        yield {
            "type": kind,
            "item": number,
            "at": clock.moment(labels.first_times[number]),
            "value": _listed(value) if payload[0] == NUMBERS else value,
        }


def _transcripts(thread: Thread, keys: list[tuple[str, str]]) -> Iterator[Record]:
    for namespace, transcript_id in keys:
        if transcript := transcripts.read(thread, namespace, transcript_id):
            yield {"type": "transcript", "id": transcript_id, "items": transcript.numbers}


def _steps(thread: Thread, keys: list[tuple[str, str]]) -> Iterator[Record]:
    for namespace, checkpoint_id in keys:
        place = {"namespace": namespace, "checkpoint_id": checkpoint_id}
        if saved := thread.checkpoint(namespace, checkpoint_id):
            checkpoint, metadata = thread.header(saved)
            yield {
                "type": "checkpoint",
                **place,
                "parent_id": saved.parent_id,
                "at": checkpoint.get("ts"),
                "metadata": metadata,
                "values": {name: _outline(ref, thread) for name, ref in saved.channels.items()},
            }
        if writes := thread.writes(namespace, [checkpoint_id])[checkpoint_id]:
            listed = [
                {"task_id": w.task_id, "channel": w.channel, **_outline(w.value, thread)}
                for w in writes
            ]
            yield {"type": "writes", **place, "writes": listed}


def _outline(reference: values.Reference, thread: Thread) -> Record:
    """Return a stored value with numbers in place of its items."""
    if isinstance(reference, int):
        return {"item": reference}
    tag, content = reference[0], reference[-1]
    if tag == values.MESSAGES:
        return _listed(content)
    if tag in (values.SNAPSHOT, values.OVERWRITE):
        return _outline(content, thread)
    if tag == values.SEND:
        return {"node": reference[1], **_outline(content, thread)}
    if tag == values.MAPPING:
        return {"fields": {name: _outline(part, thread) for name, part in content.items()}}
    if tag == values.LIST:
        return {"elements": [_outline(part, thread) for part in content]}
    if tag == values.TRANSCRIPT:
        return {"transcript": reference[1], "length": content}
    return {"value": thread.load(reference)}


def _listed(packed: Packed) -> Record:
    """Return a list of messages as ranges of numbers, after the item that holds its beginning."""
    runs = zip(packed[1::2], packed[2::2], strict=True)
    ranges = {"ranges": [[start, start + length - 1] for start, length in runs]}
    return {"after_item": packed[0], **ranges} if packed[0] else ranges
