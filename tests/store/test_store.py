import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.store.base import GetOp, InvalidNamespaceError, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore

from langchain_hivemem import HiveMemError, HiveStore
from tests.support.notes import keys

labels = st.sampled_from(["a", "ab", "b", "%", "ü'"])
namespaces = st.lists(labels, min_size=1, max_size=3).map(tuple)
patterns = st.none() | st.lists(labels | st.just("*"), max_size=2).map(tuple)
scalars = st.sampled_from([None, True, 0, 1, 1.0, 2.5, "1", "x", "\0", "\ud800"])
fields = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.just("k"), scalars)
numbers = st.integers(0, 3)
values = st.fixed_dictionaries({"n": numbers}, optional={"f": fields, "g": fields})
ranges = st.dictionaries(st.sampled_from(["$gt", "$gte", "$lt", "$lte"]), numbers, min_size=1)
conditions = fields | st.dictionaries(st.sampled_from(["$eq", "$ne"]), fields, min_size=1)
filters = st.fixed_dictionaries({}, optional={"n": numbers | ranges, "f": conditions})
puts = st.tuples(namespaces, st.sampled_from(["k", "", "k\0"]), values | st.none())


def everything(store, prefix=(), search_filter=None):
    found = store.search(prefix, filter=search_filter, limit=1000)
    return {(item.namespace, item.key): item.value for item in found}


def test_random_operations_match_the_in_memory_store(store):
    @settings(max_examples=40)
    @given(
        st.lists(st.lists(puts, min_size=1, max_size=6), min_size=2, max_size=4),
        st.lists(st.tuples(st.lists(labels, max_size=1).map(tuple), filters), min_size=6),
        st.tuples(patterns, patterns, st.none() | st.integers(1, 2)),
    )
    def check(batches, searches, listing):
        store.batch([PutOp(*address, None) for address in everything(store)])
        peer = InMemoryStore()
        for batch in batches:
            ops = [*(PutOp(*put) for put in batch), *(GetOp(*put[:2]) for put in batch)]
            ours, theirs = (
                [item and item.value for item in target.batch(ops)] for target in (store, peer)
            )
            assert ours == theirs
        for prefix, search_filter in [((), None), *searches]:
            assert everything(store, prefix, search_filter) == everything(
                peer, prefix, search_filter
            )
        occupied = InMemoryStore()  # The peer also lists namespaces that hold nothing.
        occupied.batch([PutOp(*address, {}) for address in everything(peer)])
        options = dict(zip(("prefix", "suffix", "max_depth"), listing, strict=True))
        assert store.list_namespaces(**options) == occupied.list_namespaces(**options)

    check()


def test_a_namespace_is_not_a_prefix_of_a_longer_label(store):
    store.put(("user", "1"), "mine", {"text": "tea"})
    store.put(("user", "12"), "theirs", {"text": "tea"})
    assert keys(store.search(("user", "1"))) == ["mine"]
    assert keys(store.search(("user", "1"), query="tea")) == ["mine"]


def test_a_bad_namespace_is_refused_through_batch_and_nothing_is_written(store):
    for namespace in [(), ("",), ("a.b",), ("a\0",), (1,), ("langgraph", "x"), "ab", ("x" * 3000,)]:
        with pytest.raises(InvalidNamespaceError) as error:
            store.batch([PutOp(("good",), "k", {}), PutOp(namespace, "k", {})])
        assert isinstance(error.value, HiveMemError)
    with pytest.raises(InvalidNamespaceError):
        store.batch([SearchOp(("a.b",))])
    assert store.list_namespaces() == []


def test_filters_match_nested_fields_lists_and_several_fields(store):
    store.put(("a",), "full", {"t": "tea", "who": {"age": 30, "city": "Oslo"}, "tags": ["x", "y"]})
    store.put(("a",), "wordy", {"t": "tea", "who": {"age": "old"}, "tags": ["x"]})
    store.put(("a",), "bare", {"t": "tea"})
    for search_filter, expected in [
        ({"who": {"city": "Oslo"}}, ["full"]),
        ({"tags": ["x"]}, ["wordy"]),
        ({"t": "tea", "tags": ["x", "y"]}, ["full"]),
        ({"who": {"age": {"$gte": 18, "$lt": 65}}}, ["full"]),
        ({"absent": {"$lt": 5}}, []),
        ({"tags": {"$ne": None}}, ["full", "wordy"]),
        ({"a') OR 1=1 --": 1}, []),
    ]:
        for query in (None, "tea"):
            assert sorted(keys(store.search(("a",), query=query, filter=search_filter))) == expected


def test_a_filter_that_most_items_pass_still_leaves_out_the_rest(store, monkeypatch):
    monkeypatch.setattr("langchain_hivemem.store.queries._MAX_LISTED_ITEMS", 1)
    store.batch([PutOp(("a",), str(n), {"t": "tea", "odd": n % 2}) for n in range(6)])
    for query in (None, "tea"):
        assert keys(store.search(("a",), query=query, filter={"odd": 1})) == ["5", "3", "1"]


def test_pages_cover_every_item_once_the_last_written_first(store):
    store.batch([PutOp(("a", str(n % 3)), str(n), {"t": "tea", "n": n}) for n in range(25)])
    for options in ({}, {"query": "tea"}, {"filter": {"n": {"$gte": 0}}}):
        pages = [store.search(("a",), offset=offset, **options) for offset in (0, 10, 20, 30)]
        assert [key for page in pages for key in keys(page)] == [str(n) for n in range(25)][::-1]
    assert store.list_namespaces(offset=1, limit=1) == [("a", "1")]


def test_an_overwrite_keeps_created_at_and_drops_the_old_words(store, clock):
    store.put(("a",), "k", {"text": "tea"})
    created = clock.now
    clock.advance(days=1)
    store.put(("a",), "k", {"text": "coffee", "day": date(2026, 1, 2)})
    item = store.get(("a",), "k")
    assert (item.created_at, item.updated_at) == (created, clock.now)
    assert item.value == {"text": "coffee", "day": "2026-01-02"}
    assert store.search(("a",), query="tea") == []


def test_an_expired_item_is_not_returned_before_any_sweep(store, clock):
    store.put(("a",), "brief", {"text": "tea"}, ttl=0.5)
    clock.advance(seconds=31)
    assert store.get(("a",), "brief") is None
    assert store.search(("a",)) == store.search(("a",), query="tea") == []
    assert store.search(("a",), filter={"text": "tea"}) == store.list_namespaces() == []


def test_a_read_refreshes_the_ttl_and_expired_items_are_deleted(location, clock):
    with HiveStore(location, index=False, ttl={"default_ttl": 10}, clock=clock) as store:
        for key in ("got", "found", "peeked"):
            store.put(("a",), key, {"text": key})
        store.put(("a",), "lasting", {}, ttl=None)
        clock.advance(minutes=9)
        store.get(("a",), "got")
        store.search(("a",), query="found")
        store.get(("a",), "peeked", refresh_ttl=False)
        clock.advance(minutes=9)
        store.list_namespaces()
        clock.advance(minutes=-18)  # No item has expired now, so a missing one was deleted.
        assert sorted(keys(store.search(("a",)))) == ["found", "got", "lasting"]


def test_only_indexed_fields_are_searched(location, words):
    with HiveStore(location, index={"embed": words, "fields": ["title", "parts[*].text"]}) as store:
        value = {"title": "tea", "parts": [{"text": "green leaf"}, {"text": "milk"}], "by": "Ada"}
        store.put(("a",), "default", value)
        store.put(("a",), "own", value, index=["by"])
        store.put(("a",), "none", value, index=False)
        assert keys(store.search(("a",), query="milk")) == ["default", "own"]
        assert keys(store.search(("a",), query="Ada")) == ["own", "default"]
        assert sorted(words.documents) == ["Ada", "green leaf", "milk", "tea"]


def test_an_exact_match_scores_higher_than_a_poor_one(location):
    with HiveStore(location) as store:
        store.put(("a",), "exact", {"text": "Ada takes her tea black"})
        store.put(("a",), "poor", {"text": "The build takes an hour"})
        exact, poor = store.search(("a",), query="Ada takes her tea black")
        assert (exact.key, poor.key) == ("exact", "poor")
        assert exact.score > poor.score
        assert store.search(("a",), query="favourite hot drink?")[0].key == "exact"


async def test_the_async_methods_work_with_an_async_embedding_function(location, words):
    async def embed(texts):
        return words.embed_documents(texts)

    with HiveStore(location, index={"embed": embed, "dims": 64}) as store:
        await store.aput(("a",), "k", {"text": "tea"})
        assert (await store.aget(("a",), "k")) == store.get(("a",), "k")
        assert keys(await store.asearch(("a",), query="shares no word")) == ["k"]
        await store.adelete(("a",), "k")
        assert await store.alist_namespaces() == []


def test_langmems_tools_run_on_it(store):
    from langmem import create_manage_memory_tool, create_search_memory_tool

    manage = create_manage_memory_tool(("memories",), store=store)
    search = create_search_memory_tool(("memories",), store=store)
    key = manage.invoke({"content": "Ada likes tea"}).split()[-1]
    manage.invoke({"content": "Ada likes coffee", "id": key, "action": "update"})
    assert "Ada likes coffee" in search.invoke({"query": "what does Ada like?"})
    manage.invoke({"id": key, "action": "delete"})
    assert store.search(("memories",)) == []


def test_threads_write_and_search_at_once(location, words, caplog):
    with HiveStore(location, index={"embed": words, "fields": ["t"]}) as store:

        def work(n):
            store.put(("a",), str(n), {"t": f"common word{n}"})
            return store.search(("a",), query=f"word{n}")[0].key

        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(work, range(18))) == [str(n) for n in range(18)]
    assert caplog.messages == []


def test_it_works_behind_a_pooler_in_transaction_mode(pgbouncer, postgres_url, words, caplog):
    with HiveStore(pgbouncer.pooled(postgres_url), index={"embed": words}) as store:
        for n in range(8):
            store.put(("a",), "k", {"text": f"tea {n}"})
            assert [item.value for item in store.search(("a",), query="tea")] == [
                {"text": f"tea {n}"}
            ]
    assert caplog.messages == []


def test_a_damaged_item_is_reported_and_can_be_deleted(store):
    store.put(("a",), "k", {"text": "tea"})
    with store._catalog.database.write() as tx:
        tx.run("UPDATE store_items SET value = ?", b"\xff{")
    with pytest.raises(HiveMemError, match="the item 'k' in \\('a',\\) is damaged"):
        store.get(("a",), "k")
    store.delete(("a",), "k")
    assert store.search(("a",), query="tea") == []


def nested(depth):
    value = {"text": "tea"}
    for _ in range(depth - 1):
        value = {"k": value}
    return value


def test_a_value_as_deep_as_allowed_is_found(store):
    store.put(("a",), "k", nested(200))
    assert [item.value for item in store.search(("a",), query="tea", filter=nested(200))] == [
        nested(200)
    ]


def test_a_deeper_value_from_format_1_is_still_read(store):
    store.put(("a",), "k", {"text": "tea"})
    with store._catalog.database.write() as tx:
        tx.run("UPDATE store_items SET value = ?", b'{"k":' * 985 + b"1" + b"}" * 985)
    assert keys(store.search(("a",), query="tea")) == ["k"]


def test_a_bug_in_reading_is_not_reported_as_damage(store, monkeypatch):
    store.put(("a",), "k", {})
    monkeypatch.setattr("langchain_hivemem.store.entries.json_from_stored", lambda _: int("x"))
    with pytest.raises(ValueError, match="invalid literal"):
        store.get(("a",), "k")


def test_code_written_for_the_official_stores_runs(folder, words, clock):
    index = {"embed": words, "dims": 64, "text_fields": "title", "distance_type": "cosine"}
    index["ann_index_config"] = {"kind": "hnsw", "m": 16}
    with HiveStore(folder, index=index, ttl={"sweep_interval_minutes": 1e-4}, clock=clock) as store:
        store.setup()
        store.put(("a",), "brief", {"title": "tea", "by": "Ada"}, ttl=1)
        store.put(("a",), "longer", {}, ttl=2)
        store.search(("a",), query="tea", refresh_ttl=False)
        assert words.documents == ["tea"]
        clock.advance(minutes=1)
        assert store.sweep_ttl() == 1
        sweeper = store.start_ttl_sweeper()
        clock.advance(minutes=1)
        for _ in range(2000):
            with store._storage.database.read() as tx:
                left = tx.value("SELECT COUNT(*) FROM store_items")
            if not left:
                break
            time.sleep(0.005)
        assert (left, store.stop_ttl_sweeper(), sweeper.result(0)) == (0, True, None)


async def test_code_written_for_the_official_async_stores_runs(folder):
    with HiveStore(folder, index=False) as store:
        await store.setup()
        sweeper = await store.start_ttl_sweeper(5)
        assert await store.sweep_ttl() == 0
        assert await store.stop_ttl_sweeper()
        assert sweeper.done()


def test_stores_in_memory_are_private_and_search_by_meaning():
    with HiveStore(":memory:") as one, HiveStore(":memory:") as other:
        one.put(("a",), "k", {"text": "Puppies need walks"})
        assert keys(one.search(("a",), query="dog")) == ["k"]
        assert other.search(("a",), query="dog") == []


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda store: store.put(("a",), "k", ["list"]), "value must be a dict"),
        (lambda store: store.put(("a",), "k", {"x": object()}), "only what JSON can"),
        (lambda store: store.put(("a",), "k", {"x": "y" * 10_000_001}), "limit is 10,000,000"),
        (lambda store: store.put(("a",), "k" * 2001, {}), "limit is 2,000"),
        (lambda store: store.put(("a",), "k", {}, ttl=-1), "number of minutes"),
        (lambda store: store.put(("a",), "k", {}, index="text"), "list of paths"),
        (lambda store: store.search(("a",), filter={"x": {"$all": [1]}}), "use one of \\$eq"),
        (lambda store: store.search(("a",), filter={"x": {"$gt": [1]}}), "compares numbers"),
        (lambda store: store.search(("a",), limit=-1), "limit must be a whole number"),
        (lambda store: store.put(("a",), "k", nested(201)), "nested more than 200 deep"),
        (lambda store: store.put(("a",), "k", nested(5000)), "nested more than 200 deep"),
        (lambda store: store.search(("a",), filter=nested(985)), "nested more than 200 deep"),
        (lambda _: HiveStore(":memory:", index={"distance_type": "l2"}), "by cosine; remove it"),
        (lambda _: HiveStore(":memory:", ttl=60), "ttl must be a dict"),
        (lambda _: HiveStore(":memory:", index={"embedd": 1}), "keys among dims, embed"),
    ],
)
def test_the_error_for_a_bad_argument_explains_it(action, message):
    with pytest.raises(ValueError, match=message) as error:
        action(HiveStore(":memory:", index=False))
    assert isinstance(error.value, HiveMemError)
