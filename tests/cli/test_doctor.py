import json

import pytest

from langchain_hivemem import HiveSaver, HiveStore, Notes
from langchain_hivemem.search.semantic import MAX_INLINE_ITEMS
from tests.formats.sample import cipher
from tests.recall.chats import index_rows, write
from tests.support.embeddings import dead_endpoint
from tests.support.processes import hivemem


@pytest.fixture(autouse=True)
def configured_location(monkeypatch, folder):
    monkeypatch.setenv("HIVEMEM_PROJECT", "shop")
    monkeypatch.setenv("HIVEMEM_LOCATION", str(folder))


def problems(*options):
    done = hivemem("doctor", "--json", *options)
    findings = json.loads(done.stdout)
    failed = {finding["check"]: finding["detail"] for finding in findings if not finding["ok"]}
    assert done.returncode == bool(failed)
    return failed


def details(*options):
    findings = json.loads(hivemem("doctor", "--json", *options).stdout)
    return {finding["check"]: finding["detail"] for finding in findings}


def test_many_missing_vectors_are_a_problem_and_fix_creates_them(location, monkeypatch):
    monkeypatch.setenv("HIVEMEM_LOCATION", str(location))
    assert problems() == {}
    with HiveStore(index=False) as store:
        Notes(store).remember("tea")
        assert problems() == {}  # The next search creates a few missing vectors.
        for number in range(MAX_INLINE_ITEMS):
            store.put(("teas",), str(number), {"text": f"tea {number}"})
    [(check, detail)] = problems().items()
    assert check == "vectors"
    assert f"{MAX_INLINE_ITEMS + 1} " in detail
    assert "hivemem doctor --fix" in detail
    assert problems("--fix") == {}
    rows = [line.split("\t") for line in hivemem("doctor").stdout.splitlines()]
    assert [row[:2] for row in rows] == [
        [name, "ok"] for name in ("database", "model", "vectors", "index")
    ]
    assert rows[-1][-1].endswith("is up to date")


@pytest.mark.parametrize("name", ["state.json", "chroma.sqlite3", "header.bin"])
def test_a_damaged_index_is_found_and_rebuilt(folder, name, small_shards):
    hivemem("remember", "tea")
    hivemem("search", "tea")
    [file] = folder.rglob(name)
    file.write_bytes(b"damaged" * 1000)
    assert "--fix rebuilds it" in problems()["index"]
    assert problems("--fix") == problems() == {}


def test_a_model_that_cannot_load_is_a_problem_but_having_no_model_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_MODEL", str(tmp_path))
    assert "has no ONNX file" in problems("--fix")["model"]
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")
    assert problems() == {}


def test_a_damaged_database_is_a_problem_and_is_not_changed(folder):
    hivemem("remember", "tea")
    file = folder / "hivemem.db"
    damaged = file.read_bytes()[:-8192] + b"\xff" * 8192
    file.write_bytes(damaged)
    assert "restore it from a backup" in problems("--fix")["database"]
    assert file.read_bytes() == damaged


@pytest.mark.parametrize(
    ("setting", "scheme", "check"),
    [("CHROMA", "http", "index"), ("LOCATION", "postgresql", "database")],
)
def test_a_server_that_is_down_is_reported_without_its_password(
    monkeypatch, setting, scheme, check
):
    with dead_endpoint() as url:
        monkeypatch.setenv(f"HIVEMEM_{setting}", url.replace("http://", f"{scheme}://ada:s3cret@"))
        detail = problems()[check]
    assert "ada:***@127.0.0.1" in detail
    assert "s3cret" not in detail


def test_the_index_of_conversations_is_completed(folder):
    with HiveSaver() as saver, HiveSaver(serde=cipher()) as encrypting:
        write(saver, "a", "green tea", "noted")
        write(encrypting, "b", "black coffee")
    assert details()["conversations"].startswith("0 of 2 threads are indexed; searches or")
    fixed = details("--fix")
    assert fixed["conversations"] == (
        "1 of 2 threads are indexed; 1 cannot be read without their serde and key"
    )
    assert (index_rows(folder)["vectors"], problems()) == (2, {})
