"""Turns: a human message, and all up to the next.

The marks on a message that lookback has copied from an earlier thread.

What a task memory's handle looks like in text. A window keeps handles when it shrinks text.

Reading messages in any form that LangChain takes.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import islice, takewhile
from typing import Any, Literal

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.prompt_values import PromptValue

from langchain_hivemem.errors import ArgumentError

# The `lc_source` of the human message in which a window shows the images that tools returned.
TOOL_IMAGES = "hivemem_tool_images"
# That of a human message that stands for earlier ones, from LangChain, deepagents or a window.
SUMMARY = "summarization"

_TOOL_CHANGES = ("tool_addition", "tool_removal", "additional_tools")


def starts_turn(message: BaseMessage) -> bool:
    """Say whether a person speaks here. A human message that carries tools' output is no turn."""
    if isinstance(message, HumanMessage):
        return not carries_tool_images(message) and not answered_calls(message)
    return isinstance(message, ChatMessage) and message.role in ("user", "human")


def speaker_role(message: BaseMessage) -> Literal["user", "assistant"] | None:
    """Return whether the user or the model said a message, or None if neither did.

    The result is None for system messages, tool results (including human messages that carry
    them), copies replayed from another thread, and messages that middleware wrote, such as
    summaries. A `ChatMessage` with a custom role counts as the assistant's. The message's text is
    not checked, and may be empty.
    """
    # Middleware marks the messages that it writes with `lc_source`.
    if "lc_source" in message.additional_kwargs or is_replayed(message):
        return None
    if starts_turn(message):
        return "user"
    if isinstance(message, ChatMessage):
        return None if is_system(message) or message.role in ("tool", "function") else "assistant"
    return "assistant" if isinstance(message, AIMessage) else None


def split_turns(messages: Iterable[BaseMessage]) -> list[list[BaseMessage]]:
    """Split messages into turns. Any that come before the first human one form the first list."""
    turns: list[list[BaseMessage]] = []
    for message in messages:
        if not turns or starts_turn(message):
            turns.append([])
        turns[-1].append(message)
    return turns


def is_system(message: BaseMessage) -> bool:
    if message.type in ("human", "ai", "tool"):  # Far quicker than `isinstance` on these classes.
        return False
    if isinstance(message, ChatMessage):
        return message.role in ("system", "developer")
    return isinstance(message, SystemMessage)


def is_summary(message: BaseMessage) -> bool:
    """Say whether a model wrote this in place of earlier messages, so that nobody said it."""
    return message.additional_kwargs.get("lc_source") == SUMMARY


def changes_tools(message: BaseMessage) -> bool:
    """Say whether this is a system message that adds or removes tools from its place on."""
    return is_system(message) and any(
        isinstance(block, dict) and block.get("type") in _TOOL_CHANGES
        for block in (message.content if isinstance(message.content, list) else ())
    )


def carries_tool_images(message: BaseMessage) -> bool:
    return message.additional_kwargs.get("lc_source") == TOOL_IMAGES


def answered_calls(message: BaseMessage) -> list[str]:
    """Return the ids of the tool calls whose results `message` holds."""
    if isinstance(message, ToolMessage):
        return [message.tool_call_id]
    if isinstance(message.content, str) or not isinstance(message, HumanMessage):
        return []
    # Anthropic's own form, which its LangChain model takes too.
    return [
        block.get("tool_use_id", "")
        for block in message.content
        if isinstance(block, dict) and block.get("type") == "tool_result"
    ]


ORIGIN = "replayed_from"
"""The key in `response_metadata` that holds the original's `thread_id`, and its time as `at`."""
ID_PREFIX = "replayed-"


def is_replayed(message: BaseMessage) -> bool:
    # An edit can drop the metadata, but it has to keep the id.
    return ORIGIN in message.response_metadata or str(message.id).startswith(ID_PREFIX)


def source_of(message: object) -> str | None:
    """Return the id of the thread that a message was replayed from, if it was."""
    match getattr(message, "response_metadata", {}).get(ORIGIN):
        case {"thread_id": str(thread_id)}:
            return thread_id
    return None


def first_said(message: BaseMessage) -> datetime | None:
    """Return when the original of a replayed message was said."""
    match message.response_metadata.get(ORIGIN):
        case {"at": str(at)}:
            with suppress(ValueError):
                return datetime.fromisoformat(at)
    return None


MEMORY_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
HANDLE = re.compile(rf"hive://(?P<name>{MEMORY_NAME.pattern})/(?P<namespace>[0-9a-f]{{32}})")


_REPLIES = frozenset({AIMessage, AIMessageChunk, ToolMessage})
_REPLY_ROLES = ("ai", "assistant", "tool")


class Converted:
    """A user's messages in any form that LangChain takes, each converted when it is read."""

    def __init__(self, given: object, name: str = "messages") -> None:
        if isinstance(given, PromptValue):
            given = given.to_messages()
        elif isinstance(given, str | BaseMessage):
            given = [given]
        if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
            raise ArgumentError(
                f"{name} must be a list of messages or a prompt value, not a {type(given).__name__}"
                + ('; pass state["messages"]' if isinstance(given, Mapping) else "")
            )
        self._given: list[Any] = given if isinstance(given, list) else list(given)
        self._name = name

    def __len__(self) -> int:
        return len(self._given)

    def __getitem__(self, position: int) -> BaseMessage:
        message = self._given[position]
        if not isinstance(message, BaseMessage):
            message = as_message(message, f"{self._name}[{position}]")
        if type(message) is RemoveMessage:
            raise ArgumentError(
                f"{self._name}[{position}] is a RemoveMessage, which only a graph's state takes"
            )
        return message

    def before_replies(self, position: int) -> int:
        """Return the last position up to `position` that may hold no AI or tool message, or -1."""
        backward = islice(reversed(self._given), len(self) - 1 - position, None)
        return position - len(list(takewhile(_is_reply, backward)))


def _is_reply(given: Any) -> bool:
    """Say whether this is plainly an AI or a tool message, without converting it."""
    if (kind := type(given)) is dict:
        return given.get("role", given.get("type")) in _REPLY_ROLES
    return kind in _REPLIES or (kind is tuple and len(given) == 2 and given[0] in _REPLY_ROLES)


def as_message(given: Any, name: str) -> BaseMessage:
    try:
        return given if isinstance(given, BaseMessage) else convert_to_messages([given])[0]
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ArgumentError(f"{name} is no message: {reason}") from error


def as_messages(given: object, name: str = "messages") -> list[BaseMessage]:
    converted = Converted(given, name)
    return [converted[position] for position in range(len(converted))]
