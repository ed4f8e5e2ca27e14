"""`HiveChatMessageHistory`, in memory and on both databases."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables.history import RunnableWithMessageHistory

from langchain_hivemem import HiveChatMessageHistory, HiveMemError, MessageWindow
from tests.history.samples import calling, chat, exchange, image, texts, words
from tests.support.models import ScriptedModel


@pytest.fixture(params=["unstored", "sqlite", "postgres"])
def new_history(request):
    fixture = {"sqlite": "folder", "postgres": "postgres_url"}.get(request.param)
    session_arguments = ("session", request.getfixturevalue(fixture)) if fixture else ()
    return lambda **options: HiveChatMessageHistory(*session_arguments, **options)


def test_a_history_shows_five_messages_by_default(new_history):
    history = new_history()
    history.update(chat(5))

    assert texts(history.messages) == ["a2", "q3", "a3", "q4", "a4"]


@pytest.mark.parametrize(
    "options",
    [{"capacity": None}, {"max_tokens": 999}, {"lookback_days": 1}, {"window": MessageWindow()}],
)
def test_any_other_limit_disables_the_default_capacity(options):
    history = HiveChatMessageHistory(**options)
    history.add_messages(chat(5))

    assert history.messages == chat(5)


async def test_preserved_messages_come_first_and_survive_clear(new_history):
    history = new_history(capacity=3, preserve=[SystemMessage("s")])
    await history.aadd_messages(chat(3))
    assert texts(await history.aget_messages()) == ["s", "q2", "a2"]

    await history.aclear()
    assert (texts(history.messages), history.transcript()) == (["s"], [])


def test_a_tool_call_is_kept_until_its_results_are_added(new_history):
    history = new_history(capacity=2)
    turn = [
        HumanMessage("q"),
        calling("a", "b"),
        *(ToolMessage(id, tool_call_id=id) for id in "ab"),
    ]
    for message in turn:
        history.add_message(message)

    assert history.messages == turn


def test_images_are_not_stored_when_keep_images_is_false(new_history):
    message = HumanMessage([image()])
    before = deepcopy(message)
    history = new_history(keep_images=False)

    history.add_message(message)

    assert texts(history.transcript()) == ["[Image removed.]"]
    assert message == before


def test_prune_images_removes_the_stored_images(new_history):
    history = new_history()
    history.add_messages([HumanMessage(["Look: ", image()]), *exchange("a", [image()])])

    history.prune_images()

    assert texts(history.transcript()) == ["Look: [Image removed.]", "", "[Image removed.]"]


def test_lookback_shows_the_turns_that_end_in_the_period(new_history, clock):
    history = new_history(lookback_days=1, clock=clock)
    history.add_messages([SystemMessage("s"), *chat(1), SystemMessage("hint"), "overnight"])
    clock.advance(days=1)
    history.add_ai_message("late answer")
    assert texts(history.messages) == ["s", "hint", "q0", "a0", "overnight", "late answer"]

    clock.advance(days=1, hours=14)
    assert texts(history.messages) == ["s", "hint", "overnight", "late answer"]

    clock.advance(hours=2)
    assert texts(history.messages) == ["s"]
    history.add_messages([SystemMessage("new"), "today"])
    assert texts(history.messages) == ["s", "new", "today"]


def test_a_message_over_the_budget_is_stored_and_raises_on_reading(new_history):
    history = new_history(max_tokens=50)
    history.add_user_message(words(100))

    with pytest.raises(HiveMemError, match="max_tokens is 50"):
        _ = history.messages
    assert texts(history.transcript()) == [words(100)]

    history.add_user_message("shorter")
    assert texts(history.messages) == ["shorter"]


def test_concurrent_threads_do_not_lose_or_interleave_turns(new_history):
    history = new_history(capacity=None)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: history.add_messages([f"{n}", AIMessage(f"{n}")]), range(40)))

    stored = texts(history.transcript())
    assert stored[::2] == stored[1::2]
    assert sorted(map(int, stored[::2])) == list(range(40))


@pytest.mark.filterwarnings("ignore:.*RunnableWithMessageHistory")
async def test_a_history_works_in_runnable_with_message_history(location):
    prompt = ChatPromptTemplate([("placeholder", "{history}"), "{question}"])
    model = ScriptedModel(script=lambda messages: f"saw {len(messages)}")
    chain = RunnableWithMessageHistory(
        prompt | model,
        lambda session_id: HiveChatMessageHistory(session_id, location, capacity=4),
        input_messages_key="question",
        history_messages_key="history",
    )
    ann, bob = ({"configurable": {"session_id": name}} for name in ("ann", "bob"))

    replies = [chain.invoke({"question": "q"}, ann) for _ in range(3)]
    replies += [await chain.ainvoke({"question": "q"}, config) for config in (ann, bob)]

    assert texts(replies) == ["saw 1", "saw 3", "saw 5", "saw 5", "saw 1"]
    assert len(HiveChatMessageHistory("ann", location).transcript()) == 8


def test_a_history_without_a_session_discards_old_messages_and_writes_no_file(home):
    history = HiveChatMessageHistory(capacity=4)
    for message in chat(50):
        history.add_message(message)

    assert history.transcript() == chat(50)[-4:]
    assert list(home.iterdir()) == []


def test_a_location_without_a_session_is_ignored_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="no session_id stores nothing"):
        history = HiveChatMessageHistory(location=tmp_path / "memory")
    history.add_messages(chat(1))

    assert history.messages == chat(1)
    assert not (tmp_path / "memory").exists()


def test_an_artifact_of_type_image_without_image_data_is_not_pruned(new_history):
    record = {"type": "image", "name": "logo.png"}
    history = new_history(keep_images=False)

    history.add_messages(
        [calling("a"), ToolMessage("", tool_call_id="a", artifact=[record, image()])]
    )

    assert history.transcript()[-1].artifact == [
        record,
        {"type": "text", "text": "[Image removed.]"},
    ]


def test_a_later_system_message_is_dropped_with_its_turn():
    history = HiveChatMessageHistory(capacity=3)
    history.add_messages([*chat(1), SystemMessage("hint"), "q1", AIMessage("a1")])
    assert texts(history.messages) == ["hint", "q1", "a1"]

    history.add_messages(["q2", AIMessage("a2")])
    assert texts(history.messages) == ["q2", "a2"]


def test_a_history_combines_its_options_with_those_of_its_window():
    window = MessageWindow(capacity=4, keep_images=False)
    history = HiveChatMessageHistory(window=window, preserve=[("system", "s")])
    history.add_messages([*chat(2), HumanMessage([image()])])

    assert texts(history.messages) == ["s", "q1", "a1", "[Image removed.]"]
    assert history.transcript()[-1].text == "[Image removed.]"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preserve": chat(3)}, "preserve holds 6 messages but capacity is 5"),
        ({"lookback_days": -1}, "lookback_days .* not -1"),
        ({"window": 8}, "window must be a MessageWindow"),
        ({"window": MessageWindow(capacity=2), "capacity": 3}, "capacity is given to both"),
        ({"session_id": ""}, "session_id is empty"),
    ],
)
def test_an_invalid_option_is_rejected(options, message):
    with pytest.raises(HiveMemError, match=message):
        HiveChatMessageHistory(**options)
