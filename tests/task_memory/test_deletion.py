from datetime import timedelta

import pytest

from langchain_hivemem import HiveMemError, TaskMemory
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.database import Database
from langchain_hivemem.task_memory import queries
from tests.support.files import files_holding
from tests.task_memory.samples import (
    LONG,
    MARKER,
    call_memory_tool,
    call_tool,
    handle_in,
    returning,
)


def rows_left(location):
    with Database(location).read() as tx:
        return tx.value("SELECT count(DISTINCT namespace) FROM artifact_chunks")


def test_delete_removes_one_artifact_with_its_chunks(stored, location):
    gone, kept = stored.put(LONG), stored.put(LONG)

    assert (stored.delete(gone), stored.delete(gone)) == (True, False)
    assert [artifact.handle for artifact in stored.artifacts()] == [kept]
    assert rows_left(location) == 1


def test_a_listed_artifact_that_is_deleted_says_so(stored):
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


def test_retention_deletes_only_what_it_stamped_once_idle(stored, location, clock):
    with TaskMemory(location, retention=timedelta(days=7), clock=clock) as brief:
        _, used = brief.put("idle"), brief.put("used")
    unstamped = stored.put("for good")
    clock.advance(days=5)
    stored.load(used)
    clock.advance(days=5)

    assert {artifact.handle for artifact in stored.artifacts()} == {used, unstamped}
    assert rows_left(location) == 2


def test_an_expired_artifact_is_gone_before_any_sweep(location, clock):
    with TaskMemory(location, retention=timedelta(seconds=10), clock=clock) as memory:
        handle = memory.put("brief")
        clock.advance(seconds=11)

        assert call_memory_tool(memory, "memory_read", handle=handle).status == "error"
        assert rows_left(location) == 1


def test_the_operator_can_count_and_delete_in_every_memory(stored, location, clock):
    with TaskMemory(location, name="other", clock=clock) as other:
        for memory in (stored, other):
            memory.put("hers", user_id="ann")
            memory.put("shared")
    clock.advance(days=2)
    database, idle = Database(location), queries.idle_for(timedelta(days=1), Clock(clock))

    assert queries.count_selected(database, queries.of_user("ann")) == 2
    assert stored.delete_user("ann") == 2
    assert queries.count_selected(database, idle) == 2
    assert queries.delete_selected(database, idle) == 2


def test_an_erased_user_is_in_none_of_the_files(folder):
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
