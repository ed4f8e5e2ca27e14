"""The `accepts` option: passing an artifact to a tool by its handle.

The model is told that such an argument is a string. Before the tool runs, `expand_handle` replaces
a handle with the artifact's content, in the form that the argument's type requires.
"""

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
from langchain_hivemem.task_memory.archive import Archive
from langchain_hivemem.task_memory.artifact import ArtifactRow, NotText, UnknownHandle, parse_handle
from langchain_hivemem.task_memory.options import ToolRun
from langchain_hivemem.task_memory.parsed import ParsedArtifact

Form = Literal["text", "bytes", "base64", "json", "list"]
Forms = frozenset[Form]
"""The forms in which an argument can take an artifact's content. A union type has several."""

_ARGUMENT_HINT = "Takes a hive:// handle, and then receives its content."
_UNTYPED_FORMS: Forms = frozenset({"text", "bytes"})
_JSON_FORMS: Forms = frozenset({"json", "list"})
_FORM_BY_SCHEMA_TYPE: dict[str, Form] = {"string": "text", "object": "json", "array": "list"}
_NON_SPACE = re.compile(r"\S")


def accepted_forms(tool: BaseTool, names: Iterable[str]) -> dict[str, Forms]:
    """Return the forms of content that each named argument of a tool can take."""
    forms: dict[str, Forms] = {}
    for name in names:
        schema = tool.tool_call_schema
        arguments = schema.get("properties", {}) if isinstance(schema, dict) else _annotations(tool)
        if name not in arguments:
            raise ArgumentError(
                f"accepts names {name!r}, which is not an argument of {tool.name}; "
                f"its arguments are {', '.join(arguments) or 'none'}"
            )
        if isinstance(schema, dict):
            forms[name] = _forms_from_schema(arguments[name])
        else:
            forms[name] = _forms_from_annotation(arguments[name])
    return forms


def schema_with_handles(tool: BaseTool, names: Iterable[str]) -> dict[str, Any]:
    """Return a tool's schema with the named arguments as strings, so that a handle is valid."""
    function = convert_to_openai_function(tool)
    properties = dict(function["parameters"]["properties"])
    for name in names:
        # The schema of a single-input `Tool` calls its only argument "__arg1".
        key = name if name in properties else next(iter(properties))
        description = f"{properties[key].get('description', '')} {_ARGUMENT_HINT}".strip()
        properties[key] = {"type": "string", "description": description}
    return {
        **function["parameters"],
        "title": tool.name,
        "description": tool.description,
        "properties": properties,
    }


def expand_handle(value: Any, forms: Forms, archive: Archive, run: ToolRun) -> tuple[Any, bool]:
    """Return the value that the tool receives for an argument, and whether it is sealed."""
    if not isinstance(value, str):
        return value, False
    # A handle without its "hive://" looks like any other hash, so it may be an ordinary value.
    must_be_handle = "hive://" in value[:12] and len(value.split()) == 1
    if parse_handle(value) or must_be_handle:
        try:
            row = archive.open(value, run.scope)
        except UnknownHandle:
            if must_be_handle:
                raise
        else:
            return _load_content(row, forms, archive), bool(row.sealed)
    if forms <= _JSON_FORMS:
        # The schema told the model to send a string, so it may have sent the value as JSON text.
        with suppress(ValueError, RecursionError):
            return json.loads(value), False
    return value, False


def _load_content(row: ArtifactRow, forms: Forms, archive: Archive) -> Any:
    """Return an artifact's content in one of `forms`, preferring those that need no conversion."""
    artifact = archive.parsed(row)
    is_text = row.characters is not None
    if is_text and forms & _JSON_FORMS:
        with suppress(ValueError, RecursionError):
            value = _parse_json(strip_code_fence(archive.text(row)), row.media_type)
            if isinstance(value, dict) and forms == {"list"}:
                return _rows_in_object(value, artifact)
            return value
    if is_text and "text" in forms:
        return archive.text(row)
    if "bytes" in forms:
        return archive.data(row)
    if "base64" in forms:
        return base64.b64encode(archive.data(row)).decode()

    reason = ""
    try:
        if "text" in forms:
            return artifact.text()
        if "list" in forms:
            return _table_rows(artifact)
    except TableError as error:
        reason = f" ({error.safe_message if row.sealed else error})"
    except NotText:
        pass
    if "text" in forms:
        needed = "text"
    elif "list" in forms:
        needed = "JSON or a table"
    else:
        needed = "JSON"
    raise ArgumentError(f"{row.handle} does not hold {needed}, which that argument needs{reason}")


def _parse_json(text: str, media_type: str) -> Any:
    """Parse one JSON value, or consecutive values as a list.

    JSON Lines holds consecutive values, and so do the joined text blocks of an MCP tool.
    """
    decoder = json.JSONDecoder()
    values = []
    position = 0
    while start := _NON_SPACE.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        values.append(value)
    if media_type.endswith(("jsonl", "ndjson")):
        return values
    if len(values) > 1 and all(isinstance(value, dict | list) for value in values):
        return values
    [value] = values  # This raises ValueError for text such as "1 2", which is not JSON.
    return value


def _rows_in_object(document: dict[str, Any], artifact: ParsedArtifact) -> list[Any]:
    """Return the rows that SQL would find in a JSON object, such as those under its "items"."""
    [table] = artifact.outline().tables
    if table.is_one_object:
        return [document]
    candidates = [
        value
        for value in document.values()
        if isinstance(value, list) and len(value) == table.row_count
    ]
    if len(candidates) == 1 and all(isinstance(row, dict) for row in candidates[0]):
        return candidates[0]  # The original records keep their own keys and types.
    return _table_rows(artifact)


def _table_rows(artifact: ParsedArtifact) -> list[Any]:
    """Return the rows of an artifact's first table as JSON values, which any tool can take."""
    source = artifact.table_source()
    answer = answer_query("SELECT * FROM data", source, lambda _: source)
    return list(json.loads(exports.rows_to_json(answer.columns, answer.rows)))


def _annotations(tool: BaseTool) -> dict[str, Any]:
    """Return the types of the arguments that a model supplies, leaving out injected ones."""
    if tool.args_schema is None and "tool_input" in tool.args:
        return {"tool_input": str}
    annotations = get_all_basemodel_annotations(tool.get_input_schema())
    visible = get_all_basemodel_annotations(tool.tool_call_schema)
    return {name: annotations[name] for name in annotations if name in visible}


def _forms_from_annotation(annotation: Any) -> Forms:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _forms_from_annotation(arguments[0])
    if origin in (Union, UnionType):
        members = [member for member in arguments if member is not NoneType]
        return frozenset(form for member in members for form in _forms_from_annotation(member))
    if annotation in (Any, object):
        return _UNTYPED_FORMS
    if annotation in (bytes, bytearray):
        return frozenset({"bytes"})
    if (origin or annotation) in (list, Sequence):
        return frozenset({"list"})
    return frozenset({"text" if annotation is str else "json"})


def _forms_from_schema(schema: dict[str, Any]) -> Forms:
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return frozenset(form for member in members for form in _forms_from_schema(member))
    if schema.get("contentEncoding") == "base64" or schema.get("format") in ("byte", "base64"):
        return frozenset({"base64"})
    declared = schema.get("type", "object" if "$ref" in schema else "string")
    types = [declared] if isinstance(declared, str) else declared
    return frozenset(_FORM_BY_SCHEMA_TYPE.get(name, "json") for name in types if name != "null")
