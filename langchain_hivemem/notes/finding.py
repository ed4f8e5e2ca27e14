"""Which notes a read returns: by a query, by age, or by importance."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from heapq import merge
from itertools import chain
from math import inf

from langchain_hivemem.notes.note import FoundBy, is_note
from langchain_hivemem.search.keyword_search import Matches
from langchain_hivemem.search.ranking import Mode
from langchain_hivemem.store.catalog import Catalog, ItemFilter
from langchain_hivemem.store.entries import StoredItem

Hit = tuple[StoredItem, float, FoundBy]

_RECENCY_POOL = 30  # A recent note is among this many of the best, or is the newest match of all.
_RECENCY_SHARE = 5  # One result in this many goes to a recent note. More would cost recall.
_ON_OWN_MERIT = 4  # So many of the best results are chosen without regard to their neighbours.
_NEIGHBOURS = (-2, -1, 1, 2)
_NEIGHBOUR_WEIGHT = 0.5


def search(
    catalog: Catalog,
    selection: ItemFilter,
    query: str,
    mode: Mode,
    limit: int,
    min_score: float = -inf,
) -> list[Hit]:
    ranked = catalog.rank(selection, query, mode, limit)
    passing = {item_id: score for item_id, score in ranked.scores.items() if score >= min_score}
    items = {key: item for key, item in catalog.load(passing).items() if is_current(item)}
    scores = {item_id: score for item_id, score in passing.items() if item_id in items}
    chosen = choose(scores, items, ranked.matches, limit, neighbours=mode == "hybrid")
    return [(items[item_id], scores[item_id], found_by) for item_id, found_by in chosen.items()]


def newest(catalog: Catalog, selection: ItemFilter, expected: int) -> Iterator[StoredItem]:
    """Yield notes, superseded ones too, newest first."""
    return filter(is_note, catalog.newest(selection, expected, by_creation=True))


def pinned(catalog: Catalog, selection: ItemFilter, expected: int) -> Iterator[StoredItem]:
    """Yield the current notes that are pinned, newest first."""
    found = newest(catalog, replace(selection, filter={"pinned": True}), expected)
    return filter(is_current, found)


def by_importance(catalog: Catalog, selection: ItemFilter, expected: int) -> Iterator[StoredItem]:
    """Yield each current note once: facts, decisions and solved errors, then the rest."""
    facts, decisions, errors = (
        newest(catalog, replace(selection, filter={"type": kind}), expected)
        for kind in ("fact", "decision", "error")
    )
    solved = (item for item in errors if item.value.get("solution"))
    settled = merge(
        facts, decisions, solved, key=lambda item: (item.created_at, item.id), reverse=True
    )
    seen = set()
    for item in chain(settled, newest(catalog, selection, expected)):
        if is_current(item) and item.id not in seen:
            seen.add(item.id)
            yield item


def is_current(item: StoredItem) -> bool:
    return is_note(item) and not item.value.get("superseded_by")


def choose(
    scores: Mapping[int, float],
    items: Mapping[int, StoredItem],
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
    ranked: list[int], items: Mapping[int, StoredItem], matches: Matches, limit: int
) -> list[int]:
    if matches.newest is None:  # A match takes a word in common, not just some nearness.
        return []
    pool = [*ranked[: max(_RECENCY_POOL, limit)], *(one for one in ranked if one == matches.newest)]
    newest = _best_first(dict.fromkeys(pool, 0.0), items)[: limit // _RECENCY_SHARE]
    return [*(one for one in ranked if one == matches.newest_complete), *newest]


def _with_neighbours(
    scores: Mapping[int, float], items: Mapping[int, StoredItem]
) -> dict[int, float]:
    """Raise each match that was written just before or after a good one, in the same session.

    Such notes tend to continue one thought, of which only one names the subject.
    """
    # Scores crowd towards 1, so a fair match would lend nearly as much as the best one.
    scores = {item_id: max(score, 0.0) ** 3 for item_id, score in scores.items()}
    best = max(scores.values(), default=0.0) or 1.0
    raised = {}
    for item_id, score in scores.items():
        near = (item_id + step for step in _NEIGHBOURS if item_id + step in scores)
        support = [scores[other] for other in near if _together(items[item_id], items[other])]
        raised[item_id] = score + (best - score) * _NEIGHBOUR_WEIGHT * max([0, *support]) / best
    return raised


def _together(one: StoredItem, other: StoredItem) -> bool:
    session = one.value.get("session")
    same = session == other.value.get("session") and one.namespace == other.namespace
    return bool(session) and same


def _best_first(scores: Mapping[int, float], items: Mapping[int, StoredItem]) -> list[int]:
    """Of equal scores, the newer is first."""
    return sorted(scores, key=lambda one: (scores[one], items[one].created_at, one), reverse=True)


def _first(ids: list[int], count: int) -> set[int]:
    return set(list(dict.fromkeys(ids))[:count])
