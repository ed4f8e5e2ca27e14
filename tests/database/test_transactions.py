import time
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


def test_a_list_may_be_longer_than_a_statement_allows(location):
    with with_counter(location).read() as tx:
        found = tx.all_in("SELECT n FROM counter WHERE n IN (...)", values=range(-40_000, 1))
    assert found == [(0,)]


def test_memory_is_private_to_the_object():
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


def test_a_pooler_in_transaction_mode_can_sit_in_between(pgbouncer, postgres_url):
    database = with_counter(pgbouncer.pooled(postgres_url))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(increment, [database] * 50))
    assert total(database) == 50


def test_of_writes_that_share_a_commit_only_the_failing_ones_are_undone(folder):
    database = with_counter(folder)

    def write(number):
        with suppress(KeyError), database.write() as tx:
            tx.run("INSERT INTO counter VALUES (?)", number)
            time.sleep(0.001)  # Others queue up meanwhile.
            if number % 3 == 0:
                raise KeyError
        with database.read() as tx:
            return tx.value("SELECT count(*) FROM counter WHERE n = ?", number)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(write, range(1, 91))) == [1, 1, 0] * 30


def test_when_a_shared_transaction_is_lost_every_write_in_it_fails(folder):
    database = with_counter(folder)

    def write(number):
        try:
            with database.write() as tx:
                tx.run("INSERT INTO counter VALUES (?)", number)
                time.sleep(0.001)
                if number % 5 == 0:  # Undoes the whole transaction, as a full disk can.
                    tx.run("INSERT OR ROLLBACK INTO counter (rowid) VALUES (1)")
        except HiveMemError:
            return None
        return number

    with ThreadPoolExecutor(8) as threads:
        acknowledged = set(threads.map(write, range(1, 91))) - {None}
    with database.read() as tx:
        assert {n for (n,) in tx.all("SELECT n FROM counter WHERE n > 0")} == acknowledged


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
