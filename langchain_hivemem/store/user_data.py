"""Counting, exporting and deleting all that is under some namespaces, expired items too."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from langchain_hivemem.database import Database
from langchain_hivemem.search.queries.counters import LOCK
from langchain_hivemem.store.namespaces import Namespace
from langchain_hivemem.store.queries import items, writes


def count(database: Database, prefixes: Sequence[Namespace]) -> int:
    with database.read() as tx:
        return items.scope_of(tx, prefixes, items.EVER).items


def delete(database: Database, prefixes: Sequence[Namespace]) -> int:
    """Delete the items, with their postings and vectors, and return how many there were."""
    deleted = 0
    while count(database, prefixes):
        with database.write(LOCK) as tx:
            ids = items.ids_in(tx, items.scope_of(tx, prefixes, items.EVER), 1000)
            writes.delete(tx, ids)
        deleted += len(ids)
    return deleted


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


def _iso(stamp: int) -> str:
    return (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=stamp)).isoformat()
