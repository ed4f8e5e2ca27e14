"""Deleting, expiring and exporting the store's items."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from langchain_hivemem.core.lifecycle import Dataset, Record
from langchain_hivemem.core.scope import Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Transaction, users
from langchain_hivemem.database.sql import Sql, among, every
from langchain_hivemem.search import index
from langchain_hivemem.search.corpus import STORE
from langchain_hivemem.store import queries
from langchain_hivemem.store.entries import Namespace, StoredItem


class ItemDataset(Dataset):
    """The items in and under some namespaces, including expired ones.

    Items have no owner: the application chooses the namespaces, so the caller's user is ignored.
    """

    name = "items"
    table = "store_items"
    lock = STORE.name
    batch_size = 500

    def __init__(self, storage: Storage, prefixes: Sequence[Namespace] = ((),)) -> None:
        super().__init__(storage)
        self._prefixes = prefixes
        # The store does not know which user's data the application keeps in its own namespaces.
        self.has_untracked_data = any(prefixes)

    def prefixes(self, selection: Selection) -> Sequence[Namespace]:
        """Return the namespaces to look in. A subclass can derive them from the selection."""
        return self._prefixes

    def where(self, tx: Transaction, selection: Selection) -> Sql:
        conditions: list[Sql] = [("deleted_at IS NULL", [])]
        if () not in (prefixes := self.prefixes(selection)):
            namespace_ids = queries.item_set(tx, prefixes, queries.INCLUDE_EXPIRED).namespace_ids
            conditions.append(among(tx, "namespace_id", namespace_ids))
        if selection.expired_at is not None:
            conditions.append(("expires_at <= ?", [selection.expired_at]))
        if selection.idle_since is not None:  # Items expire only by their own TTL.
            conditions.append(("FALSE", []))
        return every(conditions)

    def mark_deleted(self, tx: Transaction, selection: Selection, keys: Sequence[Any]) -> int:
        where, parameters = every([among(tx, "id", keys), self.where(tx, selection)])
        rows = tx.all(f"SELECT id FROM store_items WHERE {where}", *parameters)
        queries.delete(tx, [item_id for (item_id,) in rows], self.storage.clock.now())
        return len(rows)

    def erasure_keys(self, selection: Selection) -> list[bytes]:
        prefixes = filter(None, self.prefixes(selection))
        return [*super().erasure_keys(selection), *map(namespace_erasure_key, prefixes)]

    def has_marked(self, tx: Transaction) -> bool:
        return bool(index.marked_items(tx, 1))

    def purge(self, tx: Transaction) -> None:
        index.purge_some(tx)

    def clean_up(self, *, erase: bool) -> None:
        if erase:
            index.erase_store_vectors(self.storage, in_combined=self.has_untracked_data)

    def export(self, selection: Selection) -> Iterator[Record]:
        stored = queries.stream_items(
            self.storage.database, self.prefixes(selection), queries.INCLUDE_EXPIRED
        )
        return map(self.record_of, stored)

    def record_of(self, item: StoredItem) -> Record:
        """Return an item as it appears in an export."""
        return {
            "namespace": list(item.namespace),
            "key": item.key,
            "value": item.value,
            "created_at": _format_time(item.created_at),
            "updated_at": _format_time(item.updated_at),
            "expires_at": None if item.expires_at is None else _format_time(item.expires_at),
        }


def namespace_erasure_key(prefix: Namespace) -> bytes:
    return users.digest("namespace", *prefix)


def item_erasure_key(namespace: Namespace, key: str) -> bytes:
    return users.digest("item", *namespace, key)


def _format_time(microseconds: int) -> str:
    return (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=microseconds)).isoformat()
