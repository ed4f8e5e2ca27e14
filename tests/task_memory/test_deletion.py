"""Deleting and expiring artifacts, and erasing their owners."""

from datetime import timedelta

import pytest

from langchain_hivemem import Hive, HiveMemError, TaskMemory
from langchain_hivemem.database import Database
from tests.support.files import files_holding
from tests.task_memory.samples import (
    LONG,
    MARKER,
    call_memory_tool,
    call_tool,
    handle_in,
    returning,
)


def count_stored(location):
    """Return how many artifacts have content in the database, including hidden ones."""
    with Database(location).read() as tx:
        return tx.value("SELECT count(DISTINCT namespace) FROM artifact_content")


def test_delete_removes_one_artifact_with_its_chunks(stored, location):
    deleted, kept = stored.put(LONG), stored.put(LONG)

    assert (stored.delete(deleted), stored.delete(deleted)) == (True, False)
    assert [artifact.handle for artifact in stored.artifacts()] == [kept]
    assert count_stored(location) == 1


def test_reading_a_listed_artifact_after_its_deletion_raises_an_error(stored):
    handle = stored.put(LONG)
    [listed] = stored.artifacts()
    stored.delete(handle)

    with pytest.raises(HiveMemError, match="deleted"):
        _ = listed.text


def test_delete_thread_leaves_other_threads(stored):
    for thread_id in (1, 1, 12):
        call_tool(stored.wrap(returning(LONG)), {"thread_id": thread_id})

    assert stored.delete_thread("1") == 2
    assert len(stored.artifacts(thread_id=12)) == len(stored.artifacts()) == 1


def test_expire_counts_from_the_last_use(stored, clock):
    _, used = stored.put("idle"), stored.put("used")
    clock.advance(days=20)
    call_memory_tool(stored, "memory_read", handle=used)
    clock.advance(days=20)

    assert stored.expire(timedelta(days=30)) == 1
    assert [artifact.handle for artifact in stored.artifacts()] == [used]


def test_retention_deletes_only_idle_artifacts_that_were_stored_with_it(stored, location, clock):
    with TaskMemory(location, retention=timedelta(days=7), clock=clock) as expiring:
        _, used = expiring.put("idle"), expiring.put("used")
    permanent = stored.put("no retention")
    clock.advance(days=5)
    stored.load(used)
    clock.advance(days=5)

    assert {artifact.handle for artifact in stored.artifacts()} == {used, permanent}
    assert count_stored(location) == 2


def test_an_expired_artifact_is_hidden_before_a_sweep_deletes_it(location, clock):
    with TaskMemory(location, retention=timedelta(seconds=10), clock=clock) as memory:
        handle = memory.put("brief")
        clock.advance(seconds=11)

        assert call_memory_tool(memory, "memory_read", handle=handle).status == "error"
        assert count_stored(location) == 1


def test_delete_user_and_a_hives_expire_reach_every_memory_at_the_location(stored, location, clock):
    with TaskMemory(location, name="other", clock=clock) as other:
        for memory in (stored, other):
            memory.put("private", user_id="ann")
            memory.put("shared")
    clock.advance(days=2)

    assert stored.delete_user("ann") == 2
    with Hive(location, clock=clock) as hive:
        assert hive.expire(timedelta(days=1))["artifacts"] == 2
    assert count_stored(location) == 0


def test_erasing_a_user_leaves_no_trace_in_the_files(folder):
    with TaskMemory(folder) as memory:
        for number in range(30):
            call_tool(
                memory.wrap(returning(MARKER), off_prompt=True), {"user_id": "ann@example.com"}
            )
            kept = memory.put(f"Bob's text {number}", user_id="bob")
        assert files_holding(folder, MARKER)

        assert memory.delete_user("ann@example.com") == 30

        assert files_holding(folder, MARKER) == files_holding(folder, "ann@example.com") == []
        assert memory.load(handle_in(kept)).text == "Bob's text 29"
