"""Opening a thread, and its checkpoints and writes within that transaction.

A `DeltaChannel` stores a snapshot now and then, and is rebuilt from the writes since.
"""

import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata, writes_sort_key

from langchain_hivemem.checkpoints.storage import deletion, queries, values
from langchain_hivemem.checkpoints.storage.blocks import Blocks, Cache, ThreadCache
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
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.database import Database, Row, Transaction, erasures
from langchain_hivemem.utils.concurrency import guarded

_ANCESTORS_PER_QUERY = 100
_MAX_REMEMBERED_BYTES = 3000
_LONG_REPLAY = 64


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
        self, tx: Transaction, row: queries.ThreadRow, cache: Cache, codec: Codec, now: int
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
        is_cached = self._caches.get((self.row.id, self.row.secret))
        if len(self.row.replay) >= _LONG_REPLAY and not (self._items or is_cached):
            self._open_items(self.row.replay)

    def _open_items(self, skipped: range) -> Items:
        cache = None if skipped else self._caches.get((self.row.id, self.row.secret))
        if cache is None:
            secret = self.codec.loads(self.codec.unseal(self.row.secret))
            cache = ThreadCache(bytes.fromhex(secret), self._caches.limit)
        blocks = Blocks(self.tx, self.row, cache, self.codec, skipped)
        self._items, self._is_whole = Items(blocks, cache, self.codec, self.now), not skipped
        return self._items

    def finish(self) -> None:
        """Write what is left to write. Call it last in the transaction."""
        if self._items is not None and self._is_whole:
            if (revision := self._items.blocks.save()) is not None:
                self._updates["revision"] = revision
            self._caches.put((self.row.id, self.row.secret), self._items.cache)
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

    def admit(self, origin: "ThreadOrigin") -> None:
        """Raise `UserErased` if a run's user was erased after it began.

        Once is enough for a run on its user's own thread, because an erase deletes the thread.
        """
        if origin.user_id is None:
            return
        cache, is_own = self.items.cache, origin.user_id == self.row.user_id
        if origin.began is None or cache.admitted != origin.began or not is_own:
            erasures.admit(self.tx, origin.user_id, origin.began)
            cache.admitted = origin.began

    def claim(self, origin: "ThreadOrigin") -> None:
        """Give the thread the user and the key of its first run."""
        claimed: dict[str, Any] = {
            "user_source": int(origin.user_source),
            "is_temporary": self.row.is_temporary or int(origin.is_temporary),
            "history_key": self.row.history_key or origin.history_key,
        }
        if origin.user_id:
            claimed["user_id"] = origin.user_id
        self.row = replace(self.row, **claimed)
        self._updates |= claimed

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


@dataclass(frozen=True)
class ThreadOrigin:
    """What a new thread begins with."""

    history_key: str | None
    user_id: str | None
    retention: int | None
    is_temporary: bool = False
    user_source: UserSource = UserSource.CONFIG
    began: int | None = None
    """When its run began, if a run writes it."""


@dataclass(frozen=True)
class Storage:
    database: Database
    clock: Clock
    cache: Cache
    codec: Codec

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
        self, thread_id: str, origin: ThreadOrigin, continues: tuple[str, str] | None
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
                    *(0, thread_id, origin.history_key, origin.user_id),
                    created_at=now,
                    updated_at=now,
                    retention=origin.retention,
                    started=0,
                    secret=secret,
                    revision=0,
                    is_temporary=int(origin.is_temporary),
                    user_source=int(origin.user_source),
                )
                row = replace(row, id=queries.insert_thread(tx, row))
            thread = Thread(tx, row, self.cache, self.codec, now)
            thread.admit(origin)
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
        deletion.delete_rows(tx, [row], now)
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
