"""Where a wrapped model keeps its window's cut and summary between calls."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_hivemem.conversations import sessions, summaries
from langchain_hivemem.conversations.threads import queries as thread_queries
from langchain_hivemem.conversations.threads.codec import Codec
from langchain_hivemem.conversations.threads.thread import ReportUnreadable
from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Transaction
from langchain_hivemem.history.cuts import MAX_RECENT_CUTS, Cut, MessageDigests
from langchain_hivemem.messages.turns import LazyMessages

StoredCut = dict[str, Any]
_Key = tuple[str | None, str | None, str | None]


class SavedCuts:
    """Stores cuts with the caller's thread or session, so that they are deleted with it.

    If this location has neither, as with another package's checkpointer, nothing would delete them.
    They are then kept in memory.
    """

    def __init__(self, storage: Storage, thread_codec: Callable[[], Codec]) -> None:
        self._database, self._thread_codec = storage.database, thread_codec
        self._unstored: Cache[_Key, dict[str, StoredCut]] = storage.cache(
            MAX_RECENT_CUTS, user_of=lambda key: key[0]
        )

    def load(self, scope: Scope, messages: Sequence[BaseMessage]) -> StoredCut | None:
        """Return the cut that covers the most of these messages, whichever node made it."""
        if scope.thread_id is None:
            return None
        with ReportUnreadable(scope.thread_id), self._database.read() as tx:
            place = self._find(tx, scope)
            cuts = summaries.read(tx, *place) if place else []
        cuts = cuts or [*(self._unstored.get(_key(scope)) or {}).values()]
        if len(cuts) < 2:
            return cuts[0] if cuts else None
        digests = MessageDigests(LazyMessages(messages))

        def coverage(stored: StoredCut) -> tuple[int, int]:
            cut = digests.remap(Cut.from_dict(stored))
            return sum(part.stop - part.start for part in cut.sections), cut.boundary.position

        return max(cuts, key=coverage)

    def save(self, scope: Scope, node: str, cut: StoredCut) -> None:
        # A node may also call the model with a short prompt, which must not erase its summary.
        if scope.thread_id is None or Cut.from_dict(cut) == Cut():
            return
        with self._database.write(thread_queries.thread_lock(scope.thread_id)) as tx:
            tx.lock(sessions.lock_name(scope.thread_id))
            if place := self._find(tx, scope):
                summaries.save(tx, *place, node, cut)
                return
        key = _key(scope)
        self._unstored.put(key, {**(self._unstored.get(key) or {}), node: cut})

    def _find(self, tx: Transaction, scope: Scope) -> tuple[int, Codec] | None:
        """Return the caller's conversation, and the codec of its content."""
        thread = thread_queries.thread(tx, str(scope.thread_id))
        if thread and scope.allows(thread):
            return thread.conversation, self._thread_codec()
        session = sessions.find(tx, str(scope.thread_id))
        if session.id and scope.allows(session):
            return session.conversation, Codec.stock(tx.cipher)
        return None


def _key(scope: Scope) -> _Key:
    return scope.user_id, scope.tenant_id, scope.thread_id
