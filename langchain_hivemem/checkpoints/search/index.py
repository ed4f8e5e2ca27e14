"""The index of one saver's conversations: where it is kept, and keeping it up to date."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic

from langchain_core.embeddings import Embeddings

from langchain_hivemem.checkpoints.search import queries
from langchain_hivemem.checkpoints.search.indexing import Indexer
from langchain_hivemem.checkpoints.search.queries import IndexState, SearchedThread
from langchain_hivemem.checkpoints.search.scope import SearchScope
from langchain_hivemem.checkpoints.storage.thread import Storage
from langchain_hivemem.core.clock import SweepTimer
from langchain_hivemem.database import Database
from langchain_hivemem.search.backlog import Backlog
from langchain_hivemem.search.outage import Outage
from langchain_hivemem.search.queries import vectors
from langchain_hivemem.search.queries.scope import Scope
from langchain_hivemem.search.queries.vectors import CONVERSATIONS, EmbeddingModel
from langchain_hivemem.search.semantic_search import SemanticSearch
from langchain_hivemem.utils.batches import Progress

NARROW = 10_000
"""Up to this many passages are all scored. Of more, the indexes choose the threads to score."""


@dataclass(frozen=True)
class Coverage:
    """The threads of a scope, and how far they are indexed."""

    threads: Sequence[SearchedThread]
    states: Mapping[int, IndexState]
    stale: Sequence[SearchedThread]
    is_operator: bool

    @property
    def scope(self) -> Scope:
        return scope_of(self.states)


class ConversationIndex:
    def __init__(
        self, storage: Storage, messages_key: str, embeddings: Embeddings | None, chroma: object
    ) -> None:
        self._storage = storage
        # Any serializer but LangGraph's own may encrypt. Then no word or vector goes to a disk.
        self.in_memory = storage.codec.encrypts or not storage.codec.is_stock
        self.database = Database(":memory:") if self.in_memory else storage.database
        if self.in_memory:
            with self.database.read() as tx:
                tx.run("PRAGMA temp_store = MEMORY")
        self.indexer = Indexer(storage, self.database, messages_key)
        self.semantic = (
            None
            if embeddings is None
            else SemanticSearch(self.database, embeddings, chroma, CONVERSATIONS)
        )
        self.has_server = chroma is not None
        self._backlog = Backlog()
        self._checks = SweepTimer(storage.clock)
        self._deletions: int | None = None
        self._outage = Outage("A later search goes on with the index of conversations.")

    def coverage(self, scope: SearchScope) -> Coverage:
        with self._storage.database.read() as tx:
            threads = queries.threads_in(tx, scope, self._storage.clock.now())
        with self.database.read() as tx:
            states = queries.states(tx, [thread.id for thread in threads])
        return Coverage(threads, states, self.indexer.stale(threads, states), scope.is_operator)

    def current(self, scope: SearchScope, query: str, deadline: float) -> tuple[Coverage, bool]:
        """Index the words that a scope lacks, as far as there is time. Say if that was all."""
        if self._checks.due():
            self._notice_deletions()
        coverage = self.coverage(scope)
        if not coverage.stale:
            return coverage, True
        is_all = self.indexer.catch_up(coverage.stale, query, deadline)
        return self.coverage(scope), is_all

    def complete(
        self, scope: SearchScope, model: EmbeddingModel | None, progress: Progress
    ) -> None:
        """Index all of a scope's words, and then make its vectors."""
        self.indexer.complete(self.coverage(scope).stale, progress)
        if self.semantic and model:
            self.semantic.embedder.catch_up(model, self.unembedded(scope, model), progress)

    def complete_behind(
        self, scope: SearchScope, model: EmbeddingModel | None, deadline: float, left: int
    ) -> None:
        """Complete a scope in the background, and wait for that until `deadline`."""

        def job(progress: Progress) -> None:
            self._outage.attempt(lambda: self.complete(scope, model, progress))

        place = self if self.in_memory or not self.database.folder else self.database.name
        # A user's threads share one job, unless each is searched alone.
        key = (place, scope.user_id, scope.history_key, scope.only_own and scope.own_thread)
        self._backlog.start(key, job, deadline - monotonic(), left)

    def unembedded(self, scope: SearchScope, model: EmbeddingModel) -> list[int]:
        items = self.coverage(scope).scope
        with self.database.read() as tx:
            return vectors.unembedded(tx, model, items)

    def tidy(self) -> None:
        if self.in_memory:
            self._drop_deleted()
        elif self.semantic:
            self.semantic.follow_deletions()

    def close(self) -> None:
        self._backlog.close()
        if self.semantic:
            self.semantic.close()
        if self.in_memory:
            self.database.close()

    def _notice_deletions(self) -> None:
        """Follow what retention or another process has deleted."""
        with self._storage.database.read() as tx:
            before, self._deletions = self._deletions, queries.deletions(tx)
        if before not in (None, self._deletions):
            self.tidy()

    def _drop_deleted(self) -> None:
        with self.database.read() as tx:
            indexed = queries.indexed_threads(tx)
        with self._storage.database.read() as tx:
            deleted = set(indexed) - queries.versions(tx, indexed).keys()
        with self.database.write() as tx:
            queries.drop(tx, deleted)


def scope_of(states: Mapping[int, IndexState]) -> Scope:
    """Return the scope of some threads' items."""
    items = sum(state.items for state in states.values())
    length = sum(state.length for state in states.values())
    return Scope(list(states), items, max(length, 1) / max(items, 1), 0, corpus=CONVERSATIONS)
