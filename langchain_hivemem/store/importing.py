"""Copying the items of another store, with their dates and their expiry."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from langgraph.store.base import BaseStore

from langchain_hivemem.database.copying import Tally
from langchain_hivemem.database.erasures import UserErased
from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.store import entries, options, sources
from langchain_hivemem.store.catalog import Catalog, Entries, run_guard
from langchain_hivemem.store.entries import NewItem
from langchain_hivemem.store.lookups import Found, Lookup
from langchain_hivemem.store.namespaces import Namespace
from langchain_hivemem.store.queries import items
from langchain_hivemem.utils.batches import Progress, batched, batched_by_size
from langchain_hivemem.utils.text import json_from_stored, json_to_stored

_BATCH_BYTES = 100_000


def copy(
    catalog: Catalog, source: BaseStore | Catalog, fields: Sequence[str], progress: Progress
) -> Tally:
    """Copy the items that have not expired. Another catalog's keep the texts they are found by.

    Of two versions of an item, the later one is kept.
    """
    now, copied = catalog.clock.now(), Tally()
    given = _of_catalog(source, now) if isinstance(source, Catalog) else _of(source, fields, now)
    # A listing gives the last written first, so they are written in the order of their dates. They
    # wait for that in a temporary file, which SQLite deletes.
    with closing(sqlite3.connect("")) as spool, suppress(UserErased):
        try:
            total = _spool(spool, given, progress)
            rows = spool.execute("SELECT item FROM items ORDER BY updated_at, rowid")
            for batch in batched_by_size((row[0] for row in rows), len, _BATCH_BYTES):
                progress("Copying items", copied.new + copied.known, total)
                new = _write(catalog, [_unspooled(row) for row in batch])
                copied = Tally(copied.new + new, copied.known + len(batch) - new)
        except sqlite3.Error as error:
            raise StorageError(
                f"cannot sort the items in a temporary file: {error}; free some space, "
                "or set TMPDIR, and import again"
            ) from None
        progress("Copying items", total, total)
    return copied


def _of(source: BaseStore, fields: Sequence[str], now: int) -> Iterator[NewItem]:
    for item in sources.read(source):
        if item.expires_at is not None and item.expires_at <= now:
            continue
        try:
            yield replace(
                entries.checked(item.namespace, item.key, item.value, fields),
                ttl=options.microseconds(item.ttl_minutes),
                created_at=item.created_at,
                updated_at=item.updated_at,
                expires_at=item.expires_at,
            )
        except ArgumentError as error:
            raise ArgumentError(
                f"the item {item.key!r:.100} in {item.namespace} cannot be stored: {error}. "
                "Nothing was imported."
            ) from None


def _of_catalog(source: Catalog, now: int) -> Iterator[NewItem]:
    for batch in batched(items.stream(source.database, [()], now), 100):
        with source.database.read() as tx:
            texts = items.texts_of(tx, [item.id for item in batch])
        for item in batch:
            if item.id in texts:
                times = item.ttl, item.created_at, item.updated_at, item.expires_at
                yield NewItem(item.namespace, item.key, item.value, texts[item.id], *times)


def _spool(spool: sqlite3.Connection, given: Iterable[NewItem], progress: Progress) -> int:
    spool.execute("CREATE TABLE items (address BLOB UNIQUE, updated_at INTEGER, item BLOB)")
    for number, item in enumerate(given):
        if number % 1000 == 0:
            progress("Reading items", number, 0)
        address, whole = json_to_stored([item.namespace, item.key]), json_to_stored(vars(item))
        spool.execute("REPLACE INTO items VALUES (?, ?, ?)", (address, item.updated_at, whole))
    return int(spool.execute("SELECT COUNT(*) FROM items").fetchone()[0])


def _unspooled(row: bytes) -> NewItem:
    fields = json_from_stored(row)
    return NewItem(**fields | {"namespace": tuple(fields["namespace"])})


def _write(catalog: Catalog, batch: Sequence[NewItem]) -> int:
    """Write the items that the catalog lacks or has an older version of. Count the first kind."""
    keys: defaultdict[Namespace, set[str]] = defaultdict(set)
    for item in batch:
        keys[item.namespace].add(item.key)
    new = 0

    def plan(found: Found) -> Entries:
        nonlocal new
        there = {(i.namespace, i.key): i.updated_at for each in found.values() for i in each}
        new = len(batch) - len(there)
        return {
            (item.namespace, item.key): item
            for item in batch
            if there.get((item.namespace, item.key), items.EVER) < (item.updated_at or 0)
        }

    catalog.revise({namespace: Lookup(keys[namespace]) for namespace in keys}, plan, run_guard())
    return new
