"""A chat history's messages in a database, whole."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from langchain_core.messages import BaseMessage

from langchain_hivemem.database import Database, Location, Transaction, erasures
from langchain_hivemem.errors import StorageError
from langchain_hivemem.history import queries, user_data
from langchain_hivemem.history.access import Caller
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.cuts import Cut
from langchain_hivemem.history.encoding import decode, encode
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.queries import SessionRow
from langchain_hivemem.history.trimming import fit
from langchain_hivemem.messages.images import without_images
from langchain_hivemem.messages.turns import Converted
from langchain_hivemem.utils.text import json_from_stored, json_to_stored

logger = logging.getLogger(__name__)

_PAGE = 32


class StoredSession:
    def __init__(
        self,
        session_id: str,
        location: Location | None,
        options: WindowOptions,
        *,
        user_id: str | None,
        retention: int | None,
    ) -> None:
        self._session_id = session_id
        self._lock = queries.lock_name(session_id)
        self._options = options
        self._user_id = user_id
        self._retention = retention
        self._clock = options.clock
        self._began: int | None = None
        self._database = Database(location)

    def add(self, messages: Sequence[BaseMessage], now: int, since: int | None) -> None:
        encoded = [encode(message) for message in messages]
        caller, is_sweep_due = self._writer(), False
        with suppress(erasures.UserErased), self._database.write(self._lock) as tx:
            session = queries.find(tx, self._session_id)
            if has_expired := session.has_expired(now):
                queries.retire(tx, session)
                session = SessionRow(self._session_id)
            caller.check(session)
            session = replace(caller.claim(session), retention=self._retention or session.retention)
            try:
                erasures.admit(tx, session.user_id or caller.user_id, caller.began)
            except erasures.UserErased:
                logger.warning("The user of a run was erased after it began, so it is not saved")
                raise
            queries.append(tx, session, encoded, now)
            is_sweep_due = has_expired or bool(
                self._retention and queries.has_expired_sessions(tx, now)
            )
        if is_sweep_due:
            with suppress(StorageError):  # The messages are saved, and a later sweep tries again.
                user_data.sweep(self._database, now)

    def window(self, since: int | None) -> list[BaseMessage]:
        caller = Caller.current(self._user_id)
        if caller.wraps_chain:
            self._began = self._began or caller.began
        with self._database.read() as tx:
            session = self._find(tx, caller)
            first = None if since is None else queries.first_since(tx, session, since)
        cut = Cut.read(json_from_stored(session.summary) if session.summary else None)
        try:
            conversation = Conversation.whole(_Pages(self._database, session))
            window = fit(conversation.from_turn_of(first), self._options, cut=cut)
        except _Cleared:
            return fit(Conversation.whole(Converted([])), self._options).messages
        # Stored messages never move, and a reader with a larger window has no use for a summary.
        if window.cut not in (cut, Cut()):
            with self._database.write(self._lock) as tx:
                queries.save_summary(tx, session, json_to_stored(window.cut.plain()))
        return window.messages

    def transcript(self) -> list[BaseMessage]:
        caller = Caller.current(self._user_id)
        with self._database.read() as tx:
            session = self._find(tx, caller)
            return [
                _decoded(data, position, session, self._database)
                for start in range(0, session.length, _PAGE)
                for position, _, data in queries.read(tx, session, start, start + _PAGE)
            ]

    def prune_images(self) -> None:
        caller, changed = Caller.current(self._user_id), 0
        with self._database.read() as tx:
            session = self._find(tx, caller)
        for position, _, data in user_data.rows_of(self._database, session):
            message = _decoded(data, position, session, self._database)
            if (pruned := without_images(message)) is not message:
                encoded = encode(pruned)
                with self._database.write(self._lock) as tx:
                    changed += queries.rewrite(tx, session, position, encoded)
        if changed:
            self._database.scrub()

    def clear(self) -> None:
        caller = Caller.current(self._user_id)
        with self._database.write(self._lock) as tx:
            session = queries.find(tx, self._session_id)
            if not session.has_expired(self._clock.now()):
                caller.check(session)
            queries.retire(tx, session)
        if user_data.purge(self._database) or session.key:
            self._database.scrub()

    def close(self) -> None:
        self._database.close()

    def _find(self, tx: Transaction, caller: Caller) -> SessionRow:
        session = queries.find(tx, self._session_id)
        if session.has_expired(self._clock.now()):
            return SessionRow(self._session_id)
        caller.check(session)
        return session

    def _writer(self) -> Caller:
        """Return who adds messages. A wrapped chain's run began when it read the history."""
        caller, began, self._began = Caller.current(self._user_id), self._began, None
        return replace(caller, began=began) if began and caller.wraps_chain else caller


class _Cleared(Exception):
    """The session was cleared while it was being read."""


class _Pages:
    """A session's messages, each read with its neighbours when it is first asked for.

    Every page has a transaction of its own, because a user's token counter runs between them.
    """

    def __init__(self, database: Database, session: SessionRow) -> None:
        self._database = database
        self._session = session
        self._rows: dict[int, bytes] = {}
        self._messages: dict[int, BaseMessage] = {}

    def __len__(self) -> int:
        return self._session.length

    def __getitem__(self, position: int) -> BaseMessage:
        if position not in self._messages:
            if position not in self._rows:
                self._read_page_of(position)
            data = self._rows.pop(position)
            self._messages[position] = _decoded(data, position, self._session, self._database)
        return self._messages[position]

    def before_replies(self, position: int) -> int:
        with self._database.read() as tx:
            return queries.before_replies(tx, self._session, position)

    def _read_page_of(self, position: int) -> None:
        stop = position + 1 + (len(self) - 1 - position) % _PAGE  # Pages count from the end.
        with self._database.read() as tx:
            rows = queries.read(tx, self._session, stop - _PAGE, stop)
        self._rows.update((at, data) for at, _, data in rows)
        if position not in self._rows:
            raise _Cleared


def _decoded(data: bytes, position: int, session: SessionRow, database: Database) -> BaseMessage:
    try:
        return decode(data)
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        raise StorageError(
            f"message {position} of the session {session.session_id!r} in {database.name} is "
            "damaged; restore it from a backup, or clear() the session"
        ) from error
