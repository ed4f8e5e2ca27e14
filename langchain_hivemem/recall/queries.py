"""The SQL of conversation search.

`conversation_items` has a row for each passage, and its namespace is the thread's row id.
`conversation_versions` records which messages of each thread have been copied there. The shared
index (`search/index.py`) maintains the other tables. Every write needs the corpus's lock.
"""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.database.sql import among, every
from langchain_hivemem.recall.passages import MessagePassage, Trait
from langchain_hivemem.search import encrypted_vectors, index
from langchain_hivemem.search.corpus import CONVERSATIONS, ItemSet, next_ids, require_unencrypted
from langchain_hivemem.utils.compression import compress, decompress
from langchain_hivemem.utils.text import from_stored, json_to_stored, to_stored


@dataclass(frozen=True)
class ThreadState:
    """How much of a thread has been copied into the index."""

    version: str
    """The thread's version that is fully copied, or "" if the copy is incomplete."""
    messages_key: str
    stamp: int
    """A random number that changes with every write, to detect conflicts and outdated caches."""
    passage_count: int
    term_count: int


def thread_states(tx: Transaction, threads: Collection[int]) -> dict[int, ThreadState]:
    """Return the state of each of the threads that the index has a record of."""
    where, parameters = among(tx, "thread.id", threads)
    rows = tx.all(
        "SELECT thread.id, version, messages_key, stamp,"
        " COALESCE(item_count, 0), COALESCE(length, 0)"
        " FROM conversation_versions thread"
        f" LEFT JOIN conversation_namespaces space ON space.id = thread.id WHERE {where}",
        *parameters,
    )
    return {thread: ThreadState(*columns) for thread, *columns in rows}


def item_set(states: Mapping[int, ThreadState]) -> ItemSet:
    """Return the passages of some threads as a set that the shared index can search."""
    totals = ((thread, state.passage_count, state.term_count) for thread, state in states.items())
    return ItemSet.of(CONVERSATIONS, totals)


def indexed_threads(tx: Transaction) -> list[int]:
    return [thread for (thread,) in tx.all("SELECT id FROM conversation_versions")]


def indexed_numbers(tx: Transaction, threads: Collection[int]) -> dict[int, list[int]]:
    """Return the numbers of each thread's messages that were copied or skipped, in order."""
    where, parameters = among(tx, "id", threads)
    rows = tx.all(f"SELECT id, numbers FROM conversation_versions WHERE {where}", *parameters)
    return {
        thread: list(accumulate(decompress(deltas))) if deltas else [] for thread, deltas in rows
    }


def numbers_with_passages(tx: Transaction, thread: int) -> set[int]:
    """Return the numbers of a thread's messages that have rows in `conversation_items`."""
    rows = tx.all("SELECT DISTINCT number FROM conversation_items WHERE namespace_id = ?", thread)
    return {number for (number,) in rows}


def save_state(
    tx: Transaction, thread: int, version: str, messages_key: str, numbers: Sequence[int]
) -> int:
    """Record which messages of a thread are indexed, and return its new stamp."""
    stamp = secrets.randbits(62)
    # Most numbers are one more than the last, so their differences compress well.
    deltas = compress([number - previous for previous, number in pairwise([0, *numbers])])
    tx.send(
        "INSERT INTO conversation_versions VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE"
        " SET version = excluded.version, messages_key = excluded.messages_key,"
        " stamp = excluded.stamp, numbers = excluded.numbers",
        thread,
        version,
        messages_key,
        stamp,
        deltas,
    )
    return stamp


def add_passages(tx: Transaction, passages: Sequence[tuple[int, MessagePassage]]) -> None:
    """Add passages, each paired with its thread. The index adds their words and vectors later."""
    require_unencrypted(tx)
    item_ids = next_ids(tx, "conversation_items", len(passages))
    rows = [
        (
            item_id,
            thread,
            passage.number,
            passage.start,
            passage.stop,
            passage.time,
            0,  # length
            passage.traits,
            to_stored(passage.speaker),
            passage.id_digest,
            passage.text_digest,
            json_to_stored([passage.text]),
            b"",  # terms
            0 if passage.traits & Trait.EXCERPT else 1,  # pending, which gives it keywords
            None,  # deleted_at
        )
        for item_id, (thread, passage) in zip(item_ids, passages, strict=True)
    ]
    threads = [thread for thread, _ in passages]
    tx.run_many(
        "INSERT INTO conversation_namespaces VALUES (?, 0, 0) ON CONFLICT (id) DO NOTHING",
        [(thread,) for thread in set(threads)],
    )
    tx.bulk_insert("conversation_items", rows)
    index.count_added(tx, CONVERSATIONS, threads)


def update_existing(
    tx: Transaction, thread: int, passages: Sequence[MessagePassage]
) -> list[MessagePassage]:
    """Update the traits of the passages that already have a row, and return the other passages.

    This lets a message be copied again without the cost of embedding it again.
    """
    where, parameters = among(tx, "number", {passage.number for passage in passages})
    rows = tx.all(
        "SELECT number, start, stop, id FROM conversation_items"
        f" WHERE namespace_id = ? AND {where}",
        thread,
        *parameters,
    )
    ids = {(number, start, stop): item_id for number, start, stop, item_id in rows}
    updates, new_passages = [], []
    for passage in passages:
        if item_id := ids.pop((passage.number, passage.start, passage.stop), None):
            updates.append((passage.traits, item_id))
        else:
            new_passages.append(passage)
    tx.run_many("UPDATE conversation_items SET traits = ? WHERE id = ?", updates)
    return new_passages


def delete_passages(tx: Transaction, thread: int, numbers: Collection[int]) -> None:
    """Delete the passages of some messages, with their words and vectors."""
    where, parameters = every([("namespace_id = ?", [thread]), among(tx, "number", numbers)])
    rows = tx.all(f"SELECT id FROM conversation_items WHERE {where}", *parameters)
    remaining = [item_id for (item_id,) in rows]
    # None is left for a later purge, because this transaction may also delete the messages.
    while remaining:
        remaining = index.remove(tx, CONVERSATIONS, remaining, now=0)


def delete_messages(tx: Transaction, thread: int, is_deleted: Callable[[int], bool]) -> None:
    """Remove pruned messages from the index, in the transaction that prunes them.

    The state is saved even if the index has none of them. Its new stamp makes a search that has
    already read those messages read the thread again, instead of copying them.
    """
    tx.lock(CONVERSATIONS.name)
    state = thread_states(tx, [thread]).get(thread)
    encrypted_vectors.delete_where(tx, CONVERSATIONS, thread, is_deleted)
    numbers = indexed_numbers(tx, [thread]).get(thread, [])
    if deleted := set(filter(is_deleted, numbers_with_passages(tx, thread))):
        delete_passages(tx, thread, deleted)
    kept = [number for number in numbers if not is_deleted(number)]
    save_state(tx, thread, "", state.messages_key if state else "", kept)


def delete_threads(tx: Transaction, threads: Collection[int]) -> None:
    """Delete some threads from the index, with their words and vectors."""
    tx.lock(CONVERSATIONS.name)
    index.remove_namespaces(tx, CONVERSATIONS, threads)
    encrypted_vectors.delete(tx, CONVERSATIONS, threads)
    tx.run_in("DELETE FROM conversation_versions WHERE id IN (...)", values=threads)


def passage_rows(tx: Transaction, threads: Collection[int], after_id: int) -> list[Row]:
    """Return the threads' passages with ids above `after_id`.

    Each row has the columns of `tables.Field`, and then `pending`.
    """
    where, parameters = among(tx, "namespace_id", threads)
    return tx.all(
        "SELECT id, namespace_id, number, start, stop, created_at, length, traits, id_digest,"
        f" text_digest, speaker, pending FROM conversation_items WHERE {where} AND id > ?",
        *parameters,
        after_id,
    )


def items_between(tx: Transaction, items: ItemSet, start: int, stop: int) -> list[int]:
    """Return the ids of the set's passages from time `start` until before `stop`, newest first."""
    where, parameters = items.where(tx, "item")
    rows = tx.all(
        f"SELECT id FROM conversation_items item WHERE {where}"
        " AND created_at >= ? AND created_at < ? ORDER BY created_at DESC",
        *parameters,
        start,
        stop,
    )
    return [item_id for (item_id,) in rows]


def items_with(tx: Transaction, items: ItemSet, trait: Trait) -> list[int]:
    """Return the ids of the set's passages that have a trait, newest first."""
    where, parameters = items.where(tx, "item")
    rows = tx.all(
        f"SELECT id FROM conversation_items item WHERE {where}"
        f" AND traits & {int(trait)} <> 0 ORDER BY created_at DESC",
        *parameters,
    )
    return [item_id for (item_id,) in rows]


def speakers_of(tx: Transaction, item_ids: Collection[int]) -> dict[int, str]:
    where, parameters = among(tx, "id", item_ids)
    rows = tx.all(f"SELECT id, speaker FROM conversation_items WHERE {where}", *parameters)
    return {item_id: from_stored(speaker) for item_id, speaker in rows}


def threads_of(tx: Transaction, item_ids: Collection[int]) -> list[int]:
    """Return the threads that contain some passages."""
    where, parameters = among(tx, "id", item_ids)
    sql = f"SELECT DISTINCT namespace_id FROM conversation_items WHERE {where}"
    return [thread for (thread,) in tx.all(sql, *parameters)]
