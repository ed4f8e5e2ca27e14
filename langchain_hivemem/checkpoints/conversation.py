"""Reading the conversation of a checkpoint, whichever kind of channel holds it.

A conversation has *current* messages, which are in the checkpoint's state, and *past* messages,
which lookback has aged out or a summarizer has replaced. Each checkpoint lists its aged-out
messages. Replaced messages are looked up on demand, in the last checkpoint before the summary, so
that saving does no extra work.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice, takewhile
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from langchain_hivemem.checkpoints.lookback import DatedMessage
from langchain_hivemem.compat.checkpoints import has_failed, has_next_step
from langchain_hivemem.conversations.threads import transcripts, values
from langchain_hivemem.conversations.threads.codec import Undecodable
from langchain_hivemem.conversations.threads.thread import StoredCheckpoint, Thread
from langchain_hivemem.core import forgotten
from langchain_hivemem.core.clock import Clock
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import (
    as_message,
    forgotten_flags,
    is_replayed,
    is_summary,
    is_system,
    original_time,
    starts_turn,
)
from langchain_hivemem.utils.concurrency import unlocked_cached_property


class _Kind(Enum):
    TURN_START = auto()
    SYSTEM = auto()
    SUMMARY = auto()
    REPLAYED = auto()
    REMOVE_ONE = auto()
    REMOVE_ALL = auto()
    OTHER = auto()


@dataclass(frozen=True)
class _Replacement:
    """The messages that one summary replaced."""

    numbers: list[int]
    position: int
    """How many messages had aged out by then. The replaced messages come after those."""
    checkpoint_id: str
    """The last checkpoint that held them."""


@dataclass(frozen=True)
class ThreadConversation:
    """The conversation under the state key `key`, as of the checkpoint `saved`."""

    thread: Thread
    saved: StoredCheckpoint
    key: str
    clock: Clock

    def current(self) -> list[DatedMessage]:
        """Return the messages in the checkpoint's state."""
        return self.entries(self._state(self.saved, include_replay=True))

    def history(self, *, since: int | None = None) -> list[DatedMessage]:
        """Return the past and current messages that originated in this thread.

        With `since`, most of the turns that ended before that time are left out.
        """
        return self.entries(self._history(since))

    def numbers(self) -> list[int]:
        """Return the item numbers of `history`. There are none if the key holds other values."""
        try:
            return self._history(since=None)
        except ArgumentError:
            return []

    def without_forgotten(self, entries: list[DatedMessage]) -> list[DatedMessage]:
        """Leave out the forgotten turns from some of `history`."""
        if not self._forgotten:
            return entries
        flags = forgotten_flags((entry.message for entry in entries), self._forgotten)
        return [entry for entry, flag in zip(entries, flags, strict=True) if not flag]

    def remembered_numbers(self) -> list[int]:
        """Return `numbers`, without the forgotten turns."""
        numbers = self.numbers()
        if numbers and self._forgotten:
            return [entry.number for entry in self.without_forgotten(self.entries(numbers))]
        return numbers

    def past_numbers(self) -> list[int]:
        """Return the item numbers of the past messages, in order."""
        try:
            return self._past(self._state(self.saved), since=None)
        except ArgumentError:
            return self._aged_out

    def entries(self, numbers: Sequence[int]) -> list[DatedMessage]:
        """Load messages by their item numbers."""
        return list(map(self._to_entry, numbers, self.thread.items.load(numbers)))

    def has_next_step(self) -> bool:
        """Return whether a node is scheduled to run after the checkpoint."""

        def load(channel: str) -> Any:
            reference = self.saved.channels[channel]
            # A list of `Send`s is never empty, and loading it could load the whole conversation.
            return values.has_tag(reference, values.LIST) or self.thread.load(reference)

        return has_next_step(self.saved.channels, load)

    def is_waiting(self) -> bool:
        """Return whether a run is in progress or paused, and has not failed."""
        if not self.has_next_step():
            return False
        writes = self.thread.writes(self.saved.namespace, [self.saved.id])[self.saved.id]
        return not has_failed(write.channel for write in writes)

    def _history(self, since: int | None) -> list[int]:
        state = self._state(self.saved)
        state_kinds = [*self._kinds(state).values()]
        if not (self._aged_out or _Kind.SUMMARY in state_kinds or _Kind.REPLAYED in state_kinds):
            return state  # This is the usual case, and a search needs it in every turn.
        in_state = set(state)
        past = [number for number in self._past(state, since) if number not in in_state]
        if since is not None:
            past = self._drop_turns_before(past, since)
        kinds = self._kinds(past + state)
        excluded = [_Kind.REPLAYED]
        # A summary is included only if the messages that it replaced are lost.
        if self.thread.row.replay or any(kinds[number] is not _Kind.SUMMARY for number in past):
            excluded.append(_Kind.SUMMARY)
        past = [number for number in past if kinds[number] not in excluded]
        state = [number for number in state if kinds[number] not in excluded]
        instructions = list(takewhile(lambda number: kinds[number] is _Kind.SYSTEM, state))
        return instructions + past + state[len(instructions) :]

    def _drop_turns_before(self, numbers: list[int], since: int) -> list[int]:
        """Drop older turns. The last one that began before `since` stays, as it may end later."""
        times = self.thread.items.index.times
        first_recent = next(
            (position for position, number in enumerate(numbers) if times[number] >= since),
            len(numbers),
        )
        start = first_recent - 1
        while start > 0 and self._kind(numbers[start]) is not _Kind.TURN_START:
            start -= 1
        return numbers[max(start, 0) :]

    def _past(self, state: list[int], since: int | None) -> list[int]:
        """Merge the aged-out messages with those that each summary replaced."""
        index, aged_out = self.thread.items.index, self._aged_out
        recent = aged_out if since is None else self._drop_turns_before(aged_out, since)
        to_expand = [(summary, self.saved.id) for summary in self._summaries(recent + state)]
        seen, insertions = set(aged_out), []
        while to_expand:
            summary, checkpoint_id = to_expand.pop()
            if (replacement := self._replacement(summary, checkpoint_id)) is None:
                continue
            # An item with no digest was pruned. Format 1 did not keep replaced messages.
            numbers = [n for n in replacement.numbers if n not in seen and index.digests[n]]
            seen.update(numbers)
            insertions.append((replacement.position, summary, numbers))
            if since is None or index.times[summary] >= since:
                # A summary can replace an earlier summary.
                to_expand += [(n, replacement.checkpoint_id) for n in self._summaries(numbers)]
        past = list(aged_out)
        for position, _, numbers in sorted(insertions, reverse=True):
            past[position:position] = numbers
        return list(dict.fromkeys(past))

    def _replacement(self, summary: int, checkpoint_id: str) -> _Replacement | None:
        """Return what a summary replaced, given the id of a checkpoint that holds the summary."""
        items = self.thread.items
        cached: dict[bytes, _Replacement | None] = items.cache.replacements
        digest = items.index.digests[summary]
        if digest not in cached:
            saved = self.thread.checkpoint(self.saved.namespace, checkpoint_id)
            cached[digest] = self._find_replacement(summary, saved) if saved else None
        return cached[digest]

    def _find_replacement(self, summary: int, start: StoredCheckpoint) -> _Replacement | None:
        """Find the step that added a summary, and compare the states before and after it."""

        def is_before_summary(saved: StoredCheckpoint) -> bool:
            return summary not in self._state(saved) and summary not in self._aged_out_of(saved)

        # Rebuilding a delta channel is slow, so this doubles the distance and then bisects.
        lineage, ancestors = [start], self.thread.ancestors(start)
        while older := list(islice(ancestors, len(lineage))):
            lineage += older
            if is_before_summary(lineage[-1]):
                break
        else:
            return None
        depth = bisect_left(lineage, True, lo=len(lineage) - len(older), key=is_before_summary)
        before, after = lineage[depth], lineage[depth - 1]
        state_after = self._state(after)
        if summary not in state_after:
            return None
        ids = self.thread.items.index.id_digests
        kept = {ids[number] or number for number in state_after}
        replaced = [number for number in self._state(before) if (ids[number] or number) not in kept]
        return _Replacement(replaced, len(self._aged_out_of(after)), before.id)

    def _state(self, saved: StoredCheckpoint, *, include_replay: bool = False) -> list[int]:
        """Return the messages in a checkpoint's state. By default, the replay may be left out."""
        skipped = range(0) if include_replay else self.thread.row.replay
        if self.key in saved.channels:
            return self._message_numbers(saved.channels[self.key], skipped)
        checkpoint, _ = self.thread.header(saved)
        if self.key not in checkpoint["channel_versions"]:
            return []
        return self._rebuild_delta_channel(saved, skipped)

    def _rebuild_delta_channel(self, saved: StoredCheckpoint, skipped: range) -> list[int]:
        """Apply the channel's writes to its last snapshot, in the way that `add_messages` does."""
        history = self.thread.delta_histories(saved, [self.key])[self.key]
        updates = [] if history.snapshot is None else [history.snapshot]
        updates += [write.value for write in history.writes]
        ids = self.thread.items.index.id_digests
        number_by_id: dict[object, int] = {}
        for update in updates:
            if values.has_tag(update, values.OVERWRITE, values.MAPPING):
                number_by_id.clear()
            numbers = self._message_numbers(update, skipped)
            kinds = self._kinds(numbers)
            for number in numbers:
                if kinds[number] is _Kind.REMOVE_ALL:
                    number_by_id.clear()
                elif kinds[number] is _Kind.REMOVE_ONE:
                    number_by_id.pop(ids[number], None)
                else:  # A message with no id never replaces another.
                    number_by_id[ids[number] or object()] = number
        return list(number_by_id.values())

    def _message_numbers(self, reference: values.Reference, skipped: range) -> list[int]:
        if not values.has_tag(reference, values.TRANSCRIPT):
            return values.message_numbers(reference, self.thread.items, skipped)
        _, transcript_id, head = reference
        transcript = transcripts.read(self.thread, self.saved.namespace, transcript_id)
        if transcript is None:
            raise Undecodable(f"transcript {transcript_id} is missing")
        numbers = [number for number in transcript.numbers[:head] if number not in skipped]
        return self.thread.items.without_removed(numbers)

    @unlocked_cached_property
    def _forgotten(self) -> set[bytes]:
        thread_id = self.thread.row.thread_id
        return forgotten.read(self.thread.tx, [thread_id])[thread_id]

    @unlocked_cached_property
    def _aged_out(self) -> list[int]:
        return self._aged_out_of(self.saved)

    @unlocked_cached_property
    def _first_aged_out_by_id(self) -> dict[bytes, int]:
        ids = self.thread.items.index.id_digests
        return {ids[number]: number for number in reversed(self._aged_out)}

    def _aged_out_of(self, saved: StoredCheckpoint) -> list[int]:
        return self.thread.items.unpack_numbers(saved.aged_out, skipped=self.thread.row.replay)

    def _summaries(self, numbers: list[int]) -> list[int]:
        return [number for number, kind in self._kinds(numbers).items() if kind is _Kind.SUMMARY]

    def _kind(self, number: int) -> _Kind:
        return self._kinds([number])[number]

    def _kinds(self, numbers: Sequence[int]) -> dict[int, _Kind]:
        """Return the kind of each message. Kinds are cached, so a message is loaded only once."""
        items = self.thread.items
        digests, cached = items.digests(numbers), items.cache.kinds
        uncached = {
            digest: number
            for digest, number in zip(digests, numbers, strict=True)
            if digest not in cached
        }
        if uncached:
            messages = map(self._to_message, items.load(list(uncached.values())))
            cached.update(dict(zip(uncached, map(_kind_of, messages), strict=True)))
        return dict(zip(numbers, map(cached.__getitem__, digests), strict=True))

    def _to_entry(self, number: int, value: Any) -> DatedMessage:
        message, index = self._to_message(value), self.thread.items.index
        id_digest = index.id_digests[number]
        # An edit keeps the time of the original. But a message that reuses the id of an aged-out
        # one is a new message.
        reuses_id = bool(id_digest) and self._first_aged_out_by_id.get(id_digest, number) < number
        stored_at = index.times[number] if reuses_id else index.first_times[number]
        identity = (id_digest or index.digests[number]) + stored_at.to_bytes(8, signed=True)
        replayed_from = original_time(message)
        time = stored_at if replayed_from is None else self.clock.stamp(replayed_from)
        return DatedMessage(message, number, time, identity)

    def _to_message(self, value: Any) -> BaseMessage:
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
        return _Kind.REMOVE_ALL if message.id == REMOVE_ALL_MESSAGES else _Kind.REMOVE_ONE
    if is_replayed(message):
        return _Kind.REPLAYED
    if is_summary(message):
        return _Kind.SUMMARY
    if is_system(message):
        return _Kind.SYSTEM
    return _Kind.TURN_START if starts_turn(message) else _Kind.OTHER
