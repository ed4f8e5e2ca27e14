"""`HiveStore`: LangGraph's store interface over a catalog.

Reading the `index` and `ttl` arguments, as LangGraph's own stores take them.

Running as one batch the small async calls that an event loop makes at the same moment.

A thread hop and a commit for each call cost far more than the call's own work.

The sweeper of expired items that LangGraph's own stores have.

Those come as a sync and an async class with the same method names. One class serves both kinds of
caller here, so what these methods return can be awaited too.
"""

import asyncio
import logging
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, Self

from langchain_core.embeddings import Embeddings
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
    ensure_embeddings,
)

from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.arguments import whole_number
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.lifecycle import UserErased
from langchain_hivemem.core.part import Part
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.core.worker import Job, Worker
from langchain_hivemem.database import Location, Transaction
from langchain_hivemem.errors import ArgumentError, HiveMemError
from langchain_hivemem.search import embeddings
from langchain_hivemem.search.chroma import resolve_address
from langchain_hivemem.store import entries, importing, queries
from langchain_hivemem.store.catalog import Catalog, Guard, ItemFilter, run_guard
from langchain_hivemem.store.dataset import ItemDataset
from langchain_hivemem.store.entries import NewItem, StoredItem
from langchain_hivemem.utils.batches import batched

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
        _check_config(index, ttl)
        self.ttl_config = ttl
        default_ttl = entries.parse_minutes((ttl or {}).get("default_ttl"))
        self._fields = _indexed_fields(index)
        self._gatherer = Gatherer()
        self._sweeper: Sweeper | None = None
        embeddings, address = embeddings_of(index), resolve_address(chroma)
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
        entries.check_namespace(prefix)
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
        interval = entries.parse_minutes(minutes, "sweep_interval_minutes") or _SWEEP_INTERVAL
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
        entries.check_namespace(op.namespace_prefix)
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
            entries.check_namespace(condition.path)
        with self._catalog.database.read() as tx:
            found = queries.list_namespaces(tx, entries.fixed_prefix(op), self._catalog.clock.now())
        return entries.listed(found, op)

    def _entry(self, op: PutOp) -> NewItem | None:
        if op.value is None:
            return None
        paths = self._fields if op.index is None else entries.check_paths(op.index or [], "index")
        entry = entries.make_item(*_address(op), op.value, paths)
        return entry if op.ttl is None else replace(entry, ttl=entries.parse_minutes(op.ttl))

    def _described(self, item: StoredItem) -> dict[str, Any]:
        moment = self._catalog.clock.moment
        times = {"created_at": moment(item.created_at), "updated_at": moment(item.updated_at)}
        return {"namespace": item.namespace, "key": item.key, "value": item.value, **times}


def _address(op: GetOp | PutOp) -> entries.Address:
    entries.check_namespace(op.namespace)
    return tuple(op.namespace), str(op.key)


def _page(op: SearchOp | ListNamespacesOp) -> tuple[int, int]:
    start = whole_number(op.offset, "offset")
    return min(start, sys.maxsize), min(start + whole_number(op.limit, "limit"), sys.maxsize)


# `SqliteStore` calls the fields `text_fields`. `ann_index_config` tunes pgvector, and is not read.
_INDEX_KEYS = (*IndexConfig.__annotations__, "text_fields", "distance_type", "ann_index_config")


def _check_config(index: IndexConfig | Literal[False] | None, ttl: TTLConfig | None) -> None:
    _check_keys(index or None, "index", _INDEX_KEYS)
    _check_keys(ttl, "ttl", TTLConfig.__annotations__)
    if (distance := (index or {}).get("distance_type", "cosine")) != "cosine":
        raise ArgumentError(
            f"index's distance_type is {distance!r}, but HiveStore compares by cosine; remove it, "
            "and check any threshold on scores. Vectors of unit length keep their order."
        )


def _indexed_fields(index: IndexConfig | Literal[False] | None) -> Sequence[str]:
    """Return the paths of the fields that items are found by."""
    given: Mapping[str, Any] = index or {}
    found = given.get("fields") or given.get("text_fields") or ["$"]
    return entries.check_paths([found] if isinstance(found, str) else found, "index's fields")


def embeddings_of(index: IndexConfig | Literal[False] | None) -> Embeddings | None:
    if index is False:
        return None
    if not index or (embed := index.get("embed")) is None:
        return embeddings.from_settings()
    if not isinstance(embed, Embeddings | str) and not callable(embed):
        raise ArgumentError(f"index's embed must be Embeddings, a function or a name: {embed!r}")
    return ensure_embeddings(embed)


def _check_keys(config: object, name: str, keys: Iterable[str]) -> None:
    if config is not None and not (isinstance(config, Mapping) and set(config) <= set(keys)):
        given = list(config) if isinstance(config, Mapping) else f"a {type(config).__name__}"
        raise ArgumentError(f"{name} must be a dict with keys among {', '.join(keys)}, not {given}")


_MAX_CALLS = 500
_SMALL_CHARACTERS = 20_000
_FIELD_CHARACTERS = 100


@dataclass(frozen=True)
class _Call:
    op: Op
    guard: Guard
    outcome: "asyncio.Future[list[Result] | None]"
    """None if the call is to run alone."""


class Gatherer:
    def __init__(self) -> None:
        self._waiting: dict[tuple[asyncio.AbstractEventLoop, type], list[_Call]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(
        self, execute: Callable[[Sequence[Op], Guard], list[Result]], op: Op, guard: Guard
    ) -> list[Result] | None:
        """Run `op` with the others of its kind. Return None if the caller must run it alone.

        That is so when it has no company, and when the batch fails: each call then gets its own
        error, or none.
        """
        loop = asyncio.get_running_loop()
        call, key = _Call(op, guard, loop.create_future()), (loop, type(op))
        if key not in self._waiting:
            calls = self._waiting[key] = []
            loop.call_soon(self._waiting.pop, key)
            self._tasks.add(task := loop.create_task(_run_all(execute, calls)))
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: _answer(calls, None))
        self._waiting[key].append(call)
        return await call.outcome


def is_small(value: object) -> bool:
    """Say, in a bounded time, whether a value is quick to write."""
    room, waiting = _SMALL_CHARACTERS, [value]
    while waiting and room >= 0:
        each: Any = waiting.pop()
        if isinstance(each, str):
            room -= len(each)
        elif isinstance(each, dict | list | tuple):
            room -= _FIELD_CHARACTERS * len(each)
            if room >= 0:
                waiting += each.values() if isinstance(each, dict) else each
    return room >= 0


async def _run_all(
    execute: Callable[[Sequence[Op], Guard], list[Result]], calls: Sequence[_Call]
) -> None:
    for group in batched((call for call in calls if not call.outcome.done()), _MAX_CALLS):
        results = None
        if len(group) > 1:
            ops, guard = [call.op for call in group], _all_of({call.guard for call in group})
            [outcome] = await asyncio.gather(
                asyncio.to_thread(execute, ops, guard), return_exceptions=True
            )
            results = None if isinstance(outcome, BaseException) else outcome
        _answer(group, results)


def _all_of(guards: set[Guard]) -> Guard:
    def guard(tx: Transaction) -> None:
        for each in guards:
            each(tx)

    return guard


def _answer(calls: Sequence[_Call], results: Sequence[Result] | None) -> None:
    for position, call in enumerate(calls):
        if not call.outcome.done() and not call.outcome.get_loop().is_closed():
            call.outcome.set_result(None if results is None else [results[position]])


logger = logging.getLogger(__name__)


class Ready(int):
    """A number or a truth value that `await` hands back as it is."""

    def __await__(self) -> Generator[Any, None, int]:
        yield from ()
        return int(self)


def awaitable(value: int | None) -> Any:
    """Return `value`, in a form that can be awaited if this thread runs an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return value
    return Ready(value or 0)


class Sweeper(Future[None]):
    """Sweeps at intervals in the background, until it is stopped or cancelled."""

    def __init__(self, worker: Worker, sweep: Callable[[], object], seconds: float) -> None:
        super().__init__()
        self._worker, self._sweep, self._seconds = worker, sweep, seconds
        self._job: Job | None = None
        self._scheduling = threading.Lock()
        self._schedule()

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self

    def stop(self, timeout: float | None) -> bool:
        """Stop sweeping, and return whether a sweep that was running ended in time."""
        with self._scheduling, suppress(InvalidStateError):
            self.set_result(None)
        if self._job is None:
            return True
        self._job.cancel()
        return self._job.wait(timeout)

    def _schedule(self) -> None:
        with self._scheduling:
            if not self.done():
                self._job = self._worker.submit(self._run, delay=self._seconds)

    def _run(self) -> None:
        try:
            if not self.done():
                self._sweep()
        except HiveMemError as error:
            logger.warning("cannot delete expired items for now: %s", error)
        self._schedule()
