import threading
from contextlib import closing
from contextvars import ContextVar

import pytest

from langchain_hivemem.core.worker import Worker
from tests.support.processes import run_python

TIMEOUT = 60


@pytest.fixture
def worker():
    with closing(Worker()) as worker:
        yield worker


def test_a_job_runs_outside_the_callers_context(worker):
    variable, values = ContextVar("variable", default="unset"), []
    variable.set("set")
    assert worker.submit(lambda: values.append(variable.get())).wait(TIMEOUT)
    assert values == ["unset"]


def test_a_key_has_one_job_at_a_time_across_workers(worker):
    release = threading.Event()
    job = worker.submit(release.wait, key="index")
    assert Worker().submit(pytest.fail, key="index") is job
    release.set()
    assert job.wait(TIMEOUT)
    assert worker.find("index") is None


def test_a_failed_job_is_logged_and_the_next_one_runs(worker, caplog):
    assert worker.submit(lambda: 1 / 0).wait(TIMEOUT)
    assert "ZeroDivisionError" in caplog.text
    ran = threading.Event()
    worker.submit(ran.set)
    assert ran.wait(TIMEOUT)


def test_slow_model_calls_do_not_hold_up_other_jobs(worker):
    release = threading.Event()
    jobs = [worker.submit(release.wait, calls_model=True) for _ in range(10)]
    assert worker.submit(release.set).wait(TIMEOUT)
    assert all(job.wait(TIMEOUT) for job in jobs)


def test_closing_stops_a_long_job_and_cancels_a_delayed_one(worker):
    started, calls = threading.Event(), []

    def run_until_stopped():
        started.set()
        while True:
            worker.pause_point()

    jobs = [worker.submit(run_until_stopped), worker.submit(lambda: calls.append(1), delay=3600)]
    assert started.wait(TIMEOUT)
    worker.close()
    assert ([job.wait(0) for job in jobs], calls) == ([True, True], [])


def test_a_periodic_task_is_due_once_a_minute(worker):
    seconds = [0, 59, 60, 61]
    assert [worker.is_due("sweep", s * 1_000_000) for s in seconds] == [True, False, True, False]
    worker.make_due("sweep")
    assert worker.is_due("sweep", 62_000_000)


def test_a_program_finishes_its_model_jobs_and_stops_the_others_when_it_exits():
    code = """
import time
from langchain_hivemem.core.worker import Worker

def index():
    while True:
        worker.pause_point()

worker = Worker()
worker.submit(index)
worker.submit(lambda: time.sleep(0.2) or print("learned"), calls_model=True)
"""
    assert run_python(code).split() == ["learned"]


def test_a_job_that_hangs_blocks_neither_closing_nor_exiting():
    code = """
import threading
from langchain_hivemem.core import worker

worker._STOP_SECONDS, started = 0.05, threading.Barrier(3)
workers = [worker.Worker(), worker.Worker()]
for each in workers:
    each.submit(lambda: (started.wait(), threading.Event().wait()))
started.wait()
workers[0].close()
print("closed")
"""
    assert run_python(code).split() == ["closed"]
