"""Searching and listing notes.

The store's index scores the notes. This module decides which of them a search returns: mostly the
best scores, plus some recent notes and some that were written next to a good match.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from heapq import merge
from itertools import chain
from math import inf

from langchain_hivemem.notes.note import FoundBy, is_note
from langchain_hivemem.search.index import Mode
from langchain_hivemem.search.postings import Matches
from langchain_hivemem.store.catalog import Catalog, ItemFilter
from langchain_hivemem.store.entries import StoredItem

# A note is chosen for its recency only if it is among this many best ones, or is the newest match.
_RECENCY_CANDIDATES = 30
_RESULTS_PER_RECENT_NOTE = 5  # Giving more of the results to recent notes would lower recall.
_TOP_RESULTS = 4  # This many results are chosen by their own score, whatever their neighbours'.
_NEIGHBOUR_OFFSETS = (-2, -1, 1, 2)
_NEIGHBOUR_WEIGHT = 0.5

Scores = Mapping[int, float]
Items = Mapping[int, StoredItem]
"""Both are keyed by item id. Item ids increase in the order of writing."""


@dataclass(frozen=True)
class NoteHit:
    item: StoredItem
    score: float
    found_by: FoundBy


def find_notes(
    catalog: Catalog,
    item_filter: ItemFilter,
    query: str,
    mode: Mode,
    limit: int,
    min_score: float = -inf,
) -> list[NoteHit]:
    """Return the most relevant and the most recent matches, the best score first."""
    ranking = catalog.rank(item_filter, query, mode, limit)
    scores = {item_id: score for item_id, score in ranking.scores.items() if score >= min_score}
    items = {item_id: item for item_id, item in catalog.load(scores).items() if _is_active(item)}
    scores = {item_id: score for item_id, score in scores.items() if item_id in items}
    chosen = _choose_results(scores, items, ranking.matches, limit, use_neighbours=mode == "hybrid")
    return [
        NoteHit(items[item_id], scores[item_id], found_by) for item_id, found_by in chosen.items()
    ]


def list_newest(catalog: Catalog, item_filter: ItemFilter, expected: int) -> Iterator[StoredItem]:
    """Yield notes, including superseded ones, newest first. `expected` sizes the first read."""
    return filter(is_note, catalog.newest(item_filter, expected, by_creation=True))


def list_pinned(catalog: Catalog, item_filter: ItemFilter, expected: int) -> Iterator[StoredItem]:
    """Yield the pinned notes that are not superseded, newest first."""
    pinned = list_newest(catalog, replace(item_filter, filter={"pinned": True}), expected)
    return filter(_is_active, pinned)


def list_by_importance(
    catalog: Catalog, item_filter: ItemFilter, expected: int
) -> Iterator[StoredItem]:
    """Yield the notes that are not superseded: facts, decisions and solved errors first."""
    facts, decisions, errors = (
        list_newest(catalog, replace(item_filter, filter={"type": note_type}), expected)
        for note_type in ("fact", "decision", "error")
    )
    solved_errors = (item for item in errors if item.value.get("solution"))
    important = merge(
        facts, decisions, solved_errors, key=lambda item: (item.created_at, item.id), reverse=True
    )
    seen_ids = set()
    for item in chain(important, list_newest(catalog, item_filter, expected)):
        if _is_active(item) and item.id not in seen_ids:
            seen_ids.add(item.id)
            yield item


def _is_active(item: StoredItem) -> bool:
    return is_note(item) and not item.value.get("superseded_by")


def _choose_results(
    scores: Scores, items: Items, matches: Matches, limit: int, *, use_neighbours: bool
) -> dict[int, FoundBy]:
    """Return the ids of the results, the best score first, and why each one was chosen."""
    ranked = _sort_by_score(scores, items)
    preferred = ranked
    if use_neighbours:
        boosted = _sort_by_score(_boost_neighbours(scores, items), items)
        preferred = [*ranked[:_TOP_RESULTS], *boosted]
    recent = _recent_matches(ranked, items, matches, limit)
    relevant = _first_distinct(preferred, limit)
    chosen = _first_distinct([*ranked[:1], *recent, *preferred], limit)

    def found_by(item_id: int) -> FoundBy:
        if item_id not in recent:
            return "relevance"
        return "both" if item_id in relevant else "recency"

    return {item_id: found_by(item_id) for item_id in ranked if item_id in chosen}


def _recent_matches(ranked: list[int], items: Items, matches: Matches, limit: int) -> list[int]:
    """Return the newest note that has all of the query's words, and then other recent matches."""
    if matches.newest is None:  # No note has a word of the query. A similar vector is not enough.
        return []
    candidates = ranked[: max(_RECENCY_CANDIDATES, limit)]
    if matches.newest in ranked:
        candidates.append(matches.newest)
    newest_first = _sort_by_score(dict.fromkeys(candidates, 0.0), items)
    complete = [item_id for item_id in ranked if item_id == matches.newest_complete]
    return [*complete, *newest_first[: limit // _RESULTS_PER_RECENT_NOTE]]


def _boost_neighbours(scores: Scores, items: Items) -> Scores:
    """Raise the score of a match that was written next to a good one in the same session.

    Such notes are often about the same subject, which only one of them names.
    """
    # Scores cluster near 1. Without cubing, a fair match would boost almost as much as the best.
    scores = {item_id: max(score, 0.0) ** 3 for item_id, score in scores.items()}
    best = max(scores.values(), default=0.0) or 1.0
    boosted = {}
    for item_id, score in scores.items():
        neighbour_scores = [
            scores[other_id]
            for offset in _NEIGHBOUR_OFFSETS
            if (other_id := item_id + offset) in scores
            and _is_same_session(items[item_id], items[other_id])
        ]
        support = max(neighbour_scores, default=0)
        boosted[item_id] = score + (best - score) * _NEIGHBOUR_WEIGHT * support / best
    return boosted


def _is_same_session(item: StoredItem, other: StoredItem) -> bool:
    session = item.value.get("session")
    is_same = session == other.value.get("session") and item.namespace == other.namespace
    return bool(session) and is_same


def _sort_by_score(scores: Scores, items: Items) -> list[int]:
    """Return the ids, the best score first. Among equal scores, the newer note comes first."""
    return sorted(
        scores,
        key=lambda item_id: (scores[item_id], items[item_id].created_at, item_id),
        reverse=True,
    )


def _first_distinct(ids: list[int], count: int) -> set[int]:
    return set(list(dict.fromkeys(ids))[:count])
