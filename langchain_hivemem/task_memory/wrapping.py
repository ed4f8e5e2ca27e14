"""Wrapping a tool, whether it is plain, wrapped already or one of the memory's own."""

from collections.abc import Callable, Iterable
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_tool

from langchain_hivemem.compat.tools import intercepted, interceptor_of
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.task_memory.accepts import advertised_schema, wants_of
from langchain_hivemem.task_memory.calls import Policy, Wrapping
from langchain_hivemem.task_memory.content import split_media_type
from langchain_hivemem.task_memory.runs import Level, level
from langchain_hivemem.task_memory.sealing import HandleOnce
from langchain_hivemem.task_memory.tools import MemoryTool, with_level


def wrap_tool(
    tool: BaseTool | Callable[..., Any],
    policy: Policy,
    off_prompt: Level | None,
    accepts: Iterable[str],
    media_type: str | None = None,
) -> BaseTool:
    """Return `tool` with these settings on top of any that it has."""
    if off_prompt is not None:
        off_prompt = level(off_prompt, default=policy.off_prompt)
    split_media_type(media_type)
    if not isinstance(tool, BaseTool):
        tool = _from_function(tool)
    if isinstance(tool, MemoryTool):
        return tool if off_prompt is None else with_level(tool, off_prompt)
    if (earlier := wrapping_of(tool)) is None:
        return _copy(tool, Wrapping(policy, tool, off_prompt, wants_of(tool, accepts), media_type))
    if off_prompt is None:
        off_prompt = earlier.off_prompt
    if off_prompt is None and earlier.policy.off_prompt is True:
        off_prompt = True  # Moving a tool to another memory must not unseal it.
    wants = {**earlier.accepts, **wants_of(earlier.tool, accepts)}
    declared = media_type or earlier.media_type
    return _copy(tool, Wrapping(policy, earlier.tool, off_prompt, wants, declared))


def _from_function(function: Callable[..., Any]) -> BaseTool:
    if not callable(function) or isinstance(function, type):
        raise ArgumentError(f"wrap takes one tool or function, not a {type(function).__name__}")
    try:
        return as_tool(function)
    except ValueError as error:
        raise ArgumentError(
            f"cannot make a tool of that function; define it with @tool first ({error})"
        ) from error


def wrapping_of(tool: BaseTool) -> Wrapping | None:
    interceptor = interceptor_of(tool)
    return interceptor if isinstance(interceptor, Wrapping) else None


def _copy(model: BaseTool, wrapping: Wrapping) -> BaseTool:
    """Return a tool with the fields of `model`, which is the tool or an earlier copy of it."""
    schema = advertised_schema(wrapping.tool, wrapping.accepts) if wrapping.accepts else None
    copy = intercepted(model, wrapping, schema)
    if callable(copy.handle_tool_error):
        copy.handle_tool_error = HandleOnce(copy.handle_tool_error)
    return copy
