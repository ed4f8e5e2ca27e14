"""Importing threads from another checkpointer.

There are two sources for the transfer loop. `StoredThreads` copies the rows of another location as
they are. `RebuiltThreads` reads any checkpointer, saves each thread again in memory, and verifies
it against the original. Both store a thread in one transaction, and never lose a checkpoint that
the target has.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol

from langchain_hivemem.checkpoints import dataset, reading, writing
from langchain_hivemem.checkpoints.runs import SaverCall, SaverOptions, checkpoint_id_in
from langchain_hivemem.conversations import copies
from langchain_hivemem.conversations.threads import queries
from langchain_hivemem.conversations.threads.codec import Codec
from langchain_hivemem.conversations.threads.thread import Threads
from langchain_hivemem.core import forgotten
from langchain_hivemem.core.arguments import identifier
from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.scope import NO_TENANT, NO_USER, Scope
from langchain_hivemem.database import Database, Transaction, users
from langchain_hivemem.database.database import MEMORY
from langchain_hivemem.errors import ArgumentError, HiveMemError, StorageError
from langchain_hivemem.transfer.loop import CopyResult, RecordRejected, RecordSource, copy_records
from langchain_hivemem.transfer.readers import SaverReader, parse_utc
from langchain_hivemem.transfer.rows import (
    Columns,
    FlatTable,
    RecordRows,
    RecordTables,
    StoredRecords,
    StoredRows,
    owner_of,
)

THREADS = RecordTables(
    name="threads",
    head="threads",
    key="thread_id",
    content=dict.fromkeys(queries.CONTENT, "thread"),
    lock_name=queries.thread_lock,
    changed_at="updated_at",
)

FORGOTTEN_TURNS = FlatTable(
    name="forgotten turns",
    table="forgotten_messages",
    key=("thread_id", "digest"),
    encrypted=(1,),
    insert=forgotten.add_rows,
    was_deleted=lambda tx, row: was_deleted_after_import(tx, row[0]),
)

_CACHE_BYTES = 64_000_000
_FAILURES_SHOWN = 5
_ID_IS_TAKEN = "another thread has this id in the target; delete it, and import again"
# What a `HiveSaver` stores about a thread's first run, outside of its checkpoints.
_ORIGIN_COLUMNS = (
    "user_id",
    "tenant_id",
    "history_key",
    "is_temporary",
    "user_source",
    "other_users",
)


def import_from(
    saver: object,
    source: Threads | None,
    target: Threads,
    options: SaverOptions,
    serde: SerializerProtocol,
) -> int:
    """Import a checkpointer's threads, and return how many were new.

    `source` is the checkpointer's storage, if it is a `HiveSaver`.
    """
    if not isinstance(saver, BaseCheckpointSaver):
        raise ArgumentError(
            f"import_from takes a checkpointer, not a {type(saver).__name__}; "
            "for a file or a URL, run: hivemem migrate SOURCE"
        )
    if source and (saver.serde is serde or (_is_plain(source.codec) and _is_plain(target.codec))):
        result = copy_records(StoredThreads(source.database, target.database))
    else:
        threads = RebuiltThreads(
            saver, target.database, options, serde, location=source.database if source else None
        )
        with closing(threads):
            result = copy_records(threads)
    if source:
        copy_records(StoredRows(FORGOTTEN_TURNS, source.database, target.database))
    if result.shared:
        warnings.warn(describe_shared(result.shared), stacklevel=3)
    if result.failures:
        shown = list(result.failures.items())[:_FAILURES_SHOWN]
        raise HiveMemError(
            f"{len(result.failures):,} of the threads could not be imported, and "
            f"{result.new + result.existing:,} were: "
            + "; ".join(f"{thread_id!r}: {reason}" for thread_id, reason in shown)
        )
    return result.new


def describe_shared(thread_ids: Sequence[str]) -> str:
    return (
        f"several users wrote to the threads {', '.join(map(repr, thread_ids))}; each belongs to "
        "its first user, and is replayed and recalled to none of them"
    )


def was_deleted_after_import(tx: Transaction, thread_id: str) -> bool:
    was_imported = THREADS.imported_version(tx, thread_id) is not None
    return was_imported and queries.thread(tx, thread_id) is None


class StoredThreads(StoredRecords):
    """The threads of another location, which are copied without being decoded."""

    def __init__(self, source: Database, target: Database) -> None:
        super().__init__(THREADS, source, target)

    def is_up_to_date(self, thread_id: str) -> bool:
        with self._source.read() as tx:
            source_ids = _checkpoint_ids(tx, thread_id)
        return _has_latest_checkpoint(self._target, thread_id, source_ids)

    def write(self, records: Sequence[RecordRows]) -> CopyResult:
        [rows] = records
        return _write_thread(self._target, rows)


@dataclass(frozen=True)
class _RebuiltThread:
    thread_id: str
    rows: RecordRows
    latest: list[CheckpointTuple]
    """The source's last checkpoint of the root graph, and its last one of any subgraph."""


class RebuiltThreads(RecordSource[str, _RebuiltThread]):
    """The threads of any checkpointer, each saved again in a scratch database as its runs did.

    Args:
        options: Give the retention, and the history key of threads that have none.
        serde: Encodes the threads for the target.
        verifying_serde: Decodes them for comparison with the source. Default: `serde`.
        location: The saver's database, if it is a `HiveSaver`.
    """

    name = THREADS.name

    def __init__(
        self,
        saver: BaseCheckpointSaver[Any],
        target: Database,
        options: SaverOptions,
        serde: SerializerProtocol,
        *,
        verifying_serde: SerializerProtocol | None = None,
        location: Database | None = None,
    ) -> None:
        self._reader, self._location, self._target = SaverReader.of(saver), location, target
        self._thread_ids = self._reader.thread_ids()
        self._default_columns: Columns = {
            "history_key": options.default_history_key,
            "retention": options.retention,
            "user_source": int(queries.UserSource.CONFIG),
        }
        # A thread is rebuilt exactly: nothing is replayed into it, refused or expired.
        self._options = replace(
            options, lookback_days=None, require_user=False, check_owner=None, retention=None
        )
        self._verifying_serde = verifying_serde or serde
        self._checkpoint_time = datetime.now(UTC)
        self._scratch = Threads(
            Database(MEMORY),
            Clock(lambda: self._checkpoint_time),
            Cache(_CACHE_BYTES, size_of=attrgetter("size")),
            serde,
        )

    def close(self) -> None:
        self._scratch.database.close()

    def count(self) -> int:
        return len(self._thread_ids)

    def entries(self) -> list[str]:
        return self._thread_ids

    def is_up_to_date(self, thread_id: str) -> bool:
        with _reject_on_error(thread_id):
            configs = self._reader.configs(identifier(thread_id, "thread_id"))
        source_ids = {config["configurable"]["checkpoint_id"] for config in configs}
        return _has_latest_checkpoint(self._target, thread_id, source_ids)

    def read(self, thread_id: str) -> _RebuiltThread | None:
        with self._scratch.database.write() as tx:  # Only one thread is in memory at a time.
            queries.delete_threads(tx, [id_ for (id_,) in tx.all("SELECT id FROM threads")])
        origin: Columns = {}
        writers: set[str] = set()
        latest: dict[bool, CheckpointTuple] = {}
        with _reject_on_error(thread_id):
            for saved in self._reader.checkpoints(thread_id):
                self._save(saved)
                step_origin = _origin_from_metadata(saved.metadata)
                origin = step_origin | origin
                writers.update(filter(None, [users.key_of(owner_of(step_origin))]))
                is_subgraph = bool(saved.config["configurable"].get("checkpoint_ns"))
                latest[is_subgraph] = saved
        with self._scratch.database.read() as tx:
            rows = THREADS.read(tx, thread_id)
        if rows is None:
            raise RecordRejected(thread_id, "it was deleted from the source during the import")
        origin["other_users"] = queries.other_users_column(owner_of(origin), writers)
        head = rows.head | self._default_columns | origin | self._stored_origin(thread_id)
        if not Scope.current().allows(owner_of(head)):
            return None
        return _RebuiltThread(thread_id, replace(rows, head=head), list(latest.values()))

    def verify(self, thread: _RebuiltThread) -> None:
        with _reject_on_error(thread.thread_id):
            if not all(map(self._reads_back, thread.latest)):
                raise StorageError("its latest state does not read back as it does in the source")

    def write(self, records: Sequence[_RebuiltThread]) -> CopyResult:
        [thread] = records
        return _write_thread(self._target, thread.rows)

    def _save(self, saved: CheckpointTuple) -> None:
        self._checkpoint_time = parse_utc(saved.checkpoint["ts"])
        call = self._call_for(saved)
        channels = {*saved.checkpoint["channel_versions"], *saved.checkpoint["channel_values"]}
        writing.put(
            self._scratch,
            replace(call, checkpoint_id=checkpoint_id_in(saved.parent_config)),
            saved.checkpoint,
            saved.metadata,
            channels,
        )
        tasks = groupby(saved.pending_writes or (), itemgetter(0))
        for position, (task_id, task_writes) in enumerate(tasks):
            writes = [(channel, value) for _, channel, value in task_writes]
            writes.sort(key=lambda write: write[0] in WRITES_IDX_MAP)
            # A saver does not return task paths. These keep the writes in the source's order.
            task_path = f"{position:06}"
            writing.put_writes(self._scratch, call, writes, task_id, task_path)

    def _reads_back(self, saved: CheckpointTuple) -> bool:
        """Compare a checkpoint, its writes and its delta channels' histories with the source's."""
        scratch, call = replace(self._scratch, serde=self._verifying_serde), self._call_for(saved)
        if (copy := reading.get(scratch, call)) is None:
            return False
        counters = saved.metadata.get("counters_since_delta_snapshot", {})
        deltas = list(counters.keys() - saved.checkpoint["channel_values"].keys())
        expected = self._reader.saver.get_delta_channel_history(
            config=saved.config, channels=deltas
        )
        return (
            self._are_equal(copy.checkpoint, saved.checkpoint)
            and self._are_equal(copy.pending_writes, saved.pending_writes or [])
            and self._are_equal(reading.delta_histories(scratch, call, deltas), expected)
        )

    def _are_equal(self, left: object, right: object) -> bool:
        if isinstance(left, Mapping) and isinstance(right, Mapping):
            return left.keys() == right.keys() and all(
                self._are_equal(left[key], right[key]) for key in left
            )
        if isinstance(left, list | tuple) and isinstance(right, list | tuple):
            return len(left) == len(right) and all(map(self._are_equal, left, right))
        # `==` does not return True for equal arrays or for NaN, so compare the encodings first.
        codec = self._scratch.codec
        return codec.dumps(left) == codec.dumps(right) or (left == right) is True

    def _call_for(self, saved: CheckpointTuple) -> SaverCall:
        keys = ("thread_id", "checkpoint_ns", "checkpoint_id")
        configurable = {key: saved.config["configurable"].get(key) for key in keys}
        return replace(SaverCall.of({"configurable": configurable}, self._options), is_import=True)

    def _stored_origin(self, thread_id: str) -> Columns:
        if self._location is None:
            return {}
        with self._location.read() as tx:
            head = THREADS.read_head(tx, thread_id)
        return {column: head[column] for column in _ORIGIN_COLUMNS} if head else {}


def _is_plain(codec: Codec) -> bool:
    return codec.is_stock and not codec.encrypts


def _checkpoint_ids(tx: Transaction, thread_id: str) -> set[str]:
    rows = tx.all(
        "SELECT checkpoint_id FROM threads JOIN checkpoints ON thread = id"
        " WHERE thread_id = ? AND deleted_at IS NULL AND hidden = 0",
        thread_id,
    )
    return {checkpoint_id for (checkpoint_id,) in rows}


def _has_latest_checkpoint(target: Database, thread_id: str, source_ids: set[str]) -> bool:
    """Return whether the target needs nothing of a thread. Reject it if the two have diverged."""
    with target.read() as tx:
        target_ids = _checkpoint_ids(tx, thread_id)
    if not target_ids:
        return False
    if not source_ids or max(source_ids) in target_ids:
        return True
    if max(target_ids) not in source_ids:
        raise RecordRejected(thread_id, _ID_IS_TAKEN)
    return False


def _write_thread(target: Database, rows: RecordRows) -> CopyResult:
    """Store a thread, in place of an earlier copy of it if there is one."""
    thread_id = rows.head["thread_id"]
    source_ids = {row["checkpoint_id"] for row in rows.content["checkpoints"] if not row["hidden"]}
    with target.write(queries.thread_lock(thread_id)) as tx:
        if earlier := queries.thread(tx, thread_id):
            if not Scope.current().allows(earlier):
                raise RecordRejected(thread_id, _ID_IS_TAKEN)
            if not _checkpoint_ids(tx, thread_id) <= source_ids:
                raise RecordRejected(
                    thread_id,
                    "it has continued in the source, which lacks checkpoints that the target has; "
                    "delete it from the target, and import again",
                )
            rows = replace(rows, head=_keep_assignment(rows.head, earlier))
            dataset.delete_thread_rows(tx, [earlier.id])
        elif THREADS.was_deleted(tx, rows.head):
            return CopyResult(deleted=1)
        THREADS.insert(tx, rows)
        if row := queries.thread(tx, thread_id):
            # The source may still have copies of what was deleted or forgotten in the target.
            is_deleted = partial(was_deleted_after_import, tx)
            copies.remove_revoked(tx, Codec.stock(tx.cipher), row.id, is_deleted)
    result = CopyResult(existing=1) if earlier else CopyResult(new=1)
    if rows.head["user_id"] == NO_USER:
        result.unowned.append(thread_id)
    if rows.head["other_users"]:
        result.shared.append(thread_id)
    return result


def _keep_assignment(head: Columns, earlier: queries.ThreadRow) -> Columns:
    """Keep the owner and the history key that an earlier copy was given, if the source has none."""
    if head["user_id"] == NO_USER and earlier.user_id is not None:
        head = head | {"user_id": earlier.user_id, "user_source": earlier.user_source}
    return head | {
        "history_key": head["history_key"] or earlier.history_key,
        "tenant_id": head["tenant_id"] or earlier.tenant_id or NO_TENANT,
    }


def _origin_from_metadata(metadata: Mapping[str, Any]) -> Columns:
    """Return the thread's columns that LangGraph copied from a run's config into its metadata."""
    origin: Columns = {
        name: identifier(metadata[name], name)
        for name in ("user_id", "tenant_id", "history_key")
        if metadata.get(name) not in (None, "")
    }
    if metadata.get("temporary"):
        origin["is_temporary"] = 1
    return origin


@contextmanager
def _reject_on_error(thread_id: str) -> Iterator[None]:
    try:
        yield
    except HiveMemError as error:
        raise RecordRejected(thread_id, str(error)) from error
    except Exception as error:  # The source's serializer may raise anything.
        raise RecordRejected(
            thread_id,
            f"the source cannot read it ({type(error).__name__}: {error}); if it is encrypted or "
            "pickled, call import_from with a saver that has its serde",
        ) from error
