"""The assumptions that `compat` makes about other libraries, and what happens when they fail."""

from importlib.metadata import version
from types import SimpleNamespace
from typing import NamedTuple, TypedDict

import httpx
import pytest
from deepagents.middleware import summarization
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, tool
from langchain_core.tracers import context as tracers
from langgraph._internal import _constants
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde import types
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from langchain_hivemem import HiveMemError, TaskMemory
from langchain_hivemem.compat import checkpoints, chroma, runs, serializer, tools


class State(TypedDict):
    n: int


@pytest.fixture(autouse=True)
def clear_cached_checks():
    checks = (runs.config_key, tools._check_interception, checkpoints._check_channel_names)
    for check in checks:
        check.cache_clear()
    yield
    for check in checks:
        check.cache_clear()


def raises_unsupported(package):
    return pytest.raises(HiveMemError, match=f"cannot work with {package} {version(package)}")


@pytest.fixture
def payroll():
    """Yield a function that calls a sealed tool, and a list that records each time it ran."""
    ran = []

    @tool
    def read() -> str:
        """Read the payroll."""
        ran.append(True)
        return "secret"

    with TaskMemory(":memory:", embeddings=False) as memory:
        yield lambda: memory.wrap(read, off_prompt=True).invoke({}), ran


def test_a_tool_is_intercepted(payroll):
    call, ran = payroll
    assert (call().startswith("Sealed as"), ran) == (True, [True])


def test_wrapping_fails_if_calls_would_bypass_the_interceptor(payroll, monkeypatch):
    call, ran = payroll
    monkeypatch.setattr(
        BaseTool, "run", lambda self, tool_input, **_: AIMessage(self.func(**tool_input))
    )
    with raises_unsupported("langchain-core"):
        call()
    assert ran == []


def test_a_sealed_tool_does_not_run_if_it_cannot_be_hidden_from_tracers(payroll, monkeypatch):
    call, ran = payroll
    tools._check_interception()
    monkeypatch.setattr(tracers, "_configure_hooks", None)
    with raises_unsupported("langchain-core"):
        runs.quiet_context({})
    with pytest.raises(TypeError):  # LangChain itself needs the list.
        call()
    assert ran == []


@pytest.mark.parametrize("key", ["stream", None])
def test_a_sealed_tool_does_not_run_if_it_cannot_be_hidden_from_the_stream(
    payroll, monkeypatch, key
):
    call, ran = payroll
    monkeypatch.delattr(_constants, "CONFIG_KEY_STREAM")
    if key:
        monkeypatch.setattr(_constants, "CONFIG_KEY_STREAM", key, raising=False)
    with raises_unsupported("langgraph"):
        call()
    assert ran == []


def test_a_new_subgraph_call_is_distinguished_from_a_resumed_one():
    seen = []

    def node(state, config: RunnableConfig):
        assert runs.current_config()["configurable"]["thread_id"] == "t"
        seen.append(runs.is_new_subgraph_call(config["configurable"]))
        interrupt("?")

    graph = StateGraph(State).add_node(node).add_edge(START, "node").compile(InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    graph.invoke({"n": 1}, config)
    graph.invoke(Command(resume=1), config)
    assert seen == [True, False]
    assert runs.current_config() is None


def test_has_next_step_agrees_with_langgraphs_state():
    graph = StateGraph(State)
    for name in "abcd":
        graph.add_node(name, lambda state: {})
    graph.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "c")
    graph.add_conditional_edges("c", lambda state: Send("d", state))
    graph, config = graph.compile(InMemorySaver()), {"configurable": {"thread_id": "t"}}
    graph.invoke({"n": 1}, config)
    states = list(graph.get_state_history(config))
    assert [state.next for state in states] == [(), ("d",), ("c",), ("a", "b"), (START,)]
    for state in states:
        values = graph.checkpointer.get(state.config)["channel_values"]
        assert checkpoints.has_next_step(values, values.get) == bool(state.next)


def test_has_next_step_raises_if_channel_names_have_changed(monkeypatch):
    monkeypatch.setattr(StateGraph, "compile", lambda _: SimpleNamespace(channels={"next:a": 1}))
    with raises_unsupported("langgraph"):
        checkpoints.has_next_step({}, {}.get)


def test_deepagents_stores_its_summary_position_in_the_expected_channel(monkeypatch):
    values = {"_summarization_event": {"cutoff_index": 3}}
    assert checkpoints.holds_message_position(values, values.get)
    monkeypatch.setattr(summarization, "SummarizationState", State)
    with raises_unsupported("deepagents"):
        checkpoints.holds_message_position(values, values.get)


def test_langgraphs_private_types_are_found():
    names = checkpoints.__all__
    assert {getattr(checkpoints, name).__module__ for name in names} == {types.__name__}


def test_a_changed_private_type_matches_nothing_and_cannot_be_instantiated():
    missing = checkpoints.private_type("_DeltaSnapshot", "renamed")
    assert not isinstance(checkpoints.DeltaSnapshot([]), missing)
    with raises_unsupported("langgraph"):
        missing([])


def test_an_unknown_private_type_is_not_stored_as_a_plain_value():
    class Newer(NamedTuple):
        value: int

    Newer.__module__ = types.__name__
    with raises_unsupported("langgraph"):
        checkpoints.is_transcript(Newer(1))


def test_a_serializer_is_stock_only_if_it_is_known_to_have_no_hook():
    serde = JsonPlusSerializer()
    assert checkpoints.is_stock_serializer(serde)
    assert not checkpoints.is_stock_serializer(JsonPlusSerializer(__unpack_ext_hook__=print))
    del serde._custom_unpack_ext_hook
    assert not checkpoints.is_stock_serializer(serde)


@pytest.mark.parametrize("changed", [False, True])
def test_messages_are_built_by_pydantic_if_its_slots_have_changed(monkeypatch, changed):
    if changed:
        monkeypatch.setattr(BaseModel, "__slots__", (*BaseModel.__slots__, "__newer__"))
    build, extra_of = serializer.fastest_message_builder()
    message = AIMessage("a", id="1", more=2)
    assert build(AIMessage, dict(vars(message)), extra_of(message)) == message
    assert (build is serializer.build_validated) == changed


def test_a_chroma_client_whose_timeout_cannot_be_set_is_unsupported():
    with raises_unsupported("chromadb"):
        chroma.set_timeout(SimpleNamespace(), httpx.Timeout(1))
