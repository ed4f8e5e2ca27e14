import threading

import pytest
from langchain_core.messages import HumanMessage

from langchain_hivemem import Hive, MessageWindow
from langchain_hivemem.core.worker import Worker
from langchain_hivemem.recall import index
from langchain_hivemem.search import semantic
from tests.checkpoints.graphs import on
from tests.recall.chats import before_next_index_write, index_rows, texts, write
from tests.support.chats import ask, build_agent, config_for, last_prompt
from tests.support.models import ScriptedModel
from tests.support.processes import run_python

# More messages than a search embeds without a background job.
BACKLOG = [f"note{number}" for number in range(semantic.MAX_INLINE_ITEMS + 8)]


@pytest.fixture
def finish_jobs(monkeypatch):
    """Block background jobs. Return a function that unblocks them and waits for them."""
    unblocked, jobs, submit = threading.Event(), [], Worker.submit

    def submit_and_record(*arguments, **options):
        jobs.append(submit(*arguments, **options))
        return jobs[-1]

    def finish():
        unblocked.set()
        for job in jobs:
            assert job.wait(60)

    monkeypatch.setattr(Worker, "submit", submit_and_record)
    monkeypatch.setattr(Worker, "pause_point", lambda *_: unblocked.wait(60))
    monkeypatch.setattr(semantic, "WAIT_SECONDS", 0)
    yield finish
    finish()


def test_keywords_answer_while_vectors_are_made(folder, open_saver, finish_jobs, words, caplog):
    write(saver := open_saver(folder), "a", *BACKLOG)
    assert texts(saver.search("note7", limit=1)) == ["note7"]
    assert "meaning does not cover all of the conversations yet" in caplog.text
    assert "meaning does not cover" in saver.tools()[0].invoke({"query": "note7"}, on("a"))
    finish_jobs()
    caplog.clear()
    saver.search("note7")
    assert (set(words.documents), caplog.messages) == (set(BACKLOG), [])


def test_a_search_indexes_all_words_at_once_and_the_vectors_in_the_background(
    location, open_saver, finish_jobs, monkeypatch
):
    monkeypatch.setattr(index, "_PASSAGES_PER_WRITE", 25)
    saver = open_saver(location)
    write(saver, "a", "The vault code is 7731", *(f"code{n}" for n in range(59)))
    write(saver, "b", *(f"note{n}" for n in range(60)))
    assert texts(saver.search("vault codes", limit=1)) == ["The vault code is 7731"]
    assert (index_rows(location)["items"], index_rows(location)["vectors"]) == (120, 0)
    finish_jobs()
    assert index_rows(location)["items"] == index_rows(location)["vectors"] == 120


def test_searches_for_different_users_each_embed_their_backlog(folder, open_saver, finish_jobs):
    saver = open_saver(folder)
    for user_id in ("ada", "bob"):
        write(saver, user_id, *BACKLOG, user_id=user_id)
        saver.search("note7", user_id=user_id)
    finish_jobs()
    assert index_rows(folder)["vectors"] == 2 * len(BACKLOG)


def test_a_backlog_that_fails_to_embed_is_reported_as_incomplete(folder, open_saver, words):
    def refuse(_):
        raise ConnectionError("the quota is used up")

    words.embed_documents = refuse
    write(saver := open_saver(folder), "a", *BACKLOG)
    assert "meaning does not cover" in saver.tools()[0].invoke({"query": "note7"}, on("a"))


def test_concurrent_savers_index_each_message_once(location, open_saver):
    savers = [open_saver(location) for _ in range(3)]

    def talk(number):
        for turn in range(4):
            write(savers[number], f"t{number}", text := f"note{'abc'[number]}{'wxyz'[turn]}")
            results[text] = texts(savers[number].search(text, limit=1))

    results, threads = {}, [threading.Thread(target=talk, args=[number]) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(results), results) == (12, {text: [text] for text in results})
    assert index_rows(location)["items"] == index_rows(location)["vectors"] == 12


def test_a_search_that_conflicts_with_another_still_finds_the_newest_message(
    folder, open_saver, monkeypatch
):
    write(saver := open_saver(folder), "a", "tea")

    def index_elsewhere():
        open_saver(folder).search("tea")
        write(saver, "a", "coffee")

    before_next_index_write(monkeypatch, index_elsewhere)
    assert texts(saver.search("coffee", limit=1)) == ["coffee"]
    assert index_rows(folder)["items"] == 2


def test_a_program_ends_without_finishing_the_backlog(folder, open_saver):
    write(open_saver(folder), "a", *(f"note{n}" for n in range(640)))
    code = """
        import sys, time
        from langchain_hivemem import HiveSaver
        from tests.support.embeddings import WordEmbeddings
        class Slow(WordEmbeddings):
            def embed_documents(self, texts):
                time.sleep(0.7)
                return super().embed_documents(texts)
        saver = HiveSaver(sys.argv[1])
        saver._storage.set_vectors(Slow(), None)
        print(saver.search("note7")[0].message.text)
    """
    assert run_python(code, folder) == "note7\n"
    assert index_rows(folder)["vectors"] < 640


def test_turns_that_are_in_the_prompt_are_indexed_together_or_when_they_are_needed(location):
    model = ScriptedModel(script=lambda _: "OK.")
    with Hive(location, project="p") as hive:
        agent, counts = build_agent(hive, model), []
        for number in range(8):
            ask(agent, f"Where is locker {number}?", "first")
            counts.append(index_rows(location)["items"])
        assert counts[0] == 0
        assert 1 < len(set(counts)) <= 3
        ask(agent, "Where is locker 7?", "second")
        assert "user: Where is locker 6?" in last_prompt(model)


def test_an_edit_or_a_dropped_turn_is_indexed_at_once(location):
    model = ScriptedModel(script=lambda _: "OK.")
    with Hive(location, project="p", window=MessageWindow(capacity=1)) as hive:
        agent = build_agent(hive, model)
        ask(agent, HumanMessage("My locker is 12.", id="locker"), "t")
        ask(agent, "Which is my locker?", "t")
        assert "My locker is 12." in last_prompt(model)
        edit = HumanMessage("My locker is 34.", id="locker")
        agent.update_state(config_for("t"), {"messages": [edit]})
        ask(agent, "Which locker is mine?", "t")
        assert "My locker is 34." in last_prompt(model)
