"""Validation of the arguments that several parts take: ids, counts and durations."""

import re
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar
from uuid import UUID

from langchain_hivemem.errors import ArgumentError

# Ids are indexed, and an entry of a PostgreSQL index holds about 2,700 bytes.
MAX_ID_BYTES = 1000

Checked = TypeVar("Checked")

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def identifier(value: object, name: str) -> str:
    """Validate an id and return it as a string. Integers and UUIDs are converted."""
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        actual = f"a {type(value).__name__}; pass its .id" if hasattr(value, "id") else repr(value)
        raise ArgumentError(f"{name} must be text, a whole number or a UUID, not {actual}")
    text = value if isinstance(value, str) else str(value)
    if not text:
        raise ArgumentError(f"{name} is empty; give it a value")
    if invalid := _UNSTORABLE.search(text):
        raise ArgumentError(f"{name} contains {invalid[0]!r}, which cannot be stored; remove it")
    if (size := len(text.encode())) > MAX_ID_BYTES:
        raise ArgumentError(f"{name} is {size:,} bytes long; the limit is {MAX_ID_BYTES:,}")
    return text


def whole_number(value: object, name: str, *, minimum: int = 0) -> int:
    """Return `value` if it is an `int` of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ArgumentError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return value


def duration(value: object, name: str) -> int:
    """Return a `timedelta` in microseconds, the unit of every stored time."""
    if not isinstance(value, timedelta) or value < timedelta(0):
        raise ArgumentError(
            f"{name} must be a timedelta that is not negative, such as timedelta(days=30), "
            f"not {value!r}"
        )
    # The cap keeps a time plus a duration within a database's 64-bit integer.
    return min(value, timedelta(days=365_000)) // timedelta(microseconds=1)


def lifetime(value: object, name: str) -> int:
    """Validate a retention period like `duration`. Zero would delete data as it is written."""
    if not (microseconds := duration(value, name)):
        raise ArgumentError(f"{name} must be longer than zero; pass None to keep data forever")
    return microseconds


def optional(check: Callable[[object, str], Checked], value: object, name: str) -> Checked | None:
    """Apply `check` to a value unless it is None."""
    return None if value is None else check(value, name)
