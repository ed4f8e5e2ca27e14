"""A bounded set of connections to one location, shared by a process's threads."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakSet, proxy

from langchain_hivemem.database.backend import Backend, Connection
from langchain_hivemem.database.group_commit import GroupCommit
from langchain_hivemem.database.transaction import Transaction
from langchain_hivemem.errors import StorageError

_PATIENCE_SECONDS = 120


@dataclass(eq=False)
class _Loan:
    exclusive: bool
    connection: Connection | None = None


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
        loan = _Loan(exclusive=write and self.backend.single_writer)
        try:
            self._borrow(loan)
            if loan.connection is not None and not self._still_works(loan.connection, start):
                loan.connection = None
            if loan.connection is None:
                loan.connection = self.backend.connect()
                start(loan.connection)
            yield loan.connection
            self._give_back(loan)  # In the `try`, so that Ctrl-C in the middle of it is mended.
        except BaseException as error:
            if loan in self._loans:
                loan.connection = loan.connection and self._rolled_back(loan.connection)
            self._give_back(loan)
            if isinstance(error, self.backend.driver_error):
                # Not chained: a driver's own message can hold the password.
                raise StorageError(self.backend.explain(error)) from None
            raise

    def disconnect(self) -> None:
        """Close the connections that are not in use. The next call opens a new one."""
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _still_works(self, connection: Connection, start: Callable[[Connection], None]) -> bool:
        try:
            start(connection)
        except self.backend.driver_error:
            if not self.backend.has_server:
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

    def _borrow(self, loan: _Loan) -> None:
        def is_free() -> bool:
            # Writers queue here, where they are woken at once; SQLite's own wait sleeps and polls.
            taken = loan.exclusive and any(other.exclusive for other in self._loans)
            return not (taken or self._paused) and len(self._loans) < self.backend.max_connections

        with self._lock:
            if not self._changed.wait_for(is_free, _PATIENCE_SECONDS):
                raise StorageError(
                    f"other calls in this process have held {self.backend.name} for "
                    f"{_PATIENCE_SECONDS} seconds; try again"
                )
            self._loans.add(loan)
            loan.connection = self._idle.pop() if self._idle else None

    def _give_back(self, loan: _Loan) -> None:
        with self._lock:
            self._loans.discard(loan)
            connection, loan.connection = loan.connection, None
            if connection is not None:
                self._idle.append(connection)
            self._changed.notify_all()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        pool = proxy(self)  # A cycle would keep the connections open until a garbage collection.
        self._group = GroupCommit(lambda: pool.transaction(write=True))
        self._loans: set[_Loan] = set()
        self._paused = False

    def _pause(self) -> None:
        with self._lock:
            self._paused = True
            self._changed.wait_for(lambda: not self._loans, _PATIENCE_SECONDS)
        if not self.backend.in_memory:
            self.disconnect()

    def _resume(self) -> None:
        with self._lock:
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
