"""Notes: recall, search speed, memory and the commands' start-up.

    python -m benchmarks.notes [DATA]

DATA is the recall data, which `notes_recall.py` describes. For speed, notes and queries are
distinct lines of prose from the comments and docstrings of the installed Python code, embedded by
the default model. Every search is warm and goes through `Notes.search`, and contenders take turns.

- Semantic search is set against `InMemoryStore` with the same vectors. Neither side's time
  includes embedding the query.
- Hybrid search includes embedding the query. Its narrow filter passes one note in 500.
- Memory is the peak resident size (on Linux) of a process that saves all the notes and builds the
  index, and of one that opens them and searches.
- The commands run on the 5,000 notes, as new processes.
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
from functools import cache
from multiprocessing import get_context
from pathlib import Path

from langgraph.store.memory import InMemoryStore

from benchmarks import notes_recall
from benchmarks.measure import in_turns, medians, new_folder, percentile, report, verdict
from langchain_hivemem import HiveStore, LocalEmbeddings, Notes
from langchain_hivemem.conventions.text import json_from_stored
from langchain_hivemem.database import Database
from langchain_hivemem.search.embedder import from_bytes

LARGE, SMALL, QUERIES, PEER_QUERIES = 50_000, 5_000, 200, 20
PROSE = re.compile(r"^[ #]*((?:[A-Za-z][a-z]*[,.]? ){5,11}[a-z]+\.?)$", re.MULTILINE)


def prose(count):
    lines = {}
    for folder in (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")):
        for file in sorted(Path(folder).rglob("*.py")):
            found = PROSE.findall(file.read_text("utf-8", "replace"))
            lines.update({line.lower(): line for line in found})
            if len(lines) >= count:
                return random.Random(0).sample(list(lines.values()), count)
    raise SystemExit(f"the installed code has only {len(lines):,} lines of prose")


def peak_megabytes():
    # Not `getrusage`, whose figure a new process inherits from its parent.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def fill(folder, texts):
    with Notes(folder, project="bench") as notes:
        start = time.perf_counter()
        notes.remember_many(
            {"text": text, "type": "learning" if number % 500 else "decision"}
            for number, text in enumerate(texts)
        )
        saved = time.perf_counter()
        notes.search("build the index")
        return saved - start, time.perf_counter() - saved, peak_megabytes()


def search_all(folder, queries):
    with Notes(folder, project="bench") as notes:
        for query in queries:
            notes.search(query)
    return peak_megabytes()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def searching(notes, queries, **options):
    notes.search(queries[-1], **options)
    upcoming = itertools.cycle(queries)
    return lambda: notes.search(next(upcoming), **options)


def stored_vectors(folder):
    with Database(folder).read() as tx:
        rows = tx.all(
            "SELECT texts, vector FROM store_items i JOIN store_vectors ON item_id = i.id"
        )
    return {json_from_stored(texts)[0]: from_bytes([vector])[0].tolist() for texts, vector in rows}


def semantic(folder, queries):
    """Return both sides' times, and the share of the peer's top ten that ours finds."""
    embeddings = LocalEmbeddings()
    embeddings.embed_query = cache(embeddings.embed_query)
    known = stored_vectors(folder) | {query: embeddings.embed_query(query) for query in queries}
    peer = InMemoryStore(index={"embed": lambda texts: [known[text] for text in texts]})
    for text in known.keys() - set(queries):
        peer.put(("notes",), text, {"text": text}, index=["text"])
    with HiveStore(folder, index={"embed": embeddings}) as store:
        notes, times, shares = Notes(store, project="bench"), {"ours": [], "peer": []}, []
        ours = {"ours": searching(notes, queries, mode="semantic")}
        for query in queries[:PEER_QUERIES]:
            times["ours"] += in_turns(ours, QUERIES // PEER_QUERIES)["ours"]
            start = time.perf_counter()
            exact = {item.key for item in peer.search(("notes",), query=query)}
            times["peer"].append(time.perf_counter() - start)
            found = {note.text for note in notes.search(query, mode="semantic")}
            shares.append(len(exact & found) / len(exact))
    return times, statistics.mean(shares)


def hybrid(large, small, queries):
    with Notes(large, project="bench") as many, Notes(small, project="bench") as few:
        actions = {
            "large": searching(many, queries),
            "small": searching(few, queries),
            "narrow": searching(many, queries, type="decision"),
            "keyword": searching(many, queries, mode="keyword"),
        }
        return in_turns(actions, QUERIES)


def commands(folder):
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


def report_targets(times, found, peak):
    median = medians(times)
    faster = median["peer"] / median["ours"]

    def at_most(name, ratio, must, aim):
        return [name, f"{ratio:.2f}×", *(f"{n}×: {verdict(ratio <= n)}" for n in (must, aim))]

    rows = [
        ["Semantic search: times faster than `InMemoryStore`", f"{faster:.0f}×"]
        + [f"{n}×: {verdict(faster >= n)}" for n in (50, 200)],
        ["Its top ten that we find", f"{found:.1%}", f"98%: {verdict(found >= 0.98)}", ""],
        at_most(
            "Hybrid search: 50,000 notes against 5,000", median["large"] / median["small"], 4, 2
        ),
        at_most(
            "`hivemem remember` against the import", median["remember"] / median["import"], 3, 1.5
        ),
        at_most(
            "`hivemem search --keyword` against it", median["search"] / median["import"], 3, 1.5
        ),
        ["Peak memory", f"{peak:.0f} MB", f"600 MB: {verdict(peak < 600)}", ""],
    ]
    report("Notes: targets", ["Measure", "Measured", "Must", "Aim"], rows)


def report_times(times):
    names = {
        "large": "Hybrid search, 50,000 notes",
        "small": "Hybrid search, 5,000 notes",
        "narrow": "Hybrid search, 50,000 notes, narrow filter",
        "keyword": "Keyword search, 50,000 notes",
        "ours": "Semantic search, 50,000 notes, vector given",
        "peer": "`InMemoryStore`, the same",
        "remember": "`hivemem remember`",
        "search": "`hivemem search --keyword`",
        "import": '`python -c "import langgraph.store.base"`',
    }
    rows = [
        [name, *(f"{percentile(times[key], percent) * 1000:,.1f}" for percent in (50, 95))]
        for key, name in names.items()
    ]
    report("Notes: milliseconds", ["Action", "Median", "95th percentile"], rows)


def main():
    if len(sys.argv) > 1:
        notes_recall.run(Path(sys.argv[1]))
    else:
        print("\nRecall is left out, because no data file was given.")
    lines, large, small = prose(LARGE + QUERIES), new_folder(), new_folder()
    queries = lines[LARGE:]
    saving, indexing, filling_peak = in_new_process(fill, large, lines[:LARGE])
    fill(small, lines[:SMALL])
    searching_peak = in_new_process(search_all, large, queries)
    times = hybrid(large, small, queries) | commands(small)
    against_peer, found = semantic(large, queries)
    report_targets(times | against_peer, found, max(filling_peak, searching_peak))
    report_times(times | against_peer)
    rows = [
        ["Embedding and saving", f"{saving:.0f} s"],
        ["Building the index", f"{indexing:.0f} s"],
        ["Peak memory, saving and indexing", f"{filling_peak:.0f} MB"],
        ["Peak memory, searching", f"{searching_peak:.0f} MB"],
    ]
    report("Notes: 50,000 at once", ["Measure", "Measured"], rows)


if __name__ == "__main__":
    main()
