"""Finding items by meaning: Chroma proposes vectors, and SQL says which of them count."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from langchain_core.embeddings import Embeddings

from langchain_hivemem.conventions.progress import Progress
from langchain_hivemem.database import Database
from langchain_hivemem.search.chroma.index import BATCH, Busy, Faulty, Index, OpenIndex
from langchain_hivemem.search.embedder import Embedder, Vectors, from_bytes
from langchain_hivemem.search.outage import Outage
from langchain_hivemem.search.queries import vectors
from langchain_hivemem.search.queries.scope import Scope
from langchain_hivemem.search.queries.vectors import EmbeddingModel, Position

Cosines = dict[int, float]

_MAX_OVERFETCH = 10
# To find a few given ids, Chroma walks its whole graph. In a large index it is far quicker to read
# those few vectors: from a file, or from a server if they are about as many as the results.
_LARGE_INDEX = 10_000
_FEW_VECTORS = {"sqlite": 2000, "postgres": 200}


def index_for(database: Database, chroma: object) -> Index:
    """Each kind is imported when it is wanted, because a save needs neither."""
    if chroma is None:
        from langchain_hivemem.search.chroma.embedded import EmbeddedIndex

        return EmbeddedIndex(database)
    from langchain_hivemem.search.chroma.server import ServerIndex

    return ServerIndex(chroma)


class SemanticSearch:
    def __init__(self, database: Database, embeddings: Embeddings, chroma: object) -> None:
        self._database = database
        self.embedder = Embedder(database, embeddings)
        self._chroma = chroma
        self._model_outage = Outage(
            "Notes still save, and keyword search finds them; their vectors are made later."
        )
        self._backlog_outage = Outage("Until it is embedded, an item is found by keyword only.")
        self._index_outage = Outage("Search goes on without the index, more slowly.")

    @cached_property
    def index(self) -> Index:
        return index_for(self._database, self._chroma)

    def close(self) -> None:
        if "index" in vars(self):
            self.index.close()

    def add(self, texts: Mapping[int, Sequence[str]], progress: Progress) -> None:
        """Embed items that were just saved. If that fails, a later search does it."""
        self._model_outage.attempt(lambda: self.embedder.embed(texts, progress))

    def search(self, scope: Scope, query: str, depth: int, progress: Progress) -> Cosines | None:
        """Return the cosines of about the nearest `depth` items, or None with no query vector."""
        if not (embedded := self._model_outage.attempt(lambda: self.embedder.query(query))):
            return None
        model, vector = embedded
        self._backlog_outage.attempt(lambda: self.embedder.catch_up(model, progress))
        search = _Search(self._database, model, vector, scope, depth)
        found = self._index_outage.attempt(lambda: self._with_repairs(search, progress))
        return search.without_index() if found is None else found

    def _with_repairs(self, search: "_Search", progress: Progress) -> Cosines | None:
        def ask() -> Cosines:
            with self.index.open(search.model) as session:
                position = session.follow(self._database, search.model, progress)
                return search.among_all(session) or search.among_own(session, position)

        with suppress(Busy):
            for _ in range(2):  # A first fault may be a race with another machine.
                with suppress(Faulty):
                    return ask()
            self.index.drop(search.model)
            return ask()
        return None


@dataclass(frozen=True)
class _Search:
    database: Database
    model: EmbeddingModel
    vector: Vectors
    scope: Scope
    depth: int

    def among_all(self, session: OpenIndex) -> Cosines | None:
        """Take the nearest of all vectors, if enough of them are in the scope."""
        limit = self.depth + self.depth // 10
        while self.scope.item_ids is None and limit <= self.depth * _MAX_OVERFETCH:
            cosines = session.nearest(self.vector, limit)
            with self.database.read() as tx:
                found = self._best(cosines, vectors.items_of(tx, self.scope, cosines))
            if len(found) == self.depth:
                return found
            if len(cosines) < limit or not found:
                break
            limit = 3 * limit * self.depth // (2 * len(found)) + 1
        return None

    def among_own(self, session: OpenIndex, position: Position) -> Cosines:
        """Give the index the ids of the scope's vectors, as far as it has them."""
        items = {each: item for each, item in self._in_scope().items() if each <= position.id}
        if position.id > _LARGE_INDEX and len(items) <= _FEW_VECTORS[self.database.dialect]:
            return self._in_batches(items, self._exact)
        limit = self.depth * max(Counter(items.values()).values(), default=1)

        def score(ids: list[int]) -> Cosines:
            cosines = session.nearest(self.vector, limit, ids)
            # Among many near-duplicates, some vectors have no path to them in Chroma's graph.
            return cosines if len(cosines) == min(limit, len(ids)) else self._exact(ids)

        return self._in_batches(items, score)

    def without_index(self) -> Cosines:
        return self._in_batches(self._in_scope(), self._exact)

    def _in_scope(self) -> dict[int, int]:
        with self.database.read() as tx:
            return vectors.in_scope(tx, self.model, self.scope)

    def _exact(self, vector_ids: list[int]) -> Cosines:
        with self.database.read() as tx:
            stored = vectors.load(tx, vector_ids)
        cosines = (from_bytes(list(stored.values())) @ self.vector).tolist() if stored else []
        return dict(zip(stored, cosines, strict=True))

    def _in_batches(
        self, items: Mapping[int, int], score: Callable[[list[int]], Cosines]
    ) -> Cosines:
        ids, cosines = list(items), {}
        for start in range(0, len(ids), BATCH):
            cosines.update(score(ids[start : start + BATCH]))
        return self._best(cosines, items)

    def _best(self, cosines: Cosines, items: Mapping[int, int]) -> Cosines:
        """Return the nearest items, each as near as its nearest vector."""
        hits = [(cosine, items[each]) for each, cosine in cosines.items() if each in items]
        best: Cosines = {}
        for cosine, item_id in sorted(hits, reverse=True):
            if len(best) < self.depth:
                best.setdefault(item_id, cosine)
        return best
