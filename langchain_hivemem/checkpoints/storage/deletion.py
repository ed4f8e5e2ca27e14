"""What deleting a thread removes, and how a run in progress is kept from writing it back.

Deleting a thread removes its checkpoints, its messages, its search index and its messages that are
waiting to be learned from. It needs no serializer or key. A tombstone, which holds a digest of the
thread's id and its last checkpoint id, stays for a week.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import TypeVar

from langchain_hivemem.checkpoints.storage import queries
from langchain_hivemem.checkpoints.storage.queries import ThreadRow
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.recall import queries as index_queries
from langchain_hivemem.utils.batches import batched_by_size

Item = TypeVar("Item")

LOCK = "deleting threads"

# What one transaction writes or deletes, so that other writers wait well under a second.
PART_BYTES = 8_000_000
_ROW_BYTES = 2000  # A small row takes as long as this many bytes.
_TOMBSTONE_LIFETIME = 7 * 86_400_000_000  # Longer than any run goes without a write.


def lock_name(thread_id: str) -> str:
    return f"thread {thread_id}"


def spare_id() -> str:
    """Return a placeholder id for a thread that is being copied or deleted."""
    return f"unfinished {secrets.token_hex(16)}"


def in_parts(rows: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Split rows into batches that each fit in one short transaction."""
    return batched_by_size(rows, lambda row: size(row) + _ROW_BYTES, PART_BYTES)


def mark_deleted(tx: Transaction, rows: Sequence[ThreadRow], now: int) -> None:
    """Hide threads and free their ids. The transaction must hold their locks."""
    last = queries.last_checkpoint_ids(tx, [row.id for row in rows])
    queries.save_tombstones(tx, [(_digest(row), last.get(row.id, ""), now) for row in rows])
    queries.delete_queued_messages(tx, rows)
    for row in rows:
        queries.update_thread(tx, row.id, {"thread_id": spare_id(), "deleted_at": now})


def purge(tx: Transaction, ids: Sequence[int]) -> None:
    """Delete the marked threads that fit in one transaction or, if none does, a part of one."""
    sizes: Counter[int] = Counter()
    for thread, row_count, size in queries.content_sizes(tx, ids):
        sizes[thread] += row_count * _ROW_BYTES + int(size)
    room, fitting = PART_BYTES, []
    for thread in ids:
        if sizes[thread] <= room:
            room -= sizes[thread]
            fitting.append(thread)
    if fitting or not ids:
        delete_whole(tx, fitting)
    elif keys := queries.content_keys(tx, ids[0], PART_BYTES // _ROW_BYTES):
        queries.delete_content(tx, ids[0], next(in_parts(keys, lambda key: key[1][-1])))
    else:  # Only its search index is left.
        delete_whole(tx, ids[:1])


def delete_whole(tx: Transaction, ids: Sequence[int]) -> None:
    """Delete every row of some threads, and their search index."""
    if ids:
        index_queries.delete_threads(tx, ids)
        queries.delete_threads(tx, ids)


def delete_old_tombstones(database: Database, now: int) -> None:
    with database.read() as tx:
        has_old = queries.has_old_tombstones(tx, now - _TOMBSTONE_LIFETIME)
    if has_old:
        with database.write(LOCK) as tx:
            queries.delete_old_tombstones(tx, now - _TOMBSTONE_LIFETIME)


def reject_checkpoint(tx: Transaction, row: ThreadRow, checkpoint_id: str, now: int) -> bool:
    """Return whether a checkpoint with no stored parent continues a deleted thread."""
    last = queries.last_deleted_checkpoint(tx, _digest(row))
    if last is None:
        return False
    queries.save_tombstones(tx, [(_digest(row), max(last, checkpoint_id), now)])
    if not row.started:  # That run's writes and subgraphs can arrive before its checkpoint.
        queries.delete_threads(tx, [row.id])
    return True


def reject_writes(tx: Transaction, row: ThreadRow, checkpoint_id: str) -> bool:
    """Return whether writes belong to a deleted thread. A new run has a later checkpoint id."""
    if row.started or checkpoint_id > (queries.last_deleted_checkpoint(tx, _digest(row)) or ""):
        return False
    queries.delete_threads(tx, [row.id])
    return True


def _digest(row: ThreadRow) -> bytes:
    # A thread's id can be personal data, such as an email address, so a tombstone does not hold it.
    return blake2b(row.thread_id.encode(), digest_size=16).digest()
