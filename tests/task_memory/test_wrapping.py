import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from langchain_core.callbacks import CallbackManagerForToolRun
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import (
    BaseTool,
    InjectedToolCallId,
    StructuredTool,
    Tool,
    ToolException,
    convert_runnable_to_tool,
    tool,
)
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime
from langgraph.types import Command, interrupt
from pydantic import ValidationError

from langchain_hivemem import TaskMemory
from tests.support.models import ScriptedModel, call
from tests.task_memory.samples import LONG, call_tool, handle_in, handles_in, request, returning


def function(url: str) -> str:
    """Fetch a page."""
    return url + LONG


async def coroutine(url: str) -> str:
    """Fetch a page."""
    return url + LONG


class Subclass(BaseTool):
    name: str = "fetch"
    description: str = "Fetch a page."
    calls: int = 0

    def _run(self, url: str, run_manager: CallbackManagerForToolRun) -> str:
        assert isinstance(run_manager, CallbackManagerForToolRun)
        self.calls += 1
        return url + LONG


SCHEMA = {"type": "object", "properties": {"url": {"type": "string"}}, "required": ["url"]}
SYNC = {
    "function": tool(function),
    "subclass": Subclass(),
    "json schema": StructuredTool(name="fetch", args_schema=SCHEMA, func=function),
    "single input": Tool("fetch", function, "Fetch a page."),
    "runnable": convert_runnable_to_tool(
        RunnableLambda(lambda arguments: function(**arguments)),
        name="fetch",
        arg_types={"url": str},
    ),
}
ASYNC = {
    "async only": tool(coroutine),
    "async json schema": StructuredTool(name="fetch", args_schema=SCHEMA, coroutine=coroutine),
}


def graph_of(*tools):
    builder = StateGraph(MessagesState).add_node("tools", ToolNode(tools))
    return builder.add_edge(START, "tools").compile(checkpointer=InMemorySaver())


@pytest.mark.parametrize("off_prompt", ["auto", True])
@pytest.mark.parametrize("kind", SYNC | ASYNC)
async def test_every_kind_of_tool_is_diverted_once_and_keeps_its_schema(memory, kind, off_prompt):
    original = (SYNC | ASYNC)[kind]
    wrapped = memory.wrap(original, off_prompt=off_prompt)

    messages = [await wrapped.ainvoke(request(wrapped, {"url": "a"}))]
    if kind in SYNC:
        messages.append(call_tool(wrapped, url="a"))

    assert [memory.load(handle_in(m)).text for m in messages] == ["a" + LONG] * len(messages)
    assert len(memory.artifacts()) == len(messages)
    assert isinstance(wrapped, type(original))
    assert convert_to_openai_tool(wrapped) == convert_to_openai_tool(original)


def test_the_original_tool_is_unchanged_and_keeps_its_state(memory):
    original = Subclass()

    call_tool(memory.wrap(original), url="a")

    assert original.calls == 1
    assert call_tool(original, url="a").content == "a" + LONG


def test_a_wrapped_function_works_in_a_chain(memory):
    chain = memory.wrap(function) | handle_in | memory.load
    assert chain.invoke("a").text == "a" + LONG


def test_a_wrapped_tool_can_be_copied_renamed_and_dumped(memory):
    wrapped = memory.wrap(function, accepts=["url"]).model_copy(update={"name": "get"})

    assert convert_to_openai_tool(wrapped)["function"]["name"] == "get"
    assert wrapped.model_dump().keys() == tool(function).model_dump().keys()
    assert handles_in(call_tool(wrapped, url="a"))


@pytest.mark.parametrize("off_prompt", ["auto", True])
def test_injected_arguments_arrive_in_a_tool_node(memory, off_prompt):
    @tool
    def look(
        state: Annotated[dict, InjectedState],
        call_id: Annotated[str, InjectedToolCallId],
        runtime: ToolRuntime,
        config: RunnableConfig,
    ) -> str:
        """Look around."""
        same_call = call_id == runtime.tool_call_id
        return f"{len(state['messages'])} {same_call} {config['configurable']['thread_id']}{LONG}"

    graph = graph_of(memory.wrap(look, off_prompt=off_prompt))
    state = graph.invoke({"messages": [call("look")]}, {"configurable": {"thread_id": "t"}})

    assert memory.load(handle_in(state["messages"][-1])).text == "1 True t" + LONG


@pytest.mark.parametrize("off_prompt", ["auto", True])
def test_a_tool_can_interrupt_and_resume(memory, off_prompt):
    @tool
    def ask() -> str:
        """Ask."""
        return interrupt("Go on?") + LONG

    graph = graph_of(memory.wrap(ask, off_prompt=off_prompt))
    config = {"configurable": {"thread_id": "t"}}

    assert graph.invoke({"messages": [call("ask")]}, config)["__interrupt__"][0].value == "Go on?"
    message = graph.invoke(Command(resume="yes"), config)["messages"][-1]
    assert memory.load(handle_in(message)).text == "yes" + LONG


def test_error_handling_and_return_direct_are_kept(memory):
    def fail(reason: str) -> str:
        """Fail."""
        raise ToolException(reason)

    handled = StructuredTool.from_function(fail, handle_tool_error=True, return_direct=True)
    wrapped = memory.wrap(handled)

    assert wrapped.return_direct
    assert call_tool(wrapped, reason="no") == ToolMessage(
        "no", name="fail", tool_call_id="call-1", status="error"
    )
    assert memory.load(handle_in(call_tool(wrapped, reason=LONG))).text == LONG
    with pytest.raises(ValidationError):
        call_tool(wrapped, reason=3)
    with pytest.raises(ToolException, match="no"):
        call_tool(memory.wrap(fail), reason="no")


def test_a_huge_error_of_any_class_is_shortened_and_keeps_its_class(memory):
    class Rejected(Exception):
        def __init__(self, page, status):
            super().__init__(page)
            self.status = status

    def fail() -> str:
        """Fail."""
        raise Rejected(LONG, 502)

    with pytest.raises(Rejected) as raised:
        call_tool(memory.wrap(fail))

    assert (raised.value.status, len(str(raised.value)) < 1000) == (502, True)
    assert memory.load(handle_in(raised.value)).text == LONG


async def test_slow_memory_tools_do_not_occupy_the_event_loops_executor():
    started, release = threading.Barrier(7), threading.Event()

    def slow(prompt):
        started.wait(30)
        release.wait(30)
        return "Summary"

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    with TaskMemory(":memory:", llm=ScriptedModel(script=slow), embeddings=False) as memory:
        [summarize] = [tool for tool in memory.tools() if tool.name == "memory_summarize"]
        arguments = {"handle": memory.put("text")}
        calls = asyncio.gather(*(summarize.ainvoke(arguments) for _ in range(6)))
        await asyncio.to_thread(started.wait, 30)
        release.set()

        assert await calls == ["Summary"] * 6


def applied_level(message):
    if not handles_in(message):
        return False
    return True if message.content.startswith("Sealed") else "auto"


@pytest.mark.parametrize(
    ("memory_level", "tool_level", "run_level", "expected"),
    [
        ("auto", None, None, "auto"),
        (False, None, None, False),
        (True, None, None, True),
        (True, False, None, False),
        (True, "auto", None, "auto"),
        (False, True, None, True),
        ("auto", False, "auto", "auto"),
        ("auto", False, True, True),
        ("auto", None, False, "auto"),
        (True, None, False, True),
        ("auto", True, "auto", True),
    ],
)
def test_the_tool_overrides_the_memory_and_a_run_can_only_be_stricter(
    memory_level, tool_level, run_level, expected
):
    wrapped = TaskMemory(":memory:", off_prompt=memory_level).wrap(
        returning(LONG), off_prompt=tool_level
    )
    assert applied_level(call_tool(wrapped, {"off_prompt": run_level})) == expected


def test_wrapping_again_diverts_once_and_never_unseals_by_default(memory):
    sealed_by_tool = memory.wrap(returning(LONG), off_prompt=True)
    sealed_by_memory = TaskMemory(":memory:", off_prompt=True).wrap(returning(LONG))

    assert applied_level(call_tool(memory.wrap(sealed_by_tool))) is True
    assert applied_level(call_tool(memory.wrap(sealed_by_memory))) is True
    assert len(memory.artifacts()) == 2
