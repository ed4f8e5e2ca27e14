"""Copying rows as they are from one location to another, on either database."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from langchain_hivemem.core import lifecycle
from langchain_hivemem.database.backend import Transaction
from langchain_hivemem.database.database import Database
from langchain_hivemem.utils.batches import Progress

Fields = dict[str, Any]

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
    is_whole: str = "deleted_at IS NULL"
    """The condition on a head whose record is not being written or deleted."""
    can_grow: bool = True
    """Whether a record can change after it was copied."""


@dataclass(frozen=True)
class Rows:
    """All the rows of one record."""

    head: Fields
    content: dict[str, list[Fields]]

    def is_start_of(self, other: "Rows") -> bool:
        """Say whether another version of the record has the same rows, and more after them."""
        pairs = [(rows, other.content[name]) for name, rows in self.content.items()]
        return self.content != other.content and all(a == b[: len(a)] for a, b in pairs)


@dataclass
class Tally:
    new: int = 0
    known: int = 0
    """How many were at the target already."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why each record that was left out could not be copied."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.new + other.new, self.known + other.known, self.failures | other.failures)


def copy(
    source: Database, target: Database, tables: Tables, task: str, progress: Progress
) -> Tally:
    """Copy the records that the target lacks, or has only the start of, each in one transaction."""
    tally, total = Tally(), count(source, tables)
    for done, key in enumerate(keys(source, tables)):
        progress(task, done, total)
        with target.read() as tx:
            is_there = _owner(tx, tables, key) is not None
        if (is_there and not tables.can_grow) or not (rows := read(source, tables, key)):
            tally.known += is_there
            continue
        with target.write() as tx:
            stored = _read(tx, tables, key)
            if stored is None or stored.is_start_of(rows):
                _delete(tx, tables, key)
                insert(tx, tables, rows)
            elif not rows.is_start_of(stored) and rows.content != stored.content:
                tally.failures[key] = "another one has that id here; delete that one to copy it"
                continue
        tally.new += stored is None
        tally.known += stored is not None
    return tally


def copy_table(source: Database, target: Database, table: str) -> None:
    """Add the rows of a table that has no `id`, but for those whose key the target has."""
    for start in itertools.count(0, _PAGE):
        with source.read() as tx:
            rows = tx.all(f"SELECT * FROM {table} ORDER BY 1, 2 LIMIT {_PAGE} OFFSET {start}")
        if not rows:
            return
        with target.write() as tx:
            marks = ", ".join("?" * len(rows[0]))
            tx.run_many(f"INSERT INTO {table} VALUES ({marks}) ON CONFLICT DO NOTHING", rows)


def keys(database: Database, tables: Tables) -> Iterator[str]:
    sql = f"SELECT {tables.key} FROM {tables.head} WHERE {tables.is_whole} AND {tables.key} > ?"
    page = [""]
    while page:
        with database.read() as tx:
            page = [key for (key,) in tx.all(f"{sql} ORDER BY 1 LIMIT {_PAGE}", page[-1])]
        yield from page


def count(database: Database, tables: Tables) -> int:
    with database.read() as tx:
        return int(tx.value(f"SELECT count(*) FROM {tables.head} WHERE {tables.is_whole}"))


def read(database: Database, tables: Tables, key: str) -> Rows | None:
    with database.read() as tx:
        return _read(tx, tables, key)


def insert(tx: Transaction, tables: Tables, rows: Rows) -> None:
    """Store a record that is not there, under a new `id` if it has one."""
    lifecycle.check_not_erased(tx, rows.head["user_id"] or None, None)
    _insert(tx, tables.head, [rows.head])
    owner = _owner(tx, tables, rows.head[tables.key])
    for name, content in rows.content.items():
        _insert(tx, name, [row | {tables.content[name]: owner} for row in content])


def _read(tx: Transaction, tables: Tables, key: str) -> Rows | None:
    if not (found := _select(tx, tables.head, tables.key, key)):
        return None
    owner = found[0].pop("id", key)
    content = {
        name: [row | {column: None} for row in _select(tx, name, column, owner)]
        for name, column in tables.content.items()
    }
    return Rows(found[0], content)


def _delete(tx: Transaction, tables: Tables, key: str) -> None:
    if (owner := _owner(tx, tables, key)) is not None:
        for name, column in tables.content.items():
            tx.run(f"DELETE FROM {name} WHERE {column} = ?", owner)
        tx.run(f"DELETE FROM {tables.head} WHERE {tables.key} = ?", key)


def _owner(tx: Transaction, tables: Tables, key: str) -> object:
    """Return what a record's content refers to it by, or None if it is not there."""
    found = _select(tx, tables.head, tables.key, key)
    return found[0].get("id", key) if found else None


def _select(tx: Transaction, table: str, column: str, value: object) -> list[Fields]:
    sql = f"SELECT * FROM {table} WHERE {column} = ? ORDER BY 1, 2"
    cursor = tx.connection.execute(sql, [value])
    names = [each[0] for each in cursor.description or ()]
    return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def _insert(tx: Transaction, table: str, rows: list[Fields]) -> None:
    if rows:
        sql = f"INSERT INTO {table} ({', '.join(rows[0])}) VALUES ({', '.join('?' * len(rows[0]))})"
        tx.run_many(sql, [tuple(row.values()) for row in rows])
