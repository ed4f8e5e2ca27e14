"""Bringing a location up to this version's format.

Folder N beside this file holds the SQL that takes format N-1 to format N. A released folder never
changes. Its files run in name order: `x.sql` on both databases, `x.sqlite.sql` and
`x.postgres.sql` on one. A statement ends at a semicolon that ends a line.
"""

import re
from importlib.resources import files

from langchain_hivemem.database.pool import Pool
from langchain_hivemem.database.transaction import Transaction
from langchain_hivemem.errors import StorageError

FORMAT = 2


def migrate(pool: Pool) -> None:
    with pool.transaction(write=False) as tx:
        if _supported_format(pool, tx) == FORMAT:
            return
    with pool.transaction(write=True, lock="migrations") as tx:
        # Read again under the lock: another process may have been quicker.
        for version in range(_supported_format(pool, tx) + 1, FORMAT + 1):
            pool.backend.apply(tx.connection, _statements(version, tx.dialect), version)


def _supported_format(pool: Pool, tx: Transaction) -> int:
    version = pool.backend.stored_format(tx.connection)
    if version > FORMAT:
        raise StorageError(
            f"{pool.backend.name} has format {version}, and this version of langchain-hivemem "
            f"reads up to format {FORMAT}; upgrade langchain-hivemem"
        )
    return version


def _statements(version: int, dialect: str) -> list[str]:
    scripts = {file.name: file for file in (files(__name__) / str(version)).iterdir()}
    return [
        statement
        for name in sorted(scripts)
        if name.partition(".")[2] in ("sql", f"{dialect}.sql")
        for statement in re.sub(r"\s*--.*", "", scripts[name].read_text("utf-8")).split(";\n")
        if statement.strip()
    ]
