"""What conversation search needs from the part that stores conversations.

What a search of conversations returns.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from langchain_core.messages import BaseMessage

from langchain_hivemem.core.display import Displayed
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.stored_records import stored_record
from langchain_hivemem.database import Transaction
from langchain_hivemem.messages.turns import starts_turn


@dataclass(frozen=True)
class ThreadFilter:
    """The threads that one search covers.

    A run sees its own thread, and the threads with the same user and the same history key. With
    neither a user nor a key, it sees only its own. The application sees every thread.
    """

    selection: Selection
    """The caller, and any filters that it asked for."""
    any_history_key: bool = False
    """Include the user's threads under every history key."""

    @property
    def scope(self) -> Scope:
        return self.selection.scope


@dataclass(frozen=True)
class ListedThread:
    id: int
    """Never reused, unlike `thread_id`."""
    thread_id: str
    user_id: str | None
    history_key: str | None
    version: str
    """Changes whenever the thread's messages may have."""


@dataclass(frozen=True)
class StoredMessage:
    message: BaseMessage
    number: int
    """Identifies this version of the message within its thread."""
    time: int


@dataclass(frozen=True)
class ThreadSnapshot:
    version: str
    numbers: Sequence[int]
    """All of the thread's own messages, in order."""
    new: Sequence[StoredMessage]


class ConversationSource(Protocol):
    @property
    def messages_key(self) -> str:
        """The key of the state that holds the conversation."""

    @property
    def may_be_encrypted(self) -> bool:
        """If so, no word or vector of the conversations may be written to disk."""

    @property
    def unreadable(self) -> Collection[int]:
        """The threads that `read` has failed to decode."""

    def list_threads(self, threads: ThreadFilter) -> list[ListedThread]:
        """Return the searchable threads, the most recently used first."""

    def existing(self, tx: Transaction, ids: Collection[int]) -> set[int]:
        """Return those of the threads that have not been deleted."""

    def read(self, listed: ListedThread, key: str, known: Collection[int]) -> ThreadSnapshot | None:
        """Read a thread, loading only the messages that are not `known`. None if it is gone."""

    def load(
        self, listed: ListedThread, key: str, numbers: Collection[int], *, for_model: bool
    ) -> Mapping[int, BaseMessage]:
        """Return those of some messages that are still in the thread."""

    def withdrawn(self, thread_id: str, state: Sequence[BaseMessage]) -> set[str]:
        """Return the ids of stored messages that the thread's current run has removed."""


@stored_record
@dataclass(frozen=True)
class FoundMessage(Displayed):
    """A message that `HiveSaver.search` found. Scores compare the results of one search."""

    message: BaseMessage
    thread_id: str
    at: datetime
    score: float
    passage: str = ""
    """The part of the message's text that matched. A short message's is all of it."""

    def _cells(self) -> dict[str, object]:
        return {
            "at": self.at,
            "thread_id": self.thread_id,
            "speaker": speaker_of(self.message),
            "text": self.passage,
            "score": self.score,
        }


@dataclass(frozen=True)
class Hit:
    """A message, and where it is."""

    message: BaseMessage
    thread_id: str
    at: datetime
    score: float
    thread: int
    number: int
    place: int
    """It rises along the thread."""
    span: tuple[int, int]
    """The characters of its text that matter."""

    @property
    def reference(self) -> str:
        """What a model calls it by. A message's own id costs four times the tokens, or is None."""
        return f"m{self.thread}.{self.number}"

    def public(self) -> FoundMessage:
        passage = self.message.text[slice(*self.span)].strip()
        return FoundMessage(self.message, self.thread_id, self.at, self.score, passage)


@dataclass(frozen=True)
class SearchResults:
    hits: list[Hit]
    """Best first."""
    is_related: bool = False
    """Something that was said is about the query, and is not merely the nearest to it."""
    is_complete: bool = True
    """False while some messages have no vector yet, and can be found by their words only."""


def speaker_of(message: BaseMessage) -> str:
    role = "user" if starts_turn(message) else getattr(message, "role", "assistant")
    return f"{message.name} ({role})" if message.name else role
