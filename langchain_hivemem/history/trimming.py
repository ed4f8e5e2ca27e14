"""Prompt fingerprints, which say whether Claude's thinking blocks are still valid in a window.

A block is valid after exactly the prompt that produced it. The middleware sees whole requests, so
it marks each reply with a fingerprint of its prompt. For a reply without one, all that is known
is whether the window itself changed something earlier.

Putting the text that other middleware supplies beside the newest human message.

From a conversation to the request that a model is sent.
"""

import hashlib
import json
import logging
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_hivemem.history import cuts
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.cuts import Cut, Digests, RecentCuts
from langchain_hivemem.history.options import Budget, WindowOptions
from langchain_hivemem.history.selection import Plan, Selection, head_of, opening, select
from langchain_hivemem.messages.additions import Addition
from langchain_hivemem.messages.counting import NO_LIMIT, CallableMeter, Meter
from langchain_hivemem.messages.images import (
    was_pruned,
    within_claudes_count,
    within_request_limits,
)
from langchain_hivemem.messages.repair import unbound, without_bound_reasoning
from langchain_hivemem.messages.turns import Converted, is_replayed, is_system, starts_turn

_KEY = "hivemem_prompt"
_SENT_FIELDS = ("type", "content", "tool_calls", "invalid_tool_calls", "tool_call_id", "status")


class _Fingerprint:
    def __init__(self, messages: Iterable[BaseMessage]) -> None:
        self._hash = hashlib.blake2b(digest_size=12)
        for message in messages:
            self.add(message)

    def add(self, message: BaseMessage) -> None:
        sent = [message.__dict__.get(name) for name in _SENT_FIELDS]
        self._hash.update(json.dumps(sent, default=str, skipkeys=True).encode())

    def __str__(self) -> str:
        return self._hash.hexdigest()


def has_thinking(message: BaseMessage) -> bool:
    return unbound(message) is not message


def marked(reply: BaseMessage, prompt: Iterable[BaseMessage]) -> BaseMessage:
    """Return a reply with a record of the prompt that its thinking is bound to."""
    metadata = {**reply.response_metadata, _KEY: str(_Fingerprint(prompt))}
    return reply.model_copy(update={"response_metadata": metadata})


def unchanged(body: Sequence[BaseMessage], conversation: Conversation) -> int:
    """Return how many of the first messages of `body` are as the model saw them before."""
    if conversation.is_cut:
        return 0
    positions = range(conversation.start, len(conversation.messages))
    for count, (message, position) in enumerate(zip(body, positions, strict=False)):
        if message != conversation.messages[position] or was_pruned(message):
            return count
    return min(len(body), len(positions))


def with_valid_thinking(
    body: Sequence[BaseMessage],
    intact: int,
    before: Sequence[BaseMessage] | None,
    loop: Container[str | None],
) -> list[BaseMessage]:
    """Remove the thinking that Claude would refuse.

    The first `intact` messages are unchanged. `before` is the rest of the request, if known. The
    thinking of the tool calls in `loop` is bound to no prompt.
    """
    fingerprint = None if before is None else _Fingerprint(before)
    valid = []
    for at, message in enumerate(body):
        if unbound(message, loop) is not message:
            mark = fingerprint and message.response_metadata.get(_KEY)
            if not (mark == str(fingerprint) if mark else at < intact):
                message, intact = unbound(message), 0
        if fingerprint:
            fingerprint.add(message)
        valid.append(message)
    return valid


_SEPARATOR_TOKENS = 2


def wanted(additions: Sequence[Addition], budget: Budget) -> int:
    """Return the room that additions ask for, in the budget's units."""
    return sum(ceil((each.max_tokens + _SEPARATOR_TOKENS) * budget.rate) for each in additions)


def supplied(
    selection: Selection, additions: Sequence[Addition], budget: Budget, given: list[BaseMessage]
) -> tuple[Selection, dict[str, list[str]]]:
    """Ask each addition for its text. Return the selection with it, and the ids by name."""
    kept, ids = selection.messages, {each.name: list[str]() for each in additions}
    asked = wanted(additions, budget)
    share = min(1, selection.reserve / asked) if asked else 1
    for addition in additions:
        allowed = int(addition.max_tokens * share)
        # A supplier counts with another vocabulary than the window may, so it gets a second try.
        for tokens in filter(None, (allowed, allowed // 2)):
            supply = addition.supply(kept, tokens)
            longer = _with_text(selection, supply.text)
            body = without_bound_reasoning(longer.body, selection.loop)
            if not supply.text or budget.excess([*given, *longer.head, *body]) <= 0:
                selection = longer
                ids[addition.name] += supply.ids
                break
    return selection, ids


def with_cache_point(messages: list[BaseMessage], control: object) -> list[BaseMessage]:
    """Mark the answer before the question for Claude's cache, which only finds marked places.

    The usual mark, at the request's end, follows additions that the next turn will not repeat.
    """
    at = (_question(messages) or 0) - 1
    if at < 0 or messages[at].type != "ai" or not (content := messages[at].content):
        return messages
    *others, last = [content] if isinstance(content, str) else content
    block = {"type": "text", "text": last} if isinstance(last, str) else last
    if block.get("type") != "text":
        return messages
    marked = messages[at].model_copy(
        update={"content": [*others, block | {"cache_control": control}]}
    )
    return [*messages[:at], marked, *messages[at + 1 :]]


def _question(messages: list[BaseMessage]) -> int | None:
    return next((at for at in reversed(range(len(messages))) if starts_turn(messages[at])), None)


def _with_text(selection: Selection, text: str) -> Selection:
    if not text:
        return selection
    body = list(selection.body)
    if (at := _question(body)) is None:
        return replace(selection, body=[HumanMessage(text), *body])
    content = body[at].content
    block = {"type": "text", "text": f"\n\n{text}"}
    content = content + block["text"] if isinstance(content, str) else [*content, block]
    body[at] = body[at].model_copy(update={"content": content})
    return replace(selection, body=body)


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
    window = replace(window, cut=digests.with_digests(window.cut))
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
    reserve = wanted(additions, budget)

    def choose(plan: Plan) -> Selection:
        return _select_within(conversation, options, budget, given, replace(plan, reserve=reserve))

    if options.is_steady:
        selection, cut = cuts.advance(cut, conversation, options, budget, choose)
    else:
        selection = choose(Plan())
    selection, ids = supplied(selection, additions, budget, given)
    body = within_claudes_count(selection.body) if options.max_images is None else selection.body
    messages = within_request_limits(selection.head + body, options.side)
    head, body = messages[: len(selection.head)], messages[len(selection.head) :]
    if any(map(has_thinking, body)):
        summary = (
            [] if conversation.summary is None else [conversation.messages[conversation.summary]]
        )
        has_same_head = head == head_of(conversation, options, (), given) + summary
        intact = unchanged(body, conversation) if has_same_head else 0
        before = None if preamble is None else given + head
        body = with_valid_thinking(body, intact, before, selection.loop)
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
