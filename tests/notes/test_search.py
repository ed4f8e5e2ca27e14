import random
from datetime import timedelta

import pytest

from langchain_hivemem import HiveStore, Notes
from tests.support.notes import texts


def test_punctuation_and_operators_in_a_query_are_searched_as_text(notes):
    cases = {
        "C++": "We write C++ here",
        "foo-bar": "The foo-bar flag",
        '"unclosed': "An unclosed quote",
        "NOT": "Columns are NOT NULL",
        "a:b": "Map a:b pairs",
        "*": "Never select * from it",
        "缓存": "我们用Redis缓存会话",
        "'; DROP TABLE store_items; --": "Never drop tables",
    }
    notes.remember_many({"text": text} for text in [*cases.values(), "We write C there"])
    for query, text in cases.items():
        assert texts(notes.search(query, mode="keyword")) == [text]
    assert notes.search("\0 \ud800 ?%") == []


def test_keyword_mode_matches_words_and_semantic_mode_matches_meaning(location):
    with Notes(location, project="shop") as notes:
        notes.remember("Puppies need long walks")
        notes.remember("Deploy fails", type="error", solution="Set ZX81_MODE")
        assert notes.search("dog", mode="keyword") == []
        for mode in ("semantic", "hybrid"):
            assert notes.search("dog", mode=mode)[0].text == "Puppies need long walks"
        assert texts(notes.search("zx81", mode="keyword")) == ["Deploy fails"]


def test_filters_narrow_every_mode(location, open_notes):
    notes = open_notes(location)
    notes.remember_many({"text": f"tea {n}"} for n in range(150))
    notes.remember("old tea, far from the query", type="decision", created_at="2020-01-01")
    Notes(notes.store, project="shop", author="Bo").remember("tea that Bo once wrote about")
    for mode in ("hybrid", "keyword", "semantic"):
        assert len(notes.search("tea", mode=mode, type="decision")) == 1
        assert [note.author for note in notes.search("tea", mode=mode, author="Bo")] == ["Bo"]
        assert notes.search("tea", mode=mode, type="decision", since="30d") == []
        assert len(notes.search("tea", mode=mode, since="30d", limit=500)) == 151


def test_semantic_search_finds_a_small_projects_notes_in_a_large_index(
    location, open_notes, monkeypatch, small_shards
):
    notes = open_notes(location)
    Notes(notes.store, project="other").remember_many({"text": f"tea {n}"} for n in range(400))
    notes.remember_many([{"text": "black coffee"}, {"text": "warm milk"}])
    for large in (10_000, 100):
        monkeypatch.setattr("langchain_hivemem.search.semantic._LARGE_INDEX", large)
        assert texts(notes.search("tea milk", mode="semantic")) == ["warm milk", "black coffee"]


def check_old_answer_among_newer_matches(notes, clock, size):
    notes.remember_many(
        {"text": f"cache check {n}", "created_at": clock.now - timedelta(minutes=size - n)}
        for n in range(size)
    )
    answer = "We chose Redis for the session cache"
    notes.remember(answer, created_at=clock.now - timedelta(days=730))
    found = notes.search("why did we choose Redis for the cache?")
    assert found[0].text == answer
    assert f"cache check {size - 1}" in texts(found)


def test_an_old_answer_ranks_above_50_000_newer_matches_and_the_newest_is_listed(folder, clock):
    with HiveStore(folder, index=False) as store:
        check_old_answer_among_newer_matches(Notes(store, project="shop"), clock, 50_000)


def test_an_old_answer_ranks_first_when_common_words_postings_are_read_in_part(
    location, open_notes, clock, monkeypatch
):
    monkeypatch.setattr("langchain_hivemem.search.postings._POSTINGS_BUDGET", 100)
    check_old_answer_among_newer_matches(open_notes(location), clock, 400)


def test_the_newest_note_with_all_the_words_appears_whatever_its_rank(notes, clock):
    notes.remember_many({"text": f"redis cache {n}"} for n in range(150))
    clock.advance(days=1)
    wordy = notes.remember("redis " + "and other things " * 40 + "cache")
    clock.advance(days=1)
    notes.remember_many({"text": f"cache only {n}"} for n in range(5))
    for limit in (2, 10):
        found = notes.search("redis cache", limit=limit)
        assert len(found) == limit
        assert {note.id: note.found_by for note in found}[wordy.id] == "recency"
        assert [note.score for note in found] == sorted((n.score for n in found), reverse=True)
    assert "cache only 4" in texts(found)
    assert [note.found_by for note in notes.search("only 4", limit=1)] == ["both"]


def test_semantic_mode_does_not_choose_notes_for_their_recency(open_notes):
    notes = open_notes(":memory:")
    notes.remember_many({"text": f"green tea {n}"} for n in range(10))
    notes.remember("a new note that mentions tea among many other things")
    assert {note.text[:9] for note in notes.search("green tea", mode="semantic")} == {"green tea"}
    assert notes.search("green tea")[-1].found_by == "recency"


def test_a_weak_match_is_chosen_if_it_is_next_to_a_good_one_in_its_session(store):
    def remember(session, *note_texts):
        Notes(store, project="shop", session=session).remember_many(
            {"text": text} for text in note_texts
        )

    remember("unrelated", "the trip of another session was also very long")
    remember("chat", "trip to Lisbon", "the trip there had the best custard tarts")
    remember("later", *(f"trip {n}" for n in range(20)))
    found = texts(Notes(store, project="shop").search("Lisbon trip"))
    assert "the trip there had the best custard tarts" in found
    assert "the trip of another session was also very long" not in found


def test_both_databases_give_the_same_scores(folder, postgres_url):
    generator = random.Random(0)
    vocabulary = [f"w{n}" for n in range(40)]
    note_texts = [
        " ".join(generator.choices(vocabulary, k=generator.randint(2, 12))) for _ in range(200)
    ]
    results = []
    for location in (folder, postgres_url):
        with HiveStore(location, index=False) as store:
            notes = Notes(store, project="shop")
            notes.remember_many({"text": text} for text in note_texts)
            results.append(
                [(n.text, n.score) for query in note_texts[:9] for n in notes.search(query)]
            )
    assert len(results[0]) == 90
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query": " "}, "say what to look for"),
        ({"query": "x", "mode": "fuzzy"}, "use one of hybrid, keyword, semantic"),
        ({"query": "x", "mode": "semantic"}, "semantic search needs embeddings"),
        ({"query": "x", "type": "idea"}, "type is 'idea'"),
        ({"query": "x", "since": "last spring"}, "such as 30d"),
        ({"query": "x", "limit": "5"}, "limit must be a whole number"),
    ],
)
def test_an_invalid_search_is_refused_with_the_reason(arguments, message):
    with pytest.raises(ValueError, match=message):
        Notes(HiveStore(":memory:", index=False), project="shop").search(**arguments)


def test_min_score_lets_a_search_find_nothing(folder):
    with Notes(folder, project="shop") as notes:
        notes.remember("Ada takes her tea black")
        assert len(notes.search("kubernetes ingress timeout")) == 1
        assert notes.search("kubernetes ingress timeout", min_score=0.3) == []
        assert len(notes.search("what does Ada drink?", min_score=0.3)) == 1
        with pytest.raises(ValueError, match="min_score must be a number"):
            notes.search("tea", min_score="high")
