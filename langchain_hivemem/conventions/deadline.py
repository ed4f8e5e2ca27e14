"""Giving up on a call that has no timeout of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def within(seconds: float, call: Callable[[], Result]) -> Result:
    """Return what `call` returns, or raise `TimeoutError` and leave it behind on its thread."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    # Not an executor: Python waits for its threads at exit.
    threading.Thread(target=run, daemon=True).start()
    return outcome.result(seconds)
