"""All the SQL of checkpoints."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from enum import IntEnum

from langchain_hivemem.core.scope import NO_USER, Selection
from langchain_hivemem.database import Row, Transaction
from langchain_hivemem.database.sql import Sql, among, every

_THREAD = """
    SELECT id, thread_id, history_key, user_id, created_at, updated_at, retention, started,
           digest_key, revision, is_temporary, user_source, replay_start, replay_stop
    FROM threads
"""
_CHECKPOINT = "SELECT namespace, checkpoint_id, parent_id, run_id, hidden, body FROM checkpoints"
# An expired thread is hidden at once. It is deleted a tenth of its retention later, or an hour,
# so that a run which had already read it can still save.
_GRACE = "CASE WHEN retention < 36000000000 THEN retention / 10 ELSE 3600000000 END"
_CONDITIONS = {
    "user_id": "user_id = ?",
    "thread_id": "thread_id = ?",
    "history_key": "history_key = ?",
    "temporary": "is_temporary = ?",
    "used_since": "updated_at >= ?",
    "idle_since": "updated_at <= ?",
    "live_at": "(retention IS NULL OR updated_at + retention > ?)",
    # The first half lets the database use its index.
    "expired_at": "retention IS NOT NULL AND updated_at + retention <= ?"
    f" AND updated_at + retention + {_GRACE} <= ?",
}
# The tables that hold a thread's content, with their columns after `thread`.
CONTENT = {
    "checkpoints": "namespace, checkpoint_id, parent_id, run_id, hidden, body",
    "checkpoint_writes": "namespace, checkpoint_id, task_id, attempt, body",
    "checkpoint_blocks": "first_item, labels, body",
    "checkpoint_transcripts": "namespace, transcript_id, body",
}
_KEY_LENGTHS = dict(zip(CONTENT, (2, 4, 1, 2), strict=True))

TableRow = tuple[str, Row]


class UserSource(IntEnum):
    """Where a thread's owner, or its lack of one, came from."""

    CONFIG = 1
    CONTEXT = 2
    PENDING = 3
    """Created by `update_state` without a user. The first run sets the owner."""


@dataclass(frozen=True)
class ThreadRow:
    id: int
    thread_id: str
    history_key: str | None
    user_id: str | None
    created_at: int
    updated_at: int
    retention: int | None
    started: int
    digest_key: bytes
    revision: int
    is_temporary: int
    user_source: int
    replay_start: int = 0
    replay_stop: int = 0

    @classmethod
    def of(cls, row: Row) -> "ThreadRow":
        return cls(row[0], row[1], row[2], row[3] or None, *row[4:])

    @property
    def replay(self) -> range:
        return range(self.replay_start, self.replay_stop)

    def has_expired(self, now: int) -> bool:
        return self.retention is not None and self.updated_at + self.retention <= now


def thread_condition(selection: Selection, *, shared: bool = False) -> Sql:
    """Return the condition on `threads` for the selected threads that are not deleted."""
    return every([selection.where(_CONDITIONS, shared=shared), ("deleted_at IS NULL", [])])


def _limit(limit: int | None) -> str:
    return "" if limit is None else f"LIMIT {min(limit, sys.maxsize):d}"


def thread(tx: Transaction, thread_id: str) -> ThreadRow | None:
    row = tx.one(f"{_THREAD} WHERE thread_id = ? AND deleted_at IS NULL", thread_id)
    return ThreadRow.of(row) if row else None


def threads(
    tx: Transaction, selection: Selection, *, started: bool = False, limit: int | None = None
) -> list[ThreadRow]:
    """Return threads, the one that was used last first."""
    where, parameters = thread_condition(selection)
    sql = f"{_THREAD} WHERE {where} AND started >= ? ORDER BY updated_at DESC, id DESC"
    return [
        ThreadRow.of(row) for row in tx.all(f"{sql} {_limit(limit)}", *parameters, int(started))
    ]


def threads_among(tx: Transaction, selection: Selection, ids: Collection[int]) -> list[ThreadRow]:
    where, parameters = every([among(tx, "id", ids), thread_condition(selection)])
    return [ThreadRow.of(row) for row in tx.all(f"{_THREAD} WHERE {where}", *parameters)]


def insert_thread(tx: Transaction, row: ThreadRow) -> int:
    """Store a thread under a new id, and return the id."""
    tx.send(
        """INSERT INTO threads (thread_id, history_key, user_id, created_at, updated_at, retention,
                                started, digest_key, revision, is_temporary, user_source,
                                replay_start, replay_stop)
           VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
        *astuple(replace(row, user_id=row.user_id or NO_USER))[1:],
    )
    return int(tx.value("SELECT id FROM threads WHERE thread_id = ?", row.thread_id))


def update_thread(tx: Transaction, thread: int, columns: Mapping[str, object]) -> None:
    assignments = ", ".join(f"{column} = ?" for column in columns)
    tx.send(f"UPDATE threads SET {assignments} WHERE id = ?", *columns.values(), thread)


def content(tx: Transaction, thread: int) -> list[TableRow]:
    return [
        (table, row)
        for table, columns in CONTENT.items()
        for row in tx.all(f"SELECT {columns} FROM {table} WHERE thread = ?", thread)
    ]


def insert_content(tx: Transaction, thread: int, rows: Sequence[TableRow]) -> None:
    for table, columns in CONTENT.items():
        marks = ", ?" * (columns.count(",") + 1)
        tx.run_many(
            f"INSERT INTO {table} (thread, {columns}) VALUES (?{marks})",
            [(thread, *row) for name, row in rows if name == table],
        )


def content_sizes(tx: Transaction, ids: Sequence[int]) -> list[tuple[int, int, int]]:
    """Return a thread's id, and its rows and bytes, for each table that it has rows in."""
    sql = "SELECT thread, count(*), sum(length(body)) FROM {} WHERE thread IN (...) GROUP BY thread"
    # A thread's search index is deleted with it. A passage there takes as long as two rows.
    index = "SELECT id, 2 * items, 0 FROM conversation_namespaces WHERE id IN (...)"
    return [row for q in (*map(sql.format, CONTENT), index) for row in tx.all_in(q, values=ids)]


def content_keys(tx: Transaction, thread: int, limit: int | None = None) -> list[TableRow]:
    """Return the key of each of a thread's rows, followed by its size."""
    sql = "SELECT {}, length(body) FROM {} WHERE thread = ? " + _limit(limit)
    return [
        (table, row)
        for table in CONTENT
        for row in tx.all(sql.format(", ".join(_key_of(table)), table), thread)
    ]


def delete_content(tx: Transaction, thread: int, keys: Sequence[TableRow]) -> None:
    """Delete rows that `content_keys` listed."""
    for table in CONTENT:
        where = " AND ".join(f"{column} = ?" for column in _key_of(table))
        tx.run_many(
            f"DELETE FROM {table} WHERE thread = ? AND {where}",
            [(thread, *key[:-1]) for name, key in keys if name == table],
        )


def _key_of(table: str) -> list[str]:
    return CONTENT[table].split(", ")[: _KEY_LENGTHS[table]]


def marked_threads(tx: Transaction, limit: int) -> list[int]:
    sql = "SELECT id FROM threads WHERE deleted_at IS NOT NULL LIMIT ?"
    return [thread for (thread,) in tx.all(sql, limit)]


def delete_queued_messages(tx: Transaction, rows: Sequence[ThreadRow]) -> None:
    """Delete the threads' messages that are waiting in the learning queue."""
    tx.run_many(
        # The expression keeps SQLite on the small index of waiting rows, not the one on `user_id`.
        """DELETE FROM learning_queue
           WHERE position IS NOT NULL AND session = ? AND user_id || '' = ?""",
        [(row.thread_id, row.user_id or NO_USER) for row in rows],
    )


def delete_threads(tx: Transaction, ids: Sequence[int]) -> None:
    for table in CONTENT:
        tx.run_in(f"DELETE FROM {table} WHERE thread IN (...)", values=ids)
    tx.run_in("DELETE FROM threads WHERE id IN (...)", values=ids)


def last_checkpoint_ids(tx: Transaction, ids: Sequence[int]) -> dict[int, str]:
    sql = "SELECT thread, max(checkpoint_id) FROM checkpoints WHERE thread IN (...) GROUP BY thread"
    return dict(tx.all_in(sql, values=ids))


def last_deleted_checkpoint(tx: Transaction, digest: bytes) -> str | None:
    sql = "SELECT last_checkpoint_id FROM deleted_threads WHERE thread_digest = ?"
    found: str | None = tx.value(sql, digest)
    return found


def save_tombstones(tx: Transaction, marks: Sequence[tuple[bytes, str, int]]) -> None:
    tx.run_many(
        """INSERT INTO deleted_threads VALUES (?, ?, ?) ON CONFLICT (thread_digest) DO UPDATE
           SET last_checkpoint_id = excluded.last_checkpoint_id,
               deleted_at = excluded.deleted_at""",
        marks,
    )


def has_old_tombstones(tx: Transaction, before: int) -> bool:
    return bool(tx.one("SELECT 1 FROM deleted_threads WHERE deleted_at < ? LIMIT 1", before))


def delete_old_tombstones(tx: Transaction, before: int) -> None:
    tx.run("DELETE FROM deleted_threads WHERE deleted_at < ?", before)


def checkpoint(tx: Transaction, thread: int, namespace: str, id_: str | None) -> Row | None:
    """Return the checkpoint of that id, hidden or not, or else the latest."""
    sql = f"{_CHECKPOINT} WHERE thread = ? AND namespace = ?"
    if id_ is not None:
        return tx.one(f"{sql} AND checkpoint_id = ?", thread, namespace, id_)
    return tx.one(f"{sql} AND hidden = 0 ORDER BY checkpoint_id DESC LIMIT 1", thread, namespace)


def checkpoints_up_to(tx: Transaction, thread: int, namespace: str, id_: str, n: int) -> list[Row]:
    return tx.all(
        f"""{_CHECKPOINT} WHERE thread = ? AND namespace = ? AND checkpoint_id <= ?
            ORDER BY checkpoint_id DESC {_limit(n)}""",
        *(thread, namespace, id_),
    )


def all_checkpoints(tx: Transaction, thread: int) -> list[Row]:
    return tx.all(f"{_CHECKPOINT} WHERE thread = ? ORDER BY checkpoint_id", thread)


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
    of_thread, thread_parameters = thread_condition(selection)
    wanted = {
        "namespace = ?": namespace,
        "checkpoint_id = ?": checkpoint_id,
        "checkpoint_id < ?": before,
    }
    where, parameters = every(
        [(sql, [value]) for sql, value in wanted.items() if value is not None]
    )
    return tx.all(
        f"""SELECT thread_id, namespace, checkpoint_id FROM threads JOIN checkpoints ON thread = id
            WHERE {of_thread} AND {where} AND hidden = 0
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
        *(thread, thread),
    )


def threads_of_runs(tx: Transaction, run_ids: Iterable[str]) -> set[str]:
    sql = "SELECT thread_id FROM threads JOIN checkpoints ON thread = id WHERE run_id IN (...)"
    return {thread_id for (thread_id,) in tx.all_in(sql, values=run_ids)}


def save_checkpoint(tx: Transaction, thread: int, *row: object) -> None:
    tx.send(
        """INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?, ?, ?)
           ON CONFLICT (thread, namespace, checkpoint_id) DO UPDATE
           SET parent_id = excluded.parent_id, run_id = excluded.run_id, hidden = excluded.hidden,
               body = excluded.body""",
        thread,
        *row,
    )


def step_counts(tx: Transaction, thread: int) -> list[Row]:
    """Return what changes when a thread gains a checkpoint or a write."""
    sql = "SELECT count(*), max(checkpoint_id) FROM {} WHERE thread = ?"
    return [tx.all(sql.format(table), thread)[0] for table in ("checkpoints", "checkpoint_writes")]


def writes(tx: Transaction, thread: int, namespace: str, ids: Iterable[str]) -> list[Row]:
    return tx.all_in(
        """SELECT checkpoint_id, task_id, body FROM checkpoint_writes
           WHERE thread = ? AND namespace = ? AND checkpoint_id IN (...) ORDER BY attempt""",
        *(thread, namespace),
        values=ids,
    )


def all_write_bodies(tx: Transaction, thread: int) -> list[bytes]:
    rows = tx.all("SELECT body FROM checkpoint_writes WHERE thread = ?", thread)
    return [body for (body,) in rows]


def insert_writes(tx: Transaction, key: tuple[int, str, str, str], body: bytes) -> None:
    """Store a call's writes, by thread, namespace, checkpoint and task, after any earlier ones."""
    tx.send(
        """INSERT INTO checkpoint_writes SELECT ?, ?, ?, ?, count(*), ? FROM checkpoint_writes
           WHERE thread = ? AND namespace = ? AND checkpoint_id = ? AND task_id = ?""",
        *(*key, body, *key),
    )


def block_labels(tx: Transaction, thread: int, skipped: range) -> list[Row]:
    """Return the first item and the labels of each block, but for those within `skipped`."""
    sql = "SELECT first_item, labels FROM checkpoint_blocks WHERE thread = ?"
    if not skipped:
        return tx.all(f"{sql} ORDER BY first_item", thread)
    return tx.all(
        f"""{sql} AND (first_item < ? OR first_item >= (
                SELECT max(first_item) FROM checkpoint_blocks WHERE thread = ? AND first_item <= ?
            )) ORDER BY first_item""",
        *(thread, skipped.start, thread, skipped.stop),
    )


def block_bodies(tx: Transaction, thread: int, starts: Iterable[int]) -> list[Row]:
    sql = "SELECT first_item, body FROM checkpoint_blocks WHERE thread = ? AND first_item IN (...)"
    return tx.all_in(sql, thread, values=starts)


def small_blocks_after(tx: Transaction, thread: int, number: int, size: int) -> list[Row]:
    return tx.all(
        """SELECT first_item, body FROM checkpoint_blocks
           WHERE thread = ? AND first_item > ? AND length(body) <= ? ORDER BY first_item""",
        *(thread, number, size),
    )


def insert_block(tx: Transaction, thread: int, start: int, labels: bytes, body: bytes) -> None:
    tx.send("INSERT INTO checkpoint_blocks VALUES (?, ?, ?, ?)", thread, start, labels, body)


def delete_blocks(tx: Transaction, thread: int, start: int, stop: int) -> None:
    sql = "DELETE FROM checkpoint_blocks WHERE thread = ? AND first_item >= ? AND first_item < ?"
    tx.send(sql, thread, start, stop)


def transcript(tx: Transaction, thread: int, namespace: str, id_: str) -> bytes | None:
    body: bytes | None = tx.value(
        """SELECT body FROM checkpoint_transcripts
           WHERE thread = ? AND namespace = ? AND transcript_id = ?""",
        *(thread, namespace, id_),
    )
    return body


def transcript_keys(tx: Transaction, thread: int) -> list[tuple[str, str]]:
    sql = "SELECT namespace, transcript_id FROM checkpoint_transcripts WHERE thread = ?"
    return tx.all(sql, thread)


def save_transcript(tx: Transaction, thread: int, namespace: str, id_: str, body: bytes) -> None:
    tx.send(
        """INSERT INTO checkpoint_transcripts VALUES (?, ?, ?, ?)
           ON CONFLICT (thread, namespace, transcript_id) DO UPDATE SET body = excluded.body""",
        *(thread, namespace, id_, body),
    )


def delete_transcripts(tx: Transaction, thread: int) -> None:
    tx.run("DELETE FROM checkpoint_transcripts WHERE thread = ?", thread)
