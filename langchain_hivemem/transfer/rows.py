"""Copying rows from one location to another, on either database.

Payloads are decrypted and encrypted with each location's cipher, but never decoded. So a thread
that its saver's `serde` encrypted needs no key.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.database import Database, Row, Transaction, users
from langchain_hivemem.database.backend import placeholders
from langchain_hivemem.database.cipher import ENCRYPTED_COLUMNS
from langchain_hivemem.transfer.loop import CopyResult, RecordRejected, RecordSource

Columns = dict[str, Any]
"""One row, by column name."""

_PAGE_SIZE = 500
_ROW_BYTES = 200  # What a row adds to a batch besides its payloads.


@dataclass(frozen=True)
class RecordRows:
    """All the rows of one record, without the `id` that it has at its location."""

    head: Columns
    content: dict[str, list[Columns]]
    """The rows of each content table."""

    def is_prefix_of(self, other: "RecordRows") -> bool:
        """Return whether `other` has the same content, possibly followed by more."""
        return all(rows == other.content[name][: len(rows)] for name, rows in self.content.items())


@dataclass(frozen=True)
class RecordTables:
    """The tables that hold one kind of record, such as a thread."""

    name: str
    """The plural noun for these records."""
    head: str
    """The table that has one row for each record, with its `user_id`."""
    key: str
    """The column of `head` that identifies a record at every location."""
    content: Mapping[str, str]
    """Each other table, with its column for the head's `id`, or for the key if there is no `id`."""
    lock_name: Callable[[str], str]
    """Returns the lock that must be held to replace the record with a given key."""
    changed_at: str
    """The column of `head` with the time of the record's last change."""
    created_at: str = "created_at"
    visible: str = "deleted_at IS NULL"
    """The condition on `head` that leaves out drafts and records that are marked as deleted."""
    is_immutable: bool = False
    on_replace: Callable[[Transaction, Any], None] = lambda *_: None
    """Takes the `id` of a record that is replaced, and deletes what was derived from it."""

    def read(self, tx: Transaction, key: str) -> RecordRows | None:
        if (head := self.read_head(tx, key)) is None:
            return None
        reference = head.pop("id", key)
        content = {
            table: [row | {column: None} for row in _select(tx, table, f"{column} = ?", reference)]
            for table, column in self.content.items()
        }
        return RecordRows(head, content)

    def read_head(self, tx: Transaction, key: str) -> Columns | None:
        heads = _select(tx, self.head, f"{self.key} = ? AND {self.visible}", key)
        return heads[0] if heads else None

    def imported_version(self, tx: Transaction, key: str) -> int | None:
        """Return when the source had last changed a record that was imported, or else None."""
        sql = "SELECT changed_at FROM imported_records WHERE digest = ?"
        changed_at: int | None = tx.value(sql, users.digest(self.name, key))
        return changed_at

    def was_deleted(self, tx: Transaction, head: Columns) -> bool:
        """Return whether the target lacks a record because it was deleted or its user was erased.

        A deleted record is imported again if it has changed in the source since.
        """
        imported = self.imported_version(tx, head[self.key])
        if imported is not None and head[self.changed_at] <= imported:
            return True
        return users.was_erased_since(tx, owner_of(head), self.name, head[self.created_at])

    def insert(self, tx: Transaction, record: RecordRows) -> None:
        """Store a record whose key is free. The target gives it a new `id`."""
        lifecycle.check_not_erased(tx, self.name, owner_of(record.head), None)
        _insert(tx, self.head, [record.head])
        tx.run(
            "INSERT INTO imported_records VALUES (?, ?)"
            " ON CONFLICT (digest) DO UPDATE SET changed_at = excluded.changed_at",
            users.digest(self.name, record.head[self.key]),
            record.head[self.changed_at],
        )
        reference = self._reference(tx, record.head[self.key])
        for table, column in self.content.items():
            _insert(tx, table, [row | {column: reference} for row in record.content[table]])

    def delete(self, tx: Transaction, key: str) -> None:
        if (reference := self._reference(tx, key)) is not None:
            self.on_replace(tx, reference)
            for table, column in self.content.items():
                tx.run(f"DELETE FROM {table} WHERE {column} = ?", reference)
            tx.run(f"DELETE FROM {self.head} WHERE {self.key} = ?", key)

    def _reference(self, tx: Transaction, key: str) -> object:
        """Return the value by which content refers to a head row, or None if there is no head."""
        heads = _select(tx, self.head, f"{self.key} = ?", key)
        return heads[0].get("id", key) if heads else None


class StoredRecords(RecordSource[str, RecordRows]):
    """The records of one kind that the caller can access at another location.

    A record at the target is replaced only if the source has the same content followed by more.
    """

    def __init__(self, tables: RecordTables, source: Database, target: Database) -> None:
        self.name = tables.name
        self._tables, self._source, self._target = tables, source, target
        access_rule, self._parameters = Scope.current().where()
        self._listed = f"{tables.head} WHERE {tables.visible} AND {access_rule}"

    def count(self) -> int:
        with self._source.read() as tx:
            return int(tx.value(f"SELECT COUNT(*) FROM {self._listed}", *self._parameters))

    def entries(self) -> Iterator[str]:
        column = self._tables.key
        sql = f"SELECT {column} FROM {self._listed} AND {column} > ? ORDER BY 1 LIMIT {_PAGE_SIZE}"
        keys = [""]
        while keys:
            with self._source.read() as tx:
                keys = [key for (key,) in tx.all(sql, *self._parameters, keys[-1])]
            yield from keys

    def is_up_to_date(self, key: str) -> bool:
        if not self._tables.is_immutable:
            return False
        with self._target.read() as tx:
            return self._tables.read_head(tx, key) is not None

    def read(self, key: str) -> RecordRows | None:
        with self._source.read() as tx:
            return self._tables.read(tx, key)

    def write(self, records: Sequence[RecordRows]) -> CopyResult:
        [record], tables = records, self._tables
        key = record.head[tables.key]
        with self._target.write(tables.lock_name(key)) as tx:
            stored = tables.read(tx, key)
            if not stored and tables.was_deleted(tx, record.head):
                return CopyResult(deleted=1)
            if stored and record.is_prefix_of(stored):
                return CopyResult(existing=1)
            if stored and not stored.is_prefix_of(record):
                raise RecordRejected(
                    key, "another record has this id in the target; delete it, and copy again"
                )
            tables.delete(tx, key)
            tables.insert(tx, record)
        return CopyResult(existing=1) if stored else CopyResult(new=1)


@dataclass(frozen=True)
class FlatTable:
    """A table whose rows are independent, and are identified by the same key at every location."""

    name: str
    """The plural noun for its rows."""
    table: str
    key: Sequence[str]
    """The columns of its primary key, which must come first in `columns`."""
    columns: str = "*"
    """What to select. It must match the table's columns in number and order."""
    encrypted: Sequence[int] = ()
    """The positions in `columns` of those that an encrypted location encrypts."""
    on_conflict: str = "DO NOTHING"
    insert: Callable[[Transaction, Sequence[Row]], None] | None = None
    """Stores decrypted rows, for a table whose key is encrypted and so never conflicts."""
    was_deleted: Callable[[Transaction, Row], bool] = lambda *_: False
    """Returns whether a row belongs to something that has been deleted from the target."""


class StoredRows(RecordSource[Row, Row]):
    """The rows of a flat table at another location. They are all counted as new."""

    def __init__(self, table: FlatTable, source: Database, target: Database) -> None:
        self.name = table.name
        self._table, self._source, self._target = table, source, target
        self._key = ", ".join(table.key)

    def count(self) -> int:
        with self._source.read() as tx:
            return int(tx.value(f"SELECT COUNT(*) FROM {self._table.table}"))

    def entries(self) -> Iterator[Row]:
        # Paging by key, unlike paging by offset, skips nothing if rows are deleted meanwhile.
        last_key: Row = ()
        while rows := self._page_after(last_key):
            yield from rows
            last_key = rows[-1][: len(self._table.key)]

    def size_of(self, row: Row) -> int:
        return _ROW_BYTES + sum(len(value) for value in row if isinstance(value, bytes))

    def read(self, row: Row) -> Row:
        return self._converted(row, self._source.cipher.decrypt)

    def write(self, rows: Sequence[Row]) -> CopyResult:
        insert = self._table.insert or self._insert
        with self._target.write() as tx:
            if kept := [row for row in rows if not self._table.was_deleted(tx, row)]:
                insert(tx, kept)
        return CopyResult(new=len(rows))

    def _insert(self, tx: Transaction, rows: Sequence[Row]) -> None:
        tx.run_many(
            f"INSERT INTO {self._table.table} VALUES ({placeholders(len(rows[0]))})"
            f" ON CONFLICT ({self._key}) {self._table.on_conflict}",
            [self._converted(row, tx.cipher.encrypt) for row in rows],
        )

    def _converted(self, row: Row, convert: Callable[[bytes], bytes]) -> Row:
        return tuple(
            convert(value) if position in self._table.encrypted and value is not None else value
            for position, value in enumerate(row)
        )

    def _page_after(self, key: Row) -> list[Row]:
        is_later = f"({self._key}) > ({placeholders(len(key))})" if key else "TRUE"
        with self._source.read() as tx:
            return tx.all(
                f"SELECT {self._table.columns} FROM {self._table.table} WHERE {is_later}"
                f" ORDER BY {self._key} LIMIT {_PAGE_SIZE}",
                *key,
            )


def owner_of(row: Columns) -> users.Owner:
    return users.Owner(row.get("user_id") or None, row.get("tenant_id") or None)


def _select(tx: Transaction, table: str, where: str, value: object) -> list[Columns]:
    cursor = tx.connection.execute(f"SELECT * FROM {table} WHERE {where} ORDER BY 1, 2", [value])
    names = [column[0] for column in cursor.description or ()]
    rows = (dict(zip(names, row, strict=True)) for row in cursor.fetchall())
    return [_converted(table, row, tx.cipher.decrypt) for row in rows]


def _insert(tx: Transaction, table: str, rows: Sequence[Columns]) -> None:
    if rows:
        sql = f"INSERT INTO {table} ({', '.join(rows[0])}) VALUES ({placeholders(len(rows[0]))})"
        tx.run_many(
            sql, [tuple(_converted(table, row, tx.cipher.encrypt).values()) for row in rows]
        )


def _converted(table: str, row: Columns, convert: Callable[[bytes], bytes]) -> Columns:
    """Return a row with its content encrypted or decrypted."""
    names = ENCRYPTED_COLUMNS.get(table, ())
    return row | {name: convert(row[name]) for name in names if row[name] is not None}
