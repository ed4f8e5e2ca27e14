"""Task memory beside deepagents' file tools, and what it costs in time and memory.

Reach. A real agent's tool returns 1 MB of generated prose, CSV or JSON. Each record or paragraph
has its own line, because deepagents' tools work by lines. A scripted model knows a word of a
planted fact, and uses each product's own tools as well as they allow: search for the word, then
read where that points. A fact is reached if its value, which the model never sends, comes back in a
tool's result. Tokens are o200k_base tokens of tool results.

Wrapping. The median time of a tool that returns its argument, in turns with its wrapped copy.
The copy can be quicker: it looks up once a signature that LangChain looks up for every call.

Size. The time to divert 10 MB and 100 MB to SQLite, and the growth of the process's peak resident
memory over what it used with the output already in hand. Each is a new process. A table is parsed
in the confined process, whose time counts here, and whose memory `benchmarks.tables` measures.

Answers. One slice, and one first search with the default embedding model, by size.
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


def sentence(rng):
    return " ".join(rng.choices(WORDS.split(), k=rng.randint(8, 20))).capitalize() + "."


def sample(kind, size=1_000_000):
    """Return text of about `size` bytes with one planted fact."""
    rng, fact = random.Random(0), f"The key of the {CLUE} is numbered {VALUE}."
    if kind == "prose":
        paragraphs = [" ".join(sentence(rng) for _ in range(5)) for _ in range(size // 440)]
        paragraphs[len(paragraphs) * 2 // 3] += f" {fact}"
        return "\n\n".join(paragraphs)
    rows = [
        {"id": n, "day": f"2026-01-{n % 28 + 1:02}", "amount": rng.randint(1, 99_999) / 100}
        | {"note": sentence(rng)}
        for n in range(size // (111 if kind == "CSV" else 151))
    ]
    rows[len(rows) * 2 // 3]["note"] = fact
    if kind == "JSON":
        return '{"items": [' + ",\n".join(map(json.dumps, rows)) + "]}"
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def fetching(text):
    @tool
    def fetch() -> str:
        """Fetch the document."""
        return text

    return fetch


def results(middleware, text, steps):
    """Run an agent whose calls after the first come from a generator. Return the tools' results."""
    from langchain.agents import create_agent

    seen = []
    calls = steps(seen)

    def reply(prompt):
        if prompt[-1].type != "tool":
            return call("fetch")
        seen.append(prompt[-1].text)
        return next(calls, "Done.")

    agent = create_agent(ScriptedModel(script=reply), [fetching(text)], middleware=[middleware])
    agent.invoke({"messages": ["Go."]}, {"recursion_limit": 1000})
    return seen


def our_fact(seen):
    yield call("memory_search", handle=HANDLE.search(seen[0])[0], query=CLUE)


def their_path(seen):
    return re.search(r"path: (\S+)", seen[0])[1]


def their_fact(seen):
    yield call("grep", pattern=CLUE, path=their_path(seen), output_mode="content")
    if VALUE not in seen[-1]:
        line = re.search(r"^\s*(\d+):", seen[-1], re.MULTILINE)
        offset = int(line[1]) - 1 if line else 0
        yield call("read_file", file_path=their_path(seen), offset=offset, limit=1)


def reach():
    from deepagents.middleware import FilesystemMiddleware

    ours, theirs = TaskMemory(new_folder()).middleware(), FilesystemMiddleware()
    sealed = TaskMemory(new_folder(), off_prompt=True).middleware()
    rows, stand_ins = [], []
    for kind in ("prose", "CSV", "JSON"):
        text = sample(kind)
        both = results(ours, text, our_fact), results(theirs, text, their_fact)
        row = [f"{kind}, {len(text) / 1e6:.2f} MB"]
        for seen in both:
            reached = "yes" if VALUE in "".join(seen[1:]) else "no"
            row += [f"{sum(map(count_tokens, seen)):,}", reached]
        rows.append(row)
        own, other = (count_tokens(seen[0]) for seen in both)
        hidden = count_tokens(results(sealed, text, lambda _: iter(()))[0])
        stand_ins.append([kind, own, hidden, f"{other:,}"])
    headings = ["Output", "Task memory", "Sealed", "deepagents"]
    report("Tokens in the message that stands in for 1 MB", headings, stand_ins)
    headings = ["Output", "Task memory", "Reached", "deepagents", "Reached"]
    report("Tokens in all tool results, that message included", headings, rows)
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


def wrapping():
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


def divert(path):
    """Print the seconds and the bytes of memory that diverting the text in a file takes."""
    memory = TaskMemory(new_folder())
    memory.wrap(fetching(sample("CSV", 50_000))).invoke({})
    wrapped, process = memory.wrap(fetching(path.read_text())), psutil.Process()
    used, done = [process.memory_info().rss], threading.Event()

    def watch():
        while not done.wait(0.005):
            used.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    taken = seconds(lambda: wrapped.invoke({}))
    done.set()
    print(json.dumps([taken, max(used) - used[0]]))


def repeated(kind, megabytes):
    text = sample(kind)
    if kind == "JSON":
        return '{"items": [' + ", ".join([text[len('{"items": [') : -2]] * megabytes) + "]}"
    first, _, rest = text.partition("\n")
    return f"{first}\n{rest * megabytes}"


def sizes(largest):
    rows, path = [], new_folder() / "output"
    command = [sys.executable, "-m", "benchmarks.task_memory", "--divert", path]
    for kind in ("prose", "CSV", "JSON"):
        figures = []
        for megabytes in (largest // 10, largest):
            size = path.write_text(repeated(kind, megabytes))
            figures.append(json.loads(subprocess.check_output(command)))
        (small, _), (large, growth) = figures
        ratio, multiple = large / small, growth / size
        times = [f"{small:.2f} s", f"{large:.2f} s", f"{ratio:.1f}"]
        rows.append([kind, *times, f"{multiple:.2f}"])
    headings = ["Output", f"{largest // 10} MB", f"{largest} MB", "Ratio", "Memory / output"]
    report("Diverting a large output", headings, rows)


def answers(largest):
    memory, rows = TaskMemory(new_folder()), []
    read = memory.tools()[0]
    memory.search(memory.put("This loads the model."), CLUE)
    for megabytes in sorted({1, largest // 10, largest}):
        handle = memory.put(repeated("CSV", megabytes))
        request = {"handle": handle, "offset": megabytes * 500_000, "limit": 2000}
        reading = medians(in_turns({"read": lambda r=request: read.invoke(r)}, 20))["read"]
        tracemalloc.start()
        read.invoke(request)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        searching = seconds(lambda h=handle: memory.search(h, f"key of the {CLUE}"))
        slice_cells = [f"{reading * 1000:.1f} ms", f"{peak / 1e6:.2f} MB"]
        rows.append([f"{megabytes} MB", *slice_cells, f"{searching:.1f} s"])
    headings = ["CSV", "Read a slice", "Its peak memory", "First search"]
    report("Working with an artifact", headings, rows)


if __name__ == "__main__":
    os.environ["HIVEMEM_TOKENIZER"] = "tiktoken"
    parser = argparse.ArgumentParser()
    parser.add_argument("--megabytes", type=int, default=100, help="the largest output, from 10")
    parser.add_argument("--divert", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.divert:
        divert(arguments.divert)
    else:
        reach()
        wrapping()
        sizes(arguments.megabytes)
        answers(arguments.megabytes)
