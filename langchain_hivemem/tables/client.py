"""Send parsing and queries to a confined worker process. Call `parse` or `answer_query`.

DuckDB's time and memory limits are soft, and the libraries that read files have none, so the only
way to enforce a limit is to kill a process. Starting a worker takes longer than most queries, so a
worker waits a minute for the next request. It keeps no data between requests.

The number of workers is limited, and so is each user's share, so that one user's slow queries leave
workers free for the others.
"""

import atexit
import errno
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any, Literal, cast

from langchain_hivemem.errors import ArgumentError, HiveMemError
from langchain_hivemem.tables.schema import (
    Outline,
    ParseResult,
    Table,
    TableError,
    normalize_text,
    safe_error,
)
from langchain_hivemem.utils.concurrency import KeyedSemaphore

Payload = str | bytes | Iterable[str | bytes]
"""The text or bytes to send to a worker as one file, either whole or in pieces."""
Job = Literal["parse", "table_names", "query"]

IDLE_SECONDS = 60
SEND_TIMEOUT_SECONDS = 300

MAX_WORKERS = min(max(os.cpu_count() or 1, 4), 8)
MAX_WORKERS_PER_USER = 2
_MAX_IDLE_WORKER_BYTES = 300_000_000
_PIECE_SIZE = 1 << 20
# `multiprocessing` is not used, because it would run a script without a `__main__` guard again.
_WORKER_SCRIPT = (
    "import sys; sys.path += sys.argv[1:];from langchain_hivemem.tables.worker import main; main()"
)
# This is what `start_new_session` does on Windows, and it opens no console window.
_WINDOWS_FLAGS = getattr(subprocess, "CREATE_NO_WINDOW", 0)
_MAX_QUERY_CHARACTERS = 100_000
_MAX_HANDLES = 100
_NUMBERED_TABLE = re.compile(r"data(?:_(\d{1,4}))?")
_LINES_HINT = "Any text can be queried as the table lines (number, text)."


@dataclass(frozen=True)
class JobLimits:
    """The time and memory at which a worker is killed."""

    seconds: float
    megabytes: int
    message: str
    """The error message for a job that is stopped, with `{}` in place of the cause."""

    def timeout_error(self) -> TableError:
        return self.stopped_error(f"at its limit of {self.seconds:g} seconds")

    def memory_error(self) -> TableError:
        return self.stopped_error(f"at its limit of {self.megabytes:,} MB of memory")

    def stopped_error(self, cause: str) -> TableError:
        return safe_error(self.message.format(cause))


@dataclass(frozen=True)
class QueryLimits:
    """The limits on one query and on its result."""

    query_seconds: float = 20
    megabytes: int = 2000
    rows: int = 1_000_000
    result_megabytes: int = 200


PARSE_LIMITS = JobLimits(
    seconds=120,
    megabytes=2000,
    message="it is damaged or too large to read: reading it was stopped {}",
)
QUERY_LIMITS = QueryLimits()


@dataclass(frozen=True)
class TableSource:
    """The parts of an artifact that a query can read. Each is loaded only if the query needs it."""

    outline: Callable[[], Outline]
    table: Callable[[int], Payload]
    """Returns the Parquet data of the table at a position in the outline."""
    text: Callable[[], Payload]


@dataclass(frozen=True)
class Answer:
    """A query's result, and the reasons why it could be wrong."""

    columns: list[str]
    rows: list[tuple[Any, ...]]
    doubts: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """Notes that help to read the result, such as the currency of a column."""


@dataclass(frozen=True)
class View:
    """An SQL view that the worker creates over one file."""

    name: str
    table: Table | None = None
    """None if the file is text, which the view splits into lines."""


@dataclass(frozen=True)
class Request:
    """The first message of a job that is sent to a worker."""

    job: Job
    arguments: tuple[Any, ...]
    limits: JobLimits
    file_count: int
    """The number of files that follow. Each is sent as pickled pieces, and ends with None."""


def parse(content: Payload, media_type: str) -> ParseResult:
    """Parse content into typed tables and readable text. Raise `TableError` if that fails."""
    result: ParseResult = _run_job("parse", (media_type,), [content], PARSE_LIMITS)
    return result


def answer_query(
    query: str, source: TableSource, open_handle: Callable[[str], TableSource]
) -> Answer:
    """Run one SELECT on the tables of `source` and of other handles, or raise `TableError`."""
    # The worker imports this module, and starts faster if it does not import `formats`.
    from langchain_hivemem.tables.formats import strip_code_fence

    if not isinstance(query, str) or not 0 < len(query.strip()) <= _MAX_QUERY_CHARACTERS:
        raise ArgumentError(
            f"query must be one SELECT of at most {_MAX_QUERY_CHARACTERS:,} characters, "
            "such as SELECT count(*) FROM data"
        )
    query = normalize_text(strip_code_fence(query))
    limits = JobLimits(
        seconds=QUERY_LIMITS.query_seconds,
        megabytes=QUERY_LIMITS.megabytes,
        message="the query was stopped {}; filter or aggregate sooner, and avoid cross joins",
    )
    names: list[str] = _run_job("table_names", (query,), [], limits)
    handles = [name for name in names if name.lower().startswith("hive://")]
    if len(handles) > _MAX_HANDLES:
        raise safe_error(f"a query can name at most {_MAX_HANDLES} handles")
    other_sources = {handle: open_handle(handle) for handle in handles}
    source_names = [name for name in names if name not in other_sources]
    views, files = _source_views(source_names, source, has_other_handles=bool(other_sources))
    for handle, other_source in other_sources.items():
        views.append(View(handle, _require_tables(other_source, f"{handle}: ")[0]))
        files.append(other_source.table(0))
    answer: Answer = _run_job("query", (query, views, QUERY_LIMITS), files, limits)
    if not names and re.match(r"\s*show\b", query, re.IGNORECASE):
        # SHOW TABLES also returns the notes and titles, for which a preview may have no room.
        outline = source.outline()
        origins = [f"{table.name} is {table.origin}." for table in outline.tables if table.title]
        return replace(answer, doubts=[], remarks=[*outline.notes, *origins])
    return answer


def _source_views(
    names: list[str], source: TableSource, *, has_other_handles: bool
) -> tuple[list[View], list[Payload]]:
    """Return a view and its file for each table of `source` that the query needs."""
    views, files = [], []
    uses_lines = any(name.lower() == "lines" for name in names)
    if uses_lines:
        views.append(View("lines"))
        files.append(source.text())
    names = [name for name in names if name.lower() != "lines"]
    if not names and (uses_lines or has_other_handles):
        return views, files
    tables = _require_tables(source)
    positions = {name: _find_table(name, tables) for name in names}
    if not names or None in positions.values():
        # Load every table, so that SHOW TABLES works and DuckDB can suggest a fix for a typo.
        positions = {
            table.name if table.name.startswith("data") else table.label or table.name: position
            for position, table in enumerate(tables)
        } | positions
    # SQL ignores case, so names that differ only in case need a single view.
    spellings = {name.lower(): name for name in positions}
    for name in spellings.values():
        if (position := positions[name]) is not None:
            views.append(View(name, tables[position]))
            files.append(source.table(position))
    return views, files


def _require_tables(source: TableSource, error_prefix: str = "") -> list[Table]:
    """Return the tables of `source`, or raise `TableError` if it has none."""
    try:
        outline = source.outline()
    except TableError as error:
        # Only errors about text quote their content. A damaged binary file has no lines to query.
        is_text = str(error) != error.safe_message
        hint = f". {_LINES_HINT}" if is_text and not error_prefix else ""
        raise TableError(
            f"{error_prefix}{error}{hint}", safe_message=error_prefix + error.safe_message
        ) from None
    if not outline.tables:
        message = f"{error_prefix}it holds no table. {_LINES_HINT}"
        raise TableError(" ".join([message, *outline.notes])[:1000], safe_message=message)
    return outline.tables


def _find_table(name: str, tables: list[Table]) -> int | None:
    """Return the position of the table that has a sheet's or file's name, or `data_2`."""
    name = name.lower()
    if name != "data":  # `data` is always the first table, even if a later sheet has that name.
        for position, table in enumerate(tables):
            if (
                name == (table.label or "").lower()
                or f"file {name}" == (table.source or "").lower()
            ):
                return position
    if match := _NUMBERED_TABLE.fullmatch(name):
        position = int(match[1] or 1) - 1
        return position if 0 <= position < len(tables) else None
    return None


class _Worker:
    """A worker process, and the watchdog that kills it at a limit."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            # -P prevents a file in the working folder from being imported in place of a library.
            [sys.executable, "-P", "-c", _WORKER_SCRIPT, *filter(None, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C should reach the application and not the worker.
            creationflags=_WINDOWS_FLAGS,
        )
        # Importing it here overlaps the import with the worker's start.
        import psutil  # type: ignore[import-untyped]

        self._psutil = psutil
        self._interpreter: Any = None
        """The process that does the work. In a venv on Windows, `_process` only launches it."""
        self._parent_pid = os.getpid()
        self._last_used = self._deadline = time.monotonic()
        self._limit_error: TableError | None = None

    def is_reusable(self) -> bool:
        """Return whether the worker is alive, not about to exit, and not inherited by a fork."""
        is_recent = time.monotonic() - self._last_used < IDLE_SECONDS - 10
        return self._parent_pid == os.getpid() and is_recent and self._process.poll() is None

    def memory_bytes(self) -> int:
        with suppress(self._psutil.Error):
            return int(self._interpreter.memory_info().rss) if self._interpreter else 0
        return 0

    def send(self, request: Request, files: Sequence[Payload]) -> Any:
        """Send a request with its files, and return the worker's reply."""
        stdin, stdout = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        self._deadline = time.monotonic() + SEND_TIMEOUT_SECONDS
        done = threading.Event()
        watchdog = threading.Thread(target=self._watch, args=(request.limits, done), daemon=True)
        watchdog.start()
        try:
            self._interpreter = self._interpreter or self._psutil.Process(pickle.load(stdout))
            for message in _messages(request, files):
                pickle.dump(message, stdin)
            stdin.flush()
            self._deadline = time.monotonic() + request.limits.seconds
            return pickle.load(stdout)
        except (OSError, EOFError, pickle.UnpicklingError, self._psutil.NoSuchProcess) as error:
            # Windows reports a broken pipe as EINVAL.
            if isinstance(error, OSError) and error.errno not in (errno.EPIPE, errno.EINVAL):
                raise
            raise self._limit_error or self._crash_error(request.limits) from None
        finally:
            done.set()
            watchdog.join()
            self._last_used = time.monotonic()

    def stop(self) -> None:
        """Kill the worker, unless it belongs to the process that this one was forked from."""
        if self._parent_pid == os.getpid():
            self._kill()
            with suppress(OSError), self._process:  # Leaving the block closes the pipes.
                pass

    def _kill(self) -> None:
        if self._interpreter:
            with suppress(self._psutil.Error):
                self._interpreter.kill()
        self._process.kill()
        self._process.wait()

    def _watch(self, limits: JobLimits, done: threading.Event) -> None:
        while not done.wait(0.01):
            if time.monotonic() > self._deadline:
                self._limit_error = limits.timeout_error()
            elif self.memory_bytes() > limits.megabytes * 1_000_000:
                self._limit_error = limits.memory_error()
            if self._limit_error:
                self._kill()
                return

    def _crash_error(self, limits: JobLimits) -> HiveMemError:
        # The worker redirects stderr once it has started, so any output is a startup error.
        stderr = cast(IO[bytes], self._process.stderr).read().decode(errors="replace").strip()
        if stderr and self._process.wait() == 1:
            reason = stderr.rpartition("\n")[2]
            return HiveMemError(f"the process that runs SQL could not start: {reason}")
        return limits.stopped_error(f"by the system (status {self._process.wait()})")


_idle_workers: list[_Worker] = []
_slots, _slots_by_user = KeyedSemaphore(MAX_WORKERS), KeyedSemaphore(MAX_WORKERS_PER_USER)


def _run_job(
    job: Job, arguments: tuple[Any, ...], files: Sequence[Payload], limits: JobLimits
) -> Any:
    """Run a job in a worker. Return its reply, or raise `TableError`."""
    from langchain_hivemem.core.scope import Scope  # The worker starts faster without it.

    scope = Scope.current()
    user = (scope.tenant_id, scope.user_id or scope.thread_id)
    with _slots_by_user.hold(user), _slots.hold():
        worker = _acquire_worker()
        try:
            reply = worker.send(Request(job, arguments, limits, len(files)), files)
        except BaseException:
            worker.stop()
            raise
        _release_worker(worker)
    if isinstance(reply, TableError):
        raise reply
    return reply


def _acquire_worker() -> _Worker:
    # Another thread may empty the list at any moment, so pop from it without checking first.
    with suppress(IndexError):
        while not (worker := _idle_workers.pop()).is_reusable():
            worker.stop()
        return worker
    return _Worker()


def _release_worker(worker: _Worker) -> None:
    if worker.memory_bytes() > _MAX_IDLE_WORKER_BYTES:
        # A new worker frees that memory, and is ready for the next request.
        worker.stop()
        _idle_workers.append(_Worker())
    else:
        _idle_workers.append(worker)


@atexit.register
def stop_idle_workers() -> None:
    with suppress(IndexError):
        while True:
            _idle_workers.pop().stop()


def _messages(request: Request, files: Sequence[Payload]) -> Iterator[object]:
    """Yield the request, and then each file as pieces of bytes followed by None."""
    yield request
    for content in files:
        for part in [content] if isinstance(content, str | bytes) else content:
            for start in range(0, len(part), _PIECE_SIZE):
                piece = part[start : start + _PIECE_SIZE]
                yield piece.encode(errors="replace") if isinstance(piece, str) else bytes(piece)
        yield None
