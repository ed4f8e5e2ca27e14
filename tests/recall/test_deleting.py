import shutil
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import numpy as np
import psycopg
import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langchain_hivemem.checkpoints.search.methods import conversations_of
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from langchain_hivemem import HiveSaver
from langchain_hivemem.checkpoints.search import finder, indexing
from langchain_hivemem.database import Database
from tests.checkpoints.graphs import CHANNELS, on
from tests.formats import sample
from tests.recall.chats import index_rows, indexed_terms, recorder, said, write
from tests.support.files import contents, files_holding

SECRET = "quokka7731"


def as_format_1_does(location, *tables):
    """Delete the first thread's rows with no code that knows of the index."""
    database = Database(location)
    with database.write() as tx:
        for table in tables:
            tx.run(f"DELETE FROM {table} WHERE {'id' if table == 'threads' else 'thread'} = 1")
    database.close()


DELETIONS = {
    "delete_thread": lambda saver, _: saver.delete_thread("a"),
    "prune": lambda saver, _: saver.prune(["a"], strategy="delete"),
    "expire": lambda saver, _: saver.expire(timedelta(hours=12)),
    "delete_user": lambda saver, _: saver.delete_user("ada"),
    "delete_history": lambda saver, _: saver.delete_history("shop"),
    "an older worker": lambda _, location: as_format_1_does(location, "threads"),
    "an older worker's pruning": lambda _, location: as_format_1_does(location, "checkpoints"),
}


@pytest.mark.parametrize("way", DELETIONS)
def test_a_deleted_thread_leaves_the_index_at_once(location, open_saver, clock, way):
    write(saver := open_saver(location), "a", SECRET, user_id="ada", history_key="shop")
    clock.advance(days=1)
    write(saver, "b", "tea")
    assert said(saver.search(SECRET, limit=1)) == [SECRET]
    with HiveSaver(location, clock=clock) as another:
        DELETIONS[way](another, location)
    assert (indexed_terms(location), set(index_rows(location).values())) == ({"tea"}, {1})
    assert said(saver.search(f"{SECRET} tea")) == ["tea"]
    if isinstance(location, Path) and "older" not in way:
        assert files_holding(location, SECRET) == []


def test_an_expired_thread_is_hidden_and_then_swept(folder, open_saver, clock):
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
    assert said(saver.search(f"{SECRET} tea")) == ["tea"]
    assert (indexed_terms(location), index_rows(location)["vectors"]) == ({"tea"}, 1)


def test_an_edit_replaces_what_is_found_and_a_summary_does_not(folder, open_saver):
    write(saver := open_saver(folder), "a", HumanMessage("green tea", id="1"))
    saver.search("tea")
    write(saver, "a", HumanMessage("black tea", id="1"))
    assert said(saver.search("green tea")) == ["black tea"]
    summary = HumanMessage("They spoke of tea", additional_kwargs={"lc_source": "summarization"})
    write(saver, "a", RemoveMessage(REMOVE_ALL_MESSAGES), summary)
    assert said(saver.search("tea")) == ["black tea"]


@pytest.mark.parametrize("way", ["prune", "delete_for_runs"])
def test_pruning_takes_out_only_what_it_deletes(location, open_saver, words, way):
    write(saver := open_saver(location), "a", "tea")
    run_id, said_once = str(uuid4()), {"messages": [HumanMessage(SECRET, id="secret")]}
    recorder(saver).invoke(said_once, on("a") | {"metadata": {"run_id": run_id}})
    saver.search("tea")
    if way == "prune":
        write(saver, "a", RemoveMessage("secret"))
        saver.prune(["a"])
    else:
        saver.delete_for_runs([run_id])
    assert (indexed_terms(location), index_rows(location)["vectors"]) == ({"tea"}, 1)
    assert said(saver.search(f"{SECRET} tea")) == ["tea"]
    assert sorted(words.documents) == [SECRET, "tea"]


def test_a_thread_that_is_deleted_while_it_is_indexed_stays_out(location, open_saver, monkeypatch):
    write(saver := open_saver(location), "a", SECRET)
    write_index = indexing.Indexer._write

    def after_deletion(*arguments):
        saver.delete_thread("a")
        return write_index(*arguments)

    monkeypatch.setattr(indexing.Indexer, "_write", after_deletion)
    assert saver.search(SECRET) == []
    assert set(index_rows(location).values()) == {0}


def test_a_message_that_is_removed_during_a_search_is_not_returned(folder, open_saver, words):
    write(saver := open_saver(folder), "a", HumanMessage(SECRET, id="secret"), "tea")
    saver.search("tea")
    embed = words.embed_query
    words.embed_query = lambda text: write(saver, "a", RemoveMessage("secret")) or embed(text)
    assert said(saver.search(f"{SECRET} tea")) == ["tea"]


class Reversing(JsonPlusSerializer):
    """Stands for a serializer that encrypts in its own way."""

    def dumps_typed(self, value):
        kind, data = super().dumps_typed(value)
        return kind, data[::-1]

    def loads_typed(self, typed):
        return super().loads_typed((typed[0], typed[1][::-1]))


@pytest.mark.parametrize("serde", [sample.cipher, Reversing])
def test_with_encryption_no_word_or_vector_is_on_disk(
    folder, open_saver, words, monkeypatch, serde, clock
):
    monkeypatch.setattr(finder, "NARROW", 1)
    saver = open_saver(folder, serde=serde())
    write(saver, "a", SECRET, "noted")
    write(saver, "b", "tea")
    assert said(saver.search(SECRET, limit=1)) == [SECRET]
    vector = np.array(words.embed_query(SECRET), "<f4")
    stored = (vector / np.linalg.norm(vector)).tobytes()
    assert files_holding(folder, SECRET) == []
    assert not any(stored in data for data in contents(folder).values())
    assert set(index_rows(folder).values()) == {0}
    index = conversations_of(saver).finder.index
    assert "index" not in vars(index.semantic)

    saver.delete_thread("a")
    with index.database.read() as tx:
        assert tx.all("SELECT term FROM conversation_postings") == [("tea",)]
    open_saver(folder).delete_thread("b")
    clock.advance(minutes=2)
    assert saver.search("tea") == []
    with index.database.read() as tx:
        assert tx.all("SELECT term FROM conversation_postings") == []


def test_threads_of_the_last_release_are_found(location, open_saver, clock, caplog):
    stored = Path(sample.__file__).with_name("1")
    if isinstance(location, str):
        with psycopg.connect(location) as connection:
            connection.execute((stored / "postgres.sql").read_bytes())
    else:
        location.mkdir()
        shutil.copy(stored / "hivemem.db", location)
    clock.now = sample.TODAY
    found = open_saver(location, None).search("old hidden", limit=99)
    assert sorted(one.thread_id for one in found if one.message.text == "old") == sorted(CHANNELS)
    assert "hidden" not in said(found)
    assert "'encrypted' cannot be read" in caplog.text
    assert said(open_saver(location, serde=sample.cipher()).search("hidden", limit=1)) == ["hidden"]
