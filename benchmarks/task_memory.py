"""Compares task memory with deepagents' file tools, and measures its cost in time and memory.

Finding a fact. A real agent's tool returns 1 MB of generated prose, CSV or JSON with one planted
fact. Each record or paragraph has its own line, because deepagents' tools work on lines. A scripted
model knows one word of the fact, and makes the best use of each product's tools: it searches for
the word, and then reads at the match if it needs to. The fact counts as reached if its value, which
the model never sends, appears in a tool's result. Tokens are o200k_base tokens of tool results.

Wrapping. This is the median time of a tool that returns its argument, called alternately with its
wrapped copy. The copy can be faster, because it caches a signature that LangChain looks up on every
call.

Large outputs. This is the time to divert 10 MB and 100 MB to SQLite, and how far the process's peak
resident memory grows beyond what it used with the output already loaded. Each measurement runs in a
new process. A table is parsed in the confined process. That process's time is included here, and
`benchmarks.tables` measures its memory.

Reading and searching. This is the time to read one slice, and to run the first search with the
default embedding model, for artifacts of several sizes.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import threading
import tracemalloc
from functools import partial
from pathlib import Path

import psutil
from langchain_core.tools import BaseTool, tool
from langchain_core.utils.function_calling import convert_to_openai_tool

from benchmarks.measure import in_turns, medians, new_folder, report, seconds
from langchain_hivemem import TaskMemory
from langchain_hivemem.messages.tokens import count_tokens
from langchain_hivemem.messages.turns import HANDLE
from tests.support.models import ScriptedModel, call

CLUE, VALUE = "lighthouse", "K-48213"
WORDS = (
    "the a of and to in river market council winter harvest bridge letter journey garden price "
    "station report people small early northern opened carried found agreed between after"
)


def random_sentence(rng):
    return " ".join(rng.choices(WORDS.split(), k=rng.randint(8, 20))).capitalize() + "."


def generate_output(kind, size=1_000_000):
    """Return text of about `size` bytes with one planted fact."""
    rng, fact = random.Random(0), f"The key of the {CLUE} is numbered {VALUE}."
    if kind == "prose":
        paragraphs = [" ".join(random_sentence(rng) for _ in range(5)) for _ in range(size // 440)]
        paragraphs[len(paragraphs) * 2 // 3] += f" {fact}"
        return "\n\n".join(paragraphs)
    rows = [
        {"id": n, "day": f"2026-01-{n % 28 + 1:02}", "amount": rng.randint(1, 99_999) / 100}
        | {"note": random_sentence(rng)}
        for n in range(size // (111 if kind == "CSV" else 151))
    ]
    rows[len(rows) * 2 // 3]["note"] = fact
    if kind == "JSON":
        return '{"items": [' + ",\n".join(map(json.dumps, rows)) + "]}"
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def tool_returning(text):
    @tool
    def fetch() -> str:
        """Fetch the document."""
        return text

    return fetch


def run_agent(middleware, text, strategy):
    """Run an agent that fetches `text` and then follows `strategy`. Return its tools' results."""
    from langchain.agents import create_agent

    results = []
    calls = strategy(results)

    def reply(prompt):
        if prompt[-1].type != "tool":
            return call("fetch")
        results.append(prompt[-1].text)
        return next(calls, "Done.")

    agent = create_agent(
        ScriptedModel(script=reply), [tool_returning(text)], middleware=[middleware]
    )
    agent.invoke({"messages": ["Go."]}, {"recursion_limit": 1000})
    return results


def find_with_task_memory(results):
    yield call("memory_search", handle=HANDLE.search(results[0])[0], query=CLUE)


def deepagents_path(results):
    return re.search(r"path: (\S+)", results[0])[1]


def find_with_deepagents(results):
    yield call("grep", pattern=CLUE, path=deepagents_path(results), output_mode="content")
    if VALUE not in results[-1]:
        line = re.search(r"^\s*(\d+):", results[-1], re.MULTILINE)
        offset = int(line[1]) - 1 if line else 0
        yield call("read_file", file_path=deepagents_path(results), offset=offset, limit=1)


def measure_finding_a_fact():
    from deepagents.middleware import FilesystemMiddleware

    ours, theirs = TaskMemory(new_folder()).middleware(), FilesystemMiddleware()
    sealed = TaskMemory(new_folder(), off_prompt=True).middleware()
    rows, preview_rows = [], []
    for kind in ("prose", "CSV", "JSON"):
        text = generate_output(kind)
        our_results = run_agent(ours, text, find_with_task_memory)
        their_results = run_agent(theirs, text, find_with_deepagents)
        row = [f"{kind}, {len(text) / 1e6:.2f} MB"]
        for results in (our_results, their_results):
            reached = "yes" if VALUE in "".join(results[1:]) else "no"
            row += [f"{sum(map(count_tokens, results)):,}", reached]
        rows.append(row)
        our_tokens, their_tokens = count_tokens(our_results[0]), count_tokens(their_results[0])
        sealed_tokens = count_tokens(run_agent(sealed, text, lambda _: iter(()))[0])
        preview_rows.append([kind, our_tokens, sealed_tokens, f"{their_tokens:,}"])
    headings = ["Output", "Task memory", "Sealed", "deepagents"]
    report("Tokens in the preview of a 1 MB output", headings, preview_rows)
    headings = ["Output", "Task memory", "Reached", "deepagents", "Reached"]
    report("Tokens in all tool results, including the preview", headings, rows)
    schemas = [
        [name, count_tokens(json.dumps([convert_to_openai_tool(t) for t in tools]))]
        for name, tools in (
            ("Task memory: read, search, SQL", ours.tools),
            (
                "deepagents: read_file, grep",
                [t for t in theirs.tools if t.name in ("read_file", "grep")],
            ),
        )
    ]
    report("Tokens in the tools' schemas, in every prompt", ["Tools", "Tokens"], schemas)


class Echo(BaseTool):
    name: str = "echo"
    description: str = "Say it again."

    def _run(self, text: str) -> str:
        return text


def measure_wrapping():
    @tool
    def echo(text: str) -> str:
        """Say it again."""
        return text

    request = {"type": "tool_call", "name": "echo", "args": {"text": "hello"}, "id": "1"}
    memory, rows = TaskMemory(new_folder()), []
    for kind, plain in (("Function", echo), ("BaseTool subclass", Echo())):
        calls = {"plain": plain.invoke, "wrapped": memory.wrap(plain).invoke}
        times = medians(in_turns({n: partial(c, request) for n, c in calls.items()}, 5000))
        added = times["wrapped"] / times["plain"] - 1
        cells = [f"{time * 1e6:.0f} µs" for time in times.values()]
        rows.append([kind, *cells, f"{added:+.0%}"])
    report("A trivial tool's call", ["Tool", "Plain", "Wrapped", "Added"], rows)


def measure_one_output(path):
    """Divert the text in a file, and print the seconds and the bytes of memory that it took."""
    memory = TaskMemory(new_folder())
    memory.wrap(tool_returning(generate_output("CSV", 50_000))).invoke({})
    wrapped, process = memory.wrap(tool_returning(path.read_text())), psutil.Process()
    rss_samples, done = [process.memory_info().rss], threading.Event()

    def sample_memory():
        while not done.wait(0.005):
            rss_samples.append(process.memory_info().rss)

    threading.Thread(target=sample_memory).start()
    elapsed = seconds(lambda: wrapped.invoke({}))
    done.set()
    print(json.dumps([elapsed, max(rss_samples) - rss_samples[0]]))


def generate_large_output(kind, megabytes):
    text = generate_output(kind)
    if kind == "JSON":
        return '{"items": [' + ", ".join([text[len('{"items": [') : -2]] * megabytes) + "]}"
    first, _, rest = text.partition("\n")
    return f"{first}\n{rest * megabytes}"


def measure_large_outputs(largest):
    rows, path = [], new_folder() / "output"
    command = [sys.executable, "-m", "benchmarks.task_memory", "--divert", path]
    for kind in ("prose", "CSV", "JSON"):
        figures = []
        for megabytes in (largest // 10, largest):
            size = path.write_text(generate_large_output(kind, megabytes))
            figures.append(json.loads(subprocess.check_output(command)))
        (small, _), (large, growth) = figures
        ratio, growth_per_byte = large / small, growth / size
        times = [f"{small:.2f} s", f"{large:.2f} s", f"{ratio:.1f}"]
        rows.append([kind, *times, f"{growth_per_byte:.2f}"])
    headings = ["Output", f"{largest // 10} MB", f"{largest} MB", "Ratio", "Memory / output"]
    report("Diverting a large output", headings, rows)


def measure_reading_and_searching(largest):
    memory, rows = TaskMemory(new_folder()), []
    read = memory.tools()[0]
    memory.search(memory.put("This loads the model."), CLUE)
    for megabytes in sorted({1, largest // 10, largest}):
        handle = memory.put(generate_large_output("CSV", megabytes))
        request = {"handle": handle, "offset": megabytes * 500_000, "limit": 2000}
        read_time = medians(in_turns({"read": lambda r=request: read.invoke(r)}, 20))["read"]
        tracemalloc.start()
        read.invoke(request)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        search_time = seconds(lambda h=handle: memory.search(h, f"key of the {CLUE}"))
        slice_cells = [f"{read_time * 1000:.1f} ms", f"{peak / 1e6:.2f} MB"]
        rows.append([f"{megabytes} MB", *slice_cells, f"{search_time:.1f} s"])
    headings = ["CSV", "Read a slice", "Its peak memory", "First search"]
    report("Working with an artifact", headings, rows)


if __name__ == "__main__":
    os.environ["HIVEMEM_TOKENIZER"] = "tiktoken"
    parser = argparse.ArgumentParser()
    parser.add_argument("--megabytes", type=int, default=100, help="the largest output, from 10")
    parser.add_argument("--divert", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.divert:
        measure_one_output(arguments.divert)
    else:
        measure_finding_a_fact()
        measure_wrapping()
        measure_large_outputs(arguments.megabytes)
        measure_reading_and_searching(arguments.megabytes)
