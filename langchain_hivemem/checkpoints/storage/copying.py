"""Copying a thread."""

from dataclasses import replace

from langchain_hivemem.checkpoints.storage import deletion, queries
from langchain_hivemem.checkpoints.storage.queries import ThreadRow
from langchain_hivemem.checkpoints.storage.thread import Threads, live_row
from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.clock import machine_now
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.database import Transaction
from langchain_hivemem.errors import ArgumentError

_UNFINISHED_LIFETIME = 86_400_000_000


def copy(threads: Threads, source_id: str, target_id: str, scope: Scope) -> None:
    """Copy a thread whole, with its history key, user and times.

    A large one is written in parts under a spare id, which expires if this process dies.
    """
    database, now, began = threads.database, threads.clock.now(), machine_now()
    with threads.existing(source_id) as thread:
        if thread is None or not scope.allows(thread.row):
            return
        source, rows = thread.row, queries.content(thread.tx, thread.row.id)
    copy = replace(source, thread_id=target_id, updated_at=now)
    spare = replace(copy, thread_id=deletion.spare_id(), started=0, retention=_UNFINISHED_LIFETIME)
    parts = list(deletion.in_parts(rows, lambda row: len(row[1][-1]))) or [[]]
    for number, part in enumerate(parts):
        with database.write(deletion.lock_name(target_id)) as tx:
            tx.lock(deletion.lock_name(spare.thread_id))
            _refuse_if_taken(tx, target_id, now)
            try:
                lifecycle.check_not_erased(tx, source.user_id, began)
            except lifecycle.UserErased:
                return
            if number == 0:
                spare = replace(spare, id=queries.insert_thread(tx, spare))
            elif queries.thread(tx, spare.thread_id) is None:  # Its history key was deleted.
                return
            queries.insert_content(tx, spare.id, part)
            if number == len(parts) - 1:
                _publish(tx, spare.id, copy)


def _refuse_if_taken(tx: Transaction, thread_id: str, now: int) -> None:
    if live_row(tx, thread_id, now):
        raise ArgumentError(
            f"thread {thread_id!r} exists already; copy to a new id, or delete it first"
        )


def _publish(tx: Transaction, thread: int, row: ThreadRow) -> None:
    columns = ("thread_id", "started", "retention")
    queries.update_thread(tx, thread, {column: getattr(row, column) for column in columns})
