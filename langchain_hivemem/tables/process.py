"""The confined process, as the one that starts it sees it.

DuckDB's own limits on time and memory are soft, and the readers of files have none, so only a
process that can be ended holds them. Starting one takes longer than most queries, so a process
that has answered waits a minute for the next request. It keeps nothing of the last one.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, cast

from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.tables.errors import TableError, refusal

Content = str | bytes | Iterable[str | bytes]

IDLE_SECONDS = 60
SENDING_SECONDS = 300
HAS_MEMORY_FILES = hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir()
_MAX_IDLE = 2
_MAX_IDLE_BYTES = 300_000_000
_PIECE = 1 << 20
# Not `multiprocessing`, which would run a script that has no `__main__` guard a second time.
_START = (
    "import sys; sys.path += sys.argv[1:];from langchain_hivemem.tables.worker import main; main()"
)


@dataclass(frozen=True)
class JobLimits:
    seconds: float
    megabytes: int
    message: str
    """What to say if the work is stopped, with `{}` for the cause."""

    def out_of_time(self) -> TableError:
        return self.stopped(f"at its limit of {self.seconds:g} seconds")

    def out_of_memory(self) -> TableError:
        return self.stopped(f"at its limit of {self.megabytes:,} MB of memory")

    def stopped(self, cause: str) -> TableError:
        return refusal(self.message.format(cause))


@dataclass(frozen=True)
class Request:
    job: str
    arguments: tuple[Any, ...]
    limits: JobLimits
    files: int
    """How many files follow, each as pickled pieces and then None."""
    folder: str | None
    """For temporary files, on a system that has none in memory."""


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            # -P keeps a file in the working folder from being imported in place of a library.
            [sys.executable, "-P", "-c", _START, *filter(None, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the program that started it.
        )
        import psutil  # type: ignore[import-untyped]  # It loads while the process starts.

        self._usage = psutil.Process(self._process.pid)
        self._gone: type[Exception] = psutil.Error
        self._owner = os.getpid()
        self._used_at = self._deadline = time.monotonic()
        self._stopped: TableError | None = None

    def is_ready(self) -> bool:
        """Say whether it is this process's own, and far from ending for lack of work."""
        fresh = time.monotonic() - self._used_at < IDLE_SECONDS - 10
        return self._owner == os.getpid() and fresh and self._process.poll() is None

    def memory(self) -> int:
        with suppress(self._gone):
            return int(self._usage.memory_info().rss)
        return 0

    def ask(self, request: Request, files: Sequence[Content]) -> Any:
        requests = cast(IO[bytes], self._process.stdin)
        self._deadline = time.monotonic() + SENDING_SECONDS
        done = threading.Event()
        watch = threading.Thread(target=self._watch, args=(request.limits, done), daemon=True)
        watch.start()
        try:
            for message in _messages(request, files):
                pickle.dump(message, requests)
            requests.flush()
            self._deadline = time.monotonic() + request.limits.seconds
            return pickle.load(cast(IO[bytes], self._process.stdout))
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise self._stopped or self._failure(request.limits) from None
        finally:
            done.set()
            watch.join()
            self._used_at = time.monotonic()

    def end(self) -> None:
        if self._owner == os.getpid():
            self._process.kill()
            with suppress(OSError), self._process:  # This closes the pipes, and waits.
                pass
            self._process.wait()

    def _watch(self, limits: JobLimits, done: threading.Event) -> None:
        while not done.wait(0.01):
            if time.monotonic() > self._deadline:
                self._stopped = limits.out_of_time()
            elif self.memory() > limits.megabytes * 1_000_000:
                self._stopped = limits.out_of_memory()
            if self._stopped:
                self._process.kill()
                self._process.wait()
                return

    def _failure(self, limits: JobLimits) -> HiveMemError:
        # The process writes to its standard error only until it has started.
        printed = cast(IO[bytes], self._process.stderr).read().decode(errors="replace").strip()
        if printed and self._process.wait() == 1:
            reason = printed.rpartition("\n")[2]
            return HiveMemError(f"the process that runs SQL could not start: {reason}")
        return limits.stopped(f"by the system (status {self._process.wait()})")


_idle: list[_Worker] = []


def run(job: str, arguments: tuple[Any, ...], files: Sequence[Content], limits: JobLimits) -> Any:
    """Have a confined process do one of its jobs. Return the reply, or raise `TableError`."""
    with ExitStack() as stack:
        folder = None if HAS_MEMORY_FILES else stack.enter_context(TemporaryDirectory())
        worker = _take()
        try:
            reply = worker.ask(Request(job, arguments, limits, len(files), folder), files)
        except BaseException:
            worker.end()
            raise
    if len(_idle) >= _MAX_IDLE:
        worker.end()
    elif worker.memory() > _MAX_IDLE_BYTES:
        worker.end()
        _idle.append(_Worker())
    else:
        _idle.append(worker)
    if isinstance(reply, TableError):
        raise reply
    return reply


def _take() -> _Worker:
    with suppress(IndexError):
        while not (worker := _idle.pop()).is_ready():
            worker.end()
        return worker
    return _Worker()


@atexit.register
def end_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().end()


def _messages(request: Request, files: Sequence[Content]) -> Iterator[object]:
    yield request
    for content in files:
        for part in [content] if isinstance(content, str | bytes) else content:
            for at in range(0, len(part), _PIECE):
                piece = part[at : at + _PIECE]
                yield piece.encode(errors="replace") if isinstance(piece, str) else bytes(piece)
        yield None
