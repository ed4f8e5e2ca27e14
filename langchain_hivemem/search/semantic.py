"""Finding items by meaning: Chroma proposes vectors, and SQL says which of them count."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from langchain_hivemem.core.storage import VectorConfig
from langchain_hivemem.core.worker import Worker, background_paused
from langchain_hivemem.database import Database
from langchain_hivemem.database.sql import Sql
from langchain_hivemem.search import vectors
from langchain_hivemem.search.chroma.index import BATCH, Busy, ChromaIndex, Faulty, OpenIndex
from langchain_hivemem.search.corpus import WAIT_SECONDS, Corpus, ItemSet, warn_of_backlog
from langchain_hivemem.search.embedder import Embedder, Outage, Vectors, from_bytes
from langchain_hivemem.search.vectors import EmbeddingModel, Position
from langchain_hivemem.utils.batches import Progress, batched, ignore_progress
from langchain_hivemem.utils.concurrency import uninterrupted

Cosines = dict[int, float]
Answer = TypeVar("Answer")

_MAX_OVERFETCH = 10
# To find a few given ids, Chroma walks its whole graph. In a large index it is far quicker to read
# those few vectors: from a file, or from a server if they are about as many as the results.
_LARGE_INDEX = 10_000
_FEW_VECTORS = {"sqlite": 2000, "postgres": 200}
# What a search does itself, in about a second. More than this is a backlog.
FEW_TEXTS = 64
_FEW_CHANGES = 2000
_WORTH_WAITING_FOR = 2000  # A search does not wait for a running job that has more items left.
# Embedded Chroma holds the GIL through a call, which stops every other thread of the program.
_BACKGROUND_BATCH = 64


def index_for(database: Database, chroma: object) -> ChromaIndex:
    """Each kind is imported when it is wanted, because a save needs neither."""
    if chroma is None:
        from langchain_hivemem.search.chroma.embedded import EmbeddedIndex

        return EmbeddedIndex(database)
    from langchain_hivemem.search.chroma.server import ServerIndex

    return ServerIndex(chroma)


class SemanticSearch:
    def __init__(
        self, database: Database, corpus: Corpus, config: VectorConfig, worker: Worker
    ) -> None:
        self.database, self.corpus = database, corpus
        self.embedder = Embedder(database, corpus, config)
        self._chroma, self._worker = config.chroma, worker
        self._model_outage = Outage(
            "Everything still saves, and keyword search finds it; its vectors are made later."
        )
        self._backlog_outage = Outage("Until it is embedded, an item is found by keyword only.")
        self._index_outage = Outage("Search continues without the index, more slowly.")
        self._has_warned = False

    @cached_property
    def index(self) -> ChromaIndex:
        return index_for(self.database, self._chroma)

    def close(self) -> None:
        if "index" in vars(self):
            self.index.close()

    def embed_new(self, where: Sql, progress: Progress) -> None:
        """Embed items that were just saved. If that fails, a later search embeds them."""
        with self.database.read() as tx:
            texts = vectors.never_embedded(tx, self.corpus, where)
        if texts:
            self._model_outage.attempt(lambda: self.embedder.embed(texts, progress))

    def query(self, text: str, progress: Progress = ignore_progress) -> "SemanticQuery | None":
        """Embed a query. Return None if the model is not working."""
        embedded = self._model_outage.attempt(lambda: self.embedder.query(text))
        return SemanticQuery(self, *embedded, progress) if embedded else None

    def prepare(self, text: str, progress: Progress) -> "SemanticQuery | None":
        """Embed a query, and all items of the corpus that have no vector yet."""
        if (query := self.query(text, progress)) is None:
            return None
        with background_paused(), self.database.read() as tx:
            missing = vectors.unembedded(tx, query.model)
        is_behind = not self.catch_up(query, missing)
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

        A few are made at once. Many are made by one job for each `group`, and the search waits
        for it for `seconds`.
        """

        def embed(progress: Progress) -> None:
            self._backlog_outage.attempt(
                lambda: self.embedder.catch_up(query.model, missing, progress)
            )

        key = ("vectors", query.model.id, group)
        job = self._worker.find(key)
        if len(missing) <= FEW_TEXTS:
            if missing:
                embed(query.progress)
            return True
        is_worth_waiting = job is None or len(missing) <= _WORTH_WAITING_FOR
        job = self._worker.submit(partial(embed, self._worker.pause_point), key=key)
        return job.wait((WAIT_SECONDS if seconds is None else seconds) * is_worth_waiting)

    def complete(
        self, model: EmbeddingModel, progress: Progress = ignore_progress, size: int = BATCH
    ) -> None:
        """Bring the index up to date, however long that takes."""

        def follow() -> None:
            with self.index.open(model, wait=True) as session:
                session.follow(self.database, model, progress, size=size)

        self._with_repairs(model, follow)

    def with_index(
        self,
        model: EmbeddingModel,
        progress: Progress,
        ask: Callable[[OpenIndex, Position], Answer],
        otherwise: Callable[[], Answer],
    ) -> Answer:
        """Ask the index, unless it is out of order, in use or far behind."""
        key, is_behind = ("index", model.id), False

        def attempt() -> Answer | None:
            nonlocal is_behind
            with suppress(Busy), self.index.open(model) as session:
                if position := session.follow(self.database, model, progress, most=_FEW_CHANGES):
                    return ask(session, position)
                is_behind = True
            return None

        def fill() -> None:
            progress = self._worker.pause_point
            self._index_outage.attempt(lambda: self.complete(model, progress, _BACKGROUND_BATCH))

        answer = None
        if not self._worker.find(key):
            repaired = partial(self._with_repairs, model, attempt)
            answer = uninterrupted(lambda: self._index_outage.attempt(repaired))
        if answer is None:
            with background_paused():
                answer = otherwise()
        if is_behind:
            self._worker.submit(fill, key=key)
        return answer

    def _with_repairs(self, model: EmbeddingModel, action: Callable[[], Answer]) -> Answer:
        for _ in range(2):  # A first fault may be a race with another machine, or a limit.
            with suppress(Faulty):
                return action()
        if not self.index.is_whole(self.database, model):
            self.index.drop(model)
        return action()


@dataclass(frozen=True)
class SemanticQuery:
    """A query's vector, to be compared with items."""

    source: SemanticSearch
    model: EmbeddingModel
    vector: Vectors
    progress: Progress

    def nearest(self, items: ItemSet, depth: int) -> Cosines:
        """Return the cosines of about the nearest `depth` items."""
        search = _Search(self.source.database, self.model, self.vector, items, depth)
        if not self.source.corpus.uses_chroma:
            return search.without_index()
        return self.source.with_index(
            self.model,
            self.progress,
            lambda session, position: (
                search.among_all(session) or search.among_own(session, position)
            ),
            lambda: search.without_index(),
        )

    def cosines(self, item_ids: Collection[int]) -> Cosines:
        """Return the exact cosine of each item that has a vector, whatever else is asked."""
        best: Cosines = {}
        for ids in batched(item_ids, BATCH):
            with self.source.database.read() as tx:
                rows = vectors.of_items(tx, self.model, ids)
            if rows:
                stored = from_bytes([vector for _, vector in rows]).astype(np.float64)
                cosines = (stored * self.vector).sum(axis=1).tolist()
                for (item_id, _), cosine in zip(rows, cosines, strict=True):
                    best[item_id] = max(cosine, best.get(item_id, cosine))
        return best


@dataclass(frozen=True)
class _Search:
    database: Database
    model: EmbeddingModel
    vector: Vectors
    items: ItemSet
    depth: int

    def among_all(self, session: OpenIndex) -> Cosines | None:
        """Take the nearest of all vectors, if enough of them are in the set."""
        limit = self.depth + self.depth // 10
        most = min(self.depth * _MAX_OVERFETCH, session.max_records)
        while self.items.item_ids is None and limit <= most:
            cosines = session.nearest(self.vector, limit)
            with self.database.read() as tx:
                found = self._best(cosines, vectors.items_of(tx, self.items, cosines))
            if len(found) == self.depth:
                return found
            if len(cosines) < limit or not found:
                break
            limit = 3 * limit * self.depth // (2 * len(found)) + 1
        return None

    def among_own(self, session: OpenIndex, position: Position) -> Cosines:
        """Give the index the ids of the set's vectors, as far as it has them."""
        items = {each: item for each, item in self._vectors_in_set().items() if each <= position.id}
        if position.id > _LARGE_INDEX and len(items) <= _FEW_VECTORS[self.database.dialect]:
            return self._in_batches(items, self._exact)
        limit = self.depth * max(Counter(items.values()).values(), default=1)

        def score(ids: list[int]) -> Cosines:
            cosines = session.nearest(self.vector, min(limit, len(ids)), ids)
            # Among many near-duplicates, some vectors have no path to them in Chroma's graph.
            return cosines if len(cosines) == min(limit, len(ids)) else self._exact(ids)

        return self._in_batches(items, score, session.max_records)

    def without_index(self) -> Cosines:
        return self._in_batches(self._vectors_in_set(), self._exact)

    def _vectors_in_set(self) -> dict[int, int]:
        with self.database.read() as tx:
            return vectors.in_set(tx, self.model, self.items)

    def _exact(self, vector_ids: list[int]) -> Cosines:
        with self.database.read() as tx:
            stored = vectors.load(tx, self.model, vector_ids)
        cosines = (from_bytes(list(stored.values())) @ self.vector).tolist() if stored else []
        return dict(zip(stored, cosines, strict=True))

    def _in_batches(
        self, items: Mapping[int, int], score: Callable[[list[int]], Cosines], size: int = BATCH
    ) -> Cosines:
        cosines: Cosines = {}
        for ids in batched(items, size):
            cosines.update(score(ids))
        return self._best(cosines, items)

    def _best(self, cosines: Cosines, items: Mapping[int, int]) -> Cosines:
        """Return the nearest items, each as near as its nearest vector."""
        hits = [(cosine, items[each]) for each, cosine in cosines.items() if each in items]
        best: Cosines = {}
        for cosine, item_id in sorted(hits, reverse=True):
            if len(best) < self.depth:
                best.setdefault(item_id, cosine)
        return best
