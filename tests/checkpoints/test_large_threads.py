"""Large writes, copies, prunes and deletions, with the parts that they take made small."""

import sqlite3
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count

import pytest

from langchain_hivemem import HiveSaver
from langchain_hivemem.checkpoints.storage import codec, deletion, items
from langchain_hivemem.database import Database
from tests.checkpoints.graphs import chat_graph, on, say, shown
from tests.checkpoints.test_storage import noise, stored_bytes


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(deletion, "PART_BYTES", 12_000)
    monkeypatch.setattr(items, "PART_SECONDS", 0)


class Killed(BaseException):
    pass


def stopped_at_write(monkeypatch, number, action):
    """Run an action until its write of that number. Say whether it ended first."""
    write, writes = Database.write, count()

    def counted(*arguments):
        if next(writes) == number:
            raise Killed
        return write(*arguments)

    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(Database, "write", counted)
        action()
        return True
    return False


def filled(location, channel):
    graph = chat_graph(saver := HiveSaver(location), channel)
    for turn in "1234":
        state = say(graph, turn, "a")
    return saver, graph, state


def test_many_new_messages_are_stored_in_parts_and_only_once(location, channel):
    saver = HiveSaver(location, lookback_days=1, history_key="k")
    graph, questions = chat_graph(saver, channel), [noise(300, n) for n in range(9)]
    graph.invoke({"messages": questions}, on("a"))
    expected = [*questions, f"re {questions[-1]}", "1", "re 1"]
    assert say(graph, "1", "b") == shown(chat_graph(HiveSaver(location), channel), "b") == expected


def test_a_large_value_is_compressed_outside_the_transaction(folder, monkeypatch):
    saver, compress, value = HiveSaver(folder), codec.compress, noise(1_100_000)
    config, checkpoint = on("a"), {"id": "1", "channel_versions": {"extra": 1}}

    def compress_beside_a_write(record, level=3):
        if len(str(record)) > 1_000_000:
            with sqlite3.connect(folder / "hivemem.db", timeout=0) as other:
                other.execute("BEGIN IMMEDIATE")
        return compress(record, level)

    monkeypatch.setattr(codec, "compress", compress_beside_a_write)
    saver.put(config, checkpoint | {"channel_values": {"extra": value}}, {}, {"extra": 1})
    assert HiveSaver(folder).get(config)["channel_values"] == {"extra": value}


def test_a_copy_that_is_cut_short_shows_nothing_and_expires(location, monkeypatch):
    saver, graph, state = filled(location, "delta")
    size = stored_bytes(location)
    assert not stopped_at_write(monkeypatch, 2, lambda: saver.copy_thread("a", "b"))
    assert ([thread.thread_id for thread in saver.threads()], shown(graph, "b")) == (["a"], [])
    assert stored_bytes(location) > size
    HiveSaver(location, clock=lambda: datetime.now(UTC) + timedelta(days=2))
    assert stored_bytes(location) == size
    saver.copy_thread("a", "b")
    assert shown(graph, "b") == state


def test_a_deletion_that_is_cut_short_hides_the_thread_and_is_finished(location, monkeypatch):
    saver, graph, _ = filled(location, "add_messages")
    assert not stopped_at_write(monkeypatch, 2, lambda: saver.delete_thread("a"))
    assert (saver.threads(), shown(graph, "a"), list(saver.list(None))) == ([], [], [])
    assert stored_bytes(location) > 0
    HiveSaver(location)
    assert stored_bytes(location) == 0


def test_a_pruning_that_is_cut_short_leaves_whole_checkpoints(location, channel, monkeypatch):
    saver, graph, _ = filled(location, channel)

    def history(thread):
        steps = graph.get_state_history(on(thread))
        return {step.config["configurable"]["checkpoint_id"]: step.values for step in steps}

    whole = history("a")
    for stop in count(1):
        saver.copy_thread("a", copy := f"copy {stop}")
        has_ended = stopped_at_write(monkeypatch, stop, partial(saver.prune, [copy]))
        left = history(copy)
        assert max(whole) in left
        assert left == {key: whole[key] for key in left}
        if has_ended:
            break
    assert (len(left), stop > 2) == (1, True)
