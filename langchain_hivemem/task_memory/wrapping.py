"""Wrapping a tool, and running the wrapped copy.

`wrap_tool` returns a copy of a tool whose calls go through a `Wrapping`. For each call, a
`WrappedCall` replaces handles in the arguments with their content, runs the tool, and diverts its
output or its error.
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
    arun_tool_body,
    intercept_tool,
    interceptor_of,
    parse_input,
    run_tool_body,
)
from langchain_hivemem.core.lifecycle import UserErased
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.task_memory.accepts import (
    Forms,
    accepted_forms,
    expand_handle,
    schema_with_handles,
)
from langchain_hivemem.task_memory.content import TooLarge, split_media_type
from langchain_hivemem.task_memory.options import (
    OffPrompt,
    Policy,
    parse_off_prompt,
    run_of,
    strictest,
)
from langchain_hivemem.task_memory.outputs import Diverter
from langchain_hivemem.task_memory.sealing import (
    HandledError,
    HandleErrorOnce,
    copy_with_message,
    is_control_flow,
    is_guarded,
    seal_error,
    sealed_context,
)
from langchain_hivemem.task_memory.tools import MemoryTool
from langchain_hivemem.utils.concurrency import run_in_thread

# An error message longer than this many characters is diverted. Most errors go to the developer,
# but a `ToolNode` or middleware may show any of them to the model.
_MAX_ERROR_LENGTH = 10_000
# A character is at most four bytes of UTF-8, and a token is at least one byte.
_MAX_TOKENS_PER_CHARACTER = 4


def wrap_tool(
    tool: BaseTool | Callable[..., Any],
    policy: Policy,
    off_prompt: OffPrompt | None,
    accepts: Iterable[str],
    media_type: str | None = None,
) -> BaseTool:
    """Return a wrapped copy of a tool or function.

    A tool that is already wrapped is not wrapped twice: these settings are merged with its own.
    """
    if off_prompt is not None:
        off_prompt = parse_off_prompt(off_prompt, default=policy.off_prompt)
    split_media_type(media_type)  # Reject an invalid media type before the tool's first call.
    if not isinstance(tool, BaseTool):
        tool = _tool_from_function(tool)
    if isinstance(tool, MemoryTool):
        return tool if off_prompt is None else tool.with_off_prompt(off_prompt)

    existing = wrapping_of(tool)
    if existing is None:
        wrapping = Wrapping(policy, tool, off_prompt, accepted_forms(tool, accepts), media_type)
        return _copy_tool(tool, wrapping)

    if off_prompt is None:
        off_prompt = existing.off_prompt
    if off_prompt is None and existing.policy.off_prompt is True:
        off_prompt = True  # Moving a tool to another memory must not unseal it.
    wrapping = Wrapping(
        policy=policy,
        tool=existing.tool,
        off_prompt=off_prompt,
        accepts={**existing.accepts, **accepted_forms(existing.tool, accepts)},
        media_type=media_type or existing.media_type,
    )
    return _copy_tool(tool, wrapping)


def wrapping_of(tool: BaseTool) -> "Wrapping | None":
    """Return the settings that a tool was wrapped with, or None if it is not wrapped."""
    interceptor = interceptor_of(tool)
    return interceptor if isinstance(interceptor, Wrapping) else None


def _tool_from_function(function: Callable[..., Any]) -> BaseTool:
    if not callable(function) or isinstance(function, type):
        raise ArgumentError(f"wrap takes one tool or function, not a {type(function).__name__}")
    try:
        return as_tool(function)
    except ValueError as error:
        raise ArgumentError(
            f"cannot convert the function to a tool; define it with @tool first ({error})"
        ) from error


def _copy_tool(tool: BaseTool, wrapping: "Wrapping") -> BaseTool:
    """Copy a tool, which may itself be a wrapped copy, and route its calls to `wrapping`."""
    schema = schema_with_handles(wrapping.tool, wrapping.accepts) if wrapping.accepts else None
    copy = intercept_tool(tool, wrapping, schema)
    if callable(copy.handle_tool_error):
        copy.handle_tool_error = HandleErrorOnce(copy.handle_tool_error)
    return copy


@dataclass(frozen=True)
class Wrapping:
    """The settings of one wrapped tool. It implements `compat.tools.Interceptor`."""

    policy: Policy
    tool: BaseTool
    """The original tool. It runs every call, so that its state is not split between copies."""
    off_prompt: OffPrompt | None
    """The tool's own setting. None means that the memory's setting applies."""
    accepts: Mapping[str, Forms]
    """The arguments that may be given a handle, and the forms of content that each can take."""
    media_type: str | None

    @property
    def level(self) -> OffPrompt:
        return self.policy.off_prompt if self.off_prompt is None else self.off_prompt

    def run(
        self, tool_input: ToolInput, call_id: str | None, config: RunnableConfig, run_manager: Any
    ) -> Any:
        call = WrappedCall(self, call_id, config)
        error_result = call.prepare_arguments(tool_input)
        if error_result is not None:
            return error_result
        if call.has_sealed_content:
            run_manager = CallbackManagerForToolRun.get_noop_manager()
        return call.run(
            lambda config: run_tool_body(self.tool, call.arguments, config, run_manager)
        )

    async def arun(
        self, tool_input: ToolInput, call_id: str | None, config: RunnableConfig, run_manager: Any
    ) -> Any:
        call = WrappedCall(self, call_id, config)
        if self.accepts:  # Expanding a handle reads the database, which would block the loop.
            error_result = await run_in_thread(call.prepare_arguments, tool_input)
        else:
            error_result = call.prepare_arguments(tool_input)
        if error_result is not None:
            return error_result
        if call.has_sealed_content:
            run_manager = AsyncCallbackManagerForToolRun.get_noop_manager()
        return await call.arun(
            lambda config: arun_tool_body(self.tool, call.arguments, config, run_manager)
        )

    def enclose(
        self, invoke: Callable[..., Any], call_id: str | None, config: RunnableConfig | None
    ) -> Any:
        """Seal a tool whose class overrides `invoke` or `run`, and so may bypass `_run`."""
        call = WrappedCall(self, call_id, ensure_config(config), around_invoke=True)
        return call.run(invoke) if call.has_sealed_content else invoke(config)

    async def aenclose(
        self,
        invoke: Callable[..., Awaitable[Any]],
        call_id: str | None,
        config: RunnableConfig | None,
    ) -> Any:
        call = WrappedCall(self, call_id, ensure_config(config), around_invoke=True)
        return await (call.arun(invoke) if call.has_sealed_content else invoke(config))


class WrappedCall:
    """One call of a wrapped tool: the steps before and after its code, for sync and async.

    With `around_invoke`, the call surrounds the tool's whole `invoke` and not only its `_run`.
    LangChain has then already turned the result into a message and applied `handle_tool_error`.
    """

    def __init__(
        self,
        wrapping: Wrapping,
        call_id: str | None,
        config: RunnableConfig,
        *,
        around_invoke: bool = False,
    ) -> None:
        self._wrapping = wrapping
        self._policy = wrapping.policy
        self._call_id = call_id
        self._caller_config = config
        self._around_invoke = around_invoke
        name = wrapping.tool.name
        self._run = run_of(config, name, require_user=self._policy.require_user)
        sealed_by_middleware = call_id is not None and is_guarded(name)
        self._level = strictest(wrapping.level, self._run.off_prompt, sealed_by_middleware)
        self._has_sealed_argument = False
        self.arguments: Arguments = ((), {})

    @property
    def has_sealed_content(self) -> bool:
        """Whether the tool handles sealed content, so that no callback or tracer may observe it."""
        return self._level is True or self._has_sealed_argument

    @property
    def _seals_output(self) -> bool:
        """Whether the output is sealed. Only the tool's own `off_prompt=False` can prevent it."""
        opted_out = self._wrapping.off_prompt is False and self._level is False
        return self.has_sealed_content and not opted_out

    @property
    def _tool_config(self) -> RunnableConfig:
        if self.has_sealed_content:
            return quiet_config(self._caller_config)
        return self._caller_config

    @property
    def _returns_attachment(self) -> bool:
        """Whether the tool's result is a pair of its content and its `ToolMessage.artifact`."""
        response_format = self._wrapping.tool.response_format
        return response_format == "content_and_artifact" and not self._around_invoke

    def prepare_arguments(self, tool_input: ToolInput) -> Any:
        """Set `arguments` from the input. Return None, or an error result for the model."""
        try:
            tool_input = self._expand_handles(tool_input)
        except ArgumentError as error:
            return self._error_result(str(error))
        try:
            self.arguments = parse_input(self._wrapping.tool, tool_input, self._call_id)
        except Exception as error:
            if not self._has_sealed_argument:
                raise
            return self._error_result(_describe_invalid_arguments(error, self._wrapping.accepts))
        if self.has_sealed_content:
            # An injected runtime carries the run's config, and with it the run's callbacks.
            _, kwargs = self.arguments
            for name, value in kwargs.items():
                if isinstance(value, ToolRuntime):
                    kwargs[name] = replace(value, config=self._tool_config)
        return None

    def run(self, run_tool: Callable[[RunnableConfig], Any]) -> Any:
        config = self._tool_config
        call = sealed_context(config).run if self.has_sealed_content else operator.call
        try:
            return self._divert_result(call(run_tool, config))
        except Exception as error:
            replacement = self._divert_error(error)
        # Inside the `except` block, Python would attach the original error as the context.
        raise replacement

    async def arun(self, run_tool: Callable[[RunnableConfig], Awaitable[Any]]) -> Any:
        config = self._tool_config
        context = sealed_context(config) if self.has_sealed_content else None

        async def call_tool() -> Any:
            return await run_tool(config)

        try:
            if context is None:
                result = await call_tool()
            else:
                result = await asyncio.create_task(call_tool(), context=context)
            if self._can_skip_diverting(result):
                return result
            return await run_in_thread(self._divert_result, result)
        except Exception as error:
            replacement = await run_in_thread(self._divert_error, error)
        raise replacement

    def _expand_handles(self, tool_input: ToolInput) -> ToolInput:
        accepts = self._wrapping.accepts
        if not accepts:
            return tool_input
        # A single-input tool gets its value as a bare string, or under the name "__arg1".
        if isinstance(tool_input, str) or list(tool_input) == ["__arg1"]:
            value = tool_input if isinstance(tool_input, str) else tool_input["__arg1"]
            tool_input = {next(iter(self._wrapping.tool.args)): value}
        expanded = dict(tool_input)
        for name in accepts.keys() & tool_input.keys():
            expanded[name], sealed = expand_handle(
                tool_input[name], accepts[name], self._policy.archive, self._run
            )
            self._has_sealed_argument |= sealed
        return expanded

    def _can_skip_diverting(self, result: Any) -> bool:
        """Return whether a result can go to the model unchanged without counting its tokens."""
        is_short = (
            isinstance(result, str)
            and len(result) * _MAX_TOKENS_PER_CHARACTER <= self._policy.threshold
        )
        return (is_short or self._level is False) and not self._seals_output

    def _divert_result(self, result: Any) -> Any:
        """Return the tool's result, with previews in place of its large or sealed content."""
        if self._can_skip_diverting(result):
            return result
        diverter = self._diverter(self._wrapping.media_type)
        try:
            if self._returns_attachment and isinstance(result, tuple) and len(result) == 2:
                content, attachment = result
                return diverter.divert_with_attachment(content, attachment)
            return diverter.divert(result)
        except (TooLarge, UserErased) as error:
            return self._error_result(str(error))

    def _divert_error(self, error: Exception) -> Exception:
        """Return the error to raise in place of the tool's, whose text may reach the model."""
        if isinstance(error, ParentCommand):  # A graph inside the tool sent the tool's result.
            command = self._divert_error_content(error.args[0])
            if isinstance(command, Command):
                return ParentCommand(command)
            return ToolException(command)
        if is_control_flow(error):
            return error

        handler = self._wrapping.tool.handle_tool_error
        reaches_handler = isinstance(error, ToolException) and not self._around_invoke
        if self.has_sealed_content:
            sealed = seal_error(error, self._policy.archive, self._run)
            if reaches_handler and callable(handler):
                context = sealed_context(self._tool_config)
                return context.run(_handle_sealed_error, handler, error, sealed)
            return sealed
        if reaches_handler and callable(handler):
            return HandledError(self._divert_error_content(handler(error)))  # type: ignore[arg-type]

        message = error.args[0] if error.args else None
        if isinstance(message, str) and (reaches_handler or len(message) > _MAX_ERROR_LENGTH):
            diverted = self._divert_error_content(message)
            if diverted is not message:
                return copy_with_message(error, diverted)
        return error

    def _divert_error_content(self, content: Any) -> Any:
        """Divert what an error carries. If that cannot be stored, return the reason as text."""
        try:
            if self._can_skip_diverting(content):
                return content
            return self._diverter().divert(content)
        except (TooLarge, UserErased) as error:
            return f"Error: {error}"

    def _diverter(self, media_type: str | None = None) -> Diverter:
        return Diverter(
            archive=self._policy.archive,
            run=self._run,
            threshold=self._policy.threshold,
            sealed=self._seals_output,
            from_sealed=self._has_sealed_argument,
            call_id=self._call_id,
            media_type=media_type,
        )

    def _error_result(self, message: str) -> Any:
        """Return an error as the tool's result, so that the model sees it and the run continues."""
        text = f"Error: {message}"
        result: str | ToolMessage = text
        if self._call_id is not None:
            result = ToolMessage(
                text, tool_call_id=self._call_id, name=self._run.tool, status="error"
            )
        return (result, None) if self._returns_attachment else result


def _handle_sealed_error(
    handler: Callable[[Any], Any], original: Exception, sealed: Exception
) -> Exception:
    """Apply a tool's `handle_tool_error` without showing the model any of the original error."""
    with suppress(Exception):
        return HandledError(handler(sealed))
    # Some handlers, such as MCP's, accept only their own error classes. If this one accepts the
    # original, the error counts as handled, but the handler's text is discarded.
    with suppress(Exception):
        handler(original)
        return HandledError(str(sealed))
    return sealed


def _describe_invalid_arguments(error: Exception, accepts: Mapping[str, Forms]) -> str:
    """Name the invalid arguments, without the values that a validation error would quote."""
    problems = error.errors() if isinstance(error, ValidationError) else []
    reasons = []
    for problem in problems:
        if problem["loc"]:
            name = problem["loc"][0]
            reason = "the sealed content does not fit" if name in accepts else problem["type"]
            reasons.append(f"{name}: {reason}")
    details = "; ".join(dict.fromkeys(reasons)) or "no details"
    return f"the arguments are not valid ({details})"
