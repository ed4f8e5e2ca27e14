"""What erasing a user needs to know: whether a file holds their data, and what was erased when.

These tables outlive the data, so they hold digests. An id can be personal data.
"""

from collections.abc import Collection
from hashlib import blake2b
from urllib.parse import unquote

from langchain_hivemem.database.backend import Transaction


def lock_name(user_id: str) -> str:
    return f"user {user_id}"


def digest(*names: str) -> bytes:
    """Return the key of a user id, or of the names that identify something else that is erased."""
    key = "\0".join(names).encode(errors="surrogatepass")
    return blake2b(key, digest_size=16, person=b"hivemem user").digest()


def record_erasures(tx: Transaction, digests: Collection[bytes], erased_at: int) -> None:
    tx.run_many(
        "INSERT INTO erasures VALUES (?, ?)"
        " ON CONFLICT (digest) DO UPDATE SET erased_at = excluded.erased_at",
        [(key, erased_at) for key in sorted(digests)],
    )


def erasure_times(tx: Transaction, digests: Collection[bytes]) -> dict[bytes, int]:
    sql = "SELECT digest, erased_at FROM erasures WHERE digest IN (...)"
    return dict(tx.all_in(sql, values=digests))


def was_erased_since(tx: Transaction, user_id: str, dataset: str, time: int) -> bool:
    """Return whether a user was erased from a dataset at or after a time."""
    # An erasure of format 2 names no dataset, and counts for all of them.
    times = erasure_times(tx, [digest(dataset, user_id), digest(user_id)])
    return any(erased_at >= time for erased_at in times.values())


def is_in_file(tx: Transaction, user_id: str) -> bool:
    """Return whether the SQLite file has held a user's data since it was last vacuumed."""
    return bool(tx.one("SELECT 1 FROM users_in_file WHERE digest = ?", digest(user_id)))


def set_in_file(tx: Transaction, user_id: str, is_in: bool) -> None:
    if is_in:
        tx.run("INSERT INTO users_in_file VALUES (?) ON CONFLICT DO NOTHING", digest(user_id))
    else:
        tx.run("DELETE FROM users_in_file WHERE digest = ?", digest(user_id))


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
            set_in_file(tx, user_id, True)
