"""Who owns a thread, and who may open it."""

from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langgraph.graph import START, StateGraph
from langgraph.types import Command

from langchain_hivemem import Hive, HiveMemError, HiveSaver
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.database import Database
from tests.checkpoints.graphs import chat_graph, on, say, shown, state_with, texts
from tests.checkpoints.helpers import noise, stored_bytes, turns
from tests.support.files import files_holding
from tests.support.models import ScriptedModel

OWNER_CHECKS = [{"lookback_days": 1, "history_key": "k"}, {"require_user": True}]


def test_only_the_users_own_threads_are_replayed(location):
    graph = chat_graph(HiveSaver(location, lookback_days=1, history_key="k"))
    for user in ["u1", "u2", None]:
        say(graph, str(user), on(f"of {user}", user_id=user))
    for user in ["u1", "u2", None]:
        assert shown(graph, on("new", user_id=user)) == [str(user), f"re {user}"]


@pytest.mark.parametrize("options", OWNER_CHECKS, ids=str)
@pytest.mark.parametrize("other_user", ["u2", None])
def test_another_users_thread_is_refused_and_nothing_is_written(location, options, other_user):
    saver = HiveSaver(location, **options)
    graph = chat_graph(saver)
    say(graph, "private", on("a", user_id="u1"))
    latest, size = saver.get_tuple(on("a", user_id="u1")), stored_bytes(location)
    config = on("a", user_id=other_user)
    exact = on("a", user_id=other_user, checkpoint_id=latest.checkpoint["id"])
    for attempt in [
        lambda: say(graph, "mine now", config),
        lambda: graph.get_state(exact),
        lambda: list(graph.get_state_history(config)),
        lambda: graph.update_state(config, {"extra": 1}),
        lambda: saver.put(exact, latest.checkpoint, {}, {}),
        lambda: saver.put_writes(exact, [("extra", 1)], "task"),
        lambda: saver.get_delta_channel_history(config=exact, channels=["messages"]),
    ]:
        with pytest.raises(HiveMemError, match="user_id") as caught:
            attempt()
        assert "u1" not in str(caught.value)
    assert stored_bytes(location) == size


def test_a_user_cannot_open_a_thread_with_no_owner(location):
    graph = chat_graph(HiveSaver(location, lookback_days=1, history_key="k"))
    say(graph, "1", "a")
    with pytest.raises(HiveMemError, match="does not belong to user 'u1'"):
        shown(graph, on("a", user_id="u1"))


def test_listing_checkpoints_with_a_user_returns_only_that_users_threads(location):
    saver = HiveSaver(location, require_user=True)
    for user in ["u1", "u2"]:
        say(chat_graph(saver), "1", on(f"of {user}", user_id=user))

    def threads(config):
        return {saved.config["configurable"]["thread_id"] for saved in saver.list(config)}

    assert threads({"configurable": {"user_id": "u1"}}) == {"of u1"}
    assert threads(None) == {"of u1", "of u2"}


@pytest.mark.parametrize("options", OWNER_CHECKS, ids=str)
@pytest.mark.parametrize("own_memory", [None, True])
def test_returned_configs_work_for_their_user_in_subgraphs_too(location, options, own_memory):
    builder = StateGraph(state_with("add_messages"))
    builder.add_node("agent", chat_graph(own_memory, "delta")).add_edge(START, "agent")
    graph = builder.compile(checkpointer=HiveSaver(location, **options))
    say(graph, "ask", on("a", user_id="u1"))
    state = graph.get_state(on("a", user_id="u1"), subgraphs=True)
    inner = state.tasks[0].state
    assert texts(inner.values["messages"]) == shown(graph, inner.config) == ["ask", "call ask"]
    with pytest.raises(HiveMemError, match="user_id"):
        graph.get_state(on("a", checkpoint_ns=inner.config["configurable"]["checkpoint_ns"]))
    assert shown(graph, state.parent_config) == []
    assert texts(graph.invoke(Command(resume="yes"), state.config)["messages"])[-1] == "re yes"


def test_delete_user_counts_and_deletes_only_their_threads(location):
    saver = HiveSaver(location)
    for thread, user in [("a", 7), ("b", "7"), ("c", 77)]:
        say(chat_graph(saver), "1", on(thread, user_id=user))
    assert saver.delete_user("7") == 2
    assert [thread.user_id for thread in saver.threads()] == ["77"]


@dataclass
class Context:
    user_id: str


def test_a_user_in_the_context_has_their_own_threads(location):
    saver = HiveSaver(location, **OWNER_CHECKS[0])
    graph = chat_graph(saver, "delta")
    say(graph, "1", "a", context=Context("u1"))
    assert say(graph, "2", "b", context={"user_id": "u2"}) == ["2", "re 2"]
    assert say(graph, "3", "c", context=Context("u1")) == ["1", "re 1", "3", "re 3"]
    assert [thread.user_id for thread in saver.threads()] == ["u1", "u2", "u1"]
    for other_user in [Context("u2"), None]:
        with pytest.raises(PermissionError, match="does not belong"):
            say(graph, "mine now", "a", context=other_user)
    graph.update_state(on("c"), {"extra": 1})
    assert shown(graph, "c") == shown(graph, on("c", user_id="u1")) == ["1", "re 1", "3", "re 3"]
    earlier = list(graph.get_state_history(on("c")))[2]
    assert texts(graph.invoke(None, earlier.config, context=Context("u1"))["messages"])[2] == "3"
    with pytest.raises(PermissionError, match="require_user"):
        shown(chat_graph(HiveSaver(location, require_user=True)), "a")


def test_a_thread_with_no_owner_opens_to_a_user_once_it_is_assigned(location):
    saver = HiveSaver(location, **OWNER_CHECKS[0])
    graph = chat_graph(saver)
    say(graph, "1", "old")
    with pytest.raises(PermissionError, match="assign_thread"):
        say(graph, "2", "old", context=Context("u1"))
    saver.assign_thread("old", user_id="u1")
    assert say(graph, "2", "old", context=Context("u1")) == turns("12")
    assert shown(graph, "old") == shown(graph, on("new", user_id="u1")) == turns("12")
    assert shown(graph, "new") == []
    for context in [Context("u2"), None]:
        with pytest.raises(PermissionError):
            say(graph, "3", "old", context=context)
    assert (saver.delete_user("u1"), stored_bytes(location)) == (1, 0)


def test_an_assigned_history_key_makes_a_thread_part_of_the_replay(location):
    saver = HiveSaver(location, **OWNER_CHECKS[0])
    say(chat_graph(HiveSaver(location)), "1", on("old", user_id="u1"))
    assert shown(chat_graph(saver), on("new", user_id="u1")) == []
    saver.assign_thread("old", history_key="k")
    assert shown(chat_graph(saver), on("new", user_id="u1")) == turns("1")
    with pytest.raises(PermissionError):
        shown(chat_graph(saver), "old")


def test_assigning_can_be_repeated_but_never_changes_an_owner_or_a_key(location):
    saver = HiveSaver(location)
    say(chat_graph(saver), "1", on("owned", user_id="u1"))
    say(chat_graph(saver), "1", on("keyed", history_key="k"))
    before = saver.threads()
    saver.assign_thread("owned", user_id="u1")
    for thread_id, arguments, message in [
        ("owned", {"user_id": "u2", "history_key": "k"}, "another user_id"),
        ("keyed", {"user_id": "u2", "history_key": "other"}, "another history_key"),
        ("missing", {"user_id": "u1"}, "there is no thread 'missing'"),
        ("owned", {}, "needs a user_id, a tenant_id or a history_key"),
    ]:
        with pytest.raises(ValueError, match=message):
            saver.assign_thread(thread_id, **arguments)
    assert saver.threads() == before


def test_an_assigned_thread_is_not_claimed_by_its_first_run(location):
    saver = HiveSaver(location, check_owner="runs")
    graph = chat_graph(saver)
    graph.update_state(on("a"), {"messages": [("ai", "hello")]}, as_node="model")
    saver.assign_thread("a", user_id="u1")
    with pytest.raises(PermissionError):
        say(graph, "1", on("a", user_id="u2"))
    assert say(graph, "1", on("a", user_id="u1")) == ["hello", "1", "re 1"]


def test_erasing_a_user_leaves_no_trace_of_an_assigned_thread(folder):
    saver, text = HiveSaver(folder), noise(16)
    say(chat_graph(saver), text, "a")
    saver.assign_thread("a", user_id="u1")
    assert files_holding(folder, text)
    saver.delete_user("u1")
    assert not files_holding(folder, text)


def test_assigning_a_thread_drops_its_messages_that_wait_to_become_shared_notes(location):
    def fail(_):
        raise ConnectionError

    def waiting_threads():
        with Database(location).read() as tx:
            return set(tx.all("SELECT session FROM learning_queue WHERE position IS NOT NULL"))

    with Hive(location, history_key="k", llm=ScriptedModel(script=fail)) as hive:
        model = ScriptedModel(script=lambda _: "ok")
        agent = create_agent(model, checkpointer=hive.saver, middleware=hive.middleware())
        for thread_id in "ab":
            say(agent, f"I live in town {thread_id}", thread_id)
    assert waiting_threads() == {("a",), ("b",)}
    HiveSaver(location).assign_thread("a", user_id="u1")
    assert waiting_threads() == {("b",)}


def test_a_thread_that_update_state_created_is_owned_by_the_user_of_its_first_run(
    location, channel
):
    saver = HiveSaver(location, **OWNER_CHECKS[0])
    graph = chat_graph(saver, channel)
    say(graph, "no owner", "a")
    graph.update_state(on("b"), {"messages": [("ai", "hello")]}, as_node="model")
    assert say(graph, "1", "b", context=Context("u1")) == ["hello", "1", "re 1"]
    assert (shown(graph, "b"), saver.threads()[0].user_id) == (["hello", "1", "re 1"], "u1")
    with pytest.raises(PermissionError):
        say(graph, "2", "b", context=Context("u2"))


@pytest.mark.parametrize("require_user", [False, True])
def test_checking_only_runs_lets_the_application_open_any_thread(location, require_user):
    graph = chat_graph(HiveSaver(location, check_owner="runs", require_user=require_user))
    say(graph, "1", on("a", user_id="u1"))
    updated = graph.update_state(on("a"), {"extra": 1})
    assert shown(graph, "a") == ["1", "re 1"]
    for attempt in [
        lambda: say(graph, "2", updated),
        lambda: say(graph, "2", next(graph.get_state_history(on("a"))).config),
        lambda: say(graph, "2", on("a", user_id="u2")),
        lambda: shown(graph, on("a", user_id="u2")),
    ]:
        with pytest.raises(PermissionError):
            attempt()


def test_the_owner_can_be_checked_without_lookback(folder):
    say(chat_graph(HiveSaver(folder)), "1", on("a", user_id="u1"))
    assert shown(chat_graph(HiveSaver(folder)), on("a", user_id="u2")) == ["1", "re 1"]
    with pytest.raises(PermissionError):
        shown(chat_graph(HiveSaver(folder, check_owner="always")), "a")
    with pytest.raises(ValueError, match="check_owner is True"):
        HiveSaver(folder, check_owner=True)


def test_a_temporary_thread_is_never_replayed(location):
    saver = HiveSaver(location, **OWNER_CHECKS[0])
    graph = chat_graph(saver)
    say(graph, "1", "kept")
    say(graph, "2", on("a", temporary=True))
    assert say(graph, "3", "a") == ["1", "re 1", "2", "re 2", "3", "re 3"]
    saver.copy_thread("a", "copy")
    assert shown(graph, "new") == ["1", "re 1"]
    scopes = [Scope(thread_id=thread_id) for thread_id in ("a", "copy", "kept", "new")]
    assert [saver._is_temporary(scope) for scope in scopes] == [True, True, False, False]
