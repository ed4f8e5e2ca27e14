"""Check a parsed table for values that would make a sum wrong, such as a total among its rows."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from langchain_hivemem.tables.layout import (
    POSSIBLE_TOTAL_LABEL,
    POSSIBLE_TOTAL_MESSAGE,
    TOTAL_LABEL,
)
from langchain_hivemem.tables.schema import Table, excerpt, quote_name, sql_literal, sql_name
from langchain_hivemem.tables.workspace import Workspace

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


def add_value_doubts(workspace: Workspace, table: Table) -> Table:
    """Scan the table in `workspace.output`. No value is changed, because each may be real data."""
    columns = dict(table.columns)
    numeric_names = [name for name, column in columns.items() if column.type in _NUMERIC_TYPES]
    text_names = [name for name, column in columns.items() if column.type == "VARCHAR"]
    has_numbers = numeric_names or any(columns[name].doubt for name in text_names)
    if table.row_count < 2 or not has_numbers:
        return table
    sums = {}
    for name, (minimum, total, nonzero_count) in _statistics(workspace, numeric_names):
        if minimum in _MISSING_VALUE_CODES and not columns[name].doubt:
            doubt = f"holds {minimum:.10g}, which may stand for a missing value"
            columns[name] = replace(columns[name], doubt=doubt)
        if nonzero_count and nonzero_count > 3:
            sums[name] = total
    first = next(iter(columns))
    if first in text_names and not columns[first].doubt and _has_group_labels(workspace, first):
        doubt = "is empty in rows that may belong to the label above them"
        columns[first] = replace(columns[first], doubt=doubt)
    # The layout's doubt may be about a harmless heading, so it does not replace this one.
    known = " ".join(doubt for doubt in table.row_doubts if POSSIBLE_TOTAL_MESSAGE in doubt)
    row = _find_total_by_label(workspace, text_names[:_MAX_CHECKED_TEXT_COLUMNS], known)
    if sums and not row and not known:
        row = _find_total_by_sum(workspace, table.row_count, sums)
    doubts = [f"{row} {POSSIBLE_TOTAL_MESSAGE}"] if row else []
    return replace(table, columns=columns, row_doubts=[*table.row_doubts, *doubts])


def _select(workspace: Workspace, values: str, rest: str = "") -> list[tuple[Any, ...]]:
    query = f"SELECT {values} FROM read_parquet({workspace.output.path_sql}) {rest}"
    return workspace.connection.execute(query).fetchall()


def _statistics(workspace: Workspace, names: list[str]) -> Iterable[tuple[str, Any]]:
    """Pair the first columns with their minimum, their sum and their count of nonzero values."""
    values = ", ".join(
        f"(min({column})::DOUBLE, sum({column})::DOUBLE, count_if({column} <> 0))"
        for column in map(quote_name, names[:_MAX_CHECKED_NUMERIC_COLUMNS])
    )
    return zip(names, _select(workspace, values)[0], strict=False) if names else ()


def _has_group_labels(workspace: Workspace, name: str) -> bool:
    """Return whether a column is filled only in the first row of each group, like a pivot table."""
    cells = [cell for (cell,) in _select(workspace, quote_name(name), "LIMIT 1000")]
    labels = list(filter(None, cells))
    return bool(cells[0]) and 1 < len(set(labels)) == len(labels) <= len(cells) * 2 / 3


def _find_total_by_label(workspace: Workspace, names: list[str], known: str) -> str | None:
    """Describe a row with a label such as "Subtotal" in a named column, unless `known` does."""
    for position, name in enumerate(names):
        # Later columns contain descriptions, in which "Total cost" or "All day" is not a total.
        pattern = sql_literal(POSSIBLE_TOTAL_LABEL if position < 2 else TOTAL_LABEL)
        # A total after the first column is a group's total, so it also occurs in the first rows.
        limit = " LIMIT 100000" if position > 0 else ""
        rows = f"read_parquet({workspace.output.path_sql}){limit}"
        cells = f"SELECT {quote_name(name)} AS cell FROM {rows}"
        query = f"FROM ({cells}) WHERE regexp_full_match(cell, {pattern}) LIMIT 1"
        for (label,) in workspace.connection.execute(query).fetchall():
            is_known = excerpt(label) in known
            return None if is_known else f"A line whose {sql_name(name)} is {excerpt(label)}"
    return None


def _find_total_by_sum(workspace: Workspace, row_count: int, sums: dict[str, float]) -> str | None:
    """Describe a first or last row that equals the sum of the other rows, whatever its label is."""
    values = ", ".join(f"{quote_name(name)}::DOUBLE" for name in sums)
    for end, offset in (("first", 0), ("last", row_count - 1)):
        [row] = _select(workspace, values, f"LIMIT 1 OFFSET {offset}")
        summed_names = [
            name
            for name, value in zip(sums, row, strict=True)
            if value and abs(value) >= 20  # Smaller numbers often add up by chance.
            if abs(sums[name] / value - 2) <= _TOTAL_TOLERANCE
        ]
        # A third of the columns is enough, because ids, years and rates have no total.
        if len(summed_names) * 3 >= len(sums):
            return f"The {end} line, whose {sql_name(summed_names[0])} is the sum of the others,"
    return None
