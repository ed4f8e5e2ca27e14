"""The items of one location: saving, listing and searching them. `HiveStore` and `Notes` use it."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from langchain_core.embeddings import Embeddings

from langchain_hivemem.compat.runs import current_config, run_start
from langchain_hivemem.conventions.clock import Clock, SweepTimer
from langchain_hivemem.conventions.progress import Progress, unreported
from langchain_hivemem.conventions.users import user_of
from langchain_hivemem.database import Database, Transaction, erasures
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.search.queries import postings
from langchain_hivemem.search.queries.counters import LOCK
from langchain_hivemem.search.queries.scope import Scope
from langchain_hivemem.search.ranking import Mode, Ranking, rank
from langchain_hivemem.store import filters
from langchain_hivemem.store.entries import Address, NewItem, StoredItem
from langchain_hivemem.store.namespaces import Namespace
from langchain_hivemem.store.queries import items, writes

if TYPE_CHECKING:
    from langchain_hivemem.search.semantic_search import SemanticSearch


_MAX_PAGE = 2000
_SWEEP = 5000


@dataclass(frozen=True)
class ItemFilter:
    """The items under some namespaces that pass a filter."""

    prefixes: Sequence[Namespace]
    filter: Mapping[str, Any] = field(default_factory=dict)
    since: int | None = None


@dataclass
class Changes:
    """What a write will do. `tx` reads what is there meanwhile, which nobody else can change."""

    tx: Transaction
    entries: dict[Address, NewItem | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Lookup:
    """The items of one namespace that have one of some keys, or one of some texts as `text`."""

    keys: Collection[str] = ()
    texts: Collection[str] = ()


Entries = Mapping[Address, NewItem | None]
Guard = Callable[[Transaction], None]
"""Runs first in the transaction that commits a write, and refuses the write by raising."""


def run_guard() -> Guard:
    """Return a guard that raises `UserErased` once the current run's user has been erased."""
    config, user_id = current_config(), None
    with suppress(ArgumentError):  # What is no valid id cannot have been erased.
        user_id = user_of(config)
    began = run_start(config)
    return lambda tx: erasures.admit(tx, user_id, began)


class Catalog:
    def __init__(
        self,
        database: Database,
        clock: Clock,
        embeddings: Embeddings | None,
        chroma: object,
        default_ttl: int | None,
    ) -> None:
        self.database, self.clock = database, clock
        self.embeddings, self.chroma = embeddings, chroma
        self.default_ttl = default_ttl
        self.progress: Progress = unreported
        self._sweeps = SweepTimer(clock)
        self._semantic: SemanticSearch | None = None
        self._starting = threading.Lock()

    @property
    def semantic(self) -> "SemanticSearch | None":
        if self.embeddings is not None and self._semantic is None:
            # Imported late: a keyword search has no use for NumPy.
            from langchain_hivemem.search.semantic_search import SemanticSearch

            with self._starting:
                if self._semantic is None:
                    self._semantic = SemanticSearch(self.database, self.embeddings, self.chroma)
        return self._semantic

    @contextmanager
    def changing(self) -> Iterator[Changes]:
        """Collect entries, or None to delete one. They commit together, and are embedded after."""
        self.sweep()
        with self.database.write(LOCK) as tx:
            yield (changes := Changes(tx))
            now, wanted = self.clock.now(), changes.entries
            writes.remove(tx, [address for address in wanted if wanted[address] is None], now)
            entries = [entry for entry in wanted.values() if entry]
            written = zip(writes.put(tx, entries, now), entries, strict=True)
        texts = {item_id: entry.texts for item_id, entry in written if entry.texts}
        if texts and self.semantic:
            self.semantic.add(texts, self.progress)

    def revise(
        self,
        lookups: Mapping[Namespace, Lookup],
        plan: Callable[[Mapping[Namespace, list[StoredItem]]], Entries],
        guard: Guard,
    ) -> None:
        """Write what `plan` makes of the items that `lookups` find, all or nothing."""
        with self.changing() as changes:
            guard(tx := changes.tx)
            found = {}
            for namespace, lookup in lookups.items():
                scope = items.scope_of(tx, [namespace], self.clock.now(), nested=False)
                tags = {filters.tag(("text",), text) for text in lookup.texts}
                alike = items.by_id(tx, postings.holders(tx, scope, tags))
                found[namespace] = [*items.by_key(tx, scope, lookup.keys), *alike]
            changes.entries.update(plan(found))

    def get(self, prefixes: Sequence[Namespace], key: str, *, nested: bool) -> list[StoredItem]:
        with self.database.read() as tx:
            scope = items.scope_of(tx, prefixes, self.clock.now(), nested=nested)
            return items.by_key(tx, scope, [key])

    def load(self, ids: Collection[int]) -> dict[int, StoredItem]:
        with self.database.read() as tx:
            return {item.id: item for item in items.by_id(tx, ids)}

    def newest(
        self, selection: ItemFilter, expected: int, *, by_creation: bool
    ) -> Iterator[StoredItem]:
        """Yield the selected items, newest first. The first read is for `expected` of them."""
        return self._walk(self._indexed_scope(selection), selection, expected, by_creation)

    def rank(self, selection: ItemFilter, query: str, mode: Mode, wanted: int) -> Ranking:
        """Score at least the best `wanted` of the selected items."""
        scope = self._indexed_scope(selection)
        if not filters.plan(selection.filter)[1]:
            passing = self._walk(scope, selection, _MAX_PAGE, by_creation=False)
            scope = replace(scope, item_ids=[item.id for item in passing])
        semantic = None if mode == "keyword" else self.semantic
        return rank(self.database, semantic, scope, query, mode, wanted, self.progress)

    def refresh(self, read: Iterable[StoredItem]) -> None:
        """Start the time to live of items that were just read again."""
        if ids := [item.id for item in read if item.ttl is not None]:
            with self.database.write(LOCK) as tx:
                writes.refresh(tx, ids, self.clock.now())

    def sweep(self) -> None:
        """Delete expired items, at most once a minute. Reads leave them out in any case."""
        if not self._sweeps.due():
            return
        now = self.clock.now()
        with self.database.read() as tx:
            ids = items.expired(tx, now, 1)
        while ids:
            with self.database.write(LOCK) as tx:
                writes.delete(tx, ids := items.expired(tx, now, _SWEEP))

    def close(self) -> None:
        if self._semantic:
            self._semantic.close()
        self.database.close()

    def _indexed_scope(self, selection: ItemFilter) -> Scope:
        """Narrow a selection as far as the index can."""
        tags, _ = filters.plan(selection.filter)
        with self.database.read() as tx:
            scope = items.scope_of(tx, selection.prefixes, self.clock.now())
            return items.tagged(tx, replace(scope, since=selection.since), tags)

    def _walk(
        self, scope: Scope, selection: ItemFilter, size: int, by_creation: bool
    ) -> Iterator[StoredItem]:
        after = None
        while True:
            size = min(max(size, 1), _MAX_PAGE)
            with self.database.read() as tx:
                page = items.page(tx, scope, size, by_creation=by_creation, after=after)
            yield from (item for item in page if filters.matches(item.value, selection.filter))
            if len(page) < size:
                return
            after, size = page[-1], size * 4
