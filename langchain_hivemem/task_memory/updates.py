"""Reaching the tool messages in a `Command`'s update, whatever the state's shape."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from pydantic import BaseModel

_MAX_DEPTH = 4


def map_tool_messages(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return `value` with `change` applied to each tool message, which may be written as a dict.

    Whatever holds no changed message is returned as the same object.
    """
    match value:
        case ToolMessage() | {"role": "tool", "content": _} | {"type": "tool", "content": _}:
            return change(value)
    parts = {} if depth == _MAX_DEPTH or isinstance(value, BaseMessage) else _parts(value)
    mapped = {key: map_tool_messages(part, change, depth + 1) for key, part in parts.items()}
    changed = {key: part for key, part in mapped.items() if part is not parts[key]}
    if not changed:
        return value
    if isinstance(value, dict):
        return mapped
    if isinstance(value, list | tuple):
        return type(value)(mapped.values())
    if isinstance(value, BaseModel):
        return value.model_copy(update=changed)
    return replace(value, **changed)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.init}
    return dict(value) if isinstance(value, BaseModel) else {}
