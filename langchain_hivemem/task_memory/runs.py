"""What a run's config says to task memory, and the three levels of `off_prompt`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from langchain_hivemem.compat.runs import configurable_of
from langchain_hivemem.core.arguments import identifier, optional
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.errors import ArgumentError

OffPrompt = bool | Literal["auto"]

_LOOSE_TO_TIGHT = (False, "auto", True)


@dataclass(frozen=True)
class ToolRun:
    """The caller of a tool, with the run's settings for task memory."""

    scope: Scope = field(default_factory=Scope)
    off_prompt: OffPrompt = False
    """The loosest level that this run allows."""
    tool: str | None = None


def run_of(config: Mapping[str, Any] | None, tool: str | None, *, require_user: bool) -> ToolRun:
    scope = Scope.of(config).restricted().require_user(require_user)
    optional(identifier, scope.thread_id, "thread_id")
    return ToolRun(
        scope, parse_off_prompt(configurable_of(config).get("off_prompt"), default=False), tool
    )


def parse_off_prompt(value: object, *, default: OffPrompt) -> OffPrompt:
    """Return an `off_prompt` argument, checked. None stands for `default`."""
    if value is None:
        return default
    if isinstance(value, bool):
        return value
    if value == "auto":
        return "auto"
    raise ArgumentError(f'off_prompt must be True, False or "auto", not {value!r}')


def strictest(*levels: OffPrompt) -> OffPrompt:
    return max(levels, key=_LOOSE_TO_TIGHT.index)
