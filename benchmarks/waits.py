"""Waits: how long a small call can take while a heavy operation runs, on each database.

    python -m benchmarks.waits [--percent 100] [--only SQLite]

The operations run one after another on one location, which grows past 500 MB. Meanwhile another
process writes to each of the four parts in turn, with a pause of 20 ms after each call, and reads
from each in the same way. A thread of the busy process does the same. Their notes are in the
project that the import goes to. Every commit reaches the disk, and nothing is embedded.

The thread's figures include its waits for Python's interpreter lock. `--percent` scales every size.
"""

import argparse
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count, cycle
from multiprocessing import get_context

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver

from benchmarks.measure import new_folder, report, seconds
from langchain_hivemem import Hive, HiveChatMessageHistory, HiveSaver, TaskMemory
from langchain_hivemem.database import inspect_location
from tests.checkpoints.graphs import on
from tests.recall.chats import write
from tests.support.processes import hivemem
from tests.support.servers import Postgres

SPAWN = get_context("spawn")
PAUSE = 0.02
RANDOM = random.Random(0)
WORDS = [RANDOM.randbytes(4).hex() for _ in range(20_000)]

os.environ["HIVEMEM_EMBEDDING_PROVIDER"] = "none"


def small_calls(hive, history, name):
    """Return a write and a read for each part."""
    numbers, handle = count(), hive.task_memory.put(b"\0")
    steps = [on(name, checkpoint_ns="")]

    def save_step():
        metadata = {"source": "loop", "step": len(steps)}
        steps.append(hive.saver.put(steps[-1], empty_checkpoint(), metadata, {}))

    writes = [
        save_step,
        lambda: history.add_user_message("Hello"),
        lambda: hive.notes.remember(f"Small note {next(numbers)} of {name}"),
        lambda: hive.task_memory.put(b"\0"),
    ]
    reads = [
        lambda: hive.saver.get_tuple(on(name)),
        lambda: history.messages,
        lambda: hive.notes.history(limit=1),
        lambda: hive.task_memory.load(handle),
    ]
    return writes, reads


def make_small_calls(location, name, pipe):
    """Make small calls from each "begin" to the next "report", and send the longest times."""

    def longest(calls, should_stop):
        turns = cycle(calls)
        worst = seconds(next(turns))
        while not should_stop.wait(PAUSE):
            worst = max(worst, seconds(next(turns)))
        return worst

    with (
        pipe,
        Hive(location, project="bench") as hive,
        HiveChatMessageHistory(name, location, capacity=4) as history,
        ThreadPoolExecutor(2) as threads,
    ):
        kinds = small_calls(hive, history, name)
        for call in (call for calls in kinds for call in calls):
            call()
        pipe.send("ready")
        while pipe.recv() == "begin":
            should_stop = threading.Event()
            results = [threads.submit(longest, calls, should_stop) for calls in kinds]
            pipe.recv()
            should_stop.set()
            pipe.send([result.result() for result in results])


@contextmanager
def concurrent_callers(location):
    """Yield a function that times an action, and the longest small calls made during it."""
    pipes, workers = [], []
    for kind in (SPAWN.Process, threading.Thread):
        parent_end, child_end = SPAWN.Pipe()
        workers.append(
            kind(target=make_small_calls, args=(location, kind.__name__, child_end), daemon=True)
        )
        workers[-1].start()
        if kind is SPAWN.Process:
            child_end.close()  # If the process dies, `recv` then raises instead of hanging.
        parent_end.recv()
        pipes.append(parent_end)

    def send_to_all(message):
        for pipe in pipes:
            pipe.send(message)

    def measure(action):
        send_to_all("begin")
        try:
            duration = seconds(action)
        finally:
            send_to_all("report")
            longest = [figure for pipe in pipes for figure in pipe.recv()]
        return [duration, *longest]

    try:
        yield measure
    finally:
        send_to_all("stop")
        for worker in workers:
            worker.join()


def sentence():
    return " ".join(RANDOM.choices(WORDS, k=12))


def make_messages(number):
    kinds = zip(range(number), cycle([HumanMessage, AIMessage]))
    return [kind(sentence(), id=str(position)) for position, kind in kinds]


def run_command(location, *arguments):
    os.environ["HIVEMEM_LOCATION"] = str(location)
    done = hivemem(*arguments)
    assert done.returncode == 0, done.stderr


def operations(hive, location, scaled):
    """Yield each operation's name and action. The setup between them is not measured."""
    store, saver, memory = hive.store, hive.saver, hive.task_memory
    yield "Nothing", partial(time.sleep, 1)

    text = RANDOM.randbytes(scaled(4_000_000)).hex(" ", 4)
    put = partial(store.put, ("large",), "k", {"text": text})
    yield f"Put a store value of {len(text) / 1e6:.0f} MB of distinct words", put
    yield "Delete it", partial(store.delete, ("large",), "k")
    records = [{"text": f"Parcel {n} left on day {n % 365}"} for n in range(scaled(100_000))]
    yield f"Import {len(records):,} notes", partial(hive.notes.remember_many, records)
    yield "Delete them", partial(store.delete_namespace, ("notes",))

    messages = make_messages(scaled(100_000))
    with HiveChatMessageHistory("long", location) as history:
        yield (
            f"Add {len(messages):,} messages to a history",
            partial(history.add_messages, messages),
        )
        yield "Clear it", history.clear

    messages, source = messages[: scaled(20_000)], InMemorySaver()
    write(source, "long", *messages, user_id="u1")
    yield f"Import a thread of {len(messages):,} messages", partial(saver.import_from, source)
    yield "The first search of it", partial(saver.search, WORDS[0])
    yield "Complete its index", partial(run_command, location, "doctor", "--fix")
    yield "Copy it", partial(saver.copy_thread, "long", "copy")
    yield "Delete it, with its index", partial(saver.delete_thread, "long")

    data, long_ago = RANDOM.randbytes(scaled(250_000_000)), datetime.now(UTC) - timedelta(days=99)
    with TaskMemory(location, clock=lambda: long_ago) as earlier:
        yield f"Put an artifact of {len(data) / 1e6:.0f} MB", partial(earlier.put, data)
    with TaskMemory(other := new_folder()) as elsewhere:
        elsewhere.put(data)
    yield "Migrate a location that holds another", partial(run_command, location, "migrate", other)

    with HiveChatMessageHistory("short", location) as history:
        history.add_user_message("Hello")
        size = inspect_location(location).size / 1e6
        yield f"Clear a history of one message, in {size:.0f} MB", history.clear
    yield "Erase an unknown user", partial(hive.delete_user, "unknown")
    memory.put(b"\0", user_id="u1")
    yield "Export a user", partial(hive.export_user, "u1", new_folder() / "u1.zip")
    yield "Erase that user", partial(hive.delete_user, "u1")

    threads = scaled(2000)
    with HiveSaver(location, clock=lambda: long_ago) as earlier:
        write(earlier, "old", *messages[:10])
        for number in range(1, threads):
            earlier.copy_thread("old", f"old {number}")
    yield f"The first search of {threads:,} short threads", partial(saver.search, WORDS[0])
    yield "Expire them, and the first artifact", partial(hive.expire, timedelta(days=30))


def waits(location, percent):
    with Hive(location, project="bench") as hive, concurrent_callers(location) as measure:
        for name, action in operations(hive, location, lambda size: size * percent // 100):
            yield [name, *(f"{figure:.2f}" for figure in measure(action))]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--percent", type=int, default=100)
    parser.add_argument("--only", choices=["SQLite", "PostgreSQL"])
    options = parser.parse_args()
    headings = ["Operation", "Takes", "Write, another process", "Read", "Write, a thread", "Read"]
    with Postgres(durable=True) as server:
        for name, new in {"SQLite": new_folder, "PostgreSQL": server.create_database}.items():
            if options.only in (None, name):
                report(
                    f"Longest waits on {name}, in seconds", headings, waits(new(), options.percent)
                )


if __name__ == "__main__":
    main()
