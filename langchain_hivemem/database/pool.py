"""Threads that wait their turn, in the order in which they came.

A bounded set of connections to one location, shared by a process's threads.

Letting SQLite's writers share a commit.

A commit waits for the disk, which takes longer than most writes do, and SQLite has one writer at
a time. So a write that ends while others wait invites them into its transaction, goes to the end
of the line, and commits when its turn comes again. Each write still fails alone, and returns only
when it is on disk.

The main thread takes no part in this: an interrupt there must not reach another thread's write.
"""

import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import monotonic
from typing import cast
from weakref import WeakSet

from langchain_hivemem.database.backend import Backend, Connection, Transaction
from langchain_hivemem.errors import StorageError
from langchain_hivemem.utils.concurrency import Guard


class Ticket:
    """A place in a line."""

    def __init__(self) -> None:
        self.bell: SimpleQueue[None] = SimpleQueue()


class Line:
    """The first `width` tickets have their turn.

    An interrupt can leave a `Condition` or a `Semaphore` locked or miscounted. Here the only state
    is one list, each change to it is atomic, and `leave` can be repeated.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self.tickets: list[Ticket] = []

    def join(self, ticket: Ticket) -> None:
        self.tickets.append(ticket)

    def wait(self, ticket: Ticket, deadline: float | None = None) -> bool:
        """Wait for a ticket's turn, and say whether it came before the deadline."""
        while self.tickets.index(ticket) >= self.width:
            try:
                ticket.bell.get(timeout=deadline and max(deadline - monotonic(), 0))
            except Empty:
                return False
        return True

    def leave(self, ticket: Ticket) -> None:
        with suppress(ValueError):
            self.tickets.remove(ticket)
        for served in self.tickets[: self.width]:
            served.bell.put(None)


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


_OPEN_SECONDS = 0.05  # An older transaction takes in no more writes, so other processes get a turn.


@dataclass
class _Group:
    tx: Transaction
    closes_at: float
    committer: Ticket = field(default_factory=Ticket)
    ended: threading.Event = field(default_factory=threading.Event)
    committed: bool = False
    failure: BaseException | None = None

    def is_open(self) -> bool:
        # After some errors, such as a full disk, SQLite has undone the whole transaction.
        connection = cast(sqlite3.Connection, self.tx.connection)
        return not self.failure and connection.in_transaction and monotonic() < self.closes_at


class SharedWrite(Loan):
    def __init__(self, pool: Pool) -> None:
        super().__init__(pool, write=True)
        self._lines = [pool.writers]
        self._invitation: _Group | None = None
        self._led: _Group | None = None
        self._joined: _Group | None = None

    def finish(self, error: BaseException | None) -> None:
        if error and self._joined:
            self._undo(self._joined, error)
        super().finish(error)

    def release(self) -> None:
        if self._joined:
            self._undo(self._joined, StorageError("it was interrupted"))
        super().release()
        if self._led:
            self._pool.writers.leave(self._led.committer)
            self._led.ended.set()

    def _begin(self) -> Transaction:
        while group := self._invitation:
            self._invitation = None
            if group.is_open():
                group.tx.run("SAVEPOINT write")
                self._joined = group
                return group.tx
            self._pool.writers.leave(self)
            self._wait_in(self._pool.writers)
        self._lines.append(self._pool.borrowers)
        self._wait_in(self._pool.borrowers)
        self._tx = super()._begin()
        self._closes_at = monotonic() + _OPEN_SECONDS
        return self._tx

    def _commit(self) -> None:
        if group := self._joined:
            self._joined = None
            self._pool.writers.leave(self)
            group.ended.wait()
            if not group.committed:
                raise self._lost(group)
        elif len(self._pool.writers.tickets) > 1 and monotonic() < self._closes_at:
            self._lead(_Group(self._tx, self._closes_at))
        else:
            super()._commit()

    def _lead(self, group: _Group) -> None:
        self._led, writers = group, self._pool.writers
        writers.join(group.committer)
        line = writers.tickets.copy()
        waiting = line[1 : line.index(group.committer)]
        guests = [ticket for ticket in waiting if isinstance(ticket, SharedWrite)]
        if len(guests) == len(waiting):
            for guest in guests:
                guest._invitation = group
            writers.leave(self)
            writers.wait(group.committer)
        if group.failure:
            raise self._lost(group)
        try:
            super()._commit()
        except sqlite3.Error as error:
            group.failure = error
            raise
        group.committed = True

    def _undo(self, group: _Group, error: BaseException) -> None:
        try:
            group.tx.run("ROLLBACK TO write")
        except sqlite3.Error:
            group.failure = error
        self._joined = None

    def _lost(self, group: _Group) -> StorageError:
        if isinstance(group.failure, sqlite3.Error):
            return self._backend.explain(group.failure)
        return StorageError(f"a write to {self._backend.name} was undone with another; try again")
