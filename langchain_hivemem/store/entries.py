"""Items as they are written and read, and the texts by which they are found."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from langgraph.store.base import get_text_at_path
from pydantic_core import to_jsonable_python

from langchain_hivemem.conventions.text import (
    to_stored,
)
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.search import keywords
from langchain_hivemem.store import filters
from langchain_hivemem.store.namespaces import Namespace

MAX_KEY_BYTES = 2000  # An entry of a PostgreSQL index holds about 2,700.
MAX_VALUE_BYTES = 10_000_000

Address = tuple[Namespace, str]


@dataclass(frozen=True)
class NewItem:
    """An item to write."""

    namespace: Namespace
    key: str
    value: dict[str, Any]
    texts: Sequence[str]
    """What a query finds it by."""
    ttl: int | None = None
    created_at: int | None = None
    """By default that of the item that it replaces, or now."""

    def words(self) -> Counter[str]:
        return Counter(
            term for text in self.texts for part in _prose(text) for term in keywords.terms(part)
        )

    def tags(self) -> dict[str, int]:
        return dict.fromkeys(filters.tags(self.value), 0)


@dataclass(frozen=True)
class StoredItem:
    """An item that was read."""

    id: int
    namespace: Namespace
    key: str
    value: dict[str, Any]
    created_at: int
    updated_at: int
    ttl: int | None
    expires_at: int | None = None


def as_json(value: object, name: str) -> dict[str, Any]:
    """Return a mapping as it reads back once stored: a tuple as a list, a date as text."""
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must be a dict, not a {type(value).__name__}")
    try:
        text = json.dumps(dict(value), ensure_ascii=False, default=to_jsonable_python)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} must hold only what JSON can: {error}") from None
    if (size := len(to_stored(text))) > MAX_VALUE_BYTES:
        raise ArgumentError(f"{name} is {size:,} bytes as JSON; the limit is {MAX_VALUE_BYTES:,}")
    plain: dict[str, Any] = json.loads(text)
    return plain


def texts_at(value: dict[str, Any], paths: Sequence[str]) -> list[str]:
    """Return the texts at LangGraph's field paths, each once."""
    texts = (text for path in paths for text in get_text_at_path(value, path))
    return list(dict.fromkeys(text for text in texts if text.strip()))


def _prose(text: str) -> list[str]:
    # A path to a list or an object gives its JSON, whose keys and escapes are not words.
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return list(_leaves(json.loads(text)))
    return [text]


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    elif value is not None:
        yield str(value)
