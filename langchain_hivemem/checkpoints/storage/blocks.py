"""The rows that hold a thread's items.

A write adds one small block. Every 64 items the small blocks merge into one, which compresses
about a third better and loads in one piece.
"""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable

from langchain_hivemem.checkpoints.storage import compression, queries
from langchain_hivemem.checkpoints.storage.cache import Labels, ThreadCache
from langchain_hivemem.checkpoints.storage.codec import Codec, Typed
from langchain_hivemem.database import Transaction

_ITEMS_PER_BLOCK = 64
_MAX_MERGED_BYTES = 32_768  # A larger block stays alone, so that reading its neighbours skips it.
_MERGED_LEVEL = 12


class Blocks:
    def __init__(
        self, tx: Transaction, row: queries.ThreadRow, cache: ThreadCache, codec: Codec
    ) -> None:
        self._tx, self._thread, self._codec = tx, row.id, codec
        # A writer in another thread may extend the labels, but never changes this list in place.
        self.labels, self._starts = cache.labels, cache.labels.block_starts
        if self.labels.revision != row.revision:
            self.labels = cache.labels = self._read_labels(row.revision)
            self._starts = self.labels.block_starts
        self._opened: dict[int, Typed] = {}
        self._added: list[Typed] = []
        self._changed = False

    def read(self, numbers: Collection[int]) -> list[Typed]:
        missing = {self._start_of(number) for number in numbers if number not in self._opened}
        for start, body in queries.block_bodies(self._tx, self._thread, missing):
            self._opened.update(enumerate(self._codec.unseal(body), start))
        return [self._opened[number] for number in numbers]

    def add(self, payload: Typed, digest: bytes, name: bytes, time: int) -> int:
        self._begin_change()
        number = len(self.labels.digests)
        first_time = self.labels.time_by_name.get(name, time) if name else time
        self.labels.extend([digest], [name], [time], [first_time])
        self._opened[number] = payload
        self._added.append(payload)
        return number

    def keep_only(self, live: Collection[int]) -> None:
        """Erase every other item. Numbers are never used again, so no reference changes."""
        self.save()
        self._begin_change()
        labels = self.labels
        for start, stop in self._spans(self._starts):
            dead = {n for n in range(start, stop) if n not in live and labels.digests[n]}
            if dead:
                payloads = enumerate(self.read(range(start, stop)), start)
                queries.delete_blocks(self._tx, self._thread, start, stop)
                kept = [() if number in dead else payload for number, payload in payloads]
                self._insert(start, kept, _MERGED_LEVEL)
        # The old labels stay with their readers, and with no revision they match no later call.
        self.labels = self._read_labels(None)

    def save(self) -> int | None:
        """Write what was added. Return the thread's new revision, or None if nothing changed."""
        if self._added:
            stop = len(self.labels.digests)
            start = stop - len(self._added)
            self._insert(start, self._added)
            self._starts, self._added = [*self._starts, start], []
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
            if neighbours and neighbours[-1][0] + len(neighbours[-1][1]) == start:
                start, earlier, count = neighbours.pop()
                payloads, count = earlier + payloads, count + 1
            neighbours.append((start, payloads, count))
        for start, payloads, count in neighbours:
            if count > 1:
                stop = start + len(payloads)
                queries.delete_blocks(self._tx, self._thread, start, stop)
                self._insert(start, payloads, _MERGED_LEVEL)
                starts = self._starts
                first, last = bisect_right(starts, start), bisect_left(starts, stop)
                self._starts = starts[:first] + starts[last:]

    def _insert(self, start: int, payloads: list[Typed], level: int = 3) -> None:
        labels = self.labels
        entries = [
            (labels.digests[n], labels.names[n], labels.times[n], labels.first_times[n])
            if payload
            else (b"", b"", 0, 0)
            for n, payload in enumerate(payloads, start)
        ]
        columns = compression.compress(list(zip(*entries, strict=True)))
        body = self._codec.seal(payloads, level)
        queries.insert_block(self._tx, self._thread, start, columns, body)

    def _read_labels(self, revision: int | None) -> Labels:
        labels = Labels(revision)
        for start, columns in queries.block_labels(self._tx, self._thread):
            if start != len(labels.digests):
                raise LookupError(f"the block before item {start} is missing")
            labels.block_starts.append(start)
            labels.extend(*compression.decompress(columns))
        return labels

    def _start_of(self, number: int) -> int:
        return self._starts[bisect_right(self._starts, number) - 1]

    def _spans(self, starts: list[int]) -> Iterable[tuple[int, int]]:
        return zip(starts, [*starts[1:], len(self.labels.digests)], strict=False)
