"""Writes, copies, prunes and deletions that take several transactions, with low limits."""

import sqlite3
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count

import pytest

from langchain_hivemem import HiveSaver
from langchain_hivemem.conversations.threads import codec, queries
from langchain_hivemem.database import Database
from tests.checkpoints.graphs import chat_graph, on, say, shown
from tests.checkpoints.helpers import noise, stored_bytes


@pytest.fixture(autouse=True)
def small_transactions(monkeypatch):
    monkeypatch.setattr(queries, "TRANSACTION_BYTES", 12_000)
    monkeypatch.setattr(queries, "TRANSACTION_SECONDS", 0)


class Killed(BaseException):
    pass


def finishes_before_write(monkeypatch, number, action):
    """Kill an action at the write with that number. Return whether it finished before that."""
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


def thread_with_four_turns(location, channel):
    graph = chat_graph(saver := HiveSaver(location), channel)
    for turn in "1234":
        state = say(graph, turn, "a")
    return saver, graph, state


def test_many_new_messages_are_stored_once_over_several_transactions(location, channel):
    saver = HiveSaver(location, lookback_days=1, history_key="k")
    graph, questions = chat_graph(saver, channel), [noise(300, n) for n in range(9)]
    graph.invoke({"messages": questions}, on("a"))
    expected = [*questions, f"re {questions[-1]}", "1", "re 1"]
    assert say(graph, "1", "b") == shown(chat_graph(HiveSaver(location), channel), "b") == expected


def test_a_large_value_is_compressed_outside_the_transaction(folder, monkeypatch):
    saver, compress, value = HiveSaver(folder), codec.compress, noise(1_100_000)
    config, checkpoint = on("a"), {"id": "1", "channel_versions": {"extra": 1}}

    def compress_during_another_write(record, level=3):
        if len(str(record)) > 1_000_000:
            with sqlite3.connect(folder / "hivemem.db", timeout=0) as other:
                other.execute("BEGIN IMMEDIATE")
        return compress(record, level)

    monkeypatch.setattr(codec, "compress", compress_during_another_write)
    saver.put(config, checkpoint | {"channel_values": {"extra": value}}, {}, {"extra": 1})
    assert HiveSaver(folder).get(config)["channel_values"] == {"extra": value}


def test_an_interrupted_copy_is_hidden_and_expires(location, monkeypatch):
    saver, graph, state = thread_with_four_turns(location, "delta")
    size = stored_bytes(location)
    assert not finishes_before_write(monkeypatch, 2, lambda: saver.copy_thread("a", "b"))
    assert ([thread.thread_id for thread in saver.threads()], shown(graph, "b")) == (["a"], [])
    assert stored_bytes(location) > size
    HiveSaver(location, clock=lambda: datetime.now(UTC) + timedelta(days=2))
    assert stored_bytes(location) == size
    saver.copy_thread("a", "b")
    assert shown(graph, "b") == state


def test_an_interrupted_deletion_hides_the_thread_and_is_finished_later(location, monkeypatch):
    saver, graph, _ = thread_with_four_turns(location, "add_messages")
    assert not finishes_before_write(monkeypatch, 2, lambda: saver.delete_thread("a"))
    assert (saver.threads(), shown(graph, "a"), list(saver.list(None))) == ([], [], [])
    assert stored_bytes(location) > 0
    HiveSaver(location)
    assert stored_bytes(location) == 0


def test_interrupted_pruning_leaves_only_complete_checkpoints(location, channel, monkeypatch):
    saver, graph, _ = thread_with_four_turns(location, channel)

    def history(thread):
        steps = graph.get_state_history(on(thread))
        return {step.config["configurable"]["checkpoint_id"]: step.values for step in steps}

    original = history("a")
    for stop in count(1):
        saver.copy_thread("a", copy := f"copy {stop}")
        has_finished = finishes_before_write(monkeypatch, stop, partial(saver.prune, [copy]))
        left = history(copy)
        assert max(original) in left
        assert left == {key: original[key] for key in left}
        if has_finished:
            break
    assert (len(left), stop > 2) == (1, True)
