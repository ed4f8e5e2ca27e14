"""The index runs behind the writes. These tests use it through the store, on both databases.

Most of them lower the size of a transaction, so that a small write takes many.
"""

import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.store.base import PutOp

from langchain_hivemem import HiveStore, Notes
from langchain_hivemem.errors import StorageError
from langchain_hivemem.search import health, index, postings
from langchain_hivemem.store import entries, queries
from tests.support.interrupts import at_each_point, is_locked
from tests.support.notes import keys, wait_for_background_jobs
from tests.support.processes import output_of, start_python

POSTINGS_PER_WRITE = 60
TABLES = ("items", "postings", "terms", "namespaces", "vectors")


class Killed(BaseException):
    pass


@pytest.fixture
def small_transactions(monkeypatch):
    monkeypatch.setattr(index, "POSTINGS_PER_WRITE", POSTINGS_PER_WRITE)
    monkeypatch.setattr(index, "_BYTES_PER_READ", 200)
    monkeypatch.setattr(index, "_LARGE_WRITE_BYTES", 500)


@pytest.fixture
def writes_do_not_index(monkeypatch):
    monkeypatch.setattr(index.Index, "after_write", lambda *_: None)


def puts(word, count=40, namespace=("a",)):
    return [PutOp(namespace, str(n), {"text": f"{word} n{n}", "odd": n % 2}) for n in range(count)]


def rows(store, sql):
    with store._storage.database.read() as tx:
        return sorted(tx.all(sql))


def index_of(store):
    """Return the keyword index, without the ids that differ from one store to another."""
    path = "(SELECT path FROM store_namespaces WHERE id = namespace_id)"
    key = "COALESCE((SELECT key FROM store_items WHERE id = item_id), '')"
    return [
        rows(store, f"SELECT {path}, {key}, term, repeats, length FROM store_postings"),
        rows(store, f"SELECT {path}, term, item_count FROM store_terms"),
        rows(store, "SELECT path, item_count, length FROM store_namespaces"),
        rows(store, f"SELECT {path}, key, length, pending FROM store_items"),
    ]


def assert_index_is_exact(store):
    """Check that, after a search, the index equals that of a new store with the same items."""
    store.search((), query="anything")
    with HiveStore(":memory:", index=False) as peer:
        peer.batch(PutOp(i.namespace, i.key, i.value) for i in store.search((), limit=10**6))
        peer.search((), query="anything")
        assert index_of(store) == index_of(peer)
    orphans = "SELECT id FROM store_vectors WHERE item_id NOT IN (SELECT id FROM store_items)"
    assert rows(store, orphans) == []


def assert_is_empty(store):
    assert {table: rows(store, f"SELECT * FROM store_{table}") for table in TABLES} == {
        table: [] for table in TABLES
    }


def kill_at_call(monkeypatch, module, name, number):
    """Raise `Killed` after the function's nth call, before its transaction commits."""
    real, calls = getattr(module, name), []

    def call(*args):
        calls.append(real(*args))
        if len(calls) == number:
            raise Killed
        return calls[-1]

    monkeypatch.setattr(module, name, call)


def test_a_search_sees_each_write_of_another_store_at_once(location, words):
    config = {"embed": words, "fields": ["text"]}
    with HiveStore(location, index=config) as writer, HiveStore(location, index=False) as reader:
        for n in range(36):  # This passes the write that indexes a batch.
            writer.put(("a", str(n % 3)), "k", {"text": f"word{n}x", "n": n})
            # Each kind of search has to be the first one after some of the writes.
            searches = [{"query": f"word{n}x"}, {"filter": {"n": n}}]
            for options in searches[:: 1 if n % 2 else -1]:
                assert [item.value["n"] for item in reader.search(("a",), **options)][:1] == [n]
            assert reader.search(("a",), filter={"n": n - 3}) == []
        writer.put(("a", "0"), "k", {"text": "green tea"})
        assert writer.search(("a",), query="green tea")[0].score == pytest.approx(1)


def test_without_any_search_items_are_embedded_and_then_indexed(location, words):
    with HiveStore(location, index={"embed": words, "fields": ["text"]}) as store:
        for n in range(70):
            store.put(("a",), str(n), {"text": f"tea {n}"})
        assert len(words.documents) > 70 - 32
        if job := store._storage.worker.find(("new words", store._storage.database.location)):
            assert job.wait(60)
        assert len(rows(store, "SELECT id FROM store_items WHERE pending = 1")) < 32
        store.put(("a",), "large", {"text": "tea " * 30_000})
        assert rows(store, "SELECT id FROM store_items WHERE pending = 1") == []


@pytest.mark.parametrize(
    ("limit", "value"), [("_MAX_DEFERRED_ITEMS", 100), ("_MAX_DEFERRED_BYTES", 5500)]
)
def test_stores_that_close_at_once_leave_a_limited_backlog(location, monkeypatch, limit, value):
    monkeypatch.setattr(index, limit, value)
    monkeypatch.setattr(index, "_DEFER_SECONDS", 600)
    for n in range(8):
        with HiveStore(location, index=False) as store:
            store.batch(puts("tea", namespace=(str(n),)))
            assert 0 < len(rows(store, "SELECT id FROM store_items WHERE pending = 1")) < 100


def test_a_search_sees_the_writes_that_other_processes_have_finished(store, location):
    code = """
        import sys
        from langchain_hivemem import HiveStore
        store, name = HiveStore(sys.argv[1], index=False), sys.argv[2]
        for n in range(50):
            key = f"{name}{n}"
            store.put(("a",), key, {"id": key})
            print(key, flush=True)
            if n % 5 == 0:
                assert store.search(("a",), filter={"id": key})
    """
    processes = [start_python(code, location, name) for name in ("x", "y")]
    for _ in range(50):
        for process in processes:
            key = process.stdout.readline().strip()
            assert keys(store.search(("a",), query=key)) == [key]
            assert keys(store.search(("a",), filter={"id": key})) == [key]
    for process in processes:
        output_of(process)
    assert_index_is_exact(store)


def test_threads_that_write_delete_and_search_leave_an_exact_index(
    location, words, small_transactions, caplog
):
    with HiveStore(location, index={"embed": words}) as store:

        def work(worker):
            rng, key = random.Random(worker), f"own{worker}"
            for step in range(12):
                word, shared = f"{key}step{step}", ("shared", str(rng.randrange(2)))
                store.put(("a",), key, {"text": word})
                rng.choice(
                    [
                        lambda ns: store.batch(puts(f"w{rng.random()}", 20, ns)),
                        lambda ns: store.delete(ns, str(rng.randrange(20))),
                        lambda ns: store.search(ns, query="n3", filter={"odd": 1}),
                        store.delete_namespace,
                    ]
                )(shared)
                assert keys(store.search(("a",), query=word, filter={"text": word})) == [key]

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
        wait_for_background_jobs()
        assert_index_is_exact(store)
        store.delete_namespace(("a",))
        store.delete_namespace(("shared",))
        assert_is_empty(store)
    assert [message for message in caplog.messages if "does not cover" not in message] == []


def test_replaced_deleted_and_expired_items_leave_nothing_behind(location, words, clock):
    with HiveStore(location, index={"embed": words}, clock=clock) as store:
        for is_indexed in (True, False):
            for text in ("green tea", "black coffee"):
                store.put(("a",), "deleted", {"text": text})
                store.put(("b",), "expired", {"text": text}, ttl=1)
                if is_indexed:
                    assert_index_is_exact(store)
                    assert len(rows(store, "SELECT id FROM store_vectors")) == 2
            store.delete(("a",), "deleted")
            clock.advance(minutes=2)
            assert store.sweep_ttl() == 1
            assert_is_empty(store)


def test_large_writes_and_deletions_use_short_transactions(
    location, words, small_transactions, monkeypatch
):
    transactions, sizes = [], Counter()  # The list keeps each id from being reused.
    for name in ("add", "remove"):

        def spy(tx, changed, real=getattr(postings, name)):  # noqa: B008
            transactions.append(tx)
            sizes[id(tx)] += len(changed)
            real(tx, changed)

        monkeypatch.setattr(postings, name, spy)
    with HiveStore(location, index={"embed": words}) as store:
        for word in ("tea", "coffee"):
            sizes.clear()
            store.batch(puts(word, 100))
            assert 0 < max(sizes.values()) <= POSTINGS_PER_WRITE
            assert len(rows(store, "SELECT id FROM store_vectors")) == 100
            assert_index_is_exact(store)
        sizes.clear()
        assert store.delete_namespace(("a",)) == 100
        assert max(sizes.values()) <= 2 * POSTINGS_PER_WRITE  # It marks, and then purges once.
        assert_is_empty(store)


def test_others_can_write_and_search_during_a_large_write(store, small_transactions):
    store.batch(puts("tea"))
    main_thread, tasks = threading.current_thread(), []

    def write_and_search():
        store.put(("b",), "k", {"text": "milk"})
        assert keys(store.search(("b",), query="milk")) == ["k"]
        return len(rows(store, "SELECT id FROM store_items WHERE deleted_at IS NOT NULL"))

    def on_progress(task, *_):
        if threading.current_thread() is main_thread:
            tasks.append((task, other.submit(write_and_search).result(60)))

    with ThreadPoolExecutor(1) as other:
        store._storage.progress = on_progress
        store.batch(puts("coffee"))
    assert {task for task, _ in tasks} == {"Removing deleted items", "Indexing words"}
    assert tasks[0][1] > 0  # A search of another namespace does not have to finish the purge.


@pytest.mark.parametrize(("name", "number"), [("remove", 2), ("remove", 4), ("add", 1), ("add", 5)])
def test_a_write_that_is_interrupted_after_its_commit_is_found_completely(
    store, small_transactions, monkeypatch, name, number
):
    store.batch(puts("tea"))
    kill_at_call(monkeypatch, postings, name, number)
    with pytest.raises(Killed):
        store.batch(puts("coffee"))
    assert len(store.search(("a",), limit=99)) == 40
    assert store.get(("a",), "39").value["text"] == "coffee n39"
    assert len(store.search(("a",), filter={"odd": 1}, limit=99)) == 20
    assert len(store.search(("a",), query="coffee", limit=99)) == 40
    assert store.search(("a",), query="tea") == []
    assert_index_is_exact(store)


@pytest.mark.parametrize("name", ["remove", "add"])
def test_a_process_that_is_killed_while_indexing_or_purging_loses_nothing(location, words, name):
    code = """
        import itertools, os, signal, sys
        from langgraph.store.base import PutOp
        from langchain_hivemem import HiveStore
        from langchain_hivemem.search import index, postings
        index.POSTINGS_PER_WRITE, index._LARGE_WRITE_BYTES = 60, 500
        real, calls = getattr(postings, sys.argv[2]), itertools.count(1)
        def call(*args):
            real(*args)
            if next(calls) == 3:
                os.kill(os.getpid(), signal.SIGKILL)
        setattr(postings, sys.argv[2], call)
        store = HiveStore(sys.argv[1], index=False)
        store.batch(PutOp(("a",), str(n), {"text": f"coffee n{n}"}) for n in range(40))
    """
    with HiveStore(location, index={"embed": words}) as store:
        store.batch(puts("tea"))
        process = start_python(code, location, name)
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        results = store.search(("a",), query="coffee", limit=99)
        assert sorted(item.value["text"] for item in results) == sorted(
            f"coffee n{n}" for n in range(40)
        )
        assert len(rows(store, "SELECT id FROM store_vectors")) == 40
        assert_index_is_exact(store)


def test_a_write_that_is_interrupted_before_its_commit_changes_nothing(
    store, small_transactions, monkeypatch
):
    store.batch(puts("tea"))
    before = index_of(store)
    kill_at_call(monkeypatch, queries.ItemChanges, "finish", 1)
    with pytest.raises(Killed):
        store.batch(puts("coffee", 60))
    assert index_of(store) == before


def test_a_put_that_is_interrupted_anywhere_leaves_no_lock(store, location, monkeypatch):
    monkeypatch.setattr(index, "_WRITES_PER_BATCH", 1)
    with ThreadPoolExecutor(1) as other:
        for _ in at_each_point(lambda: store.put(("a",), "k", {"text": "tea"}), stride=23):
            other.submit(store.put, ("a",), "k", {"text": "milk"}).result(30)
    assert not is_locked(location)
    assert_index_is_exact(store)


def test_an_interrupted_deletion_hides_its_items_and_a_sweep_finishes_it(
    location, words, clock, small_transactions, monkeypatch
):
    with HiveStore(location, index={"embed": words}, clock=clock) as store:
        store.batch(puts("tea"))
        kill_at_call(monkeypatch, postings, "remove", 3)
        with pytest.raises(Killed):
            store.delete_namespace(("a",))
        assert store.search(("a",)) == store.list_namespaces() == []
        assert store.get(("a",), "39") is None
        assert rows(store, "SELECT id FROM store_vectors")
        clock.advance(minutes=2)
        assert store.sweep_ttl() == 0
        assert_is_empty(store)


@pytest.mark.parametrize("new_value", [None, {"text": "coffee"}], ids=["deleted", "replaced"])
def test_an_item_that_changes_while_it_is_indexed_leaves_no_old_words(
    store, monkeypatch, new_value
):
    real, changes = entries.keywords.terms, [PutOp(("a",), "k", new_value)]

    def change_then_split(text):
        if changes:
            store.batch([changes.pop()])
        return real(text)

    store.put(("a",), "k", {"text": "tea"})
    monkeypatch.setattr(entries.keywords, "terms", change_then_split)
    assert keys(store.search(("a",), query="tea coffee")) == (["k"] if new_value else [])
    assert rows(store, "SELECT term FROM store_terms WHERE term = 'tea'") == []
    assert_index_is_exact(store)


def test_a_filter_skips_items_that_are_deleted_while_it_runs(
    store, small_transactions, monkeypatch
):
    store.batch(puts("tea"))
    real, deletions = queries.narrow_by_tags, [PutOp(("a",), str(n), None) for n in range(40)]

    def narrow_then_delete(*args):
        narrowed = real(*args)
        with ThreadPoolExecutor(1) as other:
            other.submit(store.batch, deletions).result(60)
        return narrowed

    monkeypatch.setattr(queries, "narrow_by_tags", narrow_then_delete)
    monkeypatch.setattr(index.Index, "purge", lambda *_: None)
    assert store.search(("a",), filter={"odd": 1}) == []


def test_only_the_first_50_000_distinct_words_are_indexed(store):
    words = [str(10**6 + n) for n in range(50_002)]
    store.put(("a",), "k", {"text": " ".join(words * 2), "kind": "dump"}, index=["text"])
    for word in (words[0], words[49_999]):
        assert keys(store.search(("a",), query=word, filter={"kind": "dump"})) == ["k"]
    assert store.search(("a",), query=words[50_000]) == []
    assert store.get(("a",), "k").value["text"].endswith(words[-1])
    store.delete(("a",), "k")
    assert_is_empty(store)


def test_a_filter_finds_an_item_with_too_many_fields_to_index(store, monkeypatch):
    monkeypatch.setattr(entries, "MAX_TAGS", 5)
    store.put(("a",), "wide", {"text": "tea", **{f"f{n}": n for n in range(9)}})
    store.put(("a",), "narrow", {"text": "tea", "f8": 0})
    for query in (None, "tea"):
        assert keys(store.search(("a",), query=query, filter={"f8": 8})) == ["wide"]


def test_a_note_is_recognized_before_it_is_indexed(notes, writes_do_not_index):
    records = [{"text": f'é "{n}"'} for n in range(30)]
    assert notes.remember_many(records) == 30
    assert notes.remember_many(records[-1:]) == notes.remember_many(records) == 0
    assert len(rows(notes.store, "SELECT id FROM store_items WHERE pending = 1")) == 30


def test_a_prompt_does_not_wait_for_a_large_backlog_but_a_search_does(
    store, small_transactions, writes_do_not_index, monkeypatch, caplog
):
    notes, may_start = Notes(store, project="shop"), threading.Event()
    real = index.Index._index_in_background
    monkeypatch.setattr(index, "WAIT_SECONDS", 0)
    monkeypatch.setattr(
        index.Index, "_index_in_background", lambda *args: may_start.wait(60) and real(*args)
    )
    before = notes.remember("Wants tea", pinned=True)
    notes.remember_many({"text": f"tea n{n}", "type": "fact"} for n in range(100))
    after = notes.remember("Wants milk", pinned=True)
    context = notes.context("tea")
    assert before.id in context
    assert after.id in context
    assert rows(store, "SELECT id FROM store_items WHERE pending = 1")
    assert caplog.text.count("Search by words does not cover") == 1
    assert len(store.search(("notes",), filter={"type": "fact"}, limit=200)) == 100
    assert len(notes.search("tea", limit=200)) == 101
    may_start.set()


def test_a_large_backlog_is_finished_in_the_background(
    notes, small_transactions, writes_do_not_index, monkeypatch
):
    monkeypatch.setattr(index, "WAIT_SECONDS", 0)
    notes.remember_many({"text": f"tea n{n}"} for n in range(30))
    notes.context("tea")
    wait_for_background_jobs()
    assert rows(notes.store, "SELECT id FROM store_items WHERE pending = 1") == []


def test_if_indexing_fails_a_write_is_kept_and_a_filter_misses_nothing(store, monkeypatch, caplog):
    def fail(*_):
        raise StorageError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(postings, "add", fail)
        patch.setattr(index, "_LARGE_WRITE_BYTES", 500)
        store.batch(puts("tea"))
        assert len(store.search(("a",), filter={"odd": 1}, limit=99)) == 20
        assert "Search may miss recent writes, which cannot be indexed: the disk" in caplog.text
    assert len(store.search(("a",), query="tea", limit=99)) == 40


def test_doctor_completes_the_keyword_index(store, writes_do_not_index):
    store.batch(puts("tea"))
    assert all(finding.ok for finding in health.check_store(store._catalog.index, fix=True))
    assert rows(store, "SELECT id FROM store_items WHERE pending = 1") == []
    assert_index_is_exact(store)


def test_small_writes_do_not_index_another_writes_large_item(folder, monkeypatch):
    monkeypatch.setattr(index.Index, "_defer_words", lambda _: False)
    with HiveStore(folder, index=False) as store:
        with monkeypatch.context() as interrupted:
            interrupted.setattr(index.Index, "after_write", lambda *_: None)
            store.put(("large",), "key", {"text": "walrus " * 20_000})
        for number in range(32):
            store.put(("small",), str(number), {"text": "tea"})
        terms = {term for (term,) in rows(store, "SELECT term FROM store_terms")}
        assert "tea" in terms
        assert not any(term.startswith("walru") for term in terms)
        assert [item.key for item in store.search(("large",), query="walrus")] == ["key"]
