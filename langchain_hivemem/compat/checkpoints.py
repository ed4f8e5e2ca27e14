"""What LangGraph puts in a checkpoint without making it public: value types and channel names.

What LangGraph's async stores keep without making it public.
"""

import sys
from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, TypedDict

from langgraph.checkpoint.serde import types
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.store.base import BaseStore
from langgraph.store.base.batch import AsyncBatchedBaseStore

from langchain_hivemem.compat.versions import UnsupportedVersion

__all__ = [
    "DeltaSnapshot",
    "TranscriptEntries",
    "TranscriptEntry",
    "TranscriptRef",
    "TranscriptWrite",
]

_PACKAGES = ("langgraph", "langgraph-checkpoint")
_TRIGGERS = ("__start__", "branch:to:")
_TASKS, _JOIN = "__pregel_tasks", "join:"
_SUMMARY_POSITION = "_summarization_event"


def private_type(name: str, *fields: str) -> Any:
    """Return a type of LangGraph's or, if it has changed, one that has no instances."""
    found = getattr(types, name, None)
    if set(fields) <= set(getattr(found, "_fields", ())):
        return found

    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedVersion(f"it has no {name} with the fields {fields}", *_PACKAGES)

    return type(name, (), {"__new__": refuse})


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
    """Say whether a channel's value is a transcript's. Refuse a private type that is unknown."""
    if type(value).__module__ != types.__name__ or isinstance(value, DeltaSnapshot):
        return False
    if not isinstance(value, TranscriptWrite | TranscriptRef):
        raise UnsupportedVersion(f"a checkpoint holds a {type(value).__name__}", *_PACKAGES)
    return True


def is_stock_serializer(serde: object) -> bool:
    """Say whether `serde` is sure to be LangGraph's own, with no hook of a user's."""
    has_hook = getattr(serde, "_custom_unpack_ext_hook", True)
    return type(serde) is JsonPlusSerializer and not has_hook


def is_served() -> bool:
    """Say whether LangGraph Server runs in this process, with a custom checkpointer.

    Its adapter makes its own versions, as text, and rebuilds delta channels through `get_tuple`.
    """
    adapter = sys.modules.get("langgraph_api._checkpointer._adapter")
    return getattr(adapter, "CUSTOM_CHECKPOINTER", None) is not None


def has_next_step(channels: Collection[str], load: Callable[[str], Any]) -> bool:
    """Say whether a node is due to run, from the channels that have a value in a checkpoint."""
    _check_channel_names()
    return any(
        channel.startswith(_TRIGGERS)
        or (channel == _TASKS and load(channel))
        or (channel.startswith(_JOIN) and _all_arrived(channel, load(channel)))
        for channel in channels
    )


def has_failed(written_channels: Iterable[str]) -> bool:
    """Say whether a task has raised an error, from the channels of a checkpoint's writes."""
    return types.ERROR in written_channels


def holds_message_position(channels: Collection[str], load: Callable[[str], Any]) -> bool:
    """Say whether deepagents' summarizer has recorded an index into the list of messages."""
    if summarization := sys.modules.get("deepagents.middleware.summarization"):
        state = getattr(summarization, "SummarizationState", None)
        if _SUMMARY_POSITION not in getattr(state, "__annotations__", ()):
            raise UnsupportedVersion("lookback cannot find its summarizer's state", "deepagents")
    return _SUMMARY_POSITION in channels and bool(load(_SUMMARY_POSITION))


def _all_arrived(join: str, value: Any) -> bool:
    """A join is named `join:a+b:target`. It holds those who arrived, with a flag if deferred."""
    arrived = value[0] if isinstance(value, list | tuple) else value
    return len("+".join(arrived)) == len(join.split(":")[1])


class _Probe(TypedDict):
    value: int


@cache
def _check_channel_names() -> None:
    from langgraph.graph import START, StateGraph

    graph = StateGraph(_Probe)
    for node in "abc":
        graph.add_node(node, lambda state: state)
    graph.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "c")
    expected = {_TRIGGERS[0], f"{_TRIGGERS[1]}a", _TASKS, f"{_JOIN}a+b:c"}
    if not expected <= graph.compile().channels.keys():
        raise UnsupportedVersion("lookback cannot tell whether a run is under way", *_PACKAGES)


def event_loop_of(store: BaseStore) -> AbstractEventLoop | None:
    """Return the event loop that an async store is bound to, or None for any other store."""
    if not isinstance(store, AsyncBatchedBaseStore):
        return None
    if not isinstance(loop := getattr(store, "_loop", None), AbstractEventLoop):
        raise UnsupportedVersion("an async store does not show its loop", "langgraph-checkpoint")
    return loop
