"""What `hivemem doctor` checks and mends: the database, the embedding model and the index."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from langchain_hivemem.database import Database
from langchain_hivemem.errors import HiveMemError, StorageError
from langchain_hivemem.search.chroma.index import Faulty
from langchain_hivemem.search.embedder import Vectors
from langchain_hivemem.search.queries import vectors
from langchain_hivemem.search.queries.vectors import EmbeddingModel
from langchain_hivemem.search.semantic_search import SemanticSearch
from langchain_hivemem.store.catalog import Catalog
from langchain_hivemem.store.queries import items

_FIX = "hivemem doctor --fix"


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str


def examine(catalog: Catalog, *, fix: bool) -> Iterator[Finding]:
    """Check each thing in turn, as far as those before it allow."""
    yield (database := _finding("database", partial(_check_database, catalog.database)))
    if not database.ok:
        return
    if not (semantic := catalog.semantic):
        yield Finding("model", True, "embedding.provider is none, so search is by keyword alone")
        return
    try:
        model, vector = semantic.embedder.query("Is the model working?")
    except HiveMemError as error:
        yield Finding("model", False, str(error))
        return
    name = getattr(catalog.embeddings, "model", catalog.embeddings)
    yield Finding("model", True, f"{name}, {model.dimensions:,} dimensions")
    yield _finding("vectors", partial(_check_vectors, catalog, semantic, model, fix))
    check = _mend_index if fix else _check_index
    yield _finding("index", partial(check, catalog, semantic, model, vector))


def _finding(check: str, action: Callable[[], str]) -> Finding:
    try:
        return Finding(check, True, action())
    except Faulty as error:
        return Finding(check, False, f"{error}; {_FIX} rebuilds it")
    except HiveMemError as error:
        return Finding(check, False, str(error))


def _check_database(database: Database) -> str:
    with database.read() as tx:
        verdict = tx.value("PRAGMA quick_check(1)") if tx.dialect == "sqlite" else "ok"
        if verdict != "ok":
            raise StorageError(f"{database.name} is damaged ({verdict}); restore it from a backup")
        return f"{database.name}, with {items.scope_of(tx, [()], 0).items:,} in the store"


def _check_vectors(
    catalog: Catalog, semantic: SemanticSearch, model: EmbeddingModel, fix: bool
) -> str:
    if fix:
        with catalog.database.read() as tx:
            waiting = vectors.unembedded(tx, model)
        semantic.embedder.catch_up(model, waiting, catalog.progress)
    with catalog.database.read() as tx:
        if missing := len(vectors.unembedded(tx, model)):
            raise HiveMemError(f"{missing:,} still to be made; {_FIX} makes them")
        return f"{vectors.count(tx, model):,} stored, none missing"


def _check_index(
    catalog: Catalog, semantic: SemanticSearch, model: EmbeddingModel, vector: Vectors
) -> str:
    name = semantic.index.name
    with semantic.index.open(model, wait=True) as session:
        if session.damaged:
            raise Faulty(f"the index in {name} is damaged, or a write to it was cut short")
        with catalog.database.read() as tx:
            head, expected = vectors.head(tx, model), vectors.count(tx, model)
        if session.position != head:
            return f"{name} is behind, as after any save; the next search brings it up to date"
        if (held := session.collection.count()) != expected:
            raise Faulty(f"{name} holds {held:,} vectors, and should hold {expected:,}")
        session.nearest(vector, 1)
    return f"{name} is up to date"


def _mend_index(
    catalog: Catalog, semantic: SemanticSearch, model: EmbeddingModel, vector: Vectors
) -> str:
    def catch_up() -> str:
        with semantic.index.open(model, wait=True) as session:
            session.follow(catalog.database, model, catalog.progress)
        return _check_index(catalog, semantic, model, vector)

    try:
        return catch_up()
    except Faulty:
        semantic.index.drop(model)
        return catch_up()
