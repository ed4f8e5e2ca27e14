"""Reading items and namespaces.

Writing and deleting items. Callers hold `lock`'s locks.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from langchain_hivemem.database import Database, Row, Transaction
from langchain_hivemem.database.sql import Sql, among, every, joined
from langchain_hivemem.errors import StorageError
from langchain_hivemem.search import index, postings
from langchain_hivemem.search.corpus import STORE, ItemSet, next_ids
from langchain_hivemem.store.entries import (
    TOO_MANY_TAGS,
    Address,
    Namespace,
    NewItem,
    StoredItem,
    decode_json,
    from_path,
    to_path,
)
from langchain_hivemem.store.filters import Need
from langchain_hivemem.utils.batches import batched
from langchain_hivemem.utils.text import from_stored, json_from_stored, json_to_stored, to_stored

INCLUDE_EXPIRED = -(2**63)
"""A time at which no item has expired."""

_PATH = "(SELECT path FROM store_namespaces WHERE id = item.namespace_id)"
_SELECT = (
    f"SELECT item.id, {_PATH}, item.key, item.value, item.created_at, item.updated_at, item.ttl,"
    " item.expires_at FROM store_items item"
)
_LIVE = "item.deleted_at IS NULL AND (item.expires_at IS NULL OR item.expires_at > ?)"
# Up to this many items with a tag are listed at once, instead of being picked out of the rest.
_FEW = 5000
_FEW_TEXTS = 20
_MAX_TAGS = 20  # Each is a subquery, and SQLite limits the size of an expression.

_namespace = lru_cache(maxsize=256)(from_path)


def item_set(
    tx: Transaction, prefixes: Sequence[Namespace], now: int, *, nested: bool = True
) -> ItemSet:
    """Return the scope of some namespaces, and if `nested` of all that lie under them."""
    where, parameters = joined(" OR ", [_under(prefix, nested) for prefix in prefixes])
    sql = f"SELECT id, items, length FROM store_namespaces WHERE {where}"
    return ItemSet.of(STORE, tx.all(sql, *parameters) if prefixes else [], now)


def tagged(tx: Transaction, items: ItemSet, needs: Sequence[Need]) -> tuple[ItemSet, bool]:
    """Narrow a set to the items that meet `needs`. Say whether every one of them was applied."""
    if not needs:
        return items, True
    counts = postings.frequencies(tx, items, {TOO_MANY_TAGS}.union(*needs))
    if TOO_MANY_TAGS in counts:
        return items, False
    sizes = {need: sum(counts.get(tag, 0) for tag in need) for need in needs}
    rarest, choices = min(sizes, key=sizes.__getitem__), {n for n in needs if len(n) != 1}
    tags = [tag for need in sorted(sizes, key=sizes.__getitem__) if len(need) == 1 for tag in need]
    narrowed, are_all = replace(items, tags=tags[:_MAX_TAGS]), len(tags) <= _MAX_TAGS
    if sizes[rarest] > _FEW:
        return narrowed, are_all and not choices
    ids = {item_id for _, item_id, _ in postings.of_terms(tx, narrowed, rarest)}
    return replace(narrowed, item_ids=list(ids)), are_all and choices <= {rarest}


def by_id(tx: Transaction, ids: Collection[int]) -> list[StoredItem]:
    where, parameters = among(tx, "item.id", ids)
    sql = f"{_SELECT} WHERE {where} AND item.deleted_at IS NULL"
    return _stored(tx.all(sql, *parameters)) if ids else []


def by_key(tx: Transaction, items: ItemSet, keys: Iterable[str]) -> list[StoredItem]:
    where, parameters = among(tx, "item.namespace_id", items.namespace_ids)
    sql = f"{_SELECT} WHERE {where} AND {_LIVE} AND item.key IN (...)"
    return _stored(tx.all_in(sql, *parameters, items.now, values=map(to_stored, keys)))


def by_address(tx: Transaction, addresses: Iterable[Address], now: int) -> list[StoredItem]:
    keys: defaultdict[Namespace, set[bytes]] = defaultdict(set)
    for namespace, key in addresses:
        keys[namespace].add(to_stored(key))
    space = "SELECT id FROM store_namespaces WHERE path = ?"
    sql = f"{_SELECT} WHERE item.namespace_id = ({space}) AND {_LIVE} AND item.key IN (...)"
    return _stored(
        [row for each in keys for row in tx.all_in(sql, to_path(each), now, values=keys[each])]
    )


def page(
    tx: Transaction, items: ItemSet, limit: int, *, by_creation: bool, after: StoredItem | None
) -> list[StoredItem]:
    """Return the newest items past `after`, by when they were created or last written."""
    where, parameters = items.where(tx, "item")
    if after:
        where += " AND (item.created_at, item.id) < (?, ?)" if by_creation else " AND item.id < ?"
        parameters += [after.created_at, after.id] if by_creation else [after.id]
    order = "item.created_at DESC, item.id DESC" if by_creation else "item.id DESC"
    return _stored(tx.all(f"{_SELECT} WHERE {where} ORDER BY {order} LIMIT ?", *parameters, limit))


def stream_items(
    database: Database, prefixes: Sequence[Namespace], now: int
) -> Iterator[StoredItem]:
    """Yield the items that have not expired by `now`, the first written first."""
    with database.read() as tx:
        where, parameters = among(tx, "namespace_id", item_set(tx, prefixes, now).namespace_ids)
        rows = tx.all(f"SELECT id FROM store_items WHERE {where}", *parameters)
    ids = sorted(item_id for (item_id,) in rows)
    for chunk in batched(ids, 100):
        with database.read() as tx:
            found = sorted(by_id(tx, chunk), key=lambda item: item.id)
        yield from (item for item in found if item.expires_at is None or item.expires_at > now)


def unindexed(tx: Transaction, items: ItemSet, texts: Collection[str]) -> list[int]:
    """Return items that are not indexed yet, at least those whose value holds one of `texts`."""
    position = "INSTR(value, ?)" if tx.dialect == "sqlite" else "POSITION(? IN value)"
    conditions = [items.where(tx, "item"), ("pending = 1 AND deleted_at IS NULL", [])]
    if len(texts) <= _FEW_TEXTS:
        holds, needles = joined(" OR ", [(f"{position} > 0", [json_to_stored(t)]) for t in texts])
        conditions.append((f"({holds})", needles))
    where, parameters = every(conditions)
    return [row[0] for row in tx.all(f"SELECT id FROM store_items item WHERE {where}", *parameters)]


def after(tx: Transaction, item_id: int, limit: int) -> list[tuple[int, Namespace]]:
    """Return the id and the namespace of items that were written after another."""
    rows = tx.all(f"SELECT id, {_PATH} FROM store_items item WHERE id > ? LIMIT ?", item_id, limit)
    return [(later, _namespace(path)) for later, path in rows]


def count_of(tx: Transaction, ids: Collection[int]) -> int:
    """Return how many of some items are still there."""
    where, parameters = among(tx, "id", ids)
    sql = f"SELECT COUNT(*) FROM store_items WHERE {where} AND deleted_at IS NULL"
    return tx.value(sql, *parameters) if ids else 0


def texts_of(tx: Transaction, ids: Collection[int]) -> dict[int, list[str]]:
    where, parameters = among(tx, "id", ids)
    rows = tx.all(f"SELECT id, texts FROM store_items WHERE {where}", *parameters)
    return {item_id: json_from_stored(texts) if texts else [] for item_id, texts in rows}


def list_namespaces(tx: Transaction, prefix: Namespace, now: int) -> list[Namespace]:
    where, parameters = _under(prefix, nested=True)
    live = f"SELECT 1 FROM store_items item WHERE item.namespace_id = space.id AND {_LIVE}"
    sql = f"SELECT path FROM store_namespaces space WHERE {where} AND EXISTS ({live})"
    return [from_path(row[0]) for row in tx.all(sql, *parameters, now)]


def _under(prefix: Namespace, nested: bool) -> Sql:
    path = to_path(prefix)
    if not nested:
        return "path = ?", [path]
    return "(path >= ? AND path < ?)", [path, path + b"\xff"]  # UTF-8 never has that byte.


def _stored(rows: list[Row]) -> list[StoredItem]:
    stored = []
    for item_id, path, key, content, *times in rows:
        namespace, key, value = _namespace(path), from_stored(key), decode_json(content)
        if not isinstance(value, dict):
            raise StorageError(f"the item {key!r} in {namespace} is damaged; delete it")
        stored.append(StoredItem(item_id, namespace, key, value, *times))
    return stored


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
