"""A confined DuckDB, and the temporary files that are all it can open."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from langchain_hivemem.tables.schema import literal

PIECE = 1 << 20
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "temp_directory": "",  # Nothing spills to disk.
    "enable_external_file_cache": False,  # One path holds one sheet after another.
    "threads": min(os.cpu_count() or 1, 8),  # Each has buffers of its own.
}

Connection = duckdb.DuckDBPyConnection


@dataclass(frozen=True)
class Workspace:
    connection: Connection
    source: Path
    """The content. Readers cut it down to its rows."""
    rewritten: Path
    """The rows in a regular form, if DuckDB cannot read them as they are."""
    typed: Path
    """The table that was made last, as Parquet."""


def connect() -> Connection:
    connection = duckdb.connect(config=_SETTINGS)
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def confine(connection: Connection, files: list[Path], megabytes: int) -> None:
    """Leave a connection no network and no file but these, for good."""
    connection.execute(
        f"SET memory_limit = '{megabytes}MB';"
        f"SET allowed_paths = [{', '.join(map(path_sql, files))}];"
        "SET enable_external_access = false; SET lock_configuration = true"
    )


def path_sql(file: Path) -> str:
    return literal(str(file))


@contextmanager
def temporary_file(folder: str | None) -> Iterator[Path]:
    """Give an empty file. With no folder it is in memory, and cannot outlive the process."""
    # DuckDB knows a file in memory by its name, so two of one name would both be allowed.
    name = os.urandom(16).hex()
    if folder:
        file = Path(folder, name)
        file.touch()
        try:
            yield file
        finally:
            file.unlink(missing_ok=True)
    else:
        with os.fdopen(os.memfd_create(name), "rb") as held:
            yield Path(f"/proc/self/fd/{held.fileno()}")


@contextmanager
def mapped(file: Path) -> Iterator[mmap.mmap | bytes]:
    if not file.stat().st_size:
        yield b""
        return
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def cut(file: Path, start: int, end: int) -> None:
    """Keep only a range of a file's bytes, without making a copy of it."""
    with file.open("r+b") as opened:
        for at in range(start, end, PIECE) if start else ():
            opened.seek(at)
            piece = opened.read(PIECE)
            opened.seek(at - start)
            opened.write(piece)
        opened.truncate(max(end - start, 0))
