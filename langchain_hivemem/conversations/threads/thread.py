"""Opening a thread in a transaction, and reading and writing its checkpoints.

`Threads` opens a `Thread`. Neither checks who is calling: `checkpoints/dataset.py` has that rule.
"""

import secrets
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, writes_sort_key
from langgraph.checkpoint.serde.base import SerializerProtocol

from langchain_hivemem.conversations.threads import queries, values
from langchain_hivemem.conversations.threads.blocks import Blocks, ThreadCache
from langchain_hivemem.conversations.threads.codec import (
    Codec,
    Payload,
    Undecodable,
    UnreadableThread,
    decoding,
)
from langchain_hivemem.conversations.threads.items import Items, PackedNumbers
from langchain_hivemem.conversations.threads.queries import ThreadRow
from langchain_hivemem.conversations.threads.values import Reference
from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Database, Row, Transaction
from langchain_hivemem.utils.concurrency import guarded

DEFAULT_CACHE_MB = 64

_ANCESTORS_PER_QUERY = 100
_MAX_CACHED_CHECKPOINT_BYTES = 3000
_MIN_SKIPPED_REPLAY = 64  # A shorter replay is read and cached with the other items.

ThreadCaches = Cache[Hashable, Any]
"""A saver's cache of the threads that it used most recently. Each value has a `size`."""


@dataclass(frozen=True)
class StoredCheckpoint:
    """A checkpoint with references in place of its values."""

    namespace: str
    id: str
    parent_id: str | None
    run_id: str | None
    hidden: bool
    """It was pruned, and is kept only because a delta channel is rebuilt from it."""
    header: Payload
    """The checkpoint without its id and values, and its metadata."""
    channels: dict[str, Reference]
    aged_out: PackedNumbers | None
    """The messages that lookback has removed from this checkpoint and its ancestors."""


@dataclass(frozen=True)
class Write:
    """One value that a task wrote to a channel."""

    task_path: str
    task_id: str
    index: int
    channel: str
    value: Reference

    @property
    def sort_key(self) -> tuple[str, str, int]:
        return writes_sort_key(self.task_path, self.task_id, self.index)


@dataclass(frozen=True)
class DeltaHistory:
    """What a `DeltaChannel` is rebuilt from: its last snapshot, and the writes since then."""

    snapshot: Reference | None
    writes: list[Write]
    """The oldest write is first."""


@dataclass
class Threads:
    """Opens the threads of one location, with one serializer."""

    database: Database
    clock: Clock
    cache: ThreadCaches
    serde: SerializerProtocol
    _codec: Codec | None = field(default=None, init=False)

    @property
    def codec(self) -> Codec:
        """This follows the database's cipher, which a hive may set after the saver was created."""
        if self._codec is None or self._codec.location_cipher is not self.database.cipher:
            self._codec = Codec(self.serde, self.database.cipher)
        return self._codec

    @classmethod
    def on(cls, storage: Storage, serde: SerializerProtocol, cache_mb: int) -> "Threads":
        cache: ThreadCaches = storage.cache(cache_mb * 1_000_000, size_of=attrgetter("size"))
        return cls(storage.database, storage.clock, cache, serde)

    @guarded
    def existing(
        self,
        thread_id: str,
        row_id: int | None = None,
        *,
        write: bool = False,
        include_expired: bool = False,
    ) -> Iterator["Thread | None"]:
        """Open a thread in a new transaction. Yield None if it does not exist or has expired.

        Pass the `row_id` of a thread that was listed earlier. Since then, it may have been deleted
        and its `thread_id` taken by another user.
        """
        now, lock = self.clock.now(), queries.thread_lock(thread_id)
        with (
            ReportUnreadable(thread_id),
            self.database.write(lock) if write else self.database.read() as tx,
        ):
            row = queries.thread(tx, thread_id)
            is_hidden = row and row.has_expired(now) and not include_expired
            if row is None or is_hidden or row_id not in (None, row.id):
                yield None
                return
            thread = Thread(tx, row, self.cache, self.codec, now)
            yield thread
            thread.flush()


@dataclass(frozen=True)
class ReportUnreadable:
    """A context manager that converts `Undecodable` to an error that names the thread."""

    thread_id: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Undecodable):
            raise UnreadableThread(
                f"thread {self.thread_id!r} cannot be read ({error}); open it with the serde and "
                "key that wrote it or, if that fails too, restore a backup or delete the thread"
            ) from error


class Thread:
    """A thread that is open in one transaction."""

    def __init__(
        self, tx: Transaction, row: ThreadRow, caches: ThreadCaches, codec: Codec, now: int
    ) -> None:
        self.tx, self.row, self.codec, self.now = tx, row, codec, now
        self._caches, self._cache_key = caches, (row.id, row.digest_key)
        self._changed_columns: dict[str, object] = {}
        self._items: Items | None = None
        self._has_skipped_replay = False

    @property
    def items(self) -> Items:
        return self._items or self._open_items(skipped=range(0))

    def skip_replay(self) -> None:
        """Avoid reading the replayed messages. The thread must not be written to after this."""
        is_cached = self._caches.get(self._cache_key)
        if len(self.row.replay) >= _MIN_SKIPPED_REPLAY and not (self._items or is_cached):
            self._open_items(skipped=self.row.replay)
            self._has_skipped_replay = True

    def flush(self) -> None:
        """Write the new items and the changes to the row. Call this last in the transaction."""
        if self._items is not None and not self._has_skipped_replay:
            if (revision := self._items.blocks.save()) is not None:
                self._changed_columns["revision"] = revision
            self._caches.put(self._cache_key, self._items.cache)
        if self._changed_columns:
            queries.update_thread(self.tx, self.row.id, self._changed_columns)

    def update(self, **columns: Any) -> None:
        """Change columns of the thread's row. `flush` writes all the changes in one statement."""
        if any(getattr(self.row, column) != value for column, value in columns.items()):
            self.row = replace(self.row, **columns)
        self._changed_columns |= columns

    def mark_used(self, retention: int | None) -> None:
        """Restart the thread's idle time. If `retention` is None, the thread keeps its own."""
        self._changed_columns["updated_at"] = max(self.now, self.row.updated_at)
        if retention is not None and retention != self.row.retention:
            self._changed_columns["retention"] = retention

    def record_replay(self, messages: Reference) -> None:
        """Record which items are the replayed messages, if their numbers are consecutive."""
        numbers = values.message_numbers(messages, self.items)
        if numbers and numbers == list(replay := range(numbers[0], numbers[-1] + 1)):
            self.items.blocks.end_block()  # This lets a reader skip their blocks.
            self.update(replay_start=replay.start, replay_stop=replay.stop)

    def checkpoint(
        self, namespace: str, checkpoint_id: str | None = None
    ) -> StoredCheckpoint | None:
        """Return the checkpoint with that id or, with no id, the latest one."""
        row = queries.checkpoint(self.tx, self.row.id, namespace, checkpoint_id)
        return self._parse_checkpoint(row) if row else None

    def parent(self, namespace: str, checkpoint_id: str) -> StoredCheckpoint | None:
        """Return the parent of a new checkpoint. It was usually just saved, and so is cached."""
        last: StoredCheckpoint | None = self.items.index.last_saved
        if last and (last.namespace, last.id) == (namespace, checkpoint_id):
            return last
        return self.checkpoint(namespace, checkpoint_id)

    def all_checkpoints(self) -> list[StoredCheckpoint]:
        """Return the checkpoints of every namespace, oldest first."""
        return list(map(self._parse_checkpoint, queries.all_checkpoints(self.tx, self.row.id)))

    def ancestors(self, saved: StoredCheckpoint) -> Iterator[StoredCheckpoint]:
        """Yield a checkpoint's parent, then the parent's parent, and so on."""
        rows_by_id: dict[str, Row] = {}
        seen = {saved.id}
        while (parent_id := saved.parent_id) and parent_id not in seen:
            if parent_id not in rows_by_id:
                rows = queries.checkpoints_up_to(
                    self.tx, self.row.id, saved.namespace, parent_id, _ANCESTORS_PER_QUERY
                )
                rows_by_id = {row[1]: row for row in rows}
            if parent_id not in rows_by_id:
                return
            seen.add(parent_id)
            saved = self._parse_checkpoint(rows_by_id[parent_id])
            yield saved

    def header(self, saved: StoredCheckpoint) -> tuple[Checkpoint, CheckpointMetadata]:
        """Return a checkpoint with empty `channel_values`, and its metadata."""
        with decoding:
            checkpoint, metadata = self.codec.loads(saved.header)
            checkpoint.update(id=saved.id, channel_values={})
        return checkpoint, metadata

    def load(self, reference: Reference) -> Any:
        return values.load(reference, self.items, self.codec)

    def save_checkpoint(self, saved: StoredCheckpoint) -> None:
        body = self.codec.encode([saved.header, saved.channels, saved.aged_out])
        row = (saved.namespace, saved.id, saved.parent_id, saved.run_id, int(saved.hidden), body)
        queries.save_checkpoint(self.tx, self.row.id, row)
        is_small = len(body) + len(saved.header[1]) <= _MAX_CACHED_CHECKPOINT_BYTES
        self.items.index.last_saved = saved if is_small else None
        if not saved.namespace:  # This also gives the thread a new stamp.
            self.update(started=1)

    def writes(self, namespace: str, checkpoint_ids: Collection[str]) -> dict[str, list[Write]]:
        """Return the writes of each checkpoint, in the order in which LangGraph applies them."""
        unique: dict[tuple[str, str, int], Write] = {}
        rows = queries.writes(self.tx, self.row.id, namespace, checkpoint_ids)
        for checkpoint_id, task_id, body in rows:
            with decoding:
                for task_path, index, channel, value in self.codec.decode(body):
                    # A write with a negative index, such as an interrupt, replaces an earlier
                    # one. For any other index, the first write counts.
                    key = (checkpoint_id, task_id, index)
                    if index < 0 or key not in unique:
                        unique[key] = Write(task_path, task_id, index, channel, value)
        by_checkpoint: dict[str, list[Write]] = defaultdict(list)
        for (checkpoint_id, _, _), write in sorted(unique.items(), key=lambda kv: kv[1].sort_key):
            by_checkpoint[checkpoint_id].append(write)
        return by_checkpoint

    def written_values(self) -> Iterator[Reference]:
        """Yield the value of every stored write."""
        for body in queries.all_write_bodies(self.tx, self.row.id):
            yield from (value for *_, value in self.codec.decode(body))

    def save_writes(self, namespace: str, checkpoint_id: str, writes: list[Write]) -> None:
        """Store the writes of one task."""
        body = self.codec.encode(
            [(write.task_path, write.index, write.channel, write.value) for write in writes]
        )
        key = (self.row.id, namespace, checkpoint_id, writes[0].task_id)
        queries.insert_writes(self.tx, key, body)

    def delta_histories(
        self, saved: StoredCheckpoint, channels: Collection[str]
    ) -> dict[str, DeltaHistory]:
        """Return what each of these delta channels is rebuilt from at a checkpoint."""
        ancestors = self.delta_ancestors(saved, channels)
        writes = self.writes(saved.namespace, [ancestor.id for ancestor in ancestors])
        histories = {}
        for channel in channels:
            snapshot, needed = None, []
            for ancestor in ancestors:
                needed.append(ancestor.id)
                if channel in ancestor.channels:
                    snapshot = ancestor.channels[channel]
                    break
            channel_writes = [
                write
                for checkpoint_id in reversed(needed)
                for write in writes[checkpoint_id]
                if write.channel == channel
            ]
            histories[channel] = DeltaHistory(snapshot, channel_writes)
        return histories

    def delta_ancestors(
        self, saved: StoredCheckpoint, channels: Collection[str]
    ) -> list[StoredCheckpoint]:
        """Return a checkpoint's ancestors, nearest first, back to a snapshot of every channel."""
        ancestors, without_snapshot = [], set(channels)
        for ancestor in self.ancestors(saved) if without_snapshot else ():
            ancestors.append(ancestor)
            without_snapshot -= ancestor.channels.keys()
            if not without_snapshot:
                break
        return ancestors

    def _open_items(self, skipped: range) -> Items:
        cache = None if skipped else self._caches.get(self._cache_key)
        if cache is None:
            digest_key = self.codec.loads(self.codec.decode(self.row.digest_key))
            cache = ThreadCache(bytes.fromhex(digest_key), self._caches.max_size)
        blocks = Blocks(self.tx, self.row, cache, self.codec, skipped)
        self._items = Items(blocks, cache, self.codec, self.now)
        return self._items

    def _parse_checkpoint(self, row: Row) -> StoredCheckpoint:
        namespace, checkpoint_id, parent_id, run_id, hidden, body = row
        with decoding:
            return StoredCheckpoint(
                namespace, checkpoint_id, parent_id, run_id, bool(hidden), *self.codec.decode(body)
            )


def new_digest_key(codec: Codec) -> bytes:
    """Return the `digest_key` column of a new thread. It is encrypted like the thread's content."""
    return codec.encode(codec.dumps(secrets.token_hex(16)))


def serialize_header(checkpoint: Checkpoint, metadata: CheckpointMetadata, codec: Codec) -> Payload:
    """Return the `header` of a `StoredCheckpoint`."""
    rest = {key: value for key, value in checkpoint.items() if key not in ("id", "channel_values")}
    return codec.dumps([rest, metadata])
