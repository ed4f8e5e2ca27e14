"""Task memory's SQL.

A row whose `memory` is empty is hidden: its chunks are still being written, or being deleted. No
handle names it, and it has an expiry time, so that a sweep removes it if its process dies.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace

from langchain_hivemem.core.scope import ANYONE, Anyone
from langchain_hivemem.database import Transaction, all_of
from langchain_hivemem.task_memory.artifact import ArtifactRow

Chunk = tuple[str, int, bytes]
"""Its form, its number and its data."""
ChunkKey = tuple[str, str, int]
"""Its artifact's namespace, its form and its number."""

_COLUMNS = ", ".join(column.name for column in fields(ArtifactRow))
_MARKS = ", ".join("?" for _ in fields(ArtifactRow))
_SHOWN, _HIDDEN = "memory <> ''", "memory = ''"
_DISCARDED = f"{_HIDDEN} AND expires_at = 0"


@dataclass(frozen=True)
class ArtifactFilter:
    """The artifacts that meet every condition that is given."""

    memory: str | None = None
    namespace: str | None = None
    user_id: str | Anyone = ANYONE
    thread_id: str | None = None
    used_before: int | None = None
    expired_at: int | None = None
    live_at: int | None = None

    def where(self) -> tuple[str, list[object]]:
        conditions = {
            "memory = ?": self.memory,
            "namespace = ?": self.namespace,
            "user_id = ?": None if self.user_id is ANYONE else self.user_id,
            "thread_id = ?": self.thread_id,
            "used_at <= ?": self.used_before,
            "expires_at <= ?": self.expired_at,
            "(expires_at IS NULL OR expires_at > ?)": self.live_at,
        }
        return all_of(conditions)


def lock(namespace: str) -> str:
    """Name an artifact's lock. On PostgreSQL, writes that name none share a few connections."""
    return f"artifact {namespace}"


def insert(tx: Transaction, entry: ArtifactRow) -> None:
    tx.run(f"INSERT INTO artifacts ({_COLUMNS}) VALUES ({_MARKS})", *astuple(entry))


def as_draft(entry: ArtifactRow, deadline: int) -> ArtifactRow:
    return replace(entry, memory="", used_at=deadline, expires_at=deadline)


def update_draft(tx: Transaction, row: ArtifactRow) -> bool:
    """Renew or publish a draft. Say whether it was still there, and not discarded."""
    sql = (
        "UPDATE artifacts SET memory = ?, used_at = ?, expires_at = ?"
        " WHERE namespace = ? AND expires_at <> 0"
    )
    return bool(tx.run(sql, row.memory, row.used_at, row.expires_at, row.namespace))


def hold(tx: Transaction, namespace: str) -> bool:
    """Keep an artifact from being deleted until the transaction ends. Say whether it exists."""
    sql = f"UPDATE artifacts SET used_at = used_at WHERE namespace = ? AND {_SHOWN}"
    return bool(tx.run(sql, namespace))


def entries(tx: Transaction, selection: ArtifactFilter) -> list[ArtifactRow]:
    """Return artifacts, newest first."""
    where, values = selection.where()
    rows = tx.all(
        f"SELECT {_COLUMNS} FROM artifacts WHERE {where} AND {_SHOWN}"
        " ORDER BY created_at DESC, namespace",
        *values,
    )
    return [ArtifactRow(*row) for row in rows]


def touch(tx: Transaction, namespace: str, now: int) -> None:
    tx.run(
        "UPDATE artifacts SET used_at = ?, expires_at = retention + ?"
        f" WHERE namespace = ? AND {_SHOWN}",
        now,
        now,
        namespace,
    )


def count(tx: Transaction, selection: ArtifactFilter, *, with_hidden: bool = False) -> int:
    where, values = selection.where()
    shown = "TRUE" if with_hidden else _SHOWN
    return int(tx.value(f"SELECT count(*) FROM artifacts WHERE {where} AND {shown}", *values))


def discard(tx: Transaction, selection: ArtifactFilter) -> int:
    """Hide artifacts and drafts for deletion, and return how many artifacts there were."""
    where, values = selection.where()
    # With no retention left, a row stays expired even if a worker of format 1 touches it.
    sql = f"UPDATE artifacts SET memory = '', retention = 0, expires_at = 0 WHERE {where} AND "
    # Drafts come first, so that one that is published meanwhile is found as an artifact.
    tx.run(sql + _HIDDEN, *values)
    return tx.run(sql + _SHOWN, *values)


def discarded(tx: Transaction, limit: int) -> list[str]:
    rows = tx.all(f"SELECT namespace FROM artifacts WHERE {_DISCARDED} LIMIT ?", limit)
    return [namespace for (namespace,) in rows]


def delete_rows(tx: Transaction, namespaces: Sequence[str]) -> None:
    tx.run_in("DELETE FROM artifacts WHERE namespace IN (...)", values=namespaces)


def insert_chunks(tx: Transaction, namespace: str, chunks: Sequence[Chunk]) -> None:
    tx.run_many(
        "INSERT INTO artifact_chunks (namespace, form, number, data) VALUES (?, ?, ?, ?)",
        [(namespace, *chunk) for chunk in chunks],
    )


def chunks(tx: Transaction, namespace: str, form: str, numbers: range) -> list[bytes]:
    rows = tx.all(
        "SELECT data FROM artifact_chunks"
        " WHERE namespace = ? AND form = ? AND number >= ? AND number < ? ORDER BY number",
        namespace,
        form,
        numbers.start,
        numbers.stop,
    )
    return [data for (data,) in rows]


def chunk(tx: Transaction, namespace: str, form: str) -> bytes | None:
    """Return the chunk of a form that has only one."""
    return next(iter(chunks(tx, namespace, form, range(1))), None)


def chunk_sizes(tx: Transaction, namespaces: Sequence[str]) -> dict[ChunkKey, int]:
    rows = tx.all_in(
        "SELECT namespace, form, number, length(data) FROM artifact_chunks"
        " WHERE namespace IN (...)",
        values=namespaces,
    )
    return {(namespace, form, number): size for namespace, form, number, size in rows}


def delete_chunks(tx: Transaction, keys: Sequence[ChunkKey]) -> None:
    tx.run_many("DELETE FROM artifact_chunks WHERE namespace = ? AND form = ? AND number = ?", keys)
