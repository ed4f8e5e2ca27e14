"""The worker's DuckDB connection, and the temporary files that are the only files it can open."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from langchain_hivemem.tables.schema import sql_literal

Connection = duckdb.DuckDBPyConnection

PIECE_SIZE = 1 << 20
"""The amount of a large file that is read or copied at a time."""

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "temp_directory": "",  # DuckDB must not spill content to disk.
    "enable_external_file_cache": False,  # Every sheet of a workbook is written to the same path.
    "threads": min(os.cpu_count() or 1, 8),  # Each thread needs memory for its own buffers.
}


@dataclass(frozen=True)
class Workspace:
    """The connection and the files that one parse job uses."""

    connection: Connection
    source: Path
    """The content. Readers trim this file so that only the rows remain."""
    rewritten: Path
    """The rows in a regular format, when DuckDB cannot read the source directly."""
    output: Path
    """The most recently parsed table, as Parquet."""


def connect() -> Connection:
    connection = duckdb.connect(config=_SETTINGS)
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def confine(connection: Connection, files: list[Path], megabytes: int) -> None:
    """Permanently block a connection's access to the network and to all files except `files`."""
    connection.execute(
        f"SET memory_limit = '{megabytes}MB';"
        f"SET allowed_paths = [{', '.join(map(path_sql, files))}];"
        "SET enable_external_access = false; SET lock_configuration = true"
    )


def path_sql(path: Path) -> str:
    return sql_literal(str(path))


@contextmanager
def temporary_file(folder: Path | None) -> Iterator[Path]:
    """Create an empty file. Without a folder it is in memory, and disappears with the process."""
    # DuckDB identifies an in-memory file by its name, so it would allow two files with one name.
    name = os.urandom(16).hex()
    if folder:
        path = folder / name
        path.touch()
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)
    else:
        with os.fdopen(os.memfd_create(name), "rb") as file:
            yield Path(f"/proc/self/fd/{file.fileno()}")


@contextmanager
def memory_map(path: Path) -> Iterator[mmap.mmap | bytes]:
    """Map a file into memory for reading. An empty file, which cannot be mapped, gives `b""`."""
    if not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def trim_file(path: Path, start: int, end: int) -> None:
    """Reduce a file to a range of its bytes, in place."""
    with path.open("r+b") as file:
        if start:
            for offset in range(start, end, PIECE_SIZE):
                file.seek(offset)
                piece = file.read(PIECE_SIZE)
                file.seek(offset - start)
                file.write(piece)
        file.truncate(max(end - start, 0))
