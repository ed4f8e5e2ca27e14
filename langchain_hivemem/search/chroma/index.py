"""What both kinds of index do: follow the log of changes, and find the nearest vectors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from langchain_hivemem.database import Database
from langchain_hivemem.errors import StorageError
from langchain_hivemem.search import vectors
from langchain_hivemem.search.embedder import Vectors, from_bytes
from langchain_hivemem.search.vectors import EmbeddingModel, Position
from langchain_hivemem.utils.batches import Progress

if TYPE_CHECKING:
    from chromadb import Collection

BATCH = 2000  # Chroma takes at most 5,461 ids in a call.


class Unavailable(StorageError):
    """The index cannot be reached. Rebuilding it would not help."""


class Faulty(StorageError):
    """The index gave an error. Rebuilding it may help."""


class Busy(StorageError):
    """Another thread or process is filling the index."""


def collection_name(model: EmbeddingModel) -> str:
    return f"hivemem-{model.id:016x}"


def collection_options(model: EmbeddingModel) -> dict[str, Any]:
    # The vectors have unit length, so the inner product is the cosine.
    hnsw = {"space": "ip", "max_neighbors": 24, "ef_construction": 100, "ef_search": 100}
    return {
        "name": collection_name(model),
        "configuration": {"hnsw": hnsw},
        "embedding_function": None,
    }


class OpenIndex(ABC):
    """One use of a model's collection."""

    collection: "Collection"
    position: Position | None
    """The last change that the collection holds, or None if it must be emptied first."""
    damaged = False
    max_records = BATCH
    """The most that a call may name or return."""

    @abstractmethod
    def empty(self) -> None:
        """Replace the collection with an empty one."""

    @abstractmethod
    def advancing(self, position: Position) -> AbstractContextManager[None]:
        """Surround the writes that bring the collection to `position`."""

    def follow(
        self,
        database: Database,
        model: EmbeddingModel,
        progress: Progress,
        *,
        most: int | None = None,
        size: int = BATCH,
    ) -> Position | None:
        """Apply every change committed by now, `size` at a time, and return the last.

        If there are more than `most`, apply none and return None.
        """
        with database.read() as tx:
            head, position = vectors.head(tx, model), self.position
            if position == head:
                return head
            # After an erasure, or with a database restored from a backup, the log is another one.
            continues = position is not None and vectors.is_in_log(tx, model, position)
            position = position if position and continues else Position()
            is_too_far = most is not None and vectors.has_more_changes(tx, model, position, most)
        # An index of another log is emptied at once, because it may hold erased vectors.
        if not continues and (self.position or not is_too_far):
            self.empty()
        if is_too_far:
            return None
        start = position.id
        while position.id < head.id:
            progress("Indexing", position.id - start, head.id - start)
            with database.read() as tx:
                if not vectors.is_in_log(tx, model, position):
                    raise Faulty("a user was erased while the index was being filled")
                changes = vectors.changes(tx, model, position, min(self.max_records, size))
            if not changes:
                break
            position = Position(*changes[-1][:2])
            with self.advancing(position):
                self._apply({str(vector_id): vector for *_, vector_id, vector in changes})
        return position

    def nearest(self, query: Vectors, limit: int, among: Sequence[int] = ()) -> dict[int, float]:
        """Return the cosines of the nearest vectors, by id: of all, or `among` some."""
        ids = [str(vector_id) for vector_id in among] or None
        found = self.collection.query(query, ids=ids, n_results=limit, include=["distances"])
        pairs = zip(found["ids"][0], (found["distances"] or [[]])[0], strict=True)
        return {int(vector_id): 1 - distance for vector_id, distance in pairs}

    def _apply(self, changed: dict[str, bytes | None]) -> None:
        if added := {vector_id: vector for vector_id, vector in changed.items() if vector}:
            self.collection.upsert(list(added), from_bytes(list(added.values())))
        if removed := [vector_id for vector_id in changed if vector_id not in added]:
            self.collection.delete(removed)


class ChromaIndex(ABC):
    name: str
    """Where the index is, as messages show it."""

    @abstractmethod
    def open(
        self, model: EmbeddingModel, *, wait: bool = False
    ) -> AbstractContextManager[OpenIndex]:
        """Lend the model's collection. Chroma's errors leave as `Unavailable` or `Faulty`."""

    @abstractmethod
    def drop(self, model: EmbeddingModel) -> None:
        """Delete the model's collection."""

    @abstractmethod
    def exists(self, model: EmbeddingModel) -> bool:
        """Say whether the model has a collection."""

    def is_whole(self, database: Database, model: EmbeddingModel) -> bool:
        """After errors, say whether there is reason to trust the collection all the same."""
        return False

    @abstractmethod
    def close(self) -> None: ...
