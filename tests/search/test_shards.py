"""Erasing a user removes their vectors from Chroma's files, and leaves the others' indexes."""

import numpy as np
import pytest
from langgraph.store.base import PutOp

from langchain_hivemem import Hive, HiveStore, Notes
from langchain_hivemem.search import health
from langchain_hivemem.search.chroma import shards
from langchain_hivemem.search.chroma.index import OpenCollection
from tests.support.embeddings import ArbitraryEmbeddings
from tests.support.files import contents
from tests.support.notes import keys

LARGE = 10
MODEL = ArbitraryEmbeddings()


@pytest.fixture
def hive(location, monkeypatch):
    monkeypatch.setattr(shards, "LARGE_NAMESPACE", {"sqlite": LARGE, "postgres": LARGE})
    with (
        HiveStore(location, index={"embed": MODEL, "fields": ["text"]}) as store,
        Hive(notes=Notes(store, project="shop")) as hive,
    ):
        yield hive


@pytest.fixture
def root(hive):
    return hive.store._catalog.index.semantic.chroma._root


def is_in_files(root, text):
    vector = MODEL.embed_documents([text])
    stored = (vector / np.linalg.norm(vector, axis=1, keepdims=True)).tobytes()
    return root.exists() and any(stored in data for data in contents(root).values())


def put(hive, user, count):
    ops = [
        PutOp(("memories", user), f"{user}{n}", {"text": f"{user}{n}", "n": n})
        for n in range(count)
    ]
    hive.store.batch(ops)


def search(hive, *prefix, query="anything", **options):
    return hive.store.search(("memories", *prefix), query=query, **options)


def notes_of(hive, user, tenant=None):
    return Notes(hive.store, project="shop", user_id=user, tenant_id=tenant)


@pytest.mark.parametrize("size", [2, LARGE])
def test_erasing_a_user_or_a_tenant_rebuilds_no_one_elses_index(hive, root, monkeypatch, size):
    owners = [("ada", None), ("cy", "acme"), ("bo", None)]
    for user, tenant in owners:
        count = LARGE + 1 if user == "bo" else size + 1
        put(hive, user, count)
        search(hive, user)
        notes = notes_of(hive, user, tenant)
        notes.remember_many({"text": f"note {user}{n}"} for n in range(count))
        notes.search("anything")
    erased = ["ada0", "ada1", "note ada0", "cy0", "note cy0"]
    assert {is_in_files(root, text) for text in erased} == {size == LARGE}
    hive.store.delete(("memories", "ada"), "ada1")

    hive.delete_user("ada", namespaces=[("memories", "ada")])
    hive.delete_tenant("acme", namespaces=[("memories", "cy")])

    assert not any(is_in_files(root, text) for text in erased)
    monkeypatch.setattr(OpenCollection, "_apply", record_additions(added := []))
    assert keys(search(hive, "bo", query="bo3"))[0] == "bo3"
    assert notes_of(hive, "bo").search("note bo3", mode="semantic")[0].text == "note bo3"
    assert (added, is_in_files(root, "bo3"), is_in_files(root, "note bo3")) == ([], True, True)


def record_additions(added, apply=OpenCollection._apply):
    def record(collection, changed):
        added.extend(filter(None, changed.values()))
        apply(collection, changed)

    return record


def test_the_index_of_many_namespaces_is_dropped_only_with_one_of_them(hive, root):
    notes_of(hive, "ada").remember("private")
    for user in "abcdefgh":
        put(hive, user, LARGE // 2)
    assert keys(hive.store.search((), query="c3"))[0] == "c3"
    assert (is_in_files(root, "a0"), is_in_files(root, "private")) == (True, False)
    hive.delete_user("ada")
    assert is_in_files(root, "a0")
    hive.delete_user("a", namespaces=[("memories", "a")])
    assert keys(search(hive, query="c3"))[0] == "c3"
    assert (is_in_files(root, "a0"), is_in_files(root, "c3")) == (False, True)
    findings = list(health.check_store(hive.store._catalog.index, fix=False))
    assert findings[-1].detail.endswith("is up to date")


@pytest.mark.parametrize("where", [None, {"n": {"$gte": 1}}])
def test_a_search_merges_collections_and_small_namespaces(hive, where):
    sizes = {"a": LARGE, "b": LARGE + 1, "c": 3}
    for user, size in sizes.items():
        put(hive, user, size)
    search(hive)
    hive.store.delete(("memories", "b"), f"b{LARGE}")
    texts = [f"{user}{n}" for user in sizes for n in range(bool(where), min(sizes[user], LARGE))]
    rows = MODEL.embed_documents(texts)
    cosines = rows @ MODEL.embed_query("anything") / np.linalg.norm(rows, axis=1)
    expected = [texts[position] for position in np.argsort(-cosines)]
    assert keys(search(hive, filter=where, limit=99)) == expected
    assert all(found.ok for found in health.check_store(hive.store._catalog.index, fix=False))


def test_a_location_in_memory_drops_an_erased_users_collection(open_notes, small_shards):
    notes = open_notes(":memory:", user_id="ada")
    notes.remember("tea")
    notes.search("tea")
    index = notes.store._catalog.index.semantic.chroma
    [before] = index.names()
    notes.delete_user("ada")
    notes.remember("milk")
    notes.search("milk")
    assert before not in index.names()


def test_the_collection_of_an_older_release_is_dropped_by_an_erasure(hive, root):
    notes_of(hive, "ada").remember("tea")
    notes_of(hive, "ada").search("tea")
    model = hive.store._catalog.index.semantic.query("tea").model
    (old := root / f"hivemem-{model.id:016x}").mkdir(parents=True)
    hive.delete_user("ada")
    assert not old.exists()
