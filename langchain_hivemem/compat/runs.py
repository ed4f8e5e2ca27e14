"""What LangGraph and LangChain keep in a run's config and context without making it public.

The moment at which Python begins to exit, for which it has no public hook.
"""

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

from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config

from langchain_hivemem.compat.versions import UnsupportedVersion

_PREFIX = "__pregel_"
# What `interrupt`, the store and the stream writer need. Any other key of LangGraph's, known or
# not, could carry an inner graph's state to the outer one's stream, cache or saver.
_KEPT_WHEN_QUIET = ("SCRATCHPAD", "SEND", "READ", "RUNTIME", "TASK_ID")
_DROPPED_WHEN_QUIET = ("STREAM", "CACHE", "CHECKPOINTER")
_START = "hivemem_start"


@dataclass(frozen=True)
class _Start:
    control: object
    """Held so that its id is not used again."""
    time: int


_starts: WeakValueDictionary[tuple[int, str], _Start] = WeakValueDictionary()


def current_config() -> RunnableConfig | None:
    """Return the config of the run that this code is called in, if any."""
    return var_child_runnable_config.get()


def configurable_of(config: Mapping[str, Any] | None) -> Mapping[str, Any]:
    return (config or {}).get("configurable") or {}


@contextmanager
def inherited(config: RunnableConfig) -> Iterator[None]:
    """Make `config` that of the models and graphs that are called inside the block."""
    token = var_child_runnable_config.set(config)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def in_subgraph(config: Mapping[str, Any] | None) -> bool:
    """Say whether a node's config is that of a graph that another graph's node or tool calls."""
    return "|" in (configurable_of(config).get("checkpoint_ns") or "")


def is_history_wrapper(config: Mapping[str, Any] | None) -> bool:
    """Say whether a config is that of a chain under `RunnableWithMessageHistory`."""
    return "message_history" in configurable_of(config)


def is_run(config: Mapping[str, Any] | None) -> bool:
    """Say whether a config is that of a graph's run, and not of a call such as `get_state`."""
    return getattr(_runtime(config), "control", None) is not None


def run_context(config: Mapping[str, Any] | None) -> object:
    """Return what was passed to a run as `context`, or None."""
    runtime = _runtime(config)
    return runtime.get("context") if isinstance(runtime, dict) else runtime and runtime.context


def run_start(config: Mapping[str, Any] | None) -> int | None:
    """Return when a run first reached this package, by the machine's clock. None outside a run.

    LangGraph gives a run no id or time of its own. A run and its subgraphs share one `control`,
    and each has a stream writer that lives as long as it does.
    """
    if config is None or not is_run(config):
        return None
    runtime, configurable = _runtime(config), config["configurable"]
    writer = runtime.stream_writer
    held = vars(writer) if isinstance(writer, FunctionType) else {}
    if _START not in held:
        key = (id(runtime.control), str(configurable.get("thread_id")))
        start = _Start(runtime.control, time_ns() // 1000)
        if not configurable.get("checkpoint_ns"):  # A user may pass one control to many runs.
            _starts[key] = start
        held[_START] = _starts.setdefault(key, start)
    return int(held[_START].time)


def run_checkpointer(config: Mapping[str, Any] | None) -> object:
    """Return the checkpointer of the run that a config belongs to, or None."""
    return configurable_of(config).get(config_key("CHECKPOINTER"))


def is_in_tool(config: Mapping[str, Any] | None) -> bool:
    """Say whether a config is that of a graph which an agent's tool has started."""
    path = str(configurable_of(config).get("checkpoint_ns", ""))
    return any(step.startswith("tools:") for step in path.split("|")[:-1])


def is_new_subgraph_call(configurable: Mapping[str, Any]) -> bool:
    """Say whether a node is calling a graph with new input, and not resuming it."""
    return config_key("TASK_ID") in configurable and not configurable.get(config_key("RESUMING"))


def quiet_config(config: RunnableConfig) -> RunnableConfig:
    """Return a run's config without its callbacks, its stream and its checkpointer."""
    if not all(config_key(name).startswith(_PREFIX) for name in _DROPPED_WHEN_QUIET):
        raise UnsupportedVersion("a sealed tool cannot be kept from the stream", "langgraph")
    needed = set(map(config_key, _KEPT_WHEN_QUIET))
    kept = {
        key: value
        for key, value in configurable_of(config).items()
        if key in needed or not key.startswith(_PREFIX)
    }
    if config_key("TASK_ID") in kept:
        # An inner graph then does not fall back on its own saver with the outer thread's id.
        kept[config_key("CHECKPOINTER")] = None
    quiet = config.copy()
    quiet.pop("run_id", None)
    quiet["callbacks"], quiet["configurable"] = None, kept
    return quiet


def quiet_context(config: RunnableConfig) -> Context:
    """Return a context in which models and graphs inherit only `config`, and are not traced."""
    from langchain_core.tracers import context as tracers
    from langsmith.run_helpers import tracing_context

    try:  # Callbacks that a `with` block has set, as `collect_runs` does.
        hooks: list[Any] = [hook[0] for hook in tracers._configure_hooks]
        hooks.append(tracers.tracing_v2_callback_var)
    except (AttributeError, TypeError) as error:
        problem = "a sealed tool cannot be kept from tracers"
        raise UnsupportedVersion(problem, "langchain-core") from error
    with tracing_context(enabled=False, parent=False):
        context = copy_context()
    context.run(var_child_runnable_config.set, config)
    for hook in hooks:
        context.run(hook.set, None)
    return context


def _runtime(config: Mapping[str, Any] | None) -> Any:
    configurable = configurable_of(config)
    return configurable.get(config_key("RUNTIME")) if configurable else None


@cache
def config_key(name: str) -> str:
    """Return the key under which LangGraph keeps something in `config["configurable"]`."""
    try:
        return str(getattr(import_module("langgraph._internal._constants"), f"CONFIG_KEY_{name}"))
    except (ImportError, AttributeError) as error:
        raise UnsupportedVersion(f"a run's config has no {name} key", "langgraph") from error


def before_exit(function: Callable[[], None]) -> None:
    """Call `function` when the main thread ends, while thread pools still take work.

    `atexit` comes after they have stopped. On a Python without this hook it is never called.
    """
    import_module("concurrent.futures.thread")  # Its hook must be older: the newest runs first.
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(function)  # type: ignore[attr-defined]
