"""Letting SQLite's writers share a commit.

A commit waits for the disk, which takes longer than most writes do, and SQLite has one writer at
a time. So a write that ends while another thread waits leaves the transaction open for it. Each
write still fails alone, and returns only when it is on disk.
"""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from langchain_hivemem.database.transaction import Transaction
from langchain_hivemem.errors import StorageError

_MAX_WRITES = 32


@dataclass
class _Group:
    ending: ExitStack
    tx: Transaction
    writes: int = 0
    failure: BaseException | None = None


class GroupCommit:
    def __init__(self, begin: Callable[[], AbstractContextManager[Transaction]]) -> None:
        self._begin = begin
        self._lock = threading.Lock()
        self._ended = threading.Condition(self._lock)
        self._waiting: set[object] = set()
        self._group: _Group | None = None

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        ticket = object()
        try:
            self._waiting.add(ticket)
            with self._lock:
                self._waiting.discard(ticket)
                group = self._group = self._group or self._open()
                with self._undone_on_error(group):
                    yield group.tx
                group.writes += 1
                self._await_commit(group)
        finally:
            self._waiting.discard(ticket)

    def _open(self) -> _Group:
        ending = ExitStack()
        return _Group(ending, ending.enter_context(self._begin()))

    @contextmanager
    def _undone_on_error(self, group: _Group) -> Iterator[None]:
        has_savepoint = False
        try:
            if group.writes:
                group.tx.run("SAVEPOINT write")
                has_savepoint = True
            yield
        except BaseException as error:
            self._end(group, None if has_savepoint and _rolled_back(group.tx) else error)
            raise

    def _await_commit(self, group: _Group) -> None:
        try:
            while self._group is group and self._waiting and group.writes < _MAX_WRITES:
                self._ended.wait(0.05)  # The limit matters only if a waiting thread gives up.
        finally:
            if self._group is group:
                self._end(group, None)
        if group.failure:
            raise StorageError(str(group.failure)) from None

    def _end(self, group: _Group, error: BaseException | None) -> None:
        """Commit, or roll back because of `error`, and wake the writes that were part of it."""
        self._group, group.failure = None, error
        self._ended.notify_all()  # They run once this thread lets go of the lock.
        try:
            group.ending.__exit__(None if error is None else type(error), error, None)
        except BaseException as failure:
            group.failure = failure
            raise


def _rolled_back(tx: Transaction) -> bool:
    try:
        tx.run("ROLLBACK TO write")
    except sqlite3.Error:  # After some errors, such as a full disk, SQLite has undone it all.
        return False
    return True
