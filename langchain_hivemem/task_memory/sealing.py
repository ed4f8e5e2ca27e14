"""Running code that holds sealed content, so that the run around it sees none."""

import traceback
from contextvars import Context, copy_context
from functools import cache

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import ToolException
from langchain_core.tracers.context import _configure_hooks, tracing_v2_callback_var
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from langsmith.run_helpers import tracing_context
from pydantic_core import PydanticCustomError, ValidationError

from langchain_hivemem.errors import HiveMemError, StorageError
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.content import from_text
from langchain_hivemem.task_memory.runs import Run

# Of LangGraph's own keys, those that `interrupt`, the store and the stream writer need. Any other,
# known or not, could carry an inner graph's state to the outer one's stream, cache or saver.
_KEPT = {f"__pregel_{name}" for name in ("scratchpad", "send", "read", "runtime", "task_id")}
# An inner graph obeys this, and does not fall back on its own saver with the outer thread's id.
_NO_CHECKPOINTER = {"__pregel_checkpointer": None}
_MAX_TRACEBACK = 1_000_000


def quiet_config(config: RunnableConfig) -> RunnableConfig:
    """Return a run's config without its callbacks, its stream and its checkpointer."""
    configurable = config.get("configurable") or {}
    kept = {
        key: value
        for key, value in configurable.items()
        if key in _KEPT or not key.startswith("__pregel_")
    }
    if "__pregel_task_id" in kept:
        kept |= _NO_CHECKPOINTER
    quiet = config.copy()
    quiet.pop("run_id", None)
    quiet["callbacks"], quiet["configurable"] = None, kept
    return quiet


def quiet_context(config: RunnableConfig) -> Context:
    """Return a context in which models and graphs inherit only `config`, and are not traced."""
    with tracing_context(enabled=False, parent=False):
        context = copy_context()
    context.run(var_child_runnable_config.set, config)
    context.run(tracing_v2_callback_var.set, None)
    for hook, *_ in _configure_hooks:  # Callbacks that a `with` block has set, as `collect_runs`.
        context.run(hook.set, None)
    return context


def is_control_flow(error: BaseException) -> bool:
    return isinstance(error, GraphBubbleUp) or is_invalid_resume(error)


def sealed_error(error: Exception, archive: Archive, run: Run) -> Exception:
    """Return an error to raise in place of one that may quote sealed content.

    Raise it outside the `except` block, or Python attaches the first as its context.
    """
    message = f"{run.tool} failed with {type(error).__name__}"
    details = from_text("".join(traceback.format_exception(error))[-_MAX_TRACEBACK:], "text/plain")
    try:
        message += f"; the details are sealed as {archive.add(details, run, sealed=True).handle}"
    except StorageError as failure:
        message += f"; the details could not be kept: {failure}"
    if isinstance(error, ValidationError):  # Agents show this kind to the model, and go on.
        problem = PydanticCustomError("sealed", "{message}", {"message": message})
        return ValidationError.from_exception_data(
            "sealed content", [{"type": problem, "loc": ("sealed",), "input": None}]
        )
    return _stand_in_class(next(filter(_is_plain, type(error).__mro__)))(message)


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
