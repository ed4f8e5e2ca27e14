import logging

import pytest
from langchain_core.embeddings import Embeddings

from langchain_hivemem import TaskMemory
from tests.task_memory.samples import LONG, MARKER, call_memory_tool


def planted(fact, filler=LONG):
    middle = len(filler) // 2
    return f"{filler[:middle]} {fact} {filler[middle:]}"


class Counting(Embeddings):
    """Stands in for a paid service, and counts the passages that it is sent."""

    sent = 0

    def embed_documents(self, texts):
        self.sent += len(texts)
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        return [1.0, float("puppy" in text or "dog" in text)]


class Failing(Counting):
    def embed_documents(self, texts):
        raise ConnectionError(texts)


@pytest.mark.parametrize(
    ("fact", "query"),
    [
        ("She was hoping for happy endings.", "hopes happiness"),
        ("The Café in MÜNCHEN closed.", "cafe münchen"),
        ("我们用Redis缓存会话", "缓存"),
        ("raised ReadTimeoutError twice", "timeout"),
        ("written in C++ long ago", "C++"),
        ('a stray "unclosed (quote*', '"unclosed (quote*'),
        ("Line 31415 is here.", "line 31415"),
        ("The cat slept.", "cat"),
        ("Die Rechnungen sind offen.", "Rechnung"),
        ("Die Rechnung ist offen.", "Rechnungen"),
        ("أرسل مُحَمَّد الفواتير", "محمد فواتير"),
        ("猫的名字叫小白", "我的猫叫什么"),
        ("see reloadSteps1514 there", "reloadSteps"),
    ],
)
def test_a_fact_is_found_by_its_words_at_its_offset(memory, fact, query):
    text = planted(fact, LONG.replace("harbour", "education catalogue"))

    best = memory.search(memory.put(text), query)[0]

    assert fact in best.text
    assert text[best.offset :].startswith(best.text)


def test_a_fact_is_whole_in_one_passage_wherever_it_lies(memory):
    fact = "The vault code that Ingrid chose after the audit is 7741."
    for position in range(500, 1300, 37):
        handle = memory.put(f"{LONG[:position]} {fact} {LONG[:2000]}")
        assert fact in memory.search(handle, "vault code")[0].text


def test_the_default_model_finds_a_passage_by_meaning_alone(location):
    with TaskMemory(location) as memory:
        handle = memory.put(planted("The surgeon treated her broken leg. " * 8, LONG[:4000]))
        assert "surgeon" in memory.search(handle, "medical care")[0].text


def test_a_large_artifact_is_embedded_a_little_at_a_time_and_only_if_words_fail():
    embeddings = Counting()
    memory = TaskMemory(":memory:", embeddings=embeddings)
    handle = memory.put(LONG + "A puppy barked at the lighthouse.")

    memory.search(handle, "puppy barking")
    assert embeddings.sent == 1

    answer = call_memory_tool(memory, "memory_search", handle=handle, query="large boats").content
    assert embeddings.sent == 1 + 64
    assert "was searched by its words alone" in answer

    memory.search(handle, "ships")
    assert "puppy" in memory.search(handle, "dog")[0].text
    assert (
        "words alone"
        not in call_memory_tool(memory, "memory_search", handle=handle, query="dog").content
    )


def test_keywords_still_answer_when_embedding_fails_with_one_discreet_warning(caplog):
    memory = TaskMemory(":memory:", embeddings=Failing())
    handle = memory.put(planted(f"lighthouse {MARKER}"), off_prompt=True)

    with caplog.at_level(logging.WARNING):
        found = [memory.search(handle, "lighthouse")[0].text for _ in range(2)]

    assert all(MARKER in text for text in found)
    assert len(caplog.records) == 1
    assert MARKER not in caplog.text


def test_keywords_answer_when_the_settings_turn_embeddings_off(monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    memory = TaskMemory(":memory:")
    handle = memory.put(planted("a lighthouse"))

    assert len(memory.search(handle, "lighthouse")) == 1
    assert (
        "No passage"
        in call_memory_tool(memory, "memory_search", handle=handle, query="volcano").content
    )
