"""A search's `filter`: which values match it, and how much of it the index can answer.

Each scalar field of an item is indexed as a *tag*, which is a hash of its path and value. `plan`
turns a filter's equality tests into tags to look up. `matches` then tests the items themselves.
"""

import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from langchain_hivemem.errors import ArgumentError

Path = tuple[str, ...]
TagSet = frozenset[str]
"""A matching item has at least one of these tags."""

_RANGE_OPERATORS = {
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}
_LIST_OPERATORS = ("$in", "$nin")
_OPERATORS = ("$eq", "$ne", *_RANGE_OPERATORS, *_LIST_OPERATORS)
_LOGICAL_OPERATORS = {"$and": all, "$or": any}


def matches(value: Mapping[str, Any], filter: Mapping[str, Any]) -> bool:
    """Return whether `value` passes a validated filter. A missing field counts as None."""
    return all(
        _LOGICAL_OPERATORS[name](matches(value, branch) for branch in condition)
        if name in _LOGICAL_OPERATORS
        else _meets_condition(_get_field(value, name), condition)
        for name, condition in filter.items()
    )


def tags(value: Mapping[str, Any]) -> Iterator[str]:
    """Yield the tag of each field that holds text, a number or a bool, at any depth."""
    stack: list[tuple[Path, Mapping[str, Any]]] = [((), value)]
    while stack:
        path, fields = stack.pop()
        for name, field in fields.items():
            if isinstance(field, dict):
                stack.append(((*path, name), field))
            elif _is_scalar(field):
                yield tag((*path, name), field)


def tag(path: Path, value: str | float) -> str:
    """Return the index term for a field that has this value."""
    # 1, 1.0 and True are equal in a filter, so they get one tag.
    plain = int(value) if isinstance(value, int | float) and value % 1 == 0 else value
    return "=" + blake2b(ascii((path, plain)).encode(), digest_size=10).hexdigest()


def plan(filter: Mapping[str, Any]) -> tuple[list[TagSet], bool]:
    """Validate a filter. Return its tag sets, and whether they express the whole filter."""
    tag_sets = list(_tag_sets_of_filter(filter))
    return [tag_set for tag_set in tag_sets if tag_set is not None], None not in tag_sets


def _tag_sets_of_filter(filter: Mapping[str, Any]) -> Iterator[TagSet | None]:
    """Yield a tag set for each equality test in a filter, and None for every other test."""
    for name, condition in filter.items():
        if not name.startswith("$"):
            yield from _tag_sets_of_field([()], name, condition)
            continue
        _check_logical_operator(name, condition)
        if name == "$and":
            yield from (tag_set for branch in condition for tag_set in _tag_sets_of_filter(branch))
            continue
        # A match of `$or` satisfies one of the branches, so it has a tag from the union.
        plans = [plan(branch) for branch in condition]
        if all(tag_sets for tag_sets, _ in plans):
            yield frozenset().union(*(tag_sets[0] for tag_sets, _ in plans))
        if not all(len(tag_sets) == 1 and is_exact for tag_sets, is_exact in plans):
            yield None


def _tag_sets_of_field(parents: list[Path], name: str, condition: Any) -> Iterator[TagSet | None]:
    paths = [(*parent, name) for parent in parents]
    if "." in name:
        yield None  # The name is a key or a path, depending on the item's value.
        # A second dotted name would double the paths again, so it does not use the index.
        paths = [*paths, (*parents[0], *name.split("."))] if len(parents) == 1 else []

    def one_of(operands: list[Any]) -> TagSet | None:
        if not paths or not all(map(_is_scalar, operands)):
            return None
        return frozenset(tag(path, operand) for path in paths for operand in operands)

    if _has_operators(condition):
        for operator_name, operand in condition.items():
            _check_operator(operator_name, operand)
            yield one_of({"$eq": [operand], "$in": operand}.get(operator_name, [None]))
    elif isinstance(condition, dict) and condition:
        for child, field in condition.items():
            yield from _tag_sets_of_field(paths, child, field)
    else:
        yield one_of([condition])


def _is_scalar(field: object) -> bool:
    return isinstance(field, str | int | float)


def _get_field(value: Mapping[str, Any], name: str) -> Any:
    """Return a field. A dotted name that is not a key of the value is a path into it."""
    if name in value:
        return value[name]
    field: Any = value
    for step in name.split("."):
        field = field.get(step) if isinstance(field, dict) else None
    return field


def _meets_condition(field: Any, condition: Any) -> bool:
    if _has_operators(condition):
        return all(_apply_operator(field, name, operand) for name, operand in condition.items())
    if isinstance(condition, dict):
        return isinstance(field, dict) and matches(field, condition)
    if isinstance(condition, list):
        same_size = isinstance(field, list) and len(field) == len(condition)
        return same_size and all(map(_meets_condition, field, condition))
    return bool(field == condition)


def _has_operators(condition: Any) -> bool:
    return isinstance(condition, dict) and any(name.startswith("$") for name in condition)


def _check_logical_operator(name: str, filters: Any) -> None:
    if name not in _LOGICAL_OPERATORS:
        raise ArgumentError(
            f"filter has the operator {name!r} in place of a field; use $and or $or there, "
            f'or one of {", ".join(_OPERATORS)} on a field, as in {{"age": {{"$gte": 18}}}}'
        )
    if not (filters and isinstance(filters, list) and all(isinstance(f, dict) for f in filters)):
        raise ArgumentError(f'filter\'s {name} takes a list of filters: [{{"a": 1}}, {{"b": 2}}]')


def _check_operator(name: str, operand: Any) -> None:
    if name not in _OPERATORS:
        raise ArgumentError(f"filter has the operator {name!r}; use one of {', '.join(_OPERATORS)}")
    if name in _RANGE_OPERATORS and not _is_scalar(operand):
        raise ArgumentError(f"filter has {name}: {operand!r}; a range compares numbers or text")
    if name in _LIST_OPERATORS and not isinstance(operand, list):
        raise ArgumentError(f"filter has {name}: {operand!r}; it takes a list")


def _apply_operator(field: Any, name: str, operand: Any) -> bool:
    _check_operator(name, operand)
    if name in _LIST_OPERATORS:
        return (field in operand) == (name == "$in")
    if name not in _RANGE_OPERATORS:
        return bool(field == operand) == (name == "$eq")
    if None not in (numbers := (_as_number(field), _as_number(operand))):
        return bool(_RANGE_OPERATORS[name](*numbers))
    return (
        isinstance(field, str)
        and isinstance(operand, str)
        and _RANGE_OPERATORS[name](field, operand)
    )


def _as_number(value: Any) -> Any:
    """Return a number, or text that represents one, as a number. Return None for anything else."""
    if not isinstance(value, str):
        return value if isinstance(value, int | float) else None
    with suppress(ValueError):
        return int(value)  # A float would round a long id.
    with suppress(ValueError):
        return number if math.isfinite(number := float(value)) else None  # "Nan" is a name.
    return None
