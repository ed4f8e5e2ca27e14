"""Reading the `index` and `ttl` arguments, as LangGraph's own stores take them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from langchain_core.embeddings import Embeddings
from langgraph.store.base import IndexConfig, TTLConfig, ensure_embeddings

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.search import embeddings

_MAX_TTL_MINUTES = 1000 * 365 * 24 * 60
# `SqliteStore` calls the fields `text_fields`. `ann_index_config` tunes pgvector, and is not read.
_INDEX_KEYS = (*IndexConfig.__annotations__, "text_fields", "distance_type", "ann_index_config")


def check(index: IndexConfig | Literal[False] | None, ttl: TTLConfig | None) -> None:
    _check_keys(index or None, "index", _INDEX_KEYS)
    _check_keys(ttl, "ttl", TTLConfig.__annotations__)
    if (distance := (index or {}).get("distance_type", "cosine")) != "cosine":
        raise ArgumentError(
            f"index's distance_type is {distance!r}, but HiveStore compares by cosine; remove it, "
            "and check any threshold on scores. Vectors of unit length keep their order."
        )


def fields(index: IndexConfig | Literal[False] | None) -> Sequence[str]:
    """Return the paths of the fields that items are found by."""
    given: Mapping[str, Any] = index or {}
    found = given.get("fields") or given.get("text_fields") or ["$"]
    return paths([found] if isinstance(found, str) else found, "index's fields")


def embeddings_of(index: IndexConfig | Literal[False] | None) -> Embeddings | None:
    if index is False:
        return None
    if not index or (embed := index.get("embed")) is None:
        return embeddings.from_settings()
    if not isinstance(embed, Embeddings | str) and not callable(embed):
        raise ArgumentError(f"index's embed must be Embeddings, a function or a name: {embed!r}")
    return ensure_embeddings(embed)


def paths(given: object, name: str) -> Sequence[str]:
    if not isinstance(given, list | tuple) or not all(isinstance(path, str) for path in given):
        raise ArgumentError(f'{name} must be a list of paths such as ["text"], not {given!r}')
    return given


def microseconds(minutes: object, name: str = "a ttl") -> int | None:
    if minutes is None:
        return None
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not minutes >= 0:
        raise ArgumentError(f"{name} must be a number of minutes, not negative; it is {minutes!r}")
    return round(min(minutes, _MAX_TTL_MINUTES) * 60_000_000)


def _check_keys(config: object, name: str, keys: Iterable[str]) -> None:
    if config is not None and not (isinstance(config, Mapping) and set(config) <= set(keys)):
        given = list(config) if isinstance(config, Mapping) else f"a {type(config).__name__}"
        raise ArgumentError(f"{name} must be a dict with keys among {', '.join(keys)}, not {given}")
