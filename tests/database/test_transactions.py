from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from langchain_hivemem import HiveMemError
from langchain_hivemem.database import Database


def with_counter(location):
    database = Database(location)
    with database.write() as tx:
        tx.run("CREATE TABLE counter (n INTEGER)")
        tx.run("INSERT INTO counter VALUES (0)")
    return database


def increment(database):
    with database.write(lock="counter") as tx:
        tx.run("UPDATE counter SET n = ?", tx.value("SELECT n FROM counter") + 1)


def total(database):
    with database.read() as tx:
        return tx.value("SELECT n FROM counter")


def test_writes_under_one_lock_never_overlap(location):
    database = with_counter(location)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(increment, [database] * 100))
    assert total(database) == 100


def test_a_failed_write_changes_nothing_and_the_next_works(location):
    database = with_counter(location)

    def fail_midway():
        with database.write() as tx:
            tx.run("UPDATE counter SET n = 7")
            tx.run("UPDATE nowhere SET n = 7")

    with pytest.raises(HiveMemError, match="nowhere"):
        fail_midway()
    increment(database)
    assert total(database) == 1


def test_a_read_sees_one_snapshot(location):
    database = with_counter(location)
    with database.read() as tx, ThreadPoolExecutor() as threads:
        assert tx.value("SELECT n FROM counter") == 0
        threads.submit(increment, database).result()
        assert tx.value("SELECT n FROM counter") == 0


def test_an_in_list_may_exceed_the_parameter_limit(location):
    with with_counter(location).read() as tx:
        rows = tx.all_in("SELECT n FROM counter WHERE n IN (...)", values=range(-40_000, 1))
    assert rows == [(0,)]


def test_in_memory_databases_are_independent():
    first, second = with_counter(":memory:"), with_counter(":memory:")
    increment(first)
    assert (total(first), total(second)) == (1, 0)


def test_closing_one_object_leaves_the_others_open(location):
    first, second = with_counter(location), Database(location)
    first.close()
    increment(second)
    with pytest.raises(HiveMemError, match="closed"):
        total(first)


def test_the_call_after_a_server_restart_reconnects(postgres, postgres_url):
    database = with_counter(postgres_url)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(increment, [database] * 20))
    postgres.stop("fast")
    postgres.start()
    increment(database)
    assert total(database) == 21


def test_writes_work_through_a_pooler_in_transaction_mode(pgbouncer, postgres_url):
    database = with_counter(pgbouncer.pooled(postgres_url))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(increment, [database] * 50))
    assert total(database) == 50


def test_sent_statements_keep_their_order_their_text_and_their_transaction(location):
    database, text = with_counter(location), "'); DROP TABLE texts; -- \\ %s ? é"
    with database.write() as tx:
        tx.send("CREATE TABLE texts (text TEXT, data BYTEA)")
        tx.send("INSERT INTO texts VALUES (?, ?)", text, b"\0'\\")
        assert tx.all("SELECT * FROM texts") == [(text, b"\0'\\")]
        tx.send("UPDATE counter SET n = ?", 1)
    with suppress(KeyError), database.write() as tx:
        tx.send("UPDATE counter SET n = ?", 2)
        raise KeyError
    assert total(database) == 1


def test_a_sent_query_returns_the_rows_as_they_were_when_it_was_sent(location):
    database, counts = with_counter(location), []
    with database.write() as tx:
        for n in range(3):
            tx.send("UPDATE counter SET n = ?", n)
            counts.append(tx.send_query("SELECT n FROM counter WHERE n >= ?", 0))
            if n == 1:
                assert counts[0]() == [(0,)]
    assert [count() for count in counts] == [[(0,)], [(1,)], [(2,)]]


def test_load_inserts_complete_rows(location):
    database, rows = Database(location), [(7, "a\tb\\N\n", b"\0\\"), (8, None, b"")]
    with database.write() as tx:
        tx.run("CREATE TABLE t (id INTEGER PRIMARY KEY, text TEXT, data BYTEA)")
        for batch in ([], rows, [(9, "é", None)]):
            tx.bulk_insert("t", batch)
        assert tx.all("SELECT * FROM t ORDER BY id") == [*rows, (9, "é", None)]


def test_a_location_opens_the_same_database_even_in_memory():
    first = with_counter(":memory:")
    increment(second := Database(first.location))
    first.close()
    assert total(second) == 1
    assert second.location == first.location != Database(":memory:").location


def test_an_open_object_stops_when_a_newer_release_has_upgraded_its_location(location):
    database = with_counter(location)
    with database.write() as tx:
        is_sqlite = tx.dialect == "sqlite"
        tx.run("PRAGMA user_version = 99" if is_sqlite else "INSERT INTO format VALUES (99)")
    with ThreadPoolExecutor(1) as thread:
        for call in (total, increment, lambda _: thread.submit(increment, database).result()):
            with pytest.raises(HiveMemError, match=r"format 99.*upgrade langchain-hivemem"):
                call(database)


def test_a_write_fails_even_if_it_swallows_a_statements_error(postgres_url):
    database = with_counter(postgres_url)

    def write():
        with database.write() as tx, suppress(Exception):
            tx.run("UPDATE counter SET n = 7")
            tx.run("UPDATE nowhere SET n = 7")

    with pytest.raises(HiveMemError, match="earlier statement"):
        write()
    assert total(database) == 0
