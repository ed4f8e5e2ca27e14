"""Reading checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple, DeltaChannelHistory, PendingWrite

from langchain_hivemem.checkpoints import replay
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.runs import Run, SaverOptions, checkpoint_id_in, text_version
from langchain_hivemem.checkpoints.storage import queries
from langchain_hivemem.checkpoints.storage.thread import (
    Storage,
    StoredCheckpoint,
    Thread,
    Write,
    delta_history,
)
from langchain_hivemem.compat.checkpoints import is_served
from langchain_hivemem.compat.runs import configurable_of, is_run

_CHECKPOINTS_PER_TRANSACTION = 20


def get(storage: Storage, run: Run) -> CheckpointTuple | None:
    days = run.options.lookback_days
    with storage.existing(run.thread_id) as thread:
        if thread:
            run.check(thread)
            saved = thread.checkpoint(run.namespace, run.checkpoint_id)
            if saved and (not saved.hidden or is_served()):
                view = _whole(thread, saved, run)
                if is_served():
                    _make_versions_text(view.checkpoint)
                key, clock = run.options.messages_key, storage.clock
                conversation = ThreadConversation(thread, saved, key, clock)
                if days is not None and run.user_id and run.claims(thread.row):
                    # What it was given came from the threads that have no user.
                    replay.drop_replay(view, conversation)
                elif days is not None and run.checkpoint_id is None:
                    start = clock.period_start(days)
                    replay.trim(view, conversation, start, is_new_call=run.is_new_call)
                return view
            if thread.row.started:
                return None
    if days is None or run.namespace or (run.checkpoint_id and not replay.names_seed(run)):
        return None
    seed = replay.build(storage, run)
    return seed if seed.checkpoint["channel_values"][run.options.messages_key] else None


def find(
    storage: Storage,
    options: SaverOptions,
    config: RunnableConfig | None,
    *,
    metadata: Mapping[str, Any],
    before: str | None,
    limit: int | None,
) -> Iterator[CheckpointTuple]:
    """Return checkpoints as they were saved, newest first. They are read as the caller goes."""
    configurable = configurable_of(config)
    selection, caller = _threads_open_to(storage, options, config)
    with storage.database.read() as tx:
        keys = queries.checkpoint_keys(
            tx,
            selection,
            namespace=configurable.get("checkpoint_ns"),
            checkpoint_id=checkpoint_id_in(config),
            before=before,
            limit=None if metadata else limit,
        )
    stop = None if limit is None else min(limit, len(keys))
    return islice(_matching(storage, options, keys, metadata, caller), stop)


def delta_histories(
    storage: Storage, run: Run, channels: Sequence[str]
) -> dict[str, DeltaChannelHistory]:
    found = {channel: DeltaChannelHistory(writes=[]) for channel in channels}
    with storage.existing(run.thread_id) as thread:
        if thread is None:
            return found
        run.check(thread)
        saved = thread.checkpoint(run.namespace, run.checkpoint_id)
        for channel, history in delta_history(thread, saved, channels).items() if saved else ():
            found[channel]["writes"] = _loaded(thread, history.writes)
            if history.snapshot is not None:
                found[channel]["seed"] = thread.load(history.snapshot)
    return found


def _threads_open_to(
    storage: Storage, options: SaverOptions, config: RunnableConfig | None
) -> tuple[queries.ThreadFilter, Run | None]:
    """Return the threads that a listing covers, and who asks. None is the operator."""
    selection = queries.ThreadFilter(live_at=storage.clock.now())
    if config is None:
        return selection, None
    if configurable_of(config).get("thread_id") is not None:
        run = Run.of(config, options)
        with storage.existing(run.thread_id) as thread:
            if thread:
                run.check(thread)
        return replace(selection, thread_id=run.thread_id), run
    user_id = options.caller(config)
    is_operator = options.check_owner == "runs" and user_id is None and not is_run(config)
    if options.check_owner is None or is_operator:
        return selection, None
    return replace(selection, user_id=user_id), Run(options, "", "", None, user_id, None)


def _matching(
    storage: Storage,
    options: SaverOptions,
    keys: list[tuple[str, str, str]],
    metadata: Mapping[str, Any],
    caller: Run | None,
) -> Iterator[CheckpointTuple]:
    for start in range(0, len(keys), _CHECKPOINTS_PER_TRANSACTION):
        page = keys[start : start + _CHECKPOINTS_PER_TRANSACTION]
        for thread_id, group in groupby(page, key=itemgetter(0)):
            with storage.existing(thread_id) as thread:
                if thread is None or (caller and not caller.may_open(thread.row)):
                    continue
                run = caller or Run(options, "", "", None, thread.row.user_id, None)
                found = [
                    _whole(thread, saved, replace(run, thread_id=thread_id, namespace=namespace))
                    for _, namespace, checkpoint_id in group
                    if (saved := thread.checkpoint(namespace, checkpoint_id))
                    if _has_metadata(thread, saved, metadata)
                ]
            yield from found


def _has_metadata(thread: Thread, saved: StoredCheckpoint, wanted: Mapping[str, Any]) -> bool:
    # Compared here and not in SQL, because metadata is encrypted along with the rest.
    metadata: Mapping[str, Any] = thread.header(saved)[1] if wanted else {}
    return all(metadata.get(key) == value for key, value in wanted.items())


def _whole(thread: Thread, saved: StoredCheckpoint, run: Run) -> CheckpointTuple:
    checkpoint, metadata = thread.header(saved)
    checkpoint["channel_values"] = {name: thread.load(ref) for name, ref in saved.channels.items()}
    return CheckpointTuple(
        run.config(saved.id),
        checkpoint,
        metadata,
        run.config(saved.parent_id) if saved.parent_id else None,
        _loaded(thread, thread.writes(saved.namespace, [saved.id])[saved.id]),
    )


def _make_versions_text(checkpoint: Checkpoint) -> None:
    seen = [v for node, v in checkpoint["versions_seen"].items() if node != replay.MARK]
    for versions in (checkpoint["channel_versions"], *seen):
        versions |= {name: text_version(v) for name, v in versions.items() if type(v) is int}


def _loaded(thread: Thread, writes: list[Write]) -> list[PendingWrite]:
    return [(write.task_id, write.channel, thread.load(write.value)) for write in writes]
