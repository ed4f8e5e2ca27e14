"""Turning a conversation into the messages that a model receives.

`trim` is the entry point for a request's messages, and `trim_conversation` for a `Conversation`.
They take these steps:

1. Select the messages that fit (see `selection`), starting from a saved cut if the window uses
   cuts (see `cuts`).
2. Append the text of prompt sources, such as notes and recall (see `additions`).
3. Apply the providers' limits on the number and size of images.
4. Remove the thinking blocks that Claude would reject.
5. If anything has changed, remove the ids that would let OpenAI use its own copy of the messages.

The *preamble* is what the model receives in front of the window: the tool schemas and the system
prompt. Only the middleware knows it.

Claude accepts a thinking block only after exactly the prompt that produced it. The middleware sees
whole requests, so it records a *fingerprint* (a hash) of the prompt on each reply with thinking.
A reply without a fingerprint keeps its thinking only if the window changed nothing before it.
"""

import hashlib
import json
import logging
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

from langchain_core.messages import BaseMessage

from langchain_hivemem.history.additions import Carryover, Placement, place, requested_tokens
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.cuts import Cut, MessageDigests, RecentCuts, select_with_cut
from langchain_hivemem.history.options import Budget, WindowOptions
from langchain_hivemem.history.selection import (
    Plan,
    SelectedMessages,
    build_head,
    opening_message,
    select,
)
from langchain_hivemem.messages.counting import NO_LIMIT, CallableMeter, Meter
from langchain_hivemem.messages.images import (
    fit_request_limits,
    prune_to_claude_limit,
    was_pruned,
)
from langchain_hivemem.messages.repair import (
    strip_bound_reasoning,
    without_bound_reasoning,
    without_response_id,
)
from langchain_hivemem.messages.turns import LazyMessages, is_replayed, is_system
from langchain_hivemem.prompt.pipeline import Addition

logger = logging.getLogger(__name__)

_NO_CUT = Cut()
# The key of the fingerprint in a reply's `response_metadata`.
_FINGERPRINT_KEY = "hivemem_prompt"
# The fields of a message that are sent to the provider, and so are part of a fingerprint.
_SENT_FIELDS = ("type", "content", "tool_calls", "invalid_tool_calls", "tool_call_id", "status")


@dataclass(frozen=True)
class TrimResult:
    """The result of trimming a conversation."""

    messages: list[BaseMessage]
    positions: set[int]
    """The positions in the conversation of the messages that were kept."""
    cut: Cut
    """The cut to pass to the next call."""
    additions: Placement
    meter: Meter | None
    """The token counter that was used, with its cached counts. It is None without `max_tokens`."""
    previous_cut: Cut = _NO_CUT
    """The cut that this call started from."""


def trim(
    messages: object,
    options: WindowOptions,
    preamble: Sequence[BaseMessage] | None = None,
    cut: Cut | None = None,
    recent: RecentCuts | None = None,
    additions: Sequence[Addition] = (),
    carryover: Carryover | None = None,
) -> TrimResult:
    """Trim the messages of a request that is about to be sent.

    Args:
        messages: A prompt value, or messages in any form that LangChain accepts.
        preamble: What the model receives in front of the window, or None if that is unknown.
        cut: The cut from the previous call, if the caller stored it.
        recent: A cache that provides the previous cut if `cut` is not given, and keeps the new one.
        carryover: What the previous prompt left to this one, if the model has a cheap prompt cache.
    """
    conversation = Conversation.from_messages(LazyMessages(messages))
    digests = MessageDigests(conversation.messages)
    recent = recent if options.uses_cuts else None
    if cut is None:
        cut = recent.get(digests) if recent else _NO_CUT
    window = trim_conversation(
        _skip_preserved(conversation, options),
        options,
        preamble,
        digests.remap(cut),
        additions,
        carryover,
    )
    window = replace(window, cut=digests.add_to(window.cut), previous_cut=cut)
    if recent:
        recent.put(window.cut, digests)
    # Tool results without a call are dropped, which can leave only system messages. Providers
    # need at least one other message.
    if conversation.start < len(conversation.messages) and all(map(is_system, window.messages)):
        return replace(window, messages=[*window.messages, opening_message()])
    return window


def trim_conversation(
    conversation: Conversation,
    options: WindowOptions,
    preamble: Sequence[BaseMessage] | None = None,
    cut: Cut = _NO_CUT,
    additions: Sequence[Addition] = (),
    carryover: Carryover | None = None,
) -> TrimResult:
    """Trim a conversation to the window's limits.

    Args:
        preamble: What the model receives in front of the window, or None if that is unknown.
        cut: The cut from the previous call. Its positions must match the current messages.
    """
    conversation = conversation.separate_summary()
    is_preamble_known = preamble is not None
    preamble = list(preamble or ())
    budget = _create_budget(options, preamble)
    reserved_tokens = requested_tokens(additions, budget)

    def select_for_plan(plan: Plan) -> SelectedMessages:
        plan = replace(plan, reserved_tokens=reserved_tokens)
        return _select_within_budget(conversation, options, budget, preamble, plan)

    if options.uses_cuts:
        selection, cut = select_with_cut(cut, conversation, options, budget, select_for_plan)
    else:
        selection = select_for_plan(Plan())
    selection, placement = place(selection, additions, carryover, budget, preamble)

    body = prune_to_claude_limit(selection.body) if options.max_images is None else selection.body
    messages = fit_request_limits(selection.head + body, options.image_side)
    head, body = messages[: len(selection.head)], messages[len(selection.head) :]

    def count_unchanged() -> int:
        original_head = build_head(conversation, options, (), preamble)
        is_head_unchanged = head == original_head + conversation.leading_summary()
        return _count_unchanged(body, conversation) if is_head_unchanged else 0

    if any(map(has_thinking, body)):
        body = _remove_invalid_thinking(
            body,
            unchanged_count=count_unchanged(),
            prefix=[*preamble, *head] if is_preamble_known else None,
            thinking_call_ids=selection.thinking_call_ids,
        )
        # The selection did not count optional thinking blocks, so they stay only if they fit.
        if budget.excess([*preamble, *head, *body]) > 0:
            body = without_bound_reasoning(body, selection.thinking_call_ids)

    if (unchained := list(map(without_response_id, body))) != body:
        unchanged_count = count_unchanged()
        body = body[:unchanged_count] + unchained[unchanged_count:]

    if not options.in_hive:  # In a hive, recall can retrieve the turns that were dropped.
        _warn_if_replay_dropped(conversation, options, selection.positions)
    return TrimResult(head + body, selection.positions, cut, placement, budget.meter)


def _skip_preserved(conversation: Conversation, options: WindowOptions) -> Conversation:
    """Skip the preserved messages at the start of input that this window has already trimmed."""
    start, messages, examples = conversation.start, conversation.messages, options.examples
    if len(messages) - start >= len(examples) and all(
        (example.type, example.content) == (messages[position].type, messages[position].content)
        for position, example in enumerate(examples, start)
    ):
        return replace(conversation, start=start + len(examples))
    return conversation


def _create_budget(options: WindowOptions, preamble: Sequence[BaseMessage]) -> Budget:
    if options.max_tokens is None:
        return Budget()
    meter = options.create_meter()
    tokens = options.max_tokens - meter.total(preamble)
    return Budget(meter, tokens=tokens, max_tokens=options.max_tokens)


def _select_within_budget(
    conversation: Conversation,
    options: WindowOptions,
    budget: Budget,
    preamble: Sequence[BaseMessage],
    plan: Plan,
) -> SelectedMessages:
    """Select messages, and retry with lower limits while a custom counter finds them too large.

    Selection counts messages one by one. A `token_counter` that rounds down can return more for
    the whole request than the sum of those counts.
    """
    while True:
        selection = select(conversation, options, budget, preamble, plan)
        if not isinstance(budget.meter, CallableMeter):
            return selection
        body = without_bound_reasoning(selection.body, selection.thinking_call_ids)
        window = selection.head + body
        if (excess := budget.excess([*preamble, *window])) <= 0:
            return selection
        capacity = len(window) * budget.max_tokens // (budget.max_tokens + excess)
        if len(options.preserve) < capacity < (options.capacity or NO_LIMIT):
            options = replace(options, capacity=capacity)
        else:
            budget = replace(budget, tokens=budget.tokens - excess)


def _warn_if_replay_dropped(
    conversation: Conversation, options: WindowOptions, kept_positions: set[int]
) -> None:
    # Replayed turns come first, so it is enough to check the first message.
    first, messages = conversation.start, conversation.messages
    if first < len(messages) and first not in kept_positions and is_replayed(messages[first]):
        limits = {"capacity": options.capacity, "max_tokens": options.max_tokens}
        logger.warning(
            "the window (%s) dropped replayed turns, so the model does not see all of the "
            "lookback period; raise the window's limits or lower lookback_days",
            ", ".join(f"{name}={limit}" for name, limit in limits.items() if limit),
        )


# Thinking blocks


class _Fingerprint:
    """A running hash of the messages of a prompt."""

    def __init__(self, messages: Iterable[BaseMessage]) -> None:
        self._hash = hashlib.blake2b(digest_size=12)
        for message in messages:
            self.add(message)

    def add(self, message: BaseMessage) -> None:
        values = [message.__dict__.get(name) for name in _SENT_FIELDS]
        self._hash.update(json.dumps(values, default=str, skipkeys=True).encode())

    def hexdigest(self) -> str:
        return self._hash.hexdigest()


def has_thinking(message: BaseMessage) -> bool:
    """Return whether a message has thinking blocks that are only valid after their own prompt."""
    return strip_bound_reasoning(message) is not message


def add_prompt_fingerprint(reply: BaseMessage, prompt: Iterable[BaseMessage]) -> BaseMessage:
    """Return a copy of `reply` that records the fingerprint of the prompt that produced it."""
    metadata = {**reply.response_metadata, _FINGERPRINT_KEY: _Fingerprint(prompt).hexdigest()}
    return reply.model_copy(update={"response_metadata": metadata})


def _count_unchanged(body: Sequence[BaseMessage], conversation: Conversation) -> int:
    """Return how many messages at the start of `body` are the same as when the model saw them."""
    if conversation.has_dropped_messages:
        return 0
    positions = range(conversation.start, len(conversation.messages))
    for count, (message, position) in enumerate(zip(body, positions, strict=False)):
        if message != conversation.messages[position] or was_pruned(message):
            return count
    return min(len(body), len(positions))


def _remove_invalid_thinking(
    body: Sequence[BaseMessage],
    *,
    unchanged_count: int,
    prefix: Sequence[BaseMessage] | None,
    thinking_call_ids: Container[str | None],
) -> list[BaseMessage]:
    """Return `body` without the thinking blocks that Claude would reject.

    Args:
        unchanged_count: How many messages at the start of `body` the window left unchanged.
        prefix: Everything in the request before `body`, or None if that is unknown.
        thinking_call_ids: The tool calls whose thinking is kept whatever precedes it.
    """
    fingerprint = None if prefix is None else _Fingerprint(prefix)
    valid_body = []
    for index, message in enumerate(body):
        if strip_bound_reasoning(message, thinking_call_ids) is not message:
            if fingerprint and (recorded := message.response_metadata.get(_FINGERPRINT_KEY)):
                is_valid = recorded == fingerprint.hexdigest()
            else:
                is_valid = index < unchanged_count
            if not is_valid:
                message = strip_bound_reasoning(message)
                unchanged_count = 0  # The removal changes the prompt of every later reply.
        if fingerprint:
            fingerprint.add(message)
        valid_body.append(message)
    return valid_body
