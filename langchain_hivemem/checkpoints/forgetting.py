"""Forgetting turns of threads, and keeping deleted and forgotten messages out of a running prompt.

A forgotten turn stays in its own thread. `core/forgotten.py` has the record of it.
"""

import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool

from langchain_hivemem.checkpoints import lookback
from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.checkpoints.lookback import DatedMessage
from langchain_hivemem.checkpoints.storage import copies, queries
from langchain_hivemem.checkpoints.storage.codec import UnreadableThread
from langchain_hivemem.checkpoints.storage.queries import ThreadRow
from langchain_hivemem.checkpoints.storage.thread import Threads
from langchain_hivemem.core import forgotten
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.database import Database
from langchain_hivemem.errors import ArgumentError
from langchain_hivemem.messages.turns import (
    FORGOTTEN_KEY,
    digest_of,
    forgotten_flags,
    is_replayed,
    source_thread_id,
    speaker_role,
)
from langchain_hivemem.prompt.pipeline import Prompt, PromptSource
from langchain_hivemem.recall import queries as index_queries


@dataclass(frozen=True)
class StoredTurn:
    """A turn that is stored in a thread."""

    thread: ThreadRow
    position: int
    """How many of the thread's turns come before it."""
    entries: Sequence[DatedMessage]
    is_forgotten: bool

    @property
    def ids(self) -> set[str]:
        return {entry.message.id for entry in self.entries if entry.message.id}

    @property
    def text(self) -> str:
        """What the user and the model said."""
        messages = (entry.message for entry in self.entries)
        return "\n".join(message.text for message in messages if speaker_role(message))


@dataclass(frozen=True)
class ThreadTurns:
    """Finds and forgets the turns of one location's threads."""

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
        return found, unreadable

    def of_thread(self, thread_id: str) -> list[StoredTurn]:
        """Return a thread's turns, or none if it does not exist or cannot be read."""
        with self.threads.database.read() as tx:
            row = queries.thread(tx, thread_id)
        with suppress(UnreadableThread):
            return self._read(row, None) if row else []
        return []

    def forget(self, turn: StoredTurn) -> None:
        digests = {digest_of(entry.message) for entry in turn.entries}
        digests.update(map(forgotten.message_digest, lookback.copy_ids(turn.entries)))
        self._record(turn.thread.thread_id, digests, {entry.number for entry in turn.entries})

    def forget_running(self, thread_id: str, question: BaseMessage) -> None:
        """Forget the turn that a run is in, which may not be stored yet."""
        digest = digest_of(question)
        self._record(thread_id, {digest})
        for turn in self.of_thread(thread_id):
            if any(digest_of(entry.message) == digest for entry in turn.entries):
                self.forget(turn)

    def forget_unreadable(self, row: ThreadRow, ids: Collection[str]) -> None:
        """Forget messages of an encrypted thread. All its copies go, as they cannot be compared."""
        self._record(row.thread_id, set(map(forgotten.message_digest, ids)), all_copies=True)

    def _read(self, row: ThreadRow, ids: Collection[str] | None) -> list[StoredTurn]:
        """Return a thread's turns. If it has none of `ids`, skip loading its messages."""
        with self.threads.existing(row.thread_id) as thread:
            if thread is None or thread.row.id != row.id or not (saved := thread.checkpoint("")):
                return []
            if ids is not None and not any(map(thread.items.has_message, ids)):
                return []
            conversation = ThreadConversation(thread, saved, self.messages_key, self.threads.clock)
            try:
                entries = conversation.history()
            except ArgumentError:  # This graph's state has something else under the key.
                return []
            kept = {entry.number for entry in conversation.without_forgotten(entries)}
        return [
            StoredTurn(row, position, turn, is_forgotten=turn[0].number not in kept)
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
            index_queries.delete_messages(tx, row.id, numbers.__contains__)


class DeletionFilter(PromptSource):
    """Applies deletions to a prompt, including those that were made after its run began.

    It drops the replayed copies of deleted threads and of forgotten turns. It marks the thread's
    own forgotten turns, which the window keeps but does not summarize. Its `tools` are those that
    forget.
    """

    def __init__(self, database: Database, tools: Sequence[BaseTool]) -> None:
        self._database, self.tools = database, tools

    def extend(self, scope: Scope, prompt: Prompt) -> Prompt:
        if scope.thread_id is None:
            return prompt
        sources = set(filter(None, map(source_thread_id, filter(is_replayed, prompt.messages))))
        with self._database.read() as tx:
            digests = forgotten.read(tx, {scope.thread_id, *sources})
            deleted = sources - queries.existing_thread_ids(tx, sources)
        if not (digests or deleted):
            return prompt

        def is_revoked(message: BaseMessage) -> bool:
            source = source_thread_id(message)
            return source is not None and (
                source in deleted or digest_of(message) in digests[source]
            )

        messages = [message for message in prompt.messages if not is_revoked(message)]
        flags = forgotten_flags(messages, digests[scope.thread_id])
        marked = [_mark(m) if flag else m for m, flag in zip(messages, flags, strict=True)]
        return replace(prompt, messages=marked)


def _mark(message: BaseMessage) -> BaseMessage:
    metadata = {**message.response_metadata, FORGOTTEN_KEY: True}
    return message.model_copy(update={"response_metadata": metadata})
