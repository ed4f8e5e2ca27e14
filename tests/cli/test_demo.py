import re
from decimal import Decimal

import pytest

from langchain_hivemem.cli.demo import agent
from langchain_hivemem.messages.turns import HANDLE
from tests.support.openai_server import OpenAIServer, tool_call
from tests.support.processes import hivemem
from tests.support.servers import free_port

TEXT = "".join(f"Bestellung {n}: Größe {n % 7}, geliefert nach München.\n" for n in range(150))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "orders.log").write_text(TEXT)
    return tmp_path / "orders.log"


def table_rows(process):
    assert process.returncode == 0, process.stderr
    return [line.split() for line in re.findall(r"^\d+ .*", process.stdout, re.MULTILINE)]


def test_the_scripted_demo_shows_each_kind_of_memory_and_leaves_no_data_behind(
    file, home, monkeypatch, caplog
):
    monkeypatch.setenv("HIVEMEM_CHROMA", f"http://127.0.0.1:{free_port()}")
    process = hivemem("demo", file)
    rows = table_rows(process)
    _, replayed, tokens, without, pruned, notes, recalled = zip(*rows, strict=True)
    assert "scripted" in process.stdout
    assert replayed == ("none", "1", "1-2", "1-3", "1-4", "1-5", "1-6", "1-7", "2-8", "3-9")
    assert int(tokens[-1].replace(",", "")) <= 12_000 < int(without[-1].replace(",", ""))
    assert "".join(pruned) == "0123456777"
    assert [count != "0" for count in notes] == [False] + [True] * 9
    assert [count != "0" for count in recalled] == [False] * 8 + [True] * 2
    assert re.search(r"Recalled .* user: It is day 1\.", process.stdout)
    assert "It is PO-48213." in process.stdout
    said = re.findall(r"Recalled .* user: I('m allergic| live| moved)", process.stdout)
    assert said == ["'m allergic", " live", " moved"]
    assert "Nothing about peanuts." in process.stdout
    assert HANDLE.search(process.stdout)
    by_sql, by_python = re.findall(r"(?:total|sum) is ([\d.]+)\.$", process.stdout, re.MULTILINE)
    assert Decimal(by_sql) == Decimal(by_python)
    assert max(map(len, process.stdout.splitlines())) <= 80
    assert "…" not in process.stdout
    assert not (home / ".hivemem").exists()
    assert "Chroma" not in caplog.text


def test_an_openai_model_can_run_the_demo_and_receives_the_screenshot(file, monkeypatch):
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "none")

    def reply(body):
        is_question = str(body["messages"][-1]["content"]).startswith("It is day")
        return tool_call("fetch_report") if is_question else "Nothing new."

    with OpenAIServer(reply) as server:
        rows = table_rows(hivemem("demo", file, "--model", "gpt-4o-mini", "--base-url", server.url))
    assert (rows[-1][1], server.refusals) == ("3-9", [])
    last_day = [r for r in server.requests if "It is day 10." in str(r["messages"])][1]
    assert last_day["messages"][-1]["content"][-1]["type"] == "image_url"


def test_an_unreachable_model_or_a_missing_key_prints_an_error(file):
    with OpenAIServer() as server:
        process = hivemem("demo", file, "--model", "m", "--base-url", server.url + "/wrong")
    assert (process.returncode, "the model did not answer" in process.stderr) == (1, True)
    assert "OPENAI_API_KEY" in hivemem("demo", file, "--model", "m").stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_is_decoded_from_any_common_encoding(file, encoding):
    file.write_text(TEXT, encoding=encoding)
    assert agent.read_report(file) == TEXT


@pytest.mark.parametrize("content", [b"", bytes(range(256)) * 20], ids=["empty", "binary"])
def test_a_file_with_no_text_is_rejected_with_its_path(file, content):
    file.write_bytes(content)
    process = hivemem("demo", file)
    assert (process.returncode, f"{file} holds no text" in process.stderr) == (2, True)
