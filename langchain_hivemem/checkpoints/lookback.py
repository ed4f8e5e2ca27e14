"""The rules of lookback: which turns a thread still shows, and which a new one is given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import accumulate, islice, takewhile

from langchain_core.messages import BaseMessage

from langchain_hivemem.core.clock import Clock
from langchain_hivemem.messages.repair import repair, without_bound_reasoning
from langchain_hivemem.messages.turns import (
    REPLAYED_FROM_KEY,
    REPLAYED_ID_PREFIX,
    is_replayed,
    is_summary,
    is_system,
    original_time,
    split_turns,
)

WAITING = (
    "[This call is waiting in another conversation, for approval or for its result. "
    "Its outcome is unknown here, so do not make it again unless asked to.]"
)


@dataclass(frozen=True)
class DatedMessage:
    """A message of a thread's conversation."""

    message: BaseMessage
    number: int
    time: int
    identity: bytes
    """Identifies the message across its edits, and across copies of its thread."""


@dataclass(frozen=True)
class Source:
    """An earlier thread, and the messages that began in it."""

    thread_id: str
    entries: list[DatedMessage]
    is_waiting: bool = False
    """Its last run has not ended."""


def time_of(message: BaseMessage, stored_at: int, clock: Clock) -> int:
    """Return when a message was first said, which for a replayed one was in another thread."""
    at = original_time(message)
    return stored_at if at is None else clock.stamp(at)


def instructions(entries: Iterable[DatedMessage]) -> list[DatedMessage]:
    """Return a thread's leading system messages. They follow the turns that it was given."""
    own = (entry for entry in entries if not is_replayed(entry.message))
    return list(takewhile(lambda entry: is_system(entry.message), own))


def aged_out(entries: Sequence[DatedMessage], start: int) -> list[DatedMessage]:
    """Return the messages of the turns that ended before `start`, but for the instructions."""
    staying = {id(entry) for entry in instructions(entries)}
    return [
        entry
        for turn in _turns([entry for entry in entries if id(entry) not in staying])
        if _end_of(turn) < start
        for entry in turn
    ]


def replay(sources: Sequence[Source], start: int, clock: Clock) -> list[BaseMessage]:
    """Return copies of the turns that ended since `start`, oldest first.

    `sources` come with the one that was used last first. Its version wins where a turn is in two
    threads, which is so after `copy_thread`.
    """
    found: dict[bytes, tuple[tuple[int, int, int], Source, list[DatedMessage]]] = {}
    for rank, source in enumerate(sources):
        turns = _turns([entry for entry in source.entries if _is_replayable(entry.message)])
        # The running maximum keeps a thread's turns in their order, whatever its clock did.
        ends = accumulate(map(_end_of, turns), max)
        for place, (turn, end) in enumerate(zip(turns, ends, strict=True)):
            if _end_of(turn) >= start:
                found.setdefault(turn[0].identity, ((end, -rank, place), source, turn))
    return [
        message
        for _, source, turn in sorted(found.values(), key=lambda dated: dated[0])
        for message in _copies(turn, source, clock)
    ]


def _copies(turn: list[DatedMessage], source: Source, clock: Clock) -> Iterable[BaseMessage]:
    times = {id(entry.message): entry.time for entry in turn}
    repaired = repair([entry.message for entry in turn], closed=True)
    if source.is_waiting and turn[-1] is next(
        entry for entry in reversed(source.entries) if _is_replayable(entry.message)
    ):
        last_call = max((at for at, m in enumerate(repaired) if m.type == "ai"), default=0)
        waiting = {"content": WAITING, "status": "success"}  # An error invites a second try.
        repaired[last_call + 1 :] = [
            message if id(message) in times else message.model_copy(update=waiting)
            for message in repaired[last_call + 1 :]
        ]
    # In a new thread something else comes before each message, which Claude's thinking rejects.
    copies = without_bound_reasoning(repaired)
    for place, (original, message) in enumerate(zip(repaired, copies, strict=True)):
        at = clock.moment(times.get(id(original), _end_of(turn))).isoformat()
        # A new id, or a run that reuses one would overwrite the copy. It is the same on each read.
        digest = blake2b(turn[0].identity + place.to_bytes(4), digest_size=12).hexdigest()
        origin = {REPLAYED_FROM_KEY: {"thread_id": source.thread_id, "at": at}}
        yield message.model_copy(
            update={
                "id": REPLAYED_ID_PREFIX + digest,
                "response_metadata": message.response_metadata | origin,
            }
        )


def _turns(entries: Sequence[DatedMessage]) -> list[list[DatedMessage]]:
    rest = iter(entries)
    turns = split_turns(entry.message for entry in entries)
    return [list(islice(rest, len(turn))) for turn in turns]


def _end_of(turn: list[DatedMessage]) -> int:
    # A system message at the end of a turn came with the next run, and says nothing of this one.
    return next((e for e in reversed(turn) if not is_system(e.message)), turn[-1]).time


def _is_replayable(message: BaseMessage) -> bool:
    return not is_system(message) and not is_summary(message)
