"""Intercepting a tool's calls from inside, through `BaseTool`'s private methods.

A wrapper around the tool would see a result too late: bytes have already been converted to their
`repr`, and callbacks have already received the content. So the tool is copied into a subclass
instead, which keeps its schema, its error handling and all its other behavior.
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
from langchain_hivemem.errors import UnsupportedVersion

ToolInput = str | dict[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_ENTRY_POINTS = ("invoke", "ainvoke", "run", "arun")
# The name and call id of the intercepted tool that is running.
_running_tool: ContextVar[tuple[str, str | None] | None] = ContextVar(
    "hivemem_running_tool", default=None
)


class Interceptor(Protocol):
    """Runs instead of a tool's own code, and receives the tool's input before it is parsed."""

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
        """Call `invoke(config)`, the tool's own override, which might never reach `run`."""

    async def aenclose(
        self,
        invoke: Callable[..., Awaitable[Any]],
        call_id: str | None,
        config: RunnableConfig | None,
    ) -> Any: ...


class _Intercepted:
    """A mixin that forwards a tool's calls to its interceptor."""

    @property
    def _interceptor(self) -> Interceptor:
        return cast(Interceptor, vars(self)["_hivemem_interceptor"])

    @property
    def _injected_args_keys(self) -> frozenset[str]:
        return self._interceptor.tool._injected_args_keys

    @property
    def tool_call_schema(self) -> Any:
        # A model's `bind_tools` reads this property. Without middleware, it is the only early
        # chance to record when the run started.
        run_start(current_config())
        if schema := vars(self)["_hivemem_schema"]:
            return schema | {"description": vars(self)["description"]}
        return cast(Any, super()).tool_call_schema

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self._interceptor.tool.get_input_schema(config)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        token = _running_tool.set((vars(self)["name"], kwargs.get("tool_call_id")))
        try:
            return cast(Any, super()).run(*args, **kwargs)
        finally:
            _running_tool.reset(token)

    async def arun(self, *args: Any, **kwargs: Any) -> Any:
        token = _running_tool.set((vars(self)["name"], kwargs.get("tool_call_id")))
        try:
            return await cast(Any, super()).arun(*args, **kwargs)
        finally:
            _running_tool.reset(token)

    def _to_args_and_kwargs(self, tool_input: ToolInput, tool_call_id: str | None) -> Any:
        # Parsing is deferred to `_run`, which has the run's config and follows `on_tool_start`.
        return (tool_input, tool_call_id), {}

    # These methods annotate only `config`, because LangChain resolves all hints on every call.
    def _run(self, tool_input, call_id, config: RunnableConfig, run_manager=None):  # type: ignore[no-untyped-def]
        return self._interceptor.run(tool_input, call_id, config, run_manager)

    async def _arun(self, tool_input, call_id, config: RunnableConfig, run_manager=None):  # type: ignore[no-untyped-def]
        return await self._interceptor.arun(tool_input, call_id, config, run_manager)


class _InterceptedWithOverrides(_Intercepted):
    """The mixin for a tool that overrides `invoke` or `run`, and so may bypass or extend `_run`."""

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        invoke = partial(cast(Any, super()).invoke, input, **kwargs)
        return self._interceptor.enclose(invoke, _call_id(input), config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        invoke = partial(cast(Any, super()).ainvoke, input, **kwargs)
        return await self._interceptor.aenclose(invoke, _call_id(input), config)


def intercept_tool(
    template: BaseTool, interceptor: Interceptor, schema: dict[str, Any] | None
) -> BaseTool:
    """Return a copy of `template` whose calls go to `interceptor`.

    If `schema` is given, chat models see it instead of the tool's own schema.
    """
    _check_interception()
    return _copy_with_interceptor(template, interceptor, schema)


def interceptor_of(tool: BaseTool) -> Interceptor | None:
    return tool._interceptor if isinstance(tool, _Intercepted) else None


def is_intercepted(name: str, call_id: str) -> bool:
    """Return whether the tool call that is starting is intercepted. Callbacks use this."""
    return _running_tool.get() == (name, call_id)


def silent_context(config: RunnableConfig) -> Context:
    """Return a `quiet_context` in which `ToolRuntime.emit_output_delta` also streams nothing."""
    context = quiet_context(config)
    if emit := getattr(ToolRuntime, "emit_output_delta", None):
        writer = emit.__globals__.get("_tool_call_writer")
        if not isinstance(writer, ContextVar):
            raise UnsupportedVersion("a sealed tool cannot be hidden from the stream", "langgraph")
        context.run(writer.set, None)
    return context


def parse_input(tool: BaseTool, tool_input: ToolInput, call_id: str | None) -> Arguments:
    """Validate a tool's input, and return it as positional and keyword arguments."""
    return tool._to_args_and_kwargs(tool_input, call_id)


def run_tool_body(
    tool: BaseTool, arguments: Arguments, config: RunnableConfig, run_manager: Any
) -> Any:
    """Run a tool without its callbacks, error handling and formatting."""
    args, kwargs = arguments
    return tool._run(*args, **kwargs | _injected_arguments(type(tool)._run, config, run_manager))


def arun_tool_body(
    tool: BaseTool, arguments: Arguments, config: RunnableConfig, run_manager: Any
) -> Coroutine[Any, Any, Any]:
    """Return the coroutine that does what `run_tool_body` does."""
    args, kwargs = arguments
    method = type(tool)._run if type(tool)._arun is BaseTool._arun else type(tool)._arun
    return tool._arun(*args, **kwargs | _injected_arguments(method, config, run_manager))


def _copy_with_interceptor(
    template: BaseTool, interceptor: Interceptor, schema: dict[str, Any] | None
) -> BaseTool:
    copy = template.model_copy()
    object.__setattr__(copy, "__class__", _intercepting_subclass(type(interceptor.tool)))
    vars(copy).update(_hivemem_interceptor=interceptor, _hivemem_schema=schema)
    return copy


@cache
def _intercepting_subclass(base: type[BaseTool]) -> type[BaseTool]:
    members: dict[str, Any] = {"__module__": __name__}
    stock_methods = {
        getattr(cls, name) for cls in (BaseTool, StructuredTool, Tool) for name in _ENTRY_POINTS
    }
    if any(getattr(base, name) not in stock_methods for name in _ENTRY_POINTS):
        return type(base.__name__, (_InterceptedWithOverrides, base), members)
    # Without this override, a tool made from a sync function would run all of `invoke` on the event
    # loop's executor, including the work of storing its output.
    return type(base.__name__, (_Intercepted, base), members | {"ainvoke": BaseTool.ainvoke})


def _call_id(tool_input: Any) -> str | None:
    is_call = isinstance(tool_input, dict) and tool_input.get("type") == "tool_call"
    return tool_input.get("id") if is_call else None


def _injected_arguments(
    method: Callable[..., Any], config: RunnableConfig, run_manager: Any
) -> dict[str, Any]:
    """Return the config and run manager arguments that LangChain would pass to a tool's method."""
    config_name, takes_manager = _inspect_parameters(method)
    injected: dict[str, Any] = {config_name: config} if config_name else {}
    return injected | {"run_manager": run_manager} if takes_manager else injected


@lru_cache(maxsize=512)
def _inspect_parameters(method: Callable[..., Any]) -> tuple[str | None, bool]:
    """Return the name of a method's config parameter, and whether it takes `run_manager`."""
    config_name = None
    with suppress(Exception):  # LangChain passes no config if a hint cannot be resolved.
        hints = get_type_hints(method)
        config_name = next((name for name in hints if hints[name] is RunnableConfig), None)
    return config_name, "run_manager" in signature(method).parameters


class _ProbeInterceptor:
    def __init__(self) -> None:
        self.tool: BaseTool = StructuredTool.from_function(self._echo, description="Echo.")

    def run(
        self, tool_input: ToolInput, call_id: str | None, config: RunnableConfig, run_manager: Any
    ) -> Any:
        arguments = parse_input(self.tool, tool_input, call_id)
        return f"{call_id} {run_tool_body(self.tool, arguments, config, run_manager)}"

    @staticmethod
    def _echo(text: str) -> str:
        return text


@cache
def _check_interception() -> None:
    """Raise if a call would bypass the interceptor, because its output would not be sealed."""
    problem = "a tool's output cannot be intercepted"
    call = {"type": "tool_call", "id": "1", "name": "_echo", "args": {"text": "a"}}
    try:
        probe = _ProbeInterceptor()
        tool = _copy_with_interceptor(probe.tool, cast(Any, probe), None)
        output = quiet_context({}).run(tool.invoke, call).content
    except Exception as error:
        raise UnsupportedVersion(problem, "langchain-core") from error
    has_private_members = all(hasattr(BaseTool, name) for name in ("_arun", "_injected_args_keys"))
    if output != "1 a" or not has_private_members:
        raise UnsupportedVersion(problem, "langchain-core")
