"""Counting, exporting and deleting all that is under some namespaces, expired items too."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from math import inf
from time import monotonic
from typing import Any

from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.search.queries.counters import LOCK
from langchain_hivemem.store.entries import Namespace
from langchain_hivemem.store.queries import items, parts, writes

STEP = 500
_HURRIED_SECONDS = 0.5


def count(database: Database, prefixes: Sequence[Namespace]) -> int:
    with database.read() as tx:
        return items.scope_of(tx, prefixes, items.EVER).items


def delete(database: Database, prefixes: Sequence[Namespace]) -> int:
    """Delete the items, with their postings and vectors, and return how many there were."""
    return _delete(
        database, lambda tx: items.ids_in(tx, items.scope_of(tx, prefixes, items.EVER), STEP)
    )


def delete_expired(database: Database, now: int, *, hurried: bool = False) -> int:
    """Delete the items that have expired: all, or if `hurried` as many as half a second allows."""
    deadline = monotonic() + _HURRIED_SECONDS if hurried else inf
    return _delete(database, lambda tx: items.expired(tx, now, STEP), deadline)


def export(database: Database, prefixes: Sequence[Namespace]) -> Iterator[dict[str, Any]]:
    """Yield each item as JSON can hold it, the first written first."""
    for item in items.stream(database, prefixes, items.EVER):
        yield {
            "namespace": list(item.namespace),
            "key": item.key,
            "value": item.value,
            "created_at": _iso(item.created_at),
            "updated_at": _iso(item.updated_at),
            "expires_at": None if item.expires_at is None else _iso(item.expires_at),
        }


def labelled(database: Database, label: str) -> list[Namespace]:
    """Return the namespaces that have `label` as one of their labels."""
    with database.read() as tx:
        return sorted(each for each in items.namespaces(tx, (), items.EVER) if label in each)


def _delete(
    database: Database, some: Callable[[Transaction], list[int]], deadline: float = inf
) -> int:
    deleted = 0
    with database.read() as tx:
        has_more = bool(some(tx)) or parts.has_leftovers(tx)
    while has_more and monotonic() < deadline:
        with database.write(LOCK) as tx:
            if not (has_more := parts.remove_leftovers(tx)):
                ids = some(tx)
                has_more = writes.delete(tx, ids) or len(ids) == STEP
                deleted += len(ids)
    return deleted


def _iso(stamp: int) -> str:
    return (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=stamp)).isoformat()
