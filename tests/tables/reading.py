"""Parse content in the test process with a shared DuckDB, which is much faster than a worker."""

from decimal import Decimal
from functools import cache

from langchain_hivemem.tables import formats, readers
from langchain_hivemem.tables.workspace import MemoryFile, Workspace, confine, connect

connection = cache(connect)


@cache
def shared_workspace():
    files = [MemoryFile(), MemoryFile(), MemoryFile()]
    confine(connection(), files, megabytes=2000)
    return Workspace(connection(), *files)


def parse(content, media_type="text/plain"):
    """Return the parse result, and each table as a dict from column name to type and cells."""
    workspace = shared_workspace()
    workspace.source.data = content.encode() if isinstance(content, str) else content
    parsed = readers.read(workspace, media_type)
    tables = []
    for table, data in zip(parsed.outline.tables, parsed.tables, strict=True):
        workspace.output.data = data
        query = f"FROM read_parquet({workspace.output.path_sql})"
        rows = connection().execute(query).fetchall()
        assert len(rows) == table.row_count
        tables.append(
            {
                name: (column.type, [_cell_text(row[position]) for row in rows])
                for position, (name, column) in enumerate(table.columns.items())
            }
        )
    return parsed, tables


def parse_file(data):
    """Parse bytes as the type that they are detected to be."""
    return parse(data, formats.detect(data, None, None).media_type)


def cells_of(table):
    """Return a table of `parse` without its types."""
    return {name: cells for name, (_, cells) in table.items()}


def read_table(text):
    return parse(text)[0].outline.tables[0]


def read(content, media_type="text/plain"):
    """Return the first table as a dict from column name to type and cells, and its notes."""
    parsed, tables = parse(content, media_type)
    return tables[0], " ".join(parsed.outline.tables[0].notes())


def _cell_text(value):
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    if isinstance(value, bool | int | float):
        return str(value).lower()
    return value.isoformat() if hasattr(value, "isoformat") else value
