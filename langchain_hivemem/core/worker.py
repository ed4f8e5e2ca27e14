"""The scheduler for background work: indexing, learning and deleting expired records.

Threads start when there is work and end when it is done, so an idle `Worker` costs nothing.

There are two pools, so that a slow chat model cannot hold up anything else. Jobs that call a model
get some time to finish before the program exits. Other jobs stop when their worker is closed or the
program exits. Any process can resume either kind, so a job that hangs is abandoned.
"""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field

from langchain_hivemem.compat.runs import before_exit
from langchain_hivemem.utils.concurrency import guarded, on_fork, uninterrupted

logger = logging.getLogger(__name__)

FINISH_SECONDS = 30
"""How long closing or exiting waits for the jobs that call a chat model."""
_STOP_SECONDS = 5  # How long it waits for the other jobs to stop.
_THREADS_PER_POOL = 4
_MINUTE = 60_000_000
# A background job sleeps in steps of this length while a search is running, up to the maximum.
_PAUSE_STEP_SECONDS = 0.01
_MAX_PAUSE_SECONDS = 1.0
_AFTER_SEARCH_SECONDS = 0.1  # This leaves time for whatever the search's caller does next.


class Stopped(BaseException):
    """Ends a job whose worker was closed. `except Exception` must not swallow it."""


@dataclass(eq=False)
class _Pool:
    waiting: deque["Job"] = field(default_factory=deque)
    threads: int = 0


@dataclass(eq=False)
class Job:
    """A function that is waiting to run in the background, is running, or has run."""

    key: Hashable
    run: Callable[[], object]
    pool: _Pool
    calls_model: bool
    on_abandon: Callable[[], object] | None = None
    has_started: bool = False
    timer: threading.Timer | None = None
    done: threading.Event = field(default_factory=threading.Event)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the job, and return whether it has finished or was cancelled."""
        return self.done.wait(timeout)

    def cancel(self) -> None:
        """Cancel the job, unless it has started."""
        with _process.lock:
            if not self.has_started:
                _finish(self)

    def wait_or_abandon(self, deadline: float) -> None:
        """Wait until a `time.monotonic()` deadline. After that, the job counts as finished."""
        if not self.wait(max(deadline - time.monotonic(), 0)):
            with _process.lock:
                _finish(self)
            if self.on_abandon and self.has_started:
                self.on_abandon()


class _ProcessState:
    """What all workers share, because a server may create a `Storage` for each request."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.jobs: dict[Hashable, Job] = {}
        self.searches: set[object] = set()
        self.paused_until = 0.0


_process = _ProcessState()


class Worker:
    """Runs the background jobs of one `Storage`."""

    def __init__(self) -> None:
        self._model_pool, self._other_pool = _Pool(), _Pool()
        self._last_due: dict[Hashable, int] = {}
        self._closed = False

    def submit(
        self,
        run: Callable[[], object],
        *,
        key: Hashable = None,
        delay: float = 0,
        calls_model: bool = False,
        on_abandon: Callable[[], object] | None = None,
    ) -> Job:
        """Schedule `run` in an empty context, so that it is not traced as part of the caller's run.

        If this process has an unfinished job with the same `key`, return that job instead.
        """
        pool = self._model_pool if calls_model else self._other_pool
        job = Job(object() if key is None else key, run, pool, calls_model, on_abandon)
        return uninterrupted(lambda: self._schedule(job, delay))

    def find(self, key: Hashable) -> Job | None:
        """Return this process's unfinished job with that key."""
        return _process.jobs.get(key)

    def is_due(self, task: Hashable, now: int) -> bool:
        """Return True the first time, and then at most once a minute for each task."""
        last = self._last_due.get(task)
        if last is not None and abs(now - last) < _MINUTE:
            return False
        self._last_due[task] = now
        return True

    def make_due(self, task: Hashable) -> None:
        """Make the next `is_due` return True, because the task was not finished."""
        self._last_due.pop(task, None)

    def pause_point(self, *_: object) -> None:
        """Let searches go first, or stop the job. Long jobs use this as their `Progress`."""
        limit = time.monotonic() + _MAX_PAUSE_SECONDS
        time.sleep(_PAUSE_STEP_SECONDS)
        while time.monotonic() < (
            limit if _process.searches else min(limit, _process.paused_until)
        ):
            time.sleep(_PAUSE_STEP_SECONDS)
        if self._closed or not threading.main_thread().is_alive():
            raise Stopped

    def half_speed(self) -> Callable[..., None]:
        """Return a `pause_point` that also rests as long as each step took, to share the GIL."""
        resumed_at = time.monotonic()

        def pause(*_: object) -> None:
            nonlocal resumed_at
            time.sleep(min(time.monotonic() - resumed_at, _MAX_PAUSE_SECONDS))
            self.pause_point()
            resumed_at = time.monotonic()

        return pause

    def close(self) -> None:
        """Cancel the jobs that have not started, and wait for the running ones to stop."""
        self._closed = True
        _stop([job for job in list(_process.jobs.values()) if job.pool is self._other_pool])

    def _schedule(self, job: Job, delay: float) -> Job:
        with _process.lock:
            if (existing := _process.jobs.setdefault(job.key, job)) is not job:
                return existing
            if self._closed:
                _finish(job)
            elif delay:
                job.timer = threading.Timer(min(delay, threading.TIMEOUT_MAX), _on_timer, [job])
                job.timer.daemon = True
                _start(job.timer, job)
            else:
                _enqueue(job)
        return job


@guarded
def background_paused() -> Iterator[None]:
    """Pause background jobs during a search, which would otherwise wait for the GIL at each row."""
    search = object()
    try:
        _process.searches.add(search)
        yield
    finally:
        _process.paused_until = time.monotonic() + _AFTER_SEARCH_SECONDS
        _process.searches.discard(search)


def _on_timer(job: Job) -> None:
    with _process.lock:
        job.timer = None
        if not job.done.is_set():
            _enqueue(job)


def _enqueue(job: Job) -> None:
    """Queue a job, and start a thread if its pool has room. The caller holds the lock."""
    job.pool.waiting.append(job)
    if job.pool.threads < _THREADS_PER_POOL:
        thread = threading.Thread(target=_work, args=[job.pool], name="hivemem", daemon=True)
        job.pool.threads += _start(thread, job)


def _start(thread: threading.Thread, job: Job) -> bool:
    try:
        thread.start()
    except RuntimeError:  # Python is exiting, or has no more threads. The work stays in SQL.
        _finish(job)
        return False
    return True


def _work(pool: _Pool) -> None:
    while job := _take_next(pool):
        try:
            with suppress(Stopped):
                Context().run(job.run)
        except Exception:
            logger.exception("A background job failed")
        finally:
            with _process.lock:
                _finish(job)


def _take_next(pool: _Pool) -> Job | None:
    with _process.lock:
        while pool.waiting:
            if not (job := pool.waiting.popleft()).done.is_set():
                job.has_started = True
                return job
        pool.threads -= 1
        return None


def _finish(job: Job) -> None:
    if job.timer:
        job.timer.cancel()
    if _process.jobs.get(job.key) is job:
        del _process.jobs[job.key]
    job.done.set()


def _stop(jobs: list[Job]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    for job in jobs:
        job.cancel()
    for job in jobs:
        job.wait_or_abandon(deadline)


def _wait_for_model_jobs() -> None:
    deadline = time.monotonic() + FINISH_SECONDS
    while jobs := [j for j in list(_process.jobs.values()) if j.calls_model and j.timer is None]:
        jobs[0].wait_or_abandon(deadline)


def _stop_at_exit() -> None:
    _stop([job for job in list(_process.jobs.values()) if not job.calls_model])
    _wait_for_model_jobs()  # Threads that outlived the main one may have added some.


def _forget_jobs_of_parent() -> None:
    global _process
    jobs, _process = _process.jobs.values(), _ProcessState()
    for job in jobs:
        job.pool.threads, job.done = 0, threading.Event()
        job.done.set()


# A model's client may need a thread pool, and those stop accepting work before `atexit` runs.
before_exit(_wait_for_model_jobs)
atexit.register(_stop_at_exit)
on_fork(after_in_child=_forget_jobs_of_parent)
