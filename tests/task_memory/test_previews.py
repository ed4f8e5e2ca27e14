import json
import random

import pytest

from langchain_hivemem.messages.tokens import count_tokens
from tests.task_memory.samples import LONG, call_tool, png, returning

TABLE = "region,amount,day\n" + "north,12.50,2026-01-31\n" * 3000
WIDE = "\n".join(",".join(f"{cell}_{n}" for n in range(900)) for cell in ("Größe", "v", "w"))
DIFFICULT_OUTPUTS = {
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


def preview_of(memory, value, **options):
    return call_tool(memory.wrap(returning(value), **options)).content


@pytest.mark.parametrize("kind", DIFFICULT_OUTPUTS)
@pytest.mark.parametrize("tokenizer", ["tiktoken", "estimate"])
def test_a_preview_has_at_most_250_tokens_or_60_if_sealed(memory, monkeypatch, kind, tokenizer):
    monkeypatch.setenv("HIVEMEM_TOKENIZER", tokenizer)
    preview, sealed = (
        preview_of(memory, DIFFICULT_OUTPUTS[kind], off_prompt=mode) for mode in ("auto", True)
    )

    monkeypatch.setenv("HIVEMEM_TOKENIZER", "tiktoken")
    assert count_tokens(preview) <= 250
    assert count_tokens(sealed) <= 60


def test_a_table_shows_its_columns_types_and_row_count(memory):
    preview = preview_of(memory, TABLE)

    assert "(CSV, 69.0 kB)" in preview
    assert preview.endswith("north,12.50,2026-01-31\n…")
    assert "3,000 rows: region VARCHAR, amount DECIMAL, day DATE." in preview


def test_a_wide_table_says_how_to_see_all_its_columns(memory):
    assert "900 columns; DESCRIBE data" in preview_of(memory, WIDE)


def test_an_encoding_that_is_not_utf_8_is_named(memory):
    with pytest.warns(UserWarning, match="declare their encoding"):
        assert "Windows-1252" in preview_of(memory, "Name;Stadt\nMüller;Köln\n".encode("cp1252"))


def test_a_table_that_cannot_be_read_still_shows_its_start(memory):
    preview = preview_of(memory, TABLE + "1,2,3,4\n")

    assert "region,amount,day" in preview
    assert "rows" not in preview


def test_a_large_json_object_that_is_not_a_table_shows_only_its_start(memory):
    preview = preview_of(memory, {"text": "word " * 300_000})

    assert '{"text": "word word' in preview
    assert "Table" not in preview


def test_a_sealed_preview_shows_only_the_type_and_the_size(memory):
    preview = preview_of(memory, TABLE, off_prompt=True)

    assert "(CSV, 69.0 kB)" in preview
    assert not any(word in preview for word in ("region", "north", "3,000"))


def test_a_survey_whose_columns_are_questions_is_a_table(memory):
    survey = "Age,How would you rate the service that you got from us today?\n" + "31,Good\n" * 5000

    assert "5,000 rows" in call_tool(memory.wrap(returning(survey))).content
