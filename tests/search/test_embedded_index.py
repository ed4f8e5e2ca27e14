import shutil
import threading

import pytest
from filelock import FileLock

from langchain_hivemem.search import semantic
from langchain_hivemem.search.chroma.index import OpenCollection
from tests.support.notes import nearest, texts, wait_for_background_jobs
from tests.support.processes import output_of, run_python, start_python

pytestmark = pytest.mark.usefixtures("small_shards")

OPEN = """
    import os, signal, sys
    from langchain_hivemem import HiveStore, Notes
    from langchain_hivemem.search.chroma import shards
    from tests.support.embeddings import WordEmbeddings
    shards.LARGE_NAMESPACE.update(sqlite=1, postgres=1)
    notes = Notes(HiveStore(sys.argv[1], index={"embed": WordEmbeddings()}), project="shop")
    def nearest(query):
        return notes.search(query, mode="semantic")[0].text
"""


def fill(notes, count=50):
    notes.remember_many({"text": f"note{n} about topic{n}"} for n in range(count))
    assert nearest(notes, "note7 topic7") == "note7 about topic7"


def test_open_notes_find_what_another_process_adds(location, open_notes, only_chroma):
    notes = open_notes(location)
    fill(notes)
    code = f"{OPEN}    notes.remember('green tea'); print(nearest('tea green'))"
    assert run_python(code, location) == "green tea\n"
    assert nearest(notes, "tea green") == "green tea"


def test_each_machine_keeps_its_own_index_of_postgres(
    postgres_url, open_notes, only_chroma, tmp_path, monkeypatch
):
    machines = []
    for name in ("one", "two"):
        monkeypatch.setenv("HOME", str(tmp_path / name))
        machines.append(open_notes(postgres_url))
        fill(machines[-1])
        assert list((tmp_path / name / ".hivemem" / "chroma").glob("*/*/chroma.sqlite3"))
    note = machines[0].remember("green tea")
    assert nearest(machines[1], "tea green") == "green tea"
    machines[0].forget(note.id)
    assert "green tea" not in texts(machines[1].search("tea green"))


def overwrite(pattern, content):
    def damage(index):
        files = list(index.glob(pattern))
        assert files
        for file in files:
            file.write_bytes(content(file.read_bytes()))

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        shutil.rmtree,
        overwrite("*/state.json", lambda _: b"[1"),
        overwrite("*/*/chroma.sqlite3", lambda data: b"x" * len(data)),
        overwrite("*/*/chroma.sqlite3", lambda _: b""),
        overwrite("*/*/*/*.bin", lambda data: b"\xff" * len(data)),
    ],
    ids=["deleted", "state", "garbled database", "empty database", "vector files"],
)
def test_a_damaged_index_is_rebuilt_without_embedding_again(
    folder, open_notes, words, only_chroma, damage
):
    notes = open_notes(folder)
    fill(notes)
    notes.store.close()
    damage(folder / "chroma")
    assert nearest(open_notes(folder), "note9 topic9") == "note9 about topic9"
    assert len(words.documents) == 50


def test_an_index_deleted_while_open_is_rebuilt(folder, open_notes, only_chroma):
    notes = open_notes(folder)
    fill(notes)
    shutil.rmtree(folder / "chroma")
    notes.remember("green tea")
    assert nearest(notes, "tea green") == "green tea"


def test_an_intact_index_is_reopened_and_not_rebuilt(folder, open_notes, only_chroma):
    built = set()
    for count in (1100, 1101, 1101):  # Past 1,000, Chroma writes its vector files.
        notes = open_notes(folder)
        fill(notes, count)
        notes.store.close()
        built |= set(folder.glob("chroma/*/*/chroma.sqlite3"))
    assert len(built) == 1


def test_a_database_restored_from_a_backup_gets_a_new_index(folder, open_notes, only_chroma):
    def open_and_remember(text):
        notes = open_notes(folder)
        notes.remember(text)
        assert notes.search(text, mode="semantic")[0].score == pytest.approx(1)
        notes.store.close()

    open_and_remember("green tea")
    backup = (folder / "hivemem.db").read_bytes()
    open_and_remember("black coffee")
    (folder / "hivemem.db").write_bytes(backup)
    open_and_remember("warm milk")


def test_the_search_after_a_kill_while_chroma_writes_is_correct(folder, open_notes, only_chroma):
    notes = open_notes(folder)
    fill(notes)
    code = f"""{OPEN}
    import threading
    from chromadb import Collection
    upsert = Collection.upsert
    def upsert_until_killed(*arguments):
        threading.Timer(0.03, os.kill, [os.getpid(), signal.SIGKILL]).start()
        while True:
            upsert(*arguments)
    Collection.upsert = upsert_until_killed
    notes.remember_many({{"text": f"later{{n}} thing{{n}}"}} for n in range(1200))
    nearest("anything")
    """
    process = start_python(code, folder)
    process.communicate()
    assert process.returncode == -9
    assert nearest(notes, "thing1199 later1199") == "later1199 thing1199"
    assert nearest(notes, "note7 topic7") == "note7 about topic7"


def test_processes_that_write_and_search_together_lose_no_vector(folder, open_notes, only_chroma):
    code = f"""{OPEN}
    for n in range(8):
        text = f"{{sys.argv[2]}}{{n}} own{{n}}{{sys.argv[2]}}"
        assert nearest(notes.remember(text).text) == text
    """
    for process in [start_python(code, folder, name) for name in "ab"]:
        output_of(process)
    assert len(open_notes(folder).search("anything", mode="semantic", limit=99)) == 16


def test_a_fork_saves_and_searches_and_so_does_its_parent(folder):
    code = """
        import os, signal, sys
        from langchain_hivemem import Notes
        from langchain_hivemem.search.chroma import shards
        shards.LARGE_NAMESPACE.update(sqlite=1)
        notes = Notes(sys.argv[1], project="shop")
        notes.remember("It will rain")
        notes.search("weather")
        if not os.fork():
            signal.alarm(30)
            notes.remember("Puppies need walks")
            print(notes.search("dog")[0].text, flush=True)
            notes.close()
            sys.exit()
        print(os.wait()[1], notes.search("dog")[0].text)
    """
    assert run_python(code, folder) == "Puppies need walks\n0 Puppies need walks\n"


def test_a_search_does_not_wait_for_another_that_fills_the_index(
    folder, open_notes, monkeypatch, caplog
):
    monkeypatch.setattr("langchain_hivemem.search.chroma.embedded._LOCK_WAIT_SECONDS", 0.05)
    notes = open_notes(folder)
    fill(notes)
    [lock] = folder.glob("chroma/*.lock")
    with FileLock(lock):
        notes.remember("green tea")
        assert nearest(notes, "tea green") == "green tea"
    assert caplog.messages == []


def test_no_search_waits_while_a_large_index_is_built(folder, open_notes, monkeypatch, caplog):
    notes = open_notes(folder)
    notes.remember_many({"text": f"note{n} about topic{n}"} for n in range(50))
    apply, may_finish = OpenCollection._apply, threading.Event()
    monkeypatch.setattr(
        OpenCollection, "_apply", lambda *args: may_finish.wait(30) and apply(*args)
    )
    monkeypatch.setattr(semantic, "_MAX_INLINE_CHANGES", 10)
    for number in (7, 9):
        assert nearest(notes, f"note{number} topic{number}") == f"note{number} about topic{number}"
    may_finish.set()
    wait_for_background_jobs()
    monkeypatch.delattr(semantic._VectorSearch, "without_index")
    assert (nearest(notes, "note3 topic3"), caplog.messages) == ("note3 about topic3", [])


def test_an_old_sqlite_is_reported_and_search_continues(folder, open_notes, monkeypatch, caplog):
    notes = open_notes(folder)
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 34, 1))
    fill(notes)
    assert "embedded Chroma needs SQLite 3.35" in caplog.text


def test_no_freed_memory_is_left_in_chromas_files(folder, open_notes, only_chroma):
    for _ in range(2):  # Chroma writes them again each time that it opens a small index.
        fill(notes := open_notes(folder))
        notes.store.close()
        [file] = folder.glob("chroma/*/*/*/data_level0.bin")
        assert set(file.read_bytes()) == {0}
