"""A bounded set of connections to one location, shared by a process's threads."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from weakref import WeakSet

from langchain_hivemem.conventions.interrupts import Guard
from langchain_hivemem.database.backend import Backend, Connection
from langchain_hivemem.database.line import Line, Ticket
from langchain_hivemem.database.transaction import Transaction
from langchain_hivemem.errors import StorageError

_LOCK_LINES = 256
_WRITERS_WITHOUT_LOCK = 4


class Pool:
    def __init__(self, backend: Backend, known_format: int) -> None:
        self.idle: list[Connection] = []
        self.backend = backend
        self.known_format = known_format
        self.holders: WeakSet[object] = WeakSet()
        self._reset()
        with _fork_lock:
            _pools.add(self)

    def __del__(self) -> None:
        for connection in getattr(self, "idle", ()):
            connection.close()

    def lines_for(self, *, write: bool, lock: str | None) -> list[Line]:
        """Return the lines that a loan waits in, one after another."""
        if not write:
            return [self.borrowers]
        if self.backend.max_writers == 1:
            return [self.writers, self.borrowers]
        if lock is None:  # These may all come to wait for one row, such as the store's counter.
            return [self._without_lock, self.writers, self.borrowers]
        # Of the writes that want one lock, one holds it and one waits at the server. The rest wait
        # here, so that a lock that is stuck leaves connections for other writes.
        same_lock = self._lock_lines.setdefault(hash(lock) % _LOCK_LINES, Line(2))
        return [same_lock, self.writers, self.borrowers]

    def require_known(self, stored_format: int) -> int:
        if stored_format > self.known_format:
            raise StorageError(
                f"{self.backend.name} has format {stored_format}, and this version of "
                f"langchain-hivemem reads up to format {self.known_format}; "
                "upgrade langchain-hivemem"
            )
        return stored_format

    def disconnect(self) -> None:
        """Close the connections that are not in use. The next call opens a new one."""
        while connection := self.take_idle():
            connection.close()

    def take_idle(self) -> Connection | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def _reset(self) -> None:
        self.borrowers = Line(self.backend.max_connections)
        self.writers = Line(self.backend.max_writers)
        self._lock_lines: dict[int, Line] = {}
        self._without_lock = Line(_WRITERS_WITHOUT_LOCK)
        self._pauses: list[Ticket] = []

    def _pause(self) -> None:
        """Take every turn to borrow a connection."""
        self._pauses = [Ticket() for _ in range(self.borrowers.width)]
        self.borrowers.tickets.extend(self._pauses)
        self.borrowers.wait(self._pauses[-1], monotonic() + self.backend.patience)
        self.disconnect()

    def _resume(self) -> None:
        for ticket in self._pauses:
            self.borrowers.leave(ticket)


class Loan(Guard[Transaction], Ticket):
    """A connection for one `with` block, in a transaction that commits if the block succeeds."""

    def __init__(
        self, pool: Pool, *, write: bool, lock: str | None = None, check_format: bool = True
    ) -> None:
        Ticket.__init__(self)
        self._pool, self._backend = pool, pool.backend
        self._write, self._lock, self._check_format = write, lock, check_format
        self._lines = pool.lines_for(write=write, lock=lock)
        self._deadline = monotonic() + pool.backend.patience
        self._connection: Connection | None = None

    def __enter__(self) -> Transaction:
        try:
            for line in self._lines:
                self._wait_in(line)
            return self._begin()
        except BaseException as error:
            self.finish(error)
            raise

    def finish(self, error: BaseException | None) -> None:
        try:
            if error is None:
                self._commit()
        except self._backend.driver_error as failure:
            error = failure
        finally:
            self.release()
        if isinstance(error, self._backend.driver_error):
            # Not chained: a driver's own message can hold the password.
            raise self._backend.explain(error) from None

    def release(self) -> None:
        if (connection := self._connection) is not None:
            is_clean = self._backend.roll_back(connection)
            self._connection = None
            if self._backend.in_memory:
                pass  # The backend keeps its one connection, which is the database.
            elif is_clean and self._is_kept():
                self._pool.idle.append(connection)
            else:
                connection.close()
        for line in self._lines:
            line.leave(self)

    def _wait_in(self, line: Line) -> None:
        line.join(self)
        if not line.wait(self, self._deadline):
            raise self._backend.timed_out("other calls in this process")

    def _begin(self) -> Transaction:
        if idle := self._pool.take_idle():
            try:
                return self._begin_on(idle)
            except self._backend.driver_error:
                if not self._backend.is_broken(idle):
                    raise
                idle.close()  # The server has restarted since this one was last used.
        return self._begin_on(self._backend.connect())

    def _begin_on(self, connection: Connection) -> Transaction:
        self._connection = connection
        self._pool.require_known(
            self._backend.begin(
                connection, write=self._write, lock=self._lock, read_format=self._check_format
            )
        )
        return Transaction(self._backend, connection)

    def _commit(self) -> None:
        assert self._connection is not None
        self._backend.commit(self._connection)

    def _is_kept(self) -> bool:
        return bool(self._pool.holders)


class BareLoan(Loan):
    """A connection with no transaction. It is closed afterwards, so its settings may be changed."""

    def _begin_on(self, connection: Connection) -> Transaction:
        self._connection = connection
        return Transaction(self._backend, connection)

    def _begin(self) -> Transaction:
        return self._begin_on(self._backend.connect())

    def _commit(self) -> None:
        pass

    def _is_kept(self) -> bool:
        return False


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
    with suppress(RuntimeError):  # An interrupt came before the lock was taken.
        _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(Pool._resume),
        after_in_child=lambda: _after_fork(Pool._reset),
    )
