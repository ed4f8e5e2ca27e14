"""Task memory's SQL.

A row whose `memory` is empty is hidden: its chunks are still being written, or being deleted. No
handle names it, and it has an expiry time, so that a sweep removes it if its process dies.

An artifact's content as chunks, a few megabytes of them to a transaction.

Deleting artifacts. A selection that names no memory reaches those of all.

One transaction hides all that are selected, so a deletion is all or nothing. Their chunks then go
in short ones, and a sweep finishes what a crash leaves.

Counting, deleting and exporting a user's artifacts, and deleting idle ones, in every memory.
"""

import mimetypes
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from datetime import timedelta
from typing import Any, TypeVar

import zstandard

from langchain_hivemem.core.arguments import duration, identifier
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.scope import ANYONE, Anyone
from langchain_hivemem.database import Database, Transaction, all_of
from langchain_hivemem.errors import StorageError
from langchain_hivemem.task_memory.artifact import ArtifactRow, UnknownHandle
from langchain_hivemem.utils.batches import batched_by_size
from langchain_hivemem.utils.text import from_stored, to_stored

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


def read_chunks(tx: Transaction, namespace: str, form: str, numbers: range) -> list[bytes]:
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
    return next(iter(read_chunks(tx, namespace, form, range(1))), None)


def chunk_sizes(tx: Transaction, namespaces: Sequence[str]) -> dict[ChunkKey, int]:
    rows = tx.all_in(
        "SELECT namespace, form, number, length(data) FROM artifact_chunks"
        " WHERE namespace IN (...)",
        values=namespaces,
    )
    return {(namespace, form, number): size for namespace, form, number, size in rows}


def delete_chunks(tx: Transaction, keys: Sequence[ChunkKey]) -> None:
    tx.run_many("DELETE FROM artifact_chunks WHERE namespace = ? AND form = ? AND number = ?", keys)


Item = TypeVar("Item")

TEXT, ORIGINAL = "text", "original"
TRANSACTION_BYTES = 8_000_000

_CHUNK = 65_536  # Characters or bytes. Part of the storage format.
_CHUNKS_PER_READ = 64


def packed(form: str, content: str | bytes) -> Iterator[Chunk]:
    compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
    for number, start in enumerate(range(0, len(content), _CHUNK)):
        piece = content[start : start + _CHUNK]
        yield form, number, compress(to_stored(piece) if isinstance(piece, str) else piece)


def in_batches(
    items: Iterable[Item], size: Callable[[Item], int]
) -> Iterator[tuple[list[Item], bool]]:
    """Yield what each transaction takes, and whether it is the last. There is at least one."""
    batches = batched_by_size(items, size, TRANSACTION_BYTES)
    batch = next(batches, [])
    for following in batches:
        yield batch, False
        batch = following
    yield batch, True


def read_bytes(
    database: Database, entry: ArtifactRow, form: str, stop: int, start: int = 0
) -> Iterator[bytes]:
    """Yield the chunks that hold a range. No transaction is open between them."""
    decompress = zstandard.ZstdDecompressor().decompress
    numbers = range(start // _CHUNK, -(-stop // _CHUNK))
    for at in range(0, len(numbers), _CHUNKS_PER_READ):
        wanted = numbers[at : at + _CHUNKS_PER_READ]
        with database.read() as tx:
            found = read_chunks(tx, entry.namespace, form, wanted)
        if len(found) != len(wanted):
            raise UnknownHandle(f"{entry.handle} has been deleted")
        try:
            yield from map(decompress, found)
        except zstandard.ZstdError:
            raise StorageError(
                f"{entry.handle} is damaged in {database.name}; restore it from a backup"
            ) from None


def read_text(
    database: Database, entry: ArtifactRow, form: str, stop: int, start: int = 0
) -> Iterator[str]:
    """Yield a range of characters, in pieces."""
    at = start - start % _CHUNK
    for piece in map(from_stored, read_bytes(database, entry, form, stop, start)):
        yield piece[max(start - at, 0) : stop - at]
        at += _CHUNK


def read_data(database: Database, entry: ArtifactRow) -> Iterator[bytes]:
    """Yield the bytes that an artifact was given as."""
    if entry.has_original:
        return read_bytes(database, entry, ORIGINAL, entry.size)
    return read_bytes(database, entry, TEXT, entry.characters or 0)


# It keeps two deletions from taking PostgreSQL's rows in opposite orders.
_LOCK = "artifacts"
_ARTIFACTS_PER_TRANSACTION = 200


def of_user(user_id: object) -> ArtifactFilter:
    return ArtifactFilter(user_id=identifier(user_id, "user_id"))


def idle_for(older_than: timedelta, clock: Clock, memory: str | None = None) -> ArtifactFilter:
    return ArtifactFilter(memory, used_before=clock.now() - duration(older_than, "older_than"))


def count_selected(database: Database, selection: ArtifactFilter) -> int:
    with database.read() as tx:
        return count(tx, selection)


def delete_selected(database: Database, selection: ArtifactFilter) -> int:
    """Delete artifacts, and their traces in SQLite's log. Return how many there were."""
    if deleted := delete_selected_rows(database, selection):
        database.scrub()
    return deleted


def delete_selected_rows(database: Database, selection: ArtifactFilter) -> int:
    with database.write(_LOCK) as tx:
        deleted = discard(tx, selection)
        done = _purge_some(tx)
    while not done:
        with database.write(_LOCK) as tx:
            done = _purge_some(tx)
    return deleted


def delete_unused_chunks(database: Database, sizes: Mapping[ChunkKey, int]) -> None:
    """Delete chunks that their artifact no longer uses."""
    for keys, _ in in_batches(sizes, sizes.__getitem__) if sizes else ():
        with database.write(_LOCK) as tx:
            delete_chunks(tx, keys)


def _purge_some(tx: Transaction) -> bool:
    """Delete some of what is discarded, and say whether that was all."""
    namespaces = discarded(tx, _ARTIFACTS_PER_TRANSACTION)
    sizes = chunk_sizes(tx, namespaces)
    keys, is_last = next(in_batches(sizes, sizes.__getitem__))
    delete_chunks(tx, keys)
    if is_last:
        delete_rows(tx, namespaces)
    return is_last and len(namespaces) < _ARTIFACTS_PER_TRANSACTION


def count_user(database: Database, user_id: str) -> int:
    return count_selected(database, of_user(user_id))


def delete_user(database: Database, user_id: str) -> int:
    return delete_selected_rows(database, of_user(user_id))


def count_idle(database: Database, before: int) -> int:
    return count_selected(database, ArtifactFilter(used_before=before))


def delete_idle(database: Database, before: int) -> int:
    return delete_selected_rows(database, ArtifactFilter(used_before=before))


def export(database: Database, user_id: str) -> Iterator[tuple[dict[str, Any], Iterator[bytes]]]:
    """Yield each artifact's record and its bytes, oldest first. `file` is a safe name for them."""
    with database.read() as tx:
        rows = entries(tx, of_user(user_id))
    clock, types = Clock(), mimetypes.MimeTypes()
    for entry in reversed(rows):
        extension = types.guess_extension(entry.media_type, strict=False) or ""
        record = {
            "handle": entry.handle,
            "file": entry.namespace + extension,
            "media_type": entry.media_type,
            "size": entry.size,
            "sealed": bool(entry.sealed),
            "user_id": entry.user_id,
            "thread_id": entry.thread_id,
            "tool": entry.tool,
            "created_at": clock.moment(entry.created_at).isoformat(),
            "used_at": clock.moment(entry.used_at).isoformat(),
        }
        yield record, read_data(database, entry)
