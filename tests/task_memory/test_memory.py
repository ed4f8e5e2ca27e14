"""Storing, loading and listing artifacts through `TaskMemory`'s own methods."""

import json
import random
import re
import tracemalloc
from datetime import date, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langchain_hivemem import HiveMemError, TaskMemory
from langchain_hivemem.task_memory import content
from tests.task_memory.samples import (
    LONG,
    MARKER,
    UNKNOWN_HANDLE,
    call_memory_tool,
    call_tool,
    png,
    returning,
)


def test_text_bytes_and_json_load_unchanged(stored):
    text = "\ufeffnul \0, half a pair \ud83d, 缓存\r\n" * 9000
    noise = random.Random(0).randbytes(200_000)
    value = {"items": [1, 2.5, None, "é"]}

    assert stored.load(stored.put(text)).text == text
    assert stored.load(stored.put(noise)).data == noise
    assert json.loads(stored.load(stored.put(value)).text) == value
    assert stored.load(stored.put("")).text == ""
    assert stored.load(stored.put(b"")).data == b""


def test_a_handle_names_the_memory_and_opens_from_another_object(location):
    with TaskMemory(location, name="research") as first:
        handle = first.put("héllo")
    with TaskMemory(location, name="research") as second:
        artifact = second.load(handle)

    assert re.fullmatch(r"hive://research/[0-9a-f]{32}", handle)
    assert (artifact.handle, artifact.text, artifact.size) == (handle, "héllo", 6)
    with TaskMemory(location) as other, pytest.raises(ValueError, match="memory research"):
        other.load(handle)


@pytest.mark.filterwarnings("ignore:put got bytes")
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_a_file_in_another_encoding_keeps_its_bytes_and_reads_as_text(stored, tmp_path, encoding):
    text = "Name;Stadt\nMüller;Köln\nStraße;Zürich\n"
    path = tmp_path / "kunden.csv"
    path.write_bytes(text.encode(encoding))

    artifact = stored.load(stored.put(path))

    assert (artifact.text, artifact.data) == (text, path.read_bytes())
    assert artifact.media_type == "text/csv"


def test_a_charset_in_the_media_type_decides_the_encoding(memory):
    handle = memory.put("Привет, мир".encode("koi8-r"), media_type="text/plain; charset=koi8-r")
    assert memory.load(handle).text == "Привет, мир"


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (png(), "image/png"),
        (b"%PDF-1.4\n1 0 obj\n", "application/pdf"),
        (b"\x00\x01\x02", "application/octet-stream"),
        (b"BMI,age\n21,30\n25,41\n", "text/csv"),
        ("a\tb\n1\t2\n", "text/tab-separated-values"),
        ('{"a": 1}\n{"a": 2}\n', "application/jsonl"),
        ('[\n {"a": 1},\n {"a": 2}\n]', "application/json"),
        ({"day": date(2026, 1, 2)}, "application/json"),
        ("<!DOCTYPE html><p>Hi", "text/html"),
        ("Well, it rained.\nThen, it stopped.\nSo, we left.\n", "text/plain"),
        ("2026-01-02 12:00:01,250 started\n2026-01-02 12:00:02,500 done\n", "text/plain"),
        ("[12:00:01] started\n[12:00:02] done\n", "text/plain"),
    ],
    ids=lambda value: value if isinstance(value, str) and "/" in value else "",
)
def test_the_media_type_is_detected(memory, data, media_type):
    assert memory.load(memory.put(data)).media_type == media_type


def test_an_image_has_no_text(memory):
    with pytest.raises(HiveMemError, match=r"image/png.*\.data"):
        _ = memory.load(memory.put(png())).text


def test_memory_read_returns_the_same_slice_as_python(memory):
    text = "".join(f"{n}é缓😀 " for n in range(20_000))
    handle = memory.put(text)

    @settings(max_examples=30)
    @given(st.integers(0, len(text) - 1) | st.integers(65_500, 65_540), st.integers(1, 200))
    def check(offset, limit):
        answer = call_memory_tool(
            memory, "memory_read", handle=handle, offset=offset, limit=limit
        ).content
        assert answer.rpartition("\n[")[0] == text[offset : offset + limit]

    check()


def test_reading_a_slice_does_not_load_the_whole_artifact(stored):
    handle = stored.put(random.Random(0).randbytes(3_000_000).hex())
    call_memory_tool(stored, "memory_read", handle=handle, limit=10)

    tracemalloc.start()
    call_memory_tool(stored, "memory_read", handle=handle, offset=4_000_000, limit=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 1_000_000


def test_artifacts_lists_the_newest_first_and_by_thread(stored, clock):
    fetch = stored.wrap(returning(LONG))
    for thread_id in ("a", "b", "a"):
        call_tool(fetch, {"thread_id": thread_id})
        clock.advance(minutes=1)
    newest = stored.put("newest")

    assert stored.artifacts()[0].handle == newest
    assert len(stored.artifacts()) == 4
    assert [artifact.text for artifact in stored.artifacts(thread_id="a")] == [LONG, LONG]


def test_jupyter_shows_escaped_text_and_hides_sealed_content(memory):
    memory.put("<script>alert(1)</script>")
    sealed = memory.load(memory.put(MARKER, off_prompt=True))

    listing = memory.artifacts()._repr_html_()

    assert "&lt;script&gt;" in listing
    assert "<script>" not in listing
    assert "(sealed)" in listing
    assert MARKER not in listing + sealed._repr_html_() + repr(sealed)


def test_content_over_the_size_limit_is_rejected(memory, monkeypatch, tmp_path):
    monkeypatch.setattr(content, "MAX_BYTES", 1_000_000)
    (tmp_path / "big").write_bytes(bytes(1_000_001))

    for data in ("é" * 500_001, bytes(1_000_001), tmp_path / "big"):
        with pytest.raises(ValueError, match="larger than 1 MB"):
            memory.put(data)
    assert memory.artifacts() == []


@pytest.mark.parametrize(
    "options",
    [
        {"name": "my memory"},
        {"off_prompt": "yes"},
        {"off_prompt": 1},
        {"threshold": -1},
        {"llm": 3},
        {"embeddings": "openai"},
        {"save_dir": ""},
        {"allowlist": ["memory_write"]},
        {"retention": 30},
    ],
    ids=str,
)
def test_an_invalid_option_is_rejected_before_the_location_is_created(folder, options):
    with pytest.raises(ValueError, match=next(iter(options))) as raised:
        TaskMemory(folder, **options)

    assert isinstance(raised.value, HiveMemError)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda memory, _: memory.put(object()), "text, bytes, a Path or a JSON value"),
        (lambda memory, folder: memory.put(folder / "missing.csv"), "missing.csv is not a file"),
        (lambda memory, _: memory.put("x", media_type="csv"), "text/csv"),
        (lambda memory, _: memory.load("sales.csv"), "not a handle"),
        (lambda memory, _: memory.load(UNKNOWN_HANDLE), "no artifact"),
        (lambda memory, _: memory.search(memory.put("x"), " "), "query"),
        (lambda memory, _: memory.sql(memory.put(png()), "SELECT 1"), "not text"),
        (lambda memory, _: memory.expire(timedelta(days=-1)), "older_than"),
        (lambda memory, _: memory.delete_user(None), "user_id"),
        (lambda memory, _: memory.delete_thread(None), "thread_id"),
        (lambda memory, _: memory.wrap([returning("x")]), "one tool"),
        (lambda memory, _: memory.middleware(off_prompt=True), "dict by tool name"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(memory, tmp_path, attempt, cause):
    with pytest.raises(HiveMemError, match=cause):
        attempt(memory, tmp_path)
