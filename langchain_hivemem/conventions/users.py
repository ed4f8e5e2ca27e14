"""The user and the thread of a run. Above the SQL, "no user" is always None."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from langchain_hivemem.conventions.arguments import identifier
from langchain_hivemem.errors import AccessError


class Anyone(Enum):
    """In a filter, matches every user. None matches only what has no user."""

    ANYONE = "anyone"


ANYONE = Anyone.ANYONE


def user_filter(user_id: object) -> str | Anyone:
    """Return the filter for a listing's `user_id` argument, which leaves None for everyone."""
    return ANYONE if user_id is None else identifier(user_id, "user_id")


def user_of(config: Mapping[str, Any] | None, *, required: bool = False) -> str | None:
    """Return the `user_id` in a run's config, where the model cannot set it."""
    user_id = ((config or {}).get("configurable") or {}).get("user_id")
    if user_id is not None:
        return identifier(user_id, "user_id")
    if required:
        raise AccessError(
            "require_user is set, but this run has no user_id; "
            'pass one in its config: {"configurable": {"user_id": ...}}'
        )
    return None


def thread_of(config: Mapping[str, Any] | None) -> str | None:
    """Return the `thread_id` in a run's config, as text."""
    thread_id = ((config or {}).get("configurable") or {}).get("thread_id")
    return None if thread_id in (None, "") else str(thread_id)
