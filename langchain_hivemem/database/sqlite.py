"""The SQLite backend, for a file in a folder or a database in memory."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar, cast
from urllib.parse import quote

from langchain_hivemem.database.backend import (
    Backend,
    Connection,
    LocationInfo,
    LockTimeout,
    Row,
    placeholders,
)
from langchain_hivemem.errors import StorageError

Result = TypeVar("Result")

FILE_NAME = "hivemem.db"
SIZE = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"

_MIN_VERSION = (3, 34)
_APPLICATION_ID = int.from_bytes(b"Hive")
# Small pages keep the file and its commits small, because each table and index takes at least one
# page and a commit writes whole pages. Even smaller pages would make large values slow.
_PAGE_BYTES = 2048
_WAL_BYTES = 600_000
_BUSY_SECONDS = 60.0
_POLL_SECONDS = 0.002
# A writer that has waited this long asks other processes to pause for `_YIELD_SECONDS`.
_STARVED_SECONDS = 0.05
_YIELD_SECONDS = 0.01
_ADVICE = {
    sqlite3.SQLITE_NOTADB: "move that file away, or choose another location",
    sqlite3.SQLITE_CORRUPT: "restore it from a backup",
    sqlite3.SQLITE_FULL: "free some space; the data that is already saved is safe",
    sqlite3.SQLITE_IOERR: "its disk may be full or failing",
    sqlite3.SQLITE_BUSY: f"another process held it for {_BUSY_SECONDS:.0f} seconds; try again",
}


class SQLite(Backend):
    dialect = "sqlite"
    driver_error = sqlite3.Error
    max_writers = 1
    pool_timeout = 2 * _BUSY_SECONDS

    def __init__(self, folder: Path | None) -> None:
        self._memory_connection: sqlite3.Connection | None = None
        self.folder = folder
        self.name = str(folder / FILE_NAME) if folder else ":memory:"
        self._inode: int | None = None
        self._waiting_file = Path(f"{self.name}-waiting")
        if sqlite3.sqlite_version_info < _MIN_VERSION:
            raise StorageError(
                f"cannot use {self.name}: this Python has SQLite {sqlite3.sqlite_version}, and "
                f"{_MIN_VERSION[0]}.{_MIN_VERSION[1]} or later is needed; use a newer Python "
                "build, or a PostgreSQL location"
            )
        if folder is None:
            self.in_memory, self.max_connections = True, 1
            self._memory_connection = _open(self.name)
            # The index of encrypted threads is such a database, so no sort may spill to disk.
            self._memory_connection.execute("PRAGMA temp_store = MEMORY")

    def __del__(self) -> None:
        if connection := getattr(self, "_memory_connection", None):
            connection.close()

    def connect(self) -> Connection:
        if self._memory_connection:
            return self._memory_connection
        _prepare_folder(Path(self.name).parent)
        connection = _open(self.name)
        try:
            _retry_while_busy(lambda: self._configure(connection))
        except BaseException:
            connection.close()
            raise
        self._inode = self._current_inode()
        return connection

    def begin(
        self, connection: Connection, *, write: bool, lock: str | None, read_format: bool
    ) -> Callable[[], int]:
        if write:
            self.acquire_write_lock(connection, "BEGIN IMMEDIATE")
        else:
            connection.execute("BEGIN")
        # This first read takes the snapshot, so no later statement can fail with SQLITE_BUSY.
        [(version,)] = _retry_while_busy(
            lambda: connection.execute("PRAGMA user_version").fetchall()
        )
        return lambda: int(version) if read_format else 0

    def acquire_write_lock(self, connection: Connection, sql: str) -> None:
        """Run a statement that takes the write lock, letting starved processes go first.

        SQLite has no queue for its lock, so a process that writes in a loop would take it again
        before any other process could. A writer that has waited too long therefore creates a
        "-waiting" file, and other writers pause briefly when they see it. The file is only a hint:
        if a killed process leaves it behind, the cost is one pause.
        """
        if self.in_memory:
            connection.execute(sql)
            return
        has_waiting_file = os.access(self._waiting_file, os.F_OK)
        if has_waiting_file:
            time.sleep(_YIELD_SECONDS)

        def on_starved() -> None:
            nonlocal has_waiting_file
            has_waiting_file = True
            self.create_waiting_file()

        _retry_while_busy(lambda: connection.execute(sql), on_starved)
        if has_waiting_file:
            self.remove_waiting_file()

    def create_waiting_file(self) -> None:
        """Ask the writers in other processes to pause before their next transaction."""
        if not os.access(self._waiting_file, os.F_OK):
            with suppress(OSError):  # Without the file, as on a full disk, waiting is just unfair.
                self._waiting_file.touch()

    def remove_waiting_file(self) -> None:
        with suppress(FileNotFoundError, PermissionError):
            self._waiting_file.unlink()

    def commit(self, connection: Connection) -> None:
        _retry_while_busy(lambda: connection.execute("COMMIT"))

    def roll_back(self, connection: Connection) -> bool:
        try:
            cast(sqlite3.Connection, connection).rollback()
        except sqlite3.Error:
            return False
        return True

    def lock(self, connection: Connection, name: str, *, shared: bool) -> None:
        """Do nothing, because a write already locks the whole database."""

    def bulk_insert(
        self, connection: Connection, table: str, rows: Sequence[Sequence[object]]
    ) -> None:
        connection.executemany(f"INSERT INTO {table} VALUES ({placeholders(len(rows[0]))})", rows)

    def insert_with_next_id(
        self, connection: Connection, table: str, row: Row
    ) -> Callable[[], int]:
        connection.execute("UPDATE counters SET last_id = last_id + 1 WHERE name = ?", [table])
        sql = "SELECT last_id FROM counters WHERE name = ?"
        [(row_id,)] = connection.execute(sql, [table]).fetchall()
        self.bulk_insert(connection, table, [(row_id, *row)])
        return lambda: int(row_id)

    def stored_format(self, connection: Connection) -> int:
        [(application_id, version, has_tables)] = connection.execute(
            "SELECT application_id, user_version, EXISTS (SELECT 1 FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchall()
        if has_tables and application_id != _APPLICATION_ID:
            raise StorageError(
                f"{self.name} is another program's database; move it, or choose another location"
            )
        return int(version)

    def inspect(self) -> LocationInfo:
        if self._current_inode() is None:
            return LocationInfo(format=0, size=0)
        uri = file_uri(Path(self.name), "rw")
        with closing(sqlite3.connect(uri, uri=True, timeout=_BUSY_SECONDS)) as connection:
            version = self.stored_format(connection)
            if version == 0:
                return LocationInfo(format=0, size=0)
            [(size,)] = connection.execute(SIZE).fetchall()
            return LocationInfo(format=version, size=size)

    def apply(self, connection: Connection, scripts: Sequence[str], version: int) -> None:
        for script in scripts:
            for statement in _split_statements(script):  # `executescript` would commit.
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {version}")

    def translate_error(self, error: Exception) -> StorageError:
        advice = _ADVICE.get(_error_code(error))
        error_type = LockTimeout if _error_code(error) == sqlite3.SQLITE_BUSY else StorageError
        return error_type(f"cannot use {self.name}: {error}" + (f"; {advice}" if advice else ""))

    def was_replaced(self) -> bool:
        return self._inode != self._current_inode()

    def _configure(self, connection: Connection) -> None:
        if self.stored_format(connection) == 0:
            connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        # Existing files need this too, because a copy made by `VACUUM INTO` is not in WAL mode.
        connection.execute("PRAGMA journal_mode = WAL").fetchall()
        connection.execute("PRAGMA synchronous = FULL")
        # On macOS, a plain `fsync` leaves the data in the drive's cache. Other systems ignore this.
        connection.execute("PRAGMA fullfsync = ON")
        connection.execute("PRAGMA secure_delete = ON")
        # A short WAL is soon reused, and overwriting a file syncs faster than extending it.
        [(page_bytes,)] = connection.execute("PRAGMA page_size").fetchall()
        connection.execute(f"PRAGMA wal_autocheckpoint = {_WAL_BYTES // page_bytes}").fetchall()
        connection.execute("PRAGMA journal_size_limit = 8388608").fetchall()

    def _current_inode(self) -> int | None:
        if self.folder and os.access(self.name, os.F_OK):
            with suppress(FileNotFoundError):
                return Path(self.name).stat().st_ino
        return None


def file_uri(file: Path, mode: str) -> str:
    """Return the URI that opens an existing database in the mode "ro" or "rw"."""
    # `as_uri` would turn the server of a Windows network path into a host, which SQLite refuses.
    return f"file:{quote(os.fsencode(file))}?mode={mode}"


def _open(name: str) -> sqlite3.Connection:
    # The timeout is 0 because SQLite's own busy handler is unfair, and Ctrl-C cannot interrupt it.
    return sqlite3.connect(name, timeout=0, isolation_level=None, check_same_thread=False)


def _retry_while_busy(
    attempt: Callable[[], Result], on_starved: Callable[[], None] | None = None
) -> Result:
    """Retry while the database is busy. After a long wait, call `on_starved` before each retry."""
    start = time.monotonic()
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            waited = time.monotonic() - start
            if _error_code(error) != sqlite3.SQLITE_BUSY or waited > _BUSY_SECONDS:
                raise
        if on_starved and waited > _STARVED_SECONDS:
            on_starved()
        time.sleep(_POLL_SECONDS)


def _prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        raise StorageError(f"the location {folder} is a file; it must be a folder") from None
    except OSError as error:
        if error.errno is None:  # This is a `TimeoutError` that a signal handler raised.
            raise
        raise StorageError(
            f"cannot create the location {folder}: {error.strerror}; choose a writable folder"
        ) from None
    for path in (folder, folder / FILE_NAME):
        if os.access(path, os.F_OK) and not os.access(path, os.W_OK):
            raise StorageError(
                f"{path} is not writable; change its permissions, or choose another location"
            )


def _error_code(error: Exception) -> int:
    """Return SQLite's primary result code, without the extended code's upper bits."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _split_statements(script: str) -> Iterator[str]:
    statement = ""
    for fragment in script.split(";"):
        statement += f"{fragment};"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    yield statement  # Any text left over is incomplete, and SQLite will report the syntax error.
