"""A window's options, checked.

A limit of tokens, and what messages cost under it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Literal

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_hivemem.core.arguments import whole_number
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages import images
from langchain_hivemem.messages.counting import (
    NO_LIMIT,
    CallableMeter,
    Meter,
    ModelMeter,
    TokenCounter,
)
from langchain_hivemem.messages.llm import ChatModel
from langchain_hivemem.messages.repair import groups_backward, unbound, without_bound_reasoning
from langchain_hivemem.messages.turns import is_system

_MINIMUMS = {"capacity": 1, "max_tokens": 1, "max_images": 0, "max_image_side": 1}


@dataclass(frozen=True)
class WindowOptions:
    capacity: int | None = None
    max_tokens: int | None = None
    preserve: tuple[BaseMessage, ...] = ()
    keep_images: bool = True
    max_images: int | None = None
    max_image_side: int | None = None
    start_on: Literal["human"] | None = "human"
    step: int = 1
    token_counter: str | TokenCounter | None = None
    summarizer: ChatModel | None = None
    is_under_hive: bool = field(default=False, repr=False)
    clock: Clock = field(default_factory=Clock, repr=False)

    def __post_init__(self) -> None:
        for name, minimum in _MINIMUMS.items():
            if (value := getattr(self, name)) is not None:
                whole_number(value, name, minimum=minimum)
        whole_number(self.step, "step", minimum=1)
        if not isinstance(self.keep_images, bool):
            raise ArgumentError(
                f"keep_images must be True or False, not {self.keep_images!r}; "
                "for a number, use max_images"
            )
        if self.start_on not in ("human", None):
            raise ArgumentError(f'start_on must be "human" or None, not {self.start_on!r}')
        if not (isinstance(self.token_counter, str | None) or callable(self.token_counter)):
            raise ArgumentError(
                'token_counter must be a model\'s name, such as "gpt-4o", or a function from '
                f"messages to a count, not a {type(self.token_counter).__name__}"
            )
        if self.capacity is not None and len(self.preserve) > self.capacity:
            raise ArgumentError(
                f"preserve holds {len(self.preserve)} messages but capacity is {self.capacity}; "
                "raise capacity or preserve fewer"
            )

    @cached_property
    def preserved(self) -> list[BaseMessage]:
        """The messages of `preserve`, in a form that providers accept before any others."""
        numbered = list(enumerate(without_bound_reasoning(self.preserve)))
        groups = list(groups_backward(reversed(numbered), closed=True))
        prepared = (images.prepared(group.messages, 0, self.side) for group in reversed(groups))
        return list(chain.from_iterable(prepared))

    @cached_property
    def examples(self) -> list[BaseMessage]:
        """The preserved messages that are not system messages."""
        return [message for message in self.preserved if not is_system(message)]

    @property
    def is_steady(self) -> bool:
        """Whether the window cuts rarely and deeply, and remembers where."""
        return self.summarizer is not None or (self.is_under_hive and self.step == 1)

    @property
    def side(self) -> int:
        """The longest side that an inline image may have."""
        return self.max_image_side or images.LARGEST_SIDE

    def meter(self) -> Meter:
        if callable(self.token_counter):
            return CallableMeter(self.token_counter)
        return ModelMeter(self.token_counter)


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
