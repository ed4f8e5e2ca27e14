import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware, wrap_model_call
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from langchain_hivemem.errors import ArgumentError
from tests.support.models import ScriptedModel, call
from tests.support.openai_server import OpenAIServer
from tests.task_memory.samples import (
    LONG,
    UNKNOWN_HANDLE,
    handle_in,
    image_block,
    invoke_agent,
    png,
    returning,
)


def tool_results(memory, tools, script, **settings):
    model = ScriptedModel(script=[*script, "Done."])
    agent = create_agent(model, tools, middleware=[memory.middleware(**settings)])
    return agent.invoke({"messages": ["Go."]})["messages"][2::2]


def test_a_slice_near_the_threshold_is_not_diverted_again(stored):
    script = [call("fetch"), lambda prompt: call("memory_read", handle=handle_in(prompt[-1]))]

    _, read = tool_results(stored, [returning(LONG)], script)

    assert read.content.startswith(LONG[:5000])
    assert len(stored.artifacts()) == 1


def test_the_run_continues_after_a_wrong_handle_or_an_unknown_tool(memory):
    script = [call("memory_read", handle=UNKNOWN_HANDLE), call("missing"), call("memory_read")]
    assert [message.status for message in tool_results(memory, [], script)] == ["error"] * 3


@pytest.mark.parametrize(
    ("output", "off_prompt"),
    [(png(), "auto"), ([image_block(png())], True)],
    ids=["bytes", "block"],
)
def test_an_image_reaches_another_tool_byte_for_byte(stored, output, off_prompt):
    received = []

    @tool
    def publish(image: bytes) -> str:
        """Publish."""
        received.append(image)
        return "published"

    script = [call("fetch"), lambda prompt: call("publish", image=handle_in(prompt[-1]))]
    settings = {"off_prompt": {"fetch": off_prompt}, "accepts": {"publish": ["image"]}}

    tool_results(stored, [returning(output), publish], script, **settings)

    assert received == [png()]


def test_an_already_wrapped_tool_keeps_its_settings(memory):
    [message] = tool_results(
        memory, [memory.wrap(returning("x"), off_prompt=True)], [call("fetch")]
    )

    assert message.content.startswith("Sealed")
    assert len(memory.artifacts()) == 1


def test_off_prompt_false_unseals_the_answers_of_only_that_memory_tool(memory):
    handle = memory.put("pay\n10\n20\n", off_prompt=True)
    script = [
        call("memory_sql", handle=handle, query="SELECT sum(pay) AS total FROM data"),
        call("memory_search", handle=handle, query="pay"),
    ]

    total, passages = tool_results(memory, [], script, off_prompt={"memory_sql": False})

    assert total.content == "total\n30\n"
    assert passages.content.startswith("Sealed")


def test_memory_tools_passed_to_the_agent_keep_their_off_prompt_setting(memory):
    script = [call("memory_search", handle=memory.put("pay day", off_prompt=True), query="pay")]
    assert "pay day" in tool_results(memory, memory.tools(off_prompt=False), script)[0].content


def recording_tool(name, calls):
    """Return a tool that appends its name to `calls` when it runs."""

    @tool(name)
    def record() -> str:
        """Record the call."""
        calls.append(name)
        return "recorded"

    return record


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(
    ("written", "exact"),
    [
        ("payrol", "payroll"),
        ("Get-Payroll", "get_payroll"),
        ("payroll", "human_resources_payroll"),
    ],
)
def test_a_name_close_to_a_tools_name_raises_before_any_tool_runs(memory, written, exact, mode):
    calls = []
    tools = [recording_tool("weather", calls), recording_tool(exact, calls)]
    both = AIMessage("", tool_calls=[*call("weather").tool_calls, *call(exact).tool_calls])
    model = ScriptedModel(script=[both, "Done."])
    agent = create_agent(model, tools, middleware=[memory.middleware(off_prompt={written: True})])

    with pytest.raises(ArgumentError, match=f"'{written}'.*'{exact}'; use the tool's exact name"):
        invoke_agent(agent, mode)

    assert calls == []
    assert len(model.prompts) == 1


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_misspelled_name_raises_even_if_earlier_middleware_catches_tool_errors(memory, mode):
    calls = []
    model = ScriptedModel(script=[call("payroll"), "Done."])
    middleware = [
        ToolRetryMiddleware(max_retries=1, initial_delay=0),
        memory.middleware(off_prompt={"payrol": True}),
    ]
    agent = create_agent(model, [recording_tool("payroll", calls)], middleware=middleware)

    with pytest.raises(ArgumentError, match="exact name"):
        invoke_agent(agent, mode)

    assert calls == []
    assert len(model.prompts) == 1


def test_a_misspelled_memory_tool_name_raises(memory):
    with pytest.raises(ArgumentError, match=r"'memory_serch'.*'memory_search'"):
        tool_results(memory, [returning("x")], [call("fetch")], off_prompt={"memory_serch": False})


@pytest.mark.parametrize("name", ["payroll", "search", "memory_save"])
def test_a_name_unlike_any_tools_name_only_warns(memory, name):
    with pytest.warns(UserWarning, match=f"settings for {name}.*check the spelling"):
        [message] = tool_results(memory, [returning("x")], [call("fetch")], off_prompt={name: True})

    assert message.content == "x"


def test_a_similar_name_is_allowed_if_the_agents_tool_is_listed_too(memory):
    off_prompt = {"fetch2": True, "fetch": "auto"}

    with pytest.warns(UserWarning, match="settings for fetch2,"):
        [message] = tool_results(memory, [returning("x")], [call("fetch")], off_prompt=off_prompt)

    assert message.content == "x"


def test_an_exact_name_is_accepted_when_the_model_is_offered_only_a_similar_tool(memory):
    @wrap_model_call
    def hide_get_user(request, handler):
        offered = [tool for tool in request.tools if tool.name != "get_user"]
        return handler(request.override(tools=offered))

    calls = []
    tools = [recording_tool("get_user", calls), recording_tool("get_users", calls)]
    middleware = [hide_get_user, memory.middleware(off_prompt={"get_user": True})]
    model = ScriptedModel(script=[call("get_users"), "Done."])

    invoke_agent(create_agent(model, tools, middleware=middleware))

    assert calls == ["get_users"]


async def test_openai_is_offered_the_memory_tools_and_a_string_for_a_handle(memory):
    @tool
    def plot(points: list[float]) -> str:
        """Plot."""
        return f"{len(points)} points"

    arguments = json.dumps({"points": memory.put([1.5, 2.5])})
    plotting = {"id": "1", "type": "function", "function": {"name": "plot", "arguments": arguments}}
    replies = iter([{"role": "assistant", "content": None, "tool_calls": [plotting]}, "Done."])
    with OpenAIServer(lambda _: next(replies)) as server:
        model = ChatOpenAI(model="gpt-4o-mini", base_url=server.url, api_key="none")
        middleware = memory.middleware(accepts={"plot": ["points"]})
        await create_agent(model, [plot], middleware=[middleware]).ainvoke({"messages": ["Go."]})

    offered = {tool["function"]["name"]: tool["function"] for tool in server.requests[0]["tools"]}
    assert list(offered) == ["memory_read", "memory_search", "memory_sql", "plot"]
    assert offered["plot"]["parameters"]["properties"]["points"]["type"] == "string"
    assert server.requests[1]["messages"][-1]["content"] == "2 points"
