"""Checking and converting every cell in DuckDB, which writes the typed table as Parquet."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import duckdb

from langchain_hivemem.tables.errors import TableError
from langchain_hivemem.tables.headers import EMPTY
from langchain_hivemem.tables.names import distinct_names, quoted, sql_name
from langchain_hivemem.tables.nesting import NestedSurvey
from langchain_hivemem.tables.outline import Column, Table
from langchain_hivemem.tables.survey import UNSURVEYED, Style, Survey
from langchain_hivemem.tables.workspace import Workspace, path_sql

_BATCH = 20_000


@dataclass(frozen=True)
class RawColumn:
    name: str
    """As written. A column of CSV that has neither a name nor a value is left out."""
    cell: str
    """The SQL of its cells' text."""
    survey: Survey | NestedSurvey


def write_table(
    workspace: Workspace,
    rows: str,
    columns: Sequence[RawColumn],
    separator: str | None,
    *,
    surveyed: bool,
) -> Table:
    """Type the relation `rows`. Unless all is `surveyed`, the surveys have seen only a sample."""
    if not surveyed:
        # In most tables the sample has shown everything, and one pass both checks and converts.
        try:
            return _write(workspace, rows, columns, Style(separator, checked=True))
        except duckdb.InvalidInputException as error:
            if UNSURVEYED not in str(error):
                raise
        _survey_the_rest(workspace, rows, columns)
    return _write(workspace, rows, columns, Style(separator, all_seen=surveyed))


def _survey_the_rest(workspace: Workspace, rows: str, columns: Sequence[RawColumn]) -> None:
    surveys: list[Survey] = []
    lists = [one for column in columns for one in column.survey.unsettled(column.cell, surveys)]
    found = workspace.connection.execute(
        f"SELECT survey, min(cell) AS cell FROM (SELECT unnest(flatten([{', '.join(lists)}]),"
        f" recursive := true) FROM {rows}) GROUP BY survey, form ORDER BY survey, cell"
    )
    while batch := found.fetchmany(_BATCH):
        cells = defaultdict(list)
        for position, cell in batch:
            cells[position].append(cell)
        for position, own in cells.items():
            surveys[position].see(own)


def _write(workspace: Workspace, rows: str, columns: Sequence[RawColumn], style: Style) -> Table:
    marks = (raw.survey.decimal_mark() for raw in columns if isinstance(raw.survey, Survey))
    style = replace(style, proven_marks=frozenset(filter(None, marks)))
    decided: dict[str, Column] = {}
    values = []
    for name, raw in zip(distinct_names([raw.name for raw in columns]), columns, strict=True):
        if not raw.name and isinstance(raw.survey, Survey) and raw.survey.is_empty:
            if style.checked:
                check = f"CASE WHEN {raw.cell} IS NULL THEN true ELSE error('{UNSURVEYED}') END"
                rows = f"(FROM {rows} WHERE {check})"
            continue
        conversion = raw.survey.decide(sql_name(name), raw.cell, style)
        decided[name] = conversion.column
        values.append(f"{conversion.sql} AS {quoted(name)}")
    if not decided:
        raise TableError(EMPTY)
    [(row_count,)] = workspace.connection.execute(
        f"COPY (SELECT {', '.join(values)} FROM {rows}) TO {path_sql(workspace.typed)}"
        " (FORMAT parquet, PARQUET_VERSION v2, COMPRESSION zstd, COMPRESSION_LEVEL 1,"
        " WRITE_BLOOM_FILTER false, ROW_GROUP_SIZE 40960, USE_TMP_FILE false)"
    ).fetchall()
    return Table(decided, row_count)
