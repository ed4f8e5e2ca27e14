import random

import numpy as np
import pytest
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore

from langchain_hivemem import HiveStore, LocalEmbeddings
from langchain_hivemem.search import index as search_index
from tests.support.notes import keys


def test_with_no_word_in_common_the_score_is_langgraphs(folder):
    index = {"embed": LocalEmbeddings(), "dims": 384, "fields": ["text"]}
    with HiveStore(folder, index=index) as store:
        scores = []
        for candidate in (store, InMemoryStore(index=index)):
            candidate.put(("a",), "k", {"text": "Ada takes her tea black"})
            scores += [candidate.search(("a",), query="kubernetes ingress timeout")[0].score]
        assert scores[0] == pytest.approx(scores[1], abs=1e-5) == pytest.approx(0, abs=0.15)
        assert store.search(("a",), query="black tea")[0].score > 0.9


def test_a_score_does_not_depend_on_the_other_results(location, words):
    with HiveStore(location, index={"embed": words, "fields": ["t"]}) as store:
        store.put(("a",), "good", {"t": "green tea", "poor": False})
        store.put(("a",), "poor", {"t": "a pot for tea or coffee", "poor": True})
        _, among_others = store.search(("a",), query="green tea")
        [alone] = store.search(("a",), query="green tea", filter={"poor": True})
        assert alone.score == among_others.score < 0.9


@pytest.mark.parametrize("embeds", [True, False])
def test_pages_neither_repeat_nor_skip(location, embeds):
    def embed(texts):
        return [np.random.default_rng(list(text.encode())).normal(size=8) for text in texts]

    rng = random.Random(0)
    texts = [
        " ".join(["report"] * rng.randint(1, 3) + [f"n{n % 120}"] * (n % 7)) for n in range(150)
    ]
    with HiveStore(location, index=embeds and {"embed": embed, "fields": ["t"]}) as store:
        store.batch([PutOp(("a",), str(n), {"t": text}) for n, text in enumerate(texts)])
        store.put(("a",), "0", {"t": "report"})
        pages = [store.search(("a",), query="report", offset=n) for n in range(0, 160, 10)]
        found = [item for page in pages for item in page]
        assert len(set(keys(found))) == len(found) == 150
        assert keys(found) == keys(store.search(("a",), query="report", limit=150))
        assert [item.score for item in found] == sorted((i.score for i in found), reverse=True)


def test_an_item_that_is_best_only_by_combined_score_is_on_the_first_page(folder, monkeypatch):
    monkeypatch.setattr(search_index, "CANDIDATES", 5)
    monkeypatch.setattr(search_index, "_MAX_EXACT_ITEMS", 0)
    vectors = {"report": [1, 0], "report report": [0, 1], "near": [3, 1], "a report": [2, 1]}
    index = {"embed": lambda texts: [vectors[text] for text in texts], "fields": ["t"]}
    with HiveStore(folder, index=index) as store:
        texts = ["a report", *["report report", "near"] * 6]
        store.batch([PutOp(("a",), str(n), {"t": text}) for n, text in enumerate(texts)])
        assert keys(store.search(("a",), query="report", limit=1)) == ["0"]


def test_words_are_found_in_their_other_forms(store):
    texts = {
        "محمد": "مُحَمَّد",
        "فواتير": "دفعنا الفواتير",
        "Rechnung": "Die Rechnungen sind bezahlt",
        "Kinder": "Das Kind schläft",
        "Steuer": "Die Steuererklärung fehlt",
        "fatura": "Faturalar ödendi",
        "我的猫叫什么": "猫的名字叫小白",
        "reloadSteps": "reloadSteps1514",
    }
    store.batch([PutOp(("a",), query, {"text": text}) for query, text in texts.items()])
    for query in texts:
        assert keys(store.search(("a",), query=query)) == [query]
    store.put(("a",), "k", {"text": "The team is ready"})
    assert store.search(("a",), query="tea") == store.search(("a",), query="我的书") == []
