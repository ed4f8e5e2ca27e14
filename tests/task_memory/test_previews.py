import json
import random

import pytest

from langchain_hivemem.messages.tokens import count_tokens
from tests.task_memory.samples import LONG, png, returning, run

TABLE = "region,amount,day\n" + "north,12.50,2026-01-31\n" * 3000
WIDE = "\n".join(",".join(f"{cell}_{n}" for n in range(900)) for cell in ("Größe", "v", "w"))
AWKWARD = {
    "prose": LONG,
    "table": TABLE,
    "wide table": WIDE,
    "many notes": "A title\n\n" + "\n".join(",".join([c] * 300) for c in ("d", *["3/4/24"] * 9)),
    "long names": json.dumps([{"名" * 500: 1, "b" * 9000: 2}]),
    "nested": json.dumps([{"a": {f"key{n}": [{"x": n}] for n in range(90)}}] * 9),
    "chinese": "我们用缓存保存会话。" * 3000,
    "emoji": "👨‍🔬🧪" * 3000,
    "noise": random.Random(0).randbytes(9000).hex(),
    "blanks": " " * 100_000,
    "image": png(),
}


def stand_in(memory, value, **options):
    return run(memory.wrap(returning(value), **options)).content


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize("tokenizer", ["tiktoken", "estimate"])
def test_a_stand_in_costs_at_most_250_tokens_or_60_sealed(memory, monkeypatch, kind, tokenizer):
    monkeypatch.setenv("HIVEMEM_TOKENIZER", tokenizer)
    shown, sealed = (stand_in(memory, AWKWARD[kind], off_prompt=mode) for mode in ("auto", True))

    monkeypatch.setenv("HIVEMEM_TOKENIZER", "tiktoken")
    assert count_tokens(shown) <= 250
    assert count_tokens(sealed) <= 60


def test_a_table_shows_its_columns_types_and_row_count(memory):
    shown = stand_in(memory, TABLE)

    assert "(CSV, 69.0 kB)" in shown
    assert shown.endswith("north,12.50,2026-01-31\n…")
    assert "3,000 rows: region VARCHAR, amount DECIMAL, day DATE." in shown


def test_a_wide_table_says_how_to_see_all_its_columns(memory):
    assert "900 columns; DESCRIBE data" in stand_in(memory, WIDE)


def test_an_encoding_that_is_not_utf_8_is_named(memory):
    with pytest.warns(UserWarning, match="declare their encoding"):
        assert "Windows-1252" in stand_in(memory, "Name;Stadt\nMüller;Köln\n".encode("cp1252"))


def test_a_table_that_cannot_be_read_still_shows_its_start(memory):
    shown = stand_in(memory, TABLE + "1,2,3,4\n")

    assert "region,amount,day" in shown
    assert "rows" not in shown


def test_a_large_object_that_is_no_table_shows_only_its_start(memory):
    shown = stand_in(memory, {"text": "word " * 300_000})

    assert '{"text": "word word' in shown
    assert "Table" not in shown


def test_a_sealed_stand_in_shows_only_the_kind_and_the_size(memory):
    shown = stand_in(memory, TABLE, off_prompt=True)

    assert "(CSV, 69.0 kB)" in shown
    assert not any(word in shown for word in ("region", "north", "3,000"))


def test_a_survey_whose_columns_are_questions_is_a_table(memory):
    survey = "Age,How would you rate the service that you got from us today?\n" + "31,Good\n" * 5000

    assert "5,000 rows" in run(memory.wrap(returning(survey))).content
