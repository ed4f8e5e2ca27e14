import shutil
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import numpy as np
import psycopg
import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from langchain_hivemem import HiveSaver
from langchain_hivemem.recall import loading
from tests.checkpoints.graphs import CHANNELS, on
from tests.formats import sample
from tests.recall.chats import (
    before_next_index_write,
    index_rows,
    indexed_terms,
    recorder,
    texts,
    write,
)
from tests.support.files import contents, files_holding

SECRET = "quokka7731"


DELETIONS = {
    "delete_thread": lambda saver: saver.delete_thread("a"),
    "prune": lambda saver: saver.prune(["a"], strategy="delete"),
    "expire": lambda saver: saver.expire(timedelta(hours=12)),
    "delete_user": lambda saver: saver.delete_user("ada"),
    "delete_history": lambda saver: saver.delete_history("shop"),
}


@pytest.mark.parametrize("way", DELETIONS)
def test_a_deleted_thread_leaves_the_index_at_once(location, open_saver, clock, way):
    write(saver := open_saver(location), "a", SECRET, user_id="ada", history_key="shop")
    clock.advance(days=1)
    write(saver, "b", "tea")
    assert texts(saver.search(SECRET, limit=1)) == [SECRET]
    with HiveSaver(location, clock=clock) as another:
        DELETIONS[way](another)
    assert (indexed_terms(location), set(index_rows(location).values())) == ({"tea"}, {1})
    assert texts(saver.search(f"{SECRET} tea")) == ["tea"]
    if isinstance(location, Path):
        assert files_holding(location, SECRET) == []


def test_an_expired_thread_is_hidden_and_then_deleted(folder, open_saver, clock):
    write(saver := open_saver(folder, retention=timedelta(days=1)), "a", SECRET)
    assert saver.search(SECRET)
    clock.advance(days=1)
    assert saver.search(SECRET) == []
    clock.advance(days=1)
    open_saver(folder)
    assert set(index_rows(folder).values()) == {0}


@pytest.mark.parametrize("removed", ["secret", REMOVE_ALL_MESSAGES])
@pytest.mark.parametrize("channel", ["add_messages", "delta"])
def test_a_removed_message_is_not_found(location, open_saver, channel, removed):
    saver = open_saver(location)
    write(saver, "a", HumanMessage(SECRET, id="secret"), channel=channel)
    assert saver.search(SECRET)
    write(saver, "a", RemoveMessage(removed), "tea", channel=channel)
    assert texts(saver.search(f"{SECRET} tea")) == ["tea"]
    assert (indexed_terms(location), index_rows(location)["vectors"]) == ({"tea"}, 1)


def test_an_edit_replaces_a_message_in_the_results_but_a_summary_does_not(folder, open_saver):
    write(saver := open_saver(folder), "a", HumanMessage("green tea", id="1"))
    saver.search("tea")
    write(saver, "a", HumanMessage("black tea", id="1"))
    assert texts(saver.search("green tea")) == ["black tea"]
    summary = HumanMessage("They spoke of tea", additional_kwargs={"lc_source": "summarization"})
    write(saver, "a", RemoveMessage(REMOVE_ALL_MESSAGES), summary)
    assert texts(saver.search("tea")) == ["black tea"]


@pytest.mark.parametrize("way", ["prune", "delete_for_runs"])
def test_pruning_removes_only_the_pruned_messages_from_the_index(location, open_saver, words, way):
    write(saver := open_saver(location), "a", "tea")
    run_id, graph_input = str(uuid4()), {"messages": [HumanMessage(SECRET, id="secret")]}
    recorder(saver).invoke(graph_input, on("a") | {"metadata": {"run_id": run_id}})
    saver.search("tea")
    if way == "prune":
        write(saver, "a", RemoveMessage("secret"))
        saver.prune(["a"])
    else:
        saver.delete_for_runs([run_id])
    assert (indexed_terms(location), index_rows(location)["vectors"]) == ({"tea"}, 1)
    assert texts(saver.search(f"{SECRET} tea")) == ["tea"]
    assert sorted(words.documents) == [SECRET, "tea"]


def test_a_thread_deleted_during_indexing_is_not_indexed(location, open_saver, monkeypatch):
    write(saver := open_saver(location), "a", SECRET)
    before_next_index_write(monkeypatch, lambda: saver.delete_thread("a"))
    assert saver.search(SECRET) == []
    assert set(index_rows(location).values()) == {0}


def test_an_encrypted_thread_deleted_during_indexing_does_not_stay_in_memory(
    folder, open_saver, monkeypatch
):
    write(saver := open_saver(folder, serde=sample.cipher()), "a", SECRET)
    before_next_index_write(monkeypatch, lambda: saver.delete_thread("a"))
    assert saver.search(SECRET) == []
    with saver._source.search.index.database.read() as tx:
        assert tx.all("SELECT texts FROM conversation_items") == []


def test_a_message_pruned_during_indexing_is_not_indexed(location, open_saver, monkeypatch):
    write(saver := open_saver(location), "a", HumanMessage(SECRET, id="secret"), "tea")

    def prune():
        write(saver, "a", RemoveMessage("secret"))
        saver.prune(["a"])

    before_next_index_write(monkeypatch, prune)
    assert texts(saver.search(f"{SECRET} tea")) == ["tea"]
    assert indexed_terms(location) == {"tea"}


def test_a_message_that_is_removed_during_a_search_is_not_returned(folder, open_saver, words):
    write(saver := open_saver(folder), "a", HumanMessage(SECRET, id="secret"), "tea")
    saver.search("tea")
    embed = words.embed_query
    words.embed_query = lambda text: write(saver, "a", RemoveMessage("secret")) or embed(text)
    assert texts(saver.search(f"{SECRET} tea")) == ["tea"]


class ReversingSerializer(JsonPlusSerializer):
    """Imitates a serializer that has its own encryption."""

    def dumps_typed(self, value):
        kind, data = super().dumps_typed(value)
        return kind, data[::-1]

    def loads_typed(self, typed):
        return super().loads_typed((typed[0], typed[1][::-1]))


@pytest.mark.parametrize("serde", [sample.cipher, ReversingSerializer])
def test_with_encryption_no_word_or_vector_is_on_disk(
    folder, open_saver, words, monkeypatch, serde, clock
):
    monkeypatch.setattr(loading, "MAX_SCORED", 1)
    saver = open_saver(folder, serde=serde())
    write(saver, "a", SECRET, "noted")
    write(saver, "b", "tea")
    assert texts(saver.search(SECRET, limit=1)) == [SECRET]
    vector = np.array(words.embed_query(SECRET), "<f4")
    stored = (vector / np.linalg.norm(vector)).tobytes()
    assert files_holding(folder, SECRET) == []
    assert not any(stored in data for data in contents(folder).values())
    assert set(index_rows(folder).values()) == {0}
    index = saver._source.search.index
    assert "index" not in vars(index.semantic)  # Chroma was never opened.
    with index.database.read() as tx:
        assert tx.value("PRAGMA temp_store") == 2  # Temporary tables are in memory too.

    saver.delete_thread("a")
    with index.database.read() as tx:
        assert tx.all("SELECT terms FROM conversation_items") == [(b"tea",)]
    open_saver(folder).delete_thread("b")
    clock.advance(minutes=2)
    assert saver.search("tea") == []
    with index.database.read() as tx:
        assert tx.all("SELECT terms FROM conversation_items") == []


def test_threads_stored_in_format_1_are_found(location, open_saver, clock, caplog):
    stored = Path(sample.__file__).with_name("1")
    if isinstance(location, str):
        with psycopg.connect(location) as connection:
            connection.execute((stored / "postgres.sql").read_bytes())
    else:
        location.mkdir()
        shutil.copy(stored / "hivemem.db", location)
    clock.now = sample.TODAY
    results = open_saver(location, None).search("old hidden", limit=99)
    assert sorted(result.thread_id for result in results if result.message.text == "old") == sorted(
        CHANNELS
    )
    assert "hidden" not in texts(results)
    assert "'encrypted' cannot be read" in caplog.text
    assert texts(open_saver(location, serde=sample.cipher()).search("hidden", limit=1)) == [
        "hidden"
    ]


@pytest.mark.parametrize("prunes", [False, True])
def test_a_removed_message_leaves_an_index_that_is_being_copied_again(location, open_saver, prunes):
    saver = open_saver(location)
    write(saver, "a", HumanMessage("I saw a zebra. It ran.", id="gone"), "A lion sleeps.")
    saver.search("zebra")
    with saver._storage.database.write() as tx:  # An upgrade leaves the index in this state.
        tx.run("UPDATE conversation_versions SET version = '', numbers = NULL")
    write(saver, "a", RemoveMessage("gone"))
    if prunes:
        saver.prune(["a"])
    else:
        assert texts(saver.search("zebra lion")) == ["A lion sleeps."]
    assert "zebra" not in indexed_terms(location)
    assert index_rows(location)["items"] == index_rows(location)["vectors"] == 1
