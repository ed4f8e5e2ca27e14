"""Indexing that is too long for a search to wait for, done on a thread of its own.

All of it can be cut short and taken up again, so it stops when its owner closes or the program
ends. A job must report its progress often, because that is where it pauses and stops.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator

from langchain_hivemem.utils.batches import Progress
from langchain_hivemem.utils.concurrency import guarded, uninterrupted

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 1.6
"""How long a search spends on a backlog."""

_WORTH_WAITING_FOR = 2000
_MAX_JOBS = 4
_MAX_PAUSE_SECONDS, _BREATH_SECONDS = 1.0, 0.01
_AFTER_SEARCH_SECONDS = 0.1  # For the rest of the search, and what its caller does next.

# For the whole process, because a server may build an object for each request.
_jobs: dict[Hashable, threading.Thread] = {}
_searches: set[object] = set()
_quiet_until = 0.0


class Backlog:
    """One object's jobs."""

    def __init__(self) -> None:
        self._own: set[threading.Thread] = set()
        self._closed = False

    def start(
        self, key: Hashable, job: Callable[[Progress], object], wait: float = 0, left: int = 0
    ) -> None:
        """Start a job, unless it or too many others are running, and `wait` some seconds for it.

        A job that was running already is waited for only if few items are `left` of it.
        """
        running = _jobs.get(key)
        if running is None:
            running, left = uninterrupted(lambda: self._begin(key, job)), 0
        if running and running.is_alive() and left <= _WORTH_WAITING_FOR:
            running.join(max(wait, 0))

    def close(self) -> None:
        self._closed = True
        for thread in list(self._own):
            if thread.is_alive():
                thread.join()

    def _begin(self, key: Hashable, job: Callable[[Progress], object]) -> threading.Thread | None:
        def run() -> None:
            try:
                job(self._give_way)
            finally:
                del _jobs[key]
                self._own.discard(thread)

        if len(_jobs) >= _MAX_JOBS or self._must_stop():
            return None
        thread = threading.Thread(target=run, name="hivemem-indexing", daemon=False)
        if (running := _jobs.setdefault(key, thread)) is thread:
            self._own.add(thread)
            try:
                thread.start()
            except RuntimeError:  # No more threads can be started.
                del _jobs[key]
        return running

    def _must_stop(self) -> bool:
        return self._closed or not threading.main_thread().is_alive()

    def _give_way(self, task: str, done: int, total: int) -> None:
        until = time.monotonic() + _MAX_PAUSE_SECONDS
        time.sleep(_BREATH_SECONDS)
        while time.monotonic() < (until if _searches else min(until, _quiet_until)):
            time.sleep(_BREATH_SECONDS)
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


@guarded
def paused() -> Iterator[None]:
    """Pause the jobs during a search, which would otherwise wait for the GIL at each row."""
    global _quiet_until
    search = object()
    try:
        _searches.add(search)
        yield
    finally:
        _quiet_until = time.monotonic() + _AFTER_SEARCH_SECONDS
        _searches.discard(search)


def _after_fork() -> None:
    _jobs.clear()
    _searches.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
