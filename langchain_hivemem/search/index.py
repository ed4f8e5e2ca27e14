"""The search index of the store and its notes. Conversations share only its vectors' code.

The store only adds rows to its table of items, and calls `remove` for the ones that it deletes.
Everything else happens here, after those writes:

- A new row is `pending` until its words are in the postings. A search first indexes the pending
  rows that it covers, so it sees every write that has returned.
- A row's vectors are made when a semantic search needs them. If many are missing, they are made in
  the background, and until then those rows are found by keyword only.
- Store writes keep both backlogs small: every 32nd write, and any large one, embeds the newest
  items before it returns. It leaves their words to a background job, unless it is large or too
  many are waiting.
- A large deletion marks its rows as deleted, which hides them, and then *purges* them.

All of this work is recorded in the rows and done in short transactions. So other writers do not
wait long for it, and if a process is killed, any other process can finish it.

An encrypted location has no postings or vectors. Its rows are copied into a database in memory,
and indexed there.
"""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import inf
from operator import methodcaller
from time import monotonic
from typing import TYPE_CHECKING, Literal

from langchain_hivemem.core.storage import Storage, VectorConfig
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.backend import Frequent
from langchain_hivemem.database.sql import Sql, among, as_table, joined
from langchain_hivemem.errors import StorageError
from langchain_hivemem.search import chroma, encrypted_vectors, postings, vectors
from langchain_hivemem.search.chroma import resolve_address, shards
from langchain_hivemem.search.corpus import (
    CONVERSATIONS,
    STORE,
    WAIT_SECONDS,
    Corpus,
    ItemSet,
    warn_of_backlog,
)
from langchain_hivemem.search.encrypted_vectors import EncryptedVectors
from langchain_hivemem.search.postings import Matches
from langchain_hivemem.search.ranking import CANDIDATES, rank_items, score_item
from langchain_hivemem.utils.batches import Progress, batched_by_size
from langchain_hivemem.utils.concurrency import uninterrupted
from langchain_hivemem.utils.text import from_stored, to_stored

if TYPE_CHECKING:
    from langchain_hivemem.search.chroma.index import ChromaIndex
    from langchain_hivemem.search.semantic import SemanticSearch

logger = logging.getLogger(__name__)

Mode = Literal["hybrid", "keyword", "semantic"]

MAX_WORDS = 50_000
"""How many distinct words of an item are indexed. They are added or removed in one transaction."""
MAX_QUERY_CHARACTERS = 10_000

# The size of one transaction, chosen so that other writers wait well under a second.
POSTINGS_PER_WRITE = 10_000
_POSTINGS_PER_ROW = 4  # Writing an item's own row takes about as long as this many postings.
_BYTES_PER_POSTING = 8  # Estimates the number of postings from the size of the `terms` column.
_BYTES_PER_READ = 200_000
_ITEMS_PER_PURGE = 2000

# A write indexes the newest items if it passes a multiple of this many ids, or has this many bytes.
_WRITES_PER_BATCH = 32
_LARGE_WRITE_BYTES = 100_000
# Words are indexed in the background once writes pause for this long. The process may end first,
# so no more items or bytes are left waiting than a search can index in about a second.
_DEFER_SECONDS = 1.0
_MAX_DEFERRED_ITEMS = 5000
_MAX_DEFERRED_BYTES = 1_000_000

_SIZE = "COALESCE(LENGTH(texts), 0) + COALESCE(LENGTH(value), 0)"
_UNINDEXED = "pending = 1 AND deleted_at IS NULL"
_MARKED = "pending = 1 AND deleted_at IS NOT NULL"
_EVERY_ROW: Sql = ("TRUE", [])

_CANDIDATES_PER_PAGED_RESULT = 5
_MAX_EXACT_ITEMS = 5000  # Later pages of a set of up to this size are scored without Chroma.
_COSINE_ERROR = 1e-5  # Chroma works in single precision.


@dataclass(frozen=True)
class ItemTerms:
    """The terms under which one item is indexed."""

    repeats: Mapping[str, int]
    """Each word with its count, and each tag with 0."""
    length: int
    """The number of words, including repeats."""

    @classmethod
    def of(cls, words: Iterable[str], tags: Iterable[str] = ()) -> "ItemTerms":
        counts = Counter(words)
        first_words = dict(islice(counts.items(), MAX_WORDS))
        return cls(first_words | dict.fromkeys(tags, 0), counts.total())


@dataclass(frozen=True)
class Ranking:
    """The result of a search."""

    scores: Mapping[int, float]
    """By item id, best first."""
    matches: Matches
    """The keyword half of the result."""


@dataclass(frozen=True)
class _PendingItem:
    """An item whose terms have been computed, and are ready to be stored."""

    id: int
    namespace_id: int
    created_at: int
    old_length: int
    """The length that its namespace counts for it. It is 0 unless the item is being reindexed."""
    terms: ItemTerms


class VectorIndex:
    """The vectors of one corpus.

    Args:
        database: Where the corpus's tables are, if not in the storage's own database.
    """

    def __init__(self, storage: Storage, corpus: Corpus, database: Database | None = None) -> None:
        self.storage, self.corpus = storage, corpus
        self.database = database or storage.database
        self._semantic: SemanticSearch | None = None
        self._semantic_lock = threading.Lock()

    @property
    def semantic(self) -> "SemanticSearch | None":
        """The semantic half of the index, or None if there is no embedding model."""
        if self._semantic is None and (config := vector_config(self.storage)).embeddings:
            # Imported here because it loads NumPy, which a keyword search does not need.
            from langchain_hivemem.search.semantic import SemanticSearch

            with self._semantic_lock:
                if self._semantic is None:
                    location, worker = self.storage.database, self.storage.worker
                    has_cache = location.cipher and self.database is not location
                    cache = EncryptedVectors(location, self.database) if has_cache else None
                    self._semantic = SemanticSearch(
                        self.database, self.corpus, config, worker, cache
                    )
                    self.storage.on_close(self._semantic.close)
        return self._semantic


class Index(VectorIndex):
    """The vectors and the keywords of the store.

    Args:
        terms_of: Returns an item's terms, given its `texts` and its `value`.
        decrypted: The database in memory that has the items, if the location is encrypted.
    """

    def __init__(
        self,
        storage: Storage,
        terms_of: Callable[..., ItemTerms],
        decrypted: Database | None = None,
    ) -> None:
        super().__init__(storage, replace(STORE, uses_chroma=decrypted is None), decrypted)
        self._terms_of = terms_of
        self._has_warned = False

    def is_behind(self, tx: Transaction, items: ItemSet) -> bool:
        """Return whether the keyword index has work to do in the set's namespaces."""
        where, parameters = among(tx, "namespace_id", items.namespace_ids)
        marked_where, _ = _marked_in(tx, items)
        select = "SELECT 1 FROM store_items WHERE"
        # There are two queries because the SQL index of pending rows starts with `deleted_at`.
        sql = f"{select} {where} AND {_UNINDEXED} UNION ALL {select} {marked_where} AND {_MARKED}"
        return bool(tx.one(f"{sql} LIMIT 1", *parameters, *parameters))

    def catch_up(self, items: ItemSet, *, wait: bool = True) -> bool:
        """Bring the keyword index of the set's namespaces up to date, and return whether it is.

        Without `wait`, a large backlog is left to the background. If the database cannot be
        written to, as on a full disk, this logs a warning so that the search can still go on.
        """
        worker, job_key = self.storage.worker, ("words", self.database.location)
        if wait:
            seconds = inf
        elif worker.find(job_key):
            seconds = 0  # The backlog is known to be large. One batch at each end is still indexed.
        else:
            seconds = WAIT_SECONDS
        try:
            is_complete = self.index_words(items, self.storage.progress, monotonic() + seconds)
        except StorageError as error:
            logger.warning("Search may miss recent writes, which cannot be indexed: %s", error)
            return False
        if not is_complete:
            worker.submit(partial(self._index_in_background, items), key=job_key)
            if not self._has_warned:
                warn_of_backlog("words", STORE)
        self._has_warned = not is_complete
        return is_complete

    def index_words(self, items: ItemSet, progress: Progress, deadline: float = inf) -> bool:
        """Do all pending work in the set's namespaces. Return False if `deadline` came first."""
        with self.database.read() as tx:
            unindexed = self._list_unindexed(tx, among(tx, "namespace_id", items.namespace_ids))
            marked = _marked_in(tx, items)
            has_marked = bool(marked_items(tx, 1, marked))
        is_indexed = self._index_items(unindexed, progress, deadline)
        # Marked items are hidden already, but they still count in the statistics of BM25.
        is_purged = not has_marked or self.purge(progress, deadline, marked)
        return is_indexed and is_purged

    def after_write(self, item_ids: range, size: int) -> None:
        """Index and embed the newest items, if this write of `size` bytes is due to do that."""
        start, stop = item_ids.start, item_ids.stop
        ends_batch = start // _WRITES_PER_BATCH != stop // _WRITES_PER_BATCH
        if self.database.cipher or (not ends_batch and size < _LARGE_WRITE_BYTES):
            return
        newest: Sql = ("id >= ? AND id < ?", [start - _WRITES_PER_BATCH, stop])
        if size >= _LARGE_WRITE_BYTES or not self._defer_words():
            with self.database.read() as tx:
                sizes = self._list_unindexed(tx, newest)
            # A large item is left to the write that stored it, so that a small write stays quick.
            unindexed = {
                item_id: item_size
                for item_id, item_size in sizes.items()
                if item_id in item_ids or item_size < _LARGE_WRITE_BYTES
            }
            self._index_items(unindexed, self.storage.progress)
        if self.semantic:
            is_large = len(item_ids) >= _WRITES_PER_BATCH or size >= _LARGE_WRITE_BYTES
            self.semantic.embed_new(newest, self.storage.progress, is_large=is_large)

    def purge(self, progress: Progress, deadline: float = inf, where: Sql = _EVERY_ROW) -> bool:
        """Remove the items that are marked as deleted. Return False if `deadline` came first."""
        while True:
            with self.database.read() as tx:
                if not marked_items(tx, 1, where):
                    return True
            if monotonic() > deadline:
                return False
            progress("Removing deleted items", 0, 0)
            with self.database.write(STORE.name) as tx:
                purge_some(tx, where)

    def rank(
        self, items: ItemSet, query: str, mode: Mode, wanted: int, *, paged: bool = False
    ) -> Ranking:
        """Score at least the best `wanted` items. No item's score depends on the other results.

        The candidates are the best matches by keyword and the nearest vectors. An item that is in
        neither list can still have a higher combined score than some that are. If the results are
        `paged`, the lists are extended until that is impossible, so that all pages agree.
        """
        if not items.size or items.item_ids == [] or not wanted:
            return Ranking({}, Matches())
        query, wanted = query[:MAX_QUERY_CHARACTERS], min(wanted, items.size)
        semantic = None if mode == "keyword" else self.semantic
        embedded = semantic.prepare(query, items, self.storage.progress) if semantic else None
        if embedded is None:
            matches = self._match_words(items, query, max(wanted, CANDIDATES))
            return Ranking(rank_items(matches.scores, {}), matches)
        if mode == "semantic":
            return Ranking(embedded.nearest(items, wanted), Matches())

        depth = max(wanted * _CANDIDATES_PER_PAGED_RESULT if paged else wanted, CANDIDATES)
        while True:
            if paged and depth > CANDIDATES and items.size <= _MAX_EXACT_ITEMS:
                # Chroma misses a few of the more distant items, which would shift the later pages.
                # So every item becomes a candidate. Its real cosine is computed below.
                with self.database.read() as tx:
                    nearest = dict.fromkeys(vectors.in_set(tx, embedded.model, items).values(), 0.0)
                depth = items.size
            else:
                nearest = embedded.nearest(items, depth)
            bounded = bool(nearest) and not paged
            matches = self._match_words(items, query, depth, nearest, bounded=bounded)
            item_ids = sorted({*nearest, *matches.scores}, reverse=True)
            keyword_scores = {item_id: matches.scores.get(item_id, 0.0) for item_id in item_ids}
            scores = rank_items(keyword_scores, embedded.cosines(item_ids))
            bound = _best_unseen_score(nearest, matches, depth)
            is_final = bound == -inf or sum(score > bound for score in scores.values()) >= wanted
            if is_final or not paged or depth >= items.size:
                return Ranking(scores, matches)
            depth *= 4

    def _match_words(
        self,
        items: ItemSet,
        query: str,
        depth: int,
        also: Collection[int] = (),
        *,
        bounded: bool = False,
    ) -> Matches:
        with self.database.read() as tx:
            terms = postings.query_terms(tx, items, query)
            return postings.search(tx, items, terms, depth, also, bounded=bounded)

    def _defer_words(self) -> bool:
        """Schedule or postpone the indexing of all pending items. Return whether they can wait."""
        worker, job_key = self.storage.worker, ("new words", self.database.location)
        if job := worker.find(job_key):
            uninterrupted(job.cancel)
        worker.submit(self._index_deferred, key=job_key, delay=_DEFER_SECONDS)
        with self.database.read() as tx:
            # The order makes PostgreSQL read the index of pending rows, and not the whole table.
            [(count, size)] = tx.all(
                f"SELECT COUNT(*), COALESCE(SUM(size), 0) FROM (SELECT {_SIZE} AS size"
                f" FROM store_items WHERE {_UNINDEXED}"
                f" ORDER BY deleted_at, namespace_id LIMIT {_MAX_DEFERRED_ITEMS}) waiting"
            )
        return bool(count < _MAX_DEFERRED_ITEMS and size < _MAX_DEFERRED_BYTES)

    def _index_deferred(self) -> None:
        """Index pending items until less than a batch is left."""
        with suppress(StorageError):  # The next search indexes them, or reports why it cannot.
            while True:
                with self.database.read() as tx:
                    sizes = self._list_unindexed(tx, _EVERY_ROW)
                self._index_items(sizes, self.storage.worker.pause_point)
                if len(sizes) < _WRITES_PER_BATCH:
                    return

    def _index_in_background(self, items: ItemSet) -> None:
        try:
            self.index_words(items, self.storage.worker.pause_point)
        except StorageError as error:
            logger.warning("Indexing stopped, and the next search continues it: %s", error)

    def _list_unindexed(self, tx: Transaction, where: Sql) -> dict[int, int]:
        """Return the size in bytes of each item whose words are not indexed, oldest first."""
        condition, parameters = where
        sql = f"SELECT id, {_SIZE} FROM store_items WHERE {_UNINDEXED} AND {condition}"
        return dict(sorted(tx.all(sql, *parameters)))

    def _index_items(
        self, sizes: Mapping[int, int], progress: Progress, deadline: float = inf
    ) -> bool:
        """Index the words of items, given their sizes. Return False if `deadline` came first."""
        batches = deque(batched_by_size(sizes, sizes.__getitem__, _BYTES_PER_READ))
        done = 0
        while batches:
            # Small writes that have returned are just before or just after a large one that is
            # still being indexed. So a search with a deadline works from both ends.
            next_batches = [batches.popleft()]
            if batches and deadline < inf:
                next_batches.append(batches.pop())
            for item_ids in next_batches:
                progress("Indexing words", done, len(sizes))
                self._index_batch(item_ids)
                done += len(item_ids)
            if monotonic() > deadline:
                break
        return not batches

    def _index_batch(self, item_ids: Collection[int]) -> None:
        """Read some items, split them into terms with no transaction open, and store the terms."""
        with self.database.read() as tx:
            where, parameters = among(tx, "id", item_ids)
            rows = tx.all(
                "SELECT id, namespace_id, created_at, length, texts, value"
                f" FROM store_items WHERE {where} AND {_UNINDEXED}",
                *parameters,
            )
        items = (
            _PendingItem(item_id, namespace_id, created_at, length, self._terms_of(*content))
            for item_id, namespace_id, created_at, length, *content in rows
        )
        for batch in batched_by_size(
            items, lambda item: len(item.terms.repeats) + _POSTINGS_PER_ROW, POSTINGS_PER_WRITE
        ):
            with self.database.write(STORE.name) as tx:
                _add_postings(tx, batch)


def vector_config(storage: Storage) -> VectorConfig:
    """Return the embeddings and Chroma of the storage's store, or else those of the settings."""
    if storage.vectors is None:
        from langchain_hivemem.search.embeddings import from_settings

        return storage.set_vectors(from_settings(), chroma.resolve_address(None))
    return storage.vectors


def count_added(tx: Transaction, namespace_ids: Iterable[int]) -> None:
    """Add new rows to their namespaces' counts, given the namespace of each."""
    _update_namespaces(tx, counts=Counter(namespace_ids), lengths={})


def remove(
    tx: Transaction, item_ids: Sequence[int], now: int, also_set: Sequence[Sql] = ()
) -> list[int]:
    """Delete items with their postings and vectors, as far as one short transaction allows.

    The rest are marked as deleted, which hides them, and their ids are returned. `Index.purge`
    removes those. `also_set` has more assignments for the statement that marks them.
    """
    marked = list(item_ids[_delete_first(tx, item_ids) :])
    if marked:
        assignments, values = joined(", ", [("deleted_at = ?, pending = 1", [now]), *also_set])
        where, ids = among(tx, "id", marked)
        tx.send(f"UPDATE store_items SET {assignments} WHERE {where}", *values, *ids)
    return marked


def _marked_in(tx: Transaction, items: ItemSet) -> Sql:
    """Return the condition that limits a query for marked rows to the set's namespaces."""
    # Without `+ 0`, SQLite reads the whole namespace instead of the small index of pending rows.
    return among(tx, "namespace_id + 0", items.namespace_ids)


def marked_items(tx: Transaction, limit: int, where: Sql = _EVERY_ROW) -> list[int]:
    """Return the ids of up to `limit` items that are marked as deleted."""
    condition, parameters = where
    sql = f"SELECT id FROM store_items WHERE {_MARKED} AND {condition} LIMIT ?"
    return [item_id for (item_id,) in tx.all(sql, *parameters, limit)]


def purge_some(tx: Transaction, where: Sql = _EVERY_ROW) -> bool:
    """Remove some of the items that are marked as deleted. Return whether there were any."""
    return bool(_delete_first(tx, marked_items(tx, _ITEMS_PER_PURGE, where)))


def remove_namespaces(tx: Transaction, namespace_ids: Collection[int]) -> None:
    """Delete whole namespaces, which is much faster than deleting their items one by one."""
    where, parameters = among(tx, "namespace_id", namespace_ids)
    if rows := tx.all(f"SELECT id FROM store_items WHERE {where}", *parameters):
        vectors.delete_of(tx, STORE, [item_id for (item_id,) in rows])
        for table in ("postings", "terms", "items"):
            tx.send(f"DELETE FROM store_{table} WHERE {where}", *parameters)
        tx.run_in("DELETE FROM store_namespaces WHERE id IN (...)", values=namespace_ids)


def erase_store_vectors(storage: Storage, *, in_combined: bool) -> None:
    """Drop the Chroma collections of emptied namespaces and, if `in_combined`, the combined one."""
    database = storage.database
    with database.read() as tx:
        if not any(vectors.has_removals(tx, model) for model in vectors.list_models(tx, STORE)):
            return
    if in_combined:
        with database.write(STORE.name) as tx:
            shards.retire_combined(tx)
    uninterrupted(partial(_drop_from_chroma, storage, lambda index: index.drop_obsolete(database)))


def erase_conversation_vectors(storage: Storage) -> None:
    """Drop the collections in which format 2 indexed conversations, if any are left."""
    with storage.database.read() as tx:
        rows = tx.all("SELECT id FROM conversation_models WHERE has_collection = 1")
        models = [model for model in vectors.list_models(tx, CONVERSATIONS) if (model.id,) in rows]
    for model in models:
        uninterrupted(
            partial(_drop_from_chroma, storage, methodcaller("drop", shards.base_name(model)))
        )
        with storage.database.write(CONVERSATIONS.name) as tx:
            tx.run("UPDATE conversation_models SET has_collection = 0 WHERE id = ?", model.id)


def _delete_first(tx: Transaction, item_ids: Sequence[int]) -> int:
    """Delete as many of the first items as fit in one transaction, and return how many."""
    item_ids = item_ids[:_ITEMS_PER_PURGE]
    if not item_ids:
        return 0
    if len(item_ids) > 1:
        where, parameters = among(tx, "id", item_ids)
        sql = f"SELECT id, COALESCE(LENGTH(terms), 0) FROM store_items WHERE {where}"
        sizes: dict[int, int] = dict(tx.all(sql, *parameters))

        def cost(item_id: int) -> int:
            return sizes.get(item_id, 0) // _BYTES_PER_POSTING + _POSTINGS_PER_ROW

        item_ids = next(batched_by_size(item_ids, cost, POSTINGS_PER_WRITE))
    where, parameters = among(tx, "id", item_ids)
    source = f"FROM store_items WHERE {where}"
    rows = tx.send_query(
        f"SELECT id, namespace_id, created_at, length, terms {source}", *parameters
    )
    tx.send(f"DELETE {source}", *parameters)
    vectors.delete_of(tx, STORE, item_ids)
    old_postings = []
    counts: Counter[int] = Counter()
    lengths: Counter[int] = Counter()
    for item_id, namespace_id, created_at, length, stored_terms in rows():
        terms = from_stored(stored_terms or b"").split()
        old_postings += [(namespace_id, term, created_at, item_id) for term in terms]
        counts[namespace_id] -= 1
        lengths[namespace_id] -= length
    postings.remove(tx, old_postings)
    encrypted_vectors.delete(tx, STORE, counts, item_ids)
    _update_namespaces(tx, counts=counts, lengths=lengths)
    where, parameters = among(tx, "id", counts)
    tx.send(f"DELETE FROM store_namespaces WHERE item_count = 0 AND {where}", *parameters)
    return len(item_ids)


def _add_postings(tx: Transaction, items: Sequence[_PendingItem]) -> None:
    """Index items, except those that were indexed or deleted since they were read."""
    where, parameters = among(tx, "id", [item.id for item in items])
    sql = f"SELECT id FROM store_items WHERE {where} AND {_UNINDEXED}"
    still_pending = {item_id for (item_id,) in tx.all(sql, *parameters)}
    if not (items := [item for item in items if item.id in still_pending]):
        return
    new_postings = [
        (item.namespace_id, term, item.created_at, item.id, repeats, item.terms.length)
        for item in items
        for term, repeats in item.terms.repeats.items()
    ]
    postings.add(tx, new_postings)
    table, parameters = as_table(
        [(item.id, item.terms.length, to_stored(" ".join(item.terms.repeats))) for item in items]
    )
    tx.run(
        f"UPDATE store_items SET pending = 0, length = column2, terms = column3"
        f" FROM {table} indexed_item WHERE id = column1",
        *parameters,
    )
    lengths: Counter[int] = Counter()
    for item in items:
        lengths[item.namespace_id] += item.terms.length - item.old_length
    _update_namespaces(tx, counts={}, lengths=lengths)


def _update_namespaces(
    tx: Transaction, *, counts: Mapping[int, int], lengths: Mapping[int, int]
) -> None:
    """Add to the item counts and the total lengths of namespaces. Both are keyed by id."""
    sql = """UPDATE store_namespaces
             SET item_count = item_count + ?, length = length + ? WHERE id = ?"""
    rows = [
        (counts.get(namespace_id, 0), lengths.get(namespace_id, 0), namespace_id)
        for namespace_id in {*counts, *lengths}
    ]
    if len(rows) == 1:
        tx.send(Frequent(sql), *rows[0])  # On PostgreSQL, this saves a round trip.
    else:
        tx.run_many(sql, rows)


def _best_unseen_score(nearest: Mapping[int, float], matches: Matches, depth: int) -> float:
    """Return the highest possible score of an item that is not among the candidates."""
    cosine = min(nearest.values()) + _COSINE_ERROR if len(nearest) >= depth else -inf
    # An item that has no vector yet counts with a cosine of 0.
    return score_item(matches.cutoff, max(cosine, _COSINE_ERROR)) if matches.cutoff else cosine


def _drop_from_chroma(storage: Storage, drop: "Callable[[ChromaIndex], None]") -> None:
    from langchain_hivemem.search.semantic import chroma_index_for  # It loads NumPy.

    servers = dict.fromkeys([storage.vectors and storage.vectors.chroma, resolve_address(None)])
    # None is the embedded index, which may be left from before a server was set up.
    for address in [None, *filter(None, servers)]:
        index = chroma_index_for(storage.database, address)
        try:
            drop(index)
        except StorageError as error:
            raise StorageError(
                f"the rows are deleted, but their vectors may still be in Chroma: {error}; "
                "fix the Chroma error, then erase the user again"
            ) from None
        finally:
            index.close()
