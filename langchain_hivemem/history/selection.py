"""Which messages a window keeps, and what it shrinks or drops first to fit a token budget."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import is_

from langchain_core.messages import BaseMessage

from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.history import tool_results
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.pieces import Piece, turns_of
from langchain_hivemem.messages.counting import NO_LIMIT, Meter
from langchain_hivemem.messages.reasoning import unbound
from langchain_hivemem.messages.repair import Group
from langchain_hivemem.messages.turns import is_system, starts_turn


class BudgetError(ArgumentError):
    """`max_tokens` cannot hold what must stay."""


@dataclass(frozen=True)
class Kept:
    piece: Piece
    messages: list[BaseMessage]
    """The piece's messages, with their results whole or made smaller."""
    tokens: int = 0
    """What those cost."""
    instructions: list[BaseMessage] = field(default_factory=list)
    """The system messages that it adds to the head."""


@dataclass(frozen=True)
class Selection:
    head: list[BaseMessage]
    """The system messages and the preserved ones."""
    body: list[BaseMessage]
    positions: set[int]
    """The places in the conversation that they come from."""

    @property
    def messages(self) -> list[BaseMessage]:
        return self.head + self.body


@dataclass(frozen=True)
class Budget:
    """A limit of tokens, or none if there is no meter."""

    meter: Meter | None = None
    tokens: int = NO_LIMIT
    stated: int = NO_LIMIT
    """The user's `max_tokens`, of which `tokens` is the part that is left for messages."""

    def cost(self, messages: Sequence[BaseMessage], limit: int = NO_LIMIT) -> int:
        """Count without bound reasoning, which a window gives up before anything else."""
        if self.meter is None or not messages:
            return 0
        return sum([self.meter.cost(unbound(message), limit) for message in messages])


def select(
    conversation: Conversation, options: WindowOptions, budget: Budget, given: Sequence[BaseMessage]
) -> Selection:
    """Choose the pieces that fit beside the preserved and leading messages.

    `given` are the system messages that the model gets apart from the window.
    """
    turns = turns_of(conversation, options)
    newest, pieces = next(turns, (None, []))
    instructions = newest.instructions if newest else []
    head = head_of(conversation, options, instructions, given)
    essential = _essential(pieces)
    messages = [message for piece in essential for message in piece.messages]
    room = budget.tokens - budget.cost(head)
    left = room - budget.cost(messages, room)
    if left < 0:
        return _selection(conversation, head, instructions, _squeezed(essential, room, budget))
    places = (options.capacity or NO_LIMIT) - len(head) - len(messages)
    rest = [piece for piece in pieces if piece not in essential]
    older = chain.from_iterable(pieces for _, pieces in turns)
    taken, is_whole = _take(chain(rest, older), places, left, budget, [*head, *given])
    if not is_whole:
        taken = _cut(taken, len(rest), options.step, conversation.start)
    spare = left - sum(each.tokens + budget.cost(each.instructions) for each in taken)
    taken = _restored(taken, spare, budget, options.step, conversation.start)
    kept = [*(Kept(piece, piece.messages) for piece in essential), *taken]
    earlier = [group for each in taken[len(rest) :][::-1] for group in each.piece.instructions]
    head = head_of(conversation, options, earlier + instructions, given)
    return _selection(conversation, head, earlier + instructions, kept)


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
    return _unseen(systems, _contents(given)) + options.examples


def _contents(messages: Iterable[BaseMessage]) -> set[str]:
    return {str(message.content) for message in messages if is_system(message)}


def _unseen(systems: Iterable[BaseMessage], seen: set[str]) -> list[BaseMessage]:
    """Return the system messages whose content is not in `seen`, and add theirs to it."""
    new = []
    for message in systems:
        if (content := str(message.content)) not in seen:
            seen.add(content)
            new.append(message)
    return new


def _selection(
    conversation: Conversation, head: list[BaseMessage], instructions: list[Group], kept: list[Kept]
) -> Selection:
    # An opening message that was made up has no position, and so comes first.
    ordered = sorted(kept, key=lambda each: each.piece.group.positions)
    groups = [*instructions, *(each.piece.group for each in kept)]
    positions = {*range(conversation.leading), *(at for group in groups for at in group.positions)}
    return Selection(head, [message for each in ordered for message in each.messages], positions)


def _essential(newest_first: list[Piece]) -> list[Piece]:
    """Return the question, the newest tool exchange and the answer to it, oldest first."""
    if not newest_first:
        return []
    first, last = newest_first[-1], newest_first[0]
    question = [first] if starts_turn(first.group.messages[0]) else []
    exchange = next((piece for piece in newest_first if piece.group.is_exchange), None)
    if exchange is None:
        return question or [last]
    # A model that saw the results without their answer would answer the old question again.
    return [*question, exchange] if exchange is last else [*question, exchange, last]


def _squeezed(essential: list[Piece], room: int, budget: Budget) -> list[Kept]:
    """Fit what must stay by shortening the newest results. Failing that, drop their answer."""
    exchanges = [at for at, piece in enumerate(essential) if piece.group.is_exchange]
    for pieces in (essential, essential[: exchanges[0] + 1] if exchanges else essential):
        messages = [message for piece in pieces for message in piece.messages]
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


def _take(
    newest_first: Iterator[Piece],
    places: int,
    tokens: int,
    budget: Budget,
    head: list[BaseMessage],
) -> tuple[list[Kept], bool]:
    """Take pieces at their smallest while they fit. Say whether they all did."""
    taken: list[Kept] = []
    seen = _contents(head)
    for piece in newest_first:
        instructions = _unseen((group.messages[0] for group in piece.instructions), seen)
        places -= len(instructions) + len(piece.messages)
        if places < 0:
            return taken, False
        messages, cost = _smallest(piece, budget, tokens)
        tokens -= cost + budget.cost(instructions)
        if tokens < 0:
            return taken, False
        taken.append(Kept(piece, messages, cost, instructions))
    return taken, True


def _smallest(piece: Piece, budget: Budget, limit: int) -> tuple[list[BaseMessage], int]:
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


def _cut(taken: list[Kept], in_newest_turn: int, step: int, start: int) -> list[Kept]:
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


def _restored(taken: list[Kept], spare: int, budget: Budget, step: int, start: int) -> list[Kept]:
    """Put whole results back in place of stubs, from the newest, while they fit."""
    whole = len(taken)
    for at, each in enumerate(taken):
        if not all(map(is_, each.messages, each.piece.messages)):
            spare += each.tokens - budget.cost(each.piece.messages, spare + each.tokens)
            if spare < 0:
                whole = _on_step(taken[:at], step, start)
                break
    return [Kept(each.piece, each.piece.messages) for each in taken[:whole]] + taken[whole:]
