"""Which notes a read returns: by a query, by age, or by importance.

Which notes a prompt is given: the pinned ones, then the most useful, with a user's own share.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from heapq import merge
from itertools import chain, takewhile
from math import inf

from langchain_hivemem.core.clock import Clock
from langchain_hivemem.notes import prompt
from langchain_hivemem.notes.note import FoundBy, Note, from_item, is_note
from langchain_hivemem.search.index import Mode
from langchain_hivemem.search.postings import Matches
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


_RELATED_SCORE = 0.3
# The room in a lean context for notes that the query is not about. A provider cannot cache such a
# context, so each turn pays for all of it.
_LEAN_SHARED_TOKENS = 120
_LEAN_OWN_TOKENS = 200


class ContextChoice:
    """The choice for one query. `own` selects the user's notes among the `visible`, if any."""

    def __init__(
        self,
        catalog: Catalog,
        clock: Clock,
        visible: ItemFilter,
        own: ItemFilter | None,
        query: str,
        max_tokens: int,
    ) -> None:
        self._catalog, self._clock = catalog, clock
        self._visible, self._own = visible, own
        self._query, self._max_tokens = query, max_tokens
        self._most = max_tokens // prompt.MIN_LINE_TOKENS + 1
        self._read: dict[tuple[str | None, str], StoredItem] = {}
        self._hits = self._search(visible)
        self._related = self._related_score()

    def lines(self, *, lean: bool) -> list[prompt.NoteLine]:
        """Return the pinned notes, in up to half of the room, and then the most useful.

        Past the pinned ones, a note of the user's own is next whenever theirs have had less room.
        """
        page = prompt.NotePage(self._max_tokens)
        for item in pinned(self._catalog, self._visible, self._most):
            if not page.add(self._note(item), self._max_tokens // 2):
                break
        leading = len(page.lines)
        spare = {
            True: _LEAN_OWN_TOKENS if lean else inf,
            False: _LEAN_SHARED_TOKENS if lean else inf,
        }

        def affordable(note: Note) -> bool:
            return self._is_related(note) or spare[note.user_id is not None] > 0

        useful, own = (
            takewhile(affordable, filter(page.lacks, notes))
            for notes in (self._useful(self._visible, self._hits), self._useful_own())
        )
        owed = 0
        while note := _first_of((own, useful) if owed > 0 else (useful, own)):
            if not (cost := page.add(note)):
                break
            owed += cost if note.user_id is None else -cost
            spare[note.user_id is not None] -= 0 if self._is_related(note) else cost
        return [replace(line, leads=n < leading) for n, line in enumerate(page.lines)]

    def item_of(self, line: prompt.NoteLine) -> StoredItem:
        return self._read[line.note.user_id, line.note.id]

    def _useful_own(self) -> Iterator[Note]:
        if self._own is None:
            return
        hits = [hit for hit in self._hits if hit[0].namespace in self._own.prefixes]
        yield from (self._note(item, score) for item, score, _ in hits if score >= self._related)
        # Search the user's notes alone only if shared ones may have crowded related ones out.
        relevant = [score for _, score, found_by in self._hits if found_by != "recency"]
        crowded = len(self._hits) == self._most and min(relevant) >= self._related
        yield from self._useful(self._own, self._search(self._own) if crowded else [])

    def _useful(self, selection: ItemFilter, hits: Iterable[Hit]) -> Iterator[Note]:
        yield from (self._note(item, score) for item, score, _ in hits)
        yield from map(self._note, by_importance(self._catalog, selection, self._most))

    def _search(self, selection: ItemFilter) -> list[Hit]:
        if not self._query.strip():
            return []
        return search(self._catalog, selection, self._query, "hybrid", self._most)

    def _related_score(self) -> float:
        """Return the score from which a note is about the query."""
        are_all_high = self._hits and self._hits[-1][1] >= _RELATED_SCORE
        return self._catalog.threshold(_RELATED_SCORE) if are_all_high else _RELATED_SCORE

    def _is_related(self, note: Note) -> bool:
        return note.score is not None and note.score >= self._related

    def _note(self, item: StoredItem, score: float | None = None) -> Note:
        note = replace(from_item(item, self._clock), score=score)
        self._read[note.user_id, note.id] = item
        return note


def _first_of(sources: Iterable[Iterator[Note]]) -> Note | None:
    return next((note for source in sources for note in source), None)
