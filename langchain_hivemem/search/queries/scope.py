"""Which items a query looks at, as SQL."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from langchain_hivemem.database import Transaction

Sql = tuple[str, list[object]]
"""A piece of SQL, and its parameters."""


@dataclass(frozen=True)
class Corpus:
    """A body of text with an index of its own, in tables that are named as the store's are.

    Those are `NAME_items`, `_namespaces`, `_postings`, `_terms` and `_counters`. A namespace is
    the unit that a search can be limited to, and that BM25 counts in.
    """

    name: str


STORE = Corpus("store")


@dataclass(frozen=True)
class Scope:
    namespace_ids: Collection[int]
    items: int
    """How many items those namespaces hold."""
    average_length: float
    now: int
    since: int | None = None
    tags: Collection[str] = ()
    item_ids: Collection[int] | None = None
    """If given, the only items in the scope."""
    corpus: Corpus = STORE

    def where(self, tx: Transaction, table: str) -> Sql:
        """Return the condition on a row of `item` or of `posting`."""
        item_id = "item.id" if table == "item" else f"{table}.item_id"
        if self.item_ids is not None and table == "item":
            return among(tx, item_id, self.item_ids)
        parts = [among(tx, f"{table}.namespace_id", self.namespace_ids)]
        if self.item_ids is not None:
            return every([*parts, among(tx, item_id, self.item_ids)])
        if self.corpus == STORE:
            expired = "SELECT id FROM store_items WHERE expires_at <= ?"
            parts.append((f"{item_id} NOT IN ({expired})", [self.now]))
        if self.since is not None:
            parts.append((f"{table}.created_at >= ?", [self.since]))
        return every([*parts, *(has_term(self.corpus, table, tag) for tag in self.tags)])


def among(tx: Transaction, column: str, ids: Collection[int]) -> Sql:
    """Test for one of any number of ids, with one parameter."""
    if len(ids) == 1:  # Only an equality lets PostgreSQL read the rest of an index in order.
        return f"{column} = ?", [*ids]
    listed = json.dumps(list(ids))
    if tx.dialect == "sqlite":
        return f"{column} IN (SELECT value FROM json_each(?))", [listed]
    return f"{column} = ANY(CAST(? AS BIGINT[]))", [f"{{{listed[1:-1]}}}"]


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


def every(parts: Collection[Sql]) -> Sql:
    return joined(" AND ", parts)


def joined(separator: str, parts: Collection[Sql]) -> Sql:
    return separator.join(sql for sql, _ in parts), [each for _, part in parts for each in part]
