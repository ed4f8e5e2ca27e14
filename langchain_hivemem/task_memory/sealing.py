"""Keeping sealed content out of callbacks and errors, and guarding unwrapped tools.

The middleware cannot wrap a subagent's tools, or a tool that later middleware supplies. While a
tool call runs, `guard_tools` therefore records the names of the sealed tools. A wrapped tool with
one of those names seals its output, and an unwrapped one is stopped before it starts.

An error can quote sealed content, so `seal_error` stores it and returns a replacement.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import ToolException
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from pydantic_core import PydanticCustomError, ValidationError

from langchain_hivemem.compat.tools import is_intercepted, silent_context
from langchain_hivemem.core.lifecycle import UserErased
from langchain_hivemem.errors import ArgumentError, HiveMemError, StorageError
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.content import from_text
from langchain_hivemem.task_memory.options import ToolRun

# The most characters that are stored of a traceback, and of each attribute of an error.
_MAX_DETAIL_LENGTH = 1_000_000


class CannotSeal(ArgumentError):
    """A model called an unwrapped copy of a sealed tool."""

    def __init__(self, tool: str) -> None:
        super().__init__(tool)

    def __str__(self) -> str:
        tool = self.args[0]
        return (
            f"{tool} is sealed, but a subagent or later middleware has an unwrapped copy of it, "
            f"so it was not run; give them memory.wrap({tool}, off_prompt=True) instead"
        )


class _Guard(BaseCallbackHandler):
    """A callback that stops an unwrapped tool with a sealed name before it starts."""

    raise_error = run_inline = True
    ignore_llm = ignore_chat_model = ignore_chain = ignore_retriever = ignore_custom_event = True

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **kwargs: Any) -> None:
        name = serialized.get("name", "")
        call_id = kwargs.get("tool_call_id")
        # A call with no id comes from the developer's code, so its result does not go to a model.
        if name in self.names and call_id is not None and not is_intercepted(name, call_id):
            raise CannotSeal(name)


# LangChain adds this variable's value to the callbacks of everything that runs in the context.
_guard: ContextVar[_Guard | None] = ContextVar("hivemem_guard", default=None)
register_configure_hook(_guard, inheritable=False)


@contextmanager
def guard_tools(names: frozenset[str]) -> Iterator[None]:
    """Treat the tools with these names as sealed in everything that runs inside the block."""
    guard = _guard.get()
    if names:
        guard = _Guard(names | guard.names if guard else names)
    token = _guard.set(guard)
    try:
        yield
    finally:
        _guard.reset(token)


def is_guarded(tool: str) -> bool:
    """Return whether an enclosing `guard_tools` block names this tool."""
    guard = _guard.get()
    return guard is not None and tool in guard.names


def sealed_context(config: RunnableConfig) -> Context:
    """Return a context for code that handles sealed content. Its only callback is the guard."""
    context = silent_context(config)
    context.run(_guard.set, _guard.get())
    return context


def seal_error(error: Exception, archive: Archive, run: ToolRun) -> Exception:
    """Store an error as a sealed artifact, and return a replacement that names its handle.

    Raise the replacement outside the `except` block, or Python attaches the original to it.
    """
    if isinstance(error, CannotSeal):
        # The developer must read this one, and its message holds no content. Its context may.
        return CannotSeal(*error.args)
    message = f"{run.tool} failed with {type(error).__name__}"
    details = from_text(_format_error(error), "text/plain")
    try:
        row = archive.add(details, run.scope, tool=run.tool, sealed=True)
        message += f"; the details are sealed as {row.handle}"
    except (StorageError, UserErased) as storage_error:
        message += f"; the details could not be kept: {storage_error}"
    if isinstance(error, ValidationError):
        # Agents show a validation error to the model and continue, so the class must not change.
        problem = PydanticCustomError("sealed", "{message}", {"message": message})
        return ValidationError.from_exception_data(
            "sealed content", [{"type": problem, "loc": ("sealed",), "input": None}]
        )
    base = next(filter(_is_standard_error_class, type(error).__mro__))
    return _sealed_error_class(base)(message)


def _format_error(error: Exception) -> str:
    """Return an error's traceback, followed by its attributes."""
    text = "".join(traceback.format_exception(error))[-_MAX_DETAIL_LENGTH:]
    with suppress(Exception):  # An attribute's `repr` may raise an error that quotes content.
        for name, value in vars(error).items():
            text += f"{name} = {value!r}"[:_MAX_DETAIL_LENGTH] + "\n"
    return text


def _is_standard_error_class(error_class: type) -> bool:
    """Return whether a class is built in or `ToolException`, and takes only a message."""
    if issubclass(error_class, UnicodeError | BaseExceptionGroup):
        return False
    return error_class is ToolException or error_class.__module__ == "builtins"


@cache
def _sealed_error_class(base: type[Exception]) -> type[Exception]:
    # The class keeps its built-in base, so that retry policies and handlers still recognize it.
    bases = (HiveMemError,) if base is Exception else (base, HiveMemError)
    return type(f"Sealed{base.__name__}", bases, {"__module__": __name__})


def is_control_flow(error: BaseException) -> bool:
    """Return whether LangGraph uses this exception to steer a run, as it does for interrupts."""
    return isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


def copy_with_message(error: Exception, message: str) -> Exception:
    """Return a copy of an error, of the same class, with another message."""
    arguments = (message, *error.args[1:])
    copy = type(error).__new__(type(error), *arguments)  # Its `__init__` may take anything.
    vars(copy).update(vars(error))
    copy.args = arguments
    copy.__cause__ = error.__cause__
    return copy.with_traceback(error.__traceback__)


class HandledError(ToolException):
    """Carries the result of a tool's `handle_tool_error`, which has already been called."""


@dataclass(frozen=True)
class HandleErrorOnce:
    """A wrapped tool's `handle_tool_error`. It skips the real handler for a `HandledError`."""

    handler: Callable[[ToolException], Any]

    def __call__(self, error: ToolException) -> Any:
        return error.args[0] if isinstance(error, HandledError) else self.handler(error)
