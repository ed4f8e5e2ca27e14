"""The copies of messages that lookback has replayed into other threads, and their removal.

`replay_sources` links each copy to the thread that it came from. Neither that table nor the labels
of a block are encrypted, so a copy can be removed without the key. A removed item keeps its number
and the digest of its message id. Every checkpoint that lists it then skips it, and a run that still
holds the message cannot store it again.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import zstandard

from langchain_hivemem.checkpoints.storage import queries
from langchain_hivemem.checkpoints.storage.codec import Codec, Undecodable
from langchain_hivemem.checkpoints.storage.queries import ThreadRow
from langchain_hivemem.core import forgotten
from langchain_hivemem.core.scope import NO_USER
from langchain_hivemem.database import Transaction
from langchain_hivemem.utils.compression import compress, decompress

Copy = tuple[int, bytes]
"""An item's number, and the `forgotten.message_digest` of its id."""

DELETION_LOCK = "deleting threads"
"""Held to delete a thread or forget a turn, before the lock of any thread."""

_DELETED_SOURCE = ""
_THREADS_PER_PURGE = 20


@dataclass(frozen=True)
class _Link:
    first_item: int
    source: str | None
    copies: Sequence[Copy]


def link(tx: Transaction, thread: int, copies_by_source: Mapping[str, Sequence[Copy]]) -> None:
    """Record where some new items of a thread came from."""
    tx.run_many(
        "INSERT INTO replay_sources VALUES (?, ?, ?, ?)",
        [
            (thread, copies[0][0], source, compress(copies))
            for source, copies in copies_by_source.items()
        ],
    )


def mark_copies_of(tx: Transaction, sources: Sequence[ThreadRow]) -> None:
    """Mark every copy that came from these threads, or may have, for `purge` to remove."""
    thread_ids = [source.thread_id for source in sources]
    sql = "UPDATE replay_sources SET source = ? WHERE source IN (...)"
    tx.run_in(sql, _DELETED_SOURCE, values=thread_ids)
    _mark_unknown_sources(tx, sources)


def has_marked(tx: Transaction) -> bool:
    return bool(tx.one("SELECT 1 FROM replay_sources WHERE source = ? LIMIT 1", _DELETED_SOURCE))


def purge(tx: Transaction, codec: Codec) -> None:
    """Remove the marked copies from a few threads. The transaction must hold `DELETION_LOCK`."""
    for thread in _lock_threads_with(tx, _DELETED_SOURCE, _THREADS_PER_PURGE):
        remove_revoked(tx, codec, thread)


def remove_forgotten(tx: Transaction, codec: Codec, source: ThreadRow) -> None:
    """Remove the copies of a thread's forgotten turns. The same lock must be held."""
    _mark_unknown_sources(tx, [source])
    for thread in _lock_threads_with(tx, source.thread_id):
        remove_revoked(tx, codec, thread)


def remove_revoked(
    tx: Transaction,
    codec: Codec,
    thread: int,
    is_deleted: Callable[[str], bool] = lambda _: False,
) -> None:
    """Remove a thread's copies of deleted threads and of forgotten turns. Its lock must be held.

    `is_deleted` is asked about each source that has not been marked as deleted.
    """
    rows = tx.all("SELECT first_item, source, body FROM replay_sources WHERE thread = ?", thread)
    links = [_Link(first, source, decompress(body)) for first, source, body in rows]
    sources = {link.source for link in links if link.source}
    deleted = {_DELETED_SOURCE, *filter(is_deleted, sources)}
    forgotten_by_source = forgotten.read(tx, sources)
    numbers = set()
    for link in links:
        digests = forgotten_by_source[link.source or ""]
        revoked = {n for n, digest in link.copies if link.source in deleted or digest in digests}
        if not revoked:
            continue
        numbers |= revoked
        where, key = "WHERE thread = ? AND first_item = ?", (thread, link.first_item)
        if kept := [copy for copy in link.copies if copy[0] not in revoked]:
            tx.run(f"UPDATE replay_sources SET body = ? {where}", compress(kept), *key)
        else:
            tx.run(f"DELETE FROM replay_sources {where}", *key)
    if numbers:
        _remove_items(tx, codec, thread, numbers)


def _mark_unknown_sources(tx: Transaction, sources: Sequence[ThreadRow]) -> None:
    """An encrypted replay of format 2 may be from any thread with its user and its history key."""
    tx.run_many(
        """UPDATE replay_sources SET source = ? WHERE source IS NULL AND thread IN (
               SELECT id FROM threads WHERE user_id = ? AND history_key = ? AND id <> ?
           )""",
        [(_DELETED_SOURCE, row.user_id or NO_USER, row.history_key, row.id) for row in sources],
    )


def _lock_threads_with(tx: Transaction, source: str, limit: int | None = None) -> list[int]:
    """Lock the threads that have copies from a source, and return their row ids."""
    rows = tx.all(
        "SELECT thread_id, id FROM threads"
        " WHERE id IN (SELECT thread FROM replay_sources WHERE source = ?)",
        source,
    )
    rows = sorted(rows)[:limit]
    for thread_id, _ in rows:
        tx.lock(queries.thread_lock(thread_id))
    return [thread for _, thread in rows]


def _remove_items(tx: Transaction, codec: Codec, thread: int, numbers: Collection[int]) -> None:
    """Remove some items, and any edited versions of them, from their blocks."""
    labels = {start: decompress(data) for start, data in queries.block_labels(tx, thread, range(0))}
    id_digests = {
        number: id_digest
        for start, (_, block_id_digests, *_) in labels.items()
        for number, id_digest in enumerate(block_id_digests, start)
    }
    removed_ids = {id_digests.get(number) for number in numbers} - {b"", None}
    offsets_by_block = defaultdict(list)
    for start, (digests, *_) in labels.items():
        for offset, digest in enumerate(digests):
            if digest and id_digests[start + offset] in removed_ids:
                offsets_by_block[start].append(offset)
    for start, body in queries.block_bodies(tx, thread, offsets_by_block):
        for offset in offsets_by_block[start]:
            labels[start][0][offset] = b""
        body = _without_payloads(codec, body, offsets_by_block[start])
        queries.delete_blocks(tx, thread, start, start + 1)
        queries.insert_block(tx, thread, start, compress(labels[start]), body)
    queries.update_thread(tx, thread, {"revision": secrets.randbits(62)})


def _without_payloads(codec: Codec, body: bytes, offsets: Sequence[int]) -> bytes:
    """Return a block's body without some items. If it cannot be decrypted, it is unchanged."""
    with suppress(Undecodable):
        payloads = codec.decode(body)
        for offset in offsets:
            payloads[offset] = ()
        is_encrypted = not body.startswith(zstandard.FRAME_HEADER)
        return codec.encode(payloads) if is_encrypted else compress(payloads)
    return body
