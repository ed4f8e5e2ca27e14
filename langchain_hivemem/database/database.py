"""One object's handle on a location."""

from collections import deque
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

from langchain_hivemem.database.location import MEMORY, Location, backend_for, resolve
from langchain_hivemem.database.migrations import migrate
from langchain_hivemem.database.pool import Pool
from langchain_hivemem.database.transaction import Transaction
from langchain_hivemem.errors import StorageError

# Objects on one location share a pool. The newest pools outlive their objects, because a chain
# builds a history for each call and never closes it.
_pools: WeakValueDictionary[Path | str, Pool] = WeakValueDictionary()
_recent: deque[Pool] = deque(maxlen=8)


class Database:
    """An open location, in this version's format.

    A transaction holds one of a few connections, and a fork waits for it to end. So keep it
    short, open no second one inside it, and call no model or server from it.
    """

    def __init__(self, location: Location | None) -> None:
        self._pool = _pool_for(resolve(location))
        backend = self._pool.backend
        self.dialect, self.name, self.folder = backend.dialect, backend.name, backend.folder
        self._pool.holders.add(self)
        try:
            migrate(self._pool)
        except BaseException:
            self.close()
            raise

    def read(self) -> AbstractContextManager[Transaction]:
        """Open a transaction that sees one snapshot."""
        return self._open_pool().transaction(write=False)

    def write(self, lock: str | None = None) -> AbstractContextManager[Transaction]:
        """Open a transaction that is on disk when it ends.

        On SQLite it runs alone. On PostgreSQL it runs beside other writes, except those that
        name the same `lock`, and each statement sees what they have committed.
        """
        return self._open_pool().write(lock)

    def scrub(self, *, rewrite: bool = False) -> None:
        """After a deletion, remove its traces from SQLite's files.

        Only copying the whole database leaves none at all. A small one is always copied, and a
        large one if `rewrite` says that the wait is worth it, as it is for erasing a user.
        """
        with self._open_pool().connection(write=True) as connection:
            self._pool.backend.scrub(connection, rewrite=rewrite)

    def close(self) -> None:
        self._pool.holders.discard(self)
        if not self._pool.holders:
            self._pool.disconnect()

    def _open_pool(self) -> Pool:
        if self not in self._pool.holders:
            raise StorageError(f"this object on {self.name} is closed; create a new one")
        return self._pool


def _pool_for(target: Path | str) -> Pool:
    if target == MEMORY:
        return Pool(backend_for(target))
    pool = _pools.get(target)
    if pool is None:
        pool = _pools.setdefault(target, Pool(backend_for(target)))
        _recent.append(pool)
    elif pool.backend.was_replaced():
        pool.disconnect()
    return pool


class Closeable:
    """Makes a class that has `close()` a context manager."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
