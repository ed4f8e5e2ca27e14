"""Reading items and namespaces."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from langchain_hivemem.database import Database, Row, Transaction
from langchain_hivemem.database.sql import Sql, among, every, joined
from langchain_hivemem.errors import StorageError
from langchain_hivemem.search import postings
from langchain_hivemem.search.corpus import STORE, ItemSet
from langchain_hivemem.store.entries import (
    TOO_MANY_TAGS,
    Address,
    Namespace,
    StoredItem,
    decode_json,
    from_path,
    to_path,
)
from langchain_hivemem.store.filters import Need
from langchain_hivemem.utils.batches import batched
from langchain_hivemem.utils.text import from_stored, json_from_stored, json_to_stored, to_stored

EVER = -(2**63)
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


def stream(database: Database, prefixes: Sequence[Namespace], now: int) -> Iterator[StoredItem]:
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


def namespaces(tx: Transaction, prefix: Namespace, now: int) -> list[Namespace]:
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
