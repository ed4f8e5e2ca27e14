"""Reading checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple, DeltaChannelHistory, PendingWrite

from langchain_hivemem.checkpoints import replay
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.runs import (
    SaverCall,
    SaverOptions,
    checkpoint_id_in,
    text_version,
)
from langchain_hivemem.checkpoints.storage import queries
from langchain_hivemem.checkpoints.storage.thread import (
    StoredCheckpoint,
    Thread,
    Threads,
    Write,
    delta_history,
)
from langchain_hivemem.compat.checkpoints import is_served
from langchain_hivemem.compat.runs import configurable_of
from langchain_hivemem.core.scope import Scope, Selection

_CHECKPOINTS_PER_TRANSACTION = 20


def get(threads: Threads, call: SaverCall) -> CheckpointTuple | None:
    days = call.options.lookback_days
    with threads.existing(call.thread_id) as thread:
        if thread:
            call.check_access(thread.row)
            saved = thread.checkpoint(call.namespace, call.checkpoint_id)
            if saved and (not saved.hidden or is_served()):
                view = _whole(thread, saved, call)
                if is_served():
                    _make_versions_text(view.checkpoint)
                key, clock = call.options.messages_key, threads.clock
                conversation = ThreadConversation(thread, saved, key, clock)
                if days is not None and call.scope.user_id and call.claims(thread.row):
                    # What it was given came from the threads that have no user.
                    replay.drop_replay(view, conversation)
                elif days is not None and call.checkpoint_id is None:
                    start = clock.period_start(days)
                    replay.trim(view, conversation, start, is_new_call=call.is_new_call)
                return view
            if thread.row.started:
                return None
    if days is None or call.namespace or (call.checkpoint_id and not replay.names_seed(call)):
        return None
    seed = replay.build(threads, call)
    return seed if seed.checkpoint["channel_values"][call.options.messages_key] else None


def find(
    threads: Threads,
    options: SaverOptions,
    config: RunnableConfig | None,
    *,
    metadata: Mapping[str, Any],
    before: str | None,
    limit: int | None,
) -> Iterator[CheckpointTuple]:
    """Return checkpoints as they were saved, newest first. They are read as the caller goes."""
    configurable = configurable_of(config)
    selection, scope = _listed_threads(threads, options, config)
    with threads.database.read() as tx:
        keys = queries.checkpoint_keys(
            tx,
            selection,
            namespace=configurable.get("checkpoint_ns"),
            checkpoint_id=checkpoint_id_in(config),
            before=before,
            limit=None if metadata else limit,
        )
    stop = None if limit is None else min(limit, len(keys))
    return islice(_matching(threads, options, keys, metadata, scope), stop)


def delta_histories(
    threads: Threads, call: SaverCall, channels: Sequence[str]
) -> dict[str, DeltaChannelHistory]:
    found = {channel: DeltaChannelHistory(writes=[]) for channel in channels}
    with threads.existing(call.thread_id) as thread:
        if thread is None:
            return found
        call.check_access(thread.row)
        saved = thread.checkpoint(call.namespace, call.checkpoint_id)
        for channel, history in delta_history(thread, saved, channels).items() if saved else ():
            found[channel]["writes"] = _loaded(thread, history.writes)
            if history.snapshot is not None:
                found[channel]["seed"] = thread.load(history.snapshot)
    return found


def _listed_threads(
    threads: Threads, options: SaverOptions, config: RunnableConfig | None
) -> tuple[Selection, Scope | None]:
    """Return the threads that `list` covers, and its caller unless that is unrestricted."""
    now = threads.clock.now()
    if config and configurable_of(config).get("thread_id") is not None:
        call = SaverCall.of(config, options)
        with threads.existing(call.thread_id) as thread:
            if thread:
                call.check_access(thread.row)
        return Selection(Scope(), thread_id=call.thread_id, live_at=now), call.scope
    scope = Scope.current()
    if config is not None and options.check_owner and scope.is_unrestricted:
        scope = options.check_user(Scope.of(config))
        scope = scope.restricted() if options.check_owner == "always" else scope
    return Selection(scope, live_at=now), None if scope.is_unrestricted else scope


def _matching(
    threads: Threads,
    options: SaverOptions,
    keys: list[tuple[str, str, str]],
    metadata: Mapping[str, Any],
    scope: Scope | None,
) -> Iterator[CheckpointTuple]:
    """Load checkpoints by their keys. With no `scope`, each is read as its thread's owner."""
    for start in range(0, len(keys), _CHECKPOINTS_PER_TRANSACTION):
        page = keys[start : start + _CHECKPOINTS_PER_TRANSACTION]
        for thread_id, group in groupby(page, key=itemgetter(0)):
            with threads.existing(thread_id) as thread:
                # The id may have been deleted and taken by another user since it was listed.
                if thread is None or (scope and not options.may_open(scope, thread.row)):
                    continue
                reader = scope or Scope(thread.row.user_id)
                found = [
                    _whole(thread, saved, SaverCall(options, reader, thread_id, namespace))
                    for _, namespace, checkpoint_id in group
                    if (saved := thread.checkpoint(namespace, checkpoint_id))
                    if _has_metadata(thread, saved, metadata)
                ]
            yield from found


def _has_metadata(thread: Thread, saved: StoredCheckpoint, wanted: Mapping[str, Any]) -> bool:
    # Compared here and not in SQL, because metadata is encrypted along with the rest.
    metadata: Mapping[str, Any] = thread.header(saved)[1] if wanted else {}
    return all(metadata.get(key) == value for key, value in wanted.items())


def _whole(thread: Thread, saved: StoredCheckpoint, call: SaverCall) -> CheckpointTuple:
    checkpoint, metadata = thread.header(saved)
    checkpoint["channel_values"] = {name: thread.load(ref) for name, ref in saved.channels.items()}
    return CheckpointTuple(
        call.config(saved.id),
        checkpoint,
        metadata,
        call.config(saved.parent_id) if saved.parent_id else None,
        _loaded(thread, thread.writes(saved.namespace, [saved.id])[saved.id]),
    )


def _make_versions_text(checkpoint: Checkpoint) -> None:
    seen = [v for node, v in checkpoint["versions_seen"].items() if node != replay.MARK]
    for versions in (checkpoint["channel_versions"], *seen):
        versions |= {name: text_version(v) for name, v in versions.items() if type(v) is int}


def _loaded(thread: Thread, writes: list[Write]) -> list[PendingWrite]:
    return [(write.task_id, write.channel, thread.load(write.value)) for write in writes]
