"""A conversation's copies of other memories, and their removal when the original is gone.

There are two kinds. Lookback replays another thread's messages, and the result of a memory tool
quotes messages and notes. `copy_sources` links each copy to its source. Neither that table nor the
labels of a block are encrypted, so a copy can be removed without the key.

A replayed message is *removed*. It keeps its number and the digest of its id, so every checkpoint
that lists it skips it, and a run that still holds it cannot store it again. A tool's result is
*redacted* instead, because providers reject a tool call that has no result.

A session has only the second kind, which `history_quotes` links.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from langchain_core.messages import BaseMessage

from langchain_hivemem.conversations import sessions
from langchain_hivemem.conversations.references import REFERENCE, parse_reference
from langchain_hivemem.conversations.sessions import SessionRow
from langchain_hivemem.conversations.threads import queries
from langchain_hivemem.conversations.threads.blocks import REDACTED_DIGEST_PREFIX, is_redacted
from langchain_hivemem.conversations.threads.codec import (
    Codec,
    Undecodable,
    pack_message,
    unpack_message,
)
from langchain_hivemem.conversations.threads.items import PLAIN_MESSAGE_ENCODING, redact
from langchain_hivemem.conversations.threads.queries import ThreadRow
from langchain_hivemem.core import forgotten
from langchain_hivemem.core.scope import NO_USER, Scope
from langchain_hivemem.database import Transaction, users
from langchain_hivemem.database.sql import Sql
from langchain_hivemem.errors import AccessError
from langchain_hivemem.messages.turns import digest_of, quotes_memory, source_thread_id
from langchain_hivemem.utils.compression import compress, decompress

DELETION_LOCK = "deleting threads"
"""Held to delete a thread or forget a turn, before the lock of any thread."""

_DELETED_SOURCE = ""
_THREADS_PER_PURGE = 20
_LINK_TABLES = ("copy_sources", "history_quotes")

_NOTE_PREFIX = "note "
# The start of a line in the two blocks that `recall/quoting.py` and `notes/context.py` write.
_QUOTED_MESSAGE = re.compile(rf"^\[{REFERENCE.pattern}\] ", re.MULTILINE)
_QUOTED_NOTE = re.compile(r"^- \[(.+?)\] \(", re.MULTILINE)


@dataclass(frozen=True)
class _Copy:
    number: int
    digest: bytes
    """What `forgotten` lists for the source once the original is forgotten."""
    is_result: bool


def check_id_is_free(scope: Scope, existing: ThreadRow | SessionRow | None, now: int) -> None:
    """Refuse a new thread with the id of another tenant's session, or the reverse.

    Links and forgotten turns name a conversation by its id alone, so the two would share them.
    """
    if existing is None or existing.has_expired(now):
        return
    # One with no user and no tenant may be waiting for its first run, which gives it both.
    if (existing.user_id or existing.tenant_id) and not scope.allows_tenant_of(existing):
        raise AccessError(
            f"the id {existing.thread_id!r} does not belong to {scope.describe()}; use a new one"
        )


def link(
    tx: Transaction, row: ThreadRow, messages: Mapping[int, BaseMessage], *, with_quotes: bool
) -> None:
    """Record where some new items of a thread came from, given their messages by number.

    A quote names a thread by its row id, so it is linked only at the location that made it.
    """
    by_source: dict[str, list[_Copy]] = defaultdict(list)
    for number, message in messages.items():
        if (source := source_thread_id(message)) and message.id:
            by_source[source].append(_Copy(number, forgotten.message_digest(message.id), False))
        if with_quotes and quotes_memory(message):
            for source, digest in _quoted_sources(tx, message.text, row.tenant_id):
                by_source[source].append(_Copy(number, digest, True))
    last = tx.value("SELECT MAX(link) FROM copy_sources WHERE thread = ?", row.id) or 0
    tx.run_many(
        "INSERT INTO copy_sources VALUES (?, ?, ?, ?)",
        [
            (row.id, link, source, _encode(copies))
            for link, (source, copies) in enumerate(by_source.items(), last + 1)
        ],
    )


def link_session(tx: Transaction, session: SessionRow, added: Sequence[BaseMessage]) -> None:
    """Record what the messages just added to a session quote, and redact any that are too late."""
    links = [
        (session.id, position, source, digest)
        for position, message in enumerate(added, session.message_count)
        if quotes_memory(message)
        for source, digest in _quoted_sources(tx, message.text, session.tenant_id)
    ]
    tx.run_many("INSERT INTO history_quotes VALUES (?, ?, ?, ?)", links)
    _redact_sessions(tx, ("session = ?", [session.id]))


def remove_quotes_of_note(
    tx: Transaction, codec: Codec, note_id: str, tenant_id: str | None
) -> None:
    """Redact the results that quote a deleted note. The transaction must hold `DELETION_LOCK`."""
    source = _NOTE_PREFIX + note_id
    threads = _lock_threads_with(tx, source)
    # `Notes(tenant_id=...)` also serves the runs that have no tenant.
    forgotten.add(tx, source, {_note_digest(tenant_id), _note_digest(None)})
    for thread in threads:
        remove_revoked(tx, codec, thread)
    _redact_sessions(tx, ("source = ?", [source]))


def mark_copies_of(tx: Transaction, sources: Sequence[ThreadRow]) -> None:
    """Mark every copy that came from these threads, or may have, for `purge` to remove."""
    mark_copies_from(tx, [source.thread_id for source in sources])
    _mark_unknown_sources(tx, sources)


def mark_copies_from(tx: Transaction, thread_ids: Sequence[str]) -> None:
    for table in _LINK_TABLES:
        sql = f"UPDATE {table} SET source = ? WHERE source IN (...)"
        tx.run_in(sql, _DELETED_SOURCE, values=thread_ids)


def has_marked(tx: Transaction) -> bool:
    sql = "SELECT 1 FROM {} WHERE source = ? LIMIT 1"
    return any(tx.one(sql.format(table), _DELETED_SOURCE) for table in _LINK_TABLES)


def purge(tx: Transaction, codec: Codec) -> None:
    """Remove the marked copies from a few threads. The transaction must hold `DELETION_LOCK`."""
    for thread in _lock_threads_with(tx, _DELETED_SOURCE, _THREADS_PER_PURGE):
        remove_revoked(tx, codec, thread)
    _redact_sessions(tx, ("source = ?", [_DELETED_SOURCE]))


def remove_forgotten(tx: Transaction, codec: Codec, source: ThreadRow | SessionRow) -> None:
    """Remove the copies of a conversation's forgotten turns. The same lock must be held."""
    if isinstance(source, ThreadRow):
        _mark_unknown_sources(tx, [source])
    for thread in _lock_threads_with(tx, source.thread_id):
        remove_revoked(tx, codec, thread)
    _redact_sessions(tx, ("source = ?", [source.thread_id]))


def remove_revoked(
    tx: Transaction,
    codec: Codec,
    thread: int,
    is_deleted: Callable[[str], bool] = lambda _: False,
) -> None:
    """Remove a thread's copies of deleted threads and of forgotten turns. Its lock must be held.

    `is_deleted` is asked about each source that has not been marked as deleted.
    """
    rows = tx.all("SELECT link, source, body FROM copy_sources WHERE thread = ?", thread)
    sources = {source for _, source, _ in rows if source}
    thread_ids = (source for source in sources if not source.startswith(_NOTE_PREFIX))
    deleted = {_DELETED_SOURCE, *filter(is_deleted, thread_ids)}
    forgotten_by_source = forgotten.read(tx, sources)
    revoked: list[_Copy] = []
    for link, source, body in rows:
        copies = [_Copy(*fields) for fields in decompress(body)]
        digests = forgotten_by_source[source]
        kept = [] if source in deleted else [copy for copy in copies if copy.digest not in digests]
        if len(kept) == len(copies):
            continue
        revoked += set(copies).difference(kept)
        where = "WHERE thread = ? AND link = ?"
        if kept:
            tx.run(f"UPDATE copy_sources SET body = ? {where}", _encode(kept), thread, link)
        else:
            tx.run(f"DELETE FROM copy_sources {where}", thread, link)
    if revoked:
        _rewrite_blocks(tx, codec, thread, revoked)


def _note_digest(tenant_id: str | None) -> bytes:
    """Tell tenants' notes apart, because importing one file for each gives them the same ids."""
    return users.digest("note", tenant_id) if tenant_id else b"note"


def _quoted_sources(
    tx: Transaction, text: str, tenant_id: str | None
) -> Iterator[tuple[str, bytes]]:
    """Yield the source of each message and note that a tool's result quotes, with its digest."""
    for note_id in _QUOTED_NOTE.findall(text):
        yield _NOTE_PREFIX + note_id, _note_digest(tenant_id)
    references = list(map(parse_reference, _QUOTED_MESSAGE.finditer(text)))
    sql = "SELECT id, thread_id FROM threads WHERE deleted_at IS NULL AND id IN (...)"
    thread_ids: dict[int, str] = dict(tx.all_in(sql, values={thread for thread, _ in references}))
    for conversation, number in references:
        if conversation > 0:
            yield thread_ids.get(conversation, _DELETED_SOURCE), forgotten.number_digest(number)
            continue
        rows = [
            row
            for session in sessions.with_ids(tx, [-conversation])
            for row in sessions.rows_at(tx, session, [number])
        ]
        if rows:
            yield rows[0].session_id, digest_of(rows[0].message_with_id())
        else:
            yield _DELETED_SOURCE, b""


def _redact_sessions(tx: Transaction, condition: Sql) -> None:
    """Redact those of some linked results in sessions whose source is deleted or forgotten."""
    where, parameters = condition
    sql = f"SELECT session, position, source, digest FROM history_quotes WHERE {where}"
    quotes = tx.all(sql, *parameters)
    forgotten_by_source = forgotten.read(tx, {source for _, _, source, _ in quotes})
    revoked = {
        (row_id, position)
        for row_id, position, source, digest in quotes
        if source == _DELETED_SOURCE or digest in forgotten_by_source[source]
    }
    for row_id, position in sorted(revoked):
        tx.run("DELETE FROM history_quotes WHERE session = ? AND position = ?", row_id, position)
        for session in sessions.with_ids(tx, [row_id]):
            for row in sessions.rows_at(tx, session, [position]):
                sessions.replace_message(tx, session, position, redact(row.message()))
            sessions.mark_changed(tx, session)


def _encode(copies: Sequence[_Copy]) -> bytes:
    return compress([(copy.number, copy.digest, copy.is_result) for copy in copies])


def _mark_unknown_sources(tx: Transaction, sources: Sequence[ThreadRow]) -> None:
    """An encrypted replay of format 2 may be from any thread with its user and its history key."""
    tx.run_many(
        """UPDATE copy_sources SET source = ? WHERE source IS NULL AND thread IN (
               SELECT id FROM threads WHERE user_id = ? AND history_key = ? AND id <> ?
           )""",
        [
            (_DELETED_SOURCE, row.user_id or NO_USER, row.history_key, row.id)
            for row in sources
            if row.tenant_id is None
        ],
    )


def _lock_threads_with(tx: Transaction, source: str, limit: int | None = None) -> list[int]:
    """Lock the threads that have copies from a source, and return their row ids."""
    rows = tx.all(
        "SELECT thread_id, id FROM threads"
        " WHERE id IN (SELECT thread FROM copy_sources WHERE source = ?)",
        source,
    )
    rows = sorted(rows)[:limit]
    for thread_id, _ in rows:
        tx.lock(queries.thread_lock(thread_id))
    return [thread for _, thread in rows]


def _rewrite_blocks(tx: Transaction, codec: Codec, thread: int, revoked: Sequence[_Copy]) -> None:
    """Remove replayed messages, with any edited versions of them, and redact tool results."""
    labels = {start: decompress(data) for start, data in queries.block_labels(tx, thread, range(0))}
    id_digests = {
        number: id_digest
        for start, (_, block_id_digests, *_) in labels.items()
        for number, id_digest in enumerate(block_id_digests, start)
    }
    removed_ids = {id_digests.get(c.number) for c in revoked if not c.is_result} - {b"", None}
    results = {copy.number for copy in revoked if copy.is_result}
    changed = set()
    for start, (digests, _, times, _) in labels.items():
        for offset, digest in enumerate(digests):
            if digest and id_digests[start + offset] in removed_ids:
                digests[offset], times[offset] = b"", len(id_digests)  # See `ItemIndex.removed_at`.
                changed.add(start)
            elif digest and start + offset in results:
                digests[offset] = REDACTED_DIGEST_PREFIX + secrets.token_bytes(12)
                changed.add(start)
    for start, body in queries.block_bodies(tx, thread, changed):
        queries.delete_blocks(tx, thread, start, start + 1)
        body = _without_revoked_text(codec, body, digests=labels[start][0])
        queries.insert_block(tx, thread, start, compress(labels[start]), body)
    queries.update_thread(tx, thread, {"revision": secrets.randbits(62)})


def _without_revoked_text(codec: Codec, body: bytes, digests: Sequence[bytes]) -> bytes:
    """Return a block's body as its labels describe it. If it cannot be decrypted, it is kept."""
    with suppress(Undecodable):
        payloads = codec.decode(body)
        for offset, digest in enumerate(digests):
            if not digest:
                payloads[offset] = ()
            elif is_redacted(digest) and payloads[offset][0] == PLAIN_MESSAGE_ENCODING:
                message = redact(unpack_message(payloads[offset][1]))
                payloads[offset] = (PLAIN_MESSAGE_ENCODING, pack_message(message))
        return codec.encode_like(payloads, body)
    return body
