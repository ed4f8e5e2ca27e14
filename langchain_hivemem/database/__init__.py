"""The one SQL database under all four parts: SQLite in a folder, or PostgreSQL."""

from langchain_hivemem.database.backend import Row, Transaction, all_of
from langchain_hivemem.database.database import Closeable, Database, Location, survey

__all__ = ["Closeable", "Database", "Location", "Row", "Transaction", "all_of", "survey"]
