"""Putting recalled notes before the model of an agent."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import SystemMessage

from langchain_hivemem.compat.runs import current_config
from langchain_hivemem.conventions.users import thread_of
from langchain_hivemem.messages.reasoning import without_bound_reasoning
from langchain_hivemem.messages.turns import starts_turn
from langchain_hivemem.notes.notebook import Notebook
from langchain_hivemem.notes.tools import note_tools

_MAX_TURNS = 1000


@dataclass(frozen=True)
class _Recalled:
    context: str
    earlier: int
    """How many messages there were when it was recalled. They were written under another prompt."""


class NotesMiddleware(AgentMiddleware[Any, Any, Any]):
    """Recalls once per turn, so the prompt holds still through the turn's tool calls.

    That lets providers' caches hit, and keeps the turn's thinking blocks valid.
    """

    def __init__(self, for_run: Callable[[], Notebook], max_tokens: int) -> None:
        self.tools = note_tools(for_run)
        self._for_run = for_run
        self._max_tokens = max_tokens
        self._turns: OrderedDict[Hashable, _Recalled] = OrderedDict()
        self._lock = threading.Lock()

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return handler(self._with_notes(request))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        return await handler(await asyncio.to_thread(self._with_notes, request))

    def _with_notes(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        recalled = self._recall(request)
        earlier, later = request.messages[: recalled.earlier], request.messages[recalled.earlier :]
        messages: list[Any] = [*without_bound_reasoning(earlier), *later]
        system = _extended(request.system_message, recalled.context)
        return request.override(messages=messages, system_message=system)

    def _recall(self, request: ModelRequest[Any]) -> _Recalled:
        notes, messages = self._for_run(), request.messages
        question = next(filter(starts_turn, reversed(messages)), None)
        query = question.text if question else ""
        turn = (
            notes.user_id,
            thread_of(current_config()),
            question.id if question else None,
            hash(query),
        )
        with self._lock:
            recalled = self._turns.get(turn)
        if recalled is None or question is None or question is messages[-1]:
            recalled = _Recalled(notes.context(query, self._max_tokens), len(messages))
        with self._lock:
            self._turns[turn] = recalled
            self._turns.move_to_end(turn)
            if len(self._turns) > _MAX_TURNS:
                self._turns.popitem(last=False)
        return recalled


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
