"""The confined process. It does one job at a time, each with a DuckDB of its own.

Running a query, inside the confined process.
"""

import faulthandler
import json
import os
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import duckdb

from langchain_hivemem.tables.client import (
    IDLE_SECONDS,
    SENDING_SECONDS,
    Answer,
    QueryLimits,
    Request,
    View,
)
from langchain_hivemem.tables.schema import (
    Table,
    TableError,
    as_typed,
    distinct_names,
    quoted,
    refusal,
    sql_name,
)
from langchain_hivemem.tables.workspace import (
    PIECE,
    Connection,
    Workspace,
    confine,
    connect,
    path_sql,
    temporary_file,
)


def main() -> None:
    # DuckDB's Python client imports these if it can, which takes longer than most queries.
    sys.modules.update(dict.fromkeys(("numpy", "pandas", "pyarrow", "polars")))  # type: ignore[arg-type]
    connection = connect()
    # Nothing that a library prints may pass for a reply, which is unpickled.
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    while True:
        _end_after(IDLE_SECONDS)
        if not requests.peek(1):
            os._exit(0)
        _end_after(SENDING_SECONDS)
        request: Request = pickle.load(requests)
        with ExitStack() as stack:
            files = [_receive(requests, request, stack) for _ in range(request.files)]
            _end_after(request.limits.seconds + 5)
            reply = _reply(connection, request, files, stack)
        pickle.dump(reply, replies)
        replies.flush()
        del reply
        if request.job != "names":  # That one runs nothing, and reads no content.
            connection = connect()
        del request


def _end_after(seconds: float) -> None:
    """End even if the process that watches this one is gone, and a library holds the GIL."""
    faulthandler.dump_traceback_later(seconds, exit=True)


def _receive(requests: IO[bytes], request: Request, stack: ExitStack) -> Path:
    file = stack.enter_context(temporary_file(request.folder))
    with file.open("wb") as opened:
        opened.writelines(iter(lambda: pickle.load(requests), None))
    return file


def _reply(connection: Connection, request: Request, files: list[Path], stack: ExitStack) -> object:
    try:
        if request.job == "names":
            return table_names(connection, *request.arguments)
        with connection:
            if request.job == "answer":
                return answer(connection, files, *request.arguments)
            from langchain_hivemem.tables.readers import read

            files += [stack.enter_context(temporary_file(request.folder)) for _ in range(2)]
            confine(connection, files, request.limits.megabytes)
            return read(Workspace(connection, *files), *request.arguments)
    except TableError as error:
        return error.with_traceback(None)
    except (MemoryError, duckdb.OutOfMemoryException):
        return request.limits.out_of_memory()
    except Exception as error:
        what = "it cannot be read" if request.job == "parse" else "the query failed"
        return TableError(f"{what}: {brief(error)}", safe_message=what)


def table_names(connection: Connection, query: str) -> list[str]:
    """Return the tables that a query names and does not define. It is parsed, and not run."""
    try:
        statements = connection.extract_statements(query)
    except duckdb.Error as error:
        is_bare = re.search(r"""(?<!['"])hive://""", query)
        raise refusal(brief(error) + ". Put a handle in quotes." * bool(is_bare)) from None
    if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
        raise refusal(
            "only one SELECT statement is allowed, over the table data; a PIVOT needs IN (...)"
        )
    [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    return list({name.lower(): name for name in _named(json.loads(tree), frozenset())}.values())


def _named(node: Any, defined: frozenset[str]) -> Iterator[str]:
    if isinstance(node, list):
        for child in node:
            yield from _named(child, defined)
    elif isinstance(node, dict):
        # In `WITH data AS (FROM data ...)`, the inner one is the artifact's.
        for entry in node.get("cte_map", {}).get("map", ()):
            yield from _named(entry["value"], defined)
            defined |= {entry["key"].lower()}
        if node.get("type") == "RECURSIVE_CTE_NODE":
            defined |= {node["cte_name"].lower()}
        if node.get("type") == "BASE_TABLE" and node["table_name"].lower() not in defined:
            yield node["table_name"]
        yield from _named([child for key, child in node.items() if key != "cte_map"], defined)


def answer(
    connection: Connection, files: list[Path], query: str, views: list[View], limits: QueryLimits
) -> Answer:
    confine(connection, files, limits.megabytes)
    for view, file in zip(views, files, strict=True):
        rows = _table(view.table, file) if view.table else _lines(connection, file)
        connection.execute(f"CREATE VIEW {quoted(view.name)} AS {rows}")
    if "to_number" in query.lower():
        from langchain_hivemem.tables.cells import to_number_macro

        connection.execute(to_number_macro())
    # A DELETE inside WITH passes for a SELECT; the read-only transaction is what stops it.
    connection.execute("BEGIN TRANSACTION READ ONLY")
    try:
        found = connection.execute(query).fetchmany(limits.rows + 1)
    except duckdb.OutOfMemoryException:
        raise
    except duckdb.Error as error:
        notes = _notes(views, query, doubts_only=False)
        if "Table with name" in str(error):
            notes = [f"Its tables are {', '.join(sql_name(view.name) for view in views)}."[:400]]
        raise _explained(error, notes) from None
    if len(found) > limits.rows:
        raise refusal(f"the result has more than {limits.rows:,} rows; aggregate, or add a LIMIT")
    names = distinct_names([column[0] for column in connection.description])
    found = [tuple(map(_plain, row)) for row in found]
    if len(pickle.dumps(found)) > limits.result_megabytes * 1_000_000:
        raise refusal(f"the result is over {limits.result_megabytes} MB; select less")
    return Answer(names, found, _notes(views, query, doubts_only=True))


def _table(table: Table, file: Path) -> str:
    values = (
        (f"CAST(#{position} AS {column.type})" if "HUGEINT" in column.type else f"#{position}")
        + f" AS {quoted(name)}"
        for position, (name, column) in enumerate(table.columns.items(), 1)
    )
    return f"SELECT {', '.join(values)} FROM read_parquet({path_sql(file)})"


def _lines(connection: Connection, file: Path) -> str:
    """Load text in blocks of whole lines, and return the SQL that splits them."""
    connection.execute("CREATE SCHEMA loaded; CREATE TABLE loaded.text (first BIGINT, block TEXT)")
    first = 1
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        while block := text.read(PIECE) + text.readline():
            block = as_typed(block.removesuffix("\n"))
            connection.execute("INSERT INTO loaded.text VALUES (?, ?)", [first, block])
            first += block.count("\n") + 1
    file.write_bytes(b"")
    return (
        "SELECT unnest(range(first, first + len(texts))) AS number, unnest(texts) AS text"
        " FROM (SELECT first, string_split(block, chr(10)) AS texts FROM loaded.text)"
    )


def _notes(views: list[View], query: str, *, doubts_only: bool) -> list[str]:
    tables = {view.name: view.table for view in views if view.table}
    return [
        f"In {sql_name(name)}: {note}" if len(tables) > 1 else note
        for name, table in tables.items()
        for note in (table.doubts(query) if doubts_only else table.notes(query))
    ]


def _explained(error: duckdb.Error, notes: list[str]) -> TableError:
    if isinstance(error, duckdb.PermissionException):
        return refusal(
            "a query can read only the table data, its other tables, lines, and another handle "
            "as FROM 'hive://…': no file, URL or extension"
        )
    kind = type(error).__name__.removesuffix("Exception").lower()
    return TableError(
        " ".join([brief(error), *notes]),
        safe_message=f"the query failed with a {kind} error; check its column names and types",
    )


def brief(error: BaseException) -> str:
    message = re.split(r"\n\s*(?:LINE \d+:|Candidate functions:)", str(error))[0]
    return " ".join(message.split())[:400]


def _plain(value: Any) -> Any:
    """Return a result's value with floats for decimals, as JSON and plotting libraries expect."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return float(value) if isinstance(value, Decimal) else value
