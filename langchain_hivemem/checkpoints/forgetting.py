"""Forgetting turns, and keeping deleted and forgotten messages out of a running prompt.

A forgotten turn stays in its own thread. `core/forgotten.py` has the record of it.
"""

import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool

from langchain_hivemem.checkpoints import lookback, sidebar
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.lookback import DatedMessage
from langchain_hivemem.conversations import copies, sessions, summaries
from langchain_hivemem.conversations.references import REFERENCE, parse_reference
from langchain_hivemem.conversations.sessions import SessionRow
from langchain_hivemem.conversations.threads import queries
from langchain_hivemem.conversations.threads.codec import UnreadableThread
from langchain_hivemem.conversations.threads.items import redact
from langchain_hivemem.conversations.threads.queries import ThreadRow
from langchain_hivemem.conversations.threads.thread import StoredCheckpoint, Thread, Threads
from langchain_hivemem.core import forgotten
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.database.sql import among
from langchain_hivemem.messages.turns import (
    FORGOTTEN_KEY,
    digest_of,
    forgotten_flags,
    is_replayed,
    quotes_memory,
    source_thread_id,
    speaker_role,
    turn_digests,
)
from langchain_hivemem.prompt.pipeline import Prompt, PromptSource
from langchain_hivemem.recall import queries as index_queries


@dataclass(frozen=True)
class StoredTurn:
    """A turn that is stored in a thread or a session."""

    thread: ThreadRow | SessionRow
    position: int
    """How many of the thread's turns come before it. It is negative for a turn that is no longer
    in the conversation."""
    entries: Sequence[DatedMessage]
    is_forgotten: bool

    @property
    def ids(self) -> set[str]:
        return {entry.message.id for entry in self.entries if entry.message.id}

    @property
    def origin(self) -> tuple[object, ...]:
        """What it has in common with its copies in the threads that `copy_thread` made."""
        row = self.thread
        return row.digest_key if isinstance(row, ThreadRow) else row.id, self.entries[0].identity

    def saved_note(self, text: str) -> bool:
        """Return whether the model called `remember_note` with this text."""
        calls = (call for e in self.entries for call in getattr(e.message, "tool_calls", ()))
        return any(
            call["name"] == "remember_note" and str(call["args"].get("text")).strip() == text
            for call in calls
        )

    @property
    def text(self) -> str:
        """What the user and the model said."""
        messages = (entry.message for entry in self.entries)
        return "\n".join(message.text for message in messages if speaker_role(message))


@dataclass(frozen=True)
class ThreadTurns:
    """Finds and forgets the turns of one location's threads and sessions."""

    threads: Threads
    messages_key: str

    def find(
        self, selection: Selection, ids: Collection[str]
    ) -> tuple[list[StoredTurn], list[ThreadRow]]:
        """Return the turns that have any of these message ids, and the threads that are unreadable.

        The id of a replayed copy stands for its original.
        """
        with self.threads.database.read() as tx:
            rows = queries.threads(tx, selection, started=True)
            histories = sessions.select(tx, sessions.condition(selection))
        wanted, found, unreadable = set(ids), [], []
        has_copies = any(map(lookback.is_copy_id, wanted))
        for row in rows:
            try:
                turns = self._read(row, None if has_copies else wanted)
            except UnreadableThread:
                unreadable.append(row)
                continue
            for turn in turns:
                if wanted & turn.ids or (has_copies and wanted & lookback.copy_ids(turn.entries)):
                    found.append(turn)
        for session in histories:
            found += [turn for turn in self._read_session(session) if wanted & turn.ids]
        return found, unreadable

    def at_reference(self, selection: Selection, reference: str) -> list[StoredTurn]:
        """Return the turn of a message such as `m3.7`, if it is in a selected conversation."""
        if not (match := REFERENCE.fullmatch(reference)):
            return []
        conversation, number = parse_reference(match)
        with self.threads.database.read() as tx:
            rows = queries.threads_among(tx, selection, [conversation])
            is_row = among(tx, "id", [-conversation])
            histories = sessions.select(tx, is_row, sessions.condition(selection))
        turns = [turn for row in rows for turn in self._read(row, None)]
        turns += [turn for session in histories for turn in self._read_session(session)]
        return [turn for turn in turns if any(entry.number == number for entry in turn.entries)]

    def of_conversation(self, thread_id: str) -> list[StoredTurn]:
        """Return the turns of the thread and of the session that have an id."""
        with self.threads.database.read() as tx:
            session = sessions.find(tx, thread_id)
        return [*self.of_thread(thread_id), *self._read_session(session)]

    def of_thread(self, thread_id: str) -> list[StoredTurn]:
        """Return a thread's turns, or none if it does not exist or cannot be read."""
        with self.threads.database.read() as tx:
            row = queries.thread(tx, thread_id)
        with suppress(UnreadableThread):
            return self._read(row, None) if row else []
        return []

    def forget(self, turn: StoredTurn) -> None:
        numbers = {entry.number for entry in turn.entries}
        digests = turn_digests([entry.message for entry in turn.entries])
        if isinstance(turn.thread, SessionRow):
            self._record_in_session(turn.thread, digests, numbers)
            return
        digests.update(map(forgotten.number_digest, numbers))
        digests.update(map(forgotten.message_digest, lookback.copy_ids(turn.entries)))
        self._record(turn.thread.thread_id, digests, numbers)

    def forget_running(self, thread_id: str, messages: Sequence[BaseMessage]) -> None:
        """Forget the turn that a run is in, which may not be stored yet."""
        self._record(thread_id, turn_digests(messages))
        for turn in self.of_thread(thread_id)[-1:]:
            if turn.is_forgotten:
                self.forget(turn)

    def remove_quotes_of_note(self, note_id: str, tenant_id: str | None) -> None:
        with self.threads.database.write(copies.DELETION_LOCK) as tx:
            copies.remove_quotes_of_note(tx, self.threads.codec, note_id, tenant_id)

    def forget_unreadable(self, row: ThreadRow, ids: Collection[str]) -> None:
        """Forget messages of an encrypted thread. All its copies go, as they cannot be compared."""
        self._record(row.thread_id, set(map(forgotten.message_digest, ids)), all_copies=True)

    def _read(self, row: ThreadRow, ids: Collection[str] | None) -> list[StoredTurn]:
        """Return a thread's turns. If it has none of `ids`, skip loading its messages.

        If one of `ids` was removed or forked away from, the turn that it was in is included.
        """
        with self.threads.existing(row.thread_id, row.id) as thread:
            if thread is None or not (saved := thread.checkpoint("")):
                return []
            versions = [numbers for id in ids or () if (numbers := thread.items.numbers_of(id))]
            if ids is not None and not versions:
                return []
            turns = self._turns_at(thread, saved)
            present = {entry.number for turn in turns for entry in turn.entries}
            missing = {n for numbers in versions if present.isdisjoint(numbers) for n in numbers}
            for earlier in reversed(thread.all_checkpoints()) if missing else ():
                conversation = self._conversation(thread, earlier)
                if earlier.namespace or missing.isdisjoint(conversation.numbers()):
                    continue
                for turn in self._turns_at(thread, earlier):
                    in_turn = {entry.number for entry in turn.entries}
                    if in_turn & missing:
                        turns.append(replace(turn, position=-2 * len(turns) - 2))
                        missing -= in_turn
            return turns

    def _read_session(self, session: SessionRow) -> list[StoredTurn]:
        with self.threads.database.read() as tx:
            rows = list(sessions.all_rows(tx, session))
            positions = sessions.forgotten_positions(tx, session)
        entries = [
            DatedMessage(row.message_with_id(), row.position, row.added_at, b"%d" % row.position)
            for row in rows
        ]
        return [
            StoredTurn(session, position, turn, is_forgotten=turn[0].number in positions)
            for position, turn in enumerate(lookback.shareable_turns(entries))
        ]

    def _conversation(self, thread: Thread, saved: StoredCheckpoint) -> ThreadConversation:
        return ThreadConversation(thread, saved, self.messages_key, self.threads.clock)

    def _turns_at(self, thread: Thread, saved: StoredCheckpoint) -> list[StoredTurn]:
        conversation = self._conversation(thread, saved)
        entries = conversation.entries(conversation.numbers())
        kept = {entry.number for entry in conversation.without_forgotten(entries)}
        return [
            StoredTurn(thread.row, position, turn, is_forgotten=turn[0].number not in kept)
            for position, turn in enumerate(lookback.shareable_turns(entries))
        ]

    def _record(
        self,
        thread_id: str,
        digests: Collection[bytes],
        numbers: Collection[int] = (),
        *,
        all_copies: bool = False,
    ) -> None:
        codec = self.threads.codec
        with self.threads.database.write(copies.DELETION_LOCK) as tx:
            tx.lock(queries.thread_lock(thread_id))
            forgotten.add(tx, thread_id, digests)
            if (row := queries.thread(tx, thread_id)) is None:
                return
            if all_copies:
                copies.mark_copies_of(tx, [row])
            copies.remove_forgotten(tx, codec, row)
            while copies.has_marked(tx):
                copies.purge(tx, codec)
            # A new revision makes every process's search read the thread again.
            queries.update_thread(tx, row.id, {"revision": secrets.randbits(62)})
            sidebar.reset_title(tx, row)
            summaries.delete(tx, [row.id])
            index_queries.delete_messages(tx, row.id, numbers.__contains__)

    def _record_in_session(
        self, session: SessionRow, digests: Collection[bytes], numbers: Collection[int]
    ) -> None:
        with self.threads.database.write(copies.DELETION_LOCK) as tx:
            tx.lock(sessions.lock_name(session.session_id))
            if sessions.with_ids(tx, [session.id]):
                forgotten.add(tx, session.session_id, digests)
                copies.remove_forgotten(tx, self.threads.codec, session)
                sessions.mark_changed(tx, session)
                summaries.delete(tx, [session.conversation])
                index_queries.delete_messages(tx, session.conversation, numbers.__contains__)


class DeletionFilter(PromptSource):
    """Applies deletions to a prompt, including those that were made after its run began.

    It drops or redacts the copies of what has been deleted or forgotten. It marks the thread's
    own forgotten turns, which the window keeps but does not summarize. Its `tools` are those that
    forget.
    """

    def __init__(self, threads: Threads, tools: Sequence[BaseTool]) -> None:
        self._threads, self.tools = threads, tools

    def extend(self, scope: Scope, prompt: Prompt) -> Prompt:
        if scope.thread_id is None:
            return prompt
        messages = prompt.messages
        copied = [message for message in messages if is_replayed(message) or quotes_memory(message)]
        sources = set(filter(None, map(source_thread_id, copied)))
        with self._threads.database.read() as tx:
            digests = forgotten.read(tx, {scope.thread_id, *sources})
            deleted = sources - queries.live_thread_ids(tx, sources, self._threads.clock.now())
        removed, redacted = self._revoked_ids(scope.thread_id, copied)
        if not (digests or deleted or removed or redacted):
            return prompt

        def is_removed(message: BaseMessage) -> bool:
            # A run that saves only when it ends has not stored its copies yet.
            source = source_thread_id(message)
            is_revoked = source and (source in deleted or digest_of(message) in digests[source])
            return message.id in removed or bool(is_revoked)

        messages = [redact(m) if m.id in redacted else m for m in messages if not is_removed(m)]
        flags = forgotten_flags(messages, digests[scope.thread_id])
        marked = [_mark(m) if flag else m for m, flag in zip(messages, flags, strict=True)]
        return replace(prompt, messages=marked)

    def _revoked_ids(
        self, thread_id: str, copied: Sequence[BaseMessage]
    ) -> tuple[set[str], set[str]]:
        """Return the ids of the copies that have been removed, and of those that are redacted."""
        if not copied:
            return set(), set()
        with suppress(UnreadableThread), self._threads.existing(thread_id) as thread:
            if thread and (thread.items.index.removed or thread.items.index.redacted_ids):
                index, ids = thread.items.index, [m.id for m in copied if m.id]
                digests = {id: thread.items.id_digest(id) for id in ids}
                removed = {id for id in ids if digests[id] in index.removed}
                return removed, {id for id in ids if digests[id] in index.redacted_ids}
        return set(), set()


def _mark(message: BaseMessage) -> BaseMessage:
    metadata = {**message.response_metadata, FORGOTTEN_KEY: True}
    return message.model_copy(update={"response_metadata": metadata})
