"""Writes that are indexed after they commit. The limits are lowered, so that small ones are."""

import threading

import pytest
from langchain_hivemem.search.queries import postings
from langgraph.store.base import PutOp

from langchain_hivemem import HiveStore, Notes
from langchain_hivemem.search import backlog, keywords
from langchain_hivemem.store import entries, health, indexing
from langchain_hivemem.store.queries import parts
from tests.support.notes import keys

LONG = " ".join(f"w{number}x" for number in range(150))
TABLES = ("items", "postings", "terms", "namespaces", "parts", "vectors")


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(parts, "STEP", 40)
    monkeypatch.setattr(parts, "_STEP_BYTES", 200)


def many(word, count=30):
    return [PutOp(("a",), str(n), {"text": f"{word} n{n}", "odd": n % 2}) for n in range(count)]


def rows(store, sql):
    with store._catalog.database.read() as tx:
        return sorted(tx.all(sql))


def index_of(store):
    """Return the keyword index, without the ids that differ from one store to another."""
    return [
        rows(store, sql)
        for sql in (
            "SELECT COALESCE((SELECT key FROM store_items WHERE id = item_id), ''), term, repeats,"
            " length FROM store_postings",
            "SELECT term, items FROM store_terms",
            "SELECT items, length FROM store_namespaces",
            "SELECT key, length FROM store_items",
        )
    ]


def index_made_at_once(ops, monkeypatch):
    with monkeypatch.context() as patch, HiveStore(":memory:", index=False) as peer:
        patch.setattr(parts, "STEP", 10**6)
        peer.batch(ops)
        return index_of(peer)


def kill_at_call(monkeypatch, module, name, number):
    real, calls = getattr(module, name), []

    def dying(*args):
        calls.append(real(*args))
        if len(calls) == number:
            raise Killed

    monkeypatch.setattr(module, name, dying)


def test_no_transaction_changes_more_than_a_step_of_postings(location, words, monkeypatch):
    sizes = []
    for name in ("add", "remove"):
        real = getattr(postings, name)
        spy = lambda *args, real=real: (sizes.append(len(args[3])), real(*args))  # noqa: E731
        monkeypatch.setattr(postings, name, spy)
    with HiveStore(location, index={"embed": words}) as store:
        for word in ("tea", "coffee"):
            ops = [*many(word), PutOp(("a",), "long", {"text": f"{LONG} {word}"})]
            store.batch(ops)
            largest, made = max(sizes), index_of(store)
            assert 0 < largest <= 70
            assert made == index_made_at_once(ops, monkeypatch)
            assert len(rows(store, "SELECT id FROM store_vectors")) == 31
            assert rows(store, "SELECT * FROM store_parts") == []
            sizes.clear()
        store.delete(("a",), "long")
        assert store.delete_namespace(("a",)) == 30
        assert max(sizes) <= 70
        assert [rows(store, f"SELECT * FROM store_{table}") for table in TABLES] == [[]] * 6


@pytest.mark.parametrize(("name", "number"), [("remove", 3), ("add", 2), ("add", 9)])
def test_a_write_cut_short_after_its_commit_is_found_whole(store, monkeypatch, name, number):
    store.batch([*many("tea"), PutOp(("a",), "long", {"text": LONG})])
    ops = [*many("coffee"), PutOp(("a",), "long", {"text": f"{LONG} coffee"})]
    kill_at_call(monkeypatch, postings, name, number)
    with pytest.raises(Killed):
        store.batch(ops)
    assert len(store.search(("a",), filter={"odd": 1}, limit=99)) == 15
    assert len(store.search(("a",), query="coffee", limit=99)) == 31
    assert index_of(store) == index_made_at_once(ops, monkeypatch)


def test_a_write_cut_short_before_its_commit_leaves_nothing(store, monkeypatch):
    store.batch(many("tea"))
    before = index_of(store)
    kill_at_call(monkeypatch, writes, "write", 1)
    with pytest.raises(Killed):
        store.batch(many("coffee", 60))
    assert index_of(store) == before


def test_an_item_deleted_while_it_is_indexed_leaves_no_words(store, monkeypatch):
    real = indexing.batched

    def deleting(terms, size):
        for number, part in enumerate(real(terms, size)):
            if number == 2:
                store.delete(("a",), "long")
            yield part

    monkeypatch.setattr(indexing, "batched", deleting)
    store.put(("a",), "long", {"text": LONG})
    assert index_of(store) == [[]] * 4


def test_items_indexed_by_older_rules_are_indexed_again(store, monkeypatch):
    ops = [
        *many("tea", 3),
        PutOp(("a",), "code", {"text": "reloadSteps1514"}),
        PutOp(("a",), "long", {"text": LONG}),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(keywords, "terms", lambda text: text.lower().split())
        patch.setattr(entries, "INDEXED", "=old")
        patch.setattr(parts, "STEP", 10**6)
        store.batch(ops)
    assert keys(store.search(("a",), query="reloadSteps")) == ["code"]
    assert index_of(store) == index_made_at_once(ops, monkeypatch)


def test_a_note_is_known_again_before_its_import_is_indexed(store, monkeypatch):
    notes, records = Notes(store, project="shop"), [{"text": f'é "{n}"'} for n in range(30)]
    monkeypatch.setattr(indexing, "index_new", lambda *_: None)
    assert notes.remember_many(records) == 30
    assert notes.remember_many(records[-1:]) == notes.remember_many(records) == 0
    assert rows(store, "SELECT id FROM store_items WHERE LENGTH(terms) = 0")


@pytest.mark.parametrize("limit", ["_FEW_ITEMS", "_FEW_BYTES", "_LARGE_BYTES"])
def test_no_search_waits_for_much_indexing_and_a_filter_misses_nothing(
    store, monkeypatch, caplog, limit
):
    notes, real, may_go = Notes(store, project="shop"), indexing.catch_up, threading.Event()
    pinned = notes.remember("Wants tea", pinned=True)
    monkeypatch.setattr(indexing, limit, 5)
    monkeypatch.setattr(backlog, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(indexing, "index_new", lambda *_: None)
    monkeypatch.setattr(indexing, "catch_up", lambda *args: may_go.wait(60) and real(*args))
    notes.remember_many({"text": f"tea n{n}", "type": "fact"} for n in range(30))
    assert len(store.search(("notes",), filter={"type": "fact"}, limit=99)) == 30
    assert pinned.id in notes.context("tea")
    assert len(notes.search("tea", limit=99)) < 31
    assert caplog.text.count("Search by words does not cover") == 1
    may_go.set()
    for job in list(backlog._jobs.values()):
        job.join()
    monkeypatch.delattr(indexing, "catch_up")
    assert len(notes.search("tea", limit=99)) == 31


def test_doctor_completes_the_keyword_index(store, monkeypatch):
    monkeypatch.setattr(indexing, "index_new", lambda *_: None)
    store.batch(ops := many("tea"))
    assert "not indexed yet" in str(list(health.examine(store._catalog, fix=False)))
    assert all(finding.ok for finding in health.examine(store._catalog, fix=True))
    assert index_of(store) == index_made_at_once(ops, monkeypatch)
