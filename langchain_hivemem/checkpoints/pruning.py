"""Deleting some of a thread's checkpoints, and all that only they used.

The work is planned in a read, and done in short writes. Cut short anywhere, it leaves a thread
whose checkpoints are all whole.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from time import monotonic

from langchain_hivemem.checkpoints.storage import deletion, items, queries, transcripts
from langchain_hivemem.checkpoints.storage.items import numbers_used
from langchain_hivemem.checkpoints.storage.thread import (
    StoredCheckpoint,
    Thread,
    Threads,
    delta_ancestors,
    unsaved_delta_channels,
)
from langchain_hivemem.checkpoints.storage.values import TRANSCRIPT, has_tag, items_used
from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.lifecycle import Dataset
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.recall import queries as index_queries

Choice = Callable[[list[StoredCheckpoint]], list[StoredCheckpoint]]
Step = Callable[[Thread], object]
Past = Callable[[Thread, StoredCheckpoint], list[int]]


def latest_of_each_namespace(checkpoints: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
    return list({saved.namespace: saved for saved in checkpoints}.values())


def keep(
    threads: Threads, dataset: Dataset, scope: Scope, thread_id: str, choose: Choice, past_of: Past
) -> None:
    """Keep the checkpoints that `choose` picks from all, oldest first, and delete the others.

    `past_of` returns the messages that have left a checkpoint's state, which must outlast its
    ancestors. If no checkpoint of the root graph is kept, the thread is deleted from `dataset`.
    """
    with threads.existing(thread_id) as thread:
        if thread is None or not scope.allows(thread.row):
            return
        row, everything = thread.row, thread.all_checkpoints()
        kept = {_key(saved): saved for saved in choose([s for s in everything if not s.hidden])}
        hidden = {_key(a): a for a in _delta_ancestors(thread, kept) if _key(a) not in kept}
        roots = [checkpoint_id for namespace, checkpoint_id in kept if namespace == ""]
        if roots:  # What it finds is cached, so the write need not look again.
            past_of(thread, kept["", roots[-1]])
        gone = {_key(saved) for saved in everything} - kept.keys() - hidden.keys()
        doomed = [
            (table, key)
            for table, key in queries.content_keys(thread.tx, row.id)
            if table in ("checkpoints", "checkpoint_writes") and key[:2] in gone
        ]
    if not roots and row.started:
        lifecycle.delete_rows(dataset, Selection(scope, thread_id=thread_id))
        return

    def write(step: Step) -> object:
        with threads.existing(thread_id, write=True) as thread:
            if thread is None or thread.row.id != row.id:
                return None
            result = step(thread)
            digests = thread.items.labels.digests
            index_queries.delete_messages(thread.tx, row.id, lambda number: not digests[number])
            return result

    if roots:
        write(partial(_list_past, roots[-1], past_of))
    for part in deletion.in_parts([s for s in hidden.values() if not s.hidden], lambda _: 0):
        write(partial(_hide, part))
    # Newest first, because a checkpoint may be rebuilt from older ones.
    doomed.sort(key=lambda row: (row[1][1], row[0] == "checkpoints"), reverse=True)
    for keys in deletion.in_parts(doomed, lambda key: key[1][-1]):
        write(partial(_delete, keys))
    with threads.existing(thread_id) as thread:
        usage = thread and _Usage(thread)
    while usage and write(usage.erase_others) is False:
        pass


def _list_past(checkpoint_id: str, past_of: Past, thread: Thread) -> None:
    """List its past messages in a checkpoint, and in the latest if a run has saved one since."""
    found = (thread.checkpoint("", checkpoint_id), thread.checkpoint(""))
    for saved in {saved.id: saved for saved in found if saved}.values():
        if past := past_of(thread, saved):
            thread.save_checkpoint(replace(saved, aged_out=items.pack_numbers(past, thread.items)))
            thread.items.blocks.renew()


def _hide(checkpoints: list[StoredCheckpoint], thread: Thread) -> None:
    for saved in checkpoints:
        thread.save_checkpoint(replace(saved, hidden=True, run_id=None))
    thread.items.blocks.renew()


def _delete(keys: list[queries.TableRow], thread: Thread) -> None:
    queries.delete_content(thread.tx, thread.row.id, keys)
    thread.items.blocks.renew()


class _Usage:
    """The items that a thread's checkpoints and writes refer to."""

    def __init__(self, thread: Thread) -> None:
        self._read(thread)

    def erase_others(self, thread: Thread) -> bool:
        """Erase some of the other items, and say whether none is left."""
        if self._version != _version(thread):
            self._read(thread)
        live = self._items | _cut_transcripts(thread, self._heads)
        return thread.items.blocks.keep_only(live, monotonic() + items.PART_SECONDS)

    def _read(self, thread: Thread) -> None:
        self._version = _version(thread)
        self._items, self._heads = _items_used(thread, thread.all_checkpoints())


def _version(thread: Thread) -> object:
    return thread.row.updated_at, queries.step_counts(thread.tx, thread.row.id)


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
        for ancestor in delta_ancestors(thread, saved, unsaved_delta_channels(thread, saved))
    ]


def _items_used(
    thread: Thread, checkpoints: Iterable[StoredCheckpoint]
) -> tuple[set[int], dict[tuple[str, str], int]]:
    """Return the items that are used, and how far each transcript is."""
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
    return used, heads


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
