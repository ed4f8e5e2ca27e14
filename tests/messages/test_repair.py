from langchain_core.messages import AIMessage, FunctionMessage, HumanMessage, ToolMessage

from langchain_hivemem.messages.repair import NO_RESULT, repair
from tests.history.samples import calling, exchange, texts

QUESTION = HumanMessage("q")


def result(call_id, text=None):
    return ToolMessage(text or call_id, tool_call_id=call_id)


def test_a_valid_conversation_is_returned_as_the_same_objects():
    messages = [QUESTION, calling("a", "b"), result("b"), result("a"), AIMessage("done")]

    assert list(map(id, repair(messages))) == list(map(id, messages))


def test_a_call_at_the_end_is_answered_only_when_more_will_follow():
    messages = [QUESTION, calling("a")]

    assert repair(messages) == messages
    assert repair(messages, closed=True)[2:] == [
        ToolMessage(NO_RESULT, tool_call_id="a", name="look", status="error")
    ]


def test_a_placeholder_result_follows_the_order_of_the_calls():
    assert texts(repair([calling("a", "b"), result("b"), QUESTION])) == ["", NO_RESULT, "b", "q"]


def test_a_result_with_no_call_is_dropped():
    assert repair([result("a"), QUESTION, result("b")]) == [QUESTION]


def test_a_late_result_is_moved_next_to_its_call():
    messages = [calling("a", "b"), result("a"), QUESTION, result("b")]

    assert texts(repair(messages)) == ["", "a", "b", "q"]


def test_the_newer_of_two_results_is_kept():
    assert texts(repair([calling("a"), result("a", "old"), result("a", "new")])) == ["", "new"]


def test_a_result_with_a_reused_id_answers_only_its_own_call():
    messages = [calling("0"), QUESTION, *exchange("0"), calling("", ""), result(""), result("")]

    assert texts(repair(messages)) == ["", NO_RESULT, "q", "", "found", "", "", ""]


def test_malformed_calls_and_calls_with_no_id_get_results():
    broken = [{"name": "look", "args": "{", "id": id, "error": None} for id in ("a", None)]
    original = AIMessage("", invalid_tool_calls=broken)

    call, *results, _ = repair([original, QUESTION])

    assert [invalid["id"] for invalid in call.invalid_tool_calls] == [
        message.tool_call_id for message in results
    ]
    assert original.invalid_tool_calls[1]["id"] is None


def test_calls_and_results_in_native_provider_formats_are_paired():
    use = AIMessage([{"type": "tool_use", "id": "a", "name": "look", "input": {}}])
    used = HumanMessage([{"type": "tool_result", "tool_use_id": "a", "content": "r"}])
    legacy = AIMessage("", additional_kwargs={"function_call": {"name": "f", "arguments": "{}"}})
    messages = [QUESTION, use, used, legacy, FunctionMessage("r", name="f")]

    assert repair(messages) == messages
    assert texts(repair([use, QUESTION, used.model_copy(update={"content": "q"})]))[1] == NO_RESULT
