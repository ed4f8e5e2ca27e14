"""The one SQL database under all four parts: SQLite in a folder, or PostgreSQL."""

from langchain_hivemem.database.database import Closeable, Database, survey
from langchain_hivemem.database.location import Location
from langchain_hivemem.database.transaction import Row, Transaction, all_of

__all__ = ["Closeable", "Database", "Location", "Row", "Transaction", "all_of", "survey"]
