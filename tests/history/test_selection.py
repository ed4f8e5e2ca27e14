"""The order in which a window shrinks and drops messages to fit its token budget."""

from itertools import pairwise

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_hivemem import HiveMemError, MessageWindow
from langchain_hivemem.messages.images import count_images
from tests.history.samples import (
    HANDLE,
    calling,
    chat,
    count_message_tokens,
    exchange,
    image,
    replayed,
    texts,
    words,
)

STUB = "[Old tool result removed.]"


def turn(number, result, answer="answer"):
    return [HumanMessage(f"q{number}"), *exchange(f"c{number}", result), AIMessage(answer)]


def turns(count, result):
    return [message for number in range(count) for message in turn(number, result)]


def results(window):
    return [message.text for message in window if isinstance(message, ToolMessage)]


def test_a_budget_that_is_met_exactly_changes_nothing():
    messages = turns(3, words(50))
    exact = count_message_tokens(messages)

    assert MessageWindow(max_tokens=exact).invoke(messages) == messages
    assert MessageWindow(max_tokens=exact - 1).invoke(messages) != messages


def test_the_oldest_results_shrink_first_and_no_more_than_needed():
    window = MessageWindow(max_tokens=1300).invoke([*turns(4, words(500)), "q"])

    assert results(window) == [STUB, STUB, words(500), words(500)]
    assert len(window) == 17


def test_a_stub_keeps_the_handles_and_a_short_result_is_not_stubbed():
    messages = [*turn(0, "sunny"), *turn(1, f"{words(500)} {HANDLE} {words(500)} {HANDLE}"), "q"]

    assert results(MessageWindow(max_tokens=200).invoke(messages)) == [
        "sunny",
        f"[Old tool result removed. Handles: {HANDLE}]",
    ]


def test_the_oldest_turns_are_dropped_when_stubs_are_not_enough():
    window = MessageWindow(max_tokens=100).invoke([*turns(9, words(500)), "q"])

    assert texts(window) == ["q7", "", STUB, "answer", "q8", "", STUB, "answer", "q"]


def test_dropping_a_huge_old_message_does_not_stub_later_results():
    messages = [HumanMessage(words(5000)), AIMessage("a"), *turns(2, words(100)), "q"]

    assert results(MessageWindow(max_tokens=1000).invoke(messages)) == [words(100)] * 2


def test_the_newest_results_are_shortened_last_and_fill_the_budget():
    long = f"START {words(3000)} {HANDLE} {words(3000)} END"
    newest = [ToolMessage(long, tool_call_id="a"), ToolMessage("short", tool_call_id="b")]

    window = MessageWindow(max_tokens=500).invoke([*chat(2), "q", calling("a", "b"), *newest])

    cut, short = results(window)
    assert (window[0].text, short) == ("q", "short")
    assert cut.startswith("START")
    assert cut.endswith("END")
    assert f"characters cut to fit the prompt. Handles: {HANDLE}]" in cut
    assert 480 <= count_message_tokens(window) <= 500


def test_a_result_of_fifty_megabytes_is_shortened(real_tokenizer):
    window = MessageWindow(max_tokens=500).invoke(["q", *exchange("a", "x" * 50_000_000)])

    assert count_message_tokens(window) <= 500


@pytest.mark.parametrize(
    "block", [image(), {"type": "file", "base64": "AAAA" * 9000, "mime_type": "application/pdf"}]
)
def test_the_newest_result_loses_its_media_only_when_nothing_else_helps(block):
    messages = ["q", *exchange("a", [{"type": "text", "text": words(5000)}, block])]

    roomy, tight = (MessageWindow(max_tokens=size).invoke(messages) for size in (2000, 150))

    assert block in roomy[-1].content
    assert "base64" not in str(tight)
    assert count_message_tokens(tight) <= 150


def test_an_old_tool_image_is_removed_when_its_result_is_stubbed():
    messages = [*turn(0, [image()]), *turn(1, [image()]), "q"]

    window = MessageWindow(max_tokens=500).invoke(messages)

    assert [count_images(message) for message in window] == [0] * 8 + [1, 0, 0]


def test_a_result_in_anthropics_native_format_is_stubbed_in_that_format():
    result = {"type": "tool_result", "tool_use_id": "a", "content": words(500)}
    messages = ["q", calling("a"), HumanMessage([result]), AIMessage("a"), "next"]

    assert MessageWindow(max_tokens=100).invoke(messages)[2].content == [result | {"content": STUB}]


def test_an_answer_that_cannot_fit_is_dropped_without_an_error():
    messages = turn(0, "found", answer=words(500))

    assert MessageWindow(max_tokens=100).invoke(messages) == messages[:3]


def test_a_week_of_replayed_answers_is_kept_by_stubbing_their_tool_results(real_tokenizer, caplog):
    days = [replayed(turn(day, words(1900), f"{day} {words(749)}"), day) for day in range(1, 8)]
    messages = [*(message for day in days for message in day), *turn(8, words(1900))[:3]]

    window = MessageWindow(max_tokens=8000).invoke(messages)

    assert [day[-1] in window for day in days] == [True] * 7
    assert window[-1] == messages[-1]
    assert not caplog.records


def test_step_reduces_how_often_stubs_change_the_prompt():
    def changes(step):
        window = MessageWindow(max_tokens=3500, step=step)
        prompts = [window.invoke([*turns(count, words(300)), "q"]) for count in range(12, 24)]
        return sum(old[:-1] != new[: len(old) - 1] for old, new in pairwise(prompts))

    assert changes(step=1) == 11
    assert changes(step=16) <= 4


def test_a_budget_too_small_for_the_required_messages_reports_the_token_counts():
    messages = [SystemMessage(words(1000)), *chat(2), HumanMessage(words(300))]

    with pytest.raises(HiveMemError, match=r"is 1,200.* 1,311 tokens: 304 .* 1,007 ") as raised:
        MessageWindow(max_tokens=1200).invoke(messages)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    ("counter", "budget", "kept"),
    [
        (len, 4, 4),
        (lambda messages: 10 + len(messages), 16, 6),
        (lambda messages: sum(len(message.text) for message in messages) // 4, 3, 6),
    ],
)
def test_the_budget_is_enforced_with_a_custom_token_counter(counter, budget, kept):
    window = MessageWindow(max_tokens=budget, token_counter=counter).invoke(chat(9))

    assert window == chat(9)[-kept:]


def test_a_token_counter_that_returns_none_raises_a_clear_error():
    with pytest.raises(HiveMemError, match="token_counter returned None"):
        MessageWindow(max_tokens=10, token_counter=lambda messages: None).invoke(["q"])


@pytest.mark.parametrize(
    "make_reply", [lambda text: ("ai", text), lambda t: {"role": "ai", "content": t}]
)
def test_old_replies_in_a_long_turn_are_not_converted(make_reply):
    replies = [make_reply(object()), *map(make_reply, ["a"] * 200)]

    assert texts(MessageWindow(capacity=2).invoke(["q", *replies])) == ["q", "a"]
