"""Putting every tool call directly before its results, as all providers require.

Calls of Claude's server tools, such as web search, whose result can come in a later reply.

Claude refuses a result without its call, a call that a finished turn left without a result, and
anything but the results of other tools between the two.

Reasoning blocks that are valid only after the exact prompt that produced them.

From version 5.1 on, Claude signs a thinking block together with the system prompt, the tools and
every earlier message, and refuses the request once one of those differs. It accepts a request
without the blocks. Earlier versions check no prompt, and need the blocks of a running tool loop.
Gemini's thought signatures and OpenAI's reasoning items belong to their own message, and must stay
with it.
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

Numbered = tuple[int, BaseMessage]


@dataclass(frozen=True)
class Group:
    """Messages that stay or go together: a tool call with its results, or one other message.

    A change of tools ends the group before it.
    """

    messages: list[BaseMessage]
    positions: list[int]
    """Where the messages stood in the conversation. A result that was made up has no place."""
    is_exchange: bool = False


def repair(messages: Sequence[BaseMessage], *, closed: bool = False) -> list[BaseMessage]:
    """Return `messages` with a result after every tool call, and no result without its call.

    A call in the last message may still be running, so it is left alone, unless `closed` says
    that other messages will follow. Messages that need no change are the same objects.
    """
    groups = list(groups_backward(reversed(list(enumerate(messages))), closed=closed))
    return [message for group in reversed(groups) for message in group.messages]


def groups_backward(newest_first: Iterable[Numbered], *, closed: bool = False) -> Iterator[Group]:
    """Repair a conversation from its end, reading only as far back as the caller goes."""
    results: list[Numbered] = []
    followers: list[Numbered] = []
    changes: list[Numbered] = []
    for position, message in newest_first:
        if answered_calls(message):
            results.append((position, message))
        elif carries_tool_images(message) or isinstance(message, FunctionMessage):
            followers.insert(0, (position, message))
        elif changes_tools(message):
            changes.insert(0, (position, message))
        elif isinstance(message, AIMessage) and _makes_calls(message):
            call = _with_call_ids(message, position) if closed else message
            yield _exchange((position, call), results, followers + changes, closed=closed)
            followers, changes = [], []
        elif changes and not is_system(message):
            numbered = [(position, message), *changes]
            yield Group([each for _, each in numbered], [at for at, _ in numbered])
            followers, changes = [], []
        else:
            yield Group([message], [position])
            followers = []
        closed = True


def _makes_calls(message: AIMessage) -> bool:
    return (
        bool(message.tool_calls or _calls(message)) or "function_call" in message.additional_kwargs
    )


def _calls(message: AIMessage) -> list[tuple[str, str | None]]:
    """Return the id and tool of each call. Providers are sent the malformed calls too."""
    calls = [(call["id"] or "", call["name"]) for call in message.tool_calls] + [
        (call.get("id") or "", call.get("name")) for call in message.invalid_tool_calls
    ]
    if isinstance(message.content, list):
        listed = {call_id for call_id, _ in calls}
        calls += [
            (block["id"], block.get("name"))
            for block in message.content
            if isinstance(block, dict) and block.get("type") == "tool_use"
            if block.get("id") and block["id"] not in listed
        ]
    return calls


def _with_call_ids(message: AIMessage, position: int) -> AIMessage:
    """Give an id to each call that has none, so that a result can name it."""
    update = {
        field: [
            call if call.get("id") is not None else {**call, "id": f"{field}_{position}_{number}"}
            for number, call in enumerate(calls)
        ]
        for field in ("tool_calls", "invalid_tool_calls")
        if (calls := getattr(message, field)) and any(call.get("id") is None for call in calls)
    }
    return message.model_copy(update=update) if update else message


def _exchange(
    call: tuple[int, AIMessage], results: list[Numbered], followers: list[Numbered], *, closed: bool
) -> Group:
    calls = _calls(call[1])
    ids = [call_id for call_id, _ in calls]
    found, missing = _claim(results, ids)
    answers = [message for _, message in found]
    if missing and closed:
        names = dict(calls)
        answers += [
            ToolMessage(
                NO_RESULT, tool_call_id=call_id, name=names[call_id], status="error", id=None
            )
            for call_id in missing
        ]
        # Gemini is sent no ids, and pairs results with calls by their order.
        answers.sort(key=lambda answer: ids.index(answered_calls(answer)[0]))
    return Group(
        [call[1], *answers, *(message for _, message in followers)],
        [position for position, _ in (call, *found, *followers)],
        is_exchange=True,
    )


def _claim(results: list[Numbered], ids: list[str]) -> tuple[list[Numbered], list[str]]:
    """Take the results of these calls out of `results`. Return them, and the ids that have none.

    Of two results for one call, the newer counts.
    """
    found: list[Numbered] = []
    others: list[Numbered] = []
    missing = list(ids)
    for result in results:
        answered = answered_calls(result[1])
        if answered[0] not in ids:
            others.append(result)
        elif all(call_id in missing for call_id in answered):
            found.append(result)
            for call_id in set(answered):
                missing.remove(call_id)
    results[:] = others
    return found[::-1], missing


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


# As in claude-3-7-sonnet, claude-sonnet-4-20250514 and us.anthropic.claude-opus-4-5-20251101-v1:0.
_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?")
_FIRST_TO_CHECK = (5, 1)


def wants_its_thinking(reply: BaseMessage) -> bool:
    """Say whether a reply is from a Claude that needs a tool loop's thinking, even after a cut."""
    version = _claude_version(reply)
    return version is not None and (int(version[1]), int(version[2] or 0)) < _FIRST_TO_CHECK


def is_claudes(reply: BaseMessage) -> bool:
    provider = reply.response_metadata.get("model_provider")
    return provider == "anthropic" or _claude_version(reply) is not None


def _claude_version(reply: BaseMessage) -> re.Match[str] | None:
    names = (reply.response_metadata.get(key) for key in ("model_name", "model", "model_id"))
    return _CLAUDE_VERSION.search(" ".join(map(str, filter(None, names))))


def without_bound_reasoning(
    messages: Iterable[BaseMessage], loop: Container[str | None] = ()
) -> list[BaseMessage]:
    """Return as many messages, fit to follow a changed prompt. The input is untouched."""
    return [unbound(message, loop) for message in messages]


def unbound(message: BaseMessage, loop: Container[str | None] = ()) -> BaseMessage:
    """Return a copy of `message` without its bound reasoning, or itself if it has none.

    It stays in a message that makes one of the tool calls whose ids are in `loop`.
    """
    if isinstance(message.content, str) or not isinstance(message, AIMessage):
        return message
    if any(call["id"] in loop for call in message.tool_calls):
        return message
    provider = str(message.response_metadata.get("model_provider"))
    if provider.startswith("google"):  # Gemini's blocks have the same names as Claude's.
        return message
    kept = [block for block in message.content if not _is_bound(block, provider)]
    if len(kept) == len(message.content):
        return message
    return message.model_copy(update={"content": kept or ""})


def _is_bound(block: object, provider: str) -> bool:
    match block:
        case {"type": "thinking" | "redacted_thinking" | "reasoning_content"}:
            return True
        case {"type": "reasoning", "extras": {"signature": _} | {"redacted_content": _}}:
            return True
        case {"type": "reasoning"}:
            return provider == "anthropic"
        case {"type": "non_standard", "value": inner}:
            return _is_bound(inner, provider)
    return False
