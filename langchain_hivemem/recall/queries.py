"""The SQL that copies messages into the index. A write holds the corpus's lock."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.database.sql import among, every
from langchain_hivemem.recall.passages import MessagePassage
from langchain_hivemem.search import index
from langchain_hivemem.search.corpus import CONVERSATIONS, ItemSet, next_ids
from langchain_hivemem.utils.compression import compress, decompress
from langchain_hivemem.utils.text import json_to_stored, to_stored


@dataclass(frozen=True)
class ThreadState:
    """How far a thread has been copied into the index."""

    version: str
    """The version that is fully copied, or empty."""
    messages_key: str
    stamp: int
    """Random, and new at each change."""
    size: int
    """How many passages it has."""
    length: int


def states(tx: Transaction, threads: Collection[int]) -> dict[int, ThreadState]:
    where, parameters = among(tx, "thread.id", threads)
    rows = tx.all(
        "SELECT thread.id, version, messages_key, stamp, COALESCE(items, 0), COALESCE(length, 0)"
        " FROM conversation_versions thread"
        f" LEFT JOIN conversation_namespaces space ON space.id = thread.id WHERE {where}",
        *parameters,
    )
    return {row[0]: ThreadState(*row[1:]) for row in rows}


def item_set(thread_states: dict[int, ThreadState]) -> ItemSet:
    totals = ((thread, state.size, state.length) for thread, state in thread_states.items())
    return ItemSet.of(CONVERSATIONS, totals)


def indexed_threads(tx: Transaction) -> list[int]:
    return [thread for (thread,) in tx.all("SELECT id FROM conversation_versions")]


def numbers(tx: Transaction, threads: Collection[int]) -> dict[int, list[int]]:
    """Return the messages that have been copied or skipped, in each thread's order."""
    where, parameters = among(tx, "id", threads)
    rows = tx.all(f"SELECT id, numbers FROM conversation_versions WHERE {where}", *parameters)
    return {thread: list(accumulate(decompress(steps))) for thread, steps in rows}


def save_state(tx: Transaction, thread: int, version: str, key: str, done: Sequence[int]) -> int:
    """Record how far a thread has been copied, and return its new stamp."""
    stamp = secrets.randbits(62)
    steps = compress([after - before for before, after in pairwise([0, *done])])
    tx.send(
        "INSERT INTO conversation_versions VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE"
        " SET version = excluded.version, messages_key = excluded.messages_key,"
        " stamp = excluded.stamp, numbers = excluded.numbers",
        thread,
        version,
        key,
        stamp,
        steps,
    )
    return stamp


def add_passages(tx: Transaction, passages: Sequence[tuple[int, MessagePassage]]) -> None:
    """Add passages, each paired with its thread. The index adds their words and vectors later."""
    ids = next_ids(tx, "conversation_items", len(passages))
    rows = []
    for item_id, (thread, passage) in zip(ids, passages, strict=True):
        place = (item_id, thread, passage.number, passage.start, passage.stop, passage.time)
        about = (passage.traits, to_stored(passage.speaker), passage.id_digest, passage.text_digest)
        rows.append((*place, 0, *about, json_to_stored([passage.text]), b"", 1, None))
    tx.run_many(
        "INSERT INTO conversation_namespaces VALUES (?, 0, 0) ON CONFLICT (id) DO NOTHING",
        [(thread,) for thread in {thread for thread, _ in passages}],
    )
    tx.bulk_insert("conversation_items", rows)
    index.count_added(tx, CONVERSATIONS, (thread for thread, _ in passages))


def remove_passages(tx: Transaction, thread: int, messages: Collection[int]) -> None:
    """Delete the passages of some messages, with their words and vectors."""
    where, parameters = every([("namespace_id = ?", [thread]), among(tx, "number", messages)])
    rows = tx.all(f"SELECT id FROM conversation_items WHERE {where}", *parameters)
    left = [item_id for (item_id,) in rows]
    while left:  # All in this transaction, which may be the one that deletes the messages.
        left = index.remove(tx, CONVERSATIONS, left, now=0)


def delete_messages(tx: Transaction, thread: int, is_deleted: Callable[[int], bool]) -> None:
    """Remove the messages that pruning deletes, in the transaction that deletes them.

    The new stamp makes any indexer that has already read those messages start again.
    """
    tx.lock(CONVERSATIONS.name)
    state, done = states(tx, [thread]).get(thread), numbers(tx, [thread]).get(thread, [])
    if deleted := set(filter(is_deleted, done)):
        remove_passages(tx, thread, deleted)
    kept = [number for number in done if number not in deleted]
    save_state(tx, thread, "", state.messages_key if state else "", kept)


def delete_threads(tx: Transaction, threads: Collection[int]) -> None:
    """Delete everything that the index holds of some threads."""
    tx.lock(CONVERSATIONS.name)
    index.remove_namespaces(tx, CONVERSATIONS, threads)
    tx.run_in("DELETE FROM conversation_versions WHERE id IN (...)", values=threads)


def passage_rows(tx: Transaction, threads: Collection[int], after: int = 0) -> list[Row]:
    """Return the passages of some threads past an id, as `tables.COLUMNS` and then `pending`."""
    where, parameters = among(tx, "namespace_id", threads)
    return tx.all(
        "SELECT id, namespace_id, number, start, stop, created_at, length, traits, id_digest,"
        f" text_digest, speaker, pending FROM conversation_items WHERE {where} AND id > ?",
        *parameters,
        after,
    )


def items_between(tx: Transaction, items: ItemSet, start: int, stop: int) -> list[int]:
    """Return the items of a period, newest first."""
    where, parameters = items.where(tx, "item")
    rows = tx.all(
        f"SELECT id FROM conversation_items item WHERE {where}"
        " AND created_at >= ? AND created_at < ? ORDER BY created_at DESC",
        *parameters,
        start,
        stop,
    )
    return [item_id for (item_id,) in rows]


def threads_of(tx: Transaction, item_ids: Collection[int]) -> list[int]:
    where, parameters = among(tx, "id", item_ids)
    sql = f"SELECT DISTINCT namespace_id FROM conversation_items WHERE {where}"
    return [thread for (thread,) in tx.all(sql, *parameters)]
