"""Deleting some of a thread's checkpoints, and the items that only those checkpoints used.

The work is planned in a read transaction and done in short write transactions. If it stops at any
point, every checkpoint that is left can still be loaded.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import TypeVar

from langchain_hivemem.checkpoints import sidebar
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.conversations.threads import queries, transcripts, values
from langchain_hivemem.conversations.threads.queries import ContentRow, ThreadRow
from langchain_hivemem.conversations.threads.thread import StoredCheckpoint, Thread, Threads
from langchain_hivemem.core import lifecycle
from langchain_hivemem.core.lifecycle import Dataset
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.recall import queries as index_queries

Result = TypeVar("Result")

Key = tuple[str, str]
"""A namespace, and the id of a checkpoint or a transcript in it."""

Chooser = Callable[[list[StoredCheckpoint]], list[StoredCheckpoint]]
"""Given a thread's checkpoints, oldest first, returns the ones to keep."""


@dataclass(frozen=True)
class _Plan:
    row: ThreadRow
    latest_root: StoredCheckpoint | None
    """The root graph's latest checkpoint among those that are kept."""
    to_hide: list[StoredCheckpoint]
    to_delete: list[ContentRow]


def latest_of_each_namespace(checkpoints: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
    return list({saved.namespace: saved for saved in checkpoints}.values())


@dataclass(frozen=True)
class Pruner:
    """Prunes the threads that `scope` may access, and ignores any other."""

    threads: Threads
    dataset: Dataset
    scope: Scope
    messages_key: str

    def prune(self, thread_id: str, choose: Chooser) -> None:
        """Keep the checkpoints that `choose` returns, and delete the others.

        If none of the root graph's checkpoints is kept, the whole thread is deleted.
        """
        with self.threads.existing(thread_id) as thread:
            if thread is None or not self.scope.allows(thread.row):
                return
            plan = _make_plan(thread, choose)
            if plan.latest_root:  # This fills the cache, which keeps the first write short.
                self._past_messages(thread, plan.latest_root)
        if plan.latest_root:
            self._write(plan.row, partial(self._keep_past_messages, plan.latest_root.id))
        elif plan.row.started:
            lifecycle.mark_and_purge(self.dataset, Selection(self.scope, thread_id=thread_id))
            return
        for checkpoints in queries.transaction_batches(plan.to_hide, lambda _: 0):
            self._write(plan.row, partial(_hide, checkpoints))
        for keys in queries.transaction_batches(plan.to_delete, lambda key: key.size):
            self._write(plan.row, partial(_delete, keys))
        with self.threads.existing(thread_id) as thread:
            usage = thread and _ItemUsage(thread)
        while usage and self._write(plan.row, usage.delete_unused) is False:
            pass

    def _write(self, row: ThreadRow, step: Callable[[Thread], Result]) -> Result | None:
        """Run a step in a transaction of its own. Return None if the thread has been deleted."""
        with self.threads.existing(row.thread_id, row.id, write=True) as thread:
            return step(thread) if thread else None

    def _past_messages(self, thread: Thread, saved: StoredCheckpoint) -> list[int]:
        conversation = ThreadConversation(thread, saved, self.messages_key, self.threads.clock)
        return conversation.past_numbers()

    def _keep_past_messages(self, checkpoint_id: str, thread: Thread) -> None:
        """Record summarized messages as aged out, because the checkpoints with them will be gone.

        A run may have saved a later checkpoint since the plan was made, so that gets them too.
        """
        candidates = (thread.checkpoint("", checkpoint_id), thread.checkpoint(""))
        for saved in {saved.id: saved for saved in candidates if saved}.values():
            if past := self._past_messages(thread, saved):
                thread.save_checkpoint(replace(saved, aged_out=thread.items.pack_numbers(past)))
                thread.items.blocks.invalidate_caches()


def _make_plan(thread: Thread, choose: Chooser) -> _Plan:
    checkpoints = thread.all_checkpoints()
    visible = [saved for saved in checkpoints if not saved.hidden]
    kept = {_key(saved): saved for saved in choose(visible)}
    hidden = {_key(s): s for s in _needed_ancestors(thread, kept) if _key(s) not in kept}
    deleted = {_key(saved) for saved in checkpoints} - kept.keys() - hidden.keys()
    to_delete = [
        key
        for key in queries.content_keys(thread.tx, thread.row.id)
        if key.table in ("checkpoints", "checkpoint_writes") and key.values[:2] in deleted
    ]
    roots = [saved for saved in kept.values() if not saved.namespace]
    return _Plan(
        thread.row,
        latest_root=roots[-1] if roots else None,
        to_hide=[saved for saved in hidden.values() if not saved.hidden],
        # A checkpoint may be rebuilt from older ones and their writes, so the newest goes first.
        to_delete=sorted(to_delete, key=_deletion_order, reverse=True),
    )


def _deletion_order(key: ContentRow) -> tuple[str, bool]:
    _, checkpoint_id, *_ = key.values
    return checkpoint_id, key.table == "checkpoints"


def _needed_ancestors(thread: Thread, kept: dict[Key, StoredCheckpoint]) -> list[StoredCheckpoint]:
    """Return the checkpoints from which the kept checkpoints' delta channels are rebuilt."""
    return [
        ancestor
        for saved in kept.values()
        if (saved.namespace, saved.parent_id) not in kept  # Otherwise the parent's are enough.
        for ancestor in thread.delta_ancestors(saved, _channels_without_snapshot(thread, saved))
    ]


def _channels_without_snapshot(thread: Thread, saved: StoredCheckpoint) -> set[str]:
    """Return the delta channels that have been written to, but have no snapshot in `saved`."""
    checkpoint, metadata = thread.header(saved)
    without_value = checkpoint["channel_versions"].keys() - saved.channels.keys()
    return without_value.intersection(metadata.get("counters_since_delta_snapshot") or ())


def _key(saved: StoredCheckpoint) -> Key:
    return saved.namespace, saved.id


def _hide(checkpoints: list[StoredCheckpoint], thread: Thread) -> None:
    for saved in checkpoints:
        thread.save_checkpoint(replace(saved, hidden=True, run_id=None))
    thread.items.blocks.invalidate_caches()


def _delete(keys: list[ContentRow], thread: Thread) -> None:
    queries.delete_content(thread.tx, thread.row.id, keys)
    thread.items.blocks.invalidate_caches()


class _ItemUsage:
    """The items and transcript entries that a thread's checkpoints and writes refer to."""

    def __init__(self, thread: Thread) -> None:
        self._scan(thread)

    def delete_unused(self, thread: Thread) -> bool:
        """Delete unused items, also from the search index. Return whether none is left."""
        if self._version != _version_of(thread):  # A run has written since the last scan.
            self._scan(thread)
        used = self._items | self._truncate_transcripts(thread)
        is_done = thread.items.blocks.delete_unused(used, monotonic() + queries.TRANSACTION_SECONDS)
        digests = thread.items.index.digests
        index_queries.delete_messages(thread.tx, thread.row.id, lambda number: not digests[number])
        sidebar.reset_title(thread.tx, thread.row)
        return is_done

    def _scan(self, thread: Thread) -> None:
        self._version = _version_of(thread)
        self._items: set[int] = set()
        self._transcript_heads: dict[Key, int] = {}
        for saved in thread.all_checkpoints():
            self._items.update(thread.items.numbers_used(saved.aged_out))
            for reference in saved.channels.values():
                self._items.update(values.items_used(reference, thread.items))
                if values.has_tag(reference, values.TRANSCRIPT):
                    _, transcript_id, head = reference
                    key = (saved.namespace, transcript_id)
                    self._transcript_heads[key] = max(head, self._transcript_heads.get(key, 0))
        for reference in thread.written_values():
            self._items.update(values.items_used(reference, thread.items))

    def _truncate_transcripts(self, thread: Thread) -> set[int]:
        """Drop the entries that no checkpoint has, and return the items of the other entries."""
        stored = {key: transcripts.read(thread, *key) for key in self._transcript_heads}
        queries.delete_transcripts(thread.tx, thread.row.id)
        used: set[int] = set()
        for key, transcript in stored.items():
            if transcript:
                truncated = transcript.truncate(self._transcript_heads[key])
                used.update(thread.items.numbers_used(transcripts.save(thread, *key, truncated)))
        return used


def _version_of(thread: Thread) -> object:
    return thread.row.updated_at, queries.step_counts(thread.tx, thread.row.id)
