"""Properties that hold for every conversation and every combination of options."""

from copy import deepcopy

import pytest
from hypothesis import assume, given, settings
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_hivemem import HiveChatMessageHistory, MessageWindow
from langchain_hivemem.messages.images import count_images
from langchain_hivemem.messages.turns import starts_turn
from tests.history.conversations import conversations, options
from tests.history.samples import count_message_tokens
from tests.support.openai_server import OpenAIServer
from tests.support.versions import needs


def call_ids(message):
    calls = message.tool_calls + message.invalid_tool_calls if message.type == "ai" else []
    return sorted(call["id"] for call in calls)


def assert_ordered(window):
    """Check that system messages come first and each tool call is followed by its results."""
    body = [message for message in window if not isinstance(message, SystemMessage)]
    assert window[len(window) - len(body) :] == body
    pending, has_human = [], False
    for message in body:
        if isinstance(message, ToolMessage):
            pending.remove(message.tool_call_id)
            assert count_images(message) == 0
        else:
            assert not pending
            pending = call_ids(message)
            has_human = has_human or isinstance(message, HumanMessage)
            assert has_human or not pending
    assert not pending


def assert_server_calls_are_paired(sent):
    """Check that each server call has its result, with only tool results in between.

    A call in the last reply may still be pending.
    """
    pending = set()
    for message in sent:
        blocks = message["content"] if isinstance(message["content"], list) else [{"type": "text"}]
        if pending and message["role"] != "assistant":
            assert {block["type"] for block in blocks} == {"tool_result"}
        for block in blocks:
            if block["type"] == "server_tool_use":
                pending.add(block["id"])
            elif block["type"] == "web_search_tool_result":
                pending.remove(block["tool_use_id"])
    assert all(repr(call_id) in str(sent[-2:]) for call_id in pending)


def question(messages):
    return next(message for message in reversed(messages) if starts_turn(message))


def newest_calls(messages):
    turn = messages[messages.index(question(messages)) :]
    return next((call_ids(message) for message in reversed(turn) if call_ids(message)), [])


@settings(max_examples=300)
@given(conversations(), options)
def test_a_window_is_valid_within_its_limits_and_idempotent(messages, options):
    before = deepcopy(messages)
    window = MessageWindow(**options)

    trimmed = window.invoke(messages)

    assert messages == before
    assert_ordered(trimmed)
    assert question(trimmed).id == question(messages).id
    assert newest_calls(trimmed) == newest_calls(messages)
    assert all(message.content in [m.content for m in trimmed] for message in options["preserve"])
    if options["max_tokens"]:
        assert count_message_tokens(trimmed) <= options["max_tokens"]
    if options["max_images"] is not None or not options["keep_images"]:
        assert sum(map(count_images, trimmed)) <= (options["keep_images"] and options["max_images"])
    assert window.invoke(trimmed) == trimmed


@settings(max_examples=100)
@given(conversations(), options)
def test_only_required_messages_exceed_capacity(messages, options):
    capacity = options["capacity"] or 5
    window = MessageWindow(**options | {"capacity": capacity, "preserve": []}).invoke(messages)
    body = [message for message in window if not isinstance(message, SystemMessage)]

    if len(window) > capacity:
        assert body[0].id == question(messages).id
        assert sum(isinstance(message, AIMessage) for message in body) <= 2
        assert sum(bool(call_ids(message)) for message in body) <= 1
    if options["start_on"] == "human" and not starts_turn(body[0]):
        assert "question 0" in [message.id for message in body]


@settings(max_examples=60)
@given(conversations(), options)
def test_a_history_that_discards_old_messages_still_returns_a_valid_window(messages, options):
    history = HiveChatMessageHistory(window=MessageWindow(**options))
    for message in messages:
        history.add_message(message)

    assert_ordered(history.messages)
    assert question(history.messages).id == question(messages).id


@settings(max_examples=40)
@given(conversations(), options)
def test_a_stored_history_returns_the_same_window_as_a_list(messages, options):
    window = MessageWindow(**options | {"keep_images": True})
    with HiveChatMessageHistory("s", ":memory:", window=window) as history:
        history.add_messages(messages)

        assert history.messages == window.invoke(messages)


@pytest.fixture(scope="module")
def openai():
    from langchain_openai import ChatOpenAI

    with OpenAIServer() as server:
        yield server, ChatOpenAI(model="gpt-4o-mini", base_url=server.url, api_key="none")


@settings(max_examples=100)
@given(conversations(), options)
def test_openai_accepts_every_window(openai, messages, options):
    server, model = openai

    assert (MessageWindow(**options) | model).invoke(messages).text == "OK."
    assert server.refusals == []


@needs("langchain-anthropic", "1.9.3")
@settings(max_examples=120)
@given(conversations(claude=True), options)
def test_claude_is_sent_every_result_first_in_the_message_after_its_call(messages, options):
    from langchain_anthropic.chat_models import _format_messages

    window = MessageWindow(**options).invoke(messages)
    system, sent = _format_messages(window, model="claude", mid_conversation_system_messages=True)

    assert "tool_addition" not in str(system)
    assert_server_calls_are_paired(sent)
    pending = []
    for message in sent:
        blocks = message["content"] if isinstance(message["content"], list) else []
        results = [block for block in blocks if block["type"] == "tool_result"]
        assert sorted(block["tool_use_id"] for block in results) == pending
        assert blocks[: len(results)] == results
        pending = sorted(block["id"] for block in blocks if block["type"] == "tool_use")
    assert pending == []


@settings(max_examples=60)
@given(conversations(), options)
def test_bedrock_is_sent_a_user_turn_first_and_every_call_before_its_results(messages, options):
    from langchain_aws.chat_models.bedrock_converse import _messages_to_bedrock

    # Bedrock's LangChain model rejects image URLs and omits malformed tool calls.
    assume(not any(getattr(message, "invalid_tool_calls", None) for message in messages))
    window = MessageWindow(**options | {"keep_images": False, "start_on": "human"})
    sent, _ = _messages_to_bedrock(window.invoke(messages))

    def ids(kind):
        blocks_by_message = (
            [block[kind] for block in message["content"] if kind in block] for message in sent
        )
        return [sorted(block["toolUseId"] for block in blocks) for blocks in blocks_by_message]

    assert [message["role"] for message in sent] == (["user", "assistant"] * len(sent))[: len(sent)]
    assert [[], *ids("toolUse")] == [*ids("toolResult"), []]


@settings(max_examples=60)
@given(conversations(), options)
def test_gemini_is_sent_every_call_after_a_user_turn_and_before_its_results(messages, options):
    from langchain_google_genai.chat_models import _parse_chat_history

    # Gemini's LangChain model would download image URLs, so images are removed.
    window = MessageWindow(**options | {"keep_images": False}).invoke(messages)
    _, sent = _parse_chat_history(window, model="gemini-3-pro")

    calls = [sum(bool(part.function_call) for part in message.parts) for message in sent]
    results = [sum(bool(part.function_response) for part in message.parts) for message in sent]
    assert [0, *calls] == [*results, 0]
    assert not any(calls[: [message.role for message in sent].index("user")])
