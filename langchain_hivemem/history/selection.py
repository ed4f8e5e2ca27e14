"""Turns as the pieces that a window keeps or drops, each in the form that the model will see.

How pieces give way to a limit: stubs, then the oldest turns, then the newest results.

Which messages a window keeps: what must stay, and then as much of the rest as fits.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, filterfalse, islice
from math import ceil
from operator import is_

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, add_notification_metadata

from langchain_hivemem.history import tool_results
from langchain_hivemem.history.conversation import Conversation, OutOfReach, Turn
from langchain_hivemem.history.options import Budget, BudgetError, WindowOptions
from langchain_hivemem.messages import images
from langchain_hivemem.messages.counting import NO_LIMIT
from langchain_hivemem.messages.repair import Group, unbound, wants_its_thinking
from langchain_hivemem.messages.turns import ORIGIN, first_said, is_replayed, is_system, starts_turn


@dataclass(slots=True, eq=False)
class Piece:
    group: Group
    position: int
    can_lead: bool
    """Whether a window that was cut may begin here."""
    instructions: list[Group]
    """The turn's system messages, which come along with its newest piece."""
    prepare: Callable[[], list[BaseMessage]] | None
    """What its images need. It is put off, because those of a dropped piece need nothing."""
    _prepared: list[BaseMessage] | None = None

    @property
    def messages(self) -> list[BaseMessage]:
        if self._prepared is None:
            self._prepared = self.prepare() if self.prepare else self.group.messages
        return self._prepared


def turns_of(
    conversation: Conversation, options: WindowOptions
) -> Iterator[tuple[Turn, list[Piece]]]:
    """Yield each turn with its pieces. Both come from the newest back."""
    most_images = NO_LIMIT if options.max_images is None else options.max_images
    images_left = most_images if options.keep_images else 0
    for turn in conversation.turns_backward():
        pieces: list[Piece] = []
        groups = _dated(_opened(turn, conversation, options))
        # A replayed turn is kept whole, because its date is on its first message.
        may_split = options.start_on is None and not any(is_replayed(g.messages[0]) for g in groups)
        for group in reversed(groups):
            # Gemini refuses a call that comes before any human message.
            may_split = may_split and not group.is_exchange
            can_lead = may_split or (group is groups[0] and starts_turn(group.messages[0]))
            count = sum(map(images.count_images, group.messages))
            prune, images_left = max(0, count - images_left), max(0, images_left - count)
            position = group.positions[0] if group.positions else conversation.start
            instructions = [] if pieces else turn.instructions
            prepare = None
            if count or any(map(images.has_tool_files, group.messages)):
                prepare = partial(images.prepared, group.messages, prune, options.side)
            pieces.append(Piece(group, position, can_lead, instructions, prepare))
        yield turn, pieces


def opening() -> BaseMessage:
    """Return a human message for a window that needs one to begin with."""
    message = HumanMessage("[The conversation continues.]", id=None)
    return add_notification_metadata(message, source="hivemem_opening")


def _opened(turn: Turn, conversation: Conversation, options: WindowOptions) -> list[Group]:
    """Give a turn with no human message one.

    Gemini needs it before a call, Bedrock at the start, and a replayed turn for its date.
    """
    groups = turn.groups
    if not groups or starts_turn(first := groups[0].messages[0]):
        return groups
    if conversation.summary is not None or (options.examples and starts_turn(options.examples[-1])):
        return groups
    message = opening()
    is_first = options.start_on == "human" and not options.examples
    if origin := first.response_metadata.get(ORIGIN):
        message.response_metadata[ORIGIN] = origin
    elif not (is_first or any(group.is_exchange for group in groups)):
        return groups
    return [Group([message], []), *groups]


def _dated(groups: list[Group]) -> list[Group]:
    """Write the date of a replayed turn into its human message: a model is sent no metadata."""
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
    at = first_said(message)
    return f"[Earlier conversation, {at:%A %Y-%m-%d}]" if at and starts_turn(message) else None


@dataclass(frozen=True)
class Edge:
    """Where a window gives way, as positions in the conversation."""

    dropped: int = 0
    """The pieces before this are dropped, unless they must stay."""
    stubbed: int = 0
    """The results before this are stubs."""

    @property
    def position(self) -> int:
        return max(self.dropped, self.stubbed)

    def covers(self, other: "Edge") -> bool:
        return other.dropped <= self.dropped and other.stubbed <= self.stubbed


@dataclass(frozen=True)
class Kept:
    piece: Piece
    messages: list[BaseMessage]
    """The piece's messages, with their results whole or made smaller."""
    tokens: int = 0
    """What those cost."""
    instructions: list[BaseMessage] = field(default_factory=list)
    """The system messages that it adds to the head."""

    @property
    def is_whole(self) -> bool:
        return all(map(is_, self.messages, self.piece.messages))


def contents(messages: Iterable[BaseMessage]) -> set[str]:
    return {str(message.content) for message in messages if is_system(message)}


def unseen(systems: Iterable[BaseMessage], seen: set[str]) -> list[BaseMessage]:
    """Return the system messages whose content is not in `seen`, and add theirs to it."""
    new = []
    for message in systems:
        if (content := str(message.content)) not in seen:
            seen.add(content)
            new.append(message)
    return new


def messages_of(pieces: Iterable[Piece]) -> list[BaseMessage]:
    return [message for piece in pieces for message in piece.messages]


def squeezed(essential: list[Piece], room: int, budget: Budget) -> list[Kept]:
    """Fit what must stay by shortening the newest results. Failing that, drop their answer."""
    exchanges = [at for at, piece in enumerate(essential) if piece.group.is_exchange]
    for pieces in (essential, essential[: exchanges[-1] + 1] if exchanges else essential):
        messages = messages_of(pieces)
        shorter = tool_results.shortened(messages, lambda some: budget.cost(some, room) <= room)
        if shorter is not None:
            supply = iter(shorter)
            return [Kept(piece, [next(supply) for _ in piece.messages]) for piece in pieces]
    fixed, newest = budget.stated - room, budget.cost(tool_results.shortest(messages))
    raise BudgetError(
        f"max_tokens is {budget.stated:,}, but what must stay takes {fixed + newest:,} tokens: "
        f"{newest:,} for the newest human message and tool call, and {fixed:,} for system "
        "messages, preserved messages and tool schemas; raise max_tokens, or send less"
    )


def take(
    newest_first: Iterator[Piece],
    places: int,
    tokens: int,
    budget: Budget,
    head: list[BaseMessage],
    edge: Edge,
) -> tuple[list[Kept], Piece | None]:
    """Take pieces at their smallest while they fit. Return them, and the first that does not."""
    taken: list[Kept] = []
    seen = contents(head)
    for piece in newest_first:
        if piece.position < edge.dropped or tokens < 0:
            return taken, piece
        instructions = unseen((group.messages[0] for group in piece.instructions), seen)
        places -= len(instructions) + len(piece.messages)
        if places < 0:
            return taken, piece
        messages, cost = at_smallest(piece, budget, tokens)
        tokens -= cost + budget.cost(instructions)
        if tokens < 0:
            return taken, piece
        taken.append(Kept(piece, messages, cost, instructions))
    return taken, None


def at_smallest(piece: Piece, budget: Budget, limit: int) -> tuple[list[BaseMessage], int]:
    """Return a piece with a stub for each result that costs more than one, and its cost."""
    if budget.meter is None or not piece.group.is_exchange:
        return piece.messages, budget.cost(piece.messages, limit)
    call, *answers = piece.messages
    messages, total = [call], budget.cost([call], limit)
    for answer in answers:
        stub = tool_results.stub(answer)
        stub_cost = budget.cost([stub])
        whole_cost = budget.cost([answer], stub_cost)
        messages.append(answer if whole_cost <= stub_cost else stub)
        total += min(whole_cost, stub_cost)
    return messages, total


def thinned(taken: list[Kept], in_newest_turn: int, places: int, tokens: int) -> list[Kept]:
    """Keep what a deep cut leaves room for, and the turn that the question follows."""
    count = 0
    for each in taken:
        places, tokens = places - len(each.messages) - len(each.instructions), tokens - each.tokens
        if places < 0 or tokens < 0:
            break
        count += 1
    if count >= in_newest_turn:
        leads = (at for at in range(in_newest_turn, len(taken)) if taken[at].piece.can_lead)
        count = max(count, next(leads, -1) + 1)
    return taken[:count]


def from_a_start(taken: list[Kept], in_newest_turn: int, step: int, start: int) -> list[Kept]:
    """Give back the oldest pieces, until the window begins where it may and on a step."""
    if len(taken) < in_newest_turn:
        return taken[: _on_step(taken, step, start)]
    older = _from_a_lead(taken[in_newest_turn:])
    return taken[:in_newest_turn] + _from_a_lead(older[: _on_step(older, step, start)])


def _from_a_lead(taken: list[Kept]) -> list[Kept]:
    count = len(taken)
    while count and not taken[count - 1].piece.can_lead:
        count -= 1
    return taken[:count]


def _on_step(taken: list[Kept], step: int, start: int) -> int:
    """Return how many pieces lie at or after the first multiple of `step` that they reach.

    Counted from the conversation's start, that place is the same from one call to the next.
    """
    if not taken:
        return 0
    oldest = taken[-1].piece.position
    boundary = oldest + (start - oldest) % step
    return sum(each.piece.position >= boundary for each in taken)


def restored(
    taken: list[Kept], spare: int, budget: Budget, step: int, start: int, edge: Edge
) -> list[Kept]:
    """Put whole results back in place of stubs, from the newest, while they fit."""
    whole = len(taken)
    for at, each in enumerate(taken):
        if not each.is_whole:
            spare += each.tokens - budget.cost(each.piece.messages, spare + each.tokens)
            if spare < 0 or each.piece.position < edge.stubbed:
                whole = _on_step(taken[:at], step, start)
                break
    return [Kept(each.piece, each.piece.messages) for each in taken[:whole]] + taken[whole:]


@dataclass(frozen=True)
class Plan:
    """What a selection is to leave out, hold and keep free, beyond a window's options."""

    edge: Edge = field(default_factory=Edge)
    summary: BaseMessage | None = None
    slack: float = 0
    """The share of the room that stays free for the turns to come."""
    reserve: int = 0
    """The tokens that additions ask for."""


@dataclass(frozen=True)
class Selection:
    head: list[BaseMessage]
    """The system messages, the preserved ones and any summary."""
    body: list[BaseMessage]
    positions: set[int]
    """The places in the conversation that they come from."""
    edge: Edge
    changed: int
    """The position after the newest message that it drops or makes a stub of."""
    reserve: int
    """The tokens that are left for additions."""
    loop: frozenset[str]

    @property
    def messages(self) -> list[BaseMessage]:
        return self.head + self.body


def select(
    conversation: Conversation,
    options: WindowOptions,
    budget: Budget,
    given: Sequence[BaseMessage],
    plan: Plan,
) -> Selection:
    """Choose the pieces that fit beside the preserved and leading messages.

    `given` are the system messages that the model gets apart from the window.
    """
    while True:
        try:
            return _Selector(conversation, options, budget, given, plan).select()
        except OutOfReach:
            conversation = replace(conversation, reach=conversation.reach * 4)


class _Selector:
    def __init__(
        self,
        conversation: Conversation,
        options: WindowOptions,
        budget: Budget,
        given: Sequence[BaseMessage],
        plan: Plan,
    ) -> None:
        self._conversation, self._options, self._budget = conversation, options, budget
        self._given, self._plan = given, plan
        self._step = 1 if options.is_steady else options.step

    def select(self) -> Selection:
        """Select with the thinking that a running tool loop needs, if there is room for it.

        Such a turn must begin with the reply that holds its first thinking. Without that, Claude
        answers with thinking off, which is better than no answer.
        """
        turns = turns_of(self._conversation, self._options)
        newest, pieces = next(turns, (Turn([], [], False), []))
        if not (loop := _loop(pieces)):
            return self._fill(newest, pieces, _essential(pieces), turns, self._budget)
        first = next(piece for piece in reversed(pieces) if _loop([piece]))
        budget, essential = replace(self._budget, loop=loop), _essential(pieces)
        try:
            selection = self._fill(newest, pieces, essential, turns, budget)
            if first.position in selection.positions:
                return selection
            smallest, _ = at_smallest(first, budget, NO_LIMIT)
            essential.insert(-1, replace(first, prepare=lambda: smallest, _prepared=None))
            rest = [piece for piece in pieces if piece is not first]
            return self._fill(newest, rest, essential, self._older(), budget)
        except BudgetError:
            return self._fill(newest, pieces, _essential(pieces), self._older(), self._budget)

    def _older(self) -> Iterator[tuple[Turn, list[Piece]]]:
        return islice(turns_of(self._conversation, self._options), 1, None)

    def _fill(
        self,
        newest: Turn,
        pieces: list[Piece],
        essential: list[Piece],
        turns: Iterator[tuple[Turn, list[Piece]]],
        budget: Budget,
    ) -> Selection:
        plan, start = self._plan, self._conversation.start
        head = head_of(self._conversation, self._options, newest.instructions, self._given)
        room = budget.tokens - budget.cost(head)
        summaries, reserve = self._extras(messages_of(essential), room, budget)
        room -= budget.cost(summaries) + reserve
        places = (self._options.capacity or NO_LIMIT) - len(head) - len(summaries)
        if plan.slack and self._holds_whole(newest, pieces, room, places, budget):
            essential = pieces[::-1]  # A deep cut frees room from the older turns only.
        left = room - budget.cost(messages_of(essential), room)
        if left < 0:
            kept = squeezed(essential, room, budget)
        else:
            kept = [Kept(piece, piece.messages) for piece in essential]
        free_places = ceil(places * plan.slack)
        places -= len(messages_of(essential))
        is_essential = set(essential).__contains__
        in_turn = len(pieces) - sum(map(is_essential, pieces))
        rest = filterfalse(is_essential, _within_reach(chain([(newest, pieces)], turns)))
        taken, refused = take(rest, places, left, budget, [*head, *self._given], plan.edge)
        pieces_read = [*(each.piece for each in taken), refused]
        if plan.slack:
            left -= int(room * plan.slack)
            taken = thinned(taken, in_turn, places - free_places, left)
        if pieces_read[len(taken)]:
            taken = from_a_start(taken, in_turn, self._step, start)
        spare = left - sum(each.tokens + budget.cost(each.instructions) for each in taken)
        taken = restored(taken, spare, budget, self._step, start, plan.edge)
        earlier = [group for each in taken[in_turn:][::-1] for group in each.piece.instructions]
        instructions = earlier + newest.instructions
        head = head_of(self._conversation, self._options, instructions, self._given)
        # An opening message that was made up has no position, and so comes first.
        kept = sorted(kept + taken, key=lambda each: each.piece.group.positions)
        stubbed = next((each.piece for each in taken if not each.is_whole), None)
        lost = (pieces_read[len(taken)], stubbed)
        return Selection(
            head=head + summaries,
            body=[message for each in kept for message in each.messages],
            positions=self._positions([*instructions, *(each.piece.group for each in kept)]),
            edge=Edge(*(piece.position + 1 if piece else 0 for piece in lost)),
            changed=max(
                (at + 1 for each in lost if each for at in each.group.positions), default=0
            ),
            reserve=reserve,
            loop=budget.loop,
        )

    def _extras(
        self, essential: list[BaseMessage], room: int, budget: Budget
    ) -> tuple[list[BaseMessage], int]:
        """Return the summaries and the reserve, made smaller where what must stay needs the room.

        Results that must be shortened anyway leave them a quarter of it.
        """
        at, plan = self._conversation.summary, self._plan
        summaries = [] if at is None else [self._conversation.messages[at]]
        summaries += [plan.summary] if plan.summary else []
        if budget.meter is None or not (summaries or plan.reserve):
            return summaries, 0
        spare = room - budget.cost(essential, room)
        if spare < 0:
            spare = min(room // 4, room - budget.cost(tool_results.shortest(essential), room))
        clipped: list[BaseMessage] = []
        for summary in summaries:
            clipped += budget.clipped(summary, spare - budget.cost(clipped))
        return clipped, max(0, min(plan.reserve, spare - budget.cost(clipped), room // 2))

    @staticmethod
    def _holds_whole(
        turn: Turn, pieces: list[Piece], room: int, places: int, budget: Budget
    ) -> bool:
        messages = messages_of(pieces)
        return (
            not turn.is_partial and len(messages) <= places and budget.cost(messages, room) <= room
        )

    def _positions(self, groups: list[Group]) -> set[int]:
        summary, leading = self._conversation.summary, range(self._conversation.leading)
        kept = {*leading, *(at for group in groups for at in group.positions)}
        return kept if summary is None else kept | {summary}


def head_of(
    conversation: Conversation,
    options: WindowOptions,
    instructions: Iterable[Group],
    given: Sequence[BaseMessage],
) -> list[BaseMessage]:
    """Return the system messages, each once, and then the other preserved messages."""
    systems = [
        *filter(is_system, options.preserved),
        *(conversation.messages[position] for position in range(conversation.leading)),
        *(group.messages[0] for group in instructions),
    ]
    return unseen(systems, contents(given)) + options.examples


def _within_reach(turns: Iterable[tuple[Turn, list[Piece]]]) -> Iterator[Piece]:
    for turn, pieces in turns:
        if turn.is_partial:
            yield from pieces[:-1]
            raise OutOfReach
        yield from pieces


def _loop(newest_first: list[Piece]) -> frozenset[str]:
    """Return the ids of a running turn's calls whose thinking the model needs back."""
    if not newest_first or isinstance(newest_first[0].group.messages[-1], AIMessage):
        return frozenset()
    return frozenset(
        call["id"] or ""
        for piece in newest_first
        for reply in piece.group.messages
        if isinstance(reply, AIMessage)
        and unbound(reply) is not reply
        and wants_its_thinking(reply)
        for call in reply.tool_calls
    )


def _essential(newest_first: list[Piece]) -> list[Piece]:
    """Return the question, the newest tool exchange and the answer to it, oldest first."""
    if not newest_first:
        return []
    first, last = newest_first[-1], newest_first[0]
    question = [first] if starts_turn(first.group.messages[0]) else []
    exchange = next((piece for piece in newest_first if piece.group.is_exchange), None)
    if exchange is None:
        return (
            question
            if question and first.group.positions
            else list(dict.fromkeys([*question, last]))
        )
    # A model that saw the results without their answer would answer the old question again.
    return [*question, exchange] if exchange is last else [*question, exchange, last]
