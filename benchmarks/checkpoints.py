"""Checkpoints: `HiveSaver` against LangGraph's savers.

The agent of `agent_loop` runs on one thread, with LangGraph's default durability. The savers run
alternately in one process, no turn's result is kept, and each figure is the median of the rounds.
Every commit is synced to disk: SQLite has `synchronous=FULL`, and PostgreSQL has `fsync=on`. Sizes
are measured after the saver is closed. The first `get_state` is timed on a newly opened saver.
"""

import gc
import shutil
import statistics
import tracemalloc
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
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

HIVE, SQLITE = "HiveSaver", "SqliteSaver"
SQLITE_DELTA, NO_STORAGE = "SqliteSaver + DeltaChannel", "No storage"


@dataclass(frozen=True)
class Setup:
    open_saver: Callable
    delta: bool = False


@dataclass(frozen=True)
class Results:
    """The medians for one length of thread. Each is a dict by the saver's name."""

    seconds: dict
    sizes: dict
    first_reads: dict


SETUPS = {
    HIVE: Setup(ours),
    SQLITE: Setup(official),
    SQLITE_DELTA: Setup(official, delta=True),
    NO_STORAGE: Setup(lambda _: nullcontext(NoSaver())),
}


def time_conversation(setup, location, turns):
    def run_turns():
        for turn in range(turns):
            graph.invoke(question(turn), on("t"))

    gc.collect()
    with setup.open_saver(location) as saver:
        graph = agent(saver, delta=setup.delta)
        elapsed = seconds(run_turns)
        assert len(graph.get_state(on("t")).values["messages"]) == 4 * turns
    return elapsed


def time_first_read(setup, folder):
    gc.collect()
    with setup.open_saver(folder) as saver:
        graph = agent(saver, delta=setup.delta)
        return seconds(lambda: graph.get_state(on("t")))


def measure_on_sqlite(turns, rounds):
    times, sizes, reads = ({name: [] for name in SETUPS} for _ in range(3))
    for _ in range(rounds):
        for name, setup in SETUPS.items():
            folder = new_folder()
            times[name].append(time_conversation(setup, folder, turns))
            sizes[name].append(sum(file.stat().st_size for file in folder.iterdir()))
            reads[name] += [time_first_read(setup, folder) for _ in range(5)]
            shutil.rmtree(folder)
    return Results(medians(times), medians(sizes), medians(reads))


def measure_on_postgres(turns, rounds):
    """Return the seconds that `HiveSaver` and `PostgresSaver` take."""
    times = {ours: [], official: []}
    with Postgres(durable=True) as server:
        for _ in range(rounds):
            for open_saver, samples in times.items():
                url = server.create_database()
                samples.append(time_conversation(Setup(open_saver), url, turns))
                server.drop_database(url)
    return [statistics.median(samples) for samples in times.values()]


def compare_savers():
    """Print the comparison, and return the results on SQLite by the number of turns."""
    rounds_by_turns = {30: 21, 100: 1, 300: 3}
    results = {turns: measure_on_sqlite(turns, rounds) for turns, rounds in rounds_by_turns.items()}
    short, long = results[30], results[300]
    report(
        "Savers on SQLite",
        ["Saver", "30 turns", "300 turns", "Size, 30 turns", "Size, 300", "First read, 300"],
        [
            [
                name,
                f"{short.seconds[name]:.2f} s",
                f"{long.seconds[name]:.1f} s",
                f"{short.sizes[name] / 1e6:,.2f} MB",
                f"{long.sizes[name] / 1e6:,.2f} MB",
                "" if name == NO_STORAGE else f"{long.first_reads[name] * 1000:.1f} ms",
            ]
            for name in SETUPS
        ],
    )
    hive, postgres = measure_on_postgres(turns=300, rounds=2)
    ratios = [
        ("Time, 300 turns", SQLITE, long.seconds[SQLITE] / long.seconds[HIVE]),
        ("Time, 30 turns", SQLITE, short.seconds[SQLITE] / short.seconds[HIVE]),
        ("Size, 300 turns", SQLITE, long.sizes[SQLITE] / long.sizes[HIVE]),
        ("Size, 300 turns", SQLITE_DELTA, long.sizes[SQLITE_DELTA] / long.sizes[HIVE]),
        ("First `get_state`", SQLITE, long.first_reads[SQLITE] / long.first_reads[HIVE]),
        (f"Time, 300 turns ({hive:.1f} s, {postgres:.1f} s)", "PostgresSaver", postgres / hive),
    ]
    report(
        "How many times faster or smaller",
        ["Measure", "Against", "Result"],
        [[measure, saver, f"{ratio:,.2f}×"] for measure, saver, ratio in ratios],
    )
    return results


def save_turn(saver, thread_id, turn, **configurable):
    messages = [
        HumanMessage(text_of(turn % 300, 0, 60), id=f"q{turn}"),
        AIMessage(text_of(turn % 300, 60, 2200) * 4, id=f"a{turn}"),
    ]
    state = {"channel_values": {"messages": messages}, "channel_versions": {"messages": 1}}
    config = {"configurable": {"thread_id": thread_id, **configurable}}
    saver.put(config, empty_checkpoint() | state, {"step": 0}, {"messages": 1})


def fill_location(count):
    """Save `count` old threads and a week of new ones. Return the options and the memory used."""
    now = datetime.now(UTC)
    options = {"location": new_folder(), "lookback_days": 7, "history_key": "daily"}
    gc.collect()
    tracemalloc.start()
    saver = HiveSaver(**options, clock=lambda: now - timedelta(days=30))
    for number in range(count):
        save_turn(saver, f"old {number}", number)
    gc.collect()
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    for day in range(1, 8):
        save_turn(HiveSaver(**options, clock=lambda d=day: now - timedelta(days=d)), str(day), day)
    return options, memory


def measure_many_threads():
    def replay(options):
        assert len(HiveSaver(**options).get(on("new"))["channel_values"]["messages"]) == 14

    (few, _), (many, memory) = fill_location(100), fill_location(10_000)
    replays = {"few": partial(replay, few), "many": partial(replay, many)}
    times = medians(in_turns(replays, 100))
    report(
        "Many threads",
        ["Measure", "Result"],
        [
            [
                "Replaying a week, with 10,000 older threads and with 100",
                f"{times['many'] * 1000:.1f} ms and {times['few'] * 1000:.1f} ms",
            ],
            [
                "Memory held after 10,000 threads of 9 KB, with `cache_mb=64`",
                f"{memory / 1e6:.1f} MB",
            ],
        ],
    )


def time_pages(location):
    """Return the times of a page of threads. The user with few threads has the oldest ones."""
    with HiveSaver(location) as saver:
        for user, count in {"few": 10, "twenty": 20, "many": 10_000}.items():
            for number in range(count):
                save_turn(saver, f"{user} {number}", number, user_id=user)
        page = partial(saver.threads, limit=20)
        before_last = saver.threads(user_id="many")[-21]
        pages = {
            "10 threads": partial(page, user_id="few"),
            "20 threads": partial(page, user_id="twenty"),
            "10,000, first page": partial(page, user_id="many"),
            "10,000, last page": partial(page, user_id="many", before=before_last),
        }
        assert [len(read()) for read in pages.values()] == [10, 20, 20, 20]
        return medians(in_turns(pages, 200))


def measure_paging():
    with Postgres() as server:
        locations = {"SQLite": new_folder(), "PostgreSQL": server.create_database()}
        times = {name: time_pages(location) for name, location in locations.items()}
    report(
        "A page of `threads(user_id=..., limit=20)`",
        ["The user has", *times],
        [
            [page, *(f"{by_page[page] * 1000:.2f} ms" for by_page in times.values())]
            for page in times["SQLite"]
        ],
    )


if __name__ == "__main__":
    prose()
    chart.draw(compare_savers(), Path(__file__).parents[1] / "docs" / "checkpoints.png")
    measure_many_threads()
    measure_paging()
