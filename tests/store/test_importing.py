import asyncio
import sqlite3
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
from langgraph.store.memory import InMemoryStore
from langgraph.store.postgres import AsyncPostgresStore, PostgresStore
from langgraph.store.sqlite import AsyncSqliteStore, SqliteStore

from langchain_hivemem import HiveMemError, HiveStore
from langchain_hivemem.transfer import loop, readers
from tests.support.notes import keys

TTL = {"refresh_on_read": True}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(readers, "_PAGE_SIZE", 2)
    monkeypatch.setattr(loop, "_BATCH_BYTES", 500)


@pytest.fixture
def target(folder, clock):
    clock.now = datetime.now(UTC)
    with HiveStore(folder, index=False, ttl={"default_ttl": 1}, clock=clock) as store:
        yield store


@pytest.fixture(params=["memory", "hive", "sqlite", "postgres", "postgres pool"])
def source(request):
    with ExitStack() as stack:
        if request.param == "memory":
            yield InMemoryStore()
            return
        if request.param == "hive":
            opened = HiveStore(":memory:", index=False, ttl=TTL)
        elif request.param == "sqlite":
            opened = SqliteStore.from_conn_string(":memory:", ttl=TTL)
        else:
            url, pool = request.getfixturevalue("postgres_url"), request.param.endswith("pool")
            opened = PostgresStore.from_conn_string(url, ttl=TTL, pool_config={} if pool else None)
        (store := stack.enter_context(opened)).setup()
        yield store


def snapshot(store):
    return {
        (item.namespace, item.key): (item.value, utc(item.created_at), utc(item.updated_at))
        for item in store.search((), limit=99, refresh_ttl=False)
    }


def utc(moment):
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def test_items_are_copied_once_with_their_dates_and_their_expiry(source, target, clock):
    for n in range(7):
        source.put(("users", "ada")[: 1 + n % 2], str(n), {"text": f"tea {n}", "é": [n]})
    if source.supports_ttl:
        source.put(("brief",), "k", {}, ttl=60)
    before = snapshot(source)
    clock.advance(minutes=30)
    assert target.import_from(source) == len(before)
    assert target.import_from(source) == 0
    assert snapshot(target) == snapshot(source) == before
    assert len(target.search(("users",), query="tea")) == 7
    clock.advance(minutes=31)
    assert target.list_namespaces() == [("users",), ("users", "ada")]


def test_a_sqlite_store_is_not_written_to_and_its_order_and_ttl_are_kept(tmp_path, target, clock):
    path = tmp_path / "source.db"
    with SqliteStore.from_conn_string(str(path)) as source:
        for key, year in [("a", 2021), ("b", 2019), ("c", 2020), ("expired", 2018)]:
            source.put(("x",), key, {}, ttl=60 if year > 2018 else 0)
            source.conn.execute(
                "UPDATE store SET updated_at = ? WHERE key = ?", (f"{year}-01-01", key)
            )
    clock.advance(minutes=30)
    connection = sqlite3.connect(f"file:{path}?mode=ro", uri=True)
    assert target.import_from(SqliteStore(connection, ttl=TTL)) == 3
    connection.close()
    assert keys(target.search(("x",))) == ["a", "c", "b"]
    clock.advance(minutes=59)
    assert len(target.search(("x",))) == 3


def test_a_stopped_import_resumes_and_the_newer_version_is_kept(target, clock, monkeypatch):
    source = InMemoryStore()
    for n in range(9):
        source.put(("a",), str(n), {"from": "source"})

    def stop(task, done, total):
        if task == "Copying items" and done:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(target._storage, "progress", stop)
        with pytest.raises(KeyboardInterrupt):
            target.import_from(source)
    assert 2 <= (done := len(snapshot(target))) < 9
    source.put(("a",), "0", {"from": "source, later"})
    clock.now += timedelta(days=1)
    target.put(("a",), "1", {"from": "target"})
    assert target.import_from(source) == 9 - done
    assert [target.get(("a",), key).value["from"] for key in "01"] == ["source, later", "target"]


def test_items_of_another_hive_store_keep_their_indexed_fields(target):
    with HiveStore(":memory:", index=False) as source:
        source.put(("a",), "hidden", {"text": "tea"}, index=False)
        source.put(("a",), "titled", {"title": "tea", "text": "milk"}, index=["title"])
        assert target.import_from(source) == 2
    assert keys(target.search(("a",), query="tea")) == ["titled"]
    assert target.search(("a",), query="milk") == []


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_an_async_store_is_read_from_another_thread(kind, target, clock, request):
    name = request.getfixturevalue("postgres_url") if kind == "postgres" else ":memory:"
    store_class = AsyncPostgresStore if kind == "postgres" else AsyncSqliteStore
    async with store_class.from_conn_string(name) as source:
        await source.setup()
        await source.aput(("a",), "k", {"text": "tea"}, ttl=60)
        with pytest.raises(ValueError, match="to_thread"):
            target.import_from(source)
        assert await asyncio.to_thread(target.import_from, source) == 1
    clock.advance(minutes=61)
    assert target.get(("a",), "k") is None


def test_an_invalid_item_or_source_raises_and_nothing_is_imported(target):
    source = InMemoryStore()
    source.put(("a",), "good", {})
    source.put(("a",), "odd", {"x": object()})
    with pytest.raises(ValueError, match=r"'odd' in \('a',\) cannot be stored.*Nothing was"):
        target.import_from(source)
    with pytest.raises(ValueError, match="takes a LangGraph store"):
        target.import_from("store.db")
    with (
        SqliteStore.from_conn_string(":memory:") as empty,
        pytest.raises(HiveMemError, match="no such table"),
    ):
        target.import_from(empty)
    assert target.list_namespaces() == []
