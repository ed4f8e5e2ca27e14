"""A saver's threads as the source of conversation search."""

import logging
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile
from typing import TYPE_CHECKING

from langchain_core.messages import AIMessage, BaseMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langchain_hivemem.checkpoints import lookback
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.runs import SaverOptions
from langchain_hivemem.checkpoints.storage.codec import UnreadableThread
from langchain_hivemem.checkpoints.storage.queries import thread_condition
from langchain_hivemem.checkpoints.storage.thread import DEFAULT_CACHE_MB, Threads
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Transaction
from langchain_hivemem.database.sql import Sql, among, every, joined
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import is_summary, is_system, speaker_role
from langchain_hivemem.recall.records import (
    ListedThread,
    StoredMessage,
    ThreadFilter,
    ThreadSnapshot,
)
from langchain_hivemem.utils.concurrency import guarded

if TYPE_CHECKING:
    from langchain_hivemem.recall.search import ConversationSearch

logger = logging.getLogger(__name__)

_LATEST_CHECKPOINT = """(
    SELECT checkpoint_id FROM checkpoints WHERE thread = threads.id AND namespace = ''
    AND hidden = 0 ORDER BY checkpoint_id DESC LIMIT 1
)"""


class ThreadSource:
    """Implements `ConversationSource`, and holds the search that reads from it."""

    def __init__(self, storage: Storage, threads: Threads, options: SaverOptions) -> None:
        self._storage, self._threads, self._options = storage, threads, options
        self.messages_key = options.messages_key
        # Any serializer other than LangGraph's own may encrypt.
        self.may_be_encrypted = threads.codec.encrypts or not threads.codec.is_stock
        self.unreadable: set[int] = set()
        self._search: ConversationSearch | None = None
        self._creating = threading.Lock()

    @classmethod
    def on(cls, storage: Storage) -> "ThreadSource":
        """Return the threads of a location as a saver with the default options reads them."""
        threads = Threads.on(storage, JsonPlusSerializer(), DEFAULT_CACHE_MB)
        return cls(storage, threads, SaverOptions())

    @property
    def search(self) -> "ConversationSearch":
        if self._search is None:
            # Imported here because it loads NumPy, which a saver needs only for searching.
            from langchain_hivemem.recall.search import ConversationSearch

            with self._creating:
                if self._search is None:
                    self._search = ConversationSearch(self._storage, self, self._threads.cache)
        return self._search

    def visible_to(self, scope: Scope) -> ThreadFilter:
        """Return the threads that a run may search."""
        options = self._options
        scope = options.check_user(scope.restricted())
        if scope.history_key is None and (scope.user_id or options.links_anonymous_threads):
            scope = replace(scope, history_key=options.default_history_key)
        return ThreadFilter(Selection(scope))

    def drop_deleted(self) -> None:
        if self._search:
            self._search.index.drop_deleted()

    def list_threads(self, threads: ThreadFilter) -> list[ListedThread]:
        selection = replace(threads.selection, live_at=self._storage.clock.now(), temporary=False)
        # A run may also read its own thread if that has no owner.
        where, parameters = every([thread_condition(selection, shared=True), _related(threads)])
        with self._storage.database.read() as tx:
            rows = tx.all(
                "SELECT id, thread_id, NULLIF(user_id, ''), history_key, revision,"
                f" {_LATEST_CHECKPOINT} FROM threads WHERE {where} AND started = 1"
                " ORDER BY updated_at DESC, id DESC",
                *parameters,
            )
        return [
            ListedThread(id_, thread_id, user_id, key, _version(revision, checkpoint_id))
            for id_, thread_id, user_id, key, revision, checkpoint_id in rows
            if checkpoint_id
        ]

    def existing(self, tx: Transaction, ids: Collection[int]) -> set[int]:
        where, parameters = among(tx, "id", ids)
        rows = tx.all(f"SELECT id FROM threads WHERE {where} AND deleted_at IS NULL", *parameters)
        return {thread for (thread,) in rows}

    def read(self, listed: ListedThread, key: str, known: Collection[int]) -> ThreadSnapshot | None:
        try:
            with self._open(listed, key) as conversation:
                if conversation is None:
                    return None
                version = _version_of(conversation)
                try:
                    numbers = list(dict.fromkeys(conversation.numbers()))
                    entries = conversation.entries([n for n in numbers if n not in known])
                except ArgumentError:  # Another graph's state holds something else under the key.
                    return ThreadSnapshot(version, [], [])
        except UnreadableThread as error:
            if not self.unreadable:
                logger.warning("Search leaves out this thread, and others like it: %s", error)
            self.unreadable.add(listed.id)
            return None
        new = [
            StoredMessage(entry.message, entry.number, entry.time)
            for entry in entries
            if speaker_role(entry.message) and entry.message.text.strip()
        ]
        return ThreadSnapshot(version, numbers, new)

    def load(
        self, listed: ListedThread, key: str, numbers: Collection[int], *, for_model: bool
    ) -> Mapping[int, BaseMessage]:
        with suppress(UnreadableThread, ArgumentError), self._open(listed, key) as conversation:
            if conversation is not None:
                wanted = set(numbers)
                if listed.version != _version_of(conversation):
                    wanted.intersection_update(conversation.numbers())
                if for_model:
                    wanted.difference_update(_unanswered_after_failure(conversation))
                return {entry.number: entry.message for entry in conversation.entries([*wanted])}
        return {}

    def withdrawn(self, thread_id: str, state: Sequence[BaseMessage]) -> set[str]:
        """Return the ids of stored messages that the thread's current run has removed.

        A run that forks the thread or removes a message may save that only when it ends. Messages
        that the run has aged out or summarized do not count.
        """
        days, clock = self._options.lookback_days, self._storage.clock
        with self._threads.existing(thread_id) as thread:
            if not thread or not (saved := thread.checkpoint("")):
                return set()
            entries = ThreadConversation(thread, saved, self.messages_key, clock).current()
        in_state, stored = {m.id for m in state}, {entry.message.id for entry in entries}
        old = [] if days is None else lookback.aged_out(entries, clock.period_start(days))
        ids = [entry.message.id for entry in entries if not is_system(entry.message)]
        if any(is_summary(message) and message.id not in stored for message in state):
            ids = list(dropwhile(lambda message_id: message_id not in in_state, ids))
        return set(filter(None, ids)).difference(in_state, (entry.message.id for entry in old))

    @guarded
    def _open(self, listed: ListedThread, key: str) -> Iterator[ThreadConversation | None]:
        with self._threads.existing(listed.thread_id) as thread:
            # The id may have been deleted and taken by another user since it was listed.
            if thread and thread.row.id == listed.id and (saved := thread.checkpoint("")):
                yield ThreadConversation(thread, saved, key, self._storage.clock)
            else:
                yield None


def _related(threads: ThreadFilter) -> Sql:
    """Return the condition for the run's own thread, and those with its user and history key."""
    scope = threads.scope
    if scope.is_unrestricted:
        return "TRUE", []
    choices: list[Sql] = [] if scope.thread_id is None else [("thread_id = ?", [scope.thread_id])]
    if threads.any_history_key and scope.user_id:
        choices.append(scope.where())
    elif scope.history_key is not None:
        choices.append(every([scope.where(), ("history_key = ?", [scope.history_key])]))
    elif scope.user_id:
        choices.append(every([scope.where(), ("history_key IS NULL", [])]))
    either, parameters = joined(" OR ", choices)
    return f"({either or 'FALSE'})", parameters


def _version(revision: int, checkpoint_id: str) -> str:
    # Removing a message changes no block, so the revision alone does not show every change.
    return f"{revision} {checkpoint_id}"


def _version_of(conversation: ThreadConversation) -> str:
    return _version(conversation.thread.row.revision, conversation.saved.id)


def _unanswered_after_failure(conversation: ThreadConversation) -> Iterator[int]:
    """Yield the messages that a failed run left unanswered. A guardrail may have blocked them."""
    if not conversation.has_next_step() or conversation.is_waiting():
        return
    for number in reversed(conversation.numbers()):
        if isinstance(conversation.entries([number])[0].message, AIMessage):
            return
        yield number
