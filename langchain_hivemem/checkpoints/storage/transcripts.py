"""Stored transcripts: lists of items that only grow, which checkpoints point into."""

from dataclasses import dataclass
from typing import Any

from langchain_hivemem.checkpoints.storage import queries, sequences
from langchain_hivemem.checkpoints.storage.thread import Thread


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
    return Transcript(sequences.unpack(packed, thread.items), fork, other_ids)


def up_to(transcript: Transcript, head: int) -> Transcript:
    other_ids = {seq: id_ for seq, id_ in transcript.other_ids.items() if int(seq) <= head}
    return Transcript(transcript.numbers[:head], transcript.fork, other_ids)


def save(
    thread: Thread, namespace: str, transcript_id: str, transcript: Transcript
) -> sequences.Packed:
    packed = sequences.pack(transcript.numbers, thread.items)
    body = thread.codec.seal([packed, transcript.fork, transcript.other_ids])
    queries.save_transcript(thread.tx, thread.row.id, namespace, transcript_id, body)
    return packed
