"""Opening a thread, and its checkpoints and writes within that transaction.

A `DeltaChannel` stores a snapshot now and then, and is rebuilt from the writes since.
"""

import secrets
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, writes_sort_key
from langgraph.checkpoint.serde.base import SerializerProtocol

from langchain_hivemem.checkpoints.storage import deletion, queries, values
from langchain_hivemem.checkpoints.storage.blocks import Blocks, ThreadCache
from langchain_hivemem.checkpoints.storage.codec import (
    Codec,
    Typed,
    Undecodable,
    UnreadableThread,
    decoding,
)
from langchain_hivemem.checkpoints.storage.items import Items, Packed
from langchain_hivemem.checkpoints.storage.queries import ThreadRow, UserSource
from langchain_hivemem.checkpoints.storage.values import Reference
from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Database, Row, Transaction
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.utils.concurrency import guarded

DEFAULT_CACHE_MB = 64

_ANCESTORS_PER_QUERY = 100
_MAX_REMEMBERED_BYTES = 3000
_LONG_REPLAY = 64

ThreadCaches = Cache[Hashable, Any]
"""What a saver keeps in memory of the threads that it used last. Each value has a `size`."""


@dataclass(frozen=True)
class StoredCheckpoint:
    """A checkpoint as it is stored."""

    namespace: str
    id: str
    parent_id: str | None
    run_id: str | None
    hidden: bool
    header: Typed
    """The checkpoint without its id and values, and its metadata."""
    channels: dict[str, Reference]
    aged_out: Packed | None
    """The messages that lookback has taken out of this line of checkpoints."""


@dataclass(frozen=True)
class Write:
    task_path: str
    task_id: str
    index: int
    channel: str
    value: Reference

    @property
    def order(self) -> tuple[str, str, int]:
        return writes_sort_key(self.task_path, self.task_id, self.index)


def header_of(checkpoint: Checkpoint, metadata: CheckpointMetadata, codec: Codec) -> Typed:
    rest = {key: value for key, value in checkpoint.items() if key not in ("id", "channel_values")}
    return codec.dumps([rest, metadata])


class Thread:
    def __init__(
        self, tx: Transaction, row: queries.ThreadRow, cache: ThreadCaches, codec: Codec, now: int
    ) -> None:
        self.tx, self.row, self.codec, self.now = tx, row, codec, now
        self._caches = cache
        self._updates: dict[str, object] = {}
        self._items: Items | None = None
        self._is_whole = True

    @property
    def items(self) -> Items:
        return self._items or self._open_items(range(0))

    def skip_replay(self) -> None:
        """Read only the thread's own items. Nothing can be written then."""
        is_cached = self._caches.get((self.row.id, self.row.digest_key))
        if len(self.row.replay) >= _LONG_REPLAY and not (self._items or is_cached):
            self._open_items(self.row.replay)

    def _open_items(self, skipped: range) -> Items:
        cache = None if skipped else self._caches.get((self.row.id, self.row.digest_key))
        if cache is None:
            secret = self.codec.loads(self.codec.unseal(self.row.digest_key))
            cache = ThreadCache(bytes.fromhex(secret), self._caches.max_size)
        blocks = Blocks(self.tx, self.row, cache, self.codec, skipped)
        self._items, self._is_whole = Items(blocks, cache, self.codec, self.now), not skipped
        return self._items

    def finish(self) -> None:
        """Write what is left to write. Call it last in the transaction."""
        if self._items is not None and self._is_whole:
            if (revision := self._items.blocks.save()) is not None:
                self._updates["revision"] = revision
            self._caches.put((self.row.id, self.row.digest_key), self._items.cache)
        if self._updates:
            queries.update_thread(self.tx, self.row.id, self._updates)

    def mark_replay(self, reference: Reference) -> None:
        """Record which items are this list of copies, if they are consecutive."""
        numbers = values.listed_messages(reference, self.items)
        if numbers and numbers == list(replay := range(numbers[0], numbers[-1] + 1)):
            self.items.blocks.end_block()  # A reader can then skip them.
            columns: dict[str, Any] = {"replay_start": replay.start, "replay_stop": replay.stop}
            self.row = replace(self.row, **columns)
            self._updates |= columns

    def mark_used(self, retention: int | None) -> None:
        """Start the thread's idle time again. With no `retention`, it keeps the one it has."""
        self._updates["updated_at"] = max(self.now, self.row.updated_at)
        if retention is not None and retention != self.row.retention:
            self._updates["retention"] = retention

    def check_not_erased(self, scope: Scope) -> None:
        """Raise `UserErased` if the run's user was erased after the run started.

        One check is enough for a run on its user's own thread, because an erase deletes the thread.
        """
        if scope.user_id is None:
            return
        cache, is_own = self.items.cache, scope.user_id == self.row.user_id
        if scope.started_at is None or cache.admitted != scope.started_at or not is_own:
            lifecycle.check_not_erased(self.tx, scope.user_id, scope.started_at)
            cache.admitted = scope.started_at

    def claim(self, scope: Scope) -> None:
        """Give the thread the user and the history key of its first run."""
        claimed: dict[str, Any] = {
            "user_source": int(user_source(scope)),
            "is_temporary": self.row.is_temporary or int(scope.temporary),
            "history_key": self.row.history_key or scope.history_key,
        }
        if scope.user_id:
            claimed["user_id"] = scope.user_id
        self.row = replace(self.row, **claimed)
        self._updates |= claimed

    def assign(self, user_id: str | None, history_key: str | None) -> None:
        """Set the owner or the history key, unless the thread has another one."""
        for column, value in {"user_id": user_id, "history_key": history_key}.items():
            if value is None or value == (current := getattr(self.row, column)):
                continue
            if current is not None:
                raise ArgumentError(
                    f"thread {self.row.thread_id!r} already has another {column}, "
                    "which cannot be changed"
                )
            self._updates[column] = value
        if "user_id" in self._updates:
            lifecycle.check_not_erased(self.tx, user_id, None)
            # The thread opened to `get_state` with no user until now, and still does.
            self._updates["user_source"] = int(UserSource.CONTEXT)

    def checkpoint(
        self, namespace: str, checkpoint_id: str | None = None
    ) -> StoredCheckpoint | None:
        """Return the checkpoint of that id, or else the latest."""
        row = queries.checkpoint(self.tx, self.row.id, namespace, checkpoint_id)
        return self._saved(row) if row else None

    def parent(self, namespace: str, checkpoint_id: str) -> StoredCheckpoint | None:
        """As `checkpoint`, for one to build on. That is usually the one that was just saved."""
        last: StoredCheckpoint | None = self.items.labels.last_saved
        if last and (last.namespace, last.id) == (namespace, checkpoint_id):
            return last
        return self.checkpoint(namespace, checkpoint_id)

    def all_checkpoints(self) -> list[StoredCheckpoint]:
        """Return the checkpoints of every namespace, oldest first."""
        return [self._saved(row) for row in queries.all_checkpoints(self.tx, self.row.id)]

    def ancestors(self, saved: StoredCheckpoint) -> Iterator[StoredCheckpoint]:
        """Yield a checkpoint's parent, then the parent's, and so on."""
        nearby: dict[str, Row] = {}
        seen = {saved.id}
        while (parent_id := saved.parent_id) and parent_id not in seen:
            if parent_id not in nearby:
                rows = queries.checkpoints_up_to(
                    self.tx, self.row.id, saved.namespace, parent_id, _ANCESTORS_PER_QUERY
                )
                nearby = {row[1]: row for row in rows}
            if parent_id not in nearby:
                return
            seen.add(parent_id)
            yield (saved := self._saved(nearby[parent_id]))

    def header(self, saved: StoredCheckpoint) -> tuple[Checkpoint, CheckpointMetadata]:
        """Return a checkpoint with no values yet, and its metadata."""
        with decoding:
            checkpoint, metadata = self.codec.loads(saved.header)
            checkpoint.update(id=saved.id, channel_values={})
        return checkpoint, metadata

    def load(self, reference: Reference) -> Any:
        return values.load(reference, self.items, self.codec)

    def save_checkpoint(self, saved: StoredCheckpoint) -> None:
        body = self.codec.seal([saved.header, saved.channels, saved.aged_out])
        queries.save_checkpoint(
            self.tx,
            self.row.id,
            *(saved.namespace, saved.id, saved.parent_id, saved.run_id, int(saved.hidden), body),
        )
        is_small = len(body) + len(saved.header[1]) <= _MAX_REMEMBERED_BYTES
        self.items.labels.last_saved = saved if is_small else None
        if not saved.namespace and not self.row.started:
            self.row, self._updates["started"] = replace(self.row, started=1), 1

    def writes(self, namespace: str, checkpoint_ids: Collection[str]) -> dict[str, list[Write]]:
        """Return the writes of each checkpoint, in the order in which LangGraph applies them."""
        latest: dict[tuple[str, str, int], Write] = {}
        for id_, task_id, body in queries.writes(self.tx, self.row.id, namespace, checkpoint_ids):
            with decoding:
                for path, index, channel, value in self.codec.unseal(body):
                    # A negative index, as of an interrupt, overwrites. Any other is written once.
                    if index < 0 or (id_, task_id, index) not in latest:
                        latest[id_, task_id, index] = Write(path, task_id, index, channel, value)
        found: dict[str, list[Write]] = defaultdict(list)
        for (id_, _, _), write in sorted(latest.items(), key=lambda pair: pair[1].order):
            found[id_].append(write)
        return found

    def written_values(self) -> Iterator[Reference]:
        for body in queries.all_write_bodies(self.tx, self.row.id):
            yield from (value for *_, value in self.codec.unseal(body))

    def save_writes(self, namespace: str, checkpoint_id: str, writes: list[Write]) -> None:
        """Store writes of one task."""
        body = self.codec.seal([(w.task_path, w.index, w.channel, w.value) for w in writes])
        key = (self.row.id, namespace, checkpoint_id, writes[0].task_id)
        queries.insert_writes(self.tx, key, body)

    def _saved(self, row: Row) -> StoredCheckpoint:
        namespace, checkpoint_id, parent_id, run_id, hidden, body = row
        with decoding:
            return StoredCheckpoint(
                namespace, checkpoint_id, parent_id, run_id, bool(hidden), *self.codec.unseal(body)
            )


def user_source(scope: Scope) -> UserSource:
    if scope.is_unrestricted:
        return UserSource.PENDING
    return UserSource.CONTEXT if scope.user_in_context else UserSource.CONFIG


@dataclass(frozen=True)
class Threads:
    """Opens the threads of one location, with one serializer."""

    database: Database
    clock: Clock
    cache: ThreadCaches
    codec: Codec

    @classmethod
    def on(cls, storage: Storage, serde: SerializerProtocol, cache_mb: int) -> "Threads":
        cache: ThreadCaches = storage.cache(cache_mb * 1_000_000, size_of=attrgetter("size"))
        return cls(storage.database, storage.clock, cache, Codec(serde))

    @guarded
    def existing(
        self, thread_id: str, *, write: bool = False, expired: bool = False
    ) -> Iterator[Thread | None]:
        """Open a thread, or give None if there is none. One that has `expired` is usually none."""
        now, lock = self.clock.now(), deletion.lock_name(thread_id)
        with (
            _Naming(thread_id),
            self.database.write(lock) if write else self.database.read() as tx,
        ):
            row = queries.thread(tx, thread_id)
            if row is None or (row.has_expired(now) and not expired):
                yield None
                return
            yield (thread := Thread(tx, row, self.cache, self.codec, now))
            thread.finish()

    @guarded
    def saving(
        self,
        thread_id: str,
        scope: Scope,
        retention: int | None,
        continues: tuple[str, str] | None,
    ) -> Iterator[Thread]:
        """Open a thread for a run to write to, or create it.

        `continues` is the namespace and id of the checkpoint that the run builds on. A thread that
        has it is in use, even if its retention ran out during the run.
        """
        now = self.clock.now()
        with _Naming(thread_id), self.database.write(deletion.lock_name(thread_id)) as tx:
            row = live_row(tx, thread_id, now, continues)
            if row is None:
                secret = self.codec.seal(self.codec.dumps(secrets.token_hex(16)))
                row = ThreadRow(
                    *(0, thread_id, scope.history_key, scope.user_id),
                    created_at=now,
                    updated_at=now,
                    retention=retention,
                    started=0,
                    digest_key=secret,
                    revision=0,
                    is_temporary=int(scope.temporary),
                    user_source=int(user_source(scope)),
                )
                row = replace(row, id=queries.insert_thread(tx, row))
            thread = Thread(tx, row, self.cache, self.codec, now)
            thread.check_not_erased(scope)
            yield thread
            thread.finish()


@dataclass(frozen=True)
class _Naming:
    """Names the thread whose rows fail to decode."""

    thread_id: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Undecodable):
            raise UnreadableThread(
                f"thread {self.thread_id!r} cannot be read ({error}); open it with the serde and "
                "key that wrote it or, if this goes on, restore a backup or delete it"
            ) from error


def live_row(
    tx: Transaction, thread_id: str, now: int, continues: tuple[str, str] | None = None
) -> ThreadRow | None:
    row = queries.thread(tx, thread_id)
    if (
        row
        and row.has_expired(now)
        and not (continues and queries.checkpoint(tx, row.id, *continues))
    ):
        deletion.mark_deleted(tx, [row], now)
        deletion.purge(tx, [row.id])
        return None
    return row


@dataclass(frozen=True)
class DeltaHistory:
    snapshot: Reference | None
    writes: list[Write]
    """Oldest first."""


def delta_history(
    thread: Thread, saved: StoredCheckpoint, channels: Collection[str]
) -> dict[str, DeltaHistory]:
    line = delta_ancestors(thread, saved, channels)
    writes = thread.writes(saved.namespace, [ancestor.id for ancestor in line])
    found = {}
    for channel in channels:
        depth = next((n for n, a in enumerate(line, 1) if channel in a.channels), len(line))
        found[channel] = DeltaHistory(
            line[depth - 1].channels.get(channel) if line else None,
            [w for a in reversed(line[:depth]) for w in writes[a.id] if w.channel == channel],
        )
    return found


def delta_ancestors(
    thread: Thread, saved: StoredCheckpoint, channels: Collection[str]
) -> list[StoredCheckpoint]:
    """Return a checkpoint's ancestors, nearest first, until each channel has had a snapshot."""
    line, wanted = [], set(channels)
    for ancestor in thread.ancestors(saved) if wanted else ():
        line.append(ancestor)
        if not (wanted := wanted - ancestor.channels.keys()):
            break
    return line


def unsaved_delta_channels(thread: Thread, saved: StoredCheckpoint) -> set[str]:
    """Return the delta channels that have been written, but have no snapshot in `saved`."""
    checkpoint, metadata = thread.header(saved)
    written = checkpoint["channel_versions"].keys() - saved.channels.keys()
    return written.intersection(metadata.get("counters_since_delta_snapshot") or ())
