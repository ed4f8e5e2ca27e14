import shutil
from contextlib import contextmanager
from datetime import UTC, timedelta
from pathlib import Path

import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import SqliteStore
from langgraph.types import Command
from pydantic import BaseModel

from langchain_hivemem import Hive, HiveChatMessageHistory, HiveSaver, HiveStore
from langchain_hivemem.database import inspect_location
from tests.checkpoints.graphs import CHANNELS, chat_graph, on, say, shown, texts
from tests.support.files import contents
from tests.support.processes import hivemem, run_python


class Order(BaseModel):
    number: int


@pytest.fixture(autouse=True)
def target(tmp_path, monkeypatch):
    monkeypatch.setenv("HIVEMEM_LOCATION", str(tmp_path / "target"))
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    return tmp_path / "target"


@contextmanager
def langgraph_parts(source):
    saver, store = (
        (SqliteSaver, SqliteStore) if isinstance(source, Path) else (PostgresSaver, PostgresStore)
    )
    with saver.from_conn_string(str(source)) as saver, store.from_conn_string(str(source)) as store:
        saver.setup()
        store.setup()
        yield saver, store


@pytest.fixture(params=["sqlite", "postgres"])
def source(request, tmp_path):
    (tmp_path / "old").mkdir()
    is_file = request.param == "sqlite"
    source = tmp_path / "old" / "old app.db" if is_file else request.getfixturevalue("postgres_url")
    with langgraph_parts(source) as (saver, store):
        say(chat_graph(saver), "ask", on("waiting", user_id=7))
        say(chat_graph(saver, "delta"), "look", "delta")
        chat_graph(saver).update_state(on("order"), {"messages": ["a"], "extra": [Order(number=1)]})
        store.put(("users", "7"), "drink", {"text": "Black tea"}, ttl=60)
    return source


def test_threads_and_items_are_copied_and_a_second_run_adds_nothing(source):
    done = hivemem("migrate", source, "--history-key", "app")
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert lines[:2] == ["Threads: 3 copied", "Items: 1 copied"]
    assert [line.split()[0] for line in lines[2:]] == ["Source:", "Now:"]
    assert hivemem("migrate", source).stdout.startswith("Threads: 0 copied, 3 already there")

    saver = HiveSaver()
    assert [(t.thread_id, t.history_key) for t in saver.threads(user_id="7")] == [
        ("waiting", "app")
    ]
    resumed = chat_graph(saver).invoke(Command(resume="yes"), on("waiting"))
    assert texts(resumed["messages"]) == ["ask", "call ask", "yes", "re yes"]
    assert shown(chat_graph(saver, "delta"), "delta")[-1] == "re result"
    with langgraph_parts(source) as (_, store):
        before, after = (part.get(("users", "7"), "drink") for part in (store, HiveStore()))
    assert (after.value, after.created_at.timestamp()) == (
        {"text": "Black tea"},
        pytest.approx(
            before.created_at.replace(tzinfo=before.created_at.tzinfo or UTC).timestamp(), abs=1
        ),
    )


def test_an_applications_own_objects_survive_a_command_that_cannot_import_them(source):
    run_python(
        """
        import sys
        from langchain_hivemem.cli import main
        sys.modules["tests"] = None
        sys.argv[1:1] = ["migrate"]
        main()
        """,
        source,
    )
    assert chat_graph(HiveSaver()).get_state(on("order")).values["extra"] == [Order(number=1)]


def test_a_backup_file_is_not_changed(tmp_path):
    (tmp_path / "backup").mkdir()
    with langgraph_parts(tmp_path / "old.db") as (saver, _):
        say(chat_graph(saver), "a", "t")
        saver.conn.execute("VACUUM INTO ?", [str(tmp_path / "backup" / "copy.db")])
    before = contents(tmp_path / "backup")
    assert hivemem("migrate", tmp_path / "backup" / "copy.db").returncode == 0
    assert (contents(tmp_path / "backup"), len(HiveSaver().threads())) == (before, 1)


def test_langgraphs_tables_move_into_a_schema_of_the_same_database(postgres_url, monkeypatch):
    with langgraph_parts(postgres_url) as (saver, _):
        say(chat_graph(saver), "a", "t")
    monkeypatch.setenv("HIVEMEM_LOCATION", postgres_url)
    assert hivemem("migrate", postgres_url).stdout.startswith("Threads: 1 copied\n")


def test_a_thread_that_cannot_be_read_is_reported_and_the_rest_are_copied(tmp_path):
    with langgraph_parts(tmp_path / "old.db") as (saver, _):
        say(chat_graph(saver), "a", "plain")
        saver.serde = EncryptedSerializer.from_pycryptodome_aes(key=b"0" * 16)
        say(chat_graph(saver), "a", "secret")
    done = hivemem("migrate", tmp_path / "old.db")
    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "Threads: 1 copied")
    assert "'secret' was left out" in done.stderr
    assert "import_from" in done.stderr


def test_a_location_is_copied_from_a_folder_to_postgresql(folder, postgres_url, monkeypatch):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"0" * 16)
    with Hive(folder, project="p") as old:
        for channel in CHANNELS:
            say(chat_graph(old.saver, channel), "ask", on(channel, user_id="u1"))
        say(chat_graph(HiveSaver(folder, serde=serde)), "hidden", "secret")
        note = old.notes.remember("Sessions live in Redis", type="decision", reason="They expire")
        handle = old.task_memory.put(b"\0\xff" * 70_000, off_prompt=True, user_id="u1")
    history = HiveChatMessageHistory("s", folder, user_id="u1", retention=timedelta(days=1))
    history.add_user_message("first")
    monkeypatch.setenv("HIVEMEM_LOCATION", postgres_url)

    done = hivemem("migrate", folder)
    history.add_user_message("second")
    again = hivemem("migrate", folder / "hivemem.db")

    assert [line.split()[1] for line in done.stdout.splitlines()[:4]] == ["4", "1", "1", "1"]
    assert again.stdout.count("0 copied") == again.stdout.count("already there") == 4
    with Hive(project="p") as new:
        for channel in CHANNELS:
            chat_graph(new.saver, channel).invoke(Command(resume="y"), on(channel, user_id="u1"))
        assert new.saver.search("re y", user_id="u1")[0].message.text == "re y"
        assert shown(chat_graph(HiveSaver(serde=serde)), "secret")[0] == "hidden"
        assert [match.id for match in new.notes.search("expire")] == [note.id]
        assert new.task_memory.load(handle).data == b"\0\xff" * 70_000
        assert texts(HiveChatMessageHistory("s", user_id="u1").transcript()) == ["first", "second"]
        assert list(new.delete_user("u1").values()) == [3, 1, 1, 0, 0]


def test_a_session_whose_id_is_taken_is_reported_and_not_overwritten(folder):
    HiveChatMessageHistory("s", folder).add_user_message("there")
    HiveChatMessageHistory("s").add_user_message("here")
    done = hivemem("migrate", folder)
    assert (done.returncode, "'s' was left out of the histories" in done.stderr) == (1, True)
    assert texts(HiveChatMessageHistory("s").transcript()) == ["here"]


def test_an_older_location_is_upgraded_only_with_the_upgrade_option(folder):
    folder.mkdir()
    shutil.copy(Path(__file__).parents[1] / "formats" / "1" / "hivemem.db", folder)
    refused = hivemem("migrate", folder)
    assert (refused.returncode, "--upgrade-source" in refused.stderr) == (2, True)
    assert inspect_location(folder).format == 1
    assert hivemem("migrate", folder, "--upgrade-source").stdout.startswith("Threads: 5 copied")


def test_an_invalid_source_is_refused_and_nothing_is_created(tmp_path, target):
    (tmp_path / "notes.txt").write_text("Not a database. " * 100)
    for path, reason in [
        (tmp_path / "missing.db", "holds no threads"),
        (tmp_path / "notes.txt", "as a SQLite database"),
        (target, "the location itself"),
    ]:
        done = hivemem("migrate", path)
        assert (done.returncode > 0, reason in done.stderr) == (True, True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
