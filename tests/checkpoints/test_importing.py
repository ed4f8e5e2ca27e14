import asyncio
import sqlite3
from contextlib import closing
from datetime import datetime
from typing import TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langchain_hivemem import HiveMemError, HiveSaver
from tests.checkpoints.graphs import CHANNELS, chat_graph, on, say, shown, texts
from tests.support.files import files_holding


@pytest.fixture(params=["memory", "sqlite", "postgres", "hive"])
def source(request, tmp_path):
    if request.param == "postgres":
        with PostgresSaver.from_conn_string(request.getfixturevalue("postgres_url")) as saver:
            saver.setup()
            yield saver
    elif request.param == "sqlite":
        with closing(sqlite3.connect(tmp_path / "old.db", check_same_thread=False)) as connection:
            yield SqliteSaver(connection)
    else:
        yield InMemorySaver() if request.param == "memory" else HiveSaver(tmp_path / "old")


def history(graph, config):
    return [
        (step.config["configurable"]["checkpoint_id"], step.values, step.next, step.created_at)
        for step in graph.get_state_history(config)
    ]


def test_threads_keep_their_history_interrupts_owner_and_times(source, folder):
    has_transcripts = isinstance(source, InMemorySaver | HiveSaver)
    channels = [channel for channel in CHANNELS if has_transcripts or channel != "transcript"]
    for channel in channels:
        for text in ("one", "look", "ask"):
            say(chat_graph(source, channel), text, on(channel, user_id="u1", history_key="k"))
    saver = HiveSaver(folder)

    assert (saver.import_from(source), saver.import_from(source)) == (len(channels), 0)

    for thread in saver.threads(user_id="u1", history_key="k"):
        channel, config = thread.thread_id, on(thread.thread_id, user_id="u1")
        before, graph = history(chat_graph(source, channel), config), chat_graph(saver, channel)
        assert history(graph, config) == before
        assert abs(thread.created_at - datetime.fromisoformat(before[-1][3])).total_seconds() < 0.5
        graph.invoke(Command(resume="yes"), config)
        assert texts(saver.messages(channel))[-4:] == ["ask", "call ask", "yes", "re yes"]
    assert saver.delete_user("u1") == len(channels)


def test_a_subgraph_resumes_and_finished_tasks_do_not_run_again(source, folder):
    class State(TypedDict, total=False):
        answer: str
        other: int

    ran = []
    inner = StateGraph(State).add_node("ask", lambda _: {"answer": interrupt("?")})
    outer = StateGraph(State).add_node("inner", inner.add_edge(START, "ask").compile())
    outer.add_node("other", lambda _: ran.append(1) or {"other": 1})
    outer.add_edge(START, "inner").add_edge(START, "other")
    outer.compile(source).invoke({}, on("t"))
    saver = HiveSaver(folder)
    saver.import_from(source)

    assert outer.compile(saver).invoke(Command(resume="a"), on("t")) == {"answer": "a", "other": 1}
    assert ran == [1]


def test_imported_turns_keep_their_dates_for_lookback(location, monkeypatch):
    source = InMemorySaver()
    put = source.put
    with monkeypatch.context() as patch:
        old = {"ts": "2020-01-01T00:00:00+00:00"}
        patch.setattr(source, "put", lambda config, saved, *rest: put(config, saved | old, *rest))
        say(chat_graph(source), "years ago", "old")
    say(chat_graph(source), "today", "recent")
    saver = HiveSaver(location, lookback_days=7, history_key="k")
    saver.import_from(source)

    assert shown(chat_graph(saver), "new") == ["today", "re today"]
    assert texts(saver.messages("old")) == ["years ago", "re years ago"]


def test_a_second_import_copies_new_checkpoints_and_overwrites_nothing(source, folder):
    saver = HiveSaver(folder)
    for thread in ("there", "here", "both"):
        say(chat_graph(source), "a", thread)
    saver.import_from(source)
    for graph, threads in [(chat_graph(source), "there both"), (chat_graph(saver), "here both")]:
        for thread in threads.split():
            say(graph, thread, thread)
    say(chat_graph(source), "a", "new")

    with pytest.raises(HiveMemError, match=r"1 of the threads .* 'both': another thread has"):
        saver.import_from(source)

    assert [texts(saver.messages(t))[::2] for t in ("there", "here", "both", "new")] == [
        ["a", "there"],
        ["a", "here"],
        ["a", "both"],
        ["a"],
    ]


def test_an_encrypting_saver_encrypts_what_it_imports(tmp_path, folder):
    source = HiveSaver(tmp_path / "old", lookback_days=1, history_key="k")
    chat_graph(source).invoke({"messages": ["marmalade"]}, on("t"), context={"user_id": "u1"})
    saver = HiveSaver(folder, serde=EncryptedSerializer.from_pycryptodome_aes(key=b"0" * 16))

    assert saver.import_from(source) == 1

    assert [(t.user_id, t.history_key) for t in saver.threads()] == [("u1", "k")]
    assert texts(saver.messages("t"))[0] == "marmalade"
    assert files_holding(folder, "marmalade") == []


def test_a_thread_that_does_not_read_back_is_skipped_and_reported(folder):
    class Lossy(InMemorySaver):
        def get_delta_channel_history(self, *, config, channels):
            return {channel: {"writes": []} for channel in channels}

    source, saver = Lossy(), HiveSaver(folder)
    say(chat_graph(source, "delta"), "a", "bad")
    say(chat_graph(source), "a", "good")

    with pytest.raises(HiveMemError, match="'bad': its latest state does not read back"):
        saver.import_from(source)
    assert [thread.thread_id for thread in saver.threads()] == ["good"]


def test_only_a_checkpointer_can_be_imported(folder):
    with pytest.raises(ValueError, match="hivemem migrate"):
        HiveSaver(folder).import_from("old.db")


async def test_an_async_saver_is_imported_from_another_thread():
    saver = HiveSaver(":memory:")
    async with AsyncSqliteSaver.from_conn_string(":memory:") as source:
        await chat_graph(source).ainvoke({"messages": ["hi"]}, on("t"))
        with pytest.raises(ValueError, match=r"asyncio\.to_thread"):
            saver.import_from(source)
        assert await asyncio.to_thread(saver.import_from, source) == 1


def test_a_thread_that_was_pruned_and_continued_in_the_source_is_reported(tmp_path, folder):
    source, saver = HiveSaver(tmp_path / "source"), HiveSaver(folder)
    say(chat_graph(source), "a", "t")
    saver.import_from(source)
    source.prune(["t"])
    say(chat_graph(source), "b", "t")
    with pytest.raises(HiveMemError, match="'t': it has continued in the source"):
        saver.import_from(source)
    assert texts(saver.messages("t")) == ["a", "re a"]


def test_an_assigned_owner_and_history_key_survive_a_second_import(source, folder):
    saver = HiveSaver(folder)
    say(chat_graph(source), "a", "t")
    saver.import_from(source)
    saver.assign_thread("t", user_id="u1", history_key="k")
    say(chat_graph(source), "b", "t")

    assert saver.import_from(source) == 0

    assert texts(saver.messages("t"))[::2] == ["a", "b"]
    assert [(t.user_id, t.history_key) for t in saver.threads()] == [("u1", "k")]


def test_an_import_inside_a_run_copies_only_the_threads_of_its_user(source, folder):
    saver = HiveSaver(folder)
    for user in ("u1", "u2", None):
        say(chat_graph(source), "a", on(f"of {user}", user_id=user))

    def import_threads(state):
        return {"imported": saver.import_from(source)}

    graph = StateGraph(dict).add_node(import_threads).add_edge(START, "import_threads").compile()

    assert graph.invoke({}, on("run", user_id="u1")) == {"imported": 1}
    assert [thread.thread_id for thread in saver.threads()] == ["of u1"]
