"""Sealing tools that run beneath the middleware, where it cannot wrap them.

A subagent has its own tools, and later middleware can supply one. If such a tool has a sealed
name, it is sealed where it is wrapped, and refused before it runs where it is not.

Errors to raise in place of a tool's own, which can quote sealed content or fill a prompt.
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
from langchain_hivemem.database.erasures import UserErased
from langchain_hivemem.errors import ArgumentError, HiveMemError, StorageError
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.content import from_text
from langchain_hivemem.task_memory.runs import ToolRun


class CannotSeal(ArgumentError):
    def __init__(self, tool: str) -> None:
        super().__init__(tool)

    def __str__(self) -> str:
        tool = self.args[0]
        return (
            f"{tool} is sealed, but a subagent or later middleware holds a copy that is not, so "
            f"it was not run; give them memory.wrap({tool}, off_prompt=True) in its place"
        )


class _Guard(BaseCallbackHandler):
    raise_error = run_inline = True
    ignore_llm = ignore_chat_model = ignore_chain = ignore_retriever = ignore_custom_event = True

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **kwargs: Any) -> None:
        name, call_id = serialized.get("name", ""), kwargs.get("tool_call_id")
        # With no id, the caller is the developer's code and not a model.
        if name in self.names and call_id is not None and not is_intercepted(name, call_id):
            raise CannotSeal(name)


_guard: ContextVar[_Guard | None] = ContextVar("hivemem_guard", default=None)
register_configure_hook(_guard, inheritable=False)


@contextmanager
def guarding(names: frozenset[str]) -> Iterator[None]:
    """Keep these tools sealed in all that runs within."""
    outer = _guard.get()
    token = _guard.set(_Guard(names | outer.names if outer else names) if names else outer)
    try:
        yield
    finally:
        _guard.reset(token)


def is_guarded(tool: str) -> bool:
    guard = _guard.get()
    return guard is not None and tool in guard.names


def sealed_context(config: RunnableConfig) -> Context:
    """Return a context for code that holds sealed content. Of all callbacks, it keeps the guard."""
    context = silent_context(config)
    context.run(_guard.set, _guard.get())
    return context


_MAX_TRACEBACK = 1_000_000


class HandledError(ToolException):
    """Its argument is what the tool's `handle_tool_error` has made of the real error."""


@dataclass(frozen=True)
class HandleOnce:
    """A wrapped tool's `handle_tool_error`, which leaves a `HandledError` as it is."""

    handler: Callable[[ToolException], Any]

    def __call__(self, error: ToolException) -> Any:
        return error.args[0] if isinstance(error, HandledError) else self.handler(error)


def with_message(error: Exception, message: str) -> Exception:
    """Return a copy of an error, of the same class, with another message."""
    arguments = (message, *error.args[1:])
    copy = type(error).__new__(type(error), *arguments)
    vars(copy).update(vars(error))
    copy.args, copy.__cause__ = arguments, error.__cause__
    return copy.with_traceback(error.__traceback__)


def is_control_flow(error: BaseException) -> bool:
    return isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


def sealed_error(error: Exception, archive: Archive, run: ToolRun) -> Exception:
    """Return an error to raise in place of one that may quote sealed content.

    Raise it outside the `except` block, or Python attaches the first as its context.
    """
    if isinstance(error, CannotSeal):  # It is the developer's to read, without its context.
        return CannotSeal(*error.args)
    message = f"{run.tool} failed with {type(error).__name__}"
    details = from_text(_described(error), "text/plain")
    try:
        message += f"; the details are sealed as {archive.add(details, run, sealed=True).handle}"
    except (StorageError, UserErased) as failure:
        message += f"; the details could not be kept: {failure}"
    if isinstance(error, ValidationError):  # Agents show this kind to the model, and go on.
        problem = PydanticCustomError("sealed", "{message}", {"message": message})
        return ValidationError.from_exception_data(
            "sealed content", [{"type": problem, "loc": ("sealed",), "input": None}]
        )
    return _stand_in_class(next(filter(_is_plain, type(error).__mro__)))(message)


def _described(error: Exception) -> str:
    text = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
    with suppress(Exception):  # An attribute's `repr` may fail, and quote content as it does.
        for name, value in vars(error).items():
            text += f"{name} = {value!r}"[:_MAX_TRACEBACK] + "\n"
    return text


def _is_plain(kind: type) -> bool:
    """Say whether an error class is one that handlers know, and takes just a message."""
    if issubclass(kind, UnicodeError | BaseExceptionGroup):
        return False
    return kind is ToolException or kind.__module__ == "builtins"


@cache
def _stand_in_class(kind: type[Exception]) -> type[Exception]:
    # It keeps its built-in base, so that retry policies and handlers still tell errors apart.
    bases = (HiveMemError,) if kind is Exception else (kind, HiveMemError)
    return type(f"Sealed{kind.__name__}", bases, {"__module__": __name__})
