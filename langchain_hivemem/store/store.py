"""`HiveStore`: LangGraph's store interface over a catalog."""

import asyncio
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
)

from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.arguments import whole_number
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.lifecycle import UserErased
from langchain_hivemem.core.part import Part
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Location
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.search.chroma import resolve_address
from langchain_hivemem.store import entries, importing, options
from langchain_hivemem.store.catalog import Catalog, Guard, ItemFilter, run_guard
from langchain_hivemem.store.dataset import ItemDataset
from langchain_hivemem.store.entries import NewItem, StoredItem
from langchain_hivemem.store.gathering import Gatherer, is_small
from langchain_hivemem.store.queries import items
from langchain_hivemem.store.sweeper import Sweeper, awaitable

if TYPE_CHECKING:
    from chromadb.api import ClientAPI

_SWEEP_INTERVAL = 5 * 60_000_000


class HiveStore(BaseStore, Part):
    """A LangGraph store that searches by words and by meaning, with no server and no API key.

        store = HiveStore()
        store.put(("users", "ada"), "drink", {"text": "Ada takes her tea black"})
        store.search(("users", "ada"), query="what does she drink?")

    `index` is LangGraph's `IndexConfig`; None uses the embedding settings, and False searches by
    keyword alone. `ttl` is LangGraph's `TTLConfig`, in minutes. `chroma` is a Chroma server's URL
    or a client; by default the vector index is embedded, in the location's folder.
    """

    supports_ttl = True

    def __init__(
        self,
        location: Location | Storage | None = None,
        *,
        index: IndexConfig | Literal[False] | None = None,
        ttl: TTLConfig | None = None,
        chroma: "str | ClientAPI | None" = None,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        options.check(index, ttl)
        self.ttl_config = ttl
        default_ttl = options.microseconds((ttl or {}).get("default_ttl"))
        self._fields = options.fields(index)
        self._gatherer = Gatherer()
        self._sweeper: Sweeper | None = None
        embeddings, address = options.embeddings_of(index), resolve_address(chroma)
        storage = self._open_storage(location, Clock(clock))
        storage.set_vectors(embeddings, address)
        self._catalog = Catalog(storage, default_ttl, ttl)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Run operations. Reads see the store as it was before; the writes commit together."""
        ops = list(ops)
        try:
            return self._execute(ops, run_guard())
        except UserErased:
            return self._read(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """As `batch`, on another thread. Small calls made at the same moment share it."""
        ops, results = list(ops), None
        if len(ops) == 1 and self._is_quick(ops[0]):
            results = await self._gatherer.run(self._execute, ops[0], run_guard())
        return await asyncio.to_thread(self.batch, ops) if results is None else results

    def delete_namespace(self, prefix: tuple[str, ...]) -> int:
        """Delete every item in and under a namespace, and return how many there were."""
        entries.check(prefix)
        if not prefix:
            raise ArgumentError("the prefix () holds the whole store; name at least one label")
        dataset = ItemDataset(self._storage, [tuple(prefix)])
        return lifecycle.delete([dataset], Selection(Scope()))["items"]

    def import_from(self, store: BaseStore) -> int:
        """Copy the items of any LangGraph store, and return how many were new.

        They keep their dates and expiry. It only reads `store`, and can be stopped and run again.
        """
        if not isinstance(store, BaseStore):
            raise ArgumentError(
                f"import_from takes a LangGraph store, not a {type(store).__name__}"
            )
        source = store._catalog if isinstance(store, HiveStore) else store
        return importing.copy(self._catalog, source, self._fields).new

    def setup(self) -> Any:
        """Do nothing, since opening a location sets it up. LangGraph's own stores need this."""
        return awaitable(None)

    def sweep_ttl(self) -> Any:
        """Delete the expired items now, and return how many there were."""
        return awaitable(self._sweep())

    def start_ttl_sweeper(self, sweep_interval_minutes: float | None = None) -> Any:
        """Delete expired items at intervals, even while the store is not used. Return a future."""
        minutes = sweep_interval_minutes or (self.ttl_config or {}).get("sweep_interval_minutes")
        interval = options.microseconds(minutes, "sweep_interval_minutes") or _SWEEP_INTERVAL
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = Sweeper(self._storage.worker, self._sweep, interval / 1e6)
        return self._sweeper

    def stop_ttl_sweeper(self, timeout: float | None = None) -> Any:
        """Stop the sweeper, and say whether it ended within `timeout` seconds."""
        return awaitable(self._sweeper is None or self._sweeper.stop(timeout))

    def close(self) -> None:
        """Release the database and the index."""
        self.stop_ttl_sweeper()
        super().close()

    def _sweep(self) -> int:
        expired = Selection(Scope(), expired_at=self._storage.clock.now())
        return lifecycle.delete([self._catalog.all_items], expired)["items"]

    def _is_quick(self, op: Op) -> bool:
        if isinstance(op, SearchOp):  # What waits for a model or a server gains from a thread.
            needs_model = op.query and self._catalog.has_embeddings
            return not needs_model and self._catalog.database.dialect == "sqlite"
        return is_small(op.value) if isinstance(op, PutOp) else isinstance(op, GetOp)

    def _execute(self, ops: Sequence[Op], guard: Guard) -> list[Result]:
        puts = {_address(op): self._entry(op) for op in ops if isinstance(op, PutOp)}
        self._catalog.sweep()
        results = self._read(ops)
        if puts:
            self._catalog.write(puts, guard)
        return results

    def _read(self, ops: Sequence[Op]) -> list[Result]:
        gets = {n: _address(op) for n, op in enumerate(ops) if isinstance(op, GetOp)}
        stored = self._catalog.get_many(gets.values()) if gets else {}
        results: list[Result] = []
        refreshed, seen = [], set()
        for position, op in enumerate(ops):
            if isinstance(op, GetOp) and (item := stored.get(gets[position])):
                refreshed += [item] if op.refresh_ttl else []
                # Two readers never share a value.
                own = replace(item, value=deepcopy(item.value)) if item.id in seen else item
                seen.add(item.id)
                results.append(Item(**self._described(own)))
            elif isinstance(op, SearchOp):
                results.append(self._search(op))
            elif isinstance(op, ListNamespacesOp):
                results.append(self._list_namespaces(op))
            elif isinstance(op, GetOp | PutOp):
                results.append(None)
            else:
                raise ArgumentError(f"batch takes LangGraph's store operations, not {op!r}")
        self._catalog.refresh(refreshed)
        return results

    def _search(self, op: SearchOp) -> list[SearchItem]:
        entries.check(op.namespace_prefix)
        if not isinstance(op.query, str | None):
            raise ArgumentError(f"query must be text, not {op.query!r}")
        selection = ItemFilter([op.namespace_prefix], entries.as_json(op.filter or {}, "filter"))
        start, end = _page(op)
        scores: Mapping[int, float] = {}
        if op.query and op.query.strip():
            scores = self._catalog.rank(selection, op.query, "hybrid", end, paged=True).scores
            loaded = self._catalog.load(ids := list(scores)[start:end])
            found = [loaded[item_id] for item_id in ids if item_id in loaded]
        else:
            newest = self._catalog.newest(selection, end, by_creation=False)
            found = list(islice(newest, start, end))
        self._catalog.refresh(found if op.refresh_ttl else ())
        return [SearchItem(**self._described(item), score=scores.get(item.id)) for item in found]

    def _list_namespaces(self, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        _page(op)
        for condition in op.match_conditions or ():
            entries.check(condition.path)
        with self._catalog.database.read() as tx:
            found = items.namespaces(tx, entries.fixed_prefix(op), self._catalog.clock.now())
        return entries.listed(found, op)

    def _entry(self, op: PutOp) -> NewItem | None:
        if op.value is None:
            return None
        paths = self._fields if op.index is None else options.paths(op.index or [], "index")
        entry = entries.checked(*_address(op), op.value, paths)
        return entry if op.ttl is None else replace(entry, ttl=options.microseconds(op.ttl))

    def _described(self, item: StoredItem) -> dict[str, Any]:
        moment = self._catalog.clock.moment
        times = {"created_at": moment(item.created_at), "updated_at": moment(item.updated_at)}
        return {"namespace": item.namespace, "key": item.key, "value": item.value, **times}


def _address(op: GetOp | PutOp) -> entries.Address:
    entries.check(op.namespace)
    return tuple(op.namespace), str(op.key)


def _page(op: SearchOp | ListNamespacesOp) -> tuple[int, int]:
    start = whole_number(op.offset, "offset")
    return min(start, sys.maxsize), min(start + whole_number(op.limit, "limit"), sys.maxsize)
