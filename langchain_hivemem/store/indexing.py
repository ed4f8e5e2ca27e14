"""Bringing the keyword index up to date, in transactions that are all short.

A small write indexes itself. A large one commits its items first, and is indexed here. So are
items that an older version indexed. Any process can take over: a search first finishes what its
namespaces lack, or if that is much, has it done in the background.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from langchain_hivemem.database import Database, Row
from langchain_hivemem.search.queries.counters import LOCK
from langchain_hivemem.search.queries.scope import Scope, among
from langchain_hivemem.store.entries import INDEXED, terms_of
from langchain_hivemem.store.queries import items, parts
from langchain_hivemem.store.queries.parts import Reindexing
from langchain_hivemem.utils.batches import Progress, batched, batched_by_size
from langchain_hivemem.utils.text import from_stored

_TASK = "Indexing words"
_READ_BYTES = 1_000_000
_ITEM_COST = 4  # Rewriting an item's row takes about as long as this many postings.
# What a search indexes itself, in a few seconds. One large item can hold many more distinct words.
_FEW_ITEMS, _FEW_BYTES, _LARGE_BYTES = 10_000, 2_000_000, 100_000


def is_quick(database: Database, scope: Scope) -> bool:
    """Say whether `catch_up` has so little to do that a search can wait for it."""
    with database.read() as tx:
        if scope.items - parts.count_indexed(tx, scope) > _FEW_ITEMS:
            return False
        waiting = parts.unindexed(tx, among(tx, "namespace_id", scope.namespace_ids))
        sizes = [parts.leftover_bytes(tx), *(size for _, size in waiting)]
    return sum(sizes) <= _FEW_BYTES and max(sizes) <= _LARGE_BYTES


def catch_up(database: Database, scope: Scope, progress: Progress) -> None:
    """Index whatever is not yet indexed in a scope's namespaces."""
    remove_leftovers(database, partial(progress, _TASK, 0, 0))
    with database.read() as tx:
        waiting = parts.unindexed(tx, among(tx, "namespace_id", scope.namespace_ids))
    # Newest first. A writer that is still at work begins at the other end.
    _index(database, waiting[::-1], progress)


def index_new(database: Database, ids: range, progress: Progress) -> None:
    """Index the items of one write."""
    with database.read() as tx:
        waiting = parts.unindexed(tx, ("id >= ? AND id < ?", [ids.start, ids.stop]))
    _index(database, waiting, progress)


def remove_leftovers(database: Database, report: Callable[[], None] = lambda: None) -> None:
    """Remove the postings and vectors that large deletions have left."""
    with database.read() as tx:
        has_more = parts.has_leftovers(tx)
    while has_more:
        report()
        with database.write(LOCK) as tx:
            has_more = parts.remove_leftovers(tx)


def _index(database: Database, waiting: Sequence[Row], progress: Progress) -> None:
    done = 0
    for group in batched_by_size(waiting, lambda row: row[1], _READ_BYTES):
        with database.read() as tx:
            rows = parts.sources(tx, [row[0] for row in group])
        for jobs in batched_by_size(map(_job, rows), lambda job: job.size + _ITEM_COST, parts.STEP):
            report = partial(progress, _TASK, done, len(waiting))
            report()
            done += len(jobs)
            if jobs[0].size > parts.STEP:
                _index_in_parts(database, jobs[0], report)
            else:
                with database.write(LOCK) as tx:
                    parts.replace(tx, jobs)


def _index_in_parts(database: Database, job: Reindexing, report: Callable[[], None]) -> None:
    with database.write(LOCK) as tx:
        parts.strip(tx, job)
    remove_leftovers(database, report)
    # Sorted, so that each part goes to few pages, and is the same in every process.
    terms = sorted(term for term in job.new.repeats if term != INDEXED)
    for number, part in enumerate(batched(terms, parts.STEP)):
        report()
        with database.write(LOCK) as tx:
            parts.add(tx, job, number, part)
    with database.write(LOCK) as tx:
        parts.finish(tx, job)


def _job(row: Row) -> Reindexing:
    item_id, space, created_at, old_terms, old_length, value, texts, has_parts = row
    new = terms_of(_readable(value, {}), _readable(texts, []))
    old = {*from_stored(old_terms).split(), INDEXED}
    only_marks = old_length == new.length and old == new.repeats.keys()
    return Reindexing(item_id, space, created_at, old_terms, old_length, new, only_marks, has_parts)


def _readable(stored: bytes | None, empty: Any) -> Any:
    """A damaged item is named when it is read. It must not hold up the index of the others."""
    found = items.decoded(stored) if stored else None
    return found if isinstance(found, type(empty)) else empty
