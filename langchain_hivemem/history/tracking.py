"""Finding a cut again in messages that may have been edited, removed, trimmed or forked since."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from hashlib import blake2b

from langchain_hivemem.history.conversation import Messages
from langchain_hivemem.history.cuts import Cut
from langchain_hivemem.history.shrinking import Edge
from langchain_hivemem.history.summaries import Section, transcribed
from langchain_hivemem.utils.text import to_stored

_REMEMBERED_CUTS = 1024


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

    def sealed(self, cut: Cut) -> Cut:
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
    """Cuts of conversations that nothing stores, each under a digest of all that it covers.

    So a cut is found only by a caller who already has every message of its summary.
    """

    def __init__(self) -> None:
        self._cuts: OrderedDict[bytes, Cut] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RecentCuts, ()  # A lock cannot be copied or pickled, and a window can.

    def find(self, digests: Digests) -> Cut:
        keys = _prefixes(digests.all)
        with self._lock:
            return next((self._cuts[key] for key in reversed(keys) if key in self._cuts), Cut())

    def keep(self, cut: Cut, digests: Digests) -> None:
        if stop := max([cut.edge.position, *(each.stop for each in cut.sections)]):
            key = _prefixes(digests.all[:stop])[-1]
            with self._lock:
                self._cuts[key] = cut
                self._cuts.move_to_end(key)
                if len(self._cuts) > _REMEMBERED_CUTS:
                    self._cuts.popitem(last=False)


def _digest(texts: Iterable[str]) -> str:
    return blake2b(to_stored("".join(texts)), digest_size=10).hexdigest()


def _prefixes(digests: list[str]) -> list[bytes]:
    running, keys = blake2b(digest_size=16), []
    for digest in digests:
        running.update(digest.encode())
        keys.append(running.digest())
    return keys
