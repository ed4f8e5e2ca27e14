"""The two corpora (the store and conversations), and the set of items that a search covers."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from langchain_hivemem.database import Transaction
from langchain_hivemem.database.sql import Sql, among, every
from langchain_hivemem.errors import EncryptionKeyError

logger = logging.getLogger(__name__)

WAIT_SECONDS = 1.6
"""How long a search waits for indexing that is running in the background."""


@dataclass(frozen=True)
class Corpus:
    """A collection of texts, indexed in the tables `NAME_items`, `NAME_vectors` and so on.

    An *item* is what a search returns: an item of the store, or a passage of a message. A
    *namespace* is the unit that a search can be limited to: a namespace of the store, or a thread.
    BM25 counts only within the searched namespaces, so one user's text cannot change the scores
    that another user gets.
    """

    name: str
    """The prefix of its tables, and the name of the lock that its writers take."""
    label: str
    """Its name in log messages."""
    uses_chroma: bool
    """Without Chroma, a search scans the vectors of its own namespaces."""
    source_column: str
    """The column that identifies, within its namespace, the record that an item is made from."""
    source_exists: str
    """A query with a row if that record is still stored, given the namespace and that column."""


STORE = Corpus(
    name="store",
    label="the store",
    uses_chroma=True,
    source_column="id",
    source_exists="SELECT 1 FROM store_items"
    " WHERE namespace_id = ? AND id = ? AND deleted_at IS NULL",
)
CONVERSATIONS = Corpus(
    name="conversation",
    label="the conversations",
    uses_chroma=False,
    source_column="number",
    source_exists="""
        SELECT 1 FROM (SELECT CAST(? AS BIGINT) AS row_id, CAST(? AS BIGINT) AS number) message
        WHERE EXISTS (SELECT 1 FROM threads WHERE id = row_id AND deleted_at IS NULL)
            OR EXISTS (SELECT 1 FROM history_sessions WHERE id = -row_id AND deleted_at IS NULL)
    """,
)


@dataclass(frozen=True)
class ItemSet:
    """The items that one search of the store covers."""

    namespace_ids: Collection[int]
    size: int
    """The number of items in those namespaces, before any of the filters below."""
    average_length: float
    now: int = 0
    """Items that have expired by this time are left out."""
    since: int | None = None
    """Items that were created before this time are left out."""
    tags: Collection[str] = ()
    """Terms that every item must have."""
    item_ids: Collection[int] | None = None
    """If given, the set is exactly these items, which have already passed the other filters."""

    @classmethod
    def of(cls, namespaces: Iterable[tuple[int, int, int]], now: int = 0) -> "ItemSet":
        """Return the set of some namespaces, given the id, item count and total length of each."""
        namespace_ids, size, total_length = [], 0, 0
        for namespace_id, count, length in namespaces:
            namespace_ids.append(namespace_id)
            size += count
            total_length += length
        return cls(namespace_ids, size, max(total_length / max(size, 1), 1), now)

    def where(self, tx: Transaction, table: str) -> Sql:
        """Return the SQL condition for this set. `table` is the alias `item` or `posting`."""
        item_id = "item.id" if table == "item" else f"{table}.item_id"
        if self.item_ids is not None and table == "item":
            return among(tx, item_id, self.item_ids)
        parts = [among(tx, f"{table}.namespace_id", self.namespace_ids)]
        if self.item_ids is not None:
            return every([*parts, among(tx, item_id, self.item_ids)])
        hidden = f"{item_id} NOT IN (SELECT id FROM store_items WHERE "
        parts.append((hidden + "pending = 1 AND deleted_at IS NOT NULL)", []))
        parts.append((hidden + "expires_at <= ?)", [self.now]))
        if self.since is not None:
            parts.append((f"{table}.created_at >= ?", [self.since]))
        return every([*parts, *(has_term(table, tag) for tag in self.tags)])


def warn_of_backlog(means: Literal["words", "meaning"], corpus: Corpus) -> None:
    """Log that search results may be incomplete until background indexing has finished."""
    logger.warning(
        "Search by %s does not cover all of %s yet. Indexing continues in the background, and "
        "hivemem doctor --fix completes it.",
        means,
        corpus.label,
    )


def require_unencrypted(tx: Transaction) -> None:
    """Refuse to write words or vectors to an encrypted location."""
    if tx.cipher:
        raise EncryptionKeyError(
            "this object searched before its location was encrypted; create it with encryption_key"
        )


def next_ids(tx: Transaction, table: str, count: int) -> range:
    """Reserve `count` ids for a table.

    On PostgreSQL, this locks the counter until the transaction ends, so ids increase in commit
    order. A sequence would not do that, and a reader that remembers its last id would skip rows.
    """
    if not count:
        return range(0)
    tx.send("UPDATE counters SET last_id = last_id + ? WHERE name = ?", count, table)
    last = last_id(tx, table)
    return range(last - count + 1, last + 1)


def last_id(tx: Transaction, table: str) -> int:
    """Return the highest id that has been reserved for a table."""
    return int(tx.value("SELECT last_id FROM counters WHERE name = ?", table))


def posting_of(table: str) -> str:
    """Return the FROM and WHERE of a subquery for a row's posting of the term `?`, as `other`."""
    return (
        f"FROM store_postings other WHERE other.namespace_id = {table}.namespace_id"
        f" AND other.term = ? AND other.created_at = {table}.created_at"
        f" AND other.item_id = {table}.{'id' if table == 'item' else 'item_id'}"
    )


def has_term(table: str, term: str) -> Sql:
    """Return the SQL condition that the item of a row in `table` contains a term."""
    # PostgreSQL may turn EXISTS into a join that reads all of the term's postings.
    return f"(SELECT 1 {posting_of(table)}) = 1", [term]
