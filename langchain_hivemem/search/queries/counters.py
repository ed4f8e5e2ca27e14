"""Ids that rise in the order of commits."""

from langchain_hivemem.database import Transaction

LOCK = "store"
"""Every write to the store holds this lock.

PostgreSQL's own sequences are not in commit order, so a reader that remembered the last id it
saw would skip rows. The lock also keeps writers from deadlocking on the counts of common words.
"""


def next_ids(tx: Transaction, name: str, count: int) -> range:
    if not count:
        return range(0)
    tx.run("UPDATE store_counters SET last_id = last_id + ? WHERE name = ?", count, name)
    last = tx.value("SELECT last_id FROM store_counters WHERE name = ?", name)
    return range(last - count + 1, last + 1)
