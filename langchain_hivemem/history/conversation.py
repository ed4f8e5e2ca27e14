"""The input of a window, read lazily from newest to oldest.

Reading backward makes the cost of trimming depend on the size of the window and not on the length
of the history. A *position* is a message's index in the whole conversation. A *turn* is a human
message and everything up to the next one. A *reply* is an AI message or a tool message.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from langchain_core.messages import BaseMessage

from langchain_hivemem.messages import repair
from langchain_hivemem.messages.repair import (
    MessageGroup,
    Numbered,
    groups_backward,
    requires_tool_loop_thinking,
)
from langchain_hivemem.messages.turns import is_summary, is_system, starts_turn


class Messages(Protocol):
    """A sequence of messages that may load or convert each one on demand."""

    def __len__(self) -> int: ...
    def __getitem__(self, position: int, /) -> BaseMessage: ...
    def before_replies(self, position: int, /) -> int:
        """Skip backward over replies without loading them, starting at `position`.

        Return the first position reached that may hold another kind of message, or -1.
        """


class ReadLimitReached(Exception):
    """A window needs more of a long turn than was read. Retry with a higher `read_limit`."""


@dataclass(frozen=True)
class Turn:
    """One turn, with each tool call grouped with its results."""

    groups: list[MessageGroup]
    """The groups other than system messages, oldest first."""
    system_groups: list[MessageGroup]
    """The system messages inside the turn and directly before it."""
    is_partial: bool
    """Whether the turn's oldest replies were skipped because of `Conversation.read_limit`."""


@dataclass(frozen=True)
class Conversation:
    """A sequence of messages, and the part of it that a window may use."""

    messages: Messages
    leading_system_count: int
    """The number of system messages at the very beginning. A window always keeps them."""
    start: int
    """The position of the first other message that a window may use."""
    has_dropped_messages: bool = False
    """Whether messages that the model saw earlier have been removed or excluded."""
    summary_position: int | None = None
    """The position of a summary of earlier messages, if there is one directly before `start`."""
    read_limit: int = 64
    """How many of each turn's newest messages are read."""

    @classmethod
    def from_messages(cls, messages: Messages) -> "Conversation":
        """Return a conversation in which a window may use every message."""
        count = 0
        while count < len(messages) and is_system(messages[count]):
            count += 1
        return cls(messages, leading_system_count=count, start=count)

    def separate_summary(self) -> "Conversation":
        """Move `start` past a leading summary, such as one from `SummarizationMiddleware`."""
        if self.start < len(self.messages) and is_summary(self.messages[self.start]):
            return replace(self, summary_position=self.start, start=self.start + 1)
        return self

    def leading_summary(self) -> list[BaseMessage]:
        """Return a new list with the summary that `separate_summary` found, or an empty list."""
        return [] if self.summary_position is None else [self.messages[self.summary_position]]

    def from_turn_of(self, position: int | None) -> "Conversation":
        """Exclude the turns before the one that contains `position`.

        None excludes nothing, and a position past the end excludes every turn.
        """
        if position is None:
            return self
        messages, start = self.messages, max(position, self.start)
        if start < len(messages):
            # System messages directly before a human message belong to that message's turn.
            while start + 1 < len(messages) and is_system(messages[start]):
                start += 1
            while start > self.start and not starts_turn(messages[start]):
                start = max(messages.before_replies(start - 1), self.start)
            while start > self.start and is_system(messages[start - 1]):
                start -= 1
        return Conversation(
            messages,
            self.leading_system_count,
            start,
            has_dropped_messages=self.has_dropped_messages or start > self.start,
        )

    def turns_backward(self) -> Iterator[Turn]:
        """Yield the turns from newest to oldest, with their tool calls and results repaired."""
        groups: list[MessageGroup] = []
        system_groups: list[MessageGroup] = []
        gaps: list[int] = []
        has_human_message = False
        turn_stop = len(self.messages)
        for group in groups_backward(self._messages_backward(gaps)):
            if is_system(group.messages[0]):
                system_groups.append(group)
                continue
            # A turn is yielded one group late, so that it includes the system messages before it.
            if has_human_message:
                turn_start = groups[-1].positions[0]
                yield self._build_turn(groups, system_groups, range(turn_start, turn_stop), gaps)
                groups, system_groups, turn_stop = [], [], turn_start
            groups.append(group)
            has_human_message = starts_turn(group.messages[0])
        if groups or system_groups or gaps:
            yield self._build_turn(groups, system_groups, range(turn_stop), gaps)

    def _build_turn(
        self,
        groups: list[MessageGroup],
        system_groups: list[MessageGroup],
        positions: range,
        gaps: list[int],
    ) -> Turn:
        """Build a turn from groups that are ordered newest first."""
        is_partial = any(gap in positions for gap in gaps)
        first_messages = (group.messages[0] for group in groups)
        # Server tool calls and thinking blocks can depend on the first reply of their turn.
        if is_partial and any(
            repair.uses_server_tools(reply) or requires_tool_loop_thinking(reply)
            for reply in first_messages
        ):
            raise ReadLimitReached
        joined = repair.merge_server_tool_groups(
            groups[::-1], is_newest=positions.stop == len(self.messages)
        )
        return Turn(joined, system_groups[::-1], is_partial)

    def _messages_backward(self, gaps: list[int]) -> Iterator[Numbered]:
        """Yield each turn's newest `read_limit` messages, and its human and system messages.

        For each turn that reaches the limit, the position where it did so is appended to `gaps`.
        """
        position = len(self.messages) - 1
        read_in_turn = 0
        while position >= self.start:
            if read_in_turn == self.read_limit:
                gaps.append(position)
            if read_in_turn >= self.read_limit:
                position = self.messages.before_replies(position)
                if position < self.start:
                    return
            message = self.messages[position]
            is_turn_start = starts_turn(message)
            if read_in_turn < self.read_limit or is_turn_start or is_system(message):
                yield position, message
            position -= 1
            read_in_turn = 0 if is_turn_start else read_in_turn + 1
