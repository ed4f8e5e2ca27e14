"""Semantic search: finding the items whose vectors are nearest to a query's.

The vectors are stored in SQL, and Chroma is only an index of them. Chroma returns vector ids, and
SQL decides which of those belong to the searched items. For small namespaces, and while Chroma is
failing, busy or far behind, a search reads the vectors from SQL and scores them itself.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from heapq import nlargest
from typing import TypeVar

import numpy as np

from langchain_hivemem.core.storage import VectorConfig
from langchain_hivemem.core.worker import Job, Worker, background_paused
from langchain_hivemem.database import Database
from langchain_hivemem.database.sql import Sql
from langchain_hivemem.search import vectors
from langchain_hivemem.search.chroma import shards
from langchain_hivemem.search.chroma.index import (
    BATCH_SIZE,
    ChromaBusy,
    ChromaCallFailed,
    ChromaIndex,
    OpenCollection,
)
from langchain_hivemem.search.chroma.shards import Shard
from langchain_hivemem.search.corpus import WAIT_SECONDS, Corpus, ItemSet, warn_of_backlog
from langchain_hivemem.search.embedder import CircuitBreaker, Embedder, Vectors, from_bytes
from langchain_hivemem.search.encrypted_vectors import EncryptedVectors
from langchain_hivemem.search.vectors import EmbeddingModel, Position
from langchain_hivemem.utils.batches import Progress, batched, ignore_progress
from langchain_hivemem.utils.concurrency import uninterrupted

Cosines = dict[int, float]
"""Cosine similarities, by the id of an item or of a vector."""
Result = TypeVar("Result")

_MAX_OVERFETCH = 10  # An unfiltered query asks Chroma for at most this many vectors per result.
# Chroma walks its whole graph to search among given ids. In a large index, it is much faster to
# read a few vectors from SQL. "A few" is smaller on PostgreSQL, where they cross the network.
_LARGE_INDEX = 10_000
_FEW_VECTORS = {"sqlite": 2000, "postgres": 200}

# A search does this much work itself, which takes about a second. More goes to the background.
MAX_INLINE_ITEMS = 64
_MAX_INLINE_CHANGES = 2000
_MAX_ITEMS_TO_WAIT_FOR = 2000  # A search does not wait for a running job that has more items left.


def chroma_index_for(database: Database, chroma: object) -> ChromaIndex:
    """Return the embedded index if `chroma` is None, and otherwise the index on that server."""
    # These are imported on first use, because saving an item needs neither.
    if chroma is None:
        from langchain_hivemem.search.chroma.embedded import EmbeddedIndex

        return EmbeddedIndex(database)
    from langchain_hivemem.search.chroma.server import ServerIndex

    return ServerIndex(chroma)


@lru_cache(maxsize=256)
def _chroma_breaker(index_name: str, model: EmbeddingModel) -> CircuitBreaker:
    """The process shares each of these, because a server may open a store for each request."""
    return CircuitBreaker("Search continues without the index, more slowly.")


class SemanticSearch:
    """Keeps the vectors of one corpus up to date, in SQL and in Chroma."""

    def __init__(
        self,
        database: Database,
        corpus: Corpus,
        config: VectorConfig,
        worker: Worker,
        cache: EncryptedVectors | None = None,
    ) -> None:
        self.database, self.corpus = database, corpus
        self.embedder = Embedder(database, corpus, config, cache)
        self._chroma_address, self._worker = config.chroma, worker
        self._model_breaker = CircuitBreaker(
            "Items are still saved and found by keyword. Their vectors are made later."
        )
        self._backlog_breaker = CircuitBreaker(
            "Until it is embedded, an item is found by keyword only."
        )
        self._cleanup_breaker = CircuitBreaker("Erased vectors may still be on this machine.")
        self._has_warned = False

    @cached_property
    def chroma(self) -> ChromaIndex:
        return chroma_index_for(self.database, self._chroma_address)

    def close(self) -> None:
        if "chroma" in vars(self):
            self.chroma.close()

    def embed_new(self, where: Sql, progress: Progress, *, is_large: bool) -> None:
        """Embed items that were just saved. If that fails, a later search embeds them.

        Most of a small write's items are other callers', so it waits only briefly for the model.
        """
        with self.database.read() as tx:
            texts = vectors.never_embedded(tx, self.corpus, where)
        embed = partial(self._model_breaker.attempt, partial(self.embedder.embed, texts, progress))
        job_key = ("new vectors", self.database.location)
        if texts and is_large:
            embed()
        elif texts and not self._worker.find(job_key):
            self._worker.submit(embed, key=job_key).wait(WAIT_SECONDS)

    def query(self, text: str, progress: Progress = ignore_progress) -> "SemanticQuery | None":
        """Embed a query. Return None if the model is not working."""
        embedded = self._model_breaker.attempt(lambda: self.embedder.query(text))
        return SemanticQuery(self, *embedded, progress) if embedded else None

    def prepare(self, text: str, items: ItemSet, progress: Progress) -> "SemanticQuery | None":
        """Embed a query, and the set's items that have no vector. Other items follow later."""
        if (query := self.query(text, progress)) is None:
            return None
        with background_paused(), self.database.read() as tx:
            missing = vectors.unembedded(tx, query.model)
            needed = vectors.unembedded(tx, query.model, items) if missing else []
        others = sorted(set(missing).difference(needed), reverse=True)
        is_behind = False
        if len(needed) > MAX_INLINE_ITEMS or not others:
            is_behind = not self.catch_up(query, needed + others)
        else:
            self._embed_backlog(query.model, needed, progress)
            # A few get a job of their own, because a search that needs them must not wait for it.
            self.embed_later(query, others, None if len(others) > MAX_INLINE_ITEMS else "few")
        if is_behind and not self._has_warned:
            warn_of_backlog("meaning", self.corpus)
        self._has_warned = is_behind
        return query

    def catch_up(
        self,
        query: "SemanticQuery",
        missing: Sequence[int],
        group: Hashable = None,
        seconds: float | None = None,
    ) -> bool:
        """Make the vectors that items lack. Return False if that continues in the background.

        A few are made in this call. More are made by a background job, of which each `group` has
        at most one. The call waits up to `seconds` for that job.
        """
        job = self._worker.find(("vectors", query.model.id, group))
        if not job:
            missing = self.embedder.restore(query.model, missing)
        timeout = WAIT_SECONDS if seconds is None else seconds
        if len(missing) <= MAX_INLINE_ITEMS:
            if missing and job:  # It may be making the same vectors, which can cost money.
                job.wait(timeout)
            if missing:
                self._embed_backlog(query.model, missing, query.progress)
            return True
        is_worth_waiting = not job or len(missing) <= _MAX_ITEMS_TO_WAIT_FOR
        return self.embed_later(query, missing, group).wait(timeout if is_worth_waiting else 0)

    def embed_later(self, query: "SemanticQuery", missing: Sequence[int], group: Hashable) -> Job:
        """Start a job that makes some vectors, unless the group has one. Return the group's job."""
        embed = partial(self._embed_backlog, query.model, missing, self._worker.pause_point)
        return self._worker.submit(embed, key=("vectors", query.model.id, group))

    def _embed_backlog(
        self, model: EmbeddingModel, missing: Sequence[int], progress: Progress
    ) -> None:
        self._backlog_breaker.attempt(lambda: self.embedder.catch_up(model, missing, progress))

    def sync_chroma(
        self, shard: Shard, progress: Progress = ignore_progress, batch_size: int = BATCH_SIZE
    ) -> None:
        """Bring a collection up to date with the stored vectors, however long that takes."""

        def sync() -> None:
            with self.chroma.open(shard.name, wait=True) as collection:
                collection.sync(self.database, shard, progress, batch_size=batch_size)

        self._retry_or_rebuild(shard, sync)

    def run_search(self, search: "_VectorSearch", progress: Progress) -> Cosines:
        """Run a search in each of the shards that it covers, and merge the results."""
        if self._chroma_address is None and self.database.folder is None:
            # The index is not in the location's folder, so an erasure may not have reached it.
            drop = partial(self.chroma.drop_obsolete, self.database)
            uninterrupted(lambda: self._cleanup_breaker.attempt(drop))
        with self.database.read() as tx:
            parts = shards.split(tx, search.model, search.items)
        cosines: Cosines = {}
        for shard, items in parts.items():
            part = replace(search, items=items)
            cosines |= self._search_shard(shard, part, progress) if shard else part.without_index()
        return dict(nlargest(search.depth, cosines.items(), key=lambda hit: (hit[1], hit[0])))

    def _search_shard(self, shard: Shard, search: "_VectorSearch", progress: Progress) -> Cosines:
        """Run a search in Chroma, or in SQL if Chroma is failing, busy or far behind."""
        job_key, is_far_behind = ("index", shard.name), False
        breaker = _chroma_breaker(self.chroma.name, shard.model)
        batch_size = self.chroma.small_batch

        def search_chroma() -> Cosines | None:
            nonlocal is_far_behind
            with suppress(ChromaBusy), self.chroma.open(shard.name) as collection:
                position = collection.sync(
                    self.database,
                    shard,
                    progress,
                    max_changes=_MAX_INLINE_CHANGES,
                    batch_size=batch_size,
                )
                if position:
                    return search.with_index(collection, position)
                is_far_behind = True
            return None

        def sync_in_background() -> None:
            breaker.attempt(lambda: self.sync_chroma(shard, self._worker.half_speed(), batch_size))

        cosines = None
        if not self._worker.find(job_key):
            with_retries = partial(self._retry_or_rebuild, shard, search_chroma)
            cosines = uninterrupted(lambda: breaker.attempt(with_retries))
        if cosines is None:
            with background_paused():
                cosines = search.without_index()
        if is_far_behind:
            self._worker.submit(sync_in_background, key=job_key)
        return cosines

    def _retry_or_rebuild(self, shard: Shard, action: Callable[[], Result]) -> Result:
        """Run an action on Chroma. After two failures, drop the collection if it may be damaged."""
        # A first failure may be a race with another machine, or a server's limit on batch size.
        for _ in range(2):
            with suppress(ChromaCallFailed):
                return action()
        if not self.chroma.is_intact(self.database, shard):
            self.chroma.drop(shard.name)
        return action()


@dataclass(frozen=True)
class SemanticQuery:
    """A query that has been embedded, and can be compared with items."""

    source: SemanticSearch
    model: EmbeddingModel
    vector: Vectors
    progress: Progress

    def nearest(self, items: ItemSet, depth: int) -> Cosines:
        """Return the cosines of the nearest `depth` items. With Chroma, this is approximate."""
        search = _VectorSearch(self.source.database, self.model, self.vector, items, depth)
        if not self.source.corpus.uses_chroma:
            return search.without_index()
        return self.source.run_search(search, self.progress)

    def cosines(self, item_ids: Collection[int]) -> Cosines:
        """Return the exact cosine of each item that has vectors, using its nearest vector."""
        best: Cosines = {}
        for batch in batched(item_ids, BATCH_SIZE):
            with self.source.database.read() as tx:
                rows = vectors.of_items(tx, self.model, batch)
            if rows:
                # A matrix product would round differently depending on which rows are present.
                stored = from_bytes([vector for _, vector in rows]).astype(np.float64)
                cosines = (stored * self.vector).sum(axis=1).tolist()
                for (item_id, _), cosine in zip(rows, cosines, strict=True):
                    best[item_id] = max(cosine, best.get(item_id, cosine))
        return best


@dataclass(frozen=True)
class _VectorSearch:
    """One search for the `depth` items of a set that are nearest to a vector."""

    database: Database
    model: EmbeddingModel
    vector: Vectors
    items: ItemSet
    depth: int

    def with_index(self, collection: OpenCollection, position: Position) -> Cosines:
        """Search a collection that has been synced up to `position`."""
        return self._query_then_filter(collection) or self._filter_then_query(collection, position)

    def without_index(self) -> Cosines:
        """Score every vector of the set, reading them from SQL."""
        return self._score_in_batches(self._items_by_vector(), self._exact_cosines)

    def _query_then_filter(self, collection: OpenCollection) -> Cosines | None:
        """Query the whole collection. Return None if too few of the results are in the set."""
        limit = self.depth + self.depth // 10
        max_limit = min(self.depth * _MAX_OVERFETCH, collection.max_records)
        while self.items.item_ids is None and limit <= max_limit:
            cosines = collection.nearest(self.vector, limit)
            with self.database.read() as tx:
                best = self._best_items(cosines, vectors.items_of(tx, self.items, cosines))
            if len(best) == self.depth:
                return best
            if len(cosines) < limit or not best:
                break
            # Ask for 1.5 times the number that this share of hits suggests.
            limit = 3 * limit * self.depth // (2 * len(best)) + 1
        return None

    def _filter_then_query(self, collection: OpenCollection, position: Position) -> Cosines:
        """List the set's vectors that the collection has, and query only those."""
        item_of = {
            vector_id: item_id
            for vector_id, item_id in self._items_by_vector().items()
            if vector_id <= position.id
        }
        if position.id > _LARGE_INDEX and len(item_of) <= _FEW_VECTORS[self.database.dialect]:
            return self._score_in_batches(item_of, self._exact_cosines)
        max_vectors_per_item = max(Counter(item_of.values()).values(), default=1)

        def score(vector_ids: list[int]) -> Cosines:
            limit = min(self.depth * max_vectors_per_item, len(vector_ids))
            cosines = collection.nearest(self.vector, limit, vector_ids)
            # Among many near-duplicates, some vectors are unreachable in Chroma's graph.
            return cosines if len(cosines) == limit else self._exact_cosines(vector_ids)

        return self._score_in_batches(item_of, score, collection.max_records)

    def _items_by_vector(self) -> dict[int, int]:
        with self.database.read() as tx:
            return vectors.in_set(tx, self.model, self.items)

    def _exact_cosines(self, vector_ids: list[int]) -> Cosines:
        with self.database.read() as tx:
            stored = vectors.load(tx, self.model, vector_ids)
        cosines = (from_bytes(list(stored.values())) @ self.vector).tolist() if stored else []
        return dict(zip(stored, cosines, strict=True))

    def _score_in_batches(
        self,
        item_of: Mapping[int, int],
        score: Callable[[list[int]], Cosines],
        batch_size: int = BATCH_SIZE,
    ) -> Cosines:
        cosines: Cosines = {}
        for vector_ids in batched(item_of, batch_size):
            cosines.update(score(vector_ids))
        return self._best_items(cosines, item_of)

    def _best_items(self, cosines: Cosines, item_of: Mapping[int, int]) -> Cosines:
        """Convert the cosines of vectors to those of the best items. An item gets its highest."""
        hits = [
            (cosine, item_of[vector_id])
            for vector_id, cosine in cosines.items()
            if vector_id in item_of
        ]
        best: Cosines = {}
        for cosine, item_id in sorted(hits, reverse=True):
            if len(best) < self.depth:
                best.setdefault(item_id, cosine)
        return best
