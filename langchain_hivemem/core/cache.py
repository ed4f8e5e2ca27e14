"""The in-memory cache that every part uses. Create one with `Storage.cache`."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from langchain_hivemem.utils.concurrency import on_fork

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
Result = TypeVar("Result")


class Cache(Generic[Key, Value]):
    """A least-recently-used cache that is safe across threads, forks and `KeyboardInterrupt`.

    Args:
        max_size: The most entries or, with `size_of`, the largest total size.
        size_of: Returns the size of a value. Put a value again after it has grown.
        user_of: Returns the user that a key belongs to. Without it, erasing any user clears the
            whole cache.
    """

    _entries: LRUCache[Key, Value]
    is_copy = False

    def __init__(
        self,
        max_size: int,
        *,
        size_of: Callable[[Value], int] | None = None,
        user_of: Callable[[Key], str | None] | None = None,
    ) -> None:
        self.max_size = max_size
        self._size_of, self._user_of = size_of, user_of
        self._reset()
        _caches[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # A lock cannot be copied or pickled, so a copy of a cache starts empty.
        state = {"_size_of": self._size_of, "_user_of": self._user_of, "is_copy": True}
        return Cache, (self.max_size,), state

    def get(self, key: Key) -> Value | None:
        return self._use(lambda entries: entries.get(key))

    def put(self, key: Key, value: Value) -> None:
        def replace(entries: LRUCache[Key, Value]) -> None:
            entries.pop(key, None)
            with suppress(ValueError):  # The value is larger than the whole cache.
                entries[key] = value

        self._use(replace)

    def clear(self, user_id: str | None = None) -> None:
        """Drop every entry or, given a user, every entry that may be that user's."""
        user_of = self._user_of
        if user_id is None or user_of is None:
            self._entries = LRUCache(self.max_size, self._size_of)
        else:
            self._use(lambda entries: [entries.pop(k) for k in [*entries] if user_of(k) == user_id])

    def _use(self, action: Callable[[LRUCache[Key, Value]], Result]) -> Result:
        with self._lock:
            try:
                return action(self._entries)
            except BaseException:
                self.clear()  # An interrupt can leave the order and the sizes half updated.
                raise

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._entries = LRUCache(self.max_size, self._size_of)


_caches: WeakValueDictionary[int, Cache[Any, Any]] = WeakValueDictionary()


def clear_copied_caches(user_id: str | None) -> None:
    """Drop a user's entries from every copied or unpickled cache, which no `Storage` knows of."""
    for reference in _caches.valuerefs():
        if (cache := reference()) is not None and cache.is_copy:
            cache.clear(user_id)


def _reset_caches_in_use() -> None:
    """The thread that was using a cache during a fork does not exist in the child."""
    for cache in list(_caches.values()):
        if cache._lock.locked():
            cache._reset()


on_fork(after_in_child=_reset_caches_in_use)
