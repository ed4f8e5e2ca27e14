"""Handles as the arguments of other tools."""

import base64
import json
from collections.abc import Iterable
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from langchain_core.tools import BaseTool
from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.function_calling import convert_to_openai_function

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.tables.grid import unwrapped
from langchain_hivemem.task_memory.archive import Archive, parse_handle
from langchain_hivemem.task_memory.artifact import ArtifactRow, UnknownHandle
from langchain_hivemem.task_memory.runs import ToolRun

Form = Literal["text", "bytes", "base64", "json"]
Wants = frozenset[Form]

_HINT = "Takes a hive:// handle, and then receives its content."
_ANYTHING: Wants = frozenset({"text", "bytes"})
_JSON_TYPES: dict[str, Form] = {"string": "text", "object": "json", "array": "json"}


def wants_of(tool: BaseTool, names: Iterable[str]) -> dict[str, Wants]:
    """Return the forms of content that each named argument of a tool can take."""
    wants: dict[str, Wants] = {}
    for name in names:
        schema = tool.tool_call_schema
        known = schema.get("properties", {}) if isinstance(schema, dict) else _annotations(tool)
        if name not in known:
            raise ArgumentError(
                f"accepts names {name!r}, which is not an argument of {tool.name}; "
                f"its arguments are {', '.join(known) or 'none'}"
            )
        wants[name] = (_from_schema if isinstance(schema, dict) else _from_annotation)(known[name])
    return wants


def advertised_schema(tool: BaseTool, names: Iterable[str]) -> dict[str, Any]:
    """Return a tool's schema with strings for those arguments, so that a handle is valid."""
    function = convert_to_openai_function(tool)
    properties = dict(function["parameters"]["properties"])
    for name in names:
        key = name if name in properties else next(iter(properties))  # A plain Tool's "__arg1".
        description = f"{properties[key].get('description', '')} {_HINT}".strip()
        properties[key] = {"type": "string", "description": description}
    return {
        **function["parameters"],
        "title": tool.name,
        "description": tool.description,
        "properties": properties,
    }


def expand(value: Any, wants: Wants, archive: Archive, run: ToolRun) -> tuple[Any, bool]:
    """Return what an argument stands for, and whether that is sealed."""
    if not isinstance(value, str):
        return value, False
    reference = parse_handle(value)
    # Without its start, a handle looks like any other hash, and may be one.
    certain = "hive://" in value[:12] and len(value.split()) == 1
    if reference or certain:
        try:
            entry = archive.open(value, run)
        except UnknownHandle:
            if certain:
                raise
        else:
            return _content(entry, wants, archive), bool(entry.sealed)
    if wants == {"json"}:  # The model was told that this is a string.
        with suppress(ValueError, RecursionError):
            return json.loads(value), False
    return value, False


def _content(entry: ArtifactRow, wants: Wants, archive: Archive) -> Any:
    if entry.characters is not None and "json" in wants:
        with suppress(ValueError, RecursionError):
            return _parsed(unwrapped(archive.text(entry)), entry)
    if entry.characters is not None and "text" in wants:
        return archive.text(entry)
    if "bytes" in wants:
        return archive.data(entry)
    if "base64" in wants:
        return base64.b64encode(archive.data(entry)).decode()
    needed = "text" if "text" in wants else "JSON"
    raise ArgumentError(f"{entry.handle} does not hold {needed}, which that argument needs")


def _parsed(text: str, entry: ArtifactRow) -> Any:
    if entry.media_type.endswith(("jsonl", "ndjson")):
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    return json.loads(text)


def _annotations(tool: BaseTool) -> dict[str, Any]:
    if tool.args_schema is None and "tool_input" in tool.args:
        return {"tool_input": str}
    annotations = get_all_basemodel_annotations(tool.get_input_schema())
    visible = get_all_basemodel_annotations(tool.tool_call_schema)
    return {name: annotations[name] for name in annotations if name in visible}


def _from_annotation(annotation: Any) -> Wants:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _from_annotation(arguments[0])
    if origin in (Union, UnionType):
        options = (_from_annotation(option) for option in arguments if option is not NoneType)
        return frozenset().union(*options)
    if annotation in (Any, object):
        return _ANYTHING
    if annotation in (bytes, bytearray):
        return frozenset({"bytes"})
    return frozenset({"text" if annotation is str else "json"})


def _from_schema(schema: dict[str, Any]) -> Wants:
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return frozenset().union(*map(_from_schema, options))
    if schema.get("contentEncoding") == "base64" or schema.get("format") in ("byte", "base64"):
        return frozenset({"base64"})
    types = schema.get("type", "object" if "$ref" in schema else "string")
    listed = [types] if isinstance(types, str) else types
    return frozenset(_JSON_TYPES.get(name, "json") for name in listed if name != "null")
