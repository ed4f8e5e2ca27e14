"""Which notes a prompt is given: the pinned ones, then the most useful, with a user's own share."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from math import inf

from langchain_hivemem.core.clock import Clock
from langchain_hivemem.notes import finding, prompt
from langchain_hivemem.notes.note import Note, from_item
from langchain_hivemem.store.catalog import Catalog, ItemFilter
from langchain_hivemem.store.entries import StoredItem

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
        for item in finding.pinned(self._catalog, self._visible, self._most):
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

    def _useful(self, selection: ItemFilter, hits: Iterable[finding.Hit]) -> Iterator[Note]:
        yield from (self._note(item, score) for item, score, _ in hits)
        yield from map(self._note, finding.by_importance(self._catalog, selection, self._most))

    def _search(self, selection: ItemFilter) -> list[finding.Hit]:
        if not self._query.strip():
            return []
        return finding.search(self._catalog, selection, self._query, "hybrid", self._most)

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
