"""The base class of the public classes that store data."""

from collections.abc import Sequence
from typing import Self, TypeVar

from langchain_hivemem.core.clock import Clock
from langchain_hivemem.core.lifecycle import Dataset
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Location
from langchain_hivemem.errors import ArgumentError

Value = TypeVar("Value")


def agree(name: str, part: str, hive_value: Value | None, part_value: Value | None) -> Value | None:
    """Return the option that a hive or its part was given. Raise if they were given two."""
    if hive_value is not None and part_value is not None and hive_value != part_value:
        raise ArgumentError(
            f"the hive has {name}={hive_value!r}, "
            f"but its {part} has {name}={part_value!r}; set only one"
        )
    return part_value if hive_value is None else hive_value


def shortest(*retentions: int | None) -> int | None:
    """Return the strictest retention. None keeps data forever."""
    return min(filter(None, retentions), default=None)


class Closeable:
    """Makes a class that has `close()` a context manager."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Part(Closeable):
    """Keeps its data in a `Storage`: the one that its hive passes as the location, or its own."""

    _storage: Storage
    _datasets: Sequence[Dataset] = ()
    """The records that erasing, exporting and expiring reach in this part."""

    def _open_storage(
        self, location: Location | Storage | None, clock: Clock, encryption_key: object
    ) -> Storage:
        self._owns_storage = not isinstance(location, Storage)
        self._storage = (
            location if isinstance(location, Storage) else Storage(location, clock, encryption_key)
        )
        return self._storage

    def close(self) -> None:
        """Close the location. This is optional, because each call has already saved its work."""
        if self._owns_storage:
            self._storage.close()
