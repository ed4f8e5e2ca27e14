"""Removing the text of deleted rows from SQLite's files.

`secure_delete` overwrites a deleted row with zeros, but two kinds of copy can remain. Earlier
versions of the row stay in the write-ahead log (WAL) until it is truncated. A row that was once
moved can also leave a stale copy in the unused part of a page, which only `VACUUM` removes.
"""

import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from langchain_hivemem.database.pool import AutocommitConnection, Pool, PooledTransaction
from langchain_hivemem.database.sqlite import SIZE, SQLite
from langchain_hivemem.errors import StorageError

logger = logging.getLogger(__name__)

# A database up to this size is vacuumed after every deletion.
_ALWAYS_VACUUM_BYTES = 16_000_000
# Disk space for what other writers add during a vacuum.
_SPARE_BYTES = 4_000_000
# How long to wait for readers, when the vacuum is optional and when it is required.
_OPTIONAL_WAIT_SECONDS = 0.3
_REQUIRED_WAIT_SECONDS = 30.0
# SQLite puts temporary files in the first of these folders that is set.
_TEMPORARY_VARIABLES = ("TMP", "TEMP") if os.name == "nt" else ("SQLITE_TMPDIR", "TMPDIR")
_FREE_BYTES = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"


def remove_deleted_text(pool: Pool, backend: SQLite, *, require_vacuum: bool) -> None:
    """Truncate the WAL, and vacuum the database if it is small or `require_vacuum` is set.

    With `require_vacuum`, a failure raises `StorageError`. Otherwise it is only logged, because
    the rows are already deleted and the deletion should not appear to have failed.
    """
    with PooledTransaction(pool, write=False) as tx:
        file_bytes = tx.value(SIZE)
        used_bytes = file_bytes - tx.value(_FREE_BYTES)
    if require_vacuum:
        _vacuum(pool, backend, used_bytes, _REQUIRED_WAIT_SECONDS)
        return
    try:
        if file_bytes <= _ALWAYS_VACUUM_BYTES:
            _vacuum(pool, backend, used_bytes, _OPTIONAL_WAIT_SECONDS)
        else:
            _truncate_wal(pool, backend, _OPTIONAL_WAIT_SECONDS)
    except StorageError as error:
        logger.warning("%s", error)


def _vacuum(pool: Pool, backend: SQLite, used_bytes: int, timeout: float) -> None:
    # This fails early if there is a long-running reader. While one is open, every vacuum would
    # add another copy of the whole database to the WAL.
    _truncate_wal(pool, backend, timeout)
    _require_disk_space(backend, used_bytes)
    try:
        with AutocommitConnection(pool, write=True) as tx:
            # An automatic checkpoint would make other writers wait for a second full copy.
            tx.all("PRAGMA wal_autocheckpoint = 0")
            backend.acquire_write_lock(tx.connection, "VACUUM")
    except StorageError:
        with suppress(StorageError):  # Free the disk space that the failed attempt used.
            _truncate_wal(pool, backend, _OPTIONAL_WAIT_SECONDS)
        raise
    _truncate_wal(pool, backend, timeout)


def _require_disk_space(backend: SQLite, used_bytes: int) -> None:
    """Check that two copies fit: `VACUUM` writes one to a temporary file, and one to the WAL."""
    database_folder = Path(backend.name).parent
    folders = [database_folder]
    if temporary_folder := _temporary_folder():
        folders.append(temporary_folder)
    devices = [folder.stat().st_dev for folder in folders]
    for folder, device in zip(folders, devices, strict=True):
        needed = devices.count(device) * (used_bytes + used_bytes // 20) + _SPARE_BYTES
        if (free := shutil.disk_usage(folder).free) < needed:
            advice = f", or set {_TEMPORARY_VARIABLES[0]} to another folder"
            raise StorageError(
                f"running VACUUM on {backend.name} needs {needed / 1e6:,.0f} MB of free space in "
                f"{folder}, which has {free / 1e6:,.0f} MB; free some space"
                + ("" if folder is database_folder else advice)
            )


def _temporary_folder() -> Path | None:
    """Return the folder in which SQLite creates temporary files."""
    candidates = [*map(os.getenv, _TEMPORARY_VARIABLES), "/var/tmp", "/tmp", "."]
    return next((Path(path) for path in candidates if path and os.access(path, os.W_OK)), None)


def _truncate_wal(pool: Pool, backend: SQLite, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not _try_to_truncate_wal(pool, backend):
        if time.monotonic() + pause > deadline:
            raise StorageError(
                f"{backend.name} has a long reader, such as a backup; deleted text stays in its "
                "-wal file until that reader finishes"
            )
        time.sleep(pause)
        pause = min(2 * pause, 0.5)


def _try_to_truncate_wal(pool: Pool, backend: SQLite) -> bool:
    with AutocommitConnection(pool, write=False) as tx:
        tx.all("PRAGMA wal_checkpoint(PASSIVE)")  # This does the slow copying, and blocks no one.
    with AutocommitConnection(pool, write=True) as tx:
        # A checkpoint does not queue for the write lock. So acquire the lock first, and ask other
        # processes to pause so that it is still free just after the rollback.
        backend.acquire_write_lock(tx.connection, "BEGIN IMMEDIATE")
        backend.create_waiting_file()
        tx.run("ROLLBACK")
        # Short reads get this long to finish. Writers are blocked in the meantime.
        tx.all("PRAGMA busy_timeout = 50")
        [(is_busy, _, _)] = tx.all("PRAGMA wal_checkpoint(TRUNCATE)")
        backend.remove_waiting_file()
    return not is_busy
