"""Writing and deleting items. Callers hold `lock`'s locks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.database.sql import among
from langchain_hivemem.search import index
from langchain_hivemem.search.corpus import STORE, next_ids
from langchain_hivemem.store.entries import Address, Namespace, NewItem, to_path
from langchain_hivemem.utils.text import json_to_stored, to_stored

_MAX_LOCKS = 16


@dataclass(frozen=True)
class EncodedItem:
    """An item in its stored form. Items are encoded before their transaction opens."""

    item: NewItem
    key: bytes
    value: bytes
    texts: bytes | None

    @classmethod
    def of(cls, item: NewItem) -> "EncodedItem":
        texts = json_to_stored(item.texts) if item.texts else None
        return cls(item, to_stored(item.key), json_to_stored(item.value), texts)


def lock(tx: Transaction, namespaces: Collection[Namespace]) -> None:
    """Keep out other writes to some namespaces, and those that take the whole store's lock."""
    are_few = len(namespaces) <= _MAX_LOCKS
    tx.lock(STORE.name, shared=are_few)
    for namespace in sorted(namespaces) if are_few else ():
        tx.lock(f"{STORE.name} {'.'.join(namespace)}")


def write(
    tx: Transaction, encoded: Sequence[EncodedItem], deleted: Iterable[Address], now: int
) -> tuple[range, bool]:
    """Delete some items, and write others over what is there. No address may come twice.

    Return the new ids, and whether old items are left to be purged.
    """
    keys: defaultdict[Namespace, set[bytes]] = defaultdict(set)
    for each in encoded:
        keys[each.item.namespace].add(each.key)
    written = set(keys)
    for namespace, key in deleted:
        keys[namespace].add(to_stored(key))
    spaces = _namespaces(tx, keys)
    old = _existing(tx, [(*spaces[namespace], keys[namespace]) for namespace in spaces])
    must_purge = delete(tx, [row[0] for row in old], now)
    names = {row[0]: namespace for namespace, row in spaces.items()}
    created = {(names[row[1]], row[2]): row[3] for row in old if row[4] is None or row[4] > now}
    space_ids = _namespace_ids(tx, written, None if old else spaces)
    # From here on a server's writers take turns, so the rest travels with the commit.
    ids, rows = next_ids(tx, "store_items", len(encoded)), []
    for item_id, new in zip(ids, encoded, strict=True):
        item = new.item
        created_at = _given(item.created_at, created.get((item.namespace, new.key), now))
        expires_at = item.expires_at or (None if item.ttl is None else now + item.ttl)
        times = (created_at, _given(item.updated_at, now), item.ttl, expires_at)
        # The index fills in the length and the terms, and then clears `pending`.
        content = (0, new.value, new.texts, b"", 1, None)
        rows.append((item_id, space_ids[item.namespace], new.key, *times, *content))
    tx.bulk_insert("store_items", rows)
    index.count_added(tx, STORE, (space_ids[new.item.namespace] for new in encoded))
    return ids, must_purge


def delete(tx: Transaction, item_ids: Sequence[int], now: int) -> bool:
    """Delete items. Return whether some are only marked as deleted, and must be purged."""
    marked = index.remove(tx, STORE, item_ids, now)
    tx.run_many(
        "UPDATE store_items SET key = ?, value = ?, texts = NULL WHERE id = ?",
        # This frees the key. No real key starts with a byte that UTF-8 never uses.
        [(b"\xff%d" % item_id, b"{}", item_id) for item_id in marked],
    )
    return bool(marked)


def refresh(tx: Transaction, item_ids: Collection[int], now: int) -> None:
    """Start the items' time to live again."""
    where, parameters = among(tx, "id", item_ids)
    tx.send(f"UPDATE store_items SET expires_at = ? + ttl WHERE {where}", now, *parameters)


def _given(time: int | None, default: int) -> int:
    return default if time is None else time


def _namespaces(tx: Transaction, namespaces: Iterable[Namespace]) -> dict[Namespace, Row]:
    """Return the id and the number of items of each namespace that exists."""
    by_path = {to_path(namespace): namespace for namespace in namespaces}
    sql = "SELECT path, id, items FROM store_namespaces WHERE path IN (...)"
    return {by_path[row[0]]: row[1:] for row in tx.all_in(sql, values=by_path)}


def _namespace_ids(
    tx: Transaction, namespaces: Collection[Namespace], known: dict[Namespace, Row] | None
) -> dict[Namespace, int]:
    found = _namespaces(tx, namespaces) if known is None else known
    missing = [namespace for namespace in namespaces if namespace not in found]
    added = dict(zip(missing, next_ids(tx, "store_namespaces", len(missing)), strict=True))
    tx.bulk_insert("store_namespaces", [(added[each], to_path(each), 0, 0) for each in added])
    return {namespace: row[0] for namespace, row in found.items()} | added


def _existing(tx: Transaction, wanted: Sequence[Row]) -> list[Row]:
    """Return the items that have a wanted key, given each namespace's id, size and keys."""
    sql = "SELECT id, namespace_id, key, created_at, expires_at FROM store_items WHERE"
    # A namespace that is not much larger than what is asked of it is read whole.
    whole = {space: keys for space, size, keys in wanted if size <= 4 * len(keys)}
    where, parameters = among(tx, "namespace_id", whole)
    rows = tx.all(f"{sql} {where}", *parameters) if whole else []
    rows = [row for row in rows if row[2] in whole[row[1]]]
    for space, _, keys in wanted:
        if space not in whole:
            rows += tx.all_in(f"{sql} namespace_id = ? AND key IN (...)", space, values=keys)
    return rows
