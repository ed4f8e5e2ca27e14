"""Stored chat histories, and their SQL.

A *session* is one stored history. `StoredSession` reads and adds its messages. `SessionDataset`
lets `core.lifecycle` delete, expire and export sessions.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

from langchain_core.messages import BaseMessage

from langchain_hivemem.compat.runs import current_config, is_history_wrapper
from langchain_hivemem.conversations.session_encoding import decode, encode
from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.lifecycle import Dataset, Record, UserErased
from langchain_hivemem.core.scope import NO_USER, Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.sql import Sql, among
from langchain_hivemem.errors import AccessError, StorageError
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.cuts import Cut
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.trimming import trim_conversation
from langchain_hivemem.messages.images import without_images
from langchain_hivemem.messages.turns import LazyMessages
from langchain_hivemem.utils.text import json_from_stored, json_to_stored

logger = logging.getLogger(__name__)

_PAGE_SIZE = 32
_ROWS_PER_PURGE = 2000
_BYTES_PER_PURGE = 8_000_000

_SELECT_SESSIONS = (
    "SELECT session_id, id, message_count, NULLIF(user_id, ''), is_user_given, retention, used_at,"
    " summary FROM history_sessions"
)
_CONDITIONS = {
    "user_id": "user_id = ?",
    "key": "session_id = ?",
    "idle_since": "used_at <= ?",
    "expired_at": "expires_at <= ?",
}


@dataclass(frozen=True)
class SessionRow:
    """A row of `history_sessions`. The defaults describe a session that was never written to."""

    session_id: str
    id: int = 0
    """Never reused, so a reader cannot confuse a cleared session with the next one of its name."""
    message_count: int = 0
    user_id: str | None = None
    is_user_given: int = 0
    """Whether the owner was passed to the history as `user_id`, and not taken from a run."""
    retention: int | None = None
    used_at: int = 0
    summary: bytes | None = None
    """The window's `Cut`, as JSON."""

    def has_expired(self, now: int) -> bool:
        return self.retention is not None and self.used_at + self.retention <= now


@dataclass(frozen=True)
class _MessageRow:
    """A row of `history_messages`."""

    position: int
    added_at: int
    data: bytes


class StoredSession:
    """The messages of one session. All of them are stored, and only `window` trims them."""

    def __init__(
        self,
        session_id: str,
        storage: Storage,
        options: WindowOptions,
        *,
        user_id: str | None,
        retention: int | None,
    ) -> None:
        self._session_id, self._lock = session_id, lock_name(session_id)
        self._database, self._clock = storage.database, storage.clock
        self._dataset = SessionDataset(storage)
        self._options, self._user_id, self._retention = options, user_id, retention
        self._chain_started_at: int | None = None

    def add(self, messages: Sequence[BaseMessage], now: int, since: int | None) -> None:
        """Append messages. `since` is unused, because old messages stay in the database."""
        encoded = [encode(message) for message in messages]
        scope = self._scope()
        # In `RunnableWithMessageHistory`, the run started when `window` was called.
        started_at, self._chain_started_at = self._chain_started_at, None
        if started_at is None or not is_history_wrapper(current_config()):
            started_at = scope.started_at
        try:
            with self._database.write(self._lock) as tx:
                session = _find(tx, self._session_id)
                if has_expired := session.has_expired(now):
                    _mark_deleted(tx, session, now)
                    session = SessionRow(self._session_id)
                _check_access(scope, session)
                # A run becomes the owner only of a session that it creates.
                if self._user_id is not None or not session.id:
                    is_given = int(self._user_id is not None)
                    session = replace(session, user_id=scope.user_id, is_user_given=is_given)
                lifecycle.check_not_erased(
                    tx, SessionDataset.name, session.user_id or scope.user_id, started_at
                )
                retention = self._retention or session.retention
                _append(tx, replace(session, retention=retention), encoded, now)
        except UserErased:
            logger.warning(
                "The run's user was erased after the run started, so its messages are not saved"
            )
            return
        if has_expired:  # The replaced session's rows must not wait for the next sweep.
            self._dataset.storage.worker.make_due(self._dataset.name)
        if has_expired or self._retention:
            lifecycle.sweep(self._dataset)

    def window(self, since: int | None) -> list[BaseMessage]:
        """Return the trimmed turns that ended at `since` or later, and save any new summary."""
        scope = self._scope()
        if is_history_wrapper(current_config()):
            # `RunnableWithMessageHistory` reads the history before its chain, and adds after it.
            self._chain_started_at = self._chain_started_at or scope.started_at
        with self._database.read() as tx:
            session = self._open(tx, scope)
            first = None if since is None else _first_position_since(tx, session, since)
        cut = Cut.from_dict(json_from_stored(session.summary) if session.summary else None)
        try:
            conversation = Conversation.from_messages(_PagedMessages(self._database, session))
            window = trim_conversation(conversation.from_turn_of(first), self._options, cut=cut)
        except _SessionCleared:
            empty = Conversation.from_messages(LazyMessages([]))
            return trim_conversation(empty, self._options).messages
        # An empty cut is not saved, so a reader with a larger window leaves the summary in place.
        if window.cut not in (cut, Cut()):
            with self._database.write(self._lock) as tx:
                tx.run(
                    "UPDATE history_sessions SET summary = ? WHERE id = ? AND deleted_at IS NULL",
                    json_to_stored(window.cut.to_dict()),
                    session.id,
                )
        return window.messages

    def transcript(self) -> list[BaseMessage]:
        scope = self._scope()
        with self._database.read() as tx:
            session = self._open(tx, scope)
            return [
                _decode(row, session, self._database)
                for start in range(0, session.message_count, _PAGE_SIZE)
                for row in _read_page(tx, session, start)
            ]

    def prune_images(self) -> None:
        scope, changed = self._scope(), 0
        with self._database.read() as tx:
            session = self._open(tx, scope)
        sql = "UPDATE history_messages SET message = ? WHERE session = ? AND position = ?"
        for row in _stream_rows(self._database, session):
            message = _decode(row, session, self._database)
            if (pruned := without_images(message)) is not message:
                encoded = encode(pruned)
                with self._database.write(self._lock) as tx:
                    changed += tx.run(sql, encoded, session.id, row.position)
        if changed:
            self._database.scrub()

    def clear(self) -> None:
        scope = self._scope()
        with self._database.read() as tx:
            self._open(tx, scope)  # This raises for another user's session.
        lifecycle.delete([self._dataset], Selection(scope, key=self._session_id))

    def _scope(self) -> Scope:
        """Return the caller. A history that was given a `user_id` acts as that user."""
        scope = Scope.current()
        if self._user_id and scope.user_id and self._user_id != scope.user_id:
            raise AccessError(
                f"this history has the user_id {self._user_id!r}, and the run {scope.user_id!r}; "
                "create a history for the run's user"
            )
        return replace(scope, user_id=self._user_id) if self._user_id else scope

    def _open(self, tx: Transaction, scope: Scope) -> SessionRow:
        """Return the session if the caller may access it. An expired session is empty."""
        session = _find(tx, self._session_id)
        if session.has_expired(self._clock.now()):
            return SessionRow(self._session_id)
        _check_access(scope, session)
        return session


class SessionDataset(Dataset):
    """All of the sessions at a location."""

    name = "histories"
    table = "history_sessions"
    lock = "deleting histories"
    batch_size = 50

    def where(self, tx: Transaction, selection: Selection) -> Sql:
        # Anyone who can open a session that has no owner can also clear it by its id.
        where, parameters = selection.where(_CONDITIONS, shared=selection.key is not None)
        return f"{where} AND deleted_at IS NULL", parameters

    def mark_deleted(self, tx: Transaction, selection: Selection, keys: Sequence[Any]) -> int:
        listed, ids = among(tx, "id", keys)
        # Locking in a fixed order prevents deadlocks.
        for session_id, *_ in sorted(tx.all(f"{_SELECT_SESSIONS} WHERE {listed}", *ids)):
            tx.lock(lock_name(session_id))
        # A session may have been used since it was listed, so the selection is checked again.
        where, parameters = self.where(tx, selection)
        rows = tx.all(f"{_SELECT_SESSIONS} WHERE {listed} AND {where}", *ids, *parameters)
        for row in rows:
            _mark_deleted(tx, SessionRow(*row), self.storage.clock.now())
        return len(rows)

    def purge(self, tx: Transaction) -> None:
        """Delete messages from newest to oldest, and then the row of each emptied session."""
        rows_left, bytes_left = _ROWS_PER_PURGE, _BYTES_PER_PURGE
        sql = "SELECT id FROM history_sessions WHERE deleted_at IS NOT NULL LIMIT ?"
        for (row_id,) in tx.all(sql, rows_left):
            newest = tx.all(
                "SELECT position, length(message) FROM history_messages WHERE session = ?"
                " ORDER BY position DESC LIMIT ?",
                row_id,
                rows_left,
            )
            start = 0
            for position, size in newest:
                rows_left, bytes_left = rows_left - 1, bytes_left - size
                if rows_left <= 0 or bytes_left <= 0:
                    start = position
                    break
            tx.run(
                "DELETE FROM history_messages WHERE session = ? AND position >= ?", row_id, start
            )
            if start == 0:
                tx.run("DELETE FROM history_sessions WHERE id = ?", row_id)
            if rows_left <= 0 or bytes_left <= 0:
                break

    def export(self, selection: Selection) -> Iterator[Record]:
        """Yield a `session` record for each session, followed by its `message` records."""
        database, clock = self.storage.database, self.storage.clock
        with database.read() as tx:
            where, parameters = self.where(tx, selection)
            rows = tx.all(f"{_SELECT_SESSIONS} WHERE {where} ORDER BY id", *parameters)
        for session in (SessionRow(*row) for row in rows):
            summary = session.summary and json_from_stored(session.summary)
            yield {
                "type": "session",
                "session_id": session.session_id,
                "user_id": session.user_id,
                "summary": summary,
            }
            for row in _stream_rows(database, session):
                yield {
                    "type": "message",
                    "session_id": session.session_id,
                    "at": clock.moment(row.added_at).isoformat(),
                    "value": json_from_stored(row.data),
                }


class _SessionCleared(Exception):
    """The session was cleared while it was being read."""


class _PagedMessages:
    """A session's messages, loaded a page at a time as the window asks for them.

    Each page is read in its own transaction, because a user's token counter runs in between.
    """

    def __init__(self, database: Database, session: SessionRow) -> None:
        self._database = database
        self._session = session
        self._rows: dict[int, _MessageRow] = {}
        self._messages: dict[int, BaseMessage] = {}

    def __len__(self) -> int:
        return self._session.message_count

    def __getitem__(self, position: int) -> BaseMessage:
        if position not in self._messages:
            if position not in self._rows:
                self._load_page_of(position)
            row = self._rows.pop(position)
            self._messages[position] = _decode(row, self._session, self._database)
        return self._messages[position]

    def before_replies(self, position: int) -> int:
        """Return the last position up to `position` that holds no AI or tool message, or -1."""
        # `encode` writes the type first, so the start of a stored message identifies it.
        with self._database.read() as tx:
            row = tx.one(
                "SELECT position FROM history_messages WHERE session = ? AND position <= ?"
                " AND substr(message, 1, 13) NOT IN (?, ?) ORDER BY position DESC LIMIT 1",
                self._session.id,
                position,
                b'{"type":"ai",',
                b'{"type":"tool',
            )
        return row[0] if row else -1

    def _load_page_of(self, position: int) -> None:
        stop = position + 1 + (len(self) - 1 - position) % _PAGE_SIZE  # Pages count from the end.
        with self._database.read() as tx:
            rows = _read_page(tx, self._session, stop - _PAGE_SIZE)
        self._rows.update((row.position, row) for row in rows)
        if position not in self._rows:
            raise _SessionCleared


def _check_access(scope: Scope, session: SessionRow) -> None:
    # The application has to name the owner in two cases: if the owner was passed as `user_id`, and
    # inside any chain, because there the messages may reach a model.
    strict = bool(session.is_user_given) or scope.started_at is not None
    if not scope.allows(session, shared=True, strict=strict):
        owner = "another user" if scope.user_id else "a user"
        advice = "use another session_id" if scope.user_id else "pass user_id"
        raise AccessError(f"the session {session.session_id!r} belongs to {owner}; {advice}")


def lock_name(session_id: str) -> str:
    return f"history:{session_id}"


def _find(tx: Transaction, session_id: str) -> SessionRow:
    row = tx.one(f"{_SELECT_SESSIONS} WHERE session_id = ? AND deleted_at IS NULL", session_id)
    return SessionRow(*row) if row else SessionRow(session_id)


def _append(tx: Transaction, session: SessionRow, messages: Sequence[bytes], now: int) -> None:
    """Add messages to a session, and save its owner and retention."""
    used_at = max(now, session.used_at)
    tx.run(
        "INSERT INTO history_sessions"
        " (session_id, message_count, user_id, is_user_given, retention, used_at, expires_at)"
        " VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (session_id) DO UPDATE"
        " SET message_count = excluded.message_count, user_id = excluded.user_id,"
        " is_user_given = excluded.is_user_given, retention = excluded.retention,"
        " used_at = excluded.used_at, expires_at = excluded.expires_at",
        session.session_id,
        session.message_count + len(messages),
        session.user_id or NO_USER,
        session.is_user_given,
        session.retention,
        used_at,
        session.retention and used_at + session.retention,
    )
    row_id = session.id or _find(tx, session.session_id).id
    tx.run_many(
        "INSERT INTO history_messages (session, position, added_at, message) VALUES (?, ?, ?, ?)",
        [
            (row_id, position, now, message)
            for position, message in enumerate(messages, session.message_count)
        ],
    )


def _mark_deleted(tx: Transaction, session: SessionRow, now: int) -> None:
    """Hide a session, and rename it so that its id can be used again at once."""
    tx.run(
        "UPDATE history_sessions SET session_id = ?, deleted_at = ?, summary = NULL WHERE id = ?",
        f"deleted {uuid4()}",
        now,
        session.id,
    )


def _read_page(tx: Transaction, session: SessionRow, start: int) -> list[_MessageRow]:
    rows = tx.all(
        "SELECT position, added_at, message FROM history_messages"
        " WHERE session = ? AND position >= ? AND position < ? ORDER BY position",
        session.id,
        start,
        start + _PAGE_SIZE,
    )
    return [_MessageRow(*row) for row in rows]


def _stream_rows(database: Database, session: SessionRow) -> Iterator[_MessageRow]:
    """Yield the rows of all pages, with no transaction open between them."""
    for start in range(0, session.message_count, _PAGE_SIZE):
        with database.read() as tx:
            rows = _read_page(tx, session, start)
        yield from rows


def _first_position_since(tx: Transaction, session: SessionRow, since: int) -> int:
    """Return the position of the first message added since `since`, or the number of messages."""
    row = tx.one(
        "SELECT position FROM history_messages WHERE session = ? AND added_at >= ?"
        " ORDER BY added_at, position LIMIT 1",
        session.id,
        since,
    )
    return row[0] if row else session.message_count


def _decode(row: _MessageRow, session: SessionRow, database: Database) -> BaseMessage:
    try:
        return decode(row.data)
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        raise StorageError(
            f"message {row.position} of the session {session.session_id!r} in {database.name} is "
            "damaged; restore it from a backup, or clear() the session"
        ) from error
