"""Helpers that build SQL conditions, and insert or delete many rows, on both databases."""

import json
from collections.abc import Collection, Sequence

from langchain_hivemem.database.backend import Row, Transaction, placeholders

Sql = tuple[str, list[object]]
"""A piece of SQL, and its parameters."""


def joined(separator: str, parts: Collection[Sql]) -> Sql:
    sql = separator.join(text for text, _ in parts)
    return sql, [parameter for _, parameters in parts for parameter in parameters]


def every(conditions: Collection[Sql]) -> Sql:
    return joined(" AND ", conditions or [("TRUE", [])])


def either(conditions: Collection[Sql]) -> Sql:
    sql, parameters = joined(" OR ", conditions or [("FALSE", [])])
    return f"({sql})", parameters


def among(tx: Transaction, column: str, ids: Collection[int]) -> Sql:
    """Return the condition that a column holds one of any number of ids, with one parameter."""
    if len(ids) == 1:  # Only an equality lets PostgreSQL read the rest of an index in order.
        return f"{column} = ?", [*ids]
    listed = json.dumps(list(ids))
    if tx.dialect == "sqlite":
        return f"{column} IN (SELECT value FROM json_each(?))", [listed]
    return f"{column} = ANY(CAST(? AS BIGINT[]))", [f"{{{listed[1:-1]}}}"]


def as_table(rows: Sequence[Row]) -> Sql:
    """Return a subquery for some rows. Its columns are `column1`, `column2` and so on."""
    values = ",".join([f"({placeholders(len(rows[0]))})"] * len(rows))
    return f"(VALUES {values})", [cell for row in rows for cell in row]


def insert_rows(tx: Transaction, table: str, rows: Sequence[Row], on_conflict: str = "") -> None:
    """Insert many small rows of text and integers."""
    if not rows:
        return
    if tx.dialect == "sqlite":
        values = placeholders(len(rows[0]))
        tx.run_many(f"INSERT INTO {table} VALUES ({values}) {on_conflict}", rows)
    else:
        tx.send(f"INSERT INTO {table} {_select_from_json(rows[0])} {on_conflict}", _as_json(rows))


def delete_rows(
    tx: Transaction, table: str, columns: Sequence[str], rows: Sequence[Row], also: str = "TRUE"
) -> None:
    """Delete the rows whose `columns` equal one of `rows`, and that meet the condition `also`."""
    if not rows:
        return
    if tx.dialect == "sqlite":
        where = " AND ".join(f"{column} = ?" for column in columns)
        tx.run_many(f"DELETE FROM {table} WHERE {where} AND {also}", rows)
        return
    # Look each row up in the index. Given a join, PostgreSQL may choose to read the whole table.
    where = " AND ".join(f"stored.{column} = wanted.{column}" for column in columns)
    lookup = f"SELECT stored.ctid FROM {table} stored WHERE {where} AND {also}"
    ctids = f"SELECT ({lookup}) FROM ({_select_from_json(rows[0])}) wanted ({', '.join(columns)})"
    tx.send(f"DELETE FROM {table} WHERE ctid = ANY(ARRAY({ctids}))", _as_json(rows))


def _select_from_json(example: Row) -> str:
    """Read rows from one JSON parameter, which is much faster than a statement for each row."""
    columns = ", ".join(
        f"CAST(cells ->> {position} AS {'TEXT' if isinstance(cell, str) else 'BIGINT'})"
        for position, cell in enumerate(example)
    )
    return f"SELECT {columns} FROM jsonb_array_elements(CAST(? AS JSONB)) cells"


def _as_json(rows: Sequence[Row]) -> str:
    return json.dumps(rows, ensure_ascii=False)  # A SQL_ASCII database refuses escapes.
