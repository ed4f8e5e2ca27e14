import re
import threading

import pytest
from langchain.agents import create_agent

from langchain_hivemem import Hive, HiveStore, Notes
from langchain_hivemem.search import embedder, semantic
from tests.support.embeddings import WordEmbeddings
from tests.support.models import ScriptedModel
from tests.support.notes import texts, wait_for_background_jobs


def best(notes, query):
    note = notes.search(query, mode="semantic")[0]
    return note.text, round(note.score, 3)


def test_a_failed_embedding_loses_no_note_and_is_repeated_later(
    location, open_notes, words, caplog
):
    notes, words.down = open_notes(location), True
    notes.remember("green tea")
    notes.remember("black coffee")
    assert texts(notes.search("tea")) == ["green tea"]
    [warning] = caplog.messages
    assert "the embedding service is down" in warning

    words.down = False
    notes.remember("warm milk")
    assert best(notes, "black coffee") == ("black coffee", 1)
    assert sorted(words.documents) == ["black coffee", "green tea", "warm milk"]


def test_one_rejected_text_does_not_block_the_others(folder, open_notes, words):
    def embed(batch):
        if "refused" in batch:
            raise ValueError("this text is not allowed")
        return words.embed_documents(batch)

    notes = open_notes(folder, embed)
    notes.remember_many([{"text": "refused"}, {"text": "green tea"}])
    assert texts(notes.search("coffee")) == texts(notes.search("milk")) == ["green tea"]
    assert "refused" in texts(notes.search("refused"))


@pytest.mark.parametrize("answer", [[], [[]], [[float("nan")]], [["x"]], None])
def test_a_model_that_returns_nonsense_counts_as_failed(open_notes, answer, caplog):
    notes = open_notes(":memory:", lambda _: answer)
    notes.remember("green tea")
    assert texts(notes.search("tea")) == ["green tea"]
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("size", [64, 32], ids=["same size", "another size"])
def test_another_model_embeds_again_and_vectors_are_never_mixed(location, open_notes, words, size):
    first = open_notes(location)
    first.remember("green tea")
    second = open_notes(location, WordEmbeddings(size, salt="other"))
    second.remember("black coffee")
    for notes in (second, open_notes(location)):
        assert best(notes, "green tea") == ("green tea", 1)
        assert best(notes, "black coffee") == ("black coffee", 1)
    assert words.documents == ["green tea", "black coffee"]


def test_a_lookup_table_of_vectors_works_as_a_model(folder, open_notes):
    table = {"tea": [1, 0], "coffee": [0, 1], "espresso": [0.1, 1]}
    notes = open_notes(folder, lambda batch: [table[text] for text in batch])
    notes.remember_many([{"text": "tea"}, {"text": "coffee"}])
    assert texts(notes.search("espresso")) == ["coffee", "tea"]


def test_a_search_does_not_wait_for_a_large_backlog(folder, open_notes, words, monkeypatch, caplog):
    with HiveStore(folder, index=False) as store:
        Notes(store, project="shop").remember_many({"text": f"note{n}"} for n in range(100))
    may_finish, embed = threading.Event(), words.embed_documents
    words.embed_documents = lambda batch: may_finish.wait(30) and embed(batch)
    monkeypatch.setattr(semantic, "WAIT_SECONDS", 0)
    notes = open_notes(folder)
    assert texts(notes.search("note7"))[0] == "note7"
    assert "meaning does not cover all of the store yet" in caplog.text
    may_finish.set()
    wait_for_background_jobs()
    assert best(notes, "note9") == ("note9", 1)


def test_the_baseline_cosine_depends_on_the_model(open_notes, words):
    def crowded(batch):
        return [[*vector, 12] for vector in words.embed_documents(batch)]

    spread, close = (
        open_notes(":memory:", embed).store._catalog.index.semantic.embedder.baseline
        for embed in (words, crowded)
    )
    assert spread < 0.2 < 0.7 < close


def test_a_slow_failure_is_not_tried_again_at_once(monkeypatch):
    now, calls = [0], []
    monkeypatch.setattr(embedder, "monotonic", lambda: now[0])

    def time_out():
        calls.append(now[0])
        now[0] += 5
        raise TimeoutError

    breaker = embedder.CircuitBreaker("Search continues.")
    for moment in (0, 10, 100, 110):
        now[0] = moment
        assert breaker.attempt(time_out) is None
    assert calls == [0, 110]


def test_a_run_embeds_its_question_once_for_notes_and_conversations(folder, words, monkeypatch):
    queries, real = [], words.embed_query
    monkeypatch.setattr(words, "embed_query", lambda text: queries.append(text) or real(text))
    with HiveStore(folder, index={"embed": words}) as store, Hive(notes=Notes(store)) as hive:
        hive.notes.remember("Likes tea")
        model = ScriptedModel(script=lambda _: "ok")
        agent = create_agent(model, middleware=hive.middleware(), checkpointer=hive.saver)
        for thread, text in enumerate(["I like green tea", "which tea"]):
            ids = {"thread_id": str(thread), "user_id": "ada"}
            agent.invoke({"messages": [text]}, {"configurable": ids})
    assert {"Likes tea", "green tea"} <= set(re.findall("\\w+ tea", str(model.prompts[-1])))
    assert queries.count("which tea") - words.documents.count("which tea") == 1
