"""What each release stored opens, whole, in this one."""

import shutil
from datetime import timedelta
from pathlib import Path

import psycopg
import pytest
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langgraph.types import Command

from langchain_hivemem import Hive, HiveChatMessageHistory, HiveSaver, Notes, TaskMemory
from langchain_hivemem.database.migrations import FORMAT
from langchain_hivemem.database.migrations.thread_origins import record_origins
from langchain_hivemem.utils.compression import decompress
from tests.checkpoints.graphs import CHANNELS, chat_graph, on, say, shown, texts
from tests.formats.sample import (
    HISTORY,
    TABLE,
    TODAY,
    agent_under,
    cipher,
    open_hive,
    open_saver,
    summarized_history,
)
from tests.support.models import ScriptedModel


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


def test_old_threads_are_searched_and_their_user_is_erased(sample):
    with Hive(sample, project="next.js") as hive:
        found = hive.saver.search("old", user_id="u1", until=TODAY - timedelta(days=5))
        assert {(one.thread_id, one.message.text) for one in found} == {
            (channel, text) for channel in CHANNELS for text in ("old", "re old")
        }
        erased = hive.delete_user("u1", namespaces=[("users", "u1")])
        assert list(erased.values()) == [len(CHANNELS), 0, 1, 1, 1]


@pytest.mark.parametrize("sample", range(2, FORMAT + 1), indirect=True, ids="format {}".format)
def test_summaries_profiles_and_indexes_come_back(sample):
    with open_hive(sample) as hive:
        model = ScriptedModel(script=["Bees."])
        question = {"messages": ["Which bees do I keep?"]}
        agent_under(hive, model).invoke(question, on("two", user_id="u2"))
        prompt = " ".join(message.text for message in model.prompts[0])
        held = ["Brief", "They counted.", "The user keeps bees", "user: I keep bees"]
        assert ([text in prompt for text in held], "wasps" in prompt) == ([True] * 4, False)
        [learned] = Notes(hive.store, project="two", user_id="u2").search("bees", type="fact")
        assert hive.saver.messages("two")[0].id in learned.sources

        memory = TaskMemory(sample, name="two")
        [page] = memory.artifacts(user_id="u2")
        assert memory.sql(page.handle, "SELECT sum(n) AS n FROM data") == [{"n": 5}]
        history = summarized_history(sample)
        assert ("They counted." in history.messages[0].text, len(history.transcript())) == (
            True,
            10,
        )
        assert list(hive.delete_user("u2").values()) == [2, 1, 1, 2, 0]


@pytest.mark.parametrize("sample", [2], indirect=True)
def test_an_older_index_is_completed_without_embedding_its_passages_again(sample):
    def stored(hive, sql):
        with hive.saver._storage.database.read() as tx:
            return set(tx.all(sql))

    vectors = "SELECT id, item_id FROM conversation_vectors"
    model = ScriptedModel(script=["Honey."])
    with open_hive(sample) as hive:
        old_vectors = stored(hive, vectors)
        agent = create_agent(model, middleware=hive.middleware(), checkpointer=hive.saver)
        config = on("new", user_id="u2", temporary=True)
        agent.invoke({"messages": ["What should I sell?"]}, config)
        assert "user: I keep bees" in model.prompts[0][-1].text
        assert len(old_vectors) == 12
        assert stored(hive, vectors) == old_vectors
        assert len(stored(hive, "SELECT id FROM conversation_items")) == 12


def test_the_upgrade_finds_replayed_copies_and_other_users(location):
    with HiveSaver(location, lookback_days=1, history_key="k") as saver:
        for thread in ("a", "é" * 200, "b"):
            say(chat_graph(saver), thread[0], thread)
        quotes = "<earlier_messages>\n[m1.1] user: a\n<recalled_notes>\n- [n1] (fact) a"
        chat_graph(saver).update_state(
            on("b"), {"messages": [ToolMessage(quotes, tool_call_id="1", id="r")]}
        )
        for user in ("ann", "bob"):
            say(chat_graph(HiveSaver(location)), "Hello", on("group", user_id=user))
        with saver._storage.database.write() as tx:

            def origins():
                rows = tx.all("SELECT thread, source, body FROM copy_sources")
                links = {(*key, *copy) for *key, body in rows for copy in decompress(body)}
                return links, tx.all("SELECT other_users FROM threads ORDER BY id")

            recorded = origins()
            tx.run("DELETE FROM copy_sources")
            tx.run("UPDATE threads SET other_users = NULL")
            record_origins(tx)
            assert origins() == recorded
    assert (len(recorded[0]), recorded[1][-1]) == (8, ('["bob"]',))
