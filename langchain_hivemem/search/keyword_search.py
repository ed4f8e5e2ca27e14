"""Finding items by their words, with BM25."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from langchain_hivemem.database import Transaction
from langchain_hivemem.search import keywords
from langchain_hivemem.search.queries import postings
from langchain_hivemem.search.queries.scope import Scope

_MAX_TERMS = 32
_POSTINGS_BUDGET = 4000
_COMPLETE_MATCHES = 10
_MAX_FALLBACKS = 8
_FORM_CANDIDATES = 200
_MAX_FORMS = 4
_FORM_WEIGHT = 0.5


@dataclass(frozen=True)
class Weights:
    """What a query looks for in one scope."""

    rarities: Mapping[str, float]
    """The weight of each term that some item holds, the rarest first."""
    counts: Mapping[str, int]
    """How many items hold each of them."""
    ceiling: float
    """The most that an item could score, if it held even the words that none does."""
    is_whole: bool
    """Whether each of the query's words is held by some item."""


@dataclass(frozen=True)
class Matches:
    scores: Mapping[int, float] = field(default_factory=dict)
    """BM25, as a share of the most that the query could score. The best come first."""
    newest: int | None = None
    """The newest item with any of the query's words."""
    newest_complete: int | None = None
    """The newest item with all of them."""
    cutoff: float = 0.0
    """No item that was left out scores more, unless the search was bounded."""


def weigh(tx: Transaction, scope: Scope, query: str) -> Weights:
    """Weigh a query's terms. A word that no item holds falls back on its stored forms."""
    words = keywords.query_words(query)
    held = postings.frequencies(tx, scope, words)
    missing = [word for term, word in words.items() if term not in held]
    forms = {form for word in missing[:_MAX_FALLBACKS] for form in _forms(tx, scope, word)}
    counts = held | postings.frequencies(tx, scope, forms)
    rarest = sorted(counts, key=lambda term: (counts[term], term))[:_MAX_TERMS]
    rarities = {
        term: keywords.rarity(counts[term], scope.items) * (1 if term in held else _FORM_WEIGHT)
        for term in rarest
    }
    asked = [rarities[term] for term in rarest if term in held]
    ceiling = keywords.ceiling([*asked, len(missing) * keywords.rarity(0, scope.items)])
    return Weights(rarities, {term: counts[term] for term in rarest}, ceiling, not missing)


def search(
    tx: Transaction,
    scope: Scope,
    weights: Weights,
    depth: int,
    near: Collection[int] = (),
    *,
    bounded: bool = False,
) -> Matches:
    """Score the best `depth` items, the newest that match, and those `near` in meaning.

    If `bounded`, very common words add to the scores of items found in other ways, but find only
    the newest that hold them.
    """
    if not (rarities := weights.rarities):
        return Matches()
    complete = []
    if weights.is_whole:
        complete = postings.newest_with_all(tx, scope, list(rarities), _COMPLETE_MATCHES)
    newest = postings.newest_with_any(tx, scope, rarities)
    unscored = {*complete, *near, *([newest] if newest else [])}

    everything: dict[str, int | None] = dict.fromkeys(rarities)
    reads = _within_budget(weights.counts, depth) if bounded else everything
    scores = postings.best(tx, scope, rarities, reads, depth)
    cutoff = min(scores.values()) if len(scores) == depth else 0.0
    if reads != everything:
        unscored, scores = {*unscored, *scores}, {}
    if unscored := unscored - scores.keys():
        scores |= postings.scores(tx, scope, rarities, unscored)
    shares = {item_id: score / weights.ceiling for item_id, score in scores.items()}
    return Matches(shares, newest, next(iter(complete), None), cutoff / weights.ceiling)


def _forms(tx: Transaction, scope: Scope, word: str) -> list[str]:
    root = keywords.root(word)
    stored = postings.beginning_with(tx, scope, root, _FORM_CANDIDATES) if root else []
    return sorted((term for term in stored if keywords.is_form(term, word)), key=len)[:_MAX_FORMS]


def _within_budget(counts: Mapping[str, int], depth: int) -> dict[str, int | None]:
    """Read whole lists, rarest first, and then the newest of the first that does not fit."""
    reads: dict[str, int | None] = {}
    left = _POSTINGS_BUDGET
    for term, count in counts.items():
        if count > max(left, depth):
            return {**reads, term: max(left, depth)}
        reads[term], left = None, left - count
    return reads
