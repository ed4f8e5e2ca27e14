"""The seed: the checkpoint with which lookback starts a new thread.

It is made on each read, because a read writes nothing, and stored by the first write that names
it.
"""

import logging
from datetime import UTC
from hashlib import blake2b

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, CheckpointTuple

from langchain_hivemem.checkpoints import lookback
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.runs import Run, text_version
from langchain_hivemem.checkpoints.storage import queries
from langchain_hivemem.checkpoints.storage.codec import UnreadableThread
from langchain_hivemem.checkpoints.storage.thread import Storage
from langchain_hivemem.compat.checkpoints import DeltaSnapshot
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import source_of

logger = logging.getLogger(__name__)

# As the updates since a delta channel's last snapshot, this makes it take one at the next step.
# Without that, later checkpoints would be rebuilt from the stored state and not from this view.
SNAPSHOT_NOW = (10**9, 0)


def seed_id(thread_id: str) -> str:
    """Return an id that sorts before every real checkpoint's."""
    return "00000000-0000-6000-8000-" + blake2b(thread_id.encode(), digest_size=6).hexdigest()


def names_seed(run: Run) -> bool:
    if run.options.lookback_days is None or run.namespace:
        return False
    return run.checkpoint_id == seed_id(run.thread_id)


def not_yet_stored(storage: Storage, run: Run) -> CheckpointTuple | None:
    """Return the seed that a write names, as it would be made now, unless it is stored already."""
    if not names_seed(run):
        return None
    with storage.existing(run.thread_id) as thread:
        if thread and thread.checkpoint("", run.checkpoint_id):
            return None
    return build(storage, run)


def without_withdrawn(checkpoint: Checkpoint, seed: CheckpointTuple, key: str) -> Checkpoint:
    """Leave out the copies from threads that have been deleted since the run was given them.

    With `durability="exit"` a whole run passes before its first write, and erasing a user
    meanwhile finds no thread to delete.
    """
    value = checkpoint["channel_values"].get(key)
    messages = value.value if isinstance(value, DeltaSnapshot) else value
    if not isinstance(messages, list):
        return checkpoint
    sources = {None, *map(source_of, seed.checkpoint["channel_values"][key])}
    kept = [message for message in messages if source_of(message) in sources]
    values = {
        **checkpoint["channel_values"],
        key: kept if messages is value else DeltaSnapshot(kept),
    }
    return {**checkpoint, "channel_values": values}


def build(storage: Storage, run: Run) -> CheckpointTuple:
    key = run.options.messages_key
    checkpoint = Checkpoint(
        v=4,
        id=seed_id(run.thread_id),
        ts=storage.clock.moment(storage.clock.now()).astimezone(UTC).isoformat(),
        channel_values={key: _replayed(storage, run)},
        channel_versions={key: text_version(1)},  # LangGraph Server compares it with text.
        versions_seen={},
        updated_channels=None,
    )
    metadata = CheckpointMetadata(
        source="update", step=-2, parents={}, counters_since_delta_snapshot={key: SNAPSHOT_NOW}
    )
    config = run.config(checkpoint["id"])
    config["configurable"]["history_key"] = run.history_key
    return CheckpointTuple(config, checkpoint, metadata, None, [])


def _replayed(storage: Storage, run: Run) -> list[BaseMessage]:
    if run.history_key is None or run.options.lookback_days is None:
        return []
    start = storage.clock.period_start(run.options.lookback_days)
    recent = queries.ThreadFilter(
        history_key=run.history_key, user_id=run.user_id, used_since=start, is_temporary=False
    )
    with storage.database.read() as tx:
        rows = queries.threads(tx, recent, started=True)
    sources = []
    for row in rows:
        try:
            with storage.existing(row.thread_id) as thread:
                # Since it was listed, it may have been deleted and begun again by another user.
                if thread and thread.row.id == row.id and (saved := thread.checkpoint("")):
                    earlier = ThreadConversation(
                        thread, saved, run.options.messages_key, storage.clock
                    )
                    thread.skip_replay()
                    own = earlier.own(since=start)
                    sources.append(lookback.Source(row.thread_id, own, earlier.is_waiting()))
        except (UnreadableThread, ArgumentError) as error:
            logger.warning("Left out of the replay: %s", error)
    return lookback.replay(sources, start, storage.clock)
