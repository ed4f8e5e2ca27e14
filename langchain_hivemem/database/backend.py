"""What differs between the two databases."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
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
    patience: float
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
    def explain(self, error: Exception) -> StorageError:
        """Return a driver's error as one that names the location."""

    def timed_out(self, holder: str) -> LockTimeout:
        return LockTimeout(
            f"{holder} held {self.name} for {self.patience:.0f} seconds: they are slow, or wait "
            "for a lock that a paused or slow client holds; try again"
        )

    def send(self, connection: Connection, sql: str, parameters: Sequence[object]) -> None:
        """Run a statement whose result nobody needs, now or just before the next one."""
        connection.execute(sql, parameters)

    def is_broken(self, connection: Connection) -> bool:
        """Say whether the server has closed a connection."""
        return False

    def was_replaced(self) -> bool:
        """Say whether open connections lead to a database that has since been deleted."""
        return False
