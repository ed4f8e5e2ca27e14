"""Repairing a conversation so that providers accept it.

Tool calls. Every provider requires each tool call to be followed directly by its results. See
`repair` and `groups_backward`.

Server tools. The result of one of Claude's server tools, such as web search, can arrive in a later
reply than its call. Claude rejects a result without its call, a call that has no result by the end
of its turn, and anything between the two except the results of other tools.
See `merge_server_tool_groups`.

Reasoning. From version 5.1, Claude binds a thinking block to its prompt: the signature covers the
system prompt, the tools and every earlier message. Claude rejects the request if any of those has
changed, but accepts it without the block. Earlier versions do not check the prompt, and require the
thinking blocks of a tool loop that is in progress. Gemini's thought signatures and OpenAI's
reasoning items depend only on their own message, and must stay with it.
See `strip_bound_reasoning`.

Stored responses. With `use_previous_response_id`, OpenAI's client sends only what follows the last
reply, and the server supplies its own copy of the rest. See `without_response_id`.
"""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, FunctionMessage, ToolMessage

from langchain_hivemem.messages.turns import (
    answered_calls,
    carries_tool_images,
    changes_tools,
    is_system,
)

NO_RESULT = "[This call was interrupted and returned no result.]"

# This matches names such as claude-3-7-sonnet, claude-sonnet-4-20250514 and
# us.anthropic.claude-opus-4-5-20251101-v1:0.
_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(?P<major>\d+)(?:[-.](?P<minor>\d)(?!\d))?")
_FIRST_VERSION_WITH_BOUND_THINKING = (5, 1)

Numbered = tuple[int, BaseMessage]
"""A message with its position in the conversation."""


@dataclass(frozen=True)
class MessageGroup:
    """Messages that are kept or dropped together: a tool call with its results, or one message.

    A system message that changes the tools belongs to the group before it.
    """

    messages: list[BaseMessage]
    positions: list[int]
    """The messages' positions in the conversation. A placeholder result has no entry."""
    is_exchange: bool = False
    """Whether the group holds tool calls and their results."""


@dataclass(frozen=True)
class _ServerBlock:
    """A content block's part in a call to a server tool."""

    kind: Literal["call", "result", "nested call"]
    call_id: str
    """The id of the server call. For a nested call, this is the server call that made it."""


def repair(messages: Sequence[BaseMessage], *, closed: bool = False) -> list[BaseMessage]:
    """Return `messages` with a result after every tool call, and no result without its call.

    A call in the last message may still be running, so it gets no placeholder result unless
    `closed` says that more messages will follow. Unchanged messages are returned as the same
    objects.
    """
    groups = list(groups_backward(reversed(list(enumerate(messages))), closed=closed))
    return [message for group in reversed(groups) for message in group.messages]


def groups_backward(
    newest_first: Iterable[Numbered], *, closed: bool = False
) -> Iterator[MessageGroup]:
    """Yield repaired groups, newest first. Messages are read only as the groups are consumed."""
    results: list[Numbered] = []
    followers: list[Numbered] = []  # These are valid only after a call, and are dropped otherwise.
    tool_changes: list[Numbered] = []
    for position, message in newest_first:
        if answered_calls(message):
            results.append((position, message))
        elif carries_tool_images(message) or isinstance(message, FunctionMessage):
            followers.insert(0, (position, message))
        elif changes_tools(message):
            tool_changes.insert(0, (position, message))
        elif isinstance(message, AIMessage) and _makes_calls(message):
            call = _with_call_ids(message, position) if closed else message
            yield _group_exchange(position, call, results, followers + tool_changes, closed=closed)
            followers, tool_changes = [], []
        elif tool_changes and not is_system(message):
            yield MessageGroup(
                messages=[message, *(change for _, change in tool_changes)],
                positions=[position, *(index for index, _ in tool_changes)],
            )
            followers, tool_changes = [], []
        else:
            yield MessageGroup([message], [position])
            followers = []
        closed = True


def _makes_calls(message: AIMessage) -> bool:
    return (
        bool(message.tool_calls or _call_ids_and_names(message))
        or "function_call" in message.additional_kwargs
    )


def _call_ids_and_names(message: AIMessage) -> list[tuple[str, str | None]]:
    """Return each call's id and tool name. Invalid calls count, because providers receive them."""
    calls = [(call["id"] or "", call["name"]) for call in message.tool_calls] + [
        (call.get("id") or "", call.get("name")) for call in message.invalid_tool_calls
    ]
    if isinstance(message.content, list):
        known_ids = {call_id for call_id, _ in calls}
        calls += [
            (block["id"], block.get("name"))
            for block in message.content
            if isinstance(block, dict) and block.get("type") == "tool_use"
            if block.get("id") and block["id"] not in known_ids
        ]
    return calls


def _with_call_ids(message: AIMessage, position: int) -> AIMessage:
    """Give an id to each call that has none, so that a result can refer to it."""
    update = {
        field: [
            call if call.get("id") is not None else {**call, "id": f"{field}_{position}_{number}"}
            for number, call in enumerate(calls)
        ]
        for field in ("tool_calls", "invalid_tool_calls")
        if (calls := getattr(message, field)) and any(call.get("id") is None for call in calls)
    }
    return message.model_copy(update=update) if update else message


def _group_exchange(
    position: int,
    call: AIMessage,
    results: list[Numbered],
    followers: list[Numbered],
    *,
    closed: bool,
) -> MessageGroup:
    """Group a message that calls tools with its results, which are removed from `results`."""
    calls = _call_ids_and_names(call)
    ids = [call_id for call_id, _ in calls]
    matched, missing = _take_results(results, ids)
    answers = [message for _, message in matched]
    if missing and closed:
        names = dict(calls)
        answers += [
            ToolMessage(
                NO_RESULT, tool_call_id=call_id, name=names[call_id], status="error", id=None
            )
            for call_id in missing
        ]
        # Gemini receives no ids, so it matches results to calls by their order.
        answers.sort(key=lambda answer: ids.index(answered_calls(answer)[0]))
    return MessageGroup(
        [call, *answers, *(message for _, message in followers)],
        [position, *(index for index, _ in matched + followers)],
        is_exchange=True,
    )


def _take_results(results: list[Numbered], ids: list[str]) -> tuple[list[Numbered], list[str]]:
    """Remove these calls' results from `results`. Return them, and the ids that have no result.

    If a call has two results, the newer one is used.
    """
    matched: list[Numbered] = []
    others: list[Numbered] = []
    missing = list(ids)
    for position, message in results:
        answered = answered_calls(message)
        if answered[0] not in ids:
            others.append((position, message))
        elif all(call_id in missing for call_id in answered):
            matched.append((position, message))
            for call_id in set(answered):
                missing.remove(call_id)
    results[:] = others
    return matched[::-1], missing


def uses_server_tools(message: BaseMessage) -> bool:
    """Return whether a message holds any part of a call to a server tool."""
    return any(_server_blocks(message))


def pending_server_calls(messages: Iterable[BaseMessage]) -> set[str]:
    """Return the ids of the server tool calls in `messages` that have no result there."""
    blocks = [block for message in messages for block in _server_blocks(message)]
    called = {block.call_id for block in blocks if block.kind == "call"}
    answered = {block.call_id for block in blocks if block.kind == "result"}
    return called - answered


def merge_server_tool_groups(
    turn: Sequence[MessageGroup], *, is_newest: bool
) -> list[MessageGroup]:
    """Merge a turn's groups from each server tool call to its result.

    A call without a result, or a result without a call, is removed. The exception is a call that
    may still be running, at the end of the newest turn.
    """
    called_at: dict[str, int] = {}
    last_seen_at: dict[str, int] = {}
    answered = set()
    for index, group in enumerate(turn):
        for block in _server_blocks(group.messages[0]):
            last_seen_at[block.call_id] = index
            if block.kind == "call":
                called_at[block.call_id] = index
            elif block.kind == "result":
                answered.add(block.call_id)
    if not last_seen_at:
        return list(turn)
    running = {
        call_id for call_id, index in last_seen_at.items() if is_newest and index == len(turn) - 1
    }
    valid_ids = called_at.keys() & (answered | running)
    merges_with_previous = {
        index + 1
        for call_id in valid_ids
        for index in range(called_at[call_id], last_seen_at[call_id])
    }
    groups: list[MessageGroup] = []
    for index, group in enumerate(turn):
        first_message = _keep_server_calls(group.messages[0], valid_ids)
        group = replace(group, messages=[first_message, *group.messages[1:]])
        if index in merges_with_previous:
            previous = groups.pop()
            group = MessageGroup(
                messages=previous.messages + group.messages,
                positions=previous.positions + group.positions,
                is_exchange=True,
            )
        groups.append(group)
    return groups


def _keep_server_calls(message: BaseMessage, valid_ids: set[str]) -> BaseMessage:
    """Return `message` without the blocks of any server call that is not in `valid_ids`."""
    if all(block.call_id in valid_ids for block in _server_blocks(message)):
        return message
    content: list[Any] = []
    for block in message.content:
        server_block = _parse_server_block(block, message)
        if server_block is None or server_block.call_id in valid_ids:
            content.append(block)
        elif server_block.kind == "nested call" and isinstance(block, dict):
            content.append({key: value for key, value in block.items() if key != "caller"})
    fallback = "" if getattr(message, "tool_calls", None) else "[A server tool was interrupted.]"
    return message.model_copy(update={"content": content or fallback})


def _server_blocks(message: BaseMessage) -> Iterator[_ServerBlock]:
    if isinstance(message.content, list) and message.type in ("ai", "AIMessageChunk"):
        yield from filter(None, (_parse_server_block(block, message) for block in message.content))


def _parse_server_block(block: object, message: BaseMessage) -> _ServerBlock | None:
    # Other providers use LangChain's standard blocks too, but Claude's rules do not apply to them.
    is_claude = message.response_metadata.get("model_provider") == "anthropic"
    match block:
        case {"type": "server_tool_use" | "mcp_tool_use", "id": str(call_id)}:
            return _ServerBlock("call", call_id)
        case {"type": "server_tool_call", "id": str(call_id)} if is_claude:
            return _ServerBlock("call", call_id)
        case {"tool_use_id": str(call_id)}:
            return _ServerBlock("result", call_id)
        case {"type": "server_tool_result", "tool_call_id": str(call_id)} if is_claude:
            return _ServerBlock("result", call_id)
        case {"caller": {"tool_id": str(call_id)}} | {
            "extras": {"caller": {"tool_id": str(call_id)}}
        }:
            return _ServerBlock("nested call", call_id)
        case {"type": "non_standard", "value": inner}:
            return _parse_server_block(inner, message)
    return None


def requires_tool_loop_thinking(reply: BaseMessage) -> bool:
    """Return whether a reply is from a Claude version before 5.1.

    Those versions require the thinking blocks of a tool loop, even after the prompt has changed.
    """
    version = _claude_version(reply)
    return version is not None and version < _FIRST_VERSION_WITH_BOUND_THINKING


def is_from_claude(reply: BaseMessage) -> bool:
    provider = reply.response_metadata.get("model_provider")
    return provider == "anthropic" or _claude_version(reply) is not None


def _claude_version(reply: BaseMessage) -> tuple[int, int] | None:
    names = (reply.response_metadata.get(key) for key in ("model_name", "model", "model_id"))
    match = _CLAUDE_VERSION.search(" ".join(map(str, filter(None, names))))
    return (int(match["major"]), int(match["minor"] or 0)) if match else None


def without_bound_reasoning(
    messages: Iterable[BaseMessage], loop: Container[str | None] = ()
) -> list[BaseMessage]:
    """Apply `strip_bound_reasoning` to each message, so that they can follow a changed prompt."""
    return [strip_bound_reasoning(message, loop) for message in messages]


def strip_bound_reasoning(message: BaseMessage, loop: Container[str | None] = ()) -> BaseMessage:
    """Return `message` without the reasoning blocks that are bound to its original prompt.

    The result is a copy, or the same object if there is nothing to remove. A message keeps its
    reasoning if it makes one of the tool calls whose ids are in `loop`.
    """
    if isinstance(message.content, str) or not isinstance(message, AIMessage):
        return message
    if any(call["id"] in loop for call in message.tool_calls):
        return message
    provider = str(message.response_metadata.get("model_provider"))
    if provider.startswith("google"):  # Gemini's blocks have the same names as Claude's.
        return message
    kept = [block for block in message.content if not _is_bound_reasoning(block, provider)]
    if len(kept) == len(message.content):
        return message
    return message.model_copy(update={"content": kept or ""})


def _is_bound_reasoning(block: object, provider: str) -> bool:
    match block:
        case {"type": "thinking" | "redacted_thinking" | "reasoning_content"}:
            return True
        case {"type": "reasoning", "extras": {"signature": _} | {"redacted_content": _}}:
            return True
        case {"type": "reasoning"}:
            return provider == "anthropic"
        case {"type": "non_standard", "value": inner}:
            return _is_bound_reasoning(inner, provider)
    return False


def without_response_id(message: BaseMessage) -> BaseMessage:
    """Return `message` without the id from which OpenAI's server could continue the chat."""
    metadata = message.response_metadata
    if not str(metadata.get("id")).startswith("resp_"):
        return message
    rest = {key: value for key, value in metadata.items() if key != "id"}
    return message.model_copy(update={"response_metadata": rest})
