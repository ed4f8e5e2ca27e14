"""The items of one location: saving, listing and searching them. `HiveStore` and `Notes` use it.

Reading the items that a write depends on, and checking at its commit that they still hold.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.core.worker import background_paused
from langchain_hivemem.database import Transaction
from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.search import postings
from langchain_hivemem.search.corpus import STORE, ItemSet, last_id
from langchain_hivemem.search.index import Index, Mode, Ranking, vector_config
from langchain_hivemem.store import filters, queries
from langchain_hivemem.store.dataset import ItemDataset
from langchain_hivemem.store.entries import Address, Namespace, NewItem, StoredItem, terms_of
from langchain_hivemem.utils.batches import batched

logger = logging.getLogger(__name__)

_MAX_PAGE = 2000

Entries = Mapping[Address, NewItem | None]
"""What to write at each address. None deletes what is there."""

Guard = Callable[[Transaction], None]
"""Runs first in the transaction that commits a write, and refuses the write by raising."""


@dataclass(frozen=True)
class ItemFilter:
    """The items under some namespaces that pass a filter."""

    prefixes: Sequence[Namespace]
    filter: Mapping[str, Any] = field(default_factory=dict)
    since: int | None = None
    may_lag: bool = False
    """Whether to leave out the items of a large write that is still being indexed."""


@dataclass(frozen=True)
class _NotErasedGuard:
    user_id: str | None = None
    started_at: int | None = None

    def __call__(self, tx: Transaction) -> None:
        lifecycle.check_not_erased(tx, self.user_id, self.started_at)


def run_guard() -> Guard:
    """Return a guard that raises `UserErased` once the current run's user has been erased."""
    try:
        scope = Scope.current()
    except ArgumentError:  # The store accepts any config, and an invalid id was never erased.
        return _NotErasedGuard()
    return _NotErasedGuard(scope.user_id, scope.started_at)


LookupResults = Mapping[Namespace, list[StoredItem]]

_MAX_CHECKED = 5000


@dataclass(frozen=True)
class Lookup:
    """The items of one namespace that have one of some keys, or one of some texts as `text`."""

    keys: Collection[str] = ()
    texts: Collection[str] = ()

    def finds(self, item: StoredItem) -> bool:
        text = item.value.get("text")
        return item.key in self.keys or (isinstance(text, str) and text in self.texts)


class Outdated(Exception):
    """Another write has changed what a lookup found."""


def look_up(
    tx: Transaction, lookups: Mapping[Namespace, Lookup], now: int
) -> tuple[LookupResults, Callable[[Transaction], None]]:
    """Return what the lookups find, and a check that raises `Outdated` once they would not."""
    found = {namespace: _find(tx, namespace, lookups[namespace], now) for namespace in lookups}
    ids = {item.id for each in found.values() for item in each}
    newest_id = last_id(tx, "store_items")
    # Past this many newer items, looking up again is quicker than checking them under the lock.
    most = max(_MAX_CHECKED, sum(len(one.keys) + len(one.texts) for one in lookups.values()))

    def verify(tx: Transaction) -> None:
        # An item that is written again gets a new id, and ids rise in the order of commits.
        written = queries.after(tx, newest_id, most)
        if len(written) == most or queries.count_of(tx, ids) != len(ids):
            raise Outdated
        newer = [item_id for item_id, namespace in written if namespace in lookups]
        if any(lookups[item.namespace].finds(item) for item in queries.by_id(tx, newer)):
            raise Outdated

    return found, verify


def _find(tx: Transaction, namespace: Namespace, lookup: Lookup, now: int) -> list[StoredItem]:
    stored = queries.item_set(tx, [namespace], now, nested=False)
    if not stored.size:
        return []
    found = {item.id: item for item in queries.by_key(tx, stored, lookup.keys)}
    tags = {filters.tag(("text",), text) for text in lookup.texts}
    ids = [item_id for _, item_id, _ in postings.of_terms(tx, stored, tags)]
    if lookup.texts:  # Read these directly, because a write must not wait for indexing.
        ids += queries.unindexed(tx, stored, lookup.texts)
    for chunk in batched(ids, 2000):
        found |= {item.id: item for item in queries.by_id(tx, chunk) if lookup.finds(item)}
    return list(found.values())


class Catalog:
    def __init__(
        self, storage: Storage, default_ttl: int | None = None, ttl_config: Any = None
    ) -> None:
        self.storage, self.database, self.clock = storage, storage.database, storage.clock
        self.default_ttl, self.ttl_config = default_ttl, ttl_config
        self.index = Index(storage, STORE, terms_of)
        self.all_items = ItemDataset(storage)

    @property
    def has_embeddings(self) -> bool:
        return vector_config(self.storage).embeddings is not None

    def write(self, entries: Entries, guard: Guard, also: Iterable[Namespace] = ()) -> None:
        """Commit entries together. `also` names more namespaces to lock."""
        encoded = [queries.EncodedItem.of(entry) for entry in entries.values() if entry]
        deleted = [address for address, entry in entries.items() if entry is None]
        namespaces = {*also, *(namespace for namespace, _ in entries)}
        with self.database.write() as tx:
            queries.lock(tx, namespaces)
            guard(tx)
            ids, must_purge = queries.write(tx, encoded, deleted, self.clock.now())
        try:
            if must_purge:
                self.index.purge(self.storage.progress)
            self.index.after_write(ids, sum(len(item.value) for item in encoded))
        except StorageError as error:
            logger.warning("%s. The write is stored, and a later search indexes it.", error)

    def revise(
        self,
        lookups: Mapping[Namespace, Lookup],
        plan: Callable[[LookupResults], Entries],
        guard: Guard,
    ) -> None:
        """Write what `plan` makes of the items that `lookups` find, all or nothing.

        `plan` runs while others can write. If they change what it was given, it runs again.
        """
        self.sweep()
        while True:
            with self.database.read() as tx:
                found, verify = look_up(tx, lookups, self.clock.now())

            def verified(tx: Transaction, verify: Guard = verify) -> None:
                verify(tx)
                guard(tx)

            with suppress(Outdated):
                return self.write(plan(found), verified, lookups)

    def get(self, prefixes: Sequence[Namespace], key: str) -> list[StoredItem]:
        """Return the items that have a key, in and under some namespaces."""
        with self.database.read() as tx:
            covered = queries.item_set(tx, prefixes, self.clock.now())
            return queries.by_key(tx, covered, [key])

    def get_many(self, addresses: Iterable[Address]) -> dict[Address, StoredItem]:
        with self.database.read() as tx:
            found = queries.by_address(tx, addresses, self.clock.now())
        return {(item.namespace, item.key): item for item in found}

    def load(self, ids: Collection[int]) -> dict[int, StoredItem]:
        with self.database.read() as tx:
            return {item.id: item for item in queries.by_id(tx, ids)}

    def newest(
        self, selection: ItemFilter, expected: int, *, by_creation: bool
    ) -> Iterator[StoredItem]:
        """Yield the selected items, newest first. The first read is for `expected` of them."""
        covered, _ = self._item_set(selection, by_words=False)
        return self._walk(covered, selection, expected, by_creation)

    def rank(
        self, selection: ItemFilter, query: str, mode: Mode, wanted: int, *, paged: bool = False
    ) -> Ranking:
        """Score at least the best `wanted` of the selected items."""
        covered, is_exact = self._item_set(selection, by_words=True)
        if not is_exact:
            passing = self._walk(covered, selection, _MAX_PAGE, by_creation=False)
            covered = replace(covered, item_ids=[item.id for item in passing])
        return self.index.rank(covered, query, mode, wanted, paged=paged)

    def threshold(self, score: float) -> float:
        """Return what stands for `score` with this model. Some score even unrelated texts high."""
        semantic = self.index.semantic
        return score + (1 - score) * (semantic.embedder.baseline if semantic else 0)

    def refresh(self, read: Iterable[StoredItem]) -> None:
        """Start the time to live of items that were just read again."""
        if expiring := [item for item in read if item.ttl is not None]:
            with self.database.write() as tx:
                queries.lock(tx, {item.namespace for item in expiring})
                queries.refresh(tx, [item.id for item in expiring], self.clock.now())

    def sweep(self) -> None:
        lifecycle.sweep(self.all_items)

    def _item_set(self, selection: ItemFilter, *, by_words: bool) -> tuple[ItemSet, bool]:
        """Narrow a selection as far as the index can, and return whether that is exact."""
        needs, is_enough = filters.plan(selection.filter)
        is_indexed = None
        while True:
            with self.database.read() as tx:
                covered = queries.item_set(tx, selection.prefixes, self.clock.now())
                covered = replace(covered, since=selection.since)
                needs_index = bool(needs or by_words) and covered.size > 0
                if is_indexed is not None or not (
                    needs_index and self.index.is_behind(tx, covered)
                ):
                    if needs and is_indexed is False and not selection.may_lag:
                        return covered, False
                    covered, are_all_applied = queries.tagged(tx, covered, needs)
                    return covered, is_enough and are_all_applied
            is_indexed = self.index.catch_up(covered, wait=not selection.may_lag)

    def _walk(
        self, covered: ItemSet, selection: ItemFilter, size: int, by_creation: bool
    ) -> Iterator[StoredItem]:
        after = None
        while True:
            size = min(max(size, 1), _MAX_PAGE)
            with (
                background_paused() if size == _MAX_PAGE else nullcontext(),
                self.database.read() as tx,
            ):
                page = queries.page(tx, covered, size, by_creation=by_creation, after=after)
            yield from (item for item in page if filters.matches(item.value, selection.filter))
            if len(page) < size:
                return
            after, size = page[-1], size * 4
