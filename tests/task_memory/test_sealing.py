"""A planted marker must appear in nothing that a run leaves or sends."""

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
from tests.task_memory.samples import LONG, MARKER, handle_in, returning, run, use

MODES = ["values", "updates", "messages", "custom", "checkpoints", "tasks", "debug", "tools"]


class Recorder(BaseCallbackHandler):
    def __init__(self, seen):
        self.seen = seen

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)
        return lambda *args, **kwargs: self.seen.append((args, kwargs))


class Observed:
    """An agent that follows a script, with everything that can be seen of its run."""

    def __init__(self, memory, tools, script, saver=None, **settings):
        self.model, self.saver = ScriptedModel(script=[*script, "Done."]), saver or InMemorySaver()
        middleware = [memory.middleware(**settings)]
        self.agent = create_agent(self.model, tools, middleware=middleware, checkpointer=self.saver)
        self.seen, self.error = [], None
        self.config = {"configurable": {"thread_id": "t"}, "callbacks": [Recorder(self.seen)]}

    async def run(self, how):
        arguments = {"messages": ["Go."]}, self.config
        with collect_runs() as traced:
            try:
                if how == "stream":
                    self.seen += self.agent.stream(*arguments, stream_mode=MODES, subgraphs=True)
                else:
                    async for event in self.agent.astream_events(*arguments):
                        self.seen.append(event)
            except Exception as error:
                self.error = error
                self.seen += [traceback.format_exception(error), error.__context__]
        self.seen += [self.model.prompts, list(self.saver.list(None))]
        self.seen += [run.model_dump() for run in traced.traced_runs]
        return repr(self.seen)


def inner_model():
    return ScriptedModel(script=lambda prompt: f"About {MARKER}")


def calls_a_model(config: RunnableConfig, runtime: ToolRuntime, callbacks=None):
    """Call a model in each way that passes the run on."""
    given = (None, config, runtime.config, {"callbacks": callbacks})
    return "".join(inner_model().invoke(MARKER, config).text for config in given)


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
    """Send a message on."""
    message = ToolMessage(MARKER, tool_call_id=runtime.tool_call_id)
    return Command(update={"messages": [message]}, goto=[Send("model", {"messages": [message]})])


def answers_from_a_graph(runtime: ToolRuntime):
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
    "parent command": tool(answers_from_a_graph),
    "own invoke": SkipsRun(),
    "own run": AddsToRun(),
}


@pytest.mark.parametrize("how", ["stream", "events"])
@pytest.mark.parametrize("route", ROUTES)
async def test_a_sealed_tool_leaks_by_no_route_that_an_open_one_does(memory, route, how):
    used = ROUTES[route]

    async def observe(off_prompt):
        SAVER.delete_thread("t")
        observed = Observed(
            memory, [used], [call(used.name)], SAVER, off_prompt={used.name: off_prompt}
        )
        return await observed.run(how), observed.error

    (plain, plain_error), (sealed, sealed_error) = await observe(False), await observe(True)

    assert MARKER in plain
    assert MARKER not in sealed
    assert (plain_error is None) == (sealed_error is None)
    assert any(MARKER in artifact.text for artifact in memory.artifacts())


async def test_an_async_tool_and_its_graph_are_sealed(memory):
    name = calls_a_graph_async.__name__
    observed = Observed(memory, [tool(calls_a_graph_async)], [call(name)], off_prompt={name: True})

    assert MARKER not in await observed.run("events")
    assert [artifact.text for artifact in memory.artifacts()] == [f"About {MARKER}"]


@pytest.mark.parametrize("how", ["stream", "events"])
async def test_a_page_is_loaded_summarized_and_saved_unseen(location, tmp_path, how):
    llm = ScriptedModel(script=lambda prompt: f"Summary: {MARKER in prompt[-1].text} {MARKER}")
    script = [
        call("fetch"),
        lambda prompt: call("memory_read", handle=handle_in(prompt[2])),
        lambda prompt: call("memory_summarize", handle=handle_in(prompt[2])),
        lambda prompt: call("memory_save", handle=handle_in(prompt[-1]), path="summary.txt"),
    ]
    with TaskMemory(location, off_prompt=True, llm=llm, save_dir=tmp_path) as memory:
        observed = Observed(memory, [returning(MARKER + LONG)], script)
        seen = await observed.run(how)

    assert (tmp_path / "summary.txt").read_text() == f"Summary: True {MARKER}"
    assert observed.model.prompts[-1][-1].content == "Saved as summary.txt."
    assert MARKER not in seen


@pytest.mark.parametrize("sealed", [{MARKER: MARKER}, {"number": 1}], ids=["misfit", "raises"])
async def test_a_sealed_argument_leaks_through_no_error(memory, sealed):
    @tool
    def add_up(counts: dict[str, int]) -> str:
        """Add up."""
        raise ValueError(MARKER)

    script = [call("add_up", counts=memory.put(sealed, off_prompt=True))]
    observed = Observed(memory, [add_up], script, accepts={"add_up": ["counts"]})

    seen = await observed.run("events")

    assert MARKER not in seen
    assert "does not fit" in seen or "failed with ValueError" in seen


def test_a_sealed_error_keeps_its_builtin_type_and_its_details_for_the_operator(memory):
    with pytest.raises(ConnectionError) as raised:
        run(memory.wrap(raises, off_prompt=True))

    assert isinstance(raised.value, HiveMemError)
    assert (raised.value.__cause__, raised.value.__context__) == (None, None)
    assert f"lost {MARKER}" in memory.load(handle_in(raised.value)).text
    assert "sealed" in use(memory, "memory_read", handle=handle_in(raised.value)).content


def test_an_error_in_storing_a_sealed_output_is_sealed_too(memory):
    with pytest.raises(RuntimeError) as raised:
        run(memory.wrap(returning(Unprintable()), off_prompt=True))
    assert MARKER not in str(raised.value)


def test_an_llm_error_on_sealed_content_is_sealed():
    memory = TaskMemory(":memory:", llm=ScriptedModel(script=lambda _: raises()))

    with pytest.raises(ConnectionError) as raised:
        use(memory, "memory_summarize", handle=memory.put("text", off_prompt=True))

    assert MARKER not in "".join(traceback.format_exception(raised.value))


def test_a_tool_with_its_own_run_is_sealed_once(memory):
    message = run(memory.wrap(AddsToRun(), off_prompt=True))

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
