"""Ranking: keyword and semantic scores, joined into one."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeVar

from langchain_hivemem.conventions.progress import Progress
from langchain_hivemem.database import Database
from langchain_hivemem.search import keyword_search
from langchain_hivemem.search.keyword_search import Matches
from langchain_hivemem.search.queries.scope import Scope

if TYPE_CHECKING:
    from langchain_hivemem.search.semantic_search import SemanticSearch

Key = TypeVar("Key", bound=Hashable)
Mode = Literal["hybrid", "keyword", "semantic"]

CANDIDATES = 100
"""How many of each side's best results are worth fusing."""
_KEYWORD_SHARE = 0.6
_MAX_QUERY_CHARACTERS = 10_000


@dataclass(frozen=True)
class Ranking:
    scores: Mapping[int, float]
    """By item id, best first."""
    matches: Matches


def rank(
    database: Database,
    semantic: "SemanticSearch | None",
    scope: Scope,
    query: str,
    mode: Mode,
    wanted: int,
    progress: Progress,
) -> Ranking:
    """Score at least the best `wanted` items. With no query vector, words alone decide."""
    if not scope.items or scope.item_ids == []:
        return Ranking({}, Matches())
    query, wanted = query[:_MAX_QUERY_CHARACTERS], min(wanted, scope.items)
    depth, cosines = max(wanted, CANDIDATES), None
    if mode != "keyword" and semantic:
        cosines = semantic.search(scope, query, wanted if mode == "semantic" else depth, progress)
    if mode == "semantic" and cosines is not None:
        return Ranking(cosines, Matches())
    with database.read() as tx:
        matches = keyword_search.search(tx, scope, query, depth, cosines or ())
    fused = fuse(matches.scores, cosines or {})
    # Rounded, so that the order of a database's additions does not break a tie.
    ordered = sorted(((round(score, 9), item_id) for item_id, score in fused.items()))
    return Ranking({item_id: score for score, item_id in reversed(ordered)}, matches)


def fuse(keyword: Mapping[Key, float], semantic: Mapping[Key, float]) -> dict[Key, float]:
    """Return scores from 0 to 1, best first, from BM25 scores and cosines.

    Scores are fused and not ranks, which would lose how far ahead a clear winner is.
    """
    share = _KEYWORD_SHARE if keyword and semantic else float(bool(keyword))
    best = max(keyword.values(), default=0.0) or 1.0
    fused = {key: share * score / best for key, score in keyword.items()}
    # What a cosine means depends on the model, so only its place in the range counts.
    low, high = min(semantic.values(), default=0.0), max(semantic.values(), default=0.0)
    for key, cosine in semantic.items():
        place = (cosine - low) / (high - low) if high - low > 1e-6 else 1.0
        fused[key] = fused.get(key, 0.0) + (1 - share) * place
    return dict(sorted(fused.items(), key=lambda entry: -entry[1]))
