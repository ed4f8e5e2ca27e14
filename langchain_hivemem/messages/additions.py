"""Text that middleware asks the window to put beside the newest human message of a request.

Only the window knows which messages a prompt keeps, and it runs last. So the middleware before it
leaves its additions in the request's copy of the state, which the graph never stores. Beside the
question, text that changes with each turn leaves the start of the prompt to a provider's cache.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage

_KEY = "hivemem_additions"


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
