"""`HiveStore` compared with LangGraph's own stores.

    python -m benchmarks.notes_store [CALLS]

No store has embeddings. Every commit reaches the disk. Ours also indexes each item's words and
fields, mostly after the puts. That is timed as the first search, which does whatever is left.

- Async: CALLS calls (6,000) under `asyncio.gather`: half of them puts, then a get of each item.
- PostgreSQL: one process, and then four, put new items one by one, each in its own namespace.

Each figure is the median of five rounds, in which the stores take turns.
"""

import asyncio
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import AsyncSqliteStore

from benchmarks.measure import new_folder, report, seconds
from langchain_hivemem import HiveStore
from tests.support.servers import Postgres

SPAWN = get_context("spawn")
PUT_SECONDS = 2


def value(number):
    return {"text": f"The parcel {number} left the depot late on day {number % 365}", "n": number}


def time_indexing(store, prefix):
    if not isinstance(store, HiveStore):
        return 0
    return seconds(lambda: store.search(prefix, query="parcel"))


async def time_gather(store, calls):
    """Return the seconds that concurrent puts, and then concurrent gets, take."""
    addresses = [(("users", str(number % 20)), str(number)) for number in range(calls // 2)]
    start = time.perf_counter()
    await asyncio.gather(*(store.aput(*address, value(n)) for n, address in enumerate(addresses)))
    assert all(await asyncio.gather(*(store.aget(*address) for address in addresses)))
    return time.perf_counter() - start


async def time_both_stores(calls):
    with HiveStore(new_folder(), index=False) as ours:
        async with AsyncSqliteStore.from_conn_string(str(new_folder() / "peer.db")) as peer:
            await peer.setup()
            gathered, indexing = await time_gather(ours, calls), time_indexing(ours, ("users",))
            return gathered, gathered + indexing, await time_gather(peer, calls)


def report_gathered(calls):
    rounds = [asyncio.run(time_both_stores(calls)) for _ in range(5)]
    alone, indexed, peer = map(statistics.median, zip(*rounds, strict=True))
    report(
        f"Store: {calls:,} calls under `asyncio.gather`",
        ["", "`HiveStore`", "`AsyncSqliteStore`", "Ours takes"],
        [
            [label, f"{ours:.2f} s", f"{peer:.2f} s", f"{ours / peer:.1f}×"]
            for label, ours in [("The calls", alone), ("With the indexing", indexed)]
        ],
    )


def open_store(name, url):
    return (
        HiveStore(url, index=False) if name == "HiveStore" else PostgresStore.from_conn_string(url)
    )


def count_puts(name, url, label, ready):
    """Put items for `PUT_SECONDS`. Return how many, and how long their indexing then takes."""
    with open_store(name, url) as store:
        ready.wait()
        end, number = time.perf_counter() + PUT_SECONDS, 0
        while time.perf_counter() < end:
            store.put(("users", label), str(number), value(number))
            number += 1
        return number, time_indexing(store, ("users", label))


def report_processes(server):
    def rates(name, count):
        url, ready = server.create_database(), manager.Barrier(count)
        with open_store(name, url) as store:
            store.setup()
        jobs = [processes.submit(count_puts, name, url, str(n), ready) for n in range(count)]
        puts, indexing = zip(*(job.result() for job in jobs), strict=True)
        return sum(puts) / PUT_SECONDS, sum(puts) / (PUT_SECONDS + max(indexing))

    rounds = {"HiveStore": [], "PostgresStore": []}
    with SPAWN.Manager() as manager, ProcessPoolExecutor(4, SPAWN) as processes:
        for _ in range(5):
            for name, results in rounds.items():
                results.append([*rates(name, 1), *rates(name, 4)])
    rows = [
        [f"`{name}`", *(f"{statistics.median(rate):,.0f}" for rate in zip(*results, strict=True))]
        for name, results in rounds.items()
    ]
    headings = ["Store", "One process", "With the indexing", "Four", "With the indexing"]
    report("Store: puts a second on PostgreSQL", headings, rows)


def main(calls=6000):
    report_gathered(calls)
    with Postgres(durable=True) as server:
        report_processes(server)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
