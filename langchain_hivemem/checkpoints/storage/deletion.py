"""Deleting whole threads, for good."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from hashlib import blake2b
from typing import TypeVar

from langchain_hivemem.checkpoints.storage import queries
from langchain_hivemem.checkpoints.storage.queries import ThreadFilter, ThreadRow
from langchain_hivemem.core.arguments import duration, identifier
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.utils.batches import batched_by_size

Item = TypeVar("Item")

# What one transaction writes or deletes, so that other writers wait well under a second.
PART_BYTES = 8_000_000
_ROW_BYTES = 2000  # A small row takes as long as this many bytes.

_LOCK = "deleting threads"
_THREADS_PER_TRANSACTION = 50  # PostgreSQL budgets 64 locks for each connection.
_MARK_LIFETIME = 7 * 86_400_000_000  # Longer than any run goes without a write.


def lock_name(thread_id: str) -> str:
    return f"thread {thread_id}"


def spare_id() -> str:
    """Return an id for a thread that is on its way in or out."""
    return f"unfinished {secrets.token_hex(16)}"


def in_parts(rows: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Split rows into as many as one transaction takes."""
    return batched_by_size(rows, lambda row: size(row) + _ROW_BYTES, PART_BYTES)


def of_user(user_id: object) -> ThreadFilter:
    return ThreadFilter(user_id=identifier(user_id, "user_id"))


def idle_for(older_than: timedelta, clock: Clock) -> ThreadFilter:
    return ThreadFilter(unused_since=clock.now() - duration(older_than, "older_than"))


def count(database: Database, selection: ThreadFilter) -> int:
    return len(_select(database, selection))


def delete(database: Database, now: int, *selections: ThreadFilter, rewrite: bool = False) -> int:
    """Delete threads, and return how many. No serializer or key is needed."""
    deleted = sum(delete_selected(database, selection, now) for selection in selections)
    if deleted or rewrite:  # An earlier deletion may have left traces.
        database.scrub(rewrite=rewrite)
    return deleted


def sweep(database: Database, now: int) -> int:
    """Delete old marks, and the threads whose retention has run out. Return how many threads."""
    with database.read() as tx:
        has_old_marks = queries.has_old_marks(tx, now - _MARK_LIFETIME)
    if has_old_marks:
        with database.write(_LOCK) as tx:
            queries.drop_old_marks(tx, now - _MARK_LIFETIME)
    return delete(database, now, ThreadFilter(expired_at=now))


def delete_rows(tx: Transaction, rows: Sequence[ThreadRow], now: int) -> list[int]:
    """Delete threads whose locks the transaction holds, and mark them as deleted.

    Those past what one transaction takes only lose their ids, and expire. Return these, for
    `purge`; a later sweep finds them too.
    """
    ids = [row.id for row in rows]
    last = queries.last_checkpoint_ids(tx, ids)
    queries.mark_deleted(tx, [(_digest(row), last.get(row.id, ""), now) for row in rows])
    sizes: Counter[int] = Counter()
    for thread, count, size in queries.content_sizes(tx, ids):
        sizes[thread] += count * _ROW_BYTES + int(size)
    room, left = PART_BYTES, []
    for thread in ids:
        if sizes[thread] <= room:
            room -= sizes[thread]
        else:
            left.append(thread)
            expired = {"thread_id": spare_id(), "started": 0, "updated_at": 0, "retention": 1}
            queries.update_thread(tx, thread, expired)
    queries.delete_threads(tx, [thread for thread in ids if thread not in left])
    return left


def purge(database: Database, ids: Iterable[int]) -> None:
    """Delete what `delete_rows` left, a part at a time."""
    for thread in ids:
        with database.read() as tx:
            keys = queries.content_keys(tx, thread)
        for part in in_parts(keys, lambda key: key[1][-1]):
            with database.write(_LOCK) as tx:
                queries.delete_content(tx, thread, part)
        with database.write(_LOCK) as tx:
            queries.delete_threads(tx, [thread])


def reject_checkpoint(tx: Transaction, row: ThreadRow, checkpoint_id: str, now: int) -> bool:
    """Reject a checkpoint with no stored parent, if it continues a deleted thread. Say if so."""
    last = queries.last_deleted_checkpoint(tx, _digest(row))
    if last is None:
        return False
    queries.mark_deleted(tx, [(_digest(row), max(last, checkpoint_id), now)])
    if not row.started:  # Writes and subgraphs of that run can arrive before its checkpoint.
        queries.delete_threads(tx, [row.id])
    return True


def reject_writes(tx: Transaction, row: ThreadRow, checkpoint_id: str) -> bool:
    """Reject writes that belong to a deleted thread, and say if so. A new run's id is later."""
    if row.started or checkpoint_id > (queries.last_deleted_checkpoint(tx, _digest(row)) or ""):
        return False
    queries.delete_threads(tx, [row.id])
    return True


def delete_selected(database: Database, selection: ThreadFilter, now: int) -> int:
    """As `delete`, but leave the traces in the files to the caller."""
    rows, deleted = _select(database, selection), 0
    for start in range(0, len(rows), _THREADS_PER_TRANSACTION):
        batch = rows[start : start + _THREADS_PER_TRANSACTION]
        with database.write(_LOCK) as tx:
            for thread_id in sorted(row.thread_id for row in batch):
                tx.lock(lock_name(thread_id))
            batch = queries.still_selected(tx, selection, (row.id for row in batch))
            left = delete_rows(tx, batch, now)
        purge(database, left)
        deleted += len(batch)
    return deleted


def _select(database: Database, selection: ThreadFilter) -> list[ThreadRow]:
    with database.read() as tx:
        return queries.threads(tx, selection)


def _digest(row: ThreadRow) -> bytes:
    # A thread's id can be personal, such as an email address, so a mark does not hold it.
    return blake2b(row.thread_id.encode(), digest_size=16).digest()
