"""Upgrading a location to this version's storage format.

Folder N beside this file holds the SQL that takes format N-1 to format N, and never changes once
it is released. Its files run in name order: `x.sql` on both databases, and `x.sqlite.sql` or
`x.postgres.sql` on one of them. Steps that SQL cannot do follow, from `_PYTHON_STEPS`.

A whole upgrade is one transaction, so a process that is killed leaves the old format unchanged.
"""

import re
import time
from collections.abc import Callable, Sequence
from importlib.resources import files

from langchain_hivemem.database.backend import FORMAT_LIMIT, LockTimeout, Transaction
from langchain_hivemem.database.encryption import not_encrypted_error
from langchain_hivemem.database.migrations import artifact_types, file_users, thread_origins
from langchain_hivemem.database.pool import Pool, PooledTransaction

FORMAT = 3

_PYTHON_STEPS: dict[int, Sequence[Callable[[Transaction], None]]] = {
    2: [file_users.record_users],
    3: [artifact_types.correct_artifact_types, thread_origins.record_origins],
}
_TIMEOUT_SECONDS = 120


def migrate(pool: Pool, *, has_key: bool = False) -> int:
    """Upgrade the location if it is older, and return its stored format number.

    This waits for other processes that are using it. With a key, a location from before
    encryption is refused, and left as it is.
    """
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        try:
            return _upgrade(pool, has_key)
        except LockTimeout as error:
            if time.monotonic() > deadline:
                raise LockTimeout(f"the upgrade to format {FORMAT} timed out: {error}") from None
            time.sleep(0.1)


def _upgrade(pool: Pool, has_key: bool) -> int:
    backend = pool.backend
    with PooledTransaction(pool, write=False, check_format=False) as tx:
        if pool.require_supported(stored := backend.stored_format(tx.connection)) == FORMAT:
            return stored
    if has_key and 0 < stored < FORMAT_LIMIT:
        raise not_encrypted_error(backend.name)
    with PooledTransaction(pool, write=True, lock="migrations", check_format=False) as tx:
        # Read the format again under the lock, because another process may have upgraded it.
        current = pool.require_supported(stored := backend.stored_format(tx.connection))
        encryption = stored - current
        for version in range(current + 1, FORMAT + 1):
            backend.apply(tx.connection, _scripts(version, tx.dialect), encryption + version)
            for step in _PYTHON_STEPS.get(version, ()):
                step(tx)
    return encryption + FORMAT


def _scripts(version: int, dialect: str) -> list[str]:
    scripts = {file.name: file for file in (files(__name__) / str(version)).iterdir()}
    return [
        re.sub(r"\s*--.*", "", scripts[name].read_text("utf-8"))
        for name in sorted(scripts)
        if name.partition(".")[2] in ("sql", f"{dialect}.sql")
    ]
