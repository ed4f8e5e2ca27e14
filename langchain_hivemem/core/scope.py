"""The user and the thread of a run. Above the SQL, "no user" is always None."""

from collections.abc import Mapping
from enum import Enum
from hashlib import blake2b
from typing import Any

from langchain_hivemem.compat.runs import configurable_of, run_context
from langchain_hivemem.core.arguments import identifier, optional
from langchain_hivemem.errors import AccessError


class Anyone(Enum):
    """In a filter, matches every user. None matches only what has no user."""

    ANYONE = "anyone"


ANYONE = Anyone.ANYONE


def user_filter(user_id: object) -> str | Anyone:
    """Return the filter for a listing's `user_id` argument, which leaves None for everyone."""
    return ANYONE if user_id is None else identifier(user_id, "user_id")


def user_of(config: Mapping[str, Any] | None, *, required: bool = False) -> str | None:
    """Return the `user_id` in a run's config or its context, where the model cannot set it."""
    configured, in_context = configured_user(config), _context_user(config)
    if configured and in_context and configured != in_context:
        raise AccessError(
            f"this run's config has the user_id {configured!r}, and its context {in_context!r}; "
            "pass one of them, or the same in both"
        )
    if required and not (configured or in_context):
        raise AccessError(
            "require_user is set, but this run has no user_id; "
            'pass one in its context, or in its config: {"configurable": {"user_id": ...}}'
        )
    return configured or in_context


def configured_user(config: Mapping[str, Any] | None) -> str | None:
    """Return the `user_id` in a run's config alone."""
    user_id = _configured(config, "user_id")
    # LangGraph Server, with no authentication, gives a run "" for both.
    if user_id == "" == _configured(config, "langgraph_auth_user_id"):
        return None
    return optional(identifier, user_id, "user_id")


def thread_of(config: Mapping[str, Any] | None) -> str | None:
    """Return the `thread_id` in a run's config, as text."""
    thread_id = _configured(config, "thread_id")
    return None if thread_id in (None, "") else str(thread_id)


def is_temporary(config: Mapping[str, Any] | None) -> bool:
    """Say whether a run asks for a thread that is never replayed, searched or learned from."""
    return bool(_configured(config, "temporary"))


def user_digest(user_id: str) -> bytes:
    """Return what stands for a user in rows that outlive their data. An id can be personal."""
    return blake2b(user_id.encode(), digest_size=16, person=b"hivemem user").digest()


def _configured(config: Mapping[str, Any] | None, key: str) -> object:
    return configurable_of(config).get(key)


def _context_user(config: Mapping[str, Any] | None) -> str | None:
    context = run_context(config)
    user_id = (
        context.get("user_id")
        if isinstance(context, Mapping)
        else getattr(context, "user_id", None)
    )
    # A context's schema often has "" as the default for no user.
    return None if user_id in (None, "") else identifier(user_id, "the context's user_id")
