"""Compare queries on task memory's tables with `duckdb.sql` on the same file.

The file contains generated sales in seven columns, and the query sums the amounts by region. Each
time is the median of interleaved rounds. The first query, and the query in a new process, include
starting the worker. Memory is the peak growth of this process and the worker together.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import threading
from contextlib import suppress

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
# The time excludes imports and opening the location, just as DuckDB's excludes its import.
IN_A_NEW_PROCESS = """
import sys, time
from langchain_hivemem import TaskMemory
memory = TaskMemory(sys.argv[1], embeddings=False)
memory.artifacts()
start = time.perf_counter()
memory.sql(sys.argv[2], sys.argv[3])
print(time.perf_counter() - start)
"""


def generate_sales():
    randrange = random.Random(0).randrange
    for number in range(1, sys.maxsize):
        day = f"202{randrange(6)}-{1 + randrange(12):02}-{1 + randrange(28):02}"
        amount, customer = randrange(1_000_000) / 100, f"customer {randrange(50_000)}"
        yield (
            number,
            day,
            REGIONS[randrange(5)],
            f"item {randrange(500)}",
            randrange(100),
            amount,
            customer,
        )


def write_sales(kind, size):
    file = new_folder() / f"sales.{kind.lower()}"
    with file.open("w") as out:
        written = out.write(",".join(FIELDS) if kind == "CSV" else "[")
        for row in generate_sales():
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
    """Return the bytes that this process and its children use."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children()):
        with suppress(psutil.Error, OSError):
            usage = process.memory_info()
            total += usage.rss - getattr(usage, "shared", 0)
    return total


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
    """Return the median seconds for each way to run the query, and the first query's memory."""
    folder, query = new_folder(), QUERY.format("data")
    times = {name: [] for name in TITLES}
    handles = []
    with TaskMemory(folder, embeddings=False) as memory:

        def query_with_duckdb():
            return duckdb.sql(QUERY.format(f"'{file}'")).fetchall()

        def store_and_query():
            handles.append(memory.put(file))
            memory.sql(handles[-1], query)

        handle = memory.put(file)
        client.stop_idle_workers()
        growth = peak_growth(lambda: memory.sql(handle, query))
        totals = [(row["region"], round(row["total"])) for row in memory.sql(handle, query)]
        assert totals == [(region, round(total)) for region, total in query_with_duckdb()]
        for _ in range(rounds):
            times["duckdb"].append(seconds(query_with_duckdb))
            client.stop_idle_workers()
            times["first"].append(seconds(store_and_query))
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
        file = write_sales(kind, options.megabytes * 1e6)
        times, growth = measure(file, options.rounds)
        rows = [
            (title, f"{times[name]:.2f} s", f"{times[name] / times['duckdb']:.2f}×")
            for name, title in TITLES.items()
        ]
        title = "Peak memory of the first query, over the file's size"
        rows.append((title, f"{growth / 1e6:.0f} MB", f"{growth / file.stat().st_size:.1f}×"))
        report(f"A {options.megabytes:g} MB {kind} table", ["", "Measured", "Ratio"], rows)
    times, _ = measure(write_sales("CSV", 5_000), options.rounds)
    rows = [(title, f"{times[name] * 1000:.0f} ms") for name, title in TITLES.items()]
    report("A 5 kB CSV table", ["", "Measured"], rows)


if __name__ == "__main__":
    main()
