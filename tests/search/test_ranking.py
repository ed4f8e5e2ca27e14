import pytest

from langchain_hivemem.search.ranking import rank_items, score_item


def test_a_match_by_keyword_and_vector_beats_a_match_by_one():
    ranked = rank_items({"words": 0.5, "both": 0.4}, {"meaning": 0.9, "both": 0.8, "far": 0.5})
    assert list(ranked) == ["both", "words", "meaning", "far"]
    assert list(ranked.values()) == pytest.approx([0.97408, 0.9375, 0.9, 0.5])


def test_with_no_word_in_common_the_score_is_the_cosine():
    assert rank_items({}, {"a": -0.2, "b": 0.7}) == {"b": 0.7, "a": -0.2}
    assert rank_items({}, {}) == {}


def test_a_score_rises_with_either_signal_and_stops_at_one():
    assert (
        score_item(0, 0)
        < score_item(0.1, 0)
        < score_item(0.1, 0.1)
        < score_item(0.2, 0.1)
        < score_item(3, 0.1)
        == 1
    )


def test_equal_scores_keep_their_order():
    assert list(rank_items({"b": 0.3, "c": 0.3, "a": 0.3}, {})) == ["b", "c", "a"]
