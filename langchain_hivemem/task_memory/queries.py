"""Task memory's SQL: artifacts, and their content in compressed chunks.

A row whose `memory` column is empty is hidden, because no handle can name it. It is either a draft,
whose chunks are still being written, or marked as deleted. A draft has an expiry time, so that a
sweep removes it if its process dies.
"""

import mimetypes
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, fields, replace
from typing import Any, TypeVar

import zstandard

from langchain_hivemem.core.lifecycle import Dataset, Record
from langchain_hivemem.core.scope import NO_USER, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.sql import Sql, every
from langchain_hivemem.errors import StorageError
from langchain_hivemem.task_memory.artifact import ArtifactRow, UnknownHandle
from langchain_hivemem.utils.batches import batched_by_size
from langchain_hivemem.utils.text import from_stored, to_stored

Item = TypeVar("Item")

Chunk = tuple[str, int, bytes]
"""A chunk's form, number and data."""
ChunkKey = tuple[str, str, int]
"""A chunk's artifact, form and number."""

TEXT, ORIGINAL = "text", "original"
TRANSACTION_BYTES = 8_000_000

_CHUNK = 65_536  # Characters or bytes. Part of the storage format.
_CHUNKS_PER_READ = 64
_ARTIFACTS_PER_PURGE = 200

_COLUMNS = ", ".join(column.name for column in fields(ArtifactRow))
_MARKS = ", ".join("?" for _ in fields(ArtifactRow))
_SHOWN, _HIDDEN = "memory <> ''", "memory = ''"
_CONDITIONS = {
    "user_id": "user_id = ?",
    "key": "namespace = ?",
    "thread_id": "thread_id = ?",
    "idle_since": "used_at <= ?",
    "expired_at": "expires_at <= ?",
    "live_at": "(expires_at IS NULL OR expires_at > ?)",
}


class ArtifactDataset(Dataset):
    """The artifacts of one named memory or, with no name, of every memory at the location."""

    name = "artifacts"
    table = "artifacts"
    key_column = "namespace"
    lock = "artifacts"
    batch_size = 5000

    def __init__(self, storage: Storage, memory: str | None, on_delete: Callable[[], None]) -> None:
        super().__init__(storage)
        self._memory, self._on_delete = memory, on_delete

    def where(self, tx: Transaction, selection: Selection) -> Sql:
        """Match drafts too, so that erasing a user also deletes what is still being written."""
        named: list[Sql] = [] if self._memory is None else [("memory = ?", [self._memory])]
        return every([selection.where(_CONDITIONS), ("deleted_at IS NULL", []), *named])

    def rows(self, selection: Selection) -> list[ArtifactRow]:
        """Return the selected artifacts, newest first."""
        with self.storage.database.read() as tx:
            return _select(tx, self.where(tx, selection))

    def count(self, tx: Transaction, selection: Selection) -> int:
        where, parameters = self.where(tx, selection)
        sql = f"SELECT COUNT(*) FROM artifacts WHERE {where} AND {_SHOWN}"
        return int(tx.value(sql, *parameters))

    def mark_deleted(self, tx: Transaction, selection: Selection, keys: Sequence[Any]) -> int:
        where, parameters = self.where(tx, selection)
        now = self.storage.clock.now()

        def mark(state: str) -> int:
            sql = f"UPDATE artifacts SET memory = '', deleted_at = ? WHERE {where} AND {state}"
            return tx.run_in(f"{sql} AND namespace IN (...)", now, *parameters, values=keys)

        mark(_HIDDEN)  # Drafts go first, so that one that is published meanwhile is still found.
        return mark(_SHOWN)

    def purge(self, tx: Transaction) -> None:
        sql = "SELECT namespace FROM artifacts WHERE deleted_at IS NOT NULL LIMIT ?"
        namespaces = [namespace for (namespace,) in tx.all(sql, _ARTIFACTS_PER_PURGE)]
        sizes = chunk_sizes(tx, namespaces)
        keys, is_last = next(in_batches(sizes, sizes.__getitem__))
        delete_chunks(tx, keys)
        if is_last:
            tx.run_in("DELETE FROM artifacts WHERE namespace IN (...)", values=namespaces)

    def clean_up(self, *, erase: bool) -> None:
        self._on_delete()

    def export(self, selection: Selection) -> Iterator[Record]:
        clock = self.storage.clock
        for entry, file in self._with_file_names(selection):
            yield {
                "handle": entry.handle,
                "file": file,
                "media_type": entry.media_type,
                "size": entry.size,
                "sealed": bool(entry.sealed),
                "user_id": entry.user_id,
                "thread_id": entry.thread_id,
                "tool": entry.tool,
                "created_at": clock.moment(entry.created_at).isoformat(),
                "used_at": clock.moment(entry.used_at).isoformat(),
            }

    def attachments(self, selection: Selection) -> Iterator[tuple[str, Iterable[bytes]]]:
        for entry, file in self._with_file_names(selection):
            yield file, read_data(self.storage.database, entry)

    def _with_file_names(self, selection: Selection) -> Iterator[tuple[ArtifactRow, str]]:
        types = mimetypes.MimeTypes()
        for entry in reversed(self.rows(selection)):
            extension = types.guess_extension(entry.media_type, strict=False) or ""
            yield entry, f"artifacts/{entry.namespace}{extension}"


def find(tx: Transaction, memory: str, namespace: str, now: int) -> ArtifactRow | None:
    """Return an artifact that has not expired. The caller checks its owner."""
    where = f"memory = ? AND namespace = ? AND {_CONDITIONS['live_at']}"
    return next(iter(_select(tx, (where, [memory, namespace, now]))), None)


def _select(tx: Transaction, where: Sql) -> list[ArtifactRow]:
    rows = tx.all(
        f"SELECT {_COLUMNS} FROM artifacts WHERE {where[0]} AND {_SHOWN}"
        " ORDER BY created_at DESC, namespace",
        *where[1],
    )
    return [
        ArtifactRow(namespace, memory, user_id or None, *rest)
        for namespace, memory, user_id, *rest in rows
    ]


def lock(namespace: str) -> str:
    """Name an artifact's lock. On PostgreSQL, writes that name none share a few connections."""
    return f"artifact {namespace}"


def insert(tx: Transaction, entry: ArtifactRow) -> None:
    row = astuple(replace(entry, user_id=entry.user_id or NO_USER))
    tx.run(f"INSERT INTO artifacts ({_COLUMNS}) VALUES ({_MARKS})", *row)


def as_draft(entry: ArtifactRow, deadline: int) -> ArtifactRow:
    return replace(entry, memory="", used_at=deadline, expires_at=deadline)


def update_draft(tx: Transaction, row: ArtifactRow) -> bool:
    """Renew or publish a draft. Say whether it was still there, and not discarded."""
    sql = (
        "UPDATE artifacts SET memory = ?, used_at = ?, expires_at = ?"
        " WHERE namespace = ? AND deleted_at IS NULL"
    )
    return bool(tx.run(sql, row.memory, row.used_at, row.expires_at, row.namespace))


def hold(tx: Transaction, namespace: str) -> bool:
    """Keep an artifact from being deleted until the transaction ends. Say whether it exists."""
    sql = f"UPDATE artifacts SET used_at = used_at WHERE namespace = ? AND {_SHOWN}"
    return bool(tx.run(sql, namespace))


def touch(tx: Transaction, namespace: str, now: int) -> None:
    tx.run(
        "UPDATE artifacts SET used_at = ?, expires_at = retention + ?"
        f" WHERE namespace = ? AND {_SHOWN}",
        now,
        now,
        namespace,
    )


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
    if entry.has_original_bytes:
        return read_bytes(database, entry, ORIGINAL, entry.size)
    return read_bytes(database, entry, TEXT, entry.characters or 0)


def delete_unused_chunks(database: Database, sizes: Mapping[ChunkKey, int]) -> None:
    """Delete chunks that their artifact does not use any more."""
    for keys, _ in in_batches(sizes, sizes.__getitem__) if sizes else ():
        with database.write(ArtifactDataset.lock) as tx:
            delete_chunks(tx, keys)
