"""The rows that hold a thread's items, and what a saver keeps of them in memory.

A write adds one small block. Every 64 items the small blocks merge into one, which compresses
about a third better and loads in one piece.

What the cache holds is filed by content, or checked against the thread's revision on each call.
So another process, or a transaction that fails, can only cause a miss.
"""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from langchain_hivemem.checkpoints.storage import queries
from langchain_hivemem.checkpoints.storage.codec import (
    Codec,
    Typed,
    Undecodable,
    decoding,
)
from langchain_hivemem.database import Transaction
from langchain_hivemem.utils.compression import QUICK, TIGHT, compress, decompress

LARGE_BYTES = 1_000_000  # An item of this size is compressed between transactions.
GROUP_SIZE = 32
_ITEMS_PER_BLOCK = 64
_MAX_MERGED_BYTES = 32_768  # A larger block stays alone, so that reading its neighbours skips it.

# What Python's objects take, beside the bytes that they hold.
_THREAD_BYTES = 8000
_LABEL_BYTES = 420
_ENTRY_BYTES = 200
_GROUP_BYTES = 800


@dataclass
class Labels:
    """What is known of every item in a thread without opening its block. Item 0 is unused."""

    revision: int | None = None
    digests: list[bytes] = field(default_factory=lambda: [b""])
    names: list[bytes] = field(default_factory=lambda: [b""])
    """The digest of a message's id."""
    times: list[int] = field(default_factory=lambda: [0])
    first_times: list[int] = field(default_factory=lambda: [0])
    """The time of the first item of the same name."""
    block_starts: list[int] = field(default_factory=list)
    number_by_digest: dict[bytes, int] = field(default_factory=dict)
    time_by_name: dict[bytes, int] = field(default_factory=dict)
    groups: dict[object, tuple[bytes, list[int]]] = field(default_factory=dict)
    """The bytes of a group of plain messages, and their numbers."""
    group_bytes: int = 0
    last_saved: Any = None
    """The checkpoint that this saver stored last. Pruning drops it, with these labels."""

    def pad(self, length: int) -> None:
        """Leave the items before that number blank."""
        count = length - len(self.digests)
        self.digests += [b""] * count
        self.names += [b""] * count
        self.times += [0] * count
        self.first_times += [0] * count

    def extend(
        self, digests: list[bytes], names: list[bytes], times: list[int], first_times: list[int]
    ) -> None:
        start = len(self.digests)
        self.digests += digests
        self.names += names
        self.times += times
        self.first_times += first_times
        self.number_by_digest.update(zip(digests, range(start, len(self.digests)), strict=True))
        self.time_by_name.update(zip(names, first_times, strict=True))

    def group_numbers(self, packed: bytes) -> list[int]:
        """Return the numbers of a group's messages, or none if it is not known."""
        known, numbers = self.groups.get(_group_key(packed), (b"", []))
        return numbers if known == packed else []

    def keep_group(self, packed: bytes, numbers: list[int]) -> None:
        # A list that loses messages at its start falls into new groups each time.
        if len(self.groups) * GROUP_SIZE > 2 * len(self.digests):
            self.groups, self.group_bytes = {}, 0
        if (key := _group_key(packed)) not in self.groups:
            self.group_bytes += len(packed) + _GROUP_BYTES
        self.groups[key] = (packed, numbers)


@dataclass
class ThreadCache:
    secret: bytes
    limit: int
    labels: Labels = field(default_factory=Labels)
    payloads: dict[bytes, Typed] = field(default_factory=dict)
    """By digest."""
    digests: dict[bytes, bytes] = field(default_factory=dict)
    """By the bytes of a plain message."""
    kinds: dict[bytes, Any] = field(default_factory=dict)
    """By digest, what a message is to the conversation."""
    replacements: dict[bytes, Any] = field(default_factory=dict)
    """By the digest of a summary, what it replaced."""
    admitted: int | None = None
    """When the run began that last passed the check for an erased user."""
    _held: int = 0

    @property
    def size(self) -> int:
        held = self._held + self.labels.group_bytes
        return _THREAD_BYTES + _LABEL_BYTES * len(self.labels.digests) + held

    def keep_payload(self, digest: bytes, payload: Typed) -> None:
        if self._make_room(len(payload[1])):
            self.payloads[digest] = payload

    def keep_digest(self, packed: bytes, digest: bytes) -> None:
        payload = self.payloads.get(digest)
        shared = payload is not None and payload[1] == packed
        if packed not in self.digests and self._make_room(0 if shared else len(packed)):
            self.digests[payload[1] if payload and shared else packed] = digest

    def has_room_for_group(self, packed: bytes) -> bool:
        return 2 * (self.size + len(packed)) <= self.limit  # Payloads save more, so they get most.

    def _make_room(self, size: int) -> bool:
        if fits := self.size + size + _ENTRY_BYTES <= self.limit:
            self._held += size + _ENTRY_BYTES
        return fits


def _group_key(packed: bytes) -> object:
    """Tell most groups apart by a sample, as hashing all their bytes is slower than comparing."""
    return len(packed), packed[:: len(packed) // 64 + 1]


def _size(payloads: Iterable[Typed]) -> int:
    return sum(len(payload[1]) for payload in payloads if payload)


class Blocks:
    def __init__(
        self,
        tx: Transaction,
        row: queries.ThreadRow,
        cache: ThreadCache,
        codec: Codec,
        skipped: range,
    ) -> None:
        """The `skipped` items may be left unread."""
        self._tx, self._thread, self._codec = tx, row.id, codec
        # A writer in another thread may extend the labels, but never changes this list in place.
        self.labels, self._starts = cache.labels, cache.labels.block_starts
        if self.labels.revision != row.revision:
            self.labels = cache.labels = self._read_labels(row.revision, skipped)
            self._starts = self.labels.block_starts
        self._opened: dict[int, Typed] = {}
        self._added: list[Typed] = []
        self._changed = False

    def read(self, numbers: Collection[int]) -> list[Typed]:
        missing = {self._start_of(number) for number in numbers if number not in self._opened}
        for start, body in queries.block_bodies(self._tx, self._thread, missing):
            self._opened.update(enumerate(self._codec.unseal(body), start))
        with decoding:
            return [self._opened[number] for number in numbers]

    def add(self, payload: Typed, digest: bytes, name: bytes, time: int) -> int:
        self._begin_change()
        number = len(self.labels.digests)
        first_time = self.labels.time_by_name.get(name, time) if name else time
        self.labels.extend([digest], [name], [time], [first_time])
        self._opened[number] = payload
        self._added.append(payload)
        return number

    def add_alone(self, payload: Typed, digest: bytes, name: bytes, time: int, body: bytes) -> int:
        """As `add`, for a large item whose block has been sealed already."""
        self.end_block()
        number = self.add(payload, digest, name, time)
        self.end_block(body)
        return number

    def end_block(self, body: bytes = b"") -> None:
        """Write what was added as one block."""
        if self._added:
            start = len(self.labels.digests) - len(self._added)
            self._insert(start, self._added, body=body)
            self._starts, self._added = [*self._starts, start], []

    def keep_only(self, live: Collection[int], deadline: float) -> bool:
        """Erase every other item, until `deadline`, and say whether that is done.

        Numbers are never used again, so no reference changes.
        """
        self.save()
        self._begin_change()
        digests, is_done = self.labels.digests, True
        for start, stop in self._spans(self._starts):
            used = {number for number in range(start, stop) if digests[number]}
            if kept := {number for number in used if number in live}:
                if kept == used:
                    continue
                self.read(kept)
            elif not used:
                continue
            queries.delete_blocks(self._tx, self._thread, start, stop)
            payloads = [self._opened[n] if n in kept else () for n in range(start, stop)]
            self._insert(start, payloads, TIGHT if _size(payloads) < LARGE_BYTES else QUICK)
            if monotonic() > deadline:
                is_done = False
                break
        # The old labels stay with their readers, and with no revision they match no later call.
        self.labels = self._read_labels(None)
        return is_done

    def renew(self) -> None:
        """Give the thread a new revision, so that no saver builds on a checkpoint it remembers."""
        self._begin_change()
        self.labels.last_saved = None

    def save(self) -> int | None:
        """Write what was added. Return the thread's new revision, or None if nothing changed."""
        if self._added:
            stop = len(self.labels.digests)
            start = stop - len(self._added)
            self.end_block()
            full = (start - 1) // _ITEMS_PER_BLOCK * _ITEMS_PER_BLOCK
            if stop > full + _ITEMS_PER_BLOCK:
                self._merge_after(full)
        if not self._changed:
            return None
        self.labels.block_starts, self.labels.revision = self._starts, secrets.randbits(62)
        return self.labels.revision

    def _begin_change(self) -> None:
        # If the transaction fails, the next call finds no match and reads the labels again.
        self._changed, self.labels.revision = True, None

    def _merge_after(self, number: int) -> None:
        neighbours: list[tuple[int, list[Typed], int]] = []
        rows = queries.small_blocks_after(self._tx, self._thread, number, _MAX_MERGED_BYTES)
        for start, body in rows:
            payloads, count = self._codec.unseal(body), 1
            if _size(payloads) >= LARGE_BYTES:
                continue
            if neighbours and neighbours[-1][0] + len(neighbours[-1][1]) == start:
                start, earlier, count = neighbours.pop()
                payloads, count = earlier + payloads, count + 1
            neighbours.append((start, payloads, count))
        for start, payloads, count in neighbours:
            if count > 1:
                stop = start + len(payloads)
                queries.delete_blocks(self._tx, self._thread, start, stop)
                self._insert(start, payloads, TIGHT)
                starts = self._starts
                first, last = bisect_right(starts, start), bisect_left(starts, stop)
                self._starts = starts[:first] + starts[last:]

    def _insert(
        self, start: int, payloads: list[Typed], level: int = QUICK, body: bytes = b""
    ) -> None:
        labels = self.labels
        entries = [
            (labels.digests[n], labels.names[n], labels.times[n], labels.first_times[n])
            if payload
            else (b"", b"", 0, 0)
            for n, payload in enumerate(payloads, start)
        ]
        columns = compress(list(zip(*entries, strict=True)))
        body = body or self._codec.seal(payloads, level)
        queries.insert_block(self._tx, self._thread, start, columns, body)

    def _read_labels(self, revision: int | None, skipped: range = range(0)) -> Labels:
        labels = Labels(revision)
        for start, columns in queries.block_labels(self._tx, self._thread, skipped):
            if len(labels.digests) in skipped:
                labels.pad(start)
            if start != len(labels.digests):
                raise Undecodable(f"the block before item {start} is missing")
            labels.block_starts.append(start)
            with decoding:
                labels.extend(*decompress(columns))
        return labels

    def _start_of(self, number: int) -> int:
        return self._starts[bisect_right(self._starts, number) - 1]

    def _spans(self, starts: list[int]) -> Iterable[tuple[int, int]]:
        return zip(starts, [*starts[1:], len(self.labels.digests)], strict=False)
