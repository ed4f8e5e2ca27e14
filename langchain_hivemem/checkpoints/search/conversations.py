"""One saver's search of conversations, which starts when it is first used."""

import threading
from collections.abc import Sequence
from itertools import dropwhile
from typing import TYPE_CHECKING

from langchain_core.embeddings import Embeddings
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from langchain_hivemem.checkpoints import lookback
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.runs import SaverOptions
from langchain_hivemem.checkpoints.search.periods import bound
from langchain_hivemem.checkpoints.search.results import Findings
from langchain_hivemem.checkpoints.search.scope import SearchScope
from langchain_hivemem.checkpoints.storage.thread import Storage
from langchain_hivemem.core.clock import Since
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import is_summary, is_system
from langchain_hivemem.search.chroma import address
from langchain_hivemem.search.erasure import erase_vectors
from langchain_hivemem.search.queries import vectors

if TYPE_CHECKING:
    from langchain_hivemem.checkpoints.search.finder import MessageFinder


class Conversations:
    def __init__(self, storage: Storage, options: SaverOptions) -> None:
        self.storage, self._options = storage, options
        self.links_visitors = True
        """Whether runs with no user see each other's threads under the saver's history key."""
        self._means: tuple[Embeddings | None, object] | None = None
        self._finder: MessageFinder | None = None
        self._starting = threading.Lock()

    def use(self, embeddings: Embeddings | None, chroma: object) -> None:
        """Search with a store's embeddings and Chroma, unless the settings' are in use already."""
        self._means = self._means or (embeddings, chroma)

    def scope_of(self, config: RunnableConfig | None) -> SearchScope:
        return SearchScope.of_run(config, self._options, links_visitors=self.links_visitors)

    def withdrawn(self, thread_id: str, state: Sequence[BaseMessage]) -> set[str]:
        """Return the ids that a thread has as it is stored, and that its run has since let go.

        A run that forks the thread or removes a message may save that only when it ends. Messages
        that the run has aged out or summarized are not withdrawn.
        """
        key, days, clock = (
            self._options.messages_key,
            self._options.lookback_days,
            self.storage.clock,
        )
        with self.storage.existing(thread_id) as thread:
            if not thread or not (saved := thread.checkpoint("")):
                return set()
            entries = ThreadConversation(thread, saved, key, clock).current()
        held, stored = {m.id for m in state}, {entry.message.id for entry in entries}
        old = [] if days is None else lookback.aged_out(entries, clock.period_start(days))
        ids = [entry.message.id for entry in entries if not is_system(entry.message)]
        if any(is_summary(message) and message.id not in stored for message in state):
            ids = list(dropwhile(lambda each: each not in held, ids))
        return set(filter(None, ids)).difference(held, (entry.message.id for entry in old))

    @property
    def finder(self) -> "MessageFinder":
        if self._finder is None:
            # Imported late: a saver that is never searched has no use for NumPy.
            from langchain_hivemem.checkpoints.search.finder import MessageFinder
            from langchain_hivemem.search.embeddings import configured

            self._means = self._means or (configured(), address.resolve(None))
            with self._starting:
                if self._finder is None:
                    key = self._options.messages_key
                    self._finder = MessageFinder(self.storage, key, *self._means)
        return self._finder

    def search(
        self,
        scope: SearchScope,
        query: str,
        since: Since | None,
        until: Since | None,
        limit: int = 10,
    ) -> Findings:
        """Check the arguments that a person or a model gave, and search."""
        if not isinstance(query, str) or not query.strip():
            raise ArgumentError(f"query must be text that says what to look for, not {query!r}")
        clock = self.storage.clock
        start = None if since is None else bound(since, "since", clock)
        stop = None if until is None else bound(until, "until", clock)
        if start is not None and stop is not None and start >= stop:
            raise ArgumentError(f"since ({since}) is later than until ({until}); swap them")
        return self.finder.find(scope, query, limit=limit, since=start, until=stop)

    def tidy(self, *, erase: bool = False) -> None:
        """After a deletion, follow it where no trigger reaches: in Chroma, and in memory.

        With `erase`, the deleted vectors leave Chroma's files too.
        """
        if erase:
            erase_vectors(
                self.storage.database, self._means and self._means[1], [vectors.CONVERSATIONS]
            )
        if self._finder is None:
            with self.storage.database.read() as tx:
                if not vectors.models(tx, vectors.CONVERSATIONS):
                    return
        self.finder.index.tidy()

    def close(self) -> None:
        if self._finder:
            self._finder.index.close()
