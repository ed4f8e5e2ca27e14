"""What the tools of notes and of conversations have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, ToolException

from langchain_hivemem.errors import ArgumentError

ANSWER_TOKENS = 1800
"""Below the size at which task memory takes a result off the prompt."""


def as_tool(function: Callable[..., str], **options: Any) -> BaseTool:
    return StructuredTool.from_function(function, handle_tool_error=True, **options)


@contextmanager
def correctable() -> Iterator[None]:
    """Tell the model what was wrong with its arguments. Any other error is the developer's."""
    try:
        yield
    except ArgumentError as error:
        raise ToolException(f"Error: {error}") from error


def bare_id(given: str) -> str:
    return given.strip("[] ")  # The model reads ids in brackets.
