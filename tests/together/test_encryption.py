"""One key encrypts the content of every part."""

import base64
import logging
import sqlite3
from contextlib import closing
from datetime import timedelta
from zipfile import ZipFile

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, StateGraph

from langchain_hivemem import (
    Hive,
    HiveChatMessageHistory,
    HiveMemError,
    HiveSaver,
    HiveStore,
    MessageWindow,
    Notes,
    TaskMemory,
)
from langchain_hivemem.core.forgotten import message_digest
from langchain_hivemem.database import Database
from langchain_hivemem.database.cipher import ENCRYPTED_COLUMNS, EncryptionKey
from langchain_hivemem.errors import StorageError
from tests.checkpoints.graphs import state_with
from tests.support.chats import ask, ask_chain, build_agent, build_chain, build_graph, last_prompt
from tests.support.models import ScriptedModel, call
from tests.support.processes import hivemem, run_python

KEY, OTHER_KEY = bytes(range(32)), base64.b64encode(bytes(range(1, 33))).decode()
KEY_TEXT = base64.b64encode(KEY).decode()
TABLE = "city,amount\n" + "Zanzibar,2\n" * 3000
INDEX_TABLES = [
    "store_postings",
    "store_terms",
    "store_vectors",
    "conversation_vectors",
    "conversation_items",
]


@tool
def report() -> str:
    """Return a large table."""
    return TABLE


def helper(prompt):
    if prompt[0].text.startswith(("Summarize", "Merge")):
        return "They talked about Zanzibar."
    raise ConnectionError("the turn stays in the learning queue")


def reply(prompt):
    return call("report") if prompt[-1].text.startswith("Report") else "Noted."


def fill(location, **key):
    """Store the word Zanzibar in every kind of record. Return the artifact's handle."""
    model, llm = ScriptedModel(script=reply), ScriptedModel(script=helper)
    with Hive(location, project="p", llm=llm, window=MessageWindow(capacity=4), **key) as hive:
        graph = build_graph(hive, model, [report])
        for text in ("I moved to Zanzibar.", "Report, please.", "Thanks.", "And then?"):
            ask(graph, text, "thread")
        ask_chain(build_chain(hive, model), "I swim in Zanzibar.", "session")
        window = MessageWindow(capacity=2, summarizer=llm)
        history = HiveChatMessageHistory("own", location, user_id="ada", window=window, **key)
        history.add_messages(["Zanzibar", ("ai", "Yes."), "Again", ("ai", "Yes.")])
        assert "Zanzibar" in history.messages[0].text
        history.close()
        hive.history("forgotten").add_messages(["My PIN in Zanzibar is 4821.", ("ai", "Noted.")])
        hive.forget([hive.history("forgotten").transcript()[0].id])
        Notes(hive.store, project="p", user_id="ada").remember("Lives in Zanzibar", type="fact")
        hive.store.put(("cities",), "home", {"name": "Zanzibar", "size": 3})
        [artifact] = hive.task_memory.artifacts()
        check_reading(hive, artifact.handle)
    return artifact.handle


def check_reading(hive, handle):
    assert hive.saver.threads()[0].title == "I moved to Zanzibar."
    assert {hit.thread_id for hit in hive.saver.search("Zanzibar")} == {"thread", "session", "own"}
    explanation = hive.explain("Where is my home?", user_id="ada")
    assert "I moved to Zanzibar." in explanation.text
    assert "Lives in Zanzibar" in explanation.text
    for arguments in ({"query": "island"}, {"filter": {"name": "Zanzibar", "size": {"$gt": 2}}}):
        assert [item.key for item in hive.store.search(("cities",), **arguments)] == ["home"]
    assert hive.task_memory.sql(handle, "SELECT sum(amount) AS n FROM data") == [{"n": 6000}]
    assert "Zanzibar" in hive.task_memory.search(handle, "zanzibar")[0].text


def check_encrypted(location, key=KEY, empty=("checkpoint_transcripts",)):
    with closing(Database(location, EncryptionKey.parse(key))) as database, database.read() as tx:
        for table, columns in ENCRYPTED_COLUMNS.items():
            for column in columns:
                rows = tx.all(f"SELECT {column} FROM {table} WHERE {column} IS NOT NULL")
                assert rows or table in empty, table
                for (value,) in rows:
                    database.cipher.decrypt(value)  # This raises for anything else.
        for table in INDEX_TABLES:
            assert not tx.one(f"SELECT 1 FROM {table}"), table
    if not isinstance(location, str):
        assert {file.name.partition("-")[0] for file in location.iterdir()} == {"hivemem.db"}
        assert not any(b"anzibar" in file.read_bytes() for file in location.iterdir())


def test_every_part_works_and_stores_only_ciphertext(location, tmp_path, home, caplog):
    with caplog.at_level(logging.DEBUG):
        handle = fill(location, encryption_key=KEY)
    check_encrypted(location)
    assert not (home / ".hivemem" / "chroma").exists()
    with Hive(location, project="p", encryption_key=KEY_TEXT) as hive:
        check_reading(hive, handle)
        assert KEY_TEXT not in f"{caplog.text} {vars(hive._storage.database.cipher)}"
        assert repr(KEY) not in f"{caplog.text} {hive._storage.database.cipher.key}"
        hive.export_user("ada", tmp_path / "ada.zip")
        with ZipFile(tmp_path / "ada.zip") as export:
            for name in ("threads", "histories", "notes", "learning"):
                assert b"Zanzibar" in export.read(f"{name}.jsonl")
        hive.delete_user("ada", namespaces=[("cities",)])
        assert hive.saver.search("Zanzibar") == hive.store.search((), query="Zanzibar") == []
        with hive._storage.database.read() as tx:
            assert tx.all("SELECT * FROM encrypted_vectors") == []


def test_every_blob_column_is_encrypted_or_known_to_hold_no_content(folder):
    readable = {
        "checkpoint_blocks.labels",  # Keyed digests and times.
        "copy_sources.body",
        "store_namespaces.path",
        "store_items.key",
        "store_items.terms",  # Always empty.
        "store_models.probe",
        "conversation_models.probe",
        "conversation_versions.numbers",
        "encryption.salt",
        "encryption.proof",
    }
    with closing(Database(folder)) as database, database.read() as tx:
        blobs = tx.all(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
            " WHERE t.type = 'table' AND c.type = 'BLOB' AND c.name NOT LIKE '%digest'"
        )
    assert readable == {
        f"{table}.{column}"
        for table, column in blobs
        if table not in INDEX_TABLES and column not in ENCRYPTED_COLUMNS.get(table, ())
    }


def test_a_missing_or_wrong_key_is_named_and_changes_nothing(folder):
    fill(folder, encryption_key=KEY)
    before = (folder / "hivemem.db").read_bytes()
    uses = [
        lambda **key: Hive(folder, project="p", **key),
        lambda **key: HiveChatMessageHistory("s", folder, **key),
        lambda **key: HiveSaver(folder, **key).search("Zanzibar"),
        lambda **key: HiveStore(folder, **key).put(("a",), "b", {}),
        lambda **key: Notes(folder, **key).remember("Plain"),
        lambda **key: TaskMemory(folder, **key).put("Plain"),
    ]
    with HiveSaver(folder, encryption_key=KEY):  # Its key must not serve the other objects.
        for use in uses:
            with pytest.raises(HiveMemError, match=r"is encrypted.*pass encryption_key"):
                use()
            with pytest.raises(HiveMemError, match="wrong encryption_key") as error:
                use(encryption_key=OTHER_KEY)
            assert not isinstance(error.value, StorageError)
            assert OTHER_KEY not in str(error.value)
    assert (folder / "hivemem.db").read_bytes() == before


@pytest.mark.parametrize("key", ["correct horse battery staple 123", b"short", "", 5, "é" * 44])
def test_a_key_that_is_not_32_bytes_is_refused_and_not_quoted(folder, key):
    with pytest.raises(ValueError, match="32 random bytes") as error:
        Hive(folder, encryption_key=key)
    assert "horse" not in str(error.value)
    assert not folder.exists()


def test_a_location_with_plain_data_refuses_a_key(location):
    with HiveStore(location, index=False) as store:
        store.put(("a",), "b", {"c": 1})
        with pytest.raises(HiveMemError, match="hivemem migrate"):
            Hive(location, project="p", encryption_key=KEY)
        assert store.get(("a",), "b").value == {"c": 1}


def test_a_process_that_opened_the_location_while_it_was_empty_cannot_write(location):
    with HiveStore(location, index=False) as store:
        code = f"HiveStore({str(location)!r}, encryption_key={KEY!r})"
        run_python(f"from langchain_hivemem import HiveStore; {code}")
        with pytest.raises(HiveMemError, match="is encrypted"):
            store.put(("a",), "b", {"c": 1})


def test_the_parts_of_a_hive_share_one_key(location):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"k" * 16)
    with pytest.raises(ValueError, match="encryption_key"):
        Hive(saver=HiveSaver(location, serde=serde), project="p")
    for thread in ("first", "second"):
        parts = {
            "saver": HiveSaver(location, serde=serde),
            "notes": Notes(location),
            "task_memory": TaskMemory(location),
        }
        model = ScriptedModel(script=reply)
        with Hive(project="p", encryption_key=KEY, **parts) as hive:
            hive.notes.remember("The office is in Zanzibar")
            ask(build_agent(hive, model, [report]), f"Report on my {thread} trip.", thread)
        assert ("my first trip" in last_prompt(model), "office" in last_prompt(model)) == (
            True,
            True,
        )
        for part in parts.values():
            part.close()
    check_encrypted(location, empty=ENCRYPTED_COLUMNS)
    saver = HiveSaver(location, encryption_key=KEY)
    assert Hive(saver=saver, project="p").notes.history()
    with pytest.raises(ValueError, match="different values of encryption_key"):
        Hive(saver=saver, encryption_key=OTHER_KEY)


class CountedEmbeddings(DeterministicFakeEmbedding):
    model: str = "counted"
    embedded: list = []  # noqa: RUF012

    def embed_documents(self, texts):
        self.embedded += texts
        return super().embed_documents(texts)


def test_a_restart_embeds_nothing_again_and_a_deletion_removes_the_vectors(location):
    def open_hive():
        embeddings = CountedEmbeddings(size=8)
        store = HiveStore(location, index={"embed": embeddings, "dims": 8}, encryption_key=KEY)
        hive = Hive(notes=Notes(store, project="p", author="a"))
        return hive, embeddings.embedded

    def search(hive):
        return [hit.score for hit in [*hive.saver.search("city"), *hive.notes.search("city")]]

    def vector_count(hive):
        with hive._storage.database.read() as tx:
            return tx.value("SELECT COUNT(*) FROM encrypted_vectors")

    hive, embedded = open_hive()
    hive.history("s").add_messages([f"Which is city {number}?" for number in range(100)])
    note = hive.notes.remember("A city")
    scores = search(hive)
    assert len(embedded) == vector_count(hive) == 101

    hive, embedded = open_hive()
    assert (search(hive), embedded) == (scores, [])
    hive.forget([hive.history("s").transcript()[0].id])
    hive.notes.forget(note.id)
    assert vector_count(hive) == 99
    hive.history("s").clear()
    assert vector_count(hive) == 0


def test_a_search_follows_another_objects_writes_deletions_and_expiry(location, clock):
    writer, reader = (
        HiveStore(location, index=False, encryption_key=KEY, clock=clock) for _ in "ab"
    )

    def found():
        by_word = {item.key for item in reader.search(("n",), query="tea")}
        assert by_word == {item.key for item in reader.search(("n",), filter={"text": "tea"})}
        return by_word

    for key, ttl in [("a", None), ("b", None), ("c", 10)]:
        writer.put(("n", key), key, {"text": "tea"}, ttl=ttl)
    assert found() == {"a", "b", "c"}
    writer.put(("n", "a"), "a", {"text": "coffee"})
    writer.delete(("n", "b"), "b")
    clock.advance(minutes=8)
    writer.get(("n", "c"), "c", refresh_ttl=True)
    clock.advance(minutes=8)
    assert found() == {"c"}
    writer.put(("n", "b"), "b", {"text": "tea"})
    clock.advance(minutes=11)
    assert found() == {"b"}
    notes = Notes(writer, project="p", author="a", retention=timedelta(days=1))
    assert notes.remember("Once").id == Notes(reader, project="p").remember("Once").id


@pytest.mark.parametrize("forged", [b'{"name": "Forged"}', None])
def test_an_altered_record_is_reported_and_can_be_deleted(folder, forged):
    handle = fill(folder, encryption_key=KEY)
    with closing(sqlite3.connect(folder / "hivemem.db")) as connection, connection:
        connection.create_function(
            "flip", 1, lambda data: forged or data[:-1] + bytes([data[-1] ^ 1])
        )
        for table in ("checkpoints", "history_messages", "store_items", "artifact_content"):
            column = ENCRYPTED_COLUMNS[table][0]
            connection.execute(f"UPDATE {table} SET {column} = flip({column})")
    with Hive(folder, project="p", encryption_key=KEY) as hive:
        for read in (
            lambda: hive.saver.messages("thread"),
            lambda: hive.history("session").messages,
            lambda: hive.store.get(("cities",), "home"),
            lambda: hive.task_memory.load(handle),
        ):
            with pytest.raises(StorageError, match="damaged"):
                read()
        assert all(hive.delete_user("ada", namespaces=[("cities",)]).values())


def test_migrate_encrypts_a_location_and_then_changes_its_key(tmp_path, postgres_url, monkeypatch):
    plain, rotated = tmp_path / "plain", tmp_path / "rotated"
    handle = fill(plain)
    rebuilt = ("checkpoint_transcripts", "window_summaries", "encrypted_vectors")
    monkeypatch.setenv("HIVEMEM_LOCATION", postgres_url)
    monkeypatch.setenv("HIVEMEM_ENCRYPTION_KEY", KEY_TEXT)
    assert hivemem("migrate", plain).returncode == 0
    check_encrypted(postgres_url, empty=rebuilt)

    monkeypatch.setenv("HIVEMEM_LOCATION", str(rotated))
    monkeypatch.delenv("HIVEMEM_ENCRYPTION_KEY")
    assert "its copy would not be" in hivemem("migrate", postgres_url).stderr
    outputs = [hivemem("config", "set", "encryption_key", stdin=f"{OTHER_KEY}\n")]
    assert "--source-key" in hivemem("migrate", postgres_url).stderr
    assert not rotated.exists()
    for summary in ("Threads: 1 copied", "Threads: 0 copied, 1 already there"):
        outputs.append(hivemem("migrate", postgres_url, "--source-key", stdin=f"{KEY_TEXT}\n"))
        assert summary in outputs[-1].stdout
    outputs += [hivemem("config", "show"), hivemem("doctor", "--fix")]
    assert (outputs[-1].returncode, "encrypted" in outputs[-1].stdout) == (0, True)
    assert KEY_TEXT not in str(outputs)
    assert OTHER_KEY not in "".join(output.stdout + output.stderr for output in outputs)
    with Hive(project="p") as hive:
        check_reading(hive, handle)
        with hive._storage.database.read() as tx:
            assert tx.value("SELECT COUNT(*) FROM forgotten_messages") == 2  # After two copies.
    check_encrypted(rotated, OTHER_KEY, empty=rebuilt)


def test_the_digest_of_a_learned_message_cannot_be_compared_with_a_guess(tmp_path):
    def digests(folder, key):
        llm = ScriptedModel(script=lambda _: call("save_notes", notes=[]))
        with Hive(folder, project="p", llm=llm, encryption_key=key) as hive:
            question = {"role": "user", "content": "My PIN is 4821.", "id": "1"}
            ask(build_agent(hive, ScriptedModel(script=["Noted."])), question, "thread")
        with closing(sqlite3.connect(folder / "hivemem.db")) as connection:
            return set(connection.execute("SELECT digest FROM learning_queue"))

    stored = digests(tmp_path / "encrypted", KEY)
    assert stored
    assert stored.isdisjoint(digests(tmp_path / "guess", None))


def test_the_digest_of_a_message_with_no_id_cannot_be_compared_with_a_guess(folder):
    secret, llm = "My PIN is 4821.", ScriptedModel(script=helper)

    def stored():
        with closing(sqlite3.connect(folder / "hivemem.db")) as connection:
            [(queued,)] = connection.execute("SELECT COUNT(*) FROM learning_queue")
            return queued, message_digest(None, secret).hex().upper() in str(
                [*connection.iterdump()]
            )

    with Hive(folder, project="p", llm=llm, encryption_key=KEY) as hive:
        chat = hive.wrap(ScriptedModel(script=reply))
        builder = StateGraph(state_with("operator.add")).add_edge(START, "reply")
        builder.add_node("reply", lambda state: {"messages": [chat.invoke(state["messages"])]})
        ask(builder.compile(hive.saver), HumanMessage(secret), "thread")
        assert stored() == (2, False)
        assert hive.forget([hive.saver.messages("thread")[1].id]) == 1
        assert stored() == (0, False)
        assert hive.saver.search(secret) == []
