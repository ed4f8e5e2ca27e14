"""Running a query in a process of its own.

DuckDB's own limits on time and memory are soft, so only a process that can be ended holds them.
"""

import pickle
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from langchain_hivemem.errors import ArgumentError, HiveMemError
from langchain_hivemem.tables.grid import TableError

OUT_OF_TIME, OUT_OF_MEMORY = 71, 72
_MAX_QUERY_CHARACTERS = 100_000
# Not `multiprocessing`, which would run a script that has no `__main__` guard a second time.
_START = (
    "import sys; sys.path += sys.argv[1:];from langchain_hivemem.tables.worker import main; main()"
)


@dataclass(frozen=True)
class Limits:
    load_seconds: float = 300
    query_seconds: float = 20
    megabytes: int = 2000
    rows: int = 1_000_000
    result_megabytes: int = 200


LIMITS = Limits()


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    rows: list[tuple[Any, ...]]
    doubts: list[str]


def run_query(text: str, query: str) -> Answer:
    """Answer one SELECT over `text` as the table `data`, or raise `TableError`."""
    if not isinstance(query, str) or not 0 < len(query.strip()) <= _MAX_QUERY_CHARACTERS:
        raise ArgumentError(
            f"query must be one SELECT of at most {_MAX_QUERY_CHARACTERS:,} characters, "
            "such as SELECT count(*) FROM data"
        )
    try:
        done = subprocess.run(
            # -P keeps a file in the working folder from being imported in place of a library.
            [sys.executable, "-P", "-c", _START, *filter(None, sys.path)],
            input=pickle.dumps((text, query, LIMITS)),
            capture_output=True,
            timeout=LIMITS.load_seconds + LIMITS.query_seconds + 10,
        )
    except subprocess.TimeoutExpired:
        raise stopped(OUT_OF_TIME, LIMITS) from None
    if done.returncode == 1:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise HiveMemError(f"the process that runs SQL could not start: {reason}")
    if done.returncode:
        raise stopped(done.returncode, LIMITS)
    reply: Answer | TableError = pickle.loads(done.stdout)
    if isinstance(reply, TableError):
        raise reply
    return reply


def stopped(status: int, limits: Limits) -> TableError:
    cause = {
        OUT_OF_TIME: f"at its limit of {limits.query_seconds:g} seconds",
        OUT_OF_MEMORY: f"at its limit of {limits.megabytes:,} MB of memory",
    }.get(status, f"by the system (status {status})")
    message = f"the query was stopped {cause}; filter or aggregate sooner, and avoid cross joins"
    return TableError(message, discreet=message)
