"""Owners, erasing, exporting and retention of stored chat histories."""

import itertools
import json
import sqlite3
from dataclasses import dataclass
from datetime import timedelta
from unittest.mock import Mock
from zipfile import ZipFile

import pytest
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.graph import START, MessagesState, StateGraph

from langchain_hivemem import Hive, HiveChatMessageHistory, HiveMemError
from langchain_hivemem.database import Database
from langchain_hivemem.errors import StorageError
from langchain_hivemem.history.sessions import SessionDataset
from tests.history.samples import chat, texts
from tests.support.files import files_holding
from tests.support.models import ScriptedModel

pytestmark = pytest.mark.filterwarnings("ignore:.*RunnableWithMessageHistory")


@dataclass
class Context:
    user_id: str


def run_as(user_id, action):
    """Call `action` in a graph whose context has that user. An empty string means no user."""

    def node(state):
        action()

    graph = StateGraph(MessagesState, context_schema=Context)
    graph.add_node("act", node).add_edge(START, "act")
    graph.compile().invoke({"messages": []}, context=Context(user_id))


def chain_on(location, script=lambda messages: "ok", **options):
    return RunnableWithMessageHistory(
        ChatPromptTemplate([("placeholder", "{history}"), "{q}"]) | ScriptedModel(script=script),
        lambda session_id: HiveChatMessageHistory(session_id, location, **options),
        input_messages_key="q",
        history_messages_key="history",
    )


def config_for(user_id):
    return {"configurable": {"session_id": "s", "user_id": user_id}}


def erase(location, user_id):
    """Erase a user, and return how many sessions were deleted."""
    with Hive(location) as hive:
        return hive.delete_user(user_id)["histories"]


def count_stored_messages(location):
    with Database(location).read() as tx:
        return tx.value("SELECT COUNT(*) FROM history_messages")


@pytest.mark.parametrize("other", ["bob", None])
def test_only_the_owner_can_access_a_session(location, other):
    HiveChatMessageHistory("s", location, user_id="ann").add_messages(chat(1))
    others_history = HiveChatMessageHistory("s", location, user_id=other)

    for action in (
        lambda: others_history.messages,
        lambda: others_history.add_user_message("q"),
        others_history.transcript,
        others_history.prune_images,
        others_history.clear,
    ):
        with pytest.raises(PermissionError, match="the session 's' belongs to"):
            action()
    assert HiveChatMessageHistory("s", location, user_id="ann").transcript() == chat(1)


def test_the_user_in_a_runs_context_owns_the_session(folder):
    history = HiveChatMessageHistory("s", folder)
    run_as("ann", lambda: history.add_user_message("mine"))

    for user_id in ("bob", ""):
        with pytest.raises(PermissionError):
            run_as(user_id, lambda: history.messages)
    with pytest.raises(PermissionError, match="user_id 'ann', which is not the current run's"):
        run_as("bob", HiveChatMessageHistory("t", folder, user_id="ann").transcript)
    assert texts(history.transcript()) == ["mine"]
    assert erase(folder, "ann") == 1


async def test_the_user_in_a_chains_config_owns_the_session(folder):
    chain = chain_on(folder)
    chain.invoke({"q": "one"}, config_for("ann"))
    with pytest.raises(PermissionError):
        chain.invoke({"q": "two"}, config_for("bob"))
    assert erase(folder, "ann") == 1

    await chain.ainvoke({"q": "one"}, config_for("bob"))
    assert erase(folder, "bob") == 1


def test_a_session_with_no_owner_gets_one_only_from_an_explicit_user_id(folder):
    history = HiveChatMessageHistory("s", folder)
    history.add_user_message("old")
    for user_id in ("ann", "bob"):
        run_as(user_id, lambda: history.add_user_message("new"))
    assert erase(folder, "ann") == 0

    HiveChatMessageHistory("s", folder, user_id="ann").add_user_message("mine")
    assert erase(folder, "ann") == 1


def test_a_graph_stores_nothing_if_its_user_is_erased_during_the_run(location):
    history = HiveChatMessageHistory("s", location)

    run_as("ann", lambda: [history.messages, erase(location, "ann"), history.add_messages(["q"])])
    assert count_stored_messages(location) == 0

    run_as("ann", lambda: history.add_user_message("later"))
    assert count_stored_messages(location) == 1


@pytest.mark.parametrize("options", [{}, {"user_id": "ann"}])
async def test_a_chain_stores_nothing_if_its_user_is_erased_during_the_run(folder, options):
    erasing_chain = chain_on(folder, lambda messages: str(erase(folder, "ann")), **options)

    erasing_chain.invoke({"q": "q"}, config_for("ann"))
    assert count_stored_messages(folder) == 0
    await erasing_chain.ainvoke({"q": "q"}, config_for("ann"))
    assert count_stored_messages(folder) == 0

    chain_on(folder, **options).invoke({"q": "q"}, config_for("ann"))
    assert count_stored_messages(folder) == 2


def test_an_export_contains_what_erasing_deletes(location, tmp_path):
    for session_id, user_id in (("a", "ann"), ("b", "bob"), ("c", "ann")):
        HiveChatMessageHistory(session_id, location, user_id=user_id).add_messages(chat(20))

    with Hive(location) as hive:
        counts = hive.export_user("ann", tmp_path / "ann.zip")

    with ZipFile(tmp_path / "ann.zip") as export:
        records = [json.loads(line) for line in export.read("histories.jsonl").splitlines()]
    sessions = [record for record in records if record["type"] == "session"]
    messages = [record["value"] for record in records if record["type"] == "message"]
    assert [session["session_id"] for session in sessions] == ["a", "c"]
    assert [message["data"]["content"] for message in messages] == texts(chat(20)) * 2
    assert counts["histories"] == erase(location, "ann") == 2
    assert count_stored_messages(location) == 40


def test_erasing_leaves_no_trace_in_the_files(folder):
    HiveChatMessageHistory("<session>", folder, user_id="<ann>").add_user_message("<secret>")

    erase(folder, "<ann>")

    assert not any(files_holding(folder, text) for text in ("<session>", "<ann>", "<secret>"))


def test_retention_deletes_a_session_that_is_idle(location, clock):
    def history(session_id, **options):
        return HiveChatMessageHistory(session_id, location, clock=clock, **options)

    week = timedelta(days=7)
    for session_id in ("idle", "used", "reused"):
        history(session_id, retention=week, user_id="ann").add_user_message("old")
    history("no retention").add_user_message("old")
    clock.advance(days=6)
    history("used", user_id="ann").add_user_message("new")
    clock.advance(days=2)

    assert history("idle").messages == history("idle").transcript() == []
    history("reused", retention=week, user_id="bob").add_user_message("new")
    assert texts(history("reused", user_id="bob").messages) == ["new"]
    assert texts(history("used", user_id="ann").messages) == ["old", "new"]
    assert count_stored_messages(location) == 4


def test_reusing_the_id_of_an_expired_session_leaves_no_trace_of_it(folder, clock):
    history = HiveChatMessageHistory("s", folder, retention=timedelta(seconds=5), clock=clock)
    history.add_user_message("<secret>")
    clock.advance(seconds=6)

    history.add_user_message("new")

    assert texts(history.transcript()) == ["new"]
    assert files_holding(folder, "<secret>") == []


def test_expire_deletes_idle_sessions_that_have_no_retention(location, clock):
    for session_id in range(3):
        HiveChatMessageHistory(session_id, location, clock=clock).add_messages(chat(1))
        clock.advance(days=1)

    with Hive(location, clock=clock) as hive:
        assert hive.expire(timedelta(hours=36))["histories"] == 2

    assert HiveChatMessageHistory(2, location).transcript() == chat(1)
    assert count_stored_messages(location) == 2


@pytest.mark.parametrize("user_id", ["ann", ""])
def test_expire_in_a_run_deletes_only_the_sessions_of_the_runs_user(folder, clock, user_id):
    histories = {
        owner: HiveChatMessageHistory(f"of {owner}", folder, user_id=owner or None, clock=clock)
        for owner in ("ann", "bob", "")
    }
    for history in histories.values():
        history.add_user_message("q")
    clock.advance(days=2)

    with Hive(folder, clock=clock) as hive:
        run_as(user_id, lambda: hive.expire(timedelta(days=1)))

    # A run with no user is a visitor, and the session with no owner may be another visitor's.
    deleted = [owner for owner, history in histories.items() if not history.messages]
    assert deleted == ([user_id] if user_id else [])


def clear_and_interrupt(history, monkeypatch):
    """Call `clear`, and interrupt it after its first transaction."""
    purge, calls = SessionDataset.purge, itertools.count()

    def purge_once(dataset, tx):
        if next(calls):
            raise KeyboardInterrupt
        purge(dataset, tx)

    with monkeypatch.context() as patch:
        patch.setattr(SessionDataset, "purge", purge_once)
        with pytest.raises(KeyboardInterrupt):
            history.clear()


def test_an_interrupted_deletion_hides_the_session_and_the_next_finishes_it(location, monkeypatch):
    history = HiveChatMessageHistory("s", location, user_id="ann")
    history.add_messages(["x" * 3_000_000] * 5)

    clear_and_interrupt(history, monkeypatch)

    assert (history.transcript(), count_stored_messages(location)) == ([], 2)
    erase(location, "ann")
    assert count_stored_messages(location) == 0


def test_finishing_an_interrupted_deletion_leaves_no_trace_in_the_files(folder, monkeypatch):
    history = HiveChatMessageHistory("s", folder)
    history.add_messages(["<secret>"] * 2001)
    clear_and_interrupt(history, monkeypatch)

    history.clear()

    assert files_holding(folder, "<secret>") == []


def test_clear_does_not_vacuum_a_large_file(folder):
    HiveChatMessageHistory("large", folder).add_user_message("x" * 17_000_000)
    history = HiveChatMessageHistory("s", folder)
    history.add_user_message("<secret>" * 10_000)

    history.clear()

    file = sqlite3.connect(folder / "hivemem.db")
    assert file.execute("PRAGMA freelist_count").fetchone()[0] > 10
    file.close()
    assert files_holding(folder, "<secret>") == []


@pytest.mark.parametrize(
    ("options", "message"),
    [({"user_id": ""}, "user_id is empty"), ({"retention": 30}, "retention must be a timedelta")],
)
def test_an_invalid_user_id_or_retention_is_rejected(options, message):
    with pytest.raises(HiveMemError, match=message):
        HiveChatMessageHistory("s", ":memory:", **options)


def test_adding_a_message_succeeds_when_deleting_expired_sessions_fails(folder, clock, monkeypatch):
    options = {"retention": timedelta(days=1), "clock": clock}
    HiveChatMessageHistory("old", folder, **options).add_user_message("1")
    clock.advance(days=2)
    monkeypatch.setattr(SessionDataset, "purge", purge := Mock(side_effect=StorageError("busy")))
    history = HiveChatMessageHistory("new", folder, **options)
    history.add_user_message("2")
    assert ([message.text for message in history.messages], purge.call_count) == (["2"], 1)
