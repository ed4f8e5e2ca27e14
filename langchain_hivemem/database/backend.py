"""What differs between the two databases."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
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
    single_writer = False
    has_server = False
    in_memory = False

    @abstractmethod
    def connect(self) -> Connection: ...

    @abstractmethod
    def begin(self, connection: Connection, *, write: bool, lock: str | None) -> None:
        """Start a transaction: a snapshot to read, or a write that holds the named lock."""

    @abstractmethod
    def lock(self, connection: Connection, name: str, *, shared: bool) -> None:
        """Take another named lock, until the write ends."""

    @abstractmethod
    def stored_format(self, connection: Connection) -> int:
        """Return the format version of what is stored, or 0 if nothing is."""

    @abstractmethod
    def apply(self, connection: Connection, statements: Sequence[str], version: int) -> None:
        """Run a migration's statements, and record the version that they reach."""

    @abstractmethod
    def scrub(self, connection: Connection, *, rewrite: bool) -> None:
        """Remove what deleted rows left in the files, as far as the database allows."""

    @abstractmethod
    def explain(self, error: Exception) -> str:
        """Return a driver's error as a message that names the location."""

    def send(self, connection: Connection, sql: str, parameters: Sequence[object]) -> None:
        """Run a statement whose result nobody needs, now or just before the next one."""
        connection.execute(sql, parameters)

    def was_replaced(self) -> bool:
        """Say whether open connections lead to a database that has since been deleted."""
        return False
