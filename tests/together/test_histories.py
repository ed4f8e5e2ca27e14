"""Stored chat histories are searched, recalled, forgotten and deleted as threads are."""

import operator
import re
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableLambda
from langgraph.graph import START, StateGraph

from langchain_hivemem import Hive, HiveChatMessageHistory, MessageWindow, Notes
from tests.support.chats import (
    ask,
    ask_chain,
    build_chain,
    build_graph,
    config_for,
    last_prompt,
    with_history,
)
from tests.support.models import ScriptedModel, call

FACT, QUESTION = "I moved to Porto last weekend.", "Where do I live?"


class ListState(TypedDict):
    messages: Annotated[list, operator.add]


@pytest.fixture
def hive(location):
    with Hive(location, project="p") as hive:
        yield hive


@pytest.fixture
def model():
    return ScriptedModel(script=lambda _: "Noted.")


def recalls(hive, user="ada", **config):
    model = ScriptedModel(script=lambda _: "Noted.")
    hive.wrap(model).invoke(QUESTION, {"configurable": {"user_id": user, **config}})
    return "Porto" in last_prompt(model)


def search_result(hive, user="ada"):
    [search] = [tool for tool in hive.tools() if tool.name == "search_conversations"]
    request = call("search_conversations", query="Porto")
    return request, search.invoke(request.tool_calls[0], {"configurable": {"user_id": user}})


def test_sessions_and_threads_recall_each_other_for_their_own_user(hive, model, location):
    chain, graph = build_chain(hive, model), build_graph(hive, model)
    ask_chain(chain, FACT, "session")
    ask(graph, "I keep bees.", "thread")
    ask(graph, QUESTION, "another")
    assert f"[s1.0] user: {FACT}" in last_prompt(model)
    ask_chain(chain, "What are my hobbies?", "later")
    assert "I keep bees." in last_prompt(model)
    assert not recalls(hive, "bob")
    assert not recalls(hive, None)
    with Hive(location, project="other") as other:
        assert not recalls(other)
    with pytest.raises(PermissionError):
        ask_chain(chain, "Hello", "session", user="bob")


def test_a_session_with_no_history_key_is_searched_but_not_recalled(hive, location):
    HiveChatMessageHistory("old", location, user_id="ada").add_user_message(FACT)
    assert [found.thread_id for found in hive.saver.search("Porto", user_id="ada")] == ["old"]
    assert hive.saver.search("Porto", user_id="bob") == []
    assert FACT in search_result(hive)[1].text
    assert FACT not in search_result(hive, "bob")[1].text
    assert not recalls(hive)
    hive.saver.assign_thread("old", history_key="p")
    assert recalls(hive)


def test_a_visitors_session_reaches_no_one_else(hive, model, location):
    chain = build_chain(hive, model)
    ask_chain(chain, FACT, "visit", user=None)
    ask_chain(chain, QUESTION, "visit", user=None)
    assert last_prompt(model).count(FACT) == 1
    ask_chain(chain, QUESTION, "other", user=None)
    assert FACT not in last_prompt(model)
    plain = build_chain(hive, model, get_history=lambda id: HiveChatMessageHistory(id, location))
    for runnable in (chain, plain):
        with pytest.raises(PermissionError, match="no owner"):
            ask_chain(runnable, "Hello", "visit", user="bob")
    read = RunnableLambda(lambda _: hive.history("visit").messages)
    with pytest.raises(PermissionError):
        read.invoke(None, {"configurable": {"thread_id": "elsewhere"}})


def test_the_first_run_owns_a_session_that_the_application_began(hive, model):
    hive.history("s").add_ai_message("Welcome!")
    ask_chain(build_chain(hive, model), FACT, "s")
    assert "Welcome!" in last_prompt(model)
    assert hive.delete_user("ada")["histories"] == 1


def test_a_temporary_session_is_never_searched(hive, model):
    chain = build_chain(hive, model)
    ask_chain(chain, "Hello", "s", temporary=True)
    ask_chain(chain, FACT, "s")
    assert hive.saver.search("Porto") == []


@pytest.mark.parametrize("how", ["clear", "delete_thread", "forget"])
def test_a_removed_turn_leaves_search_recall_and_quoted_results(hive, model, location, how):
    ask_chain(build_chain(hive, model), FACT, "s")
    [found] = [hit for hit in hive.saver.search("Porto") if hit.passage == FACT]
    searching = ScriptedModel(script=[call("search_conversations", query="Porto"), "Done."])
    ask(build_graph(hive, searching), "Search.", "thread")
    hive.history("quoting", user_id="ada").add_messages(["Search.", *search_result(hive)])
    quotes = [hive.saver.messages("thread"), hive.saver.messages("quoting")]
    assert all(FACT in str(messages) for messages in quotes)

    if how == "clear":
        HiveChatMessageHistory("s", location).clear()
    elif how == "forget":
        assert hive.forget([found.message.id], user_id="ada") == 1
    else:
        with pytest.raises(PermissionError):
            hive.delete_thread("s", user_id="bob")
        assert hive.delete_thread("s", user_id="ada")["histories"] == 1
    assert FACT not in str([hive.saver.messages("thread"), hive.saver.messages("quoting")])
    assert FACT not in str(hive.saver.search("Porto"))
    assert not recalls(hive)
    assert (FACT in str(hive.history("s").transcript())) == (how == "forget")
    with hive._storage.database.read() as tx:
        assert b"Porto" not in b"".join(
            t for (t,) in tx.all("SELECT texts FROM conversation_items")
        )


def test_deleting_a_thread_redacts_a_session_that_quotes_it(hive, model):
    ask(build_graph(hive, model), FACT, "thread")
    history, result = hive.history("s", user_id="ada"), search_result(hive)
    history.add_messages(["Search.", *result])
    hive.delete_thread("thread")
    history.add_messages(["Again.", *result])
    assert FACT not in str(history.transcript())


def test_a_forgotten_turn_with_no_ids_is_not_summarized(hive, location):
    summarizer = ScriptedModel(script=lambda prompt: prompt[-1].text)
    window = MessageWindow(capacity=4, summarizer=summarizer)
    history = HiveChatMessageHistory("s", location, user_id="ada", window=window)
    for text in [FACT, *(f"Question {number}" for number in range(5))]:
        history.add_messages([HumanMessage(text, id=None), AIMessage("Noted.", id=None)])
    assert FACT in str(history.messages)
    assert hive.forget([hive.saver.search("Porto")[0].message.id]) == 1
    assert FACT not in str(history.messages)
    assert "Question 0" in str(history.messages)


@pytest.mark.parametrize("by", ["reference", "reported id", "model"])
@pytest.mark.parametrize("kind", ["thread", "session"])
def test_a_turn_with_no_ids_is_forgotten(hive, model, location, kind, by):
    turn = [HumanMessage(FACT, id=None), AIMessage("Noted.", id=None)]
    if kind == "session":
        HiveChatMessageHistory("s", location, user_id="ada").add_messages(turn)
        hive.saver.assign_thread("s", history_key="p")
    else:
        builder = StateGraph(ListState).add_node("reply", lambda _: {"messages": turn[1:]})
        graph = builder.add_edge(START, "reply").compile(hive.saver)
        graph.invoke({"messages": turn[:1]}, config_for("s"))
    report = hive.wrap(model).invoke(QUESTION, config_for(None)).response_metadata["hivemem"]
    [reference] = re.findall(r"\[(\S+)\] user", last_prompt(model))
    ids = [reference] if by == "reference" else report["recalled"]
    assert hive.forget(ids, user_id="bob") == hive.forget(ids, user_id="ada", tenant_id="t") == 0
    assert recalls(hive)
    if by == "model":
        forgetting = ScriptedModel(script=[call("forget_messages", ids=[reference]), "Done."])
        ask(build_graph(hive, forgetting), "Forget that.", "asking")
        assert "Forgot 1 turn" in last_prompt(forgetting)
    else:
        assert hive.forget(ids, user_id="ada") == 1
    assert not recalls(hive)
    assert FACT in str(hive.saver.messages("s"))


def test_each_user_reads_their_own_of_a_thread_and_a_session_with_one_id(hive, model):
    ask_chain(build_chain(hive, model), FACT, "42")
    ask(build_graph(hive, model), "I moved to Oslo last weekend.", "42", user="bob")
    for user, own, other in [("ada", "Porto", "Oslo"), ("bob", "Oslo", "Porto")]:
        messages = str(hive.saver.messages("42", user_id=user))
        assert (own in messages, other in messages) == (True, False)
        explanation = hive.explain(QUESTION, user_id=user, thread_id="42")
        [reason] = [found.reason for found in explanation.candidates if own in found.text]
        assert reason == "it is in the prompt already"
        assert other not in str(explanation)
    with pytest.raises(PermissionError):
        hive.saver.messages("42", user_id="eve")
    for user in ("eve", None):
        with pytest.raises(PermissionError):
            hive.explain(QUESTION, user_id=user, thread_id="42")


def test_a_model_in_a_chain_can_forget_and_its_request_is_forgotten_too(hive, model):
    ask_chain(build_chain(hive, model), FACT, "s")
    tools = {tool.name: tool for tool in hive.tools()}

    def forget(prompt):
        return call("forget_messages", ids=re.findall(r"\[(s\d+\.\d+)\] user", prompt[-1].text))

    def run_tool(reply):
        return tools["forget_messages"].invoke(reply.tool_calls[0]["args"])

    chain = with_history(hive.wrap(ScriptedModel(script=forget)) | run_tool, hive.history)
    config = {"configurable": {"session_id": "asking", "user_id": "ada"}}
    assert "Forgot 1 turn" in chain.invoke("Forget that I moved to Porto.", config)
    assert "Porto" in str(hive.history("asking").transcript())
    assert "Porto" not in str(hive.saver.search("Porto"))


def test_a_note_from_a_session_is_forgotten_with_its_turn(location, model):
    notes = [{"type": "fact", "text": "The user lives in Porto."}]
    llm = ScriptedModel(script=lambda _: call("save_notes", notes=notes))
    with Hive(location, project="p", llm=llm) as hive:
        ask_chain(build_chain(hive, model), FACT, "s")
    with Hive(location, project="p") as hive:
        own = Notes(hive.store, project="p", user_id="ada")
        assert own.forget(own.history()[0].id)
        assert not recalls(hive)


def test_a_session_that_is_deleted_during_a_call_stays_deleted(hive, model):
    ask_chain(build_chain(hive, model), FACT, "s")
    deleting = ScriptedModel(script=lambda _: str(hive.delete_thread("s")))
    ask_chain(build_chain(hive, deleting), "More about Porto", "s")
    assert hive.history("s").transcript() == []


def test_deleting_another_users_thread_of_the_same_id_keeps_a_turn_forgotten(hive, model):
    ask_chain(build_chain(hive, model), FACT, "42")
    hive.forget([hive.history("42").transcript()[0].id])
    ask(build_graph(hive, model), QUESTION, "42", user="bob")
    assert hive.delete_thread("42", user_id="bob")["histories"] == 0
    hive.history("42").add_user_message("Hello")
    assert not recalls(hive)
