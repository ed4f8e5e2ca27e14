"""The connection pool of one location, and the transactions that borrow from it.

All threads of a process share the pool, and get connections in the order in which they asked.

SQLite's writers also use group commit. A commit waits for the disk, which takes longer than most
writes do, and SQLite allows one writer at a time. So a write that finishes while others are
waiting lets them run in its transaction, and then commits for all of them. Each write can still
fail on its own, and returns only when it is on disk. The main thread never joins a group, because
an interrupt there must not affect another thread's write.
"""

import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import cast
from weakref import WeakSet

from langchain_hivemem.database.backend import (
    FORMAT_LIMIT,
    Backend,
    Connection,
    LockTimeout,
    Transaction,
)
from langchain_hivemem.database.cipher import NO_CIPHER, Cipher
from langchain_hivemem.errors import EncryptionKeyError, StorageError
from langchain_hivemem.utils.concurrency import FifoSemaphore, Guard, Waiter, on_fork

_LOCK_BUCKETS = 256
_MAX_WRITERS_WITHOUT_LOCK = 4
# A transaction older than this accepts no more writes, so that other processes can write too.
_GROUP_OPEN_SECONDS = 0.05


class Pool:
    """A bounded set of connections to one location."""

    def __init__(self, backend: Backend, supported_format: int) -> None:
        self.idle: list[Connection] = []
        self.backend = backend
        self.supported_format = supported_format
        self.cipher: Cipher = NO_CIPHER
        """Set by the last `Database` that was opened, unless that lacks the key."""
        self.handles: WeakSet[object] = WeakSet()
        """The open `Database` objects. Idle connections are kept only while there is one."""
        self._reset()
        with _fork_lock:
            _pools.add(self)

    def __del__(self) -> None:
        for connection in getattr(self, "idle", ()):
            connection.close()

    def semaphores_for(self, *, write: bool, lock: str | None) -> list[FifoSemaphore]:
        """Return the semaphores that a transaction must acquire, in order."""
        if not write:
            return [self.connection_slots]
        if self.backend.max_writers == 1:
            return [self.writer_slots, self.connection_slots]
        if lock is None:
            # These writes can all end up waiting for one row, such as the store's counter.
            return [self._slots_without_lock, self.writer_slots, self.connection_slots]
        # Of the writes that need the same lock, one holds it and one waits on the server. The rest
        # wait here, so that a stuck lock leaves connections free for other writes.
        lock_slots = self._slots_by_lock.setdefault(hash(lock) % _LOCK_BUCKETS, FifoSemaphore(2))
        return [lock_slots, self.writer_slots, self.connection_slots]

    def require_supported(self, stored_format: int) -> int:
        """Return a stored format's version, or raise `StorageError` if a newer release wrote it."""
        stored_format %= FORMAT_LIMIT
        if stored_format > self.supported_format:
            raise StorageError(
                f"{self.backend.name} has format {stored_format}, and this version of "
                f"langchain-hivemem reads up to format {self.supported_format}; "
                "upgrade langchain-hivemem"
            )
        return stored_format

    def missing_key_error(self) -> EncryptionKeyError:
        return EncryptionKeyError(
            f"{self.backend.name} is encrypted, and this object does not have its key; pass "
            "encryption_key, or set HIVEMEM_ENCRYPTION_KEY"
        )

    def disconnect(self) -> None:
        """Close the idle connections. The next transaction opens a new one."""
        while connection := self.take_idle():
            connection.close()

    def take_idle(self) -> Connection | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def _reset(self) -> None:
        self.connection_slots = FifoSemaphore(self.backend.max_connections)
        self.writer_slots = FifoSemaphore(self.backend.max_writers)
        self._slots_by_lock: dict[int, FifoSemaphore] = {}
        self._slots_without_lock = FifoSemaphore(_MAX_WRITERS_WITHOUT_LOCK)
        self._pause_waiters: list[Waiter] = []

    def _pause(self) -> None:
        """Take every connection slot, which waits for open transactions, and then disconnect."""
        slots = self.connection_slots
        self._pause_waiters = [Waiter() for _ in range(slots.capacity)]
        slots.queue.extend(self._pause_waiters)
        slots.wait(self._pause_waiters[-1], monotonic() + self.backend.pool_timeout)
        self.disconnect()

    def _resume(self) -> None:
        for waiter in self._pause_waiters:
            self.connection_slots.release(waiter)


Step = Callable[[Transaction], None]


class PooledTransaction(Guard[Transaction], Waiter):
    """Borrows a connection for one `with` block, and commits if the block succeeds."""

    def __init__(
        self,
        pool: Pool,
        *,
        write: bool,
        lock: str | None = None,
        check_format: bool = True,
        first_step: Step | None = None,
    ) -> None:
        Waiter.__init__(self)
        self._first_step = first_step or (lambda _: None)
        self._pool = pool
        self._backend = pool.backend
        self._write = write
        self._lock = lock
        self._check_format = check_format
        self._semaphores = pool.semaphores_for(write=write, lock=lock)
        self._deadline = monotonic() + pool.backend.pool_timeout
        self._connection: Connection | None = None

    def __enter__(self) -> Transaction:
        try:
            for semaphore in self._semaphores:
                self._acquire(semaphore)
            return self._begin()
        except BaseException as error:
            self.finish(error)
            raise

    def finish(self, error: BaseException | None) -> None:
        try:
            if error is None:
                self._commit()
        except self._backend.driver_error as commit_error:
            error = commit_error
        finally:
            self.release()
        if isinstance(error, self._backend.driver_error):
            # The driver's error is not chained, because its message can contain the password.
            raise self._backend.translate_error(error) from None

    def release(self) -> None:
        if (connection := self._connection) is not None:
            is_reusable = self._backend.roll_back(connection)
            self._connection = None
            if self._backend.in_memory:
                pass  # Closing the only connection would delete the database.
            elif is_reusable and self._should_keep_connection():
                self._pool.idle.append(connection)
            else:
                connection.close()
        for semaphore in self._semaphores:
            semaphore.release(self)

    def _acquire(self, semaphore: FifoSemaphore) -> None:
        semaphore.enqueue(self)
        if not semaphore.wait(self, self._deadline):
            raise LockTimeout(
                f"other calls in this process held {self._backend.name} for "
                f"{self._backend.pool_timeout:.0f} seconds: they are slow, or are waiting for a "
                "lock that a paused or slow client holds; try again"
            )

    def _begin(self) -> Transaction:
        if idle := self._pool.take_idle():
            try:
                return self._begin_on(idle)
            except self._backend.driver_error:
                if not self._backend.is_broken(idle):
                    raise
                idle.close()  # The server has restarted since this connection was last used.
        return self._begin_on(self._backend.connect())

    def _begin_on(self, connection: Connection) -> Transaction:
        self._connection = connection
        read_format = self._backend.begin(
            connection, write=self._write, lock=self._lock, read_format=self._check_format
        )
        cipher = self._pool.cipher
        self._first_step(tx := Transaction(self._backend, connection, cipher))
        self._pool.require_supported(stored_format := read_format())
        if self._check_format and stored_format // FORMAT_LIMIT != cipher.fingerprint:
            raise self._pool.missing_key_error()
        return tx

    def _commit(self) -> None:
        assert self._connection is not None
        self._backend.commit(self._connection)

    def _should_keep_connection(self) -> bool:
        return bool(self._pool.handles)


class AutocommitConnection(PooledTransaction):
    """Opens a new connection with no transaction, for statements such as `VACUUM`.

    The connection is closed afterwards, so the block may change its settings.
    """

    def _begin(self) -> Transaction:
        self._connection = self._backend.connect()
        return Transaction(self._backend, self._connection)

    def _commit(self) -> None:
        pass

    def _should_keep_connection(self) -> bool:
        return False


@dataclass
class _CommitGroup:
    """One SQLite transaction that several writes share."""

    tx: Transaction
    closes_at: float
    committer: Waiter = field(default_factory=Waiter)
    """The leader's second place in the writers' queue, behind the writes that it invited."""
    ended: threading.Event = field(default_factory=threading.Event)
    committed: bool = False
    failure: BaseException | None = None

    def accepts_writes(self) -> bool:
        # After some errors, such as a full disk, SQLite has rolled back the whole transaction.
        connection = cast(sqlite3.Connection, self.tx.connection)
        return not self.failure and connection.in_transaction and monotonic() < self.closes_at


class GroupCommitWrite(PooledTransaction):
    """A SQLite write that can share its commit with the writes of other threads.

    The write that begins the transaction is the group's leader, and commits it. Each follower runs
    in a savepoint of that transaction, and then waits for the leader's commit.
    """

    def __init__(self, pool: Pool, first_step: Step | None = None) -> None:
        super().__init__(pool, write=True, first_step=first_step)
        self._semaphores = [pool.writer_slots]  # A follower needs no connection of its own.
        self._invited_to: _CommitGroup | None = None
        self._leading: _CommitGroup | None = None
        self._following: _CommitGroup | None = None

    def finish(self, error: BaseException | None) -> None:
        if error and self._following:
            self._roll_back_savepoint(self._following, error)
        super().finish(error)

    def release(self) -> None:
        if self._following:
            self._roll_back_savepoint(self._following, StorageError("the write was interrupted"))
        super().release()
        if self._leading:
            self._pool.writer_slots.release(self._leading.committer)
            self._leading.ended.set()

    def _begin(self) -> Transaction:
        while group := self._invited_to:
            self._invited_to = None
            if group.accepts_writes():
                group.tx.run("SAVEPOINT write")
                self._following = group
                self._first_step(group.tx)
                return group.tx
            # The group is closed, so queue again behind its commit.
            self._pool.writer_slots.release(self)
            self._acquire(self._pool.writer_slots)
        self._semaphores.append(self._pool.connection_slots)
        self._acquire(self._pool.connection_slots)
        self._tx = super()._begin()
        self._closes_at = monotonic() + _GROUP_OPEN_SECONDS
        return self._tx

    def _commit(self) -> None:
        if group := self._following:
            self._following = None
            self._pool.writer_slots.release(self)
            group.ended.wait()
            if not group.committed:
                raise self._group_error(group)
        elif len(self._pool.writer_slots.queue) > 1 and monotonic() < self._closes_at:
            self._commit_as_leader(_CommitGroup(self._tx, self._closes_at))
        else:
            super()._commit()

    def _commit_as_leader(self, group: _CommitGroup) -> None:
        """Let the waiting writes run in this transaction, and then commit it."""
        self._leading = group
        writer_slots = self._pool.writer_slots
        writer_slots.enqueue(group.committer)
        queue = writer_slots.queue.copy()
        waiting = queue[1 : queue.index(group.committer)]
        followers = [waiter for waiter in waiting if isinstance(waiter, GroupCommitWrite)]
        # Any other kind of write would begin its own transaction, and block on this one.
        if len(followers) == len(waiting):
            for follower in followers:
                follower._invited_to = group
            writer_slots.release(self)
            writer_slots.wait(group.committer)
        if group.failure:
            raise self._group_error(group)
        try:
            super()._commit()
        except sqlite3.Error as error:
            group.failure = error
            raise
        group.committed = True

    def _roll_back_savepoint(self, group: _CommitGroup, error: BaseException) -> None:
        try:
            group.tx.run("ROLLBACK TO write")
        except sqlite3.Error:
            group.failure = error
        self._following = None

    def _group_error(self, group: _CommitGroup) -> StorageError:
        if isinstance(group.failure, sqlite3.Error):
            return self._backend.translate_error(group.failure)
        return StorageError(
            f"a write to {self._backend.name} was rolled back, because another write in the same "
            "transaction failed; try again"
        )


# No connection may stay open across a fork. Two processes would share one PostgreSQL socket, and
# SQLite in the child would rely on file locks that only the parent holds, even on a new connection.
_pools: WeakSet[Pool] = WeakSet()
_fork_lock = threading.Lock()


def _before_fork() -> None:
    _fork_lock.acquire()
    for pool in list(_pools):
        pool._pause()


def _after_fork(unpause: Callable[[Pool], None]) -> None:
    for pool in list(_pools):
        unpause(pool)
    with suppress(RuntimeError):  # An interrupt may have arrived before the lock was acquired.
        _fork_lock.release()


on_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(Pool._resume),
    after_in_child=lambda: _after_fork(Pool._reset),
)
