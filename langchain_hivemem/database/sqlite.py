"""SQLite, in a folder or in memory."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar, cast

from langchain_hivemem.database.backend import Backend, Connection, Contents, LockTimeout
from langchain_hivemem.errors import StorageError

Result = TypeVar("Result")

FILE_NAME = "hivemem.db"
SIZE = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"

_LEAST_VERSION = (3, 34)
_APPLICATION_ID = int.from_bytes(b"Hive")
# Each table and index takes a page, and a commit writes whole pages. Smaller slows large values.
_PAGE_BYTES = 2048
_WAL_BYTES = 600_000
_BUSY_SECONDS = 60.0
_POLL_SECONDS = 0.002
_STARVED_SECONDS = 0.05
_GIVE_WAY_SECONDS = 0.01
_ADVICE = {
    sqlite3.SQLITE_NOTADB: "move that file away, or choose another location",
    sqlite3.SQLITE_CORRUPT: "restore it from a backup",
    sqlite3.SQLITE_FULL: "free some space; what was saved before is safe",
    sqlite3.SQLITE_IOERR: "its disk may be full or failing",
    sqlite3.SQLITE_BUSY: f"another process held it for {_BUSY_SECONDS:.0f} seconds; try again",
}


class SQLite(Backend):
    dialect = "sqlite"
    driver_error = sqlite3.Error
    max_writers = 1
    pool_timeout = 2 * _BUSY_SECONDS

    def __init__(self, folder: Path | None) -> None:
        self._memory: sqlite3.Connection | None = None
        self.folder = folder
        self.name = str(folder / FILE_NAME) if folder else ":memory:"
        self._inode: int | None = None
        self._waiting_sign = Path(f"{self.name}-waiting")
        if sqlite3.sqlite_version_info < _LEAST_VERSION:
            raise StorageError(
                f"cannot use {self.name}: this Python has SQLite {sqlite3.sqlite_version}, and "
                f"{_LEAST_VERSION[0]}.{_LEAST_VERSION[1]} or later is needed; use a newer Python "
                "build, or a PostgreSQL location"
            )
        if folder is None:
            self.in_memory, self.max_connections = True, 1
            self._memory = _open(self.name)

    def __del__(self) -> None:
        if memory := getattr(self, "_memory", None):
            memory.close()

    def connect(self) -> Connection:
        if self._memory:
            return self._memory
        _prepare_folder(Path(self.name).parent)
        connection = _open(self.name)
        try:
            _when_free(lambda: self._set_up(connection))
        except BaseException:
            connection.close()
            raise
        self._inode = self._current_inode()
        return connection

    def begin(
        self, connection: Connection, *, write: bool, lock: str | None, read_format: bool
    ) -> int:
        if write:
            self.run_in_turn(connection, "BEGIN IMMEDIATE")
        else:
            connection.execute("BEGIN")
        # This takes a read's snapshot. No statement after it can find the file busy.
        [(version,)] = _when_free(lambda: connection.execute("PRAGMA user_version").fetchall())
        return int(version) if read_format else 0

    def run_in_turn(self, connection: Connection, sql: str) -> None:
        """Run a statement that takes the write lock, after other processes that have long waited.

        SQLite keeps no queue, so a loop of transactions would take the lock again before anyone
        else looked. A writer that has waited a while therefore creates a file, and the others
        pause when they see it. It is no lock: one that a killed process left costs one pause.
        """
        if self.in_memory:
            connection.execute(sql)
            return
        sign_is_up = os.access(self._waiting_sign, os.F_OK)
        if sign_is_up:
            time.sleep(_GIVE_WAY_SECONDS)

        def ask_for_turn() -> None:
            nonlocal sign_is_up
            sign_is_up = True
            self.ask_for_turn()

        _when_free(lambda: connection.execute(sql), ask_for_turn)
        if sign_is_up:
            self.withdraw_request()

    def ask_for_turn(self) -> None:
        if not os.access(self._waiting_sign, os.F_OK):
            with suppress(OSError):  # Even a full disk only makes the wait unfair.
                self._waiting_sign.touch()

    def withdraw_request(self) -> None:
        with suppress(FileNotFoundError, PermissionError):
            self._waiting_sign.unlink()

    def commit(self, connection: Connection) -> None:
        _when_free(lambda: connection.execute("COMMIT"))

    def roll_back(self, connection: Connection) -> bool:
        try:
            cast(sqlite3.Connection, connection).rollback()
        except sqlite3.Error:
            return False
        return True

    def lock(self, connection: Connection, name: str, *, shared: bool) -> None:
        """A write already holds the whole file."""

    def load(self, connection: Connection, table: str, rows: Sequence[Sequence[object]]) -> None:
        connection.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows)

    def stored_format(self, connection: Connection) -> int:
        [(application, version, has_tables)] = connection.execute(
            "SELECT application_id, user_version, EXISTS (SELECT 1 FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchall()
        if has_tables and application != _APPLICATION_ID:
            raise StorageError(
                f"{self.name} is another program's database; move it, or choose another location"
            )
        return int(version)

    def survey(self) -> Contents:
        if self._current_inode() is None:
            return Contents(0, 0)
        uri = f"{Path(self.name).as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, uri=True, timeout=_BUSY_SECONDS)) as connection:
            version = self.stored_format(connection)
            return Contents(version, version and connection.execute(SIZE).fetchall()[0][0])

    def apply(self, connection: Connection, scripts: Sequence[str], version: int) -> None:
        for script in scripts:
            for statement in _statements(script):  # `executescript` would commit.
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {version}")

    def translate_error(self, error: Exception) -> StorageError:
        advice = _ADVICE.get(_code(error))
        kind = LockTimeout if _code(error) == sqlite3.SQLITE_BUSY else StorageError
        return kind(f"cannot use {self.name}: {error}" + (f"; {advice}" if advice else ""))

    def was_replaced(self) -> bool:
        return self._inode != self._current_inode()

    def _set_up(self, connection: Connection) -> None:
        if self.stored_format(connection) == 0:
            connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        # A copy that `VACUUM INTO` made is not in WAL mode either.
        connection.execute("PRAGMA journal_mode = WAL").fetchall()
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA secure_delete = ON")
        # A short WAL is soon written over, and that syncs faster than a file that grows.
        [(page_bytes,)] = connection.execute("PRAGMA page_size").fetchall()
        connection.execute(f"PRAGMA wal_autocheckpoint = {_WAL_BYTES // page_bytes}").fetchall()
        connection.execute("PRAGMA journal_size_limit = 8388608").fetchall()

    def _current_inode(self) -> int | None:
        if self.folder and os.access(self.name, os.F_OK):
            with suppress(FileNotFoundError):
                return Path(self.name).stat().st_ino
        return None


def _open(name: str) -> sqlite3.Connection:
    # SQLite's own wait for a busy file is unfair, and Ctrl-C cannot end it.
    return sqlite3.connect(name, timeout=0, isolation_level=None, check_same_thread=False)


def _when_free(attempt: Callable[[], Result], starved: Callable[[], None] | None = None) -> Result:
    """Try again for as long as the file is busy. Call `starved` whenever that has been a while."""
    start = time.monotonic()
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            waited = time.monotonic() - start
            if _code(error) != sqlite3.SQLITE_BUSY or waited > _BUSY_SECONDS:
                raise
        if starved and waited > _STARVED_SECONDS:
            starved()
        time.sleep(_POLL_SECONDS)


def _prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        raise StorageError(f"the location {folder} is a file; it must be a folder") from None
    except OSError as error:
        if error.errno is None:  # A signal handler's `TimeoutError`.
            raise
        raise StorageError(
            f"cannot create the location {folder}: {error.strerror}; choose a writable folder"
        ) from None
    for path in (folder, folder / FILE_NAME):
        if os.access(path, os.F_OK) and not os.access(path, os.W_OK):
            raise StorageError(
                f"{path} is not writable; change its permissions, or choose another location"
            )


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _statements(script: str) -> Iterator[str]:
    statement = ""
    for piece in script.split(";"):
        statement += f"{piece};"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    yield statement  # If it is not empty, SQLite says what is wrong with it.
