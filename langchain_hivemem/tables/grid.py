"""Names that have moved."""

from langchain_hivemem.tables.errors import TableError
from langchain_hivemem.tables.formats import unwrapped

__all__ = ["TableError", "unwrapped"]
