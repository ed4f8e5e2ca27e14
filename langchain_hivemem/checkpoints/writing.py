"""Saving checkpoints and the writes of their tasks, and copying threads."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from langchain_hivemem.checkpoints import dataset, lookback, replay, sidebar
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.runs import SaverCall
from langchain_hivemem.compat.checkpoints import has_next_step, is_transcript
from langchain_hivemem.conversations import copies, sessions
from langchain_hivemem.conversations.threads import queries, transcripts, values
from langchain_hivemem.conversations.threads.items import (
    BudgetExceeded,
    PackedNumbers,
    WriteBudget,
    serialize,
)
from langchain_hivemem.conversations.threads.queries import ThreadRow
from langchain_hivemem.conversations.threads.thread import (
    ReportUnreadable,
    StoredCheckpoint,
    Thread,
    Threads,
    Write,
    new_digest_key,
    serialize_header,
)
from langchain_hivemem.core import forgotten, lifecycle
from langchain_hivemem.core.clock import machine_now
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.database import Transaction, users
from langchain_hivemem.errors import ArgumentError

logger = logging.getLogger(__name__)

# Marking a thread as used updates indexes, so the middle of a run does that at most this often.
_MARK_USED_MICROSECONDS = 100_000
_UNFINISHED_COPY_RETENTION = 86_400_000_000  # A day.


def put(
    threads: Threads,
    call: SaverCall,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    changed: Collection[str],
) -> bool:
    """Save a checkpoint. Return False if its thread was deleted while the run was in progress.

    `changed` names the channels that have a new version.
    """
    seed, is_saved = replay.unsaved_seed(threads, call), True
    prepared = _PreparedCheckpoint(threads, call, checkpoint, metadata, changed)
    channels = checkpoint["channel_values"]
    is_in_step = call.scope.in_run and metadata.get("source") == "loop"
    is_mid_run = is_in_step and has_next_step(channels, channels.__getitem__)

    def save(thread: Thread) -> None:
        nonlocal is_saved
        parent = thread.parent(call.namespace, call.checkpoint_id) if call.checkpoint_id else None
        is_parent_missing = call.checkpoint_id is not None and parent is None
        if is_parent_missing and dataset.reject_checkpoint(thread, checkpoint["id"]):
            logger.warning("Thread %r was deleted, so this run is not saved", call.thread_id)
            is_saved = False
        else:
            saved = prepared.save(thread, call.checkpoint_id, parent)
            if not (is_mid_run and _was_just_used(thread)):
                thread.mark_used(call.options.retention)
            if not call.namespace:
                sidebar.after_checkpoint(
                    ThreadConversation(thread, saved, call.options.messages_key, threads.clock),
                    is_edit=metadata.get("source") in ("update", "fork"),
                )

    _write(threads, call, seed, save)
    return is_saved


def put_writes(
    threads: Threads,
    call: SaverCall,
    writes: Sequence[tuple[str, Any]],
    task_id: str,
    task_path: str,
) -> None:
    """Save the values that one task wrote."""
    messages_key, checkpoint_id = call.options.messages_key, call.checkpoint_id or ""
    prepared = [
        (channel, values.prepare(value, threads.codec, is_conversation=channel == messages_key))
        for channel, value in writes
    ]

    def save(thread: Thread) -> None:
        if dataset.reject_writes(thread, checkpoint_id):
            return
        stored = []
        for position, (channel, store) in enumerate(prepared):
            index = WRITES_IDX_MAP.get(channel, position)
            stored.append(Write(task_path, task_id, index, channel, store(thread.items)))
        thread.save_writes(call.namespace, checkpoint_id, stored)
        if not call.namespace:
            sidebar.after_writes(thread, checkpoint_id, [channel for channel, _ in writes])
        if not _was_just_used(thread):
            thread.mark_used(call.options.retention)

    _write(threads, call, replay.unsaved_seed(threads, call), save)


def _was_just_used(thread: Thread) -> bool:
    return thread.now - thread.row.updated_at <= _MARK_USED_MICROSECONDS


def copy_thread(threads: Threads, scope: Scope, source_id: str, target_id: str) -> None:
    """Copy a thread with its owner, its history key and the times of its messages.

    A large thread takes several transactions. So the copy is written under a placeholder id, and
    expires if this process dies before it is renamed.
    """
    now, started_at = threads.clock.now(), machine_now()
    with threads.existing(source_id) as thread:
        if thread is None or not scope.allows(thread.row):
            return
        source, rows = thread.row, queries.content(thread.tx, thread.row.id)
    copy = replace(
        source,
        thread_id=queries.placeholder_thread_id(),
        updated_at=now,
        started=0,
        retention=_UNFINISHED_COPY_RETENTION,
    )
    finished = {"thread_id": target_id, "started": source.started, "retention": source.retention}
    batches = list(queries.transaction_batches(rows, lambda row: row.size)) or [[]]
    for batch in batches:
        with threads.database.write(queries.thread_lock(target_id)) as tx:
            tx.lock(queries.thread_lock(copy.thread_id))
            _check_id_is_free(tx, target_id, now)
            try:
                lifecycle.check_not_erased(tx, dataset.ThreadDataset.name, source, started_at)
            except lifecycle.UserErased:
                return
            if batch is batches[0]:
                copy = replace(copy, id=queries.insert_thread(tx, copy))
            elif queries.thread(tx, copy.thread_id) is None:  # `delete_history` has deleted it.
                return
            queries.insert_content(tx, copy.id, batch)
            if batch is batches[-1]:
                queries.update_thread(tx, copy.id, finished)
                forgotten.copy(tx, source_id, target_id)
    _check_sources(threads, target_id)


def _check_id_is_free(tx: Transaction, thread_id: str, now: int) -> None:
    if (row := queries.thread(tx, thread_id)) is None:
        return
    if not row.has_expired(now):
        raise ArgumentError(
            f"thread {thread_id!r} exists already; copy to a new id, or delete it first"
        )
    dataset.delete_expired(tx, row, now)


def _write(
    threads: Threads, call: SaverCall, seed: CheckpointTuple | None, save: Callable[[Thread], None]
) -> None:
    """Open or create the call's thread, store the seed that the run started from, and call `save`.

    Many or large new items take several transactions. Nothing refers to them until the last one.
    """
    prepared_seed = seed and _PreparedCheckpoint(
        threads, call, seed.checkpoint, seed.metadata, changed=seed.checkpoint["channel_values"]
    )
    parent_id = None if seed else call.checkpoint_id
    lock, budget, is_saved = queries.thread_lock(call.thread_id), WriteBudget(), False
    has_new_copies = False
    while not is_saved:
        budget.reset(threads.codec)
        now = threads.clock.now()
        # A deletion cannot see the copies in a seed until they commit, so the two take turns.
        with ReportUnreadable(call.thread_id), threads.database.write(None if seed else lock) as tx:
            if seed:
                tx.lock(copies.DELETION_LOCK, shared=True)
                tx.lock(lock)
            thread = _open_or_create(tx, threads, call, parent_id, now)
            thread.items.budget = budget
            with suppress(BudgetExceeded):
                if prepared_seed and not thread.checkpoint("", call.checkpoint_id):
                    saved = prepared_seed.save(thread, parent_id=None, parent=None)
                    thread.record_replay(saved.channels[call.options.messages_key])
                save(thread)
                is_saved = True
            thread.flush()
            if new_copies := thread.items.new_copies:
                copies.link(tx, thread.row, new_copies, with_quotes=not call.is_import)
            if new_copies and not call.is_import:
                has_new_copies = True
                _remove_revoked_copies(tx, threads, thread.row)
    if has_new_copies and not seed and tx.dialect == "postgres":
        _check_sources(threads, call.thread_id)


def _check_sources(threads: Threads, thread_id: str) -> None:
    """Remove a thread's new copies whose source was deleted or forgotten as they were stored.

    A deletion cannot see copies that are not committed yet, so this waits for it and checks again.
    """
    with threads.database.write() as tx:
        tx.lock(copies.DELETION_LOCK, shared=True)
        tx.lock(queries.thread_lock(thread_id))
        if row := queries.thread(tx, thread_id):
            _remove_revoked_copies(tx, threads, row)


def _remove_revoked_copies(tx: Transaction, threads: Threads, row: ThreadRow) -> None:
    def is_deleted(source: str) -> bool:
        return not (queries.thread(tx, source) or sessions.find(tx, source).id)

    copies.remove_revoked(tx, threads.codec, row.id, is_deleted)


def _open_or_create(
    tx: Transaction, threads: Threads, call: SaverCall, parent_id: str | None, now: int
) -> Thread:
    """Open the call's thread for writing, if the caller may write to it."""
    scope, row = call.scope, queries.thread(tx, call.thread_id)
    if row and row.has_expired(now):
        # If the run builds on one of its checkpoints, the thread expired during the run.
        is_in_use = parent_id and queries.checkpoint(tx, row.id, call.namespace, parent_id)
        if not is_in_use:
            dataset.delete_expired(tx, row, now)
            row = None
    thread = Thread(tx, row or _create(tx, threads, call, now), threads.cache, threads.codec, now)
    _check_not_erased(thread, scope)
    dataset.check_access(call.caller if row else scope, thread.row, call.options.check_owner)
    if dataset.is_first_run(scope, thread.row):
        dataset.claim(scope, thread)
    dataset.record_writer(scope, thread)
    return thread


def _create(tx: Transaction, threads: Threads, call: SaverCall, now: int) -> ThreadRow:
    copies.check_id_is_free(call.scope, sessions.find(tx, call.thread_id), now)
    row = ThreadRow(
        id=0,
        thread_id=call.thread_id,
        history_key=call.scope.history_key,
        user_id=call.scope.user_id,
        tenant_id=call.scope.tenant_id,
        created_at=now,
        updated_at=now,
        retention=call.options.retention,
        started=0,
        digest_key=new_digest_key(threads.codec),
        revision=0,
        is_temporary=int(call.scope.temporary),
        user_source=int(dataset.user_source_of(call.scope)),
    )
    return replace(row, id=queries.insert_thread(tx, row))


def _check_not_erased(thread: Thread, scope: Scope) -> None:
    """Raise `UserErased` if the run's user was erased after the run started.

    A run on its user's own thread is checked only once, because erasing the user deletes the
    thread. The next write would then create a new thread, and be checked again.
    """
    if not users.key_of(scope):
        return
    cache = thread.items.cache
    was_checked = scope.started_at is not None and cache.checked_run == scope.started_at
    if not was_checked or users.key_of(scope) != users.key_of(thread.row):
        lifecycle.check_not_erased(thread.tx, dataset.ThreadDataset.name, scope, scope.started_at)
        cache.checked_run = scope.started_at


class _PreparedCheckpoint:
    """A checkpoint to save. The values that are known to have changed are serialized up front."""

    def __init__(
        self,
        threads: Threads,
        call: SaverCall,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        changed: Collection[str],
    ) -> None:
        self._threads, self._call, self._messages_key = threads, call, call.options.messages_key
        self._checkpoint, self._changed = checkpoint, changed
        self._header = serialize_header(checkpoint, metadata, threads.codec)
        self._run_id = str(run_id) if (run_id := metadata.get("run_id")) else None
        self._values: dict[str, Any] = {}
        self._transcripts: dict[str, Any] = {}
        for channel, value in checkpoint["channel_values"].items():
            if is_transcript(value):
                self._transcripts[channel] = value
            else:
                self._values[channel] = value
        self._prepared = {
            channel: self._prepare(channel)
            for channel in self._values
            if channel in changed or not call.checkpoint_id
        }

    def save(
        self, thread: Thread, parent_id: str | None, parent: StoredCheckpoint | None
    ) -> StoredCheckpoint:
        namespace, checkpoint_id = self._call.namespace, self._checkpoint["id"]
        channels, aged_out = self._inherit(thread, parent) if parent else ({}, None)
        for channel in self._values:
            if channel not in channels:
                channels[channel] = self._store_value(thread, channel, aged_out)
        if self._transcripts:
            channels |= transcripts.store(
                thread, namespace, checkpoint_id, parent, self._transcripts, self._changed
            )
        saved = StoredCheckpoint(
            namespace=namespace,
            id=checkpoint_id,
            parent_id=parent_id,
            run_id=self._run_id,
            hidden=False,
            header=self._header,
            channels=channels,
            aged_out=aged_out,
        )
        thread.save_checkpoint(saved)
        return saved

    def _inherit(
        self, thread: Thread, parent: StoredCheckpoint
    ) -> tuple[dict[str, values.Reference], PackedNumbers | None]:
        """Return the parent's channels that have not changed, and the aged-out messages."""
        parent_checkpoint, _ = thread.header(parent)
        versions = self._checkpoint["channel_versions"]
        channels = {
            channel: reference
            for channel, reference in parent.channels.items()
            if channel in versions and channel not in self._changed
            if versions[channel] == parent_checkpoint["channel_versions"].get(channel)
        }
        period_start = replay.trimmed_at(self._checkpoint, parent_checkpoint)
        # The messages that the run saw differ from the parent's if they were trimmed, and may
        # differ if they came from a seed, which is built again when it is stored.
        may_differ = period_start is not None or replay.starts_from_seed(self._call)
        if may_differ and self._messages_key in self._values:
            channels.pop(self._messages_key, None)
        if period_start is None:
            return channels, parent.aged_out
        conversation = ThreadConversation(thread, parent, self._messages_key, self._threads.clock)
        trimmed = lookback.aged_out(conversation.current(), period_start)
        aged_out = thread.items.unpack_numbers(parent.aged_out) + [e.number for e in trimmed]
        return channels, thread.items.pack_numbers(aged_out)

    def _prepare(self, channel: str) -> values.PreparedValue:
        is_conversation = channel == self._messages_key
        value = self._values[channel]
        return values.prepare(value, self._threads.codec, is_conversation=is_conversation)

    def _store_value(
        self, thread: Thread, channel: str, aged_out: PackedNumbers | None
    ) -> values.Reference:
        items, value = thread.items, self._values[channel]
        store = self._prepared.get(channel) or self._prepare(channel)
        reference = store(items)
        is_conversation = channel == self._messages_key and type(value) is list
        if not is_conversation or items.all_have_ids(reference[-1]):
            return reference
        # `add_messages` gives every message an id. Other reducers, such as `operator.add`, do not.
        taken = set(items.unpack_numbers(aged_out))
        numbers = items.store_distinct(serialize(value, thread.codec), taken)
        return [values.MESSAGES, items.pack_numbers(numbers)]
