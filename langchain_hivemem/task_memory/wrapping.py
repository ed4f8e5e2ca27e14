"""One call of a wrapped tool: its arguments expanded, and its output or its error diverted.

Wrapping a tool, whether it is plain, wrapped already or one of the memory's own.
"""

import asyncio
import operator
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForToolRun, CallbackManagerForToolRun
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, ToolException
from langchain_core.tools import tool as as_tool
from langgraph.errors import ParentCommand
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command
from pydantic import ValidationError

from langchain_hivemem.compat.runs import quiet_config
from langchain_hivemem.compat.tools import (
    Arguments,
    ToolInput,
    arun_own_code,
    intercepted,
    interceptor_of,
    parse_input,
    run_own_code,
)
from langchain_hivemem.database.erasures import UserErased
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.task_memory.accepts import Wants, advertised_schema, expand, wants_of
from langchain_hivemem.task_memory.content import TooLarge, split_media_type
from langchain_hivemem.task_memory.options import Policy
from langchain_hivemem.task_memory.outputs import Diverter
from langchain_hivemem.task_memory.runs import Level, level, run_of, tightest
from langchain_hivemem.task_memory.sealing import (
    HandledError,
    HandleOnce,
    is_control_flow,
    is_guarded,
    sealed_context,
    sealed_error,
    with_message,
)
from langchain_hivemem.task_memory.tools import MemoryTool, with_level
from langchain_hivemem.utils.concurrency import in_own_thread

# Most errors are for the developer, but a `ToolNode` or middleware may show any to the model.
_LONGEST_ERROR = 10_000


@dataclass(frozen=True)
class Wrapping:
    policy: Policy
    tool: BaseTool
    """The tool as it was given. It does the work, so any state of its own stays in one place."""
    off_prompt: Level | None
    accepts: Mapping[str, Wants]
    media_type: str | None

    @property
    def level(self) -> Level:
        return self.policy.off_prompt if self.off_prompt is None else self.off_prompt

    def run(
        self, tool_input: ToolInput, call_id: str | None, config: RunnableConfig, run_manager: Any
    ) -> Any:
        call = Call(self, call_id, config)
        if (refusal := call.prepare(tool_input)) is not None:
            return refusal
        if call.quiet:
            run_manager = CallbackManagerForToolRun.get_noop_manager()
        return call.run(lambda config: run_own_code(self.tool, call.arguments, config, run_manager))

    async def arun(
        self, tool_input: ToolInput, call_id: str | None, config: RunnableConfig, run_manager: Any
    ) -> Any:
        call = Call(self, call_id, config)
        uses_database = bool(self.accepts)
        if (refusal := await _step(call.prepare, tool_input, uses_database)) is not None:
            return refusal
        if call.quiet:
            run_manager = AsyncCallbackManagerForToolRun.get_noop_manager()
        return await call.arun(
            lambda config: arun_own_code(self.tool, call.arguments, config, run_manager)
        )

    def enclose(
        self, invoke: Callable[..., Any], call_id: str | None, config: RunnableConfig | None
    ) -> Any:
        call = Call(self, call_id, ensure_config(config), encloses=True)
        return call.run(invoke) if call.quiet else invoke(config)

    async def aenclose(
        self,
        invoke: Callable[..., Awaitable[Any]],
        call_id: str | None,
        config: RunnableConfig | None,
    ) -> Any:
        call = Call(self, call_id, ensure_config(config), encloses=True)
        return await (call.arun(invoke) if call.quiet else invoke(config))


class Call:
    """The steps before and after a tool's own code, which are the same for sync and async."""

    def __init__(
        self,
        wrapping: Wrapping,
        call_id: str | None,
        config: RunnableConfig,
        *,
        encloses: bool = False,
    ) -> None:
        """A call that `encloses` a tool's `invoke` gets finished messages, and handled errors."""
        self._wrapping, self._policy, self._call_id = wrapping, wrapping.policy, call_id
        name = wrapping.tool.name
        self._run = run_of(config, name, require_user=self._policy.require_user)
        guarded = call_id is not None and is_guarded(name)
        self._level = tightest(wrapping.level, self._run.off_prompt, guarded)
        self._given_sealed = False
        self._given_config, self._encloses = config, encloses
        self.arguments: Arguments = ((), {})

    @property
    def _config(self) -> RunnableConfig:
        return quiet_config(self._given_config) if self.quiet else self._given_config

    @property
    def quiet(self) -> bool:
        """Whether the tool holds sealed content, so that no callback or tracer may see its work."""
        return self._level is True or self._given_sealed

    @property
    def _sealed(self) -> bool:
        released = self._wrapping.off_prompt is False and self._level is False
        return self.quiet and not released

    def prepare(self, tool_input: ToolInput) -> Any:
        """Work out the tool's arguments. Return None, or the output of a call that is refused."""
        try:
            tool_input = self._expanded(tool_input)
        except ArgumentError as error:
            return self._refusal(str(error))
        try:
            self.arguments = parse_input(self._wrapping.tool, tool_input, self._call_id)
        except Exception as error:
            if not self._given_sealed:
                raise
            return self._refusal(_misfit(error, self._wrapping.accepts))
        if self.quiet:
            _, kwargs = self.arguments
            for name, value in kwargs.items():
                if isinstance(value, ToolRuntime):
                    kwargs[name] = replace(value, config=self._config)
        return None

    def run(self, code: Callable[[RunnableConfig], Any]) -> Any:
        config = self._config
        run = sealed_context(config).run if self.quiet else operator.call
        try:
            return self._output(run(code, config))
        except Exception as error:
            failure = self._failure(error)
        raise failure

    async def arun(self, code: Callable[[RunnableConfig], Awaitable[Any]]) -> Any:
        async def work() -> Any:
            return await code(config)

        config = self._config
        context = sealed_context(config) if self.quiet else None
        try:
            result = await (
                work() if context is None else asyncio.create_task(work(), context=context)
            )
            return await _step(self._output, result, not self._passes(result))
        except Exception as error:
            failure = await in_own_thread(self._failure, error)
        raise failure

    def _passes(self, result: Any) -> bool:
        """Say whether a result goes to the model unchanged, without counting its tokens."""
        short = isinstance(result, str) and len(result) * 4 <= self._policy.threshold
        return (short or self._level is False) and not self._sealed

    def _output(self, result: Any) -> Any:
        """Return what the run gets for the tool's result."""
        if self._passes(result):
            return result
        diverter = replace(self._diverter(), media_type=self._wrapping.media_type)
        try:
            if self._has_attachment and isinstance(result, tuple) and len(result) == 2:
                return diverter.with_attachment(*result)
            return diverter.result(result)
        except (TooLarge, UserErased) as error:
            return self._refusal(str(error))

    def _failure(self, error: Exception) -> Exception:
        """Return what the run gets for the tool's error, whose text may go to the model."""
        if isinstance(error, ParentCommand):  # A graph in the tool has answered for it.
            command = self._shortened(error.args[0])
            return (
                ParentCommand(command) if isinstance(command, Command) else ToolException(command)
            )
        if is_control_flow(error):
            return error
        handler = self._wrapping.tool.handle_tool_error
        handles = isinstance(error, ToolException) and not self._encloses
        if self.quiet:
            sealed = sealed_error(error, self._policy.archive, self._run)
            if handles and callable(handler):
                return sealed_context(self._config).run(_handled_unseen, handler, error, sealed)
            return sealed
        if handles and callable(handler):
            return HandledError(self._shortened(handler(error)))  # type: ignore[arg-type]
        message = error.args[0] if error.args else None
        if not isinstance(message, str) or not (handles or len(message) > _LONGEST_ERROR):
            return error
        short = self._shortened(message)
        return error if short is message else with_message(error, short)

    def _shortened(self, content: Any) -> Any:
        try:
            return content if self._passes(content) else self._diverter().result(content)
        except (TooLarge, UserErased) as error:
            return f"Error: {error}"

    def _diverter(self) -> Diverter:
        archive, threshold = self._policy.archive, self._policy.threshold
        return Diverter(
            archive, self._run, threshold, self._sealed, self._given_sealed, self._call_id
        )

    @property
    def _has_attachment(self) -> bool:
        return self._wrapping.tool.response_format == "content_and_artifact" and not self._encloses

    def _expanded(self, tool_input: ToolInput) -> ToolInput:
        accepts = self._wrapping.accepts
        if not accepts:
            return tool_input
        if isinstance(tool_input, str) or list(tool_input) == ["__arg1"]:
            [value] = [tool_input] if isinstance(tool_input, str) else tool_input.values()
            tool_input = {next(iter(self._wrapping.tool.args)): value}
        expanded = dict(tool_input)
        for name in accepts.keys() & tool_input.keys():
            expanded[name], sealed = expand(
                tool_input[name], accepts[name], self._policy.archive, self._run
            )
            self._given_sealed |= sealed
        return expanded

    def _refusal(self, message: str) -> Any:
        """Return an error for the model as a result, so that the run goes on."""
        text = f"Error: {message}"
        refusal: str | ToolMessage = text
        if self._call_id is not None:
            refusal = ToolMessage(
                text, tool_call_id=self._call_id, name=self._run.tool, status="error"
            )
        return (refusal, None) if self._has_attachment else refusal


async def _step(step: Callable[[Any], Any], value: Any, blocks: bool) -> Any:
    return await in_own_thread(step, value) if blocks else step(value)


def _handled_unseen(
    handler: Callable[[Any], Any], error: Exception, sealed: Exception
) -> Exception:
    """Apply a tool's `handle_tool_error`, so that the model sees nothing of the real error."""
    with suppress(Exception):
        return HandledError(handler(sealed))
    with suppress(Exception):  # It may know only its own classes of error, as MCP's does.
        handler(error)
        return HandledError(str(sealed))
    return sealed


def _misfit(error: Exception, accepts: Mapping[str, Wants]) -> str:
    """Say which arguments are wrong, without the values that a validation error quotes."""
    problems = error.errors() if isinstance(error, ValidationError) else []
    reasons = (
        f"{problem['loc'][0]}: "
        + ("the sealed content does not fit" if problem["loc"][0] in accepts else problem["type"])
        for problem in problems
        if problem["loc"]
    )
    return f"the arguments are not valid ({'; '.join(dict.fromkeys(reasons)) or 'no details'})"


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
