"""Reading content in this process, with one DuckDB for all tests, which is much quicker."""

import tempfile
from decimal import Decimal
from functools import cache
from pathlib import Path

from langchain_hivemem.tables import readers
from langchain_hivemem.tables.workspace import Workspace, connect

connection = cache(connect)


def parse(content, media_type="text/plain"):
    """Return what is parsed, and each table as its columns' types and cells by their names."""
    with tempfile.TemporaryDirectory() as folder:
        source, rewritten, typed = (Path(folder, name) for name in "abc")
        source.write_bytes(content.encode() if isinstance(content, str) else content)
        parsed = readers.read(Workspace(connection(), source, rewritten, typed), media_type)
        tables = []
        for table, data in zip(parsed.outline.tables, parsed.tables, strict=True):
            typed.write_bytes(data)
            rows = connection().execute(f"FROM read_parquet('{typed}')").fetchall()
            assert len(rows) == table.row_count
            tables.append(
                {
                    name: (column.type, [_text(row[at]) for row in rows])
                    for at, (name, column) in enumerate(table.columns.items())
                }
            )
    return parsed, tables


def read_table(text):
    return parse(text)[0].outline.tables[0]


def read(content, media_type="text/plain"):
    """Return each column's type and cells by its name, and the notes."""
    parsed, tables = parse(content, media_type)
    return tables[0], " ".join(parsed.outline.tables[0].notes())


def _text(value):
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    if isinstance(value, bool | int | float):
        return str(value).lower()
    return value.isoformat() if hasattr(value, "isoformat") else value
