"""What a run's config says to task memory, and the three levels of `off_prompt`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from langchain_hivemem.arguments import identifier
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.users import user_of

Level = bool | Literal["auto"]

_LOOSE_TO_TIGHT = (False, "auto", True)


@dataclass(frozen=True)
class Run:
    user_id: str | None = None
    thread_id: str | None = None
    off_prompt: Level = False
    """The loosest level that this run allows."""
    tool: str | None = None


def run_of(config: Mapping[str, Any] | None, tool: str | None, *, require_user: bool) -> Run:
    configurable = (config or {}).get("configurable") or {}
    thread_id, off_prompt = configurable.get("thread_id"), configurable.get("off_prompt")
    return Run(
        user_of(config, required=require_user),
        None if thread_id in (None, "") else identifier(str(thread_id), "thread_id"),
        level(off_prompt, default=False),
        tool,
    )


def level(value: object, *, default: Level) -> Level:
    """Return an `off_prompt` argument, checked. None stands for `default`."""
    if value is None:
        return default
    if isinstance(value, bool):
        return value
    if value == "auto":
        return "auto"
    raise ArgumentError(f'off_prompt must be True, False or "auto", not {value!r}')


def tightest(*levels: Level) -> Level:
    return max(levels, key=_LOOSE_TO_TIGHT.index)
