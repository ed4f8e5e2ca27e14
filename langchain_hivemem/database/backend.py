"""What differs between the two databases.

Running SQL that is written once for both databases.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from langchain_hivemem.errors import StorageError


class LockTimeout(StorageError):
    """Another transaction held a lock for too long. Nothing was written."""


@dataclass(frozen=True)
class Contents:
    """What a location holds. Both are 0 if it holds nothing."""

    format: int
    size: int
    """In bytes, with the SQL indexes and without the vector index."""


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    @property
    def description(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    """A connection that takes `?` for parameters and starts no transaction by itself."""

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor: ...
    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object: ...
    def close(self) -> None: ...


class Backend(ABC):
    dialect: Literal["sqlite", "postgres"]
    name: str
    """The location as messages show it, with no password."""
    folder: Path | None = None
    driver_error: type[Exception]
    max_connections = 10
    max_writers: int
    pool_timeout: float
    """How many seconds a call waits for other calls in this process."""
    in_memory = False

    @abstractmethod
    def connect(self) -> Connection: ...

    @abstractmethod
    def begin(
        self, connection: Connection, *, write: bool, lock: str | None, read_format: bool
    ) -> int:
        """Start a transaction: a snapshot to read, or a write that holds the named lock.

        Return the stored format with `read_format`, which needs a location that has one, else 0.
        """

    @abstractmethod
    def commit(self, connection: Connection) -> None: ...

    @abstractmethod
    def roll_back(self, connection: Connection) -> bool:
        """End the transaction, if there is one. Say whether the connection can be used again."""

    @abstractmethod
    def lock(self, connection: Connection, name: str, *, shared: bool) -> None:
        """Take another named lock, until the write ends."""

    @abstractmethod
    def load(self, connection: Connection, table: str, rows: Sequence[Sequence[object]]) -> None:
        """Add whole rows to a table, in the quickest way."""

    @abstractmethod
    def stored_format(self, connection: Connection) -> int:
        """Return the format version of what is stored, or 0 if nothing is."""

    @abstractmethod
    def survey(self) -> Contents:
        """Look at the location, without creating or changing it."""

    @abstractmethod
    def apply(self, connection: Connection, scripts: Sequence[str], version: int) -> None:
        """Run a migration's scripts, and record the version that they reach."""

    @abstractmethod
    def translate_error(self, error: Exception) -> StorageError:
        """Return a driver's error as one that names the location."""

    def send(self, connection: Connection, sql: str, parameters: Sequence[object]) -> None:
        """Run a statement whose result nobody needs, now or just before the next one."""
        connection.execute(sql, parameters)

    def is_broken(self, connection: Connection) -> bool:
        """Say whether the server has closed a connection."""
        return False

    def was_replaced(self) -> bool:
        """Say whether open connections lead to a database that has since been deleted."""
        return False


Row = tuple[Any, ...]

_MAX_LIST = 5000  # SQLite takes 32,766 parameters in a statement.


class Transaction:
    """An open transaction. Parameters are written `?`, so SQL holds no other question mark."""

    def __init__(self, backend: Backend, connection: Connection) -> None:
        self.dialect = backend.dialect
        self.connection = connection
        self._backend = backend

    def run(self, sql: str, *parameters: object) -> int:
        """Run a statement, and return how many rows it changed."""
        return self.connection.execute(sql, parameters).rowcount

    def send(self, sql: str, *parameters: object) -> None:
        """As `run`, with no result. To a server, the last ones travel with the commit."""
        self._backend.send(self.connection, sql, parameters)

    def load(self, table: str, rows: Sequence[Sequence[object]]) -> None:
        """Add whole rows to a table. To a server, this is far quicker than `run_many`."""
        if rows:
            self._backend.load(self.connection, table, rows)

    def run_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        """Run a statement once for each row of parameters."""
        if len(rows) == 1:
            self.connection.execute(sql, rows[0])
        elif rows:
            self.connection.executemany(sql, rows)

    def all(self, sql: str, *parameters: object) -> list[Row]:
        return self.connection.execute(sql, parameters).fetchall()

    def one(self, sql: str, *parameters: object) -> Row | None:
        """Return the only row of a query, or None."""
        rows = self.all(sql, *parameters)
        return rows[0] if rows else None

    def value(self, sql: str, *parameters: object) -> Any:
        """Return the only value of a query, or None if it has no row."""
        row = self.one(sql, *parameters)
        return row[0] if row else None

    def all_in(self, sql: str, *parameters: object, values: Iterable[object]) -> list[Row]:
        """Run a query whose last parameter is a list, `IN (...)`, once for each part of it."""
        return [
            row
            for statement, part in _parts(sql, values)
            for row in self.all(statement, *parameters, *part)
        ]

    def run_in(self, sql: str, *parameters: object, values: Iterable[object]) -> int:
        """As `all_in`, for a statement that changes rows. Return how many it changed."""
        return sum(
            self.run(statement, *parameters, *part) for statement, part in _parts(sql, values)
        )

    def lock(self, name: str, *, shared: bool = False) -> None:
        """Keep out every other write that asks for this name, unless both ask for it `shared`."""
        self._backend.lock(self.connection, name, shared=shared)


def all_of(conditions: Mapping[str, object]) -> tuple[str, list[object]]:
    """Join the conditions whose parameter is not None. Return the SQL and its parameters."""
    given = {sql: value for sql, value in conditions.items() if value is not None}
    return " AND ".join(given) or "TRUE", list(given.values())


def _parts(sql: str, values: Iterable[object]) -> Iterable[tuple[str, list[object]]]:
    listed = list(values)
    for start in range(0, len(listed), _MAX_LIST):
        part = listed[start : start + _MAX_LIST]
        yield sql.replace("(...)", f"({','.join('?' * len(part))})"), part
