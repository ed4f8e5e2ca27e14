"""Reading items and namespaces."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from langchain_hivemem.conventions.batches import batched
from langchain_hivemem.conventions.text import from_stored, json_from_stored, to_stored
from langchain_hivemem.database import Database, Row, Transaction
from langchain_hivemem.errors import StorageError
from langchain_hivemem.search.queries import postings
from langchain_hivemem.search.queries.scope import Scope, Sql, among, joined
from langchain_hivemem.store.entries import StoredItem
from langchain_hivemem.store.namespaces import Namespace, from_path, to_path

EVER = -(2**63)
"""A time at which no item has expired."""

_SELECT = (
    "SELECT item.id, (SELECT path FROM store_namespaces WHERE id = item.namespace_id), item.key,"
    " item.value, item.created_at, item.updated_at, item.ttl, item.expires_at"
    " FROM store_items item"
)
_LIVE = "(item.expires_at IS NULL OR item.expires_at > ?)"
# Up to this many items with a tag are listed at once, instead of being picked out of the rest.
_FEW = 5000

_namespace = lru_cache(maxsize=256)(from_path)


def scope_of(
    tx: Transaction, prefixes: Sequence[Namespace], now: int, *, nested: bool = True
) -> Scope:
    """Return the scope of some namespaces, and if `nested` of all that lie under them."""
    where, parameters = joined(" OR ", [_under(prefix, nested) for prefix in prefixes])
    sql = f"SELECT id, items, length FROM store_namespaces WHERE {where}"
    rows = tx.all(sql, *parameters) if prefixes else []
    items, length = sum(row[1] for row in rows), sum(row[2] for row in rows)
    return Scope([row[0] for row in rows], items, max(length / max(items, 1), 1), now)


def tagged(tx: Transaction, scope: Scope, tags: Collection[str]) -> Scope:
    """Narrow a scope to the items that have all of `tags`."""
    if not tags:
        return scope
    counts = postings.frequencies(tx, scope, tags)
    rarest = min(tags, key=lambda tag: counts.get(tag, 0))
    narrowed = replace(scope, tags=tags)
    if counts.get(rarest, 0) > _FEW:
        return narrowed
    return replace(narrowed, item_ids=postings.holders(tx, narrowed, [rarest]))


def by_id(tx: Transaction, ids: Collection[int]) -> list[StoredItem]:
    where, parameters = among(tx, "item.id", ids)
    return _stored(tx.all(f"{_SELECT} WHERE {where}", *parameters)) if ids else []


def by_key(tx: Transaction, scope: Scope, keys: Iterable[str]) -> list[StoredItem]:
    where, parameters = among(tx, "item.namespace_id", scope.namespace_ids)
    sql = f"{_SELECT} WHERE {where} AND {_LIVE} AND item.key IN (...)"
    return _stored(tx.all_in(sql, *parameters, scope.now, values=map(to_stored, keys)))


def page(
    tx: Transaction, scope: Scope, limit: int, *, by_creation: bool, after: StoredItem | None
) -> list[StoredItem]:
    """Return the newest items past `after`, by when they were created or last written."""
    where, parameters = scope.where(tx, "item")
    if after:
        where += " AND (item.created_at, item.id) < (?, ?)" if by_creation else " AND item.id < ?"
        parameters += [after.created_at, after.id] if by_creation else [after.id]
    order = "item.created_at DESC, item.id DESC" if by_creation else "item.id DESC"
    return _stored(tx.all(f"{_SELECT} WHERE {where} ORDER BY {order} LIMIT ?", *parameters, limit))


def ids_in(tx: Transaction, scope: Scope, limit: int = 2**62) -> list[int]:
    """Return the ids of items in a scope's namespaces, expired ones too."""
    where, parameters = among(tx, "namespace_id", scope.namespace_ids)
    rows = tx.all(f"SELECT id FROM store_items WHERE {where} LIMIT ?", *parameters, limit)
    return [row[0] for row in rows]


def stream(database: Database, prefixes: Sequence[Namespace], now: int) -> Iterator[StoredItem]:
    """Yield the items that have not expired by `now`, the first written first."""
    with database.read() as tx:
        ids = sorted(ids_in(tx, scope_of(tx, prefixes, now)))
    for chunk in batched(ids, 100):
        with database.read() as tx:
            found = sorted(by_id(tx, chunk), key=lambda item: item.id)
        yield from (item for item in found if item.expires_at is None or item.expires_at > now)


def expired(tx: Transaction, now: int, limit: int) -> list[int]:
    rows = tx.all("SELECT id FROM store_items WHERE expires_at <= ? LIMIT ?", now, limit)
    return [row[0] for row in rows]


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
    for item_id, path, key, value, *times in rows:
        namespace, key = _namespace(path), from_stored(key)
        try:
            stored.append(StoredItem(item_id, namespace, key, json_from_stored(value), *times))
        except ValueError:
            raise StorageError(f"the item {key!r} in {namespace} is damaged; delete it") from None
    return stored
