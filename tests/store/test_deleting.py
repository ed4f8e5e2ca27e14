import asyncio
import json
from dataclasses import dataclass

import pytest
from langgraph.graph import START, StateGraph

from langchain_hivemem import Hive, Notes
from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.store.dataset import ItemDataset
from tests.support.notes import keys


def test_a_prefix_is_counted_exported_and_deleted_with_its_expired_items(store, clock, monkeypatch):
    monkeypatch.setattr(ItemDataset, "batch_size", 1)
    store.put(("m", "u1"), "kept", {"text": "tea"})
    store.put(("m", "u1", "old"), "expired", {"text": "milk"}, ttl=0.1)
    store.put(("m", "u12"), "other", {"text": "tea"})
    clock.advance(seconds=30)
    overlapping = ItemDataset(store._storage, [("m", "u1"), ("m", "u1", "old")])
    no_prefixes, everything = ItemDataset(store._storage, []), Selection(Scope())
    assert lifecycle.count([overlapping], everything) == {"items": 2}
    assert lifecycle.count([no_prefixes], everything) == {"items": 0}
    kept, expired = json.loads(json.dumps(list(overlapping.export(everything))))
    assert (kept["value"], kept["created_at"]) == ({"text": "tea"}, "2026-03-02T09:00:00+00:00")
    assert expired["expires_at"] == "2026-03-02T09:00:06+00:00"
    assert store.delete_namespace(("m", "u1")) == 2
    assert store.delete_namespace(("m", "u1")) == 0
    assert lifecycle.delete([no_prefixes], everything) == {"items": 0}
    assert keys(store.search((), query="tea")) == ["other"]
    for prefix in [(), "m"]:
        with pytest.raises(ValueError, match=r"whole store|is a tuple"):
            store.delete_namespace(prefix)


@dataclass
class Context:
    user_id: str


async def test_a_run_stores_nothing_once_its_user_is_erased(store):
    both_began, erased = asyncio.Barrier(3), asyncio.Event()

    async def write(state, runtime):
        user = runtime.context.user_id
        await runtime.store.aget((user,), "k")
        if not erased.is_set():
            await both_began.wait()
            await erased.wait()
        await runtime.store.aput((user,), "k", {})
        runtime.store.put((user,), "sync", {})

    graph = StateGraph(dict, Context).add_node(write).add_edge(START, "write").compile(store=store)
    runs = asyncio.gather(*(graph.ainvoke({}, context=Context(user)) for user in ("u1", "u2")))
    await both_began.wait()
    Hive(notes=Notes(store)).delete_user("u1")
    erased.set()
    await runs
    assert store.list_namespaces() == [("u2",)]
    await graph.ainvoke({}, context=Context("u1"))
    assert len(store.search(("u1",))) == 2
