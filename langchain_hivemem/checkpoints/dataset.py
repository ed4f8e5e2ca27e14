"""Who may access a thread, and what deleting it removes.

**Access.** A thread's owner is the user of the run that created it. The rule in `core/scope.py`
applies to threads in two ways:

- Listing, searching, replaying, copying, pruning, deleting and exporting always follow it, and so
  does `HiveSaver.messages`.
- Opening a thread by the id in a config, as a run or `get_state` does, follows it if the saver has
  `check_owner`. See `may_open`. A hive's saver always has it.

A `get_state` or `update_state` that is called inside a user's run acts as that user, and cannot
name another. Invoking a graph with its own thread id starts a new run, with the user that it names.

**Deletion.** `ThreadDataset` gives `core/lifecycle.py` the steps for threads. They remove:

- the thread's checkpoints, task writes, messages and other values, including its subgraphs';
- its title, and the summaries of wrapped models;
- its words and vectors in the conversation search index;
- its messages that are waiting in the learning queue, and its record of forgotten turns;
- the copies of its messages that were replayed into other threads.

A hive also deletes the thread's artifacts. Notes that were learned from it are kept. A tombstone is
kept for a week, so that a run that is still in progress cannot write the thread back. Deleting
needs no serializer or encryption key.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from langchain_hivemem.checkpoints.export import export_threads
from langchain_hivemem.checkpoints.runs import OwnerCheck
from langchain_hivemem.checkpoints.search import ThreadSource
from langchain_hivemem.conversations import copies, sessions
from langchain_hivemem.conversations.sessions import SessionRow
from langchain_hivemem.conversations.threads import queries
from langchain_hivemem.conversations.threads.queries import ThreadRow, UserSource
from langchain_hivemem.conversations.threads.thread import Thread, Threads
from langchain_hivemem.core import forgotten, lifecycle
from langchain_hivemem.core.clock import machine_now
from langchain_hivemem.core.lifecycle import Dataset, Record
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Transaction, users
from langchain_hivemem.database.sql import Sql
from langchain_hivemem.database.users import Owned, Owner
from langchain_hivemem.errors import AccessError, ArgumentError
from langchain_hivemem.recall import queries as index_queries
from langchain_hivemem.search.index import erase_conversation_vectors

_TOMBSTONE_LIFETIME = 7 * 86_400_000_000  # A week, which is longer than any run waits to write.


# Access


def may_open(scope: Scope, thread: ThreadRow, check_owner: OwnerCheck | None) -> bool:
    """Return whether a caller may read and write a thread that it names by its id."""
    # A thread that `update_state` created without a user gets the user and tenant of its first run.
    is_unclaimed = thread.user_source == UserSource.PENDING
    if is_unclaimed and thread.tenant_id is None:
        thread = replace(thread, tenant_id=scope.tenant_id)
    if check_owner is None:  # As with LangGraph's savers, the id is enough, but within one tenant.
        return scope.allows_tenant_of(thread)
    if check_owner == "runs":
        return scope.allows(thread, shared=is_unclaimed)
    # With "always", every call has to name the owner. But `update_state` and `get_state` take no
    # context, so there are two exceptions for an application that passes its user in one.
    may_claim = is_unclaimed and scope.user_in_context
    must_name_owner = thread.user_source != UserSource.CONTEXT
    return scope.allows(thread, shared=may_claim, strict=must_name_owner)


def check_access(scope: Scope, thread: ThreadRow, check_owner: OwnerCheck | None) -> None:
    """Raise `AccessError` unless the caller may open the thread. It does not name the owner."""
    if may_open(scope, thread, check_owner):
        return
    if scope.tenant_id and thread.tenant_id is None and thread.user_id in (None, scope.user_id):
        advice = "give it a tenant with assign_thread or hivemem assign"
    elif thread.tenant_id != scope.tenant_id:
        advice = "pass the user_id and tenant_id that it was created with"
    elif thread.user_id is None:
        advice = "give it an owner with assign_thread or hivemem assign"
    else:
        advice = "pass the user_id that it was created with"
    raise AccessError(
        f"thread {thread.thread_id!r} does not belong to {scope.describe()}; {advice}, "
        "or use a new thread_id"
    )


def check_owned(scope: Scope, row: ThreadRow | SessionRow) -> None:
    """Raise `AccessError` unless the access rule gives a conversation to the caller."""
    if not scope.allows(row):
        raise AccessError(f"thread {row.thread_id!r} does not belong to {scope.describe()}")


def user_source_of(scope: Scope) -> UserSource:
    """Return the `user_source` of a thread that this caller creates or claims."""
    if scope.is_unrestricted:
        return UserSource.PENDING
    return UserSource.CONTEXT if scope.user_in_context else UserSource.CONFIG


def is_first_run(scope: Scope, thread: ThreadRow) -> bool:
    """Return whether the caller is the first run on a thread that was created without a user."""
    return scope.in_run and thread.user_source == UserSource.PENDING


def claim(scope: Scope, thread: Thread) -> None:
    """Give a thread the user and the settings of its first run."""
    thread.update(
        user_source=int(user_source_of(scope)),
        is_temporary=thread.row.is_temporary or int(scope.temporary),
        history_key=thread.row.history_key or scope.history_key,
    )
    if scope.user_id:
        thread.update(user_id=scope.user_id)
    if scope.tenant_id:
        thread.update(tenant_id=scope.tenant_id)


def record_writer(scope: Scope, thread: Thread) -> None:
    """Record the caller if it is not the thread's owner, as in a group chat."""
    row, key = thread.row, users.key_of(scope)
    is_owner = scope.user_id in (None, row.user_id) and scope.tenant_id in (None, row.tenant_id)
    if not is_owner and key not in row.writers:
        thread.update(other_users=queries.other_users_column(row, {*row.writers, key}))


def describe_shared_threads(storage: Storage, user: Owned) -> str | None:
    """Return a warning about the threads that a user shares with others, if there are any."""
    key = users.key_of(user)
    with storage.database.read() as tx:
        rows = [row for row in queries.threads_with_several_users(tx) if key in row.writers]
    owned = [repr(row.thread_id) for row in rows if users.key_of(row) == key]
    joined = [repr(row.thread_id) for row in rows if users.key_of(row) != key]
    sentences = []
    if owned:
        sentences.append(
            f"other users also wrote to this user's threads {', '.join(owned)}, "
            "so their messages there are included"
        )
    if joined:
        sentences.append(
            f"this user also wrote to the threads {', '.join(joined)}, which are not theirs and "
            "are left out; delete those with delete_thread or hivemem delete-thread"
        )
    return "; ".join(sentences) or None


def assign(scope: Scope, thread: Thread, owner: Owner, history_key: str | None) -> None:
    """Set a thread's user, tenant or history key. One that is set already cannot be changed."""
    row = thread.row
    others = row.writers - {users.key_of(row)}
    thread.update(**_assignment(thread.tx, scope, row, owner, history_key))
    if users.key_of(thread.row) != users.key_of(row):
        # The application could open the thread without naming a user, and `CONTEXT` keeps that so.
        thread.update(user_source=int(UserSource.CONTEXT))
        thread.update(other_users=queries.other_users_column(thread.row, others))


def assign_session(
    tx: Transaction, scope: Scope, row: SessionRow, owner: Owner, history_key: str | None
) -> None:
    """Set the user, the tenant or the history key of a chat history, by the same rules."""
    if owner.user_id is None and row.user_id is None:
        raise ArgumentError(
            f"any user may have written to the session {row.session_id!r}, so it needs an owner too"
        )
    sessions.update(tx, row, _assignment(tx, scope, row, owner, history_key))


def _assignment(
    tx: Transaction,
    scope: Scope,
    row: ThreadRow | SessionRow,
    owner: Owner,
    history_key: str | None,
) -> dict[str, str]:
    """Check an assignment, and return the columns that it sets."""
    given = {**vars(owner), "history_key": history_key}
    for column, value in given.items():
        if value is not None and getattr(row, column) not in (None, value):
            raise ArgumentError(
                f"thread {row.thread_id!r} already has another {column}, which cannot be changed"
            )
    new_owner = Owner(owner.user_id or row.user_id, owner.tenant_id or row.tenant_id)
    if users.key_of(new_owner) != users.key_of(row):
        if not scope.allows(new_owner):
            raise AccessError(
                "a run cannot assign a thread to another user; make this call outside the run"
            )
        lifecycle.check_not_erased(tx, ThreadDataset.name, new_owner, started_at=None)
        # These would become the old owner's notes, and erasing the new one would miss them.
        queries.delete_queued_messages(tx, [row])
    return {column: value for column, value in given.items() if value is not None}


# Deletion


class ThreadDataset(Dataset):
    """The steps that delete, expire, erase and export threads."""

    name = "threads"
    table = "threads"
    lock = copies.DELETION_LOCK
    batch_size = 50  # Each thread takes a lock, and PostgreSQL budgets 64 for each connection.

    def __init__(self, storage: Storage, threads: Threads, source: ThreadSource) -> None:
        super().__init__(storage)
        self._threads, self._source = threads, source

    def where(self, tx: Transaction, selection: Selection) -> Sql:
        return queries.thread_condition(selection)

    def mark_deleted(self, tx: Transaction, selection: Selection, keys: Sequence[Any]) -> int:
        candidates = queries.threads_among(tx, Selection(Scope()), keys)
        for thread_id in sorted(row.thread_id for row in candidates):
            tx.lock(queries.thread_lock(thread_id))
        # A run may have changed a thread before it was locked, so the selection is applied again.
        rows = queries.threads_among(tx, selection, keys)
        _mark_deleted(tx, rows, self.storage.clock.now())
        return len(rows)

    def has_marked(self, tx: Transaction) -> bool:
        return super().has_marked(tx) or copies.has_marked(tx)

    def purge(self, tx: Transaction) -> None:
        copies.purge(tx, self._threads.codec)
        _purge(tx, queries.marked_threads(tx, self.batch_size))

    def clean_up(self, *, erase: bool) -> None:
        if erase:
            erase_conversation_vectors(self.storage)

    def export(self, selection: Selection) -> Iterator[Record]:
        return export_threads(self._threads, selection, self._source.messages_key)

    def delete_old_tombstones(self) -> None:
        database, before = self.storage.database, self.storage.clock.now() - _TOMBSTONE_LIFETIME
        with database.read() as tx:
            has_old = queries.has_old_tombstones(tx, before)
        if has_old:
            with database.write(self.lock) as tx:
                queries.delete_old_tombstones(tx, before)


def delete_expired(tx: Transaction, row: ThreadRow, now: int) -> None:
    """Delete an expired thread whose id is needed again. The transaction must hold its lock.

    Its replayed copies are left to the next sweep, which takes the locks of their threads.
    """
    _mark_deleted(tx, [row], now)
    _purge(tx, [row.id])


def delete_thread_rows(tx: Transaction, ids: Sequence[int]) -> None:
    """Delete every row of some threads, and their search index, in this transaction."""
    if ids:
        index_queries.delete_threads(tx, ids)
        queries.delete_threads(tx, ids)


def _mark_deleted(tx: Transaction, rows: Sequence[ThreadRow], now: int) -> None:
    """Hide threads and free their ids. The transaction must hold their locks."""
    last_ids = queries.last_checkpoint_ids(tx, [row.id for row in rows])
    queries.save_tombstones(
        tx, {_id_digest(row.thread_id): last_ids.get(row.id, "") for row in rows}, now
    )
    queries.delete_queued_messages(tx, rows)
    copies.mark_copies_of(tx, rows)
    for row in rows:
        columns = {"thread_id": queries.placeholder_thread_id(), "deleted_at": now}
        queries.update_thread(tx, row.id, columns)
    forgotten.delete(tx, [row.thread_id for row in rows])


def _purge(tx: Transaction, ids: Sequence[int]) -> None:
    """Delete the marked threads that fit in one transaction or, if none does, a part of one."""
    budget, fitting = queries.TRANSACTION_BYTES, []
    for thread, cost in queries.deletion_costs(tx, ids).items():
        if cost <= budget:
            budget -= cost
            fitting.append(thread)
    if fitting or not ids:
        delete_thread_rows(tx, fitting)
    elif keys := queries.content_keys(tx, ids[0], queries.TRANSACTION_BYTES // queries.ROW_BYTES):
        first_batch = next(queries.transaction_batches(keys, lambda key: key.size))
        queries.delete_content(tx, ids[0], first_batch)
    else:  # Only its search index is left.
        delete_thread_rows(tx, ids[:1])


# Tombstones. Each holds a digest of a deleted thread's id, and the id of its last checkpoint.


def reject_checkpoint(thread: Thread, checkpoint_id: str) -> bool:
    """Return whether a checkpoint whose parent is not stored continues a deleted thread."""
    tx, row = thread.tx, thread.row
    last_id = queries.tombstone(tx, _id_digest(row.thread_id))
    if last_id is None:
        return False
    queries.save_tombstones(
        tx, {_id_digest(row.thread_id): max(last_id, checkpoint_id)}, thread.now
    )
    if not row.started:  # That run's writes and subgraphs may have arrived before its checkpoint.
        queries.delete_threads(tx, [row.id])
    return True


def reject_writes(thread: Thread, checkpoint_id: str) -> bool:
    """Return whether a task's writes belong to a deleted thread.

    A new run on the same thread id is accepted, because its checkpoint ids sort later.
    """
    tx, row = thread.tx, thread.row
    if row.started or checkpoint_id > (queries.tombstone(tx, _id_digest(row.thread_id)) or ""):
        return False
    queries.delete_threads(tx, [row.id])
    return True


def was_deleted_during_run(storage: Storage, scope: Scope) -> bool:
    """Return whether a run's thread was deleted after the run started."""
    if scope.thread_id is None or scope.started_at is None:
        return False
    # A tombstone's time is by the storage's clock, which need not be the machine's.
    started_at = storage.clock.now() - (machine_now() - scope.started_at)
    with storage.database.read() as tx:
        return queries.has_tombstone_since(tx, _id_digest(scope.thread_id), started_at)


def _id_digest(thread_id: str) -> bytes:
    # A thread's id can be personal data, such as an email address, so a tombstone does not hold it.
    return blake2b(thread_id.encode(), digest_size=16).digest()
