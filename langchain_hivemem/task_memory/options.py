"""Checks of `TaskMemory`'s arguments."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_core.embeddings import Embeddings

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import MEMORY_NAME
from langchain_hivemem.search.embeddings import configured
from langchain_hivemem.task_memory.actions import TOOLS
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.runs import Level


@dataclass(frozen=True)
class Policy:
    """What a memory does with the tools that it wraps."""

    archive: Archive
    off_prompt: Level
    threshold: int
    require_user: bool


def memory_name(name: object) -> str:
    if not isinstance(name, str) or not MEMORY_NAME.fullmatch(name):
        raise ArgumentError(
            f"name is {name!r}; it goes in handles, so use 1 to 64 ASCII letters, digits, "
            "periods, dashes or underscores"
        )
    return name


def embeddings(given: object) -> Embeddings | None:
    if given is None:
        return configured()
    if given is False:
        return None
    if not isinstance(given, Embeddings):
        raise ArgumentError(
            "embeddings must be a LangChain Embeddings, None for the settings' choice, or False "
            f"for keyword search alone, not a {type(given).__name__}"
        )
    return given


def folder(save_dir: object) -> Path | None:
    if save_dir is None:
        return None
    if not isinstance(save_dir, str | os.PathLike) or not str(save_dir).strip():
        raise ArgumentError(f"save_dir must be a folder's path, not {save_dir!r}")
    path = Path(save_dir).expanduser().absolute()
    if path.is_file():
        raise ArgumentError(f"save_dir is the file {path}; it must be a folder")
    return path


def names(given: Any, argument: str) -> list[str]:
    """Return one name or several as a list. None stands for no name."""
    if given is None:
        return []
    several = isinstance(given, Iterable) and not isinstance(given, str)
    listed = list(given) if several else [given]
    if not all(isinstance(name, str) for name in listed):
        raise ArgumentError(f"{argument} must be a list of names, not {given!r}")
    return listed


def tool_names(allowlist: Iterable[str] | None, **needs: object) -> list[str]:
    """Return the tools that are allowed, and whose need is met."""
    allowed = list(TOOLS) if allowlist is None else names(allowlist, "allowlist")
    if unknown := [name for name in allowed if name not in TOOLS]:
        raise ArgumentError(
            f"allowlist names {unknown[0]!r}; the memory tools are {', '.join(TOOLS)}"
        )
    return [
        name
        for name, spec in TOOLS.items()
        if name in allowed and (spec.needs is None or needs[spec.needs] is not None)
    ]
