"""Intercepting a tool's call from inside, through `BaseTool`'s private methods.

From outside, a result is seen too late: bytes have become their `repr`, and callbacks have had the
content. So a tool is copied into a subclass, which keeps its schema, error handling and the rest.
"""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import cache, lru_cache, partial
from inspect import signature
from typing import Any, Protocol, cast, get_type_hints

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.prebuilt import ToolRuntime

from langchain_hivemem.compat.runs import current_config, quiet_context, run_start
from langchain_hivemem.compat.versions import UnsupportedVersion

ToolInput = str | dict[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_ENTRY_POINTS = ("invoke", "ainvoke", "run", "arun")
_entered: ContextVar[tuple[str, str | None] | None] = ContextVar("hivemem_entered", default=None)


class Interceptor(Protocol):
    """Runs in place of a tool's own code, and is given its input before that is parsed."""

    @property
    def tool(self) -> BaseTool: ...

    def run(
        self, tool_input: ToolInput, call_id: str | None, config: RunnableConfig, run_manager: Any
    ) -> Any: ...

    async def arun(
        self, tool_input: ToolInput, call_id: str | None, config: RunnableConfig, run_manager: Any
    ) -> Any: ...

    def enclose(
        self, invoke: Callable[..., Any], call_id: str | None, config: RunnableConfig | None
    ) -> Any:
        """Call `invoke(config)`, which is the tool's own override and may never reach `run`."""

    async def aenclose(
        self,
        invoke: Callable[..., Awaitable[Any]],
        call_id: str | None,
        config: RunnableConfig | None,
    ) -> Any: ...


class _Intercepted:
    """A mixin that hands a tool's calls to its interceptor."""

    @property
    def _interceptor(self) -> Interceptor:
        return cast(Interceptor, vars(self)["_hivemem_interceptor"])

    @property
    def _injected_args_keys(self) -> frozenset[str]:
        return self._interceptor.tool._injected_args_keys

    @property
    def tool_call_schema(self) -> Any:
        # A model's `bind_tools` reads this. With no middleware, nothing else sees a run begin.
        run_start(current_config())
        if schema := vars(self)["_hivemem_schema"]:
            return schema | {"description": vars(self)["description"]}
        return cast(Any, super()).tool_call_schema

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self._interceptor.tool.get_input_schema(config)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        token = _entered.set((vars(self)["name"], kwargs.get("tool_call_id")))
        try:
            return cast(Any, super()).run(*args, **kwargs)
        finally:
            _entered.reset(token)

    async def arun(self, *args: Any, **kwargs: Any) -> Any:
        token = _entered.set((vars(self)["name"], kwargs.get("tool_call_id")))
        try:
            return await cast(Any, super()).arun(*args, **kwargs)
        finally:
            _entered.reset(token)

    def _to_args_and_kwargs(self, tool_input: ToolInput, tool_call_id: str | None) -> Any:
        # Parsing waits for `_run`, which has the run's config and comes after `on_tool_start`.
        return (tool_input, tool_call_id), {}

    # These have only one annotation because LangChain resolves them all again for every call.
    def _run(self, tool_input, call_id, config: RunnableConfig, run_manager=None):  # type: ignore[no-untyped-def]
        return self._interceptor.run(tool_input, call_id, config, run_manager)

    async def _arun(self, tool_input, call_id, config: RunnableConfig, run_manager=None):  # type: ignore[no-untyped-def]
        return await self._interceptor.arun(tool_input, call_id, config, run_manager)


class _Enclosed(_Intercepted):
    """The mixin for a class with its own `invoke` or `run`, which may skip `_run` or add to it."""

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        invoke = partial(cast(Any, super()).invoke, input, **kwargs)
        return self._interceptor.enclose(invoke, _call_id(input), config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        invoke = partial(cast(Any, super()).ainvoke, input, **kwargs)
        return await self._interceptor.aenclose(invoke, _call_id(input), config)


def intercepted(
    model: BaseTool, interceptor: Interceptor, schema: dict[str, Any] | None
) -> BaseTool:
    """Return a tool with the fields of `model`. A model is shown `schema`, if there is one."""
    _check_interception()
    return _copy(model, interceptor, schema)


def interceptor_of(tool: BaseTool) -> Interceptor | None:
    return tool._interceptor if isinstance(tool, _Intercepted) else None


def is_intercepted(name: str, call_id: str) -> bool:
    """Tell a callback whether the tool that is starting is an intercepted one."""
    return _entered.get() == (name, call_id)


def silent_context(config: RunnableConfig) -> Context:
    """As `quiet_context`, and `ToolRuntime.emit_output_delta` streams nothing in it."""
    context = quiet_context(config)
    if emit := getattr(ToolRuntime, "emit_output_delta", None):
        writer = emit.__globals__.get("_tool_call_writer")
        if not isinstance(writer, ContextVar):
            raise UnsupportedVersion("a sealed tool cannot be kept from the stream", "langgraph")
        context.run(writer.set, None)
    return context


def parse_input(tool: BaseTool, tool_input: ToolInput, call_id: str | None) -> Arguments:
    return tool._to_args_and_kwargs(tool_input, call_id)


def run_own_code(
    tool: BaseTool, arguments: Arguments, config: RunnableConfig, run_manager: Any
) -> Any:
    """Run a tool without its callbacks, error handling and formatting."""
    args, kwargs = arguments
    return tool._run(*args, **kwargs | _extras(type(tool)._run, config, run_manager))


def arun_own_code(
    tool: BaseTool, arguments: Arguments, config: RunnableConfig, run_manager: Any
) -> Coroutine[Any, Any, Any]:
    args, kwargs = arguments
    method = type(tool)._run if type(tool)._arun is BaseTool._arun else type(tool)._arun
    return tool._arun(*args, **kwargs | _extras(method, config, run_manager))


def _copy(model: BaseTool, interceptor: Interceptor, schema: dict[str, Any] | None) -> BaseTool:
    copy = model.model_copy()
    object.__setattr__(copy, "__class__", _subclass(type(interceptor.tool)))
    vars(copy).update(_hivemem_interceptor=interceptor, _hivemem_schema=schema)
    return copy


@cache
def _subclass(base: type[BaseTool]) -> type[BaseTool]:
    members: dict[str, Any] = {"__module__": __name__}
    known = {getattr(k, name) for k in (BaseTool, StructuredTool, Tool) for name in _ENTRY_POINTS}
    if any(getattr(base, name) not in known for name in _ENTRY_POINTS):
        return type(base.__name__, (_Enclosed, base), members)
    # A sync function's tool would run all of `invoke`, storing included, on the loop's executor.
    return type(base.__name__, (_Intercepted, base), members | {"ainvoke": BaseTool.ainvoke})


def _call_id(given: Any) -> str | None:
    is_call = isinstance(given, dict) and given.get("type") == "tool_call"
    return given.get("id") if is_call else None


def _extras(method: Callable[..., Any], config: RunnableConfig, run_manager: Any) -> dict[str, Any]:
    """Return what LangChain would pass to a tool's method beside its arguments."""
    config_name, takes_manager = _parameters(method)
    extras: dict[str, Any] = {config_name: config} if config_name else {}
    return extras | {"run_manager": run_manager} if takes_manager else extras


@lru_cache(maxsize=512)
def _parameters(method: Callable[..., Any]) -> tuple[str | None, bool]:
    config_name = None
    with suppress(Exception):  # LangChain passes no config if a hint cannot be resolved.
        hints = get_type_hints(method)
        config_name = next((name for name in hints if hints[name] is RunnableConfig), None)
    return config_name, "run_manager" in signature(method).parameters


class _Probe:
    def __init__(self) -> None:
        self.tool: BaseTool = StructuredTool.from_function(self._echo, description="Echo.")

    def run(
        self, tool_input: ToolInput, call_id: str | None, config: RunnableConfig, run_manager: Any
    ) -> Any:
        arguments = parse_input(self.tool, tool_input, call_id)
        return f"{call_id} {run_own_code(self.tool, arguments, config, run_manager)}"

    @staticmethod
    def _echo(text: str) -> str:
        return text


@cache
def _check_interception() -> None:
    """Refuse to wrap if a call would get past the interceptor, and so would not be sealed."""
    problem = "a tool's output cannot be intercepted"
    call = {"type": "tool_call", "id": "1", "name": "_echo", "args": {"text": "a"}}
    try:
        probe = _Probe()
        answer = (
            quiet_context({}).run(_copy(probe.tool, cast(Any, probe), None).invoke, call).content
        )
    except Exception as error:
        raise UnsupportedVersion(problem, "langchain-core") from error
    if answer != "1 a" or not all(hasattr(BaseTool, m) for m in ("_arun", "_injected_args_keys")):
        raise UnsupportedVersion(problem, "langchain-core")
