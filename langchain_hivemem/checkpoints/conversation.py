"""Reading the conversation in a checkpoint, whichever kind of channel holds it.

A summarizer replaces messages with its summary, and the checkpoint before that step still has them.
They are found there when asked for, so saving does no work for it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import islice, takewhile
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from langchain_hivemem.checkpoints import lookback
from langchain_hivemem.checkpoints.lookback import DatedMessage
from langchain_hivemem.checkpoints.storage import transcripts, values
from langchain_hivemem.checkpoints.storage.codec import Undecodable
from langchain_hivemem.checkpoints.storage.items import unpack_numbers
from langchain_hivemem.checkpoints.storage.thread import StoredCheckpoint, Thread, delta_history
from langchain_hivemem.compat.checkpoints import has_failed, has_next_step
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import (
    as_message,
    is_replayed,
    is_summary,
    is_system,
    starts_turn,
)


class _Kind(Enum):
    QUESTION = auto()
    SYSTEM = auto()
    SUMMARY = auto()
    REPLAYED = auto()
    REMOVAL = auto()
    REMOVAL_OF_ALL = auto()
    OTHER = auto()


@dataclass(frozen=True)
class _Replacement:
    """The messages that one summary replaced."""

    numbers: list[int]
    place: int
    """How many messages had aged out by then."""
    checkpoint_id: str
    """The last checkpoint that held them."""


@dataclass(frozen=True)
class ThreadConversation:
    thread: Thread
    saved: StoredCheckpoint
    key: str
    clock: Clock

    def current(self) -> list[DatedMessage]:
        """Return the messages of the checkpoint's state."""
        return self.entries(self._state(self.saved, whole=True))

    def own(self, *, since: int | None = None) -> list[DatedMessage]:
        """Return the messages that began in the thread, also if aged out or summarized since.

        With `since`, most turns that ended before then are left out.
        """
        return self.entries(self._own(since))

    def numbers(self) -> list[int]:
        """Return the items of `own`, or none if the key holds something else than messages."""
        try:
            return self._own(None)
        except ArgumentError:
            return []

    def entries(self, numbers: Sequence[int]) -> list[DatedMessage]:
        return list(map(self._entry, numbers, self.thread.items.load(numbers)))

    @cached_property
    def aged_out(self) -> list[int]:
        return self._aged_out(self.saved)

    def has_next_step(self) -> bool:
        def load(name: str) -> Any:
            reference = self.saved.channels[name]  # A `Send` may hold the whole conversation.
            return values.has_tag(reference, values.LIST) or self.thread.load(reference)

        return has_next_step(self.saved.channels, load)

    def is_waiting(self) -> bool:
        """Say whether a run is under way or paused, and has not failed."""
        if not self.has_next_step():
            return False
        writes = self.thread.writes(self.saved.namespace, [self.saved.id])[self.saved.id]
        return not has_failed(write.channel for write in writes)

    def past(self) -> list[int]:
        """Return the items that have left the state by age or by a summary, in their order."""
        try:
            return self._past(self._state(self.saved), None)
        except ArgumentError:
            return self.aged_out

    def _own(self, since: int | None) -> list[int]:
        state = self._state(self.saved)
        present = set(state)
        past = [number for number in self._past(state, since) if number not in present]
        if since is not None:
            past = self._from_turn_at(past, since)
        kinds = self._kinds(past + state)
        # A summary stands in for what it replaced only where that is lost.
        hidden = (_Kind.REPLAYED, _Kind.SUMMARY) if self._has_past(past) else (_Kind.REPLAYED,)
        past, state = ([n for n in part if kinds[n] not in hidden] for part in (past, state))
        head = list(takewhile(lambda number: kinds[number] is _Kind.SYSTEM, state))
        return head + past + state[len(head) :]

    def _has_past(self, past: list[int]) -> bool:
        kinds = self._kinds(past).values()
        return bool(self.thread.row.replay) or any(kind is not _Kind.SUMMARY for kind in kinds)

    def _from_turn_at(self, past: list[int], since: int) -> list[int]:
        """Return `past` from the last turn that began before `since`, which may end after it."""
        times = self.thread.items.labels.times
        start = next((at for at, n in enumerate(past) if times[n] >= since), len(past)) - 1
        while start > 0 and self._kinds([past[start]])[past[start]] is not _Kind.QUESTION:
            start -= 1
        return past[max(start, 0) :]

    def _past(self, state: list[int], since: int | None) -> list[int]:
        labels, aged = self.thread.items.labels, self.aged_out
        recent = aged if since is None else self._from_turn_at(aged, since)
        summaries = [(summary, self.saved.id) for summary in self._summaries(recent + state)]
        seen, found = set(aged), []
        while summaries:
            summary, holder_id = summaries.pop()
            if step := self._replacement(summary, holder_id):
                # A worker of format 1 prunes without keeping them.
                numbers = [n for n in step.numbers if n not in seen and labels.digests[n]]
                seen.update(numbers)
                found.append((step.place, summary, numbers))
                if since is None or labels.times[summary] >= since:
                    summaries += [(n, step.checkpoint_id) for n in self._summaries(numbers)]
        past = list(aged)
        for place, _, numbers in sorted(found, reverse=True):
            past[place:place] = numbers
        return list(dict.fromkeys(past))

    def _replacement(self, summary: int, holder_id: str) -> _Replacement | None:
        """Return what a summary replaced, given a checkpoint that holds it."""
        items = self.thread.items
        known, digest = items.cache.replacements, items.labels.digests[summary]
        if digest not in known:
            holder = self.thread.checkpoint(self.saved.namespace, holder_id)
            known[digest] = holder and self._find_replacement(summary, holder)
        found: _Replacement | None = known[digest]
        return found

    def _find_replacement(self, summary: int, holder: StoredCheckpoint) -> _Replacement | None:
        line, ancestors = [holder], self.thread.ancestors(holder)

        def is_earlier(saved: StoredCheckpoint) -> bool:
            return summary not in self._state(saved) and summary not in self._aged_out(saved)

        # Rebuilding a delta channel is slow, so the search doubles its reach and then bisects.
        while more := list(islice(ancestors, len(line))):
            line += more
            if is_earlier(line[-1]):
                break
        else:
            return None
        depth = bisect_left(line, True, lo=len(line) - len(more), key=is_earlier)
        before, after = line[depth], self._state(line[depth - 1])
        if summary not in after:
            return None
        names = self.thread.items.labels.names
        kept = {names[number] or number for number in after}
        numbers = [n for n in self._state(before) if (names[n] or n) not in kept]
        aged = self._aged_out(line[depth - 1])
        return _Replacement(numbers, len(aged), before.id)

    def _state(self, saved: StoredCheckpoint, *, whole: bool = False) -> list[int]:
        """Return a checkpoint's messages. Unless `whole`, the replay may be left out."""
        skipped = range(0) if whole else self.thread.row.replay
        if self.key in saved.channels:
            return self._listed(saved.channels[self.key], skipped)
        if self.key not in self.thread.header(saved)[0]["channel_versions"]:
            return []
        # A delta channel. Its writes are folded as the reducers for messages do.
        history = delta_history(self.thread, saved, [self.key])[self.key]
        updates = [history.snapshot] if history.snapshot is not None else []
        folded: dict[object, int] = {}
        names = self.thread.items.labels.names
        for update in updates + [write.value for write in history.writes]:
            if values.has_tag(update, values.OVERWRITE, values.MAPPING):
                folded.clear()
            kinds = self._kinds(numbers := self._listed(update, skipped))
            for number in numbers:
                if kinds[number] is _Kind.REMOVAL_OF_ALL:
                    folded.clear()
                elif kinds[number] is _Kind.REMOVAL:
                    folded.pop(names[number], None)
                else:
                    folded[names[number] or object()] = number
        return list(folded.values())

    def _listed(self, reference: values.Reference, skipped: range) -> list[int]:
        if not values.has_tag(reference, values.TRANSCRIPT):
            return values.listed_messages(reference, self.thread.items, skipped)
        _, transcript_id, head = reference
        transcript = transcripts.read(self.thread, self.saved.namespace, transcript_id)
        if transcript is None:
            raise Undecodable(f"transcript {transcript_id} is missing")
        return [number for number in transcript.numbers[:head] if number not in skipped]

    def _aged_out(self, saved: StoredCheckpoint) -> list[int]:
        return unpack_numbers(saved.aged_out or [0], self.thread.items, self.thread.row.replay)

    def _summaries(self, numbers: list[int]) -> list[int]:
        return [number for number, kind in self._kinds(numbers).items() if kind is _Kind.SUMMARY]

    def _kinds(self, numbers: Sequence[int]) -> dict[int, _Kind]:
        """Say what each message is. It is loaded for that only once."""
        items = self.thread.items
        digests, known = items.digests(numbers), items.cache.kinds
        if new := {d: n for d, n in zip(digests, numbers, strict=True) if d not in known}:
            messages = map(self._message, items.load(list(new.values())))
            known.update(dict(zip(new, map(_kind_of, messages), strict=True)))
        return dict(zip(numbers, map(known.__getitem__, digests), strict=True))

    def _entry(self, number: int, value: Any) -> DatedMessage:
        message, labels = self._message(value), self.thread.items.labels
        name = labels.names[number]
        # An edit keeps the time of the original. An id that was used before it aged out is no edit.
        is_reused = bool(name) and self._aged_by_name.get(name, number) < number
        stored_at = (labels.times if is_reused else labels.first_times)[number]
        identity = (name or labels.digests[number]) + stored_at.to_bytes(8, signed=True)
        return DatedMessage(
            message, number, lookback.time_of(message, stored_at, self.clock), identity
        )

    @cached_property
    def _aged_by_name(self) -> dict[bytes, int]:
        names = self.thread.items.labels.names
        return {names[number]: number for number in reversed(self.aged_out)}

    def _message(self, value: Any) -> BaseMessage:
        try:
            return as_message(value, "it")
        except ArgumentError:
            raise ArgumentError(
                f"{self.key!r} in thread {self.thread.row.thread_id!r} holds a "
                f"{type(value).__name__} that is not a message; set messages_key to the state's "
                "list of messages"
            ) from None


def _kind_of(message: BaseMessage) -> _Kind:
    if isinstance(message, RemoveMessage):
        return _Kind.REMOVAL_OF_ALL if message.id == REMOVE_ALL_MESSAGES else _Kind.REMOVAL
    if is_replayed(message):
        return _Kind.REPLAYED
    if is_summary(message):
        return _Kind.SUMMARY
    if is_system(message):
        return _Kind.SYSTEM
    return _Kind.QUESTION if starts_turn(message) else _Kind.OTHER
