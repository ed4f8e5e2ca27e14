"""A search's `filter`: what it matches, and the part of it that the index can answer."""

import operator
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import Any

from langchain_hivemem.errors import ArgumentError

_RANGES = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_OPERATORS = ("$eq", "$ne", *_RANGES)


def matches(value: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Say whether `value` has every field of `wanted`. A missing field counts as None."""
    return all(_fits(value.get(name), condition) for name, condition in wanted.items())


def tags(value: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield an index term for each field that holds text, a number or a bool, at any depth."""
    for name, field in value.items():
        if isinstance(field, dict):
            yield from tags(field, (*path, name))
        elif isinstance(field, str | int | float):
            yield tag((*path, name), field)


def tag(path: tuple[str, ...], value: str | float) -> str:
    # 1, 1.0 and True are equal in a filter, so they get one tag.
    plain = int(value) if isinstance(value, int | float) and value % 1 == 0 else value
    return "=" + blake2b(ascii((path, plain)).encode(), digest_size=10).hexdigest()


def plan(wanted: Mapping[str, Any]) -> tuple[list[str], bool]:
    """Return the tags that a match must have, and whether having them is enough."""
    needs = [need for name, field in wanted.items() for need in _needs(field, (name,))]
    return [need for need in needs if need], all(needs)


def _needs(condition: Any, path: tuple[str, ...]) -> Iterator[str | None]:
    """Yield a tag for each equality in a condition, and None for whatever else it asks."""
    if _has_operators(condition):
        for name, operand in condition.items():
            _check_operator(name, operand)
            plain = name == "$eq" and isinstance(operand, str | int | float)
            yield tag(path, operand) if plain else None
    elif isinstance(condition, dict) and condition:
        for name, field in condition.items():
            yield from _needs(field, (*path, name))
    else:
        yield tag(path, condition) if isinstance(condition, str | int | float) else None


def _fits(field: Any, condition: Any) -> bool:
    if _has_operators(condition):
        return all(_compares(field, name, operand) for name, operand in condition.items())
    if isinstance(condition, dict):
        return isinstance(field, dict) and matches(field, condition)
    if isinstance(condition, list):
        same_size = isinstance(field, list) and len(field) == len(condition)
        return same_size and all(map(_fits, field, condition))
    return bool(field == condition)


def _has_operators(condition: Any) -> bool:
    return isinstance(condition, dict) and any(name.startswith("$") for name in condition)


def _check_operator(name: str, operand: Any) -> None:
    if name not in _OPERATORS:
        raise ArgumentError(f"filter has the operator {name!r}; use one of {', '.join(_OPERATORS)}")
    if name in _RANGES and _number(operand) is None:
        raise ArgumentError(f"filter has {name}: {operand!r}; a range compares numbers")


def _compares(field: Any, name: str, operand: Any) -> bool:
    _check_operator(name, operand)
    if name in _RANGES:
        return (number := _number(field)) is not None and _RANGES[name](number, _number(operand))
    return bool(field == operand) == (name == "$eq")


def _number(value: Any) -> Any:
    """Return a number, or text that spells one, as a number. Return None for anything else."""
    try:
        return value if isinstance(value, int) else float(value)
    except (TypeError, ValueError):
        return None
