"""The interface between the package's SQL and the two databases.

Queries are written once, against `Transaction`. Everything that differs between SQLite and
PostgreSQL is behind `Backend`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from langchain_hivemem.database.cipher import NO_CIPHER, Cipher
from langchain_hivemem.errors import StorageError
from langchain_hivemem.utils.batches import batched

Row = tuple[Any, ...]

FORMAT_LIMIT = 1000
"""An encrypted location stores its format plus this many times its cipher's fingerprint."""

_MAX_IN_LIST = 5000  # SQLite allows 32,766 parameters in a statement.


class Frequent(str):
    """SQL with parameters that is sent very often, and has one good plan. It may be prepared."""


class LockTimeout(StorageError):
    """Another transaction held a lock for too long. Nothing was written."""


@dataclass(frozen=True)
class LocationInfo:
    """The format version and size of a location. Both are 0 if nothing is stored there."""

    format: int
    size: int
    """The size in bytes, including the SQL indexes but not the vector index."""
    is_encrypted: bool = False


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    @property
    def description(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    """A connection in autocommit mode that uses `?` for parameters."""

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor: ...
    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object: ...
    def close(self) -> None: ...


class Backend(ABC):
    """The operations that each database implements in its own way."""

    dialect: Literal["sqlite", "postgres"]
    name: str
    """The location as it appears in error messages, without a password."""
    folder: Path | None = None
    driver_error: type[Exception]
    max_connections = 10
    max_writers: int
    pool_timeout: float
    """How many seconds a transaction waits for other transactions in this process."""
    in_memory = False

    @abstractmethod
    def connect(self) -> Connection: ...

    @abstractmethod
    def begin(
        self, connection: Connection, *, write: bool, lock: str | None, read_format: bool
    ) -> Callable[[], int]:
        """Start a transaction. A read sees one snapshot, and a write holds the named lock.

        It may be deferred until the returned function is called. With `read_format`, that returns
        the stored format version; the location must already have one. Otherwise, it returns 0.
        """

    @abstractmethod
    def commit(self, connection: Connection) -> None: ...

    @abstractmethod
    def roll_back(self, connection: Connection) -> bool:
        """Roll back any open transaction, and return whether the connection can be reused."""

    @abstractmethod
    def lock(self, connection: Connection, name: str, *, shared: bool) -> None:
        """Acquire another named lock, which is held until the write ends."""

    @abstractmethod
    def bulk_insert(
        self, connection: Connection, table: str, rows: Sequence[Sequence[object]]
    ) -> None:
        """Insert complete rows into a table, by the database's fastest method."""

    @abstractmethod
    def insert_with_next_id(
        self, connection: Connection, table: str, row: Row
    ) -> Callable[[], int]:
        """Advance the table's counter, and insert a row with that id. Return a function for it."""

    @abstractmethod
    def stored_format(self, connection: Connection) -> int:
        """Return the stored format version, or 0 if the location is empty."""

    @abstractmethod
    def inspect(self) -> LocationInfo:
        """Return the location's format and size, without creating or changing it."""

    @abstractmethod
    def apply(self, connection: Connection, scripts: Sequence[str], version: int) -> None:
        """Run a migration's scripts, and record `version` as the stored format."""

    @abstractmethod
    def translate_error(self, error: Exception) -> StorageError:
        """Convert a driver's error to a `StorageError` that names the location."""

    def send(self, connection: Connection, sql: str, parameters: Sequence[object]) -> None:
        """Run a statement whose result is not needed. It may be deferred until the next one."""
        connection.execute(sql, parameters)

    def send_query(
        self, connection: Connection, sql: str, parameters: Sequence[object]
    ) -> Callable[[], list[Row]]:
        """Run a query that may be deferred too. Return a function that returns its rows."""
        rows = connection.execute(sql, parameters).fetchall()
        return lambda: rows

    def is_broken(self, connection: Connection) -> bool:
        """Return whether the server has closed a connection."""
        return False

    def was_replaced(self) -> bool:
        """Return whether the database was deleted or replaced after the last connection opened."""
        return False


class Transaction:
    """An open transaction on either database.

    Parameters are written as `?`, so the SQL must not contain any other question mark.
    """

    def __init__(
        self, backend: Backend, connection: Connection, cipher: Cipher = NO_CIPHER
    ) -> None:
        self.dialect = backend.dialect
        self.cipher = cipher
        """Encrypts and decrypts the values of `ENCRYPTED_COLUMNS`."""
        self.connection = connection
        self._backend = backend

    def run(self, sql: str, *parameters: object) -> int:
        """Run a statement, and return how many rows it changed."""
        return self.connection.execute(sql, parameters).rowcount

    def send(self, sql: str, *parameters: object) -> None:
        """Run a statement whose result is not needed.

        To save a round trip, PostgreSQL receives it with the next statement or with the commit.
        """
        self._backend.send(self.connection, sql, parameters)

    def send_query(self, sql: str, *parameters: object) -> Callable[[], list[Row]]:
        """`send` a query. The returned function returns its rows, even after the commit."""
        return self._backend.send_query(self.connection, sql, parameters)

    def bulk_insert(self, table: str, rows: Sequence[Sequence[object]]) -> None:
        """Insert complete rows into a table. On PostgreSQL this is much faster than `run_many`."""
        if rows:
            self._backend.bulk_insert(self.connection, table, rows)

    def insert_with_next_id(self, table: str, row: Row) -> Callable[[], int]:
        """`send` a row that lacks only its first column, `id`. Return a function for the id.

        The id comes from the table's row of `counters`, which stays locked until the write ends.
        """
        return self._backend.insert_with_next_id(self.connection, table, row)

    def run_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        """Run a statement once for each row of parameters."""
        if len(rows) == 1:
            self.connection.execute(sql, rows[0])
        elif rows:
            self.connection.executemany(sql, rows)

    def all(self, sql: str, *parameters: object) -> list[Row]:
        """Return all rows of a query."""
        return self.connection.execute(sql, parameters).fetchall()

    def one(self, sql: str, *parameters: object) -> Row | None:
        """Return the first row of a query, or None if it has no rows."""
        rows = self.all(sql, *parameters)
        return rows[0] if rows else None

    def value(self, sql: str, *parameters: object) -> Any:
        """Return the first column of a query's first row, or None if it has no rows."""
        row = self.one(sql, *parameters)
        return row[0] if row else None

    def all_in(self, sql: str, *parameters: object, values: Iterable[object]) -> list[Row]:
        """Return the rows of a query in which `IN (...)` stands for `values`.

        The list must come after all other parameters. A long list is split, and the query runs
        once for each batch.
        """
        return [
            row
            for statement, batch in _expand_in_list(sql, values)
            for row in self.all(statement, *parameters, *batch)
        ]

    def run_in(self, sql: str, *parameters: object, values: Iterable[object]) -> int:
        """Run a statement with `IN (...)` as `all_in` does, and return how many rows it changed."""
        return sum(
            self.run(statement, *parameters, *batch)
            for statement, batch in _expand_in_list(sql, values)
        )

    def lock(self, name: str, *, shared: bool = False) -> None:
        """Hold a named lock until the write ends. Only `shared` holders can hold it together."""
        self._backend.lock(self.connection, name, shared=shared)


def placeholders(count: int) -> str:
    """Return `count` question marks, separated by commas."""
    return ",".join("?" * count)


def _expand_in_list(sql: str, values: Iterable[object]) -> Iterator[tuple[str, list[object]]]:
    """Yield each batch of `values`, with the statement that has a placeholder for each value."""
    # The values are read first, in case the statements change what a generator would yield.
    for batch in batched(list(values), _MAX_IN_LIST):
        yield sql.replace("(...)", f"({placeholders(len(batch))})"), batch
