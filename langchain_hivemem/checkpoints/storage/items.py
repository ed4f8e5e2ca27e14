"""A thread's messages and larger values, each stored once and known by its number.

A list of numbers packs into a few bytes however long it is, as runs of consecutive ones. Edits,
other values and writes that arrive out of order break the runs, so each 16 become an item, a
*link*, that points to the link before. Lists with a common beginning share their links.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from hashlib import blake2b
from time import monotonic
from typing import Any

import ormsgpack

from langchain_hivemem.checkpoints.storage import deletion
from langchain_hivemem.checkpoints.storage.blocks import (
    GROUP_SIZE,
    LARGE_BYTES,
    Blocks,
    Labels,
    ThreadCache,
)
from langchain_hivemem.checkpoints.storage.codec import (
    Codec,
    Typed,
    decoding,
    fewer_collections,
    id_of,
    pack_group,
    pack_message,
    split_group,
    unpack_message,
    validate_message,
)
from langchain_hivemem.utils.text import to_stored

# The encodings that are the saver's own, beside those of `serde`.
_PLAIN_MESSAGE = "hivemem-message"
NUMBERS = "hivemem-numbers"

PART_SECONDS = 0.25
_MANY = 100


@dataclass(frozen=True)
class Serialized:
    typed: Typed
    message_id: str | None = None


Piece = bytes | Serialized
"""A value, fixed as it is now and ready to store. Bytes are a plain message."""


def pieces_of(values: Sequence[object], codec: Codec) -> Sequence[Piece]:
    return [pack_message(value) or Serialized(codec.dumps(value), id_of(value)) for value in values]


@dataclass(frozen=True)
class PackedGroup:
    """Consecutive plain messages. Most of a conversation is recognised a group at a time."""

    packed: bytes


def grouped_pieces_of(values: Sequence[object], codec: Codec) -> list[Piece | PackedGroup]:
    pieces: list[Piece | PackedGroup] = []
    for start in range(0, len(values), GROUP_SIZE):
        part = values[start : start + GROUP_SIZE]
        packed = len(part) == GROUP_SIZE and pack_group(part)
        pieces += [PackedGroup(packed)] if packed else pieces_of(part, codec)
    return pieces


class Unfinished(Exception):
    """A write has more new items than one transaction takes. Commit these, and save it again."""


@dataclass
class Allowance:
    """Spreads a write's new items over transactions, so that other writers do not wait long."""

    _bodies: dict[bytes, bytes] = field(default_factory=dict)
    """The blocks of large items, by digest."""
    _wanted: tuple[bytes, Typed] | None = None
    _spent: int = 0
    _deadline: float = 0

    def renew(self, codec: Codec) -> None:
        """Call it before each transaction."""
        if self._wanted:
            digest, typed = self._wanted
            self._bodies[digest] = codec.seal([typed])
        self._wanted, self._spent = None, 0

    def take(self, digest: bytes, typed: Typed) -> bytes | None:
        """Make room for an item, or raise `Unfinished`. Return its block, if it is large."""
        size = len(typed[1])
        if size >= LARGE_BYTES and digest not in self._bodies:
            self._wanted = digest, typed
            raise Unfinished
        if not self._spent:
            self._deadline = monotonic() + PART_SECONDS
        elif self._spent + size > deletion.PART_BYTES or monotonic() > self._deadline:
            raise Unfinished
        self._spent += size + 1
        return self._bodies.pop(digest, None)


class Items:
    allowance: Allowance | None = None

    def __init__(self, blocks: Blocks, cache: ThreadCache, codec: Codec, now: int) -> None:
        self.blocks, self.cache, self._codec, self._now = blocks, cache, codec, now

    @property
    def labels(self) -> Labels:
        return self.blocks.labels

    def numbers(self, pieces: Sequence[Piece | PackedGroup]) -> list[int]:
        """Return the number of each value, storing those that are new."""
        digest_of: Mapping[Any, bytes] = self.cache.digests
        number_of: Mapping[Any, int] = self.labels.number_by_digest
        numbers = []
        for piece in pieces:
            if isinstance(piece, PackedGroup):
                numbers += self._group_numbers(piece.packed)
            else:
                numbers.append(number_of.get(digest_of.get(piece)) or self.number(piece))
        return numbers

    def distinct_numbers(self, pieces: Sequence[Piece], taken: Collection[int]) -> list[int]:
        """As `numbers`, but no number comes twice, or is in `taken`.

        Messages that have no id can be equal, and yet each has a time of its own.
        """
        repeats: Counter[Piece] = Counter()
        numbers = []
        for piece in pieces:
            while (number := self.number(piece, repeats[piece])) in taken:
                repeats[piece] += 1
            repeats[piece] += 1
            numbers.append(number)
        return numbers

    def number(self, piece: Piece, repeat: int = 0) -> int:
        known = self.labels.number_by_digest
        if isinstance(piece, Serialized):
            digest = self._digest(to_stored(piece.typed[0]) + b"\0" + piece.typed[1], repeat)
            return known.get(digest) or self._add(piece, digest)
        digest = self._digest(piece, repeat)
        if digest not in known:
            stored = self._stored_form(piece)
            if stored.typed[0] == _PLAIN_MESSAGE and stored.typed[1] is not piece:
                digest = self._digest(stored.typed[1], repeat)
            if digest not in known:
                self._add(stored, digest)
        if not repeat:
            self.cache.keep_digest(piece, digest)
        return known[digest]

    def load(self, numbers: Sequence[int]) -> list[Any]:
        """Return new objects, which the caller may change."""
        digests = self.digests(numbers)
        payloads: list[Any] = list(map(self.cache.payloads.get, digests))
        if None in payloads:
            missing = [place for place, payload in enumerate(payloads) if payload is None]
            found = self.blocks.read([numbers[place] for place in missing])
            with decoding:
                for place, payload in zip(missing, found, strict=True):
                    payloads[place] = payload
                    self.cache.keep_payload(digests[place], payload)
        unpack, decode = unpack_message, self._decode
        is_long = len(numbers) > _MANY
        with decoding, fewer_collections() if is_long else nullcontext():
            return [
                unpack(data) if encoding == _PLAIN_MESSAGE else decode(encoding, data)
                for encoding, data in payloads
            ]

    def digests(self, numbers: Sequence[int]) -> list[bytes]:
        with decoding:
            return list(map(self.labels.digests.__getitem__, numbers))

    def any_unnamed(self, packed: "Packed") -> bool:
        """Say whether a list holds a value with no id."""
        names = self.labels.names
        return not all(all(names[start:stop]) for start, stop in _runs(packed, self))

    def _group_numbers(self, packed: bytes) -> list[int]:
        if not (numbers := self.labels.group_numbers(packed)):
            numbers = self.numbers(split_group(packed))
            if self.cache.has_room_for_group(packed):
                self.labels.keep_group(packed, numbers)
        return numbers

    def _decode(self, encoding: str, data: bytes) -> Any:
        if encoding == NUMBERS:
            return ormsgpack.unpackb(data)
        return self._codec.loads((encoding, data))

    def _stored_form(self, packed: bytes) -> Serialized:
        loaded, message_id = validate_message(packed)
        if loaded and self._codec.is_stock:
            return Serialized((_PLAIN_MESSAGE, loaded), message_id)
        return Serialized(self._codec.dumps(unpack_message(packed)), message_id)

    def _add(self, piece: Serialized, digest: bytes) -> int:
        name = self._digest(to_stored(piece.message_id), 0)[:8] if piece.message_id else b""
        # Links are small, and are also made after rows have been written.
        allowance = None if piece.typed[0] == NUMBERS else self.allowance
        body = allowance.take(digest, piece.typed) if allowance else None
        self.cache.keep_payload(digest, piece.typed)
        if body:
            return self.blocks.add_alone(piece.typed, digest, name, self._now, body)
        return self.blocks.add(piece.typed, digest, name, self._now)

    def _digest(self, data: bytes, repeat: int) -> bytes:
        # Keyed, or the digests of an encrypted thread would confirm a guess at its content.
        salt = repeat.to_bytes(8)
        return blake2b(data, digest_size=12, key=self.cache.secret, salt=salt).digest()


Packed = list[int]
"""The newest link's number or 0, then the start and the length of each run after it."""


_LINK_SIZE = 2 * 16


def pack_numbers(numbers: Sequence[int], items: Items) -> Packed:
    runs: list[int] = []
    expected = None
    for number in numbers:
        if number == expected:
            runs[-1] += 1
        else:
            runs += (number, 1)
        expected = number + 1
    link = start = 0
    while len(runs) - start > _LINK_SIZE:  # The last run may still grow, so it is never linked.
        data = ormsgpack.packb([link, *runs[start : start + _LINK_SIZE]])
        link, start = items.number(Serialized((NUMBERS, data))), start + _LINK_SIZE
    return [link, *runs[start:]]


def unpack_numbers(packed: Packed, items: Items, skipped: range = range(0)) -> list[int]:
    """Return a list's numbers, but for the `skipped` ones."""
    numbers: list[int] = []
    for start, stop in _runs(packed, items):
        numbers += range(start, min(stop, skipped.start))
        numbers += range(max(start, skipped.stop), stop)
    return numbers


def numbers_used(packed: Packed, items: Items) -> list[int]:
    return [part[0] for part in _parts(packed, items) if part[0]] + unpack_numbers(packed, items)


def _runs(packed: Packed, items: Items) -> Iterator[tuple[int, int]]:
    for part in reversed(list(_parts(packed, items))):
        for start, length in zip(part[1::2], part[2::2], strict=True):
            yield start, start + length


def _parts(packed: Packed, items: Items) -> Iterator[Packed]:
    yield packed
    while packed[0]:
        [packed] = items.load([packed[0]])
        yield packed
