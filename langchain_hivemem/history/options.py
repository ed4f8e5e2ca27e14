"""The validated options of a window, and the token budget that one call works within."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
from langchain_hivemem.messages.models import ModelInfo
from langchain_hivemem.messages.repair import (
    groups_backward,
    strip_bound_reasoning,
    without_bound_reasoning,
)
from langchain_hivemem.messages.turns import is_system

_MINIMUMS = {"capacity": 1, "max_tokens": 1, "max_images": 0, "max_image_side": 1}


@dataclass(frozen=True)
class WindowOptions:
    """The settings of a window. `MessageWindow` documents the public ones."""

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
    in_hive: bool = field(default=False, repr=False)
    """Whether the window belongs to a `Hive`."""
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
                "token_counter must be a model's name, or a function from messages to a count, "
                f"not a {type(self.token_counter).__name__}"
            )
        if self.capacity is not None and len(self.preserve) > self.capacity:
            raise ArgumentError(
                f"preserve holds {len(self.preserve)} messages but capacity is {self.capacity}; "
                "raise capacity or preserve fewer messages"
            )

    @cached_property
    def preserved(self) -> list[BaseMessage]:
        """The messages of `preserve`, repaired so that providers accept them at the start."""
        numbered = list(enumerate(without_bound_reasoning(self.preserve)))
        groups = list(groups_backward(reversed(numbered), closed=True))
        prepared = (
            images.prepare_images(group.messages, 0, self.image_side) for group in reversed(groups)
        )
        return list(chain.from_iterable(prepared))

    @cached_property
    def examples(self) -> list[BaseMessage]:
        """The preserved messages other than system messages, such as few-shot examples."""
        return [message for message in self.preserved if not is_system(message)]

    @property
    def uses_cuts(self) -> bool:
        """Whether the window drops messages in large, infrequent cuts. See the `cuts` module."""
        return self.summarizer is not None or (self.in_hive and self.step == 1)

    @property
    def image_side(self) -> int:
        """The maximum length of an inline image's longer side, in pixels."""
        return self.max_image_side or images.LARGEST_SIDE

    def for_model(self, model: ModelInfo) -> "WindowOptions":
        """Return options that count tokens as `model` does, and stay within its context."""
        max_tokens = self.max_tokens
        if max_tokens and model.max_prompt_tokens:
            max_tokens = min(max_tokens, model.max_prompt_tokens)
        counter = model.name if self.token_counter is None else self.token_counter
        return replace(self, max_tokens=max_tokens, token_counter=counter)

    def create_meter(self) -> Meter:
        """Return a new token counter for one request."""
        if callable(self.token_counter):
            return CallableMeter(self.token_counter)
        return ModelMeter(self.token_counter)


class BudgetError(ArgumentError):
    """The messages that a window cannot drop do not fit in `max_tokens`."""


@dataclass(frozen=True)
class Budget:
    """A token budget, and the means to count messages against it.

    The *cost* of a message is its size in the units of the meter. A budget without a meter is
    unlimited, and every message costs 0.
    """

    meter: Meter | None = None
    tokens: int = NO_LIMIT
    """The tokens available to the window, after the system prompt and the tool schemas."""
    max_tokens: int = NO_LIMIT
    """The user's limit for the whole request."""
    thinking_call_ids: frozenset[str] = frozenset()
    """The ids of the tool calls whose thinking blocks must be sent, and so are counted."""

    def cost(self, messages: Sequence[BaseMessage], limit: int = NO_LIMIT) -> int:
        """Return the cost of `messages`. Counting may stop early once it exceeds `limit`.

        Optional thinking blocks are not counted, because a window removes them before anything
        else.
        """
        if self.meter is None or not messages:
            return 0
        call_ids = self.thinking_call_ids
        return sum(
            [
                self.meter.cost(strip_bound_reasoning(message, call_ids), limit)
                for message in messages
            ]
        )

    def excess(self, request: Sequence[BaseMessage]) -> int:
        """Return by how much a whole request exceeds `max_tokens`. It is 0 or less if it fits."""
        return self.meter.total(request) - self.max_tokens if self.meter else 0

    @property
    def for_images(self) -> images.ImageBudget | None:
        return (
            images.ImageBudget(self.tokens, self.meter.model)
            if isinstance(self.meter, ModelMeter)
            else None
        )

    @cached_property
    def cost_per_token(self) -> float:
        """The cost of one token of text. A custom counter may count characters or messages."""
        if not isinstance(self.meter, CallableMeter):
            return 1 if self.meter else 0
        return (self.cost([HumanMessage(" word" * 200)]) - self.cost([HumanMessage("")])) / 200

    def truncate(self, message: BaseMessage, tokens: int) -> list[BaseMessage]:
        """Return a list with `message` truncated to `tokens`, or an empty list if no text fits."""
        while (cost := self.cost([message])) > tokens:
            text = str(message.text)
            if not (text := text[: len(text) * max(tokens, 0) // cost]):
                return []
            message = message.model_copy(update={"content": text})
        return [message]
