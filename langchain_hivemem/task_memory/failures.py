"""Errors to raise in place of a tool's own, which can quote sealed content or fill a prompt."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from langchain_core.tools import ToolException
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from pydantic_core import PydanticCustomError, ValidationError

from langchain_hivemem.database.erasures import UserErased
from langchain_hivemem.errors import HiveMemError, StorageError
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.content import from_text
from langchain_hivemem.task_memory.guard import CannotSeal
from langchain_hivemem.task_memory.runs import ToolRun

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
