import pytest

from langchain_hivemem.search.ranking import fuse


def test_a_match_on_both_sides_beats_a_match_on_one():
    fused = fuse({"words": 8.0, "both": 6.0}, {"meaning": 0.9, "both": 0.8, "far": 0.5})
    assert list(fused) == ["both", "words", "meaning", "far"]
    assert list(fused.values()) == pytest.approx([0.75, 0.6, 0.4, 0.0])


def test_one_side_alone_has_the_whole_range():
    assert fuse({"a": 4.0, "b": 1.0}, {}) == {"a": 1.0, "b": 0.25}
    assert fuse({}, {"a": 0.2, "b": 0.7}) == {"b": 1.0, "a": 0.0}
    assert fuse({}, {}) == {}


def test_equal_cosines_count_in_full():
    assert fuse({}, {"a": 0.3, "b": 0.3}) == {"a": 1.0, "b": 1.0}
