"""Private details of a LangGraph run's config and context, and Python's private exit hook."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from time import time_ns
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from langchain_core.runnables.config import RunnableConfig, ensure_config, var_child_runnable_config

from langchain_hivemem.errors import UnsupportedVersion

_PRIVATE_KEY_PREFIX = "__pregel_"
# `interrupt`, the store and the stream writer need these keys. Any other LangGraph key, including
# a future one, could leak an inner graph's state to the outer graph's stream, cache or saver.
_KEPT_WHEN_QUIET = ("SCRATCHPAD", "SEND", "READ", "RUNTIME", "TASK_ID")
_DROPPED_WHEN_QUIET = ("STREAM", "CACHE", "CHECKPOINTER")
_START_ATTRIBUTE = "hivemem_start"


@dataclass(frozen=True)
class _RunStart:
    control: object
    """A reference that stops Python from reusing the id, which is part of the key in `_starts`."""
    time: int
    caller: RunnableConfig | None
    """The config of the tool, node or chain that started the run, if one did."""


_starts: WeakValueDictionary[tuple[int, str], _RunStart] = WeakValueDictionary()


def current_config() -> RunnableConfig | None:
    """Return the config of the current run, or None outside a run."""
    return var_child_runnable_config.get()


def configurable_of(config: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return (config or {}).get("configurable") or {}


@contextmanager
def use_config(config: RunnableConfig) -> Iterator[None]:
    """Make the models and graphs that are called inside the block inherit `config`."""
    token = var_child_runnable_config.set(config)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def within_run(config: RunnableConfig | None) -> RunnableConfig:
    """Complete a call's config. Its `configurable` adds to the run's, instead of replacing it."""
    complete = ensure_config(config)
    complete["configurable"] = {**configurable_of(current_config()), **configurable_of(complete)}
    return complete


def selected_model(model: Any) -> object:
    """Return the model that the current config selects, or None if `model` is not configurable."""
    from langchain_core.runnables.configurable import DynamicRunnable  # It imports LangSmith.

    # If it cannot be created, calling it raises the same error, which a fallback may handle.
    with suppress(Exception):
        if isinstance(model, DynamicRunnable):
            return model.prepare(current_config())[0]
        if type(model).__name__ == "_ConfigurableModel":  # What `init_chat_model` returns.
            return model._model(current_config())
    return None


def in_subgraph(config: Mapping[str, Any] | None) -> bool:
    """Return whether a node's graph was called by a node or tool of another graph."""
    return "|" in (configurable_of(config).get("checkpoint_ns") or "")


def is_history_wrapper(config: Mapping[str, Any] | None) -> bool:
    """Return whether a config belongs to a chain inside `RunnableWithMessageHistory`."""
    return chat_history_of(config) is not None


def chat_history_of(config: Mapping[str, Any] | None) -> object:
    """Return the history that `RunnableWithMessageHistory` has put in a config, or None."""
    return configurable_of(config).get("message_history")


def node_path(config: Mapping[str, Any] | None) -> str:
    """Return the names of the nodes that lead to a config's node. Each run gives the same path."""
    steps = str(configurable_of(config).get("checkpoint_ns") or "").split("|")
    return "|".join(step.partition(":")[0] for step in steps if not step.isdigit())


def is_run(config: Mapping[str, Any] | None) -> bool:
    """Return whether a config belongs to a graph run, and not to a call such as `get_state`."""
    return getattr(_runtime(config), "control", None) is not None


def run_context(config: Mapping[str, Any] | None) -> object:
    """Return the `context` argument of a run, or None."""
    runtime = _runtime(config)
    return runtime.get("context") if isinstance(runtime, dict) else runtime and runtime.context


def run_start(config: Mapping[str, Any] | None) -> int | None:
    """Return when this package first saw a run, in microseconds by the system clock."""
    start = _start_of(config)
    return start.time if start else None


def calling_config(config: Mapping[str, Any] | None) -> RunnableConfig | None:
    """Return the config of the code that started a run, if that code was itself in a run.

    LangGraph drops that config for a graph that is given a thread id of its own. It is still the
    current one when the new run first calls its checkpointer.
    """
    start = _start_of(config)
    return start.caller if start else None


def _start_of(config: Mapping[str, Any] | None) -> _RunStart | None:
    """Return what was recorded when this package first saw a run, or None outside a run.

    LangGraph gives a run no id or start time. But a run and its subgraphs share one `control`
    object, which identifies the run. Each also has a stream writer with the same lifetime as
    itself, so the record is stored on the writer.
    """
    if getattr(runtime := _runtime(config), "control", None) is None:
        return None
    writer = runtime.stream_writer
    writer_attributes = vars(writer) if isinstance(writer, FunctionType) else {}
    if _START_ATTRIBUTE not in writer_attributes:
        key, caller = _run_key(config), current_config()
        if _run_key(caller) == key:
            caller = None
        _start_of(caller)  # If it were first seen later, this run would seem to have started it.
        start = _RunStart(runtime.control, time_ns() // 1000, caller)
        # A top-level run always replaces the entry, because a user can reuse one control.
        if not configurable_of(config).get("checkpoint_ns"):
            _starts[key] = start
        writer_attributes[_START_ATTRIBUTE] = _starts.setdefault(key, start)
    recorded: _RunStart = writer_attributes[_START_ATTRIBUTE]
    return recorded


def _run_key(config: Mapping[str, Any] | None) -> tuple[int, str]:
    control = getattr(_runtime(config), "control", None)
    return id(control), str(configurable_of(config).get("thread_id"))


def run_checkpointer(config: Mapping[str, Any] | None) -> object:
    """Return the checkpointer of the run that a config belongs to, or None."""
    return configurable_of(config).get(config_key("CHECKPOINTER"))


def state_value(config: Mapping[str, Any] | None, key: str) -> object:
    """Return a key's value in the state of the graph that a node or tool runs in, or None."""
    read = configurable_of(config).get(config_key("READ"))
    with suppress(KeyError):  # The state has no such key.
        return read(key) if read else None
    return None


def is_in_tool(config: Mapping[str, Any] | None) -> bool:
    """Return whether a config belongs to a graph that an agent's tool started."""
    path = str(configurable_of(config).get("checkpoint_ns", ""))
    return any(step.startswith("tools:") for step in path.split("|")[:-1])


def is_tool_node(config: Mapping[str, Any] | None) -> bool:
    """Return whether a config belongs to the node that runs a graph's tools."""
    return node_path(config).rpartition("|")[2] == "tools"


def is_new_subgraph_call(configurable: Mapping[str, Any]) -> bool:
    """Return whether a node is calling a graph with new input, as opposed to resuming it."""
    return config_key("TASK_ID") in configurable and not configurable.get(config_key("RESUMING"))


def quiet_config(config: RunnableConfig) -> RunnableConfig:
    """Return a copy of a run's config without its callbacks, stream and checkpointer."""
    if not all(config_key(name).startswith(_PRIVATE_KEY_PREFIX) for name in _DROPPED_WHEN_QUIET):
        raise UnsupportedVersion("a sealed tool cannot be hidden from the stream", "langgraph")
    needed_keys = set(map(config_key, _KEPT_WHEN_QUIET))
    configurable = {
        key: value
        for key, value in configurable_of(config).items()
        if key in needed_keys or not key.startswith(_PRIVATE_KEY_PREFIX)
    }
    if config_key("TASK_ID") in configurable:
        # This stops an inner graph from using its own saver with the outer thread's id.
        configurable[config_key("CHECKPOINTER")] = None
    quiet = config.copy()
    quiet.pop("run_id", None)
    quiet["callbacks"], quiet["configurable"] = None, configurable
    return quiet


def quiet_context(config: RunnableConfig) -> Context:
    """Return a context in which models and graphs inherit only `config`, and are not traced."""
    from langchain_core.tracers import context as tracers
    from langsmith.run_helpers import tracing_context

    # These context variables hold the callbacks set by `with` blocks such as `collect_runs`.
    try:
        hooks: list[Any] = [hook[0] for hook in tracers._configure_hooks]
        hooks.append(tracers.tracing_v2_callback_var)
    except (AttributeError, TypeError) as error:
        problem = "a sealed tool cannot be hidden from tracers"
        raise UnsupportedVersion(problem, "langchain-core") from error
    with tracing_context(enabled=False, parent=False):
        context = copy_context()
    context.run(var_child_runnable_config.set, config)
    for hook in hooks:
        context.run(hook.set, None)
    return context


def _runtime(config: Mapping[str, Any] | None) -> Any:
    configurable = config and config.get("configurable")
    return configurable.get(config_key("RUNTIME")) if configurable else None


@cache
def config_key(name: str) -> str:
    """Return the private key that LangGraph uses for `name` in `config["configurable"]`."""
    try:
        return str(getattr(import_module("langgraph._internal._constants"), f"CONFIG_KEY_{name}"))
    except (ImportError, AttributeError) as error:
        raise UnsupportedVersion(f"a run's config has no {name} key", "langgraph") from error


def before_exit(function: Callable[[], None]) -> None:
    """Call `function` when the main thread ends, while thread pools still accept work.

    `atexit` is too late, because it runs after the pools have stopped. If this Python lacks the
    private hook, `function` is never called.
    """
    # Hooks run in reverse order, so the hook that stops thread pools must be registered first.
    import_module("concurrent.futures.thread")
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(function)  # type: ignore[attr-defined]
