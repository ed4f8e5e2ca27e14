"""What a saver keeps in memory about its threads, within a bound.

It is all immutable bytes, filed by content or checked against the database on each call. So
another process, or a transaction that fails, can only cause a miss.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from langchain_hivemem.checkpoints.storage.codec import Typed

# What Python's objects take, beside the bytes that they hold.
_THREAD_BYTES = 8000
_LABEL_BYTES = 370
_ENTRY_BYTES = 200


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
    last_saved: Any = None
    """The checkpoint that this saver stored last. Pruning drops it, with these labels."""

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


@dataclass
class ThreadCache:
    secret: bytes
    limit: int
    labels: Labels = field(default_factory=Labels)
    payloads: dict[bytes, Typed] = field(default_factory=dict)
    """By digest."""
    digests: dict[bytes, bytes] = field(default_factory=dict)
    """By the bytes of a plain message."""
    _held: int = 0

    @property
    def size(self) -> int:
        return _THREAD_BYTES + _LABEL_BYTES * len(self.labels.digests) + self._held

    def keep_payload(self, digest: bytes, payload: Typed) -> None:
        if self._make_room(len(payload[1])):
            self.payloads[digest] = payload

    def keep_digest(self, packed: bytes, digest: bytes) -> None:
        payload = self.payloads.get(digest)
        shared = payload is not None and payload[1] == packed
        if packed not in self.digests and self._make_room(0 if shared else len(packed)):
            self.digests[payload[1] if payload and shared else packed] = digest

    def _make_room(self, size: int) -> bool:
        if fits := self.size + size + _ENTRY_BYTES <= self.limit:
            self._held += size + _ENTRY_BYTES
        return fits


class Cache:
    """The threads that were used last. Use it only inside a transaction, which a fork waits for."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._threads: OrderedDict[object, tuple[ThreadCache, int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: object) -> ThreadCache | None:
        found = self._threads.get(key)
        return found[0] if found else None

    def put(self, key: object, thread: ThreadCache) -> None:
        size = thread.size
        with self._lock:
            self._size -= self._threads.pop(key, (None, 0))[1]
            if size <= self.limit:
                self._threads[key] = (thread, size)
                self._size += size
            while self._size > self.limit:
                self._size -= self._threads.popitem(last=False)[1][1]
