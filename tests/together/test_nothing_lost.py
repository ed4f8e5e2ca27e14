"""No write that was acknowledged is lost, and the location opens whole."""

import os
import random
import resource
import signal
import threading
from itertools import islice

import pytest

from langchain_hivemem import HiveMemError, HiveSaver
from tests.checkpoints.graphs import chat_graph, say, shown
from tests.support import crashes, interrupts
from tests.support.crashes import Parts
from tests.support.servers import Chroma


def assert_nothing_lost(location, receipts, **options):
    assert {kind for kind, _, _ in receipts} == {"turn", "note", "artifact", "message"}
    parts = Parts(location, **options)
    assert parts.lost(receipts) == []
    parts.check_whole()


def test_kill_9_at_random_moments(location):
    chance = random.Random(1)
    receipts = [found for _ in range(4) for found in crashes.kill_while_writing(location, chance)]
    assert_nothing_lost(location, receipts)


def test_four_processes_that_start_on_a_new_location_at_once(location):
    receipts = crashes.start_together(location)
    assert len(receipts) == 16
    assert_nothing_lost(location, receipts)


def test_interrupts_in_the_main_thread_while_others_write(location):
    outcome = interrupts.run(location, interrupts=60, seed=1)
    assert (outcome.interrupts, outcome.errors, outcome.stuck) == (60, [], 0)
    assert_nothing_lost(location, outcome.receipts)


def test_the_check_notices_a_lost_write(folder):
    parts = Parts(folder)
    receipts = list(islice(parts.writes("w"), 2))
    parts.graph.checkpointer.delete_thread("w")
    parts.notes.forget(receipts[1][1])
    assert parts.lost(receipts) == receipts


def fork_with_an_open_saver(location, pipe):
    graph = chat_graph(HiveSaver(location))
    say(graph, "before", "parent")
    busy = threading.Thread(target=lambda: [say(graph, str(n), "busy") for n in range(10)])
    busy.start()
    parent_has_closed, tell_child = os.pipe()
    if (child := os.fork()) == 0:
        say(graph, "1", "child")
        os.read(parent_has_closed, 1)
        say(graph, "2", "child")
        os._exit(0)
    busy.join()
    say(graph, "after", "parent")
    # If SQLite took the parent for the file's last user, it would delete the child's WAL now.
    graph.checkpointer.close()
    os.write(tell_child, b"!")
    pipe.send(os.waitpid(child, 0)[1])


def test_a_fork_with_an_open_saver(location):
    process, reader = crashes.start(fork_with_an_open_saver, location)
    assert crashes.received(reader) == [0]
    process.join()
    graph = chat_graph(HiveSaver(location))
    assert shown(graph, "parent")[::2] == ["before", "after"]
    assert shown(graph, "child")[::2] == ["1", "2"]
    assert len(shown(graph, "busy")) == 20


def write_until_the_disk_is_full(location, pipe, limit):
    """A limit on the size of files fails writes as a full disk does, and needs no root."""
    parts = Parts(location)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        for receipt in parts.writes("full"):
            pipe.send(receipt)
    except HiveMemError as error:
        pipe.send(str(error))
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    for receipt in islice(parts.writes("freed"), 4):
        pipe.send(receipt)


@pytest.mark.parametrize("limit", [150_000, 900_000, 2_000_000])
def test_a_full_disk(folder, limit):
    process, reader = crashes.start(write_until_the_disk_is_full, folder, limit=limit)
    sent = crashes.received(reader)
    process.join()
    assert process.exitcode == 0
    assert str(folder) in sent.pop(-5)
    assert_nothing_lost(folder, sent)


def test_postgres_crashes_in_the_middle_of_writes(postgres, postgres_url):
    parts, receipts = Parts(postgres_url), []
    writes = parts.writes("before")
    receipts += islice(writes, 4)
    crash = threading.Timer(0.05, postgres.stop)
    crash.start()
    try:
        with pytest.raises(HiveMemError, match=r"127\.0\.0\.1"):
            receipts += writes
    finally:
        crash.join()
        postgres.start()
    receipts += islice(parts.writes("after"), 4)
    assert_nothing_lost(postgres_url, receipts)


def test_a_team_behind_a_pooler_keeps_working_through_a_restart_of_chroma(
    pgbouncer, postgres_url, small_shards
):
    location = pgbouncer.pooled(postgres_url)
    with Chroma() as chroma:
        writes = Parts(location, chroma.url).writes("team")
        receipts = list(islice(writes, 4))
        chroma.stop()
        receipts += islice(writes, 8)
        chroma.start()
        receipts += islice(writes, 4)
        assert_nothing_lost(location, receipts, chroma=chroma.url)
