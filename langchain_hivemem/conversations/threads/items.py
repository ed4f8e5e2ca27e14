"""A thread's items: messages and larger values that are stored once and identified by number.

A list of item numbers is packed as ranges of consecutive numbers, so it usually takes a few bytes
however long it is. Edits, other values and writes that arrive out of order split the ranges. So
every 16 ranges are stored as an item of their own, called a *link*, which refers to the previous
link. Lists that start with the same numbers share their links.
"""

import gc
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from hashlib import blake2b
from time import monotonic
from typing import Any

import ormsgpack
from langchain_core.messages import BaseMessage

from langchain_hivemem.conversations.threads import queries
from langchain_hivemem.conversations.threads.blocks import (
    GROUP_SIZE,
    LARGE_ITEM_BYTES,
    Blocks,
    ItemIndex,
    ThreadCache,
    is_redacted,
)
from langchain_hivemem.conversations.threads.codec import (
    Codec,
    Payload,
    decoding,
    message_id_of,
    pack_group,
    pack_message,
    split_group,
    unpack_message,
    validate_message,
)
from langchain_hivemem.messages.turns import (
    MESSAGES_TAG,
    NOTES_TAG,
    REDACTED_RESULT,
    REPLAYED_ID_PREFIX,
    is_replayed,
    quotes_memory,
)
from langchain_hivemem.utils.concurrency import guarded
from langchain_hivemem.utils.text import to_stored

# The saver's own encodings. Any other encoding is the serializer's.
LINK_ENCODING = "hivemem-numbers"
PLAIN_MESSAGE_ENCODING = "hivemem-message"

_TAGS = [f"<{tag}>".encode() for tag in (MESSAGES_TAG, NOTES_TAG)]
_MANY_ITEMS = 100
_RAISED_GC_THRESHOLD = 50_021  # This is unlike any threshold that a program would choose.
_LINK_LENGTH = 2 * 16  # A start and a length for each range.

PackedNumbers = list[int]
"""The number of the last link or 0, and then the start and the length of each later range."""


@dataclass(frozen=True)
class SerializedValue:
    """A value that is not a plain message."""

    payload: Payload
    message_id: str | None = None


@dataclass(frozen=True)
class PackedGroup:
    """Consecutive plain messages. Most of a conversation is looked up a group at a time."""

    packed: bytes


Serialized = bytes | SerializedValue
"""A value that is ready to store. Bytes are a plain message."""


def serialize(values: Sequence[object], codec: Codec) -> Sequence[Serialized]:
    return [
        pack_message(value) or SerializedValue(codec.dumps(value), message_id_of(value))
        for value in values
    ]


def serialize_in_groups(values: Sequence[object], codec: Codec) -> list[Serialized | PackedGroup]:
    serialized: list[Serialized | PackedGroup] = []
    for start in range(0, len(values), GROUP_SIZE):
        group = values[start : start + GROUP_SIZE]
        packed = len(group) == GROUP_SIZE and pack_group(group)
        serialized += [PackedGroup(packed)] if packed else serialize(group, codec)
    return serialized


def redact(message: BaseMessage) -> BaseMessage:
    return message.model_copy(update={"content": REDACTED_RESULT})


class BudgetExceeded(Exception):
    """A write has more new items than fit in this transaction. Commit it, and write again."""


class WriteBudget:
    """Spreads a write's new items over transactions, so that other writers do not wait long."""

    def __init__(self) -> None:
        self._encoded_blocks: dict[bytes, bytes] = {}  # The blocks of large items, by digest.
        self._to_encode: tuple[bytes, Payload] | None = None
        self._spent_bytes = 0
        self._deadline = 0.0

    def reset(self, codec: Codec) -> None:
        """Call this before each transaction. It encodes the large item that ended the last one."""
        if self._to_encode:
            digest, payload = self._to_encode
            self._encoded_blocks[digest] = codec.encode([payload])
        self._to_encode, self._spent_bytes = None, 0

    def spend(self, digest: bytes, payload: Payload) -> bytes | None:
        """Count a new item, or raise `BudgetExceeded`. If it is large, return its encoded block."""
        size = len(payload[1])
        if size >= LARGE_ITEM_BYTES and digest not in self._encoded_blocks:
            self._to_encode = digest, payload
            raise BudgetExceeded
        if not self._spent_bytes:  # The first item always fits, so each transaction makes progress.
            self._deadline = monotonic() + queries.TRANSACTION_SECONDS
        elif self._spent_bytes + size > queries.TRANSACTION_BYTES or monotonic() > self._deadline:
            raise BudgetExceeded
        self._spent_bytes += size + 1
        return self._encoded_blocks.pop(digest, None)


class Items:
    """Stores and loads one thread's items in one transaction."""

    budget: WriteBudget | None = None

    def __init__(self, blocks: Blocks, cache: ThreadCache, codec: Codec, now: int) -> None:
        self.blocks, self.cache, self._codec, self._now = blocks, cache, codec, now
        self.new_copies: dict[int, BaseMessage] = {}
        """The messages added in this transaction that copy other memories, by their numbers."""

    @property
    def index(self) -> ItemIndex:
        return self.blocks.index

    def store(self, value: Serialized, occurrence: int = 0) -> int:
        """Store a value if it is new, and return its number.

        Equal values with a different `occurrence` are stored as separate items.
        """
        number_by_digest = self.index.number_by_digest
        if isinstance(value, SerializedValue):
            encoding, data = value.payload
            digest = self._digest(to_stored(encoding) + b"\0" + data, occurrence)
            return number_by_digest.get(digest) or self._add(value, digest)
        digest = self._digest(value, occurrence)
        if digest not in number_by_digest:
            validated = self._validate(value)
            encoding, data = validated.payload
            if encoding == PLAIN_MESSAGE_ENCODING and data is not value:
                digest = self._digest(data, occurrence)
            if digest not in number_by_digest:
                self._add(validated, digest)
        if not occurrence:
            self.cache.add_digest(value, digest)
        return number_by_digest[digest]

    def store_all(self, values: Sequence[Serialized | PackedGroup]) -> list[int]:
        """Store the values that are new, and return the number of each value."""
        digests: Mapping[Any, bytes] = self.cache.digests
        number_by_digest: Mapping[Any, int] = self.index.number_by_digest
        numbers = []
        for value in values:
            if isinstance(value, PackedGroup):
                numbers += self._store_group(value.packed)
            else:
                numbers.append(number_by_digest.get(digests.get(value)) or self.store(value))
        return numbers

    def store_distinct(self, values: Sequence[Serialized], taken: Collection[int]) -> list[int]:
        """Work like `store_all`, but return no number twice, and none that is in `taken`.

        Messages with no id can be equal, and each of them still needs its own time.
        """
        occurrences: Counter[Serialized] = Counter()
        numbers = []
        for value in values:
            while (number := self.store(value, occurrences[value])) in taken:
                occurrences[value] += 1
            occurrences[value] += 1
            numbers.append(number)
        return numbers

    def load(self, numbers: Sequence[int]) -> list[Any]:
        """Return the items as new objects, which the caller may change."""
        digests = self.digests(numbers)
        payloads: list[Any] = list(map(self.cache.payloads.get, digests))
        if None in payloads:
            missing = [position for position, payload in enumerate(payloads) if payload is None]
            stored = self.blocks.read([numbers[position] for position in missing])
            with decoding:
                for position, payload in zip(missing, stored, strict=True):
                    payloads[position] = payload
                    self.cache.add_payload(digests[position], payload)
        with decoding, fewer_garbage_collections() if len(numbers) > _MANY_ITEMS else nullcontext():
            values = [
                unpack_message(data)
                if encoding == PLAIN_MESSAGE_ENCODING
                else self._deserialize(encoding, data)
                for encoding, data in payloads
            ]
        if self.index.redacted_ids:
            return [
                redact(v) if is_redacted(d) else v for v, d in zip(values, digests, strict=True)
            ]
        return values

    def digests(self, numbers: Sequence[int]) -> list[bytes]:
        with decoding:
            return list(map(self.index.digests.__getitem__, numbers))

    def pack_numbers(self, numbers: Sequence[int]) -> PackedNumbers:
        """Pack a list of item numbers, and store any new links that it needs."""
        if numbers and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
            return [0, numbers[0], len(numbers)]  # The usual case, without the slower loop.
        ranges: list[int] = []
        expected = None
        for number in numbers:
            if number == expected:
                ranges[-1] += 1
            else:
                ranges += (number, 1)
            expected = number + 1
        link = start = 0
        # The last range may still grow, so it is never put in a link.
        while len(ranges) - start > _LINK_LENGTH:
            data = ormsgpack.packb([link, *ranges[start : start + _LINK_LENGTH]])
            link = self.store(SerializedValue((LINK_ENCODING, data)))
            start += _LINK_LENGTH
        return [link, *ranges[start:]]

    def unpack_numbers(self, packed: PackedNumbers | None, skipped: range = range(0)) -> list[int]:
        """Return the item numbers in a packed list, except removed ones and those in `skipped`."""
        return self.without_removed(self.unpack_all_numbers(packed, skipped))

    def without_removed(self, numbers: list[int]) -> list[int]:
        """Leave out the replayed copies whose source was deleted or forgotten."""
        index = self.index
        return [number for number in numbers if index.digests[number]] if index.removed else numbers

    def numbers_of(self, message_id: str) -> list[int]:
        """Return the stored versions of a message, on any branch."""
        id_digest, index = self.id_digest(message_id), self.index
        if id_digest not in index.first_time_by_id:
            return []
        return [n for n, other in enumerate(index.id_digests) if other == id_digest]

    def unpack_all_numbers(
        self, packed: PackedNumbers | None, skipped: range = range(0)
    ) -> list[int]:
        numbers: list[int] = []
        for start, stop in self._ranges(packed):
            if start < skipped.stop:
                numbers += range(start, min(stop, skipped.start))
                start = skipped.stop
            numbers += range(start, stop)
        return numbers

    def numbers_used(self, packed: PackedNumbers | None) -> list[int]:
        """Return every item that a packed list needs, including its links."""
        links = [segment[0] for segment in self._segments(packed) if segment[0]]
        return links + self.unpack_numbers(packed)

    def all_have_ids(self, packed: PackedNumbers) -> bool:
        """Return whether every item in a packed list has a message id."""
        id_digests = self.index.id_digests
        return all(all(id_digests[start:stop]) for start, stop in self._ranges(packed))

    def _ranges(self, packed: PackedNumbers | None) -> Iterator[tuple[int, int]]:
        for segment in reversed(self._segments(packed)):
            for start, length in zip(segment[1::2], segment[2::2], strict=True):
                yield start, start + length

    def _segments(self, packed: PackedNumbers | None) -> list[PackedNumbers]:
        """Return a packed list and the content of its links, last first."""
        segments, links = [packed or [0]], self.index.links
        while link := segments[-1][0]:
            if link not in links:
                [links[link]] = self.load([link])
            segments.append(links[link])
        return segments

    def _store_group(self, packed: bytes) -> list[int]:
        if not (numbers := self.index.group_numbers(packed)):
            numbers = self.store_all(split_group(packed))
            if self.cache.has_room_for_group(packed):
                self.index.cache_group(packed, numbers)
        return numbers

    def _deserialize(self, encoding: str, data: bytes) -> Any:
        if encoding == PLAIN_MESSAGE_ENCODING:
            return unpack_message(data)
        if encoding == LINK_ENCODING:
            return ormsgpack.unpackb(data)
        return self._codec.loads((encoding, data))

    def _validate(self, packed: bytes) -> SerializedValue:
        """Return a plain message in the form in which it is stored."""
        validated, message_id = validate_message(packed)
        if validated and self._codec.is_stock:
            return SerializedValue((PLAIN_MESSAGE_ENCODING, validated), message_id)
        return SerializedValue(self._codec.dumps(unpack_message(packed)), message_id)

    def _add(self, value: SerializedValue, digest: bytes) -> int:
        id_digest = self.id_digest(value.message_id) if value.message_id else b""
        if number := self.index.removed.get(id_digest):  # A run read it before it was removed.
            self.index.number_by_digest[digest] = number
            return number
        # Links must not end the transaction, because they are also added after a checkpoint's
        # other rows have been written. They are small.
        budget = None if value.payload[0] == LINK_ENCODING else self.budget
        body = budget.spend(digest, value.payload) if budget else None
        self.cache.add_payload(digest, value.payload)
        if body:
            number = self.blocks.add_large(value.payload, digest, id_digest, self._now, body)
        else:
            number = self.blocks.add(value.payload, digest, id_digest, self._now)
        # Only a value that may be a copy is decoded.
        has_copy_id = str(value.message_id).startswith(REPLAYED_ID_PREFIX)
        if has_copy_id or any(tag in value.payload[1] for tag in _TAGS):
            message = self._deserialize(*value.payload)
            if isinstance(message, BaseMessage) and (
                is_replayed(message) or quotes_memory(message)
            ):
                self.new_copies[number] = message
        return number

    def id_digest(self, message_id: str) -> bytes:
        return self._digest(to_stored(message_id), 0)[:8]

    def _digest(self, data: bytes, occurrence: int) -> bytes:
        # Without a key, the digests of an encrypted thread could confirm a guess at its content.
        salt = occurrence.to_bytes(8)
        return blake2b(data, digest_size=12, key=self.cache.digest_key, salt=salt).digest()


@guarded
def fewer_garbage_collections() -> Iterator[None]:
    """Raise the garbage collector's threshold while many messages are created.

    Otherwise, every 150 messages start a collection that promotes the others, which causes full
    collections later. That makes a thread of 300 turns up to 12% slower.

    This does not enable or disable the collector, and keeps a threshold that the program sets in
    the meantime. If threads overlap here, only the one that raised the threshold restores it.
    """
    threshold = gc.get_threshold()[0]
    must_raise = 0 < threshold < _RAISED_GC_THRESHOLD
    try:
        if must_raise:
            gc.set_threshold(_RAISED_GC_THRESHOLD)
        yield
    finally:
        if must_raise and gc.get_threshold()[0] == _RAISED_GC_THRESHOLD:
            gc.set_threshold(threshold)
