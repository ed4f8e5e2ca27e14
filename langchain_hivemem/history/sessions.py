"""Stored chat histories: who may open one, reading and adding its messages, and deleting it.

A *session* is one stored history. Its SQL is in `conversations/sessions.py`.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages import LC_AUTO_PREFIX, BaseMessage, ensure_id

from langchain_hivemem.compat.runs import current_config, is_history_wrapper
from langchain_hivemem.conversations import copies, sessions, summaries
from langchain_hivemem.conversations.session_encoding import encode
from langchain_hivemem.conversations.sessions import PAGE_SIZE, MessageRow, SessionRow
from langchain_hivemem.conversations.threads import queries as thread_queries
from langchain_hivemem.conversations.threads.codec import Codec
from langchain_hivemem.core import forgotten, lifecycle
from langchain_hivemem.core.lifecycle import Dataset, Record, UserErased
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.database import Database, Transaction
from langchain_hivemem.database.sql import Sql, among
from langchain_hivemem.database.users import Owner
from langchain_hivemem.errors import AccessError
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.cuts import Cut
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.trimming import trim_conversation
from langchain_hivemem.messages.images import without_images
from langchain_hivemem.messages.turns import (
    FORGOTTEN_KEY,
    LazyMessages,
    quotes_memory,
    starts_turn,
    turn_digests,
)
from langchain_hivemem.recall import queries as index_queries
from langchain_hivemem.utils.text import json_from_stored, json_to_stored

logger = logging.getLogger(__name__)

_ROWS_PER_PURGE = 2000
_BYTES_PER_PURGE = 8_000_000


@dataclass(frozen=True)
class SessionRules:
    """What a hive adds to its histories."""

    history_key: str
    require_user: bool
    separates_visitors: bool
    attached: Sequence[Dataset]
    """The records of other parts that are deleted with their session."""


@dataclass
class ChainRun:
    """One call of `RunnableWithMessageHistory`, which reads first and adds messages last."""

    started_at: int | None
    row_id: int
    """The session's row when the call began, or 0 if it had none."""
    question_id: str = field(default_factory=lambda: ensure_id(None))
    """The id that the question will have, so that a tool can refer to it before it is stored."""
    on_end: Callable[[Sequence[BaseMessage]], None] | None = None
    """Is given the messages once they are stored."""


class StoredSession:
    """The messages of one session. All of them are stored, and only `window` trims them."""

    def __init__(
        self,
        session_id: str,
        storage: Storage,
        options: WindowOptions,
        *,
        owner: Owner,
        retention: int | None,
    ) -> None:
        self.session_id, self._lock = session_id, sessions.lock_name(session_id)
        self.rules: SessionRules | None = None
        self.chain_run: ChainRun | None = None
        self._database, self._clock = storage.database, storage.clock
        self._dataset = SessionDataset(storage)
        self._options, self._owner, self.retention = options, owner, retention

    def add(self, messages: Sequence[BaseMessage], now: int, since: int | None) -> None:
        """Append messages. `since` is unused, because old messages stay in the database."""
        scope = self._scope()
        run, self.chain_run = self.chain_run if is_history_wrapper(current_config()) else None, None
        if run:
            scope = replace(scope, started_at=run.started_at)
        if self.rules or (run and run.on_end):
            messages = _with_ids(messages, run.question_id if run else None)
        encoded = [encode(message) for message in messages]
        has_quotes = any(map(quotes_memory, messages))
        try:
            # A deletion cannot see a quote until it commits, so the two take turns.
            with self._database.write(None if has_quotes else self._lock) as tx:
                if has_quotes:
                    tx.lock(copies.DELETION_LOCK, shared=True)
                    tx.lock(self._lock)
                session = sessions.find(tx, self.session_id)
                if self.rules and run and run.row_id not in (0, session.id):
                    logger.warning("The session was deleted, so this run is not saved")
                    return
                if has_expired := session.has_expired(now):
                    _mark_deleted(tx, session, now)
                    session = SessionRow(self.session_id)
                self._check_access(tx, scope, session)
                session = self._as_written_by(scope, session)
                lifecycle.check_not_erased(
                    tx, SessionDataset.name, session if session.user_id else scope, scope.started_at
                )
                session = replace(session, id=sessions.append(tx, session, encoded, now))
                if run:
                    _keep_forgotten(tx, session, run, messages)
                if has_quotes:
                    copies.link_session(tx, session, messages)
        except UserErased:
            logger.warning(
                "The run's user was erased after the run started, so its messages are not saved"
            )
            return
        if run and run.on_end:
            run.on_end(messages)
        if has_expired:  # The replaced session's rows must not wait for the next sweep.
            self._dataset.storage.worker.make_due(self._dataset.name)
        if has_expired or self.retention:
            lifecycle.sweep(self._dataset)

    def window(self, since: int | None) -> list[BaseMessage]:
        """Return the trimmed turns that ended at `since` or later, and save any new summary."""
        scope = self._scope()
        with self._database.read() as tx:
            session = self._open(tx, scope)
            first = None if since is None else sessions.first_position_since(tx, session, since)
            summary = sessions.summary(tx, session) if self._options.uses_cuts else None
            paged = _PagedMessages(
                self._database, session, sessions.forgotten_positions(tx, session)
            )
        if is_history_wrapper(current_config()):
            self.chain_run = self.chain_run or ChainRun(scope.started_at, session.id)
        cut = Cut.from_dict(json_from_stored(summary) if summary else None)
        try:
            conversation = Conversation.from_messages(paged).from_turn_of(first)
            window = trim_conversation(conversation, self._options, cut=cut)
        except _SessionCleared:
            empty = Conversation.from_messages(LazyMessages([]))
            return trim_conversation(empty, self._options).messages
        # An empty cut is not saved, so a reader with a larger window leaves the summary in place.
        if window.cut not in (cut, Cut()):
            with self._database.write(self._lock) as tx:
                sessions.save_summary(tx, session, json_to_stored(window.cut.to_dict()))
        return window.messages

    def transcript(self) -> list[BaseMessage]:
        scope = self._scope()
        with self._database.read() as tx:
            return [row.message() for row in sessions.all_rows(tx, self._open(tx, scope))]

    def prune_images(self) -> None:
        scope, changed = self._scope(), 0
        with self._database.read() as tx:
            session = self._open(tx, scope)
        for row in sessions.stream_rows(self._database, session):
            message = row.message()
            if (pruned := without_images(message)) is not message:
                with self._database.write(self._lock) as tx:
                    if sessions.replace_message(tx, session, row.position, pruned):
                        changed += 1
                        sessions.mark_changed(tx, session, keep_summary=True)
                        index_queries.delete_messages(tx, session.conversation, row.position.__eq__)
        if changed:
            self._database.scrub()

    def clear(self) -> None:
        scope, self.chain_run = self._scope(), None
        with self._database.read() as tx:
            self._open(tx, scope)  # This raises for another user's session.
        lifecycle.delete([self._dataset], Selection(scope, key=self.session_id))
        if self.rules:
            lifecycle.delete(self.rules.attached, Selection(scope, thread_id=self.session_id))

    def _scope(self) -> Scope:
        """Return the caller. A history that was given a `user_id` acts as that user."""
        scope = Scope.current().with_default(self._owner, "this history")
        is_in_runnable = scope.started_at is not None
        return scope.require_user(bool(self.rules and self.rules.require_user and is_in_runnable))

    def _open(self, tx: Transaction, scope: Scope) -> SessionRow:
        """Return the session if the caller may access it. An expired session is empty."""
        session = sessions.find(tx, self.session_id)
        if session.has_expired(self._clock.now()):
            return SessionRow(self.session_id)
        self._check_access(tx, scope, session)
        return session

    def _check_access(self, tx: Transaction, scope: Scope, session: SessionRow) -> None:
        if not session.id:
            thread = thread_queries.thread(tx, self.session_id)
            copies.check_id_is_free(scope, thread, self._clock.now())
            return
        # The application has to name the owner in two cases: if the owner was passed as `user_id`,
        # and inside any chain, because there the messages may reach a model.
        strict = bool(session.is_user_given) or scope.started_at is not None
        if _is_unclaimed(session):
            session = replace(session, tenant_id=session.tenant_id or scope.tenant_id)
        if not scope.allows(session, shared=True, strict=strict):
            if scope.tenant_id != session.tenant_id:
                raise AccessError(
                    f"the session {self.session_id!r} does not belong to {scope.describe()}; pass "
                    "the tenant_id that it was created with, or give it one with hivemem assign"
                )
            owner = "another user" if scope.user_id else "a user"
            advice = "use another session_id" if scope.user_id else "pass user_id"
            raise AccessError(f"the session {self.session_id!r} belongs to {owner}; {advice}")
        if session.user_id is None and not self._may_open_unowned(scope, session):
            raise AccessError(
                f"the session {self.session_id!r} has no owner, and was not created by this run's "
                "user or thread; give it an owner with hivemem assign, or use another session_id"
            )

    def _may_open_unowned(self, scope: Scope, session: SessionRow) -> bool:
        """Without a hive, anyone can open a session with no owner. Under one, it is as a thread."""
        if not (self.rules or session.history_key) or _is_unclaimed(session):
            return True
        if scope.user_id:
            return False
        visitor = scope.as_visitor(bool(self.rules and self.rules.separates_visitors))
        is_same_run_thread = session.run_thread_id in (None, scope.thread_id)
        return not visitor.is_visitor or is_same_run_thread or scope.shares_thread_with(session)

    def _as_written_by(self, scope: Scope, session: SessionRow) -> SessionRow:
        """Return a session's row as it is after the caller has added to it."""
        # A run becomes the owner only of a session that it creates, or is the first run on.
        if self._owner.user_id is not None or not session.id or _is_unclaimed(session):
            session = replace(
                session,
                user_id=scope.user_id,
                tenant_id=scope.tenant_id or session.tenant_id,
                is_user_given=int(self._owner.user_id is not None),
                is_temporary=session.is_temporary or int(scope.temporary),
            )
            if self.rules and scope.user_id is None:
                session = replace(session, run_thread_id=scope.thread_id)
        # Users may have written to an older session with no owner, so that one gets no key.
        if self.rules and not session.history_key and (session.user_id or not session.id):
            session = replace(session, history_key=scope.history_key or self.rules.history_key)
        return replace(session, retention=self.retention or session.retention)


def _is_unclaimed(session: SessionRow) -> bool:
    """Return whether a hive's session was created outside a run. Its first run sets the owner."""
    return bool(session.history_key) and not (session.user_id or session.run_thread_id)


def _keep_forgotten(
    tx: Transaction, session: SessionRow, run: ChainRun, messages: Sequence[BaseMessage]
) -> None:
    """If a tool has forgotten the running turn, list its messages, whichever ids they have."""
    listed = forgotten.read(tx, [session.session_id])[session.session_id]
    if forgotten.message_digest(run.question_id) in listed:
        forgotten.add(tx, session.session_id, turn_digests(messages))


def _with_ids(messages: Sequence[BaseMessage], question_id: str | None) -> list[BaseMessage]:
    """Give the question the id that it had in the prompt, and an id to a message with none."""
    question = next(filter(starts_turn, reversed(messages)), None)

    def id_of(message: BaseMessage) -> str:
        is_generated = (message.id or LC_AUTO_PREFIX).startswith(LC_AUTO_PREFIX)
        return ensure_id(
            question_id if message is question and is_generated and question_id else message.id
        )

    return [message.model_copy(update={"id": id_of(message)}) for message in messages]


class SessionDataset(Dataset):
    """All of the sessions at a location.

    Deleting one also removes its search index, its summaries, its messages in the learning queue,
    its record of forgotten turns, and the tool results in other conversations that quote it.
    """

    name = "histories"
    table = "history_sessions"
    lock = copies.DELETION_LOCK
    batch_size = 50

    def where(self, tx: Transaction, selection: Selection) -> Sql:
        # Anyone who can open a session that has no owner can also clear it by its id.
        return sessions.condition(selection, shared=selection.key is not None)

    def mark_deleted(self, tx: Transaction, selection: Selection, keys: Sequence[Any]) -> int:
        # Locking in a fixed order prevents deadlocks.
        for session_id in sorted(row.session_id for row in sessions.with_ids(tx, keys)):
            tx.lock(sessions.lock_name(session_id))
        # A session may have been used since it was listed, so the selection is checked again.
        rows = sessions.select(tx, among(tx, "id", keys), self.where(tx, selection))
        for row in rows:
            _mark_deleted(tx, row, self.storage.clock.now())
        return len(rows)

    def has_marked(self, tx: Transaction) -> bool:
        return super().has_marked(tx) or copies.has_marked(tx)

    def purge(self, tx: Transaction) -> None:
        """Delete messages from newest to oldest, and then the row of each emptied session."""
        copies.purge(tx, Codec.stock(tx.cipher))
        rows_left, bytes_left = _ROWS_PER_PURGE, _BYTES_PER_PURGE
        sql = "SELECT id FROM history_sessions WHERE deleted_at IS NOT NULL LIMIT ?"
        for (row_id,) in tx.all(sql, rows_left):
            newest = tx.all(
                "SELECT position, length(message) FROM history_messages WHERE session = ?"
                " ORDER BY position DESC LIMIT ?",
                row_id,
                rows_left,
            )
            start = 0
            for position, size in newest:
                rows_left, bytes_left = rows_left - 1, bytes_left - size
                if rows_left <= 0 or bytes_left <= 0:
                    start = position
                    break
            tx.run(
                "DELETE FROM history_messages WHERE session = ? AND position >= ?", row_id, start
            )
            if start == 0:
                delete_derived(tx, row_id)
                tx.run("DELETE FROM history_quotes WHERE session = ?", row_id)
                tx.run("DELETE FROM history_sessions WHERE id = ?", row_id)
            if rows_left <= 0 or bytes_left <= 0:
                break

    def export(self, selection: Selection) -> Iterator[Record]:
        """Yield a `session` record for each session, followed by its `message` records."""
        database, clock = self.storage.database, self.storage.clock
        with database.read() as tx:
            rows = sessions.select(tx, self.where(tx, selection))
        for session in rows:
            with database.read() as tx:
                summary = sessions.summary(tx, session)
                windows = summaries.read(tx, session.conversation, Codec.stock(tx.cipher))
            yield {
                "type": "session",
                "session_id": session.session_id,
                "user_id": session.user_id,
                "tenant_id": session.tenant_id,
                "summary": summary and json_from_stored(summary),
            }
            for window in windows:
                yield {"type": "summary", "session_id": session.session_id, "value": window}
            for row in sessions.stream_rows(database, session):
                yield {
                    "type": "message",
                    "session_id": session.session_id,
                    "at": clock.moment(row.added_at).isoformat(),
                    "value": json_from_stored(row.data),
                }


def delete_derived(tx: Transaction, row_id: int) -> None:
    """Delete a session's search index and its wrapped models' summaries."""
    index_queries.delete_threads(tx, [-row_id])
    summaries.delete(tx, [-row_id])


def _mark_deleted(tx: Transaction, session: SessionRow, now: int) -> None:
    sessions.mark_deleted(tx, session, now)
    thread_queries.delete_queued_messages(tx, [session])
    forgotten.delete(tx, [session.session_id])
    copies.mark_copies_from(tx, [session.session_id])


class _SessionCleared(Exception):
    """The session was cleared while it was being read."""


class _PagedMessages:
    """A session's messages, loaded a page at a time as the window asks for them.

    Each page is read in its own transaction, because a user's token counter runs in between.
    Forgotten messages are marked, so that no window summarizes them.
    """

    def __init__(self, database: Database, session: SessionRow, forgotten: set[int]) -> None:
        self._database, self._session, self._forgotten = database, session, forgotten
        self._rows: dict[int, MessageRow] = {}
        self._messages: dict[int, BaseMessage] = {}

    def __len__(self) -> int:
        return self._session.message_count

    def __getitem__(self, position: int) -> BaseMessage:
        if position not in self._messages:
            if position not in self._rows:
                self._load_page_of(position)
            message = self._messages[position] = self._rows.pop(position).message()
            if position in self._forgotten:
                message.response_metadata[FORGOTTEN_KEY] = True
        return self._messages[position]

    def before_replies(self, position: int) -> int:
        with self._database.read() as tx:
            return sessions.before_replies(tx, self._session, position)

    def _load_page_of(self, position: int) -> None:
        stop = position + 1 + (len(self) - 1 - position) % PAGE_SIZE  # Pages count from the end.
        with self._database.read() as tx:
            rows = sessions.rows_between(tx, self._session, stop - PAGE_SIZE, stop)
        self._rows.update((row.position, row) for row in rows)
        if position not in self._rows:
            raise _SessionCleared
