"""Deleting, expiring, erasing and exporting records, in the same way for every part.

Each kind of record is a `Dataset`, and a `Selection` says which records are meant. A deletion has
four steps:

1. Mark. The records get a `deleted_at` time and give up their ids. No read returns them after that.
2. Purge. Their content and their search index entries are deleted, in short transactions. If the
   process dies, the next deletion or sweep finishes this step.
3. Scrub. The deleted text is removed from SQLite's files.
4. Clean up. Copies outside the database, in memory or in Chroma, are dropped.

Erasing a user or a tenant is also recorded for each dataset. That keeps unfinished runs from
storing anything more in it, and keeps an import from bringing the records back.
"""

import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from langchain_hivemem.core.arguments import duration, identifier, optional
from langchain_hivemem.core.clock import Clock, machine_now
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Transaction, users
from langchain_hivemem.database.backend import LockTimeout
from langchain_hivemem.database.database import check_export_path
from langchain_hivemem.database.sql import Sql
from langchain_hivemem.database.users import Owned
from langchain_hivemem.errors import AccessError, HiveMemError, StorageError

Counts = dict[str, int]
"""A number of records for each dataset, by name."""

Record = dict[str, Any]
"""One line of an export."""

_SWEEP_SECONDS = 0.5


class UserErased(AccessError):
    """A run tried to store data after its user was erased."""


class Dataset(ABC):
    """One kind of record, such as threads. Each record has one row in `table`."""

    name: str
    """The name in counts and in exports."""
    table: str
    key_column = "id"
    lock: str
    """The lock that a deletion holds, so that two deletions cannot deadlock."""
    batch_size: int
    """How many records one transaction marks as deleted."""
    is_counted = True
    has_untracked_data = False
    """Its writes do not record their user, so erasing must assume that the file has their text."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @abstractmethod
    def where(self, tx: Transaction, selection: Selection) -> Sql:
        """Return the condition on `table` for the selected records that are not deleted."""

    @abstractmethod
    def mark_deleted(self, tx: Transaction, selection: Selection, keys: Sequence[Any]) -> int:
        """Mark the records with these keys, if they are still selected, and return how many."""

    @abstractmethod
    def purge(self, tx: Transaction) -> None:
        """Delete as much of the marked records as fits in one short transaction."""

    @abstractmethod
    def export(self, selection: Selection) -> Iterator[Record]:
        """Yield the selected records as JSON objects, with no transaction open between them."""

    def attachments(self, selection: Selection) -> Iterator[tuple[str, Iterable[bytes]]]:
        """Yield the name and content of each file that the exported records refer to."""
        return iter(())

    def count(self, tx: Transaction, selection: Selection) -> int:
        where, parameters = self.where(tx, selection)
        return int(tx.value(f"SELECT COUNT(*) FROM {self.table} WHERE {where}", *parameters))

    def erasure_keys(self, selection: Selection) -> list[bytes]:
        """Return the keys under which erasing the selected user or tenant is recorded."""
        return [users.digest(self.name, users.key_of(selection))]

    def has_marked(self, tx: Transaction) -> bool:
        return bool(tx.one(f"SELECT 1 FROM {self.table} WHERE deleted_at IS NOT NULL LIMIT 1"))

    def clean_up(self, *, erase: bool) -> None:  # noqa: B027
        """Drop copies of deleted records that are outside the database. `erase` leaves no trace."""


def of_user(user_id: object, tenant_id: object = None) -> Selection:
    """Select a user's records, or raise `AccessError` if the current run is not that user's."""
    scope = Scope.current()
    selection = Selection(
        scope,
        user_id=identifier(user_id, "user_id"),
        tenant_id=optional(identifier, tenant_id, "tenant_id") or scope.tenant_id,
    )
    if not scope.allows(selection):
        raise AccessError(
            "a run can erase or export only its own user; make this call outside the run"
        )
    return selection


def of_tenant(tenant_id: object) -> Selection:
    """Select all of a tenant's records, or raise `AccessError` inside a run."""
    selection = Selection(Scope.current(), tenant_id=identifier(tenant_id, "tenant_id"))
    if not (selection.scope.is_unrestricted and selection.scope.allows(selection)):
        raise AccessError("a run cannot erase a tenant; make this call outside the run")
    return selection


def idle_for(older_than: object, clock: Clock, scope: Scope) -> Selection:
    """Select a caller's records that have not been used for that long."""
    return Selection(scope, idle_since=clock.now() - duration(older_than, "older_than"))


def count(datasets: Sequence[Dataset], selection: Selection) -> Counts:
    """Return the counts that deleting the selection would return."""
    counts = {}
    for dataset in datasets:
        if dataset.is_counted:
            with dataset.storage.database.read() as tx:
                counts[dataset.name] = dataset.count(tx, selection)
    return counts


def delete(datasets: Sequence[Dataset], *selections: Selection, erase: bool = False) -> Counts:
    """Delete the selected records, and return how many each dataset had.

    With `erase`, a SQLite file is vacuumed whatever its size, even if nothing was found.
    """
    counts, changed = {}, []
    for dataset in datasets:
        batches = [n for selection in selections for n in _delete_in_batches(dataset, selection)]
        counts[dataset.name] = sum(batches)
        if batches or erase:
            changed.append(dataset)
    with _cleaning_up(changed, erase=erase):
        if changed:
            datasets[0].storage.database.scrub(require_vacuum=erase)
    return counts


def sweep(dataset: Dataset) -> bool:
    """Delete expired records, at most once a minute. Return whether a sweep was due.

    The parts call this as they are used. No call waits long for it, and none fails because of it:
    expired records are hidden already, so a later call can finish the work.
    """
    worker, now = dataset.storage.worker, dataset.storage.clock.now()
    if dataset.storage.database.lacks_key or not worker.is_due(dataset.name, now):
        return False
    deadline = time.monotonic() + _SWEEP_SECONDS
    with suppress(StorageError):
        batches = _delete_in_batches(dataset, Selection(Scope(), expired_at=now), deadline)
        if time.monotonic() > deadline:
            worker.make_due(dataset.name)
        elif batches:
            dataset.storage.database.scrub()
        if batches:
            dataset.clean_up(erase=False)
    return True


def mark_and_purge(dataset: Dataset, selection: Selection) -> int:
    """Mark and purge the selected records, without scrubbing. Return how many there were."""
    return sum(_delete_in_batches(dataset, selection))


def _delete_in_batches(dataset: Dataset, selection: Selection, deadline: float = inf) -> list[int]:
    """Return how many records each transaction marked.

    A transaction that marks none can still purge what an interrupted deletion left. So the files
    need scrubbing unless the list is empty.
    """
    database = dataset.storage.database
    batches: list[int] = []
    while True:
        with database.read() as tx:
            where, parameters = dataset.where(tx, selection)
            sql = f"SELECT {dataset.key_column} FROM {dataset.table} WHERE {where} LIMIT ?"
            keys = [key for (key,) in tx.all(sql, *parameters, dataset.batch_size)]
            if not keys and not dataset.has_marked(tx):
                return batches
        with database.write(dataset.lock) as tx:
            batches.append(dataset.mark_deleted(tx, selection, keys) if keys else 0)
            dataset.purge(tx)
        if time.monotonic() > deadline:
            return batches


def erase(datasets: Sequence[Dataset], selection: Selection) -> Counts:
    """Delete what `of_user` or `of_tenant` selects, leave no trace of it, and return the counts."""
    storage, now = datasets[0].storage, machine_now()
    database, user = storage.database, users.key_of(selection)
    with database.write(users.lock_name(user)) as tx:
        had_traces = users.is_in_file(tx, user)
        # If this call is interrupted, the next one finds no rows, and must still vacuum.
        users.set_in_file(tx, user, True)
        users.record_erasures(tx, {key for d in datasets for key in d.erasure_keys(selection)}, now)
    with _cleaning_up(datasets, erase=True) as cleanups:
        cleanups.callback(storage.clear_caches, selection.user_id)
        counts = _delete_from_each(datasets, selection)
        may_have_traces = had_traces or any(dataset.has_untracked_data for dataset in datasets)
        # A user who has stored nothing since they were last erased needs no vacuum.
        must_vacuum = may_have_traces or any(counts.values())
        if must_vacuum:
            try:
                database.scrub(require_vacuum=True)
            except StorageError as error:
                raise StorageError(
                    "the user's rows were deleted, but their text is still in the database file "
                    f"because VACUUM failed: {error}; then erase the user again"
                ) from error
        with database.write(users.lock_name(user)) as tx:
            # Erasing from one part leaves the user's rows in the others.
            has_rows = must_vacuum and tx.dialect == "sqlite" and user in users.users_with_rows(tx)
            users.set_in_file(tx, user, has_rows)
    return {dataset.name: counts[dataset.name] for dataset in datasets if dataset.is_counted}


def check_not_erased(tx: Transaction, dataset: str, owner: Owned, started_at: int | None) -> None:
    """Raise `UserErased` if an owner or its tenant was erased from a dataset after the run started.

    Every transaction that stores a user's data calls this. It also records that the file now holds
    data of this owner, so that erasing them vacuums it.
    """
    keys = users.keys_covering(owner)
    for key in keys:
        tx.lock(users.lock_name(key), shared=True)
    if keys and started_at is not None and users.was_erased_since(tx, owner, dataset, started_at):
        raise UserErased("this run's user was erased after the run started, so it stores nothing")
    for key in keys:
        if tx.dialect == "sqlite" and not users.is_in_file(tx, key):
            users.set_in_file(tx, key, True)


def export(
    datasets: Sequence[Dataset], selection: Selection, path: str | os.PathLike[str]
) -> Counts:
    """Write the selected records to a zip, with a JSON Lines file for each dataset."""
    with _new_zip(Path(path).expanduser()) as archive:
        for dataset in datasets:
            for name, content in dataset.attachments(selection):
                _add_file(archive, name, content)
            _add_file(archive, f"{dataset.name}.jsonl", map(_json_line, dataset.export(selection)))
    return count(datasets, selection)


def _cleaning_up(datasets: Sequence[Dataset], *, erase: bool) -> ExitStack:
    """Return a context manager that cleans up each dataset, even if the block fails."""
    cleanups = ExitStack()
    for dataset in datasets:
        cleanups.callback(dataset.clean_up, erase=erase)
    for storage in {dataset.storage for dataset in datasets}:
        for drop_deleted in storage.after_deletion:
            cleanups.callback(drop_deleted)
    return cleanups


def _delete_from_each(datasets: Sequence[Dataset], selection: Selection) -> Counts:
    """Try every dataset, because a disk that is too full for one may have room for the others."""
    counts, failure = {}, None
    for dataset in datasets:
        try:
            counts[dataset.name] = mark_and_purge(dataset, selection)
        except StorageError as error:
            failure = error
            if isinstance(error, LockTimeout):  # The other datasets would wait just as long.
                break
    if failure:
        raise StorageError(
            f"some of the user's rows are not deleted yet: {failure}; erase the user again"
        ) from failure
    return counts


@contextmanager
def _new_zip(path: Path) -> Iterator[ZipFile]:
    """Write a zip that only its owner can read, and that appears only once it is complete."""
    check_export_path(path)
    try:
        with TemporaryDirectory(dir=path.parent, prefix=".hivemem-") as folder:
            draft = Path(folder, "export.zip")
            draft.touch(0o600)
            with ZipFile(draft, "w", ZIP_DEFLATED) as archive:
                yield archive
            draft.replace(path)
    except OSError as error:
        if isinstance(error, HiveMemError):
            raise
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def _add_file(archive: ZipFile, name: str, content: Iterable[bytes]) -> None:
    entry = ZipInfo(name, time.localtime()[:6])
    entry.compress_type = archive.compression
    with archive.open(entry, "w", force_zip64=True) as file:
        file.writelines(content)


def _json_line(record: Mapping[str, Any]) -> bytes:
    # An unpaired surrogate becomes a JSON escape.
    return f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace")
