"""A window's input, read from its end so that the cost follows the window and not the history."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from langchain_core.messages import (
    BaseMessage,
    RemoveMessage,
    convert_to_messages,
)
from langchain_core.prompt_values import PromptValue

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.repair import Group, groups_backward
from langchain_hivemem.turns import is_system, starts_turn


class Messages(Protocol):
    """Messages by position. They need not all be in memory."""

    def __len__(self) -> int: ...
    def __getitem__(self, position: int, /) -> BaseMessage: ...


@dataclass(frozen=True)
class Turn:
    groups: list[Group]
    instructions: list[Group]
    """The system messages inside the turn, and those directly before it."""


@dataclass(frozen=True)
class Conversation:
    messages: Messages
    leading: int
    """How many system messages it began with."""
    start: int
    """The first position after those that a window may use."""
    is_cut: bool = False
    """Whether messages that the model once saw are gone."""

    @classmethod
    def whole(cls, messages: Messages) -> "Conversation":
        leading = 0
        while leading < len(messages) and is_system(messages[leading]):
            leading += 1
        return cls(messages, leading, leading)

    def from_turn_of(self, position: int | None) -> "Conversation":
        """Leave out the turns before the one at `position`: all of them, if it is past the end."""
        if position is None:
            return self
        messages, start = self.messages, max(position, self.start)
        if start < len(messages):
            while start + 1 < len(messages) and is_system(messages[start]):
                start += 1
            while start > self.start and not starts_turn(messages[start]):
                start -= 1
            while start > self.start and is_system(messages[start - 1]):
                start -= 1
        return Conversation(messages, self.leading, start, self.is_cut or start > self.start)

    def turns_backward(self) -> Iterator[Turn]:
        """Yield the turns, repaired, from the newest back."""
        positions = range(len(self.messages) - 1, self.start - 1, -1)
        groups: list[Group] = []
        instructions: list[Group] = []
        is_whole = False
        for group in groups_backward((at, self.messages[at]) for at in positions):
            if is_system(group.messages[0]):
                instructions.append(group)
                continue
            if is_whole:
                yield Turn(groups[::-1], instructions[::-1])
                groups, instructions = [], []
            groups.append(group)
            is_whole = starts_turn(group.messages[0])
        if groups or instructions:
            yield Turn(groups[::-1], instructions[::-1])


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
            try:
                [message] = convert_to_messages([message])
            except (ValueError, TypeError, KeyError, NotImplementedError) as error:
                reason = str(error).partition("\n")[0][:200]
                raise ArgumentError(f"{self._name}[{position}] is no message: {reason}") from error
        if type(message) is RemoveMessage:
            raise ArgumentError(
                f"{self._name}[{position}] is a RemoveMessage, which only a graph's state takes"
            )
        return message


def as_messages(given: object, name: str = "messages") -> list[BaseMessage]:
    converted = Converted(given, name)
    return [converted[position] for position in range(len(converted))]
