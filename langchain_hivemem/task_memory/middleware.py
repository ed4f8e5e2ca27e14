"""Wrapping every tool of an agent."""

import warnings
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.task_memory.calls import Policy
from langchain_hivemem.task_memory.options import names
from langchain_hivemem.task_memory.runs import Level, level, run_of
from langchain_hivemem.task_memory.wrapping import wrap_tool, wrapping_of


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
        self._names_checked = False
        self.tools = list(tools)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return handler(self._offering(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        return await handler(self._offering(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return handler(self._running(request))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        return await handler(self._running(request))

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

    def _running(self, request: ToolCallRequest) -> ToolCallRequest:
        if not self._names_checked:
            self._names_checked = True
            self._check_names({tool.name for tool in request.runtime.tools})
        if request.tool is None:
            return request
        return request.override(tool=self._wrapped(request.tool))

    def _check_names(self, tools: set[str]) -> None:
        """Warn of a misspelt name, which would leave a tool unsealed."""
        if unknown := sorted({*self._off_prompt, *self._accepts} - tools):
            warnings.warn(
                f"TaskMemory.middleware has settings for {', '.join(unknown)}, but the agent's "
                f"tools are {', '.join(sorted(tools))}; check the spelling",
                stacklevel=1,
            )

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


def _by_tool(settings: object, name: str, example: str) -> dict[str, Any]:
    if settings is None:
        return {}
    if not isinstance(settings, Mapping) or not all(isinstance(key, str) for key in settings):
        raise ArgumentError(
            f'{name} must be a dict by tool name, such as {{"my_tool": {example}}}, '
            f"not a {type(settings).__name__}"
        )
    return dict(settings)
