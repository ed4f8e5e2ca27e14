"""Ids that rise in the order of commits."""

from langchain_hivemem.database import Transaction
from langchain_hivemem.search.queries.scope import STORE, Corpus

LOCK = "store"
"""Every write to the store holds this lock.

PostgreSQL's own sequences are not in commit order, so a reader that remembered the last id it
saw would skip rows. The lock also keeps writers from deadlocking on the counts of common words.
"""


def next_ids(tx: Transaction, name: str, count: int, corpus: Corpus = STORE) -> range:
    if not count:
        return range(0)
    table = f"{corpus.name}_counters"
    tx.run(f"UPDATE {table} SET last_id = last_id + ? WHERE name = ?", count, name)
    last = tx.value(f"SELECT last_id FROM {table} WHERE name = ?", name)
    return range(last - count + 1, last + 1)
