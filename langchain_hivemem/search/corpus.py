"""The two bodies of text that are indexed, and the part of one that a search covers."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from langchain_hivemem.database import Transaction
from langchain_hivemem.database.sql import Sql, among, every

logger = logging.getLogger(__name__)

WAIT_SECONDS = 1.6
"""How long a search waits for indexing that is running in the background."""


@dataclass(frozen=True)
class Corpus:
    """A body of text, indexed in the tables `NAME_items`, `NAME_postings` and so on.

    An *item* is what a search returns: an item of the store, or a passage of a message. A
    *namespace* is the unit that a search can be limited to: a namespace of the store, or a thread.
    BM25 counts only within the searched namespaces, so one user's text cannot change the scores
    that another user gets.
    """

    name: str
    """The prefix of its tables, and the name of the lock that its writers take."""
    label: str
    """What messages call it."""
    content_columns: str
    """The columns that an item's terms are made from."""
    can_expire: bool
    uses_chroma: bool
    """Without Chroma, a search scans the vectors of its own namespaces."""


STORE = Corpus("store", "the store", "texts, value", can_expire=True, uses_chroma=True)
CONVERSATIONS = Corpus(
    "conversation", "the conversations", "texts", can_expire=False, uses_chroma=False
)


@dataclass(frozen=True)
class ItemSet:
    """The items that one search covers."""

    corpus: Corpus
    namespace_ids: Collection[int]
    size: int
    """How many items those namespaces hold."""
    average_length: float
    now: int = 0
    """Items that have expired by this time are left out."""
    since: int | None = None
    tags: Collection[str] = ()
    """Terms that every item must have."""
    item_ids: Collection[int] | None = None
    """If given, the only items in the set."""

    @classmethod
    def of(
        cls, corpus: Corpus, namespaces: Iterable[tuple[int, int, int]], now: int = 0
    ) -> "ItemSet":
        """Return the set of some namespaces, given the id, item count and total length of each."""
        rows = list(namespaces)
        size, length = sum(row[1] for row in rows), sum(row[2] for row in rows)
        return cls(corpus, [row[0] for row in rows], size, max(length / max(size, 1), 1), now)

    def where(self, tx: Transaction, table: str) -> Sql:
        """Return the condition on a row of the table aliased as `item`, or as `posting`."""
        item_id = "item.id" if table == "item" else f"{table}.item_id"
        if self.item_ids is not None and table == "item":
            return among(tx, item_id, self.item_ids)
        parts = [among(tx, f"{table}.namespace_id", self.namespace_ids)]
        if self.item_ids is not None:
            return every([*parts, among(tx, item_id, self.item_ids)])
        hidden = f"{item_id} NOT IN (SELECT id FROM {self.corpus.name}_items WHERE "
        parts.append((hidden + "pending = 1 AND deleted_at IS NOT NULL)", []))
        if self.corpus.can_expire:
            parts.append((hidden + "expires_at <= ?)", [self.now]))
        if self.since is not None:
            parts.append((f"{table}.created_at >= ?", [self.since]))
        return every([*parts, *(has_term(self.corpus, table, tag) for tag in self.tags)])


def warn_of_backlog(means: Literal["words", "meaning"], corpus: Corpus) -> None:
    logger.warning(
        "Search by %s does not cover all of %s yet. Indexing continues in the background, and "
        "hivemem doctor --fix completes it.",
        means,
        corpus.label,
    )


def next_ids(tx: Transaction, table: str, count: int) -> range:
    """Reserve ids for a table. On PostgreSQL, others who need some wait for this transaction.

    So ids rise in the order of commits. With a sequence they would not, and a reader that
    remembers the last id it saw would skip rows.
    """
    if not count:
        return range(0)
    tx.send("UPDATE counters SET last_id = last_id + ? WHERE name = ?", count, table)
    last = last_id(tx, table)
    return range(last - count + 1, last + 1)


def last_id(tx: Transaction, table: str) -> int:
    return int(tx.value("SELECT last_id FROM counters WHERE name = ?", table))


def posting_of(corpus: Corpus, table: str) -> str:
    """Return the FROM and WHERE that find, as `other`, a row's posting for the term `?`."""
    return (
        f"FROM {corpus.name}_postings other WHERE other.namespace_id = {table}.namespace_id"
        f" AND other.term = ? AND other.created_at = {table}.created_at"
        f" AND other.item_id = {table}.{'id' if table == 'item' else 'item_id'}"
    )


def has_term(corpus: Corpus, table: str, term: str) -> Sql:
    # Not EXISTS, which PostgreSQL may turn into a join that reads all of the term's postings.
    return f"(SELECT 1 {posting_of(corpus, table)}) = 1", [term]
