"""Many writers: four processes, and 200 async conversations in one.

Four processes each run 100 turns of `agent_loop`'s agent, on separate threads in one database. The
time is measured from when all of them have opened their saver until the last one has finished.
The two savers are measured alternately, every commit is synced to disk, and each figure is the
median of three rounds.

The 200 conversations have five turns each and share one `HiveSaver`. Connections are counted every
200 ms. PostgreSQL reports them, and for SQLite they are this process's open handles on the file.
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


def run_turns(open_saver, location, thread_id, barrier):
    with open_saver(location) as saver:
        graph = agent(saver)
        barrier.wait()
        for turn in range(TURNS):
            state = graph.invoke(question(turn), on(thread_id))
        assert len(state["messages"]) == 4 * TURNS


def turns_per_second(open_saver, location):
    # LangGraph's savers cannot all create their tables at once.
    with open_saver(location) as saver:
        saver.get(on("none"))
    barrier = PROCESSES.Barrier(WRITERS + 1)
    writers = [
        PROCESSES.Process(target=run_turns, args=(open_saver, location, str(n), barrier))
        for n in range(WRITERS)
    ]
    for writer in writers:
        writer.start()
    barrier.wait(60)
    elapsed = seconds(lambda: [writer.join() for writer in writers])
    assert [writer.exitcode for writer in writers] == [0] * WRITERS
    return WRITERS * TURNS / elapsed


def throughput(name, new_location):
    rounds = [
        [turns_per_second(saver, new_location()) for saver in (ours, official)] for _ in range(3)
    ]
    our_rate, their_rate = map(statistics.median, zip(*rounds, strict=True))
    return [name, f"{our_rate:.0f}", f"{their_rate:.0f}", f"{our_rate / their_rate:.2f}×"]


def count_connections(location):
    if not isinstance(location, str):
        return sum(file.path.endswith("hivemem.db") for file in psutil.Process().open_files())
    with psycopg.connect(location) as watcher:
        sql = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'hivemem'"
        return watcher.execute(sql).fetchone()[0]


@contextmanager
def sample_connections(location):
    counts, done = [], threading.Event()

    def watch():
        while not done.wait(0.2):
            counts.append(count_connections(location))

    (watcher := threading.Thread(target=watch)).start()
    yield counts
    done.set()
    watcher.join()


async def run_conversations(name, location):
    async def converse(number):
        for turn in range(5):
            state = await graph.ainvoke(question(turn), on(str(number)))
        assert len(state["messages"]) == 20

    with ours(location) as saver, sample_connections(location) as counts:
        graph, start = agent(saver), time.perf_counter()
        results = await asyncio.gather(*map(converse, range(CONVERSATIONS)), return_exceptions=True)
        rate = 5 * CONVERSATIONS / (time.perf_counter() - start)
    return [name, f"{rate:.0f}", sum(result is not None for result in results), max(counts)]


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
            [asyncio.run(run_conversations(name, new())) for name, new in databases.items()],
        )
