"""What a hive's parts share: the database and its cipher, clock, embeddings, caches and worker."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from langchain_hivemem import settings
from langchain_hivemem.core.cache import Cache, clear_copied_caches
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.worker import Worker
from langchain_hivemem.database import Database, Location
from langchain_hivemem.database.cipher import EncryptionKey
from langchain_hivemem.utils.batches import Progress, ignore_progress

if TYPE_CHECKING:
    from langchain_core.embeddings import Embeddings

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_CACHED_QUERY_VECTORS = 64


@dataclass(frozen=True)
class VectorConfig:
    """How text is searched by meaning."""

    embeddings: "Embeddings | None"
    """None if search is by keyword only."""
    chroma: object
    """A Chroma server's URL or client, or None for the embedded index."""
    query_vectors: Cache[Hashable, Any]
    """Lets a run that searches both notes and conversations embed its question once."""


class Storage:
    """An open location.

    A `Hive` creates one and passes it to its parts in place of a location. A part that is used
    alone creates its own. Two on one location share only their database connections.
    """

    def __init__(
        self,
        location: Location | None,
        clock: Clock | None = None,
        encryption_key: object = None,
        *,
        use_key_setting: bool = True,
    ) -> None:
        if encryption_key is None and use_key_setting:
            encryption_key = settings.get("encryption_key")
        self.clock = clock or Clock()
        self.database = Database(location, parse_key(encryption_key))
        self.worker = Worker()
        self.progress: Progress = ignore_progress
        """Long indexing that a call waits for reports to this."""
        self.vectors: VectorConfig | None = None
        """Set by the store. Without a store, the first search sets it from the settings."""
        self.after_deletion: list[Callable[[], None]] = []
        """Each drops deleted records from a search index that is in memory."""
        self._caches: WeakValueDictionary[int, Cache[Any, Any]] = WeakValueDictionary()
        self._cleanups = ExitStack()
        _open_storages[id(self)] = self

    def set_vectors(self, embeddings: "Embeddings | None", chroma: object) -> VectorConfig:
        self.vectors = VectorConfig(embeddings, chroma, self.cache(_CACHED_QUERY_VECTORS))
        return self.vectors

    def cache(
        self,
        max_size: int,
        *,
        size_of: Callable[[Value], int] | None = None,
        user_of: Callable[[Key], str | None] | None = None,
    ) -> Cache[Key, Value]:
        """Create a cache that is cleared when a user is erased from this location."""
        cache = Cache(max_size, size_of=size_of, user_of=user_of)
        self._caches[id(cache)] = cache
        return cache

    def clear_caches(self, user_id: str | None) -> None:
        """Drop what this process has cached of a user id, or of everyone, on this location."""
        for storage in _snapshot(_open_storages):
            if storage.database.location == self.database.location:
                for cache in _snapshot(storage._caches):
                    cache.clear(user_id)
        clear_copied_caches(user_id)

    def on_close(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.callback(cleanup)

    def close(self) -> None:
        self.worker.close()
        try:
            self._cleanups.close()
        finally:
            for cache in _snapshot(self._caches):
                cache.clear()
            self.database.close()


def parse_key(value: object) -> EncryptionKey | None:
    return None if value is None else EncryptionKey.parse(value)


_open_storages: WeakValueDictionary[int, Storage] = WeakValueDictionary()


def _snapshot(registry: WeakValueDictionary[int, Value]) -> list[Value]:
    """Unlike iterating, this is safe while another thread adds an entry."""
    return [value for ref in registry.valuerefs() if (value := ref()) is not None]
