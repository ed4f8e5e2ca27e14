"""An older format is upgraded completely or not at all. `tests/formats` checks what it held."""

import os
import re
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import psycopg
import pytest

import langchain_hivemem
from langchain_hivemem import (
    HiveChatMessageHistory,
    HiveMemError,
    HiveStore,
    LocalEmbeddings,
    Notes,
)
from langchain_hivemem.database import Database, inspect_location, migrations, users
from langchain_hivemem.database.migrations import FORMAT
from langchain_hivemem.database.postgres import Postgres
from langchain_hivemem.database.sqlite import SQLite
from tests.checkpoints.graphs import chat_graph, shown
from tests.database.test_group_commit import wait_until
from tests.database.test_postgres import administer
from tests.formats.sample import HISTORY, open_saver
from tests.support import crashes
from tests.support.files import contents

SAMPLES = Path(__file__).parents[1] / "formats"


@pytest.fixture(params=range(1, FORMAT), ids="format {}".format)
def old_format(request):
    return request.param


def restore(location, version):
    sample = SAMPLES / str(version)
    if isinstance(location, str):
        with psycopg.connect(location) as connection:
            connection.execute((sample / "postgres.sql").read_bytes())
    else:
        location.mkdir()
        shutil.copy(sample / "hivemem.db", location)
    return location


def query(location, sql, *parameters):
    """Run a statement without opening the location, which would upgrade it."""
    if isinstance(location, str):
        with psycopg.connect(location, options="-c search_path=hivemem") as connection:
            cursor = connection.execute(sql.replace("?", "%s"), parameters)
            return cursor.fetchall() if cursor.description else []
    with closing(sqlite3.connect(location / "hivemem.db")) as connection, connection:
        return connection.execute(sql, parameters).fetchall()


def columns(location):
    if isinstance(location, str):
        listed = "SELECT table_name, column_name FROM information_schema.columns"
        return sorted(administer(location, f"{listed} WHERE table_schema = 'hivemem'"))
    return query(location, "SELECT sql FROM sqlite_master")


def assert_whole(location):
    assert HiveChatMessageHistory("session", location).transcript() == HISTORY
    assert len(shown(chat_graph(open_saver(location)), "long")) == 50
    assert inspect_location(location).format == FORMAT


def test_inspecting_a_location_creates_and_upgrades_nothing(location):
    assert (inspect_location(location).format, inspect_location(location).size) == (0, 0)
    before = columns(restore(location, 1))  # This would fail if anything had been created.
    found = inspect_location(location)
    assert (found.format, columns(location)) == (1, before)
    if isinstance(location, Path):
        assert contents(location) == {"hivemem.db": (SAMPLES / "1" / "hivemem.db").read_bytes()}
        assert found.size == (SAMPLES / "1" / "hivemem.db").stat().st_size
    assert found.size > 100_000


def die_while_upgrading(location, _, scripts_run):
    backend = Postgres if isinstance(location, str) else SQLite
    apply = backend.apply

    def apply_and_die(self, connection, scripts, version):
        apply(self, connection, scripts if version < FORMAT else scripts[:scripts_run], version)
        if version == FORMAT:
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(backend, "apply", apply_and_die):
        Database(location)


def test_an_upgrade_that_is_killed_leaves_the_old_format_and_can_be_repeated(location, old_format):
    before = columns(restore(location, old_format))
    for scripts_run in (2, None):
        process, _ = crashes.start(die_while_upgrading, location, scripts_run=scripts_run)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert (inspect_location(location).format, columns(location)) == (old_format, before)
    assert_whole(location)


def open_at_once(location, pipe, gate):
    gate.wait()
    HiveChatMessageHistory("together", location).add_user_message("hello")


def test_four_processes_upgrade_at_once(location, old_format):
    restore(location, old_format)
    gate = crashes.PROCESSES.Barrier(4)
    processes = [crashes.start(open_at_once, location, gate=gate)[0] for _ in range(4)]
    assert [process.join() or process.exitcode for process in processes] == [0] * 4
    assert len(HiveChatMessageHistory("together", location).transcript()) == 4
    assert_whole(location)


def test_an_upgrade_does_not_deadlock_with_a_worker_that_locks_tables_in_another_order(
    postgres_url,
):
    restore(postgres_url, 1)
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with ThreadPoolExecutor(1) as thread, psycopg.connect(postgres_url) as worker:
        worker.execute("UPDATE hivemem.history_sessions SET length = length")
        upgrade = thread.submit(Database, postgres_url)
        wait_until(lambda: administer(postgres_url, waiting) == [(1,)])
        worker.execute("UPDATE hivemem.threads SET revision = revision")
        worker.commit()
        upgrade.result()
    assert_whole(postgres_url)


def test_the_users_of_a_format_1_file_are_recorded(folder):
    query(restore(folder, 1), "UPDATE artifacts SET user_id = 'u2' WHERE user_id = 'u1'")
    query(folder, "INSERT INTO store_namespaces VALUES (99, ?, 0, 0)", b"user_notes.a%2Eb.p.")
    with Database(folder).read() as tx:
        assert all(users.is_in_file(tx, user) for user in ("u1", "u2", "a.b"))
        assert tx.value("SELECT COUNT(*) FROM users_in_file") == 3


def test_the_vectors_are_kept_and_nothing_is_embedded_again(location, old_format):
    tables = ["store_vectors", "conversation_vectors"][:old_format]

    def vectors():
        return [query(location, f"SELECT * FROM {table} ORDER BY id") for table in tables]

    restore(location, old_format)
    before = vectors()
    assert all(before)
    with mock.patch.object(LocalEmbeddings, "embed_documents") as embed_documents:
        notes = Notes(location, project="next.js")
        assert notes.search("where are logins kept?", mode="semantic", type="decision")
        if old_format > 1:
            assert open_saver(location).search("insects", user_id="u2", history_key="two")
    embed_documents.assert_not_called()
    assert vectors() == before


def test_an_item_that_format_2_had_only_partly_indexed_is_found(location):
    restore(location, 2)
    [(item, namespace, created_at)] = query(
        location, "SELECT id, namespace_id, created_at FROM store_items WHERE key = ?", b"drink"
    )
    query(location, "DELETE FROM store_postings WHERE item_id = ? AND term = 'tea'", item)
    part = (item, namespace, created_at, b"tea")
    query(location, "INSERT INTO store_parts VALUES (?, 0, ?, ?, ?)", *part)
    with HiveStore(location, index=False) as store:
        assert [found.key for found in store.search(("users",), query="tea")] == ["drink"]


def test_an_item_that_format_2_had_only_partly_deleted_leaves_nothing(location):
    restore(location, 2)
    [(item,)] = query(location, "SELECT id FROM store_items WHERE key = ?", b"drink")
    query(location, "DELETE FROM store_items WHERE id = ?", item)
    Database(location).close()
    for table in ("store_postings", "store_vectors"):
        assert query(location, f"SELECT 1 FROM {table} WHERE item_id = ?", item) == []
    assert query(location, "SELECT 1 FROM store_terms WHERE term = 'tea'") == []


def test_a_running_worker_is_refused_once_the_location_has_a_newer_format(location):
    history = HiveChatMessageHistory("session", location)
    history.add_user_message("before")
    backend = history._storage.database._pool.backend
    with Database(location).write() as tx:
        backend.apply(tx.connection, [], FORMAT + 1)
    for use in (lambda: history.add_user_message("after"), history.transcript):
        with pytest.raises(HiveMemError, match=f"has format {FORMAT + 1}.* upgrade langchain-h"):
            use()
    assert query(location, "SELECT COUNT(*) FROM history_messages") == [(1,)]


def test_no_statement_is_newer_than_sqlite_3_34():
    newer = re.compile(r"\b(RETURNING|MATERIALIZED|DROP COLUMN|STRICT|(RIGHT|FULL) JOIN)\b")
    package = Path(langchain_hivemem.__file__).parent
    files = [f for f in package.rglob("*.py") if not {"tables", "postgres.py"} & set(f.parts)]
    sources = [file.read_text() for file in files]
    sources += migrations._scripts(FORMAT, "sqlite")
    assert [line for text in sources for line in text.splitlines() if newer.search(line)] == []
