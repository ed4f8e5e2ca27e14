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


@dataclass(frozen=True)
class Matches:
    scores: Mapping[int, float] = field(default_factory=dict)
    newest: int | None = None
    """The newest item with any of the query's words."""
    newest_complete: int | None = None
    """The newest item with all of them."""


def search(
    tx: Transaction, scope: Scope, query: str, depth: int, near: Collection[int] = ()
) -> Matches:
    """Score the best `depth` items, and the newest that match.

    `near` holds the items that are close in meaning. Given those, the time has a bound: very
    common words then add to the scores of items found in other ways, but find none themselves.
    """
    terms = keywords.query_terms(query)
    counts = postings.frequencies(tx, scope, terms)
    rarest = sorted(counts, key=lambda term: (counts[term], term))[:_MAX_TERMS]
    if not rarest:
        return Matches()
    rarities = {term: keywords.rarity(counts[term], scope.items) for term in rarest}
    complete = []
    if len(counts) == len(terms):
        complete = postings.newest_with_all(tx, scope, rarest, _COMPLETE_MATCHES)
    newest = postings.newest_with_any(tx, scope, rarest)
    unscored = {*complete, *([newest] if newest else [])}

    everything: dict[str, int | None] = dict.fromkeys(rarest)
    reads = _within_budget({term: counts[term] for term in rarest}, depth) if near else everything
    scores = postings.best(tx, scope, rarities, reads, depth)
    if reads != everything:
        unscored, scores = {*unscored, *scores, *near}, {}
    if unscored := unscored - scores.keys():
        scores |= postings.scores(tx, scope, rarities, unscored)
    return Matches(scores, newest, next(iter(complete), None))


def _within_budget(counts: Mapping[str, int], depth: int) -> dict[str, int | None]:
    """Read whole lists, rarest first, and then the newest of the first that does not fit."""
    reads: dict[str, int | None] = {}
    left = _POSTINGS_BUDGET
    for term, count in counts.items():
        if count > max(left, depth):
            return {**reads, term: max(left, depth)}
        reads[term], left = None, left - count
    return reads
