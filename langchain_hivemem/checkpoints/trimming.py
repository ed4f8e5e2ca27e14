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


def trim(
    view: CheckpointTuple, conversation: Conversation, start: int, *, is_new_call: bool
) -> None:
    """Take the turns that ended before `start` out of `view`, a thread's latest checkpoint."""
    thread, saved, key = conversation.thread, conversation.saved, conversation.key
    # A namespace with a task's id in it lasts for one call of a subgraph.
    if ":" in saved.namespace or _holds_position(thread, saved):
        return
    if not (is_new_call and saved.namespace) and _is_busy(thread, saved):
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


def _holds_position(thread: Thread, saved: Saved) -> bool:
    return _POSITION in saved.channels and bool(thread.load(saved.channels[_POSITION]))


def _is_busy(thread: Thread, saved: Saved) -> bool:
    """Say whether a run is under way, or was interrupted."""
    return any(
        channel.startswith(_PENDING)
        or (channel == "__pregel_tasks" and thread.load(reference))
        or (channel.startswith("join:") and _all_arrived(channel, thread.load(reference)))
        for channel, reference in saved.channels.items()
    ) or bool(thread.writes(saved.namespace, [saved.id]))


def _all_arrived(join: str, value: Any) -> bool:
    """A join is named `join:a+b:target`. It holds those who arrived, with a flag if deferred."""
    arrived = value[0] if isinstance(value, list | tuple) else value
    return len("+".join(arrived)) == len(join.split(":")[1])


def _root_shows_old_turns(subgraph: Conversation, start: int) -> bool:
    """If so, its run would hand them to the subgraph again, after the newer ones."""
    thread = subgraph.thread
    root = thread.checkpoint("")
    if root is None or not (_is_busy(thread, root) or _holds_position(thread, root)):
        return False
    entries = Conversation(thread, root, subgraph.key, subgraph.clock).current()
    return bool(lookback.aged_out(entries, start))
