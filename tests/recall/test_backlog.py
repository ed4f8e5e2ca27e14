import threading

import pytest

from langchain_hivemem.checkpoints.search import indexing, scanning
from langchain_hivemem.search import backlog
from tests.checkpoints.graphs import on
from tests.recall.chats import index_rows, said, write
from tests.support.processes import run_python


@pytest.fixture
def held_back(monkeypatch):
    """Keeps background jobs from working until it is called, and then waits for them."""
    free, start = threading.Event(), backlog.Backlog.start
    monkeypatch.setattr(backlog.Backlog, "start", lambda *given: start(*given[:3]))
    monkeypatch.setattr(backlog.Backlog, "_give_way", lambda *_: free.wait(30))

    def release():
        free.set()
        for job in list(backlog._jobs.values()):
            job.join()

    yield release
    release()


def test_words_answer_while_meaning_catches_up(folder, open_saver, held_back, words, caplog):
    write(saver := open_saver(folder), "a", *(f"note{n}" for n in range(40)))
    assert said(saver.search("note7", limit=1)) == ["note7"]
    assert "meaning does not cover all of the conversations yet" in caplog.text
    assert "meaning does not cover" in saver.tools()[0].invoke({"query": "note7"}, on("a"))
    held_back()
    caplog.clear()
    saver.search("note7")
    assert (len(set(words.documents)), caplog.messages) == (40, [])


def test_a_large_backlog_is_scanned_and_then_completed(
    location, open_saver, held_back, monkeypatch, caplog
):
    monkeypatch.setattr(indexing, "_FEW_CHARACTERS", 2000)
    monkeypatch.setattr(indexing, "_CHARACTERS_PER_WRITE", 1000)
    monkeypatch.setattr(indexing, "monotonic", lambda: 0)
    for name, value in [("monotonic", lambda: 0), ("_MATCHES", 3), ("_NEWEST", 3)]:
        monkeypatch.setattr(scanning, name, value)
    saver = open_saver(location)
    write(saver, "a", "The vault code is 7731", *(f"code{n}" for n in range(59)))
    write(saver, "b", *(f"note{n}" for n in range(60)))
    assert said(saver.search("vault codes", limit=1)) == ["The vault code is 7731"]
    assert index_rows(location)["items"] < 30
    assert "words and meaning does not cover" in caplog.text
    held_back()
    assert index_rows(location)["items"] == index_rows(location)["vectors"] == 120


def test_savers_that_index_together_index_each_message_once(location, open_saver):
    savers = [open_saver(location) for _ in range(3)]

    def talk(number):
        for turn in range(4):
            write(savers[number], f"t{number}", text := f"note{'abc'[number]}{'wxyz'[turn]}")
            found[text] = said(savers[number].search(text, limit=1))

    found, threads = {}, [threading.Thread(target=talk, args=[number]) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(found), found) == (12, {text: [text] for text in found})
    assert index_rows(location)["items"] == index_rows(location)["vectors"] == 12


def test_a_search_that_another_overtakes_still_finds_the_newest(folder, open_saver, monkeypatch):
    write(saver := open_saver(folder), "a", "tea")
    write_index, held = indexing.Indexer._write, []
    monkeypatch.setattr(indexing.Indexer, "_write", lambda *given: held.append(given) or [])
    open_saver(folder).search("tea")
    write(saver, "a", "coffee")

    def overtaken(*given):
        while held:
            write_index(*held.pop())
        return write_index(*given)

    monkeypatch.setattr(indexing.Indexer, "_write", overtaken)
    assert said(saver.search("coffee", limit=1)) == ["coffee"]


def test_a_program_ends_without_finishing_the_backlog(folder, open_saver):
    write(open_saver(folder), "a", *(f"note{n}" for n in range(640)))
    code = """
        import sys, time
        from langchain_hivemem import HiveSaver
        from langchain_hivemem.checkpoints.search.methods import conversations_of
        from tests.support.embeddings import WordEmbeddings
        class Slow(WordEmbeddings):
            def embed_documents(self, texts):
                time.sleep(0.7)
                return super().embed_documents(texts)
        conversations_of(saver := HiveSaver(sys.argv[1])).use(Slow(), None)
        print(saver.search("note7")[0].message.text)
    """
    assert run_python(code, folder) == "note7\n"
    assert index_rows(folder)["vectors"] < 640
