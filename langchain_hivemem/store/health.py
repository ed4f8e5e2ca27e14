"""What `hivemem doctor` checks and mends: the database, the embedding model and the index."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial

from langchain_hivemem import settings
from langchain_hivemem.database import Database
from langchain_hivemem.errors import HiveMemError, StorageError
from langchain_hivemem.search.embeddings.local import DEFAULT_MODEL
from langchain_hivemem.search.health import FIX, PROBE, Finding, check_index, finding
from langchain_hivemem.search.queries import vectors
from langchain_hivemem.search.semantic_search import SemanticQuery
from langchain_hivemem.store import indexing
from langchain_hivemem.store.catalog import Catalog
from langchain_hivemem.store.queries import items, parts

_SAMPLE = 500
_WORD = re.compile(r"[^\W\d_]+")
# Frequent words that tell English from the other languages in its script.
_ENGLISH = frozenset(
    _WORD.findall("the and of to is are for with that this it not be has have on at from use when")
)
_NOT_ENGLISH = frozenset(
    _WORD.findall(
        """der die das und ist nicht ein eine mit für auf wir den dem von zu im le la les des du de
        et est une un pas pour dans avec nous el los las del es una por con para que en se y il di
        che per della non um uma não com da em het een van niet voor och att är på og er det ikke
        ja ei nie się jest na je ve bir için yang dan dengan untuk tidak și este và là của không"""
    )
)


def examine(catalog: Catalog, *, fix: bool) -> Iterator[Finding]:
    """Check each thing in turn, as far as those before it allow."""
    yield (database := finding("database", partial(_check_database, catalog.database)))
    if not database.ok:
        return
    yield from _check_words(catalog, fix)
    if not (semantic := catalog.semantic):
        yield Finding("model", True, "embedding.provider is none, so search is by keyword alone")
        return
    try:
        probe = SemanticQuery(semantic, *semantic.embedder.query(PROBE), catalog.progress)
    except HiveMemError as error:
        yield Finding("model", False, str(error))
        return
    name = getattr(catalog.embeddings, "model", catalog.embeddings)
    yield Finding("model", True, f"{name}, {probe.model.dimensions:,} dimensions")
    yield from _suggest_model(catalog.database)
    yield finding("vectors", partial(_check_vectors, probe, fix))
    yield finding("index", partial(check_index, probe, fix=fix))


def _check_database(database: Database) -> str:
    with database.read() as tx:
        verdict = tx.value("PRAGMA quick_check(1)") if tx.dialect == "sqlite" else "ok"
        if verdict != "ok":
            raise StorageError(f"{database.name} is damaged ({verdict}); restore it from a backup")
        return f"{database.name}, with {items.scope_of(tx, [()], 0).items:,} in the store"


def _check_words(catalog: Catalog, fix: bool) -> Iterator[Finding]:
    """Words that are not indexed are no problem: that is so after an upgrade, until a search."""
    with catalog.database.read() as tx:
        scope = items.scope_of(tx, [()], items.EVER)
        is_behind = parts.is_behind(tx, scope)

    def complete() -> str:
        if not fix:
            return f"some items are not indexed yet; searches or {FIX} complete the index"
        indexing.catch_up(catalog.database, scope, catalog.progress)
        return "all items are indexed"

    if is_behind:
        yield finding("words", complete)


def _check_vectors(probe: SemanticQuery, fix: bool) -> str:
    database, model = probe.source.database, probe.model
    with database.read() as tx:
        missing = vectors.unembedded(tx, model)
    if missing and not fix:
        raise HiveMemError(f"{len(missing):,} still to be made; {FIX} makes them")
    probe.source.embedder.catch_up(model, missing, probe.progress)
    with database.read() as tx:
        return f"{vectors.count(tx, model):,} stored, none missing"


def _suggest_model(database: Database) -> Iterator[Finding]:
    provider, model = settings.get("embedding.provider"), settings.get("embedding.model")
    if provider != "local" or model not in (None, DEFAULT_MODEL):
        return
    with database.read() as tx:
        texts = vectors.newest_texts(tx, _SAMPLE)
    if 2 * (others := sum(map(_is_not_english, texts))) > len(texts):
        yield Finding(
            "language",
            True,
            f"{others:,} of the newest {len(texts):,} notes seem not to be English, and this model "
            "knows only English; try embedding.model = multilingual, with "
            "hivemem config set embedding.model multilingual",
        )


def _is_not_english(text: str) -> bool:
    words = _WORD.findall(unicodedata.normalize("NFC", text[:1000]).lower())
    others = sum(word in _NOT_ENGLISH or not word.isascii() for word in words)
    # In English, one accented word is a name or a café.
    has_other_script = any(word[0] > "\u036f" for word in words)
    is_telling = others > 1 or has_other_script or not _NOT_ENGLISH.isdisjoint(words)
    return is_telling and others > sum(word in _ENGLISH for word in words)
