"""Lookback in a thread that goes on: its latest state is shown without the old turns.

The trimmed state is only a view. It carries a mark in `versions_seen`, which LangGraph hands on to
the next checkpoint under every durability. That is how saving learns what the view left out.
"""

from typing import Any

from langgraph.checkpoint.base import Checkpoint, CheckpointTuple

from langchain_hivemem.checkpoints import lookback
from langchain_hivemem.checkpoints.conversation import Conversation
from langchain_hivemem.checkpoints.seeds import SNAPSHOT_NOW
from langchain_hivemem.checkpoints.storage.thread import Saved, Thread

_MARK, _START, _COUNT = "__lookback__", "__start_of_period__", "__times_trimmed__"
_PENDING = ("__start__", "branch:to:")
# deepagents keeps a position in the list of messages there, which trimming would move.
_POSITION = "_summarization_event"


def trim(view: CheckpointTuple, conversation: Conversation, start: int) -> None:
    """Take the turns that ended before `start` out of `view`, a thread's latest checkpoint."""
    thread, saved, key = conversation.thread, conversation.saved, conversation.key
    # A namespace with a task's id in it lasts for one call of a subgraph.
    if ":" in saved.namespace or _must_stay_whole(thread, saved):
        return
    entries = conversation.current()
    old = {id(entry) for entry in lookback.aged_out(entries, start)}
    if not old or (saved.namespace and _root_shows_old_turns(conversation, start)):
        return
    kept = [entry.number for entry in entries if id(entry) not in old]
    view.checkpoint["channel_values"][key] = thread.items.load(kept)
    count = _mark(view.checkpoint).get(_COUNT, 0)
    view.checkpoint["versions_seen"][_MARK] = {_START: start, _COUNT: count + 1}
    view.metadata.setdefault("counters_since_delta_snapshot", {})[key] = SNAPSHOT_NOW


def trimmed_at(checkpoint: Checkpoint, parent: Checkpoint) -> int | None:
    """Return the start of the period, if `checkpoint` was made from a trimmed view of `parent`."""
    mark = _mark(checkpoint)
    return mark.get(_START) if mark != _mark(parent) else None


def _mark(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.get("versions_seen", {}).get(_MARK, {})


def _must_stay_whole(thread: Thread, saved: Saved) -> bool:
    """Say whether a run is under way or interrupted, or something points into the messages."""
    for channel, reference in saved.channels.items():
        if channel.startswith(_PENDING):
            return True
        if channel in (_POSITION, "__pregel_tasks") or channel.startswith("join:"):
            value = thread.load(reference)
            # A deferred join is a pair: the nodes that have arrived, and a flag.
            if any(value) if isinstance(value, list | tuple) else value:
                return True
    return bool(thread.writes(saved.namespace, [saved.id]))


def _root_shows_old_turns(subgraph: Conversation, start: int) -> bool:
    """If so, its run would hand them to the subgraph again, after the newer ones."""
    thread = subgraph.thread
    root = thread.checkpoint("")
    if root is None or not _must_stay_whole(thread, root):
        return False
    entries = Conversation(thread, root, subgraph.key, subgraph.clock).current()
    return bool(lookback.aged_out(entries, start))
