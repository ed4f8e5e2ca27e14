"""Which of the notes that match a query are returned."""

from collections.abc import Mapping

from langchain_hivemem.notes.entries import Stored
from langchain_hivemem.notes.keyword_search import Matches
from langchain_hivemem.notes.note import FoundBy

_RECENCY_POOL = 30  # A recent note is among this many of the best, or is the newest match of all.
_RECENCY_SHARE = 5  # One result in this many. Half of them cost much recall and gained nothing.
_ON_OWN_MERIT = 4
_NEIGHBOURS = (-2, -1, 1, 2)
_NEIGHBOUR_WEIGHT = 0.5


def choose(
    scores: Mapping[int, float],
    items: Mapping[int, Stored],
    matches: Matches,
    limit: int,
    *,
    neighbours: bool,
) -> dict[int, FoundBy]:
    """Return the most relevant and the most recent of the scored items, the best score first."""
    ranked = _best_first(scores, items)
    preferred = ranked
    if neighbours:
        preferred = [*ranked[:_ON_OWN_MERIT], *_best_first(_with_neighbours(scores, items), items)]
    recent = _recent(ranked, items, matches, limit)
    relevant = _first(preferred, limit)
    chosen = _first([*ranked[:1], *recent, *preferred], limit)
    return {
        each: "relevance" if each not in recent else "both" if each in relevant else "recency"
        for each in ranked
        if each in chosen
    }


def _recent(
    ranked: list[int], items: Mapping[int, Stored], matches: Matches, limit: int
) -> list[int]:
    if matches.newest is None:  # Every note is near a query to some degree, which makes no match.
        return []
    pool = [*ranked[: max(_RECENCY_POOL, limit)], *(one for one in ranked if one == matches.newest)]
    newest = _best_first(dict.fromkeys(pool, 0.0), items)[: limit // _RECENCY_SHARE]
    return [*(one for one in ranked if one == matches.newest_complete), *newest]


def _with_neighbours(scores: Mapping[int, float], items: Mapping[int, Stored]) -> dict[int, float]:
    """Raise each match that was written just before or after a good one, in the same session.

    Such notes tend to continue one thought, of which only one names the subject.
    """
    best = max(scores.values(), default=0.0) or 1.0
    raised = {}
    for item_id, score in scores.items():
        near = (item_id + step for step in _NEIGHBOURS if item_id + step in scores)
        support = [scores[other] for other in near if _together(items[item_id], items[other])]
        raised[item_id] = score + (best - score) * _NEIGHBOUR_WEIGHT * max([0, *support]) / best
    return raised


def _together(one: Stored, other: Stored) -> bool:
    session = one.value.get("session")
    same = session == other.value.get("session") and one.namespace == other.namespace
    return bool(session) and same


def _best_first(scores: Mapping[int, float], items: Mapping[int, Stored]) -> list[int]:
    """Of equal scores, the newer is first."""
    return sorted(scores, key=lambda one: (scores[one], items[one].created_at, one), reverse=True)


def _first(ids: list[int], count: int) -> set[int]:
    return set(list(dict.fromkeys(ids))[:count])
