"""What conversation search needs from the part that stores conversations."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from langchain_core.messages import BaseMessage

from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.database import Transaction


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
