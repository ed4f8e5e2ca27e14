"""Finding items by meaning: Chroma proposes vectors, and SQL says which of them count."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

from langchain_core.embeddings import Embeddings

from langchain_hivemem.database import Database
from langchain_hivemem.notes.chroma.index import BATCH, Busy, Faulty, Index
from langchain_hivemem.notes.embedder import Embedder, Vectors, from_bytes
from langchain_hivemem.notes.outage import Outage
from langchain_hivemem.notes.progress import Progress
from langchain_hivemem.notes.queries import vectors
from langchain_hivemem.notes.queries.scope import Scope
from langchain_hivemem.notes.queries.vectors import Model

Cosines = dict[int, float]

_WIDENING = 10


def index_for(database: Database, chroma: object) -> Index:
    """Each kind is imported when it is wanted, because a save needs neither."""
    if chroma is None:
        from langchain_hivemem.notes.chroma.embedded import EmbeddedIndex

        return EmbeddedIndex(database)
    from langchain_hivemem.notes.chroma.server import ServerIndex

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
        ask = partial(self._from_index, model, vector, scope, depth, progress)
        found = self._index_outage.attempt(lambda: self._with_repairs(model, ask))
        if found is None:
            with self._database.read() as tx:
                items = vectors.in_scope(tx, model, scope)
            found = _best(items, partial(self._exact, vector), depth)
        return found

    def _with_repairs(self, model: Model, ask: Callable[[], Cosines]) -> Cosines | None:
        try:
            for rebuild in (False, True):  # A first fault may be a race with another machine.
                try:
                    return ask()
                except Faulty:
                    if rebuild:
                        self.index.drop(model)
            return ask()
        except Busy:
            return None

    def _from_index(
        self, model: Model, vector: Vectors, scope: Scope, depth: int, progress: Progress
    ) -> Cosines:
        with self.index.open(model) as session:
            position = session.follow(self._database, model, progress)
            # The nearest of all vectors will do, if enough of them are in the scope.
            for limit in (depth, depth * _WIDENING) if scope.item_ids is None else ():
                cosines = session.nearest(vector, limit)
                with self._database.read() as tx:
                    found = _by_item(cosines, vectors.items_of(tx, scope, cosines))
                if len(found) >= depth:
                    return _top(found, depth)
                if len(cosines) < limit or len(found) * _WIDENING < depth:
                    break
            with self._database.read() as tx:
                items = vectors.in_scope(tx, model, scope)
            indexed = {each: item_id for each, item_id in items.items() if each <= position.id}
            limit = depth * max(1, -(-len(indexed) // max(len(set(indexed.values())), 1)))
            return _best(indexed, lambda ids: session.nearest(vector, limit, ids), depth)

    def _exact(self, vector: Vectors, vector_ids: list[int]) -> Cosines:
        with self._database.read() as tx:
            stored = vectors.load(tx, vector_ids)
        cosines = (from_bytes(list(stored.values())) @ vector).tolist() if stored else []
        return dict(zip(stored, cosines, strict=True))


def _best(items: Mapping[int, int], score: Callable[[list[int]], Cosines], depth: int) -> Cosines:
    """Score the vectors in `items`, a batch at a time, and return the nearest items."""
    ids, cosines = list(items), {}
    for start in range(0, len(ids), BATCH):
        cosines.update(score(ids[start : start + BATCH]))
    return _top(_by_item(cosines, items), depth)


def _by_item(cosines: Cosines, items: Mapping[int, int]) -> Cosines:
    """An item is as near as its nearest vector."""
    ascending = sorted(cosines.items(), key=lambda pair: pair[1])
    return {items[vector_id]: cosine for vector_id, cosine in ascending if vector_id in items}


def _top(cosines: Cosines, depth: int) -> Cosines:
    return dict(sorted(cosines.items(), key=lambda pair: (pair[1], pair[0]), reverse=True)[:depth])
