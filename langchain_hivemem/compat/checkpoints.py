"""Private details of LangGraph's checkpoints and stores, such as types and channel names."""

import sys
from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, TypedDict

from langgraph.checkpoint.serde import types
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.store.base import BaseStore
from langgraph.store.base.batch import AsyncBatchedBaseStore

from langchain_hivemem.errors import UnsupportedVersion

__all__ = [
    "DeltaSnapshot",
    "TranscriptEntries",
    "TranscriptEntry",
    "TranscriptRef",
    "TranscriptWrite",
]

_PACKAGES = ("langgraph", "langgraph-checkpoint")
_TRIGGER_PREFIXES = ("__start__", "branch:to:")
_TASKS_CHANNEL = "__pregel_tasks"
_JOIN_PREFIX = "join:"
SUMMARIZATION_CHANNEL = "_summarization_event"


def private_type(name: str, *fields: str) -> Any:
    """Return a private named tuple type of LangGraph's, if it still has these fields.

    Otherwise, return a placeholder type that matches no value and raises when it is instantiated.
    """
    named_tuple = getattr(types, name, None)
    if set(fields) <= set(getattr(named_tuple, "_fields", ())):
        return named_tuple

    def raise_unsupported(*_: object, **__: object) -> NoReturn:
        raise UnsupportedVersion(f"it has no {name} with the fields {fields}", *_PACKAGES)

    return type(name, (), {"__new__": raise_unsupported})


if TYPE_CHECKING:
    from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
    from langgraph.checkpoint.serde.types import _Transcript as TranscriptEntries
    from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
    from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
    from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite
else:
    DeltaSnapshot = private_type("_DeltaSnapshot", "value")
    TranscriptEntries = private_type("_Transcript", "transcript_id", "entries")
    TranscriptEntry = private_type("_TranscriptEntry", "seq", "message_id", "value")
    TranscriptRef = private_type("_TranscriptRef", "transcript_id", "head")
    TranscriptWrite = private_type(
        "_TranscriptWrite", "transcript_id", "base", "head", "entries", "fork_seq"
    )


def is_transcript(value: object) -> bool:
    """Return whether a channel's value belongs to a transcript.

    Raise `UnsupportedVersion` for an unknown private type, which cannot be stored safely.
    """
    if type(value).__module__ != types.__name__ or isinstance(value, DeltaSnapshot):
        return False
    if not isinstance(value, TranscriptWrite | TranscriptRef):
        raise UnsupportedVersion(f"a checkpoint holds a {type(value).__name__}", *_PACKAGES)
    return True


def is_stock_serializer(serde: object) -> bool:
    """Return whether `serde` is known to be LangGraph's own serializer, with no custom hook."""
    has_hook = getattr(serde, "_custom_unpack_ext_hook", True)
    return type(serde) is JsonPlusSerializer and not has_hook


def is_served() -> bool:
    """Return whether LangGraph Server is running in this process with a custom checkpointer.

    The server's adapter generates its own channel versions, as strings, and rebuilds delta channels
    by calling `get_tuple`.
    """
    adapter = sys.modules.get("langgraph_api._checkpointer._adapter")
    return getattr(adapter, "CUSTOM_CHECKPOINTER", None) is not None


def has_next_step(channels: Collection[str], load: Callable[[str], Any]) -> bool:
    """Return whether a node is scheduled to run after a checkpoint.

    `channels` are the channels that have a value in it, and `load` returns a channel's value.
    """
    _check_channel_names()
    return any(
        channel.startswith(_TRIGGER_PREFIXES)
        or (channel == _TASKS_CHANNEL and load(channel))
        or (channel.startswith(_JOIN_PREFIX) and _is_join_complete(channel, load(channel)))
        for channel in channels
    )


def has_failed(written_channels: Iterable[str]) -> bool:
    """Return whether a task raised an error, given the channels of a checkpoint's writes."""
    return types.ERROR in written_channels


def is_interrupted(written_channels: Iterable[str]) -> bool:
    """Return whether a task called `interrupt`, given the channels of a checkpoint's writes."""
    return types.INTERRUPT in written_channels


def holds_message_position(channels: Collection[str], load: Callable[[str], Any]) -> bool:
    """Return whether deepagents' summarizer has saved an index into the list of messages."""
    if summarization := sys.modules.get("deepagents.middleware.summarization"):
        state = getattr(summarization, "SummarizationState", None)
        if SUMMARIZATION_CHANNEL not in getattr(state, "__annotations__", ()):
            raise UnsupportedVersion("lookback cannot find its summarizer's state", "deepagents")
    return SUMMARIZATION_CHANNEL in channels and bool(load(SUMMARIZATION_CHANNEL))


def _is_join_complete(channel: str, value: Any) -> bool:
    """Return whether every node that a join waits for has finished.

    The channel is named `join:a+b:target`. Its value is the set of finished nodes, which is paired
    with a flag if the target is deferred.
    """
    finished_nodes = value[0] if isinstance(value, list | tuple) else value
    return len("+".join(finished_nodes)) == len(channel.split(":")[1])


class _ProbeState(TypedDict):
    value: int


@cache
def _check_channel_names() -> None:
    """Compile a small graph, to check that LangGraph still names its channels as expected."""
    from langgraph.graph import START, StateGraph

    graph = StateGraph(_ProbeState)
    for node in "abc":
        graph.add_node(node, lambda state: state)
    graph.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "c")
    expected = {
        _TRIGGER_PREFIXES[0],
        f"{_TRIGGER_PREFIXES[1]}a",
        _TASKS_CHANNEL,
        f"{_JOIN_PREFIX}a+b:c",
    }
    if not expected <= graph.compile().channels.keys():
        raise UnsupportedVersion("lookback cannot tell whether a run is in progress", *_PACKAGES)


def event_loop_of(store: BaseStore) -> AbstractEventLoop | None:
    """Return the event loop that an async store is bound to, or None for any other store."""
    if not isinstance(store, AsyncBatchedBaseStore):
        return None
    if not isinstance(loop := getattr(store, "_loop", None), AbstractEventLoop):
        raise UnsupportedVersion(
            "an async store's event loop cannot be found", "langgraph-checkpoint"
        )
    return loop
