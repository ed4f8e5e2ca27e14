"""Text that middleware asks the window to put beside the newest human message of a request.

Only the window knows which messages a prompt keeps, and it runs last. So the middleware before it
leaves its additions in the request's copy of the state, which the graph never stores. Beside the
question, text that changes with each turn leaves the start of the prompt to a provider's cache.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from langchain_core.messages import BaseMessage

from langchain_hivemem.messages.turns import starts_turn

T = TypeVar("T")

_KEY = "hivemem_additions"
_MAX_TURNS = 1000


@dataclass(frozen=True)
class Supplied:
    text: str = ""
    ids: Sequence[str] = ()
    """Of the notes or messages that the prompt holds because of this addition."""


@dataclass(frozen=True)
class Addition:
    name: str
    """The key of its ids in the reply's metadata: "notes" or "recalled"."""
    max_tokens: int
    """The room that the window keeps free for it."""
    supply: Callable[[Sequence[BaseMessage], int], Supplied]
    """Takes the messages that the window kept, and the tokens that it may use. It may block."""


def with_addition(state: Mapping[str, Any], addition: Addition) -> Any:
    """Return a copy of a request's state with one more addition, for `request.override`."""
    return {**state, _KEY: (*additions_in(state), addition)}


def additions_in(state: Mapping[str, Any]) -> tuple[Addition, ...]:
    return tuple(state.get(_KEY, ()))


class TurnCache(Generic[T]):
    """What was found for each recent question, so a prompt holds still through its tool calls."""

    def __init__(self) -> None:
        self._turns: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, asker: Hashable, messages: Sequence[BaseMessage], find: Callable[[str], T]) -> T:
        """Return what `find` gave for the newest question's text, at its turn's first call."""
        question = next(filter(starts_turn, reversed(messages)), None)
        query = str(question.text) if question else ""
        turn = (asker, question.id if question else None, hash(query))
        with self._lock:
            found = self._turns.get(turn)
        if found is None or question is None or question is messages[-1]:
            found = find(query)
        with self._lock:
            self._turns[turn] = found
            self._turns.move_to_end(turn)
            if len(self._turns) > _MAX_TURNS:
                self._turns.popitem(last=False)
        return found
