"""Dropping old messages in large, infrequent steps. The entry point is `select_with_cut`.

A plain window drops a few messages on every call, so the start of its prompt keeps changing. A
window that has a summarizer or belongs to a hive makes a *cut* instead: when it is full, it drops
enough to leave space for many more turns. It then starts at the same message until it is full
again. Between cuts, each prompt extends the previous one, so providers' prompt caches hit, and one
summarizer call serves many turns.

A `Cut` records where the window starts, and the summary of what came before. The caller stores it
between calls, or `RecentCuts` caches it. Messages may be edited, removed or forked in the meantime,
so `MessageDigests` checks which parts of a saved cut are still valid.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any

from langchain_hivemem.core.cache import Cache
from langchain_hivemem.history.conversation import Conversation, Messages
from langchain_hivemem.history.options import Budget, WindowOptions
from langchain_hivemem.history.selection import Boundary, Plan, SelectedMessages
from langchain_hivemem.history.summaries import Section, Summarizer, transcribe
from langchain_hivemem.messages.counting import NO_LIMIT
from langchain_hivemem.utils.text import to_stored

MAX_RECENT_CUTS = 1024

# A cut frees enough space for this many model calls, within these shares of the window.
_CALLS_BETWEEN_CUTS = 24
_MIN_FREE_SHARE = 0.25
_MAX_FREE_SHARE = 0.7
# The growth of a conversation is estimated from this many of its newest messages.
_GROWTH_SAMPLE_SIZE = 24


@dataclass(frozen=True)
class Cut:
    """The state that a window keeps between calls. The default means that nothing was dropped."""

    boundary: Boundary = field(default_factory=Boundary)
    sections: tuple[Section, ...] = ()
    """The summary of the messages that were dropped or stubbed."""
    boundary_digest: str = ""
    """The digest of the message before the boundary. If that changes, the boundary is invalid."""
    retry_at: int = 0
    """After a slow failure, the summarizer is not called again before this time."""

    def to_dict(self) -> dict[str, Any]:
        """Return the cut as JSON data. The keys are part of the stored format."""
        return {
            "edge": {
                "dropped": self.boundary.dropped_before,
                "stubbed": self.boundary.stubbed_before,
            },
            "sections": [
                asdict(section) | {"handles": list(section.handles)} for section in self.sections
            ],
            "anchor": self.boundary_digest,
            "retry_at": self.retry_at,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any] | None) -> "Cut":
        """Parse the stored form of a cut. If nothing was stored, return the default cut."""
        if not stored:
            return cls()
        return cls(
            boundary=Boundary(
                dropped_before=stored["edge"]["dropped"], stubbed_before=stored["edge"]["stubbed"]
            ),
            sections=tuple(
                Section(**section | {"handles": tuple(section["handles"])})
                for section in stored["sections"]
            ),
            boundary_digest=stored["anchor"],
            retry_at=stored.get("retry_at", 0),
        )


def select_with_cut(
    cut: Cut,
    conversation: Conversation,
    options: WindowOptions,
    budget: Budget,
    select: Callable[[Plan], SelectedMessages],
) -> tuple[SelectedMessages, Cut]:
    """Select the messages after `cut`. If they do not fit, make a new cut and extend the summary.

    Return the selection, and the cut to use on the next call.
    """
    if cut.boundary.position <= conversation.start:
        selection = select(Plan())
        if selection.boundary == Boundary():  # The whole conversation fits.
            return selection, Cut()
    summarizer = Summarizer(options, budget, cut.retry_at)
    # Turns that are older than the lookback period are removed from the summary too.
    sections = tuple(section for section in cut.sections if section.start >= conversation.start)
    boundary, summary = cut.boundary, summarizer.build_message(sections)
    selection = select(Plan(boundary=boundary, summary=summary))
    # A longer summary can push out more messages, which must then be summarized as well.
    while True:
        if not boundary.covers(selection.boundary):
            body_tokens = budget.tokens - budget.cost(selection.head) - selection.reserved_tokens
            free_share = _share_to_free(conversation, options.capacity, budget, max(1, body_tokens))
            selection = select(Plan(summary=summary, free_share=free_share))
            boundary = selection.boundary
        extended, is_behind = summarizer.extend(sections, conversation, selection.summarize_before)
        if extended == sections and not is_behind:
            break
        sections, summary = extended, summarizer.build_message(extended)
        if is_behind:
            # Part of the summary is missing, so ignore the cut and send everything that fits.
            selection = select(Plan(summary=summary))
            break
        selection = select(Plan(boundary=boundary, summary=summary))
    new_cut = replace(cut, boundary=boundary, sections=sections, retry_at=summarizer.retry_at)
    return selection, new_cut


def _share_to_free(
    conversation: Conversation, capacity: int | None, budget: Budget, body_tokens: int
) -> float:
    """Return the share of the window that a cut frees, based on how fast the conversation grows."""
    stop = len(conversation.messages)
    start = max(conversation.start, stop - _GROWTH_SAMPLE_SIZE)
    sample = [conversation.messages[position] for position in range(start, stop)]
    model_calls = max(1, sum(message.type == "ai" for message in sample))
    sample_share = max(
        budget.cost(sample, body_tokens) / body_tokens, len(sample) / (capacity or NO_LIMIT)
    )
    needed_share = _CALLS_BETWEEN_CUTS * sample_share / model_calls
    return min(max(needed_share, _MIN_FREE_SHARE), _MAX_FREE_SHARE)


class MessageDigests:
    """The digests of a conversation's messages, which tie a cut to the messages that it covers.

    A digest is computed from a message's content, because its id may differ on every call.
    """

    def __init__(self, messages: Messages) -> None:
        self._messages = messages

    @cached_property
    def all(self) -> list[str]:
        """The digest of every message, by position."""
        return [self._message_digest(position) for position in range(len(self._messages))]

    def remap(self, cut: Cut) -> Cut:
        """Map a saved cut onto the current messages.

        Each section moves to the current position of its messages, or is discarded if they have
        changed. The boundary is reset if the message before it has changed.
        """
        sections: list[Section] = []
        for section in cut.sections:
            if moved := self._find_section(section, sections[-1].stop if sections else 0):
                sections.append(moved)
        is_boundary_valid = cut.boundary_digest == self._boundary_digest(cut.boundary)
        boundary = cut.boundary if is_boundary_valid else Boundary()
        return replace(cut, boundary=boundary, sections=tuple(sections))

    def add_to(self, cut: Cut) -> Cut:
        """Return `cut` with the digests that `remap` needs on the next call."""
        sections = tuple(
            replace(
                section, digest=section.digest or self._span_digest(section.start, section.stop)
            )
            for section in cut.sections
        )
        return replace(cut, sections=sections, boundary_digest=self._boundary_digest(cut.boundary))

    def _find_section(self, section: Section, search_from: int) -> Section | None:
        length = section.stop - section.start
        for start in range(search_from, len(self.all) - length + 1):
            # Checking the first message alone avoids hashing a whole span at most positions.
            if not section.digest.startswith(self.all[start]):
                continue
            if section.digest == self._span_digest(start, start + length):
                return replace(section, start=start, stop=start + length)
        return None

    def _boundary_digest(self, boundary: Boundary) -> str:
        if 0 < boundary.position <= len(self._messages):
            return self._message_digest(boundary.position - 1)
        return ""

    def _message_digest(self, position: int) -> str:
        message = self._messages[position]
        return _digest([transcribe(message) or message.text])

    def _span_digest(self, start: int, stop: int) -> str:
        """Return the digest of the span's first message, followed by that of the whole span."""
        return self.all[start] + _digest(self.all[start:stop])


class RecentCuts:
    """An in-memory cache of cuts, for conversations that have no storage of their own.

    The key is a digest of every message that the cut covers, so a caller can only find a summary
    if it already has all of the summarized messages.

    Args:
        cache: Where to keep the cuts. A hive passes one of size `MAX_RECENT_CUTS` that is cleared
            when a user is erased. A copied or pickled cache starts empty.
    """

    def __init__(self, cache: Cache[bytes, Cut] | None = None) -> None:
        self._cache: Cache[bytes, Cut] = Cache(MAX_RECENT_CUTS) if cache is None else cache

    def get(self, digests: MessageDigests) -> Cut:
        """Return the cut that covers the longest prefix of the messages, or the default cut."""
        for key in reversed(_prefix_keys(digests.all)):
            if (cut := self._cache.get(key)) is not None:
                return cut
        return Cut()

    def put(self, cut: Cut, digests: MessageDigests) -> None:
        """Cache a cut, unless it covers no messages."""
        if stop := max([cut.boundary.position, *(section.stop for section in cut.sections)]):
            self._cache.put(_prefix_keys(digests.all[:stop])[-1], cut)


def _digest(texts: Iterable[str]) -> str:
    return blake2b(to_stored("".join(texts)), digest_size=10).hexdigest()


def _prefix_keys(digests: list[str]) -> list[bytes]:
    """Return a cache key for each prefix of the messages, shortest first."""
    running_hash = blake2b(digest_size=16)
    keys = []
    for digest in digests:
        running_hash.update(digest.encode())
        keys.append(running_hash.digest())
    return keys
