"""A window that cuts rarely and deeply, and then holds still until it is full again.

Between cuts each prompt begins with the one before, so providers' caches hit, and a summarizer is
called once for many turns.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from langchain_hivemem.history.budget import Budget
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.selection import Plan, Selection
from langchain_hivemem.history.shrinking import Edge
from langchain_hivemem.history.summaries import Section, Summarizer
from langchain_hivemem.messages.counting import NO_LIMIT

# A cut frees what this many model calls would add, within these shares of the room.
_CALLS_BETWEEN_CUTS = 24
_LEAST_FREED, _MOST_FREED = 0.25, 0.7
_SAMPLE = 24


@dataclass(frozen=True)
class Cut:
    """What a window remembers between calls."""

    edge: Edge = field(default_factory=Edge)
    sections: tuple[Section, ...] = ()
    anchor: str = ""
    """A digest of the message before the edge, which shows whether the edge is still in place."""
    retry_at: int = 0
    """The summarizer was slow to fail, and is not asked again before this time."""

    def plain(self) -> dict[str, Any]:
        sections = [asdict(each) | {"handles": list(each.handles)} for each in self.sections]
        return asdict(self) | {"sections": sections}

    @classmethod
    def read(cls, plain: Mapping[str, Any] | None) -> "Cut":
        if not plain:
            return cls()
        sections = (
            Section(**each | {"handles": tuple(each["handles"])}) for each in plain["sections"]
        )
        return cls(
            Edge(**plain["edge"]), tuple(sections), plain["anchor"], plain.get("retry_at", 0)
        )


def advance(
    cut: Cut,
    conversation: Conversation,
    options: WindowOptions,
    budget: Budget,
    choose: Callable[[Plan], Selection],
) -> tuple[Selection, Cut]:
    """Select from the last cut on or, if that no longer fits, cut anew and summarize."""
    if cut.edge.position <= conversation.start and (whole := choose(Plan())).edge == Edge():
        return whole, Cut()
    summarizer = Summarizer(options, budget, cut.retry_at)
    # Turns that lookback has left behind leave the summary too.
    sections = tuple(each for each in cut.sections if each.start >= conversation.start)
    edge, summary = cut.edge, summarizer.message(sections)
    selection = choose(Plan(edge, summary))
    while True:
        if not edge.covers(selection.edge):
            room = budget.tokens - budget.cost(selection.head) - selection.reserve
            slack = _slack(conversation, options.capacity, budget, max(1, room))
            selection = choose(Plan(Edge(), summary, slack))
            edge = selection.edge
        extended, is_behind = summarizer.extend(sections, conversation, selection.changed)
        if extended == sections and not is_behind:
            break
        sections, summary = extended, summarizer.message(extended)
        # While the summarizer fails, the model sees all that fits, as in a plain window.
        selection = choose(Plan(Edge() if is_behind else edge, summary))
        if is_behind:
            break
    return selection, replace(cut, edge=edge, sections=sections, retry_at=summarizer.retry_at)


def _slack(conversation: Conversation, capacity: int | None, budget: Budget, room: int) -> float:
    """Return the share of the room that a cut frees, from how fast the conversation grows."""
    end = len(conversation.messages)
    recent = [
        conversation.messages[at] for at in range(max(conversation.start, end - _SAMPLE), end)
    ]
    calls = max(1, sum(message.type == "ai" for message in recent))
    filled = max(budget.cost(recent, room) / room, len(recent) / (capacity or NO_LIMIT))
    return min(max(_CALLS_BETWEEN_CUTS * filled / calls, _LEAST_FREED), _MOST_FREED)
