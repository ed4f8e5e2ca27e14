"""Which of the notes that match a query are returned, and in what order."""

from collections.abc import Mapping

from langchain_hivemem.notes.entries import Stored
from langchain_hivemem.notes.keyword_search import Matches
from langchain_hivemem.notes.note import FoundBy

RECENCY_POOL = 30
"""A recent note must be among this many of the most relevant, or else the newest match of all."""
_RECENCY_SHARE = 5  # One result in this many. Half of them cost much recall and gained nothing.
_NEIGHBOURS = (-2, -1, 1, 2)
_NEIGHBOUR_WEIGHT = 0.5


def with_neighbours(scores: Mapping[int, float], items: Mapping[int, Stored]) -> dict[int, float]:
    """Raise each match that was written just before or after a good one, in the same session.

    Such notes tend to continue one thought, of which only one names the subject. A note closes at
    most half of its gap to the best score, so the best match stays first.
    """
    best = max(scores.values(), default=0.0)
    if best <= 0:
        return dict(scores)
    raised = {}
    for item_id, score in scores.items():
        near = (item_id + step for step in _NEIGHBOURS if item_id + step in scores)
        support = [scores[other] for other in near if _together(items[item_id], items[other])]
        raised[item_id] = score + (best - score) * _NEIGHBOUR_WEIGHT * max([0, *support]) / best
    return raised


def choose(
    scores: Mapping[int, float], items: Mapping[int, Stored], matches: Matches, limit: int
) -> dict[int, FoundBy]:
    """Return the most relevant and the most recent of the scored items, most relevant first."""

    def age(item_id: int) -> tuple[int, int]:
        return -items[item_id].created_at, -item_id

    ranked = sorted(scores, key=lambda item_id: (-scores[item_id], age(item_id)))
    pool = {*ranked[: max(RECENCY_POOL, limit)], *({matches.newest} & scores.keys())}
    recent = sorted(filter(None, pool), key=age)[: limit // _RECENCY_SHARE]
    if limit > 1 and matches.newest_complete and matches.newest_complete in scores:
        recent.insert(0, matches.newest_complete)
    # The best match first: it is the one result that recency never displaces.
    chosen = set(list(dict.fromkeys([*ranked[:1], *recent, *ranked]))[:limit])
    relevant = set(ranked[:limit])
    return {
        each: "relevance" if each not in recent else "both" if each in relevant else "recency"
        for each in ranked
        if each in chosen
    }


def _together(one: Stored, other: Stored) -> bool:
    session = one.value.get("session")
    return bool(session) and (one.namespace, session) == (
        other.namespace,
        other.value.get("session"),
    )
