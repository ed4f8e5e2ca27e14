"""The seed: the checkpoint with which lookback starts a new thread.

It is made on each read, because a read writes nothing, and stored by the first write that names
it.

Lookback in a thread that goes on: its latest state is shown without the old turns.

The trimmed state is only a view. It carries a mark in `versions_seen`, which LangGraph hands on to
the next checkpoint under every durability. That is how saving learns what the view left out.
"""

import logging
from datetime import UTC
from hashlib import blake2b
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple

from langchain_hivemem.checkpoints import lookback
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.lookback import DatedMessage
from langchain_hivemem.checkpoints.runs import SaverCall, text_version
from langchain_hivemem.checkpoints.storage import queries
from langchain_hivemem.checkpoints.storage.codec import UnreadableThread
from langchain_hivemem.checkpoints.storage.thread import StoredCheckpoint, Thread, Threads
from langchain_hivemem.compat.checkpoints import DeltaSnapshot, holds_message_position
from langchain_hivemem.core.scope import Selection
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import is_replayed, source_thread_id

logger = logging.getLogger(__name__)

# As the updates since a delta channel's last snapshot, this makes it take one at the next step.
# Without that, later checkpoints would be rebuilt from the stored state and not from this view.
SNAPSHOT_NOW = (10**9, 0)


def seed_id(thread_id: str) -> str:
    """Return an id that sorts before every real checkpoint's."""
    return "00000000-0000-6000-8000-" + blake2b(thread_id.encode(), digest_size=6).hexdigest()


def names_seed(call: SaverCall) -> bool:
    if call.options.lookback_days is None or call.namespace:
        return False
    return call.checkpoint_id == seed_id(call.thread_id)


def not_yet_stored(threads: Threads, call: SaverCall) -> CheckpointTuple | None:
    """Return the seed that a write names, as it would be made now, unless it is stored already."""
    if not names_seed(call):
        return None
    with threads.existing(call.thread_id) as thread:
        if thread and thread.checkpoint("", call.checkpoint_id):
            return None
    return build(threads, call)


def without_withdrawn(checkpoint: Checkpoint, seed: CheckpointTuple, key: str) -> Checkpoint:
    """Leave out the copies from threads that have been deleted since the run was given them.

    With `durability="exit"` a whole run passes before its first write, and erasing a user
    meanwhile finds no thread to delete.
    """
    value = checkpoint["channel_values"].get(key)
    messages = value.value if isinstance(value, DeltaSnapshot) else value
    if not isinstance(messages, list):
        return checkpoint
    sources = {None, *map(source_thread_id, seed.checkpoint["channel_values"][key])}
    kept = [message for message in messages if source_thread_id(message) in sources]
    values = {
        **checkpoint["channel_values"],
        key: kept if messages is value else DeltaSnapshot(kept),
    }
    return {**checkpoint, "channel_values": values}


def build(threads: Threads, call: SaverCall) -> CheckpointTuple:
    key = call.options.messages_key
    checkpoint = Checkpoint(
        v=4,
        id=seed_id(call.thread_id),
        ts=threads.clock.moment(threads.clock.now()).astimezone(UTC).isoformat(),
        channel_values={key: _replayed(threads, call)},
        channel_versions={key: text_version(1)},  # LangGraph Server compares it with text.
        versions_seen={},
        updated_channels=None,
    )
    metadata = CheckpointMetadata(
        source="update", step=-2, parents={}, counters_since_delta_snapshot={key: SNAPSHOT_NOW}
    )
    config = call.config(checkpoint["id"])
    config["configurable"]["history_key"] = call.scope.history_key
    return CheckpointTuple(config, checkpoint, metadata, None, [])


def _replayed(threads: Threads, call: SaverCall) -> list[BaseMessage]:
    if call.scope.history_key is None or call.options.lookback_days is None:
        return []
    start = threads.clock.period_start(call.options.lookback_days)
    recent = Selection(
        call.scope.restricted(),
        history_key=call.scope.history_key,
        used_since=start,
        temporary=False,
    )
    with threads.database.read() as tx:
        rows = queries.threads(tx, recent, started=True)
    sources = []
    for row in rows:
        try:
            with threads.existing(row.thread_id) as thread:
                # Since it was listed, it may have been deleted and begun again by another user.
                if thread and thread.row.id == row.id and (saved := thread.checkpoint("")):
                    earlier = ThreadConversation(
                        thread, saved, call.options.messages_key, threads.clock
                    )
                    thread.skip_replay()
                    own = earlier.own(since=start)
                    sources.append(lookback.Source(row.thread_id, own, earlier.is_waiting()))
        except (UnreadableThread, ArgumentError) as error:
            logger.warning("Left out of the replay: %s", error)
    return lookback.replay(sources, start, threads.clock)


MARK, _START, _COUNT = "__lookback__", "__start_of_period__", "__times_trimmed__"


def trim(
    view: CheckpointTuple, conversation: ThreadConversation, start: int, *, is_new_call: bool
) -> None:
    """Take the turns that ended before `start` out of `view`, a thread's latest checkpoint."""
    thread, saved = conversation.thread, conversation.saved
    # A namespace with a task's id in it lasts for one call of a subgraph.
    if ":" in saved.namespace or _holds_position(thread, saved):
        return
    if not (is_new_call and saved.namespace) and _is_busy(conversation):
        return
    entries = conversation.current()
    old = {id(entry) for entry in lookback.aged_out(entries, start)}
    if not old or (saved.namespace and _root_shows_old_turns(conversation, start)):
        return
    _show(view, conversation, [entry for entry in entries if id(entry) not in old], start)


def drop_replay(view: CheckpointTuple, conversation: ThreadConversation) -> None:
    """Take the replayed turns out of `view`, and let nothing age out."""
    entries = conversation.current()
    own = [entry for entry in entries if not is_replayed(entry.message)]
    if len(own) < len(entries):
        _show(view, conversation, own, start=0)


def _show(
    view: CheckpointTuple, conversation: ThreadConversation, kept: list[DatedMessage], start: int
) -> None:
    key, numbers = conversation.key, [entry.number for entry in kept]
    view.checkpoint["channel_values"][key] = conversation.thread.items.load(numbers)
    count = _mark(view.checkpoint).get(_COUNT, 0)
    view.checkpoint["versions_seen"][MARK] = {_START: start, _COUNT: count + 1}
    view.metadata.setdefault("counters_since_delta_snapshot", {})[key] = SNAPSHOT_NOW


def trimmed_at(checkpoint: Checkpoint, parent: Checkpoint) -> int | None:
    """Return the start of the period, if `checkpoint` was made from a trimmed view of `parent`."""
    mark = _mark(checkpoint)
    return mark.get(_START) if mark != _mark(parent) else None


def _mark(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.get("versions_seen", {}).get(MARK, {})


def _holds_position(thread: Thread, saved: StoredCheckpoint) -> bool:
    """Say whether the state has an index into its messages, which trimming would move."""
    return holds_message_position(saved.channels, lambda name: thread.load(saved.channels[name]))


def _is_busy(conversation: ThreadConversation) -> bool:
    """Say whether a run is under way, or was interrupted."""
    thread, saved = conversation.thread, conversation.saved
    return conversation.has_next_step() or bool(thread.writes(saved.namespace, [saved.id]))


def _root_shows_old_turns(subgraph: ThreadConversation, start: int) -> bool:
    """Say whether the root graph keeps old turns, which it would pass to the subgraph again."""
    thread = subgraph.thread
    if (saved := thread.checkpoint("")) is None:
        return False
    root = ThreadConversation(thread, saved, subgraph.key, subgraph.clock)
    keeps_all = _is_busy(root) or _holds_position(thread, saved)
    return keeps_all and bool(lookback.aged_out(root.current(), start))
