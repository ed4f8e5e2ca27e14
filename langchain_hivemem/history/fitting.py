"""From a conversation to the request that a model is sent."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from langchain_core.messages import BaseMessage

from langchain_hivemem.history import thinking
from langchain_hivemem.history.conversation import Conversation, is_system
from langchain_hivemem.history.counting import CallableMeter
from langchain_hivemem.history.options import Options
from langchain_hivemem.history.pieces import is_replayed
from langchain_hivemem.history.selection import Budget, Selection, head_of, select
from langchain_hivemem.reasoning import without_bound_reasoning

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitted:
    messages: list[BaseMessage]
    positions: set[int]
    """The places in the conversation that they come from."""


def fit(
    conversation: Conversation, options: Options, preamble: Sequence[BaseMessage] | None = None
) -> Fitted:
    """Return the window on a conversation.

    `preamble` is what the model gets before the window, if that is known.
    """
    given = list(preamble or ())
    budget = _budget(options, given)
    while True:
        selection = select(conversation, options, budget, given)
        head = head_of(conversation, options, selection.instructions, given)
        body = [message for kept in selection.kept for message in kept.messages]
        plain = without_bound_reasoning(body)
        # A user's counter can make more of a whole request than of its messages one by one.
        may_exceed = isinstance(budget.meter, CallableMeter)
        if not may_exceed or (excess := _excess([*given, *head, *plain], budget)) <= 0:
            break
        budget = replace(budget, tokens=budget.tokens - excess)
    if plain != body:
        has_same_head = head == head_of(conversation, options, (), given)
        intact = thinking.unchanged(body, conversation) if has_same_head else 0
        before = None if preamble is None else given + head
        body = thinking.with_valid_thinking(body, intact, before)
        if _excess([*given, *head, *body], budget) > 0:
            body = plain
    positions = _positions(conversation, selection)
    _warn_of_lost_replay(conversation, options, positions)
    return Fitted(head + body, positions)


def past_preserved(conversation: Conversation, options: Options) -> Conversation:
    """Skip the preserved messages in a conversation that has been through the window before."""
    examples = [message for message in options.preserved if not is_system(message)]
    start, messages = conversation.start, conversation.messages
    if len(messages) - start >= len(examples) and all(
        (example.type, example.content) == (messages[at].type, messages[at].content)
        for at, example in enumerate(examples, start)
    ):
        return replace(conversation, start=start + len(examples))
    return conversation


def _budget(options: Options, given: Sequence[BaseMessage]) -> Budget:
    if options.max_tokens is None:
        return Budget()
    meter = options.meter()
    return Budget(meter, options.max_tokens - meter.total(given), options.max_tokens)


def _excess(request: Sequence[BaseMessage], budget: Budget) -> int:
    return budget.meter.total(request) - budget.stated if budget.meter else 0


def _positions(conversation: Conversation, selection: Selection) -> set[int]:
    groups = [*selection.instructions, *(kept.piece.group for kept in selection.kept)]
    return {*range(conversation.leading), *(at for group in groups for at in group.positions)}


def _warn_of_lost_replay(conversation: Conversation, options: Options, kept: set[int]) -> None:
    # Replayed turns come first, so if any was dropped, the first was.
    first, messages = conversation.start, conversation.messages
    if first < len(messages) and first not in kept and is_replayed(messages[first]):
        limits = {"capacity": options.capacity, "max_tokens": options.max_tokens}
        logger.warning(
            "the window (%s) dropped replayed turns, so the model does not see all of the "
            "lookback period; allow it more, or lower lookback_days",
            ", ".join(f"{name}={limit}" for name, limit in limits.items() if limit),
        )
