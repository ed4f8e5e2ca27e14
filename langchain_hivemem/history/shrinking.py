"""How pieces give way to a limit: stubs, then the oldest turns, then the newest results."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import is_

from langchain_core.messages import BaseMessage

from langchain_hivemem.history import tool_results
from langchain_hivemem.history.budget import Budget, BudgetError
from langchain_hivemem.history.pieces import Piece
from langchain_hivemem.messages.turns import is_system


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
