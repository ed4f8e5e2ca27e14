"""Listing threads with titles and pages, and renaming them."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from langchain_hivemem import Hive, HiveMemError, HiveSaver
from langchain_hivemem.conversations.threads.thread import Thread
from tests.support.chats import ask, config_for
from tests.support.models import ScriptedModel


@pytest.fixture
def saver(location, clock):
    with HiveSaver(location, clock=clock) as saver:
        yield saver


def graph_of(saver, on_step=lambda: None, **options):
    def step(state):
        on_step()
        if state["messages"][-1].text == "pause":
            interrupt("Approve?")
        return {"messages": [("ai", "Done.")]}

    builder = StateGraph(MessagesState).add_node(step).add_edge(START, "step")
    return builder.compile(saver, **options)


def titles(saver):
    return [thread.title for thread in saver.threads()]


def waiting(saver):
    return {thread.thread_id for thread in saver.threads() if thread.waiting}


def test_the_title_is_the_start_of_the_first_message_until_it_is_renamed(saver):
    graph = graph_of(saver)
    ask(graph, "Plan a trip\nto Porto, " + "please " * 50, "t")
    ask(graph, "Second question", "t")
    [before] = saver.threads()
    assert before.title.startswith("Plan a trip to Porto, please")
    assert (len(before.title), before.title[-1]) == (80, "…")
    saver.rename_thread("t", "Porto", user_id="ada")
    assert saver.threads()[0].updated_at == before.updated_at
    ask(graph, "Third question", "t")
    assert titles(saver) == ["Porto"]


def test_renaming_and_reading_check_the_owner(saver):
    ask(graph_of(saver), "Hello", "t")
    with pytest.raises(PermissionError):
        saver.rename_thread("t", "Mine", user_id="bob")
    with pytest.raises(PermissionError):
        asyncio.run(saver.amessages("t", user_id="bob"))
    for thread_id, title in [("t", " "), ("t", "x" * 1001), ("t", None), ("missing", "Title")]:
        with pytest.raises(ValueError, match=r"title|no thread"):
            saver.rename_thread(thread_id, title)
    asyncio.run(saver.arename_thread("t", "Hers", user_id="ada"))
    assert [thread.title for thread in asyncio.run(saver.athreads(user_id="ada"))] == ["Hers"]


def test_a_title_follows_redaction_edits_and_forgetting(location):
    with Hive(location, project="p", lookback_days=3) as hive:
        model, redaction = ScriptedModel(script=lambda _: "Done."), PIIMiddleware("email")
        agent = create_agent(model, middleware=[redaction], checkpointer=hive.saver)
        ask(agent, "An earlier chat, which is replayed", "earlier")
        ask(agent, "Write to ada@example.com", "t")
        assert titles(hive.saver)[0] == "Write to [REDACTED_EMAIL]"
        first = hive.saver.messages("t")[0]
        agent.update_state(config_for("t"), {"messages": [HumanMessage("Edited", id=first.id)]})
        assert titles(hive.saver)[0] == "Edited"
        ask(agent, "Second question", "t")
        hive.forget([first.id])
        assert titles(hive.saver)[0] == "Second question"


def test_pages_cover_every_thread_once_even_if_their_times_are_equal(saver, clock):
    graph = graph_of(saver)
    for number in range(7):
        clock.advance(seconds=number % 2)
        ask(graph, "Hello", f"t{number}")
    ask(graph, "Hello", "bobs", user="bob")
    listed = []
    while page := saver.threads(user_id="ada", limit=3, before=listed[-1] if listed else None):
        listed += page
    assert [thread.thread_id for thread in listed] == [f"t{n}" for n in reversed(range(7))]
    assert saver.threads(before=listed[1].updated_at) == listed[2:]
    with pytest.raises(ValueError, match="previous page"):
        saver.threads(before="t3")


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_thread_waits_from_an_interrupt_until_it_is_resumed(saver, durability):
    while_running = []
    graph = graph_of(saver, lambda: while_running.append(waiting(saver)))
    graph.invoke({"messages": ["Hello"]}, config_for("done"), durability=durability)
    graph.invoke({"messages": ["pause"]}, config_for("t"), durability=durability)
    assert (while_running, waiting(saver)) == ([set(), set()], {"t"})
    assert titles(saver) == ["pause", "Hello"]
    graph.invoke(Command(resume=True), config_for("t"), durability=durability)
    with pytest.raises(ZeroDivisionError):
        graph_of(saver, lambda: 1 / 0).invoke({"messages": ["Hello"]}, config_for("failed"))
    assert waiting(saver) == set()


def test_a_listing_loads_an_older_thread_once_and_then_no_conversation(saver, monkeypatch):
    ask(graph_of(saver), "pause", "t")
    with saver._storage.database.write() as tx:  # This is how the upgrade leaves it.
        tx.run("UPDATE threads SET title = NULL, title_source = 0, paused_at = NULL")
    assert (titles(saver), waiting(saver)) == (["pause"], {"t"})
    monkeypatch.delattr(Thread, "checkpoint")
    assert (titles(saver), waiting(saver)) == (["pause"], {"t"})


def test_a_title_goes_through_the_serde(folder):
    with HiveSaver(folder, serde=EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)) as saver:
        ask(graph_of(saver), "Zanzibar", "t")
        assert titles(saver) == ["Zanzibar"]
        with HiveSaver(folder) as keyless:
            assert titles(keyless) == [None]
            with pytest.raises(HiveMemError, match="cannot be read"):
                keyless.rename_thread("t", "Plain")
