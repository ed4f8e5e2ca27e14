"""Copying rows as they are from one location to another, on either database."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from langchain_hivemem.database import erasures
from langchain_hivemem.database.database import Database
from langchain_hivemem.database.transaction import Row, Transaction

_PAGE = 500


@dataclass(frozen=True)
class Tables:
    """The tables that hold one kind of record, such as a thread."""

    head: str
    """Has one row for each record, with a `user_id`."""
    key: str
    """Its column that names the record at every location."""
    content: Mapping[str, str]
    """The other tables, each with its column for the head's `id`, or for its key if it has none."""


@dataclass(frozen=True)
class Rows:
    """All the rows of one record."""

    head: dict[str, Any]
    content: dict[str, tuple[list[str], list[Row]]]


@dataclass
class Tally:
    new: int = 0
    known: int = 0
    """How many were at the target already."""


def keys(database: Database, tables: Tables) -> Iterator[str]:
    sql = f"SELECT {tables.key} FROM {tables.head} WHERE {tables.key} > ? ORDER BY 1 LIMIT {_PAGE}"
    page = [""]
    while page:
        with database.read() as tx:
            page = [key for (key,) in tx.all(sql, page[-1])]
        yield from page


def count(database: Database, tables: Tables) -> int:
    with database.read() as tx:
        return int(tx.value(f"SELECT count(*) FROM {tables.head}"))


def exists(tx: Transaction, tables: Tables, key: str) -> bool:
    return bool(tx.one(f"SELECT 1 FROM {tables.head} WHERE {tables.key} = ?", key))


def read(database: Database, tables: Tables, key: str) -> Rows | None:
    with database.read() as tx:
        columns, found = _select(tx, tables.head, tables.key, key)
        if not found:
            return None
        head = dict(zip(columns, found[0], strict=True))
        owner = head.pop("id", key)
        return Rows(
            head, {name: _select(tx, name, by, owner) for name, by in tables.content.items()}
        )


def insert(tx: Transaction, tables: Tables, rows: Rows) -> None:
    """Store a record that is not there, under a new `id` if it has one."""
    erasures.admit(tx, rows.head["user_id"] or None, None)
    key = rows.head[tables.key]
    _insert(tx, tables.head, list(rows.head), [tuple(rows.head.values())])
    columns, [stored] = _select(tx, tables.head, tables.key, key)
    owner = stored[columns.index("id")] if "id" in columns else key
    for name, (columns, content) in rows.content.items():
        at = columns.index(tables.content[name])
        _insert(tx, name, columns, [(*row[:at], owner, *row[at + 1 :]) for row in content])


def _select(tx: Transaction, table: str, column: str, value: object) -> tuple[list[str], list[Row]]:
    cursor = tx.connection.execute(f"SELECT * FROM {table} WHERE {column} = ?", [value])
    return [each[0] for each in cast(Any, cursor).description], cursor.fetchall()


def _insert(tx: Transaction, table: str, columns: list[str], rows: list[Row]) -> None:
    marks = ", ".join("?" * len(columns))
    tx.run_many(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})", rows)
