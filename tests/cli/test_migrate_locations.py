"""Every table of a location is copied or rebuilt, in both directions between the databases."""

from contextlib import closing
from dataclasses import dataclass

import pytest
from langchain_core.messages import ToolMessage

from langchain_hivemem import Hive, HiveChatMessageHistory, HiveSaver, HiveStore, Notes, TaskMemory
from langchain_hivemem.database import Database
from tests.checkpoints.graphs import CHANNELS, chat_graph, on, say, shown, texts
from tests.support.processes import hivemem

# The columns to compare in each copied table. The others hold ids that each location assigns.
COPIED = {
    "threads": "thread_id, user_id, history_key, created_at, updated_at, digest_key, user_source",
    "checkpoints": "namespace, checkpoint_id, parent_id, run_id, hidden, body",
    "checkpoint_writes": "namespace, checkpoint_id, task_id, attempt, body",
    "checkpoint_blocks": "first_item, labels, body",
    "checkpoint_transcripts": "namespace, transcript_id, body",
    "deleted_threads": "*",
    "history_sessions": "session_id, message_count, user_id, used_at, expires_at, summary",
    "history_messages": "position, added_at, message",
    "history_quotes": "position, source, digest",
    "artifacts": "*",
    "artifact_content": "*",
    "store_namespaces": "path, item_count",
    "store_items": "key, value, texts, created_at, updated_at, ttl, expires_at",
    "learning_queue": "user_id, digest, project, session, position, message, due_at, failures",
    "erasures": "*",
    "forgotten_messages": "*",
    "copy_sources": "link, source, body",
}
REBUILT = {
    "counters",
    "imported_records",
    "users_in_file",
    "window_summaries",
    "encryption",
    "encrypted_vectors",
    *(f"store_{name}" for name in ("models", "vectors", "changes", "postings", "terms")),
    *(f"conversation_{name}" for name in ("models", "vectors", "namespaces", "items", "versions")),
}


@dataclass(frozen=True)
class Locations:
    source: object
    target: object


@pytest.fixture(params=["sqlite to postgres", "postgres to sqlite"])
def locations(request, folder, postgres_url, monkeypatch):
    is_from_sqlite = request.param.startswith("sqlite")
    source, target = (folder, postgres_url) if is_from_sqlite else (postgres_url, folder)
    monkeypatch.setenv("HIVEMEM_LOCATION", str(target))
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    return Locations(source, target)


def execute(location, sql, *parameters):
    with closing(Database(location)) as database, database.write() as tx:
        tx.run(sql, *parameters)


def query(location, sql):
    with closing(Database(location)) as database, database.read() as tx:
        return sorted(map(tuple, tx.all(sql)), key=repr)


def copied_rows(location, table):
    return query(location, f"SELECT {COPIED[table]} FROM {table}")


def migrate(source):
    done = hivemem("migrate", source)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[:4]


def test_every_table_is_either_copied_or_rebuilt(folder):
    sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name <> 'sqlite_sequence'"
    assert {name for (name,) in query(folder, sql)} == COPIED.keys() | REBUILT


def test_the_copied_tables_are_equal_after_one_run_and_after_two(locations, monkeypatch):
    monkeypatch.setattr("langchain_hivemem.transfer.rows._PAGE_SIZE", 2)
    source = locations.source
    with Hive(source, project="p", lookback_days=1) as hive:
        for thread in ("forgotten", "replayed", "replaying"):
            say(chat_graph(hive.saver), "b", on(thread, user_id="u3"))
        hive.forget([hive.saver.messages("forgotten")[0].id])
        for channel in CHANNELS:
            say(
                chat_graph(hive.saver, channel),
                "ask",
                on(channel, user_id="u1", history_key=channel),
            )
        say(chat_graph(hive.saver), "a", on("erased", user_id="u2"))
        hive.delete_user("u2")
        hive.notes.remember("Sessions live in Redis")
        hive.store.put(("users", "u1"), "drink", {"text": "Black tea"}, ttl=60)
        hive.task_memory.put(b"\0\xff", user_id="u1")
    with HiveChatMessageHistory("s", source, user_id="u1") as history:
        history.add_user_message("first")
        history.add_message(ToolMessage("<recalled_notes>\n- [n1] (fact) Tea", tool_call_id="c"))
    for number in range(5):
        execute(
            source,
            "INSERT INTO learning_queue"
            " VALUES (?, ?, 'p', 'delta', ?, 'bytes', ?, 1, 2, 0, 0, 'host 1 2 claim', 3, NULL,"
            " '')",
            f"u{number % 2}",
            bytes([number]),
            number,
            b"message",
        )

    for _ in range(2):
        migrate(source)
        for table in COPIED:
            assert copied_rows(locations.target, table) == copied_rows(source, table) != [], table
    assert query(locations.target, "SELECT DISTINCT claim FROM learning_queue") == [(None,)]


def test_records_that_were_not_indexed_yet_are_found_at_the_target(locations):
    with HiveSaver(locations.source) as saver, HiveStore(locations.source) as store:
        say(chat_graph(saver), "indexed oolong", "t")
        store.put(("a",), "indexed", {"text": "oolong"})
        assert saver.search("oolong")
        assert store.search(("a",), query="oolong")
        say(chat_graph(saver), "pending sencha", "t")
        store.put(("a",), "pending", {"text": "sencha"})
    pending = query(locations.source, "SELECT key FROM store_items WHERE pending = 1")
    assert pending == [(b"pending",)]

    migrate(locations.source)

    with HiveSaver() as saver, HiveStore() as store:
        for state, word in [("indexed", "oolong"), ("pending", "sencha")]:
            assert f"{state} {word}" in [match.message.text for match in saver.search(word)]
            assert [item.key for item in store.search(("a",), query=word)] == [state]


def test_records_that_are_marked_as_deleted_stay_deleted(locations):
    source, handles = locations.source, {}
    with Hive(source, project="p") as hive:
        for name in ("kept", "deleted"):
            say(chat_graph(hive.saver), name, name)
            hive.store.put(("a",), name, {"text": name})
            handles[name] = hive.task_memory.put(name, user_id=name)
            with HiveChatMessageHistory(name, source) as history:
                history.add_user_message(name)
    # This is what a process leaves if it is killed between marking and purging.
    execute(source, "UPDATE threads SET deleted_at = 1 WHERE thread_id = 'deleted'")
    execute(source, "UPDATE history_sessions SET deleted_at = 1 WHERE session_id = 'deleted'")
    execute(source, "UPDATE artifacts SET deleted_at = 1, memory = '' WHERE user_id = 'deleted'")
    execute(source, "UPDATE store_items SET deleted_at = 1, pending = 1 WHERE key = ?", b"deleted")

    assert [line.partition(": ")[2] for line in migrate(source)] == ["1 copied"] * 4

    for table in ("threads", "history_sessions", "history_messages", "artifacts", "store_items"):
        assert query(locations.target, f"SELECT COUNT(*) FROM {table}") == [(1,)], table
    with Hive(project="p") as hive, HiveChatMessageHistory("kept") as history:
        assert [thread.thread_id for thread in hive.saver.threads()] == ["kept"]
        assert [item.key for item in hive.store.search(("a",))] == ["kept"]
        assert hive.task_memory.load(handles["kept"]).data == b"kept"
        assert texts(history.transcript()) == ["kept"]


def test_an_artifact_that_awaits_purging_at_the_target_is_copied_again(locations):
    with TaskMemory(locations.source) as memory:
        handle = memory.put("report")
    migrate(locations.source)
    execute(locations.target, "UPDATE artifacts SET deleted_at = 1, memory = ''")
    execute(locations.target, "DELETE FROM imported_records")  # As if format 2 had copied it.

    assert "Artifacts: 1 copied" in migrate(locations.source)

    with TaskMemory() as memory:
        assert memory.load(handle).data == b"report"


def test_what_was_erased_deleted_or_forgotten_is_not_copied_again(locations):
    with Hive(locations.source, project="p", lookback_days=1) as hive:
        for user, thread in [("ada", "erased"), ("bob", "deleted"), ("bob", "forgotten")]:
            say(chat_graph(hive.saver), thread, on(thread, user_id=user))
            hive.task_memory.put(thread, user_id=user)
            note = Notes(hive.store, project="p", user_id=user).remember(thread)
        hive.store.put(("memories", "ada"), "k", {"text": "erased"})
        HiveChatMessageHistory("s", locations.source, user_id="ada").add_user_message("erased")
    migrate(locations.source)
    with Hive(project="p") as hive:
        hive.delete_user("ada", namespaces=[("memories", "ada")])
        hive.delete_thread("deleted")
        hive.forget([hive.saver.messages("forgotten")[0].id])
        Notes(hive.store, project="p", user_id="bob").forget(note.id)
    with Hive(locations.source, project="p", lookback_days=1) as hive:
        say(chat_graph(hive.saver), "new", on("new", user_id="bob"))

    assert "Threads: 1 copied, 1 already there, 2 left out" in migrate(locations.source)[0]

    with Hive(project="p") as hive:
        assert not any(hive.delete_user("ada", namespaces=[("memories", "ada")]).values())
        assert shown(chat_graph(hive.saver), "new") == ["new", "re new"]
        assert [item.value["text"] for item in hive.store.search(())] == ["deleted"]
