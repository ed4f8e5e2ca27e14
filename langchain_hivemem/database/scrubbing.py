"""Removing what deleted rows left in SQLite's files.

`secure_delete` zeroes a deleted row. It does not reach the row's earlier versions in the WAL, or
the stale copy that it may have left in the free part of a page when it moved. Emptying the WAL
removes the first, and only a rewrite of the whole file the second.
"""

import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from langchain_hivemem.database.pool import BareLoan, Loan, Pool
from langchain_hivemem.database.sqlite import SIZE, SQLite
from langchain_hivemem.errors import StorageError

logger = logging.getLogger(__name__)

_QUICK_REWRITE_BYTES = 16_000_000
_SPARE_BYTES = 4_000_000  # For what other writers add meanwhile.
_QUICK_WAIT_SECONDS = 0.3
_REWRITE_WAIT_SECONDS = 30.0
_FREE = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"


def scrub_files(pool: Pool, backend: SQLite, *, rewrite: bool) -> None:
    with Loan(pool, write=False) as tx:
        size = tx.value(SIZE)
        in_use = size - tx.value(_FREE)
    if rewrite:
        _rewrite(pool, backend, in_use, _REWRITE_WAIT_SECONDS)
        return
    try:  # The rows are deleted, so nothing here may fail the deletion.
        if size <= _QUICK_REWRITE_BYTES:
            _rewrite(pool, backend, in_use, _QUICK_WAIT_SECONDS)
        else:
            _empty_wal(pool, backend, _QUICK_WAIT_SECONDS)
    except StorageError as error:
        logger.warning("%s", error)


def _rewrite(pool: Pool, backend: SQLite, size: int, patience: float) -> None:
    # First, because beside a long reader each rewrite would add the whole database to the WAL.
    _empty_wal(pool, backend, patience)
    _require_space(backend, size)
    try:
        with BareLoan(pool, write=True) as tx:
            tx.all("PRAGMA wal_autocheckpoint = 0")  # Writers need not wait for that copy too.
            backend.run_in_turn(tx.connection, "VACUUM")
    except StorageError:
        with suppress(StorageError):  # This gives back the space that the attempt took.
            _empty_wal(pool, backend, _QUICK_WAIT_SECONDS)
        raise
    _empty_wal(pool, backend, patience)


def _require_space(backend: SQLite, size: int) -> None:
    """A rewrite makes one copy in SQLite's temporary folder, and another in the WAL."""
    choices = [*map(os.getenv, ("SQLITE_TMPDIR", "TMPDIR", "TMP")), "/var/tmp", "/tmp", "."]
    temporary = next((Path(each) for each in choices if each and os.access(each, os.W_OK)), None)
    folders = [Path(backend.name).parent, *filter(None, [temporary])]
    devices = [folder.stat().st_dev for folder in folders]
    for folder, device in zip(folders, devices, strict=True):
        needed = devices.count(device) * (size + size // 20) + _SPARE_BYTES
        if (free := shutil.disk_usage(folder).free) < needed:
            advice = "" if folder is folders[0] else ", or set SQLITE_TMPDIR to another folder"
            raise StorageError(
                f"rewriting {backend.name} needs {needed / 1e6:,.0f} MB of free space in {folder}, "
                f"which has {free / 1e6:,.0f} MB; free some space{advice}"
            )


def _empty_wal(pool: Pool, backend: SQLite, patience: float) -> None:
    deadline, pause = time.monotonic() + patience, 0.01
    while not _try_to_empty_wal(pool, backend):
        if time.monotonic() + pause > deadline:
            raise StorageError(
                f"{backend.name} has a long reader, such as a backup, and until that ends deleted "
                "text stays in its -wal file"
            )
        time.sleep(pause)
        pause = min(2 * pause, 0.5)


def _try_to_empty_wal(pool: Pool, backend: SQLite) -> bool:
    with BareLoan(pool, write=False) as tx:
        tx.all("PRAGMA wal_checkpoint(PASSIVE)")  # The slow part, which keeps nobody waiting.
    with BareLoan(pool, write=True) as tx:
        # A checkpoint does not wait its turn. So get one, and have other processes give way.
        backend.run_in_turn(tx.connection, "BEGIN IMMEDIATE")
        backend.ask_for_turn()
        tx.run("ROLLBACK")
        tx.all("PRAGMA busy_timeout = 50")  # For short reads to end. Writers wait meanwhile.
        [(busy, _, _)] = tx.all("PRAGMA wal_checkpoint(TRUNCATE)")
        backend.withdraw_request()
    return not busy
