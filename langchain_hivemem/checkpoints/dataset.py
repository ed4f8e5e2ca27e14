"""Threads as a `Dataset`: how they are deleted and exported.

What `HiveSaver.threads` returns.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from pydantic_core import to_json

from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.search import ThreadSource
from langchain_hivemem.checkpoints.storage import deletion, queries, transcripts, values
from langchain_hivemem.checkpoints.storage.items import NUMBERS, Packed
from langchain_hivemem.checkpoints.storage.queries import ThreadRow
from langchain_hivemem.checkpoints.storage.thread import Thread, Threads
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.display import Displayed
from langchain_hivemem.core.lifecycle import Dataset, Record
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.core.stored_records import stored_record
from langchain_hivemem.database import Transaction
from langchain_hivemem.database.sql import Sql
from langchain_hivemem.search.index import erase_conversation_vectors
from langchain_hivemem.utils.batches import batched

Key = TypeVar("Key")

_RECORDS_PER_TRANSACTION = 64


class ThreadDataset(Dataset):
    """A thread's deletion removes its checkpoints and messages, its search index, and its
    messages that are waiting to be learned from. It needs no serializer or key.
    """

    name = "threads"
    table = "threads"
    lock = deletion.LOCK
    batch_size = 50  # Each takes a lock, and PostgreSQL budgets 64 for a connection.

    def __init__(self, storage: Storage, threads: Threads, source: ThreadSource) -> None:
        super().__init__(storage)
        self._threads, self._source = threads, source

    def where(self, tx: Transaction, selection: Selection) -> Sql:
        return queries.thread_condition(selection)

    def mark_deleted(self, tx: Transaction, selection: Selection, keys: Sequence[Any]) -> int:
        listed = queries.threads_among(tx, Selection(Scope()), keys)
        for thread_id in sorted(row.thread_id for row in listed):
            tx.lock(deletion.lock_name(thread_id))
        rows = queries.threads_among(tx, selection, keys)
        deletion.mark_deleted(tx, rows, self.storage.clock.now())
        return len(rows)

    def purge(self, tx: Transaction) -> None:
        deletion.purge(tx, queries.marked_threads(tx, self.batch_size))

    def clean_up(self, *, erase: bool) -> None:
        self._source.drop_deleted()
        if erase:
            erase_conversation_vectors(self.storage)

    def export(self, selection: Selection) -> Iterator[Record]:
        """Yield all that the threads hold, oldest first, as records of these types.

        - `thread`: its key and times.
        - `message`: the conversation, in order.
        - `item`: any other message or larger value, such as an edit's original or a replayed copy.
        - `checkpoint` and `writes`: each step's state and its tasks' results. They refer to
          messages and items by number, so each of those is written once.
        """
        with self.storage.database.read() as tx:
            rows = queries.threads(tx, selection)
        for row in reversed(rows):
            for record in _thread_records(self._threads, row, self._source.messages_key):
                text = to_json(
                    {"type": record["type"], "thread_id": row.thread_id} | record,
                    bytes_mode="base64",
                    inf_nan_mode="strings",
                    fallback=lambda item: item.tolist() if hasattr(item, "tolist") else repr(item),
                )
                yield json.loads(text)


def _thread_records(threads: Threads, row: ThreadRow, key: str) -> Iterator[Record]:
    def paged(
        keys: Sequence[Key], read: Callable[[Thread, list[Key]], Iterator[Record]]
    ) -> Iterator[Record]:
        for page in batched(keys, _RECORDS_PER_TRANSACTION):
            with threads.existing(row.thread_id, expired=True) as thread:
                records = list(read(thread, page)) if thread and thread.row.id == row.id else []
            yield from records

    clock = threads.clock
    with threads.existing(row.thread_id, expired=True) as thread:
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


@stored_record
@dataclass(frozen=True)
class ThreadSummary(Displayed):
    thread_id: str
    history_key: str | None
    user_id: str | None
    created_at: datetime
    updated_at: datetime

    def _cells(self) -> dict[str, object]:
        return asdict(self)
