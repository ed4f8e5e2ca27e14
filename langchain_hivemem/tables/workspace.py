"""The worker's DuckDB connection, and the files in memory that are the only files it can open.

Content may come from an encrypted location, so it is never written to a disk. DuckDB reads these
files through fsspec, because macOS and Windows have no path for a file that is only in memory.
"""

import io
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import duckdb
from fsspec import AbstractFileSystem  # type: ignore[import-untyped]

from langchain_hivemem.tables.schema import sql_literal

Connection = duckdb.DuckDBPyConnection

_PROTOCOL = "workspace"
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "temp_directory": "",  # DuckDB must not spill content to disk.
    "enable_external_file_cache": False,  # Every sheet of a workbook is written to the same path.
    "threads": min(os.cpu_count() or 1, 8),  # Each thread needs memory for its own buffers.
}


class _Buffer(io.BytesIO):
    def close(self) -> None:
        """Keep the content, which is read after its writer has closed the file."""


class MemoryFile:
    """A file that exists only in memory. DuckDB can open it once it is given to `confine`."""

    def __init__(self, data: bytes = b"") -> None:
        self.path = f"{_PROTOCOL}://{os.urandom(16).hex()}"
        self._buffer = _Buffer(data)

    @property
    def path_sql(self) -> str:
        return sql_literal(self.path)

    @property
    def data(self) -> bytes:
        """The content. `BytesIO` shares it, so neither getting nor setting it makes a copy."""
        return self._buffer.getvalue()

    @data.setter
    def data(self, data: bytes) -> None:
        self._buffer = _Buffer(data)

    def reader(self) -> io.BytesIO:
        return io.BytesIO(self.data)

    def writer(self) -> io.BytesIO:
        """Empty the file, and open it for writing."""
        self._buffer = _Buffer()
        return self._buffer


class _FileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The files of one job. fsspec's own `MemoryFileSystem` gives all readers one position."""

    protocol = _PROTOCOL
    cachable = False  # fsspec would keep the instance, and its content, after the job.

    def __init__(self, files: list[MemoryFile]) -> None:
        super().__init__()
        self._files = {self._strip_protocol(file.path): file for file in files}

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        name = self._strip_protocol(path)
        return {"name": name, "type": "file", "size": len(self._files[name].data)}

    def modified(self, path: str) -> datetime:
        return datetime.now(UTC)

    def _open(self, path: str, mode: str = "rb", **kwargs: Any) -> io.BytesIO:
        return self._files[path].reader() if mode == "rb" else self._files[path].writer()


@dataclass(frozen=True)
class Workspace:
    """The connection and the files that one parse job uses."""

    connection: Connection
    source: MemoryFile
    """The content. Readers trim this file so that only the rows remain."""
    rewritten: MemoryFile
    """The rows in a regular format, when DuckDB cannot read the source directly."""
    output: MemoryFile
    """The most recently parsed table, as Parquet."""


def connect() -> Connection:
    connection = duckdb.connect(config=_SETTINGS)
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def confine(connection: Connection, files: list[MemoryFile], megabytes: int) -> None:
    """Permanently block a connection's access to the network and to all files except `files`."""
    connection.register_filesystem(_FileSystem(files))
    connection.execute(
        f"SET memory_limit = '{megabytes}MB';"
        f"SET allowed_paths = [{', '.join(file.path_sql for file in files)}];"
        "SET enable_external_access = false; SET lock_configuration = true"
    )
