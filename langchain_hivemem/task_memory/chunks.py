"""An artifact's content as chunks, a few megabytes of them to a transaction."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import zstandard

from langchain_hivemem.database import Database
from langchain_hivemem.errors import StorageError
from langchain_hivemem.task_memory import queries
from langchain_hivemem.task_memory.artifact import ArtifactRow, UnknownHandle
from langchain_hivemem.task_memory.queries import Chunk
from langchain_hivemem.utils.batches import batched_by_size
from langchain_hivemem.utils.text import from_stored, to_stored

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
            found = queries.chunks(tx, entry.namespace, form, wanted)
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
