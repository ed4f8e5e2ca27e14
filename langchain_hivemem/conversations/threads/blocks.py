"""The rows that hold a thread's items, and the saver's cache of them.

A write adds one small block. After every 64 items, the small blocks are merged into one, which
compresses about a third better and loads in one piece.

Everything in the cache is either keyed by a digest of its content, or checked against the thread's
revision on each call. So another process or a failed transaction can only cause a cache miss.
"""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from langchain_hivemem.conversations.threads import queries
from langchain_hivemem.conversations.threads.codec import Codec, Payload, Undecodable, decoding
from langchain_hivemem.database import Transaction
from langchain_hivemem.utils.compression import QUICK, TIGHT, compress, decompress

LARGE_ITEM_BYTES = 1_000_000  # An item of this size is compressed outside any transaction.
REDACTED_DIGEST_PREFIX = b"redacted"
_DIGEST_BYTES = 12
GROUP_SIZE = 32  # The number of plain messages that are packed and compared together.
_ITEMS_PER_BLOCK = 64
_MAX_MERGED_BYTES = 32_768  # A larger block is not merged, so reading its neighbors can skip it.

# The memory that Python's objects take, in addition to the bytes that they hold.
_THREAD_OVERHEAD = 8000
_INDEXED_ITEM_OVERHEAD = 420
_CACHE_ENTRY_OVERHEAD = 200
_GROUP_OVERHEAD = 800


def is_redacted(digest: bytes) -> bool:
    """Return whether an item is a tool's result whose text must not be loaded."""
    return len(digest) > _DIGEST_BYTES


@dataclass
class ItemIndex:
    """The facts about a thread's items that are available without decoding their blocks.

    They are stored in each block's `labels` column. The lists are indexed by item number, and
    number 0 is unused. An item that was pruned or removed has an empty digest.
    """

    revision: int | None = None
    """The revision of the thread that this index describes."""
    digests: list[bytes] = field(default_factory=lambda: [b""])
    id_digests: list[bytes] = field(default_factory=lambda: [b""])
    """The digest of each item's message id. It is empty if the item has no id."""
    times: list[int] = field(default_factory=lambda: [0])
    first_times: list[int] = field(default_factory=lambda: [0])
    """When the first item with the same message id was stored."""
    block_starts: list[int] = field(default_factory=list)
    number_by_digest: dict[bytes, int] = field(default_factory=dict)
    first_time_by_id: dict[bytes, int] = field(default_factory=dict)
    removed: dict[bytes, int] = field(default_factory=dict)
    """The number of each replayed copy that was removed, by the digest of its message id."""
    removed_at: int = 0
    """The number of the thread's last item when a copy was last removed."""
    redacted_ids: set[bytes] = field(default_factory=set)
    """The digests of the message ids of the redacted tool results."""
    groups: dict[object, tuple[bytes, list[int]]] = field(default_factory=dict)
    """The bytes and the item numbers of recent groups of plain messages."""
    group_bytes: int = 0
    links: dict[int, list[int]] = field(default_factory=dict)
    """The content of the links that have been read, by their item numbers."""
    last_saved: Any = None
    """The last checkpoint that this saver stored. It is valid only for this revision."""

    def pad(self, length: int) -> None:
        """Add blank entries for the items before number `length`."""
        count = length - len(self.digests)
        self.digests += [b""] * count
        self.id_digests += [b""] * count
        self.times += [0] * count
        self.first_times += [0] * count

    def extend(
        self,
        digests: list[bytes],
        id_digests: list[bytes],
        times: list[int],
        first_times: list[int],
    ) -> None:
        start = len(self.digests)
        self.digests += digests
        self.id_digests += id_digests
        self.times += times
        self.first_times += first_times
        self.number_by_digest.update(zip(digests, range(start, len(self.digests)), strict=True))
        self.first_time_by_id.update(zip(id_digests, first_times, strict=True))
        if sum(map(len, digests)) != _DIGEST_BYTES * len(digests) or b"" in digests:
            for number in range(start, len(self.digests)):
                if is_redacted(self.digests[number]):
                    self.redacted_ids.add(self.id_digests[number])
                elif self.id_digests[number] and not self.digests[number]:
                    self.removed[self.id_digests[number]] = number
                    self.removed_at = max(self.removed_at, self.times[number])

    def group_numbers(self, packed: bytes) -> list[int]:
        """Return the numbers of a group's messages, or an empty list if it is not cached."""
        cached, numbers = self.groups.get(_group_key(packed), (b"", []))
        return numbers if cached == packed else []

    def cache_group(self, packed: bytes, numbers: list[int]) -> None:
        # A list that loses its first messages is split into different groups each time, so the
        # groups have to be dropped now and then.
        if len(self.groups) * GROUP_SIZE > 2 * len(self.digests):
            self.groups, self.group_bytes = {}, 0
        if (key := _group_key(packed)) not in self.groups:
            self.group_bytes += len(packed) + _GROUP_OVERHEAD
        self.groups[key] = (packed, numbers)


@dataclass
class ThreadCache:
    """What a saver keeps in memory of one thread."""

    digest_key: bytes
    max_size: int
    index: ItemIndex = field(default_factory=ItemIndex)
    payloads: dict[bytes, Payload] = field(default_factory=dict)
    """The payload of each item, by its digest."""
    digests: dict[bytes, bytes] = field(default_factory=dict)
    """The digest of each plain message, by its bytes."""
    kinds: dict[bytes, Any] = field(default_factory=dict)
    """The kind of each message, such as a summary, by its digest."""
    replacements: dict[bytes, Any] = field(default_factory=dict)
    """The messages that each summary replaced, by the summary's digest."""
    checked_run: int | None = None
    """The start time of the last run whose user was found not to be erased."""
    _entry_bytes: int = 0

    @property
    def size(self) -> int:
        index_bytes = _INDEXED_ITEM_OVERHEAD * len(self.index.digests) + self.index.group_bytes
        return _THREAD_OVERHEAD + index_bytes + self._entry_bytes

    def add_payload(self, digest: bytes, payload: Payload) -> None:
        if self._reserve(len(payload[1])):
            self.payloads[digest] = payload

    def add_digest(self, packed: bytes, digest: bytes) -> None:
        if packed in self.digests:
            return
        payload, size = self.payloads.get(digest), len(packed)
        if payload is not None and payload[1] == packed:
            packed, size = payload[1], 0  # Share the bytes that are cached already.
        if self._reserve(size):
            self.digests[packed] = digest

    def has_room_for_group(self, packed: bytes) -> bool:
        # Payloads save more time than groups do, so half of the cache is kept for them.
        return 2 * (self.size + len(packed)) <= self.max_size

    def _reserve(self, size: int) -> bool:
        """Count a new entry if it fits, and return whether it does."""
        if fits := self.size + size + _CACHE_ENTRY_OVERHEAD <= self.max_size:
            self._entry_bytes += size + _CACHE_ENTRY_OVERHEAD
        return fits


@dataclass(frozen=True)
class _AdjacentBlocks:
    """Blocks that can be merged into one."""

    start: int
    payloads: list[Payload]
    count: int

    @property
    def stop(self) -> int:
        return self.start + len(self.payloads)


class Blocks:
    """Reads and writes one thread's blocks in one transaction.

    The items in `skipped` may be left out of the index, and then cannot be read.
    """

    def __init__(
        self,
        tx: Transaction,
        row: queries.ThreadRow,
        cache: ThreadCache,
        codec: Codec,
        skipped: range,
    ) -> None:
        self._tx, self._thread, self._codec = tx, row.id, codec
        # A concurrent writer may extend the cached index, but it replaces `block_starts` instead
        # of changing it. So the list that is taken here stays valid for this transaction.
        self.index, self._starts = cache.index, cache.index.block_starts
        if self.index.revision != row.revision:
            self.index = cache.index = self._read_index(row.revision, skipped)
            self._starts = self.index.block_starts
        self._decoded: dict[int, Payload] = {}
        self._unwritten: list[Payload] = []
        self._has_changed = False

    def read(self, numbers: Collection[int]) -> list[Payload]:
        starts = {self._block_start(number) for number in numbers if number not in self._decoded}
        for start, body in queries.block_bodies(self._tx, self._thread, starts):
            self._decoded.update(enumerate(self._codec.decode(body), start))
        with decoding:
            return [self._decoded[number] for number in numbers]

    def add(self, payload: Payload, digest: bytes, id_digest: bytes, time: int) -> int:
        """Add an item to the next block, and return its number."""
        self._begin_change()
        number = len(self.index.digests)
        first_time = self.index.first_time_by_id.get(id_digest, time) if id_digest else time
        self.index.extend([digest], [id_digest], [time], [first_time])
        self._decoded[number] = payload
        self._unwritten.append(payload)
        return number

    def add_large(
        self, payload: Payload, digest: bytes, id_digest: bytes, time: int, body: bytes
    ) -> int:
        """Add an item in a block of its own, whose `body` is encoded already."""
        self.end_block()
        number = self.add(payload, digest, id_digest, time)
        self.end_block(body)
        return number

    def end_block(self, body: bytes = b"") -> None:
        """Write the items that were added as one block."""
        if self._unwritten:
            start = len(self.index.digests) - len(self._unwritten)
            self._insert(start, self._unwritten, body=body)
            self._starts, self._unwritten = [*self._starts, start], []

    def delete_unused(self, used: Collection[int], deadline: float) -> bool:
        """Delete the items that are not in `used`. Return False if `deadline` passed first.

        Item numbers are never reused, so no reference has to change.
        """
        self.save()
        self._begin_change()
        digests, is_done = self.index.digests, True
        for start, stop in zip(self._starts, [*self._starts[1:], len(digests)], strict=False):
            stored = {number for number in range(start, stop) if digests[number]}
            kept = {number for number in stored if number in used}
            if kept == stored:
                continue
            self.read(kept)
            queries.delete_blocks(self._tx, self._thread, start, stop)
            payloads = [self._decoded[n] if n in kept else () for n in range(start, stop)]
            self._insert(start, payloads, TIGHT if _size(payloads) < LARGE_ITEM_BYTES else QUICK)
            if monotonic() > deadline:
                is_done = False
                break
        # Concurrent readers keep the old index. It has no revision, so no later call uses it.
        self.index = self._read_index(None)
        return is_done

    def invalidate_caches(self) -> None:
        """Give the thread a new revision, so that no saver builds on a cached checkpoint."""
        self._begin_change()
        self.index.last_saved = None

    def save(self) -> int | None:
        """Write the added items. Return the thread's new revision, or None if nothing changed."""
        if self._unwritten:
            stop = len(self.index.digests)
            start = stop - len(self._unwritten)
            self.end_block()
            merged_up_to = (start - 1) // _ITEMS_PER_BLOCK * _ITEMS_PER_BLOCK
            if stop > merged_up_to + _ITEMS_PER_BLOCK:
                self._merge_blocks_after(merged_up_to)
        if not self._has_changed:
            return None
        self.index.block_starts, self.index.revision = self._starts, secrets.randbits(62)
        return self.index.revision

    def _begin_change(self) -> None:
        # If the transaction fails, the revision does not match and the index is read again.
        self._has_changed, self.index.revision = True, None

    def _merge_blocks_after(self, number: int) -> None:
        for blocks in self._adjacent_small_blocks(number):
            if blocks.count > 1:
                queries.delete_blocks(self._tx, self._thread, blocks.start, blocks.stop)
                self._insert(blocks.start, blocks.payloads, TIGHT)
                first_merged = bisect_right(self._starts, blocks.start)
                after_merged = bisect_left(self._starts, blocks.stop)
                self._starts = self._starts[:first_merged] + self._starts[after_merged:]

    def _adjacent_small_blocks(self, after: int) -> list[_AdjacentBlocks]:
        adjacent: list[_AdjacentBlocks] = []
        rows = queries.small_blocks_after(self._tx, self._thread, after, _MAX_MERGED_BYTES)
        for start, body in rows:
            payloads = self._codec.decode(body)
            if _size(payloads) >= LARGE_ITEM_BYTES:
                continue
            if adjacent and (last := adjacent[-1]).stop == start:
                adjacent[-1] = _AdjacentBlocks(last.start, last.payloads + payloads, last.count + 1)
            else:
                adjacent.append(_AdjacentBlocks(start, payloads, count=1))
        return adjacent

    def _insert(
        self, start: int, payloads: list[Payload], level: int = QUICK, body: bytes = b""
    ) -> None:
        index = self.index
        # A copy that was removed without the encryption key has its payload until now.
        payloads = [
            payload if index.digests[n] else () for n, payload in enumerate(payloads, start)
        ]
        entries = [
            (index.digests[n], index.id_digests[n], index.times[n], index.first_times[n])
            if payload or (not index.digests[n] and index.id_digests[n] in index.removed)
            else (b"", b"", 0, 0)
            for n, payload in enumerate(payloads, start)
        ]
        labels = compress(list(zip(*entries, strict=True)))
        body = body or self._codec.encode(payloads, level)
        queries.insert_block(self._tx, self._thread, start, labels, body)

    def _read_index(self, revision: int | None, skipped: range = range(0)) -> ItemIndex:
        index = ItemIndex(revision)
        for start, labels in queries.block_labels(self._tx, self._thread, skipped):
            if len(index.digests) in skipped:
                index.pad(start)
            if start != len(index.digests):
                raise Undecodable(f"the block before item {start} is missing")
            index.block_starts.append(start)
            with decoding:
                index.extend(*decompress(labels))
        return index

    def _block_start(self, number: int) -> int:
        return self._starts[bisect_right(self._starts, number) - 1]


def _group_key(packed: bytes) -> object:
    """Return a sample of a group's bytes. Hashing all of them is slower than comparing them."""
    return len(packed), packed[:: len(packed) // 64 + 1]


def _size(payloads: Iterable[Payload]) -> int:
    return sum(len(payload[1]) for payload in payloads if payload)
