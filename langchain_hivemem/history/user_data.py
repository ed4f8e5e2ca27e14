"""Counting, deleting and exporting a user's sessions, and deleting idle ones."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from langchain_hivemem.core.clock import Clock
from langchain_hivemem.database import Database
from langchain_hivemem.history import queries
from langchain_hivemem.history.queries import SessionFilter, SessionRow
from langchain_hivemem.utils.text import json_from_stored

_SESSIONS_AT_ONCE = 100
_MESSAGES_AT_ONCE = 32


def count(database: Database, user_id: str) -> int:
    with database.read() as tx:
        return queries.count(tx, SessionFilter(user_id))


def delete(database: Database, user_id: str) -> int:
    return _delete(database, SessionFilter(user_id))


def count_idle(database: Database, before: int) -> int:
    with database.read() as tx:
        return queries.count(tx, SessionFilter(unused_since=before))


def delete_idle(database: Database, before: int) -> int:
    return _delete(database, SessionFilter(unused_since=before))


def sweep(database: Database, now: int) -> None:
    """Delete some of the sessions whose retention has passed, so that no one call waits long."""
    with database.read() as tx:
        expired = queries.sessions(tx, SessionFilter(expired_at=now), _SESSIONS_AT_ONCE)
    _retire(database, expired)
    if purge(database):
        database.scrub()


def purge(database: Database) -> bool:
    """Delete the rows of retired sessions, with those of a deletion that was cut short.

    Say whether there were any.
    """
    found = False
    while True:
        with database.write("history purge") as tx:
            if not queries.purge(tx):
                return found
        found = True


def export(database: Database, user_id: str) -> Iterator[dict[str, Any]]:
    """Yield a `session` record for each of a user's sessions, and then its `message` records."""
    clock = Clock()
    for page in _pages(database, SessionFilter(user_id)):
        for session in page:
            name = {"session_id": session.session_id}
            summary = session.summary and json_from_stored(session.summary)
            yield {"type": "session", **name, "user_id": user_id, "summary": summary}
            for _, at, data in rows_of(database, session):
                moment = clock.moment(at).isoformat()
                yield {"type": "message", **name, "at": moment, "value": json_from_stored(data)}


def rows_of(database: Database, session: SessionRow) -> Iterator[tuple[int, int, bytes]]:
    """Yield each message's position, time and stored form, with no transaction held between."""
    for start in range(0, session.length, _MESSAGES_AT_ONCE):
        with database.read() as tx:
            rows = queries.read(tx, session, start, start + _MESSAGES_AT_ONCE)
        yield from rows


def _delete(database: Database, chosen: SessionFilter) -> int:
    deleted = sum(
        _retire(database, page, even_if_used=chosen.user_id is not None)
        for page in _pages(database, chosen)
    )
    purge(database)
    return deleted


def _pages(database: Database, chosen: SessionFilter) -> Iterator[list[SessionRow]]:
    after = 0
    while True:
        with database.read() as tx:
            page = queries.sessions(tx, chosen, _SESSIONS_AT_ONCE, after)
        if not page:
            return
        yield page
        after = page[-1].key


def _retire(database: Database, listed: list[SessionRow], *, even_if_used: bool = False) -> int:
    """Retire the listed sessions, but for those that were added to since. Return how many."""
    retired = 0
    with database.write() as tx:
        # In one order, or two deletions could each hold a lock that the other waits for.
        for session in sorted(listed, key=attrgetter("session_id")):
            tx.lock(queries.lock_name(session.session_id))
            now = queries.find(tx, session.session_id)
            if now.key == session.key and (even_if_used or now.length == session.length):
                queries.retire(tx, session)
                retired += 1
    return retired
