"""The moment at which Python begins to exit, for which it has no public hook."""

import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module


def before_exit(function: Callable[[], None]) -> None:
    """Call `function` when the main thread ends, while thread pools still take work.

    `atexit` comes after they have stopped. On a Python without this hook it is never called.
    """
    import_module("concurrent.futures.thread")  # Its hook must be older: the newest runs first.
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(function)  # type: ignore[attr-defined]
