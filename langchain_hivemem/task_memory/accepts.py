"""Handles as the arguments of other tools."""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from langchain_core.tools import BaseTool
from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.function_calling import convert_to_openai_function

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.tables.client import answer_query
from langchain_hivemem.tables.formats import strip_code_fence
from langchain_hivemem.tables.schema import TableError
from langchain_hivemem.task_memory import exports
from langchain_hivemem.task_memory.archive import Archive, parse_handle
from langchain_hivemem.task_memory.artifact import ArtifactRow, NotText, UnknownHandle
from langchain_hivemem.task_memory.parsed import ParsedArtifact
from langchain_hivemem.task_memory.runs import ToolRun

Form = Literal["text", "bytes", "base64", "json", "list"]
Wants = frozenset[Form]

_HINT = "Takes a hive:// handle, and then receives its content."
_ANYTHING: Wants = frozenset({"text", "bytes"})
_PARSED: Wants = frozenset({"json", "list"})
_VALUE = re.compile(r"\S")
_JSON_TYPES: dict[str, Form] = {"string": "text", "object": "json", "array": "list"}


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
    if wants <= _PARSED:  # The model was told that this is a string.
        with suppress(ValueError, RecursionError):
            return json.loads(value), False
    return value, False


def _content(entry: ArtifactRow, wants: Wants, archive: Archive) -> Any:
    artifact = archive.parsed(entry)
    if entry.characters is not None and wants & _PARSED:
        with suppress(ValueError, RecursionError):
            value = _from_json(strip_code_fence(archive.text(entry)), entry)
            is_wrapper = isinstance(value, dict) and wants == {"list"}
            return _rows_in(value, artifact) if is_wrapper else value
    if entry.characters is not None and "text" in wants:
        return archive.text(entry)
    if "bytes" in wants:
        return archive.data(entry)
    if "base64" in wants:
        return base64.b64encode(archive.data(entry)).decode()
    reason = ""
    try:
        if "text" in wants:
            return artifact.text()
        if "list" in wants:
            return _rows(artifact)
    except TableError as error:
        reason = f" ({error.safe_message if entry.sealed else error})"
    except NotText:
        pass
    needed = "text" if "text" in wants else "JSON" + " or a table" * ("list" in wants)
    raise ArgumentError(f"{entry.handle} does not hold {needed}, which that argument needs{reason}")


def _from_json(text: str, entry: ArtifactRow) -> Any:
    """Parse one value, or a list of several, as JSON Lines and an MCP tool's text blocks are."""
    decode, values, at = json.JSONDecoder().raw_decode, [], 0
    while found := _VALUE.search(text, at):
        value, at = decode(text, found.start())
        values.append(value)
    if entry.media_type.endswith(("jsonl", "ndjson")):
        return values
    if len(values) > 1 and all(isinstance(value, dict | list) for value in values):
        return values
    [value] = values
    return value


def _rows_in(value: dict[str, Any], artifact: ParsedArtifact) -> list[Any]:
    """Return the rows that SQL finds in an object, such as those under its "items"."""
    [table] = artifact.outline().tables
    if table.is_one_object:
        return [value]
    lists = [one for one in value.values() if isinstance(one, list) and len(one) == table.row_count]
    is_plain = len(lists) == 1 and all(isinstance(row, dict) for row in lists[0])
    return lists[0] if is_plain else _rows(artifact)


def _rows(artifact: ParsedArtifact) -> list[Any]:
    """Return an artifact's first table as JSON values, which any tool can take."""
    source = artifact.table_source()
    answer = answer_query("SELECT * FROM data", source, lambda _: source)
    return list(json.loads(exports.as_json(answer.columns, answer.rows)))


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
    if (origin or annotation) in (list, Sequence):
        return frozenset({"list"})
    return frozenset({"text" if annotation is str else "json"})


def _from_schema(schema: dict[str, Any]) -> Wants:
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return frozenset().union(*map(_from_schema, options))
    if schema.get("contentEncoding") == "base64" or schema.get("format") in ("byte", "base64"):
        return frozenset({"base64"})
    types = schema.get("type", "object" if "$ref" in schema else "string")
    listed = [types] if isinstance(types, str) else types
    return frozenset(_JSON_TYPES.get(name, "json") for name in listed if name != "null")
