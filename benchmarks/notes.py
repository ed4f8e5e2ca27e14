"""Notes: search speed, memory and the commands' start-up time.

    python -m benchmarks.notes [NOTES]

A large store has NOTES notes (20,000), and a small one a tenth as many. Notes and queries are
distinct lines of prose from the comments and docstrings of the installed Python code, embedded by
the default model. Every search is warm and uses `Notes.search`, and the variants take turns.

- Semantic search is compared with `SqliteStore` (sqlite-vec) and `InMemoryStore` with the same
  vectors. Both are exact, and ours is approximate. None of the times includes embedding the query.
- Hybrid search includes embedding the query. Its narrow filter passes one note in 500.
- Memory is the peak resident size (on Linux) of a process that saves all the notes and builds the
  index, and of one that opens them and searches.
- The commands run on the small store, as new processes.
"""

import itertools
import os
import random
import re
import statistics
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import sqlean
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.store.sqlite import SqliteStore

from benchmarks.measure import in_turns, medians, new_folder, percentile, report
from langchain_hivemem import HiveStore, LocalEmbeddings, Notes
from langchain_hivemem.database import Database
from langchain_hivemem.search.embedder import from_bytes
from langchain_hivemem.search.health import check_store
from langchain_hivemem.utils.batches import batched
from langchain_hivemem.utils.text import json_from_stored

QUERIES, PEER_QUERIES = 200, 10
PROSE = re.compile(r"^[ #]*((?:[A-Za-z][a-z]*[,.]? ){5,11}[a-z]+\.?)$", re.MULTILINE)


def prose_lines(count):
    """Return distinct lines of English from the installed Python code."""
    lines = {}
    for folder in (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")):
        for file in sorted(Path(folder).rglob("*.py")):
            matches = PROSE.findall(file.read_text("utf-8", "replace"))
            lines.update({line.lower(): line for line in matches})
            if len(lines) >= count:
                return random.Random(0).sample(list(lines.values()), count)
    raise SystemExit(f"the installed code has only {len(lines):,} lines of prose")


def peak_megabytes():
    # `getrusage` would be wrong, because a new process inherits its parent's peak.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def fill(folder, texts):
    """Save notes and build the index. Return the seconds for each, and the peak memory."""
    with Notes(folder, project="bench") as notes:
        start = time.perf_counter()
        notes.remember_many(
            {"text": text, "type": "learning" if number % 500 else "decision"}
            for number, text in enumerate(texts)
        )
        saved = time.perf_counter()
        assert all(found.ok for found in check_store(notes.store._catalog.index, fix=True))
        return saved - start, time.perf_counter() - saved, peak_megabytes()


def search_all(folder, queries):
    with Notes(folder, project="bench") as notes:
        for query in queries:
            notes.search(query)
    return peak_megabytes()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def next_search(notes, queries, **options):
    """Warm up, and return a function that searches for the next query each time."""
    notes.search(queries[-1], **options)
    upcoming = itertools.cycle(queries)
    return lambda: notes.search(next(upcoming), **options)


def stored_vectors(folder):
    with Database(folder).read() as tx:
        rows = tx.all(
            "SELECT texts, vector FROM store_items i JOIN store_vectors ON item_id = i.id"
        )
    return {json_from_stored(texts)[0]: from_bytes([vector])[0].tolist() for texts, vector in rows}


def time_semantic(folder, queries):
    """Return each store's times, and the share of the exact top ten that ours finds."""
    embeddings = LocalEmbeddings()
    embeddings.embed_query = cache(embeddings.embed_query)
    vectors = stored_vectors(folder) | {query: embeddings.embed_query(query) for query in queries}
    index = {
        "embed": lambda texts: [vectors[text] for text in texts],
        "dims": len(vectors[queries[0]]),
    }
    # Many builds of Python's own sqlite3 cannot load sqlite-vec.
    connection = sqlean.connect(str(new_folder() / "peer.db"), isolation_level=None)
    with HiveStore(folder, index={"embed": embeddings}) as store, closing(connection):
        peers = {
            "memory": InMemoryStore(index=index),
            "sqlite": SqliteStore(connection, index=index),
        }
        for texts in batched(vectors.keys() - set(queries), 1000):
            for peer in peers.values():
                peer.batch([PutOp(("notes",), text, {"text": text}, ["text"]) for text in texts])
        notes, shares = Notes(store, project="bench"), []
        times = {name: [] for name in ("ours", *peers)}
        ours = {"ours": next_search(notes, queries, mode="semantic")}
        for query in queries[:PEER_QUERIES]:
            times["ours"] += in_turns(ours, QUERIES // PEER_QUERIES)["ours"]
            for name, peer in peers.items():
                start = time.perf_counter()
                exact = {item.key for item in peer.search(("notes",), query=query)}
                times[name].append(time.perf_counter() - start)
            found = {note.text for note in notes.search(query, mode="semantic")}
            shares.append(len(exact & found) / len(exact))
    return times, statistics.mean(shares)


def time_hybrid(large, small, queries):
    with Notes(large, project="bench") as many, Notes(small, project="bench") as few:
        actions = {
            "large": next_search(many, queries),
            "small": next_search(few, queries),
            "narrow": next_search(many, queries, type="decision"),
            "keyword": next_search(many, queries, mode="keyword"),
        }
        return in_turns(actions, QUERIES)


def time_commands(folder):
    program, numbers = Path(sys.executable).with_name("hivemem"), itertools.count()
    environment = os.environ | {"HIVEMEM_LOCATION": str(folder), "HIVEMEM_PROJECT": "bench"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.

    def run(*command):
        subprocess.run(command, env=environment, check=True, capture_output=True)

    actions = {
        "import": lambda: run(sys.executable, "-c", "import langgraph.store.base"),
        "remember": lambda: run(program, "remember", f"Release {next(numbers)} went well"),
        "search": lambda: run(program, "search", "--keyword", "open the file"),
    }
    return {name: times[1:] for name, times in in_turns(actions, 8).items()}


def report_ratios(times, recall):
    median = medians(times)
    ratios = {
        "Semantic search: times faster than `SqliteStore`": ("sqlite", "ours"),
        "Semantic search: times faster than `InMemoryStore`": ("memory", "ours"),
        "Hybrid search: the large store against the small": ("large", "small"),
        "`hivemem remember` against the import": ("remember", "import"),
        "`hivemem search --keyword` against it": ("search", "import"),
    }
    rows = [[name, f"{median[a] / median[b]:.1f}×"] for name, (a, b) in ratios.items()]
    rows.append(["The exact top ten that semantic search finds", f"{recall:.1%}"])
    report("Notes: compared", ["Measure", "Measured"], rows)


def report_times(times):
    names = {
        "large": "Hybrid search, large store",
        "small": "Hybrid search, small store",
        "narrow": "Hybrid search, large store, narrow filter",
        "keyword": "Keyword search, large store",
        "ours": "Semantic search, large store, vector given",
        "sqlite": "`SqliteStore`, the same",
        "memory": "`InMemoryStore`, the same",
        "remember": "`hivemem remember`",
        "search": "`hivemem search --keyword`",
        "import": '`python -c "import langgraph.store.base"`',
    }
    rows = [
        [name, *(f"{percentile(times[key], percent) * 1000:,.1f}" for percent in (50, 95))]
        for key, name in names.items()
    ]
    report("Notes: milliseconds", ["Action", "Median", "95th percentile"], rows)


def main(count=20_000):
    lines, large, small = prose_lines(count + QUERIES), new_folder(), new_folder()
    queries = lines[count:]
    saving, indexing, filling_peak = in_new_process(fill, large, lines[:count])
    fill(small, lines[: count // 10])
    search_peak = in_new_process(search_all, large, queries)
    times = time_hybrid(large, small, queries) | time_commands(small)
    semantic_times, recall = time_semantic(large, queries)
    report_ratios(times | semantic_times, recall)
    report_times(times | semantic_times)
    rows = [
        ["Embedding and saving", f"{saving:.0f} s"],
        ["Building the index", f"{indexing:.0f} s"],
        ["Peak memory, saving and indexing", f"{filling_peak:.0f} MB"],
        ["Peak memory, searching", f"{search_peak:.0f} MB"],
    ]
    report(f"Notes: {count:,} at once", ["Measure", "Measured"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
