import argparse
import inspect
import json
import os
import socket

import pytest

from langchain_hivemem.messages.tokens import count_tokens
from tests.support.processes import run_python

SAMPLES = {
    "English": inspect.getdoc(argparse),
    "code": inspect.getsource(argparse),
    "JSON": json.dumps([{"id": n, "name": "Ann Lee", "price": n / 7} for n in range(200)]),
    "CSV": "\n".join(f"{n},2026-01-{n % 28 + 1:02},north,{n / 7:.2f}" for n in range(200)),
}


def exact_and_estimate(text, monkeypatch):
    estimate = count_tokens(text)
    monkeypatch.setenv("HIVEMEM_TOKENIZER", "tiktoken")
    return count_tokens(text), estimate


@pytest.mark.parametrize("kind", SAMPLES)
def test_the_estimate_is_close_to_tiktoken(kind, monkeypatch):
    exact, estimate = exact_and_estimate(SAMPLES[kind], monkeypatch)

    assert estimate == pytest.approx(exact, rel=0.15)


@pytest.mark.parametrize(
    "text", ["我们用缓存保存会话，因为数据库太慢了。", "Проверка счетов идёт долго."]
)
def test_the_estimate_does_not_undercount_other_scripts(text, monkeypatch):
    exact, estimate = exact_and_estimate(text * 10, monkeypatch)

    assert exact <= estimate <= 2 * exact


def test_the_model_chooses_the_vocabulary(real_tokenizer):
    text = "我们用缓存保存会话"

    assert count_tokens(text, "openai:gpt-4") > count_tokens(text, "gpt-4o")
    assert count_tokens(text, "a model of our own") == count_tokens(text, "gpt-4o")


@pytest.mark.parametrize("text", ["<|endoftext|>", "\ud800\0", " " * 1_000_000], ids=range(3))
def test_any_text_can_be_counted(real_tokenizer, text):
    assert count_tokens(text) > 0


def test_a_download_that_stalls_gives_an_estimate_and_one_warning(real_tokenizer, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env["https_proxy"] = f"http://127.0.0.1:{silent_proxy.getsockname()[1]}"
        printed = run_python(
            """
            import logging, sys
            from langchain_hivemem.messages.tokens import count_tokens

            logging.basicConfig(stream=sys.stdout)
            print(count_tokens("one two three"), count_tokens("four"))
            """,
            env=env | {"TIKTOKEN_CACHE_DIR": str(tmp_path)},
        )

    warning, counts = printed.splitlines()
    assert "token counts are estimates" in warning
    assert counts == "3 1"
