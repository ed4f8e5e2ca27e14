"""The input and output of conversation search.

The input is a `ConversationSource`, which the saver implements. The output is `SearchResults`.
The saver imports this module at startup, so it must not load NumPy.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Protocol

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage

from langchain_hivemem.conversations.references import format_reference
from langchain_hivemem.core.display import Displayed
from langchain_hivemem.core.scope import Scope, Selection
from langchain_hivemem.core.stored_records import stored_record
from langchain_hivemem.database import Transaction
from langchain_hivemem.database.users import Owner
from langchain_hivemem.messages.turns import is_replayed, quotes_memory, speaker_role, starts_turn

# What these tools return is a copy of other memories. Indexing it would keep those after they are
# deleted. A result may have no name, so their blocks are recognized too.
_MEMORY_TOOLS = frozenset(
    {"search_conversations", "read_conversation"}
    | {"remember_note", "search_notes", "forget_note", "get_context", "forget_messages"}
    | {"memory_read", "memory_search", "memory_sql", "memory_query", "memory_summarize"}
    | {"memory_extract", "memory_save"}
)
_SEALED_PREVIEW_START = "Sealed as hive://"
_MAX_ARGUMENT_CHARACTERS = 100
MAX_PARALLEL_CALLS = 20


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
    is_for_recall: bool = False
    """Nobody asked for this search, so it leaves out the sessions that have no history key."""

    @property
    def scope(self) -> Scope:
        return self.selection.scope

    @property
    def key(self) -> Hashable:
        """Searches with the same key cover about the same threads, and share their work."""
        scope, wanted = self.scope, self.selection
        caller = (scope.user_id, scope.history_key)
        filters = (wanted.tenant_id, wanted.user_id, wanted.history_key, wanted.thread_id)
        return scope.tenant_id, caller if any(caller) else scope.thread_id, filters


@dataclass(frozen=True)
class ListedThread:
    """A thread or a session, as it was when a search listed it."""

    id: int
    """The id of its row, which is negated for a session. Unlike `thread_id`, it is never reused."""
    thread_id: str
    owner: Owner
    history_key: str | None
    version: str
    """Changes whenever the thread's messages may have changed."""
    used_at: int
    stamp: int
    """Changes whenever the other fields may have changed. It is quicker to read than they are."""


@dataclass(frozen=True)
class StoredMessage:
    """A message, with its number and the time at which it was saved."""

    message: BaseMessage
    number: int
    """Identifies the message within its thread. An edited message gets a new number."""
    time: int
    tool_call: str = ""
    """For a tool's result, its call as `describe_call` gives it."""


@dataclass(frozen=True)
class ThreadSnapshot:
    """One version of a thread's conversation."""

    version: str
    numbers: Sequence[int]
    """The numbers of all its messages, in order. Replayed messages are not included."""
    new_messages: Sequence[StoredMessage]
    """The searchable messages that the index does not have yet."""


class ConversationSource(Protocol):
    """What conversation search needs from the part that stores conversations."""

    @property
    def messages_key(self) -> str:
        """The state key that holds the conversation."""

    @property
    def may_be_encrypted(self) -> bool:
        """Whether threads may be encrypted. If so, no word or vector may be written to disk."""

    @property
    def unreadable(self) -> Collection[int]:
        """The ids of the threads that `read` has failed to decode."""

    def list_threads(
        self, threads: ThreadFilter, known: Mapping[int, ListedThread]
    ) -> dict[int, ListedThread]:
        """Return the searchable threads that match a filter, by their ids.

        A thread that has the same stamp as in `known` is taken from there.
        """

    def existing_ids(self, tx: Transaction, ids: Collection[int]) -> set[int]:
        """Return the ids among `ids` whose threads have not been deleted."""

    def still_stored(self, hits: "Sequence[Hit]") -> "list[Hit]":
        """Leave out the hits whose thread was deleted, or whose turn was forgotten, since."""

    def read(
        self, listed: ListedThread, messages_key: str, indexed: Collection[int]
    ) -> ThreadSnapshot | None:
        """Read a thread, without loading the messages whose numbers are in `indexed`.

        Return None if the thread has been deleted or cannot be decoded.
        """

    def load_messages(
        self, listed: ListedThread, messages_key: str, numbers: Collection[int], *, for_model: bool
    ) -> Mapping[int, BaseMessage]:
        """Return messages by number, except any that are not in the thread any more.

        With `for_model`, also leave out the messages that a failed run did not answer.
        """

    def removed_by_run(self, thread_id: str, state: Sequence[BaseMessage]) -> set[str]:
        """Return the ids of stored messages that the current run has removed from its state."""


@stored_record
@dataclass(frozen=True)
class FoundMessage(Displayed):
    """A message that `HiveSaver.search` found.

    >>> best = saver.search("order number", user_id="ada")[0]
    >>> print(best.at, best.thread_id, best.passage)
    """

    message: BaseMessage
    thread_id: str
    at: datetime
    score: float
    """From 0 to 1. Use it to compare the results of one search."""
    passage: str = ""
    """The part of the message's text that matched. For a short message, it is the whole text."""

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
    """A search result, with the details that the tools need to quote it and find it again."""

    message: BaseMessage
    thread_id: str
    at: datetime
    score: float
    thread: int
    """The id of the thread's row."""
    number: int
    """The message's number in its thread."""
    position: int
    """Orders the hits of one search within a thread."""
    span: tuple[int, int]
    """The start and stop of the text to show."""
    tool_call: str = ""
    """For a tool's result, its call. Results of one tool often differ only by their arguments."""

    @property
    def reference(self) -> str:
        """The id that a model sees."""
        return format_reference(self.thread, self.number)

    @property
    def passage(self) -> str:
        return str(self.message.text[slice(*self.span)].strip())

    def document(self) -> Document:
        """Return the hit as a retriever does."""
        metadata = {
            "kind": "message",
            "id": self.message.id or self.reference,
            "score": self.score,
            "at": self.at.isoformat(),
            "thread_id": self.thread_id,
            "speaker": speaker_of(self.message, self.tool_call),
        }
        return Document(self.passage, id=str(metadata["id"]), metadata=metadata)

    def public(self) -> FoundMessage:
        """Return the hit as the record that `HiveSaver.search` returns."""
        return FoundMessage(self.message, self.thread_id, self.at, self.score, self.passage)


@dataclass(frozen=True)
class SearchResults:
    """The hits of one search, best first."""

    hits: list[Hit]
    is_complete: bool = True
    """False while some messages have no vector yet, and can be found only by keyword."""


@dataclass(frozen=True)
class Recalled:
    """The passages to add to a prompt, the most useful first. Not all of them may fit."""

    hits: list[Hit]
    max_tokens: int
    """The most tokens that the question deserves."""
    newest_first: bool = False
    last_thread: int | None = None
    """The conversation before this one, if the question refers to it."""
    left_out: Sequence[tuple[Hit, str]] = ()
    """If an explanation was asked for, the best other passages, each with its reason."""


def searchable_messages(
    entries: Sequence[StoredMessage], new: Collection[int]
) -> list[StoredMessage]:
    """Return the searchable entries whose numbers are in `new`, each result with its call.

    The first results may answer an earlier message, so `entries` starts `MAX_PARALLEL_CALLS` early.
    """
    calls, found = {}, []
    for entry in entries:
        if isinstance(message := entry.message, AIMessage):
            calls.update({call["id"]: describe_call(call) for call in message.tool_calls})
        if entry.number in new and is_searchable(message):
            call = calls.get(message.tool_call_id, "") if isinstance(message, ToolMessage) else ""
            found.append(replace(entry, tool_call=call))
    return found


def is_searchable(message: BaseMessage) -> bool:
    """Return whether a message is indexed: the user's, the model's or a tool's, with some text."""
    text = message.text
    if not isinstance(message, ToolMessage):
        return bool(speaker_role(message) and text.strip())
    is_memory = message.name in _MEMORY_TOOLS or quotes_memory(message)
    is_sealed = text.startswith(_SEALED_PREVIEW_START)
    return bool(text.strip()) and not (is_memory or is_sealed or is_replayed(message))


def describe_call(call: ToolCall) -> str:
    """Return a tool call as short text, such as `track(order='A100')`."""
    arguments = ", ".join(f"{name}={value!r}" for name, value in call["args"].items())
    if len(arguments) > _MAX_ARGUMENT_CHARACTERS:
        arguments = arguments[:_MAX_ARGUMENT_CHARACTERS] + "…"
    return f"{call['name']}({arguments})" if arguments else call["name"]


def speaker_of(message: BaseMessage, tool_call: str = "") -> str:
    """Return a label for a message's author, such as `Ann (user)` or `track (tool result)`."""
    if isinstance(message, ToolMessage):
        role = "tool error" if message.status == "error" else "tool result"
    else:
        role = "user" if starts_turn(message) else getattr(message, "role", "assistant")
    name = tool_call or message.name
    return f"{name} ({role})" if name else role
