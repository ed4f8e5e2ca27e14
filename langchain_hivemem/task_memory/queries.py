"""Task memory's SQL: artifacts, and their content in compressed chunks.

A chunk's *form* says what it is a part of: the text, the original bytes, or a result of parsing.

A row whose `memory` column is empty is hidden, because no handle can name it. It is either a draft,
whose chunks are still being written, or marked as deleted. A draft has an expiry time, so that a
sweep removes it if its process dies.
"""

import mimetypes
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from itertools import starmap
from typing import Any, TypeVar

import zstandard

from langchain_hivemem.core.lifecycle import Dataset, Record
from langchain_hivemem.core.scope import NO_TENANT, NO_USER, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.sql import Sql, every
from langchain_hivemem.errors import StorageError
from langchain_hivemem.task_memory.artifact import ArtifactRow, UnknownHandle
from langchain_hivemem.utils.batches import batched_by_size
from langchain_hivemem.utils.text import from_stored, to_stored

Item = TypeVar("Item")

ChunkKey = tuple[str, str, int]
"""A chunk's namespace, form and number."""

TEXT, ORIGINAL = "text", "original"
TRANSACTION_BYTES = 8_000_000

_CHUNK_LENGTH = 65_536  # Characters or bytes. Part of the storage format.
_CHUNKS_PER_READ = 64
_ARTIFACTS_PER_PURGE = 200

_COLUMNS = ", ".join(column.name for column in fields(ArtifactRow))
_PLACEHOLDERS = ", ".join("?" for _ in fields(ArtifactRow))
_VISIBLE, _HIDDEN = "memory <> ''", "memory = ''"
_CONDITIONS = {
    "user_id": "user_id = ?",
    "key": "namespace = ?",
    "thread_id": "thread_id = ?",
    "history_key": "history_key = ?",
    "idle_since": "used_at <= ?",
    "expired_at": "expires_at <= ?",
    "live_at": "(expires_at IS NULL OR expires_at > ?)",
}


@dataclass(frozen=True)
class Chunk:
    form: str
    number: int
    data: bytes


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
        """Without a memory name this matches drafts too, so that erasing a user deletes them."""
        conditions: list[Sql] = [selection.where(_CONDITIONS), ("deleted_at IS NULL", [])]
        if self._memory is not None:
            conditions.append(("memory = ?", [self._memory]))
        return every(conditions)

    def rows(self, selection: Selection) -> list[ArtifactRow]:
        """Return the selected artifacts, newest first."""
        with self.storage.database.read() as tx:
            return _select(tx, self.where(tx, selection))

    def count(self, tx: Transaction, selection: Selection) -> int:
        where, parameters = self.where(tx, selection)
        sql = f"SELECT COUNT(*) FROM artifacts WHERE {where} AND {_VISIBLE}"
        return int(tx.value(sql, *parameters))

    def mark_deleted(self, tx: Transaction, selection: Selection, keys: Sequence[Any]) -> int:
        where, parameters = self.where(tx, selection)
        now = self.storage.clock.now()

        def mark(visibility: str) -> int:
            sql = f"UPDATE artifacts SET memory = '', deleted_at = ? WHERE {where} AND {visibility}"
            return tx.run_in(f"{sql} AND namespace IN (...)", now, *parameters, values=keys)

        # Drafts are not counted. They are marked first, so that the second statement finds a
        # draft that is published in the meantime.
        mark(_HIDDEN)
        return mark(_VISIBLE)

    def purge(self, tx: Transaction) -> None:
        sql = "SELECT namespace FROM artifacts WHERE deleted_at IS NOT NULL LIMIT ?"
        namespaces = [namespace for (namespace,) in tx.all(sql, _ARTIFACTS_PER_PURGE)]
        sizes = chunk_sizes(tx, namespaces)
        keys, is_last = next(_transaction_batches(sizes, sizes.__getitem__))
        delete_chunks(tx, keys)
        if is_last:
            tx.run_in("DELETE FROM artifacts WHERE namespace IN (...)", values=namespaces)

    def clean_up(self, *, erase: bool) -> None:
        self._on_delete()

    def export(self, selection: Selection) -> Iterator[Record]:
        clock = self.storage.clock
        for row, file in self._with_file_names(selection):
            yield {
                "handle": row.handle,
                "file": file,
                "media_type": row.media_type,
                "size": row.size,
                "sealed": bool(row.sealed),
                "user_id": row.user_id,
                "tenant_id": row.tenant_id,
                "thread_id": row.thread_id,
                "tool": row.tool,
                "created_at": clock.moment(row.created_at).isoformat(),
                "used_at": clock.moment(row.used_at).isoformat(),
            }

    def attachments(self, selection: Selection) -> Iterator[tuple[str, Iterable[bytes]]]:
        for row, file in self._with_file_names(selection):
            yield file, read_data(self.storage.database, row)

    def _with_file_names(self, selection: Selection) -> Iterator[tuple[ArtifactRow, str]]:
        types = mimetypes.MimeTypes()
        for row in reversed(self.rows(selection)):
            extension = types.guess_extension(row.media_type, strict=False) or ""
            yield row, f"artifacts/{row.namespace}{extension}"


def find(tx: Transaction, memory: str, namespace: str, now: int) -> ArtifactRow | None:
    """Return an artifact that has not expired. The caller checks its owner."""
    where = f"memory = ? AND namespace = ? AND {_CONDITIONS['live_at']}"
    return next(iter(_select(tx, (where, [memory, namespace, now]))), None)


def _select(tx: Transaction, where: Sql) -> list[ArtifactRow]:
    condition, parameters = where
    rows = tx.all(
        f"SELECT {_COLUMNS} FROM artifacts WHERE {condition} AND {_VISIBLE}"
        " ORDER BY created_at DESC, namespace",
        *parameters,
    )
    return [
        replace(row, user_id=row.user_id or None, tenant_id=row.tenant_id or None)
        for row in starmap(ArtifactRow, rows)
    ]


def lock_name(namespace: str) -> str:
    """Return the name of an artifact's lock.

    Each write names one, because on PostgreSQL the writes without a lock share a few connections.
    """
    return f"artifact {namespace}"


def insert(tx: Transaction, row: ArtifactRow) -> None:
    values = astuple(
        replace(row, user_id=row.user_id or NO_USER, tenant_id=row.tenant_id or NO_TENANT)
    )
    tx.run(f"INSERT INTO artifacts ({_COLUMNS}) VALUES ({_PLACEHOLDERS})", *values)


def as_draft(row: ArtifactRow, expires_at: int) -> ArtifactRow:
    """Return a row as a draft. Its `used_at` is in the future, so that `expire` skips it."""
    return replace(row, memory="", used_at=expires_at, expires_at=expires_at)


def update_draft(tx: Transaction, row: ArtifactRow) -> bool:
    """Extend a draft's lifetime, or publish it. Return False if it has been deleted."""
    sql = (
        "UPDATE artifacts SET memory = ?, used_at = ?, expires_at = ?"
        " WHERE namespace = ? AND deleted_at IS NULL"
    )
    return bool(tx.run(sql, row.memory, row.used_at, row.expires_at, row.namespace))


def lock_row(tx: Transaction, namespace: str) -> bool:
    """Block the deletion of an artifact until the transaction ends. Return whether it exists."""
    sql = f"UPDATE artifacts SET used_at = used_at WHERE namespace = ? AND {_VISIBLE}"
    return bool(tx.run(sql, namespace))


def touch(tx: Transaction, namespace: str, now: int) -> None:
    """Record that an artifact was used, which restarts its retention."""
    tx.run(
        "UPDATE artifacts SET used_at = ?, expires_at = retention + ?"
        f" WHERE namespace = ? AND {_VISIBLE}",
        now,
        now,
        namespace,
    )


def insert_chunks(tx: Transaction, namespace: str, chunks: Sequence[Chunk]) -> None:
    tx.run_many(
        "INSERT INTO artifact_content (namespace, form, number, data) VALUES (?, ?, ?, ?)",
        [(namespace, chunk.form, chunk.number, tx.cipher.encrypt(chunk.data)) for chunk in chunks],
    )


def _read_chunks(tx: Transaction, namespace: str, form: str, numbers: range) -> list[bytes]:
    rows = tx.all(
        "SELECT data FROM artifact_content"
        " WHERE namespace = ? AND form = ? AND number >= ? AND number < ? ORDER BY number",
        namespace,
        form,
        numbers.start,
        numbers.stop,
    )
    return [tx.cipher.decrypt(data) for (data,) in rows]


def read_single_chunk(tx: Transaction, namespace: str, form: str) -> bytes | None:
    """Return the chunk of a form that has only one."""
    return next(iter(_read_chunks(tx, namespace, form, range(1))), None)


def chunk_sizes(tx: Transaction, namespaces: Sequence[str]) -> dict[ChunkKey, int]:
    rows = tx.all_in(
        "SELECT namespace, form, number, length(data) FROM artifact_content"
        " WHERE namespace IN (...)",
        values=namespaces,
    )
    return {(namespace, form, number): size for namespace, form, number, size in rows}


def delete_chunks(tx: Transaction, keys: Sequence[ChunkKey]) -> None:
    tx.run_many(
        "DELETE FROM artifact_content WHERE namespace = ? AND form = ? AND number = ?", keys
    )


def compress(form: str, content: str | bytes) -> Iterator[Chunk]:
    """Split content into chunks, and compress each one."""
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    for number, start in enumerate(range(0, len(content), _CHUNK_LENGTH)):
        piece = content[start : start + _CHUNK_LENGTH]
        data = to_stored(piece) if isinstance(piece, str) else piece
        yield Chunk(form, number, compressor.compress(data))


def chunk_batches(chunks: Iterable[Chunk]) -> Iterator[tuple[list[Chunk], bool]]:
    """Yield the chunks to insert in each transaction, and whether it is the last one."""
    return _transaction_batches(chunks, lambda chunk: len(chunk.data))


def _transaction_batches(
    items: Iterable[Item], size: Callable[[Item], int]
) -> Iterator[tuple[list[Item], bool]]:
    """Yield one or more batches that each fit in a transaction, and whether it is the last."""
    batches = batched_by_size(items, size, TRANSACTION_BYTES)
    batch = next(batches, [])
    for next_batch in batches:
        yield batch, False
        batch = next_batch
    yield batch, True


def read_bytes(
    database: Database, row: ArtifactRow, form: str, stop: int, start: int = 0
) -> Iterator[bytes]:
    """Yield the decompressed chunks that cover a range, with no transaction open between them."""
    decompress = zstandard.ZstdDecompressor().decompress
    numbers = range(start // _CHUNK_LENGTH, -(-stop // _CHUNK_LENGTH))
    for index in range(0, len(numbers), _CHUNKS_PER_READ):
        wanted = numbers[index : index + _CHUNKS_PER_READ]
        with database.read() as tx:
            chunks = _read_chunks(tx, row.namespace, form, wanted)
        if len(chunks) != len(wanted):
            raise UnknownHandle(f"{row.handle} has been deleted")
        try:
            yield from map(decompress, chunks)
        except zstandard.ZstdError:
            raise StorageError(
                f"{row.handle} is damaged in {database.name}; restore it from a backup"
            ) from None


def read_text(
    database: Database, row: ArtifactRow, form: str, stop: int, start: int = 0
) -> Iterator[str]:
    """Yield a range of characters, in pieces."""
    offset = start - start % _CHUNK_LENGTH
    for piece in map(from_stored, read_bytes(database, row, form, stop, start)):
        yield piece[max(start - offset, 0) : stop - offset]
        offset += _CHUNK_LENGTH


def read_data(database: Database, row: ArtifactRow) -> Iterator[bytes]:
    """Yield an artifact's original bytes, in pieces."""
    if row.has_original_bytes:
        return read_bytes(database, row, ORIGINAL, row.size)
    return read_bytes(database, row, TEXT, row.characters or 0)


def delete_unused_chunks(database: Database, sizes: Mapping[ChunkKey, int]) -> None:
    """Delete chunks that their artifact does not use, such as those of a replaced parse."""
    for keys in batched_by_size(sizes, sizes.__getitem__, TRANSACTION_BYTES):
        with database.write(ArtifactDataset.lock) as tx:
            delete_chunks(tx, keys)
