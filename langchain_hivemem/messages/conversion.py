"""Reading messages in any form that LangChain takes."""

from collections.abc import Iterable, Mapping
from itertools import islice, takewhile
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    RemoveMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.prompt_values import PromptValue

from langchain_hivemem.errors import ArgumentError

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
