"""A window that cuts rarely and deeply, and then holds still until it is full again.

Between cuts each prompt begins with the one before, so providers' caches hit, and a summarizer is
called once for many turns.

Finding a cut again in messages that may have been edited, removed, trimmed or forked since.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any

from langchain_hivemem.core.cache import Cache
from langchain_hivemem.history.conversation import Conversation, Messages
from langchain_hivemem.history.options import Budget, WindowOptions
from langchain_hivemem.history.selection import Edge, Plan, Selection
from langchain_hivemem.history.summaries import Section, Summarizer, transcribed
from langchain_hivemem.messages.counting import NO_LIMIT
from langchain_hivemem.utils.text import to_stored

# A cut frees what this many model calls would add, within these shares of the room.
_CALLS_BETWEEN_CUTS = 24
_LEAST_FREED, _MOST_FREED = 0.25, 0.7
_SAMPLE = 24

MAX_RECENT_CUTS = 1024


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


class Digests:
    """A digest of each message, by what it says: a caller may give it a new id on every call."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages

    @cached_property
    def all(self) -> list[str]:
        return [self._of(position) for position in range(len(self._messages))]

    def located(self, cut: Cut) -> Cut:
        """Return what still holds of a cut, with its sections where their messages now are."""
        sections: list[Section] = []
        for section in cut.sections:
            length = section.stop - section.start
            starts = range(sections[-1].stop if sections else 0, len(self.all) - length + 1)
            for start in starts:
                # The first test spares nearly every position the second.
                if section.digest.startswith(self.all[start]) and section.digest == self._of_span(
                    start, start + length
                ):
                    sections.append(replace(section, start=start, stop=start + length))
                    break
        edge = cut.edge if cut.anchor == self._anchor(cut.edge) else Edge()
        return replace(cut, edge=edge, sections=tuple(sections))

    def with_digests(self, cut: Cut) -> Cut:
        """Return a cut with the digests that `located` needs."""
        sections = tuple(
            replace(each, digest=each.digest or self._of_span(each.start, each.stop))
            for each in cut.sections
        )
        return replace(cut, sections=sections, anchor=self._anchor(cut.edge))

    def _anchor(self, edge: Edge) -> str:
        return self._of(edge.position - 1) if 0 < edge.position <= len(self._messages) else ""

    def _of(self, position: int) -> str:
        message = self._messages[position]
        return _digest([transcribed(message) or message.text])

    def _of_span(self, start: int, stop: int) -> str:
        return self.all[start] + _digest(self.all[start:stop])


class RecentCuts:
    """An in-memory cache of cuts, for conversations that have no storage of their own.

    The key is a digest of every message that the cut covers, so a caller can only find a summary
    if it already has all of the summarized messages.

    Args:
        cache: Where to keep the cuts. A hive passes one of size `MAX_RECENT_CUTS` that is cleared
            when data is erased. A copied or pickled cache starts empty.
    """

    def __init__(self, cache: Cache[bytes, Cut] | None = None) -> None:
        self._cache: Cache[bytes, Cut] = Cache(MAX_RECENT_CUTS) if cache is None else cache

    def find(self, digests: Digests) -> Cut:
        """Return the cut that covers the longest prefix of the messages, or an empty cut."""
        for key in reversed(_prefixes(digests.all)):
            if (cut := self._cache.get(key)) is not None:
                return cut
        return Cut()

    def keep(self, cut: Cut, digests: Digests) -> None:
        if stop := max([cut.edge.position, *(section.stop for section in cut.sections)]):
            self._cache.put(_prefixes(digests.all[:stop])[-1], cut)


def _digest(texts: Iterable[str]) -> str:
    return blake2b(to_stored("".join(texts)), digest_size=10).hexdigest()


def _prefixes(digests: list[str]) -> list[bytes]:
    running, keys = blake2b(digest_size=16), []
    for digest in digests:
        running.update(digest.encode())
        keys.append(running.digest())
    return keys
