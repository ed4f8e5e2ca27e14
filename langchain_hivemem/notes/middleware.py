"""Putting recalled notes before the model of an agent, and learning from its runs."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.runnables import RunnableConfig
from langgraph.runtime import Runtime

from langchain_hivemem.compat.runs import current_config, run_checkpointer, run_start
from langchain_hivemem.core.scope import is_temporary, thread_of
from langchain_hivemem.messages.additions import Addition, Supplied, TurnCache, with_addition
from langchain_hivemem.messages.repair import without_bound_reasoning
from langchain_hivemem.notes import prompt
from langchain_hivemem.notes.learning.learner import Learner
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.notes.tools import forget_tool, note_tools


@dataclass(frozen=True)
class HiveRules:
    """What a `Hive` knows of a run, by its config. Each function may read the database."""

    may_learn: Callable[[RunnableConfig], bool]
    is_temporary: Callable[[RunnableConfig], bool] = is_temporary
    """In such a run, `remember_note` saves nothing."""


@dataclass(frozen=True)
class _Recalled:
    lines: Sequence[prompt.NoteLine]
    earlier: int
    """How many messages there were when it was recalled. They were written under another prompt."""
    run: int | None


class NotesMiddleware(AgentMiddleware[Any, Any, Any]):
    """Recalls once per turn, so the prompt holds still through the turn's tool calls.

    That lets providers' caches hit, and keeps the turn's thinking blocks valid. With `rules`, it
    is a `Hive`'s: only pinned notes go in the system message, and the window places the rest.
    """

    def __init__(
        self, for_run: Callable[[], Notebook], max_tokens: int, rules: HiveRules | None
    ) -> None:
        if rules is None:
            self.tools = note_tools(for_run)
        else:
            tools = note_tools(for_run, lambda: rules.is_temporary(current_config() or {}))
            self.tools = [*tools, forget_tool(for_run)]
        self._for_run = for_run
        self._max_tokens = max_tokens
        self._rules = rules
        self._turns = TurnCache[_Recalled]()

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return handler(self._prepared(request))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        return await handler(await asyncio.to_thread(self._prepared, request))

    def _prepared(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        recalled = self._recall(request)
        if self._rules:
            return self._for_window(request, recalled.lines)
        earlier, later = request.messages[: recalled.earlier], request.messages[recalled.earlier :]
        messages: list[Any] = [*without_bound_reasoning(earlier), *later]
        system = _extended(request.system_message, prompt.block(recalled.lines))
        return request.override(messages=messages, system_message=system)

    def _for_window(
        self, request: ModelRequest[Any], lines: Sequence[prompt.NoteLine]
    ) -> ModelRequest[Any]:
        pinned = [line for line in lines if line.leads]
        others = [line.note for line in lines if not line.leads]
        # The same room in each turn, so that the window does not move for it.
        room = self._max_tokens - prompt.tokens(pinned) if others else 0

        def supply(_: Sequence[BaseMessage], tokens: int) -> Supplied:
            shown = prompt.fitted(others, min(tokens, room))
            return Supplied(prompt.block(shown), [line.note.id for line in (*pinned, *shown)])

        return request.override(
            system_message=_extended(request.system_message, prompt.block(pinned)),
            state=with_addition(request.state, Addition("notes", room, supply)),
        )

    def _recall(self, request: ModelRequest[Any]) -> _Recalled:
        notes, messages = self._for_run(), request.messages
        asker, run = (notes.user_id, thread_of(current_config())), run_start(current_config())

        def find(query: str) -> _Recalled:
            lines = notes.recall(query, self._max_tokens, lean=self._rules is not None)
            return _Recalled(lines, len(messages), run)

        recalled = self._turns.get(asker, messages, find)
        # A resumed run keeps its turn's notes, unless one has been deleted since.
        if recalled.run == run or all(notes.get(line.note.id) for line in recalled.lines):
            return recalled
        return self._turns.get((asker, run), messages, find)


class LearningNotesMiddleware(NotesMiddleware):
    """Also learns. It is a class of its own because `after_agent` adds a step to every run."""

    def __init__(
        self,
        for_run: Callable[[], Notebook],
        max_tokens: int,
        rules: HiveRules | None,
        learner: Learner,
    ) -> None:
        super().__init__(for_run, max_tokens, rules)
        self._learner = learner

    def after_agent(self, state: Any, runtime: Runtime[Any]) -> None:
        self._hear(state["messages"], run_ended=True)

    async def aafter_agent(self, state: Any, runtime: Runtime[Any]) -> None:
        await asyncio.to_thread(self.after_agent, state, runtime)

    def _prepared(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        # The turn so far is queued now, because the run may fail, or a summary replace it.
        self._hear(request.state["messages"], run_ended=False)
        return super()._prepared(request)

    def _hear(self, messages: Sequence[BaseMessage], *, run_ended: bool) -> None:
        notes, config = self._for_run(), current_config() or {}
        may_learn = self._rules.may_learn if self._rules else _is_kept
        if not is_temporary(config) and may_learn(config):
            self._learner.hear(notes, messages, run_ended=run_ended)


def _is_kept(config: RunnableConfig) -> bool:
    """Say whether a run is not temporary. A `HiveSaver` also knows if its thread began so."""
    return not getattr(run_checkpointer(config), "_is_temporary_run", is_temporary)(config)


def _extended(system: SystemMessage | None, context: str) -> SystemMessage | None:
    """Add the notes last, so that what comes before them can stay in a provider's cache."""
    if not context:
        return system
    if system is None or not system.content:
        return SystemMessage(context)
    if isinstance(system.content, str):
        return system.model_copy(update={"content": f"{system.content}\n\n{context}"})
    blocks = [*system.content, {"type": "text", "text": f"\n\n{context}"}]
    return system.model_copy(update={"content": blocks})
