"""What LangGraph's `TranscriptChannel` asks of a saver.

The channel is in beta, and its types and rules are private to LangGraph. So only this module
names them, and it is imported only for a thread that has such a channel.
"""

from collections.abc import Collection, Mapping
from typing import Any

from langgraph.checkpoint.base import TranscriptConflictError
from langgraph.checkpoint.serde.types import (
    _Transcript,
    _TranscriptEntry,
    _TranscriptRef,
    _TranscriptWrite,
)

from langchain_hivemem.checkpoints.storage import transcripts
from langchain_hivemem.checkpoints.storage.items import pieces_of
from langchain_hivemem.checkpoints.storage.plain_messages import id_of
from langchain_hivemem.checkpoints.storage.thread import Saved, Thread
from langchain_hivemem.checkpoints.storage.transcripts import Transcript
from langchain_hivemem.checkpoints.storage.values import TRANSCRIPT, Reference, has_tag
from langchain_hivemem.errors import ArgumentError, HiveMemError


class Conflict(HiveMemError, TranscriptConflictError):
    """Another run appended first. LangGraph answers by forking the transcript."""


def pointer(reference: Reference) -> _TranscriptRef:
    return _TranscriptRef(*reference[1:])


def read(thread: Thread | None, namespace: str, ref: _TranscriptRef) -> _Transcript:
    stored = thread and transcripts.read(thread, namespace, ref.transcript_id)
    if not thread or not stored or not 0 <= ref.head <= len(stored.numbers):
        raise ArgumentError(f"transcript {ref.transcript_id} has no entries up to {ref.head}")
    loaded = thread.items.load(stored.numbers[: ref.head])
    entries = [
        _TranscriptEntry(seq, stored.other_ids.get(str(seq)) or str(id_of(value)), value)
        for seq, value in enumerate(loaded, 1)
    ]
    own_entries = len(stored.numbers) > (stored.fork[1] if stored.fork else 0)
    return _Transcript(ref.transcript_id, entries, own_entries and len(stored.numbers) > ref.head)


def store(
    thread: Thread,
    namespace: str,
    checkpoint_id: str,
    parent: Saved | None,
    values: Mapping[str, Any],
    changed: Collection[str],
) -> dict[str, Reference]:
    """Store the transcripts among a checkpoint's values, and return their references."""
    writes = {
        channel: value if isinstance(value, _TranscriptWrite) else _carried(value)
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
            transcripts.save(thread, namespace, transcript_id, transcript)
    return references


def _carried(ref: _TranscriptRef) -> _TranscriptWrite:
    return _TranscriptWrite(ref.transcript_id, ref.head, ref.head)


def _grown(
    thread: Thread, namespace: str, write: _TranscriptWrite, heads: dict[str, int], changed: bool
) -> Transcript | None:
    """Return the transcript after a write, or None if the write leaves it as it is."""
    seqs = [entry.seq for entry in write.entries]
    in_order = write.head >= write.base and seqs == list(range(write.base + 1, write.head + 1))
    _require(in_order, write, f"its entries are not {write.base + 1} to {write.head}")
    named = all(isinstance(e.message_id, str) and e.message_id for e in write.entries)
    _require(named, write, "an entry has no message_id")
    fork: list[Any] = [write.parent_transcript_id, write.fork_seq]
    _require(fork.count(None) != 1, write, "a fork needs both its parent and its fork_seq")
    stored = transcripts.read(thread, namespace, write.transcript_id)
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
    thread: Thread, namespace: str, write: _TranscriptWrite, heads: dict[str, int]
) -> Transcript:
    _require(write.base == (write.fork_seq or 0), write, "its base is not where it begins")
    if (parent_id := write.parent_transcript_id) is None:
        return Transcript([], None, {})
    parent = transcripts.read(thread, namespace, parent_id)
    if parent is None or not 0 <= write.base <= heads.get(parent_id, -1):
        raise _refusal(write, "the parent checkpoint does not hold the entries that it forks from")
    shared = transcripts.up_to(parent, write.base)
    return Transcript(shared.numbers, [parent_id, write.base], shared.other_ids)


def _appended(thread: Thread, transcript: Transcript, write: _TranscriptWrite) -> Transcript:
    numbers = thread.items.numbers(pieces_of([e.value for e in write.entries], thread.codec))
    others = {str(e.seq): e.message_id for e in write.entries if e.message_id != id_of(e.value)}
    return Transcript(transcript.numbers + numbers, transcript.fork, transcript.other_ids | others)


def _check_repeated(thread: Thread, namespace: str, write: _TranscriptWrite) -> None:
    stored = read(thread, namespace, _TranscriptRef(write.transcript_id, write.head))
    ids = {entry.seq: entry.message_id for entry in stored.entries}
    if any(ids.get(entry.seq) != entry.message_id for entry in write.entries):
        raise Conflict(f"transcript {write.transcript_id} holds other entries for this checkpoint")


def _require(condition: bool, write: _TranscriptWrite, fault: str) -> None:
    if not condition:
        raise _refusal(write, fault)


def _refusal(write: _TranscriptWrite, fault: str) -> ArgumentError:
    return ArgumentError(f"cannot store transcript {write.transcript_id}: {fault}")
