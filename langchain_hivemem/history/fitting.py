"""From a conversation to the request that a model is sent."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from langchain_core.messages import BaseMessage

from langchain_hivemem.history import cuts, fingerprints, supplying
from langchain_hivemem.history.budget import Budget
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.cuts import Cut
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.pieces import opening
from langchain_hivemem.history.selection import Plan, Selection, head_of, select
from langchain_hivemem.history.tracking import Digests, RecentCuts
from langchain_hivemem.messages.additions import Addition
from langchain_hivemem.messages.counting import NO_LIMIT, CallableMeter, Meter
from langchain_hivemem.messages.images import within_claudes_count, within_request_limits
from langchain_hivemem.messages.repair import without_bound_reasoning
from langchain_hivemem.messages.turns import Converted, is_replayed, is_system

logger = logging.getLogger(__name__)

_UNCUT = Cut()


@dataclass(frozen=True)
class Fitted:
    messages: list[BaseMessage]
    positions: set[int]
    """The places in the conversation that they come from."""
    cut: Cut
    ids: dict[str, list[str]]
    """What each addition put in."""
    meter: Meter | None


def trim(
    messages: object,
    options: WindowOptions,
    preamble: Sequence[BaseMessage] | None = None,
    cut: Cut = _UNCUT,
    recent: RecentCuts | None = None,
    additions: Sequence[Addition] = (),
) -> Fitted:
    """Return the window on the messages of a request that is about to be sent.

    `cut` is the last one, if the caller has stored it. Otherwise it is looked for in `recent`.
    """
    conversation = Conversation.whole(Converted(messages))
    digests = Digests(conversation.messages)
    recent = recent if options.is_steady else None
    if recent and cut == _UNCUT:
        cut = recent.find(digests)
    past_preserved = _past_preserved(conversation, options)
    window = fit(past_preserved, options, preamble, digests.located(cut), additions)
    window = replace(window, cut=digests.sealed(window.cut))
    if recent:
        recent.keep(window.cut, digests)
    # Repair leaves nothing of results that have no call, and providers need a message to answer.
    if conversation.start < len(conversation.messages) and all(map(is_system, window.messages)):
        return replace(window, messages=[*window.messages, opening()])
    return window


def fit(
    conversation: Conversation,
    options: WindowOptions,
    preamble: Sequence[BaseMessage] | None = None,
    cut: Cut = _UNCUT,
    additions: Sequence[Addition] = (),
) -> Fitted:
    """Return the window on a conversation.

    `preamble` is what the model gets before the window, if that is known.
    """
    conversation, given = conversation.past_summary(), list(preamble or ())
    budget = _budget(options, given)
    reserve = supplying.wanted(additions, budget)

    def choose(plan: Plan) -> Selection:
        return _select_within(conversation, options, budget, given, replace(plan, reserve=reserve))

    if options.is_steady:
        selection, cut = cuts.advance(cut, conversation, options, budget, choose)
    else:
        selection = choose(Plan())
    selection, ids = supplying.supplied(selection, additions, budget, given)
    body = within_claudes_count(selection.body) if options.max_images is None else selection.body
    messages = within_request_limits(selection.head + body, options.side)
    head, body = messages[: len(selection.head)], messages[len(selection.head) :]
    if any(map(fingerprints.has_thinking, body)):
        summary = (
            [] if conversation.summary is None else [conversation.messages[conversation.summary]]
        )
        has_same_head = head == head_of(conversation, options, (), given) + summary
        intact = fingerprints.unchanged(body, conversation) if has_same_head else 0
        before = None if preamble is None else given + head
        body = fingerprints.with_valid_thinking(body, intact, before, selection.loop)
        if budget.excess([*given, *head, *body]) > 0:
            body = without_bound_reasoning(body, selection.loop)
    if not options.is_under_hive:  # There, recall brings back what was dropped.
        _warn_of_lost_replay(conversation, options, selection.positions)
    return Fitted(head + body, selection.positions, cut, ids, budget.meter)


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
    conversation: Conversation,
    options: WindowOptions,
    budget: Budget,
    given: list[BaseMessage],
    plan: Plan,
) -> Selection:
    """Select, and again with less room while a user's counter finds the whole request too large.

    One that rounds down makes more of a whole request than of its messages one by one.
    """
    while True:
        selection = select(conversation, options, budget, given, plan)
        if not isinstance(budget.meter, CallableMeter):
            return selection
        window = selection.head + without_bound_reasoning(selection.body, selection.loop)
        if (excess := budget.excess(given + window)) <= 0:
            return selection
        fewer = len(window) * budget.stated // (budget.stated + excess)
        if len(options.preserve) < fewer < (options.capacity or NO_LIMIT):
            options = replace(options, capacity=fewer)
        else:
            budget = replace(budget, tokens=budget.tokens - excess)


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
