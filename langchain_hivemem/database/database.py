"""From a `location` argument to the backend that serves it.

Removing what deleted rows left in SQLite's files.

`secure_delete` zeroes a deleted row. It does not reach the row's earlier versions in the WAL, or
the stale copy that it may have left in the free part of a page when it moved. Emptying the WAL
removes the first, and only a rewrite of the whole file the second.

One object's handle on a location.
"""

import logging
import os
import re
import shutil
import time
from collections import deque
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

from langchain_hivemem import settings
from langchain_hivemem.database.backend import Backend, Contents, Transaction
from langchain_hivemem.database.migrations import FORMAT, migrate
from langchain_hivemem.database.pool import (
    AutocommitConnection,
    GroupCommitWrite,
    Pool,
    PooledTransaction,
)
from langchain_hivemem.database.sqlite import FILE_NAME, SIZE, SQLite
from langchain_hivemem.errors import ArgumentError, HiveMemError, StorageError
from langchain_hivemem.utils.concurrency import can_be_interrupted
from langchain_hivemem.utils.text import redact

Location = str | os.PathLike[str]

MEMORY = ":memory:"
_FORMS = 'a folder, a postgresql:// URL or ":memory:"'
_POSTGRES_SCHEME = re.compile(r"^postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
# A URL that went through `Path` has one slash left, and "host=... password=..." has none.
_NOT_A_FOLDER = re.compile(r"^[a-z][\w+.-]+:/|\b(?:host|dbname|password)=", re.IGNORECASE)


def refuse_overwriting(path: Path) -> None:
    """Keep an export from replacing a location's own files."""
    if path.resolve().name in (FILE_NAME, f"{FILE_NAME}-wal", f"{FILE_NAME}-shm"):
        raise ArgumentError(f"{path} is a location's database; export to another file")


class InMemory:
    """One database in memory. Objects that are given the same one share it."""

    def __fspath__(self) -> str:
        return MEMORY

    __str__ = __fspath__


Target = Path | str | InMemory


def resolve(location: Location | None) -> Target:
    """Return an absolute folder, a PostgreSQL URL or a database in memory."""
    if location is None:
        location = settings.get("location")
    if not isinstance(location, str | os.PathLike):
        raise ArgumentError(f"location must be {_FORMS}, not a {type(location).__name__}")
    text = os.fspath(location)
    if text == MEMORY:
        return location if isinstance(location, InMemory) else InMemory()
    if _POSTGRES_SCHEME.match(text.strip()):
        return _POSTGRES_SCHEME.sub("postgresql://", text.strip())
    if not text.strip() or "\0" in text or _NOT_A_FOLDER.search(text):
        shown = redact(re.sub(r":/(?!/)", "://", text, count=1))
        raise ArgumentError(f"location is {shown!r}; it must be {_FORMS} (a URL as a str)")
    return Path(text).expanduser().resolve()


def backend_for(target: Target) -> Backend:
    if isinstance(target, Path):
        return SQLite(target)
    if isinstance(target, InMemory):
        return SQLite(None)
    try:
        from langchain_hivemem.database.postgres import Postgres
    except ImportError as error:
        raise HiveMemError(
            f"{redact(target)} needs the PostgreSQL driver; "
            'install it with: pip install "psycopg[binary]" (the "postgres" extra)'
        ) from error
    return Postgres(target)


logger = logging.getLogger(__name__)

_QUICK_REWRITE_BYTES = 16_000_000
_SPARE_BYTES = 4_000_000  # For what other writers add meanwhile.
_QUICK_WAIT_SECONDS = 0.3
_REWRITE_WAIT_SECONDS = 30.0
_FREE = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"


def scrub_files(pool: Pool, backend: SQLite, *, rewrite: bool) -> None:
    with PooledTransaction(pool, write=False) as tx:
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
        with AutocommitConnection(pool, write=True) as tx:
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
    with AutocommitConnection(pool, write=False) as tx:
        tx.all("PRAGMA wal_checkpoint(PASSIVE)")  # The slow part, which keeps nobody waiting.
    with AutocommitConnection(pool, write=True) as tx:
        # A checkpoint does not wait its turn. So get one, and have other processes give way.
        backend.run_in_turn(tx.connection, "BEGIN IMMEDIATE")
        backend.ask_for_turn()
        tx.run("ROLLBACK")
        tx.all("PRAGMA busy_timeout = 50")  # For short reads to end. Writers wait meanwhile.
        [(busy, _, _)] = tx.all("PRAGMA wal_checkpoint(TRUNCATE)")
        backend.withdraw_request()
    return not busy


# Objects on one location share a pool. The newest pools outlive their objects, because a chain
# builds a history for each call and never closes it.
_pools: WeakValueDictionary[Target, Pool] = WeakValueDictionary()
_recent: deque[Pool] = deque(maxlen=8)


class Database:
    """An open location, in this version's format.

    A transaction holds one of a few connections, and a fork waits for it to end. So keep it
    short, open no second one inside it, and call no model or server from it. Enter it in a
    `with` statement, and make a generator that wraps it `guarded`, so no interrupt leaves it open.
    """

    def __init__(self, location: Location | None) -> None:
        self.location = resolve(location)
        """Opens this very database, even one in memory."""
        self._pool = _pool_for(self.location)
        backend = self._pool.backend
        self.dialect, self.name, self.folder = backend.dialect, backend.name, backend.folder
        self._pool.handles.add(self)
        try:
            migrate(self._pool)
        except BaseException:
            self.close()
            raise

    def read(self) -> AbstractContextManager[Transaction]:
        """Open a transaction that sees one snapshot."""
        return PooledTransaction(self._open_pool(), write=False)

    def write(self, lock: str | None = None) -> AbstractContextManager[Transaction]:
        """Open a transaction that is on disk when it ends.

        On SQLite it runs alone. On PostgreSQL it runs beside other writes, except those that
        name the same `lock`, and each statement sees what they have committed.
        """
        pool = self._open_pool()
        if self.folder and not can_be_interrupted():
            return GroupCommitWrite(pool)
        return PooledTransaction(pool, write=True, lock=lock)

    def scrub(self, *, rewrite: bool = False) -> None:
        """After a deletion, remove its traces from SQLite's files.

        Only copying the whole database leaves none at all. A small one is always copied, and a
        large one if `rewrite` says that the wait is worth it, as it is for erasing a user. Such a
        rewrite raises `StorageError` if it cannot finish. A server's files are its own.
        """
        pool = self._open_pool()
        if self.folder and isinstance(pool.backend, SQLite):
            scrub_files(pool, pool.backend, rewrite=rewrite)

    def close(self) -> None:
        self._pool.handles.discard(self)
        if not self._pool.handles:
            self._pool.disconnect()

    def _open_pool(self) -> Pool:
        if self not in self._pool.handles:
            raise StorageError(f"this object on {self.name} is closed; create a new one")
        return self._pool


def survey(location: Location | None) -> Contents:
    """Return a location's stored format and size, without creating or upgrading it."""
    backend = backend_for(resolve(location))
    try:
        return backend.survey()
    except backend.driver_error as error:
        raise backend.translate_error(error) from None


def _pool_for(target: Target) -> Pool:
    pool = _pools.get(target)
    if pool is None:
        pool = _pools.setdefault(target, Pool(backend_for(target), FORMAT))
        if not pool.backend.in_memory:
            _recent.append(pool)
    elif pool.backend.was_replaced():
        pool.disconnect()
    return pool


class Closeable:
    """Makes a class that has `close()` a context manager."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
