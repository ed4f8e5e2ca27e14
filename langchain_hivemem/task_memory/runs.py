"""What a run's config says to task memory, and the three levels of `off_prompt`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from langchain_hivemem.compat.runs import configurable_of, run_start
from langchain_hivemem.core.arguments import identifier, optional
from langchain_hivemem.core.scope import thread_of, user_of
from langchain_hivemem.errors import ArgumentError

Level = bool | Literal["auto"]

_LOOSE_TO_TIGHT = (False, "auto", True)


@dataclass(frozen=True)
class ToolRun:
    user_id: str | None = None
    thread_id: str | None = None
    off_prompt: Level = False
    """The loosest level that this run allows."""
    tool: str | None = None
    began: int | None = None


def run_of(config: Mapping[str, Any] | None, tool: str | None, *, require_user: bool) -> ToolRun:
    off_prompt = configurable_of(config).get("off_prompt")
    return ToolRun(
        user_of(config, required=require_user),
        optional(identifier, thread_of(config), "thread_id"),
        level(off_prompt, default=False),
        tool,
        run_start(config),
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
