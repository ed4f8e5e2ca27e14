"""Checkpoints: `HiveSaver` against LangGraph's savers.

The agent of `agent_loop` runs on one thread, with LangGraph's default durability. The savers take
turns in one process, no turn's result is kept, and each figure is the median of the rounds. Every
commit reaches the disk: SQLite has `synchronous=FULL`, and PostgreSQL `fsync=on`. Sizes are of the
closed folder. The first `get_state` is timed on a saver that was opened just before.
"""

import gc
import shutil
import statistics
import tracemalloc
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.base import empty_checkpoint

from benchmarks import chart
from benchmarks.agent_loop import NoSaver, agent, official, on, ours, prose, question, text_of
from benchmarks.measure import in_turns, medians, new_folder, report, seconds
from langchain_hivemem import HiveSaver
from tests.support.servers import Postgres

OURS, PEER, DELTA, FLOOR = "HiveSaver", "SqliteSaver", "SqliteSaver + DeltaChannel", "No storage"
CONTENDERS = {
    OURS: (ours, False),
    PEER: (official, False),
    DELTA: (official, True),
    FLOOR: (lambda _: nullcontext(NoSaver()), False),
}


def converse(open_saver, location, turns, *, delta=False):
    def talk():
        for turn in range(turns):
            graph.invoke(question(turn), on("t"))

    gc.collect()
    with open_saver(location) as saver:
        graph = agent(saver, delta=delta)
        took = seconds(talk)
        assert len(graph.get_state(on("t")).values["messages"]) == 4 * turns
    return took


def first_read(open_saver, folder, *, delta):
    gc.collect()
    with open_saver(folder) as saver:
        graph = agent(saver, delta=delta)
        return seconds(lambda: graph.get_state(on("t")))


def on_sqlite(turns, rounds):
    """Return the time, the size and the time of a first read, each by contender."""
    times, sizes, reads = ({name: [] for name in CONTENDERS} for _ in range(3))
    for _ in range(rounds):
        for name, (open_saver, delta) in CONTENDERS.items():
            folder = new_folder()
            times[name].append(converse(open_saver, folder, turns, delta=delta))
            sizes[name].append(sum(file.stat().st_size for file in folder.iterdir()))
            reads[name] += [first_read(open_saver, folder, delta=delta) for _ in range(5)]
            shutil.rmtree(folder)
    return medians(times), medians(sizes), medians(reads)


def on_postgres(turns, rounds):
    times = {ours: [], official: []}
    with Postgres(durable=True) as server:
        for _ in range(rounds):
            for open_saver, samples in times.items():
                samples.append(converse(open_saver, url := server.create_database(), turns))
                server.drop_database(url)
    return [statistics.median(samples) for samples in times.values()]


def against_peers():
    lengths = {30: on_sqlite(30, 21), 100: on_sqlite(100, 1), 300: on_sqlite(300, 3)}
    (short, _, _), (times, sizes, reads) = lengths[30], lengths[300]
    report(
        "Savers on SQLite",
        ["Saver", "30 turns", "300 turns", "Size, 30 turns", "Size, 300", "First read, 300"],
        [
            [
                *(name, f"{short[name]:.2f} s", f"{times[name]:.1f} s"),
                *(f"{lengths[turns][1][name] / 1e6:,.2f} MB" for turns in (30, 300)),
                "" if name == FLOOR else f"{reads[name] * 1000:.1f} ms",
            ]
            for name in CONTENDERS
        ],
    )
    mine, theirs = on_postgres(300, 2)
    ratios = [
        ("Time, 300 turns", PEER, times[PEER] / times[OURS]),
        ("Time, 30 turns", PEER, short[PEER] / short[OURS]),
        ("Size, 300 turns", PEER, sizes[PEER] / sizes[OURS]),
        ("Size, 300 turns", DELTA, sizes[DELTA] / sizes[OURS]),
        ("First `get_state`", PEER, reads[PEER] / reads[OURS]),
        (f"Time, 300 turns ({mine:.1f} s, {theirs:.1f} s)", "PostgresSaver", theirs / mine),
    ]
    report(
        "How many times faster or smaller",
        ["Measure", "Against", "Result"],
        [[what, peer, f"{ratio:,.2f}×"] for what, peer, ratio in ratios],
    )
    return {turns: (times, sizes) for turns, (times, sizes, _) in lengths.items()}


def save_turn(saver, thread_id, turn):
    messages = [
        HumanMessage(text_of(turn % 300, 0, 60), id=f"q{turn}"),
        AIMessage(text_of(turn % 300, 60, 2200) * 4, id=f"a{turn}"),
    ]
    state = {"channel_values": {"messages": messages}, "channel_versions": {"messages": 1}}
    saver.put(on(thread_id), empty_checkpoint() | state, {"step": 0}, {"messages": 1})


def with_older_threads(count):
    """Return a saver's options after `count` old threads and one week, and the cache's size."""
    now = datetime.now(UTC)
    options = {"location": new_folder(), "lookback_days": 7, "history_key": "daily"}
    gc.collect()
    tracemalloc.start()
    saver = HiveSaver(**options, clock=lambda: now - timedelta(days=30))
    for number in range(count):
        save_turn(saver, f"old {number}", number)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    for day in range(1, 8):
        save_turn(HiveSaver(**options, clock=lambda d=day: now - timedelta(days=d)), str(day), day)
    return options, held


def many_threads():
    def replay(options):
        assert len(HiveSaver(**options).get(on("new"))["channel_values"]["messages"]) == 14

    (few, _), (many, held) = with_older_threads(100), with_older_threads(10_000)
    times = medians(in_turns({n: partial(replay, o) for n, o in [(0, few), (1, many)]}, 100))
    report(
        "Many threads",
        ["Measure", "Result"],
        [
            [
                "Replaying a week, with 10,000 older threads and with 100",
                f"{times[1] * 1000:.1f} ms and {times[0] * 1000:.1f} ms",
            ],
            [
                "Memory held after 10,000 threads of 9 KB, with `cache_mb=64`",
                f"{held / 1e6:.1f} MB",
            ],
        ],
    )


if __name__ == "__main__":
    prose()
    chart.draw(against_peers(), Path(__file__).parents[1] / "docs" / "checkpoints.png")
    many_threads()
