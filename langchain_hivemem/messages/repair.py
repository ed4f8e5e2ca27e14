"""Putting every tool call directly before its results, as all providers require."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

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
