"""Saving checkpoints and the writes of their tasks."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)

from langchain_hivemem.checkpoints import lookback, replay
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.runs import SaverCall
from langchain_hivemem.checkpoints.storage import deletion, transcripts, values
from langchain_hivemem.checkpoints.storage.items import (
    Allowance,
    Packed,
    Unfinished,
    pack_numbers,
    pieces_of,
    unpack_numbers,
)
from langchain_hivemem.checkpoints.storage.thread import (
    StoredCheckpoint,
    Thread,
    Threads,
    Write,
    header_of,
)
from langchain_hivemem.compat.checkpoints import is_transcript

logger = logging.getLogger(__name__)

# Marking a thread as used updates an index. A write this soon after the last mark skips that.
_RECENT_MICROSECONDS = 100_000


def put(
    threads: Threads,
    call: SaverCall,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    changed: Collection[str],
) -> None:
    if seed := replay.not_yet_stored(threads, call):
        checkpoint = replay.without_withdrawn(checkpoint, seed, call.options.messages_key)
    draft = _Draft(threads, call, checkpoint, metadata, changed)

    def save(thread: Thread) -> None:
        parent = thread.parent(call.namespace, call.checkpoint_id) if call.checkpoint_id else None
        is_orphan = call.checkpoint_id is not None and parent is None
        if is_orphan and deletion.reject_checkpoint(
            thread.tx, thread.row, checkpoint["id"], thread.now
        ):
            logger.warning("Thread %r was deleted, so this run is not saved", call.thread_id)
        else:
            draft.save(thread, call.checkpoint_id, parent)
            thread.mark_used(call.options.retention)

    _write(threads, call, seed, save)


def put_writes(
    threads: Threads,
    call: SaverCall,
    writes: Sequence[tuple[str, Any]],
    task_id: str,
    task_path: str,
) -> None:
    key, checkpoint_id = call.options.messages_key, call.checkpoint_id or ""
    drafts = [
        (
            WRITES_IDX_MAP.get(name, n),
            name,
            values.draft(value, threads.codec, conversation=name == key),
        )
        for n, (name, value) in enumerate(writes)
    ]

    def save(thread: Thread) -> None:
        if not deletion.reject_writes(thread.tx, thread.row, checkpoint_id):
            stored = [Write(task_path, task_id, n, name, d(thread.items)) for n, name, d in drafts]
            thread.save_writes(call.namespace, checkpoint_id, stored)
            if thread.now - thread.row.updated_at > _RECENT_MICROSECONDS:
                thread.mark_used(call.options.retention)

    _write(threads, call, replay.not_yet_stored(threads, call), save)


def _write(
    threads: Threads, call: SaverCall, seed: CheckpointTuple | None, save: Callable[[Thread], None]
) -> None:
    """Open the run's thread, store the seed that the run began with, and call `save`.

    Many or large new items take several transactions. Nothing refers to them until the last.
    """
    draft = seed and _Draft(
        threads, call, seed.checkpoint, seed.metadata, seed.checkpoint["channel_values"]
    )
    continues = (call.namespace, call.checkpoint_id) if call.checkpoint_id and not seed else None
    allowance, is_saved = Allowance(), False
    while not is_saved:
        allowance.renew(threads.codec)
        with (
            threads.saving(call.thread_id, call.scope, call.options.retention, continues) as thread,
            suppress(Unfinished),
        ):
            call.check_access(thread.row)
            if call.claims(thread.row):
                thread.claim(call.scope)
            thread.items.allowance = allowance
            if draft and not thread.checkpoint("", call.checkpoint_id):
                stored = draft.save(thread, None, None)
                thread.mark_replay(stored.channels[call.options.messages_key])
            save(thread)
            is_saved = True


class _Draft:
    """A checkpoint on its way in. What is known to have changed is serialized at once."""

    def __init__(
        self,
        threads: Threads,
        call: SaverCall,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        changed: Collection[str],
    ) -> None:
        self._threads, self._run, self._key = threads, call, call.options.messages_key
        self._checkpoint, self._changed = checkpoint, changed
        self._header = header_of(checkpoint, metadata, threads.codec)
        self._run_id = str(run_id) if (run_id := metadata.get("run_id")) else None
        self._values = dict(checkpoint["channel_values"])
        self._transcripts = {
            name: self._values.pop(name)
            for name, value in checkpoint["channel_values"].items()
            if is_transcript(value)
        }
        self._drafts = {
            name: self._draft(name)
            for name in self._values
            if name in changed or not call.checkpoint_id
        }

    def save(
        self, thread: Thread, parent_id: str | None, parent: StoredCheckpoint | None
    ) -> StoredCheckpoint:
        namespace, checkpoint_id = self._run.namespace, self._checkpoint["id"]
        channels, aged_out = self._inherited(thread, parent) if parent else ({}, None)
        for name, value in self._values.items():
            if name not in channels:
                channels[name] = (self._drafts.get(name) or self._draft(name))(thread.items)
                if name == self._key and type(value) is list and _lacks_ids(thread, channels[name]):
                    channels[name] = self._without_ids(thread, value, aged_out)
        if self._transcripts:
            channels |= transcripts.store(
                thread, namespace, checkpoint_id, parent, self._transcripts, self._changed
            )
        saved = StoredCheckpoint(
            *(namespace, checkpoint_id, parent_id, self._run_id),
            hidden=False,
            header=self._header,
            channels=channels,
            aged_out=aged_out,
        )
        thread.save_checkpoint(saved)
        return saved

    def _inherited(
        self, thread: Thread, parent: StoredCheckpoint
    ) -> tuple[dict[str, values.Reference], Packed | None]:
        """Return the parent's channels that have not changed, and the aged-out messages."""
        before, _ = thread.header(parent)
        versions = self._checkpoint["channel_versions"]
        channels = {
            name: reference
            for name, reference in parent.channels.items()
            if name in versions and name not in self._changed
            if versions[name] == before["channel_versions"].get(name)
        }
        start = replay.trimmed_at(self._checkpoint, before)
        # The run saw a view of the messages: a trimmed one, or a seed that was made earlier.
        if self._key in self._values and (start is not None or replay.names_seed(self._run)):
            channels.pop(self._key, None)
        if start is None:
            return channels, parent.aged_out
        earlier = ThreadConversation(thread, parent, self._key, self._threads.clock)
        newly = [entry.number for entry in lookback.aged_out(earlier.current(), start)]
        return channels, pack_numbers(
            unpack_numbers(parent.aged_out or [0], thread.items) + newly, thread.items
        )

    def _draft(self, name: str) -> values.Draft:
        return values.draft(self._values[name], self._threads.codec, conversation=name == self._key)

    def _without_ids(
        self, thread: Thread, messages: list[Any], aged_out: Packed | None
    ) -> values.Reference:
        items = thread.items
        taken = set(unpack_numbers(aged_out or [0], items))
        numbers = items.distinct_numbers(pieces_of(messages, thread.codec), taken)
        return [values.MESSAGES, pack_numbers(numbers, items)]


def _lacks_ids(thread: Thread, messages: values.Reference) -> bool:
    """`add_messages` gives every message an id. Other reducers, such as `operator.add`, do not."""
    return thread.items.any_unnamed(messages[-1])
