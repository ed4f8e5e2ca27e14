"""Many writers: four processes, and 200 async conversations in one.

Four processes each run 100 turns of `agent_loop`'s agent, on a thread of their own in one
database. The clock runs from when all have opened their saver until the last has finished. The
savers take turns, every commit reaches the disk, and each figure is the median of three rounds.

The 200 conversations have five turns each and share one `HiveSaver`. Connections are counted from
outside every 200 ms: by the server, or as this process's open handles on the database file.
"""

import asyncio
import multiprocessing
import statistics
import threading
import time
from contextlib import contextmanager

import psutil
import psycopg

from benchmarks.agent_loop import agent, official, on, ours, prose, question
from benchmarks.measure import new_folder, report, seconds
from tests.support.servers import Postgres

WRITERS, TURNS, CONVERSATIONS = 4, 100, 200
PROCESSES = multiprocessing.get_context("fork")


def write(open_saver, location, thread_id, gate):
    with open_saver(location) as saver:
        graph = agent(saver)
        gate.wait()
        for turn in range(TURNS):
            state = graph.invoke(question(turn), on(thread_id))
        assert len(state["messages"]) == 4 * TURNS


def turns_per_second(open_saver, location):
    # LangGraph's savers cannot all create their tables at once.
    with open_saver(location) as saver:
        saver.get(on("none"))
    gate = PROCESSES.Barrier(WRITERS + 1)
    writers = [
        PROCESSES.Process(target=write, args=(open_saver, location, str(n), gate))
        for n in range(WRITERS)
    ]
    for writer in writers:
        writer.start()
    gate.wait(60)
    took = seconds(lambda: [writer.join() for writer in writers])
    assert [writer.exitcode for writer in writers] == [0] * WRITERS
    return WRITERS * TURNS / took


def throughput(name, new_location):
    rounds = [[turns_per_second(s, new_location()) for s in (ours, official)] for _ in range(3)]
    mine, theirs = map(statistics.median, zip(*rounds, strict=True))
    return [name, f"{mine:.0f}", f"{theirs:.0f}", f"{mine / theirs:.2f}×"]


def connections(location):
    if not isinstance(location, str):
        return sum(file.path.endswith("hivemem.db") for file in psutil.Process().open_files())
    with psycopg.connect(location) as watcher:
        sql = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'hivemem'"
        return watcher.execute(sql).fetchone()[0]


@contextmanager
def watching(location):
    counts, done = [], threading.Event()

    def watch():
        while not done.wait(0.2):
            counts.append(connections(location))

    (watcher := threading.Thread(target=watch)).start()
    yield counts
    done.set()
    watcher.join()


async def conversations(name, location):
    async def converse(number):
        for turn in range(5):
            state = await graph.ainvoke(question(turn), on(str(number)))
        assert len(state["messages"]) == 20

    with ours(location) as saver, watching(location) as counts:
        graph, start = agent(saver), time.perf_counter()
        ends = await asyncio.gather(*map(converse, range(CONVERSATIONS)), return_exceptions=True)
        rate = 5 * CONVERSATIONS / (time.perf_counter() - start)
    return [name, f"{rate:.0f}", sum(end is not None for end in ends), max(counts)]


if __name__ == "__main__":
    prose()
    with Postgres(durable=True) as server:
        databases = {"SQLite": new_folder, "PostgreSQL": server.create_database}
        report(
            "Four writing processes, in turns per second",
            ["Database", "`HiveSaver`", "LangGraph's saver", "Ratio"],
            [throughput(name, new) for name, new in databases.items()],
        )
        report(
            "200 async conversations at once",
            ["Database", "Turns per second", "Errors", "Most connections"],
            [asyncio.run(conversations(name, new())) for name, new in databases.items()],
        )
