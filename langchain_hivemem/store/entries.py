"""The rules for namespaces and items: validation, stored form, and the terms that index an item."""

import json
import re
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

from langchain_hivemem.database import users
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.search import keywords
from langchain_hivemem.search.index import ItemTerms
from langchain_hivemem.store import filters
from langchain_hivemem.utils.concurrency import call_with_timeout
from langchain_hivemem.utils.text import from_stored, json_from_stored, to_stored

Namespace = tuple[str, ...]
Address = tuple[Namespace, str]
"""An item's namespace and key."""

PRIVATE_ROOT: Namespace = (users.PRIVATE_LABEL,)
"""Holds each user's private notes. It is not under "notes", so a search there finds none."""
TENANTS_ROOT: Namespace = (users.TENANTS_LABEL,)
"""Holds a prefix for each tenant, under which its shared and private notes are."""
PROTECTED_ROOTS = (PRIVATE_ROOT, TENANTS_ROOT)
"""A run reaches only its own notes under these."""
SHARED_ROOT: Namespace = ("notes",)

# An entry of a PostgreSQL index holds about 2,700 bytes.
_MAX_PATH_BYTES = 2500
MAX_KEY_BYTES = 2000
MAX_VALUE_BYTES = 10_000_000
MAX_DEPTH = 200  # Python parses JSON recursively, and the caller's stack may already be deep.
_MAX_TTL_MINUTES = 1000 * 365 * 24 * 60

MAX_TAGS = 50_000
"""How many fields of an item are indexed. With more, filters on its namespace read every item."""
TOO_MANY_TAGS = "=many"
"""The only tag of an item with more fields than that. A filter then reads every searched item."""

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=to_jsonable_python)


class NamespaceError(ArgumentError, InvalidNamespaceError):
    """A namespace that LangGraph's stores do not allow."""


@dataclass(frozen=True)
class NewItem:
    """An item to write. Its times and its `ttl` are in microseconds."""

    namespace: Namespace
    key: str
    value: dict[str, Any]
    texts: Sequence[str]
    """The texts that are indexed and embedded."""
    ttl: int | None = None
    created_at: int | None = None
    """The default is the `created_at` of the item that it replaces, or else now."""
    updated_at: int | None = None
    """The default is now."""
    expires_at: int | None = None
    """The default is `ttl` from now."""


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


def check_namespace(namespace: Namespace, *, writing: bool = False) -> None:
    """Raise `NamespaceError` for an invalid namespace. Unless `writing`, it can be any prefix."""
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
    """Return the stored form of a namespace."""
    # The final period keeps ("user", "1") from being a prefix of ("user", "12").
    return to_stored("".join(f"{label}." for label in namespace))


def from_path(path: bytes) -> Namespace:
    return tuple(from_stored(path).split(".")[:-1])


def fixed_prefix(op: ListNamespacesOp) -> Namespace:
    """Return labels that every namespace listed by `op` starts with."""
    prefixes = [match.path for match in op.match_conditions or () if match.match_type == "prefix"]
    path = tuple(prefixes[0]) if prefixes else ()
    return path[: path.index("*")] if "*" in path else path


def select_namespaces(namespaces: Iterable[Namespace], op: ListNamespacesOp) -> list[Namespace]:
    """Apply the conditions, depth, offset and limit of `op`."""
    matching = {
        namespace[: op.max_depth]
        for namespace in namespaces
        if all(_matches(namespace, condition) for condition in op.match_conditions or ())
    }
    return sorted(matching)[op.offset : op.offset + op.limit]


def terms_of(stored_texts: bytes | None, stored_value: bytes) -> ItemTerms:
    """Return an item's words and tags. A damaged item has none, and reading it raises."""
    texts, value = decode_json(stored_texts or b"[]"), decode_json(stored_value)
    parts = (
        (part for text in texts for part in _text_parts(text)) if isinstance(texts, list) else ()
    )
    tags = list(islice(filters.tags(value), MAX_TAGS + 1)) if isinstance(value, dict) else []
    if len(tags) > MAX_TAGS:
        tags = [TOO_MANY_TAGS]
    return ItemTerms.of(keywords.terms(" ".join(parts)), tags)


def decode_json(stored: bytes) -> Any:
    """Parse stored JSON. Return None if it is damaged."""
    try:
        try:
            return json_from_stored(stored)
        except RecursionError:  # Format 1 had no limit on depth. A new thread has an empty stack.
            return call_with_timeout(60, lambda: json_from_stored(stored))
    except (UnicodeDecodeError, json.JSONDecodeError):
        return None


def make_item(namespace: Namespace, key: str, value: object, paths: Sequence[str]) -> NewItem:
    """Validate an item, and extract its texts at `paths`, which are LangGraph's field paths."""
    check_namespace(namespace, writing=True)
    if (size := len(to_stored(key))) > MAX_KEY_BYTES:
        raise ArgumentError(f"a key is {size:,} bytes; the limit is {MAX_KEY_BYTES:,}")
    plain = as_json(value, "value")
    texts = (text for path in paths for text in get_text_at_path(plain, path))
    return NewItem(namespace, key, plain, list(dict.fromkeys(t for t in texts if t.strip())))


def as_json(value: object, name: str) -> dict[str, Any]:
    """Return a mapping as it will be read back: a tuple becomes a list, and a date text."""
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


def check_paths(paths: object, name: str) -> Sequence[str]:
    """Return a list of field paths, or raise `ArgumentError` for the argument `name`."""
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise ArgumentError(f'{name} must be a list of paths such as ["text"], not {paths!r}')
    return paths


def parse_minutes(minutes: object, name: str = "a ttl") -> int | None:
    """Validate a number of minutes, and return it in microseconds."""
    if minutes is None:
        return None
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not minutes >= 0:
        raise ArgumentError(f"{name} must be a number of minutes, not negative; it is {minutes!r}")
    return round(min(minutes, _MAX_TTL_MINUTES) * 60_000_000)


def _is_too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child for parent in level for child in _children(parent) if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True


def _children(container: dict[str, Any] | list[Any]) -> Any:
    return container.values() if isinstance(container, dict) else container


def _text_parts(text: str) -> list[str]:
    # A path to a list or an object gives its JSON, whose keys and escapes are not words.
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return list(_leaves(json.loads(text)))
    return [text]


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for child in _children(value):
            yield from _leaves(child)
    elif value is not None:
        yield str(value)


def _matches(namespace: Namespace, condition: MatchCondition) -> bool:
    step = 1 if condition.match_type == "prefix" else -1
    pairs = zip(namespace[::step], condition.path[::step], strict=False)
    is_long_enough = len(namespace) >= len(condition.path)
    return is_long_enough and all(pattern in ("*", label) for label, pattern in pairs)


def escape_label(text: str) -> str:
    """Percent-encode periods, which a namespace label cannot contain."""
    return re.sub("[%.]", lambda match: f"%{ord(match[0]):X}", text)


def tenant_prefix(tenant_id: str | None) -> Namespace:
    return (*TENANTS_ROOT, escape_label(tenant_id)) if tenant_id else ()


def notes_prefix(owner: users.Owned) -> Namespace:
    """Return the prefix of a user's private notes or, with no user, of a tenant's shared ones."""
    root = (*PRIVATE_ROOT, escape_label(owner.user_id)) if owner.user_id else SHARED_ROOT
    return (*tenant_prefix(owner.tenant_id), *root)
