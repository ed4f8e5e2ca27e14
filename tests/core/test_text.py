import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from langchain_hivemem.utils.text import decode


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufeff")))
@example("region,amount\n爱滴豺氛爱,1200.50\nKöln,7.25\n")
@example("the →")
def test_utf_8_is_always_read_as_utf_8(text):
    assert decode(text.encode()).text == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_what_windows_saves_is_read(encoding):
    text = "Name;Stadt;Preis\nMüller;Köln;5 €\n"
    assert decode(text.encode(encoding)).text == text


def test_binary_data_is_no_text():
    assert [decode(random.Random(n).randbytes(300)) for n in range(20)] == [None] * 20
