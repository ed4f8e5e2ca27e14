"""Working through many values a few at a time.

How long work reports to a progress bar.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def batched_by_size(
    items: Iterable[Item], size: Callable[[Item], int], limit: int
) -> Iterator[list[Item]]:
    """Yield batches whose sizes add up to at most `limit`. A larger item comes alone."""
    batch: list[Item] = []
    total = 0
    for item in items:
        if (total := total + size(item)) > limit and batch:
            yield batch
            batch, total = [], size(item)
        batch.append(item)
    if batch:
        yield batch


Progress = Callable[[str, int, int], None]
"""Takes what is being done, how much of it is done, and how much there is."""


def unreported(task: str, done: int, total: int) -> None:
    pass
