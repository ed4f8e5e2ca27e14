"""LangGraph's serializer, extended to the ordinary values that it refuses.

It takes no hook for writing, and it calls itself for the fields of each object. So its own function
is run here with this module's `dumps` in that place, and every type keeps LangGraph's form.

Loading LangGraph's checkpoints without the application's own classes.

Building a pydantic model from values that were validated before, faster than pydantic can.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from operator import attrgetter
from types import FunctionType
from typing import Any

import ormsgpack
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel

from langchain_hivemem.compat.checkpoints import DeltaSnapshot
from langchain_hivemem.compat.versions import UnsupportedVersion

# The arguments that make each value again. `int` reads text of any length in base 16.
_ARGUMENTS: dict[type, Callable[[Any], tuple[object, ...]]] = {
    int: lambda number: (hex(number), 16),
    complex: lambda number: (number.real, number.imag),
    Fraction: lambda number: number.as_integer_ratio(),
    range: lambda numbers: (numbers.start, numbers.stop, numbers.step),
}
_PLAIN: dict[type, type] = {float: float, bytes: bytes, tuple: list, Mapping: dict}
_NAMES = {(kind.__module__, kind.__name__) for kind in (*_ARGUMENTS, dict, list)}
_MAX_DEPTH = 100  # Of one call to ormsgpack, which stops at 255.


def dumps(value: object) -> bytes:
    option = _private("_option") | ormsgpack.OPT_PASSTHROUGH_BIG_INT
    return ormsgpack.packb(_in_parts(value, 0), default=_default, option=option)


def loads(data: bytes, serde: object) -> Any:
    """Return what `dumps` was given, with only the other classes that `serde` allows."""
    allowed = _Allowed(getattr(serde, "_allowed_msgpack_modules", None))
    hook = _private("_create_msgpack_ext_hook")(allowed)
    return ormsgpack.unpackb(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS)


@dataclass(frozen=True)
class _Allowed:
    others: Any
    """True for every class, or the modules and names of some."""

    def __contains__(self, name: object) -> bool:
        return name in _NAMES or self.others is True or name in (self.others or ())


def _in_parts(value: Any, depth: int) -> object:
    """Write apart a container that is deeply nested, or has a key that ormsgpack refuses."""
    if type(value) is dict:
        if depth > _MAX_DEPTH or any(map(_is_refused_key, value)):
            return _call(dict, list(value.items()))
        return {key: _in_parts(part, depth + 1) for key, part in value.items()}
    if type(value) in (list, tuple):
        if depth > _MAX_DEPTH:
            return _call(list, value)
        return [_in_parts(part, depth + 1) for part in value]
    return value


def _is_refused_key(key: object) -> bool:
    return not key.isascii() if type(key) is str else type(key) is int and key.bit_length() > 63


def _call(kind: type, *arguments: object) -> ormsgpack.Ext:
    call = (kind.__module__, kind.__name__, arguments)
    return ormsgpack.Ext(jsonplus.EXT_CONSTRUCTOR_POS_ARGS, dumps(call))


def _default(value: Any) -> object:
    if arguments := _ARGUMENTS.get(kind := type(value)):
        return _call(kind, *arguments(value))
    if kind.__module__ == "numpy" and not hasattr(value, "__iter__"):
        return value.item()
    try:
        return _their_default()(value)
    except TypeError:
        for base, plain in _PLAIN.items():
            if isinstance(value, base):
                return plain(value)
        raise


@cache
def _their_default() -> Callable[[object], object]:
    function = _private("_msgpack_default")
    _private("_msgpack_enc")
    return FunctionType(function.__code__, function.__globals__ | {"_msgpack_enc": dumps})


def _private(name: str) -> Any:
    if not hasattr(jsonplus, name):
        raise UnsupportedVersion(f"its serializer has no {name}", "langgraph-checkpoint")
    return getattr(jsonplus, name)


_LIBRARIES = {"langchain_core", "langgraph", *sys.stdlib_module_names}


def faithful_serializer() -> JsonPlusSerializer:
    """Return a serializer that keeps an object of the application's own class as its bytes.

    The command line cannot import those classes, and LangGraph would turn their objects into dicts.
    """
    stock = JsonPlusSerializer(allowed_msgpack_modules=True)

    def unpack(data: bytes, hook: Any) -> Any:
        return ormsgpack.unpackb(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS)

    def modules_in(code: int, data: bytes) -> set[str]:
        found: set[str] = set()
        parts = unpack(data, lambda *inner: found.update(modules_in(*inner)))
        is_object = code <= jsonplus.EXT_PYDANTIC_V2
        return found | {parts[0].partition(".")[0]} if is_object else found

    def load(code: int, data: bytes) -> Any:
        if code == jsonplus.EXT_DELTA_SNAPSHOT:
            return DeltaSnapshot(unpack(data, load))
        packed = ormsgpack.Ext(code, data)
        if modules_in(code, data) <= _LIBRARIES:
            return stock.loads_typed(("msgpack", ormsgpack.packb(packed)))
        return packed

    return JsonPlusSerializer(__unpack_ext_hook__=load)


Values = dict[str, Any]
Builder = Callable[[Any, Values, Values | None], Any]
"""Takes a model's class, all of its fields, and its extra values."""

_SLOTS = ("__dict__", "__pydantic_extra__", "__pydantic_fields_set__", "__pydantic_private__")


def validating(cls: Any, fields: Values, extra: Values | None) -> Any:
    return cls(**fields | (extra or {}))


def _setting_slots() -> Builder:
    """Return a builder that does only what pydantic's own constructor ends by doing."""
    set_fields, set_extra, set_names, set_private = (vars(BaseModel)[s].__set__ for s in _SLOTS)
    new = object.__new__

    def build(cls: Any, fields: Values, extra: Values | None) -> Any:
        model = new(cls)
        set_fields(model, fields)
        set_extra(model, extra)
        set_names(model, {*fields, *extra} if extra else set(fields))
        set_private(model, None)
        return model

    return build


def fastest() -> tuple[Builder, Callable[[Any], Values | None]]:
    """Return the quickest ways that work here to build a message, and to read its extra values."""
    with suppress(Exception):
        build, sample = _setting_slots(), HumanMessage("text", id="1", more=2)
        given = (HumanMessage, dict(vars(sample)), {"more": 2})
        has_no_other_slot = set(BaseModel.__slots__) == set(_SLOTS)
        if has_no_other_slot and build(*given).__getstate__() == validating(*given).__getstate__():
            return build, attrgetter("__pydantic_extra__")
    return validating, attrgetter("model_extra")
