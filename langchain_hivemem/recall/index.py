"""Copying conversations into the search index.

A thread is read in one transaction and copied in several short ones, so that no writer waits for
long. Each of those checks that the thread's stamp in the index has not changed since it was read.
So two processes never copy a message twice, and a deleted message is never copied back.
"""

import threading
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.database import MEMORY
from langchain_hivemem.recall import queries
from langchain_hivemem.recall.passages import MessagePassage, split_message
from langchain_hivemem.recall.queries import ThreadState
from langchain_hivemem.recall.records import (
    ConversationSource,
    ListedThread,
    ThreadFilter,
    ThreadSnapshot,
)
from langchain_hivemem.search.corpus import CONVERSATIONS
from langchain_hivemem.search.index import VectorIndex
from langchain_hivemem.search.semantic import SemanticSearch
from langchain_hivemem.utils.batches import batched, batched_by_size

_THREADS_PER_READ = 200
_PASSAGES_PER_WRITE = 2000
_PASSAGES_PER_THREAD = 5  # Saving a thread's state takes about as long as this many passages.
_BYTES_PER_THREAD = 1000
# What a thread may leave for later. The first turn of another thread may have to wait for it.
_MAX_WAITING_MESSAGES = 10
_MAX_WAITING_CHARACTERS = 8000

SearchCache = Cache[Hashable, Any]
"""Holds what one search leaves for the next. Each value has a `size`."""


@dataclass(frozen=True)
class Coverage:
    """The threads that a search covers, and how much of each is indexed. All are by row id."""

    threads: Mapping[int, ListedThread]
    states: Mapping[int, ThreadState]
    """A thread that has never been indexed is missing."""
    outdated: Collection[int]
    """The threads that have changed since they were indexed."""

    @property
    def has_passages(self) -> bool:
        return any(state.passage_count for state in self.states.values())

    @property
    def size(self) -> int:
        """The bytes that it takes in the cache."""
        return _BYTES_PER_THREAD * (len(self.threads) + 1)


@dataclass
class _ThreadUpdate:
    """The progress of copying one version of a thread. Each write updates it."""

    thread: int
    snapshot: ThreadSnapshot
    messages_key: str
    stamp: int | None
    """The stamp that the next write expects to find."""
    removed: set[int]
    """The numbers of indexed messages that are not in this version."""
    waiting: set[int]
    """The numbers of the messages that have not been copied yet."""
    is_resumed: bool
    """The last copy is incomplete, so the index may have passages that it does not list. After an
    upgrade, it lists none of them."""


@dataclass(frozen=True)
class _WriteStep:
    """The passages of one message, which are written together. With none, only a state is saved."""

    update: _ThreadUpdate
    passages: Sequence[MessagePassage]


class ConversationIndex:
    """Keeps the index of a source's threads up to date.

    If the threads may be encrypted, the index is in a database in memory. Otherwise it is in the
    storage's own database.
    """

    def __init__(self, storage: Storage, source: ConversationSource, cache: SearchCache) -> None:
        self._storage, self._source, self._cache = storage, source, cache
        self._created: VectorIndex | None = None
        self._creation_lock = threading.Lock()

    @property
    def _index(self) -> VectorIndex:
        """This is created on first use, by when a hive has given the saver its key."""
        with self._creation_lock:
            self._created = self._created or self._create_index()
        return self._created

    def _create_index(self) -> VectorIndex:
        database = self._storage.database
        database.use_key(None)
        if self._source.may_be_encrypted:
            database = Database(MEMORY)
            self._storage.on_close(database.close)
            self._storage.after_deletion.append(self.drop_deleted)
        return VectorIndex(self._storage, CONVERSATIONS, database)

    @property
    def database(self) -> Database:
        return self._index.database

    @property
    def _in_memory(self) -> bool:
        return self.database is not self._storage.database

    @property
    def semantic(self) -> SemanticSearch | None:
        """The search by meaning, or None if there are no embeddings."""
        return self._index.semantic

    def update(self, threads: ThreadFilter, in_prompt: Sequence[BaseMessage] = ()) -> Coverage:
        """Index the words of the threads' new messages, and delete those of removed messages.

        A few new messages are left for later if they are all `in_prompt`, and so cannot be
        recalled. Indexing several turns costs little more than indexing one.
        """
        if self._storage.worker.is_due(self, self._storage.clock.now()):
            self.drop_deleted()  # Another process may have deleted threads.
        coverage = self.coverage(threads)
        stale = self.stale_threads(coverage)
        while stale:
            stale = self._copy_threads(stale, in_prompt)
            coverage = self._read_states(coverage.threads, coverage)
        self._cache.put(("coverage", threads.key), coverage)
        return coverage

    def had_passages(self, threads: ThreadFilter) -> bool:
        """Return whether this process's last search of these threads found any text to score."""
        last: Coverage | None = self._cache.get(("coverage", threads.key))
        return last is not None and last.has_passages

    def coverage(self, threads: ThreadFilter) -> Coverage:
        """Return the threads that match a filter, without indexing them."""
        last: Coverage = self._cache.get(("coverage", threads.key)) or Coverage({}, {}, ())
        return self._read_states(self._source.list_threads(threads, last.threads), last)

    def stale_threads(self, coverage: Coverage) -> list[ListedThread]:
        """Return the outdated threads that can be read, the most recently used first."""
        readable = (id for id in coverage.outdated if id not in self._source.unreadable)
        return sorted((coverage.threads[id] for id in readable), key=lambda t: -t.used_at)

    def drop_deleted(self, threads: Collection[int] | None = None) -> None:
        """Remove deleted threads from an index in memory. Check `threads`, or else all of them.

        An index on disk does not need this, because deleting a thread also deletes its index.
        """
        if not self._in_memory:
            return
        if threads is None:
            with self.database.read() as tx:
                threads = queries.indexed_threads(tx)
        with self._storage.database.read() as tx:
            deleted = set(threads) - self._source.existing_ids(tx, threads)
        if deleted:
            with self.database.write() as tx:
                queries.delete_threads(tx, deleted)

    def _read_states(self, threads: Mapping[int, ListedThread], last: Coverage) -> Coverage:
        """Read the states of the threads that have changed since `last`, or were outdated then."""

        def is_current(id: int) -> bool:
            state = states.get(id)
            return (
                state is not None
                and state.version == threads[id].version
                and state.messages_key == self._messages_key_for(state)
            )

        changed = {id for id, thread in threads.items() if last.threads.get(id) is not thread}
        # A saver with another `messages_key` may have indexed a thread that had no passages.
        empty = [id for id, state in last.states.items() if not state.passage_count]
        changed.update(threads.keys() & [*last.outdated, *empty])
        states = dict(last.states)
        for id in changed | (states.keys() - threads.keys()):
            states.pop(id, None)
        if changed:
            with self.database.read() as tx:
                states |= queries.thread_states(tx, changed)
        return Coverage(threads, states, [id for id in changed if not is_current(id)])

    def _messages_key_for(self, state: ThreadState | None) -> str:
        """Once a thread has passages it keeps their key, even for a saver with another key."""
        return state.messages_key if state and state.passage_count else self._source.messages_key

    def _copy_threads(
        self, stale: Sequence[ListedThread], in_prompt: Sequence[BaseMessage]
    ) -> list[ListedThread]:
        """Copy threads into the index. Return those that conflicted with another write."""
        conflicts: set[int] = set()
        for number, threads in enumerate(batched(stale, _THREADS_PER_READ)):
            self._storage.progress("Indexing threads", number * _THREADS_PER_READ, len(stale))
            updates = (u for u in self._read_updates(threads) if not _can_wait(u, in_prompt))
            steps = (step for update in updates for step in _steps_of(update))
            for batch in batched_by_size(steps, _cost_of, _PASSAGES_PER_WRITE):
                with self.database.write(CONVERSATIONS.name) as tx:
                    conflicts |= self._write(tx, batch)
            # A write in memory cannot see that a thread was deleted after it was read.
            self.drop_deleted([thread.id for thread in threads])
        return [thread for thread in stale if thread.id in conflicts]

    def _read_updates(self, threads: Sequence[ListedThread]) -> Iterator[_ThreadUpdate]:
        """Read each thread, and compare it with the index."""
        ids = [thread.id for thread in threads]
        with self.database.read() as tx:
            states, numbers = queries.thread_states(tx, ids), queries.indexed_numbers(tx, ids)
        for thread in threads:
            state = states.get(thread.id)
            key = self._messages_key_for(state)
            indexed = set(numbers[thread.id] if state and state.messages_key == key else ())
            if snapshot := self._source.read(thread, key, indexed):
                yield _ThreadUpdate(
                    thread=thread.id,
                    snapshot=snapshot,
                    messages_key=key,
                    stamp=state.stamp if state else None,
                    removed=indexed.difference(snapshot.numbers),
                    waiting={stored.number for stored in snapshot.new_messages},
                    is_resumed=bool(state and state.passage_count and not state.version),
                )

    def _write(self, tx: Transaction, steps: Sequence[_WriteStep]) -> set[int]:
        """Write a batch. Return the threads that were skipped because they changed meanwhile."""
        updates = {step.update.thread: step.update for step in steps}
        states = queries.thread_states(tx, updates)
        stamps = {thread: state.stamp for thread, state in states.items()}
        existing = set(updates) if self._in_memory else self._source.existing_ids(tx, updates)
        unchanged = {thread for thread in existing if stamps.get(thread) == updates[thread].stamp}
        by_thread: dict[int, list[MessagePassage]] = {t: [] for t in updates if t in unchanged}
        for step in steps:
            if step.update.thread in unchanged:
                by_thread[step.update.thread] += step.passages
        new_passages = []
        for thread, passages in by_thread.items():
            update = updates[thread]
            update.waiting.difference_update(passage.number for passage in passages)
            _save_progress(tx, update)
            if update.is_resumed:
                passages = queries.update_existing(tx, thread, passages)
            new_passages += [(thread, passage) for passage in passages]
        queries.add_passages(tx, new_passages)
        return updates.keys() - unchanged


def _can_wait(update: _ThreadUpdate, in_prompt: Sequence[BaseMessage]) -> bool:
    new = update.snapshot.new_messages
    if update.removed or update.is_resumed or not 0 < len(new) <= _MAX_WAITING_MESSAGES:
        return False
    prompt_ids = {message.id for message in in_prompt if message.id}
    is_short = sum(len(stored.message.text) for stored in new) <= _MAX_WAITING_CHARACTERS
    return is_short and all(stored.message.id in prompt_ids for stored in new)


def _steps_of(update: _ThreadUpdate) -> Iterator[_WriteStep]:
    yield _WriteStep(update, [])  # The state must be saved even if there is no new message.
    for stored in update.snapshot.new_messages:
        yield _WriteStep(update, split_message(stored))


def _cost_of(step: _WriteStep) -> int:
    return len(step.passages) or _PASSAGES_PER_THREAD


def _save_progress(tx: Transaction, update: _ThreadUpdate) -> None:
    """Delete the passages of removed messages, and record which messages are indexed."""
    if update.is_resumed:
        stored = queries.numbers_with_passages(tx, update.thread)
        update.removed = stored.difference(update.snapshot.numbers)
    if update.removed:
        queries.delete_passages(tx, update.thread, update.removed)
        update.removed.clear()
    version = "" if update.waiting else update.snapshot.version
    indexed = [number for number in update.snapshot.numbers if number not in update.waiting]
    update.stamp = queries.save_state(tx, update.thread, version, update.messages_key, indexed)
