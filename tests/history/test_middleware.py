"""A window as an agent's middleware."""

import json

import openai
import pytest
from langchain.agents import create_agent
from langchain_core.messages import SystemMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from langchain_hivemem import HiveMemError, MessageWindow
from langchain_hivemem.messages.tokens import count_tokens
from tests.history.samples import calling, chat, count_message_tokens, exchange, image, texts, words
from tests.support.models import ScriptedModel
from tests.support.openai_server import OpenAIServer, tool_call


@tool(description=words(300))
def screenshot():
    return [{"type": "text", "text": "The screen."}, image()]


def model_at(server):
    return ChatOpenAI(model="gpt-4o-mini", base_url=server.url, api_key="none")


def take_one_screenshot(body):
    return tool_call("screenshot") if len(body["messages"]) == 1 else "It is teal."


async def test_the_model_sees_the_window_and_the_state_keeps_every_message():
    model = ScriptedModel(script=["sync", "async"])
    agent = create_agent(
        model, system_prompt="s", middleware=[MessageWindow(capacity=3).middleware()]
    )
    inputs = {"messages": [SystemMessage("s"), *chat(4), "q"]}

    states = [agent.invoke(inputs), await agent.ainvoke(inputs)]

    assert [texts(prompt) for prompt in model.prompts] == [["s", "q3", "a3", "q"]] * 2
    assert [len(state["messages"]) for state in states] == [11, 11]


def test_the_budget_covers_the_system_prompt_and_the_tool_schemas():
    with OpenAIServer() as server:
        window = MessageWindow(max_tokens=800).middleware()
        agent = create_agent(
            model_at(server), [screenshot], system_prompt=words(300), middleware=[window]
        )
        agent.invoke({"messages": [*chat(100), "q"]})

    [request] = server.requests
    messages = MessageWindow().invoke(request["messages"])
    assert 770 < count_message_tokens(messages) + count_tokens(json.dumps(request["tools"])) <= 800


def test_the_budget_covers_the_schema_of_a_structured_response():
    class Report(BaseModel):
        text: str = Field(description=words(300))

    window = MessageWindow(max_tokens=200).middleware()
    agent = create_agent(ScriptedModel(script=[]), response_format=Report, middleware=[window])

    with pytest.raises(HiveMemError, match=r"max_tokens is 200.* 3\d\d for system messages"):
        agent.invoke({"messages": ["q"]})


@pytest.mark.parametrize("stream_mode", ["values", "messages"])
def test_an_image_from_a_tool_is_sent_to_openai_in_a_user_message(stream_mode):
    with OpenAIServer(take_one_screenshot) as server:
        agent = create_agent(
            model_at(server), [screenshot], middleware=[MessageWindow().middleware()]
        )
        list(agent.stream({"messages": ["What is on the screen?"]}, stream_mode=stream_mode))

    last_message = server.requests[-1]["messages"][-1]
    assert server.refusals == []
    assert last_message["role"] == "user"
    assert last_message["content"][-1]["image_url"]["url"].endswith(image()["base64"])


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (["q", exchange("a")[1]], "a tool result without its call"),
        (["q", calling("a"), "again"], "tool calls without their results"),
        (["q", *exchange("a", [image()])], "image_url in a tool message"),
    ],
)
def test_the_window_repairs_requests_that_the_mock_openai_server_rejects(messages, reason):
    with OpenAIServer() as server:
        with pytest.raises(openai.BadRequestError, match=reason):
            model_at(server).invoke(messages)

        assert (MessageWindow() | model_at(server)).invoke(messages).text == "OK."
