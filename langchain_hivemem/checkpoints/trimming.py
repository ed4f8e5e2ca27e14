"""Lookback in a thread that goes on: its latest state is shown without the old turns.

The trimmed state is only a view. It carries a mark in `versions_seen`, which LangGraph hands on to
the next checkpoint under every durability. That is how saving learns what the view left out.
"""

from typing import Any

from langgraph.checkpoint.base import Checkpoint, CheckpointTuple

from langchain_hivemem.checkpoints import lookback
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.lookback import DatedMessage
from langchain_hivemem.checkpoints.seeds import SNAPSHOT_NOW
from langchain_hivemem.checkpoints.storage.thread import StoredCheckpoint, Thread
from langchain_hivemem.compat.checkpoints import holds_message_position
from langchain_hivemem.messages.turns import is_replayed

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
