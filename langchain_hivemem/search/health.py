"""The checks of `hivemem doctor`, and the repairs of `--fix`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from langchain_hivemem.database import Database
from langchain_hivemem.errors import HiveMemError, StorageError
from langchain_hivemem.search import vectors
from langchain_hivemem.search.chroma import shards
from langchain_hivemem.search.chroma.index import ChromaCallFailed
from langchain_hivemem.search.chroma.shards import Shard
from langchain_hivemem.search.corpus import ItemSet
from langchain_hivemem.search.index import Index, vector_config
from langchain_hivemem.search.semantic import MAX_INLINE_ITEMS, SemanticQuery

FIX = "hivemem doctor --fix"
PROBE = "Is the model working?"


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    check: str
    ok: bool
    detail: str


def run_check(check: str, action: Callable[[], str]) -> Finding:
    """Run a check. It passes with the text that `action` returns, or fails with its error."""
    try:
        return Finding(check, True, action())
    except ChromaCallFailed as error:
        return Finding(check, False, f"{error}; {FIX} rebuilds it")
    except HiveMemError as error:
        return Finding(check, False, str(error))


def check_store(index: Index, *, fix: bool) -> Iterator[Finding]:
    """Check the database, the embedding model and the store's index. Stop at a fatal fault."""
    yield (database := run_check("database", partial(_check_database, index.storage.database)))
    if not database.ok:
        return
    with index.database.read() as tx:
        items = ItemSet.of(tx.all("SELECT id, item_count, length FROM store_namespaces"))
    if fix and not (words := run_check("words", partial(_index_words, index, items))).ok:
        yield words
    if not (semantic := index.semantic):
        yield Finding("model", True, "embedding.provider is none, so search is by keyword only")
        return
    try:
        probe = SemanticQuery(semantic, *semantic.embedder.query(PROBE), index.storage.progress)
    except HiveMemError as error:
        yield Finding("model", False, str(error))
        return
    embeddings = vector_config(index.storage).embeddings
    name = getattr(embeddings, "model", embeddings)
    yield Finding("model", True, f"{name}, {probe.model.dimensions:,} dimensions")
    yield run_check("vectors", partial(_check_vectors, probe, fix))
    if index.corpus.uses_chroma:
        yield run_check("index", partial(_check_chroma, probe, fix))


def _check_database(database: Database) -> str:
    with database.read() as tx:
        verdict = tx.value("PRAGMA quick_check(1)") if tx.dialect == "sqlite" else "ok"
        if verdict != "ok":
            raise StorageError(f"{database.name} is damaged ({verdict}); restore it from a backup")
        size = int(tx.value("SELECT COALESCE(SUM(item_count), 0) FROM store_namespaces"))
    return f"{database.name}, {'encrypted, ' if database.cipher else ''}with {size:,} in the store"


def _index_words(index: Index, items: ItemSet) -> str:
    index.index_words(items, index.storage.progress)
    return "all items are indexed"


def _check_vectors(probe: SemanticQuery, fix: bool) -> str:
    """Check that items have vectors. A few may lack them, because the next search makes those."""
    database, model = probe.source.database, probe.model
    with database.read() as tx:
        missing = vectors.unembedded(tx, model)
    if fix:
        probe.source.embedder.catch_up(model, missing, probe.progress)
    elif len(missing) > MAX_INLINE_ITEMS:
        raise HiveMemError(f"{len(missing):,} still to be made; {FIX} makes them")
    remark = f"{len(missing):,} left for the next search" if missing and not fix else "none missing"
    with database.read() as tx:
        return f"{vectors.count(tx, model):,} stored, {remark}"


def _check_chroma(probe: SemanticQuery, fix: bool) -> str:
    index, database = probe.source.chroma, probe.source.database
    if fix:
        index.drop_obsolete(database)
    names = index.names()
    with database.read() as tx:
        used = list(shards.in_use(tx, probe.model, names))
    are_current = [(_fix_shard if fix else _verify_shard)(probe, shard) for shard in used]
    if all(are_current):
        return f"{index.name} is up to date"
    return (
        f"{index.name} is behind, which is normal after a save; "
        f"searches or {FIX} bring it up to date"
    )


def _fix_shard(probe: SemanticQuery, shard: Shard) -> bool:
    probe.source.sync_chroma(shard, probe.progress)
    try:
        return _verify_shard(probe, shard)
    except ChromaCallFailed:
        probe.source.chroma.drop(shard.name)
        probe.source.sync_chroma(shard, probe.progress)
        return _verify_shard(probe, shard)


def _verify_shard(probe: SemanticQuery, shard: Shard) -> bool:
    """Return whether a collection is up to date, or raise if it is damaged."""
    index = probe.source.chroma
    with index.open(shard.name, wait=True) as opened:
        if opened.damaged:
            raise ChromaCallFailed(
                f"the index in {index.name} is damaged, or a write to it was interrupted"
            )
        with probe.source.database.read() as tx:
            head = vectors.head(tx, shard.model)
            expected = shard.count(tx, head)
        if opened.position != head:
            return False
        if (actual := opened.collection.count()) != expected:
            raise ChromaCallFailed(
                f"{index.name} holds {actual:,} vectors, and should hold {expected:,}"
            )
        opened.nearest(probe.vector, 1)
    return True
