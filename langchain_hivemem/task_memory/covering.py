"""Putting a tool under a memory, whether it is plain, wrapped already or the memory's own."""

from collections.abc import Callable, Iterable
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_tool

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.task_memory.accepts import wants_of
from langchain_hivemem.task_memory.calls import Policy, Wrapping
from langchain_hivemem.task_memory.runs import Level, level
from langchain_hivemem.task_memory.tools import MemoryTool, with_level
from langchain_hivemem.task_memory.wrapping import wrap, wrapping_of


def cover(
    tool: BaseTool | Callable[..., Any],
    policy: Policy,
    off_prompt: Level | None,
    accepts: Iterable[str],
) -> BaseTool:
    """Return `tool` with these settings on top of any that it has."""
    if off_prompt is not None:
        off_prompt = level(off_prompt, default=policy.off_prompt)
    if not isinstance(tool, BaseTool):
        tool = _from_function(tool)
    if isinstance(tool, MemoryTool):
        return tool if off_prompt is None else with_level(tool, off_prompt)
    if (earlier := wrapping_of(tool)) is None:
        return wrap(tool, Wrapping(policy, tool, off_prompt, wants_of(tool, accepts)))
    if off_prompt is None:
        off_prompt = earlier.off_prompt
    if off_prompt is None and earlier.policy.off_prompt is True:
        off_prompt = True  # Moving a tool to another memory must not unseal it.
    wants = {**earlier.accepts, **wants_of(earlier.tool, accepts)}
    return wrap(tool, Wrapping(policy, earlier.tool, off_prompt, wants))


def _from_function(function: Callable[..., Any]) -> BaseTool:
    if not callable(function) or isinstance(function, type):
        raise ArgumentError(f"wrap takes one tool or function, not a {type(function).__name__}")
    try:
        return as_tool(function)
    except ValueError as error:
        raise ArgumentError(
            f"cannot make a tool of that function; define it with @tool first ({error})"
        ) from error
