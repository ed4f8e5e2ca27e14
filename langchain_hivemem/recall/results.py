"""What a search of conversations returns."""

from dataclasses import dataclass
from datetime import datetime

from langchain_core.messages import BaseMessage

from langchain_hivemem.core.display import Displayed
from langchain_hivemem.core.stored_records import stored_record
from langchain_hivemem.messages.turns import starts_turn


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
