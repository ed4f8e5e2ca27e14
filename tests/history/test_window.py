"""`MessageWindow`: which messages it keeps, and the input and options that it accepts."""

import logging

import pytest
from langchain_core.messages import (
    AIMessage,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)
from langchain_core.prompts import ChatPromptTemplate

from langchain_hivemem import HiveChatMessageHistory, HiveMemError, MessageWindow
from langchain_hivemem.history import conversation
from langchain_hivemem.history.selection import opening_message
from langchain_hivemem.messages.images import size_of
from langchain_hivemem.messages.repair import NO_RESULT
from langchain_hivemem.messages.turns import starts_turn
from tests.history.samples import calling, chat, exchange, image, replayed, texts
from tests.support.models import ScriptedModel
from tests.support.processes import run_python


def test_a_conversation_that_fits_is_unchanged():
    messages = [SystemMessage("s"), AIMessage("Hello"), HumanMessage("q"), *exchange("a")]

    assert MessageWindow(capacity=5, max_tokens=100, start_on=None).invoke(messages) == messages
    assert MessageWindow(capacity=3, max_tokens=100).invoke(messages[2:]) == messages[2:]


def test_capacity_counts_preserved_messages():
    window = MessageWindow(capacity=5, preserve=[SystemMessage("s")])

    assert texts(window.invoke(chat(5))) == ["s", "q3", "a3", "q4", "a4"]


@pytest.mark.parametrize(("start_on", "first"), [("human", "q3"), (None, "a2")])
def test_start_on_decides_the_first_message_after_trimming(start_on, first):
    assert MessageWindow(capacity=5, start_on=start_on).invoke(chat(5))[0].text == first


@pytest.mark.parametrize("capacity", [3, 4])
def test_a_tool_call_and_its_result_are_dropped_together(capacity):
    messages = [HumanMessage("q0"), *exchange("a"), AIMessage("a0"), HumanMessage("q1")]

    assert texts(MessageWindow(capacity=capacity, start_on=None).invoke(messages)) == ["a0", "q1"]


def test_the_question_is_kept_after_thirty_tool_exchanges():
    messages = [HumanMessage("q"), *(m for n in range(30) for m in exchange(f"c{n}", f"r{n}"))]

    assert MessageWindow(capacity=10).invoke(messages) == [messages[0], *messages[-8:]]


def test_the_question_and_the_newest_exchange_may_exceed_capacity():
    results = [ToolMessage("r", tool_call_id=id) for id in "abc"]
    turn = [HumanMessage("q"), calling(*"abc"), *results]

    assert MessageWindow(capacity=2).invoke(chat(2) + turn) == turn


def test_results_that_exceed_capacity_keep_their_answer():
    turn = [HumanMessage("q"), *exchange("a"), AIMessage("answer")]

    assert MessageWindow(capacity=3).invoke(chat(2) + turn) == turn


def test_a_cancelled_call_gets_a_result_once_the_user_writes_again():
    window = MessageWindow().invoke([HumanMessage("q"), calling("a"), HumanMessage("Stop.")])

    assert texts(window) == ["q", "", NO_RESULT, "Stop."]


def test_a_human_message_is_added_before_calls_that_have_none():
    window = MessageWindow(capacity=3).invoke([*exchange("a"), *exchange("b", "newest")])

    assert [message.type for message in window] == ["human", "ai", "tool"]
    assert window[-1].text == "newest"


def test_a_preserved_task_serves_as_the_question():
    window = MessageWindow(capacity=3, preserve=["Do it."]).invoke(exchange("a") + exchange("b"))

    assert window == [HumanMessage("Do it."), *exchange("b")]


def test_a_window_is_empty_only_when_its_input_is():
    assert MessageWindow(capacity=1).invoke([]) == []
    replies = [AIMessage("a"), AIMessage("b")]
    assert MessageWindow(capacity=1, start_on=None).invoke(replies) == [AIMessage("b")]
    assert texts(MessageWindow(capacity=1).invoke(replies)) == [opening_message().text, "b"]
    assert MessageWindow().invoke([ToolMessage("r", tool_call_id="a")])[0].type == "human"


def test_a_human_message_is_added_if_dropping_orphan_results_leaves_only_system_messages():
    window = MessageWindow().invoke([SystemMessage("s"), ToolMessage("r", tool_call_id="a")])

    assert [message.type for message in window] == ["system", "human"]
    assert texts(MessageWindow().invoke([SystemMessage("s")])) == ["s"]


def test_preserved_images_are_scaled_and_checked_like_other_images():
    example = HumanMessage([image(), image(b"damaged")])

    [kept] = MessageWindow(preserve=[example], max_image_side=32).invoke([])

    assert size_of(kept.content[0]) == (32, 24)
    assert "damaged" in kept.content[1]["text"]


def test_leading_system_messages_always_stay():
    messages = [SystemMessage("s1"), ChatMessage("s2", role="developer"), *chat(3), "q"]

    assert texts(MessageWindow(capacity=1).invoke(messages)) == ["s1", "s2", "q"]


def test_a_later_system_message_is_at_the_head_while_its_turn_stays():
    messages = [*chat(1), SystemMessage("s"), "q1", AIMessage("a1"), "q2"]

    assert texts(MessageWindow(capacity=4).invoke(messages)) == ["s", "q1", "a1", "q2"]
    assert texts(MessageWindow(capacity=3).invoke(messages)) == ["q2"]


def test_a_repeated_system_message_appears_once():
    messages = [SystemMessage("s", id="1"), *chat(1), SystemMessage("s", id="2"), "q1"]
    window = MessageWindow(capacity=4, preserve=[("system", "s")])

    assert texts(window.invoke(messages)) == ["s", "q0", "a0", "q1"]


@pytest.mark.parametrize("capacity", [None, 2])
def test_a_daily_job_gets_todays_system_message_at_the_head(capacity):
    messages = [*replayed(chat(1), day=1), SystemMessage("today"), HumanMessage("q")]

    window = MessageWindow(capacity=capacity).invoke(messages)

    assert [message.text for message in window if message.type == "system"] == ["today"]
    assert window[0].text == "today"


def test_each_replayed_turn_shows_its_date():
    listed = [HumanMessage([{"type": "text", "text": "q"}]), AIMessage("a")]
    messages = [*replayed(chat(1), day=1), *replayed(listed, day=2), HumanMessage("now")]

    assert texts(MessageWindow().invoke(messages)) == [
        "[Earlier conversation, Sunday 2026-03-01]\nq0",
        "a0",
        "[Earlier conversation, Monday 2026-03-02]q",
        "a",
        "now",
    ]


def test_a_replayed_turn_with_no_human_message_shows_its_date_too():
    window = MessageWindow().invoke([*replayed([AIMessage("report")], day=1), "now"])

    assert window[0].text.startswith("[Earlier conversation, Sunday 2026-03-01]")
    assert texts(window[1:]) == ["report", "now"]


def test_dropping_replayed_turns_logs_a_warning(caplog):
    messages = [*replayed(chat(2), day=1), HumanMessage("now")]

    MessageWindow(capacity=5).invoke(messages)
    MessageWindow(capacity=3).invoke(chat(3))
    assert not caplog.records

    MessageWindow(capacity=3).invoke(messages)
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    assert "(capacity=3) dropped replayed turns" in record.getMessage()


def test_step_keeps_the_start_of_the_window_stable():
    window = MessageWindow(capacity=12, step=6)

    firsts = [window.invoke([*chat(turns), "q"])[0].text for turns in range(5, 13)]

    assert firsts == ["q0", "q3", "q3", "q3", "q6", "q6", "q6", "q9"]


def test_step_works_within_one_long_turn():
    steps = [message for n in range(12) for message in exchange(f"c{n}", f"r{n}")]
    window = MessageWindow(capacity=11, step=6)

    firsts = [window.invoke(["q", *steps[: 2 * count]])[2].text for count in range(7, 12)]

    assert firsts == ["r3", "r6", "r6", "r6", "r9"]


def test_a_window_reads_only_the_ends_of_a_long_history():
    messages = [*chat(1), *[object()] * 10_000, *chat(10)]

    assert MessageWindow(capacity=4).invoke(messages) == messages[-4:]


@pytest.mark.parametrize("later", [[], ["next"]], ids=["newest turn", "older turn"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_window_reads_only_the_ends_of_a_long_turn(later, stored, monkeypatch):
    replies = [AIMessage(f"a{n}") for n in range(1000)]
    messages = ["q", *replies[:500], SystemMessage("s"), *replies[500:], *later]
    history = HiveChatMessageHistory("s", ":memory:", capacity=10)
    history.add_messages(messages if stored else [])
    read = []
    monkeypatch.setattr(conversation, "starts_turn", lambda m: read.append(m) or starts_turn(m))

    window = (
        history.messages if stored else MessageWindow(capacity=10, start_on=None).invoke(messages)
    )

    assert texts(window) == ["s", *["q"][len(later) :], *texts(replies[-8:]), *later]
    assert 0 < len(read) < 200


def test_a_long_turn_that_fits_is_kept_whole():
    calls = calling(*map(str, range(100)))
    results = [ToolMessage("r", tool_call_id=str(n)) for n in range(100)]
    turn = [HumanMessage("q"), *(AIMessage(f"a{n}") for n in range(300)), calls, *results]

    assert MessageWindow().invoke(turn * 2) == turn * 2
    assert MessageWindow(capacity=1).invoke(turn) == [turn[0], calls, *results]


async def test_a_window_can_be_chained_between_a_prompt_and_a_model():
    prompt = ChatPromptTemplate([("system", "s"), ("placeholder", "{history}"), "{question}"])
    model = ScriptedModel(script=lambda messages: " ".join(texts(messages)))
    chain = prompt | MessageWindow(capacity=4) | model
    values = {"history": chat(3), "question": "q"}

    assert chain.invoke(values).text == "s q2 a2 q"
    assert (await chain.ainvoke(values)).text == "s q2 a2 q"
    assert [chunk.text async for chunk in chain.astream(values)] == ["s q2 a2 q"]
    assert texts(chain.batch([values, values])) == ["s q2 a2 q"] * 2


def test_messages_may_be_in_any_form_that_langchain_accepts():
    inputs = ({"role": "user", "content": "q"}, ("ai", "a"), "next")

    assert MessageWindow().invoke(inputs) == [
        HumanMessage("q"),
        AIMessage("a"),
        HumanMessage("next"),
    ]
    assert MessageWindow().invoke("text") == [HumanMessage("text")]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"messages": []}, r'pass state\["messages"\]'),
        (None, "not a NoneType"),
        (["q", 7], r"messages\[1\] is not a message"),
        ([("wizard", "q")], r"messages\[0\] is not a message.*wizard"),
        ([RemoveMessage("1")], "RemoveMessage"),
    ],
)
def test_invalid_input_raises_an_error_that_identifies_it(inputs, message):
    with pytest.raises(HiveMemError, match=message):
        MessageWindow().invoke(inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity must be a whole number of at least 1, not 0"),
        ({"max_tokens": "8000"}, "max_tokens .* not '8000'"),
        ({"max_images": -1}, "max_images .* not -1"),
        ({"max_image_side": 0.5}, "max_image_side .* not 0.5"),
        ({"step": None}, "step .* not None"),
        ({"keep_images": 2}, "use max_images"),
        ({"start_on": "ai"}, "start_on .* not 'ai'"),
        ({"token_counter": 4}, "token_counter must be"),
        ({"capacity": 5, "preserve": chat(3)}, "preserve holds 6 messages but capacity is 5"),
    ],
)
def test_an_invalid_option_raises_an_error_that_shows_its_value(options, message):
    with pytest.raises(HiveMemError, match=message) as raised:
        MessageWindow(**options)
    assert isinstance(raised.value, ValueError)


def test_repr_shows_the_options_that_differ_from_the_defaults():
    assert repr(MessageWindow(capacity=8, step=2)) == "MessageWindow(capacity=8, step=2)"


def test_a_window_and_a_history_import_no_heavy_library_and_emit_no_warning(real_tokenizer, folder):
    loaded = run_python(
        """
        import sys, warnings
        from langchain_hivemem import HiveChatMessageHistory, MessageWindow

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            MessageWindow(max_tokens=100).invoke(["q"])
            history = HiveChatMessageHistory("s", sys.argv[1])
            history.add_user_message("q")
            history.messages
            print("PIL" in sys.modules, "langchain.agents" in sys.modules)
            MessageWindow().middleware()
        print(caught, {"chromadb", "onnxruntime", "duckdb", "openai"} & set(sys.modules))
        """,
        folder,
    )

    assert loaded.splitlines() == ["False False", "[] set()"]
