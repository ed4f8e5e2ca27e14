"""The confined process, as the one that starts it sees it.

DuckDB's own limits on time and memory are soft, and the readers of files have none, so only a
process that can be ended holds them. Starting one takes longer than most queries, so a process
that has answered waits a minute for the next request. It keeps nothing of the last one.

Parsing content once, in the confined process, into typed tables and readable text.

Answering a query: finding the tables that it names, and handing them to the confined process.
"""

import atexit
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, cast

from langchain_hivemem.errors import ArgumentError, HiveMemError
from langchain_hivemem.tables.schema import Outline, Parsed, Table, TableError, as_typed, refusal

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


PARSE_LIMITS = JobLimits(
    seconds=120,
    megabytes=2000,
    message="it is damaged or too large to read: reading it was stopped {}",
)


def parse(content: Content, media_type: str) -> Parsed:
    """Parse text or a file, whole or in pieces. Raise `TableError` rather than misread it."""
    parsed: Parsed = run("parse", (media_type,), [content], PARSE_LIMITS)
    return parsed


_MAX_QUERY_CHARACTERS = 100_000
_MAX_HANDLES = 100
_NUMBERED = re.compile(r"data(?:_(\d{1,4}))?")
_TRY_LINES = "Any text can be queried as the table lines (number, text)."


@dataclass(frozen=True)
class QueryLimits:
    query_seconds: float = 20
    megabytes: int = 2000
    rows: int = 1_000_000
    result_megabytes: int = 200


QUERY_LIMITS = QueryLimits()


@dataclass(frozen=True)
class TableSource:
    """An artifact as a query sees it. Each part is asked for only if the query needs it."""

    outline: Callable[[], Outline]
    table: Callable[[int], Content]
    """Gives the Parquet of the table at a position in the outline."""
    text: Callable[[], Content]


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    rows: list[tuple[Any, ...]]
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class View:
    """What the confined process makes of one file: a table, or lines if there is none."""

    name: str
    table: Table | None = None


def answer_query(
    query: str, source: TableSource, open_handle: Callable[[str], TableSource]
) -> Answer:
    """Answer one SELECT over the tables of `source` and of other handles, or raise `TableError`."""
    # The confined process imports this module, and starts sooner without the formats.
    from langchain_hivemem.tables.formats import strip_code_fence

    if not isinstance(query, str) or not 0 < len(query.strip()) <= _MAX_QUERY_CHARACTERS:
        raise ArgumentError(
            f"query must be one SELECT of at most {_MAX_QUERY_CHARACTERS:,} characters, "
            "such as SELECT count(*) FROM data"
        )
    query = as_typed(strip_code_fence(query))
    limits = JobLimits(
        QUERY_LIMITS.query_seconds,
        QUERY_LIMITS.megabytes,
        "the query was stopped {}; filter or aggregate sooner, and avoid cross joins",
    )
    names: list[str] = run("names", (query,), [], limits)
    handles = [name for name in names if name.lower().startswith("hive://")]
    if len(handles) > _MAX_HANDLES:
        raise refusal(f"a query can name at most {_MAX_HANDLES} handles")
    others = {handle: open_handle(handle) for handle in handles}
    own = [name for name in names if name not in others]
    views, files = _own_views(own, source, is_alone=not others)
    for handle, other in others.items():
        views.append(View(handle, _tables(other, f"{handle}: ")[0]))
        files.append(other.table(0))
    answer: Answer = run("answer", (query, views, QUERY_LIMITS), files, limits)
    return answer


def _own_views(
    names: list[str], source: TableSource, *, is_alone: bool
) -> tuple[list[View], list[Content]]:
    views, files = [], []
    if lines := [name for name in names if name.lower() == "lines"]:
        views.append(View("lines"))
        files.append(source.text())
    names = [name for name in names if name not in lines]
    if not names and (lines or not is_alone):
        return views, files
    tables = _tables(source)
    positions = {name: _position(name, tables) for name in names}
    if not names or None in positions.values():
        # Such as SHOW TABLES, or a name that is mistyped, for which DuckDB offers the nearest.
        positions = {
            table.label if at and table.label else table.name: at for at, table in enumerate(tables)
        } | positions
    for name, position in {name.lower(): (name, at) for name, at in positions.items()}.values():
        if position is not None:
            views.append(View(name, tables[position]))
            files.append(source.table(position))
    return views, files


def _tables(source: TableSource, prefix: str = "") -> list[Table]:
    try:
        tables = source.outline().tables
    except TableError as error:
        # Only the readers of text quote it. A damaged file has no lines either.
        hint = f". {_TRY_LINES}" if str(error) != error.safe_message and not prefix else ""
        raise TableError(
            f"{prefix}{error}{hint}", safe_message=prefix + error.safe_message
        ) from None
    if not tables:
        raise refusal(f"{prefix}it holds no table. {_TRY_LINES}")
    return tables


def _position(name: str, tables: list[Table]) -> int | None:
    for position, table in enumerate(tables):
        if table.label and table.label.lower() == name.lower() != "data":
            return position
    if numbered := _NUMBERED.fullmatch(name.lower()):
        position = int(numbered[1] or 1) - 1
        return position if 0 <= position < len(tables) else None
    return None
