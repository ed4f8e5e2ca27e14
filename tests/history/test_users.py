import json
import sqlite3
from dataclasses import dataclass
from datetime import timedelta
from unittest.mock import Mock

import pytest
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables.history import RunnableWithMessageHistory
from langgraph.graph import START, MessagesState, StateGraph

from langchain_hivemem import HiveChatMessageHistory, HiveMemError
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.database import Database, erasures
from langchain_hivemem.errors import StorageError
from langchain_hivemem.history import queries, user_data
from tests.history.samples import chat, texts
from tests.support.files import files_holding
from tests.support.models import ScriptedModel

pytestmark = pytest.mark.filterwarnings("ignore:.*RunnableWithMessageHistory")


@dataclass
class Context:
    user_id: str


def run_as(user_id, action):
    graph = StateGraph(MessagesState, context_schema=Context)
    graph.add_node("act", lambda state: action() and None).add_edge(START, "act")
    graph.compile().invoke({"messages": []}, context=Context(user_id))


def chain_on(location, script=lambda messages: "ok", **options):
    return RunnableWithMessageHistory(
        ChatPromptTemplate([("placeholder", "{history}"), "{q}"]) | ScriptedModel(script=script),
        lambda session_id: HiveChatMessageHistory(session_id, location, **options),
        input_messages_key="q",
        history_messages_key="history",
    )


def as_user(user_id):
    return {"configurable": {"session_id": "s", "user_id": user_id}}


def erase(location, user_id):
    database = Database(location)
    return erasures.erase(database, user_id, [lambda: user_data.delete(database, user_id)])


def stored_messages(location):
    with Database(location).read() as tx:
        return tx.value("SELECT COUNT(*) FROM history_messages")


@pytest.mark.parametrize("other", ["bob", None])
def test_a_session_opens_only_to_its_user(location, other):
    HiveChatMessageHistory("s", location, user_id="ann").add_messages(chat(1))
    theirs = HiveChatMessageHistory("s", location, user_id=other)

    for action in (
        lambda: theirs.messages,
        lambda: theirs.add_user_message("q"),
        theirs.transcript,
        theirs.prune_images,
        theirs.clear,
    ):
        with pytest.raises(PermissionError, match="the session 's' belongs to"):
            action()
    assert HiveChatMessageHistory("s", location, user_id="ann").transcript() == chat(1)


def test_the_user_in_a_runs_context_counts(folder):
    history = HiveChatMessageHistory("s", folder)
    run_as("ann", lambda: history.add_user_message("mine"))

    for user_id in ("bob", ""):
        with pytest.raises(PermissionError):
            run_as(user_id, lambda: history.messages)
    with pytest.raises(PermissionError, match="user_id 'ann', and the run 'bob'"):
        run_as("bob", HiveChatMessageHistory("t", folder, user_id="ann").transcript)
    assert texts(history.transcript()) == ["mine"]
    assert erase(folder, "ann") == [1]


async def test_the_user_in_a_chains_config_counts(folder):
    chain = chain_on(folder)
    chain.invoke({"q": "one"}, as_user("ann"))
    with pytest.raises(PermissionError):
        chain.invoke({"q": "two"}, as_user("bob"))
    assert erase(folder, "ann") == [1]

    await chain.ainvoke({"q": "one"}, as_user("bob"))
    assert erase(folder, "bob") == [1]


def test_a_session_with_no_user_goes_only_to_one_that_is_given(folder):
    history = HiveChatMessageHistory("s", folder)
    history.add_user_message("old")
    for user_id in ("ann", "bob"):
        run_as(user_id, lambda: history.add_user_message("new"))
    assert erase(folder, "ann") == [0]

    HiveChatMessageHistory("s", folder, user_id="ann").add_user_message("mine")
    assert erase(folder, "ann") == [1]


def test_a_graph_cannot_write_back_a_user_who_is_erased_during_its_run(location):
    history = HiveChatMessageHistory("s", location)

    run_as("ann", lambda: [history.messages, erase(location, "ann"), history.add_messages(["q"])])
    assert stored_messages(location) == 0

    run_as("ann", lambda: history.add_user_message("later"))
    assert stored_messages(location) == 1


@pytest.mark.parametrize("options", [{}, {"user_id": "ann"}])
async def test_nor_can_a_chain(folder, options):
    erasing = chain_on(folder, lambda messages: str(erase(folder, "ann")), **options)

    erasing.invoke({"q": "q"}, as_user("ann"))
    assert stored_messages(folder) == 0
    await erasing.ainvoke({"q": "q"}, as_user("ann"))
    assert stored_messages(folder) == 0

    chain_on(folder, **options).invoke({"q": "q"}, as_user("ann"))
    assert stored_messages(folder) == 2


def test_an_export_holds_what_an_erase_deletes(location):
    for session_id, user_id in (("a", "ann"), ("b", "bob"), ("c", "ann")):
        HiveChatMessageHistory(session_id, location, user_id=user_id).add_messages(chat(20))
    database = Database(location)

    records = json.loads(json.dumps(list(user_data.export(database, "ann"))))

    assert [each["session_id"] for each in records if each["type"] == "session"] == ["a", "c"]
    said = [each["value"]["data"]["content"] for each in records if each["type"] == "message"]
    assert said == texts(chat(20)) * 2
    assert (user_data.count(database, "ann"), erase(location, "ann")) == (2, [2])
    assert stored_messages(location) == 40


def test_an_erase_leaves_no_trace_in_the_files(folder):
    HiveChatMessageHistory("<session>", folder, user_id="<ann>").add_user_message("<secret>")

    erase(folder, "<ann>")

    assert not any(files_holding(folder, text) for text in ("<session>", "<ann>", "<secret>"))


def test_retention_deletes_a_session_that_is_idle(location, clock):
    def history(session_id, **options):
        return HiveChatMessageHistory(session_id, location, clock=clock, **options)

    week = timedelta(days=7)
    for session_id in ("idle", "used", "reused"):
        history(session_id, retention=week, user_id="ann").add_user_message("old")
    history("for good").add_user_message("old")
    clock.advance(days=6)
    history("used", user_id="ann").add_user_message("new")
    clock.advance(days=2)

    assert history("idle").messages == history("idle").transcript() == []
    history("reused", retention=week, user_id="bob").add_user_message("new")
    assert texts(history("reused", user_id="bob").messages) == ["new"]
    assert texts(history("used", user_id="ann").messages) == ["old", "new"]
    assert stored_messages(location) == 4


def test_idle_sessions_are_counted_and_deleted_whatever_their_retention(location, clock):
    for session_id in range(3):
        HiveChatMessageHistory(session_id, location, clock=clock).add_messages(chat(1))
        clock.advance(days=1)
    database, before = Database(location), Clock(clock).since("36h")

    assert user_data.count_idle(database, before) == user_data.delete_idle(database, before) == 2
    assert HiveChatMessageHistory(2, location).transcript() == chat(1)
    assert stored_messages(location) == 2


def test_a_deletion_that_is_cut_short_shows_nothing_and_is_finished_by_the_next(location):
    history = HiveChatMessageHistory("s", location, user_id="ann")
    history.add_messages(["x" * 3_000_000] * 5)
    with Database(location).write() as tx:
        queries.retire(tx, queries.find(tx, "s"))
        assert queries.purge(tx)

    assert (history.transcript(), stored_messages(location)) == ([], 2)
    erase(location, "ann")
    assert stored_messages(location) == 0


def test_clear_does_not_rewrite_a_large_file(folder):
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
def test_a_bad_user_or_retention_is_refused(options, message):
    with pytest.raises(HiveMemError, match=message):
        HiveChatMessageHistory("s", ":memory:", **options)


def test_a_sweep_that_fails_does_not_fail_the_write_before_it(folder, clock, monkeypatch):
    options = {"retention": timedelta(days=1), "clock": clock}
    HiveChatMessageHistory("old", folder, **options).add_user_message("1")
    clock.advance(days=2)
    monkeypatch.setattr(user_data, "sweep", sweep := Mock(side_effect=StorageError("busy")))
    history = HiveChatMessageHistory("new", folder, **options)
    history.add_user_message("2")
    assert ([message.text for message in history.messages], sweep.call_count) == (["2"], 1)
