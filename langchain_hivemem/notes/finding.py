"""Reading notes out of a catalog: by a query, by age, or by usefulness."""

from collections.abc import Iterator
from dataclasses import replace
from heapq import merge
from itertools import chain

from langchain_hivemem.notes import ranking
from langchain_hivemem.notes.catalog import Catalog, Mode, Selection
from langchain_hivemem.notes.entries import Stored
from langchain_hivemem.notes.note import FoundBy, is_note

Hit = tuple[Stored, float, FoundBy]


def search(catalog: Catalog, selection: Selection, query: str, mode: Mode, limit: int) -> list[Hit]:
    ranked = catalog.rank(selection, query, mode, limit)
    items = {key: item for key, item in catalog.load(ranked.scores).items() if is_current(item)}
    scores = {item_id: score for item_id, score in ranked.scores.items() if item_id in items}
    chosen = ranking.choose(scores, items, ranked.matches, limit, neighbours=mode == "hybrid")
    return [(items[item_id], scores[item_id], found_by) for item_id, found_by in chosen.items()]


def newest(catalog: Catalog, selection: Selection, expected: int) -> Iterator[Stored]:
    """Yield notes, superseded ones too, newest first."""
    return filter(is_note, catalog.newest(selection, expected, by_creation=True))


def by_usefulness(
    catalog: Catalog, selection: Selection, query: str, expected: int
) -> Iterator[Stored]:
    """Yield each current note once: matches, then decisions and solved errors, then the rest."""
    hits = search(catalog, selection, query, "hybrid", expected) if query.strip() else []
    decisions, errors = (
        newest(catalog, replace(selection, filter={"type": kind}), expected)
        for kind in ("decision", "error")
    )
    solved = (item for item in errors if item.value.get("solution"))
    settled = merge(decisions, solved, key=lambda item: (item.created_at, item.id), reverse=True)
    seen = set()
    for item in chain((hit[0] for hit in hits), settled, newest(catalog, selection, expected)):
        if is_current(item) and item.id not in seen:
            seen.add(item.id)
            yield item


def is_current(item: Stored) -> bool:
    return is_note(item) and not item.value.get("superseded_by")
