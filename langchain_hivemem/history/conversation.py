"""A window's input, read from its end so that the cost follows the window and not the history."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from langchain_core.messages import BaseMessage

from langchain_hivemem.messages import repair
from langchain_hivemem.messages.repair import Group, Numbered, groups_backward, wants_its_thinking
from langchain_hivemem.messages.turns import is_summary, is_system, starts_turn


class Messages(Protocol):
    """Messages by position. They need not all be in memory."""

    def __len__(self) -> int: ...
    def __getitem__(self, position: int, /) -> BaseMessage: ...
    def before_replies(self, position: int, /) -> int:
        """Pass quickly over AI and tool messages, back from `position`. Return where that ends."""


class OutOfReach(Exception):
    """A window needs more of a long turn than was read."""


@dataclass(frozen=True)
class Turn:
    groups: list[Group]
    instructions: list[Group]
    """The system messages inside the turn, and those directly before it."""
    is_partial: bool
    """Whether replies that follow its human message were left unread."""


@dataclass(frozen=True)
class Conversation:
    messages: Messages
    leading: int
    """How many system messages it began with."""
    start: int
    """The first position after those that a window may use."""
    is_cut: bool = False
    """Whether messages that the model once saw are gone."""
    summary: int | None = None
    """The position of a summary that stands for earlier messages, directly before `start`."""
    reach: int = 64
    """How many of a turn's newest messages are read."""

    @classmethod
    def whole(cls, messages: Messages) -> "Conversation":
        leading = 0
        while leading < len(messages) and is_system(messages[leading]):
            leading += 1
        return cls(messages, leading, leading)

    def past_summary(self) -> "Conversation":
        """Set apart the summary that it begins with, as after LangChain's own summarizer."""
        if self.start < len(self.messages) and is_summary(self.messages[self.start]):
            return replace(self, summary=self.start, start=self.start + 1)
        return self

    def from_turn_of(self, position: int | None) -> "Conversation":
        """Leave out the turns before the one at `position`: all of them, if it is past the end."""
        if position is None:
            return self
        messages, start = self.messages, max(position, self.start)
        if start < len(messages):
            while start + 1 < len(messages) and is_system(messages[start]):
                start += 1
            while start > self.start and not starts_turn(messages[start]):
                start = max(messages.before_replies(start - 1), self.start)
            while start > self.start and is_system(messages[start - 1]):
                start -= 1
        return Conversation(messages, self.leading, start, self.is_cut or start > self.start)

    def turns_backward(self) -> Iterator[Turn]:
        """Yield the turns, repaired, from the newest back."""
        groups: list[Group] = []
        instructions: list[Group] = []
        gaps: list[int] = []
        is_whole, end = False, len(self.messages)
        for group in groups_backward(self._backward(gaps)):
            if is_system(group.messages[0]):
                instructions.append(group)
                continue
            if is_whole:
                begin = groups[-1].positions[0]
                yield self._turn(groups, instructions, range(begin, end), gaps)
                groups, instructions, end = [], [], begin
            groups.append(group)
            is_whole = starts_turn(group.messages[0])
        if groups or instructions or gaps:
            yield self._turn(groups, instructions, range(end), gaps)

    def _turn(
        self, groups: list[Group], instructions: list[Group], span: range, gaps: list[int]
    ) -> Turn:
        is_partial = any(gap in span for gap in gaps)
        firsts = (group.messages[0] for group in groups)
        # These replies can depend on the very first of their turn.
        if is_partial and any(
            repair.uses_server_tools(reply) or wants_its_thinking(reply) for reply in firsts
        ):
            raise OutOfReach
        joined = repair.joined(groups[::-1], is_newest=span.stop == len(self.messages))
        return Turn(joined, instructions[::-1], is_partial)

    def _backward(self, gaps: list[int]) -> Iterator[Numbered]:
        """Yield the messages within reach, and each turn's human and system messages.

        Where others are left out, their newest position is added to `gaps`.
        """
        at, read = len(self.messages) - 1, 0
        while at >= self.start:
            if read == self.reach:
                gaps.append(at)
            if read >= self.reach and (at := self.messages.before_replies(at)) < self.start:
                return
            message = self.messages[at]
            is_question = starts_turn(message)
            if read < self.reach or is_question or is_system(message):
                yield at, message
            at, read = at - 1, 0 if is_question else read + 1
