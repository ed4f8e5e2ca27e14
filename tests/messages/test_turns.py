from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, SystemMessage

from langchain_hivemem.messages.turns import split_turns
from tests.history.samples import calling, chat


def test_a_turn_runs_from_one_human_message_to_the_next():
    opening, last = [SystemMessage("s"), AIMessage("Hello")], [ChatMessage("q", role="user")]

    assert split_turns(opening + chat(1) + last) == [opening, chat(1), last]
    assert split_turns([]) == []


def test_a_human_message_that_holds_a_tool_result_starts_no_turn():
    result = HumanMessage([{"type": "tool_result", "tool_use_id": "a", "content": "r"}])

    assert len(split_turns([HumanMessage("q"), calling("a"), result])) == 1
