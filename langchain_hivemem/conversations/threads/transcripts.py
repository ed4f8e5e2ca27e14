"""Storage for LangGraph's `TranscriptChannel`. A transcript is an append-only list of items.

A checkpoint holds a transcript's id and its *head*, which is how many entries it had at that step.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.base import TranscriptConflictError

from langchain_hivemem.compat.checkpoints import (
    TranscriptEntries,
    TranscriptEntry,
    TranscriptRef,
    TranscriptWrite,
)
from langchain_hivemem.conversations.threads import queries
from langchain_hivemem.conversations.threads.codec import message_id_of
from langchain_hivemem.conversations.threads.items import PackedNumbers, serialize
from langchain_hivemem.conversations.threads.thread import StoredCheckpoint, Thread
from langchain_hivemem.conversations.threads.values import TRANSCRIPT, Reference, has_tag
from langchain_hivemem.errors import ArgumentError, HiveMemError


class TranscriptConflict(HiveMemError, TranscriptConflictError):
    """Another run appended first. LangGraph handles this by forking the transcript."""


@dataclass(frozen=True)
class Transcript:
    numbers: list[int]
    """The item of every entry, including those that a fork shares with its parent."""
    fork: list[Any] | None
    """For a fork, the parent's id and the number of shared entries."""
    entry_ids: dict[str, str]
    """The id of each entry whose id differs from its message's, by sequence number."""

    def truncate(self, head: int) -> "Transcript":
        """Return a copy that has only the first `head` entries."""
        entry_ids = {seq: entry_id for seq, entry_id in self.entry_ids.items() if int(seq) <= head}
        return Transcript(self.numbers[:head], self.fork, entry_ids)


def read(thread: Thread, namespace: str, transcript_id: str) -> Transcript | None:
    body = queries.transcript(thread.tx, thread.row.id, namespace, transcript_id)
    if body is None:
        return None
    packed, fork, entry_ids = thread.codec.decode(body)
    return Transcript(thread.items.unpack_all_numbers(packed), fork, entry_ids)


def save(
    thread: Thread, namespace: str, transcript_id: str, transcript: Transcript
) -> PackedNumbers:
    packed = thread.items.pack_numbers(transcript.numbers)
    body = thread.codec.encode([packed, transcript.fork, transcript.entry_ids])
    queries.save_transcript(thread.tx, thread.row.id, namespace, transcript_id, body)
    return packed


def load_value(thread: Thread, namespace: str, reference: Reference) -> Any:
    """Return a channel's value. A transcript that has lost a replayed copy is given as a list.

    LangGraph needs a transcript's entries to be consecutive. It starts a new one from a list.
    """
    if has_tag(reference, TRANSCRIPT) and thread.items.index.removed:
        _, transcript_id, head = reference
        stored = read(thread, namespace, transcript_id)
        numbers = thread.items.without_removed(stored.numbers[:head]) if stored else []
        if stored and len(numbers) < head:
            return thread.items.load(numbers)
    return thread.load(reference)


def load_entries(thread: Thread | None, namespace: str, ref: TranscriptRef) -> TranscriptEntries:
    """Return a transcript's entries up to the head in `ref`."""
    stored = thread and read(thread, namespace, ref.transcript_id)
    if not thread or not stored or not 0 <= ref.head <= len(stored.numbers):
        raise ArgumentError(f"transcript {ref.transcript_id} has no entries up to {ref.head}")
    numbers = thread.items.without_removed(stored.numbers[: ref.head])
    values = iter(thread.items.load(numbers))
    present, entries = set(numbers), []
    for seq, number in enumerate(stored.numbers[: ref.head], 1):
        if number in present:
            value = next(values)
            message_id = stored.entry_ids.get(str(seq)) or str(message_id_of(value))
            entries.append(TranscriptEntry(seq, message_id, value))
    shared_with_parent = stored.fork[1] if stored.fork else 0
    has_later_entries = len(stored.numbers) > max(shared_with_parent, ref.head)
    return TranscriptEntries(ref.transcript_id, entries, has_later_entries)


def store(
    thread: Thread,
    namespace: str,
    checkpoint_id: str,
    parent: StoredCheckpoint | None,
    values: Mapping[str, Any],
    changed: Collection[str],
) -> dict[str, Reference]:
    """Store the values of a checkpoint's transcript channels, and return their references."""
    writes = {channel: _as_write(value) for channel, value in values.items()}
    references = {
        channel: [TRANSCRIPT, write.transcript_id, write.head] for channel, write in writes.items()
    }
    if existing := thread.checkpoint(namespace, checkpoint_id):
        for channel, write in writes.items():
            is_same = existing.channels.get(channel) == references[channel]
            _require(is_same, write, "the checkpoint is stored already, with another head")
            _check_same_entries(thread, namespace, write)
        return references
    parent_references = parent.channels.values() if parent else ()
    parent_heads = dict(ref[1:] for ref in parent_references if has_tag(ref, TRANSCRIPT))
    updated: dict[str, Transcript | None] = {}
    for channel, write in writes.items():
        _require(write.transcript_id not in updated, write, "one checkpoint writes it twice")
        updated[write.transcript_id] = _apply_write(
            thread, namespace, write, parent_heads, has_new_version=channel in changed
        )
    for transcript_id, transcript in updated.items():
        if transcript:
            save(thread, namespace, transcript_id, transcript)
    return references


def _as_write(value: TranscriptWrite | TranscriptRef) -> TranscriptWrite:
    """Treat the reference of an unchanged channel as a write with no entries."""
    if isinstance(value, TranscriptWrite):
        return value
    return TranscriptWrite(value.transcript_id, value.head, value.head)


def _apply_write(
    thread: Thread,
    namespace: str,
    write: TranscriptWrite,
    parent_heads: dict[str, int],
    *,
    has_new_version: bool,
) -> Transcript | None:
    """Check a write. Return the transcript after it, or None if the transcript does not change."""
    seqs = [entry.seq for entry in write.entries]
    is_in_order = write.head >= write.base and seqs == list(range(write.base + 1, write.head + 1))
    _require(is_in_order, write, f"its entries are not {write.base + 1} to {write.head}")
    has_ids = all(isinstance(entry.message_id, str) and entry.message_id for entry in write.entries)
    _require(has_ids, write, "an entry has no message_id")
    fork: list[Any] = [write.parent_transcript_id, write.fork_seq]
    _require(fork.count(None) != 1, write, "a fork needs both its parent and its fork_seq")
    stored = read(thread, namespace, write.transcript_id)
    if stored is None:
        _require(has_new_version, write, "it is not stored, and its channel has no new version")
        return _append(thread, _new_transcript(thread, namespace, write, parent_heads), write)
    _require(fork in ([None, None], stored.fork), write, "it was forked at another entry")
    if not has_new_version:
        is_stored = not seqs and 0 <= write.head <= len(stored.numbers)
        _require(is_stored, write, "it has new entries, and its channel has no new version")
        return None
    follows_parent = parent_heads.get(write.transcript_id) == write.base
    _require(follows_parent, write, f"the parent checkpoint does not point at entry {write.base}")
    if seqs and len(stored.numbers) > write.base:
        raise TranscriptConflict(f"transcript {write.transcript_id} has entry {seqs[0]} already")
    return _append(thread, stored, write) if seqs else None


def _new_transcript(
    thread: Thread, namespace: str, write: TranscriptWrite, parent_heads: dict[str, int]
) -> Transcript:
    """Return an empty transcript or, for a fork, the entries that it shares with its parent."""
    _require(write.base == (write.fork_seq or 0), write, "its base is not where it begins")
    if (parent_id := write.parent_transcript_id) is None:
        return Transcript(numbers=[], fork=None, entry_ids={})
    parent = read(thread, namespace, parent_id)
    if parent is None or not 0 <= write.base <= parent_heads.get(parent_id, -1):
        raise _invalid(write, "the parent checkpoint does not hold the entries that it forks from")
    shared = parent.truncate(write.base)
    return Transcript(shared.numbers, [parent_id, write.base], shared.entry_ids)


def _append(thread: Thread, transcript: Transcript, write: TranscriptWrite) -> Transcript:
    values = [entry.value for entry in write.entries]
    numbers = thread.items.store_all(serialize(values, thread.codec))
    ids = {
        str(entry.seq): entry.message_id
        for entry in write.entries
        if entry.message_id != message_id_of(entry.value)
    }
    return Transcript(transcript.numbers + numbers, transcript.fork, transcript.entry_ids | ids)


def _check_same_entries(thread: Thread, namespace: str, write: TranscriptWrite) -> None:
    """Check that a repeated write has the entries that were stored the first time."""
    stored = load_entries(thread, namespace, TranscriptRef(write.transcript_id, write.head))
    ids = {entry.seq: entry.message_id for entry in stored.entries}
    if any(ids.get(entry.seq) != entry.message_id for entry in write.entries):
        raise TranscriptConflict(
            f"transcript {write.transcript_id} holds other entries for this checkpoint"
        )


def _require(condition: bool, write: TranscriptWrite, reason: str) -> None:
    if not condition:
        raise _invalid(write, reason)


def _invalid(write: TranscriptWrite, reason: str) -> ArgumentError:
    return ArgumentError(f"cannot store transcript {write.transcript_id}: {reason}")
