"""Text as a typed table."""

from langchain_hivemem.tables.errors import TableError
from langchain_hivemem.tables.outline import Table
from langchain_hivemem.tables.parsing import parse

__all__ = ["Table", "read_table"]


def read_table(text: str, *, frugal: bool = False) -> Table:
    table = parse(text, "text/plain").outline.tables[0]
    if frugal and table.is_one_object and len(text) > 1_000_000:
        raise TableError("it is one large object")
    return table
