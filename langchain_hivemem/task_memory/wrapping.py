"""A copy of a tool that diverts inside the call.

From outside, a result is seen too late: bytes have become their `repr`, and callbacks have had the
content. The copy is of a subclass, so it keeps the tool's schema, error handling and the rest.
"""

import asyncio
from collections.abc import Callable
from functools import cache, lru_cache
from inspect import signature
from typing import Any, cast

from langchain_core.callbacks import AsyncCallbackManagerForToolRun, CallbackManagerForToolRun
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langchain_core.tools.base import _get_runnable_config_param

from langchain_hivemem.task_memory.accepts import advertised_schema
from langchain_hivemem.task_memory.calls import Call, ToolInput, Wrapping
from langchain_hivemem.task_memory.sealing import quiet_context


class Wrapped:
    """Goes before a tool's own class."""

    @property
    def _wrapping(self) -> Wrapping:
        return cast(Wrapping, vars(self)["_hivemem_wrapping"])

    @property
    def _injected_args_keys(self) -> frozenset[str]:
        return self._wrapping.tool._injected_args_keys

    @property
    def tool_call_schema(self) -> Any:
        if schema := vars(self)["_hivemem_schema"]:
            return schema | {"description": vars(self)["description"]}
        return cast(Any, super()).tool_call_schema

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self._wrapping.tool.get_input_schema(config)

    def _to_args_and_kwargs(self, tool_input: ToolInput, tool_call_id: str | None) -> Any:
        # Parsing waits for `_run`, which has the run's config and comes after `on_tool_start`.
        return (tool_input, tool_call_id), {}

    def _run(self, tool_input, call_id, config: RunnableConfig, run_manager=None):  # type: ignore[no-untyped-def]
        # It has only this annotation because LangChain resolves them all again for every call.
        tool, call = self._wrapping.tool, Call(self._wrapping, call_id, config)
        if (refusal := call.prepare(tool_input)) is not None:
            return refusal
        if call.quiet:
            run_manager = CallbackManagerForToolRun.get_noop_manager()
        kwargs = call.kwargs | _extras(type(tool)._run, call.config, run_manager)
        try:
            if call.quiet:
                result = quiet_context(call.config).run(tool._run, *call.args, **kwargs)
            else:
                result = tool._run(*call.args, **kwargs)
            return call.output(result)
        except Exception as error:
            failure = call.failure(error)
        raise failure

    async def _arun(self, tool_input, call_id, config: RunnableConfig, run_manager=None):  # type: ignore[no-untyped-def]
        tool, call = self._wrapping.tool, Call(self._wrapping, call_id, config)
        uses_database = bool(self._wrapping.accepts)
        if (refusal := await _step(call.prepare, tool_input, uses_database)) is not None:
            return refusal
        if call.quiet:
            run_manager = AsyncCallbackManagerForToolRun.get_noop_manager()
        method = type(tool)._run if type(tool)._arun is BaseTool._arun else type(tool)._arun
        kwargs = call.kwargs | _extras(method, call.config, run_manager)
        try:
            work = tool._arun(*call.args, **kwargs)
            if call.quiet:
                result = await asyncio.create_task(work, context=quiet_context(call.config))
            else:
                result = await work
            return await _step(call.output, result, not call.passes(result))
        except Exception as error:
            failure = await asyncio.to_thread(call.failure, error)
        raise failure


def wrap(model: BaseTool, wrapping: Wrapping) -> BaseTool:
    """Return a tool with the fields of `model`, which is the tool or an earlier copy of it."""
    tool, copy = wrapping.tool, model.model_copy()
    object.__setattr__(copy, "__class__", _subclass(type(tool)))
    schema = advertised_schema(tool, wrapping.accepts) if wrapping.accepts else None
    vars(copy).update(_hivemem_wrapping=wrapping, _hivemem_schema=schema)
    return copy


def wrapping_of(tool: BaseTool) -> Wrapping | None:
    return tool._wrapping if isinstance(tool, Wrapped) else None


@cache
def _subclass(base: type[BaseTool]) -> type[BaseTool]:
    return type(base.__name__, (Wrapped, base), {"__module__": __name__})


async def _step(step: Callable[[Any], Any], value: Any, blocks: bool) -> Any:
    return await asyncio.to_thread(step, value) if blocks else step(value)


def _extras(method: Callable[..., Any], config: RunnableConfig, run_manager: Any) -> dict[str, Any]:
    """Return what LangChain would pass to a tool's method beside its arguments."""
    config_name, takes_manager = _parameters(method)
    extras: dict[str, Any] = {config_name: config} if config_name else {}
    return extras | {"run_manager": run_manager} if takes_manager else extras


@lru_cache(maxsize=512)
def _parameters(method: Callable[..., Any]) -> tuple[str | None, bool]:
    return _get_runnable_config_param(method), "run_manager" in signature(method).parameters
