"""Queries on task memory's tables, beside `duckdb.sql` on the same file.

The file holds generated sales, in seven columns, and the query sums one of them by region. Times
are medians of rounds that take turns. The first query includes starting the confined process, as
does a new process's. Memory is the peak growth of this process and the confined one together.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import duckdb
import psutil

from benchmarks.measure import new_folder, report, seconds
from langchain_hivemem import TaskMemory
from langchain_hivemem.tables import client

QUERY = "SELECT region, sum(amount) AS total FROM {} GROUP BY region ORDER BY region"
FIELDS = ("id", "day", "region", "product", "units", "amount", "customer")
REGIONS = ("north", "south", "east", "west", "centre")
TITLES = {
    "duckdb": "`duckdb.sql` on the file",
    "first": "Storing it and the first query",
    "later": "A later query",
    "new": "A later query, as a new process's first",
}
# Imports and opening the location come before the clock starts, as DuckDB's import does.
IN_A_NEW_PROCESS = """
import sys, time
from langchain_hivemem import TaskMemory
memory = TaskMemory(sys.argv[1], embeddings=False)
memory.artifacts()
start = time.perf_counter()
memory.sql(sys.argv[2], sys.argv[3])
print(time.perf_counter() - start)
"""


def sales():
    pick = random.Random(0).randrange
    for number in range(1, sys.maxsize):
        day = f"202{pick(6)}-{1 + pick(12):02}-{1 + pick(28):02}"
        amount, customer = pick(1_000_000) / 100, f"customer {pick(50_000)}"
        yield number, day, REGIONS[pick(5)], f"item {pick(500)}", pick(100), amount, customer


def write(kind, size):
    file = new_folder() / f"sales.{kind.lower()}"
    with file.open("w") as out:
        written = out.write(",".join(FIELDS) if kind == "CSV" else "[")
        for row in sales():
            if kind == "CSV":
                written += out.write("\n" + ",".join(map(str, row)))
            else:
                record = json.dumps(dict(zip(FIELDS, row, strict=True)))
                written += out.write(record if row[0] == 1 else ", " + record)
            if written >= size:
                break
        out.write("\n" if kind == "CSV" else "]")
    return file


def memory_in_use():
    """Return what this process and its children hold, their files in memory included."""
    total = 0
    for one in (psutil.Process(), *psutil.Process().children()):
        with suppress(psutil.Error, OSError):
            usage = one.memory_info()
            total += usage.rss - getattr(usage, "shared", 0)
            files = [fd.stat() for fd in Path(f"/proc/{one.pid}/fd").glob("*") if in_memory(fd)]
            total += sum({file.st_ino: file.st_size for file in files}.values())
    return total


def in_memory(descriptor):
    with suppress(OSError):
        return "memfd:" in str(descriptor.readlink())
    return False


def peak_growth(action):
    before, samples, done = memory_in_use(), [], threading.Event()

    def sample():
        while not done.wait(0.01):
            samples.append(memory_in_use())

    sampler = threading.Thread(target=sample)
    sampler.start()
    action()
    done.set()
    sampler.join()
    return max(samples, default=before) - before


def measure(file, rounds):
    """Return the median seconds of each way to run the query, and the first one's memory."""
    folder, query = new_folder(), QUERY.format("data")
    times = {name: [] for name in TITLES}
    handles = []
    with TaskMemory(folder, embeddings=False) as memory:

        def peer():
            return duckdb.sql(QUERY.format(f"'{file}'")).fetchall()

        def first():
            handles.append(memory.put(file))
            memory.sql(handles[-1], query)

        handle = memory.put(file)
        client.end_idle()
        growth = peak_growth(lambda: memory.sql(handle, query))
        ours = [(row["region"], round(row["total"])) for row in memory.sql(handle, query)]
        assert ours == [(region, round(total)) for region, total in peer()]
        for _ in range(rounds):
            times["duckdb"].append(seconds(peer))
            client.end_idle()
            times["first"].append(seconds(first))
            times["later"] += [seconds(lambda: memory.sql(handle, query)) for _ in range(3)]
            command = [sys.executable, "-c", IN_A_NEW_PROCESS, folder, handle, query]
            times["new"].append(float(subprocess.check_output(command)))
    return {name: statistics.median(samples) for name, samples in times.items()}, growth


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", default=["CSV", "JSON"], choices=["CSV", "JSON"])
    options = parser.parse_args()
    for kind in options.kinds:
        file = write(kind, options.megabytes * 1e6)
        times, growth = measure(file, options.rounds)
        rows = [
            (title, f"{times[name]:.2f} s", f"{times[name] / times['duckdb']:.2f}×")
            for name, title in TITLES.items()
        ]
        title = "Peak memory of the first query, over the file's size"
        rows.append((title, f"{growth / 1e6:.0f} MB", f"{growth / file.stat().st_size:.1f}×"))
        report(f"A {options.megabytes:g} MB {kind} table", ["", "Measured", "Ratio"], rows)
    times, _ = measure(write("CSV", 5_000), options.rounds)
    rows = [(title, f"{times[name] * 1000:.0f} ms") for name, title in TITLES.items()]
    report("A 5 kB CSV table", ["", "Measured"], rows)


if __name__ == "__main__":
    main()
