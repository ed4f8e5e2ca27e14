"""Indexing that is too long for a search to wait for, done on a thread of its own.

All of it can be cut short and taken up again, so it stops when its owner closes or the program
ends. A job must report its progress often, because that is where it pauses and stops.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from langchain_hivemem.conventions.progress import Progress

logger = logging.getLogger(__name__)

_MAX_JOBS = 4
_MAX_PAUSE_SECONDS = 1.0

# For the whole process, because a server may build an object for each request.
_jobs: dict[Hashable, threading.Thread] = {}
_searches: set[object] = set()


class Backlog:
    """One object's jobs."""

    def __init__(self) -> None:
        self._own: set[threading.Thread] = set()
        self._closed = False

    def start(self, key: Hashable, job: Callable[[Progress], object], wait: float = 0) -> bool:
        """Start a job and `wait` some seconds for it, unless it or too many others are running.

        Return whether it has ended.
        """

        def run() -> None:
            try:
                job(self._give_way)
            finally:
                del _jobs[key]
                self._own.discard(thread)

        thread = threading.Thread(target=run, name="hivemem-indexing", daemon=False)
        if self._must_stop() or len(_jobs) >= _MAX_JOBS:
            return False
        if _jobs.setdefault(key, thread) is not thread:
            return False
        self._own.add(thread)
        thread.start()
        thread.join(max(wait, 0))
        return not thread.is_alive()

    def close(self) -> None:
        self._closed = True
        for thread in list(self._own):
            if thread.is_alive():
                thread.join()

    def _must_stop(self) -> bool:
        return self._closed or not threading.main_thread().is_alive()

    def _give_way(self, task: str, done: int, total: int) -> None:
        until = time.monotonic() + _MAX_PAUSE_SECONDS
        while _searches and time.monotonic() < until and not self._closed:
            time.sleep(0.01)
        if self._must_stop():
            raise SystemExit  # It ends this thread in silence.


def warn(means: str, searched: str) -> None:
    logger.warning(
        "Search by %s does not cover all of %s yet. Indexing goes on in the background, and "
        "hivemem doctor --fix completes it.",
        means,
        searched,
    )


def is_running(key: Hashable) -> bool:
    return key in _jobs


@contextmanager
def paused() -> Iterator[None]:
    """Hold the jobs back. Beside a busy thread, each row that SQLite reads waits for the GIL."""
    search = object()
    try:
        _searches.add(search)
        yield
    finally:
        _searches.discard(search)


def _after_fork() -> None:
    _jobs.clear()
    _searches.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
