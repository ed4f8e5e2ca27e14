"""Context managers that end even if an interrupt keeps `__exit__` from running.

A signal handler's exception, such as `KeyboardInterrupt`, is raised in the main thread at almost
any bytecode, also the first one of `__exit__` or of a `finally`. Its traceback keeps every local
variable alive, and Jupyter keeps the traceback, so `__del__` does not help either.

A `with` statement holds its `__exit__` on the interpreter's stack, which is emptied however the
statement is left. So each statement gets an `__exit__` of its own. If that is freed before it has
returned, a new thread, which no signal can interrupt, releases what the block held.

Giving up on a call that has no timeout of its own.

Running slow work from async code.
"""

import _thread
import asyncio
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import partial, wraps
from itertools import starmap
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, cast

Value = TypeVar("Value", covariant=True)
Arguments = ParamSpec("Arguments")


class _WatchedExit:
    def __get__(self, guard: "Guard[Any] | None", _: type) -> Callable[..., bool | None]:
        if guard is None:
            return Guard.leave  # `ExitStack` asks the class, and is not protected.
        leave = partial(guard.leave)
        # The callback is made of C functions alone, because Python code could be interrupted too.
        start_thread = partial(next, starmap(_thread.start_new_thread, [(guard.release, ())]))
        guard.watch = weakref.ref(leave, start_thread)
        return leave


class Guard(ABC, Generic[Value]):
    """A context manager for one `with` statement, which is released whatever happens."""

    watch: object = None

    @abstractmethod
    def __enter__(self) -> Value: ...

    @abstractmethod
    def finish(self, error: BaseException | None) -> bool | None:
        """Do the work of `__exit__`."""

    @abstractmethod
    def release(self) -> None:
        """Give up what is still held, after `__enter__` or `finish` stopped at any point."""

    def leave(self, _: object, error: BaseException | None, __: object) -> bool | None:
        suppressed = self.finish(error)
        self.watch = None
        return suppressed

    if TYPE_CHECKING:

        def __exit__(self, *_: object) -> None: ...

    else:
        __exit__ = _WatchedExit()


_manager_of = contextmanager(lambda generator: generator)


class _GeneratorGuard(Guard[Value]):
    def __init__(self, generator: Iterator[Value]) -> None:
        self._generator = cast(Generator[Value, None, None], generator)
        self._manager: AbstractContextManager[Value] = _manager_of(generator)

    def __enter__(self) -> Value:
        return self._manager.__enter__()

    def finish(self, error: BaseException | None) -> bool | None:
        if error is None:
            return self._manager.__exit__(None, None, None)
        return self._manager.__exit__(type(error), error, error.__traceback__)

    def release(self) -> None:
        self._generator.close()


def guarded(
    function: Callable[Arguments, Iterator[Value]],
) -> Callable[Arguments, AbstractContextManager[Value]]:
    """As `contextmanager`, but a generator that an interrupt leaves suspended is closed."""

    @wraps(function)
    def start(*args: Arguments.args, **kwargs: Arguments.kwargs) -> AbstractContextManager[Value]:
        return _GeneratorGuard(function(*args, **kwargs))

    return start


def can_be_interrupted() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def uninterrupted(call: Callable[[], Value]) -> Value:
    """Return what `call` returns. An interrupt ends the wait for it, and it runs on to its end.

    This is for code that holds other libraries' locks, which no guard can release.
    """
    if not can_be_interrupted():
        return call()
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run() -> None:
        try:
            outcome.put((call(), None))
        except BaseException as error:
            outcome.put((None, error))

    _thread.start_new_thread(copy_context().run, (run,))
    value, error = outcome.get()
    if error:
        raise error
    return cast(Value, value)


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


async def in_own_thread(work: Callable[..., Result], *arguments: Any) -> Result:
    """Unlike `asyncio.to_thread`, this leaves the loop's few threads to every other run."""
    executor = ThreadPoolExecutor(1, "hivemem-tool")
    future = executor.submit(copy_context().run, work, *arguments)
    executor.shutdown(wait=False)
    return await asyncio.wrap_future(future)


def on_fork(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork` on the platforms that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
