"""Reading the conversation in a checkpoint, whichever kind of channel holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage, convert_to_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from langchain_hivemem.checkpoints import lookback
from langchain_hivemem.checkpoints.lookback import DatedMessage
from langchain_hivemem.checkpoints.storage import deltas, transcripts, values
from langchain_hivemem.checkpoints.storage.items import unpack_numbers
from langchain_hivemem.checkpoints.storage.thread import StoredCheckpoint, Thread
from langchain_hivemem.conventions.clock import Clock
from langchain_hivemem.errors import ArgumentError


@dataclass(frozen=True)
class ThreadConversation:
    thread: Thread
    saved: StoredCheckpoint
    key: str
    clock: Clock

    def current(self) -> list[DatedMessage]:
        """Return the messages of the checkpoint's state."""
        if self.key in self.saved.channels:
            return self.entries(self._numbers(self.saved.channels[self.key]))
        if self.key not in self.thread.header(self.saved)[0]["channel_versions"]:
            return []
        return self._rebuilt()

    @cached_property
    def aged_out(self) -> list[int]:
        return unpack_numbers(self.saved.aged_out or [0], self.thread.items)

    def own(self, *, since: int | None = None) -> list[DatedMessage]:
        """Return the messages that began in the thread, with those that have aged out.

        With `since`, the aged-out ones are not read if all are older than that.
        """
        current, labels = self.current(), self.thread.items.labels
        present = {entry.number for entry in current}
        numbers = [n for n in dict.fromkeys(self.aged_out) if n not in present]
        if since is not None and all(labels.times[number] < since for number in numbers):
            numbers = []
        own = [entry for entry in current if not lookback.is_replayed(entry.message)]
        head = len(lookback.instructions(own))
        aged = [entry for entry in self.entries(numbers) if not lookback.is_replayed(entry.message)]
        return own[:head] + aged + own[head:]

    def numbers(self) -> list[int]:
        """Return the items of `own`, or none if the key holds something else than messages."""
        try:
            return [entry.number for entry in self.own()]
        except ArgumentError:
            return []

    def _rebuilt(self) -> list[DatedMessage]:
        """Fold a delta channel's writes as the reducers for messages do."""
        history = deltas.histories(self.thread, self.saved, [self.key])[self.key]
        updates = [history.snapshot] if history.snapshot is not None else []
        folded: dict[object, DatedMessage] = {}
        for update in updates + [write.value for write in history.writes]:
            if values.has_tag(update, values.OVERWRITE, values.MAPPING):
                folded.clear()
            for entry in self.entries(self._numbers(update)):
                if not isinstance(entry.message, RemoveMessage):
                    folded[entry.message.id or object()] = entry
                elif entry.message.id == REMOVE_ALL_MESSAGES:
                    folded.clear()
                else:
                    folded.pop(entry.message.id, None)
        return list(folded.values())

    def _numbers(self, reference: values.Reference) -> list[int]:
        if not values.has_tag(reference, values.TRANSCRIPT):
            return values.listed_messages(reference, self.thread.items)
        _, transcript_id, head = reference
        transcript = transcripts.read(self.thread, self.saved.namespace, transcript_id)
        if transcript is None:
            raise LookupError(f"transcript {transcript_id} is missing")
        return transcript.numbers[:head]

    def entries(self, numbers: Sequence[int]) -> list[DatedMessage]:
        return list(map(self._entry, numbers, self.thread.items.load(numbers)))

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
        if isinstance(value, BaseMessage):
            return value
        try:
            return convert_to_messages([value])[0]
        except (ValueError, NotImplementedError, TypeError):
            raise ArgumentError(
                f"{self.key!r} in thread {self.thread.row.thread_id!r} holds a "
                f"{type(value).__name__} that is no message; set messages_key to the state's "
                "list of messages"
            ) from None
