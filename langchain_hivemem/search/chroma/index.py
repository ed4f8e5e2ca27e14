"""What embedded Chroma and a Chroma server share: syncing from the change log, and querying."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from langchain_hivemem.database import Database
from langchain_hivemem.errors import StorageError
from langchain_hivemem.search import vectors
from langchain_hivemem.search.chroma import shards
from langchain_hivemem.search.chroma.shards import Shard
from langchain_hivemem.search.embedder import Vectors, from_bytes
from langchain_hivemem.search.vectors import Position
from langchain_hivemem.utils.batches import Progress

if TYPE_CHECKING:
    from chromadb import Collection

BATCH_SIZE = 2000  # Chroma takes at most 5,461 ids in a call.


class ChromaUnavailable(StorageError):
    """The index cannot be reached. Rebuilding it would not help."""


class ChromaCallFailed(StorageError):
    """The index gave an error. Rebuilding it may help."""


class ChromaBusy(StorageError):
    """Another thread or process holds the lock of the index."""


def collection_options(name: str) -> dict[str, Any]:
    # The vectors have unit length, so the inner product is the cosine.
    hnsw = {"space": "ip", "max_neighbors": 24, "ef_construction": 100, "ef_search": 100}
    return {
        "name": name,
        "configuration": {"hnsw": hnsw},
        "embedding_function": None,
    }


class OpenCollection(ABC):
    """A shard's collection, for the duration of a `ChromaIndex.open` block."""

    collection: "Collection"
    position: Position | None
    """The last change that was applied, or None if the collection must be reset first."""
    damaged = False
    max_records = BATCH_SIZE
    """The most records that one call may send or return."""

    @abstractmethod
    def reset(self) -> None:
        """Replace the collection with an empty one."""

    @abstractmethod
    def updating_to(self, position: Position) -> AbstractContextManager[None]:
        """Wrap the writes that bring the collection to `position`, and record it afterwards."""

    def sync(
        self,
        database: Database,
        shard: Shard,
        progress: Progress,
        *,
        max_changes: int | None = None,
        batch_size: int = BATCH_SIZE,
    ) -> Position | None:
        """Apply every change that has been committed, and return the new position.

        If there are more than `max_changes`, or the shard has become obsolete, return None.
        """
        model = shard.model
        with database.read() as tx:
            head, position = vectors.head(tx, model), self.position
            if position == head:
                return head
            # Restoring the database from a backup invalidates the position.
            can_resume = position is not None and vectors.is_in_log(tx, model, position)
            position = position if position and can_resume else Position()
            is_too_far = max_changes is not None and vectors.has_more_changes(
                tx, model, position, max_changes
            )
        # A collection with an invalid position is always reset, because it may hold erased vectors.
        if not can_resume and (self.position or not is_too_far):
            self.reset()
        if is_too_far:
            return None
        # Chroma replays its unsaved writes at its first query. Those that it has applied already
        # become updates, which can block the next write for many seconds. So a query comes first.
        self.nearest(np.ones(model.dimensions, np.float32), 1)
        start = position.id
        while position.id < head.id:
            progress("Indexing", position.id - start, head.id - start)
            with database.read() as tx:
                if shard.is_obsolete(tx) or not vectors.is_in_log(tx, model, head):
                    return None
                changes, position = shard.changes(tx, position, min(self.max_records, batch_size))
            with self.updating_to(position):
                self._apply({str(change.vector_id): change.vector for change in changes})
        return position

    def nearest(self, query: Vectors, limit: int, among: Sequence[int] = ()) -> dict[int, float]:
        """Return the cosines of the nearest vectors, by id. `among` limits the search to ids."""
        ids = [str(vector_id) for vector_id in among] or None
        result = self.collection.query(query, ids=ids, n_results=limit, include=["distances"])
        pairs = zip(result["ids"][0], (result["distances"] or [[]])[0], strict=True)
        return {int(vector_id): 1 - distance for vector_id, distance in pairs}

    def _apply(self, changed: dict[str, bytes | None]) -> None:
        if added := {vector_id: vector for vector_id, vector in changed.items() if vector}:
            self.collection.upsert(list(added), from_bytes(list(added.values())))
        if removed := [vector_id for vector_id in changed if vector_id not in added]:
            self.collection.delete(removed)


class ChromaIndex(ABC):
    """A Chroma database, with one collection for each shard."""

    name: str
    """Where the index is, as messages show it."""
    small_batch: int
    """How many changes one call applies, if other work must not wait long for it."""

    @abstractmethod
    def open(self, name: str, *, wait: bool = False) -> AbstractContextManager[OpenCollection]:
        """Open a collection. Chroma's errors are converted to this module's.

        Without `wait`, a busy index or a slow server soon gives an error.
        """

    @abstractmethod
    def drop(self, name: str) -> None:
        """Delete a collection, if it exists."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return the names of all collections, including those of other locations."""

    def drop_obsolete(self, database: Database) -> None:
        """Delete the collections that may hold erased vectors."""
        if names := self.names():
            with database.read() as tx:
                obsolete = shards.obsolete(tx, names)
            for name in obsolete:
                self.drop(name)

    def is_intact(self, database: Database, shard: Shard) -> bool:
        """Return whether the collection is known to be complete, although calls have failed."""
        return False

    @abstractmethod
    def close(self) -> None: ...
