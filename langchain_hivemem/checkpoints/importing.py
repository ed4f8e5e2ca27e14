"""Reading another checkpointer's threads, one checkpoint at a time and without changing them.

Importing threads from another checkpointer.

Each thread is rebuilt in memory, checked against the source, and then stored in one transaction.
So an import that is stopped leaves whole threads, and the next one goes on from there.
"""

from asyncio import InvalidStateError
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol

from langchain_hivemem.checkpoints import reading, writing
from langchain_hivemem.checkpoints.runs import SaverCall, SaverOptions, checkpoint_id_in
from langchain_hivemem.checkpoints.storage import deletion, queries
from langchain_hivemem.checkpoints.storage.codec import Codec
from langchain_hivemem.checkpoints.storage.thread import Threads
from langchain_hivemem.compat.checkpoints import TranscriptRef
from langchain_hivemem.core.arguments import identifier
from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.database import MEMORY
from langchain_hivemem.errors import ArgumentError, HiveMemError, StorageError
from langchain_hivemem.transfer import rows as copying
from langchain_hivemem.transfer.rows import Rows, Tables, Tally
from langchain_hivemem.utils.batches import Progress, ignore_progress


class SourceSaver:
    """Any checkpointer, through its public methods."""

    def __init__(self, saver: BaseCheckpointSaver[Any], database: Database | None = None) -> None:
        self.saver = saver
        self._database = database

    def origin(self, thread_id: str) -> dict[str, Any]:
        """Return what a `HiveSaver` keeps of a thread beside its checkpoints, such as its user."""
        if self._database is None:
            return {}
        with self._database.read() as tx:
            columns = ("user_id", "history_key", "is_temporary", "user_source")
            row = tx.one(f"SELECT {', '.join(columns)} FROM threads WHERE thread_id = ?", thread_id)
        return dict(zip(columns, row or (), strict=False))

    def thread_ids(self) -> list[str]:
        return sorted(self._configs)

    def configs(self, thread_id: str) -> list[RunnableConfig]:
        """Return the config of each checkpoint in a thread and its subgraphs, oldest first."""
        found = self._configs[thread_id]
        return sorted(found, key=lambda config: config["configurable"]["checkpoint_id"])

    def checkpoints(self, configs: list[RunnableConfig]) -> Iterator[CheckpointTuple]:
        """Yield checkpoints, with the messages of a transcript in place of the pointer to it."""
        for saved in filter(None, map(self.saver.get_tuple, configs)):
            values = saved.checkpoint["channel_values"]
            for name, value in values.items():
                if isinstance(value, TranscriptRef):
                    transcript = self.saver.get_transcript(config=saved.config, ref=value)
                    values[name] = [entry.value for entry in transcript.entries]
            yield saved

    @cached_property
    def _configs(self) -> dict[str, list[RunnableConfig]]:
        found = defaultdict(list)
        for saved in self.saver.list(None):
            found[str(saved.config["configurable"]["thread_id"])].append(saved.config)
        return found


class _SqlSource(SourceSaver):
    """LangGraph's own savers, whose `list` would load or sort every state at once."""

    def thread_ids(self) -> list[str]:
        return [row[0] for row in self._rows("SELECT DISTINCT thread_id FROM checkpoints")]

    def configs(self, thread_id: str) -> list[RunnableConfig]:
        sql = "SELECT checkpoint_id, checkpoint_ns FROM checkpoints WHERE thread_id = ?"
        return [
            {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": id_}}
            for id_, ns in sorted(self._rows(sql, thread_id))
        ]

    def _rows(self, sql: str, *parameters: str) -> list[tuple[Any, ...]]:
        saver: Any = self.saver
        if hasattr(saver, "cursor"):
            with saver.cursor(transaction=False) as cursor:
                return list(map(tuple, cursor.execute(sql, parameters)))
        from psycopg.rows import tuple_row

        is_pool = not hasattr(saver.conn, "cursor")
        with (
            saver.conn.connection() if is_pool else nullcontext(saver.conn) as connection,
            connection.cursor(row_factory=tuple_row) as cursor,
        ):
            return list(cursor.execute(sql.replace("?", "%s"), parameters).fetchall())


def source_for(saver: BaseCheckpointSaver[Any]) -> SourceSaver:
    is_official = any(
        kind.__module__ in ("langgraph.checkpoint.sqlite", "langgraph.checkpoint.postgres")
        for kind in type(saver).__mro__
    )
    return _SqlSource(saver) if is_official else SourceSaver(saver)


THREADS = Tables("threads", "thread_id", dict.fromkeys(queries.CONTENT, "thread"))
_CACHE_BYTES = 64_000_000
_FAILURES_SHOWN = 5


def import_from(
    saver: object,
    source: Threads | None,
    target: Threads,
    options: SaverOptions,
    serde: SerializerProtocol,
) -> int:
    """Import all that a checkpointer holds. `source` is its storage, if it is a `HiveSaver`."""
    if not isinstance(saver, BaseCheckpointSaver):
        raise ArgumentError(
            f"import_from takes a checkpointer, not a {type(saver).__name__}; "
            "for a file or a URL, run: hivemem migrate SOURCE"
        )
    if source is None:
        imported = import_threads(source_for(saver), target.database, options, serde)
    elif saver.serde is serde or all(
        s.codec.is_stock and not s.codec.encrypts for s in (source, target)
    ):
        imported = copy_threads(source.database, target.database)
    else:
        reader = SourceSaver(saver, source.database)
        imported = import_threads(reader, target.database, options, serde)
    if imported.failures:
        shown = list(imported.failures.items())[:_FAILURES_SHOWN]
        raise HiveMemError(
            f"{len(imported.failures):,} of the threads were not imported, and the other "
            f"{imported.new + imported.known:,} are here: "
            + "; ".join(f"{thread_id!r}: {reason}" for thread_id, reason in shown)
        )
    return imported.new


def import_threads(
    source: SourceSaver,
    target: Database,
    options: SaverOptions,
    serde: SerializerProtocol,
    *,
    checking_serde: SerializerProtocol | None = None,
    progress: Progress = ignore_progress,
) -> Tally:
    """Copy the threads that the target lacks, or has only the start of."""
    try:
        imported, thread_ids = Tally(), source.thread_ids()
    except InvalidStateError:
        raise ArgumentError(
            "an async saver cannot be read on its own event loop; "
            "use: await asyncio.to_thread(saver.import_from, source)"
        ) from None
    with closing(Database(MEMORY)) as scratch:
        draft = _ThreadDraft(scratch, options, serde, checking_serde or serde)
        for done, thread_id in enumerate(thread_ids):
            progress("Threads", done, len(thread_ids))
            try:
                configs = source.configs(thread_id)
                ids = {config["configurable"]["checkpoint_id"] for config in configs}
                with target.read() as tx:
                    is_wanted = _is_wanted(tx, identifier(thread_id, "thread_id"), ids)
                rows = draft.rows_of(source, configs) if is_wanted else None
            except Exception as error:  # A source's serializer may raise anything.
                imported.failures[thread_id] = _reason(error)
            else:
                _store(target, rows, ids, imported)
    return imported


def copy_threads(source: Database, target: Database, progress: Progress = ignore_progress) -> Tally:
    """As `import_threads`, from another location. Rows are not opened, so no key is needed."""
    imported, total = Tally(), copying.count(source, THREADS)
    for done, thread_id in enumerate(copying.keys(source, THREADS)):
        progress("Threads", done, total)
        with source.read() as tx:
            ids = _checkpoint_ids(tx, thread_id)
        try:
            with target.read() as tx:
                is_wanted = _is_wanted(tx, thread_id, ids)
        except _IdTaken as error:
            imported.failures[thread_id] = str(error)
        else:
            rows = copying.read(source, THREADS, thread_id) if is_wanted else None
            _store(target, rows, ids, imported)
    return imported


class _IdTaken(HiveMemError):
    pass


def _is_wanted(tx: Transaction, thread_id: str, source_ids: set[str]) -> bool:
    """Say whether the source has more of a thread than the target, and nothing would be lost."""
    stored = _checkpoint_ids(tx, thread_id)
    if not stored or max(stored) in source_ids:
        return not stored or max(stored) < max(source_ids)
    if source_ids and max(source_ids) not in stored:
        raise _IdTaken("another thread has that id here; delete that one to import it")
    return False


def _checkpoint_ids(tx: Transaction, thread_id: str) -> set[str]:
    keys = queries.checkpoint_keys(
        tx,
        Selection(Scope(), thread_id=thread_id),
        namespace=None,
        checkpoint_id=None,
        before=None,
        limit=None,
    )
    return {checkpoint_id for *_, checkpoint_id in keys}


def _store(target: Database, rows: Rows | None, ids: set[str], imported: Tally) -> None:
    if rows is None:
        imported.known += 1
        return
    thread_id = rows.head["thread_id"]
    with target.write(deletion.lock_name(thread_id)) as tx:
        earlier = queries.thread(tx, thread_id)
        if earlier and not _checkpoint_ids(tx, thread_id) <= ids:
            imported.failures[thread_id] = (
                "it has gone on in the source, which lacks checkpoints that are here; "
                "delete it here to import it as it is there"
            )
            return
        deletion.delete_whole(tx, [earlier.id] if earlier else [])
        copying.insert(tx, THREADS, rows)
    imported.new += earlier is None
    imported.known += earlier is not None


class _ThreadDraft:
    """Saves a thread as its runs did, with the clock at the time of each checkpoint."""

    def __init__(
        self,
        scratch: Database,
        options: SaverOptions,
        serde: SerializerProtocol,
        checking_serde: SerializerProtocol,
    ) -> None:
        self._now = datetime.now(UTC)
        self._options, self._checking_serde = options, checking_serde
        self._exact = replace(
            options, lookback_days=None, require_user=False, check_owner=None, retention=None
        )
        self._storage = Threads(
            scratch,
            Clock(lambda: self._now),
            Cache(_CACHE_BYTES, size_of=attrgetter("size")),
            Codec(serde),
        )

    def rows_of(self, source: SourceSaver, configs: list[RunnableConfig]) -> Rows:
        thread_id = str(configs[0]["configurable"]["thread_id"])
        origin: dict[str, Any] = {}
        latest: dict[bool, CheckpointTuple] = {}  # Of the root graph, and of any subgraph.
        try:
            for saved in source.checkpoints(configs):
                self._put(saved)
                origin = {**_origin(saved.metadata), **origin}
                latest[bool(saved.config["configurable"].get("checkpoint_ns"))] = saved
            for saved in latest.values():
                self._check(source, saved)
            rows = copying.read(self._storage.database, THREADS, thread_id)
        finally:
            with self._storage.database.write() as tx:
                row = queries.thread(tx, thread_id)
                queries.delete_threads(tx, [row.id] if row else [])
        if rows is None:
            raise StorageError("it was deleted from the source meanwhile")
        defaults = {
            "history_key": self._options.default_history_key,
            "retention": self._options.retention,
            "user_source": int(queries.UserSource.CONFIG),
        }
        return replace(rows, head=rows.head | defaults | origin | source.origin(thread_id))

    def _put(self, saved: CheckpointTuple) -> None:
        moment = datetime.fromisoformat(saved.checkpoint["ts"])
        self._now = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        call = self._run(saved)
        channels = {*saved.checkpoint["channel_versions"], *saved.checkpoint["channel_values"]}
        writing.put(
            self._storage,
            replace(call, checkpoint_id=checkpoint_id_in(saved.parent_config)),
            saved.checkpoint,
            saved.metadata,
            channels,
        )
        # A source does not give its tasks' paths. These keep the writes in the order that it gave.
        for place, (task, given) in enumerate(groupby(saved.pending_writes or (), itemgetter(0))):
            writes = sorted((write[1:] for write in given), key=lambda w: w[0] in WRITES_IDX_MAP)
            writing.put_writes(self._storage, call, writes, task, f"{place:06}")

    def _check(self, source: SourceSaver, saved: CheckpointTuple) -> None:
        """Read a checkpoint back, with what its delta channels are rebuilt from."""
        storage, call = replace(self._storage, codec=Codec(self._checking_serde)), self._run(saved)
        copy, values = reading.get(storage, call), saved.checkpoint["channel_values"]
        deltas = [*saved.metadata.get("counters_since_delta_snapshot", {}).keys() - values.keys()]
        expected = source.saver.get_delta_channel_history(config=saved.config, channels=deltas)
        pairs = [
            (copy and copy.checkpoint, saved.checkpoint),
            (copy and copy.pending_writes, saved.pending_writes or []),
            (reading.delta_histories(storage, call, deltas), expected),
        ]
        if not all(self._same(*pair) for pair in pairs):
            raise StorageError("its latest state does not read back as the source has it")

    def _same(self, one: object, other: object) -> bool:
        if isinstance(one, Mapping) and isinstance(other, Mapping):
            return one.keys() == other.keys() and all(self._same(one[k], other[k]) for k in one)
        if isinstance(one, list | tuple) and isinstance(other, list | tuple):
            return len(one) == len(other) and all(map(self._same, one, other))
        # Some values, such as arrays and NaN, do not say that they are equal.
        codec = self._storage.codec
        return codec.dumps(one) == codec.dumps(other) or (one == other) is True

    def _run(self, saved: CheckpointTuple) -> SaverCall:
        given = saved.config["configurable"]
        keys = ("thread_id", "checkpoint_ns", "checkpoint_id")
        return SaverCall.of({"configurable": {key: given.get(key) for key in keys}}, self._exact)


def _origin(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns of a thread that LangGraph copied from a run's config to its metadata."""
    names = [name for name in ("user_id", "history_key") if metadata.get(name) not in (None, "")]
    origin: dict[str, Any] = {name: identifier(metadata[name], name) for name in names}
    return origin | {"is_temporary": 1} if metadata.get("temporary") else origin


def _reason(error: Exception) -> str:
    if isinstance(error, HiveMemError):
        return str(error)
    return (
        f"the source cannot read it ({type(error).__name__}: {error}); if it is encrypted or "
        "pickled, call import_from with a saver that has its serde"
    )
