"""A limit of tokens, and what messages cost under it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.counting import NO_LIMIT, CallableMeter, Meter
from langchain_hivemem.messages.repair import unbound


class BudgetError(ArgumentError):
    """`max_tokens` cannot hold what must stay."""


@dataclass(frozen=True)
class Budget:
    """A limit of tokens, or none if there is no meter."""

    meter: Meter | None = None
    tokens: int = NO_LIMIT
    stated: int = NO_LIMIT
    """The user's `max_tokens`, of which `tokens` is the part that is left for messages."""
    loop: frozenset[str] = frozenset()
    """The ids of the tool calls whose thinking must be sent."""

    def cost(self, messages: Sequence[BaseMessage], limit: int = NO_LIMIT) -> int:
        """Count without bound reasoning, which a window gives up before anything else."""
        if self.meter is None or not messages:
            return 0
        return sum([self.meter.cost(unbound(message, self.loop), limit) for message in messages])

    def excess(self, request: Sequence[BaseMessage]) -> int:
        return self.meter.total(request) - self.stated if self.meter else 0

    @cached_property
    def rate(self) -> float:
        """What one token of text costs. A user's counter may count characters, or messages."""
        if not isinstance(self.meter, CallableMeter):
            return 1 if self.meter else 0
        return (self.cost([HumanMessage(" word" * 200)]) - self.cost([HumanMessage("")])) / 200

    def clipped(self, message: BaseMessage, tokens: int) -> list[BaseMessage]:
        """Return the start of a message that fits in `tokens`, or nothing."""
        while (cost := self.cost([message])) > tokens:
            text = str(message.text)
            if not (text := text[: len(text) * max(tokens, 0) // cost]):
                return []
            message = message.model_copy(update={"content": text})
        return [message]
