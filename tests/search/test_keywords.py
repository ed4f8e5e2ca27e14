import pytest

from langchain_hivemem.search.keywords import query_terms, terms
from langchain_hivemem.search.ranking import bm25, rarity


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("deploying", "The deploy failed"),
        ("cafe", "Meet at the CAFÉ"),
        ("strasse", "Hauptstraße oder Straße"),
        ("timeout", "raises ReadTimeoutError"),
        ("pool size", "set pool_size=5"),
        ("缓存", "我们用Redis缓存会话"),
        ("猫", "我的猫很胖"),
        ("redis", "我们用Ｒｅｄｉｓ缓存会话"),
        ("데이터", "데이터베이스를 바꿨다"),
        ("हिन्दी", "यह हिन्दी है"),
        ("محمد", "مُحَمَّد"),
        ("فواتير", "والفواتير"),
        ("احمد", "أحمـــد"),
        ("שלום", "שָׁלוֹם"),
        ("новый счёт", "новые счета"),
        ("λογαριασμός", "ΛΟΓΑΡΙΑΣΜΟΙ"),
        ("किताब", "किताबें"),
        ("2026", "سنة ٢٠٢٦"),
        ("ISI", "ısı"),
        ("Lodz smorrebrod oeuvre", "ŁÓDŹ, smørrebrød, Œuvre"),
        ("كتاب علي", "کتاب علی"),
        ("Rechnung", "Rech\xadnung"),
        ("reloadSteps", "reloadSteps1514"),
        ("error 404", "Error404"),
        ("=>", "write a => b"),
        ("to be or not to be", "To be, or not to be"),
    ],
)
def test_a_query_finds_its_words_however_they_are_written(query, text):
    assert query_terms(query)
    assert set(query_terms(query)) <= set(terms(text))


@pytest.mark.parametrize(("query", "text"), [("C++", "C and C#"), ("缓存", "存在缓慢")])
def test_a_query_does_not_find_a_similar_but_different_word(query, text):
    assert not set(query_terms(query)) & set(terms(text))


def test_stop_words_are_dropped_from_a_query_unless_they_are_in_capitals():
    assert query_terms("Why did we pick it for the IT team, the team?") == ["pick", "it", "team"]


def test_a_term_is_short_and_storable_whatever_the_text():
    assert [len(term) for term in terms("x" * 10_000 + " \0 \ud800")] == [64]


def test_rare_terms_repeats_and_short_texts_score_higher():
    assert rarity(1, 100) > rarity(50, 100) > rarity(100, 100) > 0
    assert bm25([1], [2], 10, 10) > bm25([1], [1], 10, 10) > bm25([1], [1], 40, 10)
