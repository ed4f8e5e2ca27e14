"""Reading stored chat histories for conversation search. A message's number is its position."""

from collections.abc import Collection
from dataclasses import replace

from langchain_core.messages import BaseMessage

from langchain_hivemem.conversations import sessions
from langchain_hivemem.conversations.sessions import SessionRow
from langchain_hivemem.core.scope import NO_TENANT, NO_USER
from langchain_hivemem.database import Transaction
from langchain_hivemem.database.sql import Sql, either, every
from langchain_hivemem.database.users import Owner
from langchain_hivemem.recall.records import (
    MAX_PARALLEL_CALLS,
    ListedThread,
    StoredMessage,
    ThreadFilter,
    ThreadSnapshot,
    searchable_messages,
)


def stamps(tx: Transaction, threads: ThreadFilter, now: int) -> dict[int, int]:
    """Return the stamp of each session that matches a filter, by its `ListedThread.id`."""
    selection = replace(threads.selection, live_at=now, temporary=False)
    where, parameters = every([sessions.condition(selection), _related_to_run(threads)])
    sql = f"SELECT -id, revision + message_count FROM history_sessions WHERE {where}"
    return dict(tx.all(sql, *parameters))


def list_sessions(tx: Transaction, ids: Collection[int]) -> list[ListedThread]:
    return [
        ListedThread(
            row.conversation,
            row.session_id,
            Owner(row.user_id or NO_USER, row.tenant_id or NO_TENANT),
            row.history_key,
            _version_of(row),
            row.used_at,
            row.revision + row.message_count,
        )
        for row in sessions.with_ids(tx, [-id for id in ids if id < 0])
    ]


def read(tx: Transaction, listed: ListedThread, indexed: Collection[int]) -> ThreadSnapshot | None:
    for session in sessions.with_ids(tx, [-listed.id]):
        forgotten = sessions.forgotten_positions(tx, session)
        numbers = [n for n in range(session.message_count) if n not in forgotten]
        new = {number for number in numbers if number not in indexed}
        start = min(new, default=session.message_count) - MAX_PARALLEL_CALLS
        entries = [
            StoredMessage(row.message_with_id(), row.position, row.added_at)
            for row in sessions.rows_between(tx, session, start, session.message_count)
        ]
        return ThreadSnapshot(_version_of(session), numbers, searchable_messages(entries, new))
    return None


def load_messages(
    tx: Transaction, listed: ListedThread, numbers: Collection[int]
) -> dict[int, BaseMessage]:
    for session in sessions.with_ids(tx, [-listed.id]):
        wanted = set(numbers)
        if listed.version != _version_of(session):
            wanted -= sessions.forgotten_positions(tx, session)
        return {
            row.position: row.message_with_id() for row in sessions.rows_at(tx, session, wanted)
        }
    return {}


def _related_to_run(threads: ThreadFilter) -> Sql:
    """Return the condition for the run's own session, and those with its history key.

    A user's sessions with no key can be searched too, but are not recalled unasked.
    """
    scope = threads.scope
    if scope.is_unrestricted or (threads.any_history_key and scope.user_id):
        return every([])
    choices: list[Sql] = []
    if scope.thread_id is not None:
        choices.append(("session_id = ?", [scope.thread_id]))
    if scope.history_key is not None:
        choices.append(("history_key = ?", [scope.history_key]))
    if scope.user_id and not threads.is_for_recall:
        choices.append(("history_key IS NULL", []))
    return either(choices)


def _version_of(session: SessionRow) -> str:
    return f"{session.revision} {session.message_count}"
