"""The items of one location: saving, listing and searching them. `HiveStore` and `Notes` use it."""

import logging
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from langchain_core.embeddings import Embeddings

from langchain_hivemem.compat.runs import current_config, run_start
from langchain_hivemem.core.clock import Clock, SweepTimer
from langchain_hivemem.core.scope import user_of
from langchain_hivemem.database import Database, Transaction, erasures
from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.search import backlog
from langchain_hivemem.search.outage import Outage
from langchain_hivemem.search.queries.scope import Scope
from langchain_hivemem.search.ranking import Mode, Ranking, rank
from langchain_hivemem.store import filters, indexing, user_data
from langchain_hivemem.store.entries import Address, Namespace, NewItem, StoredItem
from langchain_hivemem.store.lookups import Found, Lookup, Outdated, look_up
from langchain_hivemem.store.queries import items, parts, writes
from langchain_hivemem.utils.batches import Progress, unreported

if TYPE_CHECKING:
    from langchain_hivemem.search.semantic_search import SemanticSearch

__all__ = ["Catalog", "Entries", "Guard", "ItemFilter", "Lookup", "run_guard"]

logger = logging.getLogger(__name__)

_MAX_PAGE = 2000

Entries = Mapping[Address, NewItem | None]
"""What to write at each address. None deletes what is there."""
Guard = Callable[[Transaction], None]
"""Runs in the transaction that commits a write, before it, and refuses the write by raising."""


@dataclass(frozen=True)
class ItemFilter:
    """The items under some namespaces that pass a filter."""

    prefixes: Sequence[Namespace]
    filter: Mapping[str, Any] = field(default_factory=dict)
    since: int | None = None
    may_lag: bool = False
    """Whether the filter may miss items that are not indexed yet, rather than read them all."""


@dataclass(frozen=True)
class _Admission:
    user_id: str | None
    began: int | None

    def __call__(self, tx: Transaction) -> None:
        erasures.admit(tx, self.user_id, self.began)


def run_guard() -> Guard:
    """Return a guard that raises `UserErased` once the current run's user has been erased."""
    config, user_id = current_config(), None
    with suppress(ArgumentError):  # What is no valid id cannot have been erased.
        user_id = user_of(config)
    return _Admission(user_id, run_start(config))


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
        self._many_expired = False
        self._semantic: SemanticSearch | None = None
        self._starting = threading.Lock()
        self._backlog = backlog.Backlog()
        self._indexing_outage = Outage("Search by words goes on without what is not indexed.")
        self._warned_of_backlog = False

    @property
    def semantic(self) -> "SemanticSearch | None":
        if self.embeddings is not None and self._semantic is None:
            # Imported late: a keyword search has no use for NumPy.
            from langchain_hivemem.search.semantic_search import SemanticSearch

            with self._starting:
                if self._semantic is None:
                    self._semantic = SemanticSearch(self.database, self.embeddings, self.chroma)
        return self._semantic

    def write(self, entries: Entries, guard: Guard, also: Iterable[Namespace] = ()) -> None:
        """Commit entries together, and then embed them. `also` names more namespaces to lock."""
        encoded = writes.encode(entry for entry in entries.values() if entry)
        deleted = [address for address, entry in entries.items() if entry is None]
        namespaces = {*also, *(namespace for namespace, _ in entries)}
        with self.database.write() as tx:
            writes.lock(tx, namespaces)
            guard(tx)
            ids, has_leftovers = writes.write(tx, encoded, deleted, self.clock.now())
        try:
            if has_leftovers:
                indexing.remove_leftovers(self.database)
            if any(each.terms is None for each in encoded):
                indexing.index_new(self.database, ids, self.progress)
        except StorageError as error:
            logger.warning("%s. The write is stored, and a later search indexes it.", error)
        written = zip(ids, encoded, strict=True)
        texts = {item_id: each.item.texts for item_id, each in written if each.texts}
        if texts and self.semantic:
            self.semantic.add(texts, self.progress)

    def revise(
        self, lookups: Mapping[Namespace, Lookup], plan: Callable[[Found], Entries], guard: Guard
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
            scope = items.scope_of(tx, prefixes, self.clock.now())
            return items.by_key(tx, scope, [key])

    def get_many(self, addresses: Iterable[Address]) -> dict[Address, StoredItem]:
        with self.database.read() as tx:
            found = items.by_address(tx, addresses, self.clock.now())
        return {(item.namespace, item.key): item for item in found}

    def load(self, ids: Collection[int]) -> dict[int, StoredItem]:
        with self.database.read() as tx:
            return {item.id: item for item in items.by_id(tx, ids)}

    def newest(
        self, selection: ItemFilter, expected: int, *, by_creation: bool
    ) -> Iterator[StoredItem]:
        """Yield the selected items, newest first. The first read is for `expected` of them."""
        scope, _ = self._scope(selection, by_words=False)
        return self._walk(scope, selection, expected, by_creation)

    def rank(
        self, selection: ItemFilter, query: str, mode: Mode, wanted: int, *, paged: bool = False
    ) -> Ranking:
        """Score at least the best `wanted` of the selected items."""
        scope, is_exact = self._scope(selection, by_words=True)
        if not is_exact:
            passing = self._walk(scope, selection, _MAX_PAGE, by_creation=False)
            scope = replace(scope, item_ids=[item.id for item in passing])
        semantic = None if mode == "keyword" else self.semantic
        return rank(self.database, semantic, scope, query, mode, wanted, self.progress, paged=paged)

    def threshold(self, score: float) -> float:
        """Return what stands for `score` with this model. Some score even unrelated texts high."""
        return score + (1 - score) * (self.semantic.embedder.baseline if self.semantic else 0)

    def refresh(self, read: Iterable[StoredItem]) -> None:
        """Start the time to live of items that were just read again."""
        if expiring := [item for item in read if item.ttl is not None]:
            with self.database.write() as tx:
                writes.lock(tx, {item.namespace for item in expiring})
                writes.refresh(tx, [item.id for item in expiring], self.clock.now())

    def sweep(self) -> None:
        """Delete expired items: once a minute, or a share on each call while there are many."""
        if self._sweeps.due() or self._many_expired:
            self._many_expired = False
            deleted = user_data.delete_expired(self.database, self.clock.now(), hurried=True)
            self._many_expired = deleted >= user_data.STEP

    def close(self) -> None:
        self._backlog.close()
        if self._semantic:
            self._semantic.close()
        self.database.close()

    def _scope(self, selection: ItemFilter, *, by_words: bool) -> tuple[Scope, bool]:
        """Narrow a selection as far as the index can, and say whether that is all the way."""
        needs, is_enough = filters.plan(selection.filter)
        for is_last in (False, True):
            with self.database.read() as tx:
                scope = items.scope_of(tx, selection.prefixes, self.clock.now())
                scope = replace(scope, since=selection.since)
                is_behind = (needs or by_words) and scope.items and parts.is_behind(tx, scope)
                if is_last or not is_behind:
                    by_index = not (is_behind and needs) or selection.may_lag
                    scope, is_whole = items.tagged(tx, scope, needs) if by_index else (scope, False)
                    break
            self._catch_up(scope)
        if by_words and is_behind and not self._warned_of_backlog:
            self._warned_of_backlog = True
            backlog.warn("words", "the store")
        return scope, is_enough and is_whole

    def _catch_up(self, scope: Scope) -> None:
        """Index the words that a scope lacks: now if they are few, else in the background."""
        if indexing.is_quick(self.database, scope):
            indexing.catch_up(self.database, scope, self.progress)
            return

        def job(progress: Progress) -> None:
            self._indexing_outage.attempt(lambda: indexing.catch_up(self.database, scope, progress))
            self._warned_of_backlog = False

        key = ("words", self.database.location)
        self._backlog.start(key, job, backlog.PATIENCE_SECONDS, left=sys.maxsize)

    def _walk(
        self, scope: Scope, selection: ItemFilter, size: int, by_creation: bool
    ) -> Iterator[StoredItem]:
        after = None
        while True:
            size = min(max(size, 1), _MAX_PAGE)
            with (
                backlog.paused() if size == _MAX_PAGE else nullcontext(),
                self.database.read() as tx,
            ):
                page = items.page(tx, scope, size, by_creation=by_creation, after=after)
            yield from (item for item in page if filters.matches(item.value, selection.filter))
            if len(page) < size:
                return
            after, size = page[-1], size * 4
