"""A window's input, read from its end so that the cost follows the window and not the history."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from langchain_core.messages import (
    BaseMessage,
)

from langchain_hivemem.messages.repair import Group, groups_backward
from langchain_hivemem.messages.turns import is_system, starts_turn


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
