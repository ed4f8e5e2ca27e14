"""Helpers for threads, forks and interrupts.

Most of this module protects cleanup code from interrupts. An exception from a signal handler, such
as `KeyboardInterrupt`, can be raised in the main thread at almost any bytecode, including the first
one of `__exit__` or of a `finally` block. `__del__` is no fallback: the traceback keeps every local
variable alive, and Jupyter keeps the traceback.

`Guard` solves this. A `with` statement keeps its `__exit__` callable on the interpreter's stack,
which is cleared however the statement ends. So each statement gets its own `__exit__` object, with
a weak reference to it. If that object is freed before it has returned, a new thread releases the
block's resources. Signals cannot interrupt that thread.
"""

import _thread
import atexit
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from functools import partial, wraps
from itertools import starmap
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, cast

Value = TypeVar("Value", covariant=True)
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_MAX_THREADS = 500
_IDLE_SECONDS = 10
_EXIT_WAIT_SECONDS = 3


class _WatchedExit:
    """The descriptor that gives each `with` statement its own `__exit__` object."""

    def __get__(self, guard: "Guard[Any] | None", _: type) -> Callable[..., bool | None]:
        if guard is None:
            # `ExitStack` looks `__exit__` up on the class, so it gets no protection.
            return Guard.run_exit
        run_exit = partial(guard.run_exit)
        # The callback uses only C functions, because Python code could be interrupted too.
        start_thread = partial(next, starmap(_thread.start_new_thread, [(guard.release, ())]))
        guard.exit_watcher = weakref.ref(run_exit, start_thread)
        return run_exit


class Guard(ABC, Generic[Value]):
    """A single-use context manager that is released even if an interrupt skips `__exit__`."""

    exit_watcher: object = None

    @abstractmethod
    def __enter__(self) -> Value: ...

    @abstractmethod
    def finish(self, error: BaseException | None) -> bool | None:
        """Do the work of `__exit__`."""

    @abstractmethod
    def release(self) -> None:
        """Release what is still held. `__enter__` or `finish` may have stopped at any point."""

    def run_exit(self, _: object, error: BaseException | None, __: object) -> bool | None:
        suppressed = self.finish(error)
        self.exit_watcher = None
        return suppressed

    if TYPE_CHECKING:

        def __exit__(self, *_: object) -> None: ...

    else:
        __exit__ = _WatchedExit()


_as_context_manager = contextmanager(lambda generator: generator)


class _GeneratorGuard(Guard[Value]):
    def __init__(self, generator: Iterator[Value]) -> None:
        self._generator = cast(Generator[Value, None, None], generator)
        self._manager: AbstractContextManager[Value] = _as_context_manager(generator)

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
    """Work like `contextmanager`, but close the generator if an interrupt leaves it suspended."""

    @wraps(function)
    def start(*args: Arguments.args, **kwargs: Arguments.kwargs) -> AbstractContextManager[Value]:
        return _GeneratorGuard(function(*args, **kwargs))

    return start


class Waiter:
    """An entry in the queue of a `FifoSemaphore`."""

    def __init__(self) -> None:
        self.wakeups: SimpleQueue[None] = SimpleQueue()


class FifoSemaphore:
    """A first-in, first-out semaphore: the first `capacity` waiters in the queue hold it.

    An interrupt can leave a `threading.Condition` or `Semaphore` locked or miscounted. Here the
    only state is one list, each change to it is atomic, and `release` is safe to repeat.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.queue: list[Waiter] = []

    def enqueue(self, waiter: Waiter) -> None:
        self.queue.append(waiter)

    def wait(self, waiter: Waiter, deadline: float | None = None) -> bool:
        """Block until a queued waiter holds the semaphore. Return False if the deadline passes."""
        while self.queue.index(waiter) >= self.capacity:
            timeout = None if deadline is None else max(deadline - monotonic(), 0)
            try:
                waiter.wakeups.get(timeout=timeout)
            except Empty:
                return False
        return True

    def release(self, waiter: Waiter) -> None:
        """Remove a waiter from the queue, whether or not it holds the semaphore."""
        with suppress(ValueError):
            self.queue.remove(waiter)
        for holder in self.queue[: self.capacity]:
            holder.wakeups.put(None)


class KeyedSemaphore:
    """Lets up to `capacity` threads hold each key, in the order in which they asked."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._semaphores: weakref.WeakValueDictionary[Hashable, FifoSemaphore]
        self._semaphores = weakref.WeakValueDictionary()

    @guarded
    def hold(self, key: Hashable = None) -> Iterator[None]:
        # A fork starts again, because the threads that held a key do not exist in it.
        semaphore = self._semaphores.setdefault((os.getpid(), key), FifoSemaphore(self._capacity))
        waiter = Waiter()
        try:
            semaphore.enqueue(waiter)
            semaphore.wait(waiter)
            yield
        finally:
            semaphore.release(waiter)


class unlocked_cached_property(Generic[Result]):
    """A `cached_property` for slow work. In Python 3.11, that one has a lock for all instances."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute = compute

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, _: type) -> Result:
        if instance is None:
            return cast(Result, self)
        return cast(Result, vars(instance).setdefault(self._name, self._compute(instance)))


def is_main_thread() -> bool:
    """Return whether this is the main thread, the only one that signal handlers interrupt."""
    return threading.get_ident() == threading.main_thread().ident


def uninterrupted(call: Callable[[], Result]) -> Result:
    """Return `call()`. An interrupt stops the wait for the result, but the call still completes.

    Use this for code that holds the locks of other libraries, which a `Guard` cannot release.
    """
    if not is_main_thread():
        return call()
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run() -> None:
        try:
            outcome.put((call(), None))
        except BaseException as error:
            outcome.put((None, error))

    _thread.start_new_thread(copy_context().run, (run,))
    result, error = outcome.get()
    if error:
        raise error
    return cast(Result, result)


def start_in_thread(call: Callable[[], Result]) -> Future[Result]:
    """Start `call` in a daemon thread of its own."""
    outcome: Future[Result] = Future()
    try:
        # An executor would not do, because Python waits for an executor's threads at exit.
        threading.Thread(target=_complete, args=(outcome, call), daemon=True).start()
    except RuntimeError:  # Python is exiting, or has no more threads.
        _complete(outcome, call)
    return outcome


def call_with_timeout(seconds: float | None, call: Callable[[], Result]) -> Result:
    """Return `call()`, or raise `TimeoutError` and leave the call running in a daemon thread."""
    outcome = start_in_thread(call)
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"timed out after {seconds:.3g} seconds")
    return outcome.result()


def _complete(outcome: Future[Result], call: Callable[[], Result]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(call())
        except StopIteration as error:  # An asyncio future cannot hold it, and would never end.
            outcome.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            outcome.set_exception(error)


class _ThreadPool:
    """Starts a thread whenever none is idle, so that a call does not wait for slower ones."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._threads = self._unfinished = 0

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        outcome: Future[Result] = Future()
        with self._changed:
            if self._threads <= self._unfinished and self._threads < _MAX_THREADS:
                threading.Thread(target=self._serve, name="hivemem-async", daemon=True).start()
                self._threads += 1
            self._unfinished += 1
            self._calls.put(partial(_complete, outcome, call))
        return outcome

    def wait_at_exit(self) -> None:
        """Give cancelled calls a moment to end. Exiting during native code can crash Python."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished, _EXIT_WAIT_SECONDS)

    def _serve(self) -> None:
        while True:
            try:
                self._calls.get(timeout=_IDLE_SECONDS)()
            except Empty:
                with self._changed:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
            else:
                with self._changed:
                    self._unfinished -= 1
                    self._changed.notify_all()


_pool = _ThreadPool()


async def run_in_thread(
    work: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Run blocking work for an async method, in a thread that no other call is waiting for.

    `asyncio.to_thread` uses the event loop's few threads, which all runs share. A handful of calls
    that wait for a model or a server would take them all, and keep them if they are cancelled.
    """
    import asyncio  # The process that runs SQL imports this module, and must start quickly.

    call = partial(work, *args, **kwargs)
    return await asyncio.wrap_future(_pool.submit(partial(copy_context().run, call)))


def on_fork(**hooks: Callable[[], object]) -> None:
    """Call `os.register_at_fork` on the platforms that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


atexit.register(_pool.wait_at_exit)
on_fork(after_in_child=_pool.reset)
