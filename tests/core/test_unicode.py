"""Unicode normalization in linear time."""

import sys
import unicodedata

import pytest

from langchain_hivemem.utils.text import normalize


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_ordinary_text_is_normalized_as_python_does(form):
    text = "Cafe\u0301 ﬁ ｶﾞ 한국어 e\u0316\u0301 " + "─" * 200 + "😀" * 100
    assert normalize(form, text) == unicodedata.normalize(form, text)


def test_a_long_run_of_combining_marks_is_normalized_in_pieces(monkeypatch):
    decomposed = (
        (character, unicodedata.normalize("NFKD", character))
        for character in map(chr, range(sys.maxunicode // 8))
    )
    marks = "".join(mark for mark, parts in decomposed if all(map(unicodedata.combining, parts)))
    pieces = []
    monkeypatch.setattr(unicodedata, "normalize", lambda _, piece: pieces.append(piece) or piece)
    for text in (marks, *(mark * 100 for mark in marks)):
        assert normalize("NFKD", text) == text
    assert max(map(len, pieces)) == 64
