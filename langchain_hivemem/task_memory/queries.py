"""Task memory's SQL."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from typing import Literal

from langchain_hivemem.conventions.users import ANYONE, Anyone
from langchain_hivemem.database import Transaction, all_of
from langchain_hivemem.task_memory.artifact import ArtifactRow

Form = Literal["text", "original"]

_COLUMNS = ", ".join(column.name for column in fields(ArtifactRow))
_MARKS = ", ".join("?" for _ in fields(ArtifactRow))
_LIVE = "(expires_at IS NULL OR expires_at > ?)"


@dataclass(frozen=True)
class ArtifactFilter:
    """The artifacts that meet every condition that is given."""

    memory: str | None = None
    namespace: str | None = None
    user_id: str | Anyone = ANYONE
    thread_id: str | None = None
    used_before: int | None = None
    expired_at: int | None = None

    def where(self) -> tuple[str, list[object]]:
        conditions = {
            "memory = ?": self.memory,
            "namespace = ?": self.namespace,
            "user_id = ?": None if self.user_id is ANYONE else self.user_id,
            "thread_id = ?": self.thread_id,
            "used_at <= ?": self.used_before,
            "expires_at <= ?": self.expired_at,
        }
        return all_of(conditions)


def insert(tx: Transaction, entry: ArtifactRow, chunks: Sequence[tuple[Form, int, bytes]]) -> None:
    tx.run(f"INSERT INTO artifacts ({_COLUMNS}) VALUES ({_MARKS})", *astuple(entry))
    tx.run_many(
        "INSERT INTO artifact_chunks (namespace, form, number, data) VALUES (?, ?, ?, ?)",
        [(entry.namespace, *chunk) for chunk in chunks],
    )


def entries(tx: Transaction, selection: ArtifactFilter, now: int) -> list[ArtifactRow]:
    """Return the artifacts that have not expired, newest first."""
    where, values = selection.where()
    rows = tx.all(
        f"SELECT {_COLUMNS} FROM artifacts WHERE {where} AND {_LIVE}"
        " ORDER BY created_at DESC, namespace",
        *values,
        now,
    )
    return [ArtifactRow(*row) for row in rows]


def chunks(tx: Transaction, namespace: str, form: Form, numbers: range) -> list[bytes]:
    rows = tx.all(
        "SELECT data FROM artifact_chunks"
        " WHERE namespace = ? AND form = ? AND number >= ? AND number < ? ORDER BY number",
        namespace,
        form,
        numbers.start,
        numbers.stop,
    )
    return [data for (data,) in rows]


def touch(tx: Transaction, namespace: str, now: int) -> None:
    tx.run(
        "UPDATE artifacts SET used_at = ?, expires_at = retention + ? WHERE namespace = ?",
        now,
        now,
        namespace,
    )


def count(tx: Transaction, selection: ArtifactFilter) -> int:
    where, values = selection.where()
    return int(tx.value(f"SELECT count(*) FROM artifacts WHERE {where}", *values))


def delete(tx: Transaction, selection: ArtifactFilter) -> int:
    where, values = selection.where()
    deleted = tx.all(f"DELETE FROM artifacts WHERE {where} RETURNING namespace", *values)
    tx.run_in(
        "DELETE FROM artifact_chunks WHERE namespace IN (...)",
        values=(namespace for (namespace,) in deleted),
    )
    return len(deleted)
