"""The search index, which serves the store, notes and conversations.

A *source* (the store, or conversation search) only adds rows to its corpus's table of items, and
calls `remove` for the ones that it deletes. Everything else happens here, behind those writes:

- A new row is `pending` until its words are in the postings. A search first indexes the pending
  rows that it covers, so it sees every write that has returned.
- A row's vectors are made when a search by meaning needs them. If many are missing, that work goes
  to the background, and until it is done those rows are found by their words only.
- Store writes keep both backlogs small: every 32nd write, and any large one, indexes the newest
  items before it returns.

Removing deleted vectors from Chroma's files.

Chroma keeps a deleted vector in its files, so the whole collection is dropped. Searches score the
vectors in SQL while it is rebuilt.
"""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Literal

from langchain_hivemem.core.storage import Storage, VectorConfig
from langchain_hivemem.database import Database, Row, Transaction
from langchain_hivemem.database.sql import Sql, among
from langchain_hivemem.errors import StorageError
from langchain_hivemem.search import chroma, postings, vectors
from langchain_hivemem.search.chroma import resolve_address
from langchain_hivemem.search.corpus import (
    CONVERSATIONS,
    STORE,
    WAIT_SECONDS,
    Corpus,
    ItemSet,
    warn_of_backlog,
)
from langchain_hivemem.search.postings import Matches
from langchain_hivemem.search.ranking import CANDIDATES, rank_items, score_item
from langchain_hivemem.search.vectors import EmbeddingModel
from langchain_hivemem.utils.batches import Progress, batched_by_size
from langchain_hivemem.utils.concurrency import uninterrupted
from langchain_hivemem.utils.text import from_stored, to_stored

if TYPE_CHECKING:
    from langchain_hivemem.search.semantic import SemanticSearch

logger = logging.getLogger(__name__)

Mode = Literal["hybrid", "keyword", "semantic"]

MAX_WORDS = 50_000
"""How many distinct words of one item are indexed. One transaction must add or remove them."""
MAX_QUERY_CHARACTERS = 10_000

# What one transaction adds or removes, so that other writers wait well under a second.
POSTINGS_PER_WRITE = 10_000
_POSTINGS_PER_ROW = 4  # Writing an item's own row takes about as long as this many postings.
_BYTES_PER_POSTING = 8
_BYTES_PER_READ = 200_000
_ITEMS_PER_PURGE = 2000

# A write indexes the newest items if it passes a multiple of this many ids, or has this many bytes.
_WRITES_PER_BATCH = 32
_LARGE_WRITE_BYTES = 100_000

_UNINDEXED = "pending = 1 AND deleted_at IS NULL"

_PAGE_MARGIN = 5
_FEW_ITEMS = 5000
_COSINE_ERROR = 1e-5  # Chroma works in single precision.


@dataclass(frozen=True)
class ItemTerms:
    """What the keyword index holds for one item."""

    repeats: Mapping[str, int]
    """Each word with its count, and each tag with 0."""
    length: int

    @classmethod
    def of(cls, words: Iterable[str], tags: Iterable[str] = ()) -> "ItemTerms":
        counts = Counter(words)
        first = dict(islice(counts.items(), MAX_WORDS))
        return cls(first | dict.fromkeys(tags, 0), counts.total())


@dataclass(frozen=True)
class Ranking:
    scores: Mapping[int, float]
    """By item id, best first."""
    matches: Matches


@dataclass(frozen=True)
class _PendingItem:
    id: int
    namespace_id: int
    created_at: int
    old_length: int
    terms: ItemTerms


class Index:
    """The index of one corpus.

    Args:
        terms_of: Returns an item's terms, given the values of the corpus's `content_columns`.
        database: Where the corpus's tables are, if not in the storage's own database.
    """

    def __init__(
        self,
        storage: Storage,
        corpus: Corpus,
        terms_of: Callable[..., ItemTerms],
        database: Database | None = None,
    ) -> None:
        self.storage, self.corpus = storage, corpus
        self.database = database or storage.database
        self._terms_of = terms_of
        self._semantic: SemanticSearch | None = None
        self._creating = threading.Lock()
        self._has_warned = False

    @property
    def semantic(self) -> "SemanticSearch | None":
        """The half of the index that searches by meaning, or None if there are no embeddings."""
        if self._semantic is None and (config := vector_config(self.storage)).embeddings:
            # Imported here because it loads NumPy, which a keyword search does not need.
            from langchain_hivemem.search.semantic import SemanticSearch

            with self._creating:
                if self._semantic is None:
                    worker = self.storage.worker
                    self._semantic = SemanticSearch(self.database, self.corpus, config, worker)
                    self.storage.on_close(self._semantic.close)
        return self._semantic

    def is_behind(self, tx: Transaction, items: ItemSet) -> bool:
        """Return whether the keyword index has work to do in the set's namespaces."""
        where, parameters = among(tx, "namespace_id", items.namespace_ids)
        pending = f"SELECT 1 FROM {self.corpus.name}_items WHERE pending = 1 AND {where} AND"
        sql = f"{pending} deleted_at IS NULL UNION ALL {pending} deleted_at IS NOT NULL LIMIT 1"
        return bool(tx.one(sql, *parameters, *parameters))

    def catch_up(self, items: ItemSet, *, wait: bool = True) -> bool:
        """Bring the keyword index of the set's namespaces up to date, and return whether it is.

        Without `wait`, a large backlog is left to the background. If the database cannot be
        written to, as on a full disk, this logs a warning so that the search can still go on.
        """
        key, worker = ("words", self.corpus, self.database.location), self.storage.worker
        try:
            # An unfinished job means a large backlog. One pass still indexes both of its ends.
            seconds = inf if wait else 0 if worker.find(key) else WAIT_SECONDS
            if self.index_words(items, self.storage.progress, monotonic() + seconds):
                self._has_warned = False
                return True
            worker.submit(partial(self._index_in_background, items), key=key)
        except StorageError as error:
            logger.warning("The newest writes cannot be indexed: %s", error)
        if not self._has_warned:
            self._has_warned = True
            warn_of_backlog("words", self.corpus)
        return False

    def index_words(self, items: ItemSet, progress: Progress, deadline: float = inf) -> bool:
        """Do all pending work in the set's namespaces. Return False if `deadline` came first."""
        is_purged = self.purge(progress, deadline)
        with self.database.read() as tx:
            pending = self._pending(tx, among(tx, "namespace_id", items.namespace_ids))
        return self._add_words(pending, progress, deadline) and is_purged

    def after_write(self, item_ids: range, size: int) -> None:
        """Index the newest items if it is this write's turn. `size` is its number of bytes."""
        start, stop = item_ids.start, item_ids.stop
        if start // _WRITES_PER_BATCH == stop // _WRITES_PER_BATCH and size < _LARGE_WRITE_BYTES:
            return
        newest: Sql = ("id >= ? AND id < ?", [start - _WRITES_PER_BATCH, stop])
        with self.database.read() as tx:
            pending = self._pending(tx, newest)
        self._add_words(pending, self.storage.progress)
        if self.semantic:
            self.semantic.embed_new(newest, self.storage.progress)

    def purge(self, progress: Progress, deadline: float = inf) -> bool:
        """Remove every item that is marked as deleted. Return False if `deadline` came first."""
        while True:
            with self.database.read() as tx:
                if not marked_items(tx, self.corpus, 1):
                    return True
            if monotonic() > deadline:
                return False
            progress("Removing deleted items", 0, 0)
            with self.database.write(self.corpus.name) as tx:
                purge_some(tx, self.corpus)

    def rank(
        self, items: ItemSet, query: str, mode: Mode, wanted: int, *, paged: bool = False
    ) -> Ranking:
        """Score at least the best `wanted` items, each on its own words and meaning.

        An item that is among the best by neither can still beat some that are. If the results are
        `paged`, the search goes deeper until none can, so that every page sees the same order.
        """
        if not items.size or items.item_ids == [] or not wanted:
            return Ranking({}, Matches())
        query, wanted = query[:MAX_QUERY_CHARACTERS], min(wanted, items.size)
        semantic = None if mode == "keyword" else self.semantic
        meaning = semantic.prepare(query, self.storage.progress) if semantic else None
        if meaning and mode == "semantic":
            return Ranking(meaning.nearest(items, wanted), Matches())
        depth = max(wanted * _PAGE_MARGIN if paged and meaning else wanted, CANDIDATES)
        near: dict[int, float] = {}
        while True:
            # Chroma misses a few of the more distant items, which would shift the later pages.
            if meaning and paged and depth > CANDIDATES and items.size <= _FEW_ITEMS:
                with self.database.read() as tx:
                    near = dict.fromkeys(vectors.in_set(tx, meaning.model, items).values(), 0.0)
                depth = items.size
            elif meaning:
                near = meaning.nearest(items, depth)
            with self.database.read() as tx:
                terms = postings.query_terms(tx, items, query)
                bounded = bool(near) and not paged
                matches = postings.search(tx, items, terms, depth, near, bounded=bounded)
            if not meaning:
                return Ranking(rank_items(matches.scores, {}), matches)
            ids = sorted({*near, *matches.scores}, reverse=True)
            keyword = {item_id: matches.scores.get(item_id, 0.0) for item_id in ids}
            scores = rank_items(keyword, meaning.cosines(ids))
            bound = _best_unseen_score(near, matches, depth)
            is_settled = bound == -inf or sum(score > bound for score in scores.values()) >= wanted
            if is_settled or not paged or depth >= items.size:
                return Ranking(scores, matches)
            depth *= 4

    def _index_in_background(self, items: ItemSet) -> None:
        try:
            self.index_words(items, self.storage.worker.pause_point)
        except StorageError as error:
            logger.warning("Indexing stopped, and the next search continues it: %s", error)

    def _pending(self, tx: Transaction, where: Sql) -> list[Row]:
        """Return the id and size of each item whose words are not indexed, oldest first."""
        columns = self.corpus.content_columns.split(", ")
        size = " + ".join(f"COALESCE(LENGTH({column}), 0)" for column in columns)
        sql = f"SELECT id, {size} FROM {self.corpus.name}_items WHERE {_UNINDEXED} AND {where[0]}"
        return sorted(tx.all(sql, *where[1]))

    def _add_words(self, pending: Sequence[Row], progress: Progress, deadline: float = inf) -> bool:
        batches = deque(batched_by_size(pending, lambda row: row[1], _BYTES_PER_READ))
        done = 0
        while batches:
            # Small writes that have returned are just before or just after a large one that is
            # still being indexed. So a search with a deadline works from both ends.
            ends = [batches.popleft()]
            if batches and deadline < inf:
                ends.append(batches.pop())
            for batch in ends:
                progress("Indexing words", done, len(pending))
                self._add_batch([item_id for item_id, _ in batch])
                done += len(batch)
            if monotonic() > deadline:
                break
        return not batches

    def _add_batch(self, item_ids: Collection[int]) -> None:
        name = self.corpus.name
        with self.database.read() as tx:
            where, parameters = among(tx, "id", item_ids)
            rows = tx.all(
                f"SELECT id, namespace_id, created_at, length, {self.corpus.content_columns}"
                f" FROM {name}_items WHERE {where} AND {_UNINDEXED}",
                *parameters,
            )
        items = (
            _PendingItem(item_id, namespace_id, created_at, length, self._terms_of(*content))
            for item_id, namespace_id, created_at, length, *content in rows
        )
        for part in batched_by_size(
            items, lambda item: len(item.terms.repeats) + _POSTINGS_PER_ROW, POSTINGS_PER_WRITE
        ):
            with self.database.write(name) as tx:
                _add_postings(tx, self.corpus, part)


def vector_config(storage: Storage) -> VectorConfig:
    """Return the embeddings and Chroma of the storage's store, or else those of the settings."""
    if storage.vectors is None:
        from langchain_hivemem.search.embeddings import from_settings

        return storage.set_vectors(from_settings(), chroma.resolve_address(None))
    return storage.vectors


def count_added(tx: Transaction, corpus: Corpus, namespace_ids: Iterable[int]) -> None:
    """Add new rows to their namespaces' counts, given the namespace of each."""
    _update_namespaces(tx, corpus, [(namespace_id, 1, 0) for namespace_id in namespace_ids])


def remove(tx: Transaction, corpus: Corpus, item_ids: Sequence[int], now: int) -> list[int]:
    """Delete items with their postings and vectors, as far as one short transaction allows.

    The rest are marked as deleted, which hides them, and their ids are returned. `Index.purge`
    removes those.
    """
    left = list(item_ids[_delete_first(tx, corpus, item_ids) :])
    sql = f"UPDATE {corpus.name}_items SET deleted_at = ?, pending = 1 WHERE id IN (...)"
    tx.run_in(sql, now, values=left)
    return left


def marked_items(tx: Transaction, corpus: Corpus, limit: int) -> list[int]:
    sql = f"SELECT id FROM {corpus.name}_items WHERE pending = 1 AND deleted_at IS NOT NULL LIMIT ?"
    return [item_id for (item_id,) in tx.all(sql, limit)]


def purge_some(tx: Transaction, corpus: Corpus) -> bool:
    """Remove some of the items that are marked as deleted. Return whether there were any."""
    return bool(_delete_first(tx, corpus, marked_items(tx, corpus, _ITEMS_PER_PURGE)))


def remove_namespaces(tx: Transaction, corpus: Corpus, namespace_ids: Collection[int]) -> None:
    """Delete whole namespaces, which is much faster than deleting their items one by one."""
    name = corpus.name
    where, parameters = among(tx, "namespace_id", namespace_ids)
    if rows := tx.all(f"SELECT id FROM {name}_items WHERE {where}", *parameters):
        vectors.delete_of(tx, corpus, [item_id for (item_id,) in rows])
        for table in ("postings", "terms", "items"):
            tx.send(f"DELETE FROM {name}_{table} WHERE {where}", *parameters)
        tx.run_in(f"DELETE FROM {name}_namespaces WHERE id IN (...)", values=namespace_ids)


def _delete_first(tx: Transaction, corpus: Corpus, item_ids: Sequence[int]) -> int:
    """Delete as many of the first items as fit in one transaction, and return how many."""
    name, item_ids = corpus.name, item_ids[:_ITEMS_PER_PURGE]
    if not item_ids:
        return 0
    if len(item_ids) > 1:
        where, parameters = among(tx, "id", item_ids)
        sql = f"SELECT id, COALESCE(LENGTH(terms), 0) FROM {name}_items WHERE {where}"
        sizes: dict[int, int] = dict(tx.all(sql, *parameters))

        def cost(item_id: int) -> int:
            return sizes.get(item_id, 0) // _BYTES_PER_POSTING + _POSTINGS_PER_ROW

        item_ids = next(batched_by_size(item_ids, cost, POSTINGS_PER_WRITE))
    where, parameters = among(tx, "id", item_ids)
    source = f"FROM {name}_items WHERE {where}"
    rows = tx.all(f"SELECT id, namespace_id, created_at, length, terms {source}", *parameters)
    tx.send(f"DELETE {source}", *parameters)
    stale = [
        (namespace_id, term, created_at, item_id)
        for item_id, namespace_id, created_at, _, terms in rows
        for term in from_stored(terms or b"").split()
    ]
    postings.remove(tx, corpus, stale)
    vectors.delete_of(tx, corpus, item_ids)
    changes = [(namespace_id, -1, -length) for _, namespace_id, _, length, _ in rows]
    _update_namespaces(tx, corpus, changes)
    sql = f"DELETE FROM {name}_namespaces WHERE items = 0 AND id IN (...)"
    tx.run_in(sql, values={namespace_id for namespace_id, *_ in changes})
    return len(item_ids)


def _add_postings(tx: Transaction, corpus: Corpus, items: Sequence[_PendingItem]) -> None:
    """Index items, except those that were indexed or deleted since they were read."""
    where, parameters = among(tx, "id", [item.id for item in items])
    sql = f"SELECT id FROM {corpus.name}_items WHERE {where} AND {_UNINDEXED}"
    still_pending = {item_id for (item_id,) in tx.all(sql, *parameters)}
    items = [item for item in items if item.id in still_pending]
    new = [
        (item.namespace_id, term, item.created_at, item.id, repeats, item.terms.length)
        for item in items
        for term, repeats in item.terms.repeats.items()
    ]
    postings.add(tx, corpus, new)
    tx.run_many(
        f"UPDATE {corpus.name}_items SET pending = 0, length = ?, terms = ? WHERE id = ?",
        [(item.terms.length, to_stored(" ".join(item.terms.repeats)), item.id) for item in items],
    )
    growth = [(item.namespace_id, 0, item.terms.length - item.old_length) for item in items]
    _update_namespaces(tx, corpus, growth)


def _update_namespaces(
    tx: Transaction, corpus: Corpus, changes: Iterable[tuple[int, int, int]]
) -> None:
    """Apply changes, each given as a namespace's id and what to add to its count and length."""
    totals: dict[int, tuple[int, int]] = {}
    for namespace_id, count, length in changes:
        old_count, old_length = totals.get(namespace_id, (0, 0))
        totals[namespace_id] = (old_count + count, old_length + length)
    sql = f"UPDATE {corpus.name}_namespaces SET items = items + ?, length = length + ? WHERE id = ?"
    rows = [(*total, namespace_id) for namespace_id, total in totals.items()]
    if len(rows) == 1:
        tx.send(sql, *rows[0])  # On PostgreSQL, this saves a round trip.
    else:
        tx.run_many(sql, rows)


def _best_unseen_score(near: Mapping[int, float], matches: Matches, depth: int) -> float:
    """Return the most that an item can score if it was found neither by words nor by meaning."""
    cosine = min(near.values()) + _COSINE_ERROR if len(near) >= depth else -inf
    # An item that has no vector yet counts with a cosine of 0.
    return score_item(matches.cutoff, max(cosine, _COSINE_ERROR)) if matches.cutoff else cosine


def erase_store_vectors(storage: Storage) -> None:
    """Drop each of the store's collections that may hold a deleted vector."""
    database = storage.database
    with database.read() as tx:
        models = [model for model in vectors.models(tx, STORE) if vectors.has_removals(tx, model)]
    for model in models:
        with database.write(STORE.name) as tx:
            head = vectors.restart_log(tx, model)
        uninterrupted(partial(_drop_collection, storage, model))
        # This comes last, so that repeating an interrupted erase drops the collection.
        with database.write(STORE.name) as tx:
            vectors.forget_removals(tx, model, head)


def erase_conversation_vectors(storage: Storage) -> None:
    """Drop the collections in which format 2 indexed conversations, if any are left."""
    with storage.database.read() as tx:
        rows = tx.all("SELECT id FROM conversation_models WHERE has_collection = 1")
        models = [model for model in vectors.models(tx, CONVERSATIONS) if (model.id,) in rows]
    for model in models:
        uninterrupted(partial(_drop_collection, storage, model))
        with storage.database.write(CONVERSATIONS.name) as tx:
            tx.run("UPDATE conversation_models SET has_collection = 0 WHERE id = ?", model.id)


def _drop_collection(storage: Storage, model: EmbeddingModel) -> None:
    from langchain_hivemem.search.semantic import index_for  # It loads NumPy.

    servers = dict.fromkeys([storage.vectors and storage.vectors.chroma, resolve_address(None)])
    # None is the embedded index, which may be left from before a server was set up.
    for address in [None, *filter(None, servers)]:
        index = index_for(storage.database, address)
        try:
            index.drop(model)
        except StorageError as error:
            raise StorageError(
                f"the rows are deleted, but their vectors may still be in Chroma: {error}; "
                "fix that, then erase the user again"
            ) from None
        finally:
            index.close()
