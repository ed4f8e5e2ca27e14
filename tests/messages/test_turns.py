import pytest
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)

from langchain_hivemem.messages.turns import speaker_role, split_turns
from tests.history.samples import calling, chat


def test_a_turn_runs_from_one_human_message_to_the_next():
    opening, last = [SystemMessage("s"), AIMessage("Hello")], [ChatMessage("q", role="user")]

    assert split_turns(opening + chat(1) + last) == [opening, chat(1), last]
    assert split_turns([]) == []


def test_a_human_message_that_holds_a_tool_result_starts_no_turn():
    result = HumanMessage([{"type": "tool_result", "tool_use_id": "a", "content": "r"}])

    assert len(split_turns([HumanMessage("q"), calling("a"), result])) == 1


@pytest.mark.parametrize(
    ("message", "role"),
    [
        (HumanMessage("q"), "user"),
        (HumanMessage([{"type": "text", "text": "q"}]), "user"),
        (ChatMessage("q", role="user"), "user"),
        (ChatMessage("q", role="human"), "user"),
        (AIMessage("a"), "assistant"),
        (AIMessageChunk("a"), "assistant"),
        (calling("a"), "assistant"),
        (ChatMessage("a", role="assistant"), "assistant"),
        (ChatMessage("a", role="critic"), "assistant"),
    ],
)
def test_speaker_role_tells_the_user_from_the_model(message, role):
    assert speaker_role(message) == role


@pytest.mark.parametrize(
    "message",
    [
        SystemMessage("s"),
        *(ChatMessage("s", role=role) for role in ("system", "developer", "tool", "function")),
        ToolMessage("r", tool_call_id="a"),
        FunctionMessage("r", name="f"),
        RemoveMessage("id"),
        HumanMessage([{"type": "tool_result", "tool_use_id": "a", "content": "r"}]),
        HumanMessage("q", additional_kwargs={"lc_source": "summarization"}),
        HumanMessage("q", additional_kwargs={"lc_source": "hivemem_tool_images"}),
        AIMessage("a", additional_kwargs={"lc_source": "other_middleware"}),
        HumanMessage("q", id="replayed-1"),
        AIMessage("a", response_metadata={"replayed_from": {"thread_id": "t"}}),
    ],
)
def test_system_tool_replayed_and_middleware_messages_have_no_speaker(message):
    assert speaker_role(message) is None
