"""Format 1 is upgraded whole or not at all. `tests/formats` checks what it held."""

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

import langchain_hivemem
from langchain_hivemem import HiveChatMessageHistory
from langchain_hivemem.core.scope import user_digest
from langchain_hivemem.database import Database, inspect_location, migrations
from langchain_hivemem.database.migrations import FORMAT
from langchain_hivemem.database.postgres import Postgres
from langchain_hivemem.database.sqlite import SQLite
from tests.checkpoints.graphs import chat_graph, shown
from tests.database.test_group_commit import wait_until
from tests.database.test_postgres import administer
from tests.formats.sample import HISTORY, open_saver
from tests.support import crashes
from tests.support.files import contents

SAMPLE = Path(__file__).parents[1] / "formats" / "1"


def restore(location):
    if isinstance(location, str):
        with psycopg.connect(location) as connection:
            connection.execute((SAMPLE / "postgres.sql").read_bytes())
    else:
        location.mkdir()
        shutil.copy(SAMPLE / "hivemem.db", location)
    return location


def columns(location):
    if isinstance(location, str):
        listed = "SELECT table_name, column_name FROM information_schema.columns"
        return sorted(administer(location, f"{listed} WHERE table_schema = 'hivemem'"))
    with closing(sqlite3.connect(location / "hivemem.db")) as connection:
        return connection.execute("SELECT sql FROM sqlite_master").fetchall()


def assert_whole(location):
    assert HiveChatMessageHistory("session", location).transcript() == HISTORY
    assert len(shown(chat_graph(open_saver(location)), "long")) == 50
    assert inspect_location(location).format == FORMAT


def test_a_survey_creates_and_upgrades_nothing(location):
    assert (inspect_location(location).format, inspect_location(location).size) == (0, 0)
    before = columns(restore(location))  # It would fail on anything that the survey had made.
    found = inspect_location(location)
    assert (found.format, columns(location)) == (1, before)
    if isinstance(location, Path):
        assert contents(location) == {"hivemem.db": (SAMPLE / "hivemem.db").read_bytes()}
        assert found.size == (SAMPLE / "hivemem.db").stat().st_size
    assert found.size > 100_000


def die_while_upgrading(location, _, scripts_run):
    backend = Postgres if isinstance(location, str) else SQLite
    apply = backend.apply

    def apply_and_die(self, connection, scripts, version):
        apply(self, connection, scripts[:scripts_run], version)
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(backend, "apply", apply_and_die):
        Database(location)


def test_an_upgrade_that_is_killed_leaves_format_1_and_can_be_repeated(location):
    before = columns(restore(location))
    for scripts_run in (3, None):
        process, _ = crashes.start(die_while_upgrading, location, scripts_run=scripts_run)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert (inspect_location(location).format, columns(location)) == (1, before)
    assert_whole(location)


def open_at_once(location, pipe, gate):
    gate.wait()
    HiveChatMessageHistory("together", location).add_user_message("hello")


def test_four_processes_upgrade_at_once(location):
    restore(location)
    gate = crashes.PROCESSES.Barrier(4)
    processes = [crashes.start(open_at_once, location, gate=gate)[0] for _ in range(4)]
    assert [process.join() or process.exitcode for process in processes] == [0] * 4
    assert len(HiveChatMessageHistory("together", location).transcript()) == 4
    assert_whole(location)


def test_an_upgrade_gives_way_to_a_worker_that_takes_tables_in_another_order(postgres_url):
    restore(postgres_url)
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
    with closing(sqlite3.connect(restore(folder) / "hivemem.db")) as old, old:
        old.execute("UPDATE artifacts SET user_id = 'u2' WHERE user_id = 'u1'")
        old.execute("INSERT INTO store_namespaces VALUES (99, ?, 0, 0)", [b"user_notes.a%2Eb.p."])
    with Database(folder).read() as tx:
        recorded = {digest for (digest,) in tx.all("SELECT digest FROM users WHERE has_traces = 1")}
    assert recorded == {user_digest(user) for user in ("u1", "u2", "a.b")}


def test_no_statement_is_newer_than_sqlite_3_34():
    newer = re.compile(r"\b(RETURNING|MATERIALIZED|DROP COLUMN|STRICT|(RIGHT|FULL) JOIN)\b")
    package = Path(langchain_hivemem.__file__).parent
    sources = [file.read_text() for file in package.rglob("*.py") if "tables" not in file.parts]
    sources += migrations._scripts(FORMAT, "sqlite")
    assert [line for text in sources for line in text.splitlines() if newer.search(line)] == []
