"""Whose run this is."""

from collections.abc import Mapping
from typing import Any

from langchain_hivemem.arguments import identifier
from langchain_hivemem.errors import AccessError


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
