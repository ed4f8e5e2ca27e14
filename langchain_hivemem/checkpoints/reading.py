"""Reading and listing checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple, DeltaChannelHistory, PendingWrite

from langchain_hivemem.checkpoints import dataset, replay
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.runs import (
    SaverCall,
    SaverOptions,
    checkpoint_id_in,
    text_version,
)
from langchain_hivemem.compat.checkpoints import SUMMARIZATION_CHANNEL, is_served
from langchain_hivemem.compat.runs import configurable_of
from langchain_hivemem.conversations.threads import queries, transcripts, values
from langchain_hivemem.conversations.threads.thread import StoredCheckpoint, Thread, Threads, Write
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.database import users
from langchain_hivemem.utils.batches import batched

_CHECKPOINTS_PER_TRANSACTION = 20


def get(threads: Threads, call: SaverCall) -> CheckpointTuple | None:
    """Return the checkpoint that a call asks for. With lookback, a new thread gets a seed."""
    with threads.existing(call.thread_id) as thread:
        if thread:
            dataset.check_access(call.caller, thread.row, call.options.check_owner)
            saved = thread.checkpoint(call.namespace, call.checkpoint_id)
            # LangGraph Server rebuilds a delta channel by reading each ancestor, even a hidden one.
            if saved and (not saved.hidden or is_served()):
                return _load_for_call(threads, thread, saved, call)
            if thread.row.started:
                return None
    if call.options.lookback_days is None or call.namespace:
        return None
    if call.checkpoint_id and not replay.starts_from_seed(call):
        return None
    seed = replay.build_seed(threads, call)
    return seed if seed.checkpoint["channel_values"][call.options.messages_key] else None


def list_checkpoints(
    threads: Threads,
    options: SaverOptions,
    config: RunnableConfig | None,
    *,
    metadata: Mapping[str, Any],
    before: str | None,
    limit: int | None,
) -> Iterator[CheckpointTuple]:
    """Return checkpoints as they were saved, newest first. They are loaded during iteration."""
    selection, scope = _select_threads(threads, options, config)
    with threads.database.read() as tx:
        keys = queries.checkpoint_keys(
            tx,
            selection,
            namespace=configurable_of(config).get("checkpoint_ns"),
            checkpoint_id=checkpoint_id_in(config),
            before=before,
            limit=None if metadata else limit,
        )
    stop = None if limit is None else min(limit, len(keys))
    return islice(_load_matching(threads, options, keys, metadata, scope), stop)


def delta_histories(
    threads: Threads, call: SaverCall, channels: Sequence[str]
) -> dict[str, DeltaChannelHistory]:
    """Return the last snapshot of each delta channel, and the writes since then."""
    histories = {channel: DeltaChannelHistory(writes=[]) for channel in channels}
    with threads.existing(call.thread_id) as thread:
        if thread is None:
            return histories
        dataset.check_access(call.scope, thread.row, call.options.check_owner)
        if saved := thread.checkpoint(call.namespace, call.checkpoint_id):
            for channel, stored in thread.delta_histories(saved, channels).items():
                histories[channel]["writes"] = _load_writes(thread, stored.writes)
                if stored.snapshot is not None:
                    histories[channel]["seed"] = thread.load(stored.snapshot)
    return histories


def _load_for_call(
    threads: Threads, thread: Thread, saved: StoredCheckpoint, call: SaverCall
) -> CheckpointTuple:
    """Load a checkpoint, and apply lookback to it."""
    loaded = _load(thread, saved, call)
    if is_served():
        _convert_versions_to_text(loaded.checkpoint)
    if (days := call.options.lookback_days) is None:
        return loaded
    conversation = ThreadConversation(thread, saved, call.options.messages_key, threads.clock)
    if users.key_of(call.scope) and dataset.is_first_run(call.scope, thread.row):
        # The thread was created without a user, so its replay is not from this user's threads.
        replay.drop_replay(loaded, conversation)
    elif call.checkpoint_id is None:
        start = threads.clock.period_start(days)
        replay.trim(loaded, conversation, start, is_new_subgraph_call=call.is_new_subgraph_call)
    return loaded


def _select_threads(
    threads: Threads, options: SaverOptions, config: RunnableConfig | None
) -> tuple[Selection, Scope | None]:
    """Return the threads that `list` covers, and the caller. None means unrestricted."""
    now = threads.clock.now()
    if config and configurable_of(config).get("thread_id") is not None:
        call = SaverCall.of(config, options).in_current_run()
        with threads.existing(call.thread_id) as thread:
            if thread:
                dataset.check_access(call.caller, thread.row, options.check_owner)
        return Selection(Scope(), thread_id=call.thread_id, live_at=now), call.scope
    scope = options.current_scope()
    if config is not None and options.check_owner and scope.is_unrestricted:
        named = options.check_user(Scope.of(config))
        scope = replace(named, tenant_id=scope.acting_for(None, named.tenant_id).tenant_id)
        if options.check_owner == "always":
            scope = scope.restricted()
    elif config is not None:
        scope = scope.acting_for(None, Scope.of(config).tenant_id)
    return Selection(scope, live_at=now), None if scope.is_unrestricted else scope


def _load_matching(
    threads: Threads,
    options: SaverOptions,
    keys: list[tuple[str, str, str]],
    metadata: Mapping[str, Any],
    scope: Scope | None,
) -> Iterator[CheckpointTuple]:
    """Load the checkpoints that have this metadata. With no `scope`, each is read as its owner."""
    for page in batched(keys, _CHECKPOINTS_PER_TRANSACTION):
        for thread_id, thread_keys in groupby(page, key=itemgetter(0)):
            with threads.existing(thread_id) as thread:
                if thread is None:
                    continue
                # Since it was listed, it may have been deleted and its id taken by another user.
                if scope and not dataset.may_open(scope, thread.row, options.check_owner):
                    continue
                reader = scope or Scope().as_owner(thread.row)
                checkpoints = [
                    _load(thread, saved, SaverCall(options, reader, thread_id, namespace))
                    for _, namespace, checkpoint_id in thread_keys
                    if (saved := thread.checkpoint(namespace, checkpoint_id))
                    if _has_metadata(thread, saved, metadata)
                ]
            yield from checkpoints


def _has_metadata(thread: Thread, saved: StoredCheckpoint, expected: Mapping[str, Any]) -> bool:
    # Metadata may be encrypted, so it cannot be compared in SQL.
    metadata: Mapping[str, Any] = thread.header(saved)[1] if expected else {}
    return all(metadata.get(key) == value for key, value in expected.items())


def _load(thread: Thread, saved: StoredCheckpoint, call: SaverCall) -> CheckpointTuple:
    checkpoint, metadata = thread.header(saved)
    checkpoint["channel_values"] = {
        name: transcripts.load_value(thread, saved.namespace, reference)
        for name, reference in saved.channels.items()
        if not (name == SUMMARIZATION_CHANNEL and _predates_removal(thread, reference))
    }
    return CheckpointTuple(
        config=call.config(saved.id),
        checkpoint=checkpoint,
        metadata=metadata,
        parent_config=call.config(saved.parent_id) if saved.parent_id else None,
        pending_writes=_load_writes(thread, thread.writes(saved.namespace, [saved.id])[saved.id]),
    )


def _predates_removal(thread: Thread, reference: values.Reference) -> bool:
    """Return whether a value was stored before a replayed copy was removed from its thread.

    A deepagents summary is then left out, and gets written again. It has the copy's text, and an
    index into a list of messages that has become shorter.
    """
    removed_at = thread.items.index.removed_at
    return (
        bool(removed_at)
        and max(values.items_used(reference, thread.items), default=0) <= removed_at
    )


def _load_writes(thread: Thread, writes: list[Write]) -> list[PendingWrite]:
    return [(write.task_id, write.channel, thread.load(write.value)) for write in writes]


def _convert_versions_to_text(checkpoint: Checkpoint) -> None:
    """LangGraph Server generates versions as text, and compares them with the stored ones."""
    seen = [
        versions
        for node, versions in checkpoint["versions_seen"].items()
        if node != replay.TRIM_RECORD
    ]
    for versions in (checkpoint["channel_versions"], *seen):
        for channel, version in versions.items():
            if type(version) is int:
                versions[channel] = text_version(version)
