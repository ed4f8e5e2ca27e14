"""The search index of an encrypted location's store, which is kept in memory.

Words, filter tags and vectors reveal content, so none is written to the location. Instead, the
namespaces that a search covers are copied into a database in memory, with the same ids, and the
usual index and queries run there. Each search first copies what has changed.
"""

from collections.abc import Collection, Mapping, Sequence

from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Database, Row, Transaction
from langchain_hivemem.database.database import MEMORY
from langchain_hivemem.database.sql import Sql, among, either
from langchain_hivemem.search import index
from langchain_hivemem.search.index import Index
from langchain_hivemem.store import queries
from langchain_hivemem.store.entries import Namespace, terms_of
from langchain_hivemem.utils.batches import batched
from langchain_hivemem.utils.concurrency import KeyedSemaphore

_ITEMS_PER_COPY = 500
_ITEMS_PER_TURN = 5000  # Other searches go between the turns of a large copy.

# An overwritten item gets a new id, so one of these changes whenever a namespace's live items do.
_SELECT_VERSIONS = """
    SELECT id, path, item_count,
        (SELECT MAX(id) FROM store_items WHERE namespace_id = space.id),
        (SELECT COUNT(*) FROM store_items
         WHERE pending = 1 AND deleted_at IS NOT NULL AND namespace_id + 0 = space.id),
        (SELECT COUNT(*) FROM store_items WHERE expires_at <= ? AND namespace_id + 0 = space.id)
    FROM store_namespaces space
"""


class DecryptedItems:
    """A copy in memory of the live items in the namespaces that have been searched."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._memory = storage, Database(MEMORY)
        self._index = Index(storage, terms_of, self._memory)
        self._versions: dict[int, Row] = {}
        self._turns = KeyedSemaphore(1)
        storage.on_close(self._memory.close)
        storage.after_deletion.append(self.drop_deleted)

    def index_of(self, prefixes: Sequence[Namespace]) -> Index:
        """Return the index, once it has the current items in and under some namespaces."""
        if self._storage.worker.is_due(self, self._storage.clock.now()):
            self.drop_deleted()  # Another process may have deleted items that no search covers.
        self._update(either([queries.path_condition(p, nested=True) for p in prefixes]))
        return self._index

    def drop_deleted(self) -> None:
        self._update(None)

    def _update(self, namespaces: Sql | None) -> None:
        """Copy the changes in some namespaces. None means all that have been copied before."""
        is_complete = False
        while not is_complete:
            with self._turns.hold():
                is_complete = not (namespaces or self._versions) or self._update_some(namespaces)

    def _update_some(self, namespaces: Sql | None) -> bool:
        """Copy some of the changes, and return whether that was all of them."""
        now = self._storage.clock.now()
        with self._storage.database.read() as tx:
            where, parameters = namespaces or among(tx, "id", self._versions)
            rows = tx.all(f"{_SELECT_VERSIONS} WHERE {where}", now, *parameters)
            versions = {row[0]: row for row in rows}
            changed = {id: row for id, row in versions.items() if self._versions.get(id) != row}
            live = _item_ids(tx, changed, now)
        with self._memory.write() as tx:
            where, parameters = namespaces or ("TRUE", [])
            copied = tx.all(f"SELECT id FROM store_namespaces WHERE {where}", *parameters)
            gone = {id for (id,) in copied} - versions.keys()
            index.remove_namespaces(tx, gone)
            present = _item_ids(tx, changed, now)
            removed = list(present - live)
            while removed:
                removed = index.remove(tx, removed, now)
            tx.run("DELETE FROM store_changes")  # Only Chroma reads this log, and it is not used.
        for id in gone:
            self._versions.pop(id, None)
        missing = sorted(live - present)
        for item_ids in batched(missing[:_ITEMS_PER_TURN], _ITEMS_PER_COPY):
            self._copy(item_ids, {id: path for id, path, *_ in changed.values()})
        is_complete = len(missing) <= _ITEMS_PER_TURN
        self._versions |= changed if is_complete else dict.fromkeys(changed, ())
        return is_complete

    def _copy(self, item_ids: Sequence[int], paths: Mapping[int, bytes]) -> None:
        with self._storage.database.read() as tx:
            rows = queries.decrypted_rows(tx, item_ids)
        namespace_ids = [row[1] for row in rows]
        with self._memory.write() as tx:
            tx.run_many(
                "INSERT INTO store_namespaces VALUES (?, ?, 0, 0) ON CONFLICT DO NOTHING",
                [(id, paths[id]) for id in set(namespace_ids)],
            )
            tx.bulk_insert("store_items", rows)
            index.count_added(tx, namespace_ids)
            # The index expects ids to arrive in order, but these may be older than others here.
            sql = "UPDATE counters SET last_id = MAX(last_id, ?) WHERE name = 'store_items'"
            tx.run(sql, item_ids[-1])
            sql = "UPDATE store_models SET embedded_through = MIN(embedded_through, ?)"
            tx.run(sql, item_ids[0] - 1)


def _item_ids(tx: Transaction, namespace_ids: Collection[int], now: int) -> set[int]:
    where, parameters = among(tx, "namespace_id", namespace_ids)
    sql = f"SELECT id FROM store_items item WHERE {where} AND {queries.LIVE}"
    return {id for (id,) in tx.all(sql, *parameters, now)} if namespace_ids else set()
