"""Wrapping every tool of an agent."""

import re
import warnings
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool

from langchain_hivemem.database.erasures import UserErased
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.task_memory.actions import TOOLS
from langchain_hivemem.task_memory.content import TooLarge
from langchain_hivemem.task_memory.options import Policy, names
from langchain_hivemem.task_memory.outputs import Diverter
from langchain_hivemem.task_memory.runs import Level, level, run_of
from langchain_hivemem.task_memory.sealing import guarding
from langchain_hivemem.task_memory.wrapping import wrap_tool, wrapping_of
from langchain_hivemem.utils.concurrency import in_own_thread


class TaskMemoryMiddleware(AgentMiddleware[Any, Any, Any]):
    """Swaps each tool for its wrapped copy, in what the model is offered and in what runs."""

    def __init__(
        self,
        policy: Policy,
        tools: Sequence[BaseTool],
        off_prompt: Mapping[str, Level] | None,
        accepts: Mapping[str, Iterable[str]] | None,
    ) -> None:
        self._policy = policy
        self._off_prompt = _by_tool(off_prompt, "off_prompt", "True")
        self._accepts = {
            tool: names(arguments, "accepts")
            for tool, arguments in _by_tool(accepts, "accepts", '["text"]').items()
        }
        for value in self._off_prompt.values():
            level(value, default="auto")
        self._copies: dict[str, tuple[BaseTool, BaseTool]] = {}
        self._checked: frozenset[str] | None = None
        self.tools = list(tools)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return handler(self._offering(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        return await handler(self._offering(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        sealed = self._sealed_names(request)
        with guarding(sealed):
            result = handler(self._running(request, sealed))
        return self._seal(request, result) if _is_exposed(request, result, sealed) else result

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        sealed = self._sealed_names(request)
        with guarding(sealed):
            result = await handler(self._running(request, sealed))
        if _is_exposed(request, result, sealed):
            return await in_own_thread(self._seal, request, result)
        return result

    def _offering(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        # This checks the user, and notes when the run began, before the model is called.
        run_of(ensure_config(), None, require_user=self._policy.require_user)
        if not self._accepts:
            return request
        tools = [
            self._wrapped(tool)
            if isinstance(tool, BaseTool) and tool.name in self._accepts
            else tool
            for tool in request.tools
        ]
        return request.override(tools=tools)

    def _running(self, request: ToolCallRequest, sealed: frozenset[str]) -> ToolCallRequest:
        if sealed or self._accepts:
            # Later middleware may run another of these, as when a reviewer edits the call.
            tools = [
                self._wrapped(tool) if tool.name in sealed or tool.name in self._accepts else tool
                for tool in request.runtime.tools
            ]
            request = replace(request, runtime=replace(request.runtime, tools=tools))
        if request.tool is None:
            return request
        return request.override(tool=self._wrapped(request.tool))

    def _sealed_names(self, request: ToolCallRequest) -> frozenset[str]:
        """Return the tools that are sealed in this run, whoever calls them."""
        tools = {tool.name: tool for tool in request.runtime.tools}
        self._check_names(frozenset(tools))
        run = run_of(request.runtime.config, None, require_user=self._policy.require_user)
        sealed = set()
        for name in {*tools, *self._off_prompt, request.tool_call["name"]} - TOOLS.keys():
            wrapping = wrapping_of(tools[name]) if name in tools else None
            default = wrapping.level if wrapping else self._policy.off_prompt
            if True in (run.off_prompt, level(self._off_prompt.get(name), default=default)):
                sealed.add(name)
        return frozenset(sealed)

    def _check_names(self, tools: frozenset[str]) -> None:
        """Warn of a setting for no known tool. If it seals, seal the tool that it must mean."""
        if tools == self._checked:
            return
        unknown = sorted({*self._off_prompt, *self._accepts} - tools)
        meant = {
            tool: True
            for name in unknown
            if self._off_prompt.get(name) is True
            for tool in _meant_by(name, tools - self._off_prompt.keys() - TOOLS.keys())
        }
        self._off_prompt = self._off_prompt | meant
        self._copies, self._checked = {}, tools
        if unknown:
            advice = f"; until off_prompt names {', '.join(meant)}, that is sealed" * bool(meant)
            warnings.warn(
                f"TaskMemory.middleware has settings for {', '.join(unknown)}, but the agent's "
                f"tools are {', '.join(sorted(tools))}; check the spelling{advice}",
                stacklevel=1,
            )

    def _seal(self, request: ToolCallRequest, result: Any) -> Any:
        name, call_id = request.tool_call["name"], request.tool_call["id"]
        run = run_of(request.runtime.config, name, require_user=False)
        diverter = Diverter(self._policy.archive, run, 0, sealed=True, call_id=call_id)
        try:
            return diverter.result(result)
        except (TooLarge, UserErased) as error:
            return ToolMessage(f"Error: {error}", tool_call_id=call_id, name=name, status="error")

    def _wrapped(self, tool: BaseTool) -> BaseTool:
        off_prompt, accepts = self._off_prompt.get(tool.name), self._accepts.get(tool.name, ())
        if wrapping_of(tool) and off_prompt is None and not accepts:
            return tool
        known = self._copies.get(tool.name)
        if known is None or known[0] is not tool:
            known = self._copies[tool.name] = (
                tool,
                wrap_tool(tool, self._policy, off_prompt, accepts),
            )
        return known[1]


def _is_exposed(request: ToolCallRequest, result: Any, sealed: frozenset[str]) -> bool:
    """Say whether later middleware has answered for a sealed tool that the agent does not have."""
    failed = isinstance(result, ToolMessage) and result.status == "error"
    return request.tool is None and request.tool_call["name"] in sealed and not failed


def _meant_by(name: str, tools: Iterable[str]) -> list[str]:
    """Return the tools whose name this nearly is, or is without an MCP server's prefix."""
    plain = {tool: re.sub(r"[\W_]+", "_", tool.lower()) for tool in (name, *tools)}
    wanted = plain.pop(name)
    close = get_close_matches(wanted, plain.values(), n=1, cutoff=0.8)
    return [tool for tool in plain if plain[tool] in close or plain[tool].endswith(f"_{wanted}")]


def _by_tool(settings: object, name: str, example: str) -> dict[str, Any]:
    if settings is None:
        return {}
    if not isinstance(settings, Mapping) or not all(isinstance(key, str) for key in settings):
        raise ArgumentError(
            f'{name} must be a dict by tool name, such as {{"my_tool": {example}}}, '
            f"not a {type(settings).__name__}"
        )
    return dict(settings)
