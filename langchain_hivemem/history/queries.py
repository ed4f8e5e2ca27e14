"""The SQL of stored chat histories."""

from collections.abc import Sequence
from dataclasses import dataclass
from uuid import uuid4

from langchain_hivemem.database import Row, Transaction, all_of

_LAST_USE = (
    "COALESCE((SELECT MAX(added_at) FROM history_messages WHERE session = history_sessions.id), 0)"
)
_SESSIONS = (
    f"SELECT session_id, id, length, user_id, is_user_given, retention, {_LAST_USE}, summary"
    " FROM history_sessions"
)
_ROWS_AT_ONCE = 2000
_BYTES_AT_ONCE = 8_000_000


@dataclass(frozen=True)
class SessionRow:
    """A session. With the defaults it is one that was never written to."""

    session_id: str
    key: int = 0
    """Never used twice, so a reader cannot mix a cleared session with the one that follows it."""
    length: int = 0
    user_id: str | None = None
    is_user_given: int = 0
    retention: int | None = None
    used_at: int = 0
    summary: bytes | None = None

    def has_expired(self, now: int) -> bool:
        return self.retention is not None and self.used_at + self.retention <= now


@dataclass(frozen=True)
class SessionFilter:
    user_id: str | None = None
    unused_since: int | None = None
    expired_at: int | None = None

    def where(self) -> tuple[str, list[object]]:
        sql, parameters = all_of(
            {
                "user_id = ?": self.user_id,
                f"{_LAST_USE} < ?": self.unused_since,
                "expires_at <= ?": self.expired_at,
                f"{_LAST_USE} + retention <= ?": self.expired_at,
            }
        )
        return f"COALESCE(expires_at, 1) <> 0 AND {sql}", parameters


def lock_name(session_id: str) -> str:
    return f"history:{session_id}"


def find(tx: Transaction, session_id: str) -> SessionRow:
    row = tx.one(f"{_SESSIONS} WHERE session_id = ?", session_id)
    return SessionRow(*row) if row else SessionRow(session_id)


def sessions(
    tx: Transaction, chosen: SessionFilter, limit: int, after: int = 0
) -> list[SessionRow]:
    """Return the first of the chosen sessions whose key is above `after`."""
    where, parameters = chosen.where()
    sql = f"{_SESSIONS} WHERE {where} AND id > ? ORDER BY id LIMIT ?"
    return [SessionRow(*row) for row in tx.all(sql, *parameters, after, limit)]


def has_expired_sessions(tx: Transaction, now: int) -> bool:
    return bool(tx.one("SELECT 1 FROM history_sessions WHERE expires_at <= ? LIMIT 1", now))


def count(tx: Transaction, chosen: SessionFilter) -> int:
    where, parameters = chosen.where()
    return int(tx.value(f"SELECT COUNT(*) FROM history_sessions WHERE {where}", *parameters))


def append(tx: Transaction, session: SessionRow, messages: Sequence[bytes], now: int) -> None:
    """Add messages to a session, and store its user and retention as `session` has them."""
    tx.run(
        "INSERT INTO history_sessions"
        " (session_id, length, user_id, is_user_given, retention, expires_at)"
        " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (session_id) DO UPDATE"
        " SET length = excluded.length, user_id = excluded.user_id,"
        " is_user_given = excluded.is_user_given, retention = excluded.retention,"
        " expires_at = excluded.expires_at",
        session.session_id,
        session.length + len(messages),
        session.user_id,
        session.is_user_given,
        session.retention,
        session.retention and now + session.retention,
    )
    key = session.key or find(tx, session.session_id).key
    tx.run_many(
        "INSERT INTO history_messages (session, position, added_at, message) VALUES (?, ?, ?, ?)",
        [(key, at, now, message) for at, message in enumerate(messages, session.length)],
    )


def read(tx: Transaction, session: SessionRow, start: int, stop: int) -> list[Row]:
    """Return the position, time and stored form of each message from `start` up to `stop`."""
    return tx.all(
        "SELECT position, added_at, message FROM history_messages"
        " WHERE session = ? AND position >= ? AND position < ? ORDER BY position",
        session.key,
        start,
        stop,
    )


def first_since(tx: Transaction, session: SessionRow, since: int) -> int:
    """Return the position of the first message added since then, or the session's length."""
    row = tx.one(
        "SELECT position FROM history_messages WHERE session = ? AND added_at >= ?"
        " ORDER BY added_at, position LIMIT 1",
        session.key,
        since,
    )
    return row[0] if row else session.length


def before_replies(tx: Transaction, session: SessionRow, position: int) -> int:
    """Return the last position up to `position` that holds no AI or tool message, or -1."""
    row = tx.one(
        "SELECT position FROM history_messages WHERE session = ? AND position <= ?"
        " AND substr(message, 1, 13) NOT IN (?, ?) ORDER BY position DESC LIMIT 1",
        session.key,
        position,
        b'{"type":"ai",',
        b'{"type":"tool',
    )
    return row[0] if row else -1


def rewrite(tx: Transaction, session: SessionRow, position: int, message: bytes) -> int:
    return tx.run(
        "UPDATE history_messages SET message = ? WHERE session = ? AND position = ?",
        message,
        session.key,
        position,
    )


def save_summary(tx: Transaction, session: SessionRow, summary: bytes) -> None:
    tx.run(
        "UPDATE history_sessions SET summary = ? WHERE id = ? AND session_id = ?",
        summary,
        session.key,
        session.session_id,
    )


def retire(tx: Transaction, session: SessionRow) -> None:
    """Take a session out of use at once, and free its id. `purge` deletes its rows."""
    tx.run(
        "UPDATE history_sessions SET session_id = ?, expires_at = 0, summary = NULL WHERE id = ?",
        f"deleted {uuid4()}",
        session.key,
    )


def purge(tx: Transaction) -> bool:
    """Delete as much of the retired sessions as one short write may. Say if there was any."""
    rows, size = _ROWS_AT_ONCE, _BYTES_AT_ONCE
    retired = tx.all("SELECT id FROM history_sessions WHERE expires_at = 0 LIMIT ?", rows)
    for (key,) in retired:
        newest = tx.all(
            "SELECT position, length(message) FROM history_messages WHERE session = ?"
            " ORDER BY position DESC LIMIT ?",
            key,
            rows,
        )
        start = 0
        for position, length in newest:
            rows, size = rows - 1, size - length
            if rows <= 0 or size <= 0:
                start = position
                break
        tx.run("DELETE FROM history_messages WHERE session = ? AND position >= ?", key, start)
        if start == 0:
            tx.run("DELETE FROM history_sessions WHERE id = ?", key)
        if rows <= 0 or size <= 0:
            break
    return bool(retired)
