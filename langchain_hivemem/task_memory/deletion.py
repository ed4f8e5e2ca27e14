"""Deleting artifacts. A selection that names no memory reaches those of all.

One transaction hides all that are selected, so a deletion is all or nothing. Their chunks then go
in short ones, and a sweep finishes what a crash leaves.
"""

from collections.abc import Mapping
from datetime import timedelta

from langchain_hivemem.core.arguments import duration, identifier
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.task_memory import queries
from langchain_hivemem.task_memory.chunks import in_batches
from langchain_hivemem.task_memory.queries import ArtifactFilter, ChunkKey

# It keeps two deletions from taking PostgreSQL's rows in opposite orders.
_LOCK = "artifacts"
_ARTIFACTS_PER_TRANSACTION = 200


def of_user(user_id: object) -> ArtifactFilter:
    return ArtifactFilter(user_id=identifier(user_id, "user_id"))


def idle_for(older_than: timedelta, clock: Clock, memory: str | None = None) -> ArtifactFilter:
    return ArtifactFilter(memory, used_before=clock.now() - duration(older_than, "older_than"))


def count(database: Database, selection: ArtifactFilter) -> int:
    with database.read() as tx:
        return queries.count(tx, selection)


def delete(database: Database, selection: ArtifactFilter) -> int:
    """Delete artifacts, and their traces in SQLite's log. Return how many there were."""
    if deleted := delete_rows(database, selection):
        database.scrub()
    return deleted


def delete_rows(database: Database, selection: ArtifactFilter) -> int:
    with database.write(_LOCK) as tx:
        deleted = queries.discard(tx, selection)
        done = _purge_some(tx)
    while not done:
        with database.write(_LOCK) as tx:
            done = _purge_some(tx)
    return deleted


def delete_chunks(database: Database, sizes: Mapping[ChunkKey, int]) -> None:
    """Delete chunks that their artifact no longer uses."""
    for keys, _ in in_batches(sizes, sizes.__getitem__) if sizes else ():
        with database.write(_LOCK) as tx:
            queries.delete_chunks(tx, keys)


def _purge_some(tx: Transaction) -> bool:
    """Delete some of what is discarded, and say whether that was all."""
    namespaces = queries.discarded(tx, _ARTIFACTS_PER_TRANSACTION)
    sizes = queries.chunk_sizes(tx, namespaces)
    keys, is_last = next(in_batches(sizes, sizes.__getitem__))
    queries.delete_chunks(tx, keys)
    if is_last:
        queries.delete_rows(tx, namespaces)
    return is_last and len(namespaces) < _ARTIFACTS_PER_TRANSACTION
