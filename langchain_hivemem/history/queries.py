"""The SQL of stored chat histories."""

from collections.abc import Sequence
from dataclasses import dataclass

from langchain_hivemem.database import Row, Transaction


@dataclass(frozen=True)
class SessionRow:
    session_id: str
    key: int
    """Never used twice, so a reader cannot mix a cleared session with the one that follows it."""
    length: int


def find(tx: Transaction, session_id: str) -> SessionRow:
    """Return a session. One that was never written to is empty, and has a key that no row has."""
    row = tx.one("SELECT id, length FROM history_sessions WHERE session_id = ?", session_id)
    return SessionRow(session_id, *(row or (0, 0)))


def append(tx: Transaction, session_id: str, messages: Sequence[bytes], now: int) -> None:
    [(key, length)] = tx.all(
        "INSERT INTO history_sessions (session_id, length) VALUES (?, ?)"
        " ON CONFLICT (session_id) DO UPDATE SET length = history_sessions.length + excluded.length"
        " RETURNING id, length",
        session_id,
        len(messages),
    )
    tx.run_many(
        "INSERT INTO history_messages (session, position, added_at, message) VALUES (?, ?, ?, ?)",
        [(key, at, now, message) for at, message in enumerate(messages, length - len(messages))],
    )


def read(tx: Transaction, session: SessionRow, start: int, stop: int) -> list[Row]:
    """Return the position and the stored form of each message from `start` up to `stop`."""
    return tx.all(
        "SELECT position, message FROM history_messages"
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


def rewrite(tx: Transaction, session: SessionRow, position: int, message: bytes) -> int:
    return tx.run(
        "UPDATE history_messages SET message = ? WHERE session = ? AND position = ?",
        message,
        session.key,
        position,
    )


def delete(tx: Transaction, session: SessionRow) -> int:
    tx.run("DELETE FROM history_messages WHERE session = ?", session.key)
    return tx.run("DELETE FROM history_sessions WHERE id = ?", session.key)
