"""What each release stored opens, whole, in this one."""

import shutil
from pathlib import Path

import psycopg
import pytest
from langgraph.types import Command

from langchain_hivemem import HiveChatMessageHistory, Notes, TaskMemory
from langchain_hivemem.database.migrations import FORMAT
from tests.checkpoints.graphs import CHANNELS, chat_graph, on, say, shown, texts
from tests.formats.sample import HISTORY, TABLE, TODAY, cipher, open_saver


@pytest.fixture(params=range(1, FORMAT + 1), ids="format {}".format)
def sample(request, location):
    stored = Path(__file__).with_name(str(request.param))
    if isinstance(location, str):
        with psycopg.connect(location) as connection:
            connection.execute((stored / "postgres.sql").read_bytes())
    else:
        location.mkdir()
        shutil.copy(stored / "hivemem.db", location)
    return location


def test_threads_resume_and_replay(sample):
    recent = ["look", "call look", "result", "re result", "ask", "call ask", "yes", "re yes"]
    for channel in CHANNELS:
        saver = open_saver(sample, history_key=channel)
        graph = chat_graph(saver, channel)
        graph.invoke(Command(resume="yes"), on(channel, user_id="u1"))
        assert texts(saver.messages(channel)) == ["old", "re old", *recent]
        assert shown(graph, on("new", user_id="u1")) == recent
        history = graph.get_state_history(on(channel, user_id="u1"))
        assert ["old", "re old"] in [texts(step.values["messages"]) for step in history]
    assert say(chat_graph(open_saver(sample)), "25", "long")[::2] == [str(n) for n in range(26)]
    assert shown(chat_graph(open_saver(sample, serde=cipher())), "encrypted")[0] == "hidden"


def test_a_history_comes_back_equal(sample):
    assert HiveChatMessageHistory("session", sample).transcript() == HISTORY


def test_notes_are_found_by_words_and_by_meaning(sample):
    notes = Notes(sample, project="next.js")
    new, old = sorted(notes.history(), key=lambda note: note.supersedes is None)
    assert (new.reason, list(new.alternatives)) == ("They expire", ["Files: slow"])
    assert (new.author, new.session, new.created_at) == ("backend", "s", TODAY)
    assert (new.supersedes, old.superseded_by) == (old.id, new.id)
    for query, mode in [("session", "keyword"), ("where are logins kept?", "semantic")]:
        assert [note.id for note in notes.search(query, mode=mode, type="decision")] == [new.id]
    private = Notes(sample, project="next.js", user_id="u1").search("缓存", mode="keyword")
    assert [note.text for note in private] == ["我们用缓存"]
    [item] = notes.store.search(("users",), query="tea", filter={"cups": 3})
    assert item.value == {"text": "Black tea", "cups": 3}


def test_artifacts_come_back_exactly(sample):
    memory = TaskMemory(sample)
    sealed, table = sorted(memory.artifacts(), key=lambda artifact: artifact.size)
    assert (sealed.data, table.text, table.data) == (b"\0\xff", TABLE, TABLE.encode("cp1252"))
    assert memory.sql(table.handle, "SELECT sum(Betrag) AS total FROM data") == [{"total": 1300}]
    assert memory.delete_user("u1") == 1
