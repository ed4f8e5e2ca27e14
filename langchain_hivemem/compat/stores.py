"""What LangGraph's async stores keep without making it public."""

from asyncio import AbstractEventLoop

from langgraph.store.base import BaseStore
from langgraph.store.base.batch import AsyncBatchedBaseStore

from langchain_hivemem.compat.versions import UnsupportedVersion


def event_loop_of(store: BaseStore) -> AbstractEventLoop | None:
    """Return the event loop that an async store is bound to, or None for any other store."""
    if not isinstance(store, AsyncBatchedBaseStore):
        return None
    if not isinstance(loop := getattr(store, "_loop", None), AbstractEventLoop):
        raise UnsupportedVersion("an async store does not show its loop", "langgraph-checkpoint")
    return loop
