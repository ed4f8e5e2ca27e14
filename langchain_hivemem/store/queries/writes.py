"""Writing and deleting items, with their postings and counts. Callers hold `lock`'s locks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.search.queries import postings, vectors
from langchain_hivemem.search.queries.counters import LOCK, next_ids
from langchain_hivemem.search.queries.scope import STORE, among
from langchain_hivemem.store.entries import Address, Namespace, NewItem, Terms, terms_of, to_path
from langchain_hivemem.store.queries import parts
from langchain_hivemem.utils.text import from_stored, json_to_stored, to_stored

_MAX_LOCKS = 16
_LARGE_ITEM_BYTES = 1_000_000


@dataclass(frozen=True)
class EncodedItem:
    item: NewItem
    key: bytes
    value: bytes
    texts: bytes | None
    terms: Terms | None
    """None if it is to be indexed after it is written."""


def encode(entries: Iterable[NewItem]) -> list[EncodedItem]:
    """Do the work that needs no transaction, with as many postings as a short one can add."""
    encoded, room = [], parts.STEP
    for entry in entries:
        value, terms = json_to_stored(entry.value), None
        if room > 0 and len(value) <= _LARGE_ITEM_BYTES:
            terms = terms_of(entry.value, entry.texts)
            room -= len(terms.repeats)
        texts = json_to_stored(entry.texts) if entry.texts else None
        encoded.append(
            EncodedItem(entry, to_stored(entry.key), value, texts, terms if room >= 0 else None)
        )
    return encoded


def lock(tx: Transaction, namespaces: Collection[Namespace]) -> None:
    """Keep out other writes to some namespaces, and those that take the whole store's lock."""
    are_few = len(namespaces) <= _MAX_LOCKS
    tx.lock(LOCK, shared=are_few)
    for namespace in sorted(namespaces) if are_few else ():
        tx.lock(f"{LOCK} {'.'.join(namespace)}")


def write(
    tx: Transaction, encoded: Sequence[EncodedItem], deleted: Iterable[Address], now: int
) -> tuple[range, bool]:
    """Delete some items, and write others over what is there. No address may come twice.

    Return the new ids, and whether postings of the old items are left to be removed.
    """
    keys: defaultdict[Namespace, set[bytes]] = defaultdict(set)
    for each in encoded:
        keys[each.item.namespace].add(each.key)
    written = set(keys)
    for namespace, key in deleted:
        keys[namespace].add(to_stored(key))
    spaces = _namespaces(tx, keys)
    old = _existing(tx, [(*spaces[namespace], keys[namespace]) for namespace in spaces])
    has_leftovers = delete(tx, [row[0] for row in old])
    names = {row[0]: namespace for namespace, row in spaces.items()}
    created = {(names[row[1]], row[2]): row[3] for row in old if row[4] is None or row[4] > now}
    space_ids = _namespace_ids(tx, written, None if old else spaces)
    # From here on a server's writers take turns, so the rest travels with the commit.
    ids = next_ids(tx, "items", len(encoded))
    items, rows = [], []
    for item_id, each in zip(ids, encoded, strict=True):
        item, space, length, listed = each.item, space_ids[each.item.namespace], 0, b""
        start = _given(item.created_at, created.get((item.namespace, each.key), now))
        end = None if item.ttl is None else now + item.ttl
        times = (start, _given(item.updated_at, now), item.ttl, item.expires_at or end)
        if terms := each.terms:
            length, listed = terms.length, parts.listed(terms.repeats)
            rows += [(space, term, start, item_id, n, length) for term, n in terms.repeats.items()]
        items.append((item_id, space, each.key, *times, length, each.value, each.texts, listed))
    tx.load("store_items", items)
    postings.add(tx, STORE, [(item[1], item[7]) for item in items], rows)
    return ids, has_leftovers


def delete(tx: Transaction, item_ids: Collection[int]) -> bool:
    """Delete items. Return whether their postings and vectors are left to be removed."""
    if not item_ids:
        return False
    where, parameters = among(tx, "id", item_ids)
    items = tx.all(
        "SELECT namespace_id, length, created_at, id, terms,"
        " (SELECT MIN(part) FROM store_parts WHERE item_id = store_items.id)"
        f" FROM store_items WHERE {where}",
        *parameters,
    )
    tx.send(f"DELETE FROM store_items WHERE {where}", *parameters)
    if sum(item[4].count(b" ") + 1 for item in items) > parts.STEP:
        postings.remove(tx, STORE, items, [])
        parts.retire(tx, [(item[3], item[0], item[2], item[4], item[5]) for item in items])
        return True
    rows = [
        (space, term, created_at, item_id)
        for space, _, created_at, item_id, terms, _ in items
        for term in from_stored(terms).split()
    ]
    postings.remove(tx, STORE, items, rows)
    vectors.delete_of(tx, item_ids)
    return any(item[5] is not None for item in items)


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
    added = dict(zip(missing, next_ids(tx, "namespaces", len(missing)), strict=True))
    tx.load("store_namespaces", [(added[each], to_path(each), 0, 0) for each in added])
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
