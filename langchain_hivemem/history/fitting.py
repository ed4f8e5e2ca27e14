"""From a conversation to the request that a model is sent."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from langchain_core.messages import BaseMessage

from langchain_hivemem.history import fingerprints
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.pieces import is_replayed, opening
from langchain_hivemem.history.selection import Budget, Selection, head_of, select
from langchain_hivemem.messages.conversion import Converted
from langchain_hivemem.messages.counting import NO_LIMIT, CallableMeter
from langchain_hivemem.messages.reasoning import without_bound_reasoning
from langchain_hivemem.messages.turns import is_system

logger = logging.getLogger(__name__)


def trim(
    messages: object, options: WindowOptions, preamble: Sequence[BaseMessage] | None = None
) -> list[BaseMessage]:
    """Return the window on the messages of a request that is about to be sent."""
    conversation = Conversation.whole(Converted(messages))
    window = fit(_past_preserved(conversation, options), options, preamble).messages
    # Repair leaves nothing of results that have no call, and providers need a message to answer.
    if conversation.start < len(conversation.messages) and all(map(is_system, window)):
        return [*window, opening()]
    return window


def fit(
    conversation: Conversation,
    options: WindowOptions,
    preamble: Sequence[BaseMessage] | None = None,
) -> Selection:
    """Return the window on a conversation.

    `preamble` is what the model gets before the window, if that is known.
    """
    given = list(preamble or ())
    budget = _budget(options, given)
    selection = _select_within(conversation, options, budget, given)
    head, body = selection.head, selection.body
    if any(map(fingerprints.has_thinking, body)):
        has_same_head = head == head_of(conversation, options, (), given)
        intact = fingerprints.unchanged(body, conversation) if has_same_head else 0
        before = None if preamble is None else given + head
        body = fingerprints.with_valid_thinking(body, intact, before)
        if _excess([*given, *head, *body], budget) > 0:
            body = without_bound_reasoning(body)
    _warn_of_lost_replay(conversation, options, selection.positions)
    return replace(selection, body=body)


def _past_preserved(conversation: Conversation, options: WindowOptions) -> Conversation:
    """Skip the preserved messages in a conversation that has been through the window before."""
    start, messages, examples = conversation.start, conversation.messages, options.examples
    if len(messages) - start >= len(examples) and all(
        (example.type, example.content) == (messages[at].type, messages[at].content)
        for at, example in enumerate(examples, start)
    ):
        return replace(conversation, start=start + len(examples))
    return conversation


def _budget(options: WindowOptions, given: Sequence[BaseMessage]) -> Budget:
    if options.max_tokens is None:
        return Budget()
    meter = options.meter()
    return Budget(meter, options.max_tokens - meter.total(given), options.max_tokens)


def _select_within(
    conversation: Conversation, options: WindowOptions, budget: Budget, given: list[BaseMessage]
) -> Selection:
    """Select, and again with less room while a user's counter finds the whole request too large.

    One that rounds down makes more of a whole request than of its messages one by one.
    """
    while True:
        selection = select(conversation, options, budget, given)
        if not isinstance(budget.meter, CallableMeter):
            return selection
        window = selection.head + without_bound_reasoning(selection.body)
        if (excess := _excess(given + window, budget)) <= 0:
            return selection
        fewer = len(window) * budget.stated // (budget.stated + excess)
        if len(options.preserve) < fewer < (options.capacity or NO_LIMIT):
            options = replace(options, capacity=fewer)
        else:
            budget = replace(budget, tokens=budget.tokens - excess)


def _excess(request: Sequence[BaseMessage], budget: Budget) -> int:
    return budget.meter.total(request) - budget.stated if budget.meter else 0


def _warn_of_lost_replay(
    conversation: Conversation, options: WindowOptions, kept: set[int]
) -> None:
    # Replayed turns come first, so if any was dropped, the first was.
    first, messages = conversation.start, conversation.messages
    if first < len(messages) and first not in kept and is_replayed(messages[first]):
        limits = {"capacity": options.capacity, "max_tokens": options.max_tokens}
        logger.warning(
            "the window (%s) dropped replayed turns, so the model does not see all of the "
            "lookback period; allow it more, or lower lookback_days",
            ", ".join(f"{name}={limit}" for name, limit in limits.items() if limit),
        )
