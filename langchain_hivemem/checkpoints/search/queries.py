"""The SQL of the conversations' index. A write holds `vectors.lock`."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from langchain_hivemem.checkpoints.search.passages import SaidPassage
from langchain_hivemem.checkpoints.search.scope import SearchScope
from langchain_hivemem.checkpoints.storage.codec import compress, decompress
from langchain_hivemem.checkpoints.storage.queries import ThreadFilter
from langchain_hivemem.core.scope import ANYONE
from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.search.queries import postings, vectors
from langchain_hivemem.search.queries.counters import next_ids
from langchain_hivemem.search.queries.scope import Scope, Sql, among, every, joined
from langchain_hivemem.search.queries.vectors import CONVERSATIONS
from langchain_hivemem.utils.text import json_to_stored, to_stored

# A removed message changes no block, so the revision alone does not tell that a thread changed.
_VERSION = """revision, (
    SELECT checkpoint_id FROM checkpoints WHERE thread = threads.id AND namespace = ''
    AND hidden = 0 ORDER BY checkpoint_id DESC LIMIT 1
)"""


@dataclass(frozen=True)
class SearchedThread:
    id: int
    thread_id: str
    owner: tuple[str, str | None]
    """Its user and history key."""
    revision: int
    checkpoint_id: str


@dataclass(frozen=True)
class IndexState:
    """How far a thread is indexed."""

    version: str
    complete: int
    messages_key: str
    stamp: int
    items: int
    length: int


def threads_in(tx: Transaction, scope: SearchScope, now: int) -> list[SearchedThread]:
    """Return the threads that a search sees, the one that was used last first."""
    seen: list[Sql] = []
    if scope.own_thread is not None:
        # The id may be from a graph with another checkpointer, which has checked no owner here.
        for user_id in {scope.user_id, None}:
            seen.append(ThreadFilter(thread_id=scope.own_thread, user_id=user_id).where())
    if not scope.only_own:
        key = None if scope.history_key is ANYONE else scope.history_key
        where, parameters = ThreadFilter(history_key=key, user_id=scope.user_id).where()
        seen.append((where + " AND history_key IS NULL" * (scope.history_key is None), parameters))
    either, parameters = joined(" OR ", seen)
    searchable = ThreadFilter(live_at=now, is_temporary=False).where()
    where, parameters = every(
        [(f"({either or 'FALSE'})", parameters), scope.narrowed.where(), searchable]
    )
    rows = tx.all(
        f"SELECT id, thread_id, user_id, history_key, {_VERSION} FROM threads"
        f" WHERE {where} AND started = 1 ORDER BY updated_at DESC, id DESC",
        *parameters,
    )
    return [SearchedThread(row[0], row[1], row[2:4], *row[4:]) for row in rows if row[5]]


def versions(tx: Transaction, threads: Collection[int]) -> dict[int, tuple[int, str]]:
    """Return the revision and the latest checkpoint of those threads that still exist."""
    where, parameters = among(tx, "id", threads)
    rows = tx.all(f"SELECT id, {_VERSION} FROM threads WHERE {where}", *parameters)
    return {row[0]: row[1:] for row in rows}


def deletions(tx: Transaction) -> int:
    return int(tx.value("SELECT last_id FROM conversation_counters WHERE name = 'deletions'"))


def indexed_threads(tx: Transaction) -> list[int]:
    return [row[0] for row in tx.all("SELECT id FROM conversation_threads")]


def states(tx: Transaction, threads: Collection[int]) -> dict[int, IndexState]:
    where, parameters = among(tx, "thread.id", threads)
    rows = tx.all(
        "SELECT thread.id, version, complete, messages_key, stamp, COALESCE(items, 0),"
        " COALESCE(length, 0) FROM conversation_threads thread"
        f" LEFT JOIN conversation_namespaces space ON space.id = thread.id WHERE {where}",
        *parameters,
    )
    return {row[0]: IndexState(*row[1:]) for row in rows}


def numbers(tx: Transaction, threads: Collection[int]) -> dict[int, list[int]]:
    """Return the messages that have been dealt with, in each thread's order."""
    where, parameters = among(tx, "id", threads)
    rows = tx.all(f"SELECT id, numbers FROM conversation_threads WHERE {where}", *parameters)
    return {thread: list(accumulate(decompress(steps))) for thread, steps in rows}


def save_state(
    tx: Transaction, thread: int, version: str, key: str, done: Sequence[int], *, complete: bool
) -> None:
    steps = compress([after - before for before, after in pairwise([0, *done])])
    tx.send(
        "INSERT INTO conversation_threads VALUES (?, ?, ?, ?, ?, 0, ?) ON CONFLICT (id) DO UPDATE"
        " SET version = excluded.version, complete = excluded.complete, stamp = excluded.stamp,"
        " messages_key = excluded.messages_key, numbers = excluded.numbers",
        *(thread, version, int(complete), key, secrets.randbits(62), steps),
    )


def set_pruning(tx: Transaction, thread: int, pruning: bool) -> bool:
    """Keep the triggers from dropping a thread's index, or let them again. Say if it has one."""
    sql = "UPDATE conversation_threads SET pruning = ? WHERE id = ?"
    return bool(tx.run(sql, int(pruning), thread))


def drop(tx: Transaction, threads: Iterable[int]) -> None:
    """Delete all that the index holds of some threads."""
    tx.run_in("DELETE FROM conversation_threads WHERE id IN (...)", values=threads)


def add(tx: Transaction, passages: Sequence[tuple[int, SaidPassage]]) -> None:
    """Index passages, each of the thread that it is paired with."""
    items, rows = [], []
    ids = next_ids(tx, "items", len(passages), CONVERSATIONS)
    for item_id, (thread, passage) in zip(ids, passages, strict=True):
        entry, length = passage.entry, passage.terms.total()
        place = (item_id, thread, entry.number, passage.start, passage.stop, entry.time)
        speaker, texts = to_stored(entry.message.name or ""), json_to_stored([passage.text])
        digests = (passage.id_digest, passage.text_digest)
        items.append((*place, length, int(passage.traits), speaker, *digests, texts))
        rows += [
            (thread, term, entry.time, item_id, n, length) for term, n in passage.terms.items()
        ]
    tx.run_many(
        "INSERT INTO conversation_namespaces VALUES (?, 0, 0) ON CONFLICT (id) DO NOTHING",
        [(thread,) for thread in {thread for thread, _ in passages}],
    )
    tx.load("conversation_items", items)
    postings.add(tx, CONVERSATIONS, [(item[1], item[6]) for item in items], rows)


def remove(tx: Transaction, thread: int, gone: Collection[int]) -> None:
    """Take some of a thread's messages out of the index."""
    where, parameters = every([("namespace_id = ?", [thread]), among(tx, "number", gone)])
    source = f"FROM conversation_items WHERE {where}"
    if not (items := tx.all(f"SELECT namespace_id, length, id {source}", *parameters)):
        return
    ids = [item[2] for item in items]
    of_items, listed = among(tx, "item_id", ids)
    rows = tx.all(
        "SELECT namespace_id, term, created_at, item_id FROM conversation_postings"
        f" WHERE namespace_id = ? AND {of_items}",
        *(thread, *listed),
    )
    tx.run(f"DELETE {source}", *parameters)
    postings.remove(tx, CONVERSATIONS, items, rows)
    vectors.delete_of(tx, ids, CONVERSATIONS)


def items(tx: Transaction, threads: Collection[int], after: int = 0) -> list[Row]:
    """Return the items of some threads past an id, as `tables.COLUMNS` and then the speaker."""
    where, parameters = among(tx, "namespace_id", threads)
    return tx.all(
        "SELECT id, namespace_id, number, start, stop, created_at, length, traits, id_digest,"
        f" text_digest, speaker FROM conversation_items WHERE {where} AND id > ?",
        *(*parameters, after),
    )


def items_between(tx: Transaction, scope: Scope, start: int, stop: int) -> list[int]:
    """Return the scope's items of a period, newest first."""
    where, parameters = scope.where(tx, "item")
    rows = tx.all(
        f"SELECT id FROM conversation_items item WHERE {where}"
        " AND created_at >= ? AND created_at < ? ORDER BY created_at DESC",
        *(*parameters, start, stop),
    )
    return [row[0] for row in rows]


def threads_of(tx: Transaction, item_ids: Collection[int]) -> list[int]:
    where, parameters = among(tx, "id", item_ids)
    sql = f"SELECT DISTINCT namespace_id FROM conversation_items WHERE {where}"
    return [row[0] for row in tx.all(sql, *parameters)]
