"""The SQL for stored chat histories. A *session* is one stored history."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from uuid import uuid4

from langchain_core.messages import BaseMessage

from langchain_hivemem.conversations.session_encoding import decode, encode
from langchain_hivemem.core import forgotten
from langchain_hivemem.core.scope import NO_TENANT, NO_USER, Selection
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.cipher import AlteredData, Cipher
from langchain_hivemem.database.sql import Sql, among, every
from langchain_hivemem.errors import StorageError
from langchain_hivemem.messages.turns import forgotten_flags

PAGE_SIZE = 32

_SELECT = """
    SELECT session_id, id, message_count, NULLIF(user_id, ''), is_user_given, retention, used_at,
           history_key, is_temporary, run_thread_id, revision, NULLIF(tenant_id, '')
    FROM history_sessions
"""
_SELECT_MESSAGES = "SELECT position, added_at, message FROM history_messages WHERE session = ?"
_CONDITIONS = {
    "user_id": "user_id = ?",
    "key": "session_id = ?",
    "thread_id": "session_id = ?",
    "history_key": "history_key = ?",
    "temporary": "is_temporary = ?",
    "idle_since": "used_at <= ?",
    "live_at": "(expires_at IS NULL OR expires_at > ?)",
    "expired_at": "expires_at <= ?",
}


class UnreadableSession(StorageError):
    """One of a session's messages is damaged."""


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
    history_key: str | None = None
    """Only a hive gives a session one."""
    is_temporary: int = 0
    run_thread_id: str | None = None
    """For a hive's session with no owner, the thread or session of its first run."""
    revision: int = 0
    """A random number that changes when a stored message is changed or forgotten."""
    tenant_id: str | None = None

    @property
    def thread_id(self) -> str:
        return self.session_id

    @property
    def conversation(self) -> int:
        return -self.id

    def has_expired(self, now: int) -> bool:
        return self.retention is not None and self.used_at + self.retention <= now


@dataclass(frozen=True)
class MessageRow:
    """A row of `history_messages`."""

    session_id: str
    position: int
    added_at: int
    stored: bytes
    cipher: Cipher

    @property
    def data(self) -> bytes:
        return self.cipher.decrypt(self.stored)

    def message(self) -> BaseMessage:
        try:
            return decode(self.data)
        except (AlteredData, ValueError, TypeError, KeyError, ArithmeticError) as error:
            raise UnreadableSession(
                f"message {self.position} of the session {self.session_id!r} is damaged; "
                "restore it from a backup, or clear() the session"
            ) from error

    def message_with_id(self) -> BaseMessage:
        """Return the message as search shows it. It needs an id, by which it can be forgotten."""
        message = self.message()
        if not message.id:
            key = f"{self.session_id} {self.position} {self.added_at}".encode()
            message.id = f"history-{blake2b(key, digest_size=12).hexdigest()}"
        return message


def lock_name(session_id: str) -> str:
    return f"history:{session_id}"


def condition(selection: Selection, *, shared: bool = False) -> Sql:
    """Return the condition on `history_sessions` for the selected ones that are not deleted."""
    return every([selection.where(_CONDITIONS, shared=shared), ("deleted_at IS NULL", [])])


def select(tx: Transaction, *conditions: Sql) -> list[SessionRow]:
    where, parameters = every(conditions)
    return [SessionRow(*row) for row in tx.all(f"{_SELECT} WHERE {where} ORDER BY id", *parameters)]


def find(tx: Transaction, session_id: str) -> SessionRow:
    rows = select(tx, ("session_id = ? AND deleted_at IS NULL", [session_id]))
    return rows[0] if rows else SessionRow(session_id)


def with_ids(tx: Transaction, ids: Collection[int]) -> list[SessionRow]:
    """Return the sessions that have these row ids, and are not deleted."""
    return select(tx, among(tx, "id", ids), ("deleted_at IS NULL", [])) if ids else []


def append(tx: Transaction, session: SessionRow, messages: Sequence[bytes], now: int) -> int:
    """Add encoded messages to a session, and save its other columns. Return its row's id."""
    used_at = max(now, session.used_at)
    columns = {
        "message_count": session.message_count + len(messages),
        "user_id": session.user_id or NO_USER,
        "tenant_id": session.tenant_id or NO_TENANT,
        "is_user_given": session.is_user_given,
        "retention": session.retention,
        "used_at": used_at,
        "expires_at": session.retention and used_at + session.retention,
        "history_key": session.history_key,
        "is_temporary": session.is_temporary,
        "run_thread_id": session.run_thread_id,
    }
    if session.id:
        update(tx, session, columns)
    else:
        tx.run(
            f"INSERT INTO history_sessions (session_id, {', '.join(columns)})"
            f" VALUES (?{', ?' * len(columns)})",
            session.session_id,
            *columns.values(),
        )
    row_id = session.id or find(tx, session.session_id).id
    tx.run_many(
        "INSERT INTO history_messages (session, position, added_at, message) VALUES (?, ?, ?, ?)",
        [
            (row_id, position, now, tx.cipher.encrypt(message))
            for position, message in enumerate(messages, session.message_count)
        ],
    )
    return row_id


def update(tx: Transaction, session: SessionRow, columns: Mapping[str, object]) -> None:
    assignments = ", ".join(f"{column} = ?" for column in columns)
    tx.run(f"UPDATE history_sessions SET {assignments} WHERE id = ?", *columns.values(), session.id)


def replace_message(
    tx: Transaction, session: SessionRow, position: int, message: BaseMessage
) -> int:
    sql = "UPDATE history_messages SET message = ? WHERE session = ? AND position = ?"
    return tx.run(sql, tx.cipher.encrypt(encode(message)), session.id, position)


def mark_changed(tx: Transaction, session: SessionRow, *, keep_summary: bool = False) -> None:
    """Make every process's search read a session again, and its window summarize it again."""
    summary = {} if keep_summary else {"summary": None}
    update(tx, session, {"revision": secrets.randbits(62), **summary})


def mark_deleted(tx: Transaction, session: SessionRow, now: int) -> None:
    """Hide a session, and rename it so that its id can be used again at once."""
    update(tx, session, {"session_id": f"deleted {uuid4()}", "deleted_at": now, "summary": None})


def assign_history_key(tx: Transaction, history_key: str) -> int:
    """Give a history key to every user's session that has none, and return how many there were.

    A session with no owner is left out, because any user may have written to it.
    """
    where = "history_key IS NULL AND user_id <> '' AND deleted_at IS NULL"
    return tx.run(f"UPDATE history_sessions SET history_key = ? WHERE {where}", history_key)


def rename_history_key(tx: Transaction, old: str, new: str) -> int:
    sql = "UPDATE history_sessions SET history_key = ? WHERE history_key = ? AND deleted_at IS NULL"
    return tx.run(sql, new, old)


def summary(tx: Transaction, session: SessionRow) -> bytes | None:
    """Return the `Cut` of the history's own window, as JSON."""
    stored: bytes | None = tx.value("SELECT summary FROM history_sessions WHERE id = ?", session.id)
    return stored and tx.cipher.decrypt(stored)


def save_summary(tx: Transaction, session: SessionRow, summary: bytes) -> None:
    """Save a summary, unless the session has been changed or deleted since it was read."""
    tx.run(
        "UPDATE history_sessions SET summary = ?"
        " WHERE id = ? AND revision = ? AND deleted_at IS NULL",
        tx.cipher.encrypt(summary),
        session.id,
        session.revision,
    )


def rows_between(tx: Transaction, session: SessionRow, start: int, stop: int) -> list[MessageRow]:
    return _message_rows(tx, session, "position >= ? AND position < ?", start, stop)


def rows_at(tx: Transaction, session: SessionRow, positions: Collection[int]) -> list[MessageRow]:
    where, parameters = among(tx, "position", positions)
    return _message_rows(tx, session, where, *parameters)


def all_rows(tx: Transaction, session: SessionRow) -> Iterator[MessageRow]:
    for start in range(0, session.message_count, PAGE_SIZE):
        yield from rows_between(tx, session, start, start + PAGE_SIZE)


def stream_rows(database: Database, session: SessionRow) -> Iterator[MessageRow]:
    """Yield the rows of all pages, with no transaction open between them."""
    for start in range(0, session.message_count, PAGE_SIZE):
        with database.read() as tx:
            rows = rows_between(tx, session, start, start + PAGE_SIZE)
        yield from rows


def forgotten_positions(tx: Transaction, session: SessionRow) -> set[int]:
    """Return the positions of the forgotten turns' messages. If there are any, this reads all."""
    digests = forgotten.read(tx, [session.session_id])[session.session_id]
    if not digests:
        return set()
    flags = forgotten_flags((row.message_with_id() for row in all_rows(tx, session)), digests)
    return {position for position, is_forgotten in enumerate(flags) if is_forgotten}


def first_position_since(tx: Transaction, session: SessionRow, since: int) -> int:
    """Return the position of the first message added since `since`, or the number of messages."""
    row = tx.one(
        "SELECT position FROM history_messages WHERE session = ? AND added_at >= ?"
        " ORDER BY added_at, position LIMIT 1",
        session.id,
        since,
    )
    return row[0] if row else session.message_count


def before_replies(tx: Transaction, session: SessionRow, position: int) -> int:
    """Return the last position up to `position` that may hold no AI or tool message, or -1."""
    # `encode` writes the type first, so the start of a stored message identifies it.
    if tx.cipher:
        return position
    row = tx.one(
        "SELECT position FROM history_messages WHERE session = ? AND position <= ?"
        " AND substr(message, 1, 13) NOT IN (?, ?) ORDER BY position DESC LIMIT 1",
        session.id,
        position,
        b'{"type":"ai",',
        b'{"type":"tool',
    )
    return row[0] if row else -1


def _message_rows(
    tx: Transaction, session: SessionRow, where: str, *parameters: object
) -> list[MessageRow]:
    rows = tx.all(f"{_SELECT_MESSAGES} AND {where} ORDER BY position", session.id, *parameters)
    return [MessageRow(session.session_id, at, time, data, tx.cipher) for at, time, data in rows]
