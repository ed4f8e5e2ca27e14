"""Applying lookback to the checkpoints that the saver returns. The rules are in `lookback`.

A read never writes, so both kinds of result exist only in memory until a run builds on them:

- A new thread starts from a *seed*, a checkpoint that holds the replayed messages. It is built on
  each read, and stored by the first write that has it as its parent.
- An existing thread's latest checkpoint is *trimmed* of its old turns. The trimmed checkpoint has a
  record in `versions_seen`, which LangGraph copies to the next checkpoint in every durability mode.
  When that one is saved, the record tells the saver which messages were left out.
"""

import logging
from datetime import UTC
from hashlib import blake2b
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple

from langchain_hivemem.checkpoints import lookback
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.lookback import DatedMessage, ReplaySource
from langchain_hivemem.checkpoints.runs import SaverCall, text_version
from langchain_hivemem.compat.checkpoints import holds_message_position
from langchain_hivemem.conversations.threads import queries
from langchain_hivemem.conversations.threads.codec import UnreadableThread
from langchain_hivemem.conversations.threads.queries import ThreadRow
from langchain_hivemem.conversations.threads.thread import Threads
from langchain_hivemem.core.scope import Selection
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import is_replayed

logger = logging.getLogger(__name__)

TRIM_RECORD = "__lookback__"
"""The key in `versions_seen`."""
_PERIOD_START = "__start_of_period__"
_TRIM_COUNT = "__times_trimmed__"

# With these counters since its last snapshot, a delta channel takes a snapshot at the next step.
# Otherwise later checkpoints would be rebuilt from the stored messages, without lookback.
_FORCE_SNAPSHOT = (10**9, 0)


def build_seed(threads: Threads, call: SaverCall) -> CheckpointTuple:
    """Return the checkpoint that a new thread starts from."""
    key = call.options.messages_key
    checkpoint = Checkpoint(
        v=4,
        id=_seed_id(call.thread_id),
        ts=threads.clock.moment(threads.clock.now()).astimezone(UTC).isoformat(),
        channel_values={key: _messages_to_replay(threads, call)},
        channel_versions={key: text_version(1)},  # LangGraph Server compares it with text.
        versions_seen={},
        updated_channels=None,
    )
    metadata = CheckpointMetadata(
        source="update", step=-2, parents={}, counters_since_delta_snapshot={key: _FORCE_SNAPSHOT}
    )
    config = call.config(checkpoint["id"])
    config["configurable"]["history_key"] = call.scope.history_key
    return CheckpointTuple(config, checkpoint, metadata, parent_config=None, pending_writes=[])


def starts_from_seed(call: SaverCall) -> bool:
    """Return whether the call's `checkpoint_id` is its thread's seed."""
    if call.options.lookback_days is None or call.namespace:
        return False
    return call.checkpoint_id == _seed_id(call.thread_id)


def unsaved_seed(threads: Threads, call: SaverCall) -> CheckpointTuple | None:
    """If a write starts from a seed that is not stored yet, build that seed again."""
    if not starts_from_seed(call):
        return None
    with threads.existing(call.thread_id) as thread:
        if thread and thread.checkpoint("", call.checkpoint_id):
            return None
    return build_seed(threads, call)


def trim(
    loaded: CheckpointTuple,
    conversation: ThreadConversation,
    start: int,
    *,
    is_new_subgraph_call: bool,
) -> None:
    """Remove the turns that ended before `start` from `loaded`, a thread's latest checkpoint."""
    namespace = conversation.saved.namespace
    # A namespace that contains a task id is used for only one call of a subgraph.
    if ":" in namespace or _has_message_position(conversation):
        return
    if not (is_new_subgraph_call and namespace) and _has_unfinished_run(conversation):
        return
    entries = conversation.current()
    old = {id(entry) for entry in lookback.aged_out(entries, start)}
    if not old or (namespace and _root_keeps_old_turns(conversation, start)):
        return
    _set_messages(loaded, conversation, [entry for entry in entries if id(entry) not in old], start)


def drop_replay(loaded: CheckpointTuple, conversation: ThreadConversation) -> None:
    """Remove the replayed messages from `loaded`, without recording them as aged out."""
    entries = conversation.current()
    kept = [entry for entry in entries if not is_replayed(entry.message)]
    if len(kept) < len(entries):
        _set_messages(loaded, conversation, kept, period_start=0)


def trimmed_at(checkpoint: Checkpoint, parent: Checkpoint) -> int | None:
    """Return the start of the period if the run was given a trimmed `parent`, or else None."""
    record = _trim_record(checkpoint)
    return record.get(_PERIOD_START) if record != _trim_record(parent) else None


def _seed_id(thread_id: str) -> str:
    """Return an id that sorts before the id of every real checkpoint."""
    return "00000000-0000-6000-8000-" + blake2b(thread_id.encode(), digest_size=6).hexdigest()


def _messages_to_replay(threads: Threads, call: SaverCall) -> list[BaseMessage]:
    if call.scope.history_key is None or call.options.lookback_days is None:
        return []
    start = threads.clock.period_start(call.options.lookback_days)
    recent = Selection(
        call.scope.restricted(),
        history_key=call.scope.history_key,
        used_since=start,
        temporary=False,
        single_user=True,
    )
    with threads.database.read() as tx:
        rows = queries.threads(tx, recent, started=True)
    sources = []
    for row in rows:
        try:
            if source := _read_source(threads, row, call.options.messages_key, start):
                sources.append(source)
        except (UnreadableThread, ArgumentError) as error:
            logger.warning("A thread is left out of the replay: %s", error)
    return lookback.replay(sources, start, threads.clock)


def _read_source(threads: Threads, row: ThreadRow, key: str, start: int) -> ReplaySource | None:
    with threads.existing(row.thread_id, row.id) as thread:
        if thread is None or not (saved := thread.checkpoint("")):
            return None
        thread.skip_replay()
        conversation = ThreadConversation(thread, saved, key, threads.clock)
        entries = conversation.without_forgotten(conversation.history(since=start))
        return ReplaySource(row.thread_id, entries, conversation.is_waiting())


def _set_messages(
    loaded: CheckpointTuple,
    conversation: ThreadConversation,
    entries: list[DatedMessage],
    period_start: int,
) -> None:
    """Replace the checkpoint's messages with a plain list, even in a `TranscriptChannel`."""
    key, numbers = conversation.key, [entry.number for entry in entries]
    loaded.checkpoint["channel_values"][key] = conversation.thread.items.load(numbers)
    # The count makes the record differ from the parent's, even if the period is the same.
    count = _trim_record(loaded.checkpoint).get(_TRIM_COUNT, 0) + 1
    record = {_PERIOD_START: period_start, _TRIM_COUNT: count}
    loaded.checkpoint["versions_seen"][TRIM_RECORD] = record
    loaded.metadata.setdefault("counters_since_delta_snapshot", {})[key] = _FORCE_SNAPSHOT


def _trim_record(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.get("versions_seen", {}).get(TRIM_RECORD, {})


def _has_message_position(conversation: ThreadConversation) -> bool:
    """Return whether the state holds an index into its messages, which trimming would break."""
    channels = conversation.saved.channels
    return holds_message_position(channels, lambda name: conversation.thread.load(channels[name]))


def _has_unfinished_run(conversation: ThreadConversation) -> bool:
    """Return whether a run is in progress, was interrupted or has failed."""
    thread, saved = conversation.thread, conversation.saved
    return conversation.has_next_step() or bool(thread.writes(saved.namespace, [saved.id]))


def _root_keeps_old_turns(subgraph: ThreadConversation, start: int) -> bool:
    """Return whether the root graph has old turns, which it would pass to the subgraph again."""
    if (saved := subgraph.thread.checkpoint("")) is None:
        return False
    root = ThreadConversation(subgraph.thread, saved, subgraph.key, subgraph.clock)
    is_untrimmed = _has_unfinished_run(root) or _has_message_position(root)
    return is_untrimmed and bool(lookback.aged_out(root.current(), start))
