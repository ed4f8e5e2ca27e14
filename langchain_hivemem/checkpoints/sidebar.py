"""Listing threads for a chat's sidebar.

A thread's title, and whether it waits at an interrupt, are kept in its row as it is written. So a
page costs one indexed query, however many threads and messages there are.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime

from langchain_hivemem.checkpoints.conversation import ThreadConversation
from langchain_hivemem.compat.checkpoints import has_failed, is_interrupted
from langchain_hivemem.conversations.threads import queries
from langchain_hivemem.conversations.threads.codec import Codec, Undecodable
from langchain_hivemem.conversations.threads.queries import ThreadRow, TitleSource
from langchain_hivemem.conversations.threads.thread import Thread, Threads
from langchain_hivemem.core.display import Displayed
from langchain_hivemem.core.scope import Selection
from langchain_hivemem.core.stored_records import stored_record
from langchain_hivemem.database import Transaction
from langchain_hivemem.errors import ArgumentError, StorageError
from langchain_hivemem.messages.turns import speaker_role
from langchain_hivemem.utils.batches import batched
from langchain_hivemem.utils.text import printable

MAX_TITLE_CHARACTERS = 1000

_DEFAULT_TITLE_CHARACTERS = 80
_MESSAGES_READ_FOR_TITLE = 50


@stored_record
@dataclass(frozen=True)
class ThreadSummary(Displayed):
    """A thread, as `HiveSaver.threads` lists it."""

    thread_id: str
    history_key: str | None
    user_id: str | None
    created_at: datetime
    updated_at: datetime
    title: str | None = None
    """The title that was set, or else the start of the user's first message."""
    waiting: bool = False
    """It is paused at an interrupt."""
    tenant_id: str | None = None

    def _cells(self) -> dict[str, object]:
        return asdict(self) | {"waiting": "yes" if self.waiting else None}


def list_page(
    threads: Threads, selection: Selection, messages_key: str, before: object, limit: int | None
) -> list[ThreadSummary]:
    """Return the selected threads that come after `before`, most recently used first."""
    with threads.database.read() as tx:
        cursor = _cursor(tx, threads, before)
        rows = queries.threads(tx, selection, started=True, before=cursor, limit=limit)
    return [_summary(threads, _completed(threads, row, messages_key)) for row in rows]


def rename(thread: Thread, title: object) -> None:
    if not isinstance(title, str) or not title.strip():
        raise ArgumentError(f"title must be some text, not {title!r:.80}")
    if len(title) > MAX_TITLE_CHARACTERS:
        raise ArgumentError(
            f"the title has {len(title):,} characters; the limit is {MAX_TITLE_CHARACTERS:,}"
        )
    # A saver without the thread's key would store the title unencrypted. This raises instead.
    thread.codec.loads(thread.codec.decode(thread.row.digest_key))
    _save_title(thread, printable(title.strip()), TitleSource.RENAMED)


def stored_title(row: ThreadRow, codec: Codec) -> str | None:
    """Return a thread's title, or None if it has none or the codec lacks its key."""
    with suppress(Undecodable):
        return (codec.loads(codec.decode(row.title)) or None) if row.title else None
    return None


def reset_title(tx: Transaction, row: ThreadRow) -> None:
    """Delete a title that came from a message, which may be gone. A listing makes a new one."""
    if row.title_source != TitleSource.RENAMED:
        columns = {"title": None, "title_source": int(TitleSource.PROVISIONAL)}
        queries.update_thread(tx, row.id, columns)


def after_checkpoint(conversation: ThreadConversation, *, is_edit: bool) -> None:
    """Update a thread's row for a new checkpoint of its root graph."""
    thread, checkpoint_id = conversation.thread, conversation.saved.id
    paused_at, source = thread.row.paused_at, thread.row.title_source
    if paused_at and is_edit and conversation.has_next_step():
        thread.update(paused_at=checkpoint_id)
    # A task's interrupt can be saved before the checkpoint that it follows.
    elif paused_at is None or "" < paused_at < checkpoint_id:
        thread.update(paused_at="")
    if source == TitleSource.PROVISIONAL or (is_edit and source != TitleSource.RENAMED):
        _title_from_first_message(conversation)


def after_writes(thread: Thread, checkpoint_id: str, channels: Collection[str]) -> None:
    """Update a thread's row for the writes of one of its root graph's tasks."""
    if is_interrupted(channels):
        thread.update(paused_at=checkpoint_id)
    elif has_failed(channels) and thread.row.paused_at:
        thread.update(paused_at="")


def _title_from_first_message(conversation: ThreadConversation) -> None:
    numbers, text = conversation.remembered_numbers(), ""
    for batch in batched(numbers[:_MESSAGES_READ_FOR_TITLE], 4):
        messages = (entry.message for entry in conversation.entries(batch))
        texts = (message.text.strip() for message in messages if speaker_role(message) == "user")
        if text := next(filter(None, texts), ""):
            break
    title = " ".join(printable(text[:MAX_TITLE_CHARACTERS]).split())
    if len(title) > _DEFAULT_TITLE_CHARACTERS:
        title = title[: _DEFAULT_TITLE_CHARACTERS - 1].rstrip() + "…"
    # Until its run ends, middleware may still redact or remove the message.
    is_found = title or len(numbers) > _MESSAGES_READ_FOR_TITLE
    is_final = is_found and not conversation.has_next_step()
    source = TitleSource.FIRST_MESSAGE if is_final else TitleSource.PROVISIONAL
    _save_title(conversation.thread, title, source)


def _save_title(thread: Thread, title: str, source: TitleSource) -> None:
    thread.update(title=thread.codec.encode(thread.codec.dumps(title)), title_source=int(source))


def _completed(threads: Threads, row: ThreadRow, messages_key: str) -> ThreadRow:
    """Return a row with its title and its state, which are read from an older thread once."""
    if row.title is not None and row.paused_at is not None:
        return row
    # The thread is still listed if it cannot be decrypted, or if the disk is full.
    with suppress(StorageError), threads.existing(row.thread_id, row.id, write=True) as thread:
        if thread and (saved := thread.checkpoint("")):
            _fill_in(ThreadConversation(thread, saved, messages_key, threads.clock))
            row = thread.row
    return row


def _fill_in(conversation: ThreadConversation) -> None:
    thread, checkpoint_id = conversation.thread, conversation.saved.id
    if thread.row.title is None:
        _title_from_first_message(conversation)
    if thread.row.paused_at is None:
        channels = {write.channel for write in thread.writes("", [checkpoint_id])[checkpoint_id]}
        is_paused = is_interrupted(channels) and not has_failed(channels)
        thread.update(paused_at=checkpoint_id if is_paused else "")


def _cursor(tx: Transaction, threads: Threads, before: object) -> tuple[int, int] | None:
    if before is None:
        return None
    if isinstance(before, datetime) and before.tzinfo:
        return threads.clock.stamp(before), 0
    if not isinstance(before, ThreadSummary):
        raise ArgumentError(
            "before must be the last thread of the previous page, or its updated_at, "
            f"not {before!r:.80}"
        )
    # If that thread has been deleted since, others with exactly its time may be listed twice.
    row = queries.thread(tx, before.thread_id)
    return threads.clock.stamp(before.updated_at), row.id if row else 2**62


def _summary(threads: Threads, row: ThreadRow) -> ThreadSummary:
    return ThreadSummary(
        thread_id=row.thread_id,
        history_key=row.history_key,
        user_id=row.user_id,
        created_at=threads.clock.moment(row.created_at),
        updated_at=threads.clock.moment(row.updated_at),
        title=stored_title(row, threads.codec),
        waiting=bool(row.paused_at),
        tenant_id=row.tenant_id,
    )
