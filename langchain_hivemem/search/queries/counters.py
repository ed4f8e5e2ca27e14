"""Ids that rise in the order of commits."""

from langchain_hivemem.database import Transaction
from langchain_hivemem.search.queries.scope import STORE, Corpus

LOCK = "store"
"""Every write to the store holds this lock: alone, or shared and with its namespaces' locks."""


def next_ids(tx: Transaction, name: str, count: int, corpus: Corpus = STORE) -> range:
    """Take ids. On PostgreSQL, others who want some then wait until this transaction ends.

    Its own sequences are not in commit order, so a reader that remembered the last id it saw would
    skip rows.
    """
    if not count:
        return range(0)
    table = f"{corpus.name}_counters"
    tx.send(f"UPDATE {table} SET last_id = last_id + ? WHERE name = ?", count, name)
    last = tx.value(f"SELECT last_id FROM {table} WHERE name = ?", name)
    return range(last - count + 1, last + 1)
