"""The marks on a message that lookback has copied from an earlier thread."""

from contextlib import suppress
from datetime import datetime

from langchain_core.messages import BaseMessage

ORIGIN = "replayed_from"
"""The key in `response_metadata` that holds the original's `thread_id`, and its time as `at`."""
ID_PREFIX = "replayed-"


def is_replayed(message: BaseMessage) -> bool:
    # An edit can drop the metadata, but it has to keep the id.
    return ORIGIN in message.response_metadata or str(message.id).startswith(ID_PREFIX)


def source_of(message: object) -> str | None:
    """Return the id of the thread that a message was replayed from, if it was."""
    match getattr(message, "response_metadata", {}).get(ORIGIN):
        case {"thread_id": str(thread_id)}:
            return thread_id
    return None


def first_said(message: BaseMessage) -> datetime | None:
    """Return when the original of a replayed message was said."""
    match message.response_metadata.get(ORIGIN):
        case {"at": str(at)}:
            with suppress(ValueError):
                return datetime.fromisoformat(at)
    return None
