"""Bringing the keyword index up to date with threads, behind their writes.

A thread is read in one transaction and indexed in others, so that no writer waits for it.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic

from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.lookback import DatedMessage
from langchain_hivemem.checkpoints.search import passages, queries, scanning
from langchain_hivemem.checkpoints.search.passages import SaidPassage
from langchain_hivemem.checkpoints.search.queries import IndexState, SearchedThread
from langchain_hivemem.checkpoints.storage import pruning
from langchain_hivemem.checkpoints.storage.codec import UnreadableThread
from langchain_hivemem.checkpoints.storage.thread import Storage, Thread
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.search.queries import vectors
from langchain_hivemem.search.queries.vectors import CONVERSATIONS
from langchain_hivemem.utils.batches import Progress, batched, unreported

logger = logging.getLogger(__name__)

# Work is measured in characters. A search does this much itself, in about half a second.
_FEW_CHARACTERS = 400_000
_CHARACTERS_PER_WRITE = 60_000
_MESSAGE_COST, _THREAD_COST = 50, 500
_THREADS_PER_READ = 200
_GRACE_SECONDS = 1


@dataclass(frozen=True)
class _Plan:
    """A version of a thread, and what the index lacks of it."""

    thread: int
    version: str
    messages_key: str
    numbers: Sequence[int]
    unread: set[int]
    """Those that the index had already, or that are left for later."""
    new: Sequence[DatedMessage]
    stamp: int | None
    """The index's, before the thread was read."""
    deletions: int


_Work = list[tuple[_Plan, Sequence[DatedMessage]]]


class Indexer:
    def __init__(self, storage: Storage, index: Database, messages_key: str) -> None:
        self._storage, self._index, self._key = storage, index, messages_key
        self.unreadable: set[int] = set()

    def stale(
        self, threads: Sequence[SearchedThread], states: Mapping[int, IndexState]
    ) -> list[SearchedThread]:
        return [
            thread
            for thread in threads
            if not (state := states.get(thread.id))
            or not state.complete
            or state.version != version_of(thread.revision, thread.checkpoint_id)
            or state.messages_key != self._key_for(state)
            if thread.id not in self.unreadable
        ]

    def catch_up(self, stale: Sequence[SearchedThread], query: str, deadline: float) -> bool:
        """Index threads, and return True. Of too much text, index what may answer `query`."""
        plans, cost = [], _THREAD_COST * len(stale)
        for plan in self._plans(stale) if cost <= _FEW_CHARACTERS else ():
            plans.append(plan)
            if (cost := cost + sum(map(_cost, plan.new))) > _FEW_CHARACTERS:
                break
        if cost <= _FEW_CHARACTERS:
            refused = {thread for work in _in_parts(plans) for thread in self._write(work)}
            # Another search has written an older version meanwhile, or a deletion came between.
            self.complete([thread for thread in stale if thread.id in refused], unreported)
            return True
        chosen = scanning.likeliest(self._storage, stale, query, deadline)
        listed = {thread.id: thread for thread in stale}
        for work in _in_parts(self._plans([listed[thread] for thread in chosen], chosen)):
            self._write(work)
            if monotonic() > deadline + _GRACE_SECONDS:
                break
        return False

    def complete(self, stale: Sequence[SearchedThread], progress: Progress) -> None:
        for done, threads in enumerate(batched(stale, _THREADS_PER_READ)):
            for work in _in_parts(self._plans(threads)):
                progress("Indexing threads", done * _THREADS_PER_READ, len(stale))
                self._write(work)

    def _key_for(self, state: IndexState | None) -> str:
        """A thread keeps the key under which it had messages, whichever saver searches it."""
        return state.messages_key if state and state.items else self._key

    def _plans(
        self, stale: Sequence[SearchedThread], only: Mapping[int, set[int]] | None = None
    ) -> Iterator[_Plan]:
        for threads in batched(stale, _THREADS_PER_READ):
            ids = [thread.id for thread in threads]
            with self._index.read() as tx:
                deletions = queries.deletions(tx)
                states, done = queries.states(tx, ids), queries.numbers(tx, ids)
            for thread in threads:
                state = states.get(thread.id)
                key = self._key_for(state)
                known = set(done[thread.id] if state and _continues(state, key) else ())
                wanted = None if only is None else only[thread.id]
                if found := self._read(thread, key, known, wanted):
                    version, numbers, new = found
                    unread = known if wanted is None else known | (set(numbers) - wanted)
                    stamp = state.stamp if state else None
                    yield _Plan(thread.id, version, key, numbers, unread, new, stamp, deletions)

    def _read(
        self, listed: SearchedThread, key: str, known: Collection[int], wanted: set[int] | None
    ) -> tuple[str, list[int], list[DatedMessage]] | None:
        try:
            with self._storage.existing(listed.thread_id) as thread:
                if not thread or thread.row.id != listed.id or not (saved := thread.checkpoint("")):
                    return None
                version = version_of(thread.row.revision, saved.id)
                conversation = ThreadConversation(thread, saved, key, self._storage.clock)
                try:
                    numbers = list(dict.fromkeys(conversation.numbers()))
                    taken = numbers if wanted is None else filter(wanted.__contains__, numbers)
                    new = conversation.entries([n for n in taken if n not in known])
                except ArgumentError:  # Another graph's state holds something else under the key.
                    return version, [], []
        except UnreadableThread as error:
            if not self.unreadable:
                logger.warning("Left out of the search, as others like it will be: %s", error)
            self.unreadable.add(listed.id)
            return None
        return version, numbers, [entry for entry in new if passages.is_said(entry.message)]

    def _write(self, work: _Work) -> list[int]:
        """Return the threads whose plans no longer hold."""
        split = [
            (plan, {entry.number: passages.passages_of(entry) for entry in entries})
            for plan, entries in work
        ]
        ids = [plan.thread for plan, _ in work]
        with self._index.write() as tx:
            vectors.lock(tx, CONVERSATIONS)
            deletions = queries.deletions(tx)
            states, done = queries.states(tx, ids), queries.numbers(tx, ids)
            added, refused = [], []
            for plan, new in split:
                state = states.get(plan.thread)
                if _still_holds(tx, plan, state, deletions):
                    known = done[plan.thread] if state else []
                    added += [(plan.thread, each) for each in _apply(tx, plan, new, state, known)]
                else:
                    refused.append(plan.thread)
            queries.add(tx, added)
        return refused


def prune(thread: Thread, step: pruning.Step) -> object:
    """Take a step of a pruning, and delete from the index the messages that go with it.

    Otherwise a trigger drops the thread's whole index, and all of it is embedded again.
    """
    tx, thread_id = thread.tx, thread.row.id
    vectors.lock(tx, CONVERSATIONS)
    queries.set_pruning(tx, thread_id, True)
    result = step(thread)
    if queries.set_pruning(tx, thread_id, False):
        [state] = queries.states(tx, [thread_id]).values()
        [done] = queries.numbers(tx, [thread_id]).values()
        digests = thread.items.labels.digests
        queries.remove(tx, thread_id, [number for number in done if not digests[number]])
        kept = [number for number in done if digests[number]]
        queries.save_state(tx, thread_id, state.version, state.messages_key, kept, complete=False)
    return result


def version_of(revision: int, checkpoint_id: str) -> str:
    return f"{passages.VERSION} {revision} {checkpoint_id}"


def _continues(state: IndexState, messages_key: str) -> bool:
    return state.version.split()[0] == passages.VERSION and state.messages_key == messages_key


def _still_holds(tx: Transaction, plan: _Plan, state: IndexState | None, deletions: int) -> bool:
    """Refuse a plan that would undo a deletion, or a later version that another has indexed."""
    if deletions != plan.deletions:
        now = queries.versions(tx, [plan.thread]).get(plan.thread)
        if now is None or version_of(*now) != plan.version:
            return False
    if state is None:
        return plan.stamp is None
    return state.stamp == plan.stamp or state.version == plan.version


def _apply(
    tx: Transaction,
    plan: _Plan,
    new: Mapping[int, Sequence[SaidPassage]],
    state: IndexState | None,
    known: Sequence[int],
) -> list[SaidPassage]:
    """Record a thread's new state, and return the passages to add."""
    done = set(known)
    if state and not _continues(state, plan.messages_key):
        queries.drop(tx, [plan.thread])
        done.clear()
    if gone := done.difference(plan.numbers):
        queries.remove(tx, plan.thread, gone)
    waiting = plan.unread.union(entry.number for entry in plan.new) - done - new.keys()
    dealt_with = [number for number in plan.numbers if number not in waiting]
    queries.save_state(
        tx,
        plan.thread,
        plan.version,
        plan.messages_key,
        dealt_with,
        complete=len(dealt_with) == len(plan.numbers),
    )
    return [passage for number in new if number not in done for passage in new[number]]


def _cost(entry: DatedMessage) -> int:
    return _MESSAGE_COST + min(len(entry.message.text), passages.MAX_CHARACTERS)


def _in_parts(plans: Iterable[_Plan]) -> Iterator[_Work]:
    """Divide work into short transactions. None has a thread twice."""
    part: _Work = []
    cost = 0
    for plan in plans:
        taken: list[DatedMessage] = []
        for entry in plan.new:
            if cost > _CHARACTERS_PER_WRITE:
                yield [*part, (plan, taken)]
                part, taken, cost = [], [], 0
            taken.append(entry)
            cost += _cost(entry)
        part.append((plan, taken))
        cost += _THREAD_COST
    if part:
        yield part
