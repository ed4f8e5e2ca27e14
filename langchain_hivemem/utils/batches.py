"""Splitting long work into batches, and reporting its progress."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")

Progress = Callable[[str, int, int], None]
"""A callback that receives a task's description, the amount done and the total amount."""


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield lists of `size` items. The last one may be shorter."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def batched_by_size(
    items: Iterable[Item], size: Callable[[Item], int], limit: int
) -> Iterator[list[Item]]:
    """Yield batches whose sizes add up to at most `limit`. A larger item gets its own batch."""
    batch: list[Item] = []
    total = 0
    for item in items:
        item_size = size(item)
        if batch and total + item_size > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += item_size
    if batch:
        yield batch


def ignore_progress(task: str, done: int, total: int) -> None:
    """Ignore progress. This is the default `Progress` callback."""
