"""A chat history's messages in a database, whole."""

from collections.abc import Iterator, Sequence

from langchain_core.messages import BaseMessage

from langchain_hivemem.database import Database, Location, Transaction
from langchain_hivemem.errors import StorageError
from langchain_hivemem.history import queries
from langchain_hivemem.history.conversation import Conversation
from langchain_hivemem.history.encoding import decode, encode
from langchain_hivemem.history.fitting import fit
from langchain_hivemem.history.options import WindowOptions
from langchain_hivemem.history.queries import SessionRow
from langchain_hivemem.messages.images import without_images

_PAGE = 32


class StoredSession:
    def __init__(self, session_id: str, location: Location | None, options: WindowOptions) -> None:
        self._session_id = session_id
        self._lock = f"history:{session_id}"
        self._options = options
        self._database = Database(location)

    def add(self, messages: Sequence[BaseMessage], now: int, since: int | None) -> None:
        encoded = [encode(message) for message in messages]
        with self._database.write(self._lock) as tx:
            queries.append(tx, self._session_id, encoded, now)

    def window(self, since: int | None) -> list[BaseMessage]:
        with self._database.read() as tx:
            session = queries.find(tx, self._session_id)
            first = None if since is None else queries.first_since(tx, session, since)
        try:
            conversation = Conversation.whole(_Pages(self._database, session))
            return fit(conversation.from_turn_of(first), self._options).messages
        except _Cleared:
            return fit(Conversation.whole([]), self._options).messages

    def transcript(self) -> list[BaseMessage]:
        with self._database.read() as tx:
            session = queries.find(tx, self._session_id)
            return [message for _, message in self._each(tx, session)]

    def prune_images(self) -> None:
        with self._database.write(self._lock) as tx:
            session = queries.find(tx, self._session_id)
            changed = 0
            for position, message in self._each(tx, session):
                if (pruned := without_images(message)) is not message:
                    changed += queries.rewrite(tx, session, position, encode(pruned))
        if changed:
            self._scrub()

    def clear(self) -> None:
        with self._database.write(self._lock) as tx:
            deleted = queries.delete(tx, queries.find(tx, self._session_id))
        if deleted:
            self._scrub()

    def close(self) -> None:
        self._database.close()

    def _scrub(self) -> None:
        # Sessions share pages, and a row that moved leaves a copy that only a rewrite reaches.
        self._database.scrub(rewrite=True)

    def _each(self, tx: Transaction, session: SessionRow) -> Iterator[tuple[int, BaseMessage]]:
        for start in range(0, session.length, _PAGE):
            for position, data in queries.read(tx, session, start, start + _PAGE):
                yield position, _decoded(data, position, session, self._database)


class _Cleared(Exception):
    """The session was cleared while it was being read."""


class _Pages:
    """A session's messages, each read with the few before it when it is first asked for.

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
                self._read_up_to(position)
            data = self._rows.pop(position)
            self._messages[position] = _decoded(data, position, self._session, self._database)
        return self._messages[position]

    def _read_up_to(self, position: int) -> None:
        with self._database.read() as tx:
            self._rows.update(queries.read(tx, self._session, position + 1 - _PAGE, position + 1))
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
