"""`Catalog` saves, lists and searches the items of one location, for `HiveStore` and `Notes`."""

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.core.worker import background_paused
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.users import Owner
from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.search import postings
from langchain_hivemem.search.corpus import ItemSet, last_id
from langchain_hivemem.search.index import Index, Mode, Ranking, vector_config
from langchain_hivemem.store import filters, queries
from langchain_hivemem.store.dataset import ItemDataset
from langchain_hivemem.store.decrypted import DecryptedItems
from langchain_hivemem.store.entries import Address, Namespace, NewItem, StoredItem, terms_of
from langchain_hivemem.utils.batches import batched

logger = logging.getLogger(__name__)

_MAX_PAGE = 2000
_MAX_CATCH_UPS = 2
# If more items than this were written since a lookup, repeating it is faster than checking them.
_MAX_CHECKED_ITEMS = 5000

Entries = Mapping[Address, NewItem | None]
"""The item to write at each address. None deletes the item there."""

Guard = Callable[[Transaction], None]
"""Runs first in a write's transaction, and can cancel the write by raising."""

LookupResults = Mapping[Namespace, list[StoredItem]]
"""The items that each namespace's `Lookup` found."""


@dataclass(frozen=True)
class ItemFilter:
    """Selects the items, in and under some namespaces, whose values pass a filter."""

    prefixes: Sequence[Namespace]
    filter: Mapping[str, Any] = field(default_factory=dict)
    since: int | None = None
    """Items that were created before this time are left out."""
    may_lag: bool = False
    """Leave out the items of a large write that is still being indexed, instead of waiting."""
    private_prefixes: Sequence[Namespace] | None = None
    """Leave out all private notes except those under these prefixes. None leaves out nothing."""


@dataclass(frozen=True)
class Lookup:
    """Selects the items of one namespace by their keys, or by their `text` field."""

    keys: Collection[str] = ()
    texts: Collection[str] = ()

    def matches(self, item: StoredItem) -> bool:
        text = item.value.get("text")
        return item.key in self.keys or (isinstance(text, str) and text in self.texts)


class _WriteConflict(Exception):
    """Another write has changed what a lookup found."""


class Catalog:
    """The items of one location.

    Args:
        default_ttl: The store's default time to live, in microseconds.
        ttl_config: LangGraph's `TTLConfig`, if the store was given one.
    """

    def __init__(
        self, storage: Storage, default_ttl: int | None = None, ttl_config: Any = None
    ) -> None:
        self.storage, self.database, self.clock = storage, storage.database, storage.clock
        self.default_ttl, self.ttl_config = default_ttl, ttl_config
        self.index = Index(storage, terms_of)
        self.all_items = ItemDataset(storage)
        self._decrypted: DecryptedItems | None = None
        self._decrypted_lock = threading.Lock()

    def index_of(self, prefixes: Sequence[Namespace]) -> Index:
        """Return the index for searching some namespaces. Its database has their items too."""
        if not self.database.cipher:
            return self.index
        with self._decrypted_lock:
            self._decrypted = self._decrypted or DecryptedItems(self.storage)
        return self._decrypted.index_of(prefixes)

    @property
    def has_embeddings(self) -> bool:
        return vector_config(self.storage).embeddings is not None

    def write(self, entries: Entries, guard: Guard, also: Iterable[Namespace] = ()) -> None:
        """Write the entries in one transaction, which also locks the namespaces in `also`."""
        cipher = self.database.cipher
        encoded = [queries.EncodedItem.of(entry, cipher) for entry in entries.values() if entry]
        deleted = [address for address, entry in entries.items() if entry is None]
        namespaces = {*also, *(namespace for namespace, _ in entries)}
        changes = queries.ItemChanges(encoded, deleted, locked=namespaces)
        with self.database.write(first_step=changes.start) as tx:
            guard(tx)
            ids, must_purge = changes.finish(tx, self.clock.now())
        try:
            if must_purge:
                self.index.purge(self.storage.progress)
            self.index.after_write(ids(), sum(len(item.value) for item in encoded))
        except StorageError as error:
            logger.warning("%s. The write is stored, and a later search indexes it.", error)

    def revise(
        self,
        lookups: Mapping[Namespace, Lookup],
        plan: Callable[[LookupResults], Entries],
        guard: Guard,
    ) -> None:
        """Look up some items, and atomically write the entries that `plan` returns for them.

        `plan` runs with no lock held. If another write changes its input, it is called again.
        """
        self.sweep()
        needs_index = any(lookup.texts for lookup in lookups.values())
        while True:
            with self.database.read() as tx:
                newest_id = last_id(tx, "store_items")
            database = self.index_of(list(lookups)).database if needs_index else self.database
            with database.read() as tx:
                results, check_unchanged = _look_up(tx, lookups, self.clock.now(), newest_id)
            with suppress(_WriteConflict):
                return self.write(plan(results), combine_guards([check_unchanged, guard]), lookups)

    def get(self, prefixes: Sequence[Namespace], key: str) -> list[StoredItem]:
        """Return the items that have a key, in and under some namespaces."""
        with self.database.read() as tx:
            items = queries.item_set(tx, prefixes, self.clock.now())
            return queries.by_key(tx, items, [key])

    def get_many(self, addresses: Iterable[Address]) -> dict[Address, StoredItem]:
        """Return the items at these addresses, omitting those that do not exist."""
        with self.database.read() as tx:
            items = queries.by_address(tx, addresses, self.clock.now())
        return {(item.namespace, item.key): item for item in items}

    def load(self, ids: Collection[int]) -> dict[int, StoredItem]:
        """Return items by id, omitting those that have been deleted or overwritten."""
        with self.database.read() as tx:
            return {item.id: item for item in queries.by_id(tx, ids)}

    def newest(
        self, selection: ItemFilter, expected: int, *, by_creation: bool
    ) -> Iterator[StoredItem]:
        """Yield the selected items, newest first. The first page has `expected` items."""
        index = self.index_of(selection.prefixes) if selection.filter else self.index
        items, _ = self._item_set(index, selection, has_query=False)
        return self._scan(index.database, items, selection, expected, by_creation=by_creation)

    def rank(
        self, selection: ItemFilter, query: str, mode: Mode, wanted: int, *, paged: bool = False
    ) -> Ranking:
        """Score at least the best `wanted` of the selected items."""
        index = self.index_of(selection.prefixes)
        items, is_exact = self._item_set(index, selection, has_query=True)
        if not is_exact:
            passing = self._scan(index.database, items, selection, _MAX_PAGE, by_creation=False)
            items = replace(items, item_ids=[item.id for item in passing])
        return index.rank(items, query, mode, wanted, paged=paged)

    def threshold(self, score: float) -> float:
        """Scale a score threshold to the model, because some rate even unrelated texts highly."""
        semantic = self.index.semantic
        return score + (1 - score) * (semantic.embedder.baseline if semantic else 0)

    def refresh(self, read: Iterable[StoredItem]) -> None:
        """Restart the time to live of items that were just read."""
        if expiring := [item for item in read if item.ttl is not None]:
            with self.database.write() as tx:
                queries.lock(tx, {item.namespace for item in expiring})
                queries.refresh(tx, [item.id for item in expiring], self.clock.now())

    def sweep(self) -> None:
        """Delete expired items, at most once a minute."""
        lifecycle.sweep(self.all_items)

    def _item_set(
        self, index: Index, selection: ItemFilter, *, has_query: bool
    ) -> tuple[ItemSet, bool]:
        """Index the selected namespaces if necessary, and narrow them by the filter's tags.

        Also return whether every item of the set is known to pass the filter.
        """
        tag_sets, is_exact = filters.plan(selection.filter)
        catch_ups_left = _MAX_CATCH_UPS if tag_sets or has_query else 0
        is_indexed = True
        while True:
            with index.database.read() as tx:
                items = queries.item_set(
                    tx, selection.prefixes, self.clock.now(), private=selection.private_prefixes
                )
                items = replace(items, since=selection.since)
                if not (catch_ups_left and items.size and index.is_behind(tx, items)):
                    if tag_sets and not is_indexed and not selection.may_lag:
                        return items, False  # The tags are incomplete, so every item is tested.
                    items, are_all_applied = queries.narrow_by_tags(tx, items, tag_sets)
                    return items, is_exact and are_all_applied
            is_indexed = index.catch_up(items, wait=not selection.may_lag)
            # An item that was overwritten during that call is in the index in neither version, so
            # check again. The repeats are limited, because other writers may never stop.
            catch_ups_left = catch_ups_left - 1 if is_indexed else 0

    def _scan(
        self,
        database: Database,
        items: ItemSet,
        selection: ItemFilter,
        page_size: int,
        *,
        by_creation: bool,
    ) -> Iterator[StoredItem]:
        """Yield the items that pass the filter, newest first, reading ever larger pages."""
        last_item = None
        while True:
            page_size = min(max(page_size, 1), _MAX_PAGE)
            with (
                background_paused() if page_size == _MAX_PAGE else nullcontext(),
                database.read() as tx,
            ):
                page = queries.page(tx, items, page_size, by_creation=by_creation, after=last_item)
            yield from (item for item in page if filters.matches(item.value, selection.filter))
            if len(page) < page_size:
                return
            last_item, page_size = page[-1], page_size * 4


def combine_guards(guards: Collection[Guard]) -> Guard:
    """Return a guard that runs all of these, in order."""

    def run_all(tx: Transaction) -> None:
        for guard in guards:
            guard(tx)

    return run_all


def run_guard() -> Guard:
    """Return a guard that raises `UserErased` once the current run's user has been erased."""
    try:
        scope = Scope.current()
    except ArgumentError:  # The store accepts any config, and an invalid id cannot be erased.
        return _not_erased_guard(None, None, None)
    return _not_erased_guard(scope.user_id, scope.tenant_id, scope.started_at)


@lru_cache(maxsize=256)
def _not_erased_guard(user_id: str | None, tenant_id: str | None, started_at: int | None) -> Guard:
    """One caller's calls get the same guard, so that a batch of them runs it only once."""
    owner = Owner(user_id, tenant_id)
    return lambda tx: lifecycle.check_not_erased(tx, ItemDataset.name, owner, started_at)


def _look_up(
    tx: Transaction, lookups: Mapping[Namespace, Lookup], now: int, newest_id: int
) -> tuple[LookupResults, Guard]:
    """Return the results, and a guard that raises `_WriteConflict` if they have changed.

    `newest_id` is the newest item's id, as it was at some time before this transaction.
    """
    results = {
        namespace: _find_items(tx, namespace, lookup, now) for namespace, lookup in lookups.items()
    }
    result_ids = {item.id for items in results.values() for item in items}
    lookup_size = sum(len(lookup.keys) + len(lookup.texts) for lookup in lookups.values())
    max_checked = max(_MAX_CHECKED_ITEMS, lookup_size)

    def check_unchanged(tx: Transaction) -> None:
        # An overwritten item gets a new id, and ids increase in commit order.
        written = queries.written_after(tx, newest_id, max_checked)
        if len(written) == max_checked or queries.count_existing(tx, result_ids) != len(result_ids):
            raise _WriteConflict
        newer_ids = [item_id for item_id, namespace in written if namespace in lookups]
        if any(lookups[item.namespace].matches(item) for item in queries.by_id(tx, newer_ids)):
            raise _WriteConflict

    return results, check_unchanged


def _find_items(
    tx: Transaction, namespace: Namespace, lookup: Lookup, now: int
) -> list[StoredItem]:
    items = queries.item_set(tx, [namespace], now, nested=False)
    if not items.size:
        return []
    results = {item.id: item for item in queries.by_key(tx, items, lookup.keys)}
    tags = {filters.tag(("text",), text) for text in lookup.texts}
    ids = postings.items_with_any(tx, items, tags)
    if lookup.texts:  # Unindexed items are read directly, because a write must not wait for them.
        ids += queries.unindexed_ids(tx, items, lookup.texts)
    for batch in batched(ids, _MAX_PAGE):
        results |= {item.id: item for item in queries.by_id(tx, batch) if lookup.matches(item)}
    return list(results.values())
