"""The process in which DuckDB runs. It reads one request, answers it and ends."""

import csv
import json
import os
import pickle
import re
import sys
import threading
import time
from decimal import Decimal
from typing import Any

import duckdb
import psutil  # type: ignore[import-untyped]

from langchain_hivemem.conventions.text import printable
from langchain_hivemem.tables.columns import quoted
from langchain_hivemem.tables.grid import TableError, as_typed, distinct_names, unwrapped
from langchain_hivemem.tables.query import (
    OUT_OF_MEMORY,
    OUT_OF_TIME,
    Answer,
    Limits,
    stopped,
)
from langchain_hivemem.tables.table import Table, read_table

# The table arrives as parameters, so DuckDB never has access to a file, not even to spill.
_CONFINED: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "enable_external_access": False,
}


class _Watchdog(threading.Thread):
    """Ends the process at its limits, even if the one that started it is gone."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(daemon=True)
        self._max_bytes = limits.megabytes * 1_000_000
        self.allow(limits.load_seconds)

    def allow(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def run(self) -> None:
        process = psutil.Process()
        while time.monotonic() < self._deadline:
            if process.memory_info().rss > self._max_bytes:
                os._exit(OUT_OF_MEMORY)
            time.sleep(0.01)
        os._exit(OUT_OF_TIME)


def main() -> None:
    # DuckDB's Python client imports these if it can, which takes longer than most queries.
    sys.modules.update(dict.fromkeys(("numpy", "pandas", "pyarrow", "polars")))  # type: ignore[arg-type]
    csv.field_size_limit(2**31 - 1)
    text, query, limits = pickle.load(sys.stdin.buffer)
    watchdog = _Watchdog(limits)
    watchdog.start()
    # Nothing that DuckDB prints may pass for the reply, which is unpickled.
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        replies.write(_reply(text, as_typed(unwrapped(query)), limits, watchdog))
    os._exit(0)


def _reply(text: str, query: str, limits: Limits, watchdog: _Watchdog) -> bytes:
    try:
        reply = pickle.dumps(_answer(text, query, limits, watchdog))
        if len(reply) <= limits.result_megabytes * 1_000_000:
            return reply
        failure = _refusal(f"the result is over {limits.result_megabytes} MB; select less")
    except TableError as error:
        failure = error
    except (MemoryError, duckdb.OutOfMemoryException):
        failure = stopped(OUT_OF_MEMORY, limits)
    except Exception as error:
        failure = TableError(f"the query failed: {_brief(error)}", discreet="the query failed")
    return pickle.dumps(failure)


def _answer(text: str, query: str, limits: Limits, watchdog: _Watchdog) -> Answer:
    connection = duckdb.connect(config=_CONFINED | {"memory_limit": f"{limits.megabytes}MB"})
    _require_one_select(connection, query)
    table = read_table(text)
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    _load(connection, table)
    # A DELETE inside WITH passes for a SELECT; the read-only transaction is what stops it.
    connection.execute("SET lock_configuration = true; BEGIN TRANSACTION READ ONLY")
    watchdog.allow(limits.query_seconds)
    try:
        rows = connection.execute(query).fetchmany(limits.rows + 1)
    except duckdb.OutOfMemoryException:
        raise
    except duckdb.Error as error:
        raise _explained(error, table.notes(query)) from None
    if len(rows) > limits.rows:
        raise _refusal(f"the result has more than {limits.rows:,} rows; aggregate, or add a LIMIT")
    names = distinct_names([column[0] for column in connection.description])
    return Answer(names, [tuple(map(_plain, row)) for row in rows], table.doubts(query))


def _require_one_select(connection: duckdb.DuckDBPyConnection, query: str) -> None:
    try:
        statements = connection.extract_statements(query)
    except duckdb.Error as error:
        raise _refusal(_brief(error)) from None
    if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
        raise _refusal(
            "only one SELECT statement is allowed, over the table data; a PIVOT needs IN (...)"
        )


def _load(connection: duckdb.DuckDBPyConnection, table: Table) -> None:
    columns = table.columns.items()
    definitions = ", ".join(f"{quoted(name)} {column.type}" for name, column in columns)
    connection.execute(f"CREATE TABLE data ({definitions})")
    lists = ", ".join("unnest(from_json_strict(?, ?))" for _ in columns)
    for batch in table.batches():
        parameters = [
            printable(json.dumps(value, ensure_ascii=False))
            for cells, column in zip(batch, table.columns.values(), strict=True)
            for value in (cells, [column.as_text()])
        ]
        connection.execute(f"INSERT INTO data SELECT {lists}", parameters)


def _explained(error: duckdb.Error, notes: list[str]) -> TableError:
    if isinstance(error, duckdb.PermissionException):
        return _refusal("a query can read only the table data: no file, URL or extension")
    kind = type(error).__name__.removesuffix("Exception").lower()
    return TableError(
        " ".join([_brief(error), *notes]),
        discreet=f"the query failed with a {kind} error; check its column names and types",
    )


def _refusal(message: str) -> TableError:
    """Return an error that depends on the query alone, and so can be shown for a sealed table."""
    return TableError(message, discreet=message)


def _brief(error: Exception) -> str:
    message = re.split(r"\n\s*(?:LINE \d+:|Candidate functions:)", str(error))[0]
    return " ".join(message.split())[:400]


def _plain(value: Any) -> Any:
    """Return a result's value with floats for decimals, as JSON and plotting libraries expect."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return float(value) if isinstance(value, Decimal) else value
