"""Calls of Claude's server tools, such as web search, whose result can come in a later reply.

Claude refuses a result without its call, a call that a finished turn left without a result, and
anything but the results of other tools between the two.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from langchain_core.messages import BaseMessage

from langchain_hivemem.messages.repair import Group

Role = Literal["call", "result", "nested call"]


def uses_server_tools(message: BaseMessage) -> bool:
    return any(_roles(message))


def waiting_calls(messages: Iterable[BaseMessage]) -> set[str]:
    """Return the ids of the server calls in `messages` that have no result there."""
    found = [each for message in messages for each in _roles(message)]
    return {id for role, id in found if role == "call"} - {
        id for role, id in found if role == "result"
    }


def joined(turn: Sequence[Group], *, is_newest: bool) -> list[Group]:
    """Join a turn's groups from each server call to its result, and remove half a pair."""
    made: dict[str, int] = {}
    last_seen: dict[str, int] = {}
    answered = set()
    for at, group in enumerate(turn):
        for role, call_id in _roles(group.messages[0]):
            last_seen[call_id] = at
            if role == "call":
                made[call_id] = at
            elif role == "result":
                answered.add(call_id)
    if not last_seen:
        return list(turn)
    running = {id for id, at in last_seen.items() if is_newest and at == len(turn) - 1}
    valid = made.keys() & (answered | running)
    inside = {at + 1 for id in valid for at in range(made[id], last_seen[id])}
    groups: list[Group] = []
    for at, group in enumerate(turn):
        group = replace(group, messages=[_with_only(group.messages[0], valid), *group.messages[1:]])
        if at in inside:
            first = groups.pop()
            messages, positions = first.messages + group.messages, first.positions + group.positions
            group = Group(messages, positions, is_exchange=True)
        groups.append(group)
    return groups


def _with_only(message: BaseMessage, valid: set[str]) -> BaseMessage:
    if all(call_id in valid for _, call_id in _roles(message)):
        return message
    content: list[Any] = []
    for block in message.content:
        found = _role(block, message)
        if not found or found[1] in valid:
            content.append(block)
        elif found[0] == "nested call" and isinstance(block, dict):
            content.append({key: value for key, value in block.items() if key != "caller"})
    empty = "" if getattr(message, "tool_calls", None) else "[A server tool was interrupted.]"
    return message.model_copy(update={"content": content or empty})


def _roles(message: BaseMessage) -> Iterator[tuple[Role, str]]:
    if isinstance(message.content, list) and message.type in ("ai", "AIMessageChunk"):
        yield from filter(None, (_role(block, message) for block in message.content))


def _role(block: object, message: BaseMessage) -> tuple[Role, str] | None:
    """Return what a block is to a server call, and that call's id."""
    # Other providers' tools have the standard blocks too, and other rules.
    is_claude = message.response_metadata.get("model_provider") == "anthropic"
    match block:
        case {"type": "server_tool_use" | "mcp_tool_use", "id": str(call_id)}:
            return "call", call_id
        case {"type": "server_tool_call", "id": str(call_id)} if is_claude:
            return "call", call_id
        case {"tool_use_id": str(call_id)}:
            return "result", call_id
        case {"type": "server_tool_result", "tool_call_id": str(call_id)} if is_claude:
            return "result", call_id
        case {"caller": {"tool_id": str(call_id)}} | {
            "extras": {"caller": {"tool_id": str(call_id)}}
        }:
            return "nested call", call_id
        case {"type": "non_standard", "value": inner}:
            return _role(inner, message)
    return None
