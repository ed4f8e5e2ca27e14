"""Writes that wait together on SQLite share a commit."""

import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest

from langchain_hivemem import HiveMemError
from langchain_hivemem.database import pool
from langchain_hivemem.database.sqlite import SQLite
from tests.database.test_transactions import with_counter

UNDO_ALL = "INSERT OR ROLLBACK INTO counter (rowid) VALUES (1)"  # As a full disk can.


@pytest.fixture
def database(folder, monkeypatch):
    monkeypatch.setattr(pool, "_GROUP_OPEN_SECONDS", 60)
    return with_counter(folder)


@pytest.fixture
def commits(database, monkeypatch):
    """The numbers that each commit of a write made durable."""
    seen, commit = [], SQLite.commit

    def record(self, connection):
        numbers = {n for (n,) in connection.execute("SELECT n FROM counter WHERE n > 0")}
        commit(self, connection)
        seen.extend(filter(None, [sorted(numbers.difference(*seen))]))

    monkeypatch.setattr(SQLite, "commit", record)
    return seen


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def in_line(database, *ends, then_main=None):
    """Queue a write of 1, 2, ... for each of `ends`, which runs last in it. Return their errors."""
    line, go = database._pool.writer_slots.queue, threading.Event()
    everyone = len(ends) + bool(then_main)

    def write(number, end):
        with database.write() as tx:
            tx.run("INSERT INTO counter VALUES (?)", number)
            if number == 1:
                wait_until(lambda: go.is_set() and len(line) == everyone)
            if end:
                end(tx)

    with ThreadPoolExecutor(len(ends)) as threads:
        writes = []
        for number, end in enumerate(ends, 1):
            writes.append(threads.submit(write, number, end))
            wait_until(lambda: len(line) == len(writes))
        go.set()
        if then_main:
            write(then_main, None)
    return [write.exception() for write in writes]


def fail(_):
    raise KeyError


def test_of_writes_that_share_a_commit_only_the_failing_ones_are_undone(database, commits):
    errors = in_line(database, None, fail, None, fail, None)
    assert [isinstance(error, KeyError) for error in errors] == [False, True, False, True, False]
    assert commits == [[1, 3, 5]]


def test_when_a_shared_transaction_is_lost_every_write_in_it_fails(database, commits):
    errors = in_line(database, None, None, lambda tx: tx.run(UNDO_ALL), None)
    assert [isinstance(error, HiveMemError) for error in errors] == [True, True, True, False]
    assert commits == [[4]]


def test_a_write_that_hides_the_loss_does_not_get_the_others_acknowledged(database, commits):
    def hide(tx):
        with suppress(sqlite3.Error):
            tx.run(UNDO_ALL)

    errors = in_line(database, None, hide, None)
    assert [isinstance(error, HiveMemError) for error in errors] == [True, True, False]
    assert commits == [[3]]


def test_a_failed_commit_fails_every_write_that_shared_it(database, monkeypatch):
    refuse = mock.Mock(side_effect=sqlite3.OperationalError("disk I/O error"))
    monkeypatch.setattr(SQLite, "commit", refuse)
    assert ["disk I/O error" in str(error) for error in in_line(database, None, None)] == [True] * 2
    assert refuse.call_count == 1


def test_the_main_thread_shares_no_commit(database, commits):
    assert in_line(database, None, None, then_main=3) == [None, None]
    assert commits == [[1], [2], [3]]


def test_a_transaction_that_is_no_longer_new_takes_in_no_more(database, commits, monkeypatch):
    later = time.monotonic() + 61
    in_line(
        database,
        None,
        lambda _: monkeypatch.setattr(pool, "monotonic", lambda: later),
        None,
    )
    assert commits == [[1, 2], [3]]
