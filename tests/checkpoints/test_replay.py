"""Lookback in a new thread."""

import time
import warnings
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Overwrite

from langchain_hivemem import HiveSaver
from langchain_hivemem.checkpoints.lookback import WAITING_RESULT
from langchain_hivemem.core.clock import Clock
from tests.checkpoints.graphs import chat_graph, on, say, shown, state_with, texts
from tests.support.files import contents


def test_a_new_thread_starts_with_each_turn_of_the_period_once(chat):
    for day in "1234":
        chat.say(day, f"day {day}")
        chat.clock.advance(days=1)
    assert chat.shown("day 5") == ["3", "re 3", "4", "re 4"]
    assert chat.say("5", "day 5") == chat.shown("day 5") == ["3", "re 3", "4", "re 4", "5", "re 5"]
    assert texts(chat.saver().messages("day 5")) == ["5", "re 5"]


def test_replay_keeps_tool_calls_and_adds_a_result_to_one_that_waits_for_approval(chat):
    chat.say("look", "a")
    chat.say("ask", "b")
    finished_turn = ["look", "call look", "result", "re result"]
    assert chat.shown("c") == [*finished_turn, "ask", "call ask", WAITING_RESULT]
    assert chat.graph.get_state(on("c")).values["messages"][-1].tool_call_id == "call ask"


def test_a_thread_that_was_given_a_replay_resumes_after_an_interrupt(chat):
    chat.say("1", "a")
    chat.say("ask", "b")
    chat.say("later", "c")
    chat.graph.invoke(Command(resume="yes"), on("b"), durability=chat.durability)
    assert chat.shown("b") == ["1", "re 1", "ask", "call ask", "yes", "re yes"]


def test_replay_follows_edits_removals_and_overwrites(chat):
    for text in "123":
        chat.say(text, "a")
    first, answer, second, *_ = chat.graph.get_state(on("a")).values["messages"]
    chat.graph.update_state(on("a"), {"messages": [AIMessage("better", id=answer.id)]})
    chat.graph.update_state(on("a"), {"messages": [RemoveMessage(second.id)]})
    assert chat.shown("b") == ["1", "better", "re 2", "3", "re 3"]
    chat.graph.update_state(on("a"), {"messages": Overwrite([first, answer])})
    assert chat.shown("b") == ["1", "re 1"]


def test_update_state_on_a_new_thread_keeps_the_replay(chat):
    chat.say("1", "a")
    for thread, config in [("b", on("b")), ("c", chat.graph.get_state(on("c")).config)]:
        chat.graph.update_state(config, {"messages": [AIMessage("note")]}, as_node="model")
        assert chat.shown(thread) == ["1", "re 1", "note"]
        chat.saver().delete_thread(thread)


def test_time_travel_to_the_start_of_a_thread_finds_the_replay_as_it_was(chat):
    chat.say("1", "a")
    chat.say("2", "b")
    chat.say("later", "a")
    *_, start = chat.graph.get_state_history(on("b"))
    assert chat.say("again", start.config) == ["1", "re 1", "again", "re again"]


def test_an_edit_changes_neither_the_time_nor_the_origin_of_a_message(chat):
    chat.say("old", "a")
    chat.clock.advance(days=2)
    chat.say("new", "b")
    for thread in "ab":
        answer = chat.graph.get_state(on(thread)).values["messages"][1]
        chat.graph.update_state(on(thread), {"messages": [AIMessage("edited", id=answer.id)]})
    chat.clock.advance(days=1)
    assert chat.shown("c") == ["new", "re new"]


async def test_streams_show_the_replay_as_state_and_not_as_new_messages(chat):
    chat.say("1", "a")
    stream = chat.graph.astream(
        {"messages": [HumanMessage("2")]},
        on("b"),
        stream_mode=["messages", "values"],
        durability=chat.durability,
    )
    events = [event async for event in stream]
    assert texts(data[0] for mode, data in events if mode == "messages") == ["re 2"]
    assert texts(events[-1][1]["messages"]) == ["1", "re 1", "2", "re 2"]


@pytest.fixture
def graph(location, clock):
    return chat_graph(HiveSaver(location, lookback_days=1, history_key="news", clock=clock))


def test_a_replayed_message_has_a_new_id_and_names_its_origin(graph, clock):
    sent_at = clock().isoformat()
    graph.invoke({"messages": [HumanMessage("1", id="question")]}, on("a"))
    clock.advance(days=1)
    state = graph.invoke({"messages": [HumanMessage("2", id="question")]}, on("b"))
    assert texts(state["messages"]) == ["1", "re 1", "2", "re 2"]
    origins = [message.response_metadata.get("replayed_from") for message in state["messages"]]
    assert origins == [{"thread_id": "a", "at": sent_at}] * 2 + [None] * 2
    assert shown(graph, "c") == ["1", "re 1", "2", "re 2"]


def test_turns_of_overlapping_threads_are_replayed_in_time_order(graph, clock):
    graph.update_state(on("b"), {"extra": 1}, as_node="tools")
    for text, thread in ["1a", "2b", "3a"]:
        say(graph, text, thread)
        clock.advance(minutes=1)
    assert shown(graph, "c")[::2] == ["1", "2", "3"]


def test_system_messages_and_claudes_thinking_are_not_replayed(graph):
    blocks = [
        {"type": "thinking", "thinking": "hm", "signature": "s"},
        {"type": "text", "text": "a"},
    ]
    messages = [SystemMessage("rules"), HumanMessage("q"), AIMessage(blocks)]
    graph.update_state(on("a"), {"messages": messages}, as_node="model")
    assert [m.content for m in graph.get_state(on("b")).values["messages"]] == ["q", blocks[1:]]


def test_a_copied_thread_is_replayed_once(graph):
    say(graph, "1", "a")
    graph.checkpointer.copy_thread("a", "copy")
    say(graph, "2", "copy")
    assert shown(graph, "b") == ["1", "re 1", "2", "re 2"]


def test_the_runs_key_overrides_the_savers_and_a_thread_keeps_its_first_key(graph):
    say(graph, "1", on("a", history_key="sport"))
    say(graph, "2", "a")
    assert shown(graph, "b") == []
    assert shown(graph, on("b", history_key="sport")) == ["1", "re 1", "2", "re 2"]


def test_with_no_key_nothing_is_replayed_and_the_first_new_thread_warns(location):
    graph = chat_graph(HiveSaver(location, lookback_days=7))
    with warnings.catch_warnings(record=True, action="always") as caught:
        say(graph, "1", "a")
        assert say(graph, "2", "b") == ["2", "re 2"]
    assert ["history_key" in str(warning.message) for warning in caught] == [True]


def test_only_the_messages_key_is_replayed_and_only_into_the_root_graph(location):
    seen = []
    inner = chat_graph(True, seen=seen)

    def delegate(state):
        inner.invoke({"messages": [HumanMessage("task")]})
        return {"messages": [AIMessage("done")]}

    builder = StateGraph(state_with("add_messages")).add_node(delegate).add_edge(START, "delegate")
    graph = builder.compile(checkpointer=HiveSaver(location, lookback_days=1, history_key="k"))
    graph.invoke({"messages": ["1"], "extra": "private"}, on("a"))
    state = graph.invoke({"messages": ["2"]}, on("b"))
    assert (texts(state.pop("messages")), state) == (["1", "done", "2", "done"], {})
    assert texts(seen) == ["task"]


def test_a_read_writes_nothing(folder):
    graph = chat_graph(HiveSaver(folder, lookback_days=1, history_key="k"))
    say(graph, "1", "a")
    before = contents(folder)
    assert shown(graph, graph.get_state(on("b")).config) == ["1", "re 1"]
    after = contents(folder)
    assert [after[name] == before[name] for name in ("hivemem.db", "hivemem.db-wal")] == [True] * 2


@pytest.mark.parametrize(
    ("sent", "asked", "is_replayed"),
    [
        # The night in between has 23 hours in March and 25 in October.
        ("2026-03-28 23:59", "2026-03-30 00:30", False),
        ("2026-03-29 00:00", "2026-03-30 23:59", True),
        ("2026-10-24 23:59", "2026-10-26 12:00", False),
        ("2026-10-25 00:00", "2026-10-26 23:59", True),
    ],
)
def test_a_day_begins_at_midnight_in_the_clocks_zone(graph, clock, sent, asked, is_replayed):
    zone = ZoneInfo("Europe/Berlin")
    clock.now = datetime.fromisoformat(sent).replace(tzinfo=zone)
    say(graph, "1", "a")
    clock.now = datetime.fromisoformat(asked).replace(tzinfo=zone)
    assert bool(shown(graph, "b")) == is_replayed


def test_the_default_clock_follows_daylight_saving_time(monkeypatch):
    zone = ZoneInfo("America/New_York")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone.key)
        time.tzset()
        starts = [Clock().period_start(days) for days in (0, 120, 240)]
    time.tzset()
    moments = [datetime.fromtimestamp(0, UTC) + timedelta(microseconds=s) for s in starts]
    assert [f"{moment.astimezone(zone):%H:%M}" for moment in moments] == ["00:00"] * 3


def test_a_write_with_an_earlier_clock_does_not_hide_its_thread(graph, clock):
    say(graph, "1", "a")
    clock.advance(days=-10)
    say(graph, "2", "a")
    clock.advance(days=10)
    assert shown(graph, "b") == ["1", "re 1"]


def test_a_thread_with_invalid_messages_is_left_out(graph, caplog):
    builder = (
        StateGraph(state_with("operator.add")).add_node("n", lambda _: {}).add_edge(START, "n")
    )
    builder.compile(graph.checkpointer).invoke({"messages": [{"text": "hi"}]}, on("odd"))
    say(graph, "1", "a")
    assert shown(graph, "b") == ["1", "re 1"]
    assert "'odd' holds a dict that is not a message" in caplog.text
