"""The confined worker process: its request loop, and the code that runs a query.

The worker runs one job at a time. Each job that reads content gets a new DuckDB connection.
"""

import faulthandler
import io
import json
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import IO, Any

import duckdb

from langchain_hivemem.tables.client import (
    IDLE_SECONDS,
    SEND_TIMEOUT_SECONDS,
    Answer,
    QueryLimits,
    Request,
    View,
)
from langchain_hivemem.tables.schema import (
    Table,
    TableError,
    distinct_names,
    normalize_text,
    quote_name,
    safe_error,
    sql_name,
)
from langchain_hivemem.tables.workspace import Connection, MemoryFile, Workspace, confine, connect

_BLOCK_CHARACTERS = 1 << 20


def main() -> None:
    """Answer requests from stdin, until it is closed or no request arrives for a minute."""
    # DuckDB's Python client imports these if it can, which takes longer than most queries.
    sys.modules.update(dict.fromkeys(("numpy", "pandas", "pyarrow", "polars")))  # type: ignore[arg-type]
    connection = connect()
    # The client unpickles replies, so text that a library prints must never reach that pipe.
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    pickle.dump(os.getpid(), replies)
    replies.flush()
    while True:
        _exit_after(IDLE_SECONDS)
        if not requests.peek(1):
            os._exit(0)
        _exit_after(SEND_TIMEOUT_SECONDS)
        request: Request = pickle.load(requests)
        files = [_receive_file(requests) for _ in range(request.file_count)]
        _exit_after(request.limits.seconds + 5)
        reply = _handle_request(connection, request, files)
        del files  # The client checks the worker's memory as soon as it has the reply.
        pickle.dump(reply, replies)
        replies.flush()
        del reply
        if request.job != "table_names":  # That job runs no query and reads no content.
            connection = connect()
        del request


def _exit_after(seconds: float) -> None:
    """Set an exit timer, which works even if the parent is gone and a library holds the GIL."""
    faulthandler.dump_traceback_later(seconds, exit=True)


def _receive_file(requests: IO[bytes]) -> MemoryFile:
    file = MemoryFile()
    file.writer().writelines(iter(lambda: pickle.load(requests), None))
    return file


def _handle_request(connection: Connection, request: Request, files: list[MemoryFile]) -> object:
    """Return a job's result, or the `TableError` that the client should raise."""
    try:
        if request.job == "table_names":
            return _table_names(connection, *request.arguments)
        with connection:
            if request.job == "query":
                return _run_query(connection, files, *request.arguments)
            # The readers are imported late, because a query does not need them.
            from langchain_hivemem.tables.readers import read

            [source], rewritten, output = files, MemoryFile(), MemoryFile()
            confine(connection, [source, rewritten, output], request.limits.megabytes)
            return read(Workspace(connection, source, rewritten, output), *request.arguments)
    except TableError as error:
        # The original's traceback and context would keep the content in memory.
        return TableError(str(error), safe_message=error.safe_message)
    except (MemoryError, duckdb.OutOfMemoryException):
        return request.limits.memory_error()
    except Exception as error:
        summary = "it cannot be read" if request.job == "parse" else "the query failed"
        return TableError(f"{summary}: {_short_message(error)}", safe_message=summary)


def _table_names(connection: Connection, query: str) -> list[str]:
    """Return the tables that a query reads and does not define itself, without running it."""
    try:
        statements = connection.extract_statements(query)
    except duckdb.Error as error:
        has_unquoted_handle = re.search(r"""(?<!['"])hive://""", query)
        hint = ". Put a handle in quotes." if has_unquoted_handle else ""
        raise safe_error(_short_message(error) + hint) from None
    if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
        raise safe_error(
            "only one SELECT statement is allowed, over the table data; a PIVOT needs IN (...)"
        )
    [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    names = _referenced_tables(json.loads(tree), frozenset())
    return list({name.lower(): name for name in names}.values())


def _referenced_tables(node: Any, cte_names: frozenset[str]) -> Iterator[str]:
    """Yield the table names in a syntax tree, except those that a WITH clause has defined."""
    if isinstance(node, list):
        for child in node:
            yield from _referenced_tables(child, cte_names)
    elif isinstance(node, dict):
        # In `WITH data AS (FROM data ...)`, the inner name refers to the artifact's table.
        for cte in node.get("cte_map", {}).get("map", ()):
            yield from _referenced_tables(cte["value"], cte_names)
            cte_names |= {cte["key"].lower()}
        if node.get("type") == "RECURSIVE_CTE_NODE":
            cte_names |= {node["cte_name"].lower()}
        if node.get("type") == "BASE_TABLE" and node["table_name"].lower() not in cte_names:
            yield node["table_name"]
        children = [child for key, child in node.items() if key != "cte_map"]
        yield from _referenced_tables(children, cte_names)


def _run_query(
    connection: Connection,
    files: list[MemoryFile],
    query: str,
    views: list[View],
    limits: QueryLimits,
) -> Answer:
    confine(connection, files, limits.megabytes)
    for view, file in zip(views, files, strict=True):
        select = _table_sql(view.table, file) if view.table else _load_lines(connection, file)
        connection.execute(f"CREATE VIEW {quote_name(view.name)} AS {select}")
    if "to_number" in query.lower():
        from langchain_hivemem.tables.cells import to_number_macro  # It is slow to import.

        connection.execute(to_number_macro())
    # DuckDB classifies a DELETE inside WITH as a SELECT. The read-only transaction rejects it.
    connection.execute("BEGIN TRANSACTION READ ONLY")
    try:
        rows = connection.execute(query).fetchmany(limits.rows + 1)
    except duckdb.OutOfMemoryException:
        raise
    except duckdb.Error as error:
        raise _query_error(error, query, views) from None
    if len(rows) > limits.rows:
        raise safe_error(
            f"the result has more than {limits.rows:,} rows; aggregate, or add a LIMIT"
        )
    names = distinct_names([column[0] for column in connection.description])
    rows = [tuple(map(_decimals_to_floats, row)) for row in rows]
    if len(pickle.dumps(rows)) > limits.result_megabytes * 1_000_000:
        raise safe_error(f"the result is over {limits.result_megabytes} MB; select less")
    return Answer(names, rows, _notes(views, query, Table.doubts), _notes(views, query, _remarks))


def _table_sql(table: Table, file: MemoryFile) -> str:
    """Return the SELECT that reads a Parquet file with the table's column names and types."""
    columns = []
    for position, (name, column) in enumerate(table.columns.items(), 1):
        value = f"#{position}"
        if "HUGEINT" in column.type:  # Parquet stores it as a decimal.
            value = f"CAST({value} AS {column.type})"
        columns.append(f"{value} AS {quote_name(name)}")
    return f"SELECT {', '.join(columns)} FROM read_parquet({file.path_sql})"


def _load_lines(connection: Connection, file: MemoryFile) -> str:
    """Load a text file in blocks of whole lines, and return the SELECT that splits the blocks."""
    connection.execute("CREATE SCHEMA loaded; CREATE TABLE loaded.text (first BIGINT, block TEXT)")
    first_line = 1
    with io.TextIOWrapper(file.reader(), encoding="utf-8-sig", errors="replace") as text:
        while block := text.read(_BLOCK_CHARACTERS) + text.readline():
            block = normalize_text(block.removesuffix("\n"))
            connection.execute("INSERT INTO loaded.text VALUES (?, ?)", [first_line, block])
            first_line += block.count("\n") + 1
    file.data = b""  # DuckDB has its own copy.
    return (
        "SELECT unnest(range(first, first + len(texts))) AS number, unnest(texts) AS text"
        " FROM (SELECT first, string_split(block, chr(10)) AS texts FROM loaded.text)"
    )


def _notes(views: list[View], query: str, notes_of: Callable[[Table, str], list[str]]) -> list[str]:
    """Return the notes of every view. If there are several tables, each note names its table."""
    tables = {view.name: view.table for view in views if view.table}
    return [
        f"In {sql_name(name)}: {note}" if len(tables) > 1 else note
        for name, table in tables.items()
        for note in notes_of(table, query)
    ]


def _remarks(table: Table, query: str) -> list[str]:
    """Return a table's units, and its layout unless it is `data`, whose preview has shown that."""
    layout = [table.layout] if table.layout and table.name != "data" else []
    return [*layout, *table.unit_notes(query)]


def _query_error(error: duckdb.Error, query: str, views: list[View]) -> TableError:
    """Return DuckDB's error with the notes that help to fix the query."""
    if isinstance(error, duckdb.PermissionException):
        return safe_error(
            "a query can read only the table data, its other tables, lines, and another handle "
            "as FROM 'hive://…': no file, URL or extension"
        )
    if "Table with name" in str(error):
        notes = [f"Its tables are {', '.join(sql_name(view.name) for view in views)}."[:400]]
    else:
        notes = _notes(views, query, Table.notes)
    category = type(error).__name__.removesuffix("Exception").lower()
    return TableError(
        " ".join([_short_message(error), *notes]),
        safe_message=f"the query failed with a {category} error; check its column names and types",
    )


def _short_message(error: BaseException) -> str:
    """Return an error as one line, without DuckDB's copy of the query or its list of functions."""
    message = re.split(r"\n\s*(?:LINE \d+:|Candidate functions:)", str(error))[0]
    return " ".join(message.split())[:400]


def _decimals_to_floats(value: Any) -> Any:
    """Replace the decimals in a value with floats, which JSON and plotting libraries expect."""
    if isinstance(value, list):
        return list(map(_decimals_to_floats, value))
    if isinstance(value, dict):
        return {key: _decimals_to_floats(item) for key, item in value.items()}
    return float(value) if isinstance(value, Decimal) else value
