"""Which of Claude's thinking blocks a window keeps."""

import hashlib
import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from langchain_hivemem import HiveChatMessageHistory, MessageWindow
from langchain_hivemem.history.trimming import has_thinking
from tests.history.samples import calling, exchange, image, replayed, thinking, words
from tests.support.models import ScriptedModel, call

THREAD = {"configurable": {"thread_id": "1"}}


def thinking_kept(window):
    """Return whether each AI message in `window` still has its thinking blocks."""
    return [has_thinking(message) for message in window if isinstance(message, AIMessage)]


def test_thinking_is_kept_if_nothing_before_it_changed():
    messages = [SystemMessage("s"), HumanMessage("q"), thinking(), HumanMessage("next")]

    assert MessageWindow(capacity=9, max_tokens=500).invoke(messages) == messages


@pytest.mark.parametrize(
    ("options", "middle", "expected"),
    [
        ({"capacity": 3}, ["q"], [False]),
        ({"keep_images": False}, [HumanMessage([image()])], [True, False]),
        ({"max_tokens": 300}, ["q", *exchange("a", words(900))], [True, False, False]),
        ({}, [SystemMessage("new"), "q"], [False, False]),
        ({}, [calling("a"), "q"], [True, False, False]),
    ],
    ids=["cut", "pruned", "stub", "system message", "repair"],
)
def test_thinking_after_a_change_is_removed(options, middle, expected):
    messages = ["first", thinking("a0"), *middle, thinking("a1"), "last"]

    window = MessageWindow(**options).invoke(messages)

    assert thinking_kept(window) == expected
    assert window[-2].text == "a1"


def test_thinking_is_removed_before_any_turn_is_dropped():
    long = thinking()
    long.content[0]["thinking"] = words(2000)

    window = MessageWindow(max_tokens=100).invoke(["q", long, "next"])

    assert (len(window), thinking_kept(window)) == (3, [False])


def test_gemini_signatures_and_openai_reasoning_survive_trimming():
    gemini = calling("a", content=thinking().content)
    gemini.response_metadata = {"model_provider": "google_genai"}
    gemini.additional_kwargs = {"__gemini_function_call_thought_signatures__": {"a": "c2ln"}}
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}
    openai = AIMessage([reasoning, "a"], response_metadata={"model_provider": "openai"})
    turn = [HumanMessage("q"), gemini, ToolMessage("r", tool_call_id="a"), openai]

    assert MessageWindow(capacity=4).invoke(["old", AIMessage("a"), *turn]) == turn


@pytest.mark.parametrize("session_id", [None, "s"])
def test_a_history_removes_thinking_after_dropping_turns_or_pruning_images(session_id, clock):
    history = HiveChatMessageHistory(session_id, lookback_days=0, clock=clock)
    history.add_messages(["old", thinking()])
    clock.advance(days=1)
    history.add_messages(["q", thinking()])
    assert thinking_kept(history.messages) == [False]
    history.clear()

    history.add_messages([HumanMessage([image()]), thinking()])
    assert thinking_kept(history.messages) == [True]
    history.prune_images()
    assert thinking_kept(history.messages) == [False]
    assert thinking_kept(history.transcript()) == [True]


def signature(messages):
    from langchain_anthropic.chat_models import _format_messages

    payload = json.dumps(_format_messages(messages, model="claude"))
    return hashlib.sha256(payload.encode()).hexdigest()


def claude(prompt):
    """Imitate Claude: sign thinking with its prompt, and reject a block whose prompt changed."""
    for index, message in enumerate(prompt):
        if has_thinking(message):
            assert message.content[0]["signature"] == signature(prompt[:index])
    reply = call("look") if prompt[-1].text.startswith("question") else AIMessage("")
    reply.content = thinking().content
    reply.content[0]["signature"] = signature(prompt)
    return reply


@tool
def look():
    """Look around."""
    return [{"type": "text", "text": words(200)}, image()]


@pytest.mark.parametrize(
    "options", [{}, {"capacity": 16, "step": 8}, {"max_tokens": 1500}, {"max_images": 2}]
)
def test_an_agent_sends_only_the_thinking_that_claude_accepts(options):
    @dynamic_prompt
    def notes(request):
        return f"Notes, version {len(request.messages) // 18}."

    model = ScriptedModel(script=claude)
    middleware = [notes, MessageWindow(**options).middleware()]
    agent = create_agent(model, [look], middleware=middleware, checkpointer=InMemorySaver())

    agent.invoke({"messages": [*replayed([HumanMessage("old")], day=1), "question"]}, THREAD)
    for _ in range(6):
        agent.invoke({"messages": ["question"]}, THREAD)

    assert thinking_kept(model.prompts[1]) == [True]
    assert not all(thinking_kept(model.prompts[-1]))
    assert any(thinking_kept(prompt)[-1] for prompt in model.prompts[-3:])
    assert all(thinking_kept(agent.get_state(THREAD).values["messages"]))
