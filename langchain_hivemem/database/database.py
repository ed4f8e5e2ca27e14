"""Opening a location: a folder with a SQLite file, a PostgreSQL URL, or ":memory:"."""

import os
import re
from collections import deque
from contextlib import AbstractContextManager
from pathlib import Path
from weakref import WeakValueDictionary

from langchain_hivemem import settings
from langchain_hivemem.database import encryption
from langchain_hivemem.database.backend import FORMAT_LIMIT, Backend, LocationInfo, Transaction
from langchain_hivemem.database.cipher import NO_CIPHER, Cipher, EncryptionKey
from langchain_hivemem.database.migrations import FORMAT, migrate
from langchain_hivemem.database.pool import GroupCommitWrite, Pool, PooledTransaction, Step
from langchain_hivemem.database.sqlite import FILE_NAME, SQLite
from langchain_hivemem.database.vacuum import remove_deleted_text
from langchain_hivemem.errors import ArgumentError, HiveMemError, StorageError
from langchain_hivemem.utils.concurrency import is_main_thread
from langchain_hivemem.utils.text import redact

MEMORY = ":memory:"

_VALID_LOCATIONS = 'a folder, a postgresql:// URL or ":memory:"'
_POSTGRES_SCHEME = re.compile(r"^postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
# This matches other URLs, including one that `Path` has reduced to a single slash, and connection
# strings such as "host=... password=...".
_NOT_A_FOLDER = re.compile(r"^[a-z][\w+.-]+:/|\b(?:host|dbname|password)=", re.IGNORECASE)


class InMemory:
    """Identifies one in-memory database. Objects that are given the same instance share it."""

    def __fspath__(self) -> str:
        return MEMORY

    __str__ = __fspath__


Location = str | os.PathLike[str]
ResolvedLocation = Path | str | InMemory

# Objects on the same location share a pool. The newest pools are kept alive after their objects
# are gone, because a chain builds a new history for each call and never closes it.
_pools: WeakValueDictionary[ResolvedLocation, Pool] = WeakValueDictionary()
_recent_pools: deque[Pool] = deque(maxlen=8)


class Database:
    """An open location. Opening it creates it, or upgrades it to the current format.

    A transaction holds one of a few pooled connections, and a fork waits for it to end. So keep
    it short, do not open another inside it, and do not call a model or a server from it.

    Always enter a transaction in a `with` statement. If a generator wraps one, decorate it with
    `guarded` instead of `contextmanager`, so that an interrupt cannot leave the transaction open.
    """

    def __init__(self, location: Location | None, key: EncryptionKey | None = None) -> None:
        self.location = resolve_location(location)
        """A location that opens this same database, even if it is in memory."""
        self._pool = _pool_for(self.location)
        backend = self._pool.backend
        self.dialect = backend.dialect
        self.name = backend.name
        self.folder = backend.folder
        self._pool.handles.add(self)
        self.cipher: Cipher = NO_CIPHER
        try:
            self._open(key)
        except BaseException:
            self.close()
            raise

    @property
    def lacks_key(self) -> bool:
        """Whether calls fail until `use_key`. A part exists before a hive can give it the key."""
        return self._is_encrypted and not self.cipher

    def use_key(self, key: EncryptionKey | None) -> None:
        """Check a key against the location and use it. With None, raise if one is needed."""
        if key is not None and key != self.cipher.key:
            self._open(key)
        self._require_open()

    def read(self) -> AbstractContextManager[Transaction]:
        """Open a read transaction, which sees one snapshot."""
        return PooledTransaction(self._require_open(), write=False)

    def write(
        self, lock: str | None = None, *, first_step: Step | None = None
    ) -> AbstractContextManager[Transaction]:
        """Open a write transaction, which is on disk when the `with` block ends.

        On SQLite, writes run one at a time. On PostgreSQL they run concurrently unless they name
        the same `lock`, and each statement sees what other writes have committed.

        What `first_step` sends reaches PostgreSQL together with the `BEGIN`, which saves a round
        trip. It runs again if the connection turns out to be broken.
        """
        pool = self._require_open()
        if self.folder and not is_main_thread():
            return GroupCommitWrite(pool, first_step)
        return PooledTransaction(pool, write=True, lock=lock, first_step=first_step)

    def scrub(self, *, require_vacuum: bool = False) -> None:
        """Remove the text of deleted rows from SQLite's files. This does nothing on PostgreSQL.

        Only `VACUUM`, which rewrites the whole database, removes every copy. A small database is
        always vacuumed. `require_vacuum` vacuums a large one too, as erasing a user does; the call
        then raises `StorageError` if it cannot finish.
        """
        pool = self._require_open()
        if self.folder and isinstance(pool.backend, SQLite):
            remove_deleted_text(pool, pool.backend, require_vacuum=require_vacuum)

    def close(self) -> None:
        """Close this object, and the pool's connections if no other object uses the location."""
        self._pool.handles.discard(self)
        if not self._pool.handles:
            self._pool.disconnect()

    def _open(self, key: EncryptionKey | None) -> None:
        stored_format = migrate(self._pool, has_key=key is not None)
        if key is not None:
            self.cipher = encryption.unlock(self._pool, key, stored_format)
        self._is_encrypted = bool(self.cipher) or stored_format > FORMAT_LIMIT
        if not self.lacks_key:
            self._pool.cipher = self.cipher

    def _require_open(self) -> Pool:
        if self not in self._pool.handles:
            raise StorageError(f"this object on {self.name} is closed; create a new one")
        if self.lacks_key or self.cipher.fingerprint != self._pool.cipher.fingerprint:
            raise self._pool.missing_key_error()
        return self._pool


def inspect_location(location: Location | None) -> LocationInfo:
    """Return a location's stored format and size, without creating or upgrading it."""
    backend = backend_for(resolve_location(location))
    try:
        info = backend.inspect()
    except backend.driver_error as error:
        raise backend.translate_error(error) from None
    return LocationInfo(info.format % FORMAT_LIMIT, info.size, info.format > FORMAT_LIMIT)


def resolve_location(location: Location | None) -> ResolvedLocation:
    """Convert a `location` argument to an absolute folder, a PostgreSQL URL or an `InMemory`."""
    if location is None:
        location = settings.get("location")
    if not isinstance(location, str | os.PathLike):
        raise ArgumentError(f"location must be {_VALID_LOCATIONS}, not a {type(location).__name__}")
    text = os.fspath(location)
    if text == MEMORY:
        return location if isinstance(location, InMemory) else InMemory()
    if _POSTGRES_SCHEME.match(text.strip()):
        return _POSTGRES_SCHEME.sub("postgresql://", text.strip())
    if not text.strip() or "\0" in text or _NOT_A_FOLDER.search(text):
        redacted = redact(re.sub(r":/(?!/)", "://", text, count=1))
        raise ArgumentError(
            f"location is {redacted!r}; it must be {_VALID_LOCATIONS} (pass a URL as a str)"
        )
    return Path(text).expanduser().resolve()


def backend_for(location: ResolvedLocation) -> Backend:
    """Create the backend for a location, without connecting to a file or a server."""
    if isinstance(location, Path):
        return SQLite(location)
    if isinstance(location, InMemory):
        return SQLite(None)
    try:
        from langchain_hivemem.database.postgres import Postgres
    except ImportError as error:
        raise HiveMemError(
            f"{redact(location)} needs the PostgreSQL driver; "
            'install it with: pip install "psycopg[binary]" (the "postgres" extra)'
        ) from error
    return Postgres(location)


def check_export_path(path: Path) -> None:
    """Raise `ArgumentError` if exporting to `path` would overwrite a location's SQLite files."""
    if path.resolve().name in (FILE_NAME, f"{FILE_NAME}-wal", f"{FILE_NAME}-shm"):
        raise ArgumentError(f"{path} is a location's database; export to another file")


def _pool_for(location: ResolvedLocation) -> Pool:
    pool = _pools.get(location)
    if pool is None:
        pool = _pools.setdefault(location, Pool(backend_for(location), FORMAT))
        if not pool.backend.in_memory:
            _recent_pools.append(pool)
    elif pool.backend.was_replaced():
        pool.disconnect()
    return pool
