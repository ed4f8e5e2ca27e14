"""`HiveStore`, which implements LangGraph's store interface on a `Catalog`.

The class comes first. After it are the parsing of its arguments, the batching of async calls, and
the TTL sweeper.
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
from langchain_hivemem.database import Location
from langchain_hivemem.errors import AccessError, ArgumentError, HiveMemError
from langchain_hivemem.search import embeddings
from langchain_hivemem.search.chroma import resolve_address
from langchain_hivemem.store import entries, importing, queries
from langchain_hivemem.store.catalog import Catalog, Guard, ItemFilter, combine_guards, run_guard
from langchain_hivemem.store.dataset import ItemDataset
from langchain_hivemem.store.entries import NewItem, StoredItem
from langchain_hivemem.utils.batches import batched
from langchain_hivemem.utils.concurrency import run_in_thread

if TYPE_CHECKING:
    from chromadb.api import ClientAPI

logger = logging.getLogger(__name__)

_Execute = Callable[[Sequence[Op], Guard], list[Result]]

_DEFAULT_SWEEP_INTERVAL = 5 * 60_000_000
# `SqliteStore` calls the fields `text_fields`. `ann_index_config` tunes pgvector, and is ignored.
_INDEX_KEYS = (*IndexConfig.__annotations__, "text_fields", "distance_type", "ann_index_config")

_MAX_BATCHED_CALLS = 500
_MAX_BATCHED_CHARACTERS = 20_000  # A larger value is written in a transaction of its own.
_CHARACTERS_PER_FIELD = 100

_PRIVATE_NOTES_ERROR = (
    "a run cannot change another user's or tenant's notes; make this call outside the run"
)


class HiveStore(BaseStore, Part):
    """A LangGraph store that searches by words and by meaning, with no server and no API key.

        store = HiveStore()
        store.put(("users", "ada"), "drink", {"text": "Ada takes her tea black"})
        store.search(("users", "ada"), query="what does she drink?")

    Args:
        location: A folder, a PostgreSQL URL or ":memory:". The default comes from the settings.
        index: LangGraph's `IndexConfig`. None uses the embedding settings, and False searches by
            keyword only.
        ttl: LangGraph's `TTLConfig`, in minutes.
        chroma: A Chroma server's URL or a client. The default is the `chroma` setting, or else
            an embedded index.
        encryption_key: 32 bytes or their base64 text, for an encrypted location. Default: the
            setting.
        clock: Returns the current time, for timestamps and expiry.
    """

    supports_ttl = True

    def __init__(
        self,
        location: Location | Storage | None = None,
        *,
        index: IndexConfig | Literal[False] | None = None,
        ttl: TTLConfig | None = None,
        chroma: "str | ClientAPI | None" = None,
        encryption_key: bytes | str | None = None,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        _check_config(index, ttl)
        self.ttl_config = ttl
        default_ttl = entries.parse_minutes((ttl or {}).get("default_ttl"))
        self._fields = _indexed_fields(index)
        self._batcher = _AsyncBatcher()
        self._sweeper: _Sweeper | None = None
        model, address = _resolve_embeddings(index), resolve_address(chroma)
        storage = self._open_storage(location, Clock(clock), encryption_key)
        storage.set_vectors(model, address)
        self._catalog = Catalog(storage, default_ttl, ttl)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Run operations. The reads run first, and then the writes commit together."""
        ops = list(ops)
        try:
            return self._execute(ops, run_guard())
        except UserErased:  # The run can finish, but its writes are dropped.
            return self._read(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """Run `batch` on another thread. Small concurrent calls are combined into one batch."""
        ops, results = list(ops), None
        if len(ops) == 1 and self._can_batch(ops[0]):
            results = await self._batcher.run(self._execute, ops[0], run_guard())
        return await run_in_thread(self.batch, ops) if results is None else results

    def delete_namespace(self, prefix: tuple[str, ...]) -> int:
        """Delete every item in and under a namespace, and return how many there were.

        For example, `store.delete_namespace(("users", "ada"))`.
        """
        entries.check_namespace(prefix)
        if not prefix:
            raise ArgumentError("the prefix () matches the whole store; pass at least one label")
        if _is_hidden(prefix):
            raise AccessError(_PRIVATE_NOTES_ERROR)
        dataset = ItemDataset(self._storage, [tuple(prefix)])
        return lifecycle.delete([dataset], Selection(Scope()))["items"]

    def import_from(self, store: BaseStore) -> int:
        """Copy the items of any LangGraph store, and return how many were new.

        The items keep their timestamps and expiry. `store` is only read, and an interrupted
        import can be run again.
        """
        if not isinstance(store, BaseStore):
            raise ArgumentError(
                f"import_from takes a LangGraph store, not a {type(store).__name__}"
            )
        source = store._catalog if isinstance(store, HiveStore) else store
        return importing.copy(self._catalog, source, self._fields).new

    def setup(self) -> Any:
        """Do nothing. This exists so that code written for LangGraph's own stores runs."""
        return _maybe_awaitable(None)

    def sweep_ttl(self) -> Any:
        """Delete the expired items now, and return how many there were."""
        return _maybe_awaitable(self._sweep())

    def start_ttl_sweeper(self, sweep_interval_minutes: float | None = None) -> Any:
        """Delete expired items at intervals, even while the store is not used. Return a future."""
        minutes = sweep_interval_minutes or (self.ttl_config or {}).get("sweep_interval_minutes")
        interval = (
            entries.parse_minutes(minutes, "sweep_interval_minutes") or _DEFAULT_SWEEP_INTERVAL
        )
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = _Sweeper(self._storage.worker, self._sweep, interval / 1e6)
        return self._sweeper

    def stop_ttl_sweeper(self, timeout: float | None = None) -> Any:
        """Stop the sweeper, and return whether it ended within `timeout` seconds."""
        return _maybe_awaitable(self._sweeper is None or self._sweeper.stop(timeout))

    def close(self) -> None:
        """Stop the sweeper, and close the database and the index."""
        self.stop_ttl_sweeper()
        super().close()

    def _sweep(self) -> int:
        expired = Selection(Scope(), expired_at=self._storage.clock.now())
        return lifecycle.delete([self._catalog.all_items], expired)["items"]

    def _can_batch(self, op: Op) -> bool:
        namespace = (
            op.namespace_prefix if isinstance(op, SearchOp) else getattr(op, "namespace", ())
        )
        if _may_reach_private_notes(namespace):  # A combined batch does not know its callers.
            return False
        if isinstance(op, SearchOp):  # A search that waits for a model or a server runs by itself.
            needs_model = op.query and self._catalog.has_embeddings
            return not needs_model and self._catalog.database.dialect == "sqlite"
        return _is_small(op.value) if isinstance(op, PutOp) else isinstance(op, GetOp)

    def _execute(self, ops: Sequence[Op], guard: Guard) -> list[Result]:
        puts = {_address(op): self._new_item(op) for op in ops if isinstance(op, PutOp)}
        if any(_is_hidden(namespace) for namespace, _ in puts):
            raise AccessError(_PRIVATE_NOTES_ERROR)
        self._catalog.sweep()
        results = self._read(ops)
        if puts:
            self._catalog.write(puts, guard)
        return results

    def _read(self, ops: Sequence[Op]) -> list[Result]:
        gets = {n: _address(op) for n, op in enumerate(ops) if isinstance(op, GetOp)}
        visible = [address for address in gets.values() if not _is_hidden(address[0])]
        stored = self._catalog.get_many(visible) if visible else {}
        results: list[Result] = []
        to_refresh, seen = [], set()
        for position, op in enumerate(ops):
            if isinstance(op, GetOp) and (item := stored.get(gets[position])):
                to_refresh += [item] if op.refresh_ttl else []
                if item.id in seen:  # Each caller gets a value that it can change.
                    item = replace(item, value=deepcopy(item.value))
                seen.add(item.id)
                results.append(Item(**self._item_fields(item)))
            elif isinstance(op, SearchOp):
                results.append(self._search(op))
            elif isinstance(op, ListNamespacesOp):
                results.append(self._list_namespaces(op))
            elif isinstance(op, GetOp | PutOp):
                results.append(None)
            else:
                raise ArgumentError(f"batch takes LangGraph's store operations, not {op!r}")
        self._catalog.refresh(to_refresh)
        return results

    def _search(self, op: SearchOp) -> list[SearchItem]:
        entries.check_namespace(op.namespace_prefix)
        if not isinstance(op.query, str | None):
            raise ArgumentError(f"query must be text, not {op.query!r}")
        selection = ItemFilter(
            [op.namespace_prefix],
            entries.as_json(op.filter or {}, "filter"),
            private_prefixes=_visible_private_notes(op.namespace_prefix),
        )
        start, end = _page_bounds(op)
        scores: Mapping[int, float] = {}
        if op.query and op.query.strip():
            scores = self._catalog.rank(selection, op.query, "hybrid", end, paged=True).scores
            ids = list(scores)[start:end]
            loaded = self._catalog.load(ids)
            items = [loaded[item_id] for item_id in ids if item_id in loaded]
        else:
            newest = self._catalog.newest(selection, end, by_creation=False)
            items = list(islice(newest, start, end))
        self._catalog.refresh(items if op.refresh_ttl else ())
        return [SearchItem(**self._item_fields(item), score=scores.get(item.id)) for item in items]

    def _list_namespaces(self, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        _page_bounds(op)
        for condition in op.match_conditions or ():
            entries.check_namespace(condition.path)
        with self._catalog.database.read() as tx:
            prefix, now = entries.fixed_prefix(op), self._catalog.clock.now()
            namespaces = queries.list_namespaces(tx, prefix, now)
        if (private := _visible_private_notes(prefix)) is not None:
            namespaces = [
                namespace
                for namespace in namespaces
                if not _may_reach_private_notes(namespace) or _is_under(namespace, private)
            ]
        return entries.select_namespaces(namespaces, op)

    def _new_item(self, op: PutOp) -> NewItem | None:
        if op.value is None:
            return None
        paths = self._fields if op.index is None else entries.check_paths(op.index or [], "index")
        entry = entries.make_item(*_address(op), op.value, paths)
        return entry if op.ttl is None else replace(entry, ttl=entries.parse_minutes(op.ttl))

    def _item_fields(self, item: StoredItem) -> dict[str, Any]:
        moment = self._catalog.clock.moment
        times = {"created_at": moment(item.created_at), "updated_at": moment(item.updated_at)}
        return {"namespace": item.namespace, "key": item.key, "value": item.value, **times}


def _may_reach_private_notes(prefix: object) -> bool:
    return isinstance(prefix, tuple | list) and tuple(prefix[:1]) in ((), *entries.PROTECTED_ROOTS)


def _visible_private_notes(prefix: entries.Namespace) -> list[entries.Namespace] | None:
    """Return the prefixes of the private notes that the caller may access, or None for no limit."""
    if not _may_reach_private_notes(prefix):
        return None
    if (scope := Scope.current()).is_unrestricted:
        return [entries.tenant_prefix(scope.tenant_id)] if scope.tenant_id else None
    return [entries.notes_prefix(owner) for owner in (scope, replace(scope, user_id=None))]


def _is_under(namespace: entries.Namespace, prefixes: Sequence[entries.Namespace]) -> bool:
    return any(tuple(namespace[: len(prefix)]) == prefix for prefix in prefixes)


def _is_hidden(namespace: entries.Namespace) -> bool:
    """Return whether a namespace holds the private notes of another user than the run's."""
    private = _visible_private_notes(namespace)
    return private is not None and not _is_under(namespace, private)


def _address(op: GetOp | PutOp) -> entries.Address:
    entries.check_namespace(op.namespace)
    return tuple(op.namespace), str(op.key)


def _page_bounds(op: SearchOp | ListNamespacesOp) -> tuple[int, int]:
    """Validate an operation's offset and limit, and return them as a start and an end."""
    start = whole_number(op.offset, "offset")
    return min(start, sys.maxsize), min(start + whole_number(op.limit, "limit"), sys.maxsize)


def _check_config(index: IndexConfig | Literal[False] | None, ttl: TTLConfig | None) -> None:
    _check_keys(index or None, "index", _INDEX_KEYS)
    _check_keys(ttl, "ttl", TTLConfig.__annotations__)
    if (distance := (index or {}).get("distance_type", "cosine")) != "cosine":
        raise ArgumentError(
            f"index's distance_type is {distance!r}, but HiveStore compares by cosine; remove it, "
            "and check any threshold on scores. Vectors of unit length keep their order."
        )


def _check_keys(config: object, name: str, keys: Iterable[str]) -> None:
    if config is not None and not (isinstance(config, Mapping) and set(config) <= set(keys)):
        shown = list(config) if isinstance(config, Mapping) else f"a {type(config).__name__}"
        raise ArgumentError(f"{name} must be a dict with keys among {', '.join(keys)}, not {shown}")


def _indexed_fields(index: IndexConfig | Literal[False] | None) -> Sequence[str]:
    """Return the paths of the fields to index. "$" is the whole value."""
    config: Mapping[str, Any] = index or {}
    fields = config.get("fields") or config.get("text_fields") or ["$"]
    return entries.check_paths([fields] if isinstance(fields, str) else fields, "index's fields")


def _resolve_embeddings(index: IndexConfig | Literal[False] | None) -> Embeddings | None:
    if index is False:
        return None
    if not index or (embed := index.get("embed")) is None:
        return embeddings.from_settings()
    if not isinstance(embed, Embeddings | str) and not callable(embed):
        raise ArgumentError(f"index's embed must be Embeddings, a function or a name: {embed!r}")
    return ensure_embeddings(embed)


def _is_small(value: object) -> bool:
    """Return whether a value is quick to write. This takes little time even for a huge value."""
    remaining, stack = _MAX_BATCHED_CHARACTERS, [value]
    while stack and remaining >= 0:
        field: Any = stack.pop()
        if isinstance(field, str):
            remaining -= len(field)
        elif isinstance(field, dict | list | tuple):
            remaining -= _CHARACTERS_PER_FIELD * len(field)
            if remaining >= 0:
                stack += field.values() if isinstance(field, dict) else field
    return remaining >= 0


@dataclass(frozen=True)
class _AsyncCall:
    op: Op
    guard: Guard
    result: "asyncio.Future[list[Result] | None]"
    """Set to None if the caller has to run the operation by itself."""


class _AsyncBatcher:
    """Combines the small async calls of one iteration of an event loop into a batch.

    Switching threads and committing for each call would cost far more than the call's own work.
    """

    def __init__(self) -> None:
        self._waiting: dict[tuple[asyncio.AbstractEventLoop, type], list[_AsyncCall]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, execute: _Execute, op: Op, guard: Guard) -> list[Result] | None:
        """Run `op` together with the other waiting operations of its type.

        Return None if there are no others, or if the batch fails. The caller then runs `op` by
        itself, so that one call's error does not affect the rest.
        """
        loop = asyncio.get_running_loop()
        call, key = _AsyncCall(op, guard, loop.create_future()), (loop, type(op))
        if key not in self._waiting:
            calls = self._waiting[key] = []
            loop.call_soon(self._waiting.pop, key)
            task = loop.create_task(_run_batches(execute, calls))
            self._tasks.add(task)  # The loop keeps only a weak reference to a task.
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: _set_results(calls, None))
        self._waiting[key].append(call)
        return await call.result


async def _run_batches(execute: _Execute, calls: Sequence[_AsyncCall]) -> None:
    not_cancelled = (call for call in calls if not call.result.done())
    for batch in batched(not_cancelled, _MAX_BATCHED_CALLS):
        results = None
        if len(batch) > 1:
            ops = [call.op for call in batch]
            guard = combine_guards({call.guard for call in batch})
            [outcome] = await asyncio.gather(
                run_in_thread(execute, ops, guard), return_exceptions=True
            )
            results = None if isinstance(outcome, BaseException) else outcome
        _set_results(batch, results)


def _set_results(calls: Sequence[_AsyncCall], results: Sequence[Result] | None) -> None:
    for position, call in enumerate(calls):
        if not call.result.done() and not call.result.get_loop().is_closed():
            call.result.set_result(None if results is None else [results[position]])


class _AwaitableInt(int):
    """An integer or a boolean that can also be awaited."""

    def __await__(self) -> Generator[Any, None, int]:
        yield from ()
        return int(self)


def _maybe_awaitable(value: int | None) -> Any:
    """Return `value`, in a form that can be awaited if this thread runs an event loop.

    LangGraph's stores come as a sync and an async class with the same method names. `HiveStore`
    replaces both, so those methods must work with and without `await`.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return value
    return _AwaitableInt(value or 0)


class _Sweeper(Future[None]):
    """Deletes expired items at intervals in the background, until it is stopped or cancelled."""

    def __init__(self, worker: Worker, sweep: Callable[[], object], seconds: float) -> None:
        super().__init__()
        self._worker, self._sweep, self._seconds = worker, sweep, seconds
        self._job: Job | None = None
        self._lock = threading.Lock()
        self._schedule()

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self

    def stop(self, timeout: float | None) -> bool:
        """Stop sweeping, and return whether a sweep that was running ended in time."""
        with self._lock, suppress(InvalidStateError):
            self.set_result(None)
        if self._job is None:
            return True
        self._job.cancel()
        return self._job.wait(timeout)

    def _schedule(self) -> None:
        with self._lock:
            if not self.done():
                self._job = self._worker.submit(self._run, delay=self._seconds)

    def _run(self) -> None:
        try:
            if not self.done():
                self._sweep()
        except HiveMemError as error:
            logger.warning("Deleting expired items failed, and will be tried again: %s", error)
        self._schedule()
