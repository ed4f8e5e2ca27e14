"""Pointing out what would make a sum over a typed table wrong, such as a total among its rows.

Nothing is changed here, because each of these may be real data.
"""

from dataclasses import replace
from typing import Any

from langchain_hivemem.tables.errors import excerpt
from langchain_hivemem.tables.footers import MAY_BE_TOTAL, MAYBE_TOTAL, TOTAL
from langchain_hivemem.tables.names import literal, quoted, sql_name
from langchain_hivemem.tables.outline import Table
from langchain_hivemem.tables.workspace import Workspace, path_sql

_NUMERIC = ("BIGINT", "DECIMAL(38,4)", "DOUBLE")
_LABEL_COLUMNS = 8
_NUMBER_COLUMNS = 50
_NO_VALUE = (-999, -999.9, -999.99, -9999, -9999.9, -99999, -999999, -666666666, -999999999)
_ROUNDING = 0.0005  # Published parts are rounded, and do not quite add up to their total.


def with_suspects(workspace: Workspace, table: Table) -> Table:
    """Return the table that was made last, with the doubts that only all its rows can raise."""
    numbers = [name for name, one in table.columns.items() if one.type in _NUMERIC]
    texts = [name for name, one in table.columns.items() if one.type == "VARCHAR"]
    has_figures = numbers or any(table.columns[name].doubt for name in texts)
    if table.row_count < 2 or not has_figures:
        return table
    rows = f"read_parquet({path_sql(workspace.typed)})"
    summaries = _summaries(workspace, rows, numbers[:_NUMBER_COLUMNS])
    columns = dict(table.columns)
    for name, summary in summaries.items():
        if summary["least"] in _NO_VALUE and not columns[name].doubt:
            doubt = f"holds {summary['least']:.10g}, which may stand for a missing value"
            columns[name] = replace(columns[name], doubt=doubt)
    first = next(iter(columns))
    if first in texts and not columns[first].doubt and _heads_groups(workspace, rows, first):
        doubt = "is empty in rows that may belong to the label above them"
        columns[first] = replace(columns[first], doubt=doubt)
    doubts = list(table.row_doubts)
    if not any(MAY_BE_TOTAL in doubt for doubt in doubts):
        found = _labelled_total(workspace, rows, texts[:_LABEL_COLUMNS]) or _total_at_an_end(
            workspace, rows, table.row_count, summaries
        )
        doubts += [f"{found} {MAY_BE_TOTAL}"] if found else []
    return replace(table, columns=columns, row_doubts=doubts)


def _summaries(workspace: Workspace, rows: str, names: list[str]) -> dict[str, dict[str, Any]]:
    if not names:
        return {}
    structs = (
        f"{{least: min({one})::DOUBLE, total: sum({one})::DOUBLE, parts: count_if({one} <> 0)}}"
        for one in map(quoted, names)
    )
    [found] = workspace.connection.execute(f"SELECT {', '.join(structs)} FROM {rows}").fetchall()
    return dict(zip(names, found, strict=True))


def _heads_groups(workspace: Workspace, rows: str, name: str) -> bool:
    """Say whether a column names each group only in its first row, as a pivot table does."""
    top = workspace.connection.execute(f"SELECT {quoted(name)} FROM {rows} LIMIT 1000").fetchall()
    labels = [label for (label,) in top if label]
    return bool(top[0][0]) and 1 < len(set(labels)) == len(labels) <= len(top) * 2 / 3


def _labelled_total(workspace: Workspace, rows: str, names: list[str]) -> str | None:
    for position, name in enumerate(names):
        # Further right are descriptions, in which "Total cost" or "All day" is no total.
        pattern = literal(MAYBE_TOTAL if position < 2 else TOTAL)
        # A total in a later column is that of a group, and so recurs from the first rows on.
        cells = f"SELECT {quoted(name)} AS cell FROM {rows}" + " LIMIT 100000" * (position > 0)
        query = f"FROM ({cells}) WHERE regexp_full_match(cell, {pattern}) LIMIT 1"
        found = workspace.connection.execute(query).fetchall()
        if found:
            return f"A line whose {sql_name(name)} is {excerpt(found[0][0])}"
    return None


def _total_at_an_end(
    workspace: Workspace, rows: str, count: int, summaries: dict[str, dict[str, Any]]
) -> str | None:
    """Find a first or last row that equals the sum of the others, whatever its label is."""
    names = [name for name, summary in summaries.items() if (summary["parts"] or 0) > 3]
    values = ", ".join(f"{quoted(name)}::DOUBLE" for name in names)
    for end, offset in (("first", 0), ("last", count - 1)) if names else ():
        query = f"SELECT {values} FROM {rows} LIMIT 1 OFFSET {offset}"
        [row] = workspace.connection.execute(query).fetchall()
        adding_up = [
            name
            for name, value in zip(names, row, strict=True)
            if value and abs(value) >= 20  # Smaller numbers often add up by chance.
            if abs(summaries[name]["total"] / value - 2) <= _ROUNDING
        ]
        # Ids, years and rates do not add up.
        if len(adding_up) * 3 >= len(names):
            return f"The {end} line, whose {sql_name(adding_up[0])} is the sum of the others,"
    return None
