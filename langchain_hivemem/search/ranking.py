"""Ranking: keyword and semantic scores, joined into one."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Literal, TypeVar

from langchain_hivemem.database import Database
from langchain_hivemem.search import keyword_search
from langchain_hivemem.search.keyword_search import Matches
from langchain_hivemem.search.queries import vectors
from langchain_hivemem.search.queries.scope import Scope
from langchain_hivemem.utils.batches import Progress

if TYPE_CHECKING:
    from langchain_hivemem.search.semantic_search import SemanticSearch

Key = TypeVar("Key", bound=Hashable)
Mode = Literal["hybrid", "keyword", "semantic"]

CANDIDATES = 100
"""How many of each side's best results are worth fusing."""
_MAX_QUERY_CHARACTERS = 10_000
_MARGIN = 5
_FEW_ITEMS = 5000
_COSINE_ERROR = 1e-5  # The index works in single precision.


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
    *,
    paged: bool = False,
) -> Ranking:
    """Score at least the best `wanted` items. With no query vector, words alone decide.

    An item that is not among either side's best can still beat some that are. If the results are
    `paged`, the search goes deeper until none can, so that each page sees the same order.
    """
    if not scope.items or scope.item_ids == [] or not wanted:
        return Ranking({}, Matches())
    query, wanted = query[:_MAX_QUERY_CHARACTERS], min(wanted, scope.items)
    meaning = semantic.prepare(query, progress) if semantic and mode != "keyword" else None
    if meaning and mode == "semantic":
        return Ranking(meaning.nearest(scope, wanted), Matches())
    depth, near = max(wanted * _MARGIN if paged and meaning else wanted, CANDIDATES), {}
    while True:
        # The index misses a few of the further items, which would shift the later pages.
        if meaning and paged and depth > CANDIDATES and scope.items <= _FEW_ITEMS:
            with database.read() as tx:
                near = dict.fromkeys(vectors.in_scope(tx, meaning.model, scope).values(), 0.0)
            depth = scope.items
        elif meaning:
            near = meaning.nearest(scope, depth)
        with database.read() as tx:
            weights = keyword_search.weigh(tx, scope, query)
            bounded = bool(near) and not paged
            matches = keyword_search.search(tx, scope, weights, depth, near, bounded=bounded)
        if not meaning:
            return Ranking(fuse(matches.scores, {}), matches)
        ids = sorted({*near, *matches.scores}, reverse=True)
        keyword = {item_id: matches.scores.get(item_id, 0.0) for item_id in ids}
        scores = fuse(keyword, meaning.cosines(scope, ids))
        beyond = _best_beyond(near, matches, depth)
        is_settled = beyond == -inf or sum(each > beyond for each in scores.values()) >= wanted
        if is_settled or not paged or depth >= scope.items:
            return Ranking(scores, matches)
        depth *= 4


def fuse(keyword: Mapping[Key, float], semantic: Mapping[Key, float]) -> dict[Key, float]:
    """Return `score` for each key, best first. Equal scores keep the order that they came in."""
    scores = {
        key: round(score(keyword.get(key, 0.0), semantic.get(key, 0.0)), 9)
        for key in {**keyword, **semantic}
    }
    return dict(sorted(scores.items(), key=lambda entry: -entry[1]))


def score(keyword: float, cosine: float) -> float:
    """Return the cosine, raised towards 1 by the words in common.

    `keyword` is BM25 as a share of `keywords.ceiling`. A text that holds each word once gets only
    about half of that, so the share is steepened.
    """
    return cosine + (1 - cosine) * (1 - (1 - min(keyword, 1.0)) ** 4)


def _best_beyond(near: Mapping[int, float], matches: Matches, depth: int) -> float:
    """Return the most that an item can score which neither side has proposed."""
    cosine = min(near.values()) + _COSINE_ERROR if len(near) >= depth else -inf
    # An item that has no vector yet counts with a cosine of 0.
    return score(matches.cutoff, max(cosine, _COSINE_ERROR)) if matches.cutoff else cosine
