"""The `users` table, which records what erasing a user needs to know.

It outlives the user's data, so it holds a digest of each id. An id can be personal data.
"""

from dataclasses import dataclass
from hashlib import blake2b
from urllib.parse import unquote

from langchain_hivemem.database.backend import Transaction


@dataclass(frozen=True)
class UserRow:
    has_traces: bool = False
    """The SQLite file has held this user's data since it was last vacuumed."""
    erased_at: int | None = None


def lock_name(user_id: str) -> str:
    return f"user {user_id}"


def read(tx: Transaction, user_id: str) -> UserRow:
    row = tx.one("SELECT has_traces, erased_at FROM users WHERE digest = ?", _digest(user_id))
    return UserRow(bool(row[0]), row[1]) if row else UserRow()


def save(tx: Transaction, user_id: str, *, has_traces: bool, erased_at: int | None = None) -> None:
    """Save a user's row. Without `erased_at`, the stored time is kept."""
    tx.run(
        "INSERT INTO users VALUES (?, ?, ?) ON CONFLICT (digest) DO UPDATE"
        " SET has_traces = excluded.has_traces,"
        " erased_at = COALESCE(excluded.erased_at, users.erased_at)",
        _digest(user_id),
        int(has_traces),
        erased_at,
    )


def delete_erased_before(tx: Transaction, time: int) -> None:
    tx.run("DELETE FROM users WHERE has_traces = 0 AND erased_at < ?", time)


def users_with_rows(tx: Transaction) -> set[str]:
    """Return every user who owns a row in any part."""
    tables = ("threads", "history_sessions", "artifacts", "learning_queue")
    sql = " UNION ".join(f"SELECT user_id FROM {table}" for table in tables)
    users = {user_id for (user_id,) in tx.all(sql)}
    for (path,) in tx.all("SELECT path FROM store_namespaces"):
        if path.startswith(b"user_notes."):
            users.add(unquote(path.split(b".")[1]))
    return users - {None, ""}


def record_all(tx: Transaction) -> None:
    """Record that the file holds data of each such user, after rows were added in bulk."""
    if tx.dialect == "sqlite":  # Only SQLite's files are vacuumed by this package.
        for user_id in users_with_rows(tx):
            save(tx, user_id, has_traces=True)


def _digest(user_id: str) -> bytes:
    return blake2b(user_id.encode(), digest_size=16, person=b"hivemem user").digest()
