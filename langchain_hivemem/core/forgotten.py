"""The record of forgotten turns, which search, replay, summaries and learning all consult.

A message is forgotten if its digest is listed for its thread, and so is the rest of its turn. So
the record needs no `serde`, survives edits, and covers the replies that the turn gets later.

A digest of a message's text would confirm a guess, so an encrypted location encrypts the digests,
and SQL cannot compare them. Keyed digests would not survive a copy to a location with another key.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from hashlib import blake2b
from itertools import groupby
from operator import itemgetter

from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.utils.text import printable, to_stored

LEARNING_LOCK = "learning"
"""The lock of the learning queue, which is also held to forget a turn."""


def message_digest(message_id: str | None, text: str = "") -> bytes:
    """Identify a message by its id or, if it has none, by its text."""
    key = f"id {message_id}" if message_id else f"text {printable(text).strip()}"
    return blake2b(to_stored(key), digest_size=12).digest()


def number_digest(number: int) -> bytes:
    """Identify a message by its number in its thread, as a tool's result refers to it."""
    return blake2b(b"number %d" % number, digest_size=12).digest()


def read(tx: Transaction, thread_ids: Collection[str]) -> defaultdict[str, set[bytes]]:
    """Return the digests that are listed for each thread."""
    sql = "SELECT thread_id, digest FROM forgotten_messages WHERE thread_id IN (...)"
    digests: defaultdict[str, set[bytes]] = defaultdict(set)
    for thread_id, digest in tx.all_in(sql, values=thread_ids):
        digests[thread_id].add(tx.cipher.decrypt(digest))
    return digests


def add(tx: Transaction, thread_id: str, digests: Collection[bytes]) -> None:
    """List some messages, and delete the text of their turns from the learning queue."""
    tx.lock(LEARNING_LOCK)
    listed = read(tx, [thread_id])[thread_id]
    tx.run_many(
        "INSERT INTO forgotten_messages VALUES (?, ?) ON CONFLICT DO NOTHING",
        [(thread_id, tx.cipher.encrypt(digest)) for digest in set(digests) - listed],
    )
    listed.update(digests)
    queued = tx.all(
        "SELECT user_id, digest, turn_digest FROM learning_queue"
        " WHERE position IS NOT NULL AND session = ?",
        thread_id,
    )
    # A message that format 2 queued does not name its turn.
    tx.run_many(
        "DELETE FROM learning_queue WHERE user_id = ? AND digest = ?",
        [key for *key, turn in queued if turn is None or tx.cipher.decrypt(turn) in listed],
    )


def add_rows(tx: Transaction, rows: Sequence[Row]) -> None:
    """List the messages in some decrypted rows of another location, which are in thread order."""
    for thread_id, group in groupby(rows, itemgetter(0)):
        add(tx, thread_id, [digest for _, digest in group])


def copy(tx: Transaction, source_id: str, target_id: str) -> None:
    """List for a copy of a thread what is listed for the original."""
    tx.run(
        "INSERT INTO forgotten_messages SELECT ?, digest FROM forgotten_messages"
        " WHERE thread_id = ? ON CONFLICT DO NOTHING",
        target_id,
        source_id,
    )


def delete(tx: Transaction, thread_ids: Collection[str]) -> None:
    """Delete the records of deleted conversations. A thread and a session can share one."""
    tx.run_in(
        """DELETE FROM forgotten_messages
           WHERE NOT EXISTS (SELECT 1 FROM threads WHERE thread_id = forgotten_messages.thread_id)
               AND NOT EXISTS (
                   SELECT 1 FROM history_sessions WHERE session_id = forgotten_messages.thread_id
               )
               AND thread_id IN (...)""",
        values=thread_ids,
    )
