"""A program written against a release keeps working, so this list may only grow."""

import inspect
from dataclasses import fields, is_dataclass
from pathlib import Path

import langchain_hivemem
from tests.support.processes import run_python


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def describe(name, value):
    if is_dataclass(value):  # Records are returned, never constructed by users.
        yield from (f"{name}.{field.name}" for field in fields(value) if field.name[0] != "_")
    elif not (inspect.isclass(value) and issubclass(value, Exception)):
        yield signature(name, value)
    for owner in getattr(value, "__mro__", ()):
        own = vars(owner) if owner.__module__.startswith("langchain_hivemem") else {}
        for member, attribute in own.items():
            if member[0] != "_":
                path = f"{name}.{member}"
                yield signature(path, attribute) if inspect.isfunction(attribute) else path


def public_api():
    names = langchain_hivemem.__all__
    lines = {line for name in names for line in describe(name, getattr(langchain_hivemem, name))}
    return sorted(lines | set(names))


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert public_api() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_a_saver_and_a_window_load_no_heavy_library():
    loaded = run_python(
        """
        import sys
        from langchain_hivemem import HiveSaver, MessageWindow
        from tests.checkpoints.graphs import chat_graph, say

        graph = chat_graph(HiveSaver(lookback_days=1, history_key="k"))
        MessageWindow(max_tokens=100).invoke(say(graph, "1", "a") + say(graph, "2", "b"))
        print(*sys.modules)
        """
    ).split()
    assert "langchain_hivemem.checkpoints.saver" in loaded
    assert {"chromadb", "onnxruntime", "duckdb", "openai", "psycopg"}.isdisjoint(loaded)
