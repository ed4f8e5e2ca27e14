"""A search's `filter`: what it matches, and the part of it that the index can answer."""

import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from langchain_hivemem.errors import ArgumentError

Path = tuple[str, ...]
Need = frozenset[str]
"""Tags of which a match has at least one."""

_RANGES = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_LISTS = ("$in", "$nin")
_OPERATORS = ("$eq", "$ne", *_RANGES, *_LISTS)
_JOINS = {"$and": all, "$or": any}


def matches(value: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Say whether `value` passes a filter that `plan` accepts. A missing field counts as None."""
    return all(
        _JOINS[name](matches(value, each) for each in condition)
        if name in _JOINS
        else _fits(_field(value, name), condition)
        for name, condition in wanted.items()
    )


def tags(value: Mapping[str, Any]) -> Iterator[str]:
    """Yield an index term for each field that holds text, a number or a bool, at any depth."""
    waiting: list[tuple[Path, Mapping[str, Any]]] = [((), value)]
    while waiting:
        path, fields = waiting.pop()
        for name, field in fields.items():
            if isinstance(field, dict):
                waiting.append(((*path, name), field))
            elif _is_tagged(field):
                yield tag((*path, name), field)


def tag(path: Path, value: str | float) -> str:
    # 1, 1.0 and True are equal in a filter, so they get one tag.
    plain = int(value) if isinstance(value, int | float) and value % 1 == 0 else value
    return "=" + blake2b(ascii((path, plain)).encode(), digest_size=10).hexdigest()


def plan(wanted: Mapping[str, Any]) -> tuple[list[Need], bool]:
    """Check a filter. Return what a match must have, and whether having that is enough."""
    needs = list(_needs_of_filter(wanted))
    return [need for need in needs if need is not None], None not in needs


def _needs_of_filter(wanted: Mapping[str, Any]) -> Iterator[Need | None]:
    """Yield a need for each equality in a filter, and None for whatever else it asks."""
    for name, condition in wanted.items():
        if not name.startswith("$"):
            yield from _needs_of_field([()], name, condition)
            continue
        _check_join(name, condition)
        if name == "$and":
            yield from (need for each in condition for need in _needs_of_filter(each))
            continue
        plans = [plan(each) for each in condition]
        if all(needs for needs, _ in plans):
            yield frozenset().union(*(needs[0] for needs, _ in plans))
        if not all(len(needs) == 1 and is_enough for needs, is_enough in plans):
            yield None


def _needs_of_field(parents: list[Path], name: str, condition: Any) -> Iterator[Need | None]:
    paths = [(*parent, name) for parent in parents]
    if "." in name:
        yield None  # Which of the two paths counts depends on the value.
        # A second dotted name would double the paths again, so the index is then left out.
        paths = [*paths, (*parents[0], *name.split("."))] if len(parents) == 1 else []

    def one_of(operands: list[Any]) -> Need | None:
        if not paths or not all(map(_is_tagged, operands)):
            return None
        return frozenset(tag(path, operand) for path in paths for operand in operands)

    if _has_operators(condition):
        for sign, operand in condition.items():
            _check_operator(sign, operand)
            yield one_of({"$eq": [operand], "$in": operand}.get(sign, [None]))
    elif isinstance(condition, dict) and condition:
        for inner, field in condition.items():
            yield from _needs_of_field(paths, inner, field)
    else:
        yield one_of([condition])


def _is_tagged(field: object) -> bool:
    return isinstance(field, str | int | float)


def _field(value: Mapping[str, Any], name: str) -> Any:
    """Return a field. A dotted name that is no key of the value reaches into it."""
    if name in value:
        return value[name]
    found: Any = value
    for step in name.split("."):
        found = found.get(step) if isinstance(found, dict) else None
    return found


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


def _check_join(name: str, filters: Any) -> None:
    if name not in _JOINS:
        raise ArgumentError(
            f"filter has the operator {name!r} in place of a field; use $and or $or there, "
            f'or one of {", ".join(_OPERATORS)} on a field, as in {{"age": {{"$gte": 18}}}}'
        )
    if not (filters and isinstance(filters, list) and all(isinstance(f, dict) for f in filters)):
        raise ArgumentError(f'filter\'s {name} takes a list of filters: [{{"a": 1}}, {{"b": 2}}]')


def _check_operator(name: str, operand: Any) -> None:
    if name not in _OPERATORS:
        raise ArgumentError(f"filter has the operator {name!r}; use one of {', '.join(_OPERATORS)}")
    if name in _RANGES and not _is_tagged(operand):
        raise ArgumentError(f"filter has {name}: {operand!r}; a range compares numbers or text")
    if name in _LISTS and not isinstance(operand, list):
        raise ArgumentError(f"filter has {name}: {operand!r}; it takes a list")


def _compares(field: Any, name: str, operand: Any) -> bool:
    _check_operator(name, operand)
    if name in _LISTS:
        return (field in operand) == (name == "$in")
    if name not in _RANGES:
        return bool(field == operand) == (name == "$eq")
    if None not in (numbers := (_number(field), _number(operand))):
        return bool(_RANGES[name](*numbers))
    return isinstance(field, str) and isinstance(operand, str) and _RANGES[name](field, operand)


def _number(value: Any) -> Any:
    """Return a number, or text that spells one, as a number. Return None for anything else."""
    if not isinstance(value, str):
        return value if isinstance(value, int | float) else None
    with suppress(ValueError):
        return int(value)  # A float would round a long id.
    with suppress(ValueError):
        return number if math.isfinite(number := float(value)) else None  # "Nan" is a name.
    return None
