"""SQLite, in a folder or in memory."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from langchain_hivemem.database.backend import Backend, Connection
from langchain_hivemem.errors import StorageError

logger = logging.getLogger(__name__)

FILE_NAME = "hivemem.db"
_APPLICATION_ID = int.from_bytes(b"Hive")
_BUSY_SECONDS = 60.0
_SIZE = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
_QUICK_REWRITE_BYTES = 16_000_000
_ADVICE = {
    sqlite3.SQLITE_NOTADB: "move that file away, or choose another location",
    sqlite3.SQLITE_CORRUPT: "restore it from a backup",
    sqlite3.SQLITE_FULL: "free some space; what was saved before is safe",
    sqlite3.SQLITE_BUSY: f"another process held it for {_BUSY_SECONDS:.0f} seconds; try again",
}


class SQLite(Backend):
    dialect = "sqlite"
    driver_error = sqlite3.Error
    single_writer = True

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.name = str(folder / FILE_NAME) if folder else ":memory:"
        self._inode: int | None = None
        if folder is None:
            self.in_memory, self.max_connections = True, 1

    def connect(self) -> Connection:
        if self.folder:
            _prepare_folder(self.folder)
        connection = sqlite3.connect(
            self.name, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            # Switching to WAL writes to the file, so it is left to files that are new.
            if self.stored_format(connection) == 0:
                _retry(lambda: _switch_to_wal(connection), _BUSY_SECONDS)
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA secure_delete = ON")
            # A short WAL is soon written over, and that syncs faster than a file that grows.
            connection.execute("PRAGMA wal_autocheckpoint = 150")
            connection.execute("PRAGMA journal_size_limit = 8388608")
        except BaseException:
            connection.close()
            raise
        self._inode = self._current_inode()
        return connection

    def begin(self, connection: Connection, *, write: bool, lock: str | None) -> None:
        connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")

    def lock(self, connection: Connection, name: str, *, shared: bool) -> None:
        """A write already holds the whole file."""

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

    def apply(self, connection: Connection, statements: Sequence[str], version: int) -> None:
        for statement in statements:
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {version}")

    def scrub(self, connection: Connection, *, rewrite: bool) -> None:
        # secure_delete zeroes a deleted row, but not the stale copy that it may have left in the
        # free part of a page when it moved. Only a rewrite reaches those.
        if rewrite:
            connection.execute("VACUUM")
        elif connection.execute(_SIZE).fetchall()[0][0] <= _QUICK_REWRITE_BYTES:
            with suppress(sqlite3.OperationalError):  # The disk may be full.
                connection.execute("VACUUM")
        # Emptying the WAL waits for every reader, such as a backup, and writers wait meanwhile.
        if not _retry(lambda: _empty_wal(connection), _BUSY_SECONDS if rewrite else 1):
            logger.warning("%s is busy; deleted text stays in its -wal file for now", self.name)

    def explain(self, error: Exception) -> str:
        advice = _ADVICE.get(_code(error))
        return f"cannot use {self.name}: {error}" + (f"; {advice}" if advice else "")

    def was_replaced(self) -> bool:
        return self._inode != self._current_inode()

    def _current_inode(self) -> int | None:
        try:
            return Path(self.name).stat().st_ino if self.folder else None
        except OSError:
            return None


def _prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        raise StorageError(f"the location {folder} is a file; it must be a folder") from None
    except OSError as error:
        raise StorageError(
            f"cannot create the location {folder}: {error.strerror}; choose a writable folder"
        ) from None
    for path in (folder, folder / FILE_NAME):
        if not os.access(path, os.W_OK) and os.access(path, os.F_OK):
            raise StorageError(
                f"{path} is not writable; change its permissions, or choose another location"
            )


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _switch_to_wal(connection: Connection) -> bool:
    try:
        connection.execute("PRAGMA journal_mode = WAL").fetchall()
    except sqlite3.OperationalError as error:
        if _code(error) != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True


def _empty_wal(connection: Connection) -> bool:
    connection.execute("PRAGMA busy_timeout = 200")
    try:
        [(busy, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    finally:
        connection.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000:.0f}")
    return not busy


def _retry(attempt: Callable[[], bool], seconds: float) -> bool:
    """Wait for a step that reports a busy file at once, whatever the busy timeout is."""
    deadline = time.monotonic() + seconds
    while not attempt():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
