"""Sealing tools that run beneath the middleware, where it cannot wrap them.

A subagent has its own tools, and later middleware can supply one. If such a tool has a sealed
name, it is sealed where it is wrapped, and refused before it runs where it is not.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langchain_core.tracers.context import register_configure_hook

from langchain_hivemem.compat.tools import is_intercepted, silent_context
from langchain_hivemem.errors import ArgumentError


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
