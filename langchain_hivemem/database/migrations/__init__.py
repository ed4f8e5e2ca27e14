"""Bringing a location up to this version's format.

Folder N beside this file holds the SQL that takes format N-1 to format N. A released folder never
changes. Its files run in name order: `x.sql` on both databases, `x.sqlite.sql` and
`x.postgres.sql` on one. All of an upgrade is one transaction.
"""

import re
import time
from importlib.resources import files
from urllib.parse import unquote

from langchain_hivemem.core.scope import user_digest
from langchain_hivemem.database.backend import LockTimeout, Transaction
from langchain_hivemem.database.pool import Pool, PooledTransaction

FORMAT = 2

_PATIENCE_SECONDS = 120


def migrate(pool: Pool) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return _upgrade(pool)
        except LockTimeout as error:
            if time.monotonic() > deadline:
                raise LockTimeout(f"the upgrade to format {FORMAT} had to wait: {error}") from None
            time.sleep(0.1)


def _upgrade(pool: Pool) -> None:
    backend = pool.backend
    with PooledTransaction(pool, write=False, check_format=False) as tx:
        if pool.require_supported(backend.stored_format(tx.connection)) == FORMAT:
            return
    with PooledTransaction(pool, write=True, lock="migrations", check_format=False) as tx:
        # Read again under the lock: another process may have been quicker.
        stored = pool.require_supported(backend.stored_format(tx.connection))
        for version in range(stored + 1, FORMAT + 1):
            backend.apply(tx.connection, _scripts(version, tx.dialect), version)
            if version == 2 and tx.dialect == "sqlite":
                _record_users(tx)


def _scripts(version: int, dialect: str) -> list[str]:
    scripts = {file.name: file for file in (files(__name__) / str(version)).iterdir()}
    return [
        re.sub(r"\s*--.*", "", scripts[name].read_text("utf-8"))
        for name in sorted(scripts)
        if name.partition(".")[2] in ("sql", f"{dialect}.sql")
    ]


def _record_users(tx: Transaction) -> None:
    """Note whose data a format 1 file holds, so that erasing any of them rewrites it."""
    tx.run_many(
        "INSERT INTO users (digest, has_traces) VALUES (?, 1)",
        [(user_digest(user),) for user in users_with_rows(tx)],
    )


def users_with_rows(tx: Transaction) -> set[str]:
    tables = ("threads", "history_sessions", "artifacts", "learning_queue")
    users = {user for (user,) in tx.all(" UNION ".join(f"SELECT user_id FROM {t}" for t in tables))}
    for (path,) in tx.all("SELECT path FROM store_namespaces"):
        if path.startswith(b"user_notes."):
            users.add(unquote(path.split(b".")[1]))
    return users - {None, ""}
