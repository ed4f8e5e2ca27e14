"""Group commit: SQLite writes that are waiting at the same time share one commit."""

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

# This rolls back the whole transaction, as a full disk can.
ROLL_BACK_EVERYTHING = "INSERT OR ROLLBACK INTO counter (rowid) VALUES (1)"


@pytest.fixture
def database(folder, monkeypatch):
    monkeypatch.setattr(pool, "_GROUP_OPEN_SECONDS", 60)
    return with_counter(folder)


@pytest.fixture
def commits(database, monkeypatch):
    """Record the numbers that each commit made durable."""
    committed, commit = [], SQLite.commit

    def record(self, connection):
        numbers = {n for (n,) in connection.execute("SELECT n FROM counter WHERE n > 0")}
        commit(self, connection)
        committed.extend(filter(None, [sorted(numbers.difference(*committed))]))

    monkeypatch.setattr(SQLite, "commit", record)
    return committed


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def run_queued_writes(database, *last_steps, main_thread_number=None):
    """Queue writes that insert 1, 2, ... and then run their last step. Return their errors."""
    queue, all_queued = database._pool.writer_slots.queue, threading.Event()
    writer_count = len(last_steps) + bool(main_thread_number)

    def write(number, last_step):
        with database.write() as tx:
            tx.run("INSERT INTO counter VALUES (?)", number)
            if number == 1:
                wait_until(lambda: all_queued.is_set() and len(queue) == writer_count)
            if last_step:
                last_step(tx)

    with ThreadPoolExecutor(len(last_steps)) as threads:
        writes = []
        for number, last_step in enumerate(last_steps, 1):
            writes.append(threads.submit(write, number, last_step))
            wait_until(lambda: len(queue) == len(writes))
        all_queued.set()
        if main_thread_number:
            write(main_thread_number, None)
    return [write.exception() for write in writes]


def fail(_):
    raise KeyError


def test_only_the_failing_writes_of_a_group_are_rolled_back(database, commits):
    errors = run_queued_writes(database, None, fail, None, fail, None)
    assert [isinstance(error, KeyError) for error in errors] == [False, True, False, True, False]
    assert commits == [[1, 3, 5]]


def test_every_write_fails_when_the_shared_transaction_is_rolled_back(database, commits):
    errors = run_queued_writes(database, None, None, lambda tx: tx.run(ROLL_BACK_EVERYTHING), None)
    assert [isinstance(error, HiveMemError) for error in errors] == [True, True, True, False]
    assert commits == [[4]]


def test_the_group_fails_even_if_a_write_swallows_the_rollback_error(database, commits):
    def swallow_rollback(tx):
        with suppress(sqlite3.Error):
            tx.run(ROLL_BACK_EVERYTHING)

    errors = run_queued_writes(database, None, swallow_rollback, None)
    assert [isinstance(error, HiveMemError) for error in errors] == [True, True, False]
    assert commits == [[3]]


def test_a_failed_commit_fails_every_write_that_shared_it(database, monkeypatch):
    failing_commit = mock.Mock(side_effect=sqlite3.OperationalError("disk I/O error"))
    monkeypatch.setattr(SQLite, "commit", failing_commit)
    assert [
        "disk I/O error" in str(error) for error in run_queued_writes(database, None, None)
    ] == [True] * 2
    assert failing_commit.call_count == 1


def test_the_main_thread_never_joins_a_group(database, commits):
    assert run_queued_writes(database, None, None, main_thread_number=3) == [None, None]
    assert commits == [[1], [2], [3]]


def test_an_old_transaction_accepts_no_more_writes(database, commits, monkeypatch):
    later = time.monotonic() + 61
    run_queued_writes(
        database,
        None,
        lambda _: monkeypatch.setattr(pool, "monotonic", lambda: later),
        None,
    )
    assert commits == [[1, 2], [3]]
