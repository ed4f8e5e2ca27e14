"""Writing and deleting items, with their postings and counts. Callers hold `counters.LOCK`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from langchain_hivemem.conventions.batches import batched
from langchain_hivemem.conventions.text import from_stored, json_to_stored, to_stored
from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.search.queries import postings, vectors
from langchain_hivemem.search.queries.counters import next_ids
from langchain_hivemem.search.queries.scope import STORE, among
from langchain_hivemem.store.entries import Address, NewItem
from langchain_hivemem.store.namespaces import Namespace, to_path

_CHUNK = 2000  # Bounds the postings that a large write holds in memory.


def put(tx: Transaction, entries: Sequence[NewItem], now: int) -> range:
    """Write entries, no two at one address, over what is there. Return their ids."""
    created = remove(tx, [(entry.namespace, entry.key) for entry in entries], now)
    ids = next_ids(tx, "items", len(entries))
    spaces = {space: _namespace_id(tx, space) for space in {entry.namespace for entry in entries}}
    for chunk in batched(zip(ids, entries, strict=True), _CHUNK):
        items, rows = [], []
        for item_id, entry in chunk:
            space, words = spaces[entry.namespace], entry.words()
            terms, length = {**words, **entry.tags()}, words.total()
            start = entry.created_at
            if start is None:
                start = created.get((entry.namespace, entry.key), now)
            times = (start, now, entry.ttl, None if entry.ttl is None else now + entry.ttl)
            texts = json_to_stored(entry.texts) if entry.texts else None
            content = (json_to_stored(entry.value), texts, to_stored(" ".join(terms)))
            items.append((item_id, space, to_stored(entry.key), *times, length, *content))
            rows += [(space, term, start, item_id, n, length) for term, n in terms.items()]
        tx.run_many("INSERT INTO store_items VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", items)
        postings.add(tx, STORE, [(item[1], item[7]) for item in items], rows)
    return ids


def remove(tx: Transaction, addresses: Iterable[Address], now: int) -> dict[Address, int]:
    """Delete the items at some addresses. Return when those not yet expired were created."""
    keys: defaultdict[Namespace, list[bytes]] = defaultdict(list)
    for namespace, key in addresses:
        keys[namespace].append(to_stored(key))
    sql = (
        "SELECT id, key, created_at, expires_at FROM store_items WHERE namespace_id ="
        " (SELECT id FROM store_namespaces WHERE path = ?) AND key IN (...)"
    )
    rows: list[Row] = [
        (namespace, *row)
        for namespace in keys
        for row in tx.all_in(sql, to_path(namespace), values=keys[namespace])
    ]
    delete(tx, [row[1] for row in rows])
    return {
        (namespace, from_stored(key)): created_at
        for namespace, _, key, created_at, expires_at in rows
        if expires_at is None or expires_at > now
    }


def delete(tx: Transaction, item_ids: Collection[int]) -> None:
    for chunk in batched(item_ids, _CHUNK):
        where, parameters = among(tx, "id", chunk)
        columns = "namespace_id, length, created_at, id, terms"
        items = tx.all(f"SELECT {columns} FROM store_items WHERE {where}", *parameters)
        rows = [
            (space, term, created_at, item_id)
            for space, _, created_at, item_id, terms in items
            for term in from_stored(terms).split()
        ]
        tx.run(f"DELETE FROM store_items WHERE {where}", *parameters)
        postings.remove(tx, STORE, items, rows)
        vectors.delete_of(tx, chunk)


def refresh(tx: Transaction, item_ids: Collection[int], now: int) -> None:
    """Start the items' time to live again."""
    where, parameters = among(tx, "id", item_ids)
    tx.run(f"UPDATE store_items SET expires_at = ? + ttl WHERE {where}", now, *parameters)


def _namespace_id(tx: Transaction, namespace: Namespace) -> int:
    path = to_path(namespace)
    found: int | None = tx.value("SELECT id FROM store_namespaces WHERE path = ?", path)
    if found is None:
        [found] = next_ids(tx, "namespaces", 1)
        tx.run("INSERT INTO store_namespaces VALUES (?, ?, 0, 0)", found, path)
    return found
