"""A bounded set of connections to one location, shared by a process's threads."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet, proxy

from langchain_hivemem.database.backend import Backend, Connection
from langchain_hivemem.database.group_commit import GroupCommit
from langchain_hivemem.database.transaction import Transaction
from langchain_hivemem.errors import StorageError


class Pool:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.holders: WeakSet[object] = WeakSet()
        self._idle: list[Connection] = []
        self._reset()
        with _fork_lock:
            _pools.add(self)

    def __del__(self) -> None:
        for connection in self._idle:
            connection.close()

    @contextmanager
    def write(self, lock: str | None) -> Iterator[Transaction]:
        shared = self.backend.single_writer and not self.backend.in_memory
        try:
            with self._group.write() if shared else self.transaction(write=True, lock=lock) as tx:
                yield tx
        except self.backend.driver_error as error:
            raise StorageError(self.backend.explain(error)) from None

    @contextmanager
    def transaction(self, *, write: bool, lock: str | None = None) -> Iterator[Transaction]:
        backend = self.backend
        with self.connection(
            write=write, start=lambda idle: backend.begin(idle, write=write, lock=lock)
        ) as connection:
            yield Transaction(backend, connection)
            connection.execute("COMMIT")

    @contextmanager
    def connection(
        self, *, write: bool, start: Callable[[Connection], None] = lambda _: None
    ) -> Iterator[Connection]:
        """Lend a connection on which `start` has just succeeded."""
        # Writers queue here, where they are woken at once; SQLite's own wait sleeps and polls.
        exclusive = write and self.backend.single_writer
        connection = self._borrow(exclusive)
        try:
            if connection is not None and not self._still_works(connection, start):
                connection = None
            if connection is None:
                connection = self.backend.connect()
                start(connection)
            yield connection
        except BaseException as error:
            connection = connection and self._rolled_back(connection)
            if isinstance(error, self.backend.driver_error):
                # Not chained: a driver's own message can hold the password.
                raise StorageError(self.backend.explain(error)) from None
            raise
        finally:
            self._give_back(connection, exclusive)

    def disconnect(self) -> None:
        """Close the connections that are not in use. The next call opens a new one."""
        with self._changed:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _still_works(self, connection: Connection, start: Callable[[Connection], None]) -> bool:
        try:
            start(connection)
        except self.backend.driver_error:
            if self.backend.dialect == "sqlite":
                raise
            connection.close()  # The server has restarted since this one was last used.
            return False
        return True

    def _rolled_back(self, connection: Connection) -> Connection | None:
        try:
            connection.execute("ROLLBACK")
        except self.backend.driver_error:
            if not self.backend.in_memory:
                connection.close()
                return None
        return connection

    def _borrow(self, exclusive: bool) -> Connection | None:
        with self._changed:
            while (
                self._paused
                or self._lent >= self.backend.max_connections
                or (exclusive and self._writing)
            ):
                self._changed.wait()
            self._lent += 1
            self._writing |= exclusive
            return self._idle.pop() if self._idle else None

    def _give_back(self, connection: Connection | None, exclusive: bool) -> None:
        with self._changed:
            self._lent -= 1
            self._writing &= not exclusive
            if connection is not None:
                self._idle.append(connection)
            self._changed.notify_all()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        pool = proxy(self)  # A cycle would keep the connections open until a garbage collection.
        self._group = GroupCommit(lambda: pool.transaction(write=True))
        self._lent = 0
        self._writing = self._paused = False

    def _pause(self) -> None:
        with self._changed:
            self._paused = True
            self._changed.wait_for(lambda: self._lent == 0)
        if not self.backend.in_memory:
            self.disconnect()

    def _resume(self) -> None:
        with self._changed:
            self._paused = False
            self._changed.notify_all()


# No connection may cross a fork. Two processes would share one PostgreSQL socket. SQLite in the
# child would count on file locks that only the parent holds, even on a connection opened later.
_pools: WeakSet[Pool] = WeakSet()
_fork_lock = threading.Lock()


def _before_fork() -> None:
    _fork_lock.acquire()
    for pool in list(_pools):
        pool._pause()


def _after_fork(wake: Callable[[Pool], None]) -> None:
    for pool in list(_pools):
        wake(pool)
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(Pool._resume),
        after_in_child=lambda: _after_fork(Pool._reset),
    )
