"""The loop that copies records into a location, whatever their kind and wherever they come from.

Each batch is written in one transaction, and a record that the target already has is skipped. So a
copy that is stopped leaves only complete records, and running it again resumes it. It needs no
saved position.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from langchain_hivemem.errors import HiveMemError
from langchain_hivemem.utils.batches import Progress, batched_by_size, ignore_progress

Entry = TypeVar("Entry")
Record = TypeVar("Record")

_BATCH_BYTES = 100_000


class RecordRejected(HiveMemError):
    """One record cannot be copied. The loop reports it, and continues with the others."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(reason)
        self.key = key


@dataclass
class CopyResult:
    """What happened to the records of one source."""

    new: int = 0
    existing: int = 0
    """How many the target already had, including those that were brought up to date."""
    deleted: int = 0
    """How many were skipped because they have been deleted or erased from the target."""
    failures: dict[str, str] = field(default_factory=dict)
    """The reason for each rejected record, by its key."""
    unowned: list[str] = field(default_factory=list)
    """The ids of the copied threads that have no owner."""
    shared: list[str] = field(default_factory=list)
    """The ids of the copied threads that several users wrote to."""

    def add(self, other: "CopyResult") -> None:
        self.new += other.new
        self.existing += other.existing
        self.deleted += other.deleted
        self.unowned += other.unowned
        self.shared += other.shared
        self.failures |= other.failures


class RecordSource(ABC, Generic[Entry, Record]):
    """One kind of record: how to list it, read it, and write it to the target.

    An entry is what the listing gives for a record, usually its key. `is_up_to_date`, `read` and
    `verify` may raise `RecordRejected`. So may `write`, if each batch is a single record.
    """

    name: str
    """The plural noun that progress reports use."""

    @abstractmethod
    def count(self) -> int:
        """Return how many entries there are."""

    @abstractmethod
    def entries(self) -> Iterable[Entry]:
        """Yield an entry for each record, with no transaction open between them."""

    def size_of(self, entry: Entry) -> int:
        """Return about how many bytes a record takes. By default, one fills a batch."""
        return _BATCH_BYTES

    def is_up_to_date(self, entry: Entry) -> bool:
        """Return whether the record can be skipped without reading it."""
        return False

    @abstractmethod
    def read(self, entry: Entry) -> Record | None:
        """Return the record in the form to be written, or None if there is none to copy."""

    def verify(self, record: Record) -> None:
        """Reject a record that was changed by its conversion."""

    @abstractmethod
    def write(self, records: Sequence[Record]) -> CopyResult:
        """Store a batch in one transaction. The target may have changed since it was checked."""


def copy_records(
    source: RecordSource[Entry, Record], progress: Progress = ignore_progress
) -> CopyResult:
    """Copy the records that the target lacks, or has an older version of."""
    task, total = f"Copying {source.name}", source.count()
    result, done = CopyResult(), 0
    for batch in batched_by_size(source.entries(), source.size_of, _BATCH_BYTES):
        progress(task, done, total)
        _copy_batch(source, batch, result)
        done += len(batch)
    progress(task, done, total)
    return result


def _copy_batch(
    source: RecordSource[Entry, Record], batch: Sequence[Entry], result: CopyResult
) -> None:
    records = []
    for entry in batch:
        try:
            if source.is_up_to_date(entry):
                result.existing += 1
            elif (record := source.read(entry)) is not None:
                source.verify(record)
                records.append(record)
        except RecordRejected as rejection:
            result.failures[rejection.key] = str(rejection)
    try:
        if records:
            result.add(source.write(records))
    except RecordRejected as rejection:
        result.failures[rejection.key] = str(rejection)
