"""The sweeper of expired items that LangGraph's own stores have.

Those come as a sync and an async class with the same method names. One class serves both kinds of
caller here, so what these methods return can be awaited too.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any, Self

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
    """Sweeps on a thread of its own, until it is stopped or cancelled."""

    def __init__(self, sweep: Callable[[], object], seconds: float) -> None:
        super().__init__()
        self._stopping: Future[None] = Future()
        self.add_done_callback(lambda _: self._signal())
        self._thread = threading.Thread(
            target=self._run, args=(sweep, seconds), name="hivemem-sweeper", daemon=True
        )
        self._thread.start()

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self

    def stop(self, timeout: float | None) -> bool:
        """Stop sweeping, and say whether the thread ended in time."""
        self._signal()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _signal(self) -> None:
        with suppress(InvalidStateError):
            self._stopping.set_result(None)

    def _run(self, sweep: Callable[[], object], seconds: float) -> None:
        while not wait([self._stopping], min(seconds, threading.TIMEOUT_MAX)).done:
            try:
                sweep()
            except HiveMemError as error:
                logger.warning("cannot delete expired items for now: %s", error)
        with suppress(InvalidStateError):
            self.set_result(None)
