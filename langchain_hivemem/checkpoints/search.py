"""Reading a saver's threads for conversation search, which is in `recall/`.

This module decides which threads a search may see, and reads their messages. It adds the
location's chat histories, which `recall/sessions.py` reads.
"""

import logging
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile
from typing import TYPE_CHECKING

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langchain_hivemem.checkpoints import lookback
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.runs import SaverOptions
from langchain_hivemem.conversations import sessions
from langchain_hivemem.conversations.sessions import UnreadableSession
from langchain_hivemem.conversations.threads.codec import UnreadableThread
from langchain_hivemem.conversations.threads.queries import UserSource, thread_condition
from langchain_hivemem.conversations.threads.thread import DEFAULT_CACHE_MB, Threads
from langchain_hivemem.core import forgotten
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Transaction
from langchain_hivemem.database.sql import Sql, among, either, every
from langchain_hivemem.database.users import Owner
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import digest_of, is_summary, is_system
from langchain_hivemem.recall import sessions as session_source
from langchain_hivemem.recall.records import (
    MAX_PARALLEL_CALLS,
    Hit,
    ListedThread,
    StoredMessage,
    ThreadFilter,
    ThreadSnapshot,
    searchable_messages,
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
    """The `ConversationSource` of a saver. Its `search` property is the search that reads it."""

    def __init__(self, storage: Storage, threads: Threads, options: SaverOptions) -> None:
        self._storage, self.threads = storage, threads
        self.options = options
        """The saver's options. They are kept here because the saver's shallow copies share this."""
        self.messages_key = options.messages_key
        self.unreadable: set[int] = set()
        self._search: ConversationSearch | None = None
        self._search_lock = threading.Lock()

    @classmethod
    def on(cls, storage: Storage) -> "ThreadSource":
        """Return a source for use without a saver. It has a saver's default options."""
        threads = Threads.on(storage, JsonPlusSerializer(), DEFAULT_CACHE_MB)
        return cls(storage, threads, SaverOptions())

    @property
    def may_be_encrypted(self) -> bool:
        codec = self.threads.codec  # Any serializer other than LangGraph's own may encrypt.
        return bool(codec.location_cipher) or codec.encrypts or not codec.is_stock

    @property
    def search(self) -> "ConversationSearch":
        """The search of these threads, which is created on first use."""
        if self._search is None:
            # Imported here because it loads NumPy, which a saver needs only for searching.
            from langchain_hivemem.recall.search import ConversationSearch

            with self._search_lock:
                if self._search is None:
                    self._search = ConversationSearch(self._storage, self, self.threads.cache)
        return self._search

    def visible_to(self, scope: Scope) -> ThreadFilter:
        """Return the threads that a run may search."""
        options = self.options
        scope = options.check_user(scope.restricted())
        if scope.history_key is None and (scope.user_id or options.links_anonymous_threads):
            scope = replace(scope, history_key=options.default_history_key)
        return ThreadFilter(Selection(scope))

    def list_threads(
        self, threads: ThreadFilter, known: Mapping[int, ListedThread]
    ) -> dict[int, ListedThread]:
        now = self._storage.clock.now()
        selection = replace(threads.selection, live_at=now, temporary=False)
        # `shared` lets in threads with no owner, because the run's own thread may be one.
        accessible = thread_condition(selection, shared=True)
        where, parameters = every([accessible, self._related_to_run(threads), _one_user(threads)])
        with self._storage.database.read() as tx:
            sql = f"SELECT id, stamp FROM threads WHERE {where} AND started = 1"
            stamps = dict(tx.all(sql, *parameters)) | session_source.stamps(tx, threads, now)
            listed = {id: old for id, old in known.items() if old.stamp == stamps.get(id)}
            changed = stamps.keys() - listed.keys()
            fresh = [*_list_threads(tx, changed), *session_source.list_sessions(tx, changed)]
        return listed | {thread.id: thread for thread in fresh}

    def existing_ids(self, tx: Transaction, ids: Collection[int]) -> set[int]:
        where, parameters = among(tx, "id", ids)
        rows = tx.all(f"SELECT id FROM threads WHERE {where} AND deleted_at IS NULL", *parameters)
        histories = sessions.with_ids(tx, [-id for id in ids if id < 0])
        return {thread for (thread,) in rows} | {session.conversation for session in histories}

    def still_stored(self, hits: Sequence[Hit]) -> list[Hit]:
        """Leave out the hits whose thread was deleted, or whose turn was forgotten, since."""
        thread_ids = {hit.thread_id for hit in hits}
        with self._storage.database.read() as tx:
            existing = self.existing_ids(tx, {hit.thread for hit in hits})
            digests = forgotten.read(tx, thread_ids)
        return [
            hit
            for hit in hits
            if hit.thread in existing and digest_of(hit.message) not in digests[hit.thread_id]
        ]

    def read(
        self, listed: ListedThread, messages_key: str, indexed: Collection[int]
    ) -> ThreadSnapshot | None:
        try:
            if listed.id < 0:
                with self._storage.database.read() as tx:
                    return session_source.read(tx, listed, indexed)
            with self._open(listed, messages_key) as conversation:
                if conversation is None:
                    return None
                version = _version_of(conversation)
                with suppress(ArgumentError):  # The state has something else under the key.
                    numbers = list(dict.fromkeys(conversation.remembered_numbers()))
                    new_messages = _new_messages(conversation, numbers, indexed)
                    return ThreadSnapshot(version, numbers, new_messages)
                return ThreadSnapshot(version, [], [])
        except (UnreadableThread, UnreadableSession) as error:
            if not self.unreadable:
                logger.warning(
                    "Search skips the threads that it cannot read, such as this one: %s", error
                )
            self.unreadable.add(listed.id)
            return None

    def load_messages(
        self, listed: ListedThread, messages_key: str, numbers: Collection[int], *, for_model: bool
    ) -> Mapping[int, BaseMessage]:
        if listed.id < 0:
            with suppress(UnreadableSession), self._storage.database.read() as tx:
                return session_source.load_messages(tx, listed, numbers)
            return {}
        with (
            suppress(UnreadableThread, ArgumentError),
            self._open(listed, messages_key) as conversation,
        ):
            if conversation is not None:
                wanted = set(numbers)
                if listed.version != _version_of(conversation):
                    wanted.intersection_update(conversation.remembered_numbers())
                if for_model:
                    wanted.difference_update(_unanswered_after_failure(conversation))
                return {entry.number: entry.message for entry in conversation.entries([*wanted])}
        return {}

    def removed_by_run(self, thread_id: str, state: Sequence[BaseMessage]) -> set[str]:
        """Return the ids of stored messages that the current run has removed from its state.

        A run that forks the thread or removes a message may save that only when it ends. Messages
        that the run has aged out or summarized do not count.
        """
        days, clock = self.options.lookback_days, self._storage.clock
        with self.threads.existing(thread_id) as thread:
            if not thread or not (saved := thread.checkpoint("")):
                return set()
            entries = ThreadConversation(thread, saved, self.messages_key, clock).current()
        state_ids = {message.id for message in state}
        stored_ids = {entry.message.id for entry in entries}
        ids = [entry.message.id for entry in entries if not is_system(entry.message)]
        if any(is_summary(message) and message.id not in stored_ids for message in state):
            # A new summary stands for the messages before the first one that is still in the state.
            ids = list(dropwhile(lambda message_id: message_id not in state_ids, ids))
        aged_out = [] if days is None else lookback.aged_out(entries, clock.period_start(days))
        return set(filter(None, ids)) - state_ids - {entry.message.id for entry in aged_out}

    def _related_to_run(self, threads: ThreadFilter) -> Sql:
        """Return the condition for the run's thread, and those with its user and history key."""
        scope = threads.scope
        if scope.is_unrestricted:
            return "TRUE", []
        choices = [] if scope.thread_id is None else [self._own_thread(scope)]
        if threads.any_history_key and scope.user_id:
            choices.append(scope.where())
        elif scope.history_key is not None:
            choices.append(every([scope.where(), ("history_key = ?", [scope.history_key])]))
        elif scope.user_id:
            choices.append(every([scope.where(), ("history_key IS NULL", [])]))
        return either(choices)

    def _own_thread(self, scope: Scope) -> Sql:
        """Return the condition for the thread that the run's config names.

        The graph may have another checkpointer, so this saver may not have checked the owner. If
        it checks owners, a thread with none is open to a user only before its first run.
        """
        has_id: Sql = ("thread_id = ?", [scope.thread_id])
        if self.options.check_owner is None:
            return has_id
        is_owner, parameters = scope.where()
        may_open = (f"({is_owner} OR user_source = ?)", [*parameters, int(UserSource.PENDING)])
        return every([has_id, may_open])

    @guarded
    def _open(self, listed: ListedThread, messages_key: str) -> Iterator[ThreadConversation | None]:
        """Open a thread's latest conversation, or yield None if the thread has been deleted."""
        with self.threads.existing(listed.thread_id, listed.id) as thread:
            if thread and (saved := thread.checkpoint("")):
                yield ThreadConversation(thread, saved, messages_key, self._storage.clock)
            else:
                yield None


def _list_threads(tx: Transaction, ids: Collection[int]) -> Iterator[ListedThread]:
    where, parameters = among(tx, "id", ids)
    rows = tx.all(
        "SELECT id, thread_id, user_id, tenant_id, history_key, updated_at, stamp, revision,"
        f" {_LATEST_CHECKPOINT} FROM threads WHERE {where}",
        *parameters,
    )
    for row_id, thread_id, user, tenant, key, used_at, stamp, revision, checkpoint in rows:
        if checkpoint:
            version = _version(revision, checkpoint)
            yield ListedThread(row_id, thread_id, Owner(user, tenant), key, version, used_at, stamp)


def _one_user(threads: ThreadFilter) -> Sql:
    """Return the condition that keeps a thread of several users out of each one's other threads."""
    scope, selection = threads.scope, threads.selection
    if scope.is_unrestricted and selection.user_id is None:
        return "TRUE", []
    return "(other_users IS NULL OR thread_id = ?)", [scope.thread_id or selection.thread_id or ""]


def _version(revision: int, checkpoint_id: str) -> str:
    # Removing a message adds a checkpoint, but does not change the thread's revision.
    return f"{revision} {checkpoint_id}"


def _version_of(conversation: ThreadConversation) -> str:
    return _version(conversation.thread.row.revision, conversation.saved.id)


def _new_messages(
    conversation: ThreadConversation, numbers: list[int], indexed: Collection[int]
) -> list[StoredMessage]:
    new = [number for number in numbers if number not in indexed]
    entries = conversation.entries(new)
    if any(isinstance(entry.message, ToolMessage) for entry in entries):
        start = numbers.index(new[0])
        entries[:0] = conversation.entries(numbers[max(start - MAX_PARALLEL_CALLS, 0) : start])
    stored = [StoredMessage(entry.message, entry.number, entry.time) for entry in entries]
    return searchable_messages(stored, set(new))


def _unanswered_after_failure(conversation: ThreadConversation) -> Iterator[int]:
    """Yield the numbers of messages that a failed run left unanswered.

    A guardrail may have blocked them, so they must not reach a model through search.
    """
    if not conversation.has_next_step() or conversation.is_waiting():
        return
    for number in reversed(conversation.numbers()):
        if isinstance(conversation.entries([number])[0].message, AIMessage):
            return
        yield number
