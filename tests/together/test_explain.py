"""`Hive.explain` and `Hive.as_retriever`."""

import asyncio
from datetime import timedelta

import pytest
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import create_retriever_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from langchain_hivemem import Hive, Notes
from tests.support.chats import ask, ask_chain, build_agent, build_chain, config_for
from tests.support.models import ScriptedModel, call

FACT, QUESTION = "I moved to Porto last weekend.", "Where do I live?"


@pytest.fixture
def model():
    return ScriptedModel(script=lambda _: "Thanks!")


@pytest.fixture
def hive(model, clock):
    with Hive(":memory:", project="p", clock=clock) as hive:
        agent = build_agent(hive, model)
        for thread, text in enumerate([FACT, FACT, "How do <b>tides</b> work?"]):
            clock.advance(hours=1)
            ask(agent, text, str(thread))
        ask(agent, "I moved to Oslo last weekend.", "bobs", user="bob")
        Notes(hive.store, project="p", user_id="ada").remember("Lives near the river")
        yield hive


def reasons(explanation):
    return {(candidate.text, candidate.reason) for candidate in explanation.candidates}


@pytest.mark.parametrize("thread", [None, "1"])
def test_the_text_is_what_the_next_run_adds(hive, model, thread):
    calls, threads = len(model.prompts), hive.saver.threads()
    explanation = hive.explain(QUESTION, user_id="ada", thread_id=thread)
    assert (len(model.prompts), hive.saver.threads()) == (calls, threads)
    report = ask(build_agent(hive, model), QUESTION, thread or "new").response_metadata["hivemem"]
    assert model.prompts[-1][-1].text == f"{QUESTION}\n\n{explanation.text}"
    included = {candidate.id for candidate in explanation.candidates if candidate.included}
    assert included == {*report["notes"], *report["recalled"]}
    assert sum(explanation.tokens.values()) == 8000
    assert "Oslo" not in str(explanation)


def test_each_candidate_that_is_left_out_has_a_reason(hive):
    assert reasons(hive.explain(QUESTION, user_id="ada")) >= {
        (FACT, None),
        (FACT, "a newer message has the same text"),
        ("Thanks!", "it is only a courtesy"),
        ("How do <b>tides</b> work?", "not related to the question"),
        ("Lives near the river", None),
    }
    assert reasons(hive.explain(QUESTION, user_id="ada", thread_id="1")) >= {
        (FACT, "it is in the prompt already"),
        (FACT, "the prompt has the same text"),
    }


def test_it_names_the_budget_that_a_message_does_not_fit_in(model):
    with Hive(":memory:", project="p", recall_tokens=80) as hive:
        for number, city in enumerate(["Porto", "Oslo", "Lima", "Kyoto"]):
            ask_chain(build_chain(hive, model), f"I once had a flat in {city}.", str(number))
        found = {candidate.reason for candidate in hive.explain(QUESTION, user_id="ada").candidates}
        assert {None, "it does not fit in the budget of 80 tokens"} <= found
        assert "Porto" not in hive.explain(QUESTION, user_id="ada", thread_id="0").text


def test_it_follows_the_access_rule(hive):
    assert hive.explain(QUESTION).candidates == []
    for user in ("bob", None):
        with pytest.raises(PermissionError):
            hive.explain(QUESTION, user_id=user, thread_id="1")
    in_run = RunnableLambda(lambda user: hive.explain(QUESTION, user_id=user).text)
    bob = {"configurable": {"user_id": "bob"}}
    assert "Oslo" in in_run.invoke(None, bob)
    with pytest.raises(PermissionError):
        in_run.invoke("ada", bob)


def test_with_require_user_it_asks_for_a_user():
    with Hive(":memory:", project="p", require_user=True) as hive:
        with pytest.raises(PermissionError, match="explain needs a user_id"):
            hive.explain(QUESTION)
        assert hive.explain(QUESTION, user_id="ada").text == ""
        assert RunnableLambda(hive.explain).invoke(QUESTION, config_for("t")).text == ""


def test_it_does_not_keep_a_note_from_expiring(hive, clock):
    notes = Notes(hive.store, project="p", user_id="ada", retention=timedelta(days=2))
    note = notes.remember("Has a flat in Porto")
    clock.advance(days=1)
    assert note.text in hive.explain(QUESTION, user_id="ada").text
    clock.advance(days=1, hours=1)
    assert notes.get(note.id) is None


def test_jupyter_shows_a_bar_and_a_table_with_text_escaped(hive):
    html = hive.explain("Where do <i>I</i> live?", user_id="ada")._repr_html_()
    assert 'role="img"' in html
    assert "&lt;b&gt;tides" in html
    assert "<i>" not in html


def test_many_messages_over_the_budget_do_not_hide_a_note():
    with Hive(":memory:", project="p", recall_tokens=100) as hive:
        flats = [f"I once lived in flat {number}." for number in range(150)]
        hive.history("s", user_id="ada").add_messages(flats)
        Notes(hive.store, project="p", user_id="ada").remember("Likes tea", type="fact")
        explanation = hive.explain(QUESTION, user_id="ada")
    html = explanation._repr_html_()
    assert len(explanation.candidates) < 40
    assert html.count("does not fit") == 3
    assert html.index("Likes tea") < html.index("does not fit")


def test_the_retriever_returns_the_users_messages_and_notes(hive):
    documents = hive.as_retriever(user_id="ada").invoke(QUESTION)
    kinds = {document.page_content: document.metadata["kind"] for document in documents}
    assert (kinds[FACT], kinds["Lives near the river"]) == ("message", "note")
    assert "Oslo" not in str(documents)
    assert len(hive.as_retriever(user_id="ada", limit=2).invoke(QUESTION)) == 2

    retriever, bob = hive.as_retriever(), {"configurable": {"user_id": "bob"}}
    assert retriever.invoke(QUESTION) == []
    for found in (
        retriever.invoke(QUESTION, bob),
        asyncio.run(retriever.ainvoke(QUESTION, bob)),
        (RunnableLambda(str) | retriever).invoke(QUESTION, bob),
    ):
        assert ("Oslo" in str(found), "Porto" in str(found)) == (True, False)
    with pytest.raises(PermissionError):
        hive.as_retriever(user_id="ada").invoke(QUESTION, bob)


@pytest.mark.parametrize("query", ["", " \n"])
def test_the_retriever_finds_nothing_for_an_empty_query(hive, query):
    assert hive.as_retriever(user_id="ada").invoke(query) == []


@pytest.mark.parametrize("node", ["tools", "retrieve"])
@pytest.mark.parametrize("is_async", [False, True])
def test_what_a_retriever_tool_returned_is_redacted_with_its_source(hive, node, is_async):
    tools = ToolNode([create_retriever_tool(hive.as_retriever(), "memory", "Search the memory.")])
    builder = StateGraph(MessagesState).add_node(node, tools).add_edge(START, node)
    graph, state = builder.compile(hive.saver), {"messages": ["Hi", call("memory", query=QUESTION)]}
    if is_async:
        asyncio.run(graph.ainvoke(state, config_for("t")))
    else:
        graph.invoke(state, config_for("t"))

    def quoted():
        result = hive.saver.messages("t")[-1].text
        return {word for word in ("Porto", "river", "tides", "Oslo") if word in result}

    assert quoted() >= {"Porto", "river"}
    assert "Oslo" not in quoted()
    hive.delete_thread("0")
    hive.delete_thread("1")
    assert "Porto" not in quoted()
    notes = Notes(hive.store, project="p", user_id="ada")
    notes.forget(notes.history()[0].id)
    assert "river" not in quoted()
    assert "Porto" not in str(hive.saver.search("Porto"))
