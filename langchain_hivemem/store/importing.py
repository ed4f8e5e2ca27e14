"""Importing the items of another store, with their dates and their expiry."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from math import inf

from langgraph.store.base import BaseStore

from langchain_hivemem.core.lifecycle import UserErased
from langchain_hivemem.database import users
from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.store import entries, queries
from langchain_hivemem.store.catalog import Catalog, Entries, Lookup, LookupResults, run_guard
from langchain_hivemem.store.dataset import item_erasure_key, namespace_erasure_key
from langchain_hivemem.store.entries import Namespace, NewItem
from langchain_hivemem.transfer.loop import CopyResult, RecordSource, copy_records
from langchain_hivemem.transfer.readers import read_store
from langchain_hivemem.utils.batches import batched
from langchain_hivemem.utils.text import json_from_stored, json_to_stored

_ITEMS_PER_READ = 100
_ITEMS_PER_REPORT = 1000


def copy(
    target: Catalog, source: BaseStore | Catalog, fields: Sequence[str] = ("$",)
) -> CopyResult:
    """Copy the items that have not expired. If both stores have an item, the newer one is kept.

    `fields` are the fields to index. Items of another `Catalog` keep their own indexed text.
    """
    now = target.clock.now()
    if isinstance(source, Catalog):
        new_items = read_items(source, (), now)
    else:
        new_items = _convert_items(source, fields, now)
    try:
        # An empty name gives a temporary file, which SQLite deletes.
        with closing(sqlite3.connect("")) as spool:
            return copy_records(_SortedItems(new_items, spool, target), target.storage.progress)
    except sqlite3.Error as error:
        raise StorageError(
            f"cannot sort the items in a temporary file: {error}; free some disk space "
            "or set TMPDIR, and import again"
        ) from None


class _SortedItems(RecordSource[bytes, NewItem]):
    """Items in the order of their last update, because a listing follows the order of writing.

    They are sorted in `spool`, a temporary database, so that they need not fit in memory. For an
    encrypted target, they are encrypted there too.
    """

    name = "items"

    def __init__(
        self, new_items: Iterable[NewItem], spool: sqlite3.Connection, target: Catalog
    ) -> None:
        self._spool, self._target = spool, target
        spool.execute("CREATE TABLE items (address BLOB UNIQUE, updated_at INTEGER, item BLOB)")
        for number, item in enumerate(new_items):
            if number % _ITEMS_PER_REPORT == 0:
                target.storage.progress("Reading items", number, 0)
            spool.execute(
                "REPLACE INTO items VALUES (?, ?, ?)",
                (
                    json_to_stored([item.namespace, item.key]),
                    item.updated_at,
                    target.database.cipher.encrypt(json_to_stored(vars(item))),
                ),
            )

    def count(self) -> int:
        return int(self._spool.execute("SELECT COUNT(*) FROM items").fetchone()[0])

    def entries(self) -> Iterator[bytes]:
        rows = self._spool.execute("SELECT item FROM items ORDER BY updated_at, rowid")
        return (encoded for (encoded,) in rows)

    def size_of(self, encoded: bytes) -> int:
        return len(encoded)

    def read(self, encoded: bytes) -> NewItem:
        fields = json_from_stored(self._target.database.cipher.decrypt(encoded))
        return NewItem(**fields | {"namespace": tuple(fields["namespace"])})

    def write(self, batch: Sequence[NewItem]) -> CopyResult:
        total, batch = len(batch), self._without_erased(batch)
        keys: defaultdict[Namespace, set[str]] = defaultdict(set)
        for item in batch:
            keys[item.namespace].add(item.key)
        existing = 0

        def select_newer(stored: LookupResults) -> Entries:
            nonlocal existing
            updated_at = {
                (item.namespace, item.key): item.updated_at
                for namespace_items in stored.values()
                for item in namespace_items
            }
            existing = len(updated_at)
            return {
                (item.namespace, item.key): item
                for item in batch
                if updated_at.get((item.namespace, item.key), -inf) < (item.updated_at or 0)
            }

        lookups = {namespace: Lookup(keys[namespace]) for namespace in keys}
        try:
            self._target.revise(lookups, select_newer, run_guard())
        except UserErased:  # Like any other write of a run whose user was erased, it is dropped.
            return CopyResult()
        return CopyResult(new=len(batch) - existing, existing=existing, deleted=total - len(batch))

    def _without_erased(self, batch: Sequence[NewItem]) -> list[NewItem]:
        """Leave out the items that the target has erased or forgotten since their last update."""
        keys = [
            [
                item_erasure_key(item.namespace, item.key),
                *(
                    namespace_erasure_key(item.namespace[:n])
                    for n in range(1, len(item.namespace) + 1)
                ),
            ]
            for item in batch
        ]
        with self._target.database.read() as tx:
            times = users.erasure_times(tx, set(chain.from_iterable(keys)))
        return [
            item
            for item, item_keys in zip(batch, keys, strict=True)
            if all(times.get(key, -inf) < (item.updated_at or 0) for key in item_keys)
        ]


def _convert_items(source: BaseStore, fields: Sequence[str], now: int) -> Iterator[NewItem]:
    for item in read_store(source):
        if item.expires_at is not None and item.expires_at <= now:
            continue
        try:
            yield replace(
                entries.make_item(item.namespace, item.key, item.value, fields),
                ttl=entries.parse_minutes(item.ttl_minutes),
                created_at=item.created_at,
                updated_at=item.updated_at,
                expires_at=item.expires_at,
            )
        except ArgumentError as error:
            raise ArgumentError(
                f"the item {item.key!r:.100} in {item.namespace} cannot be stored: {error}. "
                "Nothing was imported."
            ) from None


def read_items(source: Catalog, prefix: Namespace, now: int) -> Iterator[NewItem]:
    """Yield the items under a prefix, in the form in which they can be written again."""
    for batch in batched(queries.stream_items(source.database, [prefix], now), _ITEMS_PER_READ):
        with source.database.read() as tx:
            texts = queries.texts_of(tx, [item.id for item in batch])
        for item in batch:
            if item.id in texts:  # Otherwise it was deleted after it was listed.
                yield NewItem(
                    namespace=item.namespace,
                    key=item.key,
                    value=item.value,
                    texts=texts[item.id],
                    ttl=item.ttl,
                    created_at=item.created_at,
                    updated_at=item.updated_at,
                    expires_at=item.expires_at,
                )
