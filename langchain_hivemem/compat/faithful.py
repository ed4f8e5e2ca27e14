"""Loading LangGraph's checkpoints without the application's own classes."""

import sys
from typing import Any

import ormsgpack
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langchain_hivemem.compat.checkpoints import DeltaSnapshot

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
