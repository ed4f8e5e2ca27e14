"""An interrupt at any point leaves no lock held, even while its traceback is kept alive."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from langchain_hivemem.database import Database
from langchain_hivemem.utils.concurrency import guarded, uninterrupted
from tests.database.test_transactions import increment, total, with_counter
from tests.support.interrupts import at_each_point, is_locked

# Python only prints an interrupt that lands in a finalizer.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def write_through(decorator):
    """Return a write whose transaction is opened by a generator with this decorator."""

    @decorator
    def counting(database):
        with database.write("counter") as tx:
            yield tx
            tx.run("UPDATE counter SET n = n + 1")

    def write(database):
        with counting(database) as tx:
            tx.run_many("UPDATE counter SET n = n + ?", [(5,), (-5,)])

    return write


def fail(database):
    try:
        with database.write("counter") as tx:
            tx.run("UPDATE counter SET n = -1000")
            raise KeyError
    except KeyError:
        pass


def reopen(database):
    Database(database.location).close()


@pytest.mark.parametrize("action", [write_through(guarded), total, fail, reopen])
def test_other_threads_can_write_after_an_interrupt_at_any_point(location, action):
    database, errors, count = with_counter(location), [], 0
    with ThreadPoolExecutor(1) as other:
        for error in at_each_point(lambda: action(database)):
            errors.append(error)
            other.submit(increment, database).result(10)
            before, count = count, total(database)
            assert count - before in (1, 2)  # The interrupted write is atomic.
    assert len(errors) > 20
    assert not is_locked(location)


@pytest.mark.parametrize("action", [write_through(guarded), total])
def test_an_in_memory_database_survives_an_interrupt_at_any_point(action):
    database, errors = with_counter(":memory:"), []
    for error in at_each_point(lambda: action(database)):
        errors.append(error)
        increment(database)
    assert total(database) >= len(errors) > 20


def test_an_interrupted_vacuum_leaves_no_lock_held(folder):
    database = with_counter(folder)
    errors = list(at_each_point(database.scrub, stride=17))
    increment(database)
    assert len(errors) > 20
    assert not is_locked(folder)


def test_creating_a_database_can_be_retried_after_an_interrupt(tmp_path):
    folders = [tmp_path / "0"]
    for _ in at_each_point(lambda: Database(folders[-1]).close(), stride=97):
        assert total(with_counter(folders[-1])) == 0
        folders.append(tmp_path / str(len(folders)))
    assert len(folders) > 5


def test_plain_contextmanager_can_leave_the_lock_held(folder):
    """This shows that the tests above can fail, and that `guarded` is needed."""
    database, write = with_counter(folder), write_through(contextmanager)
    for _ in at_each_point(lambda: write(database)):
        if is_locked(folder, 0.2):
            return
        increment(database)
    pytest.fail("no interrupt left the file locked")


def test_a_transaction_that_is_not_interrupted_starts_no_cleanup_thread(folder, monkeypatch):
    database, started = with_counter(folder), threading.Event()
    monkeypatch.setattr("_thread.start_new_thread", lambda *_: started.set())
    write_through(guarded)(database)
    fail(database)
    with ExitStack() as stack:
        stack.enter_context(database.read())
    assert not started.is_set()


def test_an_uninterrupted_call_runs_to_completion():
    lock = threading.Lock()

    def call():
        lock.acquire()
        lock.release()
        return 7

    assert len(list(at_each_point(lambda: uninterrupted(call)))) > 3
    assert uninterrupted(call) == 7
    with pytest.raises(ZeroDivisionError):
        uninterrupted(lambda: 1 / 0)
