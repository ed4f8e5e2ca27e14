"""Letting SQLite's writers share a commit.

A commit waits for the disk, which takes longer than most writes do, and SQLite has one writer at
a time. So a write that ends while others wait invites them into its transaction, goes to the end
of the line, and commits when its turn comes again. Each write still fails alone, and returns only
when it is on disk.

The main thread takes no part in this: an interrupt there must not reach another thread's write.
"""

import sqlite3
import threading
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

from langchain_hivemem.database.line import Ticket
from langchain_hivemem.database.pool import Loan, Pool
from langchain_hivemem.database.transaction import Transaction
from langchain_hivemem.errors import StorageError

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
