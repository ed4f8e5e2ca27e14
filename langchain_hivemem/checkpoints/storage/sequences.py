"""A list of item numbers, in a few bytes however long it is.

The numbers are kept as runs of consecutive ones. Edits, other values and writes that arrive out
of order break the runs, so each 16 become an item, a *link*, that points to the link before.
Lists with a common beginning share their links.
"""

from collections.abc import Iterator, Sequence

import ormsgpack

from langchain_hivemem.checkpoints.storage.items import NUMBERS, Items, Serialized

Packed = list[int]
"""The newest link's number or 0, then the start and the length of each run after it."""

_LINK_SIZE = 2 * 16


def pack(numbers: Sequence[int], items: Items) -> Packed:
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


def unpack(packed: Packed, items: Items) -> list[int]:
    numbers: list[int] = []
    for part in reversed(list(_parts(packed, items))):
        for start, length in zip(part[1::2], part[2::2], strict=True):
            numbers += range(start, start + length)
    return numbers


def items_used(packed: Packed, items: Items) -> list[int]:
    return [part[0] for part in _parts(packed, items) if part[0]] + unpack(packed, items)


def _parts(packed: Packed, items: Items) -> Iterator[Packed]:
    yield packed
    while packed[0]:
        [packed] = items.load([packed[0]])
        yield packed
