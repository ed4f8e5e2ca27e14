"""One object's handle on a location."""

from collections import deque
from contextlib import AbstractContextManager
from typing import Self
from weakref import WeakValueDictionary

from langchain_hivemem.conventions.interrupts import can_be_interrupted
from langchain_hivemem.database.backend import Contents
from langchain_hivemem.database.group_commit import SharedWrite
from langchain_hivemem.database.location import Location, Target, backend_for, resolve
from langchain_hivemem.database.migrations import FORMAT, migrate
from langchain_hivemem.database.pool import Loan, Pool
from langchain_hivemem.database.scrubbing import scrub_files
from langchain_hivemem.database.sqlite import SQLite
from langchain_hivemem.database.transaction import Transaction
from langchain_hivemem.errors import StorageError

# Objects on one location share a pool. The newest pools outlive their objects, because a chain
# builds a history for each call and never closes it.
_pools: WeakValueDictionary[Target, Pool] = WeakValueDictionary()
_recent: deque[Pool] = deque(maxlen=8)


class Database:
    """An open location, in this version's format.

    A transaction holds one of a few connections, and a fork waits for it to end. So keep it
    short, open no second one inside it, and call no model or server from it. Enter it in a
    `with` statement, and make a generator that wraps it `guarded`, so no interrupt leaves it open.
    """

    def __init__(self, location: Location | None) -> None:
        self.location = resolve(location)
        """Opens this very database, even one in memory."""
        self._pool = _pool_for(self.location)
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
        return Loan(self._open_pool(), write=False)

    def write(self, lock: str | None = None) -> AbstractContextManager[Transaction]:
        """Open a transaction that is on disk when it ends.

        On SQLite it runs alone. On PostgreSQL it runs beside other writes, except those that
        name the same `lock`, and each statement sees what they have committed.
        """
        pool = self._open_pool()
        if self.folder and not can_be_interrupted():
            return SharedWrite(pool)
        return Loan(pool, write=True, lock=lock)

    def scrub(self, *, rewrite: bool = False) -> None:
        """After a deletion, remove its traces from SQLite's files.

        Only copying the whole database leaves none at all. A small one is always copied, and a
        large one if `rewrite` says that the wait is worth it, as it is for erasing a user. Such a
        rewrite raises `StorageError` if it cannot finish. A server's files are its own.
        """
        pool = self._open_pool()
        if self.folder and isinstance(pool.backend, SQLite):
            scrub_files(pool, pool.backend, rewrite=rewrite)

    def close(self) -> None:
        self._pool.holders.discard(self)
        if not self._pool.holders:
            self._pool.disconnect()

    def _open_pool(self) -> Pool:
        if self not in self._pool.holders:
            raise StorageError(f"this object on {self.name} is closed; create a new one")
        return self._pool


def survey(location: Location | None) -> Contents:
    """Return a location's stored format and size, without creating or upgrading it."""
    backend = backend_for(resolve(location))
    try:
        return backend.survey()
    except backend.driver_error as error:
        raise backend.explain(error) from None


def _pool_for(target: Target) -> Pool:
    pool = _pools.get(target)
    if pool is None:
        pool = _pools.setdefault(target, Pool(backend_for(target), FORMAT))
        if not pool.backend.in_memory:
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
