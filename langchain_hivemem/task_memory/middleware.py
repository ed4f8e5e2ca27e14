"""The middleware that applies task memory to every tool of an agent."""

import re
import warnings
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool

from langchain_hivemem.core.lifecycle import UserErased
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.prompt.middleware import acall_model, call_model
from langchain_hivemem.prompt.pipeline import Memory
from langchain_hivemem.task_memory.actions import TOOLS
from langchain_hivemem.task_memory.content import TooLarge
from langchain_hivemem.task_memory.options import (
    OffPrompt,
    Policy,
    name_list,
    parse_off_prompt,
    run_of,
)
from langchain_hivemem.task_memory.outputs import Diverter
from langchain_hivemem.task_memory.sealing import guard_tools
from langchain_hivemem.task_memory.wrapping import wrap_tool, wrapping_of
from langchain_hivemem.utils.concurrency import run_in_thread

# Two names count as similar from this `difflib` ratio up, where 1.0 means equal.
_MIN_SIMILARITY = 0.8


@dataclass(frozen=True)
class _CachedCopy:
    original: BaseTool
    wrapped: BaseTool


class TaskMemoryMiddleware(AgentMiddleware[Any, Any, Any]):
    """Replaces each of an agent's tools with a wrapped copy, and adds the memory tools."""

    def __init__(
        self,
        policy: Policy,
        tools: Sequence[BaseTool],
        off_prompt: Mapping[str, OffPrompt] | None,
        accepts: Mapping[str, Iterable[str]] | None,
    ) -> None:
        self._policy = policy
        self._off_prompt = _settings_by_tool(off_prompt, "off_prompt", example="True")
        accepts_by_tool = _settings_by_tool(accepts, "accepts", example='["text"]')
        self._accepts = {
            tool: name_list(arguments, "accepts") for tool, arguments in accepts_by_tool.items()
        }
        for value in self._off_prompt.values():
            parse_off_prompt(value, default="auto")  # This raises for an invalid value.
        self._copies: dict[str, _CachedCopy] = {}
        self._checked_tool_names: frozenset[str] | None = None
        self._name_error: str | None = None
        self.tools = list(tools)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        prepared = self._prepare_model_request(request)
        # A window that is listed earlier has to count the schemas that were changed.
        return handler(request) if prepared is request else call_model(Memory(), prepared, handler)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        if (prepared := self._prepare_model_request(request)) is request:
            return await handler(request)
        return await acall_model(Memory(), prepared, handler)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        self._check_tool_names(request)
        sealed = self._sealed_tool_names(request)
        with guard_tools(sealed):
            result = handler(self._prepare_tool_request(request, sealed))
        if _bypassed_sealing(request, result, sealed):
            return self._seal_result(request, result)
        return result

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        self._check_tool_names(request)
        sealed = self._sealed_tool_names(request)
        with guard_tools(sealed):
            result = await handler(self._prepare_tool_request(request, sealed))
        if _bypassed_sealing(request, result, sealed):
            return await run_in_thread(self._seal_result, request, result)
        return result

    def _prepare_model_request(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        """Show the model the wrapped schema of each tool that accepts handles."""
        if self._name_error is not None:
            # Earlier middleware, such as `ToolRetryMiddleware`, can catch the error of a tool
            # call and turn it into a message. Raising it again here stops the run.
            raise ArgumentError(self._name_error)
        # This checks the user and records the run's start time before the model is called.
        run_of(ensure_config(), None, require_user=self._policy.require_user)
        if not self._accepts:
            return request
        tools = [
            self._wrap(tool) if isinstance(tool, BaseTool) and tool.name in self._accepts else tool
            for tool in request.tools
        ]
        return request.override(tools=tools)

    def _prepare_tool_request(
        self, request: ToolCallRequest, sealed: frozenset[str]
    ) -> ToolCallRequest:
        """Return the request with a wrapped copy of the tool that it calls."""
        if sealed or self._accepts:
            # Later middleware may switch to another tool, as when a reviewer edits the call.
            tools = [
                self._wrap(tool) if tool.name in sealed or tool.name in self._accepts else tool
                for tool in request.runtime.tools
            ]
            request = replace(request, runtime=replace(request.runtime, tools=tools))
        if request.tool is None:
            return request
        return request.override(tool=self._wrap(request.tool))

    def _check_tool_names(self, request: ToolCallRequest) -> None:
        """Raise for a misspelled name in `off_prompt`, and warn about any other unknown name.

        Only a tool call lists all of the agent's tools. A model request may list just some.
        """
        tool_names = frozenset(tool.name for tool in request.runtime.tools)
        if tool_names == self._checked_tool_names:
            return
        unconfigured = tool_names - self._off_prompt.keys()
        for name in sorted(self._off_prompt.keys() - tool_names - TOOLS.keys()):
            if similar := _similar_tool_names(name, unconfigured):
                self._name_error = (
                    f"off_prompt names {name!r}, but the agent's tool is called "
                    f"{' or '.join(map(repr, similar))}; use the tool's exact name. If {name!r} is "
                    "a different tool, such as a subagent's, list both in off_prompt"
                )
                raise ArgumentError(self._name_error)
        self._checked_tool_names = tool_names
        # These are not errors, because a subagent or later middleware may have such a tool.
        if unknown := sorted({*self._off_prompt, *self._accepts} - tool_names):
            warnings.warn(
                f"TaskMemory.middleware has settings for {', '.join(unknown)}, but the agent's "
                f"tools are {', '.join(sorted(tool_names))}; check the spelling",
                stacklevel=1,
            )

    def _sealed_tool_names(self, request: ToolCallRequest) -> frozenset[str]:
        """Return the names of the tools that are sealed in this run, including in subagents."""
        tools = {tool.name: tool for tool in request.runtime.tools}
        run = run_of(request.runtime.config, None, require_user=self._policy.require_user)
        sealed = set()
        for name in {*tools, *self._off_prompt, request.tool_call["name"]} - TOOLS.keys():
            wrapping = wrapping_of(tools[name]) if name in tools else None
            default = wrapping.level if wrapping else self._policy.off_prompt
            tool_level = parse_off_prompt(self._off_prompt.get(name), default=default)
            if tool_level is True or run.off_prompt is True:
                sealed.add(name)
        return frozenset(sealed)

    def _seal_result(self, request: ToolCallRequest, result: Any) -> Any:
        name, call_id = request.tool_call["name"], request.tool_call["id"]
        run = run_of(request.runtime.config, name, require_user=False)
        diverter = Diverter(self._policy.archive, run, threshold=0, sealed=True, call_id=call_id)
        try:
            return diverter.divert(result)
        except (TooLarge, UserErased) as error:
            return ToolMessage(f"Error: {error}", tool_call_id=call_id, name=name, status="error")

    def _wrap(self, tool: BaseTool) -> BaseTool:
        """Return the wrapped copy of a tool, which is cached between calls."""
        off_prompt = self._off_prompt.get(tool.name)
        accepts = self._accepts.get(tool.name, ())
        if wrapping_of(tool) and off_prompt is None and not accepts:
            return tool
        cached = self._copies.get(tool.name)
        if cached is None or cached.original is not tool:
            cached = _CachedCopy(tool, wrap_tool(tool, self._policy, off_prompt, accepts))
            self._copies[tool.name] = cached
        return cached.wrapped


def _bypassed_sealing(request: ToolCallRequest, result: Any, sealed: frozenset[str]) -> bool:
    """Return whether later middleware answered a call to a sealed tool that the agent lacks."""
    failed = isinstance(result, ToolMessage) and result.status == "error"
    return request.tool is None and request.tool_call["name"] in sealed and not failed


def _similar_tool_names(name: str, tool_names: Iterable[str]) -> list[str]:
    """Return the tools that are spelled like `name`, or are `name` with an MCP server's prefix."""
    wanted = _normalize_name(name)
    normalized = {tool: _normalize_name(tool) for tool in sorted(tool_names)}
    closest = get_close_matches(wanted, normalized.values(), n=1, cutoff=_MIN_SIMILARITY)
    return [
        tool
        for tool, spelling in normalized.items()
        # The "memory_" of a memory tool is not a server's prefix, so "search" does not match one.
        if spelling in closest or (spelling.endswith(f"_{wanted}") and tool not in TOOLS)
    ]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower())


def _settings_by_tool(settings: object, argument: str, *, example: str) -> dict[str, Any]:
    """Validate an argument that maps tool names to settings, and return a copy of it."""
    if settings is None:
        return {}
    if not isinstance(settings, Mapping) or not all(isinstance(key, str) for key in settings):
        raise ArgumentError(
            f'{argument} must be a dict by tool name, such as {{"my_tool": {example}}}, '
            f"not a {type(settings).__name__}"
        )
    return dict(settings)
