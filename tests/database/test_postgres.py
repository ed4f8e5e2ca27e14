"""PostgreSQL timeouts, locks, schemas, encodings and roles."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice
from uuid import uuid4

import psycopg
import pytest

from langchain_hivemem import HiveMemError
from langchain_hivemem.database import Database, inspect_location
from langchain_hivemem.database.backend import Frequent
from tests.database.test_group_commit import wait_until
from tests.database.test_transactions import increment, total, with_counter
from tests.support.crashes import Parts


def administer(url, sql):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.description and cursor.fetchall()


def configure(url, setting):
    administer(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")


@pytest.fixture(params=["direct", "pooled"])
def client_url(request, postgres_url):
    """Return a URL for the database, either direct or through PgBouncer."""
    if request.param == "direct":
        return postgres_url
    return request.getfixturevalue("pgbouncer").pooled(postgres_url)


def test_only_writes_have_an_idle_timeout(client_url):
    query = "SELECT current_setting('lock_timeout'), current_setting(?)"
    database, idle = Database(client_url), "idle_in_transaction_session_timeout"
    with database.write() as tx:
        assert tx.one(query, idle) == ("30s", "20s")
    with database.read() as tx:
        assert tx.one(query, idle) == ("30s", "0")


def test_waiting_for_a_paused_clients_lock_times_out_and_names_the_cause(postgres_url, client_url):
    configure(postgres_url, "lock_timeout = 200")
    database = with_counter(client_url)
    with database.write("counter"), ThreadPoolExecutor(1) as thread:
        error = thread.submit(increment, database).exception()
    assert isinstance(error, HiveMemError)
    assert "another client holds a lock" in str(error)
    increment(database)


def test_a_paused_client_is_disconnected_and_gets_an_error(postgres_url):
    configure(postgres_url, "idle_in_transaction_session_timeout = 1000")
    database = with_counter(postgres_url)

    def pause():
        with database.write("counter") as tx, ThreadPoolExecutor(1) as thread:
            tx.run("UPDATE counter SET n = 100")
            thread.submit(increment, database).result()

    with pytest.raises(HiveMemError, match=r"paused in the middle|closed the connection"):
        pause()
    assert total(database) == 1


@pytest.mark.parametrize(
    ("locks", "waiting_on_server"),
    [(["counter"] * 12, 2), ([None] * 12, 4), (list("abcdefghijkl"), 7)],
)
def test_reads_proceed_while_writers_wait(postgres_url, locks, waiting_on_server):
    database, began = with_counter(postgres_url), threading.Semaphore(0)
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"

    def write(lock):
        began.release()
        with database.write(lock) as tx:
            tx.lock("counter")

    with ThreadPoolExecutor(13) as threads, Database(f"{postgres_url}?").write("counter"):
        writes = [threads.submit(write, lock) for lock in locks]
        assert all(began.acquire(timeout=30) for _ in locks)
        wait_until(lambda: administer(postgres_url, waiting) == [(waiting_on_server,)])
        assert threads.submit(total, database).result(10) == 0
        if len(set(locks)) == 1:  # Writes that need a different lock also proceed.
            with database.write(None if locks[0] else "another") as tx:
                tx.run("UPDATE counter SET n = 1")
        assert not any(write.done() for write in writes)
    assert [write.exception() for write in writes] == [None] * 12


def test_two_schemas_share_nothing(postgres_url):
    urls = [postgres_url, f"{postgres_url}?application_name=x&schema=Team-1&connect_timeout=9"]
    first, second = map(Parts, urls)
    receipts = list(islice(first.writes("w"), 4))
    assert second.graph.checkpointer.threads() == second.memory.artifacts() == []
    assert second.notes.search("wn0") == []
    others = list(islice(second.writes("other"), 4))
    assert first.lost(receipts) == second.lost(others) == []
    assert [note.text for note in second.notes.search("wn0", mode="semantic")] == ["othern0"]
    schemas = administer(
        postgres_url, "SELECT schemaname FROM pg_tables WHERE tablename = 'format'"
    )
    assert sorted(schemas) == [("Team-1",), ("hivemem",)]


def test_each_schema_has_its_own_locks(postgres_url):
    query = (
        "SELECT (classid::bigint << 32) + objid::bigint FROM pg_locks WHERE locktype = 'advisory'"
    )
    keys = []
    for option in ("", "?schema=hivemem", "?schema=a", "?schema=b"):
        with Database(postgres_url + option).write("store") as tx:
            keys.append(tx.value(query))
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


@pytest.mark.parametrize("call", [increment, total])
def test_a_call_that_waited_for_a_newer_releases_upgrade_is_refused(postgres_url, call):
    database = with_counter(postgres_url)
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with ThreadPoolExecutor(1) as thread, psycopg.connect(postgres_url) as upgrade:
        upgrade.execute("LOCK TABLE hivemem.format")
        upgrade.execute("INSERT INTO hivemem.format VALUES (99)")
        blocked_call = thread.submit(call, database)
        wait_until(lambda: administer(postgres_url, waiting) == [(1,)])
        upgrade.commit()
        with pytest.raises(HiveMemError, match="has format 99"):
            blocked_call.result()


@pytest.mark.parametrize("name", ["", "a%22b", "a.b", "pg_x", "x" * 64, "a&schema=b"])
def test_a_bad_schema_is_refused(name):
    with pytest.raises(ValueError, match="schema") as caught:
        Database(f"postgresql://me:hunter2@127.0.0.1:1/db?schema={name}")
    assert "hunter2" not in str(caught.value)


def test_a_schema_with_another_programs_tables_is_left_alone(postgres_url):
    administer(postgres_url, "CREATE TABLE threads (x INT)")
    with pytest.raises(HiveMemError, match="another program's tables"):
        Database(f"{postgres_url}?schema=public")
    assert inspect_location(f"{postgres_url}?schema=public").format == 0


def create_database_with_encoding(postgres, encoding):
    name = f"db_{uuid4().hex}"
    administer(postgres.url(), f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    return postgres.url(name)


def test_a_sql_ascii_database_works_whatever_encoding_its_url_names(postgres):
    parts = Parts(
        create_database_with_encoding(postgres, "SQL_ASCII") + "?client_encoding=SQL_ASCII"
    )
    assert parts.lost(list(islice(parts.writes("Zoë猫"), 4))) == []


def test_a_character_outside_the_database_encoding_raises_an_error_with_advice(postgres):
    with pytest.raises(HiveMemError, match="ENCODING 'UTF8'"):
        next(Parts(create_database_with_encoding(postgres, "LATIN1")).writes("猫"))


@pytest.mark.parametrize(
    "prepared", ["nothing", "an empty schema", "tables", "tables, and USAGE on the schema"]
)
def test_a_permission_error_lists_the_required_privileges(postgres_url, prepared):
    role = f"r{uuid4().hex}"
    administer(postgres_url, f"CREATE ROLE {role} LOGIN")
    if "tables" in prepared:
        Database(postgres_url).close()
    if "empty" in prepared:
        administer(postgres_url, "CREATE SCHEMA hivemem")
    if "USAGE" in prepared:
        administer(postgres_url, f"GRANT USAGE ON SCHEMA hivemem TO {role}")
    url = postgres_url.replace("hivemem@", f"{role}@")
    with pytest.raises(HiveMemError, match=r'permission denied.*USAGE on the schema "hivemem"'):
        Database(url)
    if "tables" not in prepared:
        administer(postgres_url, "CREATE SCHEMA IF NOT EXISTS hivemem")
        administer(postgres_url, f"GRANT USAGE, CREATE ON SCHEMA hivemem TO {role}")
        assert total(with_counter(url)) == 0


def test_revoked_privileges_and_a_dropped_schema_are_reported(postgres_url):
    role = f"r{uuid4().hex}"
    administer(postgres_url, f"CREATE ROLE {role} LOGIN; CREATE SCHEMA hivemem")
    administer(postgres_url, f"GRANT USAGE, CREATE ON SCHEMA hivemem TO {role}")
    database = with_counter(postgres_url.replace("hivemem@", f"{role}@"))
    for change in (f"REVOKE USAGE ON SCHEMA hivemem FROM {role}", "DROP SCHEMA hivemem CASCADE"):
        administer(postgres_url, change)
        with pytest.raises(HiveMemError, match="has been dropped, or the role has lost USAGE"):
            total(database)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_frequent_statements_are_prepared_only_on_a_direct_connection(
    postgres_url, pgbouncer, is_pooled
):
    insert = Frequent("INSERT INTO counters VALUES (?, ?)")
    with closing(Database(pgbouncer.pooled(postgres_url) if is_pooled else postgres_url)) as db:
        with suppress(KeyError), db.write() as tx:
            tx.send(insert, "never sent", 0)
            raise KeyError
        for number in range(450):  # The plan is made again on the way.
            with db.write() as tx:
                tx.send(insert, f"it's {number}%", number)
        with db.read() as tx:
            stored = tx.all("SELECT name, last_id FROM counters WHERE name LIKE 'it%'")
            prepared = tx.value("SELECT COUNT(*) FROM pg_prepared_statements")
    assert dict(stored) == {f"it's {number}%": number for number in range(450)}
    assert prepared == (0 if is_pooled else 1)
