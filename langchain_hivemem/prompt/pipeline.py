"""The two functions that put memory around a model call: `prepare_prompt` and `observe_reply`.

They know nothing about agents, so the middleware and any other wrapper of a model share them.
*Sources*, such as notes and recall, offer text. The *window* then fits everything to its budget.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage

from langchain_hivemem.core.cache import Cache
from langchain_hivemem.core.display import Displayed
from langchain_hivemem.core.scope import Scope
from langchain_hivemem.core.storage import Storage
from langchain_hivemem.core.tracing import log_time
from langchain_hivemem.messages.counting import NO_LIMIT
from langchain_hivemem.messages.models import ModelInfo
from langchain_hivemem.messages.repair import without_bound_reasoning, without_response_id
from langchain_hivemem.messages.turns import starts_turn

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

REPORT_KEY = "hivemem"
"""The key in a reply's `response_metadata` that says what its prompt held."""
WINDOW_KEY = "hivemem_window"
"""The key in an agent's state that holds its window's cut and summary."""

_CACHED_TURNS = 1000


@dataclass(frozen=True)
class Considered(Displayed):
    """A message or a note that was considered for a prompt."""

    id: str
    kind: Literal["message", "note"]
    text: str
    score: float
    """From 0 to 1. A note that was chosen for its importance, and not by search, has 0."""
    reason: str | None = None
    """Why it was left out."""
    included: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "included", self.reason is None)

    def _cells(self) -> dict[str, object]:
        verdict = "included" if self.included else f"left out: {self.reason}"
        return {"kind": self.kind, "score": self.score, "text": self.text, "result": verdict}


@dataclass(frozen=True)
class Item:
    """A note, or a part of a message, that an addition shows."""

    id: str
    key: Hashable
    """Identifies the note or the message. Its `id` alone may not."""
    value: Any = field(compare=False)
    """What its source needs to tell whether it has changed."""
    span: tuple[int, int] = (0, 0)
    """The characters of a message that are shown."""

    def covers(self, other: "Item") -> bool:
        (start, stop), (other_start, other_stop) = self.span, other.span
        return self.key == other.key and start <= other_start and other_stop <= stop


@dataclass(frozen=True)
class AdditionText:
    text: str = ""
    ids: Sequence[str] = ()
    """The ids of the notes or messages that the prompt holds because of this addition."""
    considered: Sequence[Considered] = ()
    """The best matches, if the prompt is being explained."""
    items: Sequence[Item] = ()
    """What the text shows."""
    select: Callable[[Sequence[Item], int], "AdditionText"] | None = None
    """Formats as many of the given `items` as fit in a number of tokens, the first ones first.
    None if the text is right only whole, and for this question."""

    def without(self, shown: Collection[Item]) -> "AdditionText":
        """Leave out the items that the prompt has already."""
        rest = [item for item in self.items if not any(each.covers(item) for each in shown)]
        return self.select(rest, NO_LIMIT) if self.select and len(rest) < len(self.items) else self

    def within(self, max_tokens: int) -> "AdditionText":
        """Leave out the least relevant items."""
        return self.select(self.items, max_tokens) if self.select else self


@dataclass(frozen=True)
class Addition:
    """Text that the window puts after the newest human message.

    There, text that changes with each turn leaves the start of the prompt to the provider's cache.
    """

    name: str
    """The key of its ids in the report: "notes" or "recalled"."""
    max_tokens: int
    """The room that the window keeps free for it."""
    render: Callable[[Sequence[BaseMessage], int], AdditionText]
    """Takes the messages that the window kept, and the tokens that it may use. It may block."""
    is_current: Callable[[Sequence[Item]], bool] | None = None
    """Returns whether the items of earlier turns are unchanged, and so may stay in the prompt."""


@dataclass(frozen=True)
class Prompt:
    """What a model is about to be sent."""

    messages: Sequence[BaseMessage]
    conversation: Sequence[BaseMessage]
    """The messages as the graph stores them, before any middleware changed the request."""
    system_message: SystemMessage | None = None
    tools: "Sequence[BaseTool | dict[str, Any]]" = ()
    output_schemas: Sequence[dict[str, Any]] = ()
    model: ModelInfo = field(default_factory=ModelInfo)
    window_state: Mapping[str, Any] | None = None
    """What the window asked to have saved at its last cut."""
    additions: Sequence[Addition] = ()
    is_explained: bool = False
    """No model will see it. Sources store nothing, and say what they considered."""

    def with_system_text(self, text: str) -> "Prompt":
        """Add text at the end of the system message, so that what precedes it stays cached."""
        system = self.system_message
        if not text:
            return self
        if system is None or not system.content:
            return replace(self, system_message=SystemMessage(text))
        content: str | list[Any]
        if isinstance(system.content, str):
            content = f"{system.content}\n\n{text}"
        else:
            content = [*system.content, {"type": "text", "text": f"\n\n{text}"}]
        return replace(self, system_message=system.model_copy(update={"content": content}))

    def with_addition(self, addition: Addition) -> "Prompt":
        return replace(self, additions=(*self.additions, addition))

    def without_reasoning_before(self, position: int) -> "Prompt":
        """Drop the thinking blocks that were produced under another system message."""
        earlier, later = self.messages[:position], self.messages[position:]
        return replace(self, messages=[*without_bound_reasoning(earlier), *later])


@dataclass(frozen=True)
class PreparedPrompt:
    prompt: Prompt
    """The prompt with every source's text, before the window."""
    messages: Sequence[BaseMessage]
    """The messages to send after `prompt.system_message`."""
    report: dict[str, Any] | None = None
    window_state: dict[str, Any] | None = None
    """What to save, and pass in the next `Prompt`. None if it has not changed."""
    mark_reply: Callable[[BaseMessage], BaseMessage] | None = None
    added: Sequence[str] = ()
    """The texts that the window appended to questions."""


class PromptSource(ABC):
    """Something that adds text to prompts, and tools to the model."""

    tools: "Sequence[BaseTool]"
    observes_turns = False
    """Whether `observe_turn` does anything. Calling it adds a step to an agent's graph."""

    @abstractmethod
    def extend(self, scope: Scope, prompt: Prompt) -> Prompt:
        """Return the prompt with this source's text. It may read the database."""

    def observe_turn(  # noqa: B027
        self, scope: Scope, conversation: Sequence[BaseMessage], *, has_ended: bool
    ) -> None:
        """Observe the newest turn. It must be seen, here or in a prompt, before it has ended."""


class Window(Protocol):
    @property
    def saves_state(self) -> bool: ...

    def fit(self, prompt: Prompt) -> PreparedPrompt: ...


@dataclass(frozen=True)
class Memory:
    """The sources and the window that serve one model."""

    sources: Sequence[PromptSource] = field(default_factory=tuple)
    window: Window | None = None
    require_user: bool = False

    @property
    def tools(self) -> "list[BaseTool]":
        return [tool for source in self.sources for tool in source.tools]

    @property
    def observes_turns(self) -> bool:
        return any(source.observes_turns for source in self.sources)

    def scope(self) -> Scope:
        return Scope.current().restricted().require_user(self.require_user)


memory_in_use: ContextVar[Memory | None] = ContextVar("hivemem_memory_in_use", default=None)
"""The memory whose middleware has prepared the current model call. It must not be added twice."""


def prepare_prompt(memory: Memory, prompt: Prompt) -> PreparedPrompt:
    """Add every source's text to a prompt, and fit it to the window. This may block."""
    if memory.sources:
        scope = memory.scope()
        for source in memory.sources:
            with log_time(logger, type(source).__name__):
                prompt = source.extend(scope, prompt)
    prepared = PreparedPrompt(prompt, prompt.messages)
    if memory.window:
        with log_time(logger, "Fitting the window, including recall and any summary"):
            prepared = memory.window.fit(prompt)
    elif not memory.sources:
        return prepared
    # OpenAI's copy of the chat has the notes and the dropped messages of earlier prompts.
    return replace(prepared, messages=list(map(without_response_id, prepared.messages)))


def observe_reply(prepared: PreparedPrompt, reply: BaseMessage) -> BaseMessage:
    """Return the model's reply with the report of its prompt, and the window's marks."""
    if prepared.report and isinstance(reply, AIMessage):
        metadata = {**reply.response_metadata, REPORT_KEY: prepared.report}
        reply = reply.model_copy(update={"response_metadata": metadata})
    return prepared.mark_reply(reply) if prepared.mark_reply else reply


def observe_turn(
    memory: Memory, scope: Scope, conversation: Sequence[BaseMessage], *, has_ended: bool = True
) -> None:
    """Show the sources the newest turn, so that they can learn from it once it has ended."""
    for source in memory.sources:
        source.observe_turn(scope, conversation, has_ended=has_ended)


class TurnCache(Generic[Value]):
    """What a source found for each recent question.

    Reusing it keeps the prompt unchanged through the turn's tool calls. That lets the provider's
    cache hit, and keeps the turn's thinking blocks valid.
    """

    def __init__(self, storage: Storage) -> None:
        self._turns: Cache[tuple[Any, ...], Value] = storage.cache(
            _CACHED_TURNS, user_of=lambda key: key[0]
        )

    def get(
        self,
        scope: Scope,
        messages: Sequence[BaseMessage],
        find: Callable[[str], Value],
        *,
        refresh: bool = False,
    ) -> Value:
        """Return what `find` gave for the newest question's text, at its turn's first call."""
        question = next(filter(starts_turn, reversed(messages)), None)
        query = str(question.text) if question else ""
        caller = (scope.user_id, scope.tenant_id, scope.thread_id, scope.history_key)
        key = (*caller, question.id if question else None, hash(query))
        found = self._turns.get(key)
        if refresh or found is None or question is None or question is messages[-1]:
            self._turns.put(key, found := find(query))
        return found
