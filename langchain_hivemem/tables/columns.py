"""Names that have moved."""

from langchain_hivemem.tables.names import quoted

__all__ = ["quoted"]
