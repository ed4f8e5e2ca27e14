"""The sweeper of expired items that LangGraph's own stores have.

Those come as a sync and an async class with the same method names. One class serves both kinds of
caller here, so what these methods return can be awaited too.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Self

from langchain_hivemem.core.worker import Job, Worker
from langchain_hivemem.errors import HiveMemError

logger = logging.getLogger(__name__)


class Ready(int):
    """A number or a truth value that `await` hands back as it is."""

    def __await__(self) -> Generator[Any, None, int]:
        yield from ()
        return int(self)


def awaitable(value: int | None) -> Any:
    """Return `value`, in a form that can be awaited if this thread runs an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return value
    return Ready(value or 0)


class Sweeper(Future[None]):
    """Sweeps at intervals in the background, until it is stopped or cancelled."""

    def __init__(self, worker: Worker, sweep: Callable[[], object], seconds: float) -> None:
        super().__init__()
        self._worker, self._sweep, self._seconds = worker, sweep, seconds
        self._job: Job | None = None
        self._scheduling = threading.Lock()
        self._schedule()

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self

    def stop(self, timeout: float | None) -> bool:
        """Stop sweeping, and return whether a sweep that was running ended in time."""
        with self._scheduling, suppress(InvalidStateError):
            self.set_result(None)
        if self._job is None:
            return True
        self._job.cancel()
        return self._job.wait(timeout)

    def _schedule(self) -> None:
        with self._scheduling:
            if not self.done():
                self._job = self._worker.submit(self._run, delay=self._seconds)

    def _run(self) -> None:
        try:
            if not self.done():
                self._sweep()
        except HiveMemError as error:
            logger.warning("cannot delete expired items for now: %s", error)
        self._schedule()
