"""The SQL of conversation search.

`conversation_items` has a row for each passage, and its namespace is the thread's row id.
`conversation_versions` records which messages of each thread have been copied there. The vectors
are maintained by `search/vectors.py`. Every write needs the corpus's lock.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.database.sql import Sql, among, every
from langchain_hivemem.recall.passages import MessagePassage
from langchain_hivemem.search import encrypted_vectors, vectors
from langchain_hivemem.search.corpus import CONVERSATIONS, next_ids, require_unencrypted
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


def thread_states(tx: Transaction, threads: Collection[int]) -> dict[int, ThreadState]:
    """Return the state of each of the threads that the index has a record of."""
    where, parameters = among(tx, "thread.id", threads)
    rows = tx.all(
        "SELECT thread.id, version, messages_key, stamp, COALESCE(item_count, 0)"
        " FROM conversation_versions thread"
        f" LEFT JOIN conversation_namespaces space ON space.id = thread.id WHERE {where}",
        *parameters,
    )
    return {thread: ThreadState(*columns) for thread, *columns in rows}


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
    """Add passages, each paired with its thread. Their vectors are made later."""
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
            len(passage.terms),
            passage.traits,
            to_stored(passage.speaker),
            passage.id_digest,
            passage.text_digest,
            json_to_stored([passage.text]),
            _stored_terms(passage),
        )
        for item_id, (thread, passage) in zip(item_ids, passages, strict=True)
    ]
    tx.bulk_insert("conversation_items", rows)
    _add_to_counts(tx, Counter(thread for thread, _ in passages))


def update_existing(
    tx: Transaction, thread: int, passages: Sequence[MessagePassage]
) -> list[MessagePassage]:
    """Update the passages that already have a row, and return the other passages.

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
            updates.append((passage.traits, len(passage.terms), _stored_terms(passage), item_id))
        else:
            new_passages.append(passage)
    sql = "UPDATE conversation_items SET traits = ?, length = ?, terms = ? WHERE id = ?"
    tx.run_many(sql, updates)
    return new_passages


def delete_passages(tx: Transaction, thread: int, numbers: Collection[int]) -> None:
    """Delete the passages of some messages, with their words and vectors."""
    where = every([("namespace_id = ?", [thread]), among(tx, "number", numbers)])
    if count := _delete_items(tx, where):
        _add_to_counts(tx, {thread: -count})
        tx.send("DELETE FROM conversation_namespaces WHERE id = ? AND item_count = 0", thread)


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
    if _delete_items(tx, among(tx, "namespace_id", threads)):
        tx.run_in("DELETE FROM conversation_namespaces WHERE id IN (...)", values=threads)
    encrypted_vectors.delete(tx, CONVERSATIONS, threads)
    tx.run_in("DELETE FROM conversation_versions WHERE id IN (...)", values=threads)


def passage_rows(tx: Transaction, threads: Collection[int], after_id: int) -> list[Row]:
    """Return the threads' passages with ids above `after_id`.

    Each row has the columns of `tables.Field` up to the speaker's name, and then the terms.
    """
    where, parameters = among(tx, "namespace_id", threads)
    return tx.all(
        "SELECT id, namespace_id, number, start, stop, created_at, length, traits, id_digest,"
        f" text_digest, speaker, terms FROM conversation_items WHERE {where} AND id > ?",
        *parameters,
        after_id,
    )


def speakers_of(tx: Transaction, item_ids: Collection[int]) -> dict[int, str]:
    where, parameters = among(tx, "id", item_ids)
    rows = tx.all(f"SELECT id, speaker FROM conversation_items WHERE {where}", *parameters)
    return {item_id: from_stored(speaker) for item_id, speaker in rows}


def _stored_terms(passage: MessagePassage) -> bytes:
    return to_stored(" ".join(passage.terms))


def _add_to_counts(tx: Transaction, counts: Mapping[int, int]) -> None:
    """Change the number of passages of each thread."""
    tx.run_many(
        "INSERT INTO conversation_namespaces VALUES (?, ?) ON CONFLICT (id) DO UPDATE"
        " SET item_count = conversation_namespaces.item_count + excluded.item_count",
        list(counts.items()),
    )


def _delete_items(tx: Transaction, condition: Sql) -> int:
    """Delete passages with their vectors, and return how many there were."""
    where, parameters = condition
    if rows := tx.all(f"SELECT id FROM conversation_items WHERE {where}", *parameters):
        vectors.delete_of(tx, CONVERSATIONS, [item_id for (item_id,) in rows])
        tx.send(f"DELETE FROM conversation_items WHERE {where}", *parameters)
    return len(rows)
