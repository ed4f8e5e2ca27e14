"""`HiveStore`: LangGraph's store interface over a catalog."""

import asyncio
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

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

from langchain_hivemem.conventions.arguments import whole_number
from langchain_hivemem.conventions.clock import Clock
from langchain_hivemem.conventions.text import to_stored
from langchain_hivemem.database import Closeable, Database, Location
from langchain_hivemem.database.erasures import UserErased
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.search import embeddings
from langchain_hivemem.search.chroma import address
from langchain_hivemem.store import entries, namespaces, user_data
from langchain_hivemem.store.catalog import Catalog, ItemFilter, run_guard
from langchain_hivemem.store.entries import NewItem, StoredItem
from langchain_hivemem.store.queries import items

if TYPE_CHECKING:
    from chromadb.api import ClientAPI

_MAX_TTL_MINUTES = 1000 * 365 * 24 * 60


class HiveStore(BaseStore, Closeable):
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
        location: Location | None = None,
        *,
        index: IndexConfig | Literal[False] | None = None,
        ttl: TTLConfig | None = None,
        chroma: "str | ClientAPI | None" = None,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        _check_config(index or None, "index", IndexConfig.__annotations__)
        _check_config(ttl, "ttl", TTLConfig.__annotations__)
        self.ttl_config = ttl
        default_ttl = _microseconds((ttl or {}).get("default_ttl"))
        self._fields = _paths((index or {}).get("fields") or ["$"], "index's fields")
        parts = Clock(clock), _embeddings(index), address.resolve(chroma)
        self._catalog = Catalog(Database(location), *parts, default_ttl)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Run operations. Reads see the store as it was before; the writes commit together."""
        ops, guard = list(ops), run_guard()
        puts = {_address(op): self._entry(op) for op in ops if isinstance(op, PutOp)}
        self._catalog.sweep()
        results = [self._read(op) for op in ops]
        if puts:
            with suppress(UserErased), self._catalog.changing() as changes:
                guard(changes.tx)
                changes.entries.update(puts)
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """As `batch`, on another thread."""
        return await asyncio.to_thread(self.batch, list(ops))

    def delete_namespace(self, prefix: tuple[str, ...]) -> int:
        """Delete every item in and under a namespace, and return how many there were."""
        namespaces.check(prefix)
        if not prefix:
            raise ArgumentError("the prefix () holds the whole store; name at least one label")
        if deleted := user_data.delete(self._catalog.database, [prefix]):
            self._catalog.database.scrub()
        return deleted

    def close(self) -> None:
        """Release the database and the index."""
        self._catalog.close()

    def _read(self, op: Op) -> Result:
        if isinstance(op, GetOp):
            return self._get(op)
        if isinstance(op, SearchOp):
            return self._search(op)
        if isinstance(op, ListNamespacesOp):
            return self._list_namespaces(op)
        if not isinstance(op, PutOp):
            raise ArgumentError(f"batch takes LangGraph's store operations, not {op!r}")
        return None

    def _get(self, op: GetOp) -> Item | None:
        namespace, key = _address(op)
        found = self._catalog.get([namespace], key, nested=False)
        self._catalog.refresh(found if op.refresh_ttl else ())
        return Item(**self._described(found[0])) if found else None

    def _search(self, op: SearchOp) -> list[SearchItem]:
        namespaces.check(op.namespace_prefix)
        if not isinstance(op.query, str | None):
            raise ArgumentError(f"query must be text, not {op.query!r}")
        selection = ItemFilter([op.namespace_prefix], entries.as_json(op.filter or {}, "filter"))
        start, end = _page(op)
        scores: Mapping[int, float] = {}
        if op.query and op.query.strip():
            scores = self._catalog.rank(selection, op.query, "hybrid", end).scores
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
            namespaces.check(condition.path)
        with self._catalog.database.read() as tx:
            found = items.namespaces(tx, namespaces.fixed_prefix(op), self._catalog.clock.now())
        return namespaces.listed(found, op)

    def _entry(self, op: PutOp) -> NewItem | None:
        if op.value is None:
            return None
        namespace, key = _address(op)
        namespaces.check(namespace, writing=True)
        if (size := len(to_stored(key))) > entries.MAX_KEY_BYTES:
            raise ArgumentError(f"a key is {size:,} bytes; the limit is {entries.MAX_KEY_BYTES:,}")
        value = entries.as_json(op.value, "value")
        paths = self._fields if op.index is None else _paths(op.index or [], "index")
        return NewItem(namespace, key, value, entries.texts_at(value, paths), _microseconds(op.ttl))

    def _described(self, item: StoredItem) -> dict[str, Any]:
        moment = self._catalog.clock.moment
        times = {"created_at": moment(item.created_at), "updated_at": moment(item.updated_at)}
        return {"namespace": item.namespace, "key": item.key, "value": item.value, **times}


def catalog_of(store: HiveStore) -> Catalog:
    """Return the catalog under a store, for the rest of the package."""
    return store._catalog


def _address(op: GetOp | PutOp) -> entries.Address:
    namespaces.check(op.namespace)
    return tuple(op.namespace), str(op.key)


def _page(op: SearchOp | ListNamespacesOp) -> tuple[int, int]:
    start = whole_number(op.offset, "offset")
    return min(start, sys.maxsize), min(start + whole_number(op.limit, "limit"), sys.maxsize)


def _embeddings(index: IndexConfig | Literal[False] | None) -> Embeddings | None:
    if index is False:
        return None
    if not index or (embed := index.get("embed")) is None:
        return embeddings.configured()
    if not isinstance(embed, Embeddings | str) and not callable(embed):
        raise ArgumentError(f"index's embed must be Embeddings, a function or a name: {embed!r}")
    return ensure_embeddings(embed)


def _check_config(config: object, name: str, keys: Iterable[str]) -> None:
    if config is not None and not (isinstance(config, Mapping) and set(config) <= set(keys)):
        given = list(config) if isinstance(config, Mapping) else f"a {type(config).__name__}"
        raise ArgumentError(f"{name} must be a dict with keys among {', '.join(keys)}, not {given}")


def _paths(paths: object, name: str) -> Sequence[str]:
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise ArgumentError(f'{name} must be a list of paths such as ["text"], not {paths!r}')
    return paths


def _microseconds(minutes: object) -> int | None:
    if minutes is None:
        return None
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not minutes >= 0:
        raise ArgumentError(f"a ttl must be a number of minutes, not negative; it is {minutes!r}")
    return round(min(minutes, _MAX_TTL_MINUTES) * 60_000_000)
