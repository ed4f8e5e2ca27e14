"""The rules of lookback, as pure functions.

`aged_out` chooses the turns that an existing thread stops showing, and `replay` chooses the turns
that a new thread starts with.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import accumulate, islice, takewhile
from operator import attrgetter

from langchain_core.messages import BaseMessage

from langchain_hivemem.core.clock import Clock
from langchain_hivemem.messages.repair import repair, without_bound_reasoning, without_response_id
from langchain_hivemem.messages.turns import (
    REPLAYED_FROM_KEY,
    REPLAYED_ID_PREFIX,
    is_replayed,
    is_summary,
    is_system,
    split_turns,
)

WAITING_RESULT = (
    "[This call is waiting in another conversation, for approval or for its result. "
    "Its outcome is unknown here, so do not make it again unless asked to.]"
)
"""The result that a replay gives to a tool call that has not finished."""


@dataclass(frozen=True)
class DatedMessage:
    """A message of a thread's conversation."""

    message: BaseMessage
    number: int
    """Its item number in the thread."""
    time: int
    """When it was first stored. For a replayed message, that was in its original thread."""
    identity: bytes
    """Stays the same when the message is edited, and when its thread is copied."""


@dataclass(frozen=True)
class ReplaySource:
    """An earlier thread, and the messages that originated in it."""

    thread_id: str
    entries: list[DatedMessage]
    is_waiting: bool = False
    """Its last run is in progress or paused."""


@dataclass(frozen=True)
class _ChosenTurn:
    source: ReplaySource
    entries: list[DatedMessage]
    sort_key: tuple[int, int, int]


def aged_out(entries: Sequence[DatedMessage], start: int) -> list[DatedMessage]:
    """Return the messages of turns that ended before `start`, except leading system messages."""
    instructions = {id(entry) for entry in _leading_system_messages(entries)}
    return [
        entry
        for turn in _split_turns([entry for entry in entries if id(entry) not in instructions])
        if _end_time(turn) < start
        for entry in turn
    ]


def replay(sources: Sequence[ReplaySource], start: int, clock: Clock) -> list[BaseMessage]:
    """Return copies of the turns that ended at or after `start`, oldest first.

    `sources` must have the most recently used thread first. After `copy_thread` a turn is in two
    threads, and the version in the first source is used.
    """
    chosen: dict[bytes, _ChosenTurn] = {}
    for rank, source in enumerate(sources):
        turns = shareable_turns(source.entries)
        # The running maximum keeps a thread's turns in order even if its clock went backwards.
        end_times = accumulate(map(_end_time, turns), max)
        for position, (turn, end_time) in enumerate(zip(turns, end_times, strict=True)):
            if _end_time(turn) >= start and turn[0].identity not in chosen:
                chosen[turn[0].identity] = _ChosenTurn(source, turn, (end_time, -rank, position))
    return [
        message
        for turn in sorted(chosen.values(), key=attrgetter("sort_key"))
        for message in _copy_turn(turn.entries, turn.source, clock)
    ]


def shareable_turns(entries: Sequence[DatedMessage]) -> list[list[DatedMessage]]:
    """Split a thread's history into turns, without its system messages and summaries."""
    return _split_turns([entry for entry in entries if _is_replayable(entry.message)])


def copy_ids(turn: Sequence[DatedMessage]) -> set[str]:
    """Return every id that a replayed copy of the turn's messages can have."""
    # A replay adds a result for each call that has none, and may add an opening and a closing.
    calls = sum(len(getattr(entry.message, "tool_calls", ())) for entry in turn)
    return {_copy_id(turn, position) for position in range(2 * (len(turn) + calls + 1))}


def is_copy_id(message_id: str) -> bool:
    return message_id.startswith(REPLAYED_ID_PREFIX)


def _copy_id(turn: Sequence[DatedMessage], position: int) -> str:
    # The copy needs a new id, or a run that reuses the original's id would overwrite it. The id
    # must also be the same on each read.
    digest = blake2b(turn[0].identity + position.to_bytes(4), digest_size=12)
    return REPLAYED_ID_PREFIX + digest.hexdigest()


def _copy_turn(
    turn: list[DatedMessage], source: ReplaySource, clock: Clock
) -> Iterator[BaseMessage]:
    """Yield a turn's messages with new ids and their origin, repaired for the model's provider."""
    times = {id(entry.message): entry.time for entry in turn}
    repaired = repair([entry.message for entry in turn], closed=True)
    if source.is_waiting and turn[-1] is _last_replayable(source):
        last_call = max(
            (n for n, message in enumerate(repaired) if message.type == "ai"), default=0
        )
        # `repair` has added error results, which would make the model repeat the calls.
        waiting = {"content": WAITING_RESULT, "status": "success"}
        repaired[last_call + 1 :] = [
            message if id(message) in times else message.model_copy(update=waiting)
            for message in repaired[last_call + 1 :]
        ]
    # Claude rejects a thinking block if the messages before it have changed, as they have here.
    # OpenAI would continue the source's chat from a response id.
    copies = map(without_response_id, without_bound_reasoning(repaired))
    for position, (original, message) in enumerate(zip(repaired, copies, strict=True)):
        time = clock.moment(times.get(id(original), _end_time(turn))).isoformat()
        origin = {REPLAYED_FROM_KEY: {"thread_id": source.thread_id, "at": time}}
        yield message.model_copy(
            update={
                "id": _copy_id(turn, position),
                "response_metadata": message.response_metadata | origin,
            }
        )


def _leading_system_messages(entries: Iterable[DatedMessage]) -> Iterator[DatedMessage]:
    """Yield the system messages that a thread began with. They come after its replayed turns."""
    not_replayed = (entry for entry in entries if not is_replayed(entry.message))
    return takewhile(lambda entry: is_system(entry.message), not_replayed)


def _split_turns(entries: Sequence[DatedMessage]) -> list[list[DatedMessage]]:
    remaining = iter(entries)
    turns = split_turns(entry.message for entry in entries)
    return [list(islice(remaining, len(turn))) for turn in turns]


def _end_time(turn: list[DatedMessage]) -> int:
    # A system message at the end of a turn was added by the next run, so its time is ignored.
    return next((entry for entry in reversed(turn) if not is_system(entry.message)), turn[-1]).time


def _last_replayable(source: ReplaySource) -> DatedMessage:
    return next(entry for entry in reversed(source.entries) if _is_replayable(entry.message))


def _is_replayable(message: BaseMessage) -> bool:
    return not is_system(message) and not is_summary(message)
