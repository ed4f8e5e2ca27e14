"""Lookback in an existing thread."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from langchain_hivemem import HiveSaver
from tests.checkpoints.graphs import chat_graph, on, say, shown, state_with, texts
from tests.checkpoints.helpers import turns


def test_a_thread_shows_the_period_and_keeps_the_rest(chat):
    for day in "123456":
        chat.clock.advance(days=1)
        state = chat.say(day, "a")
    assert state == chat.shown("a") == turns("456")
    assert texts(chat.saver().messages("a")) == turns("123456")
    history = [texts(step.values["messages"]) for step in chat.graph.get_state_history(on("a"))]
    assert turns("123") in history
    assert history[0] == turns("456")


def test_leading_system_messages_stay_and_later_ones_age_with_their_turns(chat):
    chat.say("before", "earlier")
    for day in "12345":
        messages = [SystemMessage(f"rules {day}"), HumanMessage(day)]
        chat.graph.invoke({"messages": messages}, on("a"), durability=chat.durability)
        chat.clock.advance(days=1)
    assert chat.shown("a") == ["rules 1", "4", "re 4", "rules 5", "5", "re 5"]
    assert texts(chat.saver().messages("a"))[:5] == ["rules 1", "1", "re 1", "rules 2", "2"]


def test_replayed_turns_age_from_their_original_time(chat):
    chat.say("1", "a")
    chat.clock.advance(days=2)
    chat.say("3", "b")
    chat.clock.advance(days=1)
    assert chat.say("4", "b") == turns("34")
    assert texts(chat.saver().messages("b")) == turns("34")


def test_an_interrupted_run_gets_its_state_as_saved_and_its_turn_ends_when_it_resumes(chat):
    chat.say("1", "a")
    chat.say("ask", "a")
    chat.clock.advance(days=9)
    chat.graph.invoke(Command(resume="yes"), on("a"), durability=chat.durability)
    assert texts(chat.seen) == [*turns("1"), "ask", "call ask", "yes"]
    assert chat.shown("a") == chat.shown("b") == ["ask", "call ask", "yes", "re yes"]


def test_a_read_with_a_checkpoint_id_is_exact(chat):
    chat.say("1", "a")
    chat.clock.advance(days=9)
    latest = chat.graph.get_state(on("a"))
    assert latest.values["messages"] == []
    assert chat.shown(latest.config) == turns("1")
    assert chat.say("2", latest.config) == texts(chat.saver().messages("a")) == turns("12")


def test_update_state_builds_on_the_trimmed_state(chat):
    chat.say("1", "a")
    chat.clock.advance(days=9)
    config = chat.graph.update_state(on("a"), {"extra": 1})
    assert chat.shown(config) == []
    assert chat.say("2", "a") == turns("2")
    assert texts(chat.saver().messages("a")) == turns("12")


def test_pruning_deletes_a_removed_message_and_keeps_an_aged_out_one(chat):
    chat.say("1", "a")
    chat.clock.advance(days=9)
    chat.say("2", "a")
    answer = chat.graph.get_state(on("a")).values["messages"][-1]
    chat.graph.update_state(on("a"), {"messages": [RemoveMessage(answer.id)]})
    chat.saver().prune(["a"])
    assert texts(chat.saver().messages("a")) == [*turns("1"), "2"]


def test_a_longer_lookback_replays_turns_that_have_aged_out_of_their_thread(chat):
    chat.say("1", "a")
    chat.clock.advance(days=5)
    chat.say("2", "a")
    assert shown(chat_graph(chat.saver(lookback_days=7), chat.channel), "b") == turns("12")


def with_subgraph(chat, **options):
    builder = StateGraph(state_with("add_messages"))
    agent = chat_graph(True, chat.channel, chat.seen)
    builder.add_sequence([("gate", lambda _: {}), ("agent", agent)]).add_edge(START, "gate")
    return builder.compile(checkpointer=chat.saver(), **options)


def test_a_subgraph_with_its_own_memory_is_trimmed_too(chat):
    for day in "12345":
        chat.clock.advance(days=1)
        state = say(with_subgraph(chat), day, "a", durability=chat.durability)
    assert state == [*texts(chat.seen), "re 5"] == turns("345")


def test_a_subgraph_is_not_trimmed_while_the_resumed_root_keeps_old_turns(chat):
    for day in "12":
        say(with_subgraph(chat), day, "a", durability=chat.durability)
        chat.clock.advance(days=1)
    say(with_subgraph(chat, interrupt_before=["gate"]), "3", "a", durability=chat.durability)
    chat.clock.advance(days=1)
    with_subgraph(chat).invoke(None, on("a"), durability=chat.durability)
    assert texts(chat.seen) == [*turns("12"), "3"]


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_equal_messages_without_ids_each_keep_their_own_time(location, clock, durability):
    saver = HiveSaver(location, lookback_days=1, history_key="k", clock=clock)
    builder = StateGraph(state_with("operator.add"))
    builder.add_node("model", lambda _: {"messages": [AIMessage("re hi")]}).add_edge(START, "model")
    graph = builder.compile(checkpointer=saver)
    sizes = []
    for _ in range(5):
        clock.advance(days=1)
        sizes.append(len(say(graph, "hi", "a", durability=durability)))
    assert sizes == [2, 4, 4, 4, 4]
    assert texts(saver.messages("a")) == turns(["hi"] * 5)
    assert shown(graph, "b") == turns(["hi", "hi"])


def test_a_subgraph_that_once_failed_is_trimmed_at_its_next_call(location, clock):
    def answer(state):
        assert state["messages"][-1].text != "fail"
        return {"messages": [AIMessage(f"re {state['messages'][-1].text}")]}

    inner = StateGraph(state_with("add_messages")).add_node(answer).add_edge(START, "answer")
    builder = StateGraph(state_with("add_messages"))
    builder.add_node("agent", inner.compile(checkpointer=True))
    builder.add_conditional_edges(
        START, lambda s: END if s["messages"][-1].text == "skip" else "agent"
    )
    graph = builder.compile(HiveSaver(location, lookback_days=2, history_key="k", clock=clock))
    with pytest.raises(AssertionError):
        say(graph, "fail", "a")
    say(graph, "skip", "a")
    clock.advance(days=30)
    assert say(graph, "new", "a") == turns(["new"])


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize(("branches", "expected"), [(["a"], []), (["a", "b"], ["1"])])
def test_a_join_prevents_trimming_only_if_it_is_about_to_run(
    folder, clock, defer, branches, expected
):
    builder = StateGraph(state_with("add_messages"))
    for name in "abj":
        builder.add_node(name, lambda _: {}, defer=defer and name == "j")
    builder.add_conditional_edges(START, lambda _: branches).add_edge(["a", "b"], "j")
    saver = HiveSaver(folder, lookback_days=2, history_key="k", clock=clock)
    graph = builder.compile(saver, interrupt_before=["j"])
    say(graph, "1", "t")
    clock.advance(days=30)
    assert shown(graph, "t") == expected


def test_the_id_of_an_aged_out_message_can_be_used_again(chat):
    for day in "123":
        chat.clock.advance(days=5)
        turn = [HumanMessage(day, id="question"), AIMessage(f"re {day}", id="answer")]
        chat.graph.update_state(on("a"), {"messages": turn}, as_node="model")
        assert chat.shown("a") == chat.shown("b") == turns(day)
    assert texts(chat.saver().messages("a")) == turns("123")
    assert shown(chat_graph(chat.saver(lookback_days=30), chat.channel), "b") == turns("123")
