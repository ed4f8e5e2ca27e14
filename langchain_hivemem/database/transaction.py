"""Running SQL that is written once for both databases."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from langchain_hivemem.database.backend import Backend, Connection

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
