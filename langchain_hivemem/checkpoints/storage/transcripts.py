"""Stored transcripts, for LangGraph's `TranscriptChannel`: lists of items that only grow.

A checkpoint holds a transcript's id, and how many of its entries it has seen.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.base import TranscriptConflictError

from langchain_hivemem.checkpoints.storage import queries
from langchain_hivemem.checkpoints.storage.codec import id_of
from langchain_hivemem.checkpoints.storage.items import (
    Packed,
    pack_numbers,
    pieces_of,
    unpack_numbers,
)
from langchain_hivemem.checkpoints.storage.thread import StoredCheckpoint, Thread
from langchain_hivemem.checkpoints.storage.values import TRANSCRIPT, Reference, has_tag
from langchain_hivemem.compat.checkpoints import (
    TranscriptEntries,
    TranscriptEntry,
    TranscriptRef,
    TranscriptWrite,
)
from langchain_hivemem.errors import ArgumentError, HiveMemError


@dataclass(frozen=True)
class Transcript:
    numbers: list[int]
    """Every entry, with those that a fork shares with its parent."""
    fork: list[Any] | None
    """The parent's id, and how many entries are shared."""
    other_ids: dict[str, str]
    """By position, the ids of the entries that are not filed under their value's own."""


def read(thread: Thread, namespace: str, transcript_id: str) -> Transcript | None:
    body = queries.transcript(thread.tx, thread.row.id, namespace, transcript_id)
    if body is None:
        return None
    packed, fork, other_ids = thread.codec.unseal(body)
    return Transcript(unpack_numbers(packed, thread.items), fork, other_ids)


def up_to(transcript: Transcript, head: int) -> Transcript:
    other_ids = {seq: id_ for seq, id_ in transcript.other_ids.items() if int(seq) <= head}
    return Transcript(transcript.numbers[:head], transcript.fork, other_ids)


def save(thread: Thread, namespace: str, transcript_id: str, transcript: Transcript) -> Packed:
    packed = pack_numbers(transcript.numbers, thread.items)
    body = thread.codec.seal([packed, transcript.fork, transcript.other_ids])
    queries.save_transcript(thread.tx, thread.row.id, namespace, transcript_id, body)
    return packed


class Conflict(HiveMemError, TranscriptConflictError):
    """Another run appended first. LangGraph answers by forking the transcript."""


def entries_of(thread: Thread | None, namespace: str, ref: TranscriptRef) -> TranscriptEntries:
    stored = thread and read(thread, namespace, ref.transcript_id)
    if not thread or not stored or not 0 <= ref.head <= len(stored.numbers):
        raise ArgumentError(f"transcript {ref.transcript_id} has no entries up to {ref.head}")
    loaded = thread.items.load(stored.numbers[: ref.head])
    entries = [
        TranscriptEntry(seq, stored.other_ids.get(str(seq)) or str(id_of(value)), value)
        for seq, value in enumerate(loaded, 1)
    ]
    own_entries = len(stored.numbers) > (stored.fork[1] if stored.fork else 0)
    return TranscriptEntries(
        ref.transcript_id, entries, own_entries and len(stored.numbers) > ref.head
    )


def store(
    thread: Thread,
    namespace: str,
    checkpoint_id: str,
    parent: StoredCheckpoint | None,
    values: Mapping[str, Any],
    changed: Collection[str],
) -> dict[str, Reference]:
    """Store the transcripts among a checkpoint's values, and return their references."""
    writes = {
        channel: value if isinstance(value, TranscriptWrite) else _carried(value)
        for channel, value in values.items()
    }
    references = {name: [TRANSCRIPT, w.transcript_id, w.head] for name, w in writes.items()}
    if again := thread.checkpoint(namespace, checkpoint_id):
        for channel, write in writes.items():
            _require(again.channels.get(channel) == references[channel], write, "its pointer moved")
            _check_repeated(thread, namespace, write)
        return references
    inherited = parent.channels.values() if parent else ()
    heads = dict(ref[1:] for ref in inherited if has_tag(ref, TRANSCRIPT))
    grown: dict[str, Transcript | None] = {}
    for channel, write in writes.items():
        _require(write.transcript_id not in grown, write, "one checkpoint writes it twice")
        grown[write.transcript_id] = _grown(thread, namespace, write, heads, channel in changed)
    for transcript_id, transcript in grown.items():
        if transcript:
            save(thread, namespace, transcript_id, transcript)
    return references


def _carried(ref: TranscriptRef) -> TranscriptWrite:
    return TranscriptWrite(ref.transcript_id, ref.head, ref.head)


def _grown(
    thread: Thread, namespace: str, write: TranscriptWrite, heads: dict[str, int], changed: bool
) -> Transcript | None:
    """Return the transcript after a write, or None if the write leaves it as it is."""
    seqs = [entry.seq for entry in write.entries]
    in_order = write.head >= write.base and seqs == list(range(write.base + 1, write.head + 1))
    _require(in_order, write, f"its entries are not {write.base + 1} to {write.head}")
    named = all(isinstance(e.message_id, str) and e.message_id for e in write.entries)
    _require(named, write, "an entry has no message_id")
    fork: list[Any] = [write.parent_transcript_id, write.fork_seq]
    _require(fork.count(None) != 1, write, "a fork needs both its parent and its fork_seq")
    stored = read(thread, namespace, write.transcript_id)
    if stored is None:
        _require(changed, write, "it is not stored, and its channel has no new version")
        return _appended(thread, _beginning(thread, namespace, write, heads), write)
    _require(fork in ([None, None], stored.fork), write, "it was forked elsewhere")
    if not changed:
        held = not seqs and 0 <= write.head <= len(stored.numbers)
        _require(held, write, "it has new entries, and its channel has no new version")
        return None
    on_parent = heads.get(write.transcript_id) == write.base
    _require(on_parent, write, f"the parent checkpoint does not point at entry {write.base}")
    if seqs and len(stored.numbers) > write.base:
        raise Conflict(f"transcript {write.transcript_id} has entry {seqs[0]} already")
    return _appended(thread, stored, write) if seqs else None


def _beginning(
    thread: Thread, namespace: str, write: TranscriptWrite, heads: dict[str, int]
) -> Transcript:
    _require(write.base == (write.fork_seq or 0), write, "its base is not where it begins")
    if (parent_id := write.parent_transcript_id) is None:
        return Transcript([], None, {})
    parent = read(thread, namespace, parent_id)
    if parent is None or not 0 <= write.base <= heads.get(parent_id, -1):
        raise _refusal(write, "the parent checkpoint does not hold the entries that it forks from")
    shared = up_to(parent, write.base)
    return Transcript(shared.numbers, [parent_id, write.base], shared.other_ids)


def _appended(thread: Thread, transcript: Transcript, write: TranscriptWrite) -> Transcript:
    numbers = thread.items.numbers(pieces_of([e.value for e in write.entries], thread.codec))
    others = {str(e.seq): e.message_id for e in write.entries if e.message_id != id_of(e.value)}
    return Transcript(transcript.numbers + numbers, transcript.fork, transcript.other_ids | others)


def _check_repeated(thread: Thread, namespace: str, write: TranscriptWrite) -> None:
    stored = entries_of(thread, namespace, TranscriptRef(write.transcript_id, write.head))
    ids = {entry.seq: entry.message_id for entry in stored.entries}
    if any(ids.get(entry.seq) != entry.message_id for entry in write.entries):
        raise Conflict(f"transcript {write.transcript_id} holds other entries for this checkpoint")


def _require(condition: bool, write: TranscriptWrite, fault: str) -> None:
    if not condition:
        raise _refusal(write, fault)


def _refusal(write: TranscriptWrite, fault: str) -> ArgumentError:
    return ArgumentError(f"cannot store transcript {write.transcript_id}: {fault}")
