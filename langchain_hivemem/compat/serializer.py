"""Extensions to LangGraph's serializer that depend on its internals, or on pydantic's.

- `dumps` and `loads` handle ordinary values that LangGraph's serializer rejects, such as big ints.
- `passthrough_serializer` loads checkpoints without importing the application's classes.
- `fastest_message_builder` builds messages from already validated fields, faster than pydantic can.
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
from langchain_hivemem.errors import UnsupportedVersion

Values = dict[str, Any]
Builder = Callable[[Any, Values, Values | None], Any]
"""A function that builds a pydantic model from its class, all its fields and its extra values."""

# The constructor arguments that recreate each type. An int is written in base 16, because `int`
# limits the length of decimal text.
_CONSTRUCTOR_ARGUMENTS: dict[type, Callable[[Any], tuple[object, ...]]] = {
    int: lambda number: (hex(number), 16),
    complex: lambda number: (number.real, number.imag),
    Fraction: lambda number: number.as_integer_ratio(),
    range: lambda numbers: (numbers.start, numbers.stop, numbers.step),
}
# An instance of a subclass of each key is stored as the corresponding built-in type.
_BUILTIN_TYPES: dict[type, type] = {float: float, bytes: bytes, tuple: list, Mapping: dict}
_ALWAYS_ALLOWED = {(cls.__module__, cls.__name__) for cls in (*_CONSTRUCTOR_ARGUMENTS, dict, list)}
_MAX_DEPTH = 100  # The nesting allowed in one call to ormsgpack, whose own limit is 255.
_LIBRARY_MODULES = {"langchain_core", "langgraph", *sys.stdlib_module_names}
_PYDANTIC_SLOTS = (
    "__dict__",
    "__pydantic_extra__",
    "__pydantic_fields_set__",
    "__pydantic_private__",
)


def dumps(value: object) -> bytes:
    """Serialize a value to msgpack, in LangGraph's encoding."""
    option = _jsonplus_private("_option") | ormsgpack.OPT_PASSTHROUGH_BIG_INT
    return ormsgpack.packb(_make_packable(value, 0), default=_default, option=option)


def loads(data: bytes, serde: object) -> Any:
    """Deserialize the output of `dumps`, loading custom classes only if `serde` allows them."""
    allowed = _Allowlist(getattr(serde, "_allowed_msgpack_modules", None))
    hook = _jsonplus_private("_create_msgpack_ext_hook")(allowed)
    return ormsgpack.unpackb(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS)


@dataclass(frozen=True)
class _Allowlist:
    configured: Any
    """True to allow every class, or the (module, name) pairs of the allowed classes."""

    def __contains__(self, name: object) -> bool:
        return name in _ALWAYS_ALLOWED or self.configured is True or name in (self.configured or ())


def _make_packable(value: Any, depth: int) -> object:
    """Pack separately each container that is too deep for ormsgpack, or has a key it rejects."""
    if type(value) is dict:
        if depth > _MAX_DEPTH or any(map(_is_unsupported_key, value)):
            return _constructor_call(dict, list(value.items()))
        return {key: _make_packable(item, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        if depth > _MAX_DEPTH:
            return _constructor_call(list, value)
        return [_make_packable(item, depth + 1) for item in value]
    return value


def _is_unsupported_key(key: object) -> bool:
    return not key.isascii() if type(key) is str else type(key) is int and key.bit_length() > 63


def _constructor_call(cls: type, *arguments: object) -> ormsgpack.Ext:
    """Encode a value as the call `cls(*arguments)`."""
    call = (cls.__module__, cls.__name__, arguments)
    return ormsgpack.Ext(jsonplus.EXT_CONSTRUCTOR_POS_ARGS, dumps(call))


def _default(value: Any) -> object:
    """Convert a value that ormsgpack cannot pack by itself."""
    if arguments := _CONSTRUCTOR_ARGUMENTS.get(cls := type(value)):
        return _constructor_call(cls, *arguments(value))
    if cls.__module__ == "numpy" and not hasattr(value, "__iter__"):
        return value.item()
    try:
        return _langgraph_default()(value)
    except TypeError:
        for base, builtin in _BUILTIN_TYPES.items():
            if isinstance(value, base):
                return builtin(value)
        raise


@cache
def _langgraph_default() -> Callable[[object], object]:
    """Return a copy of LangGraph's `default` function that calls our `dumps` for nested values.

    LangGraph's serializer has no hook for writing, and calls its own encoder for the fields of each
    object. Replacing that encoder in a copy of the function keeps LangGraph's encoding of every
    type.
    """
    function = _jsonplus_private("_msgpack_default")
    _jsonplus_private("_msgpack_enc")  # Check that the name being replaced still exists.
    return FunctionType(function.__code__, function.__globals__ | {"_msgpack_enc": dumps})


def _jsonplus_private(name: str) -> Any:
    if not hasattr(jsonplus, name):
        raise UnsupportedVersion(f"its serializer has no {name}", "langgraph-checkpoint")
    return getattr(jsonplus, name)


def passthrough_serializer() -> JsonPlusSerializer:
    """Return a serializer that leaves instances of the application's classes as raw bytes.

    The command line cannot import those classes, and LangGraph would load the instances as dicts.
    """
    stock = JsonPlusSerializer(allowed_msgpack_modules=True)

    def unpack(data: bytes, hook: Any) -> Any:
        return ormsgpack.unpackb(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS)

    def modules_in(code: int, data: bytes) -> set[str]:
        modules: set[str] = set()
        parts = unpack(data, lambda *inner: modules.update(modules_in(*inner)))
        is_object = code <= jsonplus.EXT_PYDANTIC_V2
        return modules | {parts[0].partition(".")[0]} if is_object else modules

    def load(code: int, data: bytes) -> Any:
        if code == jsonplus.EXT_DELTA_SNAPSHOT:
            return DeltaSnapshot(unpack(data, load))
        packed = ormsgpack.Ext(code, data)
        if modules_in(code, data) <= _LIBRARY_MODULES:
            return stock.loads_typed(("msgpack", ormsgpack.packb(packed)))
        return packed

    return JsonPlusSerializer(__unpack_ext_hook__=load)


def build_validated(cls: Any, fields: Values, extra: Values | None) -> Any:
    """Build a model with its normal constructor, which validates the fields."""
    return cls(**fields | (extra or {}))


def _slot_builder() -> Builder:
    """Return a builder that sets a model's slots as pydantic does, but skips validation."""
    set_fields, set_extra, set_names, set_private = (
        vars(BaseModel)[slot].__set__ for slot in _PYDANTIC_SLOTS
    )
    new = object.__new__

    def build(cls: Any, fields: Values, extra: Values | None) -> Any:
        model = new(cls)
        set_fields(model, fields)
        set_extra(model, extra)
        set_names(model, {*fields, *extra} if extra else set(fields))
        set_private(model, None)
        return model

    return build


def fastest_message_builder() -> tuple[Builder, Callable[[Any], Values | None]]:
    """Return the fastest working functions to build a message and to read its extra values."""
    with suppress(Exception):
        build = _slot_builder()
        sample = HumanMessage("text", id="1", more=2)
        built = build(HumanMessage, dict(vars(sample)), {"more": 2})
        validated = build_validated(HumanMessage, dict(vars(sample)), {"more": 2})
        has_no_other_slot = set(BaseModel.__slots__) == set(_PYDANTIC_SLOTS)
        if has_no_other_slot and built.__getstate__() == validated.__getstate__():
            return build, attrgetter("__pydantic_extra__")
    return build_validated, attrgetter("model_extra")
