"""What each release stored opens, whole, in this one."""

import re
import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import psycopg
import pytest
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langgraph.types import Command

from langchain_hivemem import (
    Hive,
    HiveChatMessageHistory,
    HiveSaver,
    MessageWindow,
    Notes,
    TaskMemory,
)
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database.migrations import FORMAT
from langchain_hivemem.database.migrations.thread_origins import record_origins
from langchain_hivemem.search.embeddings.local import LocalEmbeddings
from langchain_hivemem.utils.compression import decompress
from tests.checkpoints.graphs import CHANNELS, chat_graph, on, say, shown, texts
from tests.formats.sample import (
    ACME,
    HISTORY,
    KEY,
    TABLE,
    TODAY,
    acme_notes,
    agent_under,
    cipher,
    in_acme,
    open_hive,
    open_hive_3,
    open_saver,
    source_with,
    summarized_history,
)
from tests.support.chats import ask, build_graph, last_prompt
from tests.support.models import ScriptedModel, call


def samples_since(first):
    """Return the folders of the samples of a format and of all later ones."""
    formats = range(first, FORMAT + 1)
    return [*map(str, formats), *(f"{number}/encrypted" for number in formats if number >= 3)]


def since_format(first):
    return pytest.mark.parametrize("sample", samples_since(first), indirect=True)


def query(location, sql):
    with closing(Storage(location)) as storage, storage.database.read() as tx:
        return set(tx.all(sql))


@pytest.fixture(params=samples_since(1))
def sample(request, location, monkeypatch):
    stored = Path(__file__).parent / request.param
    if stored.name == "encrypted":
        monkeypatch.setenv("HIVEMEM_ENCRYPTION_KEY", KEY)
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
    for text, mode in [("session", "keyword"), ("where are logins kept?", "semantic")]:
        assert [note.id for note in notes.search(text, mode=mode, type="decision")] == [new.id]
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


@since_format(2)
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


@since_format(3)
def test_tenants_titles_and_sessions_come_back(sample):
    with open_hive_3(sample) as hive:
        listed = {(t.thread_id, t.title, t.waiting) for t in hive.saver.threads(**ACME)}
        assert listed == {("renamed", "The move", False), ("paused", "ask", True)}
        say(chat_graph(hive.saver), "Hello", in_acme("renamed"))
        assert {thread.title for thread in hive.saver.threads(**ACME)} == {"The move", "ask"}
        prompt = hive.explain("Where do I live, swim and have my office?", **ACME).text
        held = ["moved to Porto", "Douro", "Lives in Porto", "Braga", "Oslo", "in secret"]
        assert [text in prompt for text in held] == [True] * 4 + [False] * 2
        assert hive.saver.threads(user_id="u3") == []

        visitor = RunnableLambda(lambda _: texts(hive.history("of a visitor").messages))
        assert visitor.invoke(None, on("visit")) == ["I am a visitor.", "Noted."]
        with pytest.raises(PermissionError):
            visitor.invoke(None, on("another visit"))
        artifacts = RunnableLambda(lambda _: [one.text for one in hive.task_memory.artifacts()])
        assert artifacts.invoke(None, on("another visit", history_key="kiosk")) == ["A ticket"]
        assert artifacts.invoke(None, in_acme("new")) == ["A lease"]

        with pytest.warns(UserWarning, match="group"):
            hive.delete_user("second", tenant_id="acme")
        assert list(hive.delete_user(**ACME).values()) == [2, 2, 1, 1, 0]
        assert hive.saver.search("moved", user_id="u3", tenant_id="globex")


@since_format(3)
def test_a_wrapped_models_summary_comes_back(sample):
    window = MessageWindow(capacity=4, summarizer=ScriptedModel(script=lambda p: p[-1].text))
    with open_hive_3(sample, window=window, recall_tokens=0) as hive:
        model = ScriptedModel(script=["Noted."])
        ask(build_graph(hive, model), "And now?", "wrapped", "waiting", tenant_id="acme")
        assert "They waited." in last_prompt(model)


@since_format(3)
def test_forgotten_turns_stay_forgotten_and_a_deletion_reaches_the_copies(sample):
    who = {"user_id": "copying", "tenant_id": "acme"}
    with open_hive_3(sample, lookback_days=1) as hive:
        graph = chat_graph(hive.saver)
        for thread in ("with ids", "without ids"):
            assert texts(hive.saver.messages(thread))[0] == "My PIN is 4821."
            assert shown(graph, on("new", **who, history_key=thread)) == []
        assert "4821" not in str(hive.saver.search("My PIN is 4821.", **who))

        def copies():
            held = [shown(graph, on("replaying", **who)), hive.history("quoting", **who).messages]
            return ["play the oboe" in str(messages) for messages in held]

        assert copies() == [True, True]
        hive.forget([hive.saver.messages("original")[0].id], **who)
        assert copies() == [False, False]


@since_format(3)
def test_queued_turns_are_learned_or_forgotten(sample, monkeypatch):
    def save_notes(prompt):
        [text] = re.findall(r"cat to \w+", prompt[-1].text)
        return call("save_notes", notes=[{"text": f"The user has a {text}", "type": "fact"}])

    # The queue uses the machine's clock, and drops a message after a week.
    [(due_at,)] = query(sample, "SELECT MAX(due_at) FROM learning_queue WHERE position > 0")
    monkeypatch.setattr("langchain_hivemem.notes.learning.queue.now", lambda: due_at + 1)
    with open_hive_3(sample) as hive:
        assert hive.forget([hive.saver.messages("to forget")[0].id], tenant_id="acme") == 1
    with open_hive_3(sample, llm=ScriptedModel(script=save_notes)) as hive:
        hive.middleware()
    with open_hive_3(sample) as hive:
        learned = [note.text for note in acme_notes(hive, "learning").history() if note.user_id]
        assert learned == ["The user has a cat to learn"]


@since_format(3)
def test_what_was_deleted_stays_deleted(sample):
    leaving = {"user_id": "leaving", "tenant_id": "acme"}
    tables = ("threads", "history_sessions", "artifacts", "store_items")
    marked = " UNION ".join(f"SELECT '{t}' FROM {t} WHERE deleted_at IS NOT NULL" for t in tables)
    assert len(query(sample, marked)) == len(tables)
    with open_hive_3(sample) as hive:
        assert "Hello" not in hive.explain("Hello", **leaving).text
        assert hive.saver.threads(**leaving) == hive.task_memory.artifacts(**leaving) == []
        assert hive.saver.import_from(source_with("erased", "imported", "new")) == 1
        assert not any(hive.delete_user(**leaving).values())
    assert not query(sample, marked)


@since_format(3)
def test_a_search_embeds_nothing_again_even_on_another_processor(sample, monkeypatch):
    def embed_slightly_differently(self, text, embed=LocalEmbeddings.embed_query):
        return [number + 1e-4 for number in embed(self, text)]

    embedded = []
    monkeypatch.setattr(LocalEmbeddings, "embed_query", embed_slightly_differently)
    monkeypatch.setattr(LocalEmbeddings, "embed_documents", lambda _, new: embedded.extend(new))
    with open_hive_3(sample) as hive:
        assert hive.saver.search("Which river?", **ACME)[0].message.text == "I swim in the Douro."
        [note] = acme_notes(hive, "u3").search("Our workplace", mode="semantic", limit=1)
        assert note.text == "The office is in Braga"
    assert embedded == []


def test_the_newest_samples_have_the_current_schema_and_rows_in_every_table(folder):
    def read(file, sql):
        with closing(sqlite3.connect(f"{file.as_uri()}?immutable=1", uri=True)) as connection:
            return set(connection.execute(sql))

    HiveSaver(folder).close()
    files = [Path(__file__).parent / name / "hivemem.db" for name in samples_since(FORMAT)]
    schema = "SELECT type, name, sql FROM sqlite_master"
    current = read(folder / "hivemem.db", schema)
    assert [read(file, schema) for file in files] == [current, current]
    for table in (name for kind, name, _ in current if kind == "table"):
        assert any(read(file, f"SELECT 1 FROM {table}") for file in files), table


@pytest.mark.parametrize("sample", ["2"], indirect=True)
def test_an_older_index_is_completed_without_embedding_its_passages_again(sample):
    vectors = "SELECT id, item_id FROM conversation_vectors"
    model = ScriptedModel(script=["Honey."])
    with open_hive(sample) as hive:
        old_vectors = query(sample, vectors)
        agent = create_agent(model, middleware=hive.middleware(), checkpointer=hive.saver)
        config = on("new", user_id="u2", temporary=True)
        agent.invoke({"messages": ["What should I sell?"]}, config)
        assert "user: I keep bees" in model.prompts[0][-1].text
        assert len(old_vectors) == 12
        assert query(sample, vectors) == old_vectors
        assert len(query(sample, "SELECT id FROM conversation_items")) == 12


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
