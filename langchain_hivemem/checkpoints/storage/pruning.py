"""Deleting some of a thread's checkpoints, and all that only they used."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from langchain_hivemem.checkpoints.storage import deletion, deltas, queries, transcripts
from langchain_hivemem.checkpoints.storage.items import numbers_used
from langchain_hivemem.checkpoints.storage.thread import StoredCheckpoint, Thread
from langchain_hivemem.checkpoints.storage.values import TRANSCRIPT, has_tag, items_used

Choice = Callable[[list[StoredCheckpoint]], list[StoredCheckpoint]]


def latest_of_each_namespace(checkpoints: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
    return list({saved.namespace: saved for saved in checkpoints}.values())


def keep(thread: Thread, choose: Choice) -> None:
    """Keep the checkpoints that `choose` picks from all, oldest first, and delete the others."""
    everything = thread.all_checkpoints()
    kept = {_key(saved): saved for saved in choose([s for s in everything if not s.hidden])}
    if not any(namespace == "" for namespace, _ in kept) and thread.row.started:
        deletion.delete_rows(thread.tx, [thread.row], thread.now)
        return
    for ancestor in _delta_ancestors(thread, kept):
        if _key(ancestor) not in kept:
            kept[_key(ancestor)] = hidden = replace(ancestor, hidden=True, run_id=None)
            thread.save_checkpoint(hidden)
    gone = [_key(saved) for saved in everything if _key(saved) not in kept]
    queries.delete_checkpoints(thread.tx, thread.row.id, gone)
    thread.items.blocks.keep_only(_items_used(thread, kept.values()))


def _key(saved: StoredCheckpoint) -> tuple[str, str]:
    return saved.namespace, saved.id


def _delta_ancestors(
    thread: Thread, kept: dict[tuple[str, str], StoredCheckpoint]
) -> list[StoredCheckpoint]:
    # A checkpoint whose parent stays needs no more than the parent does.
    return [
        ancestor
        for saved in kept.values()
        if (saved.namespace, saved.parent_id) not in kept
        for ancestor in deltas.ancestors_needed(
            thread, saved, deltas.rebuilt_channels(thread, saved)
        )
    ]


def _items_used(thread: Thread, checkpoints: Iterable[StoredCheckpoint]) -> set[int]:
    used: set[int] = set()
    heads: dict[tuple[str, str], int] = {}
    for saved in checkpoints:
        used.update(numbers_used(saved.aged_out or [0], thread.items))
        for reference in saved.channels.values():
            used.update(items_used(reference, thread.items))
            if has_tag(reference, TRANSCRIPT):
                key = (saved.namespace, reference[1])
                heads[key] = max(reference[2], heads.get(key, 0))
    for reference in thread.written_values():
        used.update(items_used(reference, thread.items))
    return used | _cut_transcripts(thread, heads)


def _cut_transcripts(thread: Thread, heads: dict[tuple[str, str], int]) -> set[int]:
    """Keep each transcript as far as a checkpoint points, and return the items that it uses."""
    stored = {key: transcripts.read(thread, *key) for key in heads}
    queries.delete_transcripts(thread.tx, thread.row.id)
    used: set[int] = set()
    for key, transcript in stored.items():
        if transcript:
            packed = transcripts.save(thread, *key, transcripts.up_to(transcript, heads[key]))
            used.update(numbers_used(packed, thread.items))
    return used
