"""Which messages a window keeps: what must stay, and then as much of the rest as fits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, filterfalse, islice
from math import ceil

from langchain_core.messages import AIMessage, BaseMessage

from langchain_hivemem.history import shrinking, tool_results
from langchain_hivemem.history.budget import Budget, BudgetError
from langchain_hivemem.history.conversation import Conversation, OutOfReach, Turn
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.pieces import Piece, turns_of
from langchain_hivemem.history.shrinking import Edge, Kept, messages_of
from langchain_hivemem.messages.counting import NO_LIMIT
from langchain_hivemem.messages.repair import Group, unbound, wants_its_thinking
from langchain_hivemem.messages.turns import is_system, starts_turn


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
            smallest, _ = shrinking.at_smallest(first, budget, NO_LIMIT)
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
            kept = shrinking.squeezed(essential, room, budget)
        else:
            kept = [Kept(piece, piece.messages) for piece in essential]
        free_places = ceil(places * plan.slack)
        places -= len(messages_of(essential))
        is_essential = set(essential).__contains__
        in_turn = len(pieces) - sum(map(is_essential, pieces))
        rest = filterfalse(is_essential, _within_reach(chain([(newest, pieces)], turns)))
        taken, refused = shrinking.take(
            rest, places, left, budget, [*head, *self._given], plan.edge
        )
        pieces_read = [*(each.piece for each in taken), refused]
        if plan.slack:
            left -= int(room * plan.slack)
            taken = shrinking.thinned(taken, in_turn, places - free_places, left)
        if pieces_read[len(taken)]:
            taken = shrinking.from_a_start(taken, in_turn, self._step, start)
        spare = left - sum(each.tokens + budget.cost(each.instructions) for each in taken)
        taken = shrinking.restored(taken, spare, budget, self._step, start, plan.edge)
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
    return shrinking.unseen(systems, shrinking.contents(given)) + options.examples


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
