"""SQLite: fairness between processes, removing deleted text, and file settings."""

import resource
import shutil
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from unittest import mock

import pytest

from langchain_hivemem import HiveMemError
from langchain_hivemem.database import Database, vacuum
from tests.database.test_transactions import increment, total, with_counter
from tests.support import crashes
from tests.support.files import contents

SECRET = b"a secret that is deleted"


def write_back_to_back(location, pipe):
    database = Database(location)
    for number in count():
        with database.write() as tx:
            tx.run("UPDATE counter SET n = n + 1")
            time.sleep(0.1)
            if number == 0:
                pipe.send("busy")


def test_a_loop_of_writes_in_another_process_does_not_starve_this_one(folder):
    database, writes_waited_for = with_counter(folder), []
    process, reader = crashes.start(write_back_to_back, folder)
    try:
        reader.recv()
        for _ in range(5):
            time.sleep(0.03)
            before = total(database)
            with database.write() as tx:
                writes_waited_for.append(tx.value("SELECT n FROM counter") - before)
    finally:
        process.kill()
        process.join()
    assert sorted(writes_waited_for)[2] <= 2


def test_a_stale_waiting_file_is_removed_by_the_next_write(folder):
    database, waiting_file = with_counter(folder), folder / "hivemem.db-waiting"
    waiting_file.touch()
    increment(database)
    assert not waiting_file.exists()


def with_deleted_secret(folder, kept_bytes=0):
    database = with_counter(folder)
    with database.write() as tx:
        tx.run("CREATE TABLE blobs (data BLOB)")
        tx.run("INSERT INTO blobs VALUES (?), (zeroblob(?))", SECRET, kept_bytes)
    with database.write() as tx:
        tx.run("DELETE FROM blobs WHERE rowid = 1")
    return database


def has_secret(folder):
    return any(SECRET in data for data in contents(folder).values())


@contextmanager
def long_reader(folder):
    with closing(sqlite3.connect(folder / "hivemem.db")) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT * FROM counter").fetchall()
        yield


@pytest.fixture
def vacuums():
    with mock.patch.object(vacuum, "_require_disk_space", wraps=vacuum._require_disk_space) as spy:
        yield spy


@pytest.mark.parametrize(
    ("size", "rewrite", "expected_vacuums"), [(0, False, 1), (1, False, 0), (1, True, 1)]
)
def test_a_large_file_is_vacuumed_only_on_request(
    folder, monkeypatch, vacuums, size, rewrite, expected_vacuums
):
    monkeypatch.setattr(vacuum, "_ALWAYS_VACUUM_BYTES", 200_000)
    database = with_deleted_secret(folder, size * 200_000)
    assert has_secret(folder)
    database.scrub(require_vacuum=rewrite)
    assert (vacuums.call_count, has_secret(folder)) == (expected_vacuums, False)


def test_writes_proceed_while_a_vacuum_waits_for_a_reader(folder):
    database = with_deleted_secret(folder)
    with ThreadPoolExecutor(1) as thread:
        with long_reader(folder):
            vacuum = thread.submit(database.scrub, require_vacuum=True)
            for _ in range(5):
                time.sleep(0.04)
                increment(database)
            assert not vacuum.done()
        vacuum.result()
    assert (total(database), has_secret(folder)) == (5, False)


def test_a_required_vacuum_raises_if_a_reader_stays_open(folder, monkeypatch, vacuums):
    monkeypatch.setattr(vacuum, "_REQUIRED_WAIT_SECONDS", 0.05)
    database = with_deleted_secret(folder)
    with long_reader(folder), pytest.raises(HiveMemError, match="long reader"):
        database.scrub(require_vacuum=True)
    assert vacuums.call_count == 0


def test_a_vacuum_checks_for_disk_space_first(folder, monkeypatch):
    database, usage = with_deleted_secret(folder, 3_000_000), shutil.disk_usage(folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=5_000_000))
    with pytest.raises(HiveMemError, match=r"needs \d+ MB of free space in .*has 5 MB"):
        database.scrub(require_vacuum=True)
    database.scrub()  # An optional vacuum only logs the lack of space.
    increment(database)


def vacuum_with_a_file_size_limit(folder, pipe):
    database = Database(folder)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
    with pytest.raises(HiveMemError, match=str(folder)):
        database.scrub(require_vacuum=True)
    pipe.send((folder / "hivemem.db-wal").stat().st_size)


def test_a_vacuum_that_fails_midway_frees_its_disk_space(folder):
    with_deleted_secret(folder, 1_000_000).close()
    process, reader = crashes.start(vacuum_with_a_file_size_limit, folder)
    assert crashes.received(reader) == [0]
    process.join()
    with Database(folder).read() as tx:
        assert tx.value("PRAGMA integrity_check") == "ok"


def test_an_old_sqlite_version_is_refused(folder, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.31.1")
    with pytest.raises(HiveMemError, match=r"SQLite 3\.31\.1, and 3\.34 or later"):
        Database(folder)
    assert not folder.exists()


def test_a_restored_copy_is_as_durable_and_concurrent_as_its_source(folder, tmp_path):
    with_counter(folder).close()
    with closing(sqlite3.connect(folder / "hivemem.db")) as source:
        source.execute("VACUUM INTO ?", [str(tmp_path / "hivemem.db")])
    with Database(tmp_path).read() as tx:
        assert (tx.value("PRAGMA journal_mode"), tx.value("PRAGMA synchronous")) == ("wal", 2)
