"""The store's SQL for items and namespaces. The index's own SQL is in the `search` package.

Each function runs in its caller's transaction, except `stream_items`. A caller that writes first
calls `lock`. An item that is overwritten gets a new row with a new id.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from langchain_hivemem.database import Database, Row, Transaction
from langchain_hivemem.database.backend import Frequent
from langchain_hivemem.database.cipher import AlteredData, Cipher
from langchain_hivemem.database.sql import Sql, among, as_table, either, every, joined
from langchain_hivemem.errors import StorageError
from langchain_hivemem.search import index, postings
from langchain_hivemem.search.corpus import STORE, ItemSet, next_ids
from langchain_hivemem.store.entries import (
    PROTECTED_ROOTS,
    TOO_MANY_TAGS,
    Address,
    Namespace,
    NewItem,
    StoredItem,
    decode_json,
    from_path,
    to_path,
)
from langchain_hivemem.store.filters import TagSet
from langchain_hivemem.utils.batches import batched
from langchain_hivemem.utils.text import from_stored, json_from_stored, json_to_stored, to_stored

INCLUDE_EXPIRED = -(2**63)
"""Pass this as `now` to include expired items. It is earlier than any expiry time."""

_PATH = "(SELECT path FROM store_namespaces WHERE id = item.namespace_id)"
_SELECT = (
    f"SELECT item.id, {_PATH}, item.key, item.value, item.created_at, item.updated_at, item.ttl,"
    " item.expires_at FROM store_items item"
)
LIVE = "item.deleted_at IS NULL AND (item.expires_at IS NULL OR item.expires_at > ?)"
# If at most this many items have a tag, their ids are listed. Otherwise, SQL tests each row for it.
_MAX_LISTED_ITEMS = 5000
_MAX_TEXT_CONDITIONS = 20
_MAX_TAGS = 20  # Each is a subquery, and SQLite limits the size of an expression.
_MAX_NAMESPACE_LOCKS = 16  # A write to more namespaces locks the whole store.
_ADDRESSES_PER_QUERY = 500

_StoredAddress = tuple[bytes, bytes]
"""A namespace's path and a key."""

_cached_from_path = lru_cache(maxsize=256)(from_path)


@dataclass(frozen=True)
class EncodedItem:
    """An item in its stored form. Items are encoded before their transaction opens."""

    item: NewItem
    path: bytes
    key: bytes
    value: bytes
    texts: bytes | None

    @classmethod
    def of(cls, item: NewItem, cipher: Cipher) -> "EncodedItem":
        texts = cipher.encrypt(json_to_stored(item.texts)) if item.texts else None
        value = cipher.encrypt(json_to_stored(item.value))
        return cls(item, to_path(item.namespace), to_stored(item.key), value, texts)


def item_set(
    tx: Transaction,
    prefixes: Sequence[Namespace],
    now: int,
    *,
    nested: bool = True,
    private: Sequence[Namespace] | None = None,
) -> ItemSet:
    """Return the set of the items in some namespaces and, if `nested`, in those under them.

    If `private` is given, the only private notes in the set are those under its prefixes.
    """
    where, parameters = joined(" OR ", [path_condition(prefix, nested) for prefix in prefixes])
    if private is not None:
        is_private, roots = either([path_condition(root, nested=True) for root in PROTECTED_ROOTS])
        allowed = (path_condition(prefix, nested=True) for prefix in private)
        is_visible, visible = either([(f"NOT {is_private}", roots), *allowed])
        where, parameters = f"({where}) AND {is_visible}", [*parameters, *visible]
    sql = f"SELECT id, item_count, length FROM store_namespaces WHERE {where}"
    return ItemSet.of(tx.all(sql, *parameters) if prefixes else [], now)


def narrow_by_tags(
    tx: Transaction, items: ItemSet, tag_sets: Sequence[TagSet]
) -> tuple[ItemSet, bool]:
    """Narrow a set to the items that have a tag from each tag set, as far as the index can.

    Also return whether every tag set was applied. If not, the caller has to test each item.
    """
    if not tag_sets:
        return items, True
    counts = postings.frequencies(tx, items, {TOO_MANY_TAGS}.union(*tag_sets))
    if TOO_MANY_TAGS in counts:
        return items, False
    sizes = {tag_set: sum(counts.get(tag, 0) for tag in tag_set) for tag_set in tag_sets}
    rarest_first = sorted(sizes, key=sizes.__getitem__)
    required = [tag for tag_set in rarest_first if len(tag_set) == 1 for tag in tag_set]
    alternatives = {tag_set for tag_set in tag_sets if len(tag_set) != 1}
    narrowed = replace(items, tags=required[:_MAX_TAGS])
    has_all_required = len(required) <= _MAX_TAGS
    rarest = rarest_first[0]
    if sizes[rarest] > _MAX_LISTED_ITEMS:
        return narrowed, has_all_required and not alternatives
    ids = postings.items_with_any(tx, narrowed, rarest)
    return replace(narrowed, item_ids=ids), has_all_required and alternatives <= {rarest}


def by_id(tx: Transaction, ids: Collection[int]) -> list[StoredItem]:
    """Return the items with these ids, including expired ones."""
    where, parameters = among(tx, "item.id", ids)
    sql = f"{_SELECT} WHERE {where} AND item.deleted_at IS NULL"
    return _parse_items(tx, tx.all(sql, *parameters)) if ids else []


def by_key(tx: Transaction, items: ItemSet, keys: Iterable[str]) -> list[StoredItem]:
    """Return the unexpired items with these keys in the set's namespaces."""
    where, parameters = among(tx, "item.namespace_id", items.namespace_ids)
    sql = f"{_SELECT} WHERE {where} AND {LIVE} AND item.key IN (...)"
    return _parse_items(tx, tx.all_in(sql, *parameters, items.now, values=map(to_stored, keys)))


def by_address(tx: Transaction, addresses: Iterable[Address], now: int) -> list[StoredItem]:
    """Return the unexpired items at these addresses."""
    keys: defaultdict[Namespace, set[bytes]] = defaultdict(set)
    for namespace, key in addresses:
        keys[namespace].add(to_stored(key))
    namespace_id = "SELECT id FROM store_namespaces WHERE path = ?"
    sql = f"{_SELECT} WHERE item.namespace_id = ({namespace_id}) AND {LIVE} AND item.key IN (...)"
    rows = []
    for namespace, stored_keys in keys.items():
        rows += tx.all_in(sql, to_path(namespace), now, values=stored_keys)
    return _parse_items(tx, rows)


def page(
    tx: Transaction, items: ItemSet, limit: int, *, by_creation: bool, after: StoredItem | None
) -> list[StoredItem]:
    """Return the newest items that follow `after`, ordered by creation or by last write."""
    where, parameters = items.where(tx, "item")
    where += " AND item.deleted_at IS NULL"  # The set's `item_ids` are from an earlier transaction.
    if after:
        where += " AND (item.created_at, item.id) < (?, ?)" if by_creation else " AND item.id < ?"
        parameters += [after.created_at, after.id] if by_creation else [after.id]
    order = "item.created_at DESC, item.id DESC" if by_creation else "item.id DESC"
    return _parse_items(
        tx, tx.all(f"{_SELECT} WHERE {where} ORDER BY {order} LIMIT ?", *parameters, limit)
    )


def stream_items(
    database: Database, prefixes: Sequence[Namespace], now: int
) -> Iterator[StoredItem]:
    """Yield the items that have not expired by `now`, in the order of their last write."""
    with database.read() as tx:
        where, parameters = among(tx, "namespace_id", item_set(tx, prefixes, now).namespace_ids)
        rows = tx.all(f"SELECT id FROM store_items WHERE {where}", *parameters)
    ids = sorted(item_id for (item_id,) in rows)
    for chunk in batched(ids, 100):
        with database.read() as tx:
            loaded = sorted(by_id(tx, chunk), key=lambda item: item.id)
        yield from (item for item in loaded if item.expires_at is None or item.expires_at > now)


def unindexed_ids(tx: Transaction, items: ItemSet, texts: Collection[str]) -> list[int]:
    """Return the ids of unindexed items, including all whose value contains one of `texts`."""
    position = "INSTR(value, ?)" if tx.dialect == "sqlite" else "POSITION(? IN value)"
    conditions = [items.where(tx, "item"), ("pending = 1 AND deleted_at IS NULL", [])]
    if len(texts) <= _MAX_TEXT_CONDITIONS:
        tests: list[Sql] = [(f"{position} > 0", [json_to_stored(text)]) for text in texts]
        contains_any, stored_texts = joined(" OR ", tests)
        conditions.append((f"({contains_any})", stored_texts))
    where, parameters = every(conditions)
    return [row[0] for row in tx.all(f"SELECT id FROM store_items item WHERE {where}", *parameters)]


def written_after(tx: Transaction, item_id: int, limit: int) -> list[tuple[int, Namespace]]:
    """Return the id and the namespace of up to `limit` items that are newer than `item_id`."""
    rows = tx.all(f"SELECT id, {_PATH} FROM store_items item WHERE id > ? LIMIT ?", item_id, limit)
    return [(newer_id, _cached_from_path(path)) for newer_id, path in rows]


def count_existing(tx: Transaction, ids: Collection[int]) -> int:
    """Return how many of these items have not been deleted."""
    where, parameters = among(tx, "id", ids)
    sql = f"SELECT COUNT(*) FROM store_items WHERE {where} AND deleted_at IS NULL"
    return tx.value(sql, *parameters) if ids else 0


def texts_of(tx: Transaction, ids: Collection[int]) -> dict[int, list[str]]:
    """Return the indexed texts of each item."""
    where, parameters = among(tx, "id", ids)
    rows = tx.all(f"SELECT id, texts FROM store_items WHERE {where}", *parameters)
    return {
        item_id: json_from_stored(tx.cipher.decrypt(texts)) if texts else []
        for item_id, texts in rows
    }


def decrypted_rows(tx: Transaction, ids: Collection[int]) -> list[Row]:
    """Return items as rows of `store_items` that are not indexed yet, and that never expire."""
    where, parameters = among(tx, "id", ids)
    rows = tx.all(
        "SELECT id, namespace_id, key, created_at, updated_at, ttl, value, texts FROM store_items"
        f" WHERE {where} AND deleted_at IS NULL",
        *parameters,
    )
    return [
        (*head, None, 0, _decrypt(tx, value), (texts and _decrypt(tx, texts)) or None, b"", 1, None)
        for *head, value, texts in rows
    ]


def list_namespaces(tx: Transaction, prefix: Namespace, now: int) -> list[Namespace]:
    """Return the namespaces, at or under a prefix, that contain an unexpired item."""
    where, parameters = path_condition(prefix, nested=True)
    live = f"SELECT 1 FROM store_items item WHERE item.namespace_id = space.id AND {LIVE}"
    sql = f"SELECT path FROM store_namespaces space WHERE {where} AND EXISTS ({live})"
    return [from_path(row[0]) for row in tx.all(sql, *parameters, now)]


def lock(tx: Transaction, namespaces: Collection[Namespace]) -> None:
    """Block other writes to these namespaces, and writes that lock the whole store."""
    are_few = len(namespaces) <= _MAX_NAMESPACE_LOCKS
    tx.lock(STORE.name, shared=are_few)
    for namespace in sorted(namespaces) if are_few else ():
        tx.lock(f"{STORE.name} {'.'.join(namespace)}")


class ItemChanges:
    """Items to insert or replace, and others to delete. No address may occur twice.

    `start` only sends statements, so that it can be a transaction's `first_step`.
    """

    def __init__(
        self,
        encoded: Sequence[EncodedItem],
        deleted: Iterable[Address],
        locked: Collection[Namespace],
    ) -> None:
        self._encoded, self._locked = encoded, locked
        self._removed = [(to_path(namespace), to_stored(key)) for namespace, key in deleted]
        self._lookups: list[Callable[[], list[Row]]] = []

    def start(self, tx: Transaction) -> None:
        """Lock the namespaces, and look up what is stored at the addresses, expired or not."""
        lock(tx, self._locked)
        addresses = [*((new.path, new.key) for new in self._encoded), *self._removed]
        self._lookups = [_look_up(tx, batch) for batch in batched(addresses, _ADDRESSES_PER_QUERY)]

    def finish(self, tx: Transaction, now: int) -> tuple[Callable[[], range], bool]:
        """Return a function for the new ids, and whether old items have to be purged."""
        encoded, found = self._encoded, [row for lookup in self._lookups for row in lookup()]
        namespace_ids = {path: namespace_id for path, _, namespace_id, _ in found}
        old_ids = {(path, key): item_id for path, key, _, item_id in found if item_id is not None}
        if new_paths := {new.path for new in encoded}.difference(namespace_ids):
            namespace_ids |= _add_namespaces(tx, new_paths)
        # The new items are counted first, because a namespace is deleted when its count reaches 0.
        index.count_added(tx, (namespace_ids[new.path] for new in encoded))

        created_at: dict[int | None, int] = {}
        must_purge = False
        if old_ids:
            where, parameters = among(tx, "id", old_ids.values())
            sql = f"SELECT id, created_at FROM store_items item WHERE {where} AND {LIVE}"
            unexpired = tx.send_query(sql, *parameters, now)
            must_purge = delete(tx, list(old_ids.values()), now)
            created_at = dict(unexpired())

        rows = []
        for new in encoded:
            created = created_at.get(old_ids.get((new.path, new.key)), now)
            rows.append(_item_row(tx, new, namespace_ids[new.path], created, now))
        # On PostgreSQL, this blocks other writers until the commit, so it comes last.
        return _insert(tx, "store_items", rows), must_purge


def delete(tx: Transaction, item_ids: Sequence[int], now: int) -> bool:
    """Delete items. Return whether some are only marked as deleted, and must be purged."""
    # A marked item frees its key. UTF-8 never uses the byte 0xFF, so no real key can collide.
    if tx.dialect == "sqlite":
        unique_key = "CAST(? || id AS BLOB)"
    else:
        unique_key = "? || CAST(CAST(id AS TEXT) AS BYTEA)"
    clear: Sql = (f"key = {unique_key}, value = ?, texts = NULL", [b"\xff", b"{}"])
    return bool(index.remove(tx, item_ids, now, also_set=[clear]))


def refresh(tx: Transaction, item_ids: Collection[int], now: int) -> None:
    """Restart the items' time to live."""
    where, parameters = among(tx, "id", item_ids)
    tx.send(f"UPDATE store_items SET expires_at = ? + ttl WHERE {where}", now, *parameters)


def path_condition(prefix: Namespace, nested: bool) -> Sql:
    path = to_path(prefix)
    if not nested:
        return "path = ?", [path]
    return "(path >= ? AND path < ?)", [path, path + b"\xff"]  # UTF-8 never uses 0xFF.


def _decrypt(tx: Transaction, data: bytes) -> bytes:
    """An altered value becomes empty, so that reading it reports its item as damaged."""
    try:
        return tx.cipher.decrypt(data)
    except AlteredData:
        return b""


def _parse_items(tx: Transaction, rows: list[Row]) -> list[StoredItem]:
    stored = []
    for item_id, path, key, content, *times in rows:
        namespace, key = _cached_from_path(path), from_stored(key)
        value = decode_json(_decrypt(tx, content))
        if not isinstance(value, dict):
            raise StorageError(f"the item {key!r} in {namespace} is damaged; delete it")
        stored.append(StoredItem(item_id, namespace, key, value, *times))
    return stored


def _item_row(
    tx: Transaction, new: EncodedItem, namespace_id: int, created_at: int, now: int
) -> Row:
    """Return a row of `store_items` without its id. The index later sets its length and terms."""
    item = new.item
    return (
        namespace_id,
        new.key,
        created_at if item.created_at is None else item.created_at,
        now if item.updated_at is None else item.updated_at,
        item.ttl,
        item.expires_at or (None if item.ttl is None else now + item.ttl),
        0,  # length
        new.value,
        new.texts,
        b"",  # terms
        0 if tx.cipher else 1,  # pending
        None,  # deleted_at
    )


def _look_up(tx: Transaction, addresses: Sequence[_StoredAddress]) -> Callable[[], list[Row]]:
    """Send a query for the addresses whose namespace exists, with its id and any item's id."""
    table, parameters = as_table(addresses)
    # The subquery and CROSS JOIN make both databases look each address up in an index.
    sql = (
        "SELECT path, column2, space.id,"
        " (SELECT id FROM store_items WHERE namespace_id = space.id AND key = column2)"
        f" FROM {table} address CROSS JOIN store_namespaces space WHERE path = column1"
    )
    return tx.send_query(Frequent(sql) if len(addresses) == 1 else sql, *parameters)


def _add_namespaces(tx: Transaction, paths: Collection[bytes]) -> dict[bytes, int]:
    """Insert empty namespaces, and return their ids."""
    ids = _insert(tx, "store_namespaces", [(path, 0, 0) for path in paths])
    return dict(zip(paths, ids(), strict=True))


def _insert(tx: Transaction, table: str, rows: Sequence[Row]) -> Callable[[], range]:
    """Insert rows that lack only their id. Return a function for the ids."""
    if len(rows) == 1:  # On PostgreSQL, this needs no round trip of its own.
        new_id = tx.insert_with_next_id(table, rows[0])
        return lambda: range(new_id(), new_id() + 1)
    ids = next_ids(tx, table, len(rows))
    tx.bulk_insert(table, [(row_id, *row) for row_id, row in zip(ids, rows, strict=True)])
    return lambda: ids
