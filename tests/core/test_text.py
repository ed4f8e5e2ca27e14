"""Decoding the bytes of users' files."""

import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from langchain_hivemem.utils.text import decode


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufeff")))
@example("region,amount\n爱滴豺氛爱,1200.50\nKöln,7.25\n")
@example("the →")
@example("name,city,n\nж,ש,433\n")
def test_utf_8_is_always_read_as_utf_8(text):
    assert decode(text.encode()).text == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_encodings_that_windows_uses_are_read(encoding):
    text = "Name;Stadt;Preis\nMüller;Köln;5 €\n"
    assert decode(text.encode(encoding)).text == text


@pytest.mark.parametrize("text", ["–;5 €;Köln\n", "£3;20 °C;“ok”\n", "éxxx%\n" * 4868], ids=len)
def test_windows_1252_with_many_symbols_is_read(text):
    assert decode(text.encode("cp1252")).text == text


def test_binary_data_is_not_decoded():
    assert [decode(random.Random(n).randbytes(300)) for n in range(20)] == [None] * 20
