"""The SQL database under all four parts: SQLite in a folder, or PostgreSQL."""

from langchain_hivemem.database.backend import Row, Transaction
from langchain_hivemem.database.database import Database, Location, inspect_location

__all__ = ["Database", "Location", "Row", "Transaction", "inspect_location"]
