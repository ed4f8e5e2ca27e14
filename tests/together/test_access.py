"""Every part applies the same access rule, and finishes a deletion in the same way."""

from datetime import timedelta

import pytest
from langchain_core.runnables import RunnableLambda
from langgraph.graph import MessagesState, StateGraph

from langchain_hivemem import Hive, HiveChatMessageHistory, HiveMemError, Notes
from langchain_hivemem.core.scope import Scope, Selection
from tests.checkpoints.graphs import chat_graph, on, say
from tests.support.files import files_holding

WORDS = {"u1": "marmalade", "u2": "porridge"}
EVERYTHING = {"threads": 1, "histories": 1, "artifacts": 1, "notes": 1, "items": 0}
NOTHING = dict.fromkeys(EVERYTHING, 0)


@pytest.fixture
def hive(location, clock, monkeypatch):
    """A hive in which each of two users has a record in every part."""
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    with Hive(location, project="shop", clock=clock) as hive:
        for user, word in WORDS.items():
            say(chat_graph(hive.saver), f"breakfast {word}", on(user, user_id=user))
            HiveChatMessageHistory(user, location, user_id=user, clock=clock).add_user_message(word)
            hive.task_memory.put(word, user_id=user)
            Notes(hive.store, project="shop", user_id=user).remember(f"breakfast {word}")
        assert len(hive.saver.search("breakfast")) == 4
        yield hive


def in_a_run(user, function):
    """Call a function from a graph's node, and return its result."""
    results = []
    builder = StateGraph(MessagesState).add_node("node", lambda _: results.append(function()))
    builder.set_entry_point("node").compile().invoke({"messages": []}, context={"user_id": user})
    return results[0]


def visible_text(hive):
    return " ".join(
        [
            *(hive.saver.messages(thread.thread_id)[0].text for thread in hive.saver.threads()),
            *(found.message.text for found in hive.saver.search("breakfast")),
            *(artifact.text for artifact in hive.task_memory.artifacts()),
            *(note.text for note in hive.notes.search("breakfast")),
        ]
    )


def test_a_run_lists_and_searches_only_its_own_users_records(hive):
    text = in_a_run("u1", lambda: visible_text(hive))
    assert (text.count("marmalade"), text.count("porridge")) == (5, 0)
    assert in_a_run(None, lambda: visible_text(hive)) == ""


@pytest.mark.parametrize("user", ["u1", None])
def test_a_run_cannot_open_another_users_records_by_id(hive, location, user):
    [artifact] = hive.task_memory.artifacts(user_id="u2")
    for read in [
        lambda: chat_graph(hive.saver).get_state(on("u2")),
        lambda: list(hive.saver.list(on("u2"))),
        lambda: chat_graph(hive.saver).update_state(on("u2"), {"messages": []}),
        lambda: hive.saver.messages("u2"),
        lambda: hive.task_memory.load(artifact.handle),
    ]:
        assert read()
        with pytest.raises(HiveMemError):
            in_a_run(user, read)
    with pytest.raises(HiveMemError, match="belongs to"):
        in_a_run(user, lambda: HiveChatMessageHistory("u2", location).messages)


def test_a_run_cannot_open_another_users_thread_by_naming_that_user(hive):
    with pytest.raises(HiveMemError, match="not the current run's user"):
        in_a_run("u1", lambda: chat_graph(hive.saver).get_state(on("u2", user_id="u2")))


def test_a_users_chain_cannot_open_another_users_thread(hive):
    chain = RunnableLambda(lambda thread: chat_graph(hive.saver).get_state(on(thread)))
    assert chain.invoke("u1", {"configurable": {"user_id": "u1"}}).values
    with pytest.raises(HiveMemError, match="does not belong"):
        chain.invoke("u2", {"configurable": {"user_id": "u1"}})


def test_a_thread_that_a_run_creates_with_update_state_belongs_to_its_user(hive):
    graph = chat_graph(hive.saver)
    in_a_run("u1", lambda: graph.update_state(on("side"), {"messages": [("human", "hello")]}))
    assert in_a_run("u1", lambda: graph.get_state(on("side"))).values
    with pytest.raises(HiveMemError, match="does not belong"):
        in_a_run("u2", lambda: hive.saver.messages("side"))
    assert hive.delete_user("u1")["threads"] == 2


def test_a_run_opens_its_own_users_thread_without_naming_the_user(hive):
    state = in_a_run("u1", lambda: chat_graph(hive.saver).get_state(on("u1")))
    assert state.values["messages"][0].text == "breakfast marmalade"


@pytest.mark.parametrize("user", ["u1", None])
def test_a_run_cannot_erase_or_export_another_user(hive, tmp_path, user):
    for action in [
        lambda: hive.delete_user("u2"),
        lambda: hive.export_user("u2", tmp_path / "u2.zip"),
        lambda: hive.saver.delete_user("u2"),
        lambda: hive.task_memory.delete_user("u2"),
    ]:
        with pytest.raises(HiveMemError, match="only its own user"):
            in_a_run(user, action)
    assert hive.delete_user("u2") == EVERYTHING


def test_expiring_in_a_run_deletes_only_that_users_records(hive, clock):
    clock.advance(days=2)
    expired = in_a_run("u1", lambda: hive.expire(timedelta(days=1)))
    assert expired == {"threads": 1, "histories": 1, "artifacts": 1}
    assert hive.delete_user("u2") == EVERYTHING


def test_records_that_were_only_marked_are_hidden_and_the_next_erase_purges_them(hive, location):
    for dataset in hive._user_datasets([]):
        # This is what a process leaves if it dies between marking and purging.
        selection = Selection(Scope(), user_id="u1")
        with dataset.storage.database.write(dataset.lock) as tx:
            where, parameters = dataset.where(tx, selection)
            sql = f"SELECT {dataset.key_column} FROM {dataset.table} WHERE {where}"
            if keys := [key for (key,) in tx.all(sql, *parameters)]:
                dataset.mark_deleted(tx, selection, keys)

    assert "marmalade" not in in_a_run("u1", lambda: visible_text(hive))
    assert HiveChatMessageHistory("u1", location).messages == []
    assert hive.delete_user("u1") == NOTHING
    if not isinstance(location, str):
        assert files_holding(location, "marmalad") == []
    assert hive.delete_user("u2") == EVERYTHING
