"""The confined process. It does one job at a time, each with a DuckDB of its own."""

import faulthandler
import os
import pickle
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import duckdb

from langchain_hivemem.tables.answering import answer, brief, table_names
from langchain_hivemem.tables.errors import TableError
from langchain_hivemem.tables.process import IDLE_SECONDS, SENDING_SECONDS, Request
from langchain_hivemem.tables.workspace import (
    Connection,
    Workspace,
    confine,
    connect,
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
            from langchain_hivemem.tables.readers import read  # A query needs none of the readers.

            files += [stack.enter_context(temporary_file(request.folder)) for _ in range(2)]
            confine(connection, files, request.limits.megabytes)
            return read(Workspace(connection, *files), *request.arguments)
    except TableError as error:
        return error.with_traceback(None)
    except (MemoryError, duckdb.OutOfMemoryException):
        return request.limits.out_of_memory()
    except Exception as error:
        what = "it cannot be read" if request.job == "parse" else "the query failed"
        return TableError(f"{what}: {brief(error)}", discreet=what)
