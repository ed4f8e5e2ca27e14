"""Copying conversations into the search index.

A thread is read in one transaction and copied in others, so that no writer waits for it. Each
write checks that the thread's stamp in the index is still the one that was read. So two processes
never copy a message twice, and a message that was deleted meanwhile is never copied.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.database import MEMORY
from langchain_hivemem.recall import passages, queries
from langchain_hivemem.recall.passages import MessagePassage
from langchain_hivemem.recall.queries import ThreadState
from langchain_hivemem.recall.records import (
    ConversationSource,
    ListedThread,
    ThreadFilter,
    ThreadSnapshot,
)
from langchain_hivemem.search import keywords
from langchain_hivemem.search.corpus import CONVERSATIONS, ItemSet
from langchain_hivemem.search.index import Index, ItemTerms
from langchain_hivemem.utils.batches import batched, batched_by_size
from langchain_hivemem.utils.text import json_from_stored

_THREADS_PER_READ = 200
_PASSAGES_PER_WRITE = 2000
_PASSAGES_PER_THREAD = 5  # Recording a thread's state takes about as long as this many passages.


@dataclass(frozen=True)
class Coverage:
    """The threads that a search covers, and how far each is indexed."""

    threads: Sequence[ListedThread]
    states: dict[int, ThreadState]

    @property
    def items(self) -> ItemSet:
        return queries.item_set(self.states)


@dataclass
class _Update:
    """What the index has to change to match one version of a thread."""

    thread: int
    snapshot: ThreadSnapshot
    messages_key: str
    stamp: int | None
    """The stamp that the next write expects to find."""
    done: set[int]
    """The messages that the index has."""
    waiting: set[int]
    """The messages that it still lacks."""


_Message = tuple[_Update, list[MessagePassage]]


class ConversationIndex:
    def __init__(self, storage: Storage, source: ConversationSource) -> None:
        self._storage, self.source = storage, source
        self.in_memory = source.may_be_encrypted
        self.database = Database(MEMORY) if self.in_memory else storage.database
        if self.in_memory:
            storage.on_close(self.database.close)
            with self.database.read() as tx:
                tx.run("PRAGMA temp_store = MEMORY")
        self.index = Index(storage, CONVERSATIONS, _terms_of, self.database)

    def coverage(self, threads: ThreadFilter) -> Coverage:
        return self._coverage_of(self.source.list_threads(threads))

    def stale(self, coverage: Coverage) -> list[ListedThread]:
        return [
            thread
            for thread in coverage.threads
            if not (state := coverage.states.get(thread.id))
            or (state.version, state.messages_key) != (thread.version, self._key_for(state))
            if thread.id not in self.source.unreadable
        ]

    def update(self, threads: ThreadFilter) -> Coverage:
        """Index the words of every message that the threads have gained, and drop lost ones."""
        if self._storage.worker.is_due(self, self._storage.clock.now()):
            self.drop_deleted()  # Another process may have deleted threads.
        coverage = self.coverage(threads)
        stale = self.stale(coverage)
        while stale:
            stale = self._copy(stale)
            coverage = self._coverage_of(coverage.threads)
        with self.database.read() as tx:
            is_behind = self.index.is_behind(tx, coverage.items)
        if not is_behind:
            return coverage
        self.index.catch_up(coverage.items)
        return self._coverage_of(coverage.threads)

    def drop_deleted(self) -> None:
        """Drop deleted threads from an index in memory. On disk, their deletion has done that."""
        if not self.in_memory:
            return
        with self.database.read() as tx:
            indexed = queries.indexed_threads(tx)
        with self._storage.database.read() as tx:
            deleted = set(indexed) - self.source.existing(tx, indexed)
        with self.database.write() as tx:
            queries.delete_threads(tx, deleted)

    def _coverage_of(self, threads: Sequence[ListedThread]) -> Coverage:
        with self.database.read() as tx:
            return Coverage(threads, queries.states(tx, [thread.id for thread in threads]))

    def _key_for(self, state: ThreadState | None) -> str:
        """A thread keeps the key under which it had messages, whichever saver searches it."""
        return state.messages_key if state and state.size else self.source.messages_key

    def _copy(self, stale: Sequence[ListedThread]) -> list[ListedThread]:
        """Copy threads into the index. Return those that another write changed meanwhile."""
        conflicts: set[int] = set()
        for number, threads in enumerate(batched(stale, _THREADS_PER_READ)):
            self._storage.progress("Indexing threads", number * _THREADS_PER_READ, len(stale))
            messages = (message for update in self._updates(threads) for message in _split(update))
            for part in batched_by_size(messages, _cost, _PASSAGES_PER_WRITE):
                with self.database.write(CONVERSATIONS.name) as tx:
                    conflicts |= self._write(tx, part)
        return [thread for thread in stale if thread.id in conflicts]

    def _updates(self, threads: Sequence[ListedThread]) -> Iterator[_Update]:
        ids = [thread.id for thread in threads]
        with self.database.read() as tx:
            states, numbers = queries.states(tx, ids), queries.numbers(tx, ids)
        for thread in threads:
            state = states.get(thread.id)
            key = self._key_for(state)
            done = set(numbers[thread.id] if state and state.messages_key == key else ())
            if snapshot := self.source.read(thread, key, done):
                waiting = {stored.number for stored in snapshot.new}
                stamp = state.stamp if state else None
                yield _Update(thread.id, snapshot, key, stamp, done, waiting)

    def _write(self, tx: Transaction, messages: Sequence[_Message]) -> set[int]:
        """Write a batch of messages. Return the threads that were skipped as out of date."""
        updates = {update.thread: update for update, _ in messages}
        stamps = {thread: state.stamp for thread, state in queries.states(tx, updates).items()}
        valid: Collection[int] = updates if self.in_memory else self.source.existing(tx, updates)
        valid = {thread for thread in valid if stamps.get(thread) == updates[thread].stamp}
        added = [
            (u.thread, passage) for u, some in messages if u.thread in valid for passage in some
        ]
        for thread, passage in added:
            updates[thread].waiting.discard(passage.number)
        for thread in valid:
            _record(tx, updates[thread])
        queries.add_passages(tx, added)
        return updates.keys() - valid


def _split(update: _Update) -> Iterable[_Message]:
    """Yield the passages of each new message. An empty first entry records the thread's state."""
    yield update, []
    for stored in update.snapshot.new:
        yield update, passages.passages_of(stored)


def _cost(message: _Message) -> int:
    return len(message[1]) or _PASSAGES_PER_THREAD


def _record(tx: Transaction, update: _Update) -> None:
    """Remove the messages that the thread has lost, and record which ones the index has."""
    numbers = update.snapshot.numbers
    if lost := update.done.difference(numbers):
        queries.remove_passages(tx, update.thread, lost)
        update.done -= lost
    version = "" if update.waiting else update.snapshot.version
    done = [number for number in numbers if number not in update.waiting]
    update.stamp = queries.save_state(tx, update.thread, version, update.messages_key, done)


def _terms_of(texts: bytes) -> ItemTerms:
    return ItemTerms.of(keywords.terms(" ".join(json_from_stored(texts))))
