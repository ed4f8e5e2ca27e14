"""Erasing a user: runs in flight are fenced off, every row goes, and then the file is rewritten."""

from collections.abc import Callable, Sequence

from langchain_hivemem.core.clock import machine_now
from langchain_hivemem.core.scope import user_digest
from langchain_hivemem.database.backend import LockTimeout, Transaction
from langchain_hivemem.database.database import Database
from langchain_hivemem.database.migrations import users_with_rows
from langchain_hivemem.errors import AccessError, StorageError

_MARK_LIFETIME = 7 * 86_400_000_000  # Longer than any run.
_SAVE = (
    "INSERT INTO users VALUES (?, ?, ?) ON CONFLICT (digest) DO UPDATE"
    " SET has_traces = excluded.has_traces,"
    " erased_at = COALESCE(excluded.erased_at, users.erased_at)"
)


class UserErased(AccessError):
    """A run's user was erased after the run began."""


def admit(tx: Transaction, user_id: str | None, began: int | None) -> None:
    """Let a transaction write a user's data, unless its run `began` before they were erased."""
    if user_id is None:
        return
    tx.lock(_lock_name(user_id), shared=True)
    has_traces, erased_at = _state(tx, user_id)
    if began is not None and erased_at is not None and began <= erased_at:
        raise UserErased("this run's user was erased after it began, so it stores nothing")
    if not has_traces and tx.dialect == "sqlite":  # A server's files are not ours to rewrite.
        tx.run(_SAVE, user_digest(user_id), 1, None)


def erase(database: Database, user_id: str, deletions: Sequence[Callable[[], int]]) -> list[int]:
    """Run deletions of a user's rows, remove their traces, and return how many each deleted.

    The file is rewritten only if it may hold something of the user's: deleted now, or before.
    """
    now = machine_now()  # Not a part's clock: it is compared with when runs began.
    with database.write(_lock_name(user_id)) as tx:
        had_traces, _ = _state(tx, user_id)
        # If this erasure is cut short, the next one finds no rows and must still rewrite.
        tx.run(_SAVE, user_digest(user_id), 1, now)
    counts = _delete_all(deletions)
    if is_known := had_traces or any(counts):
        try:
            database.scrub(rewrite=True)
        except StorageError as error:
            raise StorageError(
                "the user's rows are all deleted, and only the rewrite of the file that removes "
                f"their traces is owed: {error}; erase the user again to do it"
            ) from error
    with database.write(_lock_name(user_id)) as tx:
        # One part's erasure leaves the other parts' rows, whose deletion can leave traces later.
        has_rows = is_known and tx.dialect == "sqlite" and user_id in users_with_rows(tx)
        tx.run(_SAVE, user_digest(user_id), int(has_rows), None)
        tx.run("DELETE FROM users WHERE has_traces = 0 AND erased_at < ?", now - _MARK_LIFETIME)
    return counts


def _delete_all(deletions: Sequence[Callable[[], int]]) -> list[int]:
    """Try each, because a nearly full disk that stops a large deletion has room for small ones."""
    counts, failure = [], None
    for delete in deletions:
        try:
            counts.append(delete())
        except StorageError as error:
            failure = error
            if isinstance(error, LockTimeout):  # The others would wait as long.
                break
    if failure:
        raise StorageError(
            f"some of the user's rows are not deleted yet: {failure}; erase the user again"
        ) from failure
    return counts


def _state(tx: Transaction, user_id: str) -> tuple[int, int | None]:
    row = tx.one("SELECT has_traces, erased_at FROM users WHERE digest = ?", user_digest(user_id))
    return row or (0, None)


def _lock_name(user_id: str) -> str:
    return f"user {user_id}"
