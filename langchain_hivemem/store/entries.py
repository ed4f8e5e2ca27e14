"""Namespaces as they are stored and matched.

Items as they are written and read, and the texts and terms by which they are found.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from langgraph.store.base import (
    InvalidNamespaceError,
    ListNamespacesOp,
    MatchCondition,
    get_text_at_path,
)
from pydantic_core import to_jsonable_python

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.search import keywords
from langchain_hivemem.search.index import ItemTerms
from langchain_hivemem.store import filters
from langchain_hivemem.utils.concurrency import call_with_timeout
from langchain_hivemem.utils.text import from_stored, json_from_stored, to_stored

Namespace = tuple[str, ...]

_MAX_PATH_BYTES = 2500  # An entry of a PostgreSQL index holds about 2,700.


class NamespaceError(ArgumentError, InvalidNamespaceError):
    """A namespace that LangGraph's stores do not allow."""


def check_namespace(namespace: Namespace, *, writing: bool = False) -> None:
    if not isinstance(namespace, tuple | list):
        raise NamespaceError(f'a namespace is a tuple such as ("users", "1"), not {namespace!r}')
    for label in namespace:
        if not isinstance(label, str) or not label or "." in label or "\0" in label:
            raise NamespaceError(
                f"the namespace {namespace!r} holds {label!r}; "
                "a label must be text that is not empty and has no period or NUL"
            )
    if not writing:
        return
    if not namespace or namespace[0] == "langgraph":
        raise NamespaceError(f'the namespace {namespace!r} needs a first label, not "langgraph"')
    if (size := len(to_path(namespace))) > _MAX_PATH_BYTES:
        raise NamespaceError(f"a namespace is {size:,} bytes; the limit is {_MAX_PATH_BYTES:,}")


def to_path(namespace: Namespace) -> bytes:
    # With a period after the last label too, ("user", "1") is no prefix of ("user", "12").
    return to_stored("".join(f"{label}." for label in namespace))


def from_path(path: bytes) -> Namespace:
    return tuple(from_stored(path).split(".")[:-1])


def fixed_prefix(op: ListNamespacesOp) -> Namespace:
    """Return labels that every namespace listed by `op` starts with."""
    paths = (tuple(each.path) for each in op.match_conditions or () if each.match_type == "prefix")
    path = next(paths, ())
    return path[: path.index("*")] if "*" in path else path


def listed(namespaces: Iterable[Namespace], op: ListNamespacesOp) -> list[Namespace]:
    matching = {
        namespace[: op.max_depth]
        for namespace in namespaces
        if all(_matches(namespace, condition) for condition in op.match_conditions or ())
    }
    return sorted(matching)[op.offset : op.offset + op.limit]


def _matches(namespace: Namespace, condition: MatchCondition) -> bool:
    step = 1 if condition.match_type == "prefix" else -1
    pairs = zip(namespace[::step], condition.path[::step], strict=False)
    return len(namespace) >= len(condition.path) and all(want in ("*", got) for got, want in pairs)


MAX_KEY_BYTES = 2000  # An entry of a PostgreSQL index holds about 2,700.
MAX_VALUE_BYTES = 10_000_000
MAX_DEPTH = 200  # Python reads JSON by recursion, from wherever in its stack the caller is.

MAX_TAGS = 50_000
TOO_MANY_TAGS = "=*"
"""The tag of an item with more fields than that. A filter then reads its namespaces in full."""

Address = tuple[Namespace, str]

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=to_jsonable_python)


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
    updated_at: int | None = None
    """By default now."""
    expires_at: int | None = None
    """By default `ttl` from now."""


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


def terms_of(stored_texts: bytes | None, stored_value: bytes) -> ItemTerms:
    """Return an item's words and tags. A damaged item has none, and raises when it is read."""
    texts, value = decode_json(stored_texts or b"[]"), decode_json(stored_value)
    prose = (part for text in texts for part in _prose(text)) if isinstance(texts, list) else ()
    tags = list(islice(filters.tags(value), MAX_TAGS + 1)) if isinstance(value, dict) else []
    if len(tags) > MAX_TAGS:
        tags = [TOO_MANY_TAGS]
    return ItemTerms.of(keywords.terms(" ".join(prose)), tags)


def decode_json(stored: bytes) -> Any:
    """Return what some stored JSON holds, or None if it is damaged."""
    try:
        try:
            return json_from_stored(stored)
        except RecursionError:  # Format 1 had no limit on depth. A new thread has an empty stack.
            return call_with_timeout(60, lambda: json_from_stored(stored))
    except (UnicodeDecodeError, json.JSONDecodeError):
        return None


def make_item(namespace: Namespace, key: str, value: object, paths: Sequence[str]) -> NewItem:
    """Return an item that can be stored, to be found by the texts at LangGraph's field paths."""
    check_namespace(namespace, writing=True)
    if (size := len(to_stored(key))) > MAX_KEY_BYTES:
        raise ArgumentError(f"a key is {size:,} bytes; the limit is {MAX_KEY_BYTES:,}")
    plain = as_json(value, "value")
    texts = (text for path in paths for text in get_text_at_path(plain, path))
    return NewItem(namespace, key, plain, list(dict.fromkeys(t for t in texts if t.strip())))


def as_json(value: object, name: str) -> dict[str, Any]:
    """Return a mapping as it reads back once stored: a tuple as a list, a date as text."""
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must be a dict, not a {type(value).__name__}")
    try:
        text = _ENCODER.encode(dict(value))
        if (size := len(to_stored(text))) <= MAX_VALUE_BYTES:
            plain: dict[str, Any] = json.loads(text)
            if not _is_too_deep(plain):
                return plain
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} must hold only what JSON can: {error}") from None
    except RecursionError:
        size = 0
    if size > MAX_VALUE_BYTES:
        raise ArgumentError(f"{name} is {size:,} bytes as JSON; the limit is {MAX_VALUE_BYTES:,}")
    raise ArgumentError(f"{name} is nested more than {MAX_DEPTH} deep; flatten it")


def _is_too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [inner for each in level for inner in _inner(each) if type(inner) in (dict, list)]
        if not level:
            return False
    return True


def _inner(container: dict[str, Any] | list[Any]) -> Any:
    return container.values() if isinstance(container, dict) else container


def _prose(text: str) -> list[str]:
    # A path to a list or an object gives its JSON, whose keys and escapes are not words.
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return list(_leaves(json.loads(text)))
    return [text]


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in _inner(value):
            yield from _leaves(inner)
    elif value is not None:
        yield str(value)


_MAX_TTL_MINUTES = 1000 * 365 * 24 * 60


def check_paths(given: object, name: str) -> Sequence[str]:
    if not isinstance(given, list | tuple) or not all(isinstance(path, str) for path in given):
        raise ArgumentError(f'{name} must be a list of paths such as ["text"], not {given!r}')
    return given


def parse_minutes(minutes: object, name: str = "a ttl") -> int | None:
    if minutes is None:
        return None
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not minutes >= 0:
        raise ArgumentError(f"{name} must be a number of minutes, not negative; it is {minutes!r}")
    return round(min(minutes, _MAX_TTL_MINUTES) * 60_000_000)
