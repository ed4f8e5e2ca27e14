"""All the SQL for threads and checkpoints, and the limits on the size of a transaction.

A `thread` parameter is the `id` of a row in `threads`. A `thread_id` is LangGraph's name for it.
"""

import json
import secrets
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from enum import IntEnum
from time import perf_counter_ns
from typing import TypeVar

from langchain_hivemem.conversations import summaries
from langchain_hivemem.conversations.sessions import SessionRow
from langchain_hivemem.core.scope import NO_TENANT, NO_USER, Selection
from langchain_hivemem.database import Row, Transaction, users
from langchain_hivemem.database.sql import Sql, among, every
from langchain_hivemem.utils.batches import batched_by_size

Item = TypeVar("Item")

# How much one transaction writes or deletes, so that other writers wait well under a second.
TRANSACTION_BYTES = 8_000_000
TRANSACTION_SECONDS = 0.25
ROW_BYTES = 2000  # A small row takes as long to write as this many bytes.

# The tables that hold a thread's content, each with its columns after `thread`.
CONTENT = {
    "checkpoints": "namespace, checkpoint_id, parent_id, run_id, hidden, body",
    "checkpoint_writes": "namespace, checkpoint_id, task_id, attempt, body",
    "checkpoint_blocks": "first_item, labels, body",
    "checkpoint_transcripts": "namespace, transcript_id, body",
    "copy_sources": "link, source, body",
}
_KEY_COLUMNS = {
    "checkpoints": ("namespace", "checkpoint_id"),
    "checkpoint_writes": ("namespace", "checkpoint_id", "task_id", "attempt"),
    "checkpoint_blocks": ("first_item",),
    "checkpoint_transcripts": ("namespace", "transcript_id"),
    "copy_sources": ("link",),
}

_SELECT_THREAD = """
    SELECT id, thread_id, history_key, user_id, created_at, updated_at, retention, started,
           digest_key, revision, is_temporary, user_source, replay_start, replay_stop, other_users,
           title, title_source, paused_at, NULLIF(tenant_id, '')
    FROM threads
"""
_SELECT_CHECKPOINT = """
    SELECT namespace, checkpoint_id, parent_id, run_id, hidden, body FROM checkpoints
"""
# An expired thread is hidden at once. It is deleted after a tenth of its retention, or at most an
# hour, so that a run that has already read it can still save.
_GRACE_PERIOD = "CASE WHEN retention < 36000000000 THEN retention / 10 ELSE 3600000000 END"
_WITHOUT_HISTORY_KEY = "history_key IS NULL AND started = 1 AND deleted_at IS NULL"
_CONDITIONS = {
    "user_id": "user_id = ?",
    "thread_id": "thread_id = ?",
    "history_key": "history_key = ?",
    "temporary": "is_temporary = ?",
    "single_user": "(CASE WHEN other_users IS NULL THEN 1 ELSE 0 END) = ?",
    "used_since": "updated_at >= ?",
    "idle_since": "updated_at <= ?",
    "live_at": "(retention IS NULL OR updated_at + retention > ?)",
    # The first line lets the database use its index.
    "expired_at": "retention IS NOT NULL AND updated_at + retention <= ?"
    f" AND updated_at + retention + {_GRACE_PERIOD} <= ?",
}


class UserSource(IntEnum):
    """How a thread's owner, or its lack of one, was decided."""

    CONFIG = 1
    """By the config of the call that created it."""
    CONTEXT = 2
    """By a run's context, or by `assign_thread`."""
    PENDING = 3
    """It was created by `update_state` without a user. The first run sets the owner."""


class TitleSource(IntEnum):
    """Where a thread's title came from."""

    PROVISIONAL = 0
    """From the first message, which may still change: no run has ended since it was added."""
    FIRST_MESSAGE = 1
    RENAMED = 2


@dataclass(frozen=True)
class ThreadRow:
    """A row of `threads`. Times and spans are in microseconds."""

    id: int
    thread_id: str
    history_key: str | None
    user_id: str | None
    created_at: int
    updated_at: int
    retention: int | None
    started: int
    """1 if the root graph has a checkpoint."""
    digest_key: bytes
    revision: int
    """A random number that changes whenever the thread's blocks do."""
    is_temporary: int
    user_source: int
    replay_start: int = 0
    replay_stop: int = 0
    other_users: str | None = None
    """The users other than its owner who have written to it, as a JSON array."""
    title: bytes | None = None
    title_source: int = TitleSource.PROVISIONAL.value
    paused_at: str | None = ""
    """The checkpoint at which it waits at an interrupt, or "". It is None if that is unknown."""
    tenant_id: str | None = None

    @classmethod
    def of(cls, row: Row) -> "ThreadRow":
        row_id, thread_id, history_key, user_id, *rest = row
        return cls(row_id, thread_id, history_key, user_id or None, *rest)

    @property
    def conversation(self) -> int:
        return self.id

    @property
    def replay(self) -> range:
        """The numbers of the items that were replayed into this thread when it was created."""
        return range(self.replay_start, self.replay_stop)

    @property
    def writers(self) -> set[str]:
        """Every user who has written to the thread, as `users.key_of` gives them."""
        others = set(json.loads(self.other_users or "[]"))
        return others | {users.key_of(self)} if self.user_id else others

    def has_expired(self, now: int) -> bool:
        return self.retention is not None and self.updated_at + self.retention <= now


@dataclass(frozen=True)
class ContentRow:
    """A row of one of the `CONTENT` tables."""

    table: str
    values: Row
    """All its columns after `thread`, or only those of its key."""
    size: int
    """The length of its body."""


def thread_lock(thread_id: str) -> str:
    """Return the name of the lock that every write to a thread holds."""
    return f"thread {thread_id}"


def placeholder_thread_id() -> str:
    """Return a unique id for a thread that is being copied or deleted."""
    return f"unfinished {secrets.token_hex(16)}"


def transaction_batches(rows: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Split rows into batches that each fit in one short transaction."""
    return batched_by_size(rows, lambda row: size(row) + ROW_BYTES, TRANSACTION_BYTES)


def thread_condition(selection: Selection, *, shared: bool = False) -> Sql:
    """Return the condition on `threads` for the selected threads that are not deleted."""
    return every([selection.where(_CONDITIONS, shared=shared), ("deleted_at IS NULL", [])])


def thread(tx: Transaction, thread_id: str) -> ThreadRow | None:
    row = tx.one(f"{_SELECT_THREAD} WHERE thread_id = ? AND deleted_at IS NULL", thread_id)
    return ThreadRow.of(row) if row else None


def threads(
    tx: Transaction,
    selection: Selection,
    *,
    started: bool = False,
    before: tuple[int, int] | None = None,
    limit: int | None = None,
) -> list[ThreadRow]:
    """Return the selected threads, most recently used first. `before` is a time and a row's id."""
    is_earlier: Sql = ("(updated_at, id) < (?, ?)", [*before]) if before else ("TRUE", [])
    where, parameters = every([thread_condition(selection), is_earlier])
    sql = f"{_SELECT_THREAD} WHERE {where} AND started >= ? ORDER BY updated_at DESC, id DESC"
    return [
        ThreadRow.of(row) for row in tx.all(f"{sql} {_limit(limit)}", *parameters, int(started))
    ]


def live_thread_ids(tx: Transaction, thread_ids: Collection[str], now: int) -> set[str]:
    """Return those of some ids whose threads have not been deleted and have not expired."""
    where = f"deleted_at IS NULL AND {_CONDITIONS['live_at']} AND thread_id IN (...)"
    rows = tx.all_in(f"SELECT thread_id FROM threads WHERE {where}", now, values=thread_ids)
    return {thread_id for (thread_id,) in rows}


def count_without_history_key(tx: Transaction) -> int:
    return int(tx.value(f"SELECT COUNT(*) FROM threads WHERE {_WITHOUT_HISTORY_KEY}"))


def assign_history_key(tx: Transaction, history_key: str) -> int:
    """Give a history key to every thread that has none, and return how many there were."""
    return tx.run(f"UPDATE threads SET history_key = ? WHERE {_WITHOUT_HISTORY_KEY}", history_key)


def rename_history_key(tx: Transaction, old: str, new: str) -> int:
    sql = "UPDATE threads SET history_key = ? WHERE history_key = ? AND deleted_at IS NULL"
    return tx.run(sql, new, old)


def threads_with_several_users(tx: Transaction) -> list[ThreadRow]:
    rows = tx.all(f"{_SELECT_THREAD} WHERE other_users IS NOT NULL AND deleted_at IS NULL")
    return list(map(ThreadRow.of, rows))


def other_users_column(owner: users.Owned, writers: Collection[str]) -> str | None:
    others = sorted(set(writers) - {users.key_of(owner)})
    return json.dumps(others) if others else None


def threads_among(tx: Transaction, selection: Selection, ids: Collection[int]) -> list[ThreadRow]:
    where, parameters = every([among(tx, "id", ids), thread_condition(selection)])
    return [ThreadRow.of(row) for row in tx.all(f"{_SELECT_THREAD} WHERE {where}", *parameters)]


def insert_thread(tx: Transaction, row: ThreadRow) -> int:
    """Insert a thread, ignoring `row.id`, and return the id that the database gave it."""
    tx.send(
        """INSERT INTO threads (thread_id, history_key, user_id, created_at, updated_at, retention,
                                started, digest_key, revision, is_temporary, user_source,
                                replay_start, replay_stop, other_users, title, title_source,
                                paused_at, tenant_id)
           VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
        *astuple(
            replace(row, user_id=row.user_id or NO_USER, tenant_id=row.tenant_id or NO_TENANT)
        )[1:],
    )
    return int(tx.value("SELECT id FROM threads WHERE thread_id = ?", row.thread_id))


def update_thread(tx: Transaction, thread: int, columns: Mapping[str, object]) -> None:
    """Set some columns, and a new `stamp`, by which a search sees that the thread has changed."""
    # The clock is as unlikely to repeat as `secrets`, which would release the GIL in each write.
    columns = {**columns, "stamp": perf_counter_ns() % 2**30}
    assignments = ", ".join(f"{column} = ?" for column in columns)
    tx.send(f"UPDATE threads SET {assignments} WHERE id = ?", *columns.values(), thread)


def content(tx: Transaction, thread: int) -> list[ContentRow]:
    """Return all of a thread's rows."""
    return [
        ContentRow(table, row, size=len(row[-1]))
        for table, columns in CONTENT.items()
        for row in tx.all(f"SELECT {columns} FROM {table} WHERE thread = ?", thread)
    ]


def insert_content(tx: Transaction, thread: int, rows: Sequence[ContentRow]) -> None:
    """Insert rows that `content` returned."""
    for table, columns in CONTENT.items():
        placeholders = ", ?" * len(columns.split(","))
        tx.run_many(
            f"INSERT INTO {table} (thread, {columns}) VALUES (?{placeholders})",
            [(thread, *row.values) for row in rows if row.table == table],
        )


def deletion_costs(tx: Transaction, ids: Sequence[int]) -> dict[int, int]:
    """Return how much of `TRANSACTION_BYTES` it takes to delete each thread."""
    statements = [
        f"SELECT thread, count(*), sum(length(body)) FROM {table}"
        " WHERE thread IN (...) GROUP BY thread"
        for table in CONTENT
    ]
    # A thread's search index is deleted with it. Each passage is a row and a vector.
    statements.append("SELECT id, 2 * item_count, 0 FROM conversation_namespaces WHERE id IN (...)")
    costs = dict.fromkeys(ids, 0)
    for sql in statements:
        for thread, row_count, size in tx.all_in(sql, values=ids):
            costs[thread] += row_count * ROW_BYTES + int(size)
    return costs


def content_keys(tx: Transaction, thread: int, limit: int | None = None) -> list[ContentRow]:
    """Return the keys of a thread's rows. `limit` applies to each table."""
    sql = "SELECT {}, length(body) FROM {} WHERE thread = ? " + _limit(limit)
    return [
        ContentRow(table, row[:-1], size=row[-1])
        for table, columns in _KEY_COLUMNS.items()
        for row in tx.all(sql.format(", ".join(columns), table), thread)
    ]


def delete_content(tx: Transaction, thread: int, keys: Sequence[ContentRow]) -> None:
    """Delete rows whose keys `content_keys` returned."""
    for table, columns in _KEY_COLUMNS.items():
        where = " AND ".join(f"{column} = ?" for column in columns)
        tx.run_many(
            f"DELETE FROM {table} WHERE thread = ? AND {where}",
            [(thread, *key.values) for key in keys if key.table == table],
        )


def marked_threads(tx: Transaction, limit: int) -> list[int]:
    """Return threads that are marked as deleted and are not purged yet."""
    sql = "SELECT id FROM threads WHERE deleted_at IS NOT NULL LIMIT ?"
    return [thread for (thread,) in tx.all(sql, limit)]


def delete_queued_messages(tx: Transaction, rows: Sequence[ThreadRow | SessionRow]) -> None:
    """Delete the conversations' messages that are waiting in the learning queue.

    Another user may have a chat session with the same id, so the owner has to match too. A thread
    with no owner matches every user, because `Notes(user_id=...)` queues it under that user.
    """
    tx.run_many(
        """DELETE FROM learning_queue
           WHERE position IS NOT NULL AND session = ? AND ? IN (user_id, '')
               AND ? IN (tenant_id, '')""",
        [(row.thread_id, row.user_id or NO_USER, row.tenant_id or NO_TENANT) for row in rows],
    )


def delete_threads(tx: Transaction, ids: Sequence[int]) -> None:
    """Delete threads and their content. This does not touch the search index."""
    for table in CONTENT:
        tx.run_in(f"DELETE FROM {table} WHERE thread IN (...)", values=ids)
    summaries.delete(tx, ids)
    tx.run_in("DELETE FROM threads WHERE id IN (...)", values=ids)


def last_checkpoint_ids(tx: Transaction, ids: Sequence[int]) -> dict[int, str]:
    sql = "SELECT thread, max(checkpoint_id) FROM checkpoints WHERE thread IN (...) GROUP BY thread"
    return dict(tx.all_in(sql, values=ids))


def tombstone(tx: Transaction, thread_digest: bytes) -> str | None:
    """Return the last checkpoint id of a deleted thread, or None if it has no tombstone."""
    sql = "SELECT last_checkpoint_id FROM deleted_threads WHERE thread_digest = ?"
    checkpoint_id: str | None = tx.value(sql, thread_digest)
    return checkpoint_id


def has_tombstone_since(tx: Transaction, thread_digest: bytes, since: int) -> bool:
    sql = "SELECT 1 FROM deleted_threads WHERE thread_digest = ? AND deleted_at >= ?"
    return bool(tx.one(sql, thread_digest, since))


def save_tombstones(tx: Transaction, last_checkpoints: Mapping[bytes, str], now: int) -> None:
    """Save a tombstone for each thread digest, with the id of that thread's last checkpoint."""
    tx.run_many(
        """INSERT INTO deleted_threads VALUES (?, ?, ?) ON CONFLICT (thread_digest) DO UPDATE
           SET last_checkpoint_id = excluded.last_checkpoint_id,
               deleted_at = excluded.deleted_at""",
        [(digest, checkpoint_id, now) for digest, checkpoint_id in last_checkpoints.items()],
    )


def has_old_tombstones(tx: Transaction, before: int) -> bool:
    return bool(tx.one("SELECT 1 FROM deleted_threads WHERE deleted_at < ? LIMIT 1", before))


def delete_old_tombstones(tx: Transaction, before: int) -> None:
    tx.run("DELETE FROM deleted_threads WHERE deleted_at < ?", before)


def checkpoint(
    tx: Transaction, thread: int, namespace: str, checkpoint_id: str | None
) -> Row | None:
    """Return the checkpoint with that id, even if it is hidden, or with no id the latest one."""
    sql = f"{_SELECT_CHECKPOINT} WHERE thread = ? AND namespace = ?"
    if checkpoint_id is not None:
        return tx.one(f"{sql} AND checkpoint_id = ?", thread, namespace, checkpoint_id)
    return tx.one(f"{sql} AND hidden = 0 ORDER BY checkpoint_id DESC LIMIT 1", thread, namespace)


def checkpoints_up_to(
    tx: Transaction, thread: int, namespace: str, checkpoint_id: str, limit: int
) -> list[Row]:
    """Return the checkpoint with that id and the ones before it, newest first."""
    return tx.all(
        f"""{_SELECT_CHECKPOINT} WHERE thread = ? AND namespace = ? AND checkpoint_id <= ?
            ORDER BY checkpoint_id DESC {_limit(limit)}""",
        thread,
        namespace,
        checkpoint_id,
    )


def all_checkpoints(tx: Transaction, thread: int) -> list[Row]:
    return tx.all(f"{_SELECT_CHECKPOINT} WHERE thread = ? ORDER BY checkpoint_id", thread)


def checkpoint_keys(
    tx: Transaction,
    selection: Selection,
    *,
    namespace: str | None,
    checkpoint_id: str | None,
    before: str | None,
    limit: int | None,
) -> list[tuple[str, str, str]]:
    """Return the thread id, namespace and id of checkpoints, newest first."""
    thread_where, thread_parameters = thread_condition(selection)
    filters = {
        "namespace = ?": namespace,
        "checkpoint_id = ?": checkpoint_id,
        "checkpoint_id < ?": before,
    }
    where, parameters = every(
        [(sql, [value]) for sql, value in filters.items() if value is not None]
    )
    return tx.all(
        f"""SELECT thread_id, namespace, checkpoint_id FROM threads JOIN checkpoints ON thread = id
            WHERE {thread_where} AND {where} AND hidden = 0
            ORDER BY checkpoint_id DESC {_limit(limit)}""",
        *thread_parameters,
        *parameters,
    )


def step_keys(tx: Transaction, thread: int) -> list[tuple[str, str]]:
    """Return the namespace and id of each checkpoint that is stored or has writes, oldest first."""
    return tx.all(
        """SELECT namespace, checkpoint_id FROM checkpoints WHERE thread = ?
           UNION SELECT namespace, checkpoint_id FROM checkpoint_writes WHERE thread = ?
           ORDER BY checkpoint_id""",
        thread,
        thread,
    )


def threads_of_runs(tx: Transaction, run_ids: Iterable[str]) -> set[str]:
    sql = "SELECT thread_id FROM threads JOIN checkpoints ON thread = id WHERE run_id IN (...)"
    return {thread_id for (thread_id,) in tx.all_in(sql, values=run_ids)}


def save_checkpoint(tx: Transaction, thread: int, row: Row) -> None:
    """Insert or replace a row in the form that `checkpoint` returns."""
    tx.send(
        """INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?, ?, ?)
           ON CONFLICT (thread, namespace, checkpoint_id) DO UPDATE
           SET parent_id = excluded.parent_id, run_id = excluded.run_id, hidden = excluded.hidden,
               body = excluded.body""",
        thread,
        *row,
    )


def step_counts(tx: Transaction, thread: int) -> list[Row]:
    """Return values that change whenever a checkpoint or a write is added to the thread."""
    sql = "SELECT count(*), max(checkpoint_id) FROM {} WHERE thread = ?"
    return [tx.all(sql.format(table), thread)[0] for table in ("checkpoints", "checkpoint_writes")]


def writes(tx: Transaction, thread: int, namespace: str, ids: Iterable[str]) -> list[Row]:
    return tx.all_in(
        """SELECT checkpoint_id, task_id, body FROM checkpoint_writes
           WHERE thread = ? AND namespace = ? AND checkpoint_id IN (...) ORDER BY attempt""",
        thread,
        namespace,
        values=ids,
    )


def all_write_bodies(tx: Transaction, thread: int) -> list[bytes]:
    rows = tx.all("SELECT body FROM checkpoint_writes WHERE thread = ?", thread)
    return [body for (body,) in rows]


def insert_writes(tx: Transaction, key: tuple[int, str, str, str], body: bytes) -> None:
    """Store a task's writes as its next attempt, by thread, namespace, checkpoint and task."""
    tx.send(
        """INSERT INTO checkpoint_writes SELECT ?, ?, ?, ?, count(*), ? FROM checkpoint_writes
           WHERE thread = ? AND namespace = ? AND checkpoint_id = ? AND task_id = ?""",
        *key,
        body,
        *key,
    )


def block_labels(tx: Transaction, thread: int, skipped: range) -> list[Row]:
    """Return each block's first item and labels, except for blocks that `skipped` covers."""
    sql = "SELECT first_item, labels FROM checkpoint_blocks WHERE thread = ?"
    if not skipped:
        return tx.all(f"{sql} ORDER BY first_item", thread)
    return tx.all(
        f"""{sql} AND (first_item < ? OR first_item >= (
                SELECT max(first_item) FROM checkpoint_blocks WHERE thread = ? AND first_item <= ?
            )) ORDER BY first_item""",
        thread,
        skipped.start,
        thread,
        skipped.stop,
    )


def block_bodies(tx: Transaction, thread: int, starts: Iterable[int]) -> list[Row]:
    sql = "SELECT first_item, body FROM checkpoint_blocks WHERE thread = ? AND first_item IN (...)"
    return tx.all_in(sql, thread, values=starts)


def small_blocks_after(tx: Transaction, thread: int, number: int, size: int) -> list[Row]:
    return tx.all(
        """SELECT first_item, body FROM checkpoint_blocks
           WHERE thread = ? AND first_item > ? AND length(body) <= ? ORDER BY first_item""",
        thread,
        number,
        size,
    )


def insert_block(tx: Transaction, thread: int, start: int, labels: bytes, body: bytes) -> None:
    tx.send("INSERT INTO checkpoint_blocks VALUES (?, ?, ?, ?)", thread, start, labels, body)


def delete_blocks(tx: Transaction, thread: int, start: int, stop: int) -> None:
    sql = "DELETE FROM checkpoint_blocks WHERE thread = ? AND first_item >= ? AND first_item < ?"
    tx.send(sql, thread, start, stop)


def transcript(tx: Transaction, thread: int, namespace: str, transcript_id: str) -> bytes | None:
    body: bytes | None = tx.value(
        """SELECT body FROM checkpoint_transcripts
           WHERE thread = ? AND namespace = ? AND transcript_id = ?""",
        thread,
        namespace,
        transcript_id,
    )
    return body


def transcript_keys(tx: Transaction, thread: int) -> list[tuple[str, str]]:
    sql = "SELECT namespace, transcript_id FROM checkpoint_transcripts WHERE thread = ?"
    return tx.all(sql, thread)


def save_transcript(
    tx: Transaction, thread: int, namespace: str, transcript_id: str, body: bytes
) -> None:
    tx.send(
        """INSERT INTO checkpoint_transcripts VALUES (?, ?, ?, ?)
           ON CONFLICT (thread, namespace, transcript_id) DO UPDATE SET body = excluded.body""",
        thread,
        namespace,
        transcript_id,
        body,
    )


def delete_transcripts(tx: Transaction, thread: int) -> None:
    tx.run("DELETE FROM checkpoint_transcripts WHERE thread = ?", thread)


def _limit(limit: int | None) -> str:
    return "" if limit is None else f"LIMIT {min(limit, sys.maxsize):d}"
