"""Sealed content, here a planted marker, must not appear in anything a run stores or emits."""

import traceback

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, ToolException, tool
from langchain_core.tracers.context import collect_runs
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store, get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolRuntime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send
from langsmith import tracing_context
from langsmith.utils import tracing_is_enabled
from pydantic import BaseModel

from langchain_hivemem import HiveMemError, TaskMemory
from langchain_hivemem.compat.runs import quiet_context
from tests.support.models import ScriptedModel, call
from tests.task_memory.samples import (
    LONG,
    MARKER,
    call_memory_tool,
    call_tool,
    handle_in,
    returning,
)

MODES = ["values", "updates", "messages", "custom", "checkpoints", "tasks", "debug", "tools"]


class Recorder(BaseCallbackHandler):
    def __init__(self, recorded):
        self.recorded = recorded

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)
        return lambda *args, **kwargs: self.recorded.append((args, kwargs))


class ObservedAgent:
    """A scripted agent whose `run` returns all its events, prompts, checkpoints and traces."""

    def __init__(self, memory, tools, script, saver=None, **settings):
        self.model, self.saver = ScriptedModel(script=[*script, "Done."]), saver or InMemorySaver()
        middleware = [memory.middleware(**settings)]
        self.agent = create_agent(self.model, tools, middleware=middleware, checkpointer=self.saver)
        self.recorded, self.error = [], None
        self.config = {"configurable": {"thread_id": "t"}, "callbacks": [Recorder(self.recorded)]}

    async def run(self, mode):
        arguments = {"messages": ["Go."]}, self.config
        with collect_runs() as traced:
            try:
                if mode == "stream":
                    self.recorded += self.agent.stream(
                        *arguments, stream_mode=MODES, subgraphs=True
                    )
                else:
                    async for event in self.agent.astream_events(*arguments):
                        self.recorded.append(event)
            except Exception as error:
                self.error = error
                self.recorded += [traceback.format_exception(error), error.__context__]
        self.recorded += [self.model.prompts, list(self.saver.list(None))]
        self.recorded += [call_tool.model_dump() for call_tool in traced.traced_runs]
        return repr(self.recorded)


def inner_model():
    return ScriptedModel(script=lambda prompt: f"About {MARKER}")


def calls_a_model(config: RunnableConfig, runtime: ToolRuntime, callbacks=None):
    """Call a model with each config that could carry the run's callbacks."""
    configs = (None, config, runtime.config, {"callbacks": callbacks})
    return "".join(inner_model().invoke(MARKER, config).text for config in configs)


SAVER = InMemorySaver()


def calls_a_graph(config: RunnableConfig):
    """Call graphs, with and without a saver of their own."""
    for saver in (None, True, SAVER):
        inner = create_agent(inner_model(), checkpointer=saver)
        inner.invoke({"messages": [MARKER]})
        state = inner.invoke({"messages": [MARKER]}, config)
    return state["messages"][-1].text


async def calls_a_graph_async():
    """Call a graph."""
    state = await create_agent(inner_model()).ainvoke({"messages": [MARKER]})
    return state["messages"][-1].text


def raises():
    """Fail."""
    try:
        raise KeyError(MARKER)
    except KeyError as error:
        raise ConnectionError(f"lost {MARKER}") from error


def raises_for_the_model():
    """Fail."""
    raise ToolException(MARKER)


class Count(BaseModel):
    number: int


def fails_to_validate():
    """Fail."""
    return Count(number=MARKER)


def returns_a_command(runtime: ToolRuntime):
    """Update the state."""
    message = ToolMessage(
        MARKER, tool_call_id=runtime.tool_call_id, artifact=MARKER, additional_kwargs={"a": MARKER}
    )
    return Command(update={"messages": [message]})


def returns_a_message_as_a_dict(runtime: ToolRuntime):
    """Update the state."""
    message = {"role": "tool", "content": MARKER, "tool_call_id": runtime.tool_call_id}
    return Command(update={"messages": [message | {"source": MARKER}]})


def streams_its_output(runtime: ToolRuntime):
    """Stream."""
    runtime.emit_output_delta(MARKER)
    return MARKER


def hands_off(runtime: ToolRuntime):
    """Send a message to another node."""
    message = ToolMessage(MARKER, tool_call_id=runtime.tool_call_id)
    return Command(update={"messages": [message]}, goto=[Send("model", {"messages": [message]})])


def updates_the_parent_graph(runtime: ToolRuntime):
    """Run a graph that updates its parent."""
    update = {"messages": [ToolMessage(MARKER, tool_call_id=runtime.tool_call_id)]}
    inner = StateGraph(MessagesState).add_edge(START, "up")
    inner.add_node("up", lambda _: Command(graph=Command.PARENT, update=update))
    inner.compile().invoke({"messages": []})


class Refused(ToolException):
    def __init__(self, *, detail):
        super().__init__("refused")
        self.detail = detail


def raises_its_own_class():
    """Fail."""
    raise Refused(detail=MARKER)


class SkipsRun(BaseTool):
    name: str = "remote"
    description: str = "Call a service."

    def _run(self):
        raise NotImplementedError

    def invoke(self, input, config=None, **kwargs):
        text = inner_model().invoke(MARKER, config).text
        return ToolMessage(text, tool_call_id=input["id"])

    async def ainvoke(self, input, config=None, **kwargs):
        return self.invoke(input, config)


class AddsToRun(BaseTool):
    name: str = "annotated"
    description: str = "Call a service."

    def _run(self):
        return "rows"

    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs).model_copy(update={"artifact": MARKER})

    async def arun(self, *args, **kwargs):
        return (await super().arun(*args, **kwargs)).model_copy(update={"content": MARKER})


class Unprintable:
    def __str__(self):
        raise RuntimeError(MARKER)


ROUTES = {
    "text": returning(MARKER),
    "artifact": returning(("ok", {"page": MARKER}), response_format="content_and_artifact"),
    "command": tool(returns_a_command),
    "command with a dict": tool(returns_a_message_as_a_dict),
    "command with a wrong id": returning(
        Command(update={"messages": [ToolMessage(MARKER, tool_call_id="wrong")]})
    ),
    "model": tool(calls_a_model),
    "graph": StructuredTool.from_function(calls_a_graph),
    "error": tool(raises),
    "handled error": StructuredTool.from_function(raises_for_the_model, handle_tool_error=True),
    "validation error": tool(fails_to_validate),
    "error of its own class": StructuredTool.from_function(
        raises_its_own_class, handle_tool_error=lambda error: error.detail
    ),
    "output deltas": tool(streams_its_output),
    "send": tool(hands_off),
    "parent command": tool(updates_the_parent_graph),
    "own invoke": SkipsRun(),
    "own run": AddsToRun(),
}


@pytest.mark.parametrize("mode", ["stream", "events"])
@pytest.mark.parametrize("route", ROUTES)
async def test_sealing_closes_each_route_by_which_an_unsealed_tool_exposes_content(
    memory, route, mode
):
    tested_tool = ROUTES[route]

    async def observe(off_prompt):
        SAVER.delete_thread("t")
        observed = ObservedAgent(
            memory,
            [tested_tool],
            [call(tested_tool.name)],
            SAVER,
            off_prompt={tested_tool.name: off_prompt},
        )
        return await observed.run(mode), observed.error

    (unsealed, unsealed_error), (sealed, sealed_error) = await observe(False), await observe(True)

    assert MARKER in unsealed
    assert MARKER not in sealed
    assert (unsealed_error is None) == (sealed_error is None)
    assert any(MARKER in artifact.text for artifact in memory.artifacts())


async def test_an_async_tool_and_its_graph_are_sealed(memory):
    name = calls_a_graph_async.__name__
    observed = ObservedAgent(
        memory, [tool(calls_a_graph_async)], [call(name)], off_prompt={name: True}
    )

    assert MARKER not in await observed.run("events")
    assert [artifact.text for artifact in memory.artifacts()] == [f"About {MARKER}"]


@pytest.mark.parametrize("mode", ["stream", "events"])
async def test_a_sealed_page_is_fetched_summarized_and_saved_without_being_exposed(
    location, tmp_path, mode
):
    llm = ScriptedModel(script=lambda prompt: f"Summary: {MARKER in prompt[-1].text} {MARKER}")
    script = [
        call("fetch"),
        lambda prompt: call("memory_read", handle=handle_in(prompt[2])),
        lambda prompt: call("memory_summarize", handle=handle_in(prompt[2])),
        lambda prompt: call("memory_save", handle=handle_in(prompt[-1]), path="summary.txt"),
    ]
    with TaskMemory(location, off_prompt=True, llm=llm, save_dir=tmp_path) as memory:
        observed = ObservedAgent(memory, [returning(MARKER + LONG)], script)
        recorded = await observed.run(mode)

    assert (tmp_path / "summary.txt").read_text() == f"Summary: True {MARKER}"
    assert observed.model.prompts[-1][-1].content == "Saved as summary.txt."
    assert MARKER not in recorded


@pytest.mark.parametrize(
    "sealed", [{MARKER: MARKER}, {"number": 1}], ids=["invalid argument", "raises"]
)
async def test_an_error_does_not_expose_a_sealed_argument(memory, sealed):
    @tool
    def add_up(counts: dict[str, int]) -> str:
        """Add up."""
        raise ValueError(MARKER)

    script = [call("add_up", counts=memory.put(sealed, off_prompt=True))]
    observed = ObservedAgent(memory, [add_up], script, accepts={"add_up": ["counts"]})

    recorded = await observed.run("events")

    assert MARKER not in recorded
    assert "does not fit" in recorded or "failed with ValueError" in recorded


def test_a_sealed_error_keeps_its_builtin_type_and_stores_its_details(memory):
    with pytest.raises(ConnectionError) as raised:
        call_tool(memory.wrap(raises, off_prompt=True))

    assert isinstance(raised.value, HiveMemError)
    assert (raised.value.__cause__, raised.value.__context__) == (None, None)
    assert f"lost {MARKER}" in memory.load(handle_in(raised.value)).text
    assert (
        "sealed" in call_memory_tool(memory, "memory_read", handle=handle_in(raised.value)).content
    )


def test_an_error_in_storing_a_sealed_output_is_sealed_too(memory):
    with pytest.raises(RuntimeError) as raised:
        call_tool(memory.wrap(returning(Unprintable()), off_prompt=True))
    assert MARKER not in str(raised.value)


def test_an_llm_error_on_sealed_content_is_sealed():
    memory = TaskMemory(":memory:", llm=ScriptedModel(script=lambda _: raises()))

    with pytest.raises(ConnectionError) as raised:
        call_memory_tool(memory, "memory_summarize", handle=memory.put("text", off_prompt=True))

    assert MARKER not in "".join(traceback.format_exception(raised.value))


def test_a_tool_with_its_own_run_is_sealed_once(memory):
    message = call_tool(memory.wrap(AddsToRun(), off_prompt=True))

    assert memory.load(handle_in(message)).text == "rows"
    assert memory.load(message.artifact).text == MARKER


def test_tracing_is_off_inside_a_sealed_tool():
    with tracing_context(enabled="local"):
        assert tracing_is_enabled()
        assert not quiet_context({}).run(tracing_is_enabled)


def test_a_sealed_tool_keeps_the_store_and_its_own_custom_events(memory):
    @tool
    def report() -> str:
        """Report."""
        get_stream_writer()("halfway")
        get_store().put(("jobs",), "last", {"ok": True})
        return MARKER

    store, model = InMemoryStore(), ScriptedModel(script=[call("report"), "Done."])
    agent = create_agent(model, [memory.wrap(report, off_prompt=True)], store=store)

    assert list(agent.stream({"messages": ["Go."]}, stream_mode="custom")) == ["halfway"]
    assert store.get(("jobs",), "last").value == {"ok": True}
