"""Selecting the messages that fit in a window. The entry point is `select`.

A window has a *head* (system messages, preserved messages and summaries) and a *body* (the newest
part of the conversation). The body is made of *candidates*: groups of messages that are kept or
dropped together. A candidate is either a *tool exchange*, which is a tool call with its results, or
a single other message.

The newest human message (the *question*), the newest tool exchange after it and the answer to that
exchange are *required*, even if they exceed `capacity`. All other candidates are optional.

A selection takes these steps:

1. Keep the head and the required candidates. If they exceed the token budget, shorten their tool
   results.
2. Add optional candidates from newest to oldest while they fit. Each large tool result is counted
   as a *stub*, a short placeholder, so that results shrink before whole turns are dropped.
3. If anything was dropped, drop more until the window starts at a valid message and at a multiple
   of `step`.
4. Use the remaining tokens to replace stubs with full results, from newest to oldest.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from math import ceil
from operator import is_

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, add_notification_metadata

from langchain_hivemem.history import tool_results
from langchain_hivemem.history.conversation import Conversation, ReadLimitReached, Turn
from langchain_hivemem.history.options import Budget, BudgetError, WindowOptions
from langchain_hivemem.messages import images
from langchain_hivemem.messages.counting import NO_LIMIT
from langchain_hivemem.messages.repair import (
    MessageGroup,
    requires_tool_loop_thinking,
    strip_bound_reasoning,
)
from langchain_hivemem.messages.turns import (
    REPLAYED_FROM_KEY,
    is_replayed,
    is_system,
    original_time,
    starts_turn,
)


@dataclass(frozen=True)
class Boundary:
    """The positions in a conversation before which a window drops messages or stubs results."""

    dropped_before: int = 0
    """Optional candidates that start before this position are dropped."""
    stubbed_before: int = 0
    """Large tool results in candidates that start before this position are replaced by stubs."""

    @property
    def position(self) -> int:
        """The position from which the window neither drops nor stubs anything."""
        return max(self.dropped_before, self.stubbed_before)

    def covers(self, other: "Boundary") -> bool:
        """Return whether this boundary drops and stubs at least as much as `other`."""
        return (
            other.dropped_before <= self.dropped_before
            and other.stubbed_before <= self.stubbed_before
        )


@dataclass(frozen=True)
class Plan:
    """The constraints on one selection, in addition to the window's options."""

    boundary: Boundary = field(default_factory=Boundary)
    """The selection drops and stubs at least this much."""
    summary: BaseMessage | None = None
    """A summary to put at the end of the head."""
    free_share: float = 0
    """The share of the tokens and of `capacity` to leave free for future turns."""
    reserved_tokens: int = 0
    """The tokens that additions, such as notes and recalled messages, have requested."""


@dataclass(frozen=True)
class SelectedMessages:
    """The messages that were selected, and what was left out to make them fit."""

    head: list[BaseMessage]
    body: list[BaseMessage]
    positions: set[int]
    """The positions in the conversation of the messages that were kept."""
    boundary: Boundary
    summarize_before: int
    """The position after the newest message that was dropped or stubbed."""
    reserved_tokens: int
    """The tokens that were left free for additions. This may be less than they requested."""
    thinking_call_ids: frozenset[str]
    """The ids of the tool calls whose thinking blocks must be sent."""

    @property
    def messages(self) -> list[BaseMessage]:
        return self.head + self.body


@dataclass(slots=True, eq=False)
class _Candidate:
    """A group of messages that a window keeps or drops as a whole."""

    group: MessageGroup
    position: int
    can_start_window: bool
    """Whether the body may start here after older messages are dropped."""
    system_groups: list[MessageGroup]
    """The turn's system messages. Only the newest candidate of a turn carries them."""
    prepare: Callable[[], list[BaseMessage]] | None
    """Prunes and scales the images. It is called lazily, so dropped images are never processed."""
    _prepared: list[BaseMessage] | None = None

    @property
    def messages(self) -> list[BaseMessage]:
        """The messages in the form that the model receives."""
        if self._prepared is None:
            self._prepared = self.prepare() if self.prepare else self.group.messages
        return self._prepared


@dataclass(frozen=True)
class _CandidateTurn:
    """A turn with its candidates, newest first."""

    turn: Turn
    candidates: list[_Candidate]


@dataclass(frozen=True)
class _Kept:
    """A candidate that is in the window."""

    candidate: _Candidate
    messages: list[BaseMessage]
    """The candidate's messages, whose tool results may be stubbed or shortened."""
    tokens: int = 0
    """The cost of `messages`. It is only set while optional candidates are being fitted."""
    system_messages: list[BaseMessage] = field(default_factory=list)
    """The system messages that keeping this candidate adds to the head."""

    @property
    def is_unchanged(self) -> bool:
        return all(map(is_, self.messages, self.candidate.messages))


@dataclass(frozen=True)
class _Space:
    """An amount of space in a window, measured against both of its limits."""

    messages: int
    tokens: int


def select(
    conversation: Conversation,
    options: WindowOptions,
    budget: Budget,
    preamble: Sequence[BaseMessage],
    plan: Plan,
) -> SelectedMessages:
    """Return the messages of `conversation` that fit within the options and the token budget.

    `preamble` holds the system messages that the model receives in front of the window. The head
    does not repeat them.

    Raises:
        BudgetError: The head and the required messages do not fit in `max_tokens`.
    """
    while True:
        try:
            return _Selector(conversation, options, budget, preamble, plan).select()
        except ReadLimitReached:
            conversation = replace(conversation, read_limit=conversation.read_limit * 4)


def build_head(
    conversation: Conversation,
    options: WindowOptions,
    system_groups: Iterable[MessageGroup],
    preamble: Sequence[BaseMessage],
) -> list[BaseMessage]:
    """Return the system messages without duplicates, followed by the other preserved messages."""
    system_messages = [
        *filter(is_system, options.preserved),
        *(conversation.messages[position] for position in range(conversation.leading_system_count)),
        *(group.messages[0] for group in system_groups),
    ]
    return _deduplicate(system_messages, _system_contents(preamble)) + options.examples


def opening_message() -> BaseMessage:
    """Return a placeholder human message, for a window that must start with one and has none."""
    message = HumanMessage("[The conversation continues.]", id=None)
    return add_notification_metadata(message, source="hivemem_opening")


class _Selector:
    """One attempt at a selection. It raises `ReadLimitReached` if it needs to read more."""

    def __init__(
        self,
        conversation: Conversation,
        options: WindowOptions,
        budget: Budget,
        preamble: Sequence[BaseMessage],
        plan: Plan,
    ) -> None:
        self._conversation = conversation
        self._options = options
        self._budget = budget
        self._preamble = preamble
        self._plan = plan
        # Cuts already keep the start of the prompt stable, so `step` is not used with them.
        self._step = 1 if options.uses_cuts else options.step

    def select(self) -> SelectedMessages:
        """Select the messages, with the thinking blocks of an unfinished tool loop if they fit.

        Older Claude models require such a turn to start with the reply that holds its first
        thinking block. If that does not fit, the blocks are left out. Claude then answers with
        thinking turned off, which is better than an error.
        """
        turns = _candidate_turns(self._conversation, self._options, self._budget)
        newest = next(turns, _CandidateTurn(Turn([], [], is_partial=False), []))
        required = _required_candidates(newest.candidates)
        thinking_call_ids = _thinking_call_ids(newest.candidates)
        if not thinking_call_ids:
            return self._fill(newest, turns, required, self._budget)

        budget = replace(self._budget, thinking_call_ids=thinking_call_ids)
        first_thinking = next(
            candidate
            for candidate in reversed(newest.candidates)
            if _thinking_call_ids([candidate])
        )
        try:
            selection = self._fill(newest, turns, required, budget)
            if first_thinking.position in selection.positions:
                return selection
            # The first thinking block was dropped. Require its exchange, with stubbed results.
            messages, _ = _stub_results(first_thinking, budget, NO_LIMIT)
            stubbed = replace(first_thinking, prepare=lambda: messages, _prepared=None)
            others = [other for other in newest.candidates if other is not first_thinking]
            return self._fill(
                replace(newest, candidates=others),
                self._older_turns(),
                [*required[:-1], stubbed, required[-1]],
                budget,
            )
        except BudgetError:
            return self._fill(newest, self._older_turns(), required, self._budget)

    def _older_turns(self) -> Iterator[_CandidateTurn]:
        return islice(_candidate_turns(self._conversation, self._options, self._budget), 1, None)

    def _fill(
        self,
        newest: _CandidateTurn,
        older: Iterator[_CandidateTurn],
        required: list[_Candidate],
        budget: Budget,
    ) -> SelectedMessages:
        """Keep the head and the required candidates, and fill the rest with optional ones."""
        head = self._head(newest.turn.system_groups)
        tokens = budget.tokens - budget.cost(head)
        summaries, reserved_tokens = self._fit_summaries_and_additions(required, tokens, budget)
        body_space = _Space(
            messages=(self._options.capacity or NO_LIMIT) - len(head) - len(summaries),
            tokens=tokens - budget.cost(summaries) - reserved_tokens,
        )

        if self._plan.free_share and _fits_unchanged(newest, body_space, budget):
            required = newest.candidates[::-1]  # A cut then frees space from older turns only.
        required_messages = _messages_of(required)
        optional_space = _Space(
            messages=body_space.messages - len(required_messages),
            tokens=body_space.tokens - budget.cost(required_messages, body_space.tokens),
        )
        if optional_space.tokens < 0:
            kept_required = _shorten_required(required, body_space.tokens, budget)
        else:
            kept_required = [_Kept(candidate, candidate.messages) for candidate in required]

        required_set = set(required)
        in_newest_turn = sum(candidate not in required_set for candidate in newest.candidates)
        optional = (
            candidate
            for candidate in _readable_candidates(chain([newest], older))
            if candidate not in required_set
        )
        kept_optional, newest_dropped = self._fit_optional(
            optional,
            in_newest_turn=in_newest_turn,
            space=optional_space,
            body_space=body_space,
            head=head,
            budget=budget,
        )
        newest_stubbed = next(
            (kept.candidate for kept in kept_optional if not kept.is_unchanged), None
        )

        # The system messages of the older turns that were kept move to the head too.
        system_groups = [
            group
            for kept in reversed(kept_optional[in_newest_turn:])
            for group in kept.candidate.system_groups
        ]
        system_groups += newest.turn.system_groups
        # A placeholder opening message has no position, so it sorts first.
        body = sorted(kept_required + kept_optional, key=lambda k: k.candidate.group.positions)
        return SelectedMessages(
            head=self._head(system_groups) + summaries,
            body=[message for kept in body for message in kept.messages],
            positions=self._positions([*system_groups, *(kept.candidate.group for kept in body)]),
            boundary=Boundary(
                dropped_before=newest_dropped.position + 1 if newest_dropped else 0,
                stubbed_before=newest_stubbed.position + 1 if newest_stubbed else 0,
            ),
            summarize_before=max(_end_of(newest_dropped), _end_of(newest_stubbed)),
            reserved_tokens=reserved_tokens,
            thinking_call_ids=budget.thinking_call_ids,
        )

    def _fit_summaries_and_additions(
        self, required: list[_Candidate], tokens: int, budget: Budget
    ) -> tuple[list[BaseMessage], int]:
        """Return the summaries and the number of tokens to reserve for additions.

        Both shrink to leave enough of `tokens` for the required messages. If the required tool
        results must be shortened anyway, summaries and additions share up to a quarter of `tokens`.
        """
        conversation, plan = self._conversation, self._plan
        summaries = conversation.leading_summary()
        if plan.summary:
            summaries.append(plan.summary)
        if budget.meter is None or not (summaries or plan.reserved_tokens):
            return summaries, 0
        messages = _messages_of(required)
        spare = tokens - budget.cost(messages, tokens)
        if spare < 0:
            minimum_cost = budget.cost(tool_results.shorten_fully(messages), tokens)
            spare = min(tokens // 4, tokens - minimum_cost)
        truncated: list[BaseMessage] = []
        for summary in summaries:
            truncated += budget.truncate(summary, spare - budget.cost(truncated))
        reserved_tokens = min(plan.reserved_tokens, spare - budget.cost(truncated), tokens // 2)
        return truncated, max(0, reserved_tokens)

    def _fit_optional(
        self,
        newest_first: Iterator[_Candidate],
        *,
        in_newest_turn: int,
        space: _Space,
        body_space: _Space,
        head: list[BaseMessage],
        budget: Budget,
    ) -> tuple[list[_Kept], _Candidate | None]:
        """Return the optional candidates to keep, newest first, and the newest dropped one.

        Args:
            in_newest_turn: How many of the candidates belong to the newest turn.
            space: The space that the required candidates leave.
            body_space: The space for the whole body, to which `Plan.free_share` refers.
        """
        plan = self._plan
        fitting, rejected = self._take_while_fitting(newest_first, space, head, budget)
        selected = fitting
        if plan.free_share:
            space = _Space(
                messages=space.messages - ceil(body_space.messages * plan.free_share),
                tokens=space.tokens - int(body_space.tokens * plan.free_share),
            )
            selected = _shrink_for_cut(selected, in_newest_turn, space)
        if rejected or len(selected) < len(fitting):
            selected = self._align_start(selected, in_newest_turn)
        newest_dropped = (
            fitting[len(selected)].candidate if len(selected) < len(fitting) else rejected
        )
        used_tokens = sum(kept.tokens + budget.cost(kept.system_messages) for kept in selected)
        return self._restore_results(selected, space.tokens - used_tokens, budget), newest_dropped

    def _take_while_fitting(
        self,
        newest_first: Iterator[_Candidate],
        space: _Space,
        head: list[BaseMessage],
        budget: Budget,
    ) -> tuple[list[_Kept], _Candidate | None]:
        """Return the candidates that fit with stubbed results, and the first one that does not."""
        selected: list[_Kept] = []
        messages_left, tokens_left = space.messages, space.tokens
        seen = _system_contents([*head, *self._preamble])
        for candidate in newest_first:
            if candidate.position < self._plan.boundary.dropped_before or tokens_left < 0:
                return selected, candidate
            system_messages = _deduplicate(
                (group.messages[0] for group in candidate.system_groups), seen
            )
            messages_left -= len(system_messages) + len(candidate.messages)
            if messages_left < 0:
                return selected, candidate
            messages, cost = _stub_results(candidate, budget, tokens_left)
            tokens_left -= cost + budget.cost(system_messages)
            if tokens_left < 0:
                return selected, candidate
            selected.append(_Kept(candidate, messages, cost, system_messages))
        return selected, None

    def _align_start(self, selected: list[_Kept], in_newest_turn: int) -> list[_Kept]:
        """Drop old candidates until the body starts at a valid message and a multiple of `step`."""
        if len(selected) < in_newest_turn:
            # Only part of the newest turn fits, so its required question starts the body.
            return selected[: self._count_to_step(selected)]
        older = _drop_to_valid_start(selected[in_newest_turn:])
        older = _drop_to_valid_start(older[: self._count_to_step(older)])
        return selected[:in_newest_turn] + older

    def _restore_results(
        self, selected: list[_Kept], spare_tokens: int, budget: Budget
    ) -> list[_Kept]:
        """Replace stubs with the full tool results, from newest to oldest, while they fit."""
        count = len(selected)
        for index, kept in enumerate(selected):
            if kept.is_unchanged:
                continue
            available = spare_tokens + kept.tokens
            spare_tokens = available - budget.cost(kept.candidate.messages, available)
            if spare_tokens < 0 or kept.candidate.position < self._plan.boundary.stubbed_before:
                count = self._count_to_step(selected[:index])
                break
        restored = [_Kept(kept.candidate, kept.candidate.messages) for kept in selected[:count]]
        return restored + selected[count:]

    def _count_to_step(self, selected: list[_Kept]) -> int:
        """Return how many candidates remain if the oldest position is rounded up to a `step`.

        Steps are counted from the start of the conversation, so they are the same on every call.
        """
        if not selected:
            return 0
        oldest = selected[-1].candidate.position
        rounded = oldest + (self._conversation.start - oldest) % self._step
        return sum(kept.candidate.position >= rounded for kept in selected)

    def _head(self, system_groups: list[MessageGroup]) -> list[BaseMessage]:
        return build_head(self._conversation, self._options, system_groups, self._preamble)

    def _positions(self, groups: list[MessageGroup]) -> set[int]:
        """Return the positions of `groups`, the leading system messages and the leading summary."""
        positions = set(range(self._conversation.leading_system_count))
        positions.update(position for group in groups for position in group.positions)
        if self._conversation.summary_position is not None:
            positions.add(self._conversation.summary_position)
        return positions


# Building candidates from turns


def _candidate_turns(
    conversation: Conversation, options: WindowOptions, budget: Budget
) -> Iterator[_CandidateTurn]:
    """Yield each turn with its candidates, from newest to oldest."""
    max_images = NO_LIMIT if options.max_images is None else options.max_images
    images_left = max_images if options.keep_images else 0
    for turn in conversation.turns_backward():
        candidates: list[_Candidate] = []
        groups = _add_replay_date(_add_opening_message(turn, conversation, options))
        # A replayed turn is never split, because its date is on its first message.
        may_split = options.start_on is None and not any(
            is_replayed(group.messages[0]) for group in groups
        )
        for group in reversed(groups):
            # Gemini rejects a tool call that comes before the first human message.
            may_split = may_split and not group.is_exchange
            can_start_window = may_split or (group is groups[0] and starts_turn(group.messages[0]))
            image_count = sum(map(images.count_images, group.messages))
            prepare = None
            if image_count or any(map(images.has_tool_files, group.messages)):
                to_prune = max(0, image_count - images_left)
                prepare = partial(
                    images.prepare_images,
                    group.messages,
                    to_prune,
                    options.image_side,
                    budget.for_images,
                )
                images_left = max(0, images_left - image_count)
            position = group.positions[0] if group.positions else conversation.start
            system_groups = [] if candidates else turn.system_groups
            candidates.append(_Candidate(group, position, can_start_window, system_groups, prepare))
        yield _CandidateTurn(turn, candidates)


def _add_opening_message(
    turn: Turn, conversation: Conversation, options: WindowOptions
) -> list[MessageGroup]:
    """Return the turn's groups, with a placeholder human message first if the turn needs one.

    Gemini needs a human message before a tool call, Bedrock needs one at the start of a request,
    and a replayed turn needs one to show its date.
    """
    groups = turn.groups
    if not groups or starts_turn(first := groups[0].messages[0]):
        return groups
    head_ends_with_human = conversation.summary_position is not None or (
        options.examples and starts_turn(options.examples[-1])
    )
    if head_ends_with_human:
        return groups
    message = opening_message()
    must_start_with_human = options.start_on == "human" and not options.examples
    if origin := first.response_metadata.get(REPLAYED_FROM_KEY):
        message.response_metadata[REPLAYED_FROM_KEY] = origin
    elif not (must_start_with_human or any(group.is_exchange for group in groups)):
        return groups
    return [MessageGroup([message], []), *groups]


def _add_replay_date(groups: list[MessageGroup]) -> list[MessageGroup]:
    """Write a replayed turn's date into its human message, because a model gets no metadata."""
    if not groups or not (label := _date_label(first := groups[0].messages[0])):
        return groups
    content = first.content
    if isinstance(content, str):
        content = content if content.startswith(label) else f"{label}\n{content}"
    elif (block := {"type": "text", "text": label}) not in content[:1]:
        content = [block, *content]
    dated = first.model_copy(update={"content": content})
    return [replace(groups[0], messages=[dated, *groups[0].messages[1:]]), *groups[1:]]


def _date_label(message: BaseMessage) -> str | None:
    sent_at = original_time(message)
    if sent_at and starts_turn(message):
        return f"[Earlier conversation, {sent_at:%A %Y-%m-%d}]"
    return None


def _readable_candidates(turns: Iterable[_CandidateTurn]) -> Iterator[_Candidate]:
    """Yield candidates from newest to oldest. Raise on reaching the unread part of a long turn."""
    for candidate_turn in turns:
        if candidate_turn.turn.is_partial:
            # The unread replies lie between the turn's human message and its other candidates.
            yield from candidate_turn.candidates[:-1]
            raise ReadLimitReached
        yield from candidate_turn.candidates


def _required_candidates(newest_first: list[_Candidate]) -> list[_Candidate]:
    """Return a turn's question, its newest tool exchange and the answer to that, oldest first."""
    if not newest_first:
        return []
    oldest, newest = newest_first[-1], newest_first[0]
    question = [oldest] if starts_turn(oldest.group.messages[0]) else []
    exchange = next((candidate for candidate in newest_first if candidate.group.is_exchange), None)
    if exchange is None:
        if question and oldest.group.positions:
            return question
        # The question is missing or is only a placeholder, so the newest message is required.
        return list(dict.fromkeys([*question, newest]))
    # A model that saw the results without their answer would answer the old question again.
    return [*question, exchange] if exchange is newest else [*question, exchange, newest]


def _thinking_call_ids(newest_first: list[_Candidate]) -> frozenset[str]:
    """Return the ids of an unfinished turn's tool calls whose thinking the model needs back."""
    if not newest_first or isinstance(newest_first[0].group.messages[-1], AIMessage):
        return frozenset()
    return frozenset(
        call["id"] or ""
        for candidate in newest_first
        for reply in candidate.group.messages
        if isinstance(reply, AIMessage)
        and strip_bound_reasoning(reply) is not reply
        and requires_tool_loop_thinking(reply)
        for call in reply.tool_calls
    )


# Fitting candidates within the limits


def _fits_unchanged(newest: _CandidateTurn, space: _Space, budget: Budget) -> bool:
    """Return whether a whole turn fits in `space` with its full tool results."""
    messages = _messages_of(newest.candidates)
    return (
        not newest.turn.is_partial
        and len(messages) <= space.messages
        and budget.cost(messages, space.tokens) <= space.tokens
    )


def _shorten_required(required: list[_Candidate], tokens: int, budget: Budget) -> list[_Kept]:
    """Fit the required candidates in `tokens` by shortening their tool results.

    If that is not enough, the answer that follows the results is dropped too.
    """

    def fits(messages: Sequence[BaseMessage]) -> bool:
        return budget.cost(messages, tokens) <= tokens

    exchanges = [index for index, candidate in enumerate(required) if candidate.group.is_exchange]
    without_answer = required[: exchanges[-1] + 1] if exchanges else required
    for candidates in (required, without_answer):
        shortened = tool_results.shorten_to_fit(_messages_of(candidates), fits)
        if shortened is not None:
            remaining = iter(shortened)
            return [
                _Kept(candidate, list(islice(remaining, len(candidate.messages))))
                for candidate in candidates
            ]
    fixed_cost = budget.max_tokens - tokens
    required_cost = budget.cost(tool_results.shorten_fully(_messages_of(without_answer)))
    raise BudgetError(
        f"max_tokens is {budget.max_tokens:,}, but the messages that cannot be dropped need "
        f"{fixed_cost + required_cost:,} tokens: {required_cost:,} for the newest human message "
        f"and tool call, and {fixed_cost:,} for system messages, preserved messages and tool "
        "schemas; raise max_tokens or shorten those messages"
    )


def _stub_results(
    candidate: _Candidate, budget: Budget, limit: int
) -> tuple[list[BaseMessage], int]:
    """Return a candidate's messages and their cost, with stubs wherever they save tokens."""
    if budget.meter is None or not candidate.group.is_exchange:
        return candidate.messages, budget.cost(candidate.messages, limit)
    call, *results = candidate.messages
    messages, total_cost = [call], budget.cost([call], limit)
    for result in results:
        stub = tool_results.stub(result)
        stub_cost = budget.cost([stub])
        full_cost = budget.cost([result], stub_cost)
        messages.append(result if full_cost <= stub_cost else stub)
        total_cost += min(full_cost, stub_cost)
    return messages, total_cost


def _shrink_for_cut(selected: list[_Kept], in_newest_turn: int, space: _Space) -> list[_Kept]:
    """Return the newest candidates that fit in the reduced space of a cut.

    If the whole newest turn fits, the turn before it is kept even if it exceeds `space`, because
    the question often refers to it.
    """
    count = 0
    messages_left, tokens_left = space.messages, space.tokens
    for kept in selected:
        messages_left -= len(kept.messages) + len(kept.system_messages)
        tokens_left -= kept.tokens
        if messages_left < 0 or tokens_left < 0:
            break
        count += 1
    if count >= in_newest_turn:
        for index in range(in_newest_turn, len(selected)):
            if selected[index].candidate.can_start_window:
                return selected[: max(count, index + 1)]
    return selected[:count]


def _drop_to_valid_start(selected: list[_Kept]) -> list[_Kept]:
    """Drop the oldest candidates until the oldest remaining one can start a window."""
    count = len(selected)
    while count and not selected[count - 1].candidate.can_start_window:
        count -= 1
    return selected[:count]


def _messages_of(candidates: Iterable[_Candidate]) -> list[BaseMessage]:
    return [message for candidate in candidates for message in candidate.messages]


def _end_of(candidate: _Candidate | None) -> int:
    """Return the position after a candidate's last message, or 0 if there is none."""
    return max(candidate.group.positions, default=-1) + 1 if candidate else 0


def _system_contents(messages: Iterable[BaseMessage]) -> set[str]:
    return {str(message.content) for message in messages if is_system(message)}


def _deduplicate(system_messages: Iterable[BaseMessage], seen: set[str]) -> list[BaseMessage]:
    """Return the messages whose content is not in `seen`, and add their content to `seen`."""
    unique = []
    for message in system_messages:
        if (content := str(message.content)) not in seen:
            seen.add(content)
            unique.append(message)
    return unique
