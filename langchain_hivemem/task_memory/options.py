"""The options of `TaskMemory`, and the settings that a run adds to them.

A `Policy` holds what is fixed for one memory, and a `ToolRun` holds what one tool call reads from
its config. The other functions validate arguments.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from langchain_core.embeddings import Embeddings

from langchain_hivemem.compat.runs import configurable_of
from langchain_hivemem.core.arguments import identifier, optional
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import MEMORY_NAME
from langchain_hivemem.search.embeddings import from_settings
from langchain_hivemem.task_memory.actions import TOOLS
from langchain_hivemem.task_memory.archive import Archive

OffPrompt = bool | Literal["auto"]

_LOOSEST_TO_STRICTEST = (False, "auto", True)


@dataclass
class Policy:
    """The settings of one memory that apply to every tool it wraps or provides."""

    archive: Archive
    off_prompt: OffPrompt
    threshold: int
    require_user: bool
    """A hive can set this after tools have been wrapped."""


@dataclass(frozen=True)
class ToolRun:
    """The caller of a tool, with the run's settings for task memory."""

    scope: Scope
    off_prompt: OffPrompt
    """The loosest level that this run allows."""
    tool: str | None


def run_of(config: Mapping[str, Any] | None, tool: str | None, *, require_user: bool) -> ToolRun:
    """Read and validate a tool call's config. A model may be the caller, so it is restricted."""
    scope = Scope.of(config).restricted().require_user(require_user)
    optional(identifier, scope.thread_id, "thread_id")  # This raises for an invalid id.
    off_prompt = parse_off_prompt(configurable_of(config).get("off_prompt"), default=False)
    return ToolRun(scope, off_prompt, tool)


def parse_off_prompt(value: object, *, default: OffPrompt) -> OffPrompt:
    """Validate an `off_prompt` argument, and return it. If it is None, return `default`."""
    if value is None:
        return default
    if isinstance(value, bool):
        return value
    if value == "auto":
        return "auto"
    raise ArgumentError(f'off_prompt must be True, False or "auto", not {value!r}')


def strictest(*levels: OffPrompt) -> OffPrompt:
    """Return the `off_prompt` level that shows the model the least."""
    return max(levels, key=_LOOSEST_TO_STRICTEST.index)


def validate_name(name: object) -> str:
    """Validate the `name` option."""
    if not isinstance(name, str) or not MEMORY_NAME.fullmatch(name):
        raise ArgumentError(
            f"name is {name!r}, which cannot be part of a handle; use 1 to 64 ASCII letters, "
            "digits, periods, dashes or underscores"
        )
    return name


def resolve_embeddings(option: object) -> Embeddings | None:
    """Return the model that the `embeddings` option selects, or None for keyword search only."""
    if option is None:
        return from_settings()
    if option is False:
        return None
    if not isinstance(option, Embeddings):
        raise ArgumentError(
            "embeddings must be a LangChain Embeddings, None to use the settings, or False "
            f"for keyword search only, not a {type(option).__name__}"
        )
    return option


def resolve_save_dir(save_dir: object) -> Path | None:
    """Validate the `save_dir` option, and return it as an absolute path."""
    if save_dir is None:
        return None
    if not isinstance(save_dir, str | os.PathLike) or not str(save_dir).strip():
        raise ArgumentError(f"save_dir must be a folder's path, not {save_dir!r}")
    path = Path(save_dir).expanduser().absolute()
    if path.is_file():
        raise ArgumentError(f"save_dir is the file {path}; it must be a folder")
    return path


def name_list(value: Any, argument: str) -> list[str]:
    """Return an option that holds None, one name or several names as a list."""
    if value is None:
        return []
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    items = list(value) if is_collection else [value]
    if not all(isinstance(item, str) for item in items):
        raise ArgumentError(f"{argument} must be a list of names, not {value!r}")
    return items


def offered_tools(allowlist: Iterable[str] | None, **options: object) -> list[str]:
    """Return the memory tools to offer: those in `allowlist` whose required option is set."""
    allowed = list(TOOLS) if allowlist is None else name_list(allowlist, "allowlist")
    if unknown := [name for name in allowed if name not in TOOLS]:
        raise ArgumentError(
            f"allowlist names {unknown[0]!r}; the memory tools are {', '.join(TOOLS)}"
        )
    return [
        name
        for name, spec in TOOLS.items()
        if name in allowed and (spec.requires is None or options[spec.requires] is not None)
    ]
