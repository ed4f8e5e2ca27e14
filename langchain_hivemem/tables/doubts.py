"""Check a parsed table for values that would make a sum wrong, such as a total among its rows."""

from dataclasses import dataclass, replace

from langchain_hivemem.tables.layout import (
    POSSIBLE_TOTAL_LABEL,
    POSSIBLE_TOTAL_MESSAGE,
    TOTAL_LABEL,
)
from langchain_hivemem.tables.schema import Table, excerpt, quote_name, sql_literal, sql_name
from langchain_hivemem.tables.workspace import Workspace, path_sql

_NUMERIC_TYPES = ("BIGINT", "DECIMAL(38,4)", "DOUBLE")
_MAX_CHECKED_TEXT_COLUMNS = 8
_MAX_CHECKED_NUMERIC_COLUMNS = 50
_MISSING_VALUE_CODES = (
    -999,
    -999.9,
    -999.99,
    -9999,
    -9999.9,
    -99999,
    -999999,
    -666666666,
    -999999999,
)
# Published numbers are rounded, so they do not add up to their total exactly.
_TOTAL_TOLERANCE = 0.0005


@dataclass(frozen=True)
class _ColumnStatistics:
    minimum: float | None
    total: float
    nonzero_count: int


def add_value_doubts(workspace: Workspace, table: Table) -> Table:
    """Scan the table in `workspace.output`. No value is changed, because each may be real data."""
    columns = dict(table.columns)
    numeric_names = [name for name, column in columns.items() if column.type in _NUMERIC_TYPES]
    text_names = [name for name, column in columns.items() if column.type == "VARCHAR"]
    has_numbers = numeric_names or any(columns[name].doubt for name in text_names)
    if table.row_count < 2 or not has_numbers:
        return table
    rows_sql = f"read_parquet({path_sql(workspace.output)})"
    statistics = _statistics(workspace, rows_sql, numeric_names[:_MAX_CHECKED_NUMERIC_COLUMNS])
    for name, column_statistics in statistics.items():
        if column_statistics.minimum in _MISSING_VALUE_CODES and not columns[name].doubt:
            doubt = f"holds {column_statistics.minimum:.10g}, which may stand for a missing value"
            columns[name] = replace(columns[name], doubt=doubt)
    first = next(iter(columns))
    is_plain_text = first in text_names and not columns[first].doubt
    if is_plain_text and _has_group_labels(workspace, rows_sql, first):
        doubt = "is empty in rows that may belong to the label above them"
        columns[first] = replace(columns[first], doubt=doubt)
    doubts = list(table.row_doubts)
    # The layout's doubt may be about a harmless heading, so it does not replace this one.
    known = " ".join(doubt for doubt in doubts if POSSIBLE_TOTAL_MESSAGE in doubt)
    total = _find_total_by_label(workspace, rows_sql, text_names[:_MAX_CHECKED_TEXT_COLUMNS], known)
    if not total and not known:
        total = _find_total_by_sum(workspace, rows_sql, table.row_count, statistics)
    if total:
        doubts.append(f"{total} {POSSIBLE_TOTAL_MESSAGE}")
    return replace(table, columns=columns, row_doubts=doubts)


def _statistics(
    workspace: Workspace, rows_sql: str, names: list[str]
) -> dict[str, _ColumnStatistics]:
    if not names:
        return {}
    structs = (
        f"{{minimum: min({column})::DOUBLE, total: coalesce(sum({column})::DOUBLE, 0),"
        f" nonzero_count: coalesce(count_if({column} <> 0), 0)}}"
        for column in map(quote_name, names)
    )
    [row] = workspace.connection.execute(f"SELECT {', '.join(structs)} FROM {rows_sql}").fetchall()
    return {name: _ColumnStatistics(**struct) for name, struct in zip(names, row, strict=True)}


def _has_group_labels(workspace: Workspace, rows_sql: str, name: str) -> bool:
    """Return whether a column is filled only in the first row of each group, like a pivot table."""
    query = f"SELECT {quote_name(name)} FROM {rows_sql} LIMIT 1000"
    cells = [cell for (cell,) in workspace.connection.execute(query).fetchall()]
    labels = list(filter(None, cells))
    return bool(cells[0]) and 1 < len(set(labels)) == len(labels) <= len(cells) * 2 / 3


def _find_total_by_label(
    workspace: Workspace, rows_sql: str, names: list[str], known: str
) -> str | None:
    """Describe a row with a label such as "Subtotal" in a named column, unless `known` does."""
    for position, name in enumerate(names):
        # Later columns contain descriptions, in which "Total cost" or "All day" is not a total.
        pattern = sql_literal(POSSIBLE_TOTAL_LABEL if position < 2 else TOTAL_LABEL)
        # A total after the first column is a group's total, so it also occurs in the first rows.
        limit = " LIMIT 100000" if position > 0 else ""
        cells = f"SELECT {quote_name(name)} AS cell FROM {rows_sql}{limit}"
        query = f"FROM ({cells}) WHERE regexp_full_match(cell, {pattern}) LIMIT 1"
        for (label,) in workspace.connection.execute(query).fetchall():
            is_known = excerpt(label) in known
            return None if is_known else f"A line whose {sql_name(name)} is {excerpt(label)}"
    return None


def _find_total_by_sum(
    workspace: Workspace, rows_sql: str, row_count: int, statistics: dict[str, _ColumnStatistics]
) -> str | None:
    """Describe a first or last row that equals the sum of the other rows, whatever its label is."""
    names = [name for name in statistics if statistics[name].nonzero_count > 3]
    if not names:
        return None
    values = ", ".join(f"{quote_name(name)}::DOUBLE" for name in names)
    for end, offset in (("first", 0), ("last", row_count - 1)):
        query = f"SELECT {values} FROM {rows_sql} LIMIT 1 OFFSET {offset}"
        [row] = workspace.connection.execute(query).fetchall()
        summed_names = [
            name
            for name, value in zip(names, row, strict=True)
            if value and abs(value) >= 20  # Smaller numbers often add up by chance.
            if abs(statistics[name].total / value - 2) <= _TOTAL_TOLERANCE
        ]
        # A third of the columns is enough, because ids, years and rates have no total.
        if len(summed_names) * 3 >= len(names):
            return f"The {end} line, whose {sql_name(summed_names[0])} is the sum of the others,"
    return None
