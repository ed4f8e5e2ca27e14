"""Messages that a summarizer replaced stay in the conversation, and removed ones do not."""

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from langchain_hivemem import HiveSaver
from langchain_hivemem.conversations.threads import items
from tests.checkpoints import graphs
from tests.checkpoints.graphs import chat_graph, on, say, shown, texts
from tests.checkpoints.helpers import turns


@pytest.fixture(autouse=True)
def reducer_that_removes_all(monkeypatch):
    from deepagents._messages_reducer import _messages_delta_reducer

    channel = graphs.DeltaChannel(_messages_delta_reducer, snapshot_frequency=7)
    monkeypatch.setitem(graphs.CHANNELS, "delta", channel)


def update(graph, *messages, thread="a"):
    graph.update_state(on(thread), {"messages": list(messages)}, as_node="model")


def summarize(graph, thread="a"):
    kept = graph.get_state(on(thread)).values["messages"][-2:]
    summary = HumanMessage("gist", additional_kwargs={"lc_source": "summarization"})
    update(graph, RemoveMessage(REMOVE_ALL_MESSAGES), summary, *kept, thread=thread)


def test_replaced_messages_stay_and_removed_ones_do_not(chat):
    for question in "123456789":
        chat.say(question, "a")
        if question == "2":
            update(chat.graph, *(RemoveMessage(m.id) for m in chat.saver().messages("a")[:2]))
        if question in "368":
            summarize(chat.graph)
    assert chat.shown("a") == ["gist", *turns("89")]
    assert texts(chat.saver().messages("a")) == chat.shown("b") == turns("23456789")
    chat.saver().prune(["a"])
    chat.say("0", "a")
    summarize(chat.graph)
    assert texts(chat.saver().messages("a")) == turns("234567890")


def test_removing_all_with_no_summary_leaves_nothing(folder, channel):
    graph = chat_graph(saver := HiveSaver(folder), channel)
    for question in "123":
        say(graph, question, "a")
    summarize(graph)
    update(graph, RemoveMessage(REMOVE_ALL_MESSAGES))
    say(graph, "4", "a")
    assert texts(saver.messages("a")) == turns("4")
    say(graph, "5", "a")
    summarize(graph)
    assert texts(saver.messages("a")) == turns("45")


def test_replaced_and_aged_out_messages_keep_their_order(folder, clock, channel):
    saver = HiveSaver(folder, lookback_days=2, history_key="k", clock=clock)
    graph = chat_graph(saver, channel)
    for day, question in enumerate("123456789"):
        say(graph, question, "a")
        clock.advance(days=1)
        if day in (3, 7):
            summarize(graph)
        assert texts(saver.messages("a")) == turns("123456789"[: day + 1])
    assert shown(graph, "b") == turns("89")


def test_a_fork_from_before_a_summary_does_not_gain_the_later_turns(folder, channel):
    graph = chat_graph(saver := HiveSaver(folder), channel)
    say(graph, "1", "a")
    start = graph.get_state(on("a")).config
    say(graph, "2", "a")
    summarize(graph)
    assert texts(saver.messages("a")) == turns("12")
    say(graph, "3", start)
    assert texts(saver.messages("a")) == turns("13")


def test_a_summary_is_returned_if_the_messages_that_it_replaced_are_lost(folder):
    graph = chat_graph(saver := HiveSaver(folder))
    update(graph, HumanMessage("gist", additional_kwargs={"lc_source": "summarization"}))
    say(graph, "1", "a")
    assert texts(saver.messages("a")) == ["gist", *turns("1")]


@pytest.mark.parametrize("cache_mb", [0, 64])
def test_a_new_chat_loads_each_replayed_message_once(folder, channel, monkeypatch, cache_mb):
    saver = HiveSaver(folder, lookback_days=1, history_key="k", cache_mb=cache_mb)
    graph, questions = chat_graph(saver, channel), [str(n) for n in range(36)]
    graph.invoke({"messages": turns(questions[:32])[:-1]}, on("first"))
    for question in questions[32:]:
        say(graph, question, question)
    summarize(graph, "34")
    loaded, load = [], items.Items.load
    monkeypatch.setattr(items.Items, "load", lambda self, n: loaded.extend(n) or load(self, n))
    assert texts(saver.get(on("new"))["channel_values"]["messages"]) == turns(questions)
    assert len(loaded) < 2.5 * 72  # A message is loaded again if its kind is not cached.
