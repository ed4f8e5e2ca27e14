"""What `hivemem doctor` checks and mends in any corpus: its vectors, and Chroma's index of them."""

from collections.abc import Callable
from dataclasses import dataclass

from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.search.chroma.index import Faulty
from langchain_hivemem.search.queries import vectors
from langchain_hivemem.search.semantic_search import SemanticQuery

FIX = "hivemem doctor --fix"
PROBE = "Is the model working?"


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str


def finding(check: str, action: Callable[[], str]) -> Finding:
    """Return what `action` reports, or the problem that it raises."""
    try:
        return Finding(check, True, action())
    except Faulty as error:
        return Finding(check, False, f"{error}; {FIX} rebuilds it")
    except HiveMemError as error:
        return Finding(check, False, str(error))


def check_index(probe: SemanticQuery, *, fix: bool) -> str:
    if not fix:
        return _verify(probe)
    probe.source.complete(probe.model, probe.progress)
    try:
        return _verify(probe)
    except Faulty:
        probe.source.index.drop(probe.model)
        probe.source.complete(probe.model, probe.progress)
        return _verify(probe)


def _verify(probe: SemanticQuery) -> str:
    index, model = probe.source.index, probe.model
    with index.open(model, wait=True) as session:
        if session.damaged:
            raise Faulty(f"the index in {index.name} is damaged, or a write to it was cut short")
        with probe.source.database.read() as tx:
            head, expected = vectors.head(tx, model), vectors.count(tx, model)
        if session.position != head:
            return (
                f"{index.name} is behind, as after any save; searches or {FIX} bring it up to date"
            )
        if (held := session.collection.count()) != expected:
            raise Faulty(f"{index.name} holds {held:,} vectors, and should hold {expected:,}")
        session.nearest(probe.vector, 1)
    return f"{index.name} is up to date"
